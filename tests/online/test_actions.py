"""The table of actions, winners, guardrails, and the agents that serve them."""

import numpy as np
import pytest

import banditsim as bs
from banditsim import worlds
from banditsim.online.simulation.replicate import run_replications

watch = bs.monitors
RISING = worlds.Trend(worlds.Rates([0.1] * 3), 3.0, over=6000)


def runs(world, agent, count=100, **options):
    return run_replications(world, agent, range(count), truth=False, **options)


@pytest.mark.parametrize(("monitors", "power"), [([], -1), ([watch.Winner(horizon=10**6)], -0.5)])
def test_a_difference_is_the_weighted_mean_of_doubly_robust_scores(monitors, power):
    run = bs.simulate(worlds.Rates([1.0, 1.2, 0.9], noise=1.0), "ts", steps=1500, monitors=monitors)
    log, rows = run.log, np.arange(1500)
    seen = np.append(np.nan, log.reward[:-1])
    means = np.nan_to_num(
        np.clip(log.predictions, np.fmin.accumulate(seen)[:, None], np.fmax.accumulate(seen)[:, None])
    )
    means[0] = log.reward[0]
    scores = means.copy()
    scores[rows, log.action_index] += (log.reward - means[rows, log.action_index]) / log.propensity
    for arm in run.arms:
        weights = (1 / log.probabilities[:, arm.action] + 1 / log.probabilities[:, arm.versus]) ** power
        assert arm.difference.value == pytest.approx(
            np.average(scores[:, arm.action] - scores[:, arm.versus], weights=weights)
        )
        assert arm.count == np.sum(log.action_index == arm.action)


def test_an_even_split_has_the_textbook_errors():
    run = bs.simulate(worlds.Rates([0.1, 0.14]), "ab", steps=20_000)
    rewards = [run.log.reward[run.log.action_index == action] for action in (0, 1)]
    errors = [each.std() / np.sqrt(len(each)) for each in rewards]
    assert [arm.value for arm in run.arms] == pytest.approx([each.mean() for each in rewards], abs=0.001)
    assert run.arms[1].difference.se == pytest.approx(np.hypot(*errors), rel=0.03)
    assert (run.winner, run.to_dict()["winner"], run.personalising) == (1, 1, None)


@pytest.mark.parametrize("agent", ["ucb", "ts", "eg", "ab", "toptwo"])
def test_a_trend_makes_no_winner_and_each_value_covers_its_average(agent):
    table = runs(RISING, agent, steps=6000, monitors=[watch.Winner()], arms=True)
    going = table["stopped"] == ""
    assert going.mean() >= 0.95
    assert np.mean((table["arm_lower"][going] < 0.2) & (table["arm_upper"][going] > 0.2)) >= 0.95


def test_values_are_of_the_whole_population_though_a_contextual_agent_splits_it():
    table = runs(worlds.Cosine(), "ucb", steps=4000, arms=True)
    assert np.mean((table["arm_lower"] < [2, 1]) & (table["arm_upper"] > [2, 1])) >= 0.95
    assert table["arm"].mean(axis=0) == pytest.approx([2, 1], abs=0.05)
    assert not (table["difference_lower"][:, 1] > 0).any()
    assert np.mean((table["personalising_lower"] > 0) & (table["personalising_upper"] > 1.27)) >= 0.95


def test_top_two_names_the_best_with_fewer_users_and_less_loss():
    world = worlds.Rates([0.1] * 5 + [0.13, 0.16, 0.22])
    split, top = (runs(world, agent, 40, steps=20_000, monitors=[watch.Winner()]) for agent in ("ab", "toptwo"))
    assert np.mean(np.append(split["winner"], top["winner"]) == 7) >= 0.95
    assert np.mean(top["steps"]) < 0.55 * np.mean(split["steps"])
    assert np.mean(top["regret"]) < 0.35 * np.mean(split["regret"])


def test_a_margin_ends_a_tie_and_a_control_changes_the_verdict():
    tie, within = worlds.Rates({"old": 0.2, "new": 0.2}), watch.Winner(margin=0.03)
    assert bs.simulate(tie, "ab", steps=50_000, monitors=[within]).stopped == "winner"
    against = [watch.Winner(margin=0.03, control="old")]
    run = bs.simulate(tie, "ab", steps=50_000, monitors=against)
    assert (run.stopped, run.winner) == ("no_winner", None)
    assert "Stop and keep old: nothing beats it by 3 points or more" in str(run)
    assert bs.simulate(worlds.Rates({"old": 0.2, "new": 0.3}), "ab", steps=50_000, monitors=against).winner == "new"


def test_a_few_purchases_do_not_show_that_nothing_can_win():
    world = worlds.Rates([1, 1.6], noise=worlds.LogNormal(1.5, basket=50))
    table = runs(world, "ab", steps=15_000, monitors=[watch.Winner(margin=0.5, control=0)])
    assert np.mean(table["stopped"] == "no_winner") <= 0.05


