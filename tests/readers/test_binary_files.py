"""Binary formats, several files, and tables in memory."""

import datetime
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from longaxis._io import table as table_module
from longaxis._io.table import ReaderConfig, ReadOptions
from longaxis.exceptions import InputError, TooLargeError

X = np.random.default_rng(0).normal(size=(50, 4))


SMALL_BATCHES = ReaderConfig(batch_bytes=256, prefetch_bytes=512, thread_count=3)
open_table = partial(table_module.open_table, config=SMALL_BATCHES)
to_table = partial(table_module.to_table, config=SMALL_BATCHES)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("stored", "read"), [("f8", "f8"), ("f4", "f4"), ("f2", "f4"), (">f8", "f8"), ("u1", "u1")]
)
def test_npy(tmp_path, stored, read, order, transpose):
    data = np.abs(X * 9).astype(stored, order=order)
    np.save(tmp_path / "x.npy", data)
    table = open_table(tmp_path / "x.npy", ReadOptions(transpose=transpose))
    values = pickle.loads(pickle.dumps(table)).read_all().values
    assert not table.has_column_names
    assert table.dtype == values.dtype == read
    np.testing.assert_array_equal(values, data.T if transpose else data)


def test_npy_does_not_import_polars(tmp_path):
    np.save(tmp_path / "x.npy", X)
    code = (
        "import sys; from longaxis._io.table import open_table;"
        "open_table(sys.argv[1]).read_all(); assert 'polars' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "x.npy"], check=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [(X[0], "shape"), (X * 1j, "real numbers"), (X.astype(object), "real numbers")],
)
def test_npy_with_invalid_shape_or_dtype(tmp_path, data, message):
    np.save(tmp_path / "x.npy", data)
    with pytest.raises(InputError, match=message):
        open_table(tmp_path / "x.npy")


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet", "arrow", "xlsx"])
def test_truncated_files(tmp_path, suffix):
    path, frame = tmp_path / f"x.{suffix}", pl.DataFrame(X)
    {
        "npy": lambda path: np.save(path, X),
        "npz": lambda path: sparse.save_npz(path, sparse.csr_array(X)),
        "parquet": frame.write_parquet,
        "arrow": frame.write_ipc,
        "xlsx": frame.write_excel,
    }[suffix](path)
    np.testing.assert_allclose(sparse.csr_array(open_table(path).read_all().values).toarray(), X)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        open_table(path).read_all()


def test_missing_value_in_sparse_shard_is_located(tmp_path):
    data = np.where(X > 0, X, 0)
    sparse.save_npz(tmp_path / "1.npz", sparse.csc_array(data))
    data[7, 2] = np.nan
    sparse.save_npz(tmp_path / "2.npz", sparse.coo_array(data))
    table = open_table(tmp_path)
    assert table.is_sparse
    np.testing.assert_array_equal(table.read_all(allow_missing=True).values[50:].toarray(), data)
    with pytest.raises(InputError, match=r'2\.npz, row 8, column "x3"'):
        table.read_all()


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_typed_columns(tmp_path, write):
    frame = pl.DataFrame(X.astype("f4"), schema=["a", "^b$", "*", "d"]).with_columns(
        id=pl.int_range(50) * 3, day=datetime.date(2020, 1, 2), tag=pl.lit("x")
    )
    getattr(frame, write)(tmp_path / "t[1]")
    table = pickle.loads(pickle.dumps(open_table(tmp_path / "t[1]")))
    batch = table.read_all(passthrough=True)
    assert (table.dtype, table.excluded) == ("f4", {"id": "ID", "day": "date", "tag": "text"})
    assert batch.passthrough.row(1) == ("3", "2020-01-02", "x")
    assert (
        next(table.iter_batches(passthrough=True, as_text=False)).passthrough["id"].dtype
        == pl.Int64
    )
    np.testing.assert_array_equal(batch.values, X.astype("f4"))


def test_names_that_look_like_patterns(tmp_path):
    (tmp_path / "t.csv").write_text("^a$,*,^.*$\n1,2,x\n3,5,y\n")
    batch = open_table(tmp_path / "t.csv").read_all(passthrough=True)
    assert (batch.values.tolist(), batch.passthrough.rows()) == ([[1, 2], [3, 5]], [("x",), ("y",)])


