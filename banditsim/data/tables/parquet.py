"""A Parquet file, or a folder of parts, read one set of columns or one batch of rows at a time."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditsim.data.labels import as_typed
from banditsim.data.logs.metadata import KEY, parse_metadata
from banditsim.data.logs.parts import reconcile
from banditsim.data.tables.arrow import PREVIEW_ROWS, Source, from_values, in_memory, join_parts
from banditsim.errors import InputError, listing

_TABLE_FORMATS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pa.OSFile(bytes(path)) as file:  # a file object, so that no name is taken for an address
            yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is damaged, cut short or not Parquet: {str(error).strip()}") from error


def _natural(path: Path) -> list[str | int]:
    """Sorts part-2 before part-10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def _refuse_table_formats(folder: Path) -> None:
    for marker, kind in _TABLE_FORMATS.items():
        if any(folder.glob(marker)):
            raise InputError(
                f"{folder} is {kind} table, whose Parquet files also hold deleted and replaced rows. Export its "
                "current rows to plain Parquet or CSV."
            )


def _files_in(folder: Path) -> list[Path]:
    _refuse_table_formats(folder)
    files = []
    for entry in folder.iterdir():
        if not entry.name.startswith(("_", ".")):
            files += _files_in(entry) if entry.is_dir() else [entry]
    return files


def part_files(folder: Path) -> list[Path]:
    if (folder / "summary.json").is_file() and (folder / "log.parquet").is_file():  # the output of a run
        return [folder / "log.parquet"]
    for inner in (folder.absolute(), *folder.absolute().parents):
        if "=" not in inner.name and inner.name != "data":
            break
        _refuse_table_formats(inner.parent)
    files = sorted(_files_in(folder), key=_natural)
    parts = [file for file in files if file.suffix.lower() in (".parquet", ".pq", ".parq")]
    return parts or [file for file in files if not file.suffix]


def _first_step(file: pq.ParquetFile) -> int | None:
    if "step" not in file.schema_arrow.names or not file.metadata.num_rows:
        return None
    step = next(file.iter_batches(1, columns=["step"]))["step"][0].as_py()
    return step if isinstance(step, int) else None


class Part:
    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        with _opened(path) as file:
            self.rows: int = file.metadata.num_rows
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            self.metadata: bytes | None = (file.metadata.metadata or {}).get(KEY.encode())
            self.described = parse_metadata(self.metadata, str(path))
            self.first_step = _first_step(file) if self.described and self.described.adaptive else None
        self.stored = {name: name for name in names}  # each column of the whole, and its name in this file
        if len(self.stored) < len(names):
            raise InputError(f"Some columns of {path} have the same name: {listing(names, 60)}. Rename them.")
        # Warehouses keep a column in the names of folders: day=2024-01-31/part-0.parquet.
        pairs = [folder.split("=", 1) for folder in path.relative_to(root).parts[:-1] if "=" in folder]
        self.constants: dict[str, Any] = {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else as_typed([unquote(value)])[0]
            for key, value in pairs
        }

    def own_names(self, names: Sequence[str]) -> list[str]:
        return [self.stored[name] for name in names if name in self.stored]

    def columns(self, stored: pa.Table, rows: int, names: Sequence[str]) -> list[pa.ChunkedArray]:
        stored.validate(full=True)
        if stored.num_columns and stored.num_rows != rows:
            raise InputError(f"{self.path} is damaged: it should have {rows:,} rows, and has {stored.num_rows:,}.")
        return [stored[self.stored[name]] if name in self.stored else self._constant(name, rows) for name in names]

    def _constant(self, name: str, rows: int) -> pa.ChunkedArray:
        if (value := self.constants.get(name)) is None:
            return pa.chunked_array([pa.nulls(rows)])
        return pa.chunked_array([from_values([value]).take(np.zeros(rows, np.int8))])


class Parts:
    """A column that a part lacks is missing in its rows. An experiment's parts are in the order of their steps."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = [copy.copy(part) for part in parts]
        if all(part.first_step is not None or not part.rows for part in parts):
            self.parts.sort(key=lambda part: part.first_step or 0)
        descriptions = [(part.described, list(part.stored)) for part in self.parts]
        for part, changes in zip(self.parts, reconcile(descriptions, str(parts[0].path)), strict=True):
            part.stored = {changes.renamed.get(name, name): own for name, own in part.stored.items()}
            part.constants = part.constants | changes.constants
        self._names = list(dict.fromkeys(name for part in self.parts for name in (*part.stored, *part.constants)))

    @classmethod
    def at(cls, path: Path) -> "Parts":
        files = part_files(path) if path.is_dir() else [path]
        if not files:
            found = listing(sorted(file.name for file in _files_in(path)), 5) or "nothing"
            raise InputError(f"{path} is a folder with no Parquet files (it holds {found}). Name one file.")
        return cls([Part(file, path) for file in files])

    def only(self, at: int) -> "Parts":
        """One part, with the columns of the whole."""
        single = copy.copy(self)
        single.parts = [self.parts[at]]
        return single

    def source(self) -> Source:
        rows = sum(part.rows for part in self.parts)
        first = (lambda places: next(self.batches(places, PREVIEW_ROWS))) if rows > 10 * PREVIEW_ROWS else None
        return Source(self._names, self._fetch, rows, first, metadata=[part.metadata for part in self.parts])

    def batches(self, places: Sequence[int], rows: int) -> Iterator[Source]:
        """About `rows` rows at a time. Small parts are gathered, since each batch has a fixed cost."""
        names = [self._names[place] for place in places]
        gathered: list[list[pa.ChunkedArray]] = []
        for piece in self._pieces(names, rows):
            gathered.append(piece)
            if 2 * sum(len(columns[0]) for columns in gathered) > rows:
                yield in_memory(pa.Table.from_arrays(self._join(gathered), names=names))
                gathered = []
        if gathered:
            yield in_memory(pa.Table.from_arrays(self._join(gathered), names=names))

    def _pieces(self, names: list[str], rows: int) -> Iterator[list[pa.ChunkedArray]]:
        for part in self.parts:
            with _opened(part.path) as file:
                stored = part.own_names(names) or list(part.stored.values())[:1]
                for batch in file.iter_batches(rows, columns=stored):
                    yield part.columns(pa.Table.from_batches([batch]), batch.num_rows, names)

    def _fetch(self, places: Sequence[int]) -> list[pa.ChunkedArray]:
        names = [self._names[place] for place in places]
        pieces = []
        for part in self.parts:
            with _opened(part.path) as file:
                pieces.append(part.columns(file.read(part.own_names(names)), part.rows, names))
        return self._join(pieces)

    def _join(self, pieces: list[list[pa.ChunkedArray]]) -> list[pa.ChunkedArray]:
        try:
            return [join_parts(list(parts)) for parts in zip(*pieces, strict=True)]
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"The parts in {self.parts[0].path.parent} do not fit together: {error}") from error
