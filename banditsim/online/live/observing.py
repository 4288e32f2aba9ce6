"""Rewards, one at a time and in batches: in time, late, repeated or given up."""

import math
import struct
import time
from binascii import b2a_base64
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.labels import plain
from banditsim.errors import DuplicateError, InputError, StorageError
from banditsim.jit.structs import Matrix
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.live_kernels import (
    CHECK,
    DISCARD,
    DONE,
    FAILED,
    KIND,
    METRICS,
    ON_TIME,
    REWARD,
    STEP,
    WINDOW_DUE,
)
from banditsim.online.estimators.base import NEVER
from banditsim.online.interrupts import to_the_end
from banditsim.online.live import decisions as inputs
from banditsim.online.live.calls import Calls, as_text
from banditsim.online.live.engine import Savepoint
from banditsim.online.records import DISCARDED, OBSERVED, PENDING

_TAKEN = "The reward was taken before this happened."


class Observing(Calls):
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
                cells = [math.nan if value is None else value for value in values.values()]
                self._pack_reward(self._reward_view, 0, step, reward, ON_TIME, *cells)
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
                self._raise_failure(_TAKEN)
        except BaseException:
            if state.observed + state.discarded + state.late.count == answered:
                to_the_end(journal.cut, size)
            raise
        return outcome

    def observe_rows(self, ids: Any, rewards: Any, metrics: Any, kind: int, allow_repeat: bool, status: Any) -> int:
        engine = self.engine
        self.prepare()
        if not isinstance(ids, np.ndarray) or ids.ndim != 1:
            ids = list(ids) if hasattr(ids, "__next__") else ids
            is_sized = hasattr(ids, "__len__") and getattr(ids, "ndim", 1) > 0
            ids = inputs.one_each("ids", ids, len(ids) if is_sized else 0)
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
            self._write(["metrics", names] if names != engine.metrics else None, ["rewards", as_text(rows)])
            engine.add_metrics(names)
            self.take(rows)

        if len(rows) and (runs_plugins or names != engine.metrics):
            self._whole(change)
        elif len(rows):
            late, counted = {} if is_plain else _late(rows), self.state.late.count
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
        self._raise_failure(_TAKEN)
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
                error.add_note(_TAKEN)
                raise


def _same(before: list[float], now: list[float]) -> bool:
    """Metrics that appeared in between count as missing before."""
    padded = [*before, *[math.nan] * (len(now) - len(before))]
    return all(old == new or (old != old and new != new) for old, new in zip(padded, now, strict=True))


def _late(rows: Matrix) -> dict[int, float]:
    late = rows[rows[:, KIND] > ON_TIME]
    return dict(zip(late[:, STEP].astype(np.int64).tolist(), late[:, REWARD].tolist(), strict=True))
