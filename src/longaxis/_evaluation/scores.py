"""The scores of a candidate in cross-validation, and of the best one on the hold-out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from imblearn.pipeline import Pipeline
from sklearn.metrics import classification_report, confusion_matrix

from longaxis._evaluation.metrics import (
    METRICS,
    compute_classification_metrics,
    compute_confidences,
    compute_regression_metrics,
    get_metric_sign,
)
from longaxis._text import to_jsonable


class _MetricAttribute:
    """Expose an entry of `scores` as an attribute. The other task's metrics do not exist."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: _Scored | None, owner: type | None = None) -> float:
        if instance is None or self.name not in instance.scores:
            raise AttributeError(f"{self.name} is not a metric of this result")
        return instance.scores[self.name]


@dataclass(frozen=True)
class _Scored:
    scores: dict[str, float]

    recall = _MetricAttribute()
    precision = _MetricAttribute()
    average_precision = _MetricAttribute()
    roc_auc = _MetricAttribute()
    f1 = _MetricAttribute()
    accuracy = _MetricAttribute()
    balanced_accuracy = _MetricAttribute()
    r2 = _MetricAttribute()
    rmse = _MetricAttribute()


@dataclass(frozen=True)
class Candidate(_Scored):
    """One number of components and one parameter combination, with its cross-validated scores.

    Attributes
    ----------
    scores : dict
        The mean of each metric over the folds. Each is also an attribute, such as `recall`.
    n_components : int or None
        None for no PCA.
    variance_kept : float
        The fraction of the variance of the training rows that the components explain.
    params : dict
        The parameters of the classifier or regressor.
    standard_error : float
        Of the mean of the selection metric.
    folds : dict of ndarray of shape (n_folds,)
        Each metric in each fold. NaN where it is undefined.

    Examples
    --------
    >>> import longaxis
    >>> from sklearn.datasets import load_diabetes
    >>> result = longaxis.evaluate(*load_diabetes(return_X_y=True), n_components=4, C=1)
    >>> candidate = result.results[0]
    >>> candidate.n_components, candidate.params, candidate.folds["rmse"].shape
    (4, {'alpha': 1.0}, (5,))
    """

    n_components: int | None
    variance_kept: float
    params: dict[str, Any]
    standard_error: float
    folds: dict[str, np.ndarray] = field(repr=False, compare=False)

    @classmethod
    def _from_folds(
        cls,
        folds: Mapping[str, np.ndarray],
        n_components: int | None,
        variance_kept: float,
        params: dict[str, Any],
        metric: str,
    ) -> Self:
        defined = {name: values[~np.isnan(values)] for name, values in folds.items()}
        means = {name: float(v.mean()) if len(v) else np.nan for name, v in defined.items()}
        standard_error = float(defined[metric].std(ddof=1) / np.sqrt(len(defined[metric])))
        return cls(means, n_components, variance_kept, params, standard_error, dict(folds))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values, with None for an undefined score."""
        return to_jsonable(
            {
                **self.scores,
                "n_components": self.n_components,
                "variance_kept": self.variance_kept,
                "params": self.params,
                "standard_error": self.standard_error,
                "folds": self.folds,
            }
        )


@dataclass(frozen=True)
class HoldOut(_Scored):
    """The scores of the best candidate on rows that were used neither to select nor to fit it.

    Attributes
    ----------
    scores : dict
        Each metric. Each is also an attribute, such as `recall`.
    n_samples : int
    confusion_matrix : ndarray of shape (n_classes, n_classes)
        A row for each true class and a column for each predicted one. Empty for regression.
    report : list of dict
        scikit-learn's classification report, with an entry for each class.

    Examples
    --------
    >>> import longaxis
    >>> from sklearn.datasets import load_iris
    >>> test = longaxis.evaluate(*load_iris(return_X_y=True), n_components=2, C=1).test
    >>> test.n_samples, test.confusion_matrix.shape
    (30, (3, 3))
    """

    n_samples: int
    confusion_matrix: np.ndarray = field(compare=False)
    report: list[dict[str, float]]

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values, with None for an undefined score."""
        by_class = {"confusion_matrix": self.confusion_matrix, "report": self.report}
        return to_jsonable(
            {**self.scores, "n_samples": self.n_samples, **(by_class if self.report else {})}
        )


def score_hold_out(
    pipeline: Pipeline, x: np.ndarray, y_true: np.ndarray, positive: int | None
) -> HoldOut:
    """Score a fitted pipeline. For classification, `y_true` holds indices into its classes."""
    for name in ("columns", "pca"):
        x = pipeline[name].transform(x) if name in pipeline.named_steps else x
    model = pipeline[-1]
    y_pred = np.ravel(model.predict(x))
    if "regressor" in pipeline.named_steps:
        task, values = "regress", compute_regression_metrics(y_true, y_pred)
        matrix, report = np.zeros((0, 0), int), []
    else:
        y_pred, confidences = model.classes_.searchsorted(y_pred), compute_confidences(model, x)
        task = "classify"
        values = compute_classification_metrics(y_true, y_pred, confidences, positive)
        entries = classification_report(y_true, y_pred, output_dict=True, zero_division=0)
        matrix = confusion_matrix(y_true, y_pred)
        report = [entries[str(index)] for index in range(len(model.classes_))]
    scores = dict(zip(METRICS[task], values.tolist(), strict=True))
    return HoldOut(scores, len(y_true), matrix, report)


def select_best(candidates: Sequence[Candidate], metric: str) -> Candidate:
    """Return the best mean score. Ties, to 12 digits, go to the first and simplest candidate."""
    sign = get_metric_sign(metric)
    return max(candidates, key=lambda candidate: sign * float(f"{candidate.scores[metric]:.12g}"))
