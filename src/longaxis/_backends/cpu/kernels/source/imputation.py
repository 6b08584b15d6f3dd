"""Conjugate gradients for the missing values of each row."""

import numpy as np

from longaxis._backends.cpu.kernels.abi import IMPUTATION_TOLERANCE
from longaxis._backends.cpu.kernels.source.simd import export


# The flags let LLVM vectorize the short sums.
@export(
    "f8[:] i8[:] i8[:] i8[:] f8[:] f8[:] f8[:] f8[:] i8 f8[:] f8[:] f8[:] f8[:] f8[:]",
    fastmath={"reassoc", "contract"},
)
def solve_missing(
    table: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    mean: np.ndarray,
    factor: np.ndarray,
    loadings: np.ndarray,
    shrinkage: np.ndarray,
    max_iter: int,
    residual: np.ndarray,
    direction: np.ndarray,
    product: np.ndarray,
    scores: np.ndarray,
    corrections: np.ndarray,
) -> None:
    """Add the solution that `MissingIndices.estimate_values` defines to `corrections`.

    `table` (n, d) and `loadings` (d, k) are flattened. Norms are squared.
    """
    d, k = len(mean), len(shrinkage)
    for i in range(len(indptr) - 1):
        start, missing_count = indptr[i], indptr[i + 1] - indptr[i]
        row, missing_columns = table[rows[start] * d :], columns[start:]
        row_norm, residual_norm = 0.0, 0.0
        for c in range(k):
            scores[c] = 0
        for j in range(d):
            z, loading = (row[j] - mean[j]) * factor[j], loadings[j * k :]
            row_norm += z * z
            for c in range(k):
                scores[c] += z * loading[c]
        for m in range(missing_count):
            j = missing_columns[m]
            value, loading = (mean[j] - row[j]) * factor[j], loadings[j * k :]
            for c in range(k):
                value += loading[c] * shrinkage[c] * scores[c]
            residual[m] = direction[m] = value
            residual_norm += value * value
        for _ in range(max_iter):
            if not residual_norm > IMPUTATION_TOLERANCE * IMPUTATION_TOLERANCE * row_norm:
                break
            for c in range(k):
                scores[c] = 0
            for m in range(missing_count):
                z, loading = direction[m], loadings[missing_columns[m] * k :]
                for c in range(k):
                    scores[c] += z * loading[c]
            curvature = 0.0
            for m in range(missing_count):
                value, loading = direction[m], loadings[missing_columns[m] * k :]
                for c in range(k):
                    value -= loading[c] * shrinkage[c] * scores[c]
                product[m] = value
                curvature += value * direction[m]
            step, previous_norm, residual_norm = residual_norm / curvature, residual_norm, 0.0
            for m in range(missing_count):
                corrections[start + m] += step * direction[m]
                residual[m] -= step * product[m]
                residual_norm += residual[m] * residual[m]
            for m in range(missing_count):
                direction[m] = residual[m] + residual_norm / previous_norm * direction[m]
