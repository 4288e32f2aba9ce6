"""Reward models, estimators, agents and processes of one's own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import banditsim as bs
from banditsim import worlds
from banditsim.models import registry
from banditsim.online.estimators import base
from banditsim.online.estimators.registry import ESTIMATORS
from banditsim.online.simulation.replicate import run_replications
from banditsim.stats.intervals import confidence_bounds
from tests.driving import Average

COSINE, CLICKS = worlds.Cosine(), worlds.Clicks([0.1, 0.4])


def test_a_reward_model_takes_one_file_and_one_line(monkeypatch, tmp_path):
    monkeypatch.setitem(registry.MODELS, "average", "tests.driving:Average")
    options = {"delay": 5, "checkpoint": tmp_path / "run.npz"}
    bs.simulate(CLICKS, bs.Thompson(model="average"), steps=300, **options)
    run = bs.simulate(CLICKS, bs.Thompson(model="average"), steps=900, resume=True, **options)
    assert run.to_dict() == bs.simulate(CLICKS, bs.Thompson(model=Average), steps=900, delay=5).to_dict()
    rewards = run.log.reward[run.log.action_index == 1]
    assert run.means([0, 0])[1] == pytest.approx((rewards.sum() + 1) / (len(rewards) + 1))
    assert (run.truth.current, list(run.policy.predict([[0, 0]]))) == (pytest.approx(0.4), [1])


def _add_exploring(block, running, setting):
    explored = block.decisions["action"] != block.decisions["greedy"]
    running.add_mean("exploring.scores", block.scored, 1.0 * (explored & block.scored), block.units)


def _exploring_figures(running, setting):
    sums = running.sums("exploring.scores")
    return base.named("exploring", (sums.mean, sums.se, *confidence_bounds(sums, setting.level)))


@pytest.mark.parametrize("log", [True, False])
def test_an_online_estimator_takes_one_file_and_one_line(monkeypatch, log):
    monkeypatch.setitem(ESTIMATORS, "exploring", base.OnlineEstimator(_add_exploring, _exploring_figures))
    rows = bs.simulate(COSINE, "eg", steps=20_000).log
    shown = bs.simulate(COSINE, "eg", steps=20_000, log=log).to_dict()["estimates"]["exploring"]
    assert shown["value"] == pytest.approx(np.mean(rows.action_index[30:] != rows.greedy_index[30:]))


def test_an_estimator_that_nobody_reads_is_never_built():
    run = bs.simulate(COSINE)
    assert run.dream.covers(COSINE.optimal)
    assert set(run.engine.inference.totals) == {"outcomes", "dream"}


class AlwaysFirst(bs.Estimator):
    def scores(self, log):
        return log.predictions[:, 0] + (log.action_index == 0) * (log.reward - log.predictions[:, 0]) / log.propensity


def test_a_users_estimator_stands_beside_dream():
    run = bs.simulate(COSINE, "ab", steps=20_000, estimators=[AlwaysFirst()])
    scores = AlwaysFirst().scores(run.log)
    own = run.estimates["AlwaysFirst"]
    assert (own.value, own.se) == pytest.approx((scores.mean(), scores.std(ddof=1) / np.sqrt(20_000)))
    assert (
        own == bs.simulate(COSINE, "ab", steps=20_000, estimators=[AlwaysFirst()], log=False).estimates["AlwaysFirst"]
    )
    assert "AlwaysFirst" in str(run)


class BySign(bs.LearningAgent):
    """Keeps each action's total reward for each sign of the first feature."""

    def __init__(self, **options):
        super().__init__(**options)
        self.totals = np.ones((2, 2, 2))

    def choose(self, context, available):
        rewards, counts = self.totals[:, int(context["cos_x1"] > 0)]
        return {int(np.argmax(rewards / counts)): 1.0}

    def learn(self, context, action, reward, propensity):
        self.totals[:, int(context["cos_x1"] > 0), action] += reward, 1

    def state(self):
        return {"totals": self.totals}

    def load_state(self, arrays):
        self.totals[:] = arrays["totals"]


def test_an_agent_with_its_own_state_learns_resumes_and_is_clipped(tmp_path):
    agent, saving = BySign(), {"checkpoint": tmp_path / "run.npz", "delay": 3}
    bs.simulate(COSINE, agent, steps=200, **saving)
    run = bs.simulate(COSINE, agent, steps=600, resume=True, **saving)
    assert run.to_dict() == bs.simulate(COSINE, agent, steps=600, delay=3).to_dict()
    assert (run.engine.agent.totals[1].sum(), agent.totals.sum()) == (4 + len(run.log), 8)
    assert run.log.probabilities.min() > 0
    assert run.mean_reward > 2.7


def test_a_refresh_is_a_batch_in_simulated_time(tmp_path):
    nightly = bs.simulate(COSINE, refresh=100)
    assert nightly.to_dict() == bs.simulate(COSINE, batch=100).to_dict()
    options = {"refresh": 2.5, "arrivals": bs.Arrivals("poisson", 40), "delay": 1.0}
    bs.simulate(COSINE, steps=777, checkpoint=tmp_path / "run.npz", checkpoint_every=4, **options)
    resumed = bs.simulate(COSINE, checkpoint=tmp_path / "run.npz", resume=True, **options)
    assert resumed.to_dict() == bs.simulate(COSINE, **options).to_dict()


def test_processes_shift_and_look_in_every_replication():
    seen, shift = [], bs.processes.Shift(500, worlds.Rotated(COSINE))
    look = bs.processes.Every(400, lambda simulation: seen.append(simulation.steps))
    shifted = run_replications(COSINE, "ucb", range(2), steps=1000, processes=[shift, look])
    drifted = run_replications(worlds.Drift(COSINE, shift.world, at=500), "ucb", range(2), steps=1000)
    assert seen == [400, 800, 400, 800]
    assert (shifted["regret"] == drifted["regret"]).all()


def test_a_warm_start_spares_a_simulation_its_warm_up():
    run = bs.simulate(COSINE, steps=100, warm_start=COSINE.log(2000))
    assert (run.scored, run.truth.dream) == (100, pytest.approx(COSINE.optimal, abs=0.005))


JUNK = st.recursive(
    st.sampled_from([None, "a", b"b", np.nan, np.inf, -1.0, 0.5, 10**400, 1j, object(), np.zeros((2, 3)), {"a": 1}]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


def _plug_ins(junk):
    def answer(*_):
        return junk

    def made(parent, **methods):
        return type("Own", (parent,), methods)

    return [
        {"agent": made(bs.Agent, probabilities=answer)()},
        {"agent": made(bs.LearningAgent, choose=answer)()},
        {"agent": bs.UCB(model=made(Average, predict=answer))},
        {"agent": bs.UCB(model=made(object, predict_one=answer, learn_one=answer)())},
        {"exploration": made(object, predict_proba_one=lambda *_: {True: junk}, learn_one=answer)()},
        {"estimators": [made(bs.Estimator, scores=answer)()]},
        {"delay": bs.Delay(answer)},
        {"processes": [answer]},
    ]


@given(JUNK, st.integers(0, 7))
def test_whatever_a_plug_in_returns_gives_a_sound_run_or_our_error(junk, point):
    try:
        run = bs.simulate(COSINE, steps=60, **_plug_ins(junk)[point])
        figures = run.to_dict()
    except bs.InputError as error:
        assert str(error)
    else:
        assert figures["steps"] == 60
        assert run.log.probabilities.sum(axis=1) == pytest.approx(1)
