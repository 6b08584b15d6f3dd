"""Readers that present another reader's data in a different shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from longaxis._backends.arrays import to_dense
from longaxis._io.inference.notes import NoteKind
from longaxis._io.inference.plausibility import (
    check_axis,
    has_axis_column,
    is_symmetric,
    mirror_triangle,
)
from longaxis._io.inference.schema import (
    ExclusionReason,
    Schema,
    make_default_names,
    make_no_features_error,
    resolve_columns,
    select_columns,
)
from longaxis._io.inference.totals import TotalDetector
from longaxis._io.readers.base import Batch, Reader, concatenate_batches
from longaxis._io.readers.frames import VECTOR_ITEM, is_vector_type, to_numpy_dtype, to_text
from longaxis._io.readers.matrices import MatrixReader, get_feature_indices, wrap_array
from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, Option


class VectorReader(Reader):
    """Expands a column that has a vector in each row into one column for each dimension."""

    is_matrix = True

    def __init__(self, table: Reader, column: str) -> None:
        super().__init__(table.path, table.context)
        self.table, self.column, self.notes = table, column, table.notes
        self.estimated_row_count, self.is_reiterable = (
            table.estimated_row_count,
            table.is_reiterable,
        )
        self.is_decoding_serial = table.is_decoding_serial
        sample = table.read_sample((), [column])
        vectors = self._parse_vectors(sample)
        is_typed = is_vector_type(table.get_stored_type(column) or pl.String())
        self.dtype = to_numpy_dtype(vectors.explode().dtype if is_typed else pl.Float64())
        self.width = next((len(v) for v in vectors if v is not None and len(v)), 0)
        if not self.width:
            location = sample.format_location(0, column)
            raise InputError("the vector is empty.", "Remove the row.", location=location)
        reasons = {
            name: table.schema.reasons.get(name, ExclusionReason.OUTSIDE_VECTORS)
            for name in table.schema.names
            if name != column
        }
        names = make_default_names(self.width)
        if not reasons.keys().isdisjoint(names):
            names = [f"{column}.{name}" for name in names]
        self.indices = {name: j for j, name in enumerate(names)}
        self.schema = Schema(self.path, [*reasons, *names], reasons, has_names=False)

    def get_dtype(self, features: Sequence[str]) -> np.dtype:
        return self.dtype

    def get_stored_type(self, name: str) -> pl.DataType | None:
        return None if name in self.indices else self.table.get_stored_type(name)

    def read_sample(self, features: Sequence[str], passthrough: Sequence[str] = ()) -> Batch:
        stored = [self.column, *(name for name in passthrough if name not in self.indices)]
        return self._expand(self.table.read_sample((), stored), features, passthrough)

    def iter_batches(self, features: Sequence[str], passthrough: Sequence[str]) -> Iterator[Batch]:
        stored = [self.column, *(name for name in passthrough if name not in self.indices)]
        for batch in self.table.iter_batches((), stored):
            yield self._expand(batch, features, passthrough)

    def iter_column(self, name: str, features: Sequence[str]) -> Iterator[Batch]:
        if name in self.indices:
            return super().iter_column(name, features)
        return self.table.iter_column(name, ())

    def _expand(self, batch: Batch, features: Sequence[str], passthrough: Sequence[str]) -> Batch:
        assert batch.passthrough is not None
        indices = get_feature_indices(self.indices, features, self.path)
        values, stored = self._to_matrix(batch), batch.passthrough
        columns = [
            pl.Series(name, values[:, self.indices[name]]) if name in self.indices else stored[name]
            for name in passthrough
        ]
        return replace(
            batch,
            values=values if indices is None else values[:, indices],
            passthrough=pl.DataFrame(columns) if columns else None,
        )

    def _parse_vectors(self, batch: Batch) -> pl.Series:
        assert batch.passthrough is not None
        cells = batch.passthrough[self.column].alias("").ext.storage()
        if is_vector_type(cells.dtype):
            return cells
        items = (
            to_text(cells)
            .str.replace_many(["null", "None"], ["NaN"] * 2)
            .str.extract_all(VECTOR_ITEM)
        )
        vectors = items.cast(pl.List(pl.Float64), strict=False)
        for row in (vectors.list.drop_nulls().list.len() != items.list.len()).arg_true().head(1):
            raise InputError(
                f"{quote_text(to_text(cells[row : row + 1])[0])} is not a vector.",
                "Expected a list of numbers, such as [0.1, 0.2].",
                location=batch.format_location(row, self.column),
            )
        return vectors

    def _to_matrix(self, batch: Batch) -> np.ndarray:
        vectors = self._parse_vectors(batch)
        lengths = vectors.arr.len() if vectors.dtype == pl.Array else vectors.list.len()
        lengths = lengths.fill_null(0).to_numpy() * vectors.is_not_null().to_numpy()
        is_present = lengths == self.width
        is_valid = is_present | (lengths == 0) if self.context.keep_empty_rows else is_present
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise InputError(
                f"the vector has {lengths[row]} numbers, expected {self.width}.",
                "Remove or correct the row.",
                location=batch.format_location(row, self.column),
            )
        present = vectors if is_present.all() else vectors.filter(is_present)
        items = present.explode()
        if not (items.dtype.is_float() or to_numpy_dtype(items.dtype).kind in "iu"):
            items = items.cast(pl.Float64)
        values = items.to_numpy()[: len(present) * self.width].reshape(-1, self.width)
        if is_present.all():
            return values
        padded = np.full((len(vectors), self.width), np.nan)
        padded[is_present] = values
        return padded


def expand_vectors(reader: Reader, features: Sequence[str] | None) -> Reader:
    """Select the vector column that the options name, or else the only one, if there is any."""
    schema, options = reader.schema, reader.options
    if options.column:
        return VectorReader(reader, resolve_columns(schema, [options.column])[0])
    names = [
        name
        for name, reason in schema.reasons.items()
        if reason is ExclusionReason.VECTORS and name not in options.ignore
    ]
    if not names or (features and set(features) <= set(schema.names)):
        return reader
    if len(names) > 1:
        raise InputError(
            f"it has vectors in {format_names(names)}.",
            t"Select one, as in {Option('column', names[0])}.",
            location=reader.path,
        )
    if len(schema.names) > 1:
        reader.add_note(NoteKind.VECTOR_COLUMN, "column", "ignore", column=quote_text(names[0]))
    return VectorReader(reader, names[0])


def transpose_table(reader: Reader) -> Reader:
    """Make the rows the variables, named by an axis or by the first column of labels."""
    sample_names, reasons = reader.schema.numeric_names, reader.schema.reasons
    if not sample_names:
        raise make_no_features_error(reader.path, reasons)
    labels = [name for name in reader.schema.names if reasons.get(name, "empty") != "empty"]
    batch = _read_all(reader, sample_names, labels[:1])
    values, names = batch.values, None
    if batch.passthrough is not None:
        names = to_text(batch.passthrough.to_series()).fill_null("").to_list()
    floats = values.astype(float, copy=False)
    axis_note = check_axis(floats, sample_names)
    is_unnamed = names is None or all(name.isdigit() for name in names)
    if (axis_note and axis_note.kind is NoteKind.AXIS) or (is_unnamed and has_axis_column(floats)):
        reader.add_note(NoteKind.NAMING_AXIS, column=quote_text(sample_names[0]))
        names = [np.format_float_positional(value, trim="-") for value in values[:, 0] * 1.0]
        values, sample_names, labels = values[:, 1:], sample_names[1:], []
    if not reader.options.keep_totals:
        detector = TotalDetector(len(values))
        detector.add_rows(values.T)
        detector.reject_total_rows(lambda j: f"{reader.path}, column {quote_text(sample_names[j])}")
    if dropped := [name for name in reasons if name not in labels[:1]]:
        reader.add_note(NoteKind.EXCLUDED_BEFORE_TRANSPOSE, columns=format_names(dropped))
    row_names = sample_names if reader.schema.has_names else None
    result = MatrixReader(wrap_array(reader.path, values.T), reader.context, names, row_names)
    result.notes, result.is_matrix = reader.notes, reader.is_matrix
    return result


def read_symmetric_matrix(reader: Reader) -> Reader:
    """Read a correlation or covariance matrix, of which one triangle may be omitted."""
    selection = select_columns(reader.schema, replace(reader.options, ignore=()), None, ())
    labels = [n for n, reason in selection.excluded.items() if reason is not ExclusionReason.EMPTY]
    # A triangle without its diagonal has a column with no values.
    features = [name for name in reader.schema.names if name not in labels]
    batch = _read_all(reader, features, labels[:1])
    values = np.asarray(to_dense(batch.values), float)
    option = Option("input", reader.options.input)
    if values.shape[0] != values.shape[1]:
        problem = t"{option} requires a square matrix, got shape {values.shape!r}."
        raise InputError(problem, "Remove the other rows and columns.", location=reader.path)
    for triangle in (np.triu_indices(len(values), 1), np.tril_indices(len(values), -1)):
        if not values[triangle].any() and values.T[triangle].any():
            values = values.copy()
            values[triangle] = np.nan
    values = mirror_triangle(values)
    if reader.options.input == "correlation" and np.isnan(values.diagonal()).all():
        np.fill_diagonal(values, 1)
    if not is_symmetric(values):
        errors = np.nan_to_num(np.abs(values - values.T), nan=np.inf)
        row, column = divmod(int(errors.argmax()), len(values))
        raise InputError(
            t"{option} requires a complete symmetric matrix, but this entry is "
            t"{values[row, column]:g} and its mirror image is {values[column, row]:g}.",
            location=batch.format_location(row, features[column]),
        )
    names = features if reader.schema.has_names else None
    if names is None and batch.passthrough is not None:
        names = to_text(batch.passthrough.to_series()).fill_null("").to_list()
    ignored = resolve_columns(Schema(reader.path, names or features, {}), reader.options.ignore)
    kept = [j for j, name in enumerate(names or features) if name not in ignored]
    values = ((values + values.T) / 2)[np.ix_(kept, kept)]
    names = [(names or features)[j] for j in kept] if names or ignored else None
    result = MatrixReader(wrap_array(reader.path, values), reader.context, names)
    result.notes = reader.notes
    return result


def _read_all(reader: Reader, features: Sequence[str], passthrough: Sequence[str]) -> Batch:
    batches = (b for b in reader.iter_batches(features, passthrough) if b.values.shape[0])
    return concatenate_batches(batches, 8 * len(features), reader.estimated_row_count, reader.path)
