"""An engine set in a world: its options, its clock, and the blocks that are drawn for it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from banditsim.agents.loading import built_in_name
from banditsim.data.context import as_context
from banditsim.data.encoding import columns_with_missing
from banditsim.data.schema import Schema
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.jit.calls import Hook
from banditsim.jit.draws import Draws, key_of
from banditsim.jit.structs import Integers
from banditsim.online.engine import log_kernels
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.exploration import is_river_classifier
from banditsim.online.engine.state import Requests
from banditsim.online.estimators.rules import last_horizon
from banditsim.online.live.warm_start import read_warm_start, warm_start_from
from banditsim.online.records import NEVER, TABLES
from banditsim.online.simulation.event_loop import Clock, WorldBlock
from banditsim.online.simulation.requests import BLOCK_REQUESTS, draw_requests
from banditsim.online.timing import Arrivals, Delay, Timing
from banditsim.stats.late import LATE
from banditsim.worlds.base import World, check_world
from banditsim.worlds.requests import FromRequests

DEFAULT_STEPS = 2_000
# Arrays that a rewind need not restore, because a run writes each entry before it reads it.
OVERWRITTEN = (*TABLES, "heap", "late", "snapshots", "snapshot_totals", "snapshot_steps", "work")
_BLOCK_CELLS = 2**18  # keeps a block in the processor's cache
_SNAPSHOT_SPACING = 32


class _TimingOptions(TypedDict, total=False):
    arrivals: Arrivals | str
    delay: Delay | float | None
    batch: int
    refresh: float | None
    window: float | None
    default_reward: float | None


class SimulationOptions(ConfigOptions, _TimingOptions, total=False):
    """The options of any experiment, and those of the clock, which `simulate` describes."""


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


def check_steps(world: World, steps: int | None, config: Config | None = None) -> int:
    """By default a monitor's horizon, every row of a table that is replayed in file order, or else 2,000."""
    horizon = NEVER if config is None else last_horizon(config.rules)
    if steps is None:
        return min(world.most_steps or (DEFAULT_STEPS if horizon == NEVER else horizon), horizon)
    check_number("steps", check_count("steps", steps), at_most=1e12)
    if world.most_steps is not None and steps > world.most_steps:
        raise InputError(f"{world.name} has {world.most_steps:,} rows, so file order cannot give {steps:,} steps.")
    return min(int(steps), horizon)


def new_engine(
    world: World,
    config: Config,
    timing: Timing,
    *,
    log: bool,
    warm_start: Any = None,
    wanted: Sequence[str] | None = None,
) -> Engine:
    items = world.action_features
    described = None
    has_requests = isinstance(world, FromRequests)
    if has_requests:
        described = Schema(subject="candidate")
    if items is not None:
        described = Schema.of(items.features, columns_with_missing(items), subject="candidate")
    engine = Engine(
        config,
        world.actions,
        Schema.of(world.features, world.has_missing, closed=not has_requests),
        candidate_schema=described,
        catalogue=None if items is None else items.values,
        log=log,
        metrics=world.metric_names,
        wanted=wanted,
    )
    if warm_start is not None and has_requests:
        warm_start_from(engine, read_warm_start(warm_start))
    elif warm_start is not None:
        earlier = read_warm_start(warm_start)
        contexts = np.empty((len(earlier), 0))
        if world.features:
            contexts = as_context(earlier.require_context("A warm start"), world.features).values
        log_kernels.warm_start(engine, earlier, contexts)
    if not timing.is_immediate:
        engine.start_second_model()
    return engine


def can_rewind(engine: Engine) -> bool:
    """Whether all that a step changes lies in structs, which `Rewind` can put back."""
    is_compiled = built_in_name(engine.agent) is not None and not is_river_classifier(engine.config.exploration)
    return is_compiled and engine.model.rewinds and not engine.own_monitors and engine.catalogue is None


def world_key(seed: int, replication: int = 0) -> int:
    return key_of("world", seed, replication)


def block_rows(world: World) -> int:
    if isinstance(world, FromRequests):
        return BLOCK_REQUESTS
    return max(_BLOCK_CELLS // (len(world.features) + len(world.actions) + 4), 256)


def draw_block(world: World, timing: Timing, draws: Draws, engine: Engine) -> WorldBlock:
    """The one way from a world and a delay to the kernel. Both are checked on every call."""
    if isinstance(world, FromRequests):
        return draw_requests(world, timing, draws, engine)
    rows = world.draw(draws)
    noise = world.noise
    nothing = np.empty((0, 0))
    if (rows.context.shape[1], rows.means.shape[1]) != (len(engine.schema.names), len(engine.actions)):
        raise InputError(f"The world {world.name!r} has changed its features or actions during the run.")
    shocks, rewards = (noise.shocks(draws, 1), nothing) if noise.in_kernel else (nothing, world.rewards(rows, draws))
    tables = {
        "means": rows.means,
        "rewards": rewards,
        "metrics": np.array([rows.metrics[name] for name in engine.metrics]) if rows.metrics else np.empty((0, 0, 0)),
        "delays": timing.delay.draw(draws, lambda: rewards if len(rewards) else noise.observed(rows.means, shocks)),
    }
    units = None if rows.unit is None else _unit_codes(engine, rows.unit)
    requests = Requests.of(rows.context, rows.available, units=units)
    if engine.catalogue is not None:
        items, candidates = log_kernels.listed_items(engine.catalogue, rows.available, len(draws))
        requests = Requests.of(rows.context, None, items, candidates, units)
        for name, table in tables.items():
            if table.size and table.shape[-1] > 1:
                tables[name] = np.take_along_axis(
                    table, np.broadcast_to(items, (*table.shape[:-1], items.shape[1])), -1
                )
        engine.use_slots(items.shape[1])
    gaps = timing.arrivals.gaps(draws)
    return WorldBlock(requests=requests, shocks=shocks, deviations=noise.deviations, gaps=gaps, **tables)


def _unit_codes(engine: Engine, labels: Integers) -> Integers:
    """In the order of first appearance, as a live experiment gives them."""
    distinct, first, places = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(first)
    codes = np.empty(len(distinct), np.int64)
    codes[order] = engine.units.codes_of(distinct[order].tolist())
    engine.make_room_for_units(len(engine.units))
    return codes[places]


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
        heap=np.zeros((1, 3 if timing.window is None else 6)),
        late=np.zeros(0, LATE),
        totals=np.zeros(4),
        snapshot_steps=marks,
        snapshot_totals=np.zeros((len(marks), 4)),
        note_policy=Hook(),
    )


def make_heap_room(clock: Clock, timing: Timing, rows: int) -> None:
    """A decision can put two events in the heap: the end of its window, and its late reward."""
    if clock.waiting + 2 * rows >= len(clock.heap) and not timing.is_immediate:
        heap = np.zeros((2 * (clock.waiting + 2 * rows) + 1, clock.heap.shape[1]))
        heap[: clock.waiting] = clock.heap[: clock.waiting]
        clock.heap = heap
        clock.late = np.zeros(0 if timing.window is None else len(heap), LATE)
