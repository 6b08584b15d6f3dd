"""R's results on real tables, and the list of hard cases."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from fixtures.reference import load_result, load_table, to_array

from longaxis import PCA


def assert_matches_prcomp(table, name, solver):
    result = load_result(name)
    rotation = to_array(result["rotation"])
    pca = PCA(scale=name.endswith("_scaled"), svd_solver=solver)
    pca.fit(table[result["rotation"]["rows"]].dropna())
    np.testing.assert_allclose(np.sqrt(pca.explained_variance_), result["sdev"], rtol=1e-10)
    signs = np.sign((pca.components_.T * rotation).sum(axis=0))
    np.testing.assert_allclose(pca.components_.T * signs, rotation, atol=1e-10)


@pytest.mark.parametrize("solver", ["auto", "full", "covariance_eigh"])
@pytest.mark.parametrize(
    ("table_name", "name"),
    [
        ("hald_cement", "hald_prcomp"),
        ("penguins", "penguins_prcomp_scaled"),
        ("usarrests", "usarrests_prcomp_scaled"),
        ("usarrests", "usarrests_prcomp_unscaled"),
    ],
)
def test_prcomp(table_name, name, solver):
    assert_matches_prcomp(load_table(table_name), name, solver)


@pytest.mark.parametrize("solver", ["auto", "full", "covariance_eigh"])
def test_prcomp_on_card_transactions(shared, solver):
    table = pd.read_csv(shared / "fraud/creditcard_subset.csv.gz")
    assert_matches_prcomp(table, "creditcard_prcomp_scaled", solver)


def test_missmda():
    table, result = load_table("orange_missing"), load_result("orange_missmda")
    completed = to_array(result["regularized_tight"]["completeObs"])
    pca = PCA(2, scale=True, missing="impute").fit(table)
    expected = to_array(result["eig_after_regularized_tight"])[:2, 0]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-5)
    scores = (completed - pca.mean_) / pca.scale_ @ pca.components_.T
    np.testing.assert_allclose(pca.transform(table), scores, atol=1e-5)


def test_hard_cases(shared):
    command = [sys.executable, shared.parent / "hard_cases.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "'ok': 66" in output, output
