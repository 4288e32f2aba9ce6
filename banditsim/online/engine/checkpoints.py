"""An engine in a checkpoint, as docs/formats.md describes it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from banditsim.agents.base import Agent, Decay
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import BUILT_IN
from banditsim.data.codebook import CodeBook
from banditsim.errors import InputError
from banditsim.jit.structs import prefixed, within
from banditsim.migration.checkpoints import Parts, model_state, upgraded
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.exploration import is_river_classifier
from banditsim.online.estimators.rules import Stop
from banditsim.online.records import DECISION, TABLES, DecisionBuffer, LogChunk
from banditsim.stats.late import LATE
from banditsim.storage import Arrays, open_container, write_container

VERSION = 3


def _agent_state(engine: Engine) -> Arrays:
    state = engine.agent.state()
    if not isinstance(state, Mapping) or any(np.asarray(array).dtype == object for array in state.values()):
        raise InputError(f"{engine.agent.name}.state must return a dict of arrays of numbers or text.")
    return {name: np.asarray(array) for name, array in state.items()}


def books_of(engine: Engine) -> dict[str, CodeBook]:
    schemas = [schema for schema in (engine.schema, engine.candidate_schema) if schema is not None]
    books = [engine.units, engine.items, *(book for schema in schemas for book in schema.books.values())]
    return {book.name: book for book in books}


def write(file: IO[bytes], kind: str, engine: Engine, header: dict[str, Any], arrays: Arrays) -> None:
    """With the log in memory, only the monitors' totals are kept, and the gate's if the log lacks late rewards."""
    if is_river_classifier(engine.config.exploration):
        raise InputError("A river exploration model cannot be saved. The built-in 'logistic' model can.")
    inference = engine.inference
    history = engine.history
    engine.watch()
    if not history.in_memory:
        inference.catch_up(engine)
    names = list(inference.totals)
    if history.in_memory:
        names = inference.watched() + ["gate"] * bool(history.late_dropped)
    totals = {name: inference.totals[name] for name in names if name in inference.totals}
    buffer = engine.chunk
    chunks = [*history.chunks_before(buffer), buffer]
    arrays = arrays | prefixed("step", engine.state.state()) | prefixed("agent", _agent_state(engine))
    arrays |= prefixed("model", engine.model.stored())
    if engine.state.has_second_model and engine.ordered is not None:
        arrays |= prefixed("ordered", engine.ordered.stored())
    for _, state in totals.values():
        arrays |= prefixed("totals", state)
    arrays |= prefixed("first_visits", inference.first_visits.arrays)
    for index, chunk in enumerate(chunks):
        arrays |= prefixed(f"chunk.{index}", chunk.tables)
    described = {
        "chunks": [chunk.first for chunk in chunks],
        "totals": {name: look for name, (look, _) in totals.items()},
        "totals_from": inference.start,
        "since": inference.since,
        "defaults": engine.config.defaults,
        "judged": inference.judged,
        "stop": inference.stop and asdict(inference.stop),
        "retired_after": list(engine.retired_after.items()),
        "late_count": history.late_count,
        "notes": engine.notes,
        "metrics": engine.metrics,
        "labels": {name: book.labels for name, book in books_of(engine).items()},
    }
    write_container(file, kind, VERSION, described | header, arrays | {"late": history.late})


@contextmanager
def opened(
    source: Any, name: str | Path, kind: str, parts: Parts | None = None
) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """A checkpoint of any version, as today's."""
    with open_container(source, name, kind, VERSION) as (header, arrays):
        yield upgraded(header, arrays, Path(name).resolve(), parts)


def with_stored_defaults(config: Config, header: dict[str, Any]) -> Config:
    """An option that is left to its default keeps the one that the experiment began with."""
    defaults = header["defaults"]
    agent = copy.copy(config.agent)
    blank = type(agent)() if type(agent) in BUILT_IN.values() else Agent()

    def kept(owner: str, given: Any, untouched: Any) -> dict[str, Any]:
        options = defaults.get(owner, {}).items()
        return {name: value for name, value in options if getattr(given, name, ()) == getattr(untouched, name, None)}

    for name, value in kept("agent", agent, blank).items():
        setattr(agent, name, Decay(**value) if isinstance(value, dict) else value)
    clipping = Clipping.of(agent.clipping)
    agent.clipping = replace(clipping, **kept("clipping", clipping, Clipping()))
    rules = {
        name: replace(rule, **kept(name, rule, type(rule))) if name in defaults else rule
        for name, rule in config.rules.items()
    }
    return replace(config, agent=agent, rules=rules, defaults=defaults)


