"""Block Lanczos with full reorthogonalization and thick restarts."""

import math
from collections.abc import Callable

import numpy as np

from longaxis._backends.arrays import (
    FLOAT64,
    Array,
    astype,
    convert_like,
    create_zeros,
    sum_column_squares,
)
from longaxis._backends.linalg import orthonormalize
from longaxis._backends.protocols import Backend, CountFunction
from longaxis._solvers.criteria import EigenResult
from longaxis._solvers.error_bounds import estimate_ritz_errors

# Maps the Ritz values to the error and residual allowed in each requested pair, or to None if more
# values are needed to tell.
type ToleranceFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray] | None]

# In fewer steps, a single eigenvalue just above a flat spectrum could be missed.
MIN_ITERATIONS = 5


class LanczosBasis:
    """An orthonormal basis Q, and T = QᵀAQ for all of it but the newest block.

    Q stays orthogonal to the `locked` vectors, which are stored in front of it. Its columns before
    `multiplied` have been multiplied by A. The newest block ends at `end`, and is coupled only to
    the columns from `coupled` on.
    """

    def __init__(
        self,
        backend: Backend,
        matmat: Callable[[Array], Array],
        locked: Array,
        block_size: int,
        seed: int,
    ) -> None:
        self.backend, self.matmat, self.seed = backend, matmat, seed
        self.order, self.locked_count = locked.shape
        self.q, self.t = locked, backend.asarray(np.zeros((0, 0)))
        self.coupled = self.multiplied = self.end = 0
        self._append_block(self._create_random_block(block_size))

    def _create_random_block(self, column_count: int) -> Array:
        generator = np.random.default_rng([self.seed, self.locked_count, self.end])
        return self.backend.asarray(generator.uniform(-1, 1, (self.order, column_count)))

    def _get_columns(self, start: int, stop: int) -> Array:
        return self.q[:, self.locked_count + start : self.locked_count + stop]

    def _append_block(self, block: Array) -> None:
        used = self.locked_count + self.end
        if block.shape[1] >= self.order - used:
            block = self._create_random_block(self.order - used)
        end = self.end + block.shape[1]
        if end > len(self.t):
            capacity = min(max(2 * end, 256), self.order - self.locked_count)
            q = create_zeros((self.locked_count + capacity, self.order), self.q).T
            t = create_zeros((capacity, capacity), self.t)
            q[:, :used], t[: len(self.t), : len(self.t)] = self.q[:, :used], self.t
            self.q, self.t = q, t
        if block.shape[1]:
            block = orthonormalize(self.backend, block)
            self._get_columns(self.end, end)[...] = orthonormalize(
                self.backend, block, self.q[:, :used]
            )
        self.end = end

    def run_step(self) -> None:
        newest, coupled = slice(self.multiplied, self.end), slice(self.coupled, self.end)
        block = self._get_columns(self.multiplied, self.end)
        image = convert_like(self.matmat(block), block)
        projected = self.backend.rmatmat(block, image)
        self.t[newest, newest] = (projected + projected.T) / 2
        coefficients = convert_like(self.t[coupled, newest], block)
        image = image - self.backend.matmat(self._get_columns(self.coupled, self.end), coefficients)
        self.coupled, self.multiplied = self.multiplied, self.end
        self._append_block(image)
        coupling = self.backend.rmatmat(self._get_columns(self.multiplied, self.end), image)
        self.t[self.multiplied : self.end, newest] = coupling
        self.t[newest, self.multiplied : self.end] = coupling.T

    def _compute_coupling(self, coefficients: Array) -> Array:
        return self.t[self.multiplied : self.end, : self.multiplied] @ coefficients

    def solve_projected(self, get_count: CountFunction) -> tuple[np.ndarray, Array, np.ndarray]:
        """Return the leading Ritz values, their coefficients in the basis, and their residuals."""
        projected = self.t[: self.multiplied, : self.multiplied]
        values, coefficients = self.backend.eigh(projected, get_count)
        return (
            values,
            coefficients,
            np.sqrt(sum_column_squares(self._compute_coupling(coefficients))),
        )

    def compute_vectors(self, coefficients: Array) -> Array:
        basis = self._get_columns(0, self.multiplied)
        return self.backend.matmat(basis, convert_like(coefficients, basis))

    def restart(self, values: np.ndarray, coefficients: Array) -> None:
        """Shrink the basis to these Ritz vectors and the newest block."""
        count, end = len(values), len(values) + self.end - self.multiplied
        coupling = astype(self._compute_coupling(coefficients), FLOAT64)
        self._get_columns(0, count)[...] = self.compute_vectors(coefficients)
        self._get_columns(count, end)[...] = self._get_columns(self.multiplied, self.end)
        self.t[...] = 0
        self.t[np.diag_indices(count)] = convert_like(values, self.t)
        self.t[count:end, :count], self.t[:count, count:end] = coupling, coupling.T
        self.coupled, self.multiplied, self.end = 0, count, end


