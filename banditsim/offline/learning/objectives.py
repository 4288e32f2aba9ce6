"""What a learner maximises, and how each objective becomes a table of scores that add up over leaves.

A robust value is not a sum over rows. But with alpha held at that of the tree in hand, any tree with a larger total of
-exp(-reward / alpha) has a larger robust value, so search and dual take turns. Scores are in units of reward.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from banditsim.data.log import Log
from banditsim.offline.estimators.robust import (
    DoublyRobust,
    FullInformation,
    RobustEstimator,
    SelfNormalised,
    Unnormalised,
)
from banditsim.policies.nodes import Indices as Rows
from banditsim.stats.divergences import KL, WorstCase
from banditsim.stats.sample import Floats, Sample

_SHARPEST = 1 / 50  # the least alpha, in standard deviations: at 0 the scores would say nothing but "lowest or not"
_MOST_OVER_BEST = 4.0  # by how much a model's ratio for one action may exceed that of the row's best action
_LARGE_RATIO = 30.0


@dataclass(frozen=True)
class Standing:
    """How good some choices are, and the scores that lead on from them."""

    value: float
    alpha: float
    scores: Floats


class Objective(ABC):
    """`shares` says how much each row counts, with mean 1. `means` is the reward models' rows x actions table."""

    estimator: ClassVar[type[RobustEstimator]] = SelfNormalised  # the estimate that its scores raise
    needs_models: ClassVar[bool] = False
    needs_matches: ClassVar[bool] = True  # whether it knows an action's reward only where that was logged
    follows_alpha_alone: ClassVar[bool] = False  # whether the same alpha leads to the same tree

    def __init__(self, log: Log, shares: Floats, means: Floats, delta: float) -> None:
        self.log, self.shares, self.means, self.delta = log, shares, means, delta
        self.rows = np.arange(len(log))
        self.logged = (self.rows, log.action_index)

    @cached_property
    def weights(self) -> Floats:
        return self.shares / self.log.propensity

    @cached_property
    def spread(self) -> float:
        return float(self.log.reward.std()) or 1.0

    @property
    def noise(self) -> float:
        """The spread of the part of the rewards that the scores do not foresee."""
        return float((self.log.reward - (self.means[self.logged] if self.needs_models else 0.0)).std())

    def sample(self, chosen: Rows) -> Sample:
        """The weighted rewards of some choices."""
        return Sample.of(self.log.reward, self.weights * (chosen == self.log.action_index))

    def dual(self, chosen: Rows) -> WorstCase:
        return KL.worst_case(self.sample(chosen), self.delta)

    def weighted_value(self, chosen: Rows) -> float:
        """The robust value of the matching rows, with no weight truncated."""
        return KL.solve(
            self.log.reward, self.shares / self.log.propensity * (chosen == self.log.action_index), self.delta
        ).value

    def holding(self, chosen: Rows, alpha: float) -> Standing:
        """The standing at an alpha that is not the choices' own."""
        return self.at(chosen, KL.dual_value(self.sample(chosen), alpha, self.delta), alpha)

    def standing(self, chosen: Rows) -> Standing:
        dual = self.dual(chosen)
        if math.isnan(dual.value):  # no row matches
            return Standing(-math.inf, math.inf, self.neutral())
        return self.at(chosen, dual.value, max(dual.alpha, _SHARPEST * self.spread))

    def ratios(self, rewards: Floats, value: float, alpha: float) -> Floats:
        """exp(-reward / alpha), scaled to average 1 under choices of this value."""
        return KL.ratios(rewards, value, alpha, self.delta)

    def worth(self, rewards: Floats, value: float, alpha: float) -> Floats:
        """How far each reward would pull the value up."""
        return KL.influence(rewards, value, alpha, self.delta)

    def neutral(self) -> Floats:
        """The scores that ignore risk."""
        return self.at(self.log.action_index.astype(np.intp), float(self.log.reward.mean()), math.inf).scores

    def sparse(self, worth: Floats) -> Floats:
        scores = np.zeros((len(worth), len(self.log.actions)))
        scores[self.logged] = worth * self.weights
        return scores

    @abstractmethod
    def at(self, chosen: Rows, value: float, alpha: float) -> Standing: ...


class Stable(Objective):
    """Algorithm 3 of Si et al. Centring the scores on the present value is Dinkelbach's step for a ratio."""

    def at(self, chosen: Rows, value: float, alpha: float) -> Standing:
        return Standing(value, alpha, self.sparse(self.worth(self.log.reward, value, alpha)))


