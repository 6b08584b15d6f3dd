"""A fit from end to end: row source → solver selection → standardized matrix → result."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np

from longaxis._backends.arrays import FLOAT64, Array
from longaxis._backends.block import is_on_grid
from longaxis._backends.threads import limit_blas_threads
from longaxis._core.options import FitOptions, is_integer
from longaxis._core.postprocess import build_result
from longaxis._core.result import PCAResult
from longaxis._data.inputs import Input, to_row_source
from longaxis._data.moments import CrossProduct, center_small_array
from longaxis._data.scaling import Scaling, ScalingOptions, compute_scaling, make_range_error
from longaxis._data.sources import ArraySource, MatrixInfo, RowSource
from longaxis._data.standardized import StandardizedMatrix
from longaxis._data.statistics import SufficientStatistics
from longaxis._solvers.covariance import solve_from_scatter
from longaxis._solvers.criteria import ConvergenceCriteria
from longaxis._solvers.registry import run_solvers
from longaxis._solvers.selection import (
    Plan,
    check_solver_memory,
    estimate_component_count,
    is_single_pass,
    select_compute_dtype,
    select_solvers,
)
from longaxis._solvers.svd import solve_from_factor

# With fewer multiplications a job has one worker, and takes little longer than setting the limit.
MIN_BLAS_THREADED_FLOPS = 2**24
# Up to this many `MatrixInfo.estimated_flops`, an SVD is faster than a checked scatter matrix.
MAX_DIRECT_SVD_FLOPS = 2**17


def fit_pca(data: Input, options: FitOptions, weights: Array = None) -> PCAResult:
    """Fit any input without missing values."""
    source = to_row_source(data, weights, options.device)
    info = source.info
    if info.estimated_flops <= source.backend.config.max_small_flops and (
        result := _fit_small_array(source, options)
    ):
        return result
    with limit_blas_threads_if_large(info), np.errstate(all="ignore"):
        if not info.is_random_access and not is_single_pass(info, options.svd_solver):
            source = source.materialize()
        elif not info.is_reiterable:
            statistics = SufficientStatistics.from_source(source, options.scale)
            return fit_statistics(statistics, options, info.dtype)
        return _fit_source(source, options, info.dtype)


def limit_blas_threads_if_large(info: MatrixInfo) -> AbstractContextManager[None]:
    flops = info.n_rows * info.n_columns * min(info.n_rows, info.n_columns)
    is_small = info.is_random_access and flops < MIN_BLAS_THREADED_FLOPS
    return nullcontext() if is_small else limit_blas_threads()


def fit_statistics(
    statistics: SufficientStatistics, options: FitOptions, dtype: np.dtype
) -> PCAResult:
    """Fit a short matrix that has the same scatter as the rows that `statistics` summarizes."""
    backend = statistics.backend
    scaling = Scaling.from_moments(statistics.moments, options.scaling, dtype)
    if not scaling.is_in_safe_range(FLOAT64):
        raise make_range_error()
    rows = statistics.compute_equivalent_rows(options.center)
    if (factors := scaling.get_column_factors()) is not None:
        rows *= backend.asarray(factors)
    result = _fit_source(to_row_source(rows), options, dtype, scaling)
    reason = f"on the sufficient statistics of the batches; {result.plan.reason}"
    return result._replace(plan=result.plan._replace(reason=reason, passes=1))


def _create_criteria(
    options: FitOptions, scaling: Scaling, dtype: np.dtype, trace: float
) -> ConvergenceCriteria:
    shape = scaling.moments.n_rows, len(scaling.moments.shift)
    requested = options.resolve_for_shape(*shape).n_components
    count, fraction = None, 1.0
    if isinstance(requested, float):
        fraction = requested
    else:
        count = int(requested) if is_integer(requested) else min(shape)
    return ConvergenceCriteria(
        count, fraction, min(shape), options.tol, dtype, trace, scaling.divisor
    )


def _fit_source(
    source: RowSource, options: FitOptions, dtype: np.dtype, known_scaling: Scaling | None = None
) -> PCAResult:
    """If `known_scaling` is given, the source is standardized already."""
    info, backend = source.info, source.backend
    if info.is_random_access and known_scaling is None:
        # An impossible request is refused before the first pass.
        options = options.resolve_for_shape(info.n_rows, info.n_columns)
    count = estimate_component_count(info, options.n_components)
    selection = select_solvers(info, backend, count, options.svd_solver)
    if selection.plans[0].route == "krylov" and not options.scale and _has_grid_values(source):
        selection = select_solvers(
            info._replace(is_on_grid=True), backend, count, options.svd_solver
        )
    route = selection.plans[0].route
    check_solver_memory(info, backend, route, count)
    compute_dtype = select_compute_dtype(info, backend, route, count)
    scaling_options = ScalingOptions(False, False, 0) if known_scaling else options.scaling
    source, scaling = compute_scaling(source, compute_dtype, route == "covariance", scaling_options)
    matrix = StandardizedMatrix(source, scaling, np.result_type(compute_dtype, source.info.dtype))
    scaling = known_scaling or scaling
    criteria = _create_criteria(options, scaling, dtype, matrix.trace)
    eigenpairs, plan = run_solvers(
        matrix, info, criteria, options.solver_settings, selection, count
    )
    reason = "; ".join([plan.reason, *source.backend.get_notes()])
    plan = Plan(plan.route, reason, source.pass_count)
    return build_result(backend, scaling, eigenpairs, criteria, options, plan)


def _has_grid_values(source: RowSource) -> bool:
    """Sample a dense host array for values that make a scatter or Gram matrix cheaper."""
    info = source.info
    if not isinstance(source, ArraySource) or info.nnz or info.device or source.weights is not None:
        return False
    return is_on_grid(source.whole_block.sample_rows(32))


def _fit_small_array(source: RowSource, options: FitOptions) -> PCAResult | None:
    """Decompose a centered copy, where blocks and a cost model would cost more than arithmetic.

    Returns None for anything that needs the general path.
    """
    info, backend, solver = source.info, source.backend, options.svd_solver
    use_svd = solver == "full" or (
        solver == "auto" and info.estimated_flops <= MAX_DIRECT_SVD_FLOPS
    )
    is_tall = info.n_rows > 2 * info.n_columns
    use_scatter = solver in ("auto", "covariance_eigh") and is_tall and options.n_components != 0
    if not (
        (use_svd or use_scatter)
        and isinstance(source, ArraySource)
        and type(source.values) is np.ndarray
        and info.storage_dtype.char in "efd"
        and options.center
        and source.weights is None
        and info.device is None
    ):
        return None
    with np.errstate(all="ignore"):
        z, moments = center_small_array(source.values)
        scaling = Scaling.from_moments(moments, options.scaling, info.storage_dtype)
    if not (scaling.moments.squares.all() and scaling.is_in_safe_range(FLOAT64)):
        return None
    if scaling.scale is not None:
        z /= scaling.scale
    trace = float(scaling.get_column_squares().sum())
    criteria = _create_criteria(options, scaling, info.dtype, trace)
    if use_svd:
        eigenpairs = solve_from_factor(backend, z, criteria)
    else:
        eigenpairs = solve_from_scatter(
            backend, CrossProduct(z.T @ z, 0 * moments.squares), criteria
        )
        is_complete = (
            eigenpairs.discarded_sum is not None or len(eigenpairs.errors) == info.n_columns
        )
        if not (is_complete and criteria.is_satisfied(eigenpairs)):
            return None
    plan = Plan("svd" if use_svd else "covariance", "the data is small", 1)
    return build_result(backend, scaling, eigenpairs, criteria, options, plan)
