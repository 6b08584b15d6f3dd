"""A matrix whose columns are separate arrays, as in a data frame."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from longaxis._backends.cpu.kernels.abi import COLUMN_DTYPES
from longaxis._backends.cpu.kernels.loader import call_kernel, get_dtype_code, get_target


class ColumnMatrix:
    """A lazy matrix that is sliced like an array and copied when NumPy converts it.

    A frame's own conversion reacquires the GIL after each column, which stalls other workers.
    """

    def __init__(self, arrays: list[np.ndarray], dtype: np.dtype) -> None:
        self.arrays, self.dtype = arrays, dtype
        self.rows, self.columns = range(len(arrays[0])), range(len(arrays))
        descriptors = defaultdict(list)
        for j, column in enumerate(arrays):
            stride = column.strides[0] // column.itemsize
            descriptors[column.dtype].append((j, column.ctypes.data, stride))
        # For each dtype, a row of (column index, address, stride in elements) per column.
        self._descriptors = {key: np.array(rows, np.int64) for key, rows in descriptors.items()}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def __getitem__(self, key: slice | tuple[slice, slice] | np.ndarray) -> Self | np.ndarray:
        """Return a view for slices of step 1, and a copy for an array of row indices."""
        if isinstance(key, np.ndarray):
            indices = key + self.rows.start
            return np.array([self.arrays[j][indices] for j in self.columns], self.dtype).T
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        view = copy.copy(self)
        view.rows, view.columns = self.rows[rows], self.columns[columns]
        return view

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        (n, d), first_row, first_column = self.shape, self.rows.start, self.columns.start
        out = np.empty((d, n), self.dtype)
        for column_dtype, descriptors in self._descriptors.items():
            start, stop = descriptors[:, 0].searchsorted([first_column, first_column + d])
            selected = descriptors[start:stop]
            signature = get_dtype_code(column_dtype), get_dtype_code(self.dtype)
            if signature in COLUMN_DTYPES and get_target():
                like = np.empty(0, column_dtype)
                call_kernel(
                    "gather_columns", like, selected, first_row, n, first_column, out.ravel()
                )
            else:
                for j in selected[:, 0].tolist():
                    out[j - first_column] = self.arrays[j][first_row : first_row + n]
        return out.T


def create_column_matrix(columns: Iterable[np.ndarray], dtype: np.dtype) -> ColumnMatrix | None:
    """Return a `ColumnMatrix`, or None at the first column that cannot be read in place."""
    arrays = []
    for column in columns:
        is_numeric = column.dtype.char in "fd?bBhHiIlLqQ" and column.dtype.isnative
        if not (is_numeric and column.flags.aligned) or column.strides[0] % column.itemsize:
            return None
        arrays.append(column)
    matrix_dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    return ColumnMatrix(arrays, matrix_dtype) if arrays else None
