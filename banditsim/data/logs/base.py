"""The columns of a bandit log, apart from the ways to build, read and write one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.candidates import Candidates
from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes, label_array
from banditsim.errors import listing

if TYPE_CHECKING:
    from banditsim.data.tables.table import Table

# What became of a decision's reward.
PENDING = 0  # it may still come
OBSERVED = 1
DISCARDED = 2  # the decision was given up, and has no reward
DEFAULTED = 3  # none came in time, so the decision got the default reward
STATUS_NAMES = ("pending", "observed", "discarded", "default")

_BY_ROW = (
    *("action_index", "reward", "propensity", "greedy_index", "step", "id", "unit_index", "weight", "time"),
    *("status", "waited", "late", "probabilities", "full_rewards", "available", "predictions"),
)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Backlog:
    """The rows from the oldest pending one on. Those of them that have a reward are the quick ones: no fair sample."""

    step: int
    settled: int  # the rows before it
    pending: int
    answered: int

    @property
    def is_most(self) -> bool:
        """Whether it holds more rewards than the rows before it."""
        return self.answered > self.settled

    def __str__(self) -> str:
        return (
            f"{self.pending:,} decisions have no reward yet, the oldest at step {self.step:,}. Only the "
            f"{self.settled:,} rows before it are used: the {self.answered:,} later rewards would over-represent quick "
            "outcomes. If the missing ones will never come, say --missing-outcome drop or reweight (missing_outcome=)."
        )


class _OrFromCandidates(Generic[Value]):
    """An attribute that, unless it is set, is derived from the log's candidates while their items are few."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, log: Any, owner: type | None = None) -> Value | None:
        if log is None or not log.actions_are_items:
            return None
        if self._name == "available":  # None would say that every item is always on offer
            hint = "Use log.by_position(), whose actions are the places in each row's list of candidates."
            limits.check_limit("Items for a table with a column for each", len(log.actions), limits.ACTIONS, hint)
        if len(log.actions) > limits.ACTIONS:
            return None
        return cast(Value | None, log.candidates.by_item(self._name, len(log.actions)))


