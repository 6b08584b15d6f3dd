"""Statistics that describe a PCA and its input, as functions of arrays."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import betaincc, chdtrc

CONFIDENCE_LEVEL = 0.95
# Eigenvalues or composite scores with a smaller relative difference are equal.
TIE_TOLERANCE = 1e-9
ZERO_SUM_TOLERANCE = 1e-7
MIN_ORDERED_COLUMNS = 5
_POSITION_PATTERN = re.compile(r"(\D*?)(-?\d+(?:[.,]\d+)?)\s*(\D*|cm-1)")
_UNIT_DAYS = {"d": 1, "w": 7, "m": 365 / 12, "y": 365, "天": 1, "周": 7, "月": 365 / 12, "年": 365}


class Adequacy(NamedTuple):
    """The Kaiser-Meyer-Olkin (KMO) measure and Bartlett's test of sphericity.

    Attributes
    ----------
    kmo : float
        The overall measure of sampling adequacy, from 0 to 1.
    kmo_by_column : ndarray of shape (n_features,)
        The measure of each column.
    chi_square : float
        Bartlett's statistic. NaN for a matrix without `n_samples`.
    degrees_of_freedom : int
        ``n_features * (n_features - 1) / 2``.
    p_value : float
        For the hypothesis that all columns are uncorrelated.

    Examples
    --------
    >>> import longaxis
    >>> table = {"a": [1, 2, 3, 5, 8], "b": [2, 1, 4, 4, 9], "c": [1, 3, 2, 6, 7]}
    >>> longaxis.analyze(table).adequacy.degrees_of_freedom
    3
    """

    kmo: float
    kmo_by_column: np.ndarray
    chi_square: float
    degrees_of_freedom: int
    p_value: float


def compute_adequacy(correlations: np.ndarray, n_samples: float) -> Adequacy | None:
    """Compute KMO and Bartlett's test from a correlation matrix. Return None if it is singular."""
    d = len(correlations)
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    if eigenvalues[0] <= 1e-12 * eigenvalues[-1]:
        return None
    inverse = eigenvectors / eigenvalues @ eigenvectors.T
    partial = inverse / np.sqrt(np.outer(inverse.diagonal(), inverse.diagonal()))
    # The offset gives exactly uncorrelated columns the limit of the ratio, 1/2.
    shared, unique = (
        np.square(matrix * (1 - np.eye(d))).sum(axis=0) + 1e-24
        for matrix in (correlations, partial)
    )
    statistic = -(n_samples - 1 - (2 * d + 5) / 6) * np.log(eigenvalues).sum()
    chi_square, degrees_of_freedom = float(np.maximum(statistic, 0)), d * (d - 1) // 2
    kmo = float(shared.sum() / (shared + unique).sum())
    p_value = float(chdtrc(degrees_of_freedom, chi_square))
    return Adequacy(kmo, shared / (shared + unique), chi_square, degrees_of_freedom, p_value)


