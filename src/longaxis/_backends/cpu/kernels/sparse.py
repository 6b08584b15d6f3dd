"""Products of a sparse matrix X, in CSR format unless stated, with a few vectors."""

from typing import Protocol

import numpy as np

from longaxis._backends.cpu.kernels.abi import MAX_SUM_LENGTH, SPARSE_DTYPES
from longaxis._backends.cpu.kernels.buffers import FLOAT64, allocate_aligned, pad_rows, to_float64
from longaxis._backends.cpu.kernels.loader import (
    call_kernel,
    get_dtype_code,
    get_target_parameters,
)
from longaxis._backends.threads import get_thread_count, map_in_order

# With more non-zeros per row, converting CSC to CSR costs less than accumulating in memory.
MAX_CSC_ROW_LENGTH = 64
# Multiplications, with writing a score counted as several, below which `matmat_csc` is serial.
MIN_THREADED_FLOPS = 2**22


class CompressedMatrix(Protocol):
    """A SciPy CSR or CSC matrix or array."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]


def _convert_arrays(
    x: CompressedMatrix, compute_dtype: np.dtype = FLOAT64
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (data, indices, indptr), converted if the kernels lack their dtypes."""
    is_supported = (get_dtype_code(x.data.dtype), get_dtype_code(compute_dtype)) in SPARSE_DTYPES
    is_int32 = x.indices.dtype == np.int32 and x.indptr[-1] < 2**31
    index_dtype = np.int32 if is_int32 else np.int64
    return (
        x.data if is_supported else x.data.astype(compute_dtype),
        x.indices.astype(index_dtype, copy=False),
        x.indptr.astype(index_dtype, copy=False),
    )


