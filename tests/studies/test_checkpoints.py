import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import banditsim as bs
from banditsim.studies import checkpoints
from banditsim.studies.tasks import Worker

COSINE = bs.worlds.Cosine()
STUDY = {"steps": 100, "replications": 60, "grid": {"agent": ["ucb", "eg"]}, "stop_above": 2.7, "jobs": 1}


@pytest.fixture
def saved(tmp_path):
    bs.replicate(COSINE, checkpoint=tmp_path / "study.npz", **STUDY)
    return tmp_path / "study.npz"


def test_an_interrupted_study_goes_on_without_repeating_a_run(tmp_path, monkeypatch):
    ran, work, path = [], Worker.run, tmp_path / "study.npz"
    straight = bs.replicate(COSINE, **STUDY)
    monkeypatch.setattr(Worker, "run", lambda worker, task: ran.extend(task.replications) or work(worker, task))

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
        ({"stop_above": 2.8}, "success.threshold was 2.7 and is now 2.8"),
        ({"stop_below": 1.0}, "futility.threshold was None and is now 1.0"),
        ({"monitors": [bs.monitors.Drift()]}, "drift was None"),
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
            assert "study.npz" in str(error)
            refused += 1
    assert refused > 20


def test_a_second_writer_is_refused(saved):
    def second(share):
        with pytest.raises(bs.StorageError, match="in use"):
            bs.replicate(COSINE, checkpoint=saved, resume=True, **STUDY)
        seen.append(share)

    seen = []
    bs.replicate(COSINE, checkpoint=saved, overwrite=True, progress=second, **STUDY)
    assert seen


@pytest.fixture
def first_release(tmp_path):
    """It holds 3 runs of UCB on the cosine world, of 80 steps, read at step 40 too."""
    return Path(shutil.copy(Path(__file__).parents[1] / "stored" / "study-v1.npz", tmp_path / "study.npz"))


def test_a_finished_study_of_the_first_release_opens_as_it_was(first_release):
    before = first_release.read_bytes()
    result = bs.replicate(COSINE, steps=80, replications=3, checkpoint=first_release, resume=True)
    stored = np.load(first_release)["0"]
    for name in set(stored.dtype.names) - {"look", "stopped"}:
        np.testing.assert_array_equal(result.runs[name], stored[name][1::2])
    assert "another release" in result.warnings[0] and result.settings()["clipping"]["floor"] == 1
    assert set(result.to_frame().step) == {40, 80} and "<svg" in result.to_html()
    assert first_release.read_bytes() == before


def test_runs_of_the_first_release_are_kept_and_never_mixed_with_new_ones(first_release):
    before = first_release.read_bytes()
    result = bs.replicate(COSINE, steps=80, replications=5, checkpoint=first_release, resume=True)
    assert result.runs.equals(bs.replicate(COSINE, steps=80, replications=5).runs)
    assert "study.earlier.npz" in result.warnings[0]
    assert first_release.with_name("study.earlier.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed was 0"),
        ({"stop_above": 3.0}, "success.threshold was None"),
        ({"agent": bs.UCB(ridge=5)}, "ridge was 1.0"),
        ({"agent": "ts"}, "agent was UCB"),
        ({"world": bs.worlds.Cosine(noise=1.0)}, "noise was 0.5"),
    ],
)
def test_the_first_release_still_refuses_other_settings(first_release, change, words):
    with pytest.raises(bs.InputError, match=words):
        bs.replicate(**{"world": COSINE} | change, steps=80, replications=3, checkpoint=first_release, resume=True)


def test_runs_of_any_other_release_are_not_mixed_either(saved, monkeypatch):
    monkeypatch.setattr(checkpoints, "__version__", "99")
    result = bs.replicate(COSINE, checkpoint=saved, resume=True, **STUDY | {"replications": 61})
    assert "The 120 runs" in result.warnings[0]


def test_version_2_opens_in_a_later_release_whose_defaults_have_moved(tmp_path, monkeypatch):
    """It holds 3 runs of an even split on two rates, of 400 steps, with a Winner monitor."""
    path = shutil.copy(Path(__file__).parents[1] / "stored" / "study-v2.npz", tmp_path)
    monkeypatch.setattr(checkpoints, "__version__", "99")
    monkeypatch.setattr(bs.FixedSplit, "ridge", 7.0)
    study = {"steps": 400, "replications": 3, "looks": (), "checkpoint": path, "resume": True}
    world = bs.worlds.Rates({"a": 0.1, "b": 0.9})
    result = bs.replicate(world, "ab", monitors=[bs.monitors.Winner()], **study)
    assert result.winners == {"b": 1} and result.settings()["ridge"] == 1
    np.testing.assert_array_equal(result.runs.dream, np.load(path)["0"]["dream"])
    with pytest.raises(bs.InputError, match=r"winner\.margin was 0"):
        bs.replicate(world, "ab", **study)
