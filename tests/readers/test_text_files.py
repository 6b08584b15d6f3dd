"""Text tables as people save them give the clean table's numbers."""

import gzip
import io
import pickle
import random
import re
import sys

import numpy as np
import polars as pl
import pytest

from longaxis._io.table import ReaderConfig, ReadOptions, open_table, to_table
from longaxis.exceptions import InputError

CLEAN = "name,a,b,c\nAnn,1.5,2000,-3\nBob,4.25,5,6\nCy,7,1234567.5,9\n"
VALUES = [[1.5, 2000, -3], [4.25, 5, 6], [7, 1234567.5, 9]]
BODY = CLEAN.partition("\n")[2]


def read_values(table):
    return table.read_all(allow_missing=True).values.tolist()


def make_rows(count, separator=","):
    return "".join(f"{i % 7}{separator}{i * i % 1013}\n" for i in range(count))


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "one space": CLEAN.replace(",", " "),
    "aligned": " name   a   b    c\n A n  1.5  2000   -3\n Bob  4.25  5  6\nCy  7  1234567.5  9",
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'name,a,b,c\nA,"1,5",2000,-3\nB,"4,25",5,6\nC,7,"1234567,5",9',
    "thousands": CLEAN.replace("2000", '"2,000"').replace("1234567.5", '"1,234,567.5"'),
    "german": "name;a;b;c\nA;1,5;2.000;-3\nB;4,25;5;6\nC;7;1.234.567,5;9\n",
    "french": "name;a;b;c\nA;1,5;2\u202f000;−3\nB;4,25;5;6\nC;7;1\xa0234\xa0567,5;9\n",
    "units": "name,a,b,c\nA,1.5%,$2000,(3)\nB,4.25 %,$5,6\nC,7%,$1234567.5,9\n",
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "titles": "Sales, by person\nRows,3\n\n" + CLEAN,
    "padded title": "Sales,,,(in %)\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "group names": ",size,size,other\n" + CLEAN,
    "units row": "name,a,b,c\n,(m),(kg),(s)\n" + BODY,
    "no units": "name,a,b,c\n,-,-,-\n" + BODY,
    "only dashes for units": "name,a,b,c\n-,-,-,-\n" + BODY,
    "units without brackets": "name,a,b,c\nwho,%,kg/h,degC\n" + BODY,
    "numbered columns": "name,a,b,c\n,(1),(2),(3)\n" + BODY,
    "yearbook": "name,a,b,c\n甲,1,2,3\n" + BODY,
    "full-width commas": CLEAN.replace(",", "，"),
    "full-width spaces": CLEAN.replace(",", "\u3000"),
    "historian": "Tag,a,b,c\nDescription,feed,top,reflux\nLow,0,0,-9\nHigh,9,9,9\nUnits,K,V,A\n"
    + re.sub("[A-Z][a-z]+", "01-Jan-24 08:00", BODY),
    "markdown": "name|a|b|c\n---|---|---|---\n" + BODY.replace(",", "|"),
    "blank rows": CLEAN.replace("\n", "\n\n") + ",,,\n  \n",
    "starts at B2": ",,,,\n" + "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing on rows only": "name,a,b,c\n" + BODY.replace("\n", ",\n"),
    "R header": "a,b,c\n" + BODY,
    "empty corner": ",a,b,c\n" + BODY,
    "savetxt": "# a b c\n1.5 2000 -3\n4.25 5 6\n7 1234567.5 9\n",
    "total": CLEAN + "Total,12.75,1236572.5,12\n",
    "total and source": CLEAN + "合计,12.75,1236572.5,12\n\nSource: our survey\n",
    "statistics": CLEAN + "Mean,4,412190,4\nSD,3,712198,6\n",
    "a person called Max": CLEAN.replace("Cy", "Max"),
    "repeated header": CLEAN.replace("Bob", "name,a,b,c\nBob"),
    "joined logs": "Log\nname,a,b,c\n,K,V,A\n"
    + BODY.replace("Bob", "\nLog\n\ufeffname,a,b,c\n,K,V,A\nBob"),
    "keys and values": "Operator,Smith,Lab,XRF\nXRF,Smith,Soil,12\n\n" + CLEAN,
    "a pupil called Min": CLEAN.replace("Bob", "Max").replace("Cy", "Min"),
    "a nerve called median": CLEAN.replace("Bob", "median").replace("Cy", "median"),
    "states with points": CLEAN.replace("Bob", "N.D.").replace("Cy", "S.D."),
    "data logger": "TOA5,CR1000,SN12,v2,x,Table1\nname,a,b,c\nTS,degC,bar,m3\n,Avg,Avg,Tot\n"
    + BODY,
    "ruled footer": CLEAN + "Insgesamt,12.75,1236572.5,12\n__________\n© Amt\n",
    "legend": CLEAN + "\nSpecial value\n:,not available\nFlags:\nb,break in series\n",
    "extremes": CLEAN + "Min,1.5,5,-3\nMax,7,1234567.5,9\n",
    "extremes in Chinese": CLEAN + "最高分,7,1234567.5,9\n标准差,3,712198,6\n",
    "deviation": CLEAN + "SD,3,712198,6\n",
    "a state called SD": CLEAN.replace("Bob", "SC").replace("Cy", "SD"),
    "Max before the extremes": CLEAN.replace("Cy", "Max") + "Min,1.5,5,-3\nMax,7,1234567.5,9\n",
    "a category called Total": re.sub("[A-Z][a-z]+", "Total", CLEAN),
    "eurostat": "geo\\TIME_PERIOD\ta \tb \tc \nAT\t1.5 \t2000 b\t-3 p\nBE\t4.25 \t5 \t6 ep\n"
    "CY\t7 \t1234567.5 \t9 p",
    "second table": CLEAN + "\nResults\nwho,p,q,r,s\nAnn,1,2,3,4\n",
    "stray quote": CLEAN.replace("Bob", 'Bob 5" tall'),
    "line break in text": CLEAN.replace("Bob", '"Bob\nB."'),
}


