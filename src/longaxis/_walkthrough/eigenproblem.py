"""The eigenproblem of a 2 x 2 or 3 x 3 covariance matrix, solved as in a textbook.

Values are `Fraction`s wherever they are rational and short, and floats elsewhere. Arrays have
dtype object, so that one elimination routine serves both.
"""

import math
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import numpy as np

type Number = Fraction | float

MAX_EXACT_ROW_COUNT = 1000
# Longer fractions are harder to read than decimals.
MAX_DENOMINATOR, MAX_NUMERATOR = 10**4, 10**9
# For elimination on orthonormal rows, and relative to an eigenvalue when comparing it with another.
TOLERANCE = 1e-11


class Eigenspace(NamedTuple):
    """The solutions of (λI - C) v = 0 for one distinct eigenvalue."""

    eigenvalue: Number
    indices: list[int]
    """The components that have this eigenvalue."""
    equations: np.ndarray
    """The nonzero rows of the reduced row echelon form of λI - C."""
    vectors: np.ndarray
    """An orthogonal basis, one vector per row, not normalized."""

    @property
    def unit_vectors(self) -> np.ndarray:
        vectors = self.vectors.astype(float)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Eigenproblem(NamedTuple):
    """A covariance matrix, its characteristic polynomial and its eigenspaces."""

    covariance: np.ndarray
    polynomial: list[Number]
    """The coefficients of det(λI - C), highest power first."""
    eigenvalues: list[Number]
    irrational_factor: list[Number]
    """`polynomial` divided by λ - r for each rational root r."""
    eigenspaces: list[Eigenspace]

    @property
    def is_exact(self) -> bool:
        return isinstance(self.covariance[0, 0], Fraction)


def compute_exact_covariance(data: np.ndarray, ddof: float, scale: bool) -> np.ndarray | None:
    """Return C as fractions, or None if an entry is irrational or too long to read."""
    if len(data) > MAX_EXACT_ROW_COUNT:
        return None
    # The shortest decimal that rounds to a float is the number that the user wrote.
    values = np.array([[Fraction(repr(value)) for value in row] for row in data.tolist()])
    centered = values - values.sum(axis=0) / len(values)
    covariance = centered.T @ centered / (len(values) - Fraction(str(ddof)))
    if scale:
        variances = covariance.diagonal().copy()
        for (i, j), entry in np.ndenumerate(covariance):
            if entry:
                squared = entry * entry / (variances[i] * variances[j])
                root = Fraction(math.isqrt(squared.numerator), math.isqrt(squared.denominator))
                if root * root != squared:
                    return None
                covariance[i, j] = root if entry > 0 else -root
    denominator = _get_common_denominator(covariance)
    is_short = denominator <= MAX_DENOMINATOR and covariance.trace() * denominator <= MAX_NUMERATOR
    return covariance if is_short else None


def solve_eigenproblem(
    covariance: np.ndarray, eigenvalues: np.ndarray, components: np.ndarray
) -> Eigenproblem:
    """Derive the textbook solution that corresponds to a numerical one.

    `covariance` holds fractions or floats. The eigenvector of a simple eigenvalue gets the sign
    that it has in `components`.
    """
    size = len(covariance)
    if len(components) < size:
        # Two rows in three dimensions yield only two components.
        eigenvalues = np.append(eigenvalues, 0)
        components = np.vstack([components, np.cross(*components)])
    roots: list[Number] = eigenvalues.tolist()
    if covariance.dtype == object:
        polynomial = _compute_characteristic_polynomial(covariance)
        roots, factor = _find_rational_roots(polynomial, roots, _get_common_denominator(covariance))
    else:
        polynomial = factor = np.poly(eigenvalues).tolist()
    groups: list[list[int]] = [[0]]
    for index in range(1, size):
        if math.fabs(roots[index - 1] - roots[index]) <= TOLERANCE * roots[index]:
            groups[-1].append(index)
        else:
            groups.append([index])
    eigenspaces = [_solve_eigenspace(covariance, roots[g[0]], g, components) for g in groups]
    return Eigenproblem(covariance, polynomial, roots, factor, eigenspaces)


def subtract_from_eigenvalue(eigenvalue: Number, covariance: np.ndarray) -> np.ndarray:
    """Return λI - C."""
    return eigenvalue * np.eye(len(covariance), dtype=object) - covariance


def _get_common_denominator(fractions: np.ndarray) -> int:
    return math.lcm(*(value.denominator for value in fractions.flat))


def _compute_characteristic_polynomial(c: np.ndarray) -> list[Number]:
    minors = [c[i, i] * c[j, j] - c[i, j] ** 2 for i, j in combinations(range(len(c)), 2)]
    coefficients = [Fraction(1), -c.trace(), sum(minors)]
    return coefficients if len(c) == 2 else [*coefficients, -c[0] @ np.cross(c[1], c[2])]


def _find_rational_roots(
    polynomial: list[Number], estimates: list[Number], denominator: int
) -> tuple[list[Number], list[Number]]:
    """Replace each rational root by its fraction. Also return the deflated polynomial."""
    roots = []
    for estimate in estimates:
        # `denominator` x C is an integer matrix, so its rational eigenvalues are integers.
        candidate = Fraction(round(estimate * denominator), denominator)
        quotient = [polynomial[0]]
        for coefficient in polynomial[1:]:
            quotient.append(coefficient + candidate * quotient[-1])
        is_root = (
            quotient.pop() == 0 and math.fabs(candidate - estimate) <= TOLERANCE * estimates[0]
        )
        polynomial = quotient if is_root else polynomial
        roots.append(candidate if is_root else estimate)
    return roots, polynomial


def _solve_eigenspace(
    covariance: np.ndarray, eigenvalue: Number, indices: list[int], components: np.ndarray
) -> Eigenspace:
    is_exact = isinstance(eigenvalue, Fraction)
    if is_exact:
        equations = _reduce_rows(subtract_from_eigenvalue(eigenvalue, covariance), 0)
    else:
        # The other eigenvectors span the row space of λI - C, and are well conditioned.
        equations = _reduce_rows(np.delete(components, indices, axis=0).astype(object), TOLERANCE)
    pivots = (equations != 0).argmax(axis=1)
    vectors: list[np.ndarray] = []
    for free in np.delete(np.arange(len(covariance)), pivots):
        vector = np.full(len(covariance), Fraction(0))
        vector[free] = Fraction(1)
        vector[pivots] = -equations[:, free]
        for previous in vectors:
            vector = vector - previous * (previous @ vector) / (previous @ previous)
        if is_exact:
            vector *= _get_common_denominator(vector)
            vector /= math.gcd(*map(int, vector))
        orientation = vector @ components[indices[0]] if len(indices) == 1 else max(vector, key=abs)
        vectors.append(vector if orientation > 0 else -vector)
    return Eigenspace(eigenvalue, indices, equations, np.array(vectors))


def _reduce_rows(matrix: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the nonzero rows of the reduced row echelon form, by Gauss-Jordan elimination."""
    rank = 0
    for column in range(matrix.shape[1]):
        matrix[abs(matrix) <= tolerance] *= 0
        if matrix[rank:, column].any():
            pivot = rank + int(np.abs(matrix[rank:, column]).argmax())
            matrix[[rank, pivot]] = matrix[[pivot, rank]]
            row = matrix[rank] / matrix[rank, column]
            matrix -= np.outer(matrix[:, column], row)
            matrix[rank] = row
            rank += 1
    matrix[abs(matrix) <= tolerance] *= 0
    return matrix[:rank]
