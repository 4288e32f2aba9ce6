"""The classic estimators of a policy's mean reward: IPS, SNIPS, the direct method and doubly robust."""

import math

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import score_bounds, spanning, student_score
from banditsim.offline.estimators.robust import DoublyRobust, SelfNormalised
from banditsim.offline.weights import PolicyWeights


def _ips(weighting: PolicyWeights, snips: Interval, level: float) -> Interval:
    """Its own error looks smallest just when the heavy rows are missing, so the bounds reach over those of SNIPS."""
    sums, sample = weighting.overlap.sums, weighting.overlap.sample
    if not sample.totals.count:
        return Interval()
    powers = np.zeros(3)
    for rewards, weights in sample:
        terms = rewards * weights / sums.mass
        powers += (terms.sum(), terms @ terms, (terms * terms) @ terms)
    value, square, cube = powers.tolist()
    cross = sums.mass_reward / sums.mass**2 if sums.adaptive else value / sums.mass
    share = sums.squared_mass / sums.mass**2
    variance = max(square - 2 * value * cross + value**2 * share, 0.0) * sums.rows / max(sums.rows - 1, 1)
    third = cube - 3 * value * square * share + 2 * value**3 * share**2
    bounds = score_bounds(value, variance, third, student_score(level, sums.rows - 1))
    return spanning(Interval(value, math.sqrt(variance), *bounds), snips)


def _direct(weighting: PolicyWeights, robust: Interval) -> Interval:
    """The model's error is nearly all of this estimate's, and only the doubly robust estimate measures it."""
    assert weighting.rows is not None
    value = float(weighting.rows.shares @ weighting.rows.predictions.expected)
    if robust.value is None or robust.se is None:
        return Interval(value if weighting.overlap.gives_value else None, None, robust.lower, robust.upper)
    return spanning(Interval(value, math.hypot(robust.se, value - robust.value), value, value), robust)


def classic_estimates(weighting: PolicyWeights, level: float) -> dict[str, Interval | None]:
    """`dm` and `dr` are None without context, and for a log that is read in pieces."""
    snips = SelfNormalised(weighting, level).interval(0.0)
    ips = _ips(weighting, snips, level) if weighting.overlap.gives_value else snips
    if weighting.rows is None or weighting.rows.log.context is None or not weighting.rows.log.context.features:
        return {"ips": ips, "snips": snips, "dm": None, "dr": None}
    robust = DoublyRobust(weighting, level).interval(0.0)
    return {"ips": ips, "snips": snips, "dm": _direct(weighting, robust), "dr": robust}
