"""DREAM's scores and the intervals made from them.

A decision's score is m + 1{greedy action played} (reward - m) / chance, with the greedy action's modelled mean m and
its chance of being played as they stood at the decision. Its expectation is the value of that moment's greedy policy.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.interval import z_score
from banditsim.jit import vectors as v
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Matrix, Struct, aligned_zeros, struct

DECISION = np.dtype(
    [
        ("reward", "f8"),
        ("mean", "f8"),  # of the greedy action
        ("chance", "f8"),  # of playing the greedy action; where a log does not say, a guess that only the variance uses
        ("headroom", "f4"),  # how much better another action could plausibly be
        ("noise", "f4"),  # the standard deviation of rewards about the model
        ("variance", "f4"),  # the greedy action's own, for the published variance
        ("lead", "f4"),  # of the greedy action's mean over the baseline's
        ("action", "i2"),
        ("greedy", "i2"),
        ("status", "i1"),
        ("forced", "i1"),
    ],
    align=True,
)
Decisions = Annotated[NDArray[Any], DECISION, 1]
PENDING, OBSERVED, DISCARDED = range(3)

# Eight weighted means advance together, one in each lane of a vector.
DREAM, CURRENT, MEAN_REWARD, IPW, DIRECT, GAIN, CEILING, SUPPORT = range(8)
_ORIGIN, _W, _WW, _WY, _WWY, _WWYY, _WWW, _WWWY, _WWWYY, _WWWYYY, _WWH = range(11)
_BORROWED = 0.9  # `current` takes its scores to vary at least this much, relative to those of the whole run


@struct
class Tally(Struct):
    """Running sums over the scored decisions. They are measured from the first score, so an offset costs nothing."""

    z: float
    published: int
    low: float  # the declared range of rewards, or infinite
    high: float
    count: int
    sums: Matrix
    stopped_on: int  # the count at which a monitor fired on the scores' own level
    noise: float
    headroom: float  # summed with the weights of `current`
    residual_variance: float  # the two terms of the published variance: a sum, and a value that its reader supplies
    model_variance: float
    matched: int  # decisions that were greedy, and below, the extremes among their rewards
    surprise: float  # their squared residuals, each times its place among them
    lowest: float
    highest: float
    at_lowest: int
    at_highest: int
    at_zero: int
    challenges: int  # decisions that played the baseline when it was not greedy
    truncation: float  # the rest serves the finite-sample sequence
    side_sums: Floats
    side_squares: Floats


def new_tally(*, level: float, published: bool, bounds: tuple[float, float] | None, truncation: float) -> Tally:
    low, high = bounds or (-math.inf, math.inf)
    return Tally(
        z=z_score(level),
        published=published,
        low=low,
        high=high,
        sums=aligned_zeros(_WWH + 1, v.LANES),
        lowest=math.inf,
        highest=-math.inf,
        truncation=truncation,
        side_sums=np.zeros(2),
        side_squares=np.zeros(2),
    )


@inner(forceinline=True)
def _accumulate(sums: Matrix, row: int, amount: Any) -> None:
    v.store(sums, row * v.LANES, v.add(v.load(sums, row * v.LANES), amount))


@inner(forceinline=True)
def _note_reward(tally: Tally, reward: float) -> None:
    if reward < tally.lowest:
        tally.lowest, tally.at_lowest = reward, 0
    if reward > tally.highest:
        tally.highest, tally.at_highest = reward, 0
    tally.matched += 1
    tally.at_lowest += reward == tally.lowest
    tally.at_highest += reward == tally.highest
    tally.at_zero += reward == 0


@inner(forceinline=True)
def _note_bounded(tally: Tally, decision: Any, weight: float) -> None:
    """Scores of the reward and of its mirror image, on a 0 to 1 scale, that cannot fall below -truncation."""
    span = tally.high - tally.low
    reward, mean = (decision.reward - tally.low) / span, min(max((decision.mean - tally.low) / span, 0.0), 1.0)
    cap = tally.truncation * decision.chance if tally.truncation > 0 else 0.0
    for side in range(2):
        model = min(mean, cap)
        score = model + weight * (reward - model)
        surprise = score - min(tally.side_sums[side] / max(tally.count, 1), 1.0)
        tally.side_sums[side] += score
        tally.side_squares[side] += surprise * surprise
        reward, mean = 1 - reward, 1 - mean


@inner(forceinline=True)
def add_score(tally: Tally, decision: Any, baseline_weight: float) -> None:
    """Score one decision. `baseline_weight` is its inverse propensity if it played the baseline action, else 0."""
    reward, mean, weight = decision.reward, decision.mean, 0.0
    inverse = 1 / decision.chance if decision.chance > 0 else 1.0
    if decision.action == decision.greedy:
        weight = inverse
        _note_reward(tally, reward)
        tally.surprise += (reward - mean) ** 2 * tally.matched
    elif baseline_weight > 0:
        tally.challenges += 1
    if tally.high < math.inf:
        _note_bounded(tally, decision, weight)
    if tally.published and decision.chance > 0:
        tally.residual_variance += decision.variance / decision.chance
    tally.count += 1
    tally.noise = decision.noise

    score = mean + weight * (reward - mean)
    gain = decision.lead + weight * (reward - mean) - baseline_weight * (reward - mean + decision.lead)
    hope = score + decision.headroom
    values = v.pack((score, score, reward, weight * reward, mean, gain, hope, weight))
    step = float(tally.count)
    recent = step * step * step * step
    weights = v.pack((1.0, recent * recent, 1.0, 1.0, 1.0, 1.0, step, 1.0))
    tally.headroom += recent * recent * decision.headroom
    if tally.count == 1:
        v.store(tally.sums, _ORIGIN, values)
    weighted = v.multiply(weights, v.subtract(values, v.load(tally.sums, _ORIGIN)))
    ww, wwyy, heavy = v.multiply(weights, weights), v.multiply(weighted, weighted), inverse - 1
    _accumulate(tally.sums, _W, weights)
    _accumulate(tally.sums, _WW, ww)
    _accumulate(tally.sums, _WY, weighted)
    _accumulate(tally.sums, _WWY, v.multiply(weights, weighted))
    _accumulate(tally.sums, _WWYY, wwyy)
    _accumulate(tally.sums, _WWW, v.multiply(ww, weights))
    _accumulate(tally.sums, _WWWY, v.multiply(ww, weighted))
    _accumulate(tally.sums, _WWWYY, v.multiply(weights, wwyy))
    _accumulate(tally.sums, _WWWYYY, v.multiply(weighted, wwyy))
    # H is the variance that a series' importance weights give to a residual of variance 1.
    heaviness = v.pack((heavy, heavy, 0.0, 0.0, 0.0, (weight - baseline_weight) ** 2, heavy, 0.0))
    _accumulate(tally.sums, _WWH, v.multiply(ww, heaviness))


@inner(forceinline=True)
def mean_of(tally: Tally, series: int) -> float:
    return tally.sums[_ORIGIN, series] + tally.sums[_WY, series] / tally.sums[_W, series]


@inner(forceinline=True)
def recent_headroom(tally: Tally) -> float:
    return tally.headroom / tally.sums[_W, CURRENT]


@inner()
def spread_of(tally: Tally, series: int) -> tuple[float, float]:
    """The squared standard error of a series' mean, and its effective number of scores."""
    sums = tally.sums
    weight, square = sums[_W, series], sums[_WW, series]
    shift = sums[_WY, series] / weight
    scatter = max(sums[_WWYY, series] - shift * (2 * sums[_WWY, series] - shift * square), 0.0)
    # Until the rare, heavily weighted rows have come, the scores look far steadier than they are.
    scatter = max(scatter, sums[_WWH, series] * tally.surprise / max(tally.matched * (tally.matched + 1.0) / 2, 1.0))
    if tally.count < 2:
        return math.nan, 1.0
    return scatter / (weight * weight - square), weight * weight / square


