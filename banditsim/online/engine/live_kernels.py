"""The live experiment's two kernels: decisions and rewards that Python hands in, one at a time or in batches.

Compiled code cannot be interrupted, so a kernel's call is the moment at which a live call happens.
"""

import math

import numpy as np

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Integers, Matrix, Struct, struct
from banditsim.limits import CONTEXT_SIZE, REWARD_SIZE
from banditsim.online.engine import step as core
from banditsim.online.engine.step import EngineState, Mask, failed
from banditsim.online.records import NO_UNIT, OBSERVED, PENDING

# What a kernel returns in place of an action or of DONE. All but the last two mean that nothing was changed.
DONE, NOT_READY, INVALID, WINDOW_DUE, FAILED, LOOK_DUE = 0, -1, -2, -3, -4, -5

# `decide`'s modes. The first two check the request. PROPOSE and then RECORD are DECIDE in two halves.
DECIDE, PROPOSE, RECORD, DECIDE_CHECKED, REPLAY, PREVIEW, PREDICT = range(7)
ACTION, FORCED, UNIT, TIME, PROBABILITIES = range(5)  # the columns of `choices`

# `observe`'s modes, the columns of its rows, and their kinds. The kind of a late reward is its action, or -1.
OBSERVE, CHECK, EXPIRE = range(3)
STEP, REWARD, KIND, METRICS = range(4)
ON_TIME, DISCARD = -2, -3


@struct
class LiveState(Struct):
    engine: EngineState
    upkeep_at: int  # the step before which Python must make room and tidy up
    units: int  # that have had a decision
    latest_time: float  # times never go back, even if the clock does
    window: float  # in later decisions or, `by_clock`, in seconds; infinite for none
    by_clock: int
    default_reward: float  # NaN to discard
    closed: int  # decisions before this step are past their window
    due: int  # and so are those before this one, once their defaults have been given


@struct
class Requests(Struct):
    """Decisions to make, a row each."""

    live: LiveState
    contexts: Matrix
    choices: Matrix
    masks: Mask
    may_be_missing: Integers

    @classmethod
    def blank(cls, live: LiveState, rows: int) -> "Requests":
        """The three tables lie one after another in `memory`, which is what a journal keeps of them."""
        features, actions = live.engine.model.context.shape[1], len(live.engine.played)
        memory = bytearray(rows * (8 * (features + PROBABILITIES + actions) + actions))
        numbers = np.frombuffer(memory, np.float64, rows * (features + PROBABILITIES + actions))
        requests = cls(
            live=live,
            contexts=numbers[: rows * features].reshape(rows, features),
            choices=numbers[rows * features :].reshape(rows, PROBABILITIES + actions),
            masks=np.frombuffer(memory, np.bool_, offset=numbers.nbytes).reshape(rows, actions),
        )
        requests.__dict__["memory"] = memory
        return requests

    @property
    def memory(self) -> bytearray:
        return self.__dict__["memory"]


@inner()
def _window_is_due(live: LiveState, now: float) -> bool:
    """Whether a pending decision is past its window. If none is, the windows that have ended are closed."""
    if live.window == math.inf:
        return False
    state, buffer = live.engine, live.engine.buffer
    first = step = max(live.closed, buffer.first)
    waiting = False
    while step < state.decided:
        decision = buffer.decisions[step - buffer.first]
        if not (now - decision.time if live.by_clock else state.decided - step - 1.0) >= live.window:
            break
        waiting, step = waiting or decision.status == PENDING, step + 1
    live.due = step if step > first else live.closed
    live.closed = live.closed if waiting else live.due
    return waiting


@inner()
def _is_valid(requests: Requests, masked: bool) -> bool:
    for column in range(requests.contexts.shape[1]):
        cell = requests.contexts[0, column]
        if not (abs(cell) <= CONTEXT_SIZE or (cell != cell and requests.may_be_missing[column] != 0)):
            return False
    if not masked:
        return True
    core.offer(requests.live.engine, requests.masks, np.int64(0))
    available = requests.live.engine.scores.available
    core.offer(requests.live.engine, requests.masks, np.int64(-1))
    return available > 0


