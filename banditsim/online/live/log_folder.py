"""A live experiment's log on disk: Parquet parts that each cover a fixed stretch of decisions."""

import importlib
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import StorageError
from banditsim.online.records import PENDING, LogChunk
from banditsim.outputs import make_folder, sync_folder
from banditsim.storage import WriterLock

PART_ROWS, PART_BYTES = 2**15, 2**24


def _part_name(first: int) -> str:
    return f"steps-{first + 1:012}.parquet"


class LogFolder:
    """A part is written again as it gains rows and rewards. Once it has them all it is complete, and never changes.

    Part n starts at step `origin + n * part_rows`. The buffer holds every row from the first part that is not complete.
    """

    def __init__(self, path: str | Path, part_rows: int, origin: int = 0) -> None:
        self.path, self.part_rows, self.origin = Path(path).resolve(), part_rows, origin
        self.lock: WriterLock | None = None
        self.refusal = ""  # why this experiment may read the folder but not write to it
        self.complete: set[int] = set()  # the first steps of parts that are, among those in the buffer
        self._written: dict[
            int, tuple[int, NDArray[np.int64]]
        ] = {}  # of the others: their rows, and which were pending

    def start_of(self, step: int) -> int:
        return step - (step - self.origin) % self.part_rows

    def claim(self, buffer: LogChunk, *, new: bool = False) -> None:
        """Become the folder's one writer."""
        if self.refusal:
            raise StorageError(self.refusal)
        if self.path.exists() and not self.path.is_dir():
            raise StorageError(f"The log goes to a folder, and {self.path} is a file.")
        make_folder(self.path)
        lock = WriterLock(self.path)
        try:
            if new and any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise StorageError(f"The log goes to a new or empty folder, and {self.path} is neither.")
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            self._set_aside_later_parts(buffer)
            importlib.import_module("banditsim.data.logs.log_format")  # which may be too late at the process's exit
            self.lock = lock
        except BaseException as error:
            lock.release()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot write {self.path}: {error.strerror or error}.") from error
            raise

    def _set_aside_later_parts(self, buffer: LogChunk) -> None:
        """Rows from after the checkpoint that this experiment goes on from move to a subfolder, which readers skip."""
        from pyarrow.parquet import ParquetFile

        kept = set(map(_part_name, self.complete))
        parts = sorted(path for path in self.path.glob("steps-*.parquet") if path.name not in kept)
        parts = [path for path in parts if path.name >= _part_name(buffer.first)]
        ours = set(map(_part_name, self._starts(buffer)))
        if all(path.name in ours for path in parts):
            with ParquetFile(parts[-1]) if parts else nullcontext() as last:
                if last is None or last.read(["step"])[0].to_numpy().max(initial=0) <= buffer.first + len(buffer):
                    return
        numbers = [path.name.rpartition("-")[2] for path in self.path.glob("_superseded-*")]
        aside = self.path / f"_superseded-{max(map(int, filter(str.isdecimal, numbers)), default=0) + 1}"
        aside.mkdir()
        for path in reversed(parts):
            path.rename(aside / path.name)
        sync_folder(self.path)

    def _starts(self, buffer: LogChunk) -> list[int]:
        """Of the parts in the buffer that are not complete."""
        starts = range(buffer.first, buffer.first + len(buffer), self.part_rows)
        return [start for start in starts if start not in self.complete]

    def write(self, buffer: LogChunk, to_log: Callable[[LogChunk], Log], *, partial: str) -> None:
        """Write the parts that have become full or complete, and of other changed ones "none", the "ends" or "all"."""
        assert self.lock is not None
        starts = self._starts(buffer)
        for start in starts:
            part = buffer.between(start, start + self.part_rows)
            status, (rows, pending) = part.decisions["status"], self._written.get(start, (0, np.empty(0, np.int64)))
            waiting = np.count_nonzero(status[pending] == PENDING)
            changed, full = len(part) > rows or waiting < len(pending), len(part) == self.part_rows
            wanted = partial == "all" or (partial == "ends" and start in (starts[0], starts[-1]))
            if changed and (wanted or (full and (len(part) > rows or not waiting))):
                self.lock.check()
                to_log(part).save(self.path / _part_name(start), overwrite=True)
                self._written[start] = rows, pending = len(part), np.flatnonzero(status == PENDING)
            if rows == self.part_rows and not len(pending):
                self.complete.add(start)
                del self._written[start]
        self.complete = {start for start in self.complete if start >= buffer.first}

    def read(self, buffer: LogChunk, to_log: Callable[[LogChunk], Log]) -> Log:
        """The log as this experiment knows it, whatever a writer has put in the folder since."""
        if self.lock is not None:
            self.write(buffer, to_log, partial="all")
            return read_log(self.path)
        kept = set(map(_part_name, self.complete))
        with tempfile.TemporaryDirectory() as name:
            for path in self.path.glob("steps-*.parquet"):
                if path.name < _part_name(buffer.first) or path.name in kept:
                    Path(name, path.name).symlink_to(path)
            for start in self._starts(buffer):
                to_log(buffer.between(start, start + self.part_rows)).save(Path(name, _part_name(start)))
            return read_log(name)

    def release(self) -> None:
        if self.lock is not None:
            self.lock.release()
            self.lock = None
