"""How far the greedy policies beat always taking one action: the plain mean difference, where that was on offer.

`gain` is the lead over a `Baseline` monitor's action. `personalising` is the lead over the best single action. It is
sure only if the lead over every action is, which needs no correction for their number.
"""

from typing import Any

import numpy as np

from banditsim.online.estimators.actions import ActionValues, Noise, Scores, action_scores, doubly_robust
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting, named
from banditsim.online.estimators.block import Block, pick
from banditsim.online.estimators.differences import (
    Differences,
    Side,
    add_difference_bets,
    add_differences,
    bets_on_differences,
    difference_segments,
)
from banditsim.online.estimators.dream import support
from banditsim.online.records import NEVER
from banditsim.stats.running import Running

_WEIGHT = 0.5  # with which a row of an even split counts as one row, as it does between two actions


def _add_gains(block: Block, running: Running, setting: Setting, name: str, places: Any, horizon: int) -> None:
    table = action_scores(block, running, setting, name, horizon)
    action = block.at_first_visit("greedy", block.greedy_action)
    inverse = block.at_first_visit("greedy inverse", block.greedy.inverse)
    counted = pick(table.counted, action) & block.at_first_visit("past warm-up", block.steps >= setting.warmup)
    greedy = doubly_robust(block, counted, pick(table.means, action), inverse * (block.first_action == action), inverse)
    fixed = Scores(*(column[places] for column in table))
    # Where the greedy action is the fixed one, the two scores are the same number, and their difference has no noise.
    differs = np.arange(setting.actions)[places].reshape(-1, *[1] * action.ndim) != action
    greedy = Scores(*(np.where(differs, own, other) for own, other in zip(greedy, fixed, strict=True)))
    one, other = (
        side._replace(counted=counted & fixed.counted, inverses=side.inverses * differs) for side in (greedy, fixed)
    )
    add_differences(block, running, f"{name}.differences", [difference_segments(block, running, one, other, _WEIGHT)])
    if bets_on_differences(setting):
        add_difference_bets(block, running, f"{name}.differences", greedy._replace(counted=counted), fixed, _WEIGHT)


def _noise_of_others(noise: Noise, places: Any) -> Noise:
    """Where the greedy policy differs from an action, it takes one of the others."""
    variance, cumulant, rows = (
        total.sum(axis=0) - total[places]
        for total in (noise.variance * noise.rows, noise.third_cumulant * noise.rows, noise.rows)
    )
    return Noise(np.nan_to_num(variance / rows), np.nan_to_num(cumulant / rows), rows)


def _gains(running: Running, setting: Setting, name: str, places: Any, error: float, horizon: int) -> np.ndarray:
    values = ActionValues(running, setting)
    greedy = Side(
        values.tails.events, setting.warmup, support(running, setting)[1], _noise_of_others(values.noise, places)
    )
    fixed = Side.of_actions(values, places)._replace(comparable=values.supported[places])
    return np.array(Differences(values, f"{name}.differences", greedy, fixed, error, horizon).interval())


def _add_gain(block: Block, running: Running, setting: Setting) -> None:
    if "baseline" in setting.named:
        _add_gains(block, running, setting, "gain", [setting.named["baseline"]], setting.horizon("baseline"))


def _gain_figures(running: Running, setting: Setting) -> Figures:
    """The verdict is one-sided, and so is each bound."""
    if "baseline" not in setting.named:
        return named("gain", np.full((4, *running.ends.shape), np.nan))
    places = [setting.named["baseline"]]
    return named("gain", _gains(running, setting, "gain", places, setting.error, setting.horizon("baseline"))[:, 0])


GAIN = OnlineEstimator(_add_gain, _gain_figures, needs=("outcomes", "dream", "values"))


def _add_personalising(block: Block, running: Running, setting: Setting) -> None:
    if setting.actions:
        _add_gains(block, running, setting, "personalising", slice(None), NEVER)


def _personalising_figures(running: Running, setting: Setting) -> Figures:
    if not setting.actions:
        return named("personalising", np.full((4, *running.ends.shape), np.nan))
    value, se, lower, upper = _gains(running, setting, "personalising", slice(None), setting.error / 2, NEVER)
    contends = ActionValues(running, setting).contends
    best = np.where(contends, np.nan_to_num(value, nan=1e300), np.inf).argmin(axis=0)
    lower = np.where(contends, lower, np.inf).min(axis=0)
    upper = np.fmin.reduce(np.where(contends, upper, np.nan), axis=0)
    return named("personalising", (pick(value, best), pick(se, best), lower, upper))


PERSONALISING = OnlineEstimator(_add_personalising, _personalising_figures, needs=("outcomes", "dream", "values"))
