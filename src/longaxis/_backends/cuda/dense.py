"""Dense blocks on a GPU: Triton kernels for float32 products, and float64 for everything else."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from longaxis._backends.arrays import EPS, FLOAT32, FLOAT64, Array, get_float_dtype, to_host
from longaxis._backends.block import SHIFT_SAMPLE_ROWS, Block, Chunks, SymmetricAccumulator
from longaxis._backends.cpu.dense import DenseBlock, needs_exact_shift, subtract_exactly
from longaxis._backends.cuda.context import DeviceContext
from longaxis._backends.cuda.staging import iter_device_chunks

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# With fewer rows, the error of stochastic rounding rarely averages out to within tolerance.
MIN_QUANTIZED_ROWS = 2**15
# The error bounds assume that no sequential sum in a scatter matrix is much longer.
SUMMATION_LENGTH = 2048


@dataclass
class TensorBlock(Block):
    """A block whose operands and results are float64 tensors on the device."""

    context: DeviceContext = field(kw_only=True)

    def to_operand(self, array: Array, dtype: np.dtype) -> Tensor:
        return self.context.to_tensor(array).double()

    def get_weight_operand(self, dtype: np.dtype, power: float = 1) -> Tensor:
        if self.weights is not None:
            return super().get_weight_operand(dtype, power)
        return self.to_operand(np.ones(1), dtype).expand(self.values.shape[0])

    def get_chunk_rows(self, row_count: int = 0, width: int = 0) -> int:
        """Return the rows in a chunk of `width` columns, by default those of the block."""
        return max(row_count, self.context.chunk_cells // (width or self.values.shape[1]), 1)

    def get_max_gram_cells(self, max_block_cells: int) -> int:
        return min(self.context.chunk_cells, max_block_cells)

    def iter_row_slices(self, row_count: int) -> Iterator[slice]:
        # Slices that suit a CPU cache would spend their time in kernel launches.
        return super().iter_row_slices(self.get_chunk_rows(row_count))

    def add_float64_scatter(
        self, accumulator: SymmetricAccumulator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Implement `add_scatter` with batched products, which keep each sum short."""
        shift, d = self.estimate_shift(SHIFT_SAMPLE_ROWS, FLOAT64), self.values.shape[1]
        batch_rows, sums = max(SUMMATION_LENGTH, d), 0
        for rows, z in self.iter_chunks(shift, FLOAT64):
            if self.weights is None:
                sums = sums + z.sum(0)
            else:
                roots = self.to_operand(np.sqrt(self.weights[rows, None]), FLOAT64)
                sums = sums + (z.mul_(roots) * roots).sum(0)
            batched, rest = z.tensor_split([len(z) - len(z) % batch_rows])
            if len(batched):
                batches = batched.unflatten(0, (-1, batch_rows))
                accumulator.add_matrix((batches.mT @ batches).sum(0))
            if len(rest):
                accumulator.add_matrix(rest.T @ rest)
        return shift, to_host(sums)

    def matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Array = None
    ) -> Array:
        if out is None:
            dtype = getattr(torch, get_float_dtype(vectors).name)
            shape = self.values.shape[0], vectors.shape[1]
            out = torch.empty(shape, dtype=dtype, device=self.context.device)
        if isinstance(out, Tensor):
            self._write_product(shift, vectors, offset, out)
        else:
            self._write_product(shift, vectors, offset, torch.from_dlpack(out))
            # CuPy may read the result on another stream.
            self.context.synchronize()
        return out

    def _write_product(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Tensor
    ) -> None:
        vectors, offset = self.to_operand(vectors, FLOAT64), self.to_operand(offset, FLOAT64)
        # The result may be much wider than the block.
        row_count = self.get_chunk_rows(width=out.shape[1])
        for rows, z in self.iter_chunks(shift, FLOAT64):
            for part, target in zip(z.split(row_count), out[rows].split(row_count), strict=True):
                target.copy_(torch.addmm(offset, part, vectors, beta=-1).to(out.dtype))


