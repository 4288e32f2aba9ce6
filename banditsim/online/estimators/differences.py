"""The difference between two ways of acting, from their doubly robust scores on the same rows, at any look.

Each row's difference of scores has a weight that is fixed before the row, and the estimate is their weighted mean. The
weighted errors are martingale differences, so the boundaries of `stats/sequences.py` apply. A bound is the wider
of two: one from the two sides' own rewards, corrected for skew, and one from the noise of all actions pooled.

To say that x beats y is to bound y's upper tail and x's lower one. A side with a known limit allows for one more
reward at that limit. A side without one needs enough rewards other than 0 from that very action, and must pass the
tail test: the skewness that the two actions' own rewards imply for the difference must be small. Tails of one shape
cancel in it. With `sequence="finite"`, betting on the difference takes the place of all of that.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from banditsim import tuning
from banditsim.online.estimators.actions import (
    ActionValues,
    Noise,
    Scores,
    add_later_visits,
    any_look_critical,
    unit_sums,
)
from banditsim.online.estimators.base import Setting
from banditsim.online.estimators.block import Block
from banditsim.online.estimators.outcomes import has_enough_units
from banditsim.stats.betting import Terms, add_bets, betting_bound
from banditsim.stats.running import Running, State
from banditsim.stats.sequences import radius, studentised
from banditsim.stats.sums import Floats, Sums, skewness_of


def difference_segments(block: Block, running: Running, one: Scores, other: Scores, weights: Any) -> State:
    """The sums of `one` less `other`, by segment. Differences lie along the first axis, or second for "rows"."""
    weights = weights * (one.counted & other.counted)
    drawn = weights if block.is_first is None else weights * block.is_first
    totals = weights * (one.scores - other.scores)
    segments = running.mean_segments(drawn, totals, block.units)
    squares = drawn * drawn
    segments["one"] = running.segments(squares * one.inverses)
    segments["other"] = running.segments(squares * other.inverses)
    segments["count"] = running.segments(drawn > 0)
    if block.is_first is not None and block.units is not None:
        segments["group excess"] = running.group_segments(drawn * (one.weights - other.weights), block.units)
        segments["lagged"] = running.segments(totals * (block.steps - block.drawn_at))
    return segments


def add_differences(block: Block, running: Running, name: str, parts: list[State], rows: Any = True) -> None:
    """Add the segments of several runs of differences, which follow one another. `rows` marks their rows."""
    for key in parts[0]:
        running.add_segments(f"{name} {key}", np.concatenate([part[key] for part in parts], axis=int(key == "rows")))
    add_later_visits(block, running, name, rows)


def bets_on_differences(setting: Setting) -> bool:
    """A sticky unit's total has no limit, so there is nothing to bet against."""
    return setting.finite and not setting.sticky


def add_difference_bets(block: Block, running: Running, name: str, one: Scores, other: Scores, weights: Any) -> None:
    """Bet on (x - low) + (high - y), which cannot be negative, in both orders."""
    setting = block.setting
    span = setting.high - setting.low
    if not math.isfinite(span):
        return
    low = setting.low - setting.origin
    high = setting.high - setting.origin
    is_known = ~np.isnan(block.first_inverses).any(axis=0)  # a log may give only the played action's propensity
    for side, (x, y) in (("lower", (one, other)), ("upper", (other, one))):
        above = np.clip(x.means - low, 0.0, span) * is_known
        below = np.clip(high - y.means, 0.0, span) * is_known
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
    noise: Noise

    @classmethod
    def of_actions(cls, values: ActionValues, places: Any) -> "Side":
        noise = Noise(*(moment[places] for moment in values.noise))
        return cls(values.events[places], values.first_offer[places], values.comparable[places], noise)


