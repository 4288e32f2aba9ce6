"""One step, written once: choose an action, record the decision, observe its reward.

The simulator, the live experiment, log monitoring and log replay all call these three and nothing else.
"""

import math

import numpy as np

from banditsim.agents.clipping import Clipper, clip, note_context
from banditsim.agents.scores import Menu, blend, highest
from banditsim.data.encoding import encode
from banditsim.jit.calls import Hook, call
from banditsim.jit.compile import inner
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import Integers, Matrix, Struct, struct
from banditsim.models.ridge import Ridge, learn, project, residual_variance, rewards_seen, take_bearings
from banditsim.online.engine.stopping import NO_BASELINE, Watch, check
from banditsim.online.estimators.dream import DISCARDED, OBSERVED, PENDING, Decisions, Tally, add_score
from banditsim.online.estimators.exploration import Exploration
from banditsim.online.estimators.sequences import Sequence

NOTHING = -1


@struct
class Engine(Struct):
    """All the state of one experiment.

    The ledger (`decisions`, `contexts`, `probabilities`) holds steps from `base` on. Those before `settled` have been
    scored; the next one waits for its reward, and holds back all after it, so that quick rewards count no more than
    slow ones.
    """

    ridge: Ridge
    menu: Menu
    clipper: Clipper
    exploration: Exploration
    tally: Tally
    sequence: Sequence
    watch: Watch
    rule: Hook
    explore: Hook
    predict: Hook  # a user's reward model, with `teach`
    teach: Hook
    key: int
    warmup: int
    head_start: int  # rows of a warm start, which count towards the agent's schedules
    decisions: Decisions
    contexts: Matrix
    probabilities: Matrix
    base: int
    decided: int
    settled: int
    observed: int
    discarded: int
    defaulted: int
    reward_sum: float
    next_look: int  # the count of rewards at which Python's monitors are due
    row: int  # the ledger row in hand
    projected: int  # the step that the ridge model's projections are valid for
    forcing: int
    allowed: Integers


@inner(forceinline=True)
def failed(engine: Engine) -> bool:
    """Whether a user's code went wrong. Python raises the error once the kernel has returned."""
    return (engine.rule.failed | engine.predict.failed | engine.explore.failed | engine.menu.invalid) != 0


@inner(forceinline=True)
def appraise(engine: Engine, contexts: Matrix, row: int) -> None:
    """Put a context in the ledger's next row, and its means and widths on the menu."""
    ridge, menu = engine.ridge, engine.menu
    engine.row = engine.decided - engine.base
    for column in range(contexts.shape[1]):
        engine.contexts[np.uint64(engine.row), column] = contexts[row, column]
    encode(ridge.encoder, contexts, row)
    project(ridge, 0, len(menu.means))
    engine.projected, engine.forcing = engine.decided, 0
    unit = ridge.noise if ridge.rescale else 1.0
    for action in range(len(menu.means)):
        menu.means[action], menu.widths[action] = (
            ridge.projections[action, 0],
            math.sqrt(unit * ridge.leverages[action]),
        )
    if engine.predict.address:
        call(engine.predict.address, engine)
    if menu.available < len(menu.means):
        for action in range(len(menu.means)):
            menu.means[action] = menu.means[action] if engine.allowed[action] else -math.inf
    menu.greedy, menu.ties = highest(menu.means)
    menu.step = engine.decided + engine.head_start + 1


@inner(forceinline=True)
def choose(engine: Engine) -> int:
    """Put the clipped probabilities on the menu, and draw an action from exactly those."""
    menu = engine.menu
    if engine.decided < engine.warmup:
        blend(menu, 0.0, 0.0, 1.0)
    else:
        call(engine.rule.address, menu)
        engine.forcing = clip(engine.clipper, engine.ridge, menu)
        share, baseline = engine.watch.share, engine.watch.baseline
        if share > 0 and menu.means[baseline] > -math.inf:
            for other in range(len(menu.probabilities)):
                menu.probabilities[other] = (1 - share) * menu.probabilities[other] + share * (other == baseline)
    # The greedy action is tried first. The processor guesses that branch, and starts on the reward before it is known.
    left, action = uniform_at(engine.key, engine.decided) - menu.probabilities[np.uint64(menu.greedy)], menu.greedy
    for other in range(len(menu.probabilities)):
        if left < 0:
            break
        if other != menu.greedy and menu.probabilities[other] > 0:
            left, action = left - menu.probabilities[other], other
    return action


