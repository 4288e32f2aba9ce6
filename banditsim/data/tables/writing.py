"""Tables out: Parquet, JSON Lines, or CSV whose text stays text in a spreadsheet."""

import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from banditsim.data.tables.arrow import is_number, is_text
from banditsim.errors import InputError
from banditsim.outputs import atomic

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".tsv", ".arff", ".gz", ".zip")
_FORMULA = r"^(\s*[=@+-]|[\t\r])"
_HARMLESS = r"^\s*[+-]([\d.,]*([eE][+-]?\d+)?%?|inf)\s*$"


def _as_text(cells: pa.Array) -> pa.Array:
    if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
        return pa.array([None if value is None else str(value) for value in cells.to_pylist()], pa.string())
    return cells.cast(pa.string())


def _fields(cells: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = _as_text(cells)
    if is_text(cells.type) or not is_number(cells.type):
        risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
        if pc.any(risky).as_py():
            text = pc.if_else(risky, pc.utf8_replace_slice(text, 0, 0, "'"), text)
        awkward = pc.match_substring_regex(text, '[",;\t\r\n]')
        if pc.any(awkward).as_py():
            quoted = pc.replace_substring_regex(pc.replace_substring(text, '"', '""'), "(?s)^(.*)$", r'"\1"')
            text = pc.if_else(awkward, quoted, text)
    return text


def _csv(table: pa.Table) -> Iterator[str]:
    yield ",".join(_fields(pa.array(table.column_names, pa.string())).to_pylist()) + "\n"
    for batch in table.to_batches(max_chunksize=65_536):
        if batch.num_rows:
            lines = pc.binary_join_element_wise(*map(_fields, batch.columns), ",", null_handling="replace")
            yield "\n".join(line or '""' for line in lines.to_pylist()) + "\n"


def _json_lines(table: pa.Table) -> Iterator[str]:
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode
    for batch in table.to_batches(max_chunksize=65_536):
        columns = [_finite(cells).to_pylist() for cells in batch.columns]
        yield from (
            encode(dict(zip(batch.schema.names, row, strict=True))) + "\n" for row in zip(*columns, strict=True)
        )


def _finite(cells: pa.Array) -> pa.Array:
    """JSON has no NaN and no infinity."""
    return (
        pc.if_else(pc.is_finite(cells), cells, pa.nulls(len(cells), cells.type))
        if pa.types.is_floating(cells.type)
        else cells
    )


def write_table(table: pa.Table, path: str | os.PathLike[str] | None, *, overwrite: bool = True) -> None:
    """Parquet or JSON Lines if the name says so, else CSV; to standard output for None."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(encoding="utf-8")  # the same bytes as in a file, whatever the locale
        sys.stdout.writelines(_csv(table))
        return
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"Cannot write {path}: tables are written as .csv, .jsonl or .parquet, not {Path(path).suffix}."
        )
    with atomic(Path(path), overwrite=overwrite) as scratch:
        if Path(path).suffix.lower() in PARQUET_SUFFIXES:
            import pyarrow.parquet as pq

            pq.write_table(table, scratch)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as file:
                file.writelines((_json_lines if Path(path).suffix.lower() in JSON_LINES_SUFFIXES else _csv)(table))
