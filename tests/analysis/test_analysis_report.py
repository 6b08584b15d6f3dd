"""The report in headless Chromium, and its charts as files."""

import html
import json
import os
import re
import shutil
import subprocess
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from fixtures.reference import load_table
from numpy.testing import assert_allclose
from scipy import stats
from stores import OUTLIERS, make_factor_table, make_stores

from longaxis import analyze

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr --window-size=1000,800 "
    "--virtual-time-budget=20000 --dump-dom"
)
MARKUP = "</script><img src=x onerror=alert(1)>"
# Describes the charts before and after selecting the last view and color, and hovers over a row.
PROBE = """<script type="module">
const sleep = () => new Promise((resolve) => setTimeout(resolve, 50));
const findAll = (selector, root = document) => [...root.querySelectorAll(selector)];
async function describeFigures() {
  while (!document.body.dataset.rendered) await sleep();
  return Object.fromEntries(findAll("figure").map((figure) => [figure.id, {
    text: findAll("text", figure).map((text) => text.textContent),
    marks: findAll(".role-mark > *", figure).length,
    labels: findAll(".mark-text.role-mark text:not([stroke])", figure).map((text) => {
      // The font's line box exceeds its glyphs by an amount that depends on the installed fonts.
      const box = text.getBoundingClientRect(), middle = (box.top + box.bottom) / 2;
      return [box.left, middle - 6, box.right, middle + 6];
    }),
  }]));
}
const first = await describeFigures();
let last;
for (const name of ["view", "color"]) {
  const [control] = document.getElementsByName(name);
  control.selectedIndex = control.length - 1;
  control.dispatchEvent(new Event("change"));
  last = await describeFigures();
}
const hovered = findAll("#map .mark-symbol.role-mark")[0].lastChild;
for (const kind of ["pointermove", "mousemove"])
  hovered.dispatchEvent(new MouseEvent(kind, { bubbles: true }));
await sleep();
document.body.dataset.probe = JSON.stringify({
  first, last,
  tooltip: document.getElementById("vg-tooltip-element")?.textContent,
  text: document.body.innerText,
  images: findAll("img").length,
  requests: performance.getEntriesByType("resource").map((entry) => entry.name),
});
</script></body>"""


def probe_report(analysis, directory):
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH")
    page = analysis.save(directory)["report"]
    start, _, end = page.read_text("utf-8").rpartition("</body>")
    page.write_text(start + PROBE + end, "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    words = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={directory / 'profile'}"]
    run = subprocess.run(
        [*words, page.as_uri()], capture_output=True, encoding="utf-8", timeout=120
    )
    # The page's policy forbids every request, so an attempt would be a console message too.
    assert [line for line in run.stderr.splitlines() if "CONSOLE" in line] == []
    probe = json.loads(html.unescape(re.search(r'<body[^>]* data-probe="([^"]*)"', run.stdout)[1]))
    assert probe["requests"] == []
    return probe


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    names = {"area": MARKUP, "staff": "员工人数", "sales": "a.b[0]\\\"'", "region": "<b>'\\\""}
    table = make_stores().replace({"00088": MARKUP, "north": "</svg>{{ 1 }}", "west": "__proto__"})
    analysis = analyze(table.rename(columns=names), rotate="promax")
    return probe_report(analysis, tmp_path_factory.mktemp("report"))


def test_every_chart_is_drawn(probe):
    marks = {name: chart["marks"] for name, chart in probe["first"].items()}
    assert min(marks.pop(name) for name in ("map", "biplot", "distances")) >= 120
    assert set(marks) == {"scree", "circle"}
    assert min(marks.values()) >= 14
    assert {"00018", "00053"} <= set(probe["first"]["map"]["text"])


def test_names_stay_text(probe):
    assert probe["images"] == 0
    assert MARKUP in probe["text"] and "</svg>{{ 1 }}" in probe["text"]
    assert {"员工人数", "a.b[0]\\\"'"} <= set(probe["first"]["circle"]["text"])
    assert {"</svg>{{ 1 }}", "__proto__"} <= set(probe["first"]["map"]["text"])


def test_axes_and_colors_can_be_selected_and_rows_hovered(probe):
    for name in ("circle", "map", "biplot"):
        titles = [text[:3] for text in probe["last"][name]["text"] if text.startswith("RC")]
        assert titles == ["RC2", "RC3"]
    assert "margin" in probe["last"]["map"]["text"]
    assert any(name in probe["tooltip"] for name in [*OUTLIERS, MARKUP])


@pytest.mark.parametrize("pair", ["first", "last"])
@pytest.mark.parametrize("chart", ["circle", "biplot"])
def test_labels_of_correlated_columns_do_not_collide(probe, pair, chart):
    boxes = probe[pair][chart]["labels"]
    assert len(boxes) == 9
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_a_large_table_is_sampled_but_keeps_its_outliers(tmp_path):
    generator = np.random.default_rng(0)
    table = generator.normal(size=(30_000, 6)) @ generator.normal(size=(6, 8))
    analysis = analyze(table + generator.normal(size=table.shape), 6)
    page = analysis.save(tmp_path)["report"]
    assert page.stat().st_size < 5e6
    drawn = {row["row"] for row in analysis.score_map().spec["datasets"]["rows"]}
    assert drawn >= set(analysis.outliers["row"]) and len(drawn) < 5000


