"""The metrics of one set of predictions.

They equal scikit-learn's, which would validate and sort the same rows again for each metric.
"""

import math
from typing import Any, Literal

import numpy as np

from longaxis._evaluation import _
from longaxis._report.messages import N_

type Metric = Literal[
    "recall",
    "precision",
    "average_precision",
    "roc_auc",
    "f1",
    "accuracy",
    "balanced_accuracy",
    "r2",
    "rmse",
]

# The metrics of each task and their labels, in the order in which they are computed.
METRICS = {
    "classify": {
        "recall": N_("recall"),
        "precision": N_("precision"),
        "average_precision": N_("average precision"),
        "roc_auc": N_("ROC AUC"),
        "f1": N_("F1"),
        "accuracy": N_("accuracy"),
        "balanced_accuracy": N_("balanced accuracy"),
    },
    "regress": {"r2": N_("R²"), "rmse": N_("RMSE")},
}
# R² divides by the target's variance in the fold, which fewer rows estimate too poorly.
MIN_R2_ROW_COUNT = 10


def select_default_metric(task: str, mean_fold_size: float) -> str:
    """Return the metric that selects the best candidate unless the caller names one."""
    if task == "classify":
        return "average_precision"
    return "r2" if mean_fold_size >= MIN_R2_ROW_COUNT else "rmse"


def get_metric_label(metric: str) -> str:
    """Return the name of a metric in the current language."""
    return _((METRICS["classify"] | METRICS["regress"])[metric])


def get_metric_sign(metric: str) -> int:
    """Return 1 if a higher value is better, and -1 if a lower one is."""
    return -1 if metric == "rmse" else 1


def get_format_spec(metric: str, typical_score: float) -> str:
    """Return three decimals, or for RMSE, which has units, four digits of `typical_score`."""
    if metric != "rmse":
        return ".3f"
    if not 1e-5 <= typical_score < 1e9:
        return ".3e"
    return f",.{max(0, 3 - math.floor(math.log10(typical_score)))}f"


def compute_confidences(model: Any, x: np.ndarray) -> np.ndarray:
    """Return a fitted classifier's score for each class, of shape (n_samples, n_classes)."""
    is_binary = len(model.classes_) == 2
    if hasattr(model, "decision_function") and (is_binary or not hasattr(model, "predict_proba")):
        margins = model.decision_function(x)
        return np.column_stack([-margins, margins]) if is_binary else margins
    if hasattr(model, "predict_proba"):
        return model.predict_proba(x)
    return (model.predict(x)[:, None] == model.classes_).astype(float)


def compute_regression_metrics(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Return R² and RMSE. R² is NaN if `y_true` is constant."""
    mean_squared_error = np.square(y_true - y_pred).mean()
    r2 = 1 - mean_squared_error / y_true.var() if np.ptp(y_true) else np.nan
    return np.array([r2, np.sqrt(mean_squared_error)])


def compute_classification_metrics(
    y_true: np.ndarray, y_pred: np.ndarray, confidences: np.ndarray, positive: int | None
) -> np.ndarray:
    """Return the metrics of class `positive`, or their macro averages. NaN where undefined."""
    class_count = confidences.shape[1]
    support, predicted = (np.bincount(y, minlength=class_count) for y in (y_true, y_pred))
    correct = np.bincount(y_true[y_true == y_pred], minlength=class_count)
    present = np.flatnonzero(support)
    per_class = [
        (
            correct[c] / support[c],
            correct[c] / max(predicted[c], 1),
            *_compute_ranking_metrics(y_true == c, confidences[:, c]),
            2 * correct[c] / (support[c] + predicted[c]),
        )
        for c in present
        if positive is None or c == positive
    ]
    overall = correct.sum() / len(y_true), np.mean(correct[present] / support[present])
    return np.append(np.mean(per_class, axis=0) if per_class else [np.nan] * 5, overall)


def _compute_ranking_metrics(is_positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Return average precision and ROC AUC."""
    if is_positive.all():
        return np.nan, np.nan
    ranked, positives = np.sort(scores), np.sort(scores[is_positive])
    n, m = len(ranked), len(positives)
    below, not_above = ranked.searchsorted(positives), ranked.searchsorted(positives, "right")
    precisions = (m - positives.searchsorted(positives)) / (n - below)
    # The Mann-Whitney U statistic, with a tie counted as half a pair.
    u_statistic = (below + not_above).sum() / 2 - m * m / 2
    return precisions.mean(), u_statistic / (m * (n - m))
