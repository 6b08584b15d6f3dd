"""Every format for vectors gives the stored matrix, and locates an invalid vector."""

import gzip
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from longaxis._io.table import ReaderConfig, ReadOptions, open_table
from longaxis.exceptions import InputError

X = np.random.default_rng(0).normal(size=(50, 6)).astype("f4")
CONFIG = ReaderConfig(batch_bytes=256, thread_count=2)


def read_values(path, **options):
    table = pickle.loads(pickle.dumps(open_table(path, ReadOptions(**options), config=CONFIG)))
    values = table.read_all().values
    return values.toarray() if table.is_sparse else values


def write_hdf5(path, **arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=True, compression="gzip")


def write_zarr(path, **arrays):
    pytest.importorskip("zarr").save_group(path, **arrays)


def write_safetensors(path, **arrays):
    pytest.importorskip("safetensors.numpy").save_file(arrays, path)


def write_fvecs(path, rows):
    path.write_bytes(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows))


CONTAINERS = {
    "x.npz": np.savez,
    "compressed.npz": np.savez_compressed,
    "x.h5": write_hdf5,
    "x.zarr": write_zarr,
    "x.safetensors": write_safetensors,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_with_one_matrix(tmp_path, name):
    CONTAINERS[name](tmp_path / name, ids=np.arange(50), embeddings=X)
    values = read_values(tmp_path / name)
    assert values.dtype == "f4"
    np.testing.assert_array_equal(values, X)
    np.testing.assert_array_equal(read_values(tmp_path / name, transpose=True), X.T)


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_with_several_matrices(tmp_path, name):
    invalid = X.copy()
    invalid[31, 2] = np.nan
    CONTAINERS[name](tmp_path / name, train=X, test=invalid)
    with pytest.raises(InputError, match=r"several matrices.*column"):
        read_values(tmp_path / name)
    np.testing.assert_array_equal(read_values(tmp_path / name, column="train"), X)
    with pytest.raises(InputError, match=f'{name}, row 32, column "x3"'):
        read_values(tmp_path / name, column="test")


@pytest.mark.parametrize("name", ["x.npz", "x.h5", "x.safetensors"])
def test_truncated_container_raises(tmp_path, name):
    CONTAINERS[name](path := tmp_path / name, embeddings=X)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="truncated"):
        read_values(path)


def test_zarr_array_without_group(tmp_path):
    pytest.importorskip("zarr").save_array(tmp_path / "x.zarr", X)
    np.testing.assert_array_equal(read_values(tmp_path / "x.zarr"), X)


def test_bfloat16_tensor(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(X).bfloat16()
    pytest.importorskip("safetensors.torch").save_file({"w": tensor}, tmp_path / "x.safetensors")
    np.testing.assert_array_equal(read_values(tmp_path / "x.safetensors"), tensor.float().numpy())


def test_fvecs(tmp_path):
    write_fvecs(path := tmp_path / "x.fvecs", X)
    np.testing.assert_array_equal(read_values(path), X)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="row 50: the vector is truncated"):
        read_values(path)
    write_fvecs(path, [*X[:30], X[30, :5], *X[31:]])
    with pytest.raises(InputError, match="row 31: the vector has 5 numbers, expected 6"):
        read_values(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("write", ["write_h5ad", "write_zarr"])
def test_anndata(tmp_path, convert, write):
    counts = np.maximum(X, 0)
    cells, genes = [f"cell{i}" for i in range(50)], list("abcdef")
    data = pytest.importorskip("anndata").AnnData(
        convert(counts), pd.DataFrame(index=cells), pd.DataFrame(index=genes), obsm={"X_pca": X}
    )
    getattr(data, write)(path := tmp_path / "cells")
    table = open_table(path, config=CONFIG)
    assert (table.features, table.is_sparse) == (genes, convert is not np.asarray)
    assert table.read_all(passthrough=True).passthrough["row name"].to_list() == cells
    np.testing.assert_array_equal(read_values(path), counts)
    np.testing.assert_array_equal(read_values(path, column="obsm/X_pca"), X)


LINE_FORMATS = {
    "list": lambda i, row: json.dumps(row),
    "tuple": lambda i, row: str(tuple(row)),
    "object": lambda i, row: json.dumps({"id": f"d{i}", "text": 'a "b', "embedding": row}),
}


def format_lines(kind, rows):
    return "".join(LINE_FORMATS[kind](i, row) + "\n" for i, row in enumerate(rows))


@pytest.mark.parametrize("kind", LINE_FORMATS)
@pytest.mark.parametrize("repeat_count", [1, 40])
def test_json_lines(read, kind, repeat_count):
    rows = X.tolist() * repeat_count
    content = format_lines(kind, rows)
    for table in (read(content), read(gzip.compress(content.encode()), name="t.jsonl.gz")):
        assert table.read_all().values.tolist() == rows


@pytest.mark.parametrize("kind", ["list", "object"])
@pytest.mark.parametrize("row", [3, 1500])
@pytest.mark.parametrize("vector", [[1.0] * 5, [], None, [1.0] * 5 + [np.nan], [1.0] * 5 + ["a"]])
def test_invalid_json_vector_is_located(read, kind, row, vector):
    rows = X.tolist() * 40
    rows[row - 1] = vector
    with pytest.raises(InputError, match=rf"t\.jsonl, row {row}, column"):
        read(format_lines(kind, rows), name="t.jsonl").read_all()


def test_json_records_with_fractions_after_integers(read):
    records = [{"name": "p", "a": i % 7, "b": i % 5} for i in range(5000)]
    records.append({"b": 0.5, "a": 1.5})
    table = read("\n".join(map(json.dumps, records)))
    batch = table.read_all(passthrough=True)
    assert (batch.values[-1].tolist(), batch.passthrough["name"][-1]) == ([1.5, 0.5], None)


def test_truncated_json_line_is_located(read):
    with pytest.raises(InputError, match="row 50: the line is not valid JSON"):
        read(format_lines("object", X.tolist())[:-9]).read_all()


def test_null_vector_is_empty_row_on_request(read):
    table = read(format_lines("object", [None, [1, 2], [3, 5]]), keep_empty_rows=True)
    np.testing.assert_array_equal(table.read_all().values, [[np.nan] * 2, [1, 2], [3, 5]])


@pytest.mark.parametrize(
    "content",
    [
        "# vectors\n[1.5, 2]\n[3, 4]\n",
        "```jsonl\n[1.5, 2]\n[3, 4]\n```\n",
        '["1.5", "2"]\n["3", "4"]\n',
        "[[1.5 2. ]\n [3.  4. ]]",
        '// vectors\n{"v": [1.5, 2], "tags": ["a 1", "b"]}\n{"v": [3, 4], "tags": []}',
        "(2020 prices)\na,b\n1.5,2\n3,4\n",
    ],
)
def test_bracketed_line_variants(read, content):
    assert read(content).read_all().values.tolist() == [[1.5, 2], [3, 4]]
