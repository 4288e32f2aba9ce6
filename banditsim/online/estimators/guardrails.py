"""A second metric's mean: over all decisions, and under always taking each action.

An agent gives each action its own kind of context, so the plain mean among an action's decisions says little of the
action. Each decision is therefore weighted by 1 / p, and the weights are normalised. That is the doubly robust score
with the running mean as its model. A further weight of sqrt(typical p), which is fixed before the row, steadies the
variance. Half of the error goes to the mean over all decisions, and half is shared among the actions.
"""

from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting, named
from banditsim.online.estimators.block import Block
from banditsim.online.estimators.outcomes import Tails, add_outcomes, has_enough_units
from banditsim.stats.running import Running
from banditsim.stats.sequences import mixture_critical, radius, studentised


def guardrail(key: str, rule: Any) -> OnlineEstimator:
    """Its figures have all decisions, and then each action, along their first axis."""

    def add(block: Block, running: Running, setting: Setting) -> None:
        given = np.where(block.rewarded, block.chunk.metrics[..., setting.metrics.index(rule.metric)], np.nan)
        present = ~np.isnan(given)
        metric = np.nan_to_num(given)
        add_outcomes(running, f"{key}.outcomes", given, present, metric)
        weights = present[None] * 1.0
        if setting.actions:
            by_action = np.nan_to_num(block.visit_weights, nan=1.0) / np.sqrt(
                np.nan_to_num(block.typical_inverses, nan=1.0)
            )
            weights = np.concatenate([weights, present * by_action])
        running.add_mean(f"{key}.means", weights, weights * metric, block.units)
        running.add(f"{key}.count", weights > 0)
        running.add(f"{key}.squared weights", weights * weights)

    def figures(running: Running, setting: Setting) -> Figures:
        tails = Tails(running, f"{key}.outcomes")
        sums = running.sums(f"{key}.means")
        count = running[f"{key}.count"]
        sides = (rule.above is not None) + (rule.below is not None)
        shares = np.broadcast_to(np.maximum((count[1:] > 0).sum(axis=0), 1), count.shape).copy()
        shares[0] = 1
        critical = mixture_critical(count, setting.error / (2 * sides * shares), tuning.VALUE_SHARES)
        critical = studentised(critical, sums.df)
        weight_of_one = running[f"{key}.squared weights"] / sums.weight**2
        bounds = []
        for sign in (-1, 1):
            unseen = weight_of_one * tails.distance(sums.mean, sign)
            bound = sums.mean + sign * radius(sums.variance, sign * sums.third_cumulant, critical, unseen)
            is_normal = tails.is_light(sign) & (count >= tuning.LEAST_SCORES)
            holds = (np.isfinite(tails.limit(sign)) | is_normal) & has_enough_units(sums)
            bounds.append(np.where(holds, np.clip(bound, *tails.limits), np.nan))
        return named("metric", (sums.mean, sums.se, *bounds))

    return OnlineEstimator(add, figures)
