"""From a `PCAResult` to scikit-learn's public attributes, and back after a program edits them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from longaxis._backends.arrays import Array, to_host
from longaxis._backends.block import Labels
from longaxis._backends.devices import Device
from longaxis._core.projection import Projection
from longaxis._core.result import Accuracy, PCAResult
from longaxis._data.sources import MatrixInfo
from longaxis._solvers.selection import Plan
from longaxis.exceptions import InputError

# The attributes that `_set_fitted_attributes` sets.
RESULT_ATTRIBUTES = {
    *("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"),
    *("mean_", "scale_", "var_", "n_components_", "n_samples_", "noise_variance_"),
    *("plan_", "accuracy_", "_result"),
}


class FittedAttributes:
    """The fitted attributes. The arrays are those of the input's library and device."""

    components_: NDArray[Any]
    explained_variance_: NDArray[Any]
    explained_variance_ratio_: NDArray[Any]
    singular_values_: NDArray[Any]
    mean_: NDArray[np.float64]
    var_: NDArray[np.float64]
    scale_: NDArray[np.float64] | None
    noise_variance_: float
    n_components_: int
    n_samples_: int
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]
    plan_: Plan
    accuracy_: Accuracy

    whiten: bool
    _output_device: Device | None = None
    _non_string_labels: Labels | None = None

    @property
    def _applies_scale(self) -> bool:
        raise NotImplementedError

    @property
    def _labels(self) -> Labels | None:
        """Names come from the public attribute, which a program may have edited."""
        names = self.__dict__.get("feature_names_in_")
        return self._non_string_labels if names is None else np.asarray(names, object).tolist()

    def _to_output_device(self, array: np.ndarray) -> Array:
        return array if self._output_device is None else self._output_device.asarray(array)

    def _set_input_metadata(self, info: MatrixInfo) -> None:
        self.n_features_in_, self._output_device = info.n_columns, info.output_device
        if are_strings(info.labels):
            self.feature_names_in_, self._non_string_labels = np.array(info.labels, object), None
        else:
            self._non_string_labels = info.labels
            self.__dict__.pop("feature_names_in_", None)

    def _set_fitted_attributes(self, result: PCAResult) -> None:
        convert, dtype = self._to_output_device, result.dtype
        self.components_ = convert(result.components.astype(dtype, copy=False))
        self.explained_variance_ = convert(result.variances.astype(dtype, copy=False))
        self.explained_variance_ratio_ = convert(result.ratios.astype(dtype, copy=False))
        self.singular_values_ = convert(result.singular_values.astype(dtype, copy=False))
        self.mean_ = convert(result.mean)
        self.var_ = convert(result.column_variances * (1 - result.ddof / result.weight))
        if "scale_" not in self.__dict__ or self._applies_scale:
            self.scale_ = None if result.scale is None else convert(result.scale)
        self.n_components_, self.n_samples_ = len(result.variances), result.n_samples
        self.noise_variance_ = dtype.type(result.noise_variance)
        self.plan_, self.accuracy_, self._result = result.plan, result.accuracy, result

    def _get_projection(self) -> Projection:
        """Read the public attributes, since programs flip, truncate and assign them."""
        attributes = self.__dict__
        if "components_" not in attributes:
            check_is_fitted(self)
        convert = np.asarray if self._output_device is None else to_host
        components, mean = convert(self.components_), convert(self.mean_).ravel()
        has_variances = self.whiten or "explained_variance_" in attributes
        variances = (
            convert(self.explained_variance_) if has_variances else np.zeros(len(components))
        )
        d = attributes.get("n_features_in_", len(mean))
        if not components.shape[1:] == mean.shape == (d,):
            raise InputError(
                f"components_ has shape {components.shape}, and mean_ has shape {mean.shape}.",
                f"Give both a value for each of the {d} columns.",
            )
        if (result := attributes.get("_result")) is None:
            resolved, column_variances = variances > 0, np.full(len(mean), np.inf)
        else:
            resolved, column_variances = result.resolved, result.column_variances
            # The unresolved components are the last ones, unless they were reordered.
            is_reordered = len(resolved) and not resolved[-1] and (np.diff(variances) > 0).any()
            if is_reordered or len(variances) != len(resolved):
                noise = result.variances[~resolved].astype(result.dtype).max(initial=0)
                resolved = variances > noise
        if self.whiten:
            _check_equal_lengths(components, variances)
        scale = attributes.get("scale_")
        scale = convert(scale) if scale is not None and self._applies_scale else None
        return Projection(
            mean, scale, components, variances, resolved, column_variances, self.whiten
        )

    def _get_result(self) -> PCAResult:
        """Return the result of the fit, with any edits of the public attributes."""
        edited, result = self._get_projection(), self.__dict__.get("_result")
        if result is None:
            raise InputError(
                "This estimator was assigned its components, so it can only transform.",
                "Fit it, or read a saved model with longaxis.load.",
            )
        _check_equal_lengths(edited.components, edited.variances)
        (k, d), dtype = edited.components.shape, result.dtype
        fitted_noise = dtype.type(result.noise_variance)
        result = result._replace(
            mean=edited.mean, scale=edited.scale, whiten=edited.whiten, resolved=edited.resolved
        )
        if k != len(result.variances):
            removed = max(math.fsum([*result.variances.astype(dtype), *-edited.variances]), 0)
            result = result._replace(
                discarded_variance=result.discarded_variance + removed,
                accuracy=Accuracy(np.full(k, np.nan), np.full(k, np.nan), "edited after the fit"),
            )
        for name in ("components", "variances"):
            if not np.array_equal(
                getattr(edited, name), getattr(result, name).astype(dtype, copy=False)
            ):
                result = result._replace(**{name: getattr(edited, name).astype(float)})
        if self.noise_variance_ != fitted_noise:
            discarded = float(self.noise_variance_) * (min(result.n_samples, d) - k)
            result = result._replace(discarded_variance=discarded)
        return result


def are_strings(labels: Labels | None) -> bool:
    return labels is not None and all(isinstance(label, str) for label in labels)


def _check_equal_lengths(components: np.ndarray, variances: np.ndarray) -> None:
    if len(components) != len(variances):
        raise InputError(
            f"components_ has {len(components)} rows, but explained_variance_ has "
            f"{len(variances)} values.",
            "Truncate both alike, or fit again with fewer components.",
        )
