"""Reading a bandit log from any table or log format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data import checks
from banditsim.data.labels import spelling_notes
from banditsim.data.log import Log
from banditsim.data.logs import capping
from banditsim.data.logs.building import build_log, in_order
from banditsim.data.logs.candidate_columns import CandidateReader
from banditsim.data.logs.column_roles import ColumnRoles, Names, PropensityRule, ReadOptions, assign_roles
from banditsim.data.logs.repeats import Repeats, copies_note, may_repeat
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
    propensity: PropensityRule | None = None,
    context: Names = None,
    exclude: Names = None,
    unit: str | None = None,
    weight: str | None = None,
    id: str | None = None,
    metrics: Names = None,
    missing_outcome: str | None = None,
    cap: float | str | None = None,
    time: str | None = None,
    decimal: str | None = None,
    adaptive: bool | None = None,
    need_propensity: bool = True,
    allow_pending: bool = False,
    seed: int = 0,
) -> Log:
    """Read a log from a file, a folder of Parquet parts, a data frame, or Open Bandit Pipeline's feedback dict.

    action, reward (or cost), propensity: name columns, and default to those very words. `propensity` may also be a
        number, each action's share as a dict, "uniform", or "estimate" (which uses `seed`).
    context: a list of columns, "A,B,C", "all" or "none". It is never guessed, but logs of banditsim and Vowpal Wabbit
        mark their own. "all" leaves out the columns that have another role.
    exclude: columns to take out of the context. Alone, it means all the others.
    unit, weight: a column each, for whom a row is about and for how much of the population it stands.
    id: a column that names each decision. Exact copies count once, and an id with two contents is refused.
    metrics: the columns of further outcomes.
    missing_outcome: "drop" or "reweight". Without it an empty outcome is an error, or pending with `allow_pending`.
    cap: lower the outcomes above this value, or above a percentile such as "99%".
    time: a column to sort the rows by.
    decimal: "." or ",", for a text file whose numbers could be read both ways.
    adaptive: whether propensities depended on earlier rows.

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
    log = _whole_log(table, roles, seed)
    nameless = len(log) if log.units is None else log.units.count(None)
    if unit is not None and nameless:
        log.notes += (f"{nameless:,} rows have no {roles.unit}, and each counts as a unit of its own.",)
    if cap is not None:
        log = capping.capped(log, cap)
    log = log.set_pending_aside()
    return log.without_missing(missing_outcome, seed=seed) if missing_outcome else log


def _whole_log(table: Table, roles: ColumnRoles, seed: int) -> Log:
    held = table.holding(roles.columns)
    if not len(held):
        raise InputError(f"{table.name} has no rows below its header.")
    notes = list(table.source.notes)
    if may_repeat(held, roles):
        copies = Repeats(roles).copies(held)
        if copies.any():
            held = held.take(np.flatnonzero(~copies))
            notes.append(copies_note(int(copies.sum())))
    held = in_order(held, roles)
    log = build_log(held, roles, CandidateReader(), seed=seed)
    log.table = held.released()
    if log.weight is not None and roles.weight is not None:
        checks.some_weight(log.weight, table.location(roles.weight))
    labelled: list[tuple[str, Any]] = [] if roles.has_candidates else [(roles.action, log.actions)]
    if log.context is not None:
        labelled += [(feature.name, feature.categories) for feature in log.context.features]
    log.notes = (*notes, *spelling_notes(labelled), *log.notes)
    return log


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
    notes = []
    if "position" in columns and len(np.unique(columns["position"])) > 1:
        notes.append("The feedback has several positions. Each row counts as one decision, whatever its position.")
    source = replace(frame_source(columns), context=marked, actions=range(count), notes=tuple(notes))
    return Table("the feedback", source)
