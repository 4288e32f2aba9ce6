"""Intervals for estimates that add a weighted residual to a model's prediction."""

import math

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.dual import moments
from banditsim.offline.robust import Extremes, robust_interval
from banditsim.offline.sample import Floats, Sample


def _hidden_variance(values: Floats, weights: Floats) -> float:
    """The variance that a weighted mean would add if its few heavy rows were as noisy as the others."""
    found = moments(Sample.of(values, weights), 0.0)
    return max(found.pooled_variance - found.variance, 0.0)


def spanning(interval: Interval, other: Interval) -> Interval:
    """The first estimate, with bounds that reach over both intervals."""
    if interval.lower is None or interval.upper is None or other.lower is None or other.upper is None:
        return Interval(interval.value, interval.se)
    return Interval(interval.value, interval.se, min(interval.lower, other.lower), max(interval.upper, other.upper))


def within(interval: Interval, limits: Extremes | None) -> Interval:
    if limits is None:
        return interval
    value, lower, upper = np.clip(np.array([interval.value, interval.lower, interval.upper], dtype=float), *limits)
    return Interval(value, interval.se, lower, upper)


def augmented_interval(
    value: float, variance: float, *, rewards: Floats, residuals: Floats, weights: Floats, level: float
) -> Interval:
    """Scale the interval of the weighted mean reward to this estimate's own error.

    Both rest on the same few heavy rows and rare rewards, and that interval already allows for them.
    """
    plain = robust_interval(rewards, weights, 0.0, level)
    if plain.value is None or plain.se is None or plain.lower is None or plain.upper is None:
        return Interval(value if plain.value is not None else None)
    ours, theirs = variance + _hidden_variance(residuals, weights), plain.se**2 + _hidden_variance(rewards, weights)
    scale = math.sqrt(ours / theirs) if theirs > 0 else 1.0
    below, above = scale * (plain.value - plain.lower), scale * (plain.upper - plain.value)
    # Where a model explains much of the reward, the rewards' skew is not the residuals', so shorten neither side.
    even = (below + above) / 2 if scale < 0.8 or scale > 1.25 else 0.0
    return Interval(value, math.sqrt(variance), value - max(below, even), value + max(above, even))
