"""Asking an engine about a context, for a decision or only to look."""

import copy
from dataclasses import replace
from typing import Any

from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.schema import Schema


def run_decision(
    engine: Engine, live: kernels.LiveBuffer, mask: list[int] | None, mode: int
) -> tuple[int, int, int, float]:
    """Run the checked context in the live buffer, with these actions available."""
    live.mode, live.lenient, live.masked = mode, 1, mask is not None
    if mask is not None:
        live.mask[0] = mask
    try:
        outcome = kernels.decide_one(live)
    finally:
        live.mode, live.lenient, live.masked = kernels.DECIDE, 0, 0
    if outcome[0] < 0:
        engine.raise_failure()
    return outcome


def _twin(engine: Engine, schema: Schema) -> Engine:
    """A copy of all that decides, with the schema's features."""
    baseline = {name: rule for name, rule in engine.config.rules.items() if name == "baseline"}
    config = replace(engine.config, agent=engine.agent, rules=baseline, monitors=[], estimators=[], variance="sample")
    shape = {"levels": engine.levels, "action_features": engine.model.spec.action_features, "chooses": engine.chooses}
    shape["fault"] = engine.state.fault  # which the copy of the model reports to
    twin = Engine(config, engine.actions, engine.features, engine.has_missing, log=False, **shape)
    twin.state.assigned, twin.state.assigned_probabilities = map(
        copy.copy, (engine.state.assigned, engine.state.assigned_probabilities)
    )
    twin.state.load_state(engine.state.state())
    twin.use_model(engine.model.copy())
    twin.state.decided = 0
    twin.widen(schema.features, schema.has_missing, schema.levels)
    twin.state.decided = engine.state.decided
    return twin


def look(engine: Engine, schema: Schema, context: Any, mask: list[int] | None, mode: int) -> Engine:
    """An engine that has just predicted this context. Whatever later steps depend on is left as it was."""
    grown, rows = schema.read(context, engine.state.decided)
    if grown is not schema or (mode == kernels.PREVIEW and engine.agent.has_state):
        engine = _twin(engine, grown)
    live, cached = kernels.new_live_buffer(engine.state), engine.model.cached()
    before, live.context = [array.copy() for array in cached], rows
    try:
        run_decision(engine, live, mask, mode)
    finally:
        for array, saved in zip(cached, before, strict=True):
            array[:] = saved
    return engine
