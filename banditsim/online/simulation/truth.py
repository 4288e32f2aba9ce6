"""The true values behind a simulated run, measured afterwards from the policies that it went through.

A policy is scored on the world's reference rows, never on the run's own contexts: those share their luck with the
estimate, and would make every interval look as if it covered.
"""

from dataclasses import dataclass

import numpy as np

from banditsim.jit.calls import run_hook
from banditsim.jit.structs import Floats, Integers, Matrix
from banditsim.online.engine.engine import Engine
from banditsim.online.simulation.event_loop import GREEDY_MEAN, Clock
from banditsim.online.simulation.setup import snapshot_steps
from banditsim.worlds.base import World

_LEAST_FINAL_STEPS = 256
_SHARE_POINTS = 256

Parts = list[tuple[World, Floats]]


@dataclass(frozen=True)
class Truth:
    """What `dream` and `current` estimate, and the value of always taking the best action over `current`'s stretch."""

    dream: float | None
    current: float
    optimal: float


class Oracle:
    """Notes an engine's policies as the clock runs. Each stands for the steps that are nearer to it than to another."""

    def __init__(self, engine: Engine, clock: Clock) -> None:
        self.engine, self.clock = engine, clock
        self.history = engine.model.history(len(clock.snapshot_steps) + 1, engine.greedy_policy)
        clock.note_policy = self.history.note
        marks = snapshot_steps()[: len(clock.snapshot_steps) + 1]
        self._edges = np.append(0, (marks[:-1] + marks[1:] + 1) // 2)
        self._run, self._measured = -1, dict[World, Floats]()
        self._parts: dict[tuple[World, int, int, int], Parts] = {}
        self._probes: dict[World, tuple[Integers, Integers]] = {}

    def _steps_by_part(self, world: World, first: int, stop: int, taken: int) -> Parts:
        """For each unchanging part of the world: how many of these steps each of the first policies stands for."""
        if (key := (world, first, stop, taken)) not in self._parts:
            edges = np.append(self._edges[:taken], stop).clip(first, stop)
            lengths, parts = np.diff(edges), world.mixture(edges[:1])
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
        key, taken = self.engine.state.key, self.clock.taken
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

    def _dream(self, world: World) -> float | None:
        state, clock = self.engine.state, self.clock
        first, stop = state.warmup, state.settled
        if stop <= first:
            return None
        if world.most_steps is not None:  # rows in file order are the population themselves
            marks = np.append(clock.snapshot_steps[: clock.taken], state.decided)
            gains = np.append(clock.snapshot_totals[: clock.taken, GREEDY_MEAN], clock.totals[GREEDY_MEAN])
            return float(np.diff(np.interp([first, stop], marks, gains))[0]) / (stop - first)
        parts = self._steps_by_part(world, first, stop, clock.taken)
        return float(sum(steps @ (part.optimal - self._shortfalls(part, steps)) for part, steps in parts)) / (
            stop - first
        )

    def measure(self, world: World, current_from: float) -> Truth:
        """`current_from` is the first step, counted from 1, of the stretch that `current` speaks of, or NaN."""
        state, history = self.engine.state, self.history
        first, stop = max(state.decided - 1, 0), max(state.decided, 1)
        first, stop = (int(current_from) - 1, state.settled) if current_from <= state.settled else (first, stop)
        dream, current, optimal = self._dream(world), 0.0, 0.0
        run_hook(history.note)
        state.fault.check()
        try:
            for part, steps in self._steps_by_part(world, first, stop, 1):
                per_step, rows = min(part.probes_per_step, history.probes_per_step), len(part.shortfalls)
                probes = (
                    np.array([min(per_step * max(state.decided, _LEAST_FINAL_STEPS), rows)]),
                    np.array([state.key % rows]),
                )
                shortfall = history.shortfalls(self.clock.taken, *probes, part.reference.context, part.shortfalls)[0]
                share = float(steps[0]) / (stop - first)
                current, optimal = current + share * (part.optimal - float(shortfall)), optimal + share * part.optimal
        finally:
            history.forget_last()
        return Truth(dream, current, optimal)
