"""Conversion of a fitted scikit-learn PCA."""

import copy
from typing import Any

import numpy as np

from longaxis._backends.arrays import EPS, FLOAT32, FLOAT64, to_host
from longaxis._core.result import Accuracy, PCAResult
from longaxis._data.sources import MatrixInfo
from longaxis._estimators.base import BasePCA
from longaxis._solvers.selection import Plan
from longaxis.exceptions import InputError


def convert_from_sklearn[T: BasePCA](estimator_type: type[T], fitted: Any) -> T:
    """Return an estimator with the parameters and attributes of a scikit-learn PCA."""
    # `patch_sklearn` replaces the public names, but not those in the defining modules.
    from sklearn.decomposition._incremental_pca import IncrementalPCA
    from sklearn.decomposition._pca import PCA
    from sklearn.utils.validation import check_is_fitted

    if isinstance(fitted, estimator_type):
        check_is_fitted(fitted)
        return copy.deepcopy(fitted)
    base = next((base for base in (PCA, IncrementalPCA) if isinstance(fitted, base)), None)
    if base is None:
        raise InputError(
            f"Expected scikit-learn's PCA or IncrementalPCA, got {type(fitted).__name__}.",
            "Of a pipeline, pass that step.",
        )
    if type(fitted).transform is not base.transform:
        raise InputError(f"{type(fitted).__name__} has its own transform, which would be lost.")
    check_is_fitted(fitted)
    result, estimator = _create_result(fitted), estimator_type()
    # An old pickle may lack the parameters that were added since.
    attributes = vars(fitted)
    names = attributes.keys() & base().get_params().keys() & estimator.get_params().keys()
    estimator.set_params(**{name: attributes[name] for name in names})
    labels = list(attributes.get("feature_names_in_", ())) or None
    estimator._set_input_metadata(MatrixInfo(0, len(result.mean), result.dtype, labels))
    estimator._set_fitted_attributes(result)
    if "var_" not in attributes:
        del estimator.var_
    if container := attributes.get("_sklearn_output_config", {}).get("transform"):
        estimator.set_output(transform=container)
    return estimator


def _create_result(fitted: Any) -> PCAResult:
    dtype = FLOAT32 if to_host(fitted.components_).dtype == FLOAT32 else FLOAT64
    components, variances, ratios, mean = (
        np.array(to_host(getattr(fitted, name)), FLOAT64, order="C")
        for name in ("components_", "explained_variance_", "explained_variance_ratio_", "mean_")
    )
    (k, d), is_incremental = components.shape, hasattr(fitted, "n_samples_seen_")
    if len(variances) != k or mean.size != d:
        raise InputError(
            f"components_ has shape {k, d}, but explained_variance_ has {len(variances)} values "
            f"and mean_ has {mean.size}.",
            "Truncate them alike, or fit again.",
        )
    n = int(fitted.n_samples_seen_ if is_incremental else fitted.n_samples_)
    if n < 2 or not all(np.isfinite(array).all() for array in (components, variances, mean)):
        raise InputError("The fitted attributes are not finite.", "Fit again on at least 2 rows.")
    discarded = float(fitted.noise_variance_) * (min(n, d) - k)
    if (is_incremental or k != fitted.n_components_) and k and ratios[0] > 0:
        # `noise_variance_` then describes only the last batch, or another number of components.
        discarded = variances[0] / ratios[0] - variances.sum()
    discarded = max(discarded, 0.0) if k < min(n, d) else 0.0
    if is_incremental:
        column_variances = np.array(fitted.var_, FLOAT64) * n / (n - 1)
    else:
        # PCA stores no column variances, so the diagonal of the model's covariance replaces them.
        noise = discarded / max(d - k, 1)
        column_variances = np.maximum(variances - noise, 0) @ components**2 + noise
    return PCAResult(
        components,
        variances,
        variances > (100 * EPS[dtype]) ** 2 * variances.max(initial=0),
        mean.ravel(),
        None,
        mean.ravel(),
        column_variances,
        float(variances.sum() + discarded),
        float(discarded),
        n,
        float(n),
        1,
        bool(fitted.whiten),
        dtype,
        Plan("scikit-learn", f"converted from a fitted {type(fitted).__name__}", 0),
        Accuracy(np.full(k, np.nan), np.full(k, np.nan), "not checked: fitted by scikit-learn"),
    )
