"""Contexts with very many categories, and with absurd values."""

import numpy as np
import pytest
from river import linear_model, preprocessing

import banditsim as bs
from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.policies.base import Labels
from tests.models.ports import model_for, predict, teach

SHOPS = tuple(f"shop {number}" for number in range(300))


def _shops(listed, count=9_000, spread=1.0, name="ridge"):
    rng = np.random.default_rng(0)
    means = spread * rng.normal(size=(300, 2))
    shops, actions = rng.integers(300, size=count), rng.integers(2, size=count)
    rewards = 7 + means[shops, actions] + rng.normal(size=count)
    model = model_for(name, Context((Feature("shop", SHOPS[:listed]),), np.zeros((1, 1))), 2)
    return teach(model, shops[:, None], actions, rewards), shops, actions, rewards


def _all_means(model):
    return np.array([predict(model, [shop])[0] for shop in range(300)])


def test_a_category_without_a_column_gets_its_shrunk_mean():
    model, shops, actions, rewards = _shops(listed=50)
    counts, sums = (np.bincount(2 * shops + actions, weights).reshape(300, 2) for weights in (None, rewards - 7))
    assert np.abs(_all_means(model) - 7 - sums / (counts + 1))[50:].mean() < 0.05
    assert predict(model, [299])[1] == pytest.approx(1 / (counts[299] + 1), rel=0.3)


def test_an_id_that_says_nothing_is_shrunk_away():
    model = _shops(listed=50, spread=0.0)[0]
    assert _all_means(model)[50:].std() < 0.06  # the plain means of 15 rows have a deviation of 0.26


def test_it_does_not_matter_whether_later_categories_were_listed():
    few, all_listed = _shops(listed=50, count=1_500)[0], _shops(listed=300, count=1_500)[0]
    predict(few, [999_999])
    assert (_all_means(few) == _all_means(all_listed)).all()
    assert few.rewinds
    assert not all_listed.rewinds


@pytest.mark.parametrize("name", ["ridge", "flexible"])
def test_a_saved_policy_knows_every_category(tmp_path, name):
    model = _shops(listed=50, count=700, name=name)[0]
    features = (Feature("shop", SHOPS),)
    model.policy(Labels((0, 1), features)).save(tmp_path / "policy.json")
    means = bs.load_policy(tmp_path / "policy.json").means(Context(features, np.arange(300.0)[:, None]))
    assert means == pytest.approx(_all_means(model), abs=1e-3)


def test_past_the_limit_the_least_known_effects_go(monkeypatch):
    monkeypatch.setattr(limits, "EFFECTS", 64)
    shops = np.where(np.arange(2_000) % 2, 60, 100 + np.arange(2_000))
    model = model_for("ridge", Context((Feature("shop", SHOPS[:50]),), np.zeros((1, 1))), 1)
    teach(model, shops[:, None], np.zeros(2_000, int), 5.0 * (shops == 60) + np.sin(np.arange(2_000)))
    assert len(model.policy().effects.values) <= 64
    assert predict(model, [60])[0] == pytest.approx(5, rel=0.05)


def _river():
    return preprocessing.StandardScaler() | linear_model.LinearRegression()


@pytest.mark.parametrize("name", ["ridge", "flexible", "river", "context of candidates", "candidate"])
@pytest.mark.parametrize(("place", "absurd"), [(0, 1.7e9), (5, -1e40), (100, 1.7e9), (100, 999), (3, 999)])
def test_one_absurd_value_does_no_lasting_harm(name, place, absurd):
    rng = np.random.default_rng(0)
    ages = rng.uniform(18, 80, size=(600, 1))
    rewards = ages[:, 0] / 10 + 0.3 * rng.normal(size=600)
    ages[place] = absurd
    taken, nothing = np.zeros(600, int), np.zeros((600, 0))
    if "candidate" in name:
        rows, described = (nothing, ages) if name == "candidate" else (ages, nothing)
        model = teach(model_for("ridge", rows, candidates=described), rows, taken, rewards, described)
        means = [predict(model, [age][: rows.shape[1]], [0], [[age][: described.shape[1]]])[0, 0] for age in (25, 75)]
    else:
        model = teach(model_for(_river() if name == "river" else name, ages, 1), ages, taken, rewards)
        means = [predict(model, [age])[0, 0] for age in (25, 75)]
    assert means == pytest.approx([2.5, 7.5], abs=0.3)


@pytest.mark.parametrize("place", [0, 30])
def test_an_absurd_value_in_a_rare_flag_does_no_lasting_harm(place):
    flags = 1.0 * (np.arange(2_000) % 50 == 49)[:, None]
    rewards = flags[:, 0].copy()
    flags[place] = 1.7e9
    model = teach(model_for("ridge", flags, 1), flags, np.zeros(2_000, int), rewards)
    assert [predict(model, [flag])[0, 0] for flag in (0, 1)] == pytest.approx([0, 1], abs=0.05)


def test_a_range_that_moves_for_good_is_followed():
    rng = np.random.default_rng(0)
    amounts = np.append(rng.random(200), 1e4 * (1 + rng.random(200)))[:, None]
    model = teach(model_for("ridge", amounts, 1), amounts, np.zeros(400, int), amounts[:, 0] / 1e4)
    assert predict(model, [1.9e4])[0] == pytest.approx(1.9, abs=0.05)


def test_a_rare_group_of_large_values_is_soon_believed():
    rng = np.random.default_rng(0)
    is_large = np.arange(2_000) % 50 == 40
    sizes = (rng.random(2_000) + 40 * is_large)[:, None]
    model = teach(model_for("ridge", sizes, 1), sizes, np.zeros(2_000, int), 1.0 * is_large)
    assert predict(model, [40.5])[0] == pytest.approx(1, abs=0.05)


def test_a_far_value_that_recurs_rarely_is_never_believed():
    ages = np.random.default_rng(0).uniform(18, 80, size=(3_000, 1))
    rewards = ages[:, 0] / 10
    ages[40::50] = -9_999
    model = teach(model_for("ridge", ages, 1), ages, np.zeros(3_000, int), rewards)
    assert predict(model, [75])[0] == pytest.approx(7.5, abs=0.05)
