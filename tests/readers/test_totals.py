"""Totals are not data, and data that is nearly a total is."""

import numpy as np
import polars as pl
import pytest

from longaxis._io.table import ReaderConfig, ReadOptions, open_table, to_table
from longaxis.exceptions import InputError

SHORT_AND_LONG = pytest.mark.parametrize("count", [24, 6000])


def make_numbers(count, width=4):
    return np.random.default_rng(0).uniform(10, 90, (count, width)).round(2)


def format_csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def add_row_names(rows):
    return [[f"r{i}", *row] for i, row in enumerate(rows)]


def read_values(table):
    return table.read_all(allow_missing=True).values


@SHORT_AND_LONG
@pytest.mark.parametrize("footer", [["mean"], ["sum"], ["sum", "mean"], ["mean", "sum"]])
@pytest.mark.parametrize("decimals", [2, 12])
@pytest.mark.parametrize("labels", [False, True])
def test_unlabeled_footer_totals(read, count, footer, decimals, labels):
    data = make_numbers(count)
    data[3, 1] = np.nan
    last = [getattr(np, f"nan{kind}")(data, axis=0).round(decimals) for kind in footer]
    content = format_csv("a,b,c,d", [*data, *last])
    if labels:
        content = format_csv("name,a,b,c,d", [*add_row_names(data), *(["", *row] for row in last)])
    table = read(content)
    np.testing.assert_array_equal(read_values(table), data)
    assert f"line{'s' * (len(last) - 1)} {count + 2}" in table.notes[0]
    assert len(read_values(read(content, keep_totals=True))) == count + len(last)


def test_mean_that_could_be_data_or_has_rows_below_is_refused(read):
    data = make_numbers(20)
    mean, deviation = data.mean(axis=0), data.std(axis=0)
    for line, content in [
        (22, format_csv("name,a,b,c,d", add_row_names([*data, mean]))),
        (2, format_csv("name,a,b,c,d", add_row_names([mean, *data]))),
        (22, format_csv("a,b,c,d", [*data, mean, deviation])),
    ]:
        with pytest.raises(InputError, match=f"line {line}: this is the mean"):
            read(content)


NEAR_TOTALS = {
    "one cell off": [
        *make_numbers(20),
        make_numbers(20).mean(axis=0).round(2) + np.array([0, 0, 0, 0.21]),
    ],
    "center point": [*(np.indices([2] * 4).reshape(4, -1).T * 100.5 + 7), [57.25] * 4],
    "small integers": [
        list(map(int, row)) for row in ["1294", "2711", "9129", "1982", "7659", "4555"]
    ],
    "zeros in centered data": [
        *(100 * (make_numbers(20) - make_numbers(20).mean(axis=0))),
        [0] * 4,
    ],
    "few counts": [list(map(int, row)) for row in ["1000", "0100", "0000", "0100", "1000", "2200"]],
    "doubling": [[2**i, 3 * 2**i, i % 3, 5 * 2**i] for i in range(25)],
}


@pytest.mark.parametrize("case", NEAR_TOTALS)
def test_last_row_near_total_is_data(read, case):
    rows = NEAR_TOTALS[case]
    np.testing.assert_array_equal(read_values(read(format_csv("a,b,c,d", rows))), rows)


@pytest.mark.parametrize(("count", "size"), [(24, 3), (24, 1), (6000, 5), (12_000, 1500)])
@pytest.mark.parametrize("label", ["Subtotal", "华东小计"])
def test_nested_subtotals(read, count, size, label):
    data, rows = make_numbers(count), []
    for i, row in enumerate(add_row_names(data), 1):
        rows.append(["Total War", *row[1:]] if i == 14 else row)
        for span in (size, 4 * size):
            if i % span == 0:
                rows.append([label, *data[i - span : i, :3].sum(axis=0).round(2), ""])
    table = read(format_csv("name,a,b,c,rate", rows))
    np.testing.assert_array_equal(read_values(table), data)
    assert "keep_totals=True" in table.notes[0]


