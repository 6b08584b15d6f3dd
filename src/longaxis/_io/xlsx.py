"""The xlsx writer.

XlsxWriter takes microseconds per cell. It is used only for the layout of an empty workbook; polars
generates the XML of the cells, which is inserted into the archive.
"""

import functools
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl

from longaxis._text import get_display_width

if TYPE_CHECKING:
    from xlsxwriter.format import Format
    from xlsxwriter.worksheet import Worksheet

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 2**20, 2**14, 2**15 - 1
# Excel keeps 15 digits, so a longer integer, which is usually an ID, is written as text.
MAX_EXACT_INTEGER = 10**15 - 1
BATCH_CELLS = 2**19
# Some readers reject ZIP64, so it is used only for sheets that may need it.
ZIP64_BYTES = 2**31
# In characters. A sheet wider than PAGE_WIDTH is printed across several pages.
NUMBER_WIDTH, TEXT_WIDTH, PAGE_WIDTH = 12, 100, 240
_CONTROLS = [code for code in [*range(32), 0xFFFE, 0xFFFF] if code not in (9, 10)]
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {chr(c): f"_x{c:04X}_" for c in _CONTROLS}


class Sheet(NamedTuple):
    """A table under a header row."""

    frame: pl.DataFrame
    formats: Mapping[str, str] = {}
    """Number formats by column name, such as "0.000". The cells keep every digit."""


class _ColumnStyle(NamedTuple):
    header: Format
    body: Format


def write_xlsx(path: Path, sheets: Mapping[str, Sheet]) -> None:
    """Write `sheets` to `path`. A sheet with too many rows continues in "Name 2" and so on.

    Text is never written as a formula, and is truncated to `MAX_CHARACTERS`.
    """
    import xlsxwriter

    layout, contents = io.BytesIO(), {}
    with xlsxwriter.Workbook(layout, {"in_memory": True}) as workbook:
        # XlsxWriter assigns an index only to the first of two equal formats.
        get_format = functools.cache(lambda **properties: workbook.add_format(properties))
        for number, (name, sheet) in enumerate(_split_sheets(sheets), 1):
            styles = _format_worksheet(workbook.add_worksheet(name), sheet, get_format)
            contents[f"xl/worksheets/sheet{number}.xml"] = sheet.frame, styles
    with ZipFile(layout) as source, ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as target:
        for name in source.namelist():
            if name not in contents:
                target.writestr(name, source.read(name))
                continue
            frame, styles = contents[name]
            with target.open(name, "w", force_zip64=_needs_zip64(frame)) as file:
                _write_worksheet(file, source.read(name), frame, styles)


def _split_sheets(sheets: Mapping[str, Sheet]) -> Iterator[tuple[str, Sheet]]:
    for name, (frame, formats) in sheets.items():
        for index, start in enumerate(range(0, max(frame.height, 1), MAX_ROWS - 1)):
            suffix = f" {index + 1}" if index else ""
            title = re.sub(r"[\[\]:*?/\\]", " ", name)[: 31 - len(suffix)] + suffix
            part = frame.slice(start, MAX_ROWS - 1)
            yield title, Sheet(pl.DataFrame(map(_to_cell_type, part)), formats)


def _to_cell_type(column: pl.Series) -> pl.Series:
    """Convert a column to numbers, booleans or strings."""
    dtype = column.dtype
    if dtype.is_integer() or dtype.is_float() or dtype in (pl.Boolean, pl.String):
        return column
    if dtype.is_nested() or dtype in (pl.Object, pl.Binary, pl.Duration):
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    return column.cast(pl.String)


def _format_worksheet(
    worksheet: Worksheet, sheet: Sheet, get_format: Callable[..., Format]
) -> list[_ColumnStyle]:
    styles, total_width = [], 0
    for index, column in enumerate(sheet.frame):
        is_text = column.dtype == pl.String
        alignment = {"align": "left", "indent": 1} if is_text else {"align": "right"}
        number_format = {"num_format": sheet.formats.get(column.name, "General")}
        style = _ColumnStyle(
            get_format(**alignment, bold=True, bottom=1),
            get_format(**(alignment if is_text else number_format)),
        )
        texts = column.head(100).drop_nulls().to_list() if is_text else []
        width = max(map(get_display_width, texts), default=NUMBER_WIDTH)
        width = 3 + min(max(width, get_display_width(column.name) + 2), TEXT_WIDTH)
        worksheet.set_column(index, index, width)
        # A format gets an index only if a cell uses it.
        worksheet.write_blank(0, index, None, style.header)
        worksheet.write_blank(1, index, None, style.body)
        styles.append(style)
        total_width += width
    worksheet.freeze_panes(1, 0)
    worksheet.repeat_rows(0)
    worksheet.set_header("&C&A")
    worksheet.set_landscape()
    if total_width <= PAGE_WIDTH:
        worksheet.fit_to_pages(1, 0)
    return styles


