"""From the scores of one policy to its value: the interval for one look, and the sequence for any."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.online.estimators.base import Setting
from banditsim.online.estimators.block import Block, Mask, masked
from banditsim.online.estimators.outcomes import Tails, has_enough_units
from banditsim.stats.betting import Terms, add_bets, betting_bound
from banditsim.stats.intervals import Estimate, confidence_bounds, skew_corrected, student_quantile
from banditsim.stats.looks import stretch_start
from banditsim.stats.running import Running
from banditsim.stats.sequences import mixture_critical, studentised
from banditsim.stats.sums import Floats, Sums


def add_value(
    running: Running, name: str, block: Block, weights: NDArray[Any], scores: Floats, inflation: Any = None
) -> None:
    """Add weighted scores. `inflation` is 1 / p - 1: the variance that weighting adds to a residual of variance 1."""
    totals = masked(scores, weights) if weights.dtype == bool else weights * scores
    running.add_mean(name, weights, totals, block.units)
    if block.units is not None:
        has_unit = block.units >= 0
        running.add_segments(f"{name} unit rows", running.power_segments(weights * has_unit, totals * has_unit))
    if inflation is not None:
        weighted = masked(inflation, weights) if weights.dtype == bool else weights * weights * inflation
        running.add(f"{name} inflation", weighted)


def greedy_scores(block: Block) -> tuple[NDArray[Any], Floats, Floats]:
    """The weight, the score and the inflation of each row, for the value of the greedy policies.

    A sticky unit's later visits may be more or fewer under another action. So they count only where the unit has its
    greedy action, with the importance weight, and the value is the ratio of the rewards to the visits.
    """
    greedy = block.greedy
    scores = greedy.mean + greedy.weight * greedy.residual
    if block.is_first is None:
        return block.scored, scores, greedy.inverse - 1
    weights = block.scored * np.where(block.is_first, 1.0, greedy.weight)
    return weights, np.where(block.is_first, scores, block.reward), block.is_first * (greedy.inverse - 1)


def at_stop(running: Running, setting: Setting) -> Mask:
    """Whether a monitor stopped the run within the latest stretch. A run stops just when its figures have strayed."""
    return (setting.stopped_at <= running.ends) & (setting.stopped_at > stretch_start(running.ends))


@dataclass(frozen=True)
class Value:
    """The mean of the scores that were added under `name`."""

    running: Running
    name: str
    setting: Setting
    tails: Tails
    residual_variance: Any = 0.0
    published_variance: Any = None  # takes the place of the scores' own

    @cached_property
    def sums(self) -> Sums:
        return self.running.sums(self.name, self.setting.origin)

    @cached_property
    def _rows(self) -> Sums:
        """The sums as if every row were a unit of its own."""
        if not self.sums.clustered:
            return self.sums
        return Sums(self.running[f"{self.name} rows"] + self.running[f"{self.name} unit rows"])

    @property
    def count(self) -> Floats:
        return self._rows.count

    @cached_property
    def design_effect(self) -> Any:
        """How many times larger the variance is because units return."""
        return np.fmax(self.sums.variance / self._rows.variance, 1.0) if self.sums.clustered else 1.0

    @cached_property
    def _effective_rows(self) -> Floats:
        """How many outcomes of equal weight the importance-weighted scores are worth."""
        inflation = self.running.get(f"{self.name} inflation") / self._rows.weight**2
        return 1 / (1 / self._rows.effective_rows + inflation) / self.design_effect

    @cached_property
    def variance(self) -> Floats:
        """Scores look steady until the rare, heavily weighted rows have come. So it is at least what those imply."""
        if self.published_variance is not None:
            return self.published_variance
        implied = self.running.get(f"{self.name} inflation") * self.residual_variance / self._rows.weight**2
        return np.maximum(self.sums.variance, np.nan_to_num(implied))

    @cached_property
    def skewness(self) -> Any:
        """A short or thinly weighted series can miss the rare large outcomes, so it is as skewed as all imply."""
        if self.published_variance is not None:
            return 0.0
        shape = self.tails.shape
        own = np.nan_to_num(self.sums.skewness * (self.sums.variance / self.variance) ** 1.5)
        implied = np.clip(shape / np.sqrt(self._effective_rows), -1.0, 1.0)
        implied = implied + tuning.UNSEEN_TAIL * shape * np.abs(shape) / self.tails.count
        return np.where(np.abs(implied) > np.abs(own), implied, own)

    @property
    def mean(self) -> Floats:
        return np.clip(self.sums.mean, *self.tails.limits)

    def _any_look_critical(self, error: float, rows: Any = None) -> Floats:
        critical = mixture_critical(self.count if rows is None else rows, error, tuning.VALUE_SHARES)
        return studentised(critical, self.sums.df)

    def interval(self, any_look: Any = False) -> tuple[Floats, Floats, Floats, Floats]:
        """The value, its standard error, and Student's bounds with corrections for skew and near a limit.

        Where `any_look`, the critical value is that of a sequence.
        """
        critical = student_quantile(self.setting.level, self.sums.df)
        if np.any(any_look):
            critical = np.where(any_look, self._any_look_critical(self.setting.error / 2), critical)
        df = np.clip(self._effective_rows - 1, 0.0, np.maximum(self.sums.df, 1.0))
        estimate = Estimate(self.sums.mean, self.variance, self.skewness, df)
        bounds = list(confidence_bounds(estimate, critical=critical, bounds=self.tails.limits))
        has_few_events = (self.tails.events < tuning.LEAST_EVENTS) & (self.tails.events < self.tails.count)
        for side, sign in enumerate((-1, 1)):
            holds = np.isfinite(self.tails.limit(sign)) | ~has_few_events
            if np.any(any_look):
                holds = np.where(any_look, self.tails.is_known(sign) & has_enough_units(self.sums), holds)
            bounds[side] = np.where(holds, bounds[side], np.nan)
        return self.mean, np.sqrt(self.variance), bounds[0], bounds[1]

    def sequence_bound(self, bets: str, sign: int, error: float, rows: Any = None) -> Floats:
        """One side of a confidence sequence, or NaN. Where both methods hold, the tighter counts.

        Betting needs a limit on that side. The normal mixture needs enough greedy rewards, and the tail test.
        """
        bound = np.full(self.sums.mean.shape, np.nan)
        for limit in possible_limits(self.setting, sign):
            if f"{bets} {sign} {limit} gains" in self.running:
                distance = betting_bound(self.running, f"{bets} {sign} {limit}", error, self.design_effect)
                holds = (self.tails.limit(sign) == limit) & (self.count > 0)
                bound = np.where(holds, limit - sign * np.maximum(distance, 0.0), bound)
        if not self.setting.finite:
            critical = skew_corrected(self._any_look_critical(error, rows), sign * self.skewness)
            normal = self.sums.mean + sign * critical * np.sqrt(self.variance)
            enough = np.minimum(self.count, self.running["dream.matched"]) >= tuning.LEAST_SCORES
            normal = np.where(enough & (self.variance > 0) & self.tails.is_light(sign), normal, np.nan)
            bound = sign * np.fmin(sign * bound, sign * normal)
        return np.where(has_enough_units(self.sums), np.clip(bound, *self.tails.limits), np.nan)


def possible_limits(setting: Setting, sign: int) -> tuple[float, ...]:
    """The declared limit on one side, or those that the outcomes may yet turn out to have."""
    declared = setting.high if sign > 0 else setting.low
    return (float(declared),) if math.isfinite(declared) else (0.0, float(sign))


def add_greedy_bets(
    running: Running, name: str, block: Block, setting: Setting, sign: int, stake: Any = 1.0, **options: Any
) -> None:
    """Bet that the greedy policies' value is away from the limit on one side. Limits that are ruled out are skipped.

    The options are those of `Terms`.
    """
    greedy = block.greedy
    is_declared = math.isfinite(setting.high if sign > 0 else setting.low)
    for limit in possible_limits(setting, sign):
        distance = np.nan_to_num(sign * (limit - block.outcome))
        is_past = distance < 0
        if limit and not is_declared:
            is_past = block.rewarded & (block.outcome != 0) & (block.outcome != limit)
        key = f"{name} {sign} {limit}"
        was_past = np.all(running.before.get(f"{key} past", 0.0) > 0)
        past = running.add(f"{key} past", is_past)
        if was_past or np.all(past[..., 0] > 0):
            continue
        modelled = np.maximum(sign * (limit - setting.origin - greedy.mean), 0.0)
        weight = greedy.weight
        stakes = stake * (block.scored & ~is_past)
        is_unknown = setting.exact & np.isnan(block.chunk.probabilities).any(axis=-1)  # p was known only if played
        modelled = np.where(is_unknown, 0.0, modelled)
        if block.is_first is not None:
            stakes = stakes * np.where(block.is_first, 1.0, weight)
            weight = np.where(block.is_first, weight, 1.0)
        span = setting.high - setting.low
        terms = Terms(
            weighted=weight * distance,
            control=modelled * (1 - weight),
            worst=modelled * (greedy.inverse - 1),
            stake=stakes,
            scale=span if math.isfinite(span) else 0.0,
            **options,
        )
        add_bets(running, key, terms)
