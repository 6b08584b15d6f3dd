"""Arguments and output that several commands share."""

import argparse
import json
from contextlib import suppress
from typing import TYPE_CHECKING

from longaxis._cli.messages import print_note, print_warning
from longaxis._cli.reader_options import add_reader_arguments, get_read_options
from longaxis._report.messages import describe_exclusions, format_reader_notes
from longaxis._text import to_jsonable
from longaxis.exceptions import InputError, Option

if TYPE_CHECKING:
    from longaxis._evaluation.result import Evaluation
    from longaxis._io.table import Table
    from longaxis._model.scoring import ProgressCallback, Scorer
    from longaxis._walkthrough.calculation import Steps


def add_format_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the alternatives to plain text output."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--markdown", action="store_true", help="print Markdown")
    add("--json", action="store_true", help="print the numbers as one JSON object")


def add_language_argument(parser: argparse.ArgumentParser) -> None:
    """Add --lang."""
    description = "the language of the results (default: en)"
    parser.add_argument("--lang", choices=["en", "zh"], default="en", help=description)


def add_preprocess_argument(parser: argparse.ArgumentParser) -> None:
    """Add --preprocess."""
    parser.add_argument(
        "--preprocess",
        action="append",
        default=[],
        metavar="STEP",
        help="log, diff, snv, pareto, l2 or savgol:WINDOW:ORDER:DERIVATIVE, applied in order and "
        "stored in the model (can be repeated)",
    )


def add_raw_text_argument(parser: argparse.ArgumentParser) -> None:
    """Add --raw-text."""
    description = "do not escape text in CSV output that a spreadsheet would evaluate"
    parser.add_argument("--raw-text", action="store_true", help=description)


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument FILE..."""
    description = "files, a directory, a pattern, or - for stdin"
    parser.add_argument("files", nargs="+", metavar="FILE", help=description)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that transform and monitor share."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model from longaxis fit or longaxis analyze")
    add_files_argument(parser)
    description = "reject or impute missing values (default: as in the fit)"
    add("--missing", choices=["raise", "impute"], help=description)
    add_raw_text_argument(parser)
    add("--json", action="store_true", help="print the summary as JSON")
    add_reader_arguments(parser)


def parse_component_count(text: str) -> int | float:
    """Parse a value of -k: 5, 0.9 or 90%."""
    if text.isdecimal() and int(text):
        return int(text)
    with suppress(ValueError):
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < fraction < 1:
            return fraction
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a whole number from 1, or a fraction below 1 such as 0.9 or 90%."
    )


def print_notes(table: Table, columns: bool = True) -> None:
    """Print the reader's notes on stderr and, if `columns`, the columns that it excluded.

    Call this after reading, because the end of a file can add a note.
    """
    from longaxis._io.table import ExclusionReason as Reason

    for note in format_reader_notes(table):
        print_note(note)
    implicit = Reason.KEPT, Reason.NOT_IN_MODEL
    excluded = {name: reason for name, reason in table.excluded.items() if reason not in implicit}
    if columns and excluded:
        inferred = {Reason.ID, Reason.ROW_NUMBER, Reason.BOOLEAN, Reason.CATEGORIES, Reason.AXIS}
        remedy = " ", Option("use", "COL"), " makes one a feature."
        has_inferred = not inferred.isdisjoint(excluded.values())
        print_note((describe_exclusions(excluded), remedy if has_inferred else ()))


def open_scorer(args: argparse.Namespace, progress: ProgressCallback | None) -> Scorer:
    """Load the model and open the files that `add_scoring_arguments` declares."""
    from longaxis._model.model import load
    from longaxis._model.scoring import Scorer, open_model_table

    if args.json and args.output == "-":
        raise InputError("--json and the rows cannot share stdout.", "Name a file with -o.")
    model = load(args.model)
    table = open_model_table(model, args.files, get_read_options(args))
    scorer = Scorer(model, table, args.missing, progress)
    scorer.input_paths.append(args.model)
    return scorer


def print_scorer_notes(scorer: Scorer, suggest_units: bool) -> list[str]:
    """Print the notes and warnings of a finished pass on stderr. Return the reader's notes."""
    reader_notes = format_reader_notes(scorer.table) if scorer.table else []
    for note in [*reader_notes, *scorer.format_notes()]:
        print_note(note)
    for message in scorer.drift.format_warnings(suggest_units) if scorer.drift else ():
        print_warning(message)
    return reader_notes


def print_result(result: Steps | Evaluation, table: Table, args: argparse.Namespace) -> None:
    """Print the result of `steps` or `evaluate` in the requested format, and save its plot."""
    print_notes(table, columns=False)
    if args.plot:
        result.chart().save(args.plot, table.paths)
    if args.json:
        print_json(result.to_dict())
    else:
        print(result.to_markdown() if args.markdown else result)


def print_json(result: object) -> None:
    """Print strict JSON: NumPy values become Python values, and NaN and infinity become null."""
    print(json.dumps(to_jsonable(result)))
