"""A bandit log: what was done, with what probability, and what came of it."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.data.labels import Codes, label_array, label_indices
from banditsim.data.tables.locations import Place
from banditsim.errors import InputError, check_choice, listing

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from banditsim.data.tables.table import Table

Floats = NDArray[np.float64]

_BY_ROW = (
    *("action_index", "reward", "propensity", "greedy_index", "step", "unit_index", "weight", "time"),
    *("probabilities", "full_rewards", "available", "predictions"),
)


class Log:
    """One row for each decision.

    Give `reward` (higher is better) or `cost`. `propensity` is the probability that the logged action had: one for each
    row, one number for all, "uniform", or "estimate" to cross-fit it on the context. `actions` lists every action that
    was on offer, in the order of the columns of `probabilities` and `full_rewards`; by default, the sorted labels that
    occur. `adaptive` says that rows are in the order of decision and that propensities depended on earlier rows.

    `unit` names whoever each row is about, where one person or school has several rows. `weight` says how many members
    of the population a row stands for. `available` is a mask with a column for each action, or each row's list of
    labels. `time` holds dates or seconds. `metrics` maps the names of further outcomes to their values. `predictions`
    are a model's mean outcomes, with a column for each action. `action_features` has a row for each action.
    `missing_outcome` is "drop" or "reweight"; without it a missing outcome is an error. Arrays of float64 are used as
    they are, not copied.

    >>> Log(action=["a", "b", "a"], reward=[1, 0, 0], propensity=0.5, unit=["ann", "bo", "ann"])
    Log(3 rows of 2 units; actions: a, b; context: not named)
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
    unit_index: Codes | None = None  # positions in `units`, which may list more units than these rows have
    units: Sequence[Any] | None = None  # a row that named no unit has one of its own, labelled None
    weight: Floats | None = None
    available: NDArray[np.bool_] | None = None
    time: Floats | None = None  # seconds since 1970, or simulated time
    metrics: dict[str, Floats]  # as given, never negated; NaN where missing
    predictions: Floats | None = None  # higher-is-better, like `reward`
    action_features: Context | None = None
    outcome_name: str | None = None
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
        unit: Any = None,
        weight: Any = None,
        available: Any = None,
        time: Any = None,
        metrics: Any = None,
        predictions: Any = None,
        action_features: Any = None,
        outcome_name: str | None = None,
        missing_outcome: str | None = None,
        seed: int = 0,
    ) -> None:
        if (reward is None) == (cost is None):
            raise InputError("Give either reward (higher is better) or cost (lower is better).")
        tables = {"probabilities": probabilities, "full_rewards": full_rewards, "predictions": predictions}
        tables["available"] = available
        if actions is None and isinstance(action_features, Mapping) and checks.is_by_label(action_features):
            actions = list(action_features)
        self.action_index, self.actions = checks.actions(action, actions, tables)
        rows, self.is_cost, self.adaptive = len(self), cost is not None, bool(adaptive)
        name, given = ("cost", cost) if self.is_cost else ("reward", reward)
        outcome = checks.outcomes(checks.numbers(name, given, rows), Place(name), allow_pending=bool(missing_outcome))
        self.outcome_name = outcome_name or checks.own_name(given)
        self.reward = 0.0 - outcome if self.is_cost else outcome
        if context is not None:
            self.context = checks.same_length("context", as_context(context), rows)
        if greedy is not None:
            self.greedy_index = checks.same_length("greedy", label_indices(self.actions, greedy), rows)
        if step is not None:
            self.step = checks.steps(checks.numbers("step", step, rows), Place("step"))
        for name in ("full_rewards", "predictions"):
            if tables[name] is not None:
                table = checks.by_action(name, tables[name], rows, self.actions)
                setattr(self, name, 0.0 - table if self.is_cost else table)
        if unit is not None:
            self.set_units(*checks.units(checks.same_length("unit", checks.column("unit", unit), rows)))
        if weight is not None:
            self.weight = checks.weights(checks.numbers("weight", weight, rows), Place("weight"))
        if available is not None:
            self.available = checks.mask(available, rows, self.actions)
        if time is not None:
            self.time = checks.same_length("time", checks.column("time", time), rows).seconds("time")
        if action_features is not None:
            self.action_features = checks.action_features(action_features, self.actions)
        self.metrics = {} if metrics is None else checks.metrics(metrics, rows)
        self.set_propensity(propensity, seed=seed)
        if probabilities is not None:
            self.probabilities = checks.by_action("probabilities", probabilities, rows, self.actions)
            checks.distributions(self.probabilities, self.action_index, self.propensity, Place("probabilities"))
        if self.available is not None:
            checks.on_offer(self.available, self.action_index, self.probabilities, Place("available"))
        if missing_outcome is not None:
            vars(self).update(vars(self.without_missing(missing_outcome, seed=seed)))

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
        unit_index: NDArray[np.integer[Any]] | None = None,
        units: Sequence[Any] | None = None,
        weight: Floats | None = None,
        available: NDArray[np.bool_] | None = None,
        time: Floats | None = None,
        metrics: Mapping[str, Floats] | None = None,
        predictions: Floats | None = None,
        action_features: Context | None = None,
        outcome_name: str | None = None,
    ) -> "Log":
        """A log from arrays that are known to be right: no checks and no copies. Rows with a NaN reward are pending.

        Without `units`, each code in `unit_index` is its own label. The code -1 is a row with no unit.
        """
        log = cls.__new__(cls)
        log.actions, log.action_index = tuple(actions), np.asarray(action_index, np.int32)
        log.reward, log.propensity = reward, propensity  # type: ignore[assignment]
        log.context, log.probabilities, log.greedy_index, log.step = context, probabilities, greedy_index, step
        log.adaptive, log.full_rewards, log.is_cost, log.table = adaptive, full_rewards, is_cost, table
        log.weight, log.available, log.time, log.metrics = weight, available, time, dict(metrics or {})
        log.predictions, log.action_features, log.outcome_name = predictions, action_features, outcome_name
        if unit_index is not None:
            log.set_units(unit_index, range(int(unit_index.max(initial=-1)) + 1) if units is None else units)
        return log.set_pending_aside()

    def set_units(self, codes: NDArray[np.integer[Any]], labels: Sequence[Any]) -> None:
        """Each row with the code -1 becomes a unit of its own. If all have it, the log has no units."""
        nameless = np.flatnonzero(codes < 0)
        if 0 < len(nameless) == len(codes):
            return
        self.unit_index, self.units = codes.astype(np.int32, copy=bool(len(nameless))), labels
        if len(nameless):
            self.unit_index[nameless] = len(labels) + np.arange(len(nameless))
            self.units = [*labels, *[None] * len(nameless)]

    def without_missing(self, how: str, *, seed: int = 0) -> "Log":
        """The rows that have an outcome. With "reweight", they also stand for the similar rows that have none.

        The weight is one over the cross-fitted probability that the outcome was observed, given the context and the
        action (Robins, Rotnitzky and Zhao 1994), scaled so that each action keeps its total weight.
        """
        check_choice("--missing-outcome (missing_outcome=)", how, ("drop", "reweight"))
        seen = ~np.isnan(self.reward)
        if seen.all():
            return self
        if not seen.any():
            raise InputError("No row has an outcome.")
        log = self.take(np.flatnonzero(seen))
        counted = f"{len(self) - len(log):,} of {len(self):,} rows have no outcome"
        if how == "drop":
            log.notes += (f"{counted} and are left out. That is right only if they went missing by chance.",)
            return log
        from banditsim.data.propensity import estimate_propensity

        context = self.require_context("Reweighting for missing outcomes") if self.spare_columns else self.context
        features, values = ((), np.empty((len(self), 0))) if context is None else (context.features, context.values)
        action = Feature("the action", tuple(map(str, self.actions)))
        known = Context((*features, action), np.column_stack([values, self.action_index]))
        before = np.ones(len(self)) if self.weight is None else self.weight
        after = before[seen] / estimate_propensity(known, seen.astype(np.int32), 2, seed=seed)[0][seen]
        wanted = np.bincount(self.action_index, before, len(self.actions))
        reached = np.bincount(log.action_index, after, len(self.actions))
        if len(lost := np.flatnonzero((wanted > 0) & (reached == 0))):
            raise InputError(f"No row of action {self.actions[lost[0]]!r} has an outcome, so none can stand for them.")
        log.weight = after * (wanted / np.where(reached > 0, reached, 1))[log.action_index]
        log.notes += (
            f"{counted}; similar rows are weighted up to stand for them. That is right only if the context and the "
            "action explain which outcomes went missing.",
        )
        return log

    def metric(self, name: str) -> Floats:
        """Another outcome of each row, from `metrics`, the table or the context. Missing values are NaN."""
        return self.metrics[name] if name in self.metrics else self._table_with(name).numbers(self._column_of(name))

    def groups(self, name: str) -> tuple[Codes, tuple[Any, ...]]:
        """Each row's position among the values of a column (-1 for an empty cell), and those values."""
        return self._table_with(name).labels(self._column_of(name))

    def _column_of(self, name: str) -> str:
        spellings = (f"context:{name}", f"metric:{name}")
        return next((column for column in spellings if self.table is not None and self.table.has(column)), name)

    def _table_with(self, name: str) -> "Table":
        from banditsim.data.tables.table import as_table

        if self.table is not None:
            return self.table
        columns: dict[str, Any] = dict(self.metrics)
        if self.context is not None:
            for feature, values in zip(self.context.features, self.context.values.T, strict=True):
                columns[feature.name] = checks.cells_of(feature, values) if feature.name == name else values
        if not columns:
            raise InputError(f"This log has no column {name!r}. Give it in Log(context=...) or Log(metrics=...).")
        return as_table(columns)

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
        elif isinstance(propensity, str) and propensity == "uniform" and self.available is not None:
            self.propensity, self.propensity_estimated = 1 / np.maximum(self.available.sum(axis=1), 1), False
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
        units = "" if self.unit_index is None else f" of {np.count_nonzero(np.bincount(self.unit_index)):,} units"
        return f"Log({len(self):,} rows{units}{pending}; actions: {listing(self.actions)}; context: {context})"

    def take(self, rows: Any) -> "Log":
        """These rows (positions, a mask or a slice), with the same actions and without the pending ones."""
        log = copy.copy(self)
        for name in _BY_ROW:
            if (values := getattr(self, name)) is not None:
                setattr(log, name, np.ascontiguousarray(values[rows]))
        log.metrics = {name: np.ascontiguousarray(values[rows]) for name, values in self.metrics.items()}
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
