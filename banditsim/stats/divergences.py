"""The lowest mean reward within a KL ball, through its dual: the largest -alpha log W(alpha) - alpha delta.

W(alpha) is the weighted mean of exp(-reward / alpha). The search runs over the tilt 1 / alpha, and rewards are measured
from the lowest one, so nothing overflows. numpy's exp is faster than numba's, and there is nothing to compile.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from banditsim.stats.sample import BLOCK_ROWS, Sample
from banditsim.stats.sums import Floats, satterthwaite

_LAST_STEP = 0.03  # Halley's method cubes the error of the tilt, and the value is flat at the optimum
_NEGLIGIBLE_RADIUS = 1e-20  # moves the value by 1e-10 standard deviations, less than rounding would
_NORMAL_RADIUS = 1e-13  # below it, the divergence is lost in rounding and the normal approximation is exact enough
_MOST_PASSES = 200
_LARGEST_EXPONENT = 200.0


@dataclass(frozen=True)
class TiltMoments:
    """The weighted mean of `transform(reward)`, and how that mean varies from log to log."""

    mean: float
    variance: float  # each row's own squared error, added up
    pooled_variance: float  # as if the heavy rows were as noisy as the rest, which few of them cannot show
    third_cumulant: float
    df: float  # Satterthwaite's degrees of freedom for the variance
    effective_rows: float  # of the weights times the transformed rewards


@dataclass(frozen=True)
class WorstCase:
    """A robust value. `alpha` is infinite at radius 0, and 0 once the value is the lowest reward."""

    value: float
    alpha: float
    se: float
    lowest: float
    moments: TiltMoments

    @property
    def tilt(self) -> float:
        return 1 / self.alpha if self.alpha else math.inf

    @property
    def effective_rows(self) -> float:
        """How many rows the worst case rests on."""
        return self.moments.effective_rows

    def ratios(self, rewards: Floats) -> Floats:
        """The factor by which the worst case multiplies the weight of rows with these rewards."""
        if self.tilt == 0:
            return np.ones_like(rewards)
        return transform(np.maximum(rewards, self.lowest), self.lowest, self.tilt) / self.moments.mean

    def influence(self, rewards: Floats) -> Floats:
        """How far a row with each of these rewards pulls the value, for each unit of its share of the weight."""
        return rewards - self.value if self.tilt == 0 else self.alpha * (1 - self.ratios(rewards))


def transform(rewards: Floats, lowest: float, tilt: float) -> Floats:
    """exp(-tilt (reward - lowest)); at tilt 0, where that says nothing, the distance from the lowest reward."""
    if tilt == math.inf:
        return (rewards == lowest).astype(np.float64)
    gap = rewards - lowest
    if tilt == 0:
        return gap
    gap *= -tilt
    return np.exp(gap, out=gap)


def tilt_moments(sample: Sample, tilt: float) -> TiltMoments:
    """One pass. In the names, w is a row's share of all weight and d its distance from a centre near the mean."""
    totals = sample.totals
    centre = float(transform(np.array([totals.mean]), totals.lowest, tilt)[0])
    sums = []
    for rewards, w in sample:
        d = transform(rewards, totals.lowest, tilt)
        d -= centre
        term = w * d
        low_order = w.dot(d), term.dot(d), w.dot(term), term.dot(term)
        square = np.square(term, out=d)
        high_order = square.dot(term), square.dot(w), square.dot(square)
        ww = np.square(w, out=d)
        sums.append((*low_order, *high_order, ww.dot(term), ww.dot(w)))
    scaled = np.sum(sums, axis=0) / totals.weight ** np.array([1, 1, 2, 2, 3, 3, 4, 3, 3])
    shift, wd2, w2d, w2d2, w3d3, w3d2, w4d4, w3d, w3 = scaled.tolist()
    mean, w2, spread = centre + shift, 1 / totals.effective_rows, max(wd2 - shift**2, 0.0)
    found = TiltMoments(
        mean=mean,
        variance=max(w2d2 - 2 * shift * w2d + shift**2 * w2, 0.0),
        pooled_variance=spread * w2,
        third_cumulant=w3d3 - 3 * shift * w3d2 + 3 * shift**2 * w3d - shift**3 * w3,
        df=min(2 * w2d2**2 / w4d4 if w4d4 else math.inf, totals.effective_rows - 1),
        effective_rows=mean**2 / (w2d2 + 2 * centre * w2d + centre**2 * w2) if tilt else totals.effective_rows,
    )
    if sample.unit_weights is None:
        return found
    terms = unit_errors(sample, lambda rewards: transform(rewards, totals.lowest, tilt) - mean)
    squares = np.square(terms)
    df = min(satterthwaite(squares), sample.effective_units - 1)
    return replace(found, variance=float(squares.sum()), third_cumulant=float(squares @ terms), df=df)


def unit_errors(sample: Sample, influence: Callable[[Floats], Floats]) -> Floats:
    """Each unit's part of a weighted mean's error. Their squares add up to its cluster-robust variance."""
    units = sample.draws
    return sample.unit_totals(influence) * (math.sqrt(units / max(units - 1, 1)) / (sample.totals.weight or 1.0))


def _divergence(sample: Sample, tilt: float) -> tuple[float, float, float]:
    """The KL divergence of the tilted sample, and its first two derivatives in the logarithm of the tilt."""
    lowest, sums = sample.totals.lowest, []
    for rewards, weights in sample:
        exponent = rewards - lowest
        exponent *= -tilt
        factor, weighted = np.exp(exponent), weights * exponent
        mass, first = factor.dot(weights), factor.dot(weighted)
        factor *= weighted
        second = factor.dot(exponent)
        sums.append((mass, first, second, factor.dot(np.square(exponent, out=exponent))))
    mass, *powers = np.sum(sums, axis=0).tolist()
    mean, square, cube = (power / mass for power in powers)
    variance = square - mean**2
    skew = cube - 3 * mean * square + 2 * mean**3
    return mean - math.log(mass / sample.totals.weight), variance, 2 * variance + skew


