"""Parallel analysis: keep the components whose variance exceeds that of a null model.

Horn's (1965) null model permutes each column. A dominant factor inflates its thresholds, and so
hides weaker factors. The sequential form (Green, Levy, Thompson, Lu and Lo 2012) tests component
k + 1 against tables simulated from a k-factor model instead.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from longaxis._backends.threads import limit_blas_threads
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.result import PCAResult

# Large tables get fewer replicates, since their null eigenvalues hardly vary.
MIN_REPLICATES, MAX_REPLICATES, REPLICATE_FLOPS = 20, 200, 2**31
# Simulation stops early once the observed variance is this many standard deviations away.
EARLY_STOP_REPLICATES, EARLY_STOP_DEVIATIONS = 5, 10
BATCH_CELLS = 2**17
MAX_REPEATED_ROWS, MAX_REPEATED_CELLS = 100_000, 2**25
# Past Horn's count, a component with a smaller fraction of the variance is not kept.
MIN_VARIANCE_RATIO = 0.01
# A tie, as with a single column, is no evidence of structure.
TIE_TOLERANCE = 1e-5
# Up to this order, all eigenvalues cost about as much as the leading ones.
MAX_DIRECT_ORDER = 128
# With more columns, a simulation is run only where it can change the count.
MAX_STEPWISE_FEATURES = 32
MIN_ASYMPTOTIC_ROWS = 5000
MIN_UNIQUENESS, UNIQUENESS_TOLERANCE, MAX_FACTOR_ITER = 1e-10, 1e-3, 100


class ParallelAnalysis(NamedTuple):
    """The result of `run_parallel_analysis`."""

    n_components: int
    """The number of components that sequential parallel analysis keeps."""
    horn_count: int
    """The number that Horn's test keeps."""
    thresholds: np.ndarray
    """The variance that each tested component had to exceed. The next component may be untested."""
    horn_thresholds: np.ndarray
    """Horn's thresholds, at least 3 past both counts if the data has that many components."""
    stopped_at_min_ratio: bool
    """Whether the next component was dropped for having under 1% of the variance."""


class FactorModel(NamedTuple):
    """A correlation matrix of the form ``loadings.T @ loadings + diag(uniquenesses)``."""

    loadings: np.ndarray
    """Shape (n_factors, n_features)."""
    uniquenesses: np.ndarray
    """Shape (n_features,): the noise variance of each standardized column."""


