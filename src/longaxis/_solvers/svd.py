"""The backward-stable solver: a singular value decomposition of Z or of its QR factor."""

from longaxis._backends.arrays import EPS64, Array
from longaxis._backends.protocols import BACKWARD_ERROR_FACTOR, Backend
from longaxis._solvers.criteria import ConvergenceCriteria, EigenResult
from longaxis._solvers.error_bounds import estimate_svd_errors
from longaxis._solvers.protocols import Operator, SolverSettings


def solve_svd(
    operator: Operator, criteria: ConvergenceCriteria, settings: SolverSettings
) -> EigenResult:
    """Reduce Z by blockwise QR, then take the SVD, both in float64."""
    return solve_from_factor(operator.backend, operator.compute_r_factor(), criteria)


def solve_from_factor(
    backend: Backend, factor: Array, criteria: ConvergenceCriteria
) -> EigenResult:
    """Return the leading eigenpairs of factorᵀ factor."""
    squares, vectors = backend.svd(factor, criteria.get_count)
    count, largest = vectors.shape[1], float(squares[0])
    values, discarded_sum = squares[:count], float(squares[count:].sum())
    errors = estimate_svd_errors(values, EPS64, largest)
    residuals = 0 * values + BACKWARD_ERROR_FACTOR * EPS64 * largest
    return EigenResult(values, vectors, errors, residuals, "stability of the SVD", discarded_sum)
