"""The input registry: the only dispatch from the type of a user's input to a `RowSource`."""

import importlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from longaxis._backends.arrays import Array, Matrix, is_array_api_array
from longaxis._backends.block import Labels
from longaxis._backends.config import get_config
from longaxis._backends.devices import Device
from longaxis._data.columns import select_columns
from longaxis._data.frames import is_frame, is_pandas
from longaxis._data.matrices import convert_batch, convert_matrix, fill_masked, is_sparse
from longaxis._data.sources import DEFAULT_ROW_ESTIMATE, ArraySource, RowSource, StreamSource
from longaxis._data.weights import validate_weights
from longaxis.exceptions import InputError, import_extra

# Anything that a user may pass as data. The adapters find out what it is.
type Input = Any

MIN_COALESCED_CELLS = 2**20
SLICE_CELLS = 2**22
# The first rows, from which the number of nonzeros is estimated, may be nearly empty.
MAX_SPARSE_SLICE_ROWS = 2**15
# A list of equally shaped matrices with fewer rows per column may as well be a list of images.
MIN_BATCH_ROWS_PER_COLUMN = 4


class InputRequest(NamedTuple):
    """The arguments of `to_row_source` that reach an adapter."""

    weights: Array
    columns: Labels | None
    allow_missing: bool
    output_column_count: int


def to_row_source(
    data: Input,
    weights: Array = None,
    device: object = None,
    *,
    columns: Labels | None = None,
    allow_missing: bool = False,
    output_column_count: int = 0,
) -> RowSource:
    """Open any supported input as a source of rows.

    `device` names the PyTorch device that multiplies host data. `columns` selects the columns of
    frames and files by name. With `allow_missing`, readers return a missing value as NaN.
    """
    if isinstance(data, RowSource):
        source = data
    else:
        open_input: Callable[[Input, InputRequest], RowSource] = _open_matrix
        if type(data) is not np.ndarray:
            data, weights = unwrap_input(data), unwrap_input(weights)
            open_input = next((open_ for accepts, open_ in ADAPTERS if accepts(data)), open_input)
        source = open_input(
            data, InputRequest(weights, columns, allow_missing, output_column_count)
        )
    if device is not None and source.info.device is None:
        return source.with_device(Device.from_name(device))
    return source


def unwrap_input(data: Input) -> Input:
    """Return the array or frame that a container stands for, and any other input unchanged."""
    data_type = type(data)
    if hasattr(data_type, "variable") and hasattr(data, "dims"):  # xarray
        return data.data
    if hasattr(data_type, "obs") and hasattr(data_type, "X"):  # AnnData
        return data.X
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        return fill_masked(data)
    if data_type.__name__ == "LazyFrame":
        return data.collect()
    if isinstance(data, dict) and not is_sparse(data):
        polars = import_extra("polars", "tables")
        try:
            return polars.DataFrame({str(name): data[name] for name in data}, strict=False)
        except (polars.exceptions.PolarsError, TypeError) as error:
            raise InputError(f"The dict is not a table of columns: {error}") from None
    return data


def _open_matrix(data: Input, request: InputRequest) -> ArraySource:
    index = data.index if is_pandas(data) else None
    values, info = convert_matrix(_select_requested(data, request))
    if request.output_column_count:
        info = info._replace(output_column_count=request.output_column_count)
    return ArraySource(values, validate_weights(request.weights, info.n_rows, index=index), info)


def _select_requested(data: Input, request: InputRequest) -> Input:
    return data if request.columns is None else select_columns(data, request.columns)


def is_paths(data: Input) -> bool:
    if isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, str | os.PathLike)


def _open_paths(paths: Input, request: InputRequest) -> RowSource:
    # `_io` is a higher layer and slow to import, so it supplies this adapter on first use.
    adapter = importlib.import_module("longaxis._io.rows")
    source = adapter.open_row_source(paths, None, None, request.allow_missing, request.columns)
    source.weights = validate_weights(request.weights)
    return source


def _is_dask_collection(data: Input) -> bool:
    return hasattr(type(data), "to_delayed")


def _open_dask_collection(data: Input, request: InputRequest) -> RowSource:
    from longaxis._data.dask import DaskSource

    return DaskSource.from_collection(_select_requested(data, request), request.weights)


def is_batch_iterable(data: Input) -> bool:
    if isinstance(data, Sequence) and not isinstance(data, memoryview):
        return bool(data) and len(getattr(data[0], "shape", ())) == 2
    is_matrix = hasattr(data, "shape") or hasattr(data, "__array__")
    return not is_matrix and isinstance(data, Iterable) and not isinstance(data, dict)


