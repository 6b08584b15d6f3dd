"""Infer the schema of a grid of text cells: a delimited file or a sheet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import polars as pl

from longaxis._io.inference.cells import (
    MISSING_MARKERS,
    STATUS_MARKERS,
    infer_decimal,
    is_number,
    is_word,
    parse_cells,
    parse_number,
)
from longaxis._io.inference.header import Row, pad_row
from longaxis._io.inference.layout import (
    FooterKind,
    Layout,
    find_breaks,
    find_footer_rows,
    infer_layout,
)
from longaxis._io.inference.notes import Note, NoteKind, make_note
from longaxis._io.inference.roles import infer_roles
from longaxis._io.inference.schema import (
    ROW_NAMES,
    ExclusionReason,
    Schema,
    make_no_rows_error,
    make_unique_names,
)
from longaxis._io.inference.totals import MAX_COMPARED_COLUMNS, TotalDetector, make_total_row_error
from longaxis._io.options import ReadOptions
from longaxis._text import quote_text
from longaxis.exceptions import Option

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 40, 1000
SAMPLE_CELL_COUNT = 8000
MAX_FOOTER_ROWS = 20
MAX_LABEL_COLUMNS = 4
MAX_LISTED_LINES = 8


@dataclass(frozen=True)
class GridSample:
    """The first data rows of a grid."""

    cells: dict[str, Sequence[str]]
    """The text of every column, by field name."""
    values: np.ndarray
    """Shape (n_rows, n_fields). NaN where a cell is not a number."""
    line_numbers: np.ndarray


@dataclass(frozen=True)
class GridSchema:
    """Everything that a reader needs to convert a grid's rows to numbers."""

    columns: Schema
    layout: Layout
    fields: list[str]
    """A name for every column of the grid. Those outside the table start with a space."""
    decimal: str | None
    """None if no sampled cell has a decimal separator."""
    missing_marker: str | None
    """The first missing-value marker in the sample, for the parser's fast path."""
    total_lines: list[int] | None
    """The line numbers of total rows, or None if they must be detected while reading."""
    sample: GridSample
    notes: list[Note]


def infer_grid_schema(
    rows: list[Row],
    is_complete: bool,
    options: ReadOptions,
    path: str,
    separator: str = "",
    numbers: np.ndarray | None = None,
) -> GridSchema:
    """Infer the layout, column roles and number format from the first `rows` of a grid.

    `is_complete` says that there are no more rows. `numbers` holds a sheet's numeric cells, with
    NaN elsewhere; the text of those cells does not affect their values or the decimal separator.
    """
    missing_words = list(filter(is_word, options.empty))
    rows = [[cell.strip() for cell in row] for row in rows]
    if missing_words:
        rows = [["NA" if cell in missing_words else cell for cell in row] for row in rows]
    layout = infer_layout(rows, options.header, path)
    lines = np.arange(layout.start, len(rows)) + 1
    lines, footer_notes, _ = select_data_lines(
        layout, lambda line: rows[line - 1], lines, lines, is_complete, options.keep_totals
    )
    if not len(lines):
        raise make_no_rows_error(path)
    columns = list(zip(*(pad_row(rows[line - 1], layout.width) for line in lines), strict=True))
    fields = _name_fields(layout, columns)
    cells: dict[str, Sequence[str]] = dict(zip(fields, columns, strict=True))
    names = [name for name in fields if not name.startswith(" ")]
    reasons = infer_roles({name: cells[name] for name in names}, names, options)
    schema = Schema(path, names, reasons, has_names=layout.header is not None)

    texts = dict(cells)
    if numbers is not None:
        numbers = numbers[lines - 1, : layout.width]
        for name, is_text in zip(fields, np.isnan(numbers).T, strict=True):
            texts[name] = [cell * bool(k) for cell, k in zip(cells[name], is_text, strict=True)]
    numeric_texts = [texts[name] for name in schema.numeric_names]
    decimal = options.decimal or infer_decimal(numeric_texts, separator, path)
    stacked = pl.Series(list(chain.from_iterable(texts.values())), dtype=pl.String)
    values, is_invalid = (
        array.reshape(len(fields), -1).T for array in parse_cells(stacked, decimal or ".", options)
    )
    if numbers is not None:
        values = np.where(np.isnan(numbers), values, numbers)
    sample = GridSample(cells, values, lines)

    total_lines: list[int] | None = [] if options.keep_totals else None
    if is_complete and not options.keep_totals:
        # Detecting totals here gives the same rows for every selection of columns.
        total_lines = _find_total_lines(schema, sample, is_invalid)
    markers = (c for column in numeric_texts for c in column if c and c.lower() in MISSING_MARKERS)
    notes = [
        *_describe_layout(layout, rows),
        *footer_notes,
        *_describe_numbers(schema, sample, decimal, options),
        *describe_total_lines(total_lines or []),
    ]
    missing_marker = next(chain(missing_words, markers), None)
    return GridSchema(schema, layout, fields, decimal, missing_marker, total_lines, sample, notes)


