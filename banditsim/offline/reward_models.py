"""Cross-fitted models of each action's mean reward."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from banditsim.data.features import Context
from banditsim.data.log import Log
from banditsim.offline.target_policy import Choices
from banditsim.stats.crossfit import Folds, Model, Rows, check_regressor, fit_in_folds, one_thread, predict_rows
from banditsim.stats.sample import Floats


def encoded(context: Context) -> Floats:
    from banditsim.data.encoding import one_hot  # loads numba, which evaluations without a model never need

    return one_hot(context)


@dataclass(frozen=True)
class Predictions:
    """Each row's predicted reward under a policy, and under the logged action wherever the policy might take it."""

    expected: Floats
    logged: Floats
    models: Mapping[int, Mapping[int, Model]] = field(default_factory=dict)  # by action, then by fold


class RewardModels:
    """No row is predicted by a model that saw it, or on an adaptive log by one that saw any later row."""

    def __init__(self, log: Log, *, regressor: Any = None, seed: int = 0) -> None:
        check_regressor(regressor)
        self.log, self._regressor, self._seed = log, regressor, seed

    @cached_property
    def folds(self) -> Folds:
        return Folds.split(len(self.log), forward=self.log.adaptive, seed=self._seed)

    @cached_property
    def design(self) -> Floats:
        return encoded(self.log.require_context("a reward model"))

    def with_design(self, design: Floats) -> "RewardModels":
        """The same kind of models, on another encoding of the same rows."""
        other = RewardModels(self.log, regressor=self._regressor, seed=self._seed)
        other.design = design
        return other

    def fit(self, action: int, among: Rows) -> dict[int, Model]:
        """A model for each fold that has something to learn from, out of the rows that took this action."""
        rows = among[self.log.action_index[among] == action]
        return fit_in_folds(self.design, self.log.reward, self.folds, rows, self._regressor)

    def _without_model(self, fold: int, rows: Rows) -> Floats:
        """The mean reward of all actions, over the rows that may be used."""
        reward, seen = self.log.reward, self.folds.training(fold)
        if len(seen):
            return np.full(len(rows), reward[seen].mean())
        earlier = np.maximum(rows, 1)
        return np.cumsum(reward[: earlier.max()])[earlier - 1] / earlier

    def _predict(self, models: Mapping[int, Model], rows: Rows) -> Floats:
        means = np.empty(len(rows))
        for fold, held in self.folds.take(rows):
            if fold in models:
                means[held] = predict_rows(models[fold], self.design, rows[held])
            else:
                means[held] = self._without_model(fold, rows[held])
        return np.clip(means, self.log.reward.min(), self.log.reward.max())

    def table(self) -> Floats:
        """Rows x actions."""
        rows, actions = np.arange(len(self.log)), range(len(self.log.actions))
        with one_thread():
            return np.column_stack([self._predict(self.fit(action, rows), rows) for action in actions])

    def under(self, choices: Choices) -> Predictions:
        """An action's model learns only where the policy takes it, and so spends nothing on fitting the rest."""
        expected, logged, models = np.zeros(len(self.log)), np.zeros(len(self.log)), {}
        with one_thread():
            for action in range(len(self.log.actions)):
                share = choices.probability(action)
                if len(rows := np.flatnonzero(share)):
                    models[action] = self.fit(action, rows)
                    means = self._predict(models[action], rows)
                    expected[rows] += share[rows] * means
                    taken = self.log.action_index[rows] == action
                    logged[rows[taken]] = means[taken]
        return Predictions(expected, logged, models)
