"""Outliers among the rows of a fit, and the value that causes each.

Fitted rows attract the components, so their limits differ from those of new rows.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainccinv, gammainccinv

from longaxis._core.distances import compute_sidak_alpha, find_inliers
from longaxis._core.result import PCAResult
from longaxis._core.robust import RobustOutliers, find_causes
from longaxis._report.messages import N_

# Rows whose Q has a smaller tail probability are left out of the estimate of its limit.
TRIMMED_TAIL = 2e-4
MAX_TRIM_ITER = 20
# The sample size at which the observed skewness gets half of the weight.
SKEWNESS_PRIOR_ROWS = 200

CLUSTER_FLAG = N_("a separate group or outliers")
ROBUST_FLAG = N_("far from the robust fit")
_LIMIT_FLAGS = [
    ROBUST_FLAG,
    N_("extreme"),
    N_("breaks the pattern"),
    N_("extreme, breaks the pattern"),
]


class Distances(NamedTuple):
    """T² and Q of each row. The limit of a test that does not apply is infinite."""

    t2: np.ndarray
    q: np.ndarray
    t2_limit: float
    q_limit: float

    @property
    def severity(self) -> np.ndarray:
        """The larger distance, as a multiple of its limit."""
        return np.maximum(self.t2 / self.t2_limit, self.q / self.q_limit)


class Outliers(NamedTuple):
    """The flagged rows, the most severe first. Each array has one entry per outlier."""

    indices: np.ndarray
    flags: np.ndarray
    columns: np.ndarray
    """The index of the feature that contributes most."""
    expected: np.ndarray
    """The value that the model predicts for that feature."""
    is_mean: np.ndarray
    """True where `expected` is just the mean of the column."""
    cluster_labels: np.ndarray
    """The index of the compact cluster that contains the row, or -1."""


def compute_limits(result: PCAResult, fitted_q: np.ndarray, alpha: float) -> tuple[float, float]:
    """Return limits for T² and Q, of which a normal row exceeds either with probability `alpha`."""
    k, n = len(result.variances), max(result.weight, result.n_samples)
    has_t2 = 0 < k < result.n_samples - 1
    has_q = result.discarded_variance > 1e-12 * result.total_variance
    tail = compute_sidak_alpha(alpha) if has_t2 and has_q else alpha
    t2_limit = math.inf
    if has_t2:
        # The Beta distribution is that of t² over the sum of squares: variance times divisor.
        divisor = n * (1 - result.ddof / result.weight)
        t2_limit = divisor * (n - 1) / n * float(betainccinv(k / 2, (n - k - 1) / 2, tail))
    return t2_limit, _compute_q_limit(fitted_q, tail) if has_q else math.inf


def _compute_q_limit(q: np.ndarray, tail: float) -> float:
    """Return a quantile of the scaled χ² distribution with the moments of the inliers' Q."""
    is_inlier = find_inliers(np.cbrt(q), 4)
    for _ in range(MAX_TRIM_ITER):
        previous, is_inlier = is_inlier, q <= _compute_gamma_quantile(q[is_inlier], TRIMMED_TAIL)
        if np.array_equal(previous, is_inlier):
            break
    limit = _compute_gamma_quantile(q[is_inlier], tail, match_skewness=True)
    return max(limit, 1e-9 * float(q.mean()))


def _compute_gamma_quantile(q: np.ndarray, tail: float, match_skewness: bool = False) -> float:
    mean = float(q.mean())
    variation = float(np.std(q / mean, ddof=len(q) > 1)) if mean else 0.0
    if variation < 1e-6:
        return mean * (1 + 1e-5)
    skewness = 2 * variation
    if match_skewness:
        # Residuals of unequal variance lengthen the tail. Small samples shrink toward the gamma.
        excess = float(np.mean(((q / mean - 1) / variation) ** 3)) - skewness
        skewness += min(max(excess, 0), skewness) * len(q) / (len(q) + SKEWNESS_PRIOR_ROWS)
    shape = 4 / skewness**2
    return mean * (1 + variation * skewness / 2 * (float(gammainccinv(shape, tail)) - shape))


def collect_outliers(
    result: PCAResult,
    values: np.ndarray,
    is_missing: np.ndarray,
    distances: Distances,
    robust: RobustOutliers,
) -> Outliers:
    """Combine the rows beyond the limits of `distances` with those far from a robust fit."""
    # The robust severity is a ratio of distances, and T² and Q are squared distances.
    severity = np.maximum(distances.severity, np.square(robust.severity))
    indices = np.flatnonzero(severity > 1)
    indices = indices[np.argsort(-severity[indices], kind="stable")]
    t2_ratios = distances.t2[indices] / distances.t2_limit
    q_ratios = distances.q[indices] / distances.q_limit
    # Without components, Q is the distance from the mean, and so a large one is extreme.
    has_components = bool(len(result.variances))
    flags = np.array(_LIMIT_FLAGS, object)[(t2_ratios > 1) + (1 + has_components) * (q_ratios > 1)]
    cluster_labels = robust.cluster_labels[indices]
    flags[cluster_labels >= 0] = CLUSTER_FLAG

    is_orthogonal = q_ratios > t2_ratios
    columns, expected = find_causes(result, values[indices], is_orthogonal, is_missing[indices])
    # A classical fit reproduces the rows that it masks, so only the robust fit can explain them.
    is_masked = (flags == ROBUST_FLAG) | (flags == CLUSTER_FLAG)
    return Outliers(
        indices,
        flags,
        np.where(is_masked, robust.columns[indices], columns),
        np.where(is_masked, robust.expected[indices], expected),
        ~is_masked & ~(is_orthogonal & has_components),
        cluster_labels,
    )
