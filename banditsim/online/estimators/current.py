"""`current`: the value of today's greedy policy, over the latest stretch of decisions."""

from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Integers, Struct, struct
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
from banditsim.online.estimators.readings import OPTIMISM, SIZE, Reading, write_reading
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
    headroom: Floats
    staleness: Floats
    overrated: Floats  # how far rewards fell short of the model, where its best action could hardly be played
    optimism: Optimism
    spans: int
    scored: int
    span_end: int


@inner()
def _restart(sums: CurrentSums, index: int) -> None:
    clear(sums.series, index)
    sums.headroom[index] = sums.staleness[index] = sums.overrated[index] = 0.0


@inner()
def _next_retirement(feed: Feed, step: int) -> int:
    soonest = NEVER
    for action in range(len(feed.retired_at)):
        soonest = min(soonest, feed.retired_at[action]) if feed.retired_at[action] >= step else soonest
    return soonest


def _update(sums: CurrentSums) -> None:
    feed, series, outcomes = sums.feed, sums.series, sums.outcomes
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
            sums.headroom[index] += decision.headroom
            sums.staleness[index] += decision.staleness
            sums.overrated[index] += mean - score if decision.staleness > 0 else 0.0
        if group >= 0:
            note_visit(sums.optimism, decision, group, mean, score, weight)
        sums.scored += 1
    sums.cursor = feed.stop
    if feed.reading:
        out, oldest = sums.reading, sums.spans % _SPANS
        write_reading(out, 0, feed, series, oldest, outcomes, 1.0)
        count = series.sums[oldest, COUNT]
        since = 1 - (outcomes.count - count / 2) / max(feed.learnt, outcomes.count)  # share of rewards after the middle
        out[_GAIN] = (sums.staleness[oldest] + tuning.POLICY_CHANGE * since * sums.headroom[oldest]) / count
        out[FIRST], out[_SCORED] = sums.firsts[oldest] + 1 if count else np.nan, sums.scored
        out[OPTIMISM] = optimism_of(sums.optimism, sums.feed) + max(sums.overrated[oldest] / count, 0.0)


class Current(OnlineEstimator):
    """Scores are those of the model that had learnt all earlier decisions, so late rewards do not leave them behind.

    Today's policy has learnt more than those of the stretch. It can beat them only where they had headroom, so the
    upper bound allows for a part of that. Where rewards have fallen, it may have turned to actions that only look good
    for not having been played since. The lower bound allows for them to be overrated as much again as those played.
    """

    update = _update

    def build(self) -> Struct:
        return CurrentSums(
            reading=np.zeros(_SCORED + 1),
            series=new_series(_SPANS, self.setting.groups),
            outcomes=new_outcomes(),
            firsts=np.zeros(_SPANS, dtype=np.int64),
            headroom=np.zeros(_SPANS),
            staleness=np.zeros(_SPANS),
            overrated=np.zeros(_SPANS),
            optimism=new_optimism(self.setting.groups),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        reading = Reading.of(readings)
        value, se, lower, upper = reading.interval(self.setting.level, at_stop, readings[..., _SCORED])
        interval = value, se, lower, np.minimum(upper + readings[..., _GAIN], reading.high)
        return named("current", interval) | {"current_from": readings[..., FIRST]}
