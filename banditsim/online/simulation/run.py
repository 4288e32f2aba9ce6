"""The result of a simulation."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.interval import Interval
from banditsim.online.results.charts import POLICY_TITLE
from banditsim.online.results.status import Status
from banditsim.online.results.summary import Summary
from banditsim.online.simulation.event_loop import REGRET
from banditsim.online.simulation.truth import Oracle, Truth
from banditsim.online.timing import Timing
from banditsim.report.document import Chart, Grid, Line, LineChart, Section
from banditsim.report.outcome import count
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

    def _truth_row(self, summary: Summary, words: str, interval: Interval, truth: float | None) -> list[object]:
        is_judged = truth is not None and interval.width is not None and not self.late
        held = ("yes" if interval.covers(truth or 0.0) else "no") if is_judged else ""
        return [words, summary.outcome.cell(interval), summary.outcome.number(truth, interval.se), held]

    def _sections(self, summary: Summary) -> list[Section]:
        outcome = summary.outcome
        truth = self.truth
        lost = f"{count(self.regret)} {'rewards' if outcome.is_rate else 'in total reward'}"
        notes = [
            f"The run cost about {lost}, compared with always taking the best action for each user (its regret). "
            f"That would give a {outcome.measure} of {outcome.number(truth.optimal, self.dream.se)}."
        ]
        if self.late:
            notes.append("True values count every reward, and the estimates only those within the window.")
        grid = None
        if self.scored and (summary.has_context or not summary.leads_with_actions):
            rows = [
                self._truth_row(summary, "Learnt policy, lately", self.current, truth.current),
                self._truth_row(summary, "Learnt policy, whole run", self.dream, truth.dream),
            ]
            grid = Grid(["Policy", "Estimate", "True value", "In the interval"], rows)
        first, *others = super()._sections(summary)
        return [first, Section("What only a simulation knows", grid, notes=notes), *others]

    def _charts(self, summary: Summary) -> list[Chart]:
        charts = super()._charts(summary)
        for place, chart in enumerate(charts):
            if isinstance(chart, LineChart) and chart.title.startswith(POLICY_TITLE) and self.truth.current is not None:
                level = {"true value lately": summary.outcome.scale * self.truth.current}
                charts[place] = replace(chart, levels={**chart.levels, **level})
        clock = self._oracle.clock
        steps = np.append(clock.snapshot_steps[: clock.taken], self.steps)
        regret = np.append(clock.snapshot_totals[: clock.taken, REGRET], self.regret)
        title = "Regret: reward lost against always taking the best action"
        charts.insert(1, LineChart(title, "Decisions", "Reward lost so far", [Line("", steps, regret)]))
        return charts
