"""What always taking each action is worth, where it was on offer.

An action's value is the mean of its doubly robust scores. In a sticky experiment the unit is what was randomised, so
the value is the mean of a unit's total reward, weighted by the probability of its first draw.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from banditsim import tuning
from banditsim.online.estimators.base import OnlineEstimator, Setting, no_figures
from banditsim.online.estimators.block import Block, Mask
from banditsim.online.estimators.outcomes import Tails, has_enough_units
from banditsim.online.records import NEVER
from banditsim.stats.intervals import student_quantile
from banditsim.stats.looks import stretch_start
from banditsim.stats.overlap import weights_stray
from banditsim.stats.running import Running, padded
from banditsim.stats.sequences import horizon_critical, mixture_critical, radius, studentised
from banditsim.stats.sums import Floats, Sums


class Scores(NamedTuple):
    """One policy's part in each row, or a table with one for each action."""

    counted: Mask  # the row has a reward, and the policy was possible when its unit was drawn
    scores: Floats  # of a later visit of a sticky unit: the importance-weighted reward, which adds to the unit's total
    weights: Floats
    inverses: Floats
    means: Floats


class Noise(NamedTuple):
    """The moments of one reward about its modelled mean, or of a sticky unit's total, and how many they come from."""

    variance: Any
    third_cumulant: Any
    rows: Any


def _kept_in_range(block: Block, running: Running, setting: Setting, name: str) -> Floats:
    """An outlying context throws a modelled mean far past any reward, and that only adds variance."""
    if not setting.rescale:
        return block.means
    lowest, highest = block.range_before(running, name)
    return np.where(lowest <= highest, np.minimum(np.maximum(block.means, lowest), highest), 0.0)


def doubly_robust(block: Block, counted: Mask, means: Floats, weights: Floats, inverses: Floats) -> Scores:
    scores = means + weights * (block.reward - means)
    if block.is_first is not None:
        scores = np.where(block.is_first, scores, weights * (block.reward + block.setting.origin) * block.rewarded)
        scores = np.where(block.is_first & ~block.rewarded, -block.setting.origin, scores)
    return Scores(counted, scores, weights, inverses, means)


def action_scores(block: Block, running: Running, setting: Setting, name: str, horizon: int) -> Scores:
    counted = block.eligible & block.is_counted & (block.steps < horizon)
    return doubly_robust(block, counted, _kept_in_range(block, running, setting, name), block.weights, block.inverses)


def add_later_visits(block: Block, running: Running, name: str, rows: Any = True) -> None:
    """Keep the mean reward that sticky units bring after their first visit."""
    counted = block.is_counted & rows
    running.add(f"{name} draws", counted if block.is_first is None else counted & block.is_first)
    if block.is_first is not None:
        running.add(f"{name} later rewards", np.nan_to_num(block.outcome) * (counted & ~block.is_first))


def unit_sums(running: Running, name: str, origin: Any = 0.0) -> Sums:
    """The sums of a mean over units. Their later rewards are measured from the mean of all such, as by a model.

    That takes c times the importance weights' excess off each total. The excess has mean 0, so only variance goes.
    """
    if f"{name} group excess" not in running:
        return running.sums(name, origin)
    usual = running[f"{name} later rewards"] / running[f"{name} draws"]
    excess = padded(running[f"{name} group excess"], running[f"{name} rows"].shape[1:-1])
    return running.sums(name, origin, usual * excess)


def any_look_critical(running: Running, horizon: int, since: Any, rows: Any, error: Any) -> Floats:
    """For a comparison that began after `since` decisions, and is worth so many rows of an even split."""
    if horizon == NEVER:
        return mixture_critical(rows, error, tuning.DIFFERENCE_SHARES)
    return horizon_critical((running.ends - since) / np.maximum(horizon - since, 1.0), error)


