"""Read a table, assign a role to each column, and select, preprocess and encode the rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from longaxis._analysis.options import AnalysisOptions
from longaxis._backends.arrays import to_dense
from longaxis._core.preprocessing import (
    CONSTANT_TOLERANCE,
    MixedEncoder,
    Preprocessor,
    fit_mixed_encoder,
    fit_preprocessor,
)
from longaxis._data.weights import validate_weights
from longaxis._io.inference.cells import MISSING_MARKERS
from longaxis._io.table import ExclusionReason, ReadOptions, Table, to_table
from longaxis._report.messages import get_translators, use_language
from longaxis._text import format_count, format_names, quote_text
from longaxis.exceptions import InputError, Option, OptionError, check_memory

_, ngettext = get_translators("longaxis._analysis")

MIN_ROW_COUNT = 3
MAX_INFERRED_GROUPS, MAX_ACTIVE_LEVELS = 12, 100
# A column with a smaller fraction of observed values would be almost entirely imputed.
MIN_OBSERVED_FRACTION = 0.05
# An ID or a time column has at least this fraction of distinct values.
MIN_DISTINCT_FRACTION = 0.9
MAX_NAME_LENGTH = 40

_CATEGORICAL_REASONS = ExclusionReason.CATEGORIES, ExclusionReason.TEXT, ExclusionReason.BOOLEAN
_ID_REASONS = (
    ExclusionReason.ID,
    ExclusionReason.TEXT,
    ExclusionReason.DATE,
    ExclusionReason.ROW_NUMBER,
)
# "None" and "-" mark missing numbers too, but are common as real categories.
_NULL_LABELS = MISSING_MARKERS - {"none", "-"}
_YEAR_PATTERN = re.compile(
    r"(^|[\W_])(year|yr|jahr|jaar|année|año|ann?o|år|rok)$|^(年[份度]?|时间|time_period)$",
    re.IGNORECASE,
)
_TIME_SUFFIX = r"(?:\D+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?"
_DATE_PATTERNS = [
    r"^(?P<year>\d{4})(?:\D?(?P<month>\d{1,2})(?:\D?(?P<day>\d{1,2}))?)?" + _TIME_SUFFIX,
    r"^(?P<day>\d{1,2})\D(?P<month>\d{1,2})\D(?P<year>\d{4})" + _TIME_SUFFIX,
    r"^(?P<month>\d{1,2})\D(?P<day>\d{1,2})\D(?P<year>\d{4})" + _TIME_SUFFIX,
]


@dataclass
class ColumnRoles:
    """The role of each column of the input."""

    numeric: list[str] = field(default_factory=list)
    """The active numeric columns."""
    categorical: list[str] = field(default_factory=list)
    """The active categorical columns."""
    supplementary_numeric: list[str] = field(default_factory=list)
    supplementary_categorical: list[str] = field(default_factory=list)
    years: list[str] = field(default_factory=list)
    """The columns that are supplementary because they hold calendar years."""
    id: str | None = None
    group: str | None = None
    weights: str | None = None
    excluded: dict[str, str] = field(default_factory=dict)
    """The reason for each column that has no role."""

    @property
    def supplementary(self) -> list[str]:
        return self.supplementary_numeric + self.supplementary_categorical

    @property
    def grouping(self) -> list[str]:
        """The columns whose categories get centroids."""
        names = [self.group, *self.supplementary_categorical, *self.categorical]
        return list(dict.fromkeys(filter(None, names)))


@dataclass(frozen=True)
class Dataset:
    """The matrix to analyze, and the table that it came from."""

    table: Table
    cells: np.ndarray
    """Every row of `table.features`, as read."""
    passthrough: pl.DataFrame
    """Every row of the other columns, as text."""
    roles: ColumnRoles
    values: np.ndarray
    """Shape (n, d): the analyzed rows, preprocessed and encoded. NaN is a missing value."""
    row_indices: np.ndarray
    """Shape (n,): the index in the table of each row of `values`."""
    weights: np.ndarray | None = None
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    encoder: MixedEncoder | None = None

    @cached_property
    def features(self) -> list[str]:
        """The names of the columns of `values`."""
        return self.roles.numeric + (self.encoder.indicator_names if self.encoder else [])

    @property
    def file_name(self) -> str:
        """The name of the input file without its directory, or "" for data in memory."""
        return PurePath(self.table.name).name if self.table.paths else ""

    def get_numbers(self, column: str) -> np.ndarray:
        """Return the analyzed rows of a numeric column, as read."""
        return self.cells[self.row_indices, self.table.features.index(column)]

    def get_labels(self, column: str | None) -> pl.Series:
        """Return every row of a column as text, or nulls if `column` is None."""
        if column is None:
            return pl.repeat(None, len(self.cells), dtype=pl.String, eager=True)
        if column in self.passthrough:
            return self.passthrough[column]
        numbers = pl.Series(column, self.cells[:, self.table.features.index(column)])
        return numbers.fill_nan(None).cast(pl.String).str.strip_suffix(".0")

    def decode_values(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Undo the FAMD scaling of `values`, which belong to the features `columns`."""
        if self.encoder is None:
            return values
        return (values * self.encoder.scale[columns] + self.encoder.mean[columns]).round(12)

    @cached_property
    def times(self) -> np.ndarray | None:
        """Shape (n,): milliseconds since 1970 (NaN if unknown), or None unless a time series."""
        dates = [n for n, reason in self.table.excluded.items() if reason is ExclusionReason.DATE]
        for name in filter(None, [*dates, *self.roles.years, self.roles.id]):
            labels = self.get_labels(name).gather(self.row_indices)
            is_dated = name in dates or _YEAR_PATTERN.search(name) or _has_iso_dates(labels)
            times = _parse_times(labels) if is_dated else None
            if times is not None and _is_mostly_distinct(times):
                return times.cast(pl.Float64).to_numpy()
        return None