def test_an_action_that_is_no_longer_offered_does_not_win():
    rng = np.random.default_rng(0)
    available = np.arange(9000)[:, None] < [9000, 9000, 3000]
    action = rng.integers(available.sum(axis=1))
    log = bs.Log(
        action=action, reward=action + rng.normal(size=9000), propensity=1 / available.sum(axis=1), available=available
    )
    status = bs.monitor_log(log)
    assert (status.winner, status.policy.retired, status.arms[2].retired) == (1, (2,), True)


def test_a_guardrail_without_its_metric_says_so():
    experiment = bs.Experiment(monitors=[watch.Guardrail("returned", above=0.1)])
    for step in range(100):
        experiment.observe(experiment.decide().id, step % 2, metrics={"retruned": 1})
    assert "No reward has come with the metric 'returned'" in experiment.warnings[0]


def test_actions_are_compared_where_both_were_on_offer():
    keen = worlds.Function(
        context=lambda rng, n: 1.0 * (rng.random((n, 1)) < 0.5),
        mean=lambda x: 0.2 + 0.6 * x[:, [0, 0]],
        noise="bernoulli",
    )
    world = worlds.Restricted(keen, lambda x: np.column_stack([x[:, 0] == 0, np.ones(len(x), bool)]))
    run = bs.simulate(world, "ab", steps=8000)
    assert run.arms[0].difference.covers(0)
    assert [arm.interval.covers(value) for arm, value in zip(run.arms, (0.2, 0.5), strict=True)] == [True, True]


def test_an_action_that_was_never_tried_has_no_bounds():
    arm = bs.simulate(worlds.Clicks([0.2, 0.3, 0.4]), bs.FixedSplit([1, 1, 0]), steps=2000).arms[2]
    assert (arm.count, arm.lower, arm.difference.lower) == (0, None, None)


def test_past_the_limit_values_remain_and_a_winner_is_refused():
    world = worlds.Rates(np.linspace(0, 5, 70).tolist(), noise=0.1)
    arms = bs.simulate(world, "ab", steps=30_000).arms
    assert arms[0].difference.covers(-5)
    with pytest.raises(bs.LimitError, match="Winner"):
        bs.simulate(world, monitors=[watch.Winner()])


def test_costs_name_the_cheapest_action():
    log = worlds.Rates([1.0, 2.0], noise=1.0).log(2000)
    status = bs.monitor_log(bs.Log(action=log.action, cost=log.reward, propensity=0.5), monitors=[watch.Winner()])
    assert (status.stopped, status.winner) == ("winner", 0)
    assert status.arms[0].interval.covers(1) and status.arms[0].difference.covers(-1)


@pytest.mark.parametrize(("rates", "least", "most"), [([0.1, 0.1], 0, 0.05), ([0.02, 0.16], 0.95, 1)])
def test_a_guardrail_finds_the_action_that_breaks_it(rates, least, most):
    world = worlds.WithMetric(worlds.Rates([0.3, 0.3]), "returned", mean=rates, noise="bernoulli")
    guard = {"steps": 5000, "monitors": [watch.Guardrail("returned", above=0.1)]}
    assert least <= np.mean(runs(world, "ab", **guard)["stopped"] == "guardrail") <= most
    if least:
        run = bs.simulate(world, "ab", **guard)
        assert (run.verdict.action, run.verdict.metric) == (1, "returned")
        assert run.to_dict()["guardrails"]["returned"]["by_action"][1]["lower"] == run.verdict.bound > 0.1
        assert bs.monitor_log(run.log, monitors=guard["monitors"]).verdict == run.verdict


def test_a_fixed_split_has_exactly_its_shares_whatever_watches_it():
    run = bs.simulate(
        worlds.Rates({"a": 0.1, "b": 0.1}), bs.FixedSplit({"b": 3, "a": 1}), monitors=[watch.Baseline("a")]
    )
    assert (run.log.probabilities == [0.25, 0.75]).all()
    with pytest.raises(bs.InputError, match="3 shares, and there are 2 actions"):
        bs.simulate(worlds.Cosine(), bs.FixedSplit([1, 1, 1]))


def test_an_action_that_is_no_longer_offered_is_no_winner_until_it_returns():
    rng = np.random.default_rng(0)
    rates = {"gone": 0.8, "second": 0.5, "third": 0.2}
    experiment = bs.Experiment(bs.FixedSplit(), list(rates), seed=0)

    def serve(steps, available):
        for _ in range(steps):
            decision = experiment.decide(available=available)
            experiment.observe(decision.id, float(rng.random() < rates[decision.action]))

    serve(1500, None)
    assert experiment.winner == "gone"
    serve(3000, ["second", "third"])
    assert experiment.winner == "second"
    assert [arm.retired for arm in experiment.arms] == [True, False, False]
    serve(300, None)
    assert experiment.winner == "gone"
