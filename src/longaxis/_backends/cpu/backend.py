"""The backend for data in host memory: BLAS, LAPACK and the compiled kernels."""

from collections.abc import Callable, Iterator

import numpy as np

from longaxis._backends.arrays import EPS, EPS64, Array, Matrix, to_host
from longaxis._backends.block import Block, Labels, SymmetricAccumulator
from longaxis._backends.config import ExecutionConfig
from longaxis._backends.cpu.accumulator import HostAccumulator
from longaxis._backends.cpu.dense import DenseBlock, KernelDenseBlock
from longaxis._backends.cpu.eigh import compute_all_eigenpairs, compute_leading_eigenpairs
from longaxis._backends.cpu.kernels import loader
from longaxis._backends.protocols import CostConstants, CountFunction, Eigenpairs
from longaxis._backends.threads import allow_blas_threads, get_thread_count, map_in_order
from longaxis._resources import get_free_memory

# With few vectors, BLAS reads a matrix beyond this size at a third of the kernels' rate.
MIN_KERNEL_PRODUCT_CELLS = 2**19
# From this size on, SciPy's recursive QR, up to four times as fast as NumPy's, repays its import.
MIN_RECURSIVE_QR_CELLS = 2**15


class CpuBackend:
    """Implements `Backend` on NumPy arrays."""

    def __init__(self, config: ExecutionConfig) -> None:
        self.config = config

    @property
    def has_kernels(self) -> bool:
        return self.config.use_kernels and loader.get_target() is not None

    def get_thread_count(self) -> int:
        return self.config.thread_count or get_thread_count()

    def get_costs(self) -> CostConstants:
        thread_count, has_kernels = self.get_thread_count(), self.has_kernels
        has_avx512 = has_kernels and loader.get_target() not in ("x86-64-v3", "aarch64")
        flop_time = 1 / (thread_count * (115e9 if has_avx512 else 42e9))
        quantized_time = flop_time * (0.3 if has_avx512 else 0.38)
        # A few cores saturate the memory bus.
        reader_count = min(thread_count, 2 + thread_count / 4)
        return CostConstants(
            flop_time,
            quantized_time if has_kernels and loader.has_integer_products() else None,
            byte_time=1
            / (reader_count * (10e9 if not has_kernels else 25e9 if has_avx512 else 15e9)),
            nonzero_time=1.2e-9 / reader_count * (1 if has_kernels else 15),
            call_time=1.5e-4,
            eigh_time_factor=1 if has_avx512 else 2,
        )

    def get_notes(self) -> list[str]:
        return []

    def get_free_memory(self) -> int:
        return get_free_memory()

    def select_compute_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def create_block(
        self,
        values: Matrix,
        weights: np.ndarray | None,
        start: int,
        labels: Labels | None,
        job_flops: int,
    ) -> Block:
        use_kernels = job_flops >= self.config.min_kernel_flops and self.has_kernels
        block_type: type[Block] = KernelDenseBlock if use_kernels else DenseBlock
        if hasattr(values, "indptr"):
            from longaxis._backends.cpu.sparse import KernelSparseBlock, SparseBlock

            block_type = KernelSparseBlock if use_kernels else SparseBlock
        return block_type(values, weights, start, labels)

    def create_accumulator(
        self, order: int, dtype: np.dtype, allow_quantization: bool
    ) -> SymmetricAccumulator:
        return HostAccumulator(order, EPS[dtype], allow_quantization)

    def asarray(self, array: Array) -> np.ndarray:
        return to_host(array)

    def _map_row_blocks[T](self, function: Callable[[Block], T], matrix: np.ndarray) -> Iterator[T]:
        thread_count = min(self.get_thread_count(), matrix.size // MIN_KERNEL_PRODUCT_CELLS + 1)
        whole = self.create_block(matrix, None, 0, None, self.config.min_kernel_flops)
        blocks = map(whole.slice_rows, whole.iter_row_slices(-(-len(matrix) // thread_count)))
        return map_in_order(function, blocks, thread_count)

    def matmat(self, matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        if matrix.size < MIN_KERNEL_PRODUCT_CELLS:
            return matrix @ vectors
        out = np.empty((len(matrix), vectors.shape[1]), matrix.dtype)
        offset = np.zeros(vectors.shape[1], matrix.dtype)
        list(
            self._map_row_blocks(
                lambda b: b.matmat(None, vectors, offset, out[b.row_slice]), matrix
            )
        )
        return out

    def rmatmat(self, matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        if matrix.size < MIN_KERNEL_PRODUCT_CELLS:
            return matrix.T @ vectors
        parts = self._map_row_blocks(lambda b: b.rmatmat(None, vectors[b.row_slice]), matrix)
        return sum(parts, next(parts)).astype(matrix.dtype, copy=False)

    def eigh(self, matrix: np.ndarray, get_count: CountFunction, eps: float = EPS64) -> Eigenpairs:
        if len(matrix) < self.config.min_partial_eigh_order:
            return compute_all_eigenpairs(matrix, get_count)
        thread_count = self.get_thread_count() if len(matrix) > 128 else 1
        return compute_leading_eigenpairs(matrix, get_count, eps, self.has_kernels, thread_count)

    def find_top_eigenpairs(
        self, matrix: np.ndarray, count: int, get_tolerances: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        return None

    def svd(self, matrix: np.ndarray, get_count: CountFunction) -> Eigenpairs:
        n, d = matrix.shape
        if d < 2 * n or matrix.size < MIN_RECURSIVE_QR_CELLS:
            with allow_blas_threads(2 * min(n, d)):
                _, singular_values, vt = np.linalg.svd(matrix, full_matrices=False)
            squares = singular_values * singular_values
            return squares, vt[: get_count(squares)].T
        from scipy.linalg.lapack import dgemqrt, dgeqrt

        # Only the kept vectors are transformed back to all d columns.
        with allow_blas_threads(4 * n):
            reflectors, block_factors, _ = dgeqrt(min(n, 32), matrix.T)
        squares, coefficients = self.svd(np.triu(reflectors[:n]).T, get_count)
        vectors = np.zeros((d, coefficients.shape[1]), order="F")
        vectors[:n] = coefficients
        return squares, dgemqrt(reflectors, block_factors, vectors, overwrite_c=True)[0]

    def qr(self, matrix: np.ndarray) -> np.ndarray:
        if matrix.size < MIN_RECURSIVE_QR_CELLS:
            return np.asarray(np.linalg.qr(matrix, "r"))
        from scipy.linalg.lapack import dgeqrt

        d = matrix.shape[1]
        return np.triu(dgeqrt(min(d, 32), matrix)[0][:d])

    def cholesky(self, matrix: np.ndarray) -> np.ndarray | None:
        try:
            return np.linalg.cholesky(matrix).T
        except np.linalg.LinAlgError:
            return None
