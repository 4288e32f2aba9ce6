import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

import banditsim as bs
from banditsim.offline.radii import break_even, default_radius, radius_in_words
from banditsim.outputs import strict_json
from banditsim.stats.divergences import KL
from tests.offline.regions import REGIONS, regions_tree


@pytest.fixture(scope="module")
def log():
    return REGIONS.log(2_000, seed=1)


def bare(log, **changes):
    return bs.Log(**{"action": log.action, "reward": log.reward, "propensity": log.propensity, **changes})


def test_four_rows_by_hand():
    log = bs.Log(action=list("abba"), propensity=[0.5, 0.25, 0.5, 0.8], reward=[1, 1, 0, 0])
    found = bs.evaluate(log, "always:b", delta=0)
    assert found.estimators["ips"].value == pytest.approx(1.0)
    assert found.estimators["snips"].value == found.value == pytest.approx(2 / 3)
    assert found.effective_rows == pytest.approx(1.8)
    assert found.estimators["dm"] is found.estimators["dr"] is None


@pytest.mark.parametrize("rows", [10, 1000])
@pytest.mark.parametrize("shift", ["joint", "covariate"])
def test_half_the_population_without_support_gets_no_number(rows, shift):
    rng = np.random.default_rng(0)
    action = np.arange(rows) % 2
    log = bs.Log(context=rng.random((rows, 1)), action=action, reward=np.arange(rows) % 3 > 0, propensity=np.ones(rows))
    found = bs.evaluate(log, 0, delta=0, shift=shift, baseline=1, threshold=0.1)
    assert "No support for 50% of the population" in found.warnings[0]
    for interval in (found.values[0], found.difference, *found.estimators.values()):
        assert interval.value is None
        assert interval.width >= 0.5
    assert "unknown" in str(found)


def test_missing_support_is_found_from_the_weights_alone():
    rng = np.random.default_rng(0)
    action = np.where(np.arange(6000) % 3 == 0, rng.integers(1, 3, 6000), rng.integers(0, 2, 6000))
    reward = rng.random(6000) < np.where(np.arange(6000) % 3 == 0, 0.0, 0.9)
    found = bs.evaluate(bs.Log(action=action, reward=reward, propensity=0.5), 0, delta=0)
    assert found.value is None
    assert found.lower < 0.6 < found.upper


def test_one_heavy_row_is_pointed_out():
    propensity = np.append(np.full(999, 0.5), 0.001)
    found = bs.evaluate(bs.Log(action=["a"] * 1000, reward=np.arange(1000) % 2, propensity=propensity), "a", delta=0)
    assert found.effective_rows == pytest.approx(8.95, abs=0.005)
    assert any("8.95 effective rows" in warning for warning in found.warnings)


def test_a_sound_log_gets_no_warning(log):
    assert bs.evaluate(log, regions_tree).warnings == []


def test_an_unknown_action_lists_the_logs():
    log = bs.Log(action=["red", "blue"], reward=[1, 0], propensity=0.5)
    for policy in ("always:green", ["red", "green"], {"green": 1.0}, "green"):
        with pytest.raises(bs.InputError, match="blue, red"):
            bs.evaluate(log, policy)


def test_every_form_of_one_policy_gives_one_value(log):
    picks = regions_tree(log.context)
    table = np.eye(4)[picks]
    frame = log.context.to_frame()
    forms = [
        regions_tree,
        DecisionTreeClassifier().fit(log.context.values, picks),
        DecisionTreeClassifier().fit(frame[["x7", "x5"]], picks),
        picks.tolist(),
        picks.astype(float),
        picks.astype(str),
        picks[:, None],
        pd.Series(picks),
        pl.Series(picks),
        table.tolist(),
        table.astype(np.float32),
        pd.DataFrame(table[:, ::-1], columns=["3", "2", "1", "0"]),
    ]
    expected = KL.solve(log.reward, (picks == log.action) / log.propensity, 0.1).value
    for form in forms:
        assert bs.evaluate(log, form, delta=0.1).value == pytest.approx(expected)


