"""Validation of row weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from longaxis._backends.arrays import FLOAT64, Array, to_host
from longaxis._data.frames import is_pandas
from longaxis._data.matrices import fill_masked
from longaxis.exceptions import InputError, Option

_OPTION = Option("sample_weight")


def validate_weights(
    weights: Array,
    n_rows: int | None = None,
    *,
    index: Any = None,
    locate: Callable[[int], str] = "row {} (counted from 0)".format,
) -> np.ndarray | None:
    """Return one finite, nonnegative float64 weight for each row, or None for None.

    A pandas Series is aligned to `index`, the pandas index of the data, if that is given.
    `locate` formats the location of a row index for the error message.
    """
    if weights is None:
        return None
    if index is not None and is_pandas(weights) and not weights.index.equals(index):
        weights = _align_series(weights, index)
    try:
        if hasattr(type(weights), "filled"):
            weights = fill_masked(weights)
        weights = to_host(weights).astype(FLOAT64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError((_OPTION, f" must hold a number for each row ({error}).")) from None
    if weights.ndim == 0 and n_rows:
        weights = np.full(n_rows, weights)
    if weights.ndim != 1 or n_rows not in (None, len(weights)):
        raise InputError(
            (_OPTION, f" has shape {weights.shape}."),
            f"Pass one weight for each {'row' if n_rows is None else f'of the {n_rows} rows'}.",
        )
    for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
        value = float(weights[row])
        raise InputError(
            (_OPTION, f" is {'missing' if np.isnan(value) else f'{value:g}'}."),
            "Weights must be finite and not negative.",
            location=locate(int(row)),
            value=value,
        )
    return weights


def _align_series(weights: Any, index: Any) -> Any:
    if not (weights.index.is_unique and len(weights) == len(index) and index.is_unique) or not (
        index.isin(weights.index).all()
    ):
        raise InputError(
            (_OPTION, " has an index that does not match the index of the data."),
            "Give both the same index, or pass weights.to_numpy() to match rows by position.",
        )
    return weights.reindex(index)
