"""Reading a bandit log from any table or log format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data import checks
from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes, recode, relabel, spelling_notes
from banditsim.data.log import Log
from banditsim.data.logs.column_roles import ColumnRoles, Names, ReadOptions, assign_roles
from banditsim.data.logs.log_format import AVAILABLE, FULL_REWARD, PREDICTION, PROBABILITY
from banditsim.data.tables.arrow import frame_source
from banditsim.data.tables.table import Table, as_table
from banditsim.errors import InputError, check_count

_FEEDBACK_COLUMNS = {"action": "action", "reward": "reward", "pscore": "propensity", "position": "position"}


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
    it is never guessed, but logs of banditsim and Vowpal Wabbit mark their own. `exclude` takes columns out of it,
    and alone means all the others. `unit` and `weight` name a column each, and `metrics` the columns of further
    outcomes; "all" leaves these out. `time` names a column to sort the rows by. `adaptive` says that propensities
    depended on earlier rows. An empty outcome is an error, unless `missing_outcome` is "drop" or "reweight", or
    `allow_pending` makes it one to come.

    >>> table = {"user": [7, 7, 9], "age": [31, 31, 58], "arm": ["a", "b", "a"], "sale": [1, 0, 0]}
    >>> read_log(table, action="arm", reward="sale", propensity=0.5, unit="user", context="all")
    Log(3 rows of 2 units; actions: a, b; context: age)
    """
    given = locals()
    if isinstance(source, Log):
        return source
    options = ReadOptions(**{name: given[name] for name in ReadOptions.__dataclass_fields__})
    is_feedback = isinstance(source, Mapping) and "n_actions" in source
    table = as_table(_feedback_table(source) if is_feedback else source, decimal=decimal)
    roles = assign_roles(table, options)
    if roles.features is None:
        table.screen_context(list((roles.context or {}).values()))
    log = build_log(table, roles, seed=seed)
    if not len(log):
        raise InputError(f"{table.name} has no rows below its header.")
    if log.weight is not None and roles.weight is not None:
        checks.some_weight(log.weight, table.location(roles.weight))
    categories = [] if log.context is None else [(item.name, item.categories) for item in log.context.features]
    log.notes = (*table.source.notes, *spelling_notes([(roles.action, log.actions), *categories]), *log.notes)
    if unit is not None and (nameless := len(log) if log.units is None else log.units.count(None)):
        log.notes += (f"{nameless:,} rows have no {roles.unit}, and each counts as a unit of its own.",)
    return log.without_missing(missing_outcome, seed=seed) if missing_outcome else log.set_pending_aside()


def _feedback_table(feedback: Mapping[str, Any]) -> Table:
    """Open Bandit Pipeline's actions count from 0. The position in a slate is a column that can be named as context."""
    count = check_count("n_actions", feedback["n_actions"])
    limits.check_limit("n_actions", count, limits.ACTIONS, "Group similar actions.")
    columns = {
        new: np.asarray(feedback[key]) for key, new in _FEEDBACK_COLUMNS.items() if feedback.get(key) is not None
    }
    marked = None
    if feedback.get("context") is not None:
        matrix = np.asarray(feedback["context"])
        if matrix.ndim != 2:
            raise InputError(f"The feedback's context must have rows and columns, not shape {matrix.shape}.")
        marked = [f"x{at}" for at in range(matrix.shape[1])]
        columns |= zip(marked, matrix.T, strict=True)
    slates = "position" in columns and len(np.unique(columns["position"])) > 1
    notes = ("The feedback has several positions. Each row counts as one decision, whatever its position.",) * slates
    return Table("the feedback", replace(frame_source(columns), context=marked, actions=range(count), notes=notes))


class LogPieces:
    """Builds the pieces of one log, in which a unit has the same code throughout."""

    def __init__(self) -> None:
        self._units: list[Any] = []
        self._codes: dict[str, int] = {}

    @staticmethod
    def check(roles: ColumnRoles, reason: str) -> ColumnRoles:
        if roles.propensity_rule == "estimate":
            raise InputError(f"Propensities cannot be estimated {reason}. Give --propensity a column or a number.")
        if roles.missing_outcome == "reweight":
            raise InputError(f"Missing outcomes cannot be reweighted {reason}. Say --missing-outcome drop.")
        return roles

    def build(self, table: Table, roles: ColumnRoles) -> Log:
        log = build_log(table, roles)
        if roles.unit is not None:
            codes, labels = (
                (np.arange(len(log)), [None] * len(log)) if log.units is None else (log.unit_index, log.units)
            )
            log.set_units(recode(np.asarray(codes), list(map(self._code, labels))), self._units)
        if not roles.missing_outcome:
            return log.set_pending_aside()
        log.notes += ("Rows with no outcome are left out. That is right only if they went missing by chance.",)
        return log.take(np.flatnonzero(~np.isnan(log.reward)))

    def _code(self, label: Any) -> int:
        code = len(self._units) if label is None else self._codes.setdefault(str(label), len(self._units))
        if code == len(self._units):
            self._units.append(label)
        return code


