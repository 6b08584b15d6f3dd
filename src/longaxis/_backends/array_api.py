"""The backend for any array API library: products on its device, the solve on the host.

Products are formed in float64, which TF32 and other reduced-precision settings do not affect.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from longaxis._backends.arrays import (
    EPS64,
    FLOAT64,
    Array,
    Matrix,
    astype,
    convert_like,
    create_zeros,
    get_float_dtype,
    get_namespace,
    is_array_api_array,
    to_host,
)
from longaxis._backends.block import Block, Chunks, Labels, SymmetricAccumulator
from longaxis._backends.config import ExecutionConfig
from longaxis._backends.cpu.backend import CpuBackend
from longaxis._backends.cpu.dense import needs_exact_shift, subtract_exactly
from longaxis._backends.devices import Device


@dataclass
class DeviceBlock(Block):
    """`values` is an array on `device`, which is converted to float64 chunk by chunk."""

    device: Device = field(kw_only=True)
    max_chunk_cells: int = field(kw_only=True)

    def to_operand(self, array: Array, dtype: np.dtype) -> Array:
        return convert_like(array, self.device.template)

    def to_result(self, array: Array) -> Array:
        return to_host(array)

    def get_weight_operand(self, dtype: np.dtype, power: float = 1) -> Array:
        if self.weights is not None:
            return super().get_weight_operand(dtype, power)
        return create_zeros((self.values.shape[0],), self.device.template) + 1

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        rows = self.device.xp.take(self.values, self.device.asarray(indices), axis=0)
        return to_host(astype(rows, FLOAT64))

    def iter_chunks(self, shift: np.ndarray | None, dtype: np.dtype, row_count: int = 0) -> Chunks:
        row_count = max(row_count, self.max_chunk_cells // self.values.shape[1], 1)
        is_exact = shift is not None and needs_exact_shift(self.values, shift)
        device_shift = 0 if shift is None else self.to_operand(shift, FLOAT64)
        for rows in self.iter_row_slices(row_count):
            x = self.values[rows, :]
            yield (
                rows,
                subtract_exactly(x, device_shift)
                if is_exact
                else astype(x, FLOAT64) - device_shift,
            )

    def matmat(
        self, shift: np.ndarray | None, vectors: Array, offset: Array, out: Array = None
    ) -> Array:
        dtype = get_float_dtype(vectors)
        shape = self.values.shape[0], vectors.shape[1]
        result = self.device.create_empty(shape, dtype) if out is None else out
        vectors, offset = self.to_operand(vectors, FLOAT64), self.to_operand(offset, FLOAT64)
        for rows, z in self.iter_chunks(shift, FLOAT64):
            result[rows, :] = convert_like(astype(z @ vectors - offset, dtype), result)
        return self.to_result(result) if out is None else result


class DeviceAccumulator(SymmetricAccumulator):
    """The sum stays on the device. Only `symmetrize` copies it to the host."""

    def __init__(self, order: int, device: Device) -> None:
        super().__init__(order, EPS64, allow_quantization=False)
        self.matrix = create_zeros((order, order), device.template)

    def add_matrix(self, matrix: Array) -> None:
        self.matrix += convert_like(matrix, self.matrix)

    def get_diagonal(self) -> np.ndarray:
        return to_host(get_namespace(self.matrix).linalg.diagonal(self.matrix)).copy()

    def add_to_diagonal(self, values: np.ndarray) -> None:
        self.add_matrix(np.diag(values))

    def merge(self, other: Self) -> Self:
        self.add_matrix(other.matrix)
        return super().merge(other)

    def symmetrize(self, left: np.ndarray, right: np.ndarray) -> Array:
        total = self.matrix + convert_like(left, self.matrix) @ convert_like(right, self.matrix)
        self.matrix = (total + total.T) / 2
        return to_host(self.matrix)


class ArrayApiBackend(CpuBackend):
    """Dense blocks multiply on `device`. The backend's own arrays are NumPy's."""

    def __init__(self, config: ExecutionConfig, device: Device) -> None:
        super().__init__(config)
        self.device = device

    def get_thread_count(self) -> int:
        return 1

    def select_compute_dtype(self, dtype: np.dtype) -> np.dtype:
        return FLOAT64

    def create_block(
        self,
        values: Matrix,
        weights: np.ndarray | None,
        start: int,
        labels: Labels | None,
        job_flops: int,
    ) -> Block:
        if not is_array_api_array(values):
            values = self.device.asarray(np.asarray(values))
        cell_count = self.config.max_device_chunk_cells
        return DeviceBlock(
            values, weights, start, labels, device=self.device, max_chunk_cells=cell_count
        )

    def create_accumulator(
        self, order: int, dtype: np.dtype, allow_quantization: bool
    ) -> SymmetricAccumulator:
        return DeviceAccumulator(order, self.device)
