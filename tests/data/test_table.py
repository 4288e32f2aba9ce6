import gzip
import os
import threading
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from banditsim.data.features import Feature
from banditsim.data.tables import delimited
from banditsim.data.tables.table import as_table, read_table
from banditsim.data.tables.writing import write_table
from banditsim.errors import InputError, LimitError
from tests.spellings import SPELLINGS, as_csv, as_xlsx, campaign


def cells(table, name):
    codes, labels = table.labels(name)
    return [labels[code] if code >= 0 else None for code in codes]


def assert_is_campaign(table, rows):
    assert table.names == rows[0]
    for name, *expected in zip(*rows, strict=True):
        assert (cells(table, name) if isinstance(expected[0], str) else table.numbers(name).tolist()) == expected


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("count", [6, 300])
def test_every_spelling_gives_the_clean_table(file, name, count):
    file("decoy\n1\n", "it's a {copy}xy.csv")
    assert_is_campaign(read_table(file(SPELLINGS[name](campaign(count)), name)), campaign(count))


@pytest.mark.parametrize("name", ["quoted.csv", "joined.csv", "windows.csv", "blank rows.csv", "it's [a] {copy}*?.csv"])
def test_a_large_file_is_read_a_column_at_a_time(file, monkeypatch, name):
    monkeypatch.setattr(delimited, "_READ_WHOLE_BYTES", 0)
    path = file(SPELLINGS[name](campaign()), name.replace(" ", "_"))
    table = read_table(path)
    assert table.source.rows is None
    assert len(table) == 120
    with path.open("a") as grown:
        grown.write("1,x,email,1,0.5\n")
    assert_is_campaign(table, campaign())
    assert table.take([5, 3]).take([1]).numbers("age").tolist() == [campaign()[4][0]]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_frames(kind):
    rows = campaign()
    assert_is_campaign(as_table(kind({name: column for name, *column in zip(*rows, strict=True)})), rows)


def test_frames_keep_declared_categories_and_label_types():
    frame = pd.DataFrame(
        {"size": pd.Categorical([3, 1, None], [3, 2, 1]), "code": ["1", "2", "1"], "odd": [[1], 2, {}]}
    )
    assert as_table(frame).context(["size"]).features == (Feature("size", ("3", "1")),)
    assert cells(as_table(frame), "code") == ["1", "2", "1"]
    assert cells(as_table(pl.DataFrame({"c": pl.Series(["b", None, "a"], dtype=pl.Categorical)})), "c") == [
        "b",
        None,
        "a",
    ]


def test_an_accent_on_the_last_line_decides_the_encoding(file):
    text = "a,b\n" + "plain,1\n" * 200_000 + "Zürich,2\n"
    assert read_table(file(text.encode("cp1252"))).labels("a")[1] == ("Zürich", "plain")


@pytest.mark.parametrize(
    "title", ["Export, May\n\n", "Export, May, 2024, final\n", "# made by x, today\n# v2\n", "Title\n" * 7, "Group,\n"]
)
@pytest.mark.parametrize("separator", ",; ")
def test_titles_above_a_tiny_table(file, title, separator):
    table = read_table(file(title + "action,reward\na,1\nb,0\n".replace(",", separator)))
    assert table.to_arrow().to_pydict() == {"action": ["a", "b"], "reward": ["1", "0"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1\n0,1\n1,1\n", {"0": ["0", "1"], "1": ["1", "1"]}),
        ('x\nx\n\n""\n', {"x": ["x", "", ""]}),
        ("a,,c\nx,y,z\nu,v,w\n", {"a": ["x", "u"], "column2": ["y", "v"], "c": ["z", "w"]}),
        ("a,b\n\nx,2\ny,1\n", {"a": ["x", "y"], "b": ["2", "1"]}),
        ('{"id": 12345678901234567891}\n', {"id": ["12345678901234567891"]}),
    ],
)
def test_no_row_is_lost_or_rounded(file, text, expected):
    assert read_table(file(text)).to_arrow().to_pydict() == expected


def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=(as_csv(campaign()).encode(),), daemon=True).start()
    assert_is_campaign(read_table(path), campaign())


