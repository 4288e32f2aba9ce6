"""Logs in which some rewards have not come."""

import numpy as np
import pytest

import banditsim as bs
from banditsim.data import streaming


def log_without(missing, rows=6_000):
    """Two equal actions. `missing` says from the step, the action and the reward which rows have none yet."""
    rng = np.random.default_rng(0)
    action = rng.choice(["a", "b"], rows)
    reward = (rng.random(rows) < 0.1) * 1.0
    reward[missing(np.arange(rows), action, reward)] = np.nan
    table = {"x": rng.normal(size=rows), "action": action, "reward": reward}
    return bs.read_log(table, propensity=0.5, context="x", allow_pending=True)


def test_quick_successes_name_no_winner(tmp_path, monkeypatch):
    log = log_without(lambda step, action, reward: (step >= 3_000) & ((action == "b") | (reward == 0)))
    log.save(tmp_path / "log.parquet")
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 700)
    asked = {"baseline": "always:b", "delta": 0}
    found = [
        bs.evaluate(log, "always:a", **asked),
        bs.evaluate(log, ["a"] * len(log), **asked),
        bs.evaluate(streaming.scan_log(tmp_path / "log.parquet"), "always:a", **asked),
    ]
    for each in found:
        assert (each.rows, each.better, each.failed_checks) == (3_000, None, [])
        assert each.value == pytest.approx(found[0].value)
        assert "Only the 3,000 rows before it" in each.to_dict()["notes"][-1]
    learned = bs.learn_tree(log, baseline=["b"] * len(log), depth=0)
    assert (learned.rows, learned.better) == (3_000, None)
    planned = bs.plan(log, designs=["ab_fixed"])
    assert len(planned.fitted.source) == 3_000
    assert "Only the 3,000 rows before it" in planned.warnings[0]


@pytest.mark.parametrize("how", ["drop", "reweight"])
def test_a_few_early_rows_that_never_got_a_reward_do_not_silently_cost_the_rest(how):
    log = log_without(lambda step, action, reward: np.isin(step, [200, 900]))
    assert "--missing-outcome" in bs.evaluate(log, "a").warnings[0]
    kept = bs.evaluate(log, "a", missing_outcome=how)
    assert (kept.rows, kept.warnings) == (5_998, [])
    with pytest.raises(bs.InputError, match="--missing-outcome"):
        bs.evaluate(log_without(lambda step, action, reward: step == 0), "a")
