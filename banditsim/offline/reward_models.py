"""Cross-fitted models of each action's mean reward, and the contexts in which an action was never tried."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.data.propensity import encoded
from banditsim.offline.target_policy import Choices, Logged
from banditsim.stats.crossfit import (
    FOLDS,
    MOST_TRAINING_ROWS,
    Folds,
    Rows,
    check_regressor,
    fit_in_folds,
    predict_rows,
)
from banditsim.stats.predictors import Mask, Model
from banditsim.stats.sums import Floats


@dataclass(frozen=True)
class Predictions:
    """Each row's predicted reward under a policy, and under the logged action wherever the policy might take it."""

    expected: Floats
    logged: Floats


class RewardModels:
    """No row is predicted by a model that saw it or its unit, or on an adaptive log by one that saw a later row.

    Each action's models are fitted once, when first needed. A rows x actions `table` stands in for their predictions.
    """

    def __init__(
        self,
        log: Log,
        *,
        regressor: Any = None,
        seed: int = 0,
        folds: int = FOLDS,
        max_rows: int = MOST_TRAINING_ROWS,
        table: Floats | None = None,
    ) -> None:
        check_regressor(regressor)
        self.log, self._table = log, table
        self._options = {"regressor": regressor, "seed": seed, "folds": folds, "max_rows": max_rows}
        self._whole: tuple[RewardModels, Rows] | None = None
        self._fitted: dict[int | None, dict[int, Model]] = {}
        self._untried: dict[int, Mask] = {}

    @cached_property
    def folds(self) -> Folds:
        if self._whole is not None:
            return self._whole[0].folds.take(self._whole[1])
        log, options = self.log, self._options
        return Folds.split(
            len(log), count=options["folds"], forward=log.adaptive, seed=options["seed"], units=log.unit_index
        )

    @cached_property
    def design(self) -> Floats:
        if self._whole is not None:
            return self._whole[0].design[self._whole[1]]
        return encoded(self.log.require_context("a reward model"))

    def for_log(self, log: Log) -> "RewardModels":
        """The same kind of models, for another log."""
        return RewardModels(log, **self._options)

    def with_design(self, design: Floats) -> "RewardModels":
        """The same kind of models, on another encoding of the same rows."""
        other = self.for_log(self.log)
        other.design = design
        return other

    def take(self, rows: Rows) -> "RewardModels":
        """The very same models, for some of the rows."""
        bare = copy.copy(self.log)
        bare.table = None  # which would take longer to copy than all the rest
        other = self.for_log(bare.take(rows))
        other._whole, other._table = (self, rows), None if self._table is None else self._table[rows]
        return other

    def fit(self, action: int | None) -> dict[int, Model]:
        """A model for each fold that has rows of this action to learn from. None stands for the logging policy."""
        if self._whole is not None:
            return self._whole[0].fit(action)
        if action not in self._fitted:
            log, options = self.log, {name: self._options[name] for name in ("regressor", "max_rows")}
            known = ~np.isnan(log.reward)  # a guardrail may be missing
            rows = np.flatnonzero(known if action is None else known & (log.action_index == action))
            self._fitted[action] = fit_in_folds(
                self.design, log.reward, self.folds, rows, weights=log.weight, **options
            )
        return self._fitted[action]

    def _without_model(self, fold: int, rows: Rows) -> Floats:
        """The mean reward of all actions, over the rows that may be used."""
        reward, seen = self.log.reward, self.folds.training(fold)
        if len(seen):
            return np.full(len(rows), reward[seen].mean())
        earlier = np.maximum(rows, 1)
        return np.cumsum(reward[: earlier.max()])[earlier - 1] / earlier

    def means(self, action: int | None, rows: Rows | None = None) -> Floats:
        """The predicted reward of one action, on these rows or on all."""
        rows = np.arange(len(self.log)) if rows is None else rows
        if self._table is not None and action is not None:
            return self._table[rows, action]
        models, means = self.fit(action), np.empty(len(rows))
        for fold, held in self.folds.take(rows):
            if fold in models:
                means[held] = predict_rows(models[fold], self.design, rows[held])
            else:
                means[held] = self._without_model(fold, rows[held])
        return np.clip(means, self.log.reward.min(), self.log.reward.max())

    def table(self) -> Floats:
        """Rows x actions."""
        if self._table is None:
            self._table = np.column_stack([self.means(action) for action in range(len(self.log.actions))])
        return self._table

    def under(self, choices: Choices) -> Predictions:
        """Only the actions that the policy takes are fitted, and only where it takes them are they predicted."""
        if isinstance(choices, Logged):
            return Predictions(means := self.means(None), means)
        expected, logged = np.zeros(len(self.log)), np.zeros(len(self.log))
        for action in range(len(self.log.actions)):
            probability = choices.probability(action)
            if len(rows := np.flatnonzero(probability)):
                means = self.means(action, rows)
                expected[rows] += probability[rows] * means
                taken = self.log.action_index[rows] == action
                logged[rows[taken]] = means[taken]
        return Predictions(expected, logged)

    def untried(self, action: int) -> Mask:
        """The rows on which the logging policy does not take this action, as far as the log shows."""
        if self._whole is not None:
            return self._whole[0].untried(action)[self._whole[1]]
        if action not in self._untried:
            log = self.log
            if log.probabilities is not None:
                never = log.probabilities[:, action] <= 0
            elif has_estimates_from_context(log):
                never = self._never_played(action)
            else:
                never = (log.propensity >= 1) & (log.action_index != action)
            self._untried[action] = never if log.available is None else never | ~log.available[:, action]
        return self._untried[action]

    def _never_played(self, action: int) -> Mask:
        """Rank each fold's rows by a held-out probability of the action, and take those below its first play.

        Some always are. They count only if many plays were due there, at the rate of the rows ranked just above.
        """
        log, played = self.log, self.log.action_index == action
        if played.all() or not played.any():
            return ~played
        folds, never, due = self.folds, np.zeros(len(log), bool), []
        models = fit_in_folds(self.design, played * 1, folds, classes=2, max_rows=self._options["max_rows"])
        for fold, rows in ((fold, rows) for fold, rows in folds if fold in models):
            chance = predict_rows(models[fold], self.design, rows)[:, 1]
            below = chance < chance[played[rows]].min(initial=np.inf)
            count = np.count_nonzero(below)
            above = played[rows][np.argsort(chance, kind="stable")[count : 2 * count + round(tuning.ROWS_DUE)]]
            never[rows[below]] = True
            due.append(count * above.mean() if len(above) else 0.0)
        if log.unit_index is not None and never.any():
            due = [each * len(np.unique(log.unit_index[never])) / never.sum() for each in due]
        return never if sum(due) - len(due) >= tuning.ROWS_DUE else np.zeros(len(log), bool)


def has_estimates_from_context(log: Log) -> bool:
    return log.propensity_estimated and log.context is not None and bool(log.context.features)