@pytest.mark.parametrize("kind", [pl.List(pl.Float32), pl.Array(pl.Float32, 4)])
@pytest.mark.parametrize("column", [None, "v"])
def test_column_of_vectors(tmp_path, kind, column):
    frame = pl.DataFrame({"doc": range(50), "v": pl.Series(X.tolist(), dtype=kind)})
    frame.write_parquet(tmp_path / "v.parquet")
    table = open_table(tmp_path / "v.parquet", ReadOptions(column=column))
    assert (table.dtype, list(table.excluded)) == ("f4", ["doc"])
    np.testing.assert_array_equal(table.read_all().values, X.astype("f4"))


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc"])
@pytest.mark.parametrize("kind", [pl.List(pl.Float64), pl.Array(pl.Float64, 4)])
def test_large_row_groups_are_read_in_batches(tmp_path, write, kind):
    frame = pl.DataFrame({"v": pl.Series(X.tolist(), dtype=kind), "doc": range(50)})
    getattr(frame, write)(tmp_path / "v")
    batch = open_table(tmp_path / "v").read_all(passthrough=True)
    assert batch.passthrough["doc"].to_list() == list(map(str, range(50)))
    np.testing.assert_array_equal(batch.values, X)


@pytest.mark.parametrize("invalid", [None, [], [1.0, 2.0, 3.0]])
def test_vector_of_another_length(invalid):
    with pytest.raises(InputError, match='row 2, column "v"'):
        to_table(pl.DataFrame({"v": [[1.0, 2.0], invalid, [3.0, 4.0]]})).read_all()


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("data")
    day = datetime.date(2020, 1, 2)
    rows = [["00017", day, 1e-12, 1 / 3], ["00018", day, "#N/A", 2]]
    for row in [[], ["store", "day", "a", "b"], *rows, ["Total", None, 1, 2]]:
        sheet.append([None, *row])
    book.save(tmp_path / "t.xlsx")
    table = open_table(tmp_path / "t.xlsx")
    batch = table.read_all(passthrough=True, allow_missing=True)
    np.testing.assert_array_equal(batch.values, [[1e-12, 1 / 3], [np.nan, 2]])
    assert batch.passthrough["store"].to_list() == ["00017", "00018"]
    assert 'sheet "data"' in table.notes[0]
    with pytest.raises(InputError, match=r"row 2 \(line 4\)"):
        table.read_all()
    with pytest.raises(InputError, match='no sheet "3"'):
        open_table(tmp_path / "t.xlsx", ReadOptions(sheet=3))


def test_shards_are_in_natural_order_and_matched_by_name(tmp_path):
    (tmp_path / "part-2.csv").write_text("id,a,b\n1,1,2\n2,3,5\n")
    (tmp_path / "part-10.csv").write_text("b;a;id\n7;6;3\n")
    (tmp_path / "part-3.csv").write_text("id,a,b\n")
    (tmp_path / ".partial-part-4.csv").write_text("a,b\n8,9\n")
    for sources in (tmp_path, tmp_path / "part-*.csv"):
        table = open_table(sources)
        assert table.read_all().values.tolist() == [[1, 2], [3, 5], [6, 7]]
    assert [part.read_all(passthrough=True).passthrough["id"][0] for part in table.split()] == [
        "1",
        "3",
    ]
    (tmp_path / "part-11.csv").write_text("a,b,c\n1,2,3\n")
    with pytest.raises(InputError, match=r'part-11\.csv has "c"'):
        open_table(tmp_path)


def test_shards_take_the_widest_type(tmp_path):
    np.save(tmp_path / "a.npy", X.astype("f4"))
    np.save(tmp_path / "b.npy", X)
    assert {batch.values.dtype for batch in open_table(tmp_path).iter_batches()} == {np.dtype("f8")}


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, dict])
def test_frames_in_memory(make):
    table = to_table(make({"name": ["p", "q"], "a": [1, None], "b": [0.5, 2], "id": [8, 3]}))
    assert (table.excluded, table.paths) == ({"name": "text", "id": "ID"}, [])
    np.testing.assert_array_equal(
        table.read_all(allow_missing=True).values, [[1, 0.5], [np.nan, 2]]
    )


def test_pandas_index_and_special_types():
    columns = {0: pd.array([1, None], "Int64"), 1: [2.5, "3"], "g": pd.Categorical([1, 2])}
    table = to_table(pd.DataFrame(columns, index=pd.Index([7, 9], name="store")))
    batch = table.read_all(passthrough=True, allow_missing=True)
    assert batch.passthrough.to_dict(as_series=False) == {"store": ["7", "9"], "g": ["1", "2"]}
    np.testing.assert_array_equal(batch.values, [[1, 2.5], [np.nan, 3]])
    with pytest.raises(InputError, match='row 3, column "a": "x"'):
        to_table(pd.DataFrame({"a": [1, 2, "x"]})).read_all()


