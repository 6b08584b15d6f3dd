"""The centered, scaled and weighted matrix Z, as products that each take one pass."""

import functools
import math
import operator

import numpy as np

from longaxis._backends.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    astype,
    concatenate,
    convert_like,
    create_zeros,
    sum_column_squares,
    to_host,
)
from longaxis._backends.block import Block, SymmetricAccumulator
from longaxis._backends.cpu.kernels.buffers import is_integer_valued
from longaxis._backends.linalg import reduce_to_r_factor
from longaxis._data.moments import CrossProduct, compute_moments
from longaxis._data.scaling import Scaling
from longaxis._data.sources import ArraySource, RowSource
from longaxis._data.statistics import get_qr_row_count

# A mean of up to this many times the largest standard deviation is subtracted after a product,
# which saves a copy of each block. The rounding error grows with it.
MAX_IMPLICIT_MEAN = {FLOAT32: 256, FLOAT64: 4096}
MAX_IMPLICIT_MEAN_WHEN_EXACT = 2


def _add_pairs(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    return a[0] + b[0], a[1] + b[1]


def _get_column_slice(column_block: Block) -> slice:
    return slice(column_block.start, column_block.start + column_block.values.shape[1])


class StandardizedMatrix:
    """Z = √W (X - mean) / scale as a solver's `Operator`, which documents the members.

    Z is never stored.
    """

    def __init__(
        self,
        source: RowSource,
        scaling: Scaling,
        compute_dtype: np.dtype,
        is_exactly_centered: bool = False,
    ) -> None:
        self.source, self.scaling, self.backend = source, scaling, source.backend
        self.compute_dtype, self.is_exactly_centered = compute_dtype, is_exactly_centered
        self.shape = scaling.moments.n_rows, source.info.n_columns
        self.is_centered = scaling.center
        self.column_squares = scaling.get_column_squares()
        self.trace = float(self.column_squares.sum())

    def with_exact_centering(self) -> "StandardizedMatrix":
        if self.is_exactly_centered:
            return self
        return StandardizedMatrix(self.source, self.scaling, self.compute_dtype, True)

    def with_float64(self) -> "StandardizedMatrix":
        # A scatter matrix from the first pass has the lower precision.
        scaling = self.scaling._replace(moments=self.scaling.moments._replace(scatter=None))
        return StandardizedMatrix(self.source, scaling, FLOAT64, self.is_exactly_centered)

    @functools.cached_property
    def _factors(self) -> np.ndarray | None:
        return self.scaling.get_column_factors()

    def _scale_rows(self, matrix: Array) -> Array:
        """Apply the column factors to a matrix that has a row for each column of Z."""
        if self._factors is None:
            return matrix
        return matrix * self.backend.asarray(self._factors[:, None])

    def _split_mean(self, is_shifted: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean as a shift that blocks subtract exactly, and the remainder."""
        moments = self.scaling.moments
        if not self.is_centered:
            return np.zeros(self.shape[1]), np.zeros(self.shape[1])
        point = np.where(is_shifted, moments.mean, 0)
        shift = self.source.info.round_shift(point, self.compute_dtype)
        return shift, (moments.shift - shift) + moments.correction

    @functools.cached_property
    def _centering(self) -> tuple[np.ndarray | None, np.ndarray]:
        """The shift to subtract before a product, and the remainder to subtract after it."""
        moments, scale = self.scaling.moments, self.scaling.scale
        limit = math.sqrt(self.column_squares.max() / moments.weight) * (
            MAX_IMPLICIT_MEAN_WHEN_EXACT
            if self.is_exactly_centered
            else MAX_IMPLICIT_MEAN[self.compute_dtype]
        )
        is_large = np.abs(moments.mean) > limit * (1 if scale is None else scale)
        # A shift makes a sparse column dense, so only those that need it get one.
        shift, remainder = self._split_mean(
            is_large if self.source.info.nnz else bool(is_large.any())
        )
        return shift if shift.any() else None, remainder

    def get_residual_mean_norm(self) -> float:
        remainder = self._centering[1] * (1 if self._factors is None else self._factors)
        return float(np.abs(remainder).max()) * math.sqrt(self.scaling.moments.weight)

    def _prepare_operands(self, vectors: Array) -> tuple[np.ndarray | None, Array, Array]:
        shift, remainder = self._centering
        operand = astype(self._scale_rows(vectors), self.compute_dtype)
        offset = self.backend.asarray(remainder) @ astype(operand, FLOAT64)
        return shift, operand, astype(offset, self.compute_dtype)

    def _finish_rmatmat(self, product: Array, score_sums: Array) -> Array:
        remainder = self.backend.asarray(self._centering[1][:, None])
        return self._scale_rows(product - remainder @ astype(score_sums[None], FLOAT64))

    def normal_matmat(self, vectors: Array) -> Array:
        operands = self._prepare_operands(vectors)
        totals = self.source.reduce(lambda block: block.normal_matmat(*operands), _add_pairs)
        return self._finish_rmatmat(*totals)

    def project_scatter(self, vectors: Array) -> tuple[Array, Array]:
        shift, operand, offset = self._prepare_operands(vectors)

        def project_chunk(block: Block) -> tuple[Array, Array]:
            scores = weighted = block.matmat(shift, operand, offset)
            if block.weights is not None:
                weighted = scores * convert_like(block.weights[:, None], scores)
            weighted64 = astype(weighted, FLOAT64)
            product = astype(block.rmatmat(shift, weighted), FLOAT64)
            sums = convert_like(np.ones((1, len(scores))), weighted64) @ weighted64
            scores64 = weighted64 if block.weights is None else astype(scores, FLOAT64)
            return concatenate([product, sums]), weighted64.T @ scores64

        def project_block(block: Block) -> tuple[Array, Array]:
            slices = block.iter_row_slices(max(1024, 2**18 // vectors.shape[1]))
            return functools.reduce(_add_pairs, map(project_chunk, map(block.slice_rows, slices)))

        totals, projected = self.source.reduce(project_block, _add_pairs)
        return self._finish_rmatmat(totals[:-1], totals[-1]), projected

    def compute_scatter(self, allow_quantization: bool) -> CrossProduct:
        moments, scale = self.scaling.moments, self.scaling.scale
        is_quantized = moments.scatter and np.any(moments.scatter.step_squares)
        if moments.scatter is None or (is_quantized and not allow_quantization):
            is_precise = not allow_quantization or scale is not None
            moments = compute_moments(self.source, self.compute_dtype, True, is_precise)
        assert moments.scatter is not None
        matrix, cancellation, eps, step_squares = moments.scatter
        if not self.is_centered:
            mean = convert_like(moments.mean * moments.weight**0.5, matrix)
            matrix = matrix + mean[:, None] * mean
        if scale is not None and self._factors is not None:
            factors = convert_like(self._factors, matrix)
            matrix, cancellation = matrix * factors, cancellation * self._factors**2
            matrix *= factors[:, None]
        return CrossProduct(matrix, cancellation, eps, step_squares)

    def compute_r_factor(self) -> Array:
        backend, row_count = self.backend, get_qr_row_count(self.shape[1])
        arguments = *self._split_mean(), self._factors, row_count
        return self.source.reduce(
            lambda block: reduce_to_r_factor(backend, block.iter_standardized(*arguments)),
            lambda top, bottom: reduce_to_r_factor(backend, [top, bottom]),
        )

    def compute_residual_squares(self, vectors: Array) -> float:
        arguments = *self._split_mean(), self._factors

        def sum_block(block: Block) -> float:
            residuals = (z - z @ vectors @ vectors.T for z in block.iter_standardized(*arguments))
            return sum(float(sum_column_squares(residual).sum()) for residual in residuals)

        return self.source.reduce(sum_block, operator.add)

    # The products below are indexed by row, so they need random access.

    @property
    def _array_source(self) -> ArraySource:
        assert isinstance(self.source, ArraySource)
        return self.source

    @functools.cached_property
    def _root_weights(self) -> np.ndarray:
        return np.sqrt(self._array_source.whole_block.get_weights())

    def compute_gram(self, allow_quantization: bool) -> CrossProduct:
        shift, moments, dtype = self._split_mean()[0], self.scaling.moments, self.compute_dtype
        factors = None if self.scaling.scale is None else self._factors
        if is_integer_valued(moments.shift):
            # Integers stay integers under such a shift, and their products are exact.
            is_near = moments.weight * (np.rint(shift) - shift) ** 2 <= 1.01 * moments.squares
            shift = np.rint(shift) if is_near.all() else shift

        def add_columns(total: SymmetricAccumulator, block: Block) -> SymmetricAccumulator:
            columns = _get_column_slice(block)
            block.add_gram(
                total, shift[columns], None if factors is None else factors[columns], dtype
            )
            return total

        n, source = self.shape[0], self._array_source
        total = source.fold(
            lambda: self.backend.create_accumulator(n, dtype, allow_quantization),
            add_columns,
            lambda a, b: a.merge(b),
            source.iter_column_blocks(),
        )
        matrix = total.symmetrize(np.empty((n, 0)), np.empty((0, n)))
        uncentered_diagonal = total.get_diagonal().copy()
        if self.is_centered:
            # Whatever the shift was, centering projects out the vector of root weights.
            unit = self._root_weights / math.sqrt(moments.weight)
            image = to_host(matrix @ convert_like(unit, matrix))
            image -= unit * (unit @ image / 2)
            matrix = total.symmetrize(-np.array([unit, image]).T, np.array([image, unit]))
        cancellation = np.abs(uncentered_diagonal - total.get_diagonal())
        return CrossProduct(matrix, cancellation, total.eps, total.step_squares)

    def _center_scores(self, scores: Array) -> Array:
        """Project out the root weights, which centers on the shorter side of wide data."""
        if not self.is_centered:
            return scores
        roots = self.backend.asarray(self._root_weights[:, None])
        return scores - roots * (roots.T @ astype(scores, FLOAT64) / self.scaling.moments.weight)

    def _weight_scores(self, scores: Array) -> Array:
        if self.source.weights is None:
            return scores
        return scores * self.backend.asarray(self._root_weights[:, None])

    def matmat(self, vectors: Array) -> Array:
        operand = astype(self._scale_rows(vectors), self.compute_dtype)
        shift, offset = self._centering[0], create_zeros((operand.shape[1],), operand)
        parts = list(self._array_source.map(lambda block: block.matmat(shift, operand, offset)))
        return self._center_scores(self._weight_scores(concatenate(parts)))

    def rmatmat(self, scores: Array) -> Array:
        shift, source = self._centering[0], self._array_source
        operand = astype(self._weight_scores(self._center_scores(scores)), self.compute_dtype)
        if source.info.nnz is not None:
            product = source.reduce(lambda b: b.rmatmat(shift, operand[b.row_slice]), operator.iadd)
            return self._scale_rows(product)
        product = create_zeros((self.shape[1], scores.shape[1]), astype(operand[:0], FLOAT64))

        def multiply_columns(block: Block) -> None:
            columns = _get_column_slice(block)
            product[columns] = block.rmatmat(None if shift is None else shift[columns], operand)

        list(source.map(multiply_columns, source.iter_column_blocks()))
        return self._scale_rows(product)
