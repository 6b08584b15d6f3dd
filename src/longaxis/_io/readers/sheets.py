"""Read a sheet of an Excel workbook, applying its percent and zero-padding formats."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from longaxis._io.inference.cells import CURRENCY_SIGNS
from longaxis._io.inference.grid import (
    MAX_SAMPLE_ROWS,
    MIN_SAMPLE_ROWS,
    SAMPLE_CELL_COUNT,
    infer_grid_schema,
)
from longaxis._io.inference.notes import NoteKind, make_note
from longaxis._io.inference.schema import NoRowsError, make_no_rows_error
from longaxis._io.readers.base import ReadContext
from longaxis._io.readers.grid import Chunk, GridReader
from longaxis._io.readers.numbers import NumberParser
from longaxis._text import format_names, quote_text
from longaxis.exceptions import InputError, check_memory

# The memory that a loaded workbook takes, per byte of its file and per cell of a sheet.
FILE_EXPANSION, CELL_BYTES = 30, 64
# A sheet is loaded as a dense rectangle, and a failed allocation would abort the process.
MAX_EMPTY_CELLS = 2**24
_PERCENT_FORMATS = {"9": "0%", "10": "0.00%"}
_ROW_OR_CELL_TAG = r"<(?:\w+:)?(?:row|c)(?:\s[^>]*)?>(?:\s*</)?"
# The errors that Excel added with dynamic arrays, such as #SPILL!, which fastexcel rejects.
_NEW_ERROR_VALUE = re.compile(rb"v>#(?!VALUE|NULL|NAME)[A-Z_]{4,}!?</")
_FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')


@dataclass(frozen=True)
class CellStyles:
    """What fastexcel omits. The first four arrays have an entry for each cell with a value."""

    rows: np.ndarray
    columns: np.ndarray
    is_text: np.ndarray
    format_indices: np.ndarray
    formats: Sequence[str]
    hidden_rows: np.ndarray
    hidden_columns: Sequence[int]


class SheetReader(GridReader):
    """One sheet, held in memory."""

    def __init__(
        self, path: str, workbook: bytes, name: str, styles: CellStyles | None, context: ReadContext
    ) -> None:
        super().__init__(path, context)
        self.cells, self.numbers, first_column = _load_cells(workbook, name)
        percent_indices = self._apply_styles(styles, first_column) if styles else []
        row_count = max(MIN_SAMPLE_ROWS, SAMPLE_CELL_COUNT // max(1, self.cells.width))
        row_count = min(MAX_SAMPLE_ROWS, row_count) + (self.options.header or 0)
        rows = [[cell or "" for cell in row] for row in self.cells.head(row_count).iter_rows()]
        is_complete = self.cells.height <= row_count
        grid = infer_grid_schema(rows, is_complete, self.options, path, numbers=self.numbers)
        self.cells.columns = grid.fields
        self.set_grid(grid, is_complete)
        self.estimated_row_count = self.cells.height - grid.layout.start
        self.percent_columns = [grid.fields[j] for j in percent_indices]
        if styles is None:
            self.add_note(NoteKind.UNREAD_FORMATS)
        else:
            self._report_hidden_cells(styles, first_column)

    def iter_chunks(self, parser: NumberParser, features: Sequence[str]) -> Iterator[Chunk]:
        start = self.grid.layout.start
        yield Chunk(self.cells[start:], start + 1, is_last=True, numbers=self.numbers[start:])

    def _apply_styles(self, styles: CellStyles, first_column: int) -> list[int]:
        """Make the cells agree with the sheet saved as CSV. Return the percent columns' indices."""
        rows, columns = styles.rows, styles.columns - first_column
        is_loaded = (rows < self.cells.height) & (columns >= 0) & (columns < self.cells.width)
        is_text = is_loaded & styles.is_text
        self.numbers[rows[is_text], columns[is_text]] = np.nan
        is_number = is_loaded.copy()
        is_number[is_loaded] = ~np.isnan(self.numbers[rows[is_loaded], columns[is_loaded]])
        texts, percent_indices = self.cells.get_columns(), set()
        for index in np.unique(styles.format_indices[is_number]).tolist():
            code = styles.formats[index].partition(";")[0] if index < len(styles.formats) else ""
            placeholders = _FORMAT_LITERAL.sub("", code)
            is_percent = "%" in placeholders
            is_padded = bool(re.fullmatch(r"[-() /]*0[-() /]*0[-() /0]*", placeholders))
            currency = re.search(f"[{CURRENCY_SIGNS}]", code.replace("[$", ""))
            if not (is_percent or is_padded or currency):
                continue
            is_selected = is_number & (styles.format_indices == index)
            selected_rows, selected_columns = rows[is_selected], columns[is_selected]
            for j in np.unique(selected_columns).tolist():
                cell_rows = selected_rows[selected_columns == j]
                values = pl.Series(self.numbers[cell_rows, j])
                if is_percent:
                    # Excel displays 15 digits, which hides the rounding error of the product.
                    self.numbers[cell_rows, j] = values = (100 * values).round_sig_figs(15)
                    percent_indices.add(j)
                text = values.cast(pl.String).str.strip_suffix(".0")
                if is_percent or currency:
                    text += currency[0] if currency and not is_percent else "%"
                else:
                    text = pl.Series([_fill_digit_mask(code, cell) for cell in text])
                texts[j] = texts[j].scatter(cell_rows, text)
        self.cells = pl.DataFrame(texts)
        return sorted(percent_indices)

    def _report_hidden_cells(self, styles: CellStyles, first_column: int) -> None:
        rows = np.intersect1d(styles.hidden_rows, styles.rows)
        if count := int((rows >= self.grid.layout.start).sum()):
            self.add_note(NoteKind.HIDDEN_ROWS if count > 1 else NoteKind.HIDDEN_ROW, count=count)
        hidden, numeric = set(styles.hidden_columns), set(self.schema.numeric_names)
        fields = enumerate(self.grid.fields, first_column)
        if names := [name for j, name in fields if j in hidden and name in numeric]:
            self.add_note(NoteKind.HIDDEN_COLUMNS, "ignore", columns=format_names(names))


