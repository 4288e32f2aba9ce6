import itertools
from pathlib import Path

import arff
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from banditsim.data.datasets import classification, remote
from banditsim.data.datasets.classification import names_its_target, read_classification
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
    ("fault", "message"), [("stall", "timed out"), ("html", "error page|502"), ("cut", "not OpenML's|cut short")]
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
