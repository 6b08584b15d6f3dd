"""Estimates of the errors from rounding and from incomplete convergence."""

import math
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS64, Array, convert_like, sum_column_squares, to_host
from longaxis._backends.protocols import BACKWARD_ERROR_FACTOR
from longaxis._data.moments import CrossProduct
from longaxis._solvers.criteria import EigenResult


def estimate_svd_errors(eigenvalues: np.ndarray, eps: float, largest: float) -> np.ndarray:
    """Return the errors of eigenvalues that are squares of stably computed singular values."""
    step = BACKWARD_ERROR_FACTOR * eps * math.sqrt(largest)
    return step * (2 * np.sqrt(eigenvalues) + step)


def estimate_ritz_errors(ritz_values: np.ndarray, residuals: np.ndarray, count: int) -> np.ndarray:
    """Return min(r, r² / gap) for the first `count` Ritz values, with the gap to the next one."""
    if len(ritz_values) <= count:
        return residuals
    gaps, r = ritz_values[:count] - (ritz_values[count] + residuals[count]), residuals[:count]
    return r * r / np.maximum(gaps, r + 1e-300)


class RoundingErrorModel(NamedTuple):
    """The rounding error E of an explicitly formed scatter or Gram matrix.

    No residual against that matrix can reveal E, so it is bounded from the magnitudes of the
    summed terms. Errors that are coherent across entries are a few rounding units. The others may
    be many, since adding the same number repeatedly rounds the same way each time.
    """

    diagonal: np.ndarray
    """Before centering."""
    norm: float
    eps: float
    step_squares: np.ndarray | None

    @classmethod
    def from_cross_product(cls, product: CrossProduct) -> "RoundingErrorModel":
        matrix, cancellation, eps, steps = product
        norm = math.sqrt(sum_column_squares(matrix.T).sum()) + cancellation.sum()
        steps = steps if steps is not None and steps.any() else None
        return cls(np.abs(to_host(matrix.diagonal())) + cancellation, norm, eps, steps)

    @classmethod
    def from_matrix(cls, matrix: Array) -> "RoundingErrorModel":
        """Model a matrix of float64 products of centered values."""
        return cls.from_cross_product(CrossProduct(matrix, np.zeros(len(matrix))))

    def estimate_pair_errors(
        self, eigenvalues: np.ndarray, eigenvectors: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return estimates of vᵀEv and ‖Ev‖ for each pair."""
        magnitudes, trace, steps = abs(eigenvectors), self.diagonal.sum(), self.step_squares
        coherent = to_host(convert_like(np.sqrt(self.diagonal), magnitudes) @ magnitudes)
        magnitudes *= magnitudes
        incoherent = to_host(convert_like(self.diagonal, magnitudes) @ magnitudes)
        errors = self._bound_quadratic_form(coherent, incoherent)
        residuals = self.eps * 4 * np.minimum(self.norm, coherent * math.sqrt(trace))
        residuals = np.maximum(errors, residuals)
        if steps is not None:
            # Stochastic rounding adds to Z a matrix N of independent errors with a standard
            # deviation of at most half a step. Ev = ZᵀNv + NᵀZv, each bounded at six deviations.
            noise = np.sqrt(to_host(convert_like(steps, magnitudes) @ magnitudes)) / 2
            roots = np.sqrt(eigenvalues + errors)
            errors = errors + 12 * noise * roots
            residuals += noise * (math.sqrt(trace) + 6 * math.sqrt(self.norm))
            residuals += roots * (math.sqrt(steps.sum()) / 2 + 3 * math.sqrt(steps.max()))
        return errors, residuals

    def estimate_complement_error(self, result: EigenResult) -> float:
        """Return the largest vᵀEv of a direction that is orthogonal to the result's vectors."""
        free_squares = np.maximum(1 - sum_column_squares(result.eigenvectors.T), 0)
        smallest, diagonal = result.eigenvalues[-1], self.diagonal
        incoherent = min(
            diagonal.max(), smallest + np.maximum(diagonal - smallest, 0) @ free_squares
        )
        return float(self._bound_quadratic_form(np.sqrt(diagonal * free_squares).sum(), incoherent))

    def _bound_quadratic_form(self, coherent: np.ndarray, incoherent: np.ndarray) -> np.ndarray:
        """Bound vᵀEv from Σ |v| √diagonal and Σ v² diagonal."""
        return self.eps * (4 * np.minimum(self.norm, coherent**2) + 64 * incoherent)

    def create_result(
        self,
        eigenvalues: np.ndarray,
        eigenvectors: Array,
        errors: np.ndarray | float = 0,
        residuals: np.ndarray | float = 0,
    ) -> EigenResult:
        """Add the rounding of forming and of solving to the `errors` and `residuals` of pairs."""
        rounding_errors, rounding_residuals = self.estimate_pair_errors(eigenvalues, eigenvectors)
        solver_error = BACKWARD_ERROR_FACTOR * EPS64 * eigenvalues[0]
        return EigenResult(
            eigenvalues,
            eigenvectors,
            rounding_errors + solver_error + errors,
            rounding_residuals + solver_error + residuals,
            "bound on the rounding error",
        )
