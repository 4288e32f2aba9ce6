"""Contexts as callers give them, turned into the rows of an experiment whose features may still be growing.

There is one encoder for a single context and one for columns. Both read each cell by the rules of `names.py`, and
neither changes anything: a context that does not fit gets a new schema from `covering`.
"""

import math
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.codebook import CodeBook, NewLabels
from banditsim.data.features import Context, Feature, Floats, numbered
from banditsim.data.names import as_category, as_number, clean_name, clean_names, is_measurement, is_missing, label_key
from banditsim.errors import InputError, LimitError, check_count, listing, near_miss

Columns = dict[Any, Any] | Floats  # by name, or a table with no names

_PLAIN_NUMBERS = frozenset({float, int, bool, np.float64})
_FLOATS = frozenset({float})
_ALSO_NAMES = ("na", "none", "nil")  # missing in a numeric feature, but as likely a category in a new one
_UNKNOWN = ("unknown", "undefined")  # beside the words of `names.NO_NUMBER`
_KEYS_HINT = "Keys must name features, and not hold ids or values."


def _category_key(label: str) -> Hashable:
    return label.lower() if label in ("True", "False") else label_key(label)


def _says_nothing(value: Any) -> bool:
    """Whether a value is missing, or is a word such as "unknown" that a number and a category could both have."""
    if isinstance(value, str) and value.strip().lower() in _ALSO_NAMES:
        return False
    number = as_number(value)
    return math.isnan(number) if number is not None else isinstance(value, str) and value.strip().lower() in _UNKNOWN


