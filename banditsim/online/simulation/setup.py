"""An engine set in a world: its options, its clock, and the blocks that are drawn for it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from banditsim.data.context import as_context
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.jit.calls import Hook
from banditsim.jit.draws import Draws, key_of
from banditsim.jit.structs import Integers
from banditsim.online.engine import log_kernels
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Engine
from banditsim.online.estimators.base import NEVER
from banditsim.online.simulation.event_loop import Block, Clock
from banditsim.online.timing import Arrivals, Delay, Timing
from banditsim.worlds.base import World, check_world

DEFAULT_STEPS = 2_000
_BLOCK_CELLS = 2**17  # keeps a block in the processor's second cache
_SNAPSHOT_SPACING = 32


class _TimingOptions(TypedDict, total=False):
    arrivals: Arrivals | str
    delay: Delay | float | None
    batch: int
    refresh: float | None
    window: float | None
    default_reward: float | None


class SimulationOptions(ConfigOptions, _TimingOptions, total=False):
    """The options of any experiment, and those of the clock.

    arrivals: "fixed", "poisson" or an `Arrivals`.
    delay: a mean for exponential delays, or a `Delay`.
    batch: rewards are taken in after every this many decisions.
    refresh: or after every this much simulated time.
    window: how long to wait for a reward. After that the decision gets `default_reward`, or without one is discarded.
    """


def plan(world: World, agent: Any, **options: Unpack[SimulationOptions]) -> tuple[Config, Timing]:
    check_world(world)
    given: dict[str, Any] = {
        check_choice("An option", name, SimulationOptions.__annotations__): value for name, value in options.items()
    }
    if given.get("bounds") is not None:
        raise InputError("A simulation takes the bounds of its rewards from the world.")
    timing = Timing.take_from(given, world.bounds)
    given["bounds"] = world.bounds
    config = Config.of(agent, **given)
    if config.sticky and not world.has_units:
        raise InputError(f"sticky keeps a unit on its action, and {world.name} has no units. See worlds.Returning.")
    for rule in config.guardrails:
        if rule.metric not in world.metric_names:
            known = listing(world.metric_names) or "none; see worlds.WithMetric"
            raise InputError(f"{world.name} has no metric {rule.metric!r} for the guardrail. It has {known}.")
    return config, timing


def check_steps(world: World, steps: int | None) -> int:
    """By default 2,000, or every row of a table that is replayed in file order."""
    if steps is None:
        return world.most_steps or DEFAULT_STEPS
    check_number("steps", check_count("steps", steps), at_most=1e12)
    if world.most_steps is not None and steps > world.most_steps:
        raise InputError(f"{world.name} has {world.most_steps:,} rows, so file order cannot give {steps:,} steps.")
    return int(steps)


def new_engine(
    world: World,
    config: Config,
    timing: Timing,
    *,
    log: bool,
    warm_start: Any = None,
    wanted: Sequence[str] | None = None,
) -> Engine:
    shape: dict[str, Any] = {"action_features": world.action_features, "metrics": world.metric_names, "wanted": wanted}
    engine = Engine(config, world.actions, world.features, world.has_missing, log=log, **shape)
    engine.state.stopping.final = 1
    if world.has_units:
        engine.use_units()
    if warm_start is not None:
        earlier = read_log(warm_start, need_propensity=False)
        contexts = np.empty((len(earlier), 0))
        if world.features:
            contexts = as_context(earlier.require_context("A warm start"), world.features).values
        log_kernels.warm_start(engine, earlier, contexts)
    if not timing.is_immediate:
        engine.start_ordered_model()
    return engine


def world_key(seed: int, replication: int = 0) -> int:
    return key_of("world", seed, replication)


def block_rows(world: World) -> int:
    return max(_BLOCK_CELLS // (len(world.features) + len(world.actions) + 4), 256)


def draw_block(world: World, timing: Timing, draws: Draws, engine: Engine) -> Block:
    """The one way from a world and a delay to the kernel. Both are checked on every call."""
    rows, noise, nothing = world.draw(draws), world.noise, np.empty((0, 0))
    shocks, rewards = (noise.shocks(draws, 1), nothing) if noise.in_kernel else (nothing, world.rewards(rows, draws))
    if (rows.context.shape[1], rows.means.shape[1]) != engine.columns[:2]:
        raise InputError(f"The world {world.name!r} has changed its features or actions during the run.")
    units = np.empty(0, np.int64) if rows.unit is None else rows.unit
    return Block(
        contexts=rows.context,
        means=rows.means,
        shocks=shocks,
        deviations=noise.deviations,
        rewards=rewards,
        available=np.empty((0, 0), bool) if rows.available is None else rows.available,
        units=np.array(engine.unit_codes(units.tolist()), np.int64) if engine.state.sticky else units,
        metrics=np.array([rows.metrics[name] for name in engine.metrics]) if rows.metrics else np.empty((0, 0, 0)),
        gaps=timing.arrivals.gaps(draws),
        delays=timing.delay.draw(draws, lambda: rewards if len(rewards) else noise.observed(rows.means, shocks)),
    )


@functools.cache
def snapshot_steps() -> Integers:
    """The policy is noted at every step at first, and then each time the run has grown by a thirty-second."""
    marks = [0]
    while marks[-1] < NEVER // 4:
        marks.append(marks[-1] + max(marks[-1] // _SNAPSHOT_SPACING, 1))
    return np.array(marks, dtype=np.int64)


def new_clock(timing: Timing, steps: int) -> Clock:
    marks = snapshot_steps()[: snapshot_steps().searchsorted(steps) + 1].copy()
    return Clock(
        batch=timing.batch if timing.refresh is None else NEVER,
        window=timing.window or math.inf,
        default_reward=math.nan if timing.default_reward is None else timing.default_reward,
        heap=np.zeros((1, 3)),
        totals=np.zeros(4),
        snapshot_steps=marks,
        snapshot_totals=np.zeros((len(marks), 4)),
        note_policy=Hook(),
    )


def make_heap_room(clock: Clock, timing: Timing, rows: int) -> None:
    """A decision can put two events in the heap: the end of its window, and its late reward."""
    if clock.waiting + 2 * rows > len(clock.heap) and not timing.is_immediate:
        heap = np.empty((2 * (clock.waiting + 2 * rows), 3))
        heap[: clock.waiting] = clock.heap[: clock.waiting]
        clock.heap = heap
