"""Errors, warnings and notes on stderr, with each option written as a flag of the command."""

import argparse
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from longaxis._report.messages import get_translators, use_option_formatter
from longaxis._text import escape_text
from longaxis.exceptions import AccuracyWarning, Option, Text, format_text

_, ngettext = get_translators("longaxis._model")

# Keywords of the estimators that the workflows and their commands name differently.
_SYNONYMS = {"n_components": "k", "sample_weight": "weights"}
_parser: ContextVar[argparse.ArgumentParser | None] = ContextVar("parser", default=None)


@contextmanager
def use_parser(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Look up flags in `parser`, and print each distinct warning as a note."""
    messages: set[str] = set()

    def show_warning(warning: Warning | str, *details: object) -> None:
        if (message := _format_exception(warning)) not in messages:
            messages.add(message)
            print_warning(message)

    with _parser.set(parser), use_option_formatter(format_option), warnings.catch_warnings():
        warnings.simplefilter("always", AccuracyWarning)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def format_option(option: Option) -> str:
    """Write `option` as a flag of the running command, or as a keyword if it has no such flag."""
    parser = _parser.get()
    actions = [action for action in (parser._actions if parser else ()) if action.option_strings]
    name, value = option.name, option.value
    spelling = name.replace("_", "-")
    flags = {flag: action for action in actions for flag in action.option_strings}
    if f"--no-{spelling}" in flags and value is False:
        return f"--no-{spelling}"
    matches = (action for action in actions if action.dest in (name, _SYNONYMS.get(name)))
    action = next(matches, None) or flags.get(f"--{spelling}")
    if action is None:
        # Messages refer every command to --mixed of analyze, and to a model's --preprocess.
        if not parser or name not in ("mixed", "preprocess"):
            return str(option)
        return f"--{name}" + (f" {_format_value(value)}" if isinstance(value, str) else "")
    flag = action.option_strings[0]
    if value is ...:
        return flag
    if action.nargs == 0:
        return flag if value == action.const else f"no {flag}"
    values = value if isinstance(value, list | tuple) else [value]
    return " ".join(f"{flag} {_format_value(item)}" for item in values)


def _format_value(value: object) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return text if text.isalnum() else shlex.quote(text)


def format_for_cli(text: Text) -> str:
    """Join the parts of `text`, writing its options as flags."""
    return format_text(text, format_option)


def print_note(text: Text) -> None:
    """Print one line on stderr."""
    print(escape_text(format_for_cli(text)), file=sys.stderr)


def print_warning(message: str) -> None:
    """Print a warning on stderr, in the current language."""
    print_note(_("Warning: {message}", message=message))


def print_error(error: Exception) -> None:
    """Print `error` as one line on stderr."""
    message = _format_exception(error) or "The machine ran out of memory."
    print("longaxis:", *map(escape_text, message.split("\n")), file=sys.stderr)


def _format_exception(error: Exception | str) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    # A subclass that overrides __str__ has no options in its message.
    if hasattr(error, "format_message") and error.format_message() == str(error):
        return str(error.format_message(format_option))
    return str(error)
