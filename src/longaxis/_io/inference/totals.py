"""Detect rows that are the sum or the mean of other rows, in one pass."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from longaxis.exceptions import InputError, Option

if TYPE_CHECKING:
    import polars as pl

type Statistic = Literal["sum", "mean"]

# With fewer terms than this, a row can equal the sum of the others by chance.
MIN_TERM_COUNT = 5
MAX_COMPARED_COLUMNS = 30
RECENT_ROW_COUNT = 1000
MAX_STATISTIC_ROWS = 6
# The nesting depth of subtotals.
LEVEL_COUNT = 3
# How many earlier marked rows are tried as a group's start, since "Total War" may be a data row.
LAG_COUNT = 3
# Significance levels for the hypothesis that a data row is this close to the mean.
ALPHA, UNLABELED_ALPHA = 1e-5, 1e-2

_SUBTOTAL_LABEL = (
    r"(?i)total|totaal|summe|ergebnis|(?-u:\b)sum(?-u:\b)|итого|[小合总總] *[计計]|汇总"
)
# Yearbooks list the aggregate among its parts, which seldom sum to it exactly.
AGGREGATE_LABEL = r"^\s*(全\s*[国國省市]|[合总總]\s*[计計])\s*$"


class TotalDetector:
    """Running sums of the first columns of a table."""

    def __init__(self, width: int) -> None:
        self.width = min(width, MAX_COMPARED_COLUMNS)
        self.row_count = self.marked_count = self.confirmed_count = 0
        self.sums, self.missing_counts = np.zeros(self.width), np.zeros(self.width)
        self.first_row = self.recent_rows = np.empty((0, self.width))
        # For each level, the sums and the row count since each of its latest marked rows.
        self.partial_sums = np.zeros((LEVEL_COUNT, LAG_COUNT, self.width + 1))

    @np.errstate(all="ignore")
    def add_rows(self, values: np.ndarray) -> None:
        """Accumulate the next data rows."""
        values = values[:, : self.width]
        sums = values.sum(axis=0, dtype=None if values.dtype.kind == "f" else float)
        if np.isnan(sums).any():
            sums = np.nansum(values, axis=0)
            self.missing_counts += np.isnan(values).sum(axis=0)
        self.sums += sums
        self.row_count += len(values)
        self.partial_sums += np.append(sums, len(values))
        recent_rows = np.vstack([self.recent_rows, values[-RECENT_ROW_COUNT:]])
        self.recent_rows = recent_rows[-RECENT_ROW_COUNT:]
        if not len(self.first_row):
            self.first_row = values[:1].astype(float)

    def find_total_rows(
        self,
        labels: Sequence[pl.Series],
        values: np.ndarray,
        locate: Callable[[int], str] | None = None,
    ) -> np.ndarray:
        """Accumulate the next rows, and return a mask of the subtotals and trailing totals.

        `labels` are text columns. `locate` is given with the last rows of a table, and formats
        the location of a row from its negative index.
        """
        is_marked, is_total = np.zeros((2, len(values)), bool)
        for cells in labels:
            matches = _match_labels(cells, f"{_SUBTOTAL_LABEL}|{AGGREGATE_LABEL}")
            is_marked |= matches
            if matches.any():
                is_total |= _find_aggregate_rows(cells, values)
        is_total[self._find_subtotals(values, np.flatnonzero(is_marked))] = True
        self.add_rows(values[~is_total] if is_total.any() else values)
        if locate and not is_total[-1]:
            is_first_labeled, is_last_labeled = (
                any((cells[i] or "").strip() for cells in labels) for i in (0, -1)
            )
            is_unlabeled = is_first_labeled and not is_last_labeled
            statistics = self._classify_last_rows(UNLABELED_ALPHA if is_unlabeled else ALPHA)
            # A labeled row may be an observation whose missing values were replaced by means.
            if is_last_labeled and statistics == ["mean"]:
                raise make_total_row_error(locate(-1), "mean")
            if not statistics:
                self._reject_statistic_rows(locate)
            is_total[len(is_total) - len(statistics) :] = True
        return is_total

    def classify_first_row(self) -> Statistic | None:
        """Return which statistic of the other rows the first row is, if any."""
        if not self.row_count:
            return None
        others = self.recent_rows[max(0, len(self.recent_rows) - self.row_count + 1) :]
        return self._classify_row(self.first_row[0], self.first_row, others, ALPHA)

    def reject_total_rows(self, locate: Callable[[int], str]) -> None:
        """Raise if the table starts or ends with a total. `locate` takes a row index from 0."""
        if statistics := self._classify_last_rows(ALPHA):
            raise make_total_row_error(locate(self.row_count - len(statistics)), statistics[0])
        self._reject_statistic_rows(lambda index: locate(self.row_count + index))
        if statistic := self.classify_first_row():
            raise make_total_row_error(locate(0), statistic)

    @np.errstate(all="ignore")
    def _find_subtotals(self, values: np.ndarray, marked: np.ndarray) -> np.ndarray:
        """Return those of the `marked` row indices that hold the sum of the rows above them."""
        if not len(marked):
            return marked
        rows = np.column_stack([np.nan_to_num(values[:, : self.width]), np.ones(len(values))])
        unconfirmed, all_rows = marked, rows.copy()
        for level in range(LEVEL_COUNT):
            cumulative = rows.cumsum(axis=0)
            starts = np.vstack([-self.partial_sums[level], cumulative[unconfirmed]])
            candidates, is_subtotal = rows[unconfirmed], np.zeros(len(unconfirmed), bool)
            is_missing = np.pad(np.isnan(values[unconfirmed, : self.width]), [(0, 0), (0, 1)])
            for lag in range(LAG_COUNT):
                sums = cumulative[unconfirmed] - candidates - starts[lag : lag + len(unconfirmed)]
                # With constant columns, any row matches the previous one in half of its cells.
                is_copy = (np.isclose(candidates, sums) | is_missing).all(axis=1)
                is_match = _has_majority(_match_sums(candidates, sums)[:, :-1])
                is_subtotal |= is_match & ((sums[:, -1] > 1) | is_copy)
            self.partial_sums[level] = cumulative[-1] - starts[-LAG_COUNT:]
            rows[unconfirmed[is_subtotal]], unconfirmed = 0, unconfirmed[~is_subtotal]
        self.marked_count += len(marked)
        self.confirmed_count += len(marked) - len(unconfirmed)
        # Among many data rows that are labeled like totals, a few match by chance.
        if 2 * self.confirmed_count < self.marked_count:
            unconfirmed, rows = marked, all_rows
        # `add_rows` adds the data rows again.
        self.partial_sums -= rows.sum(axis=0)
        return np.setdiff1d(marked, unconfirmed)

    def _classify_last_rows(self, alpha: float) -> list[Statistic]:
        """Return the statistics that the last two rows, or the last row, hold."""
        for count in (2, 1):
            last, others = self.recent_rows[-count:], self.recent_rows[:-count]
            statistics = [s for row in last if (s := self._classify_row(row, last, others, alpha))]
            if len(set(statistics)) == count:
                return statistics
        return []

    def _reject_statistic_rows(self, locate: Callable[[int], str]) -> None:
        """Raise for a mean row that is followed by rows such as the standard deviation."""
        for count in range(2, min(MAX_STATISTIC_ROWS, self.row_count) + 1):
            last, others = self.recent_rows[-count:], self.recent_rows[:-count]
            if self._classify_row(last[0], last, others, ALPHA) == "mean":
                raise make_total_row_error(locate(-count), "mean")

    @np.errstate(all="ignore")
    def _classify_row(
        self, row: np.ndarray, omitted: np.ndarray, others: np.ndarray, alpha: float
    ) -> Statistic | None:
        """Compare `row` with all rows but `omitted`, of which `others` are the most recent."""
        if len(others) < MIN_TERM_COUNT:
            return None
        sums = self.sums - np.nansum(omitted, axis=0)
        if _is_sum(row, sums, others):
            return "sum"
        means = sums / (self.row_count - self.missing_counts - np.isfinite(omitted).sum(axis=0))
        return "mean" if _is_mean(row, means, others, alpha) else None


def reject_subtotal_rows(
    labels: pl.Series, values: np.ndarray, are_removed: bool, locate: Callable[[int], str]
) -> None:
    """Raise for a labeled subtotal among the first rows of a table.

    With `are_removed`, the reader removes the subtotals that follow their rows, so only those that
    precede them raise.
    """
    rows = np.arange(len(values))
    for is_allowed in (are_removed, False):
        is_total = TotalDetector(values.shape[1]).find_total_rows([labels[rows]], values[rows])
        if is_total.any() and not is_allowed:
            raise InputError(
                "this row is a subtotal of other rows.",
                t"Remove the subtotals, or pass {Option('keep_totals', True)} to keep them.",
                location=locate(int(rows[is_total].min())),
            )
        rows = rows[~is_total][::-1]


def make_total_row_error(location: str, statistic: Statistic) -> InputError:
    return InputError(
        f"this is the {statistic} of all the others.",
        t"Remove it, or pass {Option('keep_totals', True)} to read it as data.",
        location=location,
    )


@np.errstate(all="ignore")
def estimate_rounding_errors(values: np.ndarray) -> np.ndarray:
    """Bound the rounding error of each value from its number of decimals."""
    powers = 10.0 ** np.arange(10)
    scaled = values[..., None] * powers
    is_integer = np.abs(np.rint(scaled) - scaled) <= 1e-12 * np.abs(scaled)
    return (is_integer * (0.5 / powers)).max(axis=-1) + 1e-6 * np.abs(values)


def _match_labels(labels: pl.Series, pattern: str) -> np.ndarray:
    # polars would interpret a column name such as ^a$ as a pattern.
    return labels.alias("").str.contains(pattern).fill_null(False).to_numpy()


def _find_aggregate_rows(labels: pl.Series, values: np.ndarray) -> np.ndarray:
    """Mask the few rows with an aggregate's label, if they far exceed the rest in some column."""
    mask = _match_labels(labels, AGGREGATE_LABEL)
    if not 0 < 4 * mask.sum() <= len(mask) or labels.n_unique() < 4:
        return np.zeros(len(mask), bool)
    return mask & (np.median(values[mask], axis=0) > 1.5 * np.fmax.reduce(values[~mask])).any()


