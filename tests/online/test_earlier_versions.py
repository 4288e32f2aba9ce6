"""Files of earlier releases that no longer held their first rows, beside an experiment begun with today's code.

They were made by `start` and `drive` below, for 1,500 steps, with chunks and parts of a few hundred rows.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import banditsim as bs

STORED = Path(__file__).parents[1] / "stored"
SAVED_AT = 1_500


def start(**options):
    monitors = [bs.monitors.Winner(), bs.monitors.Guardrail("returned", above=0.3)]
    return bs.Experiment(bs.FixedSplit(half_life=None), 3, seed=0, bounds=(0, 1), monitors=monitors, **options)


def drive(experiment, steps):
    for step in steps:
        x, chance, returned = np.random.default_rng(step).random(3)
        made = experiment.decide({"x": x}, id=f"r{step}")
        rate = (0.3, 0.15 + 0.3 * x, 0.38)[made.action]
        experiment.observe(made.id, float(chance < rate), {"returned": float(returned < 0.1 + 0.05 * made.action)})


def _figures(experiment):
    intervals = [experiment.dream, experiment.sequence, *experiment.arms, *experiment.baselines.values()]
    intervals += [arm.difference for arm in experiment.arms if arm.difference.value is not None]
    return np.array([[each.value, each.lower, each.upper] for each in intervals], float)


@pytest.mark.parametrize("name", ["sums-v2.npz", "folder-v2/checkpoint.npz"])
def test_figures_go_on_from_sums_or_from_the_folder_as_if_nothing_had_changed(tmp_path, name):
    shutil.copy(STORED / "sums-v2.npz", tmp_path)
    shutil.copytree(STORED / "folder-v2", tmp_path / "folder-v2")
    today = start()
    drive(today, range(SAVED_AT))
    with bs.Experiment.load(tmp_path / name) as opened:
        assert opened.decide(id="r1499")[:3] == today.decide(id="r1499")[:3]
        for steps in (range(0), range(SAVED_AT, 2_000)):
            drive(opened, steps)
            drive(today, steps)
            assert [arm.count for arm in opened.arms] == [arm.count for arm in today.arms]
            np.testing.assert_allclose(_figures(opened), _figures(today), atol=0.005)
        assert ("without its first" in " ".join(opened.warnings)) == (name == "sums-v2.npz")
        opened.save(tmp_path / name)
        assert bs.Experiment.load(tmp_path / name).to_dict() == opened.to_dict()
        assert name == "sums-v2.npz" or list(opened.log.reward) == list(today.log.reward)


def test_version_1_goes_on_from_its_sums():
    """Thompson sampling on the same contexts and rewards, without ids or metrics."""
    opened = bs.Experiment.load(STORED / "sums-v1.npz")
    expected = json.loads((STORED / "sums-v1.json").read_text())
    assert [opened.dream.value, opened.dream.lower, opened.dream.upper] == pytest.approx(expected["dream"], abs=0.001)
    drive(opened, range(SAVED_AT, 2_000))
    assert opened.stretches["dream"][0] < 100 < opened.stretches["arms"][0]
    assert opened.dream.lower < 0.38 < opened.dream.upper


def test_a_warm_started_simulation_of_version_2_resumes(tmp_path):
    world = bs.worlds.Cosine()
    stored = shutil.copy(STORED / "simulation-warm-v2.npz", tmp_path)
    run = bs.simulate(world, steps=400, warm_start=world.log(300), checkpoint=stored, resume=True)
    assert run.scored == 400 and run.dream.lower < run.truth.dream < run.dream.upper
