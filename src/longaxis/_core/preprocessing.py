"""Transformations that precede a fit: preprocessing steps, and the FAMD encoding of categories.

Every step keeps the shape of its input, and a missing value (NaN) stays missing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, repeat
from typing import Any, ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, Option, OptionError

# Formats a location from a row index and a column index, which is None for a whole row.
type Locate = Callable[[int, int | None], str]
type BatchReader = Callable[[], Iterable[np.ndarray]]

# A standard deviation below this fraction of the mean is rounding error.
CONSTANT_TOLERANCE = 16 * float(np.finfo(float).eps)
MISSING_CODE, UNKNOWN_CODE = -1, -2


def _format_indices(row: int, column: int | None) -> str:
    return f"row {row}" if column is None else f"row {row}, column {column}"


@dataclass(frozen=True)
class Step:
    """A preprocessing step. Subclasses define `transform`, which never modifies its input."""

    name: ClassVar[str]
    is_invertible: ClassVar[bool] = False

    @property
    def spec(self) -> str:
        """The string that `parse_steps` converts to this step."""
        return self.name

    @property
    def option(self) -> Option:
        return Option("preprocess", self.spec)

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        """Transform an array of shape (n_samples, n_features)."""
        raise NotImplementedError

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        raise InputError(
            ("The model uses ", self.option, ", which has no inverse."),
            "Refit without that step to reconstruct the original values.",
        )


class Log(Step):
    """The natural logarithm."""

    name = "log"
    is_invertible = True

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        if (is_invalid := values <= 0).any():
            row, column = divmod(int(is_invalid.argmax()), values.shape[1])
            value = float(values[row, column])
            raise InputError(
                (self.option, f" requires positive values, got {value:g}."),
                "Correct the value, exclude the column, or omit the step.",
                location=locate(row, column),
                value=value,
            )
        return np.log(values)

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values)


class Diff(Step):
    """Each row minus the previous row. The first row becomes NaN."""

    name = "diff"

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        differences = np.full_like(values, np.nan)
        np.subtract(values[1:], values[:-1], out=differences[1:])
        return differences


class StandardNormalVariate(Step):
    """Standardize each row by the mean and standard deviation (ddof=1) of its observed values."""

    name = "snv"

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        is_observed = ~np.isnan(values)
        counts = is_observed.sum(axis=1, keepdims=True)
        means = values.sum(axis=1, keepdims=True, where=is_observed) / np.maximum(counts, 1)
        centered = values - means
        deviations = _compute_row_norms(centered) / np.sqrt(np.maximum(counts - 1, 1))
        if (is_constant := (counts > 0) & (deviations <= CONSTANT_TOLERANCE * abs(means))).any():
            raise InputError(
                (self.option, " divides by the standard deviation of the row, which is 0."),
                "Remove the row, or omit the step.",
                location=locate(int(is_constant.argmax()), None),
            )
        centered /= deviations
        return centered


class Normalize(Step):
    """Scale each row to unit L2 norm over its observed values. A row of zeros is unchanged."""

    name = "l2"

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        norms = _compute_row_norms(values)
        return values / np.where(norms > 0, norms, 1)


def _compute_row_norms(values: np.ndarray) -> np.ndarray:
    """Return the L2 norms, shape (n_samples, 1), ignoring NaN and without overflow or underflow."""
    with np.errstate(all="ignore"):
        squares = np.vecdot(values, values)
    limits = np.finfo(values.dtype)
    is_unreliable = ~((squares > limits.tiny / limits.eps) & (squares < np.inf))
    norms = np.sqrt(squares)
    norms[is_unreliable] = np.hypot.reduce(np.nan_to_num(values[is_unreliable]), axis=1, initial=0)
    return norms[:, None]


@dataclass(frozen=True, eq=False)
class Pareto(Step):
    """Center each column and divide it by the square root of its standard deviation."""

    name = "pareto"
    is_invertible = True
    mean: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        return (values - self.mean) / self.scale

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        return values * self.scale + self.mean


@dataclass(frozen=True)
class SavitzkyGolay(Step):
    """Smooth or differentiate along each row, as `scipy.signal.savgol_filter` does by default.

    Missing values are interpolated linearly for the benefit of their neighbors, and stay missing.
    """

    name = "savgol"
    window: int
    order: int
    derivative: int

    @property
    def spec(self) -> str:
        return f"savgol:{self.window}:{self.order}:{self.derivative}"

    @cached_property
    def _coefficients(self) -> np.ndarray:
        """Shape (window, window): row i evaluates the fitted polynomial at position i."""
        # The Legendre basis on [-1, 1] stays well conditioned at high orders.
        legendre = np.polynomial.legendre
        positions = np.linspace(-1, 1, self.window)
        derivatives = legendre.legder(
            np.eye(self.order + 1), self.derivative, 2 / (self.window - 1)
        )
        basis = legendre.legvander(positions, self.order)
        return legendre.legval(positions, derivatives).T @ np.linalg.pinv(basis)

    def transform(self, values: np.ndarray, locate: Locate = _format_indices) -> np.ndarray:
        n_features, window, half = values.shape[1], self.window, self.window // 2
        if window > n_features:
            raise OptionError(
                (self.option, f" has a window of {window}, but n_features={n_features}."),
                "Use a shorter window.",
            )
        is_missing = np.isnan(values)
        if (incomplete := np.flatnonzero(is_missing.any(axis=1) & ~is_missing.all(axis=1))).size:
            values, positions = values.copy(), np.arange(n_features)
            for row in incomplete:
                observed = positions[~is_missing[row]]
                values[row] = np.interp(positions, observed, values[row, observed])
        filtered = np.empty(values.shape)
        windows = sliding_window_view(values, window, axis=1)
        np.einsum("ijk,k->ij", windows, self._coefficients[half], out=filtered[:, half:-half])
        filtered[:, :half] = values[:, :window] @ self._coefficients[:half].T
        filtered[:, -half:] = values[:, -window:] @ self._coefficients[-half:].T
        filtered[is_missing] = np.nan
        return filtered


_STEP_CLASSES = {cls.name: cls for cls in (Log, Diff, StandardNormalVariate, Pareto, Normalize)}


def parse_steps(specs: str | Iterable[str] | None) -> tuple[Step, ...]:
    """Convert strings such as "log" or "savgol:11:2:1" to unfitted steps."""
    if specs is None:
        return ()
    is_sequence = isinstance(specs, Iterable) and not isinstance(specs, str)
    return tuple(map(_parse_step, specs if is_sequence else [specs]))


def _parse_step(spec: object) -> Step:
    text = spec.strip().lower() if isinstance(spec, str) else ""
    if text in _STEP_CLASSES:
        return _STEP_CLASSES[text]()
    option = Option("preprocess", spec)
    if not (match := re.fullmatch(r"savgol:([0-9]{1,9}):([0-9]{1,9}):([0-9]{1,9})", text)):
        raise OptionError(
            (option, " is not a preprocessing step."),
            "Use log, diff, snv, pareto, l2 or savgol:WINDOW:ORDER:DERIVATIVE, such as "
            "savgol:11:2:1, one step at a time.",
        )
    window, order, derivative = map(int, match.groups())
    if window < 3 or window % 2 == 0:
        raise OptionError((option, f" has WINDOW={window}."), "Use an odd number, 3 or more.")
    if order >= window:
        raise OptionError((option, f" has ORDER={order}."), f"Use less than WINDOW={window}.")
    if derivative > order:
        raise OptionError((option, f" has DERIVATIVE={derivative}."), f"Use at most ORDER={order}.")
    return SavitzkyGolay(window, order, derivative)


@dataclass(frozen=True)
class Preprocessor:
    """A sequence of fitted steps. It is falsy if there are none."""

    steps: tuple[Step, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def specs(self) -> tuple[str, ...]:
        return tuple(step.spec for step in self.steps)

    @property
    def warmup_row_count(self) -> int:
        """The number of leading rows that have no predecessor to subtract, and so become NaN."""
        return sum(isinstance(step, Diff) for step in self.steps)

    @property
    def sets_scale(self) -> bool:
        """Whether a step scales the columns, which standardization would cancel."""
        return any(isinstance(step, Pareto) for step in self.steps)

    @property
    def is_invertible(self) -> bool:
        return all(step.is_invertible for step in self.steps)

    def transform(self, values: ArrayLike, locate: Locate | None = None) -> np.ndarray:
        """Transform a whole table of shape (n_samples, n_features).

        The result is float64, except that L2 normalization alone keeps float32.
        """
        return self.start_stream(locate)(values)

    def start_stream(self, locate: Locate | None = None) -> Callable[[ArrayLike], np.ndarray]:
        """Return a function that transforms consecutive batches as if they were one table."""
        format_location = locate or _format_indices
        keeps_float32 = all(isinstance(step, Normalize) for step in self.steps)
        previous_rows: dict[int, np.ndarray] = {}
        row_offset = 0

        def locate_in_stream(row: int, column: int | None) -> str:
            return format_location(row_offset + row, column)

        def transform_batch(batch: ArrayLike) -> np.ndarray:
            nonlocal row_offset
            values = np.asarray(batch)
            if not self.steps:
                return values
            is_narrow = keeps_float32 and values.dtype in (np.float16, np.float32)
            values = values.astype(np.float32 if is_narrow else np.float64, copy=False)
            _check_not_infinite(values, locate_in_stream)
            for index, step in enumerate(self.steps):
                transformed = step.transform(values, locate_in_stream)
                if isinstance(step, Diff) and len(values):
                    transformed[0] = values[0] - previous_rows.get(index, np.nan)
                    previous_rows[index] = values[-1].copy()
                values = transformed
            row_offset += len(values)
            return values

        return transform_batch

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Undo the steps, or raise `InputError` if one has no inverse."""
        for step in reversed(self.steps):
            values = step.inverse_transform(values)
        return values

    def to_state(self) -> list[dict[str, Any]]:
        """Return the steps as values that JSON can hold."""
        return [
            {"step": step.spec} | (_dump_scaling(step) if isinstance(step, Pareto) else {})
            for step in self.steps
        ]

    @classmethod
    def from_state(cls, state: object, n_features: int) -> Self:
        """Invert `to_state`. Raise ValueError if `state` is malformed."""
        if not (isinstance(state, list) and all(isinstance(entry, dict) for entry in state)):
            raise ValueError("the preprocessing steps must be a list of objects")
        steps: list[Step] = []
        for entry in state:
            try:
                step = _parse_step(entry.get("step"))
            except OptionError:
                raise ValueError(f"unknown preprocessing step {entry.get('step')!r}") from None
            if isinstance(step, SavitzkyGolay) and step.window > n_features:
                raise ValueError(f"the window of {step.spec} exceeds n_features={n_features}")
            is_pareto = isinstance(step, Pareto)
            steps.append(Pareto(*_load_scaling(entry, n_features)) if is_pareto else step)
        return cls(tuple(steps))


