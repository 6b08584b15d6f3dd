"""Dask collections whose partitions are not quite what the collection says."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from reference import assert_accuracy, make_harmonic

from longaxis import PCA, InputError

NAMES = list("abcdef")
X = make_harmonic(300, 6)
WEIGHTS = np.where(X[:, 0] > X[:, 0].mean() + X[:, 0].std(), 20.0, 1.0)
FRAME = pd.DataFrame(X, columns=NAMES).assign(w=WEIGHTS, key=np.arange(300) % 17)


@pytest.mark.parametrize("step", ["sort_values", "set_index", "shuffle"])
def test_weights_stay_with_their_rows_through_a_shuffle(step):
    frame = getattr(dd.from_pandas(FRAME, npartitions=5), step)("key")
    for _ in range(3):
        assert_accuracy(PCA(3).fit(frame[NAMES], sample_weight=frame["w"]), X, WEIGHTS)


def test_weights_from_the_same_parquet_files(tmp_path):
    dd.from_pandas(FRAME, npartitions=10).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    assert_accuracy(PCA(3).fit(frame[NAMES], sample_weight=frame["w"]), X, WEIGHTS)


def test_weights_in_another_order_are_aligned():
    frame = dd.from_pandas(FRAME, npartitions=3)
    weights = frame["w"].map_partitions(lambda w: w.iloc[::-1])
    assert_accuracy(PCA(3).fit(frame[NAMES], sample_weight=weights), X, WEIGHTS)


def make_partitioned_frame(second):
    parts = [FRAME[NAMES][:150], second(FRAME[NAMES][150:])]
    return dd.from_map(lambda i: parts[i], [0, 1], meta=parts[0][:0], enforce_metadata=False)


def test_columns_are_matched_by_name():
    frame = make_partitioned_frame(lambda part: part[NAMES[::-1]])
    assert_accuracy(pca := PCA(3).fit(frame), X)
    np.testing.assert_allclose(pca.transform(frame).compute(), PCA(3).fit_transform(X), atol=1e-12)
    with pytest.raises(InputError, match=r"partition 1: The input has no column .b"):
        PCA(3).fit(make_partitioned_frame(lambda part: part.rename(columns={"b": "z"})))


def test_chunks_more_precise_than_declared_are_refused():
    array = da.from_array(X + 1e8, chunks=(70, 6)).map_blocks(lambda block: block, dtype="f4")
    with pytest.raises(InputError, match="float64, not the expected float32"):
        PCA(3).fit(array)
