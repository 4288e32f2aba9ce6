"""The table of actions: each one's value, and its difference from the control, or else from the leader."""

import numpy as np

from banditsim.online.estimators.actions import ActionValues
from banditsim.online.estimators.base import PARTS, Figures, OnlineEstimator, Setting, named, no_scores
from banditsim.online.estimators.pairs import are_compared, pair_figures
from banditsim.stats.running import Running
from banditsim.stats.sums import Floats


def _sum_of(one: Floats, other: Floats) -> Floats:
    """The interval of a sum whose errors are not positively correlated: the distances to the bounds add in squares."""
    value = one[0] + other[0]
    below, above = (np.hypot(one[side] - one[0], other[side] - other[0]) for side in (2, 3))
    return np.array([value, np.hypot(one[1], other[1]), value - below, value + above])


def _negated(interval: Floats) -> Floats:
    value, se, lower, upper = interval
    return np.array([-value, se, -upper, -lower])


def _interval_of(place: np.ndarray, intervals: Floats) -> Floats:
    return np.take_along_axis(intervals, np.broadcast_to(place, intervals.shape), axis=1)


def _best(scores: Floats, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, np.nan_to_num(scores, nan=-1e300), -np.inf).argmax(axis=0)


def _places(intervals: Floats) -> np.ndarray:
    """Each action's position, in a shape that broadcasts against one part of the intervals."""
    return np.arange(intervals.shape[1]).reshape(-1, *[1] * (intervals.ndim - 2))


def _shown_values(
    values: ActionValues, own: Floats, anchor: np.ndarray, from_anchor: Floats, base: np.ndarray, from_base: Floats
) -> Floats:
    """Where all actions were on offer in the same rows, their values differ by their differences from `base`.

    An action that was dropped early is better known through its difference from the most played one, the `anchor`.
    """
    began_together = np.all(values.first_offer == values.first_offer[:1], axis=0)
    has_same_rows = began_together & (np.ptp(values.sums.weight, axis=0) == 0)
    of_anchor = _interval_of(anchor, own)
    indirect = _sum_of(of_anchor, from_anchor)
    value, se, lower, upper = np.where(has_same_rows & (indirect[1] < own[1]), indirect, own)
    level = of_anchor[0] + np.where(base == anchor, 0.0, _interval_of(base, from_anchor)[0])
    agreeing = level + np.where(_places(own) == base, 0.0, from_base[0])
    value = np.where(has_same_rows & np.isfinite(agreeing), agreeing, value)
    value, lower, upper = np.clip([value, lower, upper], *values.limits)
    return np.array([value, se, np.minimum(lower, value), np.maximum(upper, value)])


def _table_figures(running: Running, setting: Setting) -> Figures:
    """Intervals are arrays of the value, its error and its bounds, with the actions along their second axis."""
    if not setting.actions:
        return {}
    values = ActionValues(running, setting)
    figures = pair_figures(running, setting)
    own = np.array(values.interval())
    places = _places(own)
    pairs = np.array([figures["pair" + part] for part in PARTS]) if are_compared(setting) else None

    def less(place: np.ndarray) -> Floats:
        """Each action less the one at `place`."""
        if pairs is None:
            return np.where(places == place, np.nan, _sum_of(own, _negated(_interval_of(place, own))))
        return np.take_along_axis(pairs, np.broadcast_to(place, own.shape)[:, :, None], axis=2)[:, :, 0]

    contends = values.contends | ~values.contends.any(axis=0)
    anchor = _best(running["values.units"], contends)  # the most played, whose value is known best
    from_anchor = less(anchor)
    leader = _best(np.where(places == anchor, 0.0, from_anchor[0] - from_anchor[1]), contends)
    from_leader = less(leader)
    runner_up = _best(from_leader[0] - from_leader[1], (contends | (contends.sum(axis=0) < 2)) & (places != leader))
    reference = np.where(places == leader, runner_up, leader)
    if "control" in setting.named:
        reference = np.full_like(reference, setting.named["control"])
    difference = less(reference)

    shown = own
    if are_compared(setting):
        base = np.asarray(setting.named.get("control", leader))
        shown = _shown_values(values, own, anchor, from_anchor, base, less(base))
    figures |= named("arm", shown) | named("difference", difference)
    figures |= {"reference": np.where(reference == places, -1, reference), "leader": leader}
    figures |= {"observed": values.observed, "units": running["values.units"]}
    return figures | (named("visit", values.per_visit()) if values.is_by_unit else {})


ACTIONS = OnlineEstimator(no_scores, _table_figures, needs=("outcomes", "values", "pairs"))
