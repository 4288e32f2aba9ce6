"""The arguments of `Log(...)`, in any form that Python users give them, as checked arrays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.candidates import Candidates
from banditsim.data.checks import Location
from banditsim.data.context import as_candidates, as_context, with_clean_names
from banditsim.data.features import Context, Floats
from banditsim.data.labels import label_indices, match_labels
from banditsim.data.logs.base import STATUS_NAMES, LogColumns
from banditsim.data.names import clean_names
from banditsim.errors import InputError, check_number, listing

if TYPE_CHECKING:
    from banditsim.data.tables.table import Table


def table_of(name: str, values: Any, rows: int) -> "Table":
    """One value for each row, as a table with one column."""
    from banditsim.data.tables.table import as_table

    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} must hold one value for each row. To name a column of a table, use read_log.")
    return checks.same_length(name, as_table({name: values}), rows)


def numbers(name: str, values: Any, rows: int) -> Floats:
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must hold one number for each row.") from error
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or array.dtype.kind == "c":
        raise InputError(f"{name} must hold one number for each row, not {array.dtype} of shape {array.shape}.")
    if array.dtype.kind not in "biuf":
        array = table_of(name, array, rows).numbers(name)
    return checks.same_length(name, np.require(array, np.float64, ["C", "W", "E"]), rows)


def texts(name: str, values: Any, rows: int) -> NDArray[Any]:
    """Text or None for each row."""
    return table_of(name, values, rows).column(name).objects()


def ids(values: Any, rows: int) -> NDArray[Any]:
    column = table_of("id", values, rows).column("id")
    codes, _ = column.ids()
    repeated = (codes >= 0) & (np.bincount(codes + 1)[codes + 1] > 1)
    hint = "Each decision needs an id of its own. To count exact copies once, use read_log with id=."
    Location("id").refuse(repeated, "A repeated id", hint)
    return column.objects()


def status(values: Any, rows: int) -> NDArray[np.int8]:
    """From the codes in `base`, or from their names."""
    codes = {name: code for code, name in enumerate(STATUS_NAMES)}
    given = numbers("status", [codes.get(value, value) for value in values], rows)
    hint = f"Each must be one of {listing(STATUS_NAMES)}."
    Location("status").refuse(~np.isin(given, list(codes.values())), "An unknown status", hint, given)
    return given.astype(np.int8)


def design(given: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(given))))
    except (TypeError, ValueError) as error:
        raise InputError(f"design must be a dict of plain JSON values ({error}).") from error


def metrics(given: Any, rows: int) -> dict[str, Floats]:
    if not isinstance(given, Mapping) and not hasattr(given, "columns"):
        raise InputError("metrics must be a frame, or a dict that maps each name to one number for each row.")
    found = {}
    keys = list(getattr(given, "column_names", getattr(given, "columns", given)))
    for key, name in zip(keys, clean_names(keys, "A metric's name"), strict=True):
        what = f"metric {name!r}"
        found[name] = checks.outcomes(numbers(what, given[key], rows), Location(what), allow_pending=True)
    return found


def is_by_label(given: Any) -> bool:
    """Whether action features come as a dict of each action's features."""
    return isinstance(given, Mapping) and all(isinstance(row, Mapping) for row in given.values())


def action_features(given: Any, actions: Sequence[Any]) -> Context:
    """From a table with a row for each action, or a dict of each action's features."""
    if is_by_label(given):
        rows = list(given.values())
        given = [rows[at] for at in label_indices(list(given), list(actions), "described action")]
    described = as_context(given)
    if len(described) != len(actions):
        raise InputError(f"action_features has {len(described):,} rows, but there are {len(actions):,} actions.")
    return described


def context(given: Any, rows: int) -> Context:
    return with_clean_names(checks.same_length("context", as_context(given), rows))


def candidates(
    given: Any, actions: Sequence[Any] | None, probabilities: Any, predictions: Any, *, is_cost: bool
) -> tuple[Candidates, tuple[Any, ...]]:
    """The candidates and their items' labels."""
    declared = () if actions is None else checks.declared_labels(actions)
    if isinstance(given, Candidates):
        if given.items.max(initial=0) >= len(declared):
            raise InputError("With Candidates, actions= must list the labels that their items point into.")
        found = given
        labels = declared
    else:
        found, labels = as_candidates(given, labels=declared)
    if actions is not None and len(labels) > len(declared):
        raise InputError(f"The candidate {labels[len(declared)]!r} is not among the actions: {listing(declared)}.")
    if probabilities is not None:
        found = replace(found, probabilities=_by_slot("probabilities", probabilities, found, labels, 0.0))
    if predictions is not None:
        means = _by_slot("predictions", predictions, found, labels, np.nan)
        found = replace(found, predictions=0.0 - means if is_cost else means)
    return found, labels


def _by_slot(name: str, given: Any, found: Candidates, labels: Sequence[Any], empty: float) -> Floats:
    """From each row's numbers, in the order of its candidates or as a dict by id."""
    offered = found.offered
    hint = "Give one number for each of the row's candidates: in their order, or as a dict by id."
    table = np.full(offered.shape, empty)
    unusable = np.zeros(len(found), bool)
    rows = checks.same_length(name, given.to_numpy() if hasattr(given, "to_numpy") else given, len(found))
    for at, row in enumerate(rows):
        items = found.items[at, offered[at]].tolist()
        try:
            cells = [row[labels[item]] for item in items] if isinstance(row, Mapping) else row
            table[at, offered[at]] = np.reshape(cells, len(items))
        except (KeyError, TypeError, ValueError):
            unusable[at] = True
    unusable |= np.any(offered & ~np.isfinite(table), axis=1)
    Location(name).refuse(unusable, "Missing or surplus values", hint)
    return table


def propensities(given: Any, rows: int) -> Floats:
    if given is None or isinstance(given, str):
        raise InputError(f"propensity must be one value for each row, {checks.PROPENSITY_CHOICES}, not {given!r}.")
    if isinstance(given, np.ndarray) and given.ndim == 0:
        given = given.item()
    if isinstance(given, Real):
        return np.full(rows, check_number("propensity", given, above=0, at_most=1))
    return checks.propensities(numbers("propensity", given, rows), Location("propensity"))


def shares(given: Mapping[Any, Any], log: LogColumns) -> Floats:
    """Where only some actions are on offer, they divide the whole among them in proportion to their shares."""
    named = [check_number(f"The share of {label}", share, at_least=0, at_most=1) for label, share in given.items()]
    if abs(sum(named) - 1) > checks.rounding_slack(len(named)):
        raise InputError(f"The shares in --propensity (propensity=) must add up to 1, and not to {sum(named):.4g}.")
    places = match_labels(list(given), log.actions)
    by_action = np.where(places >= 0, np.array(named)[places], 0.0)
    unshared = np.flatnonzero((np.bincount(log.action_index, minlength=len(by_action)) > 0) & (by_action == 0))
    if len(unshared):
        raise InputError(
            f"The log takes the action {str(log.actions[unshared[0]])!r}, but --propensity (propensity=) gives it no "
            f"share. It names: {listing(given)}."
        )
    on_offer = 1.0 if log.available is None else log.available @ by_action
    return np.minimum(by_action[log.action_index] / on_offer, 1.0)
