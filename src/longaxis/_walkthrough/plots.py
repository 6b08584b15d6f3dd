"""The chart of a two-column table: its points, covariance ellipse, axes and projection on PC1."""

import numpy as np

from longaxis._report.chart import (
    BLUE,
    GRAY,
    GREEN,
    LIGHT_BLUE,
    RED,
    Chart,
    Spec,
    encode_color,
    encode_number,
    make_fixed_scale,
    make_layer,
    make_records,
    make_title,
)
from longaxis._text import escape_text, format_names
from longaxis._walkthrough import _
from longaxis._walkthrough.decomposition import Decomposition
from longaxis._walkthrough.formatting import format_percent
from longaxis.exceptions import InputError, Option

PANEL_SIZE = 440
MAX_POINT_COUNT = 1000
ELLIPSE_RADIUS = 2
# The coordinates include the mean, which can be far larger than the spread.
COORDINATE_DIGITS = 15


def plot_projection(pca: Decomposition) -> Chart:
    """Plot the plane and, under it at the same scale, the scores on PC1."""
    if len(pca.features) != 2:
        raise InputError(
            f"The chart needs 2 columns, and the table has {len(pca.features):,}: "
            f"{format_names(pca.features)}.",
            t"Exclude the others with {Option('ignore')}.",
        )
    row_count = len(pca.data)
    rows = np.linspace(0, row_count - 1, min(row_count, MAX_POINT_COUNT)).round().astype(int)
    scores, radii = pca.scores[rows], ELLIPSE_RADIUS * np.sqrt(pca.eigenvalues)
    half_width = 1.15 * max(radii[0], np.linalg.norm(scores, axis=1).max())
    point_size = 70 if row_count <= 30 else 22
    score_panel = make_layer(
        {"type": "circle", "size": point_size, "color": RED, "opacity": 0.8},
        make_records(score=scores[:, 0], significant_digits=COORDINATE_DIGITS),
        x=encode_number(
            "score",
            title=_("score on PC1: the same rows in one dimension"),
            scale=make_fixed_scale(-half_width, half_width),
            axis={"grid": False, "tickCount": 8},
        ),
    )
    title = make_title(
        _("PC1 explains {ratio} of the variance", ratio=format_percent(pca.shares[0])),
        _("{count:,} rows", count=row_count)
        if len(rows) == row_count
        else _("{shown:,} of {count:,} rows", shown=len(rows), count=row_count),
    )
    panels = [
        _make_plane_panel(pca, scores, radii, half_width, point_size),
        score_panel | {"width": PANEL_SIZE, "height": 24},
    ]
    return Chart({"title": title, "vconcat": panels, "spacing": 24})


def _make_plane_panel(
    pca: Decomposition, scores: np.ndarray, radii: np.ndarray, half_width: float, point_size: int
) -> Spec:
    center = pca.mean if pca.scale is None else np.zeros(2)
    row_label, projection_label = _("row"), _("projection on PC1")
    ellipse_label = _("ellipse ({radius} SD)", radius=ELLIPSE_RADIUS)
    colors = {row_label: BLUE, projection_label: GRAY, "PC1": RED, "PC2": GREEN}
    encoding = {"color": encode_color("label", colors | {ellipse_label: LIGHT_BLUE})}
    for channel, name, middle in zip("xy", map(escape_text, pca.features), center, strict=True):
        encoding[channel] = encode_number(
            channel,
            title=name if pca.scale is None else _("{name} (standardized)", name=name),
            scale=make_fixed_scale(middle - half_width, middle + half_width),
            axis={"tickCount": 8},
        )

    def make_marks(label: str, mark: Spec, *endpoints: np.ndarray, **channels: Spec) -> Spec:
        """Draw points, or segments between two arrays of points, given as scores."""
        coordinates = np.hstack([np.atleast_2d(p) @ pca.components + center for p in endpoints])
        records = make_records(
            significant_digits=COORDINATE_DIGITS,
            label=[label] * len(coordinates),
            index=range(len(coordinates)),
            **dict(zip(("x", "y", "x2", "y2"), coordinates.T, strict=False)),
        )
        if len(endpoints) == 2:
            channels |= {"x2": {"field": "x2"}, "y2": {"field": "y2"}}
        return make_layer(mark, records, **encoding, **channels)

    angles = np.linspace(0, 2 * np.pi, 181)
    ellipse = radii * np.column_stack([np.cos(angles), np.sin(angles)])
    axes, projections = half_width * np.eye(2), scores * [1, 0]
    line = {"type": "line", "strokeWidth": 1.5}
    layers = [
        make_marks(ellipse_label, line, ellipse, order=encode_number("index")),
        make_marks("PC1", {"type": "rule", "strokeWidth": 2}, -axes[0], axes[0]),
        make_marks("PC2", {"type": "rule", "strokeWidth": 1.5}, -axes[1], axes[1]),
        make_marks(projection_label, {"type": "rule", "strokeDash": [3, 2]}, scores, projections),
        make_marks("PC1", {"type": "circle", "size": 0.6 * point_size, "opacity": 1}, projections),
        make_marks(row_label, {"type": "circle", "size": point_size, "opacity": 0.9}, scores),
    ]
    return {"layer": layers, "width": PANEL_SIZE, "height": PANEL_SIZE}
