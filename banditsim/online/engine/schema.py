"""Contexts as callers give them, turned into the rows of an experiment whose features may still be growing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.encoding import check_size
from banditsim.data.features import UNSEEN, Context, Feature, numbered
from banditsim.data.labels import is_missing, match_labels, plain
from banditsim.errors import InputError, check_count, listing, near_miss

OPEN_DECISIONS = 100  # during which dicts may bring new names, unless features were declared
UNDECLARED_LEVELS = 50  # categories of a feature that get a model column each; later ones share one


@dataclass
class Schema:
    """An experiment's features. Reading a context never changes one: what needs more returns a new schema."""

    features: tuple[Feature, ...] = ()
    has_missing: tuple[bool, ...] = ()
    levels: dict[str, int] = field(default_factory=dict)
    closed: bool = False

    def __post_init__(self) -> None:
        self._slots = {
            feature.name: (index, None if feature.categories is None else _codes_by_value(feature.categories))
            for index, feature in enumerate(self.features)
        }
        self.numeric = all(feature.categories is None for feature in self.features)

    @classmethod
    def declared(cls, features: Any) -> "Schema":
        """From a count, a list of names, or a dict from names to `float` or to a list of categories."""
        if features is None:
            return cls()
        if isinstance(features, Integral):
            limits.check_limit("Features", int(features), limits.ENCODED_FEATURES, "Use fewer features.")
            found = numbered(check_count("features", features, at_least=0))
        elif isinstance(features, Mapping):
            found = tuple(_declare(str(name), kind) for name, kind in features.items())
        elif hasattr(features, "__len__") and not isinstance(features, str) and len(set(features)) == len(features):
            found = tuple(Feature(str(name)) for name in features)
        else:
            raise InputError("features must be a count, a list of different names, or a dict of names and kinds.")
        levels = {feature.name: len(feature.categories) for feature in found if feature.categories is not None}
        return cls(found, (False,) * len(found), levels, closed=True)

    def to_json(self) -> dict[str, Any]:
        features = [[feature.name, feature.categories] for feature in self.features]
        return {"features": features, "gappy": self.has_missing, "levels": self.levels, "closed": self.closed}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        features = tuple(Feature(name, None if kinds is None else tuple(kinds)) for name, kinds in stored["features"])
        return cls(features, tuple(stored["gappy"]), dict(stored["levels"]), stored["closed"])

    def cells(self, context: dict[Any, Any]) -> list[float] | None:
        """The row of a dict that brings nothing new, or else None."""
        row, slots = [math.nan] * len(self.features), self._slots
        try:
            for name, value in context.items():
                index, codes = slots[name]
                if codes is not None:
                    row[index] = codes[value]
                elif -limits.CONTEXT_SIZE <= value <= limits.CONTEXT_SIZE:
                    row[index] = value
                else:
                    return None
        except (KeyError, TypeError, ValueError):
            return None
        complete = len(context) == len(row) or all(
            gaps or feature.categories is not None or feature.name in context
            for feature, gaps in zip(self.features, self.has_missing, strict=True)
        )
        return row if complete else None

    def read(self, context: Any, decided: int) -> tuple["Schema", NDArray[np.float64]]:
        """One context of any kind, as a table of one row."""
        if hasattr(context, "to_dict") and np.ndim(context) == 1 and all(isinstance(n, str) for n in context.keys()):  # noqa: SIM118
            context = context.to_dict()  # a row of a data frame
        if isinstance(context, Mapping):
            return self.adopt(self._from_dicts([context]), decided)
        if self.numeric:
            numbers = _numbers(() if context is None else context)
            return self.read_numbers(numbers.reshape(1, -1) if numbers.ndim < 2 else numbers, one=True)
        if np.ndim(context) != 1 or len(context) != len(self.features):
            raise InputError(f"The context must be a dict, or a value for each of {listing(self._slots)}.")
        return self.read(dict(zip(self._slots, context, strict=True)), decided)

    def read_many(self, contexts: Any, decided: int) -> tuple["Schema", NDArray[np.float64]]:
        if isinstance(contexts, list | tuple) and contexts and all(isinstance(row, Mapping) for row in contexts):
            rows = [self.cells(row) for row in contexts]
            if None not in rows:
                return self, np.array(rows, dtype=np.float64)
            return self.adopt(self._from_dicts(contexts), decided)
        if isinstance(contexts, list | tuple | np.ndarray) and self.numeric:
            return self.read_numbers(_numbers(contexts))
        from banditsim.data.context import as_context

        known = self.closed or decided >= OPEN_DECISIONS
        context = as_context(contexts)
        extra = known and set(context.names) > self._slots.keys()
        return self.adopt(as_context(contexts, self.features) if extra else context, decided)

    def read_numbers(self, rows: NDArray[np.float64], *, one: bool = False) -> tuple["Schema", NDArray[np.float64]]:
        if rows.ndim != 2 or (one and len(rows) != 1):
            wanted = "A context is one row" if one else "A batch of contexts is a table"
            raise InputError(f"{wanted} of numbers, not an array of shape {rows.shape}.")
        if not (usable := np.abs(rows) <= limits.CONTEXT_SIZE).all():
            row, column = np.argwhere(~usable)[0]
            raise InputError(
                f"The context holds {rows[row, column]} at position {column}{'' if one else f' of row {row}'}. "
                "To mark a value as missing, give the context as a dict."
            )
        if not self.features and not self.closed:
            return Schema.declared(rows.shape[1]), rows
        if rows.shape[1] != len(self.features):
            raise InputError(
                f"The context has length {rows.shape[1]}, but this experiment's have {len(self.features)}."
            )
        return self, rows

    def _from_dicts(self, rows: Sequence[Mapping[Any, Any]]) -> Context:
        features, columns = [], []
        for name in dict.fromkeys(name for row in rows for name in row):
            cells = [plain(row.get(name)) for row in rows]
            present = [cell for cell in cells if not is_missing(cell)]
            if not present:
                continue
            codes = self._slots.get(str(name), (0, {} if isinstance(present[0], str) else None))[1]
            for cell in present:
                if not isinstance(cell, Real | str) or (isinstance(cell, str) and codes is None):
                    wanted = "a number" if codes is None else "a category"
                    raise InputError(f"The context's {name!r} must be {wanted}, not {cell!r}.")
            if codes is not None:
                own = _codes(tuple(dict.fromkeys(map(str, present))))
                cells = [None if is_missing(cell) else own[str(cell)] for cell in cells]
            features.append(Feature(str(name), None if codes is None else tuple(own)))
            columns.append([math.nan if is_missing(cell) else cell for cell in cells])
        return Context(tuple(features), np.array(columns, dtype=np.float64).reshape(len(columns), len(rows)).T)

    def adopt(self, context: Context, decided: int) -> tuple["Schema", NDArray[np.float64]]:
        """Typed rows in this schema's columns and codes, with the schema grown to hold them."""
        check_size("The context", context.values, limits.CONTEXT_SIZE, context.names)
        features, levels = list(self.features), dict(self.levels)
        rows = np.full((len(context), len(features) + len(context.features)), np.nan)
        for given, column in zip(context.features, context.values.T, strict=True):
            if given.name not in self._slots and (self.closed or decided >= OPEN_DECISIONS):
                raise InputError(
                    f"The context has a new feature, {given.name!r}.{near_miss(given.name, self._slots)} The features "
                    f"are {listing(self._slots) or 'none'}. Declare any that appear late with features=."
                )
            index = self._slots.get(given.name, (len(features),))[0]
            if index == len(features):
                features.append(Feature(given.name, None if given.categories is None else ()))
                levels.setdefault(given.name, UNDECLARED_LEVELS)
            features[index], rows[:, index] = _merge(features[index], given, column)
        rows = np.ascontiguousarray(rows[:, : len(features)])
        before = (*self.has_missing, *[decided > 0] * (len(features) - len(self.has_missing)))
        now = np.isnan(rows).any(axis=0).tolist()
        has_missing = tuple(
            f.categories is None and (old or new) for f, old, new in zip(features, before, now, strict=True)
        )
        if (tuple(features), has_missing) == (self.features, self.has_missing):
            return self, rows
        return Schema(tuple(features), has_missing, levels, self.closed), rows


