"""The robust value when only the mix of contexts shifts, and each context's rewards stay as they are."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim.data.features import Context
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.estimators.differences import joint_covariance
from banditsim.offline.estimators.intervals import augmented_interval, sample_interval, spanning, within
from banditsim.offline.reward_models import Predictions
from banditsim.offline.subgroups import Group, favoured_groups
from banditsim.offline.weights import PolicyWeights, WeightedRows
from banditsim.stats.crossfit import Folds
from banditsim.stats.divergences import KL, WorstCase
from banditsim.stats.sample import Floats, Sample

# A model misses variation in the mean reward of about the residuals' spread over the fourth root of the rows, the rate
# at which flexible models learn. The extra standard errors, for each unit of sqrt(2 delta), were set by simulation.
_EXTRA_ERRORS = 1.25


@dataclass(frozen=True)
class CovariateFit:
    """The estimate at one radius. `influence` has each row's part of its error; at radius 0 it is doubly robust."""

    delta: float
    value: float
    unshifted: float
    ratios: Floats  # the factor by which the worst case multiplies each row's weight
    influence: Floats
    rewards: Floats
    residuals: Floats
    weights: Floats

    def interval(self, level: float) -> Interval:
        """The worst case of a fitted model is milder than the true one, never harsher, so the lower side is longer."""
        variance, weights = float(self.influence @ self.influence), self.weights * self.ratios
        found = augmented_interval(
            self.value, variance, rewards=self.rewards, residuals=self.residuals, weights=weights, level=level
        )
        if found.lower is None or found.se is None:
            return found
        return Interval(found.value, found.se, found.lower - self._allowance(found.se), found.upper)

    def _allowance(self, se: float) -> float:
        """A shift costs sqrt(2 delta) times the mean reward's spread, whose found and missed parts add as squares."""
        noise, reach = Sample.of(self.residuals, self.weights).totals, math.sqrt(2 * self.delta)
        missed = math.sqrt(noise.variance) * noise.effective_rows**-0.25
        cost = max(self.unshifted - self.value, 0.0)
        return math.hypot(cost, reach * missed) - cost + _EXTRA_ERRORS * reach * se


def covariate_fit(
    rewards: Floats,
    weights: Floats,
    predictions: Predictions,
    folds: Folds,
    delta: float,
    stabilisers: Floats | None = None,
) -> CovariateFit:
    """Find the worst case of the predicted rewards, then correct its value by the residuals that it weights.

    `weights` are importance weights without the stabilisers. Each fold gets its own worst case: pooled, the tilt would
    favour the folds whose model is low, which are those whose own rewards are high.
    """
    shares = np.full(len(rewards), 1 / len(rewards)) if stabilisers is None else stabilisers / stabilisers.sum()
    ratios, scores = np.empty(len(rewards)), np.empty(len(rewards))
    for _, rows in folds:
        expected = predictions.expected[rows]
        dual = KL.solve(expected, shares[rows], delta)
        ratios[rows], scores[rows] = dual.ratios(expected), dual.value + dual.influence(expected)
    residuals = rewards - predictions.logged
    scores += ratios * weights * residuals
    value = float(shares @ scores)
    unshifted = float(shares @ (predictions.expected + weights * residuals))
    return CovariateFit(
        delta, value, unshifted, ratios, shares * (scores - value), rewards, residuals, weights * shares
    )


_ROUNDING = 1e-15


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
            extremes=overlap.extremes,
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

    def covariance(self, baseline: "RobustEstimator", delta: float) -> float:
        if self.weighting.shared is None:
            return float(self.influence(delta) @ baseline.influence(delta))
        scale = self.sample.totals.weight * baseline.sample.totals.weight
        return joint_covariance(self.weighting.shared, self.dual(delta), baseline.dual(delta)) / (scale or 1.0)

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
        own = Interval.wald(self.value(delta), float(np.linalg.norm(self.influence(delta))), self.level)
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
        return log.full_rewards, np.column_stack([self.rows.choices.probability(a) for a in range(len(log.actions))])

    @cached_property
    def sample(self) -> Sample:
        return Sample.of(*(part.ravel() for part in self._table))

    def influence(self, delta: float) -> Floats:
        rewards, shares = self._table
        return (shares * self.dual(delta).influence(rewards)).sum(axis=1) / len(shares)

    def interval(self, delta: float) -> Interval:
        se = float(np.linalg.norm(self.influence(delta)))
        if self.sample.totals.count > len(self.rows.log) and se:  # one row's rewards are not independent
            return Interval.wald(self.value(delta), se, self.level)
        return sample_interval(self.sample, self.dual(delta), delta, self.level)


class DoublyRobust(RobustEstimator):
    """The ball in which only contexts move."""

    _latest: CovariateFit | None = None  # a fit holds several numbers a row, so only one is kept

    def _fit(self, delta: float) -> CovariateFit:
        if self._latest is None or self._latest.delta != delta:
            rows = self.rows
            folds = rows.models.folds
            self._latest = covariate_fit(
                rows.log.reward, rows.weights, rows.predictions, folds, delta, rows.stabilisers
            )
        return self._latest

    def value(self, delta: float) -> float:
        return self._fit(delta).value

    def worst_case_rows(self, delta: float) -> float:
        fit = self._fit(delta)
        return Sample.of(fit.rewards, fit.weights * fit.ratios).totals.effective_rows

    def is_saturated(self, delta: float) -> bool:
        return False

    def favoured(self, context: Context, delta: float) -> list[Group]:
        fit = self._fit(delta)
        return favoured_groups(
            context, self.rows.shares, fit.ratios, fit.weights * (self.sample.totals.mean - fit.rewards)
        )

    def influence(self, delta: float) -> Floats:
        return self._fit(delta).influence

    def interval(self, delta: float) -> Interval:
        found = self._fit(delta).interval(self.weighting.overlap.cautious_level(self.level))
        return self.supported(within(found, self.weighting.limits), delta)


JOINT_ESTIMATORS: dict[str, type[RobustEstimator]] = {
    "stable": SelfNormalised,
    "plain": Unnormalised,
    "full": FullInformation,
}
