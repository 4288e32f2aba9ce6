"""Second metrics, watched over all decisions and among those of each action."""

import math
from typing import Any

import numpy as np

from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.online.estimators.base import (
    GUARDRAIL,
    Feed,
    Figures,
    OnlineEstimator,
    Setting,
    fire,
    named,
    new_rows,
    unit_group,
)
from banditsim.online.estimators.sequences import Bets, new_bets, place_bets, sequence_bound
from banditsim.online.estimators.series import (
    COUNT,
    Outcomes,
    Series,
    add,
    known_range,
    mean_of,
    moments_of,
    new_outcomes,
    new_series,
    note_outcome,
    note_residual,
)
from banditsim.online.records import has_reward


@struct
class MetricSums(Struct):
    """The first series is of all decisions. Half of the error goes to it, and half to those of the actions."""

    derived = ("feed", "reading", "column", "above", "below")

    feed: Feed
    cursor: int
    reading: Floats
    column: int
    above: float
    below: float
    series: Series
    outcomes: Outcomes
    bets: Bets


@inner()
def _bound(sums: MetricSums, index: int, sign: float, needed: float) -> float:
    low, high = known_range(sums.outcomes, -math.inf, math.inf)
    parts = (2 if index == 0 else 2 * (len(sums.series.sums) - 1)) * (2 if sums.above + sums.below < math.inf else 1)
    side = (sign, sums.feed.error / parts, high if sign > 0 else low, sums.series.sums[index, COUNT], needed)
    return sequence_bound(sums.feed, sums.series, sums.bets, index, sums.outcomes, side)


def _update(sums: MetricSums) -> None:
    feed, series, outcomes = sums.feed, sums.series, sums.outcomes
    for row in range(*new_rows(feed, sums.cursor)):
        decision, value = feed.buffer.decisions[row], feed.buffer.metrics[row, sums.column]
        if value != value or not has_reward(decision):
            continue
        limits, overall = known_range(outcomes, -math.inf, math.inf), mean_of(series, 0)
        for index in (0, decision.action + 1):
            place_bets(sums.bets, index, outcomes, limits, (value, 0.0, mean_of(series, index), 0.0, 0.0), 1.0, 0.0)
            add(series, index, 1.0, value, 1.0, unit_group(feed, row))
        note_outcome(outcomes, value, 0.0)
        note_residual(outcomes, value - overall if overall == overall else 0.0)
        for index in (0, decision.action + 1):
            for sign, threshold in ((-1.0, sums.above), (1.0, sums.below)):
                if feed.watching and not feed.stopping.fired and sign * mean_of(series, index) < sign * threshold:
                    bound = _bound(sums, index, sign, threshold)
                    if sign * bound < sign * threshold:
                        fire(feed, GUARDRAIL, bound, threshold)
                        feed.stopping.action, feed.stopping.metric = index - 1, sums.column
    sums.cursor = feed.stop
    for index in range(len(series.sums) if feed.reading else 0):
        out, at = sums.reading, 4 * index
        out[at], out[at + 1] = mean_of(series, index), math.sqrt(moments_of(series, index, 0.0)[0])
        out[at + 2], out[at + 3] = _bound(sums, index, -1.0, math.nan), _bound(sums, index, 1.0, math.nan)


class Metric(OnlineEstimator):
    update = _update

    def __init__(self, rule: Any, setting: Setting) -> None:
        self.rule = rule
        super().__init__(setting)

    def build(self) -> Struct:
        setting, rule, count = self.setting, self.rule, len(self.setting.actions) + 1
        return MetricSums(
            reading=np.zeros(4 * count),
            column=setting.metrics.index(rule.metric),
            above=math.nan if rule.above is None else rule.above,
            below=math.nan if rule.below is None else rule.below,
            series=new_series(count, setting.groups),
            outcomes=new_outcomes(),
            bets=new_bets(count),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        """Along the last axis: all decisions, then each action's."""
        return named("metric", np.moveaxis(readings.reshape(*readings.shape[:-1], -1, 4), -1, 0))
