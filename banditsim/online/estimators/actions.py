"""Each action's value, and the difference between every two, valid at any look.

A difference is a weighted mean of the two actions' doubly robust scores, with one weight a row for both:
1 / (1/p_a + 1/p_b). A trend in the base rate then cancels, and rows that could hardly have played one of the two count
for little (Hadad, Hirshberg, Zhan, Wager and Athey, 2021). The weight may depend only on the past, or it would favour
some contexts. So where there are contexts, each 1/p is its average over the latest decisions.
"""

import math
from typing import Any

import numpy as np

from banditsim import limits, tuning
from banditsim.data.labels import find_label
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.online.estimators.base import (
    NEVER,
    NO_WINNER,
    WINNER,
    Feed,
    Figures,
    OnlineEstimator,
    fire,
    late_change,
    named,
    new_rows,
    ordered_propensity,
    unit_group,
)
from banditsim.online.estimators.contrasts import (
    Contrast,
    action_score,
    contrast_of,
    contrast_radius,
    modelled_mean,
    usable_tolerance,
)
from banditsim.online.estimators.dream import greedy_score
from banditsim.online.estimators.readings import SIZE, Reading, write_reading
from banditsim.online.estimators.sequences import is_supported
from banditsim.online.estimators.series import (
    WWH,
    Outcomes,
    Series,
    add,
    mean_of,
    new_outcomes,
    new_series,
    note_outcome,
    note_residual,
)
from banditsim.online.records import has_reward

_SCORE, _INVERSE, _FOR_WEIGHT = range(3)
_WINNER, _LEADER, _RUNNER_UP, _HEAD = range(4)
# For each action: its value; its difference from the leader and from the reference; the greedy policy's from it.
_FROM_LEADER, _FROM_REFERENCE, _GREEDY_GAIN, _EVIDENCE, _WIDTH = SIZE, SIZE + 4, SIZE + 8, SIZE + 12, SIZE + 13


@struct
class ActionSums(Struct):
    """The greedy policy is compared like an action. It has the first place in `pairs` and `inverses`."""

    derived = ("feed", "reading", "margin", "control", "offered", "terms")

    feed: Feed
    cursor: int
    reading: Floats
    has_context: int  # some row had one
    margin: float  # NaN without a `Winner` monitor
    control: int
    values: Series
    weights: Series
    pairs: Series  # empty past the limit on compared actions
    outcomes: Outcomes
    inverses: Floats  # the running averages of 1/p
    partly_offered: int  # some row lacked some action
    offered: Integers  # scratch
    terms: Matrix


@inner(forceinline=True)
def _pair(later: int, earlier: int) -> int:
    return later * (later - 1) // 2 + earlier


@inner(forceinline=True)
def _enter(sums: ActionSums, count: int, place: int, score: float, inverse: float, guess: float, exact: bool) -> None:
    average = sums.inverses[place] if sums.inverses[place] > 0 else float(sums.feed.buffer.predictions.shape[1])
    sums.offered[count], sums.terms[count, _SCORE], sums.terms[count, _INVERSE] = place, score, inverse
    sums.terms[count, _FOR_WEIGHT] = (inverse if inverse > 0 else math.inf) if exact else average
    sums.inverses[place] = average + (guess - average) / tuning.WEIGHT_MEMORY if guess > 0 else average


@inner()
def _add_row(sums: ActionSums, row: int) -> None:
    feed, outcomes, buffer = sums.feed, sums.outcomes, sums.feed.buffer
    decision, group, actions = buffer.decisions[row], unit_group(feed, row), buffer.predictions.shape[1]
    for column in range(0 if sums.has_context else buffer.contexts.shape[1]):
        sums.has_context |= buffer.contexts[row, column] == buffer.contexts[row, column]
    exact = not sums.has_context
    for action in range(actions):
        exact &= buffer.probabilities[row, action] >= 0
        if buffer.predictions[row, action] == -math.inf and feed.retired_at[action] > buffer.first + row:
            sums.partly_offered = 1
    exact &= not sums.partly_offered
    count, greedy = 0, decision.ordered_greedy
    if sums.has_context and buffer.first + row >= feed.warmup:
        score, _, heaviness = greedy_score(decision, greedy, decision.ordered_mean, ordered_propensity(feed, row))
        _enter(sums, count, 0, score, heaviness + 1, heaviness + 1, False)
        count += 1
    for action in range(actions):
        if buffer.predictions[row, action] != -math.inf:
            score, weight, inverse = action_score(feed, row, action, outcomes)
            add(sums.values, action, 1.0, score, inverse, group)
            add(sums.weights, action, 1.0, weight, inverse - 1, group)
            _enter(
                sums,
                count,
                action + 1,
                score,
                inverse,
                1 / buffer.probabilities[row, action] if inverse > 0 else 0.0,
                exact,
            )
            count += 1
    terms = sums.terms
    for one in range(count if len(sums.pairs.sums) else 0):
        for other in range(one):
            weight, place = 1 / (terms[one, _FOR_WEIGHT] + terms[other, _FOR_WEIGHT]), sums.offered[one]
            difference, heaviness = (
                terms[one, _SCORE] - terms[other, _SCORE],
                terms[one, _INVERSE] + terms[other, _INVERSE],
            )
            if sums.offered[other] == 0 and place == greedy + 1:
                difference = heaviness = 0.0
            if weight > 0:
                add(sums.pairs, _pair(place, sums.offered[other]), weight, difference, heaviness, group)
    note_residual(
        outcomes, decision.reward - modelled_mean(feed, row, decision.action, outcomes) if outcomes.count else 0.0
    )
    note_outcome(outcomes, decision.reward, 0.0)


