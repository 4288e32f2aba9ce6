import json
import os
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind
from statsmodels.stats.power import NormalIndPower
from statsmodels.stats.proportion import power_proportions_2indep

import banditsim as bs
from banditsim.online.simulation.replicate import run_replications
from banditsim.planning import plan as planning
from banditsim.planning.outcomes import Outcomes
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


REVENUE = worlds.Rates([2.0, 3.0], noise=worlds.LogNormal(0.8, basket=20))


@pytest.mark.parametrize(
    ("world", "design"),
    [(REVENUE, "ab"), (worlds.Rates([0.1, 0.1, 0.12, 0.17]), "toptwo"), (worlds.Rates([0.1, 0.18]), "ts")],
)
def test_a_design_comes_to_what_the_real_experiment_does(world, design):
    planned = plan(world, per_day=200, delay_days=1, max_days=11, designs=[design])[design]
    options = {"batch": 200, "delay": bs.Delay(200, "fixed"), "monitors": [bs.monitors.Winner(horizon=2_000)]}
    runs = run_replications(world, design, range(400), figures=(), truth=False, **options)
    assert planned.power == pytest.approx(np.mean(runs["winner"] == len(world.actions) - 1), abs=0.1)
    assert planned.regret == pytest.approx(runs["regret"].mean(), rel=0.15)


def test_a_horizon_gives_80_percent_power_to_5_against_6_percent_with_18_200_users():
    planned = plan(rates=[0.05, 0.06], per_day=650, max_days=28, designs=["ab"], replications=3_000)["ab"]
    assert planned.power == pytest.approx(0.8, abs=0.02)
    assert 0.03 < planned.false_winner < 0.055


def test_two_actions_are_planned_to_within_two_points():
    assert all(design.power_se <= 0.02 for design in plan(rates=[0.05, 0.055]).designs)


def test_two_variants_that_beat_the_control_are_both_said_to():
    rates = {"old": 0.05, "red": 0.065, "blue": 0.065}
    result = plan(rates=rates, control="old", designs=["ab_fixed", "ab"], replications=100)
    assert all(design.power > 0.95 and design.shipped_value > 0.064 for design in result.designs)
    assert "these actions beat old: red, blue" in " ".join(str(result).split())
    assert "--any-better" in result.launch.command
    assert plan(rates=rates, control="old", best=True, **FIXED)["ab_fixed"].power == 0

    run = bs.simulate(worlds.Rates(rates), "ab", monitors=[bs.monitors.Winner(control="old", horizon=60_000)])
    assert [arm.difference.lower > 0 for arm in run.arms[1:]] == [True, True]


def _unsure_pilot():
    """Revenue is up by 19%, with a p-value of 0.06."""
    baskets = np.random.default_rng(0).lognormal(2.7, 0.8, 320)
    old = np.append(baskets, np.zeros(3_680))
    new = np.append(np.resize(baskets, 381), np.zeros(3_619))
    order = np.random.default_rng(1).permutation(8_000)
    log = bs.Log(action=np.repeat(["old", "new"], 4_000)[order], reward=np.append(old, new)[order], propensity=0.5)
    return log, old, new


@pytest.mark.parametrize("effect", [1, 2])
def test_an_unsure_pilot_is_planned_for_its_effect_and_for_half_of_it(effect):
    log, old, new = _unsure_pilot()
    assert ttest_ind(old, new, equal_var=False).pvalue > 0.05
    result = plan(log, control="old", effect=effect, designs=["ab_fixed", "ab"], replications=200)
    for duration, share in zip(result.durations, (effect, effect / 2), strict=True):
        difference = share * (new.mean() - old.mean())
        variance = old.var() + share * (new.var() - old.var()) / 2
        users = 2 * NormalIndPower().solve_power(difference / variance**0.5, power=0.8, alpha=0.05)
        assert duration.difference == pytest.approx(difference)
        assert duration.days_needed == pytest.approx(users / 1_000, rel=0.08)
        assert duration.days == pytest.approx(1.1 * duration.days_needed, rel=0.2)
    assert "half of it needs" in " ".join(str(result).split())


@pytest.mark.parametrize(("lift", "values"), [("10%", [0.2, 0.2, 0.22]), (0.05, [0.2, 0.2, 0.25])])
def test_the_most_promising_action_gets_the_lift(lift, values):
    assert plan(rates=[0.2, 0.1, 0.3], lift=lift, **FIXED).values == pytest.approx(values)


