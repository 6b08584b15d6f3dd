import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import assert_accuracy, make_ellipsoid, make_harmonic

from longaxis import PCA, IncrementalPCA, InputError
from longaxis._core import incremental


def fit_batches(pca, batches):
    for batch in batches:
        pca.partial_fit(batch)
    return pca


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("deviations", [np.linspace(2, 1, 30), np.logspace(0, -12, 30)])
def test_batches_of_every_size_in_a_long_stream(dtype, deviations):
    x = (make_ellipsoid(120_000, 30, deviations) + 3).astype(dtype)
    cuts = [*range(1, 40), *range(40, 50_000, 997), 110_000]
    assert_accuracy(fit_batches(PCA(), np.split(x, cuts)), x)


def test_a_wide_stream_keeps_only_its_rows():
    x = make_harmonic(60, 5000)
    pca = fit_batches(PCA(5), np.split(x, 6))
    assert len(pickle.dumps(pca)) < 1.2 * x.nbytes
    assert_accuracy(pca, x)


def test_a_stream_too_wide_for_memory_is_refused_at_once():
    with pytest.raises(InputError, match=r"needs [\d,.]+ GB .* files"):
        PCA(2).partial_fit(sp.eye_array(10**6, format="csr"))


def test_nothing_is_solved_until_a_result_is_read(monkeypatch):
    solved, solve = [], incremental.IncrementalState.solve
    monkeypatch.setattr(
        incremental.IncrementalState, "solve", lambda *a: solved.append(1) or solve(*a)
    )
    x = make_harmonic(100, 5)
    pca = fit_batches(PCA(2), np.split(x, 10))
    assert (solved, pca.n_samples_seen_) == ([], 100)
    pca.transform(x), pca.components_
    assert solved == [1]


def test_a_reused_buffer_is_copied():
    x, buffer = make_harmonic(100, 5), np.empty((10, 5))

    def iter_refilled():
        for batch in np.split(x, 10):
            buffer[...] = batch
            yield buffer

    assert_accuracy(fit_batches(PCA(), iter_refilled()), x)
    assert_accuracy(PCA().fit(iter_refilled()), x)


def test_separate_fits_merge():
    x = make_harmonic(90, 6) + np.arange(90)[:, None]
    parts = [pickle.loads(pickle.dumps(PCA().partial_fit(part))) for part in np.split(x, [1, 50])]
    total = PCA(3, scale=True)
    for part in parts:
        total.merge(part)
    assert_accuracy(total, x)
    assert_accuracy(parts[2], x[50:])
    with pytest.raises(InputError, match="different columns"):
        total.merge(PCA().partial_fit(x[:, :5]))


@pytest.mark.parametrize("rows", [10, 150_000])
def test_a_rejected_batch_changes_nothing(rows):
    x = pd.DataFrame(make_harmonic(40, 4), columns=list("abcd"))
    pca = PCA().partial_fit(x[:20])
    bad = pd.DataFrame(np.ones((rows, 4)), columns=x.columns)
    for batch in (
        bad.where(bad.index.to_series() != 7),
        bad * np.c_[1 : rows + 1] * 1e200,
        x[list("dcba")],
    ):
        with pytest.raises(ValueError, match=r"row 7.*NaN|too large|feature names"):
            pca.partial_fit(batch)
    assert_accuracy(pca.partial_fit(x[20:]), x)


def test_only_a_fit_that_kept_its_summary_can_be_continued():
    x = make_harmonic(80, 5)
    assert_accuracy(IncrementalPCA(3).fit(x[:30]).partial_fit(sp.csr_array(x[30:])), x)
    with pytest.raises(InputError, match="cannot be continued"):
        PCA(3).fit(x).partial_fit(x)
    with pytest.raises(InputError, match="cannot be continued"):
        PCA(3).partial_fit(x).merge(PCA(3).fit(x))


def test_small_batches_of_mixed_types_are_joined_in_order():
    x = np.random.default_rng(0).integers(0, 99, (3000, 400)) / 4
    parts = enumerate(np.split(x, 300))
    batches = tuple(part.astype("f4" if i % 50 > 40 else "f8") for i, part in parts)
    weights = np.arange(3000) % 4
    for given in batches, iter(batches):
        assert_accuracy(PCA(3).fit(given, sample_weight=weights), x, weights)
    with pytest.raises(InputError, match="no rows"):
        PCA().fit([x[:0], x[:0]])


def test_huge_integers_of_two_types_keep_their_spread():
    x = np.random.default_rng(0).integers(0, 99, (60, 3))
    pca = PCA().partial_fit(x[:30] + 2**60).partial_fit((x[30:] + 2**60).astype("u8"))
    np.testing.assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(x.T))[::-1])


def test_a_list_that_may_hold_images_is_refused():
    images = list(np.random.default_rng(0).random((20, 8, 8)))
    with pytest.raises(InputError, match=r"20 arrays of shape \(8, 8\).*Flatten.*tuple"):
        PCA(2).fit(images)
    assert_accuracy(PCA(2).fit(tuple(images)), np.vstack(images))
