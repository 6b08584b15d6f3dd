"""Robust PCA, and the detection of outliers that mask each other in a classical fit.

The method is ROBPCA (Hubert, Rousseeuw and Vanden Branden 2005), which tolerates 25% of outlying
rows, with three changes:

- The minimum covariance determinant (MCD) step starts only from the least outlying rows. Random
  starts can converge to a subset that contains a tight cluster of outliers.
- Reweighting is repeated until the inliers stop changing, which restores the efficiency that
  trimming loses on small tables.
- The distances of a fitted row are corrected for its leverage, so that fitted and excluded rows
  can share one limit even on wide data.
"""

import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.threads import limit_blas_threads
from longaxis._core.distances import compute_distances, compute_sidak_alpha
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.result import PCAResult
from longaxis.exceptions import InputError, Option

SUPPORT_FRACTION = 0.75
DIRECTION_COUNT = 250
# The search for inliers runs on a random sample of at most this many rows.
MAX_SAMPLE_ROWS = 2000
MIN_FIT_ROWS = 6
INITIAL_ALPHA, REWEIGHTING_ALPHA = 0.025, 0.002
MAX_ITER = 10
ROUNDING_TOLERANCE = 1e-14
# A row is far beyond the limits if a distance exceeds this multiple of its limit at FAR_ALPHA.
FAR_FACTOR, FAR_ALPHA = 1.25, 1e-3
# In standard deviations of the last component. Rows closer to the subspace cannot rotate it, and
# often differ only by rounding, as percentages that sum to 99 or 101 do.
NEGLIGIBLE_DISTANCE = 0.1
MIN_SCREENED_ROWS, ROWS_PER_COMPONENT, MAX_SCREENED_COMPONENTS = 15, 10, 20
MIN_CLUSTER_ROWS, MIN_CLUSTER_FRACTION, MAX_CLUSTER_CANDIDATES = 5, 0.02, 200
# Relative to the distance between the center of the cluster and the center of the inliers.
CLUSTER_RADIUS = 0.6


class RobustPCA(NamedTuple):
    """The result of `fit_robust_pca`. Arrays have shape (n_samples,)."""

    result: PCAResult
    """The PCA of the inliers."""
    is_inlier: np.ndarray
    score_distances: np.ndarray
    """The square root of T²: the Mahalanobis distance within the components."""
    orthogonal_distances: np.ndarray
    """The square root of Q: the distance to the subspace of the components."""
    score_limit: float
    orthogonal_limit: float
    """A limit is infinite where its distance is always 0."""

    @property
    def severity(self) -> np.ndarray:
        """The larger of each row's distances, as a multiple of its limit."""
        return np.maximum(
            self.score_distances / self.score_limit,
            self.orthogonal_distances / self.orthogonal_limit,
        )


class RobustOutliers(NamedTuple):
    """The result of `find_robust_outliers`. Arrays have shape (n_samples,)."""

    is_outlier: np.ndarray
    severity: np.ndarray
    """Above 1 for outliers, and 0 for rows that were not screened."""
    cluster_labels: np.ndarray
    """The index of the compact cluster of outliers that contains the row, or -1."""
    columns: np.ndarray
    """The index of the column in which an outlier deviates most. -1 for other rows."""
    expected: np.ndarray
    """The value that the robust fit predicts in that column. NaN for other rows."""


def fit_robust_pca(
    values: np.ndarray,
    n_components: int,
    *,
    scale: bool = False,
    ddof: float = 1,
    alpha: float = 0.01,
) -> RobustPCA:
    """Fit ROBPCA. The seed is fixed.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features)
        Finite values.
    n_components : int
        The dimension of the subspace. It is reduced to what the inliers can determine.
    scale : bool
        Whether to divide each column by the standard deviation of the inliers.
    ddof : float
        Delta degrees of freedom of the variances in the result.
    alpha : float
        The probability that a row of normal data exceeds one or both limits.
    """
    if len(values) < MIN_FIT_ROWS:
        raise InputError(
            (Option("robust", True), f" requires {MIN_FIT_ROWS} rows, got {len(values)}."),
            "Use the classical analysis.",
        )
    with limit_blas_threads():
        fit = _fit_sample(values, n_components, scale, alpha, refit_all_rows=True)
    options = FitOptions(len(fit.result.variances), scale=scale, ddof=ddof)
    return fit._replace(result=fit_pca(values[fit.is_inlier], options))


