"""`longaxis.compress` against an SVD and a brute-force search."""

import pickle
import tracemalloc

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from brute_force import compute_query_recalls, fit_svd, make_embeddings

from longaxis import InputError, compress
from longaxis._compression.compress import compress_table
from longaxis._io.options import ReaderConfig
from longaxis._io.table import open_table

METRICS = ["cosine", "dot", "l2"]
CORPUS, QUERIES = make_embeddings(1500), make_embeddings(100, seed=1)


def compute_reference_recalls(corpus, queries, metric, k, *arguments, training=None):
    project = fit_svd(corpus if training is None else training, metric)
    return compute_query_recalls(corpus, queries, lambda x: project(x)[:, :k], metric, *arguments)


def assert_recall_of_model(result, corpus, queries, tolerance=1e-12):
    """The model is applied in float64, so that only the search's own rounding is tested."""

    def transform(rows):
        return result.model.transform(np.asarray(rows, float))

    recalls = compute_query_recalls(corpus, queries, transform, result.metric, result.n_neighbors)
    assert result.recall == pytest.approx(recalls.mean(), abs=tolerance)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("target", "n_neighbors"), [(0.95, 10), (0.5, 10), (0.8, 1), (0.97, 40)])
def test_curve_and_smallest_k_match_brute_force(metric, target, n_neighbors):
    result = compress(CORPUS, target, metric, n_neighbors, queries=QUERIES)
    project = fit_svd(CORPUS, metric)
    recalls = {
        k: compute_query_recalls(
            CORPUS, QUERIES, lambda x, k=k: project(x)[:, :k], metric, n_neighbors
        )
        for k, _, _ in result.curve
    }
    # With one dimension, every cosine is 1 or -1, and the neighbors are arbitrary.
    for k, recall, standard_error in result.curve[metric == "cosine" :]:
        assert recall == pytest.approx(recalls[k].mean(), abs=1e-12)
        assert standard_error == pytest.approx(recalls[k].std(ddof=1) / 10, abs=1e-12)
    assert result.n_components == min(k for k in recalls if recalls[k].mean() >= target - 1e-12)
    assert result.n_components - 1 in recalls
    assert (result.centered, result.normalized) == (metric == "l2", metric == "cosine")
    assert_recall_of_model(result, CORPUS, QUERIES)


@pytest.mark.parametrize("metric", METRICS)
def test_held_out_queries_are_excluded_from_the_fit_and_their_own_search(metric):
    result = compress(CORPUS, 0.9, metric)
    rows = np.random.default_rng(0).random(1500).argsort()[:300]
    training = np.delete(CORPUS, rows, axis=0)
    recalls = compute_reference_recalls(
        CORPUS, CORPUS[rows], metric, result.n_components, 10, rows, training=training
    )
    assert (result.n_samples, result.n_queries, result.model.n_samples) == (1500, 300, 1200)
    assert result.recall == pytest.approx(recalls.mean(), abs=1e-12)


def test_query_that_is_a_corpus_row_does_not_find_itself():
    rows = np.arange(5, 1500, 15)
    result = compress(CORPUS, 0.8, queries=CORPUS[rows])
    recalls = compute_reference_recalls(
        CORPUS, CORPUS[rows], "cosine", result.n_components, 10, rows
    )
    assert result.recall == pytest.approx(recalls.mean(), abs=1e-12)
    assert "contains 100 of the queries" in " ".join(str(result).split())


@pytest.mark.usefixtures("execution")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_narrow_dtypes(dtype, metric):
    factor = 60 if dtype is np.int8 else 1
    corpus, queries = (CORPUS * factor).clip(-127, 127).astype(dtype), QUERIES * factor
    result = compress(corpus, 0.9, metric, queries=queries)
    assert_recall_of_model(result, corpus, queries, tolerance=0.002)
    assert ("As int8" in str(result)) == (dtype is np.int8)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("factor", [1e-16, 1e19])
def test_recall_is_invariant_to_the_unit(factor, metric):
    expected = compress(CORPUS, 0.9, metric)
    result = compress((CORPUS * factor).astype(np.float32), 0.9, metric)
    assert result.n_components == expected.n_components
    assert result.recall == pytest.approx(expected.recall, abs=0.001)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_neighbors_that_float32_scores_cannot_separate(metric):
    corpus, queries = (
        (rows + 100 * (-1) ** np.arange(len(rows))[:, None]).astype(np.float32)
        for rows in (CORPUS, QUERIES)
    )
    result = compress(corpus, 0.9, metric, queries=queries)
    assert_recall_of_model(result, corpus, queries, tolerance=0.002)


