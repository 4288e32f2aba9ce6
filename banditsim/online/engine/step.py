"""One step, written once: predict, choose (in `choosing.py`), record the decision, learn its reward, and settle it.

The simulator, the live experiment, log monitoring and log replay all call these and nothing else. The step judges
nothing: every figure and verdict is worked out afterwards, from the settled decisions, in `online/estimators`.

Scores need each action's mean by a model that has learnt exactly the earlier decisions: the in-order model. While every
reward comes before the next decision, that is the model that decides. From the first time that one does not, or after
a warm start, it is a second model, which learns each decision as it is settled.
"""

import math
from typing import Any

import numpy as np

from banditsim.agents.scores import highest
from banditsim.data.logs.base import DEFAULTED, DISCARDED, OBSERVED, PENDING
from banditsim.jit.calls import call
from banditsim.jit.compile import inner
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import Matrix
from banditsim.models.base import ModelPort
from banditsim.online.engine.state import NOTHING, EngineState, Requests
from banditsim.online.records import NEVER, NO_UNIT, DecisionBuffer

_TIE_KEY = 1  # the same in every run, so that monitoring a run's log finds the run's own greedy actions


@inner()
def offer(state: EngineState, requests: Requests, row: int) -> None:
    """Put a row's candidates on the port, and allow what is on offer. A retired action never is."""
    model = state.model
    count = 0
    for slot in range(len(model.allowed)):
        if len(requests.items):
            model.items[slot] = max(requests.items[row, slot], 0)
            model.allowed[slot] = requests.items[row, slot] >= 0
            for column in range(model.candidates.shape[1]):
                model.candidates[slot, column] = requests.candidates[row, slot, column]
        else:
            is_listed = not len(requests.available) or requests.available[row, slot]
            model.allowed[slot] = is_listed and state.retired_at[slot] == NEVER
        count += model.allowed[slot]
    state.scores.available = count


@inner()
def _break_tie(means: Any, first: int, ties: int, step: int) -> int:
    """One of the tied actions at random, so that the order of their labels does not matter."""
    skip = int(uniform_at(_TIE_KEY, step) * ties)
    for slot in range(first, len(means)):
        if means[slot] == means[first]:
            if skip == 0:
                return slot
            skip -= 1
    return first


@inner(forceinline=True)
def load_context(model: ModelPort, contexts: Matrix, row: int) -> None:
    for column in range(contexts.shape[1]):
        model.context[0, column] = contexts[np.uint64(row), column]


@inner(forceinline=True)
def predict(state: EngineState, requests: Requests, row: int) -> None:
    """Show the agent each action's mean and width at a row's context, among those that `offer` last allowed."""
    model = state.model
    scores = state.scores
    load_context(model, requests.contexts, row)
    call(model.predict)
    state.unit = requests.units[row] if len(requests.units) else NO_UNIT
    state.predicted = state.decided
    state.forcing = 0
    variance = model.noise if state.rescale else 1.0
    for slot in range(len(scores.widths)):
        scores.widths[slot] = math.sqrt(variance * model.leverages[slot])
    for slot in range(len(model.means) if scores.available < len(model.means) else 0):
        if not model.allowed[slot]:
            model.means[slot] = -math.inf
    state.first_best, scores.ties = highest(model.means)
    scores.greedy = state.first_best
    if scores.ties > 1:
        scores.greedy = _break_tie(model.means, state.first_best, scores.ties, state.decided)
    scores.step = state.decided + state.head_start + 1


@inner(forceinline=True)
def _within_range(state: EngineState, model: ModelPort, mean: float) -> float:
    """An outlying context throws a mean far past any reward, and that only adds variance."""
    return min(max(mean, model.lowest), model.highest) if state.rescale and model.lowest <= model.highest else mean


@inner(forceinline=True)
def _record_means(state: EngineState, model: ModelPort, row: np.uint64) -> None:
    """Record what scores need of a model that has just predicted the row."""
    decision = state.buffer.decisions[row]
    decision.greedy_mean = _within_range(state, model, model.means[np.uint64(decision.greedy)])
    decision.played_mean = _within_range(state, model, model.means[np.uint64(decision.action)])
    decision.noise = model.noise
    for slot in range(len(model.leverages)):
        state.buffer.leverages[row, slot] = model.leverages[slot] if model.allowed[slot] else 0.0


