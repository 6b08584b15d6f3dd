"""The adapter through which the input registry reads paths."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields

from longaxis._data.sources import DEFAULT_ROW_ESTIMATE, MatrixInfo, RowSource, StreamSource
from longaxis._io.atomic import PathLike
from longaxis._io.readers.base import Values
from longaxis._io.table import ReadOptions, Table, open_table
from longaxis._text import escape_text, format_exclusions
from longaxis.exceptions import InputError, Option

# The density of a sparse file is assumed, because it is known only for the first file.
ASSUMED_NNZ_PER_ROW = 100


def open_row_source(
    paths: PathLike | Iterable[PathLike],
    weights: None,
    device: None,
    allow_missing: bool,
    labels: Sequence[object] | None = None,
) -> RowSource:
    """Stream the numeric columns of `paths`, or the columns `labels`, with default options.

    The registry sets the weights and the device on the result.
    """
    with _explaining_options():
        table = open_table(paths, features=None if labels is None else list(map(str, labels)))
    logged: set[str] = set()

    def read() -> Iterator[Values]:
        with _explaining_options():
            for batch in table.iter_batches(allow_missing=allow_missing):
                yield batch.values
        # The end of a file can add a note.
        for note in [*table.notes, "" if labels else format_exclusions(table.excluded).strip()]:
            if note and note not in logged:
                logged.add(note)
                logging.getLogger("longaxis").warning(escape_text(note))

    return StreamSource(read, weights, get_matrix_info(table))


def get_matrix_info(table: Table) -> MatrixInfo:
    """Describe `table` for solver selection."""
    row_count, column_count = table.estimated_row_count or DEFAULT_ROW_ESTIMATE, len(table.features)
    return MatrixInfo(
        row_count,
        column_count,
        table.dtype,
        list(table.features) if table.has_column_names else None,
        row_count * min(column_count, ASSUMED_NNZ_PER_ROW) if table.is_sparse else None,
        is_reiterable=table.is_reiterable,
    )


@contextmanager
def _explaining_options() -> Iterator[None]:
    """Say where to pass a reader option that an error names, since estimators take none."""
    try:
        yield
    except InputError as error:
        names = {part.name for part in error.remedy if isinstance(part, Option)}
        if names.isdisjoint(field.name for field in fields(ReadOptions)):
            raise
        advice = (
            " These are keywords of longaxis.analyze. An estimator reads paths with the defaults, "
            "so pass it an array or a data frame instead."
        )
        remedy = error.remedy, advice
        raise type(error)(
            error.problem, remedy, location=error.location, value=error.value
        ) from None
