"""The options that change what is analyzed, and the composite score."""

import numpy as np
import pandas as pd
import pytest
from fixtures.reference import load_table
from numpy.testing import assert_allclose
from scipy import signal, stats
from stores import make_factor_table, make_stores

import longaxis
from longaxis import InputError, analyze


def compute_eigenpairs(matrix):
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues[::-1], eigenvectors[:, ::-1]


def test_score_coefficients_and_equations_reproduce_the_scores():
    table = make_factor_table(80, 5, 2)
    analysis, standardized = analyze(table, 2, rotate="varimax"), stats.zscore(table, ddof=1)
    unit_scores = analysis.scores / analysis.scores.std()
    assert_allclose(standardized @ analysis.score_coefficients.to_numpy(), unit_scores)
    expected = pd.concat(
        [analysis.scores, unit_scores.set_axis(["F1", "F2"], axis=1), analysis.rotated_scores],
        axis=1,
    )
    columns = pd.DataFrame(standardized, columns=table.columns)
    assert list(analysis.score_equations) == list(expected)
    for name, equation in analysis.score_equations.items():
        expression = equation.partition("= ")[2].replace("−", "-").replace(" z(", " * (")
        assert_allclose(columns.eval(expression), expected[name], atol=0.01)


def test_composite_score_follows_its_definition():
    table = make_stores().dropna().iloc[:, 2:]
    analysis = analyze(table, 3, composite=True, negative=["complaints", "discount"])
    negated = table.assign(complaints=-table["complaints"], discount=-table["discount"])
    eigenvalues, eigenvectors = (part[..., :3] for part in compute_eigenpairs(negated.corr()))
    coefficients = eigenvectors * np.sign(eigenvectors.sum(axis=0)) @ eigenvalues
    expected = stats.zscore(negated, ddof=1) @ coefficients / eigenvalues.sum()
    assert_allclose(analysis.composite["composite"], expected)
    assert_allclose(analysis.composite["rank"], stats.rankdata(-expected))
    weights = coefficients / np.abs(coefficients).sum()
    assert_allclose(analysis.composite_weights["weight"], weights)


def test_composite_score_is_independent_of_signs_and_column_order():
    table = load_table("usarrests")
    expected = analyze(table, "85%", composite=True).composite
    reordered = table.iloc[:, ::-1].assign(Murder=-table["Murder"])
    actual = analyze(reordered, "85%", composite=True, negative="Murder").composite
    pd.testing.assert_frame_equal(actual, expected)


def test_equal_eigenvalues_do_not_make_the_weights_depend_on_column_order():
    matrix = np.kron(np.eye(2), [[1, 0.6], [0.6, 1]])
    for order in ([0, 1, 2, 3], [2, 0, 3, 1]):
        analysis = analyze(matrix[order][:, order], 2, input="correlation", composite=True)
        assert_allclose(analysis.composite_weights["weight"], 0.25)


def test_a_component_whose_loadings_sum_to_zero_is_omitted_and_reported():
    table = make_factor_table(50, 2)
    analysis = analyze(table, 2, composite=True)
    assert_allclose(analysis.composite["composite"], analysis.scores["PC1"])
    assert "Omitted, since their loadings sum to zero: PC2." in analysis.summary
    with pytest.raises(InputError, match="negative"):
        analyze(table * [1, -1], 1, composite=True)


def test_a_negative_weight_is_reported():
    table = make_factor_table(50, 4) * [1, 1, 1, -1]
    assert 'The weight is negative for "v4"' in analyze(table, composite=True).summary
    assert "is negative" not in analyze(table, composite=True, negative="v4").summary


def test_equal_rows_share_a_rank():
    table = make_factor_table(20, 3)
    table.iloc[:2] = 9.0
    assert sorted(analyze(table, 1, composite=True).composite["rank"])[:3] == [1, 1, 3]


@pytest.mark.parametrize(
    ("kind", "scale"), [("correlation", True), ("covariance", True), ("covariance", False)]
)
def test_a_matrix_gives_the_results_of_its_observations(kind, scale):
    table = make_factor_table(200, 6, 2) * [1, 2, 3, 2, 2, 3]
    matrix = table.corr() if kind == "correlation" else table.cov()
    actual = analyze(matrix, input=kind, n_samples=200, scale=scale, rotate="varimax")
    expected = analyze(table, scale=scale, rotate="varimax")
    assert (actual.n_components, actual.features) == (2, expected.features)
    for name in ("variance", "loadings", "rotated_loadings", "communalities", "score_coefficients"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)
    assert actual.adequacy.chi_square == pytest.approx(expected.adequacy.chi_square)


