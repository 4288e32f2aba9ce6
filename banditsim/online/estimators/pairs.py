"""The difference between every two actions.

A row has one weight for both actions, so that a trend in the base rate cancels. With v = 1/p_a + 1/p_b, the weight is
2 / v, which gives the least variance. With a horizon it is 1 / sqrt(v), so that every row adds the same variance under
any agent, which that boundary needs. Hadad, Hirshberg, Zhan, Wager and Athey weight each action by itself in this way;
sharing the weight is ours. Any action could be named wrongly, and each only by seeming to beat the best, so with K
actions each bound has the error (1 - level) / K.
"""

from typing import Any

import numpy as np

from banditsim import limits
from banditsim.online.estimators.actions import ActionValues, Scores, action_scores
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting, named
from banditsim.online.estimators.block import Block
from banditsim.online.estimators.differences import (
    Differences,
    Side,
    add_difference_bets,
    add_differences,
    bets_on_differences,
    difference_segments,
)
from banditsim.online.records import NEVER
from banditsim.stats.running import Running
from banditsim.stats.sums import Floats

_CELLS = 2**16  # of the tables that are worked on at once, so that they stay in the processor's cache


def are_compared(setting: Setting) -> bool:
    return 2 <= setting.actions <= limits.COMPARED_ACTIONS


def _terms(block: Block, scores: Scores, later: Any, earlier: Any) -> tuple[Scores, Scores, Floats]:
    """The two sides and the weights of some pairs."""
    variances = block.typical_inverses[later] + block.typical_inverses[earlier]
    weights = 2 / variances if block.setting.horizon("winner") == NEVER else 1 / np.sqrt(variances)
    return Scores(*(table[later] for table in scores)), Scores(*(table[earlier] for table in scores)), weights


def _add_pairs(block: Block, running: Running, name: str, scores: Scores, rows: Any = True) -> None:
    later, earlier = np.tril_indices(len(scores.counted), -1)  # an added action's pairs come last
    size = max(_CELLS // max(block.rewarded.size, 1), 1)
    runs = [slice(start, start + size) for start in range(0, len(later), size)]
    parts = [difference_segments(block, running, *_terms(block, scores, later[run], earlier[run])) for run in runs]
    add_differences(block, running, name, parts, rows)
    if bets_on_differences(block.setting):
        add_difference_bets(block, running, name, *_terms(block, scores, later, earlier))


def _add(block: Block, running: Running, setting: Setting) -> None:
    """Rows past a horizon are summed apart. They give no verdict, but can contradict one."""
    if not are_compared(setting):
        return
    horizon = setting.horizon("winner")
    scores = action_scores(block, running, setting, "pairs", horizon)
    _add_pairs(block, running, "pairs.differences", scores)
    if running.ends[-1] > horizon:
        is_past = block.drawn_at >= horizon
        past = scores._replace(counted=block.eligible & block.is_counted & is_past)
        _add_pairs(block, running, "pairs.past horizon", past, is_past)


def _as_square(actions: int, below: Floats, above: Floats) -> Floats:
    """A table whose cell [a, b] is of a less b, from the pairs with a > b and their mirror images."""
    later, earlier = np.tril_indices(actions, -1)
    square = np.full((actions, actions, *below.shape[1:]), np.nan)
    square[later, earlier] = below
    square[earlier, later] = above
    return square


def pair_figures(running: Running, setting: Setting) -> Figures:
    """Each "pair" figure has the cell [a, b] for a less b."""
    if not setting.actions:
        return {}
    values = ActionValues(running, setting)
    figures: Figures = {"contends": values.contends}
    if not are_compared(setting):
        return figures
    later, earlier = np.tril_indices(setting.actions, -1)
    offered = np.maximum(np.isfinite(values.first_offer).sum(axis=0), 2)
    error = setting.error / offered
    sides = Side.of_actions(values, later), Side.of_actions(values, earlier)
    differences = Differences(values, "pairs.differences", *sides, error, setting.horizon("winner"), offered)
    value, se, lower, upper = differences.interval()
    share = differences.share_of_other
    mirrored = zip((value, se, lower, upper), (-value, se, -upper, -lower), strict=True)
    figures |= named("pair", (_as_square(setting.actions, *halves) for halves in mirrored))
    figures["pair_share"] = _as_square(setting.actions, share, 1 - share)
    if "pairs.past horizon rows" in running:
        _, _, lower, upper = Differences(values, "pairs.past horizon", *sides, error, NEVER, offered).interval()
        figures["pair_upper_past_horizon"] = _as_square(setting.actions, upper, -lower)
    return figures


PAIRS = OnlineEstimator(_add, pair_figures, needs=("outcomes", "values"))
