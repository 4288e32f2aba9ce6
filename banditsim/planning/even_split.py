"""The classic A/B/n test: an even split with one test at the end. Only each action's totals need to be drawn."""

import math

import numpy as np

from banditsim.interval import z_score
from banditsim.planning.designs import NO_VERDICT, Question, Runs, Schedule, action_values
from banditsim.stats.sums import Codes, Sums
from banditsim.worlds.base import World
from banditsim.worlds.noise import Array

_RUNS, _CELLS = 20_000, 1_500_000
_SAMPLE_CELLS = 2**19
_BINS = 32


def _binned(rewards: Array) -> tuple[Array, Array]:
    """A few values and their probabilities, with the same mean and nearly the same shape."""
    values, counts = np.unique(rewards, return_counts=True)
    mass = counts * (1 / counts.sum() + (values - rewards.mean()) ** 2 / (counts.sum() * rewards.var() or 1.0))
    bins = np.unique((mass.cumsum() - mass / 2) * _BINS // mass.sum(), return_inverse=True)[1]
    sizes = np.bincount(bins, counts)
    return np.bincount(bins, counts * values) / sizes, sizes / counts.sum()


class EvenSplit:
    """The distribution of each action's rewards in a world, and what returning users do to a difference's variance."""

    def __init__(self, world: World, *, sticky: bool, seed: int) -> None:
        count = len(world.actions)
        log = world.log(
            max(_SAMPLE_CELLS // count, 2**15),
            lambda rows: np.full((len(rows), count), 1 / count),
            seed=seed,
            sticky=sticky,
        )
        assert log.full_rewards is not None and log.probabilities is not None
        self.means, self.values = action_values(world)
        self.shares, self._seed = log.probabilities.mean(axis=0), seed
        self._value = world.true_value(lambda rows: np.full((len(rows), count), 1 / count))
        if world.noise.binary:
            self._outcomes = [(np.array([0.0, 1.0]), np.clip([1 - mean, mean], 0, 1)) for mean in self.means]
        else:
            self._outcomes = [_binned(rewards) for rewards in log.full_rewards.T]
        self._outcomes = [(values - values @ odds, odds) for values, odds in self._outcomes]
        self.variances = np.array([values**2 @ odds for values, odds in self._outcomes])
        self.design_effect = 1.0
        if log.unit_index is not None:
            signs = np.where(log.action_index % 2, 1 / (count // 2), -1 / (count - count // 2))
            influence, ones = signs * (log.reward - self.means[log.action_index]), np.ones(len(log))
            clustered, plain = (Sums.of_influence(0, influence, ones, by).variance for by in (log.unit_index, None))
            self.design_effect = float(np.nan_to_num(clustered / plain, nan=1.0))

    def _critical(self, question: Question) -> float:
        """One-sided at the error over the number of actions, as `Winner` splits it: for two, the two-sided test."""
        return z_score(1 - 2 * (1 - question.level) / len(self.means))

    def _estimates(self, steps: int) -> tuple[Array, Array]:
        """For each of many runs, each action's mean and the estimated variance of that mean."""
        rng, size = np.random.default_rng(self._seed), max(round(steps / self.design_effect), 1)
        count = int(np.clip(_CELLS // sum(len(odds) for _, odds in self._outcomes), _RUNS // 10, _RUNS))
        plays = rng.multinomial(size, self.shares / self.shares.sum(), count)
        means, variances = np.empty((2, *plays.shape))
        for action, (values, odds) in enumerate(self._outcomes):
            seen, rows = rng.multinomial(plays[:, action], odds), np.maximum(plays[:, action], 1)
            error = seen @ values / rows
            spread = np.maximum(seen @ values**2 / rows - error**2, 0) / np.maximum(rows - 1, 1)
            means[:, action], variances[:, action] = self.means[action] + error, np.where(rows > 1, spread, np.inf)
        return means, variances

    def power_against(self, reference: int, steps: int, level: float) -> Array:
        """For each action, how often a two-sided test tells it from the reference, with no correction for the rest."""
        means, variances = self._estimates(steps)
        gaps, errors = means - means[:, [reference]], np.sqrt(variances + variances[:, [reference]])
        return np.asarray(np.mean(np.abs(gaps) > z_score(level) * errors, axis=0))

    def runs(self, schedule: Schedule, question: Question) -> Runs:
        """The leader is named if Welch's test puts it ahead of every rival."""
        means, variances = self._estimates(schedule.answered)
        count = len(means)

        def leads(action: Codes) -> Array:
            """Lower bounds on each run's action's lead over each other one."""
            own = np.arange(count), action
            bounds = (
                means[own][:, None] - means - self._critical(question) * np.sqrt(variances[own][:, None] + variances)
            )
            bounds[own] = np.inf
            return np.asarray(bounds)

        leader = fallback = means.argmax(axis=1)
        named = np.where(leads(leader).min(axis=1) > -question.margin, leader, NO_VERDICT)
        if question.control is not None:
            fallback = np.full(count, question.control)
            named = np.where(leads(leader)[:, question.control] > 0, named, NO_VERDICT)
            named = np.where(leads(fallback).min(axis=1) > -question.margin, fallback, named)
        regret = np.full(count, (self.values.max() - self._value) * schedule.horizon)
        shipped = self.values[np.where(named == NO_VERDICT, fallback, named)]
        return Runs(named, np.full(count, float(schedule.horizon)), regret, shipped)

    def _variance_of_lead(self) -> tuple[float, float]:
        """The best action's lead over the next, and the variance of its estimate times the number of decisions."""
        pair = np.argsort(-self.means, kind="stable")[:2]
        variance = self.design_effect * (self.variances / np.maximum(self.shares, 1e-12))[pair].sum()
        return float(-np.diff(self.means[pair])[0]), float(variance)

    def steps_for(self, power: float, question: Question) -> float | None:
        """About how many decisions give that power against the nearest rival, by the normal approximation."""
        lead, variance = self._variance_of_lead()
        if (lead := lead + question.margin) <= 1e-9 * np.abs(self.means).max():
            return None
        return variance * ((self._critical(question) + z_score(2 * power - 1)) / lead) ** 2

    def detectable(self, power: float, steps: int, question: Question) -> float:
        """The lead that so many decisions find with that power."""
        return (self._critical(question) + z_score(2 * power - 1)) * math.sqrt(self._variance_of_lead()[1] / steps)