def find_robust_outliers(
    values: np.ndarray, n_components: int, *, scale: bool = False, groups: np.ndarray | None = None
) -> RobustOutliers:
    """Find the rows that lie far beyond the limits of a robust fit.

    In normal data about 1 row in 1,000 does on the smallest tables, and far fewer on others.
    Groups of under 15 rows are not screened.
    Columns in which most rows share one value, such as indicators, are ignored: a robust fit
    would make an outlier of every other value.

    Parameters
    ----------
    values : ndarray of shape (n_samples, n_features)
        Finite values.
    n_components : int
        The number of components of the classical fit.
    scale : bool
        Whether to standardize the columns.
    groups : ndarray of int, shape (n_samples,), optional
        Each group gets its own fit. Rows with a negative code are not screened.
    """
    n_samples = len(values)
    severity, expected = np.zeros(n_samples), np.full(n_samples, np.nan)
    cluster_labels, columns = np.full(n_samples, -1), np.full(n_samples, -1)
    codes = np.zeros(n_samples, int) if groups is None else np.asarray(groups)
    order = np.argsort(codes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        if len(rows) < MIN_SCREENED_ROWS or codes[rows[0]] < 0:
            continue
        group = values if len(rows) == n_samples else values[rows]
        screened_columns = np.flatnonzero(~_has_majority_value(group[_sample_rows(len(rows))]))
        if not screened_columns.size:
            continue
        if screened_columns.size < group.shape[1]:
            group = group[:, screened_columns]
        k = min(n_components, len(rows) // ROWS_PER_COMPONENT, MAX_SCREENED_COMPONENTS)
        with limit_blas_threads():
            fit = _fit_sample(group, k, scale, FAR_ALPHA, refit_all_rows=False)
            if len(variances := fit.result.variances):
                negligible = NEGLIGIBLE_DISTANCE * math.sqrt(variances[-1])
                fit = fit._replace(orthogonal_limit=max(fit.orthogonal_limit, negligible))
            severity[rows] = fit.severity / FAR_FACTOR
            outliers = np.flatnonzero(severity[rows] > 1)
            is_orthogonal = (fit.severity > fit.score_distances / fit.score_limit)[outliers]
            causes, predicted = find_causes(fit.result, group[outliers], is_orthogonal)
            columns[rows[outliers]], expected[rows[outliers]] = screened_columns[causes], predicted
            for members in _find_clusters(group, fit, outliers):
                cluster_labels[rows[members]] = cluster_labels.max() + 1
    return RobustOutliers(severity > 1, severity, cluster_labels, columns, expected)


def _sample_rows(n_samples: int) -> np.ndarray:
    count = min(n_samples, MAX_SAMPLE_ROWS)
    return np.sort(np.random.default_rng(0).choice(n_samples, count, replace=False))


def _fit_sample(
    values: np.ndarray, n_components: int, scale: bool, alpha: float, *, refit_all_rows: bool
) -> RobustPCA:
    """Find the inliers of a row sample and score all rows.

    With `refit_all_rows`, the final fit uses the inliers among all rows.
    """
    rows = _sample_rows(len(values))
    sample = values[rows].astype(float, copy=False)
    k = min(n_components, values.shape[1], math.ceil(SUPPORT_FRACTION * len(sample)) - 3)
    standardized, min_scales = sample - np.median(sample, axis=0), None
    if scale:
        # The inliers of an indicator column may be constant, so it keeps its overall scale.
        is_tied = _has_majority_value(sample)
        min_scales = np.where(is_tied, sample.std(axis=0, ddof=1), 0)
        scales = np.where(is_tied, min_scales, _estimate_location_scale(sample)[1])
        standardized /= _replace_zero_scales(scales, sample[0])
    is_inlier = _find_initial_inliers(standardized, k)
    for _ in range(MAX_ITER):
        fit = _score_rows(sample, _fit_rows(sample, is_inlier, k, min_scales), is_inlier)
        is_inlier = _select_inliers(fit.severity)
        if np.array_equal(is_inlier, fit.is_inlier):
            break
    is_fitted = np.zeros(len(values), bool)
    is_fitted[rows] = fit.is_inlier
    result = fit.result
    if refit_all_rows and len(sample) < len(values):
        is_fitted = _select_inliers(_score_rows(values, result, is_fitted).severity)
        result = _fit_rows(values, is_fitted, k, min_scales)
    return _score_rows(values, result, is_fitted, alpha)


def _select_inliers(severity: np.ndarray) -> np.ndarray:
    """Select the rows within the limits, and at least the least severe 75%."""
    return severity <= max(1, _compute_support_quantile(severity))


def _compute_support_quantile(values: np.ndarray) -> float:
    return float(np.quantile(values, SUPPORT_FRACTION, method="inverted_cdf"))


def _fit_rows(
    values: np.ndarray, is_fitted: np.ndarray, k: int, min_scales: np.ndarray | None = None
) -> PCAResult:
    """Fit the selected rows, standardized if `min_scales` is given. Drop null components."""
    rows = values[is_fitted].astype(float, copy=False)
    scales = None
    if min_scales is not None:
        scales = _replace_zero_scales(np.maximum(rows.std(axis=0, ddof=1), min_scales), rows[0])
        rows /= scales
    result = fit_pca(rows, FitOptions(k))
    result = result.truncate(int(result.resolved.sum()))
    if scales is None:
        return result
    return result._replace(
        mean=result.mean * scales,
        scale=scales,
        column_means=result.column_means * scales,
        column_variances=result.column_variances * scales**2,
    )


def _compute_held_out_distances(
    values: np.ndarray, result: PCAResult, is_fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return T² and Q, approximating for each fitted row their values in a fit without it."""
    t2, q = compute_distances(result, values)
    leverages = is_fitted * (1 / result.n_samples + t2 / (result.n_samples - 1))
    remainders = np.maximum(1 - leverages, 0.05)
    if result.scale is not None and result.total_variance:
        # A fitted row also inflates the standard deviations by which its residuals are divided.
        noise_fraction = result.discarded_variance / result.total_variance
        q = q * (1 + is_fitted * 2 * noise_fraction / max(result.n_samples - 4, 1))
    return t2 / remainders, q / remainders**2


def _score_rows(
    values: np.ndarray, result: PCAResult, is_fitted: np.ndarray, alpha: float = REWEIGHTING_ALPHA
) -> RobustPCA:
    """Compute distances and limits, given that the fitted rows passed the reweighting limits."""
    from scipy.special import fdtri, ndtri, stdtrit

    t2, q = _compute_held_out_distances(values, result, is_fitted)
    (k, n_features), n = result.components.shape, result.n_samples
    rounding_error = _estimate_rounding_error(result)
    has_residuals = bool(q.max() > rounding_error) and k < n_features
    tail, trimmed = (
        compute_sidak_alpha(level) if k and has_residuals else level
        for level in (alpha, REWEIGHTING_ALPHA)
    )
    t2_limit = q_limit = math.inf
    if k:
        t2_limit = k * (n * n - 1) / (n * (n - k)) * fdtri(k, n - k, 1 - tail)
        t2_limit *= _compute_consistency_factor(1 - trimmed, k)
    if has_residuals:
        # The cube root of Q is nearly normal (Wilson and Hilferty 1931), here truncated above.
        roots, cutoff = np.cbrt(q[is_fitted]), -ndtri(trimmed)
        shift = math.exp(-(cutoff**2) / 2) / math.sqrt(2 * math.pi) / (1 - trimmed)
        deviation = roots.std(ddof=1) / math.sqrt(1 - shift * (cutoff + shift))
        margin = shift - stdtrit(n - 1, tail) * math.sqrt(1 + 1 / n)
        q_limit = max((roots.mean() + margin * deviation) ** 3, rounding_error)
    limits = math.sqrt(t2_limit), math.sqrt(q_limit)
    return RobustPCA(result, is_fitted, np.sqrt(t2), np.sqrt(q), *limits)


def _estimate_rounding_error(result: PCAResult) -> float:
    """Return a positive bound on the Q of rows that lie exactly in the subspace."""
    offsets = result.mean / (1 if result.scale is None else result.scale)
    error = ROUNDING_TOLERANCE**2 * float(offsets @ offsets) + 1e-20 * result.total_variance
    return error or 1e-200


def _compute_consistency_factor(fraction: float, dimension: int) -> float:
    """Return the factor by which keeping the central `fraction` of normal data shrinks variance."""
    from scipy.special import gammainc, gammaincinv

    return float(fraction / gammainc(dimension / 2 + 1, gammaincinv(dimension / 2, fraction)))


def _estimate_location_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each column's mean and standard deviation from its shortest 75% interval."""
    ordered = np.sort(values, axis=0)
    size = math.ceil(SUPPORT_FRACTION * len(values))
    starts = (ordered[size - 1 :] - ordered[: len(values) - size + 1]).argmin(axis=0)
    support = np.take_along_axis(ordered, starts + np.arange(size)[:, None], axis=0)
    factor = _compute_consistency_factor(SUPPORT_FRACTION, 1)
    return support.mean(axis=0), support.std(axis=0, ddof=1) * math.sqrt(factor)


def _has_majority_value(values: np.ndarray) -> np.ndarray:
    """Return for each column whether more than half of its values are equal, up to rounding."""
    medians = np.median(values, axis=0)
    return (np.abs(values - medians) <= ROUNDING_TOLERANCE * np.abs(medians)).mean(axis=0) > 0.5


def _replace_zero_scales(scales: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Replace the scales that are only rounding error of the values in `row`."""
    return np.where(scales > ROUNDING_TOLERANCE * np.abs(row), scales, np.maximum(np.abs(row), 1))


def _compute_outlyingness(values: np.ndarray) -> np.ndarray:
    """Return the Stahel-Donoho outlyingness, over directions through random pairs of rows."""
    pairs = np.random.default_rng(0).integers(len(values), size=(2, DIRECTION_COUNT))
    directions = values[pairs[0]] - values[pairs[1]]
    lengths = np.abs(directions).max(axis=1, keepdims=True)
    projections = values @ (directions / np.where(lengths > 0, lengths, 1)).T
    location, deviation = _estimate_location_scale(projections)
    ratios = np.abs(projections - location) / np.where(deviation > 0, deviation, np.inf)
    # In many dimensions, any row is extreme along a direction that passes through it.
    ratios[pairs, np.arange(DIRECTION_COUNT)] = 0
    return ratios.max(axis=1)


def _find_initial_inliers(values: np.ndarray, k: int) -> np.ndarray:
    """Run the stages of ROBPCA that precede reweighting, and return a mask of the inliers."""
    from scipy.special import chdtri, ndtri

    outlyingness = _compute_outlyingness(values)
    is_support = outlyingness <= _compute_support_quantile(outlyingness)
    is_near = np.ones(len(values), bool)
    result = _fit_rows(values, is_support, k)
    if k < values.shape[1]:
        roots = np.cbrt(_compute_held_out_distances(values, result, is_support)[1])
        location, deviation = _estimate_location_scale(roots[:, None])
        limit = (location - ndtri(INITIAL_ALPHA) * deviation).item()
        is_near = roots <= max(limit, _compute_support_quantile(roots))
        result = _fit_rows(values, is_near, k)
    if not len(result.variances):
        return is_near
    scores = (values - result.mean) @ result.components.T / np.sqrt(result.variances)
    # Concentration steps (Rousseeuw and Van Driessen 1999), each of which lowers the determinant.
    for _ in range(MAX_ITER):
        centered = scores - scores[is_support].mean(axis=0)
        covariance = centered[is_support].T @ centered[is_support] / is_support.sum()
        t2 = np.vecdot(centered @ np.linalg.pinv(covariance, hermitian=True), centered)
        is_support, previous = t2 <= _compute_support_quantile(t2), is_support
        if np.array_equal(is_support, previous):
            break
    rank = scores.shape[1]
    t2_limit = chdtri(rank, INITIAL_ALPHA) * _compute_consistency_factor(SUPPORT_FRACTION, rank)
    is_inlier = is_near & _select_inliers(t2 / t2_limit)
    return is_inlier if is_inlier.sum() >= k + 3 else is_near


def _standardize_rows(rows: np.ndarray, result: PCAResult) -> np.ndarray:
    return (rows - result.mean) / (1 if result.scale is None else result.scale)


def find_causes(
    result: PCAResult,
    values: np.ndarray,
    is_orthogonal: np.ndarray,
    is_missing: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column in which each row deviates most, and the value expected there.

    Where `is_orthogonal`, that is the value that the rest of the row predicts worst, with its
    conditional mean under probabilistic PCA. (The correction that minimizes Q alone is unbounded
    for a column that the components almost span.) Elsewhere it is the value that adds most to T²,
    with its column's mean. Values where `is_missing` are never selected.
    """
    components, centered = result.components, _standardize_rows(values, result)
    scores = centered @ components.T
    # The precision matrix, times the noise variance, is I - Vᵀ diag(shrinkage) V.
    shrinkage = 1 - result.isotropic_noise_variance / result.variances
    gradients = centered - scores * shrinkage @ components
    corrections = gradients / np.maximum(1 - shrinkage @ np.square(components), 1e-12)
    t2_terms = centered * (scores / result.variances @ components)
    terms = np.where(is_orthogonal[:, None], gradients * corrections, t2_terms)
    if is_missing is not None:
        terms[is_missing] = -np.inf
    columns = terms.argmax(axis=1)
    cells = np.arange(len(values)), columns
    scales = 1 if result.scale is None else result.scale[columns]
    predicted = values[cells] - corrections[cells] * scales
    return columns, np.where(is_orthogonal, predicted, result.mean[columns])


def _find_clusters(values: np.ndarray, fit: RobustPCA, outliers: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each compact cluster of outliers, the largest first."""
    result, components = fit.result, fit.result.components
    min_size = max(MIN_CLUSTER_ROWS, MIN_CLUSTER_FRACTION * len(values))
    if len(outliers) < min_size:
        return []
    score_weights = 1 / (np.sqrt(result.variances) * fit.score_limit)

    def whiten_rows(centered: np.ndarray) -> np.ndarray:
        """Apply the symmetric linear map under which both limits are 1."""
        scores = centered @ components.T
        residuals = centered - scores @ components
        return scores * score_weights @ components + residuals / fit.orthogonal_limit

    def find_neighbors(centers: np.ndarray) -> np.ndarray:
        margins = (1 - CLUSTER_RADIUS**2) * np.vecdot(centers, centers)[:, None]
        return np.vecdot(points, points) + margins < 2 * centers @ points.T

    points = whiten_rows(_standardize_rows(values[outliers], result))
    clusters = []
    while len(outliers) >= min_size:
        neighbors = find_neighbors(points[:: 1 + len(points) // MAX_CLUSTER_CANDIDATES])
        if not neighbors.any():
            break
        center = points[neighbors[neighbors.sum(axis=1).argmax()]].mean(axis=0, keepdims=True)
        is_member = find_neighbors(center)[0]
        if is_member.sum() < min_size:
            break
        # Unlike the tail of a skewed column, a cluster has few rows halfway between it and the
        # inliers. Positions are 0 at the inliers' center and 1 at the cluster's.
        direction = whiten_rows(center)[0] / np.vdot(center, center)
        direction /= 1 if result.scale is None else result.scale
        positions = values @ direction - result.mean @ direction
        if (np.abs(positions - 0.5) < 0.1).sum() <= is_member.sum() / 4:
            clusters.append(outliers[is_member])
        outliers, points = outliers[~is_member], points[~is_member]
    return clusters
