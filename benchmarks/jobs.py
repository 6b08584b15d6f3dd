"""The fixed jobs that run in this process. A table maps a name to a function that builds a `Case`.

A builder returns None if the job needs a library that is not installed.
"""

import importlib
from functools import cache, partial

import numpy as np
import scipy.sparse as sp
import sklearn.decomposition
from sklearn import datasets
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

import longaxis

from .data import (
    SETTINGS,
    add_note,
    compute_reference_variances,
    load_cells,
    load_counts,
    load_dense,
    load_embeddings,
    load_fashion_mnist,
    load_fraud_frame,
    load_spectra,
)
from .measure import Case, get_cpu_count

MODULES = {
    "longaxis": "longaxis",
    "scikit-learn": "sklearn.decomposition",
    "Intel extension": "sklearnex.decomposition",
}


@cache
def import_optional(name):
    """Return a module, or None with a note in the output."""
    try:
        return importlib.import_module(name)
    except ImportError:
        add_note(f"{name.partition('.')[0]} is not installed, and was skipped.")
        return None


def get_modules():
    """Return the installed modules that have a `PCA` class, by contender."""
    return {name: module for name, path in MODULES.items() if (module := import_optional(path))}


def limit_components(k, shape):
    return min(k, min(shape) // 2) if SETTINGS.is_tiny and isinstance(k, int) else k


def to_array(data):
    return data if sp.issparse(data) else np.asarray(data)


def compute_singular_value_error(variances, expected):
    count = min(len(variances), len(expected))
    ratios = np.asarray(variances[:count], float).clip(0) / expected[:count]
    return np.abs(np.sqrt(ratios) - 1).max()


def describe_cost(values, flops):
    """Return the fields of a `Case` from which its limits are computed."""
    if sp.issparse(values):
        return {"byte_count": values.data.nbytes + values.indices.nbytes}
    dtype = "f8" if values.itemsize == 8 else "f4"
    return {"flops": flops, "byte_count": values.nbytes, "dtype": dtype}


def make_fit_case(data, k, method="fit_transform", scale=False, with_faiss=False, **options):
    """Fit `data` with each library. `options` go to every `PCA`."""
    values = to_array(data)
    (n_samples, n_features), k = values.shape, limit_components(k, values.shape)
    expected = compute_reference_variances(values, k if sp.issparse(values) else None, scale)

    def fit(module):
        is_ours = module is longaxis
        pca = module.PCA(k, **options, **({"scale": scale} if is_ours else {}))
        output = getattr(pca, method)(
            data if is_ours or not scale else StandardScaler().fit_transform(data)
        )
        # StandardScaler divides by n instead of n - 1.
        factor = 1 - 1 / n_samples if scale and not is_ours else 1
        return factor, output if method == "fit_transform" else pca.explained_variance_

    def compute_error(result):
        factor, variances = result
        if variances.ndim == 2:
            variances = np.square(variances, dtype=float).sum(axis=0) / (n_samples - 1)
        return compute_singular_value_error(variances * factor, expected)

    calls = {name: partial(fit, module) for name, module in get_modules().items()}
    # Unless its randomized solver applies, it forms a d x d matrix however wide the data is.
    is_truncated = isinstance(k, int) and k < 0.8 * min(values.shape)
    if n_features > 3000 and not is_truncated:
        calls.pop("Intel extension", None)
    if with_faiss and (faiss := import_optional("faiss")):
        calls["faiss"] = partial(fit_faiss, faiss, values, k)
    score_count = k or min(values.shape)
    if isinstance(k, float):
        score_count = int(np.searchsorted(expected.cumsum(), k * expected.sum())) + 1
    has_scores = method == "fit_transform"
    flops = n_samples * n_features * (min(values.shape) + (2 * score_count if has_scores else 0))
    return Case(calls, compute_error, **describe_cost(values, flops))


def fit_faiss(faiss, values, k):
    pca = faiss.PCAMatrix(values.shape[1], k)
    # By default faiss fits only a sample of the rows.
    pca.max_points_per_d = len(values)
    pca.train(values)
    return 1 / (len(values) - 1), faiss.vector_to_array(pca.eigenvalues)[:k]


def make_method_case(data, k, method="transform", row_count=None):
    """Call a method of models that were fitted on the first rows of `data`."""
    training = data[: max(2000, 5 * k)]
    k, rows = limit_components(k, training.shape), data[:row_count] if row_count else data
    values = to_array(rows)

    def call_method(pca, argument):
        return pca, argument, getattr(pca, method)(argument)

    def compute_error(result):
        """Compare with the same model's parameters, applied in float64."""
        pca, argument, output = result
        mean, components = np.asarray(pca.mean_, float), np.asarray(pca.components_, float)
        head = to_array(argument[:200])
        head = (head.toarray() if sp.issparse(head) else head).astype(float)
        is_forward = method == "transform"
        expected = (head - mean) @ components.T if is_forward else head @ components + mean
        return np.abs(output[:200] - expected).max() / np.abs(expected).max()

    calls = {}
    for name, module in get_modules().items():
        pca = module.PCA(k).fit(training)
        argument = pca.transform(rows) if method == "inverse_transform" else rows
        calls[name] = partial(call_method, pca, argument)
    if method == "score":
        return Case(calls)
    flops = 2 * values.shape[0] * values.shape[1] * k
    return Case(calls, compute_error, **describe_cost(values, flops))


def make_incremental_case(data, k, batch_size):
    k, expected = limit_components(k, data.shape), compute_reference_variances(to_array(data))
    first_size = max(batch_size, k or data.shape[1])
    starts = range(first_size, len(data), batch_size)
    batches = [data[:first_size], *(data[start : start + batch_size] for start in starts)]

    def fit_batches(module):
        pca = module.IncrementalPCA(k)
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_

    calls = {
        "longaxis": partial(fit_batches, longaxis),
        "scikit-learn": partial(fit_batches, sklearn.decomposition),
    }
    return Case(calls, partial(compute_singular_value_error, expected=expected))


def make_monitor_case(values, k):
    """The peer computes T² and Q, but not the columns that cause an alarm."""
    training, k = values[:5000], limit_components(k, values.shape)
    model, scaler = longaxis.analyze(training, k).model, StandardScaler().fit(training)
    pca = sklearn.decomposition.PCA(k).fit(scaler.transform(training))

    def compute_distances():
        scores = pca.transform(standardized := scaler.transform(values))
        t2 = (scores**2 / pca.explained_variance_).sum(axis=1)
        return t2, ((standardized - pca.inverse_transform(scores)) ** 2).sum(axis=1)

    return Case({"longaxis": partial(model.monitor, values), "scikit-learn": compute_distances})


def make_analysis_case(values, k):
    """The tables that both `analyze` and prince give."""
    if not (prince := import_optional("prince")):
        return None
    table, k = to_pandas(values), limit_components(k, values.shape)

    def run_longaxis():
        result = longaxis.analyze(table, k)
        rows = result.scores, result.row_contributions, result.row_cos2
        return result.variance, result.correlations, result.contributions, result.cos2, *rows

    def run_prince():
        pca = prince.PCA(n_components=k).fit(table)
        rows = (
            pca.row_coordinates(table),
            pca.row_contributions_,
            pca.row_cosine_similarities(table),
        )
        columns = pca.column_correlations, pca.column_contributions_
        return pca.eigenvalues_summary, *columns, pca.column_cosine_similarities_, *rows

    return Case({"longaxis": run_longaxis, "prince": run_prince})


def to_pandas(values):
    import pandas as pd

    return pd.DataFrame(values).add_prefix("V")


def to_polars(values):
    import polars as pl

    return pl.DataFrame(values, orient="row")


def limit_threads(call, thread_count):
    """Wrap `call` so that it runs on `thread_count` threads."""
    controller = ThreadpoolController()

    def call_with_limit():
        with controller.limit(limits=thread_count):
            return call()

    return call_with_limit


def make_thread_case(make_case):
    case, cpu_count = make_case(), get_cpu_count()
    counts = sorted({cpu_count, *(2**power for power in range(cpu_count.bit_length()))})
    calls = {
        f"{count} thread{'s' * (count > 1)}": limit_threads(case.calls["longaxis"], count)
        for count in reversed(counts)
    }
    return Case(calls, case.compute_error)


def load_pixels(dtype):
    return load_fashion_mnist() / np.dtype(dtype).type(255)


def load_mixed_units():
    values = load_dense(100_000, 30, "f4")
    return values * np.geomspace(1, 1e5, values.shape[1], dtype="f4")


def define_fit(load, *arguments, **options):
    """Defer `make_fit_case`, so that only the selected jobs load their data."""
    return lambda: make_fit_case(load(), *arguments, **options)


def define_method(load, *arguments):
    return lambda: make_method_case(load(), *arguments)


def define_dense(*arguments):
    return partial(load_dense, *arguments)


EVERYDAY = {
    "iris, 150 x 4, k=2": define_fit(lambda: datasets.load_iris().data, 2),
    "breast cancer, 569 x 30, all": define_fit(lambda: datasets.load_breast_cancer().data, None),
    "digits, 1,797 x 64, k=2": define_fit(lambda: datasets.load_digits().data, 2),
    "digits, 1,797 x 64, k=0.95": define_fit(lambda: datasets.load_digits().data, 0.95),
    "fraud, pandas 18,882 x 29, k=25": lambda: (
        import_optional("pandas") and make_fit_case(load_fraud_frame(), 25)
    ),
    **{
        f"Fashion-MNIST / 255, {dtype}, k={k}": define_fit(partial(load_pixels, dtype), k)
        for dtype in ("float64", "float32")
        for k in (50, 0.95)
    },
    **{
        f"embeddings, {n:,} x {d:,}, k={d // 4}": define_fit(partial(load_embeddings, n, d), d // 4)
        for n, d in [(20_000, 384), (20_000, 768), (10_000, 1536)]
    },
    **{
        f"{n:,} x {d:,}, k={k}": define_fit(define_dense(n, d), k)
        for n, d, k in [(1000, 1000, 0.9), (4200, 1300, 0.9), (1000, 5000, 150), (5000, 2000, 150)]
    },
    "spectra, 8,000 x 300, k=30": define_fit(partial(load_spectra, 8000, 300), 30),
    "expression, 60 x 7,000, k=10": define_fit(define_dense(60, 7000), 10),
    "cells, dense 3,774 x 2,000, k=50": define_fit(lambda: load_cells(1, 2000).toarray(), 50),
    "cells, sparse 3,774 x 16,791, k=50": define_fit(load_cells, 50),
}

LARGE = {
    "fit 284,807 x 29, k=25": define_fit(define_dense(284_807, 29), 25, "fit"),
    "fit 1,000,000 x 100, k=10": define_fit(define_dense(10**6, 100), 10, "fit"),
    "fit 1,000,000 x 100, k=10, scaled": define_fit(define_dense(10**6, 100), 10, "fit", True),
    "fit Fashion-MNIST, uint8, k=50": define_fit(load_fashion_mnist, 50, "fit"),
    "fit Fashion-MNIST, float64, k=50": define_fit(lambda: load_fashion_mnist() * 1.0, 50, "fit"),
    "fit Fashion-MNIST, float64, k=2": define_fit(lambda: load_fashion_mnist() * 1.0, 2, "fit"),
    "fit 300,000 x 768, float32, k=128": define_fit(
        define_dense(300_000, 768, "f4"), 128, "fit", with_faiss=True
    ),
    "fit 500 x 100,000, k=20": define_fit(define_dense(500, 100_000), 20, "fit"),
    "fit 5,000 x 1,500, k=0.95": define_fit(define_dense(5000, 1500), 0.95, "fit"),
    "fit 20,000 x 2,000, k=50": define_fit(define_dense(20_000, 2000), 50, "fit"),
    "fit 20,000 x 5,000, float32, k=20": define_fit(define_dense(20_000, 5000, "f4"), 20, "fit"),
    "fit cells, sparse 30,192 x 16,791, k=50": define_fit(partial(load_cells, 8), 50, "fit"),
    "fit cells, sparse 30,192 x 2,000, k=50": define_fit(partial(load_cells, 8, 2000), 50, "fit"),
    "transform 284,807 x 29, k=25": define_method(define_dense(284_807, 29), 25),
    "transform 1,000,000 x 100, k=10": define_method(define_dense(10**6, 100), 10),
}

THREADS = {
    name: partial(make_thread_case, (EVERYDAY | LARGE)[name])
    for name in [
        "embeddings, 20,000 x 768, k=192",
        "4,200 x 1,300, k=0.9",
        "fit 1,000,000 x 100, k=10",
        "fit 500 x 100,000, k=20",
        "fit 20,000 x 5,000, float32, k=20",
        "fit cells, sparse 30,192 x 2,000, k=50",
        "transform 1,000,000 x 100, k=10",
    ]
}

SLOWER = {
    "fit spectra, 8,000 x 300, k=30": define_fit(partial(load_spectra, 8000, 300), 30, "fit"),
    "fit spectra, 8,000 x 300, all": define_fit(partial(load_spectra, 8000, 300), None, "fit"),
    "fit mixed units, 100,000 x 30, float32, all": define_fit(load_mixed_units, None, "fit"),
    "fit 5,000 x 384, float32, all": define_fit(define_dense(5000, 384, "f4"), None, "fit"),
    "fit digits, all": define_fit(lambda: datasets.load_digits().data, None, "fit"),
    "fit 200 x 4,000 of rank 10, all": define_fit(
        lambda: load_dense(200, 10) @ load_dense(10, 4000), None, "fit"
    ),
    "fit 5,000 x 300, float32, full SVD": define_fit(
        define_dense(5000, 300, "f4"), 30, "fit", svd_solver="full"
    ),
    "fit sparse 1,000 x 50,000, float32, ARPACK": define_fit(
        lambda: load_counts(1000, 50_000, 0.005).astype("f4"), 10, "fit", svd_solver="arpack"
    ),
    "fit 12 x 2,000, ARPACK": define_fit(define_dense(12, 2000), 3, "fit", svd_solver="arpack"),
    "transform CSC 200,000 x 2,000, k=5": define_method(
        lambda: load_counts(200_000, 2000, 0.002).tocsc(), 5
    ),
    "transform 5 rows of a polars frame of 10,000 columns": define_method(
        lambda: to_polars(load_dense(100, 10_000)), 10, "transform", 5
    ),
    "transform 18,882 x 29, k=25": define_method(define_dense(18_882, 29), 25),
    "transform 10,000 x 1,000, k=400": define_method(define_dense(10_000, 1000), 400),
    "inverse_transform 500 x 50,000, k=20": define_method(
        define_dense(500, 50_000), 20, "inverse_transform"
    ),
    "analyze 1,500 x 1,500, k=5": lambda: make_analysis_case(load_dense(1500, 1500), 5),
    "monitor 200,000 x 5, k=2": lambda: make_monitor_case(load_dense(200_000, 5), 2),
    "monitor 500 x 30, k=5": lambda: make_monitor_case(load_dense(500, 30), 5),
}

OTHER = {
    "partial_fit 200,000 x 256, float32, by 1,000 rows, k=32": lambda: make_incremental_case(
        load_dense(200_000, 256, "f4"), 32, 1000
    ),
    "fit 150 x 4, k=2": define_fit(define_dense(150, 4), 2, "fit"),
    "transform 1 x 4, k=2": define_method(define_dense(150, 4), 2, "transform", 1),
}

TABLES = {
    "everyday": EVERYDAY,
    "large": LARGE,
    "threads": THREADS,
    "slower": SLOWER,
    "other": OTHER,
}
