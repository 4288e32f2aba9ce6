"""The step's choice: the agent's probabilities, what clipping, monitors and sticky units do to them, and the draw."""

import math

import numpy as np

from banditsim import tuning
from banditsim.agents.clipping import clip
from banditsim.agents.scores import mix
from banditsim.jit.calls import call
from banditsim.jit.compile import inner
from banditsim.jit.draws import uniform_at
from banditsim.models.base import ModelPort
from banditsim.online.engine.state import NOTHING, EngineState, failed


@inner()
def _slot_of(model: ModelPort, action: int) -> int:
    for slot in range(len(model.items)):
        if model.items[slot] == action and model.allowed[slot]:
            return slot
    return NOTHING


@inner()
def _favour_baseline(state: EngineState) -> None:
    means = state.scores.means
    probabilities = state.scores.probabilities
    baseline = _slot_of(state.model, state.baseline)
    if baseline == NOTHING or state.scores.available == 1:
        return
    if not math.isnan(state.share):
        for slot in range(len(means)):
            probabilities[slot] = (1 - state.share) * probabilities[slot] + state.share * (slot == baseline)
        return
    top = -math.inf
    ties = 0
    for slot in range(len(means)):
        if slot != baseline and means[slot] >= top:
            ties = ties + 1 if means[slot] == top else 1
            top = means[slot]
    moved = probabilities[baseline] / ties  # the agent's own share of the baseline goes to its best rival
    for slot in range(len(means)):
        probabilities[slot] = (probabilities[slot] + (moved if means[slot] == top else 0.0)) / 2
    probabilities[baseline] = 0.5


@inner()
def _reach(state: EngineState, slot: int) -> float:
    """How high an action's mean could plausibly be."""
    model = state.model
    level = min(model.leverages[slot], 1 / state.learnt[model.items[slot]])
    variance = tuning.HEADROOM_ERRORS**2 * level + tuning.HEADROOM_CONTEXT_ERRORS**2 * (model.leverages[slot] - level)
    return state.scores.means[slot] + math.sqrt(model.noise * variance)


@inner()
def _favour_untried(state: EngineState) -> None:
    """Futility needs every action ruled out. So one that the agent neglects, and that could still pass, gets half.

    A warm start's rows rule out nothing. After one, half is spread evenly while the rewards are below the threshold.
    """
    scores = state.scores
    if state.head_start and state.reward_sum < state.futility * state.settled_rewards:
        mix(scores, 0.5, 0.0, 0.5)
        return
    untried = NOTHING
    top = state.futility
    for slot in range(len(scores.means)):
        is_neglected = 2 * scores.available * state.played[state.model.items[slot]] < state.decided
        if is_neglected and _reach(state, slot) > top:
            untried = slot
            top = _reach(state, slot)
    for slot in range(len(scores.means) if untried != NOTHING else 0):
        scores.probabilities[slot] = (scores.probabilities[slot] + (slot == untried)) / 2


@inner()
def _keep_assignment(state: EngineState, drawn: int) -> int:
    """Give a returning unit the probabilities of its first visit, and its action if that is on offer."""
    model = state.model
    scores = state.scores
    first = state.assigned_probabilities[state.unit]
    drawn_afresh = 1.0
    for slot in range(len(model.items)):
        drawn_afresh -= first[model.items[slot]] if model.allowed[slot] else 0.0
    drawn_afresh = drawn_afresh if drawn_afresh > 1e-12 else 0.0
    best = NOTHING
    for slot in range(len(model.items)):
        probability = first[model.items[slot]] + drawn_afresh * scores.probabilities[slot]
        scores.probabilities[slot] = min(probability, 1.0) if model.allowed[slot] else 0.0
        if scores.probabilities[slot] > 0 and (best == NOTHING or scores.means[slot] > scores.means[best]):
            best = slot
    if scores.probabilities[scores.greedy] == 0:  # it was not on offer at the first visit, so this unit cannot get it
        scores.greedy = best
    state.forcing = 0
    kept = _slot_of(model, state.assigned[state.unit])
    return drawn if kept == NOTHING else kept


@inner(forceinline=True)
def _draw(state: EngineState) -> int:
    """The greedy action is tried first. The processor guesses that branch, and starts on the reward before it knows."""
    probabilities = state.scores.probabilities
    drawn = state.first_best
    left = uniform_at(state.key, state.decided) - probabilities[np.uint64(drawn)]
    for slot in range(len(probabilities)):
        if left < 0:
            break
        if slot != state.first_best and probabilities[slot] > 0:
            left -= probabilities[slot]
            drawn = slot
    return drawn


@inner(forceinline=True)
def is_first_visit(state: EngineState) -> bool:
    return state.sticky != 0 and state.unit >= 0 and state.assigned[state.unit] == NOTHING


@inner(forceinline=True)
def choose(state: EngineState) -> int:
    """Work out the clipped probabilities, and draw a slot from exactly those."""
    scores = state.scores
    if state.decided < state.warmup:
        mix(scores, 0.0, 0.0, 1.0)
    else:
        call(state.rule)
        state.forcing = clip(state.clipper, state.model, scores)
        if scores.means[np.uint64(scores.greedy)] < state.futility:
            _favour_untried(state)
        if state.baseline != NOTHING:
            _favour_baseline(state)
    if scores.available == 1:  # shares that were added up can pass 1 by rounding
        scores.probabilities[np.uint64(scores.greedy)] = 1.0
    drawn = _draw(state)
    if state.sticky and state.unit >= 0 and not is_first_visit(state) and not failed(state):
        return _keep_assignment(state, drawn)
    return drawn
