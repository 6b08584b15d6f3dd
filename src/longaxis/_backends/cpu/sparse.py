"""Blocks of a CSR matrix. Centering corrects the products and never fills in the zeros."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from longaxis._backends.arrays import FLOAT64, Array, Matrix
from longaxis._backends.block import SHIFT_SAMPLE_ROWS, Block, Chunks, SymmetricAccumulator
from longaxis._backends.cpu.accumulator import HostAccumulator
from longaxis._backends.cpu.dense import DenseBlock, KernelDenseBlock
from longaxis._backends.cpu.kernels import sparse as sparse_kernels
from longaxis._backends.protocols import SPARSE_PRODUCT_COST


def _wrap_csr(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, column_count: int
) -> sp.csr_array:
    """Return a CSR matrix on these arrays. SciPy's constructor and slicing would copy them."""
    matrix = sp.csr_array((len(indptr) - 1, column_count), dtype=data.dtype)
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    return matrix


class SparseBlock(Block):
    """`values` is a CSR array, which may have unsorted and duplicate entries."""

    dense_block_type: type[DenseBlock] = DenseBlock
    _shift_cache: tuple[np.ndarray, sp.csr_array] | None = None

    def with_values(self, values: Matrix) -> Block:
        block_type = type(self) if sp.issparse(values) else self.dense_block_type
        return block_type(values, self.weights, self.start, self.labels, seed=self.seed)

    def _slice_values(self, rows: slice) -> sp.csr_array:
        x, indptr = self.values, self.values.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return _wrap_csr(x.data[entries], x.indices[entries], indptr - indptr[0], x.shape[1])

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.values[indices].toarray().astype(FLOAT64, copy=False)

    def iter_chunks(self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0) -> Chunks:
        for rows in self.iter_row_slices(row_count):
            z = self._slice_values(rows).toarray().astype(dtype, copy=False)
            if shift is not None:
                z -= shift.astype(dtype, copy=False)
            yield rows, z

    @cached_property
    def canonical(self) -> sp.csr_array:
        """A float64 copy with exactly one entry for each nonzero value."""
        matrix = self.values.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix.astype(FLOAT64, copy=False)

    @property
    def deduplicated(self) -> sp.csr_array:
        """The values without duplicate entries, copied only if they have some."""
        return self.values if self.values.has_canonical_format else self.canonical

    def apply_shift(self, shift: np.ndarray | None) -> sp.csr_array:
        """Return X - shift, in which the few columns with a nonzero shift are dense."""
        if shift is None or not shift.any():
            return self.values
        if self._shift_cache is None or self._shift_cache[0] is not shift:
            ones = sp.csr_array(np.ones((self.values.shape[0], 1)))
            self._shift_cache = shift, self.canonical - ones @ sp.csr_array(shift[None])
        return self._shift_cache[1]

    def _restrict_to_dense_columns(self, shift: np.ndarray) -> np.ndarray:
        """Keep the shift of nearly dense columns. Only their mean can far exceed their spread."""
        x = self.deduplicated
        weights = None if self.weights is None else np.repeat(self.weights, np.diff(x.indptr))
        is_dense = np.bincount(x.indices, weights, len(shift)) > 0.75 * self.get_weights().sum()
        return np.where(is_dense, shift, 0)

    def _apply_shift_and_weights(self, shift: np.ndarray) -> sp.csr_array:
        """Return √W (X - shift) in float64."""
        z = self.apply_shift(shift) if shift.any() else self.canonical
        return z if self.weights is None else sp.diags_array(np.sqrt(self.weights)) @ z

    def add_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        (n, d), row_lengths = self.values.shape, np.diff(self.values.indptr)
        if SPARSE_PRODUCT_COST * np.square(row_lengths, dtype=float).sum() >= n * d * d:
            return self._add_dense_scatter(accumulator, dtype)
        shift = self._restrict_to_dense_columns(self.estimate_shift(4, dtype))
        return shift, self._add_sparse_scatter(accumulator, shift)

    def _add_sparse_scatter(
        self, accumulator: SymmetricAccumulator, shift: np.ndarray
    ) -> np.ndarray:
        self.check_finite()
        z = self._apply_shift_and_weights(shift)
        accumulator.add_matrix((z.T @ z).toarray())
        return np.sqrt(self.get_weights()) @ z

    def _add_dense_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        return super().add_scatter(accumulator, dtype)

    def _sum_nonzeros(self, shift: np.ndarray) -> np.ndarray:
        """Sum over each column's nonzeros: Σ (w > 0), Σ w, Σ w (x - shift), Σ w (x - shift)²."""
        x = self.canonical
        weights = np.repeat(self.get_weights(), np.diff(x.indptr))
        z = x.data - shift[x.indices]
        terms = weights > 0, weights, weights * z, weights * z**2
        return np.array([np.bincount(x.indices, term, len(shift)) for term in terms])

    def compute_column_sums(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts, nonzero_weights, sums, squares = self._sum_nonzeros(shift)
        weights = self.get_weights()
        total_weight, has_zeros = weights.sum(), counts < np.count_nonzero(weights)
        zero_weights = np.where(has_zeros, total_weight - nonzero_weights, 0)
        has_canceled = has_zeros & (zero_weights < 1e-5 * total_weight)
        if self.weights is not None and has_canceled.any():
            # Beside rows of large weight the difference is mostly rounding error.
            x = self.canonical[:, has_canceled].tocsc()
            nonzero_rows = np.split(x.indices, x.indptr[1:-1])
            zero_weights[has_canceled] = [np.delete(weights, rows).sum() for rows in nonzero_rows]
        return sums - zero_weights * shift, squares + zero_weights * shift * shift

    def add_gram(
        self,
        accumulator: SymmetricAccumulator,
        shift: np.ndarray,
        factors: np.ndarray | None,
        dtype: np.dtype,
    ) -> None:
        n, d = self.values.shape
        # A few frequent columns, such as the stop words of a text, dominate a sparse product.
        counts = np.bincount(self.values.indices, minlength=d)
        is_frequent = SPARSE_PRODUCT_COST * counts**2.0 > n * n
        csc, step = self.values.tocsc(), max(2**19 // n, 512)
        frequent = np.flatnonzero(is_frequent)
        for start in range(0, len(frequent), step):
            columns = frequent[start : start + step]
            seed = self.start + int(columns[0])
            block = self.dense_block_type(csc[:, columns].toarray(), self.weights, seed=seed)
            column_factors = None if factors is None else factors[columns]
            block.add_gram(accumulator, shift[columns], column_factors, dtype)
        if not is_frequent.all():
            rare = SparseBlock(csc[:, ~is_frequent].tocsr(), self.weights)
            z = rare._apply_shift_and_weights(rare._restrict_to_dense_columns(shift[~is_frequent]))
            z = z if factors is None else z @ sp.diags_array(factors[~is_frequent])
            accumulator.add_matrix((z @ z.T).toarray())

    def matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Array = None
    ) -> Array:
        if out is None:
            out = np.empty((self.values.shape[0], vectors.shape[1]), vectors.dtype)
        x = self.apply_shift(shift)
        if 0 < 4 * x.nnz < len(vectors) and vectors.flags.f_contiguous:
            # A few rows touch few rows of `vectors`, which would otherwise be transposed whole.
            columns, indices = np.unique(x.indices, return_inverse=True)
            x = _wrap_csr(x.data, indices.astype(x.indices.dtype), x.indptr, len(columns))
            vectors = vectors.T.take(columns, axis=1).T
        self._multiply_csr(x, vectors, offset, out)
        return out

    def _multiply_csr(
        self, x: sp.csr_array, vectors: np.ndarray, offset: np.ndarray, out: np.ndarray
    ) -> None:
        # SciPy sums sequentially, which over a long row or column loses too much in float32.
        np.subtract(x @ vectors.astype(FLOAT64, copy=False), offset, out=out)

    def rmatmat(self, shift: np.ndarray | None, scores: Array) -> Array:
        return self.apply_shift(shift).T @ scores.astype(FLOAT64, copy=False)

    def normal_matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array
    ) -> tuple[Array, Array]:
        scores = self.matmat(shift, vectors, offset)
        if self.weights is not None:
            scores *= self.weights[:, None]
        return self.rmatmat(shift, scores), scores.sum(axis=0, dtype=FLOAT64)

    def compute_max_abs(self) -> np.ndarray:
        return abs(self.canonical).max(axis=0).toarray().ravel()

    def has_nonzeros(self, columns: np.ndarray) -> np.ndarray:
        is_nonzero = np.zeros(self.values.shape[1], bool)
        is_nonzero[self.values.indices[self.values.data != 0]] = True
        return is_nonzero[columns]

    def check_finite(self) -> None:
        x = self.values
        for entry in np.flatnonzero(~np.isfinite(x.data))[:1]:
            row = x.indptr.searchsorted(entry, side="right") - 1
            raise self._make_non_finite_error(row, x.indices[entry], x.data[entry])


