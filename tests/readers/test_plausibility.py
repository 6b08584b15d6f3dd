"""Signs of a misread table raise or add a note, and ordinary tables do neither."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import datasets

from longaxis import PCA
from longaxis._io.table import ExclusionReason, ReadOptions, open_table, to_table
from longaxis.exceptions import InputError

CASES = Path(__file__).parent / "cases"
CORRELATIONS = np.loadtxt(CASES / "matrix_input_a.csv", delimiter=",")


def open_case(name, **options):
    return open_table(CASES / name, ReadOptions(**options))


def read_values(table):
    return table.read_all(allow_missing=True).values


def make_measurements(row_count=60, column_count=4, seed=0):
    return np.random.default_rng(seed).normal(20, 3, (row_count, column_count)).round(2)


def make_ratings(row_count=60):
    return np.random.default_rng(0).integers(1, 6, (row_count, 4)).astype(float)


def format_csv(values, names="abcd"):
    return pl.DataFrame(values, list(names), orient="row").write_csv()


@pytest.mark.parametrize(
    ("name", "row_count", "features"),
    [
        ("numeric_header_a.xlsx", 30, ["6", "12", "18", "24", "30", "36"]),
        ("code_as_data_a.xlsx", 24, ["Renda", "Chuva", "Escolas"]),
        ("code_as_data_c.csv", 24, ["давление", "расход", "нагрев"]),
        ("labels_a.csv", 30, list("23456789")),
        ("survey_meta_a.csv", 40, [f"Q1_{i}" for i in range(1, 6)]),
        ("axis_as_data_a.csv", 40, list(map(str, range(12)))),
        ("renumbered_a.data", 60, ["x2", "x3", "x4", "x5"]),
        ("korean_a.csv", 12, ["가구수", "학교수", "병원수", "공원면적"]),
    ],
)
def test_case_has_expected_shape(name, row_count, features):
    table = open_case(name)
    assert (len(read_values(table)), table.features) == (row_count, features)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("axis_as_data_a.csv", "transpose=True"),
        ("genes_in_rows_a.csv", "transpose=True"),
        ("national_mean_a.csv", '"全国"'),
    ],
)
def test_case_has_expected_note(name, note):
    assert note in open_case(name).notes[0]


def test_text_only_table_names_mixed_option():
    with pytest.raises(InputError, match="mixed=True"):
        open_case("likert_words.csv")
    batch = open_table(CASES / "likert_words.csv", require_features=False).read_all(
        passthrough=True
    )
    assert (batch.values.shape, batch.passthrough.shape) == ((80, 0), (80, 6))


@pytest.mark.parametrize(("name", "code"), [("sentinel_a.csv", -200), ("sentinel_c.xlsx", -500)])
def test_missing_value_code_requires_option(name, code):
    with pytest.raises(InputError, match=f'empty={code} .*empty="none"'):
        read_values(open_case(name))
    stored = read_values(open_case(name, empty="none"))
    masked = read_values(open_case(name, empty=code))
    np.testing.assert_array_equal(masked, np.where(stored == code, np.nan, stored))


@pytest.mark.parametrize(
    ("make_values", "codes"),
    [
        *((make_measurements, [code]) for code in (-9999, -99.9, -200, 999.9, 32767, 1e30, 500)),
        (make_measurements, [-273.15]),
        (make_measurements, [-999, 999]),
        *((make_ratings, codes) for codes in ([-1], [-9], [9], [99], [98, 99], [-8, -9], [-9, 99])),
        (make_ratings, [77, 88, 99]),
        (make_ratings, [8, 9]),
        (lambda: make_ratings() % 2, [9]),
        (make_measurements, [-1]),
        (lambda: make_measurements() * 50, [-200]),
        (lambda: make_measurements() ** 4, [-999]),
    ],
)
def test_repeated_isolated_value_raises(read, make_values, codes):
    values = make_values()
    for offset, code in enumerate(codes):
        values[[3 + offset, 17 + offset, 40 + offset], 1:3] = code
    for table in (read(format_csv(values)), to_table(values), to_table(values.astype("f4"))):
        with pytest.raises(InputError, match="missing-value code") as error:
            read_values(table)
        assert error.value.value in codes
    assert np.isnan(read_values(read(format_csv(values), empty=codes))).sum() == 6 * len(codes)


def test_code_in_later_block_raises(read):
    values = make_measurements(20_000)
    values[[19_000, 19_003], 2] = -9999
    with pytest.raises(InputError, match='-9999 occurs 2 times in "c"'):
        read_values(read(format_csv(values)))


@pytest.mark.parametrize(("rows", "value"), [([5], -999), ([5, 6, 7], 0), ([5, 6, 7], 341.7)])
def test_weak_sign_of_code_adds_note(read, rows, value):
    values = make_measurements() / 4 + 95
    values[rows, 1] = value
    table = read(format_csv(values))
    np.testing.assert_array_equal(read_values(table), values)
    assert f"empty={value}" in table.notes[0]


def test_estimator_error_says_where_options_apply():
    with pytest.raises(InputError, match=r"empty=-200.*longaxis\.analyze"):
        PCA(1).fit(CASES / "sentinel_a.csv")


ORDINARY_TABLES = {
    "counts": lambda rng: rng.poisson(rng.lognormal(0, 1, 8), (200, 8)),
    "wide counts": lambda rng: rng.negative_binomial(0.2, 0.1, (40, 3000)),
    "heavy tails": lambda rng: rng.standard_cauchy((300, 6)).round(1),
    "doses": lambda rng: rng.choice([0, 0.1, 1, 10, 100, 1000], (90, 4)),
    "indicators": lambda rng: rng.choice([0, 255], (50, 30), p=[0.9, 0.1]),
    "signs": lambda rng: rng.choice([-1, 0, 1], (50, 5), p=[0.1, 0.4, 0.5]),
    "bipolar scale": lambda rng: rng.choice([-3, -2, -1, 1, 2, 3], (50, 5)),
    "ratings to 10": lambda rng: rng.integers(1, 11, (25, 12)),
    "square": lambda rng: rng.normal(size=(7, 7)),
}


@pytest.mark.parametrize("kind", ORDINARY_TABLES)
def test_ordinary_table_is_accepted(kind):
    for seed in range(10):
        values = ORDINARY_TABLES[kind](np.random.default_rng(seed))
        np.testing.assert_array_equal(read_values(to_table(values)), values)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_bundled_dataset_has_no_note(name):
    table = to_table(getattr(datasets, f"load_{name}")().data)
    read_values(table)
    assert table.notes == []


def format_matrix(matrix, triangle, has_names, padding):
    names = [f"v{j}" for j in range(len(matrix))]
    lines = [",".join(["", *names])] if has_names else []
    for i, row in enumerate(matrix.astype(str).tolist()):
        if triangle == "lower":
            row = row[: i + 1] + [""] * (len(row) - i - 1) * padding
        elif triangle == "upper":
            row = [""] * i + row[i:]
        lines.append(",".join(names[i : i + has_names] + row))
    return "\n".join(lines)


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize(
    ("triangle", "padding"), [("both", 0), ("lower", 0), ("lower", 1), ("upper", 0)]
)
def test_symmetric_matrix_requires_option(read, triangle, padding, has_names):
    content = format_matrix(CORRELATIONS, triangle, has_names, padding)
    with pytest.raises(InputError, match=r'input="correlation".*input="observations"'):
        read(content)
    table = read(content, input="correlation")
    np.testing.assert_array_equal(read_values(table), CORRELATIONS)
    assert table.features[0] == ("v0" if has_names else "x1")
    assert read_values(read(content, input="observations")).shape == (7, 7)


@pytest.mark.parametrize("diagonal", ["", "—"])
@pytest.mark.parametrize("triangle", ["lower", "upper"])
def test_correlation_matrix_without_diagonal(read, triangle, diagonal):
    content = format_matrix(CORRELATIONS, triangle, True, 1).replace("1.0", diagonal)
    with pytest.raises(InputError, match="symmetric"):
        read(content)
    np.testing.assert_array_equal(read_values(read(content, input="correlation")), CORRELATIONS)


@pytest.mark.parametrize("kind", ["log expression", "indicators"])
def test_variables_in_rows_add_note(read, kind):
    rng = np.random.default_rng(0)
    values = rng.normal(7, 2, (900, 1)) + rng.normal(0, 0.3, (900, 8))
    if kind == "indicators":
        values = np.c_[[1e5, 3.2, 800, 0.4, 55, 12_000]] * rng.uniform(0.7, 1.3, (6, 8))
    frame = pl.DataFrame(values).insert_column(0, pl.Series([f"v{i}" for i in range(len(values))]))
    assert "transpose=True" in read(frame.write_csv()).notes[0]


def test_large_covariance_matrix_raises(read):
    matrix = np.cov(make_measurements(400, 300).T)
    for open_matrix in (to_table, lambda m: read(format_matrix(m.round(4), "both", True, 0))):
        with pytest.raises(InputError, match="symmetric"):
            open_matrix(matrix)


def test_ignoring_matrix_column_removes_its_row(read):
    table = read(format_matrix(CORRELATIONS, "both", True, 0), input="covariance", ignore="v0")
    np.testing.assert_array_equal(read_values(table), CORRELATIONS[1:, 1:])


@pytest.mark.parametrize(("shape", "message"), [((5, 4), "square"), ((4, 4), "symmetric")])
def test_matrix_input_is_validated(shape, message):
    with pytest.raises(InputError, match=message):
        to_table(make_measurements(*shape), ReadOptions(input="correlation"))


def test_axis_names_transposed_features():
    table = open_case("axis_as_data_a.csv", transpose=True)
    stored = np.loadtxt(CASES / "axis_as_data_a.csv", delimiter=",", skiprows=1)
    assert (table.features[0], table.features[-1]) == ("410", "980")
    np.testing.assert_array_equal(read_values(table), stored[:, 2:].T)
    assert len(open_case("axis_as_data_a.csv", use="Wavelength (nm)").features) == 13


@pytest.mark.parametrize(
    ("names", "start", "is_excluded"),
    [
        (["波数", *(f"样品{j}" for j in range(6))], 400, True),
        (["Länge/nm", *"pqrstu"], 400, True),
        (["position", *"pqrstu"], 400, False),
        (["time", *(f"sensor{j}" for j in range(6))], 0, False),
    ],
)
def test_axis_is_excluded_only_if_certain(read, names, start, is_excluded):
    table = read(format_csv(np.c_[start + 2.5 * np.arange(30), make_measurements(30, 6)], names))
    assert (table.excluded.get(names[0]) is ExclusionReason.AXIS) == is_excluded
    assert "transpose=True" in table.notes[0]


def test_dominant_integer_column_adds_note(read):
    values = make_measurements()
    values[:, 1] = np.random.default_rng(0).permutation(90_000)[:60]
    assert 'ignore="b"' in read(format_csv(values)).notes[0]
    assert read(format_csv(values), use="b").notes == []
    (table := read(format_csv(values))).discard_column_notes(["b"])
    assert table.notes == []


def test_weighted_mean_row_is_reported_in_any_language(read):
    values = make_measurements(20, 10)
    mean = np.average(values, axis=0, weights=np.random.default_rng(0).uniform(1, 2, 20))
    frame = pl.DataFrame(np.vstack([values, mean]))
    frame.insert_column(0, pl.Series("alue", [*(f"alue {i}" for i in range(20)), "Koko maa"]))
    assert '"Koko maa"' in read(frame.write_csv()).notes[0]
    assert read(frame[:-1].write_csv()).notes == []


@pytest.mark.parametrize(("policy", "factor"), [("half", 0.5), ("limit", 1), ("zero", 0)])
def test_detection_limit_substitutes_censored_cells(policy, factor):
    with pytest.raises(InputError, match=r'row 5 .*"<2".*detection_limit="half"'):
        read_values(open_case("detection_a.csv"))
    table = open_case("detection_a.csv", detection_limit=policy)
    values = table.read_all().values
    assert values.shape == (30, 5)
    np.testing.assert_array_equal(values[4], [10.55, 9.67, 2 * factor, 3 * factor, 3.5 * factor])
    assert '"<2"' in table.notes[0]


def test_censored_cell_variants(read):
    content = "a;b\n1,5;< 0,4\n2;>100\n3;7\n4;ND\n5;8\n"
    with pytest.raises(InputError, match="does not state its detection limit"):
        read_values(read(content, detection_limit="half"))
    values = read_values(read(content, detection_limit="half", empty="ND"))
    np.testing.assert_array_equal(values[:, 1], [0.2, 100, 7, np.nan, 8])


def test_integers_that_float64_cannot_separate_raise(read):
    frame = pl.DataFrame({"a": 2**60 + np.arange(30) % 7, "b": make_measurements(30)[:, 0]})
    for open_frame in (to_table, lambda frame: read(frame.write_csv())):
        with pytest.raises(InputError, match="Subtract a constant"):
            open_frame(frame)