class Schema:
    """The features of an experiment's contexts, or of its candidates.

    `modelled` lists the features with the categories that have a model column: at most `levels` of each. The code
    books list every category, and a grown schema shares them with the one before.
    """

    def __init__(
        self,
        modelled: Sequence[Feature] = (),
        has_missing: Sequence[bool] = (),
        levels: Mapping[str, int] | None = None,
        *,
        closed: bool = False,
        subject: str = "context",
        books: Mapping[str, CodeBook] | None = None,
    ) -> None:
        self.modelled = tuple(modelled)
        self.has_missing = tuple(has_missing)
        self.levels = dict(levels or {})
        self.closed = closed
        self.subject = subject
        self.names = tuple(feature.name for feature in modelled)
        self.books = {
            feature.name: (books or {}).get(feature.name)
            or CodeBook(f"{subject}:{feature.name}", _category_key, feature.categories)
            for feature in modelled
            if feature.categories is not None
        } | dict(books or {})
        self.may_be_missing = [gaps or name in self.books for name, gaps in zip(self.names, has_missing, strict=True)]
        self._places = {name: place for place, name in enumerate(self.names)}
        self._numbers = {name: place for name, place in self._places.items() if name not in self.books}
        self._shape = (len(self.names),) if not self.books and (self.names or closed) else None

    @classmethod
    def of(cls, features: Sequence[Feature], has_missing: Any, levels: Any = None, **options: Any) -> "Schema":
        """For rows that are typed already. `levels` caps, by name, the categories that get a model column."""
        whole = cls(features, has_missing, **options)
        levels = {name: len(book) for name, book in whole.books.items()} | dict(levels or {})
        modelled = [Feature(f.name, f.categories and f.categories[: levels[f.name]]) for f in features]
        return cls(modelled, has_missing, levels, books=whole.books, **options)

    @classmethod
    def declared(cls, features: Any) -> "Schema":
        """From a count, a list of names, or a dict from names to `float` or to a list of categories."""
        if features is None:
            return cls()
        if isinstance(features, Integral):
            limits.check_limit("Features", int(features), limits.ENCODED_FEATURES, "Use fewer features.")
            found = numbered(check_count("features", features, at_least=0))
        elif isinstance(features, Mapping):
            found = tuple(map(_declare, clean_names(features, "A feature's name"), features.values()))
        elif hasattr(features, "__len__") and not isinstance(features, str):
            found = tuple(map(Feature, clean_names(features, "A feature's name")))
        else:
            raise InputError("features must be a count, a list of different names, or a dict of names and kinds.")
        return cls.of(found, (False,) * len(found), closed=True)

    @property
    def features(self) -> tuple[Feature, ...]:
        """With every category."""
        return tuple(
            Feature(name, tuple(self.books[name].labels) if name in self.books else None) for name in self.names
        )

    def to_json(self) -> dict[str, Any]:
        """All but the code books."""
        modelled = [[feature.name, feature.categories] for feature in self.modelled]
        return {"modelled": modelled, "has_missing": self.has_missing, "levels": self.levels, "closed": self.closed}

    def from_json(self, stored: dict[str, Any]) -> "Schema":
        """A schema that goes on from this one."""
        modelled = [Feature(name, None if kinds is None else tuple(kinds)) for name, kinds in stored["modelled"]]
        options = self._options() | {"closed": stored["closed"]}
        return Schema(modelled, stored["has_missing"], stored["levels"], **options)

    def write(self, context: Any, row: Any, new: NewLabels) -> bool:
        """Write one context into a memoryview of NaN. False if it has a name or a category that needs a column.

        The caller checks that each number is within the limit, or NaN where it `may_be_missing`.
        """
        if type(context) is np.ndarray and context.shape == self._shape and context.dtype.char == "d":
            row[:] = context.data
            return True
        if type(context) is list and (len(context),) == self._shape and _FLOATS.issuperset(map(type, context)):
            row[:] = array("d", context)
            return True
        if type(context) is not dict:
            context = self._named(context)
            if context is None:
                return False
        numbers = self._numbers
        for name, value in context.items():
            if type(value) in _PLAIN_NUMBERS and name in numbers:
                try:
                    row[numbers[name]] = value
                except ValueError:  # a whole number that no float can hold
                    row[numbers[name]] = math.inf
            elif type(value) is str and name in self.books and value in self.books[name].codes:
                row[self._places[name]] = self.books[name].codes[value]
            elif value is not None and not self._write_cell(name, value, row, new, context):
                return False
        return True

    def _write_cell(self, name: Any, value: Any, row: Any, new: NewLabels, context: Mapping[Any, Any]) -> bool:
        place = self._places.get(name)
        if place is None:
            given = name
            name = clean_name(name, "A feature's name")
            if given != name and name in context:
                clean_names(context, "A feature's name")
            place = self._places.get(name)
            if place is None:
                return _says_nothing(value)
        cell = self._cell(place, value, new)
        if cell is not None:
            row[place] = cell
        return cell is not None

    def _cell(self, place: int, value: Any, new: NewLabels) -> float | None:
        """A value as a number or a code. None for a category that needs a model column."""
        name = self.names[place]
        book = self.books.get(name)
        if book is None:
            return self._number(name, value)
        if type(value) is str and value in book.codes:
            return book.codes[value]
        code = self._code(name, value, book, new)
        return None if len(self.modelled[place].categories or ()) <= code < self.levels[name] else code

    def _number(self, name: str, value: Any) -> float:
        number = as_number(value)
        if number is None and not _says_nothing(value):
            hint = " If it is a category, declare it with features=." if isinstance(value, str) else ""
            raise InputError(f"The {self.subject}'s {name!r} must be a number, not {value!r:.80}.{hint}")
        return math.nan if number is None else number

    def _code(self, name: str, value: Any, book: CodeBook, new: NewLabels) -> float:
        label = as_category(value, f"The {self.subject}'s {name!r}")
        if label is None:
            return math.nan
        code = book.code(label, new)
        if code >= len(book):
            self._check_new_category(name, value, label, book, code)
        return code

    def _check_new_category(self, name: str, value: Any, label: str, book: CodeBook, code: int) -> None:
        what = f"The {self.subject}'s {name!r}"
        if len(label) > limits.CATEGORY_CHARACTERS or label.count(" ") >= limits.CATEGORY_WORDS:
            raise LimitError(
                f"{what} is free text, which cannot be a feature: {label!r:.60}. A category has at most "
                f"{limits.CATEGORY_WORDS} words and {limits.CATEGORY_CHARACTERS} characters. Leave it out, give a "
                "short label for its kind, or list its categories in features=."
            )
        if code >= limits.LIVE_CATEGORIES:
            hint = "It looks like an id: give that as unit= or id=, and leave it out of the context."
            limits.check_limit(f"Categories of {name!r}", code + 1, limits.LIVE_CATEGORIES, hint)
        is_number = isinstance(value, Real) and not isinstance(value, bool | np.bool_)
        if (
            is_number
            and not self.closed
            and book.labels
            and not any(as_number(each) is not None for each in book.labels)
        ):
            raise InputError(
                f"{what} is the number {label}, but it first came as the word {book.labels[0]!r}, which made it a "
                "category. If it is one, give this value as text. If it is a number, declare it with features=."
            )

    def _named(self, context: Any) -> Mapping[Any, Any] | None:
        """Any mapping, a frame's row, or a value for each feature, as a mapping. None for the first row of numbers."""
        if context is None:
            if not self.closed or self.modelled != numbered(len(self.names)):
                return {}
            context = ()
        if isinstance(context, Mapping):
            return context
        if hasattr(context, "iloc") and context.ndim == 1 and all(isinstance(name, str) for name in context.index):
            return dict(zip(context.index, context.tolist(), strict=True))
        values = self._values(context)
        if not self.names and not self.closed:
            return None if len(values) else {}
        if len(values) != len(self.names):
            raise InputError(
                f"The {self.subject} has length {len(values)}, but this experiment's have {len(self.names)}."
            )
        if not self.books and not _PLAIN_NUMBERS.issuperset(map(type, values)) and None in map(as_number, values):
            raise InputError(
                f"A {self.subject} must be a sequence of numbers, or a dict of named values, not {context!r:.80}."
            )
        return dict(zip(self.names, values, strict=True))

    def _values(self, context: Any) -> list[Any]:
        if isinstance(context, Real):
            return [context]
        if isinstance(context, str | bytes | set) or not hasattr(context, "__len__"):
            raise InputError(
                f"A {self.subject} must be a dict of named values, or a sequence of numbers, not {context!r:.80}."
            )
        if getattr(getattr(context, "dtype", None), "kind", "") in ("c", "m", "M"):
            raise InputError(f"A {self.subject} must be a sequence of numbers, and this one holds {context.dtype}.")
        if getattr(context, "ndim", 1) == 2 and len(context) == 1:
            context = np.asarray(context)[0]
        if getattr(context, "ndim", 1) != 1:
            raise InputError(f"A {self.subject} is one row of numbers, not an array of shape {context.shape}.")
        return context.tolist() if hasattr(context, "tolist") else list(context)

    def write_columns(self, columns: Columns, table: Floats, new: NewLabels) -> bool:
        """`write` for many rows at once. Declared features leave a table's other columns out."""
        if isinstance(columns, np.ndarray):
            if not self.names and not self.closed:
                return not columns.size
            if columns.shape[1] != len(self.names):
                raise InputError(
                    f"The contexts have length {columns.shape[1]}, but this experiment's have {len(self.names)}."
                )
            if not self.books:
                table[:] = columns
                return True
            columns = dict(zip(self.names, columns.T, strict=True))
        table[:] = np.nan
        for name, column in self._own_columns(columns).items():
            place = self._places.get(name)
            if place is None:
                if not all(map(_says_nothing, column)):
                    return False
            elif name in self._numbers and getattr(column, "dtype", np.dtype(object)).kind in "biuf":
                table[:, place] = column
            else:
                cells = [self._cell(place, value, new) for value in column]
                if None in cells:
                    return False
                table[:, place] = cells
        return True

    def write_all(self, contexts: Sequence[Any] | Columns, table: Floats, new: NewLabels) -> bool:
        if isinstance(contexts, dict | np.ndarray):
            return self.write_columns(contexts, table, new)
        table[:] = np.nan
        return all(self.write(context, row.data, new) for context, row in zip(contexts, table, strict=True))

    def _own_columns(self, columns: dict[Any, Any]) -> dict[str, Any]:
        named = dict(zip(clean_names(columns, "A feature's name"), columns.values(), strict=True))
        return {name: named[name] for name in self.names} if self.closed and set(named) > set(self.names) else named

    def covering(self, contexts: Sequence[Any] | Columns, count: int, *, has_rows: bool) -> "Schema":
        """A schema that these contexts fit, or an error that says why there is none.

        `has_rows` says that there were earlier contexts, in which a new feature was missing.
        """
        schema = self._with_names(contexts, has_rows)
        unlimited = Schema(schema.modelled, schema.has_missing, dict.fromkeys(schema.levels, 0), **schema._options())
        table = np.empty((count, len(schema.names)))
        new = NewLabels()
        unlimited.write_all(contexts, table, new)
        schema._check_sizes(table)
        schema._check_gaps(table, contexts)
        modelled = []
        has_missing = []
        for name, before, column in zip(schema.names, schema.has_missing, table.T, strict=True):
            book = schema.books.get(name)
            if book is None:
                modelled.append(Feature(name))
                has_missing.append(before or bool(np.isnan(column).any()))
            else:
                most = schema.levels[name]
                new_labels = [label for _, label in new.get(book, {}).values()]
                modelled.append(Feature(name, (*book.labels[:most], *new_labels)[:most]))
                has_missing.append(False)
        return Schema(modelled, has_missing, schema.levels, **schema._options())

    def _options(self) -> dict[str, Any]:
        return {"closed": self.closed, "subject": self.subject, "books": self.books}

    def _check_sizes(self, table: Floats) -> None:
        for row, place in np.argwhere(np.abs(table) > limits.CONTEXT_SIZE)[:1]:
            where = f" of row {row}" if len(table) > 1 else ""
            raise LimitError(
                f"The {self.subject} holds {table[row, place]:g} at position {place}{where}, for "
                f"{self.names[place]!r}, past the limit of {limits.CONTEXT_SIZE:g}. If that stands for a missing "
                "value, give None; otherwise use larger units."
            )

    def _check_gaps(self, table: Floats, contexts: Sequence[Any] | Columns) -> None:
        """In a plain row of numbers, NaN is more often a failed calculation than a missing value."""
        if self.books or isinstance(contexts, dict):
            return
        for row, place in np.argwhere(np.isnan(table) & ~np.array(self.has_missing, bool)):
            if isinstance(contexts[row], np.ndarray | list | tuple):
                where = f" of row {row}" if len(table) > 1 else ""
                raise InputError(
                    f"The {self.subject} holds nan at position {place}{where}. To mark a value as missing, give the "
                    f"{self.subject} as a dict."
                )

    def _by_position(self, length: int, has_rows: bool) -> "Schema":
        """A sequence fixes the features for good, so after empty contexts it would shut out the callers of those."""
        if has_rows:
            raise InputError(
                f"The {self.subject} has length {length}, but this experiment's have been empty. To add features, "
                "give them by name in a dict."
            )
        return Schema.declared(length)

    def _with_names(self, contexts: Sequence[Any] | Columns, has_rows: bool) -> "Schema":
        """A feature's first values set its kind. Text is a category, unless it spells a number."""
        if isinstance(contexts, np.ndarray):
            if self.names or self.closed or not contexts.size:
                return self
            return self._by_position(contexts.shape[1], has_rows)
        given: dict[str, list[Any]] = {}
        if isinstance(contexts, dict):
            given = {
                name: list(column) for name, column in self._own_columns(contexts).items() if name not in self._places
            }
        else:
            for context in contexts:
                named = self._named(context)
                if named is None:
                    return self._by_position(len(self._values(context)), has_rows)
                for name, value in zip(clean_names(named, "A feature's name"), named.values(), strict=True):
                    if name not in self._places:
                        given.setdefault(name, []).append(value)
                self._check_name_count(len(given))  # far too many are refused early, even if some have no value
        given = {name: [value for value in values if not _says_nothing(value)] for name, values in given.items()}
        added = [
            Feature(name, None if all(map(_is_number, values)) else ()) for name, values in given.items() if values
        ]
        self._check_new_names([feature.name for feature in added], has_rows)
        levels = {feature.name: limits.MODELLED_CATEGORIES for feature in added if feature.categories is not None}
        has_missing = (*self.has_missing, *[has_rows] * len(added))
        return Schema((*self.modelled, *added), has_missing, self.levels | levels, **self._options())

    def _check_name_count(self, count: int) -> None:
        limits.check_limit(f"Names in the {self.subject}", count, limits.ENCODED_FEATURES, _KEYS_HINT)

    def _check_new_names(self, names: Sequence[str], has_rows: bool) -> None:
        self._check_name_count(len(names))
        if not names:
            return
        if self.closed:
            raise InputError(
                f"The {self.subject} has a new feature, {names[0]!r}.{near_miss(names[0], self.names)} The features "
                f"were fixed, by features= or by a first context without names, as: {listing(self.names) or 'none'}."
            )
        if has_rows:
            hint = f"Each makes every later step slower. {_KEYS_HINT} If they are meant, list all in features=."
            most = max(limits.NEW_FEATURES, len(self.names))
            limits.check_limit(f"New features in one call ({listing(names, 3)})", len(names), most, hint)


