"""An agent replayed against a log.

The agent learns from the rows that rejection sampling keeps, as if it had chosen their actions. Its figures come from
every row: each is scored, doubly robustly with the logged propensity, for the greedy policy that the agent had then. So
they estimate the value of the policies that the agent went through, as `dream` always does. The method is that of
Dudik, Erhan, Langford and Li (Sample-efficient nonstationary policy evaluation for contextual bandits).
"""

import math
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from banditsim import tuning
from banditsim.data import design
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_count
from banditsim.jit.compile import inner, kernel
from banditsim.jit.draws import key_of, uniform_at
from banditsim.jit.lapack import one_thread
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.online.engine.choosing import choose
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.log_kernels import LogRows, context_of, follow_rows, predict_row, take_row
from banditsim.online.engine.state import EngineState, failed
from banditsim.online.logs.monitor import check_log, has_actions, in_cost_terms, rows_of, sampled_by_weight, shape_of
from banditsim.online.records import NEVER
from banditsim.online.results.status import Status
from banditsim.online.results.summary import Summary
from banditsim.report.document import Section
from banditsim.stats.overlap import weights_stray

_FEW_STEPS = 200
_BINS_PER_DOUBLING = 8
_DOUBLINGS = 32


@struct
class Sampler(Struct):
    """A row's ratio is the agent's probability of its action over the logged one."""

    key: int
    scale: float  # a row is kept with probability scale * ratio
    counts: Floats  # of the ratios so far, by their logarithm; empty where the scale is fixed
    rows: float
    ratio_sum: float
    ratio_squares: float
    weighted_rewards: float


@inner()
def _note_ratio(sampler: Sampler, ratio: float, reward: float) -> None:
    """Move the scale to one over a high quantile of the ratios so far."""
    sampler.rows += 1
    sampler.ratio_sum += ratio
    sampler.ratio_squares += ratio * ratio
    sampler.weighted_rewards += ratio * reward
    if len(sampler.counts):
        place = math.ceil(_BINS_PER_DOUBLING * math.log2(max(ratio, 1.0)))
        sampler.counts[min(place, len(sampler.counts) - 1)] += 1
        place = 0
        below = sampler.counts[0]
        while below < (1 - tuning.REPLAY_QUANTILE) * sampler.rows:
            place += 1
            below += sampler.counts[place]
        sampler.scale = 2 ** (-place / _BINS_PER_DOUBLING)


@kernel()
def _sample_rows(state: EngineState, rows: LogRows, sampler: Sampler, first: int, stop: int, last_step: int) -> int:
    """Note each row's greedy action, and let the agent learn those that are kept. Returns the next row."""
    for row in range(first, stop):
        if state.decided >= last_step or failed(state):
            return row
        predict_row(state, rows, row)
        if not failed(state):
            choose(state)
        if failed(state):
            return row
        rows.greedy[row] = state.scores.greedy
        ratio = state.scores.probabilities[rows.actions[row]] / rows.propensities[row]
        if uniform_at(sampler.key, row) < sampler.scale * ratio:
            take_row(state, rows, row)
        _note_ratio(sampler, ratio, rows.rewards[row])
    return stop


