"""What a world draws for some steps, and the checks that make it safe for compiled code to read."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.features import UNSEEN, Feature
from banditsim.errors import InputError, LimitError, listing
from banditsim.worlds.noise import Array, Bounds

Mask = NDArray[np.bool_]
Codes = NDArray[np.int64]

UNITS = 2**31  # a log keeps unit codes in 32 bits

# For each type of array: numpy's letters for the kinds that convert to it, and their name in a message.
_KINDS = {np.float64: ("biuf", "numbers"), np.int64: ("iu", "whole numbers"), np.bool_: ("b", "booleans")}


@dataclass(frozen=True, eq=False)
class Rows:
    """A row for each step. It unpacks as `context, means`."""

    context: Array  # rows x features; a category is its position in the feature's list
    means: Array  # rows x actions
    unit: Codes | None = None  # who came, counted from 0 in each run
    available: Mask | None = None  # rows x actions
    metrics: Mapping[str, Array] | None = None  # second outcomes, rows x actions each

    def __iter__(self) -> Iterator[Array]:
        return iter((self.context, self.means))

    def __repr__(self) -> str:
        parts = listing(name for name, table in vars(self).items() if table is not None)
        return f"Rows({len(self.means):,} rows of {parts})"

    def take(self, rows: Codes) -> "Rows":
        return combine(lambda table: table.take(rows, axis=0), self)

    @property
    def best(self) -> Array:
        """The highest mean on offer in each row."""
        return self.means.max(axis=1, initial=-np.inf, where=True if self.available is None else self.available)


def combine(function: Callable[..., Any], first: Rows, *others: Rows) -> Rows:
    """Apply a function to each table of `first`, with the matching tables of the others."""

    def applied(name: str) -> Any:
        tables = [getattr(rows, name) for rows in (first, *others)]
        if isinstance(tables[0], Mapping):
            return {metric: function(*(table[metric] for table in tables)) for metric in tables[0]}
        return None if tables[0] is None else function(*tables)

    return Rows(**{name: applied(name) for name in vars(first)})


def as_rows(drawn: Any) -> Rows:
    if isinstance(drawn, tuple) and len(drawn) == 2:
        return Rows(*drawn)
    if not isinstance(drawn, Rows):
        raise InputError(f"rows must return Rows(context, means), not {type(drawn).__name__}.")
    if not isinstance(drawn.metrics, Mapping | None):
        raise InputError(f"metrics must be a dict of tables, not {type(drawn.metrics).__name__}.")
    return drawn


def as_array(what: str, values: Any, shape: tuple[int, ...], dtype: type[np.generic] = np.float64) -> NDArray[Any]:
    """The one layout that kernels are compiled for. An array that has it is not copied."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array of shape {shape} ({error}).") from error
    if array.shape != shape:
        raise InputError(f"{what} must have shape {shape}, not {array.shape}.")
    kinds, words = _KINDS[dtype]
    if array.dtype.kind not in kinds or np.ma.is_masked(values):
        raise InputError(f"{what} must hold {words} in every cell, not {array.dtype}.")
    return np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED", "ENSUREARRAY"])


def check_outcomes(what: str, values: Any, shape: tuple[int, ...], bounds: Bounds = None) -> Array:
    table = as_array(what, values, shape)
    low, high = bounds or (-math.inf, math.inf)
    for extreme in (table.min(), table.max()) if table.size else ():
        if not math.isfinite(extreme):
            raise InputError(f"{what} must be finite numbers, not {extreme}.")
        if not low <= extreme <= high:
            raise InputError(f"{what} must lie between {low:g} and {high:g}, the bounds of rewards, not {extreme:g}.")
        if abs(extreme) > limits.REWARD_SIZE:
            raise LimitError(f"{what} reach {extreme:g}, past the limit of {limits.REWARD_SIZE:g}. Use larger units.")
    return table


@dataclass(frozen=True)
class RowFormat:
    """What every draw of one world must look like."""

    features: tuple[Feature, ...]
    has_missing: tuple[bool, ...]
    actions: int
    bounds: Bounds
    has_units: bool
    has_availability: bool
    metric_names: tuple[str, ...]

    def check_layout(self, rows: Rows, count: int) -> Rows:
        """For rows that have only a context and means."""
        context = as_array("context", rows.context, (count, len(self.features)))
        return Rows(context, as_array("means", rows.means, (count, self.actions)))

    def check(self, rows: Rows, count: int) -> Rows:
        shape = (count, self.actions)
        metrics = rows.metrics or {}
        if (rows.unit is not None, rows.available is not None) != (self.has_units, self.has_availability):
            raise InputError("unit and available must each be given in every draw or in none.")
        if set(metrics) != set(self.metric_names):
            raise InputError(f"metrics must be {listing(self.metric_names) or 'none'} in every draw.")
        return Rows(
            self._context(rows.context, count),
            check_outcomes("means", rows.means, shape, self.bounds),
            _units(rows.unit, count) if self.has_units else None,
            check_offer(as_array("available", rows.available, shape, np.bool_)) if self.has_availability else None,
            {name: check_outcomes(f"metric {name!r}", metrics[name], shape) for name in self.metric_names} or None,
        )

    def _context(self, values: Any, count: int) -> Array:
        context = as_array("context", values, (count, len(self.features)))
        flat = context.reshape(-1)
        with np.errstate(all="ignore"):
            is_within_limit = flat @ flat <= limits.CONTEXT_SIZE**2  # the quickest pass that numpy offers
        for feature, may_miss, column in zip(self.features, self.has_missing, context.T, strict=True):
            if is_within_limit and feature.categories is None:
                continue
            name = f"context column {feature.name!r}"
            given = column[~np.isnan(column)]
            if feature.categories is not None:
                wrong = given[(given < UNSEEN) | (given >= len(feature.categories)) | (given != np.floor(given))]
                if len(wrong):
                    raise InputError(f"{name} holds {wrong[0]:g}, but has {len(feature.categories)} categories from 0.")
                continue
            size = np.abs(given).max(initial=0)
            if np.isinf(size) or (len(given) < count and not may_miss):
                raise InputError(f"{name} must hold finite numbers.")
            if size > limits.CONTEXT_SIZE:
                raise LimitError(f"{name} reaches {size:g}, past the limit of {limits.CONTEXT_SIZE:g}.")
        return context


def _units(values: Any, count: int) -> Codes:
    unit = as_array("unit", values, (count,), np.int64)
    if count and not 0 <= unit.min() <= unit.max() < UNITS:
        raise InputError(f"unit must hold codes from 0 to {UNITS - 1:,}, not {unit.min():,} to {unit.max():,}.")
    return unit


def check_offer(available: Mask) -> Mask:
    if not (available @ np.ones(available.shape[1], bool)).all():
        raise InputError("available must offer at least one action in every row.")
    return available
