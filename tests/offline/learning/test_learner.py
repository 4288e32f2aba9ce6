import itertools
import json

import numpy as np
import pytest

import banditsim as bs
from banditsim.errors import InputError
from banditsim.outputs import strict_json
from banditsim.stats.crossfit import Folds
from banditsim.stats.divergences import KL

BARE = {"validate": False, "guards": False}


def trial(mean, *, rows=1000, noise=0.5, features=3, seed=0, **more):
    """A uniform log. `mean` gives each action's mean reward from uniform features."""
    rng = np.random.default_rng(seed)
    x = rng.random((rows, features))
    means = np.column_stack(np.broadcast_arrays(x[:, 0], *mean(x))[1:])
    draws = rng.random(means.shape) < means if noise is None else means + noise * rng.normal(size=means.shape)
    action = rng.integers(means.shape[1], size=rows)
    rewards = draws[np.arange(rows), action] * 1.0
    return bs.Log(context=x, action=action, reward=rewards, propensity="uniform", full_rewards=draws * 1.0, **more)


def two_halves(x):
    return x[:, 0] < 0.5, x[:, 0] >= 0.5


GRID = np.random.default_rng(99).random((2000, 3))


def agreement(learned, wanted):
    return (learned.tree.predict(GRID) == wanted).mean()


@pytest.fixture(scope="module")
def regions():
    world = bs.worlds.Regions()
    log = world.log(3000, seed=0)
    return world, log, bs.learn_tree(log, delta=0.1)


def test_the_tree_for_regions_beats_the_papers(regions):
    world, log, learned = regions
    truth = world.true_value(learned.tree, 0.1)
    assert truth > 0.085
    assert learned.held_out.covers(truth)
    assert learned.held_out.lower > learned.single_action.upper > learned.logging_policy.upper
    assert learned.in_sample == pytest.approx(bs.evaluate(log, learned.tree.predict(log.context), delta=0.1).value)
    assert learned.logging_policy.value == pytest.approx(KL.solve(log.reward, None, 0.1).value)


def test_leaves_account_for_every_row_and_for_the_gain(regions):
    _, log, learned = regions
    frame = learned.to_frame()
    chosen = learned.tree.predict(log.context)
    assert dict(frame.groupby("action").rows.sum()) == dict(zip(*np.unique(chosen, return_counts=True), strict=True))
    assert frame.matched_rows.sum() == (chosen == log.action).sum()
    true_gain = (log.full_rewards[np.arange(3000), chosen] - log.full_rewards[:, learned.best_action]).mean()
    assert frame.gain @ frame.rows / 3000 == pytest.approx(true_gain, abs=0.03)


def test_the_result_prints_and_serialises(regions):
    learned = regions[2]
    assert "It beats always choosing 0" in str(learned)
    assert "Context: x0, x1" in " ".join(str(learned).split())
    assert json.loads(strict_json(learned.to_dict()))["held_out"] == learned.held_out.to_dict()


