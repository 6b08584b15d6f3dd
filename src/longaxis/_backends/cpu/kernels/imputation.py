"""Estimate missing values from a PCA model, by conjugate gradients on each row."""

import numpy as np

from longaxis._backends.cpu.kernels.abi import IMPUTATION_TOLERANCE
from longaxis._backends.cpu.kernels.buffers import FLOAT64
from longaxis._backends.cpu.kernels.loader import call_kernel, get_target
from longaxis._backends.threads import get_thread_count, map_in_order

MIN_THREADED_FLOPS = 2**21
# NumPy solves this many cells at a time, so that its temporaries stay in the cache.
BATCH_CELLS = 2**15


class MissingIndices:
    """The positions of a table's missing values, in row-major order."""

    def __init__(self, mask: np.ndarray) -> None:
        self.flat_indices = np.flatnonzero(mask)
        self.rows, self.columns = np.divmod(self.flat_indices, mask.shape[1])
        # As in CSR, but for only the rows that have a missing value.
        self._indptr = np.flatnonzero(np.diff(self.rows, prepend=-1, append=len(mask)))

    def estimate_values(
        self,
        table: np.ndarray,
        mean: np.ndarray,
        scale: np.ndarray,
        components: np.ndarray,
        shrinkage: np.ndarray,
    ) -> np.ndarray:
        """Return the values at which each missing entry equals its shrunk reconstruction.

        For each standardized row z, this solves z + m = (z + m) Vᵀ diag(shrinkage) V on the
        missing entries, for a correction m that is zero elsewhere. `table` is float64 and holds
        the starting values. Dividing by `scale` must bring the rows near 1.
        """
        (k, d), row_count = components.shape, len(self._indptr) - 1
        mean, factor, loadings, shrinkage = (
            np.ascontiguousarray(x, FLOAT64) for x in (mean, 1 / scale, components.T, shrinkage)
        )
        flat_table, corrections = table.ravel(), np.zeros(len(self.flat_indices))
        max_iter = 4 * k + 10

        def solve_with_kernel(worker: int) -> None:
            start, stop = (row_count * i // worker_count for i in (worker, worker + 1))
            indices = self._indptr[start : stop + 1], self.rows, self.columns
            model = mean, factor, loadings.ravel(), shrinkage
            workspace = *np.empty((3, d)), np.empty(k)
            call_kernel(
                "solve_missing", flat_table, *indices, *model, max_iter, *workspace, corrections
            )

        if get_target():
            flops = (row_count * d + 4 * len(corrections)) * (k + 1)
            worker_count = 1 if flops < MIN_THREADED_FLOPS else get_thread_count()
            list(map_in_order(solve_with_kernel, range(worker_count), worker_count))
        else:
            batch_rows = max(BATCH_CELLS // d, 16)
            for start in range(0, row_count, batch_rows):
                indptr = self._indptr[start : start + batch_rows + 1]
                entries = slice(indptr[0], indptr[-1])
                positions = (
                    np.arange(len(indptr) - 1).repeat(np.diff(indptr)),
                    self.columns[entries],
                )
                z = (table[self.rows[indptr[:-1]]] - mean) * factor
                mask = np.zeros(z.shape)
                mask[positions] = 1
                solution = _solve_batch(z, mask, loadings, shrinkage, max_iter)
                corrections[entries] = solution[positions]
        return flat_table[self.flat_indices] + corrections * scale[self.columns]


def _solve_batch(
    z: np.ndarray, mask: np.ndarray, loadings: np.ndarray, shrinkage: np.ndarray, max_iter: int
) -> np.ndarray:
    """Run the iteration of `source.imputation` on all rows of `z` at once. `mask` is 0 or 1."""
    reconstruction = (loadings * shrinkage).T
    corrections, active_rows = np.zeros(z.shape), np.arange(len(z))
    direction = residual = (z @ loadings @ reconstruction - z) * mask
    residual_norms = np.vecdot(residual, residual)
    limits = IMPUTATION_TOLERANCE**2 * np.vecdot(z, z)
    for _ in range(max_iter):
        if not (is_active := residual_norms > limits).all():
            if not is_active.any():
                break
            active_rows, mask, direction, residual, residual_norms, limits = (
                x[is_active]
                for x in (active_rows, mask, direction, residual, residual_norms, limits)
            )
        product = direction - direction @ loadings @ reconstruction * mask
        steps = (residual_norms / np.vecdot(direction, product))[:, None]
        corrections[active_rows] += steps * direction
        residual = residual - steps * product
        previous_norms, residual_norms = residual_norms, np.vecdot(residual, residual)
        direction = residual + (residual_norms / previous_norms)[:, None] * direction
    return corrections
