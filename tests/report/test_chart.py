"""Chart primitives and the saved formats."""

import struct
import subprocess
import sys

import numpy as np
import pytest

from longaxis import InputError
from longaxis._report import chart as chart_module
from longaxis._report.chart import (
    PALETTE,
    Chart,
    encode_category,
    has_cjk_font,
    make_layer,
    make_records,
)
from longaxis.exceptions import MissingExtraError


def make_chart(label="height"):
    layer = make_layer("point", make_records(a=[label]), y=encode_category("a"))
    return Chart(layer | {"config": {"axis": {"labelFontSize": 20}}})


def test_user_text_is_escaped_in_svg_and_html(tmp_path):
    for name in ("c.svg", "c.HTML"):
        make_chart("身高</script><b>").save(tmp_path / name)
        content = (tmp_path / name).read_text("utf-8")
        assert "</script><b>" not in content and "<script src" not in content
    assert "身高&lt;/script&gt;" in (tmp_path / "c.svg").read_text("utf-8")


def test_config_extends_the_theme_and_the_chart_displays_in_a_notebook():
    chart = make_chart()
    assert chart.spec["config"]["axis"]["labelFontSize"] == 20
    assert chart.spec["config"]["axis"]["titleFontSize"] == 13
    assert chart.spec["config"]["range"]["category"] == PALETTE
    assert chart._repr_mimebundle_()["image/svg+xml"].startswith("<svg")


def test_to_altair_preserves_the_chart():
    pytest.importorskip("altair")
    chart = make_chart()
    spec = chart.to_altair().to_dict()
    assert spec["encoding"] == chart.spec["encoding"]
    assert spec["config"]["axis"] == chart.spec["config"]["axis"]


def test_to_altair_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "altair", None)
    with pytest.raises(MissingExtraError, match=r"\[altair\]"):
        make_chart().to_altair()


def test_dpi_sets_the_pixel_count_and_the_physical_resolution(tmp_path):
    make_chart().save(tmp_path / "c.png", dpi=288)
    large, small = (tmp_path / "c.png").read_bytes(), make_chart().to_png(72)
    large_size, small_size = (struct.unpack(">II", image[16:24]) for image in (large, small))
    np.testing.assert_allclose(large_size, 4 * np.array(small_size), atol=4)
    (pixels_per_meter,) = struct.unpack_from(">I", large, large.index(b"pHYs") + 4)
    assert pixels_per_meter == pytest.approx(288 / 0.0254, abs=1)


def test_chinese_text_has_glyphs_in_png_and_pdf(tmp_path):
    if not has_cjk_font():
        pytest.skip("no CJK font is installed")
    assert make_chart("身高").to_png() != make_chart("体重").to_png()
    make_chart("身高").save(tmp_path / "c.pdf")
    content = (tmp_path / "c.pdf").read_bytes()
    assert content.startswith(b"%PDF") and b"/FontFile" in content


def test_a_missing_cjk_font_is_reported(monkeypatch):
    monkeypatch.setattr(chart_module, "has_cjk_font", lambda: False)
    with pytest.warns(UserWarning, match="fonts-noto-cjk"):
        make_chart("身高").to_png()


@pytest.mark.parametrize(
    ("name", "dpi", "message"),
    [
        ("c.jpg", 144, r"\.png, \.svg, \.pdf or \.html"),
        ("c.png", 0, "dpi=0"),
        ("c.png", "x", "dpi"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, name, dpi, message):
    with pytest.raises(InputError, match=message):
        make_chart().save(tmp_path / name, dpi=dpi)
    assert not list(tmp_path.iterdir())


def test_records_hold_json_values():
    records = make_records(x=np.array([1 / 3, np.nan]), n=[np.int64(1), 2], label=["a", "b"])
    assert records == [{"x": 0.333333, "n": 1, "label": "a"}, {"x": None, "n": 2, "label": "b"}]
    assert type(records[0]["n"]) is int


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_an_address_space_limit_allows_html_and_does_not_abort_the_process(tmp_path):
    script = (
        "import resource; from longaxis._report.chart import Chart; "
        "resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30)); "
        "chart = Chart({'mark': 'point'}); chart._repr_mimebundle_(); "
        "chart.save('c.html'); chart.save('c.png')"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.returncode == 1 and b"ulimit -v" in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["c.html"]
