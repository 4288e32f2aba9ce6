"""The live experiment's kernels: decisions and rewards that Python hands in one at a time or in batches."""

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.limits import CONTEXT_SIZE, REWARD_SIZE
from banditsim.online.engine.step import (
    NOTHING,
    EngineState,
    Mask,
    choose,
    failed,
    needs_ordered_model,
    note_late,
    observe,
    offer,
    predict,
    record,
)
from banditsim.online.records import NO_UNIT, OBSERVED, PENDING

# What a kernel returns in place of an action or of DONE.
DONE, NOT_READY, NOT_FINITE, FAILED, NOT_PENDING, OUT_OF_BOUNDS, LOOK_DUE = 0, -1, -2, -3, -4, -5, -6
DECIDE, PREDICT, PREVIEW, REPLAY_JOURNAL = range(4)


@struct
class LiveBuffer(Struct):
    state: EngineState
    context: Matrix
    mask: Mask  # one row, which counts if `masked`
    masked: int
    lenient: int  # whether NaN in the context is a missing cell, and not a mistake
    mode: int
    journal_probabilities: Floats  # with a journal's action, and whether that was forced
    journal_action: int
    journal_forced: int


def new_live_buffer(state: EngineState) -> LiveBuffer:
    actions = len(state.played)
    arrays = {"context": np.zeros_like(state.model.context), "mask": np.zeros((1, actions), dtype=bool)}
    return LiveBuffer(state=state, journal_probabilities=np.zeros(actions), **arrays)


@inner()
def _decide(live: LiveBuffer, contexts: Matrix, masks: Mask, row: int, masked: bool) -> int:
    state, scores = live.state, live.state.scores
    if masked:
        offer(state, masks, row)
    predict(state, contexts, row)
    action = 0 if live.mode == PREDICT or failed(state) else choose(state)
    if live.mode == REPLAY_JOURNAL:
        action, state.forcing = live.journal_action, live.journal_forced
        for other in range(len(live.journal_probabilities)):
            scores.probabilities[other] = live.journal_probabilities[other]
    if live.mode in (DECIDE, REPLAY_JOURNAL) and not failed(state):
        record(state, action)
    if state.predicted == state.decided:
        state.predicted = NOTHING
    if masked:
        offer(state, masks, np.int64(-1))
    state.unit = NO_UNIT
    return FAILED if failed(state) else action


@kernel()
def decide_one(live: LiveBuffer) -> tuple[int, int, int, float]:
    """The action, or why there is none; then the decision's step, greedy action and propensity.

    NOT_READY asks for room in the buffer, or for the ordered model.
    """
    state, step = live.state, live.state.decided
    full = step - state.buffer.first >= len(state.buffer.decisions)
    if live.mode in (DECIDE, REPLAY_JOURNAL) and (full or needs_ordered_model(state)):
        return NOT_READY, 0, 0, 0.0
    for column in range(0 if live.lenient else live.context.shape[1]):
        if not abs(live.context[0, column]) <= CONTEXT_SIZE:
            return NOT_FINITE, 0, 0, 0.0
    action = _decide(live, live.context, live.mask, len(live.context) - 1, live.masked != 0)
    return action, step, state.scores.greedy, state.scores.probabilities[max(action, 0)]


@kernel()
def decide_rows(
    live: LiveBuffer, contexts: Matrix, masks: Mask, units: Integers, picks: NDArray[np.int64], propensities: Floats
) -> None:
    """Decide every row, until a user's code fails. `masks` and `units` are empty, or have a row for each.

    The buffer must have room, and the ordered model must have been started. `picks` gets three rows: the steps, the
    actions and the greedy actions.
    """
    state, scores = live.state, live.state.scores
    for row in range(len(contexts)):
        state.unit = units[row] if len(units) else NO_UNIT
        picks[0, row], action = state.decided, _decide(live, contexts, masks, row, len(masks) > 0)
        if action == FAILED:
            return
        picks[1, row], picks[2, row], propensities[row] = action, scores.greedy, scores.probabilities[action]


@kernel()
def validate_reward(state: EngineState, step: int, reward: float) -> int:
    """Why this reward cannot be taken, or DONE."""
    if not state.settled <= step < state.decided or state.buffer.decisions[step - state.buffer.first].status != PENDING:
        return NOT_PENDING
    if not abs(reward) <= REWARD_SIZE:
        return NOT_FINITE
    return DONE if state.feed.low <= reward <= state.feed.high else OUT_OF_BOUNDS


@kernel()
def observe_one(state: EngineState, step: int, reward: float, unanswered: bool) -> int:
    """An `unanswered` decision gets a default reward, or is discarded on NaN."""
    problem = validate_reward(state, step, reward)
    if problem != DONE and not (unanswered and problem == NOT_FINITE):
        return problem
    observe(state, step, reward, unanswered)
    if state.fault.raised:
        return FAILED
    return LOOK_DUE if state.observed >= state.next_look else DONE


@kernel()
def observe_all(state: EngineState, steps: Integers, rewards: Floats) -> bool:
    """Take every reward or, if any is not valid, none. A failure of a user's code ends it early."""
    claimed, decisions, first = 0, state.buffer.decisions, state.buffer.first
    while claimed < len(steps) and validate_reward(state, steps[claimed], rewards[claimed]) == DONE:
        decisions[steps[claimed] - first].status = OBSERVED  # so that a second reward is not valid
        claimed += 1
    for index in range(claimed):
        decisions[steps[index] - first].status = PENDING
    for index in range(claimed if claimed == len(steps) else 0):
        if observe_one(state, steps[index], rewards[index], bool(0)) == FAILED:
            break
    return claimed == len(steps)


@kernel()
def observe_late(state: EngineState, step: int, action: int, reward: float, default_reward: float) -> None:
    note_late(state, step, action, reward, default_reward)
