"""Each kind of data that makes a PCA silently wrong, on every solver and in both precisions."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_accuracy, make_ellipsoid, make_harmonic, make_normal, standardize

from longaxis import PCA, InputError
from longaxis._backends.config import ExecutionConfig, use_config
from longaxis._solvers.protocols import derive_seed

SOLVERS = ["auto", "full", "covariance_eigh", "gram", "krylov"]


def set_cells(x, index, value):
    x[index] = value
    return x


def make_one_hot(n, d):
    return np.eye(d)[np.arange(n) % d]


def make_nearly_equal_flags(n, d):
    """Few distinct values, so that rounding errors repeat instead of averaging out."""
    flags = np.repeat(make_normal(0, n, 1) > 0, d, axis=1)
    flags[: max(1, n // 400), d // 2 :] ^= True
    return flags * np.where(np.arange(d) < d // 2, 0.1, 0.37)


HARD_CASES = {
    "harmonic": make_harmonic,
    "noise": lambda n, d: make_normal(0, n, d),
    "offset": lambda n, d: make_harmonic(n, d) + 1e4,
    "huge offset": lambda n, d: make_harmonic(n, d) + 1e13,
    "constant columns": lambda n, d: set_cells(
        make_harmonic(n, d), np.s_[:, :3], [0, 1e5 / 3, -1e30]
    ),
    "steep": lambda n, d: make_ellipsoid(n, d, np.logspace(0, -14, 12)),
    "graded": lambda n, d: make_ellipsoid(n, d, np.logspace(0, -12, min(n, d))),
    "low rank": lambda n, d: make_ellipsoid(n, d, [400, 300, 200]) + 5,
    "tiny noise": lambda n, d: (
        make_ellipsoid(n, d, np.linspace(50, 10, 20)) + 1e-4 * make_normal(3, n, d)
    ),
    "mixed units": lambda n, d: make_harmonic(n, d) * np.logspace(7, -4, d),
    "tiny columns": lambda n, d: (
        make_harmonic(n, d) * np.r_[np.logspace(-6, -3, 3), np.ones(d - 3)]
    ),
    "timestamps": lambda n, d: set_cells(
        make_harmonic(n, d), np.s_[:, 1], 1.7e9 + 1e4 * np.arange(n)
    ),
    "drift": lambda n, d: make_harmonic(n, d) + np.linspace(0, 2000, n)[:, None],
    "sorted": lambda n, d: np.sort(make_harmonic(n, d) + 1e9, axis=0),
    "outlier": lambda n, d: set_cells(make_harmonic(n, d), 0, 1e10 * make_normal(4, d)),
    "many equal": lambda n, d: make_ellipsoid(n, d, [5] * 18 + [2] * 4 + [0.1] * d),
    "flat": lambda n, d: make_ellipsoid(n, d, np.ones(d)),
    "nearly flat": lambda n, d: make_ellipsoid(n, d, [1.0005] + [1] * d),
    "one-hot": make_one_hot,
    "nearly equal flags": make_nearly_equal_flags,
    "duplicate rows": lambda n, d: make_harmonic(n, d)[np.arange(n) // 2],
    "large": lambda n, d: make_harmonic(n, d) * 1e18,
    "small": lambda n, d: make_harmonic(n, d) * 1e-15,
}


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("shape", [(700, 67), (45, 210)], ids=["tall", "wide"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_every_solver_meets_the_tolerances(execution, case, shape, dtype):
    x = HARD_CASES[case](*shape).astype(dtype)
    for solver in SOLVERS:
        x_seen = x[:150] if solver == "gram" else x
        for k, scale in [(20, False), (None, False), (3, True)]:
            assert_accuracy(PCA(k, svd_solver=solver, scale=scale).fit(x_seen), x_seen)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_tiny_tables_meet_the_tolerances(case, dtype):
    for shape in [(400, 5), (9, 30)]:
        x = HARD_CASES[case](*shape).astype(dtype)
        for k, scale in [(2, False), (None, False), (None, True)]:
            assert_accuracy(PCA(k, scale=scale).fit(x), x)


@pytest.mark.parametrize("case", ["harmonic", "noise", "graded", "low rank", "many equal"])
def test_large_eigenproblems_meet_the_tolerances(case):
    for shape in [(1100, 530), (530, 1100)]:
        x = HARD_CASES[case](*shape)
        for k, solver in [(20, "auto"), (150, "auto"), (0.9, "auto"), (5, "full")]:
            assert_accuracy(PCA(k, svd_solver=solver).fit(x), x)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_streams_and_sparse_matrices_meet_the_tolerances(execution, case, dtype):
    x = HARD_CASES[case](500, 40).astype(dtype)
    for solver in ("covariance_eigh", "krylov"):
        assert_accuracy(PCA(20, svd_solver=solver).fit(sp.csr_array(x)), x)
    assert_accuracy(PCA().fit(iter(np.split(x, [1, 30, 300]))), x)
    pca = PCA(scale=True)
    for batch in np.split(x, [1, 30, 300]):
        pca.partial_fit(batch)
    assert_accuracy(pca, x)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("dtype", "factor"), [("f8", 1e153), ("f8", 1e-150), ("f4", 1e18)])
def test_extreme_magnitudes_are_fitted_when_the_variance_can_be_held(
    execution, solver, dtype, factor
):
    x = (make_harmonic(300, 9) * factor).astype(dtype)
    assert_accuracy(PCA(4, svd_solver=solver).fit(x), x)


@pytest.mark.parametrize(("dtype", "factor"), [("f8", 1e170), ("f8", 1e-170), ("f4", 1e-25)])
def test_a_variance_out_of_range_is_refused_unless_scaled(execution, dtype, factor):
    signs = np.array([[1, 1], [-1, 1], [1, -1], [-1, -1], [1, 1], [-1, -1]] * 4)
    x = (signs * factor).astype(dtype)
    with pytest.raises(InputError, match="cannot hold"):
        PCA().fit(x)
    pca = PCA(scale=True).fit(x)
    np.testing.assert_allclose(pca.explained_variance_, [4 / 3, 2 / 3], rtol=1e-6)
    np.testing.assert_allclose(pca.transform(x).var(axis=0, ddof=1), [4 / 3, 2 / 3], rtol=1e-5)


def test_integers_beyond_float64_keep_their_spread(execution):
    small = np.random.default_rng(0).integers(0, 1000, (400, 5))
    assert_accuracy(PCA().fit(small + 1_700_000_000_000_000_000), small)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("x", [np.zeros((30, 4)), np.full((30, 4), 0.1)], ids=["zeros", "tenths"])
def test_constant_data_has_no_variance(execution, solver, x):
    pca = PCA(svd_solver=solver, whiten=True, scale=True).fit(x)
    assert not pca.explained_variance_.any()
    assert not pca.explained_variance_ratio_.any()
    assert not pca.transform(x).any()
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(4), atol=1e-15)


def test_the_estimates_cover_the_true_errors(execution):
    deviations = np.logspace(0, -5, 30)
    for solver in SOLVERS:
        pca = PCA(12, svd_solver=solver).fit(make_ellipsoid(200, 30, deviations))
        errors = np.abs(pca.singular_values_ - deviations[:12] * np.sqrt(199))
        assert (errors <= pca.accuracy_.singular_value_error + 1e-14).all()


def test_a_second_pass_is_made_only_when_needed():
    def count_passes(x):
        # The path for small arrays reports one pass without counting.
        with use_config(ExecutionConfig(max_small_flops=0)):
            return PCA(svd_solver="covariance_eigh").fit(x).plan_.passes

    assert count_passes(make_harmonic(2000, 12)) == 1
    assert count_passes(make_harmonic(2000, 12) * np.logspace(6, -3, 12)) == 1
    assert count_passes(set_cells(make_harmonic(2000, 12), np.s_[:, 3], 7)) == 1
    assert count_passes(make_one_hot(2000, 12)) == 2


@pytest.mark.parametrize(("offset", "orders"), [(1e3, 9), (1e5, 12)])
def test_axes_stay_orthogonal_where_refinement_rotates_them_far(offset, orders):
    for seed in range(12):
        units = 10 ** np.random.default_rng(seed).uniform(-orders, orders, 49)
        x = make_normal(seed, 160, 49) * units + offset
        assert_accuracy(PCA(center=False).fit(x), x)


def test_the_axis_without_variance_is_unaffected_by_the_mean():
    x = make_ellipsoid(246, 246, np.linspace(1, 0.3, 245)) + 4
    pca = PCA(svd_solver="gram").fit(x)
    assert np.linalg.norm((x - x.mean(axis=0)) @ pca.components_[-1]) < 3e-14


@pytest.mark.parametrize("seed", [916, 4246, 5211, 21557, 21652])
def test_collinear_columns_among_many_units(seed):
    random = np.random.default_rng(seed)
    d = int(random.integers(4, 90))
    n = int(d * random.uniform(0.5 if seed < 10_000 else 0.3, 6)) + 3
    orders, _ = random.uniform(2, 13), random.random()
    x = make_normal(seed, n, d) * 10 ** random.uniform(-orders, orders, d)
    x = np.c_[x, x[:, :3] @ random.normal(size=(3, 2)), x[:, -1]]
    x += random.normal(size=(n, 1)) * 10 ** random.uniform(-orders, orders)
    for k in 17, 31, None:
        assert_accuracy(PCA(k, center=bool(seed % 2)).fit(x), x)


@pytest.mark.parametrize(("dtype", "spread"), [("f4", 1e6), ("f8", 1e11)])
@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "gram"])
@pytest.mark.parametrize("shape", [(200, 8), (3000, 60)])
def test_the_difference_of_two_large_columns_is_not_lost(dtype, spread, solver, shape):
    """As the start and the end of short events. For the Gram solver, two rows."""
    for seed in range(8):
        x = make_normal(seed, *shape) * np.logspace(0, -1, shape[1])
        x[:, 0] *= spread
        x[:, 1] = x[:, 0] + 30 * x[:, 1]
        x = (x.T if solver == "gram" else x).astype(dtype)
        assert_accuracy(PCA(3, svd_solver=solver, center=solver != "gram").fit(x), x)


def test_a_component_orthogonal_to_a_known_start_block_is_found():
    """An input can be built against the start block of another input, but not against its own."""

    def make_table(excluded):
        right = np.linalg.qr(np.c_[excluded, make_normal(1, 400, 1)])[0][:, -1:]
        right = np.linalg.qr(np.c_[right, make_normal(2, 400, 99)])[0]
        left = np.linalg.qr(standardize(make_normal(3, 500, 100)))[0]
        return left * np.r_[1.5, 1, np.linspace(0.3, 0.1, 98)] @ right.T

    known_seed = derive_seed(np.square(make_table(make_normal(0, 400, 8))).sum(axis=0))
    starts = [np.random.default_rng(s).uniform(-1, 1, (400, 8)) for s in (0, [known_seed, 0, 0])]
    pca = PCA(1, svd_solver="krylov").fit(make_table(np.hstack(starts)))
    np.testing.assert_allclose(pca.singular_values_, [1.5])


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_column_that_is_constant_up_to_rounding_is_not_scaled_up(execution, solver, dtype):
    x = make_harmonic(300, 4).astype(dtype)
    percentages = (np.random.default_rng(0).dirichlet(np.ones(4), 300) * 100).astype(dtype)
    padded = np.c_[x, percentages.sum(axis=1)]
    assert len(np.unique(padded[:, 4])) > 1
    expected = np.linalg.eigvalsh(np.corrcoef(x.T))[::-1]
    for pca in (
        PCA(4, svd_solver=solver, scale=True).fit(padded),
        PCA(4, scale=True).partial_fit(padded),
    ):
        np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-4)
        assert pca.scale_[4] == 1


def test_float32_coordinates_are_not_taken_for_a_constant():
    x = (48.85 + 1e-4 * make_normal(0, 500, 2)).astype("f4")
    assert_accuracy(PCA(scale=True).fit(x), x)


def test_true_may_be_stored_as_any_nonzero_byte(execution):
    x = (np.random.default_rng(0).integers(0, 2, (600, 130), "u1") * np.uint8(255)).view(bool)
    expected = x.view("u1") / 255
    for solver in SOLVERS:
        assert_accuracy(pca := PCA(2, svd_solver=solver).fit(x), expected)
    np.testing.assert_allclose(pca.transform(x), pca.transform(expected), atol=1e-12)


@pytest.mark.parametrize("decay", [0.5, 1, 1.5, 3])
@pytest.mark.parametrize("k", [60, 0.999, None])
def test_float32_eigenproblems_meet_the_tolerances(decay, k):
    x = (make_ellipsoid(9000, 260, np.arange(1, 261) ** -float(decay)) + 0.1).astype("f4")
    assert_accuracy(PCA(k, svd_solver="covariance_eigh").fit(x), x)
    assert_accuracy(PCA(k, svd_solver="gram").fit(x.T), x.T)


@pytest.mark.parametrize(("dtype", "noise"), [("f8", 1e-5), ("f8", 1e-7), ("f4", 3e-3)])
def test_components_in_the_noise_of_smooth_spectra_take_one_more_pass(dtype, noise):
    x = make_ellipsoid(2000, 150, np.logspace(0, -2, 8)) + noise * make_normal(7, 2000, 150) + 2
    pca = PCA(20, svd_solver="covariance_eigh").fit(x := x.astype(dtype))
    assert_accuracy(pca, x)
    assert pca.plan_.passes <= 2
