"""A live experiment's log on disk: Parquet parts that each cover a fixed stretch of decisions."""

import importlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.data.logs.base import PENDING
from banditsim.data.logs.reading import read_log
from banditsim.errors import StorageError
from banditsim.online.engine.engine import Engine
from banditsim.outputs import make_folder, sync_folder
from banditsim.storage import WriterLock

PART_ROWS = 2**15
PART_BYTES = 2**24
_LOGGER = logging.getLogger("banditsim")


def _part_name(first: int) -> str:
    return f"steps-{first + 1:012}.parquet"


class LogFolder:
    """A part is written again as it gains rows and rewards. Once a later decision is settled, it never changes.

    The parts before step `complete_until` are such, and the engine holds every row from there on.
    """

    def __init__(self, path: str | Path, part_rows: int, complete_until: int = 0) -> None:
        self.path = Path(path).resolve()
        self.part_rows = part_rows
        self.complete_until = complete_until
        self.lock: WriterLock | None = None
        self.refusal = ""  # why this experiment may read the folder but not write to it
        self._written: dict[int, tuple[int, ...]] = {}  # what each later part held when it was last written

    def claim(self, engine: Engine, *, new: bool = False) -> None:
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
            ours = set(map(_part_name, range(self.complete_until, engine.state.decided, self.part_rows)))
            has_other_parts = any(path.name not in ours for path in self.later_parts())
            if has_other_parts or not all(self._is_known(rows, engine) for rows in self._later_rows()):
                self._set_aside_later_parts()
            self._warn_of_missing_parts()
            importlib.import_module("banditsim.data.logs.log_format")  # which may be too late at the process's exit
            self.lock = lock
        except BaseException as error:
            lock.release()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot write {self.path}: {error.strerror or error}.") from error
            raise

    def later_parts(self) -> list[Path]:
        """Those that the engine could write again."""
        return sorted(
            path for path in self.path.glob("steps-*.parquet") if path.name >= _part_name(self.complete_until)
        )

    def complete_parts(self) -> list[Path]:
        return sorted(set(self.path.glob("steps-*.parquet")) - set(self.later_parts()))

    def _later_rows(self) -> Iterator[dict[str, NDArray[Any]]]:
        """The steps, rewards and any times in each of the later parts. One that cannot be read is written again."""
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile

        for path in self.later_parts():
            with suppress(ArrowException), ParquetFile(path) as part:
                table = part.read(["step", "reward", "time"])
                yield {name: table[name].to_numpy() for name in table.column_names}

    def last_step(self) -> int:
        """The latest step, counted from 1, in the later parts."""
        return max((int(rows["step"].max(initial=0)) for rows in self._later_rows()), default=0)

    def _is_known(self, rows: dict[str, NDArray[Any]], engine: Engine) -> bool:
        """Whether the engine has these decisions and their rewards, so that writing them again loses nothing."""
        steps = rows["step"] - 1
        first = int(steps.min(initial=engine.state.decided))
        stop = int(steps.max(initial=first - 1)) + 1
        if first < self.complete_until or stop > engine.state.decided:
            return False
        known = engine.rows(first, stop).decisions[steps - first]
        has_reward = (known["status"] != PENDING) & (known["reward"] == rows["reward"])
        is_at_another_time = np.abs(known["time"] - rows.get("time", np.nan)) > 0
        return bool((has_reward | np.isnan(rows["reward"])).all() and not is_at_another_time.any())

    def _set_aside_later_parts(self) -> None:
        """Rows from after the checkpoint that this experiment goes on from move to a subfolder, which readers skip."""
        numbers = [path.name.rpartition("-")[2] for path in self.path.glob("_superseded-*")]
        aside = self.path / f"_superseded-{max(map(int, filter(str.isdecimal, numbers)), default=0) + 1}"
        aside.mkdir()
        for path in reversed(self.later_parts()):
            path.rename(aside / path.name)
        sync_folder(self.path)
        _LOGGER.warning(
            "Warning: the log had decisions or rewards that this checkpoint or journal lacks. They are kept in %s.",
            aside,
        )

    def _warn_of_missing_parts(self) -> None:
        """They cannot be written again. No figure of the experiment needs them, so it goes on."""
        names = map(_part_name, range(0, self.complete_until, self.part_rows))
        missing = [name for name in names if not (self.path / name).exists()]
        if missing:
            _LOGGER.warning(
                "Warning: the log in %s lacks %s of its parts, from %s on. Put them back before you analyse it.",
                self.path,
                f"{len(missing):,}",
                missing[0],
            )

    def _part(self, engine: Engine, start: int) -> Log:
        return engine.to_log(engine.rows(start, min(start + self.part_rows, engine.state.decided)), is_part=True)

    def write(self, engine: Engine, partial: str, before_writing: Callable[[], None] | None = None) -> None:
        """Write the parts that have become full or complete, and of other changed ones "none", the "ends" or "all"."""
        assert self.lock is not None
        starts = range(self.complete_until, engine.state.decided, self.part_rows)
        for start in starts:
            stop = min(start + self.part_rows, engine.state.decided)
            is_complete = engine.settled > start + self.part_rows
            is_newly_full = stop - start == self.part_rows > self._written.get(start, (0,))[0]
            if not (
                is_complete
                or is_newly_full
                or partial == "all"
                or (partial == "ends" and start in (starts[0], starts[-1]))
            ):
                continue
            pending = int(np.count_nonzero(engine.chunk.between(start, stop).decisions["status"] == PENDING))
            contents = (
                stop - start,
                pending,
                len(engine.late_of(start, stop)),
                len(engine.retired_after),
            )
            if contents != self._written.get(start) or not (self.path / _part_name(start)).exists():
                self.lock.check()
                if before_writing is not None:
                    before_writing()
                self._part(engine, start).save(self.path / _part_name(start), overwrite=True)
                self._written[start] = contents
            if is_complete:
                self.complete_until = stop
                del self._written[start]

    def read(self, engine: Engine) -> Log:
        """The log as this experiment knows it, whatever a writer has put in the folder since."""
        self._warn_of_missing_parts()
        if self.lock is not None:
            return read_log(self.path)
        with tempfile.TemporaryDirectory() as name:
            for path in self.complete_parts():
                shutil.copy(path, name)
            for start in range(self.complete_until, engine.state.decided, self.part_rows):
                self._part(engine, start).save(Path(name, _part_name(start)))
            return read_log(name)

    def release(self) -> None:
        if self.lock is not None:
            self.lock.release()
            self.lock = None
