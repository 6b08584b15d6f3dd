"""Blocks of a CSR matrix whose products run on a GPU, in float64."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from longaxis._backends.arrays import FLOAT64, Array, Matrix
from longaxis._backends.block import Block, Chunks, SymmetricAccumulator
from longaxis._backends.cpu.sparse import SparseBlock
from longaxis._backends.cuda.context import DeviceContext
from longaxis._backends.cuda.dense import CudaBlock, TensorBlock

# One GPU thread adds this many entries of a row at most, so that long rows do not serialize.
SEGMENT_LENGTH = 512
# An index and a float64 value, for the matrix and for its transpose.
BYTES_PER_ENTRY = 32


class DeviceCsr:
    """A CSR matrix on a device. Unlike cuSPARSE's default product, `@` is deterministic."""

    def __init__(self, data: Tensor, indices: Tensor, indptr: Tensor, column_count: int) -> None:
        self.data, self.indices, self.indptr = data, indices, indptr
        self.column_count = column_count

    @classmethod
    def from_scipy(cls, matrix: sp.csr_array, context: DeviceContext) -> "DeviceCsr":
        data, indices, indptr = map(context.to_tensor, (matrix.data, matrix.indices, matrix.indptr))
        return cls(data.double(), indices.long(), indptr.long(), matrix.shape[1])

    def get_row_indices(self) -> Tensor:
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.data))

    @cached_property
    def transposed(self) -> "DeviceCsr":
        columns, order = self.indices.sort(stable=True)
        starts = torch.arange(self.column_count + 1, device=columns.device)
        indptr, rows = torch.searchsorted(columns, starts), self.get_row_indices()
        return DeviceCsr(self.data[order], rows[order], indptr, len(self.indptr) - 1)

    @cached_property
    def _segments(self) -> tuple[Tensor, Tensor]:
        """The first entry of each segment, and the first segment of each row."""
        cuts = torch.arange(0, len(self.data), SEGMENT_LENGTH, device=self.data.device)
        starts = torch.cat([self.indptr[:-1], cuts]).sort().values
        return starts, torch.searchsorted(starts, self.indptr[:-1])

    def __matmul__(self, vectors: Tensor) -> Tensor:
        if not (len(self.data) and vectors.shape[1]):
            return vectors.new_zeros((len(self.indptr) - 1, vectors.shape[1]))
        starts, first_segments = self._segments
        partial = embedding_bag(
            self.indices, vectors.contiguous(), starts, mode="sum", per_sample_weights=self.data
        )
        segments = torch.arange(len(starts), device=starts.device)
        return embedding_bag(segments, partial, first_segments, mode="sum")

    def to_dense(self) -> Tensor:
        dense = self.data.new_zeros((len(self.indptr) - 1, self.column_count))
        return dense.index_put_((self.get_row_indices(), self.indices), self.data, accumulate=True)


class CudaSparseBlock(TensorBlock, SparseBlock):
    """`values` is a SciPy CSR array. Its copy stays on the device between passes if it fits."""

    _device_cache: tuple[sp.csr_array, list[tuple[slice, DeviceCsr]]] | None = None

    def with_values(self, values: Matrix) -> Block:
        block_type = CudaSparseBlock if sp.issparse(values) else CudaBlock
        return block_type(
            values, self.weights, self.start, self.labels, seed=self.seed, context=self.context
        )

    def _upload_rows(
        self, matrix: sp.csr_array, slices: Iterable[slice]
    ) -> Iterator[tuple[slice, DeviceCsr]]:
        block = SparseBlock(matrix)
        for rows in slices:
            yield rows, DeviceCsr.from_scipy(block.slice_rows(rows).values, self.context)

    def _iter_parts(self, shift: np.ndarray | None) -> Iterable[tuple[slice, DeviceCsr]]:
        """Return X - shift on the device, in parts with a bounded number of entries and rows."""
        matrix, step = self.apply_shift(shift), self.context.chunk_cells
        if self._device_cache is not None and self._device_cache[0] is matrix:
            return self._device_cache[1]
        self._device_cache, n = None, matrix.shape[0]
        cuts = matrix.indptr.searchsorted(range(step, matrix.nnz, step)).tolist()
        cuts = sorted({*range(0, n, self.get_chunk_rows(width=16)), *cuts, n})
        parts = self._upload_rows(matrix, (slice(*cut) for cut in pairwise(cuts)))
        if 2 * BYTES_PER_ENTRY * matrix.nnz > self.context.get_free_memory():
            return parts
        self._device_cache = matrix, list(parts)
        return self._device_cache[1]

    def iter_chunks(self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0) -> Chunks:
        slices = self.iter_row_slices(row_count)
        for rows, x in self._upload_rows(self.values, slices):
            z = x.to_dense()
            yield rows, z if shift is None else z.sub_(self.to_operand(shift, FLOAT64))

    def _add_cross_product(self, accumulator: SymmetricAccumulator, z: sp.csr_array) -> None:
        """Add ZᵀZ, as sparse-dense products of chunks of rows."""
        slices = SparseBlock(z).iter_row_slices(self.get_chunk_rows(width=z.shape[1]))
        for _, part in self._upload_rows(z, slices):
            accumulator.add_matrix(part.transposed @ part.to_dense())

    def _add_sparse_scatter(
        self, accumulator: SymmetricAccumulator, shift: np.ndarray
    ) -> np.ndarray:
        self.check_finite()
        z = self._apply_shift_and_weights(shift)
        self._add_cross_product(accumulator, z)
        return np.sqrt(self.get_weights()) @ z

    def _add_dense_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.add_float64_scatter(accumulator)

    def add_gram(
        self,
        accumulator: SymmetricAccumulator,
        shift: np.ndarray,
        factors: np.ndarray | None,
        dtype: np.dtype,
    ) -> None:
        z = self._apply_shift_and_weights(self._restrict_to_dense_columns(shift))
        z = z if factors is None else z @ sp.diags_array(factors)
        self._add_cross_product(accumulator, z.T.tocsr())

    def _write_product(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Tensor
    ) -> None:
        vectors, offset = self.to_operand(vectors, FLOAT64), self.to_operand(offset, FLOAT64)
        for rows, x in self._iter_parts(shift):
            out[rows] = (x @ vectors).sub_(offset).to(out.dtype)

    def rmatmat(self, shift: np.ndarray | None, scores: Array) -> Array:
        scores = self.to_operand(scores, FLOAT64)
        return sum(x.transposed @ scores[rows] for rows, x in self._iter_parts(shift))

    def normal_matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array
    ) -> tuple[Array, Array]:
        vectors, offset = self.to_operand(vectors, FLOAT64), self.to_operand(offset, FLOAT64)
        total, sums = 0, 0
        for rows, x in self._iter_parts(shift):
            scores = (x @ vectors).sub_(offset)
            if self.weights is not None:
                scores *= self.to_operand(self.weights[rows, None], FLOAT64)
            total, sums = total + x.transposed @ scores, sums + scores.sum(0)
        return total, sums
