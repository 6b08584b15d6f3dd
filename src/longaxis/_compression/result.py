"""The result of `compress`: its numbers, its summary and its chart."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from longaxis._compression.search import Metric
from longaxis._model.model import Model
from longaxis._report.chart import (
    GRAY,
    RED,
    Chart,
    encode_number,
    make_fixed_scale,
    make_layer,
    make_records,
    make_title,
)
from longaxis._text import format_count, format_table, wrap_text
from longaxis.exceptions import Option, UnavailableError

FLOAT32_BYTES, LINE_WIDTH = 4, 100
METHODS = {
    "cosine": "The model normalizes each vector, projects it without centering, and normalizes it "
    "again.",
    "dot": "The model projects each vector without centering or normalizing it.",
    "l2": "The model centers each vector and projects it.",
}


class CurvePoint(NamedTuple):
    """The recall at one number of components, with its standard error over the queries."""

    n_components: int
    recall: float
    standard_error: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Compression:
    """The result of `compress`. Printing it gives the summary of ``longaxis compress``.

    Attributes
    ----------
    n_components : int or None
        The smallest number of dimensions that reaches `target_recall`, or None if no number below
        `n_features` does.
    recall, standard_error : float
        At `n_components` or, if that is None, at the best point of the curve.
    model : Model
        Reduces both the corpus and the queries.
    curve : tuple of (n_components, recall, standard_error)
        Named tuples for every number of dimensions that was measured, in increasing order.
    centered, normalized : bool
        Whether the model subtracts the mean, and whether it scales vectors to unit length.
    held_out : bool
        Whether the queries were sampled from the corpus.
    target_recall : float
    metric : str
    n_neighbors, n_samples, n_features, n_queries, bytes_saved : int

    Examples
    --------
    >>> import numpy as np, longaxis
    >>> rng = np.random.default_rng(0)
    >>> vectors = rng.normal(size=(1000, 6)) @ rng.normal(size=(6, 32))
    >>> result = longaxis.compress(vectors, recall=0.99, metric="l2")
    >>> result
    <Compression: 6 of 32 dimensions reach recall@10 of 1.0000 ± 0.0000>
    >>> result.centered, result.bytes_saved
    (True, 104000)
    """

    target_recall: float
    metric: Metric
    n_neighbors: int
    centered: bool
    normalized: bool
    curve: tuple[CurvePoint, ...]
    n_samples: int
    n_features: int
    n_queries: int
    held_out: bool
    _input_dtype: np.dtype
    _matched_query_count: int
    _model: Model | None

    @property
    def n_components(self) -> int | None:
        """The smallest number of dimensions that reaches the target, or None."""
        return None if self._model is None else self._model.n_components

    @property
    def recall(self) -> float:
        """The recall at `n_components` or, if that is None, the best on the curve."""
        return self._point.recall

    @property
    def standard_error(self) -> float:
        """The sampling error of `recall` over the queries."""
        return self._point.standard_error

    @property
    def model(self) -> Model:
        """The reduction. Raises `InputError` if `n_components` is None."""
        if self._model is None:
            raise UnavailableError(
                f"{self._format_headline()}, so there is no model.",
                t"Lower {Option('recall')} to {self.recall:.4f} or less.",
            )
        return self._model

    @property
    def bytes_saved(self) -> int:
        """The decrease in the size of the corpus, with both versions stored as float32."""
        removed_count = self.n_features - (self.n_components or self.n_features)
        return FLOAT32_BYTES * self.n_samples * removed_count

    @property
    def _point(self) -> CurvePoint:
        return max(self.curve, key=lambda point: min(point.recall, self.target_recall))

    def to_dict(self) -> dict[str, Any]:
        """Return the numbers that ``longaxis compress --json`` prints."""
        return {
            "n_components": self.n_components,
            "recall": self.recall,
            "standard_error": self.standard_error,
            "target_recall": self.target_recall,
            "metric": self.metric,
            "n_neighbors": self.n_neighbors,
            "centered": self.centered,
            "normalized": self.normalized,
            "n_samples": self.n_samples,
            "n_features": self.n_features,
            "n_queries": self.n_queries,
            "held_out": self.held_out,
            "bytes_saved": self.bytes_saved,
            "curve": [point._asdict() for point in self.curve],
        }

    def chart(self) -> Chart:
        """Plot the recall against the number of dimensions, with the target."""
        ks, recalls, errors = map(np.array, zip(*self.curve, strict=True))
        low, high = np.maximum(recalls - 2 * errors, 0), np.minimum(recalls + 2 * errors, 1)
        records = make_records(k=ks, recall=recalls, low=low, high=high)
        selected = [record for record in records if record["k"] == self.n_components]
        x_scale = make_fixed_scale(0, self.n_features)
        x = encode_number(
            "k", title="dimensions", scale=x_scale, axis={"tickMinStep": 1, "tickCount": 8}
        )
        y_scale = make_fixed_scale(np.floor(10 * min(low.min(), self.target_recall, 0.9)) / 10, 1)
        y = encode_number("recall", title=f"recall@{self.n_neighbors}", scale=y_scale)
        band = {"y": y | {"field": "low"}, "y2": {"field": "high"}}
        target = [{"recall": self.target_recall, "label": f"target {self.target_recall:g}"}]
        label = {"type": "text", "align": "left", "x": 6, "dy": 10}
        tooltip = [encode_number("k"), encode_number("recall", format=".4f")]
        layers = [
            make_layer({"type": "area", "opacity": 0.2}, records, x=x, **band),
            make_layer({"type": "rule", "color": GRAY, "strokeDash": [6, 4]}, target, y=y),
            make_layer(label, target, y=y, text={"field": "label"}),
            make_layer({"type": "line", "strokeWidth": 2}, records, x=x, y=y),
            make_layer({"type": "circle", "size": 20}, records, x=x, y=y, tooltip=tooltip),
        ]
        if selected:
            marker = {"type": "circle", "size": 110, "opacity": 1, "color": RED}
            layers.append(make_layer(marker, selected, x=x, y=y, tooltip=tooltip))
        title = make_title(
            self._format_headline(), self._format_method(), "The band is ± 2 standard errors."
        )
        return Chart({"title": title, "width": 520, "height": 300, "layer": layers})

    def _format_headline(self) -> str:
        name, width = f"recall@{self.n_neighbors}", self.n_features
        if (k := self.n_components) is None:
            return (
                f"No number of dimensions below {width:,} reaches {name} of {self.target_recall:g}"
            )
        verb = "reaches" if k == 1 else "reach"
        return f"{k:,} of {width:,} dimensions {verb} {name} of {self._format_recall()}"

    def _format_recall(self) -> str:
        return f"{self.recall:.4f} ± {self.standard_error:.4f}"

    def _format_method(self) -> str:
        return (
            f"Exact {self.metric} search of all {self.n_samples:,} vectors with "
            f"{self.n_queries:,} {'held-out ' * self.held_out}queries."
        )

    def _format_size(self, k: int) -> str:
        return _format_bytes(FLOAT32_BYTES * self.n_samples * k)

    def _format_outcome(self) -> str:
        if (k := self.n_components) is None:
            return (
                f"{self._format_headline()}. The best is {self._format_recall()}, with "
                f"{format_count(self._point.n_components, 'dimension')}."
            )
        text = (
            f"{self._format_headline()} (target {self.target_recall:g}).\nAs float32, the vectors "
            f"shrink from {self._format_size(self.n_features)} to {self._format_size(k)}, which "
            f"saves {_format_bytes(self.bytes_saved)} ({1 - k / self.n_features:.0%})."
        )
        if (itemsize := self._input_dtype.itemsize) < FLOAT32_BYTES:
            size = _format_bytes(itemsize * self.n_samples * self.n_features)
            text += f"\nAs {self._input_dtype}, the input takes only {size}."
        return f"{text}\n{METHODS[self.metric]}"

    def _format_curve(self) -> str:
        """List the points near the selected one, and the others at intervals."""
        rows = [["dimensions", f"recall@{self.n_neighbors}", "standard error", "size", ""]]
        previous, selected = None, self._point.n_components
        for k, recall, error in self.curve:
            is_distant = previous is None or k - previous >= min(previous, self.n_features // 16)
            if is_distant or selected - 1 <= k <= selected:
                marker = "<- selected" * (k == self.n_components)
                rows.append(
                    [f"{k:,}", f"{recall:.4f}", f"{error:.4f}", self._format_size(k), marker]
                )
                previous = k
        return format_table(rows, ">>>><", "  ")

    def __str__(self) -> str:
        method = f"{self._format_method()} ± is the standard error over the queries."
        if self._matched_query_count and not self.held_out:
            method += (
                f" The corpus contains {self._matched_query_count:,} of the queries; each was "
                "excluded from its own search."
            )
        return (
            f"{self._format_outcome()}\n\n{self._format_curve()}\n\n{wrap_text(method, LINE_WIDTH)}"
        )

    def __repr__(self) -> str:
        return f"<Compression: {self._format_headline()}>"


def _format_bytes(count: int) -> str:
    exponent = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**exponent:.1f} {' kMGT'[exponent]}B" if exponent else f"{count} B"
