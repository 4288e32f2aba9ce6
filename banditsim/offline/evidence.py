"""What a log says about one policy: its weighted rewards, and how much of the population they speak for."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim.data.log import Log
from banditsim.offline.adaptive import Stabiliser
from banditsim.offline.choices import Choices
from banditsim.offline.robust import Extremes, reward_range
from banditsim.offline.sample import Block, Floats, Sample, weighted_rows

_PROBED_ROWS = 10_000
_SURE = 4.0  # standard errors by which the mean weight must miss 1 before chance is ruled out
_ROUNDING = 0.025  # by how much propensities typed with two decimals can move it


class Tally:
    """Running sums over the pieces of a log, for one policy. Each row counts once, or as much as its stabiliser."""

    def __init__(self) -> None:
        self.rows = 0
        self.mass = self.squared_mass = 0.0
        self.untried = 0.0  # the policy's total probability of actions that the logging policy could not take
        self.mass_weight = self.mass_reward = 0.0  # adaptive logs only: sums of stabiliser x weight (x reward)
        self.lowest, self.highest = math.inf, -math.inf
        self.is_cost = self.adaptive = self.has_probabilities = False
        self.stabilisers: Floats | None = None  # of the latest piece
        self._stabiliser = Stabiliser()

    def add(self, log: Log, choices: Choices) -> Block:
        """Count the next piece, and give the rewards and weights of its rows that the policy matches."""
        rows, weights = choices.matched(log.action_index)
        weights /= log.propensity[rows]
        rewards = log.reward[rows]
        self.is_cost, self.adaptive, self.has_probabilities = log.is_cost, log.adaptive, log.probabilities is not None
        self.rows += len(log)
        self.lowest, self.highest = min(self.lowest, log.reward.min()), max(self.highest, log.reward.max())
        self.untried += _untried_share(log, choices) * len(log)
        if log.adaptive:
            self.stabilisers = self._stabiliser(log, choices)
            factors = self.stabilisers[rows]
            weights *= factors
            self.mass += float(self.stabilisers.sum())
            self.squared_mass += _dot(self.stabilisers, self.stabilisers)
            self.mass_weight += _dot(factors, weights)
            self.mass_reward += _dot(factors * weights, rewards)
        else:
            self.mass = self.squared_mass = self.rows
        return weighted_rows(rewards, weights)


def _dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("i,i", first, second))  # BLAS would start threads


def _untried_share(log: Log, choices: Choices) -> float:
    """The policy's mean probability of an action known to have had no chance, from evenly spaced rows."""
    rows = slice(0, None, -(-len(log) // _PROBED_ROWS) | 1)  # an odd stride, so that alternating rows both count
    if log.probabilities is not None:
        never = log.probabilities[rows] <= 0
        return float(choices.take(rows).average(never * 1.0).mean()) if never.any() else 0.0
    probed = np.arange(*rows.indices(len(log)))
    certain = probed[log.propensity[rows] >= 1]
    if not len(certain):
        return 0.0
    _, agreeing = choices.take(certain).matched(log.action_index[certain])
    share = (len(certain) - float(agreeing.sum())) / len(probed)
    return share if share > 1e-9 else 0.0


@dataclass(frozen=True)
class Evidence:
    tally: Tally
    sample: Sample

    @property
    def extremes(self) -> Extremes:
        return reward_range(float(self.tally.lowest), float(self.tally.highest), is_cost=self.tally.is_cost)

    @property
    def mean_weight(self) -> float:
        """1, give or take chance, if the propensities are right and the log tried all that the policy does."""
        return self.sample.totals.weight / self.tally.mass

    @cached_property
    def weight_gap(self) -> float:
        """The mean weight minus 1, or 0 if chance or rounding can explain the difference."""
        tally, totals, mean = self.tally, self.sample.totals, self.mean_weight
        cross = tally.mass_weight if tally.adaptive else totals.weight
        se = math.sqrt(max(totals.squared_weight - 2 * mean * cross + mean**2 * tally.squared_mass, 0.0)) / tally.mass
        if mean == 0:
            return -1.0
        # Too few matches make the error look small too, so scale it to what it would be at a mean of 1.
        return mean - 1 if abs(mean - 1) > _ROUNDING + _SURE * se / math.sqrt(min(mean, 1.0)) else 0.0

    @property
    def unsupported(self) -> float:
        """The share of the population for which the log never tried what the policy does."""
        return min(max(self.tally.untried / self.tally.rows, -self.weight_gap, 0.0), 1.0)

    @property
    def gives_value(self) -> bool:
        """With a tenth of the population unaccounted for, there are bounds, but any single number would mislead."""
        known = self.tally.untried / self.tally.rows if self.tally.has_probabilities else self.unsupported
        return known < 0.1 and self.sample.totals.count > 0

    def largest_weights(self, count: int = 5) -> list[float]:
        largest = np.empty(0)
        for _, weights in self.sample:
            rivals = weights[weights > largest[0]] if len(largest) == count else weights
            largest = np.sort(np.concatenate([largest, rivals]))[-count:]
        return (largest[::-1] * self.tally.rows / self.tally.mass).tolist()