@inner()
def _record_candidates(state: EngineState, row: Any) -> None:
    model = state.model
    buffer = state.buffer
    for slot in range(buffer.items.shape[1]):
        is_offered = slot < len(model.items) and model.allowed[slot] != 0
        buffer.items[row, slot] = model.items[slot] if is_offered else NOTHING
        for column in range(buffer.candidates.shape[2]):
            buffer.candidates[row, slot, column] = model.candidates[slot, column] if is_offered else math.nan
        if not is_offered:
            buffer.probabilities[row, slot] = 0.0
            buffer.predictions[row, slot] = -math.inf
            buffer.leverages[row, slot] = 0.0


@inner(forceinline=True)
def record(state: EngineState, slot: int) -> None:
    """Write the decision in hand into the buffer's next row, which must exist. It counts only after `count`."""
    scores = state.scores
    model = state.model
    buffer = state.buffer
    row = np.uint64(state.decided - buffer.first)
    decision = buffer.decisions[row]
    for column in range(buffer.contexts.shape[1]):
        buffer.contexts[row, column] = model.context[0, column]
    for other in range(len(scores.means)):
        buffer.probabilities[row, other] = scores.probabilities[other]
        buffer.predictions[row, other] = scores.means[other]
    for column in range(buffer.metrics.shape[1]):
        buffer.metrics[row, column] = math.nan
    if buffer.items.shape[1]:
        _record_candidates(state, np.int64(row))
    decision.action = slot
    decision.greedy = scores.greedy
    decision.greedy_propensity = scores.probabilities[np.uint64(scores.greedy)]
    decision.status = PENDING
    decision.forced = state.forcing
    decision.reward = math.nan
    decision.unit = state.unit
    decision.time = state.time
    decision.greedy_noise = model.noise
    _record_means(state, model, row)
    if state.published:
        model.action = scores.greedy
        call(model.residual_variance)
        decision.greedy_noise = model.variance


@inner(forceinline=True)
def item_in(buffer: DecisionBuffer, row: Any, slot: Any) -> int:
    """The action that a slot held."""
    return buffer.items[row, slot] if buffer.items.shape[1] else slot


@inner()
def _assign_unit(state: EngineState, row: Any) -> None:
    buffer = state.buffer
    decision = buffer.decisions[row]
    state.assigned[decision.unit] = item_in(buffer, row, decision.action)
    for action in range(state.assigned_probabilities.shape[1]):
        state.assigned_probabilities[decision.unit, action] = 0.0
    for slot in range(buffer.probabilities.shape[1]):
        if buffer.probabilities[row, slot] > 0:
            state.assigned_probabilities[decision.unit, item_in(buffer, row, slot)] = buffer.probabilities[row, slot]


@inner(forceinline=True)
def count(state: EngineState) -> None:
    """Make the row that was recorded last a decision, which later choices depend on."""
    row = np.uint64(state.decided - state.buffer.first)
    decision = state.buffer.decisions[row]
    if state.sticky and decision.unit >= 0 and state.assigned[decision.unit] == NOTHING:
        _assign_unit(state, np.int64(row))
    state.played[np.uint64(item_in(state.buffer, row, decision.action))] += 1
    state.clipper.forced += decision.forced
    state.decided += 1


@inner()
def _note_offer(state: EngineState, row: int) -> None:
    for slot in range(state.buffer.predictions.shape[1]):
        if state.buffer.predictions[row, slot] > -math.inf:
            state.last_offered[item_in(state.buffer, row, slot)] = state.decided


@inner()
def _model_exploration(state: EngineState, row: int) -> None:
    decision = state.buffer.decisions[row]
    load_context(state.model, state.buffer.contexts, row)
    state.exploration.step = state.decided + state.head_start + 1
    state.exploration.was_greedy = decision.action == decision.greedy
    call(state.explore)
    decision.greedy_propensity = state.exploration.greedy_propensity


@inner(forceinline=True)
def enter(state: EngineState, is_restricted: bool) -> None:
    """`count`, and all else that a decision changes. If a user's exploration model fails, nothing does."""
    row = state.decided - state.buffer.first
    if state.explore.address and state.decided >= state.warmup:
        _model_exploration(state, row)
        if state.fault.raised:
            return
    if is_restricted:
        _note_offer(state, row)
    else:
        state.last_full_offer = state.decided
    count(state)


