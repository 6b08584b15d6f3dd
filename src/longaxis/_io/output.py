"""Write a stream of frames as a table file, atomically."""

import codecs
import gzip
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from longaxis._io import xlsx
from longaxis._io.atomic import PathLike, write_all_atomically
from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, check_memory

type Frames = Iterable[pl.DataFrame]

STDOUT = "-"
SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t", ".csv.gz": ",", ".tsv.gz": "\t"}
# These keep the type of each column.
TYPED_FORMATS = (".parquet", ".arrow", ".feather", ".xlsx")
FORMATS = (*SEPARATORS, *TYPED_FORMATS, ".npy")

NPY_HEADER_BYTES = 128
MIN_ROW_GROUP_BYTES, MIN_COLUMN_CHUNK_BYTES = 2**23, 2**14
# Text that a spreadsheet evaluates. A negative number or a handle such as @name is not matched.
FORMULA_PATTERN = r"(?s)^[\t\r\n]*(=|[-+@].*[(|!])"


def get_output_format(path: PathLike) -> str:
    """Return the suffix that selects the writer of `path`, such as ".csv.gz"."""
    name = ".csv" if str(path) == STDOUT else str(path).lower()
    if suffix := next((suffix for suffix in FORMATS if name.endswith(suffix)), None):
        return suffix
    remedy = f"End it in {', '.join(FORMATS)}."
    raise InputError("the name gives no format.", remedy, location=str(path))


def write_table(
    path: PathLike, frames: Frames, inputs: Iterable[PathLike] = (), *, raw_text: bool = False
) -> int:
    """Write frames that have the same columns in the format of the suffix, or to "-" as CSV.

    Returns the number of cells escaped by `escape_formulas`, which `raw_text` turns off.
    """
    if str(path) == STDOUT:
        return _encode_delimited(_write_stdout, frames, ",", raw_text)
    return write_tables({Path(path): frames}, inputs, raw_text=raw_text)


def write_tables(
    tables: Mapping[Path, Frames], inputs: Iterable[PathLike] = (), *, raw_text: bool = False
) -> int:
    """As `write_table` for several files. No file appears until all are complete."""
    suffixes, escaped_count = list(map(get_output_format, tables)), 0
    with write_all_atomically(tables, inputs) as temporaries:
        for suffix, path, frames in zip(suffixes, temporaries, tables.values(), strict=True):
            remaining = iter(frames)
            if (first := next(remaining, None)) is None:
                raise InputError("There are no rows to write.")
            frames = chain([first], remaining)
            if suffix in SEPARATORS:
                escaped_count += write_delimited(path, frames, suffix, raw_text=raw_text)
            elif suffix == ".npy":
                _write_npy(path, frames)
            elif suffix == ".xlsx":
                xlsx.write_xlsx(path, {"Sheet1": xlsx.Sheet(_collect_sheet(frames))})
            else:
                _write_arrow(path, frames, is_parquet=suffix == ".parquet")
    return escaped_count


def write_delimited(
    path: Path, frames: Frames, suffix: str = ".csv", *, raw_text: bool = False
) -> int:
    """Write CSV or TSV directly to `path`. Returns the number of escaped cells."""
    is_compressed = suffix.endswith(".gz")
    # Without a name or a timestamp in the gzip header, equal tables give equal bytes.
    with (
        path.open("wb") as raw,
        gzip.GzipFile("", "wb", 1, raw, 0) if is_compressed else raw as file,
    ):

        def write_bytes(content: bytes) -> None:
            # Excel decodes a file without a byte order mark in the local code page.
            if not (is_compressed or file.tell() or content.isascii()):
                file.write(codecs.BOM_UTF8)
            file.write(content)

        return _encode_delimited(write_bytes, frames, SEPARATORS[suffix], raw_text)