@pytest.mark.parametrize("form", VARIANTS)
def test_variants_equal_clean_table(read, form):
    table = read(VARIANTS[form])
    assert table.features == ["a", "b", "c"]
    assert read_values(table) == VALUES


def test_notes_name_their_options(read):
    assert read(CLEAN).notes == []
    (note,) = read("Title\n" + VARIANTS["german"] + "Total;1;2;3").notes
    assert all(f"({name}=" in note for name in ["separator", "decimal", "header", "keep_totals"])


@pytest.mark.parametrize(
    ("encoding", "name"), [("gbk", "固定资产利税率"), ("latin-1", "Température été")]
)
def test_guessed_encoding_is_noted_and_can_be_overridden(read, encoding, name):
    content = CLEAN.replace(",a,", f",{name},").encode(encoding)
    assert read_values(read(content)) == VALUES
    assert "guessed" in read(content).notes[0]
    assert read(content, encoding=encoding).features[0] == name
    with pytest.raises(InputError, match="encoding"):
        read(content, encoding="utf-8")


def test_spaces_within_text_do_not_separate(read):
    assert read_values(read("name,v\nStore 12345,1\nStore 23456,2\n")) == [[1], [2]]


def test_text_saved_as_xls(read):
    assert read_values(read(VARIANTS["tabs"], name="t.xls")) == VALUES


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 1], [1, 3], [2, 3], [4, 4], [2, 4]],
        [[1, 2], [2, 4], [3, 6]],
        [[1, 2, 3], [4, 5, 7], [2, 9, 1]],
        [[0, 1, 2], [1, 5, 7], [2, 9, 1]],
        np.arange(30).reshape(5, 6).tolist(),
        [[i, i * i] for i in range(1, 30)],
    ],
)
@pytest.mark.parametrize("header", [False, True])
def test_small_integer_tables_keep_all_cells(read, rows, header):
    lines = [list("uvwpqr")[: len(rows[0])]] * header + rows
    table = read("\n".join(",".join(map(str, line)) for line in lines))
    assert (table.has_column_names, read_values(table)) == (header, rows)


