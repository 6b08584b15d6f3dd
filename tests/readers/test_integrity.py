"""No row or value is lost, altered or mixed with another version of the file."""

import bz2
import decimal
import lzma
import os
import pickle
import sqlite3
import threading
import uuid
import zipfile
from compression import zstd
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from longaxis._io.table import ReaderConfig, ReadOptions, open_table, to_table
from longaxis.exceptions import InputError

X = np.random.default_rng(0).normal(10, 1, (3000, 3)).round(3)
FRAME = pd.DataFrame(X, columns=list("abc"))
CONFIG = ReaderConfig(batch_bytes=2**12, head_bytes=2**15, prefetch_bytes=2**13, thread_count=3)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        *(("utf-8", names) for names in ("✓,✗", "é,b", "良,°C")),
        *(("cp1252", names) for names in ("Größe,Länge", "año,niño", "Temp °C,b", "Ação,Preço")),
        ("cp1250", "výška,věk"),
        ("cp1251", "Цена,расход"),
        ("cp1253", "ύψος,βάρος"),
        ("cp1254", "ağırlık,yaş"),
        ("gbk", "身高,体重"),
        ("big5", "地區,面積"),
        ("cp932", "身長,体重"),
        ("cp949", "키,몸무게"),
        *((encoding, "a,é") for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
)
@pytest.mark.parametrize("row_count", [3, 3000])
def test_encoding_is_detected(read, encoding, names, row_count):
    content = f"{names}\n" + FRAME.iloc[:row_count, :2].to_csv(index=False, header=False)
    table = read(content.encode(encoding))
    assert table.features == names.split(",")
    assert bool(table.notes) == (encoding != "utf-8")


@pytest.mark.parametrize("module", [bz2, lzma, zstd])
def test_compressed_text(read, module):
    content = module.compress(FRAME.to_csv(index=False).encode())
    np.testing.assert_array_equal(read(content).read_all().values, X)
    with pytest.raises(InputError, match="truncated"):
        read(content[:-50]).read_all()


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("rows", [(10, 11), (10, 60), (2500, 2520), (10,)])
def test_ditto_marks_do_not_merge_rows(read, separator, position, rows):
    frame = FRAME.copy()
    frame.insert(position, "name", ["DITTO" if i in rows else f"item {i}" for i in range(3000)])
    content = frame.to_csv(sep=separator, index=False).replace("DITTO", '"')
    with pytest.raises(InputError, match=f"line {rows[0] + 2}: a quotation mark"):
        read(content).read_all()


@pytest.mark.parametrize("text", ["x^2", "one, two, three, 4\nfive, six, 7, eight", '5" tall'])
def test_unusual_text_cell_keeps_all_rows(read, text):
    frame = FRAME.copy()
    frame.insert(0, "term", text)
    np.testing.assert_array_equal(read(frame.to_csv(index=False)).read_all().values, X)


@pytest.mark.parametrize("row", [4, 15_000])
@pytest.mark.parametrize("separator", [",", ";"])
def test_two_answers_in_one_cell_raise(read, row, separator):
    answers = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (row + 20, 3)).astype(str))
    answers.iloc[row - 1, 1] = "2,3"
    content = answers.to_csv(sep=separator, index=False, header=list("abc"))
    with pytest.raises(InputError, match=rf'row {row} .*"2,3" among integers'):
        read(content).read_all()
    assert read(content, decimal=",").read_all().values[row - 1, 1] == 2.3


def test_mixed_currencies_raise(read):
    assert read("a,b\n$1,€2\n$4,€3\n").read_all().values.tolist() == [[1, 2], [4, 3]]
    with pytest.raises(InputError, match=r'row 3 .*"€7" is in another currency'):
        read("a,b\n$1,2\n4,3\n€7,5\n").read_all()


