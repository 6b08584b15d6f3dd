"""The randomized and ARPACK solvers. Each finds a subspace, whose errors are then measured."""

from collections.abc import Callable

import numpy as np

from longaxis._backends.arrays import (
    EPS,
    FLOAT64,
    Array,
    astype,
    convert_like,
    to_host,
)
from longaxis._backends.linalg import orthonormalize
from longaxis._solvers.costs import get_krylov_block_size
from longaxis._solvers.criteria import ConvergenceCriteria, EigenResult
from longaxis._solvers.error_bounds import (
    estimate_ritz_errors,
)
from longaxis._solvers.krylov import get_symmetric_matmat
from longaxis._solvers.protocols import Operator, SolverSettings, derive_seed
from longaxis._solvers.rayleigh_ritz import compute_ritz_result


def solve_randomized(
    operator: Operator, criteria: ConvergenceCriteria, settings: SolverSettings
) -> EigenResult:
    """Run subspace iteration from a random start (Halko, Martinsson and Tropp, 2011)."""
    backend, count = operator.backend, criteria.get_count(np.empty(0))
    iteration_count = settings.power_iteration_count
    if iteration_count == "auto":
        iteration_count = 7 if count < 0.1 * criteria.max_components else 4
    width = min(count + settings.oversample_count, criteria.max_components)
    block_count = -(-width // get_krylov_block_size(operator.compute_dtype))
    matmat = _select_matmat(operator, settings, (iteration_count + 1) * block_count)
    shape = operator.shape[0 if settings.use_gram else 1], width
    basis = matmat(backend.asarray(_create_generator(operator, settings).standard_normal(shape)))
    for _ in range(iteration_count):
        if settings.normalizer == "LU":
            from scipy.linalg import lu

            basis = convert_like(lu(to_host(basis), permute_l=True, check_finite=False)[0], basis)
        elif settings.normalizer == "none":
            basis = basis / abs(basis).max()
        else:
            basis = orthonormalize(backend, basis)
        basis = matmat(basis)
    return _solve_rayleigh_ritz(operator, criteria, basis, settings.use_gram)


def solve_arpack(
    operator: Operator, criteria: ConvergenceCriteria, settings: SolverSettings
) -> EigenResult:
    """Run ARPACK's implicitly restarted Lanczos, one vector at a time."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    backend, count = operator.backend, criteria.get_count(np.empty(0))
    order = operator.shape[0 if settings.use_gram else 1]
    matmat = _select_matmat(operator, settings, 30 + 3 * count)

    def matvec(vector: np.ndarray) -> np.ndarray:
        # ARPACK's convergence test has an absolute floor, so the trace is normalized to 1.
        return to_host(matmat(backend.asarray(vector.reshape(-1, 1)))) / operator.trace

    _, vectors = eigsh(
        LinearOperator((order, order), matvec, dtype=float),
        count,
        tol=max(criteria.tol, EPS[operator.compute_dtype]),
        v0=_create_generator(operator, settings).uniform(-1, 1, order),
        rng=0,
    )
    return _solve_rayleigh_ritz(operator, criteria, backend.asarray(vectors), settings.use_gram)


def _create_generator(
    operator: Operator, settings: SolverSettings
) -> np.random.Generator | np.random.RandomState:
    state = settings.random_state
    if isinstance(state, np.random.RandomState):
        return state
    return np.random.default_rng(derive_seed(operator.column_squares) if state is None else state)


def _select_matmat(
    operator: Operator, settings: SolverSettings, product_count: int
) -> Callable[[Array], Array]:
    """Return the product with ZᵀZ or Z Zᵀ, through the explicit matrix if that is cheaper."""
    if product_count < settings.min_explicit_products:
        return get_symmetric_matmat(operator, settings.use_gram)
    compute_matrix = operator.compute_gram if settings.use_gram else operator.compute_scatter
    matrix = compute_matrix(allow_quantization=False).matrix
    return lambda vectors: operator.backend.matmat(matrix, astype(vectors, FLOAT64))


def _solve_rayleigh_ritz(
    operator: Operator, criteria: ConvergenceCriteria, basis: Array, is_left_basis: bool
) -> EigenResult:
    """Return the best eigenvectors within the span of `basis`, with their true residuals."""
    backend, count = operator.backend, criteria.get_count(np.empty(0))
    basis = orthonormalize(backend, astype(basis, FLOAT64))
    if is_left_basis:
        basis = orthonormalize(backend, astype(operator.rmatmat(basis), FLOAT64))
    for variant in (operator, operator.with_exact_centering()):
        ritz = compute_ritz_result(variant, basis)
        values, basis = ritz.eigenvalues, ritz.eigenvectors
        if (ritz.errors <= criteria.get_tolerances(values, values[0])[0])[:count].all():
            break
    # No eigenvalue outside the span exceeds the remaining trace, or is known to exceed the last.
    remaining = max(operator.trace - values.sum(), 0)
    values, residuals = np.append(values, min(values[-1], remaining)), np.append(ritz.residuals, 0)
    errors = estimate_ritz_errors(values, residuals, count)
    errors = np.minimum(errors, remaining if basis.shape[1] < min(operator.shape) else 0)
    return ritz.truncate(count)._replace(errors=ritz.errors[:count] + errors)
