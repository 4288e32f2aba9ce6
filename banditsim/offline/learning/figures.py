"""The values of held-out actions, by the estimators of `evaluate`. They are rewards here, never costs."""

import copy
import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from banditsim.data.log import Log
from banditsim.interval import Interval, z_score
from banditsim.offline.estimators.differences import Difference, difference
from banditsim.offline.estimators.population import population_fit
from banditsim.offline.estimators.robust import (
    DoublyRobust,
    FullInformation,
    RobustEstimator,
    SelfNormalised,
    Unnormalised,
)
from banditsim.offline.learning.procedure import TreeLearner
from banditsim.offline.learning.validation import HeldOut
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.target_policy import Choices, Deterministic, Logged, TargetPolicy, rows_on_offer
from banditsim.offline.weights import PolicyWeights
from banditsim.policies.nodes import Indices
from banditsim.stats.crossfit import Rows
from banditsim.stats.divergences import KL
from banditsim.stats.sums import Floats

Actor = HeldOut | Choices  # a rule that was learnt here, or a policy that was given; both on the judged rows


def stretched(
    interval: Interval, variance: float, luck: float = 1.0, limits: tuple[float, float] | None = None
) -> Interval:
    """With more variance, and a lower arm that is `luck` times longer still, up to the ends of the rewards' range."""
    if interval.value is None or not interval.se or (not variance and luck == 1):
        return interval
    value, se, lower, upper = np.array([interval.value, interval.se, interval.lower, interval.upper], dtype=float)
    factor, (least, most) = math.sqrt(1 + variance / se**2), limits or (-math.inf, math.inf)
    low = np.maximum(value + luck * factor * (lower - value), least)
    high = np.minimum(value + factor * (upper - value), most)
    return Interval(value, factor * se, np.minimum(lower, low), np.maximum(upper, high))


def _choices(actor: Actor) -> Choices:
    return Deterministic(actor.folds) if isinstance(actor, HeldOut) else actor


