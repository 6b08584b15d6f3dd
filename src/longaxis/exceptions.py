"""Errors and warnings, with messages that name an option as a keyword or as a flag."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from longaxis._resources import get_free_memory

__all__ = [
    "AccuracyWarning",
    "InputError",
    "MissingExtraError",
    "MissingValueError",
    "NonNumericError",
    "OptionError",
    "TooLargeError",
    "UnavailableError",
]

# Smaller allocations are not worth importing psutil for.
MIN_CHECKED_BYTES = 2**28


@dataclass(frozen=True)
class Option:
    """An option within a message: ``missing="impute"`` in Python, ``--missing impute`` in a shell.

    `name` is the Python keyword. Without a `value`, only the name is shown.
    """

    name: str
    value: object = ...

    def __str__(self) -> str:
        if self.value is ...:
            return self.name
        value = f'"{self.value}"' if isinstance(self.value, str) else self.value
        return f"{self.name}={value}"


# A string, an option, a template string that interpolates options, or a sequence of these.
type Text = str | Option | Iterable[object]


def _flatten_text(text: object) -> Iterator[str | Option]:
    if isinstance(text, str | Option):
        yield text
    # Template strings are recognized by their attributes, because Python 3.12 lacks their classes.
    elif isinstance(text, tuple | list) or hasattr(text, "interpolations"):
        for part in text:  # type: ignore[attr-defined]
            yield from _flatten_text(part)
    elif hasattr(text, "format_spec"):
        field: Any = text
        value = repr(field.value) if field.conversion == "r" else field.value
        is_shape = isinstance(value, tuple) and value and isinstance(value[0], int)
        is_formatted = field.format_spec or field.conversion or is_shape
        yield from _flatten_text(format(value, field.format_spec) if is_formatted else value)
    else:
        yield str(text)


def format_text(text: Text, format_option: Callable[[Option], str] = str) -> str:
    """Join the parts of `text`, passing each option through `format_option`."""
    return "".join(
        part if isinstance(part, str) else format_option(part) for part in _flatten_text(text)
    )


class _StructuredMessage(Exception):
    def __init__(
        self, problem: Text, remedy: Text = (), *, location: str | None = None, value: object = None
    ) -> None:
        self.problem, self.remedy = tuple(_flatten_text(problem)), tuple(_flatten_text(remedy))
        option = next((part for part in self.problem if isinstance(part, Option)), None)
        self.parameter = option and option.name
        self.location = location
        self.value = option.value if value is None and option and option.value is not ... else value
        super().__init__(self.format_message())

    def with_outer_location(self, location: str) -> Self:
        """Return the same error within `location`, such as a batch or a file."""
        location = f"{location}, {self.location}" if self.location else location
        return type(self)(self.problem, self.remedy, location=location, value=self.value)

    def format_message(self, format_option: Callable[[Option], str] = str) -> str:
        """Return "location: problem remedy", with each option passed through `format_option`."""
        location = f"{self.location}: " if self.location else ""
        separator = " " if self.remedy else ""
        return format_text((location, self.problem, separator, self.remedy), format_option)


class InputError(_StructuredMessage, ValueError):
    """Invalid data or an invalid parameter. The message gives the location and a remedy.

    Attributes
    ----------
    location : str or None
        The file, row and column, as far as they apply.
    parameter : str or None
        The keyword at fault.
    value : object
        The offending value, or None.
    problem, remedy : tuple
        The parts of the two sentences of the message.

    Examples
    --------
    >>> import longaxis
    >>> try:
    ...     longaxis.PCA(3).fit([[1, 2], [3, 5], [4, 4]])
    ... except longaxis.InputError as error:
    ...     print(error.parameter, error.value)
    n_components 3
    """


class OptionError(InputError, TypeError):
    """A parameter has an invalid value or type."""


class MissingValueError(InputError):
    """The data contains NaN and imputation was not requested."""


class NonNumericError(InputError, TypeError):
    """A cell or a column is not numeric."""


class TooLargeError(InputError, MemoryError):
    """The job needs more memory than is available."""


class UnavailableError(InputError, AttributeError):
    """The estimator's state does not allow this method or attribute, so `hasattr` is False."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message gives the install command."""


class AccuracyWarning(_StructuredMessage, UserWarning):
    """A solver selected by name, or imputation, did not reach its tolerance.

    Examples
    --------
    >>> import warnings
    >>> import numpy as np
    >>> import longaxis
    >>> X = np.random.default_rng(0).normal(size=(300, 80))
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     pca = longaxis.PCA(5, svd_solver="randomized", iterated_power=1).fit(X)
    >>> caught[0].category.__name__
    'AccuracyWarning'
    """


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise `MissingExtraError` naming its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}. In a clone of longaxis, run: pip install ".[{extra}]"'
        ) from error


def check_memory(
    byte_count: float,
    purpose: str,
    remedy: Text,
    get_free_bytes: Callable[[], int] = get_free_memory,
) -> None:
    """Raise `TooLargeError` unless `byte_count` bytes are available."""
    if byte_count < MIN_CHECKED_BYTES:
        return
    available = get_free_bytes()
    if byte_count > available:
        raise TooLargeError(
            f"{purpose} needs {byte_count / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB "
            "are free.",
            remedy,
        )
