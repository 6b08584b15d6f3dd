"""The linear maps from rows to scores and back."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS, FLOAT32, FLOAT64, Array, get_namespace
from longaxis._backends.block import Block
from longaxis._backends.config import get_config
from longaxis._backends.cpu.backend import CpuBackend
from longaxis._backends.cpu.kernels.sparse import matmat_csc
from longaxis._backends.threads import limit_blas_threads
from longaxis._core.result import PCAResult
from longaxis._data.inputs import Input, to_row_source
from longaxis._data.matrices import is_sparse
from longaxis._data.sources import ArraySource, MatrixInfo, RowSource
from longaxis.exceptions import InputError

MAX_SMALL_CELLS = 2**15
# Up to these sizes, one BLAS call takes less time than setting up blocks and kernels.
MAX_BLAS_CELLS, MAX_BLAS_FLOPS = 2**17, 2**22
# The error from subtracting the mean after the product, relative to the smallest score's spread.
MAX_IMPLICIT_MEAN_ERROR = {FLOAT32: 1e-4, FLOAT64: 1e-11}


class Projection(NamedTuple):
    """The fields of a `PCAResult` that map rows to scores."""

    mean: np.ndarray
    scale: np.ndarray | None
    components: np.ndarray
    variances: np.ndarray
    resolved: np.ndarray
    column_variances: np.ndarray
    whiten: bool

    @classmethod
    def from_result(cls, result: PCAResult) -> "Projection":
        return cls(
            result.mean,
            result.scale,
            result.components.astype(result.dtype, copy=False),
            result.variances,
            result.resolved,
            result.column_variances,
            result.whiten,
        )

    def compute_matrix(self) -> np.ndarray:
        """Return the matrix of shape (d, k) with scores = (row - mean) @ matrix."""
        matrix = self.components.T
        if self.scale is not None:
            matrix = matrix / self.scale[:, None]
        if self.whiten:
            matrix = matrix / np.sqrt(np.where(self.resolved, self.variances, np.inf), dtype=float)
        return matrix

    def try_transform_directly(self, x: Input) -> np.ndarray | None:
        """Return the scores of a small array or a CSC matrix, which need no row source.

        Returns None for any other input, and for invalid values, which `transform` reports.
        """
        if type(x) is np.ndarray and x.shape[1:] == self.mean.shape:
            return self._transform_small_array(x)
        if is_sparse(x) and x.format == "csc" and x.shape[1:] == self.mean.shape:
            return self._transform_csc(x)
        return None

    def _transform_small_array(self, x: np.ndarray) -> np.ndarray | None:
        if not 0 < x.size <= MAX_BLAS_CELLS or x.dtype.char not in "fd":
            return None
        if x.size <= MAX_SMALL_CELLS:
            z = x - self.mean
            if not math.isfinite(np.vdot(z, z)):
                return None
            scores = z @ self.compute_matrix()
            return scores.astype(FLOAT32) if x.itemsize == 4 == self.components.itemsize else scores
        shift, matrix, offset = self._prepare_operands(MatrixInfo(len(x), len(self.mean), x.dtype))
        if shift is not None or not 0 < x.size * len(offset) <= MAX_BLAS_FLOPS:
            return None
        with np.errstate(all="ignore"):
            scores = x @ matrix
            scores -= offset
            return scores if math.isfinite(scores[:, 0].sum()) else None

    def _transform_csc(self, x: Input) -> np.ndarray | None:
        """Multiply without the conversion to CSR, which costs more than the product."""
        (n, d), k = x.shape, len(self.components)
        if not (k and 0 < d <= x.nnz and x.dtype.char in "fd"):
            return None
        shift, matrix, offset = self._prepare_operands(MatrixInfo(n, d, x.dtype, nnz=x.nnz))
        if shift is not None:
            return None
        scores = np.empty((n, k), matrix.dtype)
        with np.errstate(all="ignore"):
            if x.nnz >= 16 * n:
                columns = to_row_source(x.T)
                parts = columns.map(lambda block: block.rmatmat(None, matrix[block.row_slice]))
                scores[...] = sum(parts, -offset)
            elif not (
                CpuBackend(get_config()).has_kernels and matmat_csc(x, matrix, offset, scores)
            ):
                return None
            return scores if math.isfinite(scores[:, 0].sum()) else None

    def transform(self, source: RowSource) -> Array:
        """Return the scores, as an array of the input's library and device."""
        info = source.info
        if isinstance(source, ArraySource) and type(source.values) is np.ndarray:
            scores = None if info.device else self._transform_small_array(source.values)
            if scores is not None:
                return info.to_output_device(scores)
        return _multiply_rows(source, *self._prepare_operands(info))

    def _prepare_operands(
        self, info: MatrixInfo
    ) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        """Return the shift, matrix and offset with scores = (X - shift) @ matrix - offset."""
        dtype = np.result_type(info.dtype, self.components.dtype)
        if self.scale is not None and self.scale.min() < 1e-30:
            # The inverse of such a scale may overflow float32.
            dtype = FLOAT64
        deviations = np.sqrt(self.variances, dtype=float)
        max_implicit_mean = max(
            2 * deviations.max(initial=0) / math.sqrt(len(self.mean)),
            MAX_IMPLICIT_MEAN_ERROR[dtype] / (16 * EPS[dtype]) * deviations.min(initial=np.inf),
        )
        is_large = np.abs(self.mean) > max_implicit_mean * (1 if self.scale is None else self.scale)
        if info.nnz is not None:
            # Only a nearly dense column has a mean far beyond its standard deviation.
            is_large &= np.abs(self.mean) > 4 * np.sqrt(self.column_variances)
        shift, remainder = None, self.mean
        if is_large.any():
            shift = info.round_shift(np.where(is_large | (info.nnz is None), remainder, 0), dtype)
            remainder = remainder - shift
        matrix = self.compute_matrix().astype(dtype, copy=False)
        with limit_blas_threads() if matrix.size > MAX_SMALL_CELLS else nullcontext():
            return shift, matrix, remainder.astype(dtype) @ matrix

    def inverse_transform(self, scores: Input) -> Array:
        """Return the rows that have these scores."""
        k, d = self.components.shape
        if k == 0 and np.shape(scores)[1:] == (0,):
            return np.tile(self.mean, (len(scores), 1)).astype(self.components.dtype)
        # scikit-learn accepts a single row of scores as a 1-D array.
        if isinstance(scores, np.ndarray | list) and len(scores) and np.ndim(scores[0]) == 0:
            return self.inverse_transform(np.reshape(scores, (1, -1)))[0]
        matrix = self.components if self.scale is None else self.components * self.scale
        if self.whiten:
            matrix = matrix * np.sqrt(self.variances, dtype=float)[:, None]
        source = to_row_source(scores, output_column_count=d)
        if source.info.n_columns != k:
            raise InputError(
                f"Got {source.info.n_columns} columns of scores for {k} components.",
                "Pass the output of transform.",
            )
        dtype = np.result_type(source.info.dtype, self.components.dtype)
        return _multiply_rows(
            source, None, matrix.astype(dtype, copy=False), -self.mean.astype(dtype)
        )


def _multiply_rows(
    source: RowSource, shift: np.ndarray | None, matrix: np.ndarray, offset: np.ndarray
) -> Array:
    def multiply_block(block: Block, out: Array = None) -> Array:
        result = block.matmat(shift, matrix, offset, out)
        # A NaN or an infinity anywhere in a row reaches every entry of its product.
        if not (matrix.shape[1] and math.isfinite(get_namespace(result).sum(result[:, 0]))):
            block.check_finite()
        return result

    # With a single worker, the threads of BLAS compete with nothing.
    is_serial = source.thread_count == 1 and source.info.is_random_access
    with nullcontext() if is_serial else limit_blas_threads(), np.errstate(all="ignore"):
        return source.map_rows(multiply_block, matrix.shape[1], matrix.dtype)
