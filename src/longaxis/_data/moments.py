"""Column means and the scatter matrix, accumulated over blocks without cancellation."""

import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS64, FLOAT32, FLOAT64, Array
from longaxis._backends.block import Block, SymmetricAccumulator
from longaxis._backends.protocols import Backend
from longaxis._data.sources import RowSource

# A vector v and a factor f, which stand for the matrix f v vᵀ.
type RankOneUpdate = tuple[np.ndarray, float]

# Variances whose products, and the products of those, neither overflow nor underflow.
SAFE_VARIANCE_RANGE = {FLOAT32: (1e-18, 1e28), FLOAT64: (1e-100, 1e100)}
MIN_NORMAL_FLOAT = float(np.finfo(float).tiny)
MAX_PENDING_UPDATES = 128


class CrossProduct(NamedTuple):
    """A scatter or Gram matrix, with what its rounding error depends on."""

    matrix: Array
    cancellation: np.ndarray
    """What centering subtracted from the diagonal after the products were summed."""
    eps: float = EPS64
    step_squares: np.ndarray | None = None
    """For each column, the square of the largest step to which its values were quantized."""

    def select_columns(self, mask: np.ndarray) -> "CrossProduct":
        steps = None if self.step_squares is None else self.step_squares[mask]
        return CrossProduct(self.matrix[mask][:, mask], self.cancellation[mask], self.eps, steps)


class Moments(NamedTuple):
    """The mean is `shift + correction`, since one float64 cannot resolve a large mean."""

    n_rows: int
    weight: float
    shift: np.ndarray
    correction: np.ndarray
    squares: np.ndarray
    """Σ w (x - mean)² for each column."""
    cancellation: np.ndarray
    """As in `CrossProduct`."""
    scatter: CrossProduct | None = None
    """Σ w (x - mean)(x - mean)ᵀ, if it was computed."""

    @property
    def mean(self) -> np.ndarray:
        return self.shift + self.correction

    def merge_means(self, other: "Moments") -> tuple["Moments", RankOneUpdate]:
        """Return the count and mean of both, and the scatter between their means.

        The `squares` and the `scatter` of the result are left for the caller to combine.
        """
        # The heavier part keeps its shift, so that the correction stays within the spread.
        if other.weight > self.weight:
            return other.merge_means(self)
        weight = self.weight + other.weight
        fraction = other.weight / (weight or 1)
        difference = (other.shift - self.shift) + (other.correction - self.correction)
        merged = Moments(
            self.n_rows + other.n_rows,
            weight,
            self.shift,
            self.correction + fraction * difference,
            self.squares,
            self.cancellation + other.cancellation,
        )
        return merged, (difference, self.weight * fraction)


