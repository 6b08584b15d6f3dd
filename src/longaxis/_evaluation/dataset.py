"""A table with a target for each row, and the choice between classification and regression."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from longaxis._io.inference.cells import is_missing
from longaxis._io.inference.schema import ROW_NAMES
from longaxis._io.table import (
    CompleteCases,
    ExclusionReason,
    ReadOptions,
    Table,
    read_complete_cases,
    to_table,
)
from longaxis._report.messages import format_reader_notes
from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, Option, OptionError

type Task = Literal["classify", "regress"]

# A target with more distinct values, most of them rare, is a measurement or an ID.
MAX_RARE_CLASS_COUNT = 20
MAX_TARGET_RANGE = 1e140
# Other markers of a missing number, such as "none" and "-", can be class names.
_MISSING_LABELS = frozenset(["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"])
# Conversion to float would alter a code with a leading zero or with 16 digits.
_CODE_PATTERN = re.compile(r"0\d|\d{16}")
_TRUE_LABELS = frozenset(["1", "1.0", "true", "yes"])
_FALSE_LABELS = frozenset(["0", "0.0", "-1", "-1.0", "false", "no"])


class Dataset(NamedTuple):
    """The complete rows of a table, with their targets."""

    values: np.ndarray
    targets: np.ndarray
    """Shape (n,): indices into `classes`, or floats for regression."""
    classes: np.ndarray
    """The sorted class labels, in the user's type. Empty for regression."""
    groups: np.ndarray | None
    row_indices: np.ndarray
    """Shape (n,): the index of each row in the table."""
    total_row_count: int
    features: list[str]
    columns: list[str]
    """Every column of the table, in order."""
    target_name: str
    """The target as an error message names it."""
    excluded: Mapping[str, str]
    notes: list[str]

    @property
    def task(self) -> Task:
        return "classify" if len(self.classes) else "regress"

    def get_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the targets of `rows` as the user gave them."""
        return self.classes[self.targets[rows]] if len(self.classes) else self.targets[rows]


def get_min_class_size(fold_count: int, test_size: float) -> int:
    """Return the number of rows that a class needs to appear in each fold."""
    return math.ceil(fold_count / (1 - test_size) - 1e-9)


def read_dataset(
    data: object,
    target: object,
    groups: object,
    options: ReadOptions,
    missing: Literal["raise", "drop"],
    task: Task | None,
    min_class_size: int,
) -> Dataset:
    """Read a table. `target` and `groups` are each a column name or a value for every row.

    Without a `task`, the target is continuous only if it cannot be split as classes.
    """
    table = to_table(data, options, keep=[str(x) for x in (target, groups) if np.isscalar(x)])
    cases = read_complete_cases(table, missing)
    target_name = _format_column_name(target, "the target")
    labels = _read_labels(target, "target", data, cases)
    is_complete = _find_labeled_rows(labels, target_name, table, cases, missing)
    if task != "classify":
        distinct, counts = np.unique(_unify_labels(labels[is_complete]), return_counts=True)
        if task == "regress":
            labels = _read_numbers(target, labels, table, cases, options)
        elif distinct.dtype.kind == "f" or counts.min() < min_class_size:
            with suppress(InputError):
                numbers = _read_numbers(target, labels, table, cases, options)
                is_fractional = distinct.dtype.kind == "f" or (numbers % 1 > 0).any()
                if is_fractional or _has_mostly_rare_values(counts, min_class_size):
                    labels, task = numbers, "regress"
        is_complete = _find_labeled_rows(labels, target_name, table, cases, missing)
    group_labels = None
    if groups is not None:
        group_labels = _read_labels(groups, "groups", data, cases)
        group_name = _format_column_name(groups, "groups")
        is_complete &= _find_labeled_rows(group_labels, group_name, table, cases, missing)
        group_labels = _unify_labels(group_labels[is_complete])
    classes, targets = _encode_targets(labels[is_complete], target_name, task, min_class_size)
    return Dataset(
        values=cases.values if is_complete.all() else cases.values[is_complete],
        targets=targets,
        classes=classes,
        groups=group_labels,
        row_indices=cases.row_indices[is_complete],
        total_row_count=cases.total_row_count,
        features=table.features,
        columns=list(table.column_names),
        target_name=target_name,
        excluded={
            name: str(reason)
            for name, reason in table.excluded.items()
            if reason != ExclusionReason.KEPT and name != ROW_NAMES
        },
        # A caller that opened the table reports its notes.
        notes=[] if table is data else format_reader_notes(table),
    )


def select_positive_class(dataset: Dataset, requested: object) -> int | None:
    """Return the index of the class that the metrics describe, or None for macro averages."""
    names = [str(label) for label in dataset.classes]
    if requested is not None:
        for index, label in enumerate(dataset.classes.tolist()):
            if requested == label or str(requested) == names[index]:
                return index
        raise OptionError(
            t"{Option('positive', requested)} is not a class: {dataset.target_name} has only "
            t"{format_names(names, 12)}."
        )
    if len(names) != 2:
        return None
    if names[0].lower() in _FALSE_LABELS and names[1].lower() in _TRUE_LABELS:
        return 1
    first_count, second_count = np.bincount(dataset.targets)
    return int(second_count <= first_count)


def _format_column_name(column: object, default: str) -> str:
    return f"column {quote_text(column)}" if np.isscalar(column) else default


def _read_labels(column: Any, parameter: str, data: Any, cases: CompleteCases) -> np.ndarray:
    if np.isscalar(column):
        is_frame = isinstance(data, dict) or hasattr(data, "iloc") or hasattr(data, "get_column")
        if not (is_frame and column in data):
            assert cases.passthrough is not None
            return _parse_labels(cases.passthrough[str(column)].fill_null("").to_numpy())
        # A frame's column keeps its type, so that predictions compare equal to it.
        column = data[column]
    if isinstance(column, np.ma.MaskedArray):
        column = column.tolist()
    if hasattr(column, "iloc") and hasattr(data, "iloc"):
        _check_row_order(column, data, parameter)
    labels = np.asarray(column, object if isinstance(column, list | tuple) else None)
    if labels.shape not in ((cases.total_row_count,), (cases.total_row_count, 1)):
        raise InputError(
            t"{Option(parameter)} has shape {labels.shape!r}, and the table has "
            t"{cases.total_row_count:,} rows.",
            "Pass the name of a column, or one label for each row.",
        )
    return labels.ravel()[cases.row_indices]


def _check_row_order(series: Any, frame: Any, parameter: str) -> None:
    """Reject a pandas Series whose index is a permutation of the frame's."""
    index, other = series.index, frame.index
    if not index.equals(other) and len(index) == len(other) and set(index) == set(other):
        raise InputError(
            t"{Option(parameter)} has the index of the table in a different order.",
            "Pass .loc[table.index] to match rows by label, or .to_numpy() to match by position.",
        )


