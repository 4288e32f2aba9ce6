"""The compiled part of each live call: one kernel that only checks or proposes, and one that applies."""

import math

from banditsim import limits
from banditsim.data.logs.base import DISCARDED, PENDING
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Matrix, Struct, struct
from banditsim.online.engine.choosing import choose, is_first_visit
from banditsim.online.engine.requests import ACTION, FORCED, GREEDY, PROBABILITIES, Proposal, are_usable
from banditsim.online.engine.state import NOTHING, EngineState, failed
from banditsim.online.engine.step import count, enter, item_in, observe, offer, predict, record, settle

# What a kernel finds. After NOT_READY, Python does its upkeep and asks again.
DONE, NOT_READY, IRREGULAR, FAILED = range(4)
STEP, REWARD, METRICS = range(3)  # the columns of a reward; NaN for the reward discards the decision


@struct
class Rules(Struct):
    """When a decision stops waiting for its reward, and when Python must do its upkeep."""

    window: float  # in later decisions, or in seconds; infinite for none
    by_clock: int
    default_reward: float  # NaN discards the decision
    backlog: int  # the most decisions that may come after one that waits
    low: float  # the range of rewards
    high: float
    upkeep_at: int  # a count of decisions; below 0 while no call may go ahead without upkeep


@inner()
def _has_expired(state: EngineState, rules: Rules, step: int, now: float) -> bool:
    if not rules.by_clock:
        return state.decided - step - 1 >= rules.window
    decisions = state.buffer.decisions
    row = step - state.buffer.first
    # A decision from far in the future was made while the clock was wrong. It goes by the next one that was not.
    while decisions[row].time - now > rules.window and row + 1 < state.decided - state.buffer.first:
        row += 1
    return now - decisions[row].time >= rules.window


@inner()
def _is_due(state: EngineState, rules: Rules, step: int, now: float) -> bool:
    return step < state.decided and (state.decided - step > rules.backlog or _has_expired(state, rules, step, now))


@inner()
def _due_until(state: EngineState, rules: Rules, now: float) -> int:
    step = state.settled
    while _is_due(state, rules, step, now):
        step += 1
    return step


@inner()
def _expire(state: EngineState, rules: Rules, until: int) -> None:
    for step in range(state.settled, until):
        decision = state.buffer.decisions[step - state.buffer.first]
        if decision.status == PENDING and not state.fault.raised:
            observe(state, step, rules.default_reward, True)
            if decision.status != PENDING and state.decided - step <= rules.backlog:
                decision.waited = state.decided - step - 1
    if not state.fault.raised:
        settle(state)


@kernel()
def due_until(state: EngineState, rules: Rules, now: float) -> int:
    """Every decision before this step has stopped waiting."""
    return _due_until(state, rules, now)


@kernel()
def expire(state: EngineState, rules: Rules, until: int) -> None:
    """Give the default to the pending decisions before a step, and settle all that can be. It is safe to repeat."""
    _expire(state, rules, until)


@inner()
def _take_back(state: EngineState, first: int) -> None:
    """Undo `count` for the decisions from this step on."""
    while state.decided > first:
        state.decided -= 1
        row = state.decided - state.buffer.first
        decision = state.buffer.decisions[row]
        state.played[item_in(state.buffer, row, decision.action)] -= 1
        state.clipper.forced -= decision.forced
        if decision.waited:
            state.assigned[decision.unit] = NOTHING
        decision.waited = 0


@kernel()
def propose(state: EngineState, rules: Rules, proposal: Proposal, now: float, keeps_choices: bool) -> int:
    """Choose for each request, and write the rows into the buffer past its last decision, where they count for nothing.

    With `keeps_choices`, those of the proposal stand, whatever the agent would choose today.
    """
    first = state.decided
    rows = len(proposal.choices)
    scores = state.scores
    if not are_usable(proposal):
        return IRREGULAR
    if (
        first + rows > min(rules.upkeep_at, state.buffer.first + len(state.buffer.decisions))
        or state.settled >= state.pause_at_settled
        or (state.settled < first + rows - 1 and not state.has_second_model)
        or (_is_due(state, rules, state.settled, now) and not keeps_choices)
    ):
        return NOT_READY
    state.time = now
    for row in range(rows):
        choice = proposal.choices[row]
        offer(state, proposal.requests, row)
        predict(state, proposal.requests, row)
        slot = NOTHING if failed(state) else choose(state)
        if failed(state):
            break
        if not keeps_choices:
            choice[ACTION] = slot
            choice[FORCED] = state.forcing
        if keeps_choices and choice[GREEDY] != NOTHING:
            scores.greedy = int(choice[GREEDY])
        choice[GREEDY] = scores.greedy
        state.forcing = int(choice[FORCED])
        for other in range(len(scores.probabilities)):
            if keeps_choices:
                scores.probabilities[other] = choice[PROBABILITIES + other]
            choice[PROBABILITIES + other] = scores.probabilities[other]
        record(state, int(choice[ACTION]))
        if row + 1 < rows:  # the next choice must see this one; `waited` notes a unit's first visit meanwhile
            state.buffer.decisions[state.decided - state.buffer.first].waited = is_first_visit(state)
            count(state)
    _take_back(state, first)
    return FAILED if failed(state) else DONE


