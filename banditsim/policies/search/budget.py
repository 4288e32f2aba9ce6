"""What a search may spend: threads and time. It also passes on progress."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from banditsim.errors import check_count, check_number

Item = TypeVar("Item")
Answer = TypeVar("Answer")
Progress = Callable[[float], None]

WORTH_THREADS = 100_000  # row visits a task; below this, starting threads costs more than they save


@dataclass(frozen=True)
class SearchBudget:
    jobs: int = 1
    deadline: float = math.inf
    progress: Progress | None = None
    first: float = 0.0  # the stretch of the whole job that this part reports on
    last: float = 1.0

    @classmethod
    def allow(cls, *, jobs: int | None, seconds: float | None, progress: Progress | None) -> "SearchBudget":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        budget = math.inf if seconds is None else check_number("seconds", seconds, above=0)
        return cls(cores if jobs is None else check_count("jobs", jobs), time.monotonic() + budget, progress)

    @property
    def spent(self) -> bool:
        return time.monotonic() > self.deadline

    def part(self, first: float, last: float) -> "SearchBudget":
        """The budget for one stretch of this work, as shares of it."""
        length = self.last - self.first
        return replace(self, first=self.first + first * length, last=self.first + last * length)

    def with_time_share(self, share: float) -> "SearchBudget":
        """The same budget with only a share of the time that is left."""
        now = time.monotonic()
        return replace(self, deadline=now + share * (self.deadline - now))

    def quiet(self) -> "SearchBudget":
        return replace(self, progress=None)

    def report(self, share: float) -> None:
        if self.progress is not None:
            self.progress(self.first + share * (self.last - self.first))

    def map(self, task: Callable[[Item], Answer], items: Sequence[Item], *, size: int) -> list[Answer]:
        """Answers in the items' order. No thread outlives the call, so the process stays safe to fork."""
        if min(self.jobs, len(items)) == 1 or size < WORTH_THREADS:
            return self._gather(map(task, items), len(items))
        with ThreadPoolExecutor(self.jobs) as pool:
            return self._gather(pool.map(task, items), len(items))

    def _gather(self, coming: Iterator[Answer], count: int) -> list[Answer]:
        answers = []
        for answer in coming:
            answers.append(answer)
            self.report(len(answers) / count)
        return answers
