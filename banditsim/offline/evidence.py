"""What a log says about one policy: its weighted rewards, and how much of the population they speak for."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim.data.log import Log
from banditsim.interval import z_score
from banditsim.offline.adaptive import Stabiliser
from banditsim.offline.choices import Choices
from banditsim.offline.robust import Extremes, reward_range
from banditsim.offline.sample import Block, Floats, Sample, weighted_rows

_PROBED_ROWS = 10_000
_SURE = 4.0  # standard errors by which the mean weight must miss 1 before chance is ruled out
_USUAL_SHORTFALL = 0.1  # the intervals allow for this much anyway
_MOST_ERRORS = 6.0
_ROUNDING = 0.025  # by how much propensities typed with two decimals can move it


class Tally:
    """Running sums over the pieces of a log, for one policy. Each row counts once, or as much as its stabiliser."""

    def __init__(self) -> None:
        self.rows = 0
        self.mass = self.squared_mass = 0.0
        self.untried = 0.0  # the policy's total probability of actions that the logging policy could not take
        self.mass_weight = self.mass_reward = 0.0  # adaptive logs only: sums of stabiliser x weight (x reward)
        self.due_squares = 0.0  # the sum of squared weights that the logging policy's whole vectors lead one to expect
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
        self._probe(log, choices)
        return weighted_rows(rewards, weights)

    def _probe(self, log: Log, choices: Choices) -> None:
        """Look at the logging policy's chances on evenly spaced rows."""
        rows = np.arange(0, len(log), -(-len(log) // _PROBED_ROWS) | 1)  # an odd stride, in case rows alternate
        stands_for = len(log) / len(rows)
        if log.probabilities is None:
            certain = rows[log.propensity[rows] >= 1]
            if len(certain):
                agreeing = float(choices.take(certain).matched(log.action_index[certain])[1].sum())
                self.untried += round(max(len(certain) - agreeing, 0.0), 6) * stands_for
            return
        chances, chosen = log.probabilities[rows], choices.take(rows)
        if chances.min() <= 0:
            self.untried += float(chosen.average((chances <= 0).astype(np.float64)).sum()) * stands_for
        squares = chosen.average(1 / np.maximum(chances, 1 / len(log)), 2)  # rarer actions would not show up anyway
        factors = 1.0 if self.stabilisers is None else self.stabilisers[rows] ** 2
        self.due_squares += float((factors * squares).sum()) * stands_for


def _dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("i,i", first, second))  # BLAS would start threads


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

    def cautious_level(self, level: float) -> float:
        """A higher level, for a log that holds fewer heavy rows than were due, and so understates its own error."""
        totals = self.sample.totals
        shortfall = self.tally.due_squares / self.tally.mass**2 * totals.effective_rows - _USUAL_SHORTFALL
        if shortfall <= 1 or self.unsupported:
            return level
        return max(level, math.erf(min(z_score(level) * math.sqrt(shortfall), _MOST_ERRORS) / math.sqrt(2)))

    def largest_weights(self, count: int = 5) -> list[float]:
        largest = np.empty(0)
        for _, weights in self.sample:
            rivals = weights[weights > largest[0]] if len(largest) == count else weights
            largest = np.sort(np.concatenate([largest, rivals]))[-count:]
        return (largest[::-1] * self.tally.rows / self.tally.mass).tolist()
