"""Principal component regression, checked against a scikit-learn grid search."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from longaxis import InputError, evaluate
from longaxis._cli import main

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"


def make_dataset(row_count=150, feature_count=8, noise=0.3):
    """Return features with three latent factors, and a target that depends on the factors."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(row_count, 3))
    x = factors @ rng.normal(size=(3, feature_count))
    x += rng.normal(0, noise, x.shape)
    return x * np.geomspace(1, 100, feature_count) + 1000, factors @ [3, -2, 1] + rng.normal(
        50, 0.5, row_count
    )


def make_collinear_dataset():
    x, y = make_dataset()
    return np.column_stack([x, x[:, 0] + x[:, 1], np.full(len(x), 0.1)]), y


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(
    ("dataset", "regressor", "grid"),
    [
        (make_dataset(), None, {"alpha": [1e-3, 1, 100]}),
        (make_dataset(70, 200), None, {"alpha": [1e-3, 100]}),
        (make_collinear_dataset(), None, {"alpha": [0.1]}),
        (make_dataset(), None, {"alpha": [0]}),
        (make_dataset(), None, {"alpha": [1], "fit_intercept": [False]}),
        (make_dataset(), KNeighborsRegressor(), {"n_neighbors": [3, 9]}),
    ],
)
def test_every_fold_matches_a_grid_search(dataset, regressor, grid, scale):
    x, y = dataset
    result = evaluate(x, y, n_components=[1, 3, 6], scale=scale, regressor=regressor, grid=grid)
    scaler = StandardScaler() if scale else "passthrough"
    steps = [("scale", scaler), ("pca", "passthrough"), ("model", regressor or Ridge(solver="svd"))]
    reducers = [*(PCA(k, svd_solver="full") for k in (1, 3, 6)), "passthrough"]
    search = GridSearchCV(
        Pipeline(steps),
        [{"pca": [pca], **{f"model__{name}": v for name, v in grid.items()}} for pca in reducers],
        scoring={"r2": "r2", "rmse": "neg_root_mean_squared_error"},
        refit="r2",
        cv=KFold(5, shuffle=True, random_state=0),
    )
    with threadpool_limits(1):
        search.fit(x[result.train_rows], y[result.train_rows])
    for metric, sign in [("r2", 1), ("rmse", -1)]:
        expected = sign * np.array(
            [search.cv_results_[f"split{i}_test_{metric}"] for i in range(5)]
        )
        actual = np.array([candidate.folds[metric] for candidate in result.candidates]).T
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
    assert result.best is result.candidates[search.best_index_]
    x_test, y_test = x[result.test_rows], y[result.test_rows]
    y_pred = search.predict(x_test)
    assert_allclose(result.pipeline.predict(x_test), y_pred, rtol=1e-6)
    assert result.test.r2 == pytest.approx(r2_score(y_test, y_pred))
    assert result.test.rmse == pytest.approx(root_mean_squared_error(y_test, y_pred))


def test_c_is_the_inverse_of_alpha():
    by_c = evaluate(*make_dataset(), C=[0.5, 10])
    assert by_c.candidates == evaluate(*make_dataset(), grid={"alpha": [2, 0.1]}).candidates


@pytest.mark.parametrize("metric", ["r2", "rmse"])
@pytest.mark.parametrize("unit", [1e-15, 1, 1e12])
def test_the_verdict_does_not_depend_on_the_metric_or_the_unit(metric, unit):
    x, y = make_dataset(400)
    lossy = evaluate(x, y * unit, task="regress", n_components=1, metric=metric)
    assert lossy.verdict.outcome == "hurts" and lossy.best.n_components is None
    assert (lossy.verdict.difference > 0) == (metric == "rmse")
    x, y = make_dataset(200, 150, noise=1.5)
    denoised = evaluate(x, y * unit, task="regress", n_components=[1, 3, 100], C=100, metric=metric)
    assert (denoised.verdict.outcome, denoised.verdict.smallest_k) == ("helps", 3)


def test_noise_scores_at_chance():
    rng = np.random.default_rng(0)
    verdict = evaluate(rng.normal(size=(200, 30)), rng.normal(size=200)).verdict
    assert verdict.outcome == "chance" and "predicting the mean" in verdict.text


def test_small_folds_select_by_rmse():
    result = evaluate(*make_dataset(25))
    assert result.metric == "rmse" and result.verdict.outcome != "chance"
    assert "R² is unstable" in " ".join(str(result).split())


