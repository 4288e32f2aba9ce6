"""DREAM intervals and a verdict for an experiment that another system runs, from its log."""

import math
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.agents.base import Agent
from banditsim.agents.clipping import Clipping
from banditsim.data import design
from banditsim.data.checks import Location
from banditsim.data.encoding import columns_with_missing
from banditsim.data.features import Context
from banditsim.data.labels import match_labels
from banditsim.data.log import Log
from banditsim.data.logs.base import DEFAULTED, DISCARDED, PENDING
from banditsim.data.logs.reading import read_log
from banditsim.data.schema import Schema
from banditsim.errors import InputError, check_count, check_number
from banditsim.jit.draws import key_of
from banditsim.jit.lapack import one_thread
from banditsim.online.engine.config import Config, ConfigOptions, check_bounds
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.log_kernels import LogRows, context_of, follow_rows, listed_items, log_rows
from banditsim.online.results.status import Status
from banditsim.stats.late import late_from_texts
from banditsim.stats.running import padded

_SORTED_ROWS = 20
_THIN_SHARE = 0.02  # of rows that took the greedy action
_REPEATED_CHECK = 1e-4  # the p-value at which a check of the context fails when it is run again on a growing log


class _Follower(Agent):
    """The reward model alone: the log's own system made the decisions."""

    name = "reward model"


def _schema_of(table: Context, levels: Any, earlier: Schema | None, **options: Any) -> Schema:
    """A feature that has had a missing cell keeps its column for that."""
    before = () if earlier is None else earlier.has_missing
    before = (*before, *[earlier is not None] * (len(table.features) - len(before)))
    gaps = zip(table.features, before, columns_with_missing(table), strict=True)
    has_missing = [feature.categories is None and (old or new) for feature, old, new in gaps]
    return Schema.of(table.features, has_missing, levels, closed=True, **options)


def shape_of(log: Log, context: Context, engine: Engine | None = None) -> dict[str, Any]:
    """What an engine is told of a log's columns. They continue those of an `engine` that has taken earlier rows."""
    stored = log.design or {}
    shape: dict[str, Any] = {
        "schema": _schema_of(context, stored.get("levels"), None if engine is None else engine.schema)
    }
    items = log.action_features
    if log.candidates is not None:
        items = Context(log.candidates.features, log.candidates.values[log.candidates.offered])
    if items is not None:
        earlier = None if engine is None else engine.candidate_schema
        shape["candidate_schema"] = _schema_of(items, stored.get("candidate_levels"), earlier, subject="candidate")
        is_catalogue = (
            has_actions(log) and log.action_features is not None and log.action_features.features == items.features
        )
        shape["catalogue"] = log.action_features.values if is_catalogue and log.action_features else None
    return shape


def has_actions(log: Log) -> bool:
    """Whether a log's actions are a list that can be compared one by one, and not candidates that come and go."""
    return log.candidates is None or (
        (log.design or {}).get("has_actions", True) and len(log.actions) <= limits.ACTIONS
    )


def rows_of(engine: Engine, log: Log, context: Context) -> LogRows:
    """A log's rows for an engine of its shape."""
    candidates = None
    if log.candidates is not None:
        items = log.candidates.items
        if not engine.actions:
            items = np.append(engine.items.codes_of(log.actions), -1)[items]
            engine.make_room_for_actions(len(engine.items))
        candidates = (items, log.candidates.values)
    elif engine.catalogue is not None:
        candidates = listed_items(engine.catalogue, log.available, len(log))
    if candidates is not None:
        engine.use_slots(candidates[0].shape[1])
    return log_rows(engine, log, context.values, candidates, engine.metrics)


