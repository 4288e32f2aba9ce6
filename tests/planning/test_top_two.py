import copy

import numpy as np
import pytest

import banditsim as bs
from banditsim.online.simulation.replicate import run_replications

RATES = np.append(np.linspace(0.1, 0.2, 5), 0.35)


def _feed(experiment, rng, rows=50):
    made = experiment.decide_batch(rows)
    experiment.observe_batch(made.id, 1.0 * (rng.random(rows) < RATES[made.action.astype(int)]))
    return made


def _decisions_to_name_a_newcomer(agent, seed):
    rng = np.random.default_rng(seed)
    experiment = bs.Experiment(agent, range(5), seed=seed)
    for _ in range(8):
        _feed(experiment, rng, 500)
    experiment.add_action(5)
    while experiment.winner != 5 and experiment.steps < 20_000:
        _feed(experiment, rng)
    return experiment.steps - 4_000


def test_an_added_action_is_named_no_later_than_by_an_even_split():
    split, top = ([_decisions_to_name_a_newcomer(agent, seed) for seed in range(12)] for agent in ("ab", "toptwo"))
    assert np.mean(top) <= np.mean(split)


def test_decisions_go_to_the_leader_and_its_undecided_rival():
    runs = run_replications(bs.worlds.Rates([0.1, 0.1, 0.1, 0.29, 0.3]), "toptwo", range(5), steps=5_000, arms=True)
    assert runs["arm_count"][:, 3:].sum(axis=1).min() > 0.75 * 5_000


def test_two_actions_are_split_evenly():
    log = bs.simulate(bs.worlds.Rates([0.1, 0.5]), bs.TopTwo(), steps=500).log
    assert log.propensity == pytest.approx(0.5)


def test_an_agent_serves_many_runs_and_stays_as_it_was():
    agent = bs.TopTwo()
    before = copy.deepcopy(agent.state())
    first = bs.simulate(bs.worlds.Rates(RATES), agent, steps=500).log.action
    bs.simulate(bs.worlds.Rates(RATES[:3]), agent, steps=500)
    assert (bs.simulate(bs.worlds.Rates(RATES), agent, steps=500).log.action == first).all()
    assert all(np.array_equal(array, before[name]) for name, array in agent.state().items())


def test_a_saved_experiment_goes_on_as_it_would_have(tmp_path):
    experiment = bs.Experiment(bs.TopTwo(), range(5), seed=0)
    _feed(experiment, np.random.default_rng(0), 500)
    experiment.add_action(5)
    _feed(experiment, np.random.default_rng(1), 200)
    experiment.save(tmp_path / "saved")
    assert bs.Experiment.load(tmp_path / "saved").decide().propensity == experiment.decide().propensity


def test_candidates_that_come_and_go_are_refused():
    with pytest.raises(bs.InputError, match="TopTwo needs a list"):
        bs.Experiment(bs.TopTwo()).decide({}, candidates={"a": {"x": 1.0}, "b": {"x": 2.0}})
