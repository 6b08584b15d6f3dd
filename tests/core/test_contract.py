"""One contract for every kind of input and every solver."""

import array_api_strict
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from reference import assert_accuracy, make_harmonic, make_normal, standardize

from longaxis import PCA, InputError

NAMES = [f"c{j}" for j in range(19)]


def make_counts(n=260, d=19):
    """Small integers, mostly zero, which every kind of input holds exactly."""
    return np.clip(np.rint(12 * make_centered(n, d)), 0, 100)


def make_centered(n, d):
    x = make_harmonic(n, d)
    return x - x.mean(axis=0)


def to_memory_map(x, directory):
    np.save(directory / "x.npy", x)
    return np.load(directory / "x.npy", mmap_mode="r")


def to_record_field(x):
    """Cells that are neither aligned nor a whole number of cells apart."""
    records = np.zeros(len(x), [("tag", "u1"), ("row", "f8", x.shape[1])])
    records["row"] = x
    return records["row"]


def to_duplicated_csr(x):
    """CSR with 64-bit indices in which each cell is stored as two, out of order."""
    m = sp.csr_array(x)
    rows = np.repeat(np.arange(len(x)), np.diff(m.indptr))
    order = np.argsort(np.r_[rows, rows], kind="stable")
    parts = sp.csr_array(x.shape)
    parts.data = np.r_[m.data + 1, -np.ones(m.nnz)][order]
    parts.indices, parts.indptr = (
        np.tile(m.indices, 2)[order].astype("i8"),
        2 * m.indptr.astype("i8"),
    )
    return parts


def to_mixed_pandas(x):
    return pd.DataFrame(x, columns=NAMES).astype({"c0": "int32", "c1": "Int64", "c2": "float32"})


def to_tensor(x, device="cpu", **options):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.asarray(x, device=device, **options)


def to_bfloat16(x):
    """NumPy cannot read this type, so even on a CPU it goes the way of a tensor on a card."""
    return to_tensor(x, dtype=pytest.importorskip("torch").bfloat16)


def to_csv_file(x, directory):
    pl.DataFrame(x + 0.0, NAMES).write_csv(directory / "x.csv")
    return directory / "x.csv"


class ChunkedArray:
    """Loads only slices of rows, as an HDF5 dataset does."""

    def __init__(self, x):
        self.x, self.shape, self.dtype = x, x.shape, x.dtype

    def __getitem__(self, rows):
        return self.x[rows.start : rows.stop].copy()


INPUT_KINDS = {
    "C order": lambda x, _: x,
    "F order": lambda x, _: np.asfortranarray(x),
    "strided": lambda x, _: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
    "record": lambda x, _: to_record_field(x),
    "memory map": to_memory_map,
    "list": lambda x, _: x.tolist(),
    **{
        t: lambda x, _, t=t: x.astype(t)
        for t in ["f4", "f2", ">f8", "g", "u1", "i1", "i2", "i8", "O"]
    },
    "pandas": lambda x, _: pd.DataFrame(x, columns=NAMES),
    "mixed pandas": lambda x, _: to_mixed_pandas(x),
    "polars": lambda x, _: pl.DataFrame(x, NAMES).cast({"c0": pl.UInt8}),
    "chunked polars": lambda x, _: pl.concat(pl.DataFrame(x, NAMES).iter_slices(99), rechunk=False),
    "arrow": lambda x, _: pa.table(dict(zip(NAMES, x.T, strict=True))),
    "csr": lambda x, _: sp.csr_array(x),
    "csr in parts": lambda x, _: to_duplicated_csr(x),
    "csc f4": lambda x, _: sp.csc_matrix(x, dtype="f4"),
    "coo integers": lambda x, _: sp.coo_array(x, dtype="i8"),
    "batches": lambda x, _: np.split(x, [1, 100]),
    "masked": lambda x, _: np.ma.masked_array(x, False),
    "dict": lambda x, _: dict(zip(NAMES, x.T, strict=True)),
    "lazy polars": lambda x, _: pl.LazyFrame(x, NAMES),
    "chunked array": lambda x, _: ChunkedArray(x),
    "file": to_csv_file,
    "dask array": lambda x, _: da.from_array(x, (90, 7)),
    "array api": lambda x, _: array_api_strict.asarray(x),
    "tensor": lambda x, _: to_tensor(x),
    "bfloat16": lambda x, _: to_bfloat16(x),
    "sparse tensor": lambda x, _: to_tensor(x).to_sparse(),
    "cuda tensor": lambda x, _: to_tensor(x, "cuda"),
}
SOLVERS = ["auto", "full", "covariance_eigh", "gram", "krylov", "arpack", "randomized"]


def to_host(array):
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


class HostAttributes:
    def __init__(self, pca):
        self.pca = pca

    def __getattr__(self, name):
        value = getattr(self.pca, name)
        return to_host(value) if name.endswith("_") else value


@pytest.mark.filterwarnings("error::longaxis.AccuracyWarning")
@pytest.mark.parametrize("kind", INPUT_KINDS)
def test_every_input_gives_the_same_answer_on_every_solver(execution, kind, tmp_path):
    x = make_counts()
    data = INPUT_KINDS[kind](x, tmp_path)
    weights = np.random.default_rng(0).integers(0, 4, len(x)) * 0.75
    for solver in SOLVERS:
        if (kind, solver) == ("dask array", "gram"):
            with pytest.raises(InputError, match="random-access"):
                PCA(4, svd_solver=solver).fit(data)
            continue
        iterations = 60 if solver == "randomized" else "auto"
        for options, w in [
            ({}, None),
            ({"scale": True, "ddof": 0}, weights),
            ({"center": False}, weights),
        ]:
            # 10 of the 19 dimensions, so that the power iterations have to converge.
            pca = PCA(4, svd_solver=solver, n_oversamples=6, iterated_power=iterations, **options)
            assert_accuracy(HostAttributes(pca.fit(data, sample_weight=w)), x, w)


