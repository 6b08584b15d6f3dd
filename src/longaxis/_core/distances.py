"""Distances of rows from a PCA: Hotelling's T² within the components, and Q orthogonal to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from longaxis._backends.arrays import to_dense
from longaxis._core.result import PCAResult

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Matrix = np.ndarray | csr_array

# A chunk and its temporaries fit in the L2 cache.
CHUNK_CELLS = 2**15
MIN_CHUNK_ROWS = 64
# Up to this width, one product with a full basis is faster than projecting and subtracting.
MAX_FULL_BASIS_COLUMNS = 64
MAX_LEADING_COLUMNS = 3
# A further column is leading only if it contributes this fraction of what the first one does.
MIN_LEADING_FRACTION = 0.25
# If no column accounts for this fraction of the index's excess over 1, none is singled out.
MIN_EXCESS_FRACTION = 0.25
# The training range of a column, in standard deviations from its mean.
RANGE_DEVIATIONS = 6
# An incomplete row is not tested on a statistic with fewer degrees of freedom than this.
MIN_DEGREES_OF_FREEDOM = 0.05


class Contributions(NamedTuple):
    """Reconstruction-based contributions to the index T² / t2_limit + Q / q_limit of n rows."""

    fractions: np.ndarray
    """Shape (n, d): the fraction by which the index falls when that column alone is corrected."""
    deviations: np.ndarray
    """Shape (n, d): the value minus its correction, in the column's units."""
    shifts: np.ndarray
    """Shape (n, d): the value minus its training mean, in the column's units."""
    leading: np.ndarray
    """Shape (n, 3): column indices in order of selection, padded with -1."""
    leading_fractions: np.ndarray
    leading_deviations: np.ndarray
    """Shape (n, 3): as above, given that the earlier leading columns are corrected too."""


