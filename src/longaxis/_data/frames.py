"""pandas, polars and Arrow tables as matrices, without a copy of the whole table."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from longaxis._backends.arrays import FLOAT32, FLOAT64, Matrix
from longaxis._backends.cpu.kernels.columns import create_column_matrix
from longaxis.exceptions import InputError

# A pandas, polars, Arrow or narwhals table or column. None of these libraries is required.
type Frame = Any
type ColumnDtype = Any

_INTEGER_TYPES = {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64, 128)}
_FLOAT_TYPES = {"Float16", "Float32", "Float64"}
_FLOAT32_SAFE_TYPES = {"Float16", "Float32", "Int8", "Int16", "UInt8", "UInt16", "Boolean"}
_NON_NUMERIC_TYPES = {"Date", "Datetime", "Duration", "Time", "List", "Array", "Struct"}


class LazyFrameMatrix:
    """A table that slices like an array, and is converted when NumPy asks for its values."""

    def __init__(self, frame: Frame, dtype: np.dtype) -> None:
        self.frame, self.dtype, self.shape = frame, dtype, frame.shape

    def __getitem__(self, key: object) -> "LazyFrameMatrix":
        indexer = self.frame.iloc if is_pandas(self.frame) else self.frame
        return LazyFrameMatrix(indexer[key], self.dtype)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        dtype = dtype or self.dtype
        if not is_pandas(self.frame):
            return np.asarray(self.frame.to_numpy(), dtype)
        try:
            return self.frame.to_numpy(dtype)
        except (TypeError, ValueError):
            return self.frame.to_numpy(dtype, na_value=np.nan)


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns") and hasattr(data, "shape")


def is_pandas(data: object) -> bool:
    return hasattr(type(data), "iloc")


def convert_frame(frame: Frame, min_lazy_cells: int) -> tuple[Matrix, list[Hashable]]:
    """Return the values, as an array if that is free or cheap, and the column labels."""
    if type(frame).__name__ == "RecordBatch":
        frame = sys.modules["pyarrow"].table(frame)
    native_frame = frame
    if is_pandas(frame):
        labels, dtypes = frame.columns.tolist(), frame.dtypes.tolist()
        dtype = _get_pandas_dtype(frame, distinct_dtypes := set(dtypes))
        has_sparse_columns = dtype and any(map(_is_sparse_dtype, distinct_dtypes))
        if dtype and has_sparse_columns and 2 * sum(map(_is_sparse_dtype, dtypes)) > len(dtypes):
            return _convert_to_csc(frame, dtype), labels
        has_int64 = any(t.kind in "iu" and getattr(t, "itemsize", 8) == 8 for t in distinct_dtypes)
    else:
        if not hasattr(frame, "n_chunks"):
            import narwhals

            frame = narwhals.from_native(frame, eager_only=True)
        labels = frame.columns
        dtypes = frame.dtypes if frame is native_frame else frame.collect_schema().dtypes()
        type_names = {dtype_class.__name__ for dtype_class in set(map(type, dtypes))}
        dtype = _get_polars_dtype(frame, dtypes, type_names)
        has_int64 = not type_names.isdisjoint(("Int64", "UInt64", "Int128", "UInt128"))
        if "Int128" in type_names or "UInt128" in type_names:
            frame = native_frame = _narrow_int128(frame, labels, dtypes)
    if not labels:
        return np.empty(frame.shape), labels
    if dtype is None:
        return frame.to_numpy(), labels
    values: Matrix
    (n, d), matrix = frame.shape, LazyFrameMatrix(frame, dtype)
    # Viewing each column takes microseconds, which short columns do not repay.
    if not n or n * d < min_lazy_cells * (16 if n < 2**13 else 1) or _is_view(matrix):
        values = np.asarray(matrix)
    else:
        arrays = (column.to_numpy() for column in _get_contiguous_columns(native_frame))
        values = create_column_matrix(arrays, dtype) or matrix
    if n and has_int64 and dtype == FLOAT64 and _has_rounded_spread(values):
        return _convert_to_long_double(frame, labels), labels
    return values, labels


def _narrow_int128(frame: Frame, labels: list[Hashable], dtypes: list[ColumnDtype]) -> Frame:
    """NumPy has no 128-bit integers, so cast them to Int64 if they fit and to Float64 if not."""
    library = sys.modules[type(frame).__module__.partition(".")[0]]
    targets = {}
    for label, dtype in zip(labels, dtypes, strict=True):
        if "128" in type(dtype).__name__:
            extremes = frame[label].min() or 0, frame[label].max() or 0
            targets[label] = library.Int64 if max(map(abs, extremes)) < 2**63 else library.Float64
    return frame.with_columns(frame[label].cast(target) for label, target in targets.items())


def _has_rounded_spread(values: Matrix) -> bool:
    """Return whether a column lies beyond 2⁵³ and varies so little that float64 distorts it."""
    first, last = np.asarray(values[np.array([0, values.shape[0] - 1])])
    magnitudes, differences = np.fmax(np.abs(first), np.abs(last)), np.abs(first - last)
    return bool(((magnitudes >= 2.0**53) & ~(differences > 2.0**44)).any())


def _convert_to_long_double(frame: Frame, labels: list[Hashable]) -> np.ndarray:
    if np.finfo(np.longdouble).nmant < 63:
        raise InputError(
            "The frame has integers beyond 2⁵³, which float64 would round.",
            "Subtract a baseline from those columns.",
        )
    dtype = np.dtype(np.longdouble)
    columns = _get_contiguous_columns(frame) if is_pandas(frame) else [frame[c] for c in labels]
    return np.array([np.asarray(LazyFrameMatrix(column, dtype)) for column in columns]).T


def _is_sparse_dtype(dtype: ColumnDtype) -> bool:
    fill_value = getattr(dtype, "fill_value", None)
    return isinstance(fill_value, int | float | np.generic) and fill_value == 0


def _convert_to_csc(frame: Frame, dtype: np.dtype) -> Matrix:
    import scipy.sparse as sp

    indices, entries = [], []
    for _, column in frame.items():
        if _is_sparse_dtype(column.dtype):
            indices.append(column.array.sp_index.indices)
            entries.append(column.array.sp_values)
        else:
            values = np.asarray(LazyFrameMatrix(column, dtype))
            indices.append(np.flatnonzero(values))
            entries.append(values[indices[-1]])
    indptr = np.cumsum([0, *map(len, indices)])
    data = np.concatenate(entries, dtype=FLOAT32 if dtype.char == "e" else dtype)
    return sp.csc_array((data, np.concatenate(indices), indptr), frame.shape)


def _is_view(matrix: LazyFrameMatrix) -> bool:
    """Two conversions share memory only if both are views of the frame."""
    if not is_pandas(matrix.frame):
        return False
    head = matrix[:2]
    return np.may_share_memory(np.asarray(head), np.asarray(head))


def _get_contiguous_columns(frame: Frame) -> list[Frame]:
    """Return the columns, or an empty list if one of them is split into several chunks."""
    if is_pandas(frame):
        return [column for _, column in frame.items()]
    if hasattr(frame, "n_chunks"):
        return [] if max(frame.n_chunks("all")) > 1 else frame.get_columns()
    columns = list(getattr(frame, "columns", ()))
    return columns if all(getattr(column, "num_chunks", 0) == 1 for column in columns) else []


def _get_pandas_dtype(frame: Frame, dtypes: Iterable[ColumnDtype]) -> np.dtype | None:
    """Return the dtype that holds every column, or None for objects and swapped byte order."""
    numpy_dtypes = set()
    for dtype in dtypes:
        if dtype.kind in "mM":
            raise _make_non_numeric_error(frame.columns[frame.dtypes == dtype][0], dtype)
        if dtype.kind not in "biuf" or not getattr(dtype, "isnative", True):
            return None
        if _is_sparse_dtype(dtype) or dtype.kind == "f":
            dtype = getattr(dtype, "subtype", dtype)
        if not isinstance(dtype, np.dtype):
            # A nullable column needs a dtype that has NaN.
            dtype = getattr(dtype, "numpy_dtype", FLOAT64) if dtype.kind == "f" else FLOAT64
        numpy_dtypes.add(dtype)
    return np.result_type(*numpy_dtypes or [FLOAT64])


def _get_polars_dtype(
    frame: Frame, dtypes: list[ColumnDtype], type_names: set[str]
) -> np.dtype | None:
    """Do the same for polars' types, whose names narwhals shares."""
    if type_names & _NON_NUMERIC_TYPES:
        index = next(j for j, t in enumerate(dtypes) if type(t).__name__ in _NON_NUMERIC_TYPES)
        raise _make_non_numeric_error(frame.columns[index], dtypes[index])
    if not type_names <= _INTEGER_TYPES | _FLOAT_TYPES | {"Boolean"}:
        return None
    if type_names and type_names <= _INTEGER_TYPES and not any(frame.null_count().row(0)):
        return np.result_type(*(FLOAT64 if "128" in name else name.lower() for name in type_names))
    return FLOAT32 if type_names & _FLOAT_TYPES and type_names <= _FLOAT32_SAFE_TYPES else FLOAT64


def _make_non_numeric_error(label: Hashable, dtype: ColumnDtype) -> InputError:
    return InputError(f"Column {label!r} holds {dtype}, not numbers.", "Convert it or drop it.")
