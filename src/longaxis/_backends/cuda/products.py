"""Products of centered rows with a thin matrix, in one read and with float32 accuracy."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from longaxis._backends.cuda import kernels
from longaxis._backends.cuda.tiles import Tiles, get_processor_count, launch_kernel, select_tiles

MAX_TILE_WIDTH = 128
# Ranges of the inner dimension are added in float64. These bound the length of a range.
MIN_RANGE_LENGTH, MAX_RANGE_LENGTH = 1024, 8192


def get_tile_width(column_count: int) -> int:
    """Return the tile width for a result of `column_count` columns."""
    return min(max(16, next_power_of_2(column_count)), MAX_TILE_WIDTH)


def multiply(x: Tensor, shift: Tensor, right: Tensor, offset: Tensor, out: Tensor) -> Tensor:
    """Write (x - shift) @ right - offset to `out`. All but `x` are float32."""
    tiles = select_tiles(f"product{get_tile_width(right.shape[1])}", x.device)
    if x.shape[1] > MAX_RANGE_LENGTH or out.stride(1) != 1:
        return out.copy_(_sum_ranges(x, shift, right, tiles | {"TRANSPOSED": False}) - offset)
    _launch_product(x, shift, right, offset, out, MAX_RANGE_LENGTH, tiles | {"TRANSPOSED": False})
    return out


def multiply_transposed(x: Tensor, shift: Tensor, right: Tensor) -> Tensor:
    """Return (x - shift)ᵀ @ right in float64."""
    tiles = select_tiles(f"product{get_tile_width(right.shape[1])}", x.device)
    return _sum_ranges(x.T, shift, right, tiles | {"TRANSPOSED": True})


def _count_tiles(x: Tensor, right: Tensor, tiles: Tiles) -> int:
    return cdiv(len(x), tiles["ROWS"]) * cdiv(right.shape[1], tiles["WIDTH"])


def _sum_ranges(x: Tensor, shift: Tensor, right: Tensor, tiles: Tiles) -> Tensor:
    """Split the inner dimension until the grid fills every processor four times."""
    range_count = cdiv(4 * get_processor_count(x.device), _count_tiles(x, right, tiles))
    length = min(
        cdiv(len(right), range_count * MIN_RANGE_LENGTH) * MIN_RANGE_LENGTH, MAX_RANGE_LENGTH
    )
    partial = right.new_empty((cdiv(len(right), length), len(x), right.shape[1]))
    _launch_product(x, shift, right, None, partial, length, tiles)
    return partial.sum(0, dtype=torch.float64)


def _launch_product(
    x: Tensor,
    shift: Tensor,
    right: Tensor,
    offset: Tensor | None,
    out: Tensor,
    range_length: int,
    tiles: Tiles,
) -> None:
    transposed = right.T.contiguous()
    # Round to the 10 mantissa bits of TF32.
    high = ((transposed.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    pointers = x, shift, high, transposed - high, offset, out
    sizes = *x.shape, right.shape[1], *x.stride(), out.stride(-2), range_length
    grid = _count_tiles(x, right, tiles), cdiv(len(right), range_length)
    launch_kernel(kernels.product_kernel, grid, pointers + sizes, tiles)