def compute_ritz_pairs(
    backend: Backend,
    matmat: Callable[[Array], Array],
    locked: Array,
    block_size: int,
    get_tolerances: ToleranceFunction,
    max_iterations: float,
    min_count: int,
    seed: int,
) -> EigenResult | None:
    """Return the leading eigenpairs orthogonal to `locked`, in its dtype.

    Returns None once convergence is predicted to take `max_iterations` more steps. Convergence is
    first checked when the basis has `min_count` vectors.
    """

    def get_restart_size(count: int) -> int:
        return count + max(count // 2, 4 * block_size)

    def get_ritz_count(values: np.ndarray) -> int:
        tolerances = get_tolerances(values)
        return max(len(values), get_restart_size(len(tolerances[0] if tolerances else values)))

    basis = LanczosBasis(backend, matmat, locked, block_size, seed)
    step, next_check, last_check = 0, MIN_ITERATIONS + min_count // block_size, (0, math.inf)
    while step < 3 * max_iterations:
        basis.run_step()
        step += 1
        is_exhausted = basis.multiplied == basis.end
        if step < next_check and not is_exhausted:
            continue
        values, coefficients, residuals = basis.solve_projected(get_ritz_count)
        tolerances = get_tolerances(values)
        if tolerances is None and not is_exhausted:
            next_check = step + max(2, step // 3)
            continue
        max_errors, max_residuals = tolerances or (np.ones(len(values)),) * 2
        count = len(max_errors)
        errors, residuals = estimate_ritz_errors(values, residuals, count), residuals[:count]
        error_ratio = max((residuals / max_residuals).max(), np.sqrt(errors / max_errors).max())
        if error_ratio <= 1:
            values, widths = values[:count], 8 * residuals + max_errors
            if is_exhausted or not _may_miss_duplicates(values, block_size, max_errors[-1], widths):
                vectors = basis.compute_vectors(coefficients[:, :count])
                return EigenResult(values, vectors, errors, residuals, "measured residuals")
            arguments = 2 * block_size, get_tolerances, max_iterations / 2, min_count, seed
            return compute_ritz_pairs(backend, matmat, locked, *arguments)
        # The Chebyshev estimate is too low early on, and too high once the Ritz values spread.
        margin = 0.6 if step <= 2 * MIN_ITERATIONS + min_count // block_size else 1.3
        if _estimate_steps(values[count - 1 :], block_size, error_ratio) > margin * max_iterations:
            return None
        size = get_restart_size(count)
        is_large = basis.multiplied >= size + max(count, 12 * block_size)
        if is_large and basis.end + block_size < basis.order:
            basis.restart(values[:size], coefficients[:, :size])
        next_check = step + _get_check_interval(step, error_ratio, *last_check)
        last_check = step, error_ratio
    return None


def _get_check_interval(step: int, error_ratio: float, last_step: int, last_ratio: float) -> int:
    """Convergence accelerates, so wait for only 60% of the steps that the last rate predicts."""
    rate = math.log(last_ratio / error_ratio) / (step - last_step)
    max_interval = min(12, max(2, step // 3))
    if not 0 < rate < math.inf:
        return max_interval
    return max(1, min(max_interval, round(0.6 * math.log(error_ratio) / rate)))


def _estimate_steps(values: np.ndarray, block_size: int, error_ratio: float) -> float:
    """Apply Chebyshev's bound to the gap between values[0] and the value one block below it."""
    if len(values) <= block_size or values[block_size] <= 0:
        return 0
    gap = values[0] / values[block_size] - 1 + 1e-4
    return math.log(error_ratio) / (2 * math.asinh(math.sqrt(gap)))


def _may_miss_duplicates(
    values: np.ndarray, block_size: int, max_error: float, widths: np.ndarray
) -> bool:
    """A block of b vectors finds at most b copies of a repeated eigenvalue."""
    window_count = len(values) - block_size
    if window_count <= 0:
        return False
    max_widths = np.lib.stride_tricks.sliding_window_view(widths[:-1], block_size).max(axis=1)
    is_cluster = values[:window_count] - values[block_size - 1 : -1] <= max_widths
    return bool((is_cluster & (values[:window_count] - values[-1] > max_error)).any())