@pytest.mark.parametrize("metric", METRICS)
def test_duplicates_and_zero_vectors(metric):
    corpus = np.vstack([CORPUS[:700]] * 3 + [np.zeros((200, 48))]).astype(np.float32)
    result = compress(corpus, 0.9, metric, queries=QUERIES)
    assert_recall_of_model(result, corpus, QUERIES, tolerance=0.002)


def test_zero_vectors_are_not_queries():
    result = compress(CORPUS, 0.9, queries=np.vstack([np.zeros((50, 48)), QUERIES]))
    assert result.n_queries == 100
    assert_recall_of_model(result, CORPUS, QUERIES)


@pytest.mark.parametrize("metric", METRICS)
def test_fewer_vectors_than_dimensions(metric):
    corpus, queries = make_embeddings(100, 300, decay=0.5), make_embeddings(60, 300, 1, decay=0.5)
    assert_recall_of_model(compress(corpus, 0.85, metric, queries=queries), corpus, queries)
    held_out = compress(corpus, 1, metric)
    assert held_out.n_components is None
    assert held_out.curve[-1].n_components == 80


def test_unreachable_target_is_reported():
    corpus, queries = np.split(np.random.default_rng(0).normal(size=(1100, 12)), [1000])
    result = compress(corpus, queries=queries)
    best = compute_reference_recalls(corpus, queries, "cosine", 11).mean()
    assert (result.n_components, result.bytes_saved) == (None, 0)
    assert result.recall == pytest.approx(best)
    assert str(result).startswith("No number of dimensions below 12 reaches recall@10 of 0.95.")
    with pytest.raises(InputError, match="there is no model"):
        result.model  # noqa: B018


def test_frames_and_shards_give_the_result_of_the_array(tmp_path):
    expected = compress(CORPUS)
    frame = pl.DataFrame({"text": [f"row {i}" for i in range(1500)], "vector": CORPUS})
    for index, shard in enumerate(frame.iter_slices(400)):
        shard.write_parquet(tmp_path / f"{index}.parquet")
    for vectors in (frame, tmp_path, CORPUS.tolist(), np.asfortranarray(CORPUS)):
        assert compress(vectors).curve == expected.curve
    assert pickle.loads(pickle.dumps(expected)).to_dict() == expected.to_dict()


def test_query_columns_are_matched_by_name():
    names = [f"e{j}" for j in range(48)]
    queries = pl.DataFrame(QUERIES, names).select(names[::-1])
    result = compress(pl.DataFrame(CORPUS, names), queries=queries)
    assert result.curve == compress(CORPUS, queries=QUERIES).curve
    assert result.model.features == names


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    np.save(tmp_path / "queries.npy", QUERIES)
    peaks = []
    for row_count in (20_000, 20_000, 100_000):
        np.save(tmp_path / "corpus.npy", make_embeddings(row_count, dtype=np.float32))
        config = ReaderConfig(batch_bytes=2**19, thread_count=1)
        tables = [open_table(tmp_path / f"{n}.npy", config=config) for n in ("corpus", "queries")]
        tracemalloc.start()
        try:
            compress_table(*tables, 0.95, "cosine", 10)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # The first run includes imports. The last corpus is 15 MB larger.
    assert peaks[2] - peaks[1] < 4e6


def replace_cell(values, row, value):
    values = values.copy()
    values[row, 2] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recall": 95}, "recall=95 is invalid"),
        ({"recall": 0}, "recall=0 is invalid"),
        ({"recall": np.nan}, "recall=nan is invalid"),
        ({"metric": "euclidean"}, 'metric="euclidean" is invalid'),
        ({"n_neighbors": 0}, "n_neighbors=0 is invalid"),
        ({"n_neighbors": 2.5}, "n_neighbors=2.5 is invalid"),
        ({"n_neighbors": 1500}, "needs at least 1,502 vectors, got 1,500"),
        ({"vectors": CORPUS[:20]}, "needs at least 50 vectors, got 20"),
        ({"vectors": CORPUS[:, :1]}, "only 1 numeric column"),
        ({"vectors": sp.csr_array(CORPUS)}, "sparse"),
        ({"vectors": np.zeros((100, 8))}, "only 0 vectors can serve"),
        ({"vectors": np.ones((100, 8)), "metric": "l2"}, "all vectors are equal"),
        ({"vectors": replace_cell(CORPUS, 1200, np.nan)}, "row 1201.*Remove the row"),
        ({"queries": replace_cell(QUERIES, 7, np.inf)}, "row 8.*infinite"),
        ({"queries": QUERIES[:, :40]}, "queries has 40 dimensions, and the corpus has 48"),
        ({"queries": QUERIES[:1]}, "only 1 vector can serve"),
    ],
)
def test_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        compress(**{"vectors": CORPUS} | arguments)
