"""The one interval builder: Student's interval, with a correction for skew and one near known bounds."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditsim.interval import Interval, z_score
from banditsim.stats.moments import Floats, Moments

UNBOUNDED = (-math.inf, math.inf)


def student_quantile(level: float, df: ArrayLike) -> Floats:
    """The critical value of a two-sided interval. Fewer than one degree of freedom count as one.

    >>> round(float(student_quantile(0.95, 1)), 2)
    12.71
    """
    z, df = z_score(level), np.maximum(np.asarray(df, dtype=np.float64), 1.0)
    if np.all(df >= 1000):  # Fisher's expansion is then exact to nine digits, and spares importing scipy
        return z * (1 + ((z * z + 1) / 4 + (5 * z**4 + 16 * z * z + 3) / (96 * df)) / df)
    from scipy.special import stdtrit

    return np.asarray(stdtrit(df, 0.5 + level / 2))


def skew_corrected(critical: Any, skewness: Any) -> Any:
    """How many standard errors to go upwards. Towards a long tail, a mean that is further out would also vary more.

    This is the score bound for a variance that moves with the mean as the skewness implies; for counts it is Wilson's.
    """
    square = np.square(critical)
    pull = square * np.maximum(skewness, 0.0) / 2
    return pull + np.sqrt(square + pull * pull)


def with_pseudo_rows(moments: Moments, low: Any, high: Any) -> Moments:
    """Add a row at each bound, wherever both are finite: near a bound, rows hardly vary (Agresti and Caffo, 2000)."""
    rows, bounded = moments.df + 1, np.isfinite(low) & np.isfinite(high)
    with np.errstate(invalid="ignore"):
        centre = (rows * np.clip(moments.mean, low, high) + low + high) / (rows + 2)
        variance = (rows * rows * moments.variance + (centre - low) ** 2 + (high - centre) ** 2) / (rows + 2) ** 2
    return Moments(
        np.where(bounded, centre, moments.mean),
        np.where(bounded, variance, moments.variance),
        np.where(bounded, 0.0, moments.skewness),  # the added rows already lean away from the near bound
        moments.df,
    )


def confidence_bounds(
    moments: Moments,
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
    se, skewness = np.where(moments.variance > 0, moments.se, np.nan), moments.skewness * skew
    lower = moments.mean - skew_corrected(critical, -skewness) * se
    upper = moments.mean + skew_corrected(critical, skewness) * se
    return np.clip(lower, low, value), np.clip(upper, value, high)


def mean_interval(
    moments: Moments, level: float = 0.95, *, bounds: tuple[float, float] = UNBOUNDED, pseudo_rows: bool = True
) -> Interval:
    """One mean's `confidence_bounds` as an `Interval`.

    >>> print(mean_interval(Moments.from_rows([1.0, 2.0, 3.0])))
    2 (-0.4841 to 4.484)
    """
    lower, upper = confidence_bounds(moments, level, bounds=bounds, pseudo_rows=pseudo_rows)
    return Interval(float(np.clip(moments.mean, *bounds)), float(moments.se), float(lower), float(upper))
