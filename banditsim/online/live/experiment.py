"""A live experiment: ask for decisions, report rewards, and look at the intervals as often as you like."""

import logging
import os
import secrets
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.agents.loading import built_in_name
from banditsim.data.log import Log
from banditsim.data.logs.base import PENDING
from banditsim.data.schema import Schema
from banditsim.errors import InputError, StorageError
from banditsim.interval import defined
from banditsim.online.engine import previews
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.exploration import is_river_classifier
from banditsim.online.engine.requests import ACTION, GREEDY, PROBABILITIES, Batch
from banditsim.online.estimators.base import Figures
from banditsim.online.interrupts import DeferringLock
from banditsim.online.live import batches, log_folder, persistence, repeats
from banditsim.online.live.calls import Calls
from banditsim.online.live.decisions import Decision, Decisions, action_labels, catalogue_of, metric_rows, one_each
from banditsim.online.live.events import Live, changed
from banditsim.online.live.ids import id_key
from banditsim.online.live.progress import Progress
from banditsim.online.live.store import Store
from banditsim.online.live.warm_start import read_warm_start, warm_start_from
from banditsim.online.results.findings import window_in_words
from banditsim.online.results.status import Status
from banditsim.online.results.summary import Summary
from banditsim.outputs import atomic

CANDIDATES = "candidates"  # in place of actions
_OPEN: weakref.WeakSet[Calls] = weakref.WeakSet()
_new_tuple = tuple.__new__  # three times as quick as calling a named tuple's class


