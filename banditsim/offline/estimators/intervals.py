"""Confidence intervals for a robust value, and the ways in which two intervals are combined.

W(alpha) is a weighted mean, so it gets the shared interval for a mean. The bounds then go through the dual.
"""

import math
from typing import NamedTuple

import numpy as np

from banditsim.interval import Interval, z_score
from banditsim.stats.divergences import KL, LARGEST_EXPONENT, WorstCase, normal_tilt, tilted_mean
from banditsim.stats.intervals import mean_interval, skew_corrected, student_quantile
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats, Sums, skewness_of
from banditsim.stats.tails import Extremes, has_light_tail

_TILT_GRID = 1.5 ** np.arange(-12, 14)  # times the tilt of normal rewards


class Figures(NamedTuple):
    """An interval to compute with: whatever is unknown is NaN."""

    value: float
    se: float
    lower: float
    upper: float

    @classmethod
    def of(cls, interval: Interval) -> "Figures":
        return cls(*np.array([interval.value, interval.se, interval.lower, interval.upper], dtype=np.float64).tolist())

    @property
    def below(self) -> float:
        return self.value - self.lower

    @property
    def above(self) -> float:
        return self.upper - self.value


def _wilson_lower(rate: float, rows: float, z: float) -> float:
    """With Poisson's bound after three events or fewer, where Wilson's is too high (Brown, Cai and DasGupta, 2001)."""
    events = rate * rows
    if events <= 0:
        return 0.0
    lower = (events + z * z / 2 - z * math.sqrt(events * (1 - rate) + z * z / 4)) / (rows + z * z)
    if round(events) <= 3:
        lower = min(lower, events * (1 - 1 / (9 * events) - z / (3 * math.sqrt(events))) ** 3 / rows)
    return max(lower, 0.0)


def _two_valued_bounds(
    sample: Sample, worst: WorstCase, delta: float, level: float, ends: tuple[float, float], unsupported: float
) -> tuple[float, float]:
    """Wilson's bounds on the rate of the higher reward, each turned into a robust value.

    The number of rows is the one at which a binomial rate would have the estimate's variance.
    """
    low, high = ends
    rate = (sample.mean - low) / (high - low)
    draws = rows = float(worst.sums.effective_rows)
    if 0 < rate < 1 and draws > 1 + 1e-9:
        sums, kish_variance = tilted_mean(sample, 0.0) if worst.tilt == math.inf else (worst.sums, worst.kish_variance)
        span = high - low if worst.tilt in (0, math.inf) else math.expm1(-worst.tilt * (high - low))
        rows = rate * (1 - rate) * span**2 / max(float(sums.variance) * (1 - 1 / draws), kish_variance, 1e-300)
    z = float(student_quantile(level, draws - 1)) if sample.has_units else z_score(level)
    least = _wilson_lower(rate, rows, z) * (1 - unsupported)
    most = 1 - _wilson_lower(1 - rate, rows, z) * (1 - unsupported)
    return low + (high - low) * KL.lowest_rate(least, delta), low + (high - low) * KL.lowest_rate(most, delta)


class _DualBounds:
    """Bounds on the dual objective of one sample, at any tilt.

    Each is Student's, longer towards a skewed tail, with the larger of the rows' own variance and Kish's. A sample is
    slow to show its rarest outcomes, so a row is added at each end of the range that it could have held, as Agresti and
    Caffo do for a rate. A bound takes the variance of the row on its side, and the pull of the two if that is outwards.
    The unsupported share gets the log's worst reward, and then its best.
    """

    def __init__(self, sample: Sample, delta: float, level: float, extremes: Extremes, unsupported: float) -> None:
        self._sample = sample
        self._delta = delta
        self._level = level
        self._possible = extremes.range_for(sample)
        self._ends = extremes.ends
        self._unsupported = unsupported

    def at(self, tilt: float) -> tuple[float, float]:
        return self.from_sums(tilt, *tilted_mean(self._sample, tilt))

    def from_sums(self, tilt: float, sums: Sums, kish_variance: float) -> tuple[float, float]:
        lower, upper = (self._bound(side, tilt, sums, kish_variance) for side in (0, 1))
        return lower, upper

    def _transformed(self, reward: float, tilt: float) -> float:
        gap = reward - self._sample.lowest
        return math.exp(min(-tilt * gap, LARGEST_EXPONENT)) if tilt else gap

    def _bound(self, side: int, tilt: float, sums: Sums, kish_variance: float) -> float:
        """Side 0 is the lower one. With a tilt, the transform falls as the reward rises."""
        direction = (1 if side else -1) * (-1 if tilt else 1)
        mean = float(sums.mean)
        variance = max(float(sums.variance), kish_variance)
        skewness = direction * skewness_of(sums.third_cumulant, np.float64(variance))
        pulls = [(self._transformed(end, tilt) - mean) / self._sample.effective_rows for end in self._possible]
        critical = float(skew_corrected(student_quantile(self._level, sums.df), skewness))
        reach = critical * math.sqrt(variance + pulls[side] ** 2) + max(direction * sum(pulls), 0.0)
        bound = (1 - self._unsupported) * (mean + direction * reach)
        bound += self._unsupported * self._transformed(self._ends[side], tilt)
        if not tilt:
            return self._sample.lowest + bound
        return self._sample.lowest - (math.log(bound) + self._delta) / tilt if bound > 0 else math.inf