def test_decimal_commas_in_a_frame():
    frame = pd.DataFrame({"a": ["1,5", "1.234,25", "3"], "b": [0.125, 2, 4]})
    assert to_table(frame).read_all().values.tolist() == [[1.5, 0.125], [1234.25, 2], [3, 4]]
    frame["a"] = ["1,500", "2,250", "3"]
    with pytest.raises(InputError, match='decimal=","'):
        to_table(frame).read_all()
    for decimal, first in {",": 1.5, ".": 1500}.items():
        assert to_table(frame, ReadOptions(decimal=decimal)).read_all().values[0, 0] == first


def test_only_all_missing_float_columns_are_excluded():
    frame = pl.DataFrame({"a": [None] * 30 + [1.0], "b": [None, np.nan] * 15 + [None]})
    assert to_table(frame).excluded == {"b": "empty"}


def test_arrays_and_lists():
    batch = to_table([[1, 2, 0], [3, 4, 1]], keep=["x3"]).read_all(passthrough=True)
    assert (batch.values.tolist(), batch.passthrough["x3"].to_list()) == (
        [[1, 2], [3, 4]],
        ["0", "1"],
    )
    with pytest.raises(InputError, match="equal length"):
        to_table([[1, 2], [3]])


def test_read_all_raises_beyond_available_memory():
    with pytest.raises(TooLargeError, match="GB"):
        to_table(np.broadcast_to(1.0, (10**12, 4))).read_all()


def test_sheet_dates_have_no_midnight_suffix(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["day", "moment", "a"])
    for i in range(3):
        book.active.append([datetime.date(2024, 3, 1 + i), datetime.datetime(2024, 3, 1, i), i / 2])
    book.save(tmp_path / "t.xlsx")
    others = open_table(tmp_path / "t.xlsx").read_all(passthrough=True).passthrough
    assert others.row(0) == ("2024-03-01", "2024-03-01 00:00:00")


@pytest.mark.parametrize(
    ("text", "note"),
    [("b,a,remark\n1,2,late\n", 'excluded "remark"'), ("1,2\n5,3\n", "matched by position")],
)
def test_shard_that_differs_from_the_first_is_noted(tmp_path, text, note):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n4,3\n")
    (tmp_path / "2.csv").write_text(text)
    assert note in open_table(tmp_path).notes[0]


def test_loaded_npy_is_independent_of_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    values = open_table(tmp_path / "x.npy").read_all().values
    np.save(tmp_path / "x.npy", X + 1)
    np.testing.assert_array_equal(values, X)


@pytest.mark.parametrize("write", ["to_parquet", "to_feather"])
@pytest.mark.parametrize(
    "index",
    [pd.Index(np.arange(50) * 37 % 101, name="doc"), pd.RangeIndex(500, 600, 2, name="doc")],
)
def test_saved_pandas_index_is_an_id(tmp_path, write, index):
    getattr(pd.DataFrame(X, index, list("abcd")), write)(tmp_path / "t")
    table = open_table(tmp_path / "t")
    batch = table.read_all(passthrough=True)
    assert (table.excluded, batch.passthrough["doc"].to_list()) == (
        {"doc": "ID"},
        list(map(str, index)),
    )
    np.testing.assert_array_equal(batch.values, X)


def test_column_of_tensors():
    table = to_table(pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}))
    np.testing.assert_array_equal(table.read_all().values, X)


def test_arrays_saved_one_after_another_are_refused(tmp_path):
    with (tmp_path / "t.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, X)
    with pytest.raises(InputError, match="several arrays"):
        open_table(tmp_path / "t.npy")


def test_partition_key_can_be_kept_or_ignored(tmp_path):
    for key in ("de", "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"lang={key}").mkdir()
        pl.DataFrame(X[:2]).with_columns(id=pl.lit(7, pl.Int128)).write_ipc(
            tmp_path / f"lang={key}/0.arrow"
        )
    for table in (open_table(tmp_path, keep=["lang"]), open_table(tmp_path, ReadOptions("lang"))):
        assert table.read_all(passthrough=True).passthrough["lang"].to_list() == [
            None,
            None,
            "de",
            "de",
        ]


@pytest.mark.parametrize("library", ["xarray", "torch", "numpy.ma"])
def test_array_containers_are_unwrapped(library):
    module = pytest.importorskip(library)
    wrap = {"xarray": "DataArray", "torch": "tensor", "numpy.ma": "array"}[library]
    np.testing.assert_array_equal(to_table(getattr(module, wrap)(X)).read_all().values, X)
