"""Cross-validation. One PCA per fold serves every k, and one resampling serves every parameter."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import sklearn
from scipy.linalg import LinAlgWarning
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from longaxis._backends.threads import get_thread_count, limit_blas_threads
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.result import PCAResult
from longaxis._evaluation.dataset import Dataset
from longaxis._evaluation.metrics import (
    compute_classification_metrics,
    compute_confidences,
    compute_regression_metrics,
)
from longaxis._evaluation.pipeline import PipelineSpec, oversample_classes
from longaxis._evaluation.splits import Fold
from longaxis.exceptions import Option, check_memory

type Predictions = Iterator[tuple[np.ndarray, np.ndarray | None]]
"""For each candidate, the predicted targets and, for classification, the class confidences."""

_CONVERGENCE_MESSAGE = (
    "Some fits did not converge cleanly, so their scores are approximate. "
    "Standardize columns of very different scales, or try a smaller C or more iterations."
)


class FoldFeatures(NamedTuple):
    """The inputs of the estimator in one fold, for one k."""

    train: np.ndarray
    train_targets: np.ndarray
    validation: np.ndarray
    skipped_pca: PCAResult | None
    """The fold's PCA if these are the original features, and None if they are its scores."""


class GridSearch(NamedTuple):
    """Every k, and then no PCA, with every parameter combination."""

    dataset: Dataset
    spec: PipelineSpec
    component_counts: Sequence[int]
    """In ascending order."""
    positive: int | None

    def score_folds(self, folds: Sequence[Fold], n_jobs: int | None, progress: bool) -> np.ndarray:
        """Return the scores, of shape (folds, component counts + 1, parameters, metrics)."""
        worker_count = n_jobs if n_jobs and n_jobs > 0 else _get_default_worker_count(self.spec)
        worker_count = min(worker_count, len(folds))
        remedy = t"Use fewer rows, or {Option('n_jobs', 1)}."
        check_memory(5 * worker_count * self.dataset.values.nbytes, "Cross-validation", remedy)
        shape = len(folds), len(self.component_counts) + 1, len(self.spec.parameter_grid)
        cancelled, is_parallel = threading.Event(), worker_count > 1

        def score_fold(fold: Fold) -> list[np.ndarray]:
            y_true, scores, skip = self.dataset.targets[fold[1]], [], self.spec.is_builtin
            with sklearn.config_context(assume_finite=skip, skip_parameter_validation=skip):
                for y_pred, confidences in self._predict_fold(fold):
                    if cancelled.is_set():
                        raise InterruptedError
                    scores.append(
                        compute_regression_metrics(y_true, y_pred)
                        if confidences is None
                        else compute_classification_metrics(
                            y_true, y_pred, confidences, self.positive
                        )
                    )
                    progress_bar.update()
            return scores

        with (
            tqdm(
                total=np.prod(shape), unit="fit", leave=False, disable=None if progress else True
            ) as progress_bar,
            # scikit-learn's own use of this is not thread-safe, and would leave filters behind.
            warnings.catch_warnings(),
            limit_blas_threads() if is_parallel else nullcontext(),
            ThreadPoolExecutor(
                worker_count, initializer=_limit_openmp_threads if is_parallel else None
            ) as pool,
        ):
            try:
                return np.reshape(list(pool.map(score_fold, folds)), (*shape, -1))
            finally:
                cancelled.set()

    def _predict_fold(self, fold: Fold) -> Predictions:
        scaler, values = clone(self.spec.scaler), self.dataset.values
        train, validation = scaler.fit_transform(values[fold[0]]), scaler.transform(values[fold[1]])
        targets = self.dataset.targets[fold[0]]
        if self.spec.is_builtin and self.spec.task == "regress":
            alphas = np.array([parameters["alpha"] for parameters in self.spec.parameter_grid])
            return _predict_ridge(train, targets, validation, self.component_counts, alphas)
        predict = _predict_logistic if self.spec.is_builtin else _predict_generic
        return predict(self.spec, self._iter_features(train, targets, validation))

    def _iter_features(
        self, train: np.ndarray, targets: np.ndarray, validation: np.ndarray
    ) -> Iterator[FoldFeatures]:
        def make_features(x: np.ndarray, x_new: np.ndarray, pca: PCAResult | None) -> FoldFeatures:
            x, y = oversample_classes(self.spec.sampler, x, targets)
            return FoldFeatures(x, y, x_new, pca)

        # SMOTE and an L2 penalty are rotation invariant, so n components replace a wide table.
        is_wide = self.spec.is_builtin and train.shape[1] > 2 * len(train)
        pca = fit_pca(train, FitOptions(len(train) if is_wide else self.component_counts[-1]))
        scores, new_scores = ((x - pca.mean) @ pca.components.T for x in (train, validation))
        for k in self.component_counts:
            yield make_features(scores[:, :k].copy(), new_scores[:, :k].copy(), None)
        if is_wide:
            yield make_features(scores, new_scores, None)
        else:
            yield make_features(train, validation, pca)