def read_dataset(
    data: object,
    options: AnalysisOptions,
    read_options: ReadOptions,
    weights: str | ArrayLike | None,
) -> Dataset:
    """Read the whole table. `weights` is a column name, or a number for each row."""
    kept = [*filter(None, [options.id, options.group]), *options.categorical]
    table = to_table(data, read_options, keep=kept, require_features=not options.mixed)
    batch = table.read_all(passthrough=True, allow_missing=True)
    row_count, column_count = batch.values.shape
    check_memory(
        5 * 8 * row_count * column_count,
        f"Analyzing {row_count:,} rows of {column_count:,} columns",
        "Use fewer rows, or longaxis fit, which takes data of any size.",
    )
    cells, passthrough = np.asarray(to_dense(batch.values), float), batch.passthrough
    assert passthrough is not None
    if options.is_matrix_input:
        if weights is not None:
            raise OptionError(
                t"{Option('weights')} cannot be combined with {Option('input', options.input)}.",
                "Omit one of them.",
            )
        roles = ColumnRoles(numeric=table.features)
        _require_columns(table, roles, column_count)
        return Dataset(table, cells, passthrough, roles, cells[:0], np.arange(0))

    roles = _resolve_given_roles(table, options, weights if isinstance(weights, str) else None)
    table.discard_column_notes([*roles.supplementary_numeric, *filter(None, [roles.weights])])
    row_weights = _read_weights(table, data, cells, roles.weights, weights)
    forced = table.resolve_columns(read_options.use)
    _assign_numeric_roles(roles, table, cells, row_weights, forced, options)
    _assign_text_roles(roles, table, passthrough, options)
    coded = (n for n, reason in table.excluded.items() if reason is ExclusionReason.CATEGORIES)
    passthrough = passthrough.with_columns(
        _mask_missing_labels(passthrough[name], is_file=bool(table.paths))
        for name in {*roles.categorical, *options.categorical, *coded}
    )
    passthrough = _fill_merged_labels(table, passthrough, roles.group, options)
    dataset = _build_dataset(table, cells, passthrough, roles, row_weights, options)
    if roles.weights is not None:
        rows = dataset.row_indices
        validate_weights(
            dataset.get_numbers(roles.weights), locate=lambda i: f"{table.name}, row {rows[i] + 1}"
        )
    return dataset


