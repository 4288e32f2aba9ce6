"""An engine in a checkpoint, as docs/checkpoints.md describes it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np

from banditsim.data.features import Context, Feature
from banditsim.errors import InputError
from banditsim.jit.structs import prefixed, within
from banditsim.migration.models import upgrade_model
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.exploration import is_river_classifier
from banditsim.online.engine.migration import restore_version_1
from banditsim.online.estimators.base import NEVER, STOP_NAMES
from banditsim.online.records import DECISION, LogChunk
from banditsim.storage import Arrays, open_container, write_container

VERSION = 2
_TABLES = ("decisions", "contexts", "probabilities", "predictions", "metrics")


def _agent_state(engine: Engine) -> Arrays:
    state = engine.agent.state()
    if not isinstance(state, Mapping) or any(np.asarray(array).dtype == object for array in state.values()):
        raise InputError(f"{engine.agent.name}.state must return a dict of arrays of numbers or text.")
    return {name: np.asarray(array) for name, array in state.items()}


def write(file: IO[bytes], kind: str, engine: Engine, header: dict[str, Any], arrays: Arrays) -> None:
    if is_river_classifier(engine.config.exploration):
        raise InputError("A river exploration model cannot be saved. The built-in 'logistic' model can.")
    chunks, items = [*engine.log.chunks, engine.chunk], engine.action_features
    arrays = arrays | prefixed("step", engine.state.state()) | prefixed("agent", _agent_state(engine))
    for name, model in (("model", engine.model), ("ordered", engine.ordered)):
        arrays |= {} if model is None else prefixed(name, model.stored())
    # Estimators catch up first, so that the file does not depend on who has looked. They are rebuilt from a whole log.
    if not engine.log.in_memory:
        engine.estimators.update_all()
    names = engine.estimators.watched if engine.log.in_memory else sorted(engine.estimators.built)
    for index, name in enumerate(names):
        arrays |= prefixed(f"estimator.{index}", engine.estimators.update(name).state())
    for index, chunk in enumerate(chunks):
        arrays |= prefixed(f"chunk.{index}", chunk.tables)
    described = {
        "chunks": [chunk.first for chunk in chunks],
        "estimators": names,
        "estimates_from": engine.estimators.start,
        "stopped_by": engine.stopped_by,
        "notes": engine.notes,
        "metrics": engine.metrics,
        "units": list(engine.units),
        "units_from": engine.state.feed.units_from,
        "action_features": items and [[feature.name, feature.categories] for feature in items.features],
    }
    arrays |= {} if items is None else {"action_features": items.values}
    write_container(file, kind, VERSION, described | header, arrays)


def opened(source: Any, name: str | Path, kind: str) -> AbstractContextManager[tuple[dict[str, Any], Arrays]]:
    return open_container(source, name, kind, VERSION)


def steps_in(header: dict[str, Any], arrays: Arrays) -> int:
    return int(arrays["decided" if header["version"] == 1 else "step.decided"])


def action_features_in(header: dict[str, Any], arrays: Arrays) -> Context | None:
    if header.get("action_features") is None:
        return None
    features = tuple(Feature(name, kinds and tuple(kinds)) for name, kinds in header["action_features"])
    return Context(features, np.array(arrays["action_features"], dtype=np.float64).reshape(-1, len(features)))


def restore(engine: Engine, header: dict[str, Any], arrays: Arrays) -> None:
    """Bring a fresh engine of the same config, actions and features to the stored state."""
    state = engine.state
    if header["version"] == 1:
        restore_version_1(engine, header, arrays, _adopt_chunks)
    else:
        _restore(engine, header, arrays)
    engine.stopped_by = header["stopped_by"]
    engine.monitored, engine.looked_at = state.settled, state.observed
    for chunk in [*engine.log.chunks, engine.chunk] if engine.monitors else ():
        engine.show_monitors(chunk.between(0, state.settled))


def _restore(engine: Engine, header: dict[str, Any], arrays: Arrays) -> None:
    state, estimators = engine.state, engine.estimators
    engine.add_metrics(header["metrics"])
    engine.notes, engine.units = header["notes"], {label: code for code, label in enumerate(header["units"])}
    state.assigned = np.zeros(len(arrays["step.assigned"]), dtype=np.int64)
    state.assigned_probabilities = np.zeros((len(state.assigned), len(engine.actions)))
    if arrays["step.ordered_from"] != NEVER:
        engine.start_ordered_model()
    state.load_state(within("step", arrays))
    engine.agent.load_state(within("agent", arrays))
    for name, model in (("model", engine.model), ("ordered", engine.ordered)):
        if model is not None:
            stored = within(name, arrays)
            if len(stored["port"]) == 4:
                stored = upgrade_model(stored, model.stored(), model.spec, engine.action_features)
            model.restore(stored)
    tables = ((arrays[f"chunk.{index}.{name}"] for name in _TABLES) for index in range(len(header["chunks"])))
    _adopt_chunks(engine, [LogChunk(first, *parts) for first, parts in zip(header["chunks"], tables, strict=True)])
    state.feed.units_from, estimators.start = header["units_from"], header["estimates_from"]
    estimators.rebuild()
    for index, name in enumerate(header["estimators"]):
        if name in estimators.factories:
            estimators[name].load_state(within(f"estimator.{index}", arrays))
            if estimators[name].sums.cursor != state.settled:
                raise ValueError("its estimates do not fit its decisions")
    engine.offer(None)


def _adopt_chunks(engine: Engine, chunks: list[LogChunk]) -> None:
    """Check all that kernels index with, and then put the chunks in the log and the buffer."""
    state, last, actions = engine.state, chunks[-1], len(engine.actions)
    sound = last.first <= state.settled <= state.decided == last.first + len(last) and last.columns == engine.columns
    sound &= 0 <= state.stopping.fired < len(STOP_NAMES) and state.stopping.action < actions
    sound &= bool((state.assigned < actions).all()) and (not state.sticky or len(engine.units) <= len(state.assigned))
    for chunk in chunks:
        tables, rows = list(chunk.tables.values()), chunk.decisions
        sound &= rows.dtype == DECISION and all(len(table) == len(rows) for table in tables)
        sound &= all(table.dtype == np.float64 and table.ndim == 2 for table in tables[1:])
        sound &= chunk.predictions.shape == chunk.probabilities.shape and chunk.columns[1] <= actions
        for name in ("action", "greedy", "ordered_greedy"):
            sound &= bool(((rows[name] >= 0) & (rows[name] < chunk.columns[1])).all())
    if not sound:
        raise ValueError("its parts do not fit together")
    state.buffer.show(last)
    engine.log.chunks = chunks[:-1]
