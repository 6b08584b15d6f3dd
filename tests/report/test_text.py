"""Line wrapping in English and Chinese."""

import textwrap

import pytest

from longaxis._text import get_display_width, wrap_text


def test_english_wraps_as_textwrap_does():
    text = "Use --missing drop to exclude cross-validated rows with a missing value. " * 4
    expected = textwrap.fill(text, 31, subsequent_indent="  ", break_on_hyphens=False)
    assert wrap_text(text, 31, "  ") == expected


@pytest.mark.parametrize("width", range(12, 30))
def test_chinese_wraps_by_display_width_and_keeps_punctuation_attached(width):
    text = "特征值（方差）为 1,234.5，累计贡献率为 83.3%。各主成分互不相关；得分见下表。"
    lines = wrap_text(text, width).splitlines()
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(get_display_width, lines)) <= width
    assert not any(line[0] in "，。；）" or line[-1] == "（" for line in lines)
    assert any("1,234.5" in line for line in lines)
