"""Products of a dense matrix X, in any memory order and minus a shift, with a few vectors.

X arrives as chunks of rows: (rows, shift or None, a third item that depends on the product).
"""

import math
from collections.abc import Iterable

import numpy as np

from longaxis._backends.cpu.kernels.abi import CACHE_LINE_BYTES, DENSE_DTYPES, MAX_GROUP_COLUMNS
from longaxis._backends.cpu.kernels.buffers import (
    FLOAT64,
    allocate_aligned,
    pack_column_transform,
    round_up,
    to_float64,
)
from longaxis._backends.cpu.kernels.loader import (
    call_kernel,
    get_dtype_code,
    get_target_parameters,
)

type Chunks[T] = Iterable[tuple[np.ndarray, np.ndarray | None, T]]
type ArrayPair = tuple[np.ndarray, np.ndarray]


def is_supported(dtype: np.dtype, compute_dtype: np.dtype) -> bool:
    """Return True if the dense and scatter kernels read `dtype` to compute in `compute_dtype`."""
    return (get_dtype_code(dtype), get_dtype_code(compute_dtype)) in DENSE_DTYPES


def matmat(chunks: Chunks[np.ndarray], v: np.ndarray, offset: np.ndarray) -> None:
    """Compute out = (x - shift) v - offset for each chunk (x, shift, out), `out` in C order."""
    operands = _pack_operands(v, offset)
    for x, shift, out in chunks:
        if out.shape != (len(x), v.shape[1]) or out.dtype != v.dtype or not out.flags.carray:
            raise ValueError(f"out must be a C-order {v.dtype} array of {len(x), v.shape[1]}.")
        _multiply_chunk(x, shift, out, operands=operands)


def normal_matmat(
    chunks: Chunks[np.ndarray | None], v: np.ndarray, offset: np.ndarray
) -> ArrayPair:
    """Return Xᵀy and the column sums of y = weights (X v - offset), reading X once.

    A chunk is (x, shift, weights).
    """
    (d, k), operands = v.shape, _pack_operands(v, offset)
    product, sums = _allocate_accumulators(d, k, v.dtype)
    for x, shift, weights in chunks:
        _multiply_chunk(x, shift, v[:0], operands, (product, sums), weights)
    return product[:, :k], sums[:k]


def rmatmat(chunks: Chunks[np.ndarray], d: int, k: int, compute_dtype: np.dtype) -> np.ndarray:
    """Return Xᵀy, of shape (d, k). A chunk is (x, shift, y)."""
    product, sums = _allocate_accumulators(d, k, compute_dtype)
    # Few enough columns of X that their rows of the product stay in the cache.
    step = round_up(2**16 // min(k, MAX_GROUP_COLUMNS), 32)
    for x, shift, y in chunks:
        for columns in (slice(j, j + step) for j in range(0, d, step)):
            column_shift = None if shift is None else shift[columns]
            _multiply_chunk(x[:, columns], column_shift, y, accumulators=(product[columns], sums))
    return product[:, :k]


def _pack_operands(v: np.ndarray, offset: np.ndarray) -> ArrayPair:
    """Return `v` as contiguous panels of one tile's width, and `-offset` padded to cache lines."""
    d, k = v.shape
    is_narrow = k * v.itemsize <= CACHE_LINE_BYTES
    width = (CACHE_LINE_BYTES if is_narrow else get_target_parameters().tile_bytes) // v.itemsize
    panels, full_count = allocate_aligned((-(-k // width), d, width), v.dtype), k // width
    panels[:full_count] = v[:, : full_count * width].reshape(d, full_count, width).swapaxes(0, 1)
    panels[full_count:, :, : k % width] = v[:, full_count * width :]
    return panels, pack_column_transform(k, v.dtype, -offset)[0]


def _allocate_accumulators(d: int, k: int, compute_dtype: np.dtype) -> ArrayPair:
    """Return zeros for Xᵀy and for the column sums of y."""
    width = round_up(k, CACHE_LINE_BYTES // compute_dtype.itemsize)
    return allocate_aligned((d, width), FLOAT64), np.zeros(width)


def _select_block_rows(x: np.ndarray, k: int, itemsize: int, is_staged: bool) -> int:
    """Return how many rows the cache holds between the two products of `normal_matmat`."""
    (n, d), tile_rows = x.shape, get_target_parameters().tile_rows
    if x.strides[1] == x.itemsize:
        min_rows, step = 32, 2 * tile_rows
    else:
        # Columns are read efficiently only in long segments, and transposed 16 rows at a time.
        min_rows, step = 128 if is_staged else 512, math.lcm(16, tile_rows)
    return round_up(min(max(2**17 // (d * itemsize), min_rows, k), 512, max(n, 1)), step)


def _multiply_chunk(
    x: np.ndarray,
    shift: np.ndarray | None,
    scores: np.ndarray,
    operands: ArrayPair | None = None,
    accumulators: ArrayPair | None = None,
    weights: np.ndarray | None = None,
) -> None:
    d, k, dtype = x.shape[1], scores.shape[1], scores.dtype
    if operands is not None and operands[0].shape[1] != d:
        raise ValueError(f"x has {d} columns, but v has {operands[0].shape[1]} rows.")
    lanes, is_staged = CACHE_LINE_BYTES // dtype.itemsize, shift is not None or x.dtype != dtype
    block_rows = _select_block_rows(x, k, dtype.itemsize, is_staged)
    width = min(round_up(k, lanes), MAX_GROUP_COLUMNS + lanes)
    block_scores = allocate_aligned((block_rows, width), dtype)
    staging = transform = block_scores[:0]
    if is_staged:
        # An odd number of cache lines keeps consecutive rows in different cache sets.
        staging = allocate_aligned((block_rows, round_up(d, lanes) | lanes), dtype)
        transform = pack_column_transform(d, dtype, shift)
    call_kernel(
        "multiply_dense",
        x,
        transform,
        staging,
        *(operands or (block_scores[None][:0], block_scores[0])),
        to_float64(weights),
        block_scores,
        scores,
        *(accumulators or (np.empty((0, 0)), None)),
    )
