"""Sufficient statistics of rows that cannot be read again."""

from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import FLOAT32, FLOAT64, Array, concatenate, convert_like, to_host
from longaxis._backends.block import Block
from longaxis._backends.linalg import compute_square_root, normalize_diagonal, reduce_to_r_factor
from longaxis._backends.protocols import Backend
from longaxis._data.moments import MomentAccumulator, Moments
from longaxis._data.scaling import make_range_error
from longaxis._data.sources import RowSource

# If no eigenvalue of the correlation matrix is smaller, rounding the scatter matrix changes no
# variance by more than 1e-8 of itself.
MIN_CORRELATION_EIGENVALUE = 1e-5


class SufficientStatistics(NamedTuple):
    """The scatter matrix of all rows is `scatter + factor.T @ factor`, in the backend's arrays.

    A scatter matrix is cheap but squares the condition number, so it takes only well-conditioned
    batches. The others are kept as rows, which QR reduces to a triangle as they accumulate.
    """

    backend: Backend
    moments: Moments
    scatter: Array | None
    factor: Array

    @classmethod
    def from_source(cls, source: RowSource, will_be_scaled: bool) -> "SufficientStatistics":
        """Make one pass that keeps enough precision to need no other."""
        arguments = source.backend, source.info.dtype, will_be_scaled
        return source.reduce(lambda block: cls.from_block(block, *arguments), cls.merge)

    @classmethod
    def from_block(
        cls, block: Block, backend: Backend, dtype: np.dtype, will_be_scaled: bool
    ) -> "SufficientStatistics":
        n, d = block.values.shape
        accumulator = MomentAccumulator(backend, d, FLOAT64, n > d, will_be_scaled)
        moments = accumulator.add_block(block).get_moments()
        scatter, moments = moments.scatter, moments._replace(scatter=None)
        if not np.isfinite(moments.squares).all():
            raise make_range_error()
        if scatter and (dtype == FLOAT32 or _is_well_conditioned(backend, scatter.matrix, moments)):
            return cls(backend, moments, scatter.matrix, backend.asarray(np.empty((0, d))))
        chunks = block.iter_standardized(
            moments.shift, moments.correction, None, get_qr_row_count(d)
        )
        return cls(backend, moments, None, reduce_to_r_factor(backend, chunks))

    def merge(self, other: "SufficientStatistics") -> "SufficientStatistics":
        backend = self.backend
        moments, (difference, weight) = self.moments.merge_means(other.moments)
        between = difference * weight**0.5
        moments = moments._replace(
            squares=self.moments.squares + other.moments.squares + between**2
        )
        matrices = [backend.asarray(s.scatter) for s in (self, other) if s.scatter is not None]
        scatter = sum(matrices[1:], matrices[0]) if matrices else None
        rows = concatenate([self.factor, *map(backend.asarray, (other.factor, between[None]))])
        return SufficientStatistics(backend, moments, scatter, reduce_to_r_factor(backend, [rows]))

    def compute_equivalent_rows(self, center: bool) -> Array:
        """Return at least min(n, d) rows whose cross product is that of the (centered) data."""
        moments, parts = self.moments, [self.factor]
        if self.scatter is not None:
            diagonal = to_host(self.scatter.diagonal())
            parts.append(compute_square_root(self.backend, self.scatter, diagonal))
        if not center:
            parts.append(convert_like(moments.mean[None] * moments.weight**0.5, self.factor))
        d = len(moments.shift)
        padding = np.zeros((max(0, min(moments.n_rows, d) - sum(map(len, parts))), d))
        return concatenate([*parts, convert_like(padding, self.factor)])


def get_qr_row_count(column_count: int) -> int:
    """Return the number of rows to factorize at once."""
    return max(8 * column_count, 2**16 // column_count)


def _is_well_conditioned(backend: Backend, scatter: Array, moments: Moments) -> bool:
    diagonal = np.maximum(moments.squares, 0) + moments.cancellation
    correlations = normalize_diagonal(scatter, diagonal)
    offsets = (diagonal == 0) - MIN_CORRELATION_EIGENVALUE
    correlations[np.diag_indices(len(scatter))] += convert_like(offsets, correlations)
    return backend.cholesky(correlations) is not None
