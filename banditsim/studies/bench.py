"""Where a piece of a study is run, in whichever process that is."""

import time
from collections.abc import Sequence

import numpy as np

from banditsim.online.simulation.replicate import Columns, run_replications
from banditsim.studies.backlog import Task
from banditsim.studies.settings import Setting, blaming
from banditsim.version import __version__
from banditsim.worlds.base import World

_REHEARSAL_STEPS = 200
_TELLING = ("regret", "exploration", "true_current", "true_optimal")


class Bench:
    def __init__(self, settings: Sequence[Setting]) -> None:
        self.settings, self.version = settings, __version__
        self._world = settings[0].world

    def _turn_to(self, world: World) -> None:
        """A world keeps megabytes of reference rows, and a grid may hold a thousand worlds."""
        if world is not self._world:
            for part, _ in self._world.mixture(np.zeros(1, np.int64)):
                for cached in ("reference", "shortfalls"):
                    vars(part).pop(cached, None)
            self._world = world

    def _run(self, setting: Setting, replications: range, steps: int, looks: Sequence[int]) -> Columns:
        self._turn_to(setting.world)
        with blaming(setting.name):
            return run_replications(
                setting.world, setting.agent, replications, steps=steps, looks=looks, **setting.options
            )

    def work(self, task: Task) -> tuple[Columns, float]:
        """The task's rows, and the seconds that they took."""
        setting, started = self.settings[task.setting], time.perf_counter()
        return self._run(setting, task.replications, setting.steps, task.looks), time.perf_counter() - started

    def rehearse(self, setting: Setting) -> list[float]:
        """Run a few steps, and return figures that would change if anything about the setting did.

        That also finds bad options before any long work, and compiles what workers will then find in the cache.
        """
        columns = self._run(setting, range(1), min(setting.steps, _REHEARSAL_STEPS), ())
        return [float(columns[name][0]) for name in _TELLING]