def build_log(table: Table, roles: ColumnRoles, *, seed: int = 0) -> Log:
    """The rows of a table as a checked log, in which those with no outcome are still in their places."""
    held = table.holding(roles.columns)
    if (order := _order(held, roles)) is not None:
        table, held = table.take(order), held.take(order)
    action_index, actions = _actions(held, roles.action, roles.actions)
    checks.present(action_index >= 0, held.location(roles.action))
    outcome = _outcomes(held, roles.outcome, roles.allow_pending or bool(roles.missing_outcome))
    full_rewards = _by_action(held, roles, FULL_REWARD)
    masks = roles.by_action.get(AVAILABLE)
    log = Log.from_indices(
        actions=actions,
        action_index=action_index,
        reward=np.zeros(len(outcome)),
        propensity=None,
        context=_context(held, roles),
        greedy_index=None if roles.greedy is None else _actions(held, roles.greedy, actions)[0],
        step=None if roles.step is None else checks.steps(held.numbers(roles.step), held.location(roles.step)),
        adaptive=roles.adaptive,
        full_rewards=full_rewards if full_rewards is not None and np.isfinite(full_rewards).all() else None,
        is_cost=roles.is_cost,
        table=table,
        available=offered(held, actions, masks, default=False) if masks else None,
        metrics={name: _outcomes(held, column, True) for name, column in roles.metrics.items()},
        predictions=_by_action(held, roles, PREDICTION),
        action_features=roles.action_features,
        outcome_name=roles.outcome_name,
        id=None if roles.id is None else np.array(held.column(roles.id).text().to_pylist(), object),
    )
    log.reward, log.spare_columns = 0.0 - outcome if roles.is_cost else outcome, roles.spare
    if roles.unit is not None:
        log.set_units(*held.column(roles.unit).ids())
    if roles.weight is not None:
        log.weight = checks.weights(held.numbers(roles.weight), held.location(roles.weight))
    if roles.time is not None:
        log.time = held.seconds(roles.time)
    elif roles.stored_time is not None:
        log.time = held.numbers(roles.stored_time)
    _add_probabilities(log, held, roles, seed)
    if log.available is not None:
        checks.on_offer(log.available, action_index, log.probabilities, _columns_at(held, roles, AVAILABLE))
    return log


def _order(table: Table, roles: ColumnRoles) -> Any:
    if roles.time is not None:
        return table.time_order(roles.time)
    if roles.step is None or not roles.adaptive:
        return None
    step = table.numbers(roles.step)
    if not (step[1:] < step[:-1]).any():
        return None
    order = np.argsort(step, kind="stable")
    return order if (np.diff(step[order]) > 0).all() else None  # repeated steps are several runs, one after another


def _outcomes(table: Table, column: str, allow_missing: bool) -> Floats:
    return checks.outcomes(table.numbers(column), table.location(column), allow_pending=allow_missing)


def _actions(table: Table, column: str, known: Sequence[Any] | None) -> tuple[Codes, tuple[Any, ...]]:
    if known is None:
        return table.labels(column)
    codes, found = table.column(column).values()
    try:
        return relabel(known, codes, found), tuple(known)
    except InputError as error:
        raise InputError(f"In {table.location(column).what}: {error}") from None


def _context(table: Table, roles: ColumnRoles) -> Context | None:
    if roles.context is None:
        return None
    columns = list(roles.context.values())
    if roles.features is not None:
        stored = [replace(feature, name=column) for feature, column in zip(roles.features, columns, strict=True)]
        return Context(roles.features, table.conformed(stored).values)
    typed = table.context(columns, roles.categorical)
    features = [replace(feature, name=name) for feature, name in zip(typed.features, roles.context, strict=True)]
    return Context(tuple(features), typed.values)


def _by_action(table: Table, roles: ColumnRoles, prefix: str) -> Floats | None:
    """NaN for an action that has no such column."""
    if prefix not in roles.by_action:
        return None
    columns, actions = roles.by_action[prefix], roles.actions or ()
    present = table.matrix(list(columns.values()))
    if len(columns) == len(actions):
        return present
    matrix = np.full((len(table), len(actions)), np.nan)
    matrix[:, [str(action) in columns for action in actions]] = present
    return matrix


def _columns_at(table: Table, roles: ColumnRoles, prefix: str) -> checks.Location:
    return checks.Location(f"the {prefix} columns of {table.name}", table.location(roles.action).origin)


def offered(table: Table, actions: Sequence[Any], columns: Mapping[str, str], *, default: bool) -> NDArray[np.bool_]:
    """The mask that each action's column of true and false gives. An action with no column gets `default`."""
    mask = np.full((len(actions), len(table)), default)
    for row, action in zip(mask, actions, strict=True):
        if column := columns.get(str(action)):
            flags = table.numbers(column)
            table.location(column).refuse((flags != 0) & (flags != 1), "Neither true nor false", "Correct it.", flags)
            row[:] = flags
    return np.ascontiguousarray(mask.T)


def _add_probabilities(log: Log, table: Table, roles: ColumnRoles, seed: int) -> None:
    if roles.propensity is not None:
        log.propensity = checks.propensities(table.numbers(roles.propensity), table.location(roles.propensity))
        log.propensity_estimated = roles.propensity_estimated
    elif roles.propensity_rule is not None and len(log):
        log.set_propensity(roles.propensity_rule, seed=seed)
    if (matrix := _by_action(table, roles, PROBABILITY)) is not None:
        missing = np.isnan(matrix)
        if missing.any():  # an action that a part does not know had no chance there
            if missing.all(axis=1).any():
                return
            matrix[missing] = 0.0
        checks.distributions(matrix, log.action_index, log.propensity, _columns_at(table, roles, PROBABILITY))
        log.probabilities = matrix
