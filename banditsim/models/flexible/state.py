"""What the flexible model does with each request and each reward, in compiled code."""

from banditsim.jit.calls import Hook, call
from banditsim.jit.compile import hook, inner
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.models.base import ModelPort
from banditsim.models.flexible.gaussian import Posterior, shift_and_leverage, update_kernel, whiten
from banditsim.models.flexible.refit import ACTION, CELLS, CLOCK, ERROR, NUMBER, PRIORITY, REWARD
from banditsim.models.flexible.trees import update_trees
from banditsim.models.forgetting import Forgetting, clock_now
from banditsim.policies.boosted import KERNEL, LINEAR, Ensemble, member_mean, predict_members, stacked_mean

# A cell's source is f for the context's feature f, -2 - f for a candidate's feature f, or the linear member's mean.
LINEAR_MEAN = -1
_FEW_CENTRES = 32  # the kernel has no variance beyond its centres, so alone it would starve an action that has few
_ERROR_WINDOW = 0.25  # of the rows since the last change


@struct
class FlexibleState(Struct):
    """Trees and kernel read a row of cells. With fixed actions that is the context, and one reading serves them all.

    With candidates they know a single action. They read each candidate's own row: the context, its features, and the
    linear member's mean. They learn that member's errors, since only it knows the effect of an id.
    """

    derived = (
        *("port", "linear", "forgetting", "evaluate", "train", "event", "has_candidates", "fitted", "ensemble"),
        *("posterior", "curvatures", "rows", "sources", "cells", "wanted", "leverages"),
    )

    port: ModelPort
    linear: ModelPort  # the linear member's
    forgetting: Forgetting  # likewise
    evaluate: Hook  # by address, so that a row gives the same bits whichever call needs it
    train: Hook
    event: Hook  # into Python, once `count` reaches `next_event` or the world has changed
    has_candidates: int
    fitted: int  # without a fit, the next three are empty
    ensemble: Ensemble
    posterior: Posterior
    curvatures: Floats
    shares: Floats
    errors: Matrix  # recent products of the members' errors, each made before its row was learnt
    scored: int
    count: int
    next_event: int
    rows: Matrix
    used: int
    behind: int  # the rows from here to `switched` came during the last refit, which has yet to learn them
    switched: int
    sources: Integers  # where each cell comes from
    cells: Floats  # the row in hand
    wanted: Integers  # the ensemble's actions that are asked for
    leverages: Floats  # the kernel's, for those
    action: int  # what `train` learns
    reward: float


@hook
def evaluate(state: FlexibleState) -> None:
    ensemble = state.ensemble
    predict_members(ensemble, state.cells, state.wanted)
    whiten(state.posterior, ensemble)
    for action in range(len(state.wanted)):
        if state.wanted[action]:
            shift, state.leverages[action] = shift_and_leverage(state.posterior, ensemble, action)
            ensemble.members[KERNEL, action] += shift


@hook
def train(state: FlexibleState) -> None:
    target = (state.reward - state.ensemble.offset) / state.ensemble.scale
    update_kernel(state.posterior, state.ensemble, state.action, target)
    update_trees(state.ensemble, state.curvatures, state.action, target)


@inner()
def _read_cells(state: FlexibleState, slot: int) -> None:
    """Take a slot's row in hand, and evaluate the wanted actions there."""
    for cell in range(len(state.sources)):
        source = state.sources[cell]
        if source >= 0:
            state.cells[cell] = state.port.context[0, source]
        elif source == LINEAR_MEAN:
            state.cells[cell] = state.linear.means[slot]
        else:
            state.cells[cell] = state.port.candidates[slot, -2 - source]
    if state.fitted:
        call(state.evaluate)


@inner()
def _mean_and_leverage(state: FlexibleState, slot: int) -> tuple[float, float]:
    """Of a slot whose row is in hand."""
    leverage = state.linear.leverages[slot]
    if not state.fitted:
        return state.linear.means[slot], leverage
    action = 0 if state.has_candidates else slot
    state.ensemble.members[LINEAR, action] = state.linear.means[slot]
    if not state.has_candidates:
        centres = state.ensemble.centre_counts[action]
        share = (1 - state.shares[LINEAR]) * centres / (centres + _FEW_CENTRES)
        leverage += share * (state.leverages[action] - leverage)
    return stacked_mean(state.ensemble, action), leverage


@hook
def predict(state: FlexibleState) -> None:
    port = state.port
    for slot in range(len(port.means)):
        state.linear.allowed[slot] = port.allowed[slot]
    call(state.linear.predict)
    if not state.has_candidates:
        for action in range(len(state.wanted)):
            state.wanted[action] = port.allowed[action]
        _read_cells(state, 0)
    for slot in range(len(port.means)):
        if port.allowed[slot]:
            if state.has_candidates:
                _read_cells(state, slot)
            port.means[slot], port.leverages[slot] = _mean_and_leverage(state, slot)


