"""Read tables whose columns have types: data frames, JSON Lines, and SPSS, Stata or SAS files."""

import io
import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from longaxis._io.inference.cells import MISSING_MARKERS, STATUS_MARKERS, infer_decimal, is_number
from longaxis._io.inference.notes import NoteKind
from longaxis._io.inference.roles import infer_roles, is_label_name
from longaxis._io.inference.schema import (
    ROW_NAMES,
    ExclusionReason,
    Schema,
    make_no_rows_error,
    make_unique_names,
)
from longaxis._io.inference.totals import TotalDetector
from longaxis._io.readers.base import (
    MAX_SAMPLE_ROWS,
    MIN_SAMPLE_ROWS,
    Batch,
    ReadContext,
    Reader,
    get_sample_row_count,
    make_corruption_error,
)
from longaxis._io.readers.numbers import NumberParser
from longaxis._io.readers.text_stream import TextStream
from longaxis._text import format_names
from longaxis.exceptions import InputError, check_memory, import_extra

# The name of the only column of a file that has a bare list of numbers on each line.
VECTOR_COLUMN = "vector"
VECTOR_ITEM = r"""[^\s,;\[\](){}'"]+"""
# The memory that a loaded SPSS, Stata or SAS file takes, per cell.
STATISTICS_CELL_BYTES = 40
_NUMBER_LIST = re.compile(rb"(?=.*\d)(\[\[?|\()[^\[\]()]*[,\s][^\[\]()]+[\])]+,?")
_COMMENT_LINE = re.compile(rb"^(#|//|```).*", re.M)
_ALL_MARKERS = [*MISSING_MARKERS, *STATUS_MARKERS]