def test_groups_and_duplicates_do_not_leak():
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(4)
    x, y = rng.normal(size=(60, 40))[groups], rng.normal(size=60)[groups]
    jitter = rng.normal(0, 1e-3, x.shape)
    for result in (evaluate(x, y), evaluate(x + jitter, y, groups=groups)):
        assert not set(groups[result.train_rows]) & set(groups[result.test_rows])
        assert len(result.test_rows) == 48 and result.verdict.outcome == "chance"


@pytest.mark.parametrize(
    ("target", "task"),
    [
        (np.arange(150) % 3, "classify"),
        (np.arange(150) % 21 * 1.0, "classify"),
        (np.arange(150) % 3 / 2, "regress"),
        (np.arange(150) // 2, "regress"),
        (np.array(["1.5", "2.5"] * 75), "classify"),
    ],
)
def test_the_default_task_follows_the_target(target, task):
    x, _ = make_dataset()
    assert evaluate(x, target, n_components=2, C=1).task == task
    assert evaluate(x, target, n_components=2, C=1, task="regress").task == "regress"


def test_a_target_is_read_with_the_decimal_separator_and_missing_codes_of_its_file(tmp_path):
    x, y = make_dataset()
    frame = pd.DataFrame(x.round(4), columns=list("abcdefgh")).assign(y=y.round(4))
    expected = evaluate(frame.drop(index=7), "y", n_components=3)
    frame.loc[7, "y"] = -999
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    result = evaluate(tmp_path / "t.csv", "y", n_components=3, empty="-999", missing="drop")
    assert result.n_dropped == 1 and result.candidates == expected.candidates
    with pytest.raises(InputError, match='row 8, column "y": missing value'):
        evaluate(tmp_path / "t.csv", "y", empty="-999")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resample": "smote"}, 'resample="smote" does not apply.*task="classify"'),
        ({"positive": 1}, "positive=1 does not apply"),
        ({"metric": "recall"}, "r2, rmse"),
        ({"classifier": LogisticRegression()}, "does not apply"),
        ({"regressor": LogisticRegression()}, "scikit-learn regressor"),
        ({"grid": {"alpha": [-1]}}, "alpha=-1"),
        ({"folds": LeaveOneOut()}, "larger folds"),
        ({"target": ["a", "b"] * 75, "task": "regress"}, "numeric target"),
        ({"target": [1.5] * 150}, "every row is"),
        ({"target": [np.inf, *np.linspace(0, 1, 149)]}, "infinite"),
        ({"target": np.linspace(0, 1e200, 150)}, "overflows"),
        ({"target": np.ma.masked_greater(np.arange(150) / 2, 3)}, "row 8, the target: missing"),
        ({"target": [None, *np.linspace(0, 1, 149)]}, "row 1, the target: missing value"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    x, y = make_dataset()
    with pytest.raises(InputError, match=message):
        evaluate(x, **{"target": y, **options})


def test_a_target_is_read_from_standard_input(capsys, monkeypatch):
    x, y = make_dataset()
    frame = pd.DataFrame(x, columns=list("abcdefgh")).assign(y=[-999, *y[1:]])
    stream = io.BytesIO(frame.to_csv(index=False).encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(stream))
    options = ["--target", "y", "--empty", "-999", "--missing", "drop", "--json"]
    assert main(["evaluate", "-", *options]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["best"]["r2"] == pytest.approx(evaluate(x[1:], y[1:]).best.r2)


def test_a_series_in_another_row_order_is_rejected():
    x, y = make_dataset()
    with pytest.raises(InputError, match="different order"):
        evaluate(pd.DataFrame(x), pd.Series(y).sort_values())


def test_the_command_reports_r2_and_rmse(capsys):
    arguments = ["evaluate", str(PENGUINS), "--target", "body_mass_g", "--missing", "drop"]
    assert main([*arguments, "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output == evaluate(PENGUINS, "body_mass_g", missing="drop").to_dict()
    for scores in [*output["results"], output["test"]]:
        assert {"r2", "rmse"} <= scores.keys() and "recall" not in scores
    assert main([*arguments, "--resample", "smote"]) == 2
    assert "--task classify" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_chinese_output_has_no_english_word(task):
    x, y = make_dataset()
    result = evaluate(x, y > 50, task=task, n_components=3, C=1, lang="zh")
    text = str(result) + json.dumps(list(result.chart().spec["title"].values()), ensure_ascii=False)
    identifiers = "LogisticRegression SMOTE ROC AUC True False positive Ridge alpha task classify"
    assert set(re.findall("[A-Za-z]{3,}", text)) <= set(identifiers.split())
    assert "累计贡献率" in text and result.verdict.outcome.isascii()
