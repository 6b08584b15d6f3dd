"""Distinguish features from the columns that label rows."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from longaxis._io.inference.cells import is_censored, is_missing_number, is_number
from longaxis._io.inference.schema import ROW_NAMES, ExclusionReason
from longaxis._io.options import ReadOptions

# Fewer consecutive integers than this are more likely the values of a small table.
MIN_ROW_NUMBER_COUNT = 10
MAX_CATEGORY_COUNT = 12

_WORD = re.compile(r"[Nn][°º]|[A-ZÀ-Þ]+(?![a-zß-ÿ])|[A-ZÀ-Þ]?[a-zß-ÿ]+|[^\W\d_]+|[#№]")
_ENTITY = (
    "(account|batch|case|client|customer|employee|invoice|item|lot|order|part|patient|product"
    "|row|run|sample|serial|store|student|subject|user)"
)
_ID_NAME = re.compile(
    r"^id\b|\b(id|uid|uuid|code|zip|zipcode|postcode|plz|sku|matricule)$|nummer$"
    r"|№|\b(c[oó]digo|codice|kode?|код|номер)\b|(コード|番号|코드|번호)$"
    r"|^(stkcd|codgeo|ags|insee|fips|gvkey|permno|cik|siren|siret)$"
    rf"|^{_ENTITY} ?(id|number|num|#)$|编号|代码|编码|邮编|(?<![信序])号码?$"
)
_ID_NAME_IF_UNIQUE = re.compile(
    r"^(#|index|idx|row|rownames?|obs|case|sample|subject|serial|key|unnamed|level|index level)$"
    r"|^(account|batch|lot|run|phone|telephone|s n|num[eé]ro|n°|nº)$|\b(no|nr)$|序号"
)
# Nitric oxide, a price index and a water level share these names with row numbers.
_AMBIGUOUS_NAMES = ("no", "index", "level")
# Matches "lines of code", "sales to date" and "ID (mm)", an inner diameter.
_AMOUNT_NAME = re.compile(
    r"(?<=[ _])(of|per|to|last|this)[ _]|[(\[]([cmµ]?m|in|s|ms|pp[bm])[)\]]$", re.I
)
_DATE_NAME = re.compile(r"\b(date|datum|fecha|datetime|timestamp)$|日期")
_TIME_NAME = re.compile(r"\b(time|ts|epoch|zeit)$|时间")
_MONTH_NAME = re.compile(r"\b(month|period|monat|mois|mes)$|年月|月份")
_CLASS_NAME = re.compile(
    r"^(?P<certain>(class )?labels?|class|cluster|category|类别|标签)$"
    r"|^(targets?|group|classe|clase|klasse|gruppe|groupe|grupo|分组|组别)$"
)
_LABEL_NAME_PATTERNS = (_ID_NAME, _ID_NAME_IF_UNIQUE, _DATE_NAME, _TIME_NAME, _MONTH_NAME)
_LABEL_NAME = re.compile("|".join(p.pattern for p in (*_LABEL_NAME_PATTERNS, _CLASS_NAME)))
_QUANTITY_NAME = re.compile(
    r"\b(time|t|x|y|z|age|dose|temp(erature?)?|depth|distance|wavelength|conc(entration)?)\b"
    r"|\b(wavenumber|nm)\b|温度|年龄|深度|波[长数]"
)
_SECTION_NAME = re.compile(
    r"\b(section|chapter|clause|item|question|wbs|abschnitt|kapitel|pos)$|章节|题号"
)
# The columns that Qualtrics adds to every export.
_SURVEY_METADATA_NAME = re.compile(
    r"(start|end|recorded) date|status|ip address|progress|duration in seconds|finished"
    r"|response id|recipient .*|external reference|location l(at|ong)itude|distribution channel"
    r"|user language|q (recaptcha|relevant id).*|.* ((first|last) click|page submit|click count)"
)

# Unix time in seconds, milliseconds, microseconds or nanoseconds.
_UNIX_TIME = re.compile(r"1\d{9}(\d{3}){0,3}([.,]\d+)?")
_SERIAL_DATE = re.compile(r"\d{5,}([.,]\d+)?")
# A spreadsheet saves October 2020 as 2020.1.
_MONTH = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2]|\.1[0-2]?|\.0?[1-9])(\.0)?|[01]?\d\.(19|20)\d\d")
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")
_WRITTEN_DATE = re.compile(r"\d{1,4}[-/.年]\d{1,2}[-/.月]\d{1,4}(?!\.?\d)")
_NUMBER_WITH_UNIT = re.compile(r"([^\d.,+-]*)[+-]?\d+([.,]\d+)*([^\d.,]{0,8})")
_SECTION = re.compile(r"[1-9]\d{0,2}(\.(0|[1-9]\d{0,2}))*", re.A)
_NATURAL_NUMBER = re.compile(r"([0-9]{1,80})(\.0+)?")


def infer_roles(
    sample: Mapping[str, Sequence[str]], names: Sequence[str], options: ReadOptions
) -> dict[str, ExclusionReason]:
    """Return the exclusion reason of each of `names` that is not a feature.

    `sample` holds the first cells of the columns whose role is not evident from their type.
    """
    reasons, tentative = {}, {}
    for name, column in sample.items():
        cells = [cell.strip() for cell in column if not is_missing_number(cell)]
        if options.detection_limit and cells and all(map(is_censored, cells)):
            continue
        # pandas saves a former index next to the new one.
        is_first = name in names[: 1 + (names[0] == ROW_NAMES and name == "index")]
        if reason := _infer_reason(name, cells, is_first):
            reasons[name] = reason
        elif _are_categories(name, cells):
            tentative[name] = ExclusionReason.CATEGORIES
        elif _are_row_numbers(name, cells, is_first):
            tentative[name] = ExclusionReason.ROW_NUMBER
    if any(name.lower() == "responseid" for name in names):
        metadata = [name for name in names if _SURVEY_METADATA_NAME.fullmatch(_split_words(name))]
        if len(metadata) > 2:
            reasons = dict.fromkeys(metadata, ExclusionReason.METADATA) | reasons
    # In a table of two columns, a sequence such as 1, 2, 3, ... is the independent variable.
    if len(names) - len(reasons.keys() | tentative.keys()) >= 2:
        reasons = tentative | reasons
    return {name: reasons[name] for name in names if name in reasons}


def is_label_name(name: str) -> bool:
    """Return whether the name alone suggests an ID, a date or a class."""
    return bool(_LABEL_NAME.search(_split_words(name)) and _get_label_words(name))


def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _get_label_words(name: str) -> str:
    """Return the words of `name`, or an empty string if it describes an amount."""
    return "" if _AMOUNT_NAME.search(name) else _split_words(name)


def _infer_reason(name: str, cells: list[str], is_first: bool) -> ExclusionReason | None:
    if not cells:
        return ExclusionReason.EMPTY
    words = _get_label_words(name)
    if name == ROW_NAMES or (is_first and _are_section_numbers(words, cells)):
        return ExclusionReason.ID
    numbers = [cell for cell in cells if is_number(cell)]
    texts = {cell for cell in cells if not is_number(cell)}
    # A column with a few words among its numbers is a feature, so that reading it reports them.
    is_measured = bool(numbers) and all(map(is_censored, texts))
    if 2 * len(numbers) < len(cells) and len(set(numbers)) <= len(texts) and not is_measured:
        if all(map(_WRITTEN_DATE.match, texts)):
            return ExclusionReason.DATE
        if _ID_NAME.search(words):
            return ExclusionReason.ID
        return ExclusionReason.UNIT if _share_unit(texts) else ExclusionReason.TEXT
    if _are_dates(words, numbers):
        return ExclusionReason.DATE
    # An ID such as 1.2 or 3E5 parses as a number.
    if is_first and words == "id":
        return ExclusionReason.ID
    digits = _get_digits(numbers)
    return _infer_integer_reason(words, digits, is_first) if digits else None


def _are_section_numbers(words: str, cells: list[str]) -> bool:
    """Detect labels such as 1.1, 1.2, 2.1. Without a telling name, 1.10 must follow 1.9."""
    if not all(map(_SECTION.fullmatch, cells)) or not any("." in cell for cell in cells):
        return False
    sections: list[tuple[int, ...]] = []
    for cell in cells:
        *parent, last = map(int, cell.split("."))
        # A spreadsheet saves 1.10 as 1.1.
        lost_zero = parent and sections[-1:] == [(*parent, 10 * last - 1)]
        sections.append((*parent, 10 * last if lost_zero else last))
    steps = list(pairwise(sections))
    if len(steps) < 2 or not all(a < b for a, b in steps):
        return False
    if _ID_NAME.search(words):
        return True
    if not all(b[-1] <= 1 or b[-1] == a[len(b) - 1] + 1 for a, b in steps if len(b) <= len(a)):
        return False
    is_named = _SECTION_NAME.search(words) or _ID_NAME_IF_UNIQUE.search(words)
    if is_named and words not in ("index", "level"):
        return True
    return any(len(a) > 1 and a[-1] == 9 and (*a[:-1], 10) == b for a, b in steps)


def _share_unit(cells: set[str]) -> bool:
    """Detect amounts such as 1.5 kg. Their decimals distinguish them from labels such as S1."""
    matches = list(filter(None, map(_NUMBER_WITH_UNIT.fullmatch, cells)))
    units = {match.group(1, 3) for match in matches}
    return len(matches) == len(cells) > 12 and len(units) == 1 and any(m[2] for m in matches)


def _are_dates(words: str, numbers: list[str]) -> bool:
    formats = [(_DATE_NAME, _SERIAL_DATE), (_DATE_NAME, _MONTH), (_MONTH_NAME, _MONTH)]
    return any(
        name_pattern.search(words) and all(map(cell_pattern.fullmatch, numbers))
        for name_pattern, cell_pattern in [*formats, (_TIME_NAME, _UNIX_TIME)]
    )


def _get_digits(cells: list[str]) -> list[str]:
    """Return the digits of each cell, or an empty list unless all are natural numbers."""
    if not all(map(_NATURAL_NUMBER.fullmatch, cells)):
        return []
    return [cell.partition(".")[0] for cell in cells]


def _infer_integer_reason(words: str, digits: list[str], is_first: bool) -> ExclusionReason | None:
    if all(map(_PACKED_DATE.fullmatch, digits)):
        return ExclusionReason.DATE
    if _ID_NAME.search(words) or any(len(cell) > 2 and cell[0] == "0" for cell in digits):
        return ExclusionReason.ID
    if len(set(digits)) < len(digits):
        return None
    is_measured = words in _AMBIGUOUS_NAMES and not is_first and digits != sorted(digits, key=int)
    if _ID_NAME_IF_UNIQUE.search(words) and not is_measured:
        return ExclusionReason.ROW_NUMBER if _are_consecutive(digits) else ExclusionReason.ID
    return ExclusionReason.ID if min(map(len, digits)) > 15 else None


def _are_categories(name: str, cells: list[str]) -> bool:
    # Names such as group1 and group2 belong to measurements.
    match = not any(map(str.isdigit, name)) and _CLASS_NAME.search(_split_words(name))
    if not match or not _get_digits([cell.removeprefix("-") for cell in cells]):
        return False
    return bool(match["certain"]) or len(set(cells)) <= MAX_CATEGORY_COUNT


def _are_row_numbers(name: str, cells: list[str], is_first: bool) -> bool:
    digits = _get_digits(cells)
    if len(digits) < MIN_ROW_NUMBER_COUNT or _QUANTITY_NAME.search(_split_words(name)):
        return False
    return (is_first or int(digits[0]) <= 1) and _are_consecutive(digits)


def _are_consecutive(digits: list[str]) -> bool:
    return all(int(cell) == int(digits[0]) + i for i, cell in enumerate(digits))