def fit_preprocessor(
    specs: str | Iterable[str] | None,
    data: np.ndarray | BatchReader,
    *,
    weights: np.ndarray | None = None,
    ddof: float = 1,
    locate: Locate | None = None,
) -> Preprocessor:
    """Parse `specs` and fit the steps.

    Parameters
    ----------
    specs : str or iterable of str
        The steps, in the order in which they apply.
    data : ndarray of shape (n_samples, n_features), or callable
        The table, or a function that returns its batches. It is read once per pareto step.
    weights : ndarray of shape (n_samples,), optional
        Frequency weights.
    ddof : float
        Delta degrees of freedom of pareto's standard deviations.
    locate : callable, optional
        Formats the location in an error message from a row index and a column index.
    """
    fitted: list[Step] = []
    for step in parse_steps(specs):
        if isinstance(step, Pareto):
            transform_batch = Preprocessor(tuple(fitted)).start_stream(locate)
            batches = map(transform_batch, data() if callable(data) else [data])
            mean, deviation = _compute_moments(batches, weights, ddof, locate or _format_indices)
            step = replace(step, mean=mean, scale=np.sqrt(deviation))
        fitted.append(step)
    return Preprocessor(tuple(fitted))


def _check_not_infinite(values: np.ndarray, locate: Locate, row_offset: int = 0) -> None:
    if (is_infinite := np.isinf(values)).any():
        row, column = divmod(int(is_infinite.argmax()), values.shape[1])
        raise InputError(
            "The value is infinite.",
            "Correct it, or remove the row.",
            location=locate(row_offset + row, column),
            value=float(values[row, column]),
        )


