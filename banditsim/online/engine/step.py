"""One step, written once: predict, choose an action, record the decision, observe its reward, and settle it.

The simulator, the live experiment, log monitoring and log replay all call these and nothing else.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.agents.clipping import Clipper, clip
from banditsim.agents.scores import ActionScores, highest, mix
from banditsim.jit.calls import Fault, Hook, call, call_with
from banditsim.jit.compile import inner
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import IntegerMatrix, Integers, Matrix, Struct, struct
from banditsim.models.base import ModelPort
from banditsim.online.engine.exploration import Exploration
from banditsim.online.estimators.base import BASELINE, NEVER, Feed, LateRewards, Stopping
from banditsim.online.records import DEFAULTED, DISCARDED, OBSERVED, PENDING, DecisionBuffer, has_reward

Mask = Annotated[NDArray[np.bool_], np.bool_, 2]
NOTHING = -1
_TIE_KEY = 1  # the same in every run, so that monitoring a run's log finds the run's own greedy actions


@struct
class EngineState(Struct):
    """All that the step works on.

    Decisions before `settled` have been shown to the estimators. The next one waits for its reward, and holds back all
    after it, so that quick rewards count no more than slow ones.
    """

    derived = (
        *("model", "ordered", "scores", "buffer", "feed", "fault", "rule", "learn", "explore", "watchers", "published"),
        *("rescale", "baseline", "share", "sticky", "next_look", "unit", "time", "predicted", "forcing", "offered"),
        *("first_best", "foregone"),
    )

    model: ModelPort  # learns each reward as it arrives, and makes the decisions
    ordered: ModelPort  # learns in the order of decision; the same model until the two orders first differ
    scores: ActionScores
    clipper: Clipper
    exploration: Exploration
    buffer: DecisionBuffer
    feed: Feed
    stopping: Stopping
    late: LateRewards
    fault: Fault
    rule: Hook
    learn: Hook
    explore: Hook
    watchers: IntegerMatrix  # the address and argument of each estimator that a monitor watches
    published: int
    rescale: int
    baseline: int
    share: float  # of decisions that the baseline gets besides the agent's; NaN for half in all
    sticky: int
    next_look: int  # the count of rewards at which Python's monitors are due
    key: int
    warmup: int
    head_start: int  # rows of a warm start, which count towards the agent's schedules
    ordered_from: int  # the first step that the second model learns; NEVER while there is none
    decided: int
    observed: int
    discarded: int
    settled: int
    settled_rewards: int
    scored: int
    defaulted: int
    reward_sum: float
    played: Integers
    learnt: Integers  # each action's settled rewards
    retired_at: Integers
    last_offered: Integers  # steps at which each action was last among only some, and at which all were on offer
    last_full_offer: int
    assigned: Integers  # each sticky unit's action, or NOTHING, and the probabilities that it was drawn from
    assigned_probabilities: Matrix
    offered: int  # actions that are not retired
    unit: int  # the rest is of the decision in hand
    time: float
    predicted: int  # the step that the model last predicted, if it has not changed since
    first_best: int
    foregone: float  # the modelled lead of an action that is on offer, but that a sticky unit cannot get
    forcing: int


@inner(forceinline=True)
def failed(state: EngineState) -> bool:
    """Whether a user's code went wrong. Python raises the error once the kernel has returned."""
    return (state.fault.raised | state.scores.invalid) != 0


@inner(forceinline=True)
def needs_ordered_model(state: EngineState) -> bool:
    """Whether the next decision would be the first to be made while an earlier one waits."""
    return state.settled < state.decided and state.ordered_from == NEVER


@inner()
def offer(state: EngineState, masks: Mask, row: int | np.int64) -> None:
    """Allow the actions of one row of the masks, or with a row below 0 all of them, but never a retired one."""
    allowed, count = state.model.allowed, 0
    for action in range(len(allowed)):
        allowed[action] = (row < 0 or masks[row, action]) and state.retired_at[action] == NEVER
        count += allowed[action]
    state.scores.available = count


@inner()
def _break_tie(means: Any, first: int, ties: int, step: int) -> int:
    """One of the tied actions at random, so that the order of their labels does not matter."""
    skip = int(uniform_at(_TIE_KEY, step) * ties)
    for action in range(first, len(means)):
        if means[action] == means[first]:
            if skip == 0:
                return action
            skip -= 1
    return first


@inner(forceinline=True)
def _greedy(model: ModelPort, restricted: bool, step: int) -> tuple[int, int, int]:
    """The greedy action of a model that has just predicted, the first that ties with it, and how many do."""
    for action in range(len(model.means) if restricted else 0):
        model.means[action] = model.means[action] if model.allowed[action] else -math.inf
    first, ties = highest(model.means)
    return (first if ties < 2 else _break_tie(model.means, first, ties, step)), first, ties


