"""What every file reader hands to `Table`: names, and a way to fetch columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Source:
    names: Sequence[str]
    fetch: Callable[[Sequence[int]], list[pa.ChunkedArray]]  # columns by position; large files are read only here
    rows: int | None = None  # None where only reading tells
    head: pa.Table | None = None  # the first rows of a text file, whose other columns show its decimal mark
    comma_locale: bool = False  # semicolons hint that 1.234 may mean 1234
    stamps: Sequence[dict[str, Any]] = field(default_factory=tuple)  # what banditsim noted in each file it wrote


def in_memory(table: pa.Table, **details: Any) -> Source:
    return Source(table.column_names, lambda places: [table.column(at) for at in places], table.num_rows, **details)
