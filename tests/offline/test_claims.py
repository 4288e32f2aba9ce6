"""Claims that must be no stronger, and no weaker, than the log allows: tails, weights, many groups and confounding."""

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.stats.divergences import KL
from banditsim.stats.interactions import sharp_interactions


def one_action(costs):
    return bs.Log(action=[0] * len(costs), cost=costs, propensity=1.0)


TAILS = {
    "log-normal": (lambda rng: rng.lognormal(0, 0.8, 250), 1.0),
    "spikes": (lambda rng: rng.normal(size=1_500) + 40 * rng.random(1_500) * (rng.random(1_500) < 0.005), 1.0),
    "normal": (lambda rng: rng.normal(size=250), 0.0),
    "gamma": (lambda rng: rng.gamma(4, size=4_000), 0.0),
    "capped": (lambda rng: rng.lognormal(size=1_500).clip(max=10), 0.0),
}


@pytest.mark.parametrize("tail", TAILS)
def test_only_a_heavy_tail_loses_its_bound_under_shift(tail):
    draw, share = TAILS[tail]
    found = [bs.evaluate(one_action(draw(np.random.default_rng(seed))), 0, delta=0.1) for seed in range(50)]
    assert np.mean([each.upper is None for each in found]) == pytest.approx(share, abs=0.061)


def test_a_heavy_tail_gets_the_bound_of_a_capped_outcome_with_the_cap_named():
    population = np.random.default_rng(0).lognormal(0, 0.8, 20_000)
    held = []
    for seed in range(60):
        found = bs.evaluate(one_action(np.random.default_rng(seed).choice(population, 500)), 0, delta=0.1)
        capped = found.to_dict()["capped"]
        held.append(found.capped[0].covers(-KL.solve(-np.minimum(population, capped["highest"]), None, 0.1).value))
    assert np.mean(held) >= 0.92
    assert capped["lowest"] is None
    assert f"capped at {capped['highest']:.4g}" in " ".join(str(found).split())


def test_a_withheld_bound_gives_no_radius():
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=4_000)
    log = bs.Log(action=action, reward=3 * action + rng.lognormal(0, 1.2, 4_000), propensity=0.5)
    found = bs.evaluate(log, 1, baseline=0, delta=[0, 0.0001, 0.01])
    radii = found.break_even["baseline"]
    assert (found.better, radii.confident_delta, radii.withheld) == (True, None, True)
    assert "no radius is sure" in " ".join(str(found).split())
    assert found.capped.break_even["baseline"].confident_delta > 0.01


def test_a_population_that_the_log_hardly_covers_stays_within_the_outcomes_and_names_the_column():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(25, 5, 400), "income": rng.exponential(2_000, 400)})
    log = bs.Log(context=frame, action=rng.integers(2, size=400), reward=rng.exponential(5_000, 400), propensity=0.5)
    found = bs.evaluate(log, 1, baseline=0, population=frame.assign(income=rng.normal(20_000, 5_000, 400)))
    there = found.population
    assert there.value is None
    assert log.reward.min() <= there.lower < there.upper <= log.reward.max()
    assert there.columns == ("income",)
    assert any("its income lies outside" in warning for warning in found.warnings)


def test_weights_that_undo_a_sampling_of_zeros_cost_no_power():
    verdicts = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        clicks = rng.binomial(150_000, [0.01, 0.012])
        zeros = rng.binomial(150_000 - clicks, 0.02)
        counts = [*clicks, *zeros]
        columns = {"action": [0, 1, 0, 1], "reward": [1, 1, 0, 0], "weight": [1, 1, 50, 50]}
        log = bs.Log(**{name: np.repeat(cells, counts) for name, cells in columns.items()}, propensity=0.5)
        found = bs.evaluate(log, 1, baseline=0, delta=0)
        verdicts.append(found.better)
    assert verdicts.count(True) >= 38
    assert found.difference.width == pytest.approx(2 * 1.96 * 0.000477, rel=0.1)


