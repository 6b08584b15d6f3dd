"""Test new rows against a model's control limits, and report the alarms."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from longaxis._backends.arrays import to_dense
from longaxis._core.control_limits import MIN_ROW_COUNT
from longaxis._core.distances import Contributions, DistanceModel, iter_row_slices
from longaxis._io.atomic import PathLike
from longaxis._io.model_file import ModelState
from longaxis._model.history import (
    Contribution,
    ContributionSums,
    Fault,
    FaultTracker,
    Run,
    RunTracker,
    Trace,
)
from longaxis._model.scoring import PreparedBatch, Scorer
from longaxis._report.messages import (
    Language,
    get_translators,
    join_items,
    use_language,
    validate_language,
)
from longaxis._text import escape_text, format_count, format_table, to_jsonable
from longaxis.exceptions import InputError, Option, UnavailableError

if TYPE_CHECKING:
    import polars as pl

    from longaxis._report.chart import Chart

_, ngettext = get_translators("longaxis._model")

MAX_LISTED_PERIODS = 10
# Serial correlation can cluster fewer false alarms than this into an apparent fault.
MIN_CERTAIN_ALARMS = 20


class BatchStatistics(NamedTuple):
    """The results for n consecutive rows."""

    distances: np.ndarray
    """Shape (2, n): T² and Q, or NaN for an unscored row."""
    alarm: np.ndarray
    """Shape (n,)."""
    contributions: Contributions | None
    """For the rows with an alarm, if there are any."""


class Monitor:
    """The T² and Q tests of one model at one false-alarm rate. It holds no state of a stream."""

    def __init__(self, model: ModelState, alpha: float) -> None:
        if model.limits is None:
            raise InputError(
                "The model has no control limits: PCA.fit and weighted fits calibrate none.",
                "Create it with longaxis fit or longaxis analyze, or with fit_model in Python.",
            )
        self.alpha, self._test_alpha = alpha, model.limits.split_alpha(alpha)
        if len(model.limits.t2) < MIN_ROW_COUNT:
            raise InputError(
                f"The model was fitted on {format_count(model.result.n_samples, 'row')}, too few "
                "for control limits.",
                f"Fit it on at least {MIN_ROW_COUNT}.",
            )
        self.limits = model.limits.compute_thresholds(alpha)
        self._distance_model = DistanceModel(model.result)
        k, d = self._distance_model.components.shape
        # The indices in `limits` of the statistics that are not identically 0.
        self.statistic_indices = [0] * (k > 0) + [1] * (k < d)

    @np.errstate(all="ignore")
    def compute_statistics(self, batch: PreparedBatch) -> BatchStatistics:
        """Test each row. Contributions are computed only for the rows that raise an alarm."""
        model, values, counts = self._distance_model, batch.values, batch.missing_counts
        distances, completed = model.compute_distances(values), values
        if counts is not None:
            completed = np.array(to_dense(values), float)
            if len(rows := np.flatnonzero((counts > 0) & (counts < values.shape[1]))):
                completed[rows], limits = model.complete_rows(
                    completed[rows], self.limits, self._test_alpha
                )
                # On the scale of a complete row, one limit applies to every row.
                factors = np.nan_to_num(np.array(self.limits)[:, None] / limits)
                distances[:, rows] = model.compute_distances(completed[rows]) * factors
        # The only NaN that remain in a scored row come from overflow.
        np.fmin(distances, math.inf, out=distances)
        if counts is not None:
            distances[:, counts == values.shape[1]] = np.nan
        alarm = (distances[0] > self.limits[0]) | (distances[1] > self.limits[1])
        indices, parts = np.flatnonzero(alarm), []
        for chunk in iter_row_slices(len(indices), values.shape[1]):
            rows = indices[chunk]
            is_observed = None if counts is None else ~np.isnan(to_dense(values[rows]))
            parts.append(
                model.compute_contributions(to_dense(completed[rows]), self.limits, is_observed)
            )
        if len(parts) > 1:
            parts = [Contributions(*map(np.concatenate, zip(*parts, strict=True)))]
        return BatchStatistics(distances, alarm, parts[0] if parts else None)


class Monitoring:
    """The result of `Model.monitor`.

    Attributes
    ----------
    t2, q : ndarray of shape (n_samples,)
        Hotelling's T² and the squared residual Q of each row. NaN for an unscored row.
    alarm : ndarray of shape (n_samples,)
        Whether either exceeds its limit.
    t2_limit, q_limit, alpha : float
    n_samples, n_alarms, n_t2_alarms, n_q_alarms : int
    n_unscored : int
        The number of rows that have no values.
    faults : list of Fault
        Periods of sustained alarms, with their onset and their contributions.
    runs, unscored_runs : list of Run
        The 100 longest runs of consecutive alarms, and of unscored rows, in row order.
    contributions : list of Contribution
        Those of the longest fault or, without a fault, of all alarms.
    summary : str
        The text that ``longaxis monitor`` prints.

    Examples
    --------
    >>> import numpy as np, longaxis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 4))
    >>> model = longaxis.fit_model(X[:400], 1)
    >>> X[450:, 2] += 2
    >>> fault = model.monitor(X[400:]).faults[0]
    >>> fault.first, fault.contributions[0].column, round(fault.contributions[0].deviation, 1)
    (51, 'x3', 2.0)
    """

    def __init__(self, monitor: Monitor, scorer: Scorer, lang: Language, keep_rows: bool) -> None:
        self._monitor, self._lang, self._keeps_rows = monitor, validate_language(lang), keep_rows
        self._names, self._warmup_count = scorer.names, scorer.model.preprocessor.warmup_row_count
        self._training_deviations = np.sqrt(scorer.model.result.column_variances)
        self.alpha, (self.t2_limit, self.q_limit) = monitor.alpha, monitor.limits
        self.n_samples = self.n_alarms = self.n_t2_alarms = self.n_q_alarms = self.n_unscored = 0
        self._faults, self._totals = FaultTracker(self.alpha), ContributionSums()
        self._batches: list[BatchStatistics] = []
        self._counts: dict[str, Any] = {}

    def _add_batch(self, batch: BatchStatistics, get_time: Callable[[int], str | None]) -> None:
        if contributions := batch.contributions:
            indices = np.flatnonzero(batch.alarm)
            self._faults.add_alarms(self.n_samples + indices, contributions, get_time)
            self._totals.add_rows(contributions, slice(None))
            self.n_alarms += len(indices)
            self.n_t2_alarms += int((batch.distances[0, indices] > self.t2_limit).sum())
            self.n_q_alarms += int((batch.distances[1, indices] > self.q_limit).sum())
            # The dense matrices are not needed again.
            empty = np.empty((len(indices), 0))
            batch = batch._replace(
                contributions=contributions._replace(
                    fractions=empty, deviations=empty, shifts=empty
                )
            )
        if self._keeps_rows:
            self._batches.append(batch)
        else:
            self._extend_history(self._history, batch)
        self.n_samples += len(batch.alarm)

    @cached_property
    def _history(self) -> tuple[Trace, RunTracker, RunTracker]:
        """The trace, the runs of alarms and the runs of unscored rows. Built on first use."""
        history = Trace(), RunTracker(self._names), RunTracker(self._names)
        for batch in self._batches:
            self._extend_history(history, batch)
        return history

    @np.errstate(over="ignore")
    def _extend_history(
        self, history: tuple[Trace, RunTracker, RunTracker], batch: BatchStatistics
    ) -> None:
        trace, alarm_runs, unscored_runs = history
        alarm_runs.add_rows(trace.row_count + np.flatnonzero(batch.alarm), batch.contributions)
        unscored = trace.row_count + np.flatnonzero(np.isnan(batch.distances[0]))
        unscored_runs.add_rows(unscored[unscored >= self._warmup_count])
        trace.add_rows(batch.distances, batch.distances > np.array(self._monitor.limits)[:, None])

    @cached_property
    def _rows(self) -> BatchStatistics:
        if not self._keeps_rows:
            problem = "Results for single rows are not kept with ", Option("keep_rows", False), "."
            raise UnavailableError(problem)
        distances, alarms, contributions = zip(*self._batches, strict=True)
        parts = zip(*filter(None, contributions), strict=True)
        joined = Contributions(*map(np.concatenate, parts)) if self.n_alarms else None
        self._batches = [BatchStatistics(np.hstack(distances), np.hstack(alarms), joined)]
        return self._batches[0]

    @property
    def t2(self) -> np.ndarray:
        """Hotelling's T² of each row."""
        return self._rows.distances[0]

    @property
    def q(self) -> np.ndarray:
        """The squared residual of each row."""
        return self._rows.distances[1]

    @property
    def alarm(self) -> np.ndarray:
        """Whether each row exceeds a limit."""
        return self._rows.alarm

    @property
    def runs(self) -> list[Run]:
        """The longest runs of consecutive alarms."""
        return self._history[1].get_longest()

    @property
    def unscored_runs(self) -> list[Run]:
        """The longest runs of rows that have no values."""
        return self._history[2].get_longest()

    @cached_property
    def faults(self) -> list[Fault]:
        """The periods of sustained alarms."""
        return self._faults.get_faults(self._names, self._training_deviations)

    @property
    def _longest_fault(self) -> Fault | None:
        return max(self.faults, key=lambda fault: fault.length, default=None)

    @property
    def contributions(self) -> list[Contribution]:
        """The contributions to the longest fault, or to all alarms."""
        if fault := self._longest_fault:
            return fault.contributions
        return self._totals.get_contributions(self._names, self._training_deviations)

    @cached_property
    def _alarm_indices(self) -> np.ndarray:
        return np.flatnonzero(self.alarm)

    def leading(self, row: int) -> list[str]:
        """Return up to three columns that cause the alarm of a row, or none if it has no alarm.

        Parameters
        ----------
        row : int
            The index of the row, counted from 0.
        """
        if not self.alarm[row] or not self._rows.contributions:
            return []
        index = self._alarm_indices.searchsorted(row % self.n_samples)
        return [self._names[j] for j in self._rows.contributions.leading[index] if j >= 0]

    def to_frame(self) -> pl.DataFrame:
        """Return a polars frame with the columns T2, Q, alarm and leading; null if unscored."""
        return self._make_frame(self._rows)

    def _make_frame(self, batch: BatchStatistics) -> pl.DataFrame:
        import polars as pl

        leading = pl.repeat(None, len(batch.alarm), dtype=pl.String, eager=True)
        if batch.contributions:
            names = pl.Series([*self._names, None], dtype=pl.String)
            columns = [pl.lit(names.gather(indices)) for indices in batch.contributions.leading.T]
            text = pl.select(pl.concat_str(columns, separator="; ", ignore_nulls=True))
            leading = leading.scatter(np.flatnonzero(batch.alarm), text.to_series())
        t2, q = batch.distances
        frame = pl.DataFrame({"T2": t2, "Q": q, "alarm": batch.alarm}, nan_to_null=True)
        alarm = pl.when(pl.col("T2").is_not_null()).then("alarm")
        return frame.with_columns(alarm=alarm, leading=leading)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that ``longaxis monitor --json`` prints."""

        def encode_contributions(contributions: list[Contribution]) -> list[dict[str, Any]]:
            keys: tuple[str, ...] = "column", "fraction", "deviation", "standardized_deviation"
            keys += "standardized_shift", "leading"
            return [dict(zip(keys, item, strict=True)) for item in contributions]

        result = self._counts | {
            "n_alarms": self.n_alarms,
            "n_t2_alarms": self.n_t2_alarms,
            "n_q_alarms": self.n_q_alarms,
            "alpha": self.alpha,
            "t2_limit": self.t2_limit,
            "q_limit": self.q_limit,
            "n_runs": self._history[1].count,
            "runs": [{"first": r.first, "last": r.last, "leading": r.leading} for r in self.runs],
            "unscored_runs": [{"first": run.first, "last": run.last} for run in self.unscored_runs],
            "n_faults": self._faults.count,
            "faults": [
                {
                    "first": fault.first,
                    "last": fault.last,
                    "time": fault.time,
                    "n_alarms": fault.n_alarms,
                    "contributions": encode_contributions(fault.contributions),
                }
                for fault in self.faults
            ],
            "contributions": encode_contributions(self.contributions),
        }
        return to_jsonable(result)

    def chart(self) -> Chart:
        """Return the control chart and the contributions, to display in a notebook or to save."""
        from longaxis._model.control_chart import make_control_chart

        limits = {index: self._monitor.limits[index] for index in self._monitor.statistic_indices}
        with use_language(self._lang):
            return make_control_chart(
                self._format_headline(),
                self._history[0],
                limits,
                self.alpha,
                self._longest_fault,
                self.contributions,
                self.unscored_runs,
            )

    @property
    def summary(self) -> str:
        """The text that ``longaxis monitor`` prints."""
        with use_language(self._lang):
            sections = [
                _("{headline}.", headline=self._format_headline()) + "\n" + self._format_tests(),
                self._format_unscored(),
                self._format_longest_fault(),
                self._format_faults(),
                self._format_runs(),
            ]
        return "\n\n".join(filter(None, sections))

    def _format_headline(self) -> str:
        scored_count = max(0, self.n_samples - self.n_unscored - self._warmup_count)
        expected = self.alpha * scored_count
        return ngettext(
            "{count:,} alarm in {rows} (about {expected} expected by chance)",
            "{count:,} alarms in {rows} (about {expected} expected by chance)",
            self.n_alarms,
            rows=_format_row_count(scored_count),
            expected=f"{expected:,.0f}" if expected >= 9.5 else f"{expected:.2g}",
        )

    def _format_tests(self) -> str:
        tests = [
            ("T²", self.n_t2_alarms, self.t2_limit, _("extreme, though in the usual pattern")),
            ("Q", self.n_q_alarms, self.q_limit, _("breaks the pattern")),
        ]
        rows = [
            [name, _("{count:,} over the limit of {limit:,.4g}", count=count, limit=limit), meaning]
            for name, count, limit, meaning in map(
                tests.__getitem__, self._monitor.statistic_indices
            )
        ]
        return format_table(rows, "<", "  ")

    def _format_unscored(self) -> str:
        if not self.n_unscored:
            return ""
        title = ngettext(
            "{count:,} row has no values and is unscored:",
            "{count:,} rows have no values and are unscored:",
            self.n_unscored,
        )
        return _format_periods(title, self.unscored_runs, self._history[2].count)

    def _format_longest_fault(self) -> str:
        if not (fault := self._longest_fault):
            return ""
        fields = fault._asdict() | {"time": escape_text(fault.time)}
        if fault.time:
            title = _(
                "A fault began at {time}, in row {first}, and lasted to row {last}:", **fields
            )
        else:
            title = _("A fault began at row {first} and lasted to row {last}:", **fields)
        rows = [
            [_("column"), _("contribution"), _("deviation"), _("in SD"), _("from its mean, in SD")]
        ]
        rows += [
            [
                item.column,
                f"{item.fraction:.0%}",
                f"{item.deviation:+,.4g}",
                *(
                    f"{size:+,.1f}" if math.isfinite(size) else ""
                    for size in (item.standardized_deviation, item.standardized_shift)
                ),
            ]
            for item in fault.contributions
            if item.is_leading
        ]
        lines = [title, format_table(rows, indent="  ")]
        if fault.n_alarms < MIN_CERTAIN_ALARMS:
            caveat = _(
                "With only {n_alarms} alarms, it may also be a fluctuation of the normal process.",
                **fields,
            )
            lines.append(caveat)
        return "\n".join(lines)

    def _format_faults(self) -> str:
        if not (count := self._faults.count):
            return ""
        title = ngettext(
            "{count:,} period of sustained alarms, with the leading columns:",
            "{count:,} periods of sustained alarms, with the leading columns:",
            count,
        )
        return _format_periods(title, self.faults, count)

    def _format_runs(self) -> str:
        runs = [
            run
            for run in self.runs
            if not any(fault.first <= run.first <= fault.last for fault in self.faults)
        ]
        if not runs:
            return ""
        if self.faults:
            return _format_periods(_("The longest runs of other alarms:"), runs, 0)
        count = self._history[1].count
        title = ngettext(
            "{count:,} run of alarms, with the deviations of the leading columns:",
            "{count:,} runs of alarms, with the deviations of the leading columns:",
            count,
        )
        return _format_periods(title, runs, count)

    def __repr__(self) -> str:
        unscored = f", {self.n_unscored:,} unscored" if self.n_unscored else ""
        return f"<Monitoring: {self._format_headline()}{unscored}>"


def consume_input(
    result: Monitoring,
    scorer: Scorer,
    data: object,
    output: PathLike | None = None,
    raw_text: bool = False,
) -> None:
    """Test every row of the input of `scorer`, which was opened from `data`, into `result`."""
    compute, time_column = result._monitor.compute_statistics, _find_time_column(scorer)

    def record_batch(batch: PreparedBatch, statistics: BatchStatistics) -> BatchStatistics:
        def get_time(index: int) -> str | None:
            if time_column and (passthrough := batch.source.passthrough) is not None:
                return _format_time(passthrough[time_column][index - result.n_samples])
            return None if (times := _find_times(data)) is None else _format_time(times[index])

        result._add_batch(statistics, get_time)
        return statistics

    if output is None:
        batches = scorer.map_batches(compute, passthrough=bool(time_column), is_thread_safe=True)
        for batch, statistics in batches:
            record_batch(batch, statistics)
    else:
        scorer.write_results(
            output,
            lambda batch: result._make_frame(record_batch(batch, compute(batch))),
            raw_text=raw_text,
            needs_passthrough=bool(time_column),
        )
    result.n_unscored, result._counts = scorer.n_unscored, scorer.to_dict()


def _format_row_count(count: int) -> str:
    return ngettext("{count:,} row", "{count:,} rows", count)


def _format_periods(title: str, periods: Sequence[Run | Fault], total_count: int) -> str:
    """List the longest of `periods` in row order, and count the others up to `total_count`."""
    longest = sorted(periods, key=lambda period: -period.length)[:MAX_LISTED_PERIODS]
    rows = []
    for period in sorted(longest, key=lambda period: period.first):
        if isinstance(period, Run):
            pairs = zip(period.leading, period.deviations, strict=True)
            items, time = [f"{name} {deviation:+,.4g}" for name, deviation in pairs], None
        else:
            items = [c.column for c in period.contributions if c.is_leading]
            time = period.time
        fields = {"first": period.first, "last": period.last}
        span = (
            _("rows {first}-{last}", **fields) if period.length > 1 else _("row {first}", **fields)
        )
        since = _("from {time}", time=time) if time else ""
        rows.append([span, _format_row_count(period.length), join_items(items), since])
    lines = [title, format_table(rows, "<><", "  ")]
    if total_count > len(rows):
        lines.append("  " + _("and {count:,} more, none longer", count=total_count - len(rows)))
    return "\n".join(lines)


def _find_time_column(scorer: Scorer) -> str | None:
    if not scorer.table:
        return None
    from longaxis._io.table import ExclusionReason

    reasons = scorer.table.excluded
    return next((name for name in reasons if reasons[name] == ExclusionReason.DATE), None)


def _find_times(data: Any) -> Any:
    """Return the timestamps of a pandas, polars or Arrow frame, indexable by position, or None."""
    if hasattr(type(data), "iloc"):
        if data.index.dtype.kind == "M" or data.index.dtype.name.startswith("period"):
            return data.index
        indices = (j for j, dtype in enumerate(data.dtypes) if dtype.kind == "M")
        return next((data.iloc[:, j].array for j in indices), None)
    if hasattr(type(data), "to_series"):
        return next((column for column in data if column.dtype.is_temporal()), None)
    if hasattr(type(data), "column_names"):
        return next((c for c in data.columns if str(c.type).startswith(("time", "date"))), None)
    return None


def _format_time(value: object) -> str | None:
    return None if value is None or value != value else str(value).removesuffix(".000000")