def in_cost_terms(options: dict[str, Any], is_cost: bool) -> dict[str, Any]:
    """The engine maximises. With costs, ending up below a threshold is success, and above one futility."""
    if not is_cost:
        return options
    below = options.get("stop_below")
    above = options.get("stop_above")
    bounds = check_bounds(options.get("bounds"))
    return options | {
        "stop_below": None if above is None else -check_number("stop_above", above),
        "stop_above": None if below is None else -check_number("stop_below", below),
        "bounds": None if bounds is None else [0.0 - bound for bound in reversed(bounds)],
    }


def check_log(log: Log, config: Config) -> None:
    log.check_sizes(limits.REWARD_SIZE, limits.CONTEXT_SIZE)
    if config.bounds:
        location = Location("the log") if log.table is None else log.table.row_location("the outcome")
        is_outside = (log.reward < config.bounds[0]) | (log.reward > config.bounds[1])
        outcomes = -log.reward if log.is_cost else log.reward
        location.refuse(is_outside, "A number is outside the bounds", "Correct it, or widen the bounds.", outcomes)


def sampled_by_weight(log: Log, seed: int) -> Log:
    """Keep each row with a probability in proportion to its weight, which leaves rows that all count alike."""
    if log.weight is None or not np.ptp(log.weight):
        return log
    uniform = np.random.default_rng(key_of("weights", seed)).random(len(log))
    kept = log.take(np.flatnonzero(uniform * log.weight.max() < log.weight))
    kept.weight = None
    kept.pending_rows = log.pending_rows
    kept.missing_outcome = "drop"  # the steps that are left out are so by chance
    kept.notes += (f"To honour the row weights, {len(kept):,} of {len(log):,} rows were drawn in proportion to them.",)
    return kept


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

    A log that banditsim wrote says how its experiment was set up, and which action was greedy in each row. Those are
    the defaults, so the monitor finds the experiment's own figures. Name a `model` to value another model's policy.

    model: as an agent's.
    warmup: first rows, which only train the model. By default 30, or 5 for each action if that is more.
    half_life: forget old rows in the model.
    default_reward, discard_pending: what to do with rows that have no reward. By default they hold back later rows.
    growing: more rows will come through `extend`, so a baseline or control need not have appeared yet.
    The other options are those of `ConfigOptions`. Without propensities, `exploration` must name a model. `sticky` is
    by default whether the log's units keep their actions.
    """

    title = "Monitor"

    def __init__(
        self,
        log: Log,
        *,
        model: Any = None,
        warmup: int | None = None,
        half_life: float | str | None = "",
        default_reward: float | None = None,
        discard_pending: bool = False,
        growing: bool = False,
        **options: Unpack[ConfigOptions],
    ) -> None:
        super().__init__()
        if growing and log.weight is not None:
            raise InputError("Row weights need the whole log, so they cannot be used while following one.")
        log = sampled_by_weight(log, check_count("seed", options.get("seed", 0), at_least=0))
        self.sign = -1 if log.is_cost else 1
        self.outcome_name = log.outcome_name
        self._notes = log.notes
        self._growing = growing
        if len(log) > 2 * _SORTED_ROWS and _is_sorted(log.reward):
            self._notes += (
                "The outcomes only ever move one way. If the file was sorted by them, no figure here holds.",
            )
        stored = log.design or {}
        given = ({} if model is None else {"model": model}) | ({} if half_life == "" else {"half_life": half_life})
        self._keeps_greedy = bool(stored) and all(stored["model"].get(name) == value for name, value in given.items())
        clipping = Clipping(warmup=stored.get("warmup") if warmup is None else warmup)
        follower = _Follower(**stored.get("model", {}) | given, clipping=clipping)
        chosen = in_cost_terms(dict(options), log.is_cost)
        chosen["bounds"] = chosen.get("bounds") or stored.get("bounds") or _capped(log)
        chosen.setdefault("sticky", design.is_sticky(log))
        self._config = Config.of(follower, **chosen)
        self._check_options(log, default_reward, discard_pending)
        self._default_reward = None if default_reward is None else self.sign * default_reward
        self._discard_pending = discard_pending
        _refuse_sorted(log)
        self._pieces: list[Log] = []
        self._checked_rows = 0
        self._start(log)
        self.extend(log)

    def _check_options(self, log: Log, default_reward: float | None, discard_pending: bool) -> None:
        config = self._config
        if log.propensity is None and (config.exploration == "exact" or config.rules.keys() & {"baseline", "winner"}):
            raise InputError(
                "The log has no propensities. Name them, or an exploration model and no baseline or winner."
            )
        if config.variance == "published" and config.exploration == "exact":
            raise InputError("The published variance needs an exploration model, such as exploration='share'.")
        if default_reward is not None and discard_pending:
            raise InputError("Rows without a reward can get a default or be discarded, not both.")
        if default_reward is not None:
            low, high = config.bounds or (-math.inf, math.inf)
            if not low <= self.sign * check_number("default_reward", default_reward) <= high:
                raise InputError(f"default_reward is {default_reward:g}, outside the bounds.")
        if not self._growing:
            config.check_named(log.actions)

    def _context(self, log: Log) -> Context:
        """Comparing actions needs no context. A policy's value does, so there the user must say which columns."""
        rules = self._config.rules
        compares = any(name.startswith(("winner", "baseline", "guardrail")) for name in rules)
        values_a_policy = bool(rules.keys() & {"success", "futility", "precision"})
        return context_of(log, "Monitoring", needed=values_a_policy or not compares)

    def _start(self, log: Log) -> None:
        actions = log.actions if has_actions(log) else ()
        self.engine = Engine(self._config, actions, **shape_of(log, self._context(log)), chooses=False)
        self.engine.of_log = {
            "is_tested": False,
            "own_draws": log.design is not None,
            "by_chance": log.missing_outcome is not None,
            "estimated": log.propensity_estimated,
        }
        self.engine.gaps = np.zeros(0, np.int64)
        self._last_step: int | None = None
        self._latest = np.zeros(0)

    def extend(self, log: Log) -> None:
        """Take in the next rows. Their actions and categories must continue the lists of the earlier ones."""
        check_log(log, self._config)
        size = (self.steps + len(log)) * self.engine.layout.row_bytes
        limits.check_limit("Bytes in the monitored log", size, limits.LOG_BYTES, "Use fewer context columns or rows.")
        self._pieces.append(self._answered(log.decisions()))
        with self._lock:
            pieces = self._pieces[-1:]
            if self.actions and log.actions != self.actions:  # a new action changes every earlier greedy choice
                self._start(log)
                pieces = [_with_shape_of(log, piece) for piece in self._pieces]
            for piece in pieces:
                self._follow(piece)
            self._check_context()

    def _answered(self, rows: Log) -> Log:
        """With what the user has said of the rows that have no reward."""
        assert rows.status is not None
        is_pending = rows.status == PENDING
        if self._default_reward is not None:
            rows.reward = np.where(is_pending, self._default_reward, rows.reward)
        if self._default_reward is not None or self._discard_pending:
            rows.status = np.where(is_pending, DISCARDED if self._discard_pending else DEFAULTED, rows.status)
        return rows

    def _follow(self, log: Log) -> None:
        engine = self.engine
        context = self._context(log)
        if self.steps:
            engine.reshape(**shape_of(log, context, engine))
        rows = rows_of(engine, log, context)
        if not self._keeps_greedy:
            rows.greedy = np.empty(0, np.int64)
        if not len(rows.probabilities) and log.propensity is not None and engine.candidate_schema is None:
            table = design.probability_table(log)
            if table is not None and table.ndim == 1:
                rows.probabilities = np.tile(table, (len(log), 1))
        rows.latest[: len(self._latest)] = self._latest[: len(rows.latest)]
        self._latest = rows.latest
        self._note_for_gate(log)
        row = 0
        with one_thread():
            while row < len(log):
                room = engine.make_room(max(len(log) - row, 4096))
                row = follow_rows(engine.state, rows, row, min(row + room, len(log)))
                engine.raise_failure()
                engine.stop(engine.consult_own_monitors(self))

    def _note_for_gate(self, log: Log) -> None:
        engine = self.engine
        first = self.steps
        gaps = design.step_gaps(log, self._last_step)
        engine.gaps = np.append(engine.gaps, np.zeros(len(log), np.int64) if gaps is None else gaps)
        self._last_step = self._last_step if gaps is None or log.step is None else int(log.step[-1])
        if log.late is not None and log.step is not None:
            late = late_from_texts(log.late, log.step, engine.actions, first)
            is_new = ~np.isin(late["step"], engine.history.late["step"])  # the last row's move on to the next
            engine.history.add_late(engine.history.late_count, late[is_new])
        for label, settled in (log.design or {}).get("retired", ()):
            if (place := int(match_labels(engine.actions, [label])[0])) >= 0:
                engine.retired_after.setdefault(place, settled)

    def _check_context(self) -> None:
        """On a growing log: each time it has doubled, and before a verdict is given."""
        self.engine.watch()
        rows = self.engine.state.observed
        first = self._pieces[0]
        if rows and not self.context_failures and (rows >= 2 * self._checked_rows or self.engine.inference.stop):
            self._checked_rows = rows
            whole = first
            if len(self._pieces) > 1 and first.propensity is not None and first.design is None:
                whole = self.log
                whole.adaptive, whole.propensity_estimated = first.adaptive, first.propensity_estimated
            found = design.context_failures(whole, self._config.sticky)
            self.context_failures = [check for check in found if not self._growing or check.p_value < _REPEATED_CHECK]

    @property
    def warnings(self) -> list[str]:
        sentences = [*self._notes, *super().warnings]
        matched = int(self.figures("dream")["matched"].item())
        if self._config.exploration != "exact":
            sentences.append(
                "The chance of each action is modelled, not logged. The intervals hold if that model or the "
                "reward model is right, and only if the context holds all that the log's system acted on."
            )
        for role, label in self._config.named_actions().items():
            if role not in self.engine.named():
                sentences.append(
                    f"The {'baseline action' if role == 'baseline' else role} {label} has not appeared in the log."
                )
        if self.supported and self.scored >= 50 and matched < _THIN_SHARE * self.scored:
            sentences.append(f"Only {matched:,} of {self.scored:,} rows took the learnt policy's action.")
        return sentences


