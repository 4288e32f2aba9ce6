"""What holds for ridge holds for the other models: one run, however it is driven or interrupted."""

import numpy as np
import pytest

import banditsim as bs
from banditsim.jit.calls import run_hook
from banditsim.policies.boosted import KERNEL
from tests.driving import context_at, drive

CATALOGUE = bs.worlds.Catalogue(items=8, on_offer=4, features=2, item_features=2)
CASES = [("flexible", bs.worlds.Cosine()), ("flexible", CATALOGUE), ("ridge", CATALOGUE)]


@pytest.mark.parametrize(("model", "world"), CASES)
def test_live_decisions_are_the_simulated_ones(model, world):
    run = bs.simulate(world, bs.Thompson(model=model), steps=250, seed=5)
    log, actions = run.log, world.actions
    if world.action_features is not None:
        actions = dict(zip(actions, world.action_features.to_frame().to_dict("records"), strict=True))
    live = bs.Experiment(bs.Thompson(model=model), actions=actions, seed=5)
    for step, row in enumerate(log.context.values):
        made = live.decide(
            row, available=None if log.available is None else np.flatnonzero(log.available[step]).tolist()
        )
        assert (made.action, list(made.probabilities)) == (log.action[step], list(log.probabilities[step]))
        live.observe(made.id, log.reward[step])
    assert (live.dream, live.current) == (run.dream, run.current)


@pytest.mark.parametrize("timing", [{}, {"delay": 4}])
@pytest.mark.parametrize(("model", "world"), CASES)
def test_a_resumed_simulation_is_the_straight_one(tmp_path, model, world, timing):
    options = {"agent": bs.Thompson(model=model), **timing}
    bs.simulate(world, steps=107, checkpoint=tmp_path / "run.npz", **options)
    resumed = bs.simulate(world, steps=180, checkpoint=tmp_path / "run.npz", resume=True, **options)
    straight = bs.simulate(world, steps=180, **options)
    assert (resumed.log.probabilities == straight.log.probabilities).all()
    assert resumed.to_dict() == straight.to_dict()


@pytest.mark.parametrize(("stop", "lag"), [(10, 0), (103, 0), (110, 0), (106, 3)])
def test_a_live_experiment_resumes_before_during_and_after_a_refit(tmp_path, stop, lag):
    live = bs.Experiment(bs.Thompson(model="flexible"), actions=3)
    drive(live, range(stop), lag)
    live.save(tmp_path / "live.npz")
    loaded = bs.Experiment.load(tmp_path / "live.npz")
    loaded.probabilities(context_at(0))
    assert drive(loaded, range(stop, 180), lag) == drive(live, range(stop, 180), lag)
    assert loaded.current == live.current


def test_a_prediction_does_not_depend_on_where_the_arrays_lie():
    """A compiled loop takes another route when two of its arrays are close in memory."""
    state = bs.simulate(bs.worlds.Cosine(), bs.Thompson(model="flexible"), steps=40).engine.model.flexible
    posterior, answers = state.posterior, set()
    shifts = posterior.shifts.copy()
    for gap in (0, 4_096):
        memory = np.concatenate([np.zeros(len(shifts) + gap, np.float32), shifts])
        posterior.whitened, posterior.shifts = memory[: len(shifts)], memory[-len(shifts) :]
        run_hook(state.evaluate)
        answers.add((*state.leverages, *state.ensemble.members[KERNEL]))
    assert len(answers) == 1
