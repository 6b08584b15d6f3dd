"""The chart of the cross-validated metric against the number of components."""

from collections.abc import Sequence

from longaxis._evaluation import _
from longaxis._evaluation.metrics import get_metric_label
from longaxis._evaluation.scores import Candidate
from longaxis._evaluation.verdict import OUTCOME_TITLES, Verdict
from longaxis._report.chart import (
    BLUE,
    RED,
    Chart,
    encode_category,
    encode_color,
    encode_number,
    make_layer,
    make_title,
)


def plot_scores(results: Sequence[Candidate], metric: str, verdict: Verdict) -> Chart:
    """Plot a point with an error bar for each k, over a band for no PCA."""
    pca_label, baseline_label = _("PCA"), _("no PCA")
    *reduced, baseline = (
        {
            "series": pca_label if candidate.n_components else baseline_label,
            "k": candidate.n_components,
            "label": f"{candidate.n_components}|{candidate.variance_kept:.1%}",
            "mean": candidate.scores[metric],
            "low": candidate.scores[metric] - candidate.standard_error,
            "high": candidate.scores[metric] + candidate.standard_error,
        }
        for candidate in results
    )
    x = encode_category(
        "label",
        title=_("components, and their cumulative variance ratio"),
        axis={"labelAngle": 0, "labelExpr": "split(datum.label, '|')"},
    )
    scale = {"zero": False, "nice": False, "padding": 12}
    y = encode_number("mean", title=get_metric_label(metric), scale=scale)
    interval = {"y": y | {"field": "low"}, "y2": {"field": "high"}}
    tooltip = [encode_number("k"), encode_number("mean", format=",.5~r")]
    layers = [
        make_layer({"type": "rect", "opacity": 0.12}, [baseline], **interval),
        make_layer({"type": "rule", "strokeDash": [6, 4], "strokeWidth": 1.5}, [baseline], y=y),
        make_layer({"type": "line", "strokeWidth": 2}, reduced, x=x, y=y),
        make_layer({"type": "rule", "strokeWidth": 1.5}, reduced, x=x, **interval),
        make_layer(
            {"type": "circle", "size": 70, "opacity": 1}, reduced, x=x, y=y, tooltip=tooltip
        ),
    ]
    k = verdict.smallest_k
    title = make_title(
        _(OUTCOME_TITLES[verdict.outcome]),
        _("Cross-validated mean ± one standard error."),
        _("The smallest k as good as the best is {k}.", k=k) if k else "",
    )
    return Chart(
        {
            "title": title,
            "width": max(480, 46 * len(reduced)),
            "height": 300,
            "encoding": {"color": encode_color("series", {pca_label: BLUE, baseline_label: RED})},
            "layer": layers,
        }
    )