def test_a_covariance_matrix_is_not_scaled_by_default(tmp_path):
    analysis = analyze([[1, -2, 0], [-2, 5, 0], [0, 0, 2]], 3, input="covariance")
    assert_allclose(analysis.explained_variance, [3 + 8**0.5, 2, 3 - 8**0.5])
    assert not hasattr(analysis, "scores") and not hasattr(analysis, "model")
    analyze(make_stores()).save(tmp_path)
    assert list(analysis.save(tmp_path)) == ["report", "workbook"]
    assert not (tmp_path / "model.npz").exists()


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]], "negative eigenvalue -0.8"),
        ([[4, 1], [1, 1]], "got 4"),
    ],
)
def test_an_impossible_correlation_matrix_is_rejected(matrix, message):
    with pytest.raises(InputError, match=message):
        analyze(matrix, input="correlation")


def test_k_accepts_percentages_and_kaiser():
    table = load_table("usarrests")
    eigenvalues = compute_eigenpairs(table.corr())[0]
    assert analyze(table, "kaiser").n_components == (eigenvalues > 1).sum()
    assert analyze(table, "85%").n_components == (eigenvalues.cumsum() < 0.85 * 4).sum() + 1


def test_a_variance_fraction_must_be_exceeded_as_in_the_estimator():
    table = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], float)
    expected = longaxis.PCA(0.5).fit(table).n_components_
    assert analyze(table, 0.5, scale=False, ddof=0).n_components == expected == 2


def test_dropping_incomplete_rows_keeps_their_positions():
    table = make_stores()
    analysis, expected = analyze(table, 3, missing="drop"), analyze(table.dropna(), 3)
    assert analysis.scores.index.equals(table.index)
    pd.testing.assert_frame_equal(analysis.scores.dropna(), expected.scores)
    assert "Dropped 6 rows with missing values." in analysis.summary


@pytest.mark.parametrize(
    ("steps", "transform", "scale"),
    [
        (["log", "diff"], lambda x: np.diff(np.log(x), axis=0), True),
        (["snv"], lambda x: stats.zscore(x, axis=1, ddof=1), True),
        (["savgol:5:2:1"], lambda x: signal.savgol_filter(x, 5, 2, 1), True),
        (["pareto"], lambda x: x / np.sqrt(x.std(axis=0, ddof=1)), False),
    ],
)
def test_preprocessing_is_applied_and_stored_in_the_model(steps, transform, scale, tmp_path):
    table = np.exp(make_factor_table(60, 8, 2))
    analysis = analyze(table, 2, preprocess=steps)
    expected = analyze(transform(table.to_numpy()), 2, scale=scale).scores.drop("row")
    assert_allclose(analysis.scores.dropna(), expected, atol=1e-9)
    model = longaxis.load(analysis.save(tmp_path)["model"])
    assert_allclose(model.transform(table), analysis.scores, atol=1e-9)


def test_the_log_of_zero_is_located():
    table = np.exp(make_factor_table(20, 3))
    table.loc[6, "v2"] = 0
    with pytest.raises(InputError, match='row 7, column "v2"'):
        analyze(table, preprocess="log")


def test_a_mixed_model_scores_a_file_as_its_analysis_did(tmp_path):
    path = tmp_path / "penguins.csv"
    load_table("penguins").to_csv(path, index=False, na_rep="NA")
    analysis = analyze(path, 3, mixed=True)
    assert analysis.features[-2:] == ["sex=female", "sex=male"]
    model = longaxis.load(analysis.save(tmp_path)["model"])
    assert_allclose(model.transform(path), analysis.scores.drop("row"), atol=1e-4)


def test_independent_categories_have_no_structure():
    def count_components(seed):
        labels = np.random.default_rng(seed).choice(list("abcd"), (200, 5))
        table = pd.DataFrame(labels, columns=list("pqrst")).assign(x=np.sin(np.arange(200) ** 2))
        return analyze(table, mixed=True).n_components

    assert sum(count_components(seed) > 0 for seed in range(5)) <= 1


def test_several_categorical_columns_are_supplementary():
    table = load_table("penguins")
    table["sex"] = table["sex"].map({"female": 1, "male": 2})
    analysis = analyze(table, supplementary=["species", "island"], categorical="sex")
    means = analysis.category_means.set_index(["column", "category"])
    v_tests = analysis.category_tests.set_index(["column", "category"])
    assert list(means.index.unique("column")) == ["species", "island", "sex"]
    for column in ("island", "sex"):
        scores = analysis.scores[table[column].notna()].dropna()
        groups, n = scores.groupby(table[column]), len(scores)
        assert_allclose(means.loc[column].drop(columns="size"), groups.mean())
        sizes = groups.size().to_numpy()[:, None]
        errors = scores.std(ddof=0).to_numpy() * np.sqrt((n - sizes) / sizes / (n - 1))
        assert_allclose(v_tests.loc[column], (groups.mean() - scores.mean()) / errors)