@pytest.mark.parametrize(
    "header",
    [
        *("0,1,2", "2019,2020,2021", "name,2019,2020,2021", ",400,410.5,420", ",a,1,2"),
        *("t,5,10,15", "Gene,103,101,215", "样品,2,1,0.5", "who,2021,2019,2020"),
    ],
)
def test_numbers_as_column_names(read, header):
    body = BODY if header.count(",") == 3 else "\n".join(",".join(map(str, r)) for r in VALUES)
    table = read(f"{header}\n{body}")
    assert (table.features, read_values(table)) == (header.split(",")[-3:], VALUES)


def test_title_above_a_table_without_names(read):
    assert read_values(read("Points\n1,1\n2,3\n4,4\n")) == [[1, 1], [2, 3], [4, 4]]


def test_header_can_be_overridden(read):
    assert read_values(read("2019,2020\n1,2\n", header=0)) == [[2019, 2020], [1, 2]]
    assert read("5,3\n1,2\n", header=1).features == ["5", "3"]
    assert read_values(read(VARIANTS["second table"], header=7)) == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("customer_id", lambda i: i * 7 % 5, "ID"),
        ("StoreID", lambda i: 900 - i, "ID"),
        ("store", lambda i: f"{i * 3:05d}", "ID"),
        ("n", lambda i: i + 1, "row number"),
        ("Unnamed: 0", lambda i: i, "row number"),
        ("序号", lambda i: i + 1, "row number"),
        ("when", lambda i: 19950401 + i, "date"),
        ("when", lambda i: f"1995-04-{i + 1:02d}", "date"),
        ("Customer Number", lambda i: 900 - 7 * i, "ID"),
        ("Kundennummer", lambda i: 900 - 7 * i, "ID"),
        ("工号", lambda i: 900 - 7 * i, "ID"),
        ("N°", lambda i: 900 - 7 * i, "ID"),
        ("Stkcd", lambda i: 600_000 + 7 * i, "ID"),
        ("id", lambda i: f"{i}E3", "ID"),
        ("time", lambda i: 1_700_000_000 + 60.5 * i, "date"),
        ("Date", lambda i: 45_000 + i / 4, "date"),
        ("年月", lambda i: 202001 + i % 12, "date"),
        ("Month", lambda i: round(2020 + (1 + i % 12) / 100, 2), "date"),
        ("n", lambda i: f"{1 + i // 12}.{1 + i % 12}", "ID"),
        ("n", lambda i: float(f"{1 + i // 12}.{1 + i % 12}"), "ID"),
        ("Section", lambda i: f"{1 + i // 4}.{1 + i % 4}", "ID"),
        ("No.", lambda i: f"{1 + i // 4}.{i % 4}".removesuffix(".0"), "ID"),
        ("编号", lambda i: f"{1 + i // 4}.{1 + 3 * (i % 4)}", "ID"),
        ("pH", lambda i: f"{1 + i / 10:.1f}", None),
        ("pH", lambda i: f"{1 + i / 100:.2f}", None),
        ("index", lambda i: f"{100 + i / 10:.1f}", None),
        ("NO", lambda i: f"{1 + i * 0.3:.1f}", None),
        ("section", lambda i: f"{1 + i * 7 % 5}.5", None),
        ("mass", lambda i: f"{i}.5 kg", "numbers with a unit"),
        ("信号", lambda i: 900 - 7 * i, None),
        ("lines of code", lambda i: 900 - 7 * i, None),
        ("ID (mm)", lambda i: 900 - 7 * i, None),
        ("sales_to_date", lambda i: 90_000 - 7 * i, None),
        ("period", lambda i: 90_000 - 7 * i, None),
        ("temperature", lambda i: 20 + i, None),
        ("blank", lambda i: "", "empty"),
        ("Time", lambda i: i, None),
        ("year", lambda i: 2007 + i % 3, None),
        ("acid", lambda i: i * 3, None),
        ("NO", lambda i: i % 4, None),
    ],
)
def test_column_roles(read, name, cell, reason):
    content = f"{name},a,b\n" + "".join(f"{cell(i)},{i % 3},{i / 7}\n" for i in range(20))
    assert read(content).excluded.get(name) == reason
    assert name in read(content, use=[name]).features


