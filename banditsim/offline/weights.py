"""A policy's importance weights on a log, and how much of the population they speak for."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.offline.adaptive import Stabiliser, row_weights
from banditsim.offline.choices import Choices, Logged, disagreement, importance_weights, pick
from banditsim.offline.population import Population
from banditsim.offline.reward_models import Predictions, RewardModels, has_estimates_from_context
from banditsim.offline.target_policy import TargetPolicy
from banditsim.stats.crossfit import Rows
from banditsim.stats.overlap import weights_stray
from banditsim.stats.predictors import Mask
from banditsim.stats.sample import Block, Sample, smallest
from banditsim.stats.sums import Floats, Sums, unit_totals
from banditsim.stats.tails import Extremes

_PROBED_ROWS = 10_000
_MOST_STRATA = 100


def extremes_of(log: Log, earlier: Extremes | None = None) -> Extremes:
    """Of a log, or of its next piece. The range is known for rates, from 0 to 1, and for outcomes from 0 to a cap."""
    extremes = (earlier or Extremes()).including(log.reward)
    outcomes = [0.0 - reward if log.is_cost else reward for reward in extremes.observed]
    if set(outcomes) <= {0.0, 1.0}:
        top = 1.0
    elif log.cap is not None and min(outcomes) == 0:
        top = log.cap
    else:
        return extremes
    return replace(extremes, known=(-top, 0.0) if log.is_cost else (0.0, top))


def matched_block(log: Log, choices: Choices, mass: Floats | None) -> Block:
    """The rows on which the policy might do what was logged, weighted by importance and by `mass`."""
    rows, weights = choices.matched(log.action_index)
    weights /= log.propensity[rows]
    if mass is not None:
        weights *= mass[rows]
    units = None if log.unit_index is None else log.unit_index[rows]
    return Block(log.reward[rows], weights, units, None if log.weight is None else log.weight[rows])


class Gaps(NamedTuple):
    """The mass of the rows on which a policy does what the logging policy could not; and of those, not on offer."""

    untried: float = 0.0
    unavailable: float = 0.0


def probed_gaps(log: Log, choices: Choices, mass: Floats | None) -> Gaps:
    """From the logging policy's probabilities on evenly spaced rows."""
    if isinstance(choices, Logged):
        return Gaps()
    rows = np.arange(0, len(log), math.ceil(len(log) / _PROBED_ROWS) | 1)  # an odd stride, in case rows alternate
    stands_for = (np.ones(len(rows)) if mass is None else mass[rows]) * (len(log) / len(rows))
    chosen = choices.take(rows)
    unavailable = np.zeros(len(rows)) if log.available is None else chosen.average(1.0 - log.available[rows])
    if log.probabilities is not None:
        untried = np.maximum(unavailable, chosen.average((log.probabilities[rows] <= 0) * 1.0))
    else:
        agreeing = importance_weights(chosen, log.action_index[rows], np.ones(len(rows)))
        untried = np.where(log.propensity[rows] >= 1, np.round(1 - agreeing, 2), unavailable)
    return Gaps(float(stands_for @ untried), float(stands_for @ unavailable))


@dataclass(frozen=True)
class Pairing:
    """The rows that set a policy apart from a baseline, and those that the two have in common."""

    share: float  # of the population, on which they act differently
    ours: Sample  # the rows that the policy weights more, by that excess
    theirs: Sample  # the same for the baseline
    common: Sample  # weighted by the product of their weights


