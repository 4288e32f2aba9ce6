"""A live experiment's calls, each of which happens whole or not at all. The caller holds the lock.

An everyday call takes the quick way: it notes ids and writes the journal, and then one kernel makes all its changes.
If that kernel has not run when something goes wrong, the notes and the line are taken back. Any other call, and any
that the kernel turns down, takes the general way, under a `Savepoint`.
"""

import math
import os
import struct
import time
from binascii import b2a_base64
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.labels import find_label, label_array, plain
from banditsim.errors import DuplicateError, InputError, StorageError
from banditsim.jit.calls import entry_point
from banditsim.jit.structs import Matrix
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.live_kernels import (
    CHECK,
    DECIDE,
    DISCARD,
    DONE,
    FAILED,
    KIND,
    METRICS,
    ON_TIME,
    PROPOSE,
    RECORD,
    REWARD,
    STEP,
    WINDOW_DUE,
    LiveState,
    Requests,
)
from banditsim.online.engine.schema import Schema
from banditsim.online.estimators.base import NEVER
from banditsim.online.interrupts import to_the_end
from banditsim.online.live import decisions as inputs
from banditsim.online.live.decisions import Decision, Decisions
from banditsim.online.live.engine import LiveEngine, Savepoint
from banditsim.online.live.ids import id_key, unit_label
from banditsim.online.live.journal import Journal, encode
from banditsim.online.records import DISCARDED, NO_UNIT, OBSERVED, PENDING
from banditsim.online.timing import check_window

_new_tuple = tuple.__new__
_NO_ROWS = np.empty((0, METRICS))


def new_live_state(engine: LiveEngine, window: Any, default_reward: float | None) -> LiveState:
    window = window.astype("m8[us]").item() if isinstance(window, np.timedelta64) else window
    length = window.total_seconds() if isinstance(window, timedelta) else window
    check_window(length, default_reward, engine.config.bounds)
    engine.has_window = length is not None
    return LiveState(
        state=engine.state,
        window=math.inf if length is None else length,
        by_clock=isinstance(window, timedelta),
        default_reward=math.nan if default_reward is None else default_reward,
    )


def _text(memory: Any) -> str:
    return b2a_base64(memory, newline=False).decode()


