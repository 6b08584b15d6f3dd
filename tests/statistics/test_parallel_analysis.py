"""Sequential parallel analysis, on simulated tables with a known rank and on real ones."""

import numpy as np
import pandas as pd
import pytest
from factor_data import make_factor_table
from fixtures.reference import load_table
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import FactorAnalysis

from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.parallel_analysis import fit_factor_model, run_parallel_analysis
from longaxis._core.preprocessing import fit_mixed_encoder


def analyze_table(values, scale=True, weights=None, n_components=None):
    spectrum = fit_pca(values, FitOptions(n_components, scale=scale), weights)
    return run_parallel_analysis(values, spectrum, weights)


def count_components(table_count, *arguments, scale=True):
    """Return the sequential and Horn's counts on each of `table_count` simulated tables."""
    tables = (make_factor_table(seed, *arguments)[0] for seed in range(table_count))
    return np.array([analyze_table(table, scale)[:2] for table in tables]).T


def compute_eigenvalues(values):
    return np.linalg.eigvalsh(np.corrcoef(values.T))[::-1]


def test_weak_factors_are_found_next_to_a_dominant_one():
    sequential, horn = count_components(20, 300, 20, [8, 1, 0.8])
    assert (sequential == 3).sum() >= 14
    assert (horn == 3).sum() <= 6


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("strengths", [[], [2, 1.5]])
@pytest.mark.parametrize(("n_samples", "n_features"), [(150, 12), (16, 100)])
def test_noise_is_rarely_kept(n_samples, n_features, strengths, scale):
    noise = np.geomspace(0.5, 2, n_features)
    counts, _ = count_components(10, n_samples, n_features, strengths, noise, scale=scale)
    # At the 5% level, 3 or more errors in 10 tables have a probability of 1%.
    assert (counts == len(strengths)).sum() >= 8


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("noise", [1e-2, 1e-6, 0])
def test_wide_spectra_have_one_component_per_band(noise, scale):
    generator = np.random.default_rng(0)
    offsets = np.linspace(0, 1, 150) - np.array([[0.2], [0.4], [0.6], [0.8]])
    spectra = generator.random((30, 4)) * [4, 1, 1, 1] @ np.exp(-np.square(offsets / 0.08))
    result = analyze_table(spectra + noise * generator.standard_normal(spectra.shape), scale)
    assert result.n_components == 4


def test_penguins_have_two_components():
    result = analyze_table(load_table("penguins").iloc[:, 2:6].dropna().to_numpy())
    assert (result.n_components, result.horn_count, result.stopped_at_min_ratio) == (2, 1, False)
    assert (len(result.thresholds), len(result.horn_thresholds)) == (3, 4)


def test_yield_changes_have_level_slope_and_curvature(shared):
    yields = pd.read_csv(shared / "messy/jgb_yields.csv", skiprows=1, na_values="-", index_col=0)
    assert analyze_table(yields.diff().dropna().to_numpy())[:2] == (3, 2)


@pytest.mark.parametrize("n_features", [20, 60])
def test_component_under_one_percent_is_dropped_past_horns_count(n_features):
    values, _ = make_factor_table(0, 500, n_features, [10, 0.5], 0.1)
    result = analyze_table(values, scale=False)
    assert (result.n_components, result.horn_count, result.stopped_at_min_ratio) == (1, 1, True)


def test_components_under_one_percent_are_kept_within_horns_count():
    generator = np.random.default_rng(0)
    values = generator.standard_normal((1500, 250))
    values[:, :6] += 3 * generator.standard_normal((1500, 3)).repeat(2, axis=1)
    values[:, 6:40] += generator.standard_normal((1500, 1))
    assert compute_eigenvalues(values)[3] < 0.01 * 250
    result = analyze_table(values, n_components=40)
    assert result.n_components == 4 <= result.horn_count
    assert len(result.horn_thresholds) >= 7


def test_factor_model_matches_scikit_learn():
    values, _ = make_factor_table(0, 400, 30, [2, 1, 0.5], np.geomspace(0.3, 3, 30))
    standardized = (values - values.mean(axis=0)) / values.std(axis=0)
    expected = FactorAnalysis(3, tol=1e-9, svd_method="lapack", max_iter=10**4).fit(standardized)
    loadings, uniquenesses = fit_factor_model(standardized / np.sqrt(400), 3)
    assert_allclose(uniquenesses, expected.noise_variance_, rtol=5e-3)
    assert_allclose(loadings.T @ loadings, expected.components_.T @ expected.components_, atol=2e-3)


