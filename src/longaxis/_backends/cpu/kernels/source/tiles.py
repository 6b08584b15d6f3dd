"""The innermost product, a tile of sums held in registers, and the packing of its operands."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from longaxis._backends.cpu.kernels.source.simd import (
    INT32,
    INT64,
    TARGET,
    Emitter,
    Lowering,
    Vector,
    VectorType,
    broadcast,
    fma,
    get_address,
    get_lane_count,
    get_strides,
    intrinsic,
    jit,
    load,
    load_strided,
    lower,
    prefetch,
    store,
    transpose,
)

TILE_BYTES = TARGET.tile_bytes
_INTEGER_PAIR = types.UniTuple(types.int64, 2)

type IntegerPair = tuple[int, int]
# (shift, factor) for each row. An empty array means no shift or no factor.
type RowTransform = tuple[np.ndarray, np.ndarray]


def _count_tile_rows(dtype: types.Type) -> int:
    return TARGET.integer_tile_rows if dtype == types.int32 else TARGET.tile_rows


def _make_row_pointers_type(dtype: types.Type) -> types.UniTuple:
    return types.UniTuple(types.CPointer(dtype), _count_tile_rows(dtype))


@intrinsic
def get_tile_rows(_: object, like: types.Array) -> Lowering:
    return lower(types.int64(like), lambda *_: INT64(_count_tile_rows(like.dtype)))


@intrinsic
def get_row_pointers(
    _: object,
    address: types.Integer,
    row_stride: types.Integer,
    row_count: types.Integer,
    like: types.Array,
) -> Lowering:
    """Return a tile's rows in a strided matrix. Those past `row_count` repeat the last."""
    result = _make_row_pointers_type(like.dtype)

    def generate(emit: Emitter, *args: ir.Value) -> ir.Value:
        address, row_stride, row_count, _ = args
        first = emit.to_pointer(address, like.dtype)
        pointers = emit.get_strided_pointers(first, row_stride, row_count, len(result))
        return emit.context.make_tuple(emit.builder, result, pointers)

    return lower(result(types.int64, types.int64, types.int64, like), generate)


@intrinsic
def get_panel_pointers(
    _: object, panels: types.Array, panel_stride: types.Integer, first_column: types.Integer
) -> Lowering:
    """Return consecutive columns of packed panels, as the rows of a tile."""
    result = _make_row_pointers_type(panels.dtype)
    width = VectorType(panels.dtype, TILE_BYTES).lanes

    def generate(emit: Emitter, array: ir.Value, stride: ir.Value, first: ir.Value) -> ir.Value:
        builder = emit.builder

        def get_column_pointer(column: ir.Value) -> ir.Value:
            panel = emit.get_element_pointer(panels, array, builder.urem(column, INT64(width)))
            return emit.advance(panel, builder.udiv(column, INT64(width)), stride)

        # Groups of this many columns never straddle two panels, so they share a base register.
        group = np.gcd(width, len(result)).item()
        pointers = [
            builder.gep(get_column_pointer(builder.add(first, INT64(i))), [INT64(j)])
            for i in range(0, len(result), group)
            for j in range(group)
        ]
        return emit.context.make_tuple(builder, result, pointers)

    return lower(result(panels, types.int64, types.int64), generate)


