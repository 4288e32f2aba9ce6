import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import banditsim as bs
from banditsim.offline.adaptive import Stabiliser
from banditsim.offline.choices import always
from banditsim.offline.reward_models import ModelSettings, RewardModels
from tests.offline.regions import REGIONS, TILTED, regions_tree, tilted


def linear_log(rows, *, seed=0, noise=0.1, **options):
    """Action 1 pays 2 + 3 x0 and is logged mostly where x0 is high."""
    rng = np.random.default_rng(seed)
    context = rng.normal(size=(rows, 2))
    chance = np.clip(0.5 + 0.2 * context[:, 0], 0.1, 0.9)
    action = (rng.random(rows) < chance).astype(int)
    reward = action * (2 + 3 * context[:, 0]) + rng.normal(0, noise, rows)
    propensity = np.where(action, chance, 1 - chance)
    return bs.Log(**{"context": context, "action": action, "reward": reward, "propensity": propensity, **options})


class Unfittable(BaseEstimator):
    def fit(self, context, reward):
        raise RuntimeError("fitted")

    def predict(self, context):
        raise AssertionError


def test_models_are_fitted_only_when_something_needs_them():
    found = bs.evaluate(linear_log(500), 1, baseline=0, threshold=1, regressor=Unfittable())
    assert found.value > 1
    assert found.favoured
    assert found.break_even["threshold"].delta > 0
    with pytest.raises(RuntimeError, match="fitted"):
        _ = found.estimators


def test_any_regressor_gives_the_doubly_robust_estimate():
    log = linear_log(2_000)
    found = bs.evaluate(log, 1, regressor=LinearRegression()).estimators
    for name in ("dm", "dr"):
        assert found[name].value == pytest.approx(2 + 3 * log.context[:, 0].mean(), abs=0.02)
    assert found["dr"].se == pytest.approx(3 / np.sqrt(2_000), rel=0.1)
    assert found["dr"].width < found["snips"].width


def test_no_row_is_predicted_by_a_model_that_saw_it():
    log = linear_log(1_000, reward=np.random.default_rng(5).normal(size=1_000))
    table = RewardModels(log, ModelSettings(KNeighborsRegressor(1))).table()
    assert abs(np.corrcoef(table[np.arange(1_000), log.action_index], log.reward)[0, 1]) < 0.15


def test_on_an_adaptive_log_nothing_depends_on_later_rows():
    log = linear_log(800, adaptive=True)
    changed = log.take(np.concatenate([np.arange(300), np.arange(799, 299, -1)]))
    np.testing.assert_allclose(RewardModels(log).table()[:300], RewardModels(changed).table()[:300])
    first, second = (Stabiliser()(each, [always(1, 800)])[:301] for each in (log, changed))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("whole_vectors", [True, False])
def test_stabilisers_follow_the_root_of_the_propensity_in_any_pieces(whole_vectors):
    chance = 0.5 * np.arange(1, 50_001) ** -0.3
    action = (np.random.default_rng(0).random(50_000) < chance).astype(int)
    table = np.column_stack([1 - chance, chance])
    log = bs.Log(
        action=action,
        reward=action,
        propensity=table[np.arange(50_000), action],
        probabilities=table if whole_vectors else None,
        adaptive=True,
    )
    weights = Stabiliser()(log, [always(1, 50_000)])
    stabiliser = Stabiliser()
    assert weights[49_000] / weights[2_000] == pytest.approx(np.sqrt(chance[49_000] / chance[2_000]), rel=0.2)
    pieces = np.concatenate(
        [stabiliser(log.take(rows), [always(1, len(rows))]) for rows in np.array_split(np.arange(50_000), 13)]
    )
    np.testing.assert_allclose(pieces, weights)


