"""Simulated tables with a known number of factors."""

import numpy as np


def make_factor_table(seed, n_samples, n_features, strengths, noise=1.0):
    """Return a normal table, and its loadings of shape (len(strengths), n_features)."""
    generator = np.random.default_rng(seed + 1000)
    factors = generator.standard_normal((n_samples, len(strengths))) * strengths
    loadings = generator.standard_normal((len(strengths), n_features))
    return factors @ loadings + generator.standard_normal((n_samples, n_features)) * noise, loadings
