"""A policy's value as a function of the radius: one class for each estimator."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from banditsim.data.features import Context
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.estimators.covariate import CovariateFit, covariate_fit
from banditsim.offline.estimators.intervals import sample_interval, spanning, within
from banditsim.offline.subgroups import Group, favoured_groups
from banditsim.offline.weights import PolicyWeights, WeightedRows
from banditsim.stats.divergences import KL, WorstCase, unit_errors
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats, unit_totals

_ROUNDING = 1e-15


def inner_product(first: Floats, second: Floats) -> float:
    """Of two sets of errors by unit. Units that one of them lacks count as 0."""
    return float(first[: len(second)] @ second[: len(first)])


class RobustEstimator(ABC):
    """Values here are rewards. Costs are turned back only in the result."""

    def __init__(self, weighting: PolicyWeights, level: float) -> None:
        self.weighting, self.level = weighting, level
        self._duals: dict[float, WorstCase] = {}

    @property
    def rows(self) -> WeightedRows:
        assert self.weighting.rows is not None, "only the stable joint estimator reads a log in pieces"
        return self.weighting.rows

    @property
    def sample(self) -> Sample:
        return self.weighting.sample

    def dual(self, delta: float) -> WorstCase:
        if delta not in self._duals:
            self._duals[delta] = KL.worst_case(self.sample, delta)
        return self._duals[delta]

    def value(self, delta: float) -> float:
        """The estimate alone, which is quicker than its interval."""
        return self.dual(delta).value

    def worst_case_rows(self, delta: float) -> float:
        return self.dual(delta).effective_rows

    def is_saturated(self, delta: float) -> bool:
        return self.dual(delta).alpha == 0

    def favoured(self, context: Context, delta: float) -> list[Group]:
        rows = self.rows
        return favoured_groups(context, rows.weights * rows.shares, self.dual(delta).ratios(rows.log.reward), None)

    def stable_interval(self, delta: float) -> Interval:
        overlap = self.weighting.overlap
        found = sample_interval(
            self.sample,
            self.dual(delta),
            delta,
            overlap.cautious_level(self.level),
            log=overlap.sums.rewards,
            unsupported=overlap.unsupported,
        )
        return found if overlap.gives_value else Interval(None, None, found.lower, found.upper)

    def supported(self, interval: Interval, delta: float) -> Interval:
        """No model or rescaling makes up for missing support, so the bounds must reach as far as the stable ones."""
        if not self.weighting.overlap.unsupported:
            return interval
        lower, upper = self.stable_interval(delta).lower, self.stable_interval(0.0).upper
        bounds = Interval(None, None, lower, upper)
        return spanning(interval, bounds) if self.weighting.overlap.gives_value else bounds

    def errors(self, delta: float) -> Floats:
        """Each independent row's or unit's part of the estimate's error."""
        units = self.rows.log.unit_index
        count = math.inf if units is None else max(int(np.count_nonzero(np.bincount(units))), 2)
        return unit_totals(self.influence(delta), units) / math.sqrt(1 - 1 / count)

    def covariance(self, baseline: "RobustEstimator", delta: float) -> float:
        pairing = self.weighting.pairing
        if not (self.sample.totals.count and baseline.sample.totals.count):
            return 0.0
        if pairing is None or pairing.common is None:
            return inner_product(self.errors(delta), baseline.errors(delta))
        ours, theirs = self.dual(delta).influence, baseline.dual(delta).influence
        total = sum(float((weights * ours(rewards)) @ theirs(rewards)) for rewards, weights in pairing.common)
        return total / (self.sample.totals.weight * baseline.sample.totals.weight)

    @abstractmethod
    def interval(self, delta: float) -> Interval: ...

    @abstractmethod
    def influence(self, delta: float) -> Floats:
        """Each row's part of the estimate's error."""


class SelfNormalised(RobustEstimator):
    """Self-normalised weights in the joint ball."""

    def interval(self, delta: float) -> Interval:
        return self.stable_interval(delta)

    def influence(self, delta: float) -> Floats:
        weights = self.rows.weights * self.rows.shares
        return weights / (weights.sum() or 1.0) * self.dual(delta).influence(self.rows.log.reward)

    def errors(self, delta: float) -> Floats:
        if self.sample.unit_weights is None:
            return self.influence(delta)
        return unit_errors(self.sample, self.dual(delta).influence)


