"""The control chart: T² and Q against the row number, and the contributions to the alarms."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from longaxis._model.history import Contribution, Fault, Run, Trace
from longaxis._report.chart import (
    BLUE,
    GRAY,
    INK,
    RED,
    Chart,
    Spec,
    encode_category,
    encode_color,
    encode_number,
    make_fixed_scale,
    make_layer,
    make_records,
    make_title,
)
from longaxis._report.messages import get_translators

_, ngettext = get_translators("longaxis._model")

WIDTH, PANEL_HEIGHT, BAR_HEIGHT = 760, 190, 20
MAX_MARKED_ROWS = 100
# The range of the logarithmic axis, as multiples of the limit.
MIN_RATIO, MAX_RATIO = 1e-3, 1e12


def make_control_chart(
    title: str,
    trace: Trace,
    limits: Mapping[int, float],
    alpha: float,
    fault: Fault | None,
    contributions: Sequence[Contribution],
    unscored_runs: Sequence[Run],
) -> Chart:
    """Draw a panel for each entry of `limits`, whose keys are 0 for T² and 1 for Q."""
    if trace.width == 1:
        legend = _(
            "Red points are over a limit. The limits allow {percent:g}% false alarms.",
            percent=100 * alpha,
        )
    else:
        legend = _(
            "The line is the mean of {count:,} rows, and the band reaches their maximum. Red "
            "points have more alarms than chance explains.",
            count=trace.width,
        )
    shading = _("Gray rows have no values and are unscored.") if unscored_runs else ""
    panels = [
        _make_statistic_panel(trace, index, limit, alpha, fault, unscored_runs)
        for index, limit in limits.items()
    ]
    if contributions:
        panels.append(_make_contribution_panel(contributions, fault))
    return Chart({"title": make_title(title, legend, shading), "vconcat": panels})


def _make_points(trace: Trace, index: int, limit: float, alpha: float) -> list[Spec]:
    starts = np.arange(0, trace.row_count, trace.width)
    cells = index, slice(len(starts))
    counts, alarm_counts = trace.scored_counts[cells], trace.alarm_counts[cells]
    values = np.array([trace.sums[cells] / np.maximum(counts, 1), trace.maxima[cells]])
    values = np.clip(values, (limit or 1) * MIN_RATIO, (limit or 1) * MAX_RATIO)
    means, maxima = np.where(counts > 0, values, np.nan)
    max_chance_count = 0 if trace.width == 1 else alpha * counts + 5 * np.sqrt(alpha * counts)
    is_red = alarm_counts > max_chance_count
    return make_records(
        row=starts + 1, value=means, largest=maxima, alarms=alarm_counts, red=is_red
    )


def _make_statistic_panel(
    trace: Trace,
    index: int,
    limit: float,
    alpha: float,
    fault: Fault | None,
    unscored_runs: Sequence[Run],
) -> Spec:
    title = _("Q (distance from the model)") if index else _("T² (distance within the model)")
    axis = {"grid": False, "tickMinStep": 1, "tickCount": 8, "format": ",d"}
    scale = make_fixed_scale(1, max(2, trace.row_count))
    x = encode_number("row", title=_("Row"), scale=scale, axis=axis)
    log_scale = {"type": "log", "nice": False, "padding": 8}
    y = encode_number("value", title=title, scale=log_scale, axis={"tickCount": 4})
    labels = {"row": _("Row"), "value": title, "largest": _("Maximum"), "alarms": _("Alarms")}
    tooltip = [encode_number(key, title=label, format=",.4~f") for key, label in labels.items()]
    tooltip = tooltip[:2] if trace.width == 1 else tooltip
    has_markers = trace.row_count <= MAX_MARKED_ROWS
    layers = []
    if unscored_runs:
        spans = [
            {"row": max(1, run.first - 0.5), "end": min(trace.row_count, run.last + 0.5)}
            for run in unscored_runs
        ]
        mark = {"type": "rect", "color": GRAY, "opacity": 0.25, "stroke": GRAY}
        layers.append(make_layer(mark, spans, x=x, x2={"field": "end"}))
    if trace.width > 1:
        mark = {"type": "area", "color": BLUE, "opacity": 0.3, "stroke": BLUE, "strokeWidth": 0.7}
        layers.append(make_layer(mark, x=x, y=y, y2={"field": "largest"}))
    line = {"type": "line", "color": BLUE, "strokeWidth": 1, "point": has_markers}
    points = {"type": "circle", "color": RED, "size": 60 if has_markers else 18, "opacity": 1}
    label = {"type": "text", "x": "width", "dx": 6, "align": "left"}
    at_limit = [{"value": limit or MIN_RATIO}]
    layers += [
        make_layer(line, x=x, y=y, tooltip=tooltip),
        make_layer(points, x=x, y=y | {"field": "largest"}, tooltip=tooltip)
        | {"transform": [{"filter": "datum.red"}]},
        make_layer({"type": "rule", "color": INK, "strokeDash": [5, 4]}, at_limit, y=y),
        make_layer(label | {"text": _("limit {limit:.4g}", limit=limit)}, at_limit, y=y),
    ]
    if fault:
        text = _("fault from row {first}", first=fault.first)
        onset = [{"row": fault.first, "text": f"{text} ({fault.time})" if fault.time else text}]
        align = "left" if fault.first < trace.row_count / 2 else "right"
        label = {"type": "text", "y": -4, "align": align, "baseline": "bottom"}
        layers += [
            make_layer({"type": "rule", "color": INK}, onset, x=x),
            make_layer(label, onset, x=x, text={"field": "text"}),
        ]
    data = {"values": _make_points(trace, index, limit, alpha)}
    return {"width": WIDTH, "height": PANEL_HEIGHT, "data": data, "layer": layers}


def _make_contribution_panel(contributions: Sequence[Contribution], fault: Fault | None) -> Spec:
    too_high, too_low, other = _("too high"), _("too low"), _("not a leading column")

    def format_deviation(item: Contribution) -> str:
        if not math.isfinite(item.standardized_deviation):
            return f"{item.deviation:+,.4g}"
        return _("{deviation:+,.4g} ({standardized_deviation:+,.1f} SD)", **item._asdict())

    records = make_records(
        column=[item.column for item in contributions],
        fraction=[item.fraction for item in contributions],
        label=list(map(format_deviation, contributions)),
        direction=[
            (too_high if item.deviation > 0 else too_low) if item.is_leading else other
            for item in contributions
        ],
    )
    x = encode_number(
        "fraction",
        title=_("Fall in the combined index when the column is corrected"),
        scale=make_fixed_scale(0, 1),
        axis={"format": ".0%", "tickCount": 5},
    )
    y = encode_category("column", title=None)
    colors = {too_high: RED, too_low: BLUE, other: "#BBBBBB"}
    color = encode_color("direction", colors, orient="bottom")
    if fault:
        title = _("Contributions to the fault in rows {first}-{last}", **fault._asdict())
    else:
        title = _("Contributions to all alarms")
    return {
        "title": make_title(title, _("Labels give the value minus its reconstruction.")),
        "width": WIDTH,
        "height": BAR_HEIGHT * len(records),
        "data": {"values": records},
        "layer": [
            make_layer("bar", x=x, y=y, color=color),
            make_layer(
                {"type": "text", "align": "left", "dx": 5}, x=x, y=y, text={"field": "label"}
            ),
        ],
    }
