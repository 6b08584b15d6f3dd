"""The user's options for reading a table, and the reader's size limits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, TypedDict

from longaxis.exceptions import Option, OptionError

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_CHOICES = {
    "decimal": (".", ","),
    "detection_limit": ("half", "limit", "zero"),
    "input": ("observations", "correlation", "covariance"),
}


@dataclass(frozen=True)
class ReadOptions:
    """Overrides for schema inference. A field that is None is inferred."""

    ignore: Sequence[str] = ()
    """Columns that are not features."""
    use: Sequence[str] = ()
    """Columns that are features although they look like IDs, row numbers or dates."""
    empty: Sequence[str] = ()
    """Words and numbers that mark a missing value. "none" declares all other numbers data."""
    column: str | None = None
    """The column or dataset that holds a vector in each row."""
    transpose: bool = False
    sheet: str | int | None = None
    """A sheet's name, or its number from 1."""
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    """The line number of the column names, from 1, or 0 if there is no header."""
    keep_totals: bool = False
    detection_limit: Literal["half", "limit", "zero"] | None = None
    """The substitute for a left-censored cell such as <2."""
    input: Literal["observations", "correlation", "covariance"] | None = None
    """What a symmetric table holds."""

    def __post_init__(self) -> None:
        for name in ("ignore", "use", "empty"):
            object.__setattr__(self, name, to_name_list(getattr(self, name)))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                listed = " or ".join(f'"{choice}"' for choice in choices)
                raise OptionError(t"{Option(name, value)} is invalid.", f"Pass {listed}.")
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
                raise OptionError(
                    t"{Option('separator', separator)} is invalid.",
                    'Pass one ASCII character, "tab" or "space".',
                )
            object.__setattr__(self, "separator", separator)
        if self.header is not None and (not isinstance(self.header, Integral) or self.header < 0):
            raise OptionError(
                t"{Option('header', self.header)} is invalid.",
                "Pass a line number, or 0 for no header.",
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, UnicodeError:
            raise OptionError(
                t"{Option('encoding', self.encoding)} is unknown.",
                "Pass a name such as utf-8, gbk or latin-1.",
            ) from None

    @property
    def is_matrix_input(self) -> bool:
        """Whether the table is declared to be a correlation or covariance matrix."""
        return self.input in ("correlation", "covariance")


class TableKeywords(TypedDict, total=False):
    """The fields of `ReadOptions` as keywords, without `input`, which `analyze` declares."""

    ignore: str | Sequence[str]
    use: str | Sequence[str]
    empty: str | float | Sequence[str | float]
    detection_limit: Literal["half", "limit", "zero"] | None
    column: str | None
    transpose: bool
    sheet: str | int | None
    encoding: str | None
    separator: str | None
    decimal: str | None
    header: int | None
    keep_totals: bool


class ReadKeywords(TableKeywords, total=False):
    """The fields of `ReadOptions` as keywords of a public function."""

    input: Literal["observations"] | None


def make_read_options(keywords: Mapping[str, Any]) -> ReadOptions:
    """Convert the keywords that a public function does not declare. Reject an unknown one."""
    names = [field.name for field in fields(ReadOptions)]
    if unknown := [name for name in keywords if name not in names]:
        remedy = f"The reader's options are {', '.join(names)}."
        raise OptionError(t"{Option(unknown[0])} is not a parameter.", remedy)
    return ReadOptions(**keywords)


@dataclass(frozen=True)
class ReaderConfig:
    """Sizes and concurrency of reading. They do not affect the values that are read."""

    batch_bytes: int = 2**24
    head_bytes: int = 2**20
    """The size of the first block of a text file, from which its encoding is detected."""
    max_line_bytes: int = 2**27
    max_column_count: int = 2**21
    prefetch_bytes: int = 2**27
    """How far each decoding thread may run ahead of the consumer."""
    thread_count: int | None = None
    """The number of decoding threads. None means the BLAS thread count."""


def to_name_list(names: object) -> tuple[str, ...]:
    """Convert one name, or an iterable of names, to a tuple of strings."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return tuple(map(str, names))
    return (str(names),)
