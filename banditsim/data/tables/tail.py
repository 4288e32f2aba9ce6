"""A text table that another program is still writing, rotating or exporting again."""

import io
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from banditsim.data.tables import delimited, spreadsheets
from banditsim.data.tables.arrow import Source, in_memory
from banditsim.data.tables.formats import cannot_read, text_format
from banditsim.data.tables.jsonlines import read_json_lines
from banditsim.data.tables.table import Table
from banditsim.data.tables.text import BLOCK, encoding_of
from banditsim.errors import InputError

Hashes = NDArray[np.int64]

_MOST_BYTES = 32 * BLOCK
_REMEMBERED = 4096
_ROTATED_FILES = 8  # that are still watched, since a writer may go on with a file that it has open
_COINCIDENCE = 1e-6  # rows that would agree less often than this by chance are the same rows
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
        opening, ending = (self.opening + data[:_REMEMBERED])[:_REMEMBERED], (self.ending + data)[-_REMEMBERED:]
        return _Progress(
            self.offset + len(data), self.lines + lines, self.rows + rows, opening, ending, self.is_json, self.dialect
        )


def _whole_lines(data: bytes, *, quoted: bool) -> bytes:
    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
    if quoted and b'"' in data:
        for cell in _QUOTED_CELL.finditer(data):
            if not cell[1]:  # the line break is inside a cell that is still being written
                return _whole_lines(data[: cell.start()], quoted=True)
    return data


def _hashes(lines: list[bytes]) -> Hashes:
    return np.fromiter(map(hash, map(bytes.strip, lines)), np.int64, len(lines))


class _Overlap:
    """How the start of a new file lines up with the lines that were counted from the one before it."""

    def __init__(self, seen: Hashes, new: Hashes) -> None:
        values, counts = np.unique(seen, return_counts=True)
        known = values.searchsorted(new).clip(max=len(values) - 1)
        is_known = values[known] == new
        chance = np.cumsum(np.log(counts[known] / len(seen)))  # that the first lines would agree with any one stretch
        self.sure_length = 1 + int(np.searchsorted(-chance, -np.log(_COINCIDENCE)))
        starts = np.flatnonzero(seen == new[0])
        for at in range(1, min(len(new), 200)):
            starts = starts[(starts + at >= len(seen)) | (seen.take(starts + at, mode="clip") == new[at])]
        rests = [len(seen) - at for at in starts[:1000].tolist()]
        rests = [rest for rest in rests if np.array_equal(seen[-rest:][: len(new)], new[:rest])]
        self.lengths: list[int] = [rest for rest in rests if rest <= len(new)]  # of runs up to the last line seen
        self.is_inside = len(self.lengths) < len(rests)  # all new lines are a stretch of the old, short of its end
        usual = 1 - np.mean(counts == 1) * len(values) / len(seen)  # how often a line repeats another (Good-Turing)
        # Where most rows repeat others, as in a log of bare clicks, any two files may well agree in a few.
        self.is_chance = all(
            usual > 0.5 and length < 5 and chance[length - 1] > np.log(0.01) for length in self.lengths
        )
        self.repeats_lines = is_known.mean() > usual + 2 / np.sqrt(min(len(seen), len(new)))


