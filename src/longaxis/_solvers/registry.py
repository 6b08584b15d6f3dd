"""The solvers by name, and the loop that tries them in order."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from longaxis._backends.arrays import EPS
from longaxis._data.sources import MatrixInfo
from longaxis._solvers.costs import CostModel, is_gram_preferred
from longaxis._solvers.covariance import solve_covariance
from longaxis._solvers.criteria import ConvergenceCriteria, EigenResult, create_empty_result
from longaxis._solvers.gram import solve_gram
from longaxis._solvers.krylov import solve_krylov
from longaxis._solvers.protocols import Operator, SolverSettings
from longaxis._solvers.selection import Plan, Selection, check_solver_memory
from longaxis._solvers.subspace import solve_arpack, solve_randomized
from longaxis._solvers.svd import solve_svd
from longaxis.exceptions import AccuracyWarning, InputError, Option, TooLargeError

# A solver returns None if it stops without converging.
type Solver = Callable[[Operator, ConvergenceCriteria, SolverSettings], EigenResult | None]

SOLVERS: dict[str, Solver] = {
    "covariance": solve_covariance,
    "gram": solve_gram,
    "svd": solve_svd,
    "krylov": solve_krylov,
    "arpack": solve_arpack,
    "randomized": solve_randomized,
}
# A larger sparse matrix is not densified to measure a negligible discarded variance.
MAX_DENSIFIED_CELLS = 2**30
PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def run_solvers(
    operator: Operator,
    info: MatrixInfo,
    criteria: ConvergenceCriteria,
    settings: SolverSettings,
    selection: Selection,
    estimated_count: int,
) -> tuple[EigenResult, Plan]:
    """Try each selected solver until its error estimates are within tolerance.

    The result has its `discarded_sum`, and may omit pairs whose eigenvalue is known to be 0.
    """
    backend, plans = operator.backend, selection.plans
    if not operator.trace or criteria.n_components == 0:
        result = create_empty_result(backend.asarray(np.empty((operator.shape[1], 0))), "exact")
        return result._replace(discarded_sum=operator.trace), plans[0]
    for index, plan in enumerate(plans):
        if index:
            check_solver_memory(info, backend, plan.route, estimated_count)
        if plan.route in ("krylov", "arpack", "randomized"):
            use_gram = is_gram_preferred(info, plan.route)
            model = CostModel(backend.get_costs())
            settings = settings._replace(
                use_gram=use_gram,
                min_explicit_products=model.get_min_explicit_products(info, use_gram),
                max_iterations=_get_iteration_limit(operator, info, selection, estimated_count),
            )
        solved = SOLVERS[plan.route](operator, criteria, settings)
        if solved is not None and (plan.route == "svd" or criteria.is_satisfied(solved)):
            break
    else:
        if solved is None:
            raise InputError(
                "The Krylov solver did not converge.",
                ("Raise ", Option("tol"), ", or choose another ", Option("svd_solver"), "."),
            )
        warning = _make_accuracy_warning(solved, criteria, plan.route)
        warnings.warn(warning, stacklevel=2, skip_file_prefixes=(PACKAGE_DIRECTORY,))
    if solved.discarded_sum is None:
        is_large = info.nnz is not None and math.prod(operator.shape) > MAX_DENSIFIED_CELLS
        allow_pass = plan.route != "randomized" and not is_large
        discarded_sum = _compute_discarded_sum(operator, solved, criteria, allow_pass)
        solved = solved._replace(discarded_sum=discarded_sum)
    return solved, plan


def _get_iteration_limit(
    operator: Operator, info: MatrixInfo, selection: Selection, count: int
) -> float:
    """Krylov stops early only if the next solver fits in memory."""
    try:
        for plan in selection.plans[1:2]:
            check_solver_memory(info, operator.backend, plan.route, count)
    except TooLargeError:
        return math.inf
    return selection.max_krylov_iterations


def _compute_discarded_sum(
    operator: Operator, result: EigenResult, criteria: ConvergenceCriteria, allow_pass: bool
) -> float:
    """Subtract from the trace, or make a pass if the difference would be mostly rounding error."""
    varying_count = int(np.count_nonzero(operator.column_squares))
    rank = min(operator.shape[0] - operator.is_centered, varying_count)
    if len(result.eigenvalues) >= rank:
        return 0.0
    difference = operator.trace - float(result.eigenvalues.sum())
    uncertainty = 4 * EPS[operator.compute_dtype] * operator.trace
    uncertainty += 0 if criteria.tol else float(result.errors.sum())
    if difference > 30 * uncertainty or not allow_pass:
        return max(difference, 0.0)
    return operator.compute_residual_squares(result.eigenvectors)


def _make_accuracy_warning(
    result: EigenResult, criteria: ConvergenceCriteria, route: str
) -> AccuracyWarning:
    index = int(criteria.compute_error_ratios(result).argmax())
    eigenvalue = max(result.eigenvalues[index], 1e-300)
    return AccuracyWarning(
        (
            Option("svd_solver", "covariance_eigh" if route == "covariance" else route),
            f" misses the accuracy tolerance: component {index + 1} has a relative residual of "
            f"{result.residuals[index] / eigenvalue:.1e}, and its variance has a relative error of "
            f"up to {result.errors[index] / eigenvalue:.1e}.",
        ),
        ("Use ", Option("svd_solver", "auto"), ", or accept this by raising ", Option("tol"), "."),
    )
