"""Message catalogs: completeness, fields, plural forms and options."""

import ast
import importlib
import io
import string
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from babel.messages import extract, pofile
from babel.messages.catalog import Catalog

import longaxis
from longaxis import InputError
from longaxis._io.inference.notes import NoteKind
from longaxis._io.table import ExclusionReason
from longaxis._report import messages
from longaxis._report.messages import describe_exclusions, use_language, use_option_formatter
from longaxis.exceptions import Option

PACKAGE_DIRECTORY = Path(longaxis.__file__).parent
KEYWORDS = {"_": None, "N_": None, "ngettext": (1, 2)}


def iter_python_messages(path):
    """Yield the message of each translation call, and reject those that cannot be extracted."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in KEYWORDS and node.args:
            forms = node.args[: 2 if node.func.id == "ngettext" else 1]
            assert not any(
                isinstance(form, ast.JoinedStr | ast.BinOp | ast.IfExp) for form in forms
            ), f"{path}:{node.lineno}: pass one literal sentence, with its values as fields"
            if all(isinstance(form, ast.Constant) for form in forms):
                yield forms[0].value if len(forms) == 1 else tuple(form.value for form in forms)


def extract_messages():
    """Map each package that has a catalog to the messages that are looked up in it."""
    extracted = defaultdict(dict, {"longaxis._report": dict.fromkeys(map(str, NoteKind))})
    for path in sorted(PACKAGE_DIRECTORY.rglob("*")):
        parts = ["longaxis", *path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts]
        package = ".".join(parts[:2])
        if path.suffix == ".py" and (found := list(iter_python_messages(path))):
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            translate = getattr(module, "_", None) or getattr(module, "ngettext", None)
            package = translate.__self__.package if translate else package
        elif path.suffix == ".html":
            entries = extract.extract_from_file("jinja2.ext:babel_extract", path, KEYWORDS)
            found = [entry[1] for entry in entries]
        else:
            continue
        if found:
            extracted[package] |= dict.fromkeys(found)
    return extracted


def get_field_names(message):
    return {name for _, name, _, _ in string.Formatter().parse(message) if name is not None}


def format_entries(message_ids):
    catalog, output = Catalog("zh"), io.BytesIO()
    for message_id in message_ids:
        catalog.add(message_id)
    pofile.write_po(output, catalog, width=0, omit_header=True)
    return output.getvalue().decode()


EXTRACTED = extract_messages()


@pytest.mark.parametrize("package", EXTRACTED)
def test_every_message_has_a_chinese_translation_with_the_same_fields(package):
    with (PACKAGE_DIRECTORY / package.partition(".")[2] / "zh.po").open("rb") as file:
        catalog = pofile.read_po(file, locale="zh", abort_invalid=True)
    translations = {
        entry.id: entry.string[0] if entry.pluralizable else entry.string
        for entry in catalog
        if entry.id and not entry.fuzzy
    }
    missing = [message for message in EXTRACTED[package] if not translations.get(message)]
    assert not missing, f"Add to the zh.po of {package}:\n\n{format_entries(missing)}"
    assert [message for message in translations if message not in EXTRACTED[package]] == []
    for message, translation in translations.items():
        forms = message if isinstance(message, tuple) else (message,)
        fields = set().union(*map(get_field_names, forms))
        assert get_field_names(translation) == fields, message
        assert all(map(str.isidentifier, fields)), message


def test_plural_forms_follow_the_language():
    assert describe_exclusions({}, 1) == "Dropped 1 row with missing values."
    with use_language("zh"):
        assert describe_exclusions({"{a}": "text"}, 1200) == (
            '未纳入分析的列："{a}"（文本）。已剔除 1,200 个含缺失值的样本。'
        )
    assert describe_exclusions({}, 1200) == "Dropped 1,200 rows with missing values."


def test_every_exclusion_reason_is_translated():
    with use_language("zh"):
        assert [r for r in ExclusionReason if messages.translate_exclusion_reason(r) == r] == []


def test_reader_notes_follow_the_language(tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n1,5;2,5\n2,5;7,5\n4,5;3,5\n")
    assert "decimal commas (decimal=" in longaxis.steps(tmp_path / "t.csv").notes[0]
    assert "逗号表示小数点" in longaxis.steps(tmp_path / "t.csv", lang="zh").notes[0]


def test_options_are_keywords_unless_a_formatter_is_set():
    option = Option("missing", "drop")
    assert messages._("Use {option}.", option=option) == 'Use missing="drop".'
    with use_option_formatter(lambda option: f"--{option.name} {option.value}"):
        assert messages._("Use {option}.", option=option) == "Use --missing drop."


def test_an_unsupported_language_is_rejected():
    with pytest.raises(InputError, match=r'lang="fr".*lang="zh"'), use_language("fr"):
        pass


def test_english_does_not_import_babel():
    script = (
        "import sys; from longaxis._report.messages import describe_exclusions; "
        "describe_exclusions({'a': 'text'}, 2); assert 'babel' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
