"""Apply a grid schema to the chunks of a delimited file or a sheet."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import polars as pl

from longaxis._io.inference.cells import is_missing_number, is_number
from longaxis._io.inference.grid import (
    GridSchema,
    describe_total_lines,
    select_data_lines,
    select_label_fields,
)
from longaxis._io.inference.header import Row
from longaxis._io.inference.notes import NoteKind
from longaxis._io.inference.schema import ExclusionReason
from longaxis._io.inference.totals import TotalDetector, make_total_row_error
from longaxis._io.readers.base import Batch, Reader
from longaxis._io.readers.numbers import NumberParser
from longaxis.exceptions import InputError, Option

MAX_SEARCHED_CHUNKS = 4
# Holds the cells beyond the table's width. Column names are stripped, so none equals it.
OVERFLOW_FIELD = " overflow"


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a grid, including blank ones."""

    cells: pl.DataFrame
    """Every column as text or, for features that were parsed already, as floats."""
    first_line: int
    is_last: bool
    numbers: np.ndarray | None = None
    """The numeric cells of a sheet, with NaN elsewhere."""
    find_records: Callable[[], np.ndarray] | None = None
    """Returns a mask of the rows that are not blank lines. By default all rows are records."""

    def get_row(self, line: int) -> Row:
        cells = self.cells.row(line - self.first_line)
        return ["" if cell is None else str(cell).strip() for cell in cells]


