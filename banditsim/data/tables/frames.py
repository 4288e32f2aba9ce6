"""Tables that are already in memory: pandas, polars and Arrow frames, dicts of columns, lists of dicts."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from banditsim.data.labels import is_missing, plain
from banditsim.data.tables.arrow import from_numpy, from_values
from banditsim.data.tables.source import Source, in_memory
from banditsim.errors import InputError, listing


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
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return pa.chunked_array([from_numpy(values)])
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = values.astype(str)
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