class _OpenFile:
    def __init__(self, path: Path, keys: dict[str, None]) -> None:
        self.path, self.now, self._keys = path, _Progress(), keys
        self.file: BinaryIO = path.open("rb", buffering=0)
        self.seen: list[Hashes] = []  # the lines that were counted

    def read(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)

    def is_unchanged(self) -> bool:
        now = self.now
        same_end = self.read(now.offset - len(now.ending), len(now.ending)) == now.ending
        return same_end and self.read(0, len(now.opening)) == now.opening

    def new_rows(self, most: int, decimal: str | None) -> Table | None:
        now, data = self.now, self.read(self.now.offset, most)
        is_json = self._is_json(data) if now.is_json is None else now.is_json
        data = _whole_lines(data, quoted=not is_json)
        if not data.strip():
            return None
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding_of(io.BytesIO(data), self.path)).read()
        except UnicodeError as error:
            raise InputError(f"{self.path} mixes encodings ({error}). Write it in UTF-8.") from error
        parsed = self._json(text) if is_json else self._delimited(text)
        if parsed is None or not parsed[0].names:
            return None
        source, dialect = parsed
        table = Table(str(self.path), source, decimal=decimal, rows_before=now.rows)
        self.seen.append(_hashes(data.splitlines()[dialect.lines_above if dialect and not now.dialect else 0 :]))
        self.now = replace(now, is_json=is_json, dialect=dialect).past(data, text.count("\n"), len(table))
        return table

    def go_on_from(self, old: "_OpenFile", *, was_renamed: bool) -> bool | None:
        """Skip the rows that `old` has counted. False if there are none, and None while it is too early to tell."""
        if not sum(map(len, old.seen)):
            return False
        above = old.now.dialect.lines_above if old.now.dialect else 0
        data = _whole_lines(self.read(0, -1), quoted=not old.now.is_json)
        lines = data.splitlines(keepends=True)
        if len(lines) <= above:
            return None
        new = _hashes(lines[above:])
        overlap = _Overlap(np.concatenate(old.seen), new)
        sure = [length for length in overlap.lengths if length >= overlap.sure_length]
        same_header = not above or lines[above - 1].strip() in old.now.opening or len(old.now.opening) == _REMEMBERED
        if len(sure) == 1 and same_header:
            self.seen = [new[: sure[0]]]
            start = _Progress(is_json=old.now.is_json, dialect=old.now.dialect)
            self.now = start.past(b"".join(lines[: above + sure[0]]), above + sure[0], sure[0])
            return True
        if overlap.is_inside and not sure and (not was_renamed or len(new) >= overlap.sure_length):
            return None
        if not was_renamed and len(data) >= old.now.offset and overlap.is_chance:
            raise InputError(f"Rows of {self.path} that were already counted have changed. Start again.")
        if sure or overlap.repeats_lines or not (overlap.is_chance or was_renamed):
            raise InputError(
                f"{self.path} was written again, and it is not clear which of its rows were already counted. Only "
                "add rows at the end, or give each row an id or a time, and start again."
            )
        return False

    def _is_json(self, data: bytes) -> bool:
        kind = text_format(data[:BLOCK].decode("utf_8_sig", errors="replace"), str(self.path))
        if kind not in ("jsonl", "delimited"):
            raise _cannot_follow(self.path)
        return kind == "jsonl"

    def _json(self, text: str) -> tuple[Source, None]:
        """A key that earlier rows had is missing, not unknown, in rows without it."""
        source = read_json_lines(io.StringIO(text), str(self.path), self.now.lines)
        self._keys |= dict.fromkeys(source.names)
        columns = dict(zip(source.names, source.fetch(range(len(source.names))), strict=True))
        cells = [columns[key] if key in columns else pa.nulls(source.rows) for key in self._keys]
        return in_memory(pa.Table.from_arrays(cells, names=list(self._keys))), None

    def _delimited(self, text: str) -> tuple[Source, delimited.Dialect] | None:
        dialect, skipped = self.now.dialect, 0
        if dialect is None:
            lines = [f"{line}\n" for line in text.split("\n", spreadsheets.SAMPLE_ROWS)[:-1]]
            dialect = delimited.find_dialect(lines, str(self.path))
            if len(dialect.names) < 2 or not dialect.first_rows:  # so far there may be only a title
                return None
            skipped = dialect.lines_above
        rows = text.split("\n", skipped)[-1]
        return delimited.parse_rows(rows, dialect, str(self.path), self.now.lines + skipped), dialect


def _cannot_follow(path: Path) -> InputError:
    return InputError(
        f"Cannot follow {path}: only a plain CSV or JSON Lines file, or a folder of parts, can be followed."
    )


class GrowingTable:
    """Hands out each complete row once. While the file only grows, the cost depends only on the new bytes."""

    def __init__(self, path: Path, *, decimal: str | None, all_at_once: bool) -> None:
        self._path, self._decimal, self._most = path, decimal, -1 if all_at_once else _MOST_BYTES
        self._keys: dict[str, None] = {}
        try:
            current = _OpenFile(path, self._keys)
        except OSError as error:
            raise cannot_read(path, error) from error
        self._files, self._last = [current], (current, current.now)  # those that were rotated away come first
        if not current.file.seekable() or current.read(0, 4).startswith((b"PAR1", b"\x1f\x8b", b"PK", b"\xff\xfe")):
            current.file.close()
            raise _cannot_follow(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for held in self._files:
            held.file.close()

    def new_rows(self) -> Table | None:
        for _ in range(2):
            for held in self._files:
                self._last = held, held.now
                if held.is_unchanged() and (table := held.new_rows(self._most, self._decimal)) is not None:
                    return table
            if not self._switch():
                break
        return None

    def put_back(self) -> None:
        """Hand out the last rows again, with whatever follows them."""
        held, before = self._last
        held.now = before
        held.seen.pop()

    def _switch(self) -> bool:
        """Go on with what is at the path now, if the file was rotated, emptied or written again."""
        old = self._files[-1]
        status = os.fstat(old.file.fileno())
        try:
            is_same_file = os.path.samestat(status, self._path.stat())
            if is_same_file and old.is_unchanged():
                return False
            new = _OpenFile(self._path, self._keys)
        except FileNotFoundError:
            return False  # between the two steps of a rotation
        was_renamed = not is_same_file and status.st_nlink > 0
        self._files.append(new)
        new.now, new.seen = old.now, old.seen
        continues: bool | None = not was_renamed and new.is_unchanged()
        if not continues:
            new.now, new.seen = _Progress(), []
            continues = new.go_on_from(old, was_renamed=was_renamed)
        if continues is None:
            self._files.pop().file.close()
            return False
        if continues or not was_renamed:
            self._files.pop(-2).file.close()
        if not continues:
            logging.getLogger("banditsim").warning("%s was started afresh. Its rows count as new ones.", self._path)
        if len(self._files) > 1 + _ROTATED_FILES:
            self._files.pop(0).file.close()
        return True
