import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN, Feature, numbered
from banditsim.data.labels import factorize, find_label, label_array, label_indices
from banditsim.errors import InputError

FEATURES = (Feature("age"), Feature("city", ("Oslo", "Rome")))
NEW_ROWS = {"extra": [1, 2, 3], "City": ["Rome", "Lima", None], "age": [30, None, 50]}


@pytest.mark.parametrize(
    "data",
    [
        NEW_ROWS,
        pd.DataFrame(NEW_ROWS),
        pl.DataFrame(NEW_ROWS),
        pl.DataFrame(NEW_ROWS).to_dicts(),
        as_context(NEW_ROWS),
        [[30, "Rome"], [None, "Lima"], [50, None]],
    ],
)
def test_rows_are_conformed_to_known_features(data):
    context = as_context(data, FEATURES)
    assert context.features == FEATURES
    assert_array_equal(context.values, [[30, 1], [np.nan, UNSEEN], [50, np.nan]])


def test_pandas_rows_and_bins():
    assert as_context(pd.Series({"city": "Rome", "age": 3}), FEATURES).values.tolist() == [[3, 1]]
    context = as_context(pd.DataFrame({"bin": pd.cut([1, 3, 9], [0.5, 2.5, 4.5])}))
    assert context.features[0].categories == ("(0.5, 2.5]", "(2.5, 4.5]")
    assert_array_equal(context.values[:, 0], [0, 1, np.nan])


def test_plain_arrays():
    context = as_context(np.arange(6, dtype=np.float32).reshape(2, 3).T)
    assert context.features == numbered(2)
    assert context.values.flags.c_contiguous and context.values.dtype == np.float64
    assert as_context([1, 2]).shape == (2, 1)
    assert as_context([1, 2], numbered(2)).shape == (1, 2)
    assert as_context(pd.DataFrame({"a": [1], "b": [2]}), numbered(2)).values.tolist() == [[1, 2]]
    assert as_context([[3], [1]], [Feature("level", ("1", "2", "3"))]).values.tolist() == [[2], [0]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"age": [1]}, "no column 'city'"),
        ([[1, 0, 3]], "3 columns, but 2"),
        ([[1, 0], [np.inf, 0]], "Infinite value .*row 2"),
        ({"age": ["inf"], "city": ["Oslo"]}, "Infinite value in column 'age'"),
        ([[1, 0], [1]], "differ in length"),
        ([[1, 7]], "Oslo, Rome"),
        ({"age": ["old"], "city": ["Oslo"]}, "Not a number in column 'age'"),
    ],
)
def test_bad_context(data, message):
    with pytest.raises(InputError, match=message):
        as_context(data, FEATURES)


def test_a_file_without_a_header_is_not_matched_by_position(file):
    with pytest.raises(InputError, match="no column 'x0'"):
        as_context(file("1.5,2.5\n3.5,4.5\n"), numbered(2))


def test_labels_match_as_a_person_would():
    assert [find_label(("01", "02"), wanted) for wanted in (1, 1.0, "1", "2.0", np.int8(2))] == [0, 0, 0, 1, 1]
    assert (
        find_label((0.25, 0.5), "0.50") == find_label(("call", "Email"), " email") == find_label((False, True), 1) == 1
    )
    assert [find_label(("1.1", "1.10", "a", "A"), wanted) for wanted in ("1.10", "A")] == [1, 3]
    assert find_label((2**53, 2**53 + 1), str(2**53 + 1)) == 1
    with pytest.raises(InputError, match=r"no action 'c'.*actions are: a, b"):
        label_indices(("a", "b"), ["a", "c"])
    assert label_array((1, "a")).tolist() == [1, "a"]


@given(
    st.one_of(
        *(st.lists(kind, min_size=1) for kind in (st.integers(-9, 9), st.integers(), st.floats(-9, 9), st.booleans()))
    )
)
def test_factorize_loses_nothing(values):
    codes, found = factorize(values)
    assert [found[code] for code in codes] == values
    assert len(found) == len(set(values))


@pytest.mark.parametrize(("usual", "rare"), [(5, 2), (0.5, 0.25), ("b", "a")])
def test_a_label_that_first_occurs_late(usual, rare):
    codes, found = factorize(np.array([usual] * 70_000 + [rare]))
    assert (found, codes[0], codes[-1]) == ([rare, usual], 1, 0)


def test_a_frames_column_keeps_its_name():
    assert as_context(pd.Series([1.0, 2.0], name="age")).names == ["age"]


@pytest.mark.parametrize("count", [1, 3, 200, 300])
@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        pd.Series,
        pl.Series,
        pa.array,
        lambda cells: np.array(cells).tolist(),
        lambda cells: np.array(cells, object)[::-1][::-1],
        lambda cells: pd.Series(cells, dtype="category"),
    ],
)
def test_long_columns_of_text_are_matched_exactly(form, count):
    rng = np.random.default_rng(count)
    labels = [f"{'é' * (at % 4)}label {at}" for at in range(count)]
    expected = rng.integers(count, size=20_000)
    labels += ["label 0!", "mabel 0"]  # unlike any in the first rows by one letter
    expected[[15_000, 19_999]] = count, count + 1
    assert_array_equal(label_indices(labels, form([labels[at] for at in expected])), expected)
    with pytest.raises(InputError, match="no action 'mabel 0'"):
        label_indices(labels[:-1], form([labels[at] for at in expected]))


@pytest.mark.parametrize("cells", [[1, 2, 300], [1, "a", 2.5], [-1, 0, 1], [True, False], [0.5, 1.0], ["a", None]])
def test_lists_keep_the_types_of_their_labels(cells):
    codes, labels = factorize(cells * 3000)
    assert repr([labels[code] for code in codes]) == repr(cells * 3000)
