"""The hold-out and the cross-validation folds, and the checks that the data suffices for them."""

import math
import warnings
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from sklearn import model_selection

from longaxis._core.options import is_integer
from longaxis._evaluation.dataset import Dataset, get_min_class_size
from longaxis._text import format_count, quote_text
from longaxis.exceptions import InputError, Option

# Above this fraction of duplicate rows, each row and its duplicates stay in one split.
MAX_DUPLICATE_FRACTION = 0.05

type Fold = tuple[np.ndarray, np.ndarray]
"""The indices of the training rows and of the validation rows."""


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> Iterable[Fold]: ...


type Indices = Sequence[int] | np.ndarray
type FoldSpec = int | Splitter | Iterable[tuple[Indices, Indices]]


class Splits(NamedTuple):
    """Indices into a `Dataset`. The folds divide `train`, and contain no row of `test`."""

    train: np.ndarray
    test: np.ndarray
    folds: list[Fold]
    duplicate_count: int = 0
    """The number of duplicate rows, if they were kept with their originals."""


def split_dataset(dataset: Dataset, folds: FoldSpec, test_size: float, seed: int) -> Splits:
    """Split the rows into a hold-out and folds."""
    if dataset.groups is None and is_integer(folds) and (duplicates := _find_duplicates(dataset)):
        return _split_with_duplicates(dataset, *duplicates, folds, test_size, seed)
    _check_sizes(dataset, folds, test_size)
    try:
        with warnings.catch_warnings():
            # `_check_splits` names the class and the remedy.
            warnings.filterwarnings("ignore", "The least populated class")
            test = np.sort(_select_test_rows(dataset, folds, test_size, seed))
            train = np.setdiff1d(np.arange(len(dataset.targets)), test)
            splits = Splits(train, test, _make_folds(dataset, train, folds, seed))
    except ValueError as error:
        raise InputError(
            f"Cannot split the rows: {str(error).rstrip('.')}.",
            t"Check {Option('folds')} and {Option('test_size')}.",
        ) from None
    _check_splits(dataset, splits)
    return splits


def _find_duplicates(dataset: Dataset) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the unique rows and each row's index among them, if many rows are duplicates."""
    weights = np.random.default_rng(0).uniform(1, 2, dataset.values.shape[1] + 1)
    magnitudes = np.abs(dataset.values[:1000]).max(axis=0)
    hashes = np.einsum("ij,j->i", dataset.values, weights[1:] / np.where(magnitudes, magnitudes, 1))
    hashes += weights[0] * np.unique(dataset.targets, return_inverse=True)[1]
    unique_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)[1:]
    if len(unique_rows) > (1 - MAX_DUPLICATE_FRACTION) * len(hashes):
        return None
    # Rows of ratings or counts coincide by chance. Rows with a continuous column do not.
    columns = dataset.values[unique_rows].T
    is_continuous = any(2 * len(np.unique(column)) > len(unique_rows) > 20 for column in columns)
    return (unique_rows, inverse) if is_continuous else None


def _split_with_duplicates(
    dataset: Dataset,
    unique_rows: np.ndarray,
    inverse: np.ndarray,
    fold_count: int,
    test_size: float,
    seed: int,
) -> Splits:
    """Split the unique rows, because a duplicate in the training rows would leak its target."""
    unique = dataset._replace(
        values=dataset.values[unique_rows], targets=dataset.targets[unique_rows]
    )
    splits = split_dataset(unique, fold_count, test_size, seed)

    def add_duplicates(rows: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(inverse, rows))

    return Splits(
        add_duplicates(splits.train),
        add_duplicates(splits.test),
        [(add_duplicates(train), add_duplicates(validation)) for train, validation in splits.folds],
        len(inverse) - len(unique_rows),
    )


def _check_sizes(dataset: Dataset, folds: FoldSpec, test_size: float) -> None:
    fold_count = folds if is_integer(folds) else 2
    if dataset.groups is not None and is_integer(folds):
        group_count, required = len(np.unique(dataset.groups)), fold_count + (test_size > 0)
        if group_count < required:
            raise InputError(
                t"{Option('groups')} has {format_count(group_count, 'value')}, and the splits "
                t"need {required}.",
                t"Lower {Option('folds')}, or use smaller groups.",
            )
    if dataset.task == "regress":
        return
    counts, required = np.bincount(dataset.targets), get_min_class_size(fold_count, test_size)
    if counts.min() >= required:
        return
    possible = int(counts.min() * (1 - test_size) + 1e-9)
    raise InputError(
        f"In {dataset.target_name}, class {quote_text(dataset.classes[counts.argmin()])} has only "
        f"{format_count(int(counts.min()), 'row')}; {fold_count} folds"
        f"{' and a hold-out' if test_size else ''} need {required}.",
        (
            t"Use {Option('folds', possible)}" if possible > 2 else "Add rows",
            ", or merge or remove the class.",
            t" For a numeric quantity, use {Option('task', 'regress')}."
            if dataset.classes.dtype.kind in "iu"
            else "",
        ),
    )


