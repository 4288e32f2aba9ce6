"""How an experiment stands. Simulated runs, live experiments and monitored logs are all read through this."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.online.estimators.readings import COLUMN, new_readings
from banditsim.models.ridge import residual_variance
from banditsim.interval import Interval, defined
from banditsim.online.engine import stopping
from banditsim.online.engine.decision_log import join
from banditsim.online.engine.schema import Schema
from banditsim.models.river import RiverPolicy
from banditsim.online.engine.step import Engine
from banditsim.online.engine.engine import Trial
from banditsim.outputs import check_outputs, strict_json, write_text
from banditsim.policies.linear import LinearPolicy
from banditsim.report.document import Chart, Document, Section
from banditsim.report.result import Result

if TYPE_CHECKING:
    import pandas as pd

    from banditsim.data.log import Log

RUN_FILES = ("summary.json", "report.html", "log.parquet", "trace.parquet", "policy.json")


@dataclass(frozen=True)
class Stop:
    """The first monitor that fired: after how many decisions, and which bound passed which threshold."""

    monitor: str
    step: int
    bound: float | None
    threshold: float | None


class Status(Result):
    """Reading any of these changes nothing. Whatever the data cannot give yet is None."""

    title = "Experiment"
    sign = 1  # -1 where the outcomes are costs, which the engine sees negated
    _trial: Trial

    @property
    def actions(self) -> tuple[Any, ...]:
        return self._trial.actions

    @property
    def level(self) -> float:
        return self._trial.design.level

    @property
    def steps(self) -> int:
        return self._trial.engine.decided

    @property
    def pending(self) -> int:
        """Decisions that wait for their reward."""
        with self._trial.lock:
            return self._trial.pending

    @property
    def scored(self) -> int:
        """Decisions that the intervals rest on: those after the warm-up and before the oldest pending one."""
        return self._trial.engine.tally.count

    @property
    def forced(self) -> int:
        """Decisions that eigenvalue clipping took over."""
        return self._trial.engine.clipper.forced

    @property
    def mean_reward(self) -> float | None:
        with self._trial.lock:
            mean = self._trial.mean_reward
        return None if mean is None else self.sign * mean

    def _reading(self) -> list[float]:
        readings = new_readings(1)
        with self._trial.lock:
            self._trial.read_into(readings, 0)
        return readings[0].tolist()

    def _signed(self, value: float, se: float, lower: float, upper: float) -> Interval:
        found = Interval(value, se, lower, upper)
        return found if self.sign > 0 else -found

    def _interval(self, name: str) -> Interval:
        reading = self._reading()
        value, se, lower, upper = reading[COLUMN[name] : COLUMN[name] + 4]
        if not self._trial.chooses and reading[COLUMN["supported"]] == 0:
            se = lower = upper = math.nan
        return self._signed(value, se, lower, upper)

    @property
    def dream(self) -> Interval:
        """The average value of the greedy policies used so far."""
        return self._interval("dream")

    @property
    def current(self) -> Interval:
        """The value of the greedy policy as it stands now. Approximate while that policy still improves quickly."""
        return self._interval("current")

    @property
    def ceiling(self) -> float | None:
        """The most that more learning could reach, at any look. A calibrated heuristic if the model is wrong."""
        return defined(self.sign * self._reading()[COLUMN["ceiling"]])

    @property
    def sequence(self) -> Interval:
        """`dream` with bounds that hold at every step at once."""
        reading = self._reading()
        return self._signed(*(reading[COLUMN[n]] for n in ("dream", "dream_se", "sequence_lower", "sequence_upper")))

    @property
    def baselines(self) -> dict[str, Interval]:
        """Simpler estimates, for comparison: the mean reward after warm-up, inverse weighting, and the model alone."""
        return {
            "mean_reward": self._interval("reward"),
            "ipw": self._interval("ipw"),
            "direct": self._interval("direct"),
        }

    @property
    def gain(self) -> Interval | None:
        """How far the greedy policies beat the action of a `Baseline` monitor."""
        at = COLUMN["gain"]
        return Interval(*self._reading()[at : at + 4]) if "baseline" in self._trial.design.rules else None

    @property
    def support(self) -> float | None:
        """The mean importance weight: about 1 if the greedy action always had a chance of being played."""
        return defined(self._reading()[COLUMN["support"]])

    @property
    def supported(self) -> bool:
        return self._reading()[COLUMN["supported"]] != 0

    @property
    def stopped(self) -> str | None:
        """The name of the first monitor that fired."""
        return self._trial.stopped

    @property
    def verdict(self) -> Stop | None:
        with self._trial.lock:
            name, watch = self.stopped, self._trial.engine.watch
            if name is None:
                return None
            if watch.fired in (stopping.FUTILITY, stopping.SUCCESS):
                return Stop(name, watch.fired_at, self.sign * watch.bound, self.sign * getattr(watch, name))
            threshold = {stopping.PRECISION: watch.precision, stopping.BASELINE: watch.margin}.get(watch.fired)
            return Stop(name, watch.fired_at, defined(watch.bound), threshold)

    @property
    def policy(self) -> LinearPolicy | RiverPolicy:
        """A copy of the greedy policy as it stands now."""
        with self._trial.lock:
            return self._trial.policy()

    @property
    def log(self) -> "Log":
        """The decisions so far, ready for `evaluate` and `learn_tree`."""
        trial = self._trial
        with trial.lock:
            return join(list(trial.pages())).to_log(trial.actions, trial.features)

    @property
    def trace(self) -> "pd.DataFrame":
        """The intervals after each decision, up to the oldest pending one."""
        import pandas as pd

        from banditsim.online.results.trace import whole_trace

        with self._trial.lock:
            return pd.DataFrame(whole_trace(self._trial, self.sign), copy=False)

    def _context_schema(self) -> Schema:
        return Schema(self._trial.features, self._trial.has_missing, self._trial.levels, closed=True)

    def _appraised(self, context: Any) -> Engine:
        from banditsim.online.engine import live_kernels as desk
        from banditsim.online.engine import previews

        return previews.look(self._trial, self._context_schema(), context, None, desk.APPRAISE)

    def means(self, context: Any = None) -> NDArray[np.float64]:
        """The modelled mean reward of each action at one context."""
        with self._trial.lock:
            return self.sign * self._appraised(context).menu.means

    def mean_intervals(self, context: Any = None) -> dict[Any, Interval]:
        """Each action's mean reward at one context. The intervals hold only if the linear model is right."""
        with self._trial.lock:
            ridge, intervals = self._appraised(context).ridge, {}
            for index, action in enumerate(self.actions):
                se = math.sqrt(residual_variance(ridge, index) * ridge.leverages[index]) or math.nan
                intervals[action] = Interval.wald(self.sign * ridge.projections[index, 0], se, self.level)
            return intervals

    def to_dict(self) -> dict[str, Any]:
        with self._trial.lock:
            verdict, gain = self.verdict, self.gain
            return {
                "steps": self.steps,
                "pending": self.pending,
                "scored": self.scored,
                "forced": self.forced,
                "actions": list(self.actions),
                "context": [feature.name for feature in self._trial.features],
                "mean_reward": self.mean_reward,
                "dream": self.dream.to_dict(),
                "current": self.current.to_dict(),
                "ceiling": self.ceiling,
                "sequence": self.sequence.to_dict(),
                "baselines": {name: interval.to_dict() for name, interval in self.baselines.items()},
                **({} if gain is None else {"gain": gain.to_dict()}),
                "supported": self.supported,
                "stopped": self.stopped,
                "verdict": verdict and vars(verdict),
                "warnings": self.warnings,
            }

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        intervals = {"dream": self.dream, "current": self.current, "sequence": self.sequence, **self.baselines}
        return pd.DataFrame([{"estimate": name, **interval.to_dict()} for name, interval in intervals.items()])

    @property
    def warnings(self) -> list[str]:
        from banditsim.online.results import wording

        return wording.warnings(self, self._trial)

    def settings(self) -> dict[str, object]:
        return self._trial.design.settings()

    def _sections(self) -> list[Section]:
        from banditsim.online.results import wording

        return [wording.estimates(self, self._trial), wording.counts(self, self._trial)]

    def _charts(self) -> list[Chart]:
        from banditsim.online.results import charts

        with self._trial.lock:
            return charts.of_trial(self, self._trial)

    def document(self) -> Document:
        from banditsim.online.results import wording

        with self._trial.lock:
            verdict = wording.verdict(self, self._trial)
            return Document(self.title, verdict, self.warnings, self._sections(), self._charts, self.settings())

    def write_files(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the summary, the report, the greedy policy and, if they were kept in memory, the log and the trace."""
        from banditsim.online.results.trace import save_trace

        summary, report, log, trace, policy_file = paths = [Path(folder) / name for name in RUN_FILES]
        check_outputs(paths, overwrite=overwrite)
        if self._trial.archive.in_memory:
            self.log.save(log, overwrite=True)
            save_trace(self._trial, trace, self.sign)
        if isinstance(policy := self.policy, LinearPolicy):
            policy.save(policy_file, overwrite=True)
        write_text(report, self.to_html())
        write_text(summary, strict_json(self.to_dict() | {"settings": self.settings()}) + "\n")

    def __repr__(self) -> str:
        figures = f"steps={self.steps}, dream={self.dream}, current={self.current}, stopped={self.stopped!r}"
        return f"{type(self).__name__}({figures})"
