import json
import os
from pathlib import Path

import numpy as np
import pytest
from statsmodels.stats.power import NormalIndPower
from statsmodels.stats.proportion import power_proportions_2indep

import banditsim as bs
from banditsim.online.simulation.replicate import run_replications
from banditsim.planning import plan as planning
from banditsim.worlds.fitted.effects import estimate_effects

worlds = bs.worlds
plan = planning.plan
FIXED = {"designs": ["ab_fixed"]}


def _hillstrom(reward):
    if not (folder := os.environ.get("BANDITSIM_TEST_DATA")):
        pytest.skip("needs the public data")
    return bs.read_log(Path(folder, "logs", "hillstrom.csv"), action="segment", reward=reward, propensity="uniform")


@pytest.mark.parametrize(("rates", "steps"), [((0.10, 0.12), 4000), ((0.01, 0.015), 12_000), ((0.5, 0.52), 20_000)])
def test_the_power_of_one_test_is_that_of_the_formula(rates, steps):
    result = plan(rates=rates, per_day=steps / 10, max_days=12, delay_days=2, **FIXED)
    expected = power_proportions_2indep(rates[1] - rates[0], rates[0], steps / 2).power
    assert result["ab_fixed"].power == pytest.approx(expected, abs=0.015)
    assert result.effects[0]["power_at_horizon"] == pytest.approx(expected, abs=0.015)
    assert result["ab_fixed"].false_winner == pytest.approx(0.05, abs=0.006)
    assert plan(rates=rates, per_day=steps / 10, max_days=result.days_needed - 2, **FIXED)["ab_fixed"].power == (
        pytest.approx(0.8, abs=0.015)
    )


@pytest.mark.parametrize(("reward", "steps"), [("visit", 3000), ("spend", 60_000)])
def test_power_on_hillstrom_is_that_of_the_formula(reward, steps):
    log = _hillstrom(reward)
    result = plan(log, per_day=steps / 60, max_days=60, control="No E-Mail", **FIXED)
    for effect in result.effects:
        variances = [log.reward[log.action == effect[side]].var() for side in ("action", "against")]
        expected = NormalIndPower().power(effect["planned"] / np.mean(variances) ** 0.5, steps / 3, 0.05)
        assert effect["power_at_horizon"] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("source", ["revenue", "visit", "spend"])
def test_intervals_from_half_a_log_cover_the_other_half(source):
    """A 95% interval covers an independent estimate of the same precision in 83.4% of splits."""
    revenue = worlds.Rates([2.0, 2.5, 3.0], noise=worlds.LogNormal(0.7, basket=20))
    log, rng, covered = revenue.log(12_000) if source == "revenue" else _hillstrom(source), np.random.default_rng(0), []
    for _ in range(150):
        half = rng.random(len(log)) < 0.5
        ours, other = estimate_effects(log.take(half), 0, 0.95), log.take(~half)
        means = np.bincount(other.action_index, other.reward) / np.bincount(other.action_index)
        covered += [ours.differences[action].covers(means[action] - means[0]) for action in (1, 2)]
    assert np.mean(covered) == pytest.approx(0.834, abs=0.06)


def test_a_design_comes_to_what_its_simulations_do():
    result = plan(rates=[0.1, 0.16], per_day=200, delay_days=1, max_days=8, designs=["toptwo"], replications=9)
    options = {"steps": 1600, "batch": 200, "delay": bs.Delay(200, "fixed"), "monitors": [bs.monitors.Winner()]}
    runs = run_replications(worlds.Rates([0.1, 0.16]), bs.TopTwo(), range(9), **options)
    assert result["toptwo"].power == np.mean(runs["winner"] == 1)
    assert result["toptwo"].regret == pytest.approx(runs["regret"].mean())