def escape_formulas(frame: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Prefix an apostrophe to each text cell that a spreadsheet would evaluate, and count them."""
    escaped_count = 0
    for column in frame.select(
        pl.selectors.string() | pl.selectors.by_dtype(pl.Categorical, pl.Enum)
    ):
        text = column.cast(pl.String)
        is_formula = text.str.contains(FORMULA_PATTERN).fill_null(False)
        if count := int(is_formula.sum()):
            frame = frame.with_columns(("'" + text).zip_with(is_formula, text).alias(column.name))
            escaped_count += count
    return frame, escaped_count


def _encode_delimited(
    write_bytes: Callable[[bytes], None], frames: Frames, separator: str, raw_text: bool
) -> int:
    escaped_count = 0
    for index, frame in enumerate(frames):
        buffer, parts = io.BytesIO(), [_format_vectors(frame)]
        if index == 0:
            parts.insert(0, pl.DataFrame({"name": frame.columns}))
        for part in parts:
            escaped, count = (part, 0) if raw_text else escape_formulas(part)
            escaped = escaped if part is parts[-1] else escaped.transpose()
            # A null in a table of one column would be a blank line, which CSV readers skip.
            null = '""' if frame.width == 1 else ""
            escaped.write_csv(buffer, include_header=False, separator=separator, null_value=null)
            escaped_count += count
        write_bytes(buffer.getvalue())
    return escaped_count


def _format_vectors(frame: pl.DataFrame) -> pl.DataFrame:
    """Write each column of vectors as text such as [0.5,2.0]."""
    names = [name for name, dtype in frame.schema.items() if isinstance(dtype, pl.Array)]
    texts = (frame[name].cast(pl.List(pl.String)).list.join(",") for name in names)
    return frame.with_columns(("[" + t + "]").alias(t.name) for t in texts) if names else frame


def _write_stdout(content: bytes) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    else:
        sys.stdout.write(content.decode())


def _collect_sheet(frames: Frames) -> pl.DataFrame:
    """Concatenate `frames`, unless one sheet cannot hold them without loss."""
    parts, row_count, byte_count, remedy = [], 0, 0.0, "Write CSV or Parquet."
    for frame in map(_format_vectors, frames):
        if frame.width > xlsx.MAX_COLUMNS or row_count + frame.height >= xlsx.MAX_ROWS:
            raise InputError(
                f"A sheet holds at most {xlsx.MAX_ROWS - 1:,} rows and {xlsx.MAX_COLUMNS:,} "
                "columns, and this table has more.",
                remedy,
            )
        for column in frame.select(pl.col(pl.String)):
            if len(indices := (column.str.len_chars() > xlsx.MAX_CHARACTERS).arg_true()):
                raise InputError(
                    f"the text exceeds a sheet's limit of {xlsx.MAX_CHARACTERS:,} characters.",
                    remedy,
                    location=f"Row {row_count + indices[0] + 1}, column {quote_text(column.name)}",
                )
        parts.append(frame)
        row_count, byte_count = row_count + frame.height, byte_count + frame.estimated_size()
        check_memory(byte_count, "Writing a workbook", remedy)
    return pl.concat(parts)


def _write_arrow(path: Path, frames: Frames, is_parquet: bool) -> None:
    import pyarrow.ipc
    import pyarrow.parquet

    # Arrow has no 128-bit integers, and an IPC file allows one dictionary per column.
    unsupported = [pl.Int128, pl.UInt128, *[pl.Categorical] * (not is_parquet)]
    groups = (
        group.cast(dict.fromkeys(unsupported, pl.String)) for group in _iter_row_groups(frames)
    )
    tables = (group.to_arrow(compat_level=pl.CompatLevel.oldest()) for group in groups)
    first = next(tables)
    with path.open("wb") as file:
        if is_parquet:
            names = [
                field.name
                for field in first.schema
                if not (pyarrow.types.is_floating(field.type) or field.type.num_fields)
            ]
            writer = pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=names)
        else:
            writer = pyarrow.ipc.new_file(file, first.schema)
        with writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _iter_row_groups(frames: Frames) -> Iterator[pl.DataFrame]:
    """Concatenate frames until they are large enough to amortize a row group's metadata."""
    parts, byte_count = [], 0.0
    for frame in frames:
        parts.append(frame)
        byte_count += frame.estimated_size()
        if byte_count >= max(MIN_ROW_GROUP_BYTES, MIN_COLUMN_CHUNK_BYTES * frame.width):
            yield pl.concat(parts, rechunk=True)
            parts, byte_count = [], 0
    if parts:
        yield pl.concat(parts, rechunk=True)


def _write_npy(path: Path, frames: Frames) -> None:
    row_count, dtype = 0, None
    with path.open("wb") as file:
        file.seek(NPY_HEADER_BYTES)
        for frame in frames:
            if frame.width == 1 and isinstance(frame.dtypes[0], pl.Array):
                frame = frame.to_series().arr.to_struct().struct.unnest()
            if names := [name for name, kind in frame.schema.items() if not kind.is_numeric()]:
                problem = f"A .npy file holds only numbers, not {format_names(names)}."
                raise InputError(problem, "Write CSV or Parquet.")
            block = np.ascontiguousarray(frame.to_numpy(order="c"), dtype)
            row_count, dtype = row_count + len(block), block.dtype
            file.write(block.data)
        file.seek(0)
        shape = row_count, frame.width
        header = {"descr": block.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        assert file.tell() == NPY_HEADER_BYTES
