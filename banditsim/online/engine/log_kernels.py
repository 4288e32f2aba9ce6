"""Rows that someone else decided, as the step takes them: to monitor them, to start from them, or to replay on them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.encoding import check_size
from banditsim.data.features import Context, Floats
from banditsim.data.labels import relabel
from banditsim.data.log import Log
from banditsim.data.logs.base import DEFAULTED, PENDING
from banditsim.errors import InputError
from banditsim.jit import structs
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Integers, Matrix, Struct, struct
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.state import EngineState, Requests, failed, must_pause
from banditsim.online.engine.step import enter, load_context, observe, offer, predict, record, settle, teach


@struct
class LogRows(Struct):
    """Actions are slots. What a log does not have is empty."""

    requests: Requests
    actions: Integers
    greedy: Integers
    statuses: Integers
    waited: Integers
    rewards: structs.Floats
    propensities: structs.Floats
    probabilities: Matrix
    times: structs.Floats
    metrics: Matrix
    latest: structs.Floats  # each slot's propensity when it was last played


def context_of(log: Log, purpose: str, *, needed: bool = True) -> Context:
    """A log that has no column to spare has no context, and nobody needs asking."""
    if log.context is None and not (log.spare_columns and needed):
        return Context((), np.empty((len(log), 0)))
    return log.require_context(purpose)


def listed_items(catalogue: Floats, available: Any, rows: int) -> tuple[Any, Floats]:
    """The items of a catalogue that a table of offers allows, side by side in each row, and their features."""
    if available is None:
        items = np.tile(np.arange(len(catalogue), dtype=np.int32), (rows, 1))
    else:
        counts = available.sum(axis=1)
        filled = np.arange(counts.max(initial=1)) < counts[:, None]
        items = np.full(filled.shape, -1, np.int32)
        items[filled] = np.nonzero(available)[1]
    return items, catalogue[items]


def log_rows(
    engine: Engine, log: Log, contexts: Floats, candidates: Any = None, metrics: Sequence[str] = ()
) -> LogRows:
    """`log` has all its rows in order, and the engine's actions. `candidates` are their items and features, if any."""

    def column(values: object, dtype: type, dimensions: int = 1) -> object:
        return np.empty((0,) * dimensions, dtype) if values is None else np.array(values, dtype, order="C")

    items, values = candidates or (None, None)
    if log.candidates is not None and items is not None:
        log = log.by_position()
    actions: Any = log.action_index
    greedy = log.greedy_index
    available = log.available if items is None else None
    probabilities = log.probabilities
    if log.candidates is None and items is not None:
        actions, greedy = (
            None if each is None else (items == each[:, None]).argmax(axis=1) for each in (actions, greedy)
        )
        if probabilities is not None:
            probabilities = np.where(items >= 0, np.take_along_axis(probabilities, items, axis=1), 0.0)
    if values is not None:
        check_size("The log's candidates", values, limits.CONTEXT_SIZE)
    units = None
    if log.unit_index is not None and log.units is not None:
        present, first = np.unique(log.unit_index, return_index=True)
        named = [code for code in present[np.argsort(first)].tolist() if log.units[code] is not None]
        codes = np.full(len(log.units), -1)
        codes[named] = engine.units.codes_of(log.units[code] for code in named)
        units = codes[log.unit_index]
        engine.make_room_for_units(len(engine.units))
    return LogRows(
        requests=Requests.of(contexts, available, items, values, units),
        actions=column(actions, np.int64),
        greedy=column(greedy, np.int64),
        statuses=column(log.status, np.int64),
        waited=column(None if log.waited is None else np.nan_to_num(log.waited), np.int64),
        rewards=column(log.reward, np.float64),
        propensities=column(np.full(len(log), np.nan) if log.propensity is None else log.propensity, np.float64),
        probabilities=column(probabilities, np.float64, 2),
        times=column(log.time, np.float64),
        metrics=column(np.column_stack([log.metric(name) for name in metrics]) if metrics else None, np.float64, 2),
        latest=np.zeros(len(engine.actions) if items is None else items.shape[1]),
    )


