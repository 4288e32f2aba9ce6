"""`dream`: the average value of the greedy policies used so far (Shen, Cai and Song, 2024), and its sequence.

A decision's score is m + 1{greedy action played} (reward - m) / p, with the greedy action's modelled mean m and its
propensity p as they stood at the decision. Its expectation is the value of that moment's greedy policy.
"""

import math
from typing import Any

import numpy as np

from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.online.estimators.base import (
    PRECISION,
    SUCCESS,
    Feed,
    Figures,
    OnlineEstimator,
    fire,
    late_change,
    named,
    new_rows,
    unit_group,
)
from banditsim.online.estimators.readings import OPTIMISM, SIZE, Reading, write_reading
from banditsim.online.estimators.sequences import Bets, is_supported, new_bets, place_bets, value_bound
from banditsim.online.estimators.series import (
    COUNT,
    Outcomes,
    Series,
    add,
    known_range,
    mean_of,
    new_outcomes,
    new_series,
    note_outcome,
    note_residual,
)
from banditsim.online.estimators.visits import Optimism, new_optimism, note_visit, optimism_of
from banditsim.online.records import has_reward

SCORES, WEIGHTS = range(2)
_LOWER, _UPPER, _SUPPORT, _SUPPORTED, _MATCHED, _FOREGONE, _PUBLISHED = range(SIZE, SIZE + 7)


@inner(forceinline=True)
def greedy_score(decision: Any, greedy: int, mean: float, propensity: float) -> tuple[float, float, float]:
    """A doubly robust score, its importance weight, and the variance that the weight gives to a residual."""
    inverse = 1 / propensity if propensity > 0 else 1.0
    weight = inverse if decision.action == greedy else 0.0
    return mean + weight * (decision.reward - mean), weight, inverse - 1


@inner(forceinline=True)
def known_propensity(feed: Feed, row: int, action: int, propensity: float) -> float:
    """The propensity if it was known before the draw, or else 0: a log may give only that of the action played."""
    probabilities = feed.buffer.probabilities
    others = probabilities[row, action] + probabilities[row, action - 1]
    return propensity if others == others or not feed.exact else 0.0


@inner(forceinline=True)
def note_reward(outcomes: Outcomes, feed: Feed, row: int) -> None:
    """Every reward tells of the tail. That of another action is first moved to where the greedy one's would lie."""
    decision, predictions, shift = feed.buffer.decisions[np.uint64(row)], feed.buffer.predictions, 0.0
    if decision.action != decision.greedy:
        gap = predictions[row, decision.greedy] - predictions[row, decision.action]
        shift = min(gap, outcomes.highest - decision.reward) if gap > 0 and outcomes.highest > decision.reward else 0.0
    note_outcome(outcomes, decision.reward, shift)


@struct
class DreamSums(Struct):
    derived = ("feed", "reading", "success", "precision")

    feed: Feed
    cursor: int
    reading: Floats
    success: float
    precision: float
    series: Series
    outcomes: Outcomes
    bets: Bets
    optimism: Optimism
    foregone: float  # the modelled leads of greedy actions that sticky units could not get, and that are not scored
    published: float  # the first term of the published variance


@inner()
def _bound(sums: DreamSums, sign: float, needed: float) -> float:
    bound = value_bound(sums.feed, sums.series, sums.bets, sums.outcomes, sign, needed)
    if sign < 0 and sums.optimism.returns:
        bound = max(
            bound - optimism_of(sums.optimism, sums.feed),
            known_range(sums.outcomes, sums.feed.low, sums.feed.high)[0],
        )
    if sign > 0 and sums.foregone > 0:
        high = known_range(sums.outcomes, sums.feed.low, sums.feed.high)[1]
        bound = min(bound + sums.foregone / sums.series.sums[SCORES, COUNT], high)
    hopeless = sign * bound >= sign * needed
    return bound if hopeless or is_supported(sums.series, WEIGHTS, sums.feed.exact != 0) else math.nan


