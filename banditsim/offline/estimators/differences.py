"""A policy's lead over a baseline, and the least that is left of it in any one shifted population."""

import math
from functools import cached_property

import numpy as np

from banditsim.interval import Interval, z_score
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.covariate import (
    Covariate,
    allowing_for_the_model,
    neighbour_products,
    worst_case_scores,
)
from banditsim.offline.estimators.intervals import (
    Figures,
    allowing_for_learning,
    difference_interval,
    errors_interval,
    exact,
    modelled_interval,
    sample_interval,
    scaled,
)
from banditsim.offline.estimators.weighting import FullInformation, SelfNormalised
from banditsim.offline.weights import Pairing
from banditsim.stats.divergences import KL, WorstCase
from banditsim.stats.running import padded
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats, Sums

_ALL = 1 - 1e-9
_SHARE_TOLERANCE = 1e-3  # of the range that is searched; the bound is flat at its least


def _correlation(first: Floats, second: Floats) -> float:
    """Of two sets of errors by unit. Units that one of them lacks count as 0."""
    first = padded(first, second.shape)
    second = padded(second, first.shape)
    return float(first @ second) / (float(np.linalg.norm(first) * np.linalg.norm(second)) or 1.0)


def _variance_of_difference(first_se: float, second_se: float, correlation: float) -> float:
    return float(np.maximum(first_se**2 + second_se**2 - 2 * min(correlation, 1.0) * first_se * second_se, 0.0))


