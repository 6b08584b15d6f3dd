"""Each export gives the expected scores when it is loaded by its own library."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from reference import make_harmonic
from scipy.signal import savgol_filter

from longaxis import PCA, InputError, fit_model
from longaxis._cli import main

X = make_harmonic(200, 9) + 20


def normalize_rows(values):
    return values / np.linalg.norm(values, axis=1, keepdims=True)


STEPS = {
    "log": np.log,
    "l2": normalize_rows,
    "snv": lambda x: (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, ddof=1, keepdims=True),
    "pareto": lambda x: (x - x.mean(axis=0)) / x.std(axis=0, ddof=1) ** 0.5,
    "savgol:5:2:1": lambda x: savgol_filter(x, 5, 2, 1),
}


def compute_whitened_scores(values, k):
    left, _, right = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    signs = np.sign(right[np.arange(k), np.abs(right[:k]).argmax(axis=1)])
    return left[:, :k] * signs * (len(values) - 1) ** 0.5


def run_onnx(path, rows):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx").checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["scores"], {"X": rows})[0]


def run_faiss(path, rows):
    import faiss

    if not path.read_bytes().startswith(b"IxPT"):
        return faiss.read_VectorTransform(str(path)).apply(rows)
    index = faiss.read_index(str(path))
    index.add(rows)
    return index.index.reconstruct_n(0, len(rows))


def run_safetensors(path, rows):
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
        rows = normalize_rows(rows) if metadata["normalize_rows"] else rows
        scores = rows @ file.get_tensor("weight").T + file.get_tensor("bias")
    return normalize_rows(scores) if metadata["normalize_scores"] else scores


RUNTIMES = {"onnx": run_onnx, "faiss": run_faiss, "safetensors": run_safetensors}


@pytest.mark.parametrize("library", RUNTIMES)
@pytest.mark.parametrize(
    ("steps", "normalize_scores"),
    [
        ([], False),
        (["l2"], True),
        (["pareto", "savgol:5:2:1"], False),
        (["log", "savgol:5:2:1", "snv"], False),
    ],
)
def test_export_applies_the_steps_or_is_refused(library, steps, normalize_scores, tmp_path):
    pytest.importorskip(library)
    model = fit_model(X, 3, whiten=True, preprocess=steps)
    model, path = (
        dataclasses.replace(model, normalize_scores=normalize_scores),
        tmp_path / f"m.{library}",
    )
    if "log" in steps and library != "onnx":
        with pytest.raises(InputError, match='cannot express preprocess="log"'):
            model.export(path)
        assert not list(tmp_path.iterdir())
        return
    model.export(path)
    values = X
    for step in steps:
        values = STEPS[step](values)
    expected = compute_whitened_scores(values, 3)
    expected = normalize_rows(expected) if normalize_scores else expected
    tolerance = 1e-4 if library == "faiss" else 1e-9
    np.testing.assert_allclose(RUNTIMES[library](path, X), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("fitted", "exported", "tolerance"),
    [("f8", "f8", 1e-9), ("f4", "f4", 1e-5), ("f8", "f4", 1e-5)],
)
def test_onnx_is_accurate_with_large_means(fitted, exported, tolerance, tmp_path):
    pytest.importorskip("onnx")
    values = (X + 1e5).astype(exported)
    PCA(3, scale=True, whiten=True).fit(values.astype(fitted)).save(tmp_path / "m.npz")
    flags = ["--dtype", "float32"] * (fitted != exported)
    assert main(["export", str(tmp_path / "m.npz"), "-o", str(tmp_path / "m.onnx"), *flags]) == 0
    expected = compute_whitened_scores(values / values.astype(float).std(axis=0), 3)
    np.testing.assert_allclose(
        run_onnx(tmp_path / "m.onnx", values), expected, rtol=0, atol=tolerance
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.pmml", "model.onnx, model.faiss or model.safetensors"),
        ("m", "unsupported export format"),
        ("m.npz", "also an input"),
        ("m.faiss --dtype float64", "--dtype float64 is not supported"),
    ],
)
def test_invalid_export_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fit_model(X, 2).save("m.npz")
    assert main(["export", "m.npz", "-o", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["m.npz"]


@pytest.mark.parametrize("dtypes", [{}, {"a": "int64"}, {"b": "float64"}])
@pytest.mark.parametrize("order", ["abcd", "dcab"])
def test_skl2onnx_takes_every_column_of_a_frame(order, dtypes):
    skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    frame = pd.DataFrame(X[:, :4], columns=list("abcd"), dtype="f4").astype(dtypes)
    graph = skl2onnx.to_onnx(PCA(2, whiten=True).fit(frame), frame[list(order)][:1])
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (scores,) = session.run(None, {name: frame[[name]].to_numpy() for name in frame})
    np.testing.assert_allclose(scores, compute_whitened_scores(frame.to_numpy(float), 2), atol=1e-4)
