"""The monitors that run in Python: a user's own, and `Drift` with a river detector."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditsim.data.logs.base import DISCARDED
from banditsim.online.monitors import own_copy
from banditsim.online.records import NEVER, LogChunk


class OwnMonitors:
    def __init__(self, monitors: Sequence[Any]) -> None:
        self.monitors = [own_copy(monitor) for monitor in monitors]
        self.shown = 0  # the settled decisions that they have seen
        self.looked_at = 0  # the count of rewards at their latest look

    def __bool__(self) -> bool:
        return bool(self.monitors)

    @property
    def due_at(self) -> int:
        """The count of rewards at which one of them looks next."""
        return min(((self.looked_at // each.every + 1) * each.every for each in self.monitors), default=NEVER)

    def show(self, chunk: LogChunk, warmup: int) -> None:
        """Hand them the greedy decisions' standardised residuals."""
        rows = chunk.between(warmup, NEVER).decisions
        rows = rows[(rows["action"] == rows["greedy"]) & (rows["status"] != DISCARDED) & (rows["noise"] > 0)]
        self.shown = chunk.stop
        for monitor in self.monitors:
            monitor.take_residuals((rows["reward"] - rows["greedy_mean"]) / np.sqrt(rows["noise"]))

    def first_to_fire(self, observed: int, status: Any) -> str | None:
        """Run those that are due."""
        before, self.looked_at = self.looked_at, observed
        for monitor in self.monitors:
            if observed // monitor.every > before // monitor.every and monitor.check(status):
                return monitor.name
        return None
