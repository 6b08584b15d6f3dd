"""Expand directories and patterns to files, and open each file according to its content."""

import glob
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from longaxis._io.atomic import PathLike
from longaxis._io.readers.base import ReadContext, Reader, make_corruption_error
from longaxis._io.readers.matrices import VECS_DTYPES, open_matrix_file
from longaxis._text import format_names
from longaxis.exceptions import InputError

_TABLE_SUFFIX = re.compile(
    r"\.(?:(csv|tsv|txt|jsonl|ndjson)(?:\.(?:gz|bz2|xz|zst))?|(parquet|pq|arrow|feather|ipc|np[yz]"
    r"|xls[xmb]?|z?sav|dta|sas7bdat|safetensors|[fib]vecs|h5|hdf5|h5ad))$"
)
_SIGNATURES = {
    rb"\x93NUMPY": "npy",
    rb"PAR1[\x00-\x1f]": "parquet",
    rb"ARROW1\0": "arrow",
    rb"\xff{4}": "arrow stream",
    rb"\xd0\xcf\x11\xe0": "workbook",
    rb"PK\x03\x04": "zip",
    rb"\x89HDF": "store",
    rb".{4}\0{4}\{": "safetensors",
    rb"\$FL[23]": "sav",
    rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01": "dta",
    rb"\0{12}\xc2\xea\x81\x60": "sas7bdat",
}
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# These formats keep overwritten files on disk, and only their log says which are live.
_TRANSACTION_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json*": "Iceberg",
}


def reject_table_suffix(path: PathLike, example: str) -> None:
    """Raise if the model file `path` has the suffix of a table, since it might replace data."""
    match = _TABLE_SUFFIX.search(str(path).lower())
    if match and match[0] not in (".npz", ".safetensors"):
        raise InputError(
            f"{path} is named as a table, and this command writes a model.",
            f"Pass a name such as {example}. longaxis transform writes the scores.",
        )


def find_files(sources: PathLike | Iterable[PathLike]) -> list[str]:
    """Expand directories and patterns in natural order, with part-2 before part-10."""
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    paths = [path for source in given for path in _expand_source(os.fspath(source))]
    if not paths:
        raise InputError("No files were given.")
    if "-" in paths and len(paths) > 1:
        raise InputError('"-" (standard input) cannot be combined with other files.')
    return paths


def find_transaction_log(paths: Iterable[str]) -> tuple[Path, str] | None:
    """Return the root and the format of a transactional table that contains one of `paths`."""
    parents = {Path(path).absolute().parent for path in paths if path.endswith(".parquet")}
    for directory in sorted({ancestor for p in parents for ancestor in (p, *p.parents)}):
        for pattern, name in _TRANSACTION_LOGS.items():
            if any(directory.glob(pattern)):
                return directory, name
    return None


def _expand_source(source: str) -> list[str]:
    path = Path(source)
    if source == "-" or path.is_file() or _is_zarr_store(path):
        return [source]
    if path.is_dir():
        files = _list_tables(path)
    elif path.exists():
        raise InputError("this is not a regular file.", 'To read a pipe, use "-".', location=source)
    else:
        matches = glob.glob(os.path.expanduser(source), recursive=True)  # noqa: PTH111, PTH207
        files = [m for m in matches if Path(m).is_file() or _is_zarr_store(Path(m))]
    if not files:
        raise InputError("there is no such file.", "Check the path.", location=source)
    if log := find_transaction_log(files):
        raise InputError(
            f"this is a {log[1]} table, whose directory also holds deleted and overwritten rows.",
            "Export its current snapshot to plain Parquet.",
            location=str(log[0]),
        )
    return sorted(files, key=_make_natural_key)


def _is_zarr_store(path: Path) -> bool:
    return path.is_dir() and any((path / marker).exists() for marker in _ZARR_MARKERS)


