"""The interface that every format implements, and helpers for sequences of batches."""

import re
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from queue import SimpleQueue
from threading import Semaphore, Thread
from typing import TYPE_CHECKING

import numpy as np

from longaxis._io.inference.notes import Note, NoteKind, format_note, make_note
from longaxis._io.inference.schema import Schema, make_no_rows_error
from longaxis._io.inference.totals import MAX_COMPARED_COLUMNS
from longaxis._io.options import ReaderConfig, ReadOptions
from longaxis._text import quote_text
from longaxis.exceptions import InputError, Option, Text, check_memory

if TYPE_CHECKING:
    import polars as pl
    from scipy.sparse import csr_array

type Values = np.ndarray | csr_array

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 20, 200
SAMPLE_CELL_COUNT = 20_000

_BINARY_FORMATS = {
    rb"%PDF": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|RIFF": "an image or a media file",
    rb"SQLite format": "an SQLite database",
    rb".{8}DUCK": "a DuckDB database",
    rb".{4}Standard (Jet|ACE)": "an Access database",
    rb"RD[XAB][23]\n|[XB]\n\0\0": "an R data file",
    rb"MATLAB \d": "a MATLAB file",
    rb"CDF[\x01\x02\x05]": "a NetCDF file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"ORC": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"FEA1": "a Feather version 1 file",
    rb"PARE": "an encrypted Parquet file",
    rb"GGUF": "a GGUF model",
    rb"SIMPLE  =": "a FITS file",
    rb"FCS[23]": "a flow cytometry (FCS) file",
    rb"HEADER RECORD\*": "a SAS transport file",
    rb"7z\xbc\xaf|Rar!|\x04\x22\x4d\x18|.{257}ustar": "an archive",
    rb"PAR1|ARROW1|\xff{4}|\x93NUMPY|PK\x03\x04|\xd0\xcf\x11\xe0|\x89HDF|\$FL[23]|<stata_dta>": (
        "a binary table that is compressed or piped, and can only be read from a plain file"
    ),
}


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file."""

    values: Values
    """Shape (n_rows, n_features): a NumPy array in either order, possibly read-only, or CSR."""
    passthrough: pl.DataFrame | None
    """The excluded columns, if they were requested."""
    path: str
    first_row: int
    """Counted from 1 among the data rows of the file."""
    line_numbers: np.ndarray | None = None
    """The line of each row in a text file or a sheet."""

    def format_location(self, row: int, column: str) -> str:
        """Format the file, row and column of a cell. `row` is an index into this batch."""
        line = "" if self.line_numbers is None else f" (line {self.line_numbers[row]})"
        return f"{self.path}, row {self.first_row + row}{line}, column {quote_text(column)}"


@dataclass(frozen=True)
class ReadContext:
    """The settings that all readers of a table share."""

    options: ReadOptions
    config: ReaderConfig
    keep_empty_rows: bool = False
    """Whether a record without values is a row of NaN, instead of being skipped."""


class Reader(ABC):
    """One file or one table in memory. It holds no open file, so it can be pickled."""

    schema: Schema
    estimated_row_count: int | None = None
    is_sparse = False
    is_reiterable = True
    is_matrix = False
    """Whether the values come from one homogeneous array."""
    removes_totals = False
    """Whether subtotal rows are removed while reading."""
    is_decoding_serial = False
    """Whether decoding may use only one core, so that several files should be read at once."""
    sample_cells: Mapping[str, Sequence[str]] = {}
    """The first cells of the columns whose role was inferred from their text."""
    column_labels: Mapping[str, str] = {}
    percent_columns: Sequence[str] = ()
    """The columns of a sheet that were multiplied by 100 because of their format."""

    def __init__(self, path: str, context: ReadContext) -> None:
        self.path, self.context, self.options = path, context, context.options
        self.notes: list[Note | Text] = []

    @abstractmethod
    def iter_batches(self, features: Sequence[str], passthrough: Sequence[str]) -> Iterator[Batch]:
        """Yield `features` as numbers, with NaN for missing values, and `passthrough` as stored."""

    @abstractmethod
    def read_sample(self, features: Sequence[str], passthrough: Sequence[str] = ()) -> Batch:
        """Return the first rows without consuming a stream. Invalid cells are NaN."""

    def iter_column(self, name: str, features: Sequence[str]) -> Iterator[Batch]:
        """Yield the numbers of one column, as the last, for the rows that `features` would have."""
        # The first features determine which rows are totals.
        return self.iter_batches([*features[:MAX_COMPARED_COLUMNS], name], ())

    def get_dtype(self, features: Sequence[str]) -> np.dtype:
        return np.dtype(np.float64)

    def get_stored_type(self, name: str) -> pl.DataType | None:
        """Return the type of a passthrough column, or None for text."""
        return None

    def get_batch_row_count(self, row_bytes: float) -> int:
        return max(1, int(self.context.config.batch_bytes / max(1, row_bytes)))

    def add_notes(self, notes: Iterable[Note | Text]) -> None:
        """Record those of `notes` that are new. Every pass over a file reports the same ones."""
        for note in notes:
            if format_note(note) not in map(format_note, self.notes):
                self.notes.append(note)

    def add_note(self, kind: NoteKind, *options: Option | str, **fields: object) -> None:
        self.add_notes([make_note(kind, *options, **fields)])


def get_sample_row_count(column_count: int) -> int:
    return min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, SAMPLE_CELL_COUNT // max(1, column_count)))


def make_corruption_error(path: str, cause: object) -> InputError:
    detail = str(cause).partition("\n")[0].rstrip(".")
    return InputError(
        f"the file is corrupt or truncated ({detail}).", "Save or copy it again.", location=path
    )


def reject_binary_format(head: bytes, path: str) -> None:
    """Raise if `head` is the start of a well-known binary format that is not read as text."""
    if b"\0" in head[:4096] or head.startswith((b"%PDF", b"SIMPLE  =", b"HEADER REC", b"\x80")):
        for signature, description in _BINARY_FORMATS.items():
            if re.match(signature, head, re.S):
                raise InputError(
                    f"this is {description}.",
                    "Extract or export the table to a CSV or Parquet file.",
                    location=path,
                )


def concatenate_batches(
    batches: Iterable[Batch], row_bytes: int, estimated_row_count: int | None, path: str
) -> Batch:
    """Join `batches` into one, unless they exceed the available memory."""
    purpose = f"Loading all of {path}"
    remedy = "Use fewer rows, or longaxis fit, which streams files of any size."
    check_memory(2 * row_bytes * (estimated_row_count or 0), purpose, remedy)
    parts, row_count = [], 0
    for batch in batches:
        parts.append(batch)
        row_count += batch.values.shape[0]
        check_memory(row_count * row_bytes, purpose, remedy)
    if not parts:
        raise make_no_rows_error(path)
    if len(parts) == 1 and isinstance(parts[0].values, np.ndarray):
        # A view of the caller's array could change later.
        return replace(parts[0], values=np.require(parts[0].values, requirements="O"))
    blocks = [part.values for part in parts]
    if isinstance(blocks[0], np.ndarray):
        values = np.concatenate(blocks)
    else:
        from scipy.sparse import vstack

        values = vstack(blocks, format="csr")
    passthrough = None
    if frames := [part.passthrough for part in parts if part.passthrough is not None]:
        import polars as pl

        passthrough = pl.concat(frames) if frames[0].width else pl.DataFrame(height=row_count)
    return Batch(values, passthrough, parts[0].path, 1)


class _Producer[T]:
    """Runs an iterator on a thread, at most `buffer_size` items ahead of its consumer."""

    def __init__(self, items: Iterable[T], buffer_size: int) -> None:
        self.queue: SimpleQueue[tuple[T] | BaseException | None] = SimpleQueue()
        self.free_slots, self.is_cancelled = Semaphore(buffer_size), False
        self.thread = Thread(target=self._run, args=(items,), name="longaxis-read", daemon=True)
        self.thread.start()

    def _run(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                self.queue.put((item,))
                self.free_slots.acquire()
                if self.is_cancelled:
                    break
            self.queue.put(None)
        except BaseException as error:
            self.queue.put(error)

    def request_stop(self) -> None:
        self.is_cancelled = True
        self.free_slots.release()


def chain_concurrently[T](
    iterables: Iterable[Iterable[T]], thread_count: int, buffer_size: int
) -> Iterator[T]:
    """Chain `iterables` in order, while up to `thread_count` of them run ahead on threads.

    Threads are added only while the consumer has to wait, so a slow one keeps few buffers filled.
    """
    pending, active_count = iter(iterables), 1
    producers: deque[_Producer[T]] = deque()
    try:
        while True:
            if producers and producers[0].queue.empty():
                active_count = min(thread_count, 2 * active_count)
            for items in islice(pending, active_count - len(producers)):
                producers.append(_Producer(items, buffer_size - 1))
            if not producers:
                return
            entry = producers[0].queue.get()
            if isinstance(entry, BaseException):
                raise entry
            if entry is None:
                producers.popleft().thread.join()
            else:
                producers[0].free_slots.release()
                yield entry[0]
    finally:
        for producer in producers:
            producer.request_stop()
        for producer in () if sys.is_finalizing() else producers:
            producer.thread.join()
