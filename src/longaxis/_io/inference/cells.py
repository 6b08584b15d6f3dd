"""Parse numbers, missing-value markers and censored values in text cells."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import polars as pl

from longaxis._io.options import ReadOptions
from longaxis._text import quote_text
from longaxis.exceptions import InputError, Option

_MISSING_WORDS = ("na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "\\n")
MISSING_MARKERS = frozenset(["", "-", "--", "–", "—", ".", "..", "...", "…", "?", *_MISSING_WORDS])
# Process historians, spreadsheets and Eurostat write these in place of a number. Unlike
# MISSING_MARKERS, they are valid labels in a text column.
STATUS_MARKERS = frozenset(
    [
        *("bad", "bad input", "bad data", "bad value", "shutdown", "no data", "no result"),
        *("no sample", "i/o timeout", "comm fail", "calc failed", "scan off", "intf shut"),
        *("not connect", "pt created", "configure", "arc off-line", "out of serv"),
        *("#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?", "#spill!", "#calc!"),
        *("#nv", "#wert!", ":"),
    ]
)
CURRENCY_SIGNS = "$€£¥₹₩₽"

_CENSORED = re.compile(
    r"(?P<side>[<>≤≥＜＞])=? ?((?P<limit>[\d.,]+(e[+-]?\d+)?)|lo[dq]|m?dl)|n\.?d\.?|bdl|未检出",
    re.I,
)
_PLAIN = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I | re.A)
_UNIT_SIGN = re.compile(rf"^([+-]?)[{CURRENCY_SIGNS}] ?| ?[%{CURRENCY_SIGNS}]$")
_GROUPED = {
    decimal: re.compile(
        rf"[+-]?[1-9]\d{{0,2}}(?P<mark>[{marks} '’])(\d{{2,3}}(?P=mark))*\d{{3}}([{decimal}]\d*)?"
    )
    for decimal, marks in [(".", ","), (",", ".")]
}
_LIMIT_FACTORS = {"half": 0.5, "limit": 1.0, "zero": 0.0}


def is_missing(cell: str) -> bool:
    """Return whether the cell is a missing value in a column of any type."""
    return cell.strip().lower() in MISSING_MARKERS


def is_missing_number(cell: str) -> bool:
    """Return whether the cell is a missing value in a numeric column."""
    text = cell.strip().lower()
    return text in MISSING_MARKERS or text in STATUS_MARKERS


def is_censored(cell: str) -> bool:
    """Return whether the cell reports a value beyond a detection limit, such as <2 or ND."""
    return bool(_CENSORED.fullmatch(cell))


@lru_cache(maxsize=2**15)
def is_number(cell: str) -> bool:
    """Return whether the cell is a number under either decimal separator."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def is_word(cell: str) -> bool:
    """Return whether the cell is neither a number nor a missing value."""
    return not is_number(cell) and not is_missing_number(cell)


def parse_number(cell: str, decimal: str) -> float | None:
    """Parse a number that may have thousands separators, a currency sign or a percent sign."""
    if decimal == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    text = _UNIT_SIGN.sub(r"\1", text)
    if grouped := _GROUPED[decimal].fullmatch(text):
        text = text.replace(grouped["mark"], "")
    if decimal == ",":
        text = "" if "." in text else text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def parse_censored(cell: str, decimal: str, detection_limit: str | None) -> float | None:
    """Return the substitute for a censored cell. A right-censored cell is read as its limit."""
    match = _CENSORED.fullmatch(cell)
    if not match or not detection_limit:
        return None
    limit = parse_number(match["limit"] or "", decimal)
    if match["side"] in (">", "≥", "＞"):
        return limit
    if detection_limit == "zero":
        return 0.0
    return None if limit is None else _LIMIT_FACTORS[detection_limit] * limit


def parse_cells(
    cells: pl.Series, decimal: str, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Parse a text column. Return its values, NaN where there is none, and the invalid mask."""
    text = cells.alias("").str.strip_chars().fill_null("")
    normalized = text
    if decimal == ",":
        normalized = text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    parsed = normalized.cast(pl.Float64, strict=False)
    values = parsed.to_numpy(writable=True)
    is_invalid = np.zeros(len(text), bool)

    def parse_irregular(cell: str) -> float | None:
        if cell in options.empty or is_missing_number(cell):
            return np.nan
        value = parse_number(cell, decimal)
        return parse_censored(cell, decimal, options.detection_limit) if value is None else value

    indices = (parsed.is_null() & (text != "")).arg_true().to_numpy()
    if len(indices):
        irregular = text.gather(indices)
        distinct = irregular.unique()
        replacements = pl.Series([parse_irregular(cell) for cell in distinct], dtype=pl.Float64)
        replaced = irregular.replace_strict(distinct, replacements)
        values[indices], is_invalid[indices] = replaced.to_numpy(), replaced.is_null().to_numpy()
    return values, is_invalid


def infer_decimal(columns: Iterable[Sequence[str]], separator: str, path: str) -> str | None:
    """Return the decimal separator that most cells require, or None if no cell has one."""
    columns = list(columns)
    cells = [cell.lstrip("<>") for column in columns for cell in column]
    has_grouping = any(map(_may_use_point_grouping, columns))
    if separator != ";" and not has_grouping and not any("," in cell for cell in cells):
        return "." if any("." in cell for cell in cells) else None
    punctuated = [cell for cell in cells if ("." in cell or "," in cell) and is_number(cell)]
    point_count = sum(parse_number(cell, ",") is None for cell in punctuated)
    comma_count = sum(parse_number(cell, ".") is None for cell in punctuated)
    if point_count or comma_count:
        return "." if point_count >= comma_count else ","
    if punctuated and (separator != "," or has_grouping):
        raise InputError(
            f"{quote_text(punctuated[0])} could have a decimal or a thousands separator.",
            t"Pass {Option('decimal', '.')} or {Option('decimal', ',')} to name the decimal one.",
            location=path,
            value=punctuated[0],
        )
    return "." if punctuated else None


def _may_use_point_grouping(column: Sequence[str]) -> bool:
    """Return whether a column mixes values like 925 and 1.117, as with thousands points."""
    if not all(len(cell.rpartition(".")[2]) == 3 for cell in column if "." in cell):
        return False
    hundreds = {cell for cell in column if len(cell) == 3 and cell.isdigit()}
    return len(hundreds) > 2 and any(cell[1:2] == "." for cell in column)
