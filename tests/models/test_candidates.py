import numpy as np
import pytest
from river import linear_model

import banditsim as bs
from banditsim.data.context import as_context
from banditsim.data.features import Feature, numbered
from banditsim.policies.base import Catalogue, Labels
from tests.models.ports import learn, model_for, offer, predict, teach

MODELS = ["ridge", "flexible"]


def _log(count, seed=0, items=30):
    """Rewards are bilinear, plus an effect of each item."""
    rng = np.random.default_rng(seed)
    rows, described, taken = rng.normal(size=(count, 2)), rng.normal(size=(count, 2)), rng.integers(items, size=count)
    rewards = 3 + rows[:, 0] * described[:, 1] - described[:, 0] + (taken % 2 - 0.5) + 0.3 * rng.normal(size=count)
    return rows, taken, rewards, described


def _taught(name, count, **options):
    rows, taken, rewards, described = _log(count)
    return teach(model_for(name, rows, candidates=described, **options), rows, taken, rewards, described)


@pytest.mark.parametrize("name", MODELS)
def test_it_learns_products_and_the_effects_of_ids(name):
    means, leverages = predict(_taught(name, 1500), [1, 0], [4, 7, 10**9], [[0.5, 1]] * 3)
    assert means == pytest.approx([3, 4, 3.5], abs=0.2)
    assert leverages[2] > 3 * leverages[:2].max()


@pytest.mark.parametrize("name", MODELS)
def test_a_copy_and_a_restored_model_go_on_alike(name):
    model = _taught(name, 333)
    restored = type(model)(model.spec)
    restored.restore({key: array.copy() for key, array in model.stored().items()})
    twins = [model, model.copy(), restored]
    predict(model, [9, 9], [10**6], [[9, 9]])
    rows, taken, rewards, described = _log(300, seed=1, items=500)
    answers = [predict(teach(twin, rows, taken, rewards, described), [1, 1], [3, 400], np.eye(2)) for twin in twins]
    assert (answers[0] == answers[1]).all()
    assert (answers[0] == answers[2]).all()


@pytest.mark.parametrize("name", MODELS)
def test_the_policy_has_the_models_means(name):
    model, table = _taught(name, 300), np.random.default_rng(1).normal(size=(30, 2))
    policy = model.policy(Labels(tuple(range(30)), model.spec.features, model.spec.candidate_features))
    policy.catalogue = Catalogue(policy.actions, as_context(table))
    means = predict(model, [1, -1], range(30), table)[0]
    assert policy.means(as_context([[1, -1]]))[0] == pytest.approx(means, abs=1e-4)
    assert policy.predict([[1, -1]]) == [means.argmax()]


