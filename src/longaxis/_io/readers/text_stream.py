"""Read a text file or standard input, optionally compressed, as complete rows in UTF-8."""

import codecs
import importlib
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from longaxis._io.inference.dialect import infer_encoding
from longaxis._io.inference.notes import Note, NoteKind, make_note
from longaxis._io.readers.base import ReadContext, make_corruption_error, reject_binary_format
from longaxis.exceptions import InputError, Option

MIN_HEAD_LINES = 40
# A shorter block is the end of the file.
MIN_BLOCK_BYTES = 2**14
MAX_QUOTED_LINES = 1000
_COMPRESSION_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "lzma": rb"\xfd7zXZ\0",
    "compression.zstd": rb"\x28\xb5\x2f\xfd",
}


class TextStream:
    """A source of text. Standard input is recorded for previews until `start_reading`."""

    def __init__(self, path: str, context: ReadContext) -> None:
        self.is_reiterable, self.config = path != "-", context.config
        self.path = path if self.is_reiterable else "standard input"
        self.block_bytes = self.config.head_bytes
        self.notes: list[Note] = []
        if not self.is_reiterable:
            if hasattr(signal, "siginterrupt"):
                # polars makes reads restart after SIGINT, so an idle pipe would block Ctrl-C.
                signal.siginterrupt(signal.SIGINT, True)
            self._stdin_blocks = self._read_blocks()
            self._recorded: list[bytes] = []
            self._is_recording = True
        head = next(self._iter_blocks())
        reject_binary_format(head, self.path)
        self.encoding = context.options.encoding or self._detect_encoding(head)

    def start_reading(self) -> None:
        """End the previews. Standard input can then be iterated once more."""
        if not self.is_reiterable:
            if not self._is_recording:
                raise InputError("Standard input can be read only once.", "Save it to a file.")
            self._is_recording = False

    def read_head(self) -> tuple[bytes, bool]:
        """Return the first rows, and whether they are the whole text."""
        head = b""
        for text, is_last in self.iter_rows():
            head += text
            is_long = head.count(b"\n") >= MIN_HEAD_LINES or len(head) > 8 * self.config.head_bytes
            if is_last or is_long:
                break
        return head, is_last

    def estimate_line_count(self, head: bytes, is_complete: bool) -> int | None:
        """Extrapolate the number of lines from the result of `read_head`."""
        line_count = max(1, head.count(b"\n"))
        if is_complete or not self.is_reiterable:
            return line_count if self.is_reiterable else None
        size: float = Path(self.path).stat().st_size
        with Path(self.path).open("rb") as file:
            if (stream := _open_decompressed(file)) is not file:
                size *= len(stream.read(2 * self.config.head_bytes)) / file.tell()
        return round(line_count * size / len(head))

    def iter_rows(self) -> Iterator[tuple[bytes, bool]]:
        """Yield blocks of complete rows in UTF-8, and whether each is the last."""
        blocks = self._iter_utf8_blocks()
        pending = next(blocks)
        for block in blocks:
            # Totals and footnotes must stay in one block with the last data rows.
            end = _find_last_row_end(pending) if len(block) > MIN_BLOCK_BYTES else 0
            if end:
                yield pending[:end], False
            elif len(pending) > self.config.max_line_bytes:
                raise InputError(
                    f"a line is longer than {self.config.max_line_bytes:,} bytes.",
                    "Check that the rows end in line breaks, or save the table as .npy.",
                    location=self.path,
                )
            pending = pending[end:] + block
        yield pending, True

    def decode(self, text: bytes) -> str:
        """Decode a block from `iter_rows`, which is not validated if the file is UTF-8."""
        try:
            return text.decode()
        except UnicodeError:
            raise self._make_encoding_error() from None

    def _detect_encoding(self, head: bytes) -> str:
        encoding = infer_encoding(head[: len(head) // 4 * 4] if b"\0" in head else head)
        if encoding is None:
            raise InputError(
                "the file is neither text in a common encoding nor a known table format.",
                t"If it is text, set {Option('encoding')}.",
                location=self.path,
            )
        if encoding in ("ascii", "utf-8"):
            return "utf-8"
        kind = NoteKind.ENCODING if encoding in ("utf-16", "utf-32") else NoteKind.GUESSED_ENCODING
        self.notes.append(make_note(kind, "encoding", encoding=encoding))
        return encoding

    def _make_encoding_error(self) -> InputError:
        return InputError(
            f"the file is not valid {self.encoding} throughout.",
            t"Set {Option('encoding')} to its encoding, such as gbk or latin-1.",
            location=self.path,
        )

    def _iter_utf8_blocks(self) -> Iterator[bytes]:
        blocks = self._iter_blocks()
        if codecs.lookup(self.encoding).name != "utf-8":
            blocks = (text.encode() for text in codecs.iterdecode(blocks, self.encoding))
        try:
            first = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
            uses_carriage_returns = b"\r" in first and b"\n" not in first
            for block in chain([first], blocks):
                yield block.replace(b"\r", b"\n") if uses_carriage_returns else block
        except UnicodeError:
            raise self._make_encoding_error() from None

    def _iter_blocks(self) -> Iterator[bytes]:
        if self.is_reiterable:
            yield from self._read_blocks()
            return
        yield from list(self._recorded)
        for block in self._stdin_blocks:
            if self._is_recording:
                self._recorded.append(block)
            yield block

    def _read_blocks(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            file = sys.stdin.buffer
            if self.is_reiterable:
                file = stack.enter_context(Path(self.path).open("rb"))
            stream = _open_decompressed(file)
            is_seekable = self.is_reiterable and stream is file
            try:
                yield self._read_lines(stream, self.config.head_bytes, is_seekable)
                while block := self._read_lines(stream, self.block_bytes, is_seekable):
                    yield block
            except Exception as error:
                # Each decompressor has its own exception types.
                if stream is file or isinstance(error, MemoryError):
                    raise
                raise make_corruption_error(self.path, error) from None

    def _read_lines(self, stream: BinaryIO, size: int, is_seekable: bool) -> bytes:
        """Read `size` bytes and the rest of the line, so that blocks need no splitting."""
        if not is_seekable:
            return stream.read(size) + stream.readline(self.config.head_bytes)
        # Looking ahead saves a copy of the block.
        start = stream.tell()
        stream.seek(start + size)
        size += len(stream.readline(self.config.head_bytes))
        stream.seek(start)
        return stream.read(size)


def _open_decompressed(file: BinaryIO) -> BinaryIO:
    head = file.peek(10) if hasattr(file, "peek") else b""
    for module, signature in _COMPRESSION_SIGNATURES.items():
        if re.match(signature, head):
            return importlib.import_module(module).open(file)
    return file


def _find_last_row_end(text: bytes) -> int:
    """Return the offset after the last line break that is outside quotes."""
    last_line_end = end = text.rfind(b"\n") + 1
    quote_count = text.count(b'"', 0, end) if b'"' in text else 0
    for _ in range(MAX_QUOTED_LINES):
        if quote_count % 2 == 0:
            return end
        previous = text.rfind(b"\n", 0, end - 1) + 1
        quote_count, end = quote_count - text.count(b'"', previous, end), previous
    return last_line_end
