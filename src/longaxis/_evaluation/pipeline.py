"""The candidates: scaling, the numbers of components, resampling, and the estimator's grid."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import Pipeline
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import ParameterGrid

from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions, is_integer
from longaxis._estimators.pca import PCA
from longaxis._evaluation.dataset import Dataset, Task
from longaxis._evaluation.scaler import ColumnScaler
from longaxis._evaluation.splits import Fold
from longaxis._solvers.criteria import count_components_for_fraction
from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, Option, OptionError

DEFAULT_C_GRID = (0.01, 0.1, 1.0, 10.0, 100.0)
DEFAULT_K_GRID = (1, 2, 3, 5, 10, 15, 20, 30, 50, 100, 200)
DEFAULT_VARIANCE_FRACTION = 0.99
# With at most this many features, the default is every k.
MAX_EXHAUSTIVE_FEATURE_COUNT = 10
SMOTE_NEIGHBOR_COUNT = 5
# With more coefficients, forming the Hessian costs more than Newton's method saves.
MAX_NEWTON_COEFFICIENT_COUNT = 130
ESTIMATOR_STEP_NAMES = {"classify": "classifier", "regress": "regressor"}

type Parameters = dict[str, Any]


class PipelineSpec(NamedTuple):
    """The unfitted steps, and the estimator's parameter combinations."""

    task: Task
    scaler: ColumnScaler
    sampler: SMOTE | None
    estimator: BaseEstimator
    parameter_grid: list[Parameters]
    is_builtin: bool
    """True for the default linear model with only its penalty varied, which has a fast path."""
    class_count: int

    @property
    def coefficient_row_count(self) -> int:
        return self.class_count if self.class_count > 2 else 1

    def make_estimator(self, feature_count: int) -> BaseEstimator:
        """Return an unfitted estimator for `feature_count` columns."""
        estimator = clone(self.estimator)
        if self.is_builtin and self.task == "classify":
            count = (feature_count + 1) * self.coefficient_row_count
            is_small = count <= MAX_NEWTON_COEFFICIENT_COUNT
            estimator.set_params(solver="newton-cholesky" if is_small else "newton-cg")
        return estimator

    def make_pipeline(self, k: int | None, parameters: Parameters) -> Pipeline:
        """Return one unfitted candidate. `k` is None for no PCA."""
        estimator = self.make_estimator(k or len(self.scaler.features)).set_params(**parameters)
        steps = {
            "columns": clone(self.scaler),
            "pca": None if k is None else PCA(k),
            "smote": None if self.sampler is None else clone(self.sampler),
            ESTIMATOR_STEP_NAMES[self.task]: estimator,
        }
        return Pipeline([(name, step) for name, step in steps.items() if step is not None])


def resolve_scaled_columns(
    features: Sequence[str], scale: bool | str | Sequence[str] | None
) -> list[str]:
    """Return the features to standardize. `scale` is True, False or some of their names."""
    if isinstance(scale, bool | np.bool_) or scale is None:
        return list(features) if scale else []
    names = [scale] if isinstance(scale, str) else list(map(str, scale))
    known = {name.casefold(): name for name in features} | {name: name for name in features}
    if unknown := [name for name in names if name not in known and name.casefold() not in known]:
        raise OptionError(
            t"{Option('scale')} names {quote_text(unknown[0])}, which is not a feature.",
            f"The features are {format_names(features, 12)}.",
            value=unknown[0],
        )
    return [known.get(name) or known[name.casefold()] for name in names]


def make_sampler(dataset: Dataset, folds: Sequence[Fold], seed: int) -> SMOTE:
    """Return SMOTE, with no more neighbors than the smallest class of a training fold has."""
    min_class_size = min(int(np.bincount(dataset.targets[train]).min()) for train, _ in folds)
    if min_class_size < 2:
        raise InputError(
            "SMOTE needs 2 rows of each class in every training fold, and one class has 1.",
            t"Use {Option('resample', 'weights')}.",
        )
    return SMOTE(k_neighbors=min(SMOTE_NEIGHBOR_COUNT, min_class_size - 1), random_state=seed)