def correlate_with_scores(
    column: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weighted correlation of `column` with each score, over its observed rows."""
    is_observed = ~np.isnan(column) & (weights > 0)
    if not (is_observed.any() and np.ptp(column[is_observed])):
        return np.full(scores.shape[1], np.nan)
    stacked = np.column_stack([column[is_observed], scores[is_observed]])
    covariance = np.cov(stacked.T, aweights=weights[is_observed], ddof=0)
    deviations = np.sqrt(covariance.diagonal())
    with np.errstate(invalid="ignore"):
        return covariance[0, 1:] / deviations[0] / deviations[1:]


class Categories(NamedTuple):
    """The levels of a categorical column, in natural sort order."""

    names: list[str]
    codes: np.ndarray
    """Shape (n,): each row's index into `names`, or -1 if it has no label."""


def factorize_labels(labels: pl.Series) -> Categories:
    """Encode text labels, sorted such that "site 2" precedes "site 10"."""
    # Integer codes that were stored as floats read as "1.0".
    labels = labels.str.replace(r"^(-?\d+)\.0$", "$1").replace("", None)
    levels = labels.drop_nulls().unique().sort()
    numbers = levels.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        names = sorted(levels, key=lambda name: re.sub("[0-9]+", lambda m: m[0].zfill(20), name))
    else:
        names = levels.gather(numbers.arg_sort()).to_list()
    codes = labels.cast(pl.Enum(names)).to_physical().cast(pl.Int64).fill_null(-1)
    return Categories(names, codes.to_numpy())


class GroupStatistics(NamedTuple):
    """The scores of the rows in each category of one column."""

    sizes: np.ndarray
    """Shape (groups,): sums of weights."""
    centroids: np.ndarray
    """Shape (groups, components)."""
    v_tests: np.ndarray
    """The centroids, in standard errors of a random sample of the same size."""
    eta_squared: np.ndarray
    """Shape (components,): the fraction of the variance that lies between the groups."""
    p_values: np.ndarray
    """Shape (components,): of the one-way ANOVA F test."""


def compute_group_statistics(
    categories: Categories, scores: np.ndarray, weights: np.ndarray, n_samples: float
) -> GroupStatistics:
    """Compare the groups with each other. Rows without a label are ignored."""
    samples_per_weight = n_samples / weights.sum()
    weights = np.where(categories.codes < 0, 0, weights)

    def sum_by_group(column: np.ndarray | float) -> np.ndarray:
        return np.bincount(categories.codes + 1, column * weights, len(categories.names) + 1)[1:]

    sizes, total = sum_by_group(1.0)[:, None], weights.sum()
    n, fractions = total * samples_per_weight, sizes / (total or 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        center = weights @ scores / total
        variances = weights @ np.square(scores - center) / total
        centroids = np.column_stack([sum_by_group(column) for column in scores.T]) / sizes
        errors = np.sqrt(variances * (1 - fractions) / fractions / (n - 1))
        v_tests = (centroids - center) / np.where(errors > 0, errors, np.nan)
        between = np.nansum(fractions * np.square(centroids - center), axis=0)
        eta_squared = np.nan_to_num(between / variances)
    count = np.count_nonzero(sizes)
    p_values = betaincc((count - 1) / 2, (n - count) / 2, eta_squared.clip(0, 1))
    return GroupStatistics(sizes[:, 0], centroids, v_tests, eta_squared, p_values)


def compute_ellipses(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the 95% confidence ellipse of the mean and the 95% prediction ellipse of a point.

    Both are from Hotelling's T². `points` has shape (n, 2) with n >= 3, and the result has shape
    (2, vertices, 2).
    """
    n = max(weights.sum(), len(points))
    covariance = np.cov(points.T, aweights=weights, ddof=0) * n / (n - 1)
    variances, axes = np.linalg.eigh(covariance)
    # The quantile of T² with 2 and n - 1 degrees of freedom has a closed form.
    t2 = (n - 1) * ((1 - CONFIDENCE_LEVEL) ** (-2 / (n - 2)) - 1)
    angles = np.linspace(0, 2 * np.pi, 49)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    outline = circle * np.sqrt(t2 * variances.clip(0)) @ axes.T
    factors = np.sqrt([1 / n, 1 + 1 / n])[:, None, None]
    return np.average(points, axis=0, weights=weights) + factors * outline


class CompositeScore(NamedTuple):
    """The variance-weighted mean of the oriented components."""

    signs: np.ndarray
    """Shape (d,): -1 for the negated columns, and 1 for the others."""
    component_weights: np.ndarray
    """Shape (k,): the score is ``scores @ component_weights``. 0 for an omitted component."""
    weights: np.ndarray
    """Shape (d,): of the columns after negation. Their absolute values sum to 1."""


def compute_composite_score(
    components: np.ndarray, variances: np.ndarray, signs: np.ndarray
) -> CompositeScore | None:
    """Orient and weight the components (k, d). Return None if none can be oriented."""
    sums = components @ signs
    orientations, total_variance = np.zeros(len(variances)), 0.0
    # Components of equal variance have no unique basis. The basis in which only one has a nonzero
    # sum is the same for every column order.
    breaks = np.flatnonzero(-np.diff(variances) > TIE_TOLERANCE * variances[:1]) + 1
    for block in np.split(np.arange(len(variances)), breaks):
        if (norm := np.linalg.norm(sums[block])) > ZERO_SUM_TOLERANCE * len(signs) ** 0.5:
            orientations[block] = sums[block] / norm
            total_variance += variances[block[0]]
    if not total_variance:
        return None
    component_weights = orientations * variances / total_variance
    coefficients = component_weights @ components * signs
    return CompositeScore(signs, component_weights, coefficients / np.abs(coefficients).sum())


def rank_descending(values: np.ndarray) -> np.ndarray:
    """Return 1 for the largest value. Values equal up to rounding share the best rank."""
    tolerance = TIE_TOLERANCE * np.abs(values).max(initial=0)
    return np.searchsorted(np.sort(-values), -values - tolerance) + 1


def compute_autocorrelations(
    values: np.ndarray, row_indices: np.ndarray, group_codes: np.ndarray
) -> np.ndarray:
    """Return each column's lag-1 autocorrelation along `row_indices`, pooled within groups."""
    products, squares = np.zeros((2, values.shape[1]))
    order = np.argsort(group_codes, kind="stable")
    for rows in np.split(row_indices[order], np.flatnonzero(np.diff(group_codes[order])) + 1):
        centered = values[rows]
        centered -= centered.mean(axis=0)
        products += np.einsum("ij,ij->j", centered[1:], centered[:-1])
        squares += np.einsum("ij,ij->j", centered, centered)
    return products / np.where(squares > 0, squares, np.inf)


def parse_column_positions(names: Sequence[str]) -> np.ndarray | None:
    """Return the numbers in names such as "410 nm" or "3M", "1Y", if strictly monotonic."""
    matches = [match for name in names if (match := _POSITION_PATTERN.fullmatch(name))]
    if len(matches) < max(len(names), MIN_ORDERED_COLUMNS) or len({m[1] for m in matches}) > 1:
        return None
    positions = np.array([float(match[2].replace(",", ".")) for match in matches])
    if len({match[3] for match in matches}) > 1:
        units = (match[3].removeprefix("个").lstrip("-_")[:1].lower() for match in matches)
        positions *= [_UNIT_DAYS.get(unit, np.nan) / 365 for unit in units]
    steps = np.diff(positions)
    return positions if (steps > 0).all() or (steps < 0).all() else None