@inner()
def skew_of(tally: Tally, series: int) -> float:
    """The skewness of a series' mean."""
    sums = tally.sums
    shift = sums[_WY, series] / sums[_W, series]
    cubes = sums[_WWWYYY, series] - shift * (
        3 * sums[_WWWYY, series] - shift * (3 * sums[_WWWY, series] - shift * sums[_WWW, series])
    )
    scale = math.sqrt(spread_of(tally, series)[0]) * sums[_W, series]
    return min(max(cubes / (scale * scale * scale), -1.0), 1.0) if scale > 0 else 0.0


@inner()
def stretched(z: float, skew: float) -> float:
    """How many standard errors to go towards a long tail, where a mean that is further out would also vary more."""
    pull = z * z * max(skew, 0.0) / 2
    return pull + math.sqrt(z * z + pull * pull)


@inner()
def reward_range(tally: Tally) -> tuple[float, float]:
    """The declared range or, where rewards have only ever taken two values, those."""
    if tally.high < math.inf:
        return tally.low, tally.high
    if (tally.lowest == 0 or tally.lowest == 1) and tally.lowest == tally.highest:
        return 0.0, 1.0
    if tally.at_lowest + tally.at_highest == tally.matched and tally.matched >= 10:
        return tally.lowest, tally.highest
    return -math.inf, math.inf


@inner()
def _student(z: float, freedom: float) -> float:
    """Student's quantile from the normal one, by Fisher's expansion."""
    square = z * z
    return z * (1 + (square + 1) / (4 * freedom) + ((5 * square + 16) * square + 3) / (96 * freedom * freedom))


@inner()
def interval_of(tally: Tally, series: int, z: float, gain: float) -> tuple[float, float, float, float]:
    """A series' value, standard error and bounds. The upper one allows for a `gain` that the scores have not seen."""
    value = centre = mean_of(tally, series)
    variance, rows = spread_of(tally, series)
    low, high = (-math.inf, math.inf) if series == GAIN else reward_range(tally)
    skew = 0.0
    if tally.published and series == DREAM:
        variance = (tally.residual_variance / rows + tally.model_variance) / rows
    elif high < math.inf:  # near a bound the scores hardly vary, and one pseudo-score at each bound makes up for it
        centre = (rows * min(max(value, low), high) + low + high) / (rows + 2)
        variance = (rows * rows * variance + (centre - low) ** 2 + (high - centre) ** 2) / (rows + 2) ** 2
    else:
        skew = skew_of(tally, series)
    if series == CURRENT:
        # A short stretch can miss the rare large rewards that the whole run has seen. And scores grow steadier only
        # while the policy changes, which is just when today's policy differs from those that were scored.
        whole, count = spread_of(tally, DREAM)
        if _BORROWED * whole * count / rows > variance:
            variance = _BORROWED * whole * count / rows
            skew = 0.0 if high < math.inf else skew_of(tally, DREAM) * math.sqrt(count / rows)
    error = math.sqrt(variance)
    value = min(max(value, low), high) if tally.count else math.nan
    if not error > 0:
        return value, error, math.nan, math.nan
    z = _student(z, max(rows - 1, 1.0))
    lower, upper = centre - stretched(z, -skew) * error, centre + stretched(z, skew) * error + gain
    return value, error, min(max(lower, low), value), max(min(upper, high), value)
