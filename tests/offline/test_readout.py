"""`evaluate` with no policy: every action beside the control."""

import json

import numpy as np
import pytest
from scipy import stats

import banditsim as bs
from banditsim.outputs import strict_json


def trial(rates, rows, seed=0, **more):
    rng = np.random.default_rng(seed)
    action = rng.integers(len(rates), size=rows)
    reward = rng.random(rows) < np.take(list(rates.values()), action)
    return bs.Log(action=np.take(list(rates), action), reward=reward, propensity="uniform", **more)


def test_the_figures_are_those_of_a_classic_test():
    log = trial({"new": 0.12, "old": 0.1}, 40_000)
    found = bs.evaluate(log, control="old")
    new, old = (log.reward[log.action == name] for name in ("new", "old"))
    arm = found["new"]
    assert (arm.count, arm.observed, arm.value) == (len(new), pytest.approx(new.mean()), pytest.approx(new.mean()))
    welch = stats.ttest_ind(new, old, equal_var=False).confidence_interval()
    assert (arm.difference.lower, arm.difference.upper) == pytest.approx(welch, abs=5e-5)
    log_ratio_error = np.sqrt(sum(1 / each.sum() - 1 / len(each) for each in (new, old)))
    katz = new.mean() / old.mean() * np.exp(np.array([-1.96, 0, 1.96]) * log_ratio_error) - 1
    assert (arm.lift.lower, arm.lift.value, arm.lift.upper) == pytest.approx(katz, abs=0.002)
    assert (found.winner, arm.better, arm.versus, found["old"].versus) == ("new", True, "old", None)
    assert found.split == {"as_planned": True, "shares": pytest.approx([0.5, 0.5], abs=0.01), "planned": [0.5, 0.5]}
    assert str(found).splitlines()[2] == "Choose new: it is better than old."
    assert {"action", "count", "value", "lower", "versus", "retired", "observed", "lift"} < set(found.to_frame())


def test_costs_are_better_when_lower():
    log = trial({"new": 0.05, "old": 0.1}, 10_000)
    found = bs.evaluate(bs.Log(action=log.action, cost=log.reward, propensity=0.5), control="old")
    assert (found.winner, found["new"].better) == ("new", True)
    assert found["new"].lift.covers(-0.5)
    assert found["new"].observed == pytest.approx(0.05, abs=0.01)


def test_two_like_variants_both_beat_the_control_and_neither_wins():
    found = bs.evaluate(trial({"a": 0.065, "b": 0.065, "control": 0.05}, 60_000), control="control")
    assert ([arm.better for arm in found.arms], found.winner) == ([True, True, None], None)
    assert found.document().verdict[0].startswith("Better than control: ")


def test_the_verdicts_allow_for_the_number_of_actions():
    rates = dict.fromkeys("abcdefghij", 0.3)
    readouts = [bs.evaluate(trial(rates, 3_000, seed), control="a") for seed in range(40)]
    assert sum(any(arm.better is not None for arm in each.arms) for each in readouts) <= 4
    assert sum(any(not arm.difference.covers(0) for arm in each.arms[1:]) for each in readouts) >= 6


def test_of_forty_actions_the_winner_the_control_and_the_harmful_come_first():
    rates = {f"v{number}": 0.2 for number in range(40)} | {"v31": 0.4, "v17": 0.05}
    found = bs.evaluate(trial(rates, 40_000), control="v5")
    shown = [row[0] for row in found.document().sections[0].grid.rows]
    assert (shown[:3], len(shown), found.winner) == (["v31", "v5 (control)", "v17"], 10, "v31")


def test_context_narrows_the_intervals():
    rng = np.random.default_rng(0)
    before = rng.normal(size=2_000)
    action = rng.integers(2, size=2_000)
    columns = {"action": action, "reward": 10 + 3 * before + 0.25 * action + rng.normal(size=2_000), "propensity": 0.5}
    plain, adjusted = (bs.evaluate(bs.Log(**columns, context=context), control=0)[1] for context in (None, before))
    assert adjusted.difference.width == pytest.approx(plain.difference.width / np.sqrt(10), rel=0.1)
    assert (adjusted.observed, adjusted.better) == (plain.observed, True)
    assert adjusted.difference.covers(0.25)
    assert adjusted.lift.width == pytest.approx(adjusted.difference.width / 10, rel=0.05)


