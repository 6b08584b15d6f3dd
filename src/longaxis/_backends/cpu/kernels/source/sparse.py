"""Products of a sparse matrix, given as (data, indices, indptr), with a few vectors.

Indices are cast to uint64, which spares Numba's test for negative ones.
"""

import numpy as np

from longaxis._backends.cpu.kernels.abi import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_SUM_LENGTH,
    SPARSE_DTYPES,
)
from longaxis._backends.cpu.kernels.source.simd import (
    accumulate,
    broadcast,
    copy_rows,
    export,
    fma,
    get_lane_count,
    get_zero_register,
    jit,
    load,
    store,
)

# Field 0 is the data's dtype, field 1 the index dtype and field 2 the compute dtype.
MATRIX = "{0}[:] {1}[:] {1}[:]"
VARIANTS = [(data, index, dtype) for data, dtype in SPARSE_DTYPES for index in INDEX_DTYPES]
FLOAT64_VARIANTS = [variant for variant in VARIANTS if variant[2] == "f8"]


@jit
def _flush_partial_sums(
    indices: np.ndarray, indptr: np.ndarray, i: int, product: np.ndarray, flushed: np.ndarray
) -> None:
    """For one row `i` in 256, move the sums of its columns from `product` to `flushed`.

    A hash selects the rows, so that no pattern in the data lets a column avoid them all.
    """
    hashed = np.uint64(i + 1) * np.uint64(0x9E3779B97F4A7C15)
    hashed = (hashed ^ hashed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    if hashed >> np.uint64(56) == 0:
        width = product.shape[1]
        for p in range(indptr[i], indptr[i + 1]):
            start = indices[p] * width
            for offset in range(start, start + width, get_lane_count(product)):
                accumulate(flushed, offset, load(product, offset, product))
                store(product, offset, broadcast(0, product))


@export(MATRIX + " {2}[:,:] {2}[:,:] f8[:] {2}[:,:] {2}[:,:] {2}[:,:] f8[:]", VARIANTS)
def multiply_csr(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    v: np.ndarray,
    offset: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    product: np.ndarray,
    flushed: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write y = X v - offset to `scores`, or if that is empty add Xᵀ(weights y) to `product`."""
    width, one, two, zero = v.shape[1], np.uint64(1), np.uint64(2), broadcast(0, v)
    for i in range(len(indptr) - 1):
        start, stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        for j in range(0, width, get_lane_count(v)):
            y, p = zero, start
            while p + one < stop:
                even, odd, limit = zero, zero, min(p + np.uint64(MAX_SUM_LENGTH), stop)
                while p + one < limit:
                    even = fma(broadcast(data[p], v), load(v, indices[p] * width + j, v), even)
                    v_row = load(v, indices[p + one] * width + j, v)
                    odd = fma(broadcast(data[p + one], v), v_row, odd)
                    p += two
                y += even + odd
            if p < stop:
                y = fma(broadcast(data[p], v), load(v, indices[p] * width + j, v), y)
            y -= load(offset, j, v)
            if len(scores):
                store(scores, i * scores.shape[1] + j, y)
                continue
            if len(weights):
                y *= broadcast(weights[i], v)
            accumulate(sums, j, y)
            for q in range(start, stop):
                index = indices[q] * width + j
                store(product, index, fma(broadcast(data[q], v), y, load(product, index, v)))
        if len(flushed):
            _flush_partial_sums(indices, indptr, i, product, flushed)


@export(MATRIX + " {2}[:,:] {2}[:,:] {2}[:,:]", VARIANTS)
def multiply_csr_transposed(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    y: np.ndarray,
    product: np.ndarray,
    flushed: np.ndarray,
) -> None:
    """Add Xᵀy to `product`."""
    width = y.shape[1]
    for i in range(len(y)):
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            value, start = broadcast(data[p], y), indices[p] * width
            for j in range(0, width, get_lane_count(y)):
                total = fma(value, load(y, i * width + j, y), load(product, start + j, y))
                store(product, start + j, total)
        if len(flushed):
            _flush_partial_sums(indices, indptr, i, product, flushed)


@export(MATRIX + " f8[:] f8[:] f8[:] f8[:] f8[:]", FLOAT64_VARIANTS)
def multiply_csr_vector(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    v: np.ndarray,
    offset: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    product: np.ndarray,
) -> None:
    """Compute y = weights (X v - offset) unless `v` is empty, and add Xᵀy unless `product` is."""
    for i in range(len(indptr) - 1):
        start, stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        if len(v):
            score = -offset[0]
            for p in range(start, stop):
                score += data[p] * v[np.uint64(indices[p])]
            y[i] = score * weights[i] if len(weights) else score
        if len(product):
            score = y[i]
            for p in range(start, stop):
                product[np.uint64(indices[p])] += data[p] * score


@jit
def _accumulate_csc_block(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    v: np.ndarray,
    rows: tuple[int, int],
    cursors: np.ndarray,
    block: np.ndarray,
) -> int:
    """Add X v for `rows`, a (first row, row count), to `block`. Return the entries consumed."""
    (first_row, row_count), width, register = rows, v.shape[1], get_zero_register(v)
    consumed = 0
    for j in range(len(cursors)):
        p, stop = cursors[j], indptr[j + 1]
        while p < stop:
            i = indices[np.uint64(p)] - first_row
            if not 0 <= i < row_count:
                break
            value = broadcast(data[np.uint64(p)], register)
            for c in range(0, width, get_lane_count(register)):
                total = load(block, i * width + c, register)
                store(block, i * width + c, fma(value, load(v, j * width + c, register), total))
            p += 1
        consumed += p - cursors[j]
        cursors[j] = p
    return consumed


@export(
    MATRIX + " f8[:,:] f8[:,:] i8 i8[:] f8[:,:] {2}[:,:]",
    [(data, index, out) for data, index, _ in FLOAT64_VARIANTS for out in FLOAT_DTYPES],
)
def multiply_csc(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    v: np.ndarray,
    initial_row: np.ndarray,
    first_row: int,
    cursors: np.ndarray,
    block: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write the rows of X v + initial_row from `first_row` on to `out`, one `block` at a time.

    Returns the number of entries consumed. Each is consumed only by the block that holds its row,
    so unsorted or invalid indices make the count too small but never write out of bounds.
    """
    width, register, consumed = v.shape[1], get_zero_register(v), 0
    for j in range(len(cursors)):
        low, high = np.int64(indptr[j]), np.int64(indptr[j + 1])
        while first_row and low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if indices[middle] < first_row else (low, middle)
        cursors[j] = low
    for start in range(0, len(out), len(block)):
        row_count = min(len(block), len(out) - start)
        for i in range(row_count):
            for c in range(0, width, get_lane_count(register)):
                store(block, i * width + c, load(initial_row, c, register))
        rows = first_row + start, row_count
        consumed += _accumulate_csc_block(data, indices, indptr, v, rows, cursors, block)
        copy_rows(block, (row_count, out.shape[1]), out, start * out.shape[1])
    return consumed


@export(MATRIX + " f8[:] f8[:] f8[:] f8[:,:]", FLOAT64_VARIANTS)
def add_csr_column_sums(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    weights: np.ndarray,
    shift: np.ndarray,
    dense_row: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add [w > 0], w, w (x - shift) and w (x - shift)² of each non-zero to its row of `out`."""
    for i in range(len(indptr) - 1):
        start, stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        # Duplicate entries must be added before they are squared.
        for p in range(start, stop):
            dense_row[np.uint64(indices[p])] += data[p]
        for p in range(start, stop):
            j = np.uint64(indices[p])
            if dense_row[j] != 0:
                value, dense_row[j] = dense_row[j] - shift[j], 0
                out[j, 0] += weights[i] > 0
                out[j, 1] += weights[i]
                out[j, 2] += weights[i] * value
                out[j, 3] += weights[i] * value * value


@export(MATRIX + " f8[:] f8[:,:] f8[:]", FLOAT64_VARIANTS)
def add_csr_scatter(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add XᵀWX to `out`, one pair of non-zeros at a time, and the weighted rows to `sums`."""
    for i in range(len(indptr) - 1):
        start, stop = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        for p in range(start, stop):
            j, value = np.uint64(indices[p]), data[p] * (weights[i] if len(weights) else 1.0)
            sums[j] += value
            for q in range(start, stop):
                out[j, np.uint64(indices[q])] += value * data[q]
