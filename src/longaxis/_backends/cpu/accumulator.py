"""A symmetric matrix in host memory, in the layout that the kernels add to."""

from typing import Self

import numpy as np

from longaxis._backends.block import SymmetricAccumulator
from longaxis._backends.cpu.kernels.buffers import allocate_aligned, round_up

MAX_TILE_WIDTH = 32
STRIP_ROWS = 64
_IS_LOWER = np.tri(STRIP_ROWS, dtype=bool)


class HostAccumulator(SymmetricAccumulator):
    """Until `symmetrize` is called, only the lower triangle of `buffer` is valid."""

    def __init__(self, order: int, eps: float, allow_quantization: bool) -> None:
        super().__init__(order, eps, allow_quantization)
        size = round_up(order, MAX_TILE_WIDTH)
        if order <= MAX_TILE_WIDTH:
            self.buffer = np.zeros((size, size))
        else:
            # One more cache line keeps rows a power of two apart from sharing cache sets.
            self.buffer = allocate_aligned((size, size + 8), np.float64)

    def add_matrix(self, matrix: np.ndarray) -> None:
        self.buffer[: self.order, : self.order] += matrix

    def get_diagonal(self) -> np.ndarray:
        return self.buffer.diagonal()[: self.order]

    def add_to_diagonal(self, values: np.ndarray) -> None:
        self.buffer[np.diag_indices(self.order)] += values

    def merge(self, other: Self) -> Self:
        for start in range(0, self.order, 4 * STRIP_ROWS):
            strip = slice(start, start + 4 * STRIP_ROWS), slice(start + 4 * STRIP_ROWS)
            self.buffer[strip] += other.buffer[strip]
        return super().merge(other)

    def symmetrize(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        for start in range(0, self.order, STRIP_ROWS):
            stop = min(start + STRIP_ROWS, self.order)
            strip = self.buffer[start:stop, :stop]
            strip += left[start:stop] @ right[:, :stop]
            corner = strip[:, start:]
            corner[...] = np.where(_IS_LOWER[: len(corner), : len(corner)], corner, corner.T)
            self.buffer[:start, start:stop] = strip[:, :start].T
        return self.buffer[: self.order, : self.order]