class Plain(Objective):
    """Algorithm 2, and inverse propensity scoring at radius 0. Unnormalised, it gains from matching few rows."""

    estimator = Unnormalised
    follows_alpha_alone = True

    def standing(self, chosen: Rows) -> Standing:
        weights = self.weights * (chosen == self.log.action_index)
        if not self.delta:
            return self.at(chosen, float((weights * self.log.reward).mean()), math.inf)
        if weights.mean() <= math.exp(-self.delta):
            return self.at(chosen, math.inf, math.inf)
        dual = KL.solve(self.log.reward, weights, self.delta + math.log(weights.mean()))
        return self.at(chosen, dual.value, max(dual.alpha, _SHARPEST * self.spread))

    def at(self, chosen: Rows, value: float, alpha: float) -> Standing:
        rewards = self.log.reward
        return Standing(
            value, alpha, self.sparse(rewards if alpha == math.inf else -self.ratios(rewards, value, alpha))
        )


class Full(Objective):
    """Every action's reward on every row, which only a simulation knows."""

    estimator = FullInformation
    needs_matches = False
    follows_alpha_alone = True

    @property
    def table(self) -> Floats:
        assert self.log.full_rewards is not None
        return self.log.full_rewards

    def sample(self, chosen: Rows) -> Sample:
        return Sample.of(self.table[self.rows, chosen], self.shares)

    def at(self, chosen: Rows, value: float, alpha: float) -> Standing:
        return Standing(value, alpha, self.worth(self.table, value, alpha) * self.shares[:, None])


class Augmented(Objective):
    """Algorithm 3 with a reward model that takes noise out of the scores. At radius 0 they are doubly robust.

    The model is only a control variate: the logged action's residual puts its error back. That would still let the
    search exploit exponentiated errors, so the model may not call any action much worse than the row's best.
    """

    needs_models = True
    follows_alpha_alone = True

    @cached_property
    def weights(self) -> Floats:
        """Truncated, less so as rows grow. The model stands in for the part that is cut off."""
        most = len(self.log.actions) * max(4.0, math.sqrt(len(self.log)) / 4)
        return self.shares * np.minimum(1 / self.log.propensity, most)

    def at(self, chosen: Rows, value: float, alpha: float) -> Standing:
        expected = self.means - value if alpha == math.inf else alpha * (1 - self._expected_ratios(value, alpha))
        residuals = self.worth(self.log.reward, value, alpha) - expected[self.logged]
        return self.corrected(expected, residuals, chosen, value, alpha)

    def corrected(self, expected: Floats, residuals: Floats, chosen: Rows, value: float, alpha: float) -> Standing:
        scores = expected * self.shares[:, None]
        scores[self.logged] += residuals * self.weights
        return Standing(value + float(scores[self.rows, chosen].mean()), alpha, scores)

    def _expected_ratios(self, value: float, alpha: float) -> Floats:
        """Where rewards are a mean plus noise, the ratio follows the mean in full; where most are zero, far less."""
        actual = np.minimum(self.ratios(self.log.reward, value, alpha), _LARGE_RATIO)
        exponents = np.clip((value - self.means) / alpha + self.delta, -_LARGE_RATIO, _LARGE_RATIO)
        fits = {strength: self._fit(exponents[self.logged] * strength, actual) for strength in (1.0, 0.3, 0.0)}
        strength = min(fits, key=lambda strength: fits[strength][1])
        ratios = np.exp(exponents * strength) * fits[strength][0]
        return np.minimum(ratios, _MOST_OVER_BEST * ratios.min(axis=1, keepdims=True), out=ratios)

    def _fit(self, exponents: Floats, actual: Floats) -> tuple[Floats, float]:
        """Each action's factor for its noise, from rows whose ratio is moderate, and the squared error that is left."""
        action, modelled = self.log.action_index, np.exp(exponents)
        moderate = modelled < _MOST_OVER_BEST
        found, foreseen = (
            np.bincount(action, part * moderate, len(self.log.actions)) + 1 for part in (actual, modelled)
        )
        errors = actual - np.minimum(modelled * (found / foreseen)[action], _LARGE_RATIO)
        return found / foreseen, float(np.square(errors * self.weights).sum())


class Covariate(Augmented):
    """The worst case of the predicted rewards. Residuals stay outside the exponential, which only weights them."""

    estimator = DoublyRobust
    follows_alpha_alone = False

    @cached_property
    def spread(self) -> float:
        return float(self.means.std()) or 1.0

    def weighted_value(self, chosen: Rows) -> float:
        return self.standing(chosen).value

    def sample(self, chosen: Rows) -> Sample:
        return Sample.of(self.means[self.rows, chosen], self.shares)

    def at(self, chosen: Rows, value: float, alpha: float) -> Standing:
        residuals = self.log.reward - self.means[self.logged]
        if alpha < math.inf:
            ratios = self.ratios(self.means[self.rows, chosen], value, alpha)
            residuals *= ratios / (ratios * self.shares).mean()
        return self.corrected(self.worth(self.means, value, alpha), residuals, chosen, value, alpha)


ESTIMATORS: dict[str, type[Objective]] = {"augmented": Augmented, "stable": Stable, "plain": Plain, "full": Full}
