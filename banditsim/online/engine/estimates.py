"""An engine's estimators: built when first needed, and brought up to date when read."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.errors import InputError
from banditsim.jit.calls import call_with, run_hook
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Floats, IntegerMatrix, Integers, Matrix
from banditsim.online.engine.config import Config
from banditsim.online.engine.decision_log import DecisionLog
from banditsim.online.engine.step import EngineState
from banditsim.online.estimators.averages import OwnAverage
from banditsim.online.estimators.base import Feed, Figures, OnlineEstimator, Setting
from banditsim.online.estimators.contrasts import Gain
from banditsim.online.estimators.dream import Dream
from banditsim.online.estimators.drift import DriftTest
from banditsim.online.estimators.guardrails import Metric
from banditsim.online.estimators.registry import ESTIMATORS, Factory
from banditsim.online.records import DecisionBuffer, LogChunk

_TRACE_ROWS = 2**16
# The estimator that checks each monitor. Where two fire on one row, the earlier wins.
_WATCHED_BY = {"success": "dream", "futility": "ceiling", "baseline": "gain", "precision": "dream", "winner": "actions"}


class Estimators:
    def __init__(
        self,
        state: EngineState,
        log: DecisionLog,
        setting: Callable[[Feed], Setting],
        config: Config,
        wanted: Sequence[str] | None,
    ) -> None:
        self._state, self._log, self._setting, self._rules = state, log, setting, config.rules
        self.factories: dict[str, Factory] = dict(ESTIMATORS)
        for given in config.estimators:
            if not isinstance(given.name, str) or given.name in self.factories:
                raise InputError(f"Each estimator needs a name of its own, and {given.name!r} is not one.")
            self.factories[given.name] = functools.partial(OwnAverage, copy.deepcopy(given))
        self._wanted = list(self.factories if wanted is None else wanted)
        checks: dict[str, Factory] = {
            f"guardrail {rule.metric}": functools.partial(Metric, rule) for rule in config.guardrails
        }
        checks |= {"drift": DriftTest} if "drift" in config.rules else {}
        self.factories |= checks | ({"gain": Gain} if "baseline" in config.rules else {})
        self.watched = list(
            dict.fromkeys([*(_WATCHED_BY[rule] for rule in _WATCHED_BY if rule in config.rules), *checks])
        )
        self.start = 0  # the first step that an estimator built from now on takes in
        self.built: dict[str, OnlineEstimator] = {}
        self.rebuild()

    def check_actions(self, count: int) -> None:
        limits.check_limit("Actions", count, limits.ACTIONS, "Group similar actions.")
        if "winner" in self._rules:
            limits.check_limit("Actions for a Winner monitor", count, limits.COMPARED_ACTIONS, "Group similar actions.")

    def rebuild(self) -> None:
        """Size every estimator for today's actions and units, and link those that monitors watch to the step."""
        self.check_actions(len(self._state.played))
        earlier, self.built = self.built, {}
        for name, estimator in earlier.items():
            self[name].take_over(estimator)
        self._state.feed.warmup = self._state.warmup
        self._state.feed.futility = getattr(self._rules.get("futility"), "threshold", -np.inf)
        self._state.watchers = hook_table(self[name] for name in self.watched)

    def __getitem__(self, name: str) -> OnlineEstimator:
        if name not in self.built:
            self.built[name] = self.factories[name](self._setting(self._state.feed))
            self.built[name].sums.cursor = self.start
        return self.built[name]

    def update(self, name: str, *, reading: bool = False) -> OnlineEstimator:
        """Show an estimator the settled rows that it has not seen."""
        estimator, state, feed = self[name], self._state, self._state.feed
        try:
            for chunk in self._log.chunks if estimator.sums.cursor < state.buffer.first else ():
                if chunk.first <= estimator.sums.cursor < chunk.first + len(chunk):
                    feed.buffer, feed.stop = _buffer_of(chunk), chunk.first + len(chunk)
                    run_hook(estimator.hook)
                    state.fault.check()
            if not state.buffer.first <= estimator.sums.cursor <= state.settled:
                raise InputError(f"{name} needs the earlier decisions, and they were not kept in memory (log=True).")
            feed.buffer, feed.stop, feed.learnt, feed.reading = state.buffer, state.settled, state.observed, reading
            run_hook(estimator.hook)
            state.fault.check()
        finally:
            feed.buffer, feed.reading = state.buffer, 0
        return estimator

    def update_all(self) -> None:
        """Call it before settled rows are dropped."""
        for name in dict.fromkeys([*self._wanted, *self.built]):
            self.update(name)

    def reading(self, name: str) -> Floats:
        return self.update(name, reading=True).sums.reading.copy()

    def figures(self, name: str, **options: Any) -> Figures:
        stopping = self._state.stopping
        at_stop = bool(stopping.fired) and stopping.settled == self._state.settled
        return self[name].figures(self.reading(name), at_stop, **options)

    def trace(self, names: Sequence[str], chunks: Iterable[LogChunk], steps: Integers | None) -> Iterator[Figures]:
        """Figures after every settled step, or after the given ones (rising, from 1), from fresh estimators."""
        state = self._state
        feed = Feed(**dict(state.feed.fields()))
        group, feed.learnt = EstimatorGroup(feed, [self.factories[name](self._setting(feed)) for name in names]), 0
        for whole in chunks:
            settled = whole.between(0, state.settled)
            for first in range(settled.first, settled.first + max(len(settled), 1), _TRACE_ROWS):
                chunk = settled.between(first, first + _TRACE_ROWS)
                looks = first + 1 + np.arange(len(chunk))
                looks = looks if steps is None else steps[(steps > first) & (steps <= first + len(chunk))]
                feed.buffer, table = _buffer_of(chunk), np.empty((len(looks), group.width))
                group.read(looks, table, first + len(chunk))
                at_stop = (looks == state.stopping.settled) & bool(state.stopping.fired)
                yield {"step": looks} | group.figures(table, at_stop)


