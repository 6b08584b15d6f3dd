"""Data leakage between splits, and metrics that cannot support a verdict."""

import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold

from longaxis import InputError, evaluate

X, Y = np.random.default_rng(0).standard_normal((100, 60)), np.arange(100) % 2
SMALL_GRID = {"n_components": [40], "C": [100], "resample": "none"}


def test_duplicates_of_noise_score_at_chance():
    result = evaluate(X.repeat(3, axis=0), Y.repeat(3), **SMALL_GRID)
    assert not set(result.train_rows // 3) & set(result.test_rows // 3)
    assert (result.verdict.outcome, result.n_copies) == ("chance", 200)
    assert "200 rows are duplicates" in str(result)


def test_ratings_that_coincide_are_not_duplicates():
    ratings = np.random.default_rng(0).integers(1, 4, (300, 3))
    assert evaluate(ratings, Y.repeat(3), n_components=[2], C=[1]).n_copies == 0


def test_folds_that_divide_a_group_are_rejected():
    with pytest.raises(InputError, match="divide rows of one group"), pytest.warns(UserWarning):
        evaluate(
            X, Y, groups=np.arange(100) // 4, folds=StratifiedKFold(3, shuffle=True), **SMALL_GRID
        )


@pytest.mark.parametrize("test_size", [0.2, 0.3, 0.4, 0.6])
def test_a_grouped_hold_out_has_the_requested_size(test_size):
    groups = np.arange(400) // 10
    x = np.random.default_rng(0).standard_normal((400, 3))
    result = evaluate(x, Y.tolist() * 4, groups=groups, test_size=test_size, C=[1])
    assert len(result.test_rows) == 400 * test_size
    assert not set(groups[result.train_rows]) & set(groups[result.test_rows])


def test_accuracy_on_a_rare_class_gets_a_caveat():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(3000, 8))
    y = x[:, 0] * 0.6 + rng.normal(size=3000) > 2
    verdict = evaluate(x, y, resample="none", metric="accuracy").verdict
    assert verdict.outcome != "chance" and "hardly ever predicts" in verdict.text
