"""A small table, and its scores by a plain SVD."""

import numpy as np
import polars as pl
from reference import make_harmonic

NAMES = ["price", "width", "height", "depth"]
X = make_harmonic(300, 4) * [5, 1, 2, 1] + [40, 0, 3, 0]
FRAME = pl.DataFrame(X, NAMES).select(
    pl.Series("id", [f"{i:05}" for i in range(300)]), pl.lit("=1+1").alias("note"), *NAMES
)


def compute_svd_scores(x, k, scale=False, center=True, ddof=1):
    z = (x - center * x.mean(axis=0)) / (x.std(axis=0, ddof=ddof) if scale else 1)
    components = np.linalg.svd(z, full_matrices=False)[2][:k]
    return z @ components.T * np.sign(components[np.arange(k), np.abs(components).argmax(axis=1)])
