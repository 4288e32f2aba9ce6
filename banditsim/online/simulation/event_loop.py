"""The simulator's kernel: a block of decisions and the rewards that fall due between them, in time order."""

import math

import numpy as np

from banditsim.jit.calls import Hook, call
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, struct
from banditsim.limits import ACTIONS
from banditsim.online.engine.step import (
    NOTHING,
    EngineState,
    Mask,
    choose,
    failed,
    note_late,
    observe,
    offer,
    predict,
    record,
)
from banditsim.worlds.noise import reward_of

REGRET, GREEDY_MEAN, EXPLORATION, FORCED = range(4)
DUE, EVENT, REWARD = range(3)


@struct
class Block(Struct):
    """What the world and the clock have drawn for some steps. Only this kernel sees it. What a run lacks is empty."""

    contexts: Matrix
    means: Matrix
    shocks: Matrix
    deviations: Floats
    rewards: Matrix  # in place of the last two, for noise that the kernel does not know
    available: Mask
    units: Integers
    metrics: Cube
    gaps: Floats  # the time from each arrival to the next; empty for 1
    delays: Matrix  # one column, or one for each action's reward


@struct
class Clock(Struct):
    """The simulated time, the rewards on their way, and notes for measuring the truth afterwards.

    An event in the heap is twice a decision's step, plus 1 if its window closed first. A late reward's is below 0.
    """

    derived = ("batch", "window", "default_reward", "heap", "snapshot_steps", "snapshot_totals", "note_policy")

    now: float  # when the next context arrives
    refreshed: float  # when a refresh last took rewards in
    batch: int
    window: float
    default_reward: float  # NaN discards the decision
    heap: Matrix
    waiting: int
    totals: Floats
    snapshot_steps: Integers
    snapshot_totals: Matrix
    note_policy: Hook
    taken: int


@inner(forceinline=True)
def _before(heap: Matrix, slot: int, due: float, event: float) -> bool:
    there = heap[np.uint64(slot), DUE]
    return (there < due) | ((there == due) & (heap[np.uint64(slot), EVENT] < event))


@inner(forceinline=True)
def _put(heap: Matrix, slot: int, due: float, event: float, reward: float) -> None:
    row = np.uint64(slot)
    heap[row, DUE], heap[row, EVENT], heap[row, REWARD] = due, event, reward


@inner(forceinline=True)
def _move(heap: Matrix, source: int, slot: int) -> None:
    row = np.uint64(source)
    _put(heap, slot, heap[row, DUE], heap[row, EVENT], heap[row, REWARD])


@inner()
def _rise(heap: Matrix, slot: int, due: float, event: float, reward: float) -> None:
    while slot > 0 and not _before(heap, (slot - 1) >> 1, due, event):
        _move(heap, (slot - 1) >> 1, slot)
        slot = (slot - 1) >> 1
    _put(heap, slot, due, event, reward)


@inner(forceinline=True)
def _push(clock: Clock, due: float, event: int, reward: float) -> None:
    if due < math.inf:
        _rise(clock.heap, clock.waiting, due, float(event), reward)
        clock.waiting += 1


@inner()
def _pop(clock: Clock) -> tuple[int, float]:
    """Sink the hole to a leaf without asking where the last entry belongs: those branches cannot be predicted."""
    heap, last, slot = clock.heap, clock.waiting - 1, 0
    event, reward = int(heap[0, EVENT]), heap[0, REWARD]
    while 2 * slot + 2 <= last:
        left = np.uint64(2 * slot + 1)
        child = 2 * slot + 1 + _before(heap, 2 * slot + 2, heap[left, DUE], heap[left, EVENT])
        _move(heap, child, slot)
        slot = child
    _rise(heap, slot, heap[last, DUE], heap[last, EVENT], heap[last, REWARD])
    clock.waiting = last
    return event, reward


@inner(forceinline=True)
def _deliver(state: EngineState, clock: Clock, event: int, reward: float, until: float) -> None:
    """Deliver the event in hand, unless it is NOTHING, and then all that are due by a time."""
    while (event != NOTHING or (clock.waiting and clock.heap[0, DUE] <= until)) and not state.fault.raised:
        if event == NOTHING:
            event, reward = _pop(clock)
        if event < 0:
            note_late(state, (-2 - event) // ACTIONS, (-2 - event) % ACTIONS, reward, clock.default_reward)
        else:
            observe(state, event >> 1, reward, event & 1 != 0)
        event = NOTHING


@kernel()
def deliver_due(state: EngineState, clock: Clock, until: float) -> None:
    _deliver(state, clock, NOTHING, math.nan, until)


@inner(forceinline=True)
def _note_truth(state: EngineState, clock: Clock, means: Matrix, row: int, action: int) -> None:
    best, greedy = means[row, np.uint64(action)], np.uint64(state.scores.greedy)
    for other in range(means.shape[1]):
        best = max(best, means[row, other]) if state.model.allowed[other] else best
    clock.totals[REGRET] += best - means[row, np.uint64(action)]
    clock.totals[GREEDY_MEAN] += means[row, greedy]
    clock.totals[EXPLORATION] += 1 - state.scores.probabilities[greedy]
    clock.totals[FORCED] += state.forcing


@kernel()
def run_block(state: EngineState, clock: Clock, block: Block, first: int, stop: int, until: float) -> None:
    """Run the block's rows from `first` to `stop`.

    It returns early at the time `until`, when a monitor fires or is due, and when a user's code fails. A reward that is
    due at the instant of a decision is delivered before it.
    """
    for row in range(max(first, 0), stop):
        if clock.now >= until or state.stopping.fired or state.observed >= state.next_look or failed(state):
            return
        step, now = state.decided, clock.now
        if step == clock.snapshot_steps[clock.taken]:
            call(clock.note_policy)
            for total in range(len(clock.totals)):
                clock.snapshot_totals[clock.taken, total] = clock.totals[total]
            clock.taken += 1
        if len(block.available):
            offer(state, block.available, row)
        state.time, state.unit = now, block.units[row] if len(block.units) else state.unit
        predict(state, block.contexts, row)
        action = choose(state)
        if failed(state):
            return
        record(state, action)
        if state.fault.raised:
            return
        _note_truth(state, clock, block.means, row, action)
        played = np.uint64(action)
        if len(block.rewards):
            reward = block.rewards[row, played]
        else:
            reward = reward_of(block.means[row, played], block.deviations[played], block.shocks[row, 0])
        for metric in range(len(block.metrics)):
            state.buffer.metrics[step - state.buffer.first, metric] = block.metrics[metric, row, played]
        delay = block.delays[row, min(action, block.delays.shape[1] - 1)] if len(block.delays) else 0.0
        due, event = now + delay, 2 * step
        if delay > clock.window:  # a window closes just after its last instant, and so after a decision made then
            _push(clock, due, -2 - step * ACTIONS - action, reward)
            due, event, reward = (now + clock.window) * (1 + 2.0**-52), event + 1, clock.default_reward
        clock.now += block.gaps[row] if len(block.gaps) else 1.0
        release = clock.batch == 1 or state.decided % clock.batch == 0
        if clock.waiting or not release or due > clock.now:
            _push(clock, due, event, reward)
            event = NOTHING
        _deliver(state, clock, event, reward, clock.now if release else -math.inf)
