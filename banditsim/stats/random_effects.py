"""What a new group will reach, from estimates in past groups: the random-effects model of meta-analysis.

Group g has the estimate y_g with the sampling variance v_g, and its true value is normal with mean mu and variance
tau^2. With the weights w_g = 1 / (v_g + tau^2), Cochran's Q(tau^2) = sum(w_g (y_g - weighted mean)^2) is chi-square
with k - 1 degrees of freedom at the true tau^2. Inverting that gives a confidence distribution for tau^2. Given tau^2,
a new group is normal around the weighted mean with variance tau^2 + 1 / sum(w_g), and the prediction mixes these.

Where the v_g are negligible this is Student's exact prediction bound. Putting one estimate of tau^2 in its place holds
too seldom when the groups differ by little more than their noise.

Values that cannot pass a limit are skewed away from it. A new group then has the same mean and variance, but the beta
distribution between two limits, as for rates, or the gamma distribution above one, as for sales.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from banditsim.stats.intervals import UNBOUNDED
from banditsim.stats.sums import Floats

_POINTS = 400
_TINY = 1e-9


def _chance_below(bound: float, means: Floats, variances: Floats, limits: tuple[float, float]) -> Floats:
    from scipy.special import betainc, gammainc, ndtr

    low, high = limits
    if low == -math.inf:
        return np.asarray(ndtr((bound - means) / np.sqrt(variances)))
    if high == math.inf:
        heights = np.maximum(means - low, _TINY * np.sqrt(variances))
        return np.asarray(gammainc(heights**2 / variances, (bound - low) * heights / variances))
    span = high - low
    rates = np.clip((means - low) / span, _TINY, 1 - _TINY)
    sizes = np.maximum(rates * (1 - rates) * span**2 / variances - 1, _TINY)
    return np.asarray(betainc(rates * sizes, (1 - rates) * sizes, (bound - low) / span))


@dataclass(frozen=True)
class RandomEffects:
    """
    >>> past = RandomEffects(np.array([1.0, 2.0, 3.0, 4.0, 5.0]), np.full(5, 1e-6))
    >>> round(past.lower_bound(0.9), 2)  # 3 - t(4) * sqrt(2.5 * (1 + 1 / 5))
    0.34
    """

    estimates: Floats
    variances: Floats

    def _fit(self, between: Floats) -> tuple[Floats, Floats, Floats]:
        """For each tau^2: the weighted mean, its variance, and Q."""
        rounding = 1e-12 * self.estimates.var() or 1e-300
        weights = 1 / (np.maximum(self.variances, rounding) + between[:, None])
        total = weights.sum(axis=1)
        means = (weights / total[:, None]) @ (self.estimates - self.estimates[0]) + self.estimates[0]
        return means, 1 / total, (weights * np.square(self.estimates - means[:, None])).sum(axis=1)

    @cached_property
    def _between(self) -> Floats:
        """Evenly spaced quantiles of the confidence distribution of tau^2, in rising order."""
        from scipy.special import chdtri

        groups = len(self.estimates)
        wanted = chdtri(groups - 1, (np.arange(_POINTS) + 0.5) / _POINTS)
        largest = groups * self.estimates.var() / wanted[-1]  # Q cannot be above its value with no sampling variance
        grid = np.append(0.0, largest * np.geomspace(1e-9, 1, 5 * _POINTS))
        _, _, statistics = self._fit(grid)
        return np.interp(-wanted, -statistics, grid)

    @property
    def spread(self) -> float:
        """The median estimate of tau."""
        return float(np.sqrt(np.median(self._between)))

    @property
    def mean(self) -> float:
        """The estimate of mu."""
        means, _, _ = self._fit(np.array([self.spread**2]))
        return float(means[0])

    @property
    def p_value(self) -> float:
        """Of Cochran's test that the groups do not differ."""
        from scipy.special import chdtrc

        _, _, statistics = self._fit(np.zeros(1))
        return float(chdtrc(len(self.estimates) - 1, statistics[0]))

    def lower_bound(self, level: float, limits: tuple[float, float] = UNBOUNDED) -> float:
        """What a new group's true value reaches with this probability. No value can leave the `limits`."""
        from scipy.optimize import brentq

        means, variances, _ = self._fit(self._between)
        variances = variances + self._between

        def excess(bound: float) -> float:
            return 1 - float(_chance_below(bound, means, variances, limits).mean()) - level

        reach = np.sqrt(variances / min(level, 1 - level))  # by Chebyshev's inequality, the bound is no further out
        low = max(float((means - reach).min()), limits[0])
        high = min(float((means + reach).max()), limits[1])
        if not (low < high and excess(low) > 0 > excess(high)):
            return low
        return float(brentq(excess, low, high, xtol=_TINY * (high - low)))

    def lowest_mean(self, share: float) -> float:
        """The estimated mean of the lowest `share` of all groups."""
        normal = NormalDist()
        return self.mean - self.spread * normal.pdf(normal.inv_cdf(share)) / share