def test_thresholds_match_a_direct_simulation():
    values, _ = make_factor_table(0, 200, 8, [1.5, 0.7])
    standardized = (values - values.mean(axis=0)) / values.std(axis=0)
    covariances = [
        np.eye(8),
        *(FactorAnalysis(k, tol=1e-3).fit(standardized).get_covariance() for k in (1, 2)),
    ]
    generator, expected = np.random.default_rng(0), []
    for k, covariance in enumerate(covariances):
        tables = generator.multivariate_normal(np.zeros(8), covariance, (1000, 200))
        expected.append(np.percentile([compute_eigenvalues(table)[k] for table in tables], 95))
    assert_allclose(analyze_table(values).thresholds, expected, rtol=0.04)


@pytest.mark.parametrize("scale", [True, False])
def test_normal_null_model_matches_permutations_on_a_tall_table(scale):
    generator = np.random.default_rng(0)
    values = generator.exponential(size=(6000, 6)) * np.linspace(1, 1.05, 6)
    permuted = [generator.permuted(values, axis=0).T for _ in range(200)]
    eigenvalues = np.linalg.eigvalsh(list(map(np.corrcoef if scale else np.cov, permuted)))
    expected = np.percentile(eigenvalues, 95, axis=0)[::-1]
    assert_allclose(analyze_table(values, scale).horn_thresholds, expected, atol=0.006)


def test_sparse_tall_table_is_permuted():
    """Two single spikes coincide by chance in some pair of columns, which normal data never do."""
    values = np.zeros((5000, 40))
    values[np.r_[0, :39], np.arange(40)] = 1
    assert analyze_table(values).horn_thresholds[0] == pytest.approx(2, abs=0.01)


def test_correlation_matrix_alone_gives_the_same_count():
    values, _ = make_factor_table(0, 300, 12, [3, 1.5, 1])
    result = run_parallel_analysis(None, fit_pca(values, FitOptions(scale=True)))
    assert result.n_components == 3
    assert_allclose(result.horn_thresholds, analyze_table(values).horn_thresholds, atol=0.04)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("shape", [(40, 8), (200, 8), (20, 50), (6000, 8)], ids=str)
def test_thresholds_do_not_depend_on_column_order_or_signs(shape, scale):
    values, _ = make_factor_table(0, *shape, [2, 1.5])
    generator = np.random.default_rng(0)
    rearranged = generator.permutation(values, axis=1) * generator.choice([-1, 1], shape[1])
    actual, expected = analyze_table(rearranged, scale), analyze_table(values, scale)
    assert_allclose(actual.thresholds, expected.thresholds, rtol=1e-5)


@pytest.mark.parametrize("n_samples", [80, 400])
@pytest.mark.parametrize("is_related", [True, False])
def test_indicators_of_one_column_are_permuted_together(n_samples, is_related):
    generator, counts = np.random.default_rng(0), []
    for _ in range(10):
        categorical = {name: generator.integers(3, size=n_samples) for name in "abc"}
        numeric = generator.standard_normal((n_samples, 2))
        numeric += 3 * is_related * categorical["a"][:, None]
        encoder = fit_mixed_encoder(numeric, categorical)
        values, blocks = encoder.transform(numeric, categorical), encoder.indicator_slices.values()
        spectrum = fit_pca(values, FitOptions())
        counts.append(run_parallel_analysis(values, spectrum, blocks=blocks).n_components)
    # Horn's test has a 5% level for the first component only.
    assert (np.array(counts) > 0).tolist().count(is_related) >= 8


def test_weights_are_frequencies():
    values, weights = make_factor_table(0, 90, 8, [3, 1])[0], np.arange(90) % 3
    weighted = analyze_table(values, weights=weights)
    assert_allclose(weighted.horn_thresholds, analyze_table(values.repeat(weights, 0))[3])
    assert weighted.n_components == analyze_table(values.repeat(weights, 0)).n_components


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_result_is_repeatable_and_independent_of_the_unit(unit):
    values, _ = make_factor_table(0, 100, 10, [3, 1])
    expected = analyze_table(values, scale=False).thresholds
    assert_array_equal(analyze_table(values, scale=False).thresholds, expected)
    assert_allclose(analyze_table(values * unit, scale=False).thresholds / unit**2, expected, 1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.ones((5, 3)), 0),
        (np.arange(9.0)[:, None], 0),
        (np.array([[1.0, 2, 3], [2, 5, 1]]), 0),
        (np.c_[np.arange(30.0), np.arange(30.0), np.ones(30)], 1),
        (np.c_[np.arange(30.0), np.arange(30.0) ** 2], 1),
    ],
    ids=["constant", "one column", "two rows", "duplicate column", "two columns"],
)
def test_degenerate_tables(values, expected, scale):
    assert analyze_table(values, scale).n_components == expected
