"""How long a live experiment waits for a reward."""

import time
from collections import deque
from datetime import timedelta
from typing import Any

import numpy as np

from banditsim.online.timing import check_window


class Window:
    """A number of later decisions, or a span of the wall clock. Decisions before `closed` are past it."""

    def __init__(self, length: Any, default_reward: float | None, bounds: Any) -> None:
        length = length.astype("m8[us]").item() if isinstance(length, np.timedelta64) else length
        self.by_clock = isinstance(length, timedelta)
        self.length = length.total_seconds() if isinstance(length, timedelta) else length
        check_window(self.length, default_reward, bounds)
        self.default_reward, self.closed = default_reward, 0
        self.times: deque[float] = deque()  # of the decisions from `closed` on

    def stamp(self, decisions: int, now: float | None = None) -> float | None:
        if self.by_clock:
            now = time.time() if now is None else now
            self.times.extend([now] * decisions)
        return now

    def due(self, decided: int) -> int:
        """The first decision whose window is still open, now that so many have been made."""
        if self.length is None:
            return 0
        if not self.by_clock:
            return max(int(decided - self.length), self.closed)
        first, cutoff = self.closed, time.time() - self.length
        for stamp in self.times:
            if stamp > cutoff:
                break
            first += 1
        return first

    def close(self, until: int) -> range:
        steps = range(self.closed, until)
        for _ in steps if self.by_clock else ():
            self.times.popleft()
        self.closed = until
        return steps