def _predict_generic(spec: PipelineSpec, features_by_k: Iterator[FoldFeatures]) -> Predictions:
    """Fit any estimator from scratch for each candidate."""
    for train, targets, validation, _ in features_by_k:
        for parameters in spec.parameter_grid:
            model = clone(spec.make_estimator(train.shape[1]).set_params(**parameters))
            y_pred = np.ravel(model.fit(train, targets).predict(validation))
            yield y_pred, compute_confidences(model, validation) if spec.class_count else None


def _predict_ridge(
    train: np.ndarray,
    targets: np.ndarray,
    validation: np.ndarray,
    component_counts: Sequence[int],
    alphas: np.ndarray,
) -> Predictions:
    """Solve ridge regression for every k and alpha from one PCA. Overwrites `train`.

    The scores tⱼ are orthogonal, so each coefficient is tⱼᵀy / (‖tⱼ‖² + alpha) whatever k is.
    Ridge regression is rotation invariant, so all the components together give the fit without PCA.
    """
    pca, intercept = fit_pca(train, FitOptions()), targets.mean()
    train -= pca.mean
    products = pca.components @ ((targets - intercept) @ train)
    squared_norms = np.where(pca.resolved, pca.singular_values**2, np.inf)
    coefficients = products / (squared_norms + alphas[:, None])
    scores = pca.components @ (validation - pca.mean).T
    for k in [*component_counts, None]:
        for y_pred in coefficients[:, :k] @ scores[:k] + intercept:
            yield y_pred, None


def _predict_logistic(spec: PipelineSpec, features_by_k: Iterator[FoldFeatures]) -> Predictions:
    """Fit logistic regression with warm starts: each C from the previous one, and each k too."""
    weights = np.zeros((spec.coefficient_row_count, 0))
    intercept = np.zeros(spec.coefficient_row_count)
    for train, targets, validation, pca in features_by_k:
        model, k = spec.make_estimator(train.shape[1]), weights.shape[1]
        if pca is None:
            weights = np.pad(weights, [(0, 0), (0, train.shape[1] - k)])
        else:
            weights = weights @ pca.components[:k]
            intercept = intercept - weights @ pca.mean
        model.warm_start, model.coef_, model.intercept_ = True, weights, intercept
        # scikit-learn finds the unique labels three times per fit, fastest on a small dtype.
        targets = targets.astype(np.min_scalar_type(spec.class_count))
        for index, parameters in enumerate(spec.parameter_grid):
            gradient_change = np.abs(model.coef_).max() * abs(1 / model.C - 1 / parameters["C"])
            if index == 0 or gradient_change > len(train) * model.tol:
                _fit_logistic(model, parameters["C"], train, targets)
            if index == 0:
                weights, intercept = model.coef_.copy(), model.intercept_.copy()
            margins = validation @ model.coef_.T + model.intercept_
            is_binary = margins.shape[1] == 1
            confidences = np.hstack([-margins, margins]) if is_binary else softmax(margins, axis=1)
            yield confidences.argmax(axis=1), confidences


def _fit_logistic(model: LogisticRegression, C: float, x: np.ndarray, y: np.ndarray) -> None:
    model.C = C
    try:
        model.fit(x, y)
    except LinAlgWarning:
        # Another thread's filter raised the warning that precedes scikit-learn's own fallback.
        model.set_params(solver="lbfgs").fit(x, y)


def _get_default_worker_count(spec: PipelineSpec) -> int:
    # libsvm and liblinear share one random state between threads, so runs would not repeat.
    has_shared_state = any(
        part == "liblinear" if isinstance(part, str) else "sklearn.svm" in type(part).__module__
        for part in [spec.estimator, *spec.estimator.get_params().values()]
    )
    return 1 if has_shared_state else get_thread_count()


def _limit_openmp_threads() -> None:
    """Limit OpenMP to one thread, for the calling thread only."""
    ThreadpoolController().limit(limits=1, user_api="openmp")


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Record the warnings of the block, and then issue each distinct one once."""
    with warnings.catch_warnings(record=True) as recorded:
        warnings.simplefilter("always", ConvergenceWarning)
        warnings.simplefilter("always", LinAlgWarning)
        yield
    distinct = dict.fromkeys(
        (_CONVERGENCE_MESSAGE, ConvergenceWarning)
        if issubclass(warning.category, ConvergenceWarning | LinAlgWarning)
        else (str(warning.message), warning.category)
        for warning in recorded
    )
    for message, category in distinct:
        warnings.warn(message, category, stacklevel=4)
