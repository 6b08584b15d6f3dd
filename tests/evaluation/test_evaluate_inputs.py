"""The tables, labels, splitters and classifiers that `longaxis.evaluate` accepts."""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    GroupKFold,
    LeaveOneGroupOut,
    LeaveOneOut,
    PredefinedSplit,
    TimeSeriesSplit,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import longaxis
from longaxis import InputError
from longaxis._cli import main

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"
evaluate_small = partial(longaxis.evaluate, n_components=2, folds=3)


def make_frame(labels=(0, 1), n=120):
    rng = np.random.default_rng(0)
    codes = (np.arange(n) % 4 == 0).astype(int)
    table = pd.DataFrame(rng.normal(2 * codes[:, None], size=(n, 4)), columns=list("abcd"))
    return table.assign(note="words", y=np.array(labels)[codes])


def test_the_pipeline_pickles_and_takes_the_users_own_table(tmp_path):
    table = make_frame(["ham", "spam"]).set_axis(np.arange(120)[::-1])
    result = pickle.loads(pickle.dumps(evaluate_small(table, "y", ignore="d", scale=["a"], C=1)))
    predicted = result.pipeline.predict(table)
    assert (predicted == table.y).mean() > 0.9
    table.to_csv(tmp_path / "t.csv", index=False)
    features = table[["a", "b", "c"]]
    others = [table[["c", "a", "b"]], pl.from_pandas(features), features.to_numpy()]
    for same in [*others, tmp_path / "t.csv"]:
        assert_array_equal(result.pipeline.predict(same), predicted)
    assert result.pipeline.predict(table[:1]) == predicted[:1]
    assert clone(result.pipeline).fit(table, table.y).score(table, table.y) > 0.9
    with pytest.raises(InputError, match='no column "b"'):
        result.pipeline.predict(table.drop(columns="b"))


def test_arrays_with_and_without_their_target():
    table = make_frame()
    with_target, x = table.drop(columns="note").to_numpy(), table[list("abcd")].to_numpy()
    inside, sparse = (
        evaluate_small(with_target, "x5", C=1),
        evaluate_small(csr_array(x), list(table.y), C=1),
    )
    assert inside.results == sparse.results
    assert_array_equal(inside.pipeline.predict(with_target), sparse.pipeline.predict(csr_array(x)))


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        ((0, 1), 1),
        ((1, 0), 1),
        ((0.0, 1.0), 1),
        ((True, False), True),
        (("yes", "no"), "yes"),
        (("well", "ill"), "ill"),
        (("10", "2"), "2"),
        (("None", "NA"), "NA"),
    ],
)
def test_the_positive_class_is_stated_in_the_users_own_type(labels, positive):
    table = make_frame(labels)
    result = evaluate_small(table, "y", C=1)
    assert result.positive == positive and type(result.positive) is type(positive)
    assert f'positive class is "{positive}"' in " ".join(str(result).split())
    assert (result.pipeline.predict(table) == table.y).mean() > 0.9


def test_the_positive_class_can_be_chosen():
    result = evaluate_small(make_frame(), "y", C=1, positive="0")
    hits = result.test.confusion_matrix[0]
    assert result.positive == 0 and result.test.recall == hits[0] / hits.sum()