def test_the_covariate_ball_ignores_noise():
    log = linear_log(4_000, noise=3)
    covariate, joint = (bs.evaluate(log, 1, delta=[0, 0.1], shift=shift) for shift in ("covariate", "joint"))
    assert covariate[1].value == pytest.approx(2 - 3 * np.sqrt(0.2), abs=3 * covariate[1].se)
    assert joint[1].upper < covariate[1].value
    assert covariate.value == covariate.estimators["dr"].value
    assert covariate.favoured[0].description.startswith("x0 <=")


def test_the_covariate_row_of_the_regions_table():
    found = bs.evaluate(REGIONS.log(20_000), regions_tree, delta=[0, 0.1, 0.2], shift="covariate")
    for each, expected in zip(found, [0.2494, 0.1222, 0.0753], strict=True):
        assert each.value == pytest.approx(expected, abs=3.5 * each.se)
        assert each.se < 0.004


def test_value_and_distance_of_a_new_population():
    log = REGIONS.log(3_000)
    new = tilted(np.random.default_rng(0), 2_000)
    for found in bs.evaluate(log, [regions_tree, regions_tree(log.context)], population=new, baseline=0):
        there = found.population
        assert there.value == pytest.approx(TILTED.true_value(regions_tree), abs=3.5 * there.se)
        assert there.difference.value == pytest.approx(there.value, abs=0.03)
        assert not there.covers(found.value)
        assert there.suggested_delta == pytest.approx(2 * np.log(2) - 1, rel=0.2)
        assert found.at(there.suggested_delta).value < there.value


def test_a_population_of_strangers_gets_no_number():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"land": rng.choice(["a", "b"], 300), "age": rng.random(300)})
    log = bs.Log(context=frame, action=rng.integers(0, 2, 300), reward=rng.random(300), propensity=0.5)
    new = frame.assign(land=frame["land"].replace("b", "c"), age=frame["age"].mask(frame.index == 0))
    found = bs.evaluate(log, 1, delta=0, population=new)
    assert found.population.value is None
    assert found.population.uncovered == pytest.approx(0.5, abs=0.1)
    assert any("of the new population" in warning for warning in found.warnings)


def test_a_reward_model_repairs_badly_estimated_propensities():
    log = linear_log(6_000, propensity=0.5)
    assert bs.evaluate(log, 1, delta=0).lower > 2.5
    log.propensity_estimated = True
    found = bs.evaluate(log, 1, delta=[0, 0.1])
    assert found[0].covers(2)
    assert found[1].covers(2 - 3 * np.sqrt(0.2))


def test_a_models_noise_names_no_group():
    log = linear_log(600, reward=np.random.default_rng(3).normal(size=600))
    assert bs.evaluate(log, 1, delta=0.2, shift="covariate", regressor=LinearRegression()).favoured == []


def test_a_merely_uncommon_action_has_support():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.random((2_200, 2))
        action = (rng.random(2_200) < 1 / (1 + np.exp(3 - 6 * x[:, 0]))) * 1
        log = bs.Log(context=x, action=action, reward=x[:, 0], propensity="estimate")
        assert RewardModels(log).untried(1).mean() < 0.03


def test_an_action_that_stops_at_a_threshold_has_none_beyond_it():
    rng = np.random.default_rng(0)
    x = rng.random((4_000, 3))
    action = np.where(x[:, 1] > 0.85, 0, rng.integers(3, size=4_000))
    log = bs.Log(context=x, action=action, reward=x[:, 0], propensity="estimate")
    assert (RewardModels(log).untried(2) == (x[:, 1] > 0.85)).mean() > 0.97
    assert bs.evaluate(log, 2, delta=0).value is None
    assert 1 / log.propensity.min() < 50 / np.bincount(action).min() * 4_000  # the shrinkage's cap


def test_the_covariate_worst_case_is_never_above_the_mean():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        columns = {"context": rng.random((600, 2)), "action": rng.integers(2, size=600), "reward": rng.normal(size=600)}
        plain, shifted = bs.evaluate(bs.Log(**columns, propensity=0.5), 1, shift="covariate", delta=[0, 0.2]).values
        assert shifted.lower <= shifted.value <= plain.value
