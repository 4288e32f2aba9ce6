import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from banditsim import InputError, read_log
from banditsim.data.features import Feature


def rows(log):
    return list(zip(log.action.tolist(), (-log.reward).tolist(), log.propensity.tolist(), strict=True))


def test_cb(file):
    log = read_log(
        file("2:1.5:0.25 'tag|u:2 age:3 city=Oslo | a a\n\n| unlabelled\n1:0:0.5 3 |u city=Rome\n", "log.txt")
    )
    assert (log.is_cost, log.actions, rows(log)) == (True, (1, 2, 3), [(2, 1.5, 0.25), (1, 0, 0.5)])
    assert log.context.features == (Feature("city", ("Oslo", "Rome")), Feature("age"), Feature("a"))
    assert log.context.values.tolist() == [[0, 6, 2], [1, 0, 0]]
    assert "1 events" in log.notes[0]


@pytest.mark.parametrize("shared", ["shared |u x:2\n", ""])
def test_cb_adf_takes_the_position_as_the_action(file, shared):
    log = read_log(file(f"{shared}|a p\n0:-1:0.5 |a q\n|a r\n\n{shared}0:2:0.25 |a p\n|a q\n|a r\n", "log.dat"))
    assert (log.actions, rows(log), log.notes) == ((1, 2, 3), [(2, -1, 0.5), (1, 2, 0.25)], ())
    assert log.context.names == (["x"] if shared else [])


def test_dsjson(file):
    event = {"_label_cost": -1, "_label_probability": 0.8, "_label_Action": 2, "_labelIndex": 1, "a": [2, 1, 3]}
    event["c"] = {"user": [{"city": "Oslo", "age": 3}], "_multi": [{"x": 1}] * 3}
    log = read_log(file(f"{json.dumps(event)}\n{json.dumps(event | {'_skipLearn': True})}\n", "log.json"))
    assert (log.actions, rows(log), log.context.names) == ((1, 2, 3), [(2, -1, 0.8)], ["city", "age"])
    with pytest.raises(InputError, match=r"Line 1 .*disagree"):
        read_log(file(json.dumps(event | {"_labelIndex": 2}), "log.json"))


def test_only_the_commonest_words_are_the_default_context(file):
    path = file("".join(f"1:0:0.5 | common word{at}\n" for at in range(900)), "log.vw")
    log = read_log(path)
    assert log.context.shape == (900, 500) and log.context.names[0] == "common" and "500 commonest" in log.notes[0]
    assert read_log(path, context="word899").context.values.sum() == 1


@pytest.mark.parametrize("line", ["1:0 | a", "1:x:0.5 | a", "1:0:0.5 | a:b", "1:0:0.5 2:0:0.5 | a", "1:0:0."])
def test_a_bad_line_is_named(file, line):
    with pytest.raises(InputError, match="line 2 of"):
        read_log(file(f"1:0:0.5 | a\n{line}\n", "log.vw"))


def test_public_logs(public_data):
    log = read_log(public_data / "vw" / "rcv1_raw_cb_small.vw")
    assert_allclose(
        [np.mean(-log.reward * (log.action == action) / log.propensity) for action in (1, 2)], [0.448, 0.506]
    )
    log = read_log(public_data / "vw" / "cb_load.dat")
    assert (len(log), len(log.actions), log.action[0]) == (113, 7, 5)
    log = read_log(public_data / "vw" / "dsjson_cb.json")
    assert (len(log), log.actions, log.action[0]) == (23, (1, 2, 3, 4), 4)
