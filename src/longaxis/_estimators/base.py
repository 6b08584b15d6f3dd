"""What the linear estimators share: transforming new rows, pickling and export."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from longaxis._backends.arrays import Array
from longaxis._core.impute import apply_imputed
from longaxis._data.columns import find_first_mismatch
from longaxis._data.inputs import Input, is_batch_iterable, is_paths, to_row_source, unwrap_input
from longaxis._data.sources import RowSource
from longaxis._estimators.attributes import FittedAttributes, are_strings
from longaxis._estimators.state import decode_state, encode_state
from longaxis.exceptions import InputError

if TYPE_CHECKING:

    class Transformer:
        """scikit-learn has no type annotations, and an untyped base would allow any attribute."""

        def get_params(self, deep: bool = True) -> dict[str, Any]: ...
        def set_params(self, **params: object) -> Self: ...
        def set_output(self, *, transform: str | None = None) -> Self: ...
        def set_fit_request(self, **requests: bool | str | None) -> Self: ...
        def set_partial_fit_request(self, **requests: bool | str | None) -> Self: ...
        def get_metadata_routing(self) -> Any: ...
        def get_feature_names_out(self, input_features: object = None) -> np.ndarray: ...
        def __sklearn_tags__(self) -> Tags: ...
else:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

    class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
        pass


class BasePCA(FittedAttributes, Transformer):
    """A fitted linear projection. Subclasses supply `fit`."""

    # scikit-learn's classes take no weights, so weights that are routed to other steps pass by.
    __metadata_request__fit: ClassVar = {"sample_weight": False}

    if TYPE_CHECKING:

        def fit(self, X: Input, y: object = None, sample_weight: Array = None) -> Self: ...

    @property
    def _imputes(self) -> bool:
        return self.__dict__.get("missing") == "impute"

    @property
    def _overrides_transform(self) -> bool:
        return type(self).transform is not BasePCA.transform

    @property
    def _applies_scale(self) -> bool:
        """A subclass with its own `transform` may use the name `scale_` for its own purpose."""
        fitted_scale = getattr(self.__dict__.get("_result"), "scale", None)
        is_scaled = fitted_scale is not None or bool(self.__dict__.get("scale"))
        return is_scaled or not self._overrides_transform

    @property
    def _n_features_out(self) -> int:
        return self.components_.shape[0]

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in self.__dict__ or "components_" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._imputes
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return encode_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(decode_state(state))

    def _open_new_rows(self, X: Input, weights: Array = None) -> RowSource:
        """Open rows that must have the columns of the fit, in the same order."""
        expected, X = self._labels, unwrap_input(X)
        d = self.__dict__.get("n_features_in_") or np.shape(self.components_)[1]
        source = to_row_source(
            X,
            weights,
            self.__dict__.get("device"),
            columns=expected if is_paths(X) else None,
            allow_missing=self._imputes,
        )
        info, labels = source.info, source.info.labels
        if info.n_columns == d and (labels == expected or is_paths(X)):
            return source
        if info.is_random_access:
            # Raises, or warns of missing names, in scikit-learn's words, which programs match.
            validate_data(self, X, reset=False, skip_check_array=True)
        if info.n_columns != d:
            raise InputError(f"X has {info.n_columns} columns, but the fit had {d}.")
        if are_strings(labels) or are_strings(expected):
            is_comparable = (
                are_strings(labels) == are_strings(expected) or not info.is_random_access
            )
        else:
            # Numbers and dates indicate a mistake only if they are the same ones in another order.
            is_comparable = set(labels or ()) == set(expected or ())
        index = find_first_mismatch(labels, expected)
        if labels and expected and is_comparable and index is not None:
            raise InputError(
                f"Column {index} is {labels[index]!r}, but in the fit it was {expected[index]!r}.",
                "Pass the same columns in the same order.",
            )
        return source

    def _apply_to_source(self, action: Callable[[RowSource], Array], source: RowSource) -> Array:
        return apply_imputed(source, self._get_result, action) if self._imputes else action(source)

    def transform(self, X: Input) -> Array:
        """Return the scores of X, with shape (n_samples, n_components).

        X is any input that `fit` accepts. The scores of a Dask collection are lazy.
        """
        return self._transform(X)

    def _transform(self, X: Input) -> Array:
        projection = self._get_projection()
        if self._labels is None and (scores := projection.try_transform_directly(X)) is not None:
            return scores
        return self._apply_to_source(projection.transform, self._open_new_rows(X))

    def fit_transform(self, X: Input, y: object = None, sample_weight: Array = None) -> Array:
        """Fit X and return its scores, with shape (n_samples, n_components)."""
        if is_batch_iterable(X) and iter(X) is X:
            raise InputError(
                "fit_transform reads X twice, but X is an iterator.", "Pass tuple(X) instead."
            )
        return self._fit_transform(X, y, sample_weight)

    def _fit_transform(self, X: Input, y: object, sample_weight: Array) -> Array:
        # The `fit` of a subclass that was written for scikit-learn takes no weights.
        keywords = {} if sample_weight is None else {"sample_weight": sample_weight}
        return self.fit(X, y, **keywords).transform(X)

    def inverse_transform(self, X: Input) -> Array:
        """Return the rows that have the scores X, with shape (n_samples, n_features)."""
        return self._get_projection().inverse_transform(X)

    def onnx_shape_calculator(self) -> Callable[..., None]:
        """Return the function with which skl2onnx infers the shape of the scores."""
        from longaxis._io.onnx import set_output_type

        return partial(set_output_type, self._n_features_out)

    def onnx_converter(self) -> Callable[..., None]:
        """Return the function with which skl2onnx adds this step to a graph."""
        from longaxis._io.onnx import add_to_pipeline

        if self._overrides_transform:
            raise InputError(f"{type(self).__name__} has its own transform, which ONNX would lack.")
        return partial(add_to_pipeline, self._get_projection())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, which `longaxis.load` and the command line read."""
        from longaxis._model.model import Model

        features = None if self._labels is None else [str(label) for label in self._labels]
        Model(self._get_result(), features, self._imputes).save(path)
