"""Infer the encoding and the field separator of delimited text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Protocol

from longaxis._io.inference.cells import is_number

# A table has few letters, so an unrestricted detector often selects a rare encoding.
ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5hkscs", "cp932", "cp949"),
]
SAMPLE_LINE_COUNT = 80
# Runs of two or more spaces, which allow a single space within a cell.
ALIGNED = "  "
SEPARATOR_NAMES = {
    "\t": "tabs",
    ";": "semicolons",
    ",": "commas",
    "|": "bars",
    "，": "full-width commas",
    "\u3000": "full-width spaces",
    ALIGNED: "spaces",
    " ": "spaces",
}

csv.field_size_limit(max(csv.field_size_limit(), 2**26))


class RowReader(Protocol):
    """The interface of `csv.reader`."""

    @property
    def line_num(self) -> int: ...

    def __iter__(self) -> Iterator[list[str]]: ...


class _Score(NamedTuple):
    numeric_length: int = 0
    """The number of characters in numeric cells."""
    regular_row_count: int = 0
    has_header: bool = False


def infer_encoding(head: bytes) -> str | None:
    """Return the encoding of the complete lines in `head`, or None for binary data."""
    if b"\0" not in head:
        if head.isascii():
            return "utf-8"
        # Numeric cells carry no information, and would outweigh the others.
        cells = dict.fromkeys(head.translate(bytes.maketrans(b'\t\r,;"', b"\n" * 5)).split(b"\n"))
        head = b" ".join(cell for cell in cells if not cell.isascii()) + b"\n"
    import chardet

    result = chardet.detect(head, include_encodings=ENCODINGS, no_match_encoding=None)
    return result["encoding"] and result["encoding"].lower().removesuffix("-sig")


def get_delimiter(separator: str) -> str:
    """Return the single byte that stands for `separator` after `normalize_separators`."""
    return separator if len(separator.encode()) == 1 else "\t"


def normalize_separators(text: bytes, separator: str) -> bytes:
    """Reduce each separator, including the padding of aligned columns, to one byte."""
    if not separator.isascii():
        return text.replace(separator.encode(), b"\t")
    if separator not in (" ", ALIGNED):
        return text
    text = b"\n".join(line.strip() for line in text.split(b"\n"))
    padding = rb"[ \t]{2,}" if separator == ALIGNED else rb"[ \t]{2,}|\t"
    return re.sub(padding, get_delimiter(separator).encode(), text)


def make_row_reader(text: str, separator: str, strict: bool = True) -> RowReader:
    lines, delimiter = io.StringIO(text, newline="\n"), get_delimiter(separator)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def infer_separator(head: bytes) -> str:
    """Return the separator that puts the most characters in numeric cells of regular rows."""
    lines = list(islice(io.BytesIO(head), SAMPLE_LINE_COUNT))
    if sum(map(len, lines)) >= 2**16:
        lines = [line[:1000] + b"\n" for line in lines]
    sample = b"".join(lines)
    scores = {separator: _score_separator(sample, separator) for separator in SEPARATOR_NAMES}
    any_header = any(score.has_header and score.numeric_length for score in scores.values())
    for spaces in (ALIGNED, " "):
        # Spaces also occur within text, so they need twice the score, and a header if any has one.
        is_eligible = scores[spaces].has_header or not any_header
        scores[spaces] = _Score((scores[spaces].numeric_length + 1) // 2 if is_eligible else 0)
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else ","


def _score_separator(sample: bytes, separator: str) -> _Score:
    rows: list[list[str]] = []
    if separator.encode() in sample:
        text = normalize_separators(sample, separator).decode(errors="replace")
        with suppress(csv.Error):
            rows.extend(filter(any, make_row_reader(text, separator, strict=False)))
    width = Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0][0] if rows else 0
    if width < 2:
        return _Score()
    regular = [row for row in rows if 2 * abs(len(row) - width) < width]
    lengths = [sum(len(cell) for cell in row if is_number(cell)) for row in regular]
    return _Score(sum(lengths), len(regular), 0 in lengths)
