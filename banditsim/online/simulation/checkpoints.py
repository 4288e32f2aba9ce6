"""A simulation's checkpoint: the engine's, with the clock and the rewards that are on their way."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.agents.base import Decay
from banditsim.agents.clipping import Clipping
from banditsim.agents.epsilon_greedy import EpsilonGreedy
from banditsim.errors import InputError
from banditsim.jit.structs import prefixed, within
from banditsim.limits import ACTIONS
from banditsim.online.engine.checkpoints import opened, restore, steps_in, write
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine
from banditsim.online.simulation.event_loop import EVENT, Clock
from banditsim.online.simulation.truth import Oracle
from banditsim.outputs import atomic
from banditsim.storage import Arrays
from banditsim.worlds.base import World

_KIND = "simulation"


def save_simulation(path: str | Path, oracle: Oracle, world: World, identity: dict[str, Any]) -> None:
    clock = oracle.clock
    arrays = prefixed("clock", clock.state()) | {
        "heap": clock.heap[: clock.waiting],
        "snapshot_totals": clock.snapshot_totals[: clock.taken],
        "shortfalls": oracle.measured(world),
    }
    with atomic(path) as scratch, scratch.open("wb") as file:
        write(file, _KIND, oracle.engine, {"settings": identity}, arrays)


def with_stored_defaults(config: Config, path: str | Path) -> Config:
    """A run that banditsim 0.1 began goes on with that version's defaults, wherever today's were not overridden."""
    with opened(path, path, _KIND) as (header, _):
        stored, agent, rules = header["settings"], config.agent, dict(config.rules)
        if stored.get("half_life", "auto") is None and agent.half_life == "auto":
            config = replace(config, agent=(agent := copy.copy(agent)))
            agent.half_life = None
        if header["version"] > 1 and not header["settings"].get("began_in_version_1"):
            return config
        config, today = replace(config, agent=(agent := copy.copy(agent)), rules=rules), asdict(Clipping())
        given = asdict(Clipping.of(agent.clipping))
        old: dict[str, Any] = {
            name: value for name, value in (("floor", 1.0), ("budget", 0.04)) if stored["clipping"][name] == value
        }
        agent.clipping = Clipping(**given | {name: value for name, value in old.items() if given[name] == today[name]})
        if getattr(agent, "epsilon", None) == EpsilonGreedy().epsilon and stored["epsilon"] == str(Decay(5, 0.5)):
            agent.epsilon = Decay(5.0, 0.5)  # type: ignore[attr-defined]
        if "baseline" in rules and rules["baseline"].share is None and stored.get("baseline", {}).get("share") == 0.1:
            rules["baseline"] = replace(rules["baseline"], share=0.1)
        return config


def _in_words(name: str, setting: Any) -> str:
    if isinstance(setting, dict):
        return "set" + "".join(f", with {part} {value}" for part, value in setting.items() if value is not None)
    return str(setting) if setting is not None else "the default" if name == "model" else "not set"


def resume_simulation(path: str | Path, oracle: Oracle, world: World, identity: dict[str, Any], steps: int) -> None:
    engine, clock = oracle.engine, oracle.clock
    with opened(path, path, _KIND) as (header, arrays):
        stored = header["settings"]
        if header["version"] == 1 or stored.get("began_in_version_1"):
            identity["began_in_version_1"] = stored["began_in_version_1"] = True
        if header["version"] == 1 and "drift" in identity:  # it did not record Python's monitors
            stored["drift"] = identity["drift"]
        for name in stored | identity:
            if identity.get(name) != stored.get(name):
                before, now = (_in_words(name, settings.get(name)) for settings in (stored, identity))
                change = "differs" if name in ("data", "warm_start") else f"was {before}, not {now}"
                raise InputError(f"It belongs to another run: its {name} {change}.")
        if (done := steps_in(header, arrays)) > steps:
            raise InputError(f"It has {done:,} steps already, more than the {steps:,} asked for.")
        restore(engine, header, arrays)
        heap = _restore_clock_1(oracle, arrays) if header["version"] == 1 else arrays["heap"]
        if header["version"] > 1:
            clock.load_state(within("clock", arrays))
            oracle.go_on_from(world, arrays["shortfalls"])
        _check_clock(engine, clock, heap)
        clock.heap, clock.snapshot_totals[: clock.taken] = np.vstack([heap, clock.heap]), arrays["snapshot_totals"]


def _restore_clock_1(oracle: Oracle, arrays: Arrays) -> Any:
    """Version 1 kept the ridge model's coefficients at each snapshot, and a plain step for each event."""
    clock, heap, snapshots = oracle.clock, arrays["heap"] * [1, 2, 1], arrays["snapshots"]
    clock.now, clock.waiting, clock.taken, clock.totals[:] = (
        float(arrays["clock"]),
        len(heap),
        len(snapshots),
        arrays["totals"],
    )
    history: Any = oracle.history
    if hasattr(history, "notes"):
        history.notes.snapshots[: len(snapshots)], history.notes.taken = snapshots, len(snapshots)
    else:
        history.policies += [oracle.engine.model.policy()] * len(snapshots)
    return heap


def _check_clock(engine: Engine, clock: Clock, heap: Any) -> None:
    events, state = heap[:, EVENT], engine.state
    waiting = (events >= 2 * state.settled) & (events < 2 * state.decided)
    late = (events < -1) & ((-2 - events) % ACTIONS < len(engine.actions))
    if heap.shape != (clock.waiting, 3) or not (waiting | late).all():
        raise ValueError("its waiting rewards do not fit its decisions")
    if clock.taken != np.searchsorted(clock.snapshot_steps, state.decided):
        raise ValueError("its snapshots do not fit its decisions")
