"""The live experiment's kernels: decisions and rewards that Python hands in one at a time or in batches."""

import math

import numpy as np

from banditsim.compiled import kernel
from banditsim.estimators.dream import PENDING
from banditsim.native.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.online.step import NOTHING, Engine, appraise, choose, failed, observe, record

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


@kernel()
def decide_row(desk: Desk, row: int) -> tuple[int, int, int, float]:
    """The action, or why there is none; then the decision's id, greedy action and propensity."""
    engine, menu = desk.engine, desk.engine.menu
    step = engine.decided
    if step - engine.base >= len(engine.decisions):
        return FULL, 0, 0, 0.0
    for column in range(0 if desk.lenient else desk.inbox.shape[1]):
        if not math.isfinite(desk.inbox[row, column]):
            return NOT_FINITE, 0, 0, 0.0
    appraise(engine, desk.inbox, row)
    action = 0 if desk.mode == APPRAISE else choose(engine)
    if failed(engine):
        return FAILED, 0, 0, 0.0
    if desk.mode == DICTATE:
        action, engine.forcing = desk.dictated_action, desk.dictated_forced
        for other in range(len(desk.dictated)):
            menu.probabilities[other] = desk.dictated[other]
    if desk.mode in (DECIDE, DICTATE):
        record(engine, action)
    else:
        engine.projected = NOTHING
    return action, step, menu.greedy, menu.probabilities[action]


@kernel()
def decide_rows(desk: Desk, allowed: Matrix) -> int:
    """Decide every row of the inbox, for which the ledger must have room. `allowed` is empty, or a mask for each."""
    engine = desk.engine
    for row in range(len(desk.inbox)):
        if len(allowed):
            engine.menu.available = 0
            for action in range(allowed.shape[1]):
                engine.allowed[action] = allowed[row, action] > 0
                engine.menu.available += engine.allowed[action]
        outcome = decide_row(desk, row)[0]
        if outcome < 0:
            return outcome
    return DONE


@kernel()
def objection(engine: Engine, step: int, reward: float) -> int:
    """Why this reward cannot be taken, or DONE."""
    if not engine.settled <= step < engine.decided or engine.decisions[step - engine.base].status != PENDING:
        return NOT_PENDING
    if not math.isfinite(reward):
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
def objections(engine: Engine, steps: Integers, rewards: Floats, out: Integers) -> None:
    for index in range(len(steps)):
        out[index] = objection(engine, steps[index], rewards[index])


@kernel()
def observe_many(engine: Engine, steps: Integers, rewards: Floats) -> None:
    for index in range(len(steps)):
        observe_one(engine, steps[index], rewards[index], bool(0))
