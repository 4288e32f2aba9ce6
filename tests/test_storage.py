import errno
import io
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from banditsim.errors import InputError, StorageError
from banditsim.outputs import write_text
from banditsim.storage import WriterLock, is_container, open_container, write_container

STORED = Path(__file__).parent / "stored"


def _container(version=2):
    write_container(file := io.BytesIO(), "study", version, {"seed": np.int64(3)}, {"file": np.arange(40.0), "n": 7})
    return file.getvalue()


def _opened(data, kind="study"):
    with open_container(io.BytesIO(data), "saved.npz", kind, 2) as parts:
        return parts


def test_a_container_gives_back_what_it_was_given():
    header, arrays = _opened(_container())
    assert header == {"seed": 3, "format": "banditsim study", "version": 2}
    assert {name: array.tolist() for name, array in arrays.items()} == {"file": list(range(40)), "n": 7}


@pytest.mark.parametrize("kind", ["simulation", "live experiment"])
def test_version_1_checkpoints_open(kind):
    path = STORED / f"{kind.split()[-1]}-v1.npz"
    with open_container(path, path, kind, 2) as (header, arrays):
        assert header["version"] == 1 and arrays and is_container(path)


def test_a_newer_version_or_another_kind_is_named():
    with pytest.raises(StorageError, match=r"saved\.npz was written by a newer banditsim"):
        _opened(_container(3))
    with pytest.raises(StorageError, match="of a study, not of a simulation"):
        _opened(_container(), "simulation")


def test_damage_is_refused_or_harmless():
    whole, rng = _container(), np.random.default_rng(0)
    for position in rng.integers(len(whole), size=300):
        data = bytearray(whole)
        data[position] ^= 1 << rng.integers(8)
        try:
            with open_container(io.BytesIO(data), "saved.npz", "study", 2) as (header, arrays):
                values = header["seed"], arrays["file"].tolist(), arrays["n"]
        except StorageError:
            continue
        assert values == (3, list(range(40)), 7)


@pytest.mark.parametrize("name", ["", "journal.txt"])
def test_a_second_writer_is_refused_until_the_first_lets_go(tmp_path, name):
    with WriterLock(tmp_path / name), pytest.raises(StorageError, match="in use"):
        WriterLock(tmp_path / name)
    WriterLock(tmp_path / name)  # let go at once, since nothing refers to it
    WriterLock(tmp_path / name).release()
    assert not list(tmp_path.iterdir())


def test_a_copied_folder_is_free_and_a_moved_one_is_noticed(tmp_path):
    (tmp_path / "a").mkdir()
    with WriterLock(tmp_path / "a") as lock:
        WriterLock(shutil.copytree(tmp_path / "a", tmp_path / "copy")).check()
        (tmp_path / "a").rename(tmp_path / "moved")
        with pytest.raises(StorageError, match="moved"):
            lock.check()
        with pytest.raises(StorageError, match="in use"):
            WriterLock(tmp_path / "moved")


_FORKING = """
import os, sys
from banditsim.errors import StorageError
from banditsim.storage import WriterLock
lock = WriterLock(sys.argv[1])
if not os.fork():
    refused = 0
    for attempt in (lock.check, lambda: WriterLock(sys.argv[1])):
        try:
            attempt()
        except StorageError:
            refused += 1
    lock.release()
    print(refused, flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_no_lock_and_a_killed_process_leaves_none(tmp_path):
    command = [sys.executable, "-c", _FORKING, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "2\n"
        with pytest.raises(StorageError, match="in use"):
            WriterLock(tmp_path)
        parent.send_signal(signal.SIGKILL)
        parent.wait()
        WriterLock(tmp_path).check()  # although the child lives on


def test_the_folder_is_synced_after_the_rename(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "out.txt"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists())))
    write_text(path, "text")
    assert synced == [(False, False), (True, True)]


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_text(path := tmp_path / "out.txt", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="No space") as caught:
        write_text(path, "new")
    assert isinstance(caught.value, InputError)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
