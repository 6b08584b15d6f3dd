import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
import sklearn.decomposition
from reference import make_harmonic, make_normal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import pairwise_kernels

from longaxis import PCA, InputError, KernelPCA

# Three unequal tiles in each direction.
X, NEW_ROWS = np.split(make_harmonic(1130, 12), [1100])
KERNELS = ["linear", "poly", "rbf", "sigmoid", "cosine"]


def center_matrix(matrix):
    matrix = matrix - matrix.mean(axis=0)
    return (matrix - matrix.mean(axis=1, keepdims=True)).astype(float)


def assert_eigenpairs(model, matrix, value_tol=2e-8, residual_tol=1e-6, floor_ratio=1e-12):
    centered, values, vectors = center_matrix(matrix), model.eigenvalues_, model.eigenvectors_
    expected = np.linalg.eigvalsh(centered)[::-1][: len(values)]
    floor = floor_ratio * expected[0]
    np.testing.assert_allclose(values, expected, rtol=value_tol, atol=floor)
    residuals = np.linalg.norm(centered @ vectors - vectors * values, axis=0)
    np.testing.assert_array_less(residuals, residual_tol * np.abs(expected) + floor)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=value_tol)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix])
def test_results_equal_scikit_learns(kernel, convert):
    options = {"kernel": kernel, "fit_inverse_transform": kernel != "sigmoid", "alpha": 0.1}
    model = KernelPCA(5, **options)
    expected = sklearn.decomposition.KernelPCA(5, random_state=0, **options)
    np.testing.assert_allclose(
        model.fit_transform(convert(X)), expected.fit_transform(X), atol=1e-6
    )
    np.testing.assert_allclose(model.eigenvalues_, expected.eigenvalues_, rtol=2e-8)
    scores = expected.transform(NEW_ROWS)
    for rows in NEW_ROWS, sp.csr_array(NEW_ROWS):
        np.testing.assert_allclose(model.transform(rows), scores, atol=1e-6)
    if model.fit_inverse_transform:
        np.testing.assert_allclose(
            model.inverse_transform(scores), expected.inverse_transform(scores), atol=1e-5
        )


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("working_memory", [1024, 5, 0])
@pytest.mark.parametrize("kernel", ["rbf", "sigmoid", "precomputed"])
def test_stored_and_recomputed_tiles_are_exact_and_repeatable(kernel, working_memory):
    matrix = pairwise_kernels(X, metric="poly" if kernel == "precomputed" else kernel)
    x = matrix if kernel == "precomputed" else X
    with sklearn.config_context(working_memory=working_memory):
        model, repeated = (KernelPCA(6, kernel=kernel).fit(x) for _ in range(2))
    assert_eigenpairs(model, matrix)
    np.testing.assert_array_equal(model.eigenvectors_, repeated.eigenvectors_)


