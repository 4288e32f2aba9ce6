"""Variance-stabilising weights for logs whose propensities depended on the past.

A row counts in proportion to one over the standard deviation of its importance weight, as earlier rows predict it
(Hadad et al. 2021, Zhan et al. 2021). Errors then form a martingale of steady variance, so their mean is near normal.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from banditsim.data.log import Log
from banditsim.interval import z_score
from banditsim.offline.estimators.intervals import Extremes, reward_range
from banditsim.offline.reward_models import Predictions, RewardModels
from banditsim.offline.target_policy import Choices, TargetPolicy, importance_weights, uniform
from banditsim.stats.sample import Block, Floats, Sample, weighted_rows

_FIRST_PERIOD = 20
_GROWTH = 1.2
_PROBED_ROWS = 500  # of each period, when the logging policy's whole vectors make so few enough
_MEMORY = 4  # periods: about the later half of the past


class Stabiliser:
    """Gives the weights for consecutive pieces of one log. They hold still within periods that grow with the log."""

    def __init__(self) -> None:
        self._seen, self._start, self._end = 0, 0, _FIRST_PERIOD
        self._past: list[tuple[int, float]] = []  # each finished period's length and mean squared importance weight
        self._sum, self._count = 0.0, 0

    def __call__(self, log: Log, choices: Choices) -> Floats:
        weights, done = np.empty(len(log)), 0
        while done < len(log):
            stop = min(len(log), done + self._end - self._seen)
            weights[done:stop] = self._predicted(len(log.actions)) ** -0.5
            self._observe(log, choices, done, stop)
            done = stop
        return weights

    def _predicted(self, actions: int) -> float:
        if not self._past:
            return float(actions)
        # The whole past guards against a recent stretch in which the rare, heavy rows happened not to occur.
        recent, whole = (
            sum(length * mean for length, mean in periods) / sum(length for length, _ in periods)
            for periods in (self._past[-_MEMORY:], self._past)
        )
        return max(recent, whole, 1.0)

    def _observe(self, log: Log, choices: Choices, start: int, stop: int) -> None:
        if log.probabilities is None:
            rows = slice(start, stop)
            squares = importance_weights(choices.take(rows), log.action_index[rows], log.propensity[rows]) ** 2
        else:
            stride = max((self._end - self._start) // _PROBED_ROWS, 1)
            rows = slice(start + -self._seen % stride, stop, stride)
            table = log.probabilities[rows]
            squares = choices.take(rows).average(np.divide(1, table, out=np.zeros_like(table), where=table > 0), 2)
        self._sum, self._count = self._sum + float(squares.sum()), self._count + len(squares)
        self._seen += stop - start
        if self._seen == self._end:
            self._past.append((self._end - self._start, self._sum / self._count))
            self._start, self._end = self._end, max(round(self._end * _GROWTH), self._end + _FIRST_PERIOD)
            self._sum, self._count = 0.0, 0


def stabilising_weights(log: Log, choices: Choices | None = None) -> Floats:
    """Factors for the importance weights, with mean 1; all 1 unless the log is adaptive.

    Without `choices` they suit every policy about equally, as a search over policies needs.
    """
    if not log.adaptive:
        return np.ones(len(log))
    weights = Stabiliser()(log, choices or uniform(len(log.actions), len(log)))
    return weights / weights.mean()


_PROBED_ROWS = 10_000
_SURE = 4.0  # standard errors by which the mean weight must miss 1 before chance is ruled out
_USUAL_SHORTFALL = 0.1  # the intervals allow for this much anyway
_MOST_ERRORS = 6.0
_ROUNDING = 0.025  # by how much propensities typed with two decimals can move it


class WeightSums:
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
class Overlap:
    sums: WeightSums
    sample: Sample

    @property
    def extremes(self) -> Extremes:
        return reward_range(float(self.sums.lowest), float(self.sums.highest), is_cost=self.sums.is_cost)

    @property
    def mean_weight(self) -> float:
        """1, give or take chance, if the propensities are right and the log tried all that the policy does."""
        return self.sample.totals.weight / self.sums.mass

    @cached_property
    def weight_gap(self) -> float:
        """The mean weight minus 1, or 0 if chance or rounding can explain the difference."""
        sums, totals, mean = self.sums, self.sample.totals, self.mean_weight
        cross = sums.mass_weight if sums.adaptive else totals.weight
        se = math.sqrt(max(totals.squared_weight - 2 * mean * cross + mean**2 * sums.squared_mass, 0.0)) / sums.mass
        if mean == 0:
            return -1.0
        # Too few matches make the error look small too, so scale it to what it would be at a mean of 1.
        return mean - 1 if abs(mean - 1) > _ROUNDING + _SURE * se / math.sqrt(min(mean, 1.0)) else 0.0

    @property
    def unsupported(self) -> float:
        """The share of the population for which the log never tried what the policy does."""
        return min(max(self.sums.untried / self.sums.rows, -self.weight_gap, 0.0), 1.0)

    @property
    def gives_value(self) -> bool:
        """With a tenth of the population unaccounted for, there are bounds, but any single number would mislead."""
        known = self.sums.untried / self.sums.rows if self.sums.has_probabilities else self.unsupported
        return known < 0.1 and self.sample.totals.count > 0

    def cautious_level(self, level: float) -> float:
        """A higher level, for a log that holds fewer heavy rows than were due, and so understates its own error."""
        totals = self.sample.totals
        shortfall = self.sums.due_squares / self.sums.mass**2 * totals.effective_rows - _USUAL_SHORTFALL
        if shortfall <= 1 or self.unsupported:
            return level
        return max(level, math.erf(min(z_score(level) * math.sqrt(shortfall), _MOST_ERRORS) / math.sqrt(2)))

    def largest_weights(self, count: int = 5) -> list[float]:
        largest = np.empty(0)
        for _, weights in self.sample:
            rivals = weights[weights > largest[0]] if len(largest) == count else weights
            largest = np.sort(np.concatenate([largest, rivals]))[-count:]
        return (largest[::-1] * self.sums.rows / self.sums.mass).tolist()


_ROWS_PER_STRATUM = 40
_MOST_STRATA = 100


@dataclass(frozen=True)
class WeightedRows:
    """The rows behind a weighting, where the log is in memory."""

    log: Log
    choices: Choices
    models: RewardModels
    stabilisers: Floats | None

    @property
    def is_balanced(self) -> bool:
        log = self.log
        return log.propensity_estimated and log.context is not None and bool(log.context.features)

    @cached_property
    def predictions(self) -> Predictions:
        return self.models.under(self.choices)

    @cached_property
    def weights(self) -> Floats:
        """Importance weights, without the stabilisers."""
        weights = importance_weights(self.choices, self.log.action_index, self.log.propensity)
        return balanced(weights, self.predictions, self.shares) if self.is_balanced and weights.any() else weights

    @cached_property
    def shares(self) -> Floats:
        """How much of the population each row stands for."""
        rows = len(self.log)
        return np.full(rows, 1 / rows) if self.stabilisers is None else self.stabilisers / self.stabilisers.sum()


def balanced(weights: Floats, predictions: Predictions, shares: Floats) -> Floats:
    """Correct estimated weights, so that rows of each predicted reward count as they do in the whole log.

    The estimate is then right if either the propensity model or the reward model is, and the weights stay positive.
    """
    effective = Sample.of(weights, weights).totals.effective_rows
    strata = int(np.clip(effective // _ROWS_PER_STRATUM, 1, _MOST_STRATA))
    edges = np.quantile(predictions.expected, np.arange(1, strata) / strata)
    stratum = np.searchsorted(edges, predictions.expected)
    wanted, found = np.bincount(stratum, shares), np.bincount(stratum, shares * weights)
    return weights * np.divide(wanted, found, out=np.zeros_like(found), where=found > 0)[stratum]


@dataclass(frozen=True)
class PolicyWeights:
    """For a log that is read in pieces there are no `rows`, and `shared` serves the comparison with the baseline."""

    target: TargetPolicy
    overlap: Overlap
    rows: WeightedRows | None = None
    shared: Sample | None = None  # weighted by this policy's weight times the baseline's

    @classmethod
    def in_memory(cls, target: TargetPolicy, models: RewardModels) -> "PolicyWeights":
        log, sums = models.log, WeightSums()
        choices = target.choices(log)
        block = sums.add(log, choices)
        return cls(
            target, Overlap(sums, Sample(partial(list, [block]))), WeightedRows(log, choices, models, sums.stabilisers)
        )

    @cached_property
    def sample(self) -> Sample:
        """What the robust values are computed from."""
        if self.rows is None or not self.rows.is_balanced:
            return self.overlap.sample
        return Sample.of(self.rows.log.reward, self.rows.weights * self.rows.shares)

    @property
    def limits(self) -> tuple[float, float] | None:
        """The range that a mean cannot leave, if the rewards show one."""
        ends = self.overlap.extremes
        if ends[0] < ends[1] and self.sample.only_takes(*ends):
            return ends
        return (ends[0], np.inf) if self.sample.has_floor else None
