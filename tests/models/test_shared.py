import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.data.context import as_context
from tests.models.ports import model_for, predict, teach

ITEMS = pd.DataFrame({"price": [80, 15, 20, 60, None, 35.0], "kind": ["shoe", "head", "neck", "shoe", "head", "neck"]})


def _taught(count, seed=0, items=ITEMS, scale=1.0, **options):
    rng = np.random.default_rng(seed)
    rows, actions = rng.normal(size=(count, 2)), rng.integers(len(items), size=count)
    rewards = rows[:, 0] * (actions % 3) + actions / 3 + rng.normal(size=count)
    model = model_for("ridge", rows, len(items), action_features=as_context(items), **options)
    return teach(model, rows * scale, actions, rewards * scale), rows, actions, rewards


@pytest.mark.parametrize("count", [3, 40, 230])
def test_the_posterior_is_that_of_one_large_ridge_regression(count):
    model, rows, actions, rewards = _taught(count)
    state = model.shared

    def design(row, action):
        x = (np.append(1, row - rows[0]) - state.centre) * state.inverse_scale
        return np.append(np.kron(x, state.described[action]), np.kron(np.eye(len(ITEMS))[action], x))

    table = np.array([design(row, action) for row, action in zip(rows, actions, strict=True)])
    shared, intercept, slope = state.penalties
    prior = [1.0, *[shared] * (len(state.covariance) - 1), *[intercept, slope, slope] * len(ITEMS)]
    covariance = np.linalg.inv(table.T @ table + np.diag(prior))
    probes = np.array([design(np.array([0.3, -2]), action) for action in range(len(ITEMS))])
    means = state.level + probes @ covariance @ table.T @ (rewards - state.level)
    assert count < 10 or state.solved_at < count  # so that rank-one updates are part of the answer
    assert predict(model, [0.3, -2]) == pytest.approx(np.array([means, np.diag(probes @ covariance @ probes.T)]))
    assert model.policy().means(as_context([[0.3, -2]]))[0] == pytest.approx(means)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_do_not_matter(scale):
    plain, scaled = predict(_taught(150)[0], [1, 1]), predict(_taught(150, scale=scale)[0], [scale, scale])
    assert scaled / [[scale], [1]] == pytest.approx(plain)


@pytest.mark.parametrize("name", ["ridge", "flexible"])
def test_a_new_item_starts_from_what_similar_ones_taught(name):
    rng, kinds = np.random.default_rng(0), ["shoe", "hat"] * 5
    rows, actions = rng.normal(size=(400, 1)), rng.integers(10, size=400)
    model = model_for(name, rows, 10, action_features=as_context({"kind": kinds}))
    teach(model, rows, actions, 5 + rows[:, 0] * np.where(actions % 2, -1, 1) + 0.1 * rng.normal(size=400))
    model.extend(actions=tuple(range(12)), action_features=as_context({"kind": [*kinds, "shoe", "hat"]}))
    assert predict(model, [1.0])[0, 10:] == pytest.approx([6, 4], abs=0.1)


def test_items_that_their_features_do_not_explain_are_still_learnt():
    rng = np.random.default_rng(0)
    rows, actions, slopes = rng.normal(size=(600, 1)), rng.integers(4, size=600), np.array([2, -2, 1, -1])
    model = model_for("ridge", rows, 4, action_features=as_context({"price": [1, 1, 1, 1]}))
    teach(model, rows, actions, rows[:, 0] * slopes[actions] + 0.1 * rng.normal(size=600))
    assert predict(model, [1.0])[0] == pytest.approx(slopes, abs=0.05)


def test_a_far_context_and_a_feature_that_varies_late_are_taken_in_at_once():
    rng = np.random.default_rng(0)
    rows, actions = rng.normal(size=(620, 2)), rng.integers(6, size=620)
    rows[:600, 1], rows[300, 0] = 7.0, 1e12
    model = teach(model_for("ridge", rows, 6, action_features=as_context(ITEMS)), rows, actions, 3 * rows[:, 1])
    means, leverages = predict(model, [0, 1])
    assert means == pytest.approx(3, abs=0.5)
    assert (leverages > 0).all()


def test_a_half_life_forgets():
    model, rows, actions, _ = _taught(400, half_life=30)
    assert predict(teach(model, rows, actions, np.full(400, 9.0)), [1, 1])[0] == pytest.approx(9, abs=0.1)


def test_sharing_halves_the_regret_on_a_catalogue():
    world, alone = bs.worlds.Catalogue(items=60, on_offer=10), bs.worlds.Catalogue(items=60, on_offer=10)
    alone.action_features, agent = None, bs.UCB(clipping={"warmup": 30})
    assert bs.simulate(world, agent).regret < 0.5 * bs.simulate(alone, agent).regret
