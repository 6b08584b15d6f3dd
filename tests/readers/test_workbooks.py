"""A sheet gives the same table as the CSV saved from it."""

import re
import zipfile

import numpy as np
import openpyxl
import pytest

from longaxis._io.table import open_table
from longaxis.exceptions import InputError

ROWS = [["a", "b", "c"], [0.07, 17, 1.003], [0.125, 4021, 2.004], [0.5, 333, 7.125]]


@pytest.fixture(params=["xlsx", "xls"])
def save_sheet(request, tmp_path):
    """Save rows at cell B2, with number formats by column index or by (row, column)."""

    def save(rows, formats=None, hidden_rows=(), hidden_columns=()):
        path, formats = tmp_path / f"t.{request.param}", formats or {}
        cells = [
            (i + 1, j + 1, value, formats.get((i, j), formats.get(j, "General")))
            for i, row in enumerate(rows)
            for j, value in enumerate(row)
        ]
        if request.param == "xlsx":
            book = openpyxl.Workbook()
            for i, j, value, code in cells:
                book.active.cell(i + 1, j + 1, value).number_format = code
            for i in hidden_rows:
                book.active.row_dimensions[i + 2].hidden = True
            for j in hidden_columns:
                book.active.column_dimensions["BCDE"[j]].hidden = True
        else:
            xlwt = pytest.importorskip("xlwt")
            book = xlwt.Workbook()
            sheet = book.add_sheet("Sheet")
            for i, j, value, code in cells:
                sheet.write(i, j, value, xlwt.easyxf(num_format_str=code))
            for i in hidden_rows:
                sheet.row(i + 1).hidden = True
            for j in hidden_columns:
                sheet.col(j + 1).hidden = True
        book.save(path)
        return path

    return save


def rewrite_sheet(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet1.xml"
    members[name] = re.sub(pattern, replacement, members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_text_cell_does_not_change_numeric_cells(save_sheet):
    values = open_table(save_sheet([*ROWS, [0.25, "12,5", 3.001]])).read_all().values
    assert values.tolist() == [*ROWS[1:], [0.25, 12.5, 3.001]]


def test_numbers_stored_as_text_follow_their_locale(save_sheet):
    values = open_table(save_sheet([*ROWS, ["0,25", "1.234", 3.001]])).read_all().values
    assert values[-1].tolist() == [0.25, 1234, 3.001]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *((code, [7, 12.5, 50]) for code in ("0%", "0.00%", "0.0%;[Red]-0.0%")),
        *((code, [0.07, 0.125, 0.5]) for code in ('0.0"%"', "0.0\\%", "[$€-407] 0.00", "0.000")),
    ],
)
def test_percent_format_is_read_as_displayed(save_sheet, code, expected):
    assert open_table(save_sheet(ROWS, {0: code})).read_all().values[:, 0].tolist() == expected


def test_model_fitted_on_fractions_is_rejected(save_sheet):
    table, values = open_table(save_sheet(ROWS, {0: "0%"})), np.array(ROWS[1:])
    with pytest.raises(InputError, match=r'column "a".*fitted on fractions'):
        table.check_percent_scale(values.mean(axis=0), values.std(axis=0))
    values[:, 0] *= 100
    table.check_percent_scale(values.mean(axis=0), values.std(axis=0))


@pytest.mark.parametrize(
    ("code", "first"), [("00000", "00017"), ("000\\-000", "000-017"), ('"M"0000', "M0017")]
)
def test_zero_padded_column_is_excluded(save_sheet, code, first):
    table = open_table(save_sheet(ROWS, {1: code}))
    assert table.features == ["a", "c"]
    assert table.read_all(passthrough=True).passthrough["b"][0] == first


def test_mixed_currency_formats_raise(save_sheet):
    with pytest.raises(InputError, match=r"row 3 .*another currency"):
        open_table(save_sheet(ROWS, {1: '"$"#,##0', (3, 1): "[$€-407]#,##0"})).read_all()


def test_hidden_rows_and_columns_are_reported(save_sheet):
    table = open_table(save_sheet(ROWS, hidden_rows=[1, 3], hidden_columns=[2]))
    assert table.read_all().values.tolist() == ROWS[1:]
    assert "2 rows hidden" in table.notes[0] and '"c" hidden' in table.notes[0]


def test_blank_row_is_kept_on_request(save_sheet):
    path = save_sheet([*ROWS[:2], [], *ROWS[2:]])
    assert len(open_table(path).read_all().values) == 3
    assert np.isnan(open_table(path, keep_empty_rows=True).read_all().values[1]).all()


@pytest.mark.parametrize("save_sheet", ["xlsx"], indirect=True)
class TestSheetXml:
    @pytest.mark.parametrize("error", [b"#SPILL!", b"#CALC!", b"#FIELD!", b"#GETTING_DATA"])
    def test_error_value_is_missing(self, save_sheet, error):
        path = save_sheet([*ROWS, [1, "#N/A", 2]])
        rewrite_sheet(path, b"#N/A", error)
        values = open_table(path).read_all(allow_missing=True).values
        np.testing.assert_array_equal(values, [*ROWS[1:], [1, np.nan, 2]])

    def test_cell_references_may_be_omitted(self, save_sheet):
        path = save_sheet(ROWS, {0: "0%"})
        rewrite_sheet(path, rb' r="([CD]\d|[3-9])"', b"")
        assert open_table(path).read_all().values[:, 0].tolist() == [7, 12.5, 50]

    def test_distant_cell_without_declared_dimension_raises(self, save_sheet):
        path = save_sheet(ROWS)
        cell = b'<row r="900000"><c r="XFD900000"><v>1</v></c></row></sheetData>'
        rewrite_sheet(path, b"</sheetData>", cell)
        with pytest.raises(InputError, match="nearly empty"):
            open_table(path)


def test_error_in_first_sheet_does_not_select_the_second(tmp_path):
    book = openpyxl.Workbook()
    for row in [["a", "b"], ["1,234", 1], ["2,345", 2]]:
        book.active.append(row)
    for row in ROWS:
        (book["other"] if "other" in book else book.create_sheet("other")).append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="decimal"):
        open_table(tmp_path / "t.xlsx")