def test_named_context_reaches_a_policy_by_name_or_by_position(log):
    named = bare(log, context=pd.DataFrame(log.context.values[:, :2], columns=["age", "size"]))
    by_name = bs.evaluate(named, lambda x: (x["size"] > 0.5) * 1)
    assert by_name.value == bs.evaluate(named, lambda x: (x[:, 1] > 0.5) * 1).value


def test_stochastic_policies(log):
    expected = KL.solve(log.reward, 1 / log.propensity, 0.1).value
    for form in ("uniform", dict.fromkeys(range(4), 0.25), np.full((len(log), 4), 0.25)):
        assert bs.evaluate(log, form, delta=0.1).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": -0.1}, "delta must be at least 0"),
        ({"delta": [0.1, float("nan")]}, "delta must be a finite"),
        ({"delta": []}, "delta is empty"),
        ({"level": 95}, "level"),
        ({"shift": "covariates"}, "Did you mean 'covariate'"),
        ({"shift": "covariate"}, "needs context"),
        ({"estimator": "full"}, "full_rewards"),
        ({"regressor": "ridge"}, "regressor"),
        ({"detla": 0.1}, "Did you mean 'delta'"),
        ({"policy": [0, 1, 2]}, "2,000 rows"),
        ({"policy": np.full((2_000, 3), 1 / 3)}, "3 columns"),
        ({"policy": np.vstack([np.eye(4)[[0] * 1_999], [0.5, 0.6, 0, 0]])}, "row 2,000"),
        ({"policy": np.full((2_000, 4), np.nan)}, "row 1 "),
        ({"policy": regions_tree}, "needs context"),
    ],
)
def test_bad_options_are_named(log, options, message):
    with pytest.raises(bs.InputError, match=message):
        bs.evaluate(bare(log), **{"policy": "uniform", **options})


def test_the_regions_table():
    found = bs.evaluate(REGIONS.log(400_000), regions_tree, delta=[0, 0.1, 0.2, 0.4, 0.6, 0.8])
    for each, expected in zip(found, [0.2494, 0.0887, 0.0267, -0.0573, -0.1198, -0.1721], strict=True):
        assert each.value == pytest.approx(expected, abs=3.5 * each.se)
        assert each.se < 0.003


def test_spreads_of_the_three_estimators():
    logs = [REGIONS.log(1_000, seed=seed) for seed in range(200)]
    for estimator, spread in (("plain", 0.036), ("full", 0.011), ("stable", 0.021)):
        values = [bs.evaluate(log, regions_tree, delta=0.2, estimator=estimator).value for log in logs]
        assert np.std([value for value in values if value is not None]) == pytest.approx(spread, rel=0.2)


def test_the_plain_estimator_says_when_it_is_unbounded(log):
    found = bs.evaluate(
        bare(log, propensity=np.minimum(log.propensity * 1.1, 1)), "uniform", delta=0.01, estimator="plain"
    )
    assert found.value is None
    assert any("unbounded" in warning for warning in found.warnings)


def test_costs_are_reported_as_costs():
    action = np.arange(400) % 2
    cost = np.where(action, 0.3, 0.1) + 0.01 * np.tile([1, 1, -1, -1, 2, 2, -2, -2], 50)
    log = bs.Log(action=np.array(["A", "B"])[action], cost=cost, propensity=0.5)
    both = bs.evaluate(log, ["always:A", "always:B"], delta=[0, 0.1], baseline="always:B", threshold=0.11)
    found = both["always:A"]
    assert found.value == pytest.approx(0.1) == found.estimators["ips"].value
    assert found.lower < 0.1 < found.upper < found.at(0.1).value
    assert found.difference.value == pytest.approx(-0.2)
    assert bs.evaluate(log, "A", delta=found.break_even["threshold"].delta).value == pytest.approx(0.11, abs=1e-5)
    assert "always:A looks best" in str(both)
    assert "always:A is better than always:B" in str(found)