def _many_valued_bounds(
    sample: Sample, worst: WorstCase, delta: float, level: float, extremes: Extremes, unsupported: float
) -> tuple[float, float]:
    if sample.lowest == sample.highest or worst.sums.effective_rows < 1 + 1e-9:
        return math.nan, math.nan
    bounds = _DualBounds(sample, delta, level, extremes, unsupported)
    lower = upper = -math.inf
    if worst.alpha:
        lower, upper = bounds.from_sums(worst.tilt, worst.sums, worst.kish_variance)
    # Once the interval is as wide as the way to the lowest reward, the best alpha for a bound is not the estimate's.
    is_wide = not worst.value - sample.lowest > 2 * (upper - lower) > 0
    if worst.tilt and (is_wide or unsupported):
        grid = normal_tilt(sample, delta) * _TILT_GRID
        others = [bounds.at(tilt) for tilt in grid[grid < worst.tilt * (3 if unsupported else 1)].tolist()]
        lower, upper = np.fmax.reduce([(lower, upper), *others]).tolist()
    if worst.tilt and (is_wide or upper > sample.mean):
        upper = min(upper, bounds.at(0.0)[1])
    low, high = extremes.ends
    if unsupported or sample.has_floor:
        lower = max(lower, low)
    if unsupported:
        upper = min(upper, high)
    if worst.tilt and not sample.has_floor and not (worst.alpha and has_light_tail(sample)):
        lower = math.nan
    return float(np.minimum(lower, worst.value)), max(upper, worst.value)


def sample_interval(
    sample: Sample, worst: WorstCase, delta: float, level: float, extremes: Extremes, unsupported: float = 0.0
) -> Interval:
    """The interval around a solved sample.

    `extremes` are those of the whole log. `unsupported` is the share of the population that the sample does not speak
    for; the bounds allow it any reward between those extremes. Rewards that are all alike get no bounds unless their
    range is known, since a rare large one could be missing. Nor does the worst case of a heavy tail get a lower bound.
    """
    if not sample.count:
        return Interval()
    is_rate = extremes.known is not None and sample.only_takes(*extremes.known)
    ends = extremes.ends if unsupported or is_rate else extremes.range_for(sample)
    if is_rate or (sample.is_two_valued and sample.only_takes(*ends) and worst.sums.count > 2):  # as any two rows are
        lower, upper = _two_valued_bounds(sample, worst, delta, level, ends, unsupported)
    else:
        lower, upper = _many_valued_bounds(sample, worst, delta, level, extremes, unsupported)
    return Interval(worst.value, worst.se, lower, upper)


def errors_interval(value: float, errors: Floats, level: float) -> Interval:
    """The shared interval for an estimate whose error is the sum of independent `errors`."""
    return mean_interval(Sums.of_influence(value, errors, (errors != 0) * 1.0), level) if errors.any() else exact(value)


def modelled_interval(value: float, errors: Floats, level: float, plain: Interval) -> Interval:
    """For a model's predictions plus its weighted residuals, given the interval of the `plain` weighted mean.

    Residuals hide rare outcomes and heavy rows just as rewards do. So each bound lies at least as many standard errors
    out as the plain one, and is withheld where that is.
    """
    own = Figures.of(errors_interval(value, errors, level))
    shape = Figures.of(plain)
    scale = own.se / shape.se if shape.se > 0 else 1.0
    lower = np.minimum(own.lower, value - scale * shape.below)
    upper = np.maximum(own.upper, value + scale * shape.above)
    return Interval(value, own.se, lower, upper)


def exact(value: float) -> Interval:
    return Interval(value, 0.0, value, value)


def difference_interval(value: float, variance: float, first: Interval, second: Interval, level: float) -> Interval:
    """For a difference whose two sides rest on different rows, and have the intervals `first` and `second`.

    Each bound adds to the normal one, in squares, what the facing bounds of the two sides have beyond theirs. So each
    side keeps its own tail. For independent sides this is Newcombe's method of recovering variances.
    """
    ours = Figures.of(first)
    theirs = Figures.of(second)
    shared = z_score(level) ** 2 * (variance - ours.se**2 - theirs.se**2)
    below = np.sqrt(np.maximum(shared + ours.below**2 + theirs.above**2, 0.0))
    above = np.sqrt(np.maximum(shared + ours.above**2 + theirs.below**2, 0.0))
    return Interval(value, math.sqrt(variance), value - below, value + above)


def scaled(interval: Interval, factor: float) -> Interval:
    """Times a positive factor."""
    return Interval(*(factor * figure for figure in Figures.of(interval)))


def spanning(interval: Interval, other: Interval) -> Interval:
    """The first estimate, with bounds that reach over both intervals."""
    ours = Figures.of(interval)
    theirs = Figures.of(other)
    return Interval(ours.value, ours.se, np.minimum(ours.lower, theirs.lower), np.maximum(ours.upper, theirs.upper))


def within(interval: Interval, low: float, high: float) -> Interval:
    found = Figures.of(interval)
    value, lower, upper = np.clip([found.value, found.lower, found.upper], low, high)
    return Interval(value, interval.se, lower, upper)


def allowing_for_learning(interval: Interval, extra_variance: float, contenders: int, level: float) -> Interval:
    """With more variance, and a lower bound that holds for so many contenders at once, by Bonferroni's inequality."""
    found = Figures.of(interval)
    if not found.se > 0 or (not extra_variance and contenders == 1):
        return interval
    factor = math.sqrt(1 + extra_variance / found.se**2)
    simultaneous = z_score(1 - (1 - level) / contenders) / z_score(level)
    lower = found.value - simultaneous * factor * found.below
    return Interval(found.value, factor * found.se, lower, found.value + factor * found.above)
