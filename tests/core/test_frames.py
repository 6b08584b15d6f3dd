"""Large frames are read where they are, whatever their columns hold."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import assert_accuracy
from scipy import sparse

from longaxis import PCA, InputError
from longaxis._backends.config import ExecutionConfig, use_config

X = np.random.default_rng(0).random((40_000, 150)) < np.linspace(0.01, 0.5, 150)
FRAMES = {
    "bool": lambda: pd.DataFrame(X).astype({0: float}),
    "only bool": lambda: pd.concat([pd.Series(column.copy()) for column in X.T], axis=1),
    "nullable": lambda: pd.DataFrame(X, dtype="boolean"),
    "polars": lambda: pl.DataFrame(X).cast({"column_0": pl.Float64}),
    "int128": lambda: pl.DataFrame(X).cast(pl.Float64).cast({"column_0": pl.Int128}),
}


@pytest.mark.parametrize("kind", FRAMES)
@use_config(ExecutionConfig(thread_count=2))
def test_no_copy_of_the_whole_is_made(kind):
    frame = FRAMES[kind]()
    assert_accuracy(PCA(2).fit(frame), X)
    tracemalloc.start()
    PCA(2).fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * X.size * 0.6


def test_a_sparse_frame_is_never_made_dense():
    matrix = sparse.random_array((20_000, 600), density=0.002, rng=0)
    frame = pd.DataFrame.sparse.from_spmatrix(matrix).astype(pd.SparseDtype(float, 0))
    true = np.linalg.eigvalsh(np.cov(matrix.toarray().T))[:-3:-1]
    np.testing.assert_allclose(PCA(2).fit(frame).explained_variance_, true, rtol=1e-8)
    tracemalloc.start()
    PCA(2).fit(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 20_000 * 600 * 0.2


@pytest.mark.parametrize("levels", [2, 30])
def test_sparse_dummies_beside_other_columns(levels):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.integers(0, levels, 200), "x": rng.random(200)})
    frame["nullable"] = pd.array(rng.integers(0, 3, 200), "Int8")
    frame["mostly one"] = pd.arrays.SparseArray(rng.integers(0, 3, 200), fill_value=1)
    frame["runs"] = pd.arrays.SparseArray(rng.integers(0, 2, 200), kind="block")
    frame = pd.get_dummies(frame, columns=["kind"], sparse=True)
    pca, cells = PCA(3).fit(frame), frame.to_numpy(float)
    assert_accuracy(pca, cells)
    np.testing.assert_allclose(pca.transform(frame), (cells - pca.mean_) @ pca.components_.T)
    frame.loc[5, "nullable"] = pd.NA
    with pytest.raises(InputError, match=r"row 5.*'nullable'"):
        PCA(3).fit(frame)
    filled = PCA(3, missing="impute").fit(frame).explained_variance_
    cells[5, 1] = np.nan
    np.testing.assert_allclose(filled, PCA(3, missing="impute").fit(cells).explained_variance_)


def test_swapped_bytes(execution):
    cells = np.random.default_rng(0).random((9000, 4))
    assert_accuracy(PCA(2).fit(pd.DataFrame(cells).astype({1: ">f8"})), cells)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype("Int64"),
        lambda frame: frame.astype("int64[pyarrow]"),
        lambda frame: frame.astype({"b": float}),
        lambda frame: pl.from_pandas(frame).cast({"b": pl.Float64}),
        lambda frame: pl.from_pandas(frame).cast(pl.Int128),
        lambda frame: pl.from_pandas(frame).cast({"b": pl.Float64}).to_arrow(),
    ],
)
def test_integers_beyond_float64_keep_their_spread(execution, convert):
    small = pd.DataFrame(np.random.default_rng(0).integers(0, 100, (500, 2)), columns=["a", "b"])
    assert_accuracy(PCA().fit(convert(small.assign(a=small.a + 2**60))), small)


def test_a_series_of_weights_is_aligned_or_refused():
    frame = pd.DataFrame(np.random.default_rng(0).random((50, 3)))
    weights = pd.Series(np.arange(50) % 7)
    assert_accuracy(PCA().fit(frame.sort_values(0), sample_weight=weights), frame, weights)
    for index in frame.index + 1, frame.index // 2:
        with pytest.raises(InputError, match=r"index that does not match.*to_numpy"):
            PCA().fit(frame.set_axis(index), sample_weight=weights)
