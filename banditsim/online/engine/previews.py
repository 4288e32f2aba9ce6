"""Asking an engine about a context, with no decision."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from banditsim.jit.compile import kernel
from banditsim.online.engine.choosing import choose
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.requests import Batch, Staging
from banditsim.online.engine.state import NOTHING, EngineState, Requests, failed
from banditsim.online.engine.step import offer, predict


@kernel()
def _look(state: EngineState, requests: Requests, chooses: bool) -> None:
    offer(state, requests, 0)
    predict(state, requests, 0)
    if chooses and not failed(state):
        choose(state)
    state.predicted = NOTHING


@contextlib.contextmanager
def keeping_cache(engine: Engine) -> Iterator[None]:
    """Choosing lets clipping bring the model's eigenvalues up to date, which would change later choices."""
    cached = [(array, array.copy()) for array in engine.model.cached()]
    try:
        yield
    finally:
        for array, before in cached:
            array[:] = before


def look(
    engine: Engine,
    context: Any,
    available: Any = None,
    unit: Any = None,
    candidates: Any = None,
    *,
    chooses: bool = False,
) -> Engine:
    """A branch of the engine, or the engine itself, that has just predicted this context. Nothing has changed."""
    batch = Batch(
        [context], 1, None if available is None else [available], [unit], None if candidates is None else [candidates]
    )
    staging = Staging()
    staged = staging.write(engine, batch)
    if staged is None or not staged.is_usable() or (chooses and engine.agent.has_state):
        original = engine
        engine = engine.branch()
        engine.agent = copy.deepcopy(original.agent)
        engine.reshape(**staging.covering(original, batch))
        staged = staging.write(engine, batch)
    assert staged is not None
    staged.make_room(engine)
    with keeping_cache(engine):
        _look(engine.state, staged.requests, chooses)
    engine.raise_failure()
    return engine


def by_action(engine: Engine, by_slot: Any, absent: float) -> Any:
    """What the last preview gave each slot, with an entry for each of a catalogue's items."""
    if engine.catalogue is None:
        return by_slot.copy()
    table = np.full(len(engine.actions), absent)
    port = engine.model.port
    table[port.items[port.allowed > 0]] = by_slot[port.allowed > 0]
    return table
