"""DREAM intervals and a verdict for an experiment that another system runs, from its log."""

import math
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.agents.base import Agent
from banditsim.agents.clipping import Clipping
from banditsim.data.design import failed_checks
from banditsim.data.encoding import columns_with_missing
from banditsim.data.features import Context
from banditsim.data.labels import match_labels
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_count, check_number
from banditsim.jit.draws import key_of
from banditsim.jit.lapack import one_thread
from banditsim.online.engine.config import Config, ConfigOptions, check_bounds
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.log_kernels import LogArrays, follow_rows, interleaved, log_arrays
from banditsim.online.results.status import Status
from banditsim.stats.design import FailedCheck

_SORTED_ROWS = 20
_THIN_SHARE = 0.02  # of rows that took the greedy action
_REPEATED_CHECK = 1e-4  # the p-value at which a design check fails when it is run again and again on a growing log


class _Follower(Agent):
    """The reward model alone: the log's own system made the decisions."""

    name = "reward model"


def context_of(log: Log, purpose: str) -> Context:
    """A log that has no column to spare has no context, and nobody needs asking."""
    if log.context is None and not log.spare_columns:
        return Context((), np.empty((len(log), 0)))
    return log.require_context(purpose)


def in_cost_terms(options: dict[str, Any], is_cost: bool) -> dict[str, Any]:
    """The engine maximises. With costs, ending up below a threshold is success, and above one futility."""
    if not is_cost:
        return options
    below, above, bounds = options.get("stop_below"), options.get("stop_above"), check_bounds(options.get("bounds"))
    return options | {
        "stop_below": None if above is None else -check_number("stop_above", above),
        "stop_above": None if below is None else -check_number("stop_below", below),
        "bounds": None if bounds is None else [0.0 - bound for bound in reversed(bounds)],
    }


def check_log(log: Log, config: Config) -> None:
    log.check_sizes(limits.REWARD_SIZE, limits.CONTEXT_SIZE)
    if config.bounds and len(log) and not config.bounds[0] <= log.reward.min() <= log.reward.max() <= config.bounds[1]:
        outcomes = -log.reward if log.is_cost else log.reward
        raise InputError(f"The log's outcomes run from {outcomes.min():g} to {outcomes.max():g}, outside the bounds.")


def sampled_by_weight(log: Log, seed: int) -> Log:
    """Keep each row with a probability in proportion to its weight, which leaves rows that all count alike."""
    if log.weight is None or not np.ptp(log.weight):
        return log
    luck = np.random.default_rng(key_of("weights", seed)).random(len(log))
    kept = log.take(np.flatnonzero(luck * log.weight.max() < log.weight))
    kept.weight, kept.pending_rows = None, log.pending_rows
    kept.notes += (f"To honour the row weights, {len(kept):,} of {len(log):,} rows were drawn in proportion to them.",)
    return kept


def _with_pending(log: Log, metrics: list[str]) -> LogArrays:
    """All rows, with those that have no reward back in their places."""
    parts = [part for part in (log, log.pending_rows) if part is not None]
    rows = [log_arrays(part, context_of(part, "Monitoring").values, metrics) for part in parts]
    if len(rows) == 1:
        return rows[0]
    return interleaved(rows, np.argsort(np.concatenate([part.step for part in parts]), kind="stable"))


def _is_sorted(outcomes: NDArray[np.float64]) -> bool:
    changes = np.diff(outcomes)
    return (changes > 0).any() != (changes < 0).any()


def _refuse_sorted(log: Log) -> None:
    """Randomised rows change action all the time. A file sorted by action would give a confident wrong answer."""
    counts = np.bincount(log.action_index)
    randomised = log.propensity is None or (1 - log.propensity).sum() > _SORTED_ROWS
    changes = np.count_nonzero(np.diff(log.action_index))
    if randomised and np.count_nonzero(counts > _SORTED_ROWS) > 1 and changes < np.count_nonzero(counts):
        raise InputError(
            "The log's rows are grouped by action, so they are not in the order of decision. Name a time column with "
            "--time (time=), or use evaluate, which needs no order."
        )