def test_passthrough_columns_are_unchanged(read):
    table = read("id,land,a,b,y\n00017,NA,1,2,1.0\n00018,FR,3,5,0\n", keep=["y"])
    assert table.read_all(passthrough=True).passthrough.rows() == [
        ("00017", "NA", "1.0"),
        ("00018", "FR", "0"),
    ]


def test_features_are_matched_by_name_or_else_by_position(read):
    table = read(CLEAN, features=["c", "A"])
    assert (read_values(table)[0], list(table.excluded)) == ([-3, 1.5], ["name", "b"])
    assert read_values(read(BODY, features=["p", "q", "r"])) == VALUES
    with pytest.raises(InputError, match='no column "d"'):
        read(CLEAN, features=["a", "d"])
    with pytest.raises(InputError, match="by position"):
        read(BODY, features=["p", "q"])
    with pytest.raises(InputError, match='Did you mean "name"'):
        read(CLEAN, ignore=["nmae"])


@pytest.mark.parametrize("marker", ["", "NA", "-", "#N/A", "nan", " n/a ", "Bad", "#DIV/0!", ":"])
def test_missing_value_markers(read, marker):
    table = read(CLEAN.replace(",5,", f",{marker},"))
    assert np.isnan(read_values(table)[1][1])
    with pytest.raises(
        InputError, match=r'row 2 .*column "b": missing value. Pass missing="impute"'
    ):
        table.read_all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",5,", ",five,"), r't.csv, row 2 \(line 3\), column "b": "five"'),
        (CLEAN.replace("1.5", "oops"), 'row 1 .*column "a": "oops"'),
        (CLEAN.replace(",9", ",oops"), 'row 3 .*column "c": "oops"'),
        ("name,a\nA,oops\nB,2\nC,3\n", 'row 1 .*column "a": "oops"'),
        ("a\n1\n2\noops\n", 'row 3 .*column "a": "oops"'),
        (CLEAN.replace(",5,", ",inf,"), "row 2 .*infinite"),
        (CLEAN.replace(",5,", ",5,5,"), "line 3"),
        (CLEAN.replace("Bob", '"Bob'), "line 3: a quotation mark"),
        ("a b c\n1 2 3\n4 6\n7 8 9\n1 5 2\n", "line 3"),
        ("a;b\n1,234;5\n2,345;6\n", 'decimal=","'),
        ("a;b\n1,5;5\n2,5;6\n3.5;1\n", "row 3 .*decimal separator"),
        ("n\ta\nA\t925\nB\t1.117\nC\t740\nD\t827\n", 'decimal=","'),
        (CLEAN.replace("1.5,2000", "absent,absent"), 'row 1 .*column "a": "absent"'),
        (CLEAN.replace("1.5,2000,-3", "<0.1,<0.1,<0.1"), 'row 1 .*column "a": "<0.1"'),
        ("t,a,b\n8:00,1,2\n8:01,5,3\n\n8:02,off,off\n8:03,4,4\n", 'row 3 .*column "a": "off"'),
        ("a,b\n1,5,2,25\n3,75,4,5\n", "2 column names and rows of 4 cells"),
        ("t,a,b\n8:00,off,hold\n8:01,1,2\n8:02,5,3\n", 'row 1 .*column "a": "off"'),
        ("a,b\n1,<0.1\n2,<0.2\n4,<0.1\n3,0.5\n", 'column "b": "<0.1"'),
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,b\nx,y\n", "no numeric columns"),
        ("<html><table></table></html>", "HTML"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "truncated"),
    ],
)
def test_invalid_input_error_names_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read_values(read(content))


