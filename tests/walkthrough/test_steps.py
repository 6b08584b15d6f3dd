"""`longaxis.steps` and its command."""

import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import longaxis
from longaxis import InputError
from longaxis._cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
FIVE_POINTS_PATH = str(EXAMPLES / "five_points.csv")
ROWS = [(1, 1), (1, 3), (2, 3), (4, 4), (2, 4)]


def run_json(capsys, *arguments):
    assert main(["steps", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_textbook_example(capsys):
    output = run_json(capsys, FIVE_POINTS_PATH, "--ddof", 0)
    assert output["mean"] == [2, 3]
    assert_allclose(output["covariance"], [[1.2, 0.8], [0.8, 1.2]])
    assert_allclose(output["eigenvalues"], [2, 0.4])
    assert_allclose(output["components"], np.array([[1, 1], [1, -1]]) / 2**0.5)
    assert_allclose(np.array(output["scores"])[:, 0] * 2**0.5, [-3, -1, 0, 3, 1], atol=1e-14)
    assert_allclose(output["diagonalized"], np.diag([2, 0.4]), atol=1e-14)
    assert_allclose(output["reconstruction"][0], [0.5, 1.5])
    assert output["variance_lost"] == pytest.approx(0.4)
    assert output == longaxis.steps(FIVE_POINTS_PATH, ddof=0).to_dict()


def test_the_default_divisor_and_the_remarks():
    result = longaxis.steps(ROWS)
    assert_allclose(result.eigenvalues, [2.5, 0.5])
    text = " ".join(str(result).split())
    assert "Tools differ" in text and "sign of an axis is arbitrary" in text
    assert "PC1 2.5 83.3% 83.3%" in text and "e-1" not in text and "-0.000" not in text


def test_a_noisy_line_is_one_dimension():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 10, 200)
    table = {"x": x + rng.uniform(size=200) / 5, "y": 0.233 * x + rng.uniform(size=200) / 3}
    result = longaxis.steps(table, 1, scale=True)
    assert result.reduced.shape == (200, 1)
    assert result.variance_kept == pytest.approx(0.995, abs=0.002)
    assert result.variance_kept == pytest.approx((1 + np.corrcoef(*table.values())[0, 1]) / 2)


@pytest.mark.parametrize("shape", [(30, 9), (4, 9), (6, 1), (2, 2)])
@pytest.mark.parametrize("scale", [False, True])
def test_each_step_agrees_with_numpy(shape, scale):
    x = np.random.default_rng(1).normal(100, np.arange(1, shape[1] + 1), shape)
    result = longaxis.steps(x, min(shape), scale=scale)
    covariance = np.atleast_2d((np.corrcoef if scale else np.cov)(x.T))
    assert_allclose(result.covariance, covariance, atol=1e-12)
    eigenvalues = np.linalg.eigvalsh(covariance)[::-1][: min(shape)]
    assert_allclose(result.eigenvalues, eigenvalues, atol=1e-10)
    assert_allclose(result.reconstruction, x)
    assert "nothing is lost" in str(result)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n" + "".join(f"{i},{i * i % 7},{i % 3}\n" for i in range(1, 13)),
        "level,b,case\n1,5,3\n2,3,4\n3,8,5\n",
        "1,1,2\n2,3,1\n3,4,3\n",
    ],
)
def test_a_short_table_keeps_every_column(tmp_path, capsys, text):
    (tmp_path / "t.csv").write_text(text)
    rows = np.loadtxt(text.splitlines(), delimiter=",", skiprows=int(text[0].isalpha()))
    assert_allclose(run_json(capsys, tmp_path / "t.csv")["covariance"], np.cov(rows.T))


def test_ids_and_dates_are_not_data_in_a_short_table(tmp_path, capsys):
    text = "序号,store,day,u,v\n1,007,20240301,1,1\n2,012,20240302,1,3\n3,013,20240305,2,3\n"
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert run_json(capsys, tmp_path / "t.csv")["features"] == ["u", "v"]


def test_an_index_names_the_rows_and_is_not_data():
    frame = pd.DataFrame(ROWS, index=[50, 40, 30, 20, 77], columns=["u", "v"])
    result = longaxis.steps(frame)
    assert result.features == ["u", "v"] and "77" in str(result)


def test_a_wide_table_is_elided_and_forms_no_square_matrix():
    x = np.random.default_rng(2).normal(size=(20, 100_000))
    result = longaxis.steps(x, 2)
    assert result.covariance is None and result.diagonalized.shape == (20, 20)
    lines = str(result).splitlines()
    assert len(lines) < 200 and max(map(len, lines)) < 100 and "99,994 more" in str(result)
    z = x - x.mean(axis=0)
    assert_allclose(result.eigenvalues[:19], np.linalg.eigvalsh(z @ z.T)[:0:-1] / 19)


