"""longaxis steps: a PCA of a small table with every intermediate result."""

import argparse

from longaxis._cli.common import add_format_arguments, add_language_argument, print_result
from longaxis._cli.reader_options import add_reader_arguments, get_read_options
from longaxis._report.messages import use_language


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("file", metavar="FILE", help="a table with a row for each sample; - reads standard input")
    add("-k", type=int, help="components to reconstruct from (default: over 90%%, but not all)")
    add("--scale", action="store_true", help="divide each column by its standard deviation")
    add("--ddof", type=int, default=1, help="divide variances by n - DDOF (default: 1)")
    add("--missing", choices=["raise", "drop"], default="raise", help="for missing values")
    add("--plot", metavar="FILE", help="plot a table of two columns as .png, .svg, .pdf or .html")
    add_language_argument(parser)
    add_format_arguments(parser)
    add_reader_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Print the calculation, and save its chart if requested."""
    from longaxis._io.table import open_table
    from longaxis._walkthrough.calculation import steps

    table = open_table(args.file, get_read_options(args))
    result = steps(
        table, args.k, scale=args.scale, ddof=args.ddof, missing=args.missing, lang=args.lang
    )
    with use_language(args.lang):
        print_result(result, table, args)
    return 0