def _capped(log: Log) -> tuple[float | None, float | None] | None:
    """A cap is a known limit. It lies below where costs were negated."""
    return None if log.cap is None else (-log.cap, None) if log.is_cost else (None, log.cap)


def _with_shape_of(latest: Log, earlier: Log) -> Log:
    """Earlier rows that list every probability, or what was available, did not have the new actions on offer."""
    log = earlier.take(slice(None))
    shape = (len(earlier), len(latest.actions))
    if log.candidates is None:
        if log.probabilities is not None and log.available is None:
            log.available = np.ones(log.probabilities.shape, bool)
        log.probabilities, log.available = (
            table if table is None else padded(table, shape) for table in (log.probabilities, log.available)
        )
        log.action_features = latest.action_features
    log.actions = latest.actions
    if log.context is not None and latest.context is not None:
        log.context = Context(
            latest.context.features, padded(log.context.values, (len(log), len(latest.context.features)), np.nan)
        )
    return log


def monitor_log(log: Any, **options: Any) -> LogMonitor:
    """The intervals and verdict after the last row of a `Log` or file. The options are those of `LogMonitor`.

    >>> from banditsim import worlds
    >>> monitor_log(worlds.Cosine().log(3_000), stop_above=3.0).stopped
    'success'
    """
    return LogMonitor(read_log(log, need_propensity=False, allow_pending=True), **options)