SHAPES = {
    "prices": lambda rng, dear: np.where(dear, 100.0, 5.0) * (rng.random(len(dear)) < np.where(dear, 0.01, 0.2)),
    "spreads": lambda rng, wide: rng.lognormal(np.where(wide, -1.125, -0.045), np.where(wide, 1.5, 0.3)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [200, 1_000])
def test_actions_that_earn_the_same_from_rewards_of_other_shapes_seldom_win(shape, rows):
    rng = np.random.default_rng(0)
    action = np.arange(rows) % 2
    logs = (bs.Log(action=action, reward=SHAPES[shape](rng, action), propensity=0.5) for _ in range(150))
    assert sum(bs.evaluate(log, control=0).winner is not None for log in logs) <= 12


def test_an_action_with_no_sale_loses_only_if_sales_have_a_cap():
    action = np.arange(4_000) % 2
    columns = {"action": action, "reward": 5.0 * (np.arange(4_000) % 10 == 0), "propensity": 0.5}
    unknown, capped = (bs.evaluate(bs.Log(**columns, cap=cap)) for cap in (None, 100))
    assert (unknown.winner, capped.winner) == (None, 0)
    assert "--cap" in unknown.warnings[0]


def sticky(seed=0):
    """New brings 4 visits a user at 9%, and old 3 at 10.5%."""
    rng = np.random.default_rng(seed)
    is_new = rng.random(40_000) < 0.5
    user = np.repeat(np.arange(40_000), 1 + rng.poisson(2 + is_new))
    bought = rng.random(len(user)) < np.where(is_new[user], 0.09, 0.105)
    return {"user": user, "action": np.where(is_new[user], "new", "old"), "bought": bought, "visit": np.ones(len(user))}


def test_where_users_keep_their_action_their_totals_are_compared():
    table = sticky()
    options = {"reward": "bought", "propensity": 0.5, "unit": "user"}
    found = bs.evaluate(table, control="old", guardrail="visit", **options)
    new = found["new"]
    assert (found.winner, found.failed_checks, new.count) == ("new", [], np.sum(table["action"] == "new"))
    assert new.covers(0.36)
    assert new.lift.covers(0.36 / 0.315 - 1)
    assert new.per_visit.covers(0.09)
    assert found.guardrails["visit"][0].difference.covers(1)
    assert "bought per user" in str(found)
    assert bs.evaluate(table, table["action"], baseline="old", **options).same_policy is False
    assert bs.evaluate(table, "new", baseline="old", **options).better is True
    assert bs.learn_tree(table, context="none", **options).best_action == "new"


def test_users_who_draw_afresh_at_each_visit_are_compared_by_visit():
    found = bs.evaluate(trial({"new": 0.2, "old": 0.1}, 6_000, unit=np.arange(6_000) // 4), control="old")
    assert (found["new"].per_visit, found.winner) == (None, "new")
    assert found["new"].covers(0.2)


def test_a_split_that_is_not_as_planned_leaves_no_verdict():
    log = trial({"new": 0.2, "old": 0.1}, 20_000)
    found = bs.evaluate(log.take((log.action == "old") | (np.arange(20_000) % 7 > 0)), control="old")
    assert (found.winner, found["new"].better, found.split["as_planned"]) == (None, None, False)
    assert "The split is not as planned" in str(found)
    estimated = bs.evaluate(bs.Log(action=log.action, reward=log.reward, propensity="estimate"))
    assert estimated.split["as_planned"] is None
    assert "could not be checked" in str(estimated)


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("context", [None, True])
def test_tiny_logs_and_actions_that_were_never_played_give_a_whole_readout(rows, context):
    values = np.arange(rows)
    log = bs.Log(action=values % 2, reward=values, propensity=1 / 3, actions=[0, 1, 2], context=context and values)
    for found in (bs.evaluate(log), bs.evaluate(log, control=2)):
        assert json.loads(strict_json(found.to_dict()))["arms"][2]["observed"] is None
        assert "nan" not in str(found)
        assert found.document().charts()


def test_the_command_reads_a_control_groups_and_guardrails(cli, tmp_path):
    log = trial({"new": 0.3, "old": 0.1}, 4_000)
    log.to_frame().assign(land=["no", "se"] * 2_000, late=np.arange(4_000) % 5 == 0).to_csv(tmp_path / "log.csv")
    found = cli(
        "evaluate", tmp_path / "log.csv", "--control", "old", "--by", "land", "--guardrail", "late", "--json"
    ).json
    assert [group["better"] for group in found["arms"][0]["groups"]] == [True, True]
    assert found["guardrails"][0]["by_action"][0]["value"] == pytest.approx(0.2, abs=0.03)
    for more, words in (
        (["--control", "older"], "new, old"),
        (["--delta", "0.1"], "--delta needs a --policy"),
        (["--control", "old", "--policy", "new"], "--baseline"),
    ):
        refused = cli("evaluate", tmp_path / "log.csv", *more)
        assert (refused.code, words in refused.err) == (2, True)


def test_hillstrom(cli, public_data):
    columns = ["--action", "segment", "--reward", "visit", "--propensity", "uniform", "--control", "No E-Mail"]
    found = cli("evaluate", public_data / "logs/hillstrom.csv", *columns, "--json").json
    assert (found["winner"], found["arms"][0]["count"]) == ("Mens E-Mail", 21_307)
    assert found["arms"][0]["lift"]["value"] == pytest.approx(0.182757 / 0.106167 - 1, abs=1e-4)


def test_numbered_actions_are_called_actions():
    log = bs.Log(action=[0, 1] * 200, reward=[0, 1, 1, 1, 0, 0, 0, 1] * 50, propensity=0.5)
    choice, figures = bs.evaluate(log, control=0).document().verdict
    assert choice == "Choose action 1: it is better than action 0."
    assert "under action 1 against" in figures


def test_a_failed_count_of_units_speaks_of_units():
    user = np.repeat(np.arange(1_000), 5)
    log = bs.Log(action=user < 620, reward=np.arange(5_000) % 7 == 0, propensity=0.5, unit=user)
    (check,) = bs.evaluate(log).failed_checks
    assert "380 units where 500 were due" in check.message
    assert "--unit" not in check.message


def test_shares_that_add_up_to_more_than_all_are_not_called_as_planned():
    log = trial({"a": 0.1, "b": 0.1, "c": 0.1}, 3_000)
    found = bs.evaluate({"action": log.action, "reward": log.reward}, control="a", propensity=0.5)
    assert (found.split["as_planned"], found.split["planned"]) == (False, None)


def test_a_guardrail_that_clearly_moves_is_named_beside_the_winner():
    log = trial({"new": 0.2, "old": 0.1}, 4_000)
    returned = np.random.default_rng(1).random(4_000) < np.where(log.action == "new", 0.12, 0.03)
    table = {"action": log.action, "reward": log.reward, "returned": returned, "calls": np.arange(4_000) % 2}
    found = bs.evaluate(table, control="old", propensity=0.5, guardrail=["returned", "calls"])
    verdict = " ".join(found.document().verdict)
    assert "the returned rate is higher under new than under old" in verdict
    assert "calls" not in verdict