def restore(engine: Engine, header: dict[str, Any], arrays: Arrays) -> None:
    """Bring a fresh engine of the same config, actions and features to the stored state."""
    state = engine.state
    engine.reshape(metrics=tuple(header["metrics"]))
    engine.notes = header["notes"]
    engine.retired_after = dict(header["retired_after"])
    books = books_of(engine)
    for name, labels in header["labels"].items():
        books[name].extend(0, labels)
    if any(name.startswith("ordered.") for name in arrays):
        engine.start_second_model()
    stored = within("step", arrays)
    for name, array in stored.items():
        if array.ndim and "." not in name and (name.startswith("assigned") or not engine.actions):
            setattr(state, name, np.zeros(array.shape, getattr(state, name).dtype))
    state.load_state(stored)
    engine.agent.load_state(within("agent", arrays))
    for name, model in (("model", engine.model), ("ordered", engine.ordered)):
        if model is not None:
            model.restore(model_state(header, within(name, arrays), model, engine.catalogue))
    tables = ([arrays[f"chunk.{index}.{name}"] for name in TABLES] for index in range(len(header["chunks"])))
    _adopt_chunks(engine, [LogChunk(first, *parts) for first, parts in zip(header["chunks"], tables, strict=True)])
    _restore_figures(engine, header, arrays)
    engine.own_monitors.shown = engine.first_held
    engine.own_monitors.looked_at = state.observed
    state.pause_at_observed = engine.own_monitors.due_at
    engine.show_own_monitors()
    engine.watch()


def _restore_figures(engine: Engine, header: dict[str, Any], arrays: Arrays) -> None:
    inference = engine.inference
    history = engine.history
    late = arrays["late"].astype(LATE)
    history.late_dropped = header["late_count"] - len(late)
    history.add_late(history.late_dropped, late)
    inference.start = header["totals_from"]
    inference.since = header["since"]
    inference.judged = inference.last_look(header["judged"])
    inference.stop = header["stop"] and Stop(**header["stop"])
    inference.first_visits.arrays = within("first_visits", arrays)
    totals = within("totals", arrays)
    for name, look in header["totals"].items():
        if name in inference.estimators:
            prefix = f"{inference.key(name)}."
            inference.totals[name] = look, {key: array for key, array in totals.items() if key.startswith(prefix)}
    if not all(engine.first_held <= look <= engine.settled for look, _ in inference.totals.values()):
        raise ValueError("its figures do not fit its decisions")


def _adopt_chunks(engine: Engine, chunks: list[LogChunk]) -> None:
    """Check all that kernels index with, and then put the chunks in the history and the buffer."""
    state = engine.state
    last = chunks[-1]
    actions = len(engine.actions) or len(engine.items)
    layout = engine.layout if engine.candidate_schema is None else engine.layout._replace(slots=last.layout.slots)
    sound = [
        last.first <= state.settled <= state.decided == last.stop,
        last.layout._replace(has_in_order=False) == layout._replace(has_in_order=False),
        all(len(getattr(state, name)) >= actions for name in ("played", "learnt", "retired_at", "last_offered")),
        bool((state.assigned < actions).all()),
        state.assigned_probabilities.shape == (len(state.assigned), actions * state.sticky),
        not state.sticky or len(engine.units) <= len(state.assigned),
    ]
    for chunk in chunks:
        blank = LogChunk.blank(0, 0, chunk.layout)
        sound += [
            (table.dtype, table.shape) == (model.dtype, (len(chunk), *model.shape[1:]))
            for table, model in zip(chunk.tables.values(), blank.tables.values(), strict=True)
        ]
        if chunk.decisions.dtype == DECISION:
            slots = np.array([chunk.decisions["action"], chunk.decisions["greedy"]])
            sound.append(bool(((slots >= 0) & (slots < chunk.layout.slots)).all() and (chunk.items < actions).all()))
            sound.append(bool((chunk.decisions["unit"] < len(engine.units)).all()))
    if not all(sound):
        raise ValueError("its parts do not fit together")
    engine.history.chunks = chunks[:-1]
    state.buffer = DecisionBuffer.of(last)
    engine.move_buffer(last.first, len(last))
