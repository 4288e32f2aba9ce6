"""Returning units: when each was last seen, and how much a policy gains from having seen them."""

import math
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import IntegerMatrix, Struct, struct
from banditsim.online.estimators.base import Feed
from banditsim.online.estimators.series import COUNT, Series, add, design_effect, mean_of, new_series

_SLOTS = 2**15  # a unit that shares its slot with a later one counts as new
_UNIT, _STEP = range(2)


def new_visits(groups: int) -> IntegerMatrix:
    return np.full((_SLOTS if groups else 0, 2), -1, dtype=np.int64)


@inner()
def visit(visits: IntegerMatrix, unit: int, step: int, since: int) -> bool:
    """Whether a unit has not been noted from step `since` on. If so, it is noted now."""
    slot = unit & (len(visits) - 1)
    if unit >= 0 and visits[slot, _UNIT] == unit and visits[slot, _STEP] >= since:
        return False
    if unit >= 0:
        visits[slot, _UNIT], visits[slot, _STEP] = unit, step
    return True


@struct
class Optimism(Struct):
    """A model has learnt from a returning unit's own rewards, so its scores there overrate its policy for new units.

    It may know the unit by its context. That shows in first visits, which then score lower than the rows around them.
    And where a unit is kept on one action, whether that is greedy depends on its own rewards. That shows in weights
    that do not average 1.
    """

    visits: IntegerMatrix
    series: Series  # first visits against their time; the importance weights; the scores
    recent_score: float
    recent_returns: float
    returns: float
    means: float  # the sum of the modelled ones
    headroom: float
    noise: float


def new_optimism(groups: int) -> Optimism:
    return Optimism(visits=new_visits(groups), series=new_series(3, groups))


@inner()
def note_visit(optimism: Optimism, decision: Any, group: int, mean: float, score: float, weight: float) -> None:
    series, share = optimism.series, optimism.recent_returns
    is_new = visit(optimism.visits, decision.unit, 0, 0)
    if is_new and share > 0:  # a regression of the shortfall on the share of returning units
        add(series, 0, share * share, (optimism.recent_score - score) / share, 0.0, -1)
    add(series, 1, 1.0, weight, 0.0, group)
    add(series, 2, 1.0, score, 0.0, group)
    rate = 1 / min(series.sums[2, COUNT], tuning.WEIGHT_MEMORY)
    optimism.recent_score += (score - optimism.recent_score) * rate
    optimism.recent_returns += (1 - is_new - share) * rate
    optimism.returns, optimism.means = optimism.returns + 1 - is_new, optimism.means + mean
    optimism.headroom, optimism.noise = optimism.headroom + decision.headroom, decision.noise


@inner()
def optimism_of(optimism: Optimism, feed: Feed) -> float:
    """How far to lower a lower bound. It is 0 without returning units.

    Fitting lifts the value on the units fitted by about the noise times the parameters for each unit (Akaike, 1973).
    That, and what first visits show, counts as far as units are alike from one visit to the next. On top come what
    dividing the weights by their mean would take off (Hájek, 1971), and the headroom that units' luck could fill.
    """
    series, count = optimism.series, optimism.series.sums[2, COUNT]
    if optimism.returns == 0:
        return 0.0
    of_weights, of_scores = design_effect(series, 1), design_effect(series, 2)
    fitted = optimism.noise * min(feed.parameters / max(count - optimism.returns, 1.0), 1.0)
    shown = max(mean_of(series, 0), 0.0) if series.sums[0, COUNT] else 0.0
    alike = 1.0 if feed.sticky else 1 - 1 / max(of_weights, of_scores)
    recognised = (fitted + shown) * alike * optimism.returns / count
    correction, weight = mean_of(series, 2) - optimism.means / count, mean_of(series, 1)
    luck = optimism.headroom / count * (of_scores - 1) / math.sqrt(of_scores) * (1 - 1 / of_weights)
    return recognised + luck + (max(correction * (1 - 1 / weight), 0.0) if weight > 0 else 0.0)
