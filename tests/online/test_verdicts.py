"""Ordinary experiments that invite a confident wrong verdict."""

import json
import math
import os

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from scipy.stats import binom

import banditsim as bs
from banditsim import worlds
from banditsim.online.monitors import Baseline, Guardrail, Winner
from banditsim.online.simulation.replicate import run_replications

RUNS = int(os.environ.get("BANDITSIM_RUNS", "1"))  # multiplies every count of runs, for a closer look


def is_rare(mistakes, rate=0.05):
    """No more than chance explains at that rate."""
    return binom.sf(np.sum(mistakes) - 1, len(mistakes), rate) > 0.01


def stops(world, agent, runs, **options):
    return run_replications(world, agent, range(runs * RUNS), figures=(), truth=False, **options)


def prices(cheap, dear):
    """$5 and $100, each bought by its share of users."""
    price = np.array([5.0, 100.0])
    noise = worlds.Quantile(lambda means, u: price * (u > 1 - means / price), bounds=(0, 100))
    return worlds.Rates(price * [cheap, dear], noise=noise)


@pytest.mark.parametrize("sequence", ["finite", "asymptotic"])
@pytest.mark.parametrize("horizon", [None, 4_000])
def test_a_rarely_bought_price_is_not_beaten_before_its_buyers_have_come(sequence, horizon):
    options = {"steps": 4_000, "sequence": sequence}
    for monitor in (Winner(horizon=horizon), Baseline(1, horizon=horizon)):
        assert is_rare(
            np.isin(
                stops(prices(0.2, 0.01), "ab", 60, monitors=[monitor], **options)["stopped"], ["winner", "baseline"]
            )
        )
    assert is_rare(stops(prices(0.2, 0.015), "ab", 60, monitors=[Winner(horizon=horizon)], **options)["winner"] == 0)


@pytest.mark.parametrize("agent", ["ab", "ts"])
@pytest.mark.parametrize("horizon", [None, 4_000])
def test_a_longer_tail_with_the_same_mean_makes_no_winner(agent, horizon):
    sigma = np.array([0.3, 1.5])
    world = worlds.Rates(
        [1.0, 1.0], noise=worlds.Quantile(lambda means, u: means * np.exp(sigma * ndtri(u) - sigma**2 / 2))
    )
    assert is_rare(stops(world, agent, 100, steps=4_000, monitors=[Winner(horizon=horizon)])["stopped"] == "winner")


def _visits(seed, users, visits, rates, group):
    """Users arrive in groups, and the action that each is given sets how often they come."""
    rng = np.random.default_rng(seed)
    experiment = bs.Experiment("ab", ["old", "new"], sticky=True, monitors=[Winner()], seed=seed)
    for first in range(0, users, group):
        present = np.arange(first, first + group)
        for visit in range(1, max(visits) + 1):
            made = experiment.decide_batch(len(present), units=present)
            is_new = made.action == "new"
            experiment.observe_batch(made.id, 1.0 * (rng.random(len(present)) < np.where(is_new, rates[1], rates[0])))
            present = present[np.where(is_new, visits[1], visits[0]) > visit]
    return experiment


def test_sticky_actions_are_compared_by_what_a_user_brings_in_all():
    runs = [_visits(seed, 40_000, (3, 4), (0.105, 0.09), 200) for seed in range(3 * RUNS)]
    assert all(run.winner == "new" for run in runs)
    old, new = runs[0].arms
    assert old.interval.covers(0.315) and new.interval.covers(0.36) and new.lift.covers(0.36 / 0.315 - 1)
    assert old.per_visit.covers(0.105) and new.per_visit.covers(0.09)


def test_more_visits_of_less_worth_make_no_winner():
    assert is_rare([_visits(seed, 3_000, (3, 4), (0.12, 0.09), 50).stopped == "winner" for seed in range(20 * RUNS)])


def test_a_starved_action_with_few_sticky_users_makes_no_winner():
    world = worlds.Returning(worlds.Rates([0.11, 0.11]), users=25, visits=4)
    assert is_rare(stops(world, "eg", 100, sticky=True, monitors=[Winner(horizon=6_000)])["stopped"] == "winner", 0.03)