def iter_row_slices(row_count: int, cells_per_row: int) -> Iterator[slice]:
    """Split rows into chunks of about `CHUNK_CELLS` cells."""
    step = max(MIN_CHUNK_ROWS, CHUNK_CELLS // max(cells_per_row, 1))
    return (slice(start, start + step) for start in range(0, row_count, step))


class DistanceModel:
    """The operands that give T² and Q for the rows of one PCA.

    Components without variance are dropped, so a deviation along one counts in Q.
    """

    def __init__(self, result: PCAResult) -> None:
        self._result = result
        self.components = result.components[result.resolved]
        self.variances = result.variances[result.resolved]
        self.mean = result.mean
        self.scale = np.ones(len(self.mean)) if result.scale is None else result.scale
        k, d = self.components.shape
        self._deviations = np.sqrt(result.column_variances) / self.scale
        self._basis = None
        if d <= MAX_FULL_BASIS_COLUMNS or k == d:
            complement = np.linalg.svd(self.components)[2][k:] if k < d else np.empty((0, d))
            whitened = self.components / np.sqrt(self.variances)[:, None]
            self._basis = np.vstack([whitened, complement]) / self.scale
            self._selector = np.array([np.arange(d) < k, np.arange(d) >= k], float)

    def compute_distances(self, values: Matrix) -> np.ndarray:
        """Return T² and Q, shape (2, n). Q is 0 if the components span all the columns."""
        distances = np.empty((2, values.shape[0]))
        for rows in iter_row_slices(*values.shape):
            chunk = to_dense(values[rows])
            if self._basis is None:
                scores, residuals = self._project_rows(self._standardize_rows(chunk))
                distances[0, rows] = np.square(scores, out=scores) @ (1 / self.variances)
                distances[1, rows] = np.vecdot(residuals, residuals)
            else:
                # With one column per output row, NumPy's inner loops run over the long axis.
                centered = np.array(chunk.T, float, order="C")
                centered -= self.mean[:, None]
                coordinates = self._basis @ centered
                distances[:, rows] = self._selector @ np.square(coordinates, out=coordinates)
        return distances

    def compute_contributions(
        self, values: np.ndarray, limits: tuple[float, float], is_observed: np.ndarray | None = None
    ) -> Contributions:
        """Attribute each row's combined index to its observed columns (Alcala and Qin, 2009).

        The combined index is used because T² alone gives every column the same contribution if
        k = 1, as does Q if k = d - 1.
        """
        k, d = self.components.shape
        t2_weights = 1 / (self.variances * limits[0])
        q_weight = 1 / limits[1] if k < d and limits[1] else float(k < d)

        def apply_index_matrix(rows: np.ndarray) -> np.ndarray:
            scores, residuals = self._project_rows(rows)
            # The second projection removes the rounding error of the first.
            return (
                scores * t2_weights @ self.components + q_weight * self._project_rows(residuals)[1]
            )

        bound = 1e50 * math.sqrt(self._result.total_variance or 1)
        standardized = np.clip(self._standardize_rows(values), -bound, bound)
        shifts = standardized - self._standardize_rows(self._result.column_means)
        gradient = apply_index_matrix(standardized.copy())
        index = np.vecdot(gradient, standardized)[:, None]
        diagonal = t2_weights @ np.square(self.components) + q_weight * self._residual_diagonal
        if is_observed is not None:
            gradient, shifts = gradient * is_observed, shifts * is_observed
        deviations = gradient / diagonal
        falls = gradient * deviations
        leading, leading_falls, leading_deviations = self._select_forward(
            apply_index_matrix, gradient, diagonal, shifts
        )
        # When many columns move together, no single correction helps, and which one helps most
        # is noise. The leading columns are then those that moved most.
        if len(rows := np.flatnonzero(leading_falls[:, :1] < MIN_EXCESS_FRACTION * (index - 1))):
            squares = np.nan_to_num(np.square(shifts[rows] / self._deviations), posinf=0)
            columns = np.argsort(-squares, axis=1, kind="stable")[:, :MAX_LEADING_COLUMNS]
            largest, cells = (
                np.take_along_axis(squares, columns, 1),
                (rows, slice(columns.shape[1])),
            )
            largest *= largest > MIN_LEADING_FRACTION * largest[:, :1]
            leading[cells] = np.where(largest > 0, columns, -1)
            leading_falls[cells] = index[rows] * largest / squares.sum(axis=1, keepdims=True)
            leading_deviations[cells] = shifts[rows[:, None], columns]
        return Contributions(
            falls / index,
            deviations * self.scale,
            shifts * self.scale,
            leading,
            np.where(leading >= 0, leading_falls / index, 0),
            leading_deviations * self.scale[leading],
        )

    def _select_forward(
        self,
        apply_index_matrix: Callable[[np.ndarray], np.ndarray],
        gradient: np.ndarray,
        diagonal: np.ndarray,
        shifts: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Select each row's columns in turn, by the fall in the index given the earlier ones.

        A column that is only correlated with a faulty one is thus not selected. The method is a
        pivoted Cholesky factorization of the index matrix for each row.
        """
        shape, rows = (len(gradient), MAX_LEADING_COLUMNS), np.arange(len(gradient))
        leading, (falls, leading_deviations) = np.full(shape, -1), np.zeros((2, *shape))
        max_shifts = np.maximum(np.abs(shifts), RANGE_DEVIATIONS * self._deviations)
        pivots = np.where(gradient == 0, 0, diagonal)
        factors: list[np.ndarray] = []
        for step in range(MAX_LEADING_COLUMNS):
            deviations = np.where(pivots > 1e-9 * diagonal, gradient / pivots, 0)
            # When several columns fail together, moving a healthy one toward them also lowers the
            # index. Such a correction leaves the training range, and is selected last.
            priorities = gradient * deviations
            priorities[np.abs(shifts - deviations) > max_shifts] *= 1e-6
            cells = rows, priorities.argmax(axis=1)
            is_active = priorities[cells] > MIN_LEADING_FRACTION * falls[:, 0]
            is_active &= (leading[:, :step] >= 0).all(axis=1)
            leading[:, step] = np.where(is_active, cells[1], -1)
            falls[:, step] = np.where(is_active, priorities[cells], 0)
            leading_deviations[:, step] = deviations[cells]
            if step + 1 == MAX_LEADING_COLUMNS or not is_active.any():
                break
            columns, inverse = np.unique(cells[1], return_inverse=True)
            factor = apply_index_matrix(self._make_unit_rows(columns))[inverse]
            for earlier in factors:
                factor -= earlier * earlier[cells][:, None]
            pivot_roots = np.sqrt(pivots[cells])[:, None]
            factors.append(factor := factor / pivot_roots)
            gradient = gradient - factor * (gradient[cells][:, None] / pivot_roots)
            pivots -= np.square(factor)
        return leading, falls, leading_deviations

    def complete_rows(
        self, values: np.ndarray, limits: tuple[float, float], alpha: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Impute rows that each have some NaN, and derive limits for their observed columns.

        Missing values get their conditional mean under probabilistic PCA. T² and Q of a row so
        completed are weighted sums of χ² variables, whose quantiles at level `alpha` follow from
        two moments (Box, 1954). `limits` are scaled by the ratio of those quantiles to the
        quantiles for a complete row.

        Returns the completed rows, shape (n, d), and their limits, shape (2, n).
        """
        from scipy.special import chdtri

        (k, d), is_missing = self.components.shape, np.isnan(values)
        noise_variance, noise_floor = self._noise_variances
        completed = np.where(is_missing, self.mean, values)
        missing_counts = is_missing.sum(axis=1)
        # The precision matrix times the noise variance is identity * I + Pᵀ diag(weights) P.
        identity, t2_weights = float(k < d), max(noise_variance, noise_floor) / self.variances
        weights = t2_weights - identity
        weighted_scores = self._standardize_rows(completed) @ self.components.T * weights
        traces = np.empty((2, len(values)))
        for m in np.unique(missing_counts).tolist():
            group = np.flatnonzero(missing_counts == m)
            for rows in (group[chunk] for chunk in iter_row_slices(len(group), m * k)):
                columns = np.nonzero(is_missing[rows])[1].reshape(-1, m)
                # The QR factorization reduces each row's system to order min(m, k).
                basis, factor = np.linalg.qr(self.components.T[columns])
                precision = factor * weights @ factor.mT + identity * np.eye(factor.shape[1])
                gradient = factor @ weighted_scores[rows, :, None]
                right_sides = np.concat([gradient, factor * t2_weights @ factor.mT], axis=2)
                solution = np.linalg.solve(precision, right_sides)
                estimates = -(basis @ solution[..., :1])[..., 0]
                completed[rows[:, None], columns] += estimates * self.scale[columns]
                # The eigenvalues of this matrix are the degrees of freedom that T² loses.
                loss = solution[..., 1:]
                traces[:, rows] = np.einsum("nii->n", loss), np.einsum("nij,nji->n", loss, loss)
        q_dof = d - k - missing_counts
        means = np.array([k - traces[0], q_dof + traces[0]])
        squares = np.array([k - 2 * traces[0] + traces[1], q_dof + traces[1]])
        quantiles = squares / means * chdtri(means**2 / squares, alpha)
        row_limits = quantiles * np.divide(limits, chdtri([k, d - k], alpha))[:, None]
        # Columns differ in residual variance, which probabilistic PCA ignores.
        residual_variances = np.array([self._residual_variances, self._residual_diagonal])
        observed = np.divide(*(residual_variances @ ~is_missing.T))
        ratios = observed / np.divide(*residual_variances.sum(axis=1))
        row_limits[1] *= np.where(np.isfinite(ratios), ratios, 1)
        row_limits[1] = np.fmax(row_limits[1], noise_floor * quantiles[1])
        return completed, np.where(means >= MIN_DEGREES_OF_FREEDOM, row_limits, np.inf)

    def _standardize_rows(self, values: np.ndarray) -> np.ndarray:
        standardized = np.asarray(values - self.mean, float)
        standardized /= self.scale
        return standardized

    def _project_rows(self, standardized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores, and the residuals, which overwrite `standardized`."""
        scores = standardized @ self.components.T
        standardized -= scores @ self.components
        return scores, standardized

    def _make_unit_rows(self, columns: np.ndarray) -> np.ndarray:
        return (columns[:, None] == np.arange(len(self.mean))).astype(float)

    @cached_property
    def _residual_diagonal(self) -> np.ndarray:
        """The diagonal of the projector onto the residual space."""
        diagonal = 1 - np.square(self.components).sum(axis=0)
        if len(self.components) == len(diagonal):
            return np.zeros_like(diagonal)
        # Entries near zero are recomputed without cancellation.
        columns = np.flatnonzero(diagonal < 1e-3)
        diagonal[columns] = np.square(self._project_rows(self._make_unit_rows(columns))[1]).sum(
            axis=1
        )
        return diagonal

    @cached_property
    def _residual_variances(self) -> np.ndarray:
        """The variance of each standardized column that the components do not explain."""
        result = self._result
        offsets = (result.column_means - self.mean) / self.scale
        totals = np.square(self._deviations) + np.square(offsets)
        residuals = totals - self.variances @ np.square(self.components)
        return np.clip(residuals, 0, self._residual_diagonal * result.discarded_variance)

    @cached_property
    def _noise_variances(self) -> tuple[float, float]:
        """The isotropic noise variance, and the smallest one that keeps imputation stable."""
        k, d = self.components.shape
        if k == d:
            return float(self.variances.min()), 0.0
        error = np.abs(self.components @ self.components.T - np.eye(k)).max(initial=0)
        floor = max(1e-13, 100 * error) * self.variances.max(initial=0)
        return self._result.discarded_variance / (d - k), float(floor)


def compute_distances(result: PCAResult, values: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return T² and Q of each row, each of shape (n,)."""
    t2, q = DistanceModel(result).compute_distances(values)
    return t2, q


def compute_sidak_alpha(alpha: float) -> float:
    """Return the level of each of two independent tests whose joint level is `alpha`."""
    return -math.expm1(math.log1p(-alpha) / 2)


def find_inliers(cube_roots: np.ndarray, n_deviations: float) -> np.ndarray:
    """Mask the cube roots of Q that exceed their median by at most `n_deviations` scaled MADs."""
    median = np.median(cube_roots)
    deviation = 1.4826 * np.median(np.abs(cube_roots - median))
    return cube_roots <= (
        median + n_deviations * deviation if deviation > 1e-6 * median else np.inf
    )