class Figures:
    """Values on some of the learner's rows: all of them, or those that cross-validation judged."""

    def __init__(self, learner: TreeLearner, rows: Indices | None = None) -> None:
        self.learner, self.config = learner, learner.config
        self._rows = None if rows is None or len(rows) == len(learner.log) else rows
        self._known: dict[tuple[HeldOut, bool], tuple[float, float]] = {}

    def _part(self, models: RewardModels) -> RewardModels:
        return models if self._rows is None else models.take(self._rows.astype(np.intp))

    @cached_property
    def models(self) -> RewardModels:
        learner = self.learner
        if learner.population is None:
            return self._part(learner.models)
        return self._part(RewardModels(learner.weighted_log, seed=self.config.seed, table=learner.models.table()))

    def _kind(self, actor: Actor, delta: float) -> type[RobustEstimator]:
        """At radius 0 the covariate ball's estimator is the doubly robust one."""
        if self.config.shift == "covariate" and delta:
            return DoublyRobust
        if isinstance(actor, Logged):
            return SelfNormalised
        if self.learner.modelled and not delta:
            return DoublyRobust
        return FullInformation if self.config.estimator == "full" else SelfNormalised

    def offered(self, *actors: Actor) -> Rows | None:
        """The rows on which these can all act, if that is only some."""
        return rows_on_offer([_choices(actor) for actor in actors], self.models.log.available)

    def estimators(
        self, *actors: Actor, delta: float = 0.0, name: str = "the rule", rows: Rows | None = None
    ) -> list[RobustEstimator]:
        targets = [TargetPolicy(name, each if rows is None else each.take(rows)) for each in map(_choices, actors)]
        weights = PolicyWeights.together(targets, self.models if rows is None else self.models.take(rows))
        return [self._kind(actor, delta)(each, self.config.level) for actor, each in zip(actors, weights, strict=True)]

    def in_sample(self) -> float:
        """The learner's own estimate for its tree."""
        (found,) = self.estimators(Deterministic(self.learner.chosen), delta=self.config.delta)
        if self.config.estimator == "plain":
            found = Unnormalised(found.weighting, found.level)
        return found.value(self.config.delta)

    def _allowances(self, actor: Actor, delta: float) -> tuple[float, float]:
        """The variance from the folds' instability, and for the returned rule a factor for having won a close contest.

        Its lower bound holds for all contenders at once (Zrnic and Fithian, locally simultaneous inference, 2024).
        """
        if not isinstance(actor, HeldOut) or actor.folds is actor.final:
            return 0.0, 1.0
        learner, robust, level = self.learner, bool(delta), self.config.level
        if (actor, robust) not in self._known:
            estimate, contenders = learner.selector.estimate(actor, robust), 1
            if actor is learner.held[learner.rule]:
                contenders = learner.selector.contenders(estimate, learner.runners_up(), robust)
            self._known[actor, robust] = estimate.extra_variance, z_score(1 - (1 - level) / contenders) / z_score(level)
        return self._known[actor, robust]

    def value(self, actor: Actor, delta: float = 0.0) -> Interval:
        learner = self.learner
        if delta and learner.two_valued and self.config.estimator != "full":
            return self._two_valued(actor, delta)
        allowances = self._allowances(actor, delta)  # first, so that its rows and the estimator's are not held at once
        if learner.population is None or delta:
            (found,) = self.estimators(actor, delta=delta)
            interval, weights = found.interval(delta), found.weighting
        else:  # a model of the rewards makes up for errors in the density ratios
            there, models = learner.population, self._part(learner.models)
            density = replace(
                there.density, ratios=there.density.ratios[slice(None) if self._rows is None else self._rows]
            )
            weights = PolicyWeights.in_memory(TargetPolicy("the rule", _choices(actor)), models)
            interval = population_fit(
                weights, replace(there, density=density, models=models), self.config.level
            ).interval
        return stretched(interval, *allowances, weights.limits)

    def _two_valued(self, actor: Actor, delta: float) -> Interval:
        """The worst case then follows from the mean, and its bounds from the mean's."""
        mean, rewards = self.value(actor), self.learner.log.reward
        low, gap = float(rewards.min()), float(np.ptp(rewards))

        def worst(at: float | None) -> float:
            return math.nan if at is None else low + gap * KL.lowest_rate(min(max((at - low) / gap, 0.0), 1.0), delta)

        ends = (
            (math.nan,) * 2 if mean.value is None or mean.se is None else (mean.value + mean.se, mean.value - mean.se)
        )
        se = math.nan if math.isnan(ends[0]) else (worst(ends[0]) - worst(ends[1])) / 2
        return Interval(worst(mean.value), se, worst(mean.lower), worst(mean.upper))

    def _allowances_on(self, actor: Actor, rows: Rows | None) -> tuple[float, float]:
        """For the mean of some rows, which may hold all of the folds' instability."""
        variance, luck = self._allowances(actor, 0.0)
        return variance * (1 if rows is None else (len(self.models.log) / len(rows)) ** 2), luck

    def means_on(self, rows: Rows, *actors: Actor) -> list[Interval]:
        return [
            stretched(found.interval(0.0), *self._allowances_on(actor, rows), found.weighting.limits)
            for actor, found in zip(actors, self.estimators(*actors, rows=rows), strict=True)
        ]

    def lead(self, actor: Actor, other: Actor, rows: Rows | None = None) -> Interval:
        """The difference of the plain means, on these rows or on all."""
        ours, theirs = self.estimators(actor, other, rows=rows)
        if type(ours) is type(theirs):
            found = Difference(ours, theirs).interval(0.0)
        else:
            found = difference(ours.interval(0.0), theirs.interval(0.0), ours.covariance(theirs, 0.0))
        if isinstance(actor, HeldOut) and isinstance(other, HeldOut) and other.folds is not other.final:
            estimate = self.learner.selector.estimate
            return stretched(found, (estimate(actor, False) - estimate(other, False)).extra_variance)
        return stretched(found, *self._allowances_on(actor, rows))

    def robust_lead(self, actor: HeldOut, other: HeldOut) -> Interval:
        """One worst case minus another. Each has its own population, so this says which rule is the more robust one,
        and not whether a lead survives a shift.
        """
        selector, delta = self.learner.selector, self.config.delta
        if not delta:
            return self.lead(actor, other)
        if selector.robust is selector.plain:
            ours, theirs = self.estimators(actor, other)
            correlation = ours.covariance(theirs, 0.0) / (
                math.sqrt(ours.covariance(ours, 0.0) * theirs.covariance(theirs, 0.0)) or 1.0
            )
            first, second = self.value(actor, delta), self.value(other, delta)
            plain = self.value(Deterministic(actor.folds), delta)
            return difference(first, second, correlation * (plain.se or 0.0) * (second.se or 0.0))
        lead = selector.estimate(actor, True) - selector.estimate(other, True)
        return Interval.wald(lead.value, lead.se, self.config.level)

    def side_outcome(
        self, values: Floats, known: Rows, actor: HeldOut, other: Choices
    ) -> tuple[Interval, Interval, Interval]:
        """Another outcome's mean under a rule and under a baseline, and their difference, on the `known` rows."""
        if not len(known):
            return Interval(), Interval(), Interval()
        log: Log = copy.copy(self.models.log)
        log.reward, log.is_cost, log.full_rewards = values, False, None
        policies = Deterministic(actor.folds), Deterministic(actor.final), other
        targets = [TargetPolicy("the rule", each.take(known)) for each in policies]
        weights = PolicyWeights.together(targets, RewardModels(log.take(known), seed=self.config.seed))
        ours, final, theirs = (SelfNormalised(each, self.config.level) for each in weights)
        extra = max(ours.covariance(ours, 0.0) + final.covariance(final, 0.0) - 2 * ours.covariance(final, 0.0), 0.0)
        value = stretched(ours.interval(0.0), extra, limits=weights[0].limits)
        return value, theirs.interval(0.0), stretched(Difference(ours, theirs).interval(0.0), extra)