@inner(forceinline=True)
def _load_context(model: ModelPort, contexts: Matrix, row: int) -> None:
    for column in range(contexts.shape[1]):
        model.context[0, column] = contexts[np.uint64(row), column]


@inner(forceinline=True)
def predict(state: EngineState, contexts: Matrix, row: int) -> None:
    """Show the agent each action's mean and width at a context."""
    model, scores = state.model, state.scores
    _load_context(model, contexts, row)
    call(model.predict)
    state.predicted, state.forcing = state.decided, 0
    variance = model.noise if state.rescale else 1.0
    for action in range(len(scores.widths)):
        scores.widths[action] = math.sqrt(variance * model.leverages[action])
    scores.greedy, state.first_best, scores.ties = _greedy(model, scores.available < len(scores.means), state.decided)
    scores.step = state.decided + state.head_start + 1


@inner()
def _favour_baseline(state: EngineState) -> None:
    means, probabilities, baseline, share = state.scores.means, state.scores.probabilities, state.baseline, state.share
    if share == share:
        for action in range(len(means)):
            probabilities[action] = (1 - share) * probabilities[action] + share * (action == baseline)
    elif state.stopping.fired != BASELINE and state.scores.available > 1:
        top, ties, moved = -math.inf, 0, probabilities[baseline]  # the agent's share of the baseline goes to its rival
        for action in range(len(means)):
            if action != baseline and means[action] >= top:
                top, ties = means[action], ties + 1 if means[action] == top else 1
        for action in range(len(means)):
            probabilities[action] = (probabilities[action] + (moved / ties if means[action] == top else 0.0)) / 2
        probabilities[baseline] = 0.5


@inner()
def _favour_untried(state: EngineState) -> None:
    """Futility needs every action ruled out. So one that the agent neglects, and that could still pass, gets half."""
    model, scores, untried = state.model, state.scores, NOTHING
    top, noise = state.feed.futility, math.sqrt(model.noise)
    for action in range(len(scores.means) if state.clipper.floor > 0 and not state.stopping.fired else 0):
        if 2 * scores.available * state.played[action] < state.decided:
            bound = scores.means[action] + noise * math.sqrt(_allowance(model.leverages[action], state.learnt[action]))
            untried, top = (action, bound) if bound > top else (untried, top)
    for action in range(len(scores.means) if untried != NOTHING else 0):
        scores.probabilities[action] = (scores.probabilities[action] + (action == untried)) / 2


@inner()
def _keep_assignment(state: EngineState) -> int:
    """Give a returning unit the probabilities of its first visit, and its action if that is on offer."""
    probabilities, first, allowed = (
        state.scores.probabilities,
        state.assigned_probabilities[state.unit],
        state.model.allowed,
    )
    scores, drawn_afresh, top = state.scores, 0.0, state.scores.means[state.scores.greedy]
    for action in range(len(allowed)):
        drawn_afresh += 0.0 if allowed[action] else first[action]
    action = state.assigned[state.unit] if allowed[state.assigned[state.unit]] else _draw(state)
    for other in range(len(allowed)):
        probabilities[other] = first[other] + drawn_afresh * probabilities[other] if allowed[other] else 0.0
        if probabilities[other] == 0:  # it was not on offer at the first visit, so for this unit it is not now
            scores.means[other] = -math.inf
    scores.greedy, state.forcing = _greedy(state.model, False, state.decided)[0], 0
    state.foregone = top - scores.means[scores.greedy]
    return action


@inner(forceinline=True)
def _draw(state: EngineState) -> int:
    """The greedy action is tried first. The processor guesses that branch, and starts on the reward before it knows."""
    scores, first = state.scores, state.first_best
    left, action = uniform_at(state.key, state.decided) - scores.probabilities[np.uint64(first)], first
    for other in range(len(scores.probabilities)):
        if left < 0:
            break
        if other != first and scores.probabilities[other] > 0:
            left, action = left - scores.probabilities[other], other
    return action


@inner(forceinline=True)
def choose(state: EngineState) -> int:
    """Work out the clipped probabilities, and draw an action from exactly those."""
    scores = state.scores
    if state.decided < state.warmup:
        mix(scores, 0.0, 0.0, 1.0)
    else:
        call(state.rule)
        state.forcing = clip(state.clipper, state.model, scores)
        if scores.means[np.uint64(scores.greedy)] < state.feed.futility:
            _favour_untried(state)
        if state.baseline != NOTHING and scores.means[state.baseline] > -math.inf:
            _favour_baseline(state)
    if state.sticky and state.unit >= 0 and state.assigned[state.unit] != NOTHING:
        return _keep_assignment(state)
    return _draw(state)


