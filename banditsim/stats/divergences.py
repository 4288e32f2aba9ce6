"""The lowest mean reward within a KL ball, through its dual: the largest -alpha log W(alpha) - alpha delta.

W(alpha) is the weighted mean of exp(-reward / alpha). The search runs over the tilt 1 / alpha, and rewards are measured
from the lowest one, so nothing overflows. numpy's exp is faster than numba's, and there is nothing to compile.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from banditsim.stats.sample import BLOCK_ROWS, Sample
from banditsim.stats.sums import Floats, Sums

_LAST_STEP = 0.03  # Halley's method cubes the error of the tilt, and the value is flat at the optimum
_LARGEST_STEP = 3.0
_NEGLIGIBLE_RADIUS = 1e-20  # moves the value by 1e-10 standard deviations, less than rounding would
# Below this, the divergence is lost in rounding and the normal approximation is exact enough.
_SMALLEST_DIVERGENCE = 1e-13
_MOST_PASSES = 200
LARGEST_EXPONENT = 100.0


@dataclass(frozen=True)
class Dual:
    """A robust value with its multiplier `alpha`: infinite at radius 0, and 0 once the value is the lowest reward.

    `divergence` is how far the worst case lies from the sample. That is the radius, or less where `alpha` is 0.
    """

    value: float
    alpha: float = math.inf
    divergence: float = 0.0

    @property
    def tilt(self) -> float:
        return 1 / self.alpha if self.alpha else math.inf

    def _log_ratios(self, rewards: Floats) -> Floats:
        if not self.alpha:
            return np.where(rewards <= self.value, self.divergence, -np.inf)
        return np.minimum((self.value - rewards) * self.tilt + self.divergence, LARGEST_EXPONENT)

    def ratios(self, rewards: Floats) -> Floats:
        """The factor by which the worst case multiplies the weight of rows with these rewards."""
        return np.exp(self._log_ratios(rewards))

    def influence(self, rewards: Floats) -> Floats:
        """How far a row with each of these rewards pulls the value up, for each unit of its share of the weight."""
        if self.alpha == math.inf:
            return rewards - self.value
        return self.alpha * (1 - self.ratios(rewards))


@dataclass(frozen=True, kw_only=True)
class WorstCase(Dual):
    """A solved sample. `sums` and `kish_variance` are those of `tilted_mean` at the best tilt."""

    sums: Sums
    kish_variance: float

    @property
    def se(self) -> float:
        """By the delta method."""
        se = float(self.sums.se)
        return se if self.alpha == math.inf else self.alpha * se / float(self.sums.mean)


def transform(rewards: Floats, lowest: float, tilt: float) -> Floats:
    """exp(-tilt (reward - lowest)); at tilt 0, where that says nothing, the distance from the lowest reward."""
    if tilt == math.inf:
        return (rewards == lowest).astype(np.float64)
    gap = rewards - lowest
    if tilt == 0:
        return gap
    gap *= -tilt
    return np.exp(gap, out=gap)


def tilted_mean(sample: Sample, tilt: float) -> tuple[Sums, float]:
    """`Sample.mean_of` the transformed rewards."""
    return sample.mean_of(partial(transform, lowest=sample.lowest, tilt=tilt))


def normal_tilt(sample: Sample, delta: float) -> float:
    """The tilt that would be right if the rewards were normal."""
    return math.sqrt(2 * delta) / sample.spread


def _divergence(sample: Sample, tilt: float) -> tuple[float, float, float]:
    """The KL divergence of the tilted sample, and its first two derivatives in the logarithm of the tilt."""
    powers = np.zeros(4)  # of the exponent, summed under the tilted weights
    for block in sample:
        exponent = block.rewards - sample.lowest
        exponent *= -tilt
        tilted = np.exp(exponent)
        tilted *= block.weights
        square = np.square(exponent)
        powers[:3] += (tilted.sum(), tilted @ exponent, tilted @ square)
        tilted *= exponent
        powers[3] += tilted @ square
    mass = float(powers[0])
    mean, mean_square, mean_cube = (powers[1:] / mass).tolist()
    variance = mean_square - mean**2
    third_cumulant = mean_cube - 3 * mean * mean_square + 2 * mean**3
    return mean - math.log(mass / sample.weight), variance, 2 * variance + third_cumulant


def _halley_step(divergence: float, first: float, second: float, delta: float) -> float:
    """A step in log tilt towards log divergence = log delta, which is nearly a straight line."""
    if divergence <= 0 or first <= 0:
        return math.copysign(math.inf, delta - divergence)
    slope = first / divergence
    newton = math.log(delta / divergence) / slope
    return newton / min(max(1 + newton * (second / first - slope) / 2, 0.5), 2.0)


def _first_guess(sample: Sample, delta: float) -> float:
    if sample.count > 20 * BLOCK_ROWS:
        first = next(iter(sample))
        tilt = _find_tilt(Sample.of(first.rewards, first.weights), delta)
        if tilt < math.inf:
            return tilt
    return normal_tilt(sample, delta)


def _find_tilt(sample: Sample, delta: float) -> float:
    if delta <= _NEGLIGIBLE_RADIUS:
        return 0.0
    if sample.count > 2 and sample.is_two_valued:  # two rows then stand for all
        share = sample.lowest_share
        return _find_tilt(Sample.of([sample.lowest, sample.highest], [share, 1 - share]), delta)
    if sample.lowest_share >= math.exp(-delta) * (1 - 1e-14):
        return math.inf
    if delta < _SMALLEST_DIVERGENCE:
        return normal_tilt(sample, delta)
    log_tilt = math.log(_first_guess(sample, delta))
    low = -math.inf
    high = math.inf
    for _ in range(_MOST_PASSES):
        divergence, first, second = _divergence(sample, math.exp(log_tilt))
        if divergence < delta:
            low = log_tilt
        else:
            high = log_tilt
        step = _halley_step(divergence, first, second, delta)
        if abs(step) < _LAST_STEP:
            return math.exp(log_tilt + step)
        if high - low < 1e-9:
            break
        log_tilt += min(max(step, -_LARGEST_STEP), _LARGEST_STEP)
        if not low < log_tilt < high:
            log_tilt = (low + high) / 2
    return math.exp(log_tilt)


class KullbackLeibler:
    """The ball of Si, Zhang, Zhou and Blanchet (2020), whose worst case tilts the rewards exponentially.

    >>> round(KL.lowest_rate(0.5, 0.1), 2)
    0.28
    """

    def worst_case(self, sample: Sample, delta: float) -> WorstCase:
        """The robust value of a sample. It is NaN if the sample is empty."""
        if not sample.count:
            return WorstCase(math.nan, sums=sample.rows, kish_variance=math.nan)
        tilt = _find_tilt(sample, delta)
        sums, kish_variance = tilted_mean(sample, tilt)
        if tilt == 0:
            return WorstCase(sample.mean, sums=sums, kish_variance=kish_variance)
        reachable = -math.log(sums.mean)
        value = sample.lowest + max(reachable - delta, 0.0) / tilt
        return WorstCase(value, 1 / tilt, min(delta, reachable), sums=sums, kish_variance=kish_variance)

    def best_alpha(self, sample: Sample, delta: float) -> float:
        tilt = _find_tilt(sample, delta)
        return 1 / tilt if tilt else math.inf

    def value_at(self, sample: Sample, alpha: float, delta: float) -> float:
        """The dual objective at one multiplier: a lower bound on the robust value, and equal to it at the best."""
        if not alpha:
            return sample.lowest
        mass = sum(float(block.weights @ transform(block.rewards, sample.lowest, 1 / alpha)) for block in sample)
        return sample.lowest - alpha * (math.log(mass / sample.weight) + delta)

    def solve(self, rewards: ArrayLike, weights: ArrayLike | None, delta: float) -> WorstCase:
        """The robust value of rewards with non-negative weights, of which only the proportions matter."""
        return self.worst_case(Sample.of(rewards, weights), delta)

    def lowest_rate(self, rate: float, delta: float) -> float:
        """The robust value of a reward that is 1 at this rate, and otherwise 0."""
        return self.solve([0.0, 1.0], [1 - rate, rate], delta).value if delta else rate


KL = KullbackLeibler()