def test_unlabeled_total_is_detected(read):
    content = "a,b\n1,2\n3,1\n4,7\n2,2\n5,3\n15,15\n"
    table = read(content)
    assert len(read_values(table)) == 5
    assert "excluded line 7" in table.notes[0]
    assert len(read_values(read(content, keep_totals=True))) == 6


@pytest.mark.parametrize(
    "totals",
    [
        {0: "全国,21,28,0.5"},
        {3: "East Total,6,12,0.5", 7: "小计,15,16,0.5", 8: "Total,21,28,0.5"},
        {6: "All,21.01,28,0.5"},
    ],
)
def test_totals_above_and_among_the_rows(read, totals):
    rows = [[i, b, i / 8] for i, b in enumerate([2, 7, 3, 1, 9, 6], 1)]
    lines = [f"town{a},{a},{b},{rate}" for a, b, rate in rows]
    for location, line in totals.items():
        lines.insert(location, line)
    content = "\n".join(["name,a,b,rate", *lines])
    assert read_values(read(content)) == rows
    assert "keep_totals=True" in read(content).notes[0]
    assert len(read_values(read(content, keep_totals=True))) == len(lines)


@pytest.mark.parametrize("down", [2, 19, 1500])
def test_column_starting_with_status_markers_is_feature(read, down):
    cells = ["Shutdown"] * down + ["2.5"]
    frame = pl.DataFrame({"a": np.arange(down + 1) % 3, "b": cells, "c": cells, "state": "Bad"})
    frame[down, "state"] = "Good"
    for table in (read(frame.write_csv()), to_table(frame)):
        np.testing.assert_array_equal(np.array(read_values(table))[:, 1], [np.nan] * down + [2.5])
        assert table.excluded == {"state": "text"}
        assert table.read_all(passthrough=True, allow_missing=True).passthrough["state"][0] == "Bad"


def test_levels_named_like_limits_are_data(read):
    assert read_values(read(CLEAN.replace("Ann", "Low").replace("Bob", "High"))) == VALUES


def test_rating_of_average_is_data(read):
    assert len(read_values(read("a,b,rating\n1,2,Average\n3,1,Good\n4,7,Average\n"))) == 3


def test_row_of_missing_markers_is_kept(read):
    rows = read_values(read("a,b\n1,2\nNA,NA\n\n3,5\n"))
    np.testing.assert_array_equal(rows, [[1, 2], [np.nan, np.nan], [3, 5]])


def test_total_that_cannot_be_skipped_is_refused(read):
    rows = np.arange(1, 6001).reshape(-1, 2) % 97
    frame = pl.DataFrame(np.vstack([rows.sum(axis=0), rows]), ["a", "b"])
    wide = "v,p,q,r,s,t,all\na,1,2,3,1,2,9\nb,4,1,1,7,2,15\n"
    for location, table in {
        "line 2": lambda **options: read(frame.write_csv(), **options),
        "row 3001": lambda **options: to_table(frame.reverse(), ReadOptions(**options)),
        'column "all"': lambda **options: read(wide, transpose=True, **options),
    }.items():
        with pytest.raises(InputError, match=f"{location}: this is the sum"):
            read_values(table())
        assert read_values(table(keep_totals=True))


def test_name_with_total_in_it_is_data(read):
    assert read_values(read(CLEAN.replace("Bob", "Total"))) == VALUES


def test_fractions_among_percentages_are_noted(read):
    assert '"0.4" (line 3)' in read("a,b\n50%,1\n0.4,2\n30%,7\n").notes[0]


def test_measurement_called_no_is_data(read):
    assert read("CO,NO,level\n1,40,7\n3,12,9\n2,31,2\n").features == ["CO", "NO", "level"]


