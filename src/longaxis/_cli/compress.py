"""longaxis compress: find the fewest dimensions that keep search results."""

import argparse

from longaxis._cli.common import add_files_argument, print_json, print_notes
from longaxis._cli.fit import check_model_path
from longaxis._cli.messages import format_option, print_note
from longaxis._cli.progress import show_progress
from longaxis._cli.reader_options import add_reader_arguments, get_read_options
from longaxis._io.atomic import check_outputs
from longaxis._text import escape_text

TARGET_MISSED_STATUS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add_files_argument(parser)
    description = "the fraction of the exact nearest neighbors to keep (default: 0.95)"
    add("--recall", type=float, default=0.95, metavar="R", help=description)
    description = "the metric of the search (default: cosine)"
    add("--metric", choices=["cosine", "dot", "l2"], default="cosine", help=description)
    description = "the number of results of a search (default: 10)"
    add("--neighbors", dest="n_neighbors", type=int, default=10, metavar="N", help=description)
    description = "typical queries (default: up to 2,000 vectors, held out of the fit)"
    add("--queries", metavar="FILE", help=description)
    add("-o", "--output", metavar="MODEL", help="save the model, as in model.npz")
    add("--chart", metavar="FILE", help="draw the recall curve (.png, .svg, .pdf or .html)")
    add("--json", action="store_true", help="print the result as JSON")
    add_reader_arguments(parser)
    parser.epilog = f"The exit status is {TARGET_MISSED_STATUS} if no reduction reaches the target."


def run_command(args: argparse.Namespace) -> int:
    """Measure, save and report."""
    from longaxis._compression.compress import compress_table, open_tables
    from longaxis._report.chart import check_chart_path

    table, query_table = open_tables(args.files, args.queries, get_read_options(args))
    tables = [table, query_table] if query_table else [table]
    inputs = [path for opened in tables for path in opened.paths]
    if args.output is not None:
        check_model_path(args.output, inputs)
    if args.chart is not None:
        check_chart_path(args.chart, inputs)
    check_outputs(list(filter(None, [args.output, args.chart])), inputs)
    with show_progress() as progress:
        result = compress_table(
            table, query_table, args.recall, args.metric, args.n_neighbors, progress
        )
    model_path = args.output if result.n_components else None
    if model_path:
        result.model.save(model_path, inputs)
    if args.chart:
        result.chart().save(args.chart, inputs)
    for opened in tables:
        print_notes(opened, columns=opened is table)
    if args.json:
        notes = [note for opened in tables for note in opened.format_notes(format_option)]
        print_json(result.to_dict() | {"model": model_path, "notes": notes})
    else:
        print(result)
        if result.n_components:
            print(f"Saved {escape_text(model_path)}." if model_path else "Add -o MODEL to save it.")
    if args.output and not model_path:
        print_note(f"{args.output} was not written. Lower --recall, or keep all dimensions.")
    return 0 if result.n_components else TARGET_MISSED_STATUS
