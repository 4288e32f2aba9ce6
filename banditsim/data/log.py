"""A bandit log: what was done, with what probability, and what came of it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.checks import Location
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature, Floats
from banditsim.data.labels import Codes, label_indices, plain
from banditsim.data.logs.base import LogColumns
from banditsim.errors import InputError, check_choice, check_number, listing

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from banditsim.data.tables.table import Table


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


class Log(LogColumns):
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

    table: "Table | None" = None
    notes: tuple[str, ...] = ()
    backlog: Backlog | None = None  # what `settled` left out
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
        if actions is None and isinstance(action_features, Mapping) and _is_by_label(action_features):
            actions = list(action_features)
        self.action_index, self.actions = checks.actions(action, actions, tables)
        rows, self.is_cost, self.adaptive = len(self), cost is not None, bool(adaptive)
        name, given = ("cost", cost) if self.is_cost else ("reward", reward)
        outcome = checks.outcomes(_numbers(name, given, rows), Location(name), allow_pending=bool(missing_outcome))
        self.outcome_name = outcome_name or telling_name(getattr(given, "name", None))
        self.reward = 0.0 - outcome if self.is_cost else outcome
        if context is not None:
            self.context = checks.same_length("context", as_context(context), rows)
        if greedy is not None:
            self.greedy_index = checks.same_length("greedy", label_indices(self.actions, greedy), rows)
        if step is not None:
            self.step = checks.steps(_numbers("step", step, rows), Location("step"))
        for name in ("full_rewards", "predictions"):
            if tables[name] is not None:
                table = checks.by_action(name, tables[name], rows, self.actions)
                setattr(self, name, 0.0 - table if self.is_cost else table)
        if unit is not None:
            self.set_units(*_table_of("unit", unit, rows).column("unit").ids())
        if weight is not None:
            self.weight = checks.weights(_numbers("weight", weight, rows), Location("weight"))
            checks.some_weight(self.weight, Location("weight"))
        if available is not None:
            self.available = _mask(available, rows, self.actions)
        if time is not None:
            self.time = _table_of("time", time, rows).seconds("time")
        if action_features is not None:
            self.action_features = _action_features(action_features, self.actions)
        self.metrics = {} if metrics is None else _metrics(metrics, rows)
        self.set_propensity(propensity, seed=seed)
        if probabilities is not None:
            self.probabilities = checks.by_action("probabilities", probabilities, rows, self.actions)
            checks.distributions(self.probabilities, self.action_index, self.propensity, Location("probabilities"))
        if self.available is not None:
            checks.on_offer(self.available, self.action_index, self.probabilities, Location("available"))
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
        id: NDArray[Any] | None = None,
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
        log.id = id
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
        if self.pending_rows is not None:
            return self._followed_by(self.pending_rows).without_missing(how, seed=seed)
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
        observed = estimate_propensity(
            known, seen.astype(np.int32), 2, seed=seed, units=self.unit_index, weights=self.weight
        )[0]
        after = before[seen] / observed[seen]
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

    @property
    def settled_rows(self) -> NDArray[np.intp] | None:
        """The positions of the rows that were decided before the oldest pending one. None if none is pending."""
        if self.pending_rows is None or self.pending_rows.step is None or self.step is None or not self.pending:
            return None
        return np.flatnonzero(self.step < self.pending_rows.step.min())

    def settled(self) -> "Log":
        """The rows before the oldest pending one, with the rest counted in `backlog`."""
        if (rows := self.settled_rows) is None:
            return self
        assert self.pending_rows is not None and self.pending_rows.step is not None
        log = self.take(rows)
        log.backlog = Backlog(int(self.pending_rows.step.min()), len(log), self.pending, len(self) - len(log))
        if log.backlog.is_most and not (len(log) and np.ptp(log.reward)):
            raise InputError(f"Too few rows are settled. {log.backlog}")
        return log

    def set_propensity(self, propensity: Any, *, seed: int = 0) -> None:
        """Use an array, one number, "uniform" or "estimate"."""
        if isinstance(propensity, str) and propensity == "estimate":
            from banditsim.data.propensity import estimate_propensity

            context = self.require_context("Estimating propensities") if self.spare_columns else self.context
            known: dict[str, Any] = {"units": self.unit_index, "weights": self.weight, "available": self.available}
            self.propensity, note = estimate_propensity(
                context, self.action_index, len(self.actions), seed=seed, **known
            )
            self.propensity_estimated, self.notes = True, (*self.notes, note)
        elif isinstance(propensity, str) and propensity == "uniform" and self.available is not None:
            self.propensity, self.propensity_estimated = 1 / np.maximum(self.available.sum(axis=1), 1), False
        else:
            self.propensity, self.propensity_estimated = _propensity(propensity, len(self), self.actions), False

    def take(self, rows: Any) -> Self:
        log = super().take(rows)
        log.table = None if self.table is None else self.table.take(rows)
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
        """Write Parquet that `read_log` reads back exactly; or text, if the name ends in .csv or .jsonl."""
        from banditsim.data.logs.log_format import save

        save(self, path, overwrite=overwrite)


def telling_name(name: Any) -> str | None:
    """The name of an outcome, unless it says no more than "reward" or "cost"."""
    return name if isinstance(name, str) and name.casefold() not in ("", "reward", "cost") else None


def _table_of(name: str, values: Any, rows: int) -> "Table":
    from banditsim.data.tables.table import as_table

    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} must hold one value for each row. To name a column of a table, use read_log.")
    return checks.same_length(name, as_table({name: values}), rows)


def _numbers(name: str, values: Any, rows: int) -> Floats:
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must hold one number for each row.") from error
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or array.dtype.kind == "c":
        raise InputError(f"{name} must hold one number for each row, not {array.dtype} of shape {array.shape}.")
    if array.dtype.kind not in "biuf":
        array = _table_of(name, array, rows).numbers(name)
    return checks.same_length(name, np.require(array, np.float64, ["C", "W", "E"]), rows)


def _propensity(given: Any, rows: int, offered: Sequence[Any]) -> Floats:
    if isinstance(given, str) and given == "uniform":
        return np.full(rows, 1 / len(offered))
    if given is None or isinstance(given, str):
        raise InputError(f"propensity must be one value for each row, {checks.PROPENSITY_CHOICES}, not {given!r}.")
    if isinstance(given, np.ndarray) and given.ndim == 0:
        given = given.item()
    if isinstance(given, Real):
        return np.full(rows, check_number("propensity", given, above=0, at_most=1))
    return checks.propensities(_numbers("propensity", given, rows), Location("propensity"))


def _metrics(given: Any, rows: int) -> dict[str, Floats]:
    if not isinstance(given, Mapping) and not hasattr(given, "columns"):
        raise InputError("metrics must be a frame, or a dict that maps each name to one number for each row.")
    return {
        str(name): checks.outcomes(
            _numbers(f"metric {name!r}", given[name], rows), Location(f"metric {name!r}"), allow_pending=True
        )
        for name in getattr(given, "column_names", getattr(given, "columns", given))
    }


def _is_by_label(given: Mapping[Any, Any]) -> bool:
    return all(isinstance(row, Mapping) for row in given.values())


def _action_features(given: Any, offered: Sequence[Any]) -> Context:
    """From a table with a row for each action, or a dict of each action's features."""
    if isinstance(given, Mapping) and _is_by_label(given):
        rows = list(given.values())
        given = [rows[at] for at in label_indices(list(given), list(offered), "described action")]
    described = as_context(given)
    if len(described) != len(offered):
        raise InputError(f"action_features has {len(described):,} rows, but there are {len(offered):,} actions.")
    return described


