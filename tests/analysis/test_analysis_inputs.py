"""Column roles, input and output types, degenerate tables and invalid options."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from stores import make_factor_table, make_stores

import longaxis
from longaxis import InputError, analyze

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"
NOISE = np.random.default_rng(0).normal(size=(40, 60))
X, Y, Z = NOISE.T[:3]


def test_penguin_columns_get_their_roles():
    analysis = analyze(PENGUINS)
    roles = dict(analysis.columns.select("column", "role").rows())
    assert [roles[name] for name in ("species", "island", "year", "body_mass_g")] == [
        "group",
        "left out: text",
        "supplementary",
        "used",
    ]
    assert analysis.n_samples == 342
    assert analysis.scores.filter(pl.col("PC1").is_null())["row"].to_list() == [4, 272]
    assert "year" in analyze(PENGUINS, use="year").features


def test_numeric_classes_are_groups_and_not_data():
    analysis = analyze({"a": X, "b": X + Y, "Class": (X > 0) * 1.0}, 1)
    assert analysis.features == ["a", "b"]
    assert analysis.group_means["group"].to_list() == ["0", "1"]
    assert analysis.group_means["size"].to_list() == [(X <= 0).sum(), (X > 0).sum()]


def test_columns_may_have_numbers_for_names():
    analysis = analyze(pd.DataFrame(NOISE[:, :5]), 1, id=0, supplementary=[1])
    assert analysis.features == ["2", "3", "4"]
    assert analysis.scores.index.name == "0"


def test_unconverged_imputation_is_reported(monkeypatch):
    monkeypatch.setattr("longaxis._core.impute.MAX_ITER", 1)
    with pytest.warns(longaxis.AccuracyWarning) as caught:
        analysis = analyze(make_stores())
    assert str(caught[0].message) in analysis.summary


def test_pandas_results_align_with_the_input():
    table = make_stores().sample(frac=1, random_state=0)
    analysis = analyze(table)
    assert analysis.scores.index.equals(table.index)
    assert analysis.loadings.index.tolist() == analysis.features
    complete = table.dropna().index
    z = (table[analysis.features] - analysis.model.mean) / analysis.model.scale
    assert_allclose(
        analysis.scores.loc[complete], z.loc[complete] @ analysis.components, atol=1e-12
    )
    assert analyze(table, id="store").scores.index.tolist() == table["store"].tolist()


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_results_have_the_type_of_the_input(convert):
    table = convert(make_stores())
    analysis = analyze(table)
    assert (
        type(analysis.scores)
        is type(analysis.correlations)
        is type(analysis.outliers)
        is type(table)
    )
    assert pl.DataFrame(analysis.scores).columns == ["store", "PC1", "PC2", "PC3"]


def test_the_saved_model_scores_rows_as_the_analysis_did(tmp_path):
    table = make_stores()
    analysis = analyze(table)
    model = longaxis.load(analysis.save(tmp_path)["model"])
    assert_allclose(model.transform(table), analysis.scores, atol=1e-5)
    assert model.monitor(table).n_alarms >= 3


def test_numbers_need_no_chart_library():
    code = (
        f"import sys, longaxis; result = longaxis.analyze({str(PENGUINS)!r}); "
        "result.scores, result.summary; "
        "assert not {'altair', 'vl_convert', 'jinja2', 'sklearn', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_wide_table_forms_no_square_matrix():
    table = np.random.default_rng(0).normal(size=(12, 8000))
    tracemalloc.start()
    analysis = analyze(table, 2, rotate="promax")
    assert (
        analysis.summary
        and analysis.model
        and analysis.correlation_circle()
        and analysis.adequacy is None
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000**2 * 8 / 4


DEGENERATE = {
    "two columns": ({"a": X, "b": X + 0.3 * Y}, {}),
    "two columns, both kept": ({"a": X, "b": X + 0.3 * Y}, {"k": 2, "rotate": "promax"}),
    "a column twice": ({"a": X, "b": X}, {"rotate": "varimax"}),
    "a sum of columns": ({"a": X, "b": Y, "c": X + Y}, {"k": 2}),
    "constant and empty": ({"a": X, "b": X + Y, "c": X * 0, "d": X * np.nan}, {}),
    "three rows": (NOISE[:3, :4], {}),
    "three rows, all kept": (NOISE[:3, :4], {"k": 2}),
    "more columns than rows": (NOISE, {"k": 3, "rotate": "varimax"}),
    "no structure": (NOISE[:, :5], {}),
    "none kept": (make_stores(), {"k": 0}),
    "a group for each row": (make_stores(), {"group": "store"}),
    "one group": (make_stores().assign(region="x"), {"group": "region"}),
    "an empty group column": (make_stores().assign(region=None), {"group": "region"}),
    "a constant supplementary column": (make_stores().assign(c=1.0), {"supplementary": "c"}),
    "mostly equal rows": (np.repeat(NOISE[:4, :5], [600, 1, 1, 1], axis=0), {"k": 1}),
    "yes or no": (NOISE[:, :3] > 0, {}),
    "tiny units": (make_stores().iloc[:, 2:] * 1e-30, {"scale": False, "k": 2, "rotate": "promax"}),
    "weights that sum to 1": (make_stores(), {"weights": np.full(120, 1 / 120), "ddof": 0}),
    "unweighted rows": (make_stores(), {"weights": np.arange(120) % 5}),
    "robust without structure": (NOISE[:, :5], {"robust": True}),
    "robust and wide": (NOISE, {"robust": True, "k": 2}),
    "only years and numbers": ({"year": np.arange(1980, 2020), "a": X, "b": X + Y}, {}),
    "a constant band": (NOISE * (np.arange(60) > 9), {"preprocess": "savgol:5:2:1", "k": 2}),
    "names of results": ({"PC1": [f"r{i}" for i in range(40)], "Q": X, "T2": X + Y / 3}, {}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_tables_get_a_complete_report(case, tmp_path):
    table, options = DEGENERATE[case]
    analysis = analyze(table, **options)
    assert "nan" not in analysis.summary and "inf" not in analysis.summary
    assert (
        len(analysis.scores)
        == len(analysis.row_cos2)
        == len(analysis.distances)
        == len(pd.DataFrame(table))
    )
    page = analysis.save(tmp_path)["report"].read_text("utf-8")
    charts = page.partition('id="charts">')[2].partition("</script>")[0]
    assert charts and "NaN" not in charts and "Infinity" not in charts


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"a": X}, {}, "found 1 numeric column with variance"),
        ({"a": X, "b": X * 0}, {}, 'Excluded: "b"'),
        (NOISE[:2], {}, "2 rows with values.*transpose=True"),
        ({"a": X, "b": X, "c": Y}, {"k": 3}, "rank of the data, 2. Request at most 2"),
        (make_stores(), {"k": 50}, "at most 9"),
        ({"a": X, "b": Y * 1e200}, {}, 'column "b": the variance overflows'),
        (NOISE, {"k": 1.5}, "k=1.5"),
        (NOISE, {"k": "most"}, "85%, or kaiser"),
        (NOISE, {"alpha": 5}, "alpha=5"),
        (NOISE, {"rotate": "oblimin"}, "varimax or promax"),
        (NOISE, {"missing": "skip"}, "impute or drop"),
        (NOISE, {"lang": "fr"}, 'lang="zh"'),
        (NOISE, {"weights": -np.arange(40)}, "row 2: .*-1"),
        (NOISE, {"weights": [1, 2]}, "40"),
        (np.eye(4), {"input": "correlation", "n_samples": 4}, "cannot give a matrix of rank 4"),
        (NOISE, {"k": 0, "composite": True}, "none is kept"),
        (np.outer([1, 2, 3, 4], [1, 3]), {"preprocess": "l2"}, "rows are equal"),
        (NOISE, {"negative": "x1"}, "composite=True"),
        (NOISE, {"composite": True, "scale": False}, "requires standardized"),
        (NOISE, {"n_samples": 30}, "only to a correlation"),
        (NOISE, {"mixed": True}, "no categorical column"),
        (np.eye(3), {"input": "correlation", "robust": True}, "cannot be combined"),
        (make_stores(), {"group": "regoin"}, 'Did you mean "region"'),
        (make_stores(), {"weights": "region"}, "must be numeric"),
        (make_stores(), {"composite": True, "negative": "region"}, "not an analyzed column"),
    ],
)
def test_invalid_input_names_the_remedy(table, options, message):
    with pytest.raises(InputError, match=message):
        analyze(table, **options)


def test_unavailable_results_name_the_option():
    analysis = analyze(make_stores())
    with pytest.raises(InputError, match="rotate="):
        _ = analysis.rotated_loadings
    with pytest.raises(InputError, match="raise k"):
        analysis.score_map(1, 7)


def test_a_group_written_once_for_each_block_holds_for_its_rows():
    labels = [name if i == 0 else None for name in "pqrs" for i in range(10)]
    merged = analyze({"g": labels, "x": X, "y": X + Y, "z": Z}, k=1)
    full = analyze({"g": np.repeat(list("pqrs"), 10), "x": X, "y": X + Y, "z": Z}, k=1)
    assert merged.group_means.equals(full.group_means)
    gaps = analyze({"g": ["p", None, "q", None] * 10, "x": X, "y": X + Y, "z": Z}, k=1)
    assert gaps.group_means["size"].to_list() == [10, 10]


def test_names_are_preferred_to_a_serial_number_as_the_id():
    names = [f"{first}{second}ton" for first in "ABCDE" for second in "aeiouyrl"]
    table = pd.DataFrame({"id": np.arange(1001, 1041), "town": names, "x": X, "y": X + Y})
    assert analyze(table, 1).to_dict()["id"] == "town"
    assert analyze(table.drop(columns="town"), 1).to_dict()["id"] == "id"


def test_a_linear_column_is_constant_after_diff():
    analysis = analyze({"a": X, "b": X + Y, "t": 0.1 * np.arange(40)}, 1, preprocess="diff")
    assert analysis.features == ["a", "b"]


def test_a_column_of_rounding_noise_is_constant():
    analysis = analyze({"a": X, "b": X + Y, "c": 100 + 1e-14 * np.sign(Z)}, 1)
    assert analysis.to_dict()["left_out"] == {"c": "constant"}


def test_variable_labels_are_listed_with_their_columns(tmp_path):
    pytest.importorskip("pyreadstat")
    path = tmp_path / "survey.dta"
    table = make_factor_table(30, 3)
    table.to_stata(path, write_index=False, variable_labels={"v2": "Trust in courts"})
    analysis = analyze(path)
    assert analysis.columns["label"].to_list() == [None, "Trust in courts", None]
    assert "Trust in courts" in analysis.save(tmp_path)["report"].read_text("utf-8")


def test_a_table_of_only_text_is_analyzed_as_mixed_data():
    table = make_factor_table(200, 4).apply(pd.qcut, q=3, labels=["low", "mid", "high"])
    analysis = analyze(table.astype(str), 2, mixed=True, ddof=0)
    indicators = pd.get_dummies(table).to_numpy(float)
    frequencies = indicators.mean(axis=0)
    expected = np.linalg.svdvals((indicators - frequencies) / np.sqrt(200 * frequencies)) ** 2
    assert_allclose(analysis.explained_variance, expected[:2])
    assert analysis.to_dict()["group"] is None


def test_a_series_of_weights_is_aligned_by_index():
    table = make_factor_table(50, 3)
    weights = pd.Series(np.arange(50) % 4, table.index)
    expected = analyze(table, 2, weights=weights.to_numpy()).loadings
    assert_allclose(analyze(table, 2, weights=weights[::-1]).loadings, expected)


def test_a_weight_may_be_missing_only_in_a_row_without_values():
    table = make_factor_table(30, 3).assign(w=2.0)
    table.loc[4] = np.nan
    assert analyze(table, 1, weights="w").scores["PC1"].isna().tolist().index(True) == 4
    table.loc[9, "w"] = np.nan
    with pytest.raises(InputError, match="row 10"):
        analyze(table, 1, weights="w")


def test_a_supplementary_column_gets_no_advice_to_ignore_it():
    table = make_factor_table(40, 3).assign(points=(8000 + 300 * X).round())
    assert "points" in analyze(table).notes[0]
    assert analyze(table, supplementary="points").notes == []


def test_to_dict_is_strict_json():
    result = analyze(np.random.default_rng(0).normal(size=(30, 3)), 2, composite=True).to_dict()
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"input": "correlation"}, r"shape \(30, 3\)"), ({"weights": [-1] * 30}, ": weights is -1")],
)
def test_error_names_the_shape_or_the_keyword(keywords, message):
    with pytest.raises(InputError, match=message):
        analyze(np.random.default_rng(0).normal(size=(30, 3)), **keywords)
