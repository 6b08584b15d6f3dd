"""longaxis fit: compute the principal components of files of any size."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longaxis._cli.common import (
    add_files_argument,
    add_preprocess_argument,
    parse_component_count,
    print_json,
    print_notes,
)
from longaxis._cli.messages import format_option, print_note
from longaxis._cli.progress import show_progress
from longaxis._cli.reader_options import add_reader_arguments, get_read_options
from longaxis._io.atomic import check_outputs
from longaxis._text import escape_text, format_count, format_table
from longaxis.exceptions import InputError

if TYPE_CHECKING:
    from longaxis._io.table import Table
    from longaxis._model.model import Model

SOLVERS = ("auto", "full", "covariance_eigh", "gram", "krylov", "arpack", "randomized")
MAX_LISTED_COMPONENTS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add_files_argument(parser)
    add(
        "-k",
        "--components",
        dest="n_components",
        type=_parse_n_components,
        metavar="K",
        help="a number of components, a fraction of the variance (0.9 or 90%%), or mle "
        "(default: all)",
    )
    add("-o", "--output", metavar="MODEL", help="save the model, as in model.npz")
    add("--scale", action="store_true", help="divide each column by its standard deviation")
    add("--whiten", action="store_true", help="give the scores unit variance")
    add("--no-center", action="store_true", help="do not subtract the column means")
    add("--ddof", type=float, default=1, help="variances are divided by n - DDOF (default: 1)")
    add("--weights", metavar="COL", help="the column of frequency weights")
    description = "reject or impute missing values (default: raise)"
    add("--missing", choices=["raise", "impute"], default="raise", help=description)
    add_preprocess_argument(parser)
    add("--json", action="store_true", help="print the result as JSON")
    add = parser.add_argument_group("computing").add_argument
    solver = {"dest": "svd_solver", "metavar": "NAME", "help": ", ".join(SOLVERS)}
    add("--solver", choices=SOLVERS, default="auto", **solver)  # type: ignore[arg-type]
    add("--tol", type=float, default=0.0, help="a relative error to accept in return for speed")
    add("--device", help="a PyTorch device to stream the rows through, such as cuda")
    add("--scheduler", metavar="ADDRESS", help="distribute the files over a running Dask cluster")
    add_reader_arguments(parser)


def _parse_n_components(text: str) -> int | float | str:
    try:
        return text if text == "mle" else parse_component_count(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error} Omit -k to keep every component.") from None


def run_command(args: argparse.Namespace) -> int:
    """Fit, save and report."""
    from longaxis._core.options import FitOptions
    from longaxis._model.fitting import fit_table, open_training_table

    names = "n_components", "whiten", "svd_solver", "tol", "scale", "ddof", "missing", "device"
    keywords = {name: getattr(args, name) for name in names}
    options = FitOptions(center=not args.no_center, **keywords).validate()
    table = open_training_table(args.files, get_read_options(args), args.weights, args.scheduler)
    if args.output is not None:
        check_model_path(args.output, table.paths)
    with show_progress() as progress:
        model = fit_table(
            table,
            options,
            weights=args.weights,
            preprocess=args.preprocess,
            scheduler=args.scheduler,
            calibrate=bool(args.output),
            progress=progress,
        )
    if args.output:
        model.save(args.output, table.paths)
    print_notes(table)
    if args.output and model.limits is None:
        print_note("A weighted fit has no control limits, so longaxis monitor cannot use it.")
    if not model.result.total_variance:
        print_note("Warning: Every column is constant, so the components are arbitrary.")
    if args.json:
        print_json(_encode_result(model, table, args))
    else:
        print(_format_summary(model, args))
    return 0


def check_model_path(path: str, inputs: list[str]) -> None:
    """Reject a name for a model file that belongs to an input, a table or an export."""
    from longaxis._io.readers.formats import reject_table_suffix
    from longaxis._model.export import FORMATS

    check_outputs([path], inputs)
    reject_table_suffix(path, "model.npz")
    if (suffix := Path(path).suffix.lower()) in FORMATS:
        remedy = "Save model.npz, and pass it to longaxis export."
        raise InputError(f"this command does not write {suffix}.", remedy, location=path)


def _encode_result(model: Model, table: Table, args: argparse.Namespace) -> dict[str, Any]:
    from longaxis._io.model_file import PLAN_KEYS, encode_record

    return {
        "n_samples": model.n_samples,
        "features": table.features,
        "n_components": model.n_components,
        "explained_variance": model.explained_variance,
        "explained_variance_ratio": model.explained_variance_ratio,
        "singular_values": model.singular_values,
        "total_variance": model.result.total_variance,
        "centered": not args.no_center,
        "scaled": args.scale,
        "whitened": args.whiten,
        "imputed": model.result.imputation_model is not None,
        "preprocess": model.preprocess,
        "plan": encode_record(model.result.plan, PLAN_KEYS),
        "model": args.output,
        "left_out": table.excluded,
        "notes": table.format_notes(format_option),
    }


def _format_summary(model: Model, args: argparse.Namespace) -> str:
    details = [f"preprocessed by {' then '.join(model.preprocess)}"] if model.preprocess else []
    if args.scale:
        details.append("standardized")
    elif not model.preprocess:
        details.append("in their own units (--scale standardizes)")
    details += ["not centered"] * args.no_center + ["weighted"] * bool(args.weights)
    rows = format_count(model.n_samples, "row")
    imputed = "\nMissing values were imputed, and any row with no values was dropped."
    imputed *= model.result.imputation_model is not None
    components = format_count(model.n_components, "component") + ", whitened" * args.whiten
    saved = f"Saved {escape_text(args.output)}." if args.output else "Add -o MODEL to save it."
    return (
        f"Fitted {rows} of {format_count(model.n_features, 'column')}, {', '.join(details)}."
        f"{imputed}\n\n"
        f"Kept {components}: {model.explained_variance_ratio.sum():.2%} of the variance.\n"
        f"{_format_variance_table(model)}\n\n{saved}"
    )


def _format_variance_table(model: Model) -> str:
    ratios = model.explained_variance_ratio
    variances = model.explained_variance * model.result.resolved
    columns = model.component_names, variances, ratios, ratios.cumsum()
    rows = [
        [name, f"{variance:,.6g}", f"{ratio:.2%}", f"{cumulative:.2%}"]
        for name, variance, ratio, cumulative in zip(*columns, strict=True)
    ]
    if len(rows) > MAX_LISTED_COMPONENTS:
        rows[MAX_LISTED_COMPONENTS - 10 : -3] = [["..."]]
    return format_table([["", "variance", "share", "cumulative"], *rows], indent="  ")