def run_parallel_analysis(
    values: np.ndarray | None,
    spectrum: PCAResult,
    weights: np.ndarray | None = None,
    blocks: Collection[slice] = (),
) -> ParallelAnalysis:
    """Select the number of components by sequential parallel analysis.

    The seed is fixed, and the result does not depend on the order or the signs of the columns.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features) or None
        The rows, without missing values. With None, as for a published correlation matrix,
        Horn's test simulates normal columns instead of permuting the real ones.
    spectrum : PCAResult
        A centered fit of the rows, with all components or many leading ones.
    weights : ndarray of shape (n_samples,), optional
        The frequency weights of that fit.
    blocks : collection of slice
        Groups of columns that are correlated by construction, such as the indicators of one
        categorical column. They are permuted together. A factor model cannot represent them, so
        Horn's test decides alone.
    """
    rank = int(spectrum.resolved.sum())
    variances = spectrum.variances[:rank]
    if rank == 0:
        return ParallelAnalysis(0, 0, variances, variances, False)
    deviations = np.sqrt(spectrum.column_variances)
    deviations = deviations / (1 if spectrum.scale is None else spectrum.scale)
    is_varying = deviations > 0
    # The Gram matrix of these rows is the correlation matrix.
    root = np.sqrt(variances)[:, None] * spectrum.components[:rank, is_varying]
    root /= deviations[is_varying]
    # A canonical order and sign give each column the same random numbers however it was passed.
    order = np.argsort(np.abs(root[0]))
    root, deviations = (root * np.copysign(1, root[0]))[:, order], deviations[is_varying][order]
    n_samples = spectrum.n_samples
    if values is not None:
        values = repeat_rows(values, weights)
        n_samples = len(values)
        values = None if not blocks and _is_asymptotically_normal(values) else values

    def compute_horn_thresholds(count: int) -> np.ndarray:
        if values is None:
            model = FactorModel(root[:0], np.ones(len(deviations)))
            return _simulate_thresholds(model, deviations, n_samples, count)
        options = FitOptions(scale=spectrum.scale is not None, ddof=spectrum.ddof)
        return compute_null_variances(values, count, options, blocks)

    with limit_blas_threads():
        horn_thresholds = _extend_thresholds(compute_horn_thresholds, variances)
        horn_count = select_parallel_rank(variances, horn_thresholds)
        if blocks:
            thresholds = horn_thresholds[: horn_count + 1]
            return ParallelAnalysis(horn_count, horn_count, thresholds, horn_thresholds, False)
        limit = max(horn_count, int((spectrum.ratios[:rank] >= MIN_VARIANCE_RATIO).sum()))
        is_stepwise = len(deviations) <= MAX_STEPWISE_FEATURES
        thresholds = horn_thresholds[:1]
        for k in range(1, min(limit + is_stepwise, rank)):
            if select_parallel_rank(variances, thresholds) < k:
                break
            threshold = thresholds[-1]
            # One more factor lowers the threshold, so exceeding the previous one suffices.
            if is_stepwise or select_parallel_rank(variances[k:], thresholds[-1:]) == 0:
                model = _correct_overfitting(fit_factor_model(root, k), n_samples)
                simulated = _simulate_thresholds(model, deviations, n_samples, k + 1, variances[k])
                threshold = simulated[k]
            thresholds = np.append(thresholds, threshold)
        accepted_count = select_parallel_rank(variances, thresholds)
        n_components = min(accepted_count, limit)
        if len(horn_thresholds) < min(n_components + 3, rank):
            extension = compute_horn_thresholds(min(n_components + 3, rank))
            horn_thresholds = np.append(horn_thresholds, extension[len(horn_thresholds) :])
    is_cut_off = accepted_count == len(thresholds) and n_components < rank
    return ParallelAnalysis(n_components, horn_count, thresholds, horn_thresholds, is_cut_off)


def _extend_thresholds(
    compute_thresholds: Callable[[int], np.ndarray], variances: np.ndarray
) -> np.ndarray:
    """Compute thresholds for more and more components, until the last 3 are past the count."""
    rank = len(variances)
    count = rank if rank <= MAX_DIRECT_ORDER else 12
    while True:
        thresholds = compute_thresholds(count)
        if count == rank or select_parallel_rank(variances, thresholds) <= count - 3:
            return thresholds
        count = min(4 * count, rank)


