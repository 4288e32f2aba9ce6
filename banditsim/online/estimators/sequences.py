"""Confidence sequences: bounds that hold at every step at once, so that one may look as often as one likes."""

import math

from banditsim.jit.compile import inner
from banditsim.jit.structs import Struct, struct
from banditsim.online.estimators.dream import (
    CEILING,
    DREAM,
    GAIN,
    SUPPORT,
    Tally,
    mean_of,
    skew_of,
    spread_of,
    stretched,
)

_TIGHTEST_AT = 300  # scores
_LEAST_SCORES = 50
_LEAST_UNUSUAL = 10  # rewards other than the commonest, without which the sample variance means nothing
_ALLOWANCE = 0.5
_BETS = 12


@struct
class Sequence(Struct):
    error: float
    mixture: float
    finite: int  # use the finite-sample sequence throughout, not only while rewards are too rare for the other
    parameters: float  # in the reward model, over all actions


def new_sequence(*, level: float, finite: bool, parameters: int) -> Sequence:
    error = 1 - level
    mixture = (-2 * math.log(error) + math.log(1 - 2 * math.log(error))) / _TIGHTEST_AT
    return Sequence(error=error, mixture=mixture, finite=finite, parameters=parameters)


@inner()
def anytime_z(sequence: Sequence, tally: Tally, series: int) -> float:
    """The normal-mixture sequence's radius, in standard errors."""
    information, error = sequence.mixture * tally.count, sequence.error
    if series == CEILING:  # weights t / t* add up in squares to t^3 / 3 t*^2, which replaces t
        information *= (tally.count / _TIGHTEST_AT) ** 2
        error = min(2 * error, 1.0)  # it has only one side
    return math.sqrt((1 + 1 / information) * math.log((information + 1) / (error * error)))


@inner()
def _normal_reach(sequence: Sequence, tally: Tally, series: int, sign: float) -> float:
    """From a series' mean to its lower (sign -1) or upper (sign 1) bound."""
    errors = stretched(anytime_z(sequence, tally, series), sign * skew_of(tally, series))
    return sign * errors * math.sqrt(spread_of(tally, series)[0])


@inner()
def _finite_share(sequence: Sequence, tally: Tally, side: int) -> float:
    """An empirical-Bernstein lower bound by Fan's inequality, as the best of a few fixed bets."""
    reach, evidence = tally.truncation + 1, math.log(2 * _BETS / sequence.error)
    best, bet = 0.0, 0.9
    for _ in range(_BETS):
        cost = reach * evidence - (math.log(1 - bet) + bet) * tally.side_squares[side] / reach
        best = max(best, (tally.side_sums[side] - cost / bet) / tally.count)
        bet /= 2
    return best


@inner(forceinline=True)
def _is_regular(tally: Tally) -> bool:
    unusual = tally.matched - max(tally.at_lowest, tally.at_highest, tally.at_zero)
    return tally.count >= _LEAST_SCORES and unusual >= _LEAST_UNUSUAL


@inner()
def is_supported(tally: Tally) -> bool:
    """Whether the weights average 1, as they do if the greedy action always had a chance of being played."""
    return not mean_of(tally, SUPPORT) + 3 * math.sqrt(spread_of(tally, SUPPORT)[0]) < 0.95


@inner()
def value_bound(sequence: Sequence, tally: Tally, sign: float) -> float:
    """The lower (sign -1) or upper (sign 1) bound on what `dream` estimates; NaN while there is none."""
    if tally.count < _LEAST_SCORES or not is_supported(tally):
        return math.nan
    if _is_regular(tally) and not sequence.finite:
        bound = mean_of(tally, DREAM) + _normal_reach(sequence, tally, DREAM, sign)
        return min(max(bound, tally.low), tally.high)
    if tally.high == math.inf:
        return math.nan
    distance = (tally.high - tally.low) * _finite_share(sequence, tally, int(sign > 0))
    return tally.high - distance if sign > 0 else tally.low + distance


@inner()
def ceiling(sequence: Sequence, tally: Tally) -> float:
    """An upper bound on what more learning could reach: scores plus headroom, plus an allowance for a wrong model."""
    bound = mean_of(tally, CEILING) + _ALLOWANCE * tally.noise * math.sqrt(sequence.parameters / tally.count)
    if _is_regular(tally) and not sequence.finite and is_supported(tally):
        bound += _normal_reach(sequence, tally, CEILING, 1.0)
    else:
        bound = value_bound(sequence, tally, 1.0) + max(bound - mean_of(tally, DREAM), 0.0)
    return tally.high if bound > tally.high else bound


@inner()
def gain_bound(sequence: Sequence, tally: Tally) -> float:
    """The lower bound on the greedy policies' gain over the baseline action."""
    if not (_is_regular(tally) and tally.challenges >= _LEAST_UNUSUAL and is_supported(tally)):
        return math.nan
    return mean_of(tally, GAIN) + _normal_reach(sequence, tally, GAIN, -1.0)
