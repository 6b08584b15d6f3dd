"""Varimax and promax rotation of loadings."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from longaxis._analysis.options import RotationMethod

PROMAX_POWER = 4
R_TOLERANCE, ANGLE_TOLERANCE, MAX_ITER = 1e-5, 1e-11, 1000


class Rotation(NamedTuple):
    """Rotated components, in order of decreasing variance."""

    loadings: np.ndarray
    """Shape (d, k). For promax, the pattern matrix."""
    score_transform: np.ndarray
    """Shape (k, k): the rotated scores are the unit-variance scores times this."""
    variances: np.ndarray

    @property
    def correlations(self) -> np.ndarray:
        """Shape (k, k): between the rotated scores."""
        return self.score_transform.T @ self.score_transform


def rotate_loadings(loadings: np.ndarray, method: RotationMethod) -> Rotation:
    """Rotate loadings of shape (d, k) with Kaiser normalization, then fix their order and signs."""
    norms = np.linalg.norm(loadings, axis=1, keepdims=True)
    normalized = loadings / np.where(norms > 0, norms, 1)
    transform = _approximate_varimax(normalized)
    if method == "promax":
        transform = transform @ _solve_promax(loadings @ transform)
    else:
        transform = transform @ _solve_varimax(normalized @ transform)
    rotated, inverse = loadings @ transform, np.linalg.inv(transform)
    variances = np.diag(inverse @ inverse.T @ rotated.T @ rotated)
    magnitudes = np.abs(rotated)
    largest_rows = (magnitudes >= magnitudes.max(axis=0) * (1 - 1e-6)).argmax(axis=0)
    signs = np.sign(rotated[largest_rows, np.arange(len(transform))])
    order = np.argsort(-variances, kind="stable")
    return Rotation((rotated * signs)[:, order], (inverse.T * signs)[:, order], variances[order])


def _approximate_varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix at which R's varimax iteration stops.

    R's promax starts from it, and differs in the third decimal if started from the optimum.
    """
    transform, criterion = np.eye(loadings.shape[1]), 0.0
    for _ in range(MAX_ITER):
        rotated = loadings @ transform
        gradient = loadings.T @ (rotated**3 - rotated * np.square(rotated).mean(axis=0))
        left, singular_values, right = np.linalg.svd(gradient)
        transform, previous, criterion = left @ right, criterion, singular_values.sum()
        if criterion <= previous * (1 + R_TOLERANCE):
            break
    return transform


def _solve_varimax(loadings: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix to which Kaiser's planar rotations converge."""
    d, k = loadings.shape
    # The appended identity accumulates the rotations.
    columns = np.hstack([loadings.T, np.eye(k)])
    for _ in range(MAX_ITER):
        max_angle = 0.0
        for i, j in combinations(range(k), 2):
            plane = columns[i] + 1j * columns[j]
            squares = plane[:d] ** 2
            moment = squares @ squares - squares.sum() ** 2 / d
            angle = np.angle(moment) / 4 if abs(moment) > 1e-13 * d else 0.0
            plane *= np.exp(-1j * angle)
            columns[i], columns[j] = plane.real, plane.imag
            max_angle = max(max_angle, abs(angle))
        if max_angle < ANGLE_TOLERANCE:
            break
    return columns[:, d:].T


def _solve_promax(loadings: np.ndarray) -> np.ndarray:
    """Return the oblique matrix that maps varimax loadings closest to their signed powers."""
    loadings = loadings / np.abs(loadings).max()
    target = loadings * np.abs(loadings) ** (PROMAX_POWER - 1)
    transform = np.linalg.lstsq(loadings, target)[0]
    transform /= np.linalg.norm(transform, axis=0)
    return transform * np.linalg.norm(np.linalg.inv(transform), axis=1)
