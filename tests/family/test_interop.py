import pickle

import numpy as np
import pytest
import sklearn.decomposition
import sklearn.manifold
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError

import longaxis
from longaxis import PCA, InputError

FRAME = load_wine(as_frame=True).data
X = FRAME.to_numpy()
NAMES = ["PCA", "IncrementalPCA", "TruncatedSVD", "KernelPCA"]
ORIGINALS = {name: getattr(sklearn.decomposition, name) for name in NAMES}


@pytest.fixture
def patched():
    longaxis.patch_sklearn()
    yield
    longaxis.unpatch_sklearn()


@pytest.fixture
def fitted_shapes(monkeypatch):
    """The shape of each matrix that longaxis.PCA fits."""
    shapes, fit_input = [], PCA._fit_input

    def record_fit(self, x, weights):
        shapes.append(x.shape)
        return fit_input(self, x, weights)

    monkeypatch.setattr(PCA, "_fit_input", record_fit)
    return shapes


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("count", [3, 0.999, None])
def test_converted_model_transforms_and_is_saved(tmp_path, count, whiten):
    fitted = sklearn.decomposition.PCA(count, whiten=whiten, svd_solver="full").fit(FRAME)
    pca, scores = PCA.from_sklearn(fitted), fitted.transform(FRAME)
    assert pca.get_params().items() >= fitted.get_params().items()
    for name in "explained_variance_ratio_", "singular_values_", "noise_variance_", "n_samples_":
        np.testing.assert_allclose(getattr(pca, name), getattr(fitted, name))
    pca.save(tmp_path / "model.npz")
    model = longaxis.load(tmp_path / "model.npz")
    assert model.features == list(FRAME)
    for converted in pca, model, pickle.loads(pickle.dumps(pca)):
        np.testing.assert_allclose(converted.transform(FRAME), scores, atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(scores), fitted.inverse_transform(scores))
    expected = fitted.set_params(whiten=False).score_samples(FRAME)
    np.testing.assert_allclose(pca.score_samples(FRAME), expected)


def test_converted_float32_model_is_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    x = X.astype("f4")
    fitted = sklearn.decomposition.PCA(2).fit(x)
    PCA.from_sklearn(fitted).save(tmp_path / "model.npz")
    longaxis.load(tmp_path / "model.npz").export(tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(scores, fitted.transform(x), atol=1e-3)


def test_converted_incremental_model_keeps_its_ratios_and_output_container():
    fitted = sklearn.decomposition.IncrementalPCA(3, batch_size=50).set_output(transform="pandas")
    pca = PCA.from_sklearn(fitted.fit(FRAME))
    np.testing.assert_allclose(pca.explained_variance_ratio_, fitted.explained_variance_ratio_)
    np.testing.assert_allclose(pca.var_, X.var(axis=0))
    np.testing.assert_allclose(pca.transform(FRAME).values, fitted.transform(FRAME), atol=1e-9)


def test_conversion_refuses_what_it_cannot_reproduce():
    class Subclass(sklearn.decomposition.PCA):
        def transform(self, X):
            return -super().transform(X)

    with pytest.raises(InputError, match="own transform"):
        PCA.from_sklearn(Subclass(2).fit(X))
    with pytest.raises(InputError, match="got TruncatedSVD"):
        PCA.from_sklearn(sklearn.decomposition.TruncatedSVD().fit(X))
    with pytest.raises(NotFittedError):
        PCA.from_sklearn(sklearn.decomposition.PCA())


def test_patch_is_idempotent_and_reversible(patched):
    longaxis.patch_sklearn()
    assert all(getattr(sklearn.decomposition, name) is getattr(longaxis, name) for name in NAMES)
    for _ in range(2):
        longaxis.unpatch_sklearn()
    assert {name: getattr(sklearn.decomposition, name) for name in NAMES} == ORIGINALS
    assert (
        type(sklearn.manifold.Isomap(n_neighbors=20).fit(X).kernel_pca_) is ORIGINALS["KernelPCA"]
    )


def test_scikit_learns_pickles_load_while_patched(patched):
    fitted = pickle.loads(pickle.dumps(ORIGINALS["PCA"](2).fit(X)))
    assert type(fitted) is ORIGINALS["PCA"]
    np.testing.assert_allclose(PCA.from_sklearn(fitted).transform(X), fitted.transform(X))


def test_tsne_is_initialized_by_the_replacement(patched, fitted_shapes):
    x = X[::3]
    tsne = sklearn.manifold.TSNE(perplexity=10, max_iter=250, method="exact")
    embedding = tsne.fit_transform(x)
    assert fitted_shapes == [x.shape]
    scores = ORIGINALS["PCA"](2, svd_solver="full").fit_transform(x).astype("f4")
    tsne.set_params(init=scores / scores[:, 0].std() * 1e-4)
    np.testing.assert_allclose(embedding, tsne.fit_transform(x), atol=1e-3)


def test_isomap_gives_the_same_embedding(patched):
    isomap = sklearn.manifold.Isomap(n_neighbors=20).fit(X)
    assert type(isomap.kernel_pca_) is longaxis.KernelPCA
    longaxis.unpatch_sklearn()
    expected = sklearn.manifold.Isomap(n_neighbors=20).fit(X)
    np.testing.assert_allclose(isomap.transform(X[:9]), expected.transform(X[:9]), atol=1e-5)


def test_scanpy_uses_the_replacement(patched, fitted_shapes):
    scanpy = pytest.importorskip("scanpy")
    scores = scanpy.pp.pca(X, 3)
    assert fitted_shapes == [X.shape]
    expected = ORIGINALS["PCA"](3, svd_solver="full").fit_transform(X)
    np.testing.assert_allclose(scores, expected, atol=1e-4)
