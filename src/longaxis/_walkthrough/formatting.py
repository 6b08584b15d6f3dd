"""Numbers, matrices and algebraic expressions as text and LaTeX."""

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from longaxis._report.document import Formula, TextTable
from longaxis._text import format_table
from longaxis._walkthrough import _
from longaxis._walkthrough.eigenproblem import Number

MAX_SHOWN_ROWS, MAX_SHOWN_COLUMNS = 12, 6
TRUNCATED_ROW_COUNT = 8
SIGNIFICANT_DIGITS = 4
MAX_LABEL_LENGTH = 24
ELLIPSIS = "..."

_LATEX_RULES = [
    (r"(?<=\d)e([+-])0*(\d+)", r"\\times 10^{\1\2}"),
    (r"\((\d+)/(\d+)\)(?!²)", r"\1/\2"),
    (r"(\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"√(?:\((.*?)\)|([\d.]+))", r"\\sqrt{\1\2}"),
    (r"([λve])(\d)", r"\1_\2"),
]
_LATEX_SYMBOLS = str.maketrans(
    {"λ": r"\lambda{}", "²": "^2", "³": "^3", "±": r"\pm ", "≈": r"\approx ", "'": r"^\top "}
    | {"μ": r"\mu ", "σ": r"\sigma ", "Λ": r"\Lambda ", ";": r";\quad"}
)


def format_number(value: Number) -> str:
    """Format a fraction exactly, and a float to four significant digits."""
    if isinstance(value, Fraction):
        return str(value)
    return f"{value:.0f}" if 999 < abs(value) < 1e9 else f"{value:z.{SIGNIFICANT_DIGITS}g}"


def format_percent(ratio: float) -> str:
    """Format a ratio so that only 0 and 1 read as 0% and 100%."""
    if 1e-12 < ratio < 0.0005 or 1e-12 < 1 - ratio < 0.0005:
        return "<0.1%" if ratio < 0.5 else ">99.9%"
    return f"{ratio:.1%}"


def format_vector(values: Iterable[Number]) -> str:
    """Format a vector as a tuple."""
    return f"({', '.join(map(format_number, values))})"


def format_sum(terms: Iterable[tuple[Number, str]]) -> str:
    """Format (coefficient, symbol) pairs as a sum, without zero terms or unit coefficients."""
    text = ""
    for coefficient, symbol in terms:
        if coefficient:
            factor = format_number(coefficient).removeprefix("-")
            if symbol and factor == "1":
                factor = ""
            elif symbol and ("/" in factor or "e" in factor):
                factor = f"({factor})"
            sign = "-" if coefficient < 0 else "+"
            text += f" {sign} {factor}{symbol}" if text else f"{sign.strip('+')}{factor}{symbol}"
    return text or "0"


def format_polynomial(coefficients: Sequence[Number]) -> str:
    """Format a polynomial in λ, given its coefficients from the highest power."""
    return format_sum(zip(coefficients, ["λ³", "λ²", "λ", ""][-len(coefficients) :], strict=True))


def format_square_root(value: Number) -> str:
    """Format the square root of a number. Square factors of a fraction are extracted."""
    if not isinstance(value, Fraction):
        text = format_number(value)
        return "1" if text == "1" else f"√({text})" if "e" in text else f"√{text}"
    coefficient, radicand = Fraction(1, value.denominator), value.numerator * value.denominator
    for factor in [math.isqrt(radicand), math.isqrt(value.denominator), *range(2, 1000)]:
        while factor > 1 and radicand % factor**2 == 0:
            coefficient, radicand = coefficient * factor, radicand // factor**2
    return format_sum([(coefficient, f"√{radicand}" if radicand > 1 else "")])


def convert_to_latex(text: str) -> str:
    """Convert an expression that the functions of this module formatted."""
    for pattern, replacement in _LATEX_RULES:
        text = re.sub(pattern, replacement, text)
    return text.translate(_LATEX_SYMBOLS).replace("det", r"\det")


def make_formula(*lines: str) -> Formula:
    """Return a formula of one or more left-aligned lines."""
    latex = [convert_to_latex(line) for line in lines]
    if len(lines) > 1:
        latex = [r"\begin{aligned}", " \\\\\n".join(f"& {x}" for x in latex), r"\end{aligned}"]
    return Formula("\n".join(lines), "\n".join(latex))


def make_matrix_formula(
    prefix: str, cells: Sequence[Sequence[str]], suffix: str = "", is_determinant: bool = False
) -> Formula:
    """Return a formula that has a matrix, or its determinant, between `prefix` and `suffix`."""
    left, right, environment = ("|", "|", "vmatrix") if is_determinant else ("[", "]", "bmatrix")
    lines = [f"{left} {line} {right}" for line in format_table(cells, ">").splitlines()]
    middle = (len(lines) - 1) // 2
    text = "\n".join(
        prefix + line + suffix if index == middle else " " * len(prefix) + line
        for index, line in enumerate(lines)
    )
    body = r" \\ ".join(" & ".join(map(convert_to_latex, row)) for row in cells)
    matrix = rf"\begin{{{environment}}} {body} \end{{{environment}}}"
    return Formula(text, convert_to_latex(prefix) + matrix + convert_to_latex(suffix))


def make_matrix_table(
    values: np.ndarray,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    column_ranges: np.ndarray | float = math.nan,
    max_row_count: int = MAX_SHOWN_ROWS,
) -> TextTable:
    """Return the top left block of a matrix as a labeled table. `values` need hold only that block.

    A column resolves four digits of its range. Without a range, each cell has four digits.
    """
    row_count = len(row_labels)
    if row_count > max_row_count:
        row_count = min(max_row_count, TRUNCATED_ROW_COUNT)
    column_count = min(len(column_labels), MAX_SHOWN_COLUMNS)
    ranges = np.broadcast_to(column_ranges, values.shape[1])
    columns = (_format_column(values[:row_count, j], ranges[j]) for j in range(column_count))
    cells = zip(*columns, strict=True)
    header = ["", *map(_truncate_label, column_labels[:column_count])]
    body = [[_truncate_label(label), *row] for label, row in zip(row_labels, cells, strict=False)]
    if omitted_count := len(column_labels) - column_count:
        header.append(_("{count:,} more", count=omitted_count))
        body = [[*row, ELLIPSIS] for row in body]
    if omitted_count := len(row_labels) - row_count:
        body.append([_("{count:,} more", count=omitted_count), *[ELLIPSIS] * (len(header) - 1)])
    return TextTable([header, *body])


def _format_column(values: np.ndarray, value_range: float) -> list[str]:
    if not value_range > 0:
        return [format_number(value) for value in values]
    decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(value_range * 0.9999))
    if not -6 < decimals < 10:
        return [format_number(value if abs(value) > 1e-12 * value_range else 0) for value in values]
    decimals = max(decimals, 0)
    while decimals and all(f"{value:.{decimals}f}".endswith("0") for value in values):
        decimals -= 1
    return [f"{value:z.{decimals}f}" for value in values]


def _truncate_label(label: str) -> str:
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return label[: MAX_LABEL_LENGTH - len(ELLIPSIS)] + ELLIPSIS
