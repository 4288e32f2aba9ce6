"""Contexts as callers give them, turned into the rows of an experiment whose features may still be growing."""

import math
import re
import struct
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.encoding import check_size
from banditsim.data.features import UNSEEN, Context, Feature, numbered
from banditsim.data.labels import is_missing, match_labels, plain
from banditsim.errors import InputError, LimitError, check_count, listing, near_miss

UNDECLARED_LEVELS = 50  # categories of a feature that get a model column each; later ones share one
LOGGED_CATEGORIES = 1_000_000  # of one feature

Rows = NDArray[np.float64]

_NUMBERS = (float, int, Real, Decimal, np.bool_)
# Text that makes a new feature a number. A leading zero or a long run of digits marks a code instead.
_NUMERAL = re.compile(r"\s*[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?\s*", re.ASCII)
_NOT_UNICODE = re.compile("[\ud800-\udfff]")  # which no log could hold


class _Categories:
    """A feature's categories, of which the first `levels` have a model column each."""

    def __init__(self, labels: Iterable[str], levels: int) -> None:
        self.labels, self.levels = list(labels), levels
        self.codes: dict[Any, float] = {None: math.nan}
        for code, label in enumerate(self.labels[:levels]):
            self.codes.setdefault(_meaning(label), code)
        self.codes.update(zip(self.labels, range(len(self.labels)), strict=True))

    def find(self, label: str | None) -> float | None:
        code = self.codes.get(label)
        return self.codes.get(_meaning(label)) if code is None and label else code


def _meaning(label: str) -> str | int:
    """Equal for the spellings of a modelled category, and to the value itself: "01", "1" and 1; "true" and True."""
    if label.isdecimal() and len(label) < 40:
        return int(label)
    return label in ("True", "true") if label in ("True", "true", "False", "false") else _label(label)