@dataclass(frozen=True)
class Differences:
    """The differences that were added under `name`. Each bound is wrong with a probability of at most `error`."""

    values: ActionValues
    name: str
    one: Side
    other: Side
    error: Any
    horizon: int
    split_among: Any = 2  # a sequence counts its rows as those of an even split among so many actions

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

    def _weight_of_one(self, part: str) -> Floats:
        """One over the number of rewards of equal weight that a side is worth."""
        return self._total(part) / self.sums.weight**2

    @cached_property
    def _own_variances(self) -> tuple[Floats, Floats]:
        return (
            self.one.noise.variance * self._weight_of_one("one"),
            self.other.noise.variance * self._weight_of_one("other"),
        )

    @cached_property
    def _own_variance(self) -> Floats:
        """The observed one, or the one that each side's own noise implies."""
        return np.maximum(self.sums.variance, np.add(*self._own_variances))

    @cached_property
    def _pooled_variance(self) -> Floats:
        """The one that holds if the two sides are alike."""
        return self.values.residual_variance * (self._weight_of_one("one") + self._weight_of_one("other"))

    @cached_property
    def variance(self) -> Floats:
        variance = np.maximum(self._own_variance, self._pooled_variance)
        return np.where(self.one.comparable & self.other.comparable, variance, np.nan)

    @cached_property
    def _implied_cumulant(self) -> Floats:
        one = self.one.noise.third_cumulant * self._weight_of_one("one") ** 2
        return one - self.other.noise.third_cumulant * self._weight_of_one("other") ** 2

    @property
    def _df(self) -> Floats:
        """Welch's degrees of freedom, if those are fewer than the rows or units."""
        one, other = self._own_variances
        spread = one**2 / (self.one.noise.rows - 1) + other**2 / (self.other.noise.rows - 1)
        return np.fmin(self.sums.df, self._own_variance**2 / spread)

    @property
    def _still_to_come(self) -> Any:
        """What the later visits of sticky units will add to the difference. The bounds reach out to cover that too.

        Of the units drawn in n steps, only those of the first n - L can have shown a reward that comes L steps after
        their draw. So each such reward stands for L / (n - L) more, which is L / n while L is small beside n.
        """
        running = self.values.running
        if f"{self.name} lagged" not in running:
            return 0.0
        return self._total("lagged") / (np.minimum(running.ends, self.horizon) * self.sums.weight)

    def interval(self) -> tuple[Floats, Floats, Floats, Floats]:
        bound = self._by_betting if bets_on_differences(self.values.setting) else self._by_normal_boundary
        low, high = self.values.limits
        lower = bound(-1) + np.minimum(self._still_to_come, 0.0)
        upper = bound(1) + np.maximum(self._still_to_come, 0.0)
        value, lower, upper = np.clip([self.sums.mean, lower, upper], low - high, high - low)
        return value, np.sqrt(self.variance), np.minimum(lower, value), np.maximum(upper, value)

    def _by_betting(self, sign: int) -> Floats:
        running = self.values.running
        setting = self.values.setting
        name = f"{self.name} {'lower' if sign < 0 else 'upper'}"
        if f"{name} gains" not in running:
            return np.full(self.variance.shape, np.nan)
        bound = sign * (setting.high - setting.low - np.maximum(betting_bound(running, name, self.error), 0.0))
        return np.where(self.one.comparable & self.other.comparable, bound, np.nan)

    @cached_property
    def _critical(self) -> Floats:
        since = np.maximum(self.one.first_offer, self.other.first_offer)
        rows = (self._total("one") + self._total("other")) * self.split_among / 2
        return any_look_critical(self.values.running, self.horizon, since, rows, self.error)

    def _by_normal_boundary(self, sign: int) -> Floats:
        tails = self.values.tails
        mean = self.values.mean_reward
        holds = (self.count >= tuning.LEAST_SCORES) & has_enough_units(self.sums) & ~np.isnan(self.variance)
        is_light = sign * skewness_of(self._implied_cumulant, self.variance) < tuning.LIGHT_TAIL
        unseen = np.zeros(self.variance.shape)
        for side, part, tail in ((self.one, "one", sign), (self.other, "other", -sign)):
            holds = holds & (np.isfinite(tails.limit(tail)) | (is_light & (side.events >= tuning.LEAST_EVENTS)))
            unseen = np.maximum(unseen, tails.distance(mean, tail) * self._weight_of_one(part))
        cumulant = np.fmax(sign * self.sums.third_cumulant, sign * self._implied_cumulant)
        own = radius(self._own_variance, cumulant, studentised(self._critical, self._df), unseen)
        pooled = studentised(self._critical, self.sums.df) * np.sqrt(self._pooled_variance)
        return np.where(holds, self.sums.mean + sign * np.maximum(own, pooled), np.nan)