def test_transpose(read):
    table = read("gene,s1,s2,s3\ng1,1,2,3\ng2,4,5,7\n", transpose=True)
    batch = table.read_all(passthrough=True)
    assert (table.features, batch.values.tolist()) == (["g1", "g2"], [[1, 4], [2, 5], [3, 7]])
    assert batch.passthrough["row name"].to_list() == ["s1", "s2", "s3"]


def test_vectors_written_as_text(read):
    assert read_values(read('doc,v\nA,"[1, 2.5]"\nB,"[3, 4]"\n', column="v")) == [[1, 2.5], [3, 4]]


def test_vectors_on_standard_input(monkeypatch):
    stream = io.BytesIO(b'doc,v\nA,"[1, 2.5]"\nB,"[3, 4]"\n')
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    table = open_table("-", ReadOptions(column="v"))
    assert (table.is_reiterable, read_values(table)) == (False, [[1, 2.5], [3, 4]])


class TestLongFiles:
    @pytest.mark.parametrize(("separator", "late"), [(",", "0.5"), (";", "0,5")])
    def test_decimals_after_many_integers(self, read, separator, late):
        table = read(f"a{separator}b\n{make_rows(50_000, separator)}{late}{separator}1\n")
        batches = list(table.iter_batches())
        assert len(batches) > 2
        assert batches[-1].first_row + len(batches[-1].values) == 50_002
        assert batches[-1].values[-1].tolist() == [0.5, 1]
        assert table.estimated_row_count == pytest.approx(50_000, rel=0.1)

    def test_invalid_cell_in_later_block_is_located(self, read):
        table = read(f"Title\na,b\n\n{make_rows(40_000)}1,oops\n{make_rows(9)}")
        with pytest.raises(InputError, match=r'row 40001 \(line 40004\), column "b"'):
            table.read_all()

    def test_total_in_last_block(self, read):
        assert len(read_values(read(f"a,b\n{make_rows(40_000)}Total,5\n"))) == 40_000

    def test_columns_that_start_empty(self, read):
        table = read(f"a,b,c,d,e\n{make_rows(9_000)}1,2,3,word,\n")
        assert (table.features, table.excluded) == (["a", "b", "c"], {"d": "text", "e": "empty"})

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
    def test_quoted_line_breaks_across_blocks(self, read, encoding):
        rows = "".join(f'"北京\n市",{i % 9},{i * 3}\n' for i in range(12_000))
        batch = read(f"city,a,b\n{rows}".encode(encoding), encoding=encoding).read_all(
            passthrough=True
        )
        assert batch.values[:, 1].tolist() == list(range(0, 36_000, 3))
        assert set(batch.passthrough["city"]) == {"北京\n市"}

    @pytest.mark.parametrize("count", [3, 40_000])
    def test_standard_input_is_read_once(self, monkeypatch, count):
        stream = io.BytesIO(f"a,b\n{make_rows(count)}".encode())
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        table = open_table("-", config=ReaderConfig(2**16, head_bytes=2**15))
        assert (table.is_reiterable, table.estimated_row_count) == (False, None)
        assert read_values(table) == [[i % 7, i * i % 1013] for i in range(count)]
        with pytest.raises(InputError, match="only once"):
            table.read_all()


def test_tables_pickle(read):
    assert read_values(pickle.loads(pickle.dumps(read(VARIANTS["german"])))) == VALUES


def test_corrupt_text_is_read_or_raises_input_error(read):
    rng = random.Random(0)
    forms = [form.encode() if isinstance(form, str) else form for form in VARIANTS.values()]
    pieces = [*(bytes([c]) for c in b'\n\r,;\t ".-0e%#\0\xff'), b"", b"NA", b"\n\n", b"Total"]
    for _ in range(400):
        content = bytearray(rng.choice(forms))
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 1, 5, 40])] = rng.choice(pieces)
        try:
            table = read(bytes(content), header=rng.choice([None, None, None, 0, 1, 3]))
            batch = table.read_all(passthrough=True, allow_missing=True)
        except InputError:
            continue
        assert batch.values.shape == (batch.passthrough.height, len(table.features))