class Schema:
    """An experiment's features.

    A context that needs a new model column gets a new schema. Further categories need none, so they join this one in
    place, at a constant cost each. They are listed in `added` until the caller clears that, or calls `undo`.
    """

    def __init__(
        self,
        features: Sequence[Feature] = (),
        has_missing: Sequence[bool] = (),
        levels: Mapping[str, int] | None = None,
        closed: bool = False,
    ) -> None:
        self.has_missing, self.levels, self.closed = tuple(has_missing), dict(levels or {}), closed
        self.names = tuple(feature.name for feature in features)
        self.added: list[tuple[int, int, str]] = []  # the feature's position, the code and the category
        self._features: tuple[Feature, ...] | None = tuple(features)
        self._categories = [
            None if f.categories is None else _Categories(f.categories, self.levels.get(f.name, len(f.categories)))
            for f in features
        ]
        self._places = {name: place for place, name in enumerate(self.names)}
        self._blank, self._pack = dict.fromkeys(self.names), struct.Struct(f"{len(self.names)}d").pack_into
        self._coded = [(name, own.codes) for name, own in zip(self.names, self._categories, strict=True) if own]
        self._optional = [
            f.name for f, gaps in zip(features, has_missing, strict=True) if gaps and f.categories is None
        ]
        self._may_be_missing = [gaps or bool(own) for gaps, own in zip(has_missing, self._categories, strict=True)]
        self.may_be_missing = np.array(self._may_be_missing, dtype=bool)
        self.numeric = not self._coded
        self._takes_sequences = self.numeric and bool(self.names or closed)
        self._takes_none = not (closed and self.names and self._features == numbered(len(self.names)))
        self._series_index: Any = None  # of the frame's row read last, with its names
        self._series_names: list[Any] = []

    @property
    def features(self) -> tuple[Feature, ...]:
        if self._features is None:
            pairs = zip(self.names, self._categories, strict=True)
            self._features = tuple(Feature(name, tuple(own.labels) if own else None) for name, own in pairs)
        return self._features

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
        return cls(features, stored["gappy"], stored["levels"], stored["closed"])

    def add_category(self, place: int, label: str) -> int:
        """Give a code to a category that shares its model column with others."""
        own = self._categories[place]
        assert own is not None
        if (code := len(own.labels)) >= LOGGED_CATEGORIES:
            hint = "It looks like an id: give that as unit= or id=, and leave it out of the context."
            limits.check_limit(f"Categories of {self.names[place]!r}", code + 1, LOGGED_CATEGORIES, hint)
        self.added.append((place, code, label))
        self._features = None
        own.labels.append(label)
        own.codes[label] = code
        return code

    def undo(self) -> None:
        """Take back the categories in `added`."""
        for place, code, label in reversed(self.added):
            if own := self._categories[place]:
                self._features = None
                own.codes.pop(label, None)
                del own.labels[code:]
        self.added.clear()

    def pack(self, context: Any, row: Any) -> bool:
        """Write a context that needs no new schema into a row's memoryview, as quickly as its form allows.

        False for any other. The caller checks that each number is within the limit, or NaN where `may_be_missing`.
        """
        kind = type(context)
        if kind is dict:
            values = self._blank | context
            try:
                for name, codes in self._coded:
                    code = codes.get(values[name])
                    values[name] = self._code(self._places[name], values[name]) if code is None else code
                for name in self._optional:
                    if values[name] is None:
                        values[name] = math.nan
                try:
                    self._pack(row, 0, *values.values())
                except struct.error:  # numbers as text, perhaps
                    self._pack(row, 0, *map(float, values.values()))
            except (struct.error, TypeError, ValueError, OverflowError):
                if (cells := self.cells(context)) is None:
                    return False
                self._pack(row, 0, *cells)
            return True
        if self._takes_sequences and (kind is np.ndarray or kind is list or kind is tuple):
            try:
                if kind is np.ndarray:
                    row[:] = context
                else:
                    self._pack(row, 0, *context)
                return True
            except (struct.error, TypeError, ValueError, NotImplementedError):
                pass
        elif context is None:
            return self._takes_none and (not self.names or self.pack({}, row))
        elif (named := self._named(context)) is not None:
            return self.pack(named, row)
        try:
            self._pack(row, 0, *_numbers(context).tolist())
        except (struct.error, TypeError, InputError):
            return False
        return self._takes_sequences

    def _named(self, context: Any) -> dict[Any, Any] | None:
        """Any mapping, a frame's row, or a value for each of our features if some are categories, as a dict."""
        if hasattr(type(context), "iloc") and context.ndim == 1:
            if (index := context.index) is not self._series_index:
                names = index.tolist()
                self._series_index, self._series_names = index, names if set(map(type, names)) == {str} else []
            if self._series_names:
                return dict(zip(self._series_names, context.tolist(), strict=False))
        elif isinstance(context, Mapping):
            return dict(context)
        if self.numeric or isinstance(context, str | bytes) or getattr(context, "ndim", 1) != 1:
            return None
        sized = hasattr(context, "__getitem__") and hasattr(context, "__len__") and len(context) == len(self.names)
        return dict(zip(self.names, context, strict=False)) if sized else None

    def _as_dict(self, context: Any) -> Any:
        """As a dict if it has names, and otherwise as it is."""
        named = {} if context is None and self._takes_none else self._named(context)
        return context if named is None else named

    def cells(self, context: Mapping[Any, Any]) -> list[float] | None:
        """The row of a dict that needs no new schema, or else None."""
        row = [math.nan] * len(self.names)
        try:
            for name, value in context.items():
                if (place := self._places.get(name if type(name) is str else str(name))) is None:
                    if not is_missing(plain(value)):
                        return None
                elif (own := self._categories[place]) is not None:
                    if (code := own.codes.get(value)) is None and (code := self._code(place, value)) is None:
                        return None
                    row[place] = code
                else:
                    row[place] = value if type(value) is float else _number(name, value)
        except (InputError, TypeError):
            return None
        for cell, may_be_missing in zip(row, self._may_be_missing, strict=True):
            if not (-limits.CONTEXT_SIZE <= cell <= limits.CONTEXT_SIZE or (may_be_missing and cell != cell)):
                return None
        return row

    def _code(self, place: int, value: Any) -> float | None:
        """Of a category that is not listed as it is spelt. None if it needs a model column."""
        own = self._categories[place]
        assert own is not None
        code = own.find(label := _category(self.names[place], value))
        return self.add_category(place, label) if label and code is None and len(own.labels) >= own.levels else code

    def read(self, context: Any, decided: int) -> tuple["Schema", Rows]:
        """One context of any kind, as a table of one row."""
        if type(context := self._as_dict(context)) is dict:
            return self.read_many([context], decided)
        if not self.numeric:
            raise InputError(f"The context must be a dict, or a value for each of {listing(self.names)}.")
        numbers = _numbers(() if context is None else context)
        return self._read_numbers(numbers.reshape(1, -1) if numbers.ndim < 2 else numbers, one=True)

    def read_many(self, contexts: Any, decided: int) -> tuple["Schema", Rows]:
        """Contexts in an array, a data frame or a list."""
        if isinstance(contexts, list | tuple):
            if not contexts:
                return self, np.empty((0, len(self.names)))
            if not (isinstance(contexts[0], list | np.ndarray) and self.numeric):
                contexts = [row if type(row) is dict else self._as_dict(row) for row in contexts]
            if set(map(type, contexts)) == {dict}:
                rows = np.empty((len(contexts), len(self.names)))
                if all(map(self.pack, contexts, (row.data for row in rows))) and self._usable(rows).all():
                    return self, rows
                return self.adopt(self._from_dicts(contexts), decided)
        if isinstance(contexts, list | tuple | np.ndarray) and self.numeric:
            return self._read_numbers(_numbers(contexts))
        is_frame = hasattr(type(contexts), "iloc") and contexts.ndim == 2 and contexts.columns.is_unique
        if is_frame and not any(kind.kind in "mM" for kind in contexts.dtypes):  # times are read as a table's are
            return self._read_frame(contexts, decided)
        from banditsim.data.context import as_context

        context = as_context(contexts)
        has_extra = self.closed and set(context.names) > set(self.names)
        return self.adopt(as_context(contexts, self.features) if has_extra else context, decided)

    def _read_frame(self, frame: Any, decided: int) -> tuple["Schema", Rows]:
        """A frame's cells mean what they would in dicts. Declared features leave its other columns out."""
        names = [str(name) for name in frame.columns.tolist()]
        if names == list(map(str, range(len(names)))) and not set(names) & set(self.names):  # no names: by position
            return self.read_many(frame.to_numpy(), decided)
        if self.closed and set(names) > set(self.names):
            kept = [place for place, name in enumerate(names) if name in self._places]
            frame, names = frame.iloc[:, kept], [names[place] for place in kept]
        table = frame.to_numpy()
        if table.dtype.kind not in "biuf":
            return self.adopt(self._from_columns(zip(names, table.T.tolist(), strict=True), len(table)), decided)
        rows = np.array(table, dtype=np.float64, order="C")
        if self.numeric and tuple(names) == self.names and self._usable(rows).all():
            return self, rows
        return self.adopt(Context(tuple(map(Feature, names)), rows), decided)

    def _usable(self, rows: Rows) -> NDArray[np.bool_]:
        usable = np.abs(rows) <= limits.CONTEXT_SIZE
        return usable | (np.isnan(rows) & self.may_be_missing) if any(self._may_be_missing) else usable

    def _read_numbers(self, rows: Rows, *, one: bool = False) -> tuple["Schema", Rows]:
        if rows.ndim != 2 or (one and len(rows) != 1):
            wanted = "A context is one row" if one else "A batch of contexts is a table"
            raise InputError(f"{wanted} of numbers, not an array of shape {rows.shape}.")
        schema = self if self.names or self.closed or not rows.size else Schema.declared(rows.shape[1])
        if len(rows) and rows.shape[1] != len(schema.names):
            raise InputError(f"The context has length {rows.shape[1]}, but this experiment's have {len(self.names)}.")
        if len(rows) and not (usable := schema._usable(rows)).all():
            row, column = np.argwhere(~usable)[0]
            raise InputError(
                f"The context holds {rows[row, column]} at position {column}{'' if one else f' of row {row}'}. "
                "To mark a value as missing, give the context as a dict."
            )
        return schema, rows.reshape(len(rows), len(schema.names))

    def _from_dicts(self, rows: Sequence[Mapping[Any, Any]]) -> Context:
        names = dict.fromkeys(name for row in rows for name in row)
        if len(set(map(str, names))) < len(names):
            raise InputError(f"The context has one name twice, as text and as a number: {listing(map(repr, names))}.")
        limits.check_limit("Names in the context", len(names), limits.ENCODED_FEATURES, "Use fewer features.")
        return self._from_columns(((str(name), [row.get(name) for row in rows]) for name in names), len(rows))

    def _from_columns(self, given: Iterable[tuple[str, list[Any]]], count: int) -> Context:
        features, columns = [], []
        for name, cells in given:
            if (place := self._places.get(name)) is not None:
                own = self._categories[place]
            elif not (present := [cell for cell in cells if not is_missing(plain(cell))]):
                continue
            else:
                spelt = (cell for cell in present if isinstance(cell, str))
                own = None if all(map(_NUMERAL.fullmatch, spelt)) else _Categories((), 0)
            if own is None:
                features.append(Feature(name))
                columns.append([cell if type(cell) is float else _number(name, cell) for cell in cells])
            else:
                labels = [cell if type(cell) is str and cell in own.codes else _category(name, cell) for cell in cells]
                distinct = tuple(label for label in dict.fromkeys(labels) if label is not None)
                codes = {None: math.nan} | {label: code for code, label in enumerate(distinct)}
                features.append(Feature(name, distinct))
                columns.append([codes[label] for label in labels])
        return Context(tuple(features), np.array(columns, dtype=np.float64).reshape(len(columns), count).T)

    def adopt(self, context: Context, decided: int) -> tuple["Schema", Rows]:
        """Typed rows in this schema's columns and codes, with the schema grown to hold them."""
        check_size("The context", context.values, limits.CONTEXT_SIZE, context.names)
        new_features = [given for given in context.features if given.name not in self._places]
        for name in (given.name for given in new_features if not given.name.strip() or _NOT_UNICODE.search(given.name)):
            raise InputError(f"A feature's name must be valid Unicode text and not blank, not {name!a:.80}.")
        if new_features and self.closed:
            name = new_features[0].name
            raise InputError(
                f"The context has a new feature, {name!r}.{near_miss(name, self.names)} The features were fixed, by "
                f"features= or by a first context without names, as: {listing(self.names) or 'none'}."
            )
        places = self._places | {given.name: place for place, given in enumerate(new_features, len(self.names))}
        categories = self._categories + [
            None if given.categories is None else _Categories((), UNDECLARED_LEVELS) for given in new_features
        ]
        rows, new_labels = np.full((len(context), len(places)), np.nan), {}
        for given, column in zip(context.features, context.values.T, strict=True):
            place = places[given.name]
            rows[:, place], new_labels[place] = _recode(categories[place], given, column)
        before = (*self.has_missing, *[decided > 0] * len(new_features))
        now = np.isnan(rows).any(axis=0).tolist()
        has_missing = tuple(own is None and (old or new) for own, old, new in zip(categories, before, now, strict=True))
        schema = self
        if has_missing != self.has_missing or any(
            own and new_labels.get(place) and len(own.labels) < own.levels for place, own in enumerate(categories)
        ):
            features = [
                Feature(
                    name, (*own.labels, *new_labels.get(place, ()))[: max(own.levels, len(own.labels))] if own else None
                )
                for (name, place), own in zip(places.items(), categories, strict=True)
            ]
            levels = {given.name: UNDECLARED_LEVELS for given in new_features} | self.levels
            schema = Schema(features, has_missing, levels, self.closed)
        for place, labels in new_labels.items():
            if own := schema._categories[place]:
                for label in labels:
                    if label not in own.codes:
                        schema.add_category(place, label)
        return schema, rows


