"""A policy's lead over a baseline, and the least that is left of it in any one shifted population."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from banditsim.interval import Interval, z_score
from banditsim.offline.estimators.covariate import covariate_fit
from banditsim.offline.estimators.intervals import sample_interval
from banditsim.offline.estimators.robust import (
    DoublyRobust,
    RobustEstimator,
    SelfNormalised,
    Unnormalised,
    inner_product,
)
from banditsim.offline.radii import break_even
from banditsim.offline.target_policy import disagreement
from banditsim.offline.weights import Pairing, WeightedRows
from banditsim.stats.divergences import KL, unit_errors
from banditsim.stats.sample import Sample

_ALL = 1 - 1e-9
_SEARCH_STEPS = 14


def _combined(first: float, second: float, correlation: float) -> float:
    return math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0.0))


def _numbers(interval: Interval) -> list[float]:
    return list(np.array([interval.value, interval.se, interval.lower, interval.upper], dtype=np.float64).tolist())


def difference(first: Interval, second: Interval, covariance: float) -> Interval:
    """`first` minus `second`. Built from the two intervals' own arms (Newcombe's method), so it keeps their skew."""
    (value, se, lower, upper), (other, other_se, other_lower, other_upper) = _numbers(first), _numbers(second)
    if first.value is None or second.value is None:
        return Interval(None, None, lower - other_upper, upper - other_lower)
    correlation = min(max(covariance / (se * other_se), -1.0), 1.0) if se * other_se > 0 else 0.0
    if first == second and correlation > _ALL:  # the two act alike on every row
        return Interval(0.0, 0.0, 0.0, 0.0)
    gap = value - other
    return Interval(
        gap,
        _combined(se, other_se, correlation),
        gap - _combined(value - lower, other_upper - other, correlation),
        gap + _combined(upper - value, other - other_lower, correlation),
    )


def _apart(rows: WeightedRows, other: WeightedRows) -> Sample:
    """The rows that a policy weights more than another, by that excess."""
    excess = np.maximum(rows.raw_weights - other.raw_weights, 0.0)
    if rows.is_balanced:
        excess *= np.divide(rows.weights, rows.raw_weights, out=np.zeros(len(excess)), where=excess > 0)
    return Sample.of(rows.log.reward, excess * rows.shares, rows.log.unit_index)


def _least(function: Callable[[float], float], low: float, high: float) -> float:
    """Where a convex function is least, by golden section."""
    step = (math.sqrt(5) - 1) / 2
    kept, value = (at := low + step * (high - low)), function(at)
    for _ in range(_SEARCH_STEPS):
        tried = low + high - kept
        if (found := function(tried)) < value:
            kept, value, tried = tried, found, kept
        low, high = (tried, high) if tried < kept else (low, tried)
    return kept


class Difference:
    """The worst case of the policy's mean reward minus the baseline's, over the populations within a radius.

    In the covariate ball the difference of predicted rewards goes through the dual. In the joint ball it depends on how
    one person's two outcomes go together, which no log shows, so the figure is a bound that holds however they do.
    Where the policies agree the difference is 0. A shift that takes the other rows from a share s to q, and moves them
    by a radius r among themselves, has size KL(q, s) + q r, and leaves at least q times the policy's worst case at r
    minus the baseline's best case at r. The bound is the least of that over q.
    """

    def __init__(self, policy: RobustEstimator, baseline: RobustEstimator) -> None:
        self.policy, self.baseline = policy, baseline
        self._overlaps = policy.weighting.overlap, baseline.weighting.overlap
        self._is_supported = not any(overlap.unsupported for overlap in self._overlaps)
        self._level = max(overlap.cautious_level(policy.level) for overlap in self._overlaps)

    @property
    def is_known(self) -> bool:
        return self.unshifted.value is not None

    @cached_property
    def unshifted(self) -> Interval:
        ours, theirs = self.policy, self.baseline
        if isinstance(ours, Unnormalised):  # which is unbounded at radius 0 in half of all logs
            ours, theirs = (SelfNormalised(each.weighting, each.level) for each in (ours, theirs))
        if isinstance(ours, DoublyRobust) and self._is_supported and (found := self._modelled(0.0)).width:
            return found
        return difference(ours.interval(0.0), theirs.interval(0.0), ours.covariance(theirs, 0.0))

    @cached_property
    def _pairing(self) -> Pairing:
        if (pairing := self.policy.weighting.pairing) is not None:
            return pairing
        ours, theirs = self.policy.rows, self.baseline.rows
        share = float(ours.shares @ disagreement(ours.choices, theirs.choices, ours.log))
        return Pairing(share, _apart(ours, theirs), _apart(theirs, ours))

    @cached_property
    def _sides(self) -> tuple[Sample, Sample]:
        """The baseline's rewards are negated, so that the worst case of each side is the worst for the lead."""
        return self._pairing.ours, -self._pairing.theirs

    @cached_property
    def _thinned_sides(self) -> list[Sample]:
        return [side.thinned() for side in self._sides]

    def _gap(self, radius: float) -> Interval:
        """The policy's worst case minus the baseline's best, on the rows where they differ."""
        rewards = self._overlaps[0].sums.rewards
        duals, found = [KL.worst_case(side, radius) for side in self._sides], []
        for side, dual, overlap, log in zip(self._sides, duals, self._overlaps, (rewards, -rewards), strict=True):
            lacking = min(overlap.unsupported / self._pairing.share, 1.0)
            found.append(sample_interval(side, dual, radius, self._level, log=log, unsupported=lacking))
        covariance = 0.0  # the two sides have no row in common, but they may have units
        if all(side.unit_weights is not None and side.totals.count for side in self._sides):
            covariance = -inner_product(
                *(unit_errors(side, dual.influence) for side, dual in zip(self._sides, duals, strict=True))
            )
        return difference(found[0], -found[1], covariance)

    def _bounded(self, delta: float) -> Interval:
        share = self._pairing.share
        if share >= _ALL:
            return self._gap(delta)
        if not all(side.totals.count for side in self._sides):
            return Interval()

        def inner_radius(grown: float) -> float:
            spent = sum(new * math.log(new / old) for new, old in ((grown, share), (1 - grown, 1 - share)))
            return max(delta - spent, 0.0) / grown

        def left(grown: float) -> float:
            return grown * sum(KL.worst_case(side, inner_radius(grown)).value for side in self._thinned_sides)

        ends = KL.lowest_rate(share, delta), 1 - KL.lowest_rate(1 - share, delta)
        grown = _least(left, *ends)
        value, se, lower, upper = _numbers(self._gap(inner_radius(grown)))
        if value > 0 and ends[0] == 0:  # the shift can do away with the rows where they differ
            return Interval(0.0, None, np.minimum(grown * lower, 0.0), 0.0)
        # The share is itself an estimate.
        error = value * math.sqrt(grown * (1 - grown) / self._draws)
        reach = z_score(self._level) * error
        below, above = math.hypot(grown * (value - lower), reach), math.hypot(grown * (upper - value), reach)
        return Interval(grown * value, math.hypot(grown * se, error), grown * value - below, grown * value + above)

    @property
    def _draws(self) -> float:
        sums = self._overlaps[0].sums
        return sums.mass**2 / (sums.squared_mass if sums.unit_mass is None else float(sums.unit_mass @ sums.unit_mass))

    def _modelled(self, delta: float) -> Interval:
        return covariate_fit(self.policy.rows, delta, self.baseline.rows).interval(self._level)

    def interval(self, delta: float) -> Interval:
        plain = self.unshifted
        if not delta or (plain.width == 0 and not self._pairing.share):
            return plain
        if plain.value is None:
            return Interval(upper=plain.upper)
        if not isinstance(self.policy, DoublyRobust):
            value, se, lower, upper = _numbers(self._bounded(delta) if self._pairing.share else Interval())
        else:
            value, se, lower, upper = _numbers(self._modelled(delta))
            if not self._is_supported:  # no model makes up for missing support
                lower = float(np.minimum(lower, _numbers(self._bounded(delta))[2]))
        # No shift is one of the shifts, though the two estimates may not show it.
        value, lower = np.minimum([value, lower], _numbers(plain)[::2])
        return Interval(value, se, lower, np.fmin(upper, _numbers(plain)[3]))

    def value(self, delta: float) -> float:
        return _numbers(self.interval(delta))[0]

    def break_even(self, start: float, *, confident: bool) -> float | None:
        """The radius at which the lead, or with `confident` its lower bound, is gone. None if no shift ends it."""
        part = 2 if confident else 0

        def lead(interval: Callable[[float], Interval], delta: float) -> float:
            return _numbers(interval(delta))[part]

        if not lead(self.interval, 0.0) > 0:
            return 0.0
        if isinstance(self.policy, DoublyRobust):
            return break_even(partial(lead, self.interval), start)
        # If the gap closes at the inner radius r, the least KL(q, s) + q r is -log(1 - s + s exp(-r)).
        share = self._pairing.share
        inner = break_even(partial(lead, self._gap), start) if share else 0.0
        if share >= _ALL:
            return inner
        return float(f"{abs(math.log1p(share * math.expm1(-math.inf if inner is None else -inner))):.4g}")
