"""Preprocessing steps and the FAMD encoding, against SciPy, scikit-learn, pandas and prince."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.signal
import scipy.stats
from fixtures.reference import load_table
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import normalize

from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.preprocessing import (
    MixedEncoder,
    Preprocessor,
    fit_mixed_encoder,
    fit_preprocessor,
    parse_steps,
)
from longaxis.exceptions import InputError

VALUES = np.random.default_rng(0).lognormal(size=(40, 25))
INCOMPLETE = np.where(np.random.default_rng(1).random(VALUES.shape) < 0.05, np.nan, VALUES)
CHAIN = ["log", "diff", "savgol:5:2:1", "diff", "snv", "pareto", "l2"]


def preprocess(specs, values, **options):
    return fit_preprocessor(specs, values, **options).transform(values)


def scale_pareto(values):
    return (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0, ddof=1) ** 0.5


@pytest.mark.parametrize("values", [VALUES, INCOMPLETE], ids=["complete", "incomplete"])
@pytest.mark.parametrize(
    ("spec", "compute_expected"),
    [
        ("log", np.log),
        ("diff", lambda x: pd.DataFrame(x).diff()),
        ("snv", lambda x: scipy.stats.zscore(x, axis=1, ddof=1, nan_policy="omit")),
        ("pareto", scale_pareto),
        ("l2", lambda x: normalize(np.nan_to_num(x)) + 0 * x),
    ],
)
def test_step_matches_its_definition(spec, compute_expected, values):
    original = values.copy()
    assert_allclose(preprocess(spec, values), compute_expected(values), atol=1e-13)
    assert_array_equal(values, original)


@pytest.mark.parametrize(
    ("window", "order", "derivative"), [(3, 0, 0), (5, 2, 0), (11, 2, 1), (15, 4, 2), (25, 3, 3)]
)
def test_savgol_matches_scipy(window, order, derivative):
    expected = scipy.signal.savgol_filter(VALUES, window, order, derivative)
    assert_allclose(
        preprocess(f"savgol:{window}:{order}:{derivative}", VALUES), expected, atol=1e-9
    )


def test_savgol_does_not_spread_missing_values():
    lines = np.outer([1.0, 2.0, 3.0], np.arange(20))
    lines[0, 7] = lines[1] = np.nan
    expected = np.array([[1.0], [2.0], [3.0]]) + 0 * lines
    assert_allclose(preprocess("savgol:7:2:1", lines), expected)


@pytest.mark.parametrize("boundaries", [[1, 2, 3], [0, 17, 17, 39], range(40)])
def test_batches_give_the_same_result_as_one_table(boundaries):
    batches = np.split(INCOMPLETE, boundaries)
    preprocessor = fit_preprocessor(CHAIN, lambda: iter(batches))
    actual = np.vstack(list(map(preprocessor.start_stream(), batches)))
    assert_allclose(actual, preprocess(CHAIN, INCOMPLETE), atol=1e-12)
    assert np.isnan(actual).all(axis=1).sum() == preprocessor.warmup_row_count == 2


def test_stream_does_not_depend_on_a_reused_buffer():
    transform_batch, buffer = fit_preprocessor("diff", VALUES).start_stream(), VALUES[:5].copy()
    transform_batch(buffer)
    buffer[:] = VALUES[5:10]
    assert_array_equal(transform_batch(buffer), np.diff(VALUES[4:10], axis=0))


def test_data_is_not_read_without_pareto():
    preprocessor = fit_preprocessor([" Log", "snv"], lambda: pytest.fail("data was read"))
    assert preprocessor.specs == ("log", "snv")
    assert not preprocessor.sets_scale


def test_pareto_weights_are_frequencies():
    weights = np.arange(40) % 3
    weighted = fit_preprocessor("pareto", lambda: np.split(INCOMPLETE, 4), weights=weights)
    repeated = np.repeat(INCOMPLETE, weights, axis=0)
    assert_allclose(weighted.transform(repeated), scale_pareto(repeated), atol=1e-13)


def test_pareto_handles_large_offsets_and_constant_columns():
    values = np.c_[VALUES[:, 0] + 1e9, np.full(40, 0.1), np.full(40, np.nan)]
    actual = fit_preprocessor("pareto", lambda: np.split(values, [7, 30])).transform(values)
    assert_allclose(actual[:, :1], scale_pareto(VALUES[:, :1]), atol=1e-6)
    assert_allclose(actual[:, 1:], np.tile([0, np.nan], (40, 1)), atol=1e-16)


def test_unsigned_integers_do_not_wrap_around():
    assert preprocess("diff", np.array([[5], [3]], np.uint8))[1, 0] == -2


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_normalization_keeps_float32_at_any_magnitude(magnitude):
    actual = preprocess("l2", np.array([[3, -4], [0, 0]], np.float32) * np.float32(magnitude))
    assert actual.dtype == np.float32
    assert_allclose(actual, [[0.6, -0.8], [0, 0]], rtol=1e-6)


def test_inverse_restores_the_input():
    preprocessor = fit_preprocessor(["log", "pareto"], INCOMPLETE)
    assert preprocessor.is_invertible
    assert_allclose(preprocessor.inverse_transform(preprocessor.transform(INCOMPLETE)), INCOMPLETE)


@pytest.mark.parametrize("spec", ["diff", "snv", "l2", "savgol:5:2:0"])
def test_step_without_an_inverse_is_rejected(spec):
    preprocessor = fit_preprocessor(["log", spec], VALUES)
    assert not preprocessor.is_invertible
    with pytest.raises(InputError, match=f'preprocess="{spec}", which has no inverse'):
        preprocessor.inverse_transform(VALUES)


@pytest.mark.parametrize(
    ("spec", "index", "value", "message"),
    [
        ("log", (23, 4), 0, "row 23, column 4: .* positive values, got 0"),
        ("log", (23, 4), -1.5, "row 23, column 4: .* got -1.5"),
        ("snv", 23, 0.1, "row 23: .* standard deviation"),
        ("diff", (23, 4), np.inf, "row 23, column 4: The value is infinite"),
        ("pareto", (23, 4), -np.inf, "row 23, column 4: The value is infinite"),
    ],
)
def test_error_gives_the_location_in_the_stream(spec, index, value, message):
    values = VALUES.copy()
    values[index] = value
    batches = np.split(values, 4)
    with pytest.raises(InputError, match=message):
        list(map(fit_preprocessor(spec, lambda: batches).start_stream(), batches))


def test_error_uses_the_location_from_the_caller():
    with pytest.raises(InputError) as raised:
        fit_preprocessor(["diff", "log", "pareto"], VALUES, locate=lambda i, j: f"cell {i}/{j}")
    assert raised.value.location == f"cell 1/{np.argmax(VALUES[1] < VALUES[0])}"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("sqrt", "not a preprocessing step"),
        ("savgol:5:2", "savgol:WINDOW:ORDER:DERIVATIVE"),
        ("savgol:-5:2:0", "not a preprocessing step"),
        (3, "preprocess=3 is not"),
        ("savgol:4:2:0", "WINDOW=4"),
        ("savgol:5:5:0", "ORDER=5"),
        ("savgol:5:1:2", "DERIVATIVE=2"),
    ],
)
def test_invalid_spec_is_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        parse_steps(spec)


def test_window_longer_than_the_row_is_rejected():
    with pytest.raises(InputError, match="n_features=25"):
        preprocess("savgol:27:2:0", VALUES)


def test_preprocessor_state_round_trips_through_json():
    preprocessor = fit_preprocessor(CHAIN, VALUES)
    restored = Preprocessor.from_state(json.loads(json.dumps(preprocessor.to_state())), 25)
    assert_array_equal(restored.transform(VALUES), preprocessor.transform(VALUES))


@pytest.mark.parametrize(
    "state",
    [
        "log",
        [{}],
        [{"step": "exp"}],
        [{"step": "savgol:5:2:0"}],
        [{"step": "pareto"}],
        [{"step": "pareto", "mean": [0], "scale": [1]}],
        [{"step": "pareto", "mean": [0, 0], "scale": [1, 0]}],
        [{"step": "pareto", "mean": [0, {}], "scale": [1, 1]}],
    ],
)
def test_malformed_preprocessor_state_is_rejected(state):
    with pytest.raises(ValueError, match=r"step|scale|window"):
        Preprocessor.from_state(state, 2)


def split_penguins(table):
    categorical = {name: table[name] for name in ("species", "island", "sex")}
    return table.filter(regex="_mm|_g").to_numpy(float), categorical


def test_famd_matches_prince():
    prince = pytest.importorskip("prince")
    table = load_table("penguins").drop(columns="year").dropna()
    expected = prince.FAMD(n_components=6, engine="scipy").fit(table)
    columns = split_penguins(table)
    encoded = fit_mixed_encoder(*columns, ddof=0).transform(*columns)
    result = fit_pca(encoded, FitOptions(6, ddof=0))
    assert_allclose(result.variances, expected.eigenvalues_, rtol=1e-8)
    assert_allclose(100 * result.ratios, expected.percentage_of_variance_, rtol=1e-8)
    scores = np.abs(encoded @ result.components.T)
    assert_allclose(scores, expected.row_coordinates(table).abs(), rtol=0, atol=1e-8)


def test_famd_without_numeric_columns_is_proportional_to_mca():
    prince = pytest.importorskip("prince")
    table = load_table("penguins").dropna()[["species", "island", "sex"]]
    columns = split_penguins(table)
    encoded = fit_mixed_encoder(*columns).transform(*columns)
    scores = encoded @ fit_pca(encoded, FitOptions(2)).components.T
    expected = prince.MCA(2, engine="scipy").fit(table).row_coordinates(table)
    assert_allclose(np.abs(scores), np.sqrt(3) * expected.abs(), rtol=0, atol=1e-8)


def test_famd_weights_are_frequencies():
    table = load_table("penguins")
    weights = np.where(table["island"] == "Dream", 0, np.arange(len(table)) % 3)
    weighted = fit_mixed_encoder(*split_penguins(table), weights=weights)
    repeated = fit_mixed_encoder(*split_penguins(table.loc[table.index.repeat(weights)]))
    assert weighted.categories == repeated.categories
    assert_allclose([weighted.mean, weighted.scale], [repeated.mean, repeated.scale])


@pytest.mark.parametrize(
    "labels",
    [
        ["b", None, "a", "b"],
        np.array(["b", np.nan, "a", "b"], object),
        pd.Series(["b", None, "a", "b"], dtype="string"),
        pd.Series(["b", None, "a", "b"], dtype="category"),
        pl.Series(["b", None, "a", "b"]),
    ],
)
def test_missing_labels_stay_missing(labels):
    columns = np.empty((4, 0)), {"kind": labels}
    encoder = fit_mixed_encoder(*columns)
    encoded, frequencies = encoder.transform(*columns), np.array([1 / 3, 2 / 3])
    indicators = np.array([[0, 1], [np.nan, np.nan], [1, 0], [0, 1]])
    assert encoder.indicator_names == ["kind=a", "kind=b"]
    assert_allclose(encoded, (indicators - frequencies) / np.sqrt(frequencies))
    assert encoder.inverse_transform(encoded)[1]["kind"].tolist() == ["b", None, "a", "b"]


def test_encoder_state_round_trips_and_inverts():
    table = load_table("penguins")
    encoder = fit_mixed_encoder(*split_penguins(table))
    restored = MixedEncoder.from_state(json.loads(json.dumps(encoder.to_state(), sort_keys=True)))
    numeric, categorical = split_penguins(table[200:])
    decoded, labels = encoder.inverse_transform(restored.transform(numeric, categorical))
    assert_allclose(decoded, numeric)
    assert labels["species"].tolist() == categorical["species"].tolist()


@pytest.mark.parametrize(
    "change", [{"categories": None}, {"categories": [["a", []]]}, {"n_numeric": 2}, {"scale": 1}]
)
def test_malformed_encoder_state_is_rejected(change):
    state = fit_mixed_encoder(VALUES[:2, :1], {"a": "xy"}).to_state()
    with pytest.raises(ValueError, match="must"):
        MixedEncoder.from_state(state | change)


def test_unknown_or_entirely_missing_category_is_rejected():
    encoder = fit_mixed_encoder(VALUES[:2], {"kind": ["a", "b"]})
    with pytest.raises(InputError, match='row 1, column "kind": The category "c"'):
        encoder.transform(VALUES[:2], {"kind": ["a", "c"]})
    with pytest.raises(InputError, match='column "kind": Every value is missing'):
        fit_mixed_encoder(VALUES[:2], {"kind": [None, None]})
