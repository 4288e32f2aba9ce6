"""The classic estimators of a policy's mean reward: IPS, SNIPS, the direct method and doubly robust."""

import math

from banditsim.interval import Interval
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.intervals import spanning
from banditsim.offline.estimators.weighting import SelfNormalised
from banditsim.offline.reward_models import has_context
from banditsim.offline.weights import LoadedPolicy, WeightedPolicy
from banditsim.stats.intervals import mean_interval


def _direct(policy: LoadedPolicy, robust: Interval) -> Interval:
    """The model's error is nearly all of this estimate's, and only the doubly robust estimate measures it."""
    value = policy.rows.mean(policy.predictions.expected)
    if robust.value is None or robust.se is None:
        return Interval(value if policy.gives_value else None, None, robust.lower, robust.upper)
    return spanning(Interval(value, math.hypot(robust.se, value - robust.value), value, value), robust)


def classic_estimates(policy: WeightedPolicy, level: float) -> dict[str, Interval | None]:
    """`dm` and `dr` are None without context, and for a log that is read in pieces."""
    ips = snips = SelfNormalised(policy).interval(0.0, level)
    if policy.gives_value:
        # Its own error looks smallest just when the heavy rows are missing, so the bounds reach over those of SNIPS.
        own = mean_interval(policy.weighted_reward_sums, level)
        ips = spanning(own if own.width else Interval(own.value, own.se, own.value, own.value), snips)
    if not isinstance(policy, LoadedPolicy) or not has_context(policy.log):
        return {"ips": ips, "snips": snips, "dm": None, "dr": None}
    robust = Augmented(policy).interval(0.0, level)
    return {"ips": ips, "snips": snips, "dm": _direct(policy, robust), "dr": robust}
