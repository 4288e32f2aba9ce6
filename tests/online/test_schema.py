import collections
import decimal
import json
import math

import numpy as np
import pandas as pd
import pytest

from banditsim.errors import InputError, LimitError
from banditsim.online.engine import schema as schemas
from banditsim.online.engine.schema import Schema


def _read(schema, context, decided=0):
    """As a live experiment reads: the quick way if that takes it and its numbers pass, else the full way."""
    row = np.zeros(len(schema.names))
    if (
        schema.pack(context, memoryview(row))
        and ((np.abs(row) <= 1e50) | (np.isnan(row) & schema.may_be_missing)).all()
    ):
        return schema, row
    schema, rows = schema.read(context, decided)
    return schema, rows[0]


def _named(schema, row):
    pairs = zip(schema.features, row, strict=False)
    return {f.name: f.categories[int(cell)] if f.categories else cell for f, cell in pairs if cell == cell}


def _visitors(rng, count):
    """Pairs of a context in some spelling, and what it means."""
    for step in range(count):
        meant = {"age": round(rng.uniform(18, 80), 2), "city": f"c{rng.integers(step + 1)}", "paid": float(step % 2)}
        meant |= {"late": float(rng.integers(9))} if step > 150 else {}
        given = {
            "age": [float, str, np.float64, lambda age: decimal.Decimal(str(age))][rng.integers(4)](meant["age"]),
            "city": [str, np.str_, " {} ".format][rng.integers(3)](meant["city"]),
            "paid": [bool, int, np.bool_, np.int8][rng.integers(4)](meant["paid"]),
        }
        given = meant | given
        if step > 20 and rng.random() < 0.3:
            del meant[name := rng.choice(list(meant))]
            given[name] = [None, math.nan, pd.NA, "", np.float32("nan")][rng.integers(5)]
            if rng.random() < 0.3:
                del given[name]
        yield {str(name): given[name] for name in rng.permutation(list(given))}, meant


@pytest.mark.parametrize("form", [dict, collections.OrderedDict, pd.Series])
def test_any_spelling_of_a_context_is_kept_as_what_it_means(form):
    schema, rows = Schema(), []
    givens, meanings = zip(*_visitors(np.random.default_rng(0), 400), strict=True)
    for step, given in enumerate(givens):
        schema, row = _read(schema, form(given), step)
        rows.append(row)
    assert [_named(schema, row) for row in rows] == list(meanings)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_a_batch_means_what_its_rows_do(form):
    schema = Schema()
    givens, meanings = zip(*_visitors(np.random.default_rng(1), 400), strict=True)
    for first in range(0, 400, 20):
        schema, rows = schema.read_many(form(list(givens[first : first + 20])), first)
        assert [_named(schema, row) for row in rows] == list(meanings[first : first + 20])


@pytest.mark.parametrize(
    ("text", "is_number"),
    [("42.17", True), ("-3", True), (" 1e3", True), ("02134", False), ("1" * 20, False), ("NA", False)],
)
def test_text_is_a_number_unless_it_is_a_word_or_a_code(text, is_number):
    schema, row = _read(Schema(), {"value": text})
    assert _named(schema, row) == {"value": float(text) if is_number else text}


def test_every_category_is_kept_and_only_the_first_need_a_new_schema():
    schema, changes = Schema(), 0
    for step in range(3000):
        grown, row = _read(schema, {"user": f"u{step}"}, step)
        schema, changes = grown, changes + (grown is not schema)
        assert row[0] == step
    assert changes == schemas.UNDECLARED_LEVELS
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))).features == schema.features
    assert schema.features[0].categories == tuple(f"u{step}" for step in range(3000))


def test_categories_can_be_taken_back_and_have_a_limit(monkeypatch):
    monkeypatch.setattr(schemas, "LOGGED_CATEGORIES", 3)
    schema = Schema.declared({"city": ["Oslo"]})
    schema.read_many([{"city": "Rome"}, {"city": "Lima"}], 0)
    with pytest.raises(LimitError, match="Categories of 'city'"):
        _read(schema, {"city": "Pune"})
    schema.undo()
    assert _read(schema, {"city": "Lima"})[1][0] == 1
    assert schema.features[0].categories == ("Oslo", "Lima")


def test_features_may_follow_decisions_that_had_no_context():
    schema, row = _read(Schema(), None)
    assert len(row) == 0
    schema, row = _read(schema, {"age": 3}, 5000)
    assert (schema.has_missing, list(row)) == ((True,), [3])
    assert np.isnan(_read(schema, None, 5001)[1]).all()


@pytest.mark.parametrize(
    ("features", "context", "named"),
    [
        ({"age": float}, {"agee": 3}, "Did you mean 'age'"),
        ({"age": float}, {"age": "old"}, "'age' must be a number"),
        ({"age": float}, {"age": "inf"}, "past the limit"),
        ({"age": float}, {"age": 10**400}, "past the limit"),
        ({"city": ["Oslo"]}, {"city": ["Oslo"]}, "must be a category"),
        ({"city": ["Oslo"]}, {"city": "\ud800"}, "not valid Unicode"),
        ({"city": ["Oslo"]}, "O", "must be a dict"),
        (None, {"tags": {"a": 1}}, "'tags' must be a number"),
        (None, {"\ud800": 1}, "valid Unicode"),
        (2, None, "length 0"),
        (2, np.array([1j, 2]), "complex"),
        (2, [1, None], "nan at position 1"),
    ],
)
def test_a_wrong_context_is_named(features, context, named):
    with pytest.raises(InputError, match=named):
        _read(Schema.declared(features), context)
