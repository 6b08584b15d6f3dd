"""Message catalogs: whole sentences with named fields, in the language of the current context.

A workflow package keeps its translations in ``zh.po``, beside its modules::

    _, ngettext = get_translators("longaxis._walkthrough")

    with use_language("zh"):
        _("Use {option} to exclude {name}.", option=Option("ignore"), name=name)
        ngettext("Keep {count:,} component.", "Keep {count:,} components.", k)

English needs no catalog. Other languages are compiled in memory on first use.
"""

import functools
import gettext
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from longaxis._io.inference.notes import format_keyword
from longaxis._text import quote_text
from longaxis.exceptions import Option, OptionError

if TYPE_CHECKING:
    from longaxis._io.table import Table

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = get_args(Language)

_language: ContextVar[Language] = ContextVar("language", default="en")
_option_formatter: ContextVar[Callable[[Option], str]] = ContextVar("option_formatter")


def validate_language(lang: object) -> Language:
    """Return `lang`, or raise `OptionError` if it is not one of `LANGUAGES`."""
    for language in LANGUAGES:
        if lang == language:
            return language
    raise OptionError(
        t"{Option('lang', lang)} is not a supported language.",
        t"Use {Option('lang', 'en')} or {Option('lang', 'zh')}.",
    )


def get_language() -> Language:
    """Return the language of the current context."""
    return _language.get()


@contextmanager
def use_language(lang: Language) -> Iterator[None]:
    """Translate messages into `lang` within the block. New threads do not inherit it."""
    with _language.set(validate_language(lang)):
        yield


@contextmanager
def use_option_formatter(format_option: Callable[[Option], str]) -> Iterator[None]:
    """Format `Option` fields with `format_option` within the block, instead of as keywords."""
    with _option_formatter.set(format_option):
        yield


@functools.cache
def _load_translations(package: str, language: Language) -> gettext.NullTranslations:
    if language == "en":
        return gettext.NullTranslations()
    from importlib.resources import files

    from babel.messages import mofile, pofile

    compiled = io.BytesIO()
    with (files(package) / f"{language}.po").open("rb") as source:
        mofile.write_mo(compiled, pofile.read_po(source, locale=language, abort_invalid=True))
    compiled.seek(0)
    return gettext.GNUTranslations(compiled)


def _format_message(message: str, fields: Mapping[str, object]) -> str:
    format_option = _option_formatter.get(str)
    options = {name: format_option(v) for name, v in fields.items() if isinstance(v, Option)}
    return message.format_map({**fields, **options})


@dataclass(frozen=True)
class Catalog:
    """The translations of one package. Fields use `str.format` syntax, and may be `Option`s."""

    package: str

    def gettext(self, message: str, /, **fields: object) -> str:
        """Translate `message` and substitute `fields`."""
        translations = _load_translations(self.package, get_language())
        return _format_message(translations.gettext(message), fields)

    def ngettext(self, singular: str, plural: str, count: int, /, **fields: object) -> str:
        """Translate the plural form for `count`, and substitute `fields` and ``{count}``."""
        translations = _load_translations(self.package, get_language())
        message = translations.ngettext(singular, plural, int(count))
        return _format_message(message, {"count": count, **fields})


def get_translators(package: str) -> tuple[Callable[..., str], Callable[..., str]]:
    """Return the `gettext` and `ngettext` of a package. Bind them to ``_`` and ``ngettext``."""
    catalog = Catalog(package)
    return catalog.gettext, catalog.ngettext


def N_(message: str) -> str:
    """Mark a constant for extraction. Translate it where it is used, with ``_(constant)``."""
    return message


_, ngettext = get_translators("longaxis._report")

# A reason that is absent here is shown as given, so a workflow may pass its own, translated.
_EXCLUSION_REASONS = frozenset(
    [
        N_("text"),
        N_("numbers with a unit"),
        N_("ID"),
        N_("row number"),
        N_("date"),
        N_("true or false"),
        N_("categories"),
        N_("axis"),
        N_("survey metadata"),
        N_("empty"),
        N_("nearly empty"),
        N_("constant"),
        N_("vectors"),
        N_("not in the vectors"),
        N_("folder name"),
        N_("ignored"),
        N_("kept"),
        N_("not in the model"),
    ]
)
# The values of `_io.inference.notes.WORD_FIELDS`. The templates are the values of `NoteKind`.
NOTE_WORDS = (
    N_("sum"),
    N_("mean"),
    N_("tabs"),
    N_("semicolons"),
    N_("commas"),
    N_("bars"),
    N_("spaces"),
    N_("full-width commas"),
    N_("full-width spaces"),
)


def format_reader_notes(table: Table) -> list[str]:
    """Return the reader's notes on `table`, in the current language and option format."""
    translate = _load_translations("longaxis._report", get_language()).gettext
    return table.format_notes(_option_formatter.get(format_keyword), translate)


def join_sentences(*sentences: str) -> str:
    """Join the nonempty sentences into a paragraph. Chinese puts no space between them."""
    return ("" if get_language() == "zh" else " ").join(filter(None, sentences))


def join_items(items: Iterable[str]) -> str:
    """Join the items of a list with the language's enumeration comma."""
    return ("、" if get_language() == "zh" else ", ").join(items)


def format_name_list(names: Sequence[object], limit: int = 5) -> str:
    """Quote the first `limit` names and count the others, in the current language."""
    shown = join_items(map(quote_text, names[:limit]))
    if len(names) <= limit:
        return shown
    return _("{names} and {count:,} more", names=shown, count=len(names) - limit)


def translate_exclusion_reason(reason: str) -> str:
    """Translate the reason why a column is not a feature."""
    return _(str(reason)) if reason in _EXCLUSION_REASONS else reason


def describe_exclusions(reasons: Mapping[str, str], dropped_row_count: int = 0) -> str:
    """Describe the excluded columns and the dropped rows. Return "" if there are none."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names_by_reason.setdefault(translate_exclusion_reason(reason), []).append(name)
    columns = join_items(
        _("{names} ({reason})", names=format_name_list(names), reason=reason)
        for reason, names in names_by_reason.items()
    )
    rows = ngettext(
        "Dropped {count:,} row with missing values.",
        "Dropped {count:,} rows with missing values.",
        dropped_row_count,
    )
    return join_sentences(
        _("Excluded {columns}.", columns=columns) if columns else "",
        rows if dropped_row_count else "",
    )
