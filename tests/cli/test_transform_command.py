"""longaxis transform."""

import io
import json
import signal
import subprocess
import sys
import time
from datetime import date, datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from cli_helpers import FRAME, X, compute_svd_scores

from longaxis import PCA, load

SCORES = compute_svd_scores(X, 2)
READERS = {
    "csv": lambda path: pl.read_csv(path, schema_overrides={"id": pl.String}),
    "parquet": pl.read_parquet,
    "xlsx": lambda path: pl.read_excel(path, engine="openpyxl"),
}


@pytest.fixture(autouse=True)
def model(run_cli):
    run_cli("fit data.csv -k 2 -o m.npz")


def assert_scored(frame):
    assert frame.select("id", "note").equals(FRAME.select("id", "note"))
    np.testing.assert_allclose(frame.select("PC1", "PC2").to_numpy(), SCORES, atol=1e-10)


@pytest.mark.parametrize("kind", READERS)
def test_ids_and_text_are_passed_through(run_cli, kind):
    assert run_cli(f"transform m.npz parts -o s.{kind} --raw-text --json").json["n_samples"] == 300
    assert_scored(READERS[kind](f"s.{kind}"))


def test_unscored_row_of_a_single_output_column_is_not_a_blank_line(run_cli):
    Path("new.csv").write_text("price,width,height,depth\n1,2,3,4\n,,,\n4,3,2,2\n")
    run_cli("transform m.npz new.csv --output-column v -o s.csv")
    assert pd.read_csv("s.csv")["v"].isna().tolist() == [False, True, False]


def test_error_names_the_models_step_as_a_flag(run_cli):
    Path("new.csv").write_text("a,b\n1.5,2.5\n3.5,9.5\n4.5,1.5\n")
    run_cli("fit new.csv --preprocess log -o log.npz")
    Path("new.csv").write_text("a,b\n1.5,2.5\n-3.5,9.5\n")
    assert "--preprocess log requires" in run_cli("transform log.npz new.csv", status=2).err


def test_columns_are_matched_by_name_and_stdout_is_the_default(run_cli):
    FRAME.select(reversed(FRAME.columns)).with_columns(PC1=7).write_csv("new.csv")
    frame = READERS["csv"](io.StringIO(run_cli("transform m.npz new.csv --raw-text").out))
    assert frame["PC1"].unique().to_list() == [7]
    assert_scored(frame.with_columns(PC1="PC1 (2)"))
    FRAME.drop("width").write_csv("new.csv")
    assert 'no column "width"' in run_cli("transform m.npz new.csv", status=2).err


def test_a_directory_gets_a_file_for_each_shard(run_cli):
    Path("parts/z").mkdir()
    Path("parts/part-2.csv").rename("parts/z/part-0.csv")
    run_cli("transform m.npz parts -o out/ --format parquet")
    names = ["part-0", "part-1", "z/part-0"]
    assert_scored(pl.concat(pl.read_parquet(f"out/{name}.parquet") for name in names))
    assert "also an input" in run_cli("transform m.npz parts -o parts", status=2).err


def test_one_shard_in_cents_is_reported(run_cli):
    assert run_cli("transform m.npz parts -o s.csv --json").json["far_columns"] == []
    FRAME[100:130].with_columns(pl.col("price") * 100).write_csv("parts/part-1.csv")
    result = run_cli("transform m.npz parts -o s.csv --json")
    assert [(c["column"], c["share"]) for c in result.json["far_columns"]] == [("price", 1)]
    assert 'part-1.csv, column "price": 100%' in result.err


def test_missing_values_are_imputed_only_on_request(run_cli):
    Path("new.csv").write_text("price,width,height,depth\n41,0.1,3,0.2\n40,0.5,2,\n")
    assert "--missing impute" in run_cli("transform m.npz new.csv", status=2).err
    result = run_cli("transform m.npz new.csv --missing impute")
    assert "Imputed 1 missing value" in result.err
    assert np.isfinite(pl.read_csv(io.StringIO(result.out)).to_numpy()).all()


