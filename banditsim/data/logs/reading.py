"""Reading a bandit log from any table or log format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim.data import checks
from banditsim.data.features import Context
from banditsim.data.labels import Codes, relabel, spelling_notes
from banditsim.data.log import Floats, Log
from banditsim.data.logs.column_roles import Layout, Names, Request, plan
from banditsim.data.tables.locations import Place
from banditsim.data.tables.table import Table, as_table
from banditsim.errors import InputError


def read_log(
    source: Any,
    *,
    action: str | None = None,
    reward: str | None = None,
    cost: str | None = None,
    propensity: str | float | None = None,
    context: Names = None,
    exclude: Names = None,
    unit: str | None = None,
    weight: str | None = None,
    metrics: Names = None,
    missing_outcome: str | None = None,
    time: str | None = None,
    decimal: str | None = None,
    adaptive: bool | None = None,
    need_propensity: bool = True,
    allow_pending: bool = False,
    seed: int = 0,
) -> Log:
    """Read a log from a file, a folder of Parquet parts, a data frame, or Open Bandit Pipeline's feedback dict.

    `action`, `reward` (or `cost`) and `propensity` name columns, and default to those very words. `propensity` may also
    be a number, "uniform" or "estimate" (which uses `seed`). `context` is a list of columns, "A,B,C", "all" or "none";
    it is never guessed, but logs of banditsim and Vowpal Wabbit mark their own. `time` names a column to sort the rows
    by. `adaptive` says that propensities depended on earlier rows. With `allow_pending`, an empty reward is one that
    has not arrived, rather than an error.
    """
    if isinstance(source, Log):
        return source
    if isinstance(source, Mapping) and "n_actions" in source:
        from banditsim.data.logs.obp import feedback_table

        source = feedback_table(source)
    table = as_table(source, decimal=decimal)
    request = Request(
        action,
        reward,
        cost,
        propensity,
        context,
        time,
        adaptive,
        need_propensity,
        allow_pending,
        unit,
        weight,
        exclude,
        metrics,
        missing_outcome,
    )
    layout = plan(table, request)
    if layout.features is None:
        table.screen_context(list((layout.context or {}).values()))
    log = build_log(table, layout, seed=seed)
    if not len(log) + log.pending:
        raise InputError(f"{table.name} has no rows below its header.")
    categories = [] if log.context is None else [(item.name, item.categories) for item in log.context.features]
    log.notes = (*table.source.notes, *spelling_notes([(layout.action, log.actions), *categories]), *log.notes)
    return log


def build_log(table: Table, layout: Layout, *, seed: int = 0) -> Log:
    """The rows of a table as a checked log."""
    held = table.holding(layout.columns)
    if (order := _order(held, layout)) is not None:
        table, held = table.take(order), held.take(order)
    action_index, actions = _actions(held, layout.action, layout.actions)
    checks.present(action_index, held.place(layout.action))
    outcome = checks.outcomes(
        held.numbers(layout.outcome),
        held.place(layout.outcome),
        allow_pending=layout.allow_pending or bool(layout.missing_outcome),
    )
    everything = Log.from_indices(
        actions=actions,
        action_index=action_index,
        reward=np.zeros(len(outcome)),
        propensity=None,
        context=read_context(held, layout),
        greedy_index=None if layout.greedy is None else _actions(held, layout.greedy, actions)[0],
        step=None if layout.step is None else checks.steps(held.numbers(layout.step), held.place(layout.step)),
        adaptive=layout.adaptive,
        full_rewards=_full_rewards(held, layout),
        is_cost=layout.is_cost,
        table=table,
        weight=None
        if layout.weight is None
        else checks.weights(held.numbers(layout.weight), held.place(layout.weight)),
        time=None if layout.time is None else held.seconds(layout.time),
        metrics={
            name: checks.outcomes(held.numbers(name), held.place(name), allow_pending=True) for name in layout.metrics
        },
        outcome_name=checks.own_name(layout.outcome),
    )
    if layout.unit is not None:
        everything.set_units(*held.column(layout.unit).ids())
    everything.reward, everything.spare_columns = 0.0 - outcome if layout.is_cost else outcome, layout.spare
    _add_probabilities(everything, held, layout, seed)
    if layout.missing_outcome is not None:
        return everything.without_missing(layout.missing_outcome, seed=seed)
    return everything.set_pending_aside()


def _order(table: Table, layout: Layout) -> Any:
    if layout.time is not None:
        return table.time_order(layout.time)
    if layout.step is None or not layout.adaptive:
        return None
    step = table.numbers(layout.step)
    if not (step[1:] < step[:-1]).any():
        return None
    order = np.argsort(step, kind="stable")
    return order if (np.diff(step[order]) > 0).all() else None  # repeated steps are several runs, one after another


def _actions(table: Table, column: str, known: Sequence[Any] | None) -> tuple[Codes, tuple[Any, ...]]:
    if known is None:
        return table.labels(column)
    codes, found = table.column(column).values()
    try:
        return relabel(known, codes, found), tuple(known)
    except InputError as error:
        raise InputError(f"In {table.place(column).what}: {error}") from None


def read_context(table: Table, layout: Layout) -> Context | None:
    if layout.context is None:
        return None
    columns = list(layout.context.values())
    if layout.features is not None:
        stored = [replace(feature, name=column) for feature, column in zip(layout.features, columns, strict=True)]
        return Context(layout.features, table.conformed(stored).values)
    typed = table.context(columns)
    features = [replace(feature, name=name) for feature, name in zip(typed.features, layout.context, strict=True)]
    return Context(tuple(features), typed.values)


def _by_action(table: Table, columns: Sequence[str | None]) -> Floats:
    present = table.matrix([column for column in columns if column is not None])
    if present.shape[1] == len(columns):
        return present
    matrix = np.full((len(table), len(columns)), np.nan)
    matrix[:, [column is not None for column in columns]] = present
    return matrix


def _full_rewards(table: Table, layout: Layout) -> Floats | None:
    matrix = _by_action(table, layout.full_rewards) if layout.full_rewards else None
    return matrix if matrix is not None and np.isfinite(matrix).all() else None


def _add_probabilities(log: Log, table: Table, layout: Layout, seed: int) -> None:
    if layout.propensity is not None:
        log.propensity = checks.propensities(table.numbers(layout.propensity), table.place(layout.propensity))
        log.propensity_estimated = layout.estimated
    elif layout.rule is not None and len(log):
        log.set_propensity(layout.rule, seed=seed)
    if layout.probabilities:
        matrix = _by_action(table, layout.probabilities)
        missing = np.isnan(matrix)
        if missing.any():  # an action that a part does not know had no chance there
            if missing.all(axis=1).any():
                return
            matrix[missing] = 0.0
        place = Place(f"the p: columns of {table.name}", table.place(layout.action).origin)
        checks.distributions(matrix, log.action_index, log.propensity, place)
        log.probabilities = matrix
