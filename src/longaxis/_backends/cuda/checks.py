"""Check each kernel variant against float64 on a small input, at its first use on a device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longaxis._backends.cuda import products, scatter
from longaxis._backends.cuda.tiles import PANEL_WIDTH

# More rows than one program reads, and no multiple of a tile.
ROW_COUNT, FUSED_ROW_COUNT = 523, 4203
# Relative to the norms of the two vectors in an inner product.
SPLIT_TOLERANCE = 16 * 2.0**-23
STOCHASTIC_TOLERANCE = 12 * 2.0**-10 / ROW_COUNT**0.5


class KernelError(RuntimeError):
    """A kernel failed to compile or launch, or disagrees with float64."""


class Layout(NamedTuple):
    """The properties of an input for which Triton compiles a separate kernel."""

    device: torch.device
    dtype: torch.dtype
    column_count: int
    is_column_major: bool

    @classmethod
    def from_tensor(cls, x: Tensor) -> "Layout":
        """Describe `x`. Two panels with the same alignment stand for any wider input."""
        column_count = min(x.shape[1], PANEL_WIDTH + 16 + x.shape[1] % 16)
        return cls(x.device, x.dtype, column_count, x.stride(0) < x.stride(1))

    def make_input(self, row_count: int) -> tuple[Tensor, np.ndarray]:
        """Return rows on the device and as float64, with correlated columns of unequal scale."""
        generator = np.random.default_rng(0)
        values = generator.normal(size=(row_count, self.column_count))
        values = (values + values[:, :1] + 2) * generator.uniform(0.1, 10, self.column_count)
        x = torch.from_numpy(np.asarray(values, order="F" if self.is_column_major else "C"))
        x = x.to(self.dtype)
        return x.to(self.device), x.double().numpy()


def verify_scatter(x: Tensor, is_weighted: bool, is_stochastic: bool) -> None:
    """Raise `KernelError` if the scatter kernels for an input like `x` do not work."""
    _verify_kernel(measure_scatter_error, Layout.from_tensor(x), is_weighted, is_stochastic)


def verify_product(x: Tensor, column_count: int, is_transposed: bool) -> None:
    """Raise `KernelError` if the kernel for a product with `column_count` columns does not work."""
    width = products.get_tile_width(column_count)
    _verify_kernel(measure_product_error, Layout.from_tensor(x), width, is_transposed)


def _verify_kernel(measure: Callable[..., float], *variant: object) -> None:
    if failure := get_failure(measure, *variant):
        raise KernelError(failure)


@functools.cache
def get_failure(measure: Callable[..., float], *variant: object) -> str | None:
    """Run a check once per process, and return why it failed."""
    try:
        error_ratio = measure(*variant)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if error_ratio <= 1:
        return None
    return f"it differs from float64 by {error_ratio:.3g} times the tolerance"


def measure_scatter_error(layout: Layout, is_weighted: bool, is_stochastic: bool) -> float:
    """Return the largest error of `compute_scatter`, over its tolerance."""
    row_count = FUSED_ROW_COUNT if layout.column_count <= PANEL_WIDTH else ROW_COUNT
    x, values = layout.make_input(row_count)
    roots = np.linspace(0 if is_weighted else 1, 1, row_count, dtype=np.float32)
    chunks = [(x, torch.from_numpy(roots).to(x.device) if is_weighted else None)]
    shift = values.mean(axis=0).astype(np.float32)
    z = (values - shift) * roots[:, None]
    peaks, norms = np.abs(z).max(axis=0), np.linalg.norm(z, axis=0)
    seed = 0 if is_stochastic else None
    result = scatter.compute_scatter(lambda: chunks, row_count, shift, peaks, seed, x.device)
    if result is None:
        return np.inf
    matrix_errors = (result.matrix.numpy(force=True) - z.T @ z) / np.outer(norms, norms)
    error_ratios = (
        matrix_errors / (STOCHASTIC_TOLERANCE if is_stochastic else SPLIT_TOLERANCE),
        (result.sums - roots @ z) / (norms * np.linalg.norm(roots) * SPLIT_TOLERANCE),
        (result.peaks - peaks) / (peaks * SPLIT_TOLERANCE),
    )
    return float(np.abs(np.vstack(error_ratios)).max())


def measure_product_error(layout: Layout, width: int, is_transposed: bool) -> float:
    """Return the largest error of `multiply` or `multiply_transposed`, over its tolerance."""
    x, values = layout.make_input(ROW_COUNT)
    shift = values.mean(axis=0).astype(np.float32)
    z = (values - shift).T if is_transposed else values - shift
    # Columns of the data are correlated with it, which exposes a biased sum.
    right = np.resize(z[: min(width, len(z))], (width, z.shape[1])).T.astype(np.float32)
    offset = right[0] * (not is_transposed)
    shift_tensor, right_tensor, offset_tensor = (
        torch.from_numpy(array).to(x.device) for array in (shift, right, offset)
    )
    if is_transposed:
        result = products.multiply_transposed(x, shift_tensor, right_tensor)
    else:
        out = right_tensor.new_full((ROW_COUNT, width), np.nan)
        result = products.multiply(x, shift_tensor, right_tensor, offset_tensor, out)
    norms = np.outer(np.linalg.norm(z, axis=1), np.linalg.norm(right, axis=0)) + np.abs(offset)
    errors = (result.numpy(force=True) - (z @ right - offset)) / norms
    return float(np.abs(errors).max() / SPLIT_TOLERANCE)