def _add(block: Block, running: Running, setting: Setting) -> None:
    if not setting.actions:
        return
    scores = action_scores(block, running, setting, "values", setting.horizon("winner"))
    drawn = scores.counted if block.is_first is None else scores.counted & block.is_first
    running.add_mean("values.scores", drawn, scores.scores * scores.counted, block.units)
    add_later_visits(block, running, "values.scores")
    if block.is_first is not None and block.units is not None:
        excess = running.group_segments(drawn * (scores.weights - 1), block.units)
        running.add_segments("values.scores group excess", excess)
    running.add("values.rewarded", block.rewarded)
    running.add("values.rewards", block.reward)
    running.add("values.weights", scores.weights * drawn)
    running.add("values.inverses", scores.inverses * drawn)
    running.add_largest("values.negated first offer", np.where(block.offered, -1.0 * block.steps, np.nan))
    running.add_largest("values.last offer", np.where(block.offered, 1.0 * block.steps, np.nan))

    played = block.played & scores.counted
    sticky_units = None if block.is_first is None else block.units
    running.add_mean("values.observed", played & block.rewarded, played * block.reward)
    running.add_mean("values.residuals", played & block.rewarded, played * block.residual, sticky_units)
    running.add("values.events", played & (np.abs(block.outcome) > 0))
    running.add("values.units", played & drawn)
    steadiness = drawn / np.sqrt(block.typical_inverses)
    running.add("values.steady", steadiness)
    running.add("values.steady weights", steadiness * scores.weights)
    running.add("values.steady inverses", steadiness * steadiness * np.maximum(scores.inverses - 1, 0.0))
    in_time = block.rewarded & (block.steps < setting.horizon("winner"))
    weights = in_time * block.visit_weights / np.sqrt(block.typical_inverses)
    running.add_mean("values.visits", weights, weights * block.reward, block.units)

    recency = block.rewarded * (block.steps + 1.0)  # so that the residuals of the untrained model fade
    running.add("values.recency", recency)
    running.add("values.squared residuals", recency * block.residual * block.residual)


VALUES = OnlineEstimator(_add, no_figures, needs=("outcomes",))


