"""river's bandit policies as agents."""

import inspect
import math

import numpy as np
import pytest
from river import bandit

import banditsim as bs

CLICKS = bs.worlds.Clicks([0.2, 0.6])
POLICIES = {
    "BayesUCB": bandit.BayesUCB(seed=1),
    "EpsilonGreedy": bandit.EpsilonGreedy(0.2, seed=1),
    "Exp3": bandit.Exp3(0.1, seed=1),
    "LinUCBDisjoint": bandit.LinUCBDisjoint(seed=1),
    "RandomPolicy": bandit.RandomPolicy(seed=1),
    "ThompsonSampling": bandit.ThompsonSampling(seed=1),
    "UCB": bandit.UCB(delta=0.5, seed=1),
}


def test_every_policy_of_river_is_tried():
    assert POLICIES.keys() == {name for name in bandit.__all__ if inspect.isclass(getattr(bandit, name))}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_learns_and_logs_the_probabilities_that_it_was_drawn_from(name):
    log = bs.simulate(CLICKS, bs.RiverBandit(POLICIES[name]), steps=1500).log
    chances = log.probabilities[:, 0]
    assert abs(np.sum((log.action_index == 0) - chances)) < 3.5 * np.sqrt(np.sum(chances * (1 - chances)))
    assert np.mean(log.action_index[-500:]) > (0.4 if name == "RandomPolicy" else 0.8)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_takes_late_rewards_changing_offers_and_a_checkpoint(name, tmp_path):
    world = bs.worlds.Restricted(bs.worlds.Clicks([0.2, 0.4, 0.6]), 0.6)
    options = {"delay": 10, "checkpoint": tmp_path / "run.npz"}
    bs.simulate(world, bs.RiverBandit(POLICIES[name]), steps=150, **options)
    run = bs.simulate(world, bs.RiverBandit(POLICIES[name]), steps=300, resume=True, **options)
    assert run.engine.agent.policy._counts.total() == run.steps - run.pending
    assert not run.log.probabilities[~run.log.available].any()


def test_exp3_follows_its_formula_with_the_logged_propensities(tmp_path):
    gamma = 0.2
    agent = bs.RiverBandit(bandit.Exp3(gamma), clipping="none")
    bs.simulate(CLICKS, agent, steps=100, checkpoint=tmp_path / "run.npz")
    log = bs.simulate(CLICKS, agent, steps=200, checkpoint=tmp_path / "run.npz", resume=True).log
    gains = np.bincount(log.action_index[:-1], (log.reward / log.propensity)[:-1])
    weights = np.exp(gamma * gains / 2)
    assert log.probabilities[-1] == pytest.approx((1 - gamma) * weights / weights.sum() + gamma / 2)


def test_exp3_does_not_overflow_in_a_long_run():
    agent = bs.RiverBandit(bandit.Exp3(0.5), clipping="none")
    run = bs.simulate(bs.worlds.Rates([0.5, 1.0]), agent, steps=4000)
    assert math.log(np.finfo(float).max) < 4000 * 0.5 / 2  # the logarithm of the better action's weight
    assert run.log.probabilities[-1] == pytest.approx([0.25, 0.75])


def test_exp3_names_a_reward_that_is_too_large():
    with pytest.raises(bs.InputError, match="between 0 and 1"):
        bs.simulate(bs.worlds.Rates([1e5, 2e5], noise=1.0), bs.RiverBandit(bandit.Exp3(0.5)))