class Replay(Status):
    """The run that an agent would have had on the log's population.

    `rows` of the log were scored, and the agent learnt from `steps` of them, which are its `log`.
    """

    ends_at_stop = True

    def __init__(self, log: Log, config: Config, last_step: int) -> None:
        super().__init__()
        self.context_failures = design.failed_checks(log)
        if not log.adaptive:  # such rows have no order of their own, and files are often sorted by action or outcome
            log = log.take(np.random.default_rng(key_of("order", config.seed)).permutation(len(log)))
        context = context_of(log, "Replaying an agent", needed=config.agent.personalises)
        actions = log.actions if has_actions(log) else ()
        self.title = f"{config.agent.name} replayed on a log"
        self.sign = -1 if log.is_cost else 1
        self.outcome_name = log.outcome_name
        self._notes = log.notes
        acting = replace(config, rules={}, monitors=[], estimators=[], exploration="exact", variance="sample")
        self._agent = Engine(acting, actions, **shape_of(log, context))
        scoring = replace(config, sticky=design.is_sticky(log))
        self.engine = Engine(scoring, actions, **shape_of(log, context), chooses=False)
        self.engine.of_log = {"own_draws": False, "estimated": log.propensity_estimated, "is_tested": True}
        self.engine.state.warmup = NEVER
        least = _least_propensity(log)
        self._is_exact = least * len(log.by_position().actions) >= tuning.REPLAY_LEAST_SHARE
        counts = np.zeros(0 if self._is_exact else _BINS_PER_DOUBLING * _DOUBLINGS)
        self._sampler = Sampler(
            key=key_of("rejection", config.seed), scale=least if self._is_exact else 1.0, counts=counts
        )
        rows = rows_of(self._agent, log, context)
        rows.greedy = np.zeros(len(log), np.int64)
        rows.statuses = rows.waited = np.empty(0, np.int64)
        scored = rows_of(self.engine, log, context)
        scored.greedy = rows.greedy
        scored.statuses = scored.waited = rows.statuses
        with one_thread():
            self._run(rows, scored, last_step)
        self._check_support()

    def _run(self, rows: LogRows, scored: LogRows, last_step: int) -> None:
        """The agent goes ahead as far as the next look, and the scoring follows."""
        agent = self._agent
        engine = self.engine
        count = len(rows.actions)
        while self.rows < count and self.steps < last_step and engine.inference.stop is None:
            if engine.state.warmup == NEVER and self.steps >= agent.state.warmup:
                engine.state.warmup = self.rows
            goal = min(last_step, agent.state.warmup if engine.state.warmup == NEVER else NEVER)
            room = min(each.make_room(count - self.rows) for each in (agent, engine))
            stop = min(count, self.rows + room, engine.inference.next_verdict_at(), engine.state.pause_at_observed)
            stop = _sample_rows(agent.state, rows, self._sampler, self.rows, stop, goal)
            agent.raise_failure()
            follow_rows(engine.state, scored, self.rows, stop)
            engine.raise_failure()
            engine.watch()
            engine.stop(engine.consult_own_monitors(self))
        engine.state.warmup = min(engine.state.warmup, self.rows)

    def _check_support(self) -> None:
        """The agent's probability over the logged one averages 1 if the log could have taken every action."""
        mean = self._sampler.ratio_sum / self.rows
        error = math.sqrt(max(self._sampler.ratio_squares / self.rows - mean**2, 0) / self.rows)
        if self._is_exact and self.rows >= tuning.LEAST_SCORES and weights_stray(min(mean, 1.0), error):
            raise InputError(
                f"The log cannot support a replay: it never tried about {1 - mean:.0%} of what the agent would do, "
                "or its propensities are wrong. Replay needs a log that gave every action some chance."
            )

    @property
    def rows(self) -> int:
        return self.engine.state.decided

    @property
    def steps(self) -> int:
        return self._agent.state.decided

    @property
    def forced(self) -> int:
        return self._agent.state.clipper.forced

    @property
    def mean_reward(self) -> float | None:
        """What the agent earned. Where the kept rows stray from its choices, all are weighted to follow them."""
        state = self._agent.state
        sampler = self._sampler
        if not state.settled_rewards:
            return None
        return self.sign * (
            state.reward_sum / state.settled_rewards if self._is_exact else sampler.weighted_rewards / sampler.ratio_sum
        )

    @property
    def log(self) -> Log:
        return self._agent.to_log(self._agent.rows(0, self.steps))

    @property
    def acting_engine(self) -> Engine:
        return self._agent

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"rows": self.rows}

    @property
    def warnings(self) -> list[str]:
        sentences = [*self._notes, *super().warnings]
        if self.steps < _FEW_STEPS and self.steps < self.rows / 2 and self.stopped is None:
            sentences.append(
                f"Only {self.steps:,} of {self.rows:,} rows could be learnt from, because the log seldom took the "
                "actions that the agent chose. To value a fixed policy, use evaluate."
            )
        return sentences

    def _sections(self, summary: Summary) -> list[Section]:
        follow = "so that their actions follow its choices"
        if not self._is_exact:
            follow = (
                "which follow its choices except where the log seldom took them, so a live run would learn differently"
            )
        note = f"The agent learnt from {self.steps:,} of {self.rows:,} rows, {follow}. The figures use every row."
        first, *others = super()._sections(summary)
        return [first, Section("Replay", notes=[note]), *others]


def _least_propensity(log: Log) -> float:
    table = log.by_position().probabilities
    return float(log.propensity.min() if table is None else table[table > 0].min())


def replay_log(log: Any, agent: Any = None, *, steps: int | None = None, **options: Unpack[ConfigOptions]) -> Replay:
    """Run an agent on a log's rows, until they run out, `steps` are taken, or a monitor fires.

    An adaptive log is taken in its own order, and any other is shuffled. A row is kept with a probability in proportion
    to the agent's propensity of its action over the logged one. Where the log's propensities are very uneven, the
    rows with the highest such ratios are always kept, so that the agent still has many to learn from.

    >>> from banditsim import worlds
    >>> replay_log(worlds.Cosine().log(3_000), "ts", steps=500).steps
    500
    """
    log = read_log(log)
    if not len(log):
        raise InputError("The log has no rows with a reward.")
    config = Config.of(agent, **in_cost_terms(dict(options), log.is_cost))
    check_log(log, config)
    config.check_named(log.actions)
    return Replay(sampled_by_weight(log, config.seed), config, NEVER if steps is None else check_count("steps", steps))
