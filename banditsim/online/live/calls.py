"""How each call of a live experiment happens whole or not at all. The caller holds the lock.

An everyday call takes the quick way: it notes ids and writes the journal, and then one kernel makes all its changes.
If that kernel has not run when something goes wrong, the notes and the line are taken back. Any other call, and any
that the kernel turns down, takes the general way, under a `Savepoint`.
"""

import math
import os
import struct
from binascii import b2a_base64
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from banditsim.data.labels import label_array
from banditsim.errors import StorageError
from banditsim.jit.calls import entry_point
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.live_kernels import (
    CHECK,
    FAILED,
    METRICS,
    WINDOW_DUE,
    LiveState,
    Requests,
)
from banditsim.online.estimators.base import NEVER
from banditsim.online.interrupts import to_the_end
from banditsim.online.live.engine import LiveEngine, Savepoint
from banditsim.online.live.journal import Journal, encode

NO_ROWS = np.empty((0, METRICS))


def as_text(memory: Any) -> str:
    return b2a_base64(memory, newline=False).decode()


class Calls:
    def __init__(self, engine: LiveEngine, live: LiveState) -> None:
        self.engine, self.state, self.ids, self.live = engine, engine.state, engine.ids, live
        self.journal: Journal | None = None
        self.refusal, self.pid = "", os.getpid()  # why no call may change it any more
        self._quick = False  # whether it is open, and all that the quick way uses is up to date
        self._link()
        self._decide = entry_point(kernels.decide, self._request, 0, False, 0, 0.0)
        self._observe = entry_point(kernels.observe, live, NO_ROWS, 0, 0.0)

    def _link(self) -> None:
        """Size the quick way's rows for today's features, actions and metrics."""
        engine, actions = self.engine, self.engine.actions
        self._shape: tuple[Any, ...] = (None, None, None)  # until all is done
        self.places = {label: place for place, label in enumerate(actions)}
        self._labels, self._probabilities, self._pack = actions, self.state.scores.probabilities, engine.schema.pack
        self._label_array = label_array(actions)
        self._request = request = Requests.blank(self.live, 1)
        request.may_be_missing = engine.schema.may_be_missing.astype(np.int64)
        self._context, self._memory, self._added = memoryview(request.contexts[0]), request.memory, engine.schema.added
        self._mask, self._no_action = memoryview(self._memory)[-len(actions) :], bytes(len(actions))
        self._reward = np.zeros((1, METRICS + len(engine.metrics)))
        self._reward_view, self._pack_reward = self._reward.data, struct.Struct(f"{self._reward.size}d").pack_into
        self._no_metrics = dict.fromkeys(engine.metrics, math.nan)
        self._shape = engine.schema, self._probabilities, engine.metrics

    def prepare(self) -> None:
        """Make sure that this process may write, and do the upkeep that changes no figure."""
        engine, journal, self._quick = self.engine, self.journal, False
        if self.refusal:
            raise StorageError(self.refusal)
        if engine.folder is not None and engine.folder.lock is None:
            engine.folder.claim(engine.chunk)
        if journal is not None and journal.size >= journal.compact_at:
            journal.compact()

    def _relink_if_needed(self) -> None:
        engine, (schema, probabilities, metrics) = self.engine, self._shape
        if (
            schema is not engine.schema
            or probabilities is not self.state.scores.probabilities
            or metrics != engine.metrics
        ):
            self._link()

    def _resume_quick_way(self) -> None:
        engine = self.engine
        self._relink_if_needed()
        # An agent with a state of its own is changed before the call is sure, and only a savepoint takes that back.
        self._quick = not (engine.agent.has_state and (self.journal is not None or engine.has_plugin_model))

    def stop_writing(self, reason: str) -> None:
        self._quick, self.refusal = False, reason

    def check_writable(self) -> None:
        if self.refusal:
            raise StorageError(self.refusal)
        for holder in (self.journal, self.engine.folder):
            if holder is not None and holder.lock is not None:
                holder.lock.check()

    def after_fork(self) -> None:
        """In the child. Its copy goes on as an experiment of its own, unless it shares files with the parent's."""
        engine = self.engine
        self.ids.branch_off(self.state.decided)
        if self.journal is not None or engine.mapping is not None or (engine.folder and engine.folder.lock):
            self.stop_writing(
                f"This experiment belongs to process {self.pid}, from which this one was forked, and only one process "
                "may write its files. To share an experiment among workers, use `banditsim serve`."
            )
            if engine.folder is not None:
                engine.folder.release()
        else:
            self.pid = os.getpid()

    def close(self) -> None:
        """Write what the log's folder lacks, and let go of it and of the journal."""
        engine = self.engine
        if os.getpid() == self.pid:
            with engine.lock:
                engine.write_log("all")
                self.stop_writing(
                    "The experiment was closed. Go on from its checkpoint or journal with load or recover."
                )
                self.release()

    def release(self) -> None:
        if self.engine.folder is not None:
            self.engine.folder.release()
        if self.journal is not None:
            self.journal.close()

    def _whole(self, change: Callable[[Savepoint], None]) -> None:
        """Make a change, or none."""
        savepoint, size, first = Savepoint(self.engine), self._journal_size(), self.state.decided
        self._quick, live = False, self.live.raw().copy()

        def take_back() -> None:
            self.live.raw()[:] = live
            self._take_back_units()
            savepoint.restore()
            self._take_back(first, size)

        try:
            change(savepoint)
            self._resume_quick_way()
        except BaseException:
            self._quick = False
            to_the_end(take_back)
            raise

    def _journal_size(self) -> int:
        return 0 if self.journal is None else self.journal.size

    def _write(self, *events: Any) -> None:
        if self.journal is not None:
            self.journal.append(encode([event for event in events if event]).encode())

    def _take_back_units(self) -> None:
        while len(self.engine.units) > self.live.units:
            self.engine.units.popitem()

    def _take_back(self, first: int, journal_size: int) -> None:
        """What Python noted for decisions from this step on, which were not made."""
        self.engine.schema.undo()
        self.ids.take_back(first)
        self._take_back_units()
        if self.journal is not None and not self.refusal:
            self.journal.cut(journal_size)

    def _close_windows(self, now: float) -> None:
        if self._observe(self.live, NO_ROWS, CHECK, now) == WINDOW_DUE:
            self._expire()

    def _expire(self) -> None:
        """Give the defaults that are due. Only a clock's need a line: a count's follow from the decisions."""
        live, size = self.live, self._journal_size()
        closed = live.closed
        try:
            if self.journal is not None and live.by_clock:
                self.journal.append(b'[["expire",%d]]' % live.due)
            if self._observe(live, NO_ROWS, kernels.EXPIRE, 0.0) == FAILED:
                self._raise_failure("This happened while a window was closed.")
        except BaseException:
            if self.journal is not None and live.closed == closed:
                to_the_end(self.journal.cut, size)
            raise

    def _expire_after_deciding(self) -> None:
        """The decision stands. If a user's code fails on a default, the next call tries again, and raises first."""
        if self.engine.has_window and not self.live.by_clock:
            with suppress(Exception):
                to_the_end(self._close_windows, 0.0)

    def _raise_failure(self, note: str) -> None:
        """Of a user's code on a reward. If it came only while later rows were scored, that gets a second try."""
        state = self.state
        try:
            self.engine.raise_failure()
        except BaseException as error:
            if state.settled < state.decided and self.engine.chunk.between(state.settled, NEVER).decisions["status"][0]:
                error.add_note(note)
                self.live.due = self.live.closed
                self._observe(self.live, NO_ROWS, kernels.EXPIRE, 0.0)
                with suppress(Exception):
                    self.engine.raise_failure()
            raise
