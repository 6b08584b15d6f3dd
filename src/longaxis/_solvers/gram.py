"""The solver for wide data: eigendecompose the (n, n) Gram matrix. O(n² d)."""

import numpy as np

from longaxis._backends.arrays import EPS, FLOAT32, FLOAT64, Array, astype, convert_like
from longaxis._backends.protocols import BACKWARD_ERROR_FACTOR
from longaxis._solvers.criteria import DEFAULT_TOLERANCES, ConvergenceCriteria, EigenResult
from longaxis._solvers.eigenpairs import compute_top_eigenpairs
from longaxis._solvers.error_bounds import RoundingErrorModel, estimate_svd_errors
from longaxis._solvers.protocols import Operator, SolverSettings
from longaxis._solvers.svd import solve_from_factor

# The residual mean, over the smallest singular value, that adds negligible error to a component.
MAX_RESIDUAL_MEAN_RATIO = {FLOAT32: 16, FLOAT64: 256}


def solve_gram(
    operator: Operator,
    criteria: ConvergenceCriteria,
    settings: SolverSettings,
    allow_quantization: bool = True,
) -> EigenResult:
    """The eigenvectors are the left singular vectors. One more pass gives the right ones."""
    backend, gram = operator.backend, operator.compute_gram(allow_quantization)
    matrix, rounding = gram.matrix, RoundingErrorModel.from_cross_product(gram)
    # Centering leaves a null direction, which needs no solving.
    rank = min(criteria.max_components, len(matrix) - operator.is_centered)
    left = compute_top_eigenpairs(backend, matrix, rounding, criteria).truncate(rank)
    if rounding.step_squares is not None and not criteria.is_satisfied(left):
        return solve_gram(operator, criteria, settings, allow_quantization=False)
    values, count = left.eigenvalues, len(left.eigenvalues)
    tolerances, _ = criteria.get_tolerances(values, values[0])
    product_errors = estimate_svd_errors(values, EPS[operator.compute_dtype], values[0])
    if (left.errors + product_errors <= tolerances).all():
        return compute_right_vectors(operator, criteria, left)
    if operator.compute_dtype == FLOAT32:
        return solve_gram(operator.with_float64(), criteria, settings, allow_quantization=False)

    # Within the span of some left vectors, the SVD is stable. The error from the vectors outside
    # that span is of second order, so the span ends at a gap that makes it negligible.
    left = rounding.create_result(*backend.eigh(matrix, lambda _: len(matrix)))
    values, coupling = left.eigenvalues, left.residuals.max()
    threshold = values[count - 1] - 2 * coupling - 2 * coupling**2 / tolerances[count - 1]
    count = max(count, int(np.count_nonzero(values >= threshold)))
    errors = np.zeros(count)
    if count < len(values):
        errors = np.minimum(coupling**2 / (values[:count] - values[count] + 1e-300), coupling)
    left = left.truncate(count)._replace(errors=errors)
    images = operator.with_exact_centering().rmatmat(left.eigenvectors)
    result = _solve_within_span(operator, criteria, images, left)
    return result.truncate(criteria.get_count(result.eigenvalues))


def compute_right_vectors(
    operator: Operator, criteria: ConvergenceCriteria, left: EigenResult
) -> EigenResult:
    """Return v = Zᵀu / s. That magnifies the error of u by s₁ / s, so it may take an SVD of Zᵀu."""
    values, dtype = left.eigenvalues, operator.compute_dtype
    singular_values = np.sqrt(values)
    # A residual mean adds an error to each vector that is relative to its own singular value. A
    # null vector, which is computed as the complement of the others, would inherit all of those.
    if operator.get_residual_mean_norm() > MAX_RESIDUAL_MEAN_RATIO[dtype] * singular_values[
        -1
    ] or criteria.get_count(values) > len(values):
        operator = operator.with_exact_centering()
    images = operator.rmatmat(left.eigenvectors)
    # The normalized images are orthogonal only to within eps λ₁ / λ.
    if DEFAULT_TOLERANCES[criteria.dtype][0] * values[-1] > EPS[dtype] * values[0]:
        result = left._replace(residuals=left.residuals * (singular_values[0] / singular_values))
        if criteria.is_satisfied(result):
            images = astype(images, FLOAT64)
            images /= convert_like(singular_values, images)
            return result._replace(eigenvectors=images)
    return _solve_within_span(operator, criteria, images, left)


def _solve_within_span(
    operator: Operator, criteria: ConvergenceCriteria, images: Array, left: EigenResult
) -> EigenResult:
    """Return the singular pairs of `images` = Zᵀu, with the errors of `left`."""
    backend, images = operator.backend, astype(images, FLOAT64)
    if operator.compute_dtype == FLOAT32 and left.eigenvalues[-1] > 1e-5 * left.eigenvalues[0]:
        # Squared in float64, the images keep more digits than float32 gave them.
        values, rotation = backend.eigh(images.T @ images, lambda _: images.shape[1])
        vectors = images @ (rotation / convert_like(np.sqrt(values), rotation))
    else:
        values, vectors = solve_from_factor(backend, images.T, criteria)[:2]
    eps, left = EPS[operator.compute_dtype], left.truncate(len(values))
    return left._replace(
        eigenvalues=values,
        eigenvectors=vectors,
        errors=left.errors + estimate_svd_errors(values, eps, values[0]),
        residuals=left.residuals + BACKWARD_ERROR_FACTOR * eps * values[0],
    )
