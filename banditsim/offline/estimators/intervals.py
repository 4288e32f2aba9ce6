"""Confidence intervals for a robust value, each one the shared Student interval with named corrections.

W(alpha) is a weighted mean, so it gets an interval like any mean. The bounds then go through the dual.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from banditsim import tuning
from banditsim.interval import Interval, z_score
from banditsim.stats.divergences import KL, TiltMoments, WorstCase, normal_tilt, tilt_moments, transform
from banditsim.stats.intervals import Estimate, confidence_bounds, mean_interval, student_quantile
from banditsim.stats.sample import BLOCK_ROWS, Sample, smallest
from banditsim.stats.sums import Codes, Floats, Sums, satterthwaite, unit_totals

Extremes = tuple[float, float]


_KEPT_EXTREMES = 100


@dataclass(frozen=True)
class RewardRange:
    """The most extreme rewards of a whole log, each side from the outermost inwards."""

    lowest: Floats = field(default_factory=partial(np.empty, 0))
    highest: Floats = field(default_factory=partial(np.empty, 0))
    rows: int = 0
    is_cost: bool = False

    def including(self, rewards: Floats, *, is_cost: bool = False) -> "RewardRange":
        lowest = smallest(self.lowest, rewards, _KEPT_EXTREMES)
        seeded = smallest(-self.highest, -rewards[:BLOCK_ROWS], _KEPT_EXTREMES)  # spares negating every row
        later = rewards[BLOCK_ROWS:]
        highest = -smallest(seeded, -later[later > -seeded[-1]], _KEPT_EXTREMES)
        return RewardRange(lowest, highest, self.rows + len(rewards), is_cost)

    def __neg__(self) -> "RewardRange":
        return RewardRange(-self.highest, -self.lowest, self.rows, not self.is_cost)

    def missed_below(self, lowest: float, count: int) -> Floats:
        """The log's rewards below the lowest of `count` of its rows, if chance alone can have kept them all out."""
        below = self.lowest[self.lowest < lowest]
        if len(below) == _KEPT_EXTREMES or count >= self.rows:
            return below[:0]
        return below if -len(below) * math.log1p(-count / self.rows) < tuning.ROWS_DUE else below[:0]

    @property
    def ends(self) -> Extremes:
        """The log's extremes, except that a log of no clicks, or of nothing but clicks, could have held the other."""
        (low, high), lowest, highest = (-1.0, 0.0) if self.is_cost else (0.0, 1.0), self.lowest[0], self.highest[0]
        return (low, high) if lowest == highest and lowest in (low, high) else (float(lowest), float(highest))


def _wilson_lower(rate: float, rows: float, z: float) -> float:
    """With Poisson's bound after three events or fewer, where Wilson's is too high (Brown, Cai and DasGupta, 2001)."""
    events = rate * rows
    if events <= 0:
        return 0.0
    lower = (events + z * z / 2 - z * math.sqrt(events * (1 - rate) + z * z / 4)) / (rows + z * z)
    if round(events) <= 3:
        lower = min(lower, events * (1 - 1 / (9 * events) - z / (3 * math.sqrt(events))) ** 3 / rows)
    return max(lower, 0.0)


def _two_valued(
    sample: Sample, dual: WorstCase, delta: float, level: float, ends: Extremes, unsupported: float
) -> Extremes:
    """Wilson's bounds on the rate of the higher reward, from the effective rows, each turned into a robust value."""
    low, high = ends
    totals = sample.totals
    rate, found = (totals.mean - low) / (high - low), dual.moments
    z = z_score(level) if sample.unit_weights is None else float(student_quantile(level, sample.effective_units - 1))
    # Each of these is one over a number of rows. With two rewards, their proportions are the same at every tilt.
    pooled = 1 / totals.effective_rows
    own = pooled * found.variance / found.pooled_variance if found.pooled_variance else 1 / sample.effective_units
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
    variance = max(found.variance, found.pooled_variance)
    skewness = found.third_cumulant / variance**1.5 if variance**1.5 > 0 else 0.0
    band = np.array(confidence_bounds(Estimate(*np.array([found.mean, variance, skewness, found.df])), level))
    band = band[::-1] if tilt else band
    with np.errstate(over="ignore", divide="ignore"):
        if unsupported:
            band = (1 - unsupported) * band + unsupported * transform(np.array(ends), lowest, tilt)
        lower, upper = lowest + (-(np.log(np.maximum(band, 0.0)) + delta) / tilt if tilt else band)
    return float(lower), float(upper)


