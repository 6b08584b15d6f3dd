"""The Rayleigh-Ritz procedure on the data itself, which squares no small singular value."""

import numpy as np

from longaxis._backends.arrays import EPS, Array, convert_like, sum_column_squares, to_host
from longaxis._backends.linalg import compute_graded_eigenpairs
from longaxis._solvers.criteria import EigenResult
from longaxis._solvers.error_bounds import RoundingErrorModel, estimate_svd_errors
from longaxis._solvers.protocols import Operator


def compute_ritz_result(operator: Operator, basis: Array) -> EigenResult:
    """Return all Ritz pairs of an orthonormal `basis`, with measured residuals. One pass.

    The `errors` cover only rounding. The caller adds those from the directions outside the basis.
    """
    image, projected = operator.project_scatter(basis)
    diagonal = to_host(projected.diagonal())
    values, rotation = compute_graded_eigenpairs(operator.backend, projected, diagonal)
    vectors = basis @ rotation
    residuals = image @ rotation - vectors * convert_like(values, vectors)
    errors = RoundingErrorModel.from_matrix(projected).estimate_pair_errors(values, rotation)[0]
    norm_squared = values[0] + operator.get_residual_mean_norm() ** 2
    errors += estimate_svd_errors(values, EPS[operator.compute_dtype], norm_squared)
    residual_norms = np.sqrt(sum_column_squares(residuals))
    return EigenResult(values, vectors, errors, residual_norms, "measured residuals")
