"""What a solver is asked for, what it returns, and how the two are compared."""

import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS, FLOAT32, FLOAT64, Array, concatenate

# The relative error of a singular value, and the relative residual of a component.
DEFAULT_TOLERANCES = {FLOAT64: (1e-8, 1e-6), FLOAT32: (1e-4, 1e-3)}


def count_components_for_fraction(ratios: np.ndarray, fraction: float) -> int:
    """Return the fewest components whose variance ratios sum to more than `fraction`.

    This is scikit-learn's rule. If all of them sum to no more, the result is len(ratios).
    """
    return min(int(np.cumsum(ratios).searchsorted(fraction, side="right")) + 1, len(ratios))


class EigenResult(NamedTuple):
    """Eigenpairs of a scatter matrix in descending order, with an error estimate for each."""

    eigenvalues: np.ndarray
    eigenvectors: Array
    """One column for each eigenvalue."""
    errors: np.ndarray
    """Of the eigenvalues."""
    residuals: np.ndarray
    method: str
    """How the estimates were obtained."""
    discarded_sum: float | None = None
    """The sum of the remaining eigenvalues, if it is known accurately."""

    def select_pairs(self, index: slice | np.ndarray) -> "EigenResult":
        values, vectors = self.eigenvalues[index], self.eigenvectors[:, index]
        return EigenResult(values, vectors, self.errors[index], self.residuals[index], self.method)

    def truncate(self, count: int) -> "EigenResult":
        if count >= len(self.eigenvalues):
            return self
        discarded = self.discarded_sum
        if discarded is not None:
            discarded += float(self.eigenvalues[count:].sum())
        return self.select_pairs(slice(count))._replace(discarded_sum=discarded)

    def truncate_conservatively(self, count: int) -> "EigenResult":
        """Truncate, allowing that a discarded eigenvalue may in fact belong among the kept ones."""
        if count >= len(self.eigenvalues):
            return self
        upper_bound = (self.eigenvalues[count:] + self.errors[count:]).max()
        return self.truncate(count).widen_error_bounds(upper_bound)

    def widen_error_bounds(self, missed_eigenvalue: float) -> "EigenResult":
        """Return the errors that hold if an eigenvalue this large has been missed."""
        return self._replace(errors=np.maximum(self.errors, missed_eigenvalue - self.eigenvalues))

    def merge(self, other: "EigenResult") -> "EigenResult":
        """Return the pairs of both in order, with the `method` and `discarded_sum` of `other`."""
        merged = EigenResult(
            np.concatenate([self.eigenvalues, other.eigenvalues]),
            concatenate([self.eigenvectors, other.eigenvectors], axis=1),
            np.concatenate([self.errors, other.errors]),
            np.concatenate([self.residuals, other.residuals]),
            other.method,
        )
        order = np.argsort(-merged.eigenvalues, kind="stable")
        return merged.select_pairs(order)._replace(discarded_sum=other.discarded_sum)

    def get_singular_value_errors(self) -> np.ndarray:
        values, errors = self.eigenvalues, self.errors
        slopes = np.sqrt(values) + np.sqrt(np.maximum(values - errors, 0))
        return errors / np.maximum(slopes, np.sqrt(errors) + 1e-300)


def create_empty_result(vectors: Array, method: str) -> EigenResult:
    """Return a result without pairs. `vectors` has shape (d, 0)."""
    return EigenResult(np.empty(0), vectors, np.empty(0), np.empty(0), method)


class ConvergenceCriteria(NamedTuple):
    """How many eigenpairs are requested, and how accurately."""

    n_components: int | None
    """None if `variance_fraction` decides."""
    variance_fraction: float
    max_components: int
    tol: float
    dtype: np.dtype
    """Of the data, which selects the default tolerances."""
    trace: float
    divisor: float

    def get_count(self, eigenvalues: np.ndarray) -> int:
        """Return the number of pairs to find: more than are given, if those are too few."""
        if self.n_components is not None:
            return self.n_components
        # Rounded as the reported ratios are, in case the fraction is one of their sums.
        ratios = eigenvalues / self.divisor / (self.trace / self.divisor or 1)
        count = count_components_for_fraction(np.append(ratios, np.inf), self.variance_fraction)
        return min(count, self.max_components)

    def get_tolerances(
        self, eigenvalues: np.ndarray, largest: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the allowed eigenvalue errors and residuals, given the `largest` eigenvalue."""
        (value_tol, residual_tol), floor = DEFAULT_TOLERANCES[self.dtype], 100 * EPS[self.dtype]
        roots = np.sqrt(eigenvalues)
        steps = max(value_tol, self.tol) * roots + floor * math.sqrt(largest)
        residuals = max(residual_tol, self.tol) * eigenvalues + floor * largest
        return steps * np.maximum(2 * roots - steps, steps), residuals

    def compute_error_ratios(self, result: EigenResult) -> np.ndarray:
        """Return each pair's estimated error over the allowed one."""
        errors, residuals = self.get_tolerances(result.eigenvalues, result.eigenvalues[0])
        return np.maximum(result.errors / errors, result.residuals / residuals)

    def is_satisfied(self, result: EigenResult) -> bool:
        (value_tol, residual_tol), smallest = DEFAULT_TOLERANCES[self.dtype], result.eigenvalues[-1]
        return bool(
            (
                result.errors.max() < value_tol * smallest
                and result.residuals.max() < residual_tol * smallest
            )
            or self.compute_error_ratios(result).max() <= 1
        )
