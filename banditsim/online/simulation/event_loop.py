"""The simulator's kernel: a block of decisions and the rewards that fall due between them, in time order."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.calls import Hook, call
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, struct
from banditsim.online.engine.choosing import choose
from banditsim.online.engine.state import NOTHING, EngineState, Requests, failed, must_pause
from banditsim.online.engine.step import enter, observe, offer, predict, record, settle
from banditsim.stats.late import LATE
from banditsim.worlds.noise import reward_of

LateRecords = Annotated[NDArray[Any], LATE, 1]

REGRET, GREEDY_MEAN, EXPLORATION, BEST_MEAN = range(4)
DUE, EVENT, REWARD, ACTION, PROPENSITY, WAS_GREEDY = range(6)  # a heap has the last three only if there is a window


@struct
class WorldBlock(Struct):
    """What the world and the clock have drawn for some steps. Only this kernel sees it.

    Tables are by slot, and what a run lacks is empty.
    """

    requests: Requests
    means: Matrix
    shocks: Matrix
    deviations: Floats
    rewards: Matrix  # in place of the last two, for noise that the kernel does not know
    metrics: Cube
    gaps: Floats  # the time from each arrival to the next; empty for 1
    delays: Matrix  # one column, or one for each action's reward


@struct
class Clock(Struct):
    """The simulated time, the rewards on their way, and notes for measuring the truth afterwards.

    An event in the heap is twice a decision's step, plus 1 if its window closed first. That of a late reward is
    -2 less the step. The heap's last row holds the entry in hand.
    """

    derived = (
        "batch",
        "window",
        "default_reward",
        "heap",
        "snapshot_steps",
        "snapshot_totals",
        "note_policy",
        "late",
        "arrived",
    )

    now: float  # when the next context arrives
    refreshed: float  # when a refresh last took rewards in
    batch: int
    window: float
    default_reward: float  # NaN discards the decision
    heap: Matrix
    waiting: int
    late: LateRecords  # those that have arrived since Python last took them
    arrived: int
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
def _move(heap: Matrix, source: int, slot: int) -> None:
    for column in range(3):
        heap[np.uint64(slot), column] = heap[np.uint64(source), column]
    for column in range(3, heap.shape[1]):
        heap[np.uint64(slot), column] = heap[np.uint64(source), column]


@inner()
def _rise(heap: Matrix, source: int, slot: int) -> None:
    """Put an entry at a free slot, or as far above it as it belongs."""
    due = heap[np.uint64(source), DUE]
    event = heap[np.uint64(source), EVENT]
    while slot > 0 and not _before(heap, (slot - 1) >> 1, due, event):
        _move(heap, (slot - 1) >> 1, slot)
        slot = (slot - 1) >> 1
    _move(heap, source, slot)


@inner()
def _push(clock: Clock, due: float, event: int, reward: float) -> None:
    hand = len(clock.heap) - 1
    if due < math.inf:
        clock.heap[hand, DUE] = due
        clock.heap[hand, EVENT] = event
        clock.heap[hand, REWARD] = reward
        _rise(clock.heap, hand, clock.waiting)
        clock.waiting += 1


@inner()
def _remove_first(clock: Clock) -> None:
    """Sink the hole to a leaf without asking where the last entry belongs: those branches cannot be predicted."""
    heap = clock.heap
    last = clock.waiting - 1
    slot = 0
    while 2 * slot + 2 <= last:
        left = np.uint64(2 * slot + 1)
        child = 2 * slot + 1 + _before(heap, 2 * slot + 2, heap[left, DUE], heap[left, EVENT])
        _move(heap, child, slot)
        slot = child
    _move(heap, last, len(heap) - 1)
    _rise(heap, len(heap) - 1, slot)
    clock.waiting = last


@inner()
def _push_late(state: EngineState, clock: Clock, slot: int, due: float, reward: float) -> None:
    """For the decision that was just made."""
    hand = len(clock.heap) - 1
    clock.heap[hand, ACTION] = state.model.items[slot]
    clock.heap[hand, PROPENSITY] = state.scores.probabilities[slot]
    clock.heap[hand, WAS_GREEDY] = slot == state.scores.greedy
    _push(clock, due, -1 - state.decided, reward)


@inner()
def _note_late(state: EngineState, clock: Clock) -> None:
    """Of the first entry in the heap."""
    entry = clock.heap[0]
    late = clock.late[clock.arrived]
    taken = clock.default_reward
    if math.isnan(taken):
        taken = state.reward_sum / max(state.settled_rewards, 1)
    late.after = max(state.settled, 1)
    late.step = -2 - entry[EVENT]
    late.action = entry[ACTION]
    late.was_greedy = entry[WAS_GREEDY]
    late.propensity = entry[PROPENSITY]
    late.reward = entry[REWARD]
    late.change = entry[REWARD] - taken
    clock.arrived += 1


@inner(forceinline=True)
def _deliver(state: EngineState, clock: Clock, event: int, reward: float, until: float) -> None:
    """Deliver the event in hand, unless it is NOTHING, and then all that are due by a time."""
    while (event != NOTHING or (clock.waiting and clock.heap[0, DUE] <= until)) and not state.fault.raised:
        if event == NOTHING:
            event = int(clock.heap[0, EVENT])
            reward = clock.heap[0, REWARD]
            if event < 0:
                _note_late(state, clock)
            _remove_first(clock)
        if event >= 0:
            step = event >> 1
            has_expired = event & 1 != 0
            if has_expired:
                state.buffer.decisions[step - state.buffer.first].waited = state.decided - step - 1
            observe(state, step, reward, has_expired)
            settle(state)
        event = NOTHING


@kernel()
def deliver_due(state: EngineState, clock: Clock, until: float) -> None:
    _deliver(state, clock, NOTHING, math.nan, until)


@inner(forceinline=True)
def _note_truth(state: EngineState, clock: Clock, means: Matrix, row: int, slot: int) -> None:
    greedy = np.uint64(state.scores.greedy)
    best = means[row, np.uint64(slot)]
    for other in range(means.shape[1]):
        best = max(best, means[row, other]) if state.model.allowed[other] else best
    clock.totals[REGRET] += best - means[row, np.uint64(slot)]
    clock.totals[GREEDY_MEAN] += means[row, greedy]
    clock.totals[EXPLORATION] += 1 - state.scores.probabilities[greedy]
    clock.totals[BEST_MEAN] += best


@inner()
def _note_policy(clock: Clock) -> None:
    call(clock.note_policy)
    for total in range(len(clock.totals)):
        clock.snapshot_totals[clock.taken, total] = clock.totals[total]
    clock.taken += 1


@kernel()
def run_block(state: EngineState, clock: Clock, block: WorldBlock, first: int, stop: int, until: float) -> None:
    """Run the block's rows from `first` to `stop`.

    It returns early at the time `until`, when a monitor is due, and when a user's code fails. A reward that is due at
    the instant of a decision is delivered before it.
    """
    is_restricted = len(block.requests.available) + len(block.requests.items) > 0
    for row in range(max(first, 0), stop):
        if clock.now >= until or must_pause(state):
            return
        step = state.decided
        now = clock.now
        if step == clock.snapshot_steps[clock.taken]:
            _note_policy(clock)
        if is_restricted or row == first:
            offer(state, block.requests, row)
        state.time = now
        predict(state, block.requests, row)
        slot = choose(state)
        if failed(state):
            return
        record(state, slot)
        enter(state, is_restricted)
        if state.fault.raised:
            return
        _note_truth(state, clock, block.means, row, slot)
        if len(block.rewards):
            reward = block.rewards[row, np.uint64(slot)]
        else:
            deviation = block.deviations[min(state.model.items[np.uint64(slot)], len(block.deviations) - 1)]
            reward = reward_of(block.means[row, np.uint64(slot)], deviation, block.shocks[row, 0])
        due = now + (block.delays[row, min(slot, block.delays.shape[1] - 1)] if len(block.delays) else 0.0)
        event = 2 * step
        if due > now + clock.window:  # a window closes just after its last instant, and so after a decision made then
            _push_late(state, clock, slot, due, reward)
            due = (now + clock.window) * (1 + 2.0**-52)
            event += 1
            reward = clock.default_reward
        for metric in range(len(block.metrics) if event == 2 * step else 0):  # they come with the reward, or not at all
            state.buffer.metrics[step - state.buffer.first, metric] = block.metrics[metric, row, np.uint64(slot)]
        clock.now += block.gaps[row] if len(block.gaps) else 1.0
        is_released = clock.batch == 1 or state.decided % clock.batch == 0
        if clock.waiting or not is_released or due > clock.now:
            _push(clock, due, event, reward)
            event = NOTHING
        _deliver(state, clock, event, reward, clock.now if is_released else -math.inf)
