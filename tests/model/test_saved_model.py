"""A loaded model scores every kind of input, and monitors it."""

import dataclasses
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from reference import make_harmonic, make_normal

from longaxis import InputError, Model, fit_model, load
from longaxis._core.control_limits import calibrate_limits
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.preprocessing import fit_mixed_encoder, fit_preprocessor

NAMES = list("abcdef")
X = make_normal(0, 400, 2) * [3, 2] @ [[1, 1, 1, 1, 1, 1], [1, -1, 1, -1, 1, -1]] + make_harmonic(
    400, 6
)
OPTIONS = FitOptions(2, scale=True)
RESULT = fit_pca(X, OPTIONS)
MODEL = Model(RESULT, NAMES, limits=calibrate_limits(RESULT, X, OPTIONS))
Z = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)
COMPONENTS = np.linalg.svd(Z, full_matrices=False)[2][:2]
SCORES = Z @ COMPONENTS.T * np.sign((COMPONENTS * MODEL.components).sum(axis=1))
SHUFFLED = {"id": list(map(str, range(400)))} | {n: X[:, NAMES.index(n)] for n in "fbdace"}


def write_file(directory):
    pl.DataFrame(SHUFFLED).write_parquet(directory / "x.parquet")
    return directory / "x.parquet"


KINDS = {
    "array": lambda _: X,
    "list": lambda _: X.tolist(),
    "sparse": lambda _: sp.csc_matrix(X),
    "pandas": lambda _: pd.DataFrame(SHUFFLED),
    "polars": lambda _: pl.DataFrame(SHUFFLED),
    "dict": lambda _: SHUFFLED,
    "lazy frame": lambda _: pl.LazyFrame(SHUFFLED),
    "padded names": lambda _: pd.DataFrame(SHUFFLED).add_suffix(" "),
    "arrow": lambda _: pa.table(SHUFFLED),
    "arrays": lambda _: iter(np.split(X, [1, 1, 90])),
    "frames": lambda _: [pl.DataFrame(SHUFFLED)[:50], pd.DataFrame(X[50:], columns=NAMES)],
    "dask": lambda _: pytest.importorskip("dask.array").from_array(X, (150, 6)),
    "path": write_file,
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_gives_the_scores_and_distances_of_an_svd(kind, tmp_path):
    np.testing.assert_allclose(MODEL.transform(KINDS[kind](tmp_path)), SCORES, atol=1e-10)
    result = MODEL.monitor(KINDS[kind](tmp_path))
    np.testing.assert_allclose(result.t2, (SCORES**2 / SCORES.var(axis=0, ddof=1)).sum(axis=1))
    np.testing.assert_allclose(result.q, (Z**2).sum(axis=1) - (SCORES**2).sum(axis=1))


INCOMPLETE = X.copy()
INCOMPLETE[3, 1] = INCOMPLETE[5] = np.nan


@pytest.mark.parametrize("preprocess", [(), "snv"])
def test_dask_input_gives_lazy_scores_with_missing_values(preprocess):
    da = pytest.importorskip("dask.array")
    model = fit_model(X, 2, missing="impute", preprocess=preprocess)
    scores = model.transform(da.from_array(INCOMPLETE, ((150, 0, 250), (3, 3))))
    assert isinstance(scores, da.Array)
    np.testing.assert_allclose(scores.compute(), model.transform(INCOMPLETE), atol=1e-10)


def test_dask_partitions_are_computed_one_at_a_time_in_row_order():
    da = pytest.importorskip("dask.array")
    from dask.callbacks import Callback

    model, graphs = fit_model(X, 2, preprocess="diff"), []
    collection = da.from_array(X, ((150, 0, 250), 6))
    with Callback(start=graphs.append):
        scores = model.transform(collection)
    assert len(graphs) == 3
    expected = (np.diff(X, axis=0) - model.mean) @ model.components.T
    np.testing.assert_allclose(scores[1:], expected, atol=1e-10)


def test_tensor_with_missing_values_gives_a_tensor():
    torch = pytest.importorskip("torch")
    scores = MODEL.transform(torch.from_numpy(INCOMPLETE), missing="impute")
    assert isinstance(scores, torch.Tensor)
    np.testing.assert_allclose(scores[6:], SCORES[6:], atol=1e-10)


@pytest.mark.parametrize("names", [NAMES, [400, 410, 420, 430, 440, 450]])
@pytest.mark.parametrize("extra_columns", [{}, {"note": "text"}])
def test_series_is_matched_by_its_index(names, extra_columns):
    model = dataclasses.replace(MODEL, features=list(map(str, names)))
    row = pd.DataFrame(X, columns=names).assign(**extra_columns).iloc[7, ::-1]
    np.testing.assert_allclose(model.transform(row), SCORES[7])
    np.testing.assert_allclose(model.transform(pd.Series(X[7])), SCORES[7])


def test_fit_model_computes_a_dask_frame():
    frame = pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame(SHUFFLED), 3)
    model = fit_model(frame, 2, scale=True)
    np.testing.assert_allclose(model.explained_variance, SCORES.var(axis=0, ddof=1))


