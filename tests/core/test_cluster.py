"""Dask on real worker processes, on the loopback interface."""

import os

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from reference import assert_accuracy, make_harmonic

from longaxis import PCA

X = make_harmonic(6000, 12)


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as local, Client(local):
        yield


def test_a_tall_fit_computes_each_chunk_once_on_a_worker(cluster, tmp_path):
    def record_worker(chunk):
        (tmp_path / f"{os.getpid()} {os.urandom(4).hex()}").touch()
        return chunk

    data = da.from_array(X, (500, 12)).map_blocks(record_worker, meta=X[:0])
    pca = PCA(0.8, scale=True).fit(data)
    assert_accuracy(pca, X)
    scores = pca.transform(data)
    workers = [path.name.split()[0] for path in tmp_path.iterdir()]
    assert len(workers) == 12
    assert str(os.getpid()) not in workers
    expected = (X - pca.mean_) / pca.scale_ @ pca.components_.T
    np.testing.assert_allclose(scores.compute(), expected, atol=1e-12)


def test_a_worker_killed_in_the_middle_changes_no_bit(cluster, tmp_path):
    def exit_once(chunk, block_id=None):
        if block_id[0] == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return chunk

    data = da.from_array(X, (500, 12))
    survived = PCA(4).fit(data.map_blocks(exit_once, meta=X[:0]))
    assert (tmp_path / "died").exists()
    np.testing.assert_array_equal(survived.components_, PCA(4).fit(data).components_)
    assert_accuracy(survived, X)
