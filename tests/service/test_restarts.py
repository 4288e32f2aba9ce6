"""A service's file and folder from one start to the next, with no socket."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

import banditsim as bs
from banditsim.service.folder import StateFolder
from banditsim.service.server import Upkeep
from banditsim.service.settings import open_experiment

TWO = 'actions = ["old page", "new page"]\n'


@pytest.fixture
def start(tmp_path):
    def opened(toml=TWO, state="state"):
        (tmp_path / "shop.toml").write_text(toml)
        return open_experiment(tmp_path / "shop.toml", tmp_path / state)

    return opened


def _answer(experiment, count):
    experiment.observe_batch(experiment.decide_batch(count).id, [1] * count)


def test_a_misspelt_action_is_refused_and_nothing_is_lost(start):
    start().close()
    with pytest.raises(bs.InputError, match=r"no longer lists 'new page'.*misspelt: 'new pgae'"):
        start('actions = ["old page", "new pgae"]')
    with start() as experiment:
        assert experiment.on_offer == experiment.actions == ("old page", "new page")


def test_actions_join_through_the_file_and_leave_when_it_says_so(start, caplog):
    start().close()
    with start('actions = ["old page", "third"]\nretired = ["new page"]') as experiment:
        assert experiment.on_offer == ("old page", "third")
        experiment.add_action("fourth")
        experiment.retire_action("third")
    with start() as experiment:
        assert experiment.on_offer == ("old page", "fourth")
    assert "'new page' is listed in actions, but was retired" in caplog.text


@pytest.mark.parametrize(
    ("toml", "named"),
    [(TWO + "stop_above = 0.2", "stop_above"), (TWO + "horizon = 100", "horizon"), ("", "actions")],
)
def test_a_restart_takes_no_new_design(start, toml, named):
    start().close()
    with pytest.raises(bs.InputError, match=f"{named} changed"):
        start(toml)


def test_a_window_can_be_added_and_releases_what_waits(start):
    with start() as experiment:
        experiment.decide()
        _answer(experiment, 200)
        assert experiment.scored == 0
    for _ in range(2):
        with start(TWO + "window = 50\ndefault_reward = 0") as experiment:
            assert (experiment.pending, experiment.mean_reward) == (0, pytest.approx(200 / 201))
    with pytest.raises(bs.InputError, match="window changed"):
        start(TWO + "window = 60\ndefault_reward = 0")


def test_the_backlog_is_the_files(start):
    with start(TWO + "backlog = 100") as experiment:
        experiment.decide()
        for _ in range(15):
            _answer(experiment, 10)
        assert (experiment.pending, experiment.discarded) == (0, 1)


@pytest.mark.parametrize(
    "toml",
    [
        'horizon = 500\ncontrol = "old page"',
        '[monitors]\nhorizon = 500\ncontrol = "old page"',
        'monitors.winner = { horizon = 500, control = "old page" }',
    ],
)
def test_a_horizon_and_a_control_bring_in_the_winner_monitor(start, toml):
    with start(TWO + toml) as experiment:
        assert experiment.engine.config.rules == {"winner": bs.monitors.Winner(control="old page", horizon=500)}


def test_stored_settings_are_still_checked(start, tmp_path):
    toml = 'actions = ["a", "b"]\nagent = "ts"\nwindow = "2 days"'
    start(toml).close()
    shutil.copy(Path(__file__).parents[1] / "stored" / "service-v1.json", tmp_path / "state" / "settings.json")
    with pytest.raises(bs.InputError, match=r"shop\.toml: window changed"):
        start(toml)


@pytest.mark.parametrize("damage", ["removed", "older", "emptied", "halved"])
def test_a_journal_that_lacks_what_the_log_shows_is_refused_with_a_way_forward(start, tmp_path, damage):
    journal = tmp_path / "state" / "journal"
    with start() as experiment:
        older = journal.read_bytes()
        _answer(experiment, 100)
    sound = journal.read_bytes()
    journal.unlink()
    if damage != "removed":
        journal.write_bytes({"older": older, "emptied": b"", "halved": sound[: len(sound) // 2]}[damage])
    with pytest.raises(bs.StorageError, match=r"put it back.*another --state.*warm_start"):
        start()
    with start(TWO + 'warm_start = "state/log"', "anew") as anew:
        assert anew.means() == pytest.approx([1, 1], abs=0.05)
    journal.write_bytes(sound)
    with start() as experiment:
        assert len(experiment.log) == 100


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_the_folder_is_its_owners_alone(start, tmp_path):
    (tmp_path / "made before").mkdir(0o755)
    for name in ("state", "made before"):
        start(state=name).close()
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o700


@pytest.mark.parametrize("writer", ["tempfile.TemporaryFile", "banditsim.data.log.Log.save"])
def test_health_fails_on_a_full_disk_before_any_call_does(start, tmp_path, monkeypatch, writer):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with start() as experiment:
        upkeep = Upkeep(experiment, StateFolder(tmp_path / "state"))
        _answer(experiment, 10)
        with monkeypatch.context() as patch:
            patch.setattr(writer, full)
            upkeep.do_round()
            with pytest.raises(bs.StorageError, match="No space left"):
                upkeep.check_health()
        upkeep.do_round()
        upkeep.check_health()
