"""Columns in memory: the `Source` that every reader gives, frames as one, and conversion to and from Arrow."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from banditsim.data.candidates import Candidates
from banditsim.data.features import Context
from banditsim.data.names import is_missing, plain
from banditsim.errors import InputError, listing

PREVIEW_ROWS = 50_000  # rows that are enough to refuse a column of ids without reading all of it


@dataclass(frozen=True)
class Source:
    names: Sequence[str]
    fetch: Callable[[Sequence[int]], list[pa.ChunkedArray]]  # columns by position; large files are read only here
    rows: int | None = None  # None where only reading tells
    first_rows: "Callable[[Sequence[int]], Source] | None" = None  # some columns of the start of a large file
    head: Sequence[Sequence[str]] = ()  # the first cells of each column of a text file, which show its decimal mark
    comma_locale: bool = False  # semicolons hint that 1.234 may mean 1234
    typed: bool = True  # False where the format cannot tell the number 1 from the text "1"
    metadata: Sequence[bytes | None] = ()  # what banditsim noted in each Parquet file, if it wrote it
    context: Sequence[str] | None = None  # columns that the format marks as context
    actions: Sequence[Any] | None = None  # the actions on offer, where the format lists them
    action_features: Context | None = None  # likewise
    candidates: Candidates | None = None  # each row's items, as positions in `actions`, where the format describes them
    id: str | None = None  # the column that the format marks as the ids of the decisions
    weight: str | None = None  # the column that the format marks as row weights
    target: str | None = None  # the column that the format marks as the class
    notes: tuple[str, ...] = ()


def _columns(table: pa.Table, places: Sequence[int]) -> list[pa.ChunkedArray]:
    return [table.column(place) for place in places]


def in_memory(table: pa.Table, **details: Any) -> Source:
    return Source(table.column_names, partial(_columns, table), table.num_rows, **details)


def from_values(values: Sequence[Any]) -> pa.Array:
    """Python values as one column: typed if they all have one type, else as text. None and NaN are missing."""
    values = [value.total_seconds() if isinstance(value, timedelta) else value for value in map(plain, values)]
    values = [None if isinstance(value, float) and value != value else value for value in values]
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {bool} or (kinds and kinds <= {int, float}):
        with suppress(OverflowError):  # a whole number past 64 bits is an id
            if float in kinds:
                return pa.array([None if value is None else float(value) for value in values])
            return pa.array(values)
    return pa.array([None if value is None else str(value).encode(errors="replace") for value in values], pa.string())


def to_numpy(cells: pa.Array | pa.ChunkedArray, dtype: DTypeLike, missing: float = 0) -> NDArray[Any]:
    """A writable array of numbers or booleans, with `missing` in place of nulls."""
    cells = cells.cast(pa.from_numpy_dtype(np.dtype(dtype)), safe=False)
    if cells.null_count:
        cells = cells.fill_null(np.array(missing, dtype).item())
    return np.require(cells.to_numpy(zero_copy_only=False), dtype, ["C", "W"])


def category_cells(categories: Sequence[str], codes: NDArray[np.float64]) -> pa.Array:
    """A categorical column of a `Context`."""
    indices = pa.array(np.nan_to_num(codes).astype(np.int32), mask=~(codes >= 0))
    return pa.DictionaryArray.from_arrays(indices, pa.array(categories, pa.string()), safe=False)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    return any(check(kind) for check in checks)


def distinct(cells: pa.ChunkedArray) -> tuple[NDArray[np.int32], pa.Array]:
    """Each cell's position (-1 for null) among the distinct values, and those values."""
    if pa.types.is_null(cells.type) or len(cells) == 0:
        return np.full(len(cells), -1, np.int32), pa.array([], pa.string())
    coded = cells.unify_dictionaries() if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    indices = pa.chunked_array([chunk.indices for chunk in coded.chunks])
    return to_numpy(indices, np.int32, -1), coded.chunks[-1].dictionary


