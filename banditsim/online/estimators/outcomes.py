"""What is known of the range and the tails of the outcomes, which decides where a normal approximation may be used."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.online.estimators.base import OnlineEstimator, Setting, no_figures
from banditsim.online.estimators.block import Block, Mask, masked
from banditsim.stats.running import Running
from banditsim.stats.sums import Floats, Sums


def has_enough_units(sums: Sums) -> Any:
    return not sums.clustered or sums.effective_rows >= tuning.LEAST_UNITS


def add_outcomes(running: Running, name: str, outcomes: Floats, present: Mask, centred: Floats) -> None:
    """`outcomes` are NaN where they are not `present`. The tails' shape is read from `centred`, which is 0 there."""
    running.add_largest(f"{name} highest", outcomes)
    running.add_largest(f"{name} negated lowest", -outcomes)
    sizes = np.abs(outcomes)
    running.add(f"{name} events", sizes > 0)
    running.add(f"{name} ones", sizes == 1)
    running.add_mean(name, present, centred)


def _add(block: Block, running: Running, setting: Setting) -> None:
    """Every reward tells of the tail. That of another action is first moved to where the greedy one's would lie."""
    moved = masked(block.greedy.mean + block.residual, block.rewarded)
    add_outcomes(running, "outcomes.rewards", block.outcome, block.rewarded, moved)


OUTCOMES = OnlineEstimator(_add, no_figures)


@dataclass(frozen=True)
class Tails:
    """The facts about all outcomes so far, at each end of the totals."""

    running: Running
    name: str = "outcomes.rewards"
    declared: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def of_rewards(cls, running: Running, setting: Setting) -> "Tails":
        return cls(running, declared=(setting.low, setting.high))

    @property
    def count(self) -> Floats:
        return self.running[f"{self.name} rows"][0]

    @property
    def events(self) -> Floats:
        """Outcomes other than 0."""
        return self.running[f"{self.name} events"]

    @property
    def lowest(self) -> Floats:
        return -self.running[f"{self.name} negated lowest"]

    @property
    def highest(self) -> Floats:
        return self.running[f"{self.name} highest"]

    @cached_property
    def limits(self) -> tuple[Floats, Floats]:
        """The declared range. Without one, outcomes of one sign are taken to keep it, and clicks to stay 0 or 1."""
        are_clicks = self.running[f"{self.name} ones"] == self.events
        is_shown = (self.events >= tuning.LEAST_EVENTS) | (are_clicks & (self.events < self.count))
        size = np.where(are_clicks, 1.0, np.inf)
        positive = is_shown & (self.lowest >= 0) & (self.highest > 0)
        negative = is_shown & (self.highest <= 0) & (self.lowest < 0)
        low = np.where(positive, 0.0, np.where(negative, -size, -np.inf))
        high = np.where(negative, 0.0, np.where(positive, size, np.inf))
        declared_low, declared_high = self.declared
        return (
            np.where(declared_low > -np.inf, declared_low, low),
            np.where(declared_high < np.inf, declared_high, high),
        )

    def limit(self, sign: int) -> Floats:
        return self.limits[sign > 0]

    def distance(self, mean: Any, sign: int) -> Floats:
        """From a mean to the limit on one side, or 0 where there is no limit."""
        limit = self.limit(sign)
        return np.where(np.isfinite(limit), np.maximum(sign * (limit - mean), 0.0), 0.0)

    def reach(self, mean: Any, sign: int) -> Floats:
        """From a mean to the furthest that a missing outcome could lie: the declared limit, or those seen and 0."""
        seen = np.maximum(self.highest, 0.0) if sign > 0 else np.minimum(self.lowest, 0.0)
        limit = self.declared[sign > 0]
        return np.nan_to_num(np.maximum(sign * ((limit if math.isfinite(limit) else seen) - mean), 0.0))

    @cached_property
    def shape(self) -> Floats:
        """The skewness of one outcome, or NaN while they are all alike."""
        sums = self.running.sums(self.name)
        spread = sums.variance * (self.count - 1) / self.count
        skewness = sums.third_cumulant / (spread * np.sqrt(spread)) * np.sqrt(self.count)
        return np.where(self.highest > self.lowest, skewness, np.nan)

    def is_light(self, sign: int) -> Mask:
        """The tail test: whether the mean of all outcomes is nearly normal on one side."""
        is_symmetric = sign * self.shape < tuning.LIGHT_TAIL * np.sqrt(self.count)
        return is_symmetric & (self.events >= tuning.LEAST_EVENTS)

    def is_known(self, sign: int) -> Mask:
        """Whether one side has a limit, or passes the tail test."""
        return np.isfinite(self.limit(sign)) | self.is_light(sign)