@inner(forceinline=True)
def _allowance(leverage: float, rewards: int) -> float:
    """The square of how far a mean could plausibly be off, in units of the noise."""
    level = min(leverage, 1 / rewards)
    return tuning.HEADROOM_ERRORS**2 * level + tuning.HEADROOM_CONTEXT_ERRORS**2 * (leverage - level)


@inner(forceinline=True)
def _within_range(state: EngineState, model: ModelPort, mean: float) -> float:
    """An outlying context throws a mean far past any reward, and that only adds variance."""
    return min(max(mean, model.lowest), model.highest) if state.rescale and model.lowest <= model.highest else mean


@inner(forceinline=True)
def _rate_greedy(state: EngineState, model: ModelPort, greedy: int, step: int, decision: Any) -> float:
    """Record what `current` and `ceiling` need of a model that has just predicted, and return its greedy mean."""
    top, noise, headroom = model.means[np.uint64(greedy)], math.sqrt(model.noise), 0.0
    span = state.feed.high - state.feed.low
    if noise == 0 and span < math.inf:  # no reward has differed yet, and the next could: count half of one
        noise = span / math.sqrt(2.0 * step + 2)
    own = _allowance(model.leverages[np.uint64(greedy)], state.learnt[np.uint64(greedy)])
    for rival in range(len(model.means) - 1):
        other = np.uint64(rival + (rival >= greedy))
        reach = noise * math.sqrt(own + _allowance(model.leverages[other], state.learnt[other]))
        headroom = max(headroom, model.means[other] - top + reach)
    top = _within_range(state, model, top)
    if state.rescale and model.lowest <= model.highest:
        headroom = min(headroom, span if span < math.inf else model.highest - model.lowest)
    decision.ordered_greedy, decision.ordered_mean, decision.headroom, decision.noise = greedy, top, headroom, noise
    return top


@inner()
def _record_offer_and_unit(state: EngineState, action: int, decision: Any) -> None:
    for other in range(len(state.last_offered)):
        state.last_offered[other] = state.decided if state.model.allowed[other] else state.last_offered[other]
    if state.sticky and state.unit >= 0 and state.assigned[state.unit] == NOTHING:
        state.assigned[state.unit] = action
        for other in range(len(state.last_offered)):
            state.assigned_probabilities[state.unit, other] = state.scores.probabilities[other]
    elif state.sticky and state.unit >= 0:
        decision.staleness, decision.headroom = state.foregone, decision.headroom + state.foregone


@inner(forceinline=True)
def record(state: EngineState, action: int) -> None:
    """Enter the decision in hand in the buffer, which must have room. If a user's code fails, it is not entered."""
    scores, model, buffer = state.scores, state.model, state.buffer
    row = np.uint64(state.decided - buffer.first)
    decision = buffer.decisions[row]
    for column in range(buffer.contexts.shape[1]):
        buffer.contexts[row, column] = model.context[0, column]
    for other in range(len(scores.means)):
        buffer.probabilities[row, other], buffer.predictions[row, other] = (
            scores.probabilities[other],
            scores.means[other],
        )
    for column in range(buffer.metrics.shape[1]):
        buffer.metrics[row, column] = math.nan
    decision.action, decision.greedy, decision.status, decision.forced = action, scores.greedy, PENDING, state.forcing
    decision.reward, decision.unit, decision.time, decision.variance = math.nan, state.unit, state.time, model.noise
    decision.staleness = 0.0
    decision.mean = _rate_greedy(state, model, scores.greedy, state.decided, decision)
    decision.greedy_propensity = scores.probabilities[np.uint64(scores.greedy)]
    if state.published:
        model.action = scores.greedy
        call(model.residual_variance)
        decision.variance = model.variance
    if state.explore.address and state.decided >= state.warmup:
        state.exploration.step, state.exploration.was_greedy = scores.step, action == scores.greedy
        call(state.explore)
        decision.greedy_propensity = state.exploration.greedy_propensity
        if state.fault.raised:
            return
    if scores.available == len(scores.means):
        state.last_full_offer = state.decided
    if scores.available < len(scores.means) or state.sticky:
        _record_offer_and_unit(state, action, decision)
    state.played[np.uint64(action)] += 1
    state.clipper.forced += state.forcing
    state.decided += 1