@pytest.mark.parametrize("estimator", ["stable", "full"])
@pytest.mark.parametrize("delta", [0, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_the_turns_reach_the_best_stump_by_brute_force(estimator, delta, seed):
    log = trial(lambda x: (x[:, 0], 0.4), rows=60, noise=np.array([0.6, 0.2]), features=1, seed=seed)
    x = log.context.values[:, 0]
    rows = np.arange(60)
    values = []
    for threshold, left, right in itertools.product(x, (0, 1), (0, 1)):
        chosen = np.where(x <= threshold, left, right)
        sample = (log.full_rewards[rows, chosen], None) if estimator == "full" else (log.reward, chosen == log.action)
        values.append(KL.solve(*sample, delta).value)
    learned = bs.learn_tree(log, delta=delta, depth=1, estimator=estimator, **BARE)
    assert learned.in_sample == pytest.approx(np.nanmax(values), abs=1e-6)


def test_plain_weights_at_radius_zero_are_inverse_propensity_scores(regions):
    log = regions[1]
    scores = np.eye(4)[log.action_index] * (log.reward / log.propensity)[:, None]
    learned = bs.learn_tree(log, delta=0, estimator="plain", search="greedy", **BARE)
    assert learned.tree.root == bs.search_tree(log.context, scores, search="greedy").root
    assert learned.held_out == bs.Interval()
    assert "validation was off" in str(learned)


def test_algorithm_two_wins_by_matching_few_rows():
    log = trial(lambda x: (0, 0), rows=300, features=10)
    learned = bs.learn_tree(log, delta=0.1, estimator="plain", **BARE)
    assert ((learned.tree.predict(log.context) == log.action) / log.propensity).mean() < 0.9
    assert learned.in_sample > bs.learn_tree(log, delta=0.1, estimator="stable", **BARE).in_sample


@pytest.mark.parametrize("safe", [0.8, 0.68])
def test_the_robust_rule_takes_the_safe_action(safe):
    log = trial(lambda x: (1.0, safe), rows=3000, noise=np.array([1.0, 0.1]))
    assert agreement(bs.learn_tree(log, delta=0), 0) > 0.9
    robust = bs.learn_tree(log, delta=0.1)
    assert agreement(robust, 1) == 1
    assert robust.held_out.value == pytest.approx(safe - 0.1 * 0.2**0.5, abs=0.01)


def test_safe_actions_are_found_where_each_is_safe_only_in_its_own_region():
    def mean(x):
        return 1.0, np.where(x[:, 0] < 0.5, 0.68, -1), np.where(x[:, 0] < 0.5, -1, 0.68)

    learned = bs.learn_tree(trial(mean, rows=3000, noise=np.array([1, 0.1, 0.1])), delta=0.1, depth=1, validate=False)
    assert agreement(learned, np.where(GRID[:, 0] < 0.5, 1, 2)) > 0.97


def minority(x):
    """One split can serve either the worse-off fifth or everyone else."""
    small = x[:, 0] < 0.2
    effect = np.where(small, 0.5 * np.sign(x[:, 1] - 0.5), 0.2 * np.sign(x[:, 2] - 0.5))
    return np.where(small, 0, 1.5) - effect, np.where(small, 0, 1.5) + effect


def test_robust_and_targeted_trees_beat_the_plain_one_on_a_shifted_population():
    log = trial(minority, rows=3000)
    new = GRID.copy()
    new[:700, 0] *= 0.2

    def value(learned):
        return np.choose(learned.tree.predict(new), minority(new)).mean()

    plain = bs.learn_tree(log, delta=0, depth=1)
    targeted = bs.learn_tree(log, depth=1, population=new)
    assert value(bs.learn_tree(log, delta=0.15, depth=1, shift="covariate")) > value(plain) + 0.08
    assert value(targeted) > value(plain) + 0.08
    assert targeted.held_out.value == pytest.approx(value(targeted), abs=0.06)
    assert targeted.logging_policy.value == pytest.approx(np.mean(minority(new)), abs=0.06)
    assert (targeted.delta, targeted.distance.value) == (0, pytest.approx(0.19, abs=0.07))
    assert bs.learn_tree(log, depth=1, population=new, delta=0.05).held_out.upper < targeted.held_out.lower


def test_on_noise_the_interval_covers_and_the_rule_is_mostly_one_action():
    logs = (trial(lambda x: (0, 0), rows=400, noise=1.0, features=20, seed=seed) for seed in range(20))
    found = [bs.learn_tree(log, delta=0, estimator="stable") for log in logs]
    assert sum(learned.held_out.covers(0) for learned in found) >= 18
    assert sum(learned.fell_back for learned in found) >= 16
    assert "No tree does clearly better" in str(next(learned for learned in found if learned.fell_back))


def test_held_out_choices_do_not_depend_on_their_own_rewards():
    log = trial(two_halves, rows=300, noise=1.0)
    own = Folds.split(300).of_row == 0
    other = log.take(slice(None))
    other.reward = np.where(own, -log.reward, log.reward)
    first, second = (bs.learn_tree(each, estimator="stable")._held[True, 2].folds for each in (log, other))
    assert (first[own] == second[own]).all()
    assert (first[~own] != second[~own]).any()


def test_an_adaptive_log_is_judged_forward_in_time():
    log = trial(two_halves, adaptive=True)
    log.reward[250:] += 3
    learned = bs.learn_tree(log, delta=0.1, depth=1)
    assert learned.held_out_rows == pytest.approx(750, abs=1)
    assert learned.held_out.value == pytest.approx(4 - 0.5 * 0.2**0.5, abs=0.1)


def test_a_single_action_that_the_log_hardly_tried_is_no_fallback():
    rng = np.random.default_rng(0)
    x = rng.random((600, 3))
    best = (x[:, 0] >= 0.5).astype(int)
    explored = np.arange(600) % 100 == 0
    reward = np.where(explored, 0.0, 1.0) + rng.normal(size=600)
    log = bs.Log(context=x, action=best ^ explored, reward=reward, propensity=np.where(explored, 0.01, 0.99))
    learned = bs.learn_tree(log, delta=0, depth=1)
    assert learned.gain.lower < 0
    assert agreement(learned, GRID[:, 0] >= 0.5) > 0.9


def test_a_lucky_heavy_row_earns_no_leaf():
    log = trial(lambda x: (*two_halves(x), -1), rows=1500)
    lucky = np.flatnonzero(log.action_index == 2)[0]
    log.reward[lucky] = 30
    log.propensity[lucky] = 0.002
    assert 2 in bs.learn_tree(log, delta=0, **BARE).tree.predict(log.context)
    assert 2 not in bs.learn_tree(log, delta=0, validate=False).tree.predict(log.context)


@pytest.mark.parametrize("known", [True, False])
def test_an_action_is_not_chosen_where_it_was_never_tried(known):
    rng = np.random.default_rng(0)
    x = rng.random((1500, 3))
    poor = x[:, 0] < 0.4
    table = np.where(poor[:, None], [1.0, 0.0], [0.5, 0.5])
    action = (rng.random(1500) < table[:, 1]).astype(int)
    reward = np.where(poor, -2, action) + rng.normal(size=1500) / 4
    more = {"probabilities": table} if known else {}
    log = bs.Log(context=x, action=action, reward=reward, propensity=table[np.arange(1500), action], **more)
    assert agreement(bs.learn_tree(log, delta=0.1), GRID[:, 0] >= 0.4) > 0.97


def test_action_costs_move_the_threshold():
    log = trial(lambda x: (0, x[:, 0]), noise=0.05)
    learned = bs.learn_tree(log, delta=0, depth=1, action_costs={"1": 0.7})
    assert agreement(learned, GRID[:, 0] > 0.7) > 0.96
    assert learned.held_out.value == pytest.approx(0.045, abs=0.012)


def test_cross_validation_chooses_the_depth():
    learned = bs.learn_tree(trial(two_halves, rows=600), delta=0, depth="auto")
    assert learned.tree.depth == 1
    assert list(learned.by_depth) == [0, 1, 2, 3]


def test_a_radius_too_large_for_clicks_still_finds_the_tree_and_warns():
    log = trial(lambda x: 0.01 + 0.12 * np.array(two_halves(x)), rows=3000, noise=None)
    learned = bs.learn_tree(log, delta=0.5)
    assert agreement(learned, GRID[:, 0] >= 0.5) > 0.9
    assert learned.held_out.value == 0
    assert any("so large" in warning for warning in learned.warnings)
    assert bs.learn_tree(log, validate=False).delta < 0.02


@pytest.mark.parametrize("shift", ["joint", "covariate"])
def test_units_threads_and_level_do_not_change_the_tree(shift):
    log = trial(two_halves, rows=400)
    dollars = log.take(slice(None))
    dollars.reward = 1e6 + 1000 * log.reward
    first = bs.learn_tree(log, delta=0.1, shift=shift, jobs=1)
    second = bs.learn_tree(dollars, delta=0.1, shift=shift, jobs=3, level=0.5)
    assert first.tree.root == second.tree.root
    assert second.held_out.value == pytest.approx(1e6 + 1000 * first.held_out.value, abs=1)


@pytest.mark.parametrize("rows", [2, 3, 7])
@pytest.mark.parametrize("options", [{}, {"delta": 0}, {"shift": "covariate"}])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_tiny_and_constant_logs_give_a_report(rows, options, noise):
    rng = np.random.default_rng(rows)
    log = bs.Log(context=rng.random(rows), action=np.arange(rows) % 2, reward=noise * rng.random(rows), propensity=0.5)
    learned = bs.learn_tree(log, **options)
    assert json.loads(strict_json(learned.to_dict()))["rows"] == rows
    assert "choose" in str(learned)


def test_a_spent_time_budget_is_reported_and_progress_ends_at_one():
    shares = []
    learned = bs.learn_tree(trial(two_halves), seconds=1e-9, progress=shares.append, validate=False)
    assert agreement(learned, GRID[:, 0] >= 0.5) > 0.9
    assert any("time budget" in warning for warning in learned.warnings)
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"delta": -1}, "delta"),
        ({"depth": "deep"}, "whole number or auto"),
        ({"depth": 99}, "Tree depth"),
        ({"depth": "auto", "validate": False}, "cross-validation"),
        ({"shift": "covariate", "estimator": "plain"}, "joint ball"),
        ({"estimator": "full"}, "simulated log"),
        ({"action_costs": {"c": 1}}, "a, b"),
        ({"action_costs": [1, 2]}, "dict"),
        ({"min_leaf": 0}, "min_leaf"),
        ({"detla": 0.1}, "Did you mean 'delta'"),
    ],
)
def test_bad_options_are_named(options, words):
    log = bs.Log(context=[1, 2, 3, 4], action=list("abab"), reward=[0, 1, 1, 0], propensity=0.5)
    with pytest.raises(InputError, match=words):
        bs.learn_tree(log, **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_main_effect_does_not_hide_the_gain(seed):
    log = trial(lambda x: (35 * x[:, 1], 35 * x[:, 1] + np.sign(x[:, 0] - 0.5)), rows=2000, noise=1.0, seed=seed)
    learned = bs.learn_tree(log, delta=0.1, depth=1)
    assert agreement(learned, GRID[:, 0] > 0.5) > 0.9
    assert learned.gain.lower > 0
    assert learned.gain.value == pytest.approx(0.5, abs=0.2)


def test_many_features_are_screened_and_the_result_says_so():
    log = trial(lambda x: two_halves(np.maximum(x[:, [170]], x[:, [30]] - 0.2)), rows=3000, features=300)
    learned = bs.learn_tree(log, delta=0, estimator="stable")
    x = log.context.values
    assert (learned.tree.predict(x) == ((x[:, 170] >= 0.5) | (x[:, 30] >= 0.7))).mean() > 0.95
    assert (learned.settings["search"], learned.tree.optimal, learned.warnings) == ("screened", False, [])
    assert "most promising" in " ".join(str(learned).split())


def test_folds_of_a_huge_log_learn_from_part_of_it(monkeypatch):
    for name, small in {"_FOLD_ROWS": 500, "_FOLD_EVENTS": 10}.items():
        monkeypatch.setattr(f"banditsim.offline.learning.validation.{name}", small)
    learned = bs.learn_tree(trial(two_halves, rows=3000), delta=0, depth=1)
    assert learned.held_out_rows == 3000
    assert learned.held_out.value == pytest.approx(1, abs=0.05)
