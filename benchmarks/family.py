"""TruncatedSVD, KernelPCA and `pp.pca`, each beside its peer."""

from functools import partial

import numpy as np
import scipy.sparse as sp
import sklearn.decomposition
from sklearn.feature_extraction.text import TfidfTransformer

import longaxis

from .data import (
    cache_on_disk,
    compute_reference_variances,
    get_cached_path,
    limit_shape,
    load_cells,
    load_counts,
    load_dense,
    load_fashion_mnist,
)
from .jobs import compute_singular_value_error, describe_cost, import_optional, limit_components
from .measure import Case
from .processes import run_python

MODULES = {"longaxis": longaxis, "scikit-learn": sklearn.decomposition}
KERNEL_SCRIPT = """
import sys, numpy, longaxis
values = numpy.random.default_rng(0).normal(size=(int(sys.argv[1]), 20)) / numpy.arange(1, 21)
longaxis.KernelPCA(10, kernel="rbf").fit_transform(values)
"""
BACKED_SCRIPT = """
import sys, anndata, longaxis
longaxis.pp.pca(anndata.read_h5ad(sys.argv[1], backed="r"))
"""


@cache_on_disk(".npy")
def compute_reference_squares(values, k):
    svd = sklearn.decomposition.TruncatedSVD(k, algorithm="arpack", random_state=0)
    return svd.fit(values.astype(float)).singular_values_ ** 2


@cache_on_disk(".npy")
def compute_reference_eigenvalues(values, k, kernel):
    pca = sklearn.decomposition.KernelPCA(k, kernel=kernel, eigen_solver="arpack", random_state=0)
    return pca.fit(values.astype(float)).eigenvalues_


def make_case(class_name, values, get_squares, expected, *arguments, **options):
    """Call `fit_transform` of the class of that name in each library."""

    def fit(module):
        estimator = getattr(module, class_name)(*arguments, random_state=0, **options)
        estimator.fit_transform(values)
        return get_squares(estimator)

    calls = {name: partial(fit, module) for name, module in MODULES.items()}
    compute_error = partial(compute_singular_value_error, expected=expected)
    return Case(calls, compute_error, **describe_cost(values, 0))


def make_svd_case(load, k):
    values = load()
    expected = compute_reference_squares(values, k := limit_components(k, values.shape))
    return make_case("TruncatedSVD", values, lambda svd: svd.singular_values_**2, expected, k)


def make_kernel_case(load, k, kernel):
    values = load()
    expected = compute_reference_eigenvalues(values, k := limit_components(k, values.shape), kernel)
    return make_case("KernelPCA", values, lambda pca: pca.eigenvalues_, expected, k, kernel=kernel)


def make_cell_case(gene_count):
    if not (scanpy := import_optional("scanpy")):
        return None
    values = sp.csr_matrix(load_cells(8, gene_count))
    adata, k = scanpy.AnnData(values), limit_components(50, values.shape)

    def fit(module):
        module.pp.pca(adata, k)
        return adata.uns["pca"]["variance"]

    calls = {"longaxis": partial(fit, longaxis), "scanpy": partial(fit, scanpy)}
    expected = compute_reference_variances(sp.csr_array(values), k, False)
    compute_error = partial(compute_singular_value_error, expected=expected)
    return Case(calls, compute_error, **describe_cost(values, 0))


def make_large_kernel_case(row_count):
    """Time a whole process, and report its peak memory. scikit-learn's matrix would take 20 GB."""
    return Case(
        {"longaxis": partial(run_python, "-c", KERNEL_SCRIPT, limit_shape(row_count, 1)[0])}
    )


def make_backed_case(cell_count, gene_count):
    """Time a whole process, and report its peak memory."""
    if not (anndata := import_optional("anndata")):
        return None

    def write_cells(path):
        cells, (row_count, _) = load_cells(8, gene_count), limit_shape(cell_count, gene_count)
        rows = np.arange(row_count) % cells.shape[0]
        anndata.AnnData(cells[rows]).write_h5ad(path)

    path = get_cached_path(f"cells-{cell_count}-{gene_count}.h5ad", write_cells)
    return Case({"longaxis": partial(run_python, "-c", BACKED_SCRIPT, path)})


def load_documents():
    return load_counts(20_000, 50_000, 0.002)


def load_tfidf():
    return sp.csr_array(TfidfTransformer().fit_transform(load_documents()))


def load_images():
    return load_fashion_mnist()[:5000] / 255


def load_rows(dtype="f8"):
    return load_dense(5000, 30, dtype)


FAMILY = {
    "TruncatedSVD, TF-IDF 20,000 x 50,000, k=100": partial(make_svd_case, load_tfidf, 100),
    "TruncatedSVD, counts 20,000 x 50,000, k=20": partial(make_svd_case, load_documents, 20),
    "TruncatedSVD, cells 3,774 x 16,791, k=50": partial(make_svd_case, load_cells, 50),
    **{
        f"KernelPCA, {kernel}, {name}, k={k}": partial(make_kernel_case, load, k, kernel)
        for name, load, k, kernel in [
            ("5,000 x 30", load_rows, 2, "rbf"),
            ("5,000 x 30, float32", partial(load_rows, "f4"), 2, "rbf"),
            ("5,000 x 30", load_rows, 5, "poly"),
            ("5,000 x 30", load_rows, 10, "rbf"),
            ("Fashion-MNIST 5,000 x 784", load_images, 2, "rbf"),
            ("Fashion-MNIST 5,000 x 784", load_images, 50, "rbf"),
        ]
    },
    "pp.pca, 30,192 x 2,000, k=50": partial(make_cell_case, 2000),
    "pp.pca, 30,192 x 16,791, k=50": partial(make_cell_case, None),
}
MEMORY = {
    "KernelPCA, rbf, 50,000 x 20, k=10": partial(make_large_kernel_case, 50_000),
    "pp.pca, backed 1,000,000 x 2,000, k=50": partial(make_backed_case, 10**6, 2000),
}
TABLES = {"family": FAMILY, "family-memory": MEMORY}