def _allocate_accumulators(x: CompressedMatrix, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return zeros for Xᵀy, and for its flushed partial sums if float32 sums can grow too long."""
    (n, d), width, dtype = x.shape, like.shape[1], like.dtype
    flushed_rows = d if dtype != FLOAT64 and n >= MAX_SUM_LENGTH else 0
    return allocate_aligned((d, width), dtype), allocate_aligned((flushed_rows, width), dtype)


def _multiply_vector(
    x: CompressedMatrix,
    *,
    v: np.ndarray | None = None,
    offset: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    y: np.ndarray | None = None,
    product_length: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return y and Xᵀy for one vector, for which padding to a cache line would be wasteful."""
    v, offset, weights, y = (
        None if operand is None else np.asarray(operand, FLOAT64).ravel()
        for operand in (v, offset, weights, y)
    )
    y, product = np.empty(x.shape[0]) if y is None else y, np.zeros(product_length)
    call_kernel("multiply_csr_vector", *_convert_arrays(x), v, offset, weights, y, product)
    return y[:, None], product[:, None]


def matmat(x: CompressedMatrix, v: np.ndarray, offset: np.ndarray, out: np.ndarray) -> None:
    """Compute out = X v - offset, for `out` in C order."""
    (n, k), (data, indices, indptr) = out.shape, _convert_arrays(x, v.dtype)
    if k == 1:
        out[...] = _multiply_vector(x, v=v, offset=offset)[0]
        return
    padded_v, padded_offset = pad_rows(v, v.dtype), pad_rows(offset[None], v.dtype)
    # Vector stores overrun into the following rows, so the last rows go through a padded buffer.
    split = max(n - 8, 0)
    last_rows = np.empty((n - split, padded_v.shape[1]), v.dtype)
    for row_indptr, scores in (indptr[: split + 1], out[:split]), (indptr[split:], last_rows):
        operands = data, indices, row_indptr, padded_v, padded_offset, None
        call_kernel("multiply_csr", *operands, scores, last_rows[:0], last_rows[:0], None)
    out[split:] = last_rows[:, :k]


def matmat_csc(x: CompressedMatrix, v: np.ndarray, offset: np.ndarray, out: np.ndarray) -> bool:
    """Compute out = X v - offset for X in CSC format and `out` in C order, on all threads.

    Returns False, with `out` undefined, if X should be converted to CSR instead: its rows are
    long, or its indices are out of order or out of range.
    """
    (n, d), k, (data, indices, indptr) = x.shape, v.shape[1], _convert_arrays(x)
    nnz = int(indptr[-1])
    is_valid = len(indptr) == d + 1 and indptr[0] == 0 and not (indptr[1:] < indptr[:-1]).any()
    if not (is_valid and 0 < nnz <= min(len(data), len(indices), MAX_CSC_ROW_LENGTH * n) and k):
        return False
    target = get_target_parameters()
    padded_v = pad_rows(v, FLOAT64, target.register_bytes)
    initial_row = pad_rows(-offset[None], FLOAT64, target.register_bytes)
    # Each block of rows visits every column, so it should average several non-zeros per column.
    block_rows = max(target.l2_block_bytes // initial_row.nbytes, 8 * d * n // nnz, 1)
    worker_count = 1 if (nnz + 4 * n) * k < MIN_THREADED_FLOPS else min(get_thread_count(), n)

    def multiply_rows(worker: int) -> int:
        start, stop = n * worker // worker_count, n * (worker + 1) // worker_count
        block = allocate_aligned((min(block_rows, stop - start), padded_v.shape[1]), FLOAT64)
        operands = data, indices, indptr, padded_v, initial_row
        cursors = np.empty(d, np.int64)
        return call_kernel("multiply_csc", *operands, start, cursors, block, out[start:stop])

    return sum(map_in_order(multiply_rows, range(worker_count), worker_count)) == nnz


def normal_matmat(
    x: CompressedMatrix, weights: np.ndarray | None, v: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return Xᵀy and the column sums of y = weights (X v - offset), reading X once."""
    d, k = v.shape
    if k == 1:
        y, product = _multiply_vector(x, v=v, offset=offset, weights=weights, product_length=d)
        return product, y.sum(axis=0)
    padded_v, padded_offset = pad_rows(v, v.dtype), pad_rows(offset[None], v.dtype)
    (product, flushed), sums = _allocate_accumulators(x, padded_v), np.zeros(padded_v.shape[1])
    operands = *_convert_arrays(x, v.dtype), padded_v, padded_offset, to_float64(weights)
    call_kernel("multiply_csr", *operands, product[:0], product, flushed, sums)
    product[: len(flushed)] += flushed
    return product[:, :k], sums[:k]


def rmatmat(x: CompressedMatrix, y: np.ndarray) -> np.ndarray:
    """Return Xᵀy."""
    if y.shape[1] == 1:
        return _multiply_vector(x, y=y, product_length=x.shape[1])[1]
    padded_y = pad_rows(y, y.dtype)
    product, flushed = _allocate_accumulators(x, padded_y)
    call_kernel("multiply_csr_transposed", *_convert_arrays(x, y.dtype), padded_y, product, flushed)
    product[: len(flushed)] += flushed
    return product[:, : y.shape[1]]


def compute_column_sums(x: CompressedMatrix, weights: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return four sums over each column's non-zeros, with shape (4, n_features).

    They are Σ [w > 0], Σ w, Σ w (x - shift) and Σ w (x - shift)².
    """
    out, dense_row = np.zeros((len(shift), 4)), np.zeros(len(shift))
    operands = *_convert_arrays(x), to_float64(weights), to_float64(shift)
    call_kernel("add_csr_column_sums", *operands, dense_row, out)
    return out.T


def add_scatter(out: np.ndarray, x: CompressedMatrix, weights: np.ndarray | None) -> np.ndarray:
    """Add XᵀWX to `out` and return the weighted column sums. Suits rows with few non-zeros."""
    sums = np.zeros(x.shape[1])
    call_kernel("add_csr_scatter", *_convert_arrays(x), to_float64(weights), out, sums)
    return sums
