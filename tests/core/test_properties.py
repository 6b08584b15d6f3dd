"""Facts that hold for any data."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_accuracy, make_ellipsoid, make_normal

from longaxis import PCA

quick_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
solvers = st.sampled_from(["auto", "full", "covariance_eigh", "gram", "krylov"])
seeds = st.integers(0, 10**6)


@st.composite
def draw_tables(draw):
    """Well separated variances, so that directions and signs are defined."""
    n, d = draw(st.integers(5, 90)), draw(st.integers(3, 50))
    return make_ellipsoid(n, d, draw(st.floats(0.2, 0.9)) ** np.arange(d), draw(seeds))


def assert_same(a, b, factor=1):
    np.testing.assert_allclose(a.explained_variance_, b.explained_variance_ * factor**2, rtol=1e-7)
    np.testing.assert_allclose(a.components_, b.components_, atol=1e-5)


@quick_settings
@given(draw_tables(), solvers, st.floats(-1e5, 1e5), st.integers(-120, 120))
def test_a_shift_changes_nothing_and_a_factor_only_the_variances(x, solver, shift, power):
    moved = (x + shift * make_normal(0, x.shape[1])) * 10.0**power
    assert_same(PCA(3, svd_solver=solver).fit(moved), PCA(3).fit(x), 10.0**power)


@quick_settings
@given(draw_tables(), solvers, seeds)
def test_scaling_removes_the_units(x, solver, seed):
    units = 10 ** (40 * make_normal(seed, x.shape[1]).clip(-5, 5))
    assert_same(PCA(2, svd_solver=solver, scale=True).fit(x * units), PCA(2, scale=True).fit(x))


@quick_settings
@given(draw_tables(), solvers, seeds)
def test_row_order_changes_nothing(x, solver, seed):
    shuffled = np.random.default_rng(seed).permutation(x)
    assert_same(PCA(3, svd_solver=solver).fit(shuffled), PCA(3).fit(x))


@quick_settings
@given(draw_tables(), solvers, seeds, st.booleans())
def test_weights_equal_repeated_rows(x, solver, seed, scale):
    repeats = np.r_[1, 2, 3, 1, np.random.default_rng(seed).integers(0, 4, len(x) - 4)]
    weighted = PCA(2, svd_solver=solver, scale=scale).fit(x, sample_weight=repeats)
    assert_same(weighted, PCA(2, scale=scale).fit(np.repeat(x, repeats, axis=0)))


@quick_settings
@given(draw_tables(), st.sets(st.integers(1, 89), max_size=6), st.booleans(), st.booleans())
def test_any_split_into_batches_equals_the_whole(x, cuts, center, scale):
    pca, weights = PCA(center=center, scale=scale), 1.0 + np.arange(len(x)) % 2
    for rows in np.split(np.arange(len(x)), sorted(cut for cut in cuts if cut < len(x)))[::-1]:
        pca.partial_fit(x[rows] + 7, sample_weight=weights[rows])
    assert_accuracy(pca, x + 7, weights)