@kernel()
def decide(requests: Requests, mode: int, masked: bool, unit: int, now: float) -> tuple[int, int, float, bool]:
    """The last row's action, or why there is none; its greedy action and propensity; and whether a window is due.

    The two modes that check take one row, with this unit and time. The others read them from `choices`, and need room
    in the buffer and the ordered model. An error in a user's code ends it early.
    """
    live, choices = requests.live, requests.choices
    state, scores, action = live.engine, live.engine.scores, 0
    if mode <= PROPOSE:
        if not _is_valid(requests, masked):
            return INVALID, 0, 0.0, False
        if _window_is_due(live, now):
            return WINDOW_DUE, 0, 0.0, False
        if state.decided >= live.upkeep_at or core.needs_ordered_model(state):
            return NOT_READY, 0, 0.0, False
        choices[0, UNIT], choices[0, TIME] = unit, max(now, live.latest_time)
    for row in range(len(choices)):
        state.unit, state.time, action = int(choices[row, UNIT]), choices[row, TIME], int(choices[row, ACTION])
        if masked:
            core.offer(state, requests.masks, row)
        if mode != RECORD:
            core.predict(state, requests.contexts, row)
            chosen = 0 if mode == PREDICT or failed(state) else core.choose(state)
            if mode == REPLAY:
                state.forcing = int(choices[row, FORCED])
                for other in range(len(scores.probabilities)):
                    scores.probabilities[other] = choices[row, PROBABILITIES + other]
            else:
                choices[row, ACTION], choices[row, FORCED], action = chosen, state.forcing, chosen
                for other in range(len(scores.probabilities)):
                    choices[row, PROBABILITIES + other] = scores.probabilities[other]
        if mode != PROPOSE and mode < PREVIEW and not failed(state):
            core.record(state, action)
            if not failed(state):
                live.units, live.latest_time = max(live.units, state.unit + 1), max(live.latest_time, state.time)
        if masked:
            core.offer(state, requests.masks, np.int64(-1))
        state.unit = NO_UNIT
        if failed(state):
            return FAILED, 0, 0.0, False
    due = mode <= RECORD and not live.by_clock and _window_is_due(live, now)
    return action, scores.greedy, scores.probabilities[action], due


@inner()
def _are_valid(state: EngineState, rows: Matrix) -> bool:
    """Whether each reward can be taken: in bounds, and the only one for a pending decision."""
    decisions, first, claimed = state.buffer.decisions, state.buffer.first, 0
    for row in range(len(rows)):
        step, reward, kind = rows[row, STEP], rows[row, REWARD], rows[row, KIND]
        valid = kind == DISCARD or (abs(reward) <= REWARD_SIZE and state.feed.low <= reward <= state.feed.high)
        for column in range(METRICS, rows.shape[1]):
            valid &= not abs(rows[row, column]) > REWARD_SIZE
        if valid and kind <= ON_TIME:
            valid = state.settled <= step < state.decided and decisions[int(step) - first].status == PENDING
            if valid:
                decisions[int(step) - first].status = OBSERVED  # for a moment, so that a second reward is not valid
        if not valid:
            break
        claimed += 1
    for row in range(claimed):
        if rows[row, KIND] <= ON_TIME:
            decisions[int(rows[row, STEP]) - first].status = PENDING
    return claimed == len(rows)


@inner()
def _take(state: EngineState, step: int, reward: float, by_default: bool) -> None:
    model, lowest, highest, observed = state.model, state.model.lowest, state.model.highest, state.observed
    core.observe(state, step, reward, by_default)
    if state.fault.raised and state.observed == observed:
        model.lowest, model.highest = lowest, highest


@kernel()
def observe(live: LiveState, rows: Matrix, mode: int, now: float) -> int:
    """Take every row or, if any is not valid, none; or give the defaults that are `due`.

    A time of NaN closes no window. An error in a user's code ends it early.
    """
    state, buffer = live.engine, live.engine.buffer
    if mode == EXPIRE:
        live.closed = max(live.closed, min(live.due, state.settled))
        while live.closed < live.due and not state.fault.raised:
            if buffer.decisions[live.closed - buffer.first].status == PENDING:
                _take(state, live.closed, live.default_reward, bool(1))
            live.closed += buffer.decisions[live.closed - buffer.first].status != PENDING
        if not state.fault.raised:
            core.settle(state, state.decided)  # what a user's code may have left unfinished
    elif now == now and _window_is_due(live, now):
        return WINDOW_DUE
    elif not _are_valid(state, rows):
        return INVALID
    for row in range(len(rows) if mode == OBSERVE else 0):
        step, reward, kind = int(rows[row, STEP]), rows[row, REWARD], int(rows[row, KIND])
        if kind > ON_TIME:
            core.note_late(state, step, kind, reward, live.default_reward)
            continue
        for metric in range(buffer.metrics.shape[1]):
            buffer.metrics[step - buffer.first, metric] = rows[row, METRICS + metric]
        _take(state, step, reward if kind == ON_TIME else math.nan, bool(0))
        if state.fault.raised:
            for metric in range(buffer.metrics.shape[1] * (buffer.decisions[step - buffer.first].status == PENDING)):
                buffer.metrics[step - buffer.first, metric] = math.nan
            break
    if state.fault.raised:
        return FAILED
    return LOOK_DUE if mode != CHECK and state.observed >= state.next_look else DONE
