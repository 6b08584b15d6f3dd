"""Scatter matrices and column sums of a dense matrix in any memory order."""

from collections.abc import Iterator

import numpy as np

from longaxis._backends.cpu.kernels.abi import CACHE_LINE_BYTES
from longaxis._backends.cpu.kernels.buffers import (
    FLOAT32,
    FLOAT64,
    allocate_aligned,
    estimate_inverse_step,
    is_integer_valued,
    pack_column_transform,
    round_up,
    to_float64,
)
from longaxis._backends.cpu.kernels.loader import (
    call_kernel,
    get_target_parameters,
    has_integer_products,
)

# (shift, factor), where None means no shift or no factor.
type Transform = tuple[np.ndarray | None, np.ndarray | None]

# 255² x 256 < 2²⁴, so sums of products of centered bytes are integers that float32 holds exactly.
MAX_PANEL_DEPTH = 256
# With fewer columns, quantizing costs more than the integer products save.
MIN_INTEGER_COLUMNS = 96
# With fewer rows, too little of the quantization error averages out.
MIN_QUANTIZED_ROWS = 4096
# A column counts as multiples of a step, such as 1/255, if rounding it to them changes it by less
# than this many eps of its norm after the shift. Floating-point products err as much.
GRID_TOLERANCE_EPS = 4


def add_scatter(
    out: np.ndarray,
    step_squares: np.ndarray | None,
    x: np.ndarray,
    compute_dtype: np.dtype,
    row_transform: Transform,
    column_transform: Transform,
    seed: int,
) -> np.ndarray:
    """Add the lower triangle of ZᵀZ to `out` and return Zᵀp, for z = (x - a - b) p q.

    `row_transform` is (a, p) and `column_transform` is (b, q). `out` is a C-order float64 matrix
    whose rows are padded to a multiple of 32. Products are at least as precise as
    `compute_dtype`, and are added to `out` every few hundred rows.

    If `step_squares` is given, float32 values may instead be quantized to 16 bits, with random
    rounding seeded by `seed`. It is then raised to each column's largest squared step.
    """
    (n, d), (shifts, factors) = x.shape, zip(row_transform, column_transform, strict=True)
    is_unscaled = all(factor is None for factor in factors)
    may_be_exact = is_unscaled and all(s is None or is_integer_valued(s) for s in shifts)
    may_quantize = (
        compute_dtype == FLOAT32
        and step_squares is not None
        and n >= max(MIN_QUANTIZED_ROWS, 4 * d)
    )
    dtype = FLOAT32 if may_be_exact and x.itemsize == 1 else compute_dtype
    width = round_up(d, get_target_parameters().tile_bytes // 4)
    if len(out) < d or out.shape[1] < width or not out.flags.carray:
        raise ValueError(f"out must be a C-order array of at least {d, width}, got {out.shape}.")
    transform, sums = pack_column_transform(d, dtype, *column_transform), np.zeros(width)
    start = 0

    def get_remaining_rows() -> tuple[np.ndarray | None, ...]:
        row_vectors = (None if v is None else to_float64(v[start:]) for v in row_transform)
        return x[start:], *row_vectors, transform

    def iter_modes() -> Iterator[tuple[np.ndarray | None, np.ndarray | None]]:
        if may_be_exact:
            yield np.array([1.0, 0.0]), None
        is_candidate = start < n and is_unscaled and x.dtype == dtype
        if is_candidate and (inverse_step := estimate_inverse_step(_sample_shifted(x, *shifts))):
            yield np.array([inverse_step, GRID_TOLERANCE_EPS * float(np.finfo(dtype).eps)]), None
        if may_quantize:
            yield None, step_squares

    # Each mode stops at the first rows that it cannot represent, and the next one continues.
    for mode in iter_modes() if has_integer_products() and d >= MIN_INTEGER_COLUMNS else ():
        if start < n:
            strip_shape = 2 * MAX_PANEL_DEPTH + 4, CACHE_LINE_BYTES // dtype.itemsize
            start += call_kernel(
                "add_integer_scatter",
                *get_remaining_rows(),
                allocate_aligned(strip_shape, dtype),
                _allocate_panels(d, MAX_PANEL_DEPTH, np.dtype(np.int32)),
                *np.zeros((2, width)),
                *mode,
                (seed + start) * width,
                sums,
                out,
            )
    if start < n:
        depth = _select_panel_depth(d)
        panels = _allocate_panels(d, min(depth, n - start), dtype)
        call_kernel("add_dense_scatter", *get_remaining_rows(), panels, sums, out)
    return sums[:d]


def _sample_shifted(
    x: np.ndarray, row_shift: np.ndarray | None, column_shift: np.ndarray | None
) -> np.ndarray:
    """Return about 32 rows and 128 columns of `x` minus its shifts."""
    rows, columns = slice(None, None, len(x) // 32 + 1), slice(None, None, x.shape[1] // 128 + 1)
    sample = x[rows, columns].astype(FLOAT64)
    with np.errstate(all="ignore"):
        sample -= 0 if row_shift is None else row_shift[rows, None]
        sample -= 0 if column_shift is None else column_shift[columns]
    return sample


def _select_panel_depth(column_count: int) -> int:
    if column_count < 128:
        return MAX_PANEL_DEPTH // 2
    # Each panel depth costs a pass over the scatter matrix, which is slow once that exceeds L3.
    return get_target_parameters().panel_depth if column_count <= 2048 else MAX_PANEL_DEPTH


def _allocate_panels(column_count: int, depth: int, dtype: np.dtype) -> np.ndarray:
    target = get_target_parameters()
    width = target.tile_bytes // dtype.itemsize
    # The last tile reads up to `tile_rows` columns past the end. The extra row keeps panels from
    # lying a power of two apart, where they would share cache sets.
    panel_count = -(-(column_count + target.tile_rows) // width)
    return allocate_aligned((panel_count, depth + 1, width), dtype)


def compute_column_sums(
    x: np.ndarray, weights: np.ndarray | None, shift: np.ndarray | None
) -> np.ndarray:
    """Return Σ w (x - shift) and Σ w (x - shift)² in float64, with shape (2, n_features)."""
    padded_shift = pack_column_transform(x.shape[1], FLOAT64, shift)[0]
    out = np.zeros((2, len(padded_shift)))
    call_kernel("add_dense_column_sums", x, to_float64(weights), padded_shift, out)
    return out[:, : x.shape[1]]
