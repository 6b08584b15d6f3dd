"""`longaxis analyze`: what it prints, and the files that it writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from stores import OUTLIERS, make_factor_table, make_stores

from longaxis import analyze
from longaxis._analysis import outputs
from longaxis._cli import main
from longaxis._io import xlsx

FILES = ["model.npz", "report.html", "results.xlsx"]


@pytest.fixture(autouse=True)
def write_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_stores().to_csv("stores.csv", index=False)


def list_files(path):
    return sorted(file.name for file in Path(path).iterdir())


def test_no_options_are_needed(capsys):
    assert main(["analyze", "stores.csv"]) == 0
    output = capsys.readouterr()
    assert output.out == analyze("stores.csv").summary + "\n"
    assert "report.html" in output.err
    assert list_files("stores_analysis") == FILES


def test_json_is_one_object_that_numpy_confirms(capsys):
    table = make_stores().dropna()
    table.to_csv("complete.csv", index=False)
    assert main(["analyze", "complete.csv", "--json", "-k", "3", "--ignore", "area"]) == 0
    result = json.loads(capsys.readouterr().out)
    numbers = table.iloc[:, 3:]
    variances, axes = (part[..., :-4:-1] for part in np.linalg.eigh(numbers.corr()))
    assert (result["n_samples"], result["n_components"]) == (114, 3)
    assert result["features"] == list(numbers)
    assert_allclose(result["explained_variance"], variances)
    assert_allclose(result["explained_variance_ratio"], variances / 8)
    assert_allclose(np.abs(result["correlations"]), np.abs(axes) * variances**0.5, atol=1e-10)
    assert {row["id"] for row in result["outliers"]} >= set(OUTLIERS)
    assert all(table["store"].iloc[row["row"] - 1] == row["id"] for row in result["outliers"])


def test_running_again_replaces_only_its_own_files():
    main(["analyze", "stores.csv", "-o", "a/b"])
    Path("a/b/notes.txt").write_text("mine")
    assert main(["analyze", "stores.csv", "-o", "a/b", "-k", "2"]) == 0
    assert list_files("a/b") == sorted([*FILES, "notes.txt"])
    assert "-k 2" in Path("a/b/report.html").read_text("utf-8")


@pytest.mark.parametrize("name", FILES)
def test_another_file_of_the_same_name_is_not_replaced(name, capsys):
    Path(name).write_text("mine")
    assert main(["analyze", "stores.csv", "-o", "."]) == 2
    assert name in capsys.readouterr().err
    assert Path(name).read_text() == "mine"


def test_a_failure_leaves_nothing_behind(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(outputs, "write_xlsx", raise_disk_full)
    assert main(["analyze", "stores.csv"]) == 2
    assert list_files(".") == ["stores.csv"]


def test_the_first_sheet_is_the_input_rows_with_results():
    table = make_stores()
    table.iloc[110, 2:] = np.nan
    analysis = analyze(table, ignore="staff")
    sheet = pd.read_excel(analysis.save("out")["workbook"], dtype={"store": str})
    pd.testing.assert_frame_equal(sheet.iloc[:, :11], table)
    assert list(sheet)[11:17] == ["PC1", "PC2", "PC3", "T2", "Q", "unusual"]
    assert_allclose(sheet[["PC1", "PC2", "PC3"]], analysis.scores)
    assert set(sheet.index[sheet["unusual"] == 1] + 1) == set(analysis.outliers["row"])


def test_too_many_columns_leave_the_labels_and_results(monkeypatch):
    monkeypatch.setattr(outputs, "MAX_COLUMNS", 12)
    sheets = pd.read_excel(analyze(make_stores()).save("out")["workbook"], sheet_name=None)
    assert list(sheets["Rows"])[:3] == ["store", "region", "PC1"]
    assert sheets["Summary"]["Summary"].str.contains("only the labels").any()


def test_long_sheets_read_back_and_continue_in_another(monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_ROWS", 401)
    monkeypatch.setattr(xlsx, "BATCH_CELLS", 1)
    texts = ["=1+1", "<b>&amp;", " 北京 ", None, 'a\n"b"', "007", "_x0041_", "bell\x07"]
    numbers = [0.1 + 0.2, -1e-300, None, 1e22, 3.0]
    flags = [True, False, None, True]
    frame = pl.DataFrame({"n": numbers * 120, "t": texts * 75, "b": flags * 150, "i": range(600)})
    xlsx.write_xlsx(Path("long.xlsx"), {"Rows": xlsx.Sheet(frame)})
    read = pl.read_excel("long.xlsx", sheet_id=0, schema_overrides=frame.schema)
    assert list(read) == ["Rows", "Rows 2"]
    assert pl.concat(read.values()).equals(frame)
    sheet = openpyxl.load_workbook("long.xlsx", read_only=True)["Rows"]
    assert sheet.max_row == 401
    assert (sheet["B202"].value, sheet["B202"].data_type) == ("=1+1", "s")


def test_the_workbook_formats_only_the_results():
    table = (
        make_stores().drop(columns="store").rename(columns={"area": "=1+1", "staff": "<r>a</r>"})
    )
    book = openpyxl.load_workbook(analyze(table).save("out")["workbook"])
    headings, first = book["Rows"][1], book["Rows"][2]
    formats = {name.value: cell.number_format for name, cell in zip(headings, first, strict=True)}
    assert [formats[name] for name in ("=1+1", "<r>a</r>", "PC1")] == ["General"] * 2 + ["0.000"]
    assert {(cell.data_type, cell.font.b) for cell in headings} == {("s", True)}
    assert [cell.alignment.horizontal for cell in headings[:2]] == ["left", "right"]
    assert book["Columns"]["C3"].number_format == "0.000"
    assert book["Total variance explained"]["C2"].number_format == "0.000"
    assert max(len(cell.value or "") for cell in book["Summary"]["A"]) <= 100
    assert [cell.value for cell in book["Outliers"][1][:2]] == ["row", "flag"]


def test_small_scores_are_not_shown_as_zero():
    book = analyze(make_stores().iloc[:, 2:] * 1e-9, 1, scale=False).save("out")["workbook"]
    assert openpyxl.load_workbook(book)["Component matrix"]["B2"].number_format == "0.000E+00"


def test_an_invalid_value_names_the_flag(capsys):
    assert main(["analyze", "stores.csv", "--alpha", "5"]) == 2
    assert "--alpha 5 is not" in capsys.readouterr().err


def test_the_workbook_has_the_standard_tables():
    table = make_stores().dropna()
    analysis = analyze(table, 3, rotate="varimax")
    sheets = pd.read_excel(analysis.save("out")["workbook"], sheet_name=None, index_col=0)
    assert_allclose(sheets["Correlation matrix"], table.iloc[:, 2:].corr())
    assert sheets["KMO and Bartlett's test"]["value"].iloc[0] == pytest.approx(
        analysis.adequacy.kmo
    )
    assert_allclose(sheets["KMO by column"]["KMO"], analysis.adequacy.kmo_by_column)
    assert_allclose(sheets["Component matrix"], analysis.loadings)
    assert_allclose(sheets["Rotated component matrix"], analysis.rotated_loadings)
    assert_allclose(sheets["Communalities"]["extraction"], (analysis.loadings**2).sum(axis=1))
    assert_allclose(sheets["Score coefficients"].iloc[:, :3], analysis.score_coefficients)
    variance = sheets["Total variance explained"].to_numpy()
    assert_allclose(variance[:3, 6], (analysis.rotated_loadings**2).sum())
    assert_allclose(variance[2, [2, 5, 8]], 100 * analysis.explained_variance_ratio.sum())
    assert sheets["Score equations"].index[0].startswith("PC1 = ")


def test_scores_are_written_for_every_plotted_component():
    analysis = analyze(make_factor_table(50, 4))
    sheet = pd.read_excel(analysis.save("out")["workbook"])
    assert analysis.n_components == 1
    assert_allclose(sheet[["PC1", "PC2"]].var(), analysis.variance["variance"][:2])


def test_json_has_the_composite_score_in_row_order(capsys):
    arguments = ["--composite", "--negative", "complaints", "--missing", "drop", "-k", "85%"]
    assert main(["analyze", "stores.csv", "--json", *arguments]) == 0
    composite = json.loads(capsys.readouterr().out)["composite"]
    expected = analyze(make_stores(), 0.85, composite=True, negative="complaints", missing="drop")
    actual = np.array([composite["scores"], composite["ranks"]], float).T
    assert_allclose(actual, expected.composite)
    assert_allclose(composite["weights"], expected.composite_weights["weight"])


def test_a_matrix_is_read_from_a_file(capsys):
    matrix = make_factor_table(100, 5, 2).corr()
    matrix.to_csv("matrix.csv")
    assert main(["analyze", "matrix.csv", "--input", "correlation", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert_allclose(result["explained_variance"], np.linalg.eigvalsh(matrix)[:-3:-1])
    assert "--n-samples" in result["summary"]
    assert list_files("matrix_analysis") == ["report.html", "results.xlsx"]


def test_the_report_has_a_title_and_no_directory(tmp_path):
    directory = tmp_path / "confidential"
    directory.mkdir()
    make_stores().to_csv(directory / "stores.csv", index=False, sep=";", decimal=",")
    arguments = [str(directory / "stores.csv"), "--title", "Q3 <review>", f"--output={directory}"]
    assert main(["analyze", *arguments]) == 0
    page = (directory / "report.html").read_text("utf-8")
    summary = pd.read_excel(directory / "results.xlsx", "Summary").to_csv()
    assert "<h1>Q3 &lt;review&gt;</h1>" in page
    assert "confidential" not in page + summary
    assert page.index('id="methods"') < page.index("longaxis analyze stores.csv")


def test_chinese_output_has_no_english_words(capsys):
    table = make_stores().replace({"north": "北", "south": "南", "west": "西"})
    table.set_axis(list("甲乙丙丁戊己庚辛壬癸子"), axis=1).to_csv("表.csv", index=False)
    arguments = ["--lang", "zh", "--composite", "--rotate", "varimax", "-o", "out"]
    assert main(["analyze", "表.csv", *arguments]) == 0
    sheets = pd.read_excel("out/results.xlsx", sheet_name=None)
    assert {"总方差解释", "成分矩阵", "旋转后的成分矩阵", "公因子方差"} <= set(sheets)
    page = Path("out/report.html").read_text("utf-8")
    body = re.sub("<[^>]*>", " ", page[page.index("<body>") : page.index("<pre>")])
    workbook_text = " ".join(sheet.to_csv() for name, sheet in sheets.items() if name != "摘要")
    words = set(re.findall("[A-Za-z]{4,}", capsys.readouterr().out + body + workbook_text))
    names = {"Green", "Horn", "Kaiser", "Minka", "ROBPCA", "JavaScript", "longaxis", "varimax"}
    assert words - names <= {"negative", "True", "False"}


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_the_report_is_written_under_an_address_space_limit():
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30)); "
        "from longaxis._cli import main; sys.exit(main(['analyze', 'stores.csv']))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert list_files("stores_analysis") == FILES
