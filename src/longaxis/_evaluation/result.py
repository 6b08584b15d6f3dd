"""The result of `longaxis.evaluate`, as attributes, JSON and text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from imblearn.pipeline import Pipeline

from longaxis._evaluation import _, ngettext
from longaxis._evaluation.dataset import Task
from longaxis._evaluation.metrics import MIN_R2_ROW_COUNT, get_format_spec, get_metric_label
from longaxis._evaluation.plots import plot_scores
from longaxis._evaluation.scores import Candidate, HoldOut
from longaxis._evaluation.verdict import Verdict
from longaxis._report.chart import Chart
from longaxis._report.document import Document, Element, Heading, Paragraph, TextTable
from longaxis._report.messages import (
    N_,
    Language,
    describe_exclusions,
    format_name_list,
    join_items,
    join_sentences,
    use_language,
)
from longaxis._text import quote_text
from longaxis.exceptions import Option

SHOWN_METRICS = {
    "classify": ("recall", "precision", "average_precision", "roc_auc"),
    "regress": ("r2", "rmse"),
}
MAX_CONFUSION_MATRIX_CLASSES = 12
_METHOD_SENTENCES = {
    "smote": N_("{estimator} with SMOTE, in {count} folds."),
    "weights": N_("{estimator} with class weights, in {count} folds."),
    "none": N_("{estimator} in {count} folds."),
}


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Document):
    """The result of `longaxis.evaluate`. Print it, or display it in a notebook.

    Attributes
    ----------
    verdict : Verdict
    results : list of Candidate
        The best parameters for each k, and last for no PCA.
    candidates : list of Candidate
        Every k with every parameter combination.
    best : Candidate
    test : HoldOut or None
        None if `test_size` was 0.
    pipeline : imblearn.pipeline.Pipeline
        `best`, fitted on `train_rows`. It accepts the original table.
    task : {"classify", "regress"}
    metric, resample : str
    classes, class_counts : list
        The sorted labels and their row counts. Empty for regression.
    positive : label or None
        The class that the metrics describe. None for macro averages and for regression.
    features, scaled : list of str
        The columns used, and those that were standardized.
    train_rows, test_rows : ndarray of int
        Row indices in the table, from 0.
    left_out : dict
        The reason for each excluded column.
    n_dropped, n_copies : int
        The rows dropped for missing values, and the duplicates kept with their originals.
    mean_fold_size : float
        The mean number of validation rows in a fold.
    notes : list of str
        What the reader assumed about the table.

    Examples
    --------
    >>> import longaxis
    >>> from sklearn.datasets import load_iris
    >>> x, y = load_iris(return_X_y=True)
    >>> result = longaxis.evaluate(x, y, n_components=[1, 2], C=1)
    >>> [candidate.n_components for candidate in result.results]
    [1, 2, None]
    >>> result.pipeline.predict(x[:2]).tolist()
    [0, 0]
    """

    verdict: Verdict
    results: list[Candidate]
    candidates: list[Candidate]
    best: Candidate
    test: HoldOut | None
    pipeline: Pipeline
    task: Task
    metric: str
    resample: str
    classes: list[str | int | bool]
    class_counts: list[int]
    positive: str | int | bool | None
    features: list[str]
    scaled: list[str]
    train_rows: np.ndarray
    test_rows: np.ndarray
    left_out: dict[str, str]
    n_dropped: int
    n_copies: int
    mean_fold_size: float
    notes: list[str]
    lang: Language

    @property
    def n_samples(self) -> int:
        """The number of rows used."""
        return len(self.train_rows) + len(self.test_rows)

    def chart(self) -> Chart:
        """Plot the selection metric against k, beside its value without PCA."""
        with use_language(self.lang):
            return plot_scores(self.results, self.metric, self.verdict)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values, as ``longaxis evaluate --json`` prints them."""
        return {
            "n_samples": self.n_samples,
            "task": self.task,
            "features": self.features,
            "scaled": self.scaled,
            "left_out": self.left_out,
            "n_dropped": self.n_dropped,
            "classes": self.classes,
            "class_counts": self.class_counts,
            "positive": self.positive,
            "metric": self.metric,
            "resample": self.resample,
            "results": [candidate.to_dict() for candidate in self.results],
            "candidates": [candidate.to_dict() for candidate in self.candidates],
            "best": self.best.to_dict(),
            "test": self.test and self.test.to_dict(),
            "verdict": {
                "outcome": self.verdict.outcome,
                "difference": self.verdict.difference,
                "margin": self.verdict.margin,
                "smallest_k": self.verdict.smallest_k,
                "text": self.verdict.text,
            },
        }

    def _iter_elements(self) -> Iterator[Element]:
        yield from map(Paragraph, self.notes)
        yield Paragraph(join_sentences(*self._describe_data(), self._describe_target()))
        yield from self._describe_cross_validation()
        if self.test:
            yield from self._describe_hold_out(self.test)
        yield Heading(_("Verdict"))
        yield Paragraph(self.verdict.text)

    def _describe_data(self) -> Iterator[str]:
        yield ngettext(
            "Read {rows:,} rows with {count:,} feature.",
            "Read {rows:,} rows with {count:,} features.",
            len(self.features),
            rows=self.n_samples,
        )
        if len(self.scaled) == len(self.features):
            yield _("All are standardized.")
        elif self.scaled:
            yield _("Standardized {names}.", names=format_name_list(self.scaled))
        else:
            yield _("None is standardized.")
        yield describe_exclusions(self.left_out, self.n_dropped)
        if self.n_copies:
            yield _(
                "{count:,} rows are duplicates, and stay with their originals in each split.",
                count=self.n_copies,
            )

    def _describe_target(self) -> str:
        if self.task == "regress":
            return _(
                "The target is read as continuous; use {option} if it holds classes.",
                option=Option("task", "classify"),
            )
        if self.positive is None:
            return _(
                "Metrics are means over the {count:,} classes, each against the rest.",
                count=len(self.classes),
            )
        count = self.class_counts[self.classes.index(self.positive)]
        return _(
            "Of {class_count:,} classes, the positive class is {label} ({count:,} rows, "
            "{ratio:.1%}); {option} selects another.",
            class_count=len(self.classes),
            label=quote_text(self.positive),
            count=count,
            ratio=count / self.n_samples,
            option=Option("positive", next(x for x in self.classes if x != self.positive)),
        )

    def _format_score(self, metric: str, value: float) -> str:
        return format(value, "z" + get_format_spec(metric, self.best.scores[metric]))

    def _describe_cross_validation(self) -> Iterator[Element]:
        metrics = list(dict.fromkeys([*SHOWN_METRICS[self.task], self.metric]))
        yield Heading(_("Cross-validation on {count:,} rows", count=len(self.train_rows)))
        method = _(
            _METHOD_SENTENCES[self.resample],
            estimator=type(self.pipeline[-1]).__name__,
            count=len(self.best.folds[self.metric]),
        )
        legend = _(
            "Each row is the best for its k by {metric}; ± is the standard error over folds.",
            metric=get_metric_label(self.metric),
        )
        caution = ""
        if self.task == "regress" and self.mean_fold_size < MIN_R2_ROW_COUNT:
            caution = _("R² is unstable in folds this small, so compare the RMSE.")
        yield Paragraph(join_sentences(method, legend, caution))
        rows = [[_("k"), _("variance"), *self.best.params, *map(get_metric_label, metrics), ""]]
        for candidate in self.results:
            scores = {name: self._format_score(name, candidate.scores[name]) for name in metrics}
            scores[self.metric] += f" ± {self._format_score(self.metric, candidate.standard_error)}"
            rows.append(
                [
                    str(candidate.n_components or _("no PCA")),
                    f"{candidate.variance_kept:.2%}",
                    *map(_format_parameter, candidate.params.values()),
                    *scores.values(),
                    _("best") if candidate is self.best else "",
                ]
            )
        yield TextTable(rows)

    def _describe_hold_out(self, test: HoldOut) -> Iterator[Element]:
        k = self.best.n_components
        model = [ngettext("{count:,} component", "{count:,} components", k) if k else _("no PCA")]
        model += [f"{name} = {_format_parameter(v)}" for name, v in self.best.params.items()]
        scores = (
            f"{get_metric_label(name)} {self._format_score(name, test.scores[name])}"
            for name in dict.fromkeys([*SHOWN_METRICS[self.task], self.metric, "accuracy"])
            if name in test.scores
        )
        yield Heading(
            ngettext(
                "Hold-out of {count:,} row, scored once",
                "Hold-out of {count:,} rows, scored once",
                test.n_samples,
            )
        )
        yield Paragraph(
            _("With {model}: {scores}.", model=join_items(model), scores=join_items(scores))
        )
        if self.task == "regress":
            return
        labels = [str(label) for label in self.classes]
        rows = [[_("class"), _("precision"), _("recall"), _("F1"), _("rows")]]
        for label, entry in zip(labels, test.report, strict=True):
            cells = (f"{entry[key]:.3f}" for key in ("precision", "recall", "f1-score"))
            rows.append([label, *cells, f"{entry['support']:,.0f}"])
        yield TextTable(rows)
        if len(labels) <= MAX_CONFUSION_MATRIX_CLASSES:
            matrix = zip(labels, test.confusion_matrix, strict=True)
            rows = [[label, *(f"{count:,}" for count in counts)] for label, counts in matrix]
            yield TextTable([[_("true \\ predicted"), *labels], *rows])


def _format_parameter(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