def _codes(categories: Sequence[str]) -> dict[str, float]:
    return {label: float(code) for code, label in enumerate(categories)}


def _codes_by_value(categories: Sequence[str]) -> dict[Any, float]:
    """A category that was declared as a whole number or a truth value is found by that too."""
    codes = _codes(categories)
    values = {"False": False, "True": True} | {label: int(label) for label in codes if label.isdecimal()}
    return {values[label]: code for label, code in codes.items() if label in values} | codes


def _declare(name: str, kind: Any) -> Feature:
    if kind is None or (isinstance(kind, type) and issubclass(kind, Real | np.bool_)):
        return Feature(name)
    if isinstance(kind, str | type) or not hasattr(kind, "__iter__"):
        raise InputError(f"The feature {name!r} must be declared as float or as a list of categories, not {kind!r}.")
    return Feature(name, tuple(dict.fromkeys(map(str, kind))))


def _numbers(context: Any) -> NDArray[np.float64]:
    try:
        return np.array(context, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"A context must be a sequence of numbers, or a dict of named values ({error}).") from None


def _merge(ours: Feature, given: Feature, column: NDArray[np.float64]) -> tuple[Feature, NDArray[np.float64]]:
    """Past the limit on categories, a new one is logged as missing."""
    if ours.categories is None and given.categories is not None:
        flags = match_labels((0, 1), given.categories)
        if (flags < 0).any():
            raise InputError(f"The context's {ours.name!r} must be a number, not one of {listing(given.categories)}.")
        return ours, np.append(flags, np.nan)[np.nan_to_num(column, nan=UNSEEN).astype(np.int64)]
    if ours.categories is None:
        return ours, column
    labels = given.categories
    if labels is None:  # categories that are spelt as numbers
        values = np.unique(column[~np.isnan(column)])
        labels, column = (
            tuple(f"{value:.15g}" for value in values),
            np.where(np.isnan(column), np.nan, values.searchsorted(column)),
        )
    known = match_labels(ours.categories, labels, loosely=given.categories is None)
    new = [label for label, code in zip(labels, known, strict=True) if code < 0]
    merged = (*ours.categories, *new)[: max(limits.CATEGORIES, len(ours.categories))]
    lookup = np.append(known, np.nan)
    lookup[np.flatnonzero(known < 0)] = np.arange(len(ours.categories), len(ours.categories) + len(new))
    lookup[lookup >= len(merged)] = np.nan
    return Feature(ours.name, merged), lookup[np.nan_to_num(column, nan=UNSEEN).astype(np.int64)]
