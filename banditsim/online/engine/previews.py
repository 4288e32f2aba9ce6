"""Asking an engine about a context, for a decision or only to look."""

import copy
from typing import Any

from banditsim.online.engine import checkpoints
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.decision_log import Page
from banditsim.online.engine.engine import Trial
from banditsim.online.engine.schema import Schema
from banditsim.online.engine.step import Engine


def run_desk(trial: Trial, desk: kernels.Desk, mask: list[int] | None, mode: int) -> tuple[int, int, int, float]:
    """Run the checked context in the desk's inbox, with these actions available."""
    engine = trial.engine
    desk.mode, desk.lenient = mode, 1
    if mask is not None:
        engine.allowed[:], engine.menu.available = mask, sum(mask)
    try:
        outcome = kernels.decide_inbox(desk)
    finally:
        desk.mode, desk.lenient, engine.menu.available = kernels.DECIDE, 0, len(trial.actions)
    if outcome[0] < 0:
        trial.raise_failure()
    return outcome


def _twin(trial: Trial, schema: Schema) -> Trial:
    """A copy of the model and its clipping, with the schema's features."""
    design = copy.copy(trial.design)
    design.monitors, design.variance = [], "sample"
    twin = Trial(design, trial.actions, trial.features, trial.has_missing, log=False, levels=trial.levels)
    checkpoints.restore_state(twin.engine, checkpoints.state_of(trial.engine))
    twin.models = trial.models
    twin.open_page(Page.blank(trial.engine.decided, 0, len(trial.features), len(trial.actions)))
    twin.widen(schema.features, schema.has_missing, schema.levels)
    return twin


def look(trial: Trial, schema: Schema, context: Any, mask: list[int] | None, mode: int) -> Engine:
    """An engine that has this context on its menu. Whatever later steps depend on is left as it was."""
    grown, rows = schema.read(context, trial.engine.decided)
    if grown is not schema:
        trial = _twin(trial, grown)
    engine, desk = trial.engine, kernels.new_desk(trial.engine)
    ledger, clipper = Page(engine.base, engine.decisions, engine.contexts, engine.probabilities), engine.clipper
    bounds: list[Any] = [clipper.raw(), clipper.direction, clipper.smallest, clipper.rows_at_solve]
    before, desk.inbox = [array.copy() for array in bounds], rows
    trial.open_page(Page.blank(engine.decided, 1, len(trial.features), len(trial.actions)))
    try:
        run_desk(trial, desk, mask, mode)
    finally:
        trial.open_page(ledger)
        for array, saved in zip(bounds, before, strict=True):
            array[:] = saved
    return engine
