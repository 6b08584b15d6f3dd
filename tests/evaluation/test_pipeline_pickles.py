"""A released pipeline loads, and a new one pickles under public names."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from longaxis import ColumnScaler, InputError, evaluate

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"
TABLE = pd.read_csv(RELEASED / "input.csv")


def test_the_released_pipeline_gives_the_same_probabilities():
    pipeline = pickle.loads((RELEASED / "evaluate_pipeline.pkl").read_bytes())
    with np.load(RELEASED / "expected.npz") as arrays:
        expected = arrays["evaluate_pipeline"]
    for loaded in (pipeline, pickle.loads(pickle.dumps(pipeline))):
        assert type(loaded[0]) is ColumnScaler
        for table in (TABLE, TABLE.to_numpy(), RELEASED / "input.csv"):
            assert_allclose(loaded.predict_proba(table), expected, atol=1e-12)
    assert b"longaxis." not in pickle.dumps(pipeline)
    assert_allclose(clone(pipeline[0]).fit_transform(TABLE).std(axis=0), 1)


def test_a_new_pipeline_pickles_public_names_and_its_read_options(tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", sep="#", index=False)
    pipeline = evaluate(tmp_path / "t.csv", "f", separator="#").pipeline
    content = pickle.dumps(pipeline)
    assert b"ColumnScaler" in content and not re.search(rb"longaxis\.", content)
    assert_array_equal(pickle.loads(content).predict(tmp_path / "t.csv"), pipeline.predict(TABLE))


def test_a_newer_state_version_is_rejected():
    scaler = ColumnScaler(["a"], ["a"]).fit(TABLE)
    with pytest.raises(InputError, match="Upgrade longaxis"):
        scaler.__setstate__(scaler.__getstate__() | {"_longaxis_state_version": 999})
