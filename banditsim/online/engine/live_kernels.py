"""The live experiment's kernels: decisions and rewards that Python hands in one at a time or in batches."""

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.limits import CONTEXT_SIZE, REWARD_SIZE
from banditsim.online.engine.step import NOTHING, Engine, appraise, choose, failed, observe, record
from banditsim.online.estimators.dream import OBSERVED, PENDING

# What a kernel returns in place of an action or of DONE.
DONE, FULL, NOT_FINITE, FAILED, NOT_PENDING, OUT_OF_BOUNDS, LOOK_DUE = 0, -1, -2, -3, -4, -5, -6
DECIDE, APPRAISE, PREVIEW, DICTATE = range(4)


@struct
class Desk(Struct):
    engine: Engine
    inbox: Matrix
    lenient: int  # whether NaN in the inbox is a missing cell, and not a mistake
    mode: int
    dictated: Floats  # a journal's probabilities, with its action and whether that was forced
    dictated_action: int
    dictated_forced: int


def new_desk(engine: Engine) -> Desk:
    return Desk(engine=engine, inbox=np.zeros((1, engine.contexts.shape[1])), dictated=np.zeros(len(engine.allowed)))


@inner()
def _decide(desk: Desk, contexts: Matrix, row: int) -> int:
    engine, menu = desk.engine, desk.engine.menu
    appraise(engine, contexts, row)
    action = 0 if desk.mode == APPRAISE else choose(engine)
    if failed(engine):
        return FAILED
    if desk.mode == DICTATE:
        action, engine.forcing = desk.dictated_action, desk.dictated_forced
        for other in range(len(desk.dictated)):
            menu.probabilities[other] = desk.dictated[other]
    if desk.mode in (DECIDE, DICTATE):
        record(engine, action)
    else:
        engine.projected = NOTHING
    return action


@kernel()
def decide_inbox(desk: Desk) -> tuple[int, int, int, float]:
    """The action, or why there is none; then the decision's id, greedy action and propensity."""
    engine, step = desk.engine, desk.engine.decided
    if step - engine.base >= len(engine.decisions):
        return FULL, 0, 0, 0.0
    for column in range(0 if desk.lenient else desk.inbox.shape[1]):
        if not abs(desk.inbox[0, column]) <= CONTEXT_SIZE:
            return NOT_FINITE, 0, 0, 0.0
    action = _decide(desk, desk.inbox, len(desk.inbox) - 1)
    return action, step, engine.menu.greedy, engine.menu.probabilities[max(action, 0)]


@kernel()
def decide_rows(desk: Desk, contexts: Matrix, allowed: Matrix, picks: NDArray[np.int64], propensities: Floats) -> None:
    """Decide every row, until a user's code fails. The ledger must have room, and `allowed` is empty or a mask a row.

    `picks` gets three rows: the ids, the actions and the greedy actions.
    """
    engine, menu = desk.engine, desk.engine.menu
    for row in range(len(contexts)):
        if len(allowed):
            menu.available = 0
            for action in range(allowed.shape[1]):
                engine.allowed[action] = allowed[row, action] > 0
                menu.available += engine.allowed[action]
        picks[0, row], action = engine.decided, _decide(desk, contexts, row)
        menu.available = len(engine.allowed)
        if action == FAILED:
            return
        picks[1, row], picks[2, row], propensities[row] = action, menu.greedy, menu.probabilities[action]


@kernel()
def objection(engine: Engine, step: int, reward: float) -> int:
    """Why this reward cannot be taken, or DONE."""
    if not engine.settled <= step < engine.decided or engine.decisions[step - engine.base].status != PENDING:
        return NOT_PENDING
    if not abs(reward) <= REWARD_SIZE:
        return NOT_FINITE
    return DONE if engine.tally.low <= reward <= engine.tally.high else OUT_OF_BOUNDS


@kernel()
def observe_one(engine: Engine, step: int, reward: float, may_discard: bool) -> int:
    problem = objection(engine, step, reward)
    if problem != DONE and not (may_discard and problem == NOT_FINITE):
        return problem
    observe(engine, step, reward)
    if engine.teach.failed | engine.explore.failed:
        return FAILED
    return LOOK_DUE if engine.observed >= engine.next_look else DONE


@kernel()
def observe_all(engine: Engine, steps: Integers, rewards: Floats) -> bool:
    """Take every reward or, if there is an objection to any, none."""
    claimed = 0
    while claimed < len(steps) and objection(engine, steps[claimed], rewards[claimed]) == DONE:
        engine.decisions[steps[claimed] - engine.base].status = OBSERVED  # so that a second reward meets an objection
        claimed += 1
    for index in range(claimed):
        engine.decisions[steps[index] - engine.base].status = PENDING
    for index in range(claimed if claimed == len(steps) else 0):
        observe_one(engine, steps[index], rewards[index], bool(0))
    return claimed == len(steps)