@inner()
def _restack(state: FlexibleState, action: int, reward: float) -> None:
    """Move the shares towards those with the least recent squared error (Breiman, 1996), a pair at a time."""
    errors = state.errors
    shares = state.shares
    forgetting = state.forgetting
    members = len(shares)
    rate = 1 / (min(_ERROR_WINDOW * (state.count - forgetting.start), state.scored, forgetting.half_life) + 1)
    state.scored += 1
    for one in range(members):
        error = reward - member_mean(state.ensemble, one, action)
        for other in range(members):
            product = error * (reward - member_mean(state.ensemble, other, action))
            errors[one, other] += rate * (product - errors[one, other])
    for one in range(members):
        other = (one + 1) % members
        slope = 0.0
        for member in range(members):
            slope += shares[member] * (errors[other, member] - errors[one, member])
        curvature = errors[one, one] + errors[other, other] - 2 * errors[one, other]
        if curvature > 0:
            moved = min(max(slope / curvature, -shares[one]), shares[other])
            shares[one] += moved
            shares[other] -= moved


@inner()
def _allow_only(allowed: Integers, place: int) -> None:
    for other in range(len(allowed)):
        allowed[other] = other == place


@inner()
def _keep_row(state: FlexibleState, action: int, target: float, error: float, leverage: float) -> None:
    rarity = min(leverage, 1.0) * min(state.count + 1, state.forgetting.half_life)
    row = state.rows[state.used]
    row[ACTION] = action
    row[REWARD] = target
    row[ERROR] = abs(error)
    row[PRIORITY] = rarity / uniform_at(1, state.count)
    row[NUMBER] = state.count
    row[CLOCK] = clock_now(state.forgetting)
    for cell in range(len(state.cells)):
        row[CELLS + cell] = state.cells[cell]
    state.used += 1


@inner()
def _catch_up(state: FlexibleState) -> None:
    row = state.rows[state.behind]
    state.behind += 1
    state.action = int(row[ACTION])
    state.reward = row[REWARD]
    for cell in range(len(state.cells)):
        state.cells[cell] = row[CELLS + cell]
    _allow_only(state.wanted, state.action)
    call(state.evaluate)
    call(state.train)


@hook
def update(state: FlexibleState) -> None:
    port = state.port
    linear = state.linear
    forgetting = state.forgetting
    slot = port.action
    reward = port.reward
    action = 0 if state.has_candidates else slot
    is_predicted = port.predicted and linear.allowed[slot]
    if not is_predicted:
        _allow_only(linear.allowed, slot)
        call(linear.predict)
    if state.has_candidates or not is_predicted:
        _allow_only(state.wanted, action)
        _read_cells(state, slot)
    mean, leverage = _mean_and_leverage(state, slot)
    target = reward - linear.means[slot] if state.has_candidates else reward
    if state.used < len(state.rows):
        _keep_row(state, action, target, reward - mean, linear.leverages[slot])
    if state.fitted:
        rate = 1 / (min((state.count - forgetting.start) / 2, forgetting.half_life) + 1)
        port.noise += ((reward - mean) ** 2 / (1 + leverage) - port.noise) * rate
        _restack(state, action, reward)
        state.ensemble.low = min(state.ensemble.low, reward)
        state.ensemble.high = max(state.ensemble.high, reward)
        state.action = action
        state.reward = target
        call(state.train)
        if state.behind < state.switched:
            _catch_up(state)

    forgetting.detector.watches_outer = state.fitted
    forgetting.detector.is_approximate |= state.fitted
    forgetting.detector.outer_error = reward - mean
    linear.action = slot
    linear.reward = reward
    linear.step = port.step
    linear.predicted = 1
    call(linear.update)
    port.least_coverage = linear.least_coverage
    port.total_coverage = linear.total_coverage
    port.since_change = linear.since_change
    if not state.fitted:
        port.noise = linear.noise
    state.count += 1
    if state.count >= state.next_event or port.changes != linear.changes:
        call(state.event)  # last, because it replaces arrays that this function has read


@inner()
def _swap_means(port: ModelPort, other: ModelPort) -> None:
    for action in range(len(port.means)):
        port.means[action], other.means[action] = other.means[action], port.means[action]


@hook
def underexplored(state: FlexibleState) -> None:
    """The linear member is asked about the ensemble's means, and keeps its own."""
    port = state.port
    linear = state.linear
    linear.rate = port.rate
    _swap_means(port, linear)
    call(linear.underexplored)
    _swap_means(port, linear)
    port.action = linear.action
    port.least_coverage = linear.least_coverage
    port.total_coverage = linear.total_coverage
