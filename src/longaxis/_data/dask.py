"""Rows in a Dask collection. Blocks are multiplied and their results merged on the workers."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from longaxis._backends.arrays import Array, Matrix, to_host
from longaxis._backends.block import Block
from longaxis._backends.protocols import Backend
from longaxis._backends.threads import limit_blas_threads
from longaxis._data.frames import Frame
from longaxis._data.matrices import convert_batch, convert_matrix
from longaxis._data.sources import (
    DEFAULT_ROW_ESTIMATE,
    BatchFunction,
    MatrixInfo,
    RowFunction,
    RowSource,
)
from longaxis._data.weights import validate_weights
from longaxis.exceptions import InputError, Option

# A Dask array, DataFrame or Series.
type Collection = Any
# A delayed matrix of whole rows, or a function that yields such matrices on a worker.
type Partition = Delayed | Callable[[], Iterable[Matrix]]
type BatchStep = tuple[BatchFunction, np.dtype]

MERGE_FAN_IN = 4
WEIGHT_COLUMN = "\0weight"


class DaskSource(RowSource):
    """Partitions that are read where they are stored."""

    def __init__(
        self,
        partitions: list[Partition],
        info: MatrixInfo,
        collection: Collection = None,
        partition_weights: list[Delayed] | None = None,
    ) -> None:
        super().__init__(None, info._replace(is_random_access=False), None)
        self.partitions, self.collection, self.declared_info = partitions, collection, info
        self.partition_weights: list[Any] = partition_weights or [None] * len(partitions)
        self.steps: tuple[BatchStep, ...] = ()

    @classmethod
    def from_collection(cls, data: Collection, weights: Array) -> "DaskSource":
        if not hasattr(data, "columns"):
            if data.ndim != 2 or np.isnan(data.shape[1]):
                raise InputError(
                    f"Expected a 2D Dask array of known width, got shape {data.shape}."
                )
            n, d = data.shape
            if data.numblocks[1] > 1:
                data = data.rechunk({1: -1} if np.isnan(n) else {0: "auto", 1: -1})
            info = MatrixInfo(DEFAULT_ROW_ESTIMATE if np.isnan(n) else n, d, data.dtype)
            partitions = list(data.to_delayed().ravel())
            return cls(partitions, info, data, _partition_weights(weights, data, len(partitions)))
        info = convert_matrix(data._meta, min_row_count=0)[1]._replace(n_rows=DEFAULT_ROW_ESTIMATE)
        if not hasattr(weights, "divisions"):
            partitions = list(data.to_delayed())
            return cls(partitions, info, data, _partition_weights(weights, data, len(partitions)))
        # In separate graphs, a shuffle could give the frame and its weights different row orders.
        _check_partition_count(weights.npartitions, data.npartitions)
        meta = _attach_weights(data._meta, weights._meta)
        combined = data.map_partitions(
            _attach_weights, weights, meta=meta, enforce_metadata=False, align_dataframes=False
        ).to_delayed()
        partitions = [partition.drop(columns=WEIGHT_COLUMN) for partition in combined]
        return cls(partitions, info, data, [partition[WEIGHT_COLUMN] for partition in combined])

    def _create_tasks[T](
        self, function: Callable[[Block], T], merge: Callable[[T, T], T]
    ) -> list[Delayed]:
        self.pass_count += 1
        task = _PartitionTask(function, merge, self.declared_info, self.backend, self.steps)
        # One graph node, so that the operands are sent to each worker once.
        run, call = dask.delayed(task.run, traverse=False), dask.delayed(_call_function)
        pairs = zip(self.partitions, self.partition_weights, strict=True)
        return [call(run, *pair, index) for index, pair in enumerate(pairs)]

    def map[T](
        self, function: Callable[[Block], T], blocks: Iterable[Block] | None = None
    ) -> Iterator[T]:
        lists = dask.compute(*self._create_tasks(lambda block: [function(block)], list.__add__))
        return (result for results in lists for result in results or ())

    def reduce[T](self, function: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        level, merge_group = self._create_tasks(function, merge), dask.delayed(_merge_results)
        while len(level) > 1:
            starts = range(0, len(level), MERGE_FAN_IN)
            level = [merge_group(merge, *level[i : i + MERGE_FAN_IN]) for i in starts]
        if (result := level[0].compute()) is None:
            raise InputError("The input has no rows.")
        return result

    def fold[T](
        self,
        create: Callable[[], T],
        add: Callable[[T, Block], T],
        merge: Callable[[T, T], T],
        blocks: Iterable[Block] | None = None,
    ) -> T:
        # A task may run again after a worker is lost, so it must not modify its inputs.
        return self.reduce(lambda b: add(create(), b), lambda a, b: merge(copy.deepcopy(a), b))

    def map_rows(self, function: RowFunction, column_count: int, dtype: np.dtype) -> Array:
        """Return a lazy array with a chunk for each partition."""
        data = self.collection
        task = _PartitionTask(function, np.append, self.declared_info, self.backend, self.steps)

        def map_partition(partition: Matrix, block_id: tuple[int, ...] = (0,)) -> np.ndarray:
            result = task.run(partition, None, block_id[0])
            return np.empty((0, column_count), dtype) if result is None else to_host(result)

        if isinstance(data, da.Array):
            chunks = data.chunks[0], (column_count,)
            return data.map_blocks(map_partition, chunks=chunks, meta=np.empty((0, 0), dtype))
        return data.map_partitions(
            lambda frame, partition_info: map_partition(frame, (partition_info["number"],)),
            meta=np.empty((0, column_count), dtype),
        )

    def map_batches(self, function: BatchFunction, storage_dtype: np.dtype) -> "DaskSource":
        source = copy.copy(self)
        source.steps = (*self.steps, (function, storage_dtype))
        source.info = self.info._replace(storage_dtype=storage_dtype)
        return source


class _PartitionTask(NamedTuple):
    function: Callable[[Block], Any]
    merge: Callable[[Any, Any], Any]
    info: MatrixInfo
    backend: Backend
    steps: tuple[BatchStep, ...]

    def run(self, partition: Matrix, weights: Array, index: int) -> Any:
        result = None
        try:
            with limit_blas_threads(), np.errstate(all="ignore"):
                batches = partition() if callable(partition) else [partition]
                for batch_index, batch in enumerate(batches):
                    if (block := self._create_block(batch, weights)).values.shape[0]:
                        block.seed = hash((index, batch_index)) % 2**32
                        result = _merge_results(self.merge, result, self.function(block))
        except InputError as error:
            # A reader's errors name their file already.
            if callable(partition):
                raise
            raise error.with_outer_location(f"partition {index}") from None
        return result

    def _create_block(self, batch: Matrix, weights: Array) -> Block:
        # The chunks of a Dask array may be sparse although its metadata is dense.
        info = self.info if self.info.device is not None else self.info._replace(nnz=0)
        values = convert_batch(batch, info)
        flops = self.info.estimated_flops // 8
        for function, dtype in self.steps:
            values = self.backend.create_block(values, None, 0, None, flops).to_host()
            values = convert_matrix(function(values).astype(dtype, copy=False), 0)[0]
        weights = validate_weights(weights, values.shape[0])
        return self.backend.create_block(values, weights, 0, info.labels, flops)


def _attach_weights(frame: Frame, weights: Array) -> Frame:
    values = validate_weights(weights, len(frame), index=frame.index)
    return frame.assign(**{WEIGHT_COLUMN: values})


def _call_function[T](function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def _merge_results[T](merge: Callable[[T, T], T], *results: T | None) -> T | None:
    """Merge in order, skipping the None that an empty partition returns."""
    total = None
    with np.errstate(all="ignore"):
        for result in results:
            if result is not None:
                total = result if total is None else merge(total, result)
    return total


def _partition_weights(weights: Array, data: Collection, count: int) -> list[Delayed] | None:
    if weights is None:
        return None
    has_known_chunks = isinstance(data, da.Array) and not np.isnan(data.shape[0])
    if not dask.is_dask_collection(weights):
        if not has_known_chunks:
            raise InputError(
                "The lengths of the partitions are unknown.",
                (
                    "Pass ",
                    Option("sample_weight"),
                    " as a Dask collection partitioned like the data.",
                ),
            )
        weights = da.from_array(validate_weights(weights, data.shape[0]), chunks=data.chunks[:1])
    elif has_known_chunks and isinstance(weights, da.Array) and weights.shape == data.shape[:1]:
        weights = weights.rechunk(data.chunks[:1])
    partitions = list(weights.to_delayed())
    _check_partition_count(len(partitions), count)
    return partitions


def _check_partition_count(count: int, expected_count: int) -> None:
    if count != expected_count:
        raise InputError(
            (
                Option("sample_weight"),
                f" has {count} partitions, and the data has {expected_count}.",
            ),
            "Partition both alike.",
        )