def _declare(name: str, kind: Any) -> Feature:
    if kind is None or (isinstance(kind, type) and issubclass(kind, Real | np.bool_)):
        return Feature(name)
    if isinstance(kind, str | type) or not hasattr(kind, "__iter__"):
        raise InputError(f"The feature {name!r} must be declared as float or as a list of categories, not {kind!r}.")
    return Feature(name, tuple(dict.fromkeys(map(str, kind))))


def _label(text: str) -> str:
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.strip())


def _category(name: str, value: Any) -> str | None:
    """A cell as a category's name, or None if it is missing."""
    if isinstance(value, str):
        if not value.isascii() and _NOT_UNICODE.search(value):
            raise InputError(f"The context's {name!r} is not valid Unicode text: {value!a:.80}.")
        return _label(str(value)) or None
    if is_missing(value := plain(value)):
        return None
    if not isinstance(value, _NUMBERS):
        raise InputError(f"The context's {name!r} must be a category, not {value!r:.80}.")
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _number(name: str, value: Any) -> float:
    """A cell as a number, or NaN if it is missing."""
    try:
        if isinstance(value, str) or isinstance(value, _NUMBERS):  # noqa: SIM101 (the second test is slow for text)
            return float(value)
    except OverflowError:
        raise LimitError(f"The context's {name!r} is past the limit of {limits.CONTEXT_SIZE:g}.") from None
    except ValueError:
        pass
    if is_missing(value):
        return math.nan
    hint = " If it is a category, declare it with features=." if isinstance(value, str) else ""
    raise InputError(f"The context's {name!r} must be a number, not {value!r:.80}.{hint}")


