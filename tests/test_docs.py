"""Every example in the manual runs, and every public name has a docstring and an example."""

import doctest
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import longaxis
from longaxis.exceptions import MissingExtraError

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted((ROOT / "docs").glob("*.md"))]
ALARM_EXIT_CODE = 3

_spec = importlib.util.spec_from_file_location("generate_api", ROOT / "docs" / "generate_api.py")
generate_api = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(generate_api)
DOCSTRINGS = {
    name: generate_api.get_own_docstring(value)
    for name, value in generate_api.collect_entries().items()
}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty directory with the example files, and the `longaxis` command on the path."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def run_commands(script):
    for command in script.replace("\\\n", "").splitlines():
        if shlex.split(command, comments=True):
            process = subprocess.run(command, shell=True, capture_output=True, text=True)
            expected = (0, ALARM_EXIT_CODE) if "monitor" in command else (0,)
            assert process.returncode in expected, (command, process.stderr)


def skip_if_extra_is_missing(error):
    """An optional library may have no build for the newest Python."""
    is_missing = isinstance(error, ModuleNotFoundError) and "longaxis" not in (error.name or "")
    if is_missing or isinstance(error, MissingExtraError):
        pytest.skip(str(error))


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page):
    namespace = {"__name__": "example"}
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for language, code in blocks:
        if language == "python":
            try:
                exec(compile(code, page.name, "exec"), namespace)
            except ImportError as error:
                skip_if_extra_is_missing(error)
                raise
        else:
            run_commands(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_public_names_and_members_have_their_own_docstrings():
    assert [name for name, docstring in DOCSTRINGS.items() if not docstring] == []


def test_inherited_docstring_does_not_count():
    class Subclass(longaxis.PCA):
        def fit(self): ...

    assert generate_api.get_own_docstring(Subclass) == ""
    assert generate_api.get_own_docstring(Subclass.fit) == ""


@pytest.mark.parametrize("name", longaxis.__all__)
def test_public_name_has_an_example(name):
    names = [name]
    if isinstance(value := getattr(longaxis, name), ModuleType):
        names = [f"{name}.{member}" for member in generate_api.get_members(value)]
    assert names
    assert [name for name in names if not re.search(r"^>>> ", DOCSTRINGS[name], re.M)] == []


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("name", [name for name in DOCSTRINGS if ">>>" in DOCSTRINGS[name]])
def test_docstring_example_runs(name):
    test = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {}, name, None, 0)
    runner = doctest.DebugRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    try:
        runner.run(test)
    except doctest.DocTestFailure as failure:
        pytest.fail(f"{failure.example.source}Expected:\n{failure.example.want}Got:\n{failure.got}")
    except doctest.UnexpectedException as failure:
        skip_if_extra_is_missing(error := failure.exc_info[1])
        raise error from None


def test_api_reference_is_current():
    is_current = generate_api.PAGE.read_text("utf-8") == generate_api.render_page()
    assert is_current, "Run: python docs/generate_api.py"