def test_many_groups_with_no_effect_seldom_get_a_verdict():
    def any_verdict(seed, effect):
        rng = np.random.default_rng(seed)
        action = rng.integers(2, size=3_000)
        shop = np.arange(3_000) % 25
        reward = rng.normal(size=3_000) + effect * action * (shop == 0)
        log = bs.Log(action=action, reward=reward, propensity=0.5, metrics={"shop": shop})
        return [
            each.name for each in bs.evaluate(log, 1, baseline=0, delta=0, by="shop").groups if each.better is not None
        ]

    assert sum(bool(any_verdict(seed, 0)) for seed in range(25)) <= 3
    assert any_verdict(0, 1.2) == [0]


def confounded(seed, driver, effect=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4_000, 6))
    action = (rng.random(4_000) < 0.2 + 0.6 * driver(x.T)) * 1
    reward = driver(x.T) + effect * action + rng.normal(size=4_000)
    return bs.evaluate(bs.Log(context=x, action=action, reward=reward, propensity="estimate"), 1, baseline=0, delta=0)


DRIVERS = {
    "slanted": lambda x: x[:4].sum(axis=0) > 0.3,
    "slanted, crossed": lambda x: (x[0] + x[1] > 0) ^ (x[2] > 0),
    "four-way": lambda x: (x[:4] > 0).sum(axis=0) % 2,
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_pattern_that_drives_action_and_reward_earns_no_verdict(driver):
    found = confounded(0, DRIVERS[driver])
    assert found.better is None
    assert found.confounding.removed == pytest.approx(0.6, abs=0.17)


def test_a_verdict_must_survive_a_third_of_what_the_adjustment_removed():
    small, large = (confounded(0, lambda x: x[0] > 0, effect) for effect in (0.2, 0.6))
    assert (small.difference.lower > 0, small.better, large.better) == (True, None, True)
    assert large.confounding.undoes == large.difference.lower
    assert "would undo this difference" in " ".join(str(large).split())
    assert "could not be made" in large.to_html()
    assert "passed" not in large.to_html()


def test_the_terminal_gives_the_answer_and_keeps_the_curve_for_the_report():
    rng = np.random.default_rng(0)
    action = rng.choice(["new", "old"], 20_000)
    log = bs.Log(action=action, reward=rng.random(20_000) < np.where(action == "new", 0.5, 0.4), propensity=0.5)
    found = bs.evaluate(log, "new", baseline="old")
    verdict, figures, shift = found.document().verdict
    assert verdict == "always:new is better than always:old."
    assert f"{found.value:.1%} against" in figures
    assert "--across" in shift
    assert "orst" not in str(found)
    assert "Worst difference" in found.to_html()
    assert len(found.to_dict()["difference"]) == 5
    assert "Worst difference" in str(bs.evaluate(log, "new", baseline="old", delta=0.01))


def test_four_thresholds_away_from_their_medians_are_found():
    found = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(2_000, 8))
        action = rng.random(2_000) < 0.2 + 0.6 * ((x[:, :4] > [0.5, -0.5, 0.5, -0.5]).sum(axis=1) % 2)
        sharp = sharp_interactions(x, (action - action.mean())[:, None], np.arange(8), thorough=True)
        found.append({0, 1, 2, 3} in map(set, sharp))
    assert all(found)


def test_a_cap_that_only_the_baseline_needs_is_not_put_on_the_policys_worst_case():
    rng = np.random.default_rng(0)
    action = rng.choice(["steady", "risky"], 3_000)
    reward = np.where(action == "steady", 5.0 + rng.integers(2, size=3_000), rng.lognormal(size=3_000))
    found = bs.evaluate(bs.Log(action=action, reward=reward, propensity=0.5), "steady", baseline="risky", delta=0.1)
    assert found.capped is not None
    assert found[0].width is not None
    assert "With each outcome" not in " ".join(found.document().verdict)
