"""Kernel functions, and products with a kernel matrix that is formed one tile at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import FLOAT64, Matrix, to_dense
from longaxis._backends.protocols import Backend
from longaxis._backends.threads import map_in_order

# A float64 tile of 2 MB stays in the cache from its evaluation to its products.
MAX_TILE_ORDER = 512
# Bounds the latency of Ctrl-C.
MAX_TILES_PER_TASK = 16
# Expanding gamma ‖x - y‖² into inner products errs by a few rounding units of gamma ‖x‖².
MAX_EXPANDED_SQUARE = 1e5
# Smaller exponents give subnormal numbers or underflow, both of which are slow.
MIN_EXPONENT = -300


class Kernel(NamedTuple):
    """A kernel k(x, y), evaluated in float64."""

    function: str | Callable[[Matrix, Matrix], np.ndarray]
    """A name of scikit-learn's, or a function from two sets of rows to their kernel matrix."""
    gamma: float
    degree: float
    coef0: float
    origin: np.ndarray | None = None
    """Subtracted from each row, after normalization for "cosine"."""
    offset: float = 0
    """Subtracted from each value. For "rbf" it is 0 or 1."""

    @property
    def is_positive_semidefinite(self) -> bool:
        if self.function == "poly":
            return self.coef0 >= 0 and self.degree.is_integer()
        return self.function in ("linear", "cosine", "rbf")

    def with_small_values(self, x: Matrix) -> "Kernel":
        """Return a kernel with the same centered matrix on `x`, and less cancellation."""
        if self.function == "precomputed":
            return self._replace(offset=float(x.mean(dtype=FLOAT64)))
        if self.function not in ("linear", "cosine", "rbf"):
            return self
        kernel, n, slices = self, x.shape[0], split_rows(x.shape[0])
        if isinstance(x, np.ndarray):
            # Relative to one row, so that a constant column becomes exactly zero.
            first = self._convert_rows(x[:1])[0]
            total = sum((self._convert_rows(x[rows]) - first).sum(axis=0) for rows in slices)
            kernel = self._replace(origin=first + total / n)
        if self.function != "rbf":
            return kernel
        squares = sum(_sum_row_squares(kernel._convert_rows(x[rows])).sum() for rows in slices)
        return kernel._replace(offset=int(self.gamma * squares / n < 0.01))

    def evaluate(self, x: Matrix, y: Matrix, out: np.ndarray) -> np.ndarray:
        """Write k(x_i, y_j) to `out`. If precomputed, `x` holds the values and `y` is unused."""
        if callable(self.function):
            out[...] = self.function(x, y)
            return out
        if self.function == "precomputed":
            return np.subtract(to_dense(x), self.offset, out=out, dtype=FLOAT64)
        left, right = self._convert_rows(x), self._convert_rows(y)
        if self.function == "rbf":
            left_squares, right_squares = (self.gamma * _sum_row_squares(z) for z in (left, right))
            if min(left_squares.max(), right_squares.max()) > MAX_EXPANDED_SQUARE:
                np.multiply(_compute_squared_distances(x, y), -self.gamma, out=out)
            else:
                _multiply_rows(2 * self.gamma * left, right, out)
                out -= left_squares[:, None]
                out -= right_squares
            np.maximum(out, MIN_EXPONENT, out=out)
            return (np.expm1 if self.offset else np.exp)(out, out=out)
        if self.function in ("linear", "cosine"):
            return _multiply_rows(left, right, out)
        _multiply_rows(self.gamma * left, right, out)
        out += self.coef0
        if self.function == "sigmoid":
            return np.tanh(out, out=out)
        if self.degree not in range(2, 9):
            return np.power(out, self.degree, out=out)
        # Repeated multiplication is several times as fast as `power`.
        base = out.copy()
        for _ in range(int(self.degree) - 1):
            out *= base
        return out

    def _convert_rows(self, rows: Matrix) -> Matrix:
        rows = rows.astype(FLOAT64, copy=False)
        if self.function == "cosine":
            norms = np.sqrt(_sum_row_squares(rows))
            # A norm that overflowed must give NaN, which is reported, instead of a zero row.
            rows = rows * (1 / np.where(norms > 0, norms, 1) + 0 * norms)[:, None]
        return rows if self.origin is None else to_dense(rows) - self.origin


def _sum_row_squares(rows: Matrix) -> np.ndarray:
    return np.vecdot(rows, rows) if isinstance(rows, np.ndarray) else (rows * rows).sum(axis=1)


def _multiply_rows(left: Matrix, right: Matrix, out: np.ndarray) -> np.ndarray:
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return np.matmul(left, right.T, out=out)
    out[...] = to_dense(left @ right.T)
    return out


def _compute_squared_distances(x: Matrix, y: Matrix) -> np.ndarray:
    from scipy.spatial.distance import cdist

    if hasattr(x, "indices") and hasattr(y, "indices"):
        columns = np.union1d(x.indices, y.indices)
        x, y = x[:, columns], y[:, columns]
    return cdist(to_dense(x).astype(FLOAT64), to_dense(y).astype(FLOAT64), "sqeuclidean")


def split_rows(row_count: int) -> list[slice]:
    """Return nearly equal slices of at most `MAX_TILE_ORDER` rows, the longest first."""
    step = math.ceil(row_count / math.ceil(row_count / MAX_TILE_ORDER))
    return [slice(i, min(i + step, row_count)) for i in range(0, row_count, step)]


