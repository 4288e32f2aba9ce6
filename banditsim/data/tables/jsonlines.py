"""JSON Lines, or one JSON list of objects. A nested value becomes columns such as user.age and x.0."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from banditsim import limits
from banditsim.data.tables.arrow import Source, from_values, join_parts
from banditsim.data.tables.text import blocks
from banditsim.errors import InputError

_SPARE_KEYS = 50  # beyond twice those of an average line, which a block may have and still count as regular
_DEEPEST_LISTS = 20  # Arrow's parser recurses


@dataclass(frozen=True)
class _Block:
    """Some rows. A key that few of them have takes no room in the others until its column is asked for."""

    rows: int
    columns: dict[str, pa.ChunkedArray | dict[int, Any]]

    def column(self, key: str) -> pa.Array | pa.ChunkedArray:
        cells = self.columns.get(key)
        if cells is None:
            return pa.nulls(self.rows)
        if not isinstance(cells, dict):
            return cells
        places = np.full(self.rows, -1)
        places[list(cells)] = np.arange(len(cells))
        return from_values(list(cells.values())).take(pa.array(places, mask=places < 0))


def is_filler(line: str) -> bool:
    """Whether a line is blank, a comment, or the fence of a block that was pasted from a chat."""
    return not line.strip() or line.startswith(("```", "//", "#"))


def _objects(lines: Iterable[str], name: str, lines_before: int) -> Iterator[dict[str, Any]]:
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
        yield record


def _leaves(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    waiting: list[tuple[str, Any]] = [("", record)]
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


def _from_objects(records: Iterable[dict[str, Any]]) -> _Block:
    columns: dict[str, Any] = defaultdict(dict)
    rows = 0
    for record in records:
        for key, value in _leaves(record):
            columns[key][rows] = value
        rows += 1
    return _Block(rows, dict(columns))


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _flat(path: str, cells: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    if pa.types.is_struct(cells.type):
        parts = dict(zip((field.name for field in cells.type), cells.flatten(), strict=True))
    elif pa.types.is_list(cells.type):
        length = pc.max(pc.list_value_length(cells)).as_py() or 0
        even = cells.cast(pa.list_(cells.type.value_type, length))
        parts = {str(place): pc.list_element(even, place) for place in range(length)}
    else:
        return {path: cells}
    return {key: leaf for child, part in parts.items() for key, leaf in _flat(f"{path}.{child}", part).items()}


def _is_regular(block: str, lines: int) -> bool:
    """Whether each line is one object, with much the same keys as the others. Arrow gives every row every key."""
    if not block.startswith("{") or block.count("\n{") + 1 != lines or "[" * _DEEPEST_LISTS in block:
        return False
    pieces = pc.split_pattern(pa.array([block]), '"').values
    keys = pieces[:-1].filter(pc.starts_with(pc.ascii_ltrim_whitespace(pieces[1:]), ":"))
    return len(keys.unique()) <= 2 * len(keys) / lines + _SPARE_KEYS


def _from_regular_lines(block: str) -> _Block:
    """Arrow is ten times as fast as the json module, but only reads columns that keep to one type."""
    data = block.encode()
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(data), whole)
    as_written = pa.schema(list(_without_times(pa.struct(list(table.schema)))))
    if as_written != table.schema:
        table = pyarrow.json.read_json(pa.BufferReader(data), whole, pyarrow.json.ParseOptions(as_written))
    columns: dict[str, Any] = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        columns |= _flat(name, cells)
    return _Block(table.num_rows, columns)


def _may_be_rounded(cells: pa.ChunkedArray) -> bool:
    """Arrow reads an id that overflows 64 bits as a float."""
    return cells.type == pa.float64() and (pc.max(pc.abs(cells)).as_py() or 0) >= 2**63


def _from_lines(text: str, name: str, lines_before: int) -> _Block:
    lines = text.count("\n") + (not text.endswith("\n"))
    if _is_regular(text, lines):
        with suppress(pa.ArrowException):
            block = _from_regular_lines(text)
            if block.rows == lines and not any(map(_may_be_rounded, block.columns.values())):
                return block
    return _from_objects(_objects(io.StringIO(text), name, lines_before))


def _fetch(parts: Sequence[_Block], keys: Sequence[str], name: str, places: Sequence[int]) -> list[pa.ChunkedArray]:
    gaps = sum(part.rows - len(part.columns.get(keys[place], ())) for part in parts for place in places)
    hint = "Keys must name columns, not hold ids. Name the ones to use with --context (context=)."
    limits.check_limit(f"Empty cells in the columns of {name}", gaps, 4 * limits.MODEL_CELLS, hint)
    return [join_parts([part.column(keys[place]) for part in parts]) for place in places]


def _joined(parts: Iterable[_Block], name: str, known_keys: Sequence[str] = ()) -> Source:
    keys = dict.fromkeys(known_keys)
    kept = []
    for part in parts:
        keys |= dict.fromkeys(part.columns)
        _check_width(len(keys), name)
        kept.append(part)
    return Source(list(keys), partial(_fetch, kept, list(keys), name), sum(part.rows for part in kept))


def read_json_lines(text: TextIO, name: str, lines_before: int = 0, *, known_keys: Sequence[str] = ()) -> Source:
    """`known_keys` are columns even if no line has them."""

    def parts() -> Iterator[_Block]:
        lines = lines_before
        for block in blocks(text):
            yield _from_lines(block, name, lines)
            lines += block.count("\n")

    return _joined(parts(), name, known_keys)


def read_json_list(text: TextIO, name: str) -> Source:
    try:
        records = json.load(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from error
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{name} must hold one JSON object for each row.")
    return _joined([_from_objects(records)], name)
