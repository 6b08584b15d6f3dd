"""The grid and interval searches return exactly the neighbors of a brute-force search."""

import numpy as np
import pytest
from brute_force import find_neighbors, make_embeddings

from longaxis._backends.config import ExecutionConfig, use_config
from longaxis._compression.queries import QuerySample
from longaxis._compression.search import CorpusSearch, compute_row_keys


def make_corpus(kind):
    generator = np.random.default_rng(1)
    corpus = generator.normal(size=(5000, 16)) / np.arange(1, 17) ** 0.5
    if kind == "sorted":
        return corpus[corpus[:, 0].argsort()]
    if kind == "duplicates":
        return corpus[generator.integers(0, 700, 5000)]
    if kind == "heavy tails":
        return corpus * generator.lognormal(0, 2, (5000, 1))
    if kind == "zero prefixes":
        corpus[1::3, :9] = 0
    return corpus[:12] if kind == "negative scores" else corpus


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
@pytest.mark.parametrize(
    "kind", ["random", "sorted", "duplicates", "heavy tails", "zero prefixes", "negative scores"]
)
def test_neighbors_match_brute_force(kind, metric):
    corpus = make_corpus(kind)
    rows = np.arange(0, len(corpus), 99 if len(corpus) > 99 else 1)
    batches = np.split(corpus, [3, 2400] if len(corpus) > 99 else [3])
    search = CorpusSearch(lambda: batches, lambda x, k: x[:, :k], corpus[rows], rows, metric, 10)
    with use_config(ExecutionConfig(thread_count=3)):
        found = search.search_grid([3, 8, 13, 16])
        found |= search.search_interval(8, 13, found[13])
    assert sorted(found) == [3, *range(8, 14), 16]
    keys = compute_row_keys(corpus)
    assert len(np.unique(keys)) == len(np.unique(corpus, axis=0))
    for k, neighbors in found.items():
        expected = find_neighbors(corpus[:, :k], corpus[rows, :k], metric, 10, rows)
        np.testing.assert_array_equal(neighbors.keys, keys[expected])


@pytest.mark.parametrize("batch_count", [1, 7, 300])
def test_sample_and_training_rows_partition_the_corpus(batch_count):
    corpus, sample = make_embeddings(3000, 4), QuerySample(200, 0.2, allow_zero=True)
    training = np.vstack(list(sample.iter_training_batches(np.array_split(corpus, batch_count))))
    expected_rows = np.random.default_rng(0).random(3000).argsort()[:200]
    np.testing.assert_array_equal(sample.row_indices, expected_rows)
    np.testing.assert_array_equal(sample.values, corpus[expected_rows])
    expected_training = np.delete(corpus, expected_rows, axis=0)
    np.testing.assert_array_equal(np.sort(training, axis=0), np.sort(expected_training, axis=0))
