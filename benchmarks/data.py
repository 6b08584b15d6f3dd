"""Inputs and reference answers, cached on disk."""

import functools
import gzip
import hashlib
import inspect
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, eigsh

FASHION_MNIST = "/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"
TINY_SHAPE = 400, 60
SETTINGS = SimpleNamespace(is_tiny=False, notes=[])


def limit_shape(n_samples, n_features):
    """Return the shape unchanged, or a small one under --tiny."""
    if not SETTINGS.is_tiny:
        return n_samples, n_features
    return min(n_samples, TINY_SHAPE[0]), min(n_features, TINY_SHAPE[1])


def add_note(text):
    if text not in SETTINGS.notes:
        SETTINGS.notes.append(text)


def get_cached_path(name, write):
    """Return the path of a file in the cache, calling `write(path)` first if it is absent."""
    default = Path.home() / ".cache" / "longaxis-benchmarks"
    directory = Path(os.environ.get("LONGAXIS_BENCHMARK_CACHE", default))
    path = directory / ("tiny" if SETTINGS.is_tiny else "full") / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted run must not leave a truncated file under the final name.
        write(partial_path := path.with_name(f"partial-{name}"))
        partial_path.rename(path)
    return path


def compute_fingerprint(value):
    """Hash a value, or a sample of an array's rows."""
    if sp.issparse(value):
        value = value.shape, value.nnz, compute_fingerprint(value.data)
    elif isinstance(value, np.ndarray):
        sample = value[:: 1 + len(value) // 20].tobytes()
        value = value.shape, value.dtype, hashlib.sha256(sample).hexdigest()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_on_disk(suffix):
    """Cache a function's array (".npy") or sparse matrix (".npz") by its source and arguments."""

    def decorate(function):
        @functools.wraps(function)
        def load(*arguments):
            def write(path):
                value = function(*arguments)
                sp.save_npz(path, value, False) if suffix == ".npz" else np.save(path, value)

            key = [inspect.getsource(function), *map(compute_fingerprint, arguments)]
            path = get_cached_path(f"{function.__name__}-{compute_fingerprint(key)}{suffix}", write)
            return sp.load_npz(path) if suffix == ".npz" else np.load(path)

        return load

    return decorate


def generate_dense(n_samples, n_features, dtype="f8", spectrum="harmonic", seed=0):
    """Variances that decay as 1/i, geometrically or not at all, plus noise and a nonzero mean."""
    n_samples, n_features = limit_shape(n_samples, n_features)
    generator = np.random.default_rng(seed)
    ranks = np.arange(1, min(n_samples, n_features, 1000) + 1)
    deviations = {"harmonic": ranks**-0.5, "steep": 0.8**ranks, "flat": ranks[:0]}[spectrum]
    basis = np.linalg.qr(generator.standard_normal((n_features, len(deviations))))[0]
    loadings = (basis * deviations).T.astype(dtype)
    values, mean = np.empty((n_samples, n_features), dtype), generator.standard_normal(n_features)
    for rows in np.array_split(values, 1 + values.size // 2**24):
        generator.standard_normal(dtype=dtype, out=rows)
        rows *= 0.02
        rows += generator.standard_normal((len(rows), len(loadings)), dtype) @ loadings + mean
    return values


def generate_counts(n_samples, n_features, density, seed=0):
    """Sparse counts with 20 row clusters, and columns that range from common to rare."""
    n_samples, n_features = limit_shape(n_samples, n_features)
    density = max(density, 0.2) if SETTINGS.is_tiny else density
    generator, blocks = np.random.default_rng(seed), []
    for size in np.diff(np.linspace(0, n_samples, 21).astype(int)):
        rates = generator.gamma(1, size=n_features) / (np.arange(n_features) + 0.01 * n_features)
        count = int(size * n_features * density)
        rows = generator.integers(0, max(size, 1), count)
        columns = generator.choice(n_features, count, p=rates / rates.sum())
        indices = rows.astype(np.int32), columns.astype(np.int32)
        blocks.append(sp.csr_array((np.ones(count), indices), shape=(size, n_features)))
    return sp.vstack(blocks, format="csr")


load_dense = cache_on_disk(".npy")(generate_dense)
load_counts = cache_on_disk(".npz")(generate_counts)


@cache_on_disk(".npy")
def load_embeddings(n_samples, n_features):
    """Unit float32 vectors of full rank, with a power-law spectrum and a common direction."""
    n_samples, n_features = limit_shape(n_samples, n_features)
    generator = np.random.default_rng(0)
    basis = np.linalg.qr(generator.standard_normal((n_features, n_features)))[0]
    scores = (
        generator.standard_normal((n_samples, n_features)) * (np.arange(n_features) + 5) ** -0.5
    )
    values = scores @ basis + generator.standard_normal(n_features) * 1.5 / n_features**0.5
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)


@cache_on_disk(".npy")
def load_spectra(n_samples, n_features):
    """Mixtures of 12 smooth bands with faint noise: too ill-conditioned for the scatter matrix."""
    shape, generator = limit_shape(n_samples, n_features), np.random.default_rng(0)
    offsets = np.linspace(0, 1, shape[1]) - generator.random((12, 1))
    bands = np.exp(-np.square(offsets / generator.uniform(0.02, 0.2, (12, 1))))
    return generator.random((shape[0], 12)) @ bands + 1e-4 * generator.standard_normal(shape)


def find_data_set(name, path):
    """Return `path` if it exists. Otherwise record that synthetic data replaces it."""
    if path.exists():
        return path
    add_note(f"{name} was not found, so its rows use synthetic data of the same shape.")
    return None


def load_fashion_mnist():
    """60,000 images of 784 bytes."""
    path = find_data_set("Fashion-MNIST", Path(os.environ.get("FASHION_MNIST", FASHION_MNIST)))
    if path is None:
        return np.clip(load_dense(60_000, 784, "f4") * 200 + 100, 0, 255).astype(np.uint8)
    return _read_images(path)


@cache_on_disk(".npy")
def _read_images(path):
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 784)
    n_samples, n_features = limit_shape(*pixels.shape)
    return pixels[:n_samples, :: 784 // n_features]


def load_fraud_frame():
    """The card transactions (Worldline and ULB) without Time and Class: 18,882 x 29."""
    import pandas as pd

    path = Path(os.environ.get("LONGAXIS_DATA", ""), "fraud", "creditcard_subset.csv.gz")
    if find_data_set("The fraud table", path) is None:
        return pd.DataFrame(load_dense(18_882, 29)).add_prefix("V")
    table = pd.read_csv(path, nrows=limit_shape(18_882, 29)[0])
    return table.drop(columns=["Time", "Class"])


def load_cells(copy_count=1, gene_count=None):
    """Log counts of 3,774 cells per copy (Zheng et al. 2017), as float32 CSR."""
    path = Path(os.environ.get("LONGAXIS_DATA", ""), "sparse", "pbmc_facs_counts.npz")
    return _prepare_cells(find_data_set("The PBMC data set", path), copy_count, gene_count)


@cache_on_disk(".npz")
def _prepare_cells(path, copy_count, gene_count):
    if path is None:
        counts = generate_counts(3774 * copy_count, 16_791, 0.045)
    else:
        counts = sp.vstack([sp.csr_array(sp.load_npz(path))] * copy_count, format="csr")
    if copy_count > 1:
        # Binomial thinning makes the copies differ.
        counts.data = np.random.default_rng(0).binomial(counts.data.astype(int), 0.8)
        counts.eliminate_zeros()
    counts.data = np.log1p(counts.data).astype(np.float32)
    n_samples, n_features = limit_shape(counts.shape[0], gene_count or counts.shape[1])
    return counts[:n_samples, np.sort(np.argsort(-counts.sum(axis=0))[:n_features])]


@cache_on_disk(".npy")
def compute_reference_variances(values, sparse_count=None, scale=False):
    """All variances, or `sparse_count` of a sparse matrix, from NumPy and SciPy in float64."""
    n_samples, n_features = values.shape
    if sp.issparse(values):
        values = values.astype(float)
        mean = values.mean(axis=0)

        def multiply(vector):
            return values.T @ (values @ vector) - n_samples * mean * (mean @ vector)

        scatter = LinearOperator((n_features, n_features), multiply, dtype=float)
        return np.sort(eigsh(scatter, sparse_count, tol=1e-10)[0])[::-1] / (n_samples - 1)
    centered = np.array(values, float)
    centered -= centered.mean(axis=0)
    if scale:
        centered /= centered.std(axis=0, ddof=1)
    if centered.size * min(centered.shape) < 5e9:
        squares = np.linalg.svd(centered, compute_uv=False) ** 2
        return squares[squares > 1e-20 * squares[0]] / (n_samples - 1)
    gram = centered.T @ centered if n_samples >= n_features else centered @ centered.T
    squares = np.linalg.eigvalsh(gram)[::-1]
    return squares[squares > 1e-10 * squares[0]] / (n_samples - 1)
