import itertools
from pathlib import Path

import arff
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from banditsim.data.datasets import classification, openml_sets, remote
from banditsim.data.datasets.classification import expand_suite, names_its_target, read_classification
from banditsim.data.tables.table import read_table
from banditsim.errors import InputError, LimitError
from tests.openml_server import serving
from tests.spellings import as_csv, campaign

ARFF = """% about the data
@RELATION t
@attribute id integer
@attribute 'a b' {'x, y', "5%", 'it\\'s'}
@attribute skip real
@attribute 'v(g)' NUMERIC
@attribute class {-1,1} % comment
@data
1, 'x, y', 0, 1.5, -1 % another
2,"5%",0,?,1
3,'it\\'s',0,2,1
"""
LEFT_OUT = "<oml:row_id_attribute>id</oml:row_id_attribute><oml:ignore_attribute>skip,gone</oml:ignore_attribute>"


def classes(data):
    return [data.labels[at] for at in data.label_index]


def test_dense_arff(file):
    path = file(ARFF, "data.txt")
    data = read_classification(path, context="a b,v(g)")
    assert names_its_target(path) and classes(data) == [-1, 1, 1]
    assert data.context.features[0].categories == ("x, y", "5%", "it's")
    assert_array_equal(data.context.values, [[0, 1.5], [1, np.nan], [2, 2]])


def test_sparse_arff(file):
    data = read_classification(
        file("@relation t\n@attribute a numeric\n@attribute class {x,y}\n@data\n{0 2.5, 1 y}\n{}\n")
    )
    assert (data.context.values.tolist(), classes(data)) == ([[2.5], [0]], ["y", "x"])


@pytest.mark.parametrize("line", ["4,'x, y',0", "4,z,0,1,1", "4,'x, y,0,1,1", "x,?,0,1,1", "{9 1}", "{0 1"])
def test_a_bad_arff_line_is_named(file, line):
    with pytest.raises(InputError, match=r"(?i)line 12 of .*data.arff"):
        read_classification(file(ARFF + line, "data.arff"))


def test_a_plain_table_needs_a_target(file):
    path = file(as_csv(campaign()))
    assert not names_its_target(path)
    with pytest.raises(InputError, match=r"--target.*age, region"):
        read_classification(path)
    with pytest.raises(LimitError, match=r"column 'age'.*measurement"):
        read_classification(path, target="age")
    assert read_classification(path, target="Region").labels == ("NA", "None", "São Paulo")


def test_row_numbers_and_rows_without_a_class_stay_out(file, caplog):
    data = read_classification(file(pd.DataFrame({"x": [5, 6, 7], "y": ["a", None, "b"]}).to_csv()), target="y")
    assert (data.context.values.tolist(), classes(data)) == ([[5], [7]], ["a", "b"])
    assert "row 2" in caplog.text


def test_river_sets():
    from river import datasets

    pairs = list(datasets.Phishing())
    for source in ("river:phishing", datasets.Phishing(), iter(pairs)):
        data = read_classification(source)
        assert classes(data) == [label for _, label in pairs]
        assert data.context.values.tolist() == [list(row.values()) for row, _ in pairs]
    with pytest.raises(InputError, match="Did you mean 'Phishing'"):
        read_classification("river:Fishing")
    with pytest.raises(InputError, match="is for regression"):
        read_classification("river:TrumpApproval")


def test_endless_streams_are_cut(monkeypatch, caplog):
    monkeypatch.setattr(classification, "_ENDLESS_ROWS", 50)
    monkeypatch.setattr(classification, "_STREAM_ROWS", 50)
    for source in ("river:SEA", (({"label": at}, at % 2) for at in itertools.count())):
        data = read_classification(source)
        assert len(data.context) == 50 and "first 50 rows" in caplog.messages[-1]


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as running:
        running.add(7, "tiny", ARFF, extra=LEFT_OUT)
        yield running


def cached(tmp_path):
    return {path: path.read_bytes() for path in (tmp_path / "cache").rglob("datasets/*/*")}


