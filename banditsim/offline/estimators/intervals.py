"""Confidence intervals for a robust value.

W(alpha) is a weighted mean, so it gets a score interval, which allows for skew. The bounds then go through the dual.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from banditsim.interval import Interval, z_score
from banditsim.stats.divergences import KL, TiltMoments, WorstCase, normal_tilt, tilt_moments, transform
from banditsim.stats.sample import Floats, Sample

Extremes = tuple[float, float]

_FEWEST_ROWS = 2.0  # a worst case that rests on fewer effective rows says nothing about how low the value can be
_THIN_ROWS = 18.0  # a worst case on about so many rows triples the lower arm; set by simulation
_NEAR_LOWEST = 8.0  # in standard errors; closer than this, the best alpha for a bound is not the estimate's


def reward_range(lowest: float, highest: float, *, is_cost: bool = False) -> Extremes:
    """A log's extremes, except that a log of no clicks, or of nothing but clicks, could have held the other."""
    low, high = (-1.0, 0.0) if is_cost else (0.0, 1.0)
    return (low, high) if lowest == highest and lowest in (low, high) else (lowest, highest)


def student_score(level: float, df: float) -> float:
    """Student's quantile, by its expansion around the normal one, which spares importing scipy."""
    z, df = z_score(level), max(df, 1.0)
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / df**power for power, term in enumerate(terms, start=1))


def score_bounds(mean: float, variance: float, third_cumulant: float, z: float) -> tuple[float, float]:
    """Bounds on a mean whose variance moves with it, as the skew implies. For counts this is the score interval."""
    shift = z * z * third_cumulant / (2 * variance) if variance > 0 else 0.0
    radius = math.sqrt(z * z * variance + shift * shift)
    return mean + shift - radius, mean + shift + radius


def _wilson_lower(rate: float, rows: float, z: float) -> float:
    events = rate * rows
    if events <= 0:
        return 0.0
    lower = (events + z * z / 2 - z * math.sqrt(events * (1 - rate) + z * z / 4)) / (rows + z * z)
    if events < 3.5:  # Wilson's bound is too high after very few events; this is Poisson's
        lower = min(lower, events * (1 - 1 / (9 * events) - z / (3 * math.sqrt(events))) ** 3 / rows)
    return max(lower, 0.0)


def _two_valued(
    sample: Sample, dual: WorstCase, delta: float, z: float, ends: Extremes, unsupported: float
) -> Extremes:
    """Wilson's bounds on the rate of the higher reward, each turned into a robust value."""
    low, high = ends
    totals = sample.totals
    rate, found = (totals.mean - low) / (high - low), dual.moments
    # Each of these is one over a number of rows. With two rewards, their proportions are the same at every tilt.
    pooled = 1 / totals.effective_rows
    own = pooled * found.variance / found.pooled_variance if found.pooled_variance else pooled
    cautious = max(own, pooled) + (totals.heaviest / totals.weight) ** 2 - 1 / totals.count**2

    def least(share: float) -> float:
        """Heavy rows that the log missed could hide many rare outcomes, but could only dilute those that it has."""
        diluted = own + pooled * share / (1 - share) if share < 1 else math.inf
        return _wilson_lower(share, 1 / min(cautious, diluted), z) * (1 - unsupported)

    lower, upper = (low + (high - low) * KL.lowest_rate(bound, delta) for bound in (least(rate), 1 - least(1 - rate)))
    return lower, upper


def _bounds_at(
    tilt: float, found: TiltMoments, lowest: float, delta: float, level: float, ends: Extremes, unsupported: float
) -> Extremes:
    """Bounds on the dual objective at one tilt. The unsupported share gets the log's worst, then its best, reward."""
    variance = max(found.variance, found.pooled_variance) + found.unseen_variance
    band = np.array(score_bounds(found.mean, variance, found.third_cumulant, student_score(level, found.df)))
    band = band[::-1] if tilt else band
    with np.errstate(over="ignore", divide="ignore"):
        if unsupported:
            band = (1 - unsupported) * band + unsupported * transform(np.array(ends), lowest, tilt)
        lower, upper = lowest + (-(np.log(np.maximum(band, 0.0)) + delta) / tilt if tilt else band)
    return float(lower), float(upper)