def _open_batches(batches: Iterable[Input], request: InputRequest) -> StreamSource:
    is_reiterable, remaining = isinstance(batches, Sequence), iter(batches)
    first = next(remaining, None)
    if first is None:
        raise InputError("The iterable gave no batches.", "If it is exhausted, create it again.")
    if isinstance(first, list | tuple) and is_batch_iterable(first):
        raise InputError(
            "Each batch is a list of arrays, as from a DataLoader with labels.",
            "Pass only the rows: (batch[0] for batch in loader).",
        )
    if isinstance(batches, list):
        _check_not_images(batches)
    info = convert_matrix(_select_requested(unwrap_input(first), request), 0)[1]

    def read_batches() -> Iterator[Matrix]:
        all_batches = batches if is_reiterable else itertools.chain([first], remaining)
        for index, batch in enumerate(all_batches):
            try:
                values = convert_batch(_select_requested(unwrap_input(batch), request), info)
            except InputError as error:
                raise error.with_outer_location(f"batch {index} (counted from 0)") from None
            # A producer may refill its buffer while a worker is still reading it.
            is_shared = not is_reiterable and (hasattr(values, "flags") or is_sparse(values))
            yield values.copy() if is_shared else values

    n_rows = DEFAULT_ROW_ESTIMATE
    if is_reiterable:
        n_rows = sum((*getattr(batch, "shape", ()), 1)[0] for batch in batches)
    return StreamSource(
        lambda: _coalesce_batches(read_batches()),
        validate_weights(request.weights),
        info._replace(n_rows=n_rows, is_reiterable=is_reiterable, output_device=None),
    )


def _check_not_images(batches: list[Input]) -> None:
    first = batches[0]
    n, d = shape = tuple(first.shape)
    if (
        len(batches) > 1
        and 0 < n < MIN_BATCH_ROWS_PER_COLUMN * d
        and not (is_frame(first) or is_sparse(first))
        and all(tuple(getattr(batch, "shape", ())) == shape for batch in batches)
    ):
        raise InputError(
            f"The input is a list of {len(batches):,} arrays of shape {shape}, which may be images "
            "or batches of rows.",
            "Flatten images with np.reshape(X, (len(X), -1)), or pass batches as tuple(X).",
        )


def _coalesce_batches(batches: Iterator[Matrix]) -> Iterator[Matrix]:
    """Concatenate small arrays of one dtype, since each block has a fixed cost and one of O(d²)."""

    def get_group_key(batch: Matrix) -> str | bool:
        is_small = isinstance(batch, np.ndarray) and batch.size < MIN_COALESCED_CELLS // 4
        return is_small and batch.dtype.str

    for is_small, group in itertools.groupby(batches, get_group_key):
        if not is_small:
            yield from group
            continue
        pending, cell_count = [], 0
        for batch in group:
            pending.append(batch)
            if (cell_count := cell_count + batch.size) >= MIN_COALESCED_CELLS:
                yield np.concatenate(pending)
                pending, cell_count = [], 0
        if pending:
            yield np.concatenate(pending)


def _is_chunked_array(data: Input) -> bool:
    """Recognize arrays on disk that load a slice of rows, as in HDF5, zarr or backed AnnData."""
    return (
        not (isinstance(data, np.ndarray) or is_sparse(data) or is_array_api_array(data))
        and isinstance(getattr(data, "dtype", None), np.dtype)
        and len(getattr(data, "shape", ())) == 2
        and hasattr(type(data), "__getitem__")
    )


def _open_chunked_array(data: Input, request: InputRequest) -> RowSource:
    n, d = data.shape
    sample_rows = min(n, max(1, get_config().min_lazy_cells // max(d, 1)))
    # Any slice of rows of a matrix that is stored by columns reads all of it.
    if sample_rows == n or getattr(data, "format", None) == "csc":
        return _open_matrix(data[0:n], request)
    info = convert_matrix(data[0:sample_rows])[1]
    row_length = d if info.nnz is None else max(1, info.nnz // sample_rows)
    step = min(max(1, SLICE_CELLS // row_length), n if info.nnz is None else MAX_SPARSE_SLICE_ROWS)
    # Whole storage chunks are decompressed only once.
    chunk_rows = (getattr(data, "chunks", None) or (1,))[0]
    step = -(-step // chunk_rows) * chunk_rows if chunk_rows <= 8 * step else 8 * step
    info = info._replace(n_rows=n, nnz=None if info.nnz is None else row_length * n)

    def read_slices() -> Iterator[Matrix]:
        return (convert_batch(data[i : min(i + step, n)], info) for i in range(0, n, step))

    return StreamSource(read_slices, validate_weights(request.weights, n), info)


# The first adapter that accepts an input opens it. Anything else must be one in-memory matrix.
ADAPTERS: list[tuple[Callable[[Input], bool], Callable[[Input, InputRequest], RowSource]]] = [
    (_is_dask_collection, _open_dask_collection),
    (is_frame, _open_matrix),
    (is_paths, _open_paths),
    (is_batch_iterable, _open_batches),
    (_is_chunked_array, _open_chunked_array),
]
