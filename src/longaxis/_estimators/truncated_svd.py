"""`TruncatedSVD`."""

from typing import Literal, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from longaxis._backends.arrays import EPS, Array, to_host
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions, NormalizerName, is_integer
from longaxis._core.projection import Projection
from longaxis._core.result import PCAResult
from longaxis._data.inputs import Input, to_row_source
from longaxis._data.sources import RowSource
from longaxis._estimators.base import BasePCA
from longaxis._estimators.parameters import (
    POSITIVE_INTEGER,
    allow_choices,
    replace_imputation_remedy,
    validate_parameters,
)
from longaxis._solvers.criteria import DEFAULT_TOLERANCES
from longaxis._solvers.protocols import RandomState
from longaxis.exceptions import InputError

CONSTRAINTS = {
    "n_components": POSITIVE_INTEGER,
    "algorithm": allow_choices("arpack", "randomized"),
    "n_iter": (is_integer, "an integer, 0 or more"),
}


class TruncatedSVD(BasePCA):
    """Exact truncated SVD, with the interface of `sklearn.decomposition.TruncatedSVD`.

    The components are those of `PCA(center=False)`. The explained variances differ: here they are
    about the mean of the scores, so they need not be in descending order.

    Parameters
    ----------
    n_components : int, default=2
        The number of components, at most n_features. Data with fewer rows gives n_samples.
    algorithm : {"randomized", "arpack"}, default="randomized"
        Has no effect: the solver is selected as in `PCA`, and meets the accuracy tolerances.
    n_iter, n_oversamples, power_iteration_normalizer, random_state
        Have no effect, for the same reason.
    tol : float, default=0.0
        A relative error to accept, if it is larger than the default tolerances.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The right singular vectors, as rows.
    singular_values_ : ndarray of shape (n_components,)
        In descending order.
    explained_variance_ : ndarray of shape (n_components,)
        The variance of each column of scores, with divisor n_samples.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        The same as a fraction of the sum of the column variances.
    n_features_in_, feature_names_in_, plan_, accuracy_
        As in `PCA`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from longaxis import TruncatedSVD
    >>> svd = TruncatedSVD(3).fit(load_digits().data)
    >>> svd.explained_variance_ratio_.round(3)
    array([0.029, 0.149, 0.136])
    """

    __module__ = "longaxis"
    whiten = False

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: Literal["arpack", "randomized"] = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: NormalizerName = "auto",
        random_state: RandomState = None,
        tol: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol

    def fit(self, X: Input, y: object = None, sample_weight: Array = None) -> Self:
        """Compute the leading singular vectors of X. The parameters are those of `PCA.fit`."""
        self._fit_input(X, sample_weight)
        return self

    @replace_imputation_remedy()
    def _fit_input(self, X: Input, sample_weight: Array) -> RowSource:
        validate_parameters(self, CONSTRAINTS)
        options = FitOptions(
            self.n_components,
            tol=self.tol,
            n_oversamples=self.n_oversamples,
            power_iteration_normalizer=self.power_iteration_normalizer,
            random_state=self.random_state,
            center=False,
            ddof=0,
        ).validate()
        source = to_row_source(X, sample_weight)
        if not source.info.is_reiterable:
            # The explained variances may need a second pass.
            source = source.materialize()
        info = source.info
        if info.is_random_access and info.n_rows < self.n_components <= info.n_columns:
            options = options._replace(n_components=info.n_rows)
        result = fit_pca(source, options)
        variances, ratios = compute_explained_variance(result, source, sample_weight)
        self._set_input_metadata(info)
        (
            self.components_,
            self.singular_values_,
            self.explained_variance_,
            self.explained_variance_ratio_,
        ) = (
            self._to_output_device(array.astype(result.dtype, copy=False))
            for array in (result.components, result.singular_values, variances, ratios)
        )
        self.plan_, self.accuracy_, self._result = result.plan, result.accuracy, result
        return source

    def _fit_transform(self, X: Input, y: object, sample_weight: Array) -> Array:
        source = self._fit_input(X, sample_weight)
        return self._get_projection().transform(source)

    @replace_imputation_remedy()
    def _transform(self, X: Input) -> Array:
        return super()._transform(X)

    def _get_projection(self) -> Projection:
        if "components_" not in self.__dict__:
            check_is_fitted(self)
        components = to_host(self.components_)
        # Without centering or whitening, a projection uses no variance.
        ones, zeros = np.ones(len(components)), np.zeros(components.shape[1])
        return Projection(zeros, None, components, ones, ones > 0, zeros, False)

    def _get_result(self) -> PCAResult:
        components, result = self._get_projection().components, self.__dict__.get("_result")
        if result is None or len(components) > len(result.components):
            raise InputError(
                "This estimator was assigned its components, so it can only transform.", "Fit it."
            )
        result = result.truncate(len(components))
        is_edited = not np.array_equal(components, result.components.astype(result.dtype))
        return result._replace(components=components.astype(float)) if is_edited else result


def compute_explained_variance(
    result: PCAResult, source: RowSource, weights: Array = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances of an uncentered fit's scores about their means, and their ratios.

    The divisor is n_samples. `weights` are those with which `source` was opened.
    """
    projection, factor = Projection.from_result(result), 1 - result.ddof / result.weight
    scale = 1 if result.scale is None else result.scale
    score_means = (result.components * (result.column_means / scale)).sum(axis=1)
    squares = result.variances * factor
    variances = np.maximum(squares - score_means**2, 0)
    errors = 2 * result.accuracy.singular_value_error * np.sqrt(squares / result.weight)
    errors += 16 * EPS[result.dtype] * squares
    is_inexact = errors > 2 * DEFAULT_TOLERANCES[result.dtype][0] * variances
    if is_inexact.any():
        # The subtraction cancels where the scores have a large mean, so those are measured.
        scores = projection._replace(
            mean=result.column_means,
            components=projection.components[is_inexact],
            variances=np.maximum(variances - errors, 0)[is_inexact],
        ).transform(source)
        weights = weights if source.weights is None else source.weights
        variances[is_inexact] = fit_pca(scores, FitOptions(0, ddof=0), weights).column_variances
    total = factor * (result.column_variances / scale / scale).sum()
    return variances, variances / (total or np.inf)
