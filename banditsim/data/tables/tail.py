"""A text table that another program is still adding rows to."""

import io
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from banditsim.data.tables import delimited, spreadsheets
from banditsim.data.tables.arrow import Source
from banditsim.data.tables.formats import cannot_read, text_format
from banditsim.data.tables.jsonlines import read_json_lines
from banditsim.data.tables.table import Table
from banditsim.data.tables.text import BLOCK, encoding_of
from banditsim.errors import InputError

_MOST_BYTES = 32 * BLOCK  # in one piece
_REMEMBERED_BYTES = 4096
_ROTATED_FILES = 8  # that are still watched, since a writer may go on with a file that it has open
_NOT_PLAIN_TEXT = (b"PAR1", b"\x1f\x8b", b"PK", b"\xff\xfe")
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

    def past(self, data: bytes, lines: int, rows: int) -> "_Progress":
        return replace(
            self,
            offset=self.offset + len(data),
            lines=self.lines + lines,
            rows=self.rows + rows,
            opening=(self.opening + data[:_REMEMBERED_BYTES])[:_REMEMBERED_BYTES],
            ending=(self.ending + data[-_REMEMBERED_BYTES:])[-_REMEMBERED_BYTES:],
        )


def _whole_lines(data: bytes, *, quoted: bool) -> bytes:
    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
    if quoted and b'"' in data:
        for cell in _QUOTED_CELL.finditer(data):
            if not cell[1]:  # the line break is inside a cell that is still being written
                return _whole_lines(data[: cell.start()], quoted=True)
    return data


def _cannot_follow(path: Path) -> InputError:
    return InputError(
        f"Cannot follow {path}: only a plain CSV or JSON Lines file, or a folder of parts, can be followed."
    )


class _OpenFile:
    def __init__(self, path: Path, keys: dict[str, None]) -> None:
        self.path = path
        self.progress = _Progress()
        self.file: BinaryIO = path.open("rb", buffering=0)
        self._keys = keys  # of all rows of JSON so far

    def read(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)

    def holds(self, progress: _Progress) -> bool:
        """Whether the file has, in their places, the first and last bytes that were read."""
        ending = self.read(progress.offset - len(progress.ending), len(progress.ending))
        return ending == progress.ending and self.read(0, len(progress.opening)) == progress.opening

    def may_come_to_hold(self, progress: _Progress) -> bool:
        """Whether the file is shorter than what was read, and starts alike: it may be being written again."""
        is_shorter = os.fstat(self.file.fileno()).st_size < progress.offset
        return is_shorter and progress.opening.startswith(self.read(0, len(progress.opening)))

    def new_rows(self, most: int, decimal: str | None) -> Table | None:
        before = self.progress
        data = self.read(before.offset, most)
        is_json = self._is_json(data) if before.is_json is None else before.is_json
        data = _whole_lines(data, quoted=not is_json)
        if not data.strip():
            return None
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding_of(io.BytesIO(data), self.path)).read()
        except UnicodeError as error:
            raise InputError(f"{self.path} mixes encodings ({error}). Write it in UTF-8.") from error
        dialect = None if is_json else before.dialect or self._find_dialect(text)
        if not is_json and dialect is None:
            return None
        source = self._json(text) if dialect is None else self._delimited(text, dialect)
        if not source.names:
            return None
        table = Table(str(self.path), source, decimal=decimal, rows_before=before.rows)
        self.progress = replace(before, is_json=is_json, dialect=dialect).past(data, text.count("\n"), len(table))
        return table

    def _is_json(self, data: bytes) -> bool:
        kind = text_format(data[:BLOCK].decode("utf_8_sig", errors="replace"), str(self.path))
        if kind not in ("jsonl", "delimited"):
            raise _cannot_follow(self.path)
        return kind == "jsonl"

    def _json(self, text: str) -> Source:
        """A key that earlier rows had is missing, not unknown, in rows without it."""
        source = read_json_lines(io.StringIO(text), str(self.path), self.progress.lines, known_keys=list(self._keys))
        self._keys |= dict.fromkeys(source.names)
        return source

    def _find_dialect(self, text: str) -> delimited.Dialect | None:
        """None while there may be only a title so far."""
        lines = [f"{line}\n" for line in text.split("\n", spreadsheets.SAMPLE_ROWS)[:-1]]
        dialect = delimited.find_dialect(lines, str(self.path))
        return dialect if len(dialect.names) > 1 and dialect.first_rows else None

    def _delimited(self, text: str, dialect: delimited.Dialect) -> Source:
        skipped = dialect.lines_above if self.progress.dialect is None else 0
        rows = text.split("\n", skipped)[-1]
        return delimited.parse_rows(rows, dialect, str(self.path), self.progress.lines + skipped)


class GrowingTable:
    """Hands out each complete row that is appended. The cost depends only on the new bytes."""

    # Set once the caller can know rows again by their ids. A file that was rewritten is then handed out again whole.
    rows_have_ids = False

    def __init__(self, path: Path, *, decimal: str | None, all_at_once: bool) -> None:
        self._path = path
        self._decimal = decimal
        self._most = -1 if all_at_once else _MOST_BYTES
        self._keys: dict[str, None] = {}
        try:
            current = _OpenFile(path, self._keys)
        except OSError as error:
            raise cannot_read(path, error) from error
        if not current.file.seekable() or current.read(0, 4).startswith(_NOT_PLAIN_TEXT):
            current.file.close()
            raise _cannot_follow(path)
        self._files = [current]  # those that were rotated away come first
        self._last = current, current.progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for held in self._files:
            held.file.close()

    def new_rows(self) -> Table | None:
        table = self._appended_rows()
        return self._appended_rows() if table is None and self._reopen() else table

    def put_back(self) -> None:
        """Hand out the last rows again, with whatever follows them."""
        held, before = self._last
        held.progress = before

    def _appended_rows(self) -> Table | None:
        for held in self._files:
            self._last = held, held.progress
            table = held.new_rows(self._most, self._decimal) if held.holds(held.progress) else None
            if table is not None:
                return table
        return None

    def _reopen(self) -> bool:
        """Go on with what is at the path now, if the file was rotated or written again. Says whether it was."""
        old = self._files[-1]
        status = os.fstat(old.file.fileno())
        try:
            is_same_file = os.path.samestat(status, self._path.stat())
            if is_same_file and old.holds(old.progress):
                return False
            new = _OpenFile(self._path, self._keys)
        except FileNotFoundError:
            return False  # between the two steps of a rotation
        was_rotated = not is_same_file and status.st_nlink > 0
        if new.may_come_to_hold(old.progress) and not self.rows_have_ids:
            new.file.close()
            return False
        self._files.append(new)
        if new.holds(old.progress):
            new.progress = old.progress
            self._files.pop(-2).file.close()
        elif was_rotated:
            self._note_rotation()
        elif self.rows_have_ids or not old.progress.rows:
            self._files.pop(-2).file.close()
        else:
            raise InputError(
                f"{self._path} was written again, and rows that were already counted have changed or gone. To follow "
                "a file that is rewritten, name a column of ids with --id (id=), and start again."
            )
        return True

    def _note_rotation(self) -> None:
        if not self.rows_have_ids:
            logging.getLogger("banditsim").warning(
                f"{self._path} was renamed, and another file took its place. All its rows count as new. If it may "
                "repeat earlier rows, name a column of ids with --id (id=), and start again."
            )
        if len(self._files) > 1 + _ROTATED_FILES:
            self._files.pop(0).file.close()