@pytest.mark.parametrize("keyword", ["shet", "header"])
def test_invalid_read_option_is_named(keyword):
    with pytest.raises(InputError) as caught:
        MODEL.transform(X, **{keyword: "x"})
    assert caught.value.parameter == keyword


def test_summary_is_strict_json_if_a_constant_column_changes():
    model = fit_model(np.c_[X, np.full(400, 1.5)], 2)
    summary = model.monitor(np.c_[X, np.full(400, 90.5)]).to_dict()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary["contributions"][0]["standardized_deviation"] is None


def test_row_may_start_with_none():
    expected = MODEL.transform([[np.nan, *X[0, 1:]]], missing="impute")[0]
    np.testing.assert_allclose(MODEL.transform([None, *X[0, 1:]], missing="impute"), expected)


@pytest.mark.parametrize("convert", [np.array, lambda x: pl.DataFrame(x, nan_to_null=True)])
def test_inverse_transform_keeps_an_unscored_row(convert):
    rows = MODEL.inverse_transform(convert(MODEL.transform(INCOMPLETE, missing="impute")))
    assert np.isnan(rows[5]).all()
    np.testing.assert_allclose(rows[6:], MODEL.inverse_transform(SCORES[6:]), atol=1e-10)


@pytest.mark.parametrize("weights", [np.ones(7), -np.ones(400)])
def test_invalid_weights_are_named_by_their_keyword(weights):
    with pytest.raises(InputError, match=r"\bweights (has|is)") as caught:
        fit_model(X, 2, weights=weights)
    assert caught.value.parameter == "weights"


def test_inverse_transform_gives_the_projection_in_the_datas_units():
    expected = Z @ COMPONENTS.T @ COMPONENTS * X.std(axis=0, ddof=1) + X.mean(axis=0)
    named = pd.DataFrame({"id": "x", "PC2": SCORES[:, 1], "PC1": SCORES[:, 0]})
    for scores in (SCORES, named):
        np.testing.assert_allclose(MODEL.inverse_transform(scores), expected, atol=1e-10)


@pytest.mark.parametrize("method", [MODEL.transform, MODEL.monitor], ids=["transform", "monitor"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame(SHUFFLED).drop(columns="d"), 'no column "d"'),
        (pd.DataFrame(X[:, [*range(6), 0]], columns=[*NAMES, "a"]), "share a name"),
        (X[:, :5], "5 numeric columns, and the model has 6"),
        (np.where(X[7, 2] == X, np.nan, X), 'row 7 .*column "c": missing value.*missing="impute"'),
        (np.where(X[7, 2] == X, np.inf, X), 'row 7 .*column "c": .*infinite'),
    ],
)
def test_wrong_input_is_named(method, data, message):
    with pytest.raises(InputError, match=message):
        method(data)


def test_a_model_that_imputes_scores_a_row_from_its_observed_values():
    incomplete = X.copy()
    incomplete[:, 2] = np.nan
    model = dataclasses.replace(MODEL, imputes=True)
    mean_imputed = MODEL.transform(np.where(np.isnan(incomplete), X.mean(axis=0), X))
    assert np.std(model.transform(incomplete) - SCORES) < np.std(mean_imputed - SCORES) / 3
    assert model.monitor(incomplete).n_alarms < 10


def test_a_fault_is_one_run_that_names_its_column():
    faulty = X.copy()
    faulty[100:150, 3] += 12
    faulty[300] = X.mean(axis=0) + 60 * (np.arange(6) % 2)
    result = MODEL.monitor(faulty, alpha=1e-6)
    assert [run[:2] for run in result.runs] == [(101, 150), (301, 301)]
    assert result.runs[0].leading == ["d"] == result.leading(120)[:1]
    assert sorted(result.leading(300)) == ["b", "d", "f"]
    assert result.to_frame()["leading"][120] == "; ".join(result.leading(120))
    assert repr(result).startswith("<Monitoring: 51 alarms in 400 rows")


def test_a_value_whose_square_overflows_is_an_alarm():
    result = MODEL.monitor([X[0], [1e308, -1e308, 0, 0, 0, 0]])
    assert result.alarm.tolist() == [False, True]
    result.chart().to_json()


def test_a_model_without_limits_names_the_remedy():
    with pytest.raises(InputError, match="longaxis fit or longaxis analyze"):
        Model(RESULT, NAMES).monitor(X)


def test_a_model_describes_itself_and_pickles():
    assert b"longaxis._" not in pickle.dumps(MODEL)
    model = pickle.loads(pickle.dumps(MODEL))
    ratio = (SCORES**2).sum() / (Z**2).sum()
    assert f"2 components of 6 standardized columns, {ratio:.1%}" in repr(model)
    np.testing.assert_allclose(model.explained_variance, SCORES.var(axis=0, ddof=1))