@pytest.mark.parametrize("name", ["score_map", "biplot", "correlation_circle"])
def test_maps_have_equal_axes(name):
    spec = getattr(analyze(make_stores(), 3), name)(1, 3).spec
    x, y = (np.ptp(spec["layer"][0]["encoding"][axis]["scale"]["domain"]) for axis in "xy")
    assert x / spec["width"] == pytest.approx(y / spec["height"])


def test_charts_save_as_images_and_are_valid_vega_lite(tmp_path):
    pytest.importorskip("altair")
    analysis = analyze(make_stores(), rotate="varimax")
    charts = [
        analysis.scree_plot(),
        analysis.correlation_plot(),
        analysis.rotation_plot(),
        analysis.correlation_circle(),
    ]
    for chart in [
        *charts,
        analysis.score_map(),
        analysis.biplot(),
        analysis.outlier_plot(),
        analysis.time_plot(),
        analysis.loading_plot(),
        analysis.category_map(),
        analysis.score_map(color="sales", rotated=True),
    ]:
        assert chart.to_altair().to_dict()
    analysis.score_map().save(tmp_path / "map.svg")
    analysis.scree_plot().save(tmp_path / "scree.png")
    assert "00088" in (tmp_path / "map.svg").read_text("utf-8")
    assert (tmp_path / "scree.png").read_bytes().startswith(b"\x89PNG")


def to_frame(layer):
    return pd.DataFrame(layer["data"]["values"])


@pytest.mark.parametrize("axes", [(1, 2), (3, 4)])
def test_each_map_label_has_a_leader_line_to_its_point(axes):
    analysis = analyze(load_table("decathlon").iloc[:, :10], 4)
    spec = analysis.score_map(*axes).spec
    leaders, labels = map(to_frame, spec["layer"][-2:])
    assert sorted(labels["text"]) == sorted(analysis.scores.index)
    points = analysis.scores.loc[labels["text"]].iloc[:, np.subtract(axes, 1)]
    assert_allclose(leaders[["x", "y"]], points, atol=1e-4)
    pixels_per_unit = spec["height"] / np.ptp(spec["layer"][0]["encoding"]["y"]["scale"]["domain"])
    assert (leaders["y2"] - labels["y"]).abs().max() * pixels_per_unit < 7


def test_ellipses_follow_hotellings_t2():
    table = load_table("penguins")
    analysis = analyze(table)
    ellipses = pd.DataFrame(analysis.score_map().spec["datasets"]["ellipses"])
    scores = analysis.scores[table["species"] == "Adelie"].dropna()
    n, adelie = len(scores), ellipses[ellipses["color"] == ellipses["color"][0]]
    t2_limit = 2 * (n - 1) / (n - 2) * stats.f.ppf(0.95, 2, n - 2)
    for kind, factor in (("mean", 1 / n), ("row", 1 + 1 / n)):
        offsets = adelie[adelie["kind"] == kind][["x", "y"]].to_numpy() - scores.mean().to_numpy()
        t2 = np.vecdot(offsets @ np.linalg.inv(factor * scores.cov()), offsets)
        assert_allclose(t2, t2_limit, rtol=1e-3)


def test_any_column_colors_a_map_of_rotated_scores():
    table = make_stores()
    analysis = analyze(table, rotate="varimax")
    rows = pd.DataFrame(analysis.score_map(color="margin", rotated=True).spec["datasets"]["rows"])
    rows = rows.sort_values("row")
    assert_allclose(rows["c0"], table["margin"], rtol=1e-5)
    assert_allclose(rows[["RC1", "RC2"]], analysis.rotated_scores[["RC1", "RC2"]], atol=1e-4)


@pytest.mark.parametrize(
    ("names", "is_ordered"),
    [
        (["3M", "6M", "1Y", "2Y", "5Y", "10Y"], True),
        ([f"{1700 - 50 * j} nm" for j in range(6)], True),
        ([f"Q{j + 1}" for j in range(6)], False),
        (["100m", "400m", "110m", "1500m", "200m", "800m"], False),
    ],
)
def test_ordered_columns_keep_their_order_in_a_line_plot(names, is_ordered):
    analysis = analyze(make_factor_table(80, 6, 2).set_axis(names, axis=1))
    layer = analysis.correlation_plot().spec["layer"][-1]
    assert ("data" in layer) == is_ordered
    if is_ordered:
        assert to_frame(layer)["column"].tolist() == 2 * names
        assert_allclose(to_frame(layer)["y"], analysis.correlations.T.stack(), atol=1e-5)


def test_dated_rows_get_scores_over_time(tmp_path):
    dates = pd.date_range("2024-01-01", periods=60, freq="7h")
    analysis = analyze(make_factor_table(60, 4).assign(time=dates)[::-1])
    panel = to_frame(analysis.time_plot().spec["vconcat"][0])
    assert pd.to_datetime(panel["x"], unit="ms").tolist() == dates.tolist()
    assert_allclose(panel["y"], analysis.scores["PC1"][::-1], atol=1e-9)
    assert '<figure id="time">' in analysis.save(tmp_path)["report"].read_text("utf-8")
