"""The command line. Each command is a module of this package, imported only when it runs."""

import argparse
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from longaxis._cli.messages import print_error, use_parser
from longaxis.exceptions import InputError, MissingExtraError

COMMANDS = {
    "analyze": "explain a table: components, their meaning, outliers and a report",
    "fit": "compute the principal components of files of any size",
    "transform": "project files onto the components of a saved model",
    "monitor": "flag new rows that do not fit a saved model",
    "evaluate": "measure whether PCA helps a classifier or a regression",
    "compress": "find the fewest dimensions that keep search results",
    "steps": "show the whole calculation on a small table",
    "export": "write a saved model for ONNX, faiss or safetensors",
}
ERROR_STATUS = 2
# Below this order, importing SciPy takes longer than its partial eigensolver saves in one fit.
MIN_PARTIAL_EIGH_ORDER = 400
TERMINATION_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGBREAK")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    _prepare_streams()
    try:
        with _exit_on_termination_signals():
            return _run_command(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    finally:
        _discard_unwritable_output()


def _run_command(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="longaxis",
        description="Principal component analysis of tables and vectors.",
        epilog="Run 'longaxis COMMAND --help' for a command's options.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.set_defaults(argv=argv, parser=parser)
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    selected_name = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        if name == selected_name:
            module = importlib.import_module(f"longaxis._cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(parser=subparser)
    args = parser.parse_args(argv)
    if args.command is None and not args.version:
        parser.print_help(sys.stderr)
        return ERROR_STATUS
    with use_parser(args.parser):
        try:
            status = _print_version() if args.version else _run_module(module, args)
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            raise
        except (InputError, MissingExtraError, OSError, MemoryError) as error:
            with suppress(OSError):
                print_error(error)
            return ERROR_STATUS


def _run_module(module: ModuleType, args: argparse.Namespace) -> int:
    from longaxis._backends.config import ExecutionConfig, use_config

    with use_config(ExecutionConfig(min_partial_eigh_order=MIN_PARTIAL_EIGH_ORDER)):
        return int(module.run_command(args))


def _print_version() -> int:
    from longaxis import __version__

    print("longaxis", __version__)
    return 0


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        # A stream is None if the process was started without its file descriptor.
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    stdout = sys.__stdout__
    if stdout and stdout is sys.stdout and isinstance(stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED, a partial write to a full disk would raise no error.
        sys.stdout = open(stdout.fileno(), "w", 1, stdout.encoding, closefd=False)  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _discard_unwritable_output() -> None:
    """Redirect a failed stream to the null device, or Python's final flush exits with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError), Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())


@contextmanager
def _exit_on_termination_signals() -> Iterator[None]:
    """Raise SystemExit on a termination signal, so that partial output is removed."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name, None) for name in TERMINATION_SIGNALS):
            # A signal that the parent process ignores, as nohup does, stays ignored.
            if number and signal.getsignal(number) == signal.SIG_DFL:
                previous_handlers[number] = signal.signal(number, lambda n, _: sys.exit(128 + n))
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
