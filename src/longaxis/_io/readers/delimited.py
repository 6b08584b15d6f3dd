"""Read CSV and other delimited text."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from longaxis._io.inference.cells import is_number, is_word
from longaxis._io.inference.dialect import (
    ALIGNED,
    SEPARATOR_NAMES,
    get_delimiter,
    infer_separator,
    make_row_reader,
    normalize_separators,
)
from longaxis._io.inference.grid import (
    MAX_SAMPLE_ROWS,
    MIN_SAMPLE_ROWS,
    SAMPLE_CELL_COUNT,
    infer_grid_schema,
)
from longaxis._io.inference.header import Row, pad_row
from longaxis._io.inference.notes import NoteKind
from longaxis._io.readers.base import ReadContext
from longaxis._io.readers.grid import OVERFLOW_FIELD, Chunk, GridReader
from longaxis._io.readers.numbers import NumberParser
from longaxis._io.readers.text_stream import TextStream
from longaxis._text import format_count, quote_text
from longaxis.exceptions import InputError, Option, check_memory

WIDE_COLUMN_COUNT = 1000
# Eurostat's downloads have flags after their numbers, such as p for provisional.
_EUROSTAT_HEADER = re.compile(rb"[^\t\n]*\\(TIME_PERIOD|time)\t")
_EUROSTAT_FLAGS = re.compile(rb"(?<=[\d:]) [A-Za-z@]{1,4}(?=[\t\r\n]|$)")


class DelimitedReader(GridReader):
    """Streams delimited text. `head` and `is_complete` are the result of `stream.read_head`."""

    def __init__(
        self, stream: TextStream, head: bytes, is_complete: bool, context: ReadContext
    ) -> None:
        super().__init__(stream.path, context)
        self.stream, self.is_reiterable = stream, stream.is_reiterable
        self.add_notes(stream.notes)
        self.has_flags = bool(_EUROSTAT_HEADER.match(head))
        if self.has_flags and _EUROSTAT_FLAGS.search(head):
            self.add_note(NoteKind.EUROSTAT_FLAGS)
        self.separator = self.options.separator or infer_separator(head)
        if not self.options.separator and self.separator != ",":
            name = SEPARATOR_NAMES[self.separator]
            self.add_note(NoteKind.SEPARATOR, "separator", separator=name)
        line_count = stream.estimate_line_count(head, is_complete)
        rows, line_ends, is_complete = self._split_sample(head, is_complete)
        # A block's parsed values, 8 bytes each, should not exceed the batch size either.
        cell_bytes = len(head) / max(1, head.count(b"\n")) / max([1, *map(len, rows)])
        stream.block_bytes = int(context.config.batch_bytes * min(8, max(1, cell_bytes)) / 8)
        grid = infer_grid_schema(rows, is_complete, self.options, self.path, self.separator)
        self.preamble_line_count = line_ends[grid.layout.start]
        self.estimated_row_count = line_count and max(1, line_count - grid.layout.start)
        self.set_grid(grid, is_complete)
        self.schema = replace(self.schema, is_encoding_guessed=bool(stream.notes))
        if self.separator == "," and not self.options.separator:
            self._reject_split_numbers()

    def _reject_split_numbers(self) -> None:
        """Raise if unquoted decimal commas give the rows more cells than there are names."""
        name_count = len(self.grid.layout.header or self.grid.fields)
        extra = [name for name in self.grid.fields[name_count:] if not name.startswith(" ")]
        if extra and all(c.isdigit() for name in extra for c in self.sample_cells[name] if c):
            raise InputError(
                f"it has {format_count(name_count, 'column name')} and rows of "
                f"{self.grid.layout.width} cells.",
                t"If commas are also its decimal separator, save it with semicolons. Otherwise "
                t"name every column, or pass {Option('separator', ',')}.",
                location=self.path,
            )

    def _normalize(self, text: bytes) -> bytes:
        text = _EUROSTAT_FLAGS.sub(b"", text) if self.has_flags else text
        return normalize_separators(text, self.separator)

    def _split_rows(self, text: bytes, first_line: int) -> Iterator[tuple[Row, int]]:
        """Yield each row of normalized `text`, and the number of lines consumed so far."""
        reader, line_count = make_row_reader(self.stream.decode(text), self.separator), 0
        try:
            for row in reader:
                yield row, (line_count := reader.line_num)
        except csv.Error as error:
            raise InputError(
                f"a quotation mark or a line break is misplaced ({error}).",
                t"Correct it, or set {Option('separator')} if the separator is not "
                t"{quote_text(self.separator)}.",
                location=f"{self.path}, line {first_line + line_count}",
            ) from None

    def _split_sample(self, head: bytes, is_complete: bool) -> tuple[list[Row], list[int], bool]:
        """Return the first rows, the line count before each, and whether no row is omitted."""
        rows, line_ends, cell_count = [], [0], 0
        skipped_count, max_width = self.options.header or 0, self.context.config.max_column_count
        for row, line in self._split_rows(self._normalize(head), 1):
            if len(row) > max_width:
                raise InputError(
                    f"a row of text can have at most {max_width:,} cells.",
                    "Check its line breaks, or save the table as .npy.",
                    location=f"{self.path}, line {line}",
                )
            rows.append(row)
            line_ends.append(line)
            cell_count += len(row) if len(rows) > skipped_count else 0
            max_row_count = MIN_SAMPLE_ROWS if cell_count > SAMPLE_CELL_COUNT else MAX_SAMPLE_ROWS
            if len(rows) - skipped_count >= max_row_count:
                return rows, line_ends, False
        return rows, line_ends, is_complete

    def iter_chunks(self, parser: NumberParser, features: Sequence[str]) -> Iterator[Chunk]:
        self.stream.start_reading()
        skip_count, line = self.preamble_line_count, self.grid.layout.start + 1
        for text, is_last in self.stream.iter_rows():
            start = 0
            while skip_count and start < len(text):
                start, skip_count = text.find(b"\n", start) + 1 or len(text), skip_count - 1
            text = self._normalize(text[start:])
            cells = self._parse_block(text, features, parser.decimal, line)
            if b'"' in text and text.count(b"\n") > cells.height - (not text.endswith(b"\n")):
                self._reject_quoted_rows(cells, line)
            yield Chunk(cells, line, is_last, find_records=partial(self._find_records, text, line))
            line += cells.height

    def _parse_block(
        self, text: bytes, features: Sequence[str], decimal: str | None, first_line: int
    ) -> pl.DataFrame:
        """Parse `features` directly to floats; failing that to text; failing that row by row."""
        fields, marker = self.grid.fields, self.grid.missing_marker
        if len(fields) > WIDE_COLUMN_COUNT:
            # Short rows are padded to the width of the header.
            size = 16 * len(fields) * text.count(b"\n")
            check_memory(size, f"Reading {self.path}", "Check that its rows match its header.")
        text_types = dict.fromkeys(fields, pl.String)
        # With decimal commas, polars would read the 1.234 that means 1234 as a fraction.
        has_grouping = decimal == "," and b"." in text
        float_types = {} if has_grouping else dict.fromkeys(features, pl.Float64)
        is_aligned = self.separator in (" ", ALIGNED)
        # polars would try to decompress text that starts like a zlib stream, as x^2 does.
        prefix = b"\n" if text.startswith(b"x") else b""
        for types in [float_types, {}] if float_types else [{}]:
            with suppress(pl.exceptions.PolarsError):
                cells = pl.read_csv(
                    prefix + text,
                    has_header=False,
                    skip_lines=len(prefix),
                    separator=get_delimiter(self.separator),
                    schema={**text_types, **types},
                    null_values=dict.fromkeys(types, marker) if marker else None,
                    decimal_comma=decimal == "," and self.separator != ",",
                    missing_columns="insert",
                )
                # Once parsed, a row of NA is indistinguishable from a blank line.
                if types and marker and _has_null_row(cells):
                    continue
                if not (is_aligned and cells[fields[-1]].has_nulls()):
                    return cells

        def append_overflow(row: Row) -> Row:
            # Between spaces an empty cell is invisible, so a short row cannot be aligned.
            is_short = is_aligned and 0 < len(row) < len(fields)
            return [*pad_row(row, len(fields)), "?" if is_short else "".join(row[len(fields) :])]

        rows = [append_overflow(row) for row, _ in self._split_rows(text, first_line)]
        return pl.DataFrame(rows, schema={**text_types, OVERFLOW_FIELD: pl.String}, orient="row")

    def _reject_quoted_rows(self, cells: pl.DataFrame, first_line: int) -> None:
        """Raise if two stray quotation marks, such as ditto marks, enclose whole rows."""
        delimiter, width = get_delimiter(self.separator), len(self.grid.fields)
        numeric = set(self.grid.layout.numeric_columns)
        for index, column in enumerate(cells):
            if column.dtype != pl.String:
                continue
            column = column.alias("")
            break_counts = column.str.count_matches("\n", literal=True)
            delimiter_counts = column.str.count_matches(delimiter, literal=True)
            is_suspect = (break_counts > 0) & (delimiter_counts >= (width - 1) * break_counts)
            for row in is_suspect.arg_true():
                # Without the quotes, the numeric columns of these lines would hold numbers.
                lines = (delimiter * index + column[row]).split("\n")
                parts = [c for x in lines for j, c in enumerate(x.split(delimiter)) if j in numeric]
                is_tabular = sum(map(is_number, parts)) > 4 * sum(map(is_word, parts))
                if is_tabular and not column[row].startswith(("[", "(", "{")):
                    raise InputError(
                        f"a quotation mark opens a cell that contains the next "
                        f"{format_count(break_counts[row], 'row')}.",
                        "Remove the stray quotation marks, or replace ditto marks by their text.",
                        location=f"{self.path}, line {first_line + row}",
                    )

    def _find_records(self, text: bytes, first_line: int) -> np.ndarray:
        """Mask the rows that are not blank lines, which are records only in a single column."""
        if b'"' in text:
            rows = self._split_rows(text, first_line)
            is_record = [len(row) > 1 or row == [""] for row, _ in rows]
        else:
            is_record = [bool(line.strip(b" \r")) for line in text.removesuffix(b"\n").split(b"\n")]
        return np.array(is_record) | (len(self.grid.fields) == 1)


def _has_null_row(cells: pl.DataFrame) -> bool:
    suspects = cells.filter(cells.to_series().is_null())
    return bool(
        suspects.height and suspects.select(pl.all_horizontal(pl.all().is_null())).max().item()
    )