@pytest.mark.parametrize("folds", [3, GroupKFold(3), LeaveOneGroupOut()])
def test_groups_are_never_split(folds):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(40), 6)
    x = rng.normal(size=(40, 8))[patient] + rng.normal(0, 0.01, (240, 8))
    options = {"groups": patient // 2, "folds": folds, "classifier": KNeighborsClassifier(1)}
    result = evaluate_small(x, patient % 2, resample="none", **options)
    assert not set(patient[result.test_rows]) & set(patient[result.train_rows])
    assert result.best.accuracy < 0.75 and result.verdict.outcome == "chance"


def test_folds_without_the_positive_class_are_skipped():
    table = make_frame().assign(site=np.arange(120) // 20)
    table.loc[table.site == 0, "y"] = 0
    result = evaluate_small(table, "y", groups="site", folds=LeaveOneGroupOut(), test_size=0, C=1)
    assert result.features == list("abcd")
    recalls = result.to_dict()["best"]["folds"]["recall"]
    assert recalls[0] is None and result.best.recall == pytest.approx(np.mean(recalls[1:]))


def test_given_folds_count_the_rows_of_the_whole_table():
    splitter = PredefinedSplit(np.arange(120) // 40)
    first, second = (
        evaluate_small(make_frame(), "y", C=1, folds=f) for f in (splitter, splitter.split())
    )
    assert first.results == second.results and len(first.best.folds["recall"]) == 3


def test_a_time_series_holds_out_its_end():
    result = evaluate_small(make_frame(), "y", C=1, folds=TimeSeriesSplit(3))
    assert_array_equal(result.test_rows, np.arange(96, 120))


@pytest.mark.parametrize(
    ("classifier", "grid"),
    [
        (RandomForestClassifier(5), {"max_depth": [1, None]}),
        (make_pipeline(SVC()), {"svc__C": np.array([0.1, 1])}),
    ],
)
def test_a_users_classifier_is_tuned_repeatably_and_not_modified(classifier, grid):
    before = repr(classifier)
    first, second = (
        evaluate_small(make_frame(), "y", classifier=classifier, grid=grid, resample="weights")
        for _ in "ab"
    )
    assert first.to_dict() == second.to_dict() == json.loads(json.dumps(first.to_dict()))
    assert len(first.candidates) == 4 and first.test.roc_auc > 0.9
    assert repr(classifier) == before and not hasattr(classifier, "classes_")


def test_smote_adapts_to_a_small_class():
    table = make_frame(n=20)
    assert evaluate_small(table, "y", C=1).pipeline["smote"].k_neighbors == 1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": "a", "task": "classify"}, 'column "a".*continuous'),
        ({"y": np.arange(120) // 2}, {"task": "classify"}, "60 different values.*continuous"),
        ({"y": 1}, {}, "at least two classes"),
        ({"y": ["odd"] * 2 + ["a", "b"] * 59}, {}, 'class "odd" has only 2 rows; 3 folds'),
        ({"y": [0, 1, None] * 40}, {}, 'row 3, column "y": missing value'),
        ({"b": [1, np.nan] * 60}, {}, 'row 2, column "b": .*missing.{1,2}drop'),
        (dict.fromkeys("abcd", 0.1), {}, "constant"),
        ({}, {"target": "Y"}, 'Did you mean "y"'),
        ({}, {"target": [0, 1]}, "one label for each row"),
        ({}, {"positive": "fraud"}, 'only "0", "1"'),
        ({}, {"n_components": 5}, "from 1 to 4"),
        ({}, {"scale": "e"}, 'scale names "e"'),
        ({}, {"C": [0]}, "above 0"),
        ({}, {"n_jobs": 0}, "n_jobs=0"),
        ({}, {"task": "rank"}, "classify, regress"),
        ({}, {"folds": 1}, "2 or more"),
        ({}, {"folds": LeaveOneOut()}, "larger folds"),
        ({}, {"folds": GroupKFold(3)}, "groups"),
        ({}, {"groups": "note"}, "1 value, and the splits need 4"),
        ({"y": None}, {"missing": "drop"}, "missing in every row"),
        ({}, {"test_size": 1}, "such as 0.2"),
        ({}, {"metric": "r2"}, "average_precision"),
        ({}, {"classifier": Ridge()}, "classifier=Ridge"),
        ({}, {"classifier": KNeighborsClassifier(), "C": 1}, "no parameter 'C'"),
        ({}, {"classifier": KNeighborsClassifier(), "resample": "weights"}, "no class weights"),
    ],
)
def test_invalid_input_is_rejected(change, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_small(make_frame().assign(**change), **{"target": "y", **options})


def test_a_solver_that_does_not_converge_warns_once():
    table = make_frame().eval("a = a * 1e12")
    with pytest.warns(UserWarning, match="did not converge cleanly") as caught:
        evaluate_small(table, "y", scale=False, n_jobs=2)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_labels_are_escaped():
    result = evaluate_small(make_frame(["<i>a|b</i>", "\x1b[31m$x$"]), "y", C=1)
    assert "\x1b" not in str(result) + result.to_markdown()
    assert r"\<i\>a\|b\</i\>" in result._repr_markdown_()


def test_the_command(tmp_path, capsys):
    arguments = ["evaluate", str(PENGUINS), "--target", "sex", "-k", "1,2", "-C", "1", "--json"]
    assert main(arguments) == 2
    assert "row 4" in capsys.readouterr().err
    assert main([*arguments, "--missing", "drop", "--plot", str(tmp_path / "k.svg")]) == 0
    out, err = capsys.readouterr()
    expected = longaxis.evaluate(PENGUINS, "sex", n_components=[1, 2], C=1, missing="drop")
    assert json.loads(out) == expected.to_dict() and not err
    assert expected.classes == ["female", "male"] and expected.n_dropped == 11
    assert "average precision" in (tmp_path / "k.svg").read_text("utf-8")


def test_progress_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    evaluate_small(make_frame(), "y", C=1)
    assert "0/6" in capsys.readouterr().err
    evaluate_small(make_frame(), "y", C=1, progress=False)
    assert not capsys.readouterr().err
