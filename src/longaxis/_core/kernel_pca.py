"""Kernel PCA: the leading eigenpairs of a centered kernel matrix, and the pre-image regression."""

import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS64, FLOAT32, FLOAT64, Matrix, to_dense
from longaxis._backends.config import get_config
from longaxis._backends.cpu.backend import CpuBackend
from longaxis._backends.protocols import CountFunction, Eigenpairs
from longaxis._backends.threads import allow_blas_threads, limit_blas_threads
from longaxis._core.kernel_matrix import Kernel, KernelMatrix, multiply_kernel
from longaxis._core.postprocess import flip_signs
from longaxis._solvers.costs import CostModel
from longaxis._solvers.criteria import DEFAULT_TOLERANCES
from longaxis._solvers.eigenpairs import MIN_ITERATIVE_ORDER
from longaxis._solvers.krylov import MAX_ITERATIONS
from longaxis._solvers.lanczos import compute_ritz_pairs
from longaxis._solvers.protocols import derive_seed
from longaxis.exceptions import InputError, Option, check_memory

# scikit-learn's thresholds. An eigenvalue below this fraction of the largest is set to 0.
ZERO_RATIOS = {FLOAT64: 1e-12, FLOAT32: 2e-7}
# A negative eigenvalue is refused if it exceeds both this fraction of the largest and this value.
NEGATIVE_LIMITS = {FLOAT64: (1e-5, 1e-10), FLOAT32: (5e-3, 1e-6)}
# Iteration runs to this fraction of the tolerances, which leaves the rest for rounding.
TOLERANCE_FRACTION = 0.01
# Evaluating a tile costs more than many products with it, so fewer and wider passes are faster.
STORED_BLOCK_SIZE, RECOMPUTED_BLOCK_SIZE = 8, 32
SAFE_NORM_RANGE = 1e-120, 1e120


