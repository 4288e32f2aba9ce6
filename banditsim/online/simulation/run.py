"""The result of a simulation."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.interval import Interval, format_number
from banditsim.online.results.status import Status
from banditsim.online.simulation.event_loop import REGRET
from banditsim.online.simulation.truth import Oracle, Truth
from banditsim.online.timing import Timing
from banditsim.report.document import Chart, Grid, Line, LineChart, Section
from banditsim.worlds.base import World


class Run(Status):
    """A simulated experiment, with what only a simulation can know: its regret and the true values."""

    interrupted = False
    ends_at_stop = True

    def __init__(self, oracle: Oracle, world: World, timing: Timing) -> None:
        super().__init__()
        self.engine = oracle.engine
        self.world = world
        self._oracle = oracle
        self._timing = timing
        self.title = f"{self.engine.agent.name} on {world.name}"

    @property
    def regret(self) -> float:
        """The mean reward lost over all steps, against always taking the best action on offer."""
        return float(self._oracle.clock.totals[REGRET])

    @functools.cached_property
    def truth(self) -> Truth:
        with self._lock:
            return self._oracle.measure(self.world)

    @functools.cached_property
    def policy_value(self) -> float:
        """The true value of `policy`, the one that the run ended with."""
        with self._lock:
            return self._oracle.policy_value(self.world)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the files of `--out`."""
        self.write_files(folder, overwrite=overwrite)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"regret": self.regret, "truth": vars(self.truth), "interrupted": self.interrupted}

    def settings(self) -> dict[str, object]:
        return self.world.settings() | {"steps": self.steps} | super().settings() | self._timing.settings()

    def _sections(self) -> list[Section]:
        def row(name: str, truth: float | None, interval: Interval) -> list[object]:
            known = truth is not None and interval.width is not None and not self.late
            return [name, format_number(truth, interval.se), ("yes" if interval.covers(truth or 0) else "no") * known]

        truth = self.truth
        rows = [row("current", truth.current, self.current), row("dream", truth.dream, self.dream)]
        optimal = f"Always taking the best action is worth {format_number(truth.optimal)}."
        notes = [f"{optimal} Against that, the run lost {format_number(self.regret)} in all: its regret."]
        notes += ["True values count every reward, and the estimates only those within the window."] * bool(self.late)
        known = Section("What the simulation knows", Grid(["estimate", "true value", "covered"], rows), notes=notes)
        return [*super()._sections(), known]

    def _charts(self) -> list[Chart]:
        clock, charts = self._oracle.clock, super()._charts()
        if charts and isinstance(charts[0], LineChart) and self.truth.current is not None:
            charts[0] = replace(charts[0], levels={**charts[0].levels, "true value lately": self.truth.current})
        steps = np.append(clock.snapshot_steps[: clock.taken], self.steps)
        regret = np.append(clock.snapshot_totals[: clock.taken, REGRET], self.regret)
        charts.insert(1, LineChart("Regret", "step", "mean reward lost so far", [Line("regret", steps, regret)]))
        return charts
