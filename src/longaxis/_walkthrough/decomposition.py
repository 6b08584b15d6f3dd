"""The input table of `longaxis.steps` and each intermediate result of its PCA."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from longaxis._core.result import PCAResult
from longaxis._io.inference.roles import is_label_name
from longaxis._io.inference.schema import ROW_NAMES
from longaxis._io.table import CompleteCases, ExclusionReason, Table, read_complete_cases
from longaxis._walkthrough.eigenproblem import (
    Eigenproblem,
    compute_exact_covariance,
    solve_eigenproblem,
)

MAX_MATRIX_ORDER = 500
CHUNK_CELL_COUNT = 2**16
# In a table this short, 1, 2, 3, ... is as likely a variable as a row number.
MAX_EXERCISE_ROW_COUNT = 50
_AMBIGUOUS_REASONS = (ExclusionReason.ROW_NUMBER, ExclusionReason.BOOLEAN)
_VARIABLE_NAMES = ("level", "case")


class InputTable(NamedTuple):
    """A numeric table with its labels, and the decisions made in reading it."""

    values: np.ndarray
    features: list[str]
    row_labels: list[str]
    """From a column of unique text, or else the row numbers from 1."""
    ambiguous_features: list[str]
    """The features that the reader would exclude from a longer table as row labels."""
    excluded: Mapping[str, str]
    dropped_row_count: int


def read_input_table(table: Table, missing: Literal["raise", "drop"]) -> InputTable:
    """Read the complete rows. A short table keeps a column of consecutive integers."""
    cases = read_complete_cases(table, missing)
    values, features = cases.values, table.features
    ambiguous = _read_ambiguous_columns(table, cases)
    if ambiguous:
        columns = dict(zip(features, values.T, strict=True)) | ambiguous
        features = [name for name in table.column_names if name in columns]
        values = np.column_stack([columns[name] for name in features])
    excluded = {name: reason for name, reason in table.excluded.items() if name not in ambiguous}
    candidates = (
        cases.passthrough[name].fill_null("")
        for name, reason in excluded.items()
        if cases.passthrough is not None and reason != ExclusionReason.IGNORED
    )
    labels = next((c for c in candidates if c.is_unique().all()), map(str, cases.row_indices + 1))
    excluded.pop(ROW_NAMES, None)
    dropped_row_count = cases.total_row_count - len(values)
    return InputTable(values, features, list(labels), list(ambiguous), excluded, dropped_row_count)


def _read_ambiguous_columns(table: Table, cases: CompleteCases) -> dict[str, np.ndarray]:
    if cases.passthrough is None or cases.total_row_count > MAX_EXERCISE_ROW_COUNT:
        return {}
    columns = {
        name: cases.passthrough[name].cast(float, strict=False).to_numpy()
        for name, reason in table.excluded.items()
        if (reason in _AMBIGUOUS_REASONS and not is_label_name(name))
        or (reason in (*_AMBIGUOUS_REASONS, ExclusionReason.ID) and name.lower() in _VARIABLE_NAMES)
    }
    return {name: column for name, column in columns.items() if np.isfinite(column).all()}


class Decomposition:
    """The numbers of `longaxis.Steps`, which documents the attributes."""

    def __init__(self, table: InputTable, result: PCAResult, n_components: int) -> None:
        self.table, self.n_components, self.ddof = table, n_components, result.ddof
        self.features, self.data = table.features, table.values
        self.mean, self.scale = result.mean, result.scale
        self.centered = (self.data - self.mean) / (1 if self.scale is None else self.scale)
        self.total_variance, self.components = result.total_variance, result.components.copy()
        self.eigenvalues = np.where(result.resolved, result.variances, 0.0)
        self.shares = self.eigenvalues / self.total_variance
        self.eigenproblem = self._solve_eigenproblem()
        for space in self.eigenproblem.eigenspaces if self.eigenproblem else ():
            if len(space.indices) > 1:
                # Any orthonormal basis of the eigenspace is valid, so P uses the derived one.
                rows = self.components[space.indices[0] : space.indices[-1] + 1]
                rows[:] = space.unit_vectors[: len(rows)]
        self.scores = self.centered @ self.components.T
        self.scores[:, ~result.resolved] = 0

    def _solve_eigenproblem(self) -> Eigenproblem | None:
        # The bounds keep the determinant, a product of three variances, within float range.
        if len(self.features) not in (2, 3) or not 1e-80 < self.total_variance < 1e80:
            return None
        covariance = self.compute_covariance(len(self.features))
        exact = compute_exact_covariance(self.data, self.ddof, self.scale is not None)
        # They differ if the decimal digits of the data exceed the precision of its floats.
        if exact is not None and np.allclose(exact.astype(float), covariance, 1e-12, 1e-14):
            covariance = exact
        return solve_eigenproblem(covariance, self.eigenvalues, self.components)

    @property
    def divisor(self) -> float:
        """n - ddof."""
        return len(self.data) - self.ddof

    def compute_covariance(self, order: int) -> np.ndarray:
        """Return the leading `order` rows and columns of C, with rounding noise set to zero."""
        columns = self.centered[:, :order]
        covariance = columns.T @ columns / self.divisor
        deviations = np.sqrt(covariance.diagonal())
        covariance[np.abs(covariance) < 1e-14 * np.outer(deviations, deviations)] = 0
        return covariance

    @cached_property
    def covariance(self) -> np.ndarray | None:
        """C, of shape (d, d), or None if d exceeds 500."""
        order = len(self.features)
        return self.compute_covariance(order) if order <= MAX_MATRIX_ORDER else None

    @cached_property
    def diagonalized(self) -> np.ndarray:
        """P C Pᵀ for at most 500 components. Its diagonal holds the eigenvalues."""
        components = self.components[:MAX_MATRIX_ORDER]
        if self.covariance is not None:
            return components @ self.covariance @ components.T
        scores = self.centered @ components.T
        return scores.T @ scores / self.divisor

    @property
    def reduced(self) -> np.ndarray:
        """The first k columns of `scores`."""
        return self.scores[:, : self.n_components]

    @cached_property
    def reconstruction(self) -> np.ndarray:
        """The table reconstructed from `reduced`, in its original units. Shape (n, d)."""
        return self.reconstruct_rows(slice(None))

    def reconstruct_rows(self, rows: slice) -> np.ndarray:
        """Return `reconstruction[rows]` without computing the other rows."""
        centered = self.reduced[rows] @ self.components[: self.n_components]
        return centered * (1 if self.scale is None else self.scale) + self.mean

    @property
    def variance_kept(self) -> float:
        """The fraction of the variance that the first k components explain."""
        return min(1.0, float(self.shares[: self.n_components].sum()))

    @cached_property
    def variance_lost(self) -> float:
        """The sum of the squared residuals of Z, divided by n - ddof."""
        components = self.components[: self.n_components]
        step = CHUNK_CELL_COUNT // len(self.features) + 1
        chunks = (slice(start, start + step) for start in range(0, len(self.data), step))
        residuals = (self.centered[rows] - self.reduced[rows] @ components for rows in chunks)
        return float(sum(np.vdot(residual, residual) for residual in residuals) / self.divisor)
