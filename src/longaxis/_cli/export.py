"""longaxis export: write a saved model for ONNX, faiss or safetensors."""

import argparse

from longaxis._cli.messages import print_note
from longaxis._text import escape_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model from longaxis fit, analyze, compress or PCA.save")
    description = "the file to write, ending in .onnx, .faiss or .safetensors"
    add("-o", "--output", required=True, metavar="FILE", help=description)
    description = "of the input and the output (default: the precision of the fit)"
    add("--dtype", choices=["float32", "float64"], help=description)


def run_command(args: argparse.Namespace) -> int:
    """Write the file and describe it."""
    from longaxis._model.export import export_model
    from longaxis._model.model import load

    model = load(args.model)
    description = export_model(model, args.output, args.dtype, [args.model])
    if model.imputes:
        print_note("The export does not impute missing values: a row with NaN gets NaN scores.")
    print(f"Wrote {escape_text(args.output)}: {description}.")
    return 0