class FrameReader(Reader):
    """A table with typed columns, which a subclass supplies as a sequence of polars frames."""

    @abstractmethod
    def iter_frames(self, names: Sequence[str], row_count: int) -> Iterator[pl.DataFrame]:
        """Yield the columns `names`, in this order, in frames of about `row_count` rows."""

    def read_head(self, names: Sequence[str], row_count: int) -> pl.DataFrame:
        """Return at most `row_count` first rows."""
        head = next(self.iter_frames(names, row_count), None) if names else None
        return pl.DataFrame(schema=list(names)) if head is None else head.head(row_count)

    def set_types(
        self, types: dict[str, pl.DataType], declared: Mapping[str, ExclusionReason] | None = None
    ) -> None:
        """Infer the schema from the column types, the roles that the file declares and a sample."""
        if self.estimated_row_count == 0 and types:
            raise make_no_rows_error(self.path)
        self.types = types
        reasons = {name: why for name, dtype in types.items() if (why := _get_type_reason(dtype))}
        for name, reason in (declared or {}).items():
            if reasons.get(name) in (None, ExclusionReason.TEXT):
                reasons[name] = reason
        floats = [name for name, dtype in types.items() if dtype.is_float() and name not in reasons]
        is_empty = np.isnan(self.read_head(floats, MIN_SAMPLE_ROWS).to_numpy()).all(axis=0)
        # A float column is a feature unless its name or its missing values suggest otherwise.
        plain = {name for name in compress(floats, ~is_empty) if not is_label_name(name)}
        sampled = [name for name in types if name not in reasons and name not in plain]
        head = self.read_head(sampled, get_sample_row_count(len(sampled)))
        sample = {column.name: self._get_texts(column) for column in head}
        sample |= self._find_first_values([name for name in sampled if not sample[name]])
        self.sample_cells = sample
        reasons |= infer_roles(sample, [n for n in types if n not in reasons], self.options)
        self.schema = Schema(self.path, list(types), reasons)

    def _get_texts(self, column: pl.Series) -> list[str]:
        """Return the first cells of `column` that are not missing, as text."""
        column = column.alias("").drop_nulls()
        text = to_text(column.drop_nans() if column.dtype.is_float() else column)
        is_missing = text.str.strip_chars().str.to_lowercase().is_in(_ALL_MARKERS)
        is_missing |= text.is_in(list(self.options.empty))
        return text.filter(~is_missing).head(MAX_SAMPLE_ROWS).to_list()

    def _find_first_values(self, names: list[str]) -> dict[str, list[str]]:
        """Search the whole table for the first values of columns that start without any."""
        if not names or not self.is_reiterable:
            return {}
        found: dict[str, list[str]] = {}
        for frame in self.iter_frames(names, self.get_batch_row_count(16 * len(names))):
            unseen = (column for column in frame if column.name not in found)
            found |= {c.name: texts for c in unseen if (texts := self._get_texts(c))}
            if len(found) == len(names):
                break
        return found

    def get_dtype(self, features: Sequence[str]) -> np.dtype:
        return _get_common_dtype(self.types[name] for name in features)

    def get_stored_type(self, name: str) -> pl.DataType | None:
        return None if self.types[name] == pl.String else self.types[name]

    def _make_parser(self, features: Sequence[str]) -> NumberParser:
        texts = (self.sample_cells.get(n, ()) for n in features if self.types[n] == pl.String)
        decimal = self.options.decimal or infer_decimal(texts, "", self.path)
        if decimal == "," and not self.options.decimal:
            self.add_note(NoteKind.DECIMAL_COMMA, "decimal")
        return NumberParser(self, decimal)

    def read_sample(self, features: Sequence[str], passthrough: Sequence[str] = ()) -> Batch:
        cells = self.read_head([*features, *passthrough], get_sample_row_count(len(features)))
        values = _to_matrix(cells, features, self._make_parser(features))[0]
        return Batch(values, cells[list(passthrough)] if passthrough else None, self.path, 1)

    def iter_batches(self, features: Sequence[str], passthrough: Sequence[str]) -> Iterator[Batch]:
        head = self.read_head([n for n in passthrough if not self.types[n].is_numeric()], 16)
        row_bytes = len(features) * self.get_dtype(features).itemsize + 16 * len(passthrough)
        # A frame's rows are held twice: as columns and as a matrix.
        row_count = self.get_batch_row_count(
            2 * (row_bytes + head.estimated_size() / max(1, head.height))
        )
        parser, detector, first_row = self._make_parser(features), TotalDetector(len(features)), 1
        for cells in self.iter_frames([*features, *passthrough], row_count):
            values, is_invalid = _to_matrix(cells, features, parser)
            stored = cells[list(passthrough)] if passthrough else None
            batch = Batch(values, stored, self.path, first_row)
            parser.validate(batch, cells, features, is_invalid)
            if features and not self.options.keep_totals:
                detector.add_rows(values)
            yield batch
            first_row += cells.height
        detector.reject_total_rows(lambda index: f"{self.path}, row {index + 1}")


class MemoryFrameReader(FrameReader):
    """A polars frame in memory."""

    def __init__(
        self,
        path: str,
        frame: pl.DataFrame,
        context: ReadContext,
        declared: Mapping[str, ExclusionReason] | None = None,
    ) -> None:
        super().__init__(path, context)
        self.frame, self.estimated_row_count = frame.clone(), frame.height
        self.frame.columns = normalize_names(frame.columns)
        self.set_types(dict(self.frame.schema), declared)

    def iter_frames(self, names: Sequence[str], row_count: int) -> Iterator[pl.DataFrame]:
        return self.frame[list(names)].iter_slices(row_count)


