import collections
import decimal
import math

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim import limits
from banditsim.data.features import to_records
from banditsim.errors import InputError, LimitError


def _logged(experiment):
    return to_records(experiment.log.decisions().context)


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
    experiment = bs.Experiment()
    givens, meanings = zip(*_visitors(np.random.default_rng(0), 400), strict=True)
    for given in givens:
        experiment.decide(form(given))
    assert _logged(experiment) == list(meanings)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_a_batch_means_what_its_rows_do(form):
    experiment = bs.Experiment()
    givens, meanings = zip(*_visitors(np.random.default_rng(1), 400), strict=True)
    for first in range(0, 400, 20):
        experiment.decide_batch(form(list(givens[first : first + 20])))
    assert _logged(experiment) == list(meanings)


@pytest.mark.parametrize(
    ("text", "is_number"),
    [("42.17", True), ("-3", True), (" 1e3", True), ("02134", False), ("1" * 20, False), ("NA", False)],
)
def test_text_is_a_number_unless_it_is_a_word_or_a_code(text, is_number):
    experiment = bs.Experiment()
    experiment.decide({"value": text})
    assert _logged(experiment) == [{"value": float(text) if is_number else text}]


def test_every_category_is_kept_and_only_the_first_need_a_new_engine(tmp_path):
    experiment, changes = bs.Experiment(), 0
    for step in range(3000):
        before = experiment.engine
        experiment.decide({"user": f"u{step}"})
        changes += experiment.engine is not before
    assert changes == limits.MODELLED_CATEGORIES
    experiment.save(tmp_path / "checkpoint")
    assert _logged(bs.Experiment.load(tmp_path / "checkpoint")) == [{"user": f"u{step}"} for step in range(3000)]


def test_a_refused_batch_leaves_no_category_and_categories_have_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "LIVE_CATEGORIES", 3)
    experiment = bs.Experiment(features={"city": ["Oslo"]})
    with pytest.raises(LimitError, match="Categories of 'city'"):
        experiment.decide_batch([{"city": "Rome"}, {"city": "Lima"}, {"city": "Pune"}])
    experiment.decide({"city": "Lima"})
    assert experiment.log.context.features[0].categories == ("Oslo", "Lima")


def test_features_may_follow_decisions_that_had_no_context():
    experiment = bs.Experiment()
    for context in (None, {"age": 3}, None):
        experiment.decide(context)
    assert _logged(experiment) == [{}, {"age": 3}, {}]


def test_whatever_names_are_accepted_can_be_read_back(tmp_path):
    with bs.Experiment(actions=["a ", "b"], log=tmp_path / "log") as experiment:
        for name in ("age", "age ", " age\n"):
            experiment.observe(experiment.decide({name: 30}).id, 1.0, {name.replace("age", "spend"): 2})
        for call in (lambda: experiment.decide({"age": 1, "age ": 2}), lambda: experiment.add_action(" b")):
            with pytest.raises(InputError, match=r"twice|already"):
                call()
    log = bs.read_log(tmp_path / "log")
    assert (log.actions, to_records(log.context), list(log.metrics)) == (("a", "b"), [{"age": 30}] * 3, ["spend"])


def test_stray_keys_and_free_text_are_refused():
    experiment = bs.Experiment()
    experiment.decide({"age": 30})
    with pytest.raises(LimitError, match="New features in one call"):
        experiment.decide({f"key {number}": 1 for number in range(900)})
    with pytest.raises(LimitError, match="free text"):
        experiment.decide({"comment": "I would like to know when my parcel is going to come"})
    assert experiment.log.context.names == ["age"]


def test_a_first_word_does_not_turn_a_number_into_a_category():
    experiment = bs.Experiment()
    for age in ("unknown", 30, "unknown", 41.5):
        experiment.decide({"age": age})
    assert _logged(experiment) == [{}, {"age": 30}, {}, {"age": 41.5}]
    experiment.decide({"height": "tall"})
    with pytest.raises(InputError, match="first came as the word 'tall'"):
        experiment.decide({"height": 180})


@pytest.mark.parametrize(
    ("features", "context", "named"),
    [
        ({"age": float}, {"agee": 3}, "Did you mean 'age'"),
        ({"age": float}, {"age": "old"}, "'age' must be a number"),
        ({"age": float}, {"age": "inf"}, "past the limit"),
        ({"age": float}, {"age": 10**400}, "past the limit"),
        ({"city": ["Oslo"]}, {"city": ["Oslo"]}, "must be a category"),
        ({"city": ["Oslo"]}, {"city": "\ud800"}, "valid Unicode"),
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
        bs.Experiment(features=features).decide(context)


def test_a_stray_sequence_does_not_shut_out_callers_that_give_no_context():
    experiment = bs.Experiment(actions=["a", "b"])
    experiment.decide()
    with pytest.raises(InputError, match="by name"):
        experiment.decide([1, 2])
    with pytest.raises(InputError, match="by name"):
        experiment.decide_batch(np.ones((3, 2)))
    experiment.decide()
    experiment.decide({"age": 42})
    assert experiment.steps == 3