@kernel()
def enter_decisions(state: EngineState, rules: Rules, rows: int) -> int:
    """Make the rows that were proposed last into decisions, and close the windows that they end."""
    for _ in range(rows):
        predictions = state.buffer.predictions[state.decided - state.buffer.first]
        is_restricted = state.buffer.items.shape[1] > 0
        for slot in range(len(predictions)):
            is_restricted |= predictions[slot] == -math.inf
        enter(state, is_restricted)
        if state.fault.raised:
            return FAILED
    until = state.settled
    while not rules.by_clock and until < state.decided and _has_expired(state, rules, until, 0.0):
        until += 1
    _expire(state, rules, until)
    return FAILED if state.fault.raised else DONE


@inner()
def _are_pending(state: EngineState, rows: Matrix) -> bool:
    decisions = state.buffer.decisions
    checked = 0
    for row in range(len(rows)):
        step = rows[row, STEP]
        if not state.settled <= step < state.decided or decisions[int(step) - state.buffer.first].status != PENDING:
            break
        decisions[int(step) - state.buffer.first].status = DISCARDED  # for the moment, to find a step that comes twice
        checked += 1
    for row in range(checked):
        decisions[int(rows[row, STEP]) - state.buffer.first].status = PENDING
    return checked == len(rows)


@kernel()
def are_pending(state: EngineState, rows: Matrix) -> bool:
    """Whether each row is the first answer to a pending decision."""
    return _are_pending(state, rows)


@kernel()
def are_in_range(proposal: Proposal, units: int, items: int) -> bool:
    """Whether a journal's decisions can be used as indices."""
    requests = proposal.requests
    is_sound = True
    for row in range(len(proposal.choices)):
        is_sound &= 0 <= proposal.choices[row, ACTION] < proposal.choices.shape[1] - PROBABILITIES
        is_sound &= NOTHING <= proposal.choices[row, GREEDY] < proposal.choices.shape[1] - PROBABILITIES
        is_sound &= -1 <= requests.units[row] < units
        for slot in range(requests.items.shape[1] if len(requests.items) else 0):
            is_sound &= requests.items[row, slot] < items and (
                requests.items[row, slot] >= 0 or slot != proposal.choices[row, ACTION]
            )
    return is_sound


@kernel()
def check_rewards(state: EngineState, rules: Rules, rows: Matrix, now: float, are_discards: bool) -> int:
    """DONE if each row is the first answer to a pending decision, and within the limits."""
    if rules.upkeep_at < 0 or _is_due(state, rules, state.settled, now):
        return NOT_READY
    for row in range(0 if are_discards else len(rows)):
        if not (rules.low <= rows[row, REWARD] <= rules.high and abs(rows[row, REWARD]) <= limits.REWARD_SIZE):
            return IRREGULAR
    return DONE if _are_pending(state, rows) else IRREGULAR


@kernel()
def take_rewards(state: EngineState, rows: Matrix) -> int:
    """Rows that `check_rewards` has passed. NOT_READY says that one of Python's monitors is due."""
    for row in range(len(rows)):
        step = int(rows[row, STEP])
        observe(state, step, rows[row, REWARD], False)
        if state.fault.raised:
            return FAILED
        for column in range(rows.shape[1] - METRICS):
            state.buffer.metrics[step - state.buffer.first, column] = rows[row, METRICS + column]
    settle(state)
    if state.fault.raised:
        return FAILED
    return NOT_READY if state.observed >= state.pause_at_observed else DONE
