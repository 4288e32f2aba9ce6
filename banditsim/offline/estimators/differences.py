"""The difference between two values that were estimated on the same rows."""

import math

import numpy as np
from numpy.typing import ArrayLike

from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import robust_interval
from banditsim.stats.divergences import KL, WorstCase
from banditsim.stats.sample import Sample


def _combined(first: float, second: float, correlation: float) -> float:
    return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0.0))


def difference(first: Interval, second: Interval, covariance: float) -> Interval:
    """`first` minus `second`. Built from the two intervals' own arms (Newcombe's method), so it keeps their skew."""
    ours, theirs = (
        np.array([item.value, item.se, item.lower, item.upper], dtype=np.float64).tolist() for item in (first, second)
    )
    (value, se, lower, upper), (other, other_se, other_lower, other_upper) = ours, theirs
    if first.value is None or second.value is None:
        return Interval(None, None, lower - other_upper, upper - other_lower)
    correlation = min(max(covariance / (se * other_se), -1.0), 1.0) if se * other_se > 0 else 0.0
    if first == second and correlation > 1 - 1e-9:  # the two act alike on every row
        return Interval(0.0, 0.0, 0.0, 0.0)
    gap = value - other
    return Interval(
        gap,
        _combined(se, other_se, correlation),
        gap - _combined(value - lower, other_upper - other, correlation),
        gap + _combined(upper - value, other - other_lower, correlation),
    )


def joint_covariance(shared: Sample, first: WorstCase, second: WorstCase) -> float:
    """`shared` weights each row by the product of its two shares of all weight, so it holds the rows both use."""
    return sum(float((weights * first.influence(rewards)) @ second.influence(rewards)) for rewards, weights in shared)


def paired_difference(
    rewards: ArrayLike, weights: ArrayLike, baseline_weights: ArrayLike, delta: float, level: float = 0.95
) -> Interval:
    """The gain in joint robust value of one weighting of the rows over another."""
    both = [np.asarray(side, dtype=np.float64) for side in (weights, baseline_weights)]
    if not all(side.any() for side in both):
        return Interval()
    shared = Sample.of(rewards, both[0] / both[0].sum() * both[1] / both[1].sum())
    first, second = (robust_interval(rewards, side, delta, level) for side in both)
    return difference(first, second, joint_covariance(shared, *(KL.solve(rewards, side, delta) for side in both)))
