"""What every file reader hands to `Table`: names, and a way to fetch columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

GLANCE = 50_000  # rows that are enough to refuse a column of ids without reading all of it


@dataclass(frozen=True)
class Source:
    names: Sequence[str]
    fetch: Callable[[Sequence[int]], list[pa.ChunkedArray]]  # columns by position; large files are read only here
    rows: int | None = None  # None where only reading tells
    first_rows: "Callable[[Sequence[int]], Source] | None" = None  # some columns of the start of a large file
    head: Sequence[Sequence[str]] = ()  # the first cells of each column of a text file, which show its decimal mark
    comma_locale: bool = False  # semicolons hint that 1.234 may mean 1234
    typed: bool = True  # False where the format cannot tell the number 1 from the text "1"
    stamps: Sequence[bytes | None] = ()  # what banditsim noted in each Parquet file, if it wrote it
    context: Sequence[str] | None = None  # columns that the format marks as context
    actions: Sequence[Any] | None = None  # the actions on offer, where the format lists them
    target: str | None = None  # the column that the format marks as the class
    notes: tuple[str, ...] = ()


def _columns(table: pa.Table, places: Sequence[int]) -> list[pa.ChunkedArray]:
    return [table.column(place) for place in places]


def in_memory(table: pa.Table, **details: Any) -> Source:
    return Source(table.column_names, partial(_columns, table), table.num_rows, **details)
