"""`analyze` reproduces FactoMineR, psych, missMDA, prince and R's own functions."""

import numpy as np
import pytest
from fixtures.reference import load_result, load_table, to_array
from numpy.testing import assert_allclose

from longaxis import analyze


def assert_close(actual, expected, tolerance=1e-8):
    assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=tolerance)


def align_columns(actual, expected):
    """Return the columns of `expected` in the order and with the signs of `actual`."""
    cosines = np.asarray(actual).T @ expected / np.linalg.norm(expected, axis=0)
    order = np.abs(cosines).argmax(axis=1)
    return expected[:, order] * np.sign(cosines[range(len(order)), order])


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("", {"k": 10}),
        ("_unscaled", {"k": 5, "scale": False}),
        ("_row_weights", {"k": 5, "weights": np.resize([1, 2, 3], 41)}),
        ("_ind_sup", {"k": 5, "weights": np.arange(41) < 36}),
    ],
)
def test_decathlon_matches_factominer(variant, options):
    expected = load_result(f"decathlon_factominer{variant}")
    supplementary = ["Rank", "Points", "Competition"]
    analysis = analyze(load_table("decathlon"), ddof=0, supplementary=supplementary, **options)
    signs = np.sign((analysis.loadings.to_numpy() * to_array(expected["var"]["coord"])).sum(axis=0))
    n_active = len(expected["ind"]["dist"])
    assert_close(analysis.variance * [1, 100, 100], to_array(expected["eig"]))
    tables = {
        ("var", "coord"): analysis.loadings * signs,
        ("var", "cor"): analysis.correlations * signs,
        ("var", "cos2"): analysis.cos2,
        ("var", "contrib"): analysis.contributions * 100,
        ("ind", "coord"): analysis.scores[:n_active] * signs,
        ("ind", "cos2"): analysis.row_cos2[:n_active],
        ("ind", "contrib"): analysis.row_contributions[:n_active] * 100,
        ("quanti.sup", "cor"): analysis.supplementary * signs,
        ("quali.sup", "coord"): analysis.group_means.drop(columns="size") * signs,
        ("quali.sup", "v.test"): analysis.group_tests * signs,
        ("quali.sup", "eta2"): analysis.category_shares,
    }
    if "ind.sup" in expected:
        tables["ind.sup", "coord"] = analysis.scores[n_active:] * signs
        tables["ind.sup", "cos2"] = analysis.row_cos2[n_active:]
    for (section, name), actual in tables.items():
        assert_close(actual, to_array(expected[section][name]))
    assert_close(analysis.group_shares, to_array(expected["quali.sup"]["eta2"])[0])


@pytest.mark.parametrize(("name", "n_features", "k"), [("decathlon", 10, 4), ("usarrests", 4, 2)])
@pytest.mark.parametrize(("method", "entry"), [("varimax", "varimax_tight"), ("promax", "promax")])
def test_rotations_match_r(name, n_features, k, method, entry):
    expected, table = load_result(f"{name}_rotations"), load_table(name).iloc[:, :n_features]
    analysis = analyze(table, k, rotate=method)
    loadings = analysis.rotated_loadings
    assert_close(loadings, align_columns(loadings, to_array(expected[entry]["loadings"])), 1e-6)
    communalities = expected["psych_principal_varimax"]["communality"]
    assert_close(analysis.communalities["communality"], communalities)
    assert_close(analysis.rotated_scores.cov(), analysis.rotated_correlations)
    assert_close(analysis.rotated_scores @ loadings.T, analysis.scores @ analysis.components.T)
    assert_close(analysis.rotated_variance["variance"].sum(), np.sum(communalities))
    # Regression coefficients, as SPSS computes them: R⁻¹ times the structure matrix.
    structure = loadings @ analysis.rotated_correlations
    assert_close(analysis.rotated_score_coefficients, np.linalg.solve(table.corr(), structure))


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(("name", "n_features"), [("decathlon", 10), ("usarrests", 4)])
def test_kmo_and_bartlett_match_psych(name, n_features, scale):
    expected, table = load_result(f"{name}_kmo_bartlett"), load_table(name).iloc[:, :n_features]
    analysis = analyze(table, 2, scale=scale)
    adequacy, kmo = analysis.adequacy, expected["KMO"]
    assert_close([adequacy.kmo, *adequacy.kmo_by_column], [kmo["MSA"], *kmo["MSAi"]])
    bartlett = [expected["bartlett"][key] for key in ("chisq", "df", "p.value")]
    assert_allclose(adequacy[2:], bartlett, rtol=1e-8)
    assert_close(analysis.correlation_matrix, table.corr())


def test_imputation_matches_missmda():
    expected, table = load_result("orange_missmda"), load_table("orange_missing")
    analysis = analyze(table, 2, ddof=0)
    completed = to_array(expected["regularized_tight"]["completeObs"])
    assert_close(analysis.estimated_cells["estimate"], completed[table.isna()], 1e-3)
    eigenvalues = to_array(expected["eig_after_regularized_tight"])[:, 0]
    assert_close(analysis.variance["variance"], eigenvalues, 1e-3)


def test_penguins_without_options_match_prcomp():
    analysis, expected = analyze(load_table("penguins")), load_result("penguins_prcomp_scaled")
    assert_close(analysis.variance["variance"], np.square(expected["sdev"]))
    assert_close(analysis.scores.dropna().abs(), np.abs(to_array(expected["scores"])[:, :2]))


def test_t2_matches_hald():
    analysis = analyze(load_table("hald_cement"), 4, scale=False)
    assert_close(analysis.distances["T2"], load_result("hald_prcomp")["tsquared"])


def test_famd_matches_prince():
    prince = pytest.importorskip("prince")
    table = load_table("penguins").drop(columns="year").dropna()
    expected = prince.FAMD(n_components=4, engine="scipy").fit(table)
    analysis = analyze(table, 4, mixed=True, ddof=0)
    assert_close(analysis.explained_variance, expected.eigenvalues_)
    assert_close(analysis.scores.abs(), expected.row_coordinates(table).abs())
    assert list(analysis.category_shares.index) == ["species", "island", "sex"]
