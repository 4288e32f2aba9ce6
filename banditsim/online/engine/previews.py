"""Asking an engine about a context, with no decision."""

from dataclasses import replace
from typing import Any

from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.schema import Schema
from banditsim.online.records import NO_UNIT


def _twin(engine: Engine, schema: Schema) -> Engine:
    """A copy of all that decides, with the schema's features."""
    baseline = {name: rule for name, rule in engine.config.rules.items() if name == "baseline"}
    config = replace(engine.config, agent=engine.agent, rules=baseline, monitors=[], estimators=[], variance="sample")
    shape: dict[str, Any] = {
        "levels": engine.levels,
        "action_features": engine.action_features,
        "chooses": engine.chooses,
    }
    shape["fault"] = engine.state.fault  # which the copy of the model reports to
    twin = Engine(config, engine.actions, engine.features, engine.has_missing, log=False, **shape)
    twin.state.assigned = engine.state.assigned.copy()
    twin.state.assigned_probabilities = engine.state.assigned_probabilities.copy()
    twin.state.load_state(engine.state.state())
    twin.use_model(engine.model.copy())
    twin.state.decided = 0
    twin.widen(schema.features, schema.has_missing, schema.levels)
    twin.state.decided = engine.state.decided
    return twin


def look(engine: Engine, schema: Schema, context: Any, mask: Any, mode: int, unit: int = NO_UNIT) -> Engine:
    """An engine that has just predicted this context. Whatever later steps depend on is left as it was."""
    cached = engine.model.cached()
    before = [array.copy() for array in cached]
    try:
        grown, rows = schema.read(context, engine.state.decided)
        if grown is not schema or (mode == kernels.PREVIEW and engine.agent.has_state):
            engine = _twin(engine, grown)
        requests = kernels.Requests.blank(kernels.LiveState(engine=engine.state), 1)
        requests.contexts[:], requests.choices[0, kernels.UNIT] = rows, unit
        requests.masks[:] = True if mask is None else mask
        kernels.decide(requests, mode, True, unit, 0.0)
        engine.raise_failure()
    finally:
        schema.undo()
        for array, saved in zip(cached, before, strict=True):
            array[:] = saved
    return engine
