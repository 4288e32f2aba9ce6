"""The rules for names, ids, numbers and offers, one value at a time and by column."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from banditsim import InputError, Log, read_log
from banditsim.data import names
from banditsim.data.features import Context, Feature
from banditsim.data.offers import Offers
from banditsim.data.tables.table import as_table

AWKWARD = [
    "age",
    "age ",
    "Age",
    "greedy_",
    "'step",
    "=1",
    "-x",
    "#",
    "a\r\nb",
    "a b",
    "p:a",
    "1",
    "01",
    "x.y",
    "NA",
    '"',
]
NAMES = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), min_size=2, max_size=3, unique=True)


def column(cells):
    return as_table({"cells": cells}).column("cells")


def test_one_value_reads_as_it_does_in_a_column():
    numbers = [" 4.5", "-1e3", ".5", "Yes", "FALSE", "N/A", "null", "-", "\u2014", "#DIV/0!", "", None]
    assert_array_equal([names.as_number(cell) for cell in numbers], column(numbers).numbers())
    for cell in ("old", "1_000", "0x10", "٣"):
        assert names.as_number(cell) is None
        with pytest.raises(InputError, match="Not a number"):
            column([cell]).numbers()
    for ids in (["u1 ", "007", "null", "None", "nil", "\\N", " ", None], [17, None], [17.0, 2.5, np.nan]):
        assert [names.as_id(cell) for cell in ids] == column(ids).id_text().to_pylist()
    feature, codes = column([" Oslo", "NA", "", None]).feature()
    by_column = [None if np.isnan(code) else feature.categories[int(code)] for code in codes]
    assert [names.as_category(cell) for cell in (" Oslo", "NA", "", None)] == by_column


@pytest.mark.parametrize("role", ["actions", "features", "metrics", "categories", "items"])
@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
@given(texts=NAMES)
def test_whatever_a_log_accepts_is_read_back(tmp_path_factory, role, suffix, texts):
    count = len(texts)
    numbers = np.arange(count * count, dtype=float).reshape(count, count)
    arguments = {
        "actions": {"action": texts, "actions": texts, "probabilities": np.full((count, count), 1 / count)},
        "features": {"context": Context(tuple(map(Feature, texts)), numbers)},
        "metrics": {"metrics": dict(zip(texts, numbers, strict=True))},
        "categories": {"context": {"city": texts}},
        "items": {"action": texts, "candidates": [{text: dict.fromkeys(texts, 1.5) for text in texts}] * count},
    }[role]
    try:
        log = Log(**{"action": range(count), "reward": np.ones(count), "propensity": 1 / count} | arguments)
    except InputError:
        return
    path = tmp_path_factory.getbasetemp() / f"names.{suffix}"
    log.save(path, overwrite=True)
    back = read_log(path)
    assert (back.actions, back.action_index.tolist()) == (log.actions, log.action_index.tolist())
    assert_array_equal(back.probabilities, log.probabilities)
    assert {name: list(cells) for name, cells in back.metrics.items()} == {
        name: list(cells) for name, cells in log.metrics.items()
    }
    if log.context is not None:
        assert back.context.names == log.context.names
        assert_array_equal(back.context.values, log.context.values)
    if log.candidates is not None:
        assert back.candidates.features == log.candidates.features
        assert_array_equal(back.candidates.values, log.candidates.values)


@pytest.mark.parametrize(
    "change",
    [
        {"actions": ["a", "b", "a "]},
        {"metrics": {"age": [1, 2], "age ": [3, 4]}},
        {"context": Context((Feature("age"), Feature("age ")), np.eye(2))},
    ],
)
def test_a_name_and_its_padded_twin_are_refused(change):
    with pytest.raises(InputError, match="given twice"):
        Log(action=["a", "b"], reward=[1, 0], propensity=0.5, **change)


@pytest.mark.parametrize(
    ("actions", "available", "offered"),
    [
        ("abc", ["c", " A"], "ac"),
        ("abc", {"b"}, "b"),
        ("abc", None, "abc"),
        ("abc", [0, 0, 1], "c"),
        ("abc", np.array([True, False, True]), "ac"),
        ("abc", {"a": True, "b": False}, "a"),
        ("abc", pd.Series({"c": True, "b": False, "a": False}), "c"),
        ((0, 1, 2), [0, 0, 1], [2]),
        ((0, 1, 2), np.array([1.0, 1.0, 0.0]), [0, 1]),
        ((0, 1, 2), [0, 1], [0, 1]),
        ((0, 1, 2), pd.Series([1]), [1]),
        ((0, 1), [False, True], [1]),
        ((1, 2), [0, 1], [2]),
        (("no", "yes"), [1, 0], ["no"]),
        ((False, True), [True], [True]),
    ],
)
def test_an_offer_is_a_list_of_labels_or_a_mask(actions, available, offered):
    mask = [action in offered for action in actions]
    assert Offers(actions).mask(available) == mask
    log = Log(action=[offered[0]] * 2, actions=list(actions), reward=[1, 0], propensity=0.5, available=[available] * 2)
    assert log.available.tolist() == [mask] * 2


@pytest.mark.parametrize(
    ("available", "message"),
    [
        ({0: {"price": 99}}, "candidates="),
        ([{}] * 100_000, "candidates="),
        ([0, 0, 1, 1], "mask with 4 entries"),
        ([True], "mask with 1 entries"),
        ([0, 0, 0], "no action"),
        ([], "no action"),
        ({0: "yes"}, "true or false"),
        ("012", "must list"),
        ([7], "no action '7'"),
    ],
)
def test_any_other_offer_is_refused(available, message):
    with pytest.raises(InputError, match=message):
        Offers([0, 1, 2]).mask(available)
    with pytest.raises(InputError, match=rf"row 2.*{message}"):
        Log(action=[0, 1, 2], reward=[1, 0, 0], propensity=0.5, available=[[0], available, [2]])


def test_other_rows_settle_whether_zero_and_one_are_a_mask():
    offers = Offers([0, 1])
    assert offers.table([[0, 1], [1, 1]], 2).tolist() == [[False, True], [True, True]]
    assert offers.table([[0, 1], [1]], 2).tolist() == [[True, True], [False, True]]
    assert Offers([False, True]).table([[True, False]], 1).tolist() == [[True, False]]
    with pytest.raises(InputError, match="labels or a mask"):
        Offers([False, True]).mask([True, False])
    assert offers.table({1: [True, False], 0: True}, 2).tolist() == [[True, True], [True, False]]
