import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from banditsim import InputError, Log, read_log
from banditsim.data.streaming import scan_log
from banditsim.data.tables import delimited
from tests.spellings import as_csv, campaign

ROWS = {"action": ["a", "b", "b", "a"], "propensity": [0.5, 0.25, 0.5, 0.8], "reward": [1, 1, 0, 0]}


def ips(log, action):
    return np.mean((log.action == action) * log.reward / log.propensity)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
def test_columns_and_frames_give_the_same_log(frame):
    data = frame(ROWS)
    for log in (Log(**{name: data[name] for name in ROWS}), read_log(data)):
        assert (log.actions, ips(log, "b"), log.context) == (("a", "b"), 1.0, None)


def test_impossible_propensities_name_their_rows(file):
    path = file("action,reward,propensity\na,1,0.5\na,1,0\na,1,1.2\na,1,-0.1\na,1,\n")
    rows = r": row 2 \(0\), row 3 \(1.2\), row 4 \(-0.1\), row 5 \(empty\)\."
    with pytest.raises(InputError, match=f"column 'propensity' of .*{rows}"):
        read_log(path)
    with pytest.raises(InputError, match=rows):
        Log(action=["a"] * 5, reward=[1] * 5, propensity=[0.5, 0, 1.2, -0.1, None])


def test_without_a_propensity_column(file):
    path = file("action,reward\na,1\nb,0\nb,1\nb,1\n")
    with pytest.raises(InputError, match=r"a number.*uniform.*estimate"):
        read_log(path)
    assert read_log(path, need_propensity=False).propensity is None
    for given, first in [("uniform", 0.5), ("0.2", 0.2), ("1/3", 1 / 3), ("10%", 0.1), (0.3, 0.3), ("estimate", 0.25)]:
        assert read_log(path, propensity=given).propensity[0] == first


@pytest.mark.parametrize(
    ("typed", "actions"),
    [
        (["1", "2", "10"], (1, 2, 10)),
        (["01", "1", "02"], ("01", "02")),
        (["1.0", "1", "2.0"], (1.0, 2.0)),
        (["None", "NA"], ("NA", "None")),
    ],
)
def test_actions_stay_as_typed(file, typed, actions):
    log = read_log(file("action,reward\n" + "".join(f"{action},1\n" for action in typed)), propensity="uniform")
    assert repr(log.actions) == repr(actions)


def test_actions_that_look_alike_get_a_note():
    assert (
        "'Email', 'email'"
        in read_log({"action": ["email", "Email", "call"], "reward": [1, 0, 1]}, propensity=0.5).notes[0]
    )


def test_costs_are_negated():
    for log in (
        Log(action=["A", "B"], cost=[0.1, 0.3], propensity=0.5),
        read_log({"action": ["A", "B"], "c": [0.1, 0.3]}, cost="c", propensity=0.5),
    ):
        assert log.is_cost and log.reward.tolist() == [-0.1, -0.3]


def test_each_action_may_have_its_own_share():
    table = {"action": ["mail", "none", "mail"], "reward": [1, 0, 0]}
    for shares in ("mail=0.94,none=0.06", "None = 6%, Mail = 94%", "mail=0,94,none=0,06", {"mail": 0.94, "none": 0.06}):
        assert_allclose(read_log(table, propensity=shares).propensity, [0.94, 0.06, 0.94])
    offers = [["mail", "none", "call"], ["none", "call"], ["mail"]]
    shares = {"mail": 0.5, "none": 0.1, "call": 0.4}
    assert_allclose(Log(**table, actions=list(shares), available=offers, propensity=shares).propensity, [0.5, 0.2, 1])
    for shares, message in [
        ("mail=0.9,none=0.06", "add up to 1"),
        ("mail=0.94,nome=0.06", "action 'none'.*no share"),
        ("mail=94,none=6", "at most 1"),
        ("mail=0.5,mail=0.5", "each action once"),
    ]:
        with pytest.raises(InputError, match=message):
            read_log(table, propensity=shares)


