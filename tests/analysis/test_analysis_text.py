"""Sentences and labels claim only what the numbers show, and keep names distinct."""

import numpy as np
import pytest
from fixtures.reference import load_table
from scipy import stats
from stores import make_factor_table, make_stores

from longaxis import analyze
from longaxis._analysis.text import format_kmo, truncate_names

QUESTION = "How satisfied were you overall with the following aspect of our service: "


def test_long_names_that_end_differently_stay_distinct():
    aspects = ["speed", "price", "staff"]
    analysis = analyze(make_factor_table(50, 3).set_axis([QUESTION + a for a in aspects], axis=1))
    charts = analysis.correlation_plot(), analysis.correlation_circle()
    for text in (analysis.summary, *(chart.to_json() for chart in charts)):
        assert all(aspect in text for aspect in aspects)


def test_long_names_that_differ_in_the_middle_stay_distinct():
    names = [f"Yearly revenue of the {side} division, in millions of euros" for side in "AB"]
    expected = ["…A division,…of euros", "…B division,…of euros", "staff"]
    assert truncate_names([*names, "staff"], 26) == expected


@pytest.mark.filterwarnings("ignore::longaxis.AccuracyWarning")
@pytest.mark.parametrize("seed", range(3))
def test_imputed_values_are_no_evidence_for_their_own_components(seed):
    generator = np.random.default_rng(seed)
    noise = np.where(generator.random((100, 8)) < 0.3, np.nan, generator.normal(size=(100, 8)))
    analysis = analyze(noise, 2)
    assert analysis.rules["parallel analysis"] == 0
    assert "no component passes parallel analysis" in analysis.summary


def test_real_components_pass_despite_imputed_values():
    assert analyze(make_stores(), 5).rules["parallel analysis"] == 3


def test_mostly_imputed_columns_are_named():
    table = make_stores()
    assert "More than half" not in analyze(table).summary
    table.loc[:70, "sales"] = np.nan
    assert 'More than half of the values are imputed in "sales".' in analyze(table).summary


def test_groups_explain_a_component_only_if_the_f_test_is_significant():
    table = make_factor_table(300, 4)
    for seed in range(10):
        sites = np.random.default_rng(seed).permutation(300) % 60
        analysis = analyze(table.assign(site=sites), 1, group="site")
        groups = (scores for _, scores in analysis.scores["PC1"].groupby(sites))
        is_random = stats.f_oneway(*groups).pvalue > 0.05
        assert analysis.group_shares[0] > 0.1
        assert ("no more than random groups" in analysis.summary) == is_random


def test_groups_that_differ_are_named_and_sorted_naturally():
    table = make_factor_table(60, 4)
    analysis = analyze(table.assign(site=np.where(table["v1"] > 0, "site 10", "site 2")))
    assert list(analysis.group_means.index) == ["site 2", "site 10"]
    assert '"site 10" scores highest' in analysis.summary


def test_a_tiny_table_gets_a_caution():
    assert "only 3 rows" in analyze(make_factor_table(3, 4)).summary
    assert "With only" not in analyze(make_factor_table(12, 4)).summary


def test_the_correlation_plot_marks_a_component_that_is_not_kept():
    title = analyze(make_factor_table(50, 3)).correlation_plot().spec["title"]
    assert title["subtitle"] == ["Not kept: PC2."]


def test_rounding_does_not_raise_the_grade_of_kmo():
    assert "KMO is 0.596 (weak)." in analyze(load_table("decathlon").iloc[:, :10]).summary
    assert format_kmo(0.59996) == ("0.59996", "weak")
    assert format_kmo(0.6) == ("0.600", "adequate")


def test_a_poor_kmo_is_a_caution_in_the_summary():
    parts = np.random.default_rng(0).dirichlet([9, 5, 2, 1, 1], 60).round(3)
    assert "KMO is only 0.0" in analyze(parts, 2).summary


def test_each_analysis_keeps_its_language():
    chinese, english = (analyze(make_stores(), lang=lang) for lang in ("zh", "en"))
    assert "提取 3 个主成分" in chinese.summary and "Keep 3 components" in english.summary
    assert chinese.scree_plot().spec["title"]["text"] == "碎石图"
    assert chinese.outliers.equals(english.outliers)
