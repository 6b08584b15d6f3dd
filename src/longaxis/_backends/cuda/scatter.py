"""The scatter matrix of float32, float16 or bfloat16 rows on the tensor cores.

Rounding errors, in the terms of the solvers' error model:

- A value that is split into two float16 parts keeps 22 bits, and tensor-core sums are short, so the
  result has the error of a float32 product.
- A stochastically rounded value has an independent, unbiased error below one float16 step. The
  largest step in each column is reported as its quantization step.
- Overflow and underflow are excluded after the pass, from each column's largest magnitude.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from longaxis._backends.cuda import kernels
from longaxis._backends.cuda.tiles import (
    PANEL_WIDTH,
    get_processor_count,
    launch_kernel,
    select_tiles,
)

# Rows on the device, with the square roots of their weights in float32.
type Chunks = Iterable[tuple[Tensor, Tensor | None]]

FLOAT16_MAX = 65504.0
FLOAT16_MANTISSA_BITS = 10
# A sample's largest deviation is scaled to just under 2**8, which leaves room for 256 times that.
SAMPLE_EXPONENT = 8
PEAK_EXPONENT = 15
# Subnormal float16 values err by 2**-25, which is float32's eps of an RMS of 1/4.
MIN_MEAN_SQUARE = 1 / 16
PACKED_BYTES = 2**29
PARTIAL_BYTES = 2**27
# Bounds the length of a float32 sum to a few hundred tiles.
MAX_ROWS_PER_PROGRAM = 2**15


class Scatter(NamedTuple):
    """Sums over the rows of z = x - shift, in float64."""

    matrix: Tensor
    """Σ w z zᵀ."""
    sums: np.ndarray
    """Σ w z."""
    peaks: np.ndarray
    """The largest magnitude of √w z in each column."""
    squares: np.ndarray
    """The diagonal of `matrix`."""

    def get_quantization_steps(self) -> np.ndarray:
        """Return the largest spacing of the float16 values in each column."""
        exponents = np.frexp(self.peaks)[1] - 1 - FLOAT16_MANTISSA_BITS
        return np.ldexp(np.sign(self.peaks), exponents)


def compute_scatter(
    read_chunks: Callable[[], Chunks],
    row_count: int,
    shift: np.ndarray,
    spread: np.ndarray,
    seed: int | None,
    device: torch.device,
) -> Scatter | None:
    """Return the sums about `shift`, or None if they are not finite or float32 cannot scale them.

    `spread` estimates the largest deviation from `shift` in each column. If it is far off, the
    chunks are read again with the true value. With a `seed`, data of more than `PANEL_WIDTH`
    columns is rounded stochastically, which takes a third of the products. Weights are at most 1.
    """
    scale = _select_scale(np.where(spread > 0, spread, spread.max() or 1), SAMPLE_EXPONENT)
    for _ in range(2):
        operands = torch.from_numpy(np.array([shift, scale], np.float32))
        # Separate tensors are aligned alike for any column count, which avoids a recompilation.
        device_shift, device_scale = (row.to(device) for row in operands)
        if len(shift) <= PANEL_WIDTH:
            parts = accumulate_fused(read_chunks(), device_shift, device_scale)
        else:
            parts = accumulate_packed(read_chunks(), device_shift, device_scale, seed)
        result = _combine_parts(*parts, len(shift))
        if not np.isfinite(result.sums + result.peaks).all():
            return None
        is_large_enough = result.squares * scale**2 >= MIN_MEAN_SQUARE * row_count
        if ((result.peaks * scale <= FLOAT16_MAX) & (is_large_enough | (result.peaks == 0))).all():
            return result
        scale = _select_scale(result.peaks, PEAK_EXPONENT)
    return None


def _select_scale(magnitudes: np.ndarray, exponent: int) -> np.ndarray:
    """Return the powers of two that bring `magnitudes` to just under 2**exponent."""
    return np.ldexp(1.0, (exponent - np.frexp(magnitudes)[1]).clip(-126, 126))


def _combine_parts(half: Tensor, sums: Tensor, peaks: Tensor, column_count: int) -> Scatter:
    vectors = torch.stack([sums, peaks.double(), half.diagonal()]).numpy(force=True)
    host_sums, host_peaks, half_squares = vectors[:, :column_count]
    half = half[:column_count, :column_count]
    return Scatter(half + half.T, host_sums, host_peaks, 2 * half_squares)


def _split_chunks(chunks: Chunks, max_rows: int) -> Chunks:
    for x, roots in chunks:
        for start in range(0, len(x), max_rows):
            rows = slice(start, start + max_rows)
            yield x[rows], None if roots is None else roots[rows]


def _reduce_statistics(
    totals: tuple[Tensor, Tensor] | None, sums: Tensor, peaks: Tensor
) -> tuple[Tensor, Tensor]:
    """Add the column sums and peaks of each program to the running `totals`."""
    sums, peaks = sums.sum(0, dtype=torch.float64), peaks.amax(0)
    return (sums, peaks) if totals is None else (totals[0] + sums, totals[1].maximum(peaks))


def accumulate_fused(chunks: Chunks, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Center, split and multiply in one read, with one tile that spans all columns."""
    width = max(16, next_power_of_2(len(shift)))
    tiles = select_tiles(f"fused{width}", shift.device)
    half, totals = None, None
    for x, roots in _split_chunks(chunks, PARTIAL_BYTES // (8 * width**2) * tiles["ROWS"]):
        program_count = cdiv(len(x), tiles["ROWS"])
        partial = shift.new_empty((program_count, width, width), dtype=torch.float64)
        sums, peaks = shift.new_empty((2, program_count, width))
        arguments = x, roots, shift, scale, partial, sums, peaks, *x.shape, *x.stride()
        launch_kernel(kernels.fused_scatter_kernel, (program_count,), arguments, tiles)
        half = partial.sum(0) if half is None else half + partial.sum(0)
        totals = _reduce_statistics(totals, sums, peaks)
    assert half is not None and totals is not None
    return half, *totals


def accumulate_packed(
    chunks: Chunks, shift: Tensor, scale: Tensor, seed: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Pack rows into float16 panels, and multiply the pairs of panels in one triangle."""
    pack = select_tiles("pack", shift.device)
    syrk = select_tiles("syrk_split" if seed is None else "syrk", shift.device)
    panel_count, part_count = cdiv(len(shift), PANEL_WIDTH), 2 if seed is None else 1
    width, tile_count = panel_count * PANEL_WIDTH, panel_count * (panel_count + 1) // 2
    # Ranges of rows are multiplied separately until the grid fills every processor four times.
    range_count = max(1, 4 * get_processor_count(shift.device) // tile_count)
    max_rows = min(PACKED_BYTES // (2 * part_count * width), range_count * MAX_ROWS_PER_PROGRAM)
    halves = shift.new_zeros((range_count, width, width), dtype=torch.float64)
    totals, first_row = None, 0
    for x, roots in _split_chunks(chunks, cdiv(max_rows, pack["ROWS"]) * pack["ROWS"]):
        program_count = cdiv(len(x), pack["ROWS"])
        row_count = program_count * pack["ROWS"]
        packed = shift.new_empty((part_count, row_count * width), dtype=torch.float16)
        sums, peaks = shift.new_empty((2, program_count, width))
        parts = packed[0], packed[1] if seed is None else None
        chunk_seed = ((seed or 0) + first_row) % 2**31
        arguments = x, roots, shift, scale, *parts, sums, peaks, *x.shape, *x.stride(), chunk_seed
        launch_kernel(kernels.pack_kernel, (panel_count, program_count), arguments, pack)
        range_rows = cdiv(program_count, range_count) * pack["ROWS"]
        launch_kernel(
            kernels.syrk_kernel,
            (tile_count, cdiv(row_count, range_rows)),
            (*parts, scale, halves, row_count, range_rows, len(shift), width),
            syrk,
        )
        totals, first_row = _reduce_statistics(totals, sums, peaks), first_row + len(x)
        # The allocator can then reuse the buffer for the next chunk.
        del packed, parts, arguments
    assert totals is not None
    return halves.sum(0) if range_count > 1 else halves[0], *totals