def _is_asymptotically_normal(values: np.ndarray) -> bool:
    """Return whether permuted columns correlate as independent normal columns do.

    The excess kurtosis of a permuted pair's correlation is about κ₁κ₂ / n, for column kurtoses κ.
    """
    n_samples = len(values)
    if n_samples < MIN_ASYMPTOTIC_ROWS:
        return False
    kurtoses = []
    for columns in np.array_split(values, 1 + values.size // 2**24, axis=1):
        powers = columns - columns.mean(axis=0, dtype=float)
        np.square(powers, out=powers)
        variances = powers.mean(axis=0)
        powers /= np.where(variances > 0, variances, 1)
        kurtoses.append(np.einsum("ij,ij->j", powers, powers) / n_samples)
    return bool(np.concatenate(kurtoses).mean() ** 2 < 0.1 * n_samples)


def fit_factor_model(root: np.ndarray, n_factors: int) -> FactorModel:
    """Fit a maximum-likelihood factor model to the correlation matrix ``root.T @ root``.

    Given the uniquenesses Ψ, the optimal loadings follow from the leading eigenpairs of
    Ψ^(-1/2) R Ψ^(-1/2) (Jöreskog 1967). Each iteration makes one step of subspace iteration for
    those and updates Ψ, in O(root.size * n_factors).
    """
    uniquenesses = np.ones(root.shape[1])
    basis = np.eye(len(root), min(len(root), 2 * n_factors + 10))
    for _ in range(MAX_FACTOR_ITER):
        basis = np.linalg.qr(root @ (root.T @ basis / uniquenesses[:, None])).Q
        whitened = basis.T @ root / np.sqrt(uniquenesses)
        eigenvalues, rotation = np.linalg.eigh(whitened @ whitened.T)
        eigenvalues = np.maximum(eigenvalues[::-1][:n_factors, None], 1)
        rotation = rotation[:, ::-1]
        basis = basis @ rotation
        whitened = rotation.T[:n_factors] @ whitened * np.sqrt(1 - 1 / eigenvalues)
        loadings = whitened * np.sqrt(uniquenesses)
        residuals = 1 - np.square(loadings).sum(axis=0) - uniquenesses
        # Without the division by 1 - leverage, a uniqueness near 0 converges sublinearly.
        leverages = (np.square(whitened) / eigenvalues).sum(axis=0)
        updated = uniquenesses + residuals / np.maximum(1 - leverages, 1e-3)
        updated = np.clip(updated, np.maximum(uniquenesses / 10, MIN_UNIQUENESS), 1)
        if np.abs(updated / uniquenesses - 1).max() < UNIQUENESS_TOLERANCE:
            break
        uniquenesses = updated
    return FactorModel(loadings * np.copysign(1, loadings.sum(axis=1))[:, None], uniquenesses)


def _correct_overfitting(model: FactorModel, n_samples: int) -> FactorModel:
    """Return to the uniquenesses the noise variance that the fitted factors absorbed.

    Each factor takes one of a column's n - 1 degrees of freedom. On wide data that bias exceeds
    the spread of the null eigenvalue, and every noise component would be accepted.
    """
    inflation = (n_samples - 1) / max(n_samples - 1 - len(model.loadings), 1)
    uniquenesses = np.minimum(model.uniquenesses * inflation, 1)
    communalities = np.square(model.loadings).sum(axis=0)
    shrinkage = np.sqrt((1 - uniquenesses) / np.where(communalities > 0, communalities, 1))
    return FactorModel(model.loadings * shrinkage, uniquenesses)


def _simulate_thresholds(
    model: FactorModel,
    deviations: np.ndarray,
    n_samples: int,
    count: int,
    observed: float | None = None,
) -> np.ndarray:
    """Return the 95th percentiles of the `count` leading variances of tables drawn from `model`.

    Like a permuted table, each has exactly the column standard deviations `deviations`. If the
    `observed` value of the last variance is far from the simulated ones, a few replicates suffice.
    """
    generator = np.random.default_rng(count)
    n_factors, n_features = model.loadings.shape
    # Bartlett's decomposition draws the R factor of a normal table, whatever its row count.
    shape = min(n_samples - 1, n_factors + n_features), n_factors + n_features
    diagonal = np.arange(shape[0])
    replicate_count = _count_replicates(shape[0], n_features)
    batch_size = min(max(BATCH_CELLS // (shape[0] * shape[1]), 1), replicate_count)
    unit = deviations.max()
    variances = np.empty((0, count))
    while len(variances) < replicate_count:
        normals = np.triu(generator.standard_normal((batch_size, *shape)))
        squares = generator.chisquare(n_samples - 1 - diagonal, (batch_size, shape[0]))
        normals[:, diagonal, diagonal] = np.sqrt(squares)
        tables = normals[..., n_factors:] * np.sqrt(model.uniquenesses)
        tables += normals[..., :n_factors] @ model.loadings
        tables *= (deviations / unit / np.sqrt(np.einsum("bij,bij->bj", tables, tables)))[:, None]
        variances = np.vstack([variances, _compute_squared_singular_values(tables, count)])
        if observed is not None and len(variances) >= EARLY_STOP_REPLICATES:
            distance = abs(observed / unit**2 - variances[:, -1].mean())
            if distance > EARLY_STOP_DEVIATIONS * variances[:, -1].std(ddof=1):
                break
    return _compute_percentile(variances) * unit**2


def _compute_squared_singular_values(tables: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` largest of each matrix in a stack, shape (len(tables), count)."""
    row_count, column_count = tables.shape[1:]
    if min(row_count, column_count) <= MAX_DIRECT_ORDER:
        grams = tables @ tables.mT if row_count < column_count else tables.mT @ tables
        return np.linalg.eigvalsh(grams)[:, ::-1][:, :count]
    options = FitOptions(count, center=False, tol=1e-3)
    return np.square([fit_pca(table, options).singular_values for table in tables])


def _count_replicates(row_count: int, column_count: int) -> int:
    flops = row_count * column_count * (48 + min(row_count, column_count))
    return min(max(REPLICATE_FLOPS // flops, MIN_REPLICATES), MAX_REPLICATES)


def _compute_percentile(variances: np.ndarray) -> np.ndarray:
    # With Weibull's plotting positions, a new draw exceeds the result with probability 5%.
    return np.percentile(variances, 95, axis=0, method="weibull")


def repeat_rows(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Repeat rows in proportion to their weights, which a permutation cannot take into account."""
    if weights is None:
        return values
    max_row_count = min(MAX_REPEATED_ROWS, MAX_REPEATED_CELLS // values.shape[1])
    row_count = max(np.count_nonzero(weights), min(round(weights.sum()), max_row_count))
    stops = np.rint(weights.cumsum() / weights.sum() * row_count).astype(int)
    return np.repeat(values, np.diff(stops, prepend=0), axis=0)


def compute_null_variances(
    values: np.ndarray, count: int, options: FitOptions, blocks: Collection[slice] = ()
) -> np.ndarray:
    """Return the 95th percentiles of the `count` leading variances with each column permuted.

    The columns within each of `blocks` share one permutation.
    """
    n_samples, n_features = values.shape
    generator = np.random.default_rng(0)
    centered = np.array(values.T, float, order="C")
    centered -= centered.mean(axis=1, keepdims=True) if options.center else 0
    deviations = centered.std(axis=1, ddof=options.ddof, keepdims=True)
    unit = 1.0 if options.scale else float(np.abs(centered).max()) or 1.0
    centered /= np.where(deviations > 0, deviations, 1) if options.scale else unit
    # float32 suffices for a percentile, unless the columns differ widely in magnitude.
    dtype = np.float32 if options.scale or deviations.min() > 1e-2 * deviations.max() else float
    # A canonical order gives each column the same permutation however the columns were passed.
    order = np.argsort(np.abs(np.einsum("ij,j", centered, np.cos(np.arange(n_samples) ** 2.0))))
    columns, positions = centered.astype(dtype)[order], np.argsort(order)
    groups = sorted((np.sort(positions[block]) for block in blocks), key=min)

    def permute_columns() -> np.ndarray:
        permuted = generator.permuted(columns, axis=1)
        for group in groups:
            permuted[group] = generator.permutation(columns[group], axis=1)
        return permuted

    # A cyclic shift of a long permuted column is as good as a new permutation, and much cheaper.
    shifts = sliding_window_view(np.tile(permute_columns(), 2), n_samples, axis=1)

    def shift_columns() -> np.ndarray:
        offsets: np.ndarray = generator.integers(n_samples, size=(n_features,))
        for group in groups:
            offsets[group] = offsets[group[0]]
        return shifts[np.arange(n_features), offsets]

    draw_columns = permute_columns if n_samples < 100 else shift_columns
    null_options = FitOptions(count, center=options.center, ddof=options.ddof, tol=1e-3)
    replicates = range(_count_replicates(n_samples, n_features))
    variances = np.array([fit_pca(draw_columns().T, null_options).variances for _ in replicates])
    return _compute_percentile(variances) * unit**2


def select_parallel_rank(variances: np.ndarray, thresholds: np.ndarray) -> int:
    """Count the leading variances that exceed their thresholds, up to the first that does not."""
    is_above = variances[: len(thresholds)] > thresholds * (1 + TIE_TOLERANCE)
    return int(np.logical_and.accumulate(is_above).sum())
