"""What a learner maximises, and how each objective becomes a table of scores that add up over leaves.

A robust value is not a sum over rows. But with alpha held at that of the tree in hand, any tree with a larger total of
-exp(-reward / alpha) has a larger robust value, so search and dual alternate. Scores are in units of reward.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.policies.nodes import Indices
from banditsim.stats.divergences import KL
from banditsim.stats.sample import Sample, spans
from banditsim.stats.sums import Floats

_SMALLEST_ALPHA = 1 / 50  # in standard deviations: at 0 the scores would say nothing but "lowest or not"


@dataclass(frozen=True)
class TrainingRows:
    """The columns of a log that objectives read. Tables are rows x actions."""

    action: NDArray[np.int32]
    reward: Floats
    propensity: Floats
    weight: Floats  # how much each row counts, in any unit
    units: NDArray[np.int32] | None
    available: NDArray[np.bool_] | None
    means: Floats | None  # cross-fitted, or every action's reward for the full-information objective
    variances: Floats | None  # see `rare_actions.choice_variances`

    def __len__(self) -> int:
        return len(self.reward)

    def take(self, rows: Indices) -> Self:
        columns: list[Any] = [getattr(self, field.name) for field in fields(self)]
        return type(self)(*(None if column is None else column.take(rows, axis=0) for column in columns))  # type: ignore[arg-type]

    @cached_property
    def shares(self) -> Floats:
        """The weights, with mean 1."""
        return self.weight if (mean := self.weight.mean() or 1.0) == 1 else self.weight / mean

    @cached_property
    def importance(self) -> Floats:
        return self.shares / self.propensity

    @cached_property
    def logged_means(self) -> Floats:
        assert self.means is not None
        return pick(self.means, self.action)

    @cached_property
    def best_means(self) -> Floats:
        assert self.means is not None
        best = self.means[:, 0].copy()
        for column in self.means.T[1:]:  # several times faster than a maximum along short rows
            np.maximum(best, column, out=best)
        return best


def pick(table: NDArray[Any], chosen: NDArray[np.integer]) -> NDArray[Any]:
    """One cell of each row."""
    return table.ravel().take(np.arange(0, table.size, table.shape[1]) + chosen)


class Dual(NamedTuple):
    """Where an objective is linearised."""

    value: float
    alpha: float


class Objective(ABC):
    """The estimated robust value of one action for each row, given as `chosen`."""

    needs_matches: ClassVar[bool] = True  # whether it knows an action's reward only where that was logged
    follows_alpha_alone: ClassVar[bool] = True  # whether the same alpha leads to the same tree

    def __init__(self, rows: TrainingRows, delta: float, actions: int) -> None:
        self.rows, self.delta, self.actions = rows, delta, actions

    @cached_property
    def spread(self) -> float:
        return float(self.rows.reward.std()) or 1.0

    @cached_property
    def noise(self) -> float:
        """The spread of the part of the rewards that the scores do not foresee."""
        return float(self.rows.reward.std())

    @property
    def neutral(self) -> Dual:
        """The linearisation that ignores risk."""
        return Dual(float(self.rows.reward.mean()), math.inf)

    def sample(self, chosen: Indices) -> Sample:
        matched = np.flatnonzero(chosen == self.rows.action)
        return Sample.of(self.rows.reward[matched], self.rows.importance[matched])

    def dual(self, chosen: Indices) -> Dual:
        """Its value is NaN if no row matches."""
        sample = self.sample(chosen)
        if not self.delta or not sample.totals.count:
            return Dual(sample.totals.mean, math.inf)
        worst = KL.worst_case(sample, self.delta)
        return Dual(worst.value, max(worst.alpha, _SMALLEST_ALPHA * self.spread))

    def at_alpha(self, chosen: Indices, alpha: float) -> Dual:
        """The dual at an alpha that is not the choices' own."""
        return Dual(KL.dual_value(self.sample(chosen), alpha, self.delta), alpha)

    def value(self, chosen: Indices, dual: Dual) -> float:
        return dual.value

    def utility(self, rewards: Floats, dual: Dual) -> Floats:
        """How far each reward would pull the value up."""
        return KL.influence(rewards, *dual, self.delta)

    def _at_logged(self, scores: Floats, table: Floats | None = None) -> Floats:
        table = np.zeros((len(scores), self.actions)) if table is None else table
        table.ravel()[np.arange(0, table.size, self.actions) + self.rows.action] += scores * self.rows.importance
        return table

    @abstractmethod
    def table(self, dual: Dual, chosen: Indices) -> Floats:
        """Rows x actions: the scores that lead on from these choices."""

    def influence(self, chosen: Indices, dual: Dual) -> Floats:
        """Each row's part of the error of `value`."""
        scores = pick(self.table(dual, chosen), chosen)
        return (scores - scores.mean() * self.rows.shares) / len(scores)


class Stable(Objective):
    """Algorithm 3 of Si et al. Centring the scores on the present value is Dinkelbach's step for a ratio."""

    follows_alpha_alone = False

    def table(self, dual: Dual, chosen: Indices) -> Floats:
        return self._at_logged(self.utility(self.rows.reward, dual))

    def influence(self, chosen: Indices, dual: Dual) -> Floats:
        weights = self.rows.importance * (chosen == self.rows.action)
        return weights / weights.sum() * self.utility(np.where(weights, self.rows.reward, dual.value), dual)


