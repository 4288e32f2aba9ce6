"""The classic estimators of a policy's mean reward: IPS, SNIPS, the direct method and doubly robust."""

import math

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.augmented import spanning
from banditsim.offline.curves import CovariateCurve, StableCurve
from banditsim.offline.robust import score_bounds, student_score
from banditsim.offline.trial import Trial


def _ips(trial: Trial, snips: Interval, level: float) -> Interval:
    """Its own error looks smallest just when the heavy rows are missing, so the bounds reach over those of SNIPS."""
    tally, sample = trial.evidence.tally, trial.evidence.sample
    if not sample.totals.count:
        return Interval()
    sums = np.zeros(3)
    for rewards, weights in sample:
        terms = rewards * weights / tally.mass
        sums += (terms.sum(), terms @ terms, (terms * terms) @ terms)
    value, square, cube = sums.tolist()
    cross = tally.mass_reward / tally.mass**2 if tally.adaptive else value / tally.mass
    share = tally.squared_mass / tally.mass**2
    variance = max(square - 2 * value * cross + value**2 * share, 0.0) * tally.rows / max(tally.rows - 1, 1)
    third = cube - 3 * value * square * share + 2 * value**3 * share**2
    bounds = score_bounds(value, variance, third, student_score(level, tally.rows - 1))
    return spanning(Interval(value, math.sqrt(variance), *bounds), snips)


def _direct(trial: Trial, robust: Interval) -> Interval:
    """The model's error is nearly all of this estimate's, and only the doubly robust estimate measures it."""
    assert trial.rows is not None
    value = float(trial.rows.shares @ trial.rows.predictions.expected)
    if robust.value is None or robust.se is None:
        return Interval(value if trial.evidence.gives_value else None, None, robust.lower, robust.upper)
    return spanning(Interval(value, math.hypot(robust.se, value - robust.value), value, value), robust)


def classic_estimates(trial: Trial, level: float) -> dict[str, Interval | None]:
    """`dm` and `dr` are None without context, and for a log that is read in pieces."""
    snips = StableCurve(trial, level).interval(0.0)
    ips = _ips(trial, snips, level) if trial.evidence.gives_value else snips
    if trial.rows is None or trial.rows.log.context is None or not trial.rows.log.context.features:
        return {"ips": ips, "snips": snips, "dm": None, "dr": None}
    robust = CovariateCurve(trial, level).interval(0.0)
    return {"ips": ips, "snips": snips, "dm": _direct(trial, robust), "dr": robust}