class StatisticsFileReader(MemoryFrameReader):
    """An SPSS, Stata or SAS file, with its labels and declared missing values."""

    def __init__(self, path: str, suffix: str, context: ReadContext) -> None:
        pyreadstat = import_extra("pyreadstat", "stats")
        read = getattr(pyreadstat, f"read_{suffix}")
        declared_missing = {"user_missing": True} if suffix == "sav" else {}
        try:
            metadata = read(path, metadataonly=True, output_format="dict", **declared_missing)[1]
            cell_count = (metadata.number_rows or 0) * metadata.number_columns
            size = max(STATISTICS_CELL_BYTES * cell_count, Path(path).stat().st_size)
            check_memory(size, f"Reading {path}", "Save it as CSV or Parquet.")
            frame = read(path, output_format="polars")[0]
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            raise make_corruption_error(path, error) from None
        self.value_labels = metadata.variable_value_labels
        super().__init__(path, frame, context, _find_nominal_variables(frame, metadata))
        self.column_labels = {
            n: text for n, text in metadata.column_names_to_labels.items() if text
        }
        if metadata.missing_ranges:
            names = format_names(list(metadata.missing_ranges), 3)
            self.add_note(NoteKind.DECLARED_MISSING, columns=names)

    def get_stored_type(self, name: str) -> pl.DataType | None:
        return None if name in self.value_labels else super().get_stored_type(name)

    def iter_batches(self, features: Sequence[str], passthrough: Sequence[str]) -> Iterator[Batch]:
        for batch in super().iter_batches(features, passthrough):
            stored = () if batch.passthrough is None else batch.passthrough
            columns = [self._apply_value_labels(column) for column in stored]
            yield replace(batch, passthrough=pl.DataFrame(columns) if columns else None)

    def _apply_value_labels(self, column: pl.Series) -> pl.Series:
        if not (labels := self.value_labels.get(column.name)):
            return column
        cells = [None if c is None else labels.get(c, str(c).removesuffix(".0")) for c in column]
        return pl.Series(column.name, cells, pl.String)


def _find_nominal_variables(frame: pl.DataFrame, metadata: Any) -> dict[str, ExclusionReason]:
    """Find variables whose codes only stand for labels. The items of a scale share their labels."""
    labels = metadata.variable_value_labels
    use_counts = Counter(frozenset(mapping.items()) for mapping in labels.values())
    names = [
        name
        for name, mapping in labels.items()
        if metadata.variable_measure.get(name) not in ("scale", "ordinal")
        and use_counts[frozenset(mapping.items())] == 1
        and set(frame[name].drop_nulls()) <= mapping.keys()
    ]
    feature_count = sum(c.dtype.is_numeric() and c.name not in names for c in frame)
    return dict.fromkeys(names, ExclusionReason.CATEGORIES) if feature_count >= 2 else {}


class JsonLinesReader(FrameReader):
    """Text with a JSON object, or a bracketed list of numbers, on each line."""

    is_decoding_serial = True

    def __init__(
        self, stream: TextStream, head: bytes, is_complete: bool, context: ReadContext
    ) -> None:
        super().__init__(stream.path, context)
        self.stream, self.is_reiterable = stream, stream.is_reiterable
        self.add_notes(stream.notes)
        self.estimated_row_count = stream.estimate_line_count(head, is_complete)
        self.has_objects = _COMMENT_LINE.sub(b"", head).lstrip().startswith(b"{")
        frame = self._parse_block(head, 1)
        self.keys = dict(zip(normalize_names(frame.columns), frame.columns, strict=True))
        frame.columns = list(self.keys)
        self.head, stream.block_bytes = frame.head(MAX_SAMPLE_ROWS), context.config.batch_bytes
        # One invalid item gives a whole column of vectors the type of text.
        vectors = [
            column.name
            for column in self.head
            if not self.has_objects or _starts_with_vector(column)
        ]
        self.set_types(dict(frame.schema), dict.fromkeys(vectors, ExclusionReason.VECTORS))

    # Each block has its own inferred types, so an integer column may have fractions later.
    def get_dtype(self, features: Sequence[str]) -> np.dtype:
        return np.dtype(np.float64)

    def get_stored_type(self, name: str) -> pl.DataType | None:
        return None

    def read_head(self, names: Sequence[str], row_count: int) -> pl.DataFrame:
        return self.head[list(names)].head(row_count) if names else pl.DataFrame()

    def iter_frames(self, names: Sequence[str], row_count: int) -> Iterator[pl.DataFrame]:
        self.stream.start_reading()
        first_row = 1
        for text, _ in self.stream.iter_rows():
            frame = self._parse_block(text, first_row)
            first_row += frame.height
            nulls = pl.repeat(None, frame.height, eager=True)
            columns = [frame.get_column(self.keys[name], default=nulls) for name in names]
            yield pl.DataFrame(dict(zip(names, columns, strict=True)))

    def _parse_block(self, text: bytes, first_row: int) -> pl.DataFrame:
        if self.has_objects:
            with suppress(pl.exceptions.PolarsError):
                return pl.read_ndjson(io.BytesIO(text), infer_schema_length=None)
        lines = self.stream.decode(_COMMENT_LINE.sub(b"", text)).split("\n")
        lines = [line for line in lines if line.strip()]
        if not self.has_objects:
            return pl.DataFrame({VECTOR_COLUMN: lines}, {VECTOR_COLUMN: pl.String})
        # Python's parser accepts the NaN that its writer emits, and locates other errors.
        records = [self._parse_record(line, row) for row, line in enumerate(lines, first_row)]
        keys = dict.fromkeys(key for record in records for key in record)
        return pl.DataFrame([_make_json_column(key, records) for key in keys])

    def _parse_record(self, line: str, row: int) -> dict[str, object]:
        try:
            if isinstance(record := json.loads(line), dict):
                return record
            cause = "expected an object"
        except ValueError as error:
            cause = str(error).partition(":")[0]
        raise InputError(
            f"the line is not valid JSON Lines ({cause}).",
            "Write one complete JSON object on each line.",
            location=f"{self.path}, row {row}",
        )