def test_headers_are_matched_as_a_person_would(file):
    table = read_table(file(" Click Rate ,x,X,twice,twice\n1,2,3,4,5\n"))
    assert (table.find("click_rate"), table.find("x"), table.find("X")) == ("Click Rate", "x", "X")
    with pytest.raises(InputError, match=r"Columns 4, 5 .* called 'twice'"):
        table.find("twice")
    with pytest.raises(InputError, match=r"no column 'clicks'.*Click Rate, x, X"):
        table.find("clicks")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["1,234.5", "12", "-1,000"], [1234.5, 12, -1000]),
        (["1.234,5", "12", "1.000"], [1234.5, 12, 1000]),
        (["1\u00a0234,5", "\u22122", "1'000"], [1234.5, -2, 1000]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["14.3%", "5 %", "1e1%"], [0.143, 0.05, 0.1]),
        (["$1,200.50", "($3)", "4 $"], [1200.5, -3, 4]),
        (["Y", "n", "+1", ".5", "1E3"], [1, 0, 1, 0.5, 1000]),
        (["NA", "1", "", "null", "?"], [np.nan, 1, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers(file, column, expected):
    assert_array_equal(
        read_table(file(as_csv([["k", "x"], *(["k", cell] for cell in column)], "\t"))).numbers("x"), expected
    )


@pytest.mark.parametrize("text", ['k,x\na,12\nb,"1,234"\n', "k;x\na;12\nb;1.234\n", "k\tx\n0,5\t12\n1,5\t1.234\n"])
def test_an_ambiguous_number_is_asked_about(file, text):
    with pytest.raises(InputError, match=r"Ambiguous number in column 'x'.*row 2.*--decimal"):
        read_table(file(text)).numbers("x")
    assert {read_table(file(text), decimal=mark).numbers("x")[1] for mark in ".,"} == {1.234, 1234}
    assert len(read_table(file(text)).labels("k")[0]) == 2


def test_other_columns_settle_an_ambiguous_number(file):
    assert read_table(file("p;x\n0,5;1,234\n")).numbers("x") == [1.234]
    assert read_table(file('p,x\n0.5,"1,234"\n')).numbers("x") == [1234]
    assert read_table(file("k,x\na,1.234\n")).numbers("x") == [1.234]


def test_mixed_decimal_marks_are_refused(file):
    with pytest.raises(InputError, match=r"Not a number in column 'x'.*row 3 \('0.5'\)"):
        read_table(file("k;x\na;0,25\na;0,75\na;0.5\n")).numbers("x")


def test_typing_of_context(file):
    context = read_table(file("region,age,kids,only\nNA,1,0,NA\nNone,NA,3+,NA\n,3,1,\n")).context(
        ["region", "age", "kids", "only"]
    )
    assert [feature.categories for feature in context.features] == [("NA", "None"), None, ("0", "1", "3+"), ("NA",)]
    assert_array_equal(context.values.T, [[0, 1, np.nan], [1, np.nan, 3], [0, 2, 1], [0, 0, np.nan]])


def test_a_typing_error_does_not_make_measurements_categories(file):
    rows = campaign()
    rows[7][0] = "about 30"
    with pytest.raises(InputError, match=r"column 'age'.*row 7 \('about 30'\)"):
        read_table(file(as_csv(rows))).context(["age"])


@pytest.mark.parametrize("rows", [200, 60_000])
def test_ids_are_refused_as_labels_and_categories(rows):
    table = as_table({"id": [f"user {at}" for at in range(rows)], "amount": np.arange(rows) / 7})
    with pytest.raises(LimitError, match=r"column 'id'.*--context"):
        table.context(["id"])
    with pytest.raises(LimitError, match=r"column 'amount'.*id or a measurement"):
        table.labels("amount")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3 .*more cells"),
        ("Title\n\na,b,c\n1,2,3\n4,5,6\n7,8,9\n6,7", "line 7 .*fewer cells"),
        ('a,b\n1,2\n3,4\n1,"x\n2,y\n', "line 4 .*quotation mark"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "looks like totals"),
        (gzip.compress(as_csv(campaign()).encode(), mtime=0)[:-30], "cut short"),
        (b"PK\x03\x04 not a workbook", "not a spreadsheet"),
        (b"PAR1\x15 cut", "damaged"),
        (b"\x80\x04\x95 anything", "is a pickle"),
        ('{"a": 1}\n{"a": \n', "Line 2 .* not JSON"),
        ('{"a": 1}\nnull\n', "Line 2 .* not a JSON object"),
    ],
)
def test_broken_files_are_refused_by_name(file, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_table(file(content))
    assert "data.csv" in str(error.value)


def test_a_missing_file_suggests_its_neighbour(file):
    with pytest.raises(InputError, match=r"Did you mean 'data.csv'"):
        read_table(file("a\n1\n").with_name("dada.csv"))


@pytest.mark.parametrize("odd_line", ["", "\n"])
def test_nested_json_becomes_columns(file, odd_line):
    lines = '{"u": {"day": "2024-01-01"}, "x": [1, 2.5]}\n' + odd_line + '{"x": [3, 4], "late": true}\n'
    expected = {"u.day": ["2024-01-01", None], "x.0": [1, 3], "x.1": [2.5, 4], "late": [None, True]}
    assert read_table(file(lines)).to_arrow().to_pydict() == expected


def test_spellings_of_one_label_are_merged(file):
    lines = ["// a comment", *(f'{{"c": "{text}"}}' for text in ("a é", " a\u00a0é", "a e\u0301", "a  é\\u0000"))]
    assert cells(read_table(file("\n".join(lines))), "c") == ["a é"] * 4


def test_json_columns_of_mixed_type(file):
    assert read_table(file('{"r": 1}\n{"r": "25%"}\n{"r": true}\n')).numbers("r").tolist() == [1, 0.25, 1]


def test_the_largest_sheet_is_read_and_the_others_are_named(file):
    table = read_table(file(as_xlsx([["Notes"]], campaign()), "book.xlsx"))
    assert_is_campaign(table, campaign())
    assert "'Sheet2', and not 'Sheet1'" in table.source.notes[0]


def test_a_folder_of_parts(tmp_path):
    parts = {
        "day=2/part-10.parquet": {"x": [3.5], "y": ["new"]},
        "day=2/part-9.parquet": {"x": [2]},
        "day=1/a.parquet": {"x": [1]},
    }
    for name, columns in {**parts, "_tmp/b.parquet": {"x": [9]}, ".c.parquet": {"x": [9]}}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    assert read_table(tmp_path).to_arrow().to_pydict() == {"x": [1, 2, 3.5], "day": [1, 2, 2], "y": [None, None, "new"]}


@pytest.mark.parametrize(
    "times",
    [
        ["06/30/2019", "6/3/2019", "7/1/2019", "6/3/2019"],
        ["30/06/19", "3/6/19 09:00", "1/7/19", "2019-06-03 09:00"],
        ["04.06.2019", "03.06.2019", "01.07.2019", "03.06.2019"],
        ["2019-06-03T12:00:00Z", "2019-06-03T13:00:00+02:00", "2019-06-03T09:00:00-04:00", "2019-06-03T11:00:00Z"],
        ["30 Jun 2019", "June 3, 2019", "1 Jul 2019", "3 Jun 2019"],
        ["1/2/2019", "1/1/2019", "1/3/2019", "1/1/2019"],
        ["1:05 PM", "9:30 AM", "11:00 PM", "9:30 AM"],
        ["10", "9", "100", "9"],
        ["1700000000000000002", "1700000000000000001", "1700000000000000003", "1700000000000000001"],
        pd.to_datetime([5, 1, 9, 1], unit="D"),
        pd.to_datetime([5, 1, 9, 1], unit="D").date,
    ],
)
def test_time_order(times):
    assert as_table(pd.DataFrame({"when": times})).time_order("when").tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024", "02/01/2024"], "Ambiguous dates in column 'when'.*day or the month"),
        (["13/01/2024", "01/13/2024"], "Not a time in column 'when'"),
        (["2024-01-01", "soon"], r"row 2 \('soon'\)"),
        (["2024-01-01", None], "Empty cell .*row 2"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], "time zone"),
    ],
)
def test_unusable_times(times, message):
    with pytest.raises(InputError, match=message):
        as_table({"when": times}).time_order("when")