def _parse_labels(cells: np.ndarray) -> np.ndarray:
    """Convert text labels to numbers if all are numbers. A missing label becomes NaN or None."""
    texts, inverse = np.unique(np.strings.strip(cells.astype(str)), return_inverse=True)
    if not any(map(_CODE_PATTERN.match, texts)):
        with suppress(ValueError):
            return np.array([np.nan if is_missing(t) else float(t) for t in texts])[inverse]
    return np.array([None if t in _MISSING_LABELS else t for t in texts.tolist()], object)[inverse]


def _read_numbers(
    column: object, labels: np.ndarray, table: Table, cases: CompleteCases, options: ReadOptions
) -> np.ndarray:
    """Read the target as floats, with NaN for missing values, or raise `InputError`."""
    if np.isscalar(column) and table.is_reiterable:
        # The reader knows the file's decimal separator and missing-value codes.
        batches = table.iter_column_batches(str(column))
        return np.concatenate([batch.values for batch in batches])[cases.row_indices]
    is_absent = _is_missing_label(labels)
    # Standard input cannot be read again, so its missing-value codes are applied here.
    for marker in options.empty if np.isscalar(column) else ():
        is_absent |= labels == _parse_labels(np.array([marker])).item()
    try:
        cells = labels.astype(object) if labels.dtype.kind == "U" else labels
        return np.where(is_absent, np.nan, cells).astype(float)
    except TypeError, ValueError:
        raise InputError(
            t"{Option('task', 'regress')} needs a numeric target, and this one has values such "
            t"as {quote_text(labels[0])}."
        ) from None


def _is_missing_label(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind != "O":
        return labels != labels
    nulls = ("None", "nan", "<NA>", "NaT")
    return np.array([x == "" if isinstance(x, str) else str(x) in nulls for x in labels], bool)


def _find_labeled_rows(
    labels: np.ndarray, name: str, table: Table, cases: CompleteCases, missing: str
) -> np.ndarray:
    is_labeled = ~_is_missing_label(labels)
    if not is_labeled.any():
        raise InputError(f"{name} is missing in every row.", "Use another.", location=table.name)
    if missing == "raise" and not is_labeled.all():
        raise InputError(
            "missing value.",
            t"Fill it in, or drop such rows with {Option('missing', 'drop')}.",
            location=f"{table.name}, row {cases.row_indices[is_labeled.argmin()] + 1}, {name}",
        )
    return is_labeled


def _unify_labels(labels: np.ndarray) -> np.ndarray:
    """Convert labels to one sortable type. Integer-valued floats become integers."""
    if labels.dtype.kind == "O":
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and (np.abs(labels) < 2**53).all() and not (labels % 1).any():
        return labels.astype(int)
    return labels if labels.dtype.kind in "biuf" else labels.astype(str)


def _has_mostly_rare_values(counts: np.ndarray, min_class_size: int) -> bool:
    is_numerous = len(counts) > min(MAX_RARE_CLASS_COUNT, counts.sum() / 2)
    return bool(is_numerous and np.median(counts) < min_class_size)


def _encode_targets(
    labels: np.ndarray, name: str, task: Task | None, min_class_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Dataset.classes` and `Dataset.targets`."""
    classes, indices, counts = np.unique(
        _unify_labels(labels), return_inverse=True, return_counts=True
    )
    if len(classes) < 2:
        problem = (
            f"In {name} every row is {quote_text(classes[0])}." if len(classes) else "No rows."
        )
        raise InputError(problem, "Use a target with at least two classes or values.")
    if task == "regress":
        if not 1 / MAX_TARGET_RANGE < np.ptp(labels) < MAX_TARGET_RANGE:
            raise InputError(
                f"The values of {name} span {labels.min():g} to {labels.max():g}, so their "
                "variance overflows or underflows.",
                "Remove infinite values, or rescale it.",
            )
        return np.empty(0), labels
    is_numeric = classes.dtype.kind in "iuf"
    if classes.dtype.kind == "f" or _has_mostly_rare_values(
        counts, min_class_size if is_numeric else 2
    ):
        raise InputError(
            f"In {name} there are {len(classes):,} different values, such as "
            f"{quote_text(classes[counts.argmin()])}: it looks continuous, or like an ID.",
            t"Use a column of classes, or {Option('task', 'regress')} for a numeric target.",
        )
    return classes, indices
