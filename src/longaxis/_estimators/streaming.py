"""`partial_fit` and `merge`, whose results are solved when they are first read."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sklearn.utils.metadata_routing import UNUSED

from longaxis._backends.arrays import FLOAT64, Array
from longaxis._core.incremental import IncrementalState
from longaxis._core.likelihood import compute_covariance, compute_precision
from longaxis._core.options import FitOptions, is_integer
from longaxis._data.inputs import Input, to_row_source
from longaxis._data.sources import MatrixInfo
from longaxis._estimators.attributes import RESULT_ATTRIBUTES
from longaxis._estimators.base import BasePCA
from longaxis.exceptions import InputError, Option, TooLargeError, UnavailableError


class _ContinuationMethod:
    """A method that raises AttributeError on access unless the estimator can take more rows."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, estimator: "StreamingPCA | None", owner: type | None = None) -> Any:
        if estimator is not None:
            estimator._check_continuable()
        return self.method.__get__(estimator, owner)


def _require_continuable[F: Callable[..., Any]](method: F) -> F:
    return _ContinuationMethod(method)  # type: ignore[return-value]


class StreamingPCA(BasePCA):
    """An estimator that can receive its rows in batches."""

    __metadata_request__partial_fit: ClassVar = {"sample_weight": False, "check_input": UNUSED}

    n_samples_seen_: int
    _incremental_state: IncrementalState | None = None
    _incremental_options: FitOptions

    def _get_options(self) -> FitOptions:
        raise NotImplementedError

    # Type checkers would take this method to mean that every attribute exists.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name not in RESULT_ATTRIBUTES or self._incremental_state is None:
                # A property that raised AttributeError arrives here too, and reports its own error.
                return object.__getattribute__(self, name)
            self._solve_incremental_state()
            return self.__dict__[name]

    def _solve_incremental_state(self) -> None:
        assert self._incremental_state is not None
        assigned = {name: self.__dict__[name] for name in RESULT_ATTRIBUTES & self.__dict__.keys()}
        try:
            self._set_fitted_attributes(self._incremental_state.solve(self._incremental_options))
        except TooLargeError:
            raise
        except InputError as error:
            raise UnavailableError(error.problem, error.remedy, value=error.value) from None
        self.__dict__.update(assigned)

    def __copy__(self) -> Self:
        estimator, state = object.__new__(type(self)), self._incremental_state
        estimator.__dict__.update(self.__dict__, _incremental_state=state and state.copy())
        return estimator

    @_require_continuable
    def partial_fit(
        self, X: Input, y: object = None, sample_weight: Array = None, check_input: bool = True
    ) -> Self:
        """Add a batch of any size. The result equals that of `fit` on all rows so far.

        The parameters are those of `fit`. The input is always checked, and a batch that is refused
        changes nothing.
        """
        options, state = self._get_options(), self._incremental_state
        if state is None:
            source = to_row_source(X, sample_weight, options.device)
            state = IncrementalState(source.info.n_columns)
        else:
            source = self._open_new_rows(X, sample_weight)
        if is_integer(count := options.n_components) and count > state.n_columns:
            raise InputError(
                (Option("n_components", count), f" exceeds n_features={state.n_columns}."),
                f"Request at most {state.n_columns}.",
            )
        state.add_rows(source, options)
        if self._incremental_state is None:
            self._set_input_metadata(source.info)
        self._set_incremental_state(state, options)
        return self

    def merge(self, other: "StreamingPCA") -> Self:
        """Add the rows that another estimator has received through `partial_fit`."""
        if not isinstance(other, StreamingPCA):
            raise InputError(
                f"Got {type(other)} to merge.", "Pass a longaxis PCA or IncrementalPCA."
            )
        self._check_continuable()
        other._check_continuable()
        if other._incremental_state is None:
            return self
        d, labels = other.n_features_in_, other._labels
        if self._incremental_state is not None and (d, labels) != (
            self.n_features_in_,
            self._labels,
        ):
            raise InputError("The two fits have different columns, so they cannot be merged.")
        state, options = self._incremental_state or IncrementalState(d), self._get_options()
        state.merge(other._incremental_state, options)
        self._set_input_metadata(
            MatrixInfo(0, d, FLOAT64, labels, output_device=other._output_device)
        )
        self._set_incremental_state(state, options)
        return self

    def get_covariance(self) -> Array:
        """Return the model's covariance in the data's units, shape (n_features, n_features)."""
        return self._to_output_device(compute_covariance(self._get_result()))

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`."""
        return self._to_output_device(compute_precision(self._get_result()))

    def _check_continuable(self) -> None:
        if self._imputes:
            raise UnavailableError(
                (Option("missing", "impute"), " needs all rows at once."), "Use fit."
            )
        if self._incremental_state is None and self.__sklearn_is_fitted__():
            raise UnavailableError(
                "PCA.fit keeps no statistics of its rows, so it cannot be continued.",
                "Pass every batch to partial_fit, or use IncrementalPCA.",
            )

    def _set_incremental_state(self, state: IncrementalState, options: FitOptions) -> None:
        for name in RESULT_ATTRIBUTES.intersection(self.__dict__):
            del self.__dict__[name]
        # As after `fit`, a parameter that is set later does not affect the results.
        self._incremental_state, self._incremental_options = state, options
        self.n_samples_seen_ = state.n_rows
