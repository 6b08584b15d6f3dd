"""Dense blocks in host memory, multiplied by BLAS or by the compiled kernels."""

from collections.abc import Iterator

import numpy as np

from longaxis._backends.arrays import FLOAT32, FLOAT64, Array, Matrix, astype
from longaxis._backends.block import SHIFT_SAMPLE_ROWS, Block, Chunks, SymmetricAccumulator
from longaxis._backends.cpu.accumulator import HostAccumulator
from longaxis._backends.cpu.kernels import dense as dense_kernels
from longaxis._backends.cpu.kernels import scatter as scatter_kernels

# The rows of a block, their values, and the shift that the kernel has yet to subtract.
type KernelInputs = Iterator[tuple[slice, np.ndarray, np.ndarray | None]]


class DenseBlock(Block):
    """`values` is a NumPy array, or a frame that converts to one for each slice of rows."""

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self.values[indices], FLOAT64)

    def iter_stored_chunks(self, row_count: int = 0) -> Chunks:
        """Yield the rows in their storage dtype: all at once, unless they must be converted."""
        if isinstance(self.values, np.ndarray):
            return iter([(slice(0, len(self.values)), self.values)])
        return ((rows, np.asarray(self.values[rows])) for rows in self.iter_row_slices(row_count))

    def iter_row_slices(self, row_count: int) -> Iterator[slice]:
        d = self.values.shape[1]
        # Column-major data reads fast only in long runs. An odd number of cache lines keeps the
        # columns of a copy in different cache sets.
        if not row_count and not isinstance(self.values, np.ndarray):
            row_count = max(2**19 // d, min(1024, 2**22 // d), 64) // 32 * 32 + 16
        elif not row_count and not _is_row_major(self.values):
            row_count = max(2**19 // d, 512) // 32 * 32 + 16
        return super().iter_row_slices(row_count)

    def iter_chunks(self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0) -> Chunks:
        buffer, tiled_shift = None, None
        for rows in self.iter_row_slices(row_count):
            x = np.asarray(self.values[rows])
            if shift is None and x.dtype == dtype and _is_aligned(x):
                yield rows, x
                continue
            if buffer is None:
                buffer = np.empty(x.shape, dtype, order="C" if _is_row_major(x) else "F")
                if shift is not None:
                    # NumPy broadcasts slowly over short rows, so those get a shift of full shape.
                    is_short = _is_row_major(x) and x.shape[1] < 128
                    repeats = len(x) if is_short and 3 * len(x) < self.values.shape[0] else 1
                    tiled_shift = np.tile(shift.astype(dtype), (repeats, 1))
            z = buffer[: len(x)]
            if shift is None or tiled_shift is None:
                z[...] = x
            elif needs_exact_shift(x, shift):
                z[...] = subtract_exactly(x, shift)
            else:
                if x.dtype != dtype and x.itemsize <= 8:
                    z[...], x = x, z
                np.subtract(x, tiled_shift[: len(x)], out=z)
            yield rows, z

    def has_nonzeros(self, columns: np.ndarray) -> np.ndarray:
        return np.any([x[:, columns].any(axis=0) for _, x in self.iter_stored_chunks()], axis=0)


class KernelDenseBlock(DenseBlock):
    """A dense block whose products run in the compiled kernels."""

    def _iter_kernel_inputs(
        self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0
    ) -> KernelInputs:
        values = self.values
        if values.dtype.kind == "b":
            # A true value may be stored as any nonzero byte.
            for rows in self.iter_row_slices(row_count or max(2**21 // values.shape[1], 512)):
                yield rows, (np.asarray(values[rows]).view(np.uint8) != 0).view(np.uint8), shift
        elif (
            dense_kernels.is_supported(values.dtype, dtype)
            and (not isinstance(values, np.ndarray) or _is_aligned(values))
            and (shift is None or not needs_exact_shift(values, shift))
        ):
            for rows, x in self.iter_stored_chunks(row_count):
                yield rows, x, shift
        else:
            for rows, z in self.iter_chunks(shift, dtype, row_count):
                yield rows, z, None

    def _slice_weights(self, rows: slice, power: float = 1) -> np.ndarray | None:
        return None if self.weights is None else self.weights[rows] ** power

    def compute_column_sums(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = np.zeros((2, len(shift)))
        for rows, x, pending in self._iter_kernel_inputs(shift, FLOAT64):
            total += scatter_kernels.compute_column_sums(x, self._slice_weights(rows), pending)
        return total[0], total[1]

    def add_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        shift = self.estimate_shift(SHIFT_SAMPLE_ROWS, dtype)
        return shift, self.add_shifted_scatter(accumulator, shift, dtype)

    def add_shifted_scatter(
        self, accumulator: SymmetricAccumulator, shift: np.ndarray, dtype: np.dtype
    ) -> np.ndarray:
        """Add Σ w (x - shift)(x - shift)ᵀ, and return Σ w (x - shift)."""
        assert isinstance(accumulator, HostAccumulator)
        sums = np.zeros(len(shift))
        for rows, x, pending in self._iter_kernel_inputs(shift, dtype):
            sums += scatter_kernels.add_scatter(
                accumulator.buffer,
                accumulator.step_squares,
                x,
                dtype,
                (None, self._slice_weights(rows, 0.5)),
                (pending, None),
                self.get_seed(rows),
            )
        return sums

    def get_max_gram_cells(self, max_block_cells: int) -> int:
        is_in_place = isinstance(self.values, np.ndarray) and self.values.dtype in (
            FLOAT32,
            FLOAT64,
        )
        return max_block_cells if is_in_place else super().get_max_gram_cells(max_block_cells)

    def add_gram(
        self,
        accumulator: SymmetricAccumulator,
        shift: np.ndarray,
        factors: np.ndarray | None,
        dtype: np.dtype,
    ) -> None:
        assert isinstance(accumulator, HostAccumulator)
        ((rows, x, pending),) = self._iter_kernel_inputs(shift, dtype, self.values.shape[0])
        scatter_kernels.add_scatter(
            accumulator.buffer,
            accumulator.step_squares,
            x.T,
            dtype,
            (pending, factors),
            (None, self._slice_weights(rows, 0.5)),
            self.get_seed(rows),
        )

    def matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Array = None
    ) -> Array:
        x, (d, k) = self.values, vectors.shape
        if out is None:
            out = np.empty((x.shape[0], k), vectors.dtype)
        suits_blas = shift is None and isinstance(x, np.ndarray) and x.dtype == vectors.dtype
        if suits_blas and k > max(512, 16 * d):
            # BLAS writes long rows faster, and a column of ones saves a second pass over them.
            np.matmul(np.hstack([x, np.ones_like(x[:, :1])]), np.vstack([vectors, -offset]), out)
        elif suits_blas and x.itemsize in x.strides and k > 128 and vectors.nbytes > 2**22:
            # The kernel packs all of `vectors`, which is slow once they exceed the cache.
            np.subtract(np.matmul(x, vectors, out=out), offset, out=out)
        elif out.size:
            inputs = self._iter_kernel_inputs(shift, vectors.dtype)
            dense_kernels.matmat(((x, s, out[rows]) for rows, x, s in inputs), vectors, offset)
        return out

    def rmatmat(self, shift: np.ndarray | None, scores: Array) -> Array:
        inputs = self._iter_kernel_inputs(shift, scores.dtype)
        chunks = ((x, pending, scores[rows]) for rows, x, pending in inputs)
        return dense_kernels.rmatmat(chunks, self.values.shape[1], scores.shape[1], scores.dtype)

    def normal_matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array
    ) -> tuple[Array, Array]:
        inputs = self._iter_kernel_inputs(shift, vectors.dtype)
        chunks = ((x, pending, self._slice_weights(rows)) for rows, x, pending in inputs)
        return dense_kernels.normal_matmat(chunks, vectors, offset)


def _is_row_major(x: np.ndarray) -> bool:
    return abs(x.strides[1]) <= abs(x.strides[0])


def _is_aligned(x: np.ndarray) -> bool:
    return x.flags.aligned and not (x.strides[0] % x.itemsize or x.strides[1] % x.itemsize)


def needs_exact_shift(values: Matrix, shift: np.ndarray) -> bool:
    """Return whether conversion to float64 before the shift would round 64-bit integers."""
    dtype = values.dtype
    is_int64 = (
        dtype.str[1:] in ("i8", "u8") if isinstance(dtype, np.dtype) else "int64" in str(dtype)
    )
    return is_int64 and np.abs(shift).max() > 2.0**52


def subtract_exactly(integers: Array, shift: Array) -> Array:
    """Return integers - shift in float64, converting the high 53 bits and the low 11 apart."""
    low_bits = integers & 0x7FF
    return astype(integers - low_bits, FLOAT64) - shift + astype(low_bits, FLOAT64)
