"""Tile sizes for each kernel. They are fixed, not autotuned, so that results are reproducible."""

import functools
from typing import Any

import torch

type Tiles = dict[str, int]

PANEL_WIDTH = 128

# These fit in the 99 KiB of shared memory that every card since sm_80 gives a block.
PORTABLE_TILES: dict[str, Tiles] = {
    "fused16": {"ROWS": 4096, "WIDTH": 16, "DEPTH": 64, "num_warps": 2, "num_stages": 3},
    "fused32": {"ROWS": 4096, "WIDTH": 32, "DEPTH": 64, "num_warps": 4, "num_stages": 3},
    "fused64": {"ROWS": 4096, "WIDTH": 64, "DEPTH": 32, "num_warps": 4, "num_stages": 3},
    "fused128": {"ROWS": 4096, "WIDTH": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 3},
    "pack": {"ROWS": 256, "WIDTH": PANEL_WIDTH, "DEPTH": 16, "num_warps": 4},
    "syrk": {"WIDTH": PANEL_WIDTH, "DEPTH": 64, "num_warps": 8, "num_stages": 3},
    "syrk_split": {"WIDTH": PANEL_WIDTH, "DEPTH": 32, "num_warps": 8, "num_stages": 3},
    "product16": {"ROWS": 128, "WIDTH": 16, "DEPTH": 32, "num_warps": 4, "num_stages": 3},
    "product32": {"ROWS": 128, "WIDTH": 32, "DEPTH": 32, "num_warps": 4, "num_stages": 3},
    "product64": {"ROWS": 128, "WIDTH": 64, "DEPTH": 32, "num_warps": 4, "num_stages": 3},
    "product128": {"ROWS": 128, "WIDTH": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 2},
}
HOPPER_TILES: dict[str, Tiles] = PORTABLE_TILES | {
    "syrk": {"WIDTH": PANEL_WIDTH, "DEPTH": 128, "num_warps": 8, "num_stages": 3},
    "product128": {"ROWS": 128, "WIDTH": 128, "DEPTH": 32, "num_warps": 8, "num_stages": 4},
}


@functools.cache
def select_tiles(name: str, device: torch.device) -> Tiles:
    """Return the compile-time arguments of the kernel variant `name` on `device`."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return (HOPPER_TILES if is_hopper else PORTABLE_TILES)[name]


@functools.cache
def get_processor_count(device: torch.device) -> int:
    """Return the number of multiprocessors. Triton's interpreter counts as two."""
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[object, ...], tiles: Tiles
) -> None:
    """Queue `kernel` on the current stream of the current device."""
    kernel[grid](*arguments, **tiles)
