"""Locate the header, the data and the footer among the rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest
from statistics import median_low

from longaxis._io.inference.cells import is_censored, is_number, is_word
from longaxis._io.inference.header import (
    Row,
    align_header,
    count_filled,
    count_metadata_rows,
    count_names,
    is_description,
    is_numeric_header,
    is_year_row,
    merge_header_rows,
    pad_row,
    parse_row,
    score_header,
    starts_with_timestamp,
)
from longaxis._io.inference.schema import NoRowsError, make_no_rows_error
from longaxis.exceptions import InputError, Option

LOOKAHEAD_ROW_COUNT = 20

_TOTAL = re.compile(
    r"((grand|column|overall) |sub-?)?(totals?|sum|mean|average|avg)( \(.*\))?:?"
    r"|(total (général|general|geral|\d{4})|totale|totaal|somme|suma|moyenne|promedio|gemiddelde):?"
    r"|((ins)?gesamt(ergebnis|summe)?|summe|mittelwert|durchschnitt|ø|итого|всего|среднее):?"
    r"|([合总小] *计|合計|總計|総計|总和|汇总|平均[值数分]?|均[值分]|합계):?",
    re.I,
)
_STATISTIC = re.compile(
    r"(m[eé]dian[ea]?|variance|varianz|s\.?d|std(ev)?|(std\.?|standard) ?dev(iation)?"
    r"|standardabweichung|[eé]cart[- ]type|标准差|方差|中位数|极差)\.?:?",
    re.I,
)
_EXTREME = re.compile(r"((?P<max>max(imum)?|最[高大][分值])|min(imum)?|最[低小][分值])\.?:?", re.I)
# Max may be a person and Var a province, unless a total precedes them.
_AMBIGUOUS_STATISTIC = re.compile(r"(s\.?d|var|m(in|ax)(imum)?|count|n)\.?:?", re.I)
_FOOTNOTE_MARKER = re.compile(r"[*`©注]|[_=~-]{4}|(sources?|notes?)\b|.*来源", re.I)
_PROSE = re.compile(r"[#(]|.*[:：]|(\S+ +){3}")


class FooterKind(Enum):
    TOTAL = auto()
    FOOTNOTE = auto()


@dataclass(frozen=True)
class Layout:
    """The position and the header of a table."""

    header: Row | None
    header_line: int
    """Counted from 1, or 0 without a header."""
    start: int
    """The number of rows above the data."""
    width: int
    numeric_columns: list[int]
    """The indices of the columns that hold mostly numbers."""
    preamble_keys: frozenset[str] = frozenset()
    """The rows above the data, which recur where files were concatenated."""

    def get_labels(self) -> Row:
        return pad_row(self.header or [], self.width)

    def count_cells(self, row: Row) -> tuple[int, int]:
        return _count_cells(row, self.numeric_columns)


def infer_layout(rows: Sequence[Row], header_line: int | None, path: str) -> Layout:
    """Locate the header and the data in the first rows of a file, whose cells are stripped."""
    filled = [i for i, row in enumerate(rows) if any(row)]
    if not filled:
        raise NoRowsError("the file is empty.", location=path)
    if header_line is None and (layout := _infer_triangle_layout(rows, filled)):
        return layout
    numeric = _find_numeric_columns(rows[header_line or 0 :])
    if header_line is None:
        header_line, start = _find_header(rows, filled, numeric)
    elif not header_line:
        start = 0
    elif header_line - 1 not in filled:
        raise InputError(t"{Option('header', header_line)} selects an empty line.", location=path)
    else:
        below = [i for i in filled if i >= header_line]
        candidates, data = _find_data(rows, below, numeric, [header_line - 1])
        start = candidates[-1] + 1 if data else header_line
    if header_line:
        start += count_metadata_rows(rows[header_line - 1], rows[start:])
    body = [row for row in rows[start:] if any(row)]
    if not body:
        raise make_no_rows_error(path)
    width = Counter(map(len, body)).most_common(1)[0][0]
    if not header_line:
        return Layout(None, 0, start if start > filled[0] else 0, max(width, len(body[0])), numeric)
    numeric = [j for j in numeric if j < max(width, len(rows[header_line - 1]))]
    header = align_header(merge_header_rows(rows[:start], header_line - 1, numeric), body, width)
    # A row such as 0, 1, 2 or a row of dashes could also be data.
    preamble = [row for row in rows[:start] if any(map(is_word, row)) or is_year_row(row, [])]
    keys = frozenset(map(_make_row_key, preamble))
    return Layout(header, header_line, start, max(width, len(header)), numeric, keys)


def _infer_triangle_layout(rows: Sequence[Row], filled: list[int]) -> Layout | None:
    """Return the layout of a triangular matrix, in which each row has one number more or less."""
    for skipped in range(min(3, len(filled) - 2)):
        body, header_index = [rows[i] for i in filled[skipped:]], filled[skipped - 1]
        has_header = skipped > 0 and count_filled(rows[header_index]) >= len(body)
        # Only below a header is a row without numbers known to be one that omits its diagonal.
        ranges = [range(first, first + len(body)) for first in ((1, 0) if has_header else (1,))]
        for counts in (*ranges, *map(reversed, ranges)):
            if all(sum(map(is_number, row)) == n for row, n in zip(body, counts, strict=True)):
                width = max(map(len, body))
                numeric = sorted({j for row in body for j in parse_row(row)})
                if not has_header:
                    return Layout(None, 0, filled[skipped], width, numeric)
                header, line = rows[header_index], header_index + 1
                header = ["", *header] if len(header) == width - 1 else header
                return Layout(header, line, line, max(width, len(header)), numeric)
    return None


def _make_row_key(row: Row) -> str:
    # Concatenated files keep each part's byte-order mark, and a parsed 2020 prints as 2020.0.
    return "\t".join([cell.strip('\ufeff"').removesuffix(".0") for cell in row]).rstrip()


def _find_numeric_columns(rows: Sequence[Row]) -> list[int]:
    first = next((i for i, row in enumerate(rows) if any(map(is_number, row))), len(rows))
    return [
        j
        for j, column in enumerate(zip_longest(*rows[first : first + 100], fillvalue=""))
        if sum(map(is_number, column)) >= max(1, sum(map(is_word, column)))
    ]


def _count_cells(row: Row, numeric: list[int]) -> tuple[int, int]:
    """Count the numbers and the words that a row has in the `numeric` columns."""
    cells = [row[j] for j in numeric if j < len(row)]
    return sum(map(is_number, cells)), sum(map(is_word, cells))


def _get_typical_size(rows: Sequence[Row], filled: list[int]) -> int:
    return median_low([count_filled(rows[i]) for i in filled[len(filled) // 2 :]] or [0])


def _find_data(
    rows: Sequence[Row], filled: list[int], numeric: list[int], candidates: list[int]
) -> tuple[list[int], list[int]]:
    """Return the header `candidates`, extended, and the indices of the first data rows."""
    typical_size, candidates = _get_typical_size(rows, filled), list(candidates)
    for position, i in enumerate(filled):
        row, data = rows[i], filled[position : position + 1 + LOOKAHEAD_ROW_COUNT]
        (number_count, word_count), size = _count_cells(row, numeric), count_filled(row)
        header, next_row = rows[candidates[-1]] if candidates else [], rows[i + 1 : i + 2]
        # A row directly below a header may subdivide its names, for example by year.
        may_subdivide = candidates[-1:] == [i - 1] and not row[0]
        if may_subdivide and (
            word_count > number_count == 0 or is_year_row(row, [rows[j] for j in data[1:]])
        ):
            candidates.append(i)
            continue
        fills_header = size >= count_filled(header) > 2
        if fills_header and next_row and all(map(starts_with_timestamp, [row, *next_row])):
            return candidates, data
        if number_count > word_count and (3 * size > 2 * typical_size or fills_header):
            return candidates, data
        # Below a complete header, a row with any measurement is data. A 1 may be a ratio's unit.
        has_measurement = number_count > row.count("1") or word_count == sum(map(is_censored, row))
        is_complete = count_names(header) == size == typical_size > 2 and row[0]
        precedes_numbers = any(_count_cells(other, numeric)[0] for other in next_row)
        if has_measurement and is_complete and precedes_numbers and not is_description(row):
            return candidates, data
        # One word directly below a header of the same size is an invalid cell in the first row.
        is_invalid_data = word_count == 1 and candidates and size == count_filled(rows[i - 1]) > 1
        is_title = size == 1 < typical_size and row[0]
        is_wide = 2 * size >= typical_size or size > 2
        if word_count > number_count and is_wide and not (is_invalid_data or is_title):
            candidates.append(i)
    return candidates, []


def _find_header(rows: Sequence[Row], filled: list[int], numeric: list[int]) -> tuple[int, int]:
    """Return the header's line number, or 0, and the number of rows above the data."""
    # Qualtrics writes names, question texts and import IDs.
    if len(rows) > 2 and all(cell.startswith('{"ImportId"') for cell in rows[2] or [""]):
        return 1, 3
    typical_size = _get_typical_size(rows, filled)
    candidates, data = _find_data(rows, filled, numeric, [])
    if not data:
        line = (candidates or [i for i in filled if count_filled(rows[i]) >= typical_size - 1])[0]
        return line + 1, line + 1
    first, *following = (rows[i] for i in data)
    best = max(
        candidates,
        key=lambda i: (score_header(rows[i], rows[i - 1] if i else [], len(first)), i),
        default=None,
    )
    if best is not None and count_names(rows[best]) >= count_filled(first) - 1:
        return best + 1, candidates[-1] + 1
    if is_numeric_header(first, following):
        return data[0] + 1, data[0] + 1
    if best is not None and count_filled(rows[best]) > 1:
        return best + 1, candidates[-1] + 1
    return 0, next(
        i
        for i in filled
        if _count_cells(rows[i], numeric)[0] or 2 * count_filled(rows[i]) > typical_size
    )


