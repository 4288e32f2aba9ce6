"""Cross-fitted models of each action's mean reward, and the contexts in which an action was never tried."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.data.propensity import encoded
from banditsim.offline.choices import Choices, Logged, pick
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


@dataclass(frozen=True)
class ModelSettings:
    regressor: Any = None
    seed: int = 0
    folds: int = FOLDS
    max_rows: int = MOST_TRAINING_ROWS


class RewardModels:
    """No row is predicted by a model that saw it or its unit, or on an adaptive log by one that saw a later row.

    Each action's models are fitted once, when first needed. A rows x actions `table` stands in for their predictions.
    """

    def __init__(self, log: Log, settings: ModelSettings | None = None, table: Floats | None = None) -> None:
        self.log = log
        self.settings = settings or ModelSettings()
        check_regressor(self.settings.regressor)
        self._table = table
        self._fitted: dict[int | None, dict[int, Model]] = {}
        self._untried: dict[int, Mask] = {}

    @cached_property
    def folds(self) -> Folds:
        log = self.log
        return Folds.split(
            len(log), count=self.settings.folds, forward=log.adaptive, seed=self.settings.seed, units=log.unit_index
        )

    @cached_property
    def design(self) -> Floats:
        return encoded(self.log.require_context("a reward model"))

    def with_design(self, design: Floats) -> "RewardModels":
        """The same kind of models, on another encoding of the same rows."""
        other = RewardModels(self.log, self.settings)
        other.design = design
        return other

    def take(self, rows: Rows) -> "RewardModels":
        """The very same models, for some of the rows."""
        return _SomeRows(self, rows)

    def fit(self, action: int | None) -> dict[int, Model]:
        """A model for each fold that has rows of this action to learn from. None stands for the logging policy."""
        if action not in self._fitted:
            log = self.log
            known = ~np.isnan(log.reward)  # a guardrail may be missing
            self._fitted[action] = fit_in_folds(
                self.design,
                log.reward,
                self.folds,
                np.flatnonzero(known if action is None else known & (log.action_index == action)),
                weights=log.weight,
                regressor=self.settings.regressor,
                max_rows=self.settings.max_rows,
            )
        return self._fitted[action]

    def _without_model(self, fold: int, rows: Rows) -> Floats:
        """The mean reward of all actions, over the rows that may be used."""
        rewards = np.nan_to_num(self.log.reward, nan=float(np.nanmean(self.log.reward)))
        seen = self.folds.training(fold)
        if len(seen):
            return np.full(len(rows), rewards[seen].mean())
        earlier = np.maximum(rows, 1)
        return np.cumsum(rewards[: earlier.max()])[earlier - 1] / earlier

    def means(self, action: int | None, rows: Rows | None = None) -> Floats:
        """The predicted reward of one action, on these rows or on all."""
        rows = np.arange(len(self.log)) if rows is None else rows
        if self._table is not None and action is not None:
            return self._table[rows, action]
        return self._predicted(action, rows)

    @cached_property
    def _range(self) -> tuple[float, float]:
        return np.nanmin(self.log.reward), np.nanmax(self.log.reward)

    def _predicted(self, action: int | None, rows: Rows) -> Floats:
        models = self.fit(action)
        means = np.empty(len(rows))
        for fold, held in self.folds.take(rows):
            if fold in models:
                means[held] = predict_rows(models[fold], self.design, rows[held])
            else:
                means[held] = self._without_model(fold, rows[held])
        return np.clip(means, *self._range)

    def table(self) -> Floats:
        """Rows x actions."""
        if self._table is None:
            self._table = np.column_stack([self.means(action) for action in range(len(self.log.actions))])
        return self._table

    def under(self, choices: Choices) -> Predictions:
        """Only the actions that the policy takes are fitted, and only where it takes them are they predicted."""
        if isinstance(choices, Logged):
            means = self.means(None)
            return Predictions(means, means)
        if self._table is not None:
            return Predictions(choices.average(self._table), pick(self._table, self.log.action_index))
        expected = np.zeros(len(self.log))
        logged = np.zeros(len(self.log))
        for action in np.flatnonzero(choices.takes(len(self.log.actions))).tolist():
            probability = choices.probability(action)
            rows = np.flatnonzero(probability)
            means = self.means(action, rows)
            expected[rows] += probability[rows] * means
            taken = self.log.action_index[rows] == action
            logged[rows[taken]] = means[taken]
        return Predictions(expected, logged)

    def untried(self, action: int) -> Mask:
        """The rows on which the logging policy does not take this action, as far as the log shows."""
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
        log = self.log
        played = log.action_index == action
        if played.all() or not played.any():
            return ~played
        models = fit_in_folds(self.design, played * 1, self.folds, classes=2, max_rows=self.settings.max_rows)
        never = np.zeros(len(log), bool)
        due = 0.0
        for fold, rows in self.folds:
            if fold not in models:
                continue
            chance = predict_rows(models[fold], self.design, rows)[:, 1]
            below = chance < chance[played[rows]].min(initial=np.inf)
            count = np.count_nonzero(below)
            just_above = played[rows][np.argsort(chance, kind="stable")[count : 2 * count + round(tuning.ROWS_DUE)]]
            never[rows[below]] = True
            due += count * just_above.mean() if len(just_above) else 0.0
        if log.unit_index is not None and never.any():
            due *= len(np.unique(log.unit_index[never])) / never.sum()
        return never if due - len(models) >= tuning.ROWS_DUE else np.zeros(len(log), bool)


class _SomeRows(RewardModels):
    """Some rows of a log, with the models that were fitted on the whole of it."""

    def __init__(self, whole: RewardModels, rows: Rows) -> None:
        bare = copy.copy(whole.log)
        bare.table = None  # which would take longer to copy than all the rest
        super().__init__(bare.take(rows), whole.settings, None if whole._table is None else whole._table[rows])
        self._whole = whole
        self._rows = rows

    @cached_property
    def folds(self) -> Folds:
        return self._whole.folds.take(self._rows)

    @cached_property
    def design(self) -> Floats:
        return self._whole.design[self._rows]

    def fit(self, action: int | None) -> dict[int, Model]:
        return self._whole.fit(action)

    def _predicted(self, action: int | None, rows: Rows) -> Floats:
        return self._whole.means(action, self._rows[rows])

    def untried(self, action: int) -> Mask:
        return self._whole.untried(action)[self._rows]


def has_context(log: Log) -> bool:
    return log.context is not None and bool(log.context.features)


def has_estimates_from_context(log: Log) -> bool:
    return log.propensity_estimated and has_context(log)
