"""The stated false-alarm rate is true, by simulation."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import make_harmonic, make_normal
from scipy import stats

from longaxis._core.control_limits import ReservoirSampler, calibrate_limits
from longaxis._core.distances import compute_distances
from longaxis._core.fit import fit_pca
from longaxis._core.impute import fit_with_missing
from longaxis._core.options import FitOptions


def measure_false_alarm_rate(n, d, k, scale, repeats, alpha=0.01, t_dof=None, missing_rate=0.0):
    """The fraction of in-control new rows flagged, over tables of three factors and noise."""
    rates = []
    for seed in range(repeats):
        rng, m = np.random.default_rng(seed), n + max(1000, n // 2)
        factors = rng.normal(size=(m, 3)) * [3, 2, 1] @ rng.normal(size=(3, d))
        x = factors + 0.5 * rng.normal(size=(m, d))
        if t_dof:
            x /= np.sqrt(rng.chisquare(t_dof, (m, 1)) / t_dof)
        old, new = np.split(x * rng.uniform(0.5, 2, d) + 10, [n])
        old[rng.random(old.shape) < missing_rate] = np.nan
        options = FitOptions(k, scale=scale, missing="impute")
        result = fit_with_missing(old, options)
        t2_limit, q_limit = calibrate_limits(result, old, options).compute_thresholds(alpha)
        t2, q = compute_distances(result, new)
        rates.append(np.mean((t2 > t2_limit) | (q > q_limit)))
    return float(np.mean(rates))


@pytest.mark.parametrize("k", [1, 3, 6, 10])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("n", "d", "repeats"), [(30, 10, 30), (50, 200, 12), (500, 20, 6)])
def test_one_percent_of_in_control_rows_raise_an_alarm(n, d, repeats, scale, k):
    assert 0.003 < measure_false_alarm_rate(n, d, k, scale, repeats) < 0.025


@pytest.mark.parametrize("t_dof", [None, 5])
def test_a_sample_of_a_large_table_is_enough_even_for_heavy_tails(t_dof):
    assert 0.006 < measure_false_alarm_rate(30_000, 20, 3, True, 2, t_dof=t_dof) < 0.014


def test_a_thousand_rows_show_enough_of_a_heavy_tail():
    assert 0.003 < measure_false_alarm_rate(1000, 20, 3, True, 4, t_dof=5) < 0.025


def test_alpha_is_chosen_after_the_fit():
    assert 0.035 < measure_false_alarm_rate(500, 20, 3, True, 4, alpha=0.05) < 0.07


def test_missing_values_in_the_fit_do_not_tighten_the_limits():
    assert 0.003 < measure_false_alarm_rate(400, 10, 3, True, 5, missing_rate=0.05) < 0.025


def fit_limits(x, k, **options):
    result = fit_pca(x, options := FitOptions(k, **options))
    return result, calibrate_limits(result, x, options)


@pytest.mark.parametrize("n", [40, 500, 5000])
def test_limits_grow_as_alpha_shrinks(n):
    _, limits = fit_limits(np.random.default_rng(0).standard_t(3, (n, 6)), 2)
    table = [limits.compute_thresholds(alpha) for alpha in np.geomspace(0.5, 1e-12, 40)]
    assert np.isfinite(table).all()
    assert (np.diff(table, axis=0) > 0).all()


def test_with_every_component_all_of_alpha_goes_to_the_f_limit():
    n, k = 40, 5
    result, limits = fit_limits(make_harmonic(n, k), k)
    expected = k * (n * n - 1) / (n * (n - k)) * stats.f.ppf(0.99, k, n - k)
    assert limits.compute_thresholds(0.01)[0] == pytest.approx(expected, rel=1e-10)
    assert not compute_distances(result, 1e9 * make_normal(0, 10, k))[1].any()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("k", [3, 5])
def test_rounding_raises_no_alarm_but_a_broken_identity_does(dtype, k):
    x = make_normal(0, 1100, 3) + 100
    x = np.column_stack([x, x.sum(axis=1), np.full(1100, 0.1)]).astype(dtype)
    result, limits = fit_limits(x[:100], k, scale=True)
    q_limit = limits.compute_thresholds(0.01)[1]
    assert limits.rank == 3
    assert (compute_distances(result, x[100:])[1] <= q_limit).all()
    for column in (3, 4):
        assert (compute_distances(result, x[100:] + 0.01 * np.eye(5)[column])[1] > q_limit).all()


def test_a_few_outliers_hardly_move_the_q_limit():
    x = make_normal(0, 300, 2) @ make_normal(1, 2, 12) * 5 + make_normal(2, 300, 12)
    clean = fit_limits(x, 2)[1].compute_thresholds(0.01)[1]
    x[[10, 150, 290], [1, 5, 9]] += 30
    assert fit_limits(x, 2)[1].compute_thresholds(0.01)[1] < 1.15 * clean


@pytest.mark.parametrize("shape", [(4, 1), (4, 9), (12, 300)])
def test_tiny_tables_with_all_their_components_get_finite_limits(shape):
    assert np.isfinite(fit_limits(make_normal(0, *shape), None)[1].compute_thresholds(0.01)).all()


def test_the_sample_is_uniform_and_does_not_depend_on_the_batches():
    x = np.arange(100_000.0)[:, None]
    single, parts = ReservoirSampler(1), ReservoirSampler(1)
    single.add_batch(x)
    for part in np.split(x, [7, 9000, 9000, 11_000, 60_000]):
        parts.add_batch(sp.csr_array(part))
    np.testing.assert_array_equal(single.rows, parts.rows)
    assert len(np.unique(single.rows)) == 10_000
    assert stats.kstest(single.rows[:, 0] / len(x), "uniform").pvalue > 0.01
