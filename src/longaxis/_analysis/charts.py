"""The charts of an analysis, as Vega-Lite specifications in the current language."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from longaxis._analysis.layout import Plane, estimate_text_width
from longaxis._analysis.outliers import CLUSTER_FLAG, ROBUST_FLAG
from longaxis._analysis.state import AnalysisState
from longaxis._analysis.statistics import compute_ellipses
from longaxis._analysis.tables import make_component_names, name_components
from longaxis._analysis.text import (
    MAX_LABEL_LENGTH,
    format_percentage,
    get_row_names,
    truncate_name,
    truncate_names,
)
from longaxis._report.chart import (
    BLUE,
    GRAY,
    INK,
    PALETTE,
    RED,
    Spec,
    encode_category,
    encode_color,
    encode_number,
    make_fixed_scale,
    make_layer,
    make_records,
    make_title,
)
from longaxis._report.messages import get_translators, join_items, join_sentences
from longaxis.exceptions import InputError, Option

_, ngettext = get_translators("longaxis._analysis")

MAX_BARS, MAX_HEATMAP_ROWS, MAX_HEATMAP_COLUMNS, MAX_LINES = 40, 32, 12, 5
MAX_ALL_ARROWS, MAX_ARROWS, MAX_BIPLOT_ARROWS, CIRCLE_RADIUS = 24, 16, 12, 170
MAX_POINTS, MAX_OUTLIER_POINTS, MIN_CLIPPED_POINTS, MAX_LINE_POINTS = 2500, 1500, 500, 1200
MAX_LABELED_OUTLIERS, MAX_LABELED_POINTS, MAX_NAMED_TICKS = 8, 50, 30
MAX_LEGEND_LENGTH, MAX_TOOLTIP_LENGTH, MIN_ELLIPSE_ROWS = 22, 80, 5
MAP_SIZE = 700, 460
LIGHT_GRAY = "#B5B5B5"
GROUP_COLORS = PALETTE[:7]
SHAPES = ["circle", "triangle-up", "square", "diamond", "cross", "triangle-down", "triangle-right"]
MILLISECONDS_PER_DAY = 86_400_000


class View(NamedTuple):
    """The two components of a map, counted from 0."""

    x: int
    y: int
    rotated: bool = False

    @property
    def indices(self) -> list[int]:
        return [self.x, self.y]

    @property
    def names(self) -> list[str]:
        return [f"{'RC' if self.rotated else 'PC'}{index + 1}" for index in self.indices]


def _get_fractions(state: AnalysisState, view: View) -> np.ndarray:
    """Return the variance fractions of the two axes, or raise if they do not exist."""
    variances = state.spectrum.variances[: state.scored_count]
    variances = state.require_rotation().variances if view.rotated else variances
    if view.x == view.y or not 0 <= min(view.indices) <= max(view.indices) < len(variances):
        raise InputError(
            f"Cannot plot components {view.x + 1} and {view.y + 1}: only {len(variances)} have "
            "scores.",
            t"Choose two different components among those, or raise {Option('k')}.",
        )
    return variances[view.indices] / state.spectrum.total_variance


def _get_axis_titles(state: AnalysisState, view: View) -> tuple[str, str]:
    percentages = map(format_percentage, _get_fractions(state, view))
    x, y = (
        _("{name} ({percentage})", name=name, percentage=percentage)
        if index < state.k
        else _("{name} ({percentage}, not kept)", name=name, percentage=percentage)
        for index, name, percentage in zip(view.indices, view.names, percentages, strict=True)
    )
    return x, y


def _describe_view(state: AnalysisState, view: View) -> str:
    percentage = format_percentage(_get_fractions(state, view).sum())
    return _("These axes hold {percentage} of the variance.", percentage=percentage)


def _get_loadings(state: AnalysisState, view: View) -> np.ndarray:
    return (state.require_rotation().loadings if view.rotated else state.loadings)[:, view.indices]


def _get_scores(state: AnalysisState, view: View) -> np.ndarray:
    return (state.rotated_scores if view.rotated else state.scores)[:, view.indices]


def _get_feature_labels(state: AnalysisState, indices: np.ndarray) -> list[str]:
    labels = truncate_names(state.dataset.features, MAX_LABEL_LENGTH)
    return [labels[j] for j in indices]


def _describe_subset(count: int, total: int) -> str:
    text = _("Shown: the {count:,} most prominent of {total:,} columns.", count=count, total=total)
    return text if count < total else ""


def make_scree_plot(state: AnalysisState) -> Spec:
    """Plot the eigenvalues as bars, and the thresholds of parallel analysis as a line."""
    count = min(state.rank, max(12, state.k + 4), MAX_BARS)
    names, kept, rejected = make_component_names(count), _("kept"), _("not kept")
    thresholds, line_name, note = np.empty(0), _("parallel analysis threshold"), ""
    if state.parallel_analysis is not None and state.trend is None:
        thresholds = state.parallel_analysis.thresholds[:count]
        note = _("Testing stops at the first bar below its threshold.")
    colors = {kept: BLUE, rejected: "#C4C9CE"} | ({line_name: RED} if len(thresholds) else {})
    y = encode_number("value", title=_("Eigenvalue"), axis={"format": ".4~g", "tickCount": 5})
    bars = make_layer(
        {"type": "bar", "width": {"band": 0.75}},
        make_records(
            name=names,
            value=state.spectrum.variances[:count],
            fraction=state.spectrum.ratios[:count],
            kind=[kept if i < state.k else rejected for i in range(count)],
        ),
        y=y,
        color=encode_color("kind", colors, orient="top", labelLimit=300),
        tooltip=[
            encode_number("value", title=_("Eigenvalue"), format=".4~g"),
            encode_number("fraction", title=_("% of variance"), format=".1%"),
        ],
    )
    line = make_layer(
        {"type": "line", "point": True, "strokeWidth": 1.5},
        make_records(name=names[: len(thresholds)], value=thresholds),
        y=y,
        color={"datum": line_name},
    )
    subset = _("Shown: the first {count:,} of {total:,}.", count=count, total=state.rank)
    axis = {"labelAngle": 0, "labelOverlap": True, "ticks": False, "labelPadding": 6}
    return {
        "title": make_title(
            _("Scree plot"),
            join_sentences(subset if count < state.rank else "", note),
            _("The bars include imputed values; the test does not.")
            if state.imputation_check
            else "",
        ),
        "width": min(520, 220 + 50 * count),
        "height": 230,
        "encoding": {"x": encode_category("name", title=None, axis=axis)},
        "layer": [bars, line] if len(thresholds) else [bars],
    }


def make_correlation_plot(state: AnalysisState, rotated: bool = False) -> Spec:
    """Plot the correlations, or the standardized rotated loadings: as lines if ordered."""
    matrix, title = state.correlations[:, : state.plotted_count], _("Component correlations")
    if rotated:
        matrix = state.require_rotation().loadings / state.deviations
        title = _("Standardized rotated loadings")
    if state.column_positions is not None:
        return _make_line_plot(state, matrix, title, rotated)
    matrix = matrix[:, :MAX_HEATMAP_COLUMNS]
    components = make_component_names(matrix.shape[1], "RC" if rotated else "PC")
    rows = _select_salient_rows(matrix[:, : max(state.k, 1)], MAX_HEATMAP_ROWS)
    labels, cells = _get_feature_labels(state, rows), matrix[rows].ravel()
    data = make_records(
        column=[label for label in labels for _component in components],
        component=components * len(labels),
        r=cells,
        text=[f"{r:z.2f}".replace("-", "−") for r in cells],
    )
    axis = {"domain": False, "ticks": False, "labelPadding": 6, "labelLimit": 340, "labelAngle": 0}
    scale = {"domain": [-1, 0, 1], "range": [BLUE, "#F7F7F7", RED], "interpolate": "lab"}
    text_color = {"condition": {"test": "abs(datum.r) > 0.8", "value": "white"}, "value": INK}
    subset = _describe_subset(len(rows), len(matrix))
    return {
        "title": make_title(title, join_sentences(subset, _describe_unkept(state, components))),
        "width": {"step": 64 if len(components) < 4 else 42},
        "height": {"step": 32 if len(labels) <= 10 else 21},
        "data": {"values": data},
        "encoding": {
            "x": encode_category("component", title=None, axis=axis | {"orient": "top"}),
            "y": encode_category("column", title=None, axis=axis),
        },
        "layer": [
            make_layer(
                {"type": "rect", "stroke": "white", "strokeWidth": 2},
                color=encode_number("r", scale=scale, legend=None),
            ),
            make_layer("text", text={"field": "text"}, color=text_color),
        ],
    }


def _describe_unkept(state: AnalysisState, components: Sequence[str]) -> str:
    unkept = components[state.k :]
    return _("Not kept: {names}.", names=join_items(unkept)) if unkept else ""


def _select_salient_rows(matrix: np.ndarray, count: int) -> np.ndarray:
    """Select the largest rows of each column in turn, sorted by their dominant column."""
    magnitudes = np.abs(matrix)
    best_ranks = (-magnitudes).argsort(axis=0).argsort(axis=0).min(axis=1)
    rows = np.argsort(best_ranks, kind="stable")[:count]
    dominant = magnitudes[rows].argmax(axis=1)
    return rows[np.lexsort([-matrix[rows, dominant], dominant])]


def make_loading_plot(state: AnalysisState) -> Spec:
    """Plot the loadings as lines over the columns, in their order."""
    return _make_line_plot(state, state.loadings[:, : state.plotted_count], _("Loadings"), False)


def _make_line_plot(state: AnalysisState, matrix: np.ndarray, title: str, rotated: bool) -> Spec:
    d, columns = len(matrix), name_components(matrix[:, :MAX_LINES], "RC" if rotated else "PC")
    labels, has_ticks = _get_feature_labels(state, np.arange(d)), d <= MAX_NAMED_TICKS
    positions = np.arange(d) + 1.0 if state.column_positions is None else state.column_positions
    x = encode_number(
        "x", title=None, scale=make_fixed_scale(*positions[[0, -1]]), axis={"format": ".8~g"}
    )
    if has_ticks:
        axis = {"labelAngle": 0 if sum(map(estimate_text_width, labels)) < 600 else -45}
        x = encode_category("column", title=None, axis=axis, scale={"padding": 0.3})
    data = [
        record
        for name, values in columns.items()
        for j in [_select_extrema(values)]
        for record in make_records(
            x=positions[j], column=[labels[i] for i in j], y=values[j], component=[name] * len(j)
        )
    ]
    line = make_layer(
        {"type": "line", "point": has_ticks, "strokeWidth": 1.8},
        data,
        x=x,
        y=encode_number("y", title=None, axis={"format": ".3~g", "tickCount": 6}),
        color=encode_color("component", dict(zip(columns, PALETTE, strict=False))),
        tooltip=[{"field": "column", "title": _("column")}, encode_number("y", title=title)],
    )
    zero = make_layer({"type": "rule", "color": GRAY}, [{}], y={"datum": 0})
    subtitle = _describe_unkept(state, list(columns))
    return {
        "title": make_title(title, subtitle),
        "width": 700,
        "height": 280,
        "layer": [zero, line],
    }


def _select_extrema(values: np.ndarray) -> np.ndarray:
    """Thin a long series to the minimum and the maximum of each interval, which keeps its peaks."""
    if len(values) <= MAX_LINE_POINTS:
        return np.arange(len(values))
    intervals = np.array_split(np.arange(len(values)), MAX_LINE_POINTS // 2)
    return np.unique([i[[values[i].argmin(), values[i].argmax()]] for i in intervals])


def make_time_plot(state: AnalysisState) -> Spec:
    """Plot each score over time, or over the row number if the rows have no dates."""
    times = state.dataset.times
    x = encode_number("x", title=_("Row"), scale={"nice": False})
    if times is None:
        times = state.dataset.row_indices + 1.0
    else:
        days = (np.nanmax(times) - np.nanmin(times)) / MILLISECONDS_PER_DAY
        formats = {2000: "%Y", 200: "%Y-%m", 6: "%Y-%m-%d", 0: "%m-%d %H:%M"}
        axis = {"format": next(f for limit, f in formats.items() if days >= limit), "tickCount": 6}
        x = {
            "field": "x",
            "type": "temporal",
            "title": None,
            "scale": {"type": "utc"},
            "axis": axis,
        }
    order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    panels = []
    for name, scores in name_components(
        state.scores[:, : state.plotted_count][:, :MAX_LINES]
    ).items():
        rows = order[_select_extrema(scores[order])]
        names = [truncate_name(name, MAX_TOOLTIP_LENGTH) for name in get_row_names(state, rows)]
        panel = make_layer(
            {"type": "line", "strokeWidth": 1.1, "strokeJoin": "round"},
            make_records(significant_digits=13, x=times[rows], y=scores[rows], name=names),
            x=x,
            y=encode_number("y", title=name, axis={"tickCount": 4, "minExtent": 36}),
            tooltip={"field": "name"},
        )
        panels.append(panel | {"width": 700, "height": 100})
    is_dated = state.dataset.times is not None
    title = _("Scores over time") if is_dated else _("Scores by row")
    subtitle = _describe_unkept(state, make_component_names(len(panels)))
    return {"title": make_title(title, subtitle), "vconcat": panels}


def _select_arrows(tips: np.ndarray, count: int) -> np.ndarray:
    """Select the longest arrows. Of very many, take one from each direction in turn."""
    order = np.argsort(-np.square(tips).sum(axis=1), kind="stable")
    if len(tips) > 4 * count:
        octants = np.rint(np.arctan2(*tips[order].T) / np.pi * 4).astype(int) % 8
        ranks = np.cumsum(octants[:, None] == np.arange(8), axis=0)[range(len(tips)), octants]
        order = order[np.argsort(ranks, kind="stable")]
    return order[:count]


def _sample_shafts(tips: np.ndarray) -> np.ndarray:
    """Return points along arrows, for labels to avoid."""
    return (np.linspace(0.1, 1, 16)[:, None, None] * tips).reshape(-1, 2)


def make_correlation_circle(state: AnalysisState, view: View) -> Spec:
    """Draw each numeric column as an arrow to its correlations with two components."""
    titles, roles = _get_axis_titles(state, view), state.dataset.roles
    all_tips = (_get_loadings(state, view) / state.deviations)[: len(roles.numeric)]
    rows = _select_arrows(
        all_tips, MAX_ARROWS if len(all_tips) > MAX_ALL_ARROWS else MAX_ALL_ARROWS
    )
    supplementary = state.supplementary_correlations[: 0 if view.rotated else MAX_ARROWS]
    defined = np.flatnonzero(np.isfinite(supplementary).all(axis=1))
    tips = np.vstack([all_tips[rows], supplementary[defined][:, view.indices]])
    labels = _get_feature_labels(state, rows)
    labels += [truncate_name(roles.supplementary_numeric[j], MAX_LABEL_LENGTH) for j in defined]

    widths = np.array([estimate_text_width(label) + 18 for label in labels])
    label_ends = tips[:, 0] * CIRCLE_RADIUS + np.sign(tips[:, 0]) * widths
    extent = int(CIRCLE_RADIUS * np.abs(tips).max(initial=1)) + 30
    low = np.array([int(label_ends.min(initial=-extent)), -extent])
    high = np.array([int(label_ends.max(initial=extent)), extent])
    size = int(high[0] - low[0]), 2 * extent
    ticks = -1, -0.5, 0, 0.5, 1
    plane = Plane(titles, low / CIRCLE_RADIUS, high / CIRCLE_RADIUS, size, ticks=ticks)

    angles = np.linspace(0, 2 * np.pi, 121)
    circle = make_records(x=np.cos(angles), y=np.sin(angles), angle=angles)
    others = np.delete(all_tips, rows, axis=0)[:: 1 + len(all_tips) // 1000]
    layers = [
        plane.make_cross(),
        plane.make_layer(
            {"type": "line", "color": GRAY, "strokeWidth": 1}, circle, order=encode_number("angle")
        ),
        plane.make_layer(
            {"type": "circle", "size": 12, "opacity": 0.3},
            make_records(x=others[:, 0], y=others[:, 1]),
        ),
        *plane.make_arrows(labels[len(rows) :], tips[len(rows) :], "#999999"),
        *plane.make_arrows(labels[: len(rows)], tips[: len(rows)], BLUE),
        *plane.make_labels(labels, tips, _sample_shafts(tips)),
    ]
    title = make_title(
        _("Rotated loading plot") if view.rotated else _("Correlation circle"),
        join_sentences(
            _describe_view(state, view),
            _("Supplementary columns are gray.") if len(defined) else "",
        ),
        _describe_subset(len(rows), len(all_tips)),
    )
    return plane.make_chart(title, layers)


def make_category_map(state: AnalysisState, view: View) -> Spec:
    """Draw the centroid of each category of the grouping columns."""
    titles = _get_axis_titles(state, view)
    if not state.groups:
        raise InputError(
            "There are no categories to plot.",
            t"Name a categorical column with {Option('group')} or {Option('supplementary')}.",
        )
    scores, columns = (
        _get_scores(state, view),
        truncate_names(list(state.groups), MAX_LEGEND_LENGTH),
    )
    entries = [
        (column, name, np.average(scores[rows], axis=0, weights=state.weights[rows]))
        for column, (categories, found) in zip(columns, state.groups.values(), strict=True)
        for code in np.argsort(-found.sizes, kind="stable")[:MAX_LABELED_POINTS]
        if found.sizes[code]
        for name, rows in [(categories.names[code], categories.codes == code)]
    ]
    points = np.reshape([entry[2] for entry in entries], (-1, 2))
    labels = [truncate_name(entry[1], MAX_LABEL_LENGTH) for entry in entries]
    plane = Plane.from_points(titles, points, MAP_SIZE)
    markers = plane.make_layer(
        {"type": "point", "filled": True, "size": 80, "opacity": 1},
        make_records(x=points[:, 0], y=points[:, 1], column=[e[0] for e in entries], name=labels),
        color=encode_category("column", title=None),
        shape=encode_category("column", title=None),
        tooltip=[
            {"field": "column", "title": _("column")},
            {"field": "name", "title": _("category")},
        ],
    )
    rows = _select_arrows(points, MAX_LABELED_POINTS)
    label_layers = plane.make_labels([labels[i] for i in rows], points[rows], points, fontSize=11)
    title = make_title(_("Category centroids"), _describe_view(state, view))
    return plane.make_chart(title, [plane.make_cross(), markers, *label_layers])


class Coloring(NamedTuple):
    """How one column colors the points of a map."""

    values: Sequence[object] | np.ndarray
    """One value per drawn point."""
    encoding: Spec
    groups: dict[str, np.ndarray]
    """Maps a color to all rows that have it, for the ellipses."""


class RowCharts:
    """Charts that share one sample of the rows.

    A chart is built without colors, which `apply_coloring` or the report's script then adds.
    """

    def __init__(self, state: AnalysisState, columns: Sequence[str], axis_count: int) -> None:
        """Prepare a coloring for each of `columns`, and the scores of `axis_count` components."""
        self.state, self._axis_count = state, axis_count
        outliers = state.outliers.indices
        inliers = np.delete(np.arange(len(state.values)), outliers)
        if len(inliers) > MAX_POINTS:
            inliers = np.random.default_rng(0).choice(inliers, MAX_POINTS, replace=False)
        # The most severe outliers come last, so that they are drawn on top.
        self._rows = np.concatenate([inliers, outliers[:MAX_OUTLIER_POINTS][::-1]])
        self.colorings = [self._make_coloring(name, f"c{i}") for i, name in enumerate(columns)]

    def _make_coloring(self, column: str, field: str) -> Coloring:
        dataset, title = self.state.dataset, truncate_name(column, MAX_LEGEND_LENGTH)
        if column in dataset.table.features:
            values = dataset.get_numbers(column)[self._rows]
            low, high = (
                np.nanquantile(values, [0.01, 0.99]) if np.isfinite(values).any() else (0, 1)
            )
            scale = make_fixed_scale(low, high, scheme="viridis", clamp=True)
            color = encode_number(field, title=title, scale=scale, legend={"gradientLength": 140})
            missing = {"condition": {"test": f"datum.{field} === null", "value": LIGHT_GRAY}}
            return Coloring(values, {"color": color | missing}, {})
        names, codes = self.state.get_categories(column)
        sizes = np.bincount(codes + 1, minlength=len(names) + 1)[1:]
        largest = np.sort(np.argsort(-sizes, kind="stable")[: len(GROUP_COLORS)])
        remainder = _("(others)") if len(names) > len(largest) else _("(none)")
        entries = truncate_names([*(names[code] for code in largest), remainder], MAX_LEGEND_LENGTH)
        entry_indices = np.full(len(names) + 1, len(largest))
        entry_indices[largest] = np.arange(len(largest))
        values = np.array(entries, object)[entry_indices[codes[self._rows]]]
        domain = entries if entries[-1] in values else entries[:-1]
        legend = {"title": title, "symbolOpacity": 1, "symbolSize": 70, "labelLimit": 280}
        ranges = {
            "color": [*GROUP_COLORS[: len(largest)], LIGHT_GRAY],
            "shape": [*SHAPES[: len(largest)], "circle"],
        }
        encoding = {
            channel: {
                "field": field,
                "scale": {"domain": domain, "range": choices},
                "legend": legend,
            }
            for channel, choices in ranges.items()
        }
        groups = {
            color: np.flatnonzero((codes == code) & (self.state.weights > 0))
            for color, code in zip(GROUP_COLORS, largest, strict=False)
        }
        groups = {color: rows for color, rows in groups.items() if len(rows) >= MIN_ELLIPSE_ROWS}
        return Coloring(values, encoding, groups)

    @cached_property
    def records(self) -> list[Spec]:
        """The dataset "rows" of the charts."""
        state, rows = self.state, self._rows
        columns = name_components(state.scores[rows, : self._axis_count])
        if state.rotation is not None:
            columns |= name_components(state.rotated_scores[rows, : self._axis_count], "RC")
        numbers = (state.dataset.row_indices[rows] + 1).tolist()
        return make_records(
            significant_digits=6,
            name=[truncate_name(name, MAX_TOOLTIP_LENGTH) for name in get_row_names(state, rows)],
            row=numbers,
            T2=state.distances.t2[rows],
            Q=state.distances.q[rows],
            **columns,
            **{f"c{i}": coloring.values for i, coloring in enumerate(self.colorings)},
        )

    def make_overlay(self, coloring: Coloring, view: View | None) -> Spec:
        """Return what a coloring adds to a chart. Only the score map of `view` has ellipses."""
        records: list[Spec] = []
        scores = _get_scores(self.state, view) if view and coloring.groups else None
        for color, rows in coloring.groups.items() if scores is not None else ():
            assert scores is not None
            ellipses = compute_ellipses(scores[rows], self.state.weights[rows])
            for kind, (x, y) in zip(("mean", "row"), ellipses.mT, strict=True):
                vertices = make_records(x=x, y=y, order=range(len(x)))
                records += [vertex | {"color": color, "kind": kind} for vertex in vertices]
        note = _("Solid ellipses: 95% confidence for a group's mean. Dashed: 95% of its rows.")
        return {"ellipses": records, "notes": [note] if records else []}

    def apply_coloring(self, spec: Spec, view: View | None = None) -> Spec:
        """Attach the data, and color the points by the first coloring, if there is one."""
        spec["datasets"] = {"rows": self.records, "ellipses": []}
        for coloring in self.colorings[:1]:
            overlay = self.make_overlay(coloring, view)
            next(layer for layer in spec["layer"] if "name" in layer)["encoding"] |= (
                coloring.encoding
            )
            spec["datasets"]["ellipses"] = overlay["ellipses"]
            spec["title"]["subtitle"] += overlay["notes"]
        return spec

    def _make_points(self, plane: Plane, fields: Sequence[str], opacity: float = 0.8) -> Spec:
        count = len(self._rows)
        size = 55 if count <= 100 else 36 if count <= 1000 else 16
        mark = {"type": "point", "filled": True, "size": size, "invalid": None}
        tooltip = [{"field": "name", "title": _("name")}]
        tooltip += [encode_number(f, format=",.4~r") for f in dict.fromkeys([*fields, "T2", "Q"])]
        layer = plane.make_layer(
            mark | {"opacity": opacity - 0.2 * (count > 1000)}, {"name": "rows"}, tooltip=tooltip
        )
        transforms = [
            {"calculate": f"clamp(datum.{field}, {low}, {high})", "as": axis}
            for axis, field, low, high in zip("xy", fields, plane.low, plane.high, strict=True)
        ]
        return layer | {"name": "points", "transform": transforms}

    def _label_rows(self, plane: Plane, points: np.ndarray, label_all: bool = False) -> list[Spec]:
        """Ring and label the most severe outliers, and label all rows of a small table."""
        state, points = self.state, plane.clip_points(points)
        rows = outliers = state.outliers.indices[:MAX_LABELED_OUTLIERS]
        if label_all and state.dataset.roles.id and len(points) <= MAX_LABELED_POINTS:
            # Rows in crowded regions have the fewest positions, so they choose first.
            gaps = np.sort(np.linalg.norm(points[:, None] - points, axis=2), axis=1)[:, 1:4]
            rows = np.argsort(gaps.sum(axis=1), kind="stable")
        ring = {"type": "point", "size": 150, "color": INK, "strokeWidth": 1.2, "opacity": 1}
        labels = [truncate_name(name, MAX_LABEL_LENGTH) for name in get_row_names(state, rows)]
        return [
            plane.make_layer(ring, make_records(x=points[outliers, 0], y=points[outliers, 1])),
            *plane.make_labels(labels, points[rows], points[self._rows], fontSize=11),
        ]

    def _describe_sample(self) -> str:
        text = _(
            "Shown: {count:,} of {total:,} rows, a random sample and the most severe outliers.",
            count=len(self._rows),
            total=len(self.state.values),
        )
        return text if len(self._rows) < len(self.state.values) else ""

    def _select_framed_points(self, view: View) -> np.ndarray:
        """Return the points that set the range: not the few that would compress all others."""
        points = _get_scores(self.state, view)[self._rows]
        if len(points) < MIN_CLIPPED_POINTS:
            return points
        distances = np.hypot(*points.T)
        return points[distances <= (2 * np.quantile(distances, 0.995, method="lower") or np.inf)]

    def _make_map_title(self, title: str, plane: Plane, view: View) -> Spec:
        points = _get_scores(self.state, view)[self._rows]
        count = int((plane.clip_points(points) != points).any(axis=1).sum())
        clipped = ngettext(
            "{count:,} row out of range is drawn at the edge.",
            "{count:,} rows out of range are drawn at the edge.",
            count,
        )
        first_line = join_sentences(_describe_view(self.state, view), clipped if count else "")
        return make_title(title, first_line, self._describe_sample())

    def make_score_map(self, view: View) -> Spec:
        """Draw the rows on two components."""
        titles = _get_axis_titles(self.state, view)
        plane = Plane.from_points(titles, self._select_framed_points(view), MAP_SIZE)
        color = {"field": "color", "type": "nominal", "scale": None}
        styles: dict[str, Spec] = {
            "row": {"strokeDash": [4, 3], "strokeWidth": 1, "fillOpacity": 0},
            "mean": {"strokeWidth": 1.6, "fillOpacity": 0.15},
        }
        outer, inner = (
            plane.make_layer(
                {"type": "line", "clip": True, **style},
                {"name": "ellipses"},
                stroke=color,
                fill=color,
                order=encode_number("order"),
            )
            | {"transform": [{"filter": {"field": "kind", "equal": kind}}]}
            for kind, style in styles.items()
        )
        labels = self._label_rows(plane, _get_scores(self.state, view), label_all=True)
        layers = [plane.make_cross(), outer, inner, self._make_points(plane, view.names), *labels]
        title = _("Rotated score map") if view.rotated else _("Score map")
        return plane.make_chart(self._make_map_title(title, plane, view), layers)

    def make_biplot(self, view: View) -> Spec:
        """Draw the rows, and the loadings as arrows scaled to the same extent."""
        titles, points = _get_axis_titles(self.state, view), self._select_framed_points(view)
        loadings = _get_loadings(self.state, view)
        rows = _select_arrows(loadings, MAX_BIPLOT_ARROWS)
        radius = max(np.quantile(np.hypot(*points.T), 0.95), 0.7 * np.abs(points).max())
        tips = loadings[rows] * radius / np.hypot(*loadings.T).max()
        labels = _get_feature_labels(self.state, rows)
        plane = Plane.from_points(titles, np.vstack([points, 1.1 * tips]), MAP_SIZE)
        layers = [
            plane.make_cross(),
            self._make_points(plane, view.names, opacity=0.5),
            *plane.make_arrows(labels, tips, INK),
            *plane.make_labels(labels, tips, _sample_shafts(tips)),
        ]
        return plane.make_chart(self._make_map_title(_("Biplot"), plane, view), layers)

    def make_outlier_plot(self) -> Spec:
        """Plot T² against Q with their limits, or the only tested distance against the row."""
        state = self.state
        t2, q, t2_limit, q_limit = state.distances
        axes = [
            ("row", _("Row"), state.dataset.row_indices + 1.0, np.inf),
            ("T2", _("T² (distance within the components)"), t2, t2_limit),
            ("Q", _("Q (squared distance from the components)"), q, q_limit),
        ]
        del axes[2 if np.isinf(q_limit) else 1 if np.isinf(t2_limit) else 0]
        fields, titles, columns, limits = zip(*axes, strict=True)
        points = np.column_stack(columns)
        high = np.maximum(points.max(axis=0), np.nan_to_num(limits, posinf=1e-300))
        x, y = (1 if ratio < 4 else 0.5 if ratio < 30 else 0.25 for ratio in high / limits)
        plane = Plane(titles, np.zeros(2), high * 1.1 ** (1 / np.array([x, y])), (700, 340), (x, y))
        outliers = state.outliers
        is_masked = np.isin(outliers.flags, [CLUSTER_FLAG, ROBUST_FLAG])
        masked = points[outliers.indices[is_masked][:MAX_OUTLIER_POINTS]]
        mark = {"type": "point", "shape": "square", "color": RED, "strokeWidth": 1, "size": 110}
        layers = [
            self._make_points(plane, fields),
            plane.make_layer(mark, make_records(x=masked[:, 0], y=masked[:, 1])),
            plane.make_cross(*limits, color=INK, strokeDash=[5, 4], strokeWidth=1.5),
            *self._label_rows(plane, points),
        ]
        notes = join_sentences(
            _("Rows beyond a dashed line are outliers."),
            _("Squares mark those that a robust fit reveals.") if len(masked) else "",
            _("Large values are compressed.") if min(x, y) < 1 else "",
        )
        title = make_title(_("Distances and their limits"), notes, self._describe_sample())
        return plane.make_chart(title, layers)
