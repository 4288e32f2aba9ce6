"""A policy's value as a function of the radius: one class for each estimator."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from banditsim.data.features import Context
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.augmented import spanning, within
from banditsim.offline.covariate import CovariateFit, covariate_fit
from banditsim.offline.dual import Dual, solve_sample
from banditsim.offline.favoured import Group, favoured_groups
from banditsim.offline.paired import joint_covariance
from banditsim.offline.robust import sample_interval
from banditsim.offline.sample import Floats, Sample
from banditsim.offline.trial import Rows, Trial

_ROUNDING = 1e-15


class Curve(ABC):
    """Values here are rewards. Costs are turned back only in the result."""

    def __init__(self, trial: Trial, level: float) -> None:
        self.trial, self.level = trial, level
        self._duals: dict[float, Dual] = {}

    @property
    def rows(self) -> Rows:
        assert self.trial.rows is not None, "only the stable joint estimator reads a log in pieces"
        return self.trial.rows

    @property
    def sample(self) -> Sample:
        return self.trial.sample

    def dual(self, delta: float) -> Dual:
        if delta not in self._duals:
            self._duals[delta] = solve_sample(self.sample, delta)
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
        evidence = self.trial.evidence
        found = sample_interval(
            self.sample,
            self.dual(delta),
            delta,
            evidence.cautious_level(self.level),
            extremes=evidence.extremes,
            unsupported=evidence.unsupported,
        )
        return found if evidence.gives_value else Interval(None, None, found.lower, found.upper)

    def supported(self, interval: Interval, delta: float) -> Interval:
        """No model or rescaling makes up for missing support, so the bounds must reach as far as the stable ones."""
        if not self.trial.evidence.unsupported:
            return interval
        lower, upper = self.stable_interval(delta).lower, self.stable_interval(0.0).upper
        bounds = Interval(None, None, lower, upper)
        return spanning(interval, bounds) if self.trial.evidence.gives_value else bounds

    def covariance(self, baseline: "Curve", delta: float) -> float:
        if self.trial.shared is None:
            return float(self.influence(delta) @ baseline.influence(delta))
        scale = self.sample.totals.weight * baseline.sample.totals.weight
        return joint_covariance(self.trial.shared, self.dual(delta), baseline.dual(delta)) / (scale or 1.0)

    @abstractmethod
    def interval(self, delta: float) -> Interval: ...

    @abstractmethod
    def influence(self, delta: float) -> Floats:
        """Each row's part of the estimate's error."""


class StableCurve(Curve):
    """Self-normalised weights in the joint ball."""

    def interval(self, delta: float) -> Interval:
        return self.stable_interval(delta)

    def influence(self, delta: float) -> Floats:
        weights = self.rows.weights * self.rows.shares
        return weights / (weights.sum() or 1.0) * self.dual(delta).influence(self.rows.log.reward)


class PlainCurve(Curve):
    """Weights that are not normalised, which comes to a radius larger by the logarithm of their mean."""

    def _radius(self, delta: float) -> float:
        mean = self.trial.evidence.mean_weight
        return delta + math.log(mean) + _ROUNDING if mean else -math.inf

    def dual(self, delta: float) -> Dual:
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
        stable = StableCurve(self.trial, self.level).interval(delta)
        own = Interval.wald(self.value(delta), float(np.linalg.norm(self.influence(delta))), self.level)
        return spanning(own, stable) if self.trial.evidence.gives_value else stable


class FullCurve(Curve):
    """The rewards that the policy's own actions would have had, which only a simulation knows."""

    @cached_property
    def _table(self) -> tuple[Floats, Floats]:
        log = self.rows.log
        if log.full_rewards is None:
            raise InputError(
                "The full-information estimator needs every action's reward on every row (full_rewards), which only "
                "a simulated log has. Use the stable estimator."
            )
        return log.full_rewards, np.column_stack([self.rows.choices.share(a) for a in range(len(log.actions))])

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


class CovariateCurve(Curve):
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
        found = self._fit(delta).interval(self.trial.evidence.cautious_level(self.level))
        return self.supported(within(found, self.trial.limits), delta)


JOINT_CURVES: dict[str, type[Curve]] = {"stable": StableCurve, "plain": PlainCurve, "full": FullCurve}
