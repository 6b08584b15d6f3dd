"""The command-line flags that correspond to `ReadOptions`."""

import argparse
from dataclasses import fields

from longaxis._io.options import ReadOptions


def add_reader_arguments(parser: argparse.ArgumentParser, *, matrix_input: bool = False) -> None:
    """Add a flag for each field of `ReadOptions`.

    With `matrix_input`, --input also accepts "correlation" and "covariance".
    """
    add = parser.add_argument_group("reading files").add_argument

    def add_repeatable(flag: str, metavar: str, summary: str) -> None:
        add(flag, action="append", default=[], metavar=metavar, help=f"{summary} (repeatable)")

    add_repeatable("--ignore", "COL", "exclude a column")
    add_repeatable("--use", "COL", "use a column that was classified as an ID, a date or a label")
    add_repeatable(
        "--empty",
        "VALUE",
        "a word or number that marks a missing value, such as -999; 'none' if every number is data",
    )
    add(
        "--detection-limit",
        choices=["half", "limit", "zero"],
        help="read a cell such as <2 as 1, 2 or 0",
    )
    add(
        "--input",
        choices=["observations", *(["correlation", "covariance"] if matrix_input else [])],
        help="what a symmetric table holds",
    )
    add("--column", metavar="COL", help="the column or dataset that holds a vector in each row")
    add("--transpose", action="store_true", help="the file has a variable in each row")
    add("--sheet", help="the workbook's sheet, by name or by number from 1")
    add("--encoding", help="such as utf-8, gbk or latin-1 (default: detected)")
    add("--separator", metavar="CHAR", help="a character, 'tab' or 'space' (default: detected)")
    add("--decimal", choices=[".", ","], metavar="CHAR", help="'.' or ',' (default: detected)")
    add("--header", type=int, metavar="LINE", help="the line with the column names; 0 for none")
    add("--keep-totals", action="store_true", help="read total rows as data")


def get_read_options(args: argparse.Namespace) -> ReadOptions:
    """Build `ReadOptions` from the flags of `add_reader_arguments`."""
    return ReadOptions(**{field.name: getattr(args, field.name) for field in fields(ReadOptions)})
