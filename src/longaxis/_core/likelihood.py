"""Probabilistic PCA: a Gaussian with the components, and isotropic noise in other directions."""

import math

import numpy as np

from longaxis._backends.arrays import EPS, Array, convert_like
from longaxis._backends.block import Block
from longaxis._core.fit import limit_blas_threads_if_large
from longaxis._core.result import PCAResult
from longaxis._data.sources import RowSource
from longaxis.exceptions import InputError


def compute_scores_and_residuals(
    result: PCAResult, centered: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split centered rows into scores and standardized residuals."""
    z = centered if result.scale is None else centered / result.scale
    scores = z @ result.components.T
    reconstruction = scores @ result.components
    return scores, np.subtract(z, reconstruction, out=reconstruction)


def _get_variance_floor(result: PCAResult) -> float:
    """Return the variance that rounding alone can give a direction."""
    largest = result.variances.max(initial=result.isotropic_noise_variance)
    return max((100 * EPS[result.dtype]) ** 2 * largest, 1e-300)


def _build_matrix(
    result: PCAResult, eigenvalues: np.ndarray, other_eigenvalue: float, scale_power: int
) -> np.ndarray:
    matrix = result.components.T * (eigenvalues - other_eigenvalue) @ result.components
    matrix[np.diag_indices(len(matrix))] += other_eigenvalue
    if result.scale is not None:
        matrix *= np.outer(result.scale**scale_power, result.scale**scale_power)
    return matrix.astype(result.dtype, copy=False)


def compute_covariance(result: PCAResult) -> np.ndarray:
    """Return the model's covariance matrix, in the data's own units."""
    return _build_matrix(result, result.variances, result.isotropic_noise_variance, 1)


def compute_precision(result: PCAResult) -> np.ndarray:
    result = result.orthonormalize_components()
    (k, d), noise = result.components.shape, result.isotropic_noise_variance
    if not result.resolved.all() or (k < d and noise <= _get_variance_floor(result)):
        raise InputError(
            "The model's covariance is singular: the data does not vary in every direction.",
            "Keep fewer components than the rank of the data.",
        )
    return _build_matrix(result, 1 / result.variances, 1 / noise if k < d else 0, -1)


def compute_log_likelihoods(result: PCAResult, source: RowSource) -> Array:
    """Return one for each row. A direction without variance gets that of rounding noise."""
    result = result.orthonormalize_components()
    (k, d), floor = result.components.shape, _get_variance_floor(result)
    variances = np.where(result.resolved, result.variances, np.maximum(result.variances, floor))
    noise = max(result.isotropic_noise_variance, floor)
    constant = d * math.log(2 * math.pi) + np.log(variances).sum() + (d - k) * math.log(noise)
    if result.scale is not None:
        constant += 2 * np.log(result.scale).sum()
    dtype = np.result_type(source.info.dtype, result.dtype)
    # Unless the noise is tiny, the residual's norm follows from those of the row and its scores.
    use_norms = k == d or result.discarded_variance > 1e-3 * result.total_variance
    factors = np.ones(d) if result.scale is None else 1 / result.scale
    if not 1e-100 < factors.min() <= factors.max() < 1e100:
        # Rows of such magnitudes can be squared only after scaling.
        use_norms, factors = False, np.ones(d)
    matrix, noise_precision = (result.components * factors).T, (k < d) / noise
    score_weights, row_weights = 1 / variances - noise_precision, noise_precision * factors**2

    def score_block(block: Block, out: Array = None) -> Array:
        distances = np.empty(block.values.shape[0])
        for rows, z in block.iter_host_chunks(result.mean):
            if use_norms:
                distances[rows] = np.square(z @ matrix) @ score_weights + np.square(z) @ row_weights
            else:
                scores, residuals = compute_scores_and_residuals(result, z)
                distances[rows] = np.square(scores) @ (1 / variances)
                distances[rows] += (k < d) * np.square(residuals).sum(axis=1) / noise
        if not math.isfinite(distances.sum()):
            block.check_finite()
        log_likelihoods = (-0.5 * (distances + constant)).astype(dtype)[:, None]
        if out is not None:
            out[...] = convert_like(log_likelihoods, out)
        return log_likelihoods

    with limit_blas_threads_if_large(source.info), np.errstate(all="ignore"):
        return source.map_rows(score_block, 1, dtype)[:, 0]