def _is_number(value: Any) -> bool:
    return not isinstance(value, str) or is_measurement(value)


def _declare(name: str, kind: Any) -> Feature:
    if kind is None or (isinstance(kind, type) and issubclass(kind, Real | np.bool_)):
        return Feature(name)
    if isinstance(kind, str | type) or not isinstance(kind, Iterable):
        raise InputError(f"The feature {name!r} must be declared as float or as a list of categories, not {kind!r}.")
    labels = (as_category(value, f"A category of {name!r}") for value in kind if not is_missing(value))
    return Feature(name, tuple(dict.fromkeys(label for label in labels if label)))


def as_columns(contexts: Any) -> tuple[Sequence[Any] | Columns, int]:
    """A batch of contexts as a list of single ones or as columns, and how many it holds."""
    if isinstance(contexts, Integral):
        count = check_count("The number of decisions", contexts, at_least=0)
        return [None] * count, count
    if hasattr(contexts, "__next__"):
        contexts = list(contexts)
    if isinstance(contexts, list | tuple):
        return contexts, len(contexts)
    if isinstance(contexts, np.ndarray) and contexts.dtype.names is None:
        if contexts.ndim != 2:
            raise InputError(f"A batch of contexts is a table of numbers, not an array of shape {contexts.shape}.")
        return (contexts if contexts.dtype.kind in "biuf" else list(contexts)), len(contexts)
    is_frame = hasattr(contexts, "iloc") and contexts.ndim == 2 and contexts.columns.is_unique
    if is_frame and not any(kind.kind in "mM" for kind in contexts.dtypes):  # times are read as a table's are
        if list(contexts.columns) == list(range(contexts.shape[1])):
            return as_columns(contexts.to_numpy())
        table = contexts.to_numpy()
        return dict(zip(contexts.columns, table.T, strict=True)), len(table)
    from banditsim.data.context import as_context

    typed: Context = as_context(contexts)
    columns = {}
    for feature, column in zip(typed.features, typed.values.T, strict=True):
        labels = np.array([*(feature.categories or ()), None], object)
        columns[feature.name] = (
            column if feature.categories is None else labels[np.nan_to_num(column, nan=-1).astype(int)]
        )
    return columns, len(typed)
