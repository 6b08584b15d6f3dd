"""Rough running times in seconds, from the shape of a job and a backend's constants.

Only their ratios matter.
"""

import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import FLOAT32
from longaxis._backends.protocols import SPARSE_PRODUCT_COST, CostConstants
from longaxis._data.sources import MatrixInfo

MAX_EXPLICIT_ORDER = 8192


def get_krylov_block_size(dtype: np.dtype) -> int:
    """A cache line of vectors costs no more to multiply than one vector."""
    return 64 // dtype.itemsize


def is_gram_preferred(info: MatrixInfo, solver: str) -> bool:
    """Return whether to iterate on Z Zᵀ: a shorter basis, but two passes for each step."""
    if solver == "krylov":
        min_ratio = 2 if info.nnz is not None else math.inf
    else:
        min_ratio = 1 if info.nnz else 2
    return info.is_random_access and info.n_columns > min_ratio * info.n_rows


def _estimate_step_count(count: int, block_size: int) -> float:
    """Return the number of Lanczos steps for eigenvalues that decay as 1 / i."""
    return 6 + 0.5 * math.sqrt(count) + 2.2 * count / block_size


class CostModel(NamedTuple):
    """Estimates for `count` components of the matrix that `info` describes."""

    constants: CostConstants

    def estimate_covariance(self, info: MatrixInfo, count: int) -> float:
        product = self._estimate_cross_product(info, info.n_columns, info.n_rows)
        return 1e-4 + product + self._estimate_eigenpairs(info.n_columns, count)

    def estimate_gram(self, info: MatrixInfo, count: int) -> float:
        n, d = info.n_rows, info.n_columns
        product = self._estimate_cross_product(info, n, d)
        right_vectors = 2 * (info.nnz or n * d) * count * self._get_flop_time(info)
        passes = 2 * self._estimate_pass(info)
        return 2e-4 + product + self._estimate_eigenpairs(n, count) + passes + right_vectors

    def estimate_svd(self, info: MatrixInfo, count: int) -> float:
        short, long = sorted((info.n_rows, info.n_columns))
        qr = long * short * (5e-9 + 30 * self.constants.flop_time * short)
        return 5e-5 + qr + 2.5 * self._estimate_full_eigh(short)

    def estimate_krylov(self, info: MatrixInfo, count: int) -> float:
        step_count = _estimate_step_count(count, get_krylov_block_size(info.dtype))
        return (
            3e-4 + self._estimate_pass(info) + step_count * self.estimate_krylov_step(info, count)
        )

    def estimate_krylov_step(self, info: MatrixInfo, count: int) -> float:
        order = info.n_rows if is_gram_preferred(info, "krylov") else info.n_columns
        block_size, itemsize = get_krylov_block_size(info.dtype), info.dtype.itemsize
        operands = 20 * 64 * info.n_columns * self.constants.byte_time
        basis = self._estimate_basis_update(order, count, block_size, itemsize)
        flops = 0 if info.nnz else 4 * info.n_rows * info.n_columns * block_size
        product = max(self._estimate_pass(info), flops * self._get_flop_time(info))
        return 1.3 * product + operands + basis

    def get_min_explicit_products(self, info: MatrixInfo, use_gram: bool) -> float:
        """Return the number of products from which an explicit matrix is cheaper than passes."""
        order, length = (info.n_rows, info.n_columns)[:: 1 if use_gram else -1]
        saving = 1e-4 + 1.5 * self._estimate_pass(info) - 16 * order**2 * self.constants.byte_time
        if order > MAX_EXPLICIT_ORDER or saving <= 0:
            return math.inf
        return self._estimate_cross_product(info, order, length) / saving

    def get_lanczos_iteration_limit(self, order: int, count: int) -> float:
        """Return the Lanczos steps to allow on an explicit matrix, or 0 if `eigh` is faster."""
        limit = self._estimate_eigh(order, count) / self._estimate_explicit_step(order, count)
        # Stopping wastes the steps so far, so the limit has some slack.
        return 1.25 * limit if limit > 1.5 * _estimate_step_count(count, 8) else 0

    def _estimate_eigenpairs(self, order: int, count: int) -> float:
        if not self.get_lanczos_iteration_limit(order, count):
            return self._estimate_eigh(order, count)
        return 1.3 * _estimate_step_count(count, 8) * self._estimate_explicit_step(order, count)

    def _estimate_full_eigh(self, order: int) -> float:
        return (1e-5 + 4e-8 * order**2 + 5e-11 * order**3) * self.constants.eigh_time_factor

    def _estimate_eigh(self, order: int, count: int) -> float:
        reduction = 1e-4 + order**2 * (3e-9 + 2.2e-11 * order)
        vectors = order * count * (1e-8 + 5e-11 * (order + count))
        partial = (reduction + vectors) * self.constants.eigh_time_factor
        return min(partial, self._estimate_full_eigh(order))

    def _estimate_basis_update(
        self, order: int, count: int, block_size: int, itemsize: int
    ) -> float:
        """Include orthogonalizing one block, and its share of the projected eigenproblems."""
        size = min(order, 2 * count + 10 * block_size)
        flops = order * block_size * (size + 150) * itemsize * 2.5
        projected = self._estimate_eigh(size, count + 4 * block_size) / 4
        return self.constants.call_time + flops * self.constants.flop_time + projected

    def _estimate_explicit_step(self, order: int, count: int) -> float:
        product = (4 if order < 724 else 1.5) * 8 * order**2 * self.constants.byte_time
        return self._estimate_basis_update(order, count, 8, 8) + product

    def _get_flop_time(self, info: MatrixInfo) -> float:
        return self.constants.flop_time * info.dtype.itemsize / 8

    def _estimate_pass(self, info: MatrixInfo) -> float:
        if info.nnz is not None:
            return info.nnz * self.constants.nonzero_time
        is_converted = (
            info.storage_dtype != info.dtype or info.is_lazy_frame or not info.is_random_access
        )
        byte_count = info.n_rows * info.n_columns * info.dtype.itemsize
        return byte_count * self.constants.byte_time * (4 if is_converted else 1)

    def _estimate_cross_product(self, info: MatrixInfo, order: int, length: int) -> float:
        """Estimate a symmetric matrix of this `order`, whose entries are sums of `length` terms."""
        itemsize, constants = info.storage_dtype.itemsize, self.constants
        is_quantized = itemsize <= 2 or info.is_on_grid or (info.dtype == FLOAT32 and length > 8192)
        # Bytes are multiplied in float32.
        flop_time = self._get_flop_time(info) / (2 if itemsize == 1 else 1)
        if is_quantized and info.nnz is None and order >= 200:
            flop_time = constants.quantized_flop_time or flop_time
        dense = order * length * (order + 32) * flop_time + 4e-9 * order**2
        if info.nnz is None:
            return dense
        # Columns differ in their number of nonzeros far more than rows do.
        is_scatter = length == info.n_rows
        skew = 1.5 if is_scatter else 15
        products = SPARSE_PRODUCT_COST * constants.flop_time * skew * info.nnz**2 / length
        sparse = products + 1e-8 * (info.nnz + order**2)
        if is_scatter and products < dense and order <= 1000:
            # The matrix fits in the cache while each row's pairs are added to it.
            sparse /= 4
        return min(dense + 2 * order * length * 8 * constants.byte_time, sparse)
