"""Convert columns of text to numbers, and report the cells that cannot be converted."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from longaxis._io.inference.cells import (
    CURRENCY_SIGNS,
    infer_decimal,
    is_censored,
    is_number,
    parse_cells,
    parse_censored,
)
from longaxis._io.inference.notes import NoteKind
from longaxis._io.readers.base import Batch, Reader
from longaxis._text import quote_text
from longaxis.exceptions import InputError, NonNumericError, Option, Text

MAX_DECIMAL_SAMPLE = 8000
MAX_ANSWER_CODE = 12


class NumberParser:
    """The number format of one pass over a file."""

    def __init__(self, reader: Reader, decimal: str | None, separator: str = "") -> None:
        self.reader, self.options = reader, reader.options
        self.decimal, self.separator = decimal, separator
        self.currencies: dict[str, str] = {}

    def parse(self, columns: list[pl.Series]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of text `columns`, NaN where there is none, and the invalid mask."""
        text = _stack_columns(columns)
        if self.decimal is None:
            punctuated = text.filter(text.str.contains("[.,]")).head(MAX_DECIMAL_SAMPLE)
            self.decimal = infer_decimal([punctuated.to_list()], self.separator, self.reader.path)
            if self.decimal == ",":
                self.reader.add_note(NoteKind.DECIMAL_COMMA, "decimal")
        values, is_invalid = parse_cells(text, self.decimal or ".", self.options)
        return values.reshape(len(columns), -1).T, is_invalid.reshape(len(columns), -1).T

    def validate(
        self,
        batch: Batch,
        cells: pl.DataFrame,
        features: Sequence[str],
        is_invalid: np.ndarray | None,
    ) -> None:
        """Raise for the first invalid or ambiguous cell. `is_invalid` is None without text."""
        if is_invalid is not None:
            if is_invalid.any():
                row, column = np.argwhere(is_invalid)[0].tolist()
                raise self._make_cell_error(batch, row, features[column], cells)
            columns = [c for name in features if (c := cells[name]).dtype == pl.String]
            if columns and _stack_columns(columns).str.contains(f"[<≤＜{CURRENCY_SIGNS}]").any():
                for column in columns:
                    self._check_symbols(batch, column)
        if self.decimal == "," and not self.options.decimal and len(batch.values):
            self._reject_answer_lists(batch, cells, features)

    def _make_cell_error(
        self, batch: Batch, row: int, name: str, cells: pl.DataFrame
    ) -> InputError:
        cell = str(cells[name][row]).strip()
        remedy: Text = (
            t"Correct it, pass {Option('empty', cell[:60])} to read it as missing, or pass "
            t"{Option('ignore', name)}."
        )
        if is_number(cell):
            remedy = t"Its decimal separator differs from the others. Set {Option('decimal')}."
        elif parse_censored(cell, self.decimal or ".", "limit") is not None:
            remedy = (
                t"It is beyond a detection limit. Pass {Option('detection_limit', 'half')}, "
                t"{Option('detection_limit', 'limit')} or {Option('detection_limit', 'zero')}."
            )
        elif is_censored(cell):
            remedy = (
                t"It does not state its detection limit. Pass {Option('detection_limit', 'zero')}, "
                t"or {Option('empty', cell)} to read it as missing."
            )
        location = batch.format_location(row, name)
        return NonNumericError(
            f"{quote_text(cell)} is not a number.", remedy, location=location, value=cell
        )

    def _check_symbols(self, batch: Batch, column: pl.Series) -> None:
        """Report censored cells, and raise if the column has amounts in two currencies."""
        name, text = column.name, column.alias("").str.strip_chars()
        is_reported = any(
            getattr(note, "kind", None) is NoteKind.CENSORED_CELLS for note in self.reader.notes
        )
        for cell in () if is_reported else text.filter(text.str.contains("^[<≤＜]")).head(1):
            value = parse_censored(cell, self.decimal or ".", self.options.detection_limit)
            if value is not None and cell not in self.options.empty:
                fields = {"cell": quote_text(cell), "value": f"{value:g}"}
                self.reader.add_note(NoteKind.CENSORED_CELLS, "detection_limit", **fields)
        signs = text.str.extract(f"([{CURRENCY_SIGNS}])")
        if signs.null_count() == len(signs):
            return
        first_sign = self.currencies.setdefault(name, signs.drop_nulls()[0])
        for row in (signs != first_sign).arg_true().head(1):
            raise InputError(
                f"{quote_text(text[row])} is in another currency than the {first_sign} above it.",
                t"Convert the column to one currency, or pass {Option('ignore', name)}.",
                location=batch.format_location(row, name),
                value=text[row],
            )

    def _reject_answer_lists(
        self, batch: Batch, cells: pl.DataFrame, features: Sequence[str]
    ) -> None:
        """Raise if a cell such as 2,3 among small integers may be two answers to one question."""
        maxima = np.fmax.reduce(batch.values)
        for j in np.flatnonzero(maxima <= MAX_ANSWER_CODE).tolist():
            column = batch.values[:, j]
            rows = np.flatnonzero(column % 1 > 0)
            integers = column[column % 1 == 0]
            if not len(rows) or len(integers) < max(5, 3 * len(rows)) or integers.min() < 0:
                continue
            first, second = column[rows] // 1, np.round(column[rows] % 1 * 10, 6)
            are_answers = (first >= 1) & (second % 1 == 0) & (second <= max(5, integers.max()))
            are_half_points = len(rows) > 2 and (second == 5).all()
            cell = cells[features[j]][int(rows[0])]
            # The fast path of a delimited file yields floats, and other typed cells had no comma.
            had_comma = "," in cell if isinstance(cell, str) else bool(self.separator)
            if had_comma and are_answers.all() and not are_half_points:
                text = f"{first[0]:g},{second[0]:g}"
                raise InputError(
                    f"{quote_text(text)} among integers may be two answers or a decimal number.",
                    t"Keep one answer, or pass {Option('decimal', ',')} if it is a decimal number.",
                    location=batch.format_location(int(rows[0]), features[j]),
                    value=text,
                )


def _stack_columns(columns: list[pl.Series]) -> pl.Series:
    """Join columns into one, so that the cost of an operation is independent of their number."""
    # polars would interpret a column name such as ^a$ as a pattern.
    return pl.concat(columns).alias("")
