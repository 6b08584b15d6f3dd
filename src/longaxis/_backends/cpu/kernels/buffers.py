"""Arrays aligned and padded to cache lines, as the kernels read them."""

import math

import numpy as np
from numpy.typing import DTypeLike

from longaxis._backends.cpu.kernels.abi import CACHE_LINE_BYTES

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start on a cache line."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE_BYTES)


def round_up(length: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `length`."""
    return -(-length // step) * step


def is_integer_valued(x: np.ndarray) -> bool:
    return not np.count_nonzero(x != np.rint(x))


def estimate_inverse_step(differences: np.ndarray) -> float | None:
    """Return 1 / step if float64 `differences` are all near small multiples of one step."""
    magnitudes = np.abs(differences[differences != 0])
    smallest, largest = magnitudes.min(initial=np.inf), magnitudes.max(initial=0)
    # The range keeps the step and its square finite in float32. NaN fails the test too.
    if not (1e-15 < smallest <= largest < 1e15 and largest < 2**15 * smallest):
        return None
    multiples = np.rint(magnitudes / smallest)
    inverse_step = multiples.sum() / magnitudes.sum()
    residuals = multiples - magnitudes * inverse_step
    if np.abs(residuals).max() > 0.01:
        return None
    return float(inverse_step + residuals @ magnitudes / (magnitudes @ magnitudes))


def to_float64(vector: np.ndarray | None) -> np.ndarray | None:
    return None if vector is None else np.asarray(vector, FLOAT64)


def pad_rows(x: np.ndarray, dtype: np.dtype, width_bytes: int = CACHE_LINE_BYTES) -> np.ndarray:
    """Return `x` as an aligned C-order matrix of `dtype`, zero-padded to `width_bytes`."""
    width = round_up(x.shape[1], width_bytes // dtype.itemsize)
    is_aligned = x.flags.carray and not x.ctypes.data % CACHE_LINE_BYTES
    if is_aligned and x.dtype == dtype and x.shape[1] == width:
        return x
    padded = allocate_aligned((len(x), width), dtype)
    padded[:, : x.shape[1]] = x
    return padded


def pack_column_transform(
    column_count: int, dtype: np.dtype, shift: np.ndarray | None, factor: np.ndarray | None = None
) -> np.ndarray:
    """Return `shift` (default 0) and `factor` (default 1) as two rows padded to cache lines."""
    transform = np.zeros((2, round_up(column_count, CACHE_LINE_BYTES // dtype.itemsize)), dtype)
    transform[0, :column_count] = 0 if shift is None else shift
    transform[1, :column_count] = 1 if factor is None else factor
    return transform
