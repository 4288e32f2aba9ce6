import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import banditsim as bs
from banditsim.studies import parallel

SIZE = {"steps": 60, "replications": 400, "looks": [45], "delay": 3}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


def parts(folder, lose=False):
    """A world of lambdas and an agent of our own. Each process that draws rows leaves a note in `folder`."""
    home = os.getpid()

    def context(rng, rows):
        note = folder / str(os.getpid())
        if os.getpid() != home:
            with note.open("a") as file:
                file.write(".")
            if lose and note.stat().st_size > 2 and not (folder / "lost").exists():
                (folder / "lost").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return rng.random((rows, 2))

    class Softmax:
        def probabilities(self, means, widths, step):
            weights = np.exp(3 * (means - means.max()))
            return weights / weights.sum()

    return bs.worlds.Function(context=context, mean=lambda x: x, noise=0.3), Softmax()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return bs.replicate(*parts(tmp_path_factory.mktemp("alone")), jobs=1, **SIZE)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(parallel, "WORTHWHILE_SECONDS", 1e-6)


def test_workers_give_the_same_rows_even_if_one_is_lost(alone, tmp_path, eager, caplog):
    shared = bs.replicate(*parts(tmp_path, lose=True), jobs=2, **SIZE)
    assert (tmp_path / "lost").exists()
    assert "A worker was lost" in caplog.text
    assert shared.runs.equals(alone.runs)
    assert shared.to_frame().equals(alone.to_frame())


def test_a_small_study_starts_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "_in_processes", lambda *_: (tmp_path / "hired").touch() or ())
    bs.replicate(bs.worlds.Cosine(), steps=100, replications=20, jobs=8)
    assert not list(tmp_path.iterdir())


def test_a_study_that_cannot_be_sent_runs_here(eager, caplog):
    world = bs.worlds.Cosine()
    world.lock = threading.Lock()
    result = bs.replicate(world, steps=100, replications=100, jobs=2)
    assert "runs on one core" in caplog.text
    assert len(result.runs) == 100


def test_an_error_in_a_plugin_is_raised():
    class Late:
        def probabilities(self, means, widths, step):
            return [0.5, 0.5] if step < 250 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        bs.replicate(bs.worlds.Cosine(), Late(), steps=300, replications=5, jobs=2)


def test_dask_gives_the_same_rows_even_if_a_worker_is_lost(alone, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=50, **LOOPBACK) as place:
        shared = bs.replicate(*parts(tmp_path, lose=True), scheduler=place.scheduler_address, **SIZE)
    assert (tmp_path / "lost").exists()
    assert shared.to_frame().equals(alone.to_frame())
    assert shared.runs.equals(alone.runs)


def test_a_study_that_kills_every_dask_worker_ends_with_an_error():
    distributed = pytest.importorskip("distributed")
    import dask

    home = os.getpid()

    def context(rng, rows):
        if os.getpid() != home:
            os._exit(1)
        return rng.random((rows, 2))

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=50, **LOOPBACK) as place,
        pytest.raises(bs.InputError, match="cluster could not go on"),
    ):
        world = bs.worlds.Function(context=context, mean=lambda x: x, noise=0.3)
        bs.replicate(world, scheduler=place.scheduler_address, steps=60, replications=10)


def test_dask_gets_the_code_of_a_module_that_only_we_have(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("SHARE = 0.25\nclass Rule:\n    def share(self):\n        return SHARE\n")
    monkeypatch.syspath_prepend(tmp_path)
    parcel = parallel._packed(__import__("only_here").Rule(), with_modules=True)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).share())"
    assert subprocess.run([sys.executable, "-c", program], input=parcel, capture_output=True).stdout.strip() == b"0.25"


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    import socket

    monkeypatch.setattr(parallel, "CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(bs.InputError, match=r"Cannot reach the Dask scheduler tcp://127\.0\.0\.1"):
            bs.replicate(bs.worlds.Cosine(), scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}")