def _far_tail(tail: Floats) -> float:
    """The lowest reward to expect in a far larger log, from a generalised Pareto fit (Hosking and Wallis, 1987)."""
    excess = tail[-1] - tail[:-1]  # falling
    mean, weighted = float(excess.mean()), float(excess @ np.arange(len(excess))) / (len(excess) * (len(excess) - 1))
    if not mean > 2 * weighted > 0:
        return float(tail[0] if mean == 0 or weighted else -math.inf)
    shape, scale = 2 - mean / (mean - 2 * weighted), 2 * mean * weighted / (mean - 2 * weighted)
    reach = math.log(len(excess) * tuning.TAIL_HORIZON)
    return float(tail[-1] - scale * (math.expm1(shape * reach) / shape if shape else reach))


def hangs_on_the_tail(sample: Sample, dual: WorstCase, log: RewardRange | None = None) -> bool:
    """Whether an outcome too rare for the sample to hold would move the worst case by more than its standard error.

    Two are tried. One is where the sample's own tail points, if that reaches further than a normal tail would. The
    other is the lowest of the whole log, if chance alone can have kept it out of the sample. A worst case
    that has narrowed to a handful of rows fails without trying.
    """
    if not dual.tilt or sample.has_floor:
        return False
    is_thin = dual.effective_rows < min(tuning.ROWS_DUE, sample.totals.effective_rows / 2)
    if not dual.alpha or is_thin or len(sample.lower_tail) < 3:
        return True
    totals, unseen = sample.totals, []
    count = totals.count
    if (totals.mean - totals.lowest) ** 2 > 2 * math.log(count) * totals.variance:
        unseen += [(_far_tail(sample.lower_tail), count * tuning.TAIL_HORIZON)]
    if log is not None:
        unseen += [(reward, log.rows) for reward in log.missed_below(dual.lowest, count)[:1]]
    error = math.sqrt(max(dual.moments.variance, dual.moments.pooled_variance))
    # A row moves the mean by its own distance from it, over the number of rows.
    mean = dual.moments.mean
    return any(dual.tilt * (dual.lowest - reward) > math.log(mean + error * rarity) for reward, rarity in unseen)


def _many_valued(
    sample: Sample, dual: WorstCase, delta: float, level: float, ends: Extremes, unsupported: float
) -> Extremes:
    totals = sample.totals
    if totals.lowest == totals.highest or sample.effective_units < 1 + 1e-9:
        return math.nan, math.nan

    def at(tilt: float) -> Extremes:
        found = dual.moments if tilt == dual.tilt else tilt_moments(sample, tilt)
        return _bounds_at(tilt, found, totals.lowest, delta, level, ends, unsupported)

    lower, upper = at(dual.tilt) if dual.alpha else (-math.inf, -math.inf)
    # Once the interval is as wide as the way to the lowest reward, the best alpha for a bound is not the estimate's.
    is_wide = not dual.value - totals.lowest > 2 * (upper - lower) > 0
    if dual.tilt and (is_wide or unsupported):
        grid = normal_tilt(sample, delta) * 1.5 ** np.arange(-6, 14)
        others = [at(tilt) for tilt in grid[grid < dual.tilt * (3 if unsupported else 1)].tolist()]
        lower, upper = np.fmax.reduce([(lower, upper), *others]).tolist()
    if dual.tilt and (is_wide or upper > totals.mean):
        upper = min(upper, at(0.0)[1])
    if lower < ends[0] and (unsupported or sample.has_floor):
        lower = ends[0]
    return min(lower, dual.value), max(upper, dual.value)


