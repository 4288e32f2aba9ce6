import numpy as np
import pytest

import banditsim as bs
from banditsim.data.context import as_context
from banditsim.jit.rewind import Rewind
from tests.models.ports import learn, model_for, predict, teach

NO_CONTEXT = np.zeros((1, 0))


def _changes(rewards, steps=None):
    """The rows at which a model of one action, and no context, detects a change."""
    model, found = model_for("ridge", NO_CONTEXT, 1, half_life="auto"), []
    for row, reward in enumerate(rewards):
        model.port.step = row if steps is None else steps[row]
        learn(model, 0, reward)
        if model.port.changes > len(found):
            assert model.port.since_change == 0
            found.append(row)
    return found


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, count: rng.normal(size=count),
        lambda rng, count: 1.0 * (rng.random(count) < 0.005),
        lambda rng, count: rng.lognormal(0, 2, count) * (rng.random(count) < 0.05),
        lambda rng, count: -rng.pareto(2.1, count),
        lambda rng, count: rng.normal(size=count) + np.repeat(rng.normal(size=count // 20), 20),
        lambda rng, count: np.full(count, 0.1),
    ],
    ids=["normal", "rare clicks", "baskets", "costs", "visits", "constant"],
)
def test_a_still_stream_shows_no_change(draw):
    assert _changes(draw(np.random.default_rng(0), 30_000)) == []


@pytest.mark.parametrize(("before", "after", "within"), [(0.6, 0.2, 150), (0.1, 0.3, 300), (0.03, 0.01, 5_000)])
def test_a_new_rate_is_detected_soon(before, after, within):
    rates = np.repeat([before, after], 15_000)
    first, *_ = _changes(1.0 * (np.random.default_rng(1).random(30_000) < rates))
    assert 15_000 < first < 15_000 + within


def test_successes_that_come_sooner_than_zeros_are_no_change():
    rewards = 1.0 * (np.random.default_rng(2).random(10_000) < 0.2)
    arrival = np.argsort(np.arange(10_000) + np.where(rewards > 0, 10, 1_000), kind="stable")
    assert _changes(rewards[arrival]) != []  # which shows that the order of decision is what tells them apart
    assert _changes(rewards[arrival], steps=arrival) == []


@pytest.mark.parametrize("candidates", [False, True])
def test_a_change_of_slope_that_leaves_the_mean_alone_is_followed(candidates):
    rng = np.random.default_rng(3)
    rows = rng.normal(size=(6_000, 2))
    rewards = np.append(rows[:3_000, 0], rows[3_000:, 1]) + 0.5 * rng.normal(size=6_000)
    options = {"candidates": NO_CONTEXT} if candidates else {"actions": 1}
    model = model_for("ridge", rows, half_life="auto", **options)
    teach(model, rows, np.zeros(6_000, int), rewards, np.zeros((6_000, 0)) if candidates else None)
    assert model.port.changes > 0
    assert predict(model, [-1, 1])[0] == pytest.approx(1, abs=0.2)


def test_a_still_run_is_the_same_with_and_without():
    forgetting, keeping = (bs.simulate(bs.worlds.Linear(), bs.UCB(half_life=h), steps=5_000) for h in ("auto", None))
    assert (forgetting.log.probabilities == keeping.log.probabilities).all()


@pytest.mark.parametrize("model", ["ridge", "flexible"])
@pytest.mark.parametrize("world", [bs.worlds.Cosine(), bs.worlds.Catalogue(items=12, on_offer=4, features=2)])
def test_the_default_agent_recovers_from_a_change(model, world):
    drifting = bs.worlds.Drift(world, bs.worlds.Rotated(world), at=800)
    regrets = [bs.simulate(drifting, bs.UCB(model=model, **h), steps=1_600).regret for h in ({}, {"half_life": None})]
    assert regrets[0] < 0.75 * regrets[1]


@pytest.mark.parametrize("name", ["ridge", "flexible"])
@pytest.mark.parametrize("candidates", [False, True])
def test_a_copy_made_during_a_change_goes_on_alike(name, candidates):
    rng = np.random.default_rng(4)
    rows, taken = rng.normal(size=(500, 1)), rng.integers(2, size=500)
    rewards = rows[:, 0] + np.repeat([0, -5], [300, 200]) + rng.normal(size=500)
    options = {"candidates": NO_CONTEXT} if candidates else {"actions": 2}
    described = np.zeros((500, 0)) if candidates else None
    model = teach(model_for(name, rows, half_life="auto", **options), rows[:310], taken[:310], rewards[:310], described)
    twins = [teach(twin, rows[310:], taken[310:], rewards[310:], described) for twin in (model.copy(), model)]
    assert twins[0].port.changes == twins[1].port.changes > 0
    assert (predict(twins[0], [1]) == predict(twins[1], [1])).all()


def test_a_model_is_wound_back_to_before_a_change():
    rng = np.random.default_rng(5)
    context = as_context({"age": rng.normal(size=600), "town": rng.choice(["a", "b"], 600)})
    rewards = np.repeat([0, -5], 300) + rng.normal(size=600)
    model = model_for("ridge", context, 1, half_life="auto")
    rewind, answers = Rewind([model.port], skip=()), []
    for _ in range(2):
        rewind()
        answers.append(predict(teach(model, context.values, np.zeros(600, int), rewards), [1, 1]))
        assert model.port.changes == 1
    assert model.rewinds
    assert (answers[0] == answers[1]).all()


def test_the_option_is_checked():
    assert bs.UCB().half_life == "auto"
    assert bs.UCB(half_life="none").half_life is None
    for wrong in ("automatic", "", 0, -5.0):
        with pytest.raises(bs.InputError, match="half_life"):
            bs.UCB(half_life=wrong)