class LogColumns:
    actions: tuple[Any, ...]  # with candidates, the labels of the items, however many
    action_index: Codes
    reward: Floats  # always higher-is-better: costs are negated
    propensity: Floats  # None only where the reader was told that none is needed
    context: Context | None = None
    candidates: Candidates | None = None
    greedy_index: Codes | None = None
    step: NDArray[np.int64] | None = None
    id: NDArray[Any] | None = None  # the caller's own name for each decision, or None where it gave none
    unit_index: Codes | None = None  # positions in `units`, which may list more units than these rows have
    units: Sequence[Any] | None = None  # a row that named no unit has one of its own, labelled None
    weight: Floats | None = None
    time: Floats | None = None  # seconds since 1970, or simulated time
    metrics: dict[str, Floats]  # as given, never negated; NaN where missing
    status: NDArray[np.int8] | None = None  # PENDING, OBSERVED, DISCARDED or DEFAULTED
    waited: Floats | None = None  # decisions made while the row waited for its window to close; otherwise NaN
    late: NDArray[Any] | None = None  # JSON text of the late rewards that came just after the row settled, or None
    table: "Table | None" = None  # the rows of the table that the log was read from

    # These have a column for each action. Predictions are higher-is-better, like `reward`.
    full_rewards: Floats | None = None
    probabilities = _OrFromCandidates[Floats]()
    available = _OrFromCandidates[NDArray[np.bool_]]()
    predictions = _OrFromCandidates[Floats]()
    action_features = _OrFromCandidates[Context]()  # a row for each action

    outcome_name: str | None = None
    adaptive: bool = False
    is_cost: bool = False
    propensity_estimated: bool = False
    design: dict[str, Any] | None = None  # how the experiment that wrote the log was set up, in plain JSON values
    missing_outcome: str | None = None  # "drop" or "reweight", if the user said how to treat absent outcomes
    cap: float | None = None  # no outcome is above it; in a log of costs, no cost is
    notes: tuple[str, ...] = ()
    pending_rows: Self | None = None  # decisions that have no reward yet
    discarded_rows: Self | None = None  # decisions that will never have one
    _item_labels: tuple[Any, ...] | None = None  # set where the actions are slots

    @property
    def action(self) -> NDArray[Any]:
        return label_array(self.actions)[self.action_index]

    @property
    def pending(self) -> int:
        return 0 if self.pending_rows is None else len(self.pending_rows)

    @property
    def discarded(self) -> int:
        return 0 if self.discarded_rows is None else len(self.discarded_rows)

    @property
    def actions_are_items(self) -> bool:
        """Whether the log has candidates, and is not the result of `by_position`."""
        return self.candidates is not None and self._item_labels is None

    @property
    def item_labels(self) -> tuple[Any, ...]:
        """The labels that `candidates.items` point into, also after `by_position`."""
        return self.actions if self._item_labels is None else self._item_labels

    def __len__(self) -> int:
        return len(self.action_index)

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows"
        if self.unit_index is not None:
            rows += f" of {np.count_nonzero(np.bincount(self.unit_index)):,} units"
        if self.pending:
            rows += f", {self.pending:,} pending"
        if self.discarded:
            rows += f", {self.discarded:,} discarded"
        context = "not named" if self.context is None else listing(self.context.names) or "none"
        return f"Log({rows}; actions: {listing(self.actions)}; context: {context})"

    def _own_columns(self) -> dict[str, NDArray[Any]]:
        """The arrays with one entry for each row, without those that would be derived from the candidates."""
        return {name: vars(self)[name] for name in _BY_ROW if vars(self).get(name) is not None}

    def take(self, rows: Any) -> Self:
        """These rows (positions, a mask or a slice), with the same actions and no pending or discarded rows."""
        log = copy.copy(self)
        for name, values in self._own_columns().items():
            setattr(log, name, np.ascontiguousarray(values[rows]))
        log.metrics = {name: np.ascontiguousarray(values[rows]) for name, values in self.metrics.items()}
        log.context = None if self.context is None else self.context.take(rows)
        log.candidates = None if self.candidates is None else self.candidates.take(rows)
        log.table = None if self.table is None else self.table.take(rows)
        log.pending_rows = None
        log.discarded_rows = None
        return log

    def set_pending_aside(self) -> Self:
        """The rows that have a reward, with the others as their `pending_rows` and `discarded_rows`."""
        discarded = np.zeros(len(self), bool) if self.status is None else self.status == DISCARDED
        unanswered = discarded | np.isnan(self.reward)
        if self.status is not None:
            unanswered |= self.status == PENDING
        if not unanswered.any():
            return self
        whole = copy.copy(self)
        whole.reward = np.where(unanswered, np.nan, self.reward)
        if whole.step is None:  # `decisions` needs steps to put the rows back in their places
            whole.step = np.arange(1, len(self) + 1)
        pending = unanswered & ~discarded
        if self.status is not None:
            whole.status = np.where(pending, np.int8(PENDING), self.status)
        log = whole.take(np.flatnonzero(~unanswered))
        log.pending_rows = whole.take(np.flatnonzero(pending)) if pending.any() else None
        log.discarded_rows = whole.take(np.flatnonzero(discarded)) if discarded.any() else None
        return log

    def decisions(self) -> Self:
        """Every row in the order of the steps, with a `status` for each. Pending and discarded rewards are NaN."""
        parts = [self._with_status(OBSERVED)]
        if self.discarded_rows is not None:
            parts.append(self.discarded_rows._with_status(DISCARDED))
        if self.pending_rows is not None:
            parts.append(self.pending_rows._with_status(PENDING))
        log = parts[0]._followed_by(parts[1:])
        if log.step is not None and (log.step[1:] < log.step[:-1]).any():
            return log.take(np.argsort(log.step, kind="stable"))
        return log

    def _with_status(self, default: int) -> Self:
        log = copy.copy(self)
        if log.status is None:
            log.status = np.full(len(self), default, np.int8)
        return log

    def _followed_by(self, others: Sequence[Self]) -> Self:
        """These rows and then the others', which were taken from the same log."""
        if not others:
            return self
        log = copy.copy(self)
        parts: list[Any] = [self, *others]
        for name in self._own_columns():
            columns = [part._own_columns().get(name) for part in parts]
            is_whole = all(column is not None for column in columns)
            setattr(log, name, np.concatenate(columns) if is_whole else None)
        log.metrics = {name: np.concatenate([part.metrics[name] for part in parts]) for name in self.metrics}
        if self.context is not None:
            log.context = Context(self.context.features, np.concatenate([part.context.values for part in parts]))
        if self.candidates is not None:
            log.candidates = Candidates.concatenate([part.candidates for part in parts])
        if self.table is not None:
            log.table = self.table.followed_by([other.table for other in others])
        log.pending_rows = None
        log.discarded_rows = None
        return log

    def by_position(self) -> Self:
        """The same decisions as an ordinary log, whose actions are the slots 0, 1, 2 and so on.

        Its `candidates` and `item_labels` say which item a slot held. A log without candidates is returned as it is.
        """
        if not self.actions_are_items:
            return self
        parts: list[Any] = [part for part in (self, self.pending_rows, self.discarded_rows) if part is not None]
        has_empty_slots = not all(part.candidates.offered.all() for part in parts)
        log = self._with_slots_as_actions(has_empty_slots)
        if self.pending_rows is not None:
            log.pending_rows = self.pending_rows._with_slots_as_actions(has_empty_slots)
        if self.discarded_rows is not None:
            log.discarded_rows = self.discarded_rows._with_slots_as_actions(has_empty_slots)
        return log

    def _with_slots_as_actions(self, has_empty_slots: bool) -> Self:
        candidates = self.candidates
        assert candidates is not None
        log = copy.copy(self)
        log._item_labels = self.actions
        log.actions = tuple(range(candidates.slots))
        log.action_index = candidates.slot_of(self.action_index)
        if self.greedy_index is not None:
            log.greedy_index = candidates.slot_of(self.greedy_index)
        if self.full_rewards is not None:
            log.full_rewards = np.where(
                candidates.offered, np.take_along_axis(self.full_rewards, candidates.items, axis=1), 0.0
            )
        log.available = candidates.offered if has_empty_slots else None
        log.probabilities = candidates.probabilities
        log.predictions = candidates.predictions
        log.action_features = None
        return log

    def set_units(self, codes: NDArray[np.integer[Any]], labels: Sequence[Any]) -> None:
        """Each row with the code -1 becomes a unit of its own. If all have it, the log has no units."""
        nameless = np.flatnonzero(codes < 0)
        if 0 < len(nameless) == len(codes):
            return
        self.unit_index = codes.astype(np.int32, copy=bool(len(nameless)))
        self.units = labels
        if len(nameless):
            self.unit_index[nameless] = len(labels) + np.arange(len(nameless))
            self.units = [*labels, *[None] * len(nameless)]
