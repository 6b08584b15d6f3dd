"""Classify the rows above the data as names, units or descriptions, and derive column names."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile, zip_longest

import numpy as np

from longaxis._io.inference.cells import is_number, is_word, parse_number

type Row = list[str]

_METADATA_LABEL = re.compile(
    r"((eng\.? ?)?units?|uom|descript(ion|or)|einheit|beschreibung|unités?|单位|描述|[上下]限"
    r"|lo(w(er)?)?( limit)?|hi(gh)?( limit)?|upper( limit)?|min|max|zero|span|[lu][sc]l|target"
    r"|(yyyy|dd|hh)\W.*):?",
    re.I,
)
_TIMESTAMP = re.compile(r"\d{1,4}[-/.年]\w{1,3}[-/.月]\d{1,4}|\d\d? [A-Za-z]{3} \d\d|\d\d?:\d\d")
_UNIT = re.compile(
    r".*[%°℃‰]\w?|\w{1,4}/\w{1,4}|deg ?[cf]|[mk]?(g|pa|w|hz)|[mc]m|barg?|psig?|rpm", re.I
)
_TAG = re.compile(r"[A-Za-z][\w.-]*\d[\w.-]*")
_TIME_NAME = re.compile(r"(date|time|datetime|time ?stamp|datum|zeit|时间|日期)", re.I)
# The first cell of a header whose other names may be numbers.
_CORNER_LABEL = re.compile(
    r"(gene|sample|probe|name|site|species|country|region|compound|subject)?[ _]?(id|name)?"
    r"|样[品本](名称?|编?号)?|基因|名称|姓名|地区|编号|指标|项目|échantillon|muestra",
    re.I,
)


def pad_row(row: Row, width: int) -> Row:
    """Truncate `row` or extend it with empty cells to `width`."""
    return row[:width] + [""] * (width - len(row))


def count_filled(row: Row) -> int:
    return len(row) - row.count("")


def count_names(row: Row) -> int:
    """Count distinct unbracketed cells. Rows of units or group names have fewer than a header."""
    return len({cell for cell in row if cell and cell[0] not in "([{"})


def starts_with_timestamp(row: Row) -> bool:
    return bool(row and _TIMESTAMP.match(row[0]))


def is_description(row: Row) -> bool:
    """Return whether a row holds the columns' units or descriptions instead of their names."""
    unit_count = sum(bool(_UNIT.fullmatch(cell)) for cell in row)
    return bool(_METADATA_LABEL.fullmatch(row[0])) or 2 * unit_count >= count_filled(row)


def score_header(row: Row, previous: Row, width: int) -> tuple[int, ...]:
    """Return a sort key that is highest for the row that best names `width` columns."""
    is_prose = 2 * sum(" " in cell for cell in row) > count_filled(row)
    follows_tags = 3 * sum(bool(_TAG.fullmatch(cell)) for cell in previous) > count_filled(row)
    return (
        min(count_names(row), width),
        not is_description(row),
        not any(map(is_number, row)),
        not (is_prose and follows_tags),
    )


def merge_header_rows(rows: Sequence[Row], index: int, numeric_columns: list[int]) -> Row:
    """Return the header `rows[index]`, merged with an adjacent row if its names are not unique."""
    pairs = [rows[i : i + 2] for i in (index - 1, index) if 0 <= i < len(rows) - 1]
    merged = [
        _join_rows(upper, lower)
        for upper, lower in pairs
        if count_filled(upper) > 1 and any(lower) and not is_description(lower)
    ]
    columns = [j for j in numeric_columns if j]
    for names in [rows[index], *merged]:
        if len({names[j] for j in columns if j < len(names)} - {""}) == len(columns):
            return names
    return rows[index]


def _join_rows(upper: Row, lower: Row) -> Row:
    names, group = [], ""
    for upper_cell, lower_cell in zip_longest(upper, lower, fillvalue=""):
        # A merged cell stores its text in its first column only.
        group = upper_cell or (group if lower_cell else "")
        names.append(" ".join(dict.fromkeys(filter(None, [group, lower_cell]))))
    return names


def align_header(header: Row, body: list[Row], width: int) -> Row:
    """Shift the header so that each name has the index of its column."""
    # numpy.savetxt writes "# " before the names.
    if header[0] == "#" and len(header) == width + 1:
        return header[1:]
    # R writes no name for the column of row names.
    if len(header) == width - 1 and 2 * sum(any(row[width - 1 :]) for row in body) > len(body):
        names_timestamps = _TIME_NAME.fullmatch(header[0]) and starts_with_timestamp(body[0])
        if not names_timestamps:
            return ["", *header]
    return [header[0].removeprefix("# "), *header[1:]]