class Experiment(Status):
    """Safe to call from several threads. A call happens whole or not at all, in memory and on disk.

    actions: labels, how many there are, or a dict from labels to their features, which then share one model. With
        none, each decision brings its `candidates`; if the first brings none, there are the two actions 0 and 1.
        The word "candidates" rules that out.
    features: a count, names, or a dict from names to `float` or a list of categories. By default, what contexts bring.
    window: how long a reward may take: a number of later decisions, or a timedelta. After that the decision gets
        `default_reward` or, without one, is discarded.
    backlog: the most decisions that may come after one that waits, by default 500,000 or the window if that is more.
        Past it, that one is treated as if its window had closed.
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

    def __init__(
        self,
        agent: Any = None,
        actions: int | Sequence[Any] | Mapping[Any, Any] | None = None,
        *,
        features: Any = None,
        window: float | timedelta | None = None,
        default_reward: float | None = None,
        backlog: int | None = None,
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
        earlier = None if warm_start is None else read_warm_start(warm_start)
        candidate_schema: Schema | None
        learns_candidates = actions is None and earlier is not None and earlier.candidates is not None
        if learns_candidates or (isinstance(actions, str) and actions == CANDIDATES):
            labels = ()
            candidate_schema = Schema(subject="candidate")
            catalogue = None
        else:
            labels = action_labels(2 if actions is None else actions)
            candidate_schema, catalogue = catalogue_of(actions)
        shape: dict[str, Any] = {"candidate_schema": candidate_schema, "catalogue": catalogue, "log": log is True}
        engine = Engine(Config.of(agent, **options), labels, Schema.declared(features), live=True, **shape)
        live = Live(engine, backlog)
        live.use_window(live.checked_window(window, default_reward))
        live.may_take_candidates = actions is None and earlier is None
        if earlier is not None:
            warm_start_from(engine, earlier)
        store = Store()
        if not isinstance(log, bool | None):
            rows = min(max(log_folder.PART_BYTES // engine.layout.row_bytes, 256), log_folder.PART_ROWS)
            store.folder = log_folder.LogFolder(log, rows)
            store.folder.claim(engine, new=True)
        self._take_over(Calls(live, store, Progress()), journal, sync)

    def _take_over(self, calls: Calls, new_journal: str | Path | None = None, sync: bool = False) -> Self:
        super().__init__()
        try:
            if new_journal is not None:
                persistence.start_journal(calls, new_journal, sync=sync)
        except BaseException:
            calls.store.release()
            raise
        self._calls = calls
        self._live = calls.live
        config = calls.live.engine.config
        is_compiled = (
            built_in_name(config.agent)
            and config.agent.model == "ridge"
            and not is_river_classifier(config.exploration)
        )
        # Python that runs inside a kernel cannot be taken back halfway, so Ctrl-C waits for it.
        self._changing = self._lock if is_compiled else DeferringLock(self._lock)
        _OPEN.add(calls)
        if calls.store.folder is not None or calls.store.journal is not None:
            weakref.finalize(self, _close_unattended, calls, self._lock)
        return self

    @property
    def engine(self) -> Engine:  # type: ignore[override]
        return self._live.engine

    def decide(
        self, context: Any = None, available: Any = None, *, unit: Any = None, id: Any = None, candidates: Any = None
    ) -> Decision:
        """Choose an action for a dict of named values or a sequence of numbers.

        available: the actions to choose among, as a list of labels or a mask. By default, all.
        candidates: for an experiment with no actions of its own, a dict from the id of each item on offer to its
            features. Both may differ on every call.
        unit: who the decision is for, if they may come back. The intervals then allow for that.
        id: your own name for the decision. A repeated one gets its first decision again, so a retry is safe.
        """
        with self._changing:
            live = self._live
            keys = None
            if id is not None:
                keys = [id_key(id)]
                if keys[0] in live.ids.steps:
                    repeats.check_retry(live.engine, id, live.ids.steps[keys[0]], available, unit, candidates)
                    return repeats.earlier_decision(live.engine, id, live.ids.steps[keys[0]])
            batch = (
                (context,),
                1,
                None if available is None else (available,),
                None if unit is None else (unit,),
                None if candidates is None else (candidates,),
            )
            staged = self._calls.decide(_new_tuple(Batch, batch), keys)
            engine = live.engine
            choice = staged.first_choice
            name = live.ids.number_type(engine.state.decided - 1) if id is None else id
            if staged.item_rows:
                return batches.among_candidates(engine, staged, name)
            action = int(choice[ACTION])
            labels = engine.actions
            made = (
                name,
                labels[action],
                choice[PROBABILITIES + action],
                staged.first_probabilities.copy(),
                labels[int(choice[GREEDY])],
            )
            return _new_tuple(Decision, made)

    def decide_batch(
        self, contexts: Any, available: Any = None, *, units: Any = None, ids: Any = None, candidates: Any = None
    ) -> Decisions:
        """`decide` for each row of an array, a data frame or a list; or so many times, with no context.

        Each other argument has an entry for each row.
        """
        with self._changing:
            return batches.decide(self._calls, contexts, available, units, ids, candidates)

    def observe(
        self, id: Any, reward: float, metrics: Mapping[str, float | None] | None = None, *, allow_repeat: bool = False
    ) -> bool:
        """Report a decision's reward, once, at any later time. One after its window is only counted, and gives False.

        metrics: other outcomes of the decision, for guardrails and the log.
        allow_repeat: let an exact repeat give False, and not `DuplicateError`.
        """
        with self._changing:
            return (
                self._calls.observe((id,), (reward,), None if metrics is None else (metrics,), allow_repeat, self) > 0
            )

    def observe_batch(self, ids: Any, rewards: ArrayLike, metrics: Any = None, *, allow_repeat: bool = False) -> int:
        """`observe` for each pair. If any is refused, none is taken. Returns how many were taken in time.

        metrics: a dict of columns, a data frame, or a dict for each row.
        If a model or an agent of your own raises an error, the earlier rows stay taken, and the error says how many.
        """
        ids = list(ids) if hasattr(ids, "__next__") else ids
        count = len(ids) if hasattr(ids, "__len__") and getattr(ids, "ndim", 1) != 0 else 0
        rows = (one_each("ids", ids, count), one_each("rewards", rewards, count))
        with self._changing:
            return self._calls.observe(
                *rows, None if metrics is None else metric_rows(metrics, count), allow_repeat, self
            )

    def discard(self, id: Any, *, allow_repeat: bool = False) -> None:
        """Give up on a decision's reward, so that it no longer holds the intervals back."""
        with self._changing:
            self._calls.observe((id,), None, None, allow_repeat, self)

    def add_action(self, action: Any, features: Any = None, *, allow_repeat: bool = False) -> None:
        """Put a new action on offer. It needs features if the others have them."""
        with self._changing:
            self._calls.add_action(action, features, allow_repeat)

    def retire_action(self, action: Any, *, allow_repeat: bool = False) -> None:
        """Stop choosing an action for good, in `policy` too. Its pending decisions still take their rewards."""
        with self._changing:
            self._calls.retire_action(action, allow_repeat)

    def set_window(self, window: float | timedelta, default_reward: float | None = None) -> None:
        """Give a window to an experiment that has none. It also applies to the decisions that are already waiting."""
        with self._changing:
            self._calls.set_window(window, default_reward)

    @property
    def window(self) -> float | timedelta | None:
        """How long a reward may take: a number of later decisions, or a time."""
        window = self._live.window
        return timedelta(seconds=window["length"]) if window["by_clock"] else window["length"]

    @property
    def default_reward(self) -> float | None:
        return self._live.window["default_reward"]

    @property
    def reason_to_wait(self) -> str:
        return window_in_words(self.window, self.default_reward)

    @property
    def on_offer(self) -> tuple[Any, ...]:
        """The actions that are not retired."""
        with self._lock:
            return tuple(action for place, action in enumerate(self.actions) if place not in self.engine.retired_after)

    @property
    def last_decision_time(self) -> float | None:
        """In seconds since 1970, or None before the first."""
        with self._lock:
            times = self.engine.rows(max(self.steps - 1, 0), self.steps).decisions["time"]
            return defined(times[-1]) if len(times) else None

    @property
    def seed(self) -> int:
        """The one that was given, or drawn."""
        return self.engine.config.seed

    @property
    def pending_ids(self) -> list[Any]:
        """The decisions that wait for a reward, oldest first. Ids of your own are given as text."""
        with self._lock:
            chunk = self.engine.chunk
            ids = self._live.ids
            steps = (chunk.first + np.flatnonzero(chunk.decisions["status"] == PENDING)).tolist()
            own = {step: key for key, step in ids.steps.items() if type(key) is str}
            return [own[step] if step in own else ids.number_type(step) for step in steps]

    def probabilities(
        self, context: Any = None, available: Any = None, *, unit: Any = None, candidates: Any = None
    ) -> NDArray[np.float64]:
        """The probabilities that `decide` would draw from now. Nothing changes."""
        with self._changing:
            self.engine.watch()
            engine = previews.look(self._engine_for(candidates), context, available, unit, candidates, chooses=True)
            return previews.by_action(engine, engine.state.scores.probabilities, 0.0)

    def _engine_for(self, candidates: Any) -> Engine:
        is_first = candidates is not None and self._live.may_take_candidates and not self.steps
        return changed(self.engine, ["candidates"])[0] if is_first else self.engine

    def _charted_trace(self, summary: Summary) -> Figures | None:
        return super()._charted_trace(summary) if self.engine.has_all_rows else self._calls.progress.trace(self.engine)

    @property
    def log(self) -> Log:
        with self._lock:
            store = self._calls.store
            if store.folder is None or self.engine.has_all_rows:
                return super().log
            store.write_log(self.engine, "all")
            return store.folder.read(self.engine)

    def flush(self, *, thorough: bool = True) -> None:
        """Close the windows that have ended, and write the latest decisions and rewards to the log's folder.

        Unless `thorough`, a part in the middle of a long backlog waits until it has all its rewards.
        """
        with self._changing:
            self._calls.flush("all" if thorough else "ends")

    def check_writable(self) -> None:
        """Raise `StorageError` if the experiment is closed, has lost its journal or folder, or its disk is full."""
        with self._lock:
            self._calls.store.check(self._live)

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, atomically. It replaces an earlier checkpoint, but no other kind of file."""
        with self._lock, atomic(path, overwrite=persistence.may_replace(path)) as scratch, scratch.open("wb") as file:
            self._calls.store.write_log(self.engine, "all")
            persistence.write(self._calls, file, path)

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
        calls = persistence.read(path, path, agent=agent, monitors=monitors, estimators=estimators, log=log)
        calls.live.ids.branch_off(calls.live.engine.state.decided)
        return cls.__new__(cls)._take_over(calls, journal, sync)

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
        with self._lock:
            self._calls.store.close(self._live)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_unattended(calls: Calls, lock: Any) -> None:
    """When nothing refers to the experiment any more, or the process exits."""
    try:
        if os.getpid() == calls.store.pid:
            with lock:
                calls.store.close(calls.live)
    except StorageError as error:
        calls.store.release()
        logging.getLogger("banditsim").warning("Warning: the log lacks its latest rows. %s", error)


def _after_fork() -> None:
    for calls in _OPEN:
        calls.store.after_fork(calls.live)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
