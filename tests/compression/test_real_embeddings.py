"""The stated recall holds for other queries, on all-MiniLM-L6-v2 embeddings of English text."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from brute_force import compute_query_recalls

from longaxis import PCA, compress

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CORPUS_SIZE, QUERY_COUNT, WORD_COUNT, BATCH_SIZE = 2500, 700, 8, 50


def load_phrases():
    """Return distinct phrases of the Python language reference, in random order."""
    phrases = set()
    for sentence in re.split(r"[.:]\s", " ".join(topics.values())):
        words = re.findall(r"[a-z]{2,}", sentence.lower())
        starts = range(0, len(words) - WORD_COUNT + 3, WORD_COUNT)
        phrases.update(" ".join(words[start : start + WORD_COUNT]) for start in starts)
    return np.random.default_rng(0).permutation(sorted(phrases)).tolist()


@pytest.fixture(scope="module")
def embeddings():
    """The corpus and other queries. The int8 weights need the least CPU time."""
    hub, onnxruntime, tokenizers = map(
        pytest.importorskip, ["huggingface_hub", "onnxruntime", "tokenizers"]
    )
    try:
        tokenizer_path = hub.hf_hub_download(REPOSITORY, "tokenizer.json")
        model_path = hub.hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
    # The client raises the errors of its HTTP library, which share no base class with its own.
    except Exception as error:
        pytest.skip(f"{REPOSITORY} is unavailable: {error}")
    tokenizer, options = (
        tokenizers.Tokenizer.from_file(tokenizer_path),
        onnxruntime.SessionOptions(),
    )
    tokenizer.padding = None
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    encode = tokenizer.compile().encode
    tokens = [encode(text).ids for text in load_phrases()[: CORPUS_SIZE + QUERY_COUNT]]
    lengths = np.array([len(ids) for ids in tokens])
    vectors = np.empty((CORPUS_SIZE + QUERY_COUNT, 384), np.float32)
    # Batches of one length need no padding.
    for length in np.unique(lengths):
        # Activations are quantized per batch, so each batch mixes corpus rows and queries.
        rows = np.random.default_rng(0).permutation(np.flatnonzero(lengths == length))
        for batch in np.array_split(rows, 1 + len(rows) // BATCH_SIZE):
            ids = np.array([tokens[row] for row in batch], np.int64)
            inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
            vectors[batch] = session.run(None, inputs)[0].mean(axis=1)
    assert len(tokens) == len(vectors)
    return np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), [CORPUS_SIZE])


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_recall_on_other_queries_is_within_tolerance(embeddings, metric):
    corpus, queries = embeddings
    result = compress(corpus, 0.95, metric)
    recall = compute_query_recalls(corpus, queries, result.model.transform, metric).mean()
    assert result.recall >= 0.95
    assert recall == pytest.approx(result.recall, abs=0.015)


def test_centered_pca_misses_the_target_with_all_components(embeddings):
    corpus, queries = embeddings
    transform = PCA().fit(corpus).transform
    assert compute_query_recalls(corpus, queries[:200], transform, "cosine").mean() < 0.95
