"""The solver for a few components of large data: block Lanczos, with one pass for each step."""

import math
from collections.abc import Callable

import numpy as np

from longaxis._backends.arrays import EPS, FLOAT64, Array, astype
from longaxis._solvers.costs import get_krylov_block_size
from longaxis._solvers.criteria import ConvergenceCriteria, EigenResult, create_empty_result
from longaxis._solvers.gram import compute_right_vectors
from longaxis._solvers.lanczos import compute_ritz_pairs
from longaxis._solvers.protocols import Operator, SolverSettings, derive_seed

MAX_ITERATIONS = 2500
# Eigenvalues within this ratio of a stage's largest can be deflated without leaving a residue.
MIN_LOCKED_RATIO = 0.01


def get_symmetric_matmat(operator: Operator, use_gram: bool) -> Callable[[Array], Array]:
    """Return the product with Z Zᵀ, which takes two passes, or else with ZᵀZ."""
    if use_gram:
        return lambda scores: operator.matmat(operator.rmatmat(scores))
    return operator.normal_matmat


def solve_krylov(
    operator: Operator, criteria: ConvergenceCriteria, settings: SolverSettings
) -> EigenResult | None:
    """Return None if convergence would take more than `settings.max_iterations` steps.

    Rounding errors scale with the largest eigenvalue. Where they would exceed the tolerance of a
    requested one, the large pairs are converged fully and locked, and a new stage follows.
    """
    backend, dtype = operator.backend, operator.compute_dtype
    order = operator.shape[0 if settings.use_gram else 1]
    locked = create_empty_result(backend.asarray(np.empty((order, 0), dtype)), "measured residuals")

    def estimate_rounding_error(values: np.ndarray) -> float:
        norm = math.sqrt(max(values[0], locked.eigenvalues.max(initial=0)))
        return EPS[dtype] * (4 * norm + operator.get_residual_mean_norm()) * math.sqrt(values[0])

    def get_tolerances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        known = np.concatenate([locked.eigenvalues, values])
        if (count := criteria.get_count(known)) > len(known):
            return None
        count = max(1, count - len(locked.eigenvalues))
        errors, residuals = criteria.get_tolerances(values[:count], known[0])
        if (rounding_error := estimate_rounding_error(values)) <= errors[-1] / 2:
            return errors / 2, residuals / 2
        count = min(count, int((values >= MIN_LOCKED_RATIO * values[0]).sum()))
        return (np.full(count, rounding_error / 4),) * 2

    while (count := criteria.get_count(locked.eigenvalues)) > len(locked.eigenvalues):
        stage = compute_ritz_pairs(
            backend,
            get_symmetric_matmat(operator, settings.use_gram),
            locked.eigenvectors,
            block_size=get_krylov_block_size(dtype),
            get_tolerances=get_tolerances,
            max_iterations=min(settings.max_iterations, MAX_ITERATIONS),
            min_count=count - len(locked.eigenvalues),
            seed=derive_seed(operator.column_squares),
        )
        if stage is None:
            return None
        rounding_error = estimate_rounding_error(stage.eigenvalues)
        # The errors of the locked pairs appear in the residuals of later ones.
        stage = stage._replace(
            errors=stage.errors + rounding_error,
            residuals=stage.residuals + rounding_error + locked.residuals.max(initial=0),
        )
        is_complete = criteria.get_count(stage.eigenvalues) <= len(stage.eigenvalues)
        if operator.is_exactly_centered or (is_complete and criteria.is_satisfied(stage)):
            locked = locked.merge(stage)
        else:
            # Pairs are locked only once the mean adds nothing to their rounding error.
            operator = operator.with_exact_centering()
    result = locked.truncate(count)
    result = result._replace(eigenvectors=astype(result.eigenvectors, FLOAT64))
    return compute_right_vectors(operator, criteria, result) if settings.use_gram else result
