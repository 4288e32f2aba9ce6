"""Where a live experiment is kept: a journal of one snapshot and the events since, and the Parquet log of them."""

import os
import time

from banditsim.errors import StorageError
from banditsim.online.engine.engine import Engine
from banditsim.online.live.events import Live
from banditsim.online.live.journal import Journal
from banditsim.online.live.log_folder import LogFolder
from banditsim.online.records import NEVER

_CHECK_SECONDS = 0.25  # between two looks at whether the files are still ours
_NO_EVENTS = b"[]"


class Store:
    """Either part may be absent. With neither, nothing is kept."""

    def __init__(self, folder: LogFolder | None = None) -> None:
        self.folder = folder
        self.journal: Journal | None = None
        self.refusal = ""  # why no call may change the experiment any more
        self.pid = os.getpid()
        self._check_at = 0.0
        self._has_failed = False

    @property
    def size(self) -> int:
        """Of the journal, or 0 if there is none."""
        return 0 if self.journal is None else self.journal.size

    @property
    def is_writing(self) -> bool:
        return not self.refusal and (self.folder is None or self.folder.lock is not None)

    @property
    def needed_from(self) -> int:
        """The first step that the log's folder may still need."""
        return NEVER if self.folder is None else self.folder.complete_until

    def prepare(self, live: Live) -> None:
        """Make sure that this process may write, and fold the journal's events into a new snapshot if they are many."""
        if self.refusal:
            raise StorageError(self.refusal)
        if self.folder is not None and self.folder.lock is None:
            self.folder.claim(live.engine)
        if self.journal is not None and self.journal.size >= self.journal.compact_at:
            self.journal.compact()

    def append(self, text: bytes, live: Live) -> None:
        journal = self.journal
        assert journal is not None
        self._has_failed = True
        if time.monotonic() > self._check_at:
            self._check_files()
        journal.append(text)
        self._has_failed = False
        if journal.size >= journal.compact_at:
            live.rules.upkeep_at = -1

    def cut(self, size: int) -> None:
        if self.journal is not None and not self.refusal:
            self.journal.cut(size)

    def _check_files(self) -> None:
        if self.journal is not None:
            self.journal.check()
        if self.folder is not None and self.folder.lock is not None:
            self.folder.lock.check()
        self._check_at = time.monotonic() + _CHECK_SECONDS

    def check(self, live: Live) -> None:
        """Raise unless a call could be stored now. After a failure, that is tried with a line that holds no event."""
        if self.refusal:
            raise StorageError(self.refusal)
        self._check_at = 0.0
        self._check_files()
        if self.journal is not None and self._has_failed:
            size = self.size
            try:
                self.append(_NO_EVENTS + b" " * 4_096, live)  # as long as a block of the disk
            finally:
                self.cut(size)

    def write_log(self, engine: Engine, partial: str) -> None:
        """The journal reaches the disk first, so that not even a power cut leaves the log ahead of it."""
        if self.folder is not None and self.folder.lock is not None:
            self.folder.write(engine, partial, None if self.journal is None else self.journal.flush_to_disk)

    def stop_writing(self, live: Live, reason: str) -> None:
        live.rules.upkeep_at = -1
        self.refusal = reason

    def after_fork(self, live: Live) -> None:
        """In the child. Its copy goes on as an experiment of its own, unless it shares files with the parent's."""
        live.ids.branch_off(live.engine.state.decided)
        if self.journal is None and not (self.folder and self.folder.lock):
            self.pid = os.getpid()
            return
        self.stop_writing(
            live,
            f"This experiment belongs to process {self.pid}, from which this one was forked, and only one process "
            "may write its files. To share an experiment among workers, use `banditsim serve`.",
        )
        if self.folder is not None:
            self.folder.release()

    def close(self, live: Live) -> None:
        """Write what the log's folder lacks, and let go of it and of the journal."""
        if os.getpid() == self.pid:
            self.write_log(live.engine, "all")
            self.stop_writing(
                live, "The experiment was closed. Go on from its checkpoint or journal with load or recover."
            )
            self.release()

    def release(self) -> None:
        if self.folder is not None:
            self.folder.release()
        if self.journal is not None:
            self.journal.close()
