"""A policy's importance weights on a log, and how much of the population they speak for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.interval import z_score
from banditsim.offline.adaptive import Stabiliser, row_weights
from banditsim.offline.estimators.intervals import Extremes, RewardRange
from banditsim.offline.reward_models import Predictions, RewardModels, has_estimates_from_context
from banditsim.offline.target_policy import Choices, Logged, TargetPolicy, importance_weights
from banditsim.stats.overlap import weights_stray
from banditsim.stats.sample import Block, Sample, padded, smallest, weighted_rows
from banditsim.stats.sums import Floats, Sums

_PROBED_ROWS = 10_000
_MOST_STRATA = 100
_HIGHEST_LEVEL = 1 - 1e-9


class WeightSums:
    """Running sums over the pieces of a log, for one policy. A row's mass is its row weight, or 1."""

    def __init__(self) -> None:
        self.rows = 0
        self.mass = self.squared_mass = 0.0
        self.unit_mass: Floats | None = None
        self.untried = 0.0  # the mass on which the policy does what the logging policy could not
        self.unavailable = 0.0  # the part of that where the action was not on offer
        self.cross: Floats | None = None  # with row weights: the sums of mass x weight, and of that x reward
        self.due_squares = 0.0  # the sum of squared weights that the logging policy's whole vectors lead one to expect
        self.rewards = RewardRange()
        self.is_cost = self.has_probabilities = self.is_balanced = False

    def add(self, log: Log, choices: Choices, mass: Floats | None) -> Block:
        """Count the next piece, and give the rewards and weights of its rows that the policy matches."""
        rows, weights = choices.matched(log.action_index)
        weights /= log.propensity[rows]
        rewards, units = log.reward[rows], log.unit_index
        self.is_cost, self.has_probabilities = log.is_cost, log.probabilities is not None
        self.rows += len(log)
        self.rewards = self.rewards.including(log.reward, is_cost=log.is_cost)
        if mass is None:
            self.mass = self.squared_mass = self.rows
        else:
            weights *= mass[rows]
            self.mass += float(mass.sum())
            self.squared_mass += _dot(mass, mass)
            cross = np.array([_dot(mass[rows], weights), _dot(mass[rows] * weights, rewards)])
            self.cross = cross if self.cross is None else self.cross + cross
        if units is not None:
            known = np.zeros(0) if self.unit_mass is None else self.unit_mass
            added = np.bincount(units, mass, len(known))
            self.unit_mass = padded(known, len(added)) + added
        if not isinstance(choices, Logged):
            self._probe(log, choices, mass)
        return weighted_rows(rewards, weights, None if units is None else units[rows])

    def _probe(self, log: Log, choices: Choices, mass: Floats | None) -> None:
        """Look at the logging policy's probabilities on evenly spaced rows."""
        rows = np.arange(0, len(log), -(-len(log) // _PROBED_ROWS) | 1)  # an odd stride, in case rows alternate
        own, chosen = np.ones(len(rows)) if mass is None else mass[rows], choices.take(rows)
        stands_for = own * (len(log) / len(rows))
        never = np.zeros(len(rows))
        if log.available is not None:
            never = chosen.average(1.0 - log.available[rows])
            self.unavailable += float(stands_for @ never)
        if log.probabilities is not None:
            table = log.probabilities[rows]
            never = np.maximum(never, chosen.average((table <= 0) * 1.0))
            inverse = np.divide(1, np.maximum(table, 1 / len(log)), where=table > 0, out=np.zeros_like(table))
            self.due_squares += float((stands_for * own) @ chosen.average(inverse, 2))  # rarer actions never show up
        elif (certain := log.propensity[rows] >= 1).any():
            agreeing = importance_weights(chosen, log.action_index[rows], np.ones(len(rows)))
            never = np.where(certain, np.round(1 - agreeing, 2), never)
        self.untried += float(stands_for @ never)


def _dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("i,i", first, second))  # BLAS would start threads


@dataclass(frozen=True)
class Overlap:
    """How well a log covers what a policy does."""

    sums: WeightSums
    sample: Sample

    @property
    def extremes(self) -> Extremes:
        return self.sums.rewards.ends

    @property
    def mean_weight(self) -> float:
        """1, give or take chance, if the propensities are right and the log tried all that the policy does."""
        return self.sample.totals.weight / self.sums.mass

    def unnormalised_mean(self, *, of_rewards: bool) -> Sums:
        """The sum of the weights, or of weights times rewards, over the mass of all rows."""
        sums, sample, scores = self.sums, self.sample, np.asarray if of_rewards else np.ones_like
        if sums.unit_mass is not None:
            totals = padded(sample.unit_totals(scores), len(sums.unit_mass)) / sums.mass
            return Sums.of_influence(totals.sum(), totals - totals.sum() * sums.unit_mass / sums.mass, sums.unit_mass)
        powers = np.zeros(3)
        for rewards, weights in sample:
            terms = scores(rewards) * weights / sums.mass
            powers += (terms.sum(), terms @ terms, (terms * terms) @ terms)
        mean, square, cube = powers.tolist()
        cross = mean / sums.mass if sums.cross is None else sums.cross[int(of_rewards)] / sums.mass**2
        share = sums.squared_mass / sums.mass**2
        # The third powers of the row weights are not kept, so they are taken to be even.
        return Sums(
            np.array([1 / share, 1.0, share, share**2, mean, cross, cross * share, square, square * share, cube])
        )

    @cached_property
    def weight_gap(self) -> float:
        """The mean weight minus 1, or 0 if chance or rounding can explain the difference."""
        mean = self.mean_weight
        if mean == 0:
            return -1.0
        # Estimated weights are shrunk, and so average a little less than 1 until they are balanced.
        if not weights_stray(mean, 0.0) or (self.sums.is_balanced and abs(mean - 1) < tuning.MOST_UNSUPPORTED):
            return 0.0
        # Too few matches make the error look small too, so scale it to what it would be at a mean of 1.
        se = float(self.unnormalised_mean(of_rewards=False).se) / math.sqrt(min(mean, 1.0))
        return mean - 1 if weights_stray(mean, se) else 0.0

    @property
    def unsupported(self) -> float:
        """The share of the population for which the log never tried what the policy does."""
        return min(max(self.sums.untried / self.sums.mass, -self.weight_gap, 0.0), 1.0)

    @property
    def gives_value(self) -> bool:
        known = self.sums.untried / self.sums.mass if self.sums.has_probabilities else self.unsupported
        return known < tuning.MOST_UNSUPPORTED and self.sample.totals.count > 0

    def cautious_level(self, level: float) -> float:
        """A higher level, for a log that holds fewer heavy rows than were due, and so understates its own error."""
        shortfall = self.sums.due_squares / self.sums.mass**2 * self.sample.totals.effective_rows
        if shortfall <= 1 + 1e-9 or self.unsupported:
            return level
        return max(level, min(math.erf(z_score(level) * math.sqrt(shortfall / 2)), _HIGHEST_LEVEL))

    def largest_weights(self, count: int = 5) -> list[float]:
        largest = np.empty(0)
        for _, weights in self.sample:
            largest = -smallest(-largest, -weights, count)
        return list((largest * self.sums.rows / self.sums.mass).tolist())


@dataclass(frozen=True)
class WeightedRows:
    """A policy's figures row by row, where the log is in memory. They, and the models behind them, wait to be read."""

    log: Log
    choices: Choices
    models: RewardModels
    mass: Floats | None  # the row weights

    @property
    def is_balanced(self) -> bool:
        return has_estimates_from_context(self.log) and not isinstance(self.choices, Logged)

    @cached_property
    def predictions(self) -> Predictions:
        return self.models.under(self.choices)

    @cached_property
    def untried(self) -> Floats:
        """Each row's probability that the policy does what the logging policy does not."""
        taken = ((action, self.choices.probability(action)) for action in range(len(self.log.actions)))
        return np.asarray(sum(self.models.untried(action) * chance for action, chance in taken if chance.any()))

    @cached_property
    def raw_weights(self) -> Floats:
        return importance_weights(self.choices, self.log.action_index, self.log.propensity)

    @cached_property
    def weights(self) -> Floats:
        """Importance weights, without the row weights.

        Estimated ones are corrected so that rows of each predicted reward count as they do in the whole log. The
        estimate is then right if either the propensity model or the reward model is, and the weights stay positive.
        """
        weights = self.raw_weights
        if not self.is_balanced or not weights.any():
            return weights
        expected, effective = self.predictions.expected, Sample.of(weights, weights).totals.effective_rows
        strata = int(np.clip(effective // tuning.ROWS_PER_STRATUM, 1, _MOST_STRATA))
        stratum = np.searchsorted(np.quantile(expected, np.arange(1, strata) / strata), expected)
        wanted, found = (np.bincount(stratum, self.shares * part) for part in (1 - self.untried, weights))
        return np.asarray(weights * np.divide(wanted, found, out=np.zeros_like(found), where=found > 0)[stratum])

    @cached_property
    def shares(self) -> Floats:
        """How much of the population each row stands for."""
        return np.full(len(self.log), 1 / len(self.log)) if self.mass is None else self.mass / self.mass.sum()


@dataclass(frozen=True)
class Pairing:
    """The rows that set a policy apart from a baseline, and those that the two have in common."""

    share: float  # of the population, on which they act differently
    ours: Sample  # the policy's rewards there
    theirs: Sample  # the baseline's
    common: Sample | None = None  # weighted by the product of their weights; only for a log that is read in pieces


@dataclass(frozen=True)
class PolicyWeights:
    """One policy set against one log. For a log that is read in pieces there are no `rows`, and `pairing` stands in."""

    target: TargetPolicy
    overlap: Overlap
    rows: WeightedRows | None = None
    pairing: Pairing | None = None

    @classmethod
    def together(cls, targets: Sequence[TargetPolicy], models: RewardModels) -> list["PolicyWeights"]:
        """Policies that are to be compared, on a log in memory. They share their row weights."""
        log, found = models.log, []
        policies = [target.choices(log) for target in targets]
        mass = row_weights(log, policies, Stabiliser())
        for target, choices in zip(targets, policies, strict=True):
            sums, rows = WeightSums(), WeightedRows(log, choices, models, mass)
            block = sums.add(log, choices, mass)
            if rows.is_balanced:
                sums.untried, sums.is_balanced = float(rows.shares @ rows.untried) * sums.mass, True
            found.append(cls(target, Overlap(sums, Sample(partial(list, [block]))), rows))
        return found

    @classmethod
    def in_memory(cls, target: TargetPolicy, models: RewardModels) -> "PolicyWeights":
        return cls.together([target], models)[0]

    @cached_property
    def sample(self) -> Sample:
        """What the robust values are computed from."""
        rows = self.rows
        if rows is None or not rows.is_balanced:
            return self.overlap.sample
        return Sample.of(rows.log.reward, rows.weights * rows.shares, rows.log.unit_index)

    @property
    def limits(self) -> Extremes | None:
        """The range that a mean cannot leave, if the rewards show one."""
        ends = self.overlap.extremes
        if ends[0] < ends[1] and self.sample.only_takes(*ends):
            return ends
        return (ends[0], np.inf) if self.sample.has_floor else None
