"""The entry point of reading: files or in-memory data in, validated batches of numbers out."""

import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from longaxis._backends.arrays import is_array_api_array, to_dense, to_host
from longaxis._backends.threads import get_thread_count
from longaxis._data.inputs import is_paths, unwrap_input
from longaxis._io.atomic import PathLike
from longaxis._io.inference import plausibility
from longaxis._io.inference.notes import Note, NoteKind, format_keyword, format_note
from longaxis._io.inference.schema import (
    ExclusionReason,
    NoRowsError,
    Selection,
    are_default_names,
    make_no_features_error,
    resolve_columns,
    select_columns,
)
from longaxis._io.inference.totals import reject_subtotal_rows
from longaxis._io.options import ReaderConfig, ReadOptions, to_name_list
from longaxis._io.readers.base import (
    Batch,
    ReadContext,
    Reader,
    Values,
    chain_concurrently,
    concatenate_batches,
)
from longaxis._io.readers.formats import (
    find_files,
    find_transaction_log,
    open_file,
    reshape_columns,
)
from longaxis._io.readers.matrices import open_matrix, wrap_array
from longaxis._text import format_names, quote_text
from longaxis.exceptions import (
    InputError,
    MissingValueError,
    Option,
    OptionError,
    Text,
)

if TYPE_CHECKING:
    import polars as pl

__all__ = [
    "Batch",
    "CompleteCases",
    "ExclusionReason",
    "ReadOptions",
    "ReaderConfig",
    "Table",
    "open_table",
    "read_complete_cases",
    "to_table",
]

_DEFAULT_OPTIONS, _DEFAULT_CONFIG = ReadOptions(), ReaderConfig()
_IN_MEMORY_NAME = "the table"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class _FileVersion(NamedTuple):
    size: int
    modification_time: int
    host: str


@dataclass
class _Part:
    """One file of a table."""

    reader: Reader
    selection: Selection
    version: _FileVersion | None
    """The state of the file before it was opened."""
    are_codes_checked: bool

    def check_unchanged(self) -> None:
        if self.version is None:
            return
        # Each host of a cluster may have its own copy of the file.
        current = _get_file_version(self.reader.path)
        if current and current.host != self.version.host and current.size == self.version.size:
            self.version = current
        if current != self.version:
            raise InputError(
                "the file changed while it was being read.",
                "Run the command again when it is complete, or on a copy.",
                location=self.reader.path,
            )


