"""The solver for tall data: eigendecompose the (d, d) scatter matrix. One pass, O(n d²)."""

from collections.abc import Callable

import numpy as np

from longaxis._backends.arrays import (
    EPS,
    EPS64,
    FLOAT32,
    FLOAT64,
    Array,
    convert_like,
    create_zeros,
    sum_column_squares,
    to_host,
)
from longaxis._backends.linalg import compute_graded_eigenpairs, orthonormalize
from longaxis._backends.protocols import BACKWARD_ERROR_FACTOR, Backend
from longaxis._data.moments import CrossProduct
from longaxis._solvers.criteria import DEFAULT_TOLERANCES, ConvergenceCriteria, EigenResult
from longaxis._solvers.eigenpairs import compute_top_eigenpairs
from longaxis._solvers.error_bounds import RoundingErrorModel, estimate_svd_errors
from longaxis._solvers.protocols import Operator, SolverSettings
from longaxis._solvers.rayleigh_ritz import compute_ritz_result

MAX_REFINEMENT_PASSES = 3
# Below this order, an SVD of the Cholesky factor costs little more than `eigh`.
MAX_GRADED_FIRST_ORDER = 48


def solve_covariance(
    operator: Operator,
    criteria: ConvergenceCriteria,
    settings: SolverSettings,
    allow_quantization: bool = True,
) -> EigenResult:
    """Forming ZᵀZ squares the condition number, so pairs outside tolerance are refined."""
    backend, is_varying = operator.backend, operator.column_squares > 0
    scatter = operator.compute_scatter(allow_quantization)
    if not is_varying.all():
        scatter = scatter.select_columns(is_varying)
    result, order = solve_from_scatter(backend, scatter, criteria), len(scatter.matrix)
    if criteria.is_satisfied(result):
        return _insert_constant_columns(result, is_varying)
    rounding = RoundingErrorModel.from_cross_product(scatter)
    if corrected := _correct_leading_pairs(operator, criteria, scatter, rounding, result):
        return corrected
    if rounding.step_squares is not None:
        unquantized = rounding._replace(step_squares=None).create_result(*result[:2])
        if criteria.is_satisfied(unquantized):
            return solve_covariance(operator, criteria, settings, allow_quantization=False)
    if operator.compute_dtype == FLOAT32 and _count_converged(result, criteria) < 0.75 * order:
        return solve_covariance(operator.with_float64(), criteria, settings)
    if order == 1:
        return _insert_constant_columns(result, is_varying)
    if len(result.eigenvalues) < order:
        result = rounding.create_result(*backend.eigh(scatter.matrix, lambda _: order))
    result = _insert_constant_columns(result, is_varying)
    project_scatter = operator.with_exact_centering().project_scatter
    for _ in range(MAX_REFINEMENT_PASSES):
        eps = EPS[operator.compute_dtype]
        result = _refine_eigenpairs(backend, project_scatter, eps, result, criteria)
        kept = result.truncate_conservatively(criteria.get_count(result.eigenvalues))
        if criteria.is_satisfied(kept):
            break
    return kept


