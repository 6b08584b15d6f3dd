"""Sources of blocks of rows. The unit of cost is one pass over all blocks of a source."""

import copy
import functools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import IO, NamedTuple, Self

import numpy as np

from longaxis._backends.arrays import FLOAT32, FLOAT64, Array, Matrix, is_array_api_array, to_host
from longaxis._backends.block import Block, Labels
from longaxis._backends.config import ExecutionConfig, get_config
from longaxis._backends.devices import Device
from longaxis._backends.registry import select_backend
from longaxis._backends.threads import map_in_order, reduce_tree, split_evenly
from longaxis.exceptions import InputError, Option, check_memory

# Takes a block and, optionally, the array to write its rows of the result to.
type RowFunction = Callable[..., Array]
type BatchFunction = Callable[[Matrix], Matrix]

DEFAULT_ROW_ESTIMATE = 10**6
MAX_BLOCK_NONZEROS = 2**22
# Each thread may hold a square matrix. This bounds their total size.
MAX_THREAD_LOCAL_CELLS = 2**28


class MatrixInfo(NamedTuple):
    """What is known of the data before it is read."""

    n_rows: int
    """An estimate, unless the source `is_random_access`."""
    n_columns: int
    storage_dtype: np.dtype
    labels: Labels | None = None
    nnz: int | None = None
    """None for dense data."""
    device: Device | None = None
    """Where the products are formed. None is the host."""
    output_device: Device | None = None
    is_random_access: bool = True
    is_reiterable: bool = True
    is_lazy_frame: bool = False
    """Whether each pass converts the columns of a frame."""
    is_on_grid: bool = False
    """Whether the values are known to be small multiples of one step, such as pixels / 255."""
    output_column_count: int = 0
    """The width of the result, for a job that writes more than it reads."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the results, which also selects the accuracy tolerances."""
        storage = self.storage_dtype
        return FLOAT32 if storage.kind == "f" and storage.itemsize <= 4 else FLOAT64

    @property
    def estimated_flops(self) -> int:
        """Roughly the multiplications of a fit, with the reading of a value counted as 48."""
        if self.nnz is not None:
            return 2048 * self.nnz
        n, d = self.n_rows, self.n_columns
        return n * (d + 8) * (48 + min(n, d)) + n * self.output_column_count * (48 + d)

    def to_output_device(self, result: Array) -> Array:
        return result if self.output_device is None else self.output_device.asarray(result)

    def round_shift(self, point: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the shift nearest to `point` that blocks subtract exactly in `dtype`."""
        shift = point.astype(dtype).astype(FLOAT64)
        return shift if self.storage_dtype.kind == "f" else np.rint(shift)


class RowSource(ABC):
    """A matrix that is read in blocks of rows, in a fixed order.

    Attributes
    ----------
    pass_count : int
        The number of passes that have started.
    progress_callback : callable or None
        Called after each block with the number of the pass and the block's fraction of the data.
    """

    pass_count = 0
    progress_callback: Callable[[int, float], None] | None = None

    def __init__(
        self, weights: np.ndarray | None, info: MatrixInfo, config: ExecutionConfig | None
    ) -> None:
        self.weights = weights
        self._set_info(info, config or get_config())

    def _set_info(self, info: MatrixInfo, config: ExecutionConfig) -> None:
        self.info, is_resident = info, info.device is info.output_device
        self.backend = select_backend(info.device, info.nnz is not None, config, is_resident)

    def with_device(self, device: Device) -> Self:
        """Return a source of the same rows whose products are formed on `device`."""
        source = copy.copy(self)
        source._set_info(self.info._replace(device=device), self.backend.config)
        return source

    @property
    def thread_count(self) -> int:
        info = self.info
        useful_count = 1 + info.estimated_flops // self.backend.config.min_flops_per_thread
        if useful_count == 1:
            return 1
        max_count = MAX_THREAD_LOCAL_CELLS // min(info.n_rows, info.n_columns, 4096) ** 2
        return min(self.backend.get_thread_count(), useful_count, max_count)

    def create_block(self, values: Matrix, weights: np.ndarray | None, start: int) -> Block:
        info = self.info
        return self.backend.create_block(values, weights, start, info.labels, info.estimated_flops)

    def iter_blocks(self) -> Iterable[Block]:
        """Return the blocks. A source in other processes overrides `map` and `fold` instead."""
        raise NotImplementedError

    def map[T](
        self, function: Callable[[Block], T], blocks: Iterable[Block] | None = None
    ) -> Iterator[T]:
        """Make one pass that yields a result for each block, lazily and in order."""
        return self._run_pass(lambda _, block: function(block), blocks or self.iter_blocks())

    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        """Make one pass, and merge the results of the blocks in order."""
        return functools.reduce(merge, self.map(function))

    def fold[T](
        self,
        create: Callable[[], T],
        add: Callable[[T, Block], T],
        merge: Callable[[T, T], T],
        blocks: Iterable[Block] | None = None,
    ) -> T:
        """Reduce to a large result: each thread adds its blocks to one total, in place."""
        totals: dict[int, T] = {}

        def add_block(lane: int, block: Block) -> None:
            totals[lane] = add(totals[lane] if lane in totals else create(), block)

        for _ in self._run_pass(add_block, blocks or self.iter_blocks()):
            pass
        lane_count = len(totals)
        return reduce_tree(merge, [totals.pop(lane) for lane in range(lane_count)], lane_count)

    def map_rows(self, function: RowFunction, column_count: int, dtype: np.dtype) -> Array:
        """Make one pass that computes a row of `column_count` results for each row."""
        return np.vstack([to_host(result) for result in self.map(function)])

    @abstractmethod
    def map_batches(self, function: BatchFunction, storage_dtype: np.dtype) -> "RowSource":
        """Return the source of `function` applied to each batch, a host array or a CSR matrix."""

    def materialize(self) -> "RowSource":
        """Return the same rows with random access, or this source if that is not possible."""
        return self

    def _run_pass[T](
        self, function: Callable[[int, Block], T], blocks: Iterable[Block]
    ) -> Iterator[T]:
        """Call function(lane, block) on the workers. Blocks of one lane never run at once."""
        self.pass_count += 1
        thread_count, callback = self.thread_count, self.progress_callback

        def run_block(indexed_block: tuple[int, Block]) -> T:
            index, block = indexed_block
            result = function(index % thread_count, block)
            if callback is not None:
                n, d = block.values.shape
                callback(self.pass_count, n * d / max(1, self.info.n_rows * self.info.n_columns))
            return result

        return map_in_order(run_block, enumerate(blocks), thread_count)


class ArraySource(RowSource):
    """A matrix in memory, memory-mapped, or on a device."""

    def __init__(
        self,
        values: Matrix,
        weights: np.ndarray | None,
        info: MatrixInfo,
        config: ExecutionConfig | None = None,
    ) -> None:
        self.values = values
        super().__init__(weights, info, config)

    def _set_info(self, info: MatrixInfo, config: ExecutionConfig) -> None:
        if info.estimated_flops < config.min_flops_per_thread:
            # The cost model must assume one thread too, and need not search for BLAS libraries.
            config = config._replace(thread_count=1)
        super()._set_info(info, config)
        self._blocks: list[Block] = []

    @property
    def whole_block(self) -> Block:
        return self.create_block(self.values, self.weights, 0)

    def iter_blocks(self) -> list[Block]:
        if not self._blocks:
            whole, bounds = self.whole_block, self._get_row_bounds()
            self._blocks = [whole.slice_rows(slice(*pair)) for pair in pairwise(bounds)]
        return self._blocks

    def iter_column_blocks(self) -> Iterator[Block]:
        """Yield blocks of whole columns. A block's `start` is the index of its first column."""
        (n, d), values = self.values.shape, self.values
        if self.info.nnz is not None:
            min_count = self.info.nnz // MAX_BLOCK_NONZEROS
        else:
            max_cells = self.whole_block.get_max_gram_cells(self.backend.config.max_block_cells)
            min_count = d // max(max_cells // n, 512)
        bounds = pairwise(split_evenly(d, self._round_block_count(min_count)))
        return (self.create_block(values[:, a:b], self.weights, a) for a, b in bounds)

    def map_rows(self, function: RowFunction, column_count: int, dtype: np.dtype) -> Array:
        shape = self.info.n_rows, column_count
        if self.info.device is not None and is_array_api_array(self.values):
            out = self.info.device.create_empty(shape, dtype)
            function(self.whole_block, out)
            return out
        check_memory(
            shape[0] * column_count * dtype.itemsize,
            f"A result of {shape[0]:,} x {column_count:,}",
            "Pass the rows in batches, or use the longaxis transform command.",
        )
        out = np.empty(shape, dtype)
        list(self.map(lambda block: function(block, out[block.row_slice])))
        return self.info.to_output_device(out)

    def map_batches(self, function: BatchFunction, storage_dtype: np.dtype) -> "ArraySource":
        values = function(self.whole_block.to_host()).astype(storage_dtype, copy=False)
        info = self.info._replace(storage_dtype=storage_dtype, nnz=getattr(values, "nnz", None))
        if info.device is not None and is_array_api_array(self.values):
            values = info.device.asarray(values)
        return ArraySource(values, self.weights, info, self.backend.config)

    def _round_block_count(self, count: int) -> int:
        """Return the next larger multiple of the thread count, which balances the threads."""
        thread_count = self.thread_count
        return (count // thread_count + 1) * thread_count

    def _get_row_bounds(self) -> list[int]:
        (n, d), nnz = self.values.shape, self.info.nnz
        if self.info.device is not None and self.thread_count == 1:
            # Such a block divides itself into chunks.
            return [0, n]
        if nnz is None:
            max_rows = max(self.backend.config.max_block_cells // d, min(8 * d, 2**15))
            return split_evenly(n, self._round_block_count(n // max_rows))
        count = self._round_block_count(nnz // max(MAX_BLOCK_NONZEROS, 64 * d))
        entry_bounds = np.arange(1, count) * (nnz / count)
        return sorted({0, n, *self.values.indptr.searchsorted(entry_bounds).tolist()})


class StreamSource(RowSource):
    """Batches that are read one after another, as from files. `read` starts a pass."""

    def __init__(
        self,
        read: Callable[[], Iterable[Matrix]],
        weights: np.ndarray | None,
        info: MatrixInfo,
        config: ExecutionConfig | None = None,
    ) -> None:
        self.read = read
        super().__init__(weights, info._replace(is_random_access=False), config)

    def map_batches(self, function: BatchFunction, storage_dtype: np.dtype) -> "StreamSource":
        def read_mapped() -> Iterator[Matrix]:
            for block in self.iter_blocks():
                yield function(block.to_host()).astype(storage_dtype, copy=False)

        info = self.info._replace(storage_dtype=storage_dtype)
        return StreamSource(read_mapped, self.weights, info, self.backend.config)

    def iter_blocks(self) -> Iterator[Block]:
        start, weights = 0, self.weights
        for values in self.read():
            stop = start + values.shape[0]
            if stop > start and (weights is None or stop <= len(weights)):
                yield self.create_block(
                    values, None if weights is None else weights[start:stop], start
                )
            start = stop
        if weights is not None and start != len(weights):
            raise InputError(
                (Option("sample_weight"), f" has {len(weights)} weights for {start} rows."),
                "Pass one weight for each row.",
            )
        if not start:
            raise InputError("The input has no rows.")

    def materialize(self) -> ArraySource:
        """Read the batches once, into memory-mapped temporary files."""
        batches = self.map(lambda block: block.to_host())
        if self.info.nnz is not None:
            values = _spool_sparse_to_files(batches, self.info)
            info = self.info._replace(nnz=values.nnz, storage_dtype=values.dtype)
        else:
            values = _spool_to_file(batches, self.info.storage_dtype)
            values = values.reshape(-1, self.info.n_columns)
            info = self.info._replace(storage_dtype=values.dtype)
        info = info._replace(n_rows=values.shape[0], is_random_access=True, is_reiterable=True)
        source = ArraySource(values, self.weights, info, self.backend.config)
        source.pass_count, source.progress_callback = self.pass_count, self.progress_callback
        return source


def _map_file(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    file.flush()
    return np.asarray(np.memmap(file, dtype, "r")) if file.tell() else np.empty(0, dtype)


def _spool_sparse_to_files(batches: Iterator[Matrix], info: MatrixInfo) -> Matrix:
    """Return all rows as a CSR matrix whose values and column indices are memory-mapped."""
    import scipy.sparse as sp

    is_large = max(info.n_columns, info.nnz or 0) >= 2**31
    index_dtype, row_lengths = np.dtype("i8" if is_large else "i4"), [np.zeros(1, np.int64)]
    with tempfile.TemporaryFile() as file:

        def write_indices(batch: Matrix) -> np.ndarray:
            file.write(np.ascontiguousarray(batch.indices, index_dtype).data)
            row_lengths.append(np.diff(batch.indptr))
            return batch.data

        data = _spool_to_file(map(write_indices, map(sp.csr_array, batches)), info.storage_dtype)
        indices, indptr = _map_file(file, index_dtype), np.concatenate(row_lengths).cumsum()
    if len(data) < 2**31:
        # SciPy would copy the indices to the wider of the two dtypes.
        indptr = indptr.astype(index_dtype)
    return sp.csr_array((data, indices, indptr), shape=(len(indptr) - 1, info.n_columns))


def _spool_to_file(batches: Iterator[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Return all values in a memory-mapped temporary file, in float64 if `dtype` is too narrow."""
    with tempfile.TemporaryFile() as file:
        for batch in batches:
            if dtype.kind != "f" and not np.can_cast(batch.dtype, dtype):
                written = np.array_split(_map_file(file, dtype), 1 + file.tell() // 2**24)
                return _spool_to_file(chain(written, [batch], batches), FLOAT64)
            file.write(np.ascontiguousarray(batch, dtype).data)
        return _map_file(file, dtype)
