"""Noise that is resampled from a log's own outcomes."""

import math
from collections.abc import Callable

import numpy as np

from banditsim.jit.draws import Draws
from banditsim.worlds.base import uniform_by_unit
from banditsim.worlds.noise import Array, Bounds, Noise, midpoints
from banditsim.worlds.rows import Codes

_TABLE_ROWS = 2**17
_SCALE_POINTS = 12  # outcomes with at most this many values are a scale, whose ends are known


def tabulate(values: Array, weights: Array) -> Array:
    """Sorted values that are equally likely, and have the distribution of the weighted ones."""
    if len(values) <= _TABLE_ROWS and not np.ptp(weights):
        return np.sort(values)
    return np.asarray(np.quantile(values, midpoints(_TABLE_ROWS), weights=weights, method="inverted_cdf"))


def _look_up(table: Array, probabilities: Array) -> Array:
    return table.take((probabilities * len(table)).astype(np.intp), mode="clip")


def natural_bounds(rewards: Array) -> Bounds:
    """What whoever logged these rewards would know of their range: the ends of a scale, or their sign."""
    values = np.unique(rewards)
    if len(values) == 2 or (len(values) <= _SCALE_POINTS and (np.diff(values) == 1).all()):
        return float(values[0]), float(values[-1])
    return (0.0, math.inf) if values[0] >= 0 else (-math.inf, 0.0) if values[-1] <= 0 else None


class TwoPart(Noise):
    """For outcomes with zeros or few values. A reward is one of those below their mean or one of those above it.

    The mean sets the odds of the two, so over all rows the outcomes keep their logged distribution.
    """

    def __init__(self, rewards: Array, weights: Array) -> None:
        high = rewards > np.average(rewards, weights=weights)
        self._low = tabulate(rewards[~high], weights[~high])
        self._high = tabulate(rewards[high], weights[high])
        self.bounds = natural_bounds(rewards)
        self.reach = (float(self._low.mean()), float(self._high.mean()))

    def quantile(self, means: Array, probabilities: Array) -> Array:
        share = (self.reach[1] - means) / (self.reach[1] - self.reach[0])  # of low outcomes
        high = np.nonzero(probabilities >= share)
        if self._low[0] == self._low[-1]:
            rewards = np.full(means.shape, self._low[0])
        else:
            rewards = _look_up(self._low, probabilities / np.maximum(share, probabilities))
        rewards[high] = _look_up(self._high, (probabilities[high] - share[high]) / (1 - share[high]))
        return rewards

    def describe(self) -> str:
        return "the log's outcomes"


class Residuals(Noise):
    """For continuous outcomes: the mean plus a logged residual, or for rewards of one sign, times a logged ratio."""

    def __init__(self, rewards: Array, weights: Array, fitted: Array) -> None:
        self.bounds = natural_bounds(rewards)
        table = tabulate(rewards / fitted if self.bounds else rewards - fitted, weights)
        self._table = table / table.mean() if self.bounds else table - table.mean()

    def quantile(self, means: Array, probabilities: Array) -> Array:
        if self.bounds is None:
            return means + _look_up(self._table, probabilities)
        return means * _look_up(self._table, probabilities if self.bounds[0] == 0 else 1 - probabilities)

    def describe(self) -> str:
        return "the log's residuals"


class SharedByUnit(Noise):
    """Noise under which two rewards of one unit have this correlation: some visits take the unit's own shock."""

    def __init__(self, noise: Noise, correlation: float, units: Callable[[Draws], Codes]) -> None:
        self._noise = noise
        self.bounds = noise.bounds
        self._share = math.sqrt(correlation)
        self._units = units

    def quantile(self, means: Array, probabilities: Array) -> Array:
        return self._noise.quantile(means, probabilities)

    def shocks(self, draws: Draws, columns: int) -> Array:
        own = uniform_by_unit(draws, "noise", self._units(draws))[:, None]
        return np.where(draws.uniform("own noise") < self._share, own, super().shocks(draws, columns))

    def describe(self) -> str:
        return f"{self._noise.describe()}, correlated {self._share**2:.2g} within a unit"


def correlation_within(values: Array, units: Codes) -> float:
    """Between two rows of one unit, over all such pairs."""
    centred = values - values.mean()
    sizes = np.bincount(units)
    totals = np.bincount(units, centred)
    pairs = sizes @ (sizes - 1)
    squares = centred @ centred
    return float((totals @ totals - squares) / pairs / (squares / len(values))) if pairs and squares else 0.0