def test_a_large_table_finds_only_its_leading_components():
    x = np.random.default_rng(3).normal(size=(520, 510)) * 0.97 ** np.arange(510)
    result = longaxis.steps(x, 3)
    eigenvalues = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    assert_allclose(result.eigenvalues, eigenvalues[:10])
    assert result.variance_lost == pytest.approx(eigenvalues[3:].sum())
    assert "500 more" in str(result)


def test_column_names_are_escaped():
    result = longaxis.steps({"<b>$a$|*x*": [1, 2, 4], "身高\x1b[2J": [3, 1, 5]})
    assert "\x1b" not in str(result) + result.to_markdown()
    assert r"\<b\>\$a\$\|\*x\*" in result._repr_markdown_()
    assert "$$\nC = Z^\\top Z / 2 = " in result.to_markdown()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([(1, 2)], {}, "only one row"),
        ([(1, 2), (1, 2)], {}, "identical rows"),
        (ROWS, {"n_components": 3}, "from 1 to 2"),
        (ROWS, {"n_components": 0}, "from 1 to 2"),
        (ROWS, {"ddof": 5}, "ddof"),
        (ROWS, {"lang": "fr"}, 'lang="fr"'),
        (EXAMPLES / "penguins.csv", {}, 'row 4.*"bill_length_mm".*missing.{1,2}drop'),
    ],
)
def test_invalid_input_is_rejected(data, options, message):
    with pytest.raises(InputError, match=message):
        longaxis.steps(data, **options)


def test_the_chart_has_equal_axes_and_orthogonal_projections():
    plane, score_panel = longaxis.steps(ROWS, ddof=0).chart().spec["vconcat"]
    x, y = (plane["layer"][0]["encoding"][axis]["scale"]["domain"] for axis in "xy")
    assert plane["width"] == plane["height"] and np.ptp(x) == pytest.approx(np.ptp(y))
    ellipse, _, _, projections, *_, line = (
        pd.DataFrame(layer["data"]["values"]) for layer in [*plane["layer"], score_panel]
    )
    z = ellipse[["x", "y"]].to_numpy() - [2, 3]
    assert_allclose((z @ np.linalg.inv([[1.2, 0.8], [0.8, 1.2]]) * z).sum(axis=1), 4)
    assert_allclose(projections[["x", "y"]], ROWS)
    assert_allclose(projections.x2 - projections.x, projections.y - projections.y2, atol=1e-12)
    assert_allclose(line.score * 2**0.5, [-3, -1, 0, 3, 1], atol=1e-12)


def test_the_command_plots_only_two_columns(tmp_path, capsys):
    assert main(["steps", FIVE_POINTS_PATH, "--plot", str(tmp_path / "p.png")]) == 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    arguments = [
        str(EXAMPLES / "penguins.csv"),
        "--missing",
        "drop",
        "--plot",
        str(tmp_path / "q.png"),
    ]
    assert main(["steps", *arguments]) == 2
    assert "needs 2 columns" in capsys.readouterr().err and not (tmp_path / "q.png").exists()


def test_the_command_imports_no_heavy_library():
    script = (
        "import sys; from longaxis._cli import main; "
        f"assert main(['steps', {FIVE_POINTS_PATH!r}]) == 0; "
        "assert not {'sklearn', 'babel', 'vl_convert', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_printing_a_long_result_makes_no_copy_of_the_table():
    x = np.random.default_rng(0).standard_normal((20_000, 50))
    result = longaxis.steps(x, 3)
    tracemalloc.start()
    try:
        str(result)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
    assert result.variance_lost == pytest.approx(np.linalg.eigvalsh(np.cov(x.T))[:-3].sum())


def test_python_names_keywords_and_the_command_names_flags(capsys):
    assert "scale=True" in str(longaxis.steps(ROWS)) and "--" not in str(longaxis.steps(ROWS))
    assert main(["steps", FIVE_POINTS_PATH]) == 0
    assert "--scale" in capsys.readouterr().out


@pytest.mark.parametrize("scale", [False, True])
def test_chinese_output_has_no_english_word(scale):
    table = {"地区": ["京", "津", "沪", "渝"], "收入": [1, 2, 4, 5.5], "支出": [2, 5, 4, 9]}
    result = longaxis.steps(table, scale=scale, lang="zh")
    text = str(result) + result.chart().spec["title"]["text"]
    assert "特征值" in text and "累计贡献率" in text
    assert set(re.findall("[A-Za-z]{3,}", text)) <= {
        "det",
        "ddof",
        "scale",
        "True",
        "scikit",
        "learn",
    }
    assert result.to_dict() == longaxis.steps(table, scale=scale).to_dict()


def test_the_command_prints_chinese(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("a;b\n1,5;2,5\n2,5;7,5\n4,5;3,5\n")
    assert main(["steps", str(tmp_path / "t.csv"), "--lang", "zh", "--markdown"]) == 0
    output, notes = capsys.readouterr()
    assert "### 4. 求特征值" in output and "逗号表示小数点" in notes