def _resolve_given_roles(
    table: Table, options: AnalysisOptions, weights: str | None
) -> ColumnRoles:
    roles = ColumnRoles(id=options.id, group=options.group)
    roles.weights = None if weights is None else table.resolve_columns([weights])[0]
    supplementary = table.resolve_columns(options.supplementary)
    supplementary += [] if options.mixed else options.categorical
    for name in dict.fromkeys(supplementary):
        is_categorical = table.excluded.get(name) in (*_CATEGORICAL_REASONS, ExclusionReason.KEPT)
        target = roles.supplementary_categorical if is_categorical else roles.supplementary_numeric
        target.append(name)
    for name in [*roles.supplementary_numeric, *filter(None, [roles.weights])]:
        if name in table.excluded:
            raise InputError(
                f"supplementary values and weights must be numeric, but the column is excluded "
                f"({table.excluded[name]}).",
                t"Pass {Option('use', name)} if it holds numbers.",
                location=f"{table.name}, column {quote_text(name)}",
            )
    return roles


def _read_weights(
    table: Table, data: object, cells: np.ndarray, column: str | None, weights: object
) -> np.ndarray | None:
    if column is not None:
        # A missing weight is an error only in a row that is analyzed, which is not yet known.
        values = cells[:, table.features.index(column)]
        weights = np.where(np.isnan(values), 0, values)
    index = getattr(data, "index", None) if hasattr(data, "iloc") else None
    return validate_weights(
        weights, len(cells), index=index, locate=lambda row: f"{table.name}, row {row + 1}"
    )


def _assign_numeric_roles(
    roles: ColumnRoles,
    table: Table,
    cells: np.ndarray,
    weights: np.ndarray | None,
    forced: Sequence[str],
    options: AnalysisOptions,
) -> None:
    """Make each numeric column without a given role active, supplementary or excluded."""
    if weights is not None and np.count_nonzero(weights) >= MIN_ROW_COUNT and not weights.all():
        cells = cells[weights > 0]
    given = {*roles.supplementary_numeric, roles.weights}
    is_missing = np.isnan(cells)
    counts = len(cells) - is_missing.sum(axis=0)
    is_sparse = (counts < MIN_OBSERVED_FRACTION * counts.max(initial=0)) | (counts == 0)
    is_sparse &= ~np.isin(table.features, forced) | (counts == 0)
    if options.missing == "drop":
        is_required = ~is_sparse & np.array([n not in given for n in table.features], bool)
        is_complete = ~is_missing[:, is_required].any(axis=1)
        cells = cells[is_complete] if is_complete.sum() >= MIN_ROW_COUNT else cells
    low, high = np.fmin.reduce(cells, axis=0), np.fmax.reduce(cells, axis=0)
    is_constant = high - low <= CONSTANT_TOLERANCE * np.abs(high)
    if options.preprocess[:1] == ("diff",) and len(cells) > 2:
        # The differences of a linear column, such as a time index, are constant up to rounding.
        changes = np.diff(cells, axis=0)
        spread = np.fmax.reduce(changes, axis=0) - np.fmin.reduce(changes, axis=0)
        is_constant |= spread <= CONSTANT_TOLERANCE * np.maximum(high, -low)
    # A step that works along the row needs every column, and can make a constant one vary.
    is_constant &= not any(spec.startswith(("snv", "savgol")) for spec in options.preprocess)

    for j, name in enumerate(table.features):
        if name in given:
            continue
        if is_sparse[j]:
            roles.excluded[name] = "nearly empty" if counts[j] else "empty"
        elif is_constant[j]:
            roles.excluded[name] = "constant"
        else:
            roles.numeric.append(name)
            is_year = 1500 <= low[j] <= high[j] <= 2200 and _YEAR_PATTERN.search(name)
            if is_year and name not in forced and not np.nansum(cells[:, j] % 1):
                roles.years.append(name)
    if len(roles.numeric) - len(roles.years) < 2 and not options.mixed:
        roles.years = []
    roles.numeric = [name for name in roles.numeric if name not in roles.years]
    roles.supplementary_numeric += roles.years


