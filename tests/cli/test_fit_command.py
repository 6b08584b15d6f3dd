"""longaxis fit."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from cli_helpers import FRAME, NAMES, X, compute_svd_scores
from reference import make_harmonic

import longaxis
from longaxis._cli import progress
from longaxis._io.table import Table


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--scale --ddof 0", {"scale": True, "ddof": 0}),
        ("--no-center", {"center": False}),
        ("--solver full", {}),
        ("--solver gram", {}),
    ],
)
def test_the_model_is_that_of_an_svd(run_cli, flags, options):
    result = run_cli(f"fit parts -k 2 -o m.npz --json {flags}").json
    scores = compute_svd_scores(X, 2, **options)
    assert (result["n_samples"], result["features"], result["n_components"]) == (300, NAMES, 2)
    variances = (scores**2).sum(axis=0) / (300 - options.get("ddof", 1))
    np.testing.assert_allclose(result["explained_variance"], variances, rtol=1e-10)
    np.testing.assert_allclose(longaxis.load("m.npz").transform(X), scores, atol=1e-9)


def test_the_summary_gives_the_options_and_exclusions(run_cli):
    result, variances = run_cli("fit data.csv -k 90%"), compute_svd_scores(X, 4).var(axis=0)
    ratios = variances.cumsum() / variances.sum()
    k = ratios.searchsorted(0.9) + 1
    assert f"Kept {k} components: {ratios[k - 1]:.2%}" in result.out
    assert "own units" in result.out
    assert '"id"' in result.err and '"note"' in result.err
    assert "standardized" in run_cli("fit data.csv --scale -k mle").out


def test_a_weight_of_two_is_the_row_twice(run_cli):
    weights = np.arange(300) * 7 % 3
    FRAME.with_columns(w=weights).write_csv("w.csv")
    result = run_cli("fit w.csv -k 2 --weights w --json").json
    expected = compute_svd_scores(X.repeat(weights, axis=0), 2).var(axis=0, ddof=1)
    np.testing.assert_allclose(result["explained_variance"], expected)
    FRAME.with_columns(w=1 - weights).write_csv("w.csv")
    assert 'row 3 (line 4), column "w"' in run_cli("fit w.csv --weights w", status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("data.csv -k 5", "-k 5 exceeds the 4 numeric columns"),
        ("short.csv -k 4", "-k 4"),
        ("short.csv -k mle", "-k mle"),
        ("data.csv -k 4 --solver arpack", "--solver arpack"),
        ("data.csv -k 1.5", "not a whole number"),
        ("data.csv --ddof -1", "--ddof"),
        ("data.csv --tol -1", "--tol"),
        ("short.csv --ddof 3.5", "--ddof 3.5"),
        ("short.csv --ddof 3", "--ddof 3"),
        ("one.csv", "--ddof 1"),
        ("huge.npy", "--scale"),
        ("data.csv --preprocess cube", "--preprocess cube is not"),
        (
            "data.csv --preprocess pareto --scale",
            "--preprocess pareto cannot be combined with --scale",
        ),
        ("data.csv --preprocess log", 'data.csv, row 1 (line 2), column "'),
        ("data.csv -o m.onnx", "longaxis export"),
        ("data.csv -o -", "does not name a file"),
        ("data.csv -o models/", "does not name a file"),
        ("data.csv --output=", "does not name a file"),
        ("data.csv -o data.csv", "also an input"),
        ("data.csv -o absent/m.npz", "no directory"),
    ],
)
def test_an_error_is_explained_in_the_terms_of_the_command(run_cli, flags, message):
    FRAME[:3].write_csv("short.csv")
    FRAME[:1].write_csv("one.csv")
    np.save("huge.npy", X * 1e200)
    before = set(Path().iterdir())
    assert message in run_cli(f"fit {flags}", status=2).err
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steps data.csv --ddof 300", "--ddof 300"),
        ("evaluate data.csv --target id -C 0", "-C"),
        ("evaluate data.csv --target note -C x", "not a list such as"),
        ("evaluate data.csv --target note -k none", "not a whole number"),
        ("monitor m.npz data.csv --alpha 2", "--alpha is"),
        ("export m.npz -o other.npz", "model.onnx"),
        ("transform m.npz parts --output=", "gives no format"),
    ],
)
def test_so_is_an_error_in_another_command(run_cli, line, message):
    run_cli("fit data.csv -k 2 -o m.npz")
    assert message in run_cli(line, status=2).err


def test_an_unknown_device_names_the_option(run_cli):
    pytest.importorskip("torch")
    assert "--device" in run_cli("fit data.csv --device abacus", status=2).err


def test_a_named_solver_that_misses_its_tolerance_warns_in_the_terms_of_the_command(run_cli):
    np.save("noise.npy", np.random.default_rng(0).standard_normal((400, 200)))
    warning = run_cli("fit noise.npy -k 5 --solver randomized").err
    assert warning.startswith("Warning: ") and "--solver randomized" in warning
    assert "--solver auto" in warning and "--tol" in warning


def test_the_users_own_names_are_not_reworded(run_cli):
    Path("ddof=0").mkdir()
    FRAME.with_columns(sample_weight=-1).write_csv("ddof=0/ddof=1.csv")
    error = run_cli("fit ddof=0/ddof=1.csv --weights sample_weight", status=2).err
    assert 'ddof=0/ddof=1.csv, row 1 (line 2), column "sample_weight"' in error


def test_vectors_are_weighted_by_a_column_beside_them(run_cli):
    weights = np.arange(300) * 7 % 3
    pl.DataFrame({"vector": X, "w": weights}).write_parquet("v.parquet")
    result = run_cli("fit v.parquet --column vector --weights w -k 2 --json").json
    expected = compute_svd_scores(X.repeat(weights, axis=0), 2).var(axis=0, ddof=1)
    np.testing.assert_allclose(result["explained_variance"], expected)


@pytest.mark.parametrize("kind", ["polars", "pandas", "arrow"])
def test_a_model_of_vectors_takes_them_from_a_frame_as_from_a_file(run_cli, kind):
    frame = pl.DataFrame({"id": FRAME["id"], "vector": X})
    frame.write_parquet("v.parquet")
    run_cli("fit v.parquet -k 2 -o m.npz")
    frame = frame if kind == "polars" else getattr(frame, f"to_{kind}")()
    np.testing.assert_allclose(
        longaxis.load("m.npz").transform(frame), compute_svd_scores(X, 2), atol=1e-9
    )


def test_a_table_that_does_not_vary_gets_a_warning(run_cli):
    np.save("same.npy", np.ones((5, 2)))
    assert "Every column is constant" in run_cli("fit same.npy").err


def test_a_process_without_streams_still_writes_its_files(run_cli, monkeypatch, tmp_path):
    for name in ("stdin", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, None)
    run_cli("fit data.csv -k 2 -o m.npz")
    run_cli("fit -", status=2)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        stream.close()
    monkeypatch.undo()
    assert longaxis.load(tmp_path / "m.npz").n_components == 2


def test_a_tall_fit_and_its_limits_take_one_read(run_cli, monkeypatch):
    reads, batches = [], Table.iter_batches
    monkeypatch.setattr(Table, "iter_batches", lambda *a, **k: reads.append(1) or batches(*a, **k))
    run_cli("fit parts -k 2 -o m.npz")
    assert (len(reads), len(longaxis.load("m.npz").limits.q)) == (1, 300)


@pytest.mark.parametrize("kind", ["sparse", "wide"])
def test_matrices_without_names(run_cli, kind):
    x = make_harmonic(20, 60) if kind == "wide" else np.maximum(make_harmonic(80, 30), 0)
    name = "x.npz" if kind == "sparse" else "x.npy"
    sp.save_npz(name, sp.csr_array(x)) if kind == "sparse" else np.save(name, x)
    run_cli(f"fit {name} -k 3 -o m.npz")
    run_cli(f"transform m.npz {name} -o s.npy")
    np.testing.assert_allclose(np.load("s.npy"), compute_svd_scores(x, 3), atol=1e-7)
    run_cli(f"monitor m.npz {name} --alpha 1e-9")
    assert "matched by position" in run_cli("transform m.npz data.csv", status=2).err


def test_progress_shows_on_a_terminal_only(run_cli, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    lines = "fit parts -o m.npz", "transform m.npz parts -o s.csv"
    assert not any("rows/s" in run_cli(line).err for line in lines)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert all("rows/s" in run_cli(line).err for line in lines)


@pytest.mark.parametrize("line", ["fit - -k 2 -o m.npz", "transform m.npz - -o s.csv"])
def test_a_pipe_is_read_with_no_heavy_import(run_cli, line):
    run_cli("fit data.csv -k 2 -o m.npz")
    command = [sys.executable, "-X", "importtime", "-m", "longaxis", *line.split(), "--json"]
    done = subprocess.run(command, input=FRAME.write_csv(), capture_output=True, text=True)
    assert json.loads(done.stdout)["n_samples"] == 300
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert not imported & {"sklearn", "scipy", "numba", "altair", "tqdm", "pandas"}


def test_shards_are_distributed_over_a_cluster(run_cli):
    LocalCluster = pytest.importorskip("distributed").LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        line = f"fit parts -k 2 --scale -o m.npz --scheduler {cluster.scheduler_address}"
        run_cli(line)
        assert cluster.scheduler.n_tasks >= 3
        Path("long.csv").write_text(FRAME.sample(3000, with_replacement=True).write_csv() + "Total")
        long = run_cli(f"fit long.csv --scheduler {cluster.scheduler_address}")
        assert '"Total"' in long.err and "3002" in long.err
        with Path("parts/part-2.csv").open("a") as file:
            file.write("00300,x,1,2,,4\n")
        error = run_cli(line, status=2).err
        assert "part-2.csv, row 101" in error and "partition" not in error
        assert "--solver gram" in run_cli(f"{line} --solver gram", status=2).err
    model = longaxis.load("m.npz")
    np.testing.assert_allclose(model.transform(X), compute_svd_scores(X, 2, scale=True), atol=1e-9)
    run_cli("fit data.csv -k 2 --scale -o here.npz")
    np.testing.assert_allclose(model.limits.q, longaxis.load("here.npz").limits.q)


def test_the_fraud_table_matches_r(run_cli, shared):
    path = shared / "fraud/creditcard_subset.csv.gz"
    r = json.loads((shared / "reference/creditcard_prcomp_scaled.json").read_text())["result"]
    result = run_cli("fit --ignore Class --scale -k 25 -o model.npz --json", path).json
    run_cli("transform -o scores.csv model.npz", path)
    np.testing.assert_allclose(np.sqrt(result["explained_variance"]), r["sdev"][:25], rtol=1e-10)
    components, rotation = (
        longaxis.load("model.npz").components.T,
        np.array(r["rotation"]["values"]),
    )
    signs = np.sign((components * rotation[:, :25]).sum(axis=0))
    np.testing.assert_allclose(components * signs, rotation[:, :25], rtol=0, atol=1e-10)
    scores, expected = pl.read_csv("scores.csv"), np.array(r["scores"]["values"])[:, :25]
    assert (scores.height, scores["Class"].sum()) == (18_882, 492)
    actual = scores.drop("Class").to_numpy()[: len(expected)]
    np.testing.assert_allclose(actual * signs, expected, rtol=0, atol=1e-10)


def test_a_model_does_not_replace_a_table(run_cli, tmp_path):
    before = (tmp_path / "data.csv").read_bytes()
    assert "longaxis transform" in run_cli("fit parts -o data.csv", status=2).err
    run_cli("fit parts -o m.npz")
    assert "model.onnx" in run_cli("export m.npz -o data.csv", status=2).err
    assert (tmp_path / "data.csv").read_bytes() == before


def test_evaluate_takes_a_fraction_as_fit_does(run_cli):
    FRAME.with_columns(y=X[:, 0] > 40).write_csv("y.csv")
    variances = compute_svd_scores(X, 4).var(axis=0)
    k = int((variances.cumsum() / variances.sum()).searchsorted(0.9)) + 1
    result = run_cli(
        "evaluate y.csv --target y --no-scale --test-size 0 -C 1 -k 90%,none --json"
    ).json
    assert [row["n_components"] for row in result["results"]] == [k, None]


def test_weights_skip_the_subtotals_that_the_fit_skips(run_cli):
    x = np.random.default_rng(0).integers(1, 99, (3000, 4))
    lines = ["shop,a,b,c,w"]
    for part in np.split(x, 30):
        lines += [",".join(["north", *map(str, row)]) for row in part]
        lines.append(",".join(["Subtotal", *map(str, part.sum(axis=0))]))
    Path("long.csv").write_text("\n".join(lines))
    expected = np.linalg.eigvalsh(np.cov(x[:, :3].T, fweights=x[:, 3]))[::-1]
    np.testing.assert_allclose(
        run_cli("fit long.csv --weights w --json").json["explained_variance"], expected
    )


def test_preprocessing_is_stored_and_continues_across_shards(run_cli):
    levels = np.exp(0.01 * X.cumsum(axis=0))
    for index, part in enumerate(pl.DataFrame(levels, NAMES).iter_slices(100)):
        part.write_csv(f"parts/part-{index}.csv")
    run_cli("fit parts -k 2 -o m.npz --preprocess log --preprocess diff --preprocess pareto")
    returns = np.diff(np.log(levels), axis=0)
    expected = compute_svd_scores(returns / returns.std(axis=0, ddof=1) ** 0.5, 2)
    result = run_cli("transform m.npz parts -o s.npy --json").json
    assert (result["n_samples"], result["n_unscored"]) == (300, 0)
    np.testing.assert_allclose(np.load("s.npy"), [[np.nan] * 2, *expected], atol=1e-9)
    run_cli("monitor m.npz parts --alpha 1e-9")
    levels[150, 1] = 0
    pl.DataFrame(levels, NAMES).write_csv("new.csv")
    error = run_cli("transform m.npz new.csv", status=2).err
    assert 'new.csv, row 151 (line 152), column "width"' in error and "log" in error
    assert "diff" in run_cli("export m.npz -o m.onnx", status=2).err


def test_python_fits_the_same_model(run_cli):
    run_cli("fit parts -k 2 --scale -o m.npz")
    longaxis.fit_model("parts", 2, scale=True).save("python.npz")
    assert Path("python.npz").read_bytes() == Path("m.npz").read_bytes()
