"""The one way in for tables. Cells stay as the file had them until a column is asked for as something."""

import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from banditsim.data.checks import Location
from banditsim.data.features import Context, Feature, Floats
from banditsim.data.labels import Codes
from banditsim.data.names import column_key
from banditsim.data.tables import parsing
from banditsim.data.tables.arrow import Source, frame_source, in_memory, to_numpy
from banditsim.data.tables.column import Column
from banditsim.data.tables.formats import open_source
from banditsim.errors import InputError, LimitError, listing, near_miss

_COLUMNS_AT_ONCE = 16  # filling a row-major matrix one column at a time would miss the cache on every cell


def _places(names: Sequence[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        places.setdefault(name, []).append(at)
    return places


class Table:
    """Named columns from a file or a frame."""

    def __init__(self, name: str, source: Source, *, decimal: str | None = None, rows_before: int = 0) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"--decimal (decimal=) must be . or , and not {decimal!r}.")
        self.name = name
        self.source = source
        self.decimal = decimal
        self.names = [column.strip() or f"column{at + 1}" for at, column in enumerate(source.names)]
        self._exact = _places(self.names)
        self._folded = _places(list(map(column_key, self.names)))
        self._rows_before = rows_before
        self._source_rows = source.rows
        self._taken: NDArray[np.int64] | None = None
        self._held: dict[int, pa.ChunkedArray] = {}

    def __len__(self) -> int:
        if self._taken is not None:
            return len(self._taken)
        if self._source_rows is None:
            self._fetch([0])
        return self._source_rows or 0

    def __repr__(self) -> str:
        return f"Table({self.name}: {listing(self.names)})"

    @property
    def data_names(self) -> list[str]:
        """The names, without that of a nameless first column: the row numbers that pandas and R write."""
        numbered = len(self.names) > 1 and self.source.names[0].strip() in ("", "Unnamed: 0")
        return self.names[1:] if numbered else self.names

    def has(self, name: str) -> bool:
        return bool(self._candidates(name))

    def find(self, name: str) -> str:
        """The column's own name, whatever the case and padding of `name`."""
        return self.names[self._position(name)]

    def holding(self, names: Sequence[str]) -> "Table":
        """The same table with these columns in memory, fetched in one pass over the file."""
        places = list(dict.fromkeys(map(self._position, names)))
        columns = self._fetch(places)
        table = self._copy()
        table._held = self._held | dict(zip(places, columns, strict=True))
        return table

    def released(self) -> "Table":
        """The same table without the columns that `holding` put in memory."""
        table = self._copy()
        table._held = {}
        return table

    def preview(self, names: Sequence[str]) -> "Table":
        """These columns in memory: of a large file, only the first rows."""
        if self.source.first_rows is None or not names:
            return self.holding(names)
        start = self.source.first_rows([self._position(name) for name in names])
        return Table(f"the start of {self.name}", replace(start, names=names), decimal=self.decimal)

    def screen_context(self, names: Sequence[str]) -> None:
        """Refuse ids and free text from the first rows of a large file, before they fill the memory."""
        if self.source.first_rows is None or not names:
            return
        table = self.preview(names)
        for name in names:
            try:
                table.column(name).feature()
            except LimitError:
                raise
            except InputError:
                continue  # the whole column may settle it

    def location(self, name: str) -> Location:
        return self.row_location(f"column {self.find(name)!r}")

    def row_location(self, what: str) -> Location:
        """Points at rows by their places in the file, however they were taken or sorted since."""
        origin = self._rows_before if self._taken is None else self._taken + self._rows_before
        return Location(f"{what} of {self.name}", origin)

    def column(self, name: str) -> Column:
        (cells,) = self._fetch([self._position(name)])
        if pa.types.is_duration(cells.type):
            seconds = to_numpy(cells, np.int64) / parsing.per_second(cells.type)
            cells = pa.chunked_array([pa.array(seconds, mask=to_numpy(cells.is_null(), bool))])
        return Column(self.find(name), cells, self.location(name), self.source.typed, self.decimal, self._likely_mark)

    def numbers(self, name: str) -> Floats:
        """Missing cells are NaN."""
        return self.column(name).numbers()

    def labels(self, name: str) -> tuple[Codes, tuple[Any, ...]]:
        """Codes (-1 for an empty cell) and the labels as they were typed."""
        return self.column(name).labels()

    def context(self, names: Sequence[str], categorical: Collection[str] = ()) -> Context:
        """Each column is typed by its cells, unless it is named as `categorical`."""

        def typed(at: int, column: Column) -> tuple[Feature, Floats]:
            feature, values = column.feature(categorical=names[at] in categorical)
            spelling = self.source.names[self._position(names[at])]
            return replace(feature, column=spelling if spelling.strip() not in ("", spelling) else None), values

        return self._context(names, typed)

    def conformed(self, features: Sequence[Feature]) -> Context:
        """The columns that `features` name, typed as they say."""
        names = [feature.name for feature in features]
        return self._context(names, lambda at, column: (features[at], column.conformed(features[at])))

    def matrix(self, names: Sequence[str]) -> Floats:
        """Columns of numbers, side by side."""
        return self.conformed([Feature(name) for name in names]).values

    def time_order(self, name: str) -> NDArray[np.int64]:
        """Rows from earliest to latest; ties keep the file's order."""
        times, _ = self.column(name).times()
        return np.argsort(times, kind="stable")

    def seconds(self, name: str) -> Floats:
        """Times as seconds since 1970. Plain numbers stay as they are."""
        keys, per_second = self.column(name).times()
        return keys / per_second

    def take(self, rows: Any) -> "Table":
        picked = np.arange(len(self))[rows]
        table = self._copy()
        table._taken = picked if self._taken is None else self._taken[picked]
        table._held = {place: cells.take(picked) for place, cells in self._held.items()}
        return table

    def followed_by(self, others: Sequence["Table | None"]) -> "Table | None":
        """These rows and then the others'. None unless all were taken from one table."""
        parts = [part for part in (self, *others) if part is not None and part.source is self.source]
        if len(parts) <= len(others):
            return None
        table = self._copy()
        table._taken = np.concatenate([part.source_rows for part in parts])
        table._held = {}
        return table

    @property
    def source_rows(self) -> NDArray[np.int64]:
        """Where each row stands in the source."""
        return np.arange(len(self)) if self._taken is None else self._taken

    def to_arrow(self) -> pa.Table:
        """Cells as they were in the file."""
        return pa.Table.from_arrays(self._fetch(range(len(self.names))), names=self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot go to another process, but its cells can."""
        cells = in_memory(self.to_arrow())
        source = replace(self.source, fetch=cells.fetch, first_rows=None, rows=cells.rows, candidates=None)
        return functools.partial(Table, decimal=self.decimal), (self.name, source)

    def _copy(self) -> "Table":
        table = object.__new__(Table)
        vars(table).update(vars(self))
        return table

    def _candidates(self, name: str) -> list[int]:
        wanted = str(name).strip()
        return self._exact.get(wanted) or self._folded.get(column_key(wanted), [])

    def _position(self, name: str) -> int:
        places = self._candidates(name)
        if not places:
            raise InputError(
                f"There is no column {name!r} in {self.name}.{near_miss(name, self.names)} "
                f"Its columns are: {listing(self.names, 60)}."
            )
        if len(places) > 1:
            numbers = listing(at + 1 for at in places)
            raise InputError(f"Columns {numbers} of {self.name} are all called {name!r}. Rename all but one.")
        return places[0]

    def _fetch(self, places: Sequence[int]) -> list[pa.ChunkedArray]:
        columns = {place: self._held[place] for place in places if place in self._held}
        absent = [place for place in places if place not in columns]
        for place, cells in zip(absent, self.source.fetch(absent) if absent else [], strict=True):
            if self._source_rows is None:
                self._source_rows = len(cells)
            if len(cells) < self._source_rows:
                raise InputError(f"{self.name} changed while it was being read. Work on a copy.")
            cells = cells[: self._source_rows]  # a log may have grown since the first pass
            columns[place] = cells if self._taken is None else cells.take(self._taken)
        return [columns[place] for place in places]

    def _context(self, names: Sequence[str], typed: Callable[[int, Column], tuple[Feature, Floats]]) -> Context:
        table = self.holding(names)
        features: list[Feature] = []
        values = np.empty((len(table), len(names)))
        for start in range(0, len(names), _COLUMNS_AT_ONCE):
            block = np.empty((min(_COLUMNS_AT_ONCE, len(names) - start), len(table)))
            for at, name in enumerate(names[start : start + len(block)]):
                feature, block[at] = typed(start + at, table.column(name))
                features.append(feature)
            values[:, start : start + len(block)] = block.T
        return Context(tuple(features), values)

    @functools.cached_property
    def _marks_shown(self) -> set[str]:
        return {mark for cells in self.source.head for mark in parsing.marks_shown(pa.array(cells, pa.string()))}

    def _likely_mark(self, seen: str, uneven: bool) -> str | None:
        """The decimal mark of a column like 1.234 or 1,234, if the rest of the file leaves no real doubt."""
        if seen == ",":
            return next(iter(self._marks_shown)) if len(self._marks_shown) == 1 else None
        doubt = "," in self._marks_shown or ((uneven or self.source.comma_locale) and not self._marks_shown)
        return None if doubt else "."


def read_table(source: str | os.PathLike[str], *, decimal: str | None = None) -> Table:
    """Read CSV and its kin, a spreadsheet, JSON Lines, ARFF, or a Parquet file or folder."""
    if not str(source).strip() or re.match(r"\w+://", str(source)):
        raise InputError(f"{str(source)!r} is not the path of a file. Nothing is downloaded: save the file first.")
    return Table(str(source), open_source(Path(source)), decimal=decimal)


def as_table(data: Any, *, decimal: str | None = None) -> Table:
    """A table from a path, a pandas, polars or Arrow frame, a dict of columns or a list of dicts."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(data, decimal=decimal)
    return Table("the data", frame_source(data), decimal=decimal)
