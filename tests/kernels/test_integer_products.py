"""Large scatter matrices are formed from 16-bit integers. Accuracy must not suffer."""

import dask.array as da
import numpy as np
import pytest
from reference import assert_accuracy, make_harmonic, make_normal, standardize

from longaxis import PCA, InputError
from longaxis._backends.config import ExecutionConfig, use_config
from longaxis._backends.cpu.kernels import scatter
from longaxis._backends.cpu.kernels.loader import call_kernel, has_integer_products

N, D = 4700, 101


@pytest.fixture(autouse=True)
def integer_kernels(kernel_library):
    if not has_integer_products():
        pytest.skip("this target has no integer products")
    with use_config(ExecutionConfig(min_kernel_flops=0, thread_count=1)):
        yield


def replace_values(x, index, value):
    x = x.copy()
    x[index] = value
    return x


X = make_harmonic(N, D)
FLOAT_CASES = {
    "harmonic": X,
    "noise": make_normal(0, N, D),
    "two values": 0.37 * (X.mean(axis=0) < X),
    "one row repeated": np.outer(np.arange(N) % 2, X[0]),
    "equal columns": np.tile(X[:, :1], D) + 1e-3 * make_normal(0, N, D),
    "an outlier row": replace_values(X, 1234, 3e3 * X[0]),
    "one block of large values": X * np.where(np.arange(N) < 512, 1, 1e-3)[:, None],
    "sorted": X[X[:, 0].argsort()] + 1e3,
    "mixed scales": X * np.logspace(-12, 6, D),
    "constant columns": replace_values(X, np.s_[:, ::3], 0.1),
    "tiny": X * 1e-17,
    "huge": X * 1e17,
}


@pytest.mark.parametrize("name", FLOAT_CASES)
def test_quantized_floats_meet_the_tolerance_and_their_error_bound(name):
    weights = np.random.default_rng(0).exponential(size=N)
    for x, w in (
        (FLOAT_CASES[name], None),
        (FLOAT_CASES[name], weights),
        (FLOAT_CASES[name].T, None),
    ):
        x = x.astype("f4")
        solver = "covariance_eigh" if len(x) == N else "gram"
        pca = PCA(12, svd_solver=solver).fit(x, sample_weight=w)
        assert_accuracy(pca, x, w)
        expected = np.linalg.svd(standardize(x, w), compute_uv=False)[:12]
        expected *= np.sqrt((len(x) if w is None else w.sum()) - 1)
        storage_error = np.finfo("f4").eps * expected[0]
        assert (
            abs(pca.singular_values_ - expected)
            <= pca.accuracy_.singular_value_error + storage_error
        ).all()


def test_scales_are_not_taken_from_quantized_values():
    x = X.astype("f4")
    pca = PCA(3, scale=True, svd_solver="covariance_eigh").fit(x)
    np.testing.assert_allclose(pca.scale_, x.std(axis=0, ddof=1, dtype=float), rtol=2e-7)


PIXELS = np.random.default_rng(0).integers(0, 256, (N, D)) * 1.0
INTEGER_CASES = {
    "bytes": PIXELS.astype("u1"),
    "stored as floats": PIXELS + 1e9,
    "a late fraction": replace_values(PIXELS, (3001, 100), 1e-5),
    "a late large value": replace_values(PIXELS, (3001, 7), -32768.0),
    "too large for int32 sums": PIXELS * 200,
}


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integers_are_multiplied_exactly(name):
    for x, solver in (INTEGER_CASES[name], "covariance_eigh"), (INTEGER_CASES[name].T, "gram"):
        pca = PCA(5, svd_solver=solver).fit(x)
        expected = np.linalg.svd(standardize(x), compute_uv=False)[:5] ** 2
        np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-13)
        np.testing.assert_allclose(pca.mean_, x.mean(axis=0), rtol=1e-14)


def test_integers_in_float32_are_not_quantized():
    pca = PCA(5, svd_solver="covariance_eigh").fit(PIXELS.astype("f4"))
    np.testing.assert_allclose(pca.var_, PIXELS.var(axis=0), rtol=1e-12)


def test_equal_partitions_are_rounded_independently():
    x = X.astype("f4")
    pca = PCA(3, svd_solver="covariance_eigh").fit(da.concatenate([da.from_array(x, -1)] * 36))
    single_partition = PCA(3, svd_solver="covariance_eigh").fit(x)
    errors = [np.std(fit.var_ / x.var(axis=0, dtype=float)) for fit in (pca, single_partition)]
    assert errors[0] <= errors[1] / 3


@pytest.mark.parametrize("x", [X.astype("f4"), PIXELS])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_non_finite_value_is_located(x, value, description):
    with pytest.raises(InputError, match=f"row 3001 .*column 99: .*{description}"):
        PCA(3, svd_solver="covariance_eigh").fit(replace_values(x, (3001, 99), value))


GRID_CASES = {
    "divided by 255": PIXELS / 255,
    "times 1/255": PIXELS * (1 / 255),
    "mostly zeros": PIXELS * (make_normal(1, N, D) > np.linspace(-1, 4, D)) / 255,
    "normalized": (PIXELS / 255 - 0.286) / 0.353,
    "two decimals": np.round(make_normal(0, N, D), 2),
    "constant columns": replace_values(PIXELS / 255, np.s_[:, ::3], 0.123456),
}
OFF_GRID_CASES = {
    "a late small deviation": replace_values(PIXELS / 255, (3001, 100), 1e-5),
    "a column of tiny values": replace_values(PIXELS / 255, np.s_[:, 1], 1e-12 * X[:, 0]),
    "an offset that rounds the values": PIXELS / 255 + 100,
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", GRID_CASES | OFF_GRID_CASES)
def test_multiples_of_a_step_take_the_exact_products(name, dtype, monkeypatch):
    exact_row_counts = []

    def record_call(kernel_name, *arguments):
        result = call_kernel(kernel_name, *arguments)
        if kernel_name == "add_integer_scatter" and arguments[-4] is None:
            exact_row_counts.append(result)
        return result

    monkeypatch.setattr(scatter, "call_kernel", record_call)
    x = (GRID_CASES | OFF_GRID_CASES)[name].astype(dtype)
    pca = PCA(5, svd_solver="covariance_eigh").fit(x)
    assert (sum(exact_row_counts) == N) == (name in GRID_CASES)
    assert_accuracy(pca, x)
    if name in GRID_CASES or dtype == "f8":
        # Each column's values must be contiguous for NumPy to add them pairwise.
        expected = np.asfortranarray(x, float).var(axis=0)
        np.testing.assert_allclose(pca.var_, expected, rtol=30 * np.finfo(dtype).eps, atol=1e-31)
    assert_accuracy(PCA(5, svd_solver="gram").fit(x.T), x.T)