def _multiply_add(emit: Emitter, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """Return a * b + total. An int32 lane holds two int16 values, whose products are added."""
    if total.type.element != INT32:
        return emit.call("fmuladd", a, b, total)
    # LLVM matches this pattern to vpmaddwd or vpdpwssd.
    builder, count = emit.builder, 2 * total.type.count
    narrow, wide = ir.VectorType(ir.IntType(16), count), ir.VectorType(INT32, count)
    products = builder.mul(*(builder.sext(builder.bitcast(x, narrow), wide) for x in (a, b)))
    even, odd = (emit.shuffle(products, products, range(i, count, 2)) for i in (0, 1))
    return builder.add(total, builder.add(even, odd))


def _define_tile(width_bytes: int) -> Callable[..., None]:
    """Return an intrinsic that computes C = D + A B for one tile `width_bytes` wide.

    Its parameters, with strides in elements:

    - `like`: an array of C's dtype.
    - `c`, `d`, `b`: (address, row stride). Only `row_count` rows of C and D are accessed.
    - `a_rows`: a pointer to each row of A. Its `depth` columns are `a_stride` apart.
    - `lookahead`: (address, bytes per column of A) of memory to prefetch meanwhile.
    - `scales`: the addresses of float64 factors for the rows and the columns of A B. They apply
      only if A and B hold pairs of integers.
    """

    def multiply_tile(
        _: object,
        like: types.Array,
        c: types.BaseTuple,
        d: types.BaseTuple,
        row_count: types.Integer,
        a_rows: types.UniTuple,
        a_stride: types.Integer,
        b: types.BaseTuple,
        depth: types.Integer,
        lookahead: types.BaseTuple,
        scales: types.BaseTuple,
    ) -> Lowering:
        dtype = a_rows.dtype.dtype
        lanes, is_integer = VectorType(dtype, width_bytes).lanes, dtype == types.int32
        # Unrolling a floating-point tile of one cache line makes its addresses spill.
        unroll_count = 2 if is_integer or width_bytes > 64 else 1

        def generate(emit: Emitter, _: ir.Value, *args: ir.Value) -> None:
            c, d, row_count, a_rows, a_stride, b, depth, lookahead, scales = args
            builder, rows = emit.builder, emit.unpack(a_rows)

            def get_row(matrix: ir.Value, i: ir.Value | int, element: types.Type) -> ir.Value:
                address, row_stride = emit.unpack(matrix)
                return emit.advance(emit.to_pointer(address, element), i, row_stride)

            zero = ir.VectorType(rows[0].type.pointee, lanes)(None)
            totals = [cgutils.alloca_once_value(builder, zero) for _ in rows]
            prefetch_address, prefetch_step = emit.unpack(lookahead)
            with emit.loop(depth, unroll_count) as index:
                emit.prefetch(builder.add(prefetch_address, builder.mul(index, prefetch_step)))
                b_row = emit.load(get_row(b, index, dtype), lanes)
                for row, total in zip(rows, totals, strict=True):
                    a_value = emit.broadcast(
                        builder.load(emit.advance(row, index, a_stride)), lanes
                    )
                    builder.store(_multiply_add(emit, a_value, b_row, builder.load(total)), total)
            row_scales, column_scales = (
                emit.to_pointer(x, like.dtype) for x in emit.unpack(scales)
            )
            for i, total in enumerate(totals):
                with builder.if_then(builder.icmp_signed("<", INT64(i), row_count), likely=True):
                    product = emit.convert(builder.load(total), dtype, like.dtype)
                    if is_integer:
                        row_scale = builder.load(builder.gep(row_scales, [INT64(i)]))
                        product = builder.fmul(product, emit.load(column_scales, lanes))
                        product = builder.fmul(product, emit.broadcast(row_scale, lanes))
                    initial = emit.load(get_row(d, i, like.dtype), lanes)
                    emit.store(get_row(c, i, like.dtype), builder.fadd(initial, product))

        pair, integer = _INTEGER_PAIR, types.int64
        signature = types.void(
            like, pair, pair, integer, a_rows, integer, pair, integer, pair, pair
        )
        return lower(signature, generate)

    return intrinsic(multiply_tile)


multiply_tile, multiply_half_tile = _define_tile(TILE_BYTES), _define_tile(TILE_BYTES // 2)


@jit
def get_max_load_offset(x: np.ndarray, lanes: int) -> int:
    """Return the last offset at which a contiguous vector load stays within `x`.

    Such a load may run past the end of its row, into lanes that the caller ignores.
    """
    row_stride, column_stride = get_strides(x)
    if column_stride != 1:
        return -(2**62)
    return max(0, (len(x) - 1) * row_stride) + x.shape[1] - lanes


@jit
def _standardize_strip(
    source: np.ndarray,
    source_layout: IntegerPair,
    rows: IntegerPair,
    row_transform: RowTransform,
    column_transform: tuple[Vector, Vector],
    out: np.ndarray,
    out_layout: IntegerPair,
) -> Vector:
    (offset, row_stride), (out_offset, out_stride) = source_layout, out_layout
    (first_row, row_count), (row_shifts, row_factors) = rows, row_transform
    (shift, factor), total = column_transform, broadcast(0, out)
    for i in range(row_count):
        values = load(source, offset + i * row_stride, out)
        if len(row_shifts):
            values -= broadcast(row_shifts[np.uint64(first_row + i)], out)
        values = (values - shift) * factor
        if len(row_factors):
            row_factor = broadcast(row_factors[np.uint64(first_row + i)], out)
            values *= row_factor
            total = fma(values, row_factor, total)
        else:
            total += values
        store(out, out_offset + i * out_stride, values)
    return total


@jit
def pack_strip(
    x: np.ndarray,
    rows: IntegerPair,
    j: int,
    row_transform: RowTransform,
    column_transform: np.ndarray,
    out: np.ndarray,
    out_layout: IntegerPair,
) -> Vector:
    """Copy one vector's width of `x`, from column `j`, shifted and scaled. Return its column sums.

    `rows` is (first row, row count), and `out_layout` is (offset, row stride).
    """
    (first_row, row_count), (out_offset, out_stride) = rows, out_layout
    (row_stride, column_stride), lanes = get_strides(x), get_lane_count(out)
    offset, column_count = first_row * row_stride + j * column_stride, x.shape[1] - j
    shift = load(column_transform, j, out)
    transform = shift, load(column_transform, column_transform.shape[1] + j, out)
    if max(offset, offset + (row_count - 1) * row_stride) <= get_max_load_offset(x, lanes):
        layout = offset, row_stride
        return _standardize_strip(x, layout, rows, row_transform, transform, out, out_layout)
    transposed_rows = row_count // lanes * lanes if row_stride == 1 else 0
    for i in range(0, transposed_rows, lanes):
        destination = out_offset + i * out_stride
        transpose(x, offset + i, column_stride, column_count, out, destination, out_stride)
        for column in range(min(lanes, column_count)):
            prefetch(get_address(x, offset + i + row_count + column * column_stride))
    for i in range(transposed_rows, row_count):
        values = load_strided(x, offset + i * row_stride, column_stride, column_count, out)
        store(out, out_offset + i * out_stride, values)
    return _standardize_strip(out, out_layout, rows, row_transform, transform, out, out_layout)
