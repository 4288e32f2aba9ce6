"""The moving parts of a live experiment: its engine, features, window and journal. The caller holds the lock."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.labels import label_array
from banditsim.errors import InputError
from banditsim.jit.calls import entry_point
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.previews import run_decision
from banditsim.online.engine.schema import Schema
from banditsim.online.live.decisions import Decision, Decisions, availability
from banditsim.online.live.journal import Journal
from banditsim.online.live.windows import Window

_new_tuple = tuple.__new__
_ALL_ALLOWED = np.empty((0, 0), bool)
_FIRST_PAGE = 256


class Runner:
    """While it is `plain`, with no journal and no wall clock, an everyday call goes straight to its kernel."""

    def __init__(self, engine: Engine, schema: Schema, window: Window) -> None:
        self.engine, self.state, self.window, self.live = (
            engine,
            engine.state,
            window,
            kernels.new_live_buffer(engine.state),
        )
        self.places = {label: place for place, label in enumerate(engine.actions)}
        self.plain, self.closed = not window.by_clock, False
        self.observe_one = entry_point(kernels.observe_one, self.state, 0, 0.0, False)
        self._validate_reward = entry_point(kernels.validate_reward, self.state, 0, 0.0)
        self._decide_one = entry_point(kernels.decide_one, self.live)
        self._labels, self._label_array = engine.actions, label_array(engine.actions)
        self._chances = self.state.scores.probabilities
        self._journal: Journal | None = None
        self._events: list[Any] = []  # not yet in the journal
        self.adopt(schema)

    def adopt(self, schema: Schema) -> None:
        self.engine.widen(schema.features, schema.has_missing, schema.levels)
        self.schema, self.live.context = schema, np.zeros((1, len(schema.features)))
        self._row, self._pack = self.live.context[0], struct.Struct(f"{len(schema.features)}d").pack_into
        self._shape = self._row.shape if schema.numeric and (schema.features or schema.closed) else None
        self._note("features", schema.to_json())

    def keep(self, journal: Journal) -> None:
        self._journal, self.plain = journal, False

    def close(self) -> None:
        self.engine.flush()
        self.closed, self.plain = True, False
        if self._journal is not None:
            self._journal.close()

    def _note(self, *event: Any) -> None:
        if self._journal is not None:
            self._events.append(event)

    def _write_journal(self) -> None:
        if self._journal is not None and self._events:
            events, self._events = self._events, []
            self._journal.append(events)

    def _check_open(self) -> None:
        if self.closed:
            raise InputError("The experiment was closed. Go on from its checkpoint or journal with load or recover.")
        if self._journal is not None:
            self._journal.check_sole_writer()

    def _load_quickly(self, context: Any) -> bool:
        """Fill the inbox, if the context is of an everyday kind and fits."""
        kind = type(context)
        try:
            if kind is np.ndarray:
                if context.shape != self._shape:
                    return False
                self._row[...] = context
            elif kind is dict:
                self._pack(self._row, 0, *self.schema.cells(context))  # type: ignore[misc]
            elif (kind is list or kind is tuple) and self._shape is not None:
                self._pack(self._row, 0, *context)
            else:
                return False
        except (struct.error, TypeError, ValueError):
            return False
        return True

    def decide(self, context: Any, available: Sequence[Any] | None) -> Decision:
        loaded, action = self._load_quickly(context), kernels.NOT_READY
        if loaded and self.plain and available is None:
            action, step, greedy, propensity = self._decide_one(self.live)
        if action < 0:
            self.engine.raise_failure()
            action, step, greedy, propensity = self._decide_with_care(context, available, loaded)
        elif self.window.length:
            self.expire(self.window.due(step + 1))
        labels = self._labels
        return _new_tuple(Decision, (step, labels[action], propensity, self._chances.copy(), labels[greedy]))

    def _decide_with_care(
        self, context: Any, available: Sequence[Any] | None, loaded: bool
    ) -> tuple[int, int, int, float]:
        mask = None if available is None else availability(self.places, available)
        if loaded and (type(context) is dict or sum(map(abs, self._row.tolist())) <= limits.CONTEXT_SIZE):
            self._prepare(self.schema, 1)
        else:
            schema, rows = self.schema.read(context, self.state.decided)
            self._prepare(schema, 1)
            self.live.context[:] = rows
        outcome = run_decision(self.engine, self.live, mask, kernels.DECIDE)
        self._after_decisions(outcome[1], None if mask is None else [mask])
        return outcome

    def decide_batch(self, contexts: Any, available: Sequence[Sequence[Any]] | None) -> Decisions:
        state = self.state
        schema, rows = self.schema.read_many(contexts, state.decided)
        masks = None if available is None else [availability(self.places, one) for one in available]
        if masks is not None and len(masks) != len(rows):
            raise InputError(f"available has {len(masks):,} lists of actions for {len(rows):,} contexts.")
        self._prepare(schema, len(rows))
        first, picks, propensities = state.decided, np.empty((3, len(rows)), np.int64), np.empty(len(rows))
        allowed = np.array(masks, dtype=bool) if masks else _ALL_ALLOWED
        kernels.decide_rows(self.live, rows, allowed, np.empty(0, np.int64), picks, propensities)
        chances = state.buffer.probabilities[first - state.buffer.first :][: len(rows)].copy()
        self._after_decisions(first, masks)
        try:
            self.engine.raise_failure()
        except BaseException:  # the caller never sees these ids, so they must not hold the intervals back
            for step in range(first, state.decided):
                self.settle(step, math.nan)
            self._write_journal()
            raise
        return Decisions(picks[0], self._label_array[picks[1]], propensities, chances, self._label_array[picks[2]])

    def _prepare(self, schema: Schema, decisions: int) -> None:
        self._check_open()
        if schema is not self.schema:
            self.adopt(schema)
        self.expire(self.window.due(self.state.decided))
        self.make_room(decisions)

    def make_room(self, decisions: int) -> None:
        state, engine = self.state, self.engine
        if state.settled < state.decided + decisions - 1:
            engine.start_ordered_model()
        if state.decided + decisions > state.buffer.first + len(state.buffer.decisions):
            engine.make_room(engine.chunk_rows if engine.log.folder else max(state.decided, _FIRST_PAGE), decisions)

    def _after_decisions(self, first: int, masks: Any) -> None:
        now = self.window.stamp(self.state.decided - first)
        if self._journal is not None:
            page = self.engine.chunk.between(first, self.state.decided)
            tables = page.decisions["action"], page.probabilities, page.decisions["forced"], page.contexts
            for row, cells in enumerate(zip(*(table.tolist() for table in tables), strict=True)):
                self._note("decision", first + row, *cells, masks and masks[row], now)
        self.expire(self.window.due(self.state.decided))
        self._write_journal()

    def redo(self, step: int, action: int, chances: Any, forced: int, context: Any, mask: Any, now: Any) -> None:
        """Make a journal's decision again. Its action and probabilities stand, whatever today's agent would choose."""
        if step != self.state.decided or not 0 <= action < len(self._labels):
            raise ValueError("a decision is out of place")
        live = self.live
        live.context[0], live.journal_probabilities[:], live.journal_action, live.journal_forced = (
            context,
            chances,
            action,
            forced,
        )
        self.make_room(1)
        run_decision(self.engine, live, mask, kernels.REPLAY_JOURNAL)
        self.window.stamp(1, now)

    def accepts(self, step: int, reward: float, *, discarding: bool = False) -> bool:
        """False for a reward that is too late, and an error for one that is wrong."""
        self._check_open()
        if not 0 <= step < self.state.decided:
            raise InputError(f"There is no decision with id {step}.")
        if not abs(reward) <= limits.REWARD_SIZE:
            raise InputError(f"The reward of decision {step} is {reward}, not a number within ±{limits.REWARD_SIZE:g}.")
        if step < self.window.due(self.state.decided):
            return False
        problem = self._validate_reward(self.state, step, reward)
        if problem == kernels.NOT_PENDING:
            raise InputError(f"Decision {step} already has its reward, or was discarded. The duplicate is refused.")
        if problem == kernels.OUT_OF_BOUNDS and not discarding:
            raise InputError(
                f"The reward of decision {step} is {reward:g}, outside the bounds {self.engine.config.bounds}."
            )
        return True

    def settle(self, step: int, reward: float) -> None:
        """Give a decision its reward, or discard it on NaN."""
        self.observe_one(self.state, step, reward, reward != reward)
        self._note("reward", step, reward if reward == reward else None)

    def settle_all(self, steps: NDArray[np.int64], rewards: NDArray[np.float64]) -> None:
        if self.plain and kernels.observe_all(self.state, steps, rewards):
            return
        taken = np.array([self.accepts(*pair) for pair in zip(steps.tolist(), rewards.tolist(), strict=True)], bool)
        if not kernels.observe_all(self.state, steps[taken], rewards[taken]):
            raise InputError("The batch has the same id twice. The duplicate is refused.")
        for pair in zip(steps[taken].tolist(), rewards[taken].tolist(), strict=True):
            self._note("reward", *pair)

    def after_rewards(self, status: Any) -> None:
        """Close windows, write the journal, and let Python's monitors look at the status."""
        self.expire(self.window.due(self.state.decided))
        self._write_journal()
        self.engine.raise_failure()
        running = not self.state.stopping.fired
        self.engine.consult_monitors(status)
        if running and self.state.stopping.fired:
            self._note("stop", self.engine.stopped_by)
            self._write_journal()

    def expire(self, until: int) -> None:
        window, state = self.window, self.state
        if until > window.closed:
            reward = math.nan if window.default_reward is None else float(window.default_reward)
            for step in window.close(until):
                self.observe_one(state, step, reward, True)
            self._note("expire", until)