def _correct_leading_pairs(
    operator: Operator,
    criteria: ConvergenceCriteria,
    scatter: CrossProduct,
    rounding: RoundingErrorModel,
    result: EigenResult,
) -> EigenResult | None:
    """Apply Rayleigh-Ritz to a few more eigenvectors of `scatter` than are requested.

    That makes the rounding error of the matrix a second-order effect: r² / gap, with the gap to the
    first eigenvalue outside the basis. Returns None if this cannot meet the tolerances.
    """
    count = len(result.eigenvalues)
    size = count + max(8, count // 4)
    if 2 * size > len(scatter.matrix):
        return None
    wider = rounding.create_result(*operator.backend.eigh(scatter.matrix, lambda _: size + 1))
    basis = wider.truncate(size)
    outside_error = max(wider.errors[size], rounding.estimate_complement_error(basis))

    def add_outside_errors(pairs: EigenResult, errors: np.ndarray | float) -> EigenResult:
        outside = wider.eigenvalues[size] + outside_error
        gaps, residuals = pairs.eigenvalues - outside, pairs.residuals
        second_order = residuals**2 / np.maximum(gaps, residuals + 1e-300)
        return pairs._replace(errors=errors + second_order).widen_error_bounds(outside)

    # The bounds on the residuals are conservative, so the prediction uses a tenth of them.
    predicted = basis.truncate(count)
    predicted = add_outside_errors(predicted._replace(residuals=predicted.residuals / 10), 0)
    if not criteria.is_satisfied(predicted):
        return None
    vectors = _insert_constant_columns(basis, operator.column_squares > 0).eigenvectors
    ritz = compute_ritz_result(operator.with_exact_centering(), vectors)
    count = criteria.get_count(ritz.eigenvalues)
    ritz = add_outside_errors(ritz, ritz.errors).truncate(count)
    return ritz if count <= size and criteria.is_satisfied(ritz) else None


def solve_from_scatter(
    backend: Backend, scatter: CrossProduct, criteria: ConvergenceCriteria
) -> EigenResult:
    """Return the most accurate pairs that the scatter matrix gives without another pass."""
    matrix, rounding = scatter.matrix, RoundingErrorModel.from_cross_product(scatter)
    order, diagonal = len(matrix), rounding.diagonal

    def project_scatter(vectors: Array) -> tuple[Array, Array]:
        return (image := matrix @ vectors), vectors.T @ image

    needs_all = (criteria.n_components or 0) >= order and criteria.dtype == FLOAT64
    # The smallest eigenvalue is below every column's variance, and may be too small for `eigh`.
    if not (
        needs_all and order < MAX_GRADED_FIRST_ORDER and diagonal.min() < 1e-6 * diagonal.max()
    ):
        result = compute_top_eigenpairs(backend, matrix, rounding, criteria)
        if criteria.is_satisfied(result) or not _is_matrix_accurate(result, rounding, criteria):
            return result
        if needs_all and 2 * _count_converged(result, criteria) > order:
            result = _refine_eigenpairs(backend, project_scatter, EPS64, result, criteria)
            errors, residuals = rounding.estimate_pair_errors(*result[:2])
            result = EigenResult(
                *result[:2],
                result.errors + errors,
                result.residuals + residuals,
                "bound on the rounding error",
            )
            if criteria.is_satisfied(result):
                return result
    result = _solve_graded(backend, matrix, rounding)
    return result.truncate_conservatively(criteria.get_count(result.eigenvalues))


def _count_converged(result: EigenResult, criteria: ConvergenceCriteria) -> int:
    """Count the leading pairs that are well within tolerance, and large enough to divide by."""
    is_near_zero = result.residuals > DEFAULT_TOLERANCES[criteria.dtype][1] * result.eigenvalues
    return max(1, int(np.argmax(is_near_zero | (criteria.compute_error_ratios(result) > 0.25))))


def _insert_constant_columns(result: EigenResult, is_varying: np.ndarray) -> EigenResult:
    if len(result.eigenvectors) == len(is_varying):
        return result
    vectors = create_zeros((len(is_varying), len(result.eigenvalues)), result.eigenvectors)
    vectors[is_varying] = result.eigenvectors
    return result._replace(eigenvectors=vectors)


def _is_matrix_accurate(
    result: EigenResult, rounding: RoundingErrorModel, criteria: ConvergenceCriteria
) -> bool:
    """Return whether only the eigensolver missed the tolerance, as when columns differ in units."""
    values, largest = result.eigenvalues, result.eigenvalues[0]
    tolerances, _ = criteria.get_tolerances(
        values + BACKWARD_ERROR_FACTOR * EPS64 * largest, largest
    )
    return bool((rounding.estimate_pair_errors(values, result.eigenvectors)[0] < tolerances).all())


def _solve_graded(backend: Backend, matrix: Array, rounding: RoundingErrorModel) -> EigenResult:
    values, vectors = compute_graded_eigenpairs(backend, matrix, to_host(matrix.diagonal()))
    errors, residuals = rounding.estimate_pair_errors(values, vectors)
    # Rounding can lift a null direction among the small eigenvalues, which shifts all below it.
    errors = np.maximum(errors, (errors * (errors > 0.01 * values)).cumsum())
    errors += estimate_svd_errors(values, EPS64, values[0])
    residuals += BACKWARD_ERROR_FACTOR * EPS64 * values[0]
    return EigenResult(values, vectors, errors, residuals, "bound on the rounding error")


def _refine_eigenpairs(
    backend: Backend,
    project_scatter: Callable[[Array], tuple[Array, Array]],
    eps: float,
    result: EigenResult,
    criteria: ConvergenceCriteria,
) -> EigenResult:
    """Solve again on the subspace of the unconverged vectors, with one more product.

    The scatter within that subspace is accurate however small it is, once its coupling to the
    converged vectors is eliminated: a Schur complement.
    """
    converged_count, largest = _count_converged(result, criteria), result.eigenvalues[0]
    converged = result.truncate(converged_count)
    leading, trailing = converged.eigenvectors, result.eigenvectors[:, converged_count:]
    image, projected = project_scatter(trailing)
    coupling = leading.T @ image
    correction = coupling / convert_like(converged.eigenvalues[:, None], coupling)
    complement, diagonal = projected - coupling.T @ correction, to_host(projected.diagonal())
    if diagonal.min() > 1e-4 * diagonal.max():
        values, rotation = backend.eigh(complement, lambda _: len(complement))
    else:
        values, rotation = compute_graded_eigenpairs(backend, complement, diagonal)
    leading, trailing = (
        leading + trailing @ correction.T,
        (trailing - leading @ correction) @ rotation,
    )
    if sum_column_squares(correction).sum() > 1e-13:
        # The correction is orthogonal to first order only.
        leading, trailing = orthonormalize(backend, leading), orthonormalize(backend, trailing)

    coupling, large = to_host(coupling @ rotation), converged.eigenvalues[:, None]
    coupling_norms = np.linalg.norm(coupling, axis=0)
    # The complement is exact for an eigenvalue of 0. Nearer the converged ones, coupling remains.
    distances = np.maximum(np.abs(large - values), 1e-300)
    remaining = (values / distances + converged.errors[:, None] / large) / large
    errors = (coupling**2 * np.minimum(remaining, 1e100 / largest)).sum(axis=0)
    errors = np.minimum(coupling_norms, errors)
    errors += RoundingErrorModel.from_matrix(projected).estimate_pair_errors(values, rotation)[0]
    errors += estimate_svd_errors(values, eps, largest)
    residuals = coupling_norms + BACKWARD_ERROR_FACTOR * eps * largest
    method = "bound on the rounding error, after a second pass"
    refined = EigenResult(values, trailing, errors, residuals, method, 0.0)
    return converged._replace(eigenvectors=leading).merge(refined)