@dataclass(frozen=True)
class Table:
    """Rows of numbers from files or from memory, and the excluded columns next to them."""

    features: list[str]
    excluded: dict[str, ExclusionReason]
    dtype: np.dtype
    paths: list[str]
    """The input files: ["-"] for standard input, and none for data in memory."""
    _parts: list[_Part]
    _config: ReaderConfig

    @property
    def _reader(self) -> Reader:
        return self._parts[0].reader

    @property
    def name(self) -> str:
        """The path of the first file, or a description of an input that has none."""
        return self._reader.path

    @property
    def column_names(self) -> list[str]:
        """All columns of the first file, in their order."""
        return self._reader.schema.names

    @property
    def column_labels(self) -> Mapping[str, str]:
        """The variable labels of an SPSS, Stata or SAS file, by column name."""
        return self._reader.column_labels

    @property
    def has_column_names(self) -> bool:
        return self._reader.schema.has_names

    @property
    def is_sparse(self) -> bool:
        return self._reader.is_sparse

    @property
    def is_reiterable(self) -> bool:
        return self._reader.is_reiterable

    @property
    def estimated_row_count(self) -> int | None:
        counts = [part.reader.estimated_row_count for part in self._parts]
        return None if None in counts else sum(filter(None, counts))

    @property
    def notes(self) -> list[str]:
        """The result of `format_notes` with options as Python keywords."""
        return self.format_notes()

    def format_notes(
        self,
        format_option: Callable[[Option], str] = format_keyword,
        translate: Callable[[str], str] = str,
    ) -> list[str]:
        """Return a line on what was inferred for each file. Reading the rows can add to them."""
        paths_by_text: dict[str, list[str]] = {}
        for part in self._parts:
            text = "; ".join(
                format_note(note, format_option, translate) for note in part.reader.notes
            )
            paths_by_text.setdefault(text, []).append(part.reader.path)
        return [
            f"{paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}: {text}."
            for text, paths in paths_by_text.items()
            if text
        ]

    def get_file_notes(self, file_index: int = 0) -> list[Note | Text]:
        return list(self._parts[file_index].reader.notes)

    def add_note(self, note: Note | Text, file_index: int = 0) -> None:
        self._parts[file_index].reader.add_notes([note])

    def discard_column_notes(self, names: Iterable[str]) -> None:
        """Remove the notes that suggest ignoring one of `names`, which the caller does not fit."""
        options = [Option("ignore", name) for name in names]
        for notes in (part.reader.notes for part in self._parts):
            notes[:] = [
                note
                for note in notes
                if not isinstance(note, Note) or not any(o in options for o in note.options)
            ]

    def resolve_columns(self, names: Sequence[str]) -> list[str]:
        """Return the table's spelling of `names`, or raise for one that is not a column."""
        return resolve_columns(self._reader.schema, names)

    def split(self) -> list[Table]:
        """Return a table for each file that has rows, with the same features and dtype."""
        if len(self.paths) < 2:
            return [self]
        return [replace(self, _parts=[part], paths=[part.reader.path]) for part in self._parts]

    def check_percent_scale(
        self, mean: np.ndarray, standard_deviation: np.ndarray | float = 0.0
    ) -> None:
        """Raise if a model with these feature statistics was fitted on percentages as fractions."""
        magnitudes = np.hypot(mean, standard_deviation)
        for reader, features in ((part.reader, part.selection.features) for part in self._parts):
            for name in (name for name in reader.percent_columns if name in features):
                values = reader.read_sample([name]).values
                values, expected = values[~np.isnan(values)], magnitudes[features.index(name)]
                if len(values) and 0 < 25 * expected < np.median(np.abs(values)) < 400 * expected:
                    raise InputError(
                        "cells in percent format are read as displayed, so 12% is 12, but the "
                        "model was fitted on fractions such as 0.12.",
                        "Fit the model again, or change the column to a number format.",
                        location=f"{reader.path}, column {quote_text(name)}",
                    )

    def iter_batches(
        self, *, passthrough: bool = False, allow_missing: bool = False, as_text: bool = True
    ) -> Iterator[Batch]:
        """Yield the rows in order, in bounded memory.

        With `passthrough`, each batch also has the excluded columns: as text or, without
        `as_text`, in their stored types. With `allow_missing`, a missing value is NaN, and a batch
        of integers that has one is float64.
        """
        types = self._get_passthrough_types(as_text) if passthrough else None
        parts = (self._iter_part(part, types, allow_missing) for part in self._parts)
        config = self._config
        size = sum(part.version.size for part in self._parts if part.version)
        if size < config.batch_bytes or (threads := config.thread_count or get_thread_count()) < 2:
            yield from chain.from_iterable(parts)
        elif self._reader.is_decoding_serial and len(self._parts) > 1:
            buffer_size = max(1, 2 * config.prefetch_bytes // config.batch_bytes)
            yield from chain_concurrently(parts, threads, buffer_size)
        else:
            yield from chain_concurrently([chain.from_iterable(parts)], 1, 1)

    def iter_column_batches(self, name: str) -> Iterator[Batch]:
        """Yield one excluded column as float64 vectors, for the rows that `iter_batches` yields."""
        for part in self._parts:
            for batch in part.reader.iter_column(name, part.selection.features):
                part.check_unchanged()
                values = to_dense(batch.values[:, [-1]]).ravel().astype(float)
                yield replace(batch, values=_mask_codes(values, part.reader.options))

    def read_all(self, *, passthrough: bool = False, allow_missing: bool = False) -> Batch:
        """Read all rows into one batch, unless they exceed the available memory."""
        batches = self.iter_batches(passthrough=passthrough, allow_missing=allow_missing)
        row_bytes = 0 if self.is_sparse else len(self.features) * self.dtype.itemsize
        return concatenate_batches(batches, row_bytes, self.estimated_row_count, self.name)

    def _iter_part(
        self, part: _Part, types: Mapping[str, pl.DataType] | None, allow_missing: bool
    ) -> Iterator[Batch]:
        reader, selection = part.reader, part.selection
        names = [name for name in types or () if name in selection.excluded]
        try:
            for batch in reader.iter_batches(selection.features, names):
                part.check_unchanged()
                if not batch.values.shape[0]:
                    continue
                batch = replace(batch, values=_mask_codes(batch.values, reader.options))
                if not part.are_codes_checked:
                    notes = plausibility.check_missing_codes(
                        batch.values, self.features, batch.path
                    )
                    reader.add_notes(notes)
                    # A matrix is read too fast for a check of every batch to be negligible.
                    part.are_codes_checked = reader.is_matrix
                values = self._validate_values(batch, allow_missing, reader.context.keep_empty_rows)
                frame = None if types is None else _build_passthrough(batch, types)
                yield replace(batch, values=values, passthrough=frame)
        except InputError, OSError:
            # A concurrent write is the likely cause of any other error.
            part.check_unchanged()
            raise
        part.check_unchanged()
        part.are_codes_checked = True

    def _validate_values(self, batch: Batch, allow_missing: bool, allow_empty_rows: bool) -> Values:
        """Convert the values to the table's dtype, or raise for the first that is not finite."""
        values = batch.values
        cells = values if isinstance(values, np.ndarray) else values.data
        with np.errstate(all="ignore"):
            if cells.dtype.kind != "f" or np.isfinite(np.einsum("i->", cells.ravel("K"))):
                return values.astype(self.dtype, copy=False)
        is_invalid = np.isinf(cells) if allow_missing else ~np.isfinite(cells)
        if allow_empty_rows and not self.is_sparse:
            is_invalid[np.isnan(cells).all(axis=1)] = False
        if not is_invalid.any():
            return values.astype(self.dtype if self.dtype.kind == "f" else np.float64, copy=False)
        index = int(is_invalid.argmax())
        row, column = divmod(index, values.shape[1])
        if not isinstance(values, np.ndarray):
            row, column = values.indptr.searchsorted(index, "right") - 1, values.indices[index]
        location = batch.format_location(row, self.features[column])
        if np.isinf(cells.flat[index]):
            remedy = (
                t"Correct or clear the cell, or pass {Option('ignore', self.features[column])}."
            )
            raise InputError("the value is infinite.", remedy, location=location)
        remedy = t"Pass {Option('missing', 'impute')} to estimate missing values."
        raise MissingValueError("missing value.", remedy, location=location)

    def _get_passthrough_types(self, as_text: bool) -> dict[str, pl.DataType]:
        """Return a type for each excluded column that represents it exactly in every file."""
        import polars as pl

        types: dict[str, pl.DataType] = dict.fromkeys(self.excluded, pl.String())
        small_integers = {pl.Int8(), pl.Int16(), pl.Int32()}
        for name in () if as_text else self.excluded:
            parts = (part for part in self._parts if name in part.selection.excluded)
            stored = {part.reader.get_stored_type(name) for part in parts} - {pl.Null()}
            if len(stored) < 2:
                types[name] = next(iter(stored), None) or pl.String()
            elif stored <= small_integers | {pl.Int64()}:
                types[name] = pl.Int64()
            elif stored <= small_integers | {pl.Float32(), pl.Float64()}:
                types[name] = pl.Float64()
            else:
                self._reader.add_note(NoteKind.MIXED_TYPES, column=quote_text(name))
        return types


def open_table(
    sources: PathLike | Iterable[PathLike],
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    features: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    keep_empty_rows: bool = False,
    require_features: bool = True,
    config: ReaderConfig = _DEFAULT_CONFIG,
) -> Table:
    """Open a file, several files, a directory, a glob pattern, or "-" for standard input.

    `features` names the feature columns, in order; all others are then excluded. `keep` names
    columns that are never features. With `keep_empty_rows`, every record is a row, and one without
    values is all NaN even where missing values are not allowed.
    """
    paths = find_files(sources)
    # Files are decoded concurrently, so each gets a share of the threads for its row groups.
    thread_count = max(1, (config.thread_count or get_thread_count()) // len(paths))
    context = _make_context(options, replace(config, thread_count=thread_count), keep_empty_rows)
    readers, versions, errors = [], [], []
    for path in paths:
        version = _get_file_version(path)
        try:
            readers.append(open_file(path, context, features))
            versions.append(version)
        except NoRowsError as error:
            errors.append(error)
    if not readers:
        raise errors[0]
    if errors:
        readers[0].add_note(NoteKind.EMPTY_FILES, paths=format_names([e.location for e in errors]))
    if log := find_transaction_log(paths):
        readers[0].add_note(NoteKind.TRANSACTION_LOG, format=log[1])
    table = _build_table(readers, versions, features, keep, require_features)
    return replace(table, paths=paths, _config=config)


def to_table(
    data: object,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    features: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    keep_empty_rows: bool = False,
    require_features: bool = True,
    config: ReaderConfig = _DEFAULT_CONFIG,
) -> Table:
    """Like `open_table`, but also accept a data frame, a dict of columns, an array or a list."""
    if isinstance(data, Table):
        return data
    if is_paths(data):
        return open_table(
            data,  # type: ignore[arg-type]
            options,
            features=features,
            keep=keep,
            keep_empty_rows=keep_empty_rows,
            require_features=require_features,
            config=config,
        )
    reader = _open_in_memory(
        unwrap_input(data), _make_context(options, config, keep_empty_rows), features
    )
    return _build_table([reader], [None], features, keep, require_features)


def _make_context(options: ReadOptions, config: ReaderConfig, keep_empty_rows: bool) -> ReadContext:
    if options.is_matrix_input:
        options = replace(options, keep_totals=True)
    return ReadContext(options, config, keep_empty_rows)


def _open_in_memory(data: Any, context: ReadContext, features: Sequence[str] | None) -> Reader:
    if type(data).__module__.startswith("pyarrow") and hasattr(data, "schema"):
        from longaxis._io.readers.arrow import ArrowTableReader

        return reshape_columns(ArrowTableReader(_IN_MEMORY_NAME, data, context), features)
    if hasattr(type(data), "to_delayed"):
        data = data.compute()
    if hasattr(type(data), "columns") or hasattr(type(data), "schema"):
        from longaxis._io.readers.frames import MemoryFrameReader, convert_frame

        reader = MemoryFrameReader(_IN_MEMORY_NAME, convert_frame(data), context)
        return reshape_columns(reader, features)
    try:
        if not hasattr(data, "tocsr"):
            data = to_host(data) if is_array_api_array(data) else np.asarray(data)
            data = data.astype(float) if data.dtype.kind in "OUS" else data
        matrix = wrap_array(_IN_MEMORY_NAME, data)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The data is not a table of numbers ({error}).",
            "Pass rows of equal length, a data frame or the path of a file.",
        ) from None
    return open_matrix(matrix, context)


def _build_table(
    readers: list[Reader],
    versions: list[_FileVersion | None],
    features: Sequence[str] | None,
    keep: Sequence[str],
    require_features: bool,
) -> Table:
    """Select the columns of the first file, and match those of the other files to them."""
    options, keep = readers[0].options, to_name_list(keep)
    if options.is_matrix_input:
        from longaxis._io.readers.reshape import read_symmetric_matrix

        readers = list(map(read_symmetric_matrix, readers))
        options = replace(options, ignore=(), use=())
    first, partition_keys = readers[0], _find_partition_keys(readers, keep)
    keep = [name for name in keep if name not in partition_keys]
    options = replace(options, ignore=[n for n in options.ignore if n not in partition_keys])
    selection = select_columns(first.schema, options, features, keep)
    if not selection.features and require_features:
        raise make_no_features_error(first.path, selection.excluded)
    if selection.features and not first.is_sparse and not options.is_matrix_input:
        selection = _check_plausibility(first, selection, is_inferred=features is None)
    names = selection.features if features is None else list(features)
    selections = [selection]
    for reader in readers[1:]:
        selections.append(select_columns(reader.schema, options, names, keep))
        _check_same_columns(first, selection, reader, selections[-1], features is None)
    for reader in readers[0 if features else 1 :]:
        if not reader.schema.has_names and not are_default_names(names):
            reader.add_note(NoteKind.MATCHED_BY_POSITION)
    skips_codes = first.is_sparse or options.is_matrix_input or "none" in options.empty
    parts = [_Part(*part, skips_codes) for part in zip(readers, selections, versions, strict=True)]
    dtype = np.result_type(*{part.reader.get_dtype(part.selection.features) for part in parts})
    excluded = selection.excluded | partition_keys
    return Table(names, excluded, dtype, [], parts, first.context.config)


def _check_plausibility(reader: Reader, selection: Selection, is_inferred: bool) -> Selection:
    """Check the first rows for signs of a misreading. Return the selection without any axis."""
    names, reasons = selection.features, selection.excluded
    label_reasons = ExclusionReason.TEXT, ExclusionReason.ID
    label_names = [name for name, reason in reasons.items() if reason in label_reasons][:1]
    sample = reader.read_sample(names, label_names)
    values = _mask_codes(sample.values, reader.options).astype(float)
    if reader.options.input is None:
        plausibility.reject_symmetric(values, reader.path)
    for j in np.flatnonzero((np.abs(values) > 2**53).any(axis=0)):
        if reader.get_dtype(names).kind == "f":
            cells = reader.sample_cells.get(names[j], ())
            plausibility.reject_imprecise_integers(cells, names[j], reader.path)
    labels = None
    if sample.passthrough is not None:
        from longaxis._io.readers.frames import to_text

        column = to_text(sample.passthrough.to_series()).fill_null("")
        labels = plausibility.Labels(column.name, column.to_list())
        if not reader.options.keep_totals and not reader.is_matrix:
            locate = partial(sample.format_location, column=column.name)
            reject_subtotal_rows(column, values, reader.removes_totals, locate)
    if not is_inferred:
        return selection
    confirmed = resolve_columns(reader.schema, reader.options.use)
    with np.errstate(all="ignore"):
        is_complete = (reader.estimated_row_count or np.inf) <= 1.2 * len(values) + 5
        notes = list(plausibility.check_sample(values, names, labels, is_complete))
    if not reader.options.transpose and (axis := plausibility.check_axis(values, names)):
        notes = [
            axis,
            *(note for note in notes if note.fields.get("column") != axis.fields["column"]),
        ]
        if axis.kind is NoteKind.AXIS and names[0] not in confirmed:
            selection = Selection(names[1:], reasons | {names[0]: ExclusionReason.AXIS})
    silenced = {quote_text(name) for name in confirmed}
    reader.add_notes(note for note in notes if note.fields.get("column") not in silenced)
    return selection


def _check_same_columns(
    first: Reader, expected: Selection, reader: Reader, actual: Selection, is_inferred: bool
) -> None:
    if reader.is_sparse != first.is_sparse:
        problem = f"Only one of {first.path} and {reader.path} is sparse."
        raise InputError(problem, "Convert them to one format.")
    known = {*expected.features, *expected.excluded}
    extra = [name for name in actual.excluded if name not in known]
    numeric = [name for name in extra if actual.excluded[name] is ExclusionReason.NOT_IN_MODEL]
    if numeric and is_inferred:
        problem = f"{reader.path} has {format_names(numeric)}, which {first.path} lacks."
        raise InputError(problem, "Pass files with the same columns.")
    if extra and first.schema.has_names and reader.schema.has_names:
        reader.add_note(NoteKind.EXTRA_COLUMNS, columns=format_names(extra), path=first.path)


def _get_file_version(path: str) -> _FileVersion | None:
    with suppress(OSError):
        if path != "-":
            status = Path(path).stat()
            return _FileVersion(status.st_size, status.st_mtime_ns, platform.node())
    return None


def _parse_partition_values(path: str) -> dict[str, str | None]:
    """Return the columns that a partitioned table stores in directory names such as lang=en."""
    parts = (name.partition("=") for name in Path(path).parent.parts)
    return {
        key: None if value == _NULL_PARTITION else unquote(value)
        for key, equals_sign, value in parts
        if key and equals_sign
    }


def _find_partition_keys(
    readers: Sequence[Reader], keep: Sequence[str]
) -> dict[str, ExclusionReason]:
    """Return the partition keys whose values differ among the files, unless they are columns."""
    first, *others = (_parse_partition_values(reader.path) for reader in readers)
    return {
        key: ExclusionReason.KEPT if key in keep else ExclusionReason.PARTITION_KEY
        for key in first
        if any(other.get(key) != first[key] for other in others)
        and key not in readers[0].schema.names
    }


def _build_passthrough(batch: Batch, types: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Return a column of each of `types`, with nulls for those that the batch's file lacks."""
    import polars as pl

    from longaxis._io.readers.frames import to_text

    height = batch.values.shape[0]
    stored = {} if batch.passthrough is None else batch.passthrough.to_dict()

    def build_column(name: str) -> pl.Series:
        if name not in stored:
            value = _parse_partition_values(batch.path).get(name)
            return pl.repeat(value, height, dtype=types[name], eager=True)
        return to_text(stored[name]) if types[name] == pl.String else stored[name].cast(types[name])

    columns = [build_column(name).alias(name) for name in types]
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=height)


def _mask_codes(values: Any, options: ReadOptions) -> Any:
    """Replace the numbers in `options.empty` by NaN, in a dense or a CSR array."""
    codes = []
    for marker in options.empty:
        with suppress(ValueError):
            codes.append(float(re.sub(r",(?=\d{3}\b)", "", marker).replace(",", ".")))
    if not codes:
        return values
    if not isinstance(values, np.ndarray):
        arrays = _mask_codes(values.data, options), values.indices, values.indptr
        return type(values)(arrays, values.shape)
    is_code = np.isin(values, np.array(codes, values.dtype if values.dtype.kind == "f" else float))
    return np.where(is_code, np.nan, values) if is_code.any() else values


class CompleteCases(NamedTuple):
    """The rows of a table that have no missing value."""

    values: np.ndarray
    """Shape (n_rows, n_features), float64."""
    passthrough: pl.DataFrame | None
    """The excluded columns as text, or None if there are none."""
    row_indices: np.ndarray
    """Shape (n_rows,): the index of each row in the table."""
    total_row_count: int


def read_complete_cases(table: Table, missing: str, remedy: Text | None = None) -> CompleteCases:
    """Read all rows. One with a missing value raises or, if `missing` is "drop", is dropped."""
    if missing not in ("raise", "drop"):
        raise OptionError(t"{Option('missing', missing)} is invalid.", 'Pass "raise" or "drop".')
    missing_remedy = remedy or (
        t"Fill it in, exclude the column with the {Option('ignore')} option, or pass "
        t"{Option('missing', 'drop')}."
    )

    def iter_dense_batches() -> Iterator[Batch]:
        for batch in table.iter_batches(passthrough=bool(table.excluded), allow_missing=True):
            values = np.ascontiguousarray(to_dense(batch.values), float)
            if missing == "raise" and (is_missing := np.isnan(values)).any():
                row, column = divmod(int(is_missing.argmax()), values.shape[1])
                location = batch.format_location(row, table.features[column])
                raise MissingValueError("missing value.", missing_remedy, location=location)
            yield replace(batch, values=values)

    row_bytes = 8 * len(table.features)
    batch = concatenate_batches(
        iter_dense_batches(), row_bytes, table.estimated_row_count, table.name
    )
    values, passthrough, row_count = batch.values, batch.passthrough, len(batch.values)
    rows = np.flatnonzero(~np.isnan(values).any(axis=1))
    if not len(rows):
        remedy = t"Exclude the least complete columns with the {Option('ignore')} option."
        raise InputError("Every row has a missing value.", remedy)
    if len(rows) < row_count:
        values, passthrough = values[rows], None if passthrough is None else passthrough[rows]
    return CompleteCases(values, passthrough, rows, row_count)
