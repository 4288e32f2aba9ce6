"""What the parts of a log must satisfy. Each check is one quick pass unless it fails."""

from collections.abc import Mapping, Sequence, Sized
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data import labels
from banditsim.data.tables.locations import Place
from banditsim.errors import InputError, check_number, listing

Floats = NDArray[np.float64]
Rows = TypeVar("Rows", bound=Sized)

PROPENSITY_CHOICES = "a number such as 0.25, uniform (all actions equally likely) or estimate (fitted on the context)"
_ROUNDING = 1e-6  # single precision can put a certain action just above 1


def same_length(name: str, values: Rows, rows: int) -> Rows:
    if len(values) != rows:
        raise InputError(f"{name} has {len(values):,} rows, but action has {rows:,}.")
    return values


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
        from banditsim.data.tables.table import as_table

        array = as_table({name: array}).numbers(name)
    return same_length(name, np.require(array, np.float64, ["C", "W", "E"]), rows)


def _declared(given: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(given, str) or not hasattr(given, "__iter__"):
        raise InputError(f"actions must list the labels of the actions, not {given!r}.")
    declared = tuple(map(labels.plain, given))
    if len(set(map(str, declared))) < len(declared) or any(map(labels.is_missing, declared)):
        raise InputError(f"actions must be different from each other and not empty: {listing(declared)}.")
    limits.check_limit("Actions", len(declared), limits.ACTIONS, "Group similar actions.")
    return declared


def actions(
    action: Any, given: Sequence[Any] | None, tables: Mapping[str, Any]
) -> tuple[labels.Codes, tuple[Any, ...]]:
    """Each row's position among the actions, and the actions. `tables` have a column for each action."""
    if hasattr(action, "dtype") and hasattr(action, "factorize") and action.dtype.kind not in "biuf":
        codes, found = action.factorize(use_na_sentinel=False)  # pandas hashes text without making Python objects
        codes, found = codes.astype(np.int32), [labels.plain(label) for label in found]
    else:
        codes, found = labels.factorize(action)
    if not len(codes):
        raise InputError("The log has no rows.")
    if given is None:
        hint = "It looks like an id or a measurement. Group its values, or list the labels with actions=."
        labels.check_variety("action", len(found), len(codes), limits.ACTIONS, hint)
    if empty := [at for at, label in enumerate(found) if labels.is_missing(label)]:
        present(np.where(np.isin(codes, empty), -1, 0), Place("action"))
    widths = {np.shape(table)[1] for table in tables.values() if getattr(table, "ndim", 0) == 2}
    if given is None and len(widths) == 1 and all(type(label) is int for label in found):
        width = widths.pop()  # column numbers, of which some may never have been played
        given = range(width) if len(found) < width and 0 in found and set(found) < set(range(width)) else None
    if given is None:
        return labels.tidy(codes, found)
    declared = _declared(given)
    return labels.relabel(declared, codes, found), declared


def present(codes: NDArray[Any], place: Place) -> None:
    place.refuse(codes < 0, "Empty cell", "Fill it in or remove the row.")


def outcomes(values: Floats, place: Place, *, allow_pending: bool = False) -> Floats:
    if len(values) and not (values.min() >= -limits.OUTCOME_SIZE and values.max() <= limits.OUTCOME_SIZE):
        hint = "Fill it in (with 0, if it means that nothing happened) or remove the row."
        bad = np.isinf(values) if allow_pending else ~np.isfinite(values)
        place.refuse(bad, "Missing or infinite outcome", hint, values)
        place.refuse(np.abs(values) > limits.OUTCOME_SIZE, "Too large an outcome", "Use larger units.", values)
    return values


def steps(values: Floats, place: Place) -> NDArray[np.int64]:
    place.refuse(~(np.abs(values) < 2**63) | (values != np.floor(values)), "Not a whole number", "Correct it.", values)
    return values.astype(np.int64)


def propensities(values: Floats, place: Place) -> Floats:
    if len(values) and not (values.min() >= limits.LEAST_PROPENSITY and values.max() <= 1):
        hint = "Each must be above 0 and at most 1 (write 25% or 0.25, not 25)."
        place.refuse(~((values > 0) & (values <= 1 + _ROUNDING)), "Impossible propensity", hint, values)
        place.refuse(values < limits.LEAST_PROPENSITY, "Too small a propensity", "Correct or remove the row.", values)
        return np.minimum(values, 1.0)
    return values


def propensity(given: Any, rows: int, offered: Sequence[Any]) -> Floats:
    if isinstance(given, str) and given == "uniform":
        return np.full(rows, 1 / len(offered))
    if given is None or isinstance(given, str):
        raise InputError(f"propensity must be one value for each row, {PROPENSITY_CHOICES}, not {given!r}.")
    if isinstance(given, np.ndarray) and given.ndim == 0:
        given = given.item()
    if isinstance(given, Real):
        return np.full(rows, check_number("propensity", given, above=0, at_most=1))
    return propensities(numbers("propensity", given, rows), Place("propensity"))


def by_action(name: str, values: Any, rows: int, offered: Sequence[Any]) -> Floats:
    """A table with a column for each action. A frame whose columns are named after the actions may have any order."""
    try:
        table = np.require(np.asarray(values), np.float64, ["C", "W", "E"])
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table of numbers ({error}).") from error
    if table.shape != (rows, len(offered)):
        raise InputError(
            f"{name} must have {rows:,} rows and a column for each of the actions {listing(offered)}, not shape "
            f"{table.shape}. If an action was never taken, list them all with actions=."
        )
    if not np.isfinite(table).all():
        Place(name).refuse(~np.isfinite(table).all(axis=1), "Missing or infinite value", "Fill it in.")
    order = labels.match_labels(list(getattr(values, "columns", ())), offered)
    return np.ascontiguousarray(table[:, order]) if (order >= 0).all() else table


def distributions(table: Floats, action_index: labels.Codes, logged: Floats | None, place: Place) -> None:
    """Rows of probabilities, allowing for an export that rounded them."""
    slack = 0.005 * min(table.shape[1], 10) + _ROUNDING
    bad = ~(np.abs(table @ np.ones(table.shape[1]) - 1) <= slack)
    if len(table) and table.min() < 0:
        bad |= (table < 0).any(axis=1)
    place.refuse(bad, "Not a distribution", "Each row must be non-negative and add up to 1.")
    if logged is not None:
        taken = table.reshape(-1)[np.arange(len(table)) * table.shape[1] + action_index]
        hint = "Check the order of the columns against the order of the actions."
        place.refuse(np.abs(taken - logged) > 0.01, "The logged action's probability is not its propensity", hint)
