"""`longaxis compress`, and the model that it saves."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from brute_force import compute_query_recalls, find_neighbors, make_embeddings

import longaxis
from longaxis._cli import main

CORPUS, QUERIES = make_embeddings(1500, dtype="f4"), make_embeddings(100, seed=1, dtype="f4")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("corpus.npy", CORPUS)
    np.save("queries.npy", QUERIES)


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_saved_model_has_the_reported_recall(metric, capsys):
    options = f"--recall 0.9 --metric {metric} --neighbors 5 --queries queries.npy"
    assert main(f"compress corpus.npy {options} -o model.npz --json".split()) == 0
    output, model = json.loads(capsys.readouterr().out), longaxis.load("model.npz")
    recalls = compute_query_recalls(CORPUS, QUERIES, model.transform, metric, 5)
    assert output["recall"] == pytest.approx(recalls.mean(), abs=0.002)
    assert (output["n_components"], output["centered"]) == (model.n_components, metric == "l2")
    assert output["bytes_saved"] == CORPUS.nbytes - model.transform(CORPUS).nbytes
    expected = longaxis.compress(CORPUS, 0.9, metric, 5, queries=QUERIES).to_dict()
    assert output == expected | {"model": "model.npz", "notes": []}


def test_exported_faiss_index_has_the_reported_recall():
    faiss = pytest.importorskip("faiss")
    result = longaxis.compress(CORPUS, queries=QUERIES)
    result.model.export("index.faiss")
    index = faiss.read_index("index.faiss")
    index.add(CORPUS)
    actual, expected = index.search(QUERIES, 10)[1], find_neighbors(CORPUS, QUERIES, "cosine")
    recall = (actual[:, :, None] == expected[:, None]).sum() / expected.size
    assert result.recall == pytest.approx(recall, abs=0.002)


def test_summary_and_chart(capsys):
    assert main(["compress", "corpus.npy", "--chart", "recall.svg"]) == 0
    output, result = capsys.readouterr().out, longaxis.compress(CORPUS)
    k = result.n_components
    headline = f"{k} of 48 dimensions reach recall@10 of {result.recall:.4f} ± "
    assert output.startswith(f"{headline}{result.standard_error:.4f}")
    assert f"from 288.0 kB to {6 * k}.0 kB" in output
    assert [line.split()[0] for line in output.splitlines() if "<- selected" in line] == [str(k)]
    assert headline in Path("recall.svg").read_text("utf-8")


def test_missed_target_keeps_an_existing_model(capsys):
    np.save("noise.npy", np.random.default_rng(0).normal(size=(500, 8)))
    Path("model.npz").write_bytes(b"previous")
    assert main(["compress", "noise.npy", "-o", "model.npz", "--chart", "recall.html"]) == 3
    captured = capsys.readouterr()
    assert "No number of dimensions below 8 reaches recall@10 of 0.95" in captured.out
    assert "model.npz was not written" in captured.err
    assert Path("model.npz").read_bytes() == b"previous"
    assert Path("recall.html").exists()


def test_column_of_the_corpus_need_not_exist_in_the_queries(capsys):
    pl.DataFrame({"title": CORPUS[::-1, :5], "body": CORPUS}).write_parquet("corpus.parquet")
    arguments = "compress corpus.parquet --column body --queries queries.npy --json"
    assert main(arguments.split()) == 0
    expected = longaxis.compress(CORPUS, queries=QUERIES).recall
    assert json.loads(capsys.readouterr().out)["recall"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("corpus.npy --recall 95", "--recall 95 is invalid"),
        ("corpus.npy --neighbors 0", "--neighbors 0 is invalid"),
        ("corpus.npy --queries queries.npy -o queries.npy", "queries.npy"),
        ("corpus.npy -o model.npz --chart recall.txt", "unsupported chart format"),
        ("corpus.npy -o recall.svg --chart recall.svg", "recall.svg"),
        ("corpus.npy -o model.faiss", "longaxis export"),
        ("corpus.npy --queries absent.npy", "absent.npy"),
        ("-", "can be read only once"),
    ],
)
def test_invalid_arguments_write_nothing(arguments, message, capsys, monkeypatch):
    text = pl.DataFrame(CORPUS[:60]).write_csv()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["compress", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["corpus.npy", "queries.npy"]
    np.testing.assert_array_equal(np.load("queries.npy"), QUERIES)