def test_memory_is_bounded_by_working_memory():
    x, model = make_normal(0, 4000, 2), KernelPCA(2, kernel="rbf")
    model.fit(x[:200])
    tracemalloc.start()
    with sklearn.config_context(working_memory=8):
        scores = model.fit(x).transform(x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(x) ** 2 / 2
    np.testing.assert_allclose(scores, model.eigenvectors_ * model.eigenvalues_**0.5, atol=1e-7)


@pytest.mark.parametrize("kernel", KERNELS)
def test_float32_gives_float32(kernel):
    x = X[:400].astype("f4")
    model = KernelPCA(4, kernel=kernel).fit(x)
    assert model.transform(x).dtype == model.eigenvalues_.dtype == np.float32
    assert_eigenpairs(model, pairwise_kernels(x.astype(float), metric=kernel), 2e-4, 1e-3, 2e-7)


@pytest.mark.parametrize("dtype", ["u1", "?"])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_small_integers_do_not_overflow(dtype, convert):
    x = np.random.default_rng(0).poisson(0.7, (60, 9)).astype("u1") * 40
    x = x.astype(dtype)
    model = KernelPCA(3, kernel="poly").fit(convert(x))
    assert_eigenpairs(model, pairwise_kernels(x.astype(float), metric="poly"))


def test_linear_kernel_of_offset_data_equals_pca():
    x = X + 1e8
    model, pca = KernelPCA().fit(x), PCA().fit(x)
    np.testing.assert_allclose(model.eigenvalues_, pca.singular_values_**2, rtol=2e-8)
    np.testing.assert_allclose(abs(model.transform(x)), abs(pca.transform(x)), atol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_rbf_of_distant_clusters_is_exact(convert):
    x = X[:300] + 1e7 * (np.arange(300) % 2)[:, None]
    model = KernelPCA(4, kernel="rbf", gamma=0.3).fit(convert(x))
    assert_eigenpairs(model, np.exp(-0.3 * cdist(x, x, "sqeuclidean")))


@pytest.mark.parametrize("gamma", [1e-14, 5, 1e4])
def test_rbf_near_a_constant_or_the_identity_is_exact(gamma):
    x = X[:700]
    model = KernelPCA(4, kernel="rbf", gamma=gamma).fit(x)
    assert_eigenpairs(model, np.expm1(-gamma * cdist(x, x, "sqeuclidean")))


def test_repeated_eigenvalues_are_all_found():
    x = np.repeat(np.eye(25), 40, axis=0)
    model = KernelPCA(26, kernel="rbf").fit(x)
    assert_eigenpairs(model, pairwise_kernels(x, metric="rbf"))
    assert np.count_nonzero(model.eigenvalues_) == 24


@pytest.mark.parametrize("eigen_solver", ["auto", "dense"])
def test_indefinite_kernel_gives_its_algebraically_largest_eigenvalues(eigen_solver):
    basis = np.linalg.qr(center_matrix(make_normal(0, 900, 900)))[0][:, :899]
    matrix = basis * np.r_[3, 2, 1, -np.geomspace(50, 0.1, 896)] @ basis.T
    model = KernelPCA(3, kernel="precomputed", eigen_solver=eigen_solver).fit(matrix)
    np.testing.assert_allclose(model.eigenvalues_, [3, 2, 1], rtol=2e-8)
    with pytest.raises(InputError, match=r"significant negative eigenvalues.*at most 4"):
        model.set_params(n_components=6).fit(matrix)


def test_callable_kernel_receives_its_parameters():
    def compute_laplacian(a, b, width):
        return np.exp(-np.abs(a - b).sum() / width)

    model = KernelPCA(3, kernel=compute_laplacian, kernel_params={"width": 4}).fit(X[:40])
    assert_eigenpairs(model, pairwise_kernels(X[:40], metric="laplacian", gamma=0.25))


def test_batches_equal_one_array():
    model = KernelPCA(3, kernel="rbf").fit(iter(np.array_split(X[:200], 3)))
    expected = KernelPCA(3, kernel="rbf").fit(X[:200])
    np.testing.assert_array_equal(model.transform(NEW_ROWS), expected.transform(NEW_ROWS))


@pytest.mark.parametrize("labels", [list("abcdefghijkl"), list(range(12))])
def test_reordered_columns_are_refused(labels):
    frame = pd.DataFrame(X[:50], columns=labels)
    with pytest.raises(ValueError, match="same order"):
        KernelPCA(2).fit(frame).transform(frame[labels[::-1]])


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"kernel": "sigmoid"}, X[:50] + 100, "centering cancels"),
        ({"kernel": "poly", "degree": 2.5, "coef0": -50}, X[:50], "undefined"),
        ({"kernel": "linear"}, X[:50] * 1e-90, "too small"),
        ({"kernel": "cosine"}, X[:50] * 1e200, "too large"),
        ({"kernel": "poly"}, X[:50].astype("f4") * 1e8, "float32 cannot hold"),
        ({"kernel": "precomputed"}, X[:50], "square matrix"),
        ({"kernel": "laplacian"}, X[:50], "kernel must be one of"),
        ({"gamma": -1}, X[:50], "gamma must be"),
    ],
)
def test_refusal_names_its_cause(options, x, message):
    with pytest.raises(InputError, match=message):
        KernelPCA(2, **options).fit(x)


def test_all_components_of_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 2**28}))
    with pytest.raises(MemoryError, match="Set a small n_components"):
        KernelPCA(kernel="rbf").fit(make_normal(0, 3000, 2))