class Difference:
    """The worst case of the policy's mean reward minus the baseline's, over the populations within a radius.

    In the covariate ball the difference of predicted rewards goes through the dual. In the joint ball it depends on how
    one person's two outcomes go together, which no log shows, so the figure is a bound that holds however they do.
    Where the policies agree the difference is 0. A shift that takes the other rows from a share s to q, and moves them
    by a radius r among themselves, has size KL(q, s) + q r, and leaves at least q times the policy's worst case at r
    minus the baseline's best case at r. The bound is the least of that over q.
    """

    def __init__(self, policy: Estimator, baseline: Estimator) -> None:
        self.policy = policy
        self.baseline = baseline
        self._ours = SelfNormalised(policy.policy)
        self._theirs = SelfNormalised(baseline.policy)
        self._is_supported = not (policy.policy.unsupported or baseline.policy.unsupported)
        self._unshifted: dict[float, Interval] = {}

    @cached_property
    def _pairing(self) -> Pairing:
        return self.policy.policy.paired_with(self.baseline.policy)

    @property
    def is_same_policy(self) -> bool:
        """Whether the two act alike on every row."""
        return not (self._pairing.share or self._pairing.ours.count or self._extra_variance)

    @cached_property
    def sides(self) -> tuple[Sample, Sample]:
        """The baseline's rewards are negated, so that the worst case of each side is the worst for the lead."""
        return self._pairing.ours, -self._pairing.theirs

    # --- With no shift.

    def _side_intervals(self, worst_cases: list[WorstCase], radius: float, level: float) -> tuple[Interval, Interval]:
        """The policy's worst case and the baseline's best, on the rows where they differ."""
        extremes = self.policy.policy.extremes
        found = []
        for side, worst, own, policy in zip(
            self.sides, worst_cases, (extremes, -extremes), (self._ours.policy, self._theirs.policy), strict=True
        ):
            lacking = min(policy.unsupported / self._pairing.share, 1.0) if policy.unsupported else 0.0
            found.append(sample_interval(side, worst, radius, level, own, lacking))
        ours, negated = found
        return ours, -negated

    @cached_property
    def covariance(self) -> float:
        """Of the two estimates with no shift."""
        if self.policy.uses_every_row:
            return float(self.policy.errors(0.0) @ self.baseline.errors(0.0))
        return self._weighted_correlation * self._ours.worst_case(0.0).se * self._theirs.worst_case(0.0).se

    @cached_property
    def _weighted_correlation(self) -> float:
        ours = self._ours.worst_case(0.0)
        theirs = self._theirs.worst_case(0.0)
        if not self._ours.sample.count or not self._theirs.sample.count:
            return 0.0
        if self._ours.sample.has_units:
            our_errors = self._ours.sample.unit_errors(ours.influence)
            return _correlation(our_errors, self._theirs.sample.unit_errors(theirs.influence))
        total = 0.0
        for block in self._pairing.common:
            total += float((block.weights * ours.influence(block.rewards)) @ theirs.influence(block.rewards))
        scale = self._ours.sample.weight * self._theirs.sample.weight * ours.se * theirs.se
        return total / scale if scale > 0 else 0.0

    def _weighted(self, level: float) -> Interval:
        """The difference of the two self-normalised means."""
        ours = self._ours.worst_case(0.0)
        theirs = self._theirs.worst_case(0.0)
        variance = _variance_of_difference(ours.se, theirs.se, self._weighted_correlation)
        our_side, their_side = self._side_intervals([KL.worst_case(side, 0.0) for side in self.sides], 0.0, level)
        return difference_interval(
            ours.value - theirs.value,
            variance,
            scaled(our_side, self._pairing.ours.weight / self._ours.sample.weight),
            scaled(their_side, self._pairing.theirs.weight / self._theirs.sample.weight),
            level,
        )

    def _without_support(self, level: float) -> Interval:
        """What the log cannot speak for may go against the policy and for the baseline at once."""
        estimators = (self.policy, self.baseline) if self.policy.uses_every_row else (self._ours, self._theirs)
        ours, theirs = (Figures.of(each.fixed_interval(0.0, level)) for each in estimators)
        se = np.sqrt(np.maximum(ours.se**2 + theirs.se**2 - 2 * self.covariance, 0.0))
        return Interval(ours.value - theirs.value, se, ours.lower - theirs.upper, ours.upper - theirs.lower)

    def _fixed_unshifted(self, level: float) -> Interval:
        if not self._is_supported and not isinstance(self.policy, FullInformation):
            return self._without_support(level)
        if not self.policy.uses_every_row:
            return self._weighted(level)
        value = self.policy.value(0.0) - self.baseline.value(0.0)
        errors = self.policy.errors(0.0) - self.baseline.errors(0.0)
        if isinstance(self.policy, FullInformation):
            return errors_interval(value, errors, level)
        return modelled_interval(value, errors, level, self._weighted(level))

    @cached_property
    def _extra_variance(self) -> float:
        return float(np.sum(np.square(self.policy.instability(0.0) - self.baseline.instability(0.0))))

    def _allowing_for_learning(self, interval: Interval, level: float) -> Interval:
        return allowing_for_learning(interval, self._extra_variance, self.policy.contenders, level)

    def unshifted(self, level: float) -> Interval:
        if self.is_same_policy:
            return exact(0.0)
        if level not in self._unshifted:
            self._unshifted[level] = self._allowing_for_learning(self._fixed_unshifted(level), level)
        return self._unshifted[level]

    # --- In the joint ball.

    def _gap(self, radius: float, level: float) -> Interval:
        """The policy's worst case minus the baseline's best, on the rows where they differ."""
        worst_cases = [KL.worst_case(side, radius) for side in self.sides]
        ours, negated = worst_cases
        correlation = 0.0  # the two sides have no row in common, but they may have units
        if self._ours.sample.has_units:
            errors = (side.unit_errors(worst.influence) for side, worst in zip(self.sides, worst_cases, strict=True))
            correlation = -_correlation(*errors)
        variance = _variance_of_difference(ours.se, negated.se, correlation)
        our_side, their_side = self._side_intervals(worst_cases, radius, level)
        return difference_interval(ours.value + negated.value, variance, our_side, their_side, level)

    @cached_property
    def _thinned_sides(self) -> list[Sample]:
        return [side.thinned() for side in self.sides]

    def _joint(self, delta: float, level: float) -> Interval:
        from scipy.optimize import minimize_scalar

        share = self._pairing.share
        if not share or not all(side.count for side in self.sides):
            return Interval()
        if share >= _ALL:
            return self._gap(delta, level)

        def inner_radius(grown: float) -> float:
            spent = grown * math.log(grown / share) + (1 - grown) * math.log((1 - grown) / (1 - share))
            return max(delta - spent, 0.0) / grown

        def lead(grown: float) -> float:
            return grown * sum(KL.worst_case(side, inner_radius(grown)).value for side in self._thinned_sides)

        least = KL.lowest_rate(share, delta)
        most = 1 - KL.lowest_rate(1 - share, delta)
        grown = share
        if least < most:
            grown = minimize_scalar(lead, bounds=(least, most), options={"xatol": _SHARE_TOLERANCE * (most - least)}).x
        gap = Figures.of(self._gap(inner_radius(grown), level))
        if gap.value > 0 and least == 0:  # the shift can do away with the rows where they differ
            return Interval(0.0, None, np.minimum(grown * gap.lower, 0.0), 0.0)
        share_error = gap.value * math.sqrt(grown * (1 - grown) / self.policy.policy.weight_sums.effective_rows)
        reach = z_score(level) * share_error
        value = grown * gap.value
        lower = value - math.hypot(grown * gap.below, reach)
        upper = value + math.hypot(grown * gap.above, reach)
        return Interval(value, math.hypot(grown * gap.se, share_error), lower, upper)

    # --- In the covariate ball.

    @cached_property
    def _products(self) -> Sums:
        """The missed parts of the two means are taken to be independent, on the rows where the policies differ."""
        ours = self.policy.loaded
        theirs = self.baseline.loaded
        predicted = np.where(ours.weights > theirs.weights, ours.predictions.logged, theirs.predictions.logged)
        excess = (ours.weights - theirs.weights) * ours.rows.weights
        residuals = (ours.log.reward - predicted) * math.sqrt(2 * self._pairing.share)
        our_side, their_side = (neighbour_products(ours.rows, np.maximum(x, 0.0), residuals) for x in (excess, -excess))
        return our_side + their_side

    def _covariate(self, delta: float, level: float) -> Interval:
        assert isinstance(self.policy, Covariate) and isinstance(self.baseline, Covariate)
        expected = self.policy.loaded.predictions.expected - self.baseline.loaded.predictions.expected
        corrections = self.policy.corrections() - self.baseline.corrections()
        scores, _ = worst_case_scores(self.policy.rows, expected, corrections, delta)
        fit = self.policy.fit_of(scores)
        if not self._is_supported:  # no model makes up for missing support
            own = errors_interval(fit.value, fit.errors, level)
            lower = np.minimum(Figures.of(own).lower, Figures.of(self._joint(delta, level)).lower)
            return Interval(own.value, own.se, lower, self.unshifted(level).upper)
        found = modelled_interval(fit.value, fit.errors, level, self._weighted(level))
        unshifted = self.policy.value(0.0) - self.baseline.value(0.0)
        return allowing_for_the_model(found, unshifted, self._products, delta, level)

    def interval(self, delta: float, level: float) -> Interval:
        if not delta or self.is_same_policy:
            return self.unshifted(level)
        plain = Figures.of(self.unshifted(level))
        if math.isnan(plain.value):
            return Interval(upper=plain.upper)
        found = self._covariate(delta, level) if isinstance(self.policy, Covariate) else self._joint(delta, level)
        shifted = Figures.of(self._allowing_for_learning(found, level))
        # No shift is one of the shifts, though the two estimates may not show it.
        value = np.minimum(shifted.value, plain.value)
        return Interval(value, shifted.se, np.minimum(shifted.lower, plain.lower), np.fmin(shifted.upper, plain.upper))
