"""Tables round-trip through each writer, and files appear complete or not at all."""

import codecs
import csv
import errno
import os
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import polars as pl
import pytest

from longaxis._io import xlsx
from longaxis._io.atomic import write_atomically
from longaxis._io.output import write_table, write_tables
from longaxis._io.table import open_table
from longaxis.exceptions import InputError

X = np.random.default_rng(0).normal(size=(30, 2)) * [1e-12, 1e9]
NUMBERS = pl.DataFrame(X, schema=["PC1", "PC2"])
FRAME = pl.DataFrame({"编号": [f"{i:05d}" for i in range(30)]}).hstack(NUMBERS)
SUFFIXES = ["csv", "tsv", "csv.gz", "parquet", "arrow", "xlsx"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip(tmp_path, suffix):
    write_table(tmp_path / f"t.{suffix}", FRAME.iter_slices(7))
    batch = open_table(tmp_path / f"t.{suffix}").read_all(passthrough=True)
    np.testing.assert_array_equal(batch.values, X)
    assert batch.passthrough.equals(FRAME.select("编号"))


def test_npy(tmp_path):
    write_table(tmp_path / "t.npy", NUMBERS.cast(pl.Float32).iter_slices(7))
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), X.astype("f4"), strict=True)
    with pytest.raises(InputError, match="only numbers"):
        write_table(tmp_path / "t.npy", [FRAME])


def test_stdout(capsys):
    write_table("-", FRAME.iter_slices(7))
    assert capsys.readouterr().out == FRAME.write_csv()


def test_only_non_ascii_csv_gets_a_byte_order_mark(tmp_path):
    write_tables({tmp_path / "a.csv": [FRAME, FRAME], tmp_path / "b.csv": [NUMBERS]})
    assert (tmp_path / "a.csv").read_bytes().rfind(codecs.BOM_UTF8) == 0
    assert (tmp_path / "b.csv").read_bytes().startswith(b"PC1")


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("raw_text", [False, True])
def test_formulas_are_escaped_in_csv(tmp_path, dtype, raw_text):
    formulas = ["=1+1", "+SUM(A1)", "-2+a|b", "@Sheet!A1", "-x\n(y)"]
    plain = ["@handle", "-1.5", "+44 20", "a=b", "(-3)"]
    frame = pl.DataFrame({"=h": pl.Series(formulas + plain, dtype=dtype), "-x": -1.0})
    count = write_table(tmp_path / "t.csv", frame.iter_slices(3), raw_text=raw_text)
    with (tmp_path / "t.csv").open(newline="") as file:
        first, second = zip(*csv.reader(file), strict=True)
    prefix = "" if raw_text else "'"
    assert list(first) == [prefix + text for text in ["=h", *formulas]] + plain
    assert (count, second) == (0 if raw_text else 6, ("-x", *["-1.0"] * 10))


@pytest.mark.parametrize("error", [InputError, KeyboardInterrupt, OSError])
@pytest.mark.parametrize("suffix", [*SUFFIXES, "npy"])
def test_failure_in_the_last_shard_changes_nothing(tmp_path, suffix, error):
    def iter_frames():
        yield NUMBERS
        raise error("stop")

    old, new = tmp_path / f"old.{suffix}", tmp_path / f"new.{suffix}"
    old.write_text("earlier")
    with pytest.raises(error, match="stop"):
        write_tables({old: [NUMBERS], new: iter_frames()})
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "earlier")


@pytest.mark.parametrize("suffix", [*SUFFIXES, "npy"])
def test_write_beyond_the_file_size_limit_names_the_path(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(100_000, 2)))
    limits, path = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / f"t.{suffix}"
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_table(path, [frame])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("create_link", [None, os.link, os.symlink])
def test_input_is_never_overwritten(tmp_path, create_link):
    source = target = tmp_path / "in.csv"
    source.write_text("data")
    if create_link:
        create_link(source, target := tmp_path / "link.csv")
    with pytest.raises(InputError, match="also an input"):
        write_table(target, [FRAME], inputs=[source])


@pytest.mark.parametrize(
    ("name", "message"), [("no/t.csv", "no directory"), ("t.doc", "no format")]
)
def test_invalid_output_names(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write_table(tmp_path / name, [FRAME])


def test_permissions_follow_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    with write_atomically(tmp_path / "atomic") as temporary:
        temporary.write_text("x")
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_text_stays_text_in_a_workbook(tmp_path):
    texts = ["=1+1", "{=A1}", "00017", "https://example.org", "<r>&</r>"]
    sheets = {"a/b": xlsx.Sheet(pl.DataFrame({"=x": texts})), "成分矩阵": xlsx.Sheet(FRAME)}
    xlsx.write_xlsx(tmp_path / "t.xlsx", sheets)
    workbook = openpyxl.load_workbook(tmp_path / "t.xlsx")
    assert workbook.sheetnames == ["a b", "成分矩阵"]
    cells = [(cell.value, cell.data_type) for cell in workbook["a b"]["A"]]
    assert cells == [(text, "s") for text in ["=x", *texts]]


def test_workbook_loses_no_value(tmp_path):
    columns = {
        "integer": [7, 2**60 + 1],
        "float": [float("nan"), float("inf")],
        "date": [date(2020, 1, 2), None],
        "decimal": [Decimal("1.50"), None],
        "list": [[1, 2], None],
        "flag": [True, None],
    }
    write_table(tmp_path / "t.xlsx", [pl.DataFrame(columns)])
    assert list(openpyxl.load_workbook(tmp_path / "t.xlsx").active.values)[1:] == [
        (7, None, "2020-01-02", "1.50", "[1, 2]", True),
        (str(2**60 + 1), "inf", None, None, None, None),
    ]


def test_table_that_exceeds_a_sheet_is_rejected(tmp_path):
    with pytest.raises(InputError, match="at most 1,048,575 rows"):
        write_table(tmp_path / "t.xlsx", [pl.DataFrame({"a": np.zeros(2**20)})])
    with pytest.raises(InputError, match='Row 2, column "a"'):
        write_table(tmp_path / "t.xlsx", [pl.DataFrame({"a": ["", "x" * 2**15]})])
