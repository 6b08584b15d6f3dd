"""Sparse kernels against dense integer arithmetic."""

import numpy as np
import pytest
import scipy.sparse as sp

from longaxis._backends.cpu.kernels import sparse

pytestmark = pytest.mark.usefixtures("kernel_library")

DATA_DTYPES = ["f4", "f8", "i8", "i4", "u1", "?", "g"]


def make_matrix(sparse_class, shape, density, data_dtype="f8", index_dtype="i4"):
    """Return a sparse matrix of small integers, and its dense float64 copy."""
    rng = np.random.default_rng(0)
    values = (rng.integers(0, 9, shape) * (rng.random(shape) < density)).astype(data_dtype)
    x = sparse_class(values)
    x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
    return x, values.astype(float)


def make_operands(dtype, *shapes):
    rng = np.random.default_rng(1)
    return (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)


@pytest.mark.parametrize("index_dtype", ["i4", "i8", "u2"])
@pytest.mark.parametrize("data_dtype", DATA_DTYPES)
@pytest.mark.parametrize("compute_dtype", ["f4", "f8"])
def test_csr_products_of_integers_are_exact(compute_dtype, data_dtype, index_dtype):
    x, values = make_matrix(sp.csr_array, (70, 45), 0.1, data_dtype, index_dtype)
    weights, shift = np.arange(70) % 3 + 0.0, np.arange(45) % 4 + 0.0
    for k in 1, 2, 20:
        v, y, offset = make_operands(compute_dtype, (45, k), (70, k), k)
        scores, actual = values @ v - offset, np.empty((70, k), compute_dtype)
        sparse.matmat(x, v, offset, actual)
        np.testing.assert_array_equal(actual, scores)
        np.testing.assert_array_equal(sparse.rmatmat(x, y), values.T @ y)
        product, sums = sparse.normal_matmat(x, weights, v, offset)
        np.testing.assert_array_equal(product, values.T * weights @ scores)
        np.testing.assert_array_equal(sums, weights @ scores)
    out = np.zeros((45, 45))
    np.testing.assert_array_equal(sparse.add_scatter(out, x, weights), weights @ values)
    np.testing.assert_array_equal(out, values.T * weights @ values)
    is_stored, z = values != 0, (values - shift) * (values != 0)
    expected = [np.sign(weights) @ is_stored, weights @ is_stored, weights @ z, weights @ z**2]
    np.testing.assert_array_equal(sparse.compute_column_sums(x, weights, shift), expected)


def test_long_float32_sums_of_equal_terms_do_not_drift():
    x, y = sp.csr_array(np.ones((200_000, 1), "f4")), np.full((200_000, 2), 0.1, "f4")
    np.testing.assert_allclose(sparse.rmatmat(x, y), [y.sum(axis=0, dtype=float)], rtol=2e-5)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("index_dtype", ["i4", "i8"])
@pytest.mark.parametrize("data_dtype", ["f4", "f8", "i8", "?"])
@pytest.mark.parametrize("compute_dtype", ["f4", "f8"])
def test_csc_product_is_exact(compute_dtype, data_dtype, index_dtype, thread_count, monkeypatch):
    monkeypatch.setattr(sparse, "get_thread_count", lambda: thread_count)
    for n, k in (2, 3), (70, 1), (20_001, 7), (20_001, 50):
        x, values = make_matrix(sp.csc_array, (n, 30), 0.1, data_dtype, index_dtype)
        v, offset = make_operands(compute_dtype, (30, k), k)
        padded = np.full((n + 8, k), np.inf, compute_dtype)
        assert sparse.matmat_csc(x, v, offset, padded[:n])
        np.testing.assert_array_equal(padded[:n], values @ v - offset)
        assert np.isinf(padded[n:]).all()


@pytest.mark.parametrize("defect", ["unsorted", "negative", "too large", "indptr", "long rows"])
def test_csc_product_declines_what_it_cannot_compute(defect):
    x, _ = make_matrix(sp.csc_array, (20_001, 100), 1 if defect == "long rows" else 0.03)
    match defect:
        case "unsorted":
            x.indices[: x.indptr[1]] = x.indices[: x.indptr[1]][::-1].copy()
        case "negative":
            x.indices[5] = -1
        case "too large":
            x.indices[-1] = x.shape[0]
        case "indptr":
            x.indptr[1] = x.nnz + 1
    v, offset = make_operands("f8", (100, 9), 9)
    assert not sparse.matmat_csc(x, v, offset, np.empty((20_001, 9)))
