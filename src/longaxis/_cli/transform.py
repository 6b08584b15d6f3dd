"""longaxis transform: write the scores of files of any size."""

import argparse

from longaxis._cli.common import add_scoring_arguments, open_scorer, print_json, print_scorer_notes
from longaxis._cli.messages import print_note
from longaxis._cli.progress import show_progress
from longaxis._text import escape_text, format_count

FORMATS = ("csv", "tsv", "csv.gz", "tsv.gz", "parquet", "arrow", "npy", "xlsx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    description = "a file, or a directory/ to hold one for each input (default: CSV on stdout)"
    add("-o", "--output", default="-", metavar="OUT", help=description)
    add("--format", choices=FORMATS, help="of the files in a directory (default: the input's)")
    description = "write the scores as one column of vectors, instead of PC1, PC2 and so on"
    add("--output-column", metavar="NAME", help=description)
    add_scoring_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Write the scores atomically."""
    from longaxis._model.scoring import write_scores

    with show_progress() as progress:
        scorer = open_scorer(args, progress)
        summary = write_scores(scorer, args.output, args.format, args.output_column, args.raw_text)
    notes = print_scorer_notes(scorer, suggest_units=True)
    if scorer.n_unscored:
        print_note(f"Left {format_count(scorer.n_unscored, 'row')} with no values unscored.")
    if args.json:
        print_json(summary | {"notes": notes})
    elif args.output != "-":
        rows = format_count(scorer.n_samples, "row")
        scores = format_count(scorer.model.n_components, "score")
        count = len(scorer.outputs)
        target = f"{count:,} files in {args.output}" if count > 1 else scorer.outputs[0]
        print(escape_text(f"Wrote {rows} of {scores} to {target}."))
    return 0
