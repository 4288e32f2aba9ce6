"""Confidence sequences: bounds that hold at every step at once, so that one may look as often as one likes.

A side on which outcomes have a limit gets a sequence by betting (Waudby-Smith, Wu, Ramdas, Karampatziakis and Mineiro,
2024), which assumes nothing else. A side that passes the tail test gets the asymptotic normal-mixture sequence
(Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas, 2024). With both the tighter counts, and with neither there is none.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Cube, Matrix, Struct, struct
from banditsim.online.estimators.base import Feed
from banditsim.online.estimators.series import (
    COUNT,
    Outcomes,
    Series,
    design_effect,
    has_enough_units,
    is_light,
    known_range,
    mean_of,
    moments_of,
    value_moments,
)
from banditsim.stats.intervals import skew_corrected
from banditsim.stats.overlap import weights_stray

_SIZES = 0.4 * 2.0 ** np.arange(-12, 12)  # of the bets, over the outcomes' scale
_MOST_LOST, _MOST_STAKED = 0.8, 0.7  # shares of a bet's wealth: on any one row, and against the running mean
_RAMP = 4096  # a bet that favours later rows has its nominal size at this row
_GAINS, _STAKES = range(2)

_skew_corrected, _weights_stray = inner()(skew_corrected), inner()(weights_stray)


@struct
class Bets(Struct):
    """For each series and side: bets that the mean is further from the limit on that side than any given value."""

    totals: Cube  # [2 series + side]: for each bet, its log wealth at a distance of 0, and the sum of its stakes
    scales: Matrix  # [series, side]


def new_bets(series: int) -> Bets:
    return Bets(totals=np.zeros((2 * series, 2, len(_SIZES))), scales=np.zeros((series, 2)))


@inner(fastmath={"contract"})
def _bet(totals: Matrix, size: float, most: float, distances: Any, weight: float, excess: float) -> None:
    """Each bet's wealth grows by 1 + stake (score - centre), whose logarithm a Padé approximant bounds from below.

    The model's part in the score is cut to what keeps that positive, however the row had turned out.
    """
    outcome, model, centre, headroom = distances
    for bet in range(totals.shape[1]):
        stake = min(_SIZES[bet] * size, most)
        against = min(stake * centre, _MOST_STAKED)
        modelled = min(stake * model, (_MOST_LOST - against) * excess)
        gain = modelled + weight * (stake * outcome - modelled) - against
        loss = min(gain, 0.0)
        totals[_GAINS, bet] += gain * (2 + loss) / (2 + gain + loss) + against - stake * headroom
        totals[_STAKES, bet] += stake


@inner()
def place_bets(bets: Bets, index: int, outcomes: Outcomes, limits: Any, row: Any, weight: float, later: float) -> None:
    """Bet on a row (outcome, modelled mean, running mean, headroom, least propensity) before `outcomes` has seen it.

    `weight` is its importance weight. With `later` above 0, stakes grow with it, and only the upper side is bet on.
    """
    outcome, model, centre, headroom, propensity = row
    for side in range(1 if later > 0 else 0, 2):
        limit, sign = limits[side], 1.0 - 2 * side
        if abs(limit) == math.inf or sign * (outcome - limit) < 0:
            continue
        if bets.scales[index, side] == 0:
            furthest = outcomes.lowest - limit if side else outcomes.highest - limit
            bets.scales[index, side] = sign * furthest if sign * furthest > 0 else limits[1] - limits[0]
        if bets.scales[index, side] == math.inf:
            bets.scales[index, side] = 0.0
            continue
        distance = max(sign * ((centre if centre == centre else model) - limit), 0.0)
        distances = (sign * (outcome - limit), max(sign * (model - limit), 0.0), distance, headroom)
        size, most = (later / _RAMP, 0.4 / distance) if later > 0 else (1.0, math.inf)
        odds = propensity / (1 - propensity)
        _bet(bets.totals[2 * index + side], size / bets.scales[index, side], most, distances, weight, odds)


@inner()
def _betting_distance(totals: Matrix, error: float, effect: float, needed: float) -> float:
    """The distance from the limit at which the bets' mean wealth is 1 / error; 0 at once if it is short of `needed`.

    Units that return make each bet count as one that is `effect` times smaller. Newton's steps stay on the safe side.
    """
    count, evidence = totals.shape[1], -effect * math.log(error)
    distance = furthest = 0.0
    spare = effect * math.log(count)
    for bet in range(count if totals[_STAKES, 0] > 0 else 0):
        furthest = max(furthest, (totals[_GAINS, bet] - evidence) / totals[_STAKES, bet])
        distance = max(distance, (totals[_GAINS, bet] - evidence - spare) / totals[_STAKES, bet])
    if furthest <= max(needed, 0.0):
        return 0.0
    for _ in range(3):
        wealth = slope = 0.0
        for bet in range(count):
            exponent = (totals[_GAINS, bet] - totals[_STAKES, bet] * distance - evidence - spare) / effect
            if exponent > -8:
                part = math.exp(exponent)
                wealth, slope = wealth + part, slope + part * totals[_STAKES, bet] / effect
        distance += max(math.log(wealth) * wealth / slope, 0.0) if wealth > 0 else 0.0
    return distance


@register_jitable
def anytime_critical(scores: Any, df: Any, level_error: float, error: float) -> Any:
    """The normal-mixture sequence's radius in standard errors, for a two-sided `error`, with Student's first term."""
    information = (np.log(1 - 2 * np.log(level_error)) - 2 * np.log(level_error)) * scores / tuning.TIGHTEST_AT
    z = np.sqrt((1 + 1 / information) * np.log((information + 1) / (error * error)))
    return z * (1 + (z * z + 1) / (4 * df))


@inner()
def sequence_bound(feed: Feed, series: Series, bets: Bets, index: int, outcomes: Outcomes, side: Any) -> float:
    """One side of a series' sequence, or NaN. `side` is its sign, error, limit, and the scores to size the radius for.

    It ends with the value that a monitor needs the bound to pass, or NaN. A bound that will not may be left looser.
    """
    sign, error, limit, scores, needed = side
    bound, count = math.nan, series.sums[index, COUNT]
    if not has_enough_units(series, index):
        return bound
    if abs(limit) < math.inf and count > 0:
        totals, wanted = bets.totals[2 * index + (sign > 0)], sign * (limit - needed) if needed == needed else 0.0
        bound = limit - sign * _betting_distance(totals, error, design_effect(series, index), wanted)
    if min(count, outcomes.residuals) >= tuning.LEAST_SCORES and not feed.betting_only:
        variance, skewness, df, shape = value_moments(series, index, outcomes, 1.0)
        if variance > 0 and is_light(outcomes, shape, sign):
            critical = _skew_corrected(
                anytime_critical(scores, df, feed.error, min(2 * error, feed.error)), sign * skewness
            )
            normal = mean_of(series, index) + sign * critical * math.sqrt(variance)
            bound = normal if not sign * normal >= sign * bound else bound
    return bound


@inner()
def value_bound(feed: Feed, series: Series, bets: Bets, outcomes: Outcomes, sign: float, needed: float) -> float:
    """The lower (sign -1) or upper (sign 1) side of the first series' two-sided sequence."""
    low, high = known_range(outcomes, feed.low, feed.high)
    side = (sign, feed.error / 2, high if sign > 0 else low, series.sums[0, COUNT], needed)
    bound = sequence_bound(feed, series, bets, 0, outcomes, side)
    return low if bound < low else high if bound > high else bound


@inner()
def is_supported(weights: Series, index: int, exact: bool) -> bool:
    """Whether importance weights average 1, as they do if the action always had a chance of being played."""
    mean = mean_of(weights, index)
    return not _weights_stray(mean if exact else min(mean, 1.0), math.sqrt(moments_of(weights, index, 1.0)[0]))
