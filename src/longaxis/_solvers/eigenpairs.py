"""The leading eigenpairs of an explicit scatter or Gram matrix."""

from functools import partial

import numpy as np

from longaxis._backends.arrays import (
    EPS,
    EPS64,
    FLOAT32,
    FLOAT64,
    Array,
    astype,
    convert_like,
    sum_column_squares,
    to_host,
)
from longaxis._backends.protocols import BACKWARD_ERROR_FACTOR, Backend
from longaxis._solvers.costs import CostModel
from longaxis._solvers.criteria import DEFAULT_TOLERANCES, ConvergenceCriteria, EigenResult
from longaxis._solvers.error_bounds import RoundingErrorModel
from longaxis._solvers.lanczos import compute_ritz_pairs
from longaxis._solvers.protocols import derive_seed

# Iterations on an explicit matrix are cheap, so they run to this fraction of the tolerances.
TOLERANCE_FRACTION = 1e-3
# Below this order a direct method is always the fastest.
MIN_ITERATIVE_ORDER = 128
MIN_FLOAT32_ORDER = 256


def compute_top_eigenpairs(
    backend: Backend, matrix: Array, rounding: RoundingErrorModel, criteria: ConvergenceCriteria
) -> EigenResult:
    """Return the requested pairs, with the errors of forming `matrix` and of solving."""
    result = (
        _solve_iteratively(backend, matrix, rounding, criteria)
        or _solve_in_float32(backend, matrix, rounding, criteria)
        or rounding.create_result(*backend.eigh(matrix, criteria.get_count, EPS[criteria.dtype]))
    )
    values = result.eigenvalues
    if not (discarded_count := len(matrix) - len(values)):
        return result
    discarded_sum = max(float(to_host(matrix.trace()) - values.sum()), 0)
    uncertainty = result.errors.sum() + 4 * rounding.eps * rounding.diagonal.sum()
    if 68 * rounding.eps * rounding.norm > DEFAULT_TOLERANCES[criteria.dtype][0] * values[-1]:
        # Rounding can hide the component between two large, nearly equal columns.
        largest_discarded = min(values[-1], discarded_sum + uncertainty)
        result = result.widen_error_bounds(
            largest_discarded + rounding.estimate_complement_error(result)
        )
    negligible = (
        0.01 * discarded_sum + (10 * EPS[criteria.dtype]) ** 2 * values[0] * discarded_count
    )
    is_accurate = uncertainty < negligible and rounding.eps == EPS64
    return result._replace(discarded_sum=discarded_sum) if is_accurate else result


def _solve_in_float32(
    backend: Backend, matrix: Array, rounding: RoundingErrorModel, criteria: ConvergenceCriteria
) -> EigenResult | None:
    """Solve for float32 data in float32. Return None if float64 would be better or as fast."""
    order = len(matrix)
    # A matrix of float64 products indicates that float32 was expected to fail, or has failed.
    if rounding.eps == EPS64 or order < MIN_FLOAT32_ORDER or not 1e-20 < rounding.norm < 1e30:
        return None
    values, vectors = backend.eigh(astype(matrix, FLOAT32), criteria.get_count, EPS[FLOAT32])
    vectors, error = astype(vectors, FLOAT64), BACKWARD_ERROR_FACTOR * EPS[FLOAT32] * values[0]
    if criteria.is_satisfied(result := rounding.create_result(values, vectors, error, error)):
        return result
    if len(values) < order and not criteria.is_satisfied(rounding.create_result(values, vectors)):
        # The matrix itself is too inaccurate, so solving it in float64 would not help.
        return result
    # Measured residuals are usually far below that bound.
    vectors /= convert_like(np.sqrt(sum_column_squares(vectors)), vectors)
    residuals = np.sqrt(
        sum_column_squares(matrix @ vectors - vectors * convert_like(values, vectors))
    )
    result = rounding.create_result(values, vectors, residuals, residuals)
    return result if criteria.is_satisfied(result) else None


def _solve_iteratively(
    backend: Backend, matrix: Array, rounding: RoundingErrorModel, criteria: ConvergenceCriteria
) -> EigenResult | None:
    """Return None if a direct method is expected to be faster, or if iteration stalls."""
    order, count = len(matrix), criteria.n_components
    if count is None or order < MIN_ITERATIVE_ORDER:
        return None

    def get_tolerances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors, residuals = criteria.get_tolerances(values[:count], values[0])
        floor = EPS64 * values[0]
        return (
            np.maximum(TOLERANCE_FRACTION * errors, floor),
            np.maximum(TOLERANCE_FRACTION * residuals, floor),
        )

    def get_residual_tolerances(values: np.ndarray) -> np.ndarray:
        # Without a known gap, only the residual bounds the error of an eigenvalue.
        return 0.05 * np.minimum(*criteria.get_tolerances(values[:count], values[0]))

    if pairs := backend.find_top_eigenpairs(matrix, count, get_residual_tolerances):
        values, vectors, residuals = pairs
        return rounding.create_result(values, vectors, residuals, residuals)
    if max_iterations := CostModel(backend.get_costs()).get_lanczos_iteration_limit(order, count):
        ritz = compute_ritz_pairs(
            backend,
            partial(backend.matmat, matrix),
            matrix[:, :0],
            block_size=8,
            get_tolerances=get_tolerances,
            max_iterations=max_iterations,
            min_count=count,
            seed=derive_seed(rounding.diagonal),
        )
        if ritz is not None:
            return rounding.create_result(*ritz[:4])
    return None