@inner()
def _lead(sums: ActionSums, one: int, other: int) -> float:
    """The estimated difference of two actions; NaN if they were never on offer together."""
    if not len(sums.pairs.sums):
        return mean_of(sums.values, one) - mean_of(sums.values, other)
    mean = mean_of(sums.pairs, _pair(max(one, other) + 1, min(one, other) + 1))
    return mean if one > other else -mean


@inner()
def _difference(sums: ActionSums, one: int, other: int) -> tuple[float, float, float, float]:
    """The contrast of two actions, either of which may be -1 for the greedy policy."""
    if one == other or not len(sums.pairs.sums):
        return math.nan, math.nan, math.nan, math.nan
    mean, variance, df, scores = contrast_of(
        sums.feed, sums.pairs, _pair(max(one, other) + 1, min(one, other) + 1), sums.outcomes
    )
    if sums.has_context or sums.partly_offered:  # exact weights already leave out the rows that lack support
        for action in (one, other):
            variance = variance if action < 0 or is_supported(sums.weights, action, True) else math.nan
    return mean if one > other else -mean, variance, df, scores


@inner()
def _leader(sums: ActionSums, without: int, least_played: float) -> int:
    leader = -1
    for action in range(len(sums.values.sums)):
        live = action != without and sums.feed.retired_at[action] == NEVER and sums.values.sums[action, 0] > 0
        if live and sums.feed.played[action] >= least_played and (leader < 0 or _lead(sums, action, leader) > 0):
            leader = action
    return leader


@inner()
def _least_lead(sums: ActionSums, action: int, margin: float, error: float) -> float:
    """The lowest bound on an action's lead over a rival, or NaN as soon as one is not above -margin."""
    feed, least, margin = sums.feed, math.inf, usable_tolerance(sums.feed, sums.outcomes, margin)
    for rival in range(len(sums.values.sums)):
        if rival != action and feed.retired_at[rival] == NEVER:
            mean, variance, df, scores = _difference(sums, action, rival)
            if not mean + margin > math.sqrt(variance):
                return math.nan
            bound = mean - contrast_radius(variance, df, scores, feed.error, min(2 * error, 1.0))
            if not bound - late_change(feed, rival, 1.0) - late_change(feed, action, -1.0) > -margin:
                return math.nan
            least = min(least, bound)
    return least if least < math.inf else math.nan


@inner()
def _winner(sums: ActionSums, margin: float) -> tuple[int, float]:
    """Any action could be named wrongly, and each only by seeming to beat the best: so the error is split K ways."""
    leader = _leader(sums, -1, 0.0)
    bound = _least_lead(sums, leader, margin, sums.feed.error / len(sums.values.sums)) if leader >= 0 else math.nan
    return leader if bound == bound else -1, bound


@inner()
def _watch(sums: ActionSums) -> None:
    feed = sums.feed
    if sums.control >= 0:
        bound = _least_lead(sums, sums.control, sums.margin, feed.error / len(sums.values.sums))
        if bound == bound:
            fire(feed, NO_WINNER, -bound, sums.margin)
            return
    winner, bound = _winner(sums, sums.margin)
    if sums.control >= 0 and winner >= 0:  # a change must also surely beat the control
        mean, variance, df, scores = _difference(sums, winner, sums.control)
        error = 2 * feed.error / len(sums.values.sums)
        winner = winner if mean > contrast_radius(variance, df, scores, feed.error, min(error, 1.0)) else -1
    if winner >= 0 and not feed.stopping.fired:
        fire(feed, WINNER, bound, 0.0 - sums.margin)
        feed.stopping.action = winner


