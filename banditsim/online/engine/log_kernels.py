"""Kernels that take in rows which someone else decided: to monitor them, to start from them, or to replay on them."""

import math
from collections.abc import Sequence

import numpy as np

from banditsim import limits
from banditsim.data.encoding import check_size
from banditsim.data.labels import relabel
from banditsim.data.log import Log
from banditsim.jit.compile import inner, kernel
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.step import EngineState, Mask, choose, failed, observe, offer, predict, record, teach
from banditsim.online.records import NO_UNIT

_BY_ROW = ("contexts", "actions", "rewards", "propensities", "probabilities", "available", "units", "times", "metrics")


@struct
class LogArrays(Struct):
    """What a log does not have is empty."""

    contexts: Matrix
    actions: Integers
    rewards: Floats  # NaN is pending
    propensities: Floats
    probabilities: Matrix
    available: Mask
    units: Integers
    times: Floats
    metrics: Matrix
    latest: Floats  # each action's propensity when it was last played
    key: int  # the rest serves rejection sampling
    least_propensity: float
    ratio_sum: float
    ratio_squares: float


def log_arrays(log: Log, contexts: Matrix, metrics: Sequence[str] = ()) -> LogArrays:
    check_size("The log's outcome", log.reward, limits.REWARD_SIZE)
    check_size("The log's context", contexts, limits.CONTEXT_SIZE)

    def column(values: object, dtype: type, dimensions: int) -> object:
        return np.empty((0,) * dimensions, dtype) if values is None else np.ascontiguousarray(values, dtype)

    table = np.column_stack([log.metric(name) for name in metrics]) if metrics else None
    return LogArrays(
        contexts=np.ascontiguousarray(contexts),
        actions=log.action_index.astype(np.int64),
        rewards=np.array(log.reward, dtype=np.float64),
        propensities=np.full(len(log), np.nan) if log.propensity is None else np.array(log.propensity, np.float64),
        probabilities=column(log.probabilities, np.float64, 2),
        available=column(log.available, np.bool_, 2),
        units=column(log.unit_index, np.int64, 1),
        times=column(log.time, np.float64, 1),
        metrics=column(table, np.float64, 2),
    )


def interleaved(parts: Sequence[LogArrays], order: Integers) -> LogArrays:
    tables = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _BY_ROW}
    return LogArrays(
        **{name: table[order] if len(table) == len(order) else table[:0] for name, table in tables.items()}
    )


@inner(forceinline=True)
def _predict_row(state: EngineState, rows: LogArrays, row: int) -> None:
    if len(rows.available):
        offer(state, rows.available, row)
    state.unit = rows.units[row] if len(rows.units) else NO_UNIT
    state.time = rows.times[row] if len(rows.times) else math.nan
    predict(state, rows.contexts, row)


@inner()
def _take_row(state: EngineState, rows: LogArrays, row: int, silence: float) -> None:
    """Record and observe a row. One without a reward gets `silence`: a default, NaN to wait, or infinity to discard."""
    buffer, step = state.buffer, state.decided
    record(state, rows.actions[row])
    if state.decided == step:
        return
    decision = buffer.decisions[step - buffer.first]
    if decision.greedy_propensity != decision.greedy_propensity:
        left, latest = 1 - rows.propensities[row], rows.latest[decision.greedy]
        decision.greedy_propensity = min(left, latest) if latest > 0 else left / max(state.scores.available - 1, 1)
    rows.latest[decision.action] = rows.propensities[row]
    for column in range(rows.metrics.shape[1] if len(rows.metrics) else 0):
        buffer.metrics[step - buffer.first, column] = rows.metrics[row, column]
    missing = rows.rewards[row] != rows.rewards[row]
    if not missing or silence == silence:
        observe(state, step, (silence if silence < math.inf else math.nan) if missing else rows.rewards[row], missing)


@kernel()
def follow_rows(state: EngineState, rows: LogArrays, first: int, stop: int, silence: float) -> int:
    """Take rows in, up to a monitor's turn. Returns the next row."""
    probabilities = state.scores.probabilities
    for row in range(first, stop):
        if state.observed >= state.next_look or failed(state):
            return row
        _predict_row(state, rows, row)
        if failed(state):
            return row
        for action in range(len(probabilities)):
            unknown = math.nan if state.model.allowed[action] else 0.0
            played = rows.propensities[row] if action == rows.actions[row] else unknown
            probabilities[action] = rows.probabilities[row, action] if len(rows.probabilities) else played
        if state.scores.available == 2 and not len(rows.probabilities):  # the other action had the rest
            for action in range(len(probabilities)):
                if probabilities[action] != probabilities[action]:
                    probabilities[action] = 1 - rows.propensities[row]
        _take_row(state, rows, row, silence)
    return stop


@kernel()
def _learn_rows(state: EngineState, rows: LogArrays) -> None:
    for row in range(len(rows.actions)):
        for column in range(rows.contexts.shape[1]):
            state.model.context[0, column] = rows.contexts[row, column]
        teach(state, rows.actions[row], rows.rewards[row], rows.propensities[row], False)
        if failed(state):
            return


def warm_start(engine: Engine, log: Log, contexts: Matrix) -> None:
    """Teach the agent and the model a log's rows, before any decision. The contexts have the engine's columns."""
    rows, state = log_arrays(log, contexts), engine.state
    rows.actions[:] = relabel(engine.actions, log.action_index, log.actions)
    _learn_rows(state, rows)
    engine.raise_failure()
    state.head_start, state.warmup = len(log), max(state.warmup - len(log), 0)
    state.feed.warmup = state.warmup


@kernel()
def sample_rows(state: EngineState, rows: LogArrays, first: int, last_step: int) -> int:
    """Keep each row with a probability in proportion to the agent's propensity of its action over the logged one.

    The rows that are kept are then distributed as if the agent had chosen. Returns the next row.
    """
    for row in range(first, len(rows.actions)):
        if state.decided >= last_step or state.stopping.fired or state.observed >= state.next_look or failed(state):
            return row
        _predict_row(state, rows, row)
        if not failed(state):
            choose(state)
        if failed(state):
            return row
        ratio = state.scores.probabilities[rows.actions[row]] / rows.propensities[row]
        rows.ratio_sum += ratio
        rows.ratio_squares += ratio * ratio
        if uniform_at(rows.key, row) < ratio * rows.least_propensity:
            _take_row(state, rows, row, math.nan)
    return len(rows.actions)