def _allowing_for_missed(sample: Sample, value: float, bounds: Extremes, level: float, log: RewardRange) -> Extremes:
    """A mean that missed the log's rare extremes by chance looks too steady, so each side gets their variance."""
    totals = sample.totals

    def widened(bound: float, side: RewardRange, sign: int, edge: float) -> float:
        gaps = side.missed_below(sign * edge, totals.count) - sign * totals.mean
        reach = z_score(level) * math.sqrt(gaps @ gaps / (log.rows * totals.effective_rows))
        return value - sign * math.hypot(bound - value, reach) if len(gaps) else bound

    return widened(bounds[0], log, 1, totals.lowest), widened(bounds[1], -log, -1, totals.highest)


def sample_interval(
    sample: Sample,
    dual: WorstCase,
    delta: float,
    level: float,
    *,
    log: RewardRange | None = None,
    unsupported: float = 0.0,
) -> Interval:
    """The interval around a solved sample.

    `log` has the extremes of the whole log. `unsupported` is the share of the population that the sample does not
    speak for; the bounds allow it any reward between those extremes.
    """
    totals = sample.totals
    if not totals.count:
        return Interval()
    ends = (log or RewardRange(np.array([totals.lowest]), np.array([totals.highest]))).ends
    draws = sample.draws
    if draws > 2 and not unsupported and sample.is_two_valued:  # clicks less the cost of one action
        ends = totals.lowest, totals.highest
    # Any two rows have at most two values, so they count only as clicks.
    if ends[0] < ends[1] and (draws > 2 or ends[1] - ends[0] == 1) and sample.only_takes(*ends):
        lower, upper = _two_valued(sample, dual, delta, level, ends, unsupported)
    else:
        lower, upper = _many_valued(sample, dual, delta, level, ends, unsupported)
        if log is not None:
            lower, widened = _allowing_for_missed(sample, dual.value, (lower, upper), level, log)
            upper = upper if dual.tilt else widened  # a worst case gives the best outcomes little weight
        lower = math.nan if hangs_on_the_tail(sample, dual, log) else lower
    return Interval(dual.value, dual.se if draws > 1 else None, lower, upper)


def augmented_interval(
    value: float,
    influence: Floats,
    *,
    residuals: Floats,
    weights: Floats,
    units: Codes | None,
    level: float,
    more: float = 0.0,
) -> Interval:
    """For a model's prediction plus its weighted residuals. `more` is variance from a second, independent sample."""
    sample = Sample.of(residuals, weights, units)
    if not sample.totals.count:
        return Interval(value)
    found, noise = Sums.of_influence(value, influence, np.ones(len(influence)), units), tilt_moments(sample, 0.0)
    # A few heavy rows cannot show their own noise, so they are taken to be at least as noisy as the others.
    hidden = max(noise.pooled_variance - noise.variance, 0.0) * sample.totals.weight**2
    df = min(satterthwaite(np.square(unit_totals(influence, units))), sample.effective_units - 1)
    interval = mean_interval(Estimate(found.mean, found.variance + more + hidden, found.skewness, df), level)
    se = math.sqrt(found.variance + more)
    return replace(interval, se=se) if sample.effective_units > 1 + 1e-9 else Interval(value)


def spanning(interval: Interval, other: Interval) -> Interval:
    """The first estimate, with bounds that reach over both intervals."""
    lower, upper = (
        np.array(side, dtype=float) for side in ((interval.lower, other.lower), (interval.upper, other.upper))
    )
    return Interval(interval.value, interval.se, lower.min(), upper.max())


def within(interval: Interval, limits: Extremes | None) -> Interval:
    if limits is None:
        return interval
    value, lower, upper = np.clip(np.array([interval.value, interval.lower, interval.upper], dtype=float), *limits)
    return Interval(value, interval.se, lower, upper)