@inner(forceinline=True)
def _update(state: EngineState, model: ModelPort, step: int, slot: int, reward: float, predicted: bool) -> None:
    """Teach a model the row that is on its port."""
    model.step = step
    model.action = slot
    model.reward = reward
    model.predicted = predicted
    call(model.update)
    if not state.fault.raised:
        model.lowest = min(model.lowest, reward)
        model.highest = max(model.highest, reward)


@inner(forceinline=True)
def teach(state: EngineState, step: int, slot: int, reward: float, propensity: float, predicted: bool) -> None:
    """Teach the agent, and the model that decides, the row that is on the port."""
    state.predicted = NOTHING
    if state.learn.address:
        state.scores.action = state.model.items[slot]
        state.scores.reward = reward
        state.scores.propensity = propensity
        call(state.learn)
        if state.fault.raised:
            return
    changes = state.model.changes
    _update(state, state.model, step, slot, reward, predicted)
    if state.model.changes != changes:
        state.changed_at = state.decided


@inner()
def _load_candidate(model: ModelPort, place: int, buffer: DecisionBuffer, row: int, slot: int) -> None:
    model.items[place] = max(buffer.items[row, slot], 0)
    for column in range(buffer.candidates.shape[2]):
        model.candidates[place, column] = buffer.candidates[row, slot, column]


@inner()
def _learn_in_order(state: EngineState, row: Any) -> None:
    """Have the second model predict a row, and then learn its reward if it has one."""
    model = state.ordered
    buffer = state.buffer
    load_context(model, buffer.contexts, row)
    for slot in range(len(model.allowed)):
        model.allowed[slot] = buffer.predictions[row, slot] != -math.inf
        if buffer.items.shape[1] and model.allowed[slot]:
            _load_candidate(model, slot, buffer, row, slot)
    call(model.predict)
    if state.fault.raised:
        return
    for slot in range(len(model.allowed)):
        buffer.in_order[row, slot] = model.means[slot] if model.allowed[slot] else -math.inf
    _record_means(state, model, np.uint64(row))
    decision = buffer.decisions[row]
    if decision.status != DISCARDED:
        _update(state, model, buffer.first + row, decision.action, decision.reward, True)


@inner(forceinline=True)
def settle(state: EngineState) -> None:
    """Pass over every decision that no longer waits for its reward, or for an earlier one's."""
    buffer = state.buffer
    while state.settled < state.decided:
        row = np.uint64(state.settled - buffer.first)
        decision = buffer.decisions[row]
        if decision.status == PENDING:
            return
        if state.has_second_model:
            _learn_in_order(state, np.int64(row))
            if state.fault.raised:
                return
        if decision.status != DISCARDED:
            if state.settled_rewards == 0:
                state.first_rewarded = state.settled
                state.origin = decision.reward
            state.settled_rewards += 1
            state.learnt[np.uint64(item_in(buffer, row, decision.action))] += 1
            state.scored += state.settled >= state.warmup
            state.defaulted += decision.status == DEFAULTED
            state.reward_sum += decision.reward
        state.settled += 1


@inner(forceinline=True)
def observe(state: EngineState, step: int, reward: float, by_default: bool) -> None:
    """Take a pending decision's reward, or discard it on NaN. If a user's code fails on it, it stays pending."""
    buffer = state.buffer
    row = step - buffer.first
    decision = buffer.decisions[np.uint64(row)]
    if math.isnan(reward):
        decision.status = DISCARDED
        state.discarded += 1
        return
    slot: Any = np.int64(decision.action)
    propensity = buffer.probabilities[np.uint64(row), np.uint64(slot)]
    is_on_port = state.predicted == step
    if not is_on_port:
        load_context(state.model, buffer.contexts, row)
        if buffer.items.shape[1]:
            _load_candidate(state.model, 0, buffer, row, slot)
            slot = 0
    teach(state, step, slot, reward, propensity, is_on_port)
    if not state.fault.raised:
        decision.reward = reward
        decision.status = DEFAULTED if by_default else OBSERVED
        state.observed += 1
