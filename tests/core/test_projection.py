"""Each shortcut of `transform` and its inverse gives the scores of the definition."""

import numpy as np
import pytest
import xarray as xr
from scipy import sparse

from longaxis import PCA, InputError

X = sparse.random_array((120, 700), density=0.05, format="csr", rng=0)


def compute_scores(pca, x):
    return (x.toarray() - pca.mean_) @ pca.components_.T


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("k", [1, 2, 9, 17])
@pytest.mark.parametrize(("dtype", "error"), [("f8", 1e-13), ("f4", 1e-5)])
def test_any_number_of_sparse_rows(execution, form, k, dtype, error):
    pca = PCA(k).fit(X.astype(dtype))
    for rows in X[:1] * 0, sparse.csr_array((2, 700)), X[:1], X[:4], X[:9], X:
        scores = pca.transform(rows.astype(dtype).asformat(form))
        assert scores.dtype == dtype
        np.testing.assert_allclose(scores, compute_scores(pca, rows), atol=error)


def test_sparse_columns_with_a_far_mean_or_a_non_finite_value(execution):
    x = sparse.hstack([X, 1e9 + X[:, :1].toarray()], format="csc")
    pca = PCA(3).fit(x)
    np.testing.assert_allclose(pca.transform(x), compute_scores(pca, x), atol=1e-12)
    x = X.tolil()
    x[7, 3] = np.inf
    with pytest.raises(InputError, match=r"row 7 .* column 3"):
        PCA(3).fit(X).transform(x.tocsc())


def test_scores_are_turned_back_into_long_rows(execution):
    pca = PCA(3).fit(X)
    scores = pca.transform(X)
    expected = scores @ pca.components_ + pca.mean_
    np.testing.assert_allclose(pca.inverse_transform(scores), expected, atol=1e-14)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_xarray_stands_for_the_array_in_it(lazy):
    cells = xr.DataArray(X.toarray()[:, :20], dims=["time", "columns"])
    cells = cells.chunk(time=50) if lazy else cells
    pca = PCA(3).fit(cells)
    np.testing.assert_allclose(pca.singular_values_, np.linalg.svdvals(cells - pca.mean_)[:3])
    np.testing.assert_allclose(pca.transform(cells), compute_scores(pca, X[:, :20]), atol=1e-14)
    weighted = PCA(3).fit(cells, sample_weight=2 + 0 * cells[:, 0])
    np.testing.assert_allclose(weighted.singular_values_, 2**0.5 * pca.singular_values_)