def test_categories_may_be_declared_or_arrive_later():
    rows, taken, rewards, _ = _log(400)
    kinds = np.minimum(np.arange(400) // 20, taken % 12)[:, None]
    names = tuple("abcdefghijkl")
    declared, growing = (model_for("ridge", rows, candidates=np.zeros((1, 0))) for _ in range(2))
    declared.extend(candidate_features=(Feature("kind", names),), candidate_has_missing=(False,))
    teach(declared, rows, taken, rewards + kinds[:, 0], kinds)
    for at in range(400):
        kind = Feature("kind", names[: kinds[: at + 1].max() + 1])
        growing.extend(candidate_features=(kind,), candidate_has_missing=(False,))
        teach(growing, rows[[at]], taken[[at]], rewards[[at]] + kinds[at], kinds[[at]])
    request = [1, 1], [0, 1, 2], [[0], [5], [11]]
    assert predict(growing, *request) == pytest.approx(predict(declared, *request), rel=1e-12)


class Last(bs.RewardModel):
    def build(self):
        self.rewards = np.zeros(len(self.spec.actions))

    def predict(self, context):
        return self.rewards, np.ones(len(self.rewards))

    def update(self, context, action, reward):
        self.rewards[action] = reward


@pytest.mark.parametrize("choice", [Last, linear_model.LinearRegression()])
def test_a_model_in_python_takes_a_catalogue_but_no_free_candidates(choice):
    with pytest.raises(bs.InputError, match="cannot take candidates"):
        model_for(choice, [[0.0]], candidates=[[0.0]])
    model = model_for(choice, [[0.0]], actions=5, candidates=[[0.0]])
    offer(model, [10**9, 3], [[0], [0]])
    learn(model, 1, 1.0)
    assert (predict(model, [0], [4, 3, 0], np.zeros((3, 1)))[0] > 0).tolist() == [False, True, False]


def test_a_solve_is_ridge_on_the_standardised_products():
    rows, _, rewards, described = _log(600)
    model = model_for("ridge", rows, candidates=described, ridge=2.0)
    model.effects.table.penalties[:] = 1e12  # no effects, so that the products explain everything
    model.effects.state.estimated_rows = 1e9
    count = 0
    while count < 100 or model.linear.solved_at < count:
        penalties = np.array([2, 2, 4]) / model.linear.group_variances
        teach(model, rows[[count]], [0], rewards[[count]], described[[count]])
        count += 1

    def with_ones(table):
        scale = np.maximum(table[:count].std(axis=0), np.ptp(table[:count], axis=0) / 6)
        return np.column_stack([np.ones(count), (table[:count] - table[:count].mean(axis=0)) / scale])

    design = np.einsum("nj,nk->njk", with_ones(rows), with_ones(described)).reshape(count, 9)
    prior = np.diag(np.append(2.0, penalties[[0, 0, 1, 2, 2, 1, 2, 2]]))
    level = rewards[:count].mean()
    fitted = level + design @ np.linalg.solve(design.T @ design + prior, design.T @ (rewards[:count] - level))
    assert [predict(model, rows[at], [0], described[[at]])[0, 0] for at in range(9)] == pytest.approx(fitted[:9])


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_do_not_matter(scale):
    rows, taken, rewards, described = _log(200)
    scaled = teach(
        model_for("ridge", rows, candidates=described), rows * scale, taken, rewards * scale, described / scale
    )
    answer = predict(scaled, [scale, scale], [3], [[1 / scale, 0]]) / [[scale], [1]]
    assert answer == pytest.approx(predict(_taught("ridge", 200), [1, 1], [3], [[1, 0]]))


@pytest.mark.parametrize("name", MODELS)
def test_items_with_no_features_still_get_slopes_of_their_own(name):
    rng = np.random.default_rng(0)
    rows, taken, slopes = rng.normal(size=(800, 1)), rng.integers(4, size=800), np.array([2, -2, 1, -1])
    rewards = rows[:, 0] * slopes[taken] + 0.1 * rng.normal(size=800)
    model = teach(model_for(name, rows, candidates=np.zeros((1, 0))), rows, taken, rewards, np.zeros((800, 0)))
    assert predict(model, [1.0], range(4), np.zeros((4, 0)))[0] == pytest.approx(slopes, abs=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_with_no_context_and_no_features_an_item_has_its_own_mean(name):
    rng, nothing = np.random.default_rng(0), np.zeros((900, 0))
    taken = rng.integers(3, size=900)
    model = teach(model_for(name, nothing, candidates=nothing), nothing, taken, taken + rng.normal(size=900), nothing)
    assert predict(model, [], range(3), nothing[:3])[0] == pytest.approx([0, 1, 2], abs=0.2)


def test_a_half_life_forgets():
    rows, taken, _, described = _log(600)
    model = teach(_taught("ridge", 400, half_life=30), rows, taken, np.full(600, 9.0), described)
    assert predict(model, [1, 1], [0, 1], np.eye(2))[0] == pytest.approx(9, abs=0.1)


def test_too_many_products_are_refused_and_nothing_is_lost():
    model = _taught("ridge", 50)
    before = predict(model, [1, 1], [3], [[1, 0]])
    with pytest.raises(bs.InputError, match="context times those of a candidate"):
        model.extend(candidate_features=numbered(1_900), candidate_has_missing=(False,) * 1_900)
    assert (predict(model, [1, 1], [3], [[1, 0]]) == before).all()


@pytest.mark.parametrize("name", MODELS)
def test_features_may_arrive_on_both_sides_after_a_fit(name):
    model = _taught(name, 150)
    before = predict(model, [1, 1], [3], [[1, 0]])
    three = {"features": numbered(3), "has_missing": (False, False, True)}
    model.extend(**three, **{f"candidate_{key}": value for key, value in three.items()})
    assert predict(model, [1, 1, np.nan], [3], [[1, 0, np.nan]]) == pytest.approx(before)
    rows, described = np.random.default_rng(1).normal(size=(2, 200, 3))
    teach(model, rows, np.zeros(200, int), rows[:, 2] * described[:, 2], described)
    mean = model.policy().slot_means(rows[:1], np.zeros((1, 1), np.int64), described[None, :1])
    assert mean[0] == pytest.approx(predict(model, rows[0], [0], described[:1])[0], abs=1e-4)


def test_sharing_halves_the_regret_on_a_catalogue():
    world, alone = bs.worlds.Catalogue(items=60, on_offer=10), bs.worlds.Catalogue(items=60, on_offer=10)
    alone.action_features = None
    agent = bs.UCB(clipping={"warmup": 30})
    assert bs.simulate(world, agent).regret < 0.5 * bs.simulate(alone, agent).regret
