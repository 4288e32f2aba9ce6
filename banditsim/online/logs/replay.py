"""An agent replayed against a log, by rejection sampling that honours the logged propensities."""

import math
from typing import Any, Unpack

import numpy as np

from banditsim import tuning
from banditsim.data.encoding import columns_with_missing
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_count
from banditsim.jit.draws import key_of
from banditsim.jit.lapack import one_thread
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.log_kernels import log_arrays, sample_rows
from banditsim.online.estimators.base import NEVER
from banditsim.online.logs.monitor import check_log, context_of, in_cost_terms, sampled_by_weight
from banditsim.online.results.status import Status
from banditsim.report.document import Section
from banditsim.stats.overlap import weights_stray

_FEW_STEPS = 200


class Replay(Status):
    """The run that an agent would have had on the log's population. `rows` of the log gave its `steps`."""

    def __init__(self, log: Log, config: Config, last_step: int) -> None:
        if not log.adaptive:  # such rows have no order of their own, and files are often sorted by action or outcome
            log = log.take(np.random.default_rng(key_of("order", config.seed)).permutation(len(log)))
        context = context_of(log, "Replaying an agent")
        self.title, self.sign = f"{config.agent.name} replayed on a log", -1 if log.is_cost else 1
        self.engine = engine = Engine(
            config, log.actions, context.features, columns_with_missing(context), action_features=log.action_features
        )
        self._notes, self.rows = log.notes, 0
        self._sampled = rows = log_arrays(log, context.values, engine.metrics)
        rows.key, rows.least_propensity = key_of("rejection", config.seed), _least_propensity(log)
        rows.latest = np.zeros(len(log.actions))
        if len(rows.units):
            engine.use_units(int(rows.units.max()) + 1)
        with one_thread():
            while self.rows < len(log) and self.steps < last_step and self.stopped is None:
                room = engine.make_room(len(log) - self.rows)
                self.rows = sample_rows(engine.state, rows, self.rows, min(last_step, self.steps + room))
                engine.offer(None)
                engine.raise_failure()
                engine.consult_monitors(self)
        self._check_support()

    def _check_support(self) -> None:
        """The agent's probability over the logged one averages 1 if the log could have taken every action."""
        mean = self._sampled.ratio_sum / self.rows
        error = math.sqrt(max(self._sampled.ratio_squares / self.rows - mean**2, 0) / self.rows)
        if self.rows >= tuning.LEAST_SCORES and weights_stray(min(mean, 1.0), error):
            raise InputError(
                f"The log cannot support a replay: it never tried about {1 - mean:.0%} of what the agent would do, "
                "or its propensities are wrong. Replay needs a log that gave every action some chance."
            )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"rows": self.rows}

    @property
    def warnings(self) -> list[str]:
        sentences = [*self._notes, *super().warnings]
        if self.steps < _FEW_STEPS and self.steps < self.rows / 2 and self.stopped is None:
            sentences.append(
                f"Only {self.steps:,} of {self.rows:,} rows could be used, because the log's smallest propensity is "
                f"{self._sampled.least_propensity:.3g}. To value a fixed policy on all rows, use evaluate."
            )
        return sentences

    def _sections(self) -> list[Section]:
        note = f"{self.steps:,} of {self.rows:,} log rows were kept, so that their actions follow the agent's choices."
        return [*super()._sections(), Section("Replay", notes=[note])]


def _least_propensity(log: Log) -> float:
    return float(log.propensity.min() if log.probabilities is None else log.probabilities[log.probabilities > 0].min())


def replay_log(log: Any, agent: Any = None, *, steps: int | None = None, **options: Unpack[ConfigOptions]) -> Replay:
    """Run an agent on a log's rows, until they run out, `steps` are taken, or a monitor fires.

    An adaptive log is taken in its own order, and any other is shuffled.

    The method is that of Li, Chu, Langford and Wang (2011), with rejection for uneven propensities.

    >>> from banditsim import worlds
    >>> replay_log(worlds.Cosine().log(3_000), "ts", steps=500).steps
    500
    """
    log = read_log(log)
    if not len(log):
        raise InputError("The log has no rows with a reward.")
    config = Config.of(agent, **in_cost_terms(dict(options), log.is_cost))
    check_log(log, config)
    return Replay(sampled_by_weight(log, config.seed), config, NEVER if steps is None else check_count("steps", steps))
