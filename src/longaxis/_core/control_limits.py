"""Control limits: the quantiles of T² and Q for in-control rows that were not in the fit."""

import math
from collections.abc import Callable
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS, to_dense
from longaxis._core.distances import Matrix, compute_distances, compute_sidak_alpha, find_inliers
from longaxis._core.fit import fit_pca
from longaxis._core.impute import impute_rows
from longaxis._core.options import FitOptions
from longaxis._core.result import PCAResult
from longaxis.exceptions import Option, OptionError

MIN_ROW_COUNT = 4
# An empirical quantile needs this many rows above it.
MIN_TAIL_ROWS = 10
# From the first sample size on, the empirical quantile can raise a limit. From the second, it is
# the limit.
MEDIUM_SAMPLE_ROWS, LARGE_SAMPLE_ROWS = 400, 2000
# The budget of cross-validation in multiplications. It determines the number of folds.
MAX_REFIT_FLOPS = 2**31
OUTLIER_DEVIATIONS = 5
# By simulation, the tail fitted to n normal rows rarely exceeds the parametric quantile at
# TAIL_TEST_ALPHA by a fraction TAIL_MARGIN / √n.
TAIL_MARGIN, TAIL_TEST_ALPHA = 3.5, 0.005


class ControlLimits(NamedTuple):
    """The distances of calibration rows, each as if the row had been left out of the fit."""

    t2: np.ndarray
    q: np.ndarray
    rank: int
    """The number of components that count in T²."""
    n_samples: int
    """The number of rows in the fit."""
    q_floor: float
    """The Q that rounding error alone can produce."""
    method: str

    def split_alpha(self, alpha: float) -> float:
        """Return the level of each test. A Q that is only rounding error takes no part of it."""
        if not (isinstance(alpha, Real) and 0 < alpha < 1):
            problem = Option("alpha"), f" is {alpha!r}."
            raise OptionError(
                problem, "Give a fraction between 0 and 1, such as 0.01.", value=alpha
            )
        has_both = self.rank and (self.q > self.q_floor).any()
        return compute_sidak_alpha(alpha) if has_both else alpha

    def compute_thresholds(self, alpha: float) -> tuple[float, float]:
        """Return the limits of T² and Q. A fraction `alpha` of in-control rows exceeds either.

        They are infinite if there are fewer than `MIN_ROW_COUNT` calibration rows.
        """
        level = self.split_alpha(alpha)
        if len(self.t2) < MIN_ROW_COUNT:
            return math.inf, math.inf
        t2 = _estimate_quantile(self.t2, level, self._compute_f_limit) if self.rank else math.inf
        q = _estimate_quantile(self.q, level, lambda tail: _compute_student_limit(self.q, tail))
        return t2, max(q, self.q_floor)

    def _compute_f_limit(self, alpha: float) -> float:
        from scipy.special import betaincinv

        n, k = self.n_samples, self.rank
        # The F quantile, from the lower tail of its beta distribution, is exact for a tiny alpha.
        return float((n * n - 1) / n * (1 / betaincinv(max(n - k, 1) / 2, k / 2, alpha) - 1))


def _estimate_quantile(
    values: np.ndarray, alpha: float, parametric: Callable[[float], float]
) -> float:
    """Return the empirical quantile, extrapolated in proportion to `parametric` past the sample."""
    if len(values) < MEDIUM_SAMPLE_ROWS:
        # The tail is tested at a fixed level, so that the limit is monotone in alpha.
        threshold = (1 + TAIL_MARGIN / math.sqrt(len(values))) * parametric(TAIL_TEST_ALPHA)
        is_heavy = _compute_exponential_limit(values, TAIL_TEST_ALPHA) > threshold
        return max(parametric(alpha), _compute_exponential_limit(values, alpha) if is_heavy else 0)
    sample_alpha = max(alpha, MIN_TAIL_ROWS / len(values))
    limit = float(np.quantile(values, 1 - sample_alpha, method="weibull"))
    if sample_alpha > alpha and (reference := parametric(sample_alpha)):
        limit *= parametric(alpha) / reference
    return limit if len(values) >= LARGE_SAMPLE_ROWS else max(limit, parametric(alpha))