def test_a_cap_lowers_large_outcomes_and_is_remembered(tmp_path):
    table = {"action": ["a", "b"] * 50 + ["a"], "spend": np.arange(101.0)}
    for outcome, sign in (("reward", 1), ("cost", -1)):
        for cap in (90, "90", "90%"):
            log = read_log(table, **{outcome: "spend"}, propensity=0.5, cap=cap)
            assert_array_equal(sign * log.reward, np.minimum(table["spend"], 90))
            assert log.cap == 90 and "capped at 90" in log.notes[0] and "lowers 10 of them" in log.notes[0]
    log.save(tmp_path / "log.parquet")
    assert read_log(tmp_path / "log.parquet").cap == 90
    assert next(scan_log(tmp_path / "log.parquet", cap=50).chunks()).reward.min() == -50
    with pytest.raises(InputError, match="Give --cap a value"):
        scan_log(tmp_path / "log.parquet", cap="99%")
    for cap, message in [("50%", "all equal"), ("1,000", "takes a value"), ("101%", "at most 100")]:
        with pytest.raises(InputError, match=message):
            Log(action=list("abab"), reward=[0, 0, 0, 9], propensity=0.5, cap=cap)


def test_context_is_never_guessed(file):
    path = file(as_csv(campaign()))
    with pytest.raises(InputError, match=r"Learning needs context.*--context.*are: age, region."):
        read_log(path).require_context("learning")
    with pytest.raises(InputError, match="Estimating propensities needs context"):
        read_log(path, propensity="estimate")
    with pytest.raises(InputError, match=r"'reward'.*cannot be context"):
        read_log(path, context="age,reward")
    for given, names in [
        ("all", ["age", "region"]),
        ("none", []),
        ("Region, AGE", ["region", "age"]),
        (["age"], ["age"]),
    ]:
        assert read_log(path, context=given).context.names == names


def test_a_log_can_go_to_another_process(file):
    log = pickle.loads(pickle.dumps(read_log(file(as_csv(campaign()))).take([1, 0])))
    assert log.table.numbers("age").tolist() == [55.25, 18.25]


def test_free_text_in_a_large_file_is_refused_from_its_start(file, monkeypatch):
    monkeypatch.setattr(delimited, "_READ_WHOLE_BYTES", 0)
    monkeypatch.setattr(delimited, "PREVIEW_ROWS", 2000)
    path = file("action,reward,propensity,note,age\n" + "".join(f"a,1,1,note {at},{at}\n" for at in range(3000)))
    with pytest.raises(InputError, match=r"column 'note' of the start of .*--context"):
        read_log(path, context="all")
    assert read_log(path, context="age").context.shape == (3000, 1)


def test_a_nested_key_names_all_its_columns(file):
    path = file('{"action": 1, "reward": 0, "propensity": 1, "user": {"age": 3, "city": "Oslo"}}\n')
    assert read_log(path, context="user").context.names == ["user.age", "user.city"]


def test_empty_rewards_are_an_error_unless_they_may_be_pending(file):
    path = file("when,action,reward,propensity\n3,a,1,0.5\n2,b,,0.5\n1,b,0,0.5\n")
    with pytest.raises(InputError, match=r"column 'reward'.*row 2"):
        read_log(path)
    log = read_log(path, allow_pending=True, time="when")
    assert (log.pending, log.action.tolist(), log.table.numbers("when").tolist()) == (1, ["b", "a"], [1, 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, np.nan, 0, 0]}, "reward: row 2"),
        ({"reward": [1, 0]}, "reward has 2 rows, but action has 4"),
        ({"cost": [1, 0, 0, 0]}, "either reward"),
        ({"action": ["a", None, "b", "a"]}, "Empty cell in action: row 2"),
        ({"action": pd.Series(["a", None, "b", "a"])}, "Empty cell in action: row 2"),
        ({"action": [1, 2, np.nan, 1]}, "Empty cell in action: row 3"),
        ({"action": []}, "no rows"),
        ({"actions": ["a", "c"]}, "no action 'b'"),
        ({"actions": ["a", "b", "a"]}, "different from each other"),
        ({"propensity": "logged"}, "uniform"),
        ({"propensity": 1.5}, "at most 1"),
        ({"context": np.zeros((3, 2))}, "context has 3 rows"),
        ({"probabilities": np.full((4, 2), 0.4)}, "add up to 1"),
        ({"probabilities": np.full((4, 2), 0.5)}, "not its propensity .*row 2, row 4"),
        ({"full_rewards": np.zeros((4, 3))}, "a column for each"),
    ],
)
def test_bad_arrays(change, message):
    with pytest.raises(InputError, match=message):
        Log(**ROWS | change)


