"""Operations that work alike on NumPy arrays and on those of other array API libraries."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

# An array of NumPy or of another library. They have no common static type.
type Array = Any
# Anything that a block can hold: an array, a CSR matrix, or a lazily converted frame.
type Matrix = Any

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
EPS = {FLOAT32: 2.0**-23, FLOAT64: 2.0**-52}
EPS64 = EPS[FLOAT64]


def is_array_api_array(data: object) -> bool:
    """Return whether `data` is an array of a library other than NumPy, such as PyTorch."""
    if isinstance(data, np.ndarray) or not hasattr(data, "__dlpack__"):
        return False
    import array_api_compat

    return array_api_compat.is_array_api_obj(data)


def get_namespace(array: Array) -> ModuleType:
    """Return the array's library, in the form of the array API standard."""
    if isinstance(array, np.ndarray):
        return np
    import array_api_compat

    return array_api_compat.array_namespace(array)


def has_numpy_dtype(tensor: Array) -> bool:
    return not str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8"))


def to_host(array: Array) -> np.ndarray:
    """Return a NumPy array, which shares memory with `array` where it can."""
    if not is_array_api_array(array):
        return np.asarray(array)
    import array_api_compat

    if array_api_compat.is_torch_array(array):
        return (array if has_numpy_dtype(array) else array.float()).numpy(force=True)
    if array_api_compat.is_cupy_array(array):
        return array.get()
    xp = get_namespace(array)
    return np.asarray(xp.asarray(array, device=xp.__array_namespace_info__().default_device()))


def to_dense(values: Matrix) -> np.ndarray:
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def get_float_dtype(array: Array) -> np.dtype:
    """Return the NumPy dtype of a float32 or float64 array."""
    return FLOAT32 if array.dtype == get_namespace(array).float32 else FLOAT64


def astype(array: Array, dtype: np.dtype) -> Array:
    """Return `array` in a NumPy dtype, without a copy if it has that dtype."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    xp = get_namespace(array)
    return xp.astype(array, getattr(xp, dtype.name), copy=False)


def convert_like(array: Array, like: Array) -> Array:
    """Return `array` in the library, on the device and in the dtype of `like`."""
    if isinstance(like, np.ndarray):
        return to_host(array).astype(like.dtype, copy=False)
    if isinstance(array, np.ndarray):
        array = np.require(array, requirements=["C", "W"])
    return get_namespace(like).asarray(array, dtype=like.dtype, device=like.device)


def create_zeros(shape: tuple[int, ...], like: Array) -> Array:
    return get_namespace(like).zeros(shape, dtype=like.dtype, device=like.device)


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    return get_namespace(arrays[0]).concat(list(arrays), axis=axis)


def sum_column_squares(matrix: Array) -> np.ndarray:
    """Return each column's sum of squares, in float64 on the host."""
    if isinstance(matrix, np.ndarray):
        # Not through BLAS, whose idle threads would spin beside the workers.
        return np.einsum("ij,ij->j", matrix, matrix, dtype=FLOAT64)
    matrix = astype(matrix, FLOAT64)
    return to_host(get_namespace(matrix).sum(matrix * matrix, axis=0))
