"""Every verdict of `evaluate` and `learn` passes the gate."""

import uuid

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.data import streaming


def verdicts(log, policy, baseline, **reading):
    """Of the readout, of a policy, and of a learnt rule."""
    readout = bs.evaluate(log, control=baseline, **reading)
    found = bs.evaluate(log, policy, baseline=baseline, **reading)
    learned = bs.learn_tree(log, baseline=baseline, depth=0, context="none", **reading)
    return [readout[policy].better, found.better, learned.better], found


def test_rewards_that_came_after_their_window_withhold_the_verdict(tmp_path):
    """Fast pays 20% at once, and slow 40%, mostly late."""
    rng = np.random.default_rng(0)
    due = {}
    with bs.Experiment(
        bs.FixedSplit(), actions=["fast", "slow"], window=100, default_reward=0, log=tmp_path / "log"
    ) as live:
        for step in range(4_000):
            decision = live.decide({})
            is_slow = decision.action == "slow"
            if rng.random() < (0.4 if is_slow else 0.2):
                due.setdefault(step + (150 if is_slow and rng.random() < 0.9 else 0), []).append(decision.id)
            for each in due.pop(step, ()):
                live.observe(each, 1.0)
    said, found = verdicts(tmp_path / "log", "fast", "slow")
    assert (said, found.difference.lower > 0) == ([None] * 3, True)
    assert "could undo this difference" in str(found)
    assert any("after their window" in warning for warning in found.warnings)
    assert bs.evaluate(streaming.scan_log(tmp_path / "log"), "fast", baseline="slow").better is None


@pytest.fixture(scope="module")
def own_log():
    rng = np.random.default_rng(0)
    action = rng.choice(["a", "b"], 6_000)
    reward = rng.random(6_000) < np.where(action == "b", 0.26, 0.2)
    return bs.Log(action=action, reward=reward, propensity=0.5, step=np.arange(1, 6_001), adaptive=True)


def test_absent_rows_are_named_and_withhold_a_verdict_that_they_could_undo(own_log, tmp_path):
    steps = own_log.step
    for name, kept in {"few": (steps < 2_000) | (steps > 2_010), "many": (steps < 2_000) | (steps > 4_000)}.items():
        own_log.take(kept).save(tmp_path / f"{name}.parquet")
    assert verdicts(tmp_path / "few.parquet", "b", "a")[0] == [True] * 3
    said, found = verdicts(tmp_path / "many.parquet", "b", "a")
    assert said == [None] * 3
    assert "Steps missing from the log: 2,001" in found.warnings[0]
    assert bs.evaluate(tmp_path / "many.parquet", control="a", missing_outcome="drop").winner == "b"


def test_events_that_an_export_holds_twice_count_once(own_log):
    once = pd.DataFrame({"event": own_log.step, "action": own_log.action, "reward": own_log.reward})
    first, second = (
        bs.evaluate(each, control="a", propensity=0.5, id="event") for each in (once, pd.concat([once] * 2))
    )
    assert second.arms == first.arms


@pytest.mark.parametrize("propensity", [0.5, "estimate"])
def test_a_share_that_changes_with_the_base_rate_gets_no_verdict(propensity):
    rng = np.random.default_rng(0)
    is_late = np.arange(10_000) >= 5_000
    action = np.where(rng.random(10_000) < np.where(is_late, 0.8, 0.2), "b", "a")
    table = {"day": np.arange(10_000) // 500, "action": action, "reward": rng.random(10_000) < 0.1 + 0.1 * is_late}
    said, found = verdicts(table, "b", "a", propensity=propensity, time="day")
    assert (said, [check.name for check in found.failed_checks]) == ([None] * 3, ["time"])
    assert "over time" in found.document().verdict[0]
    assert bs.evaluate(table, propensity=propensity, time="day").split["as_planned"] is False


def test_dropping_outcomes_that_only_one_action_lacks_gives_no_verdict():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"action": rng.choice(["a", "b"], 20_000), "reward": 1.0 * (rng.random(20_000) < 0.5)})
    is_lost = rng.random(20_000) < 0.1
    lopsided = table.assign(reward=table.reward.mask(is_lost & (table.action == "b") & (table.reward == 0)))
    said, found = verdicts(lopsided, "b", "a", propensity=0.5, missing_outcome="drop")
    assert (said, found.difference.lower > 0) == ([None] * 3, True)
    assert "not missing by chance" in found.failed_checks[0].message
    even = table.assign(reward=table.reward.mask(is_lost))
    assert not bs.evaluate(even, control="a", propensity=0.5, missing_outcome="drop").failed_checks


def export(rows, seed):
    """A clear win for b."""
    rng = np.random.default_rng(seed)
    action = rng.choice(["a", "b"], rows)
    return pd.DataFrame({"action": action, "reward": 1 * (rng.random(rows) < np.where(action == "b", 0.3, 0.1))})


@pytest.mark.parametrize(("column", "role"), [("event_id", "id"), ("EventId", "id"), ("user", "unit")])
def test_repeats_in_a_column_of_ids_with_no_role_withhold_the_verdict(column, role):
    once = export(2_000, 0).assign(**{column: [uuid.UUID(int=at << 100) for at in range(2_000)]})
    twice = pd.concat([once, once])
    said, found = verdicts(twice, "b", "a", propensity=0.5)
    assert said == [None] * 3
    assert [(check.name, check.columns) for check in found.failed_checks] == [("independence", (column,))]
    assert bs.monitor_log(bs.read_log(twice, propensity=0.5), monitors=[bs.monitors.Winner()]).stopped is None
    assert verdicts(twice, "b", "a", propensity=0.5, **{role: column})[0] == [True] * 3


def test_columns_of_ids_that_show_no_fault_leave_the_verdict():
    failures = 0
    for seed in range(100):
        rng = np.random.default_rng([seed, 1])
        table = export(1_000, seed)
        table["user_id"] = rng.integers(200, size=1_000)  # they draw afresh
        table["creative_id"] = table["action"] + rng.integers(10, size=1_000).astype(str)
        table["order_id"] = np.where(table["reward"], np.arange(1_000), np.nan)
        table["basket_id"] = [[1, 2]] * 1_000
        failures += bs.evaluate(table, propensity=0.5).winner != "b"
    assert failures <= 2


def test_a_page_shows_its_verdict_at_a_glance():
    table = export(2_000, 0).assign(returned=lambda rows: rows["reward"])

    def words(*policy, rows=table, **options):
        state = bs.evaluate(rows, *policy, **{"propensity": 0.5} | options).document().state
        return state and state.words

    assert words(control="a") == "Winner"
    assert words(control="b") == "Keep the control"
    assert words(control="a", guardrail="returned") == "Check the guardrail"
    assert words(rows=table.assign(reward=np.arange(2_000) % 2)) == "No verdict"
    assert words(propensity={"a": 0.8, "b": 0.2}) == "Check the data"
    assert (words("b", baseline="a"), words("a", baseline="b")) == ("Better than the baseline", "Keep the baseline")
    assert words("b") is None
