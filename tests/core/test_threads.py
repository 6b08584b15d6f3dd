"""Fits leave the process as they found it, and give the same bits wherever they run."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from reference import make_harmonic
from threadpoolctl import threadpool_info, threadpool_limits

from longaxis import PCA
from longaxis._backends import block, threads
from longaxis._backends.config import ExecutionConfig, use_config
from longaxis._data.inputs import to_row_source
from longaxis._resources import get_cpu_quota, get_free_memory

X = make_harmonic(40_000, 80)


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    # Other tests load further BLAS libraries, such as that of faiss.
    threads._find_libraries.cache_clear()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threadpool_limits(2):
        yield


def get_blas_threads():
    return {
        lib["filepath"]: lib["num_threads"]
        for lib in threadpool_info()
        if lib["user_api"] == "blas"
    }


def fit_components(solver="auto"):
    return PCA(5, svd_solver=solver).fit(X).components_


def test_eight_threads_at_once_get_the_same_bits():
    before, solvers = get_blas_threads(), ["auto", "krylov"] * 12
    with ThreadPoolExecutor(8) as pool:
        # Not on the main thread, since MKL and OpenMP builds keep a thread count for each thread.
        expected = {name: pool.submit(fit_components, name).result() for name in set(solvers)}
        for solver, found in zip(solvers, pool.map(fit_components, solvers), strict=True):
            np.testing.assert_array_equal(found, expected[solver])
    assert get_blas_threads() == before


def record_threads_during_fit():
    """Return the threads that ran blocks, and the BLAS limits that they saw."""
    source, names, limits = to_row_source(X), set(), set()

    def record(*_):
        names.add(threading.current_thread().name)
        limits.update(get_blas_threads().values())

    source.progress_callback = record
    PCA(5).fit(source)
    return names, limits


def test_the_users_thread_limit_is_obeyed():
    with threadpool_limits(1):
        assert record_threads_during_fit() == ({"MainThread"}, {1})


def test_blas_has_one_thread_on_every_worker():
    with use_config(ExecutionConfig(thread_count=2)):
        names, limits = record_threads_during_fit()
        assert set(get_blas_threads().values()) == {2}
    assert "MainThread" not in names or len(names) > 1
    assert limits == {1}


def test_fits_on_joblib_threads_restore_blas():
    before = get_blas_threads()
    for _ in range(4):
        joblib.Parallel(2, prefer="threads")(joblib.delayed(fit_components)() for _ in range(4))
        assert get_blas_threads() == before


def test_a_fit_after_the_main_thread_has_exited():
    script = (
        "import threading, numpy; from longaxis import PCA; X = numpy.random.rand(100000, 50);"
        "fit = lambda: threading.main_thread().join() or print(PCA(2).fit(X).n_components_);"
        "threading.Thread(target=fit).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2"


def test_a_worker_may_map_without_deadlock():
    def sum_range(count):
        return sum(threads.map_in_order(int, range(count), 2))

    assert list(threads.map_in_order(sum_range, [3, 4, 5], 2)) == [3, 6, 10]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, np.inf),
        ({"cpu.max": "max 100000"}, np.inf),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_the_cpu_quota_of_a_container(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert get_cpu_quota(tmp_path) == cores


def test_the_memory_limit_of_a_container(tmp_path):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1200\nfile 3000\n")
    assert get_free_memory(tmp_path) == 3800


def test_an_interrupted_fit_restores_blas(monkeypatch):
    before, expected = get_blas_threads(), fit_components()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(block.Block, "estimate_shift", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit_components()
    assert get_blas_threads() == before
    np.testing.assert_array_equal(fit_components(), expected)


def test_an_interrupt_while_blas_is_being_restored(monkeypatch):
    before = get_blas_threads()

    def interrupt_once():
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), threads.limit_blas_threads():
        monkeypatch.setattr(threads._process_limiter, "apply_requests", interrupt_once)
    assert get_blas_threads() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_the_middle_of_a_fit_starts_clean():
    before, expected = get_blas_threads(), fit_components()
    with threads.limit_blas_threads():
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool:
        np.testing.assert_array_equal(pool.apply_async(fit_components).get(60), expected)
        assert pool.apply(get_blas_threads) == before


def test_inside_joblib():
    fits = joblib.Parallel(2)(joblib.delayed(PCA(5).fit)(X) for _ in range(2))
    for pca in fits:
        np.testing.assert_allclose(pca.components_, fit_components(), atol=1e-10)


def test_a_memory_map_of_more_than_two_billion_cells(tmp_path):
    """The file is sparse except for rows at both ends, so it needs little disk space."""
    n, rows = 2**24 + 1024, np.random.default_rng(0).integers(0, 256, (2048, 128), dtype=np.uint8)
    x = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(n, 128))
    x[:1024], x[-1024:] = np.split(rows, 2)
    pca = PCA(3, ddof=0).fit(x)
    mean = rows.sum(axis=0) / n
    covariance = rows.T @ rows.astype(float) / n - np.outer(mean, mean)
    np.testing.assert_allclose(
        pca.explained_variance_, np.linalg.eigvalsh(covariance)[:-4:-1], rtol=1e-10
    )
    np.testing.assert_allclose(
        pca.transform(x)[-1024:], (rows[1024:] - mean) @ pca.components_.T, atol=1e-9
    )
