"""What happens to a live experiment when its files, its clock or its rewards go wrong."""

import os
import shutil
import time
from datetime import timedelta

import pytest

import banditsim as bs
from banditsim.online.live import calls, log_folder, store

YEAR = 365 * 86_400


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(log_folder, "PART_ROWS", 100)
    monkeypatch.setattr(store, "_CHECK_SECONDS", -1.0)

    def started(name="state", **options):
        return bs.Experiment(journal=tmp_path / name / "journal", log=tmp_path / name / "log", **options)

    return started


@pytest.fixture
def clock(monkeypatch):
    now = [1e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def _answer(experiment, count):
    experiment.observe_batch(experiment.decide_batch(count).id, [1.0] * count)


def _swap_for_a_copy(path):
    os.replace(shutil.copy(path, path.with_name("copy")), path)


DAMAGE = {
    "removed": lambda state: (state / "journal").unlink(),
    "replaced": lambda state: _swap_for_a_copy(state / "journal"),
    "cut": lambda state: os.truncate(state / "journal", 1_000),
    "overwritten": lambda state: (state / "journal").write_bytes(bytes(10**6)),
    "log removed": lambda state: shutil.rmtree(state / "log"),
    "all moved": lambda state: state.rename(state.with_name("moved")),
}


@pytest.mark.skipif(os.name != "posix", reason="changes files that are open")
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_call_is_acknowledged_once_the_files_are_not_ours(start, tmp_path, damage):
    experiment = start()
    waiting = experiment.decide()
    DAMAGE[damage](tmp_path / "state")
    for call in (experiment.decide, lambda: experiment.observe(waiting.id, 1.0), experiment.check_writable):
        with pytest.raises(bs.StorageError, match=r"state.(journal|log)"):
            call()
    assert (experiment.steps, experiment.pending) == (1, 1)


def test_a_removed_part_is_written_again_or_named(start, tmp_path, caplog):
    with start() as experiment:
        _answer(experiment, 250)
        experiment.flush()
        first, _, last = sorted((tmp_path / "state" / "log").glob("steps-*"))
        first.unlink()
        last.unlink()
        experiment.save(tmp_path / "checkpoint")
    assert list(bs.read_log(tmp_path / "state" / "log").step) == list(range(101, 251))
    with bs.Experiment.load(tmp_path / "checkpoint") as experiment:
        assert experiment.decide().id == 250
    assert f"lacks 1 of its parts, from {first.name}" in caplog.text


def test_a_journal_that_lacks_decisions_of_the_log_is_refused_with_a_way_forward(start, tmp_path):
    journal = tmp_path / "state" / "journal"
    with start() as experiment:
        _answer(experiment, 30)
        size = journal.stat().st_size
        _answer(experiment, 30)
    os.truncate(journal, size)
    with pytest.raises(bs.StorageError, match=r"30 decisions, but its log has 60.*move steps-0+1\.parquet"):
        bs.Experiment.recover(journal)
    (tmp_path / "state" / "log" / "steps-000000000001.parquet").unlink()
    with bs.Experiment.recover(journal) as experiment:
        assert len(experiment.log) == 30


def test_rewards_that_only_the_log_has_are_kept_aside(start, tmp_path, caplog):
    journal = tmp_path / "state" / "journal"
    with start() as experiment:
        ids = experiment.decide_batch(30).id
        size = journal.stat().st_size
        experiment.observe_batch(ids, [1.0] * 30)
    os.truncate(journal, size)
    with bs.Experiment.recover(journal) as experiment:
        assert experiment.pending == 30 and "_superseded-1" in caplog.text
    assert bs.read_log(tmp_path / "state" / "log" / "_superseded-1").reward.sum() == 30


def test_another_experiments_journal_does_not_overwrite_the_log(start, tmp_path, clock, caplog):
    for name, count in (("state", 30), ("other", 50)):
        clock[0] += 1
        with start(name) as experiment:
            _answer(experiment, count)
    shutil.copy(tmp_path / "other" / "journal", tmp_path / "state")
    bs.Experiment.recover(tmp_path / "state" / "journal").close()
    assert len(bs.read_log(tmp_path / "state" / "log" / "_superseded-1")) == 30 and "_superseded-1" in caplog.text


def test_an_ordinary_restart_sets_nothing_aside(start, tmp_path, caplog):
    with start(window=20) as experiment:
        for step in range(260):
            made = experiment.decide()
            if step % 7:
                experiment.observe(made.id, step / 3)
    bs.Experiment.recover(tmp_path / "state" / "journal").close()
    assert not caplog.text and not list((tmp_path / "state" / "log").glob("_superseded*"))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("default", [None, 0.0])
def test_windows_close_again_after_the_clock_was_a_year_ahead(start, tmp_path, clock, restarts, default):
    experiment = start(window=timedelta(hours=1), default_reward=default)
    closed_early = experiment.decide_batch(2).id
    clock[0] += YEAR
    experiment.decide()
    clock[0] -= YEAR
    if restarts:
        experiment.close()
        experiment = bs.Experiment.recover(tmp_path / "state" / "journal")
    assert not experiment.observe(closed_early[0], 1.0) and experiment.late == 1
    _answer(experiment, 50)
    experiment.decide()
    assert experiment.pending == 2
    clock[0] += 3_601
    _answer(experiment, 50)
    assert (experiment.pending, experiment.engine.settled) == (0, 104)
    assert experiment.mean_reward == pytest.approx(1 if default is None else 100 / 104)
    assert bs.monitor_log(experiment.log).mean_reward == experiment.mean_reward
    experiment.close()


def test_lost_rewards_leave_the_journal_bounded_and_a_window_can_be_added(start, tmp_path, monkeypatch):
    monkeypatch.setattr(log_folder, "PART_ROWS", 2_000)
    monkeypatch.setattr(calls, "REMEMBERED", 2_000)
    monkeypatch.setattr("banditsim.limits.BACKLOG", 15_000)
    monkeypatch.setattr("banditsim.online.live.journal.COMPACT_BYTES", 100_000)
    journal, sizes = tmp_path / "state" / "journal", []
    with start() as experiment:
        for batch in range(200):
            ids = experiment.decide_batch(1_000, ids=[f"r{batch}-{row}" for row in range(1_000)]).id
            answered = ids[batch % 10 == 0 :]
            experiment.observe_batch(answered, [1.0] * len(answered))
            sizes.append(journal.stat().st_size)
        assert (experiment.discarded, experiment.pending_ids) == (19, ["r190-0"])
    assert max(sizes[100:]) < 1.3 * max(sizes[:100])
    with bs.Experiment.recover(journal) as experiment:
        experiment.set_window(500, default_reward=0)
        assert (experiment.pending, experiment.engine.settled) == (0, 200_000)
    with bs.Experiment.recover(journal) as experiment:
        assert experiment.window == 500 and len(experiment.log) == 200_000 - 19
