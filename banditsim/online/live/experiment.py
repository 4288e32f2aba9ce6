"""A live experiment: ask for decisions, report rewards, and look at the intervals as often as you like."""

import logging
import math
import os
import secrets
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.data.log import Log
from banditsim.errors import InputError, StorageError
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine import previews
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.schema import Schema
from banditsim.online.estimators.base import NEVER
from banditsim.online.interrupts import uninterrupted
from banditsim.online.live import log_folder, persistence
from banditsim.online.live.decisions import Decision, Decisions, action_labels, action_table
from banditsim.online.live.engine import LiveEngine
from banditsim.online.live.ids import unit_label
from banditsim.online.live.runner import Runner, new_live_state
from banditsim.online.records import NO_UNIT, PENDING
from banditsim.online.results import charts
from banditsim.online.results.status import Status
from banditsim.outputs import atomic
from banditsim.report.document import Chart

_RUNNERS: weakref.WeakSet[Runner] = weakref.WeakSet()


class Experiment(Status):
    """Safe to call from several threads. A call happens whole or not at all, in memory and on disk.

    actions: labels, how many there are, or a dict from labels to their features, which then share one model.
    features: a count, names, or a dict from names to `float` or a list of categories. By default, what contexts bring.
    window: how long a reward may take: a number of later decisions, or a timedelta. After that the decision gets
        `default_reward` or, without one, is discarded.
    log: True keeps the log in memory, a folder keeps it on disk, and False keeps none.
    journal: a new file that gets every call before it returns, for `recover`. With `sync`, it outlives a power cut too,
        and not only the process.
    warm_start: an earlier log for the model to learn from. Its rows do not enter the intervals.
    The other options are those of `ConfigOptions`. With no `seed`, one is drawn, so that experiments are independent.

    >>> import banditsim as bs
    >>> experiment = bs.Experiment(bs.Thompson(), actions=["email", "call"])
    >>> decision = experiment.decide({"age": 42, "region": "north"}, unit="u17")
    >>> experiment.observe(decision.id, 1.0)
    True
    """

    engine: LiveEngine

    def __init__(
        self,
        agent: Any = None,
        actions: int | Sequence[Any] | Mapping[Any, Any] = 2,
        *,
        features: Any = None,
        window: float | timedelta | None = None,
        default_reward: float | None = None,
        log: bool | str | Path = True,
        journal: str | Path | None = None,
        sync: bool = False,
        warm_start: Log | None = None,
        **options: Unpack[ConfigOptions],
    ) -> None:
        if options.get("seed") is None:
            options["seed"] = secrets.randbits(48)
        if not isinstance(log, bool | str | os.PathLike | None) or log == "":
            raise InputError(f"log must be true, false or a folder, not {log!r:.80}.")
        labels, config = action_labels(actions), Config.of(agent, **options)
        engine = LiveEngine(config, labels, Schema.declared(features), log is True, action_table(actions))
        live = new_live_state(engine, window, default_reward)
        if warm_start is not None:
            persistence.warm_start(engine, warm_start)
        runner = Runner(engine, live)
        if not isinstance(log, bool | None):
            rows = min(max(log_folder.PART_BYTES // engine.row_bytes, 256), log_folder.PART_ROWS)
            engine.folder = log_folder.LogFolder(log, rows)
            engine.folder.claim(engine.chunk, new=True)
            engine.scratch_folder = engine.folder.path
        self._take_over(runner, journal, sync)

    def _take_over(self, runner: Runner, new_journal: str | Path | None = None, sync: bool = False) -> Self:
        engine = runner.engine
        try:
            if not engine.log.in_memory:
                engine.estimators.update_all()  # compiles now what a call would otherwise wait for
            if new_journal is not None:
                persistence.start_journal(runner, new_journal, sync=sync)
        except BaseException:
            runner.release()
            raise
        self._runner, self.engine, self._lock = runner, engine, engine.lock
        # Python that runs inside a kernel cannot be taken back halfway, so Ctrl-C waits for it.
        self._guarded = (lambda call: call) if engine.is_compiled else uninterrupted
        self._decide, self._observe = self._guarded(runner.decide), self._guarded(runner.observe)
        _RUNNERS.add(runner)
        if engine.folder is not None or runner.journal is not None:
            weakref.finalize(self, _close_unattended, runner)
        return self

    def decide(
        self, context: Any = None, available: Sequence[Any] | None = None, *, unit: Any = None, id: Any = None
    ) -> Decision:
        """Choose an action for a dict of named values or a sequence of numbers, from all actions or those listed.

        unit: who the decision is for, if they may come back. The intervals then allow for that.
        id: your own name for the decision. A repeated one gets its first decision again, so a retry is safe.
        """
        with self._lock:
            return self._decide(context, available, unit, id)

    def decide_batch(
        self,
        contexts: Any,
        available: Sequence[Sequence[Any] | None] | None = None,
        *,
        units: Any = None,
        ids: Any = None,
    ) -> Decisions:
        """`decide` for each row of an array, a data frame or a list; or so many times, with no context."""
        with self._lock:
            return self._guarded(self._runner.decide_batch)(contexts, available, units, ids)

    def observe(
        self, id: Any, reward: float, metrics: Mapping[str, float | None] | None = None, *, allow_repeat: bool = False
    ) -> bool:
        """Report a decision's reward, once, at any later time. One after its window is only counted, and gives False.

        metrics: other outcomes of the decision, for guardrails and the log.
        allow_repeat: let an exact repeat give False, and not `DuplicateError`.
        """
        with self._lock:
            return self._observe(id, reward, metrics, allow_repeat, self)

    def observe_batch(self, ids: Any, rewards: ArrayLike, metrics: Any = None, *, allow_repeat: bool = False) -> int:
        """`observe` for each pair. If any is refused, none is taken. Returns how many were taken in time.

        metrics: a dict of columns, a data frame, or a dict for each row.
        """
        with self._lock:
            return self._guarded(self._runner.observe_rows)(ids, rewards, metrics, kernels.ON_TIME, allow_repeat, self)

    def discard(self, id: Any, *, allow_repeat: bool = False) -> None:
        """Give up on a decision's reward, so that it no longer holds the intervals back."""
        with self._lock:
            self._guarded(self._runner.observe_rows)([id], [math.nan], None, kernels.DISCARD, allow_repeat, self)

    def add_action(self, action: Any, features: Any = None, *, allow_repeat: bool = False) -> None:
        """Put a new action on offer. It needs features if the others have them."""
        with self._lock:
            self._runner.add_action(action, features, allow_repeat)

    def retire_action(self, action: Any, *, allow_repeat: bool = False) -> None:
        """Stop choosing an action for good, in `policy` too. Its pending decisions still take their rewards."""
        with self._lock:
            self._runner.retire_action(action, allow_repeat)

    @property
    def on_offer(self) -> tuple[Any, ...]:
        """The actions that are not retired."""
        with self._lock:
            return tuple(self.actions[at] for at in np.flatnonzero(self.engine.state.retired_at == NEVER))

    @property
    def seed(self) -> int:
        """The one that was given, or drawn."""
        return self.engine.config.seed

    @property
    def pending_ids(self) -> list[Any]:
        """The decisions that wait for a reward, oldest first. Ids of your own are given as text."""
        with self._lock:
            chunk, ids = self.engine.chunk, self.engine.ids
            steps = (chunk.first + np.flatnonzero(chunk.decisions["status"] == PENDING)).tolist()
            self.engine.release_memory()
            own = {step: key for key, step in ids.steps.items() if type(key) is str}
            return [own[step] if step in own else ids.number_type(step) for step in steps]

    def probabilities(
        self, context: Any = None, available: Sequence[Any] | None = None, *, unit: Any = None
    ) -> NDArray[np.float64]:
        """The probabilities that `decide` would draw from now. Nothing changes."""
        with self._lock:
            engine, mask = self.engine, self._runner.mask(available)
            code = engine.units.get(unit_label(engine.units, unit), NO_UNIT)
            return previews.look(
                engine, engine.schema, context, mask, kernels.PREVIEW, code
            ).state.scores.probabilities.copy()

    def _context_schema(self) -> Schema:
        return self.engine.schema

    def _charts(self) -> list[Chart]:
        with self._lock:
            engine, others = self.engine, super()._charts()
            if engine.log.in_memory or not engine.state.buffer.first:
                return others
            return [charts.intervals_over_time(self, engine.history_trace()), *others]

    @property
    def log(self) -> Log:
        with self._lock:
            engine = self.engine
            if engine.folder is None or not (engine.state.buffer.first or engine.folder.complete):
                return super().log
            return engine.folder.read(engine.chunk, engine.part_to_log)

    def flush(self, *, thorough: bool = True) -> None:
        """Close the windows that have ended, and write the latest decisions and rewards to the log's folder.

        Unless `thorough`, a part in the middle of a long backlog waits until it has all its rewards.
        """
        with self._lock:
            self._guarded(self._runner.flush)("all" if thorough else "ends")

    def check_writable(self) -> None:
        """Raise `StorageError` if the experiment is closed, or has lost its journal or folder."""
        with self._lock:
            self._runner.check_writable()

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, atomically. It replaces an earlier checkpoint, but no other kind of file."""
        with self._lock, atomic(path, overwrite=persistence.may_replace(path)) as scratch, scratch.open("wb") as file:
            self.engine.write_log("all")
            persistence.write(self._runner, file, path)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        agent: Any = None,
        monitors: Sequence[Any] | None = None,
        estimators: Sequence[Any] | None = None,
        log: str | Path | None = None,
        journal: str | Path | None = None,
        sync: bool = False,
    ) -> Self:
        """Go on exactly where a checkpoint was saved. Files hold no code, so give any of your own again.

        log: the log's folder, if it no longer lies where it did relative to the checkpoint. It is locked at the first
            call that changes something, so a checkpoint can be read beside the experiment that wrote it.
        journal: start a new one.
        """
        runner = persistence.read(path, path, agent=agent, monitors=monitors, estimators=estimators, log=log)
        runner.ids.branch_off(runner.state.decided)
        return cls.__new__(cls)._take_over(runner, journal, sync)

    @classmethod
    def recover(
        cls,
        journal: str | Path,
        *,
        agent: Any = None,
        monitors: Sequence[Any] | None = None,
        estimators: Sequence[Any] | None = None,
        log: str | Path | None = None,
        sync: bool = False,
        read_only: bool = False,
    ) -> Self:
        """Rebuild an experiment from its journal, with every call that it acknowledged, and go on.

        A journal has one writer, and a second is refused. With `read_only`, look at it as it stands, beside any writer.
        """
        code = {"agent": agent, "monitors": monitors, "estimators": estimators}
        return cls.__new__(cls)._take_over(
            persistence.recover(journal, sync=sync, read_only=read_only, log=log, **code)
        )

    def close(self) -> None:
        """Flush the log, and let go of its folder and the journal. The experiment can still be read."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_unattended(runner: Runner) -> None:
    """When nothing refers to the experiment any more, or the process exits."""
    try:
        runner.close()
    except StorageError as error:
        runner.release()
        logging.getLogger("banditsim").warning("Warning: the log lacks its latest rows. %s", error)


def _after_fork() -> None:
    for runner in _RUNNERS:
        runner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