class EstimatorGroup:
    """Estimators that are read together, many times, by one kernel. Their rows must be in the buffer."""

    def __init__(self, feed: Feed, estimators: Sequence[OnlineEstimator]) -> None:
        edges = np.cumsum([0, *(len(estimator.sums.reading) for estimator in estimators)]).tolist()
        self._columns = dict(zip(estimators, map(slice, edges, edges[1:]), strict=True))
        self._feed, self._hooks, self._readings, self.width = (
            feed,
            hook_table(estimators),
            np.zeros(edges[-1]),
            edges[-1],
        )
        for estimator, columns in self._columns.items():
            estimator.sums.reading = self._readings[columns]

    def read(self, looks: Integers, table: Matrix, stop: int) -> None:
        """Fill a row of the table after each look, and go on to step `stop`."""
        _read_at(self._feed, self._hooks, looks, stop, self._readings, table)

    def figures(self, table: Matrix, at_stop: Any, **dream_options: Any) -> Figures:
        figures: Figures = {}
        for estimator, columns in self._columns.items():
            figures |= estimator.figures(
                table[:, columns], at_stop, **(dream_options if isinstance(estimator, Dream) else {})
            )
        return figures


def hook_table(estimators: Iterable[OnlineEstimator]) -> IntegerMatrix:
    return np.array([(each.hook.address, each.hook.argument) for each in estimators], dtype=np.int64).reshape(-1, 2)


def _buffer_of(chunk: LogChunk) -> DecisionBuffer:
    buffer = DecisionBuffer()
    buffer.show(chunk)
    return buffer


@kernel()
def _read_at(feed: Feed, hooks: IntegerMatrix, looks: Integers, stop: int, readings: Floats, table: Matrix) -> None:
    for look in range(len(looks) + 1):
        feed.reading = look < len(looks)
        feed.stop = looks[look] if feed.reading else stop
        for hook in range(len(hooks)):
            call_with(hooks[hook, 0], (hooks[hook, 1],))
        for column in range(len(readings) if feed.reading else 0):
            table[look, column] = readings[column]
