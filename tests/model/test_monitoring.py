"""Contributions, limits for incomplete rows, and the summaries of a monitored stream."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import make_normal
from scipy.optimize import minimize_scalar

from longaxis import fit_model
from longaxis._model.history import RunTracker, Trace


def make_process(row_count, column_count, factor_count, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(factor_count, column_count))
    loadings = loadings if factor_count > 1 else np.ones((1, column_count))
    factors = rng.normal(size=(row_count, factor_count))
    return factors @ loadings + noise * rng.normal(size=(row_count, column_count)) + 10


@pytest.mark.parametrize(("d", "k"), [(6, 1), (6, 5), (6, 6), (80, 3), (6, 0)])
def test_contribution_is_the_fall_in_the_index_when_a_column_is_corrected(d, k):
    values = make_process(600, d, 3) * np.geomspace(1, 100, d)
    model, row = fit_model(values, k, scale=True), values[0].copy()
    row[2] -= 20 * values[:, 2].std()
    result = model.monitor(row)
    z = (row - values.mean(axis=0)) / values.std(axis=0, ddof=1)
    variances, vectors = (part[..., ::-1] for part in np.linalg.eigh(np.corrcoef(values.T)))

    def compute_index(correction, column):
        scores = (z - correction * np.eye(d)[column]) @ vectors
        t2, q = (scores[:k] ** 2 / variances[:k]).sum(), (scores[k:] ** 2).sum()
        return t2 / result.t2_limit + (q / result.q_limit if k < d else 0)

    assert result.leading(0) == ["x3"]
    for item in result.contributions:
        column = int(item.column[1:]) - 1
        optimum = minimize_scalar(compute_index, args=(column,))
        assert item.fraction == pytest.approx(1 - optimum.fun / compute_index(0, column), abs=1e-9)
        assert item.standardized_deviation == pytest.approx(optimum.x, abs=1e-4)


@pytest.mark.parametrize("column", range(4))
def test_faulty_column_is_identified_among_very_different_units(column):
    values = make_normal(0, 600, 4) * [1e8, 1, 1e-2, 2e-2]
    row = values[0] + 30 * np.eye(4)[column] * values.std(axis=0)
    assert fit_model(values, 2).monitor(row).leading(0) == [f"x{column + 1}"]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    ("d", "k", "missing_count"),
    [(4, 1, 2), (4, 1, 3), (4, 4, 2), (4, 0, 2), (12, 3, 2), (12, 3, 8), (12, 1, 6), (70, 3, 40)],
)
def test_incomplete_rows_keep_the_false_alarm_rate(d, k, missing_count, scale):
    values = make_process(20_000, d, 1 if d == 4 else 3) * np.linspace(1, 2, d)
    model, new = fit_model(values[:10_000], k, scale=scale), values[10_000:]
    ranks = np.random.default_rng(1).random(new.shape).argsort(axis=1)
    result = model.monitor(np.where(ranks < missing_count, np.nan, new), missing="impute")
    assert 0.003 < result.alarm.mean() < 0.018


def test_two_missing_columns_detect_as_well_as_a_model_of_the_other_two():
    training, new = np.split(make_process(20_000, 4, 1), 2)
    new[:, 0] += 3
    expected = fit_model(training[:, :2], 1).monitor(new[:, :2]).alarm.mean()
    new[:, 2:] = np.nan
    actual = fit_model(training, 1).monitor(new, missing="impute").alarm.mean()
    assert expected > 0.9
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_an_exact_identity_gives_incomplete_rows_no_false_alarms(dtype):
    values = make_normal(0, 4000, 3)
    values = np.column_stack([values, values.sum(axis=1), np.ones(4000)]).astype(dtype)
    model, new = fit_model(values[:2000], 3, missing="impute"), values[2000:]
    new[np.arange(2000), np.arange(2000) % 5] = np.nan
    assert model.monitor(new).alarm.mean() < 0.02
    assert model.monitor(new[4::5] + np.eye(5)[3]).alarm.all()


@pytest.mark.parametrize("batch_size", [2, 7, 300])
def test_a_fault_with_gaps_has_one_onset_in_any_batches(batch_size, tmp_path):
    values = make_process(600, 5, 1)
    model, new = fit_model(values, 1), np.tile(values.mean(axis=0), (300, 1))
    rows = [20, 100, 101, 103, 105, 106, 107, *range(110, 150), 160, 250]
    new[rows, 3] += 8
    for start in range(0, 300, batch_size):
        np.save(tmp_path / f"{start:03}.npy", new[start : start + batch_size])
    result = model.monitor(tmp_path)
    (fault,) = result.faults
    assert (fault.first, fault.last, fault.n_alarms) == (101, 150, 46)
    assert [(c.column, c.deviation) for c in fault.contributions if c.is_leading] == [
        ("x4", pytest.approx(8))
    ]
    assert [run.first for run in result.runs] == [21, 101, 104, 106, 111, 161, 251]


def test_in_control_rows_give_no_fault():
    training, new = np.split(make_process(30_000, 5, 1), [5000])
    assert fit_model(training, 1).monitor(new).faults == []


@pytest.mark.parametrize("kind", ["index", "pandas", "polars", "arrow"])
def test_onset_of_a_frame_has_its_timestamp(kind):
    frame = pd.DataFrame(make_process(400, 4, 1), columns=list("abcd"))
    model = fit_model(frame, 1)
    frame.loc[360:, "b"] += 10
    frame["time"] = pd.date_range("2024-01-01", periods=400, freq="min")
    data = {
        "index": frame.set_index("time"),
        "pandas": frame,
        "polars": pl.from_pandas(frame),
        "arrow": pl.from_pandas(frame).to_arrow(),
    }[kind]
    assert [fault.time for fault in model.monitor(data, 1e-6).faults] == ["2024-01-01 06:00:00"]


@pytest.mark.parametrize("batch_size", [1, 7, 1000, 5000])
def test_runs_and_the_trace_do_not_depend_on_the_batches(batch_size):
    values = np.abs(make_normal(0, 2, 4100))
    alarm, runs, trace = values[0] > 0.5, RunTracker(["a"]), Trace()
    for start in range(0, len(alarm), batch_size):
        rows = slice(start, start + batch_size)
        runs.add_rows(start + np.flatnonzero(alarm[rows]))
        trace.add_rows(values[:, rows], values[:, rows] > 0.5)
    groups = itertools.groupby(range(len(alarm)), alarm.__getitem__)
    expected = [list(rows) for has_alarm, rows in groups if has_alarm]
    longest = sorted(sorted(expected, key=len, reverse=True)[:100])
    assert runs.count == len(expected)
    assert [run[:2] for run in runs.get_longest()] == [(r[0] + 1, r[-1] + 1) for r in longest]
    np.testing.assert_array_equal(trace.maxima[:, :1025], values.reshape(2, -1, 4).max(axis=2))
    np.testing.assert_allclose(trace.sums[:, :1025], values.reshape(2, -1, 4).sum(axis=2))


@pytest.mark.parametrize("k", [1, 4])
def test_healthy_columns_are_not_blamed_when_half_of_the_columns_fail(k):
    values = make_process(1000, 4, 1, noise=0.1)
    result = fit_model(values, k).monitor(values[:50] + np.array([20, 20, 0, 0]))
    assert {name for row in range(50) for name in result.leading(row)} == {"x1", "x2"}