def _check_splits(dataset: Dataset, splits: Splits) -> None:
    if len(splits.folds) < 2:
        raise InputError(
            t"{Option('folds')} gave fewer than 2 folds, so there is no standard error."
        )
    groups = dataset.groups
    if groups is not None and any(np.isin(groups[a], groups[b]).any() for a, b in splits.folds):
        raise InputError(
            "The folds divide rows of one group.",
            "Pass a number of folds, or a splitter that takes groups, such as GroupKFold.",
        )
    if dataset.task == "regress":
        return
    remedy = t"Raise {Option('test_size')}, or set it to 0."
    parts = [("The hold-out", splits.test, remedy)] if len(splits.test) else []
    remedy = t"Add rows of that class, remove it, or change {Option('folds')}."
    parts += [("A training fold", train, remedy) for train, _ in splits.folds]
    for part, rows, remedy in parts:
        counts = np.bincount(dataset.targets[rows], minlength=len(dataset.classes))
        if not counts.all():
            label = quote_text(dataset.classes[counts.argmin()])
            raise InputError(
                f"{part} has no row of class {label} in {dataset.target_name}.", remedy
            )


def _make_splitter(dataset: Dataset, fold_count: int, seed: int) -> Splitter:
    plain, grouped = {
        "classify": (model_selection.StratifiedKFold, model_selection.StratifiedGroupKFold),
        "regress": (model_selection.KFold, model_selection.GroupKFold),
    }[dataset.task]
    return (plain if dataset.groups is None else grouped)(
        fold_count, shuffle=True, random_state=seed
    )


def _select_test_rows(dataset: Dataset, folds: FoldSpec, test_size: float, seed: int) -> np.ndarray:
    rows = np.arange(len(dataset.targets))
    if test_size == 0:
        return rows[:0]
    if isinstance(folds, model_selection.TimeSeriesSplit):
        return rows[-math.ceil(test_size * len(rows)) :]
    strata = dataset.targets if dataset.task == "classify" else None
    if dataset.groups is None:
        return model_selection.train_test_split(
            rows, test_size=test_size, stratify=strata, random_state=seed
        )[1]
    # Approximate `test_size` by p/q, and hold out p of q grouped folds.
    max_denominator = max(10, round(1 / min(test_size, 1 - test_size)))
    max_denominator = min(max_denominator, len(np.unique(dataset.groups)))
    fraction = Fraction(float(test_size)).limit_denominator(max_denominator)
    p, q = fraction.as_integer_ratio() if 0 < fraction < 1 else (1, max_denominator)
    pairs = _make_splitter(dataset, q, seed).split(rows, dataset.targets, dataset.groups)
    parts = [validation for _, validation in pairs] * 2
    choices = [np.concatenate(parts[start : start + p]) for start in range(q)]
    return choices[0] if strata is None else max(choices, key=lambda c: len(np.unique(strata[c])))


def _make_folds(dataset: Dataset, train: np.ndarray, folds: FoldSpec, seed: int) -> list[Fold]:
    if is_integer(folds):
        folds = _make_splitter(dataset, folds, seed)
    if isinstance(folds, model_selection.PredefinedSplit):
        folds = folds.split()
    if isinstance(folds, Splitter):
        groups = None if dataset.groups is None else dataset.groups[train]
        pairs = folds.split(dataset.values[train], dataset.get_labels(train), groups)
    else:
        assert not isinstance(folds, int)
        # Explicit indices refer to the user's table, including dropped and held-out rows.
        table_rows, train_rows = np.arange(dataset.total_row_count), dataset.row_indices[train]
        pairs = (
            (np.isin(train_rows, table_rows[a]), np.isin(train_rows, table_rows[b]))
            for a, b in folds
        )
    return [(train[a], train[b]) for a, b in pairs if len(train[b])]
