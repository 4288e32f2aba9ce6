"""A text table that another program is still writing."""

import io
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import pyarrow as pa

from banditsim.data.tables import delimited, spreadsheets
from banditsim.data.tables.arrow import Source, in_memory
from banditsim.data.tables.formats import cannot_read, text_format
from banditsim.data.tables.jsonlines import read_json_lines
from banditsim.data.tables.table import Table
from banditsim.data.tables.text import BLOCK, encoding_of
from banditsim.errors import InputError

_MOST_BYTES = 32 * BLOCK
_REMEMBERED = 4096
_QUOTED_CELL = re.compile(rb'(?<![^,;\t|\n ])"(?:[^"]++|"")*+("|\Z)')


@dataclass(frozen=True)
class _Progress:
    offset: int = 0
    lines: int = 0
    rows: int = 0
    opening: bytes = b""  # the first and last bytes that were read, to tell whether the file is still the same
    ending: bytes = b""
    is_json: bool | None = None
    dialect: delimited.Dialect | None = None


def _whole_lines(data: bytes, *, quoted: bool) -> bytes:
    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
    if quoted and b'"' in data:
        for cell in _QUOTED_CELL.finditer(data):
            if not cell[1]:  # the line break is inside a cell that is still being written
                return _whole_lines(data[: cell.start()], quoted=True)
    return data


class GrowingTable:
    """Hands out each complete row once, at a cost that depends only on the new bytes."""

    def __init__(self, path: Path, *, decimal: str | None, all_at_once: bool) -> None:
        self._path, self._decimal, self._most = path, decimal, -1 if all_at_once else _MOST_BYTES
        self._now = self._before = _Progress()
        self._keys: dict[str, None] = {}
        try:
            self._file: BinaryIO = path.open("rb", buffering=0)
        except OSError as error:
            raise cannot_read(path, error) from error
        if not self._file.seekable() or self._read(0, 4).startswith((b"PAR1", b"\x1f\x8b", b"PK", b"\xff\xfe")):
            self._file.close()
            raise self._cannot_follow()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._file.close()

    def new_rows(self) -> Table | None:
        if not self._in_step():
            return None
        now = self._before = self._now
        data = self._read(now.offset, self._most)
        is_json = self._is_json(data) if now.is_json is None else now.is_json
        data = _whole_lines(data, quoted=not is_json)
        if not data.strip():
            return None
        encoding = "ascii" if data.isascii() else encoding_of(data, self._path)
        text = io.StringIO(data.decode(encoding), newline=None).read()
        parsed = self._json(text) if is_json else self._delimited(text)
        if parsed is None or not parsed[0].names:
            return None
        table = Table(str(self._path), parsed[0], decimal=self._decimal, rows_before=now.rows)
        opening, ending = (now.opening + data[:_REMEMBERED])[:_REMEMBERED], (now.ending + data)[-_REMEMBERED:]
        lines, rows = now.lines + text.count("\n"), now.rows + len(table)
        self._now = _Progress(now.offset + len(data), lines, rows, opening, ending, is_json, parsed[1])
        return table

    def put_back(self) -> None:
        """Hand out the last rows again, with whatever follows them."""
        self._now = self._before

    def _cannot_follow(self) -> InputError:
        return InputError(f"Cannot follow {self._path}: only a plain CSV or JSON Lines file can be followed.")

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def _is_json(self, data: bytes) -> bool:
        kind = text_format(data[:BLOCK].decode("utf_8_sig", errors="replace"), str(self._path))
        if kind not in ("jsonl", "delimited"):
            raise self._cannot_follow()
        return kind == "jsonl"

    def _json(self, text: str) -> tuple[Source, None]:
        """A key that earlier rows had is missing, not unknown, in rows without it."""
        source = read_json_lines(io.StringIO(text), str(self._path), self._now.lines)
        self._keys |= dict.fromkeys(source.names)
        columns = dict(zip(source.names, source.fetch(range(len(source.names))), strict=True))
        cells = [columns[key] if key in columns else pa.nulls(source.rows) for key in self._keys]
        return in_memory(pa.Table.from_arrays(cells, names=list(self._keys))), None

    def _delimited(self, text: str) -> tuple[Source, delimited.Dialect] | None:
        dialect, skipped = self._now.dialect, 0
        if dialect is None:
            lines = [f"{line}\n" for line in text.split("\n", spreadsheets.SAMPLE_ROWS)[:-1]]
            dialect = delimited.find_dialect(lines, str(self._path))
            if len(dialect.names) < 2 or not dialect.first_rows:  # so far there may be only a title
                return None
            skipped = dialect.lines_above
        rows = text.split("\n", skipped)[-1]
        return delimited.parse_rows(rows, dialect, str(self._path), self._now.lines + skipped), dialect

    def _in_step(self) -> bool:
        """Deal with a file that was rotated, emptied or written again. False means wait."""
        held = os.fstat(self._file.fileno())
        rotated = False
        unread = held.st_size > self._now.offset and b"\n" in self._read(self._now.offset, BLOCK)
        try:
            if not unread and not os.path.samestat(held, self._path.stat()):
                old, self._file = self._file, self._path.open("rb", buffering=0)
                old.close()
                rotated = held.st_nlink > 0
        except FileNotFoundError:
            return False  # between the two steps of a rotation
        now, start = self._now, self._read(0, len(self._now.opening))
        if not rotated:
            if start == now.opening and self._read(now.offset - len(now.ending), len(now.ending)) == now.ending:
                return True
            if os.fstat(self._file.fileno()).st_size >= now.offset:
                raise InputError(f"Rows of {self._path} that were already counted have changed. Start again.")
            if now.opening.startswith(start):  # the same rows may be on their way back
                return False
        logging.getLogger("banditsim").warning("%s was started afresh. Its rows count as new ones.", self._path)
        self._now = _Progress()
        return True
