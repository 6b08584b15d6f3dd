"""`longaxis analyze`: print the summary of a table, and write its report, workbook and model."""

import argparse
import shlex
import sys
from dataclasses import asdict, fields
from pathlib import PurePath

from longaxis._cli.common import add_language_argument, add_preprocess_argument, print_json
from longaxis._cli.messages import print_note
from longaxis._cli.reader_options import add_reader_arguments, get_read_options
from longaxis._text import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add an option for each parameter of `longaxis.analyze`."""
    add = parser.add_argument

    def add_columns(flag: str, summary: str) -> None:
        add(flag, action="append", default=[], metavar="COL", help=f"{summary} (repeatable)")

    add("file", metavar="FILE", help="a table with one row per observation; - for stdin")
    add(
        "-k",
        help="the number of components, a fraction of the variance such as 0.85 or 85%%, or "
        "kaiser (default: sequential parallel analysis)",
    )
    add(
        "--scale",
        action=argparse.BooleanOptionalAction,
        help="standardize the columns (default: yes, except with pareto or a covariance matrix)",
    )
    add("--id", metavar="COL", help="the column that names the rows (default: inferred)")
    add("--group", metavar="COL", help="the column that groups the rows (default: inferred)")
    add_columns("--supplementary", "relate a column to the components without fitting it")
    add_columns("--categorical", "read a column of numeric codes as categories")
    add("--weights", metavar="COL", help="the column of frequency weights")
    add("--rotate", choices=["varimax", "promax"], help="also compute rotated components")
    add("--alpha", type=float, default=0.01, help="the outlier tests' level (default: 0.01)")
    add("--ddof", type=float, default=1, help="divide variances by n - DDOF (default: 1)")
    add("--missing", choices=["impute", "drop"], default="impute", help="default: impute")
    add_preprocess_argument(parser)
    add("--mixed", action="store_true", help="make categorical columns active too (FAMD)")
    add("--robust", action="store_true", help="base the analysis on a robust fit (ROBPCA)")
    add("--composite", action="store_true", help="add a composite score, ranking and weights")
    add_columns("--negative", "for --composite, a column in which less is better")
    add("--n-samples", type=int, metavar="N", help="the sample size behind a matrix (--input)")
    add("--title", help="the title of the report")
    add_language_argument(parser)
    add("-o", "--output", metavar="DIR", help="the output directory (default: ./NAME_analysis)")
    add("--json", action="store_true", help="print the results as one JSON object")
    add_reader_arguments(parser, matrix_input=True)


def run_command(args: argparse.Namespace) -> int:
    """Analyze the file, write the outputs and print the results."""
    from longaxis._analysis.analyze import analyze
    from longaxis._analysis.options import AnalysisOptions
    from longaxis._analysis.outputs import check_output_directory

    output_directory = args.output or _get_default_directory(args.file)
    check_output_directory(output_directory, [args.file])
    keywords = {field.name: getattr(args, field.name) for field in fields(AnalysisOptions)}
    analysis = analyze(args.file, weights=args.weights, **keywords | asdict(get_read_options(args)))
    for note in analysis.notes:
        print_note(note)
    paths = analysis.save(output_directory, command=_format_command(args))
    if args.json:
        print_json(analysis.to_dict() | {"files": paths})
    else:
        print(analysis.summary, flush=True)
        print("", format_table([[path] for path in paths.values()]), sep="\n", file=sys.stderr)
    return 0


def _get_default_directory(file: str) -> str:
    """Return a name such as "sales_analysis" for data/sales.csv.gz."""
    name = PurePath(file).name
    for suffix in (".gz", ".bz2", ".xz", ".zst", ".zip"):
        name = name.removesuffix(suffix)
    stem = PurePath(name).stem.translate(dict.fromkeys(map(ord, "*?[]"))).strip("-_. ")
    return f"{stem or 'table'}_analysis"


def _format_command(args: argparse.Namespace) -> str:
    """Return the command line without directories, which a report must not disclose."""
    output_parser = argparse.ArgumentParser(add_help=False)
    output_parser.add_argument("-o", "--output")
    words = output_parser.parse_known_args(args.argv)[1]
    return shlex.join(["longaxis", *(PurePath(w).name if w == args.file else w for w in words)])
