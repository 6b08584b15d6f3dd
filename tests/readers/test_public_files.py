"""Public files, bytes unchanged, against their known readings."""

import numpy as np
import pytest

from longaxis._io.table import ReadOptions, open_table


@pytest.mark.parametrize(
    ("name", "options", "shape", "empty", "first"),
    [
        ("messy/tunisia_temperatures.csv", {}, (16, 14), 0, 12.3),
        ("messy/ozone_trailing_columns.csv", {}, (1886, 27), 0, 47.6),
        ("messy/china_ownership_gbk.csv", {}, (31, 6), 0, 0.64923),
        ("messy/china_industry_two_tables.xls", {}, (13, 8), 0, 90342),
        ("messy/china_provinces_two_sheets.xlsx", {}, (28, 9), 0, 119.29),
        ("messy/china_provinces_two_sheets.xlsx", {"sheet": "5-3"}, (15, 8), 0, 16.68),
        ("messy/jgb_yields.csv", {}, (12845, 15), 35783, 10.327),
        ("messy/worldbank_bom_title_rows.csv", {}, (1516, 65), 66093, np.nan),
        ("classic/penguins.csv", {}, (344, 5), 8, 39.1),
        ("classic/decathlon.csv", {}, (41, 12), 0, 11.04),
        ("fraud/creditcard_subset.csv.gz", {"ignore": ["Class"]}, (18882, 30), 0, 4),
    ],
)
def test_real_file(shared, name, options, shape, empty, first):
    values = open_table(shared / name, ReadOptions(**options)).read_all(allow_missing=True).values
    assert (values.shape, np.isnan(values).sum()) == (shape, empty)
    np.testing.assert_equal(values[0, 0], first)


def test_second_table_is_reported(shared):
    assert "second table" in open_table(shared / "messy/china_industry_two_tables.xls").notes[0]
