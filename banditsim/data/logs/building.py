"""The rows of a table as a checked `Log`, once each column has its role."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.candidates import Candidates
from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes, match_labels, recode, relabel
from banditsim.data.log import Log
from banditsim.data.logs.base import DEFAULTED, DISCARDED, OBSERVED, PENDING, STATUS_NAMES
from banditsim.data.logs.candidate_columns import CandidateReader
from banditsim.data.logs.column_roles import ColumnRoles
from banditsim.data.logs.metadata import AVAILABLE, FULL_REWARD, PREDICTION, PROBABILITY
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, listing


def build_log(table: Table, roles: ColumnRoles, reader: CandidateReader, *, seed: int = 0) -> Log:
    """Rows with no outcome are still in their places. The table should be holding the columns of `roles`."""
    log = _with_candidates(table, roles, reader) if roles.has_candidates else _with_actions(table, roles)
    outcome = _outcomes(table, roles.outcome, roles.allow_pending or bool(roles.missing_outcome))
    log.reward = 0.0 - outcome if roles.is_cost else outcome
    log.is_cost = roles.is_cost
    log.outcome_name = roles.outcome_name
    log.adaptive = roles.adaptive
    log.context = _context(table, roles)
    log.spare_columns = roles.spare
    log.metrics = {name: _outcomes(table, column, True) for name, column in roles.metrics.items()}
    if roles.action_features is not None and len(roles.action_features) == len(log.actions):
        log.action_features = roles.action_features
    full_rewards = _by_action(table, roles, FULL_REWARD)
    if full_rewards is not None and full_rewards.shape[1] == len(log.actions) and np.isfinite(full_rewards).all():
        log.full_rewards = full_rewards
    _add_optional_columns(log, table, roles)
    if roles.own is not None:
        log.design = roles.own.design
        log.missing_outcome = roles.own.missing_outcome
        log.cap = None if FULL_REWARD in roles.outdated else roles.own.cap
    if roles.propensity is not None:
        log.propensity = checks.propensities(table.numbers(roles.propensity), table.location(roles.propensity))
        log.propensity_estimated = roles.propensity_estimated
    elif roles.propensity_rule is not None and len(log):
        log.set_propensity(roles.propensity_rule, seed=seed)
    log.check_offers(_columns_at(table, roles, PROBABILITY), _columns_at(table, roles, AVAILABLE))
    if roles.spare_ids:
        from banditsim.data.design import id_failures

        log.id_failures = id_failures(log, table, roles.spare_ids)
    return log


def _bare_log(actions: Sequence[Any], action_index: Codes, **columns: Any) -> Log:
    reward = np.zeros(len(action_index))
    return Log.from_indices(actions=actions, action_index=action_index, reward=reward, propensity=None, **columns)


def _with_actions(table: Table, roles: ColumnRoles) -> Log:
    action_index, actions = _actions(table, roles.action, roles.actions)
    checks.present(action_index >= 0, table.location(roles.action))
    masks = roles.by_action.get(AVAILABLE)
    return _bare_log(
        actions,
        action_index,
        greedy_index=None if roles.greedy is None else _actions(table, roles.greedy, actions)[0],
        available=offered(table, actions, masks, default=False) if masks else None,
        probabilities=_probabilities(table, roles),
        predictions=_by_action(table, roles, PREDICTION),
    )


def _with_candidates(table: Table, roles: ColumnRoles, reader: CandidateReader) -> Log:
    reader.items.declare(roles.actions or ())
    candidates = _candidates(table, roles, reader)
    action_index = reader.item_codes(table.column(roles.action))
    checks.present(action_index >= 0, table.location(roles.action))
    candidates.check(action_index, table.row_location("the candidates"))
    greedy_index = None if roles.greedy is None else reader.item_codes(table.column(roles.greedy))
    return _bare_log(reader.items.labels, action_index, greedy_index=greedy_index, candidates=candidates)


def _candidates(table: Table, roles: ColumnRoles, reader: CandidateReader) -> Candidates:
    if roles.candidate_columns is not None:
        candidates = reader.read(table, roles.candidate_columns)
    else:
        assert table.source.candidates is not None
        candidates = table.source.candidates.take(table.source_rows)
    return replace(
        candidates,
        probabilities=None if PROBABILITY in roles.outdated else candidates.probabilities,
        predictions=None if PREDICTION in roles.outdated else candidates.predictions,
    )


def _add_optional_columns(log: Log, table: Table, roles: ColumnRoles) -> None:
    if roles.step is not None:
        log.step = checks.steps(table.numbers(roles.step), table.location(roles.step))
        if roles.time is not None:  # the user has said that time, and not the stored step, gives the order
            log.step = np.sort(log.step)
    if roles.id is not None:
        log.id = table.column(roles.id).objects()
    if roles.unit is not None:
        log.set_units(*table.column(roles.unit).ids())
    if roles.weight is not None:
        log.weight = checks.weights(table.numbers(roles.weight), table.location(roles.weight))
    if roles.time is not None:
        log.time = table.seconds(roles.time)
    elif roles.stored_time is not None:
        log.time = table.numbers(roles.stored_time)
    if roles.status is not None:
        log.status = status_of(table, roles)
    if roles.waited is not None:
        log.waited = table.numbers(roles.waited)
    if roles.late is not None:
        log.late = table.column(roles.late).objects()


def status_of(table: Table, roles: ColumnRoles) -> NDArray[np.int8]:
    """The outcome says whether a row has one. The column of statuses says only how it came to have one, or none."""
    stated = np.full(len(table), PENDING)
    if roles.status is not None:
        column = table.column(roles.status)
        codes, found = column.distinct_values()
        stated = recode(codes, match_labels(STATUS_NAMES, found))
        hint = f"Each must be one of {listing(STATUS_NAMES)}."
        is_named = np.append([bool(str(name).strip()) for name in found], False).astype(bool)[codes]
        column.location.refuse(is_named & (stated < 0), "An unknown status", hint)
    without_outcome = np.where(stated == DISCARDED, DISCARDED, PENDING)
    with_outcome = np.where(stated == DEFAULTED, DEFAULTED, OBSERVED)
    return np.where(np.isnan(table.numbers(roles.outcome)), without_outcome, with_outcome).astype(np.int8)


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
    columns = roles.by_action[prefix]
    actions = roles.actions or ()
    present = table.matrix(list(columns.values()))
    if len(columns) == len(actions):
        return present
    matrix = np.full((len(table), len(actions)), np.nan)
    matrix[:, [str(action) in columns for action in actions]] = present
    return matrix


def _probabilities(table: Table, roles: ColumnRoles) -> Floats | None:
    """None unless every row has them. An action that a part does not know had no chance there."""
    matrix = _by_action(table, roles, PROBABILITY)
    if matrix is None:
        return None
    missing = np.isnan(matrix)
    if missing.any():
        if missing.all(axis=1).any():
            return None
        matrix[missing] = 0.0
    return matrix


def _columns_at(table: Table, roles: ColumnRoles, prefix: str) -> checks.Location:
    which = "candidate" if roles.has_candidates else prefix
    return table.row_location(f"the {which} columns")


def offered(table: Table, actions: Sequence[Any], columns: Mapping[str, str], *, default: bool) -> NDArray[np.bool_]:
    """The mask that each action's column of true and false gives. An action with no column gets `default`."""
    mask = np.full((len(actions), len(table)), default)
    for row, action in zip(mask, actions, strict=True):
        if column := columns.get(str(action)):
            flags = table.numbers(column)
            table.location(column).refuse((flags != 0) & (flags != 1), "Neither true nor false", "Correct it.", flags)
            row[:] = flags
    return np.ascontiguousarray(mask.T)


def in_order(table: Table, roles: ColumnRoles) -> Table:
    """The rows by time if the user named one, or else by step if they are one adaptive run."""
    if roles.time is not None:
        return table.take(table.time_order(roles.time))
    if roles.step is None or not roles.adaptive:
        return table
    step = table.numbers(roles.step)
    if not (step[1:] < step[:-1]).any():
        return table
    order = np.argsort(step, kind="stable")
    is_one_run = (np.diff(step[order]) > 0).all()
    return table.take(order) if is_one_run else table