class GridReader(Reader):
    """A table whose layout and number format are inferred from text cells."""

    grid: GridSchema
    separator = ""
    removes_totals = True

    @abstractmethod
    def iter_chunks(self, parser: NumberParser, features: Sequence[str]) -> Iterator[Chunk]:
        """Yield the rows below the header, with a column for each field of the grid."""

    def set_grid(self, grid: GridSchema, is_complete: bool) -> None:
        self.grid, self.schema, self.sample_cells = grid, grid.columns, grid.sample.cells
        self.add_notes(grid.notes)
        if not is_complete:
            self._classify_empty_columns()

    def _classify_empty_columns(self) -> None:
        """Classify the columns that are empty in the sample by later cells, or else as features."""
        reasons = dict(self.schema.reasons)
        empty = [name for name, reason in reasons.items() if reason is ExclusionReason.EMPTY]
        for name in empty:
            del reasons[name]
        chunks = self.iter_chunks(self._make_parser(), ()) if empty and self.is_reiterable else ()
        for chunk in islice(chunks, MAX_SEARCHED_CHUNKS):
            for name in list(empty):
                cells = chunk.cells[name].drop_nulls().unique(maintain_order=True).head(100)
                if not all(is_missing_number(cell) or cell in self.options.empty for cell in cells):
                    empty.remove(name)
                    if not any(map(is_number, cells)):
                        reasons[name] = ExclusionReason.TEXT
            if chunk.is_last or not empty:
                reasons |= dict.fromkeys(empty, ExclusionReason.EMPTY)
                break
        self.schema = replace(self.schema, reasons=reasons)

    def _make_parser(self) -> NumberParser:
        return NumberParser(self, self.grid.decimal, self.separator)

    def _get_field_indices(self, names: Sequence[str]) -> list[int]:
        indices = {name: j for j, name in enumerate(self.grid.fields)}
        return [indices[name] for name in names]

    def read_sample(self, features: Sequence[str], passthrough: Sequence[str] = ()) -> Batch:
        sample = self.grid.sample
        is_data = ~np.isin(sample.line_numbers, self.grid.total_lines or [])
        columns = [pl.Series(name, sample.cells[name]).filter(is_data) for name in passthrough]
        values = sample.values[:, self._get_field_indices(features)][is_data]
        cells = _clean_text(pl.DataFrame(columns)) if columns else None
        return Batch(values, cells, self.path, 1, sample.line_numbers[is_data])

    def iter_batches(self, features: Sequence[str], passthrough: Sequence[str]) -> Iterator[Batch]:
        parser, first_row = self._make_parser(), 1
        detector, total_lines = TotalDetector(len(features)), []
        for chunk in self.iter_chunks(parser, features):
            values, is_invalid = self._parse_features(parser, chunk, features)
            is_blank, suspects = _find_suspect_rows(chunk, values, features)
            lines, notes, is_last = select_data_lines(
                self.grid.layout,
                chunk.get_row,
                chunk.first_line + np.flatnonzero(~is_blank),
                chunk.first_line + suspects,
                chunk.is_last,
                self.options.keep_totals,
            )
            self.add_notes(notes)
            if self.grid.total_lines is None and len(lines):
                rows = _take_rows(lines - chunk.first_line, chunk.cells, values, is_invalid)
                is_total = self._find_totals(detector, features, lines, is_last, *rows)
                total_lines += lines[is_total].tolist()
                lines = lines[~is_total]
            elif self.grid.total_lines:
                lines = lines[~np.isin(lines, self.grid.total_lines)]
            if is_last:
                if statistic := detector.classify_first_row():
                    first_line = self.grid.sample.line_numbers[0]
                    raise make_total_row_error(f"{self.path}, line {first_line}", statistic)
                self.add_notes(describe_total_lines(total_lines))
            if self.context.keep_empty_rows and is_blank.any():
                lines = _add_empty_records(chunk, lines, is_blank, is_last)
            cells, values, is_invalid = _take_rows(
                lines - chunk.first_line, chunk.cells, values, is_invalid
            )
            text = _clean_text(cells[list(passthrough)]) if passthrough else None
            batch = Batch(values, text, self.path, first_row, lines)
            self._check_stray_cells(cells, lines)
            parser.validate(batch, cells, features, is_invalid)
            yield batch
            first_row += len(lines)
            if is_last:
                return

    def _parse_features(
        self, parser: NumberParser, chunk: Chunk, features: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if not features or not chunk.cells.height:
            return np.empty((chunk.cells.height, len(features))), None
        cells = chunk.cells[list(features)]
        if cells.to_series().dtype == pl.Float64:
            return cells.to_numpy(), None
        if chunk.numbers is None:
            return parser.parse(cells.get_columns())
        numbers = chunk.numbers[:, self._get_field_indices(features)]
        is_text = np.isnan(numbers)
        values, is_invalid = parser.parse(
            [
                column.set(pl.Series(~mask), None)
                for column, mask in zip(cells, is_text.T, strict=True)
            ]
        )
        return np.where(is_text, values, numbers), is_invalid

    def _find_totals(
        self,
        detector: TotalDetector,
        features: Sequence[str],
        lines: np.ndarray,
        is_last: bool,
        cells: pl.DataFrame,
        values: np.ndarray,
        is_invalid: np.ndarray | None,
    ) -> np.ndarray:
        def locate(index: int) -> str:
            return f"{self.path}, line {lines[max(index, -len(lines))]}"

        fields = select_label_fields(self.schema, self.grid.sample, features, is_invalid)
        labels = [cells[name] for name in fields]
        return detector.find_total_rows(labels, values, locate if is_last else None)

    def _check_stray_cells(self, cells: pl.DataFrame, lines: np.ndarray) -> None:
        for name in (name for name in cells.columns if name.startswith(" ")):
            rows = cells[name].str.contains(r"\S").arg_true()
            if len(rows) and name == OVERFLOW_FIELD:
                raise InputError(
                    f"the row does not have {self.grid.layout.width} cells.",
                    t"Correct it, or set {Option('separator')} or {Option('header')}.",
                    location=f"{self.path}, line {lines[rows[0]]}",
                )
            if len(rows):
                self.add_note(NoteKind.STRAY_CELLS)


def _clean_text(cells: pl.DataFrame) -> pl.DataFrame:
    return cells.select(pl.all().str.strip_chars().replace("", None))


def _find_suspect_rows(
    chunk: Chunk, values: np.ndarray, features: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the blank rows, and the indices of the rows that may not be data."""
    suspects = np.flatnonzero(np.isnan(values[:, :1]).all(axis=1))
    suspects = suspects[np.isnan(values[suspects]).all(axis=1)]
    is_blank = np.zeros(len(values), bool)
    if len(suspects):
        is_empty = pl.all().cast(pl.String).str.strip_chars().fill_null("") == ""
        is_blank[suspects] = chunk.cells[suspects].select(pl.all_horizontal(is_empty)).to_series()
        # A sheet can end in a million blank rows, and only the last of each run matters.
        suspects = suspects[~(is_blank & np.append(is_blank[1:], False))[suspects]]
    if features and (year := features[0][-4:]).isdecimal():
        # A repeated header of years parses as a row of numbers.
        suspects = np.union1d(suspects, np.flatnonzero(values[:, 0] == int(year)))
    return is_blank, suspects


def _add_empty_records(
    chunk: Chunk, lines: np.ndarray, is_blank: np.ndarray, is_last: bool
) -> np.ndarray:
    """Add the records without values to `lines`, except those that precede a footer."""
    is_record = is_blank & chunk.find_records() if chunk.find_records else is_blank.copy()
    end = lines[-1] - chunk.first_line + 1 if len(lines) else 0
    if is_last and not is_blank[end:].all():
        is_record[end:] = False
    return np.union1d(lines, chunk.first_line + np.flatnonzero(is_record))


def _take_rows(
    indices: np.ndarray, cells: pl.DataFrame, values: np.ndarray, is_invalid: np.ndarray | None
) -> tuple[pl.DataFrame, np.ndarray, np.ndarray | None]:
    if len(indices) == cells.height:
        return cells, values, is_invalid
    return cells[indices], values[indices], None if is_invalid is None else is_invalid[indices]
