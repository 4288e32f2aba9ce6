"""A log that is read a piece at a time, whose actions, categories and units keep their codes throughout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.labels import match_labels, recode
from banditsim.data.log import Log
from banditsim.data.logs import capping, missing
from banditsim.data.logs.building import build_log, in_order
from banditsim.data.logs.candidate_columns import CandidateReader
from banditsim.data.logs.column_roles import ColumnRoles
from banditsim.data.tables.table import Table
from banditsim.errors import InputError


def check_for_pieces(roles: ColumnRoles, reason: str) -> None:
    """Refuse the options that need all rows at once. `reason` ends the sentence: "while a log is followed"."""
    if roles.propensity_rule == "estimate":
        raise InputError(f"Propensities cannot be estimated {reason}. Give --propensity a column or a number.")
    if roles.missing_outcome == "reweight":
        raise InputError(f"Missing outcomes cannot be reweighted {reason}. Say --missing-outcome drop.")
    if capping.is_percentile(roles.cap):
        raise InputError(f"A percentile cannot be found {reason}. Give --cap a value.")


class LogPieces:
    def __init__(self, candidates: CandidateReader | None = None) -> None:
        self._candidates = candidates or CandidateReader()
        self._units: list[Any] = []
        self._unit_codes: dict[str, int] = {}

    def build(self, table: Table, roles: ColumnRoles) -> Log:
        table = in_order(table.holding(roles.columns), roles)
        log = build_log(table, roles, self._candidates)
        log.table = table.released()
        if roles.unit is not None:
            self._share_units(log)
        if roles.cap is not None:
            log = capping.capped(log, roles.cap, counted=False)
        if not roles.missing_outcome:
            return log.set_pending_aside()
        log.notes += (f"Rows with no outcome are left out. {missing.DROP_CAUTION}",)
        return missing.dropped(log.set_pending_aside())

    def _share_units(self, log: Log) -> None:
        if log.units is None or log.unit_index is None:  # no row of this piece names one
            codes = np.array([self._unit_code(None) for _ in range(len(log))], np.int32)
        else:
            codes = recode(log.unit_index, [self._unit_code(label) for label in log.units])
        log.set_units(codes, self._units)

    def _unit_code(self, label: Any) -> int:
        code = len(self._units) if label is None else self._unit_codes.setdefault(str(label), len(self._units))
        if code == len(self._units):
            self._units.append(label)
        return code


def _new_labels(table: Table, column: str, known: Sequence[Any], limit: int) -> list[Any]:
    _, found = table.column(column).labels(limit, in_pieces=True)
    new = [label for label, at in zip(found, match_labels(known, found, loosely=False), strict=True) if at < 0]
    what = f"Different values in {table.location(column).what}"
    limits.check_limit(what, len(known) + len(new), limit, "It looks like an id. Leave it out, or group its values.")
    return new


def with_new_actions(roles: ColumnRoles, table: Table) -> ColumnRoles:
    """The actions that this piece adds go at the end of the list. New candidates are added as they are read."""
    if roles.has_candidates:
        return roles
    known = roles.actions or ()
    new = _new_labels(table, roles.action, known, limits.ACTIONS)
    return replace(roles, actions=(*known, *new))


def with_new_categories(roles: ColumnRoles, table: Table) -> ColumnRoles:
    """The first piece decides which columns are numbers, and later ones can add categories."""
    if roles.context is None:
        return roles
    columns = list(roles.context.values())
    if roles.features is None:
        typed = table.context(columns, roles.categorical).features
        features = [replace(feature, name=name) for feature, name in zip(typed, roles.context, strict=True)]
        return replace(roles, features=tuple(features))
    features = list(roles.features)
    for at, (feature, column) in enumerate(zip(roles.features, columns, strict=True)):
        if feature.categories is not None:
            features[at] = feature.extended(map(str, _new_labels(table, column, feature.categories, limits.CATEGORIES)))
    return replace(roles, features=tuple(features))