class WeightedPolicy(ABC):
    """One policy set against one log. A row's mass is how much it counts, whatever was played."""

    target: TargetPolicy
    row_count: int
    total_mass: float
    has_probabilities: bool  # whether the log has every action's
    is_balanced = False  # whether the weights of `sample` are corrected ones
    uncovered = 0.0  # the share of a new population that is unlike the log

    @property
    @abstractmethod
    def extremes(self) -> Extremes:
        """Of the whole log."""

    @property
    @abstractmethod
    def matched(self) -> Sample:
        """The rewards of the rows that match the policy, weighted by importance and mass."""

    @property
    @abstractmethod
    def takes(self) -> Mask:
        """Which of the log's actions it ever takes."""

    @property
    @abstractmethod
    def gaps(self) -> Gaps: ...

    @property
    @abstractmethod
    def weight_sums(self) -> Sums:
        """Of the importance weights over all rows."""

    @property
    @abstractmethod
    def weighted_reward_sums(self) -> Sums:
        """Of the importance weights times the rewards over all rows, whose mean is the IPS estimate."""

    @abstractmethod
    def paired_with(self, baseline: "WeightedPolicy") -> Pairing: ...

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def sample(self) -> Sample:
        """What the robust values are computed from."""
        return self.matched

    @property
    def mean_weight(self) -> float:
        """1, give or take chance, if the propensities are right and the log tried all that the policy does."""
        return self.matched.weight / self.total_mass

    @cached_property
    def weight_gap(self) -> float:
        """The mean weight minus 1, or 0 if chance or rounding can explain the difference."""
        mean = self.mean_weight
        if mean == 0:
            return -1.0
        # Estimated weights are shrunk, and so average a little less than 1 until they are balanced.
        if not weights_stray(mean, 0.0) or (self.is_balanced and abs(mean - 1) < tuning.MOST_UNSUPPORTED):
            return 0.0
        # Too few matches make the error look small too, so scale it to what it would be at a mean of 1.
        se = float(self.weight_sums.se) / math.sqrt(min(mean, 1.0))
        return mean - 1 if weights_stray(mean, se) else 0.0

    @property
    def untried(self) -> float:
        """The share of the logged population for which the log never tried what the policy does."""
        return min(max(self.gaps.untried / self.total_mass, -self.weight_gap, 0.0), 1.0)

    @property
    def unsupported(self) -> float:
        """The share of the population that the matching rows do not speak for."""
        return min(self.untried + self.uncovered, 1.0)

    @property
    def gives_value(self) -> bool:
        certain = self.gaps.untried / self.total_mass if self.has_probabilities else self.untried
        return certain + self.uncovered < tuning.MOST_UNSUPPORTED and self.matched.count > 0

    @property
    def limits(self) -> tuple[float, float]:
        """The range that a mean cannot leave, as far as the rewards show one."""
        low, high = self.extremes.ends
        if low < high and self.sample.only_takes(low, high):
            return low, high
        return (low if self.sample.has_floor else -math.inf), math.inf

    def largest_weights(self, count: int = 5) -> list[float]:
        largest = np.empty(0)
        for block in self.matched:
            largest = -smallest(-largest, -block.weights, count)
        return list((largest * self.row_count / self.total_mass).tolist())


@dataclass(frozen=True, eq=False)
class LoggedRows:
    """A log in memory, with what all policies on it share: its reward models, and how much each row counts.

    With a `population`, the mass makes the rows look like it.
    """

    models: RewardModels
    mass: Floats | None = None
    population: Population | None = None

    @classmethod
    def for_policies(cls, models: RewardModels, policies: Sequence[Choices]) -> "LoggedRows":
        return cls(models, row_weights(models.log, policies, Stabiliser()))

    @property
    def log(self) -> Log:
        return self.models.log

    def __len__(self) -> int:
        return len(self.log)

    def take(self, rows: Rows) -> "LoggedRows":
        return LoggedRows(self.models.take(rows), None if self.mass is None else self.mass[rows])

    def with_outcome(self, values: Floats, *, is_cost: bool = False, table: Floats | None = None) -> "LoggedRows":
        """The same rows with other values as their rewards, and models of those, or a `table` of their means."""
        log = copy.copy(self.log)
        log.reward = values
        log.is_cost = is_cost
        log.full_rewards = None
        log.cap = None
        return LoggedRows(RewardModels(log, self.models.settings, table), self.mass)

    def in_population(self, population: Population, rows: Rows | slice = slice(None)) -> "LoggedRows":
        """`rows` says which of the population's log these are."""
        ratios = population.ratios[rows]
        return LoggedRows(self.models, ratios if self.mass is None else ratios * self.mass, population)

    @cached_property
    def total_mass(self) -> float:
        return len(self) if self.mass is None else float(self.mass.sum())

    @cached_property
    def weights(self) -> Floats:
        """The mass, scaled to a mean of 1."""
        if self.mass is None or not self.total_mass:
            return np.broadcast_to(1.0, len(self))
        return self.mass * (len(self) / self.total_mass)

    def mean(self, values: Floats) -> float:
        """Over the population that the rows stand for."""
        return float(np.mean(values if self.mass is None else self.weights * values))

    def errors_of(self, scores: Floats) -> Floats:
        """Each independent row's or unit's part of the error of the mean of scores that are already weighted."""
        return unit_totals((scores - scores.mean() * self.weights) / len(scores), self.log.unit_index)

    @cached_property
    def extremes(self) -> Extremes:
        return extremes_of(self.log)

    @cached_property
    def spread(self) -> float:
        return float(self.log.reward.std()) or 1.0

    @cached_property
    def inverse_propensities(self) -> Floats:
        """Times the weights."""
        return self.weights / self.log.propensity

    @cached_property
    def logged_means(self) -> Floats:
        """The predicted reward of each row's own action."""
        return pick(self.models.table(), self.log.action_index)

    @cached_property
    def best_means(self) -> Floats:
        """The highest predicted reward of any action."""
        first, *others = self.models.table().T
        best = first.copy()
        for column in others:  # several times faster than a maximum along short rows
            np.maximum(best, column, out=best)
        return best


