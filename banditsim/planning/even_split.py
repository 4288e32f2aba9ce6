"""The classic A/B/n test: an even split with one test at the end. Only each action's totals need to be drawn."""

import math

import numpy as np
from numpy.typing import NDArray

from banditsim.interval import z_score
from banditsim.planning.designs import NO_VERDICT, TARGET_POWER, Question, Runs, Schedule, share_naming
from banditsim.planning.outcomes import Outcomes
from banditsim.stats.sums import Codes
from banditsim.worlds.noise import Array

_RUNS = 20_000
_CELLS = 200_000  # runs times actions
_MOST_STEPS = 1e16
_HALVINGS = 15  # of the logarithm's range, which leaves a tenth of a percent


class EvenSplit:
    """Tables have a row for each action and a column for each run."""

    def __init__(self, outcomes: Outcomes, seed: int) -> None:
        self.outcomes = outcomes
        self._seed = seed
        self._shape = len(outcomes.means), min(_CELLS // len(outcomes.means), _RUNS)

    def critical(self, question: Question) -> float:
        """One-sided at the error over the number of actions, as `Winner` splits it: for two, the two-sided test."""
        return z_score(1 - 2 * (1 - question.level) / len(self.outcomes.means))

    def _estimates(self, steps: int) -> tuple[Array, Array]:
        """Each action's mean, and the estimated variance of that mean."""
        outcomes = self.outcomes
        rng = np.random.default_rng(self._seed)
        size = max(round(steps / outcomes.design_effect), 1)
        plays = rng.multinomial(size, outcomes.shares / outcomes.shares.sum(), self._shape[1]).T
        seen = rng.multinomial(plays, outcomes.odds[:, None])
        rows = np.maximum(plays, 1)
        error = np.vecdot(seen, outcomes.deviations[:, None]) / rows
        spread = np.maximum(np.vecdot(seen, outcomes.deviations[:, None] ** 2) / rows - error**2, 0)
        return outcomes.means[:, None] + error, np.where(rows > 1, spread / np.maximum(rows - 1, 1), np.inf)

    def _named(self, means: Array, variances: Array, question: Question) -> NDArray[np.int64]:
        """The verdict of each run, by Welch's tests."""
        places = np.arange(len(means))[:, None]

        def leads(action: Codes | int) -> Array:
            """Lower bounds on an action's lead over each other one."""
            own = action, np.arange(means.shape[1])
            bounds = means[own] - means - self.critical(question) * np.sqrt(variances[own] + variances)
            return np.where(places == action, np.inf, bounds)

        leader = means.argmax(axis=0)
        bounds = leads(leader)
        wins = (bounds.min(axis=0) > -question.margin) | (not question.best)
        if question.control is None:
            return np.where(wins, leader, NO_VERDICT)
        named = np.where(wins & (bounds[question.control] > 0) & (leader != question.control), leader, NO_VERDICT)
        return np.where(leads(question.control).min(axis=0) > -question.margin, question.control, named)

    def power_against(self, reference: int, steps: int, level: float) -> Array:
        """For each action, how often a two-sided test tells it from the reference, with no correction for the rest."""
        means, variances = self._estimates(steps)
        errors = np.sqrt(variances + variances[reference])
        return np.asarray(np.mean(np.abs(means - means[reference]) > z_score(level) * errors, axis=1))

    def runs(self, schedule: Schedule, question: Question) -> Runs:
        means, variances = self._estimates(schedule.answered)
        named = self._named(means, variances, question)
        fallback = means.argmax(axis=0) if question.control is None else question.control
        values = self.outcomes.shipped
        regret = (values.max() - self.outcomes.even_value) * schedule.horizon
        shipped = values[np.where(named == NO_VERDICT, fallback, named)]
        return Runs(named, np.full(len(named), float(schedule.horizon)), np.full(len(named), regret), shipped)

    @property
    def _variances_of_one(self) -> Array:
        """Of each action's mean, times the number of decisions."""
        return self.outcomes.design_effect * self.outcomes.variances / np.maximum(self.outcomes.shares, 1e-12)

    def steps_needed(self, question: Question) -> float | None:
        """How many decisions give the target power, if the means are normal. None if no number does."""
        right = question.is_right(self.outcomes.means)
        luck = np.random.default_rng(self._seed).standard_normal(self._shape)

        def is_enough(steps: float) -> bool:
            variances = np.broadcast_to(self._variances_of_one[:, None] / steps, self._shape)
            means = self.outcomes.means[:, None] + np.sqrt(variances[:, :1]) * luck
            return share_naming(self._named(means, variances, question), right) >= TARGET_POWER

        too_few = 1.0
        enough = _MOST_STEPS
        if not is_enough(enough):
            return None
        for _ in range(_HALVINGS):
            middle = math.sqrt(too_few * enough)
            if is_enough(middle):
                enough = middle
            else:
                too_few = middle
        return enough

    def detectable(self, steps: int, question: Question) -> float:
        """The lead of the best action over the next that so many decisions find with the target power."""
        variance = self._variances_of_one[np.argsort(-self.outcomes.means, kind="stable")[:2]].sum()
        return (self.critical(question) + z_score(2 * TARGET_POWER - 1)) * math.sqrt(variance / steps)