def test_break_even_with_a_safer_baseline_has_the_closed_form():
    rng = np.random.default_rng(0)
    action = rng.integers(0, 2, 100_000)
    log = bs.Log(
        action=action, reward=np.where(action, rng.normal(1, 1, 100_000), rng.normal(0.8, 0.1, 100_000)), propensity=0.5
    )
    radii = bs.evaluate(log, 1, baseline=0).break_even["baseline"]
    assert radii.delta == pytest.approx((0.2 / 1.1) ** 2 / 2, rel=0.15)
    assert 0 < radii.confident_delta < radii.delta
    assert bs.evaluate(log, 0, baseline=1).break_even["baseline"].delta == 0
    assert bs.evaluate(log, 0, threshold=-5).break_even["threshold"].delta is None


def test_pairing_narrows_the_difference_of_like_policies(log):
    picks = regions_tree(log.context)
    other = np.where(log.context[:, 0] < 0.1, 0, picks)
    found = bs.evaluate(log, picks, baseline=other, delta=0)
    assert found.difference.value == pytest.approx(found.value - bs.evaluate(log, other, delta=0).value)
    assert found.difference.se < found.se / 2
    assert bs.evaluate(log, picks, baseline=picks, delta=0.1).difference.width == 0


def test_default_radii_suit_rare_clicks():
    clicks = np.arange(20_000) % 200 == 0
    log = bs.Log(action=np.zeros(20_000), reward=clicks, propensity=1.0)
    found = bs.evaluate(log, 0)
    assert found[0].delta == 0
    assert all(each.value > 0 for each in found)
    assert default_radius(clicks) == 0.001
    assert "just its minimum reward, 0, as at every radius from 0.005013" in bs.evaluate(log, 0, delta=0.1).warnings[0]


def test_a_radius_in_words():
    assert "grow to 72%" in radius_in_words(0.1)
    assert 0.72 * np.log(0.72 / 0.5) + 0.28 * np.log(0.28 / 0.5) == pytest.approx(0.1, abs=0.002)


def test_the_worst_case_favours_the_group_that_does_badly():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"noise": rng.random(3_000), "region": rng.choice(["north", "south", "NA"], 3_000)})
    reward = rng.normal(size=3_000) - (frame["region"] == "NA")
    groups = bs.evaluate(
        bs.Log(context=frame, action=[0] * 3_000, reward=reward, propensity=1.0), 0, delta=0.1
    ).favoured
    assert [group.description for group in groups] == ["region = NA"]
    assert groups[0].worst_case_share > groups[0].share + 0.05


def test_several_policies_in_every_form(log):
    both = bs.evaluate(bare(log), {"one": 1, "coin": "uniform"}, delta=[0, 0.1], baseline=0)
    assert both["coin"].values == bs.evaluate(bare(log), "uniform", delta=[0, 0.1]).values
    assert both.to_frame()[["policy", "delta"]].to_numpy().tolist() == [
        ["one", 0],
        ["one", 0.1],
        ["coin", 0],
        ["coin", 0.1],
    ]
    assert len(json.loads(strict_json(both.to_dict()))["policies"]) == 2
    assert "Worst case against radius" in both.to_html()


@pytest.mark.parametrize("rewards", [[0.0], [2.5, 2.5, 2.5], [0, 0, 0, 0], [1.0, 2.0, 7.0]])
@pytest.mark.parametrize("policy", ["a", "b"])
@pytest.mark.parametrize("shift", ["joint", "covariate"])
def test_tiny_logs_give_a_whole_result(rewards, policy, shift):
    rows = len(rewards)
    log = bs.Log(
        context=np.arange(rows)[:, None], action=["a"] * rows, reward=rewards, propensity=0.5, actions=["a", "b"]
    )
    found = bs.evaluate(log, policy, baseline="uniform", threshold=1, shift=shift)
    assert found.warnings
    assert "nan" not in str(found).lower()
    assert (found.to_dict()["values"][0]["value"] is None) == (policy == "b")
    assert all(chart.title for chart in found.document().charts())