@inner(forceinline=True)
def record(engine: Engine, action: int) -> None:
    """Enter the appraised decision in the ledger, with the probabilities that are on the menu."""
    menu, ridge, row = engine.menu, engine.ridge, np.uint64(engine.row)
    decision, greedy = engine.decisions[row], np.uint64(menu.greedy)
    top, noise, headroom = menu.means[greedy], math.sqrt(ridge.noise), 0.0
    for other in range(len(menu.means)):
        engine.probabilities[row, other] = menu.probabilities[other]
        hope = menu.means[other] - top + 2 * noise * math.sqrt(ridge.leverages[other] + ridge.leverages[greedy])
        headroom = hope if (hope > headroom) & (other != menu.greedy) else headroom
    decision.action, decision.greedy, decision.status, decision.forced = action, menu.greedy, PENDING, engine.forcing
    decision.reward, decision.mean, decision.chance = math.nan, top, menu.probabilities[greedy]
    decision.headroom, decision.noise, decision.lead = headroom, noise, 0.0
    if ridge.rescale:  # an outlying context throws a linear mean far past any reward, and that only adds variance
        low, high = rewards_seen(ridge)
        decision.mean, decision.headroom = min(max(top, low), high), min(headroom, high - low)
    decision.variance = residual_variance(ridge, menu.greedy) if engine.tally.published else 0.0
    if engine.watch.baseline != NO_BASELINE and menu.means[engine.watch.baseline] > -math.inf:
        decision.lead = top - menu.means[engine.watch.baseline]
    if engine.explore.address and engine.decided >= engine.warmup:
        engine.exploration.step, engine.exploration.was_greedy = menu.step, action == menu.greedy
        call(engine.explore.address, engine.exploration)
        decision.chance = engine.exploration.chance
    engine.clipper.forced += engine.forcing
    engine.decided += 1


@inner(forceinline=True)
def teach(engine: Engine, step: int) -> None:
    """Give the reward model a ledger row that has its reward."""
    ridge = engine.ridge
    engine.row = step - engine.base
    decision = engine.decisions[np.uint64(engine.row)]
    action = int(decision.action)
    if ridge.unvaried or engine.projected != step:
        if ridge.unvaried:
            take_bearings(ridge, engine.contexts, engine.row)
        encode(ridge.encoder, engine.contexts, engine.row)
        project(ridge, action, action + 1)
    engine.projected = NOTHING
    note_context(engine.clipper, ridge)
    learn(ridge, action, decision.reward)
    if engine.teach.address:
        call(engine.teach.address, engine)


@inner(forceinline=True)
def observe(engine: Engine, step: int, reward: float) -> None:
    """Take a pending decision's reward, or discard the decision on NaN, and score whatever no longer waits."""
    decision, watch = engine.decisions[np.uint64(step - engine.base)], engine.watch
    if reward == reward:
        decision.reward, decision.status = reward, OBSERVED
        engine.observed += 1
        engine.reward_sum += reward
        teach(engine, step)
    else:
        decision.status = DISCARDED
        engine.discarded += 1
    while engine.settled < engine.decided and not (watch.final and watch.fired):
        row = np.uint64(engine.settled - engine.base)
        decision = engine.decisions[row]
        if decision.status == PENDING:
            break
        engine.settled += 1
        if decision.status == OBSERVED and engine.settled > engine.warmup:
            challenge = decision.action == watch.baseline
            chance = decision.chance if decision.greedy == watch.baseline else engine.probabilities[row, watch.baseline]
            add_score(engine.tally, decision, 1 / chance if challenge else 0.0)
            if watch.armed:
                watch.fired_at, watch.fired_on = engine.decided, engine.settled
                check(watch, engine.sequence, engine.tally)
