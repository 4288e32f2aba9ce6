"""The estimators of Si, Zhang, Zhou and Blanchet (2020) for the ball in which contexts and rewards move together."""

import math
from functools import cached_property

import numpy as np

from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.choices import Deterministic, pick
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.intervals import errors_interval, sample_interval, spanning
from banditsim.stats.divergences import Dual, WorstCase
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats
from banditsim.stats.tails import Extremes

_ROUNDING = 1e-15


class SelfNormalised(Estimator):
    """The stable estimator: the dual of the matching rows, with weights that sum to 1. At radius 0 it is SNIPS.

    Its scores are those of the paper's Algorithm 3. Centring them is Dinkelbach's step for a ratio.
    """

    scores_follow_alpha = False

    def fixed_interval(self, delta: float, level: float) -> Interval:
        policy = self.policy
        found = sample_interval(self.sample, self.worst_case(delta), delta, level, policy.extremes, policy.unsupported)
        return found if policy.gives_value else Interval(None, None, found.lower, found.upper)

    def scores(self, dual: Dual) -> Floats:
        return self._add_at_logged(dual.influence(self.loaded.log.reward))

    def row_scores(self, dual: Dual) -> Floats:
        weights = self.loaded.weights * self.rows.weights
        return weights / (weights.mean() or 1.0) * dual.influence(self.loaded.log.reward)


class Unnormalised(Estimator):
    """The plain estimator: weights that are not normalised, which comes to a radius larger by the log of their mean.

    Its scores are those of Algorithm 2, and of inverse propensity scoring at radius 0. It gains from matching few rows.
    """

    def _radius(self, delta: float) -> float:
        mean = self.policy.mean_weight
        return delta + math.log(mean) + _ROUNDING if mean else -math.inf

    def worst_case(self, delta: float) -> WorstCase:
        return super().worst_case(max(self._radius(delta), 0.0))

    def value(self, delta: float) -> float:
        return super().value(delta) if self._radius(delta) >= 0 else math.inf

    def fixed_interval(self, delta: float, level: float) -> Interval:
        if self._radius(delta) < 0:
            return Interval()
        # The weights' own noise acts like a wrong radius, which the standard error misses near radius 0.
        stable = SelfNormalised(self.policy).fixed_interval(delta, level)
        own = Interval.wald(self.value(delta), float(np.linalg.norm(self.errors(delta))), level)
        return spanning(own, stable) if self.policy.gives_value else stable

    def dual(self, delta: float) -> Dual:
        if not delta:
            return Dual(self.policy.mean_weight * self.sample.mean if self.sample.count else 0.0)
        return super().dual(self._radius(delta)) if self._radius(delta) > _ROUNDING else Dual(math.inf)

    def _reward_scores(self, dual: Dual) -> Floats:
        rewards = self.loaded.log.reward
        return rewards if dual.alpha == math.inf else -dual.alpha * dual.ratios(rewards)

    def scores(self, dual: Dual) -> Floats:
        return self._add_at_logged(self._reward_scores(dual))

    def row_scores(self, dual: Dual) -> Floats:
        weights = self.loaded.weights * self.rows.weights
        return weights / (weights.mean() or 1.0) * self._reward_scores(dual)


class FullInformation(Estimator):
    """The rewards that the policy's own actions would have had, which only a simulation knows."""

    uses_every_row = True

    @property
    def _rewards(self) -> Floats:
        if self.loaded.log.full_rewards is None:
            raise InputError(
                "The full-information estimator needs every action's reward on every row (full_rewards), which only "
                "a simulated log has. Use the stable estimator."
            )
        return self.loaded.log.full_rewards

    @cached_property
    def sample(self) -> Sample:
        choices = self.loaded.choices
        if isinstance(choices, Deterministic):
            return Sample.of(pick(self._rewards, choices.index), self.rows.weights, self.loaded.log.unit_index)
        return Sample.of(self._rewards.ravel(), (choices.table * self.rows.weights[:, None]).ravel())

    def fixed_interval(self, delta: float, level: float) -> Interval:
        choices = self.loaded.choices
        if not isinstance(choices, Deterministic):  # one row's rewards are not independent
            return errors_interval(self.value(delta), self.errors(delta), level)
        extremes = Extremes().including(pick(self._rewards, choices.index))
        return sample_interval(self.sample, self.worst_case(delta), delta, level, extremes)

    def scores(self, dual: Dual) -> Floats:
        return dual.influence(self._rewards) * self.rows.weights[:, None]
