"""Planted components, outliers and trends are detected, and absent ones are not."""

import numpy as np
import pandas as pd
import pytest
from fixtures.reference import load_table
from numpy.testing import assert_allclose
from scipy import linalg, stats
from scipy.stats import f_oneway
from stores import COLUMNS, OUTLIERS, make_factor_table, make_stores

from longaxis import analyze


def make_dense_factor_table(generator, n, d, k):
    return generator.normal(size=(n, k)) @ generator.normal(size=(k, d)) + 0.4 * generator.normal(
        size=(n, d)
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_rank_and_the_planted_rows_are_found(seed):
    analysis = analyze(make_stores(seed))
    assert analysis.n_components == 3
    assert set(analysis.outliers["id"][:3]) == set(OUTLIERS)
    assert len(analysis.outliers) <= 6
    assert len(analysis.estimated_cells) == 6


def test_the_cause_is_given_in_the_column_s_units():
    table = make_stores()
    found = analyze(table).outliers.set_index("id")
    for store in ("00018", "00053"):
        column, row = OUTLIERS[store], found.loc[store]
        assert (row["column"], row["row"]) == (column, int(store))
        assert row["observed"] == table.loc[int(store) - 1, column]
        planted = 3.5 * abs(COLUMNS[column][2])
        assert row["observed"] - row["expected"] == pytest.approx(planted, rel=0.3)


def test_the_summary_uses_the_column_names():
    analysis = analyze(make_stores())
    assert analysis.summary.startswith(
        "Analyzed 120 rows and 9 standardized columns.\n"
        'The ID is "store". The group is "region".\nImputed 6 missing values.\n'
    )
    assert "Each passes parallel analysis, and PC4 does not." in analysis.summary
    assert set(analysis.meanings["PC1"].removeprefix("high ").split(", ")) == set(list(COLUMNS)[:4])
    assert analysis.meanings["PC2"].endswith("; low complaints")


@pytest.mark.parametrize("shape", [(120, 9), (30, 200), (2000, 20)])
def test_noise_has_no_structure(shape):
    found = [analyze(np.random.default_rng(seed).normal(size=shape)) for seed in range(5)]
    unstructured = [analysis for analysis in found if analysis.n_components == 0]
    assert len(unstructured) >= 4
    assert "No structure" in unstructured[0].summary


@pytest.mark.parametrize(
    ("n", "d", "table_count"),
    [(30, 10, 100), (50, 200, 30), (120, 9, 50), (200, 4, 30), (5000, 30, 2)],
)
def test_about_the_stated_fraction_of_normal_rows_is_flagged(n, d, table_count):
    generator = np.random.default_rng(0)
    flagged = sum(
        len(analyze(make_dense_factor_table(generator, n, d, 3), 3).outliers)
        for _ in range(table_count)
    )
    assert 0.004 < flagged / (n * table_count) < 0.018


def test_many_outliers_do_not_mask_each_other():
    generator = np.random.default_rng(0)
    table = make_dense_factor_table(generator, 200, 20, 3)
    table[:20] += 1.2 * generator.normal(size=(20, 20))
    flagged = set(analyze(table, 3).outliers["row"])
    assert flagged >= set(range(1, 21))
    assert len(flagged) <= 25


def test_t2_has_the_beta_limit():
    analysis = analyze(make_dense_factor_table(np.random.default_rng(0), 40, 8, 3), 3, alpha=0.05)
    assert analysis.limits["T2"] == pytest.approx(39**2 / 40 * stats.beta.ppf(0.95**0.5, 1.5, 18))


def test_a_typing_error_is_named_though_it_takes_over_a_component():
    table = make_stores()
    table.loc[40, "sales"] *= 1000
    first = analyze(table, 4).outliers.iloc[0]
    assert (first["id"], first["column"]) == ("00041", "sales")


def test_equal_components_get_a_caution():
    generator = np.random.default_rng(0)
    factors = np.linalg.qr(generator.normal(size=(200, 2)))[0] * 14
    table = np.repeat(factors, 4, axis=1) + 0.2 * generator.normal(size=(200, 8))
    assert "interpret them together: PC1–PC2." in analyze(table).summary
    assert "nearly equal" not in analyze(make_stores()).summary


def test_weights_are_repeated_rows():
    table = make_stores().dropna()
    counts = np.resize([1, 2, 3], len(table))
    weighted = analyze(table.assign(count=counts), weights="count")
    repeated = analyze(table.loc[table.index.repeat(counts)])
    assert weighted.rules == repeated.rules
    assert_allclose(weighted.correlations, repeated.correlations, atol=1e-10)
    assert weighted.adequacy.chi_square == pytest.approx(repeated.adequacy.chi_square)


def test_the_other_rules_follow_their_definitions():
    from sklearn.decomposition import PCA

    z = stats.zscore(make_dense_factor_table(np.random.default_rng(1), 200, 12, 4), ddof=1)
    variances, analysis = np.linalg.eigvalsh(np.cov(z.T))[::-1], analyze(z)
    ninety = int(np.searchsorted(variances.cumsum(), 0.9 * 12)) + 1
    assert analysis.rules["Kaiser's rule"] == (variances > 1).sum()
    assert analysis.rules["90% of the variance"] == ninety == analyze(z, 0.9).n_components
    assert analysis.rules["Minka's estimate"] == PCA("mle").fit(z).n_components_


def make_one_factor_table(n_samples):
    return make_factor_table(n_samples, 4).set_axis([*"abcd"], axis=1)


def test_groups_are_compared_among_the_rows_that_have_one():
    table = make_one_factor_table(200)
    high = table["a"] > 0.5
    table.loc[high, "g"] = np.where(table["b"][high] > 1, "x", "y")
    analysis = analyze(table, 1, group="g")
    scores, groups = analysis.scores["PC1"][high], table["g"][high]
    f = f_oneway(scores[groups == "x"], scores[groups == "y"]).statistic
    np.testing.assert_allclose(analysis.group_shares, f / (f + high.sum() - 2))
    np.testing.assert_allclose(
        analysis.group_tests["PC1"].abs(), np.sqrt(analysis.group_shares[0] * (high.sum() - 1))
    )


def test_counts_give_the_limits_of_the_expanded_table():
    table = (make_one_factor_table(3000) + 3).round().clip(1, 5)
    weighted = analyze(table.value_counts().reset_index(name="n"), 1, weights="n")
    assert weighted.limits == pytest.approx(analyze(table, 1).limits)


def test_weights_that_sum_to_one_give_the_same_tests():
    table = make_one_factor_table(200).assign(g=lambda t: np.where(t["a"] > 0, "x", "y"))
    normalized, plain = (
        analyze(table, weights=np.full(200, 1 / 200), ddof=0),
        analyze(table, ddof=0),
    )
    np.testing.assert_allclose(normalized.group_tests, plain.group_tests)
    assert normalized.rules == plain.rules


def test_rows_of_weight_zero_do_not_affect_column_roles():
    table = make_one_factor_table(100).assign(c=[1] * 40 + [5] * 60)
    table.loc[40:, "a"] = np.nan
    analysis = analyze(table, weights=[1] * 40 + [0] * 60)
    assert analysis.adequacy.kmo == pytest.approx(analyze(table[:40]).adequacy.kmo)
    assert "More than half" not in analysis.summary


def test_penguins_keep_the_component_that_horn_misses():
    analysis = analyze(load_table("penguins"))
    assert (analysis.n_components, analysis.rules["Horn's test"]) == (2, 1)


def test_an_expected_value_is_within_the_range_of_its_column():
    table = load_table("penguins")
    for k in (2, 3):
        for row in analyze(table, k).outliers.itertuples():
            assert table[row.column].min() <= row.expected <= table[row.column].max()


def test_a_species_is_not_flagged_within_its_group():
    table = load_table("penguins")
    assert analyze(table).distances["unusual"][table["species"] == "Chinstrap"].sum() <= 3


def test_yield_changes_keep_level_slope_and_curvature(shared):
    analysis = analyze(shared / "messy" / "jgb_yields.csv", preprocess="diff")
    assert analysis.n_components == 3
    assert analysis.meanings["PC1"] == "high 1Y to 40Y"


def test_a_block_of_imputed_values_adds_no_component():
    table = make_factor_table(600, 9, 3)
    table.iloc[:360, [0, 1, 3, 6]] = np.nan
    assert analyze(table).n_components == 3


def make_contaminated_table(outlier_count):
    table = make_factor_table(100, 10, 2)
    table.iloc[:outlier_count] += np.resize([5, -5], 10)
    return table


@pytest.mark.parametrize("count", [10, 20])
@pytest.mark.parametrize("group_count", [1, 10])
def test_a_masked_cluster_is_flagged_by_default(count, group_count):
    sites = [f"site {i % group_count}" for i in range(100)]
    analysis = analyze(make_contaminated_table(count).assign(site=sites))
    flags = analysis.outliers.set_index("row")["flag"]
    assert (flags[range(1, count + 1)] == "a separate group or outliers").all()
    assert len(flags) <= count + 4
    assert "They drive PC1" in analysis.summary
    assert "trend" not in analysis.summary


@pytest.mark.parametrize("weights", [None, np.arange(100) < 95])
def test_the_robust_analysis_recovers_the_factors(weights):
    analysis = analyze(make_contaminated_table(20), robust=True, weights=weights)
    factors = np.repeat(np.eye(2), 5, axis=0)
    assert analysis.n_components == 2
    assert np.degrees(linalg.subspace_angles(analysis.components, factors)).max() < 10
    assert analysis.distances["unusual"][:20].all()
    assert analysis.distances["unusual"][20:].sum() <= 4


def test_the_robust_analysis_flags_about_alpha_of_normal_rows():
    assert 0.004 < len(analyze(make_factor_table(3000, 8, 2), robust=True).outliers) / 3000 < 0.018


@pytest.mark.parametrize("layout", ["undated", "dated", "shuffled", "day first"])
def test_random_walks_get_no_claim_of_structure(layout):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 8)).cumsum(axis=0))
    if layout != "undated":
        style = "%d/%m/%Y" if layout == "day first" else "%Y-%m-%d"
        table.insert(0, "Date", pd.date_range("2024-01-01", periods=200).strftime(style))
    rows = table.sample(frac=1, random_state=0) if layout in ("shuffled", "day first") else table
    summary = analyze(rows).summary
    assert "follow a trend" in summary and 'preprocess="diff"' in summary
    assert "Keep" not in summary and "passes" not in summary
    assert "trend" not in analyze(table, preprocess="diff").summary


def test_sorted_rows_are_no_trend():
    penguins = load_table("penguins")
    for table in (penguins, penguins.iloc[:, 2:6], make_factor_table(200, 6).sort_values("v1")):
        assert "trend" not in analyze(table).summary
