"""Apply a model to a stream of rows: match, validate and preprocess them, and write results."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeIs, cast

import numpy as np

from longaxis._backends.arrays import to_dense
from longaxis._backends.block import Block
from longaxis._core.distances import Matrix
from longaxis._core.impute import impute_rows
from longaxis._core.options import MissingPolicy
from longaxis._core.preprocessing import Normalize
from longaxis._core.projection import Projection
from longaxis._data.columns import get_column_labels
from longaxis._data.inputs import is_paths, to_row_source, unwrap_input
from longaxis._data.sources import RowSource
from longaxis._io.atomic import PathLike, create_directories
from longaxis._io.model_file import ModelState
from longaxis._io.options import ReadOptions, make_read_options
from longaxis._report.messages import format_name_list, get_translators
from longaxis._text import format_count, quote_text
from longaxis.exceptions import InputError, MissingValueError, Option, OptionError, check_memory

if TYPE_CHECKING:
    import polars as pl
    from dask.delayed import Delayed

    from longaxis._data.dask import DaskSource
    from longaxis._io.table import Batch, Table

# Receives the rows just read, the estimated total (None if unknown) and the pass number from 1.
type ProgressCallback = Callable[[int, int | None, int], None]

_, ngettext = get_translators("longaxis._model")

# By Chebyshev's inequality, at most 1/36 of the training rows are this far from their mean.
DRIFT_DEVIATIONS = 6
MIN_DRIFT_FRACTION = 0.25
DRIFT_SAMPLE_CELLS, MIN_DRIFT_SAMPLE_ROWS = 2**12, 64
MAX_DRIFT_WARNINGS = 5


def require_components(model: ModelState) -> None:
    """Raise `InputError` if the model produces no scores."""
    if not model.n_components:
        raise InputError("The model has no components, so there are no scores.", "Fit at least 1.")


def open_model_table(model: ModelState, data: object, options: ReadOptions) -> Table:
    """Open files or a frame with the model's columns as features, and a row for every record."""
    from longaxis._io.table import to_table

    table = to_table(
        data,
        options,
        features=model.features,
        keep=list(model.encoder.categories) if model.encoder else [],
        keep_empty_rows=True,
        require_features=model.n_features > 0,
    )
    _check_column_count(model, len(table.features), table.name)
    if model.format_version == 1:
        table.check_percent_scale(model.result.column_means, model.result.column_variances**0.5)
    return table


def open_input(model: ModelState, data: object, options: Mapping[str, object]) -> Table | RowSource:
    """Open `data` with the table reader if it needs it, and otherwise without conversion."""
    if options or model.encoder or is_paths(data):
        return open_model_table(model, data, make_read_options(options))
    data = unwrap_input(data)
    try:
        source = to_row_source(data, columns=model.features)
    except InputError:
        # A frame may hold its rows in one column of vectors, which the table reader expands.
        if model.features or not get_column_labels(data):
            raise
        if (table := open_model_table(model, data, ReadOptions())).has_column_names:
            raise
        return table
    _check_column_count(model, source.info.n_columns, "The input")
    return source


def is_distributed(source: Table | RowSource) -> TypeIs[DaskSource]:
    """Return whether `source` is a Dask collection, without importing Dask."""
    return hasattr(source, "partitions")


def _check_column_count(model: ModelState, column_count: int, name: str) -> None:
    if column_count != model.n_features:
        raise InputError(
            f"{name} has {format_count(column_count, 'numeric column')}, and the model has "
            f"{model.n_features:,}.",
            "Columns without names are matched by position, so pass exactly those of the fit.",
        )


@dataclass(frozen=True)
class ArrayBatch:
    """Consecutive rows of an input in memory, with the interface of a table's `Batch`."""

    values: Matrix
    start: int
    path = "The input"
    passthrough = None

    def format_location(self, row: int, column: str) -> str:
        return f"row {self.start + row} (counted from 0), column {quote_text(column)}"