def _compute_moments(
    batches: Iterable[np.ndarray], weights: np.ndarray | None, ddof: float, locate: Locate
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each column's observed values.

    A constant column gets a standard deviation of 1.
    """
    total = mean = squares = np.zeros(())
    start = 0
    for batch in batches:
        values = np.asarray(batch, float)
        _check_not_infinite(values, locate, start)
        stop = start + len(values)
        row_weights = np.ones(len(values)) if weights is None else weights[start:stop]
        is_observed = ~np.isnan(values)
        batch_total = row_weights @ is_observed
        divisor = np.where(batch_total > 0, batch_total, 1)
        batch_mean = row_weights @ np.where(is_observed, values, 0) / divisor
        centered = np.where(is_observed, values - batch_mean, 0)
        # The second pass removes the rounding error of the mean.
        correction = row_weights @ centered / divisor
        batch_squares = row_weights @ np.square(centered) - batch_total * correction**2
        # Pairwise update of Chan, Golub and LeVeque (1979).
        delta = batch_mean + correction - mean
        fraction = batch_total / np.where(total + batch_total > 0, total + batch_total, 1)
        squares = squares + batch_squares + delta * total * fraction * delta
        total, mean, start = total + batch_total, mean + delta * fraction, stop
    if start == 0:
        raise InputError("The data has no rows.")
    deviation = np.sqrt(np.maximum(squares, 0) / np.where(total > ddof, total - ddof, np.inf))
    return mean, np.where(deviation > CONSTANT_TOLERANCE * np.abs(mean), deviation, 1)


def _dump_scaling(scaling: Pareto | MixedEncoder) -> dict[str, Any]:
    return {"mean": np.asarray(scaling.mean).tolist(), "scale": np.asarray(scaling.scale).tolist()}


def _load_scaling(state: Mapping[str, Any], size: int) -> tuple[np.ndarray, np.ndarray]:
    message = f"mean and scale must each hold {size} finite numbers, and scale must be positive"
    try:
        scaling = np.array([state.get("mean"), state.get("scale")], float)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(message) from None
    if scaling.shape != (2, size) or not np.isfinite(scaling).all() or (scaling[1] <= 0).any():
        raise ValueError(message)
    return scaling[0], scaling[1]


@dataclass(frozen=True, eq=False)
class MixedEncoder:
    """The encoding of factor analysis of mixed data (Pagès 2004).

    The output is ``([numeric columns, indicators] - mean) / scale``. Its PCA, without further
    scaling, is FAMD.

    Attributes
    ----------
    categories : dict of str to tuple of str
        The levels of each categorical column, sorted.
    mean : ndarray of shape (n_numeric + n_levels,)
        The means of the numeric columns, then the frequencies of the levels.
    scale : ndarray of shape (n_numeric + n_levels,)
        The standard deviations, then the square roots of the frequencies.
    """

    categories: dict[str, tuple[str, ...]]
    mean: np.ndarray
    scale: np.ndarray

    @property
    def n_numeric(self) -> int:
        return len(self.mean) - sum(map(len, self.categories.values()))

    @property
    def indicator_names(self) -> list[str]:
        return [f"{name}={level}" for name, levels in self.categories.items() for level in levels]

    @property
    def indicator_slices(self) -> dict[str, slice]:
        """The output columns of each categorical column."""
        slices, stop = {}, self.n_numeric
        for name, levels in self.categories.items():
            slices[name] = slice(stop, stop := stop + len(levels))
        return slices

    def transform(
        self,
        numeric: np.ndarray,
        categorical: Mapping[str, Iterable[object]],
        locate: Locate | None = None,
    ) -> np.ndarray:
        """Encode a batch as an array of shape (n_samples, n_numeric + n_levels).

        The indicators of a missing label are NaN. `locate` counts the categorical columns after
        the numeric ones.
        """
        n_numeric = self.n_numeric
        encoded = np.empty((len(numeric), len(self.mean)))
        encoded[:, :n_numeric] = (numeric - self.mean[:n_numeric]) / self.scale[:n_numeric]
        for index, (name, columns) in enumerate(self.indicator_slices.items(), n_numeric):
            levels = self.categories[name]
            labels, codes = _factorize_column(categorical[name])
            level_codes = {level: code for code, level in enumerate(levels)}
            recoding = [*map(level_codes.get, labels, repeat(UNKNOWN_CODE)), MISSING_CODE]
            recoded = np.array(recoding)[codes]
            if (is_unknown := recoded == UNKNOWN_CODE).any():
                row = int(is_unknown.argmax())
                label = labels[codes[row]]
                raise InputError(
                    f"The category {quote_text(label)} was not in the fitted data.",
                    f"Use one of {format_names(levels)}, or refit.",
                    location=locate(row, index)
                    if locate
                    else f"row {row}, column {quote_text(name)}",
                    value=label,
                )
            mean, scale, indicators = self.mean[columns], self.scale[columns], encoded[:, columns]
            indicators[:] = -mean / scale
            indicators[np.arange(len(recoded)), recoded] = ((1 - mean) / scale)[recoded]
            indicators[recoded == MISSING_CODE] = np.nan
        return encoded

    def inverse_transform(self, encoded: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the numeric columns, and the level with the largest indicator (None for NaN)."""
        values = encoded * self.scale + self.mean
        labels = {}
        for name, columns in self.indicator_slices.items():
            indicators = values[:, columns]
            codes = np.where(np.isnan(indicators[:, 0]), MISSING_CODE, indicators.argmax(axis=1))
            labels[name] = np.array([*self.categories[name], None], object)[codes]
        return values[:, : self.n_numeric], labels

    def to_state(self) -> dict[str, Any]:
        """Return the encoding as values that JSON can hold."""
        # A list of pairs keeps its order through any JSON writer.
        categories = [[name, list(levels)] for name, levels in self.categories.items()]
        return {"categories": categories, "n_numeric": self.n_numeric} | _dump_scaling(self)

    @classmethod
    def from_state(cls, state: object) -> Self:
        """Invert `to_state`. Raise ValueError if `state` is malformed."""
        if not isinstance(state, dict) or not isinstance(state.get("categories"), list):
            raise ValueError("the encoding must be an object with a list of categories")
        categories = {}
        for entry in state["categories"]:
            match entry:
                case [str(name), [_, *_] as levels] if all(isinstance(x, str) for x in levels):
                    categories[name] = tuple(levels)
                case _:
                    raise ValueError("each of categories must be a name and a list of levels")
        if not isinstance(n_numeric := state.get("n_numeric"), int) or n_numeric < 0:
            raise ValueError(f"n_numeric must be a non-negative integer, got {n_numeric!r}")
        size = n_numeric + sum(map(len, categories.values()))
        return cls(categories, *_load_scaling(state, size))


def fit_mixed_encoder(
    numeric: np.ndarray,
    categorical: Mapping[str, Iterable[object]],
    *,
    weights: np.ndarray | None = None,
    ddof: float = 1,
    locate: Locate | None = None,
) -> MixedEncoder:
    """Fit the FAMD encoding. With ``ddof=0`` it is that of FactoMineR and prince.

    Parameters
    ----------
    numeric : ndarray of shape (n_samples, n_numeric)
        The numeric columns, of which there may be none.
    categorical : mapping of str to iterable of length n_samples
        The labels of each categorical column, compared as strings. None and NaN are missing.
    weights : ndarray of shape (n_samples,), optional
        Frequency weights. A label that occurs only in rows of weight 0 is not a level.
    ddof : float
        Delta degrees of freedom of the standard deviations of the numeric columns.
    locate : callable, optional
        Formats the location in an error message from a row index and a column index.
    """
    mean, deviation = _compute_moments([numeric], weights, ddof, locate or _format_indices)
    categories, means, scales = {}, [mean], [deviation]
    for name, column in categorical.items():
        labels, codes = _factorize_column(column)
        totals = np.bincount(codes - MISSING_CODE, weights, len(labels) + 1)[1:]
        if not totals.any():
            raise InputError(
                "Every value is missing.",
                "Exclude the column.",
                location=f"column {quote_text(name)}",
            )
        categories[name] = tuple(compress(labels, totals))
        means.append(totals[totals > 0] / totals.sum())
        scales.append(np.sqrt(means[-1]))
    return MixedEncoder(categories, np.concatenate(means), np.concatenate(scales))


def _factorize_column(column: Iterable[object]) -> tuple[Sequence[str], np.ndarray]:
    """Return the sorted distinct labels, and each row's index into them or `MISSING_CODE`."""
    # Iterating over an array or a series is several times slower than converting it.
    to_list = getattr(column, "to_list", None) or getattr(column, "tolist", None)
    items = to_list() if to_list else list(column)
    texts = {item: str(item) for item in set(items) if not _is_missing_label(item)}
    labels = sorted(set(texts.values()))
    label_codes = {label: code for code, label in enumerate(labels)}
    item_codes = {item: label_codes[text] for item, text in texts.items()}
    return labels, np.fromiter(map(item_codes.get, items, repeat(MISSING_CODE)), int, len(items))


def _is_missing_label(item: object) -> bool:
    # NaN and NaT differ from themselves, and comparing pandas.NA gives pandas.NA.
    is_reflexive = item == item
    return item is None or not (isinstance(is_reflexive, bool | np.bool_) and is_reflexive)