def _map_tiles[T, U](
    backend: Backend, kernel: Kernel, function: Callable[[T, np.ndarray], U], tiles: Sequence[T]
) -> Iterator[U]:
    """Yield function(tile, buffer) in order. The flat buffer has room for one tile."""

    def run_task(task: tuple[T, ...]) -> list[U]:
        buffer = np.empty(MAX_TILE_ORDER**2)
        return [function(tile, buffer) for tile in task]

    # A user's function may not be thread-safe.
    thread_count = 1 if callable(kernel.function) else min(backend.get_thread_count(), len(tiles))
    tasks = batched(tiles, min(MAX_TILES_PER_TASK, math.ceil(len(tiles) / thread_count)))
    for results in map_in_order(run_task, tasks, thread_count):
        yield from results


def _reshape_buffer(buffer: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
    shape = rows.stop - rows.start, columns.stop - columns.start
    return buffer[: math.prod(shape)].reshape(shape)


def multiply_kernel(
    backend: Backend, kernel: Kernel, x: Matrix, y: Matrix, vectors: np.ndarray
) -> np.ndarray:
    """Return k(x, y) @ vectors without storing the kernel matrix."""

    def multiply_tile(tile: tuple[slice, slice], buffer: np.ndarray) -> np.ndarray:
        (rows, columns), out = tile, _reshape_buffer(buffer, *tile)
        is_precomputed = kernel.function == "precomputed"
        left, right = (x[tile], None) if is_precomputed else (x[rows], y[columns])
        return kernel.evaluate(left, right, out) @ vectors[columns]

    result = np.zeros((x.shape[0], vectors.shape[1]))
    tiles = [(i, j) for i in split_rows(len(result)) for j in split_rows(len(vectors))]
    products = _map_tiles(backend, kernel, multiply_tile, tiles)
    for (rows, _), product in zip(tiles, products, strict=True):
        result[rows] += product
    return result


class KernelMatrix:
    """The symmetric matrix K = k(x, x), as the tiles of its upper triangle.

    The tiles are stored if they fit in `max_bytes`. If not, half of `max_bytes` is left to the
    solver, and the tiles that are not stored are evaluated again in each pass.
    """

    def __init__(self, backend: Backend, kernel: Kernel, x: Matrix, max_bytes: float) -> None:
        self.backend, self.kernel, self.x, self.order = backend, kernel, x, x.shape[0]
        slices = split_rows(self.order)
        self.tiles = list(combinations_with_replacement(slices, 2))
        cell_count = slices[0].stop ** 2
        capacity = int(max_bytes / (8 * cell_count))
        self.is_stored = capacity >= len(self.tiles)
        self._storage = np.empty((len(self.tiles) if self.is_stored else capacity // 2, cell_count))
        self._has_values = np.zeros(len(self._storage), bool)

    def _get_tile(self, index: int, buffer: np.ndarray) -> np.ndarray:
        (rows, columns), x = self.tiles[index], self.x
        is_stored = index < len(self._storage)
        out = _reshape_buffer(self._storage[index] if is_stored else buffer, rows, columns)
        if is_stored and self._has_values[index]:
            return out
        if self.kernel.function == "precomputed":
            symmetric = (x[rows, columns].astype(FLOAT64) + x[columns, rows].T) / 2
            self.kernel.evaluate(symmetric, None, out)
        else:
            # scikit-learn evaluates a callable on half of the pairs if both are one object.
            left = x[rows]
            self.kernel.evaluate(left, left if rows == columns else x[columns], out)
        if is_stored:
            self._has_values[index] = True
        return out

    def _run_pass[T](self, function: Callable[[np.ndarray, slice, slice], T]) -> Iterator[T]:
        def run_tile(index: int, buffer: np.ndarray) -> T:
            return function(self._get_tile(index, buffer), *self.tiles[index])

        return _map_tiles(self.backend, self.kernel, run_tile, range(len(self.tiles)))

    def compute_statistics(self) -> tuple[np.ndarray, float]:
        """Return the column means and the Frobenius norm, which is 0 only for a zero matrix."""

        def sum_tile(tile: np.ndarray, rows: slice, columns: slice) -> tuple[list[Matrix], float]:
            sums = [np.ones(len(tile)) @ tile, tile @ np.ones(tile.shape[1])]
            return sums, np.vdot(tile, tile) or tile.any() * np.finfo(FLOAT64).tiny

        sums, total = np.zeros(self.order), 0.0
        for tile, (parts, squares) in zip(self.tiles, self._run_pass(sum_tile), strict=True):
            rows, columns = tile
            sums[columns] += parts[0]
            total += squares
            if rows != columns:
                sums[rows] += parts[1]
                total += squares
        return sums / self.order, math.sqrt(total)

    def matmat(self, vectors: np.ndarray) -> np.ndarray:
        """Return K @ vectors. Each tile is read once, for itself and for its transpose."""
        vectors, zeros = np.ascontiguousarray(vectors), np.zeros(vectors.shape[1])

        def multiply_tile(tile: np.ndarray, rows: slice, columns: slice) -> list[Matrix]:
            block = self.backend.create_block(tile, None, 0, None, vectors.size * self.order)
            transposed = 0 if rows == columns else block.rmatmat(None, vectors[rows])
            return [block.matmat(None, vectors[columns], zeros), transposed]

        result = np.zeros(vectors.shape)
        for (rows, columns), parts in zip(self.tiles, self._run_pass(multiply_tile), strict=True):
            result[rows] += parts[0]
            result[columns] += parts[1]
        return result

    def to_array(self) -> np.ndarray:
        """Return K as one array."""
        result = np.empty((self.order, self.order))

        def copy_tile(tile: np.ndarray, rows: slice, columns: slice) -> None:
            result[rows, columns], result[columns, rows] = tile, tile.T

        list(self._run_pass(copy_tile))
        return result
