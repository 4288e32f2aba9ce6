"""Budgets, baselines, guardrails, units, weights, availability and the check of the design."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.errors import InputError
from banditsim.outputs import strict_json

NEW = np.random.default_rng(99).random((100_000, 3))


def calls(gain, *, rows=4000, noise=0.3, seed=0, **more):
    """A coin chose whom to call. `gain` gives the effect of a call from three uniform features."""
    rng = np.random.default_rng(seed)
    x = rng.random((rows, 3))
    called = rng.random(rows) < 0.5
    reward = called * gain(x) + noise * rng.normal(size=rows)
    more = {name: value(x, called) for name, value in more.items()}
    return bs.Log(context=x, action=np.where(called, "call", "none"), reward=reward, propensity=0.5, **more)


def halves(x):
    return np.sign(x[:, 0] - 0.5)


GAINS = {
    "a slope": lambda x: x[:, 0],
    "a group twice the budget": lambda x: np.where(x[:, 1] < 0.4, 1.0, -0.2),
    "a corner, then the rest": lambda x: 0.5 + ((x[:, 0] > 0.6) & (x[:, 2] < 0.5)),
    "the same for all": lambda x: np.ones(len(x)),
}


@pytest.mark.parametrize("shape", GAINS)
def test_a_budget_is_met_on_new_rows_at_nearly_the_best_gain(shape):
    gain = GAINS[shape]
    learned = bs.learn_tree(calls(gain, rows=10_000), delta=0, budget={"call": 0.2})
    called = learned.tree.predict(NEW) == "call"
    assert called.mean() == pytest.approx(0.2, abs=0.01)
    assert gain(NEW)[called].sum() > 0.9 * np.sort(gain(NEW))[-20_000:].sum()
    assert learned.shares["call"] <= 0.2


def test_the_curve_of_gain_against_share_follows_the_truth():
    learned = bs.learn_tree(calls(lambda x: x[:, 0] - 0.5, rows=2000, noise=0.1), depth=1, budget={"call": 0.25})
    assert [point.budget for point in learned.budget_curve] == [0, 0.05, 0.1, 0.2, 0.25, 0.35, 0.5, 1]
    for point in learned.budget_curve:
        assert point.share == pytest.approx(min(point.budget, 0.5), abs=0.05)
        assert point.gain.value == pytest.approx(point.share * (1 - point.share) / 2, abs=0.012)
    assert "Other budgets for call" in str(learned)
    assert learned.plot(chart="share").axes


def test_budgets_on_every_action_leave_no_single_one_to_fall_back_on():
    log = calls(halves, rows=1000)
    learned = bs.learn_tree(log, delta=0, depth=1, budget={"call": 0.3, "none": 0.8})
    assert learned.best_action is None
    assert 0.2 <= learned.shares["call"] <= 0.3
    assert json.loads(strict_json(learned.to_dict()))["gain"]["value"] is None
    with pytest.raises(InputError, match=r"add up to 0\.6"):
        bs.learn_tree(log, budget={"call": 0.3, "none": 0.3})
    with pytest.raises(InputError, match="share of action call must be at most 1"):
        bs.learn_tree(log, budget={"call": 20})


@pytest.mark.parametrize(("baseline", "mean"), [("logged", 0.1), ("always:call", 0.2), ("none", 0), (None, 0.1)])
def test_the_rule_is_compared_with_a_baseline(baseline, mean):
    learned = bs.learn_tree(calls(lambda x: halves(x) + 0.2, rows=2000), depth=1, baseline=baseline)
    assert learned.held_out_mean.value == pytest.approx(0.6, abs=0.04)
    assert learned.baseline_mean.value == pytest.approx(mean, abs=0.06)
    assert learned.difference.value == pytest.approx(0.6 - mean, abs=0.06)
    assert learned.better is True


def test_a_guardrail_is_reported_where_it_was_recorded():
    def metrics(x, called):
        return {"complaints": np.where(x[:, 1] < 0.1, np.nan, called * (x[:, 2] < 0.4))}

    learned = bs.learn_tree(calls(halves, metrics=metrics), depth=1, guardrail="complaints", baseline="always:call")
    (found,) = learned.guardrails
    assert (found.value, found.baseline.value, found.difference.value) == pytest.approx((0.2, 0.4, -0.2), abs=0.03)
    assert found.rows == pytest.approx(3600, abs=60)
    assert "complaints" in str(learned)


def test_row_weights_decide_whom_the_one_split_serves():
    def gain(x):
        return np.where(x[:, 0] < 0.2, np.sign(x[:, 1] - 0.5), np.sign(x[:, 2] - 0.5))

    log = calls(gain, weight=lambda x, _: np.where(x[:, 0] < 0.2, 16.0, 1.0))
    learned = bs.learn_tree(log, delta=0, depth=1)
    assert learned.tree.root.rule.feature == 1
    assert learned.held_out_mean.value == pytest.approx(0.4, abs=0.06)
    assert bs.learn_tree(calls(gain), delta=0, depth=1).tree.root.rule.feature == 2


def repeat_customers(seed, **more):
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(200), 5)
    x = rng.random((200, 4))[user]
    action = rng.integers(2, size=200)[user]
    taste = rng.normal(size=200)[user]
    more = dict.fromkeys(more, user)
    return bs.Log(context=x, action=action, reward=taste + rng.normal(size=1000) / 2, propensity=0.5, **more)


def test_units_keep_repeat_customers_from_earning_splits():
    found = [bs.learn_tree(repeat_customers(seed, unit=True), delta=0, estimator="stable") for seed in range(25)]
    assert sum(not learned.fell_back for learned in found) <= 5
    assert sum(learned.held_out.covers(0) for learned in found) >= 21


def test_without_units_repeat_customers_get_no_verdict():
    learned = bs.learn_tree(repeat_customers(0))
    assert [check.name for check in learned.failed_checks] == ["independence"]
    assert (learned.tree.depth, learned.held_out_mean, learned.better) == (0, bs.Interval(), None)
    assert "No verdict" in str(learned)
    assert json.loads(strict_json(learned.to_dict()))["held_out"]["value"] is None


def test_a_column_measured_after_the_action_is_named_and_not_used():
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=3000)
    visited = rng.random(3000) < 0.1 + 0.4 * action
    context = {"age": rng.random(3000), "visited": visited * 1.0}
    learned = bs.learn_tree(bs.Log(context=context, action=action, reward=visited * rng.random(3000), propensity=0.5))
    assert learned.failed_checks[0].columns == ("visited",)
    assert str(learned.tree) == "choose 1"
    assert "see visited" in str(learned)


def test_actions_that_are_not_on_offer_fall_back():
    """c is best for everyone, but is offered to half. The rest should get a or b, by x0."""
    rng = np.random.default_rng(0)
    x = rng.random((4000, 3))
    offered = np.ones((4000, 3), bool)
    offered[:, 2] = x[:, 1] < 0.5
    action = (rng.random(4000) * offered.sum(axis=1)).astype(int)
    means = np.column_stack([x[:, 0] < 0.5, x[:, 0] >= 0.5, np.full(4000, 2)])
    reward = rng.normal(means[np.arange(4000), action], 0.5)
    log = bs.Log(context=x, action=action, reward=reward, propensity=1 / offered.sum(axis=1), available=offered)
    learned = bs.learn_tree(log, delta=0)
    played = learned.tree.predict(x, available=offered)
    assert offered[np.arange(4000), played].all()
    assert means[np.arange(4000), played].mean() == pytest.approx(1.5, abs=0.03)
    assert learned.held_out_mean.value == pytest.approx(1.5, abs=0.06)


def test_many_categories_form_sets_only_where_they_matter():
    rng = np.random.default_rng(0)
    shop = rng.integers(30, size=6000)
    noise = rng.integers(150, size=6000)
    action = rng.integers(2, size=6000)
    frame = pd.DataFrame({"shop": [f"s{each}" for each in shop], "zip": [f"z{each}" for each in noise]})
    reward = rng.normal(action * np.where(shop % 3, -0.5, 0.5))
    learned = bs.learn_tree(bs.Log(context=frame, action=action, reward=reward, propensity=0.5), delta=0)
    assert (learned.tree.predict(frame) == (shop % 3 == 0)).mean() > 0.95


def extreme_costs(seed):
    rng = np.random.default_rng(seed)
    x = rng.random((3000, 3))
    action = rng.integers(2, size=3000)
    cost = rng.gamma(4, np.where(action == (x[:, 0] > 0.5), 0.5, 1) / 4) * np.where(rng.random(3000) < 0.002, 60, 1)
    return bs.Log(context=x, action=action, cost=cost, propensity=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_a_few_extreme_costs_do_not_cost_the_tree_of_radius_zero(seed):
    robust, plain = (bs.learn_tree(extreme_costs(seed), delta=delta) for delta in (0.1, 0))
    assert robust.tree.root == plain.tree.root
    assert (robust.tree.predict(NEW) == (NEW[:, 0] > 0.5)).mean() > 0.9
    assert robust.held_out.upper is None


@pytest.mark.parametrize("seed", range(4))
def test_the_papers_greedy_learner_is_never_beaten_by_its_tree_of_radius_zero(seed):
    log = bs.worlds.Regions().log(1000, seed=seed)
    paper = {"estimator": "stable", "search": "greedy", "validate": False, "guards": False}
    plain = bs.learn_tree(log, delta=0, **paper).tree.predict(log.context)
    assert bs.learn_tree(log, delta=0.1, **paper).in_sample >= bs.evaluate(log, plain, delta=0.1).value - 1e-9


def test_noise_seldom_earns_a_split():
    logs = (calls(lambda x: 0, rows=300, seed=seed) for seed in range(80))
    assert sum(not bs.learn_tree(log, delta=0, estimator="stable").fell_back for log in logs) <= 8


def test_costs_and_held_out_figures_travel_with_the_policy(tmp_path):
    learned = bs.learn_tree(calls(lambda x: x[:, 0], rows=2000), delta=0, depth=1, action_costs={"call": 0.5})
    learned.tree.save(tmp_path / "tree.json")
    tree = bs.load_policy(tmp_path / "tree.json")
    assert (tree.action_costs, tree.training) == ({"call": 0.5}, learned.tree.training)
    assert bs.evaluate(calls(lambda x: x[:, 0], seed=1), tree, delta=0).value == pytest.approx(0.125, abs=0.02)
    assert pickle.loads(pickle.dumps(learned)).to_dict() == learned.to_dict()


def test_two_outcomes_lead_with_the_plain_value_under_their_own_name_on_one_screen():
    log = calls(halves, rows=2000)
    log.reward = 1.0 * (log.reward > 0.3)
    log.outcome_name = "recovered"
    learned = bs.learn_tree(log)
    text = " ".join(str(learned).split())
    assert text.index("is better than") < text.index("recovered rate is") < text.index("at worst")
    assert "only two outcomes" not in text
    assert learned.tree.root == bs.learn_tree(log, delta=0).tree.root
    assert len(str(learned).splitlines()) <= 35


def test_a_population_with_new_categories_is_refused_by_name():
    rows = np.arange(200)
    log = bs.Log(context={"land": np.where(rows < 90, "de", "fr")}, action=rows % 2, reward=rows, propensity=0.5)
    with pytest.raises(InputError, match="50% of the population has a category or a value of 'land'"):
        bs.learn_tree(log, population={"land": ["de", "it"] * 50})


def test_a_stray_label_is_not_chosen():
    log = calls(halves, rows=400)
    action = log.action.copy()
    action[log.reward.argmax()] = "CALL"
    learned = bs.learn_tree(bs.Log(context=log.context, action=action, reward=log.reward, propensity=0.5), delta=0)
    assert learned.shares["CALL"] == 0
    assert learned.held_out_mean.value == pytest.approx(0.5, abs=0.15)


def test_a_split_that_the_mean_supports_moves_to_where_the_risk_pays():
    """The mean is best served by the bold offer from x0 = 0.375, and the worst case from about 0.6."""
    rng = np.random.default_rng(0)
    x = rng.random((8000, 3))
    bold = rng.random(8000) < 0.5
    reward = np.where(bold, rng.normal(0.2 + 1.6 * x[:, 0]), rng.normal(0.8, 0.1, 8000))
    learned = bs.learn_tree(bs.Log(context=x, action=bold, reward=reward, propensity=0.5), delta=0.1, depth=1)
    assert 0.5 < learned.tree.root.rule.at_most < 0.75


def test_the_winner_among_equal_actions_gets_a_longer_lower_bound():
    rewards = np.random.default_rng(0).normal(size=(60, 400))
    logs = (bs.Log(context=np.empty((400, 0)), action=np.arange(400) % 4, reward=x, propensity=0.25) for x in rewards)
    found = [bs.learn_tree(log, delta=0, depth=0).held_out for log in logs]
    assert sum(each.lower > 0 for each in found) <= 3
    assert np.median([(each.value - each.lower) / (each.upper - each.value) for each in found]) > 1.15


def test_a_rule_that_is_the_baseline_is_called_the_same_policy():
    learned = bs.learn_tree(calls(lambda x: 0.02, rows=2000), depth=1, baseline="always:call")
    assert (learned.best_action, learned.difference, learned.better) == ("call", bs.Interval(0, 0, 0, 0), None)
    assert learned.held_out_mean.value == learned.baseline_mean.value
    assert "are the same policy" in str(learned)
    assert "difference of" not in str(learned)


def test_the_held_out_result_is_an_evaluation():
    learned = bs.learn_tree(calls(halves, rows=1000), delta=0.1, depth=1)
    evaluation = learned.evaluation
    assert type(evaluation) is type(bs.evaluate(calls(halves, rows=100), "call"))
    assert (evaluation.at(0.1).lower, evaluation.better) == (learned.held_out.lower, learned.better)
    assert 0 < evaluation.break_even["baseline"].confident_delta < evaluation.break_even["baseline"].delta


def test_a_baseline_that_is_the_best_single_action_is_shown_once():
    learned = bs.learn_tree(calls(lambda x: halves(x) + 0.2, rows=2000), delta=0, depth=1, baseline="always:call")
    assert (learned.best_action, learned.tree.depth) == ("call", 1)
    assert "better than always:call" in str(learned)
    assert "lways call" not in str(learned)
    assert "always choosing" not in str(learned)
