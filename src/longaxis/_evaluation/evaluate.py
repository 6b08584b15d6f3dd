"""`longaxis.evaluate`: read, split, cross-validate, compare, refit, and score the hold-out."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, Unpack

import numpy as np
from sklearn.base import BaseEstimator, clone

from longaxis._core.options import is_integer
from longaxis._evaluation.dataset import (
    Dataset,
    Task,
    get_min_class_size,
    read_dataset,
    select_positive_class,
)
from longaxis._evaluation.metrics import (
    METRICS,
    Metric,
    compute_regression_metrics,
    select_default_metric,
)
from longaxis._evaluation.pipeline import (
    PipelineSpec,
    make_parameter_grid,
    make_sampler,
    prepare_estimator,
    resolve_scaled_columns,
    select_component_counts,
)
from longaxis._evaluation.result import Evaluation
from longaxis._evaluation.scaler import ColumnScaler
from longaxis._evaluation.scores import Candidate, score_hold_out, select_best
from longaxis._evaluation.search import GridSearch, deduplicate_warnings
from longaxis._evaluation.splits import Fold, FoldSpec, Splits, split_dataset
from longaxis._evaluation.verdict import compute_verdict
from longaxis._io.options import ReadKeywords, make_read_options
from longaxis._report.messages import Language, use_language, validate_language
from longaxis.exceptions import InputError, Option, OptionError


def evaluate(
    data: object,
    target: object,
    *,
    task: Task | None = None,
    n_components: float | Sequence[float] | None = None,
    C: float | Sequence[float] | None = None,
    scale: bool | str | Sequence[str] = True,
    metric: Metric | None = None,
    positive: object = None,
    resample: Literal["smote", "weights", "none"] | None = None,
    folds: FoldSpec = 5,
    groups: object = None,
    test_size: float = 0.2,
    seed: int = 0,
    classifier: BaseEstimator | None = None,
    regressor: BaseEstimator | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    missing: Literal["raise", "drop"] = "raise",
    n_jobs: int | None = None,
    progress: bool = True,
    lang: Language = "en",
    **read_options: Unpack[ReadKeywords],
) -> Evaluation:
    """Measure whether PCA helps a classifier or a regressor, and how few components suffice.

    Scaling, PCA and SMOTE are fitted inside each training fold. No PCA is always a candidate.

    Parameters
    ----------
    data : path, DataFrame, dict of columns or array-like of shape (n_samples, n_features)
    target : str or array-like of shape (n_samples,)
        A column name, or the class or value of each row.
    task : {"classify", "regress"}, optional
        By default regression if `regressor` is given, if the target has fractional values, or if
        it is numeric and most of its values are too rare to be classes.
    n_components : number or sequence of numbers, optional
        The k to try. A number below 1 is a fraction of the variance. By default 1, 2, 3, 5, 10
        and so on, and 0.99.
    C : float or sequence of float, optional
        The inverse penalty strengths to try. By default 0.01, 0.1, 1, 10 and 100. Ridge
        regression uses ``alpha = 1 / C``.
    scale : bool, str or sequence of str, default=True
        The columns to standardize.
    metric : str, optional
        What selects the best candidate. For classification "average_precision" (default),
        "recall", "precision", "roc_auc", "f1", "accuracy" or "balanced_accuracy". For regression
        "r2" (default) or "rmse" (default if the folds average under 10 rows).
    positive : label, optional
        The class that the metrics describe. Of two classes, by default 1, True or "yes" against
        its opposite, or else the rarer. With more classes, metrics are macro averages.
    resample : {"smote", "weights", "none"}, optional
        How classes are balanced. By default SMOTE for classification.
    folds : int, scikit-learn splitter or pairs of row indices, default=5
    groups : str or array-like of shape (n_samples,), optional
        The rows of one group stay in one split. They are passed to the splitter.
    test_size : float, default=0.2
        The fraction of rows to hold out, or 0.
    seed : int, default=0
    classifier, regressor : scikit-learn estimator, optional
        By default L2 logistic regression, or ridge regression.
    grid : dict, optional
        Values to try for the estimator's parameters, as in `GridSearchCV`.
    missing : {"raise", "drop"}, default="raise"
        Reject missing values, or drop the rows that have them.
    n_jobs : int, optional
        How many folds run at once. By default one per core.
    progress : bool, default=True
        Show a progress bar, if standard error is a terminal.
    lang : {"en", "zh"}, default="en"
        The language of the text and the chart.
    **read_options
        Options of the table reader, such as `ignore`, `sheet` and `separator`.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> import longaxis
    >>> from sklearn.datasets import load_diabetes
    >>> result = longaxis.evaluate(*load_diabetes(return_X_y=True))
    >>> result.task, result.verdict.outcome
    ('regress', 'no clear difference')
    """
    lang = validate_language(lang)
    _validate_options(task, metric, resample, folds, test_size, seed, n_jobs)
    task = task or ("regress" if regressor is not None else None)
    options = make_read_options(read_options)
    min_class_size = get_min_class_size(folds if isinstance(folds, int) else 2, test_size)
    with use_language(lang):
        dataset = read_dataset(data, target, groups, options, missing, task, min_class_size)
    task = dataset.task
    _check_task_options(task, metric, resample, positive, classifier, regressor)
    resample = resample or ("smote" if task == "classify" else "none")
    positive_index = select_positive_class(dataset, positive)
    splits = split_dataset(dataset, folds, test_size, seed)
    _check_folds_can_be_scored(dataset, splits.folds, positive_index)
    mean_fold_size = float(np.mean([len(validation) for _, validation in splits.folds]))
    metric_name = metric or select_default_metric(task, mean_fold_size)

    requested = classifier if task == "classify" else regressor
    estimator = prepare_estimator(requested, task, resample, seed)
    parameter_grid = make_parameter_grid(estimator, requested is None, C, grid)
    scaled = resolve_scaled_columns(dataset.features, scale)
    # These would reject a new table that lacks one of their columns.
    read_options.pop("use", None)
    read_options.pop("ignore", None)
    spec = PipelineSpec(
        task=task,
        scaler=ColumnScaler(dataset.features, scaled, dataset.columns, read_options),
        sampler=make_sampler(dataset, splits.folds, seed) if resample == "smote" else None,
        estimator=estimator,
        parameter_grid=parameter_grid,
        is_builtin=requested is None and len(parameter_grid[0]) == 1,
        class_count=len(dataset.classes),
    )
    variance_by_k = select_component_counts(
        n_components,
        clone(spec.scaler).fit_transform(dataset.values[splits.train]),
        min(len(train) for train, _ in splits.folds),
    )

    with deduplicate_warnings():
        search = GridSearch(dataset, spec, list(variance_by_k), positive_index)
        scores = search.score_folds(splits.folds, n_jobs, progress)
        candidates = _make_candidates(scores, spec, variance_by_k, metric_name)
        results = [select_best(row, metric_name) for row in candidates]
        best = select_best(results, metric_name)
        pipeline = spec.make_pipeline(best.n_components, best.params)
        pipeline.fit(dataset.values[splits.train], dataset.get_labels(splits.train))
        x_test, y_test = dataset.values[splits.test], dataset.targets[splits.test]
        test = score_hold_out(pipeline, x_test, y_test, positive_index) if len(y_test) else None
    size_ratio = float(np.mean([len(b) / len(a) for a, b in splits.folds]))
    with use_language(lang):
        verdict = compute_verdict(results, metric_name, size_ratio, _score_chance(dataset, splits))
    return Evaluation(
        verdict=verdict,
        results=results,
        candidates=[candidate for row in candidates for candidate in row],
        best=best,
        test=test,
        pipeline=pipeline,
        task=task,
        metric=metric_name,
        resample=resample,
        classes=dataset.classes.tolist(),
        class_counts=np.bincount(dataset.targets).tolist() if task == "classify" else [],
        positive=None if positive_index is None else dataset.classes[positive_index].item(),
        features=dataset.features,
        scaled=scaled,
        train_rows=dataset.row_indices[splits.train],
        test_rows=dataset.row_indices[splits.test],
        left_out=dict(dataset.excluded),
        n_dropped=dataset.total_row_count - len(dataset.targets),
        mean_fold_size=mean_fold_size,
        n_copies=splits.duplicate_count,
        notes=dataset.notes,
        lang=lang,
    )


def _validate_options(
    task: object,
    metric: object,
    resample: object,
    folds: object,
    test_size: object,
    seed: object,
    n_jobs: object,
) -> None:
    def check_choice(name: str, value: object, choices: Collection[str]) -> None:
        is_valid = value is None or (isinstance(value, str) and value in choices)
        check_option(name, value, is_valid, f"one of {', '.join(choices)}")

    def check_option(name: str, value: object, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise OptionError(t"{Option(name, value)} is invalid.", f"Pass {expected}.")

    check_choice("task", task, METRICS)
    check_choice("metric", metric, METRICS["classify"] | METRICS["regress"])
    check_choice("resample", resample, ("smote", "weights", "none"))
    is_splitter = folds is not None and not np.isscalar(folds)
    check_option("folds", folds, is_splitter or is_integer(folds, 2), "an integer, 2 or more")
    is_fraction = isinstance(test_size, Real) and 0 <= float(test_size) < 1
    check_option("test_size", test_size, is_fraction, "a fraction such as 0.2, or 0 for none")
    check_option("seed", seed, is_integer(seed) and seed < 2**32, "an integer from 0 to 2**32 - 1")
    is_count = n_jobs in (None, -1) or is_integer(n_jobs, 1)
    check_option("n_jobs", n_jobs, is_count, "an integer, 1 or more")


def _check_task_options(
    task: Task,
    metric: str | None,
    resample: str | None,
    positive: object,
    classifier: object,
    regressor: object,
) -> None:
    """Reject an option that applies only to the other task."""
    if task == "classify":
        options, target_kind, other_task = {"regressor": regressor}, "classes", "regress"
    else:
        resample = None if resample == "none" else resample
        options = {"resample": resample, "positive": positive, "classifier": classifier}
        target_kind, other_task = "continuous", "classify"
    options["metric"] = None if metric in METRICS[task] else metric
    for name, value in options.items():
        if value is not None:
            raise OptionError(
                t"{Option(name, value)} does not apply to a target read as {target_kind}.",
                (
                    f"Use one of {', '.join(METRICS[task])}" if name == "metric" else "Omit it",
                    t", or pass {Option('task', other_task)}.",
                ),
            )


def _check_folds_can_be_scored(
    dataset: Dataset, folds: Sequence[Fold], positive_index: int | None
) -> None:
    distinct = (np.unique(dataset.targets[validation]) for _, validation in folds)
    if sum(len(y) > 1 and (positive_index is None or positive_index in y) for y in distinct) < 2:
        raise InputError(
            f"Fewer than 2 folds have enough different values of {dataset.target_name} to score.",
            t"Use larger folds or a stratified splitter, with {Option('folds')}.",
        )


def _make_candidates(
    scores: np.ndarray, spec: PipelineSpec, variance_by_k: Mapping[int, float], metric: str
) -> list[list[Candidate]]:
    """Return a row for each k and for no PCA, with a candidate for each parameter combination."""
    return [
        [
            Candidate._from_folds(
                dict(zip(METRICS[spec.task], scores[:, i, j].T, strict=True)),
                k,
                variance_kept,
                parameters,
                metric,
            )
            for j, parameters in enumerate(spec.parameter_grid)
        ]
        for i, (k, variance_kept) in enumerate([*variance_by_k.items(), (None, 1.0)])
    ]


def _score_chance(dataset: Dataset, splits: Splits) -> np.ndarray:
    """Return each fold's ROC AUC of guessing, or its RMSE of predicting the training mean."""
    if dataset.task == "classify":
        return np.full(len(splits.folds), 0.5)
    y = dataset.targets
    return np.array([compute_regression_metrics(y[b], y[a].mean())[1] for a, b in splits.folds])