def oversample_classes(
    sampler: SMOTE | None, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return `sampler.fit_resample(x, y)`, without making it process the largest class."""
    if sampler is None:
        return x, y
    counts = np.bincount(y)
    is_minority = counts < counts.max()
    if not is_minority.any():
        return x, y
    is_passed = is_minority[y]
    # SMOTE rejects input that has a single class.
    is_passed[is_passed.argmin()] = True
    strategy = dict.fromkeys(np.flatnonzero(is_minority).tolist(), int(counts.max()))
    sampler = clone(sampler).set_params(sampling_strategy=strategy)
    new_x, new_y = (a[is_passed.sum() :] for a in sampler.fit_resample(x[is_passed], y[is_passed]))
    return np.concatenate([x, new_x]), np.concatenate([y, new_y])


def prepare_estimator(
    estimator: BaseEstimator | None, task: Task, resample: str, seed: int
) -> BaseEstimator:
    """Return a seeded and weighted copy of `estimator`, or by default an L2 linear model."""
    if estimator is None:
        estimator = LogisticRegression(max_iter=1000) if task == "classify" else Ridge()
    name, is_suitable = (
        ESTIMATOR_STEP_NAMES[task],
        is_classifier if task == "classify" else is_regressor,
    )
    is_instance = hasattr(estimator, "__sklearn_tags__") and not isinstance(estimator, type)
    if not (is_instance and is_suitable(estimator)):
        raise OptionError(t"{Option(name, estimator)} is not an instance of a scikit-learn {name}.")
    parameters = estimator.get_params()
    changes: Parameters = {
        key: seed for key in parameters if key.endswith("random_state") and parameters[key] is None
    }
    if resample == "weights":
        weight_keys = [key for key in parameters if key.endswith("class_weight")]
        if not weight_keys:
            raise OptionError(
                f"{type(estimator).__name__} takes no class weights.",
                t"Use {Option('resample', 'smote')} or {Option('resample', 'none')}.",
            )
        changes |= {key: parameters[key] or "balanced" for key in weight_keys}
    return clone(estimator).set_params(**changes)


def make_parameter_grid(
    estimator: BaseEstimator,
    is_default: bool,
    C: float | Sequence[float] | None,
    grid: Mapping[str, Sequence[Any]] | None,
) -> list[Parameters]:
    """Return every combination of `grid` and `C`. The default ridge regression has alpha = 1/C."""
    grid = dict(grid or {})
    penalty = "alpha" if is_default and isinstance(estimator, Ridge) else "C"
    if C is not None or (is_default and penalty not in grid):
        values = _validate_penalties("C", DEFAULT_C_GRID if C is None else C)
        # Ascending C lets each logistic fit start near its solution, and breaks ties toward it.
        values = sorted(set(values))
        grid[penalty] = values if penalty == "C" else [1 / value for value in values]
    elif is_default:
        grid[penalty] = _validate_penalties(penalty, grid[penalty])
    if unknown := sorted(grid.keys() - estimator.get_params().keys()):
        raise OptionError(
            f"{type(estimator).__name__} has no parameter {unknown[0]!r}.",
            f"It has {', '.join(estimator.get_params(deep=False))}.",
        )
    return list(ParameterGrid(grid))


def _validate_penalties(name: str, values: float | Sequence[float]) -> list[float]:
    penalties = np.array(values, object).ravel().tolist()
    for value in penalties or [None]:
        is_valid = isinstance(value, Real) and 0 < float(value) < np.inf
        # alpha=0 is least squares, and C=inf is an unpenalized logistic regression.
        if not is_valid and value != (0 if name == "alpha" else np.inf):
            raise OptionError(
                t"{Option(name, value)} is out of range.",
                "Pass numbers above 0, such as 0.1, 1 and 10.",
            )
    return list(map(float, penalties))


def select_component_counts(
    n_components: float | Sequence[float] | None, x: np.ndarray, fold_row_count: int
) -> dict[int, float]:
    """Map each k to try, ascending, to its fraction of the variance of the training rows `x`."""
    feature_count = x.shape[1]
    max_count = min(feature_count, fold_row_count - 1)
    if n_components is None:
        max_count = max(1, min(max_count, feature_count - 1))
        is_exhaustive = feature_count <= MAX_EXHAUSTIVE_FEATURE_COUNT
        default = range(1, feature_count + 1) if is_exhaustive else DEFAULT_K_GRID
        n_components = [*(k for k in default if k <= max_count), DEFAULT_VARIANCE_FRACTION]
    requested = [k for k in np.array(n_components, object).ravel() if k is not None]
    for k in requested or [None]:
        is_fraction = isinstance(k, Real) and 0 < float(k) < 1
        if not (is_fraction or (is_integer(k, 1) and k <= max_count)):
            raise OptionError(
                t"{Option('n_components', k)} is invalid for {feature_count:,} features and "
                t"{fold_row_count:,} rows in a training fold.",
                f"Pass integers from 1 to {max_count:,}, or variance fractions such as 0.95.",
            )
    pca = fit_pca(x, FitOptions(max(requested) if all(map(is_integer, requested)) else max_count))
    if not pca.total_variance:
        raise InputError("Every feature is constant.", "Add columns that vary.")
    cumulative = np.minimum(pca.ratios.cumsum(), 1)
    counts = {
        int(k) if is_integer(k) else count_components_for_fraction(pca.ratios, k) for k in requested
    }
    return {k: float(cumulative[k - 1]) for k in sorted(counts)}
