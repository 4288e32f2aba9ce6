"""`current`: the value of today's greedy policy, over the latest stretch of decisions."""

import math
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.online.estimators.base import (
    NEVER,
    Feed,
    Figures,
    OnlineEstimator,
    named,
    new_rows,
    ordered_propensity,
    unit_group,
)
from banditsim.online.estimators.dream import greedy_score, note_reward
from banditsim.online.estimators.readings import OPTIMISM, SIZE, VARIANCE, Reading, write_reading
from banditsim.online.estimators.series import (
    COUNT,
    Outcomes,
    Series,
    add,
    clear,
    new_outcomes,
    new_series,
    note_residual,
)
from banditsim.online.estimators.visits import Optimism, new_optimism, note_visit, optimism_of
from banditsim.online.records import has_reward

_SPANS, _SHORTEST_SPAN = 3, 10
FIRST, _GAIN, _SCORED = range(SIZE, SIZE + 3)
# Summed over a stretch: headroom; rows with none; staleness; rows with some; how far the model overrated those.
_HEADROOM, _SURE, _STALENESS, _STALE, _OVERRATED = range(5)


@struct
class CurrentSums(Struct):
    """Three series that start a span apart. The oldest is read, and starts afresh when a span ends."""

    derived = ("feed", "reading")

    feed: Feed
    cursor: int
    reading: Floats
    series: Series
    outcomes: Outcomes
    firsts: Integers  # the step at which each series began
    doubts: Matrix
    noise: float
    optimism: Optimism
    spans: int
    scored: int
    span_end: int


@inner()
def _restart(sums: CurrentSums, index: int) -> None:
    clear(sums.series, index)
    for column in range(sums.doubts.shape[1]):
        sums.doubts[index, column] = 0.0


@inner()
def _next_retirement(feed: Feed, step: int) -> int:
    soonest = NEVER
    for action in range(len(feed.retired_at)):
        soonest = min(soonest, feed.retired_at[action]) if feed.retired_at[action] >= step else soonest
    return soonest


@inner()
def _read(sums: CurrentSums) -> None:
    feed, out, oldest, rewards = sums.feed, sums.reading, sums.spans % _SPANS, sums.outcomes.count
    write_reading(out, 0, feed, sums.series, oldest, sums.outcomes, 1.0)
    count, doubts = sums.series.sums[oldest, COUNT], sums.doubts[oldest]
    since = 1 - (rewards - count / 2) / max(feed.learnt, rewards)  # the share of rewards after the stretch's middle
    out[_GAIN] = (doubts[_STALENESS] + tuning.POLICY_CHANGE * since * doubts[_HEADROOM]) / count
    out[FIRST], out[_SCORED] = sums.firsts[oldest] + 1 if count else np.nan, sums.scored
    out[OPTIMISM] = optimism_of(sums.optimism, feed) + max(doubts[_OVERRATED] / count, 0.0)
    if count > 0:  # neither part is taken to exceed the scores' own error
        error, misfit = math.sqrt(out[VARIANCE]), tuning.WRONG_MODEL * feed.parameters / sums.scored
        change = min(sums.noise * misfit, error) + min(sums.noise * doubts[_STALE] / count, error)
        out[VARIANCE] += (change * doubts[_SURE] / count) ** 2


def _update(sums: CurrentSums) -> None:
    feed, series, outcomes, doubts = sums.feed, sums.series, sums.outcomes, sums.doubts
    retirement = _next_retirement(feed, sums.cursor)
    for row in range(*new_rows(feed, sums.cursor)):
        decision, step = feed.buffer.decisions[np.uint64(row)], feed.buffer.first + row
        if step == retirement:  # earlier scores are of policies that could still take that action
            retirement = _next_retirement(feed, step + 1)
            for index in range(_SPANS):
                _restart(sums, index)
        if not has_reward(decision):
            continue
        note_reward(outcomes, feed, row)
        if step < feed.warmup:
            continue
        if sums.scored == sums.span_end:
            _restart(sums, sums.spans % _SPANS)
            sums.spans += 1
            sums.span_end += max(int(sums.scored * tuning.CURRENT_SPAN), _SHORTEST_SPAN)
        mean, group = decision.ordered_mean, unit_group(feed, row)
        score, weight, heaviness = greedy_score(decision, decision.ordered_greedy, mean, ordered_propensity(feed, row))
        if weight > 0:
            note_residual(outcomes, decision.reward - mean)
        for index in range(_SPANS):
            if series.sums[index, COUNT] == 0:
                sums.firsts[index] = step
            add(series, index, 1.0, score, heaviness, group)
            doubts[index, _HEADROOM] += decision.headroom
            doubts[index, _SURE] += decision.headroom == 0
            if decision.staleness > 0:
                doubts[index, _STALENESS] += decision.staleness
                doubts[index, _STALE] += 1
                doubts[index, _OVERRATED] += mean - score
        if group >= 0:
            note_visit(sums.optimism, decision, group, mean, score, weight)
        sums.scored, sums.noise = sums.scored + 1, decision.noise
    sums.cursor = feed.stop
    if feed.reading:
        _read(sums)


class Current(OnlineEstimator):
    """Scores are those of the model that had learnt all earlier decisions, so late rewards do not leave them behind.

    Today's policy has learnt more than those of the stretch. It can beat them only where they had headroom, so the
    upper bound allows for a part of that. Where rewards have fallen, it may have turned to actions that only look good
    for not having been played since. The lower bound allows for them to be overrated as much again as those played.
    And a wrong model changes its policy by chance even where it is sure, which adds to the variance.
    """

    update = _update

    def build(self) -> Struct:
        return CurrentSums(
            reading=np.zeros(_SCORED + 1),
            series=new_series(_SPANS, self.setting.groups),
            outcomes=new_outcomes(),
            firsts=np.zeros(_SPANS, dtype=np.int64),
            doubts=np.zeros((_SPANS, _OVERRATED + 1)),
            optimism=new_optimism(self.setting.groups),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        reading = Reading.of(readings)
        value, se, lower, upper = reading.interval(self.setting.level, at_stop, readings[..., _SCORED])
        interval = value, se, lower, np.minimum(upper + readings[..., _GAIN], reading.high)
        return named("current", interval) | {"current_from": readings[..., FIRST]}