def test_groups_of_visitors_give_the_plan_of_an_equally_hard_small_test(monkeypatch):
    """A thousand times the traffic makes up for a difference that is smaller by the square root of that."""
    options = {"max_days": 14, "designs": ["ab"], "replications": 60}
    monkeypatch.setattr(planning, "_GROUPED_RUN", 7000)
    small = plan(rates=[0.485, 0.515], per_day=1000, **options)
    large = plan(rates=0.5 + np.array([-0.015, 0.015]) / 1000**0.5, per_day=1_000_000, **options)
    assert (small.group, large.group) == (1, 2000)
    assert large["ab"].power == pytest.approx(small["ab"].power, abs=0.2)
    assert large["ab"].shipped_value == pytest.approx(0.5005, abs=2e-4)


def test_sticky_users_cost_the_power_that_their_design_effect_says():
    truth = worlds.Returning(worlds.Rates([0.3, 0.36]), users=1, visits=8, spread=1.0)
    result = plan(truth.log(160_000, sticky=True), per_day=800, max_days=10, **FIXED)
    correlation = {name: logged for name, logged, _ in result.fitted.match.figures}["correlation within a unit"]
    (low, high), users = result.values, 4000 / (1 + 7 * correlation)
    assert result.settings["sticky"]
    assert result["ab_fixed"].power == pytest.approx(power_proportions_2indep(high - low, low, users).power, abs=0.05)


def test_costs_are_shown_as_costs():
    log = worlds.Rates({"dear": 3.0, "cheap": 2.0}, noise=1.0).log(2000)
    result = plan(bs.Log(action=log.action, cost=log.reward, propensity=0.5), control="dear", **FIXED)
    assert result["ab_fixed"].shipped_value == pytest.approx(2, abs=0.1)
    assert [result.effects[0][key] for key in ("value", "planned")] == pytest.approx([-1, -1], abs=0.15)


def test_a_margin_lets_equal_actions_reach_a_verdict():
    options = {"rates": [0.2, 0.2], "max_days": 10, "designs": ["ab_fixed", "ab"], "replications": 10}
    assert "no winner" in plan(**options).recommendation
    result = plan(control=0, margin=0.05, **options)
    assert result.recommended == "ab"
    assert result["ab"].power >= 0.8


def test_a_contextual_design_ships_a_better_policy_where_context_matters():
    result = plan(worlds.Cosine().log(3000), per_day=100, max_days=10, replications=4)
    assert result["ts_context"].shipped_value == pytest.approx(3.274, abs=0.1)
    assert result["ab"].shipped_value == pytest.approx(2, abs=0.1)
    assert "<svg" in result.to_html()


def test_the_command_plans_from_rates(cli):
    outcome = cli(
        "plan", "--rates", "old=0.1,new=0.2", "--control", "old", "--max-days", "3", "--replications", "5", "--json"
    )
    result = json.loads(outcome.out)
    assert [design["design"] for design in result["designs"]] == ["ab_fixed", "ab", "toptwo", "ts"]
    assert all({"power", "false_winner", "median_steps", "regret"} <= set(design) for design in result["designs"])
    assert result["recommended"] in ("ab", "toptwo", "ts")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "either a log"),
        ({"rates": [0.1]}, "two actions"),
        ({"rates": [10, 12]}, "between 0 and 1"),
        ({"rates": [0.1, 0.2], "delay_days": 30}, "delay_days"),
        ({"rates": [0.1, 0.2], "per_day": 0}, "per_day"),
        ({"rates": [0.1, 0.2], "control": "old"}, "old"),
        ({"rates": [0.1, 0.2], "designs": ["top2"]}, "toptwo"),
        ({"rates": [0.1, 0.2], "effect": 20}, "between 0 and 1"),
        ({"rates": [0.1, 0.2], "days": 3}, "no option"),
        ({"rates": [0.1] * 100}, "limit"),
    ],
)
def test_bad_plans_are_refused(options, named):
    with pytest.raises(bs.InputError, match=named):
        plan(**options)
