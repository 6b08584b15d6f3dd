"""The leading eigenpairs of a symmetric matrix by Chebyshev-filtered subspace iteration.

On a GPU a product with a block of vectors takes microseconds and a small dense eigenproblem takes
milliseconds. The iteration therefore alternates polynomial filters with Cholesky QR, predicts
convergence from Rayleigh quotients, and usually needs a single Rayleigh-Ritz step.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# Up to this order, LAPACK and two small copies take less time than cuSOLVER's kernel launches.
MAX_HOST_ORDER = 96
# Below this order, a dense decomposition is faster than the iteration.
MIN_ORDER = 256
MAX_ROUNDS = 16
# Beyond this many products with the matrix, a dense decomposition is faster.
MAX_TOTAL_DEGREE = 300
# Cholesky QR tolerates a condition number of about 1e7.
MAX_LOG_CONDITION = math.log(1e5)
# Rounding leaves 1e-16 of the first eigenvector in every column, which a filter amplifies.
MAX_LOG_GROWTH = math.log(1e20)
# A few more products cost less than the second Rayleigh-Ritz step that they prevent.
LOG_SAFETY_FACTOR = 4.5


def compute_all_eigenpairs(matrix: Tensor) -> tuple[np.ndarray, Tensor]:
    """Return the eigenvalues in descending order, clipped at 0, and the eigenvectors."""
    if len(matrix) <= MAX_HOST_ORDER:
        values, vectors = np.linalg.eigh(matrix.numpy(force=True))
        return values[::-1].clip(0), torch.from_numpy(vectors[:, ::-1].copy()).to(matrix.device)
    values, vectors = torch.linalg.eigh(matrix)
    return values.numpy(force=True)[::-1].clip(0), vectors.flip(1)


def get_block_size(count: int) -> int:
    """Return the number of vectors that are iterated to find `count` eigenpairs."""
    return (count + max(count // 2, 24) + 15) // 16 * 16


def find_top_eigenpairs(
    matrix: Tensor, count: int, get_tolerances: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, Tensor, np.ndarray] | None:
    """Return Ritz values in descending order, Ritz vectors and residual norms.

    `matrix` is positive semidefinite, in float64. `get_tolerances` maps eigenvalue estimates to
    the residual norms allowed in the first `count` pairs.
    Returns None if the spectrum is too flat for the iteration to beat a dense decomposition.
    """
    generator = torch.Generator(matrix.device).manual_seed(0)
    start = matrix.new_empty(len(matrix), get_block_size(count)).normal_(generator=generator)
    basis, shifted = orthonormalize(matrix @ start), matrix.clone()
    total_degree, log_gain = 1, 0.0
    for _ in range(MAX_ROUNDS):
        image = matrix @ basis
        values = np.sort(torch.linalg.vecdot(basis, image, dim=0).numpy(force=True))[::-1].clip(0)
        if not values[0] > 0:
            return None
        # The filter damps [0, cutoff]. A value within its tolerance of zero needs no filter.
        cutoff = max(values[-1], 1e-14 * values[0])
        ratios = values[:count] / get_tolerances(values)
        last = max(np.count_nonzero(ratios > 1) - 1, 0)
        top_rate, rate = (math.acosh(max(2 * v / cutoff - 1, 1 + 1e-9)) for v in values[[0, last]])
        required = math.log(max(ratios.max(), 1)) + LOG_SAFETY_FACTOR
        remaining = math.ceil((required - log_gain) / rate)
        if total_degree > 8 and total_degree + remaining > MAX_TOTAL_DEGREE:
            return None
        # Earlier rounds have ordered the columns, so each round can double the total degree.
        stable = min(total_degree - 1 + MAX_LOG_CONDITION / top_rate, MAX_LOG_GROWTH / top_rate)
        degree = max(1, min(remaining, int(stable), 4 * total_degree + 4))
        torch.sub(matrix.diagonal(), cutoff / 2, out=shifted.diagonal())
        previous, basis = basis, image.mul_(2 / cutoff).sub_(basis)
        for _ in range(degree - 1):
            previous, basis = basis, previous.addmm_(shifted, basis, beta=-1, alpha=4 / cutoff)
        basis = orthonormalize(basis)
        total_degree, log_gain = total_degree + degree, log_gain + degree * rate
        if degree >= remaining:
            values, basis, residuals = compute_ritz_pairs(matrix, orthonormalize(basis))
            error_ratio = (residuals[:count] / get_tolerances(values)).max()
            if error_ratio <= 1:
                return values[:count], basis[:, :count], residuals[:count]
            log_gain = required - math.log(error_ratio) - 2
    return None


def compute_ritz_pairs(matrix: Tensor, basis: Tensor) -> tuple[np.ndarray, Tensor, np.ndarray]:
    """Return the Ritz values, vectors and residual norms of an orthonormal `basis`."""
    image = matrix @ basis
    values, rotation = compute_all_eigenpairs(basis.T @ image)
    vectors = basis @ rotation
    residuals = (image @ rotation).addcmul_(vectors, vectors.new_tensor(values), value=-1)
    return values, vectors, torch.linalg.vector_norm(residuals, dim=0).numpy(force=True)


def orthonormalize(vectors: Tensor) -> Tensor:
    """Apply one round of Cholesky QR, or Householder QR if the columns are nearly dependent."""
    factor, info = torch.linalg.cholesky_ex(vectors.T @ vectors)
    if info.item():
        return torch.linalg.qr(vectors).Q
    return torch.linalg.solve_triangular(factor.T, vectors, upper=True, left=False)
