"""The state of a fit that receives its rows in batches."""

import copy

import numpy as np

from longaxis._backends.arrays import FLOAT32, FLOAT64
from longaxis._backends.threads import limit_blas_threads
from longaxis._core.fit import fit_statistics, limit_blas_threads_if_large
from longaxis._core.options import FitOptions
from longaxis._core.result import PCAResult
from longaxis._data.inputs import to_row_source
from longaxis._data.scaling import make_range_error
from longaxis._data.sources import ArraySource, RowSource
from longaxis._data.statistics import SufficientStatistics
from longaxis.exceptions import check_memory

MAX_BUFFERED_BATCH_CELLS = 2**24


class RowBuffer:
    """A reusable buffer of rows and their weights. The first `row_count` are committed."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self.values, self.weights, self.row_count = values, weights, len(values)

    def write_rows(self, source: ArraySource, max_capacity: int) -> int:
        """Copy validated rows after the committed ones, and return the row count with them."""
        x, block = source.values, source.whole_block
        if not isinstance(x, np.ndarray):
            x = block.take_rows(np.arange(source.info.n_rows)).astype(source.info.dtype)
        if x.dtype.kind == "f" and not -1e150 < float(x.min()) <= float(x.max()) < 1e150:
            block.check_finite()
            raise make_range_error()
        start, stop = self.row_count, self.row_count + len(x)
        dtype = np.promote_types(x.dtype, self.values.dtype if start else x.dtype)
        if stop > len(self.values) or dtype != self.values.dtype:
            values = np.empty((min(4 * stop, max_capacity), x.shape[1]), dtype)
            values[:start] = self.values[:start]
            self.values, self.weights = values, np.resize(self.weights[:start], len(values))
        self.values[start:stop] = x
        self.weights[start:stop] = 1 if source.weights is None else source.weights
        return stop

    def to_source(self, row_count: int) -> RowSource:
        weights = self.weights[:row_count]
        return to_row_source(self.values[:row_count], None if (weights == 1).all() else weights)


class IncrementalState:
    """Sufficient statistics, and a buffer in which small batches collect before they are added.

    A method that raises leaves the state unchanged.
    """

    def __init__(self, n_columns: int) -> None:
        self.n_columns, self.n_rows = n_columns, 0
        self.dtype: np.dtype = FLOAT32
        self.statistics: SufficientStatistics | None = None
        self.buffer = RowBuffer(np.empty((0, n_columns)), np.empty(0))
        # Enough rows to amortize the O(d²) cost of adding them, and to be well conditioned.
        d = n_columns
        self.flush_row_count = max(min(max(16 * d, 2**22 // d), 2**24 // d, 2**16), 2 * d)

    def copy(self) -> "IncrementalState":
        """Return an independent state. The statistics are immutable, so they are shared."""
        state = copy.copy(self)
        state.buffer = copy.deepcopy(self.buffer)
        return state

    def add_rows(self, source: RowSource, options: FitOptions) -> None:
        info = source.info
        self._check_memory(self.n_rows + info.n_rows * info.is_random_access)
        if isinstance(source, ArraySource) and self._is_bufferable(source):
            row_count = self.buffer.write_rows(source, 3 * self.flush_row_count // 2)
            if row_count >= self.flush_row_count:
                self.statistics, row_count = self._include_buffer(row_count, options), 0
            self.buffer.row_count = row_count
            self.n_rows += info.n_rows
        else:
            self._add_statistics(_compute_statistics(source, options))
        if info.dtype == FLOAT64:
            self.dtype = FLOAT64

    def merge(self, other: "IncrementalState", options: FitOptions) -> None:
        self._check_memory(self.n_rows + other.n_rows)
        self._add_statistics(other._include_buffer(other.buffer.row_count, options))
        self.dtype = np.result_type(self.dtype, other.dtype)

    def solve(self, options: FitOptions) -> PCAResult:
        # The buffer is not flushed, so that reading a result changes no later result.
        statistics = self._include_buffer(self.buffer.row_count, options)
        with limit_blas_threads(), np.errstate(all="ignore"):
            return fit_statistics(statistics, options, self.dtype)

    def _is_bufferable(self, source: ArraySource) -> bool:
        n, d, dtype = source.info.n_rows, source.info.n_columns, source.info.storage_dtype
        if source.info.device or n * d > MAX_BUFFERED_BATCH_CELLS or 2 * n >= self.flush_row_count:
            return False
        # The buffer may convert its rows to float64, which rounds integers beyond 2⁵³.
        is_int64 = dtype.kind != "f" and dtype.itemsize == 8
        return not is_int64 or source.whole_block.compute_max_abs().max() < 2.0**53

    def _add_statistics(self, statistics: SufficientStatistics) -> None:
        self.statistics = self.statistics.merge(statistics) if self.statistics else statistics
        self.n_rows += statistics.moments.n_rows

    def _include_buffer(self, row_count: int, options: FitOptions) -> SufficientStatistics:
        """Return the statistics with the first `row_count` buffered rows added."""
        if not row_count:
            assert self.statistics is not None
            return self.statistics
        buffered = _compute_statistics(self.buffer.to_source(row_count), options)
        with limit_blas_threads():
            return self.statistics.merge(buffered) if self.statistics else buffered

    def _check_memory(self, n_rows: int) -> None:
        d = self.n_columns
        check_memory(
            4 * 8 * min(n_rows, 2 * d) * d,
            f"The state of partial_fit for {n_rows:,} rows of {d:,} columns",
            "Write the batches to files and call fit on those, which needs no such state.",
        )


def _compute_statistics(source: RowSource, options: FitOptions) -> SufficientStatistics:
    with limit_blas_threads_if_large(source.info), np.errstate(all="ignore"):
        return SufficientStatistics.from_source(source, options.scale)