def _assign_text_roles(
    roles: ColumnRoles, table: Table, passthrough: pl.DataFrame, options: AnalysisOptions
) -> None:
    """Infer the ID, the group and the active categorical columns, and exclude the others."""
    roles.id = roles.id or _infer_id_column(table, passthrough, roles.supplementary)
    level_counts = {
        name: passthrough[name].drop_nulls().n_unique()
        for name, reason in table.excluded.items()
        if (reason in _CATEGORICAL_REASONS or name in options.categorical) and name != roles.id
    }

    def select_columns(max_level_count: int) -> list[str]:
        limit = min(max_level_count, passthrough.height // 2)
        return [name for name, count in level_counts.items() if 2 <= count <= limit]

    if options.mixed:
        eligible = {*select_columns(MAX_ACTIVE_LEVELS), *options.categorical}
        roles.categorical = [n for n in level_counts if n in eligible - {*roles.supplementary}]
    # Without numeric columns, every column is an active categorical one and none stands out.
    candidates = select_columns(MAX_INFERRED_GROUPS)
    roles.group = roles.group or min(
        (name for name in candidates if roles.numeric or name not in roles.categorical),
        key=lambda name: (
            name not in roles.supplementary,
            table.excluded[name] is not ExclusionReason.CATEGORIES,
        ),
        default=None,
    )
    assigned = {roles.id, *roles.grouping}
    others = {name: str(reason) for name, reason in table.excluded.items() if name not in assigned}
    roles.excluded = others | roles.excluded


def _infer_id_column(table: Table, passthrough: pl.DataFrame, taken: Sequence[str]) -> str | None:
    """Select among the columns of distinct values: names, then IDs, text, dates, row numbers."""

    def get_priority(name: str) -> tuple[bool, int]:
        reason, sample = table.excluded[name], passthrough[name].drop_nulls().head(100)
        is_serial = sample.str.contains(r"^\D{0,8}\d+$").all()
        is_prose = np.median(sample.str.len_chars().to_numpy()) > MAX_NAME_LENGTH
        has_names = reason in _ID_REASONS[:2] and not is_serial and not is_prose
        return not has_names, _ID_REASONS.index(reason)

    candidates = (
        name
        for name, reason in table.excluded.items()
        if reason in _ID_REASONS and name not in taken and _is_mostly_distinct(passthrough[name])
    )
    return min(candidates, key=get_priority, default=None)


def _is_mostly_distinct(column: pl.Series) -> bool:
    return column.drop_nulls().n_unique() >= MIN_DISTINCT_FRACTION * len(column)


def _mask_missing_labels(labels: pl.Series, is_file: bool) -> pl.Series:
    """Replace markers such as "NA" by null. In memory, only a float's NaN has become such text."""
    markers = _NULL_LABELS if is_file else {"nan"}
    found = [label for label in labels.drop_nulls().unique() if label.strip().lower() in markers]
    return labels.replace(found, None) if found else labels


def _fill_merged_labels(
    table: Table, passthrough: pl.DataFrame, group: str | None, options: AnalysisOptions
) -> pl.DataFrame:
    """Forward-fill a group column that has each label once, above its rows, as merged cells do."""
    if group is None or not passthrough[group].has_nulls():
        return passthrough
    # Merged labels precede the numeric columns. A sparse column after them holds remarks.
    position = table.column_names.index
    is_leading = bool(table.features) and position(group) < position(table.features[0])
    labels = passthrough[group]
    starts = labels.is_not_null().arg_true().to_numpy()
    has_blocks = (
        labels.drop_nulls().n_unique() == len(starts) > 1
        and starts[0] == 0
        and np.median(np.diff(starts, append=len(labels))) > 1
    )
    if not (has_blocks and (options.group or is_leading)):
        return passthrough
    with use_language(options.lang):
        note = _(
            "each label in {name} also applies to the empty cells below it", name=quote_text(group)
        )
    table.add_note(note)
    return passthrough.with_columns(labels.forward_fill())


def _build_dataset(
    table: Table,
    cells: np.ndarray,
    passthrough: pl.DataFrame,
    roles: ColumnRoles,
    weights: np.ndarray | None,
    options: AnalysisOptions,
) -> Dataset:
    """Preprocess all rows, select those to analyze, and encode their categories."""
    names = [*roles.numeric, *roles.categorical]
    _require_columns(table, roles, len(names))
    row_indices = np.arange(len(cells))

    def locate(row: int, column: int | None) -> str:
        suffix = "" if column is None else f", column {quote_text(names[column])}"
        return f"{table.name}, row {row_indices[row] + 1}{suffix}"

    def find_usable_rows(values: np.ndarray) -> np.ndarray:
        null_masks = [passthrough[name].is_null().to_numpy() for name in roles.categorical]
        missing_counts = np.isnan(values).sum(axis=1) + sum(null_masks)
        return missing_counts < (1 if options.missing == "drop" else len(names))

    is_active = np.isin(table.features, roles.numeric)
    values = cells if is_active.all() else cells[:, is_active]
    preprocessor = Preprocessor()
    if options.preprocess:
        step_weights = find_usable_rows(values) * (1.0 if weights is None else weights)
        preprocessor = fit_preprocessor(
            options.preprocess, values, weights=step_weights, ddof=options.ddof, locate=locate
        )
        values = preprocessor.transform(values, locate)
    is_usable = find_usable_rows(values)
    is_usable[: preprocessor.warmup_row_count] = False
    if not is_usable.all():
        row_indices = np.flatnonzero(is_usable)
        values, weights = values[row_indices], None if weights is None else weights[row_indices]
    _require_rows(table, len(values), weights, options)

    encoder = None
    if roles.categorical:
        labels = {name: passthrough[name].gather(row_indices) for name in roles.categorical}
        encoder = fit_mixed_encoder(values, labels, weights=weights, ddof=options.ddof)
        values = encoder.transform(values, labels, locate)
    elif options.mixed:
        raise OptionError(
            t"{Option('mixed', True)} found no categorical column to analyze.",
            t"Omit it, or name a column of codes with {Option('categorical')}.",
            location=table.name,
        )
    return Dataset(
        table, cells, passthrough, roles, values, row_indices, weights, preprocessor, encoder
    )


def _require_columns(table: Table, roles: ColumnRoles, count: int) -> None:
    if count < 2:
        excluded = f" Excluded: {format_names(list(roles.excluded))}." if roles.excluded else ""
        raise InputError(
            f"found {format_count(count, 'numeric column')} with variance, and an analysis "
            f"requires at least 2.{excluded}",
            t"Include a numeric column with the {Option('use')} option, or categorical columns "
            t"with {Option('mixed', True)}.",
            location=table.name,
        )


def _require_rows(
    table: Table, count: int, weights: np.ndarray | None, options: AnalysisOptions
) -> None:
    remedy = t"If each row is a variable, pass {Option('transpose', True)}."
    kind = "with values"
    if weights is not None and count >= MIN_ROW_COUNT:
        count, kind = int(np.count_nonzero(weights)), "with a positive weight"
        remedy = t"Check {Option('weights')}."
    elif options.missing == "drop":
        kind, remedy = "without missing values", t"Pass {Option('missing', 'impute')}."
    if count < MIN_ROW_COUNT:
        raise InputError(
            f"found {format_count(count, 'row')} {kind}, and an analysis requires at least "
            f"{MIN_ROW_COUNT}.",
            remedy,
            location=table.name,
        )


def _has_iso_dates(labels: pl.Series) -> bool:
    return labels.head(20).str.contains(r"^\d{4}[-/]\d{1,2}[-/]\d{1,2}").all()


def _parse_times(labels: pl.Series) -> pl.Series | None:
    """Return milliseconds since 1970. Of day-first and month-first, a sorted result wins."""
    candidates = []
    for pattern in _DATE_PATTERNS:
        if not labels.head(20).str.contains(pattern).any():
            continue
        fields = labels.str.extract_groups(pattern).struct.unnest().cast(pl.Float64)
        month, day = (pl.col(name).fill_null(1).cast(pl.Int32) for name in ("month", "day"))
        date = pl.format("{}-{}-{}", pl.col("year").cast(pl.Int32), month, day)
        seconds = pl.sum_horizontal(3600 * pl.col("hour"), 60 * pl.col("minute"), "second")
        milliseconds = date.str.to_date("%Y-%m-%d", strict=False).dt.epoch("ms") + 1000 * seconds
        candidates.append(fields.select(milliseconds).to_series())

    def get_priority(times: pl.Series) -> tuple[int, bool]:
        known = times.drop_nulls()
        return times.null_count(), not (known.is_sorted() or known.is_sorted(descending=True))

    return min(candidates, key=get_priority, default=None)