def _make_json_column(key: str, records: list[dict[str, object]]) -> pl.Series:
    """Return one key's values as vectors if they all are, and otherwise as text."""
    values = [record.get(key) for record in records]
    cells = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    text = pl.Series(key, cells, pl.String)
    if all(isinstance(value, list | None) for value in values) and any(values):
        with suppress(pl.exceptions.PolarsError):
            return text.str.extract_all(VECTOR_ITEM).cast(pl.List(pl.Float64))
    return text


def _starts_with_vector(column: pl.Series) -> bool:
    """Return whether the first cell is a list, or the text of one, with mostly numbers."""
    cells = [cell.strip() for cell in to_text(column.drop_nulls().head(1))]
    if not cells or not _NUMBER_LIST.fullmatch(cells[0].encode()):
        return False
    items = re.findall(VECTOR_ITEM, cells[0])
    return 2 * sum(map(is_number, items)) > len(items)


def is_json_lines(head: bytes) -> bool:
    """Return whether the first lines are JSON objects or bracketed lists of numbers."""
    stripped = (line.strip() for line in io.BytesIO(head) if not _COMMENT_LINE.match(line))
    lines = list(islice(filter(None, stripped), 5))
    is_list = 2 * sum(bool(_NUMBER_LIST.fullmatch(line)) for line in lines) > len(lines)
    return is_list or any(re.fullmatch(rb'\{\s*".*\}', line) for line in lines[:1])


def normalize_names(names: Iterable[str]) -> list[str]:
    """Make column names unique, and recognize those that pandas gives to an unnamed index."""
    return make_unique_names(ROW_NAMES if n in ("", "__index_level_0__") else n for n in names)


def convert_frame(frame: Any) -> pl.DataFrame:
    """Convert a pandas frame or another table-like object to polars."""
    if isinstance(frame, pl.DataFrame):
        return frame
    if hasattr(frame, "iloc"):
        return _convert_pandas_frame(frame)
    try:
        return pl.DataFrame(frame, strict=False)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise InputError(f"The data is not a table: {error}") from None