def _compute_exponential_limit(values: np.ndarray, alpha: float) -> float:
    """Return a quantile of the exponential distribution fitted to the largest 10% of `values`.

    The largest 4% are censored, so that a few outliers cannot inflate the tail.
    """
    n, descending = len(values), np.sort(values)[::-1]
    tail_count, censored_count = max(3, n // 10), max(1, n // 25)
    threshold = descending[tail_count]
    excesses = np.minimum(descending[:tail_count], descending[censored_count]) - threshold
    scale = excesses.sum() / (tail_count - censored_count)
    return float(threshold + scale * math.log((tail_count + 1) / (n + 1) / alpha))


def _compute_student_limit(values: np.ndarray, alpha: float) -> float:
    """Return a prediction limit on the cube root, which makes a sum of squares nearly normal."""
    from scipy.special import stdtrit

    roots = np.cbrt(values)
    roots = roots[find_inliers(roots, OUTLIER_DEVIATIONS)]
    margin = -stdtrit(len(roots) - 1, alpha) * roots.std(ddof=1) * math.sqrt(1 + 1 / len(roots))
    return float(max(roots.mean() + margin, 0) ** 3)


class ReservoirSampler:
    """A seeded uniform sample of a stream of rows, independent of its batch sizes.

    Until the reservoir is full, it holds every row in order.
    """

    def __init__(self, n_columns: int) -> None:
        self.row_count = 0
        self._reservoir = np.empty((get_sample_size(n_columns), n_columns))
        self._rng = np.random.default_rng(0)

    def add_batch(self, values: Matrix) -> None:
        """Offer the next rows to the sample."""
        capacity, indices = len(self._reservoir), self.row_count + np.arange(values.shape[0])
        slots = (self._rng.random(len(indices)) * (indices + 1)).astype(int)
        slots = np.where(indices < capacity, indices, slots)
        selected = np.flatnonzero(slots < capacity)[::-1]
        # Of the rows that drew the same slot, the last one is kept.
        slots, last = np.unique(slots[selected], return_index=True)
        self._reservoir[slots] = to_dense(values[selected[last]])
        self.row_count += len(indices)

    @property
    def rows(self) -> np.ndarray:
        """The sampled rows, in float64."""
        return self._reservoir[: self.row_count]


def get_sample_size(n_columns: int) -> int:
    """Return the number of calibration rows: 10,000 within 32 MB, or else 1,000 within 128 MB."""
    return max(min(10_000, 2**22 // n_columns), min(1000, 2**24 // n_columns), 30)


def calibrate_limits(result: PCAResult, values: Matrix, options: FitOptions) -> ControlLimits:
    """Calibrate control limits on the training rows or a uniform sample of them. NaN is missing."""
    sampler = ReservoirSampler(values.shape[1])
    sampler.add_batch(values)
    rows, n, rank = sampler.rows, result.n_samples, int(result.resolved.sum())
    is_missing = np.isnan(rows)
    if is_missing.any():
        has_values = ~is_missing.all(axis=1)
        rows, is_missing = impute_rows(result, rows[has_values]), is_missing[has_values]
    if fold_count := _select_fold_count(len(rows), rows.shape[1], n, rank):
        ddof = min(options.ddof, 1)
        refit_options = FitOptions(center=options.center, scale=options.scale, ddof=ddof)
        rows = rows.astype(result.dtype, copy=False)
        t2, q = _cross_validate(rows, rank, refit_options, fold_count)
        method = f"{fold_count}-fold cross-validation"
    else:
        t2, q = compute_distances(result, rows)
        leverage = options.center / n + t2 / (result.weight - result.ddof)
        complement = np.maximum(1 - leverage, 0.05)
        t2, q, method = t2 / complement, q / complement**2, "distances corrected for leverage"
    # An imputed value fits the model by construction, so its row understates Q.
    is_complete = ~is_missing.any(axis=1)
    if is_complete.sum() >= max(20, len(rows) / 4):
        t2, q = t2[is_complete], q[is_complete]
    return ControlLimits(t2, q, rank, n, _estimate_q_floor(result), method)


def _select_fold_count(sample_size: int, d: int, n: int, rank: int) -> int:
    """Return the number of refits on a sample of n rows, or 0 if a leverage correction suffices."""
    if sample_size < MIN_ROW_COUNT:
        return 0
    min_count = min(sample_size, 5)
    max_count = min(sample_size, 20, MAX_REFIT_FLOPS // (sample_size * d * min(sample_size, d)))
    if n < 4 * (rank + 1):
        return max(max_count, min_count)
    is_large = n >= max(LARGE_SAMPLE_ROWS, 20 * d)
    return max_count if sample_size >= n and not is_large and max_count >= min_count else 0


def _cross_validate(
    rows: np.ndarray, rank: int, options: FitOptions, fold_count: int
) -> np.ndarray:
    """Return held-out T² and Q. Folds are contiguous, because adjacent rows are correlated."""
    distances = np.empty((2, len(rows)))
    for start, stop in pairwise(len(rows) * i // fold_count for i in range(fold_count + 1)):
        training_rows = np.delete(rows, slice(start, stop), axis=0)
        k = min(rank, len(training_rows) - options.center)
        refit = fit_pca(training_rows, options._replace(n_components=k))
        distances[:, start:stop] = compute_distances(refit, rows[start:stop])
    return distances


def _estimate_q_floor(result: PCAResult) -> float:
    offsets = result.column_means / (1 if result.scale is None else result.scale)
    errors = 4 * EPS[result.dtype] * offsets[result.column_variances > 0]
    return float(errors @ errors + (1000 * EPS[result.dtype]) ** 2 * result.total_variance)