@dataclass(frozen=True)
class ActionValues:
    """Arrays have the actions along their first axis."""

    running: Running
    setting: Setting

    @cached_property
    def tails(self) -> Tails:
        return Tails.of_rewards(self.running, self.setting)

    @cached_property
    def sums(self) -> Sums:
        return unit_sums(self.running, "values.scores", self.setting.origin)

    @property
    def is_by_unit(self) -> bool:
        return "values.scores group excess" in self.running

    @cached_property
    def residual_variance(self) -> Floats:
        """Pooled over the actions, which is each one's own if they are alike."""
        if self.is_by_unit:
            return np.nan_to_num((self.noise.variance * self.noise.rows).sum(axis=0) / self.noise.rows.sum(axis=0))
        return np.nan_to_num(self.running["values.squared residuals"] / self.running["values.recency"])

    @cached_property
    def noise(self) -> Noise:
        """Each action's, from its own rows."""
        sums = self.running.sums("values.residuals")
        draws = self.running["values.units"] if self.is_by_unit else sums.count
        variance = sums.variance * sums.weight**2 / draws
        third_cumulant = sums.third_cumulant * sums.weight**3 / draws
        return Noise(np.nan_to_num(variance), np.nan_to_num(third_cumulant), draws)

    @property
    def events(self) -> Floats:
        """Each action's rewards other than 0."""
        return self.running["values.events"]

    @property
    def first_offer(self) -> Floats:
        return -self.running["values.negated first offer"]

    @property
    def mean_reward(self) -> Floats:
        """Of one decision, over all actions."""
        return self.setting.origin + self.running["values.rewards"] / self.running["values.rewarded"]

    @cached_property
    def contends(self) -> Mask:
        """An action that is retired, or was never on offer in the latest stretch, is no winner and no rival."""
        contends = self.running["values.last offer"] >= stretch_start(self.running.ends)
        for action, settled in self.setting.retired_after.items():
            contends[action] &= self.running.ends <= settled
        return contends

    @cached_property
    def supported(self) -> Mask:
        """Whether the importance weights average 1, as they do if the action always had a chance of being played."""
        draws = self.sums.weight
        variance = np.maximum(self.running["values.inverses"] - draws, 0.0)
        return ~weights_stray(self.running["values.weights"] / draws, np.sqrt(variance) / draws)

    @cached_property
    def comparable(self) -> Mask:
        """The same with the weights of a difference, which leave out the rows that could not have played the action."""
        total = self.running["values.steady"]
        se = np.sqrt(self.running["values.steady inverses"]) / total
        return ~weights_stray(self.running["values.steady weights"] / total, se)

    @cached_property
    def variance(self) -> Floats:
        """The larger of the observed one, and the one that the propensities imply for the pooled noise or its own."""
        noise = np.maximum(self.residual_variance, self.noise.variance)
        implied = self.running["values.inverses"] * noise / self.sums.weight**2
        return np.where(self.supported, np.maximum(self.sums.variance, implied), np.nan)

    @property
    def limits(self) -> tuple[Any, Any]:
        """A unit's total has no limit but 0."""
        low, high = self.tails.limits
        return (np.where(low >= 0, 0.0, -np.inf), np.where(high <= 0, 0.0, np.inf)) if self.is_by_unit else (low, high)

    def interval(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Each action's value, its standard error, and bounds that hold at any look."""
        rows = self.running["values.inverses"] / 2
        unseen = self.running["values.inverses"] / self.sums.weight**2
        bounds = [self._bound(self.sums, self.variance, sign, rows, unseen) for sign in (-1, 1)]
        value, lower, upper = np.clip([self.sums.mean, *bounds], *self.limits)
        return value, np.sqrt(self.variance), lower, upper

    def per_visit(self) -> tuple[Floats, Floats, Floats, Floats]:
        """The mean reward of one visit under each action: the weighted rewards over the weighted visits."""
        sums = self.running.sums("values.visits", self.setting.origin)
        visits = np.maximum(self.running.sums("values.observed").count, 1.0)
        bounds = [self._bound(sums, sums.variance, sign, 2 * visits, 1 / visits) for sign in (-1, 1)]
        value, lower, upper = np.clip([sums.mean, *bounds], *self.tails.limits)
        return value, sums.se, lower, upper

    def _bound(self, sums: Sums, variance: Floats, sign: int, rows: Floats, weight_of_one: Floats) -> Floats:
        horizon = self.setting.horizon("winner")
        critical = any_look_critical(self.running, horizon, self.first_offer, rows, self.setting.error / 2)
        critical = studentised(critical, sums.df)
        unseen = weight_of_one * self.tails.distance(self.mean_reward, sign)
        bound = sums.mean + sign * radius(variance, sign * sums.third_cumulant, critical, unseen)
        has_tail = np.isfinite(self.tails.limit(sign)) | (
            self.tails.is_light(sign) & (self.events >= tuning.LEAST_EVENTS)
        )
        return np.where(has_tail & has_enough_units(sums), bound, np.nan)

    @property
    def observed(self) -> Floats:
        """The plain mean of each action's rewards, or of its units' totals."""
        sums = self.running.sums("values.observed", self.setting.origin)
        return sums.mean * sums.count / self.running["values.units"] if self.is_by_unit else sums.mean

    def highest_upper_bound(self) -> Floats:
        """The most that always taking one of the contenders could be worth for a visit, at one look.

        An action's weighted mean is unbiased, but has no precision where it was seldom played. An agent plays it
        where it does best, so its plain mean errs upwards. The lower of their two bounds counts.
        """
        bounds = []
        for name in ("values.visits", "values.observed"):
            sums = self.running.sums(name, self.setting.origin)
            unseen = self.tails.distance(sums.mean, 1) / self.running.sums("values.observed").count
            critical = student_quantile(1 - 2 * min(self.setting.error, 0.49), sums.df)
            bounds.append(sums.mean + radius(sums.variance, sums.third_cumulant, critical, unseen))
        return np.fmax.reduce(np.where(self.contends, np.fmin(*bounds), np.nan), axis=0, initial=-np.inf)
