import numpy as np
import pytest

import banditsim as bs


def _literally_forced(log, rate, warmup):
    """The paper's rule, with an eigen-solve for every action at every step."""
    rows = np.column_stack([np.ones(len(log)), log.context.values])
    grams, forced = np.zeros((len(log.actions), rows.shape[1], rows.shape[1])), []
    for step, (row, action, greedy) in enumerate(zip(rows, log.action_index, log.greedy_index, strict=True)):
        smallest = np.linalg.eigvalsh(grams)[:, 0]
        smallest[greedy] = np.inf
        needy = step >= warmup and smallest.min() < rate * np.linalg.eigvalsh(grams.sum(0))[0]
        forced.append(smallest.argmin() if needy else -1)
        grams[action] += np.outer(row, row)
    return np.array(forced)


@pytest.mark.parametrize("seed", range(3))
def test_the_lazy_eigenvalue_test_forces_what_the_literal_one_does(seed):
    clipping = bs.Clipping(warmup=60, clip_rate=0.15, budget=None, greedy_share=0, floor=0)
    agent = bs.EpsilonGreedy(epsilon=0, clipping=clipping, rescale=False)
    run = bs.simulate(bs.worlds.Linear(actions=3, features=2, seed=seed), agent, steps=800, seed=seed)
    forced = _literally_forced(run.log, 0.15, 60)
    assert run.forced == (forced >= 0).sum() > 20
    assert (run.log.action_index[60:] == np.where(forced >= 0, forced, run.log.greedy_index)[60:]).all()


def test_a_copy_of_a_column_changes_nothing_that_is_forced():
    def forced(columns):
        world = bs.worlds.Function(
            context=lambda rng, n: rng.normal(size=(n, 1))[:, [0] * columns], mean=lambda rows: rows[:, :1] * 0 + [0, 5]
        )
        return bs.simulate(world, bs.UCB(clipping="paper"), steps=2000).forced

    assert 50 < forced(1) < 200
    assert forced(3) == pytest.approx(forced(1), rel=0.3)


def test_the_budget_holds_and_shrinks():
    world = bs.worlds.Classification.read("river:ImageSegments")
    short, long = (
        bs.simulate(world, bs.UCB(clipping={"budget": 0.04}), steps=steps).forced / steps for steps in (3000, 30_000)
    )
    assert 0 < long < short / 2 < 0.025


def test_share_and_floor_are_applied_in_order():
    class Contrary(bs.Agent):
        def probabilities(self, means, widths, step):
            return np.eye(2)[means.argmin()]

    log = bs.simulate(bs.worlds.Cosine(), Contrary(clipping=bs.Clipping(clip_rate=0)), steps=100).log
    floor = 0.5 / np.sqrt(log.step[30:])
    assert log.probabilities[:30] == pytest.approx(0.5)
    assert log.probabilities[np.arange(100), log.greedy_index][30:] == pytest.approx(0.2 * (1 - floor) + floor / 2)


def test_the_rate_must_leave_room_for_every_action():
    with pytest.raises(bs.InputError, match="clip_rate must be below"):
        bs.simulate(bs.worlds.Regions(), bs.UCB(clipping={"clip_rate": 0.3}))


@pytest.mark.parametrize("agent", [bs.Thompson(), bs.EpsilonGreedy()])
def test_actions_are_drawn_from_the_logged_probabilities(agent):
    log = bs.simulate(bs.worlds.Clicks([0.5, 0.5, 0.49, 0.4]), agent, steps=50_000).log
    surprise = np.eye(4)[log.action_index] - log.probabilities
    spread = np.sqrt((log.probabilities * (1 - log.probabilities)).sum(0))
    assert (np.abs(surprise.sum(0)) < 4 * spread).all()


def test_earning_has_no_floor_and_forces_nothing():
    world = bs.worlds.Cosine()
    earning, default = (bs.simulate(world, bs.UCB(clipping=name), steps=3_000) for name in ("earn", "default"))
    assert earning.forced == 0
    assert (earning.log.probabilities[30:].min(axis=1) == 0).mean() > 0.9
    assert earning.regret < 0.75 * default.regret
