"""Explicit SIMD for Numba, whose loop vectorizer cannot handle these kernels.

A `Vector` is one cache line wide unless stated. LLVM maps it to the target's registers. A `like`
argument supplies the element type if it is an array, and the lane count too if it is a vector.
Offsets count elements from an array's first, and nothing is bounds-checked.
"""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from longaxis._backends.cpu.kernels.abi import CACHE_LINE_BYTES, TARGETS

type KernelFunction = Callable[..., int | None]
type ParameterTypes = list[tuple[str, int]]
type Values = Sequence[ir.Value]
# The typed signature of an intrinsic, and the function that generates its LLVM IR.
type Lowering = tuple[Signature, Callable[..., ir.Value | None]]

TARGET = TARGETS[os.environ.get("LONGAXIS_BUILD_TARGET", "x86-64-v3")]
REGISTER_BYTES = TARGET.register_bytes
INT8, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
# Without its runtime Numba cannot allocate, so a kernel needs none of Numba's library.
JIT_OPTIONS = {"error_model": "numpy", "_nrt": False}
EXPORTS: list[tuple[KernelFunction, ParameterTypes]] = []


class Vector(Protocol):
    """A SIMD value inside a kernel. Its operators act on each lane."""

    def __add__(self, other: Self) -> Self: ...
    def __sub__(self, other: Self) -> Self: ...
    def __mul__(self, other: Self) -> Self: ...
    def __truediv__(self, other: Self) -> Self: ...


def jit[F: Callable[..., object]](function: F) -> F:
    """Make `function` callable from kernels."""
    return register_jitable(**JIT_OPTIONS)(function)


def intrinsic(definition: Callable[..., Lowering]) -> Callable[..., Any]:
    """Define a function by its LLVM IR. Callers omit its first parameter, the typing context."""
    return numba.extending.intrinsic(definition)


def export[F: KernelFunction](
    signature: str, variants: Iterable[Sequence[str]] = ((),), **options: object
) -> Callable[[F], F]:
    """Export a kernel once for each of `variants`, whose dtypes fill the fields of `signature`.

    `signature` lists the parameters: "i8" is an integer, "f8[:]" a contiguous vector and
    "{0}[:,:]" a matrix with any strides. `options` go to Numba.
    """

    def register(function: F) -> F:
        for dtypes in variants:
            parameters = signature.format(*dtypes).split()
            EXPORTS.append((function, [(text[:2], text.count(":")) for text in parameters]))
        return register_jitable(**JIT_OPTIONS, **options)(function)

    return register


# Numba types


class Float16Type(types.Type):
    """float16, which Numba lacks on CPUs. It can only be loaded."""

    bitwidth = 16


class VectorType(types.Type):
    def __init__(self, dtype: types.Type, byte_count: int = CACHE_LINE_BYTES) -> None:
        self.dtype, self.lanes = dtype, byte_count * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Float16Type)
class _Float16Model(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: Float16Type) -> None:
        super().__init__(manager, numba_type, ir.HalfType())


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: numba.core.datamodel.DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


FLOAT16 = Float16Type("float16_storage")


def _get_vector_type(like: types.Array | VectorType) -> VectorType:
    return like if isinstance(like, VectorType) else VectorType(like.dtype)


# LLVM IR generation


