"""Code that was written around scikit-learn's classes gives the same numbers around ours."""

import numpy as np
import pandas as pd
import pytest
import sklearn.decomposition
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import longaxis

X = np.random.default_rng(0).normal(size=(60, 5)) * [5, 4, 3, 2, 1] + 3


def override_all_three_methods(base):
    class Tenth(base):
        def fit(self, X, y=None):
            self.fit_transform(X)
            return self

        def transform(self, X):
            return super().transform(X / 10)[:, 1:]

        def fit_transform(self, X, y=None):
            return super().fit_transform(X / 10)[:, 1:]

    return Tenth(3).fit_transform(X), Tenth(3).fit(X).transform(X)


def keep_own_scale(base):
    class Scaled(base):
        def fit(self, X, y=None):
            self.scale_ = X.std(axis=0)
            return super().fit(X / self.scale_)

        def transform(self, X):
            return super().transform(X / self.scale_)

    return Scaled(3).fit(X).fit(2 * X).transform(X)


def rebuild_from_two_arrays(base):
    fitted, pca = base(3).fit(X), base(3)
    pca.components_, pca.mean_ = fitted.components_, fitted.mean_
    return pca.inverse_transform(pca.transform(X))


def drop_numbered_column(base):
    return base(3).fit(pd.DataFrame(X, columns=range(1, 6))).transform(pd.DataFrame(X))


def pass_memoryview(base):
    return base(3).fit_transform(memoryview(X))


@pytest.mark.parametrize(
    "program",
    [
        override_all_three_methods,
        keep_own_scale,
        rebuild_from_two_arrays,
        drop_numbered_column,
        pass_memoryview,
    ],
)
def test_a_program_gives_the_same_numbers(program):
    np.testing.assert_allclose(program(longaxis.PCA), program(sklearn.decomposition.PCA))


def test_a_scale_goes_when_the_next_fit_has_none():
    pca = longaxis.PCA(2, scale=True).fit(X).set_params(scale=False).fit(X)
    assert pca.scale_ is None


@pytest.mark.parametrize(("dtype", "error"), [("f4", 1e-4), ("f8", 1e-12), ("i8", 1e-4)])
def test_skl2onnx_exports_a_pipeline(dtype, error):
    onnxruntime, skl2onnx = map(pytest.importorskip, ["onnxruntime", "skl2onnx"])
    x = (10 * X).astype(dtype)
    steps = longaxis.PCA(4, scale=True), longaxis.IncrementalPCA(3, whiten=True), StandardScaler()
    pipeline = make_pipeline(*steps).fit(x)
    session = onnxruntime.InferenceSession(skl2onnx.to_onnx(pipeline, x[:1]).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"X": x})[0], pipeline.transform(x), atol=error)


def test_skl2onnx_does_not_drop_a_transform_of_a_subclass():
    skl2onnx = pytest.importorskip("skl2onnx")

    class Doubled(longaxis.PCA):
        def transform(self, X):
            return 2 * super().transform(X)

    with pytest.raises(longaxis.InputError, match="own transform"):
        skl2onnx.to_onnx(Doubled(2).fit(X), X[:1])


def test_a_subclass_that_adds_nothing_to_transform_is_plain():
    class Named(longaxis.PCA):
        pass

    pca = Named(2).fit(X)
    before, pca.scale_ = pca.transform(X), np.full(5, 2.0)
    np.testing.assert_allclose(pca.transform(X), before / 2)
