"""A simulation's checkpoint: the engine's, with the clock and the rewards that are on their way."""

from pathlib import Path
from typing import Any

import numpy as np

from banditsim.errors import InputError
from banditsim.jit.draws import Draws
from banditsim.jit.structs import prefixed, within
from banditsim.migration.simulations import with_world
from banditsim.online.engine.checkpoints import opened, restore, with_stored_defaults, write
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine
from banditsim.online.simulation.event_loop import ACTION, EVENT, Clock
from banditsim.online.simulation.setup import snapshot_steps, world_key
from banditsim.online.simulation.truth import Oracle
from banditsim.outputs import atomic
from banditsim.stats.late import LATE
from banditsim.worlds.base import World

_KIND = "simulation"


def save_simulation(path: str | Path, oracle: Oracle, world: World, identity: dict[str, Any]) -> None:
    clock = oracle.clock
    arrays = prefixed("clock", clock.state()) | {
        "heap": clock.heap[: clock.waiting],
        "snapshot_totals": clock.snapshot_totals[: clock.taken],
        "shortfalls": oracle.measured(world),
    }
    header = {"settings": identity}
    if not oracle.engine.actions:  # then its features have come with the requests
        header["schemas"] = {name: getattr(oracle.engine, name).to_json() for name in ("schema", "candidate_schema")}
    with atomic(path) as scratch, scratch.open("wb") as file:
        write(file, _KIND, oracle.engine, header, arrays)


def config_for(path: str | Path, config: Config) -> Config:
    """That with which to resume a checkpoint."""
    with opened(path, path, _KIND) as (header, _):
        return with_stored_defaults(config, header)


def _in_words(name: str, setting: Any) -> str:
    if isinstance(setting, dict):
        return "set" + "".join(f", with {part} {value}" for part, value in setting.items() if value is not None)
    return str(setting) if setting is not None else "the default" if name == "model" else "not set"


def resume_simulation(path: str | Path, oracle: Oracle, world: World, identity: dict[str, Any], steps: int) -> None:
    engine = oracle.engine
    clock = oracle.clock

    def draw(start: int, stop: int) -> Any:
        return world.draw(Draws([world_key(engine.config.seed)], start, stop))

    with opened(path, path, _KIND) as (header, arrays):
        header, arrays = with_world(header, arrays, identity, world, draw, snapshot_steps())
        stored = header["settings"]
        for name in stored | identity:
            if identity.get(name) != stored.get(name):
                before, now = (_in_words(name, settings.get(name)) for settings in (stored, identity))
                change = "differs" if name in ("data", "warm_start") else f"was {before}, not {now}"
                raise InputError(f"It belongs to another run: its {name} {change}.")
        if (done := int(arrays["step.decided"])) > steps:
            raise InputError(f"It has {done:,} steps already, more than the {steps:,} asked for.")
        schemas = header.get("schemas", {})
        engine.reshape(**{name: getattr(engine, name).from_json(schema) for name, schema in schemas.items()})
        restore(engine, header, arrays)
        clock.load_state(within("clock", arrays))
        oracle.go_on_from(world, arrays["shortfalls"])
        _check_clock(engine, clock, arrays["heap"])
        clock.heap = np.vstack([arrays["heap"], clock.heap])
        clock.late = np.zeros(len(clock.heap), LATE)
        clock.snapshot_totals[: clock.taken] = arrays["snapshot_totals"]


def _check_clock(engine: Engine, clock: Clock, heap: Any) -> None:
    events = heap[:, EVENT]
    state = engine.state
    waiting = (events >= 2 * state.settled) & (events < 2 * state.decided)
    late = (events < -1) & (heap.shape[1] > ACTION)
    if heap.shape != (clock.waiting, clock.heap.shape[1]) or not (waiting | late).all():
        raise ValueError("its waiting rewards do not fit its decisions")
    if clock.taken != np.searchsorted(clock.snapshot_steps, state.decided):
        raise ValueError("its snapshots do not fit its decisions")
