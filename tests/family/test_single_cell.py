import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import longaxis
from longaxis import InputError

anndata = pytest.importorskip("anndata")
scanpy = pytest.importorskip("scanpy")

CELL_TYPES = np.arange(300) % 4


def create_cells(convert=sp.csr_matrix):
    """Log counts of four cell types. Gene 0 is never expressed."""
    generator = np.random.default_rng(0)
    counts = generator.poisson(generator.gamma(0.5, 2, (4, 90))[CELL_TYPES])
    counts[:, 0] = 0
    adata = anndata.AnnData(convert(np.log1p(counts)))
    adata.layers["counts"] = convert(counts.astype(float))
    adata.var["highly_variable"] = np.arange(90) % 3 != 1
    adata.var["marker"] = np.arange(90) < 20
    adata.obs["type"] = pd.Categorical(CELL_TYPES.astype(str))
    return adata


def assert_equal_results(adata, expected, keys=("X_pca", "PCs", "pca")):
    scores, loadings, summary = keys
    assert type(adata.obsm[scores]) is np.ndarray
    assert adata.obsm[scores].dtype == np.float32
    np.testing.assert_allclose(adata.obsm[scores], expected.obsm[scores], atol=1e-4)
    np.testing.assert_allclose(adata.varm[loadings], expected.varm[loadings], atol=1e-5)
    assert adata.uns[summary].keys() == expected.uns[summary].keys()
    for name in "variance", "variance_ratio":
        np.testing.assert_allclose(adata.uns[summary][name], expected.uns[summary][name], rtol=1e-7)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix, sp.csc_array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_comps": 5, "layer": "counts"},
        {"mask_var": "marker", "n_comps": 5},
        {"mask_var": np.arange(90) > 70},
        {"n_comps": 5, "zero_center": False},
        {"n_comps": 5, "key_added": "other"},
    ],
    ids=lambda options: "-".join(options),
)
def test_result_equals_scanpys(convert, options):
    adata, expected = create_cells(convert), create_cells(convert)
    assert longaxis.pp.pca(adata, **options) is None
    scanpy.pp.pca(expected, svd_solver="arpack", **options)
    keys = ("other",) * 3 if "key_added" in options else ("X_pca", "PCs", "pca")
    assert_equal_results(adata, expected, keys)
    np.testing.assert_equal(adata.uns[keys[2]]["params"], expected.uns[keys[2]]["params"])


@pytest.mark.parametrize("zero_center", [True, False])
def test_scale_equals_scanpys_scale_then_pca(zero_center):
    adata, expected = create_cells(), create_cells(np.asarray)
    result = longaxis.pp.pca(
        adata, 5, mask_var=None, zero_center=zero_center, scale=True, copy=True
    )
    assert "X_pca" not in adata.obsm
    np.testing.assert_array_equal(result.X.toarray(), expected.X)
    scanpy.pp.scale(expected, zero_center=zero_center)
    scanpy.pp.pca(expected, 5, mask=None, zero_center=zero_center, svd_solver="arpack")
    assert_equal_results(result, expected)


def test_scale_does_not_densify():
    x = sp.random_array((20_000, 5000), density=0.002, format="csr", rng=0)
    markers = sp.csr_array(np.eye(3)[np.arange(20_000) % 3].repeat(10, axis=1))
    adata = anndata.AnnData(sp.hstack([x, markers], format="csr"))
    tracemalloc.start()
    longaxis.pp.pca(adata, 2, scale=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * np.prod(x.shape) / 10


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("storage", ["backed", "dask"])
@pytest.mark.parametrize("options", [{}, {"mask_var": None, "zero_center": False, "scale": True}])
def test_data_on_disk_gives_the_same_result(tmp_path, convert, storage, options):
    expected, path = create_cells(convert), tmp_path / "cells.h5ad"
    expected.write_h5ad(path)
    contents, adata = path.read_bytes(), anndata.read_h5ad(path, backed="r")
    file = adata.file
    if storage == "dask":
        pytest.importorskip("dask.array")
        chunks = (-1, 25) if convert is sp.csc_matrix else (70, -1)
        matrix = anndata.experimental.read_elem_lazy(file["X"], chunks=chunks)
        adata = anndata.AnnData(matrix, var=adata.var)
    for data in adata, expected:
        longaxis.pp.pca(data, 5, **options)
    file.close()
    assert_equal_results(adata, expected)
    assert path.read_bytes() == contents


def test_scanpy_continues_from_the_result(tmp_path):
    pytest.importorskip("matplotlib").use("Agg")
    adata = create_cells()
    longaxis.pp.pca(adata, 10, scale=True)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    scores = adata.obsm["X_pca"].copy()
    scanpy.pp.neighbors(adata, method="gauss")
    rows, columns = adata.obsp["distances"].nonzero()
    np.testing.assert_array_equal(CELL_TYPES[rows], CELL_TYPES[columns])
    axes = scanpy.pl.pca(adata, color="type", annotate_var_explained=True, show=False)
    assert f"{100 * adata.uns['pca']['variance_ratio'][0]:.1f}"[:-1] in axes.get_xlabel()
    points = np.asarray(axes.collections[0].get_offsets())
    np.testing.assert_array_equal(np.sort(points, axis=0), np.sort(scores[:, :2], axis=0))


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_view_receives_the_result_and_its_parent_does_not():
    adata = create_cells(np.asarray)
    view = adata[:100]
    expected = longaxis.pp.pca(view, 3, copy=True)
    longaxis.pp.pca(view, 3)
    assert_equal_results(view, expected)
    assert not adata.obsm
    assert not adata.uns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_comps": 61}, "n_comps=61 .* 60 selected genes"),
        ({"layer": "raw"}, r"layer=\"raw\".*\['counts'\]"),
        ({"mask_var": "absent"}, "not a column"),
        ({"mask_var": np.arange(90) % 2}, "dtype int64"),
        ({"mask_var": np.ones(5, bool)}, "each of the 90 genes"),
        ({"mask_var": np.zeros(90, bool)}, "selects no genes"),
        ({"mask_var": pd.Series(True, np.arange(90)[::-1].astype(str))}, "index that differs"),
        ({"dtype": int}, "floating-point"),
    ],
)
def test_invalid_option_is_refused_and_stores_nothing(options, message):
    adata = create_cells()
    with pytest.raises(InputError, match=message):
        longaxis.pp.pca(adata, **options)
    assert not adata.obsm


def test_missing_value_is_located():
    adata = create_cells(np.asarray)
    adata.X[7, 3] = np.nan
    with pytest.raises(InputError, match=r"selected genes, row 7 .*column 2.*mask_var"):
        longaxis.pp.pca(adata)


def test_backed_view_and_backed_copy_are_refused(tmp_path):
    create_cells().write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    with pytest.raises(InputError, match="view of a backed"):
        longaxis.pp.pca(adata[:50])
    with pytest.raises(InputError, match="cannot copy"):
        longaxis.pp.pca(adata, copy=True)
    adata.file.close()