def test_written_csv_stays_text_in_a_spreadsheet(tmp_path):
    write_table(pa.table({"=h": ["=1+1", 'a"b', "-2.5", "-x,y", None], "n": [-1, 2, 3, 4, 5]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == '\'=h,n\n\'=1+1,-1\n"a""b",2\n-2.5,3\n"\'-x,y",4\n,5\n'
    context = read_table(tmp_path / "out.csv").conformed([Feature("=h", ("=1+1", 'a"b', "-2.5", "-x,y"))])
    assert_array_equal(context.values[:, 0], [0, 1, 2, 3, np.nan])


@pytest.mark.parametrize("separator", "\t,|")
def test_three_decimals_in_some_cells_and_none_in_others_may_be_thousands(file, separator):
    path = file(as_csv([["k", "x"], ["a", "2.581"], ["b", "950"], ["a", "1.631"]], separator))
    with pytest.raises(InputError, match=r"'2.581' could be 2.581 or 2581.*--decimal"):
        read_table(path).numbers("x")
    assert read_table(path, decimal=",").numbers("x").tolist() == [2581, 950, 1631]
    beside_points = read_table(file(as_csv([["p", "x", "y"], [0.5, 2.581, 2.581], [0.5, 3, 950]], separator)))
    assert beside_points.numbers("x").tolist() == [2.581, 3]
    with pytest.raises(InputError, match="--decimal"):
        beside_points.numbers("y")


def with_names(names, width, every):
    filler = ",returning customer" * width
    rows = (f"{names[at % len(names)] if at % every == 0 else 'Oslo'}{filler},{at}\n" for at in range(300))
    return "name" + "".join(f",c{at}" for at in range(width)) + ",n\n" + "".join(rows)


@pytest.mark.parametrize(("width", "every"), [(0, 1), (6, 1), (2, 41)])
def test_text_is_decoded_rightly_or_refused(file, caplog, width, every):
    right = [
        (("Zürich", "été", "Créé"), "cp1252"),
        (("5€", "€12.50"), "cp1252"),
        (("Иван", "🙂", "€", "東京", "¿¡"), "utf-8"),
    ]
    for names, encoding in right:
        table = read_table(file(with_names(names, width, every).encode(encoding)))
        assert set(table.labels("name")[1]) - {"Oslo"} == set(names)
    assert "read as Windows-1252" in caplog.text
    with pytest.raises(InputError, match="again as UTF-8"):
        read_table(file(with_names(["Ђорђе", "Ѓорѓи"], width, every).encode("cp1251")))


@pytest.mark.parametrize("line", ['{{"y": 1, "k{at}": 0}}', '{{"y": 1, "a{high}": {{"b{low}": 0}}}}'])
def test_keys_that_hold_ids_take_no_memory_and_too_many_are_refused(file, line):
    def lines(count):
        return file("\n".join(line.format(at=at, high=at // 150, low=at % 150) for at in range(count)), "data.jsonl")

    with pytest.raises(InputError, match="Different keys"):
        read_table(lines(20_001))
    before = pa.total_allocated_bytes()
    table = read_table(lines(19_000))
    assert table.numbers("y").sum() == 19_000 and pa.total_allocated_bytes() - before < 1e7
    with pytest.raises(InputError, match="Empty cells"):
        table.to_arrow()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("age\n30\n\n50\n \n70\n", ["30", None, "50", None, "70"]),
        ("age\r\n\r\n30\r\n\r\n", [None, "30", None]),
        ('May report\n""\nage\n30\n40\n', ["30", "40"]),
        ("# made today\nage\n30\n40\n", ["30", "40"]),
        ("age\n30\n40\n\n\n", ["30", "40"]),
        ("city\nNew York\nLos Angeles\nSan Jose\nNew York\n", ["New York", "Los Angeles", "San Jose", "New York"]),
        ("home city\nOslo\nNew York\nSan Jose\nSan Jose\n", ["Oslo", "New York", "San Jose", "San Jose"]),
        ("size\nSize 10\nSize 12\nSize 14\n", ["Size 10", "Size 12", "Size 14"]),
        ('note\n"a\n\nb"\nc\n', ["a\n\nb", "c"]),
    ],
)
def test_a_single_column_keeps_every_row(file, text, expected):
    (column,) = read_table(file(text)).to_arrow().to_pydict().values()
    assert [cell or None for cell in column] == expected


def test_a_single_column_of_a_sheet_keeps_its_blank_rows(file):
    table = read_table(file(as_xlsx([["age"], [30], [None], [50]]), "book.xlsx"))
    assert_array_equal(table.numbers("age"), [30, np.nan, 50])


@pytest.mark.parametrize("last", ["Total,,", "Total,3,", ",TOTAL:,3", "Total, ,"])
def test_a_row_of_totals_is_refused_however_it_is_filled(file, last):
    with pytest.raises(InputError, match="looks like totals"):
        read_table(file(f"a,b,c\nx,1,2\ny,2,1\n{last}\n"))


def test_durations_are_seconds():
    spans = [timedelta(seconds=1.5), None, timedelta(minutes=2)]
    arrow = [pa.array(spans, pa.duration(unit)) for unit in ("ms", "ns")]
    for column in (*arrow, spans, pd.Series(spans), pl.Series(spans), np.array(spans, "m8[ms]")):
        context = as_table({"wait": column}).context(["wait"])
        assert context.features == (Feature("wait"),)
        assert_array_equal(context.values[:, 0], [1.5, np.nan, 120])


@pytest.mark.parametrize("marker", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_tables_whose_files_hold_deleted_rows_are_refused(tmp_path, marker):
    for name in (marker, "day=1/part.parquet"):
        (tmp_path / "t" / name).parent.mkdir(parents=True)
        pq.write_table(pa.table({"x": [1]}), tmp_path / "t" / name)
    for folder in (tmp_path, tmp_path / "t", tmp_path / "t" / "day=1"):
        with pytest.raises(InputError, match="table, whose Parquet files also hold deleted"):
            read_table(folder)


def test_written_json_lines_are_strict(tmp_path):
    write_table(pa.table({"x": [1.5, float("nan")], "a": ["é", None]}), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text("utf-8") == '{"x": 1.5, "a": "é"}\n{"x": null, "a": null}\n'


def test_long_python_columns_are_read_like_short_ones():
    columns = {
        "text": ["a", None, " ", "b"],
        "number": [1, 2.5, None, np.nan],
        "mixed": [1, "a", None, 2],
        "u": ["1", "2"] * 2,
    }
    short = as_table(columns).context(list(columns))
    long = as_table({name: cells * 15_000 for name, cells in columns.items()}).context(list(columns))
    assert long.features == short.features
    assert_array_equal(long.values[-4:], short.values)
