"""`longaxis.evaluate` against `GridSearchCV`, for classification and for regression.

Run as `python -m benchmarks.evaluate`. LONGAXIS_DATA names the directory that holds
fraud/creditcard_subset.csv.gz. The exit status is 1 if a speedup or a tolerance is missed.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import Pipeline
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, make_classification, make_regression
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler

from longaxis import evaluate

C_GRID = [0.01, 0.1, 1, 10, 100]
MIN_SPEEDUP = 5
CLASSIFICATION_METRICS = ["recall", "precision", "average_precision", "roc_auc"]
REGRESSION_SCORERS = {"r2": "r2", "rmse": "neg_root_mean_squared_error"}


class Workload(NamedTuple):
    """Both implementations return scores of shape (candidates, metrics), on the same splits."""

    name: str
    run_longaxis: Callable[[], np.ndarray]
    run_grid_search: Callable[..., np.ndarray]
    """Takes `n_jobs`, and the `svd_solver` of scikit-learn's PCA."""
    tolerance: float
    """Absolute for scores up to 1, and relative above."""


def get_candidate_scores(data: Any, target: Any, metrics: Any, **options: Any) -> np.ndarray:
    """Run `longaxis.evaluate`, and return the mean scores of every candidate."""
    result = evaluate(data, target, C=C_GRID, progress=False, **options)
    return np.array([[candidate.scores[m] for m in metrics] for candidate in result.candidates])


def fit_search(search: GridSearchCV, x: np.ndarray, y: np.ndarray, strata: Any) -> np.ndarray:
    """Search on 80% of the rows, score the rest, and return the mean scores of every candidate."""
    train, test = train_test_split(
        np.arange(len(y)), test_size=0.2, stratify=strata, random_state=0
    )
    train.sort()
    search.fit(x[train], y[train]).score(x[test], y[test])
    return np.column_stack([search.cv_results_[f"mean_test_{name}"] for name in search.scoring])


def make_fraud_workload() -> Workload:
    """Classify the card transactions, or synthetic data of the same shape."""
    if directory := os.environ.get("LONGAXIS_DATA"):
        path = Path(directory, "fraud", "creditcard_subset.csv.gz")
        name, table = "card fraud", pl.read_csv(path, infer_schema_length=None).drop("Time")
    else:
        x, y = make_classification(18882, 29, n_informative=8, weights=[0.974], random_state=0)
        columns = [*(f"V{j}" for j in range(1, 29)), "Amount"]
        name, table = "synthetic fraud", pl.DataFrame(x, columns).with_columns(Class=y)
    ks = [10, 20, 25]

    def run_grid_search(n_jobs: int | None, svd_solver: str) -> np.ndarray:
        x, y = table.drop("Class").to_numpy(), table["Class"].to_numpy()
        steps = [
            ("scale", make_column_transformer((StandardScaler(), [-1]), remainder="passthrough")),
            ("pca", "passthrough"),
            ("smote", SMOTE(random_state=0)),
            ("model", LogisticRegression(max_iter=1000)),
        ]
        reducers = [*(PCA(k, svd_solver=svd_solver) for k in ks), "passthrough"]
        search = GridSearchCV(
            Pipeline(steps),
            [{"pca": [pca], "model__C": C_GRID} for pca in reducers],
            scoring=CLASSIFICATION_METRICS,
            refit="recall",
            cv=StratifiedKFold(8, shuffle=True, random_state=0),
            n_jobs=n_jobs,
        )
        return fit_search(search, x, y, y)

    options = {"n_components": ks, "scale": "Amount", "folds": 8, "metric": "recall"}
    run_longaxis = partial(get_candidate_scores, table, "Class", CLASSIFICATION_METRICS, **options)
    return Workload(f"classify {name}", run_longaxis, run_grid_search, 0.01)


def make_regression_workload(name: str, x: np.ndarray, y: np.ndarray, ks: list[int]) -> Workload:
    """Ridge regression on `ks` components and on all the features."""

    def run_grid_search(n_jobs: int | None, svd_solver: str) -> np.ndarray:
        reducers = [*(PCA(k, svd_solver=svd_solver) for k in ks), "passthrough"]
        search = GridSearchCV(
            Pipeline([("scale", StandardScaler()), ("pca", "passthrough"), ("model", Ridge())]),
            [{"pca": [pca], "model__alpha": [1 / c for c in C_GRID]} for pca in reducers],
            scoring=REGRESSION_SCORERS,
            refit="r2",
            cv=KFold(5, shuffle=True, random_state=0),
            n_jobs=n_jobs,
        )
        return fit_search(search, x, y, None) * [1, -1]

    options = {"task": "regress", "n_components": ks, "metric": "r2"}
    run_longaxis = partial(get_candidate_scores, x, y, REGRESSION_SCORERS, **options)
    return Workload(
        f"regress {name} {len(x):,} x {x.shape[1]:,}", run_longaxis, run_grid_search, 1e-6
    )


def make_regression_workloads() -> list[Workload]:
    """Return a small, a tall and a wide regression."""
    tall, wide = (
        make_regression(*shape, effective_rank=10, noise=0.1, random_state=0)
        for shape in [(20_000, 100), (300, 1_000)]
    )
    return [
        make_regression_workload("diabetes", *load_diabetes(return_X_y=True), list(range(1, 10))),
        make_regression_workload("synthetic", *tall, [1, 2, 5, 10, 20, 50]),
        make_regression_workload("synthetic", *wide, [1, 2, 5, 10, 20, 50]),
    ]


def measure_time(function: Callable[..., np.ndarray], *arguments: Any) -> float:
    """Return the duration of one call, in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> int:
    """Compare every score with an exact grid search, then time one call of each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=["classify", "regress"], help="(default: both)")
    parser.add_argument("--parallel", action="store_true", help="also time n_jobs=-1")
    args = parser.parse_args()
    workloads = [] if args.task == "regress" else [make_fraud_workload()]
    workloads += [] if args.task == "classify" else make_regression_workloads()
    has_failed = False
    for name, run_longaxis, run_grid_search, tolerance in workloads:
        # scikit-learn's default solver is randomized on wide data, so it is only timed.
        actual, expected = run_longaxis(), run_grid_search(None, "full")
        error = (np.abs(actual - expected) / np.maximum(np.abs(expected), 1)).max()
        seconds = measure_time(run_longaxis)
        print(f"{name}: {len(actual)} candidates, largest score difference {error:.1e}")
        print(f"  {'longaxis.evaluate':<28}{seconds:7.2f} s")
        for n_jobs in [None, -1][: 1 + args.parallel]:
            peer_seconds = measure_time(run_grid_search, n_jobs, "auto")
            label = f"GridSearchCV(n_jobs={n_jobs})"
            print(f"  {label:<28}{peer_seconds:7.2f} s  {peer_seconds / seconds:5.1f}x")
            has_failed |= n_jobs is None and peer_seconds < MIN_SPEEDUP * seconds
        has_failed |= error > tolerance
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
