import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditsim as bs
from tests.driving import TEXTBOOK, teach


def _taught(agent, rows, rewards):
    experiment = bs.Experiment(agent, actions=1)
    experiment.observe_batch(experiment.decide_batch(rows).id, rewards)
    return experiment


def _with_ones(rows):
    return np.column_stack([np.ones(len(rows)), rows])


@given(st.integers(0, 20), st.integers(1, 60), st.floats(0.01, 10), st.integers(0, 100))
def test_incremental_ridge_equals_a_batch_fit(features, count, penalty, seed):
    rng = np.random.default_rng(seed)
    rows, rewards, probe = rng.normal(size=(count, features)), rng.normal(size=count), rng.normal(size=features)
    experiment = _taught(bs.UCB(**TEXTBOOK | {"ridge": penalty}), rows, rewards)
    design, at = _with_ones(rows), np.append(1, probe)
    inverse = np.linalg.inv(design.T @ design + penalty * np.eye(features + 1))
    assert experiment.means(probe)[0] == pytest.approx(at @ inverse @ design.T @ rewards, abs=1e-9)
    assert experiment.engine.state.scores.widths[0] == pytest.approx(np.sqrt(at @ inverse @ at))


@pytest.mark.parametrize("count", [64, 100])
def test_rescaling_is_ridge_on_rows_standardised_at_the_last_doubling(count):
    rng = np.random.default_rng(0)
    rows, rewards = rng.random((count, 3)) * [1e8, 1, 1e-6] + [1e9, -5, 0], rng.normal(1e6, 100, count)
    experiment = _taught(bs.UCB(ridge=3.0), rows, rewards)
    design, centre = _with_ones((rows - rows[:64].mean(0)) / rows[:64].std(0)), rewards[:64].mean()
    fit = np.linalg.solve(design.T @ design + 3 * np.eye(4), design.T @ (rewards - centre))
    assert [experiment.means(row)[0] - centre for row in rows[:5]] == pytest.approx(design[:5] @ fit, abs=1e-5)


def test_forgetting_is_a_discounted_batch_fit():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(2000, 2))
    rewards = rows[:, 0] * np.linspace(-3, 3, 2000)
    experiment = _taught(bs.UCB(**TEXTBOOK | {"half_life": 200}), rows, rewards)
    design, weights = _with_ones(rows), 0.5 ** (np.arange(2000)[::-1] / 200)
    fit = np.linalg.solve(design.T * weights @ design + np.eye(3), design.T * weights @ rewards)
    assert experiment.means([1, 0])[0] == pytest.approx(fit[0] + fit[1], rel=0.01)


@pytest.mark.parametrize("options", [TEXTBOOK, {}, TEXTBOOK | {"half_life": 500}])
def test_widths_stay_sound_on_nearly_collinear_huge_features(options):
    class Watchful(bs.UCB):
        def probabilities(self, means, widths, step):
            assert np.isfinite(means).all()
            assert (widths >= 0).all()
            assert np.isfinite(widths).all()
            return [0.5, 0.5]

    def context(rng, n):
        return 1e8 * rng.random((n, 1)) + rng.normal(size=(n, 2)) * [0, 1]

    world = bs.worlds.Function(
        context=context, mean=lambda rows: np.column_stack([rows[:, 0] / 1e8, 0.5 + 0 * rows[:, 0]])
    )
    run = bs.simulate(world, Watchful(**options), steps=20_000)
    assert run.truth.current > world.optimal - 0.02


def test_a_feature_that_starts_to_vary_late_is_learnt():
    experiment = bs.Experiment(bs.UCB(), actions=1)
    for step in range(250):
        value = 1e8 * (step > 140 and step % 2)
        teach(experiment, 0, value / 1e8, [value])
    assert experiment.means([1e8])[0] == pytest.approx(1, abs=0.02)


def test_mean_intervals_are_the_least_squares_ones():
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(300, 2))
    rewards = 1000 + rows @ [1, -2] + rng.normal(size=300)
    interval = _taught(bs.UCB(ridge=1e-9), rows, rewards).mean_intervals([1, 1])[0]
    design = _with_ones(rows)
    fit, squares, *_ = np.linalg.lstsq(design, rewards)
    assert interval.value == pytest.approx(fit.sum())
    assert interval.se == pytest.approx(np.sqrt(squares[0] / 297 * np.linalg.inv(design.T @ design).sum()))
