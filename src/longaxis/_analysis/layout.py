"""Vega-Lite layers on two axes of a known pixel size, and the placement of labels on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from longaxis._report.chart import (
    INK,
    Spec,
    encode_number,
    make_fixed_scale,
    make_layer,
    make_records,
)
from longaxis._text import get_display_width

LABEL_HEIGHT = 14
# Candidate label positions: angles from the outward direction, and distances in pixels.
_ANGLES, _DISTANCES = (
    grid.ravel()
    for grid in np.meshgrid(np.radians(np.arange(-180, 180, 20)), [12, 19, 29, 42, 58, 78, 100])
)


@dataclass(frozen=True)
class Plane:
    """Two axes. Fields have fixed names, so a user's text never reaches a Vega expression."""

    titles: tuple[str, str]
    low: np.ndarray
    high: np.ndarray
    size: tuple[int, int]
    exponents: tuple[float, float] = (1, 1)
    """An exponent below 1 compresses the far end of an axis that starts at 0."""
    ticks: tuple[float, ...] = ()
    """The ticks of both axes. Vega chooses them by default."""

    @classmethod
    def from_points(
        cls, titles: tuple[str, str], points: np.ndarray, size: tuple[int, int]
    ) -> Self:
        """Enclose the points and the origin, with the same unit on both axes."""
        low, high = points.min(axis=0, initial=0), points.max(axis=0, initial=0)
        unit = 1.2 * ((high - low) / size).max() or 1
        size = size[0], int(np.clip((high - low)[1] / unit + 110, min(300, size[1]), size[1]))
        middle, half = (low + high) / 2, unit * np.array(size) / 2
        return cls(titles, middle - half, middle + half, size)

    def clip_points(self, points: np.ndarray) -> np.ndarray:
        """Move the points that are out of range to the edge."""
        return np.clip(points, self.low, self.high)

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Convert data coordinates to pixels from the lower left corner."""
        return ((points - self.low) / (self.high - self.low)) ** self.exponents * self.size

    def to_points(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_pixels`."""
        fractions = (pixels / self.size) ** (1 / np.array(self.exponents))
        return self.low + fractions * (self.high - self.low)

    def make_layer(self, mark: Spec, data: Spec | list[Spec], **encoding: object) -> Spec:
        """Draw `mark` at the fields x and y of `data`."""
        axes = {field: self._encode_axis(j, field) for j, field in enumerate("xy")}
        return make_layer({"aria": False, **mark}, data, **axes, **encoding)

    def _encode_axis(self, j: int, field: str) -> Spec:
        scale = make_fixed_scale(self.low[j], self.high[j])
        axis: Spec = {"tickCount": self.size[j] // 70, "labelFlush": False, "format": ",.6~g"}
        if self.ticks:
            axis |= {"values": list(self.ticks), "grid": False}
        if self.exponents[j] != 1:
            scale |= {"type": "pow", "exponent": self.exponents[j]}
            ticks = self.to_points(np.linspace(0, 1, 7)[:, None] * self.size)[:, j]
            axis["values"] = sorted({0, *map(_round_tick, ticks[1:])})
        return encode_number(field, title=self.titles[j], scale=scale, axis=axis)

    def make_segments(self, starts: np.ndarray, ends: np.ndarray, **style: object) -> Spec:
        """Draw straight lines."""
        data = make_records(x=starts[:, 0], y=starts[:, 1], x2=ends[:, 0], y2=ends[:, 1])
        mark: Spec = {"type": "rule", **style}
        return self.make_layer(mark, data, x2={"field": "x2"}, y2={"field": "y2"})

    def make_cross(self, x: float = 0, y: float = 0, **style: object) -> Spec:
        """Draw a vertical line at `x` and a horizontal line at `y`, where these are finite."""
        lines = np.array([[x, self.low[1], x, self.high[1]], [self.low[0], y, self.high[0], y]])
        lines = lines[np.isfinite(lines).all(axis=1)]
        return self.make_segments(lines[:, :2], lines[:, 2:], **{"color": "#B5B5B5", **style})

    def make_arrows(self, names: Sequence[str], tips: np.ndarray, color: str) -> list[Spec]:
        """Draw arrows from the origin. The axes must have the same unit."""
        angles = np.degrees(np.arctan2(tips[:, 0], tips[:, 1])) % 360
        heads = self.make_layer(
            {"type": "point", "shape": "M0,0L0.7,2L-0.7,2Z", "filled": True, "size": 70}
            | {"color": color, "opacity": 1},
            make_records(x=tips[:, 0], y=tips[:, 1], angle=angles, name=names),
            angle=encode_number("angle", scale=None),
            tooltip={"field": "name"},
        )
        return [self.make_segments(0 * tips, tips * 0.99, color=color, strokeWidth=1.2), heads]

    def make_labels(
        self, texts: Sequence[str], anchors: np.ndarray, obstacles: np.ndarray, **style: object
    ) -> list[Spec]:
        """Draw each text that fits near its anchor, with a leader line to the anchor."""
        half_sizes = (
            np.reshape([(estimate_text_width(t), LABEL_HEIGHT) for t in texts], (-1, 2)) / 2
        )
        centers, ends = self._position_labels(
            half_sizes, self.to_pixels(anchors), self.to_pixels(obstacles)
        )
        is_drawn = np.isfinite(centers[:, 0])
        x, y = self.to_points(centers[is_drawn]).T
        data = make_records(x=x, y=y, text=np.array(texts, object)[is_drawn])
        mark: Spec = {"type": "text", "baseline": "middle", "color": INK, **style}
        halo = {"stroke": "white", "strokeWidth": 3.5, "strokeJoin": "round", "opacity": 0.9}
        leader_ends = self.to_points(ends[is_drawn])
        return [
            self.make_layer(mark | halo, data, text={"field": "text"}),
            self.make_segments(anchors[is_drawn], leader_ends, color="#555555", strokeWidth=0.7),
            self.make_layer(mark, data, text={"field": "text"}),
        ]

    def _position_labels(
        self, half_sizes: np.ndarray, anchors: np.ndarray, obstacles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the center of each label and the end of its leader line, or NaN if none fits.

        Labels are positioned greedily, in order. Each prefers a short leader that points away from
        the origin, and avoids other anchors, other leaders and the `obstacles`.
        """
        origin = self.to_pixels(self.clip_points(np.zeros(2)))
        centers, ends = np.full((2, len(anchors), 2), np.nan)
        fractions = np.linspace(0.2, 0.9, 5)[:, None, None]
        for i, (anchor, half) in enumerate(zip(anchors, half_sizes, strict=True)):
            angles = np.arctan2(*(anchor - origin)[::-1]) + _ANGLES
            directions = np.column_stack([np.cos(angles), np.sin(angles)])
            sides = np.clip(2 * directions / np.abs(directions).max(axis=1, keepdims=True), -1, 1)
            tips = anchor + directions * _DISTANCES[:, None]
            candidates = tips + sides * (half - 2)
            is_blocked = ((candidates < half) | (candidates > self.size - half)).any(axis=1)
            is_blocked |= _count_overlaps(candidates, centers, half + half_sizes) > 0
            if is_blocked.all():
                continue
            leaders = (anchors + fractions * (ends - anchors)).reshape(-1, 2)
            cost = _DISTANCES + 4 * np.abs(_ANGLES)
            cost += 100 * _count_overlaps(candidates, anchors, half + 4)
            cost += 25 * _count_overlaps(candidates, leaders, half)
            cost += 8 * np.minimum(_count_overlaps(candidates, obstacles, half + 1), 8)
            for points in anchor + fractions * (tips - anchor):
                cost += 25 * _count_overlaps(points, centers, half_sizes)
                cost += 25 * _count_overlaps(points, np.delete(anchors, i, 0), np.full(2, 4))
            best = np.where(is_blocked, np.inf, cost).argmin()
            centers[i], ends[i] = candidates[best], tips[best]
        return centers, ends

    def make_chart(self, title: Spec, layers: list[Spec], **properties: object) -> Spec:
        """Combine layers into a chart."""
        width, height = self.size
        return {"title": title, "width": width, "height": height, "layer": layers, **properties}


def estimate_text_width(text: str) -> float:
    """Return an upper estimate in pixels, at the font size of the charts."""
    extra_width = sum(2.5 * (char.isupper() + (char in "mwMW%@")) for char in text)
    return 6.2 * get_display_width(text) + extra_width + 5


def _count_overlaps(points: np.ndarray, others: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Count for each point the `others` that are within `reach` along both axes."""
    x, y = (np.abs(points[:, j, None] - others[:, j]) < reach[..., j] for j in (0, 1))
    return (x & y).sum(axis=1)


def _round_tick(value: float) -> float:
    """Round down to 1, 2 or 5 times a power of ten."""
    digit, exponent = f"{value:e}"[0], f"{value:e}".partition("e")[2]
    return float(f"{max(step for step in '125' if step <= digit)}e{exponent}")
