"""The leading eigenpairs of a symmetric matrix, by a direct method.

As in LAPACK, the matrix is reduced to tridiagonal form. Only the requested pairs are then computed
and transformed back.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from longaxis._backends.arrays import EPS64, FLOAT64
from longaxis._backends.cpu.kernels import tridiagonal
from longaxis._backends.protocols import BACKWARD_ERROR_FACTOR, CountFunction, Eigenpairs
from longaxis._backends.threads import allow_blas_threads, map_in_order, split_evenly

# Beyond this size, divided by the root of the thread count, LAPACK's blocked and threaded reduction
# is faster than the kernel, which passes over the matrix in each step.
MAX_KERNEL_REDUCTION_BYTES = 10 * 2**20
MIN_CELLS_PER_THREAD = 2**15
# Bisection takes as long for this many eigenvalues as for one.
BISECTION_BATCH_SIZE = 32


def compute_all_eigenpairs(matrix: np.ndarray, get_count: CountFunction) -> Eigenpairs:
    """Eigendecompose with NumPy, and keep the leading pairs."""
    with allow_blas_threads(len(matrix)):
        values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values[::-1], 0, dtype=FLOAT64)
    count = get_count(values)
    return values[:count], vectors[:, ::-1][:, :count].copy()


def compute_leading_eigenpairs(
    matrix: np.ndarray, get_count: CountFunction, eps: float, use_kernels: bool, thread_count: int
) -> Eigenpairs:
    """Compute only the leading pairs. The vectors are orthogonal to within about `eps`."""
    from scipy.linalg import eigh_tridiagonal, get_lapack_funcs

    order, max_diagonal = len(matrix), float(matrix.diagonal().max())
    if not 1e-300 < max_diagonal < math.inf:
        return compute_all_eigenpairs(matrix, get_count)
    unit = 2.0 ** math.frexp(max_diagonal)[1]

    def get_scaled_count(values: np.ndarray) -> int:
        return get_count(np.maximum(values, 0) * unit)

    sytrd, ormqr = get_lapack_funcs(("sytrd", "ormqr"), (matrix,))
    if use_kernels and matrix.nbytes * math.sqrt(thread_count) < MAX_KERNEL_REDUCTION_BYTES:
        diagonal, off_diagonal, reflectors, tau = tridiagonal.tridiagonalize(matrix, 1 / unit)
    else:
        with allow_blas_threads(order):
            packed, diagonal, off_diagonal, tau, _ = sytrd(matrix.T, lower=1, lwork=32 * order)
        diagonal, off_diagonal = (v.astype(FLOAT64) / unit for v in (diagonal, off_diagonal))
        reflectors = packed[1:, :-1]
    if use_kernels and (
        pairs := _solve_by_bisection(diagonal, off_diagonal, get_scaled_count, eps, thread_count)
    ):
        values, vectors = pairs
    else:
        with allow_blas_threads(order):
            values, vectors = eigh_tridiagonal(diagonal, off_diagonal, lapack_driver="stevd")
        count = get_scaled_count(values[::-1])
        values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    vectors = np.asfortranarray(vectors, matrix.dtype)
    with allow_blas_threads(min(order, 3 * len(values))):
        vectors[1:] = ormqr("L", "N", reflectors, tau, vectors[1:], 64 * (order + 65))[0]
    return np.maximum(values, 0) * unit, vectors


def _solve_by_bisection(
    diagonal: np.ndarray,
    off_diagonal: np.ndarray,
    get_count: CountFunction,
    eps: float,
    thread_count: int,
) -> Eigenpairs | None:
    """Return None if eigenvalues nearly coincide, or if computing all pairs would be faster."""
    order = len(diagonal)

    def map_ranges[T](function: Callable[[int, int], T], start: int, stop: int) -> list[T]:
        count = min(thread_count, 1 + order * (stop - start) // MIN_CELLS_PER_THREAD)
        bounds = [start + offset for offset in split_evenly(stop - start, count)]
        return list(map_in_order(lambda pair: function(*pair), pairwise(bounds), count))

    compute_range = partial(tridiagonal.compute_eigenvalues, diagonal, off_diagonal)
    values = np.empty(0)
    count = min(BISECTION_BATCH_SIZE, order)
    while count > (known := len(values)):
        if count > max(512, 0.7 * order):
            return None
        stop = min(order, max(count, known + max(BISECTION_BATCH_SIZE, known // 4)))
        values = np.concatenate([values, *map_ranges(compute_range, known, stop)])
        count = min(get_count(values), order)
    values = values[:count]
    if (min_gap := (values[:-1] - values[1:]).min(initial=np.inf)) < 1e-12 * values[0]:
        return None
    parts = map_ranges(
        lambda a, b: tridiagonal.compute_eigenvectors(diagonal, off_diagonal, values[a:b]), 0, count
    )
    vectors, residuals = map(np.hstack, zip(*parts, strict=True)) if parts[1:] else parts[0]
    tolerances = EPS64 * (BACKWARD_ERROR_FACTOR * values[0] + math.sqrt(order) * values)
    if not (residuals <= tolerances).all():
        return None
    # The inner product of two vectors is about their residuals over their gap.
    if 2 * residuals.max() < eps * min_gap:
        return values, vectors
    # A Newton-Schulz step squares the loss of orthogonality, and at most doubles a residual.
    for _ in range(3):
        correction = vectors.T @ vectors
        correction.flat[:: count + 1] -= 1
        squared_error = np.vdot(correction, correction)
        correction *= -0.5
        correction.flat[:: count + 1] += 1
        vectors = (correction @ vectors.T).T
        if squared_error < EPS64:
            return values, vectors
    return None