def _halley_step(divergence: float, first: float, second: float, delta: float) -> float:
    """A step in log tilt towards log divergence = log delta, which is nearly a straight line."""
    if divergence <= 0 or first <= 0:
        return math.copysign(math.inf, delta - divergence)
    slope = first / divergence
    newton = math.log(delta / divergence) / slope
    return newton / min(max(1 + newton * (second / first - slope) / 2, 0.5), 2.0)


def _is_saturated(sample: Sample, delta: float) -> bool:
    totals = sample.totals
    if totals.lowest == totals.highest:
        return True
    # Cantelli's inequality caps the lowest reward's share, which usually saves the pass that measures it.
    needed = math.exp(-delta)
    possible = totals.variance * (1 + 1e-6) >= needed * (totals.variance + (totals.mean - totals.lowest) ** 2)
    return possible and sample.lowest_share >= needed * (1 - 1e-14)


def normal_tilt(sample: Sample, delta: float) -> float:
    """The tilt that would be right if the rewards were normal."""
    totals = sample.totals
    return math.sqrt(2 * delta) / (math.sqrt(totals.variance) or totals.highest - totals.lowest)


def _first_guess(sample: Sample, delta: float) -> float:
    if sample.totals.count > 20 * BLOCK_ROWS:
        tilt = _find_tilt(Sample.of(*next(iter(sample))), delta)
        if tilt < math.inf:
            return tilt
    return normal_tilt(sample, delta)


def _find_tilt(sample: Sample, delta: float) -> float:
    if delta <= _NEGLIGIBLE_RADIUS:
        return 0.0
    if sample.totals.count > 2 and sample.is_two_valued:  # two rows then stand for all
        ends, rate = [sample.totals.lowest, sample.totals.highest], sample.lowest_share
        return _find_tilt(Sample.of(ends, [rate, 1 - rate]), delta)
    if _is_saturated(sample, delta):
        return math.inf
    if delta < _NORMAL_RADIUS:
        return normal_tilt(sample, delta)
    at, low, high = math.log(_first_guess(sample, delta)), -math.inf, math.inf
    for _ in range(_MOST_PASSES):
        divergence, first, second = _divergence(sample, math.exp(at))
        low, high = (at, high) if divergence < delta else (low, at)
        step = _halley_step(divergence, first, second, delta)
        if abs(step) < _LAST_STEP:
            return math.exp(at + step)
        if high - low < 1e-9:
            break
        at += min(max(step, -3.0), 3.0)
        if not low < at < high:
            at = (low + high) / 2
    return math.exp(at)


class Divergence(ABC):
    """A distance between populations. The ball of radius `delta` holds every population within that distance."""

    @abstractmethod
    def worst_case(self, sample: Sample, delta: float) -> WorstCase:
        """The robust value of a sample. Everything is NaN if it is empty."""

    @abstractmethod
    def dual_value(self, sample: Sample, alpha: float, delta: float) -> float:
        """The dual objective at one multiplier: a lower bound on the robust value, and equal to it at the best."""

    @abstractmethod
    def ratios(self, rewards: Floats, value: float, alpha: float, delta: float) -> Floats:
        """The factor by which a worst case of this value and multiplier scales the weight of each reward."""

    @abstractmethod
    def influence(self, rewards: Floats, value: float, alpha: float, delta: float) -> Floats:
        """How far each reward pulls that value up. A learner adds these up as scores."""

    def solve(self, rewards: ArrayLike, weights: ArrayLike | None, delta: float) -> WorstCase:
        """The robust value of rewards with non-negative weights, of which only the proportions matter."""
        return self.worst_case(Sample.of(rewards, weights), delta)

    def lowest_rate(self, rate: float, delta: float) -> float:
        """The robust value of a reward that is 1 at this rate, and otherwise 0."""
        return self.solve([0.0, 1.0], [1 - rate, rate], delta).value


class KullbackLeibler(Divergence):
    """The ball of Si, Zhang, Zhou and Blanchet (2020), whose worst case tilts the rewards exponentially.

    >>> round(KL.lowest_rate(0.5, 0.1), 2)
    0.28
    """

    def worst_case(self, sample: Sample, delta: float) -> WorstCase:
        totals = sample.totals
        if not totals.count:
            return WorstCase(math.nan, math.nan, math.nan, math.nan, TiltMoments(*[0.0] * 6))
        tilt = _find_tilt(sample, delta)
        found = tilt_moments(sample, tilt)
        if tilt == 0:
            return WorstCase(totals.mean, math.inf, math.sqrt(found.variance), totals.lowest, found)
        value = totals.lowest + max(-math.log(found.mean) - delta, 0.0) / tilt
        return WorstCase(value, 1 / tilt, math.sqrt(found.variance) / (tilt * found.mean), totals.lowest, found)

    def dual_value(self, sample: Sample, alpha: float, delta: float) -> float:
        return sample.totals.lowest - alpha * (math.log(tilt_moments(sample, 1 / alpha).mean) + delta)

    def ratios(self, rewards: Floats, value: float, alpha: float, delta: float) -> Floats:
        return np.exp(np.minimum((value - rewards) / alpha + delta, _LARGEST_EXPONENT))

    def influence(self, rewards: Floats, value: float, alpha: float, delta: float) -> Floats:
        return rewards - value if alpha == math.inf else alpha * (1 - self.ratios(rewards, value, alpha, delta))


KL = KullbackLeibler()
