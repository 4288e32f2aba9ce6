"""Random live histories with faults at random points: a call happens whole or not at all, in memory and on disk."""

import collections
import contextlib
import os
import random
import re
import shutil
import signal
import sys
import time
import traceback
from datetime import timedelta

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

import banditsim as bs
from banditsim.errors import StorageError
from banditsim.models.base import RewardModel
from banditsim.online.live import calls, journal, log_folder

resource = pytest.importorskip("resource")
HISTORIES = int(os.environ.get("BANDITSIM_HISTORIES", "1000"))
IN_A_ROW = 10
PACKAGE = os.path.dirname(bs.__file__)


def _state(experiment):
    """Everything that a figure, the log or a later decision rests on."""
    engine = experiment.engine
    numbers = engine.state.state() | engine.model.stored() | dict(engine.agent.state())
    numbers["assigned"] = numbers["assigned"][: len(engine.units)]
    numbers["assigned_probabilities"] = numbers["assigned_probabilities"][: len(engine.units)]
    numbers |= engine.chunk.between(engine.state.settled, engine.state.decided).tables
    del numbers["in_order"]  # it is written when a row is settled
    numbers["decisions"] = repack_fields(numbers["decisions"])  # without the bytes between fields
    names = {"actions": engine.actions, "features": engine.schema.features, "metrics": engine.metrics}
    names |= {
        "units": list(engine.units.labels),
        "ids": dict(experiment._live.ids.steps),
        "late": dict(experiment._live.late),
    }
    names["late rewards"] = engine.history.late_count
    return names | {name: np.asarray(a).tobytes() for name, a in numbers.items() if not name.startswith("coverage")}


@contextlib.contextmanager
def _interrupt(rng, _):
    """Ctrl-C before a random line of ours. The few lines that apply an event get a quarter of them."""
    is_counting = rng.random() < 0.75
    left = int((rng.choice([30, 60, 200, 1500]) if is_counting else 15) * rng.random())

    def trace(frame, event, _):
        nonlocal left, is_counting
        is_counting |= frame.f_code.co_name == "apply"
        left -= is_counting and event == "line"
        if left < 0:
            raise KeyboardInterrupt
        in_hook = any(each.f_code.co_name == "guarded" for each, _ in traceback.walk_stack(frame))
        return trace if frame.f_code.co_filename.startswith(PACKAGE) and not in_hook else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


@contextlib.contextmanager
def _full_disk(rng, path):
    """The system refuses to let any file grow past a point inside, or just before, the next line of the journal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (rng.choice([0, path.stat().st_size + rng.randrange(120)]), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def _random_call(rng, experiment, made):
    def context():
        cells = {"age": rng.choice([rng.random(), rng.random(), None]), "city": f"c{rng.randrange(4)}"}
        return cells | ({"late": 1.0} if rng.random() < 0.05 else {})

    def name(kind, most):
        return rng.choice([None, f"{kind}{rng.randrange(most)}"])

    kind, offered, count = rng.random(), experiment.on_offer, rng.randint(1, 4)
    metrics = rng.choice([None, None, {rng.choice("mn"): rng.random()}])
    if kind < 0.35 or not made:
        options = {"unit": name("u", 5), "id": name("r", 80), "available": rng.choice([None, rng.sample(offered, 1)])}
        return "decide", (context(),), options
    if kind < 0.5:
        options = {"units": [name("u", 9) for _ in range(count)], "ids": [name("r", 80) for _ in range(count)]}
        return "decide_batch", ([context() for _ in range(count)],), options
    if kind < 0.78:
        return "observe", (rng.choice(made[-4:]), rng.random(), metrics), {}
    if kind < 0.88:
        ids = rng.sample(experiment.pending_ids, min(count, experiment.pending))
        ids = [id if isinstance(id, str) else int(id) for id in ids]
        return "observe_batch", (ids, [rng.random() for _ in ids], [metrics] * len(ids)), {}
    if kind < 0.91:
        return "discard", (rng.choice(made),), {}
    if kind < 0.97:
        return ("add_action", (f"a{rng.randrange(5)}",), {}) if kind < 0.95 else ("retire_action", (offered[0],), {})
    return "flush", (), {}


def _outcome(experiment, method, arguments, options):
    try:
        answer = getattr(experiment, method)(*arguments, **options)
    except StorageError:
        raise
    except bs.InputError as error:
        return type(error)
    if not method.startswith("decide"):
        return answer
    each = answer if method == "decide_batch" else [answer]
    return [(made.id if isinstance(made.id, str) else int(made.id), made.action, made.propensity) for made in each]


def _run_histories(rng, folder, clock, fault, tally, **plugins):
    """One after another on one experiment, so that the later ones start from every kind of state."""
    options = {"actions": ["a0", "a1"], "seed": 1, "sticky": rng.random() < 0.3}
    options |= {"features": rng.choice([None, {"age": float, "city": ["c0"], "late": float}])}
    windows = [{"window": 3}, {"window": 2, "default_reward": 0}, {"window": timedelta(seconds=4), "default_reward": 0}]
    options |= rng.choice([{}, *windows]) | {"agent": bs.Thompson(clipping=bs.Clipping(warmup=2))} | plugins
    path, log = folder / "journal", rng.choices([True, False, folder / "log"], [14, 5, 1])[0]
    path = path if fault is _full_disk or rng.random() < 0.75 else None
    live, faithful, made = bs.Experiment(**options, journal=path, log=log), bs.Experiment(**options), []
    for _ in range(IN_A_ROW):
        for _ in range(5):
            call, clock[0] = _random_call(rng, faithful, made), clock[0] + 1
            if options.get("window") == timedelta(seconds=4):  # what time alone does is no part of a call
                live.flush(), faithful.flush()
            answer = (
                _try(rng, live, faithful, call, fault(rng, path), tally)
                if rng.random() < 0.6
                else _outcome(live, *call)
            )
            assert answer is ... or answer == _outcome(faithful, *call)
            made += [id for id, *_ in answer] if isinstance(answer, list) else []
        recovered = bs.Experiment.recover(path, read_only=True, agent=plugins.get("agent")) if path else live
        assert _state(live) == _state(faithful) == _state(recovered)
    live.close()
    if isinstance(log, os.PathLike) and len(faithful.log):
        assert bs.read_log(log).to_frame()[["step", "reward"]].equals(faithful.log.to_frame()[["step", "reward"]])
    assert live.to_dict() == recovered.to_dict() == faithful.to_dict()


def _try(rng, live, faithful, call, fault, tally):
    """The call's answer, at once or on a retry, or ... if there was none. `faithful` gets no faults."""
    before = _state(live)
    try:
        with fault:
            return _outcome(live, *call)
    except (KeyboardInterrupt, StorageError, ZeroDivisionError) as error:
        happened = _state(live) != before
        tally[type(error).__name__, call[0], happened] += 1
        assert not (happened and isinstance(error, StorageError))
        if taken := re.search(r"The first (\d+) of", " ".join(getattr(error, "__notes__", ()))):
            call = (call[0], tuple(column[: int(taken[1])] for column in call[1]), call[2])  # as a user's model may do
    if happened:
        _outcome(faithful, *call)
        assert _state(live) == _state(faithful)
    return ... if happened or rng.random() < 0.5 else _outcome(live, *call)


