"""Structured notes that report what was inferred and the option that overrides it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from longaxis.exceptions import Option, Text, format_text


class NoteKind(StrEnum):
    """The kinds of note. Each value is the English template for the fields of a `Note`."""

    ENCODING = "encoding {encoding}"
    GUESSED_ENCODING = "encoding guessed as {encoding}"
    SEPARATOR = "cells separated by {separator}"
    SHEET = "sheet {sheet}, not {others}"
    DATASET = "dataset {dataset}"
    NO_HEADER = "no header, so the columns are named x1, x2, ... by position"
    HEADER_LINE = "column names on line {line}"
    SKIPPED_LINE = "skipped 1 line above the data"
    SKIPPED_LINES = "skipped {count} lines above the data"
    SECOND_TABLE = "stopped at a second table on line {line}"
    FOOTNOTE = "excluded the footnote {label} on line {line}"
    LABELED_TOTAL = "excluded the total {label} on line {line}"
    TOTAL_ROW = "excluded line {lines}, the sum or mean of other rows"
    TOTAL_ROWS = "excluded lines {lines}, the sum or mean of other rows"
    STRAY_CELLS = "excluded stray cells in unnamed columns"
    DECIMAL_COMMA = "decimal commas"
    THOUSANDS_COMMA = "commas are thousands separators"
    PERCENT = "percent signs dropped, so 12% is 12"
    MIXED_PERCENT = "{column} mixes {percent} with {cell} (line {line}), which is read as {value}%"
    STATUS_CELLS = "cells such as {cell} are missing values"
    CENSORED_CELLS = "cells such as {cell} are read as {value}"
    EUROSTAT_FLAGS = "flags after the numbers dropped"
    HIDDEN_ROW = "1 row hidden in the sheet, and read like the others"
    HIDDEN_ROWS = "{count} rows hidden in the sheet, and read like the others"
    HIDDEN_COLUMNS = "{columns} hidden in the sheet, and read like the others"
    UNREAD_FORMATS = "cell formats and hidden rows are not read from this format, so 12% is 0.12"
    DECLARED_MISSING = "the declared missing values of {columns} are missing values"
    VECTOR_COLUMN = "the vectors in {column} are the data"
    NAMING_AXIS = "the values of {column} name the variables"
    EXCLUDED_BEFORE_TRANSPOSE = "excluded {columns} before transposing"
    MATCHED_BY_POSITION = "columns matched by position"
    EXTRA_COLUMNS = "excluded {columns}, which {path} lacks"
    MIXED_TYPES = "{column} is written as text, because its type differs among the files"
    EMPTY_FILES = "no rows in {paths}"
    TRANSACTION_LOG = "part of a {format} table, whose log may mark these files as deleted"
    DERIVED_COLUMN = "{column} is the {statistic} of {first} to {last}, so they count twice"
    SUSPECTED_CODE = "{value} in {columns} may be a missing-value code"
    DOMINANT_COLUMN = (
        "{column} holds distinct integers and {share} of the variance, so it may be an ID"
    )
    AXIS = "{column} is an axis and not a feature; transpose if each other column is one sample"
    SUSPECTED_AXIS = "{column} is monotone like an axis, so each other column may be one sample"
    VARIABLES_IN_ROWS = "the rows named in {column} differ in scale, so they may be the variables"
    SUSPECTED_AGGREGATE = "row {row} ({label}) may be an aggregate of the other rows, and was kept"


# The fields whose values are English words: a name of a separator, and "sum" or "mean".
WORD_FIELDS = ("separator", "statistic")


@dataclass(frozen=True)
class Note:
    """One inference: its kind, the formatted fields of its template, and the related options."""

    kind: NoteKind
    fields: Mapping[str, str]
    options: tuple[Option, ...]


def make_note(kind: NoteKind, *options: Option | str, **fields: object) -> Note:
    """Build a note. An option may be given by its keyword alone."""
    return Note(
        kind,
        {name: str(value) for name, value in fields.items()},
        tuple(Option(option) if isinstance(option, str) else option for option in options),
    )


def format_keyword(option: Option) -> str:
    """Format an option as a keyword argument, with an ellipsis if it has no value."""
    return f"{option.name}=..." if option.value is ... else str(option)


def format_note(
    note: Note | Text,
    format_option: Callable[[Option], str] = format_keyword,
    translate: Callable[[str], str] = str,
) -> str:
    """Format a note and its options. `translate` maps an English template or word."""
    if not isinstance(note, Note):
        return format_text(note, format_option)
    options = ", ".join(map(format_option, note.options))
    words = {name: translate(note.fields[name]) for name in WORD_FIELDS if name in note.fields}
    text = translate(note.kind.value).format_map({**note.fields, **words})
    return text + (f" ({options})" if options else "")