def select_data_lines(
    layout: Layout,
    get_row: Callable[[int], Row],
    lines: np.ndarray,
    suspects: np.ndarray,
    is_last: bool,
    keep_totals: bool,
) -> tuple[np.ndarray, list[Note], bool]:
    """Remove blank rows, repeated headers, a second table and the footer from `lines`.

    `get_row` returns the cells of a line. Only the `suspects` are tested for being blank or a
    header. Returns the data lines, notes, and whether the table has ended.
    """
    skipped, end = find_breaks(layout, {line: get_row(line) for line in suspects.tolist()})
    selected, notes = lines, []
    if skipped:
        selected = selected[~np.isin(selected, skipped)]
    if end is not None:
        selected = selected[selected < end]
        notes.append(make_note(NoteKind.SECOND_TABLE, Option("header", end), line=end))
    elif not is_last:
        return selected, notes, False
    last_rows = {line: get_row(line) for line in selected[-MAX_FOOTER_ROWS:].tolist()}
    footer = find_footer_rows(layout, last_rows, keep_totals)
    for line, kind in sorted(footer.items()):
        label = quote_text(next(filter(is_word, last_rows[line]), "".join(last_rows[line])), 30)
        if kind is FooterKind.TOTAL:
            option = Option("keep_totals", True)
            notes.append(make_note(NoteKind.LABELED_TOTAL, option, label=label, line=line))
        else:
            notes.append(make_note(NoteKind.FOOTNOTE, label=label, line=line))
    return selected[: len(selected) - len(footer)], notes, True


def select_label_fields(
    schema: Schema, sample: GridSample, features: Sequence[str], is_invalid: np.ndarray | None
) -> list[str]:
    """Return the columns in which a total row could have its label."""
    labels = [name for name, why in schema.reasons.items() if why is not ExclusionReason.EMPTY]
    labels += [name for name, cells in sample.cells.items() if name[0] == " " and any(cells)]
    with_words = [] if is_invalid is None else np.flatnonzero(is_invalid.any(axis=0)).tolist()
    names = [*(features[j] for j in with_words), *(n for n in labels if n not in features)]
    return names[:MAX_LABEL_COLUMNS]


def describe_total_lines(lines: list[int]) -> Iterator[Note]:
    if lines:
        listed = ", ".join(map(str, lines[:MAX_LISTED_LINES]))
        if len(lines) > MAX_LISTED_LINES:
            listed += f", ... ({len(lines):,})"
        kind = NoteKind.TOTAL_ROWS if len(lines) > 1 else NoteKind.TOTAL_ROW
        yield make_note(kind, Option("keep_totals", True), lines=listed)


def _name_fields(layout: Layout, columns: list[tuple[str, ...]]) -> list[str]:
    """Name each column. An unnamed column that is mostly empty is outside the table."""
    labels = layout.get_labels()
    min_count = len(columns[0]) / 2 if layout.header else 1
    used = [j for j, cells in enumerate(columns) if labels[j] or sum(map(bool, cells)) >= min_count]
    if layout.header and used and not labels[used[0]]:
        labels[used[0]] = ROW_NAMES
    names = dict(zip(used, make_unique_names(labels[j] for j in used), strict=True))
    return [names.get(j, f" {j}") for j in range(len(labels))]


def _find_total_lines(schema: Schema, sample: GridSample, is_invalid: np.ndarray) -> list[int]:
    features, lines = schema.numeric_names[:MAX_COMPARED_COLUMNS], sample.line_numbers
    if not features:
        return []
    columns = [j for j, name in enumerate(sample.cells) if name in features]
    fields = select_label_fields(schema, sample, features, is_invalid[:, columns])
    detector = TotalDetector(len(features))
    is_total = detector.find_total_rows(
        [pl.Series(sample.cells[name], dtype=pl.String) for name in fields],
        sample.values[:, columns],
        lambda index: f"{schema.path}, line {lines[max(index, -len(lines))]}",
    )
    if (statistic := detector.classify_first_row()) == "mean":
        raise make_total_row_error(f"{schema.path}, line {lines[0]}", "mean")
    is_total[0] |= bool(statistic)
    return lines[is_total].tolist()


def _describe_layout(layout: Layout, rows: list[Row]) -> Iterator[Note]:
    skipped_count = sum(map(any, rows[: layout.start])) - bool(layout.header_line)
    if not layout.header_line:
        yield make_note(NoteKind.NO_HEADER, "header")
    elif skipped_count or any(map(is_number, layout.get_labels())):
        yield make_note(NoteKind.HEADER_LINE, "header", line=layout.header_line)
    if skipped_count:
        kind = NoteKind.SKIPPED_LINES if skipped_count > 1 else NoteKind.SKIPPED_LINE
        yield make_note(kind, count=skipped_count)


def _describe_numbers(
    schema: Schema, sample: GridSample, decimal: str | None, options: ReadOptions
) -> Iterator[Note]:
    cells = [cell for name in schema.numeric_names for cell in sample.cells[name]]
    text = "\n".join(cells)
    if not options.decimal and decimal == ",":
        yield make_note(NoteKind.DECIMAL_COMMA, "decimal")
    elif not options.decimal and "," in text:
        yield make_note(NoteKind.THOUSANDS_COMMA, "decimal")
    if status := next((cell for cell in cells if cell.lower() in STATUS_MARKERS), None):
        yield make_note(NoteKind.STATUS_CELLS, cell=quote_text(status))
    if "%" not in text:
        return
    yield make_note(NoteKind.PERCENT)
    # Next to 50%, a bare 0.5 may mean either 50% or 0.5%.
    for name in schema.numeric_names:
        percent = next((cell for cell in sample.cells[name] if cell.endswith("%")), None)
        for line, cell in zip(sample.line_numbers, sample.cells[name], strict=True):
            if percent and "%" not in cell and 0 < abs(parse_number(cell, decimal or ".") or 0) < 1:
                quoted = {"column": name, "percent": percent, "cell": cell}
                fields = {key: quote_text(value) for key, value in quoted.items()}
                yield make_note(NoteKind.MIXED_PERCENT, **fields, line=line, value=cell)
                break
