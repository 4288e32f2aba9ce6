"""Files of version 3, with the figures that they gave when they were written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import banditsim as bs

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected-v3.json").read_text())
PEOPLE = [{"age": age, "region": region} for age in (20, 45, 70) for region in ("north", "south")]


@pytest.mark.parametrize(
    ("name", "reopen"),
    [
        ("experiment-v3.npz", "load"),
        ("journal-v3.txt", "recover"),
        ("candidates-v3.txt", "recover"),
        ("folder-v3/checkpoint.npz", "load"),
    ],
)
def test_experiments_open_and_go_on(tmp_path, name, reopen):
    top = name.split("/")[0]
    (shutil.copytree if "/" in name else shutil.copy)(STORED / top, tmp_path / top)
    expected = EXPECTED[name]
    with getattr(bs.Experiment, reopen)(tmp_path / name) as experiment:
        assert [experiment.steps, experiment.late, len(experiment.log)] == expected["counts"]
        assert experiment.pending_ids == expected["pending_ids"]
        assert [experiment.dream.value, experiment.mean_reward] == pytest.approx(expected["figures"])
        assert list(experiment.decide(id=expected["retry"][0])[:3]) == expected["retry"]
        assert experiment.observe(expected["pending_ids"][0], 1.0)


def test_a_simulation_resumes(tmp_path):
    stored = shutil.copy(STORED / "simulation-v3.npz", tmp_path)
    options = {"seed": 3, "delay": 4, "checkpoint": stored, "resume": True}
    run = bs.simulate(bs.worlds.Cosine(), bs.Thompson(), steps=200, **options)
    assert [run.dream.value, run.regret] == pytest.approx(EXPECTED["simulation"])
    assert bs.simulate(bs.worlds.Cosine(), bs.Thompson(), steps=300, **options).steps == 300


def test_a_study_opens(tmp_path):
    stored = shutil.copy(STORED / "study-v3.npz", tmp_path)
    options = {"steps": 400, "replications": 3, "looks": (), "monitors": [bs.monitors.Winner()]}
    study = bs.replicate(bs.worlds.Rates({"a": 0.1, "b": 0.9}), "ab", checkpoint=stored, resume=True, **options)
    assert list(study.runs.regret) == pytest.approx(EXPECTED["study"])


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_logs_open(suffix):
    log = bs.read_log(STORED / f"log-v3.{suffix}")
    assert [len(log), log.pending, log.discarded, log.reward.sum(), log.propensity.sum()] == pytest.approx(
        EXPECTED["log"]
    )


@pytest.mark.parametrize("kind", ["linear", "boosted", "tree"])
def test_policies_open(kind):
    assert np.asarray(bs.load_policy(STORED / f"{kind}-v3.json").predict(PEOPLE)).tolist() == EXPECTED[kind]
