import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import banditsim as bs
from banditsim.studies import checkpoints
from banditsim.studies.bench import Bench
from banditsim.studies.sheets import Sheet

COSINE = bs.worlds.Cosine()
STUDY = {"steps": 100, "replications": 60, "grid": {"agent": ["ucb", "eg"]}, "stop_above": 2.7, "jobs": 1}


@pytest.fixture
def saved(tmp_path):
    bs.replicate(COSINE, checkpoint=tmp_path / "study.npz", **STUDY)
    return tmp_path / "study.npz"


def test_an_interrupted_study_goes_on_without_repeating_a_run(tmp_path, monkeypatch):
    ran, work, path = [], Bench.work, tmp_path / "study.npz"
    straight = bs.replicate(COSINE, **STUDY)
    monkeypatch.setattr(Bench, "work", lambda bench, task: ran.extend(task.replications) or work(bench, task))

    def interrupt(share):
        if share > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="of 120 runs"):
        bs.replicate(COSINE, checkpoint=path, progress=interrupt, **STUDY)
    assert 60 < len(ran) < 120
    resumed = bs.replicate(COSINE, checkpoint=path, resume=True, **STUDY)
    assert len(ran) == 120
    assert resumed.runs.equals(straight.runs) and resumed.to_frame().equals(straight.to_frame())


def test_a_finished_study_grows(saved):
    more = STUDY | {"replications": 1_010}
    assert bs.replicate(COSINE, checkpoint=saved, resume=True, **more).runs.equals(bs.replicate(COSINE, **more).runs)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"steps": 120}, "steps was 100 and is now 120"),
        ({"delay": 4}, "delay.mean was"),
        ({"looks": [70]}, "looks was"),
        ({"grid": {"agent": ["ucb"]}}, "had 2 settings"),
        ({"grid": {"agent": ["ucb", "ts"]}}, "agent was EpsilonGreedy and is now Thompson"),
        ({"replications": 30}, "only 30 are asked for"),
        ({"resume": False}, "already exists"),
    ],
)
def test_other_settings_are_refused_by_name(saved, change, words):
    before = saved.read_bytes()
    with pytest.raises(bs.InputError, match=words):
        bs.replicate(COSINE, checkpoint=saved, **{"resume": True} | STUDY | change)
    assert saved.read_bytes() == before


@pytest.mark.parametrize(("kept_as", "named"), [(float, "share was 0.5"), (np.array, "plug-in")])
def test_a_changed_plugin_is_refused(tmp_path, kept_as, named):
    class Leaning:
        def __init__(self, share):
            self.share = kept_as(share)

        def probabilities(self, means, widths, step):
            return [self.share, 1 - self.share]

    options = {"steps": 60, "replications": 2, "checkpoint": tmp_path / "study.npz", "resume": True}
    bs.replicate(COSINE, Leaning(0.5), **options)
    with pytest.raises(bs.InputError, match=named):
        bs.replicate(COSINE, Leaning(0.6), **options)


def test_a_newer_file_is_refused(saved):
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("stamp.json", json.dumps({"format": "study", "version": 99}))
    with pytest.raises(bs.InputError, match=r"study\.npz was written by a newer"):
        bs.replicate(COSINE, checkpoint=saved, resume=True, **STUDY)


def test_a_damaged_file_gives_our_error_or_the_right_result(saved):
    whole, rng = saved.read_bytes(), np.random.default_rng(0)
    right, refused = bs.replicate(COSINE, **STUDY).runs, 0
    for place in [*rng.integers(len(whole), size=15), *(len(whole) - rng.integers(1, 300, size=25))]:
        flipped = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
        saved.write_bytes(flipped if place % 4 else whole[:place])
        try:
            assert bs.replicate(COSINE, checkpoint=saved, resume=True, **STUDY).runs.equals(right)
        except bs.InputError as error:
            assert "study.npz is damaged" in str(error)
            refused += 1
    assert refused > 20


def test_the_stored_sample_opens():
    """It holds 3 runs of UCB on the cosine world, of 80 steps, read at step 40 too."""
    path = Path(__file__).parents[1] / "stored" / "study-v1.npz"
    with zipfile.ZipFile(path) as archive:
        settings = json.loads(archive.read("stamp.json"))["settings"]
    sheet = Sheet(5, 80, None)
    sheet.open()
    checkpoints.Checkpoint(path, settings, [sheet]).load()
    assert sheet.spans(done=False) == [range(3, 5)]
    rows = sheet.read(range(3))
    assert rows["look"].tolist() == [40, 80] * 3
    assert rows["true_optimal"] == pytest.approx(3.274128)