def open_workbook(path: str, context: ReadContext) -> SheetReader:
    """Open the requested sheet, or else the first visible one that has numeric columns."""
    check_memory(Path(path).stat().st_size * FILE_EXPANSION, f"Reading {path}", "Save it as CSV.")
    # Given bytes, fastexcel detects the format from the content instead of the suffix.
    content = Path(path).read_bytes()
    try:
        workbook = _select_workbook_type(content)(path, content)
        names = fastexcel.read_excel(content).sheet_names
        if context.options.sheet is not None:
            return workbook.open_sheet(_find_sheet(path, names, context.options.sheet), context)
        return _open_first_table(workbook, names, context)
    except InputError, MemoryError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        # zipfile, ElementTree, xlrd and fastexcel each raise several types for corrupt input.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"the file is not a readable workbook ({cause}).",
            "Remove any password, and save it again as .xlsx or CSV.",
            location=path,
        ) from None


def _find_sheet(path: str, names: list[str], sheet: str | int) -> str:
    if sheet in names:
        return str(sheet)
    if str(sheet).isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise InputError(
        f"the workbook has no sheet {quote_text(sheet)}.",
        f"It has {format_names(names, 20)}.",
        location=path,
        value=sheet,
    )


def _open_first_table(workbook: _Workbook, names: list[str], context: ReadContext) -> SheetReader:
    readers, errors = [], []
    for name in filter(workbook.is_visible, names):
        try:
            reader = workbook.open_sheet(name, context)
        except InputError as error:
            if not isinstance(error, NoRowsError) and error.parameter != "header":
                raise
            errors.append(error)
            continue
        if others := [other for other in names if other != name]:
            fields = {"sheet": quote_text(name), "others": format_names(others)}
            reader.notes.insert(0, make_note(NoteKind.SHEET, "sheet", **fields))
        if reader.schema.numeric_names:
            return reader
        readers.append(reader)
    if not readers:
        raise errors[0] if errors else make_no_rows_error(workbook.path)
    return max(readers, key=lambda reader: reader.cells.height)


class _Workbook:
    """A workbook in a format whose cell styles are not read: .xlsb or .ods."""

    def __init__(self, path: str, content: bytes) -> None:
        self.path, self.content = path, content

    def is_visible(self, name: str) -> bool:
        return fastexcel.read_excel(self.content).load_sheet(name, n_rows=0).visible == "visible"

    def open_sheet(self, name: str, context: ReadContext) -> SheetReader:
        return SheetReader(self.path, self.content, name, None, context)


