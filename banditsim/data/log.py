"""A bandit log: what was done, with what probability, and what came of it."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data import checks
from banditsim.data.candidates import Candidates
from banditsim.data.checks import Location
from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes, label_indices
from banditsim.data.logs import arguments, capping, missing
from banditsim.data.logs.base import DISCARDED, PENDING, Backlog, LogColumns
from banditsim.data.offers import Offers
from banditsim.errors import InputError, LimitError, listing

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from banditsim.data.tables.table import Table
    from banditsim.stats.plays import FailedCheck


class Log(LogColumns):
    """One row for each decision.

    Give `reward` (higher is better) or `cost`. `propensity` is the probability that the logged action had: one for each
    row, one number for all, a dict of each action's share, "uniform", or "estimate" to cross-fit it on the context.
    `actions` lists every action that was on offer, in the order of the columns of `probabilities` and `full_rewards`;
    by default, the sorted labels that occur. `adaptive` says that rows are in the order of decision and that
    propensities depended on earlier rows.

    `unit` names whoever each row is about, where one person or school has several rows. `weight` says how many members
    of the population a row stands for. `available` is a mask with a column for each action, or each row's list of
    labels. `time` holds dates or seconds, and `id` names each decision. `metrics` maps the names of further outcomes to
    their values. `predictions` are a model's mean outcomes, with a column for each action. `action_features` has a row
    for each action.

    A missing outcome is an error, unless `missing_outcome` is "drop" or "reweight", or the row's `status` is "pending"
    or "discarded". `cap` lowers the outcomes above a value, or above a percentile such as "99%". Arrays of float64 are
    used as they are, not copied.

    `candidates` holds each row's `{id: {feature: value}}`, for items that change from one decision to the next. Then
    `action` holds ids, and `probabilities` and `predictions` hold each row's numbers in the order of its candidates.

    >>> Log(action=["a", "b", "a"], reward=[1, 0, 0], propensity=0.5, unit=["ann", "bo", "ann"])
    Log(3 rows of 2 units; actions: a, b; context: not named)
    """

    backlog: Backlog | None = None  # what `settled` left out
    spare_columns: tuple[str, ...] = ()  # columns of the table that could be context
    id_failures: Sequence["FailedCheck"] = ()  # found in the table's columns of ids that were given no role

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
        candidates: Any = None,
        id: Any = None,
        status: Any = None,
        waited: Any = None,
        late: Any = None,
        design: Mapping[str, Any] | None = None,
        outcome_name: str | None = None,
        missing_outcome: str | None = None,
        cap: float | str | None = None,
        seed: int = 0,
    ) -> None:
        if (reward is None) == (cost is None):
            raise InputError("Give either reward (higher is better) or cost (lower is better).")
        self.is_cost = cost is not None
        self.adaptive = bool(adaptive)
        if candidates is None:
            if actions is None and arguments.is_by_label(action_features):
                actions = list(action_features)
            self._set_actions(action, actions, probabilities, predictions, available, full_rewards)
        elif available is not None:
            raise InputError("Give available or candidates, not both: the candidates are what was on offer.")
        else:
            self._set_candidates(action, actions, probabilities, predictions, candidates)
        rows = len(self)
        if status is not None:
            self.status = arguments.status(status, rows)
        outcome = cost if self.is_cost else reward
        self._set_outcome(outcome, allow_missing=bool(missing_outcome))
        self.outcome_name = outcome_name or telling_name(getattr(outcome, "name", None))
        self.metrics = {} if metrics is None else arguments.metrics(metrics, rows)
        if full_rewards is not None:
            self.full_rewards = self._as_rewards(checks.by_action("full_rewards", full_rewards, rows, self.actions))
        if context is not None:
            self.context = arguments.context(context, rows)
        if action_features is not None:
            self.action_features = arguments.action_features(action_features, self.actions)
        if greedy is not None:
            self.greedy_index = checks.same_length("greedy", label_indices(self.actions, greedy), rows)
        if step is not None:
            self.step = checks.steps(arguments.numbers("step", step, rows), Location("step"))
        if id is not None:
            self.id = arguments.ids(id, rows)
        if unit is not None:
            self.set_units(*arguments.table_of("unit", unit, rows).column("unit").ids())
        if weight is not None:
            self.weight = checks.weights(arguments.numbers("weight", weight, rows), Location("weight"))
            checks.some_weight(self.weight, Location("weight"))
        if time is not None:
            self.time = arguments.table_of("time", time, rows).seconds("time")
        if waited is not None:
            self.waited = arguments.numbers("waited", waited, rows)
        if late is not None:
            self.late = arguments.texts("late", late, rows)
        if design is not None:
            self.design = arguments.design(design)
        self.set_propensity(propensity, seed=seed)
        self.check_offers(Location("probabilities"), Location("available"))
        log = self.set_pending_aside()
        if cap is not None:
            log = log.capped(cap)
        if missing_outcome is not None:
            log = log.without_missing(missing_outcome, seed=seed)
        vars(self).update(vars(log))

    def _set_actions(
        self, action: Any, actions: Any, probabilities: Any, predictions: Any, available: Any, full_rewards: Any
    ) -> None:
        tables = [probabilities, predictions, available, full_rewards]
        self.action_index, self.actions = checks.actions(action, actions, tables)
        if probabilities is not None:
            self.probabilities = checks.by_action("probabilities", probabilities, len(self), self.actions)
        if predictions is not None:
            self.predictions = self._as_rewards(checks.by_action("predictions", predictions, len(self), self.actions))
        if available is not None:
            self.available = Offers(self.actions).table(available, len(self))

    def _set_candidates(self, action: Any, actions: Any, probabilities: Any, predictions: Any, given: Any) -> None:
        found, self.actions = arguments.candidates(given, actions, probabilities, predictions, is_cost=self.is_cost)
        self.action_index = label_indices(self.actions, action, "candidate")
        if not len(self):
            raise InputError("The log has no rows.")
        self.candidates = checks.same_length("candidates", found, len(self))
        found.check(self.action_index, Location("candidates"))

    def _set_outcome(self, given: Any, *, allow_missing: bool) -> None:
        name = "cost" if self.is_cost else "reward"
        outcome = arguments.numbers(name, given, len(self))
        answered = outcome
        if self.status is not None:
            answered = np.where(np.isin(self.status, (PENDING, DISCARDED)), 0.0, outcome)
        checks.outcomes(answered, Location(name), allow_pending=allow_missing)
        self.reward = self._as_rewards(outcome)

    def _as_rewards(self, outcomes: Floats) -> Floats:
        return 0.0 - outcomes if self.is_cost else outcomes

    def check_offers(self, probabilities_at: Location, available_at: Location) -> None:
        """Refuse probabilities, propensities and offers that contradict each other."""
        log = self.by_position()
        if log.probabilities is not None:
            checks.distributions(log.probabilities, log.action_index, log.propensity, probabilities_at)
        if log.available is not None:
            checks.on_offer(log.available, log.action_index, log.probabilities, available_at)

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
        id: NDArray[Any] | None = None,
        status: NDArray[np.int8] | None = None,
        waited: Floats | None = None,
        late: NDArray[Any] | None = None,
        design: dict[str, Any] | None = None,
        candidates: Candidates | None = None,
    ) -> "Log":
        """A log from arrays that are known to be right: no checks and no copies.

        Rows whose `status` is DISCARDED are set aside as discarded. Those whose status is PENDING, or whose reward is
        NaN, are set aside as pending. Without `units`, each code in `unit_index` is its own label. The code -1 is a row
        with no unit.
        """
        log = cls.__new__(cls)
        log.actions = tuple(actions)
        log.action_index = np.asarray(action_index, np.int32)
        log.reward = reward
        log.propensity = propensity  # type: ignore[assignment]
        log.metrics = dict(metrics or {})
        log.adaptive = adaptive
        log.is_cost = is_cost
        optional = {
            "context": context,
            "candidates": candidates,
            "probabilities": probabilities,
            "available": available,
            "predictions": predictions,
            "full_rewards": full_rewards,
            "action_features": action_features,
            "greedy_index": greedy_index,
            "step": step,
            "id": id,
            "weight": weight,
            "time": time,
            "status": None if status is None else np.asarray(status, np.int8),
            "waited": waited,
            "late": late,
            "design": design,
            "table": table,
            "outcome_name": outcome_name,
        }
        vars(log).update({name: value for name, value in optional.items() if value is not None})
        if unit_index is not None:
            log.set_units(unit_index, range(int(unit_index.max(initial=-1)) + 1) if units is None else units)
        return log.set_pending_aside()

    def without_missing(self, how: str, *, seed: int = 0) -> "Log":
        """The rows that have an outcome, with the choice kept in `missing_outcome`.

        With "drop", the others are discarded. With "reweight", similar rows are weighted up to stand for them.
        """
        missing.check_missing_outcome(how)
        absent = self.pending + self.discarded
        if not absent:
            log = copy.copy(self)
            log.missing_outcome = how
            return log
        if not len(self):
            raise InputError("No row has an outcome.")
        counted = f"{absent:,} of {len(self) + absent:,} rows have no outcome"
        if how == "drop":
            log = missing.dropped(self)
            note = f"{counted} and are left out. {missing.DROP_CAUTION}"
        else:
            whole = self.decisions()
            log = missing.reweighted(whole, whole._context_for("Reweighting for missing outcomes"), seed)
            note = f"{counted}; similar rows are weighted up to stand for them. {missing.REWEIGHT_CAUTION}"
        if note not in log.notes:
            log.notes += (note,)
        return log

    def capped(self, cap: float | str) -> "Log":
        """The log with the outcomes above a value, or above a percentile such as "99%", lowered to it."""
        return capping.capped(self, cap)

    def check_sizes(self, largest_outcome: float, largest_context: float) -> None:
        """Refuse numbers that are too large for a model, naming the rows where they stood in the file."""
        context = Context((), np.empty((len(self), 0))) if self.context is None else self.context
        columns = [("the outcome", self._as_rewards(self.reward), largest_outcome)]
        if np.fmax.reduce(np.abs(context.values), axis=None, initial=0) > largest_context:
            named = zip(context.names, context.values.T, strict=True)
            columns += [(f"column {name!r}", values, largest_context) for name, values in named]
        for what, values, largest in columns:
            too_large = np.flatnonzero(np.abs(values) > largest)
            if len(too_large):
                location = Location(what) if self.table is None else self.table.row_location(what)
                raise LimitError(
                    f"A number is past the limit of {largest:g} in {location.what}: {location.rows(too_large)}. If it "
                    "stands for a missing value, leave the cell empty. Otherwise use larger units."
                )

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
        from banditsim.data.tables.arrow import category_cells
        from banditsim.data.tables.table import as_table

        if self.table is not None:
            return self.table
        columns: dict[str, Any] = dict(self.metrics)
        if self.context is not None:
            for feature, values in zip(self.context.features, self.context.values.T, strict=True):
                columns[feature.name] = category_cells(feature.categories, values) if feature.categories else values
        if not columns:
            raise InputError(f"This log has no column {name!r}. Give it in Log(context=...) or Log(metrics=...).")
        return as_table(columns)

    @property
    def settled_rows(self) -> NDArray[np.intp] | None:
        """The positions of the rows that were decided before the oldest pending one. None if none is pending."""
        if self.pending_rows is None or self.pending_rows.step is None or self.step is None or not self.pending:
            return None
        return np.flatnonzero(self.step < self.pending_rows.step.min())

    def settled(self) -> "Log":
        """The rows before the oldest pending one, discarded ones too, with the rest counted in `backlog`."""
        rows = self.settled_rows
        if rows is None:
            return self
        assert self.pending_rows is not None and self.pending_rows.step is not None
        oldest = int(self.pending_rows.step.min())
        log = self.take(rows)
        if self.discarded_rows is not None and self.discarded_rows.step is not None:
            earlier = np.flatnonzero(self.discarded_rows.step < oldest)
            log.discarded_rows = self.discarded_rows.take(earlier) if len(earlier) else None
        log.backlog = Backlog(oldest, len(log), self.pending, len(self) - len(log))
        if log.backlog.is_most and not (len(log) and np.ptp(log.reward)):
            raise InputError(f"Too few rows are settled. {log.backlog}")
        return log

    def set_propensity(self, propensity: Any, *, seed: int = 0) -> None:
        """Use an array, one number, a dict of each action's share, "uniform" or "estimate"."""
        rule = propensity if isinstance(propensity, str) else None
        self.propensity_estimated = rule == "estimate"
        if rule == "estimate":
            self._estimate_propensity(seed)
        elif rule == "uniform":
            offers = self.by_position()
            counts = len(offers.actions) if offers.available is None else np.maximum(offers.available.sum(axis=1), 1)
            self.propensity = np.ones(len(self)) / counts
        elif isinstance(propensity, Mapping):
            self.propensity = arguments.shares(propensity, self)
        else:
            self.propensity = arguments.propensities(propensity, len(self))

    def _estimate_propensity(self, seed: int) -> None:
        from banditsim.data.propensity import estimate_propensity

        log = self.by_position() if len(self.actions) > limits.ACTIONS else self
        self.propensity, note = estimate_propensity(
            self._context_for("Estimating propensities"),
            log.action_index,
            len(log.actions),
            seed=seed,
            units=log.unit_index,
            weights=log.weight,
            available=log.available,
        )
        self.notes += (note,)

    def _context_for(self, purpose: str) -> Context | None:
        """The context, which must have been named if the table has columns to spare."""
        return self.require_context(purpose) if self.spare_columns else self.context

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
        """The columns of the stored file, pending and discarded rows included."""
        from banditsim.data.logs.log_format import to_arrow

        return to_arrow(self)

    def to_frame(self) -> "pd.DataFrame":
        return self.to_arrow().to_pandas()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write Parquet that `read_log` reads back exactly; or text, if the name ends in .csv or .jsonl."""
        from banditsim.data.logs.log_format import save

        save(self, path, overwrite=overwrite)


def telling_name(name: Any) -> str | None:
    """The name of an outcome, unless it says no more than "reward" or "cost"."""
    return name if isinstance(name, str) and name.casefold() not in ("", "reward", "cost") else None
