"""The value of the greedy policies that were used: over the whole run, at any look, and over the latest stretch.

`dream` is the mean of the greedy action's doubly robust scores after the warm-up. It covers the average true value of
the greedy policies at the moments when they were used, by the martingale central limit theorem (Shen, Cai and Song,
Doubly Robust Interval Estimation for Optimal Policy Evaluation in Online Learning). That holds under any delay or
drift. `current` is the same mean over the latest stretch, and `sequence` bounds the first at every look at once.
"""

from typing import Any

import numpy as np

from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting, named, no_scores
from banditsim.online.estimators.block import Block, Mask, masked
from banditsim.online.estimators.outcomes import Tails
from banditsim.online.estimators.values import Value, add_greedy_bets, add_value, at_stop, greedy_scores
from banditsim.stats.looks import is_stretch_start, stretch_start
from banditsim.stats.overlap import weights_stray
from banditsim.stats.running import Running, padded
from banditsim.stats.sums import Floats


def _add_dream(block: Block, running: Running, setting: Setting) -> None:
    greedy = block.greedy
    add_value(running, "dream.scores", block, *greedy_scores(block))
    drawn = block.scored if block.is_first is None else block.scored & block.is_first
    excess = masked(greedy.weight - 1, drawn)
    running.add("dream.drawn", drawn)
    running.add("dream.excess weight", excess)
    running.add("dream.squared excess weight", excess * excess)
    matched = block.scored & (greedy.weight > 0)
    recency = matched * (block.steps + 1.0)  # so that the residuals of the untrained model fade
    running.add("dream.matched", matched)
    running.add("dream.recency", recency)
    running.add("dream.squared residuals", recency * block.residual * block.residual)


def residual_variance(running: Running) -> Floats:
    return np.nan_to_num(running["dream.squared residuals"] / running["dream.recency"])


def support(running: Running, setting: Setting) -> tuple[Floats, Mask]:
    """The mean importance weight, and whether it is about 1, as it is if the greedy action always had a chance."""
    drawn = running["dream.drawn"]
    excess = running["dream.excess weight"] / drawn
    scatter = running["dream.squared excess weight"] - drawn * excess * excess
    se = np.sqrt(np.maximum(scatter, running["dream.scores inflation"]) / (drawn * (drawn - 1)))
    mean = 1 + excess
    return mean, ~weights_stray(mean if setting.exact else np.minimum(mean, 1.0), se)


def dream_value(running: Running, setting: Setting, published_variance: Any = None) -> Value:
    tails = Tails.of_rewards(running, setting)
    return Value(running, "dream.scores", setting, tails, residual_variance(running), published_variance)


def _dream_figures(running: Running, setting: Setting) -> Figures:
    mean_weight, supported = support(running, setting)
    figures = named("dream", dream_value(running, setting).interval())
    return figures | {"support": mean_weight, "supported": supported, "matched": running["dream.matched"]}


DREAM = OnlineEstimator(_add_dream, _dream_figures, needs=("outcomes",))


def _add_published(block: Block, running: Running, setting: Setting) -> None:
    running.add("published.variance", masked(block.decisions["greedy_noise"] * block.greedy.inverse, block.scored))


def published_figures(running: Running, setting: Setting, model_variance: Any) -> Figures:
    """`dream` with the paper's variance: the mean of the greedy action's noise over p, plus `model_variance`."""
    count = dream_value(running, setting).count
    variance = (running["published.variance"] / count + model_variance) / count
    return named("dream", dream_value(running, setting, variance).interval())


PUBLISHED = OnlineEstimator(_add_published, _dream_figures, needs=("outcomes", "dream"))


def _add_sequence(block: Block, running: Running, setting: Setting) -> None:
    for sign in (-1, 1):
        add_greedy_bets(running, "sequence.bets", block, setting, sign)


def _sequence_figures(running: Running, setting: Setting) -> Figures:
    value = dream_value(running, setting)
    supported = support(running, setting)[1]
    lower, upper = (value.sequence_bound("sequence.bets", sign, setting.error / 2) for sign in (-1, 1))
    # Bets and the plain mean weight the rows a little differently, and part where rewards change abruptly.
    bounds = (np.minimum(lower, value.mean), np.maximum(upper, value.mean))
    return named("sequence", (value.mean, np.sqrt(value.variance), *np.where(supported, bounds, np.nan)))


SEQUENCE = OnlineEstimator(_add_sequence, _sequence_figures, needs=("outcomes", "dream"))


def _add_current(block: Block, running: Running, setting: Setting) -> None:
    """The stretch's totals are those of the whole run, less the ones that stood when the stretch began."""
    whole = "current.whole"
    add_value(running, whole, block, *greedy_scores(block))
    earlier_starts = running.kept("current.starts")
    earlier_starts = np.array([running.first]) if earlier_starts is None else earlier_starts
    counts = np.concatenate([earlier_starts, running.ends])
    begins = counts.searchsorted(stretch_start(running.ends))
    may_begin = (counts >= counts[begins[-1]]) & (is_stretch_start(counts) | (counts == counts[begins[-1]]))
    for name in [name for name in {**running.before, **running.totals} if name.startswith(whole)]:
        part = name.removeprefix(whole)
        totals = np.broadcast_to(running[name], (*running[name].shape[:-1], len(running.ends)))
        earlier = running.kept(f"current.start{part}")
        if earlier is None:
            earlier = np.zeros((*totals.shape[:-1], len(earlier_starts)))
        history = np.concatenate([padded(earlier, totals.shape[:-1]), totals], axis=-1)
        running.totals[f"current.scores{part}"] = totals - history[..., begins]
        running.keep(f"current.start{part}", history[..., may_begin])
    running.keep("current.starts", counts[may_begin])
    running.totals["current.from"] = np.maximum(counts[begins], setting.warmup) + 1.0


def _current_value(running: Running, setting: Setting) -> Value:
    return Value(running, "current.scores", setting, Tails.of_rewards(running, setting), residual_variance(running))


def _current_figures(running: Running, setting: Setting) -> Figures:
    value = _current_value(running, setting)
    first = np.where(value.count > 0, running["current.from"], np.nan)
    return named("current", value.interval(at_stop(running, setting))) | {"current_from": first}


CURRENT = OnlineEstimator(_add_current, _current_figures, needs=("outcomes", "dream"))


def _lately_figures(running: Running, setting: Setting) -> Figures:
    """`current` with the radius of a sequence, for judging whether later rows contradict a verdict."""
    return named("lately", _current_value(running, setting).interval(any_look=True))


LATELY = OnlineEstimator(no_scores, _lately_figures, needs=("outcomes", "dream", "current"))