class LoadedPolicy(WeightedPolicy):
    """A policy on a log in memory. Its figures, and the models behind them, wait until they are read.

    Where `choices` come from rules that were each learnt without their own rows, `refitted` has those of the rule
    learnt from all rows, and `contenders` counts the rules that could have been picked in its place.
    """

    def __init__(
        self,
        rows: LoggedRows,
        choices: Choices,
        target: TargetPolicy | None = None,
        *,
        refitted: Choices | None = None,
        contenders: int = 1,
    ) -> None:
        self.rows = rows
        self.log = rows.log
        self.choices = choices
        self.target = target or TargetPolicy("the rule", choices)
        self.refitted = refitted
        self.contenders = contenders
        self.row_count = len(rows)
        self.total_mass = rows.total_mass or 1.0
        self.has_probabilities = rows.log.probabilities is not None
        self.is_balanced = has_estimates_from_context(rows.log) and not isinstance(choices, Logged)
        self.uncovered = 0.0 if rows.population is None else rows.population.coverage.uncovered

    def on(self, rows: LoggedRows, positions: Rows | slice = slice(None)) -> "LoadedPolicy":
        """The same policy on other rows, which are at these positions among its own."""
        refitted = None if self.refitted is None else self.refitted.take(positions)
        choices = self.choices.take(positions)
        return LoadedPolicy(rows, choices, self.target, refitted=refitted, contenders=self.contenders)

    @property
    def extremes(self) -> Extremes:
        return self.rows.extremes

    @cached_property
    def matched(self) -> Sample:
        return Sample.of(*matched_block(self.log, self.choices, self.rows.mass))

    @cached_property
    def takes(self) -> Mask:
        return self.choices.takes(len(self.log.actions))

    @cached_property
    def gaps(self) -> Gaps:
        probed = probed_gaps(self.log, self.choices, self.rows.mass)
        if self.is_balanced:
            return probed._replace(untried=self.rows.mean(self._untried_by_row) * self.total_mass)
        return probed

    @cached_property
    def weight_sums(self) -> Sums:
        return Sums.of(self.raw_weights, self.rows.mass, self.log.unit_index)

    @property
    def weighted_reward_sums(self) -> Sums:
        return Sums.of(self.raw_weights * self.log.reward, self.rows.mass, self.log.unit_index)

    @cached_property
    def predictions(self) -> Predictions:
        return self.rows.models.under(self.choices)

    @cached_property
    def _untried_by_row(self) -> Floats:
        """Each row's probability that the policy does what the logging policy does not."""
        untried = np.zeros(self.row_count)
        for action in np.flatnonzero(self.takes).tolist():
            untried += self.rows.models.untried(action) * self.choices.probability(action)
        return untried

    @cached_property
    def raw_weights(self) -> Floats:
        return importance_weights(self.choices, self.log.action_index, self.log.propensity)

    @cached_property
    def weights(self) -> Floats:
        """Importance weights, without the mass.

        Estimated ones are corrected so that rows of each predicted reward count as they do in the whole log. The
        estimate is then right if either the propensity model or the reward model is, and the weights stay positive.
        """
        raw = self.raw_weights
        if not self.is_balanced or not raw.any():
            return raw
        expected = self.predictions.expected
        strata = int(np.clip(self.matched.effective_rows // tuning.ROWS_PER_STRATUM, 1, _MOST_STRATA))
        stratum = np.searchsorted(np.quantile(expected, np.arange(1, strata) / strata), expected)
        wanted = np.bincount(stratum, self.rows.weights * (1 - self._untried_by_row))
        found = np.bincount(stratum, self.rows.weights * raw)
        return np.asarray(raw * np.divide(wanted, found, out=np.zeros_like(found), where=found > 0)[stratum])

    def _sample_with(self, weights: Floats) -> Sample:
        weights = weights if self.rows.mass is None else weights * self.rows.mass
        return Sample.of(self.log.reward, weights, self.log.unit_index, self.log.weight)

    @cached_property
    def sample(self) -> Sample:
        return self._sample_with(self.weights) if self.is_balanced else self.matched

    def _beyond(self, other: "LoadedPolicy") -> Sample:
        excess = np.maximum(self.raw_weights - other.raw_weights, 0.0)
        if self.is_balanced:
            excess *= np.divide(self.weights, self.raw_weights, out=np.zeros(len(excess)), where=excess > 0)
        return self._sample_with(excess)

    def paired_with(self, baseline: WeightedPolicy) -> Pairing:
        assert isinstance(baseline, LoadedPolicy)
        share = self.rows.mean(disagreement(self.choices, baseline.choices, self.log))
        both = self.weights * baseline.weights * (1.0 if self.rows.mass is None else self.rows.mass)
        return Pairing(share, self._beyond(baseline), baseline._beyond(self), self._sample_with(both))

    @property
    def unadjusted_mean(self) -> float:
        """The estimate if each action's propensity had been its share of the rows, whatever the context."""
        if isinstance(self.choices, Logged):
            return self.sample.mean
        action = self.log.action_index
        shares = np.bincount(action, self.rows.weights) / self.row_count
        return self._sample_with(importance_weights(self.choices, action, np.maximum(shares[action], 1e-300))).mean
