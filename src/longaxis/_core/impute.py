"""Imputation of missing values by regularized iterative PCA (Josse and Husson, 2012)."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from longaxis._backends.arrays import Array, Matrix, to_dense
from longaxis._backends.block import Block, Labels
from longaxis._backends.cpu.dense import DenseBlock
from longaxis._backends.cpu.kernels.imputation import MissingIndices
from longaxis._backends.threads import limit_blas_threads
from longaxis._core.fit import fit_pca
from longaxis._core.fixed_point import find_fixed_point
from longaxis._core.options import FitOptions, is_integer
from longaxis._core.parallel_analysis import (
    compute_null_variances,
    repeat_rows,
    select_parallel_rank,
)
from longaxis._core.result import ImputationModel, PCAResult
from longaxis._data.inputs import Input, to_row_source
from longaxis._data.sources import RowSource
from longaxis.exceptions import AccuracyWarning, InputError, MissingValueError, check_memory

# Iteration stops when no estimate changes by more than this many standard deviations.
TOLERANCE = 1e-6
MAX_ITER = 300
WARM_START_TOLERANCE, WARM_START_MAX_ITER = 0.1, 30


def fit_with_missing(data: Input, options: FitOptions, weights: Array = None) -> PCAResult:
    """Fit as `fit_pca` does, but impute missing values if `options.missing` says so."""
    allow_missing = options.missing == "impute"
    source = to_row_source(data, weights, options.device, allow_missing=allow_missing)
    if not allow_missing:
        return fit_pca(source, options)
    source = source if source.info.is_reiterable else source.materialize()
    try:
        return fit_pca(source, options)
    except MissingValueError:
        pass
    info = source.info
    check_memory(
        5 * 8 * info.n_rows * info.n_columns,
        "Imputation, which holds the whole table,",
        "Drop the incomplete rows, or fit on a sample of the rows.",
    )

    def read_block(block: Block) -> tuple[np.ndarray, np.ndarray]:
        return block.take_rows(np.arange(block.values.shape[0])), block.get_weights()

    values, weights = map(np.concatenate, zip(*source.map(read_block), strict=True))
    # A row without values would be imputed as the mean, and would shrink every variance.
    has_values = ~np.isnan(values).all(axis=1)
    weights = weights * has_values
    completed, model = fit_impute(
        values, options, None if (weights == 1).all() else weights, info.labels
    )
    if not has_values.all():
        completed, weights = completed[has_values], weights[has_values]
    completed = completed.astype(info.dtype, copy=False)
    result = fit_pca(completed, options, None if (weights == 1).all() else weights)
    return result._replace(imputation_model=model)


def fit_impute(
    values: np.ndarray,
    options: FitOptions,
    weights: np.ndarray | None = None,
    labels: Labels | None = None,
) -> tuple[np.ndarray, ImputationModel]:
    """Return a float64 copy with every NaN imputed, and the model that imputed them.

    Its rank is `n_components` if that is an integer, and otherwise comes from parallel analysis.
    """
    table = np.array(values, float, order="C")
    is_missing = np.isnan(table)
    _check_identifiable(~is_missing if weights is None else ~is_missing[weights > 0], labels)
    missing, cells = MissingIndices(is_missing), table.reshape(-1)
    means = _compute_observed_means(table, missing, weights, labels)[missing.columns]
    cells[missing.flat_indices] = means
    base_options = FitOptions(center=options.center, scale=options.scale, ddof=options.ddof)
    rank = options.n_components
    if not is_integer(rank):
        rank = _select_rank(repeat_rows(table, weights), base_options)
    row_count = len(table) if weights is None else int(np.count_nonzero(weights))
    rank = min(rank, table.shape[1] - 1, max(row_count - 2, 0))
    deviations = np.asarray(fit_pca(table, FitOptions(0, scale=True, ddof=0)).scale)[
        missing.columns
    ]
    model = None

    def run_iteration(rank: int, estimates: np.ndarray) -> np.ndarray:
        nonlocal model
        cells[missing.flat_indices] = means + estimates * deviations
        result = fit_pca(table, base_options._replace(n_components=rank + 1), weights)
        model = _create_imputation_model(result, rank)
        imputed = missing.estimate_values(table, result.mean, _get_units(result), *model)
        return (imputed - means) / deviations

    with limit_blas_threads():
        estimates = _iterate_to_convergence(run_iteration, rank, len(means))
    cells[missing.flat_indices] = means + estimates * deviations
    assert model is not None
    return table, model


def _check_identifiable(is_observed: np.ndarray, labels: Labels | None) -> None:
    """Refuse a column without values, and groups of columns that no row observes together."""

    def format_column(index: int) -> str:
        return str(index) if labels is None else repr(labels[index])

    for column in np.flatnonzero(~is_observed.any(axis=0))[:1]:
        raise InputError(
            f"Column {format_column(column)} has no values to impute from.", "Drop it."
        )
    # Breadth-first search from column 0, in the bipartite graph of rows and columns.
    is_reached, is_unvisited = np.zeros(is_observed.shape[1], bool), np.ones(len(is_observed), bool)
    frontier = np.array([0])
    while len(frontier) and not is_reached.all():
        rows = is_unvisited & is_observed[:, frontier].any(axis=1)
        is_unvisited &= ~rows
        frontier = np.flatnonzero(is_observed[rows].any(axis=0) & ~is_reached)
        is_reached[frontier] = True
    for column in np.flatnonzero(~is_reached)[:1]:
        raise InputError(
            f"Columns {format_column(0)} and {format_column(column)} belong to groups of columns "
            "that no row observes together, so the covariance between the groups is unknown.",
            "Fit each group of columns separately.",
        )


def _iterate_to_convergence(
    run_iteration: Callable[[int, np.ndarray], np.ndarray], rank: int, missing_count: int
) -> np.ndarray:
    """Return the fixed point, in standard deviations from the column means."""
    function = partial(run_iteration, rank)
    estimates, step = find_fixed_point(function, np.zeros(missing_count), TOLERANCE, MAX_ITER)
    if step > 100 * TOLERANCE and rank > 1:
        # Block-missing data can approach a spurious fixed point, so warm-start from lower ranks.
        estimates, lower_rank = np.zeros(missing_count), 1
        while lower_rank < rank:
            estimates, _ = find_fixed_point(
                partial(run_iteration, lower_rank),
                estimates,
                WARM_START_TOLERANCE,
                WARM_START_MAX_ITER,
            )
            lower_rank += 1 + lower_rank // 4
        estimates, step = find_fixed_point(function, estimates, TOLERANCE, MAX_ITER)
    if step > 100 * TOLERANCE:
        warning = AccuracyWarning(
            f"The imputed values still changed by {step:.1e} standard deviations after {MAX_ITER} "
            "iterations, so the data barely determines some of them.",
            "Keep fewer components, or drop the columns with the most missing values.",
        )
        warnings.warn(warning, stacklevel=2)
    return estimates


def _compute_observed_means(
    table: np.ndarray, missing: MissingIndices, weights: np.ndarray | None, labels: Labels | None
) -> np.ndarray:
    """Return the weighted means of the observed values. Overwrites the missing ones in `table`."""
    (n, d), cells = table.shape, table.reshape(-1)
    weights = np.ones(n) if weights is None else weights
    # A stored value as the shift keeps a constant column exactly constant.
    shift = table[np.isnan(table).argmin(axis=0), np.arange(d)]
    cells[missing.flat_indices] = shift[missing.columns]
    observed_weights = weights.sum() - np.bincount(missing.columns, weights[missing.rows], d)
    with np.errstate(all="ignore"):
        means = shift + weights @ (table - shift) / observed_weights
    if not np.isfinite(means).all():
        cells[missing.flat_indices] = 0
        DenseBlock(table, labels=labels).check_finite()
    return means


def _select_rank(table: np.ndarray, options: FitOptions) -> int:
    count = min(20, *table.shape)
    while True:
        variances = fit_pca(table, options._replace(n_components=count)).variances
        rank = select_parallel_rank(variances, compute_null_variances(table, count, options))
        if rank < count or count == min(table.shape):
            return rank
        count = min(4 * count, *table.shape)


def _create_imputation_model(result: PCAResult, rank: int) -> ImputationModel:
    """Shrink each of the first `rank` components by the fraction of its variance that is noise."""
    d, n, kept = len(result.mean), result.weight, result.truncate(rank)
    noise = kept.discarded_variance / (d - rank)
    if n > rank + 1:
        noise *= n * d / min(d, n - 1) / (n - 1 - rank)
    noise = min(noise, result.variances[: rank + 1].min(initial=np.inf))
    shrinkage = 1 - noise / np.where(kept.resolved, kept.variances, np.inf)
    return ImputationModel(kept.components, np.clip(shrinkage, 0, 1 - 1e-10) * kept.resolved)


def get_imputation_model(result: PCAResult) -> ImputationModel:
    """Return the model that imputed the fitted data, or else one made from the components."""
    if result.imputation_model is not None:
        return result.imputation_model
    k, d = result.components.shape
    rank = min(k, d - 1, max(result.n_samples - 2, 0))
    return _create_imputation_model(result.orthonormalize_components(), rank)


def impute_rows(result: PCAResult, values: Matrix) -> np.ndarray:
    """Return a float64 copy of new rows, with each NaN estimated from its row's other values."""
    rows = np.array(to_dense(values), float, order="C")
    # A row with an infinity is left for the caller to report.
    missing = MissingIndices(np.isnan(rows) & ~np.isinf(rows).any(axis=1, keepdims=True))
    if len(missing.flat_indices):
        cells, model = rows.reshape(-1), get_imputation_model(result)
        cells[missing.flat_indices] = result.mean[missing.columns]
        cells[missing.flat_indices] = missing.estimate_values(
            rows, result.mean, _get_units(result), *model
        )
    return rows


def _get_units(result: PCAResult) -> np.ndarray:
    """Return the scale or, without one, a common unit that keeps products within range."""
    if result.scale is not None:
        return result.scale
    return np.full(len(result.mean), result.total_variance**0.5 or 1)


def apply_imputed[T](
    source: RowSource, get_result: Callable[[], PCAResult], action: Callable[[RowSource], T]
) -> T:
    """Apply `action` to the rows of `source`, with their missing values imputed."""
    if source.info.is_random_access:
        try:
            return action(source)
        except MissingValueError:
            pass
    return action(source.map_batches(partial(impute_rows, get_result()), source.info.dtype))
