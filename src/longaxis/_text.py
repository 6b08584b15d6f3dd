"""Text output: escaping, quoting, line wrapping, aligned tables and JSON values."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_BIDI_CONTROLS = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {
    code: chr(code).encode("unicode_escape").decode()
    for code in [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029, *_BIDI_CONTROLS]
}
# The unit of line breaking: a word or one ideograph, with its adjacent CJK punctuation.
_UNBREAKABLE_PATTERN = re.compile(
    r" *[（“]*(?:[\u3040-\u9fff]|[^ \u3040-\u9fff（“，。；：、）”]+|[^ ])[，。；：、）”]*"
)


def escape_text(text: object) -> str:
    """Escape control characters, which could move the cursor or recolor a terminal."""
    return str(text).translate(_ESCAPES)


def quote_text(text: object, limit: int = 60) -> str:
    """Quote a name or a cell for a message, truncated to `limit` characters."""
    shown = escape_text(text)
    return f'"{shown}"' if len(shown) <= limit else f'"{shown[:limit]}..."'


def format_names(names: Sequence[object], limit: int = 5) -> str:
    """Quote the first `limit` names and count the others."""
    shown = ", ".join(map(quote_text, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def format_count(count: int, noun: str) -> str:
    """Return a count with its English noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_exclusions(reasons: Mapping[str, str]) -> str:
    """Describe the excluded columns in English, grouped by reason. Return "" if there are none."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(name)
    items = [f"{format_names(names)} ({reason})" for reason, names in names_by_reason.items()]
    return f"Left out {'; '.join(items)}." if items else ""


def get_display_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) not in ("Mn", "Me", "Cf")
    )


def wrap_text(text: str, width: int, subsequent_indent: str = "") -> str:
    """Wrap a paragraph to `width` terminal cells. Unlike `textwrap`, this handles Chinese."""
    lines = [""]
    for unit in _UNBREAKABLE_PATTERN.findall(text):
        if lines[-1] and get_display_width(lines[-1] + unit) > width:
            lines.append(subsequent_indent + unit.lstrip(" "))
        else:
            lines[-1] += unit
    return "\n".join(lines)


def format_table(rows: Iterable[Sequence[object]], align: str = "<>", indent: str = "") -> str:
    """Lay rows out in columns. `align` has "<" or ">" for each column; the last one repeats."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    widths = [
        max(get_display_width(row[j]) for row in cells if j < len(row))
        for j in range(max(map(len, cells), default=0))
    ]

    def pad_cell(cell: str, j: int) -> str:
        spaces = " " * (widths[j] - get_display_width(cell))
        return cell + spaces if align[min(j, len(align) - 1)] == "<" else spaces + cell

    lines = ("  ".join(pad_cell(cell, j) for j, cell in enumerate(row)) for row in cells)
    return "\n".join((indent + line).rstrip() for line in lines)


def to_jsonable(value: object) -> Any:
    """Convert to strict JSON types: arrays to lists, NaN and inf to None, objects to text."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, dict):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    # np.longdouble.tolist() returns np.longdouble, which would recurse forever.
    converted = getattr(type(value), "tolist", lambda unchanged: unchanged)(value)
    return str(value) if type(converted) is type(value) else to_jsonable(converted)
