"""The backend whose arrays are PyTorch tensors on one device."""

import functools
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from longaxis._backends.arrays import EPS64, Array, Matrix, is_array_api_array, to_host
from longaxis._backends.block import Block, Labels, SymmetricAccumulator
from longaxis._backends.config import ExecutionConfig
from longaxis._backends.cuda import eigensolver
from longaxis._backends.cuda.context import DeviceContext
from longaxis._backends.cuda.dense import KERNEL_DTYPES, CudaBlock, TritonBlock
from longaxis._backends.protocols import CostConstants, CountFunction, Eigenpairs

# Nominal rates, not measurements: data-center cards have float64 units, and other cards few.
# A Krylov step reads dense data twice, which the time for a byte includes.
DATA_CENTER_COSTS = CostConstants(1 / 3e13, 1 / 3e14, 1 / 8e11, 1e-10, 1.5e-3, 0.05)
CONSUMER_COSTS = CostConstants(1 / 5e11, 1 / 6e13, 1 / 2e11, 4e-10, 1.5e-3, 0.25)
PCIE_BYTE_TIME = 1 / 2.5e10
DATA_CENTER_CAPABILITIES = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


class TensorAccumulator(SymmetricAccumulator):
    """The sum and its result stay on the device. Its `eps` is raised by the float32 kernels."""

    def __init__(self, order: int, allow_quantization: bool, context: DeviceContext) -> None:
        super().__init__(order, EPS64, allow_quantization)
        self.context = context
        self.matrix = torch.zeros((order, order), dtype=torch.float64, device=context.device)

    def add_matrix(self, matrix: Array) -> None:
        self.matrix += self.context.to_tensor(matrix)

    def get_diagonal(self) -> np.ndarray:
        return to_host(self.matrix.diagonal()).copy()

    def add_to_diagonal(self, values: np.ndarray) -> None:
        self.matrix.diagonal().add_(self.context.to_tensor(values))

    def merge(self, other: Self) -> Self:
        self.add_matrix(other.matrix)
        return super().merge(other)

    def symmetrize(self, left: np.ndarray, right: np.ndarray) -> Tensor:
        factors = self.context.to_tensor(np.array([left.T, right]))
        half = self.matrix.addmm_(factors[0].T, factors[1], beta=0.5, alpha=0.5)
        self.matrix = half + half.T
        return self.matrix


class CudaBackend:
    """Implements `Backend` on a CUDA device, or on PyTorch's CPU device for tests.

    PyTorch multiplies only float64 here, so its TF32 and autocast settings have no effect.
    """

    def __init__(self, config: ExecutionConfig, device_name: str, is_resident: bool) -> None:
        self.config, self.is_resident = config, is_resident
        self.context = DeviceContext(torch.device(device_name), config)

    def get_thread_count(self) -> int:
        return 1

    def get_costs(self) -> CostConstants:
        costs = _select_costs(self.context.device)
        return costs if self.is_resident else costs._replace(byte_time=PCIE_BYTE_TIME)

    def get_free_memory(self) -> int:
        return self.context.get_free_memory()

    def get_notes(self) -> list[str]:
        return self.context.notes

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
        if hasattr(values, "indptr"):
            from longaxis._backends.cuda.sparse import CudaSparseBlock

            return CudaSparseBlock(values, weights, start, labels, context=self.context)
        if is_array_api_array(values):
            values = self.asarray(values)
        is_narrow_float = (
            values.dtype in KERNEL_DTYPES
            if isinstance(values, Tensor)
            else values.dtype.char in "ef"
        )
        use_kernels = is_narrow_float and job_flops >= self.config.min_triton_flops
        block_type = TritonBlock if use_kernels else CudaBlock
        return block_type(values, weights, start, labels, context=self.context)

    def create_accumulator(
        self, order: int, dtype: np.dtype, allow_quantization: bool
    ) -> SymmetricAccumulator:
        return TensorAccumulator(order, allow_quantization, self.context)

    def asarray(self, array: Array) -> Tensor:
        return self.context.to_tensor(array)

    def matmat(self, matrix: Tensor, vectors: Tensor) -> Tensor:
        return (matrix.double() @ vectors.double()).to(matrix.dtype)

    def rmatmat(self, matrix: Tensor, vectors: Tensor) -> Tensor:
        return self.matmat(matrix.T, vectors)

    def eigh(self, matrix: Array, get_count: CountFunction, eps: float = EPS64) -> Eigenpairs:
        values, vectors = eigensolver.compute_all_eigenpairs(self.asarray(matrix))
        count = get_count(values)
        return values[:count], vectors[:, :count]

    def find_top_eigenpairs(
        self, matrix: Tensor, count: int, get_tolerances: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, Tensor, np.ndarray] | None:
        if len(matrix) < max(eigensolver.MIN_ORDER, 2 * eigensolver.get_block_size(count)):
            return None
        return eigensolver.find_top_eigenpairs(matrix, count, get_tolerances)

    def svd(self, matrix: Tensor, get_count: CountFunction) -> Eigenpairs:
        # The default driver, Jacobi, is less accurate than QR iteration.
        driver = "gesvd" if matrix.is_cuda else None
        _, singular_values, vt = torch.linalg.svd(matrix, full_matrices=False, driver=driver)
        squares = to_host(singular_values) ** 2
        return squares, vt[: get_count(squares)].T

    def qr(self, matrix: Tensor) -> Tensor:
        return torch.linalg.qr(matrix, mode="r").R

    def cholesky(self, matrix: Tensor) -> Tensor | None:
        factor, info = torch.linalg.cholesky_ex(matrix)
        return None if info.item() else factor.T


@functools.cache
def _select_costs(device: torch.device) -> CostConstants:
    if (
        device.type != "cuda"
        or torch.cuda.get_device_capability(device) in DATA_CENTER_CAPABILITIES
    ):
        return DATA_CENTER_COSTS
    return CONSUMER_COSTS
