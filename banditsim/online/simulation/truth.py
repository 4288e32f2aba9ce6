"""The true values behind a simulated run, measured afterwards from the policies that it went through.

A policy is scored on the world's reference rows, never on the run's own contexts: those share their luck with the
estimate, and would make every interval look as if it covered. The exceptions are worlds with no population apart from
their steps: a table in file order, and requests whose items come and go.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from banditsim.jit.calls import python_hook, run_hook
from banditsim.jit.draws import Draws, key_of
from banditsim.jit.structs import Floats, Integers, Matrix
from banditsim.online.engine.engine import Engine
from banditsim.online.estimators.block import FirstVisits
from banditsim.online.simulation.event_loop import BEST_MEAN, GREEDY_MEAN, Clock
from banditsim.online.simulation.setup import block_rows, snapshot_steps
from banditsim.stats.looks import stretch_start
from banditsim.worlds.base import World
from banditsim.worlds.requests import FromRequests

_SHARE_POINTS = 256
_LEAST_FINAL_STEPS = 256  # the latest policy is measured as closely as if it had stood for so many steps
_REQUESTS_AT_ONCE = 1_024

Parts = list[tuple[World, Floats]]


@dataclass(frozen=True)
class Truth:
    """What `dream` and `current` estimate, and the value of always taking the best action over `current`'s stretch."""

    dream: float | None
    current: float | None
    optimal: float