class Unnormalised(RobustEstimator):
    """Weights that are not normalised, which comes to a radius larger by the logarithm of their mean."""

    def _radius(self, delta: float) -> float:
        mean = self.weighting.overlap.mean_weight
        return delta + math.log(mean) + _ROUNDING if mean else -math.inf

    def dual(self, delta: float) -> WorstCase:
        return super().dual(max(self._radius(delta), 0.0))

    def value(self, delta: float) -> float:
        return super().value(delta) if self._radius(delta) >= 0 else math.inf

    def influence(self, delta: float) -> Floats:
        rows, dual = self.rows, self.dual(delta)
        weights = rows.weights / (rows.weights @ rows.shares or 1.0)
        if not dual.tilt:
            return rows.shares * weights * dual.influence(rows.log.reward)
        return dual.alpha * rows.shares * (1 - weights * dual.ratios(rows.log.reward))

    def interval(self, delta: float) -> Interval:
        if self._radius(delta) < 0:
            return Interval()
        # The weights' own noise acts like a wrong radius, which the standard error misses near radius 0.
        stable = SelfNormalised(self.weighting, self.level).interval(delta)
        own = Interval.wald(self.value(delta), float(np.linalg.norm(self.errors(delta))), self.level)
        return spanning(own, stable) if self.weighting.overlap.gives_value else stable


class FullInformation(RobustEstimator):
    """The rewards that the policy's own actions would have had, which only a simulation knows."""

    @cached_property
    def _table(self) -> tuple[Floats, Floats]:
        log = self.rows.log
        if log.full_rewards is None:
            raise InputError(
                "The full-information estimator needs every action's reward on every row (full_rewards), which only "
                "a simulated log has. Use the stable estimator."
            )
        table = np.column_stack([self.rows.choices.probability(action) for action in range(len(log.actions))])
        return log.full_rewards, table * self.rows.shares[:, None]

    @cached_property
    def sample(self) -> Sample:
        (rewards, shares), units = self._table, self.rows.log.unit_index
        return Sample.of(rewards.ravel(), shares.ravel(), None if units is None else units.repeat(shares.shape[1]))

    def influence(self, delta: float) -> Floats:
        rewards, shares = self._table
        return (shares * self.dual(delta).influence(rewards)).sum(axis=1)

    def interval(self, delta: float) -> Interval:
        se = float(np.linalg.norm(self.errors(delta)))
        if self.sample.totals.count > len(self.rows.log) and se:  # one row's rewards are not independent
            return Interval.wald(self.value(delta), se, self.level)
        return sample_interval(self.sample, self.dual(delta), delta, self.level)


class DoublyRobust(RobustEstimator):
    """The ball in which only contexts move."""

    _latest: CovariateFit | None = None  # a fit holds several numbers a row, so only one is kept

    def _fit(self, delta: float) -> CovariateFit:
        if self._latest is None or self._latest.delta != delta:
            self._latest = covariate_fit(self.rows, delta)
        return self._latest

    def value(self, delta: float) -> float:
        return self._fit(delta).value

    def worst_case_rows(self, delta: float) -> float:
        fit = self._fit(delta)
        return Sample.of(fit.residuals, fit.weights * fit.ratios).totals.effective_rows

    def is_saturated(self, delta: float) -> bool:
        return False

    def favoured(self, context: Context, delta: float) -> list[Group]:
        fit = self._fit(delta)
        return favoured_groups(
            context, self.rows.shares, fit.ratios, fit.weights * (self.sample.totals.mean - self.rows.log.reward)
        )

    def influence(self, delta: float) -> Floats:
        return self._fit(delta).influence

    def interval(self, delta: float) -> Interval:
        found = self._fit(delta).interval(self.weighting.overlap.cautious_level(self.level))
        if not found.width or self.sample.totals.lowest == self.sample.totals.highest:  # no spread for a model to show
            found = spanning(Interval(found.value, found.se, found.value, found.value), self.stable_interval(delta))
        return self.supported(within(found, self.weighting.limits), delta)


JOINT_ESTIMATORS: dict[str, type[RobustEstimator]] = {
    "stable": SelfNormalised,
    "plain": Unnormalised,
    "full": FullInformation,
}
