"""longaxis monitor."""

import json
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli_helpers import FRAME, NAMES, X

import longaxis


@pytest.fixture(autouse=True)
def model(run_cli):
    run_cli("fit data.csv -k 2 -o m.npz")


def test_a_fault_that_spans_shards_is_one_run_and_exits_3(run_cli):
    assert run_cli("monitor m.npz parts --alpha 1e-9 --json").json["n_alarms"] == 0
    fault = (np.arange(300) >= 90) & (np.arange(300) < 120)
    for i, part in enumerate(
        FRAME.with_columns(pl.col("depth") + pl.Series(30 * fault)).iter_slices(100)
    ):
        part.write_csv(f"parts/part-{i}.csv")
    result = run_cli("monitor m.npz parts --alpha 1e-9 -o rows.parquet --json", status=3).json
    assert (result["n_samples"], result["n_alarms"]) == (300, 30)
    assert result["runs"] == [{"first": 91, "last": 120, "leading": ["depth"]}]
    rows = pl.read_parquet("rows.parquet")
    assert rows.columns == ["id", "note", "T2", "Q", "alarm", "leading"]
    assert rows["id"].equals(FRAME["id"])
    np.testing.assert_array_equal(rows["alarm"], fault)
    assert (
        "rows 91-120  30 rows  depth" in run_cli("monitor m.npz parts --alpha 1e-9", status=3).out
    )


def test_the_chart_of_a_long_file_is_downsampled_and_keeps_the_fault(run_cli):
    x = np.tile(X, (200, 1))
    x[30_000:30_100] += 50
    np.save("long.npy", x)
    run_cli("monitor m.npz long.npy --chart chart.svg", status=3)
    assert "alarms in 60,000 rows" in Path("chart.svg").read_text("utf-8")
    points = longaxis.load("m.npz").monitor(x).chart().spec["vconcat"][1]["data"]["values"]
    assert len(points) <= 2000
    assert [p["row"] for p in points if p["red"]] == [29_985, 30_017, 30_049, 30_081]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.npz data.csv --alpha 5", "--alpha is 5"),
        ("m.npz data.csv -o rows.csv --chart chart.gif", ".png"),
        ("m.npz data.csv -o - --json", "share stdout"),
        ("plain.npz data.csv", "longaxis fit or longaxis analyze"),
        ("data.csv m.npz", "not a longaxis model"),
    ],
)
def test_an_error_is_refused_before_any_work(run_cli, line, message):
    longaxis.PCA(2).fit(X).save("plain.npz")
    assert message in run_cli(f"monitor {line}", status=2).err
    assert not Path("rows.csv").exists()


@pytest.mark.parametrize(
    ("name", "low", "high"), [("d00_te", 0, 0.025), ("d01_te", 0.99, 1), ("d04_te", 0.95, 1)]
)
def test_tennessee_eastman(run_cli, shared, name, low, high):
    r = json.loads((shared / "reference/tep_monitoring.json").read_text())["result"][name]
    run_cli("fit --scale -k 11 -o tep.npz", shared / "classic/tep_d00.csv.gz")
    run_cli("monitor -o rows.csv tep.npz", shared / f"classic/tep_{name}.csv.gz", status=3)
    rows = pl.read_csv("rows.csv")
    for statistic in ("T2", "Q"):
        np.testing.assert_allclose(rows[statistic], r[statistic], rtol=1e-8)
    assert low <= rows["alarm"][160:].mean() <= high


@pytest.mark.parametrize("flags", ["", "-k 11"])
def test_tennessee_eastman_fault_4_is_the_cooling_water_valve(run_cli, shared, flags):
    training, faulty = (shared / f"classic/tep_{name}.csv.gz" for name in ("d00", "d04_te"))
    run_cli(f"fit --scale {flags} -o tep.npz", training)
    result = run_cli("monitor tep.npz", faulty, status=3)
    assert "A fault began at row 161 " in result.out and "units" not in result.err
    normal = run_cli("monitor tep.npz", shared / "classic/tep_d00_te.csv.gz", status=3)
    assert "A fault began" not in normal.out or "may also be a fluctuation" in normal.out
    top = run_cli("monitor --json tep.npz", faulty, status=3).json["contributions"][0]
    before, after = pl.read_csv(training)["XMV10"], pl.read_csv(faulty)["XMV10"][160:]
    shift = (after.mean() - before.mean()) / before.std()
    assert top["column"] == "XMV10"
    assert top["standardized_deviation"] == pytest.approx(shift, rel=0.1)


def write_timed_fault():
    times = pl.datetime_range(datetime(2024, 1, 1), datetime(2024, 1, 1, 4, 59), "1m", eager=True)
    shift = pl.Series(-30.0 * (np.arange(300) >= 120))
    FRAME.select(NAMES).with_columns(
        pl.col("depth") + shift, time=times.dt.strftime("%F %R")
    ).write_csv("new.csv")


def test_the_onset_has_its_timestamp_and_the_fault_its_sign(run_cli):
    write_timed_fault()
    result = run_cli("monitor m.npz new.csv", status=3)
    assert "A fault began at 2024-01-01 02:00, in row 121" in result.out
    assert "units" not in result.err
    (fault,) = run_cli("monitor m.npz new.csv -o rows.parquet --json", status=3).json["faults"]
    assert (fault["first"], fault["last"], fault["time"]) == (121, 300, "2024-01-01 02:00")
    leading = [(c["column"], c["deviation"]) for c in fault["contributions"] if c["leading"]]
    assert leading == [("depth", pytest.approx(-30, abs=0.3))]


def test_chinese_summary_and_chart(run_cli):
    write_timed_fault()
    result = run_cli("monitor m.npz new.csv --lang zh --chart chart.svg", status=3)
    assert "故障始于 2024-01-01 02:00（第 121 行）" in result.out
    words = set(re.findall("[a-z]{2,}", result.out + result.err))
    assert words <= {*NAMES, "chart", "svg", "new", "csv"}
    assert "控制限" in Path("chart.svg").read_text("utf-8")


def test_rows_without_values_are_unscored_and_exit_3(run_cli):
    is_alive = pl.int_range(300) < 10
    cells = pl.when(is_alive).then(pl.col(NAMES).cast(str)).otherwise(pl.lit("Bad")).name.keep()
    FRAME.with_columns(cells).write_csv("new.csv")
    result = run_cli("monitor m.npz new.csv --alpha 1e-9 -o rows.csv --json", status=3).json
    assert (result["n_samples"], result["n_unscored"], result["n_alarms"]) == (300, 290, 0)
    assert pl.read_csv("rows.csv").select("T2", "Q", "alarm").null_count().row(0) == (290,) * 3
    assert "rows 11-300" in run_cli("monitor m.npz new.csv --chart chart.svg", status=3).out