@inner(forceinline=True)
def update(model: ModelPort, action: int, reward: float, predicted: bool) -> None:
    """Teach a model the context that is on its port."""
    model.action, model.reward, model.predicted = action, reward, predicted
    call(model.update)
    model.lowest, model.highest = min(model.lowest, reward), max(model.highest, reward)


@inner(forceinline=True)
def teach(state: EngineState, action: int, reward: float, propensity: float, predicted: bool) -> None:
    """Teach the agent and the model that decides."""
    state.predicted = NOTHING
    if state.learn.address:
        state.scores.action, state.scores.reward, state.scores.propensity = action, reward, propensity
        call(state.learn)
        if state.fault.raised:
            return
    update(state.model, action, reward, predicted)


@inner()
def _playable(means: Any, probabilities: Any, best: int, earlier_greedy: int) -> int:
    """The best action that the decision could well have played. Another's score would have a huge weight."""
    least, action = 0.0, earlier_greedy
    for other in range(len(probabilities)):
        least = max(least, tuning.PLAYABLE * probabilities[other])
    if not probabilities[best] < least:
        return best
    for other in range(len(probabilities)):
        action = other if probabilities[other] >= least and means[other] > means[action] else action
    return action


@inner()
def rate_in_order(state: EngineState, buffer: DecisionBuffer, row: int) -> None:
    """Rate a rewarded row by the model that has learnt all earlier ones, and then teach it that row."""
    model, decision = state.ordered, buffer.decisions[row]
    _load_context(model, buffer.contexts, row)
    for action in range(len(model.allowed)):
        model.allowed[action] = buffer.predictions[row, action] != -math.inf
    call(model.predict)
    if not state.fault.raised:
        best = greedy = _greedy(model, True, buffer.first + row)[0]
        if best != decision.greedy:
            greedy = _playable(model.means, buffer.probabilities[row], best, decision.greedy)
        _rate_greedy(state, model, greedy, buffer.first + row, decision)
        decision.mean = _within_range(state, model, model.means[decision.greedy])
        foregone = decision.staleness
        decision.staleness = foregone + min(model.means[best] - model.means[greedy], decision.headroom)
        decision.headroom += foregone
        update(model, decision.action, decision.reward, True)


@inner(forceinline=True)
def settle(state: EngineState, stop: int) -> None:
    """Settle the buffer's decisions up to step `stop` or one that waits, and check the monitors after each."""
    buffer, stopping, feed = state.buffer, state.stopping, state.feed
    while state.settled < stop and not (stopping.final and stopping.fired):
        row = state.settled - buffer.first
        decision = buffer.decisions[np.uint64(row)]
        if decision.status == PENDING:
            return
        if has_reward(decision):
            if state.settled >= state.ordered_from:
                rate_in_order(state, buffer, row)
                if state.fault.raised:
                    return
            state.settled_rewards += 1
            state.learnt[np.uint64(decision.action)] += 1
            state.scored += state.settled >= state.warmup
            state.defaulted += decision.status == DEFAULTED
            state.reward_sum += decision.reward
        state.settled += 1
        if len(state.watchers) and not stopping.fired:
            feed.stop, feed.watching, feed.unanswered = state.settled, 1, state.defaulted + state.discarded
            for watcher in range(len(state.watchers)):
                call_with(state.watchers[watcher, 0], (state.watchers[watcher, 1],))
            feed.watching, stopping.decided = 0, state.decided


@inner(forceinline=True)
def observe(state: EngineState, step: int, reward: float, by_default: bool) -> None:
    """Take a pending decision's reward, or discard it on NaN. If a user's code fails on it, it stays pending."""
    buffer = state.buffer
    row = step - buffer.first
    decision = buffer.decisions[np.uint64(row)]
    if reward == reward:
        if state.predicted != step:
            _load_context(state.model, buffer.contexts, row)
        propensity = buffer.probabilities[np.uint64(row), np.uint64(decision.action)]
        state.model.step = step
        teach(state, decision.action, reward, propensity, state.predicted == step)
        if state.fault.raised:
            return
        decision.reward, decision.status = reward, DEFAULTED if by_default else OBSERVED
        state.observed += 1
    else:
        decision.status = DISCARDED
        state.discarded += 1
    settle(state, state.decided)


@inner()
def note_late(state: EngineState, step: int, action: int, reward: float, default_reward: float) -> None:
    """Count a reward that came after its window. `action` is NOTHING if it is no longer known."""
    late = state.late
    taken = default_reward if default_reward == default_reward else state.reward_sum / max(state.settled_rewards, 1)
    late.count, late.lags = late.count + 1, late.lags + max(state.settled - step, 0) * (reward - taken) ** 2
    late.sums[action, 0] += reward - taken
    late.sums[action, 1] += (reward - taken) ** 2