def test_openml_by_id_and_name_then_from_the_cache(server, tmp_path):
    server.add(9, "tiny", ARFF.replace("1.5", "9"), version=2)
    data = read_classification("openml:tiny", openml_server=server.root)
    assert (data.name, data.context.names, classes(data)) == ("tiny", ["a b", "v(g)"], [-1, 1, 1])
    folder = next(iter(cached(tmp_path))).parent
    (folder / "dataset.pkl.py3").write_bytes(b"not to be loaded")
    before = cached(tmp_path)
    server.stop()
    for source in ("openml:7", "openml:tiny"):
        assert read_classification(source, openml_server=server.url).context.values[0, 1] == 1.5
    with pytest.raises(InputError, match="cannot be reached"):
        read_classification("openml:9", openml_server=server.url)
    assert cached(tmp_path) == before


def test_the_cache_is_openmls_own(server):
    import openml

    read_classification("openml:7", openml_server=server.url)
    server.stop()
    assert Path(openml.datasets.get_dataset(7, download_data=True).data_file).read_text() == ARFF


def test_a_cached_file_cut_short_is_named_and_kept(server, tmp_path):
    read_classification("openml:7", openml_server=server.url)
    (path,) = (tmp_path / "cache").rglob("dataset.arff")
    path.write_text(ARFF[: ARFF.rindex("3,")])
    with pytest.raises(InputError, match=r"dataset.arff is cut short"):
        read_classification("openml:7", openml_server=server.url)
    assert path.exists()


@pytest.mark.parametrize("where", ["/data/", "/url/"])
@pytest.mark.parametrize(
    ("fault", "message"), [("stall", "timed out"), ("html", "error page|502"), ("cut", "not OpenML's|wrong checksum")]
)
def test_a_faulty_server_gives_a_plain_error_and_spoils_nothing(server, monkeypatch, where, fault, message):
    server.fault, server.fault_at = fault, where
    with monkeypatch.context() as impatient, pytest.raises(InputError, match=message):
        impatient.setattr(remote, "SILENCE_SECONDS", 0.5 if fault == "stall" else 15)
        read_classification("openml:7", openml_server=server.url)
    server.fault = None
    assert len(read_classification("openml:7", openml_server=server.url).context) == 3


@pytest.mark.parametrize(
    ("source", "message"), [("openml:8", "Unknown dataset"), ("openml:other", "'other'.*No results")]
)
def test_an_unknown_set(server, source, message):
    with pytest.raises(InputError, match=message):
        read_classification(source, openml_server=server.url)


@pytest.mark.parametrize("number", [2, 23, 31, 1068, 1462])
def test_public_sets_agree_with_another_arff_parser(server, public_data, number):
    folder = public_data / "openml" / str(number)
    server.add_folder(folder)
    data = read_classification(f"openml:{number}", openml_server=server.url)
    expected = arff.loads((folder / "dataset.arff").read_text())["data"]
    frame = data.context.to_frame().astype(object)
    assert frame.where(frame.notna(), None).to_numpy().tolist() == [row[:-1] for row in expected]
    assert list(map(str, classes(data))) == [row[-1] for row in expected]


@pytest.mark.parametrize(
    ("values", "rows"),
    [
        ("{p 'q r'}", "1 p a\n2 'q r' b"),
        ("{p, 'q r',},", "1,p,a,\n2,'q r',b,,"),
        ('{ p\t"q r" }', "1\tp, a\n2  \"q r\"  'b'"),
        ("{p, q r}", "1,p,a\n2,q r,b"),
        ("{p 'q r'}", "{0 1}\n{0 2 1 'q r', 2 b,}"),
    ],
)
def test_arff_as_weka_and_others_write_it(file, values, rows):
    header = f"@relation t\n@attribute x real\n@attribute k {values}\n@attribute class {{a b}}\n@data\n"
    data = read_classification(file(header + rows))
    assert (data.context.to_frame().to_numpy().tolist(), classes(data)) == ([[1, "p"], [2, "q r"]], ["a", "b"])


