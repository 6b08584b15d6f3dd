"""Multi-row headers, missing-value markers and transposed tables."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from test_text_files import BODY, CLEAN, VALUES, read_values

from longaxis._io.table import ReadOptions, open_table, to_table


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("who,in,,out\n,2021,2022,2021", ["in 2021", "in 2022", "out 2021"]),
        ("who,GDP,income,\n,,town,country", ["GDP", "income town", "income country"]),
        (
            ",men,men,women\n,2021,2022,2021\n,Anzahl,Anzahl,Anzahl",
            ["men 2021", "men 2022", "women 2021"],
        ),
        (",2021,,2022\nwho,crop,area,crop", ["2021 crop", "2021 area", "2022 crop"]),
        ("who,a,b,c\n,2019,2020,2021", ["a", "b", "c"]),
    ],
)
def test_merged_cells_join_the_names(read, header, names):
    table = read(f"{header}\n{BODY}")
    assert (table.features, read_values(table)) == (names, VALUES)


@pytest.mark.parametrize("header", [None, 1])
@pytest.mark.parametrize(
    "remark", ["who it is,feed rate,top level,reflux", ",(m),(s),(g)", "{},{1},{2},{3}"]
)
def test_description_row_below_header_is_skipped(read, header, remark):
    table = read(f"name,TI1,PI2,Q3\n{remark}\n{BODY}", header=header)
    assert (table.features, read_values(table)) == (["TI1", "PI2", "Q3"], VALUES)


@pytest.mark.parametrize(
    ("top", "names"),
    [
        (
            "Operator,Smith,Lab,XRF\nSample ID,Fe (ppm),Cu (ppm),Zn (ppm)",
            ["Fe (ppm)", "Cu (ppm)", "Zn (ppm)"],
        ),
        ("Lab,Smith,Date,May\nid,Mg,K,Na", ["Mg", "K", "Na"]),
        ("Area,Young,Working,Old\nregion,<15,15-64,>64", ["<15", "15-64", ">64"]),
        (",Annual report,,\nname,a,b,b", ["a", "b", "b (2)"]),
    ],
)
def test_preamble_row_is_not_merged_into_header(read, top, names):
    assert read(f"{top}\n{BODY}").features == names


@pytest.mark.parametrize(
    "top", ["样品1,17.5,3,8", "who,a,b,c\n,1900,1850,1990", "Al,2050,1900,2010"]
)
def test_first_row_that_only_resembles_a_header_is_data(read, top):
    assert read_values(read(f"{top}\n{BODY}"))[1:] == VALUES


def test_eighths_among_hundreds_are_decimals(read):
    assert read_values(read("a\n120\n250\n375\n12.125\n"))[-1] == [12.125]


@pytest.mark.parametrize(
    ("header", "label"),
    [
        ("months,1,2,3,4,5,6\nyears,0.08,0.17,0.25,0.33,0.42,0.5", "{} Jan 24"),
        ("sample,400,410,420,430,440,450\neV,3.1,3.02,2.95,2.88,2.82,2.76", "S{}"),
    ],
)
def test_second_numeric_header_row_is_skipped(read, header, label):
    rows = np.random.default_rng(0).normal(4, 0.3, (20, 6)).round(2).tolist()
    lines = [",".join(map(str, [label.format(i + 1), *row])) for i, row in enumerate(rows)]
    assert read_values(read("\n".join([header, *lines]))) == rows


def test_wavenumbers_with_decimal_commas(read):
    table = read(";3999,64;3909,719;3887,2\n1;0,5;0,25;0,75\n2;0,25;0,5;0,125\n")
    assert read_values(table) == [[0.5, 0.25, 0.75], [0.25, 0.5, 0.125]]


@pytest.mark.parametrize("count", [1, 4000])
def test_repeated_year_header_is_skipped(read, count):
    assert read_values(read(("name,2019,2020,2021\n" + BODY * count) * 2)) == VALUES * 2 * count


def test_column_without_a_name_does_not_shift_the_times(read):
    table = read("Time,a,b\n08:00,1,2,ok\n08:01,3,5,ok\n")
    assert (table.features, read_values(table)) == (["a", "b"], [[1, 2], [3, 5]])


def test_last_rows_with_only_a_time_are_rows(read):
    rows = read_values(
        read("Time,a,b\n2024-03-01 08:00,1,2\n2024-03-01 08:01,3,5\n2024-03-01 08:02,,\n")
    )
    np.testing.assert_array_equal(rows, [[1, 2], [3, 5], [np.nan] * 2])


def test_national_aggregate_row_is_excluded(read):
    content = CLEAN.replace("Ann", "全  国,26,2500000,25\nAnn") + BODY
    assert read_values(read(content)) == VALUES * 2
    assert len(read_values(read(content, keep_totals=True))) == 7
    assert read_values(read(CLEAN.replace("Ann", "全国").replace("Bob", "全国"))) == VALUES
    assert read_values(read(CLEAN.replace("Ann", "全国") + BODY)) == VALUES * 2


@pytest.mark.parametrize("label", ["良", "缺考", "é"])
def test_sparse_non_ascii_utf8(read, label):
    rows = "".join(f"S{i},{label if i % 2 else 'CK'},{i * 1.37:.2f},{i % 7}\n" for i in range(40))
    assert read("id,g,a,b\n" + rows).read_all(passthrough=True).passthrough["g"][1] == label


@pytest.mark.parametrize("markers", [["-99"], ["缺考"], ["缺考", "-99.0"]])
def test_user_missing_markers(read, markers):
    cells = [markers[i % len(markers)] for i in range(4)] + ["5", "7"]
    frame = pl.DataFrame({"a": [1, 4, 2, 8, 5, 7], "b": cells, "note": cells[::-1]})
    options = {"empty": markers, "ignore": "note"}
    for table in (read(frame.write_csv(), **options), to_table(frame, ReadOptions(**options))):
        batch = table.read_all(passthrough=True, allow_missing=True)
        np.testing.assert_array_equal(batch.values[:, 1], [np.nan] * 4 + [5, 7])
        assert batch.passthrough["note"].to_list() == cells[::-1]


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_missing_value_code_in_matrix(tmp_path, dtype):
    code = -999 if dtype == "i2" else -99.9
    np.save(tmp_path / "x.npy", x := np.array([[1, code], [2, 3]], dtype))
    options, expected = ReadOptions(empty=code), [[1, np.nan], [2, 3]]
    np.testing.assert_array_equal(read_values(open_table(tmp_path / "x.npy", options)), expected)
    found = to_table(sparse.csr_array(x), options).read_all(allow_missing=True).values
    np.testing.assert_array_equal(found.toarray(), expected)


@pytest.mark.parametrize("axis", [True, False])
def test_wavelengths_name_the_rows_of_spectra(read, axis):
    spectra = np.random.default_rng(0).random((12, 4))
    first = 400 + 2.5 * np.arange(12) if axis else np.sort(spectra[:, 0])
    frame = pl.DataFrame(np.c_[first, spectra], ["nm", *"pqrs"])
    table = read(frame.write_csv(), transpose=True)
    assert read_values(table) == frame.to_numpy().T[int(axis) :].tolist()
    assert table.features[:2] == (["400", "402.5"] if axis else ["x1", "x2"])
