"""Pickles of released versions load, and new pickles name only public classes."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import assert_accuracy, make_harmonic

from longaxis import PCA, IncrementalPCA, InputError

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"
TABLE = pd.read_csv(RELEASED / "input.csv")[list("abcdef")]


def load_released(name):
    return pickle.loads((RELEASED / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("name", ["pca", "pca_impute", "incremental"])
def test_released_estimators_give_the_same_scores(name):
    pca = load_released(name)
    with np.load(RELEASED / "expected.npz") as expected:
        for estimator in pca, pickle.loads(pickle.dumps(pca)):
            np.testing.assert_allclose(estimator.transform(TABLE), expected[name], atol=1e-10)
    assert pca.plan_.passes >= 1
    assert len(pca.accuracy_.residual) == pca.n_components_


def test_a_released_stream_accepts_more_rows():
    pca = load_released("incremental")
    assert_accuracy(pca.partial_fit(TABLE[:50]), pd.concat([TABLE, TABLE[:50]]))


def test_a_released_stream_with_statistics_accepts_more_rows():
    x = np.random.default_rng(0).normal(size=(70_000, 3)) * [3, 2, 1] + 5
    assert_accuracy(pca := load_released("long_stream"), x)
    assert_accuracy(pca.partial_fit(2 * x[:9000]), np.vstack([x, 2 * x[:9000]]))


def test_a_new_pickle_names_only_the_public_class():
    x = make_harmonic(70_000, 3)
    incomplete = np.where(np.eye(50, 3), np.nan, x[:50])
    stream = IncrementalPCA(2).fit(x).partial_fit(x[:5])
    for pca in PCA(2).fit(x), PCA(2, missing="impute").fit(incomplete), stream:
        content = pickle.dumps(pca)
        strings = {value for _, value, _ in pickletools.genops(content) if isinstance(value, str)}
        assert {text for text in strings if text.startswith("longaxis")} == {"longaxis"}
        np.testing.assert_array_equal(pickle.loads(content).transform(x[:9]), pca.transform(x[:9]))


def test_a_pickle_from_a_later_version_is_refused():
    state = PCA(2).__getstate__() | {"_longaxis_state_version": 2}
    with pytest.raises(InputError, match="Upgrade"):
        PCA().__setstate__(state)
