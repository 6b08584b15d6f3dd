"""HDF5, zarr and backed AnnData matrices are read in slices, in bounded memory."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_accuracy

import longaxis
from longaxis import PCA
from longaxis._backends.config import ExecutionConfig, use_config

# A large matrix repeats these rows, so it has their components.
ROWS = np.random.default_rng(0).poisson(np.geomspace(30, 0.5, 100), (2000, 100)).astype("f4")
REPEAT_COUNT = 250
SHAPE = REPEAT_COUNT * len(ROWS), ROWS.shape[1]


def measure_peak_bytes(function):
    with use_config(ExecutionConfig(thread_count=1)):
        # Imports are not part of the measurement.
        PCA(2).fit_transform(sp.csr_array(ROWS))
        tracemalloc.start()
        try:
            return function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def assert_equal_scores(scores, rows):
    centered = rows - rows.mean(axis=0, dtype=float)
    expected = centered @ np.linalg.svd(centered, full_matrices=False)[2][:2].T
    assert len(scores) == SHAPE[0]
    np.testing.assert_allclose(abs(scores[-len(rows) :]), abs(expected), atol=0.02)


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_dense_array_is_streamed(tmp_path, library):
    module, path = pytest.importorskip(library), tmp_path / "matrix"
    if library == "h5py":
        array = module.File(path, "w").create_dataset("x", SHAPE, "f4")
    else:
        array = module.create_array(path, shape=SHAPE, dtype="f4", chunks=(10_000, 50))
    for start in range(0, SHAPE[0], 10_000):
        array[start : start + 10_000] = np.tile(ROWS, (5, 1))
    scores, peak_bytes = measure_peak_bytes(lambda: PCA(2).fit_transform(array))
    assert peak_bytes < 4 * np.prod(SHAPE) / 2
    assert_equal_scores(scores, ROWS)


@pytest.fixture(scope="module")
def backed_cells(tmp_path_factory):
    anndata = pytest.importorskip("anndata")
    path = tmp_path_factory.mktemp("cells") / "cells.h5ad"
    anndata.AnnData(sp.vstack([sp.csr_array(ROWS)] * REPEAT_COUNT)).write_h5ad(path)
    adata = anndata.read_h5ad(path, backed="r")
    yield adata
    adata.file.close()
    path.unlink()


def test_backed_sparse_matrix_is_fitted_in_one_pass(backed_cells):
    pca, peak_bytes = measure_peak_bytes(lambda: PCA(2).fit(backed_cells))
    assert peak_bytes < 8 * REPEAT_COUNT * np.count_nonzero(ROWS) / 2
    assert pca.plan_.passes == 1
    assert_equal_scores(pca.transform(backed_cells), ROWS)


@pytest.mark.parametrize("gene_count", [5, 90])
def test_selected_genes_of_a_backed_matrix_are_streamed(backed_cells, gene_count):
    mask = np.arange(SHAPE[1]) < gene_count
    _, peak_bytes = measure_peak_bytes(lambda: longaxis.pp.pca(backed_cells, 2, mask_var=mask))
    assert peak_bytes < 8 * REPEAT_COUNT * np.count_nonzero(ROWS) / 2
    assert_equal_scores(backed_cells.obsm["X_pca"], ROWS[:, mask])


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("solver", ["auto", "krylov", "gram", "covariance_eigh"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_backed_wide_matrix_with_empty_first_rows(tmp_path, layout, solver):
    anndata = pytest.importorskip("anndata")
    x = np.random.default_rng(1).poisson(np.geomspace(3, 0.01, 300), (80, 300))
    x[:10] = 0
    anndata.AnnData(sp.csr_array(x).asformat(layout)).write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert_accuracy(PCA(3, svd_solver=solver).fit(adata), x)
    adata.file.close()


@pytest.mark.parametrize("values", [np.zeros((40, 6), int), ROWS[:40, :6].astype(int)])
def test_sparse_batches_of_several_dtypes(values):
    x = np.vstack([values, values / 3])
    assert_accuracy(PCA(2).fit(iter([sp.csr_array(values), sp.csr_array(values / 3)])), x)
