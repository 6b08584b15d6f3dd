"""The reconstructed tables are the ones that R analyzed."""

import numpy as np
import pandas as pd
import pytest
from fixtures.reference import load_result, load_table, to_array
from numpy.testing import assert_allclose


@pytest.mark.parametrize("name", ["decathlon", "usarrests", "hald_cement", "orange_missing"])
def test_table_equals_the_original_file(shared, name):
    table = load_table(name)
    original = pd.read_csv(shared / "classic" / f"{name}.csv")[table.columns]
    pd.testing.assert_frame_equal(
        table.reset_index(drop=True), original, check_dtype=False, rtol=1e-14, atol=0
    )


@pytest.mark.parametrize("name", ["creditcard", "penguins", "usarrests"])
def test_lapack_reproduces_prcomp_on_the_table(name):
    expected = load_result(f"{name}_prcomp_scaled")
    values = load_table(name)[expected["rotation"]["rows"]].dropna().to_numpy()
    standardized = (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)
    _, singular_values, components = np.linalg.svd(standardized, full_matrices=False)
    assert_allclose(singular_values / np.sqrt(len(values) - 1), expected["sdev"], rtol=1e-11)
    scores = to_array(expected["scores"])
    assert_allclose(np.abs(standardized[: len(scores)] @ components.T), np.abs(scores), atol=1e-10)