def _many_valued(
    sample: Sample, dual: WorstCase, delta: float, level: float, ends: Extremes, unsupported: float
) -> Extremes:
    totals = sample.totals
    if totals.lowest == totals.highest:
        return math.nan, math.nan

    def at(tilt: float) -> Extremes:
        found = dual.moments if tilt == dual.tilt else tilt_moments(sample, tilt)
        return _bounds_at(tilt, found, totals.lowest, delta, level, ends, unsupported)

    tilts = [dual.tilt] if dual.alpha else []
    near_lowest = dual.value - totals.lowest <= _NEAR_LOWEST * dual.se
    if dual.tilt and (near_lowest or unsupported):
        grid = normal_tilt(sample, delta) * 1.5 ** np.arange(-6, 14)
        tilts += grid[grid < dual.tilt * (3 if unsupported else 1)].tolist()
    lower, upper = (max(side) for side in zip(*map(at, tilts), strict=True))
    if dual.tilt and (near_lowest or upper > totals.mean):
        upper = min(upper, at(0.0)[1])
    if dual.tilt and (not dual.alpha or dual.effective_rows < _FEWEST_ROWS):
        lower = ends[0] if sample.has_floor else math.nan
    elif dual.tilt:
        # A log that missed the rare bad rewards shows no sign of them, and the fewer rows remain, the more they matter.
        thinning = _THIN_ROWS * max(1 / dual.effective_rows - 1 / totals.effective_rows, 0.0)
        lower -= (dual.value - lower) * thinning * (1 + thinning)
    if lower < ends[0] and (unsupported or sample.has_floor):
        lower = ends[0]
    return min(lower, dual.value), max(upper, dual.value)


def sample_interval(
    sample: Sample,
    dual: WorstCase,
    delta: float,
    level: float,
    *,
    extremes: Extremes | None = None,
    unsupported: float = 0.0,
) -> Interval:
    """The interval around a solved sample.

    `extremes` are the lowest and highest reward of the whole log. `unsupported` is the share of the population that the
    sample does not speak for; the bounds allow it any reward between the extremes.
    """
    totals = sample.totals
    if not totals.count:
        return Interval()
    ends = extremes or reward_range(totals.lowest, totals.highest)
    # Any two rows have at most two values, so they count only as clicks.
    two_valued = totals.count > 2 or ends[1] - ends[0] == 1
    if ends[0] < ends[1] and two_valued and sample.only_takes(*ends):
        lower, upper = _two_valued(sample, dual, delta, z_score(level), ends, unsupported)
    else:
        lower, upper = _many_valued(sample, dual, delta, level, ends, unsupported)
    return Interval(dual.value, dual.se if totals.count > 1 else None, lower, upper)


def robust_interval(rewards: ArrayLike, weights: ArrayLike | None, delta: float, level: float = 0.95) -> Interval:
    """The stable estimate of a robust value, with its interval. Pass the rows of weight 0 too: they show the range."""
    values = np.asarray(rewards, dtype=np.float64)
    sample = Sample.of(values, weights)
    extremes = reward_range(float(values.min()), float(values.max())) if len(values) else None
    return sample_interval(sample, KL.worst_case(sample, delta), delta, level, extremes=extremes)


def _hidden_variance(values: Floats, weights: Floats) -> float:
    """The variance that a weighted mean would add if its few heavy rows were as noisy as the others."""
    found = tilt_moments(Sample.of(values, weights), 0.0)
    return max(found.pooled_variance - found.variance, 0.0)


def spanning(interval: Interval, other: Interval) -> Interval:
    """The first estimate, with bounds that reach over both intervals."""
    if interval.lower is None or interval.upper is None or other.lower is None or other.upper is None:
        return Interval(interval.value, interval.se)
    return Interval(interval.value, interval.se, min(interval.lower, other.lower), max(interval.upper, other.upper))


def within(interval: Interval, limits: Extremes | None) -> Interval:
    if limits is None:
        return interval
    value, lower, upper = np.clip(np.array([interval.value, interval.lower, interval.upper], dtype=float), *limits)
    return Interval(value, interval.se, lower, upper)


def augmented_interval(
    value: float, variance: float, *, rewards: Floats, residuals: Floats, weights: Floats, level: float
) -> Interval:
    """Scale the interval of the weighted mean reward to this estimate's own error.

    Both rest on the same few heavy rows and rare rewards, and that interval already allows for them.
    """
    plain = robust_interval(rewards, weights, 0.0, level)
    if plain.value is None or plain.se is None or plain.lower is None or plain.upper is None:
        return Interval(value if plain.value is not None else None)
    ours, theirs = variance + _hidden_variance(residuals, weights), plain.se**2 + _hidden_variance(rewards, weights)
    scale = math.sqrt(ours / theirs) if theirs > 0 else 1.0
    below, above = scale * (plain.value - plain.lower), scale * (plain.upper - plain.value)
    # Where a model explains much of the reward, the rewards' skew is not the residuals', so shorten neither side.
    even = (below + above) / 2 if scale < 0.8 or scale > 1.25 else 0.0
    return Interval(value, math.sqrt(variance), value - max(below, even), value + max(above, even))
