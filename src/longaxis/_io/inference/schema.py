"""A table's column names and roles, and the selection of its features."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from longaxis._io.options import ReadOptions
from longaxis._text import format_count, format_names, quote_text
from longaxis.exceptions import InputError, Option, Text

# The name of a first column that has no name in the header.
ROW_NAMES = "row name"


class ExclusionReason(StrEnum):
    """Why a column is not a feature. The values appear in messages and in JSON output."""

    TEXT = "text"
    UNIT = "numbers with a unit"
    ID = "ID"
    ROW_NUMBER = "row number"
    DATE = "date"
    BOOLEAN = "true or false"
    CATEGORIES = "categories"
    AXIS = "axis"
    METADATA = "survey metadata"
    EMPTY = "empty"
    VECTORS = "vectors"
    OUTSIDE_VECTORS = "not in the vectors"
    PARTITION_KEY = "folder name"
    IGNORED = "ignored"
    KEPT = "kept"
    NOT_IN_MODEL = "not in the model"


class NoRowsError(InputError):
    """A file has no data rows. Such a file is skipped if there are others."""


def make_no_rows_error(path: str) -> NoRowsError:
    return NoRowsError("there are no rows of data.", location=path)


@dataclass(frozen=True)
class Schema:
    """The columns of one file."""

    path: str
    names: list[str]
    reasons: Mapping[str, ExclusionReason]
    """The columns that were inferred not to be features."""
    has_names: bool = True
    """False if `names` are defaults, because the file has no header."""
    is_encoding_guessed: bool = False

    @property
    def numeric_names(self) -> list[str]:
        return [name for name in self.names if name not in self.reasons]


@dataclass(frozen=True)
class Selection:
    """A partition of a file's columns, under the file's own names."""

    features: list[str]
    excluded: dict[str, ExclusionReason]


def make_default_names(count: int) -> list[str]:
    """Return x1, x2, ..., the names of columns that have no header."""
    return [f"x{index + 1}" for index in range(count)]


def are_default_names(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"x[1-9]\d*", name) for name in names)


def make_unique_names(labels: Iterable[str]) -> list[str]:
    """Normalize column labels, replace blank ones with defaults and number the duplicates."""
    names: dict[str, None] = {}
    duplicate_counts: dict[str, int] = {}
    for index, label in enumerate(labels):
        name = stem = unicodedata.normalize("NFC", label.strip()) or f"x{index + 1}"
        while name in names:
            duplicate_counts[stem] = duplicate_counts.get(stem, 1) + 1
            name = f"{stem} ({duplicate_counts[stem]})"
        names[name] = None
    return list(names)


def select_columns(
    schema: Schema, options: ReadOptions, features: Sequence[str] | None, keep: Sequence[str]
) -> Selection:
    """Apply the user's options and the requested `features`, if any, to the inferred roles."""
    reasons = dict(schema.reasons)
    for name in resolve_columns(schema, options.use):
        reasons.pop(name, None)
    reasons |= dict.fromkeys(resolve_columns(schema, options.ignore), ExclusionReason.IGNORED)
    reasons |= dict.fromkeys(resolve_columns(schema, keep, ignore_case=False), ExclusionReason.KEPT)
    if features is None:
        selected = [name for name in schema.names if name not in reasons]
    elif schema.has_names:
        selected = resolve_columns(schema, features)
    else:
        selected = _match_by_position(schema, reasons, len(features))
    selected_set = set(selected)
    excluded = {
        name: reasons.get(name, ExclusionReason.NOT_IN_MODEL)
        for name in schema.names
        if name not in selected_set
    }
    return Selection(selected, excluded)


def make_no_features_error(path: str, excluded: Mapping[str, ExclusionReason]) -> InputError:
    listed = [f"{quote_text(name)} ({reason})" for name, reason in list(excluded.items())[:5]]
    remedy: Text = (
        t"Check the {Option('separator')} and {Option('header')} options, or select a column with "
        t"the {Option('use')} or {Option('column')} option."
    )
    if list(excluded.values()).count(ExclusionReason.TEXT) > 1:
        remedy = t"If they are categories, run analyze with {Option('mixed', True)}. {remedy}"
    return InputError(
        f"there are no numeric columns. It has {', '.join(listed) or 'no columns'}.",
        remedy,
        location=path,
    )


def _match_by_position(
    schema: Schema, reasons: Mapping[str, ExclusionReason], count: int
) -> list[str]:
    numeric = [name for name in schema.names if name not in reasons]
    uncertain = (None, ExclusionReason.ROW_NUMBER, ExclusionReason.ID, ExclusionReason.EMPTY)
    for names in (numeric, [name for name in schema.names if reasons.get(name) in uncertain]):
        if len(names) == count:
            return names
    raise InputError(
        f"it has {format_count(len(numeric), 'numeric column')}, expected {count:,}.",
        "Columns without names are matched by position.",
        location=schema.path,
    )


def resolve_columns(
    schema: Schema, requested: Sequence[str], ignore_case: bool = True
) -> list[str]:
    """Return the file's names for `requested`. Case matters only where it distinguishes two."""
    known = set(schema.names)
    if known.issuperset(requested):
        return list(requested)
    unmatched = sorted(known.difference(requested))
    by_folded_name: dict[str, list[str]] = {}
    for name in unmatched if ignore_case else []:
        by_folded_name.setdefault(_fold_case(name), []).append(name)
    matches = [
        [name] if name in known else by_folded_name.pop(_fold_case(name), []) for name in requested
    ]
    absent = [name for name, match in zip(requested, matches, strict=True) if len(match) != 1]
    if not absent:
        return [match[0] for match in matches]
    candidates = {_fold_case(name): name for name in unmatched}
    similar = [candidates[n] for n in difflib.get_close_matches(_fold_case(absent[0]), candidates)]
    remedy: Text = f"It has {format_names(schema.names, 12)}."
    if similar:
        remedy = f"Did you mean {format_names(similar)}?"
    elif schema.is_encoding_guessed:
        remedy = t"{remedy} If these names are garbled, set {Option('encoding')}."
    raise InputError(
        f"there is no column {format_names(absent)}.",
        remedy,
        location=schema.path,
        value=absent[0],
    )


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()
