"""Markdown tables and the chart of speedups."""

import statistics
import sys

LIMIT_COLUMNS = {"syrk_seconds": "Time / syrk limit", "memory_seconds": "Time / memory limit"}
# In these tables the other contenders are not peers.
RATIO_TITLES = {
    "threads": "Speedup over 1 thread",
    "sizes": "Growth in time",
    "shards": "Fraction of the rate",
}


def format_seconds(seconds):
    unit, factor = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3)
    unit, factor = ("µs", 1e6) if seconds < 0.9995e-3 else (unit, factor)
    return f"{seconds * factor:.3g} {unit}"


def format_ratio(ratio):
    return "" if ratio is None else f"{ratio:.{2 if ratio < 1 else 1}f}×"


def format_result(result):
    if result is None:
        return ""
    error = "" if result["error"] is None else f" ({result['error']:.0e})"
    detail = f"; {result['detail']}" if result["detail"] else ""
    return format_seconds(result["seconds"]) + error + detail


def compute_speedup(row):
    """Return the time of the fastest other contender over the subject's, or None."""
    times = {name: result["seconds"] for name, result in row["results"].items()}
    subject_seconds = times.pop(row["subject"])
    if not times:
        return None
    return times.get("1 thread", min(times.values())) / subject_seconds


def print_progress(row):
    cells = [f"{name} {format_result(result)}" for name, result in row["results"].items()]
    speedup = format_ratio(compute_speedup(row))
    print(f"{speedup:>7} {row['job']}: {', '.join(cells)}", file=sys.stderr, flush=True)


def format_markdown(run):
    sections = [run["machine"], *run["notes"]]
    for table in dict.fromkeys(row["table"] for row in run["rows"]):
        rows = [row for row in run["rows"] if row["table"] == table]
        sections += [f"## {table}", format_table(rows, RATIO_TITLES.get(table, "Speedup"))]
        if speedups := list(filter(None, map(compute_speedup, rows))):
            sections.append(
                f"Geometric mean of {len(speedups)}: {statistics.geometric_mean(speedups):.2f}×. "
                f"Minimum: {min(speedups):.2f}×."
            )
    return "\n\n".join(sections)


def format_table(rows, ratio_title):
    contenders = list(dict.fromkeys(name for row in rows for name in row["results"]))
    limits = [key for key in LIMIT_COLUMNS if any(row[key] for row in rows)]
    header = ["Job", *contenders, ratio_title, *map(LIMIT_COLUMNS.get, limits)]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        seconds = row["results"][row["subject"]]["seconds"]
        results = [format_result(row["results"].get(name)) for name in contenders]
        ratios = [compute_speedup(row), *(seconds / row[k] if row[k] else None for k in limits)]
        lines.append([row["job"], *results, *map(format_ratio, ratios)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def make_panel(table, speedups):
    """Return the Vega-Lite specification of one table's bars."""
    values = [
        {"job": job, "speedup": speedup, "label": format_ratio(speedup)}
        for job, speedup in sorted(speedups.items(), key=lambda item: -item[1])
    ]
    x_title = "Speedup over the fastest peer (dashed line: equal speed)"
    y_axis = {"labelLimit": 400, "labelPadding": 6, "ticks": False, "title": None}
    encoding = {
        "x": {"field": "speedup", "type": "quantitative", "title": x_title},
        "y": {"field": "job", "type": "nominal", "sort": None, "axis": y_axis},
    }
    mean = format_ratio(statistics.geometric_mean(speedups.values()))
    return {
        "title": f"{table.capitalize()} jobs: {mean} in geometric mean",
        "width": 420,
        "height": {"step": 17},
        "data": {"values": values},
        "layer": [
            {"mark": {"type": "bar", "color": "#56B4E9"}, "encoding": encoding},
            {
                "data": {"values": [{}]},
                "mark": {"type": "rule", "strokeDash": [4, 3]},
                "encoding": {"x": {"datum": 1}},
            },
            {
                "mark": {"type": "text", "align": "left", "dx": 4},
                "encoding": encoding | {"text": {"field": "label"}},
            },
        ],
    }


def save_chart(rows, path):
    """Draw one panel of bars per table, as SVG or PNG."""
    import vl_convert

    speedups = {}
    for row in rows:
        if speedup := compute_speedup(row):
            speedups.setdefault(row["table"], {})[row["job"]] = speedup
    specification = {
        "vconcat": [make_panel(*item) for item in speedups.items()],
        "resolve": {"scale": {"x": "shared"}},
        "config": {"axis": {"grid": False}, "view": {"stroke": None}},
    }
    if path.suffix == ".svg":
        path.write_text(vl_convert.vegalite_to_svg(specification), "utf-8")
    else:
        path.write_bytes(vl_convert.vegalite_to_png(specification, scale=1.6))