class KernelSparseBlock(SparseBlock):
    """A sparse block whose products run in the compiled kernels."""

    dense_block_type = KernelDenseBlock

    def _sum_nonzeros(self, shift: np.ndarray) -> np.ndarray:
        return sparse_kernels.compute_column_sums(self.values, self.get_weights(), shift)

    def _add_sparse_scatter(
        self, accumulator: SymmetricAccumulator, shift: np.ndarray
    ) -> np.ndarray:
        assert isinstance(accumulator, HostAccumulator)
        x = self.apply_shift(shift) if shift.any() else self.deduplicated
        return sparse_kernels.add_scatter(accumulator.buffer, x, self.weights)

    def _add_dense_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        shift = self.estimate_shift(SHIFT_SAMPLE_ROWS, dtype)
        sums = np.zeros(len(shift))
        for rows, x in self.iter_chunks(None, dtype, max(256, 2**18 // len(shift))):
            weights = None if self.weights is None else self.weights[rows]
            block = KernelDenseBlock(x, weights, seed=self.get_seed(rows))
            sums += block.add_shifted_scatter(accumulator, shift, dtype)
        return shift, sums

    def _multiply_csr(
        self, x: sp.csr_array, vectors: np.ndarray, offset: np.ndarray, out: np.ndarray
    ) -> None:
        sparse_kernels.matmat(x, vectors, offset, out)

    def rmatmat(self, shift: np.ndarray | None, scores: Array) -> Array:
        return sparse_kernels.rmatmat(self.apply_shift(shift), scores)

    def normal_matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array
    ) -> tuple[Array, Array]:
        return sparse_kernels.normal_matmat(self.apply_shift(shift), self.weights, vectors, offset)
