"""Kernels that take in rows which someone else decided: to monitor them, to start from them, or to replay on them."""

import math
from typing import TYPE_CHECKING

import numpy as np

from banditsim import limits
from banditsim.data.encoding import check_size
from banditsim.jit.compile import kernel
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.online.engine.step import Engine, appraise, choose, failed, observe, record, teach
from banditsim.online.estimators.dream import OBSERVED

if TYPE_CHECKING:
    from banditsim.data.log import Log

DISCARD = math.inf  # in place of a reward; NaN is one that is still pending


@struct
class Logged(Struct):
    contexts: Matrix
    actions: Integers
    rewards: Floats
    propensities: Floats
    probabilities: Matrix  # empty unless the log has every action's
    latest: Floats  # each action's propensity when it was last played
    key: int  # the rest serves rejection sampling
    least_propensity: float
    ratio_sum: float
    ratio_squares: float


def logged(log: "Log", contexts: Matrix) -> Logged:
    check_size("The log's outcome", log.reward, limits.REWARD_SIZE)
    check_size("The log's context", contexts, limits.CONTEXT_SIZE)
    propensities = np.full(len(log), np.nan) if log.propensity is None else log.propensity
    return Logged(
        contexts=np.ascontiguousarray(contexts),
        actions=log.action_index.astype(np.int64),
        rewards=np.array(log.reward, dtype=np.float64),
        propensities=np.array(propensities, dtype=np.float64),
        probabilities=np.empty((0, 0)) if log.probabilities is None else np.ascontiguousarray(log.probabilities),
    )


@kernel()
def follow_rows(engine: Engine, rows: Logged, first: int, stop: int) -> int:
    """Record and observe rows, up to a monitor's turn. Returns the next row."""
    for row in range(first, stop):
        if engine.observed >= engine.next_look or engine.teach.failed:
            return row
        appraise(engine, rows.contexts, row)
        if failed(engine):
            return row
        for action in range(len(engine.allowed)):
            engine.menu.probabilities[action] = rows.propensities[row] if action == rows.actions[row] else math.nan
        record(engine, rows.actions[row])
        decision = engine.decisions[engine.row]
        if decision.chance != decision.chance and len(rows.probabilities):
            decision.chance = rows.probabilities[row, decision.greedy]
        elif decision.chance != decision.chance:
            left, latest = 1 - rows.propensities[row], rows.latest[decision.greedy]
            decision.chance = min(left, latest) if latest > 0 else left / (len(rows.latest) - 1)
        rows.latest[decision.action] = rows.propensities[row]
        reward = rows.rewards[row]
        if reward == reward:
            observe(engine, engine.decided - 1, math.nan if reward == DISCARD else reward)
    return stop


@kernel()
def learn_rows(engine: Engine, rows: Logged) -> None:
    """Teach the model, through the ledger's next row, without making any decision."""
    for row in range(len(rows.actions)):
        appraise(engine, rows.contexts, row)
        decision = engine.decisions[engine.row]
        decision.action, decision.reward, decision.status = rows.actions[row], rows.rewards[row], OBSERVED
        teach(engine, engine.decided)
        if failed(engine) or engine.teach.failed:
            return


@kernel()
def sample_rows(engine: Engine, rows: Logged, first: int, last_step: int) -> int:
    """Keep each row with a chance in proportion to the agent's probability of its action over the logged one.

    The rows that are kept are then distributed as if the agent had chosen. Returns the next row.
    """
    for row in range(first, len(rows.actions)):
        if engine.decided >= last_step or engine.watch.fired or engine.observed >= engine.next_look:
            return row
        appraise(engine, rows.contexts, row)
        choose(engine)
        if failed(engine) or engine.teach.failed:
            return row
        ratio = engine.menu.probabilities[rows.actions[row]] / rows.propensities[row]
        rows.ratio_sum += ratio
        rows.ratio_squares += ratio * ratio
        if uniform_at(rows.key, row) < ratio * rows.least_propensity:
            record(engine, rows.actions[row])
            observe(engine, engine.decided - 1, rows.rewards[row])
    return len(rows.actions)