class MomentAccumulator:
    """Sums the moments of many blocks in one matrix, or in one vector without `with_scatter`.

    Each block adds its products about a shift of its own. Moving them to the common mean takes two
    rank-one updates, which are applied in batches. Columns that `will_be_scaled` need accurate
    squares, so they are not quantized, and underflow is distinguished from zero.
    """

    def __init__(
        self,
        backend: Backend,
        column_count: int,
        dtype: np.dtype,
        with_scatter: bool,
        will_be_scaled: bool,
    ) -> None:
        self.dtype, self.will_be_scaled = dtype, will_be_scaled
        self.squares = np.zeros(column_count)
        self.scatter: SymmetricAccumulator | None = None
        if with_scatter:
            self.scatter = backend.create_accumulator(column_count, dtype, not will_be_scaled)
        self.updates: list[RankOneUpdate] = []
        self.moments: Moments | None = None

    def __sizeof__(self) -> int:
        """Dask uses this size to decide which results to move between workers."""
        return self.squares.nbytes * (1 if self.scatter is None else self.scatter.order)

    def add_block(self, block: Block) -> "MomentAccumulator":
        n = block.values.shape[0]
        if self.scatter is not None:
            shift, sums = block.add_scatter(self.scatter, self.dtype)
            squares = self.scatter.get_diagonal()
        else:
            shift = block.estimate_shift(4, self.dtype)
            sums, squares = block.compute_column_sums(shift)
            self.squares += squares
        if not math.isfinite(total := squares.sum()):
            block.check_finite()
        if (self.will_be_scaled or not total) and not squares.all():
            self._mark_underflow(block, squares, shift, sums)
        weight = n if block.weights is None else float(block.weights.sum())
        correction = sums / (weight or 1)
        moments = Moments(n, weight, shift, correction, squares, correction * sums)
        return self._add_moments(moments, [(correction, -weight)])

    def _mark_underflow(
        self, block: Block, squares: np.ndarray, shift: np.ndarray, sums: np.ndarray
    ) -> None:
        """Give the smallest normal variance to columns that vary but whose squares are all 0."""
        # With a large shift, zero squares prove that the column is constant.
        is_suspect = (squares == 0) & (np.abs(shift) < SAFE_VARIANCE_RANGE[self.dtype][0] ** 0.5)
        has_underflow = is_suspect & ((shift != 0) | (sums != 0))
        undecided = np.flatnonzero(is_suspect & ~has_underflow)
        if len(undecided) and (block.weights is None or block.weights.all()):
            has_underflow[undecided] = block.has_nonzeros(undecided)
        if self.scatter is None:
            self.squares += MIN_NORMAL_FLOAT * has_underflow
        elif has_underflow.any():
            self.scatter.add_to_diagonal(MIN_NORMAL_FLOAT * has_underflow)

    def merge(self, other: "MomentAccumulator") -> "MomentAccumulator":
        """Add `other` in place."""
        assert other.moments is not None
        self.squares += other.squares
        if self.scatter is not None and other.scatter is not None:
            self.scatter.merge(other.scatter)
        return self._add_moments(other.moments, other.updates)

    def _add_moments(self, moments: Moments, updates: list[RankOneUpdate]) -> "MomentAccumulator":
        self.updates += updates
        if self.moments is not None:
            moments, update = self.moments.merge_means(moments)
            self.updates.append(update)
        self.moments = moments
        if len(self.updates) > (0 if self.scatter is None else MAX_PENDING_UPDATES):
            self._apply_updates()
        return self

    def _apply_updates(self) -> Array:
        """Return the scatter matrix, or None if there is none."""
        updates, self.updates = self.updates, []
        if self.scatter is not None:
            vectors = np.array([vector for vector, _ in updates]).reshape(-1, self.scatter.order)
            return self.scatter.symmetrize(vectors.T * [factor for _, factor in updates], vectors)
        for vector, factor in updates:
            self.squares += factor * vector * vector
        return None

    def get_moments(self) -> Moments:
        assert self.moments is not None
        matrix, accumulator = self._apply_updates(), self.scatter
        if accumulator is None:
            return self.moments._replace(squares=self.squares)
        cancellation = self.moments.cancellation
        scatter = CrossProduct(matrix, cancellation, accumulator.eps, accumulator.step_squares)
        return self.moments._replace(squares=accumulator.get_diagonal().copy(), scatter=scatter)


def compute_moments(
    source: RowSource, dtype: np.dtype, with_scatter: bool, will_be_scaled: bool
) -> Moments:
    """Make one pass for the means, and for the whole scatter matrix or only its diagonal."""
    arguments = source.backend, source.info.n_columns, dtype, with_scatter, will_be_scaled
    return source.fold(
        lambda: MomentAccumulator(*arguments), MomentAccumulator.add_block, MomentAccumulator.merge
    ).get_moments()


def center_small_array(x: np.ndarray) -> tuple[np.ndarray, Moments]:
    """Return a centered, column-major float64 copy of an array, and its moments."""
    shift, n = x[0].astype(FLOAT64), len(x)
    z = np.subtract(x, shift, order="F")
    correction = z.sum(axis=0) / n
    z -= correction
    squares = np.vecdot(z.T, z.T)
    return z, Moments(n, n, shift, correction, squares, squares)
