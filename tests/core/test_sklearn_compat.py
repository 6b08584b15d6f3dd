"""What programs written for scikit-learn do to an estimator, beyond its documented interface."""

import copy
from collections import deque

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from reference import assert_accuracy, make_harmonic
from scipy.stats import multivariate_normal
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from longaxis import PCA, IncrementalPCA, InputError, load

X = make_harmonic(60, 5)


@pytest.mark.parametrize("whiten", [False, True])
def test_a_truncated_model_is_the_fit_with_fewer_components(tmp_path, whiten):
    pca, expected = PCA(4, whiten=whiten).fit(X), PCA(2, whiten=whiten).fit(X)
    pca.components_ = pca.components_[:2]
    with pytest.raises(InputError, match="2 rows, but explained_variance_ has 4"):
        pca.score(X)
    pca.explained_variance_ = pca.explained_variance_[:2]
    np.testing.assert_allclose(pca.score_samples(X), expected.score_samples(X))
    pca.save(tmp_path / "m.npz")
    for model in pca, load(tmp_path / "m.npz"):
        np.testing.assert_allclose(model.transform(X), expected.transform(X))


def test_edited_variances_reach_the_covariance():
    pca = PCA(2).fit(X)
    before = pca.get_covariance()
    pca.explained_variance_, pca.noise_variance_ = (
        3 * pca.explained_variance_,
        3 * pca.noise_variance_,
    )
    np.testing.assert_allclose(pca.get_covariance(), 3 * before)


def test_edited_tensors_are_used():
    x = pytest.importorskip("torch").asarray(X)
    pca = PCA(2).fit(x)
    before = pca.transform(x)
    pca.components_ = -pca.components_
    np.testing.assert_allclose(pca.transform(x), -before)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_an_estimator_that_is_assigned_its_attributes_transforms(convert):
    fitted, pca = PCA(2, whiten=True).fit(X), PCA(2, whiten=True)
    for name in "components_", "mean_", "explained_variance_":
        setattr(pca, name, convert(getattr(fitted, name)))
    np.testing.assert_allclose(pca.transform(convert(X)), fitted.transform(X))
    with pytest.raises(InputError, match="can only transform"):
        pca.score(X)


def test_a_late_solve_looks_like_an_early_one():
    pca = IncrementalPCA(2).partial_fit(X)
    pca.mean_ = np.zeros(5)
    pca.set_params(n_components=3)
    np.testing.assert_allclose(pca.transform(X), X @ PCA(2).fit(X).components_.T)
    assert_accuracy(pca.partial_fit(X), np.vstack([X, X]))
    assert pca.n_components_ == 3


def test_a_stream_of_one_row_can_be_inspected():
    pca = IncrementalPCA(1).partial_fit(X[:1])
    assert not hasattr(pca, "components_")
    assert "IncrementalPCA" in pca._repr_html_()
    with pytest.raises(InputError, match="1 sample"):
        pca.transform(X)


def test_a_shallow_copy_has_its_own_stream():
    pca = IncrementalPCA(2).partial_fit(X[:30])
    assert_accuracy(copy.copy(pca).partial_fit(X[30:]), X)
    assert_accuracy(pca, X[:30])


def test_solverd_weights_pass_by_unless_they_are_asked_for():
    weights = np.arange(60.0)
    with sklearn.config_context(enable_metadata_routing=True):
        last = LinearRegression().set_fit_request(sample_weight=True)
        for pca, used in (PCA(2), None), (PCA(2).set_fit_request(sample_weight=True), weights):
            make_pipeline(pca, last).fit(X, X[:, 0], sample_weight=weights)
            assert_accuracy(pca, X, used)


def test_a_subclass_may_have_a_fit_without_weights():
    class Subclass(PCA):
        def fit(self, X, y=None):
            return super().fit(X, y)

    assert Subclass(2).fit_transform(X).shape == (60, 2)


def test_a_frame_that_lost_or_gained_its_names_only_warns():
    frames = pd.DataFrame(X), pd.DataFrame(X, columns=list("abcde"))
    for old, new in frames, frames[::-1]:
        with pytest.warns(UserWarning, match="feature names"):
            assert PCA(2).fit(old).transform(new).shape == (60, 2)


def test_a_label_may_be_nan():
    assert PCA(2).fit_transform(pd.DataFrame(X, columns=[np.nan, 1, 2, 3, 4])).shape == (60, 2)