def test_a_plain_evaluation_loads_nothing_heavy():
    code = (
        "import sys, banditsim as bs\n"
        "log = bs.Log(context=[[1], [2], [3]], action=[0, 1, 1], reward=[0.5, 1, 3], propensity=0.5)\n"
        "bs.evaluate(log, 1, delta=0.1, baseline=0).value\n"
        "print(sorted({'sklearn', 'lightgbm', 'pandas', 'numba', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


REWARD_KINDS = [
    lambda rng, n: rng.normal(size=n),
    lambda rng, n: rng.random(n) < 0.03,
    lambda rng, n: (rng.random(n) < 0.1) * rng.lognormal(0, 3, n),
    lambda rng, n: 1e9 + rng.integers(0, 3, n),
    lambda rng, n: -1e-6 * rng.pareto(1.0, n),
]


@pytest.mark.filterwarnings("error")
@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_any_log_gives_ordered_bounds_and_a_falling_curve(seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice([2, 7, 25, 100])
    actions = rng.integers(1, 5)
    chances = rng.dirichlet(np.ones(actions))
    action = rng.choice(actions, rows, p=chances)
    log = bs.Log(
        context=np.where(rng.random((rows, 2)) < 0.1, np.nan, rng.integers(0, 4, (rows, 2))),
        action=action,
        actions=range(actions),
        propensity=np.minimum(chances[action] * rng.choice([1, 1, 0.5, 3]), 1),
        adaptive=rng.random() < 0.3,
        **{rng.choice(["reward", "cost"]): REWARD_KINDS[rng.integers(5)](rng, rows)},
    )
    options = [{}, {}, {"shift": "covariate"}, {"estimator": "plain"}][rng.integers(4)]
    population = rng.integers(0, 5, (30, 2)) if rows > 20 and rng.random() < 0.1 else None
    policy = ["uniform", rng.integers(0, actions, rows)][rng.integers(2)]
    found = bs.evaluate(
        log, policy, delta=[0, 1e-3, 0.1, 4], baseline=0, threshold=0.1, population=population, **options
    )
    for each in (*found.values, *found.differences, *found.estimators.values()):
        known = [number for number in (each.lower, each.value, each.upper) if number is not None]
        assert np.all(np.diff(known) >= -1e-12 * np.abs(log.reward).max())
    if not options and found.value is not None:
        rewards = [-each.value if log.is_cost else each.value for each in found]
        assert rewards == sorted(rewards, reverse=True)
    assert "nan" not in str(found)
    assert json.loads(strict_json(found.to_dict()))["rows"] == rows
    assert all(chart.title for chart in found.document().charts())


@pytest.mark.parametrize("radius", [1e-6, 0.003, 0.2, 7.0])
def test_break_even_finds_a_crossing_a_floor_and_takes_no_withheld_bound_for_zero(radius):
    def line(delta):
        return np.sqrt(radius) - np.sqrt(delta)

    for advantage in (line, lambda delta: max(line(delta), 0.0)):
        assert break_even(advantage, 0.1) == pytest.approx(radius, rel=1e-3)
    assert np.isnan(break_even(lambda delta: 1.0 if delta < radius else np.nan, 0.1))


def test_light_tails_keep_their_bounds():
    lowers = [bs.evaluate(REGIONS.log(1_000, seed=seed), regions_tree, delta=0.2).lower for seed in range(60)]
    assert lowers.count(None) <= 2


def test_one_outcome_under_uneven_weights_gets_the_usual_radii():
    for seed in range(10):
        log = bs.Log(action=[0] * 700, reward=np.ones(700), propensity=np.random.default_rng(seed).uniform(0.9, 1, 700))
        assert [each.delta for each in bs.evaluate(log, 0)] == [0, 0.01, 0.05, 0.1, 0.2]
