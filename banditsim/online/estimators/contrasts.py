"""Differences between two ways of acting, from doubly robust scores on the same rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from banditsim import tuning
from banditsim.data.labels import find_label
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.online.estimators.base import (
    BASELINE,
    Feed,
    Figures,
    OnlineEstimator,
    fire,
    late_change,
    named,
    new_rows,
    unit_group,
)
from banditsim.online.estimators.dream import greedy_score
from banditsim.online.estimators.readings import one_look_critical
from banditsim.online.estimators.sequences import anytime_critical, is_supported
from banditsim.online.estimators.series import (
    COUNT,
    WWH,
    Outcomes,
    Series,
    add,
    has_enough_units,
    has_known_tails,
    mean_of,
    moments_of,
    new_outcomes,
    new_series,
    note_outcome,
    note_residual,
    residual_variance,
    within_range,
)
from banditsim.online.estimators.visits import Optimism, new_optimism, note_visit, optimism_of
from banditsim.online.records import has_reward

_GAINS, _WEIGHTS = range(2)
_EVEN_SPLIT = 16  # unweighted scores of an even split have this many times the weights' sum of squares of weighted ones


@inner(forceinline=True)
def modelled_mean(feed: Feed, row: int, action: int, outcomes: Outcomes) -> float:
    """Differences are those of the model that decided. The level is that of the one that had learnt all before."""
    decision, predictions = feed.buffer.decisions[np.uint64(row)], feed.buffer.predictions
    gap = predictions[row, action] - predictions[row, decision.greedy]
    return within_range(outcomes, decision.mean + gap if gap == gap else decision.mean)


@inner(forceinline=True)
def action_score(feed: Feed, row: int, action: int, outcomes: Outcomes) -> tuple[float, float, float]:
    """An action's doubly robust score, its importance weight, and its inverse propensity.

    Where a log gives only the played action's propensity, the last is right on average. Where it is 0, so is the last.
    """
    decision, propensity = feed.buffer.decisions[np.uint64(row)], feed.buffer.probabilities[row, action]
    mean = modelled_mean(feed, row, action, outcomes)
    inverse = 1 / propensity if propensity > 0 else 0.0
    weight = inverse if action == decision.action else 0.0
    other = feed.buffer.probabilities[row, action - 1]
    return mean + weight * (decision.reward - mean), weight, inverse if other + propensity >= 0 else weight * weight


@register_jitable
def contrast_radius(variance: Any, df: Any, scores: Any, level_error: float, error: float) -> Any:
    return anytime_critical(scores, df, level_error, error) * np.sqrt(variance)


@inner()
def contrast_of(feed: Feed, series: Series, index: int, outcomes: Outcomes) -> tuple[float, float, float, float]:
    """A difference's mean, variance and degrees of freedom, and the weight of evidence that sizes its sequence.

    The variance is the larger of the observed and the expected one. Their sum's exponential is a supermartingale
    whatever the tails (Delyon, 2009), so a difference needs no limit on the rewards and no correction for skew.
    """
    variance, _, df = moments_of(series, index, residual_variance(outcomes))
    events = tuning.LEAST_EVENTS if has_known_tails(outcomes, feed.low, feed.high) else tuning.LEAST_SCORES
    known = series.sums[index, COUNT] >= tuning.LEAST_SCORES and outcomes.events >= events and variance > 0
    known = known and has_enough_units(series, index)
    return mean_of(series, index), variance if known else math.nan, max(df, 1.0), series.sums[index, WWH]


@inner(forceinline=True)
def usable_tolerance(feed: Feed, outcomes: Outcomes, tolerance: float) -> float:
    """To call one side no worse by more than a tolerance is to bound the other's tail, which must then be known."""
    return tolerance if tolerance <= 0 or has_known_tails(outcomes, feed.low, feed.high) else 0.0


