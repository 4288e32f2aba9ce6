"""A reading is an estimator's sums boiled down to a few numbers. Intervals are made from readings, many at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats
from banditsim.online.estimators.base import Feed
from banditsim.online.estimators.sequences import anytime_critical
from banditsim.online.estimators.series import (
    COUNT,
    Outcomes,
    Series,
    effective_rows,
    has_enough_units,
    is_light,
    known_range,
    mean_of,
    value_moments,
)
from banditsim.stats.intervals import Estimate, confidence_bounds, student_quantile

_WITHHELD, _ONE_LOOK, _ANY_LOOK = range(3)


def one_look_critical(level: float, df: Any) -> Any:
    """Student's quantile, the same to the last bit for a reading alone as among many."""
    df = np.asarray(df, dtype=np.float64)
    critical, few = np.empty_like(df), df < 1000
    critical[~few], critical[few] = student_quantile(level, np.fmin(df[~few], np.inf)), student_quantile(level, df[few])
    return critical


class Reading(NamedTuple):
    """One mean. Each field is an array, with an entry for each look or run."""

    mean: Any
    variance: Any
    skewness: Any
    df: Any
    count: Any
    rows: Any  # of equal weight that it is worth
    low: Any  # the range that it is known to lie in
    high: Any
    lower_holds: Any  # at which looks the outcomes support a bound on each side
    upper_holds: Any
    optimism: Any  # by which the lower bound is lowered

    @classmethod
    def of(cls, readings: Floats, at: int = 0) -> "Reading":
        return cls(*np.moveaxis(readings[..., at : at + SIZE], -1, 0))

    def interval(self, level: float, any_look: Any = False, scores: Any = None) -> tuple[Any, Any, Any, Any]:
        """The value, standard error and bounds. Where `any_look`, the bounds have a sequence's radius."""
        with np.errstate(all="ignore"):
            df, error = np.maximum(self.df, 1.0), 1 - level
            critical = anytime_critical(self.count if scores is None else scores, df, error, error)
            if not np.all(any_look):
                critical = np.where(any_look, critical, one_look_critical(level, df))
            moments = Estimate(self.mean, self.variance, self.skewness, np.clip(self.rows - 1, 0, df))
            lower, upper = confidence_bounds(moments, critical=critical, bounds=(self.low, self.high))
            lower = np.maximum(lower - self.optimism, self.low)
            needed = np.where(any_look, _ANY_LOOK, _ONE_LOOK)
            lower, upper = (
                np.where(self.lower_holds >= needed, lower, np.nan),
                np.where(self.upper_holds >= needed, upper, np.nan),
            )
            return np.clip(self.mean, self.low, self.high), np.sqrt(self.variance), lower, upper


SIZE, VARIANCE, OPTIMISM = len(Reading._fields), *map(Reading._fields.index, ("variance", "optimism"))


@inner()
def write_reading(
    out: Floats, at: int, feed: Feed, series: Series, index: int, outcomes: Outcomes, scale: float
) -> None:
    """Write a mean of outcomes as a `Reading`. `scale` is 1 if its scores have residuals about the model, else 0."""
    variance, skewness, df, shape = value_moments(series, index, outcomes, scale)
    low, high = known_range(outcomes, feed.low, feed.high)
    out[at], out[at + 1], out[at + 2] = mean_of(series, index), variance, skewness
    out[at + 3], out[at + 4], out[at + 5] = df, series.sums[index, COUNT], effective_rows(series, index)
    out[at + 6], out[at + 7] = low, high
    few = outcomes.events < tuning.LEAST_EVENTS and outcomes.events < outcomes.count
    for side in range(2):
        limited = abs(high if side else low) < math.inf
        holds = _ANY_LOOK if is_light(outcomes, shape, 2.0 * side - 1) else _ONE_LOOK
        holds = _ANY_LOOK if limited else _WITHHELD if few else holds
        out[at + 8 + side] = holds if has_enough_units(series, index) else min(holds, _ONE_LOOK)
