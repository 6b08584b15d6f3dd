"""Compare PCA with no PCA, allowing for the variation of the scores between folds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from longaxis._evaluation import _, ngettext
from longaxis._evaluation.metrics import get_format_spec, get_metric_label, get_metric_sign
from longaxis._evaluation.scores import Candidate, select_best
from longaxis._report.messages import N_, join_sentences
from longaxis.exceptions import Option

type Outcome = Literal["helps", "hurts", "no clear difference", "chance"]

CONFIDENCE_LEVEL = 0.95
# A smaller difference is a tie, however consistent it is. For RMSE, it is relative.
MIN_DIFFERENCE = 0.001
# Below this recall, metrics that depend on a decision threshold cannot compare candidates.
MIN_RECALL = 0.05
THRESHOLD_FREE_METRICS = ("average_precision", "roc_auc", "r2", "rmse")

OUTCOME_TITLES: dict[Outcome, str] = {
    "helps": N_("PCA helps"),
    "hurts": N_("PCA hurts"),
    "no clear difference": N_("PCA makes no clear difference"),
    "chance": N_("The model does not clearly beat chance"),
}


class Verdict(NamedTuple):
    """The conclusion of `longaxis.evaluate`. `str` returns its text.

    Attributes
    ----------
    outcome : {"helps", "hurts", "no clear difference", "chance"}
    difference : float
        The best score with PCA minus the best score without. For RMSE, negative is better.
    margin : float
        The half-width of the 95% confidence interval of `difference`.
    smallest_k : int or None
        The fewest components that score as well as the best candidate, if any do.
    text : str

    Examples
    --------
    >>> import longaxis
    >>> from sklearn.datasets import load_diabetes
    >>> longaxis.evaluate(*load_diabetes(return_X_y=True), n_components=1).verdict.outcome
    'hurts'
    """

    outcome: Outcome
    difference: float
    margin: float
    smallest_k: int | None
    text: str

    def __str__(self) -> str:
        return self.text


def compute_verdict(
    results: Sequence[Candidate], metric: str, size_ratio: float, chance_scores: np.ndarray
) -> Verdict:
    """Compare the best candidate of each k with no PCA, which is last in `results`.

    `size_ratio` is a fold's validation rows over its training rows. `chance_scores` is each fold's
    ROC AUC of guessing, or its RMSE of predicting the training mean.
    """
    *reduced, baseline = results
    best, leader = select_best(results, metric), select_best(reduced, metric)
    sign = get_metric_sign(metric)
    difference, margin = _compute_interval(
        leader.folds[metric] - baseline.folds[metric], size_ratio
    )
    # A metric with ties can select a poor candidate, so the baseline is tested too.
    if text := _describe_chance(baseline, chance_scores, size_ratio) and _describe_chance(
        best, chance_scores, size_ratio
    ):
        return Verdict("chance", difference, margin, None, text)
    min_difference = MIN_DIFFERENCE * (best.rmse if metric == "rmse" else 1)
    outcome: Outcome = "no clear difference"
    if abs(difference) > max(margin, min_difference):
        outcome = "helps" if sign * difference > 0 else "hurts"

    def is_tied_with_best(candidate: Candidate) -> bool:
        gaps = sign * (best.folds[metric] - candidate.folds[metric])
        gap, gap_margin = _compute_interval(gaps, size_ratio)
        return gap <= max(min_difference, min(gap_margin, best.standard_error))

    smallest = next(filter(is_tied_with_best, reduced), None)
    spec = get_format_spec(metric, best.scores[metric])
    comparison = ngettext(
        "{title}: {metric} is {score} with {count:,} component and {baseline} without PCA "
        "(difference {difference} ± {margin} at {level:.0%} confidence).",
        "{title}: {metric} is {score} with {count:,} components and {baseline} without PCA "
        "(difference {difference} ± {margin} at {level:.0%} confidence).",
        leader.n_components,
        title=_(OUTCOME_TITLES[outcome]),
        metric=get_metric_label(metric),
        score=format(leader.scores[metric], spec),
        baseline=format(baseline.scores[metric], spec),
        difference=format(difference, f"+z{spec}"),
        margin=format(margin, spec),
        level=CONFIDENCE_LEVEL,
    )
    caveat = ""
    if metric not in THRESHOLD_FREE_METRICS and (smallest or best).recall < MIN_RECALL:
        caveat = _(
            "But that candidate hardly ever predicts the positive class, so {metric} cannot "
            "compare them. Use {metric_option}, or {resample_option}.",
            metric=get_metric_label(metric),
            metric_option=Option("metric", "average_precision"),
            resample_option=Option("resample", "smote"),
        )
    text = join_sentences(comparison, _describe_smallest_k(smallest, outcome), caveat)
    return Verdict(outcome, difference, margin, smallest.n_components if smallest else None, text)


def _compute_interval(differences: np.ndarray, size_ratio: float) -> tuple[float, float]:
    """Return the mean and its margin, with Nadeau and Bengio's correction for overlapping folds."""
    values = differences[~np.isnan(differences)]
    standard_error = values.std(ddof=1) * np.sqrt(1 / len(values) + size_ratio)
    quantile = stdtrit(len(values) - 1, (1 + CONFIDENCE_LEVEL) / 2)
    return float(values.mean()), float(quantile * standard_error)


def _describe_chance(candidate: Candidate, chance_scores: np.ndarray, size_ratio: float) -> str:
    """Return the text of the "chance" verdict, or "" if `candidate` clearly beats chance."""
    metric = "rmse" if "rmse" in candidate.scores else "roc_auc"
    gains = get_metric_sign(metric) * (candidate.folds[metric] - chance_scores)
    gain, margin = _compute_interval(gains, size_ratio)
    if gain > margin:
        return ""
    spec = get_format_spec(metric, candidate.scores[metric])
    score, margin_text = format(candidate.scores[metric], spec), format(margin, spec)
    if metric == "roc_auc":
        return _(
            "No verdict on PCA: the best candidate does not clearly beat chance (ROC AUC "
            "{score} ± {margin}, where guessing gives 0.5).",
            score=score,
            margin=margin_text,
        )
    return _(
        "No verdict on PCA: the best candidate does not clearly beat chance (RMSE "
        "{score} ± {margin}, where predicting the mean gives {chance}).",
        score=score,
        margin=margin_text,
        chance=format(chance_scores.mean(), spec),
    )


def _describe_smallest_k(smallest: Candidate | None, outcome: Outcome) -> str:
    if smallest is not None:
        return _(
            "The smallest k as good as the best, given the variation between folds, is {k} "
            "({ratio:.1%} of the variance).",
            k=smallest.n_components,
            ratio=smallest.variance_kept,
        )
    if outcome == "hurts":
        return _("No k that was tried matches the best, so keep all the columns.")
    return _("Still, no k is within a standard error of the best, so keep all the columns.")