def _list_tables(directory: Path) -> list[str]:
    suffixes = {
        str(path): match[1] or match[2]
        for path in directory.rglob("*")
        if (match := _TABLE_SUFFIX.search(path.name.lower()))
        and not any(part.startswith((".", "_", "~$")) for part in path.relative_to(directory).parts)
        and not path.name.lower().startswith(("readme", "license"))
        and path.is_file()
    }
    formats = sorted(set(suffixes.values()))
    if not formats:
        raise InputError("the directory has no files in a table format.", location=str(directory))
    if len(formats) > 1 and not find_transaction_log(suffixes):
        raise InputError(
            f"the directory has files in several formats: {format_names(formats)}.",
            f'Select one with a pattern, such as "{directory / "*"}.{formats[0]}".',
            location=str(directory),
        )
    return list(suffixes)


def _make_natural_key(path: str) -> list[str]:
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def detect_format(path: str) -> str:
    """Return the format of `path` from its signature. Only .fvecs and its variants have none."""
    if path == "-" or Path(path).is_dir():
        return "text" if path == "-" else "store"
    if Path(path).suffix.lower() in VECS_DTYPES:
        return "vecs"
    with Path(path).open("rb") as file:
        head = file.read(16)
    matches = (name for pattern, name in _SIGNATURES.items() if re.match(pattern, head, re.S))
    file_format = next(matches, "text")
    return _detect_zip_format(path) if file_format == "zip" else file_format


def _detect_zip_format(path: str) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise make_corruption_error(path, error) from None
    if names and all(name.endswith(".npy") for name in names):
        return "npz"
    if "content.xml" in names or any(name.startswith("xl/") for name in names):
        return "workbook"
    description = f"a ZIP archive of {format_names(names, 3)}"
    if "word/document.xml" in names:
        description = "a Word document"
    elif any(name.endswith("/data.pkl") for name in names):
        description = "a PyTorch checkpoint"
    remedy = "Extract or export the table to a CSV, Parquet or NumPy file."
    raise InputError(f"this is {description}.", remedy, location=path)


def open_file(path: str, context: ReadContext, features: Sequence[str] | None) -> Reader:
    """Open one file. The libraries of each format are imported only when it occurs."""
    reader: Reader
    match file_format := detect_format(path):
        case "text":
            reader = _open_text(path, context)
        case "workbook":
            from longaxis._io.readers.sheets import open_workbook

            reader = open_workbook(path, context)
        case "parquet" | "arrow" | "arrow stream":
            from longaxis._io.readers.arrow import open_arrow_file

            reader = open_arrow_file(path, file_format, context)
        case "sav" | "dta" | "sas7bdat":
            from longaxis._io.readers.frames import StatisticsFileReader

            reader = StatisticsFileReader(path, file_format, context)
        case _:
            return open_matrix_file(path, file_format, context)
    return reshape_columns(reader, features)


def reshape_columns(reader: Reader, features: Sequence[str] | None) -> Reader:
    """Expand a column of vectors, and transpose the table if the options request that."""
    from longaxis._io.readers.reshape import expand_vectors, transpose_table

    reader = expand_vectors(reader, features)
    return transpose_table(reader) if reader.options.transpose else reader


def _open_text(path: str, context: ReadContext) -> Reader:
    from longaxis._io.readers.delimited import DelimitedReader
    from longaxis._io.readers.frames import JsonLinesReader, is_json_lines
    from longaxis._io.readers.text_stream import TextStream

    stream = TextStream(path, context)
    head, is_complete = stream.read_head()
    if is_json_lines(head):
        return JsonLinesReader(stream, head, is_complete, context)
    if re.match(
        rb"\s*(<(\?xml|!doctype|html|table)|[\[{]\s*[\[{\"]|\[\s*-?\d*\.\d|\{\\rtf)", head, re.I
    ):
        raise InputError(
            "this is an HTML, XML, RTF or JSON document.",
            "Save the table as CSV, or as JSON Lines with one record on each line.",
            location=stream.path,
        )
    return DelimitedReader(stream, head, is_complete, context)
