"""A trial set in a world: the blocks that are drawn for it, and the stage that plays them."""

import functools
import math
from typing import Any, TypedDict, Unpack

import numpy as np

from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.draws import Draws, key_of
from banditsim.jit.structs import Integers
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import NEVER, Trial
from banditsim.online.simulation.event_loop import Block, Stage
from banditsim.online.timing import Arrivals, Delay, Timing
from banditsim.worlds.base import World

DEFAULT_STEPS = 2_000
_BLOCK_CELLS = 2**17  # keeps a block in the processor's second cache
_SNAPSHOT_SPACING = 32


class _TimingOptions(TypedDict, total=False):
    arrivals: Arrivals | str
    delay: Delay | float | None
    batch: int
    window: float | None
    default_reward: float | None


class SimulationOptions(ConfigOptions, _TimingOptions, total=False):
    """The options of a design, and those of the clock.

    arrivals: "fixed", "poisson" or an `Arrivals`.
    delay: a mean for exponential delays, or a `Delay`.
    batch: rewards are taken in after every this many decisions.
    window: how long to wait for a reward. After that the decision gets `default_reward`, or without one is discarded.
    """


def plan(world: World, agent: Any, **options: Unpack[SimulationOptions]) -> tuple[Config, Timing]:
    if not isinstance(world, World):
        raise InputError(f"The world must be one of banditsim.worlds, such as Cosine(), not {world!r}.")
    given: dict[str, Any] = {
        check_choice("An option", name, SimulationOptions.__annotations__): value for name, value in options.items()
    }
    if given.get("bounds") is not None:
        raise InputError("A simulation takes the bounds of its rewards from the world.")
    timing = Timing.take_from(given, world.bounds)
    given["bounds"] = world.bounds
    return Config.of(agent, **given), timing


def check_steps(world: World, steps: int | None) -> int:
    """By default 2,000, or every row of a table that is replayed in file order."""
    if steps is None:
        return world.most_steps or DEFAULT_STEPS
    check_number("steps", check_count("steps", steps), at_most=1e15)
    if world.most_steps is not None and steps > world.most_steps:
        raise InputError(f"{world.name} has {world.most_steps:,} rows, so file order cannot give {steps:,} steps.")
    return int(steps)


def world_key(seed: int, replication: int = 0) -> int:
    return key_of("world", seed, replication)


def block_rows(world: World) -> int:
    return max(_BLOCK_CELLS // (len(world.features) + len(world.actions) + 4), 256)


def draw_block(world: World, timing: Timing, draws: Draws) -> Block:
    rows, shocks = world.rows(draws), world.noise.shocks(draws, 1)
    return Block(
        contexts=rows.context,
        means=rows.means,
        shocks=shocks,
        deviations=world.noise.deviations,
        gaps=timing.arrivals.gaps(draws),
        delays=timing.delay.draw(draws, lambda: world.noise.observed(rows.means, shocks)),
    )


@functools.cache
def _snapshot_steps() -> Integers:
    """The model is noted at every step at first, and then each time the run has grown by a thirty-second."""
    marks = [0]
    while marks[-1] < NEVER:
        marks.append(marks[-1] + max(marks[-1] // _SNAPSHOT_SPACING, 1))
    return np.array(marks, dtype=np.int64)


def new_stage(trial: Trial, timing: Timing, steps: int) -> Stage:
    trial.engine.watch.final = 1
    marks = _snapshot_steps()[: _snapshot_steps().searchsorted(steps) + 1].copy()
    return Stage(
        batch=timing.batch,
        window=timing.window or math.inf,
        default_reward=math.nan if timing.default_reward is None else timing.default_reward,
        heap=np.zeros((1, 3)),
        totals=np.zeros(4),
        snapshot_steps=marks,
        snapshots=np.zeros((len(marks), len(trial.actions), trial.engine.ridge.encoder.width)),
        snapshot_totals=np.zeros((len(marks), 4)),
    )


def make_heap_room(stage: Stage, block: Block, rows: int) -> None:
    if stage.waiting + rows > len(stage.heap) and (len(block.delays) or stage.batch > 1):
        heap = np.empty((2 * (stage.waiting + rows), 3))
        heap[: stage.waiting] = stage.heap[: stage.waiting]
        stage.heap = heap