@inner(forceinline=True)
def _watch(sums: DreamSums) -> None:
    """A bound lies beyond its mean, so most steps are settled by comparing the mean."""
    feed = sums.feed
    if mean_of(sums.series, SCORES) > sums.success:
        bound = _bound(sums, -1.0, sums.success)
        if bound > sums.success and bound - late_change(feed, -1, -1.0) > sums.success:
            fire(feed, SUCCESS, bound, sums.success)
    if sums.precision > 0:
        radius = (_bound(sums, 1.0, math.nan) - _bound(sums, -1.0, math.nan)) / 2
        if radius <= sums.precision:
            fire(feed, PRECISION, radius, sums.precision)


def _update(sums: DreamSums) -> None:
    feed, series, outcomes = sums.feed, sums.series, sums.outcomes
    for row in range(*new_rows(feed, sums.cursor)):
        decision = feed.buffer.decisions[np.uint64(row)]
        if not has_reward(decision):
            continue
        if feed.buffer.first + row >= feed.warmup:
            propensity, group = decision.greedy_propensity, unit_group(feed, row)
            score, weight, heaviness = greedy_score(decision, decision.greedy, decision.mean, propensity)
            limits = known_range(outcomes, feed.low, feed.high)
            if limits[0] > -math.inf or limits[1] < math.inf:
                known = known_propensity(feed, row, decision.greedy, propensity)
                terms = (decision.reward, decision.mean, mean_of(series, SCORES), 0.0, known)
                place_bets(sums.bets, SCORES, outcomes, limits, terms, weight, 0.0)
            add(series, SCORES, 1.0, score, heaviness, group)
            add(series, WEIGHTS, 1.0, weight, heaviness, group)
            if group >= 0:
                note_visit(sums.optimism, decision, group, decision.mean, score, weight)
                sums.foregone += decision.staleness if feed.sticky else 0.0
            if weight > 0:
                note_residual(outcomes, decision.reward - decision.mean)
            sums.published += decision.variance * (heaviness + 1)
        note_reward(outcomes, feed, row)
    sums.cursor = feed.stop
    if feed.watching:
        _watch(sums)
    if feed.reading:
        out = sums.reading
        write_reading(out, 0, feed, series, SCORES, outcomes, 1.0)
        out[OPTIMISM] = optimism_of(sums.optimism, sums.feed)
        out[_LOWER], out[_UPPER] = _bound(sums, -1.0, math.nan), _bound(sums, 1.0, math.nan)
        out[_SUPPORT], out[_SUPPORTED] = (
            mean_of(series, WEIGHTS),
            is_supported(series, WEIGHTS, feed.exact != 0),
        )
        out[_MATCHED], out[_PUBLISHED] = outcomes.residuals, sums.published
        out[_FOREGONE] = sums.foregone / max(series.sums[SCORES, COUNT], 1.0)


class Dream(OnlineEstimator):
    update = _update

    def build(self) -> Struct:
        setting = self.setting
        return DreamSums(
            reading=np.zeros(_PUBLISHED + 1),
            success=setting.threshold("success"),
            precision=setting.threshold("precision", "radius"),
            series=new_series(2, setting.groups),
            outcomes=new_outcomes(),
            bets=new_bets(1),
            optimism=new_optimism(setting.groups),
        )

    def figures(self, readings: Floats, at_stop: Any, model_variance: Any = None) -> Figures:
        """`model_variance`, the second term of the published variance, switches to that formula."""
        reading, lower, upper = Reading.of(readings), readings[..., _LOWER], readings[..., _UPPER]
        if model_variance is not None:
            with np.errstate(all="ignore"):
                variance = (readings[..., _PUBLISHED] / reading.count + model_variance) / reading.count
            reading = reading._replace(variance=variance, skewness=0.0)
        value, se, *bounds = reading.interval(self.setting.level)
        bounds[1] = np.minimum(bounds[1] + readings[..., _FOREGONE], reading.high)
        shown = np.where(at_stop, [lower, upper], bounds)  # at a stop, the very bounds that the monitors saw
        return named("dream", (value, se, *shown)) | {
            "sequence_lower": lower,
            "sequence_upper": upper,
            "support": readings[..., _SUPPORT],
            "supported": readings[..., _SUPPORTED],
            "matched": readings[..., _MATCHED],
        }