class BatchLocator:
    """Formats the location of a cell of the current batch from its index in the whole stream."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._start, self._stop = names, 0, 0

    def start_batch(self, batch: Batch | ArrayBatch) -> np.ndarray:
        """Make `batch` the current batch, and return its values as a dense array."""
        row_count, column_count = batch.values.shape
        self._batch, self._start, self._stop = batch, self._stop, self._stop + row_count
        if not isinstance(batch.values, np.ndarray):
            remedy = "Preprocessing needs dense rows: split the input into smaller files."
            check_memory(3 * 8 * row_count * column_count, "Densifying a batch", remedy)
        return to_dense(batch.values)

    def __call__(self, row: int, column: int | None) -> str:
        location = self._batch.format_location(row - self._start, self._names[column or 0])
        return location if column is not None else location.rpartition(', column "')[0]


class PreparedBatch(NamedTuple):
    """Rows as the PCA receives them: preprocessed and encoded, with NaN for missing values."""

    source: Batch | ArrayBatch
    values: Matrix
    missing_counts: np.ndarray | None
    """Shape (n,): the number of NaN in each row, or None if there is no NaN."""


class DriftedColumn(NamedTuple):
    """A column of one file, a `fraction` of which lies far from its training mean."""

    file: str
    column: str
    fraction: float
    mean: float
    training_mean: float
    training_deviation: float


class DriftDetector:
    """Finds columns that lie far outside the training range, from a sample of each file's rows."""

    def __init__(self, model: ModelState, names: Sequence[str]) -> None:
        self._names, self._mean = names, model.result.column_means
        self._deviation = np.sqrt(model.result.column_variances)
        # A constant can differ in its last digits between float32, float64 and text.
        is_constant = self._deviation <= 1e-12 * np.abs(self._mean)
        threshold = np.where(
            is_constant, 1e-6 * abs(self._mean), DRIFT_DEVIATIONS * self._deviation
        )
        # The variance of a column below this magnitude may have underflowed in the fit.
        self._threshold = np.maximum(threshold, 1e3 * math.sqrt(np.finfo(model.result.dtype).tiny))
        self._sample_size = max(MIN_DRIFT_SAMPLE_ROWS, DRIFT_SAMPLE_CELLS // len(names))
        self._earlier: list[DriftedColumn] = []
        self._path, self._totals = "", np.zeros((3, len(names)))

    def select_rows(self, row_count: int) -> np.ndarray:
        """Return sorted row indices. Unlike a fixed stride, they do not alias periodic data."""
        if row_count <= self._sample_size:
            return np.arange(row_count)
        fractions = np.arange(self._sample_size) * (math.sqrt(5) - 1) / 2 % 1
        return np.sort((fractions * row_count).astype(int))

    def add_sample(self, path: str, sample: np.ndarray, row_count: int) -> None:
        """Record the rows that `select_rows` chose from `row_count` rows of the file `path`."""
        if path != self._path:
            self._earlier, self._path, self._totals = self.find_columns(), path, 0 * self._totals
        with np.errstate(over="ignore"):
            is_far = np.abs(sample - self._mean) > self._threshold
            totals = (~np.isnan(sample)).sum(0), is_far.sum(0), np.nansum(sample, 0, dtype=float)
            self._totals += np.array(totals) * (row_count / max(len(sample), 1))

    def find_columns(self) -> list[DriftedColumn]:
        """Return the drifted columns of all files so far."""
        counts, far_counts, sums = self._totals
        return self._earlier + [
            DriftedColumn(
                self._path,
                self._names[j],
                *map(float, [far_counts[j] / counts[j], sums[j] / counts[j]]),
                *map(float, [self._mean[j], self._deviation[j]]),
            )
            for j in np.flatnonzero(far_counts > MIN_DRIFT_FRACTION * counts).tolist()
        ]

    def format_warnings(self, suggest_units: bool) -> list[str]:
        """Return a message for each of the first drifted columns, and one for the others."""
        columns = self.find_columns()
        messages = [
            _(
                "{file}, column {column}: {fraction:.0%} of the values lie far outside the "
                "training range (mean {mean:,.6g}, against {training_mean:,.6g} "
                "± {training_deviation:,.6g} in the fit).",
                **column._asdict() | {"column": quote_text(column.column)},
            )
            + " Have its units changed?" * suggest_units
            for column in columns[:MAX_DRIFT_WARNINGS]
        ]
        if others := [column.column for column in columns[MAX_DRIFT_WARNINGS:]]:
            messages.append(_("The same applies to {names}.", names=format_name_list(others)))
        return messages


class Scorer:
    """One pass of a model over an input. It counts the rows and collects notes."""

    def __init__(
        self,
        model: ModelState,
        source: Table | RowSource,
        missing: MissingPolicy | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        if missing not in (None, "raise", "impute"):
            problem = Option("missing", missing), " is not supported."
            raise OptionError(problem, 'Use "raise" or "impute".')
        if is_distributed(source):
            # A pass over the whole collection would return all its rows to the client at once.
            partitions = cast("list[Delayed]", source.partitions)
            source = to_row_source(partition.compute() for partition in partitions)
        self.model, self._source, self._progress = model, source, progress
        self.imputes = missing == "impute" if missing else model.imputes
        self.table = None if isinstance(source, RowSource) else source
        self.names = model.column_names
        if self.table and not model.features:
            self.names = self.table.features + self.names[model.n_features :]
        self.drift = DriftDetector(model, self.names) if self.table else None
        self.n_samples = self.n_imputed = self.n_unscored = self.n_escaped = 0
        # Output never replaces one of these.
        self.input_paths = list(self.table.paths) if self.table else []
        self.outputs: list[str] = []
        self._renamed_columns: list[str] = []
        self._omitted_columns: list[str] = []
        categorical_names = model.encoder.categories if model.encoder else ()
        self._locator = BatchLocator([*self.names[: model.n_features], *categorical_names])
        self._preprocess = model.preprocessor.start_stream(self._locator)

    def map_batches[T](
        self,
        function: Callable[[PreparedBatch], T],
        *,
        table: Table | None = None,
        passthrough: bool = False,
        as_text: bool = True,
        is_thread_safe: bool = False,
    ) -> Iterator[tuple[PreparedBatch, T]]:
        """Yield each batch of the input, or of its shard `table`, with the result of `function`."""

        def process_batch(batch: Batch | ArrayBatch) -> tuple[PreparedBatch, T]:
            prepared = self._prepare_batch(batch)
            return prepared, function(prepared)

        def wrap_block(block: Block) -> ArrayBatch:
            return ArrayBatch(block.to_host(), block.start)

        source, total = table or self._source, None
        if not isinstance(source, RowSource):
            passthrough = passthrough or self.model.encoder is not None
            options = {"passthrough": passthrough, "allow_missing": True, "as_text": as_text}
            results: Iterator[tuple[PreparedBatch, T]] = map(
                process_batch, source.iter_batches(**options)
            )
            total = self.table.estimated_row_count if self.table else None
        elif is_thread_safe and not self.model.preprocessor:
            results = source.map(lambda block: process_batch(wrap_block(block)))
        else:
            results = map(process_batch, source.map(wrap_block))
        for batch, result in results:
            self._count_rows(batch)
            yield batch, result
            if self._progress:
                self._progress(batch.values.shape[0], total, 1)

    def _prepare_batch(self, batch: Batch | ArrayBatch) -> PreparedBatch:
        model, values = self.model, batch.values
        if model.preprocessor or model.encoder:
            if not model.encoder:
                self._count_missing(batch, values)
            values = self._preprocess(self._locator.start_batch(batch))
        if model.encoder:
            start = self.n_samples
            values = model.encoder.transform(
                values,
                _read_labels(batch, model.encoder.categories),
                lambda row, column: self._locator(start + row, column),
            )
            values[: max(0, model.preprocessor.warmup_row_count - start)] = np.nan
        return PreparedBatch(batch, values, self._count_missing(batch, values))

    def _count_missing(self, batch: Batch | ArrayBatch, values: Matrix) -> np.ndarray | None:
        """Count the NaN in each row. Reject infinity, and incomplete rows unless imputing."""
        cells = (values if isinstance(values, np.ndarray) else values.data).ravel("K")
        with np.errstate(all="ignore"):
            if cells.dtype.kind != "f" or math.isfinite(cells @ cells):
                return None
        if (infinite := _find_cells(values, np.isinf))[0].size:
            location = batch.format_location(int(infinite[0][0]), self.names[infinite[1][0]])
            remedy = "Correct it, or remove the row."
            raise InputError("the value is infinite.", remedy, location=location)
        rows, columns = _find_cells(values, np.isnan)
        counts = np.bincount(rows, minlength=values.shape[0])
        if not self.imputes and (is_partial := counts[rows] < values.shape[1]).any():
            index = is_partial.argmax()
            raise MissingValueError(
                "missing value (NaN).",
                ("Pass ", Option("missing", "impute"), " to use the row's other columns."),
                location=batch.format_location(int(rows[index]), self.names[columns[index]]),
            )
        return counts if rows.size else None

    def _count_rows(self, batch: PreparedBatch) -> None:
        row_count, column_count = batch.values.shape
        if (counts := batch.missing_counts) is not None:
            warmup_count = max(0, self.model.preprocessor.warmup_row_count - self.n_samples)
            self.n_unscored += int((counts[warmup_count:] == column_count).sum())
            self.n_imputed += int(counts[counts < column_count].sum())
        if self.drift:
            sample = to_dense(batch.values[self.drift.select_rows(row_count)])
            self.drift.add_sample(batch.source.path, sample, row_count)
        self.n_samples += row_count

    def compute_scores(self, batch: PreparedBatch, projection: Projection) -> np.ndarray:
        """Return the scores, shape (n, k), with NaN for a row that has no values."""
        values = batch.values
        if batch.missing_counts is not None:
            dtype = np.result_type(values.dtype, np.float32)
            values = impute_rows(self.model.result, values).astype(dtype, copy=False)
            is_unscored = batch.missing_counts == values.shape[1]
            values[is_unscored] = self.model.result.mean
        scores = projection.try_transform_directly(values)
        scores = projection.transform(to_row_source(values)) if scores is None else scores
        if self.model.normalize_scores:
            scores = Normalize().transform(scores)
        if batch.missing_counts is not None:
            scores[is_unscored] = np.nan
        return scores

    def write_results(
        self,
        output: PathLike,
        make_frame: Callable[[PreparedBatch], pl.DataFrame],
        *,
        shard_format: str | None = None,
        raw_text: bool = False,
        needs_passthrough: bool = False,
    ) -> None:
        """Write each row's passthrough columns and results to a file, a directory or "-"."""
        from longaxis._io.output import get_output_format, write_table, write_tables

        def iter_frames(table: Table | None, path: PathLike) -> Iterator[pl.DataFrame]:
            return self._iter_frames(table, get_output_format(path), make_frame, needs_passthrough)

        name, inputs = os.fspath(output), self.input_paths
        if name.endswith(("/", os.sep)) or (name not in ("", "-") and Path(name).is_dir()):
            shards = _plan_shards(self.table, Path(name), shard_format)
            with create_directories(path.parent for path in shards):
                tables = {path: iter_frames(shard, path) for path, shard in shards.items()}
                self.n_escaped = write_tables(tables, inputs, raw_text=raw_text)
            self.outputs = list(map(str, shards))
            return
        try:
            suffix = get_output_format(name)
        except InputError as error:
            remedy = error.remedy, " For a directory, end it in a slash."
            raise InputError(error.problem, remedy, location=name) from None
        if shard_format and f".{shard_format}" != suffix:
            raise OptionError(
                (Option("format", shard_format), f" is for a directory, and {name} is {suffix}."),
                "Change the suffix of the name, or end it in a slash.",
            )
        self.n_escaped = write_table(name, iter_frames(self.table, name), inputs, raw_text=raw_text)
        self.outputs = [name]

    def _iter_frames(
        self,
        table: Table | None,
        suffix: str,
        make_frame: Callable[[PreparedBatch], pl.DataFrame],
        needs_passthrough: bool,
    ) -> Iterator[pl.DataFrame]:
        from longaxis._io.inference.schema import make_unique_names
        from longaxis._io.output import TYPED_FORMATS

        excluded = list(table.excluded) if table else []
        writes_passthrough = bool(excluded) and suffix != ".npy"
        self._omitted_columns = self._omitted_columns if writes_passthrough else excluded
        for batch, frame in self.map_batches(
            make_frame,
            table=table,
            passthrough=writes_passthrough or needs_passthrough,
            as_text=suffix not in TYPED_FORMATS,
        ):
            if writes_passthrough and (passthrough := batch.source.passthrough) is not None:
                names = make_unique_names(passthrough.columns + frame.columns)[passthrough.width :]
                self._renamed_columns = [name for name in names if name not in frame.columns]
                frame.columns = names
                frame = passthrough.hstack(frame)
            yield frame

    def format_notes(self) -> list[str]:
        """Describe what was imputed, left unscored, renamed or escaped."""
        notes = []
        if names := self._omitted_columns:
            notes.append(_("A .npy file cannot hold {names}.", names=format_name_list(names)))
        if names := self._renamed_columns:
            text = _("Wrote {names}: the input has the plain name.", names=format_name_list(names))
            notes.append(text)
        if count := self.n_imputed:
            notes.append(
                ngettext(
                    "Imputed {count:,} missing value.", "Imputed {count:,} missing values.", count
                )
            )
        if count := self.model.preprocessor.warmup_row_count:
            notes.append(
                ngettext(
                    "The first row has no result, because diff needs the previous row.",
                    "The first {count} rows have no result, because diff needs the previous rows.",
                    count,
                )
            )
        if count := self.n_escaped:
            notes.append(
                ngettext(
                    "Prefixed an apostrophe to {count:,} text cell that a spreadsheet would "
                    "evaluate. {option} writes text unchanged.",
                    "Prefixed an apostrophe to {count:,} text cells that a spreadsheet would "
                    "evaluate. {option} writes text unchanged.",
                    count,
                    option=Option("raw_text", True),
                )
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON keys that transform and monitor share."""
        return {
            "n_samples": self.n_samples,
            "n_imputed": self.n_imputed,
            "n_unscored": self.n_unscored,
            "n_escaped": self.n_escaped,
            "far_columns": [
                {
                    "file": column.file,
                    "column": column.column,
                    "share": column.fraction,
                    "mean": column.mean,
                    "training_mean": column.training_mean,
                    "training_deviation": column.training_deviation,
                }
                for column in (self.drift.find_columns() if self.drift else ())
            ],
            "notes": self.table.notes if self.table else [],
        }


def write_scores(
    scorer: Scorer,
    output: PathLike,
    shard_format: str | None,
    output_column: str | None,
    raw_text: bool,
) -> dict[str, Any]:
    """Write the scores of the input of `scorer`, and return the summary of the job."""
    import polars as pl

    model = scorer.model
    require_components(model)
    projection = Projection.from_result(model.result)
    if output_column is not None and not output_column.strip():
        raise OptionError((Option("output_column"), " is empty."), "Give a column name.")

    def make_frame(batch: PreparedBatch) -> pl.DataFrame:
        scores = scorer.compute_scores(batch, projection)
        if output_column is None:
            frame = pl.DataFrame(scores, model.component_names, orient="row")
        else:
            frame = pl.Series(output_column, scores).to_frame()
        if batch.missing_counts is None:
            return frame
        return frame.select(pl.when(pl.Series(~np.isnan(scores[:, 0]))).then(pl.all()).name.keep())

    scorer.write_results(output, make_frame, shard_format=shard_format, raw_text=raw_text)
    return scorer.to_dict() | {"n_components": model.n_components, "outputs": scorer.outputs}


def _find_cells(
    values: Matrix, predicate: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of the cells that satisfy `predicate`, by row."""
    if isinstance(values, np.ndarray):
        rows, columns = np.nonzero(predicate(values))
        return rows, columns
    entries = np.flatnonzero(predicate(values.data))
    return values.indptr.searchsorted(entries, "right") - 1, values.indices[entries]


def _read_labels(
    batch: Batch | ArrayBatch, categories: Mapping[str, Sequence[str]]
) -> dict[str, list[str | None]]:
    """Return the labels of each categorical column, with None for a missing-value marker."""
    from longaxis._io.inference.cells import MISSING_MARKERS

    assert batch.passthrough is not None
    labels = {}
    for name, levels in categories.items():
        cells = batch.passthrough[name].cast(str).to_list()
        aliases = {cell: cell.strip() for cell in set(cells).difference([None, *levels])}
        aliases = {
            cell: text if text in levels or text.lower() not in MISSING_MARKERS else None
            for cell, text in aliases.items()
        }
        labels[name] = [aliases.get(cell, cell) for cell in cells]
    return labels


def _plan_shards(table: Table | None, directory: Path, kind: str | None) -> dict[Path, Table]:
    """Map an output path to each input file, keeping its name and its subdirectories."""
    from longaxis._io.output import get_output_format

    if table is None or table.paths in ([], ["-"]):
        raise InputError(
            "The input has no file name to use in a directory.", "Name an output file."
        )
    root = os.path.commonpath([Path(path).parent.resolve() for path in table.paths])
    shards: dict[Path, Table] = {}
    for shard in table.split():
        source = Path(shard.paths[0])
        suffix = ".npy" if shard.is_sparse else ".csv"
        with suppress(InputError):
            suffix = get_output_format(source)
        name = Path(source.name.removesuffix(".gz")).stem + (f".{kind}" if kind else suffix)
        path = directory / source.parent.resolve().relative_to(root) / name
        if shards.setdefault(path, shard) is not shard:
            problem = f"{shards[path].paths[0]} and {source} would both be written to {path}."
            raise InputError(problem, "Rename one.")
    return shards
