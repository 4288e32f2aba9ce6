"""What cross-validation found, and the depth that it supports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import spanning
from banditsim.offline.estimators.robust import RobustEstimator
from banditsim.offline.learning.judging import Judge, is_better_known, widened
from banditsim.policies.nodes import Indices as Rows


@dataclass(frozen=True)
class Validation:
    """Held-out figures, as rewards. Depth 0 is the procedure of picking a single action."""

    judge: Judge
    depth: int
    curves: Mapping[int, RobustEstimator]
    values: Mapping[int, Interval]
    single: Interval  # of the one action that is best on all rows
    gain: Interval  # over that action: of the chosen depth, or else of the best one that lost


def validated(
    judge: Judge, chosen: Mapping[int, Rows], single: int, level: float, *, guards: bool, frugal: bool
) -> Validation:
    """Take the depth with the best lower bound if it beats a single action and, if `frugal`, every shallower tree.

    A tree has to beat the action that is best on all rows. Folds that each pick their own would be too easy a rival:
    between close actions, each fold picks the one that does worse on its own rows.
    """
    trials = {depth: judge.trial("the tree" if depth else "the single action", chosen[depth]) for depth in chosen}
    curves = {depth: judge.curve(trial, level) for depth, trial in trials.items()}
    values = {depth: widened(curve.interval(judge.delta), curve) for depth, curve in curves.items()}
    always = trials[0] if (chosen[0] == single).all() else judge.trial("", np.full(len(chosen[0]), single))

    def merit(depth: int) -> tuple[float, float, float]:
        value, lower = values[depth].value, judge.floor(trials[depth])
        if value is None:
            return -math.inf, -math.inf, 0.0
        return -math.inf if lower is None else lower, value, curves[depth].sample.totals.mean

    best = max((depth for depth in chosen if depth), key=merit, default=0)
    rivals = (trials if frugal else {}) | ({0: always} if guards else {})
    depth = next((each for each in sorted(rivals) if each < best and not judge.beats(trials[best], rivals[each])), best)
    baseline = judge.curve(always, level)
    gain = widened(judge.lead(curves[depth or best], baseline, judge.delta)) if best else Interval()
    fixed = baseline.interval(judge.delta)
    clear = depth > 0 and gain.lower is not None and gain.lower > 0
    # A tree that the log knows far better did not win by luck. The held-out half of an adaptive log cannot show that.
    clear |= depth > 0 and not judge.models.log.adaptive and is_better_known(curves[depth], baseline)
    if (guards or not depth) and not clear and fixed.value is not None and fixed.width and values[depth].width:
        # A close contest is often won by luck, and the winner is then worth about what the single action is.
        values[depth] = spanning(values[depth], fixed)
    if guards and not depth and values[0].width and values[best].width and is_better_known(curves[best], baseline):
        # The same goes for a little known action that won against a tree.
        values[0] = spanning(values[0], values[best])
    return Validation(judge, depth, curves, values, fixed, gain)


def reconsidered(
    found: Validation, judge: Judge, tree: RobustEstimator, single: RobustEstimator, *, guards: bool
) -> Validation:
    """Set the held-out half of an adaptive log against estimates from all of it, for the tree and the single action.

    The earlier half explored more, and may show harm that the later one missed. Estimates from the rows of a fit err
    on the high side, so where they are the lower ones they are believed.
    """
    depth, own, gain = found.depth, tree.interval(judge.delta), judge.lead(tree, single, judge.delta)
    if guards and gain.value is not None and gain.value <= 0:
        depth, own = 0, single.interval(judge.delta)
    held = found.values[depth]
    lower = None if own.lower is None or held.lower is None else min(own.lower, held.lower)
    return replace(found, depth=depth, values={**found.values, depth: replace(held, lower=lower)})
