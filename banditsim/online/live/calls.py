"""The one path of every live call, single or batched: validate without changing anything, append the event, apply it.

The caller holds the experiment's lock. Upkeep, which changes no figure, comes first whenever a kernel asks for it.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.codebook import labels_by_name
from banditsim.data.labels import find_label
from banditsim.data.names import plain
from banditsim.errors import DuplicateError, InputError, StorageError
from banditsim.jit.structs import Matrix
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.requests import Batch, Staged, Staging
from banditsim.online.interrupts import to_the_end
from banditsim.online.live import kernels, repeats
from banditsim.online.live.decisions import check_features, checked_label, checked_metrics, encoded, number
from banditsim.online.live.events import TAKEN, Change, Changed, Decided, Event, Expired, Live, Rewarded, changed
from banditsim.online.live.kernels import FAILED, IRREGULAR, METRICS, NOT_READY, REWARD, STEP
from banditsim.online.live.progress import Progress
from banditsim.online.live.store import Store
from banditsim.online.records import NEVER
from banditsim.stats.late import NO_LATE
from banditsim.stats.running import padded

REMEMBERED = 100_000  # answered decisions that a retry, a repeat or a late reward can still name, with no log in memory
REMEMBERED_BYTES = 100_000_000  # fewer are remembered where they are very wide
UPKEEP_ROWS = 4_096
FIRST_ROWS = 256


class Calls:
    def __init__(self, live: Live, store: Store, progress: Progress) -> None:
        self.live = live
        self.store = store
        self.progress = progress
        self.staging = Staging()
        self._forgotten = 0  # the ids of the steps before this one are gone
        self._reward_cells: Any = np.zeros((1, METRICS)).data  # used again while calls keep its shape
        agent = live.engine.agent
        # Choosing may change such an agent, and the decision may then be refused by a full disk or the user's model.
        self._keeps_agent = agent.has_state and agent.saves_quickly and not isinstance(agent.model, str)

    def keep_agent_for_journal(self) -> None:
        agent = self.live.engine.agent
        self._keeps_agent = agent.has_state and agent.saves_quickly

    def commit(self, event: Event) -> bool:
        """Append the event and apply it. If either is cut short, the journal keeps just the part that was applied."""
        store = self.store
        size = 0 if store.journal is None else store.journal.size
        try:
            if size:
                store.append(event.encoded(), self.live)
            return event.apply(self.live)
        except BaseException:
            to_the_end(self._finish, event, size)
            raise

    def _finish(self, event: Event, size: int) -> None:
        standing = event.finish(self.live)
        if size and standing is not event:
            self.store.cut(size)
            if standing is not None:
                self.store.append(standing.encoded(), self.live)

    def decide(self, batch: Batch, keys: Sequence[str | None] | None) -> Staged:
        """Make decisions that have not been made before. Their choices are in what is returned."""
        engine = self.live.engine
        changes = ()
        now = time.time()
        if batch.candidates is not None and self.live.may_take_candidates and not engine.state.decided:
            engine, changes = self._branch(engine, changes, ["candidates"], now)
        kept = self._agent_state(now) if self._keeps_agent else None
        try:
            staged = self.staging.write(engine, batch)
            outcome = IRREGULAR if staged is None else self.propose(engine, staged, now)
            if outcome == IRREGULAR:
                schemas = self.staging.covering(engine, batch)
                change = ["features", {name: schema.to_json() for name, schema in schemas.items()}]
                engine, changes = self._branch(engine, changes, change, now, batch.rows)
                staged = self.staging.write(engine, batch)
                assert staged is not None
                self.propose(engine, staged, now)
            assert staged is not None
            self.commit(Decided(engine, changes, staged, keys, labels_by_name(staged.new) if staged.new else None, now))
        except BaseException:
            if kept is not None and self.live.engine.state.decided == kept[0]:
                self.live.engine.agent.load_state(kept[1])
            raise
        return staged

    def _agent_state(self, now: float) -> tuple[int, dict[str, Any]]:
        """After the windows that are due have closed, since the agent learns from their defaults."""
        self.make_ready(0, now)
        engine = self.live.engine
        return engine.state.decided, {name: np.array(array) for name, array in engine.agent.state().items()}

    def _branch(
        self, engine: Engine, changes: Sequence[Change], change: Change, now: float, rows: int = 0
    ) -> tuple[Engine, Any]:
        self.make_ready(rows, now)
        return changed(engine, change)[0], (*changes, change)

    def propose(self, engine: Engine, staged: Staged, now: float, keeps_choices: bool = False) -> int:
        if staged.item_rows or (staged.new and engine.state.sticky):
            staged.make_room(engine)
        while True:
            outcome = kernels.propose.unchecked(engine.state, self.live.rules, staged.proposal, now, keeps_choices)
            if outcome != NOT_READY:
                break
            if engine is self.live.engine:
                self.make_ready(staged.count, now, is_recovering=keeps_choices)
            self._make_room(engine, staged.count)
        if outcome == FAILED:
            engine.raise_failure()
        return outcome

    def observe(self, ids: Sequence[Any], rewards: Any, metrics: Any, allow_repeat: bool, status: Any) -> int:
        """Take rewards, or with None for `rewards` discard the decisions. Returns how many were taken in time."""
        live = self.live
        changes = ()
        late = NO_LATE
        engine = live.engine
        now = time.time() if live.rules.by_clock else 0.0
        if metrics is not None:
            metrics = [each if each is None else checked_metrics(each) for each in metrics]
            names = tuple(dict.fromkeys([*engine.metrics, *(name for each in metrics for name in each or ())]))
            if names != engine.metrics:
                limits.check_limit("Metrics", len(names), limits.METRICS, "Report fewer.")
                engine, changes = self._branch(engine, changes, ["metrics", names], now)
        rows = self._reward_rows(engine, ids, rewards, metrics)
        while True:
            outcome = kernels.check_rewards.unchecked(engine.state, live.rules, rows, now, rewards is None)
            if outcome != NOT_READY:
                break
            self.make_ready(0, now)
            engine = changed(live.engine, changes[0])[0] if changes else live.engine
        if outcome == IRREGULAR:
            rows, late = repeats.sorted_out(live, rows, ids, rewards is None, allow_repeat, now)
            if not len(rows) and not len(late):
                return 0
        if self.commit(Rewarded(engine, changes, rows, late)):
            self._consult_own_monitors(status)
        return len(rows)

    def _reward_rows(self, engine: Engine, ids: Sequence[Any], rewards: Any, metrics: Any) -> Matrix:
        names = engine.metrics
        known = self.live.ids
        shape = (len(ids), METRICS + len(names))
        if self._reward_cells.shape != shape:
            self._reward_cells = np.empty(shape).data
        cells = self._reward_cells
        row = 0
        for id in ids:
            if type(id) is known.number_type:
                cells[row, STEP] = id
            elif type(id) is str and id in known.steps:
                cells[row, STEP] = known.steps[id]
            else:
                cells[row, STEP] = known.step_of(id, engine.state.decided)
            reward = math.nan if rewards is None else rewards[row]
            cells[row, REWARD] = (
                reward if type(reward) is float else number(f"The reward of decision {plain(id)!r}", reward)
            )
            if names:
                given = (metrics and metrics[row]) or {}
                for column, name in enumerate(names, METRICS):
                    cells[row, column] = given.get(name, math.nan)
            row += 1
        return cells.obj

    def _consult_own_monitors(self, status: Any) -> None:
        try:
            name = self.live.engine.consult_own_monitors(status)
        except BaseException as error:
            error.add_note(TAKEN)
            raise
        if name is not None:
            with suppress(StorageError):  # the reward stands, and the monitor can fire again at its next look
                self.commit(Changed(self.live, ["stop", name]))

    def add_action(self, label: Any, features: Any, allow_repeat: bool) -> None:
        engine = self.live.engine
        label = checked_label(label)
        self.make_ready(0)
        if not engine.actions:
            raise InputError(
                "This experiment has no actions of its own. Give a new item among a decision's candidates."
            )
        place = next(
            (place for place, known in enumerate(engine.actions) if known == label or str(known) == str(label)), None
        )
        if place is None or features is not None:
            check_features(engine.candidate_schema, features)
        described = None if engine.candidate_schema is None or features is None else _described(engine, features)
        if place is None:
            self.commit(Changed(self.live, ["add", label, described and described[0]]))
        elif place in engine.retired_after:
            raise DuplicateError(
                f"The action {label!r} was retired for good. Add it under a new name; for a pause, use available=."
            )
        elif described and not _is_same_row(engine.catalogue[place], described[1]):  # type: ignore[index]
            raise DuplicateError(f"There is already an action {label!r}, with other features. Choose a new name.")
        elif not allow_repeat:
            raise DuplicateError(f"There is already an action {label!r}.")

    def retire_action(self, label: Any, allow_repeat: bool) -> None:
        self.make_ready(0)
        engine = self.live.engine
        place = find_label(engine.actions, label)
        if place in engine.retired_after:
            if not allow_repeat:
                raise DuplicateError(f"The action {label!r} is already retired.")
        elif len(engine.retired_after) + 1 == len(engine.actions):
            raise InputError(f"{engine.actions[place]!r} is the last action, and cannot be retired.")
        else:
            self.commit(Changed(self.live, ["retire", place]))

    def set_window(self, window: Any, default_reward: float | None) -> None:
        wanted = self.live.checked_window(window, default_reward)
        if wanted != self.live.window:
            if self.live.window["length"] is not None:
                raise InputError(
                    "The experiment has a window already, and its figures speak of rewards within that one."
                )
            self.make_ready(0)
            self.commit(Changed(self.live, ["window", wanted]))
            self.make_ready(0)

    def make_ready(self, rows: int, now: float | None = None, *, is_recovering: bool = False) -> None:
        """Do whatever must come before so many more decisions. Only the closing of windows is an event."""
        live = self.live
        rules = self.live.rules
        now = time.time() if now is None else now
        live.limit_backlog()
        if not is_recovering:
            self.store.prepare(live)
            until = kernels.due_until(live.engine.state, rules, now)
            if until > live.engine.settled:
                self.commit(Expired(live.engine, until))
        engine = live.engine
        if rules.upkeep_at < engine.state.decided + rows:
            if not engine.history.in_memory:
                self.drop_rows(now, is_recovering)
            rules.upkeep_at = NEVER if engine.history.in_memory else engine.state.decided + max(rows, UPKEEP_ROWS)
        self._make_room(engine, rows)

    def _make_room(self, engine: Engine, rows: int) -> None:
        state = engine.state
        if state.settled < state.decided + rows - 1 and rows:
            engine.start_second_model()
        engine.make_room(max(state.decided, FIRST_ROWS), rows)
        if _favours_baseline_until_beaten(engine):
            engine.watch()  # which may find that it has been beaten, and so change the next choice
        state.pause_at_settled = engine.inference.due if _favours_baseline_until_beaten(engine) else NEVER
        self.live.rules.upkeep_at = max(self.live.rules.upkeep_at, state.decided + rows)

    def drop_rows(self, now: float, is_recovering: bool) -> None:
        """Bring the figures and the log's folder up to date, and forget what no call can name any more."""
        live = self.live
        engine = self.live.engine
        self.progress.note(engine)
        if not is_recovering:
            self.store.write_log(engine, "none")
        engine.drop_rows(min(self.store.needed_from, self._remembered_from(now)))
        if engine.first_held > self._forgotten:
            live.ids.forget(engine.first_held)
            live.late = {step: reward for step, reward in live.late.items() if step >= engine.first_held}
            self._forgotten = engine.first_held

    def _remembered_from(self, now: float) -> int:
        """The first step that a retry, a repeat or a late reward may still name."""
        live = self.live
        engine = self.live.engine
        rules = self.live.rules
        if rules.window == math.inf and live.ids.listed_from == NEVER:
            return NEVER
        open_from = engine.settled
        if rules.by_clock:
            start = now - rules.window
            open_from = next(
                (chunk.first for chunk in engine.history.chunks if chunk.decisions["time"][-1] > start), open_from
            )
        elif rules.window < math.inf:
            open_from = engine.state.decided - math.ceil(rules.window)
        open_from = max(min(open_from, engine.settled), engine.state.decided - rules.backlog)
        return open_from - min(REMEMBERED, REMEMBERED_BYTES // engine.layout.row_bytes)

    def flush(self, partial: str) -> None:
        """Close the windows that have ended, and bring the log's folder up to date, if this experiment writes there."""
        if self.store.is_writing:
            self.make_ready(0)
            self.store.write_log(self.live.engine, partial)
            if not self.live.engine.history.in_memory:
                self.progress.note(self.live.engine)


def _favours_baseline_until_beaten(engine: Engine) -> bool:
    return engine.state.baseline >= 0 and math.isnan(engine.state.share)


def _described(engine: Engine, features: Any) -> tuple[dict[str, Any], Any]:
    """An action's features as plain values, and as its row of the catalogue."""
    assert engine.candidate_schema is not None
    schema, table, new = encoded(engine.candidate_schema, [features], has_rows=True)
    values: dict[str, Any] = {}
    for name, cell in zip(schema.names, table[0].tolist(), strict=True):
        book = schema.books.get(name)
        labels = book is not None and [*book.labels, *(label for _, label in new.get(book, {}).values())]
        values[name] = None if math.isnan(cell) else labels[int(cell)] if labels else cell
    return values, table[0]


def _is_same_row(known: Any, given: Any) -> bool:
    return np.array_equal(padded(known, given.shape, np.nan), given, equal_nan=True)
