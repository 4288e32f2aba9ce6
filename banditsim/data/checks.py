"""What the parts of a log must satisfy. Each check is one quick pass unless it fails."""

from collections.abc import Mapping, Sequence, Sized
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data import labels
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.data.tables.locations import Place
from banditsim.errors import InputError, check_number, listing

if TYPE_CHECKING:
    from banditsim.data.tables.table import Table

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
        hint = "Fill it in (with 0, if nothing happened), or say --missing-outcome drop or reweight (missing_outcome=)."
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


def own_name(outcome: Any) -> str | None:
    """The name of a frame's column, unless it says no more than "reward" or "cost"."""
    name = outcome if isinstance(outcome, str) else getattr(outcome, "name", None)
    return name if isinstance(name, str) and name.casefold() not in ("", "reward", "cost") else None


def column(name: str, values: Any) -> "Table":
    from banditsim.data.tables.table import as_table

    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} must hold one value for each row. To name a column of a table, use read_log.")
    return as_table({name: values})


def units(table: "Table") -> tuple[labels.Codes, list[Any]]:
    return table.column("unit").ids()


def cells_of(feature: Feature, values: Floats) -> Any:
    if feature.categories is None:
        return values
    from banditsim.data.tables.arrow import from_numpy, from_texts

    return from_texts(feature.categories).take(from_numpy(np.nan_to_num(values).astype(np.int32), ~(values >= 0)))


def weights(values: Floats, place: Place) -> Floats:
    bad = ~((values >= 0) & (values <= limits.OUTCOME_SIZE))
    place.refuse(bad, "Impossible weight", "Each must be a finite number of at least 0.", values)
    return values


def metrics(given: Any, rows: int) -> dict[str, Floats]:
    if not isinstance(given, Mapping) and not hasattr(given, "columns"):
        raise InputError("metrics must be a frame, or a dict that maps each name to one number for each row.")
    return {
        str(name): outcomes(
            numbers(f"metric {name!r}", given[name], rows), Place(f"metric {name!r}"), allow_pending=True
        )
        for name in getattr(given, "column_names", getattr(given, "columns", given))
    }


def mask(given: Any, rows: int, offered: Sequence[Any]) -> NDArray[np.bool_]:
    """From a table of true and false (or an array of 0 and 1), or from each row's list of labels."""
    if getattr(given, "ndim", 1) == 1 and not hasattr(given, "columns"):
        if isinstance(given, str) or not all(hasattr(row, "__len__") and not isinstance(row, str) for row in given):
            raise InputError("available must be a mask with a column for each action, or each row's list of labels.")
        flat = [label for row in same_length("available", given, rows) for label in row]
        flags = all(len(row) == len(offered) for row in given) and set(map(labels.plain, flat)) <= {0, 1}
        if not flags or (set(offered) == {0, 1} and not isinstance(flat[0], bool | np.bool_)):
            if flags and any(sum(row) != 1 for row in given):
                flat = []  # [1, 1] is no list of labels
            if flat or not flags:
                table = np.zeros((rows, len(offered)), bool)
                table[np.repeat(np.arange(rows), [len(row) for row in given]), labels.label_indices(offered, flat)] = (
                    True
                )
                return table
    values = by_action("available", given, rows, offered)
    if not ((values == 0) | (values == 1)).all():
        raise InputError("An array given as available must hold only true and false. Give labels as a list of lists.")
    return values == 1


def on_offer(available: NDArray[np.bool_], action_index: labels.Codes, chances: Floats | None, place: Place) -> None:
    hint = "Check the order of the columns against the order of the actions."
    place.refuse(~available[np.arange(len(available)), action_index], "The logged action is not on offer", hint)
    if chances is not None:
        place.refuse(((chances > 0) & ~available).any(axis=1), "An action with a probability is not on offer", hint)


def is_by_label(given: Mapping[Any, Any]) -> bool:
    return all(isinstance(row, Mapping) for row in given.values())


def action_features(given: Any, offered: Sequence[Any]) -> Context:
    """From a table with a row for each action, or a dict of each action's features."""
    if isinstance(given, Mapping) and is_by_label(given):
        rows = list(given.values())
        given = [rows[at] for at in labels.label_indices(list(given), list(offered), "described action")]
    described = as_context(given)
    if len(described) != len(offered):
        raise InputError(f"action_features has {len(described):,} rows, but there are {len(offered):,} actions.")
    return described
