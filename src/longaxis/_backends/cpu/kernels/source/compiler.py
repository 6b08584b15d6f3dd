"""Compile one kernel module to an object file that needs nothing of Numba at run time.

Usage: LONGAXIS_BUILD_TARGET=TARGET python -m <this module> MODULE OUTPUT

Each signature becomes a function whose argument is the address of 64-bit slots. An integer takes
one slot, and an array takes its data pointer, its shape and its strides.
"""

import importlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.base import BaseContext
from numba.np.arrayobj import populate_array

from longaxis._backends.cpu.kernels import abi
from longaxis._backends.cpu.kernels.source import simd

TRIPLE_SUFFIXES = {"darwin": "apple-macosx11.0", "win32": "w64-windows-gnu"}


def compile_module(module_name: str) -> bytes:
    """Return the object code of all signatures that a kernel module exports."""
    importlib.import_module(f"{__package__}.{module_name}")
    machine = _create_target_machine()
    module, symbols = binding.parse_assembly(""), {}
    for function, parameter_types in simd.EXPORTS:
        entry_module, entry_name = _compile_entry_point(function, parameter_types)
        # Helpers have linkonce linkage, so signatures share one copy of each.
        module.link_in(entry_module)
        symbols[entry_name] = abi.format_symbol(function.__name__, parameter_types)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name in symbols:
            value.name, value.linkage = symbols[value.name], "external"
            if len(list(value.arguments)) != 3:
                raise RuntimeError(f"Numba {numba.__version__} has an unknown calling convention.")
            if sys.platform == "win32":
                value.storage_class = "dllexport"
        elif not value.is_declaration:
            value.linkage = "internal"
    options = binding.PipelineTuningOptions(speed_level=3)
    options.loop_vectorization = True
    pass_builder = binding.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    declared = (function.name for function in module.functions if function.is_declaration)
    if external := [name for name in declared if not name.startswith("llvm.")]:
        raise RuntimeError(f"Kernel module {module_name} calls external functions: {external}.")
    return machine.emit_object(module)


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = simd.TARGET
    triple = f"{target.architecture}-{TRIPLE_SUFFIXES.get(sys.platform, 'unknown-linux-gnu')}"
    return binding.Target.from_triple(triple).create_target_machine(
        target.llvm_cpu, target.llvm_features, opt=3, reloc="pic", codemodel="small"
    )


def _compile_entry_point(
    function: simd.KernelFunction, parameter_types: simd.ParameterTypes
) -> tuple[binding.ModuleRef, str]:
    """Return unoptimized LLVM IR for one signature, and the name of its entry point."""
    arguments_type = types.Tuple([_to_numba_type(dtype, ndim) for dtype, ndim in parameter_types])

    @simd.intrinsic
    def read_arguments(_: object, address: types.Integer) -> simd.Lowering:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, _: object, args: simd.Values
        ) -> ir.Value:
            first = builder.inttoptr(args[0], simd.INT64.as_pointer())
            slots = (builder.load(builder.gep(first, [simd.INT64(i)])) for i in itertools.count())
            values = [_read_argument(context, builder, item, slots) for item in arguments_type]
            return context.make_tuple(builder, arguments_type, values)

        return arguments_type(address), generate

    def call_function(address: int) -> int:
        return function(*read_arguments(address)) or 0

    options = simd.JIT_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    (result,) = numba.njit("int64(int64)", **options)(call_function).overloads.values()
    return binding.parse_assembly(result.library.get_llvm_str()), result.fndesc.mangled_name


def _to_numba_type(dtype: str, ndim: int) -> types.Type:
    element = simd.FLOAT16 if dtype == "f2" else numba.from_dtype(np.dtype(dtype))
    return types.Array(element, ndim, "C" if ndim == 1 else "A") if ndim else element


def _read_argument(
    context: BaseContext, builder: ir.IRBuilder, numba_type: types.Type, slots: Iterator[ir.Value]
) -> ir.Value:
    if not isinstance(numba_type, types.Array):
        return next(slots)
    array = context.make_array(numba_type)(context, builder)
    data = builder.inttoptr(next(slots), array.data.type)
    shape, strides = (list(itertools.islice(slots, numba_type.ndim)) for _ in range(2))
    itemsize = context.get_abi_sizeof(context.get_data_type(numba_type.dtype))
    return populate_array(array, data, shape, strides, itemsize, None)._getvalue()


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(compile_module(sys.argv[1]))
