"""Matrices with a known spectrum, and an independent check of the accuracy tolerances."""

import numpy as np
import scipy.sparse as sp

TOLERANCES = {np.dtype("f8"): (1e-8, 1e-6), np.dtype("f4"): (1e-4, 1e-3)}


def make_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def make_ellipsoid(n, d, deviations, seed=0):
    """n centered rows of d columns with exactly these principal standard deviations."""
    deviations = np.asarray(deviations, float)[: min(n - 1, d)]
    scores = make_normal(seed, n, len(deviations))
    scores = np.linalg.qr(scores - scores.mean(axis=0))[0]
    axes = np.linalg.qr(make_normal(seed + 1, d, len(deviations)))[0]
    return scores * deviations * np.sqrt(n - 1) @ axes.T


def make_harmonic(n, d, seed=0):
    return make_ellipsoid(n, d, np.arange(1, d + 1) ** -0.5, seed) + make_normal(seed + 2, d)


def standardize(x, weights=None, center=True, scale=False, ddof=1):
    """Z with ZᵀZ the covariance, formed in extended precision where the platform has it."""
    z = (x.toarray() if sp.issparse(x) else np.asarray(x)).astype(np.longdouble)
    w = np.ones(len(z), z.dtype) if weights is None else np.asarray(weights, z.dtype)
    centered = z - z[w.argmax()]
    for _ in range(2):
        centered = centered - w @ centered / w.sum()
    deviation = np.sqrt(w @ centered**2 / (w.sum() - ddof))
    z = centered if center else z
    if scale:
        z = z / np.where(deviation > 0, deviation, 1)
    return (z * np.sqrt(w / (w.sum() - ddof))[:, None]).astype(float)


def assert_accuracy(pca, x, weights=None):
    """Check a fitted estimator against LAPACK's SVD of the exactly centered data."""
    options = {
        name: getattr(pca, name) for name in ("center", "scale", "ddof") if hasattr(pca, name)
    }
    z = standardize(x, weights, **options)
    unit = np.abs(z).max() or 1
    z = z / unit
    true = np.linalg.svd(z, compute_uv=False)
    axes = np.asarray(pca.components_)
    (a, b), eps, k = TOLERANCES[axes.dtype], float(np.finfo(axes.dtype).eps), len(axes)
    axes, variances = axes.astype(float).T, np.asarray(pca.explained_variance_, float) / unit / unit

    allowed = a * true[:k] + 100 * eps * true[0]
    np.testing.assert_array_less(np.abs(np.sqrt(variances) - true[:k]), allowed + 1e-300)
    residuals = np.linalg.norm(z.T @ (z @ axes) - axes * variances, axis=0)
    np.testing.assert_array_less(residuals, b * true[:k] ** 2 + 100 * eps * true[0] ** 2 + 1e-300)
    np.testing.assert_allclose(axes.T @ axes, np.eye(k), atol=a)
    total = (true**2).sum() or 1
    ratios = np.asarray(pca.explained_variance_ratio_, float)
    np.testing.assert_array_less(np.abs(np.sqrt(ratios * total) - true[:k]), 2 * allowed + 1e-300)
    if k < len(true):
        noise = np.sqrt(float(pca.noise_variance_)) / unit
        expected = np.sqrt(np.mean(true[k:] ** 2))
        assert abs(noise - expected) <= 0.02 * expected + 100 * eps * true[0], (noise, expected)