class Runner:
    def __init__(self, engine: LiveEngine, live: LiveState) -> None:
        self.engine, self.state, self.ids, self.live = engine, engine.state, engine.ids, live
        self.journal: Journal | None = None
        self.refusal, self.pid = "", os.getpid()  # why no call may change it any more
        self._quick = False  # whether it is open, and all that the quick way uses is up to date
        self._link()
        self._decide = entry_point(kernels.decide, self._request, 0, False, 0, 0.0)
        self._observe = entry_point(kernels.observe, live, _NO_ROWS, 0, 0.0)

    def _link(self) -> None:
        """Size the quick way's rows for today's features, actions and metrics."""
        engine, actions = self.engine, self.engine.actions
        self._shape: tuple[Any, ...] = (None, None, None)  # until all is done
        self.places = {label: place for place, label in enumerate(actions)}
        self._labels, self._probabilities, self._pack = actions, self.state.scores.probabilities, engine.schema.pack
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

    def decide(self, context: Any, available: Any, unit: Any, id: Any) -> Decision:
        ids, journal, key = self.ids, self.journal, None
        if id is not None and (key := id_key(id)) in ids.steps:
            return self._reply(id, ids.steps[key])
        step, size, action = self.state.decided, 0 if journal is None else journal.size, kernels.NOT_READY
        try:
            if (
                self._quick
                and self._pack(context, self._context)
                and (available is None or self._offer(available))
                and (code := NO_UNIT if unit is None else self._unit_code(unit)) is not None
                and (key is None or step >= ids.listed_from)
            ):
                if step >= ids.listed_from:
                    ids.steps[step if key is None else key] = step
                masked, now, mode = available is not None, time.time(), DECIDE if journal is None else PROPOSE
                action, greedy, propensity, due = self._decide(self._request, mode, masked, code, now)
                if action == WINDOW_DUE:
                    try:
                        self._expire()
                    finally:
                        size = self._journal_size()
                    action, greedy, propensity, due = self._decide(self._request, mode, masked, code, now)
                if journal is not None and action >= 0:
                    if size >= journal.compact_at:
                        action = kernels.NOT_READY
                    else:
                        journal.append(self._decision_line(step, masked, key, code))
                        action, greedy, propensity, due = self._decide(self._request, RECORD, masked, code, now)
            if action >= 0:
                labels, number = self._labels, ids.number_type(step) if id is None else id
                self._added.clear()
                if due:
                    self._expire_after_deciding()
                return _new_tuple(
                    Decision, (number, labels[action], propensity, self._probabilities.copy(), labels[greedy])
                )
            self._take_back(step, size)
            self.engine.raise_failure()
        except BaseException:
            to_the_end(self._after_failure, step, size)
            raise
        return self._decide_rows([context], available if available is None else [available], [unit], [id], one=True)[0]

    def _after_failure(self, step: int, journal_size: int) -> None:
        if self.state.decided == step:
            self._take_back(step, journal_size)
            with suppress(BaseException):
                self.engine.raise_failure()  # an interrupt came first, and this error must not wait for the next call
        self._after_deciding(self.engine.schema, step)

    def _offer(self, available: Any) -> bool:
        mask, places, kind = self._mask, self.places, type(available)
        if kind is np.ndarray and available.ndim == 1:
            available = available.tolist()
        elif kind not in (list, tuple, set, frozenset, range):
            return False
        mask[:], label = self._no_action, None
        try:
            for label in available:
                mask[places[label]] = 1
        except (KeyError, TypeError):
            return False
        return type(label) is not bool and type(label) is not np.bool_

    def _unit_code(self, unit: Any) -> int | None:
        """None if the engine must first make room for a new unit."""
        units = self.engine.units
        if (type(unit) is str or type(unit) is int) and (code := units.get(unit)) is not None:
            return code
        if (label := unit_label(units, unit)) is None:
            return NO_UNIT
        if label not in units and (not units or (self.state.sticky and len(units) >= len(self.state.assigned))):
            return None
        return units.setdefault(label, len(units))

    def _decision_line(self, step: int, masked: bool, key: str | None, unit: int) -> bytes:
        """As `_decide_new` writes it, in a third of the time."""
        ids = "null" if key is None else f"[{encode_basestring_ascii(key)}]"
        label = next(reversed(self.engine.units)) if unit == self.live.units else ""
        units = encode_basestring_ascii(label) if label and type(label) is str else label
        added = f'["categories",{encode(self._added)}],' if self._added else ""
        rows = b2a_base64(self._memory, newline=False).decode()
        return f'[{added}["decisions",{step},{masked:d},"{rows}",{ids},[{units}]]]'.encode()

    def _reply(self, id: Any, step: int) -> Decision:
        """A decision that was made earlier."""
        if (row := self.engine.row_of(step)) is None:
            raise DuplicateError(f"The id {id!r} was used before, and its decision is too old to be given again.")
        action, greedy, labels = row.decisions["action"][0], row.decisions["greedy"][0], self.engine.actions
        probabilities = np.zeros(len(labels))
        probabilities[: row.probabilities.shape[1]] = row.probabilities[0]
        return Decision(id, labels[action], float(probabilities[action]), probabilities, labels[greedy])

    def decide_batch(self, contexts: Any, available: Any, units: Any, ids: Any) -> Decisions:
        if isinstance(contexts, int | np.integer):
            contexts = [None] * contexts
        elif isinstance(contexts, dict):  # of columns
            from banditsim.data.context import as_context

            contexts = as_context(contexts)
        elif not hasattr(contexts, "__len__") and hasattr(contexts, "__next__"):
            contexts = list(contexts)
        return self._decide_rows(contexts, available, units, ids, one=False)

    def _decide_rows(self, contexts: Any, available: Any, units: Any, ids: Any, *, one: bool) -> Decisions:
        engine, now = self.engine, time.time()
        self.prepare()
        self._close_windows(now)
        first, schema = self.state.decided, engine.schema
        try:
            grown, rows = schema.read(contexts[0], first) if one else schema.read_many(contexts, first)
            count = len(rows)
            masks = None if available is None else self._masks(inputs.one_each("available", available, count))
            units = None if units is None else inputs.one_each("units", units, count)
            ids = None if ids is None else inputs.one_each("ids", ids, count)
            keys = None if ids is None or all(i is None for i in ids) else [i if i is None else id_key(i) for i in ids]
            fresh = _first_uses(keys, self.ids.steps) if keys else None
            if fresh is not None:  # the others are retries
                rows, masks = rows[fresh], None if masks is None else masks[fresh]
                units, keys = units and [units[at] for at in fresh], [keys[at] for at in fresh]  # type: ignore[index]
            if len(rows):
                self._decide_new(grown, rows, masks, units, keys, now)
                self._after_deciding(schema, first)
        except BaseException:
            to_the_end(self._after_deciding, schema, first)
            raise
        schema.undo()  # what only retries brought
        self._resume_quick_way()
        return self._replies(first, ids if keys is not None else None, fresh)

    def _after_deciding(self, schema: Schema, first: int) -> None:
        """Keep the categories that joined a schema in place if decisions were made since this step, else drop them."""
        if self.state.decided == first:
            schema.undo()
        else:
            self.engine.schema.added.clear()
            self._expire_after_deciding()

    def _masks(self, available: list[Any]) -> NDArray[np.bool_]:
        places = {label: place for place, label in enumerate(self.engine.actions)}
        listed = [[True] * len(places) if each is None else inputs.availability(places, each) for each in available]
        masks = np.array(listed, dtype=bool).reshape(len(listed), len(places))
        if not (masks & (self.state.retired_at == NEVER)).any(axis=1).all():
            raise InputError("Every action in available has been retired.")
        return masks

    def mask(self, available: Any) -> NDArray[np.bool_] | None:
        return None if available is None else self._masks([available])[0]

    def _decide_new(self, schema: Schema, rows: Matrix, masks: Any, units: Any, keys: Any, now: float) -> None:
        engine, known = self.engine, self.engine.units
        self.make_room(len(rows))

        def change(savepoint: Savepoint) -> None:
            before = self.live.units
            events = [["categories", schema.added.copy()] if schema.added else None]
            if schema is not engine.schema:
                savepoint.keep_models()
                engine.adopt(schema)
                events = [["features", schema.to_json()]]
            requests = Requests.blank(self.live, len(rows))
            requests.contexts[:], requests.masks[:] = rows, True if masks is None else masks
            labels = (unit_label(known, unit) for unit in units or ())
            codes = [NO_UNIT if label is None else known.setdefault(label, len(known)) for label in labels]
            requests.choices[:, kernels.UNIT] = codes or NO_UNIT
            requests.choices[:, kernels.TIME] = max(now, self.live.latest_time)
            first = self.record(requests, kernels.DECIDE_CHECKED, masks is not None, keys)
            if self.journal is not None:
                new_units = [label for label, _ in zip(reversed(known), range(len(known) - before), strict=False)][::-1]
                self._write(
                    *events, ["decisions", first, int(masks is not None), _text(requests.memory), keys, new_units]
                )

        self._whole(change)

    def make_room(self, rows: int) -> None:
        if self.state.decided + rows > self.live.upkeep_at:
            self.live.upkeep_at = 0  # should this be interrupted
            self.live.upkeep_at = self.engine.keep_up(rows, self.live.closed)

    def record(self, requests: Requests, mode: int, masked: bool, keys: list[str | None] | None) -> int:
        """Enter decisions for which there is room, and return the first one's step."""
        engine, first, count = self.engine, self.state.decided, len(requests.choices)
        if engine.units:
            engine.use_units(len(engine.units))
        if self.state.settled < first + count - 1:
            engine.start_ordered_model()
        self.ids.add(first, keys or [None] * (count if first >= self.ids.listed_from else 0))
        self._decide(requests, mode, masked, NO_UNIT, 0.0)
        engine.raise_failure()
        return first

    def requests_for(self, size: int) -> Requests:
        """Blank ones, whose memory has this size."""
        self._relink_if_needed()
        return self._request if size == len(self._memory) else Requests.blank(self.live, size // len(self._memory))

    def _replies(self, first: int, ids: list[Any] | None, fresh: list[int] | None) -> Decisions:
        labels, made = label_array(self.engine.actions), self.engine.chunk.between(first, NEVER)
        if ids is None:
            names = self.ids.numbers(np.arange(first, first + len(made)))
        else:
            steps = dict(zip(range(len(ids)) if fresh is None else fresh, range(first, first + len(made)), strict=True))
            names = np.array(
                [self.ids.number_type(steps[at]) if id is None else id for at, id in enumerate(ids)], object
            )
            if fresh is not None:
                each = [
                    self._reply(id, steps[at] if at in steps else self.ids.steps[id_key(id)])
                    for at, id in enumerate(names)
                ]
                _, actions, propensities, probabilities, greedy = zip(*each, strict=True)
                played, best = (np.array(column, dtype=labels.dtype) for column in (actions, greedy))
                return Decisions(names, played, np.array(propensities), np.array(probabilities), best)
        action, probabilities = made.decisions["action"], made.probabilities.copy()
        propensity = probabilities[np.arange(len(made)), action]
        return Decisions(names, labels[action], propensity, probabilities, labels[made.decisions["greedy"]])

    def _close_windows(self, now: float) -> None:
        if self._observe(self.live, _NO_ROWS, CHECK, now) == WINDOW_DUE:
            self._expire()

    def _expire(self) -> None:
        """Give the defaults that are due. Only a clock's need a line: a count's follow from the decisions."""
        live, size = self.live, self._journal_size()
        closed = live.closed
        try:
            if self.journal is not None and live.by_clock:
                self.journal.append(b'[["expire",%d]]' % live.due)
            if self._observe(live, _NO_ROWS, kernels.EXPIRE, 0.0) == FAILED:
                self.engine.raise_failure()
        except BaseException:
            if self.journal is not None and live.closed == closed:
                to_the_end(self.journal.cut, size)
            raise

    def _expire_after_deciding(self) -> None:
        """The decision stands. If a user's code fails on a default, the next call tries again, and raises first."""
        if self.engine.has_window and not self.live.by_clock:
            with suppress(Exception):
                to_the_end(self._close_windows, 0.0)

    def replay_expiry(self, until: int | None) -> None:
        """Up to this step, or as a window of decisions has it."""
        if until is None:
            self._expire_after_deciding()
        else:
            self.live.due = min(int(until), self.state.decided)
            self._expire()

    def observe(self, id: Any, reward: Any, metrics: Any, allow_repeat: bool, status: Any) -> bool:
        kind, ids, live, journal = type(id), self.ids, self.live, self.journal
        if kind is not ids.number_type and (kind is not int or ids.listed_from != NEVER):
            step = ids.steps.get(id) if kind is str else None
            step = ids.step_of(id, self.state.decided) if step is None else step
        else:
            step = id
        try:
            if metrics is None and not self._no_metrics:
                self._pack_reward(self._reward_view, 0, step, reward, ON_TIME)
            else:
                values = self._no_metrics if metrics is None else self._no_metrics | metrics
                self._pack_reward(self._reward_view, 0, step, reward, ON_TIME, *values.values())
        except (struct.error, TypeError):
            return bool(self.observe_rows([id], [reward], [metrics], ON_TIME, allow_repeat, status))
        outcome, now = kernels.NOT_READY, time.time() if live.by_clock else 0.0
        if self._quick and (journal is None or journal.size < journal.compact_at):
            mode = kernels.OBSERVE if journal is None else CHECK
            if (outcome := self._observe(live, self._reward, mode, now)) == WINDOW_DUE:
                self._expire()
                outcome = self._observe(live, self._reward, mode, now)
            if journal is not None and outcome == DONE:
                outcome = self._take_rewards(self._reward)
            if outcome == DONE:
                return True
        if outcome > FAILED:
            return bool(self.observe_rows([id], [reward], [metrics], ON_TIME, allow_repeat, status))
        self._after_rewards(status)
        return True

    def _take_rewards(self, rows: Matrix) -> int:
        """Rows that are valid, where the kernel takes all of them or none."""
        state, journal = self.state, self.journal
        if journal is None:
            return self._observe(self.live, rows, kernels.OBSERVE, math.nan)
        size, answered = journal.size, state.observed + state.discarded + state.late.count
        try:
            journal.append(b'[["rewards","%b"]]' % b2a_base64(rows, newline=False))  # type: ignore[arg-type]
            if (outcome := self._observe(self.live, rows, kernels.OBSERVE, math.nan)) == FAILED:
                self._raise_failure()
        except BaseException:
            if state.observed + state.discarded + state.late.count == answered:
                to_the_end(journal.cut, size)
            raise
        return outcome

    def _raise_failure(self) -> None:
        """Of a user's code on a reward. If it came only while later rows were scored, that gets a second try."""
        state = self.state
        try:
            self.engine.raise_failure()
        except BaseException as error:
            if state.settled < state.decided and self.engine.chunk.between(state.settled, NEVER).decisions["status"][0]:
                error.add_note("The reward was taken before this happened.")
                self.live.due = self.live.closed
                self._observe(self.live, _NO_ROWS, kernels.EXPIRE, 0.0)
                with suppress(Exception):
                    self.engine.raise_failure()
            raise

    def observe_rows(self, ids: Any, rewards: Any, metrics: Any, kind: int, allow_repeat: bool, status: Any) -> int:
        engine = self.engine
        self.prepare()
        if not isinstance(ids, np.ndarray) or ids.ndim != 1:
            ids = list(ids) if hasattr(ids, "__next__") else ids
            ids = inputs.one_each("ids", ids, len(ids) if hasattr(ids, "__len__") and getattr(ids, "ndim", 1) else 0)
        columns = inputs.metric_columns(metrics, len(ids), engine.metrics)
        names = tuple(dict.fromkeys([*engine.metrics, *columns]))
        rows = np.full((len(ids), METRICS + len(names)), np.nan)
        rows[:, STEP], rows[:, KIND] = self.ids.steps_of(ids, self.state.decided), kind
        rows[:, REWARD] = inputs.reward_column(rewards, ids)
        for name, column in columns.items():
            rows[:, METRICS + names.index(name)] = column
        self._close_windows(now := time.time())
        is_plain = self._observe(self.live, rows, CHECK, math.nan) == DONE
        rows = rows if is_plain else self._sorted_out(rows, ids, allow_repeat, now)
        on_time = rows[rows[:, KIND] <= ON_TIME, STEP].astype(np.int64)
        runs_plugins = engine.has_plugin_model or engine.agent.has_state

        def change(savepoint: Savepoint) -> None:
            savepoint.keep_rewards(on_time, rows[rows[:, KIND] > ON_TIME, STEP])
            self._write(["metrics", names] if names != engine.metrics else None, ["rewards", _text(rows)])
            engine.add_metrics(names)
            self.take(rows)

        if len(rows) and (runs_plugins or names != engine.metrics):
            self._whole(change)
        elif len(rows):
            late, counted = _late(rows), self.state.late.count
            try:
                engine.late.update(late)
                self._take_rewards(rows)
            finally:
                for step in late if self.state.late.count == counted else ():
                    engine.late.pop(step, None)
        self._resume_quick_way()
        self._after_rewards(status)
        return len(on_time)

    def take(self, rows: Matrix) -> None:
        """Rewards under a savepoint, or from a journal."""
        engine = self.engine
        if self._observe(self.live, rows, kernels.OBSERVE, math.nan) == kernels.INVALID:
            raise ValueError("a reward has no pending decision")
        engine.raise_failure()
        engine.late.update(_late(rows))

    def _sorted_out(self, rows: Matrix, ids: Any, allow_repeat: bool, now: float) -> Matrix:
        """The rows without repeats, and with late rewards marked. Raises if one cannot be taken."""
        state, (low, high) = self.state, self.engine.config.bounds or (-math.inf, math.inf)
        status, first, kept = state.buffer.decisions["status"], state.buffer.first, []
        earlier: dict[int, list[float]] = {}
        for at, (id, row) in enumerate(zip(ids, rows.tolist(), strict=True)):
            step, reward, discarding = int(row[STEP]), row[REWARD], row[KIND] == DISCARD
            if not 0 <= step < state.decided:
                self.ids.step_of(id, state.decided)
            if not discarding and not abs(reward) <= limits.REWARD_SIZE:
                size = f"{limits.REWARD_SIZE:g}"
                raise InputError(f"The reward of decision {plain(id)!r} is {reward}, not a number within ±{size}.")
            if not discarding and not low <= reward <= high:
                raise InputError(f"The reward of decision {plain(id)!r} is {reward:g}, outside the bounds {low, high}.")
            if step in earlier:
                if not (allow_repeat and _same(earlier[step][REWARD:], row[REWARD:])):
                    raise DuplicateError(f"The batch has the id {plain(id)!r} twice. The duplicate is refused.")
            elif step >= state.settled and status[step - first] == PENDING:
                kept.append(at)
            elif (late_action := self._answered(id, row, allow_repeat, now)) is not None:
                kept.append(at)
                rows[at, KIND] = late_action
            earlier[step] = row
        return rows[kept]

    def _answered(self, id: Any, row: list[float], allow_repeat: bool, now: float) -> int | None:
        """For a decision that is no longer pending: its action if this is its late reward, or None to ignore it."""
        step, reward, discarding = int(row[STEP]), row[REWARD], row[KIND] == DISCARD
        known, window = self.engine.row_of(step), self.live.window
        if self.live.by_clock:
            is_past = step < self.live.closed or known is None or not now - known.decisions["time"][0] < window
        else:
            is_past = self.state.decided - step - 1 >= window
        status = None if known is None else known.decisions["status"][0]
        if known is not None and status == OBSERVED:
            before = [float(known.decisions["reward"][0]), *known.metrics[0].tolist()]
            is_same = not discarding and _same(before, [reward, *row[METRICS:]])
        elif is_past and not discarding and step not in self.engine.late:
            return -1 if known is None else int(known.decisions["action"][0])
        else:
            is_same = (is_past or status == DISCARDED) if discarding else self.engine.late.get(step) == reward
        if is_same if allow_repeat else is_past:
            return None
        what = "was discarded" if status == DISCARDED and not is_past else "already has its reward"
        what = "already has its reward, or was discarded" if status is None else what
        raise DuplicateError(f"Decision {plain(id)!r} {what}. The duplicate is refused.")

    def _after_rewards(self, status: Any) -> None:
        """Raise what a user's code raised, or let Python's monitors look at the status."""
        engine, state = self.engine, self.state
        self._raise_failure()
        if state.observed < state.next_look or state.stopping.fired:
            state.next_look = NEVER if state.stopping.fired else state.next_look
            return
        size = self._journal_size()
        try:
            engine.consult_monitors(status)
            if state.stopping.fired:
                self._write(["stop", engine.stopped_by])
        except BaseException as error:
            state.stopping.fired, state.next_look = 0, 0  # the monitor can fire again at its next look
            if self.journal is not None:
                self.journal.cut(size)
            if not isinstance(error, StorageError):
                error.add_note("The reward was taken before this happened.")
                raise

    def add_action(self, label: Any, features: Any, allow_repeat: bool) -> None:
        engine, label = self.engine, plain(label)
        self.prepare()
        table = engine.model.spec.action_features
        if not isinstance(label, str | int | float) or label not in engine.actions:
            label, table = inputs.action_labels([*engine.actions, label])[-1], inputs.with_action(table, features)
            self._change_actions(["add", label, table and inputs.last_row(table)])
            return
        place = engine.actions.index(label)
        if self.state.retired_at[place] != NEVER:
            raise DuplicateError(
                f"The action {label!r} was retired for good. Add it under a new name; for a pause, use available=."
            )
        again = None if features is None else inputs.with_action(table, features)
        if again is not None and not np.array_equal(again.values[place], again.values[-1], equal_nan=True):
            raise DuplicateError(f"There is already an action {label!r}, with other features. Choose a new name.")
        if not allow_repeat:
            raise DuplicateError(f"There is already an action {label!r}.")

    def retire_action(self, label: Any, allow_repeat: bool) -> None:
        self.prepare()
        if self.state.retired_at[place := find_label(self.engine.actions, label)] == NEVER:
            self._change_actions(["retire", place])
        elif not allow_repeat:
            raise DuplicateError(f"The action {label!r} is already retired.")

    def _change_actions(self, event: list[Any]) -> None:
        def change(savepoint: Savepoint) -> None:
            if event[0] == "add":
                savepoint.keep_models()
            self.apply_to_actions(*event)
            self._write(["actions", *event])

        self._close_windows(time.time())
        self._whole(change)

    def apply_to_actions(self, kind: str, action: Any, features: Any = None) -> None:
        if kind == "add":
            self.engine.add_action(action, inputs.with_action(self.engine.model.spec.action_features, features))
        else:
            self.engine.retire_action(action)

    def flush(self, partial: str) -> None:
        """Close the windows that have ended, and bring the log's folder up to date, if this experiment writes there."""
        engine = self.engine
        if not self.refusal and (engine.folder is None or engine.folder.lock is not None):
            self._close_windows(time.time())
            engine.write_log(partial)
            if not engine.log.in_memory:
                engine.note_history()


def _first_uses(keys: list[str | None], known: dict[Any, int]) -> list[int] | None:
    """The rows whose ids are new, or None if all are."""
    seen: dict[Any, int] = {}
    fresh = [at for at, key in enumerate(keys) if key is None or (key not in known and seen.setdefault(key, at) == at)]
    return fresh if len(fresh) < len(keys) else None


def _same(before: list[float], now: list[float]) -> bool:
    """Metrics that appeared in between count as missing before."""
    padded = [*before, *[math.nan] * (len(now) - len(before))]
    return all(old == new or (old != old and new != new) for old, new in zip(padded, now, strict=True))


def _late(rows: Matrix) -> dict[int, float]:
    late = rows[rows[:, KIND] > ON_TIME]
    return dict(zip(late[:, STEP].astype(np.int64).tolist(), late[:, REWARD].tolist(), strict=True))