def _convert_pandas_frame(frame: Any) -> pl.DataFrame:
    # polars' own conversion rejects columns of mixed objects. Slicing the float columns from one
    # long column keeps a wide table fast.
    float_indices, n = np.flatnonzero(frame.dtypes == np.float64).tolist(), len(frame)
    floats = pl.Series(frame.iloc[:, float_indices].to_numpy().ravel("F"))
    converted = {j: floats.slice(i * n, n) for i, j in enumerate(float_indices)}
    labels = list(map(str, frame.columns.tolist()))
    columns = [
        converted[j] if j in converted else _convert_pandas_column(frame.iloc[:, j])
        for j in range(len(labels))
    ]
    index = frame.index
    if index.names != [None] or not np.array_equal(index, np.arange(n)):
        labels[:0] = [ROW_NAMES if name is None else str(name) for name in index.names]
        columns[:0] = [_to_categorical(index.get_level_values(i)) for i in range(index.nlevels)]
    return pl.DataFrame(dict(zip(make_unique_names(labels), columns, strict=True)))


def _convert_pandas_column(column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return pl.Series(column.to_numpy())
    if column.dtype.kind in "fiub":
        cells = column.to_numpy(dtype=object, na_value=None).tolist()
        return pl.Series(cells, dtype=pl.Float64 if column.dtype.kind == "f" else None)
    if len(column) and isinstance(column.iloc[0], list | np.ndarray):
        return pl.Series(column.tolist(), strict=False)
    labels = _to_categorical(column)
    is_text = column.dtype.name != "category" and not column.dtype.name.startswith("period")
    return labels.cast(pl.String) if is_text else labels


def _to_categorical(column: Any) -> pl.Series:
    """Convert a pandas column to text of a type that is never a feature."""
    texts = column.astype(str).to_numpy(dtype=object, copy=True)
    texts[np.asarray(column.isna())] = None
    return pl.Series(texts.tolist(), dtype=pl.String).cast(pl.Categorical)


def to_text(column: pl.Series) -> pl.Series:
    """Convert a column of any type to text."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    return column.cast(pl.String)


def is_vector_type(dtype: pl.DataType) -> bool:
    stored = dtype.ext_storage() if isinstance(dtype, pl.BaseExtension) else dtype
    return isinstance(stored, pl.List | pl.Array) and stored.inner.is_numeric()


def to_numpy_dtype(dtype: pl.DataType) -> np.dtype:
    if dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128):
        return np.dtype(str(dtype).lower())
    return np.dtype(np.float32 if dtype in (pl.Float32, pl.Float16) else np.float64)


def _get_distinct_types(types: Iterable[pl.DataType]) -> list[pl.DataType]:
    # Comparing polars types costs microseconds for each column.
    return list({type(dtype): dtype for dtype in types}.values())


def _get_common_dtype(types: Iterable[pl.DataType]) -> np.dtype:
    return np.result_type(*map(to_numpy_dtype, _get_distinct_types(types) or [pl.Float64()]))


def _get_type_reason(dtype: pl.DataType) -> ExclusionReason | None:
    if dtype.is_numeric() or dtype == pl.String:
        return None
    if is_vector_type(dtype):
        return ExclusionReason.VECTORS
    if dtype.is_temporal():
        return ExclusionReason.DATE
    if dtype == pl.Boolean:
        return ExclusionReason.BOOLEAN
    return ExclusionReason.EMPTY if dtype == pl.Null else ExclusionReason.TEXT


def _to_matrix(
    cells: pl.DataFrame, features: Sequence[str], parser: NumberParser
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values of `features`, and the mask of invalid cells if any column is text."""
    if not features:
        return np.empty((cells.height, 0)), None
    cells = cells[list(features)]
    types = _get_distinct_types(cells.dtypes)
    if all(dtype.is_numeric() or dtype == pl.Boolean for dtype in types):
        dtype = pl.Series(np.empty(0, _get_common_dtype(types))).dtype
        return (cells if types == [dtype] else cells.cast(dtype)).to_numpy(), None
    values, is_invalid = np.empty(cells.shape, order="F"), np.zeros(cells.shape, bool, order="F")
    texts = {}
    for j, column in enumerate(cells):
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            values[:, j] = column.alias("").cast(pl.Float64).to_numpy()
        else:
            texts[j] = to_text(column)
    values[:, list(texts)], is_invalid[:, list(texts)] = parser.parse(list(texts.values()))
    return values, is_invalid
