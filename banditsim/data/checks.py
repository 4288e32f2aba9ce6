"""What the values of a log must satisfy, and where a bad one is. Each check is one quick pass unless it fails."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data import labels, names
from banditsim.data.features import Floats
from banditsim.errors import InputError, listing

_SHOWN = 8

Rows = TypeVar("Rows", bound=Sized)

PROPENSITY_CHOICES = (
    "a number such as 0.25, each action's share such as mail=0.94,none=0.06, uniform (all actions equally likely) or "
    "estimate (fitted on the context)"
)
_ROUNDING = 1e-6  # single precision can put a certain action just above 1


@dataclass(frozen=True)
class Location:
    """How a message points at rows of a column."""

    what: str  # such as "column 'spend' of log.csv"
    origin: NDArray[np.int64] | int = 0  # where each row stood in the file, or how many rows came before

    def rows(self, rows: Any, show: Callable[[int], str] | None = None) -> str:
        """Rows count from 1, without the header."""
        parts = []
        for row in map(int, rows[:_SHOWN]):
            number = 1 + (row + self.origin if isinstance(self.origin, int) else int(self.origin[row]))
            parts.append(f"row {number} ({show(row)})" if show else f"row {number}")
        return ", ".join(parts) + (f" and {len(rows) - _SHOWN:,} more" if len(rows) > _SHOWN else "")

    def refuse(
        self, bad: NDArray[np.bool_], problem: str, hint: str, values: NDArray[np.float64] | None = None
    ) -> None:
        if bad.any():
            show = None if values is None else lambda row: "empty" if np.isnan(values[row]) else f"{values[row]:.10g}"
            raise InputError(f"{problem} in {self.what}: {self.rows(np.flatnonzero(bad), show)}. {hint}")


def same_length(name: str, values: Rows, rows: int) -> Rows:
    if len(values) != rows:
        raise InputError(f"{name} has {len(values):,} rows, but action has {rows:,}.")
    return values


def declared_labels(given: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(given, str) or not hasattr(given, "__iter__"):
        raise InputError(f"actions must list the labels of the actions, not {given!r}.")
    return names.clean_labels(given)


def actions(action: Any, given: Sequence[Any] | None, tables: Sequence[Any]) -> tuple[labels.Codes, tuple[Any, ...]]:
    """Each row's position among the actions, and the actions. `tables` have a column for each action."""
    codes, found = labels.factorize(action)
    if not len(codes):
        raise InputError("The log has no rows.")
    if given is None:
        hint = "It looks like an id or a measurement. Group its values, or list the labels with actions=."
        labels.check_variety("action", len(found), len(codes), limits.ACTIONS, hint)
    if empty := [at for at, label in enumerate(found) if names.is_missing(label)]:
        present(~np.isin(codes, empty), Location("action"))
    widths = {np.shape(table)[1] for table in tables if getattr(table, "ndim", 0) == 2}
    if given is None and len(widths) == 1 and all(type(label) is int for label in found):
        width = widths.pop()  # column numbers, of which some may never have been played
        given = range(width) if len(found) < width and 0 in found and set(found) < set(range(width)) else None
    if given is None:
        codes, merged = labels.merge_spellings(codes, found)
        return codes, names.clean_labels(merged)
    declared = declared_labels(given)
    limits.check_limit("Actions", len(declared), limits.ACTIONS, "Group similar actions, or give them as candidates.")
    return labels.relabel(declared, codes, found), declared


def present(filled: NDArray[np.bool_], location: Location) -> None:
    location.refuse(~filled, "Empty cell", "Fill it in or remove the row.")


def outcomes(values: Floats, location: Location, *, allow_pending: bool = False) -> Floats:
    if len(values) and not (values.min() >= -limits.OUTCOME_SIZE and values.max() <= limits.OUTCOME_SIZE):
        hint = "Fill it in (with 0, if nothing happened), or say --missing-outcome drop or reweight (missing_outcome=)."
        bad = np.isinf(values) if allow_pending else ~np.isfinite(values)
        location.refuse(bad, "Missing or infinite outcome", hint, values)
        location.refuse(np.abs(values) > limits.OUTCOME_SIZE, "Too large an outcome", "Use larger units.", values)
    return values


def steps(values: Floats, location: Location) -> NDArray[np.int64]:
    location.refuse(
        ~(np.abs(values) < 2**63) | (values != np.floor(values)), "Not a whole number", "Correct it.", values
    )
    return values.astype(np.int64)


def propensities(values: Floats, location: Location) -> Floats:
    if len(values) and not (values.min() >= limits.LEAST_PROPENSITY and values.max() <= 1):
        hint = "Each must be above 0 and at most 1 (write 25% or 0.25, not 25)."
        location.refuse(~((values > 0) & (values <= 1 + _ROUNDING)), "Impossible propensity", hint, values)
        location.refuse(
            values < limits.LEAST_PROPENSITY, "Too small a propensity", "Correct or remove the row.", values
        )
        return np.minimum(values, 1.0)
    return values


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
        Location(name).refuse(~np.isfinite(table).all(axis=1), "Missing or infinite value", "Fill it in.")
    order = labels.match_labels(list(getattr(values, "columns", ())), offered)
    return np.ascontiguousarray(table[:, order]) if (order >= 0).all() else table


def rounding_slack(terms: int) -> float:
    """How far from 1 the sum of probabilities may be, if each was rounded to two decimals."""
    return 0.005 * min(terms, 10) + _ROUNDING


def distributions(table: Floats, action_index: labels.Codes, logged: Floats | None, location: Location) -> None:
    """Rows of probabilities, allowing for an export that rounded them."""
    slack = rounding_slack(table.shape[1])
    bad = ~(np.abs(table @ np.ones(table.shape[1]) - 1) <= slack)
    if len(table) and table.min() < 0:
        bad |= (table < 0).any(axis=1)
    location.refuse(bad, "Not a distribution", "Each row must be non-negative and add up to 1.")
    if logged is not None:
        taken = table.reshape(-1)[np.arange(len(table)) * table.shape[1] + action_index]
        hint = "Check the order of the columns against the order of the actions."
        location.refuse(np.abs(taken - logged) > 0.01, "The logged action's probability is not its propensity", hint)


def weights(values: Floats, location: Location) -> Floats:
    bad = ~((values >= 0) & (values <= limits.OUTCOME_SIZE))
    location.refuse(bad, "Impossible weight", "Each must be a finite number of at least 0.", values)
    return values


def on_offer(
    available: NDArray[np.bool_], action_index: labels.Codes, chances: Floats | None, location: Location
) -> None:
    hint = "Check the order of the columns against the order of the actions."
    location.refuse(~available[np.arange(len(available)), action_index], "The logged action is not on offer", hint)
    if chances is not None:
        location.refuse(
            np.asarray(((chances > 0) & ~available).any(axis=1)), "An action with a probability is not on offer", hint
        )


def some_weight(values: Floats, location: Location) -> None:
    if not values.any():
        raise InputError(f"Every value in {location.what} is 0, so no row counts.")