class Emitter:
    """Generates the IR of one call of an intrinsic."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def unpack(self, value: ir.Value) -> list[ir.Value]:
        return cgutils.unpack_tuple(self.builder, value)

    def get_element_pointer(
        self, array_type: types.Array, array: ir.Value, offset: ir.Value
    ) -> ir.Value:
        data = self.context.make_array(array_type)(self.context, self.builder, array).data
        return self.builder.gep(data, [offset])

    def to_pointer(self, address: ir.Value, dtype: types.Type) -> ir.Value:
        return self.builder.inttoptr(address, self.context.get_data_type(dtype).as_pointer())

    def advance(self, pointer: ir.Value, count: ir.Value | int, stride: ir.Value) -> ir.Value:
        count = INT64(count) if isinstance(count, int) else count
        return self.builder.gep(pointer, [self.builder.mul(count, stride)])

    def get_strided_pointers(
        self, first: ir.Value, stride: ir.Value, valid_count: ir.Value, count: int
    ) -> list[ir.Value]:
        """Return `count` pointers `stride` apart. Those past `valid_count` repeat the last."""
        builder, last = self.builder, self.builder.sub(valid_count, INT64(1))
        indices = (
            builder.select(builder.icmp_signed("<", INT64(i), last), INT64(i), last)
            for i in range(1, count)
        )
        return [first, *(self.advance(first, index, stride) for index in indices)]

    def load(self, pointer: ir.Value, lanes: int) -> ir.Value:
        vector_type = ir.VectorType(pointer.type.pointee, lanes)
        return self.builder.load(self.builder.bitcast(pointer, vector_type.as_pointer()), align=1)

    def store(self, pointer: ir.Value, vector: ir.Value) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=1)

    def convert(self, vector: ir.Value, source: types.Type, destination: types.Type) -> ir.Value:
        if source == destination:
            return vector
        builder = self.builder
        if source in types.integer_domain:
            instruction = builder.sitofp if source.signed else builder.uitofp
        else:
            is_widening = source.bitwidth < destination.bitwidth
            instruction = builder.fpext if is_widening else builder.fptrunc
        element = self.context.get_value_type(destination)
        return instruction(vector, ir.VectorType(element, vector.type.count))

    def shuffle(self, a: ir.Value, b: ir.Value, indices: Sequence[int]) -> ir.Value:
        """Return the lanes at `indices` of the concatenation of `a` and `b`."""
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(indices))(list(indices)))

    def broadcast(self, scalar: ir.Value, lanes: int) -> ir.Value:
        zero = ir.VectorType(scalar.type, lanes)(None)
        return self.shuffle(self.builder.insert_element(zero, scalar, INT32(0)), zero, [0] * lanes)

    def call(self, name: str, *operands: ir.Value) -> ir.Value:
        """Call a lanewise LLVM function, such as fmuladd."""
        value_type = operands[0].type
        if isinstance(value_type, ir.VectorType):
            suffix = f"v{value_type.count}{value_type.element.intrinsic_name}"
        else:
            suffix = value_type.intrinsic_name
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(value_type, [value_type] * len(operands)),
            f"llvm.{name}.{suffix}",
        )
        return self.builder.call(function, operands)

    def prefetch(self, address: ir.Value) -> None:
        pointer = self.builder.inttoptr(address, cgutils.voidptr_t)
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32]),
            "llvm.prefetch.p0",
        )
        # For reading, into the L2 data cache.
        self.builder.call(function, [pointer, INT32(0), INT32(2), INT32(1)])

    @contextmanager
    def loop(self, count: ir.Value, unroll_count: int) -> Iterator[ir.Value]:
        """Yield the index of a loop of `count` >= 1 iterations, unrolled `unroll_count` times."""
        builder = self.builder
        preheader, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(INT64)
        yield index
        next_index, exit_block = builder.add(index, INT64(1)), builder.append_basic_block()
        index.add_incoming(INT64(0), preheader)
        index.add_incoming(next_index, builder.block)
        branch = builder.cbranch(builder.icmp_signed("<", next_index, count), body, exit_block)
        hint = builder.module.add_metadata(["llvm.loop.unroll.count", INT32(unroll_count)])
        # LLVM requires a loop's metadata to refer to itself.
        metadata = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
        metadata.operands = metadata, hint
        branch.set_metadata("llvm.loop", metadata)
        builder.position_at_end(exit_block)


def lower(signature: Signature, generate: Callable[..., ir.Value | None]) -> Lowering:
    """Return the lowering that calls `generate` with an `Emitter` and the arguments' values."""
    return signature, lambda context, builder, _, args: generate(Emitter(context, builder), *args)


# Addresses