class LogMonitor(Status):
    """Follows a log in order, and scores the greedy policy of a reward model fitted to the rows before each one.

    model: as an agent's.
    warmup: first rows, which only train the model. By default 30, or 5 for each action if that is more.
    half_life: forget old rows in the model.
    default_reward, discard_pending: what to do with rows that have no reward. By default they hold back later rows.
    growing: more rows will come through `extend`, so a baseline or control need not have appeared yet.
    The other options are those of `ConfigOptions`. Without propensities, `exploration` must name a model.
    """

    title = "Monitor"

    def __init__(
        self,
        log: Log,
        *,
        model: Any = "ridge",
        warmup: int | None = None,
        half_life: float | None = None,
        default_reward: float | None = None,
        discard_pending: bool = False,
        growing: bool = False,
        **options: Unpack[ConfigOptions],
    ) -> None:
        if growing and log.weight is not None:
            raise InputError("Row weights need the whole log, so they cannot be used while following one.")
        log = sampled_by_weight(log, check_count("seed", options.get("seed", 0), at_least=0))
        self.sign, self._notes, self._growing = -1 if log.is_cost else 1, log.notes, growing
        if len(log) > 2 * _SORTED_ROWS and _is_sorted(log.reward):
            self._notes += (
                "The outcomes only ever move one way. If the file was sorted by them, no figure here holds.",
            )
        follower = _Follower(model=model, half_life=half_life, clipping=Clipping(warmup=warmup))
        self._config = config = Config.of(follower, **in_cost_terms(dict(options), log.is_cost))
        if log.propensity is None and (config.exploration == "exact" or config.rules.keys() & {"baseline", "winner"}):
            raise InputError(
                "The log has no propensities. Name them, or an exploration model and no baseline or winner."
            )
        if config.variance == "published" and config.exploration == "exact":
            raise InputError("The published variance needs an exploration model, such as exploration='share'.")
        if default_reward is not None and discard_pending:
            raise InputError("Rows without a reward can get a default or be discarded, not both.")
        self._silence = math.inf if discard_pending else math.nan
        if default_reward is not None:
            self._silence = self.sign * check_number("default_reward", default_reward)
            if config.bounds and not config.bounds[0] <= self._silence <= config.bounds[1]:
                raise InputError(f"default_reward is {default_reward:g}, outside the bounds.")
        _refuse_sorted(log)
        self.failed_checks: list[FailedCheck] = []
        self._pieces: list[LogArrays] = []
        self._checked_rows = 0
        self._start(log)
        self.extend(log)

    def _start(self, log: Log) -> None:
        features, rules = context_of(log, "Monitoring").features, dict(self._config.rules)
        for name, action in self._named_actions().items() if self._growing else ():
            if match_labels(log.actions, [action])[0] < 0:
                del rules[name]
        config = replace(self._config, rules=rules)
        self.engine = Engine(
            config, log.actions, features, [False] * len(features), action_features=log.action_features, chooses=False
        )
        self._latest = np.zeros(len(log.actions))

    def _named_actions(self) -> dict[str, Any]:
        named = {
            name: getattr(self._config.rules.get(name), key, None)
            for name, key in (("baseline", "action"), ("winner", "control"))
        }
        return {name: action for name, action in named.items() if action is not None}

    def extend(self, log: Log) -> None:
        """Take in the next rows. Their actions and categories must continue the lists of the earlier ones."""
        check_log(log, self._config)
        rows = _with_pending(log, [rule.metric for rule in self._config.guardrails])
        size = (self.steps + len(rows.actions)) * self.engine.row_bytes
        limits.check_limit("Bytes in the monitored log", size, limits.LOG_BYTES, "Use fewer context columns or rows.")
        self._pieces.append(rows)
        again = log.actions != self.actions  # a new action changes every earlier greedy choice
        if again:
            self._start(log)
            for piece in self._pieces[:-1]:
                _add_actions(piece, len(log.actions))
        engine, features = self.engine, context_of(log, "Monitoring").features
        for piece in self._pieces if again else [rows]:
            piece.contexts = _widened(piece.contexts, len(features), np.nan)
            gaps = zip_longest(
                engine.has_missing, columns_with_missing(Context(features, piece.contexts)), fillvalue=self.steps > 0
            )
            engine.widen(features, [old or new for old, new in gaps], {})
            if len(piece.units):
                engine.use_units()
            self._follow(piece)
        self._check_design(log)

    def _follow(self, rows: LogArrays) -> None:
        engine, row, count, rows.latest = self.engine, 0, len(rows.actions), self._latest
        with one_thread():
            while row < count:
                room = engine.make_room(max(count - row, 4096))
                row = follow_rows(engine.state, rows, row, min(row + room, count), self._silence)
                engine.offer(None)
                engine.raise_failure()
                engine.consult_monitors(self)

    def _check_design(self, log: Log) -> None:
        """On a growing log: each time it has doubled, and before a verdict is given."""
        rows = self.engine.state.observed
        if (
            rows
            and log.propensity is not None
            and not self.failed_checks
            and (rows >= 2 * self._checked_rows or self.engine.stopped)
        ):
            whole, self._checked_rows = self.log if self._pieces[1:] else log, rows
            whole.adaptive, whole.propensity_estimated = log.adaptive, log.propensity_estimated
            self.failed_checks = [
                check for check in failed_checks(whole) if not self._growing or check.p_value < _REPEATED_CHECK
            ]

    def _gives_bounds(self, estimator: str) -> bool:
        if estimator.startswith("guardrail"):  # it makes no use of propensities
            return True
        return not self.failed_checks and (estimator == "actions" or self.supported)

    @property
    def stopped(self) -> str | None:
        return None if self.failed_checks and self.engine.stopped != "guardrail" else self.engine.stopped

    def _verdict(self) -> list[str]:
        if self.failed_checks and self.stopped is None:
            return [
                "No verdict: the log fails a check of its design.",
                *(check.message for check in self.failed_checks),
            ]
        return super()._verdict()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"failed_checks": [check.to_dict() for check in self.failed_checks]}

    @property
    def warnings(self) -> list[str]:
        sentences, matched = [*self._notes, *super().warnings], int(self.engine.estimators.figures("dream")["matched"])
        if self._config.exploration != "exact":
            sentences.append(
                "The chance of a greedy decision is modelled, not logged. The intervals hold if that model or the "
                "reward model is right, and only if the context holds all that the log's system acted on."
            )
        for name in self._config.rules.keys() - self.engine.config.rules.keys():
            role = "baseline action" if name == "baseline" else "control"
            sentences.append(f"The {role} {self._named_actions()[name]} has not appeared in the log.")
        if self.supported and self.scored >= 50 and matched < _THIN_SHARE * self.scored:
            sentences.append(f"Only {matched:,} of {self.scored:,} scored rows took the greedy action.")
        return sentences


def _widened(table: NDArray[Any], columns: int, fill: float) -> NDArray[Any]:
    return (
        np.pad(table, ((0, 0), (0, columns - table.shape[1])), constant_values=fill)
        if columns > table.shape[1]
        else table
    )


def _add_actions(rows: LogArrays, actions: int) -> None:
    """Earlier rows that list every probability, or what was available, did not have the new actions on offer."""
    if len(rows.probabilities) and not len(rows.available):
        rows.available = np.ones(rows.probabilities.shape, bool)
    for name in ("probabilities", "available"):
        if len(table := getattr(rows, name)):
            setattr(rows, name, _widened(table, actions, 0))


def monitor_log(log: Any, **options: Any) -> LogMonitor:
    """The intervals and verdict after the last row of a `Log` or file. The options are those of `LogMonitor`.

    >>> from banditsim import worlds
    >>> monitor_log(worlds.Cosine().log(3_000), stop_above=3.0).stopped
    'success'
    """
    return LogMonitor(read_log(log, need_propensity=False, allow_pending=True), **options)