class CudaBlock(TensorBlock):
    """`values` is a tensor on the device, or a host matrix that is streamed to it in each pass."""

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        if not isinstance(self.values, Tensor):
            return np.asarray(self.values[indices], FLOAT64)
        return to_host(self.values.index_select(0, self.context.to_tensor(indices)).double())

    def iter_stored_chunks(self, row_count: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield at most `row_count` rows at a time on the device, in their storage dtype."""
        if isinstance(self.values, Tensor):
            slices = Block.iter_row_slices(self, row_count)
            yield from ((rows, self.values[rows]) for rows in slices)
            return
        start, context = 0, self.context
        for x in iter_device_chunks(self.values, context.device, row_count, context.thread_count):
            yield slice(start, start := start + len(x)), x

    def iter_chunks(self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0) -> Chunks:
        row_count = self.get_chunk_rows(row_count)
        is_exact = shift is not None and needs_exact_shift(self.values, shift)
        if not isinstance(self.values, Tensor) and (is_exact or self.values.dtype.itemsize > 8):
            for rows, z in DenseBlock(self.values).iter_chunks(shift, FLOAT64, row_count):
                yield rows, self.context.to_tensor(z)
            return
        device_shift = None if shift is None else self.to_operand(shift, FLOAT64)
        for rows, x in self.iter_stored_chunks(row_count):
            if device_shift is None:
                yield rows, x.double()
            elif is_exact:
                yield rows, subtract_exactly(x, device_shift)
            else:
                yield rows, (x if x.dtype in KERNEL_DTYPES else x.double()) - device_shift

    def compute_column_sums(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums, squares = 0, 0
        for rows, z in self.iter_chunks(shift, FLOAT64):
            weighted = (
                z
                if self.weights is None
                else z * self.to_operand(self.weights[rows, None], FLOAT64)
            )
            sums = sums + weighted.sum(0)
            squares = squares + z.mul_(weighted).sum(0)
        return to_host(sums), to_host(squares)

    def add_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.add_float64_scatter(accumulator)


class TritonBlock(CudaBlock):
    """A block of float32 or narrower floats, whose float32 products run on the tensor cores.

    Each method falls back to float64 if its kernel fails. The kernels' modules are imported inside
    the guard, since Triton may be missing.
    """

    def _iter_kernel_chunks(self, width: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Yield chunks for which a temporary of `width` columns has a bounded size."""
        if not isinstance(self.values, Tensor):
            width = max(width, self.values.shape[1] // 2, 1)
        return self.iter_stored_chunks(self.get_chunk_rows(width=width) if width else 2**30)

    def _to_float32(self, array: Array | None) -> Tensor:
        """Return a kernel operand, where None is a shift of zero."""
        array = np.zeros(self.values.shape[1], FLOAT32) if array is None else array
        if isinstance(array, np.ndarray):
            array = array.astype(FLOAT32, copy=False)
        return self.context.to_tensor(array).float()

    def add_scatter(
        self, accumulator: SymmetricAccumulator, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        if dtype == FLOAT32 and self.context.has_kernels:
            with self.context.guard_kernel("scatter"):
                if result := self._add_kernel_scatter(accumulator):
                    return result
        return self.add_float64_scatter(accumulator)

    def _add_kernel_scatter(
        self, accumulator: SymmetricAccumulator
    ) -> tuple[np.ndarray, np.ndarray] | None:
        from longaxis._backends.cuda.checks import verify_scatter
        from longaxis._backends.cuda.scatter import PANEL_WIDTH, compute_scatter

        (n, d), weights = self.values.shape, self.weights
        max_weight = 1.0 if weights is None else float(weights.max()) or 1.0
        step_squares = accumulator.step_squares
        is_stochastic = step_squares is not None and d > PANEL_WIDTH and n >= MIN_QUANTIZED_ROWS

        def read_chunks() -> Iterator[tuple[Tensor, Tensor | None]]:
            for rows, x in self._iter_kernel_chunks(width=int(weights is not None)):
                verify_scatter(x, weights is not None, is_stochastic)
                roots = None if weights is None else np.sqrt(weights[rows] / max_weight)
                yield x, None if roots is None else self._to_float32(roots)

        sample = self.sample_rows(SHIFT_SAMPLE_ROWS)
        shift = DenseBlock(sample).estimate_shift(len(sample), FLOAT32)
        spread = np.maximum(sample.max(axis=0) - shift, shift - sample.min(axis=0))
        seed = self.get_seed(slice(0, n)) if is_stochastic else None
        result = compute_scatter(read_chunks, n, shift, spread, seed, self.context.device)
        if result is None:
            return None
        accumulator.add_matrix(result.matrix if weights is None else result.matrix * max_weight)
        accumulator.eps = EPS[FLOAT32]
        if step_squares is not None and is_stochastic:
            steps = result.get_quantization_steps()
            np.maximum(step_squares, max_weight * steps**2, out=step_squares)
        return shift, max_weight * result.sums

    def _write_product(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Tensor
    ) -> None:
        if get_float_dtype(vectors) == FLOAT32 and self.context.has_kernels and out.numel():
            with self.context.guard_kernel("product"):
                operands = tuple(map(self._to_float32, (shift, vectors, offset)))
                is_direct = out.device == self.context.device and out.dtype == torch.float32
                for rows, x in self._iter_kernel_chunks(0 if is_direct else out.shape[1]):
                    if is_direct:
                        _multiply(x, *operands, out=out[rows])
                    else:
                        out[rows] = _multiply(x, *operands)
                return
        super()._write_product(shift, vectors, offset, out)

    def rmatmat(self, shift: np.ndarray | None, scores: Array) -> Array:
        if get_float_dtype(scores) == FLOAT32 and self.context.has_kernels:
            with self.context.guard_kernel("product"):
                device_shift, operand = self._to_float32(shift), self._to_float32(scores)
                return sum(
                    _multiply_transposed(x, device_shift, operand[rows])
                    for rows, x in self._iter_kernel_chunks(scores.shape[1])
                )
        return super().rmatmat(shift, scores)

    def normal_matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array
    ) -> tuple[Array, Array]:
        if get_float_dtype(vectors) == FLOAT32 and self.context.has_kernels:
            with self.context.guard_kernel("product"):
                operands = tuple(map(self._to_float32, (shift, vectors, offset)))
                total = sums = operands[2].new_zeros((), dtype=torch.float64)
                for rows, x in self._iter_kernel_chunks(vectors.shape[1]):
                    scores = _multiply(x, *operands)
                    if self.weights is not None:
                        scores *= self._to_float32(self.weights[rows, None])
                    total = total + _multiply_transposed(x, operands[0], scores)
                    sums = sums + scores.sum(0, dtype=torch.float64)
                return total, sums
        return super().normal_matmat(shift, vectors, offset)


def _multiply(
    x: Tensor, shift: Tensor, vectors: Tensor, offset: Tensor, *, out: Tensor | None = None
) -> Tensor:
    from longaxis._backends.cuda import checks, products

    checks.verify_product(x, vectors.shape[1], is_transposed=False)
    out = vectors.new_empty((len(x), vectors.shape[1])) if out is None else out
    return products.multiply(x, shift, vectors, offset, out)


def _multiply_transposed(x: Tensor, shift: Tensor, scores: Tensor) -> Tensor:
    from longaxis._backends.cuda import checks, products

    checks.verify_product(x, scores.shape[1], is_transposed=True)
    return products.multiply_transposed(x, shift, scores)