def test_a_deque_of_rows_is_a_table():
    assert_accuracy(PCA(2).fit(deque(X)), X)


@pytest.mark.parametrize("edit", [lambda c: np.where(abs(c) < 0.3, 0, c), lambda c: c * [[3], [2]]])
def test_components_that_are_no_longer_orthonormal_give_their_own_gaussian(edit):
    pca = PCA(2).fit(X)
    pca.components_ = c = edit(pca.components_)
    noise = pca.noise_variance_
    covariance = c.T * (pca.explained_variance_ - noise) @ c + noise * np.eye(5)
    np.testing.assert_allclose(pca.get_covariance(), covariance, atol=1e-12)
    np.testing.assert_allclose(pca.get_precision(), np.linalg.inv(covariance), atol=1e-10)
    expected = multivariate_normal(pca.mean_, covariance).logpdf(X)
    np.testing.assert_allclose(pca.score_samples(X), expected)


def test_reordered_components_are_whitened_by_their_own_variances():
    x = np.c_[X, X[:, 0]]
    pca = PCA(whiten=True).fit(x)
    pca.components_, pca.explained_variance_ = pca.components_[::-1], pca.explained_variance_[::-1]
    np.testing.assert_allclose(pca.transform(x).std(axis=0, ddof=1), [0, 1, 1, 1, 1, 1])


def test_an_edited_mean_reaches_the_estimates_of_missing_values():
    incomplete = X.copy()
    incomplete[::3, 2] = np.nan
    pca = PCA(2, missing="impute").fit(incomplete)
    before = pca.transform(incomplete)
    pca.mean_ = pca.mean_[None] + 3
    np.testing.assert_allclose(pca.transform(incomplete + 3), before, atol=1e-9)


@pytest.mark.parametrize("missing", ["raise", "impute"])
def test_an_assigned_scale_is_used(missing):
    fitted, pca = PCA(2, scale=True).fit(X), PCA(2, missing=missing)
    for name in "components_", "mean_", "explained_variance_", "scale_":
        setattr(pca, name, getattr(fitted, name))
    np.testing.assert_allclose(pca.transform(X), fitted.transform(X))


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_names_may_be_changed_or_deleted():
    pca = PCA(2).fit(pd.DataFrame(X, columns=list("abcde")))
    renamed, expected = pd.DataFrame(X, columns=list("vwxyz")), PCA(2).fit_transform(X)
    pca.feature_names_in_ = np.array(list("vwxyz"), object)
    np.testing.assert_allclose(pca.transform(renamed), expected)
    del pca.feature_names_in_
    np.testing.assert_allclose(pca.transform(renamed.add_suffix("2")), expected)


def test_arrow_record_batches():
    batches = pa.table(pd.DataFrame(X, columns=list("abcde"))).to_batches(25)
    assert_accuracy(PCA(2).fit(batches), X)
    assert_accuracy(PCA(2).partial_fit(batches[0]), X[:25])


def test_batches_with_labels_beside_them_are_explained():
    with pytest.raises(InputError, match="DataLoader"):
        PCA(2).fit(iter([(X, X[:, 0])]))


def test_masks_are_seen_in_rows_and_weights():
    with pytest.raises(InputError, match="missing value"):
        PCA(2).fit(list(np.ma.masked_greater(X, X.max() - 1e-9)))
    with pytest.raises(InputError, match="row 7"):
        PCA(2).fit(X, sample_weight=np.ma.masked_equal(np.arange(60), 7))


def test_an_edit_in_place_reaches_the_likelihood_and_the_saved_model(tmp_path):
    pca, incomplete = PCA(2, missing="impute").fit(X), np.where(np.eye(5), np.nan, X[:5])
    pca.components_ *= 2
    expected = multivariate_normal(pca.mean_, pca.get_covariance()).logpdf(X)
    np.testing.assert_allclose(pca.score_samples(X), expected)
    pca.save(tmp_path / "m.npz")
    np.testing.assert_allclose(
        load(tmp_path / "m.npz").transform(incomplete), pca.transform(incomplete)
    )


def test_a_complex_cell_among_floats_is_refused():
    with pytest.raises(InputError, match="Complex"):
        PCA(1).fit([[1.0, 2.0], [3.0, np.complex128(1j)], [0.0, 5.0]])


def test_float32_after_float16_is_refused():
    with pytest.raises(InputError, match="one dtype"):
        PCA(1).fit([X.astype("f2"), X.astype("f4")])
