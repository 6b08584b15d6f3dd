"""Triton kernels. `scatter.py` and `products.py` allocate their buffers and launch them.

Z is √W (X - shift) diag(scale), where `scale` holds powers of two that move each column into the
range of float16. The scatter kernels write a matrix M with M + Mᵀ = ZᵀZ, with the scale removed.

Tensor cores truncate as they accumulate, which biases a long sum toward zero. Every kernel
therefore limits a tensor-core sum to one tile of `DEPTH` terms, and adds the tiles with rounded
float32 additions.
"""

# Triton reads parameter annotations as types of its own language.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def load_centered(x_ptr, shift, rows, columns, row_count, column_count, row_stride, column_stride):
    """Load a tile of X - shift in float32, with zeros outside the matrix."""
    mask = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    offsets = rows[:, None].to(tl.int64) * row_stride
    offsets += columns[None, :].to(tl.int64) * column_stride
    x = tl.load(x_ptr + offsets, mask, 0.0).to(tl.float32)
    return tl.where(mask, x - shift, 0.0)


@triton.jit
def apply_weights(z, roots_ptr, rows, row_count, sums, peaks):
    """Return √W z, and the running values of Σ W z and max |√W z|."""
    if roots_ptr is None:
        sums += z
    else:
        roots = tl.load(roots_ptr + rows, rows < row_count, 0.0)[:, None]
        z *= roots
        sums += z * roots
    return z, sums, tl.maximum(peaks, tl.abs(z))


@triton.jit
def add_rounded(total, product):
    # Triton would fold `total + product` into the accumulator of the tensor-core instruction.
    return tl.fma(product, 1.0, total)


@triton.jit
def remove_scale(tile, row_scale, column_scale):
    inverse = (1 / row_scale.to(tl.float64))[:, None] * (1 / column_scale.to(tl.float64))[None, :]
    return tile.to(tl.float64) * inverse