def _losing_zeros(seed, share, **options):
    rng = np.random.default_rng(seed)
    experiment = bs.Experiment("ab", ["a", "b"], window=200, monitors=[Winner()], seed=seed, **options)
    for _ in range(400):
        made = experiment.decide_batch(100)
        rewards = 1.0 * (rng.random(100) < 0.2)
        arrives = ~((made.action == "b") & (rewards == 0) & (rng.random(100) < share))
        experiment.observe_batch(made.id[arrives], rewards[arrives])
    return experiment


def test_answers_that_one_action_loses_give_no_verdict():
    for seed in range(4 * RUNS):
        experiment = _losing_zeros(seed, 0.1)
        assert (experiment.stopped, experiment.winner) == (None, None)
        assert [check.name for check in experiment.failed_checks] == ["answers"]
    assert bs.monitor_log(experiment.log, monitors=[Winner()]).stopped is None


def test_a_stale_warm_start_causes_no_futility():
    earlier = worlds.Clicks([0.10, 0.05]).log(10_000)
    assert is_rare(
        stops(worlds.Clicks([0.10, 0.15]), "ucb", 40, steps=6_000, warm_start=earlier, stop_below=0.13)["stopped"]
        == "futility"
    )


def test_a_warm_start_with_the_wrong_labels_is_unlearnt_before_futility_is_judged(public_data):
    world = worlds.Classification.read(public_data / "openml" / "1462" / "dataset.arff")
    options = {"steps": 3_000, "warm_start": worlds.Rotated(world).log(800)}
    assert np.min(run_replications(world, "ucb", range(3), **options)["true_policy"]) > 0.9
    assert is_rare(stops(world, "ucb", 20, stop_below=0.9, **options)["stopped"] == "futility")


def test_sticky_figures_do_not_depend_on_readings_made_before_the_first_reward():
    def run(log):
        experiment = bs.Experiment("ab", sticky=True, seed=0, log=log)
        for step in range(60):
            made = experiment.decide(unit=step % 25)
            experiment.discard(made.id) if step < 10 else experiment.observe(made.id, 5.0 + step % 3)
            arms = experiment.arms if not log or step == 59 else None
        return arms

    assert run(log=True) == run(log=False)


def test_a_policy_that_is_still_improving_is_not_futile(public_data):
    world = worlds.Classification.read(public_data / "openml" / "1462" / "dataset.arff")
    reached = run_replications(world, "eg", range(20 * RUNS), steps=16_000)["true_policy"]
    threshold = np.quantile(reached, 0.1) - 1e-6
    assert is_rare(
        (stops(world, "eg", 20, steps=16_000, stop_below=threshold)["stopped"] == "futility") & (reached > threshold)
    )


def test_a_guardrail_blames_no_action_for_the_segment_that_it_is_given():
    def by_segment(values):
        return lambda rows: np.where(rows[:, :1] > 0, *values)

    world = worlds.Function(
        context=lambda rng, n: rng.integers(2, size=n), mean=by_segment([[0.3, 0.1], [0.1, 0.3]]), noise="bernoulli"
    )
    world = worlds.WithMetric(world, "complaint", mean=by_segment([[0.1, 0.1], [0.02, 0.02]]))
    guardrail = Guardrail("complaint", above=0.08)
    assert is_rare(stops(world, "ucb", 30, steps=10_000, monitors=[guardrail])["stopped"] == "guardrail")
    found = bs.simulate(world, steps=10_000, monitors=[guardrail]).guardrails["complaint"]
    assert all(interval.covers(0.06) for interval in found["by_action"].values())


