"""A block of rows and its products. Each kind of storage overrides what it can do faster."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from longaxis._backends.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Matrix,
    astype,
    get_float_dtype,
    is_array_api_array,
    to_host,
)
from longaxis._backends.cpu.kernels.buffers import estimate_inverse_step, is_integer_valued
from longaxis._backends.cpu.kernels.scatter import MIN_INTEGER_COLUMNS
from longaxis.exceptions import InputError, MissingValueError, Option

type Chunks = Iterator[tuple[slice, Array]]
type Labels = Sequence[Hashable]

# Enough rows for a shift that adds little to the rounding error of float32 products.
SHIFT_SAMPLE_ROWS = 64


class SymmetricAccumulator(ABC):
    """A symmetric float64 matrix that blocks add to, in the memory of their backend.

    Attributes
    ----------
    order : int
    eps : float
        The rounding unit of the products that were added. A block may raise it.
    step_squares : ndarray of shape (order,), or None
        None forbids quantization. Otherwise blocks may round float32 values stochastically, and
        record here the square of the largest step that they used in each column.
    """

    def __init__(self, order: int, eps: float, allow_quantization: bool) -> None:
        self.order, self.eps = order, eps
        self.step_squares = np.zeros(order) if allow_quantization else None

    @abstractmethod
    def add_matrix(self, matrix: Array) -> None: ...

    @abstractmethod
    def get_diagonal(self) -> np.ndarray: ...

    @abstractmethod
    def add_to_diagonal(self, values: np.ndarray) -> None: ...

    @abstractmethod
    def symmetrize(self, left: np.ndarray, right: np.ndarray) -> Array:
        """Add the symmetric matrix left @ right, and return the sum with both triangles."""

    def merge[T: SymmetricAccumulator](self: T, other: T) -> T:
        """Add `other` in place. Subclasses add the matrices and call this for the error model."""
        self.eps = max(self.eps, other.eps)
        if self.step_squares is not None and other.step_squares is not None:
            self.step_squares = np.maximum(self.step_squares, other.step_squares)
        return self


@dataclass
class Block(ABC):
    """Consecutive rows X with weights W, from row `start` of the data.

    Products are of X - shift, where a shift of None is zero. A shift is a NumPy vector that the
    product's dtype represents exactly. Matrix operands are NumPy arrays or the backend's arrays,
    and their dtype sets the precision. Matrix results are the backend's arrays.
    """

    values: Matrix
    weights: np.ndarray | None = None
    start: int = 0
    labels: Labels | None = None
    seed: int = field(default=0, kw_only=True)
    """Added to `start` to seed stochastic rounding, for blocks whose row index is unknown."""

    @abstractmethod
    def iter_chunks(self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0) -> Chunks:
        """Yield dense chunks of about `row_count` rows of X - shift, each valid until the next."""

    @abstractmethod
    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return a few rows in float64."""

    def to_operand(self, array: Array, dtype: np.dtype) -> Array:
        """Convert an array so that it multiplies with the chunks of this dtype."""
        return astype(array, dtype)

    def to_result(self, array: Array) -> Array:
        """Convert a product of chunks to the backend's arrays."""
        return array

    @property
    def row_slice(self) -> slice:
        return slice(self.start, self.start + self.values.shape[0])

    def get_seed(self, rows: slice) -> int:
        """Return a seed for the stochastic rounding of `rows` that no other rows share."""
        return self.seed + self.start + rows.start

    def get_weights(self) -> np.ndarray:
        return np.ones(self.values.shape[0]) if self.weights is None else self.weights

    def get_weight_operand(self, dtype: np.dtype, power: float = 1) -> Array:
        return self.to_operand(self.get_weights() ** power, dtype)

    def with_values(self, values: Matrix) -> "Block":
        """Return a block of the same rows with other values."""
        return replace(self, values=values)

    def slice_rows(self, rows: slice) -> "Block":
        """Return a block of some of the rows, which shares memory with this one."""
        if rows.stop - rows.start == self.values.shape[0]:
            return self
        weights = None if self.weights is None else self.weights[rows]
        values = self._slice_values(rows)
        return replace(self, values=values, weights=weights, start=self.start + rows.start)

    def _slice_values(self, rows: slice) -> Matrix:
        return self.values[rows, :]

    def iter_row_slices(self, row_count: int) -> Iterator[slice]:
        """Yield slices of `row_count` rows, or by default of as many as the cache holds."""
        n, d = self.values.shape
        step = row_count or max(2**16 // d, min(256, 2**21 // d), 8)
        return (slice(i, min(i + step, n)) for i in range(0, n, step))

    def sample_rows(self, row_count: int) -> np.ndarray:
        """Return at most `row_count` rows in float64, evenly spaced by weight."""
        n = self.values.shape[0]
        if self.weights is None:
            indices = np.arange(0, n, -(-n // row_count))
        else:
            cumulative = self.weights.cumsum()
            quantiles = (np.arange(row_count) + 0.5) / row_count
            indices = cumulative.searchsorted(quantiles * cumulative[-1])
        return self.take_rows(indices)

    def estimate_shift(self, row_count: int, dtype: np.dtype) -> np.ndarray:
        """Return a trimmed mean of `row_count` rows. In a constant column it is exact."""
        sample = self.sample_rows(row_count)
        differences = sample - sample[0]
        total, count = differences.sum(axis=0), len(sample)
        if count > 2:
            # One outlier would move the shift away from all the other rows.
            total, count = total - differences.max(axis=0) - differences.min(axis=0), count - 2
        mean = sample[0] + total / count
        if is_integer_valued(sample[-1]) and is_integer_valued(sample):
            # Integers stay integers under such a shift, and their products are exact.
            mean = np.rint(mean)
        elif is_on_grid(sample):
            # So do multiples of a step, such as pixels / 255, under a shift that is a stored value.
            mean = sample[np.abs(sample - mean).argmin(axis=0), np.arange(len(mean))]
        return mean if dtype == FLOAT64 else mean.astype(dtype).astype(FLOAT64)

    def compute_column_sums(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Σ w (x - shift) and Σ w (x - shift)², in float64."""
        weights, sums, squares = self.get_weight_operand(FLOAT64), 0, 0
        for rows, z in self.iter_chunks(shift, FLOAT64):
            sums, squares = sums + weights[rows] @ z, squares + weights[rows] @ (z * z)
        return to_host(sums), to_host(squares)

    def add_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add Σ w (x - s)(x - s)ᵀ for a shift s near the mean. Return s and Σ w (x - s)."""
        shift = self.estimate_shift(SHIFT_SAMPLE_ROWS, dtype)
        sums = self.to_operand(np.zeros(len(shift)), FLOAT64)
        roots = self.get_weight_operand(dtype, 0.5)
        for rows, z in self.iter_chunks(shift, dtype, self._get_summation_length(dtype)):
            if self.weights is not None:
                z *= roots[rows][:, None]
            sums += roots[rows] @ z
            accumulator.add_matrix(z.T @ z)
        return shift, to_host(sums)

    def _get_summation_length(self, dtype: np.dtype) -> int:
        # The rounding error of a float32 sum grows with its length.
        return 1024 if dtype == FLOAT32 else max(2048, 2**16 // self.values.shape[1])

    def get_max_gram_cells(self, max_block_cells: int) -> int:
        """Return the size of the blocks to pass to `add_gram`, which may copy a block whole."""
        return min(2**19, max_block_cells)

    def add_gram(
        self,
        accumulator: SymmetricAccumulator,
        shift: np.ndarray,
        factors: np.ndarray | None,
        dtype: np.dtype,
    ) -> None:
        """Add Z Zᵀ for Z = √W (X - shift) diag(factors)."""
        ((_, z),) = self.iter_chunks(shift, FLOAT64, self.values.shape[0])
        if factors is not None:
            z *= self.to_operand(factors, FLOAT64)
        if self.weights is not None:
            z *= self.get_weight_operand(FLOAT64, 0.5)[:, None]
        accumulator.add_matrix(z @ z.T)

    def matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Array = None
    ) -> Array:
        """Return (X - shift) @ vectors - offset. `out` may be a NumPy array on any backend."""
        if out is None:
            out = np.empty((self.values.shape[0], vectors.shape[1]), vectors.dtype)
        for rows, z in self.iter_chunks(shift, vectors.dtype):
            np.matmul(z, vectors, out=out[rows])
            out[rows] -= offset
        return out

    def rmatmat(self, shift: np.ndarray | None, scores: Array) -> Array:
        """Return (X - shift)ᵀ @ scores."""
        dtype = get_float_dtype(scores)
        operand, total = self.to_operand(scores, dtype), 0
        for rows, z in self.iter_chunks(shift, dtype, self._get_summation_length(dtype)):
            total = total + z.T @ operand[rows, :]
        return self.to_result(total)

    def normal_matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array
    ) -> tuple[Array, Array]:
        """Return (X - shift)ᵀ Y and the column sums of Y = W ((X - shift) @ vectors - offset)."""
        dtype = get_float_dtype(vectors)
        operand, offset = self.to_operand(vectors, dtype), self.to_operand(offset, dtype)
        weights = self.get_weight_operand(dtype)
        total = self.to_operand(np.zeros(vectors.shape), FLOAT64)
        sums = self.to_operand(np.zeros(vectors.shape[1]), FLOAT64)
        for rows, z in self.iter_chunks(shift, dtype):
            scores = z @ operand - offset
            sums += weights[rows] @ scores
            total += z.T @ (scores * weights[rows][:, None])
        return self.to_result(total), self.to_result(sums)

    def iter_host_chunks(self, shift: np.ndarray | None, row_count: int = 0) -> Chunks:
        """Yield the chunks as float64 NumPy arrays, which must not be written to."""
        return ((rows, to_host(z)) for rows, z in self.iter_chunks(shift, FLOAT64, row_count))

    def iter_standardized(
        self,
        shift: np.ndarray,
        correction: np.ndarray,
        factors: np.ndarray | None,
        row_count: int = 0,
    ) -> Iterator[Array]:
        """Yield new float64 chunks of √W (X - shift - correction) diag(factors)."""
        for rows, chunk in self.iter_chunks(shift, FLOAT64, row_count):
            z = chunk - self.to_operand(correction, FLOAT64)
            if factors is not None:
                z *= self.to_operand(factors, FLOAT64)
            if self.weights is not None:
                z *= self.to_operand(np.sqrt(self.weights[rows, None]), FLOAT64)
            yield self.to_result(z)

    def to_host(self) -> Matrix:
        """Return all rows as a NumPy array or a CSR matrix."""
        if is_array_api_array(self.values):
            return to_host(self.values)
        return self.values if hasattr(self.values, "indptr") else np.asarray(self.values)

    def compute_max_abs(self) -> np.ndarray:
        """Return the largest magnitude in each column."""
        return np.max([np.abs(z).max(axis=0) for _, z in self.iter_host_chunks(None)], axis=0)

    def has_nonzeros(self, columns: np.ndarray) -> np.ndarray:
        """Return, for each of these column indices, whether any value is nonzero."""
        return self.compute_max_abs()[columns] > 0

    def check_finite(self) -> None:
        """Raise for the first NaN or infinity. Slow, so call it only after a non-finite sum."""
        for rows, z in self.iter_host_chunks(None):
            if not np.isfinite(z).all():
                row, column = np.argwhere(~np.isfinite(z))[0]
                raise self._make_non_finite_error(rows.start + row, column, z[row, column])

    def _make_non_finite_error(self, row: int, column: int, value: float) -> InputError:
        location = format_cell_location(self.start + row, column, self.labels)
        if math.isnan(value):
            return MissingValueError(
                "Input contains NaN, a missing value.",
                ("Pass ", Option("missing", "impute"), " to estimate it, or drop the row."),
                location=location,
                value=value,
            )
        return InputError(
            "Input contains infinity.",
            "Correct it or drop the row.",
            location=location,
            value=value,
        )


def is_on_grid(sample: np.ndarray) -> bool:
    """Return whether sampled rows differ by multiples of a step, as exact 16-bit products need."""
    if (d := sample.shape[1]) < MIN_INTEGER_COLUMNS:
        return False
    return estimate_inverse_step(sample[:, :: d // 64] - sample[0, :: d // 64]) is not None


def format_cell_location(row: int, column: int, labels: Labels | None) -> str:
    return (
        f"row {row} (counted from 0), column {column if labels is None else repr(labels[column])}"
    )
