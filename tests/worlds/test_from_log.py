import numpy as np
import pytest

import banditsim as bs
from banditsim.jit.draws import Draws

worlds = bs.worlds


def _figures(world):
    return {name: (logged, fitted) for name, logged, fitted in world.match.figures}


def test_noise_in_a_log_does_not_become_an_effect():
    truth = worlds.Rates([0.1, 0.1, 0.1])
    fitted = [np.ptp(worlds.FromLog(truth.log(3000, seed=seed)).values) > 0 for seed in range(200)]
    assert np.mean(fitted) <= 0.08


def test_noise_in_a_log_does_not_become_personalisation():
    truth = worlds.Clicks([0.2, 0.3], features=4)
    fits = [worlds.FromLog(truth.log(2000, seed=seed)) for seed in range(30)]
    assert np.mean([np.ptp(world.reference.means, axis=0).any() for world in fits]) <= 0.1


def test_real_effects_are_kept_and_can_be_scaled():
    log = worlds.Rates({"old": 0.10, "new": 0.14}).log(40_000)
    logged = np.bincount(log.action_index, log.reward) / np.bincount(log.action_index)
    whole, half, none = (worlds.FromLog(log, effect=effect, control="old") for effect in (1, 0.5, 0))
    assert whole.values == pytest.approx(logged, abs=0.0005)
    assert [half.true_value("old"), half.true_value("new")] == pytest.approx([whole.values[0], whole.values.mean()])
    assert not np.ptp(none.reference.means)
    with pytest.raises(bs.InputError, match="smaller effect"):
        worlds.FromLog(log, effect=30)


def test_effects_by_context_are_found_under_a_logging_policy_that_uses_it():
    truth = worlds.Linear(actions=3, seed=2)
    log = truth.log(9000, lambda rows: np.where(rows[:, :1] > 0, [0.6, 0.2, 0.2], [0.2, 0.2, 0.6]))
    world = worlds.FromLog(log)
    assert sorted(world.reference.context[:, 0]) == sorted(log.context.values[:, 0])
    assert world.optimal == pytest.approx(truth.optimal, abs=0.05)
    assert world.values == pytest.approx([truth.true_value(action) for action in range(3)], abs=0.06)
    assert not np.ptp(worlds.FromLog(log, effect=0).reference.means, axis=1).any()


@pytest.mark.parametrize(
    "truth",
    [
        worlds.Rates([2.0, 3.0], noise=worlds.LogNormal(1.0, basket=20)),
        worlds.Rates([-2.0, -3.0], noise=worlds.LogNormal(0.7, basket=1, losses=True)),
        worlds.Rates([2.0, 2.5], noise=worlds.Quantile(lambda means, u: np.floor(means + u))),
        worlds.Linear(noise=worlds.Student(9)),
    ],
    ids=["revenue", "costs", "scale", "signed"],
)
def test_outcomes_keep_their_shape_and_their_stated_mean(truth):
    world = worlds.FromLog(truth.log(20_000))
    for name in ("share of zeros", "standard deviation", "skewness"):
        assert _figures(world)[name][1] == pytest.approx(_figures(world)[name][0], rel=0.15, abs=0.05), name
    rewards = world.log(200_000).full_rewards
    assert rewards.mean(axis=0) == pytest.approx(world.values, abs=4 * rewards.std() / 200_000**0.5)


def test_units_keep_their_visits_and_their_likeness():
    log = worlds.Returning(worlds.Rates([0.3, 0.3]), users=2000).log(20_000)
    world = worlds.FromLog(log)
    for name in ("rows a unit", "correlation within a unit"):
        assert _figures(world)[name][1] == pytest.approx(_figures(world)[name][0], rel=0.08), name
    whole, part = Draws([4], 0, 3000), Draws([3, 4], 1000, 1500)
    assert (world.rewards(world.draw(part), part)[500:] == world.rewards(world.draw(whole), whole)[1000:1500]).all()


def test_an_action_is_compared_where_it_was_on_offer():
    truth = worlds.Function(
        context=lambda rng, n: rng.integers(2, size=n), mean=lambda keen: 0.2 + 0.6 * keen * [1, 1], noise="bernoulli"
    )
    log = worlds.Restricted(truth, lambda keen: np.column_stack([keen[:, 0] == 0, np.ones(len(keen))])).log(8000)
    world = worlds.FromLog(log)
    assert not np.ptp(world.values)
    assert world.reference.available.mean() == log.available.mean()


def test_weights_set_the_mix_of_contexts():
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=2000)
    log = bs.Log(context=kind, action=rng.integers(2, size=2000), reward=kind, propensity=0.5, weight=1 + 3 * kind)
    world, share = worlds.FromLog(log), np.average(kind, weights=1 + 3 * kind)
    assert (world.reference.context.mean(), world.optimal) == pytest.approx((share, share), abs=0.005)


@pytest.mark.parametrize(
    ("action", "reward", "named"),
    [("aaaa", [0, 1, 0, 1], "two actions"), ("aabb", [1, 1, 1, 1], "the same"), ("aaab", [0, 1, 0, 1], "rows of 'b'")],
)
def test_a_log_that_shows_too_little_is_refused(action, reward, named):
    with pytest.raises(bs.InputError, match=named):
        worlds.FromLog(bs.Log(action=list(action), reward=reward, propensity=0.5))
