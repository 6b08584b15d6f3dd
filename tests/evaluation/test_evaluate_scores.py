"""Classification scores and verdicts, checked against scikit-learn and imbalanced-learn."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from longaxis import evaluate
from longaxis._cli import main
from longaxis._evaluation.metrics import METRICS, compute_classification_metrics
from longaxis._evaluation.pipeline import oversample_classes
from longaxis._evaluation.scores import Candidate
from longaxis._evaluation.verdict import compute_verdict


@pytest.fixture(autouse=True, scope="module")
def limit_threads():
    """Spinning BLAS and OpenMP threads make small fits slow on a busy machine."""
    with threadpool_limits(1):
        yield


def make_dataset(n=400, d=12, weights=(0.8, 0.2)):
    x, y = make_classification(
        n, d, n_informative=6, n_classes=len(weights), weights=weights[:-1], random_state=0
    )
    return x * np.linspace(1, 3, d) + 5, y


@pytest.mark.filterwarnings("ignore:Precision is ill-defined")
@pytest.mark.parametrize(
    ("shape", "resample", "classifier"),
    [
        ({}, "smote", None),
        ({}, "weights", None),
        ({"weights": (0.5, 0.3, 0.2)}, "smote", None),
        ({"n": 90, "d": 200}, "smote", None),
        ({}, "none", KNeighborsClassifier()),
    ],
)
def test_every_candidate_scores_as_a_reference_pipeline(shape, resample, classifier):
    x, y = make_dataset(**shape)
    options = {"classifier": classifier} if classifier else {"C": [0.01, 1]}
    result = evaluate(x, y, n_components=[2, 5], folds=3, resample=resample, n_jobs=2, **options)
    scoring = ["recall", "precision", "average_precision", "roc_auc"]
    if y.max() > 1:
        macro = metrics.make_scorer(
            metrics.average_precision_score, response_method="predict_proba"
        )
        scoring = ["recall_macro", "precision_macro", macro, "roc_auc_ovr"]
    scoring = dict(zip(METRICS["classify"], scoring, strict=False))
    rows, weights = result.train_rows, "balanced" if resample == "weights" else None
    for c in result.candidates:
        pipeline = make_pipeline(
            StandardScaler(),
            PCA(c.n_components, svd_solver="full") if c.n_components else None,
            SMOTE(random_state=0) if resample == "smote" else None,
            classifier or LogisticRegression(**c.params, class_weight=weights, tol=1e-8),
        )
        folds = StratifiedKFold(3, shuffle=True, random_state=0)
        expected = cross_validate(pipeline, x[rows], y[rows], cv=folds, scoring=scoring)
        for name in scoring:
            assert getattr(c, name) == pytest.approx(expected[f"test_{name}"].mean(), abs=0.01)
    ratios = PCA().fit(StandardScaler().fit_transform(x[rows])).explained_variance_ratio_
    assert_allclose([c.variance_kept for c in result.results], [*ratios.cumsum()[[1, 4]], 1])


@pytest.mark.parametrize(("n_classes", "positive"), [(2, 0), (2, 1), (4, None), (4, 2)])
def test_metrics_equal_scikit_learns_with_ties(n_classes, positive):
    rng = np.random.default_rng(0)
    y_true, predicted = rng.integers(n_classes, size=(2, 300))
    one_hot = np.eye(n_classes)[y_true]
    confidence = (one_hot + rng.normal(size=one_hot.shape)).round(1)
    scored_classes = list(range(n_classes)) if positive is None else [positive]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        y_true, predicted, labels=scored_classes, average="macro"
    )
    ranking = (metrics.average_precision_score, metrics.roc_auc_score)
    expected = [
        recall,
        precision,
        *(
            np.mean([score(one_hot[:, c], confidence[:, c]) for c in scored_classes])
            for score in ranking
        ),
        f1,
        metrics.accuracy_score(y_true, predicted),
        metrics.balanced_accuracy_score(y_true, predicted),
    ]
    assert_allclose(
        compute_classification_metrics(y_true, predicted, confidence, positive), expected
    )


def test_oversampling_equals_smote():
    x, y = make_dataset(weights=(0.2, 0.5, 0.3))
    smote = SMOTE(random_state=3)
    for actual, expected in zip(
        oversample_classes(smote, x, y), smote.fit_resample(x, y), strict=True
    ):
        assert_array_equal(actual, expected)


def test_noise_scores_at_chance():
    x, y = np.random.default_rng(0).normal(size=(1000, 100)), np.arange(1000) < 50
    result = evaluate(x, y, n_components=[10, 80], C=[1], metric="recall")
    assert result.verdict.outcome == "chance" and result.verdict.smallest_k is None
    for c in result.results:
        assert abs(c.roc_auc - 0.5) < 0.12 and c.average_precision < 0.15 and c.recall < 0.55
    # Oversampling before splitting is the mistake that this guards against.
    leaked = SMOTE(random_state=0).fit_resample(x, y)
    assert (
        cross_validate(LogisticRegression(), *leaked, scoring="recall")["test_score"].mean() > 0.8
    )


def test_a_signal_in_the_smallest_direction_is_lost():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=500)
    latent = np.column_stack([rng.normal(0, 10, (500, 5)), rng.normal(y, 0.2)])
    x = latent @ np.linalg.qr(rng.normal(size=(6, 6)))[0]
    result = evaluate(x, y, n_components=0.99, C=[1, 100])
    reduced, baseline = result.results
    assert reduced.n_components == 5 and reduced.variance_kept > 0.99
    assert reduced.roc_auc < 0.6 and baseline.roc_auc > 0.98 and result.best is baseline
    assert result.verdict.outcome == "hurts" and "keep all the columns" in str(result.verdict)


def test_pca_helps_nearest_neighbors_through_noise():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400)
    x = rng.normal(size=(400, 300))
    x[:, 0] += 4 * y
    classifier = KNeighborsClassifier(1)
    result = evaluate(x, y, n_components=[1, 100], scale=False, classifier=classifier, folds=8)
    assert (result.verdict.outcome, result.verdict.smallest_k) == ("helps", 1)


@pytest.mark.parametrize(
    ("gains", "outcome", "smallest"),
    [
        ([0.10, -0.06, 0.08, -0.05, 0.03], "no clear difference", 2),
        ([0.021, 0.019, 0.02, 0.022, 0.018], "helps", 2),
        ([-0.011, -0.009, -0.01, -0.012, -0.008], "hurts", None),
        ([-0.0002] * 5, "no clear difference", 2),
    ],
)
def test_the_verdict_compares_a_difference_with_its_margin(gains, outcome, smallest):
    baseline = np.array([0.80, 0.85, 0.78, 0.88, 0.82])
    results = [
        Candidate._from_folds(dict.fromkeys(METRICS["classify"], scores), k, 1.0, {}, "recall")
        for k, scores in [(2, baseline + gains), (None, baseline)]
    ]
    verdict = compute_verdict(results, "recall", 1 / 4, np.full(5, 0.5))
    assert (verdict.outcome, verdict.smallest_k) == (outcome, smallest)
    margin = 2.776445 * np.std(gains, ddof=1) * (1 / 5 + 1 / 4) ** 0.5
    assert verdict.margin == pytest.approx(margin, rel=1e-6, abs=1e-12)


def test_held_out_rows_change_nothing_but_their_own_score():
    x, y = make_dataset()
    first = evaluate(x, y, n_components=[3, 0.9], C=[1], n_jobs=1)
    changed = x.copy()
    changed[first.test_rows] = changed[first.test_rows] ** 3 + 1000
    second = evaluate(changed, y, n_components=[3, 0.9], C=[1], n_jobs=2)
    assert first.candidates == second.candidates and first.test != second.test
    assert_array_equal(first.pipeline.predict_proba(x), second.pipeline.predict_proba(x))


def test_the_hold_out_is_stratified_and_scored_as_scikit_learn_does():
    x, y = make_dataset()
    result = evaluate(x, y, n_components=4, C=1)
    x, y_true = x[result.test_rows], y[result.test_rows]
    assert len(y_true) == 80 and abs(y_true.sum() - 0.2 * y.sum()) < 1
    for name in METRICS["classify"]:
        expected = metrics.get_scorer(name)(result.pipeline, x, y_true)
        assert getattr(result.test, name) == pytest.approx(expected)
    expected = metrics.confusion_matrix(y_true, result.pipeline.predict(x))
    assert_array_equal(result.test.confusion_matrix, expected)


def test_the_fraud_study_as_the_docs_give_it(shared, capsys, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "evaluate.md").read_text("utf-8")
    line = re.search(r"^\$ longaxis (evaluate creditcard.*)", page.replace("\\\n", ""), re.M)[1]
    monkeypatch.chdir(shared / "fraud")
    assert main([*shlex.split(line), "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert [c["n_components"] for c in output["results"]] == [25, None]
    assert len(output["candidates"]) == 10 and output["test"]["n_samples"] == 3777
    for c in output["candidates"]:
        assert 0.896 <= c["recall"] <= 0.926 and 0.892 <= c["average_precision"] <= 0.919


def test_the_variance_of_the_fraud_table(shared):
    path = shared / "fraud" / "creditcard_subset.csv.gz"
    options = {"n_components": 25, "C": 1, "folds": 2, "test_size": 0, "resample": "none"}
    result = evaluate(path, "Class", ignore="Time", scale="Amount", **options)
    assert result.results[0].variance_kept == pytest.approx(0.98889, abs=5e-6)
    assert result.test is None and "Hold-out" not in str(result)