def find_breaks(layout: Layout, rows: Mapping[int, Row]) -> tuple[list[int], int | None]:
    """Return the indices of blank rows and repeated headers, and that of a second table."""
    skipped: list[int] = []
    last_gap = None
    for i, row in rows.items():
        if not any(row) or _make_row_key(row) in layout.preamble_keys:
            skipped.append(i)
            last_gap = None if any(row) and layout.count_cells(row)[1] > 1 else i
        elif last_gap is not None and i - last_gap <= 3 and _is_second_header(layout, row):
            return skipped, i
    return skipped, None


def _is_second_header(layout: Layout, row: Row) -> bool:
    number_count, word_count = layout.count_cells(row)
    has_names = word_count >= max(2, len(layout.numeric_columns) / 2)
    is_record = starts_with_timestamp(row) or any(map(is_censored, row))
    return has_names and not number_count and not is_record


def find_footer_rows(
    layout: Layout, rows: Mapping[int, Row], keep_totals: bool
) -> dict[int, FooterKind]:
    """Classify the trailing totals and footnotes among the last `rows` of a table, by index."""
    indices, labels = list(rows), [next(filter(is_word, row), "") for row in rows.values()]
    data_rows = [row for row in rows.values() if layout.count_cells(row)[0]]
    has_timestamps = any(map(starts_with_timestamp, data_rows))
    has_prose_labels = 2 * sum(bool(_PROSE.match(row[0])) for row in data_rows) > len(data_rows)
    footer: dict[int, FooterKind] = {}
    # These rows belong to the footer only if a row above them does.
    pending: dict[int, FooterKind] = {}
    for position, i in reversed(list(enumerate(indices))):
        row, label = rows[i], labels[position]
        preceding = indices[max(0, position - 3) : position + 1]
        follows_gap = i - preceding[0] >= len(preceding)
        may_be_total = not keep_totals and not _is_category(label, labels)
        if may_be_total and (
            _TOTAL.fullmatch(label) or _is_statistic(list(rows.values()), labels, position)
        ):
            footer |= {**pending, i: FooterKind.TOTAL}
        elif may_be_total and _AMBIGUOUS_STATISTIC.fullmatch(label):
            pending[i] = FooterKind.TOTAL
        elif layout.count_cells(row)[0] or (has_timestamps and starts_with_timestamp(row)):
            break
        else:
            unresolved = {kind for j, kind in pending.items() if j not in footer}
            # A legend may have any form if a blank row and a footnote precede it.
            may_start_footer = not unresolved or (
                follows_gap and layout.numeric_columns and FooterKind.TOTAL not in unresolved
            )
            pending[i] = FooterKind.FOOTNOTE
            if may_start_footer and _is_footnote(layout, row, follows_gap, has_prose_labels):
                footer |= pending
    return footer


