"""longaxis monitor: flag the rows that do not fit a saved model."""

import argparse
import sys

from longaxis._cli.common import (
    add_language_argument,
    add_scoring_arguments,
    open_scorer,
    print_json,
    print_scorer_notes,
)
from longaxis._cli.progress import show_progress
from longaxis._report.messages import get_translators, join_items, use_language
from longaxis._text import escape_text

_, ngettext = get_translators("longaxis._model")

ALARM_STATUS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.epilog = f"The exit status is {ALARM_STATUS} if there are alarms or unscored rows."
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", help="write each row's T2, Q, alarm and leading columns")
    add("--chart", metavar="FILE", help="draw the control chart as .png, .svg, .pdf or .html")
    description = "the fraction of in-control rows that raise an alarm (default: 0.01)"
    add("--alpha", type=float, default=0.01, help=description)
    add_language_argument(parser)
    add_scoring_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Test every row, and report the alarms."""
    from longaxis._model.monitoring import Monitor, Monitoring, consume_input
    from longaxis._report.chart import check_chart_path

    with show_progress() as progress:
        scorer = open_scorer(args, progress)
        result = Monitoring(Monitor(scorer.model, args.alpha), scorer, args.lang, keep_rows=False)
        if args.chart:
            check_chart_path(args.chart, scorer.input_paths)
        consume_input(result, scorer, None, args.output, args.raw_text)
    if args.chart:
        result.chart().save(args.chart, scorer.input_paths)
    with use_language(args.lang):
        # A process fault also moves columns far from their training range.
        notes = print_scorer_notes(scorer, suggest_units=False)
        text = result.summary
        if paths := [path for path in (args.output, args.chart) if path not in (None, "-")]:
            text += "\n\n" + escape_text(_("Wrote {paths}.", paths=join_items(paths)))
    if args.json:
        print_json(result.to_dict() | {"notes": notes})
    else:
        print(text, file=sys.stderr if args.output == "-" else sys.stdout)
    return ALARM_STATUS if result.n_alarms or result.n_unscored else 0