class Contrast(NamedTuple):
    mean: Any
    variance: Any
    df: Any
    scores: Any

    def interval(self, level: float, any_look: Any = True) -> tuple[Any, Any, Any, Any]:
        with np.errstate(all="ignore"):
            se, radius = (
                np.sqrt(self.variance),
                contrast_radius(self.variance, self.df, self.scores, 1 - level, 1 - level),
            )
            if not np.all(any_look):
                radius = np.where(any_look, radius, one_look_critical(level, self.df) * se)
        return self.mean, se, self.mean - radius, self.mean + radius


@struct
class GainSums(Struct):
    derived = ("feed", "reading", "baseline", "margin")

    feed: Feed
    cursor: int
    reading: Floats
    baseline: int
    margin: float
    series: Series
    outcomes: Outcomes
    optimism: Optimism


@inner()
def _read_gain(sums: GainSums) -> float:
    """Write the reading, and return the one-sided lower sequence."""
    out, error = sums.reading, sums.feed.error
    out[0], out[1], out[2], out[3] = contrast_of(sums.feed, sums.series, _GAINS, sums.outcomes)
    if not is_supported(sums.series, _WEIGHTS, sums.feed.exact != 0):
        out[1] = math.nan
    out[3] /= _EVEN_SPLIT
    out[5] = optimism_of(sums.optimism, sums.feed)
    out[4] = out[0] - out[5] - contrast_radius(out[1], out[2], out[3], error, min(2 * error, 1.0))
    return out[4]


def _update(sums: GainSums) -> None:
    feed, outcomes, baseline = sums.feed, sums.outcomes, sums.baseline
    for row in range(*new_rows(feed, sums.cursor)):
        decision = feed.buffer.decisions[np.uint64(row)]
        if not has_reward(decision):
            continue
        offered = baseline < feed.buffer.predictions.shape[1] and feed.buffer.predictions[row, baseline] != -math.inf
        if offered and feed.buffer.first + row >= feed.warmup:
            gain = heaviness = 0.0
            group = unit_group(feed, row)
            score, weight, inverse = action_score(feed, row, baseline, outcomes)
            greedy = greedy_score(decision, decision.greedy, decision.mean, decision.greedy_propensity)
            if group >= 0:
                note_visit(sums.optimism, decision, group, decision.mean, greedy[0], greedy[1])
            if decision.greedy != baseline:
                gain, heaviness = greedy[0] - score, greedy[2] + 1 + inverse
                if greedy[1] + weight > 0:
                    note_residual(outcomes, decision.reward - modelled_mean(feed, row, decision.action, outcomes))
                add(sums.series, _WEIGHTS, 1.0, (greedy[1] + weight) / 2, heaviness / 4 - 1, group)
            add(sums.series, _GAINS, 1.0, gain, heaviness, group)
        note_outcome(outcomes, decision.reward, 0.0)
    sums.cursor = feed.stop
    if feed.watching and mean_of(sums.series, _GAINS) > sums.margin:
        bound, needed = _read_gain(sums), -usable_tolerance(feed, outcomes, -sums.margin)
        if bound > needed and bound - late_change(feed, baseline, 1.0) - late_change(feed, -1, -1.0) > needed:
            fire(feed, BASELINE, bound, sums.margin)
    if feed.reading:
        _read_gain(sums)


class Gain(OnlineEstimator):
    """How far the greedy policies beat the action of a `Baseline` monitor, where that was on offer."""

    update = _update

    def build(self) -> Struct:
        setting, rule = self.setting, self.setting.rules["baseline"]
        return GainSums(
            reading=np.zeros(6),
            baseline=find_label(setting.actions, rule.action),
            margin=rule.margin,
            series=new_series(2, setting.groups),
            outcomes=new_outcomes(),
            optimism=new_optimism(setting.groups),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        value, se, lower, upper = Contrast(*np.moveaxis(readings[..., :4], -1, 0)).interval(self.setting.level, at_stop)
        return named("gain", (value, se, lower - readings[..., 5], upper)) | {"gain_sequence_lower": readings[..., 4]}
