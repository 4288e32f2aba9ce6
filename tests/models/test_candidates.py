import numpy as np
import pytest
from river import linear_model

import banditsim as bs
from banditsim.data.context import as_context
from banditsim.data.features import Feature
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