@pytest.mark.parametrize("rows", [30, 3000])
def test_names_ids_and_dates_are_left_out_with_a_note(file, caplog, rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"name": [f"Person {at}" for at in range(rows)], "row": np.arange(rows)})
    frame["customerId"], frame["income"] = rng.permutation(10**6)[:rows], rng.permutation(10**6)[:rows]
    frame["joined"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(20, size=rows), "D")
    frame["plan"], frame["y"] = rng.choice(["a", "b"], rows), np.arange(rows) % 2
    for source in (frame, file(frame.to_csv(index=False))):
        assert read_classification(source, target="y").context.names == ["income", "plan"]
        assert "name (a name, id or free text), row (an id), customerId (an id), joined (a date)" in caplog.messages[-1]
    assert read_classification(frame, target="y", exclude="income").context.names == ["plan"]
    assert read_classification(frame, target="y", context="row,joined").context.names == ["row", "joined"]


def test_tasks_and_suites_then_from_the_cache(server, tmp_path):
    server.add_task(1, 7)
    server.add_task(2, 7, target="a b")
    server.add_task(3, 7, target="v(g)", kind=(2, "Supervised Regression"))
    server.add_suite(99, [1, 2], alias="OpenML-two")
    for _ in range(2):
        tasks = expand_suite("openml:suite/99", openml_server=server.url)
        assert tasks == ["openml:task/1", "openml:task/2"] == expand_suite("openml:suite/OpenML-two")
        first, second = (read_classification(task, openml_server=server.url) for task in tasks)
        assert (classes(first), classes(second)) == ([-1, 1, 1], ["x, y", "5%", "it's"])
        with pytest.raises(InputError, match="task 3 is supervised regression"):
            read_classification("openml:task/3")
        server.stop()
    assert not list((tmp_path / "cache").rglob("*.pkl*"))
    assert expand_suite("openml:7") == ["openml:7"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("task/5", "Unknown task"), ("task/x", "by its id"), ("suite/5", "Unknown study"), ("suite/../x", "id or alias")],
)
def test_unknown_tasks_and_suites(server, source, message):
    with pytest.raises(InputError, match=message):
        read_classification(expand_suite(f"openml:{source}")[0])


def test_the_other_targets_of_a_set_stay_out(server):
    server.add(8, "two", ARFF, target="class,a b", extra=LEFT_OUT)
    with pytest.raises(InputError, match=r"several targets: class,a b.*--target"):
        read_classification("openml:8")
    assert read_classification("openml:8", target="class").context.names == ["v(g)"]


def test_a_deactivated_set_is_named(server, caplog):
    server.add(8, "old", ARFF, extra="<oml:status>deactivated</oml:status>")
    read_classification("openml:8")
    assert "8 (old) as deactivated" in caplog.text


def test_a_busy_server_is_asked_again(server, monkeypatch):
    monkeypatch.setattr(openml_sets, "_PAUSES", (0, 0))
    server.add_task(1, 7)
    server.busy = 3
    with pytest.raises(InputError, match="Database connection error"):
        read_classification("openml:7")
    for source in ("openml:7", "openml:task/1"):
        server.busy = 2
        assert len(read_classification(source).context) == 3


def test_a_set_that_is_cached_as_parquet_needs_no_server(server, tmp_path):
    expected = read_classification("openml:7")
    (path,) = (tmp_path / "cache").rglob("dataset.arff")
    pq.write_table(read_table(path).to_arrow(), path.with_name("dataset_7.pq"))
    path.unlink()
    server.stop()
    assert_array_equal(read_classification("openml:tiny").context.values, expected.context.values)


def test_a_sparse_set_keeps_its_last_row_of_zeros(server):
    server.add(8, "sparse", "@relation t\n@attribute a numeric\n@attribute class {x,y}\n@data\n{0 2.5, 1 y}\n{}\n")
    assert classes(read_classification("openml:8")) == ["y", "x"]


def test_a_file_that_has_moved_is_found_again(server, tmp_path):
    read_classification("openml:7")
    next((tmp_path / "cache").rglob("dataset.arff")).unlink()
    server.data_folder = "elsewhere"
    assert len(read_classification("openml:7").context) == 3
