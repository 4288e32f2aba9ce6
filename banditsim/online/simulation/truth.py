"""The true values behind a simulated run, measured afterwards from the models that it went through.

A policy is scored on the world's reference rows, never on the run's own contexts: those share their luck with the
estimate, and would make every interval look as if it covered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from banditsim.data.encoding import Encoder
from banditsim.data.features import Context
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Cube, Floats, Matrix
from banditsim.models.river import RiverPolicy
from banditsim.online.engine.engine import Trial
from banditsim.online.simulation.event_loop import GREEDY_MEAN, Stage
from banditsim.policies.linear import best_action
from banditsim.worlds.base import World

_LEAST_FINAL_STEPS = 256
_PYTHON_PROBES_PER_STEP = 8
_SHARE_POINTS = 16


@dataclass(frozen=True)
class Truth:
    """What `dream` and `current` estimate, and the value of always taking the best action."""

    dream: float | None
    current: float
    optimal: float


@kernel()
def _shortfall(
    encoder: Encoder, models: Cube, steps: Floats, contexts: Matrix, shortfalls: Matrix, probes: int, row: int
) -> float:
    """The models' mean shortfalls, each times its number of steps. Each takes the next stretch of reference rows."""
    total = 0.0
    for model in range(len(steps)):
        count, coefficients, part = min(math.ceil(probes * steps[model]), len(contexts)), models[model], 0.0
        for _ in range(count):
            row = row + 1 if row + 1 < len(contexts) else 0
            part += shortfalls[row, best_action(encoder, coefficients, contexts, row)[0]]
        total += part * steps[model] / max(count, 1)
    return total


def _river_shortfall(policies: Sequence[RiverPolicy], steps: Floats, world: World) -> float:
    total, row = 0.0, 0
    for policy, weight in zip(policies, steps, strict=False):
        count = min(math.ceil(_PYTHON_PROBES_PER_STEP * weight), len(world.shortfalls))
        rows = np.arange(row, row := row + count) % len(world.shortfalls)
        chosen = policy.best(Context(world.features, world.reference.context[rows]))[0]
        total += world.shortfalls[rows, chosen].sum() * weight / max(count, 1)
    return total


class Oracle:
    def __init__(self, world: World) -> None:
        self.world = world
        self._spans: dict[tuple[int, ...], list[tuple[World, Floats, float]]] = {}

    def _weights(self, stage: Stage, first: int, stop: int, taken: int) -> list[tuple[World, Floats, float]]:
        """For each unchanging part of the world: the steps that each snapshot stands for, and their total."""
        if (first, stop, taken) not in self._spans:
            marks = stage.snapshot_steps[:taken]
            edges = np.concatenate([[first], (marks[:-1] + marks[1:] + 1) // 2, [stop]]).clip(first, stop)
            lengths = np.diff(edges)
            points = edges[:-1, None] + lengths[:, None] * np.arange(_SHARE_POINTS) // _SHARE_POINTS
            parts = self.world.mixture(points.ravel())
            spans = [(part, lengths * share.reshape(points.shape).mean(axis=1)) for part, share in parts]
            self._spans[first, stop, taken] = [
                (part, steps, float(steps.sum())) for part, steps in spans if steps.any()
            ]
        return self._spans[first, stop, taken]

    def measure(self, trial: Trial, stage: Stage, policies: Sequence[RiverPolicy] = ()) -> Truth:
        """`policies` stand in for the snapshots where the reward model is river's."""
        engine, encoder = trial.engine, trial.engine.ridge.encoder

        def shortfall(world: World, models: Cube, river: Sequence[RiverPolicy], steps: Floats) -> float:
            if trial.models is not None:
                return _river_shortfall(river, steps, world)
            start = engine.key % len(world.shortfalls)
            tables = world.reference.context, world.shortfalls
            return _shortfall(encoder, models, steps, *tables, world.probes_per_step, start)

        first, stop, dream = engine.warmup, engine.settled, None
        if stop > first and self.world.most_steps is not None:  # rows in file order are the population themselves
            marks = np.append(stage.snapshot_steps[: stage.taken], engine.decided)
            gains = np.append(stage.snapshot_totals[: stage.taken, GREEDY_MEAN], stage.totals[GREEDY_MEAN])
            dream = float(np.diff(np.interp([first, stop], marks, gains))[0]) / (stop - first)
        elif stop > first:
            dream = 0.0
            for part, steps, total in self._weights(stage, first, stop, stage.taken):
                dream += (part.optimal * total - shortfall(part, stage.snapshots, policies, steps)) / (stop - first)

        final, current, optimal = engine.ridge.root[None, :, :, 0].copy(), 0.0, 0.0
        river = [] if trial.models is None else [RiverPolicy(trial.models, trial.actions, trial.features)]
        span = max(engine.decided, _LEAST_FINAL_STEPS)
        for part, _, share in self._weights(stage, max(engine.decided - 1, 0), max(engine.decided, 1), 1):
            current += share * (part.optimal - shortfall(part, final, river, np.full(1, float(span))) / span)
            optimal += share * part.optimal
        return Truth(dream, current, optimal)
