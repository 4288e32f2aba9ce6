"""The simulator's kernel: a block of decisions and the rewards that fall due between them, in time order."""

import math

import numpy as np

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, struct
from banditsim.online.engine.step import NOTHING, Engine, appraise, choose, failed, observe, record
from banditsim.worlds.noise import reward_of

REGRET, GREEDY_MEAN, EXPLORATION, FORCED = range(4)
_DUE, _STEP, _REWARD = range(3)


@struct
class Block(Struct):
    """What the world and the clock have drawn for some steps. Only this kernel sees it."""

    contexts: Matrix
    means: Matrix
    shocks: Matrix
    deviations: Floats
    gaps: Floats  # the time from each arrival to the next; empty for 1
    delays: Matrix  # one column, or one for each action's reward; empty for none


@struct
class Stage(Struct):
    """The simulated time, the rewards on their way, and notes for measuring the truth afterwards."""

    clock: float  # when the next context arrives
    batch: int
    window: float
    default_reward: float  # NaN discards the decision
    heap: Matrix
    waiting: int
    totals: Floats
    snapshot_steps: Integers
    snapshots: Cube  # the model's coefficients before each of those steps
    snapshot_totals: Matrix
    taken: int


@inner(forceinline=True)
def _before(heap: Matrix, slot: int, due: float, step: float) -> bool:
    there = heap[np.uint64(slot), _DUE]
    return (there < due) | ((there == due) & (heap[np.uint64(slot), _STEP] < step))


@inner(forceinline=True)
def _put(heap: Matrix, slot: int, due: float, step: float, reward: float) -> None:
    row = np.uint64(slot)
    heap[row, _DUE], heap[row, _STEP], heap[row, _REWARD] = due, step, reward


@inner(forceinline=True)
def _move(heap: Matrix, source: int, slot: int) -> None:
    row = np.uint64(source)
    _put(heap, slot, heap[row, _DUE], heap[row, _STEP], heap[row, _REWARD])


@inner()
def _rise(heap: Matrix, slot: int, due: float, step: float, reward: float) -> None:
    while slot > 0 and not _before(heap, (slot - 1) >> 1, due, step):
        _move(heap, (slot - 1) >> 1, slot)
        slot = (slot - 1) >> 1
    _put(heap, slot, due, step, reward)


@inner()
def _pop(stage: Stage) -> tuple[int, float]:
    """Sink the hole to a leaf without asking where the last entry belongs: those branches cannot be predicted."""
    heap, last, slot = stage.heap, stage.waiting - 1, 0
    step, reward = int(heap[0, _STEP]), heap[0, _REWARD]
    while 2 * slot + 2 <= last:
        left = np.uint64(2 * slot + 1)
        child = 2 * slot + 1 + _before(heap, 2 * slot + 2, heap[left, _DUE], heap[left, _STEP])
        _move(heap, child, slot)
        slot = child
    _rise(heap, slot, heap[last, _DUE], heap[last, _STEP], heap[last, _REWARD])
    stage.waiting = last
    return step, reward


@inner()
def _take_snapshot(engine: Engine, stage: Stage) -> None:
    for action in range(stage.snapshots.shape[1]):
        for column in range(stage.snapshots.shape[2]):
            stage.snapshots[stage.taken, action, column] = engine.ridge.root[action, column, 0]
    for total in range(len(stage.totals)):
        stage.snapshot_totals[stage.taken, total] = stage.totals[total]
    stage.taken += 1


@inner(forceinline=True)
def _note_truth(engine: Engine, stage: Stage, means: Matrix, row: int, action: int) -> None:
    best, greedy = means[row, 0], np.uint64(engine.menu.greedy)
    for other in range(1, means.shape[1]):
        best = max(best, means[row, other])
    stage.totals[REGRET] += best - means[row, np.uint64(action)]
    stage.totals[GREEDY_MEAN] += means[row, greedy]
    stage.totals[EXPLORATION] += 1 - engine.menu.probabilities[greedy]
    stage.totals[FORCED] += engine.forcing


@kernel()
def play(engine: Engine, stage: Stage, block: Block, first: int, stop: int, until: float) -> int:
    """Run the block's rows from `first`, and return the next row to run.

    It returns early at the time `until`, when a monitor fires or is due, and when a user's code fails. A reward that is
    due at the instant of a decision is delivered before it.
    """
    for row in range(max(first, 0), stop):
        if stage.clock >= until or engine.watch.fired or engine.observed >= engine.next_look or engine.teach.failed:
            return row
        if engine.decided == stage.snapshot_steps[stage.taken]:
            _take_snapshot(engine, stage)
        appraise(engine, block.contexts, row)
        action = choose(engine)
        if failed(engine):
            return row
        step, now, played = engine.decided, stage.clock, np.uint64(action)
        record(engine, action)
        _note_truth(engine, stage, block.means, row, action)
        reward = reward_of(block.means[row, played], block.deviations[played], block.shocks[row, 0])
        delay = block.delays[row, min(action, block.delays.shape[1] - 1)] if len(block.delays) else 0.0
        due = now + delay
        if delay > stage.window:  # a window closes just after its last instant, and so after a decision made then
            due, reward = (now + stage.window) * (1 + 2.0**-52), stage.default_reward
            engine.defaulted += reward == reward
        stage.clock += block.gaps[row] if len(block.gaps) else 1.0
        release = stage.batch == 1 or engine.decided % stage.batch == 0
        if stage.waiting or not release or due > stage.clock:
            if due < math.inf:
                _rise(stage.heap, stage.waiting, due, float(step), reward)
                stage.waiting += 1
            step = NOTHING
        while step != NOTHING or (release and stage.waiting and stage.heap[0, _DUE] <= stage.clock):
            if step == NOTHING:
                step, reward = _pop(stage)
            observe(engine, step, reward)
            step = NOTHING
    return stop
