import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.decomposition
from reference import TOLERANCES, make_harmonic
from sklearn.datasets import load_digits

from longaxis import PCA, InputError, TruncatedSVD, load

X = make_harmonic(300, 20)


def assert_matches_svd(svd, x, weights=None):
    """Check against LAPACK, with variances taken in extended precision."""
    x = (x.toarray() if sp.issparse(x) else np.asarray(x)).astype(float)
    x = x if weights is None else np.repeat(x, weights, axis=0)
    components = np.asarray(svd.components_)
    (tolerance, _), eps = TOLERANCES[components.dtype], np.finfo(components.dtype).eps
    expected = np.linalg.svd(x, compute_uv=False)[: len(components)]
    np.testing.assert_allclose(
        svd.singular_values_, expected, rtol=tolerance, atol=100 * eps * expected[0]
    )
    centered = x.astype(np.longdouble) - x.mean(axis=0)
    variances = (centered @ components.T).var(axis=0).astype(float)
    np.testing.assert_allclose(svd.explained_variance_, variances, rtol=2 * tolerance)
    ratios = variances / float(centered.var(axis=0).sum())
    np.testing.assert_allclose(svd.explained_variance_ratio_, ratios, rtol=2 * tolerance)


def test_attributes_equal_those_of_scikit_learns_arpack():
    x = load_digits().data
    svd = TruncatedSVD(10).fit(x)
    expected = sklearn.decomposition.TruncatedSVD(10, algorithm="arpack").fit(x)
    for name in (name for name in vars(expected) if name.endswith("_")):
        np.testing.assert_allclose(getattr(svd, name), getattr(expected, name), atol=1e-9)
    np.testing.assert_allclose(svd.transform(x), expected.transform(x), atol=1e-8)
    assert round(svd.explained_variance_ratio_[0], 3) == 0.029
    assert round(PCA(10, center=False).fit(x).explained_variance_ratio_[0], 3) == 0.696


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("dtype", ["f8", "f4", "i4"])
@pytest.mark.parametrize("shape", [(1500, 900), (300, 4000)])
def test_sparse_counts_are_exact(shape, dtype):
    generator = np.random.default_rng(0)
    x = sp.csr_array(generator.poisson(3 / np.arange(3, shape[1] + 3), shape).astype(dtype))
    assert_matches_svd(TruncatedSVD(8).fit(x), x)


@pytest.mark.parametrize(("dtype", "offset"), [("f8", 1e7), ("f4", 300)])
def test_large_mean_does_not_cancel_the_variances(dtype, offset):
    x = (X + offset).astype(dtype)
    assert_matches_svd(TruncatedSVD(3).fit(x), x)


@pytest.mark.parametrize("kind", ["iterator", "dask", "tensor"])
def test_other_inputs_with_weights(kind):
    x, weights = X + 1e5, np.arange(300) % 3
    if kind == "iterator":
        data = iter(np.array_split(x, 4))
    elif kind == "dask":
        data = pytest.importorskip("dask.array").from_array(x, chunks=(70, -1))
    else:
        data = pytest.importorskip("torch").asarray(x)
    assert_matches_svd(TruncatedSVD(3).fit(data, sample_weight=weights), x, weights)


def test_fewer_rows_than_components_gives_one_component_per_row():
    expected = sklearn.decomposition.TruncatedSVD(10).fit_transform(X[:4])
    np.testing.assert_allclose(TruncatedSVD(10).fit_transform(X[:4]), expected, atol=1e-10)


def test_constant_data_has_ratios_of_zero():
    assert TruncatedSVD(1).fit(np.ones((5, 3))).explained_variance_ratio_.tolist() == [0]


def test_saved_model_transforms_like_the_edited_estimator(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x")
    svd = TruncatedSVD(4).fit(frame)
    svd.components_ = -svd.components_[:3]
    svd.save(tmp_path / "model.npz")
    for model in svd, load(tmp_path / "model.npz"):
        np.testing.assert_allclose(model.transform(frame), X @ svd.components_.T, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_components", 0), ("n_components", 0.5), ("n_components", 21), ("algorithm", "full")],
)
def test_invalid_parameter_is_named(name, value):
    with pytest.raises(InputError) as caught:
        TruncatedSVD(**{name: value}).fit(X)
    assert caught.value.parameter == name
