"""The classic estimators of a policy's mean reward: IPS, SNIPS, the direct method and doubly robust."""

import math

from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import spanning
from banditsim.offline.estimators.robust import DoublyRobust, SelfNormalised
from banditsim.offline.weights import PolicyWeights
from banditsim.stats.intervals import mean_interval


def _direct(weighting: PolicyWeights, robust: Interval) -> Interval:
    """The model's error is nearly all of this estimate's, and only the doubly robust estimate measures it."""
    assert weighting.rows is not None
    value = float(weighting.rows.shares @ weighting.rows.predictions.expected)
    if robust.value is None or robust.se is None:
        return Interval(value if weighting.overlap.gives_value else None, None, robust.lower, robust.upper)
    return spanning(Interval(value, math.hypot(robust.se, value - robust.value), value, value), robust)


def classic_estimates(weighting: PolicyWeights, level: float) -> dict[str, Interval | None]:
    """`dm` and `dr` are None without context, and for a log that is read in pieces."""
    ips = snips = SelfNormalised(weighting, level).interval(0.0)
    if weighting.overlap.gives_value:
        # Its own error looks smallest just when the heavy rows are missing, so the bounds reach over those of SNIPS.
        own = mean_interval(weighting.overlap.unnormalised_mean(of_rewards=True), level)
        ips = spanning(own if own.width else Interval(own.value, own.se, own.value, own.value), snips)
    if weighting.rows is None or weighting.rows.log.context is None or not weighting.rows.log.context.features:
        return {"ips": ips, "snips": snips, "dm": None, "dr": None}
    robust = DoublyRobust(weighting, level).interval(0.0)
    return {"ips": ips, "snips": snips, "dm": _direct(weighting, robust), "dr": robust}
