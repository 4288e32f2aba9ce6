"""A live experiment: ask for decisions, report rewards, and look at the intervals as often as you like."""

import io
import math
import struct
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim import limits
from banditsim.data.labels import label_array
from banditsim.errors import InputError
from banditsim.estimators.dream import PENDING
from banditsim.native.calls import entry_point
from banditsim.online import desk as kernels
from banditsim.online import persistence, previews
from banditsim.online.contexts import Schema
from banditsim.online.decisions import (
    Decision,
    Decisions,
    action_labels,
    availability,
    id_and_reward,
    ids_and_rewards,
    is_plain_number,
)
from banditsim.online.design import Design, DesignOptions
from banditsim.online.journal import Journal
from banditsim.online.status import Status
from banditsim.online.trial import Trial
from banditsim.online.windows import Window
from banditsim.outputs import atomic

if TYPE_CHECKING:
    from banditsim.data.log import Log

_new_tuple = tuple.__new__
_ALL_ALLOWED = np.empty((0, 0))
_FIRST_PAGE = 256


class Experiment(Status):
    """Safe to call from several threads. A call that is refused changes nothing.

    actions: labels, or how many there are.
    features: a count, names, or a dict from names to `float` or a list of categories. By default, what contexts bring.
    window: how long a reward may take: a number of later decisions, or a timedelta. After that the decision gets
        `default_reward` or, without one, is discarded.
    log: True keeps the log in memory, a folder keeps it on disk, and False keeps none.
    journal: a new file that gets every decision and reward before the call returns, for `recover`. With `sync`, it
        outlives a power cut too, and not only the process.
    warm_start: an earlier log for the model to learn from. Its rows do not enter the intervals.
    The other options are those of `DesignOptions`.
    """

    def __init__(
        self,
        agent: Any = None,
        actions: int | Sequence[Any] = 2,
        *,
        features: Any = None,
        window: float | timedelta | None = None,
        default_reward: float | None = None,
        log: bool | str | Path = True,
        journal: str | Path | None = None,
        sync: bool = False,
        warm_start: "Log | None" = None,
        **options: Unpack[DesignOptions],
    ) -> None:
        design, schema = Design.of(agent, **options), Schema.declared(features)
        log = False if log is None else log
        trial = Trial(design, action_labels(actions), schema.features, schema.gappy, log=log, levels=schema.levels)
        trial.archive.claim()
        self._assemble(trial, schema, Window(window, default_reward, design.bounds))
        if warm_start is not None:
            persistence.warm_start(self, warm_start)
        self._start_journal(journal, sync)

    def _assemble(self, trial: Trial, schema: Schema, window: Window) -> None:
        self._trial, self._engine, self._lock, self._window = trial, trial.engine, trial.lock, window
        self._labels, self._places = trial.actions, {label: place for place, label in enumerate(trial.actions)}
        self._label_array, self._chances = label_array(trial.actions), trial.engine.menu.probabilities
        self._desk, self._closed = kernels.new_desk(trial.engine), False
        self._journal: Journal | None = None
        self._decide_row = entry_point(kernels.decide_inbox, self._desk)
        self._observe_one = entry_point(kernels.observe_one, trial.engine, 0, 0.0, False)
        self._objection = entry_point(kernels.objection, trial.engine, 0, 0.0)
        self._unjournaled: list[Any] = []
        self._adopt(schema)

    def _adopt(self, schema: Schema) -> None:
        self._trial.widen(schema.features, schema.gappy, schema.levels)
        self._schema, self._inbox = schema, np.zeros((1, len(schema.features)))
        self._desk.inbox, self._row = self._inbox, self._inbox[0]
        self._pack = struct.Struct(f"{len(schema.features)}d").pack_into
        self._shape = self._row.shape if schema.numeric and (schema.features or schema.closed) else None
        self._plain = self._journal is None and self._window.length is None
        if self._journal is not None:
            self._unjournaled.append(["features", schema.to_json()])

    def _start_journal(self, path: str | Path | None, sync: bool) -> None:
        if path is not None:
            persistence.write(self, checkpoint := io.BytesIO())
            self._journal, self._plain = Journal.create(path, checkpoint.getvalue(), sync=sync), False

    def decide(self, context: Any = None, available: Sequence[Any] | None = None) -> Decision:
        """Choose an action for a sequence of numbers or a dict of named values, from all actions or those listed."""
        with self._lock:
            if self._plain and available is None and self._load_quickly(context):
                action, step, greedy, propensity = self._decide_row(self._desk)
                if action >= 0:
                    labels = self._labels
                    return _new_tuple(
                        Decision, (step, labels[action], propensity, self._chances.copy(), labels[greedy])
                    )
                self._trial.raise_failure()
            return self._decide_with_care(context, available)

    def _load_quickly(self, context: Any) -> bool:
        """Fill the inbox, if the context is of an everyday kind and fits."""
        kind = type(context)
        try:
            if kind is np.ndarray:
                if context.shape != self._shape:
                    return False
                self._row[...] = context
            elif kind is dict:
                self._pack(self._row, 0, *self._schema.cells(context))  # type: ignore[misc]
            elif (kind is list or kind is tuple) and self._shape is not None:
                self._pack(self._row, 0, *context)
            else:
                return False
        except (struct.error, TypeError, ValueError):
            return False
        return True

    def _decide_with_care(self, context: Any, available: Sequence[Any] | None) -> Decision:
        mask = None if available is None else availability(self._places, available)
        schema = self._schema
        if not (self._load_quickly(context) and sum(map(abs, self._row.tolist())) <= limits.CONTEXT_SIZE):
            schema, rows = schema.read(context, self.steps)
            self._prepare(schema, 1)
            self._inbox[:] = rows
        else:
            self._prepare(schema, 1)
        action, step, greedy, propensity = self._decide_inbox(mask, kernels.DECIDE)
        self._note_decisions(step, None if mask is None else [mask])
        return Decision(step, self._labels[action], propensity, self._chances.copy(), self._labels[greedy])

    def _prepare(self, schema: Schema, decisions: int) -> None:
        """Get ready to decide: check the journal, take on new features, close windows, and make room."""
        self._check_open()
        if schema is not self._schema:
            self._adopt(schema)
        self._expire(self._window.due(self.steps))
        self._make_room(decisions)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("The experiment was closed. Go on from its checkpoint or journal with load or recover.")
        if self._journal is not None:
            self._journal.check_sole_writer()

    def _make_room(self, decisions: int) -> None:
        trial = self._trial
        wanted = trial.page_rows if trial.archive.folder else max(self.steps, _FIRST_PAGE)
        trial.make_room(wanted, at_least=decisions)

    def _decide_inbox(self, mask: list[int] | None, mode: int) -> tuple[int, int, int, float]:
        return previews.run_desk(self._trial, self._desk, mask, mode)

    def _note_decisions(self, first: int, masks: Any) -> None:
        now = self._window.stamp(self.steps - first)
        if self._journal is not None:
            self._unjournaled += persistence.decision_events(self._trial.page.between(first, self.steps), masks, now)
        self._expire(self._window.due(self.steps))
        self._write_journal()

    def _write_journal(self) -> None:
        if self._journal is not None and self._unjournaled:
            events, self._unjournaled = self._unjournaled, []
            self._journal.append(events)

    def decide_batch(self, contexts: Any, available: Sequence[Sequence[Any]] | None = None) -> Decisions:
        """`decide` for each row of an array, a data frame or a list. `available` has a list of actions for each."""
        with self._lock:
            schema, rows = self._schema.read_many(contexts, self.steps)
            masks = None if available is None else [availability(self._places, one) for one in available]
            if masks is not None and len(masks) != len(rows):
                raise InputError(f"available has {len(masks):,} lists of actions for {len(rows):,} contexts.")
            self._prepare(schema, len(rows))
            first, picks, propensities = self.steps, np.empty((3, len(rows)), np.int64), np.empty(len(rows))
            allowed = np.array(masks, dtype=np.float64) if masks else _ALL_ALLOWED
            kernels.decide_rows(self._desk, rows, allowed, picks, propensities)
            chances = self._engine.probabilities[first - self._engine.base :][: len(rows)].copy()
            self._note_decisions(first, masks)
            try:
                self._trial.raise_failure()
            except BaseException:  # the caller never sees these ids, so they must not hold the intervals back
                for step in range(first, self.steps):
                    self.discard(step)
                raise
            return Decisions(picks[0], self._label_array[picks[1]], propensities, chances, self._label_array[picks[2]])

    def observe(self, id: int, reward: float) -> None:
        """Report a decision's reward, once, at any later time. One that comes after the window is ignored."""
        with self._lock:
            if self._plain and type(id) is int and 0 <= id < 2**62 and is_plain_number(reward):
                outcome = self._observe_one(self._engine, id, reward, False)
                if outcome == kernels.DONE:
                    return
                if outcome in (kernels.LOOK_DUE, kernels.FAILED):
                    self._after_rewards()
                    return
            step, value = id_and_reward(id, reward)
            if self._accepts(step, value):
                self._settle(step, value)
                self._after_rewards()

    def observe_batch(self, ids: ArrayLike, rewards: ArrayLike) -> None:
        """`observe` for each pair. If any is refused, none is taken."""
        steps, values = ids_and_rewards(ids, rewards)
        with self._lock:
            if not (self._plain and kernels.observe_all(self._engine, steps, values)):
                pairs = zip(steps.tolist(), values.tolist(), strict=True)
                taken = np.array([self._accepts(*pair) for pair in pairs], dtype=bool)
                steps, values = steps[taken], values[taken]
                if not kernels.observe_all(self._engine, steps, values):
                    raise InputError("The batch has the same id twice. The duplicate is refused.")
            if self._journal is not None:
                self._unjournaled += [["reward", *pair] for pair in zip(steps.tolist(), values.tolist(), strict=True)]
            self._after_rewards()

    def discard(self, id: int) -> None:
        """Give up on a decision's reward, so that it no longer holds the intervals back."""
        with self._lock:
            step = id_and_reward(id, 0)[0]
            if self._accepts(step, 0.0, discarding=True):
                self._settle(step, math.nan)
                self._after_rewards()

    def _accepts(self, step: int, reward: float, *, discarding: bool = False) -> bool:
        """False for a reward that is too late, and an error for one that is wrong."""
        self._check_open()
        if not 0 <= step < self.steps:
            raise InputError(f"There is no decision with id {step}.")
        if not abs(reward) <= limits.REWARD_SIZE:
            raise InputError(f"The reward of decision {step} is {reward}, not a number within ±{limits.REWARD_SIZE:g}.")
        if step < self._window.due(self.steps):
            return False
        problem = self._objection(self._engine, step, reward)
        if problem == kernels.NOT_PENDING:
            raise InputError(f"Decision {step} already has its reward, or was discarded. The duplicate is refused.")
        if problem == kernels.OUT_OF_BOUNDS and not discarding:
            raise InputError(
                f"The reward of decision {step} is {reward:g}, outside the bounds {self._trial.design.bounds}."
            )
        return True

    def _settle(self, step: int, reward: float) -> None:
        self._observe_one(self._engine, step, reward, True)
        if self._journal is not None:
            self._unjournaled.append(["reward", step, reward if reward == reward else None])

    def _after_rewards(self) -> None:
        self._expire(self._window.due(self.steps))
        self._write_journal()
        self._trial.raise_failure()
        running = self.stopped is None
        self._trial.consult_monitors(self)
        if self._journal is not None and running and self.stopped is not None:
            self._journal.append([["stop", self.stopped]])

    def _expire(self, until: int) -> None:
        window, engine = self._window, self._engine
        if until > window.closed:
            reward = math.nan if window.default_reward is None else float(window.default_reward)
            for step in window.close(until):
                if self._observe_one(engine, step, reward, True) != kernels.NOT_PENDING:
                    engine.defaulted += reward == reward
            if self._journal is not None:
                self._unjournaled.append(["expire", until])

    @property
    def pending_ids(self) -> list[int]:
        """The decisions that wait for a reward, oldest first."""
        with self._lock:
            page = self._trial.page
            return (page.first + np.flatnonzero(page.decisions["status"] == PENDING)).tolist()

    def probabilities(self, context: Any = None, available: Sequence[Any] | None = None) -> NDArray[np.float64]:
        """The probabilities that `decide` would draw from now. Nothing changes."""
        mask = None if available is None else availability(self._places, available)
        with self._lock:
            return previews.look(self._trial, self._schema, context, mask, kernels.PREVIEW).menu.probabilities.copy()

    def _context_schema(self) -> Schema:
        return self._schema

    @property
    def log(self) -> "Log":
        if self._trial.archive.folder is None or not self.steps:
            return super().log
        with self._lock:
            self.flush()
            return self._trial.archive.read(self._trial.page.to_log(self.actions, self._trial.features), self.steps)

    def flush(self) -> None:
        """Write the latest decisions to the log's folder, if it has one."""
        with self._lock:
            self._trial.flush()

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, atomically. It replaces an earlier checkpoint, but no other kind of file."""
        with self._lock, atomic(path, overwrite=persistence.may_replace(path)) as scratch, scratch.open("wb") as file:
            persistence.write(self, file)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        agent: Any = None,
        monitors: Sequence[Any] | None = None,
        log: str | Path | None = None,
        journal: str | Path | None = None,
        sync: bool = False,
    ) -> Self:
        """Go on exactly where a checkpoint was saved. Files hold no code, so give your own agent or monitors again.

        A log that was on disk is found by `log` if it has moved. `journal` starts a new one.
        """
        experiment = cls.__new__(cls)
        persistence.read(experiment, path, path, agent=agent, monitors=monitors, log=log)
        experiment._start_journal(journal, sync)
        return experiment

    @classmethod
    def recover(
        cls,
        journal: str | Path,
        *,
        agent: Any = None,
        monitors: Sequence[Any] | None = None,
        log: str | Path | None = None,
        sync: bool = False,
    ) -> Self:
        """Rebuild an experiment from its journal, with every decision and reward it acknowledged, and go on."""
        experiment = cls.__new__(cls)
        persistence.recover(experiment, journal, sync, agent=agent, monitors=monitors, log=log)
        return experiment

    def close(self) -> None:
        """Flush the log and let go of the journal. The experiment can still be read."""
        with self._lock:
            self.flush()
            self._closed, self._plain = True, False
            if self._journal is not None:
                self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