def _is_category(label: str, labels: list[str]) -> bool:
    """Return whether `label` is too frequent to mark a total. "Average" may be a rating."""
    return labels.count(label) > (1 if label.lower() == "average" else max(1, len(labels) / 2))


def _is_statistic(rows: list[Row], labels: list[str], position: int) -> bool:
    """Return whether a row is labeled as a statistic that the rows above it do not contradict."""
    label = labels[position]
    if extreme := _EXTREME.fullmatch(label):
        values, sign = parse_row(rows[position]), 1 if extreme["max"] else -1
        above = zip(rows[:position], labels, strict=False)
        data = [parse_row(row) for row, name in above if not _is_summary_label(name)]
        is_bound = all(
            sign * (values[j] - row[j]) >= 0 for row in data for j in row.keys() & values.keys()
        )
        # Without other summary rows, Max and Min may be personal names.
        may_be_name = len(label) == 3 and label.isascii()
        may_be_name &= sum(map(_is_summary_label, labels)) == 1
        is_last = label not in labels[position + 1 :]
        return len(values) > 1 and len(data) > 1 and is_last and is_bound and not may_be_name
    # In a list of two-letter codes, SD is a state.
    is_code = re.fullmatch(r"([A-Z]\.?){4}", labels[position - 1] + label)
    return bool(_STATISTIC.fullmatch(label)) and labels.count(label) == 1 and not is_code


def _is_summary_label(label: str) -> bool:
    return any(pattern.fullmatch(label) for pattern in (_TOTAL, _STATISTIC, _EXTREME))


def _is_footnote(layout: Layout, row: Row, follows_gap: bool, has_prose_labels: bool) -> bool:
    cells = [cell for cell in row if cell]
    if not is_word(cells[0]):
        return False
    if _FOOTNOTE_MARKER.match(cells[0]) or (_PROSE.match(cells[0]) and not has_prose_labels):
        return len(cells) == 1 or follows_gap or len(cells) < layout.width / 2
    return len(cells) == 1 and follows_gap
