"""What every command gets from `main`: messages, exit codes and clean stops."""

import argparse
import json
import os
import signal
import subprocess
import sys
import types

import numpy as np
import pytest

from longaxis._cli import common, fit, main, messages, reader_options
from longaxis._io.table import ReadOptions, open_table
from longaxis.exceptions import InputError, Option

INFINITE_WRITER = """
import itertools, sys, types
import polars as pl
from longaxis._cli import main
from longaxis._io.output import write_table

def frames():
    for i in itertools.count():
        if i == 3:
            print("北京", flush=True)
        yield pl.DataFrame({"a": [0.5] * 100})

sys.modules["longaxis._cli.fit"] = types.SimpleNamespace(
    add_arguments=lambda parser: None, run_command=lambda args: write_table(sys.argv[1], frames())
)
sys.exit(main(["fit"]))
"""


def start_infinite_writer(output):
    return subprocess.Popen(
        [sys.executable, "-c", INFINITE_WRITER, output],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(option):
    code = (
        f"import sys; from longaxis._cli import main; assert main(['{option}']) == 0;"
        "assert not {'numpy', 'polars'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert b"longaxis" in result.stdout


@pytest.mark.parametrize("error", [InputError("bad \x1b cell"), OSError(28, "Disk full", "o.csv")])
def test_an_error_exits_2_with_one_line(monkeypatch, capsys, error):
    def run_command(args):
        raise error

    command = types.SimpleNamespace(add_arguments=lambda parser: None, run_command=run_command)
    monkeypatch.setitem(sys.modules, "longaxis._cli.fit", command)
    assert main(["fit"]) == 2
    assert capsys.readouterr().err in (
        "longaxis: bad \\x1b cell\n",
        "longaxis: o.csv: Disk full.\n",
    )


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_quietly_and_leaves_no_file(tmp_path, name, signal_name):
    number = getattr(signal, signal_name)
    (tmp_path := tmp_path / "output").mkdir()
    with start_infinite_writer(tmp_path / name) as process:
        try:
            assert process.stdout.readline() == b"\\u5317\\u4eac\n"
            process.send_signal(number)
            assert process.communicate(timeout=30) == (b"", b"")
        finally:
            process.kill()
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [])


@pytest.mark.skipif(os.name == "nt", reason="POSIX pipes")
def test_a_closed_pipe_stops_quietly():
    with start_infinite_writer("-") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_reader_arguments_and_notes(tmp_path, capsys):
    parser = argparse.ArgumentParser()
    reader_options.add_reader_arguments(parser)
    assert reader_options.get_read_options(parser.parse_args([])) == ReadOptions()
    options = reader_options.get_read_options(
        parser.parse_args(["--ignore", "c", "--separator", "tab"])
    )
    (tmp_path / "t.txt").write_text("name\ta\tb\tc\nx\t1,5\t2\t3\n")
    with messages.use_parser(parser):
        common.print_notes(open_table(tmp_path / "t.txt", options))
    note, exclusions = capsys.readouterr().err.splitlines()
    assert "decimal comma" in note and "--decimal" in note
    assert '"name" (text)' in exclusions and '"c" (ignored)' in exclusions


def test_json_is_strict(capsys):
    common.print_json({"a": np.array([1.5, np.nan]), "n": np.int64(3), "b": (np.float32("inf"),)})
    assert json.loads(capsys.readouterr().out) == {"a": [1.5, None], "n": 3, "b": [None]}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("n_components", 4), "-k 4"),
        (Option("svd_solver", "auto"), "--solver auto"),
        (Option("ddof", 3.0), "--ddof 3"),
        (Option("scale", True), "--scale"),
        (Option("center", False), "--no-center"),
        (Option("sample_weight"), "--weights"),
        (Option("empty", -200), "--empty -200"),
        (Option("ignore", ["a", "b c"]), "--ignore a --ignore 'b c'"),
        (Option("n_oversamples", 5), "n_oversamples=5"),
    ],
)
def test_an_option_is_written_as_the_flag_of_the_command(option, expected):
    fit.add_arguments(parser := argparse.ArgumentParser())
    with messages.use_parser(parser):
        assert messages.format_for_cli(("ddof=1 ", option)) == f"ddof=1 {expected}"
