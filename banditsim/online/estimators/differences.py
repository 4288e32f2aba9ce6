"""The difference between two ways of acting, from their doubly robust scores on the same rows, at any look.

Each row's difference of scores has a weight that is fixed before the row, and the estimate is their weighted mean. The
weighted errors are martingale differences, so the boundaries of `stats/sequences.py` apply. The variance is the larger
of the observed one and the one that the propensities imply for the pooled noise.

To say that x beats y is to bound y's upper tail and x's lower one. A side with a known limit allows for one more
reward at that limit. A side without one needs enough rewards other than 0 from that very action, and both are
corrected for the skewness of the difference. With `sequence="finite"`, betting on the difference takes the place of all
of that.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from banditsim import tuning
from banditsim.online.estimators.actions import (
    ActionValues,
    Scores,
    add_later_visits,
    any_look_critical,
    has_enough_units,
    unit_sums,
)
from banditsim.online.estimators.base import Setting
from banditsim.online.estimators.block import Block
from banditsim.stats.betting import Terms, add_bets, betting_bound
from banditsim.stats.running import Running, State
from banditsim.stats.sequences import radius
from banditsim.stats.sums import Floats, Sums


def difference_segments(block: Block, running: Running, one: Scores, other: Scores, weights: Any) -> State:
    """The sums of `one` less `other`, by segment. Differences lie along the first axis, or second for "rows"."""
    weights = weights * (one.counted & other.counted)
    drawn = weights if block.is_first is None else weights * block.is_first
    segments = running.mean_segments(drawn, weights * (one.scores - other.scores), block.units)
    squares = drawn * drawn
    segments["one"] = running.segments(squares * one.inverses)
    segments["other"] = running.segments(squares * other.inverses)
    segments["count"] = running.segments(drawn > 0)
    if block.is_first is not None and block.units is not None:
        segments["group excess"] = running.group_segments(drawn * (one.weights - other.weights), block.units)
    return segments


def add_differences(block: Block, running: Running, name: str, parts: list[State]) -> None:
    """Add the segments of several runs of differences, which follow one another."""
    for key in parts[0]:
        running.add_segments(f"{name} {key}", np.concatenate([part[key] for part in parts], axis=int(key == "rows")))
    add_later_visits(block, running, name)


def bets_on_differences(setting: Setting) -> bool:
    """A sticky unit's total has no limit, so there is nothing to bet against."""
    return setting.finite and not setting.sticky


def add_difference_bets(block: Block, running: Running, name: str, one: Scores, other: Scores, weights: Any) -> None:
    """Bet on (x - low) + (high - y), which cannot be negative, in both orders."""
    setting = block.setting
    span = setting.high - setting.low
    if not math.isfinite(span):
        return
    low, high = setting.low - setting.origin, setting.high - setting.origin
    is_known = ~np.isnan(block.first_inverses).any(axis=0)  # a log may give only the played action's propensity
    for side, (x, y) in (("lower", (one, other)), ("upper", (other, one))):
        above, below = np.clip(x.means - low, 0.0, span) * is_known, np.clip(high - y.means, 0.0, span) * is_known
        terms = Terms(
            weighted=x.weights * (block.reward - low) + y.weights * (high - block.reward),
            control=above * (1 - x.weights) + below * (1 - y.weights),
            worst=np.maximum(above * x.inverses, below * y.inverses) - above - below,
            stake=2 * weights * (x.counted & y.counted),
            scale=span,
        )
        add_bets(running, f"{name} {side}", terms)


class Side(NamedTuple):
    """What a difference needs to know of one of its two policies."""

    events: Any
    first_offer: Any
    comparable: Any

    @classmethod
    def of_actions(cls, values: ActionValues, places: Any) -> "Side":
        return cls(values.events[places], values.first_offer[places], values.comparable[places])


@dataclass(frozen=True)
class Differences:
    """The differences that were added under `name`. Each bound is wrong with a probability of at most `error`."""

    values: ActionValues
    name: str
    one: Side
    other: Side
    error: Any
    horizon: int

    @cached_property
    def sums(self) -> Sums:
        return unit_sums(self.values.running, self.name)

    def _total(self, part: str) -> Floats:
        return self.values.running[f"{self.name} {part}"]

    @property
    def count(self) -> Floats:
        return self._total("count")

    @property
    def share_of_other(self) -> Floats:
        """The part of the variance that comes from the second policy's rewards."""
        return self._total("other") / (self._total("one") + self._total("other"))

    @cached_property
    def variance(self) -> Floats:
        implied = (self._total("one") + self._total("other")) * self.values.residual_variance / self.sums.weight**2
        return np.where(self.one.comparable & self.other.comparable, np.maximum(self.sums.variance, implied), np.nan)

    def interval(self) -> tuple[Floats, Floats, Floats, Floats]:
        bound = self._by_betting if bets_on_differences(self.values.setting) else self._by_normal_boundary
        low, high = self.values.limits
        value, lower, upper = np.clip([self.sums.mean, bound(-1), bound(1)], low - high, high - low)
        return value, np.sqrt(self.variance), np.minimum(lower, value), np.maximum(upper, value)

    def _by_betting(self, sign: int) -> Floats:
        running, setting = self.values.running, self.values.setting
        name = f"{self.name} {'lower' if sign < 0 else 'upper'}"
        if f"{name} gains" not in running:
            return np.full(self.variance.shape, np.nan)
        bound = sign * (setting.high - setting.low - np.maximum(betting_bound(running, name, self.error), 0.0))
        return np.where(self.one.comparable & self.other.comparable, bound, np.nan)

    @cached_property
    def _critical(self) -> Floats:
        since = np.maximum(self.one.first_offer, self.other.first_offer)
        rows = self._total("one") + self._total("other")
        return any_look_critical(self.values.running, self.horizon, since, rows, self.sums.df, self.error)

    def _by_normal_boundary(self, sign: int) -> Floats:
        tails, mean = self.values.tails, self.values.mean_reward
        holds = (self.count >= tuning.LEAST_SCORES) & has_enough_units(self.sums)
        unseen = np.zeros(self.variance.shape)
        for side, part, tail in ((self.one, "one", sign), (self.other, "other", -sign)):
            holds = holds & (np.isfinite(tails.limit(tail)) | (side.events >= tuning.LEAST_EVENTS))
            unseen = np.maximum(unseen, tails.distance(mean, tail) * self._total(part) / self.sums.weight**2)
        bound = self.sums.mean + sign * radius(self.variance, sign * self.sums.third_cumulant, self._critical, unseen)
        return np.where(holds, bound, np.nan)
