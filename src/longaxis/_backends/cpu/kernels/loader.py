"""Select the kernel library for this CPU, load it and call its functions."""

import ctypes
import functools
import os
import sys
import warnings
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from longaxis._backends.cpu.kernels import abi
from longaxis.exceptions import OptionError

# Numba's calling convention: status = function(result address, exception address, argument).
_FUNCTION_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_EMPTY_VECTOR = np.empty(0)
_INT64 = np.dtype(np.int64)


class LoadResult(NamedTuple):
    """The loaded library and its target, or the reason why there is none."""

    target_name: str | None = None
    library: ctypes.CDLL | None = None
    reason: str = ""


@functools.cache
def load_library() -> LoadResult:
    """Load the library that LONGAXIS_KERNELS names, or by default the best one for this CPU."""
    setting = os.environ.get("LONGAXIS_KERNELS") or "auto"
    if setting == "off":
        return LoadResult(reason="LONGAXIS_KERNELS=off")
    if setting == "auto":
        result = LoadResult(reason="no target supports this CPU")
        for target_name in filter(_is_cpu_supported, abi.TARGETS):
            if (result := _load_target(target_name)).library:
                break
        return result
    if setting not in abi.TARGETS:
        reason = "it is not a known target"
    elif not _is_cpu_supported(setting):
        reason = f"it needs a CPU with {', '.join(abi.TARGETS[setting].cpu_features)}"
    elif (result := _load_target(setting)).library:
        return result
    else:
        reason = result.reason
    choices = ["auto", "off", *(name for name in abi.TARGETS if name != setting)]
    raise OptionError(
        f"LONGAXIS_KERNELS={setting} cannot be used: {reason}.",
        f"Set it to one of: {', '.join(choices)}.",
        value=setting,
    )


def _is_cpu_supported(target_name: str) -> bool:
    # NumPy also checks that the operating system saves the registers of each feature.
    return all(map(__cpu_features__.get, abi.TARGETS[target_name].cpu_features))


def _load_target(target_name: str) -> LoadResult:
    paths = sorted(abi.LIBRARY_DIRECTORY.glob(abi.format_library_name(target_name, "*")))
    if not paths:
        return LoadResult(reason=f"this installation has no library for {target_name}")
    try:
        # Wheels omit the kernel source, so only a checkout can have an outdated library.
        path = _refresh_library(target_name) if abi.SOURCE_DIRECTORY.is_dir() else paths[0]
        return LoadResult(target_name, ctypes.CDLL(os.fspath(path)))
    except OSError as error:
        reason = f"the library for {target_name} failed to load ({error})"
        warnings.warn(f"longaxis: {reason}. Reinstall the package.", RuntimeWarning, stacklevel=1)
        return LoadResult(reason=reason)


def _refresh_library(target_name: str) -> Path:
    """Return the library of a checkout, rebuilding it if the kernel source has changed."""
    path = abi.LIBRARY_DIRECTORY / abi.format_library_name(target_name, abi.compute_source_digest())
    if not path.exists():
        from longaxis._backends.cpu.kernels.source.build import build_libraries

        print(f"longaxis: the kernel source changed, rebuilding {target_name}", file=sys.stderr)
        build_libraries([target_name], abi.LIBRARY_DIRECTORY)
    return path


def get_target() -> str | None:
    """Return the name of the kernel target in use, or None if products must use BLAS."""
    return load_library().target_name


def get_target_parameters() -> abi.Target:
    """Return the tile sizes of the target in use, which must not be None."""
    target_name, _, reason = load_library()
    if target_name is None:
        raise RuntimeError(f"A kernel was called, but none is loaded: {reason}.")
    return abi.TARGETS[target_name]


def has_integer_products() -> bool:
    """Return True if the target multiplies 16-bit integers faster than float32."""
    return get_target() is not None and get_target_parameters().has_integer_products


def get_dtype_code(dtype: np.dtype) -> str:
    """Return `dtype` as `abi` spells it. A byte-swapped dtype matches no entry there."""
    return dtype.str.lstrip("<|")


def call_kernel(kernel_name: str, *arguments: np.ndarray | int | None) -> int:
    """Call a function of `source` without the GIL, and return its result, or 0 if it has none.

    An array is passed as its data pointer, shape and strides, and None as an empty float64
    vector. A strided vector is copied, so a vector that the kernel writes must be contiguous.
    """
    # The first two slots receive the result and the exception.
    slots, parameter_types, references = [0, 0], [], []
    for argument in arguments:
        value = _EMPTY_VECTOR if argument is None else argument
        if isinstance(value, np.ndarray):
            if value.ndim == 1:
                references.append(value := np.ascontiguousarray(value))
            slots += (value.ctypes.data, *value.shape, *value.strides)
            parameter_types.append((value.dtype, value.ndim))
        else:
            slots.append(value)
            parameter_types.append((_INT64, 0))
    function = _resolve_function(load_library().library, kernel_name, tuple(parameter_types))
    frame = array("q", slots)
    address = frame.buffer_info()[0]
    if status := function(address, address + 8, address + 16):
        raise RuntimeError(f"Kernel {kernel_name} failed with status {status}.")
    return frame[0]


@functools.cache
def _resolve_function(
    library: ctypes.CDLL, kernel_name: str, parameter_types: tuple[tuple[np.dtype, int], ...]
) -> Callable[[int, int, int], int]:
    codes = ((get_dtype_code(dtype), ndim) for dtype, ndim in parameter_types)
    return _FUNCTION_TYPE((abi.format_symbol(kernel_name, codes), library))