def count_metadata_rows(header: Row, rows: Sequence[Row]) -> int:
    """Count the leading `rows` below the header that describe the columns without words."""
    if not rows:
        return 0
    cells = [cell for cell in rows[0] if cell]
    # The units of dimensionless columns.
    if set(cells) == {"-"}:
        return 1
    # Statistical yearbooks number their columns.
    numbers = [cell.strip("()（）") for cell in cells if not is_word(cell) or cell[0] == "（"]
    if len(numbers) > 1 and numbers == [str(j + 1) for j in range(len(numbers))]:
        is_bracketed = all(cell[0] in "(（" for cell in cells if is_number(cell))
        if is_bracketed or rows[0][0] in ("甲", "栏次"):
            return 1
    # A process historian lists each tag's limits above the first timestamp.
    count = len(list(takewhile(lambda row: row and _METADATA_LABEL.fullmatch(row[0]), rows)))
    if count and any(map(starts_with_timestamp, rows[count : count + 1])):
        return count
    return _count_axis_rows(header, rows)


def _count_axis_rows(header: Row, rows: Sequence[Row]) -> int:
    """Count labeled monotone rows, such as maturities in years below maturities in months."""
    axis_rows = list(takewhile(_is_labeled_axis, rows[:3]))
    following = [row for row in rows[len(axis_rows) :][:10] if any(row)]
    if not axis_rows or len(following) < 3:
        return 0
    if all(starts_with_timestamp(row) or is_number(row[0]) for row in following):
        return len(axis_rows)
    is_converted = _correlate_rows(header, rows[0]) > 0.998
    return int(is_converted and all(_correlate_rows(header, row) < 0.99 for row in following))


def _correlate_rows(header: Row, row: Row) -> float:
    """Return how closely the numbers of `row` are linear in those of `header` or their inverses."""
    axis, values = _parse_values(header), _parse_values(row)
    if len(axis) != len(values) or min(len(set(axis)), len(set(values))) < 5:
        return 0.0
    predictors = [axis] if 0 in axis else [axis, [1 / value for value in axis]]
    with np.errstate(all="ignore"):
        return max(abs(np.corrcoef(predictor, values)[0, 1]) for predictor in predictors)


def _is_labeled_axis(row: Row) -> bool:
    if not row or not is_word(row[0]) or starts_with_timestamp(row):
        return False
    values = _parse_values(row)
    return len(values) > 2 and _is_monotone(values)


def is_year_row(row: Row, following: list[Row]) -> bool:
    """Return whether `row` holds calendar years and the `following` rows do not."""
    values = _parse_values(row)
    if len(values) < 2 or not _are_years(values):
        return False
    if any(_are_years(_parse_values(other)) for other in following if other != row):
        return False
    return _is_monotone(values) or max(values) - min(values) <= 10


def is_numeric_header(row: Row, following: list[Row]) -> bool:
    """Return whether a first row of numbers is a header: years, wavelengths or 0, 1, 2, ..."""
    values, below = _parse_values(row), [_parse_values(other) for other in following]
    if len(values) < 2 or not below:
        return False
    corner, is_monotone = row[0], _is_monotone(values)
    are_integers = not any(value % 1 for value in values)
    if not corner and all(other[0] for other in following) and all(row[1:-1]):
        return is_monotone or not is_number(following[0][0])
    has_corner_label = corner and _CORNER_LABEL.fullmatch(corner)
    if (
        has_corner_label
        and (is_monotone or are_integers)
        and all(r[0] != corner for r in following)
    ):
        return True
    if _are_years(values) and (len(values) > 2 or is_monotone):
        return is_year_row(row, following)
    if not is_monotone:
        return False
    differs_from_data = not all(map(_is_monotone, below))
    is_range = are_integers and len({b - a for a, b in pairwise(values)}) == 1
    if is_range and (corner == "0" or (is_word(corner) and len(values) > 2)):
        has_fractions = any(value % 1 for other in below for value in other)
        return (has_fractions and (row[1] == "1" or corner != "0")) or (
            len(values) > 4 and differs_from_data
        )
    is_labeled = is_word(corner) and is_number(following[0][0])
    return (len(values) >= 8 or is_labeled) and differs_from_data


def parse_row(row: Row) -> dict[int, float]:
    """Return the numbers of a row by column index, before the decimal separator is known."""
    cells = {j: cell for j, cell in enumerate(row) if is_number(cell)}
    decimal = "," if any(parse_number(cell, ".") is None for cell in cells.values()) else "."
    return {j: parse_number(cell, decimal) or 0 for j, cell in cells.items()}


def _parse_values(row: Row) -> list[float]:
    return list(parse_row(row).values())


def _is_monotone(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _are_years(values: list[float]) -> bool:
    return bool(values) and all(1800 <= value <= 2100 and value % 1 == 0 for value in values)
