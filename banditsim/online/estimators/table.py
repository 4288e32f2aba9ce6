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


def _table_figures(running: Running, setting: Setting) -> Figures:
    """Intervals are arrays of the value, its error and its bounds, with the actions along their second axis."""
    if not setting.actions:
        return {}
    values = ActionValues(running, setting)
    figures = pair_figures(running, setting)
    own = np.array(values.interval())
    places = np.arange(setting.actions).reshape(-1, *[1] * (own.ndim - 2))

    def interval_of(place: np.ndarray, intervals: Floats) -> Floats:
        return np.take_along_axis(intervals, np.broadcast_to(place, intervals.shape), axis=1)

    def less(place: np.ndarray) -> Floats:
        """Each action less the one at `place`."""
        if not are_compared(setting):
            return np.where(places == place, np.nan, _sum_of(own, _negated(interval_of(place, own))))
        pairs = np.array([figures["pair" + part] for part in PARTS])
        return np.take_along_axis(pairs, np.broadcast_to(place, own.shape)[:, :, None], axis=2)[:, :, 0]

    def best(scores: Floats, allowed: np.ndarray) -> np.ndarray:
        return np.where(allowed, np.nan_to_num(scores, nan=-1e300), -np.inf).argmax(axis=0)

    contends = values.contends | ~values.contends.any(axis=0)
    anchor = best(running["values.units"], contends)  # the most played, whose value is known best
    from_anchor = less(anchor)
    leader = best(np.where(places == anchor, 0.0, from_anchor[0] - from_anchor[1]), contends)
    from_leader = less(leader)
    runner_up = best(from_leader[0] - from_leader[1], (contends | (contends.sum(axis=0) < 2)) & (places != leader))
    reference = np.where(places == leader, runner_up, leader)
    if "control" in setting.named:
        reference = np.full_like(reference, setting.named["control"])
    difference = less(reference)

    shown = own
    if are_compared(setting):
        # An action that was dropped early is better known through its difference from the most played one.
        indirect = _sum_of(interval_of(anchor, own), from_anchor)
        has_same_rows = np.all(values.first_offer == values.first_offer[:1], axis=0) & (
            np.ptp(values.sums.weight, axis=0) == 0
        )
        shown = np.where(has_same_rows & (indirect[1] < own[1]), indirect, own)
        # Where all were on offer in the same rows, values are shown so that they differ by the differences.
        base = np.asarray(setting.named.get("control", leader))
        level = interval_of(anchor, own)[0] + np.where(base == anchor, 0.0, interval_of(base, from_anchor)[0])
        agreeing = level + np.where(places == base, 0.0, less(base)[0])
        shown[0] = np.where(has_same_rows & np.isfinite(agreeing), agreeing, shown[0])
        shown[[0, 2, 3]] = np.clip(shown[[0, 2, 3]], *values.limits)
        shown[2], shown[3] = np.minimum(shown[2], shown[0]), np.maximum(shown[3], shown[0])
    figures |= named("arm", shown) | named("difference", difference)
    figures |= {"reference": np.where(reference == places, -1, reference), "leader": leader}
    figures |= {"observed": values.observed, "units": running["values.units"]}
    return figures | (named("visit", values.per_visit()) if values.is_by_unit else {})


ACTIONS = OnlineEstimator(no_scores, _table_figures, needs=("outcomes", "values", "pairs"))
