"""`ceiling`: an upper bound, at any look, on what more learning could reach. It rests on the reward model.

Each greedy score gets the model's lead of its best action over the greedy one, and the headroom: how far another
action could plausibly exceed the best. Scores are weighted by their step, so that those of the untrained model fade,
and the upper confidence sequence of their mean is taken. Its radius and the mean headroom add in squares, and a term
for a wrong model, in proportion to its parameters over the scores, comes on top. The model is the in-order one, which
never learns a warm start. The ceiling is never below the upper bound of always taking one action, which needs no model.

A stale warm start makes the agent play so badly that the model sees little of the better actions, and understates its
lead. So after a warm start there is no ceiling while the mean lead is larger than the radius, and it is never below the
upper bound of the rewards that exploring has had.
"""

import numpy as np

from banditsim import tuning
from banditsim.online.estimators.actions import ActionValues
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting
from banditsim.online.estimators.block import Block, masked, pick
from banditsim.online.estimators.dream import residual_variance, support
from banditsim.online.estimators.outcomes import Tails
from banditsim.online.estimators.values import Value, add_greedy_bets, add_value, greedy_scores
from banditsim.stats.running import Running, padded
from banditsim.stats.sums import Floats

_NOMINAL_STEP = 4_096  # at which the bets have their usual stakes
_LARGEST_STAKE = 0.4  # with more, a bet could not afford the model's part of a score when p is one half


def _learnt_before(block: Block, running: Running) -> Floats:
    """How many rewards of each slot the model had learnt before each row."""
    slots = np.arange(block.in_order.shape[-1]).reshape(-1, *[1] * block.rewarded.ndim)
    learnt = (slots == block.decisions["action"]) & block.rewarded
    earlier = padded(running.before.get("ceiling.learnt", np.zeros((*learnt.shape[:-1], 1))), learnt.shape[:-1])
    running.add("ceiling.learnt", learnt)
    return earlier[: len(learnt)] + (learnt.cumsum(axis=-1, dtype=np.int32) - learnt)


def _lead_and_headroom(block: Block, running: Running, setting: Setting) -> tuple[Floats, Floats, Floats]:
    """Also the noise's standard deviation."""
    means = np.ascontiguousarray(np.moveaxis(block.in_order, -1, 0))
    leverages = np.moveaxis(block.chunk.leverages, -1, 0).astype(np.float64, order="C")
    level = np.minimum(leverages, 1 / _learnt_before(block, running))
    allowances = tuning.HEADROOM_ERRORS**2 * level + tuning.HEADROOM_CONTEXT_ERRORS**2 * (leverages - level)
    noise = np.sqrt(block.decisions["noise"], dtype=np.float64)
    span = setting.high - setting.low
    if span < np.inf:  # while no reward has differed, the next could: count half of one
        noise = np.where(noise > 0, noise, span / np.sqrt(2.0 * block.steps + 2))
    top = means.max(axis=0)
    is_best = means == top
    reaches = means - top + noise * np.sqrt(allowances + (allowances * is_best).max(axis=0))
    is_rival = ~is_best | (is_best.sum(axis=0) > 1)
    headroom = np.maximum(np.where(is_rival, reaches, 0.0).max(axis=0), 0.0)
    lead = top - pick(means, block.greedy.slot)
    if setting.rescale:  # an outlying context throws a mean far past any reward
        lowest, highest = block.range_before(running, "ceiling")
        most = np.maximum(highest - lowest, 0.0) if span == np.inf else span
        lead = np.minimum(lead, most)
        headroom = np.minimum(headroom, most)
    return masked(lead, block.scored), masked(headroom, block.scored), noise


def _add(block: Block, running: Running, setting: Setting) -> None:
    lead, headroom, noise = _lead_and_headroom(block, running, setting)
    counted, scores, inflation = greedy_scores(block)
    place = np.maximum(block.steps + 1.0 - setting.warmup, 0.0)
    weights = counted * place
    add_value(running, "ceiling.scores", block, weights, scores + lead + headroom, inflation)
    running.add("ceiling.headroom", weights * headroom)
    running.add("ceiling.noise", weights * masked(noise, block.scored))
    if setting.warm_started:
        running.add("ceiling.lead", weights * lead)
        is_exploring = block.scored & (block.greedy.weight == 0)
        add_value(running, "ceiling.explored", block, is_exploring, block.reward)
    stake = place / _NOMINAL_STEP
    add_greedy_bets(running, "ceiling.bets", block, setting, 1, stake, offset=lead + headroom, largest=_LARGEST_STAKE)


def _figures(running: Running, setting: Setting) -> Figures:
    tails = Tails.of_rewards(running, setting)
    value = Value(running, "ceiling.scores", setting, tails, residual_variance(running))
    count = value.count
    rows = count * (count / tuning.CEILING_TIGHTEST_AT) ** 2  # weights t add up in squares to t^3 / 3
    bound = value.sequence_bound("ceiling.bets", 1, setting.error, rows)
    radius = np.maximum(bound - value.sums.mean, 0.0)
    headroom = running["ceiling.headroom"] / value.sums.weight
    wrong_model = tuning.WRONG_MODEL * running["ceiling.noise"] / value.sums.weight * setting.parameters / count
    ceiling = bound + np.hypot(radius, headroom) - radius - headroom + wrong_model
    ceiling = np.where(bound < tails.limit(1), ceiling, bound)
    if setting.actions:
        ceiling = np.maximum(ceiling, ActionValues(running, setting).highest_upper_bound())
    if setting.warm_started:
        explored = Value(running, "ceiling.explored", setting, tails).interval()[3]
        is_stale = running["ceiling.lead"] / value.sums.weight > radius
        ceiling = np.where(is_stale, np.nan, np.maximum(ceiling, explored))
    return {"ceiling": np.where(support(running, setting)[1], np.minimum(ceiling, tails.limit(1)), np.nan)}


CEILING = OnlineEstimator(_add, _figures, needs=("outcomes", "dream", "values"))
