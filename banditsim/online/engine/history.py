"""The decisions and late rewards that an engine still holds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError
from banditsim.online.records import Layout, LogChunk, join
from banditsim.stats.late import LATE, NO_LATE

NOT_KEPT = "This needs the earlier decisions, and they were not kept in memory (log=True)."


@dataclass
class History:
    """Settled chunks that have left the buffer: all of them if the log is `in_memory`, and otherwise the latest."""

    in_memory: bool
    chunks: list[LogChunk] = field(default_factory=list)
    late_count: int = 0
    late_dropped: int = 0  # the first so many are no longer held
    _late: NDArray[Any] = field(default_factory=NO_LATE.copy)

    def rows(self, start: int, stop: int, buffer: LogChunk, layout: Layout) -> LogChunk:
        """The decisions from `start` up to `stop`. Rows that are both here and in the buffer are the buffer's."""
        parts = [buffer.between(start, stop)]
        for chunk in reversed(self.chunks):
            if parts[-1].first <= start:
                break
            parts.append(chunk.between(start, min(stop, parts[-1].first)))
        if parts[-1].first > start and start < stop:
            raise InputError(NOT_KEPT)
        return join(parts[::-1], layout) if start < stop else LogChunk.blank(start, 0, layout)

    def chunks_before(self, buffer: LogChunk) -> list[LogChunk]:
        """The chunks without the rows that are also in the buffer."""
        return [chunk.between(0, buffer.first) for chunk in self.chunks if chunk.first < buffer.first]

    @property
    def late(self) -> NDArray[Any]:
        return self._late[: self.late_count - self.late_dropped]

    def late_between(self, first: int, stop: int) -> NDArray[Any]:
        """Those that came when from `first` up to `stop` decisions were settled."""
        late = self.late
        return late[late["after"].searchsorted(first) : late["after"].searchsorted(stop)] if len(late) else late

    def add_late(self, count_before: int, records: NDArray[Any]) -> None:
        """It is safe to repeat."""
        start = count_before - self.late_dropped
        if start + len(records) > len(self._late):
            self._late = np.concatenate([self._late[:start], np.zeros(start + 2 * len(records), LATE)])
        self._late[start : start + len(records)] = records
        self.late_count = count_before + len(records)

    def drop_before(self, step: int) -> None:
        self.chunks = [chunk for chunk in self.chunks if chunk.stop > step]
        old = int(self.late["after"].searchsorted(step))
        if old:  # one statement, so that an interrupt cannot part the two
            self._late, self.late_dropped = self.late[old:].copy(), self.late_dropped + old
