"""Boundaries that a standardised sum is unlikely ever to cross, so that one may look as often as one likes.

Each gives a critical value, in standard errors, for a one-sided `error`. They rest on the normal approximation to a
sum of martingale differences. `betting.py` has bounds that need none.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.stats.intervals import skew_corrected
from banditsim.stats.sums import Floats, skewness_of

_NEWTON_STEPS = 4


def mixture_critical(rows: Any, error: Any, shares: tuple[float, ...]) -> Floats:
    """The boundary for an experiment with no last day: Robbins's normal mixture, mixed again over three scales.

    With n rows, a standardised sum z, and `shares` s of the scales r in `tuning.MIXTURE_ROWS`, the process

        M = sum of s sqrt(r / (n + r)) exp(z^2 n / (2 (n + r)))

    is a martingale with mean 1. By Ville's inequality it ever reaches 1 / (2 error) with a probability of at most
    2 error, half of that on each side. log M is convex in z^2, so Newton's steps from above stay on the safe side.

    >>> mixture_critical(np.array([300.0]), 0.025, (1.0, 0.0, 0.0)).round(2).tolist()
    [3.04]
    """
    rows = np.maximum(rows, 1.0)
    needed = -np.log(np.minimum(2 * error, 0.999))
    parts = [(share, scale) for share, scale in zip(shares, tuning.MIXTURE_ROWS, strict=True) if share]
    slopes = np.array([rows / (2 * (rows + scale)) for _, scale in parts])
    offsets = np.array([math.log(share) - np.log1p(rows / scale) / 2 for share, scale in parts]) - needed
    square = np.min(-offsets / slopes, axis=0)
    for _ in range(_NEWTON_STEPS):
        terms = np.exp(offsets + slopes * square)
        total = terms.sum(axis=0)
        square = square - np.log(total) * total / (terms * slopes).sum(axis=0)
    return np.sqrt(square)


def horizon_critical(fraction: Any, error: Any) -> Floats:
    """The boundary for an experiment that has come this `fraction` of the way to its horizon.

    A sum whose rows add equal variance is nearly Brownian. By the reflection principle, it passes c times its final
    standard deviation before the horizon with probability 2 (1 - Phi(c)). In today's standard errors that is
    c / sqrt(fraction): the shape of O'Brien and Fleming's boundary, for looks at every row.

    >>> horizon_critical(np.array([0.25, 1.0]), 0.025).round(2).tolist()
    [4.48, 2.24]
    """
    quantile = np.vectorize(NormalDist().inv_cdf)(1 - np.minimum(error, 0.999) / 2)
    with np.errstate(divide="ignore"):
        return quantile / np.sqrt(np.clip(fraction, 0.0, 1.0))


def studentised(critical: Any, df: Any) -> Floats:
    """A normal critical value for an estimated variance, by the first term of Fisher's expansion of Student's."""
    return critical * (1 + (critical * critical + 1) / (4 * np.maximum(df, 1.0)))


def radius(variance: Any, third_cumulant: Any, critical: Any, unseen: Any = 0.0) -> Floats:
    """How far above its estimate a mean may lie. For the other side, negate the cumulant.

    `unseen` is how far one more row, at the limit of the outcomes, would move the estimate. That row's square and cube
    join the variance and the cumulant, so a rare large outcome is allowed for before it has first come.
    """
    variance = variance + unseen * unseen
    skewness = skewness_of(third_cumulant + unseen * unseen * unseen, variance)
    return skew_corrected(critical, skewness) * np.sqrt(np.where(variance > 0, variance, np.nan))
