"""Recall by SciPy's pairwise distances in float64, and synthetic embeddings."""

import numpy as np
from scipy.spatial.distance import cdist


def find_neighbors(corpus, queries, metric, n_neighbors=10, excluded_rows=None):
    corpus, queries = np.asarray(corpus, float), np.asarray(queries, float)
    if metric == "dot":
        distances = -queries @ corpus.T
    else:
        distances = cdist(queries, corpus, {"l2": "sqeuclidean", "cosine": "cosine"}[metric])
        # A zero vector has a cosine of 0.
        distances = np.nan_to_num(distances, nan=1)
    if excluded_rows is not None:
        distances[np.arange(len(queries)), excluded_rows] = np.inf
    return distances.argsort(axis=1, kind="stable")[:, :n_neighbors]


def compute_query_recalls(corpus, queries, transform, metric, n_neighbors=10, excluded_rows=None):
    arguments = metric, n_neighbors, excluded_rows
    expected = find_neighbors(corpus, queries, *arguments)
    actual = find_neighbors(transform(corpus), transform(queries), *arguments)
    return np.array([len({*a} & {*b}) for a, b in zip(expected, actual, strict=True)]) / n_neighbors


def fit_svd(corpus, metric):
    """Return a function that maps vectors to all their SVD coordinates."""

    def prepare_rows(rows):
        rows = np.asarray(rows, float)
        if metric == "cosine":
            return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)
        return rows - np.mean(corpus, axis=0, dtype=float) * (metric == "l2")

    components = np.linalg.svd(prepare_rows(corpus), full_matrices=False)[2]
    return lambda rows: prepare_rows(rows) @ components.T


def make_embeddings(row_count, width=48, seed=0, dtype=np.float64, decay=1.0):
    """Vectors of varied length, with a power-law spectrum and a common direction."""
    generator = np.random.default_rng(seed)
    basis = np.linalg.qr(np.random.default_rng(99).normal(size=(width, width)))[0]
    scores = generator.normal(size=(row_count, width)) * (np.arange(width) + 2.0) ** -decay
    lengths = generator.uniform(0.7, 1.4, (row_count, 1))
    return ((scores @ basis + 0.4 / width**0.5) * lengths).astype(dtype)
