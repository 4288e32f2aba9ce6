"""`ceiling`: an upper bound, at any look, on what more learning could reach."""

import math
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.online.estimators.base import (
    FUTILITY,
    Feed,
    Figures,
    OnlineEstimator,
    fire,
    late_change,
    new_rows,
    ordered_propensity,
    unit_group,
)
from banditsim.online.estimators.dream import SCORES, WEIGHTS, greedy_score, known_propensity, note_reward
from banditsim.online.estimators.sequences import Bets, is_supported, new_bets, place_bets, sequence_bound
from banditsim.online.estimators.series import (
    COUNT,
    Outcomes,
    Series,
    W,
    add,
    known_range,
    mean_of,
    new_outcomes,
    new_series,
    note_residual,
)
from banditsim.online.records import has_reward


@struct
class CeilingSums(Struct):
    """Each score gets its headroom, and is weighted by its number, so that the untrained model's are forgotten."""

    derived = ("feed", "reading", "futility")

    feed: Feed
    cursor: int
    reading: Floats
    futility: float
    series: Series
    outcomes: Outcomes
    bets: Bets
    headroom: float
    staleness: float  # the part of it that the model expects, and that is no error
    noise: float


@inner()
def _ceiling(sums: CeilingSums, needed: float) -> float:
    feed, series = sums.feed, sums.series
    count, high = series.sums[SCORES, COUNT], known_range(sums.outcomes, feed.low, feed.high)[1]
    headroom = sums.headroom / series.sums[SCORES, W]
    scores = count * (count / tuning.TIGHTEST_AT) ** 2  # weights t / t* add up in squares to t^3 / 3 t*^2
    side = (1.0, feed.error, high, scores, needed + headroom)
    bound = sequence_bound(feed, series, sums.bets, SCORES, sums.outcomes, side)
    if bound < high:  # the scores' error and the model's are independent, and add in squares
        radius, error = max(bound - mean_of(series, SCORES), 0.0), headroom - sums.staleness / series.sums[SCORES, W]
        bound += math.sqrt(radius * radius + error * error) - radius - error
        bound += tuning.WRONG_MODEL * sums.noise * feed.parameters / count
    if not bound >= needed and not is_supported(series, WEIGHTS, feed.exact != 0):
        return math.nan
    return high if bound > high else bound


def _update(sums: CeilingSums) -> None:
    feed, series, outcomes = sums.feed, sums.series, sums.outcomes
    for row in range(*new_rows(feed, sums.cursor)):
        decision = feed.buffer.decisions[np.uint64(row)]
        if not has_reward(decision):
            continue
        if feed.buffer.first + row >= feed.warmup:
            greedy, mean, headroom = decision.ordered_greedy, decision.ordered_mean, np.float64(decision.headroom)
            propensity, group, number = (
                ordered_propensity(feed, row),
                unit_group(feed, row),
                series.sums[SCORES, COUNT] + 1,
            )
            score, weight, heaviness = greedy_score(decision, greedy, mean, propensity)
            limits = known_range(outcomes, feed.low, feed.high)
            if limits[1] < math.inf:
                centre = mean_of(series, SCORES) - sums.headroom / series.sums[SCORES, W]
                terms = (decision.reward, mean, centre, headroom, known_propensity(feed, row, greedy, propensity))
                place_bets(sums.bets, SCORES, outcomes, limits, terms, weight, number)
            add(series, SCORES, number, score + headroom, heaviness, group)
            add(series, WEIGHTS, 1.0, weight, heaviness, group)
            if weight > 0:
                note_residual(outcomes, decision.reward - mean)
            sums.headroom, sums.noise = sums.headroom + number * headroom, decision.noise
            sums.staleness += number * decision.staleness
        note_reward(outcomes, feed, row)
    sums.cursor = feed.stop
    if feed.watching and min(mean_of(series, SCORES), feed.high) < sums.futility:
        bound = _ceiling(sums, sums.futility)
        if bound < sums.futility and bound + late_change(feed, -1, 1.0) < sums.futility:
            fire(feed, FUTILITY, bound, sums.futility)
    if feed.reading:
        sums.reading[0] = _ceiling(sums, math.nan)


class Ceiling(OnlineEstimator):
    update = _update

    def build(self) -> Struct:
        return CeilingSums(
            reading=np.zeros(1),
            futility=self.setting.threshold("futility"),
            series=new_series(2, self.setting.groups),
            outcomes=new_outcomes(),
            bets=new_bets(1),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        return {"ceiling": readings[..., 0]}