def test_tables_by_action():
    frame = pd.DataFrame({"b": [0.5, 0.25, 0.5, 0.2], "a": [0.5, 0.75, 0.5, 0.8]})
    assert_array_equal(Log(**ROWS, probabilities=frame).probabilities, frame[["a", "b"]])
    assert Log(action=[0, 2], reward=[1, 1], propensity="uniform", full_rewards=np.ones((2, 3))).actions == (0, 1, 2)


def test_open_bandit_pipeline_feedback():
    feedback = {
        "n_rounds": 3,
        "n_actions": 4,
        "action": np.array([3, 0, 3]),
        "position": None,
        "reward": np.array([1, 0, 0]),
    }
    log = read_log(feedback | {"pscore": np.array([0.25, 0.5, 0.1]), "context": np.eye(3), "action_context": np.eye(4)})
    assert (log.actions, ips(log, 3)) == ((0, 1, 2, 3), 4 / 3)
    assert_array_equal(log.context.values, np.eye(3))
    assert read_log(feedback, propensity="uniform").propensity[0] == 0.25


@pytest.mark.parametrize(
    ("chance", "error"),
    [
        (lambda x: np.full(len(x), 0.3), 0.02),
        (lambda x: 1 / (1 + np.exp(-x[:, 0])), 0.03),
        (lambda x: 0.2 + 0.6 * (abs(x[:, 0]) > 1), 0.06),
    ],
)
def test_estimated_propensities_are_near_the_true_ones(chance, error):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    action = rng.random(4000) < chance(x)
    log = Log(context=x, action=action, reward=x[:, 1], propensity="estimate")
    assert log.propensity_estimated and log.notes
    assert np.abs(log.propensity - np.where(action, chance(x), 1 - chance(x))).mean() < error


def test_estimates_survive_an_action_seen_once():
    log = Log(context=np.arange(7.0), action=list("aaaaaab"), reward=np.ones(7), propensity="estimate")
    assert ((log.propensity > 0) & (log.propensity <= 1)).all()


