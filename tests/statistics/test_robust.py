"""ROBPCA and the default outlier rule, on simulated contamination and on real tables."""

import numpy as np
import pandas as pd
import pytest
from factor_data import make_factor_table
from fixtures.reference import load_table
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import subspace_angles
from sklearn.covariance import MinCovDet
from sklearn.decomposition import PCA

from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions
from longaxis._core.robust import (
    MIN_CLUSTER_FRACTION,
    find_causes,
    find_robust_outliers,
    fit_robust_pca,
)
from longaxis.exceptions import InputError

pytestmark = pytest.mark.filterwarnings("error")


def compute_angle(components, expected):
    return np.degrees(subspace_angles(components.T, expected.T).max())


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("n_components", [2, 3])
@pytest.mark.parametrize(
    ("name", "outlier_count", "cluster_size"), [("cluster_20pct", 20, 20), ("scatter_10pct", 10, 0)]
)
def test_masked_outliers_are_found(shared, name, outlier_count, cluster_size, n_components, scale):
    values = pd.read_csv(shared.parent / "cases" / f"{name}.csv").to_numpy()
    outliers = find_robust_outliers(values, n_components, scale=scale)
    assert_array_equal(outliers.is_outlier, np.arange(100) < outlier_count)
    assert_array_equal(outliers.cluster_labels, np.where(np.arange(100) < cluster_size, 0, -1))
    components = fit_robust_pca(values, n_components, scale=scale).result.components
    assert compute_angle(components[:2], np.kron(np.eye(2), np.ones(5))) < 10


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("kind", ["shift", "point", "leverage", "gross"])
@pytest.mark.parametrize("shape", [(100, 10), (48, 400), (4000, 30)], ids=str)
def test_a_quarter_of_the_rows_may_be_outliers(shape, kind, scale):
    values, loadings = make_factor_table(0, *shape, [2, 1.5])
    count = shape[0] * 24 // 100
    shift = 5 * np.resize([1, -1], shape[1])
    values[:count] = {
        "shift": values[:count] + shift,
        "point": shift,
        "leverage": values[:count] + 30 * loadings[0],
        "gross": values[:count] * 1e12,
    }[kind]
    # A classical fit spends a third component on the outliers.
    outliers = find_robust_outliers(values, 3, scale=scale)
    assert_array_equal(outliers.is_outlier, np.arange(shape[0]) < count)
    regular = values[count:] / (values[count:].std(axis=0) if scale else 1)
    expected = PCA(2, svd_solver="full").fit(regular).components_
    assert compute_angle(fit_robust_pca(values, 2, scale=scale).result.components, expected) < 5


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(
    ("shape", "n_components"),
    [((20, 8), 2), ((30, 3), 3), ((50, 10), 5), ((300, 20), 2), ((40, 200), 2), ((5000, 10), 2)],
    ids=str,
)
def test_false_alarm_rate_on_normal_data(shape, n_components, scale):
    tables = [make_factor_table(seed, *shape, [2, 1])[0] for seed in range(1 + 2000 // shape[0])]
    default = [find_robust_outliers(x, n_components, scale=scale).is_outlier for x in tables]
    robust = [fit_robust_pca(x, n_components, scale=scale, alpha=0.05).severity > 1 for x in tables]
    assert np.mean(default) <= 0.002
    assert np.mean(robust) == pytest.approx(0.05, abs=0.02)


def test_all_components_give_the_distances_of_the_mcd():
    values, _ = make_factor_table(0, 1000, 3, [2, 1])
    values[:150] += [8, -8, 8]
    fit = fit_robust_pca(values, 3)
    expected = np.sqrt(MinCovDet(support_fraction=0.75, random_state=0).fit(values).dist_)
    assert_allclose(fit.score_distances, expected, rtol=0.08, atol=0.08)
    assert fit.orthogonal_limit == np.inf


def test_distances_match_leave_one_out_fits():
    values, _ = make_factor_table(0, 60, 10, [4, 3])
    values[:5] *= 5
    fit, expected = fit_robust_pca(values, 2), []
    for index, row in enumerate(values[:, None]):
        pca = PCA(2).fit(values[fit.is_inlier & (np.arange(60) != index)])
        scores = pca.transform(row)
        residual = row - pca.inverse_transform(scores)
        expected.append(
            list(map(np.linalg.norm, [scores / pca.explained_variance_**0.5, residual]))
        )
    assert_allclose(np.c_[fit.score_distances, fit.orthogonal_distances], expected, rtol=0.03)


@pytest.mark.parametrize("by_species", [True, False])
def test_penguin_species_are_not_outliers(by_species):
    table = load_table("penguins").dropna(subset="body_mass_g")
    groups = pd.factorize(table["species"])[0] if by_species else None
    outliers = find_robust_outliers(table.iloc[:, 2:6].to_numpy(), 2, scale=True, groups=groups)
    # The only candidate is a Chinstrap with a 58 mm bill and 181 mm flippers.
    assert set(table["bill_length_mm"][outliers.is_outlier]) <= {58}


def test_rows_are_judged_within_their_groups():
    values, _ = make_factor_table(0, 200, 6, [1])
    groups = np.where(np.arange(200) % 5 == 0, 1, 0)
    values[groups == 1] += [9, -9] * 3
    assert_array_equal(find_robust_outliers(values, 2).is_outlier, groups == 1)
    groups[[5, 10]], groups[15], groups[20] = 0, -1, 2
    outliers = find_robust_outliers(values, 2, groups=groups)
    assert np.flatnonzero(outliers.is_outlier).tolist() == [5, 10]


def test_separate_clusters_get_separate_labels():
    values, _ = make_factor_table(0, 300, 8, [1])
    values[:30] += [8, -8] * 4
    values[30:45] += [8, 8, -8, -8] * 2
    expected = np.repeat([0, 1, -1], [30, 15, 255])
    assert_array_equal(find_robust_outliers(values, 3).cluster_labels, expected)


def test_tail_of_a_skewed_column_is_not_a_cluster():
    values, _ = make_factor_table(0, 2000, 5, [])
    values[:, 0] = np.exp(1.5 * values[:, 0])
    outliers = find_robust_outliers(values, 1, scale=True)
    assert outliers.is_outlier.mean() > MIN_CLUSTER_FRACTION
    assert (outliers.cluster_labels == -1).all()


@pytest.mark.parametrize("scale", [True, False])
def test_corrupted_value_is_located_and_predicted(scale):
    values = np.c_[np.ones(200), make_factor_table(0, 200, 10, [2, 1], 0.05)[0]]
    original = values[7, 4]
    values[7, 4] += 3
    outliers = find_robust_outliers(values, 2, scale=scale)
    assert (outliers.severity.argmax(), outliers.columns[7]) == (7, 4)
    assert outliers.expected[7] == pytest.approx(original, abs=0.15)


def test_expected_value_is_the_conditional_mean():
    values = load_table("penguins").iloc[:, 2:6].dropna().to_numpy()
    pca, result = PCA(2).fit(values), fit_pca(values, FitOptions(2))
    precision, rows = pca.get_precision(), np.arange(len(values))
    errors = (values - pca.mean_) @ precision / precision.diagonal()
    is_missing = np.tile([True, False, False, False], (len(values), 1))
    columns, expected = find_causes(result, values, np.ones(len(values), bool), is_missing)
    assert_array_equal(columns, 1 + (errors**2 * precision.diagonal())[:, 1:].argmax(axis=1))
    assert_allclose(expected, (values - errors)[rows, columns], rtol=1e-6)


@pytest.mark.parametrize("scale", [True, False])
def test_discrete_columns_do_not_create_outliers(scale):
    values, _ = make_factor_table(0, 400, 6, [1], 0.5)
    indicators = np.random.default_rng(0).random((400, 3)) < [0.05, 0.2, 0.45]
    table = np.c_[np.clip(np.rint(values + 3), 1, 5), indicators]
    assert not find_robust_outliers(table, 2, scale=scale).is_outlier.any()
    assert fit_robust_pca(table, 2, scale=scale).is_inlier.mean() > 0.9


@pytest.mark.parametrize("n_components", [2, 5])
def test_rounding_error_of_low_rank_data_is_not_an_outlier(n_components):
    values = make_factor_table(0, 200, 8, [2, 1], 0)[0] + 1000
    assert not find_robust_outliers(values, n_components).is_outlier.any()
    values[:20, 0] += 1
    assert_array_equal(find_robust_outliers(values, 2).is_outlier, np.arange(200) < 20)


@pytest.mark.parametrize("seed", range(4))
def test_rounded_percentages_are_not_outliers(seed):
    values = np.rint(100 * np.random.default_rng(seed).dirichlet([4, 4, 4], 100))
    assert not find_robust_outliers(values, 2, scale=True).is_outlier.any()


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("n_components", [0, 1, 4])
@pytest.mark.parametrize(
    "values",
    [
        np.ones((20, 3)),
        np.arange(20)[:, None],
        np.eye(6, 40),
        np.eye(4, dtype=np.float32).repeat(5, axis=0),
        np.r_[np.zeros((18, 2)), [[1, 2], [2, 1]]],
    ],
    ids=["constant", "one column", "six rows", "duplicate rows", "mostly zeros"],
)
def test_degenerate_tables_give_finite_distances(values, n_components, scale):
    assert not find_robust_outliers(values, n_components, scale=scale).is_outlier.any()
    fit = fit_robust_pca(values, n_components, scale=scale)
    assert np.isfinite(fit.severity).all()
    assert fit.is_inlier.mean() >= 0.75


@pytest.mark.parametrize("unit", [1e-90, 1e90])
def test_result_is_repeatable_and_independent_of_the_unit(unit):
    values, _ = make_factor_table(0, 3000, 6, [2, 1])
    original, expected = values.copy(), fit_robust_pca(values, 2).severity
    assert_array_equal(fit_robust_pca(values, 2).severity, expected)
    assert_allclose(fit_robust_pca(values * unit, 2).severity, expected, rtol=1e-6)
    assert_array_equal(values, original)


def test_too_few_rows_are_rejected():
    with pytest.raises(InputError, match="robust=True requires 6 rows, got 5"):
        fit_robust_pca(np.eye(5), 1)
