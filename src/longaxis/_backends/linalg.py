"""Factorizations that stay accurate when columns differ widely in scale, on any backend."""

import functools
from collections.abc import Iterable

import numpy as np

from longaxis._backends.arrays import (
    FLOAT64,
    Array,
    astype,
    concatenate,
    convert_like,
    sum_column_squares,
    to_host,
)
from longaxis._backends.protocols import Backend, Eigenpairs


def normalize_diagonal(matrix: Array, diagonal: np.ndarray) -> Array:
    """Divide rows and columns by the square roots of `diagonal`, where it is positive."""
    norms = convert_like(np.sqrt(np.where(diagonal > 0, diagonal, 1)), matrix)
    return matrix / norms / norms[:, None]


def compute_square_root(backend: Backend, matrix: Array, diagonal: np.ndarray) -> Array:
    """Return F with FᵀF = matrix. Each column's error is relative to its entry of `diagonal`."""
    normalized = normalize_diagonal(matrix, diagonal)
    if (root := backend.cholesky(normalized)) is None:
        values, vectors = backend.eigh(normalized, lambda _: len(matrix))
        root = (vectors * convert_like(np.sqrt(values), vectors)).T
    return root * convert_like(np.sqrt(np.maximum(diagonal, 0)), root)


def compute_graded_eigenpairs(backend: Backend, matrix: Array, diagonal: np.ndarray) -> Eigenpairs:
    """Eigendecompose through the SVD of a factor, which halves the digits lost in small values."""
    return backend.svd(compute_square_root(backend, matrix, diagonal), len)


def orthonormalize(backend: Backend, vectors: Array, basis: Array = None) -> Array:
    """Return orthonormal columns that span `vectors` and are orthogonal to `basis`.

    Random columns replace those that are linearly dependent.
    """
    template = vectors if basis is None else basis
    for attempt in range(16):
        if basis is not None:
            vectors = convert_like(vectors, basis)
            squares = sum_column_squares(vectors)
            vectors = vectors - backend.matmat(basis, backend.rmatmat(basis, vectors))
        vectors = astype(vectors, FLOAT64)
        gram = to_host(vectors.T @ vectors)
        norms = np.sqrt(gram.diagonal() if basis is None else squares)
        norms = np.where(norms > 0, norms, 1)
        values, rotation = np.linalg.eigh(gram / norms / norms[:, None])
        coefficients = rotation / np.sqrt(np.maximum(values, 1e-14)) / norms[:, None]
        if values[0] > 0.1:
            # The polar factor: of all orthonormal bases, the nearest to the given columns.
            coefficients = convert_like(coefficients @ rotation.T, vectors)
            return convert_like(vectors @ coefficients, template)
        vectors = vectors @ convert_like(coefficients, vectors)
        if attempt >= 2 and (dependent_count := int((values < 1e-8).sum())):
            noise = np.random.default_rng(attempt).standard_normal((len(vectors), dependent_count))
            vectors[:, :dependent_count] = convert_like(noise, vectors)
    raise np.linalg.LinAlgError("Orthonormalization did not converge in 16 iterations.")


def extend_basis(backend: Backend, basis: Array, count: int) -> Array:
    """Return `count` more orthonormal columns, near the coordinate axes that `basis` uses least."""
    vectors = np.zeros((len(basis), count))
    vectors[sum_column_squares(basis.T).argsort(kind="stable")[:count], np.arange(count)] = 1
    return orthonormalize(backend, vectors, basis)


def reduce_to_r_factor(backend: Backend, matrices: Iterable[Array]) -> Array:
    """Return few rows with the same AᵀA as the stacked `matrices`, by blockwise Householder QR."""

    def compress_rows(matrix: Array) -> Array:
        return matrix if len(matrix) < 2 * matrix.shape[1] else backend.qr(matrix)

    return functools.reduce(
        lambda top, bottom: compress_rows(concatenate([top, bottom])), map(compress_rows, matrices)
    )