@triton.jit
def hash_integers(x):
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x297A2D39
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["row_count"])
def fused_scatter_kernel(
    x_ptr, roots_ptr, shift_ptr, scale_ptr, out_ptr, sums_ptr, peaks_ptr,
    row_count, column_count, row_stride, column_stride,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Write M = HᵀH / 2 + HᵀL for `ROWS` rows, where Z = H + L in float16 keeps 22 bits."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    shift = tl.load(shift_ptr + columns, columns < column_count, 0.0)[None, :]
    scale = tl.load(scale_ptr + columns, columns < column_count, 1.0)
    total = tl.zeros((WIDTH, WIDTH), tl.float32)
    sums = tl.zeros((DEPTH, WIDTH), tl.float32)
    peaks = tl.zeros((DEPTH, WIDTH), tl.float32)
    for start in range(0, tl.minimum(row_count - program * ROWS, ROWS).to(tl.int32), DEPTH):
        rows = program * ROWS + start + tl.arange(0, DEPTH)
        z = load_centered(
            x_ptr, shift, rows, columns, row_count, column_count, row_stride, column_stride
        )
        z, sums, peaks = apply_weights(z, roots_ptr, rows, row_count, sums, peaks)
        z *= scale[None, :]
        high = z.to(tl.float16)
        twice_low = (2 * (z - high.to(tl.float32))).to(tl.float16)
        cross = tl.dot(tl.trans(high), twice_low)
        total = add_rounded(total, tl.dot(tl.trans(high), high, cross))
    offsets = (program * WIDTH + columns[:, None]) * WIDTH + columns[None, :]
    tl.store(out_ptr + offsets, remove_scale(total / 2, scale, scale))
    tl.store(sums_ptr + program * WIDTH + columns, tl.sum(sums, 0))
    tl.store(peaks_ptr + program * WIDTH + columns, tl.max(peaks, 0))


@triton.jit(do_not_specialize=["row_count", "seed"])
def pack_kernel(
    x_ptr, roots_ptr, shift_ptr, scale_ptr, high_ptr, low_ptr, sums_ptr, peaks_ptr,
    row_count, column_count, row_stride, column_stride, seed,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Write Z in float16, in panels of `WIDTH` columns: as H + L, or stochastically rounded."""
    panel, program = tl.program_id(0), tl.program_id(1).to(tl.int64)
    local = tl.arange(0, WIDTH)
    columns = panel * WIDTH + local
    shift = tl.load(shift_ptr + columns, columns < column_count, 0.0)[None, :]
    scale = tl.load(scale_ptr + columns, columns < column_count, 1.0)
    column_keys = hash_integers(~columns) | 1
    sums = tl.zeros((DEPTH, WIDTH), tl.float32)
    peaks = tl.zeros((DEPTH, WIDTH), tl.float32)
    panel_start = panel.to(tl.int64) * tl.num_programs(1) * ROWS
    for start in range(0, ROWS, DEPTH):
        rows = program * ROWS + start + tl.arange(0, DEPTH)
        z = load_centered(
            x_ptr, shift, rows, columns, row_count, column_count, row_stride, column_stride
        )
        z, sums, peaks = apply_weights(z, roots_ptr, rows, row_count, sums, peaks)
        z *= scale[None, :]
        offsets = (panel_start + rows[:, None]) * WIDTH + local[None, :]
        if low_ptr is None:
            # Multiply-shift hashing gives uniform noise in the 13 bits that float16 drops.
            noise = hash_integers(rows + seed)[:, None] * column_keys[None, :] >> 19
            bits = (z.to(tl.uint32, bitcast=True) + noise) >> 13 << 13
            high = bits.to(tl.float32, bitcast=True).to(tl.float16)
        else:
            high = z.to(tl.float16)
            tl.store(low_ptr + offsets, (z - high.to(tl.float32)).to(tl.float16))
        tl.store(high_ptr + offsets, high)
    offsets = program * tl.num_programs(0) * WIDTH + columns
    tl.store(sums_ptr + offsets, tl.sum(sums, 0))
    tl.store(peaks_ptr + offsets, tl.max(peaks, 0))


@triton.jit
def locate_tile(index):
    """Return the (row, column) of a tile, counted along the rows of the lower triangle."""
    row = ((tl.sqrt(8.0 * index + 4.0) - 1) / 2).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit(do_not_specialize=["row_count", "rows_per_program"])
def syrk_kernel(
    high_ptr, low_ptr, scale_ptr, out_ptr, row_count, rows_per_program, column_count, out_stride,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add one tile of the lower triangle of ZᵀZ, over one range of packed rows, to its own M."""
    program = tl.program_id(1)
    left_panel, right_panel = locate_tile(tl.program_id(0))
    start = program * rows_per_program
    local = tl.arange(0, WIDTH)
    offsets = tl.arange(0, DEPTH)[:, None] * WIDTH + local[None, :]
    left = (left_panel.to(tl.int64) * row_count + start) * WIDTH
    right = (right_panel.to(tl.int64) * row_count + start) * WIDTH
    total = tl.zeros((WIDTH, WIDTH), tl.float32)
    for _ in range(0, tl.minimum(rows_per_program, row_count - start), DEPTH):
        left_high = tl.trans(tl.load(high_ptr + left + offsets))
        right_high = tl.load(high_ptr + right + offsets)
        if low_ptr is None:
            total = add_rounded(total, tl.dot(left_high, right_high))
        else:
            cross = tl.dot(left_high, tl.load(low_ptr + right + offsets))
            cross = tl.dot(tl.trans(tl.load(low_ptr + left + offsets)), right_high, cross)
            total = add_rounded(total, tl.dot(left_high, right_high, cross))
        left += DEPTH * WIDTH
        right += DEPTH * WIDTH
    total *= tl.where(left_panel == right_panel, 0.5, 1.0)
    rows, columns = left_panel * WIDTH + local, right_panel * WIDTH + local
    row_scale = tl.load(scale_ptr + rows, rows < column_count, 1.0)
    column_scale = tl.load(scale_ptr + columns, columns < column_count, 1.0)
    out = out_ptr + (program.to(tl.int64) * out_stride + rows[:, None]) * out_stride
    out += columns[None, :]
    # No other program writes here. An atomic addition needs half the registers of a load.
    tl.atomic_add(out, remove_scale(total, row_scale, column_scale), sem="relaxed")


@triton.jit(do_not_specialize=["depth_per_program"])
def product_kernel(
    x_ptr, shift_ptr, high_ptr, low_ptr, offset_ptr, out_ptr,
    row_count, depth, out_width, row_stride, depth_stride, out_stride, depth_per_program,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Write one tile of (X - shift) R - offset, over one range of the inner dimension.

    Rᵀ is given as a high and a low TF32 part. With `TRANSPOSED`, `shift` has a value for each row
    of X, not for each column.
    """
    tile_count = tl.cdiv(out_width, WIDTH)
    rows = (tl.program_id(0) // tile_count).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % tile_count * WIDTH + tl.arange(0, WIDTH)
    first = tl.multiple_of(tl.program_id(1) * depth_per_program, DEPTH)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(0, tl.cdiv(tl.minimum(depth_per_program, depth - first), DEPTH)):
        inner = first + step * DEPTH + tl.arange(0, DEPTH)
        if TRANSPOSED:
            shift = tl.load(shift_ptr + rows, rows < row_count, 0.0)[:, None]
        else:
            shift = tl.load(shift_ptr + inner, inner < depth, 0.0)[None, :]
        z = load_centered(x_ptr, shift, rows, inner, row_count, depth, row_stride, depth_stride)
        mask = (inner[:, None] < depth) & (columns[None, :] < out_width)
        offsets = columns[None, :].to(tl.int64) * depth + inner[:, None]
        right_high = tl.load(high_ptr + offsets, mask, 0.0)
        right_low = tl.load(low_ptr + offsets, mask, 0.0)
        # Three TF32 products have the precision and the range of float32.
        high = ((z.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13).to(tl.float32, bitcast=True)
        cross = tl.dot(high, right_low, input_precision="tf32")
        cross = tl.dot(z - high, right_high, cross, input_precision="tf32")
        total = add_rounded(total, tl.dot(high, right_high, cross, input_precision="tf32"))
    if offset_ptr is not None:
        total -= tl.load(offset_ptr + columns, columns < out_width, 0.0)[None, :]
    out_rows = tl.program_id(1).to(tl.int64) * row_count + rows
    mask = (rows[:, None] < row_count) & (columns[None, :] < out_width)
    tl.store(out_ptr + out_rows[:, None] * out_stride + columns[None, :], total, mask)
