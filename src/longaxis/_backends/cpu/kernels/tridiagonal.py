"""The steps of a symmetric eigenproblem that LAPACK does not vectorize. Norms must be near 1."""

import numpy as np

from longaxis._backends.cpu.kernels.abi import CACHE_LINE_BYTES, FLOAT64_LANES
from longaxis._backends.cpu.kernels.buffers import FLOAT32, FLOAT64, allocate_aligned, round_up
from longaxis._backends.cpu.kernels.loader import call_kernel


def tridiagonalize(
    matrix: np.ndarray, factor: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Factor `factor * matrix` as Q T Qᵀ, in float32 if `matrix` is float32.

    Returns T's diagonal and off-diagonal in float64, and Q's reflectors and tau in the precision
    of the factorization, as LAPACK stores them.
    """
    dtype = FLOAT32 if matrix.dtype == FLOAT32 else FLOAT64
    lanes = CACHE_LINE_BYTES // dtype.itemsize
    n, padded_n = len(matrix), round_up(len(matrix), lanes)
    # An odd number of cache lines keeps consecutive rows in different cache sets.
    workspace = allocate_aligned((padded_n + 4, padded_n | lanes), dtype)
    np.multiply(matrix, np.float64(factor), out=workspace[:n, :n])
    reflectors, tau = np.empty((n - 1) ** 2, dtype), np.empty(n, dtype)
    diagonal, off_diagonal = np.empty((2, n))
    operands = workspace[:padded_n], *workspace[padded_n:, :padded_n]
    call_kernel("tridiagonalize", *operands, reflectors, tau, diagonal, off_diagonal)
    return diagonal, off_diagonal[:-1], reflectors.reshape(n - 1, n - 1).T, tau[:-1]


def compute_eigenvalues(
    diagonal: np.ndarray, off_diagonal: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Return eigenvalues `start` to `stop` of a tridiagonal matrix, counted from the largest."""
    squares = np.concatenate([[0], np.maximum(off_diagonal * off_diagonal, 1e-200)])
    radius = np.abs(diagonal).max(keepdims=True) + 2 * squares.max() ** 0.5
    workspace = allocate_aligned((3, round_up(stop - start, FLOAT64_LANES)), FLOAT64)
    ranks = len(diagonal) - 1.0 - start - np.arange(workspace.shape[1])
    call_kernel("bisect_eigenvalues", diagonal, squares, radius, ranks, *workspace)
    return workspace[0, : stop - start]


def compute_eigenvectors(
    diagonal: np.ndarray, off_diagonal: np.ndarray, eigenvalues: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column for each eigenvalue of a tridiagonal matrix, and its residual norm.

    The inner product of two columns is about eps divided by the gap between their eigenvalues.
    """
    n, k = len(diagonal), len(eigenvalues)
    workspace = allocate_aligned((n + 1, round_up(k, FLOAT64_LANES)), FLOAT64)
    vectors, values = workspace[:n], workspace[n]
    values[:k] = eigenvalues
    multipliers = allocate_aligned((2, n * FLOAT64_LANES), FLOAT64)
    bordered = np.concatenate([[0], off_diagonal, [0]])
    call_kernel("solve_twisted_factorizations", diagonal, bordered, values, *multipliers, vectors)
    return vectors[:, :k], np.sqrt(values[:k])
