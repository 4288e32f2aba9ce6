"""All that can happen to a live experiment. A call makes one event, and recovery applies the same ones again.

An event is built without changing anything. If its shape is new, such as a feature or an action, it carries a branch of
the engine that has that shape. Applying it is one kernel call or one assignment. What follows is safe to repeat.
"""

import math
from binascii import b2a_base64
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.codebook import labels_by_name
from banditsim.data.logs.base import PENDING
from banditsim.data.schema import Schema
from banditsim.errors import check_count
from banditsim.jit.structs import Matrix
from banditsim.online.engine.checkpoints import books_of
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.requests import Staged
from banditsim.online.live import kernels
from banditsim.online.live.decisions import encoded
from banditsim.online.live.ids import Ids
from banditsim.online.live.journal import encode
from banditsim.online.timing import check_window
from banditsim.stats.late import NO_LATE
from banditsim.stats.running import padded

Change = list[Any]  # of the engine's shape: its kind, and then plain values
Labels = dict[str, tuple[int, list[Any]]]


class Live:
    """What events change."""

    def __init__(self, engine: Engine, backlog: int | None = None) -> None:
        low, high = engine.config.bounds or (-math.inf, math.inf)
        self.engine = engine
        self.ids = Ids()
        self.late: dict[int, float] = {}  # by step, so that each is counted once
        self.backlog = None if backlog is None else check_count("backlog", backlog)
        self.may_take_candidates = False  # no actions were given, and no decision has been made
        self.rules = kernels.Rules(window=math.inf, default_reward=math.nan, low=low, high=high, upkeep_at=-1)
        engine.ids = self.ids.between
        self.limit_backlog()

    @property
    def window(self) -> dict[str, Any]:
        rules = self.rules
        return {
            "length": rules.window if rules.window < math.inf else None,
            "by_clock": bool(rules.by_clock),
            "default_reward": None if math.isnan(rules.default_reward) else rules.default_reward,
        }

    def checked_window(self, window: Any, default_reward: float | None) -> dict[str, Any]:
        window = window.astype("m8[us]").item() if isinstance(window, np.timedelta64) else window
        length = window.total_seconds() if isinstance(window, timedelta) else window
        check_window(length, default_reward, self.engine.config.bounds)
        return {"length": length, "by_clock": isinstance(window, timedelta), "default_reward": default_reward}

    def use_window(self, window: dict[str, Any]) -> None:
        rules = self.rules
        rules.upkeep_at = -1
        rules.by_clock = window["by_clock"]
        rules.default_reward = math.nan if window["default_reward"] is None else window["default_reward"]
        rules.window = math.inf if window["length"] is None else window["length"]

    def limit_backlog(self) -> None:
        """A window of decisions says how many the user means to wait for, so the default limit is never below it."""
        rules = self.rules
        window = 0 if rules.by_clock or rules.window == math.inf else math.ceil(rules.window) + 1
        wanted = self.backlog or max(limits.BACKLOG, window)
        rules.backlog = min(wanted, limits.BACKLOG_BYTES // self.engine.layout.row_bytes)


def changed(engine: Engine, change: Change) -> tuple[Engine, Labels]:
    """A branch of the engine with a new shape, and the labels that must then join its code books."""
    kind, *values = change
    engine.watch()
    if kind == "candidates":  # before the first decision, so that there is nothing to carry over
        options: dict[str, Any] = {"log": engine.history.in_memory, "metrics": engine.metrics, "live": True}
        fresh = Engine(engine.config, (), engine.schema, candidate_schema=Schema(subject="candidate"), **options)
        fresh.ids = engine.ids
        return fresh, {}
    engine = engine.branch()
    labels = Labels()
    if kind == "features":
        engine.reshape(**{name: getattr(engine, name).from_json(stored) for name, stored in values[0].items()})
    elif kind == "metrics":
        engine.reshape(metrics=tuple(values[0]))
    elif kind == "retire":
        if not 0 <= values[0] < len(engine.actions):
            raise ValueError("an action is out of place")
        engine.retire_action(values[0])
    elif kind == "add":
        shape: dict[str, Any] = {"actions": (*engine.actions, values[0])}
        if engine.candidate_schema is not None and engine.catalogue is not None:
            schema, row, new = encoded(engine.candidate_schema, [values[1]], has_rows=True)
            shape["catalogue"] = np.vstack([padded(engine.catalogue, (0, row.shape[1]), np.nan), row])
            shape["candidate_schema"] = schema
            labels = labels_by_name(new)
        engine.reshape(**shape)
    else:
        raise ValueError(f"there is no event {kind!r}")
    return engine, labels


def add_labels(engine: Engine, labels: Labels) -> None:
    for name, (first, new) in labels.items():
        book = engine.units if name == "unit" else books_of(engine)[name]
        book.extend(first, new)


class Event:
    __slots__ = ()

    def encoded(self) -> bytes:
        """The call's line in the journal: a JSON list of its parts."""
        raise NotImplementedError

    def apply(self, live: Live) -> bool:
        """Returns whether one of Python's monitors is due."""
        raise NotImplementedError

    def finish(self, live: Live) -> "Event | None":
        """After an interrupt or an error: complete what has begun, and return the part of the event that stands."""
        raise NotImplementedError


def _line(changes: Sequence[Change], text: bytes) -> bytes:
    return b"[%b,%b]" % (encode(changes)[1:-1].encode(), text) if changes else b"[%b]" % text


def _settle_again(live: Live) -> None:
    """After a user's model has failed on an earlier decision. If it fails again, the next reward tries once more."""
    state = live.engine.state
    with suppress(Exception):
        live.engine.raise_failure()
    kernels.enter_decisions(state, live.rules, 0)
    with suppress(Exception):
        live.engine.raise_failure()


class Decided(Event):
    """The staged rows have been proposed on `engine`."""

    __slots__ = ("changes", "engine", "first", "keys", "labels", "now", "staged")

    def __init__(
        self, engine: Engine, changes: Sequence[Change], staged: Staged, keys: Any, labels: Labels | None, now: float
    ) -> None:
        self.engine = engine
        self.changes = changes
        self.staged = staged
        self.keys = keys  # the callers' own ids, or None
        self.labels = labels
        self.now = now
        self.first = engine.state.decided

    def encoded(self) -> bytes:
        staged = self.staged
        names = (
            b"null,null" if self.keys is None and not self.labels else encode([self.keys, self.labels])[1:-1].encode()
        )
        rows = b2a_base64(staged.memory, newline=False)  # type: ignore[arg-type]
        return _line(
            self.changes,
            b'["decisions",%d,%d,%d,%r,"%b",%b]' % (self.first, staged.count, staged.slots, self.now, rows, names),
        )

    def apply(self, live: Live) -> bool:
        outcome = kernels.enter_decisions.unchecked(self.engine.state, live.rules, self.staged.count)
        if outcome == kernels.FAILED and self.engine.state.decided < self.first + self.staged.count:
            self.engine.raise_failure()  # of a river exploration model, with which there is no journal
        self._note(live, self.staged.count)
        if outcome == kernels.FAILED:  # on a default reward, and the decisions stand
            _settle_again(live)
        return False

    def _note(self, live: Live, count: int) -> None:
        if self.labels:
            add_labels(self.engine, self.labels)
        if self.keys is not None or self.first >= live.ids.listed_from:
            live.ids.add(self.first, [None] * count if self.keys is None else self.keys[:count])
        live.engine = self.engine

    def finish(self, live: Live) -> Event | None:
        count = self.engine.state.decided - self.first
        if count:
            self._note(live, count)
        return self if count else None


class Rewarded(Event):
    """Rewards that `check_rewards` has passed, and late ones."""

    __slots__ = ("changes", "engine", "late", "late_count", "rows")

    def __init__(self, engine: Engine, changes: Sequence[Change], rows: Matrix, late: NDArray[Any] = NO_LATE) -> None:
        self.engine = engine
        self.changes = changes
        self.rows = rows
        self.late = late
        self.late_count = engine.history.late_count

    def encoded(self) -> bytes:
        late = encode(self.late.tolist()).encode() if len(self.late) else b"[]"
        return _line(self.changes, b'["rewards","%b",%b]' % (b2a_base64(self.rows, newline=False), late))  # type: ignore[arg-type]

    def apply(self, live: Live) -> bool:
        if self.late is not NO_LATE:
            self.late["after"] = max(self.engine.settled, 1)
        outcome = kernels.take_rewards.unchecked(self.engine.state, self.rows)
        if outcome == kernels.FAILED:
            self._raise_failure()
        if self.late is not NO_LATE:
            self._note_late(live)
        live.engine = self.engine
        return outcome == kernels.NOT_READY

    def _note_late(self, live: Live) -> None:
        self.engine.history.add_late(self.late_count, self.late)
        live.late.update(zip(self.late["step"].tolist(), self.late["reward"].tolist(), strict=True))

    def _taken(self) -> int:
        buffer = self.engine.state.buffer
        steps = self.rows[:, kernels.STEP].astype(np.int64)
        return int(np.count_nonzero(buffer.decisions["status"][steps - buffer.first] != PENDING))

    def _raise_failure(self) -> None:
        try:
            self.engine.raise_failure()
        except BaseException as error:
            taken = self._taken()
            count = len(self.rows)
            if taken == count:
                error.add_note(TAKEN)
            elif taken:
                error.add_note(f"The first {taken:,} of these {count:,} rewards were taken, and the others were not.")
            raise

    def finish(self, live: Live) -> Event | None:
        taken = self._taken()
        if not taken and (len(self.rows) or self.engine.history.late_count == self.late_count):
            return None
        live.engine = self.engine
        _settle_again(live)
        if taken < len(self.rows):
            return Rewarded(self.engine, self.changes, self.rows[:taken])
        self._note_late(live)
        return self


TAKEN = "The reward was taken before this happened."


class Expired(Event):
    """The decisions before a step have stopped waiting: by the clock, or because the backlog is full."""

    def __init__(self, engine: Engine, until: int) -> None:
        self.until = until
        self.pending = engine.pending

    def encoded(self) -> bytes:
        return b'[["expire",%d]]' % self.until

    def apply(self, live: Live) -> bool:
        kernels.expire(live.engine.state, live.rules, self.until)
        try:
            live.engine.raise_failure()
        except BaseException as error:
            error.add_note("This happened while a window was closed.")
            raise
        return False

    def finish(self, live: Live) -> Event | None:
        _settle_again(live)
        engine = live.engine
        if engine.pending == self.pending:
            return None
        waiting = np.flatnonzero(engine.chunk.between(engine.settled, self.until).decisions["status"] == PENDING)
        return Expired(engine, engine.settled + int(waiting[0])) if len(waiting) else self


class Changed(Event):
    """The engine took a new shape, a window was set, or one of Python's monitors fired."""

    def __init__(self, live: Live, change: Change) -> None:
        self.change = change
        self.has_begun = False
        self.engine, self.labels = (
            (live.engine, {}) if change[0] in ("window", "stop") else changed(live.engine, change)
        )

    def encoded(self) -> bytes:
        return encode([self.change]).encode()

    def apply(self, live: Live) -> bool:
        self.has_begun = True
        kind, *values = self.change
        if kind == "window":
            live.use_window(values[0])
        elif kind == "stop":
            self.engine.stop(values[0])
        else:
            add_labels(self.engine, self.labels)
            live.may_take_candidates = False
            live.engine = self.engine
        return False

    def finish(self, live: Live) -> Event | None:
        if self.has_begun:
            self.apply(live)
        return self if self.has_begun else None
