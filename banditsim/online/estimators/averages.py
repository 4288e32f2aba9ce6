"""Plain averages of one number a decision: the simpler estimates that `dream` is compared with, and users' own."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditsim.errors import InputError
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting, named
from banditsim.online.estimators.block import Block
from banditsim.online.estimators.outcomes import Tails, add_outcomes
from banditsim.online.estimators.values import Value, add_value, at_stop
from banditsim.stats.running import Running

_BASELINES = ("reward", "ipw", "direct")


def _add_baselines(block: Block, running: Running, setting: Setting) -> None:
    """The mean reward after the warm-up, inverse weighting, and the model alone."""
    weighted = block.greedy.weight * (block.reward + setting.origin) - setting.origin
    counted = block.scored if block.is_first is None else block.scored & (block.greedy.slot >= 0)
    add_value(running, "baselines.scores", block, counted, np.array([block.reward, weighted, block.greedy.mean]))


def _baseline_figures(running: Running, setting: Setting) -> Figures:
    value = Value(running, "baselines.scores", setting, Tails.of_rewards(running, setting))
    columns = value.interval(at_stop(running, setting))
    figures: Figures = {}
    for place, name in enumerate(_BASELINES):
        figures |= named(name, (column[place] for column in columns))
    return figures


BASELINES = OnlineEstimator(_add_baselines, _baseline_figures, needs=("outcomes", "dream"))


class Estimator:
    """Subclass this and write `scores`. Its mean then stands beside `dream`, with an interval that allows for units.

    Pass it in `estimators=[...]`, and read it from the result's `estimates`.

    >>> class AlwaysFirst(Estimator):
    ...     def scores(self, log):
    ...         return (log.action_index == 0) * log.reward / log.propensity
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    def scores(self, log: Any) -> ArrayLike:
        """One number for each row of a `Log` of scored decisions. Each must depend on its own row alone."""
        raise InputError(f"{self.name} must implement scores(log).")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _checked_scores(given: Estimator, log: Any) -> Any:
    answer = given.scores(log)
    try:
        scores = np.array(answer, dtype=np.float64).reshape(len(log))
    except (TypeError, ValueError):
        scores = np.full(1, np.nan)
    if not np.isfinite(scores).all():
        raise InputError(f"{given.name}.scores must return one finite number for each of {len(log):,} rows.")
    return scores


def own_average(key: str, given: Estimator) -> OnlineEstimator:
    """A user's `Estimator`, with its totals under `key`."""

    def add(block: Block, running: Running, setting: Setting) -> None:
        scores = np.full(block.scored.shape, np.nan)
        if block.scored.any():
            scores[block.scored] = _checked_scores(
                given, setting.to_log(block.chunk.between(setting.warmup, block.chunk.stop))
            )
        add_outcomes(running, f"{key}.outcomes", scores, block.scored, np.nan_to_num(scores))
        add_value(running, f"{key}.scores", block, block.scored, scores)

    def figures(running: Running, setting: Setting) -> Figures:
        tails = _Unlimited(running, f"{key}.outcomes")
        value = Value(running, f"{key}.scores", replace(setting, origin=0.0), tails)
        return named(given.name, value.interval(at_stop(running, setting)))

    return OnlineEstimator(add, figures)


class _Unlimited(Tails):
    """Scores that have kept one sign so far need not go on doing so."""

    @property
    def limits(self) -> tuple[Any, Any]:
        return -np.inf, np.inf