def _needs_zip64(frame: pl.DataFrame) -> bool:
    texts = frame.select(pl.col(pl.String))
    markup_bytes = frame.height * (32 + 48 * frame.width + 24 * texts.width)
    return markup_bytes + 7 * texts.estimated_size() >= ZIP64_BYTES


def _write_worksheet(
    file: IO[bytes], template: bytes, frame: pl.DataFrame, styles: Sequence[_ColumnStyle]
) -> None:
    from xlsxwriter.utility import xl_rowcol_to_cell

    dimension = f'<dimension ref="A1:{xl_rowcol_to_cell(frame.height, frame.width - 1)}"/>'
    template = re.sub(rb"<dimension [^>]*>", dimension.encode(), template, count=1)
    prefix, suffix = re.split(rb"(?<=<sheetData>).*(?=</sheetData>)", template)
    names = pl.DataFrame({"name": frame.columns, "style": [s.header.xf_index for s in styles]})
    cells = _format_text_cells(pl.col("name"), pl.format(' s="{}"', "style"))
    header = f'<row r="1">{names.select(cells.str.join()).item()}</row>'
    batch_rows = max(16, BATCH_CELLS // frame.width)
    # One batch is compressed while the next is formatted.
    with ThreadPoolExecutor(1) as executor:
        pending = executor.submit(file.write, prefix + header.encode())
        for start in range(0, frame.height, batch_rows):
            xml = _format_rows(frame.slice(start, batch_rows), start + 2, styles)
            pending.result()
            pending = executor.submit(file.write, xml)
        pending.result()
    file.write(suffix)


def _format_rows(frame: pl.DataFrame, first_row: int, styles: Sequence[_ColumnStyle]) -> bytes:
    """Return the XML of rows numbered from `first_row`. Cells without an address are in order."""
    cells = [
        _format_cells(column, pl.nth(index), f' s="{i}"' if (i := style.body.xf_index) else "")
        for index, (column, style) in enumerate(zip(frame, styles, strict=True))
    ]
    opening_tag = pl.format('<row r="{}">', pl.int_range(pl.len()) + first_row)
    buffer = io.BytesIO()
    rows = frame.select(pl.concat_str(opening_tag, *cells, pl.lit("</row>")))
    rows.write_csv(buffer, include_header=False, quote_style="never")
    return buffer.getvalue()


def _format_cells(values: pl.Series, column: pl.Expr, attribute: str) -> pl.Expr:
    style = pl.lit(attribute)
    if values.dtype == pl.String:
        cells = _format_text_cells(column, style)
    elif values.dtype == pl.Boolean:
        cells = pl.format('<c t="b"{}><v>{}</v></c>', style, column.cast(pl.Int8))
    else:
        cells = pl.format("<c{}><v>{}</v></c>", style, pl.when(column.is_finite()).then(column))
        magnitude = values.cast(pl.Float64).abs()
        needs_text = magnitude.is_infinite()
        needs_text = needs_text if values.dtype.is_float() else magnitude > MAX_EXACT_INTEGER
        if needs_text.any():
            text = _format_text_cells(column.cast(pl.String), style)
            cells = pl.when(pl.lit(needs_text)).then(text).otherwise(cells)
    return cells.fill_null("<c/>")


def _format_text_cells(column: pl.Expr, style: pl.Expr) -> pl.Expr:
    text = column.str.head(MAX_CHARACTERS).str.replace_all("(_x[0-9A-Fa-f]{4}_)", "_x005F${1}")
    template = '<c t="inlineStr"{}><is><t xml:space="preserve">{}</t></is></c>'
    return pl.format(template, style, text.str.replace_many(_ESCAPES))
