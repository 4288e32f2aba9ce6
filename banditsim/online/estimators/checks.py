"""The gate, shown an engine's decisions."""

import numpy as np

from banditsim.online.estimators.base import OnlineEstimator, Setting, no_figures
from banditsim.online.estimators.block import Block, pick
from banditsim.stats.gate import Draws, Gate, add_answers, add_draws, add_steps
from banditsim.stats.late import add_late
from banditsim.stats.running import Running


def _add(block: Block, running: Running, setting: Setting) -> None:
    if block.rewarded.ndim > 1:  # simulated runs with no window, in which the gate has nothing to find
        return
    table = block.probabilities
    propensity = pick(table, block.action)
    if not np.isnan(propensity).any():
        draws = Draws(
            table=None if np.isnan(table).any() else table,
            propensity=propensity,
            available=None if block.offered.all() else block.offered,
            weights=None if block.is_first is None else 1.0 * block.is_first,
        )
        if not setting.is_tested:
            add_draws(running, block.action, len(table), draws, estimated=setting.estimated)
    else:
        draws = None
    add_answers(running, block.action, len(table), draws, ~block.rewarded, 1.0 * block.decisions["waited"])
    if block.gaps is not None:
        add_steps(running, block.gaps)
    add_late(running, block.late, setting.actions)


GATE = OnlineEstimator(_add, no_figures)


def gate_of(running: Running, setting: Setting) -> Gate:
    return Gate(
        running,
        setting.level,
        own_draws=setting.own_draws,
        estimated=setting.estimated,
        by_chance=setting.by_chance,
        counts_units=setting.sticky,
    )