def _numbers(context: Any) -> Rows:
    try:
        if getattr(getattr(context, "dtype", None), "kind", "") in ("c", "m", "M"):
            raise TypeError(f"it holds {context.dtype}")
        return np.array(context, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"A context must be a sequence of numbers, or a dict of named values ({error}).") from None


def _recode(own: _Categories | None, given: Feature, column: Rows) -> tuple[Rows, list[str]]:
    """A typed column as our numbers or codes, and the categories that must follow ours for those codes to hold."""
    labels = given.categories
    new: list[str] = []
    if own is None and labels is None:
        return column, new
    if labels is None:  # categories that are spelt as numbers
        values = np.unique(column[~np.isnan(column)])
        labels = tuple(f"{value:.15g}" for value in values)
        column = np.where(np.isnan(column), np.nan, values.searchsorted(column))
    if own is None:
        flags = match_labels((0, 1), labels).tolist()
        meanings = [flag if flag >= 0 else _number(given.name, text) for flag, text in zip(flags, labels, strict=True)]
    else:
        meanings = []
        for label in labels:
            if (code := own.find(label)) is None:
                code = len(own.labels) + len(new)
                new.append(label)
            meanings.append(code)
    return np.append(meanings, np.nan)[np.nan_to_num(column, nan=UNSEEN).astype(np.int64)], new