def _feed(experiment, rng, rows, rates, returns=(0.0, 0.0)):
    for _ in range(rows // 50):
        made = experiment.decide_batch(50)
        place = (made.action == "new").astype(int)
        rewards, returned = (1.0 * (rng.random(50) < np.take(each, place)) for each in (rates, returns))
        experiment.observe_batch(made.id, rewards, {"returned": returned})


def test_a_guardrail_takes_over_from_a_winner():
    rng = np.random.default_rng(0)
    experiment = bs.Experiment("ab", ["old", "new"], monitors=[Winner(), Guardrail("returned", above=0.1)], seed=0)
    _feed(experiment, rng, 300, (0.1, 0.5), (0.05, 0.13))
    assert (experiment.stopped, experiment.winner) == ("winner", "new")
    _feed(experiment, rng, 10_000, (0.1, 0.5), (0.05, 0.13))
    assert (experiment.stopped, experiment.verdict.action, experiment.winner) == ("guardrail", "new", None)


def test_later_rows_can_contradict_a_winner():
    rng = np.random.default_rng(0)
    experiment = bs.Experiment("ab", ["old", "new"], monitors=[Winner()], seed=0)
    _feed(experiment, rng, 300, (0.1, 0.5))
    assert (experiment.winner, experiment.contradicted) == ("new", False)
    _feed(experiment, rng, 5_000, (0.3, 0.1))
    assert (experiment.winner, experiment.contradicted) == (None, True)
    assert "contradict" in str(experiment)


def test_rows_past_the_horizon_can_contradict_a_winner():
    rng = np.random.default_rng(0)
    experiment = bs.Experiment("ab", ["old", "new"], monitors=[Winner(horizon=600)], seed=0)
    _feed(experiment, rng, 2_000, (0.1, 0.5))
    assert (experiment.winner, experiment.contradicted) == ("new", False)
    _feed(experiment, rng, 8_000, (0.3, 0.1))
    assert (experiment.winner, experiment.contradicted) == (None, True)
    experiment.add_action("newer")
    assert experiment.contradicted


def test_a_sticky_difference_covers_the_visits_that_are_still_to_come():
    def run(seed):
        rng = np.random.default_rng(seed)
        experiment = bs.Experiment("ab", ["now", "later"], sticky=True, seed=seed)
        for first in range(0, 6_000, 100):
            arriving = np.arange(first, first + 100)
            users = np.append(arriving, arriving[arriving >= 700] - 700)  # each comes back after 700 others
            made = experiment.decide_batch(len(users), units=users)
            pays = (made.action == "now") == (users >= first)
            experiment.observe_batch(made.id, 1.0 * (pays & (rng.random(len(users)) < 0.3)))
        lead = experiment.arms[0].difference
        return lead.value > 0, lead.covers(0.0)

    leads, covers = np.mean([run(seed) for seed in range(20 * RUNS)], axis=0)
    assert leads > 0.8 and covers >= 0.9


@pytest.mark.parametrize(("options", "population"), [({}, "traffic"), ({"sticky": True}, "units")])
def test_figures_say_whom_they_are_about(options, population):
    run = bs.simulate(worlds.Returning(worlds.Linear(), users=200), steps=1_000, **options)
    assert run.population == run.to_dict()["population"] == population


def test_sticky_users_tastes_are_no_gain_from_personalising():
    def run(seed):
        rng = np.random.default_rng(seed)
        features, tastes = rng.normal(size=(200, 3)), rng.normal(size=(200, 2))
        experiment = bs.Experiment(bs.UCB(), sticky=True, seed=seed)
        for _ in range(80):
            users = rng.integers(200, size=50)
            made = experiment.decide_batch(features[users], units=users)
            experiment.observe_batch(made.id, tastes[users, made.action.astype(int)] + rng.normal(size=50))
        return (experiment.personalising.lower or 0) > 0

    assert is_rare([run(seed) for seed in range(15 * RUNS)])


def _slow_buyers(folder):
    rng, waiting = np.random.default_rng(0), []
    options = {"window": 100, "default_reward": 0, "monitors": [Winner()], "seed": 0}
    with bs.Experiment("ab", ["fast", "slow"], log=folder, **options) as experiment:
        for step in range(4_000):
            made = experiment.decide()
            if rng.random() < (0.2 if made.action == "fast" else 0.4):
                waiting.append((step + (0 if made.action == "fast" else rng.exponential(400)), made.id))
            for due, id in waiting:
                if due <= step:
                    experiment.observe(id, 1.0)
            waiting = [each for each in waiting if each[0] > step]
    return experiment


def test_late_rewards_hold_back_the_verdict_at_every_door(tmp_path, cli):
    experiment = _slow_buyers(tmp_path / "log")
    assert experiment.late > 100 and experiment.arms[0].difference.lower > 0
    monitored = cli("monitor", tmp_path / "log", "--stop-winner", "--json").json
    assert (experiment.stopped, experiment.winner) == (monitored["stopped"], monitored["winner"]) == (None, None)


def _two_thirds_discarded():
    rng = np.random.default_rng(0)
    experiment = bs.Experiment("ab", window=10, seed=0)
    for _ in range(3_000):
        made, reward = experiment.decide(), 1.0 * (rng.random() < 0.2)
        if reward or rng.random() < 0.25:
            experiment.observe(made.id, reward)
    return experiment.log


def test_absent_steps_are_named_and_hold_back_a_verdict_that_they_could_undo():
    frame = _two_thirds_discarded().to_frame().dropna(subset="reward")
    monitored = bs.monitor_log(frame, stop_above=0.3)
    assert monitored.stopped is None and any("missing" in sentence for sentence in monitored.warnings)
    assert bs.monitor_log(frame, stop_above=0.05).stopped == "success"


def _left_join(path, share_of_b, fill):
    rng = np.random.default_rng(1)
    action = np.where(rng.random(20_000) < share_of_b, "b", "a")
    bought = rng.random(20_000) < np.where(action == "b", 0.15, 0.1)
    pd.DataFrame({"variant": action, "amount": np.where(bought, 1.0, fill)}).to_csv(path, index=False)
    return path, "--action", "variant", "--reward", "amount", "--propensity", 0.5, "--stop-winner", "--json"


@pytest.mark.parametrize(("share_of_b", "winner"), [(0.5, "b"), (0.4, None)])
def test_empty_cells_with_a_default_are_as_cells_filled_with_it(tmp_path, cli, share_of_b, winner):
    empty = cli("monitor", *_left_join(tmp_path / "empty.csv", share_of_b, math.nan), "--default-reward", 0)
    filled = cli("monitor", *_left_join(tmp_path / "filled.csv", share_of_b, 0.0))
    assert empty.code == filled.code
    empty, filled = (json.loads(each.out) for each in (empty, filled))
    assert empty["winner"] == filled["winner"] == winner
    assert empty["arms"] == filled["arms"] and bool(empty["failed_checks"]) == (winner is None)


def test_a_copied_part_of_a_log_counts_once():
    run = bs.simulate(worlds.Clicks([0.1, 0.1]), "ab", steps=2_000)
    frame = run.log.to_frame()
    monitored = bs.monitor_log(pd.concat([frame, frame[500:]]), monitors=[Winner()])
    assert (monitored.steps, monitored.failed_checks) == (2_000, [])
    assert monitored.arms[0].se == pytest.approx(run.arms[0].se, rel=0.05)


@pytest.mark.parametrize("propensity", [0.5, "estimate"])
def test_a_split_that_moves_with_the_base_rate_gives_no_verdict(propensity):
    for seed in range(3 * RUNS):
        rng, is_later = np.random.default_rng(seed), np.arange(20_000) >= 10_000
        action = np.where(rng.random(20_000) < np.where(is_later, 0.8, 0.2), "b", "a")
        reward = 1.0 * (rng.random(20_000) < np.where(is_later, 0.2, 0.1))
        frame = pd.DataFrame({"at": np.arange(20_000.0), "action": action, "reward": reward})
        monitored = bs.monitor_log(bs.read_log(frame, propensity=propensity, time="at"), monitors=[Winner()])
        assert (monitored.stopped, monitored.winner, len(monitored.failed_checks)) == (None, None, 1)


@pytest.mark.parametrize("sequence", ["finite", "asymptotic"])
def test_bounds_never_cross_when_rewards_jump(sequence):
    world = worlds.Drift(worlds.Clicks([0, 0]), worlds.Clicks([1, 1]), at=1_000)
    trace = bs.simulate(world, steps=3_000, sequence=sequence).trace
    assert not (trace["sequence_lower"] > trace["sequence_upper"]).any() and trace["sequence_lower"].notna().any()