@pytest.fixture
def clock(monkeypatch):
    """With sizes so small that short histories cross every kind of upkeep."""
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(calls, "UPKEEP_ROWS", 7)
    monkeypatch.setattr(calls, "FIRST_ROWS", 4)
    monkeypatch.setattr(log_folder, "PART_ROWS", 4)
    return now


def test_interrupts_and_full_disks(tmp_path, clock, monkeypatch):
    tally, resume = collections.Counter(), journal.Journal.resume

    def compacting_soon(self, *sizes):
        resume(self, *sizes)
        self.compact_at = self.size + rng.choice([500, 2000, 4000])

    monkeypatch.setattr(journal.Journal, "resume", compacting_soon)
    for seed in range(HISTORIES // IN_A_ROW):
        rng = random.Random(seed)
        try:
            _run_histories(rng, tmp_path / "state", clock, _interrupt if seed % 3 else _full_disk, tally)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        shutil.rmtree(tmp_path / "state", ignore_errors=True)
    assert tally.total() > HISTORIES
    for method in ("decide", "decide_batch", "observe", "observe_batch", "add_action"):
        assert tally["KeyboardInterrupt", method, False] and tally["StorageError", method, False]
    assert tally["KeyboardInterrupt", "decide", True] and tally["KeyboardInterrupt", "observe_batch", True]


_TRIPWIRE = []  # of the users' code below: how many more calls go well, and what happens then


def _trip():
    if _TRIPWIRE:
        _TRIPWIRE[0] -= 1
        if _TRIPWIRE[0] == -1:
            _TRIPWIRE[1]()


class Averages(RewardModel):
    def build(self):
        self.table = np.ones((2, 10))

    def predict(self, context):
        _trip()
        counts, sums = self.table[:, : len(self.spec.actions)]
        return sums / counts, 1 / counts

    def update(self, context, action, reward):
        _trip()
        self.table[:, action] += 1, reward

    def grow(self, before):
        _trip()

    def state(self):
        return {"table": self.table}

    def load_state(self, arrays):
        self.table[:] = arrays["table"]


class Wavering(bs.Agent):
    has_state, asked = True, 0

    def probabilities(self, means, widths, step):
        self.asked += 1
        _trip()
        odds = np.exp(means * (self.asked % 3 + 1))
        return odds / odds.sum()

    def state(self):
        return {"asked": self.asked}

    def load_state(self, arrays):
        self.asked = int(arrays["asked"])


@contextlib.contextmanager
def _plugin_fault(rng, _):
    _TRIPWIRE[:] = rng.randrange(4), rng.choice([lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGINT)])
    try:
        yield
    finally:
        _TRIPWIRE.clear()


def test_errors_and_ctrl_c_inside_a_users_code(tmp_path, clock):
    tally, clipping = collections.Counter(), bs.Clipping(warmup=1)
    for seed in range(HISTORIES // IN_A_ROW // 5):
        agent = (Wavering if seed % 2 else bs.UCB)(model=Averages, clipping=clipping)
        try:
            _run_histories(random.Random(seed), tmp_path / str(seed), clock, _plugin_fault, tally, agent=agent)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert all(
        tally["ZeroDivisionError", method, False] for method in ("decide", "decide_batch", "observe", "observe_batch")
    )
    assert tally["KeyboardInterrupt", "decide", True]


def test_a_monitors_error_comes_after_the_reward_and_its_stop_is_in_the_journal(tmp_path):
    def third_reward(status):
        return 1 / (status.steps - status.pending - 1) < 0.6

    with bs.Experiment(monitors=[third_reward], journal=tmp_path / "journal") as live:
        ids = live.decide_batch(3).id
        with pytest.raises(ZeroDivisionError, match="reward was taken"):
            live.observe(ids[0], 1.0)
        live.observe(ids[1], 1.0), live.observe(ids[2], 1.0)
    recovered = bs.Experiment.recover(tmp_path / "journal", monitors=[third_reward])
    assert (recovered.stopped, recovered.to_dict()) == ("third_reward", live.to_dict())
