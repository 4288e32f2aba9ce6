"""The columns of a bandit log, apart from the ways to build, read and write one."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes, label_array
from banditsim.errors import listing

_BY_ROW = (
    *("action_index", "reward", "propensity", "greedy_index", "step", "id", "unit_index", "weight", "time"),
    *("probabilities", "full_rewards", "available", "predictions"),
)


class LogColumns:
    actions: tuple[Any, ...]
    action_index: Codes
    reward: Floats  # always higher-is-better: costs are negated
    propensity: Floats  # None only where the reader was told that none is needed
    context: Context | None = None
    greedy_index: Codes | None = None
    step: NDArray[np.int64] | None = None
    id: NDArray[Any] | None = None  # the caller's own name for each decision, or None where it gave none
    unit_index: Codes | None = None  # positions in `units`, which may list more units than these rows have
    units: Sequence[Any] | None = None  # a row that named no unit has one of its own, labelled None
    weight: Floats | None = None
    time: Floats | None = None  # seconds since 1970, or simulated time
    metrics: dict[str, Floats]  # as given, never negated; NaN where missing
    probabilities: Floats | None = None  # this and the next three have a column for each action
    full_rewards: Floats | None = None
    available: NDArray[np.bool_] | None = None
    predictions: Floats | None = None  # higher-is-better, like `reward`
    action_features: Context | None = None  # a row for each action
    outcome_name: str | None = None
    adaptive: bool = False
    is_cost: bool = False
    propensity_estimated: bool = False
    pending_rows: Self | None = None  # decisions that have no reward yet

    @property
    def action(self) -> NDArray[Any]:
        return label_array(self.actions)[self.action_index]

    @property
    def pending(self) -> int:
        return 0 if self.pending_rows is None else len(self.pending_rows)

    def __len__(self) -> int:
        return len(self.action_index)

    def __repr__(self) -> str:
        context = "not named" if self.context is None else listing(self.context.names) or "none"
        pending = f", {self.pending:,} pending" if self.pending else ""
        units = "" if self.unit_index is None else f" of {np.count_nonzero(np.bincount(self.unit_index)):,} units"
        return f"Log({len(self):,} rows{units}{pending}; actions: {listing(self.actions)}; context: {context})"

    def _followed_by(self, other: Self) -> Self:
        """These rows and then the other's, which were taken from the same log."""
        log = copy.copy(self)
        for name in _BY_ROW:
            if (values := getattr(self, name)) is not None:
                setattr(log, name, np.concatenate([values, getattr(other, name)]))
        log.metrics = {name: np.concatenate([values, other.metrics[name]]) for name, values in self.metrics.items()}
        if self.context is not None and other.context is not None:
            log.context = Context(self.context.features, np.concatenate([self.context.values, other.context.values]))
        log.pending_rows = None
        return log

    def take(self, rows: Any) -> Self:
        """These rows (positions, a mask or a slice), with the same actions and without the pending ones."""
        log = copy.copy(self)
        for name in _BY_ROW:
            if (values := getattr(self, name)) is not None:
                setattr(log, name, np.ascontiguousarray(values[rows]))
        log.metrics = {name: np.ascontiguousarray(values[rows]) for name, values in self.metrics.items()}
        log.context = None if self.context is None else self.context.take(rows)
        log.pending_rows = None
        return log
