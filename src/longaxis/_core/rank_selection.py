"""The number of components by Minka's Laplace approximation (NIPS 2000)."""

import math

import numpy as np


def select_minka_rank(variances: np.ndarray, n_samples: float) -> int:
    """Return the most probable rank, given all d variances in order. Null ones must be 0."""
    d, rank, log_n = len(variances), int(np.count_nonzero(variances)), math.log(n_samples)
    if rank < d or d == 1:
        return max(rank, 1)
    values = variances / variances[0]
    ranks = np.arange(1, d)
    noise = values[::-1].cumsum()[::-1][1:] / (d - ranks)
    half_dimensions = (d - ranks + 1) / 2
    log_prior = np.cumsum(
        [math.lgamma(h) - h * math.log(math.pi) - math.log(2) for h in half_dimensions]
    )
    log_likelihood = -n_samples / 2 * (np.log(values[:-1]).cumsum() + (d - ranks) * np.log(noise))
    angle_counts = d * ranks - ranks * (ranks + 1) / 2

    # The Hessian has a factor (λᵢ - λⱼ)(1/λ̂ⱼ - 1/λ̂ᵢ) n for each i < k and j > i, where λ̂ⱼ is
    # the noise variance for j ≥ k. With cumulative sums, all ranks together cost O(d²).
    gap_terms, kept_terms, discarded_terms = np.empty((3, d - 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        for i in range(d - 1):
            gap_terms[i] = np.log(values[i] - values[i + 1 :]).sum()
            kept_terms[i] = np.log(1 / values[i] - 1 / values[:i]).sum()
            discarded_terms[i] = (d - i - 1) * np.log(1 / noise[i] - 1 / values[: i + 1]).sum()
        log_hessian = gap_terms.cumsum() + kept_terms.cumsum() + discarded_terms
    evidence = log_prior + log_likelihood + (angle_counts + ranks) / 2 * math.log(2 * math.pi)
    evidence -= (log_hessian + angle_counts * log_n) / 2 + ranks / 2 * log_n
    # Equal variances make the Hessian singular. No rank may split them, and if a rank can keep
    # them all, the BIC approximation replaces Laplace's.
    splits_tie = values[:-1] - values[1:] <= 1e-12 * values[:-1]
    if (np.logical_or.accumulate(splits_tie) & ~splits_tie).any():
        evidence = log_likelihood - (angle_counts + ranks) / 2 * log_n
    return int(np.argmax(np.where(splits_tie, -np.inf, evidence))) + 1
