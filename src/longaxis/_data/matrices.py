"""Conversion and validation of one in-memory matrix, from any library."""

import math
import sys

import numpy as np

from longaxis._backends.arrays import FLOAT64, Matrix, is_array_api_array, to_host
from longaxis._backends.block import Labels, format_cell_location
from longaxis._backends.config import get_config
from longaxis._backends.devices import convert_device_array, get_storage_dtype
from longaxis._data.columns import select_columns
from longaxis._data.frames import convert_frame, is_frame
from longaxis._data.sources import MatrixInfo
from longaxis.exceptions import InputError, NonNumericError


def is_sparse(data: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(data)


def convert_matrix(data: Matrix, min_row_count: int = 1) -> tuple[Matrix, MatrixInfo]:
    """Return values that a block can hold, validated in everything but finiteness."""
    labels = nnz = device = output_device = None
    if type(data) is not np.ndarray:
        if is_array_api_array(data):
            # A sparse tensor becomes a SciPy matrix, which its GPU still multiplies.
            is_cuda = getattr(data, "is_cuda", False)
            data, output_device = convert_device_array(data)
            device = output_device if is_cuda or is_array_api_array(data) else None
        elif is_frame(data):
            data, labels = convert_frame(data, get_config().min_lazy_cells)
        elif not is_sparse(data):
            data = _convert_to_array(data)
        if is_sparse(data) and data.ndim == 2:
            data = _convert_to_csr(data)
            nnz = data.nnz
    shape = tuple(data.shape)
    if len(shape) != 2 or shape[0] < min_row_count or not shape[1]:
        raise _make_shape_error(shape, min_row_count)
    dtype = data.dtype if device is None else get_storage_dtype(data)
    if dtype.kind not in "fiub":
        data, dtype = _parse_numbers(data, dtype, labels), FLOAT64
    is_lazy = labels is not None and nnz is None and not isinstance(data, np.ndarray)
    return data, MatrixInfo(
        shape[0], shape[1], dtype, labels, nnz, device, output_device, True, True, is_lazy
    )


def convert_batch(batch: Matrix, expected: MatrixInfo) -> Matrix:
    """Convert one batch of a larger matrix, whose columns, precision and device it must share."""
    values, info = convert_matrix(batch, min_row_count=0)
    if info.labels != expected.labels and info.labels and expected.labels:
        values, info = convert_matrix(select_columns(batch, expected.labels, allow_extra=False), 0)
    if info.n_columns != expected.n_columns:
        raise InputError(
            f"The batch has {info.n_columns} columns, not the expected {expected.n_columns}.",
            "Give every batch the same columns.",
        )
    is_lossless = expected.dtype == FLOAT64 or np.can_cast(
        info.storage_dtype, expected.storage_dtype
    )
    if info.n_rows and not is_lossless:
        raise InputError(
            f"The batch holds {info.storage_dtype}, not the expected {expected.storage_dtype}.",
            "Convert the batches to one dtype.",
        )
    if info.nnz is not None and expected.nnz is None:
        return values.toarray()
    return to_host(values) if is_array_api_array(values) and expected.device is None else values


def _convert_to_csr(matrix: Matrix) -> Matrix:
    import scipy.sparse as sp

    # SciPy validates indices only in some constructors. Its conversions and the kernels would
    # write outside their buffers.
    if not _has_valid_indices(matrix):
        raise InputError(
            f"The sparse matrix has indices outside its shape {matrix.shape}.",
            "Count the indices from 0, and make indptr nondecreasing.",
        )
    matrix = sp.csr_array(matrix)
    if matrix.dtype.char == "?" and not matrix.has_canonical_format:
        # A true value that is stored twice would count twice in a product.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    # Rounding to float64 distorts only a column that has such values in every row.
    is_int64 = matrix.dtype.kind in "iu" and matrix.dtype.itemsize == 8
    if is_int64 and (np.abs(matrix.data[: matrix.indptr[:2].max()], dtype=float) > 2.0**53).any():
        raise InputError(
            "The sparse matrix has integers beyond 2⁵³, which float64 would round.",
            "Subtract a baseline from those columns, or pass a dense array.",
        )
    return matrix.astype(FLOAT64) if matrix.dtype.char == "g" else matrix


def _has_valid_indices(matrix: Matrix) -> bool:
    def is_in_range(indices: np.ndarray, limit: int) -> bool:
        return not indices.size or indices.view(f"u{indices.itemsize}").max() < limit

    if matrix.format == "coo":
        return all(map(is_in_range, matrix.coords, matrix.shape))
    if not hasattr(matrix, "indptr"):
        return True
    n, d = np.floor_divide(matrix.shape, getattr(matrix, "blocksize", 1))
    major, minor = (d, n) if matrix.format == "csc" else (n, d)
    indptr = matrix.indptr
    return (
        len(indptr) == major + 1
        and indptr[0] == 0
        and indptr[-1] <= min(len(matrix.indices), len(matrix.data))
        and not (indptr[1:] < indptr[:-1]).any()
        and is_in_range(matrix.indices[: indptr[-1]], minor)
    )


def _convert_to_array(data: Matrix) -> np.ndarray:
    if isinstance(data, list | tuple) and data and hasattr(type(data[0]), "filled"):
        data = np.ma.vstack(data)
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        return fill_masked(data)
    try:
        return np.asarray(data)
    except ValueError as error:
        lengths = [math.prod(np.shape(row)) for row in data]
        for index, length in enumerate(lengths):
            if length != lengths[0]:
                raise InputError(
                    f"Row {index} (counted from 0) has {length} values, and the first has "
                    f"{lengths[0]}.",
                    "Give every row the same columns.",
                ) from error
        raise


def fill_masked(array: np.ndarray) -> np.ndarray:
    """Return a plain array with NaN in place of each masked value."""
    if not np.ma.is_masked(array):
        return np.asarray(array)
    return np.ma.filled(array.astype(array.dtype if array.dtype.kind in "fcO" else FLOAT64), np.nan)


def _make_shape_error(shape: tuple[int, ...], min_row_count: int) -> InputError:
    if len(shape) != 2:
        return InputError(
            f"Expected a 2D table of rows and columns, got shape {shape}.",
            "Reshape your data: X.reshape(1, -1) is one row, X.reshape(-1, 1) is one column, and "
            "X.reshape(len(X), -1) flattens each image.",
        )
    # scikit-learn's estimator checks match this wording.
    count, noun, minimum = (shape[0], "sample", min_row_count) if shape[1] else (0, "feature", 1)
    return InputError(
        f"The input has {count} {noun}(s) (shape={shape}) while a minimum of {minimum} is required."
    )


def _parse_numbers(array: np.ndarray, dtype: np.dtype, labels: Labels | None) -> np.ndarray:
    if dtype.kind == "c":
        raise InputError(
            "Complex data not supported.", "Pass the real and imaginary parts as columns."
        )
    if dtype.kind not in "OUST":
        raise NonNumericError(f"The input holds {dtype}, not numbers.", "Convert it first.")
    try:
        return array.astype(FLOAT64)
    except (TypeError, ValueError):
        for (row, column), value in np.ndenumerate(array):
            try:
                float("nan" if value is None else value)
            except (TypeError, ValueError) as error:
                raise NonNumericError(
                    f"The value is not a number ({error}).",
                    "Correct it, or drop the column.",
                    location=format_cell_location(row, column, labels),
                    value=value,
                ) from None
        raise