class Plain(Objective):
    """Algorithm 2, and inverse propensity scoring at radius 0. Unnormalised, it gains from matching few rows."""

    def dual(self, chosen: Indices) -> Dual:
        sample = self.sample(chosen)
        mass = sample.totals.weight / len(chosen)
        if not self.delta:
            return Dual(mass and mass * sample.totals.mean, math.inf)
        if mass <= math.exp(-self.delta):
            return Dual(math.inf, math.inf)
        worst = KL.worst_case(sample, self.delta + math.log(mass))
        return Dual(worst.value, max(worst.alpha, _SMALLEST_ALPHA * self.spread))

    def table(self, dual: Dual, chosen: Indices) -> Floats:
        rewards = self.rows.reward
        return self._at_logged(rewards if dual.alpha == math.inf else self.utility(rewards, dual) - dual.alpha)


class Full(Objective):
    """Every action's reward on every row, which only a simulation knows."""

    needs_matches = False

    @property
    def means(self) -> Floats:
        assert self.rows.means is not None
        return self.rows.means

    def sample(self, chosen: Indices) -> Sample:
        return Sample.of(pick(self.means, chosen), self.rows.shares)

    def table(self, dual: Dual, chosen: Indices) -> Floats:
        return self.utility(self.means, dual) * self.rows.shares[:, None]


class Augmented(Objective):
    """Algorithm 3 with a reward model as a control variate. At radius 0 the scores are doubly robust."""

    @property
    def means(self) -> Floats:
        assert self.rows.means is not None
        return self.rows.means

    @cached_property
    def noise(self) -> float:
        return float((self.rows.reward - self.rows.logged_means).std())

    def _control(self, dual: Dual, chosen: Indices) -> tuple[Floats | None, float, float, Floats]:
        """Each row's floor for modelled rewards, the line from their utility to a forecast, and the residuals.

        Where rewards are a mean plus noise, their utility follows that of the mean in full; where most are 0, far less.
        """
        if dual.alpha == math.inf:
            return None, 1.0, 0.0, self.rows.reward - self.rows.logged_means
        floor = self.rows.best_means - dual.alpha * math.log(tuning.MODEL_RATIO_CAP)
        modelled, actual = (
            self.utility(np.maximum(self.rows.logged_means, floor), dual),
            self.utility(self.rows.reward, dual),
        )
        probed = slice(None, None, len(floor) // 20_000 + 1)
        ours, theirs = modelled[probed], self.utility(np.maximum(self.rows.reward[probed], floor[probed]), dual)
        centred = ours - ours.mean()
        slope = float(np.clip(np.einsum("i,i", centred, theirs) / (np.einsum("i,i", centred, centred) or 1.0), 0, 1))
        level = float(theirs.mean() - slope * ours.mean())
        return floor, slope, level, actual - (slope * modelled + level)

    def table(self, dual: Dual, chosen: Indices) -> Floats:
        floor, slope, level, residuals = self._control(dual, chosen)
        table = np.empty(self.means.shape)
        for rows in spans(len(table)):
            means = self.means[rows] if floor is None else np.maximum(self.means[rows], floor[rows, None])
            table[rows] = (slope * self.utility(means, dual) + level) * self.rows.shares[rows, None]
        return self._at_logged(residuals, table)

    def _scores(self, chosen: Indices, dual: Dual) -> Floats:
        floor, slope, level, residuals = self._control(dual, chosen)
        means = pick(self.means, chosen)
        forecast = slope * self.utility(means if floor is None else np.maximum(means, floor), dual) + level
        return np.asarray(
            forecast * self.rows.shares + np.where(chosen == self.rows.action, residuals, 0.0) * self.rows.importance
        )

    def value(self, chosen: Indices, dual: Dual) -> float:
        return dual.value + float(self._scores(chosen, dual).mean())

    def influence(self, chosen: Indices, dual: Dual) -> Floats:
        scores = self._scores(chosen, dual)
        return (scores - scores.mean() * self.rows.shares) / len(scores)


class Covariate(Augmented):
    """The worst case of the predicted rewards. Residuals stay outside the exponential, which only weights them."""

    follows_alpha_alone = False

    @cached_property
    def spread(self) -> float:
        return float(self.means.std()) or 1.0

    def sample(self, chosen: Indices) -> Sample:
        return Sample.of(pick(self.means, chosen), self.rows.shares)

    def _control(self, dual: Dual, chosen: Indices) -> tuple[Floats | None, float, float, Floats]:
        residuals = self.rows.reward - self.rows.logged_means
        if dual.alpha < math.inf:
            ratios = KL.ratios(pick(self.means, chosen), *dual, self.delta)
            residuals *= ratios / (ratios * self.rows.shares).mean()
        return None, 1.0, 0.0, residuals


ESTIMATORS: dict[str, type[Objective]] = {"augmented": Augmented, "stable": Stable, "plain": Plain, "full": Full}


def plain_and_robust(
    kind: type[Objective], rows: TrainingRows, delta: float, actions: int
) -> tuple[Objective, Objective]:
    """The objective at radius 0 and at `delta`. They are one object if that is 0 too."""
    plain = (Augmented if kind is Covariate else kind)(rows, 0.0, actions)
    return plain, kind(rows, delta, actions) if delta else plain