@pytest.mark.parametrize("kind", INPUT_KINDS)
def test_every_input_is_transformed_and_scored_alike(execution, kind, tmp_path):
    x = make_counts()
    data = INPUT_KINDS[kind](x, tmp_path)
    pca = PCA(0.7, scale=True, whiten=True).fit(data)
    narrow = kind in ("f4", "f2", "csc f4", "bfloat16")
    u, s, _ = np.linalg.svd(standardize(x, scale=True), full_matrices=False)
    k = np.searchsorted(np.cumsum(s**2) / (s**2).sum(), 0.7) + 1
    scores = to_host(pca.transform(data))
    assert scores.dtype == to_host(pca.components_).dtype == ("f4" if narrow else "f8")
    tolerance = 2e-4 if narrow else 1e-10
    np.testing.assert_allclose(
        np.abs(scores), np.abs(u[:, :k]) * np.sqrt(len(x) - 1), atol=tolerance
    )
    plain = PCA(0.7, scale=True).fit(x)
    np.testing.assert_allclose(
        to_host(pca.score_samples(data)), plain.score_samples(x), rtol=tolerance
    )
    restored = to_host(pca.inverse_transform(pca.transform(data)))
    np.testing.assert_allclose(
        restored, plain.inverse_transform(plain.transform(x)), atol=10 * tolerance
    )


@pytest.mark.parametrize(
    "kind", ["C order", "F order", "pandas", "polars", "csr", "batches", "tensor", "bfloat16"]
)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_non_finite_value_is_located(execution, kind, value, word, tmp_path):
    x = make_counts()
    good = INPUT_KINDS[kind](x.copy(), tmp_path)
    x[201, 5] = value
    data = INPUT_KINDS[kind](x, tmp_path)
    message = rf"row 201 \(counted from 0\), column '?c?5'?: Input contains {word}"
    for solver in SOLVERS:
        with pytest.raises(InputError, match=message):
            PCA(3, svd_solver=solver).fit(data)
    for method in ("transform", "score"):
        with pytest.raises(InputError, match=message):
            getattr(PCA(3).fit(good), method)(data)


@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 1), (3, 2), (7, 9), (33, 8), (65, 17), (9, 130), (300, 33)]
)
@pytest.mark.parametrize("layout", ["f8 C", "f8 F", "f4 C", "f4 F"])
def test_shapes_that_do_not_fill_a_tile(execution, shape, layout):
    dtype, order = layout.split()
    x = np.asarray(make_normal(0, *shape) + 3, dtype, order)
    for solver in SOLVERS[:5]:
        pca = PCA(svd_solver=solver, ddof=0).fit(x)
        assert_accuracy(pca, x)
        tall = np.tile(x, (1 + 20000 // x.size, 1))
        np.testing.assert_allclose(pca.inverse_transform(pca.transform(tall)), tall, atol=1e-4)


def test_sparse_input_that_is_wide_or_very_thin(execution):
    for shape in [(60, 900), (900, 200)]:
        x = sp.random_array(shape, density=0.01, rng=0, format="lil")
        x[:, 3] = 1e9 + make_normal(1, shape[0], 1)
        weights = np.arange(shape[0]) % 3
        for solver in SOLVERS[:-1]:
            assert_accuracy(PCA(5, svd_solver=solver).fit(x), x)
            assert_accuracy(PCA(5, svd_solver=solver, scale=True).fit(x, None, weights), x, weights)
        pca = PCA(0.5, svd_solver="krylov").fit(x)
        assert pca.explained_variance_ratio_[:-1].sum() <= 0.5 < pca.explained_variance_ratio_.sum()
        expected = (x.toarray() - pca.mean_) @ pca.components_.T
        np.testing.assert_allclose(pca.transform(x), expected, atol=1e-12)


def test_input_is_never_written_to(execution):
    parts = to_duplicated_csr(make_counts())
    before = parts.data.copy(), parts.indices.copy()
    read_only = make_counts()
    read_only.flags.writeable = False
    for solver in SOLVERS[:-1]:
        for data in (parts, read_only):
            PCA(3, svd_solver=solver, copy=False, scale=True).fit_transform(
                data, None, np.ones(260)
            )
    np.testing.assert_array_equal((parts.data, parts.indices), before)


def test_dask_frames_and_unknown_row_counts():
    x = make_counts()
    frame = dd.from_pandas(to_mixed_pandas(x), npartitions=5)
    chosen = frame.loc[71:]
    pca = PCA(3).fit(chosen, sample_weight=chosen["c3"] + 1)
    assert_accuracy(pca, x[71:], x[71:, 3] + 1)
    assert list(pca.feature_names_in_) == NAMES
    expected = (x[71:] - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(chosen).compute(), expected, atol=1e-12)
    array = da.from_array(x, (50, 10))
    array = array[array[:, 0] > 0]
    pca = PCA(0.9).fit(array)
    assert_accuracy(pca, x[x[:, 0] > 0])
    assert pca.transform(array).compute().shape == (pca.n_samples_, pca.n_components_)