@inner()
def _read(sums: ActionSums) -> None:
    """An action that was hardly played often seems best by chance, and would make a poor reference for the others."""
    out, winner, most = sums.reading, _winner(sums, 0.0)[0], 0
    for action in range(len(sums.values.sums)):
        most = max(most, sums.feed.played[action] if sums.feed.retired_at[action] == NEVER else 0)
    leader = winner if winner >= 0 else _leader(sums, -1, tuning.PLAYABLE * most)
    runner_up = _leader(sums, leader, tuning.PLAYABLE * most)
    runner_up = runner_up if runner_up >= 0 else _leader(sums, leader, 0.0)
    out[_WINNER], out[_LEADER], out[_RUNNER_UP] = winner, leader, runner_up
    for action in range(len(sums.values.sums)):
        at = _HEAD + action * _WIDTH
        write_reading(out, at, sums.feed, sums.values, action, sums.outcomes, 1.0)
        if not is_supported(sums.weights, action, True):
            out[at + 1] = math.nan
        out[at + _EVIDENCE] = sums.values.sums[action, WWH] / 4
        reference = sums.control if sums.control >= 0 else runner_up if action == leader else leader
        for place, pair in enumerate(((action, leader), (action, reference), (-1, action))):
            known = leader >= 0 and (place != 1 or reference >= 0) and (place != 0 or not sums.partly_offered)
            for column, number in enumerate(_difference(sums, pair[0], pair[1] if known else pair[0])):
                out[at + SIZE + 4 * place + column] = number


def _update(sums: ActionSums) -> None:
    feed = sums.feed
    for row in range(*new_rows(feed, sums.cursor)):
        if has_reward(feed.buffer.decisions[np.uint64(row)]):
            _add_row(sums, row)
    sums.cursor = feed.stop
    if feed.watching:
        _watch(sums)
    if feed.reading:
        _read(sums)


class Actions(OnlineEstimator):
    update = _update

    def build(self) -> Struct:
        setting, count, rule = self.setting, len(self.setting.actions), self.setting.rules.get("winner")
        control = getattr(rule, "control", None)
        self.control = -1 if control is None else find_label(setting.actions, control)
        return ActionSums(
            reading=np.zeros(_HEAD + count * _WIDTH),
            margin=setting.threshold("winner", "margin"),
            control=self.control,
            values=new_series(count, setting.groups),
            weights=new_series(count, setting.groups),
            pairs=new_series(count * (count + 1) // 2 * (count <= limits.COMPARED_ACTIONS), setting.groups),
            outcomes=new_outcomes(),
            inverses=np.zeros(count + 1),
            offered=np.zeros(count + 1, dtype=np.int64),
            terms=np.zeros((count + 1, 3)),
        )

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        """Those that are by action have one more axis, the last."""
        level, table = self.setting.level, readings[..., _HEAD:].reshape(*readings.shape[:-1], -1, _WIDTH)
        leader, runner_up = (readings[..., [at]].astype(np.int64) for at in (_LEADER, _RUNNER_UP))

        def contrast(at: int) -> Any:
            return np.array(Contrast(*np.moveaxis(table[..., at : at + 4], -1, 0)).interval(level))

        def of(actions: Any, columns: Any) -> Any:
            return np.take_along_axis(columns, np.broadcast_to(actions, (4, *np.shape(actions))), axis=-1)

        own = Reading.of(table)
        values = np.array(own.interval(level, True, table[..., _EVIDENCE]))
        places = np.arange(table.shape[-2])
        reference = np.where(places == leader, runner_up, leader)
        reference = reference if self.control < 0 else np.full_like(reference, self.control)
        differences = contrast(_FROM_REFERENCE)
        if not len(self.sums.pairs.sums):
            value, se, lower, upper = of(reference, values)
            differences = _sum_of(values, np.array([-value, se, -upper, -lower]))
        # An action that was dropped early is better known through its difference from the leader.
        indirect = _sum_of(of(leader, values), contrast(_FROM_LEADER))
        indirect[[0, 2, 3]] = np.clip(indirect[[0, 2, 3]], own.low, own.high)
        values = np.where(indirect[1] < values[1], indirect, values)
        gains = contrast(_GREEDY_GAIN)
        gains[[0, 2, 3]] = np.clip(gains[[0, 2, 3]], own.low - own.high, own.high - own.low)
        gains = gains[..., self.setting.feed.retired_at == NEVER]
        best = of(np.nan_to_num(gains[0], nan=np.inf).argmin(axis=-1)[..., None], gains)[..., 0]
        personalising = (best[0], best[1], gains[2].min(axis=-1), np.fmin.reduce(gains[3], axis=-1))
        span = own.high - own.low
        differences[[0, 2, 3]] = np.clip(differences[[0, 2, 3]], -span, span)
        return {
            **named("arm", values),
            **named("difference", differences),
            **named("personalising", personalising),
            "reference": np.where(reference == places, -1, reference),
            "leader": leader[..., 0],
            "winner": readings[..., _WINNER].astype(np.int64),
        }


def _sum_of(one: Any, other: Any) -> Any:
    """The interval of a sum whose errors are not positively correlated (Zou and Donner, 2008)."""
    value = one[0] + other[0]
    below, above = (np.hypot(one[side] - one[0], other[side] - other[0]) for side in (2, 3))
    return np.array([value, np.hypot(one[1], other[1]), value - below, value + above])
