"""A bandit log: what was done, with what probability, and what came of it."""

import copy
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.context import as_context
from banditsim.data.features import Context
from banditsim.data.labels import Codes, label_array, label_indices
from banditsim.data.tables.locations import Place
from banditsim.errors import InputError, listing

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from banditsim.data.tables.table import Table

Floats = NDArray[np.float64]

_BY_ROW = ("action_index", "reward", "propensity", "probabilities", "greedy_index", "step", "full_rewards")


class Log:
    """One row for each decision.

    Give `reward` (higher is better) or `cost`. `propensity` is the probability that the logged action had: one for each
    row, one number for all, "uniform", or "estimate" to cross-fit it on the context. `actions` lists every action that
    was on offer, in the order of the columns of `probabilities` and `full_rewards`; by default, the sorted labels that
    occur. `adaptive` says that rows are in the order of decision and that propensities depended on earlier rows.
    Arrays of float64 are used as they are, not copied.
    """

    actions: tuple[Any, ...]
    action_index: Codes
    reward: Floats  # always higher-is-better: costs are negated
    propensity: Floats  # None only where the reader was told that none is needed
    context: Context | None = None
    probabilities: Floats | None = None
    greedy_index: Codes | None = None
    step: NDArray[np.int64] | None = None
    full_rewards: Floats | None = None
    adaptive: bool = False
    is_cost: bool = False
    propensity_estimated: bool = False
    table: "Table | None" = None
    pending_rows: "Log | None" = None  # decisions that have no reward yet
    notes: tuple[str, ...] = ()
    spare_columns: tuple[str, ...] = ()  # columns of the table that could be context

    def __init__(
        self,
        *,
        context: Any = None,
        action: Any,
        reward: Any = None,
        cost: Any = None,
        propensity: Any,
        actions: Sequence[Any] | None = None,
        probabilities: Any = None,
        greedy: Any = None,
        step: Any = None,
        adaptive: bool = False,
        full_rewards: Any = None,
        seed: int = 0,
    ) -> None:
        if (reward is None) == (cost is None):
            raise InputError("Give either reward (higher is better) or cost (lower is better).")
        tables = {"probabilities": probabilities, "full_rewards": full_rewards}
        self.action_index, self.actions = checks.actions(action, actions, tables)
        rows, self.is_cost, self.adaptive = len(self), cost is not None, bool(adaptive)
        name, given = ("cost", cost) if self.is_cost else ("reward", reward)
        outcome = checks.outcomes(checks.numbers(name, given, rows), Place(name))
        self.reward = 0.0 - outcome if self.is_cost else outcome
        if context is not None:
            self.context = checks.same_length("context", as_context(context), rows)
        if greedy is not None:
            self.greedy_index = checks.same_length("greedy", label_indices(self.actions, greedy), rows)
        if step is not None:
            self.step = checks.steps(checks.numbers("step", step, rows), Place("step"))
        if full_rewards is not None:
            table = checks.by_action("full_rewards", full_rewards, rows, self.actions)
            self.full_rewards = 0.0 - table if self.is_cost else table
        self.set_propensity(propensity, seed=seed)
        if probabilities is not None:
            self.probabilities = checks.by_action("probabilities", probabilities, rows, self.actions)
            checks.distributions(self.probabilities, self.action_index, self.propensity, Place("probabilities"))

    @classmethod
    def from_indices(
        cls,
        *,
        actions: Sequence[Any],
        action_index: Codes,
        reward: Floats,
        propensity: Floats | None,
        context: Context | None = None,
        probabilities: Floats | None = None,
        greedy_index: Codes | None = None,
        step: NDArray[np.int64] | None = None,
        adaptive: bool = False,
        full_rewards: Floats | None = None,
        is_cost: bool = False,
        table: "Table | None" = None,
    ) -> "Log":
        """A log from arrays that are known to be right: no checks and no copies. Rows with a NaN reward are pending."""
        log = cls.__new__(cls)
        log.actions, log.action_index = tuple(actions), np.asarray(action_index, np.int32)
        log.reward, log.propensity = reward, propensity  # type: ignore[assignment]
        log.context, log.probabilities, log.greedy_index, log.step = context, probabilities, greedy_index, step
        log.adaptive, log.full_rewards, log.is_cost, log.table = adaptive, full_rewards, is_cost, table
        return log.set_pending_aside()

    def set_pending_aside(self) -> "Log":
        """The rows that have a reward, with the others as their `pending_rows`."""
        waiting = np.isnan(self.reward)
        if not waiting.any():
            return self
        if self.step is None:  # the stored file puts pending rows back in their places
            self.step = np.arange(1, len(self) + 1)
        rewarded = self.take(np.flatnonzero(~waiting))
        rewarded.pending_rows = self.take(np.flatnonzero(waiting))
        return rewarded

    def set_propensity(self, propensity: Any, *, seed: int = 0) -> None:
        """Use an array, one number, "uniform" or "estimate"."""
        if isinstance(propensity, str) and propensity == "estimate":
            from banditsim.data.propensity import estimate_propensity

            context = self.require_context("Estimating propensities") if self.spare_columns else self.context
            self.propensity, note = estimate_propensity(context, self.action_index, len(self.actions), seed=seed)
            self.propensity_estimated, self.notes = True, (*self.notes, note)
        else:
            self.propensity, self.propensity_estimated = checks.propensity(propensity, len(self), self.actions), False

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
        return f"Log({len(self):,} rows{pending}; actions: {listing(self.actions)}; context: {context})"

    def take(self, rows: Any) -> "Log":
        """These rows (positions, a mask or a slice), with the same actions and without the pending ones."""
        log = copy.copy(self)
        for name in _BY_ROW:
            if (values := getattr(self, name)) is not None:
                setattr(log, name, np.ascontiguousarray(values[rows]))
        log.context = None if self.context is None else self.context.take(rows)
        log.table = None if self.table is None else self.table.take(rows)
        log.pending_rows = None
        return log

    def require_context(self, purpose: str) -> Context:
        """The context, or an error that asks for it. `purpose` starts the sentence: "Learning a tree"."""
        if self.context is not None:
            return self.context
        needs = f"{purpose[:1].upper()}{purpose[1:]} needs context"
        if self.table is None:
            raise InputError(f"{needs}, and this log has none. Give it as Log(context=...).")
        raise InputError(
            f"{needs}, which is never guessed, because tables hold other outcomes too. Name the columns that were "
            f"known before the action with --context A,B,C (context=), or say all or none. The other columns of "
            f"{self.table.name} are: {listing(self.spare_columns, 60) or 'none'}."
        )

    def to_arrow(self) -> "pa.Table":
        """The columns of the stored file, pending rows included."""
        from banditsim.data.logs.log_format import to_arrow

        return to_arrow(self)

    def to_frame(self) -> "pd.DataFrame":
        return self.to_arrow().to_pandas()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write Parquet that `read_log` reads back exactly, or CSV if the name ends in .csv."""
        from banditsim.data.logs.log_format import save

        save(self, path, overwrite=overwrite)
