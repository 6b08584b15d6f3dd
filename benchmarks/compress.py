"""`longaxis compress` as a whole process, against one exact faiss search with the same queries.

The targets are a speedup of at least 1/3 and a peak under 1 GB. The error is the difference between
the stated recall and the recall of the saved model under faiss.
"""

import json
import tempfile
import time
from functools import partial

import numpy as np

import longaxis
from longaxis._compression.queries import MAX_HELD_OUT_COUNT, MAX_HELD_OUT_FRACTION, QuerySample

from .data import get_cached_path, limit_shape, load_fashion_mnist
from .jobs import import_optional
from .measure import Case, Timed
from .processes import run_python

NEIGHBOR_COUNT = 10


def write_embeddings(shape, path):
    """Write unit vectors with a power-law spectrum and a common direction, in blocks."""
    generator, width = np.random.default_rng(0), shape[1]
    basis = np.linalg.qr(generator.standard_normal((width, width)))[0]
    loadings = basis / (np.arange(width)[:, None] + 20)
    mean = generator.standard_normal(width) * 0.1 / width**0.5
    values = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    for rows in np.array_split(values, 1 + values.size // 2**24):
        block = generator.standard_normal(rows.shape) @ loadings + mean
        rows[...] = block / np.linalg.norm(block, axis=1, keepdims=True)
    values.flush()


def search_with_faiss(values, rows, metric):
    """Find the neighbors of `values[rows]` among all other rows. Only the search is timed."""
    faiss, values = import_optional("faiss"), np.asarray(values, np.float32)
    faiss_metric = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    start = time.perf_counter()
    indices = faiss.knn(values[rows], values, NEIGHBOR_COUNT + 1, faiss_metric)[1]
    seconds = time.perf_counter() - start
    order = (indices == rows[:, None]).argsort(axis=1, kind="stable")
    return Timed(seconds, np.take_along_axis(indices, order[:, :-1], axis=1))


def make_case(path, metric):
    values, directory = np.load(path), tempfile.TemporaryDirectory()
    model_path = f"{directory.name}/model.npz"
    command = "-m", "longaxis", "compress", path, "--metric", metric, "--json", "-o", model_path
    calls = {"longaxis": partial(run_python, *command)}
    if not import_optional("faiss"):
        return Case(calls, close=directory.cleanup)
    sample = QuerySample(MAX_HELD_OUT_COUNT, MAX_HELD_OUT_FRACTION, allow_zero=True)
    for _ in sample.iter_training_batches(np.array_split(values, 100)):
        pass
    search = partial(search_with_faiss, rows=sample.row_indices, metric=metric)
    calls["faiss, one exact search"] = partial(search, values)

    def compute_error(output):
        if not isinstance(output, bytes):
            return 0
        scores = longaxis.load(model_path).transform(values)
        expected, actual = search(values).value, search(scores).value
        recall = (expected[:, :, None] == actual[:, None]).sum() / expected.size
        return abs(recall - json.loads(output)["recall"])

    return Case(calls, compute_error, close=directory.cleanup)


def make_embeddings_case(row_count, metric):
    shape = limit_shape(row_count, 384)
    path = get_cached_path(f"compress-{row_count}.npy", partial(write_embeddings, shape))
    return make_case(path, metric)


def make_images_case():
    path = get_cached_path("compress-images.npy", lambda path: np.save(path, load_fashion_mnist()))
    return make_case(path, "l2")


COMPRESS = {
    "1,000,000 x 384, cosine": partial(make_embeddings_case, 1_000_000, "cosine"),
    "200,000 x 384, dot": partial(make_embeddings_case, 200_000, "dot"),
    "Fashion-MNIST, 60,000 x 784, l2": make_images_case,
}

TABLES = {"compress": COMPRESS}