class Oracle:
    """Notes an engine's policies as the clock runs. Each stands for the steps that are nearer to it than to another."""

    def __init__(self, engine: Engine, clock: Clock, world_key: int = 0) -> None:
        self.engine = engine
        self.clock = clock
        self._world_key = world_key
        self.history = engine.model.history(len(clock.snapshot_steps) + 1, engine.policy)
        clock.note_policy = self.history.note
        marks = snapshot_steps()[: len(clock.snapshot_steps) + 1]
        self._edges = np.append(0, (marks[:-1] + marks[1:] + 1) // 2)
        self._run = -1
        self._measured = dict[World, Floats]()
        self._parts: dict[tuple[World, int, int, int], Parts] = {}
        self._probes: dict[World, tuple[Integers, Integers]] = {}

    def _steps_by_part(self, world: World, first: int, stop: int, taken: int) -> Parts:
        """For each unchanging part of the world: how many of these steps each of the first policies stands for."""
        if (key := (world, first, stop, taken)) not in self._parts:
            edges = np.append(self._edges[:taken], stop).clip(first, stop)
            lengths = np.diff(edges)
            parts = world.mixture(edges[:1])
            shares = [np.ones(taken)]
            if len(parts) > 1:
                count = _SHARE_POINTS * (16 if taken == 1 else 1)
                points = edges[:-1, None] + lengths[:, None] * (2 * np.arange(count) + 1) // (2 * count)
                shares = [share.reshape(points.shape).mean(axis=1) for _, share in world.mixture(points.ravel())]
            self._parts[key] = [
                (parts[at][0], lengths * share) for at, share in enumerate(shares) if (lengths * share).any()
            ]
        return self._parts[key]

    def _shortfalls(self, part: World, wanted: Floats | None = None) -> Floats:
        """Of each policy so far in one part of the world, or only of those with a weight. None is measured twice."""
        key = self.engine.state.key
        taken = self.clock.taken
        if key != self._run:  # the engine was wound back for another replication
            self._run, self._measured = key, {}
        if part not in self._probes:
            per_step = min(part.probes_per_step, self.history.probes_per_step)
            probes = np.minimum(per_step * np.diff(self._edges), len(part.shortfalls))
            self._probes[part] = probes, probes.cumsum() - probes
        if part not in self._measured:
            self._measured[part] = np.full(len(self._edges), np.nan)
        known, (probes, starts) = self._measured[part][:taken], self._probes[part]
        missing = np.isnan(known) if wanted is None else np.isnan(known) & (wanted > 0)
        tables = part.reference.context, part.shortfalls
        fresh = self.history.shortfalls(0, probes[:taken] * missing, starts[:taken] + key % len(tables[1]), *tables)
        np.copyto(known, fresh, where=missing)
        return known if wanted is None else np.where(wanted > 0, known, 0.0)

    def measured(self, world: World) -> Matrix:
        """What a checkpoint keeps in place of the policies."""
        return np.array([self._shortfalls(part) for part, _ in world.mixture(np.zeros(1, np.int64))])

    def go_on_from(self, world: World, measured: Matrix) -> None:
        self._run, parts = self.engine.state.key, world.mixture(np.zeros(1, np.int64))
        for (part, _), known in zip(parts, measured, strict=True):
            self._measured[part] = np.append(known, np.full(len(self._edges) - self.clock.taken, np.nan))
        self.history.skip(self.clock.taken)

    def _visits_by_part(self, world: World, first: int, stop: int) -> Parts:
        """`_steps_by_part` for sticky units, whose visits all count for the policy of their first."""
        taken = self.clock.taken
        first_visits = FirstVisits()
        labels = self.engine.units
        totals: dict[World, Any] = {}
        for start in range(0, stop, block_rows(world)):
            draws = Draws([self._world_key], start, min(start + block_rows(world), stop))
            units = np.array(labels.codes_of(np.asarray(world.draw(draws).unit).tolist()), np.int64)
            drawn_at = first_visits.recall("step of", draws.steps, units, first_visits.find(units, draws.steps))
            policies = np.minimum(self._edges.searchsorted(drawn_at, "right") - 1, taken - 1)
            for part, shares in world.mixture(draws.steps):
                totals[part] = totals.get(part, 0.0) + np.bincount(policies, shares * (draws.steps >= first), taken)
        return [(part, visits) for part, visits in totals.items() if visits.any()]

    def _own_mean(self, total: int, first: int, stop: int) -> float:
        """The mean of one of the clock's totals over these steps of the run itself."""
        clock = self.clock
        marks = np.append(clock.snapshot_steps[: clock.taken], self.engine.state.decided)
        totals = np.append(clock.snapshot_totals[: clock.taken, total], clock.totals[total])
        return float(np.diff(np.interp([first, stop], marks, totals))[0]) / (stop - first)

    def _optimal(self, world: World, first: int, stop: int) -> float:
        parts = self._steps_by_part(world, first, stop, 1)
        return sum(float(steps[0]) * part.optimal for part, steps in parts) / (stop - first)

    def _value(self, world: World, first: int, stop: int) -> float | None:
        """The average true value of the greedy policies of these steps."""
        state = self.engine.state
        clock = self.clock
        if stop <= first:
            return None
        if world.most_steps is not None:  # rows in file order are the population themselves
            return self._own_mean(GREEDY_MEAN, first, stop)
        if world.has_units and (not state.sticky or world.has_availability):
            # The figures are about this traffic, whose users the model has met. Only their general luck is taken out.
            shortfall = self._own_mean(BEST_MEAN, first, stop) - self._own_mean(GREEDY_MEAN, first, stop)
            return self._optimal(world, first, stop) - shortfall
        if state.sticky:
            parts = self._visits_by_part(world, first, stop)
        else:
            parts = self._steps_by_part(world, first, stop, clock.taken)
        total = sum(steps @ (part.optimal - self._shortfalls(part, steps)) for part, steps in parts)
        return float(total) / (stop - first)

    def _latest_stretch(self, start: int | None) -> tuple[int, int]:
        """`start` is the number of steps before it, if the caller knows that. With none settled, the last step."""
        state = self.engine.state
        first = max(int(stretch_start(state.settled)) if start is None else start, state.warmup)
        return (first, state.settled) if first < state.settled else (max(state.decided - 1, 0), max(state.decided, 1))

    def policy_value(self, world: World, start: int | None = None) -> float:
        """The true value of the greedy policy as it stands, in the world as it was over the latest stretch."""
        state = self.engine.state
        history = self.history
        value = 0.0
        first, stop = self._latest_stretch(start)
        run_hook(history.note)
        state.fault.check()
        try:
            for part, steps in self._steps_by_part(world, first, stop, 1):
                rows = len(part.shortfalls)
                probes = min(part.probes_per_step, history.probes_per_step) * max(state.decided, _LEAST_FINAL_STEPS)
                sample = np.array([min(probes, rows)]), np.array([state.key % rows])
                shortfall = history.shortfalls(self.clock.taken, *sample, part.reference.context, part.shortfalls)[0]
                value += float(steps[0] * (part.optimal - shortfall)) / (stop - first)
        finally:
            history.forget_last()
        return value

    def measure(self, world: World, start: int | None = None) -> Truth:
        state = self.engine.state
        first, stop = self._latest_stretch(start)
        return Truth(
            dream=self._value(world, state.warmup, state.settled),
            current=self._value(world, first, stop) if state.settled > state.warmup else None,
            optimal=self._optimal(world, first, stop),
        )


class RequestOracle(Oracle):
    """Where items come and go, no noted policy could stand for its neighbours. Each counts on its own request."""

    def __init__(self, engine: Engine, clock: Clock, world_key: int = 0) -> None:
        super().__init__(engine, clock, world_key)
        clock.note_policy = python_hook(lambda: None, engine.state.fault)

    def measured(self, world: World) -> Matrix:
        return np.empty((0, 0))

    def go_on_from(self, world: World, measured: Matrix) -> None:
        """The clock's totals are all that is needed."""

    def _optimal(self, world: World, first: int, stop: int) -> float:
        return self._own_mean(BEST_MEAN, first, stop)

    def _value(self, world: World, first: int, stop: int) -> float | None:
        return self._own_mean(GREEDY_MEAN, first, stop) if stop > first else None

    def policy_value(self, world: World, start: int | None = None) -> float:
        """Its shortfall is measured on a second draw of the latest stretch's requests."""
        assert isinstance(world, FromRequests)
        first, stop = self._latest_stretch(start)
        policy = self.engine.policy()
        shortfall = 0.0
        for step in range(first, stop, _REQUESTS_AT_ONCE):
            draws = Draws([key_of("policy", self._world_key)], step, min(step + _REQUESTS_AT_ONCE, stop))
            rows = world.draw(draws)
            shortfall += float((rows.best - rows.means[np.arange(len(draws)), rows.slots_of(policy)]).sum())
        return self._optimal(world, first, stop) - shortfall / (stop - first)
