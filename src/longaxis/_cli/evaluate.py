"""longaxis evaluate: whether PCA helps a classifier or a regression."""

import argparse

from longaxis._cli.common import (
    add_format_arguments,
    add_language_argument,
    parse_component_count,
    print_result,
)
from longaxis._cli.reader_options import add_reader_arguments, get_read_options
from longaxis._evaluation.metrics import METRICS
from longaxis._report.chart import check_chart_path
from longaxis._report.messages import use_language

# The arguments that `evaluate` takes under the same name.
_KEYWORDS = (
    "task n_components C metric positive resample folds groups test_size seed missing n_jobs lang "
    "empty"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("file", metavar="FILE", help="a table with a row for each sample")
    add("--target", required=True, metavar="COL", help="the column to predict")
    add("--task", choices=METRICS, help="(default: regress if the target is continuous)")
    add("--positive", metavar="CLASS", help="the class to find (default: 1 or yes, or the rarer)")
    add("--missing", choices=["raise", "drop"], default="raise", help="for missing values")
    _add_candidate_arguments(parser)
    _add_scoring_arguments(parser)
    add("--plot", metavar="FILE", help="plot the metric against k as .png, .svg, .pdf or .html")
    add_language_argument(parser)
    add_format_arguments(parser)
    add_reader_arguments(parser)


def _add_candidate_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("candidates")
    group.add_argument(
        "-k",
        dest="n_components",
        type=_parse_component_counts,
        action="extend",
        metavar="K,...",
        help="numbers of components, or variance fractions (default: 1,2,3,5,10,... and 0.99)",
    )
    group.add_argument(
        "-C",
        "--C",
        type=_parse_floats,
        action="extend",
        metavar="C,...",
        help="inverse L2 penalties; ridge uses alpha = 1/C (default: 0.01,0.1,1,10,100)",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--scale", action="append", metavar="COL", help="standardize only these (default: all)")
    add("--no-scale", action="store_true", help="standardize no column")
    group.add_argument(
        "--resample",
        choices=["smote", "weights", "none"],
        help="how classes are balanced (default: smote)",
    )


def _add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    metrics = METRICS["classify"] | METRICS["regress"]
    add("--metric", choices=metrics, help="(default: average_precision, or r2 for regression)")
    add("--folds", type=int, default=5, metavar="N", help="(default: 5)")
    add("--groups", metavar="COL", help="never split rows that share a value of this column")
    add("--test-size", type=float, default=0.2, metavar="FRACTION", help="held out (default: 0.2)")
    add("--seed", type=int, default=0, metavar="N", help="for the splits and SMOTE (default: 0)")
    add("--jobs", dest="n_jobs", type=int, metavar="N", help="folds at once (default: all cores)")


def _parse_component_counts(text: str) -> list[float]:
    # No PCA is always a candidate, so "none" adds nothing to a list.
    items = [item.strip() for item in text.split(",") if item.strip() != "none"]
    return [parse_component_count(item) for item in items or [text]]


def _parse_floats(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0.1,1,10.") from None


def run_command(args: argparse.Namespace) -> int:
    """Print the evaluation, and save its chart if requested."""
    from longaxis._evaluation.evaluate import evaluate
    from longaxis._io.table import open_table

    label_columns = [name for name in (args.target, args.groups) if name is not None]
    table = open_table(args.file, get_read_options(args), keep=label_columns)
    if args.plot:
        check_chart_path(args.plot, table.paths)
    keywords = {name: getattr(args, name) for name in _KEYWORDS.split()}
    result = evaluate(table, args.target, scale=args.scale or not args.no_scale, **keywords)
    with use_language(args.lang):
        print_result(result, table, args)
    return 0
