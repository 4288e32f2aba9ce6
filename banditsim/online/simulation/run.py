"""The result of a simulation."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.interval import Interval, format_number
from banditsim.models.river import RiverPolicy
from banditsim.online.engine.engine import Trial
from banditsim.online.results.status import Status
from banditsim.online.simulation.event_loop import REGRET, Stage
from banditsim.online.simulation.truth import Oracle, Truth
from banditsim.online.timing import Timing
from banditsim.report.document import Chart, Grid, Line, LineChart, Section
from banditsim.worlds.base import World


class Run(Status):
    """A simulated experiment, with what only a simulation can know: its regret and the true values."""

    interrupted = False

    def __init__(
        self, trial: Trial, stage: Stage, world: World, timing: Timing, policies: Sequence[RiverPolicy] = ()
    ) -> None:
        self._trial, self._stage, self.world, self._timing, self._policies = trial, stage, world, timing, policies
        self.title = f"{trial.design.agent.name} on {world.name}"

    @property
    def regret(self) -> float:
        """The mean reward lost over all steps, against always taking the best action."""
        return float(self._stage.totals[REGRET])

    @functools.cached_property
    def truth(self) -> Truth:
        return Oracle(self.world).measure(self._trial, self._stage, self._policies)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the files of `--out`."""
        self.write_files(folder, overwrite=overwrite)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"regret": self.regret, "truth": vars(self.truth), "interrupted": self.interrupted}

    @property
    def warnings(self) -> list[str]:
        found = super().warnings
        if self.world.most_steps is not None:
            found.append("In file order, current speaks of the latest rows, and its true value of the whole table.")
        return found

    def settings(self) -> dict[str, object]:
        return self.world.settings() | {"steps": self.steps} | super().settings() | self._timing.settings()

    def _sections(self) -> list[Section]:
        def row(name: str, truth: float | None, interval: Interval) -> list[object]:
            known = truth is not None and interval.lower is not None
            return [name, format_number(truth, interval.se), ("yes" if interval.covers(truth or 0) else "no") * known]

        truth = self.truth
        rows = [row("current", truth.current, self.current), row("dream", truth.dream, self.dream)]
        optimal = f"Always taking the best action is worth {format_number(truth.optimal)}."
        notes = [f"{optimal} Against that, the run lost {format_number(self.regret)} in all: its regret."]
        known = Section("What the simulation knows", Grid(["estimate", "true value", "covered"], rows), notes=notes)
        return [*super()._sections(), known]

    def _charts(self) -> list[Chart]:
        stage, charts = self._stage, super()._charts()
        if charts and isinstance(charts[0], LineChart):
            charts[0] = replace(charts[0], levels={**charts[0].levels, "true value at the end": self.truth.current})
        steps = np.append(stage.snapshot_steps[: stage.taken], self.steps)
        regret = np.append(stage.snapshot_totals[: stage.taken, REGRET], self.regret)
        charts.insert(1, LineChart("Regret", "step", "mean reward lost so far", [Line("regret", steps, regret)]))
        return charts
