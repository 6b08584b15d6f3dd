"""Matching the columns of new data to those of a fit."""

from collections.abc import Hashable

from longaxis._backends.block import Labels
from longaxis._data.frames import Frame
from longaxis._text import format_names
from longaxis.exceptions import InputError


def get_column_labels(data: object) -> list[Hashable]:
    """Return the column labels of a frame, and an empty list for anything else."""
    # The `columns` of an Arrow table are its arrays.
    name = "column_names" if hasattr(type(data), "column_names") else "columns"
    return list(getattr(data, name, ()))


def find_first_mismatch(labels: Labels | None, expected: Labels | None) -> int | None:
    """Return the first index at which both have a label and the two differ."""
    pairs = enumerate(zip(labels or (), expected or (), strict=False))
    # A label may be NaN, which is not equal to itself.
    return next((index for index, (a, b) in pairs if repr(a) != repr(b) and a != b), None)


def select_columns(frame: Frame, expected: Labels, allow_extra: bool = True) -> Frame:
    """Return the `expected` columns of a frame in that order. Data without labels is unchanged.

    Labels are compared as text, and without surrounding spaces if there is no exact match.
    """
    labels = get_column_labels(frame)
    names, expected_names = list(map(str, labels)), list(map(str, expected))
    if not labels or names == expected_names:
        return frame
    label_by_name = dict(zip(map(str.strip, names), labels, strict=True))
    label_by_name |= dict(zip(names, labels, strict=True))
    if absent := [name for name in expected_names if name not in label_by_name]:
        raise InputError(
            f"The input has no column {format_names(absent)}. It has {format_names(names, 12)}.",
            "Rename the columns, or pass an array to match them by position.",
        )
    if not allow_extra and len(labels) != len(expected):
        return frame
    selection = [label_by_name[name] for name in expected_names]
    frame = frame.select(selection) if hasattr(type(frame), "column_names") else frame[selection]
    if len(get_column_labels(frame)) != len(set(expected_names)):
        raise InputError("Some of the columns share a name.", "Give each column its own.")
    return frame
