"""Headings, paragraphs, formulas and tables, rendered for a terminal or as Markdown."""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from longaxis._report.messages import Language, use_language
from longaxis._text import escape_text, format_table, wrap_text

LINE_WIDTH = 92
INDENT = "    "
# Markdown, HTML and MathJax syntax, and the characters that trigger autolinks.
_MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>|$&~#@]|:(?=//)|(?<=www)\.")


def escape_markdown(text: object) -> str:
    """Return Markdown that displays as `text`."""
    return _MARKUP_PATTERN.sub(r"\\\g<0>", escape_text(text))


class Heading(NamedTuple):
    """The title of a section."""

    text: str

    def to_text(self) -> str:
        return escape_text(self.text)

    def to_markdown(self) -> str:
        return f"### {escape_markdown(self.text)}"


class Paragraph(NamedTuple):
    """Plain text, without markup."""

    text: str

    def to_text(self) -> str:
        return wrap_text(escape_text(self.text), LINE_WIDTH)

    def to_markdown(self) -> str:
        return escape_markdown(self.text)


class Formula(NamedTuple):
    """A formula in both notations. Neither is escaped, so it must not contain user text."""

    text: str
    latex: str

    def to_text(self) -> str:
        return textwrap.indent(self.text, INDENT)

    def to_markdown(self) -> str:
        return f"$$\n{self.latex}\n$$"


class TextTable(NamedTuple):
    """A table whose first row and first column are labels."""

    rows: Sequence[Sequence[str]]

    def to_text(self) -> str:
        return format_table(self.rows, indent=INDENT)

    def to_markdown(self) -> str:
        header, *body = ([escape_markdown(cell) for cell in row] for row in self.rows)
        alignment = [":--", *["--:"] * (len(header) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *body])


type Element = Heading | Paragraph | Formula | TextTable


class Document(ABC):
    """A result that prints as aligned text and displays as Markdown in a notebook."""

    lang: Language

    @abstractmethod
    def _iter_elements(self) -> Iterable[Element]: ...

    def to_markdown(self) -> str:
        """Return the whole result as Markdown, with formulas in LaTeX."""
        with use_language(self.lang):
            return "\n\n".join(element.to_markdown() for element in self._iter_elements())

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def __repr__(self) -> str:
        with use_language(self.lang):
            return "".join(
                element.to_text() + ("\n" if isinstance(element, Heading) else "\n\n")
                for element in self._iter_elements()
            ).rstrip()