@pytest.mark.parametrize("empty_rows", [[0], [10, 11, 1500], [2998, 2999]])
@pytest.mark.parametrize("options", [{}, {"header": False}, {"sep": "\t"}, {"quoting": 1}])
def test_records_without_values_are_kept_on_request(read, empty_rows, options):
    frame = FRAME.copy()
    frame.iloc[empty_rows] = np.nan
    content = frame.to_csv(index=False, **options) + "\n\n"
    np.testing.assert_array_equal(read(content, keep_empty_rows=True).read_all().values, frame)
    np.testing.assert_array_equal(read(content).read_all().values, frame.dropna())


def test_padding_above_footer_is_not_a_record(read):
    table = read("n,a,b\np,1,2\nq,3,5\n,,\nSource: survey,,\n,,\n", keep_empty_rows=True)
    assert table.read_all().values.tolist() == [[1, 2], [3, 5]]


def test_last_record_with_long_label_is_not_a_footnote(read):
    rows = [f"pump {i} in the north hall,{cells}" for i, cells in enumerate(["1,2", "3,5", ","])]
    assert len(read("\n".join(["n,a,b", *rows]), keep_empty_rows=True).read_all().values) == 3


def test_kept_column_has_the_rows_of_the_features(read):
    rows = [[i % 3, a, b] for i, (a, b, _) in enumerate(X.tolist())]
    lines = [",".join(map(str, row)) for row in [*rows, np.sum(rows, axis=0)]]
    table = read("\n".join(["w,a,b", *lines]), keep=["w"])
    weights = np.concatenate([batch.values for batch in table.iter_column_batches("w")])
    assert weights.tolist() == [row[0] for row in rows]


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "npy": lambda frame, path: np.save(path, frame.to_numpy()),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=100),
    "arrow": lambda frame, path: frame.to_feather(path, chunksize=100),
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("change", ["rewrite", "truncate", "delete"])
def test_file_changed_during_read_raises(tmp_path, suffix, change):
    path, frame = tmp_path / f"t.{suffix}", pd.concat([FRAME] * 4, ignore_index=True)
    WRITERS[suffix](frame, path)
    batches = open_table(path, config=replace(CONFIG, batch_bytes=2**15)).iter_batches()
    next(batches)
    if change == "rewrite":
        WRITERS[suffix](frame[::-1].reset_index(drop=True), path)
    elif change == "truncate":
        os.truncate(path, path.stat().st_size // 2)
    else:
        path.unlink()
    with pytest.raises(InputError, match="changed while it was being read"):
        list(batches)


@pytest.mark.parametrize("shard_count", [1, 7])
def test_concurrent_decoding_keeps_order_and_stops_threads(tmp_path, shard_count):
    for index, rows in enumerate(np.array_split(X, shard_count)):
        pl.DataFrame({"v": rows}).write_parquet(tmp_path / f"{index}.parquet", row_group_size=150)
    table = open_table(tmp_path, config=CONFIG)
    np.testing.assert_array_equal(table.read_all().values, X)
    batches = table.iter_batches()
    next(batches)
    batches.close()
    assert not any(thread.name == "longaxis-read" for thread in threading.enumerate())


def test_parquet_page_checksum_is_verified(tmp_path):
    path = tmp_path / "t.parquet"
    FRAME.to_parquet(path, compression=None, use_dictionary=False, write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        open_table(path).read_all()


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_transactional_table_raises(tmp_path, log, name):
    for path in (tmp_path / "t" / log, tmp_path / "t/data/0.parquet"):
        path.parent.mkdir(parents=True)
        path.touch()
    FRAME.to_parquet(path)
    for source in ("", "t", "t/data", "t/data/*.parquet"):
        with pytest.raises(InputError, match=name):
            open_table(tmp_path / source)
    assert name in open_table(path).notes[0]


PERIODS = {f: pd.period_range("2020-01", periods=3, freq=f) for f in ("M", "Q", "Y", "D")}
ARROW_COLUMNS = {
    **{f"period {f}": (pa.array(periods), str(periods[0])) for f, periods in PERIODS.items()},
    "offset": (pa.array(pd.to_datetime(["2024-01-01T10:00+05:30"] * 3)), "2024-01-01 04:30:00"),
    "uuid": (pa.array([uuid.UUID(int=7).bytes] * 3, pa.uuid()), str(uuid.UUID(int=7))),
    "interval": (pa.array(pd.interval_range(0, 3)), "{'left': 0, 'right': 1}"),
    "json": (pa.array(["{}"] * 3, pa.json_()), "{}"),
    "long ID": (pa.array([10**50 + i for i in range(3)], pa.decimal256(60)), str(10**50)),
}


@pytest.mark.parametrize("kind", ARROW_COLUMNS)
def test_arrow_label_types(tmp_path, kind):
    array, first = ARROW_COLUMNS[kind]
    amounts = pa.array(map(decimal.Decimal, ["1.25", "2.5", "7"]), pa.decimal256(50, 2))
    stored = pa.table({"t": array, "a": amounts, "b": [3, 1, 4]})
    parquet.write_table(stored, tmp_path / "t.parquet")
    feather.write_feather(stored, tmp_path / "t.arrow")
    for source in (stored, tmp_path / "t.parquet", tmp_path / "t.arrow"):
        batch = to_table(source).read_all(passthrough=True)
        assert batch.values.tolist() == [[1.25, 3], [2.5, 1], [7, 4]]
        assert batch.passthrough["t"][0].startswith(first)


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_int128_features(tmp_path, write):
    frame = pl.DataFrame({"a": [1, 5, 2], "b": [7, 3, 4]}, {"a": pl.Int128, "b": pl.UInt64})
    getattr(frame, write)(tmp_path / "t")
    for source in (frame, tmp_path / "t"):
        assert to_table(source).read_all().values.tolist() == [[1, 7], [5, 3], [2, 4]]


def test_stata_case():
    pytest.importorskip("pyreadstat")
    path = Path(__file__).parent / "cases/format_a.dta"
    table = open_table(path)
    assert table.features == ["q1", "q2", "q3", "q4"]
    np.testing.assert_array_equal(table.read_all().values, pd.read_stata(path))


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_labels_and_declared_missing_values(tmp_path, suffix):
    pyreadstat = pytest.importorskip("pyreadstat")
    code, path = (99 if suffix == "sav" else "a"), tmp_path / f"t.{suffix}"
    scale = dict(enumerate(["never", "sometimes", "often"], 1))
    declared = "missing_ranges" if suffix == "sav" else "missing_user_values"
    getattr(pyreadstat, f"write_{suffix}")(
        pd.DataFrame({"region": [1, 2, 2, 1], "q1": [1, 2, code, 3], "q2": [3, 1, 2, 2]}),
        path,
        column_labels={"q1": "Walks"},
        variable_value_labels={"region": {1: "north", 2: "south"}, "q1": scale, "q2": scale},
        **{declared: {"q1": [code]}},
    )
    table = pickle.loads(pickle.dumps(open_table(path)))
    batch = table.read_all(passthrough=True, allow_missing=True)
    np.testing.assert_array_equal(batch.values, [[1, 3], [2, 1], [np.nan, 2], [3, 2]])
    assert batch.passthrough["region"].to_list() == ["north", "south", "south", "north"]
    assert table.column_labels == {"q1": "Walks"}
    assert open_table(path, ReadOptions(use="region")).features == ["region", "q1", "q2"]


def write_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        FRAME.to_sql("t", connection)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("t.csv", "a,b\n1,2\n")


@pytest.mark.parametrize(
    ("write", "description"),
    [
        (write_sqlite, "SQLite"),
        (write_zip, 'ZIP archive of "t.csv"'),
        (FRAME.to_pickle, "pickle"),
        (lambda path: path.write_bytes(b"%PDF-1.7\n1 0 obj\n"), "PDF"),
        (lambda path: path.write_bytes(lzma.compress(b"X\n\0\0\0\3" + bytes(99))), "R data"),
        (lambda path: pytest.importorskip("scipy.io").savemat(path, {"x": X}), "MATLAB"),
    ],
)
def test_other_binary_format_is_named(tmp_path, write, description):
    write(tmp_path / "t.mat")
    with pytest.raises(InputError, match=description):
        open_table(tmp_path / "t.mat")