def test_a_lift_replaces_the_pilots_effect_and_lowers_a_cost():
    log, old, _ = _unsure_pilot()
    costs = bs.Log(action=log.action, cost=log.reward, propensity=0.5)
    for pilot, change in ((log, 0.05), (costs, -0.05)):
        (duration,) = plan(pilot, control="old", lift="5%", **FIXED).durations
        assert (duration.lift, duration.difference) == pytest.approx((change, change * old.mean()))


def test_a_pilot_with_dates_gives_the_traffic():
    log = worlds.Rates([0.1, 0.2]).log(2_100)
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(2_100) // 300, "D")
    pilot = bs.Log(action=log.action, reward=log.reward, propensity=0.5, time=days)
    assert plan(pilot, **FIXED).settings["per day"] == 300
    assert plan(pilot, per_day=50, **FIXED).settings["per day"] == 50


def test_the_printed_settings_have_the_power_that_was_promised(cli, tmp_path):
    result = plan(rates={"it's old": 0.2}, lift="30%", control="it's old", per_day=100, max_days=5, designs=["ab"])
    launch = result.launch
    assert launch.days > 5 and f"{launch.days} days" in result.recommendation
    namespace = {"bs": bs}
    exec(launch.python, namespace)
    config = namespace["experiment"].engine.config
    world = worlds.Rates({"it's old": 0.2, "variant": 0.26})
    runs = run_replications(world, config.agent, range(600), monitors=[config.rules["winner"]], figures=(), truth=False)
    assert np.mean(runs["winner"] == 1) == pytest.approx(0.81, abs=0.05)

    worlds.Rates({"it's old": 0.2, "variant": 0.4}).log(1_500).save(tmp_path / "log.csv")
    words = [tmp_path / "log.csv" if word == "LOG" else word for word in shlex.split(launch.command)[1:]]
    assert cli(*words, "--json").json["winner"] == "variant"


def test_monitor_stops_a_plain_ab_file_with_no_word_on_context(cli, tmp_path):
    log = worlds.Rates({"a": 0.1, "b": 0.2}).log(3_000)
    frame = pd.DataFrame({"user": range(3_000), "country": "NZ", "variant": log.action, "bought": log.reward})
    frame.to_csv(tmp_path / "ab.csv", index=False)
    columns = "--action", "variant", "--reward", "bought", "--propensity", 0.5
    assert cli("monitor", tmp_path / "ab.csv", *columns, "--stop-winner", "--json").json["winner"] == "b"


def test_huge_traffic_gives_the_plan_of_an_equally_hard_small_test():
    """A thousand times the traffic makes up for a difference that is smaller by the square root of that."""
    options = {"max_days": 14, "designs": ["ab"]}
    small = plan(rates=[0.485, 0.515], per_day=1000, **options)
    large = plan(rates=0.5 + np.array([-0.015, 0.015]) / 1000**0.5, per_day=1_000_000, **options)
    assert large["ab"].power == pytest.approx(small["ab"].power, abs=0.05)
    assert large["ab"].shipped_value == pytest.approx(0.5005, abs=2e-4)


def test_a_few_values_keep_the_moments_of_a_long_tail():
    outcomes = Outcomes.of(REVENUE, sticky=False, seed=0)
    assert np.vecdot(outcomes.values, outcomes.odds) == pytest.approx([2, 3])
    assert outcomes.odds[outcomes.values == 0] == pytest.approx([0.9, 0.85], abs=0.005)
    assert outcomes.variances == pytest.approx([mean * 20 * np.exp(0.64) - mean**2 for mean in (2, 3)], rel=0.05)


def test_days_for_one_test_allow_for_every_rival():
    options = {"rates": [0.05] * 4 + [0.06], **FIXED}
    assert plan(max_days=plan(**options).days_needed, **options)["ab_fixed"].power == pytest.approx(0.8, abs=0.015)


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
        ({"rates": [0.1], "lift": 5}, "percent sign"),
        ({"rates": [0.1], "lift": "0%"}, "lift"),
        ({"rates": [0.1], "lift": "much"}, "percentage"),
        ({"rates": [0.0], "lift": "5%"}, "Give an amount"),
        ({"rates": [0.1, 0.2], "best": False}, "needs a control"),
        ({"rates": [0.1] * 100}, "limit"),
    ],
)
def test_bad_plans_are_refused(options, named):
    with pytest.raises(bs.InputError, match=named):
        plan(**options)