@pytest.mark.parametrize("kind", ["pandas", "polars", "file"])
def test_transform_warns_of_a_change_of_units(kind, tmp_path):
    cents = pd.DataFrame(SHUFFLED).assign(d=100 * X[:, 3])
    cents.to_csv(tmp_path / "cents.csv", index=False)
    data = {"pandas": cents, "polars": pl.from_pandas(cents), "file": tmp_path / "cents.csv"}[kind]
    with pytest.warns(UserWarning, match='column "d": .* far outside') as caught:
        MODEL.transform(data)
    assert [warning.filename for warning in caught] == [__file__]


def test_one_query_gives_one_vector():
    for query in X[3], X[3].tolist(), pd.Series(X[3]), pd.Series(X[3], NAMES)[::-1]:
        np.testing.assert_allclose(MODEL.transform(query), SCORES[3], strict=True)
    with pytest.raises(InputError, match="5 numeric columns"):
        MODEL.transform(X[3, :5])


@pytest.mark.parametrize("imputes", [False, True])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array, lambda x: iter(np.split(x, [6]))])
def test_a_row_without_values_is_unscored(convert, imputes):
    is_empty = np.isin(np.arange(400), [5, 6, 399])[:, None]
    values, model = np.where(is_empty, np.nan, X), dataclasses.replace(MODEL, imputes=imputes)
    expected = np.where(is_empty, np.nan, SCORES)
    np.testing.assert_allclose(model.transform(convert(values)), expected, atol=1e-10)
    result = model.monitor(convert(values))
    np.testing.assert_array_equal(np.isnan(result.q), is_empty[:, 0])
    assert [run[:2] for run in result.unscored_runs] == [(6, 7), (400, 400)]
    assert result.n_unscored == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["tiny float32", "tiny float64", "periodic", "large integers"])
def test_training_data_gets_no_drift_warning(kind, tmp_path):
    values = make_normal(0, 6400, 64)
    if kind == "periodic":
        values[::100, 0] = values[::101, 1] = 1e4
    elif kind == "large integers":
        values = (30 * values).astype(int) + 2**60
    else:
        values[:, 0] *= 1e-33 if kind == "tiny float32" else 1e-200
        values = values.astype(kind.split()[1])
    np.save(tmp_path / "x.npy", values)
    model = fit_model(tmp_path / "x.npy", 3, empty="none")
    assert model.transform(tmp_path / "x.npy", empty="none").shape == (6400, 3)


def reload(model, directory):
    model.save(directory / "m.npz")
    return pickle.loads(pickle.dumps(load(directory / "m.npz")))


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_rows_and_scores_are_normalized(convert, tmp_path):
    unit_rows = (X / np.linalg.norm(X, axis=1, keepdims=True)).astype("f4")
    result = fit_pca(unit_rows, FitOptions(3, center=False))
    model = Model(result, preprocessor=fit_preprocessor("l2", X), normalize_scores=True)
    expected = unit_rows @ result.components.T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    actual = reload(model, tmp_path).transform(convert(7 * X.astype("f4")))
    np.testing.assert_allclose(actual, expected.astype("f4"), atol=1e-5, strict=True)


def test_log_is_inverted_and_snv_is_not():
    model = fit_model(np.exp(X), preprocess="log")
    np.testing.assert_allclose(model.inverse_transform(model.transform(np.exp(X))), np.exp(X))
    with pytest.raises(InputError, match="no inverse"):
        fit_model(X, 2, preprocess="snv").inverse_transform(SCORES)


def test_categories_are_encoded_by_name(tmp_path):
    labels = np.where(X[:, 0] > 1, "high", "low")
    indicators = np.column_stack([labels == "high", labels == "low"])
    frequencies = indicators.mean(axis=0)
    encoded = np.hstack([Z, (indicators - frequencies) / frequencies**0.5])
    result = fit_pca(encoded, OPTIONS._replace(scale=False))
    limits = calibrate_limits(result, encoded, OPTIONS._replace(scale=False))
    encoder = fit_mixed_encoder(X, {"level": labels})
    model = reload(Model(result, NAMES, True, limits, encoder=encoder), tmp_path)
    frame = pl.DataFrame(SHUFFLED).with_columns(level=labels)
    frame[3, "level"] = "NA"
    frame.write_csv(tmp_path / "x.csv")
    for data in frame, tmp_path / "x.csv":
        scores = np.delete(model.transform(data), 3, axis=0)
        np.testing.assert_allclose(
            scores, np.delete(encoded, 3, 0) @ result.components.T, atol=1e-9
        )
        assert model.monitor(data, 1e-9).to_dict()["n_imputed"] == 2
    frame[7, "level"] = "medium"
    with pytest.raises(InputError, match=r'row 8.*column "level".*"medium"'):
        model.transform(frame)
    with pytest.raises(InputError, match="cannot express"):
        model.export(tmp_path / "m.onnx")


def test_weights_in_a_series_are_aligned_by_index():
    frame, weights = pd.DataFrame(X, columns=NAMES), pd.Series(np.arange(400) % 3)
    model = fit_model(frame.sort_values("a"), 2, weights=weights)
    expected = np.linalg.eigvalsh(np.cov(X.T, fweights=weights))[:-3:-1]
    np.testing.assert_allclose(model.explained_variance, expected)
