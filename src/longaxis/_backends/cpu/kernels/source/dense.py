"""Products, scatter matrices and column sums of a dense matrix in any memory order.

They form one module so that the library holds one copy of `pack_strip` for each dtype.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types

from longaxis._backends.cpu.kernels.abi import (
    CACHE_LINE_BYTES,
    COLUMN_DTYPES,
    DENSE_DTYPES,
    FLOAT64_LANES,
    MAX_GROUP_COLUMNS,
)
from longaxis._backends.cpu.kernels.source.simd import (
    INT32,
    TARGET,
    Emitter,
    Lowering,
    VectorType,
    accumulate,
    broadcast,
    copy_rows,
    export,
    floor,
    fma,
    get_address,
    get_itemsize,
    get_lane_count,
    get_strides,
    intrinsic,
    jit,
    load,
    load_scalar,
    load_strided,
    lower,
    prefetch,
    sqrt,
    store,
)
from longaxis._backends.cpu.kernels.source.tiles import (
    TILE_BYTES,
    IntegerPair,
    get_max_load_offset,
    get_panel_pointers,
    get_row_pointers,
    get_tile_rows,
    multiply_half_tile,
    multiply_tile,
    pack_strip,
)

# (address, row count, column count, row stride, column stride)
type StridedMatrix = tuple[int, int, int, int, int]

L2_BLOCK_BYTES = TARGET.l2_block_bytes
# Columns of A per pass over C: few enough that their values, or their streams, stay in the cache.
CONTIGUOUS_DEPTH = 256
STRIDED_DEPTH = math.ceil(32 / TARGET.tile_rows) * TARGET.tile_rows
# A larger scatter matrix does not stay in the L2 cache, so its tiles are prefetched.
MAX_CACHED_SCATTER_COLUMNS = 192
# The norm of a quantized column. No value then overflows int16, nor any dot product int32.
QUANTIZED_NORM = 32000.0
# Values are converted to fixed point with 16 fractional bits before they are rounded.
FIXED_POINT_ONE = 65536


# Products with vectors


@jit
def _multiply_matrices(
    like: np.ndarray,
    outputs: tuple[IntegerPair, IntegerPair, IntegerPair],
    a: StridedMatrix,
    panels: np.ndarray,
    b: tuple[int, int, int, int],
    lookahead: IntegerPair,
) -> int:
    """Compute C = D + A B, and return the address up to which it has prefetched.

    - `outputs` is (C, D, a buffer for partial sums), each an (address, row stride) with the dtype
      of `like`.
    - `b` is (offset, column count, row stride, stride between tiles) within `panels`. A has the
      dtype of `panels`.
    - `lookahead` is (address, bytes per column of A and tile of rows) of memory to prefetch.

    Stores may overrun a row of C, so its columns are written from last to first.
    """
    (result, initial, partial), (prefetch_address, prefetch_step) = outputs, lookahead
    a_address, row_count, depth, row_stride, column_stride = a
    b_offset, k, b_stride, panel_stride = b
    itemsize, c_itemsize = get_itemsize(panels), get_itemsize(like)
    width, max_depth = TILE_BYTES // itemsize, CONTIGUOUS_DEPTH
    if column_stride != 1:
        max_depth = STRIDED_DEPTH
    for start in range(0, depth, max_depth):
        count = min(max_depth, depth - start)
        c_address, c_stride = result if start + max_depth >= depth else partial
        d_address, d_stride = partial if start else initial
        for i in range(0, row_count, get_tile_rows(panels)):
            address = a_address + (i * row_stride + start * column_stride) * itemsize
            rows = get_row_pointers(address, row_stride, row_count - i, panels)
            ahead = prefetch_address, prefetch_step
            if column_stride != 1 and prefetch_step == 0:
                ahead = address + 3 * CACHE_LINE_BYTES, column_stride * itemsize
            for j in range((k - 1) // width * width, -1, -width):
                c = c_address + (i * c_stride + j) * c_itemsize, c_stride
                d = d_address + (i * d_stride + j) * c_itemsize, d_stride
                offset = b_offset + j // width * panel_stride + start * b_stride
                panel, remaining = (get_address(panels, offset), b_stride), row_count - i
                if k - j <= width // 2:
                    multiply_half_tile(
                        like, c, d, remaining, rows, column_stride, panel, count, ahead, (0, 0)
                    )
                else:
                    multiply_tile(
                        like, c, d, remaining, rows, column_stride, panel, count, ahead, (0, 0)
                    )
            prefetch_address += prefetch_step * count
    return prefetch_address


@jit
def _weight_scores(
    source: np.ndarray, shape: IntegerPair, weights: np.ndarray, out: np.ndarray, sums: np.ndarray
) -> None:
    """Write the leading `shape` of `source` times `weights` to `out`, and add its column sums."""
    (row_count, column_count), (row_stride, column_stride) = shape, get_strides(source)
    max_offset = get_max_load_offset(source, get_lane_count(out))
    for j in range(0, column_count, get_lane_count(out)):
        # Short partial sums limit the rounding error of float32.
        for start in range(0, row_count, 32):
            total = broadcast(0, out)
            for i in range(start, min(start + 32, row_count)):
                offset = i * row_stride + j * column_stride
                if offset <= max_offset:
                    values = load(source, offset, out)
                else:
                    values = load_strided(source, offset, column_stride, column_count - j, out)
                if len(weights):
                    values *= broadcast(weights[i], out)
                store(out, i * out.shape[1] + j, values)
                total += values
            accumulate(sums, j, total)


@jit
def _multiply_block(
    a: StridedMatrix,
    first_row: int,
    lookahead: IntegerPair,
    operands: tuple[np.ndarray, np.ndarray, np.ndarray],
    block_scores: np.ndarray,
    scores: np.ndarray,
    product: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Do the work of `multiply_dense` for rows that already have the compute dtype."""
    (address, row_count, d, row_stride, column_stride), (panels, bias, weights) = a, operands
    k, width, panel_width = scores.shape[1], block_scores.shape[1], panels.shape[2]
    buffer = get_address(block_scores, 0), width
    # Vector stores overrun a row, which must not happen at the end of `scores`.
    is_last = (len(scores) - first_row - row_count) * k < get_lane_count(scores)
    for j in range((k - 1) // MAX_GROUP_COLUMNS * MAX_GROUP_COLUMNS, -1, -MAX_GROUP_COLUMNS):
        count, ahead = min(MAX_GROUP_COLUMNS, k - j), lookahead
        if len(panels):
            result = buffer if len(sums) or is_last else (get_address(scores, first_row * k + j), k)
            outputs = result, (get_address(bias, j), 0), buffer
            b = j * d, count, panel_width, panel_width * d
            ahead = _multiply_matrices(scores, outputs, a, panels, b, ahead), ahead[1]
        if len(sums):
            source = block_scores[:, :] if len(panels) else scores[first_row:, j:]
            _weight_scores(source, (row_count, count), weights[first_row:], block_scores, sums[j:])
            result = get_address(product, j), product.shape[1]
            transposed = address, d, row_count, column_stride, row_stride
            b = 0, count, width, TILE_BYTES // get_itemsize(scores)
            _multiply_matrices(
                product, (result, result, result), transposed, block_scores, b, ahead
            )
        elif is_last:
            copy_rows(block_scores, (row_count, count), scores, first_row * k + j)


@export(
    "{0}[:,:] {1}[:,:] {1}[:,:] {1}[:,:,:] {1}[:] f8[:] {1}[:,:] {1}[:,:] f8[:,:] f8[:]",
    DENSE_DTYPES,
)
def multiply_dense(
    x: np.ndarray,
    column_transform: np.ndarray,
    staging: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    weights: np.ndarray,
    block_scores: np.ndarray,
    scores: np.ndarray,
    product: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Compute y = X V + bias, then Xᵀ(weights y), in blocks of `len(block_scores)` rows.

    V is packed in `panels`; if that is empty, y is read from `scores`. Xᵀy and the column sums of
    y are added to `product` and `sums`; if those are empty, y is written to `scores`. Unless
    `staging` is empty, each block of X is first converted and shifted into it.
    """
    (n, d), (row_stride, column_stride), block_rows = x.shape, get_strides(x), len(block_scores)
    prefetch_step, product_count = 0, (len(panels) > 0) + (len(sums) > 0)
    if column_stride == 1 and row_stride < 2 * d:
        prefetch_step = get_tile_rows(scores) * get_itemsize(x) // product_count
    for start in range(0, n, block_rows):
        row_count, width = min(block_rows, n - start), staging.shape[1]
        a = get_address(x, start * row_stride), row_count, d, row_stride, column_stride
        if len(staging):
            identity = sums[:0], sums[:0]
            for j in range(0, d, get_lane_count(staging)):
                pack_strip(
                    x, (start, row_count), j, identity, column_transform, staging, (j, width)
                )
            a = get_address(staging, 0), row_count, d, width, 1
        lookahead = get_address(x, (start + block_rows) * row_stride), prefetch_step
        operands = panels, bias, weights
        _multiply_block(a, start, lookahead, operands, block_scores, scores, product, sums)


# Scatter matrices


@jit
def _add_packed_scatter(
    panels: np.ndarray,
    shape: IntegerPair,
    scales: np.ndarray,
    lookahead: IntegerPair,
    out: np.ndarray,
) -> None:
    """Add the lower triangle of the scatter matrix of `panels` to `out`.

    `shape` is (packed rows, columns). `lookahead` is (address, bytes per packed row) of the rows
    to prefetch meanwhile. `scales` holds each column's quantization step, for integer panels.
    """
    (depth, d), (prefetch_address, row_bytes) = shape, lookahead
    width, tile_rows = TILE_BYTES // get_itemsize(panels), get_tile_rows(panels)
    panel_stride, out_stride = panels.shape[1] * width, out.shape[1]
    prefetch_step = -(-row_bytes // max(1, d * (d + width) // (2 * width * tile_rows)))
    block_columns = L2_BLOCK_BYTES // (depth * get_itemsize(panels) * tile_rows) * tile_rows
    for start in range(0, d, block_columns):
        stop = min(d, start + block_columns)
        for j in range(0, stop, width):
            b = get_address(panels, j // width * panel_stride), width
            for i in range(max(start, j), stop, tile_rows):
                c = get_address(out, i * out_stride + j), out_stride
                if d > MAX_CACHED_SCATTER_COLUMNS:
                    for row in range(tile_rows):
                        for column in range(0, width, FLOAT64_LANES):
                            prefetch(c[0] + 8 * (row * out_stride + column))
                rows = get_panel_pointers(panels, panel_stride, i)
                ahead = prefetch_address, prefetch_step
                factors = get_address(scales, i), get_address(scales, j)
                if min(i + tile_rows, stop) - j <= width // 2:
                    multiply_half_tile(out, c, c, stop - i, rows, width, b, depth, ahead, factors)
                else:
                    multiply_tile(out, c, c, stop - i, rows, width, b, depth, ahead, factors)
                prefetch_address += prefetch_step * depth


@jit
def _get_lookahead(x: np.ndarray, first_row: int, rows_per_step: int) -> IntegerPair:
    """Return (address, bytes per step) for prefetching, with no step unless rows are adjacent."""
    row_stride, column_stride = get_strides(x)
    row_bytes = x.strides[0] if column_stride == 1 and row_stride < 2 * x.shape[1] else 0
    return get_address(x, 0) + first_row * row_bytes, rows_per_step * row_bytes


@export("{0}[:,:] f8[:] f8[:] {1}[:,:] {1}[:,:,:] f8[:] f8[:,:]", DENSE_DTYPES)
def add_dense_scatter(
    x: np.ndarray,
    row_shifts: np.ndarray,
    row_factors: np.ndarray,
    column_transform: np.ndarray,
    panels: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the scatter matrix of the transformed rows to `out`, and their sums to `sums`."""
    (n, d), panel_rows, width = x.shape, panels.shape[1], TILE_BYTES // get_itemsize(panels)
    row_transform = row_shifts, row_factors
    for start in range(0, n, panel_rows - 1):
        rows = start, min(panel_rows - 1, n - start)
        for j in range(0, d, get_lane_count(panels)):
            layout = j // width * panel_rows * width + j % width, width
            total = pack_strip(x, rows, j, row_transform, column_transform, panels, layout)
            accumulate(sums, j, total)
        lookahead = _get_lookahead(x, start + rows[1], 1)
        _add_packed_scatter(panels, (rows[1], d), sums, lookahead, out)


@intrinsic
def _store_rounded_pair(
    _: object,
    panels: types.Array,
    offset: types.Integer,
    a: VectorType,
    b: VectorType,
    counter: types.Integer,
) -> Lowering:
    """Round two fixed-point rows at random, and store them as the halves of each int32."""

    def generate(emit: Emitter, *args: ir.Value) -> None:
        array, offset, low, high, counter = args
        builder, words = emit.builder, ir.VectorType(INT32, a.lanes)
        noise = emit.broadcast(builder.trunc(counter, INT32), a.lanes)
        noise = builder.add(noise, words(list(range(a.lanes))))
        for multiplier in 0x1ED558CD, 0x45D9F3B5, 0x2C1B3C6D:
            noise = builder.mul(noise, words(multiplier))
            noise = builder.xor(noise, builder.lshr(noise, words(15)))
        low = builder.add(builder.fptosi(low, words), builder.and_(noise, words(0xFFFF)))
        high = builder.add(builder.fptosi(high, words), builder.lshr(noise, words(16)))
        pair = builder.or_(builder.lshr(low, words(16)), builder.and_(high, words(-0x10000)))
        emit.store(emit.get_element_pointer(panels, array, offset), pair)

    return lower(types.void(panels, types.int64, a, b, types.int64), generate)


@jit
def _quantize_strip(
    strip: np.ndarray,
    shape: IntegerPair,
    grid: np.ndarray,
    counters: IntegerPair,
    outputs: tuple[np.ndarray, np.ndarray],
    panels: np.ndarray,
    offset: int,
) -> bool:
    """Write the leading `shape` of `strip` to `panels` as int16, in multiples of a step.

    `outputs` receives each column's step and, given a `grid`, the exact sum of its multiples.
    `counters` is the (start, row stride) of the random number generator's counter. Returns False
    if the values are too large, or are not on a given `grid`. The last three rows are workspace.
    """
    (row_count, column_count), last_row, lanes = shape, len(strip) - 1, get_lane_count(strip)
    steps, sums = outputs
    total = squares = fractions = squared_errors = zero = broadcast(0, strip)
    inverse_step, tolerance = (grid[0], grid[1]) if len(grid) else (1.0, 0.0)
    for i in range(row_count):
        values = load(strip, i * lanes, strip)
        if len(grid):
            values *= broadcast(inverse_step, strip)
            rounded = floor(values + broadcast(0.5, strip))
            # Unlike the squared errors, the fractions cannot underflow to zero.
            fractions += values - floor(values)
            squared_errors = fma(values - rounded, values - rounded, squared_errors)
            values = rounded
            total += values
            store(strip, i * lanes, values)
        squares = fma(values, values, squares)
    if len(grid):
        store(sums, 0, total)
    store(strip, (last_row - 2) * lanes, squared_errors)
    store(strip, (last_row - 1) * lanes, fractions)
    store(strip, last_row * lanes, squares)
    for j in range(column_count):
        squared_norm = strip[last_row, j]
        is_close = strip[last_row - 2, j] < tolerance * tolerance * squared_norm
        # The added constant covers squares that underflowed.
        norm = sqrt(squared_norm + 1e-30)
        max_norm = QUANTIZED_NORM if len(grid) else 1e18
        if not (norm < max_norm and (is_close or strip[last_row - 1, j] == 0)):
            return False
        strip[last_row, j] = FIXED_POINT_ONE * (1 if len(grid) else QUANTIZED_NORM / norm)
        steps[j] = FIXED_POINT_ONE / strip[last_row, j] / inverse_step
    store(strip, row_count * lanes, zero)
    factor = load(strip, last_row * lanes, strip)
    for i in range(0, row_count, 2):
        a, b = load(strip, i * lanes, strip), load(strip, (i + 1) * lanes, strip)
        counter = counters[0] + i * counters[1]
        pair_offset = offset + i // 2 * (TILE_BYTES // 4)
        _store_rounded_pair(panels, pair_offset, a * factor, b * factor, counter)
    return True


@export(
    "{0}[:,:] f8[:] f8[:] {1}[:,:] {1}[:,:] i4[:,:,:] f8[:] f8[:] f8[:] f8[:] i8 f8[:] f8[:,:]",
    DENSE_DTYPES if TARGET.has_integer_products else (),
)
def add_integer_scatter(
    x: np.ndarray,
    row_shifts: np.ndarray,
    row_factors: np.ndarray,
    column_transform: np.ndarray,
    strip: np.ndarray,
    panels: np.ndarray,
    steps: np.ndarray,
    block_sums: np.ndarray,
    grid: np.ndarray,
    step_squares: np.ndarray,
    seed: int,
    sums: np.ndarray,
    out: np.ndarray,
) -> int:
    """Do as `add_dense_scatter`, with int16 products: exact, and twice as many per instruction.

    `grid` is (1 / step, tolerance). In each block of rows, each column must be a multiple of that
    step, up to an error of `tolerance` times its norm.

    If `grid` is empty, each block quantizes each column with its own step, and `step_squares`
    records the largest squared step. Rounding is then stochastic, so that its errors are unbiased
    and independent of the data.

    Returns the number of rows added, which stops before the first block that cannot be quantized.
    """
    (n, d), panel_rows, width = x.shape, panels.shape[1], TILE_BYTES // 4
    lanes, row_transform = get_lane_count(strip), (row_shifts, row_factors)
    for start in range(0, n, 2 * panel_rows - 2):
        row_count = min(2 * panel_rows - 2, n - start)
        rows = start, row_count
        for j in range(0, d, lanes):
            total = pack_strip(x, rows, j, row_transform, column_transform, strip, (0, lanes))
            store(block_sums, j, total)
            shape = row_count, min(lanes, d - j)
            counters = seed + start * len(steps) + j, len(steps)
            offset = j // width * panel_rows * width + j % width
            outputs = steps[j:], block_sums[j:]
            if not _quantize_strip(strip, shape, grid, counters, outputs, panels, offset):
                return start
        for j in range(d):
            sums[j] += block_sums[j] * (steps[j] if len(grid) else 1)
        for j in range(len(step_squares)):
            step_squares[j] = max(step_squares[j], steps[j] * steps[j])
        lookahead = _get_lookahead(x, start + row_count, 2)
        _add_packed_scatter(panels, ((row_count + 1) // 2, d), steps, lookahead, out)
    return n


# Columns


@export("{0}[:,:] f8[:] f8[:] f8[:,:]", [pair for pair in DENSE_DTYPES if pair[1] == "f8"])
def add_dense_column_sums(
    x: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray
) -> None:
    """Add Σ w (x - shift) and Σ w (x - shift)² to the two rows of `out`."""
    (n, d), (row_stride, column_stride) = x.shape, get_strides(x)
    max_offset = get_max_load_offset(x, FLOAT64_LANES)
    block_rows = 512 if column_stride != 1 else max(8, 2048 // d)
    prefetch_distance = block_rows * row_stride if column_stride == 1 else 64
    for start in range(0, n, block_rows):
        for j in range(0, d, FLOAT64_LANES):
            column_shift, sums, squares = load(shift, j, out), broadcast(0, out), broadcast(0, out)
            for i in range(start, min(start + block_rows, n)):
                offset = i * row_stride + j * column_stride
                prefetch(get_address(x, offset + prefetch_distance))
                if offset <= max_offset:
                    values = load(x, offset, out) - column_shift
                else:
                    values = load_strided(x, offset, column_stride, d - j, out) - column_shift
                weighted = values * broadcast(weights[i], out) if len(weights) else values
                sums, squares = sums + weighted, fma(weighted, values, squares)
            accumulate(out, j, sums)
            accumulate(out, len(shift) + j, squares)


@export("{0}[:] i8[:,:] i8 i8 i8 {1}[:]", COLUMN_DTYPES)
def gather_columns(
    like: np.ndarray,
    descriptors: np.ndarray,
    first_row: int,
    row_count: int,
    first_column: int,
    out: np.ndarray,
) -> None:
    """Copy columns to the flat column-major `out`. A descriptor is (index, address, stride)."""
    for j in range(len(descriptors)):
        start = (descriptors[j, 0] - first_column) * row_count
        address, stride = descriptors[j, 1], descriptors[j, 2]
        # The first branch lets LLVM vectorize the common case.
        if stride == 1:
            for i in range(row_count):
                out[np.uint64(start + i)] = load_scalar(address, first_row + i, like)
        else:
            for i in range(row_count):
                out[np.uint64(start + i)] = load_scalar(address, (first_row + i) * stride, like)
