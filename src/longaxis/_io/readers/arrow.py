"""Read Parquet and Arrow IPC files with pyarrow, which verifies page checksums."""

import json
import mmap
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import ipc, parquet

from longaxis._io.inference.schema import ROW_NAMES, ExclusionReason
from longaxis._io.readers.base import ReadContext, chain_concurrently, make_corruption_error
from longaxis._io.readers.frames import FrameReader, MemoryFrameReader, normalize_names
from longaxis.exceptions import InputError, check_memory

# The Arrow types that polars cannot import, also when they are nested.
_UNSUPPORTED_TYPE = re.compile(r"decimal256|tz=[+-]|interval|union<|run_end|list_view|extension<")
# The NumPy unit of each pandas period frequency.
_PERIOD_UNITS = {"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "h", "min": "m", "s": "s"}


class ArrowReader(FrameReader):
    """A table that a subclass supplies as Arrow record batches."""

    @abstractmethod
    def _iter_record_batches(self, fields: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield batches of at most `row_count` rows that have at least the columns `fields`."""

    def set_arrow_schema(self, schema: pa.Schema, row_count: int) -> None:
        self.estimated_row_count = row_count
        names = normalize_names(schema.names)
        self.fields = dict(zip(names, schema.names, strict=True))
        self.special_fields = {
            field.name: field
            for field in schema
            if _UNSUPPORTED_TYPE.search(str(field.type)) or _get_extension(field)[0]
        }
        empty = pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema=schema)
        types = dict(zip(names, self._convert_batch(empty).dtypes, strict=True))
        declared = {
            name: ExclusionReason.DATE
            for name, field in zip(names, schema, strict=True)
            if _get_extension(field)[0] == "pandas.period"
        }
        # pandas describes its index in the metadata, and stores a range index nowhere else.
        self.ranges: dict[str, range] = {}
        metadata = json.loads((schema.metadata or {}).get(b"pandas", "{}"))
        for level in metadata.get("index_columns", []):
            if isinstance(level, str):
                index_names = [name for name, field in self.fields.items() if field == level]
                declared = dict.fromkeys(index_names, ExclusionReason.ID) | declared
                continue
            values = range(level["start"], level["stop"], level["step"])
            name = str(level["name"] or ROW_NAMES)
            is_informative = level["name"] or values != range(row_count)
            if is_informative and len(values) == row_count and name not in types:
                self.ranges[name], declared[name] = values, ExclusionReason.ID
                types = {name: pl.Int64(), **types}
        self.set_types(types, declared)

    def iter_frames(self, names: Sequence[str], row_count: int) -> Iterator[pl.DataFrame]:
        stored = [name for name in names if name in self.fields] or list(self.fields)[:1]
        fields, start = [self.fields[name] for name in stored], 0
        with _reporting_corruption(self.path):
            for batch in self._iter_record_batches(fields, row_count):
                if not batch.num_rows:
                    continue
                frame = self._convert_batch(batch.select(fields))
                frame.columns = stored
                for name in self.ranges.keys() & names:
                    steps = self.ranges[name].step * np.arange(start, start + frame.height)
                    frame = frame.hstack([pl.Series(name, self.ranges[name].start + steps)])
                start += frame.height
                yield frame[list(names)] if self.ranges else frame

    def _convert_batch(self, batch: pa.RecordBatch) -> pl.DataFrame:
        # polars renames a column with an empty name, so the columns are named by position.
        names, columns = batch.schema.names, batch.columns
        for j, name in enumerate(names if self.special_fields else ()):
            if name in self.special_fields:
                columns[j] = _convert_array(columns[j], self.special_fields[name])
        return pl.DataFrame(pa.table(columns, names=list(map(str, range(len(columns))))))


class ParquetReader(ArrowReader):
    """Decodes row groups on `config.thread_count` threads, and their columns on Arrow's pool."""

    is_decoding_serial = True

    def __init__(self, path: str, context: ReadContext) -> None:
        super().__init__(path, context)
        with parquet.ParquetFile(path) as file:
            self.metadata, schema = file.metadata, file.schema_arrow
        self.set_arrow_schema(schema, self.metadata.num_rows)

    def _iter_record_batches(self, fields: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        # A segment is a run of row groups that fills at least one batch.
        segments: list[list[int]] = []
        segment_row_count = row_count
        for index in range(self.metadata.num_row_groups):
            if segment_row_count >= row_count:
                segments.append([])
                segment_row_count = 0
            segments[-1].append(index)
            segment_row_count += self.metadata.row_group(index).num_rows
        decoders = (self._decode(groups, fields, row_count) for groups in segments)
        config = self.context.config
        if len(segments) < 2 or (config.thread_count or 1) < 2:
            yield from chain.from_iterable(decoders)
            return
        # Reading only a sample starts no threads.
        first = next(decoders)
        yield from islice(first, 1)
        buffer_size = max(1, 2 * config.prefetch_bytes // config.batch_bytes)
        yield from chain_concurrently(
            chain([first], decoders), config.thread_count or 1, buffer_size
        )

    def _decode(
        self, row_groups: list[int], fields: list[str], row_count: int
    ) -> Iterator[pa.RecordBatch]:
        with parquet.ParquetFile(
            self.path,
            metadata=self.metadata,
            buffer_size=2**16,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as file:
            yield from file.iter_batches(row_count, row_groups, fields)


class IpcReader(ArrowReader):
    """An Arrow IPC file (Feather) or stream."""

    def __init__(self, path: str, is_stream: bool, context: ReadContext) -> None:
        super().__init__(path, context)
        self.is_stream = is_stream
        with pa.memory_map(path) as file:
            reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
            schema = reader.schema
            # Counting the rows decompresses only the first column.
            options = ipc.IpcReadOptions(included_fields=[0] if schema.names else [])
            file.seek(0)
            row_counts = [batch.num_rows for batch in self._iter_stored(file, options)]
        max_share = max(row_counts, default=0) / max(1, sum(row_counts))
        self.max_group_bytes = max_share * Path(path).stat().st_size
        self.set_arrow_schema(schema, sum(row_counts))

    def _iter_stored(
        self, source: pa.NativeFile | pa.Buffer, options: ipc.IpcReadOptions
    ) -> Iterator[pa.RecordBatch]:
        if self.is_stream:
            return iter(ipc.open_stream(source, options=options))
        reader = ipc.open_file(source, options=options)
        return map(reader.get_batch, range(reader.num_record_batches))

    def _iter_record_batches(self, fields: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        selected = set(fields)
        indices = [j for j, field in enumerate(self.fields.values()) if field in selected]
        options = ipc.IpcReadOptions(included_fields=indices)
        if self.max_group_bytes <= self.context.config.prefetch_bytes:
            with pa.OSFile(self.path) as file:
                for group in self._iter_stored(file, options):
                    yield from _slice_batch(group, row_count)
            return
        # A record batch is read whole unless the file is memory-mapped.
        with Path(self.path).open("rb") as raw:
            mapped = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
        for group in self._iter_stored(pa.py_buffer(mapped), options):
            for batch in _slice_batch(group, row_count):
                if mapped.size() < len(mapped):
                    raise make_corruption_error(self.path, "it shrank while it was being read")
                # A copy stays valid if the file is truncated later.
                yield pa.concat_batches([batch])
                if hasattr(mmap, "MADV_DONTNEED"):
                    mapped.madvise(mmap.MADV_DONTNEED)


class ArrowTableReader(ArrowReader):
    """An Arrow table in memory."""

    def __init__(self, path: str, table: pa.Table | pa.RecordBatch, context: ReadContext) -> None:
        super().__init__(path, context)
        self.table = pa.table(table)
        self.set_arrow_schema(self.table.schema, table.num_rows)

    def _iter_record_batches(self, fields: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        selected = self.table.select(fields)
        for start in range(0, selected.num_rows, row_count):
            yield from selected.slice(start, row_count).combine_chunks().to_batches()


def open_arrow_file(path: str, file_format: str, context: ReadContext) -> FrameReader:
    """Open a file whose `file_format` is "parquet", "arrow" or "arrow stream"."""
    with _reporting_corruption(path):
        try:
            if file_format == "parquet":
                return ParquetReader(path, context)
            return IpcReader(path, file_format == "arrow stream", context)
        except pa.ArrowNotImplementedError:
            # Only polars reads the 128-bit integers that it writes.
            remedy = "Cast its 128-bit integers to another type."
            check_memory(4 * Path(path).stat().st_size, f"Reading {path}", remedy)
        content = Path(path).read_bytes()
        if file_format == "parquet":
            return MemoryFrameReader(path, pl.read_parquet(content), context)
        frame = pl.read_ipc(content) if file_format == "arrow" else pl.read_ipc_stream(content)
        return MemoryFrameReader(path, frame, context)


@contextmanager
def _reporting_corruption(path: str) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError, PermissionError:
        raise
    except (pa.ArrowException, pl.exceptions.PolarsError, OSError, ValueError) as error:
        raise make_corruption_error(path, error) from None


def _slice_batch(batch: pa.RecordBatch, row_count: int) -> Iterator[pa.RecordBatch]:
    for start in range(0, batch.num_rows, row_count):
        part = batch.slice(start, row_count)
        # The IPC reader does not check offsets, and invalid ones would crash polars.
        part.validate(full=True)
        yield part


def _get_extension(field: pa.Field) -> tuple[str, bytes]:
    """Return the name and the parameters of an extension type, whether or not it is registered."""
    if isinstance(field.type, pa.BaseExtensionType):
        serialize = getattr(field.type, "__arrow_ext_serialize__", bytes)
        return field.type.extension_name, serialize()
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode()
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _convert_array(array: pa.Array, field: pa.Field) -> pa.Array:
    """Convert an array of a type that polars rejects or misinterprets."""
    extension, parameters = _get_extension(field)
    if extension == "arrow.uuid":
        return _format_values(array)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if extension == "pandas.period":
        return _format_periods(array, json.loads(parameters)["freq"].partition("-")[0])
    if extension == "arrow.bool8":
        return array.cast(pa.bool_())
    if pa.types.is_run_end_encoded(array.type):
        from pyarrow.compute import run_end_decode

        array = run_end_decode(array)
    if pa.types.is_timestamp(array.type) and array.type.tz:
        return array.cast(pa.timestamp(array.type.unit, "UTC"))
    if pa.types.is_decimal256(array.type):
        # Text preserves all the digits of an ID.
        return array.cast(pa.float64() if array.type.scale else pa.string())
    if pa.types.is_list_view(array.type) or pa.types.is_large_list_view(array.type):
        array = pa.array(array.to_pylist(), pa.large_list(array.type.value_type))
    return _format_values(array) if _UNSUPPORTED_TYPE.search(str(array.type)) else array


def _format_values(array: pa.Array) -> pa.Array:
    cells = [None if cell is None else str(cell) for cell in array.to_pylist()]
    return pa.array(cells, pa.string()).dictionary_encode()


def _format_periods(array: pa.Array, frequency: str) -> pa.Array:
    """Format pandas period ordinals, which count periods since 1970."""
    ordinals = array.fill_null(0).to_numpy()
    if frequency == "Q":
        cells = [f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}" for ordinal in ordinals.tolist()]
    else:
        unit = _PERIOD_UNITS.get(frequency)
        cells = (ordinals.astype(f"M8[{unit}]") if unit else ordinals).astype(str).tolist()
    return pa.array(cells, pa.string(), mask=array.is_null().to_numpy(zero_copy_only=False))