@SHORT_AND_LONG
def test_subtotals_named_in_a_column_of_numbers(read, count):
    data, rows = np.column_stack([np.arange(count) // 8 * 3, make_numbers(count, 3)]), []
    for group in np.split(data, count // 8):
        rows += [*group, [f"{group[0, 0]:.0f} Total", *group[:, 1:].sum(axis=0)]]
    np.testing.assert_array_equal(read_values(read(format_csv("week,a,b,c", rows))), data)


@SHORT_AND_LONG
def test_rows_only_named_like_totals_are_data(read, count):
    data = np.random.default_rng(0).integers(1, 4, (count, 4))
    data[:, :2] = 2020, 7
    rows = [["total" if i % 3 == 1 else "free", *row] for i, row in enumerate(data)]
    np.testing.assert_array_equal(read_values(read(format_csv("kind,a,b,c,d", rows))), data)


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc"])
@pytest.mark.parametrize("kind", ["sum", "mean"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_streamed_frame_that_ends_with_a_total(tmp_path, write, kind, dtype):
    data, path = make_numbers(96), tmp_path / "t"
    frame = pl.DataFrame(np.vstack([data, getattr(data, kind)(axis=0)]).astype(dtype))
    getattr(frame, write)(path)
    with pytest.raises(InputError, match=f"row 97: this is the {kind}"):
        list(open_table(path, config=ReaderConfig(batch_bytes=512)).iter_batches())
    assert len(read_values(open_table(path, ReadOptions(keep_totals=True)))) == 97


@pytest.mark.parametrize("name", ["Total", "合计", "总分", "Summe", "total_score"])
@pytest.mark.parametrize("first", [False, True])
def test_column_of_row_totals(read, name, first):
    data = np.random.default_rng(0).uniform(10, 90, (30, 4))
    columns = {"p": data[:, 0], "a": data[:, 1], "b": data[:, 2], "c": data[:, 3]}
    frame = pl.DataFrame(columns)
    frame.insert_column(1 if first else 4, pl.Series(name, data[:, 1:].sum(axis=1)))
    content = frame.write_csv(float_precision=1)
    for table in (read(content), to_table(frame)):
        assert table.features == frame.columns
        assert f'"{name}" is the sum of "a" to "c"' in table.notes[0]
    for options in ({"use": name}, {"ignore": name}, {"ignore": "b"}, {"features": [name]}):
        assert "twice" not in "".join(read(content, **options).notes)


def test_columns_of_subtotals_and_means(read):
    rows = [
        [a + b + c + d, a, b, a + b, c, d, c + d, round((a + b + c + d) / 4, 1)]
        for a, b, c, d in make_numbers(12)
    ]
    (note,) = read(format_csv("Total,a,b,Total ab,c,d,Total cd,平均分", rows)).notes
    assert note.count("twice") == 4 and '"平均分" is the mean of "a" to "d"' in note


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("z", lambda a, b: a + b),
        ("consumption", lambda a, b: a + b),
        ("Total", lambda a, b: a + b + 0.1),
        ("Total", lambda a, b: a + b + (np.arange(len(a)) == 7)),
        ("Total", lambda a, b: b),
        ("mean radius", lambda a, b: np.sqrt(a * b)),
    ],
)
def test_column_near_total_has_no_note(read, name, last):
    a, b = make_numbers(20, 2).T
    assert not read(format_csv(f"a,b,{name}", zip(a, b, last(a, b), strict=True))).notes


@SHORT_AND_LONG
@pytest.mark.parametrize("is_above", [False, True])
def test_subtotals_that_are_not_removed_raise(read, count, is_above):
    rows = []
    for group in np.split(make_numbers(count), count // 4):
        subtotal, members = [["Subtotal", *group.sum(axis=0)]], add_row_names(group)
        rows += subtotal + members if is_above else members + subtotal
    frame = pl.DataFrame(rows, ["name", *"abcd"], orient="row")
    with pytest.raises(InputError, match=f"row {1 if is_above else 5}.* is a subtotal"):
        read(frame.write_csv()) if is_above else to_table(frame)
    assert len(read_values(to_table(frame, ReadOptions(keep_totals=True)))) == len(rows)