class _XlsWorkbook(_Workbook):
    def open_sheet(self, name: str, context: ReadContext) -> SheetReader:
        import xlrd

        book = xlrd.open_workbook(
            file_contents=self.content, formatting_info=True, on_demand=True, logfile=io.StringIO()
        )
        sheet = book.sheet_by_name(name)
        types = np.array([sheet.row_types(i) for i in range(sheet.nrows)], ndmin=2)
        rows, columns = np.nonzero(~np.isin(types, (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK)))
        styles = CellStyles(
            rows,
            columns,
            types[rows, columns] == xlrd.XL_CELL_TEXT,
            np.array(
                list(map(sheet.cell_xf_index, rows.tolist(), columns.tolist(), strict=True)), int
            ),
            [book.format_map[style.format_key].format_str or "" for style in book.xf_list],
            np.array([i for i, row in sheet.rowinfo_map.items() if row.hidden], int),
            [j for j, column in sheet.colinfo_map.items() if column.hidden],
        )
        return SheetReader(self.path, self.content, name, styles, context)


class _XlsxWorkbook(_Workbook):
    def __init__(self, path: str, content: bytes) -> None:
        super().__init__(path, content)
        self.archive = zipfile.ZipFile(io.BytesIO(content))
        size = sum(member.file_size for member in self.archive.infolist())
        check_memory(4 * size, f"Reading {path}", "Save it as CSV.")
        self.sheets = {sheet.get("name"): sheet for sheet in self._find("xl/workbook.xml", "sheet")}

    def _find(self, member: str, pattern: str) -> list[ElementTree.Element]:
        if member not in self.archive.namelist():
            return []
        return ElementTree.fromstring(self.archive.read(member)).findall(f".//{{*}}{pattern}")

    def is_visible(self, name: str) -> bool:
        return self.sheets[name].get("state", "visible") == "visible"

    def open_sheet(self, name: str, context: ReadContext) -> SheetReader:
        link = next(value for key, value in self.sheets[name].items() if key.endswith("}id"))
        links = self._find("xl/_rels/workbook.xml.rels", "Relationship")
        target = next(element.attrib["Target"] for element in links if element.get("Id") == link)
        member = posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")
        xml, error_count = _NEW_ERROR_VALUE.subn(b"v>#N/A</", self.archive.read(member))
        styles = _scan_sheet(xml.decode(errors="replace"), self._read_formats())
        if not len(styles.rows):
            raise make_no_rows_error(self.path)
        self._check_extent(name, styles)
        content = self._replace_member(member, xml) if error_count else self.content
        return SheetReader(self.path, content, name, styles, context)

    def _read_formats(self) -> list[str]:
        custom = self._find("xl/styles.xml", "numFmts/{*}numFmt")
        codes = _PERCENT_FORMATS | {f.attrib["numFmtId"]: f.get("formatCode", "") for f in custom}
        styles = self._find("xl/styles.xml", "cellXfs/{*}xf")
        return [codes.get(style.get("numFmtId", ""), "") for style in styles]

    def _check_extent(self, name: str, styles: CellStyles) -> None:
        row_count, column_count = int(styles.rows.max()) + 1, int(styles.columns.max()) + 1
        if row_count * column_count > MAX_EMPTY_CELLS + 10 * len(styles.rows):
            raise InputError(
                f"sheet {quote_text(name)} is nearly empty but extends to row {row_count:,} and "
                f"column {column_count:,}.",
                "Delete the cells that are far from the table, or save the table as CSV.",
                location=self.path,
            )
        size = CELL_BYTES * row_count * column_count
        check_memory(size, f"Reading {self.path}", "Save it as CSV.")

    def _replace_member(self, member: str, data: bytes) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in self.archive.namelist():
                archive.writestr(name, data if name == member else self.archive.read(name))
        return buffer.getvalue()


def _select_workbook_type(content: bytes) -> type[_Workbook]:
    if not content.startswith(b"PK"):
        return _XlsWorkbook
    names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    return _XlsxWorkbook if "xl/workbook.xml" in names else _Workbook