def _match_sums(row: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.isclose(row, sums, rtol=1e-3, atol=0) & (row != 0) & np.isfinite(row)


def _has_majority(matches: np.ndarray) -> np.ndarray:
    # Half of the columns suffice, because rates are not summed.
    return matches.sum(axis=-1) >= max(2, matches.shape[-1] / 2)


def _is_sum(row: np.ndarray, sums: np.ndarray, others: np.ndarray) -> bool:
    term_counts = np.count_nonzero(np.nan_to_num(others), axis=0)
    is_match = _has_majority(_match_sums(row, sums) & (term_counts >= MIN_TERM_COUNT))
    # Sparse columns have few terms each, so all of them must match.
    if term_counts.sum() >= 2 * MIN_TERM_COUNT and np.count_nonzero(row) > 1:
        is_match |= np.allclose(row, sums, rtol=1e-5, atol=0)
    # Each term of a doubling series is nearly the sum of all earlier terms.
    is_doubling = np.isclose(row, 2 * others[-1]) & np.isclose(row, 4 * others[-2]) & (row != 0)
    return bool(is_match and not _has_majority(is_doubling))


def _is_mean(row: np.ndarray, means: np.ndarray, others: np.ndarray, alpha: float) -> bool:
    """Return whether `row` equals `means` to within rounding, with a p-value below `alpha`."""
    distances = np.abs(row - means)
    if (distances > 0.5 + 1e-6 * np.abs(row)).any():
        return False
    if (distances > (errors := estimate_rounding_errors(row))).any():
        return False
    # A design's center point, a recurring value and zero can each equal the mean in real data.
    midrange = (np.fmin.reduce(others) + np.fmax.reduce(others)) / 2
    is_evidence = ~np.isclose(means, midrange, rtol=1e-9) & (others != row).all(axis=0)
    is_evidence &= np.abs(row) > 0
    spread = np.median(np.nan_to_num(np.abs(others - means)), axis=0)
    return bool(is_evidence.sum() > 1 and np.fmin(1, errors / spread)[is_evidence].prod() < alpha)