def join_parts(parts: list[pa.Array | pa.ChunkedArray]) -> pa.ChunkedArray:
    """One column from parts whose types may differ."""
    kinds = {part.type for part in parts} - {pa.null()} or {pa.null()}
    if len(kinds) > 1 and all(map(is_number, kinds)):
        kinds = {pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.float64()}
    kind = kinds.pop() if len(kinds) == 1 else pa.string()
    cast = [part.cast(kind, safe=False) for part in parts]
    return pa.chunked_array([chunk for part in cast for chunk in getattr(part, "chunks", [part])], kind)


def _is_pandas(data: Any, kind: str) -> bool:
    return "pandas" in sys.modules and isinstance(data, getattr(sys.modules["pandas"], kind))


def _without_views(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """polars hands over string views, which few of Arrow's functions accept."""
    if pa.types.is_dictionary(cells.type) and pa.types.is_string_view(cells.type.value_type):
        return cells.cast(pa.dictionary(pa.int32(), pa.string()))
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def _has_ranges(series: Any) -> bool:
    """Intervals, as from pandas.cut, and periods are known to users by their text."""
    values = series.cat.categories if hasattr(series, "cat") else series
    return str(values.dtype).startswith(("interval", "period"))


def as_cells(values: Any) -> pa.ChunkedArray:
    """One column of any kind."""
    if _is_pandas(values, "Series"):
        if _has_ranges(values):
            values = values.astype(str).where(values.notna())
        try:
            cells = pa.array(values, from_pandas=True)
            return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
        except (pa.ArrowException, OverflowError, TypeError):
            values = list(values)  # mixed types
    if isinstance(values, pa.Array):
        values = pa.chunked_array([values])
    if hasattr(values, "__arrow_c_stream__"):
        return _without_views(pa.chunked_array(values))
    if isinstance(values, np.ndarray) and values.dtype.kind == "m":
        values = values / np.timedelta64(1, "s")
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return pa.chunked_array([pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))])
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = np.where(np.isnat(values), "", values.astype(str))
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):  # mixed types
        cells = pa.array(values, from_pandas=True)
        if cells.type in (pa.string(), pa.int64(), pa.float64(), pa.bool_()):
            return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
    items = [None if is_missing(item) else item for item in map(plain, values)]
    if any(isinstance(item, list | tuple | dict | np.ndarray) for item in items):
        raise InputError("A column holds lists or dicts. Give each value a column of its own.")
    return pa.chunked_array([from_values(items)])


def _from_columns(names: Sequence[Any], columns: Sequence[Any]) -> Source:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        sizes = listing(f"{name} has {length:,}" for name, length in zip(names, lengths, strict=True))
        raise InputError(f"The columns differ in length: {sizes}.")
    rows = lengths[0] if lengths else 0
    return Source([str(name) for name in names], lambda places: [as_cells(columns[at]) for at in places], rows)


def frame_source(data: Any) -> Source:
    """Columns are converted when they are used, so an odd one elsewhere in the frame does no harm."""
    if _is_pandas(data, "DataFrame"):
        frame = data.copy(deep=False)
        return Source(list(map(str, frame)), lambda places: [as_cells(frame.iloc[:, at]) for at in places], len(frame))
    if isinstance(data, Mapping):
        one_row = all(np.isscalar(value) or not hasattr(value, "__len__") for value in data.values())
        columns = [[value] if one_row else value for value in data.values()]
        if any(np.isscalar(column) or not hasattr(column, "__len__") for column in columns):
            raise InputError("A dict of columns must hold a sequence under every name.")
        return _from_columns(list(data), columns)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        names = list(dict.fromkeys(name for row in data for name in row))
        if not names:
            return Source([], lambda _: [], len(data))
        return _from_columns(names, [[row.get(name) for row in data] for name in names])
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _from_columns(data.dtype.names, [data[name] for name in data.dtype.names])
    if hasattr(data, "__arrow_c_stream__") and (hasattr(data, "columns") or hasattr(data, "schema")):
        table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
        return in_memory(pa.Table.from_arrays(list(map(_without_views, table.columns)), names=table.column_names))
    raise InputError(
        f"Cannot read a {type(data).__name__} as a table. Give a path, a data frame, a dict of columns or a list of "
        "dicts."
    )
