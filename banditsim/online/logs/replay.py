"""An agent replayed against a log, by rejection sampling that honours the logged propensities."""

import math
from typing import Any, Unpack

import numpy as np

from banditsim.data.encoding import gaps_in
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_count
from banditsim.jit.draws import key_of
from banditsim.jit.lapack import one_thread
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import NEVER, Trial
from banditsim.online.engine.log_kernels import logged, sample_rows
from banditsim.online.logs.monitor import check_bounds, context_of, in_cost_terms
from banditsim.online.results.status import Status
from banditsim.report.document import Section

_FEW_STEPS = 200


class Replay(Status):
    """The run that an agent would have had on the log's population. `rows` of the log gave its `steps`."""

    def __init__(self, log: Log, design: Config, last_step: int) -> None:
        if not log.adaptive:  # such rows have no order of their own, and files are often sorted by action or outcome
            log = log.take(np.random.default_rng(key_of("order", design.seed)).permutation(len(log)))
        context = context_of(log, "Replaying an agent")
        self.title, self.sign = f"{design.agent.name} replayed on a log", -1 if log.is_cost else 1
        self._trial = trial = Trial(design, log.actions, context.features, gaps_in(context))
        self._notes, self.rows = log.notes, 0
        self._sampled = rows = logged(log, context.values)
        rows.key, rows.least_propensity = key_of("rejection", design.seed), _least_propensity(log)
        with one_thread():
            while self.rows < len(log) and self.steps < last_step and self.stopped is None:
                room = trial.make_room(len(log) - self.rows)
                self.rows = sample_rows(trial.engine, rows, self.rows, min(last_step, self.steps + room))
                trial.raise_failure()
                trial.consult_monitors(self)
        self._check_support()

    def _check_support(self) -> None:
        """The agent's probability over the logged one averages 1 if the log could have taken every action."""
        mean = self._sampled.ratio_sum / self.rows
        error = math.sqrt(max(self._sampled.ratio_squares / self.rows - mean**2, 0) / self.rows)
        if self.rows >= 50 and mean + 4 * error < 0.9:
            raise InputError(
                f"The log cannot support a replay: it never tried about {1 - mean:.0%} of what the agent would do, "
                "or its propensities are wrong. Replay needs a log that gave every action some chance."
            )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"rows": self.rows}

    @property
    def warnings(self) -> list[str]:
        found = [*self._notes, *super().warnings]
        if self.steps < _FEW_STEPS and self.steps < self.rows / 2 and self.stopped is None:
            found.append(
                f"Only {self.steps:,} of {self.rows:,} rows could be used, because the log's smallest propensity is "
                f"{self._sampled.least_propensity:.3g}. To value a fixed policy on all rows, use evaluate."
            )
        return found

    def _sections(self) -> list[Section]:
        note = f"{self.steps:,} of {self.rows:,} log rows were kept, so that their actions follow the agent's choices."
        return [*super()._sections(), Section("Replay", notes=[note])]


def _least_propensity(log: Log) -> float:
    return float(log.propensity.min() if log.probabilities is None else log.probabilities[log.probabilities > 0].min())


def replay_log(log: Any, agent: Any = None, *, steps: int | None = None, **options: Unpack[ConfigOptions]) -> Replay:
    """Run an agent on a log's rows, until they run out, `steps` are taken, or a monitor fires.

    An adaptive log is taken in its own order, and any other is shuffled.
    """
    log = read_log(log)
    if not len(log):
        raise InputError("The log has no rows with a reward.")
    design = Config.of(agent, **in_cost_terms(dict(options), log.is_cost))
    check_bounds(log, design)
    return Replay(log, design, NEVER if steps is None else check_count("steps", steps))