def test_arrays_of_numbers_load_no_table_library():
    script = """
import sys, numpy as np, banditsim as bs
log = bs.Log(context=np.eye(3), action=np.arange(3), reward=np.ones(3), propensity=0.5)
assert not {"pyarrow", "pandas"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""


@pytest.mark.parametrize("command", ["replay", "monitor"])
@pytest.mark.parametrize(("bad", "column"), [("1e30,0.5,1", "the outcome"), ("1,0.5,1e60", "column 'x'")])
def test_a_number_that_is_too_large_is_named_by_its_row_in_the_file(cli, file, command, bad, column):
    rows = [f"{-at},{'ab'[at % 2]},{bad if at == 8 else '1,0.5,1'}\n" for at in range(1, 500)]
    path = file("when,action,reward,propensity,x\n" + "".join(rows))
    assert f"{column} of {path}: row 8." in " ".join(cli(command, path, "--context", "x", "--time", "when").err.split())


def test_public_logs(public_data):
    logs = public_data / "logs"
    log = read_log(logs / "obd_men_thompson.csv", action="item_id", reward="click", propensity="propensity_score")
    assert_allclose(np.mean(log.reward / log.propensity / len(log.actions)), 0.00300863, atol=1e-8)
    log = read_log(logs / "nsw.csv", action="treat", reward="re78", propensity="estimate", context="none")
    assert_allclose([ips(log, 1), ips(log, 0)], [6349.14, 4554.80], atol=0.01)
    log = read_log(
        logs / "pad_odisha_adaptive.csv", action="treatment", reward="outcome", need_propensity=False, time="date"
    )
    days = [int(date.split("/")[1]) for date in log.table.to_arrow()["date"].to_pylist()]
    assert days == sorted(days) and (days[0], days[-1]) == (3, 30)


def test_units_and_weights_are_named_and_never_guessed():
    table = ROWS | {"unit": ["u", "v", " u", ""], "weight": [1, 2, 3, 4], "age": [5, 6, 7, 8], "spend": [0, None, 2, 0]}
    plain = read_log(table, exclude="Spend")
    assert (plain.units, plain.weight, plain.context.names) == (None, None, ["unit", "weight", "age"])
    log = read_log(table, unit="unit", weight="weight", metrics=["spend"], context="all")
    assert (log.unit_index.tolist(), log.weight.tolist(), log.context.names) == ([0, 1, 0, 2], [1, 2, 3, 4], ["age"])
    assert "1 rows have no unit" in log.notes[0]
    part = log.take([2, 1])
    assert (part.unit_index.tolist(), part.groups("age")[1]) == ([0, 1], (6, 7))
    assert_array_equal(part.metric("spend"), [2, np.nan])
    with pytest.raises(InputError, match=r"no column 'spent'.*Did you mean 'spend'"):
        read_log(table, context="all", exclude="spent")


@pytest.mark.parametrize(
    "available",
    [
        [["a", "b"], ["b"], ["b", "a"], ["a"]],
        np.array([[1, 1], [0, 1], [1, 1], [1, 0]]),
        [[True, True], [False, True], [True, True], [True, False]],
        pd.DataFrame({"b": [True, True, True, False], "a": [True, False, True, True]}),
    ],
)
def test_uniform_means_among_those_on_offer(available):
    assert Log(**ROWS | {"propensity": "uniform"}, available=available).propensity.tolist() == [0.5, 1, 0.5, 1]


def test_any_table_can_say_what_was_on_offer():
    table = ROWS | {"available:a": [1, 0, 1, 1], "available:b": ["yes"] * 4, "available:c": [True] + [False] * 3}
    log = read_log(table, propensity="uniform", context="all", exclude="propensity")
    assert (log.actions, log.propensity.tolist(), log.context.names) == (("a", "b", "c"), [1 / 3, 1, 0.5, 0.5], [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": [1, -1, np.nan, 1]}, "Impossible weight.*row 2.*row 3"),
        ({"weight": [0] * 4}, "no row counts"),
        ({"unit": "user"}, "one value for each row"),
        ({"unit": [1, 2]}, "unit has 2 rows"),
        ({"available": [["a"]] * 4}, "not on offer.*row 2, row 3"),
        ({"available": np.full((4, 2), 0.5)}, "true and false"),
        ({"metrics": {"m": [1, np.inf, 0, 0]}}, "metric 'm': row 2"),
        ({"action_features": np.zeros((3, 1))}, "3 rows, but there are 2 actions"),
        ({"time": ["2024-01-01", "soon"] * 2}, "Not a time"),
        ({"missing_outcome": "zero"}, "drop, reweight"),
    ],
)
def test_bad_optional_columns(change, message):
    with pytest.raises(InputError, match=message):
        Log(**ROWS | change)


def test_times_become_seconds():
    days = ["1970-01-02", "1970-01-01", "1970-01-03", "1970-01-01"]
    for times in (days, pd.to_datetime(days), np.array(days, "M8[D]"), pd.to_datetime(days).date):
        assert Log(**ROWS, time=times).time.tolist() == [86_400, 0, 172_800, 0]
    assert read_log(ROWS | {"t": days}, time="t").time.tolist() == [0, 0, 86_400, 172_800]


def test_reweighting_undoes_outcomes_that_go_missing_by_context_and_action():
    rng = np.random.default_rng(0)
    keen, action = rng.random(20_000) < 0.5, rng.integers(2, size=20_000)
    reward = np.where(rng.random(20_000) < np.where(keen == action, 0.9, 0.3), keen + rng.normal(size=20_000), np.nan)
    table = {"keen": keen, "action": action, "reward": reward}
    for how, means in (("drop", [0.25, 0.75]), ("reweight", [0.5, 0.5])):
        log = read_log(table, propensity=0.5, context="keen", missing_outcome=how)
        weight = np.ones(len(log)) if log.weight is None else log.weight
        totals = np.bincount(log.action_index, weight)
        assert_allclose(np.bincount(log.action_index, weight * log.reward) / totals, means, atol=0.05)
        assert f"{np.isnan(reward).sum():,} of 20,000 rows" in log.notes[0] and not log.pending
    assert_allclose(totals, np.bincount(action))
    with pytest.raises(InputError, match="Reweighting for missing outcomes needs context"):
        read_log(table, propensity=0.5, missing_outcome="reweight")
