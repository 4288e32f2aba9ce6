"""The one interval builder: Student's interval, with a correction for skew and one near known bounds."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from banditsim.interval import Interval, z_score
from banditsim.stats.sums import Floats

UNBOUNDED = (-math.inf, math.inf)


class Mean(Protocol):
    """What an interval needs to know of a mean. `Sums` gives it, and so does an `Estimate`."""

    @property
    def mean(self) -> Any: ...
    @property
    def variance(self) -> Any: ...
    @property
    def skewness(self) -> Any: ...
    @property
    def df(self) -> Any: ...


class Estimate(NamedTuple):
    """A mean whose variance or skewness was adjusted after it was read from its `Sums`."""

    mean: Any
    variance: Any
    skewness: Any
    df: Any


def student_quantile(level: float, df: ArrayLike) -> Floats:
    """The critical value of a two-sided interval. Fewer than one degree of freedom count as one.

    >>> round(float(student_quantile(0.95, 1)), 2)
    12.71
    """
    z = z_score(level)
    df = np.maximum(np.asarray(df, dtype=np.float64), 1.0)
    # From 1,000 degrees on, Fisher's expansion is exact to nine digits, and spares importing scipy.
    critical = np.array(z * (1 + ((z * z + 1) / 4 + (5 * z**4 + 16 * z * z + 3) / (96 * df)) / df))
    few = df < 1000
    if few.any():
        from scipy.special import stdtrit

        distinct, places = np.unique(df[few], return_inverse=True)
        critical[few] = stdtrit(distinct, 0.5 + level / 2)[places]
    return critical


def skew_corrected(critical: Any, skewness: Any) -> Any:
    """How many standard errors to go upwards. Towards a long tail, a mean that is further out would also vary more.

    This is the score bound for a variance that moves with the mean as the skewness implies; for counts it is Wilson's.
    """
    square = np.square(critical)
    pull = square * np.maximum(skewness, 0.0) / 2
    return pull + np.sqrt(square + pull * pull)


def with_pseudo_rows(moments: Mean, low: Any, high: Any) -> Estimate:
    """Add a row at each bound, wherever both are finite: near a bound, rows hardly vary (Agresti and Caffo, 2000)."""
    rows = moments.df + 1
    bounded = np.isfinite(low) & np.isfinite(high)
    with np.errstate(invalid="ignore"):
        centre = (rows * np.clip(moments.mean, low, high) + low + high) / (rows + 2)
        variance = (rows * rows * moments.variance + (centre - low) ** 2 + (high - centre) ** 2) / (rows + 2) ** 2
    return Estimate(
        np.where(bounded, centre, moments.mean),
        np.where(bounded, variance, moments.variance),
        np.where(bounded, 0.0, moments.skewness),  # the added rows already lean away from the near bound
        moments.df,
    )


def confidence_bounds(
    moments: Mean,
    level: float = 0.95,
    *,
    critical: ArrayLike | None = None,
    bounds: tuple[ArrayLike, ArrayLike] = UNBOUNDED,
    skew: bool = True,
    pseudo_rows: bool = True,
) -> tuple[Floats, Floats]:
    """The lower and upper confidence bounds of each mean; NaN where the rows show no spread and have no known range.

    `critical` stands in for Student's quantile at `level`. `bounds` is the range that the true mean is known to lie in,
    and either side may be infinite. `skew` and `pseudo_rows` switch the two corrections.
    """
    low, high = bounds
    value = np.clip(moments.mean, low, high)
    critical = student_quantile(level, moments.df) if critical is None else critical
    moments = with_pseudo_rows(moments, low, high) if pseudo_rows else moments
    se = np.sqrt(np.where(moments.variance > 0, moments.variance, np.nan))
    skewness = moments.skewness * skew
    lower = moments.mean - skew_corrected(critical, -skewness) * se
    upper = moments.mean + skew_corrected(critical, skewness) * se
    return np.clip(lower, low, value), np.clip(upper, value, high)


def mean_interval(
    moments: Mean, level: float = 0.95, *, bounds: tuple[float, float] = UNBOUNDED, pseudo_rows: bool = True
) -> Interval:
    """One mean's `confidence_bounds` as an `Interval`.

    >>> from banditsim.stats.sums import Sums
    >>> print(mean_interval(Sums.of([1.0, 2.0, 3.0])))
    2 (-0.4841 to 4.484)
    """
    lower, upper = confidence_bounds(moments, level, bounds=bounds, pseudo_rows=pseudo_rows)
    return Interval(float(np.clip(moments.mean, *bounds)), float(np.sqrt(moments.variance)), float(lower), float(upper))


def relative_difference(difference: Interval, control: float, control_variance: float, covariance: float) -> Interval:
    """The lift d / c of a difference d over the control's mean c, by Fieller's method.

    The bounds are the lifts L at which (d - L c)^2 = z^2 (var d - 2 L cov + L^2 var c). Each side takes its z from
    that side of `difference`, so the two intervals always agree on whether 0 is excluded. There are no bounds while
    the control's mean could be 0, and the lift is measured against the size of that mean, so it has the sign of d.

    >>> print(relative_difference(Interval(0.02, 0.005, 0.01, 0.03), 0.1, 0.0000125, -0.0000125))
    0.2 (0.09514 to 0.3169)
    """
    if difference.value is None or not difference.se or not abs(control) > 0 or not control_variance >= 0:
        return Interval()
    covariance *= math.copysign(1.0, control)
    size = abs(control)
    lift = difference.value / abs(control)
    bounds: list[float | None] = []
    for sign, bound in ((-1, difference.lower), (1, difference.upper)):
        square = math.inf if bound is None else ((bound - difference.value) / difference.se) ** 2
        leading = size**2 - square * control_variance
        if not leading > 0:
            bounds.append(None)
            continue
        middle = difference.value * size - square * covariance
        constant = difference.value**2 - square * difference.se**2
        bounds.append((middle + sign * math.sqrt(max(middle**2 - leading * constant, 0.0))) / leading)
    variance = difference.se**2 - 2 * lift * covariance + lift**2 * control_variance
    return Interval(lift, math.sqrt(max(variance, 0.0)) / size, *bounds)
