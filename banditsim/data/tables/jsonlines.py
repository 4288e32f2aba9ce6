"""JSON Lines, or one JSON list of objects. A nested value becomes columns such as user.age and x.0."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from banditsim import limits
from banditsim.data.tables.arrow import Source, from_values, in_memory, join_parts
from banditsim.data.tables.text import blocks
from banditsim.errors import InputError

Columns = dict[str, pa.Array | pa.ChunkedArray]


def is_filler(line: str) -> bool:
    """Whether a line is blank, a comment, or the fence of a block that was pasted from a chat."""
    return not line.strip() or line.startswith(("```", "//", "#"))


def objects(lines: Iterable[str], name: str, lines_before: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object."""
    for number, line in enumerate(lines, lines_before + 1):
        if is_filler(line):
            continue
        try:
            record = json.loads(line.strip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"Line {number} of {name} is not JSON ({reason}): {line.strip()[:80]!r}.") from error
        if not isinstance(record, dict):
            raise InputError(f"Line {number} of {name} is not a JSON object: {line.strip()[:80]!r}.")
        yield number, record


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    waiting = [(path, value)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict | list):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
            waiting += [(f"{path}.{key}" if path else str(key), item) for key, item in reversed(items)]
        else:
            yield path, value


def _check_width(columns: int, name: str) -> None:
    hint = "Keys must name columns, not hold ids. Give every row the same keys."
    limits.check_limit(f"Different keys in {name}", columns, 10 * limits.ENCODED_FEATURES, hint)


def _from_objects(records: Iterable[dict[str, Any]], name: str) -> tuple[int, Columns]:
    rows = [dict(leaves(record)) for record in records]
    keys = dict.fromkeys(key for row in rows for key in row)
    _check_width(len(keys), name)
    return len(rows), {key: from_values([row.get(key) for row in rows]) for key in keys}


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _flat(path: str, cells: pa.ChunkedArray) -> Columns:
    if pa.types.is_struct(cells.type):
        parts = zip((field.name for field in cells.type), cells.flatten(), strict=True)
    elif pa.types.is_list(cells.type):
        even = cells.cast(pa.list_(cells.type.value_type, pc.max(pc.list_value_length(cells)).as_py() or 0))
        places = from_values(range(even.type.list_size))
        parts = zip(map(str, places), (pc.list_element(even, place) for place in places), strict=True)
    else:
        return {path: cells}
    return {key: leaf for child, part in parts for key, leaf in _flat(f"{path}.{child}", part).items()}


def _from_regular_lines(block: str) -> tuple[int, Columns]:
    """Arrow is ten times as fast as the json module, but only reads columns that keep to one type."""
    data, whole = block.encode(), pyarrow.json.ReadOptions(use_threads=False, block_size=4 * len(block) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(data), whole)
    as_written = pa.schema(list(_without_times(pa.struct(list(table.schema)))))
    if as_written != table.schema:
        table = pyarrow.json.read_json(pa.BufferReader(data), whole, pyarrow.json.ParseOptions(as_written))
    return table.num_rows, {key: leaf for at in table.column_names for key, leaf in _flat(at, table[at]).items()}


def _may_be_rounded(cells: pa.ChunkedArray) -> bool:
    """Arrow reads an id that overflows 64 bits as a float."""
    return cells.type == pa.float64() and (pc.max(pc.abs(cells)).as_py() or 0) >= 2**63


def _from_lines(block: str, name: str, lines_before: int) -> tuple[int, Columns]:
    lines = block.count("\n") + (not block.endswith("\n"))
    if block.startswith("{") and block.count("\n{") + 1 == lines and "[" * 20 not in block:
        with suppress(pa.ArrowException):
            rows, columns = _from_regular_lines(block)
            if rows == lines and not any(map(_may_be_rounded, columns.values())):
                return rows, columns
    return _from_objects((record for _, record in objects(io.StringIO(block), name, lines_before)), name)


def _joined(parts: list[tuple[int, Columns]], name: str) -> Source:
    keys = list(dict.fromkeys(key for _, columns in parts for key in columns))
    _check_width(len(keys), name)
    columns = [join_parts([part[key] if key in part else pa.nulls(rows) for rows, part in parts]) for key in keys]
    return in_memory(pa.Table.from_arrays(columns, names=keys))


def read_json_lines(text: TextIO, name: str, lines_before: int = 0) -> Source:
    parts = []
    for block in blocks(text):
        parts.append(_from_lines(block, name, lines_before))
        lines_before += block.count("\n")
    return _joined(parts, name)


def read_json_list(text: TextIO, name: str) -> Source:
    try:
        records = json.load(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from error
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{name} must hold one JSON object for each row.")
    return _joined([_from_objects(records, name)], name)