@inner(forceinline=True)
def predict_row(state: EngineState, rows: LogRows, row: int) -> None:
    offer(state, rows.requests, row)
    state.time = rows.times[row] if len(rows.times) else math.nan
    predict(state, rows.requests, row)


@inner()
def take_row(state: EngineState, rows: LogRows, row: int) -> None:
    """Record the row that was just predicted, with the probabilities in hand, and observe its reward."""
    buffer = state.buffer
    step = state.decided
    record(state, rows.actions[row])
    decision = buffer.decisions[step - buffer.first]
    if math.isnan(decision.greedy_propensity):
        left = 1 - rows.propensities[row]
        latest = rows.latest[decision.greedy]
        decision.greedy_propensity = min(left, latest) if latest > 0 else left / max(state.scores.available - 1, 1)
    rows.latest[decision.action] = rows.propensities[row]
    enter(state, state.scores.available < len(state.played))
    if state.decided == step:
        return
    for column in range(rows.metrics.shape[1] if len(rows.metrics) else 0):
        buffer.metrics[step - buffer.first, column] = rows.metrics[row, column]
    decision.waited = rows.waited[row] if len(rows.waited) else 0
    if not len(rows.statuses) or rows.statuses[row] != PENDING:
        observe(state, step, rows.rewards[row], len(rows.statuses) > 0 and rows.statuses[row] == DEFAULTED)
        settle(state)


@kernel()
def follow_rows(state: EngineState, rows: LogRows, first: int, stop: int) -> int:
    """Take rows in, up to a monitor's turn. Returns the next row. Where the rows give the greedy action, it stands."""
    probabilities = state.scores.probabilities
    for row in range(first, stop):
        if must_pause(state):
            return row
        predict_row(state, rows, row)
        if failed(state):
            return row
        for slot in range(len(probabilities)):
            if len(rows.probabilities):
                probabilities[slot] = rows.probabilities[row, slot]
            elif slot == rows.actions[row]:
                probabilities[slot] = rows.propensities[row]
            elif not state.model.allowed[slot]:
                probabilities[slot] = 0.0
            else:  # of two actions, the other had the rest
                probabilities[slot] = 1 - rows.propensities[row] if state.scores.available == 2 else math.nan
        if len(rows.greedy) and rows.greedy[row] >= 0 and state.model.allowed[rows.greedy[row]]:
            state.scores.greedy = rows.greedy[row]
        take_row(state, rows, row)
    return stop


@kernel()
def _learn_rows(state: EngineState, rows: LogRows) -> None:
    for row in range(len(rows.actions)):
        if len(rows.requests.items):
            offer(state, rows.requests, row)
        load_context(state.model, rows.requests.contexts, row)
        teach(state, row - len(rows.actions), rows.actions[row], rows.rewards[row], rows.propensities[row], False)
        if failed(state):
            return


def warm_start(engine: Engine, log: Log, contexts: Floats, described: Floats | None = None) -> None:
    """Teach the agent, and the model that decides, a log's rows before any decision.

    The contexts have the engine's columns. `described` has the features of each row's item, where items come and go.
    """
    engine.start_second_model()
    log.check_sizes(limits.REWARD_SIZE, limits.CONTEXT_SIZE)
    if engine.actions:
        actions = relabel(engine.actions, log.action_index, log.actions)
        described = None if engine.catalogue is None else engine.catalogue[actions]
    elif described is None:
        raise InputError("An experiment with no actions of its own needs a warm start whose log has candidates.")
    else:
        actions = np.array(engine.items.codes_of(log.actions))[log.action_index]
        engine.make_room_for_actions(len(engine.items))
    requests = Requests.of(contexts)
    if described is not None:
        requests = Requests.of(contexts, None, actions[:, None], described[:, None])
        actions = np.zeros_like(actions)
        engine.use_slots(1)
    rows = LogRows(
        requests=requests,
        actions=np.array(actions, np.int64),
        rewards=np.array(log.reward, np.float64),
        propensities=np.full(len(log), np.nan) if log.propensity is None else np.array(log.propensity, np.float64),
    )
    state = engine.state
    _learn_rows(state, rows)
    engine.raise_failure()
    state.head_start = len(log)
    state.warmup = max(state.warmup - len(log), 0)
    state.changed_at = 0