def _scan_sheet(xml: str, formats: Sequence[str]) -> CellStyles:
    """Extract the position, type and style of each cell from the start tags of a sheet."""
    tags = pl.Series([xml]).str.extract_all(_ROW_OR_CELL_TAG).explode().drop_nulls()

    def get_attribute(tags: pl.Series, name: str, pattern: str) -> pl.Series:
        return tags.str.extract(rf"""\s{name}=["']({pattern})""")

    is_row = tags.str.contains(r"^<(?:\w+:)?row").to_numpy()
    row_tags = tags.filter(is_row)
    row_indices = _fill_positions(get_attribute(row_tags, "r", r"\d+").cast(pl.Float64).to_numpy())
    letters = get_attribute(tags, "r", "[A-Z]{1,3}")
    column_numbers = {
        name: sum((ord(letter) - 64) * 26**i for i, letter in enumerate(reversed(name)))
        for name in letters.drop_nulls().unique()
    }
    explicit = letters.replace_strict(column_numbers, default=None, return_dtype=pl.Float64)
    is_filled = ~is_row & ~tags.str.contains("(/>|</)$").to_numpy()
    cell_tags = tags.filter(is_filled)
    is_hidden = get_attribute(row_tags, "hidden", "1|true").is_not_null().to_numpy()
    hidden_columns: list[int] = []
    for tag in re.findall(r"<(?:\w+:)?col\s[^>]*>", xml[: xml.find("sheetData")]):
        attributes = dict(re.findall(r"""(\w+)=["'](\w+)""", tag))
        if attributes.get("hidden") in ("1", "true"):
            hidden_columns += range(int(attributes["min"]) - 1, min(2**14, int(attributes["max"])))
    return CellStyles(
        row_indices[is_row.cumsum()[is_filled] - 1],
        _fill_positions(np.where(is_row, 0, explicit.to_numpy()))[is_filled],
        get_attribute(cell_tags, "t", "s|inlineStr").is_not_null().to_numpy(),
        get_attribute(cell_tags, "s", r"\d+").cast(pl.Int64).fill_null(0).to_numpy(),
        formats,
        row_indices[is_hidden],
        hidden_columns,
    )


def _fill_positions(numbers: np.ndarray) -> np.ndarray:
    """Convert positions from 1 to indices. An omitted position (NaN) follows the previous one."""
    sequence = np.arange(len(numbers))
    offsets = pl.Series(numbers - sequence, nan_to_null=True).forward_fill().fill_null(1)
    return (offsets.to_numpy() + sequence - 1).astype(int)


def _fill_digit_mask(code: str, digits: str) -> str:
    """Format a natural number with a number format such as 00000 or 000-00-0000."""
    if not digits.isdigit():
        return digits
    tokens = re.findall(f"{_FORMAT_LITERAL.pattern}|.", code)
    digits = digits.zfill(tokens.count("0"))
    excess = len(digits) - tokens.count("0")
    remaining = iter([digits[: excess + 1], *digits[excess + 1 :]])
    return "".join(
        next(remaining) if token == "0" else "" if token[0] in "[_*" else token.strip('"\\')
        for token in tokens
    )


def _load_cells(workbook: bytes, name: str) -> tuple[pl.DataFrame, np.ndarray, int]:
    """Return a sheet's cells as text and as numbers, and the index of its first column."""
    book = fastexcel.read_excel(workbook)
    text_sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    floats = pl.DataFrame(book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float"))
    numbers, columns = np.empty(floats.shape, order="F"), []
    for j, (text, exact) in enumerate(zip(pl.DataFrame(text_sheet), floats, strict=True)):
        # A boolean has a float value but no numeric text.
        rounded = text.cast(pl.Float64, strict=False)
        numbers[:, j] = np.where(rounded.is_null().to_numpy(), np.nan, exact.to_numpy())
        # fastexcel rounds numbers to nine decimals as it converts them to text.
        is_exact = (rounded == exact).fill_null(True)
        columns.append(_strip_midnight(text).zip_with(is_exact, exact.cast(pl.String)))
    first_column = text_sheet.selected_columns[0].absolute_index if columns else 0
    return pl.DataFrame(columns), numbers, first_column


def _strip_midnight(cells: pl.Series) -> pl.Series:
    """Remove the time that fastexcel appends to dates, unless the column has other times."""
    times = cells.str.extract(r"^\d{4}-\d\d-\d\d (\d\d:\d\d:\d\d.*)").drop_nulls()
    has_only_dates = len(times) and (times == "00:00:00").all()
    return cells.str.strip_suffix(" 00:00:00") if has_only_dates else cells
