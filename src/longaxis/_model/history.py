"""Summaries of a monitored stream whose size does not depend on its length."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from longaxis._core.distances import MAX_LEADING_COLUMNS, MIN_LEADING_FRACTION, Contributions

MAX_RUNS = MAX_FAULTS = 100
MAX_CONTRIBUTIONS = 10
MAX_TRACE_POINTS = 2000
# The log-likelihood ratio that confirms a fault: 8 consecutive alarms at alpha=0.01. It is high
# because serial correlation clusters the false alarms of a real process.
FAULT_THRESHOLD = math.log(1e12)
MIN_FAULT_ALARMS = 3


class Run(NamedTuple):
    """Consecutive rows that all raised an alarm, or that all have no values.

    Attributes
    ----------
    first, last : int
        Row numbers, counted from 1 and inclusive.
    leading : list of str
        The columns that contribute most.
    deviations : list of float
        For each leading column, the mean of its value minus its reconstruction.
    """

    first: int
    last: int
    leading: list[str]
    deviations: list[float]

    @property
    def length(self) -> int:
        """The number of rows."""
        return self.last - self.first + 1


class Contribution(NamedTuple):
    """The reconstruction-based contribution of one column, averaged over alarms.

    Attributes
    ----------
    column : str
    fraction : float
        The fraction by which T² / t2_limit + Q / q_limit falls when the column is corrected.
    deviation : float
        The value minus its reconstruction from the other columns, so positive if it is too high.
    standardized_deviation : float
        The same in standard deviations of the training data. NaN for a constant column.
    standardized_shift : float
        The value minus its training mean, in standard deviations.
    is_leading : bool
        False if the contribution is small, or is explained by correlation with a leading column.

    Examples
    --------
    >>> import numpy as np, longaxis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 4))
    >>> model = longaxis.fit_model(X[:400], 1)
    >>> X[450:, 2] -= 2
    >>> top = model.monitor(X[400:]).contributions[0]
    >>> top.column, round(top.deviation, 1)
    ('x3', -2.0)
    """

    column: str
    fraction: float
    deviation: float
    standardized_deviation: float
    standardized_shift: float
    is_leading: bool


class Fault(NamedTuple):
    """A period with far more alarms than chance explains. It may include rows without an alarm.

    Attributes
    ----------
    first, last : int
        Row numbers, counted from 1 and inclusive.
    time : str or None
        The timestamp of the first row, if the input has one.
    n_alarms : int
    contributions : list of Contribution
        Up to ten, leading columns first.

    Examples
    --------
    >>> import numpy as np, longaxis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 4))
    >>> model = longaxis.fit_model(X[:400], 1)
    >>> X[450:, 2] -= 2
    >>> [(fault.first, fault.last) for fault in model.monitor(X[400:]).faults]
    [(51, 100)]
    """

    first: int
    last: int
    time: str | None
    n_alarms: int
    contributions: list[Contribution]

    @property
    def length(self) -> int:
        """The number of rows."""
        return self.last - self.first + 1


def find_runs(indices: np.ndarray) -> np.ndarray:
    """Return the offsets in sorted `indices` that delimit its runs of consecutive values."""
    return np.flatnonzero(np.diff(indices, prepend=-2, append=-2) != 1)


def _select_leading(weights: Counter[int]) -> list[int]:
    top = weights.most_common(MAX_LEADING_COLUMNS)
    return [column for column, weight in top if weight > MIN_LEADING_FRACTION * top[0][1]]


@dataclass
class _RunState:
    start: int
    stop: int
    weights: Counter[int] = field(default_factory=Counter)
    weighted_deviations: Counter[int] = field(default_factory=Counter)


class RunTracker:
    """Counts the runs of flagged rows, and keeps the longest."""

    def __init__(self, names: Sequence[str]) -> None:
        self.count, self._names = 0, names
        # The last run may continue in the next batch, so it is always kept.
        self._runs: list[_RunState] = []

    def add_rows(self, indices: np.ndarray, contributions: Contributions | None = None) -> None:
        """Record the next flagged rows by their sorted indices in the stream."""
        if not len(indices):
            return
        offsets = find_runs(indices)
        self.count += len(offsets) - 1
        longest = np.argsort(-np.diff(offsets), kind="stable")[: MAX_RUNS + 1]
        for number in sorted({0, *longest.tolist(), len(offsets) - 2}):
            rows = slice(offsets[number], offsets[number + 1])
            start, stop = int(indices[rows.start]), int(indices[rows.stop - 1]) + 1
            if self._runs and self._runs[-1].stop == start:
                self._runs[-1].stop, self.count = stop, self.count - 1
            else:
                self._runs.append(_RunState(start, stop))
            if contributions:
                self._add_contributions(self._runs[-1], contributions, rows)
        self._runs = [*_select_longest(self._runs[:-1], MAX_RUNS), self._runs[-1]]

    @staticmethod
    def _add_contributions(run: _RunState, contributions: Contributions, rows: slice) -> None:
        is_used = contributions.leading[rows] >= 0
        columns, inverse = np.unique(contributions.leading[rows][is_used], return_inverse=True)
        weights = contributions.leading_fractions[rows][is_used]
        deviations = weights * contributions.leading_deviations[rows][is_used]
        for counter, terms in (run.weights, weights), (run.weighted_deviations, deviations):
            sums = np.bincount(inverse, terms).tolist()
            counter.update(dict(zip(columns.tolist(), sums, strict=True)))

    def get_longest(self) -> list[Run]:
        """Return the longest runs, in row order."""
        runs = []
        for run in _select_longest(self._runs, MAX_RUNS):
            columns = _select_leading(run.weights)
            deviations = [run.weighted_deviations[j] / run.weights[j] for j in columns]
            runs.append(Run(run.start + 1, run.stop, [self._names[j] for j in columns], deviations))
        return runs


def _select_longest[T: (_RunState, _FaultState)](items: list[T], count: int) -> list[T]:
    longest = heapq.nlargest(count, items, key=lambda item: item.stop - item.start)
    return sorted(longest, key=lambda item: item.start)


@dataclass
class ContributionSums:
    """Sums of `Contributions` over alarms."""

    count: int = 0
    sums: np.ndarray = field(default_factory=lambda: np.zeros(()))
    """Shape (4, d): the fractions, deviations, shifts, and fractions as a leading column."""

    def add_rows(self, contributions: Contributions, rows: slice) -> None:
        fractions, leading = contributions.fractions[rows], contributions.leading[rows].ravel()
        weights = contributions.leading_fractions[rows].ravel()
        leading_sums = np.bincount(leading + 1, weights, fractions.shape[1] + 1)[1:]
        sums = [*(matrix[rows].sum(axis=0) for matrix in contributions[:3]), leading_sums]
        self.merge(ContributionSums(len(fractions), np.array(sums)))

    def merge(self, other: ContributionSums) -> None:
        self.count, self.sums = self.count + other.count, self.sums + other.sums

    def get_contributions(
        self, names: Sequence[str], training_deviations: np.ndarray
    ) -> list[Contribution]:
        """Return the mean contributions of the leading columns, then those of the next largest."""
        if not self.count:
            return []
        fractions, deviations, shifts, weights = self.sums / self.count
        leading = _select_leading(Counter({int(j): weights[j] for j in np.flatnonzero(weights)}))
        largest = np.argsort(-fractions, kind="stable")[:MAX_CONTRIBUTIONS].tolist()
        units = np.where(training_deviations > 0, training_deviations, np.nan)
        columns = np.array([fractions, deviations, deviations / units, shifts / units])
        return [
            Contribution._make([names[j], *columns[:, j].tolist(), j in leading])
            for j in list(dict.fromkeys(leading + largest))[:MAX_CONTRIBUTIONS]
        ]


@dataclass
class _FaultState:
    start: int
    stop: int
    time: str | None
    sums: ContributionSums = field(default_factory=ContributionSums)


class FaultTracker:
    """Finds faults by a Bernoulli CUSUM of the alarms (Page, 1954).

    The score is the log-likelihood ratio of an alarm rate of (1 + alpha) / 2 against alpha, kept
    between 0 and `FAULT_THRESHOLD`. A fault starts where the score last left 0 before reaching the
    threshold, and stops where it was last at the threshold before returning to 0.
    """

    def __init__(self, alpha: float) -> None:
        self.count = 0
        self._gain, self._loss = math.log((1 + alpha) / 2 / alpha), math.log(2)
        self._threshold = max(FAULT_THRESHOLD, (MIN_FAULT_ALARMS - 0.5) * self._gain)
        self._faults: list[_FaultState] = []
        self._score, self._start, self._stop = 0.0, -1, 0
        self._time: str | None = None
        # The alarms of earlier batches since the score was last at 0 or at the threshold.
        self._pending: ContributionSums | None = None

    def add_alarms(
        self,
        indices: np.ndarray,
        contributions: Contributions,
        get_time: Callable[[int], str | None],
    ) -> None:
        """Record the next alarms by their sorted indices. `get_time` takes such an index."""
        offsets, first_index = find_runs(indices).tolist(), indices[0]
        score, start, stop, pending_offset = self._score, self._start, self._stop, 0
        starts = indices[offsets[:-1]].tolist()
        for run_start, offset, next_offset in zip(starts, offsets, offsets[1:], strict=False):
            score -= (run_start - stop) * self._loss
            if score <= 0:
                score, start, pending_offset, self._pending = 0, run_start, offset, None
            score += (next_offset - offset) * self._gain
            stop = run_start + next_offset - offset
            if score < self._threshold:
                continue
            if not self._faults or self._faults[-1].start != start:
                time = get_time(start) if start >= first_index else self._time
                self._faults.append(_FaultState(start, stop, time))
                self.count += 1
            fault = self._faults[-1]
            fault.sums.merge(self._pending or ContributionSums())
            fault.sums.add_rows(contributions, slice(pending_offset, next_offset))
            fault.stop, score, pending_offset, self._pending = (
                stop,
                self._threshold,
                next_offset,
                None,
            )
        self._pending = self._pending or ContributionSums()
        self._pending.add_rows(contributions, slice(pending_offset, None))
        self._time = get_time(start) if start >= first_index else self._time
        self._score, self._start, self._stop = score, start, stop
        if len(self._faults) > MAX_FAULTS:
            first, *middle, last = self._faults
            self._faults = [first, *_select_longest(middle, MAX_FAULTS - 2), last]

    def get_faults(self, names: Sequence[str], training_deviations: np.ndarray) -> list[Fault]:
        """Return the first, the last and the longest faults, in row order."""
        return [
            Fault(
                f.start + 1,
                f.stop,
                f.time,
                f.sums.count,
                f.sums.get_contributions(names, training_deviations),
            )
            for f in self._faults
        ]


class Trace:
    """T² and Q in buckets of `width` consecutive rows. The width doubles when the buckets run out.

    Each array has shape (2, MAX_TRACE_POINTS): a row for each statistic.
    """

    def __init__(self) -> None:
        self.row_count, self.width = 0, 1
        arrays = np.zeros((4, 2, MAX_TRACE_POINTS))
        self.sums, self.maxima, self.alarm_counts, self.scored_counts = arrays

    def add_rows(self, statistics: np.ndarray, is_over_limit: np.ndarray) -> None:
        """Record the next rows. Both arguments have shape (2, n); an unscored row is NaN."""
        indices = self.row_count + np.arange(statistics.shape[1])
        self.row_count += len(indices)
        arrays = self.sums, self.maxima, self.alarm_counts, self.scored_counts
        ufuncs = np.add, np.maximum, np.add, np.add
        while self.row_count > self.width * MAX_TRACE_POINTS:
            self.width *= 2
            for ufunc, array in zip(ufuncs, arrays, strict=True):
                merged = ufunc(array[:, ::2], array[:, 1::2])
                array[:] = np.hstack([merged, np.zeros_like(merged)])
        starts = np.flatnonzero(np.diff(indices // self.width, prepend=-1))
        buckets, values = indices[starts] // self.width, np.fmax(statistics, 0)
        terms = values, values, is_over_limit, ~np.isnan(statistics)
        for ufunc, array, term in zip(ufuncs, arrays, terms, strict=True):
            reduced = ufunc.reduceat(term, starts, axis=1, dtype=float)
            array[:, buckets] = ufunc(array[:, buckets], reduced)