def _mask(given: Any, rows: int, offered: Sequence[Any]) -> NDArray[np.bool_]:
    """From a table of true and false (or of 1 and 0), or from each row's list of labels."""
    if isinstance(given, np.ndarray) and given.dtype == bool and given.shape == (rows, len(offered)):
        return np.require(given, bool, ["C", "W", "E"])
    if getattr(given, "ndim", 1) == 1 and not hasattr(given, "columns"):
        lists = hasattr(given, "__len__") and all(hasattr(row, "__len__") and not isinstance(row, str) for row in given)
        if not lists:
            raise InputError("available must be a mask with a column for each action, or each row's list of labels.")
        lengths = [len(row) for row in checks.same_length("available", given, rows)]
        cells = [plain(cell) for row in given for cell in row]
        are_flags = set(lengths) == {len(offered)} and all(cell in (0, 1) for cell in cells)
        if are_flags and set(offered) == {0, 1} and type(cells[0]) is int:  # [0, 1] lists both; [1, 1] is no list
            are_flags = any(sum(row) != 1 for row in given)
        if not are_flags:
            mask = np.zeros((rows, len(offered)), bool)
            mask[np.repeat(np.arange(rows), lengths), label_indices(offered, cells)] = True
            return mask
        given = list(given)
    values = checks.by_action("available", given, rows, offered)
    if not ((values == 0) | (values == 1)).all():
        raise InputError("An array given as available must hold only true and false. Give labels as a list of lists.")
    return values == 1