@pytest.mark.parametrize("output", ["s.csv", "old/", "new/deep/"])
def test_a_bad_last_shard_changes_nothing(run_cli, output):
    def read_all_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("old").mkdir()
    for name in ("s.csv", "old/part-0.csv"):
        Path(name).write_text("earlier")
    with Path("parts/part-2.csv").open("a") as file:
        file.write("00300,x,1,2,inf,4\n")
    before = read_all_files()
    assert "part-2.csv, row 101" in run_cli(f"transform m.npz parts -o {output}", status=2).err
    assert read_all_files() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_kill_in_the_middle_leaves_the_earlier_file(name):
    Path("s.csv").write_text("earlier")
    command = [sys.executable, "-m", "longaxis", "transform", "m.npz", "-", "-o", "s.csv"]
    rows = FRAME.write_csv(include_header=False).encode() * 20
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(FRAME.write_csv().encode())
        deadline = time.monotonic() + 120
        while not any(path.stat().st_size for path in Path().glob(".partial-*")):
            assert time.monotonic() < deadline
            process.stdin.write(rows)
        process.send_signal(getattr(signal, name))
    assert process.returncode
    assert Path("s.csv").read_text() == "earlier"
    assert name == "SIGKILL" or not list(Path().glob(".partial-*"))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pl.Series([1], dtype=pl.Int32), [2**60 + 1], [1, 2**60 + 1]),
        (pl.Series([9], dtype=pl.Int32), [9.99], [9, 9.99]),
        ([0.5], [2**60 + 1], ["0.5", str(2**60 + 1)]),
        ([7], ["008"], ["7", "008"]),
        ([None], ["b"], [None, "b"]),
        (
            [date(2020, 1, 2)],
            [datetime(2020, 1, 2, 3)],
            ["2020-01-02", "2020-01-02 03:00:00.000000"],
        ),
    ],
)
def test_shards_whose_labels_differ_in_type_lose_nothing(run_cli, first, second, expected):
    for language, labels in (("de", first), ("en", second)):
        Path(f"t/lang={language}").mkdir(parents=True)
        FRAME[:1, 2:].with_columns(label=pl.Series(labels)).write_parquet(f"t/lang={language}/0.pq")
    run_cli("transform m.npz t -o out.parquet")
    actual = pl.read_parquet("out.parquet")
    assert (actual["label"].to_list(), actual["lang"].to_list()) == (expected, ["de", "en"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_unbuffered_output_that_is_cut_short_is_an_error(run_cli):
    run_cli("fit data.csv -k 2 -o m.npz")
    line = f"ulimit -f 1; '{sys.executable}' -Bu -m longaxis transform m.npz data.csv > out.csv"
    done = subprocess.run(["sh", "-c", line], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "longaxis: File too large.\n")


def test_formulas_are_escaped_and_counted(run_cli):
    result = run_cli("transform m.npz data.csv -o s.csv --json")
    assert pl.read_csv("s.csv")["note"].unique().to_list() == ["'=1+1"]
    assert result.json["n_escaped"] == 300
    assert "300 text cells" in result.err and "--raw-text" in result.err


@pytest.mark.parametrize("flags", ["", "--missing impute"])
@pytest.mark.parametrize("columns", [slice(None), slice(2, None)])
def test_every_record_has_an_output_row(run_cli, flags, columns):
    is_empty = pl.Series(np.isin(np.arange(300), [0, 10, 11, 299]))
    FRAME[:, columns].with_columns(pl.when(~is_empty).then(pl.col(pl.Float64))).write_csv("new.csv")
    result = run_cli(f"transform m.npz new.csv -o s.csv --json {flags}").json
    assert (result["n_samples"], result["n_unscored"], result["n_imputed"]) == (300, 4, 0)
    scores = pl.read_csv("s.csv").select("PC1", "PC2")
    assert scores["PC1"].is_null().equals(is_empty)
    np.testing.assert_allclose(scores.drop_nulls(), SCORES[~is_empty.to_numpy()], atol=1e-10)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "xlsx", "npy"])
def test_output_column_holds_one_vector_per_row(run_cli, suffix):
    run_cli(f"transform m.npz parts -o s.{suffix} --output-column vector")
    if suffix == "npy":
        actual = np.load("s.npy")
    else:
        frame = (READERS | {"arrow": pl.read_ipc})[suffix](f"s.{suffix}")
        assert frame.columns == ["id", "note", "vector"]
        actual = [json.loads(v) if isinstance(v, str) else v for v in frame["vector"].to_list()]
    np.testing.assert_allclose(actual, SCORES, atol=1e-10)


def test_python_writes_the_same_file(run_cli):
    expected = run_cli("transform m.npz parts -o s.csv --json").json
    content = Path("s.csv").read_bytes()
    assert load("m.npz").write_scores("parts", "s.csv") == expected
    assert Path("s.csv").read_bytes() == content


def test_a_model_of_fractions_refuses_a_workbook_of_percentages(run_cli):
    frame = FRAME[:, 2:].with_columns(pl.col("price") / 100)
    PCA(2).fit(frame).save("fractions.npz")
    workbook = openpyxl.Workbook()
    for row in [frame.columns, *frame.rows()]:
        workbook.active.append(row)
    for cell in workbook.active["A"][1:]:
        cell.number_format = "0%"
    workbook.save("t.xlsx")
    error = run_cli("transform fractions.npz t.xlsx", status=2).err
    assert 'column "price"' in error and "percent format" in error
    np.testing.assert_allclose(load("m.npz").transform("t.xlsx"), SCORES, atol=1e-9)