@intrinsic
def get_itemsize(_: object, array: types.Array) -> Lowering:
    """Return `itemsize` as a constant, because dividing by a variable is slow."""
    return lower(types.int64(array), lambda *_: INT64(array.dtype.bitwidth // 8))


@intrinsic
def get_lane_count(_: object, like: types.Array | VectorType) -> Lowering:
    return lower(types.int64(like), lambda *_: INT64(_get_vector_type(like).lanes))


@intrinsic
def get_address(_: object, array: types.Array, offset: types.Integer) -> Lowering:
    """Return the byte address of the element at `offset`, which need not exist."""

    def generate(emit: Emitter, array_value: ir.Value, offset: ir.Value) -> ir.Value:
        return emit.builder.ptrtoint(emit.get_element_pointer(array, array_value, offset), INT64)

    return lower(types.int64(array, types.int64), generate)


@jit
def get_strides(x: np.ndarray) -> tuple[int, int]:
    """Return the row stride and the column stride, in elements."""
    return x.strides[0] // get_itemsize(x), x.strides[1] // get_itemsize(x)


@intrinsic
def prefetch(_: object, address: types.Integer) -> Lowering:
    """Start fetching a byte address, which need not be valid."""
    return lower(types.void(types.int64), Emitter.prefetch)


# Loads and stores


@intrinsic
def load_scalar(
    _: object, address: types.Integer, offset: types.Integer, like: types.Array
) -> Lowering:
    """Return the element `offset` elements after a byte address."""

    def generate(emit: Emitter, address: ir.Value, offset: ir.Value, _: ir.Value) -> ir.Value:
        pointer = emit.builder.gep(emit.to_pointer(address, like.dtype), [offset])
        return emit.context.unpack_value(emit.builder, like.dtype, pointer)

    return lower(like.dtype(types.int64, types.int64, like), generate)


@intrinsic
def broadcast(_: object, value: types.Number, like: types.Array | VectorType) -> Lowering:
    """Return `value` in every lane."""
    vector = _get_vector_type(like)

    def generate(emit: Emitter, scalar: ir.Value, _: ir.Value) -> ir.Value:
        scalar = emit.context.cast(emit.builder, scalar, value, like.dtype)
        return emit.broadcast(scalar, vector.lanes)

    return lower(vector(value, like), generate)


@intrinsic
def get_zero_register(_: object, like: types.Array) -> Lowering:
    """Return zeros one register wide. As `like`, it lowers a loop's register pressure."""
    vector = VectorType(like.dtype, REGISTER_BYTES)
    return lower(vector(like), lambda emit, _: emit.context.get_value_type(vector)(None))


@intrinsic
def load(
    _: object, array: types.Array, offset: types.Integer, like: types.Array | VectorType
) -> Lowering:
    """Return consecutive elements."""
    vector = _get_vector_type(like)

    def generate(emit: Emitter, array_value: ir.Value, offset: ir.Value, _: ir.Value) -> ir.Value:
        values = emit.load(emit.get_element_pointer(array, array_value, offset), vector.lanes)
        return emit.convert(values, array.dtype, like.dtype)

    return lower(vector(array, types.int64, like), generate)


@intrinsic
def load_strided(
    _: object,
    array: types.Array,
    offset: types.Integer,
    stride: types.Integer,
    count: types.Integer,
    like: types.Array,
) -> Lowering:
    """Return up to `count` elements `stride` apart. Further lanes repeat the last."""
    vector = _get_vector_type(like)

    def generate(emit: Emitter, *args: ir.Value) -> ir.Value:
        array_value, offset, stride, count, _ = args
        first = emit.get_element_pointer(array, array_value, offset)
        values = ir.VectorType(first.type.pointee, vector.lanes)(None)
        for lane, pointer in enumerate(
            emit.get_strided_pointers(first, stride, count, vector.lanes)
        ):
            values = emit.builder.insert_element(values, emit.builder.load(pointer), INT32(lane))
        return emit.convert(values, array.dtype, like.dtype)

    return lower(vector(array, types.int64, types.int64, types.int64, like), generate)


@intrinsic
def store(_: object, array: types.Array, offset: types.Integer, value: VectorType) -> Lowering:
    """Write `value` to consecutive elements, converting it to their dtype."""

    def generate(emit: Emitter, array_value: ir.Value, offset: ir.Value, vector: ir.Value) -> None:
        pointer = emit.get_element_pointer(array, array_value, offset)
        emit.store(pointer, emit.convert(vector, value.dtype, array.dtype))

    return lower(types.void(array, types.int64, value), generate)


@intrinsic
def accumulate(_: object, array: types.Array, offset: types.Integer, value: VectorType) -> Lowering:
    """Add `value` to consecutive elements, in their precision."""

    def generate(emit: Emitter, array_value: ir.Value, offset: ir.Value, vector: ir.Value) -> None:
        pointer = emit.get_element_pointer(array, array_value, offset)
        vector = emit.convert(vector, value.dtype, array.dtype)
        emit.store(pointer, emit.builder.fadd(emit.load(pointer, value.lanes), vector))

    return lower(types.void(array, types.int64, value), generate)


@intrinsic
def transpose(
    _: object,
    array: types.Array,
    offset: types.Integer,
    column_stride: types.Integer,
    column_count: types.Integer,
    out: types.Array,
    out_offset: types.Integer,
    out_stride: types.Integer,
) -> Lowering:
    """Copy a square of contiguous columns of `array` to contiguous rows of `out`.

    Its side is the lane count of `out`. Columns past `column_count` repeat the last.
    """
    lanes, side = VectorType(out.dtype).lanes, VectorType(out.dtype, REGISTER_BYTES).lanes

    def generate(emit: Emitter, *args: ir.Value) -> None:
        array_value, offset, column_stride, column_count, out_value, out_offset, out_stride = args
        first = emit.get_element_pointer(array, array_value, offset)
        columns = emit.get_strided_pointers(first, column_stride, column_count, lanes)
        destination = emit.get_element_pointer(out, out_value, out_offset)
        # Squares one register wide are transposed separately, so that nothing spills.
        for j in range(0, lanes, side):
            for i in range(0, lanes, side):
                pointers = (emit.builder.gep(p, [INT64(i)]) for p in columns[j : j + side])
                vectors = [
                    emit.convert(emit.load(p, side), array.dtype, out.dtype) for p in pointers
                ]
                for row, vector in enumerate(_transpose_registers(emit, vectors), i):
                    pointer = emit.advance(destination, row, out_stride)
                    emit.store(emit.builder.gep(pointer, [INT64(j)]), vector)

    integer = types.int64
    return lower(types.void(array, integer, integer, integer, out, integer, integer), generate)


def _transpose_registers(emit: Emitter, vectors: list[ir.Value]) -> list[ir.Value]:
    """Exchange each bit of the vector index with the same bit of the lane index."""
    side = len(vectors)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [side + (lane ^ bit) if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane ^ bit for lane in range(side)]
        vectors = [
            emit.shuffle(vectors[i & ~bit], vectors[i | bit], high if i & bit else low)
            for i in range(side)
        ]
    return vectors


@jit
def copy_rows(source: np.ndarray, shape: tuple[int, int], out: np.ndarray, offset: int) -> None:
    """Copy the leading `shape` of a padded matrix to `offset` in the C-order matrix `out`.

    Stores overrun into the elements that follow each row, but never past the end of `out`.
    """
    (row_count, column_count), register = shape, get_zero_register(source)
    lanes, width = get_lane_count(register), out.shape[1]
    for i in range(row_count):
        for j in range(0, column_count, lanes):
            index = offset + i * width + j
            if index + lanes <= out.size:
                store(out, index, load(source, i * source.shape[1] + j, register))
            else:
                for column in range(j, min(j + lanes, column_count)):
                    out[offset // width + i, offset % width + column] = source[i, column]


# Arithmetic


@intrinsic
def fma(_: object, a: VectorType, b: VectorType, c: VectorType) -> Lowering:
    """Return a * b + c."""
    return lower(a(a, b, c), lambda emit, *operands: emit.call("fmuladd", *operands))


@intrinsic
def floor(_: object, a: VectorType) -> Lowering:
    return lower(a(a), lambda emit, operand: emit.call("floor", operand))


@intrinsic
def sqrt(_: object, a: VectorType | types.Float) -> Lowering:
    """Also for scalars, because `math.sqrt` would link against the C math library."""
    return lower(a(a), lambda emit, operand: emit.call("sqrt", operand))


@intrinsic
def select_negative(
    _: object, a: VectorType, if_true: VectorType, if_false: VectorType
) -> Lowering:
    """Return `if_true` in the lanes where `a` is negative, and `if_false` elsewhere."""

    def generate(emit: Emitter, vector: ir.Value, *choices: ir.Value) -> ir.Value:
        is_negative = emit.builder.fcmp_ordered("<", vector, vector.type(None))
        return emit.builder.select(is_negative, *choices)

    return lower(a(a, if_true, if_false), generate)


@intrinsic
def sum_lanes(_: object, a: VectorType) -> Lowering:
    def generate(emit: Emitter, vector: ir.Value) -> ir.Value:
        while half := vector.type.count // 2:
            halves = (emit.shuffle(vector, vector, range(i, i + half)) for i in (0, half))
            vector = emit.builder.fadd(*halves)
        return emit.builder.extract_element(vector, INT32(0))

    return lower(a.dtype(a), generate)


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    def infer_type(a: types.Type, b: types.Type) -> VectorType | None:
        return a if isinstance(a, VectorType) and a == b else None

    type_callable(function)(lambda _: infer_type)
    lower_builtin(function, VectorType, VectorType)(
        lambda _, builder, signature, args: getattr(builder, instruction)(*args)
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)
