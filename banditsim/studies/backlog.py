"""The replications still to run, handed out in pieces of about half a second to whoever is free."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from banditsim.online.simulation.replicate import Columns
from banditsim.studies.sheets import Sheet

_LONGEST, _SHORTEST = 0.5, 0.04  # seconds for a piece; they shrink near the end, so that all hands finish together
_FIRST_STEPS = 2_000  # in the piece that measures a setting's pace


class Task(NamedTuple):
    setting: int
    replications: range
    looks: list[int]


class Backlog:
    """Safe to use from several threads. `hands` is how many processes share the work."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self.sheets, self.hands, self.changed = sheets, 1, threading.Condition()
        self._waiting = deque(
            Task(index, span, sheet.looks if span.start < sheet.followed else [])
            for index, sheet in enumerate(sheets)
            for span in sheet.spans(done=False)
        )
        self._total = sum(sheet.replications * sheet.steps for sheet in sheets)
        self._untaken = self._unfinished = sum(map(self._steps, self._waiting))
        self._pace: dict[int, float] = {}  # seconds for a step of each setting
        self._latest_pace = math.inf

    def _steps(self, task: Task) -> int:
        return len(task.replications) * self.sheets[task.setting].steps

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def share_done(self) -> float:
        return 1 - self._unfinished / self._total

    def has_work_for(self, hands: int, seconds_each: float) -> bool:
        with self.changed:
            runs = sum(len(task.replications) for task in self._waiting)
            return runs >= hands and self._untaken * self._latest_pace > hands * seconds_each

    def take(self, *, in_advance: bool = False) -> Task | None:
        """A piece of work. A run that is long is not given `in_advance`: another hand may be free sooner."""
        with self.changed:
            if not self._waiting:
                return None
            whole = self._waiting[0]
            steps, pace = self.sheets[whole.setting].steps, self._pace.get(whole.setting)
            if in_advance and steps * (pace or self._latest_pace) > _LONGEST:
                return None
            aim = min(max(self._untaken * self._latest_pace / (4 * self.hands), _SHORTEST), _LONGEST)
            count = max(int((aim / pace if pace else _FIRST_STEPS) / steps), 1)
            task, rest = (
                whole._replace(replications=whole.replications[cut]) for cut in (slice(count), slice(count, None))
            )
            self._waiting.popleft()
            if rest.replications:
                self._waiting.appendleft(rest)
            self._untaken -= self._steps(task)
            return task

    def finish(self, task: Task, columns: Columns, seconds: float) -> None:
        with self.changed:
            self.sheets[task.setting].fill(task.replications, columns)
            self._pace[task.setting] = self._latest_pace = max(seconds, 1e-6) / self._steps(task)
            self._unfinished -= self._steps(task)
            self.changed.notify_all()

    def give_back(self, tasks: Iterable[Task]) -> None:
        with self.changed:
            for task in tasks:
                self._waiting.appendleft(task)
                self._untaken += self._steps(task)
            self.changed.notify_all()
