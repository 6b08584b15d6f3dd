"""The choice of solvers from the shape of a job, before any data is read."""

import functools
import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import FLOAT64
from longaxis._backends.protocols import Backend, CostConstants
from longaxis._data.sources import MatrixInfo
from longaxis._solvers.costs import CostModel, is_gram_preferred
from longaxis.exceptions import InputError, Option, check_memory

# A number of components, a fraction of the variance, "mle", or None for all.
type ComponentRequest = int | float | str | None

ROUTE_BY_SOLVER = {"full": "svd", "covariance_eigh": "covariance"}
# Up to this width, a stream's (d, d) state is cheaper than storing the stream for more passes.
MAX_SINGLE_PASS_COLUMNS = 4096
# A smaller sparse stream is stored, since a few components are then found faster by iteration.
MIN_SINGLE_PASS_NONZEROS = 2**24
# Krylov must be predicted to win by this factor, since a flat spectrum wastes its steps.
KRYLOV_MARGIN = 1.25


class Plan(NamedTuple):
    """How a fit was computed.

    Attributes
    ----------
    route : {"covariance", "gram", "svd", "krylov", "arpack", "randomized"}
        The solver that produced the result.
    reason : str
        Why it was selected.
    passes : int
        The number of passes over the data.

    Examples
    --------
    >>> from longaxis import PCA
    >>> PCA(1).fit([[1.0, 2.0], [3.0, 5.0], [4.0, 4.0]]).plan_.route
    'svd'
    """

    route: str
    reason: str
    passes: int = 0


class Selection(NamedTuple):
    plans: list[Plan]
    """The solvers to try, in order."""
    max_krylov_iterations: float
    """The number of steps that cost as much as the solver after Krylov."""


def is_single_pass(info: MatrixInfo, solver: str) -> bool:
    """Return whether a stream is best reduced to its sufficient statistics as it is read."""
    if solver == "auto":
        is_small_sparse = info.nnz is not None and info.nnz < MIN_SINGLE_PASS_NONZEROS
        return not is_small_sparse and info.n_columns <= min(info.n_rows, MAX_SINGLE_PASS_COLUMNS)
    return solver in ROUTE_BY_SOLVER


def estimate_component_count(info: MatrixInfo, n_components: ComponentRequest) -> int:
    limit = min(info.n_rows, info.n_columns)
    if n_components is None or isinstance(n_components, str):
        return limit
    count = round(limit**n_components) if isinstance(n_components, float) else n_components
    return min(limit, max(1, count))


def select_solvers(info: MatrixInfo, backend: Backend, count: int, solver: str) -> Selection:
    if solver == "gram" and not info.is_random_access:
        raise InputError(
            (Option("svd_solver", "gram"), " requires random-access input, got a Dask collection."),
            ("Use ", Option("svd_solver", "auto"), " or ", Option("svd_solver", "krylov"), "."),
        )
    if solver != "auto":
        plan = Plan(ROUTE_BY_SOLVER.get(solver, solver), f"svd_solver={solver!r} was requested")
        return Selection([plan], math.inf)
    shape_info = info._replace(labels=None, device=None, output_device=None)
    return _select_by_cost(shape_info, backend.get_costs(), count)


@functools.lru_cache(maxsize=256)
def _select_by_cost(info: MatrixInfo, constants: CostConstants, count: int) -> Selection:
    model = CostModel(constants)
    times = {
        "covariance": model.estimate_covariance(info, count),
        "svd": model.estimate_svd(info, count),
    }
    if info.is_random_access:
        times["gram"] = model.estimate_gram(info, count)
    direct = min(times, key=times.__getitem__)
    reason = (
        f"lowest estimated time for {info.n_rows:,} x {info.n_columns:,}, about {count} components"
    )
    plans = [Plan(direct, reason)]
    if not info.is_random_access and is_single_pass(info, "auto"):
        plans = [Plan("covariance", "it reads tall data once")]
    elif KRYLOV_MARGIN * model.estimate_krylov(info, count) < times[direct]:
        plans = [Plan("krylov", reason), Plan(direct, "Krylov converged too slowly")]
    if plans[-1].route != "svd":
        plans.append(Plan("svd", "a faster solver missed the accuracy tolerance"))
    return Selection(plans, times[direct] / model.estimate_krylov_step(info, count))


def select_compute_dtype(info: MatrixInfo, backend: Backend, route: str, count: int) -> np.dtype:
    n, d = info.n_rows, info.n_columns
    # float32 rarely resolves the last components, and a failed attempt costs more than it saves.
    needs_last = {"covariance": count > 0.9 * d and n < 32 * d, "gram": count > n / 2}.get(route)
    return (
        FLOAT64
        if needs_last and info.is_random_access
        else backend.select_compute_dtype(info.dtype)
    )


def check_solver_memory(info: MatrixInfo, backend: Backend, route: str, count: int) -> None:
    """Raise `TooLargeError` before a solver starts, if its arrays would not fit."""
    n, d = info.n_rows, info.n_columns
    basis_cells = (3 * count + 200) * (n if is_gram_preferred(info, "krylov") else d)
    cells = {"covariance": 5 * d * d, "gram": 5 * n * n, "svd": 6 * min(n, d) * d}
    check_memory(
        8 * (cells.get(route, basis_cells) + 3 * count * d),
        f"Computing {count:,} components of {n:,} x {d:,} data with the {route} solver",
        ("Request fewer components, with ", Option("svd_solver", "auto"), "."),
        backend.get_free_memory,
    )
