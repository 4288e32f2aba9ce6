"""Between numpy and Arrow through buffers. pyarrow's converters import pandas, which takes longer than most jobs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def from_numpy(values: NDArray[Any], missing: NDArray[np.bool_] | None = None) -> pa.Array:
    """Numbers or booleans as an Arrow array."""
    values = np.ascontiguousarray(values, dtype=values.dtype.newbyteorder("="))
    valid = _bits(~missing) if missing is not None and missing.any() else None
    data = _bits(values) if values.dtype == bool else pa.py_buffer(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, data])


def from_texts(texts: Sequence[str | None]) -> pa.Array:
    encoded = [b"" if text is None else text.encode(errors="replace") for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    valid = _bits(np.array([text is not None for text in texts], dtype=bool))
    buffers = [valid, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers).cast(pa.string())


def from_values(values: Sequence[Any]) -> pa.Array:
    """Python values as one column: typed if they all have one type, else as text. None and NaN are missing."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    values = [None if isinstance(value, float) and value != value else value for value in values]
    kinds = set(map(type, values)) - {type(None)}
    if kinds and (kinds == {bool} or kinds <= {int, float}):
        numbers = np.array([False if value is None else value for value in values])
        if numbers.dtype != object and (numbers.dtype.kind != "f" or float in kinds):
            return from_numpy(numbers, np.array([value is None for value in values]))
    return from_texts([None if value is None else str(value) for value in values])


def to_numpy(cells: pa.Array | pa.ChunkedArray, dtype: DTypeLike, missing: float = 0) -> NDArray[Any]:
    """A new, writable array of numbers or booleans, with `missing` in place of nulls."""
    result = np.empty(len(cells), dtype)
    stored = np.dtype(np.uint8) if result.dtype == bool else result.dtype
    start = 0
    for chunk in cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]:
        if len(chunk) == 0:
            continue
        chunk = chunk.cast(pa.from_numpy_dtype(stored), safe=False)
        part = result[start : start + len(chunk)]
        part[:] = np.frombuffer(chunk.buffers()[1], stored, len(chunk), chunk.offset * stored.itemsize)
        if chunk.null_count:
            part[to_numpy(chunk.is_null(), bool)] = missing
        start += len(chunk)
    return result


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    return any(check(kind) for check in checks)


def distinct(cells: pa.ChunkedArray) -> tuple[NDArray[np.int32], pa.Array]:
    """Each cell's position (-1 for null) among the distinct values, and those values."""
    if pa.types.is_null(cells.type) or len(cells) == 0:
        return np.full(len(cells), -1, np.int32), from_texts([])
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