class KernelOptions(NamedTuple):
    n_components: int
    tol: float
    dtype: np.dtype
    """Of the data, which selects the tolerances."""
    use_direct_solver: bool
    max_stored_bytes: float

    def get_tolerances(self, eigenvalues: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the allowed errors and residuals, which are those of PCA but for their floor.

        A kernel matrix has squared units, so its rounding is relative to the largest eigenvalue.
        """
        (value_tol, residual_tol), sizes = DEFAULT_TOLERANCES[self.dtype], np.abs(eigenvalues)
        floor = max(ZERO_RATIOS[self.dtype], self.tol**2) * sizes.max()
        errors = 2 * max(value_tol, self.tol) * sizes
        return errors + floor, max(residual_tol, self.tol) * sizes + floor


class KernelResult(NamedTuple):
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    kernel: Kernel
    """With the origin and offset to which `column_means` refers."""
    column_means: np.ndarray


class _IndefiniteBackend(CpuBackend):
    """Keeps the negative eigenvalues that `CpuBackend.eigh` would return as 0."""

    def eigh(self, matrix: np.ndarray, get_count: CountFunction, eps: float = EPS64) -> Eigenpairs:
        with allow_blas_threads(len(matrix)):
            values, vectors = np.linalg.eigh(matrix)
        count = get_count(values[::-1])
        return values[::-1][:count], vectors[:, ::-1][:, :count].copy()


def fit_kernel_pca(x: Matrix, kernel: Kernel, options: KernelOptions) -> KernelResult:
    """Return the algebraically largest eigenpairs of the centered kernel matrix of `x`."""
    backend = (CpuBackend if kernel.is_positive_semidefinite else _IndefiniteBackend)(get_config())
    with limit_blas_threads(), np.errstate(all="ignore"):
        kernel = kernel.with_small_values(x)
        matrix = KernelMatrix(backend, kernel, x, options.max_stored_bytes)
        means, norm = matrix.compute_statistics()
        if norm and not SAFE_NORM_RANGE[0] < norm < SAFE_NORM_RANGE[1]:
            raise _make_range_error()
        # The spectral norm of independent errors of a few rounding units in each entry.
        noise = 8 * EPS64 * norm / math.sqrt(matrix.order)
        if norm:
            pairs = _solve_iteratively(matrix, options, noise, derive_seed(means))
            values, vectors = pairs or _solve_directly(matrix, means, options.n_components)
        else:
            values, vectors = (
                np.zeros(options.n_components),
                np.eye(len(means), options.n_components),
            )
    _check_eigenvalues(values, noise, options)
    values = np.where(values < ZERO_RATIOS[options.dtype] * max(values[0], 0), 0, values)
    flip_signs(vectors.T, 1e-4 if options.dtype == FLOAT32 else 1e-6)
    if kernel.function == "precomputed":
        # The matrix was symmetrized, but new rows are centered by its columns as given.
        means = x.mean(axis=0, dtype=FLOAT64) - kernel.offset
    return KernelResult(values, vectors, kernel, means)


def _solve_iteratively(
    matrix: KernelMatrix, options: KernelOptions, noise: float, seed: int
) -> Eigenpairs | None:
    """Return None if the direct solver is expected to be faster, or if iteration stalls."""
    backend, order, count = matrix.backend, matrix.order, options.n_components
    if options.use_direct_solver or order < MIN_ITERATIVE_ORDER:
        return None
    if not (limit := CostModel(backend.get_costs()).get_lanczos_iteration_limit(order, count)):
        return None

    def multiply_centered(vectors: np.ndarray) -> np.ndarray:
        image = matrix.matmat(vectors - vectors.mean(axis=0))
        return image - image.mean(axis=0)

    def get_tolerances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors, residuals = options.get_tolerances(values[:count])
        return TOLERANCE_FRACTION * errors + noise, TOLERANCE_FRACTION * residuals + noise

    ritz = compute_ritz_pairs(
        backend,
        multiply_centered,
        np.empty((order, 0)),
        block_size=STORED_BLOCK_SIZE if matrix.is_stored else RECOMPUTED_BLOCK_SIZE,
        get_tolerances=get_tolerances,
        max_iterations=min(limit, MAX_ITERATIONS),
        min_count=count,
        seed=seed,
    )
    return None if ritz is None else (ritz.eigenvalues, ritz.eigenvectors)


def _solve_directly(matrix: KernelMatrix, means: np.ndarray, count: int) -> Eigenpairs:
    check_memory(
        5 * 8 * matrix.order**2,
        f"Computing {count:,} eigenpairs of the kernel matrix of {matrix.order:,} rows directly",
        ("Set a small ", Option("n_components"), ", with ", Option("eigen_solver", "auto"), "."),
    )
    centered = matrix.to_array()
    centered -= means
    # The second step also removes the rounding error of the means.
    for axis in 1, 0:
        centered -= centered.mean(axis=axis, keepdims=True)
    return matrix.backend.eigh(centered, lambda _: count)


def _check_eigenvalues(values: np.ndarray, noise: float, options: KernelOptions) -> None:
    ratio, minimum = NEGATIVE_LIMITS[options.dtype]
    if (is_negative := values < -max(ratio * values[0], minimum, noise)).any():
        # Programs and scikit-learn's tests match the first words.
        raise InputError(
            f"There are significant negative eigenvalues, down to {values[-1]:.3g} where the "
            f"largest is {values[0]:.3g}: the kernel is not positive semidefinite.",
            ("Set ", Option("n_components"), f" to at most {is_negative.argmax()}."),
        )
    if (is_inexact := options.get_tolerances(values)[0] < noise).any():
        index = is_inexact.argmax()
        raise InputError(
            f"The kernel values are so nearly equal that centering cancels them: eigenvalue "
            f"{index + 1} is {values[index]:.3g}, with a rounding error of about {noise:.1g}.",
            ("Standardize X, change ", Option("gamma"), ", or raise ", Option("tol"), "."),
        )


def _make_range_error() -> InputError:
    return InputError(
        "The kernel has values that are undefined, or too large or too small to square.",
        ("Standardize X, or change ", Option("gamma"), " or ", Option("degree"), "."),
    )


def apply_kernel(kernel: Kernel, x: Matrix, y: Matrix, coefficients: np.ndarray) -> np.ndarray:
    """Return k(x, y) @ coefficients, in bounded memory."""
    with limit_blas_threads(), np.errstate(all="ignore"):
        result = multiply_kernel(CpuBackend(get_config()), kernel, x, y, coefficients)
    if not np.isfinite(result).all():
        raise _make_range_error()
    return result


def compute_kernel_scores(result: KernelResult, x: Matrix, fitted_rows: Matrix) -> np.ndarray:
    """Return the scores of the rows `x`. A component whose eigenvalue is 0 has scores of 0."""
    values = result.eigenvalues.astype(FLOAT64)
    coefficients = result.eigenvectors / np.sqrt(np.where(values > 0, values, np.inf))
    # Centering the coefficients is equivalent to centering each row of kernel values.
    coefficients -= coefficients.mean(axis=0)
    scores = apply_kernel(result.kernel, x, fitted_rows, coefficients)
    return scores - np.einsum("i,ij", result.column_means, coefficients)


def fit_kernel_ridge(kernel: Kernel, scores: np.ndarray, x: Matrix, alpha: float) -> np.ndarray:
    """Solve (k(scores, scores) + alpha I) C = x, so that k(·, scores) @ C maps scores to rows."""
    from scipy.linalg import solve

    n, d = x.shape
    check_memory(
        8 * n * (n + 3 * d),
        f"The inverse transform of {n:,} rows",
        ("Fit a sample of the rows, or set ", Option("fit_inverse_transform", False), "."),
    )
    with limit_blas_threads(), np.errstate(all="ignore"):
        matrix = KernelMatrix(CpuBackend(get_config()), kernel, scores, 0).to_array()
        if not math.isfinite(matrix.sum()):
            raise _make_range_error()
    matrix.flat[:: n + 1] += alpha
    targets = to_dense(x).astype(FLOAT64)
    structure = "pos" if kernel.is_positive_semidefinite else "sym"
    try:
        return solve(matrix.T, targets, overwrite_a=True, check_finite=False, assume_a=structure)
    except np.linalg.LinAlgError:
        raise InputError(
            (
                "The regression of the inverse transform is singular at ",
                Option("alpha", alpha),
                ".",
            ),
            ("Raise ", Option("alpha"), ", or standardize X."),
        ) from None
