"""Read homogeneous arrays: NumPy, safetensors, .fvecs, HDF5, zarr and AnnData files, or memory."""

import json
import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from longaxis._backends.arrays import to_dense
from longaxis._io.inference.notes import NoteKind
from longaxis._io.inference.schema import (
    ROW_NAMES,
    ExclusionReason,
    Schema,
    make_default_names,
    make_no_rows_error,
    make_unique_names,
)
from longaxis._io.readers.base import (
    Batch,
    ReadContext,
    Reader,
    Values,
    get_sample_row_count,
    make_corruption_error,
)
from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, MissingExtraError, Option, check_memory, import_extra

if TYPE_CHECKING:
    import polars as pl

# The memory that the name of a column takes, and a stored entry of a sparse matrix.
NAME_BYTES, SPARSE_ENTRY_BYTES = 200, 12
VECS_DTYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_SAFETENSORS_KINDS = {"F": "f", "BF": "u", "I": "i", "U": "u"}


@dataclass(frozen=True, kw_only=True)
class Matrix(ABC):
    """An array that is read in blocks of rows."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    nnz: int | None = None
    """The number of stored entries, or None for a dense array."""

    @abstractmethod
    def iter_blocks(self, row_count: int) -> Iterator[Values]:
        """Yield consecutive blocks of about `row_count` rows."""

    def transpose(self) -> Matrix:
        """Return the transpose. Unless a subclass avoids it, this loads the whole array."""
        entry_count = math.prod(self.shape) if self.nnz is None else 2 * self.nnz
        remedy = "Save the transposed array instead."
        check_memory(2 * entry_count * self.dtype.itemsize, f"Transposing {self.path}", remedy)
        return wrap_array(self.path, next(self.iter_blocks(self.shape[0])).T)


@dataclass(frozen=True, kw_only=True)
class MemoryMatrix(Matrix):
    values: Values

    def iter_blocks(self, row_count: int) -> Iterator[Values]:
        return (self.values[i : i + row_count] for i in range(0, self.shape[0], row_count))

    def transpose(self) -> Matrix:
        return wrap_array(self.path, self.values.T)


def wrap_array(path: str, values: Any) -> MemoryMatrix:
    """Wrap a NumPy array or a SciPy sparse matrix."""
    if isinstance(values, np.ndarray):
        return MemoryMatrix(path=path, shape=values.shape, dtype=values.dtype, values=values)
    from scipy.sparse import csr_array

    # SciPy's conversions do not check their indices, and would corrupt memory.
    if hasattr(values, "check_format"):
        values.check_format(full_check=True)
    csr = csr_array(values)
    return MemoryMatrix(path=path, shape=csr.shape, dtype=csr.dtype, nnz=csr.nnz, values=csr)


@dataclass(frozen=True, kw_only=True)
class BinaryMatrix(Matrix):
    """Contiguous values in a file. Unlike a memory map, reading survives a truncated file."""

    offset: int = 0
    is_column_major: bool = False
    member: str | None = None
    """The entry of a ZIP archive that holds the values."""
    is_bfloat16: bool = False

    def transpose(self) -> Matrix:
        return replace(self, shape=self.shape[::-1], is_column_major=not self.is_column_major)

    def iter_blocks(self, row_count: int) -> Iterator[Values]:
        height, width = self.shape
        dtype = np.dtype("<u2") if self.is_bfloat16 else self.dtype
        with _reporting_corruption(self.path), _open_binary(self.path, self.member) as file:
            file.seek(self.offset)
            if self.is_column_major and self.member:
                # Seeking backwards in an archive would decompress it again for each block.
                remedy = "Save it with numpy.save."
                check_memory(height * width * dtype.itemsize, f"Reading {self.path}", remedy)
                values = _read_into(file, np.empty((width, height), dtype)).T
                yield from wrap_array(self.path, values).iter_blocks(row_count)
                return
            for start in range(0, height, row_count):
                shape = min(row_count, height - start), width
                block = np.empty(shape, dtype, "F" if self.is_column_major else "C")
                if self.is_column_major:
                    for j in range(width):
                        file.seek(self.offset + (j * height + start) * dtype.itemsize)
                        _read_into(file, block[:, j])
                else:
                    _read_into(file, block)
                yield (block.astype("u4") << 16).view("f4") if self.is_bfloat16 else block


@dataclass(frozen=True, kw_only=True)
class VecsMatrix(Matrix):
    """A .fvecs, .ivecs or .bvecs file, in which each vector follows its length."""

    def iter_blocks(self, row_count: int) -> Iterator[Values]:
        width = self.shape[1]
        record = np.dtype([("length", "<i4"), ("vector", self.dtype, (width,))])
        with Path(self.path).open("rb") as file:
            for start in range(0, self.shape[0], row_count):
                records = np.zeros(min(row_count, self.shape[0] - start), record)
                complete_count = file.readinto(records.view("u1").data) // record.itemsize
                invalid = np.flatnonzero(records["length"] != width).tolist()
                if (row := min([*invalid, complete_count])) < len(records):
                    length = records["length"][row]
                    problem = f"has {length} numbers, expected {width}"
                    raise InputError(
                        f"the vector {'is truncated' if length == width else problem}.",
                        "Write vectors of one length.",
                        location=f"{self.path}, row {start + row + 1}",
                    )
                yield np.ascontiguousarray(records["vector"])


@dataclass(frozen=True, kw_only=True)
class SparseNpzMatrix(Matrix):
    """A file from `scipy.sparse.save_npz`, which is in memory only during a pass."""

    def iter_blocks(self, row_count: int) -> Iterator[Values]:
        from scipy.sparse import load_npz

        size = 2 * SPARSE_ENTRY_BYTES * (self.nnz or 0)
        check_memory(size, f"Reading {self.path}", "Split it into several files.")
        with _reporting_corruption(self.path):
            matrix = wrap_array(self.path, load_npz(self.path))
        yield from matrix.iter_blocks(row_count)


@dataclass(frozen=True, kw_only=True)
class StoreMatrix(Matrix):
    """A dataset of an HDF5 or zarr store, or a sparse matrix that AnnData saved in one."""

    key: str

    def iter_blocks(self, row_count: int) -> Iterator[Values]:
        with _reporting_corruption(self.path), _open_store(self.path) as root:
            node = root[self.key] if self.key else root
            if self.nnz is not None:
                yield from self._iter_sparse_blocks(node, row_count)
                return
            # A block of whole chunks decompresses each chunk once.
            chunk_height = (node.chunks or (1,))[0]
            if chunk_height <= 8 * row_count:
                row_count = max(1, row_count // chunk_height) * chunk_height
            for start in range(0, self.shape[0], row_count):
                yield node[start : start + row_count]

    def _iter_sparse_blocks(self, node: Any, row_count: int) -> Iterator[Values]:
        from scipy.sparse import csc_array, csr_array

        indptr = node["indptr"][:]
        if node.attrs["encoding-type"] == "csc_matrix":
            size = 2 * SPARSE_ENTRY_BYTES * (self.nnz or 0)
            check_memory(size, f"Reading {self.path}", "Save the matrix in CSR format.")
            matrix = csc_array((node["data"][:], node["indices"][:], indptr), self.shape)
            yield from wrap_array(self.path, matrix).iter_blocks(row_count)
            return
        for start in range(0, self.shape[0], row_count):
            offsets = indptr[start : start + row_count + 1]
            entries = slice(int(offsets[0]), int(offsets[-1]))
            arrays = node["data"][entries], node["indices"][entries], offsets - offsets[0]
            block = csr_array(arrays, (len(offsets) - 1, self.shape[1]))
            block.check_format(full_check=True)
            yield block


class MatrixReader(Reader):
    """A dense or sparse matrix, optionally with names for its columns and rows."""

    is_matrix = True

    def __init__(
        self,
        matrix: Matrix,
        context: ReadContext,
        column_names: Sequence[str] | None = None,
        row_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(matrix.path, context)
        _check_matrix(matrix)
        self.matrix, self.row_names, self.is_sparse = matrix, row_names, matrix.nnz is not None
        self.estimated_row_count, width = matrix.shape
        remedy = t"Check its shape, or pass {Option('transpose', True)} if rows are variables."
        check_memory(NAME_BYTES * width, f"Naming the {width:,} columns of {self.path}", remedy)
        names = make_unique_names(column_names) if column_names else make_default_names(width)
        self.indices = {name: j for j, name in enumerate(names)}
        labels = [] if row_names is None else make_unique_names([*names, ROW_NAMES])[-1:]
        reasons = dict.fromkeys(labels, ExclusionReason.ID)
        self.schema = Schema(self.path, [*labels, *names], reasons, bool(column_names))

    def get_dtype(self, features: Sequence[str]) -> np.dtype:
        stored = self.matrix.dtype
        if stored.kind == "f":
            return np.dtype(np.float32 if stored.itemsize <= 4 else np.float64)
        return np.dtype(np.uint8) if stored.kind == "b" else stored.newbyteorder("=")

    def get_stored_type(self, name: str) -> pl.DataType | None:
        import polars as pl

        return pl.Series(np.empty(0, self.get_dtype(()))).dtype if name in self.indices else None

    def read_sample(self, features: Sequence[str], passthrough: Sequence[str] = ()) -> Batch:
        row_count = get_sample_row_count(len(features))
        return next(self._iter_batches(features, passthrough, row_count))

    def iter_batches(self, features: Sequence[str], passthrough: Sequence[str]) -> Iterator[Batch]:
        (height, width), nnz = self.matrix.shape, self.matrix.nnz
        itemsize = self.matrix.dtype.itemsize
        row_bytes = width * itemsize if nnz is None else SPARSE_ENTRY_BYTES * nnz / height
        return self._iter_batches(features, passthrough, self.get_batch_row_count(row_bytes))

    def _iter_batches(
        self, features: Sequence[str], passthrough: Sequence[str], row_count: int
    ) -> Iterator[Batch]:
        indices = get_feature_indices(self.indices, features, self.path)
        start = 0
        for block in self.matrix.iter_blocks(row_count):
            stored = self._get_passthrough(block, start, passthrough) if passthrough else None
            yield Batch(
                block if indices is None else block[:, indices], stored, self.path, start + 1
            )
            start += block.shape[0]

    def _get_passthrough(self, block: Values, start: int, names: Sequence[str]) -> pl.DataFrame:
        import polars as pl

        def get_column(name: str) -> Sequence[str] | np.ndarray:
            if self.row_names is not None and name not in self.indices:
                return self.row_names[start : start + block.shape[0]]
            return to_dense(block[:, [self.indices[name]]]).ravel().astype(self.get_dtype(()))

        return pl.DataFrame({name: get_column(name) for name in names})


def get_feature_indices(
    indices: Mapping[str, int], features: Sequence[str], path: str
) -> list[int] | None:
    """Return the matrix columns of `features`, or None if they are all columns in order."""
    if absent := [name for name in features if name not in indices]:
        raise InputError(
            f"{quote_text(absent[0])} is not part of the matrix, so it cannot be a feature.",
            location=path,
        )
    return None if list(features) == list(indices) else [indices[name] for name in features]


def open_matrix(
    matrix: Matrix,
    context: ReadContext,
    column_names: Sequence[str] | None = None,
    row_names: Sequence[str] | None = None,
) -> MatrixReader:
    """Return a reader of `matrix`, or of its transpose if the options request that."""
    if not context.options.transpose:
        return MatrixReader(matrix, context, column_names, row_names)
    _check_matrix(matrix)
    return MatrixReader(matrix.transpose(), context, row_names, column_names)


def open_matrix_file(path: str, file_format: str, context: ReadContext) -> MatrixReader:
    """Open a file whose `file_format` is "npy", "npz", "safetensors", "vecs" or "store"."""
    list_matrices = {
        "npy": _list_npy,
        "npz": _list_npz,
        "safetensors": _list_safetensors,
        "vecs": _list_vecs,
        "store": _list_store,
    }[file_format]
    with _reporting_corruption(path):
        matrices = list_matrices(path)
        key = _select_dataset(matrices, context.options.column, path)
        names = _read_anndata_names(path, key) if file_format == "store" else (None, None)
    reader = open_matrix(matrices[key], context, *names)
    if len(matrices) > 1 and not context.options.column:
        reader.add_note(NoteKind.DATASET, "column", dataset=quote_text(key))
    return reader


def _check_matrix(matrix: Matrix) -> None:
    if len(matrix.shape) != 2:
        remedy = "Reshape it to (n_samples, n_features)."
        raise InputError(f"the array has shape {matrix.shape}.", remedy, location=matrix.path)
    if matrix.dtype.kind not in "fiub":
        problem = f"the array holds {matrix.dtype}, not real numbers."
        raise InputError(problem, "Convert it to floats.", location=matrix.path)
    if not matrix.shape[0]:
        raise make_no_rows_error(matrix.path)


def _select_dataset(matrices: Mapping[str, Matrix], requested: str | None, path: str) -> str:
    if requested and requested.strip("/") in matrices:
        return requested.strip("/")
    candidates = [
        key for key, m in matrices.items() if len(m.shape) == 2 and m.dtype.kind in "fiub"
    ]
    # X is the data matrix of AnnData, and by convention of other files too.
    defaults = ["X"] if "X" in candidates else candidates or list(matrices)
    if len(defaults) == 1 and (not requested or defaults == [""]):
        return defaults[0]
    problem = f"has no dataset {quote_text(requested)}" if requested else "has several matrices"
    if not candidates:
        raise InputError("the file has no two-dimensional numeric array.", location=path)
    remedy = t"Select one of {format_names(candidates, 12)} with the {Option('column')} option."
    raise InputError(f"the file {problem}.", remedy, location=path)


@contextmanager
def _reporting_corruption(path: str) -> Iterator[None]:
    try:
        yield
    except InputError, MissingExtraError, MemoryError, PermissionError:
        raise
    except Exception as error:
        # zipfile, NumPy's header parser, h5py and zarr's codecs each raise several types.
        raise make_corruption_error(path, error) from None


@contextmanager
def _open_binary(path: str, member: str | None) -> Iterator[IO[bytes]]:
    if member is None:
        with Path(path).open("rb") as file:
            yield file
    else:
        with zipfile.ZipFile(path) as archive, archive.open(member) as entry:
            yield entry


def _read_into(file: Any, array: np.ndarray) -> np.ndarray:
    if file.readinto(array.reshape(-1).view("u1").data) < array.nbytes:
        raise EOFError("it ends before its last row")
    return array


def _read_npy_header(path: str, member: str | None, file_size: int) -> BinaryMatrix:
    with _open_binary(path, member) as file:
        formats = np.lib.format
        is_version_1 = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
        shape, is_column_major, dtype = read(file)
        offset = file.tell()
        end = offset + math.prod(shape) * dtype.itemsize
        if not dtype.hasobject and (min(shape, default=0) < 0 or end > file_size):
            raise EOFError(f"it is too small for its shape {shape}")
        if not dtype.hasobject and not member:
            file.seek(end)
            if file.read(6) == formats.MAGIC_PREFIX:
                remedy = "Save each to its own file."
                raise InputError("the file holds several arrays.", remedy, location=path)
    return BinaryMatrix(
        path=path,
        shape=shape,
        dtype=dtype,
        offset=offset,
        is_column_major=is_column_major,
        member=member,
    )


def _list_npy(path: str) -> dict[str, Matrix]:
    return {"": _read_npy_header(path, None, Path(path).stat().st_size)}


def _list_npz(path: str) -> dict[str, Matrix]:
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    arrays: dict[str, Matrix] = {
        name.removesuffix(".npy"): _read_npy_header(path, name, size)
        for name, size in sizes.items()
        if name.endswith(".npy")
    }
    if {"header", "components"} <= arrays.keys():
        raise InputError("this is a model file, not a table.", location=path)
    if not {"format", "shape", "data"} <= arrays.keys():
        return arrays
    with np.load(path) as archive:
        shape = tuple(archive["shape"].tolist())
    check_memory(8 * max(shape), f"Reading {path}", f"Check its shape, {shape}.")
    data = arrays["data"]
    return {
        "": SparseNpzMatrix(path=path, shape=shape, dtype=data.dtype, nnz=math.prod(data.shape))
    }


def _list_safetensors(path: str) -> dict[str, Matrix]:
    # The format's own NumPy binding cannot load bfloat16, the usual type of embeddings.
    with Path(path).open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    matrices: dict[str, Matrix] = {}
    for name, entry in header.items():
        kind = entry["dtype"].rstrip("0123456789")
        if kind not in _SAFETENSORS_KINDS:
            continue
        stored = np.dtype(f"<{_SAFETENSORS_KINDS[kind]}{int(entry['dtype'][len(kind) :]) // 8}")
        start, end = (8 + header_size + offset for offset in entry["data_offsets"])
        size = math.prod(entry["shape"]) * stored.itemsize
        if end - start != size or end > Path(path).stat().st_size:
            raise EOFError(f"{quote_text(name)} is too small for its shape")
        matrices[name] = BinaryMatrix(
            path=path,
            shape=tuple(entry["shape"]),
            dtype=np.dtype(np.float32) if kind == "BF" else stored,
            offset=start,
            is_bfloat16=kind == "BF",
        )
    return matrices


def _list_vecs(path: str) -> dict[str, Matrix]:
    dtype, size = np.dtype(VECS_DTYPES[Path(path).suffix.lower()]), Path(path).stat().st_size
    with Path(path).open("rb") as file:
        width = int.from_bytes(file.read(4), "little")
    if not 0 < width * dtype.itemsize < size:
        raise ValueError(f"its first vector has length {width}")
    # A partial last record counts as a row, so that reading it reports its position.
    shape = math.ceil(size / (4 + width * dtype.itemsize)), width
    return {"": VecsMatrix(path=path, shape=shape, dtype=dtype)}


@contextmanager
def _open_store(path: str) -> Iterator[Any]:
    """Open the root of a zarr directory or an HDF5 file. The two have the same interface."""
    if Path(path).is_dir():
        yield import_extra("zarr", "zarr").open(path, mode="r")
    else:
        with import_extra("h5py", "hdf5").File(path, "r") as file:
            yield file


def _list_store(path: str) -> dict[str, Matrix]:
    matrices: dict[str, Matrix] = {}

    def visit(node: Any, key: str, depth: int) -> None:
        if "pandas_type" in node.attrs or "_NCProperties" in node.attrs:
            writer = "pandas" if "pandas_type" in node.attrs else "NetCDF"
            remedy = "Export the table as CSV or Parquet."
            raise InputError(f"this HDF5 file has the layout of {writer}.", remedy, location=path)
        if hasattr(node, "shape"):
            shape = tuple(node.shape or ())
            matrices[key] = StoreMatrix(path=path, shape=shape, dtype=node.dtype, key=key)
        elif node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix"):
            shape, data = tuple(map(int, node.attrs["shape"])), node["data"]
            matrices[key] = StoreMatrix(
                path=path, shape=shape, dtype=data.dtype, nnz=data.shape[0], key=key
            )
        # HDF5 links can form cycles.
        elif hasattr(node, "keys") and depth < 6:
            for name in sorted(node.keys()):
                visit(node[name], f"{key}/{name}".lstrip("/"), depth + 1)

    with _open_store(path) as root:
        visit(root, "", 0)
    return matrices


def _read_anndata_names(path: str, key: str) -> tuple[list[str] | None, list[str] | None]:
    """Return the column and row names of an AnnData matrix, or None where there are none."""

    def read_index(frame: Any) -> list[str]:
        index = frame[frame.attrs["_index"]]
        cells = (index if hasattr(index, "shape") else index["values"])[:].tolist()
        return [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in cells]

    with _open_store(path) as root:
        if "obs" not in getattr(root, "keys", tuple)() or "_index" not in root["obs"].attrs:
            return None, None
        group = key.partition("/")[0]
        variables = {"X": "var", "layers": "var", "raw": "raw/var"}.get(group)
        has_observations = variables or group in ("obsm", "obsp")
        return (
            read_index(root[variables]) if variables else None,
            read_index(root["obs"]) if has_observations else None,
        )
