"""A study's work: the table that each setting fills, the tasks that it is cut into, and the worker that runs them."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_count, error_context
from banditsim.limits import LOOKS, check_limit
from banditsim.online.simulation.replicate import Columns, run_replications
from banditsim.studies.grid import Setting
from banditsim.version import __version__

FOLLOWED = 1_000  # unless looks are asked for, this many runs draw the curves over time: a look costs as much as a run
_HALVINGS = 6
_EARLIEST_LOOK = 40
_LONGEST_TASK = 0.5  # seconds
_SHORTEST_TASK = 0.04
_TASKS_PER_WORKER = 4  # in the work that is left: tasks shrink near the end, so that all workers finish together
_FIRST_STEPS = 2_000  # in the task that measures a setting's pace
_BEST_PACE = 1e-7  # seconds for a step, until one has been measured
_DRY_RUN_STEPS = 200
_FINGERPRINT = ("regret", "exploration", "true_current", "true_optimal", "dream", "current_lower", "sequence_upper")

Looks = int | Sequence[int] | None


def steps_to_look_at(looks: Looks, steps: int) -> list[int]:
    """The steps before the last at which intervals are read."""
    if looks is None:
        return [steps >> times for times in range(_HALVINGS, 0, -1) if steps >> times >= _EARLIEST_LOOK]
    if isinstance(looks, str):
        raise InputError(f"looks must be a number of looks or a list of steps, not {looks!r}.")
    count = len(looks) if hasattr(looks, "__len__") else check_count("looks", looks)
    check_limit("Looks", count, LOOKS, "Take fewer looks.")
    if hasattr(looks, "__iter__"):
        marks = {check_count("Each of looks", look) for look in looks}
    else:
        marks = {steps * look // count for look in range(1, count)}
    return sorted(mark for mark in marks if 0 < mark < steps)


class ResultTable:
    """One setting's rows, filled in any order. The first `followed` replications have a row at each look too."""

    def __init__(self, replications: int, steps: int, looks: Looks) -> None:
        self.replications = replications
        self.steps = steps
        self.looks = steps_to_look_at(looks, steps)
        self.followed = min(replications, FOLLOWED) if looks is None else replications
        self.size = self.first_row(replications)
        self._columns: Columns = {}
        self.done: NDArray[np.bool_] = np.zeros(0, bool)

    def allocate(self) -> None:
        """Start with no rows. This takes memory, so the size is judged first."""
        self._columns = {}
        self.done = np.zeros(self.replications, bool)

    def first_row(self, replication: int) -> int:
        return replication + min(replication, self.followed) * len(self.looks)

    def spans(self, *, done: bool) -> list[range]:
        """Stretches of replications that are all done, or all still to do, and have the same looks."""
        edges = {0, self.followed, self.replications, *(np.flatnonzero(np.diff(self.done)) + 1).tolist()}
        return [range(start, stop) for start, stop in pairwise(sorted(edges)) if self.done[start] == done]

    def _rows(self, span: range) -> slice:
        return slice(self.first_row(span.start), self.first_row(span.stop))

    def fill(self, span: range, columns: Columns) -> None:
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.zeros(self.size, values.dtype)
            elif values.itemsize > self._columns[name].itemsize:  # a monitor with a longer name has fired
                self._columns[name] = self._columns[name].astype(values.dtype)
            self._columns[name][self._rows(span)] = values
        self.done[span.start : span.stop] = True

    def read(self, span: range) -> Columns:
        return {name: values[self._rows(span)] for name, values in self._columns.items()}

    def final(self) -> Columns:
        """A value for each replication, at its end."""
        ends = np.arange(1, self.replications + 1)
        rows: Any = ends + np.minimum(ends, self.followed) * len(self.looks) - 1 if self.looks else slice(None)
        return {name: values[rows] for name, values in self._columns.items()}

    def history(self) -> Columns:
        """Tables of looks by followed replications. The last look is the end."""
        return {name: values.reshape(self.followed, -1).T for name, values in self.read(range(self.followed)).items()}


class Task(NamedTuple):
    setting: int
    replications: range
    looks: list[int]


class Finished(NamedTuple):
    task: Task
    columns: Columns
    seconds: float


class Schedule:
    """The replications still to run, cut into tasks by the pace measured so far."""

    def __init__(self, tables: Sequence[ResultTable]) -> None:
        self.tables = tables
        self.runs_left = sum(int(np.count_nonzero(~table.done)) for table in tables)
        self._steps = sum(table.replications * table.steps for table in tables)
        self._steps_left = sum(int(np.count_nonzero(~table.done)) * table.steps for table in tables)
        self._pace: dict[int, float] = {}  # seconds for a step of each setting
        self._latest_pace = _BEST_PACE

    @property
    def share_done(self) -> float:
        return 1 - self._steps_left / self._steps

    @property
    def seconds_left(self) -> float:
        return self._steps_left * self._latest_pace

    def tasks(self, workers: int = 1) -> Iterator[Task]:
        """Each is sized only when it is asked for."""
        for setting, table in enumerate(self.tables):
            for span in table.spans(done=False):
                looks = table.looks if span.start < table.followed else []
                while span:
                    count = max(int(self._steps_in_task(setting, workers) / table.steps), 1)
                    yield Task(setting, span[:count], looks)
                    span = span[count:]

    def _steps_in_task(self, setting: int, workers: int) -> float:
        if setting not in self._pace:
            return _FIRST_STEPS
        seconds = self.seconds_left / (_TASKS_PER_WORKER * workers)
        return min(max(seconds, _SHORTEST_TASK), _LONGEST_TASK) / self._pace[setting]

    def record(self, finished: Finished) -> None:
        task = finished.task
        table = self.tables[task.setting]
        table.fill(task.replications, finished.columns)
        steps = len(task.replications) * table.steps
        self._latest_pace = max(finished.seconds, 1e-6) / steps
        self._pace[task.setting] = self._latest_pace
        self._steps_left -= steps
        self.runs_left -= len(task.replications)


class Worker:
    """Runs tasks, in whichever process holds it."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self.settings = settings
        self.version = __version__
        self._world = settings[0].world
        self._warm = False

    def _replicate(self, setting: Setting, replications: range, steps: int, looks: Sequence[int]) -> Columns:
        if setting.world is not self._world:  # each keeps megabytes of reference rows, and there may be a thousand
            for part, _ in self._world.mixture(np.zeros(1, np.int64)):
                for cached in ("reference", "shortfalls"):
                    vars(part).pop(cached, None)
            self._world = setting.world
        with error_context(setting.name):
            return run_replications(
                setting.world, setting.agent, replications, steps=steps, looks=looks, **setting.options
            )

    def run(self, task: Task) -> Finished:
        if not self._warm:  # loading compiled code must not count as the setting's pace
            self.dry_run(task.setting)
        setting = self.settings[task.setting]
        started = time.perf_counter()
        columns = self._replicate(setting, task.replications, setting.steps, task.looks)
        return Finished(task, columns, time.perf_counter() - started)

    def dry_run(self, index: int) -> list[float]:
        """Run a few steps, and return figures that would change if anything about the setting did.

        That also finds bad options before any long work, and compiles what workers will then find in the cache.
        """
        setting = self.settings[index]
        self._warm = True
        columns = self._replicate(setting, range(1), min(setting.steps, _DRY_RUN_STEPS), ())
        return [float(columns[name][0]) for name in _FINGERPRINT]

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self.settings,), {"version": self.version}
