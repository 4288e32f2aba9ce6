"""Fitting the whole procedure to all rows, and once for each fold to the rows outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim.offline.learning.fitting import Fitter, Rules
from banditsim.offline.learning.objectives import Objective
from banditsim.offline.reward_models import Predictions, RewardModels
from banditsim.offline.target_policy import Choices
from banditsim.offline.weights import stabilising_weights
from banditsim.policies.nodes import Indices as Rows
from banditsim.policies.nodes import choices
from banditsim.policies.search.budget import SearchBudget
from banditsim.stats.crossfit import Model, one_thread, predict_rows
from banditsim.stats.sample import Floats

_FORWARD_SHARE = 0.45  # trees from less of an adaptive log would say little about the one from all of it
_LEAKLESS_ROWS = 100_000
_FOLD_ROWS = 250_000
_FOLD_EVENTS = 5_000  # for each action, where most rewards are alike, as with clicks


class KeptModels(RewardModels):
    """Each action's models are fitted once, on all of its rows, and then serve every tree."""

    @cached_property
    def _kept(self) -> dict[int, dict[int, Model]]:
        return {}

    def fit(self, action: int, among: Rows) -> dict[int, Model]:
        if action not in self._kept:
            self._kept[action] = super().fit(action, np.arange(len(self.log)))
        return self._kept[action]

    @cached_property
    def _table(self) -> Floats:
        return super().table()

    def table(self) -> Floats:
        return self._table

    def under(self, choices: Choices) -> Predictions:
        table = self.table()
        logged = table[np.arange(len(table)), self.log.action_index]
        return Predictions(choices.average(table), logged, self._kept)


@dataclass(frozen=True)
class Trainer:
    models: KeptModels
    objective: type[Objective]
    delta: float
    rules: Rules
    density_ratios: Floats | float

    @cached_property
    def shares(self) -> Floats:
        return stabilising_weights(self.models.log) * self.density_ratios

    @cached_property
    def _fold_rows(self) -> int:
        """A fold's tree only stands in for the returned one, so in a huge log part of the rows will do."""
        log = self.models.log
        unusual = max(int(np.count_nonzero(log.reward != np.median(log.reward))), 1)
        return max(_FOLD_ROWS, len(log) // 10, _FOLD_EVENTS * len(log.actions) * len(log) // unusual)

    def on_all_rows(self) -> Fitter:
        means = self.models.table() if self.objective.needs_models else np.empty(0)
        return Fitter(self.objective(self.models.log, self.shares / self.shares.mean(), means, self.delta), self.rules)

    def _without(self, fold: int) -> Fitter:
        rows = self.models.folds.training(fold)
        if len(rows) > self._fold_rows:
            rows = np.sort(np.random.default_rng(fold).choice(rows, self._fold_rows, replace=False))
        means = self._means_without(fold, rows) if self.objective.needs_models else np.empty(0)
        shares = self.shares[rows] / self.shares[rows].mean()
        return Fitter(self.objective(self.models.log.take(rows), shares, means, self.delta), self.rules)

    def _means_without(self, fold: int, rows: Rows) -> Floats:
        """The cross-fitted table would leak: the models behind its other rows have seen this fold's rewards.

        They are only control variates, so in a large log the leak is too small to be worth predicting all rows again.
        """
        log = self.models.log
        if len(log) > _LEAKLESS_ROWS:
            return self.models.table()[rows]
        rewards = log.reward[rows]
        means = np.full((len(rows), len(log.actions)), rewards.mean())
        with one_thread():
            for action in range(len(log.actions)):
                if (model := self.models.fit(action, rows).get(fold)) is not None:
                    means[:, action] = predict_rows(model, self.models.design, rows)
        return np.clip(means, rewards.min(), rewards.max())

    def cross_validate(self, depths: Sequence[int], effort: SearchBudget) -> tuple[Rows, dict[int, Rows]]:
        """The held-out rows, and for each depth their actions under trees that never saw them."""
        log, folds = self.models.log, self.models.folds
        values = log.require_context("learning a tree").values
        judged = [(fold, rows) for fold, rows in folds if len(folds.training(fold)) >= _FORWARD_SHARE * len(log)]
        chosen = {depth: np.zeros(len(log), np.intp) for depth in depths}
        for done, (fold, rows) in enumerate(judged):
            fitter = self._without(fold)
            part = effort.part(done / len(judged), (done + 1) / len(judged)).with_time_share(1 / (len(judged) - done))
            for depth in depths:
                fitted = fitter.fit(depth, part if depth == depths[-1] else part.quiet())
                chosen[depth][rows] = choices(fitted.root, values[rows])
        held = np.sort(np.concatenate([rows for _, rows in judged]))
        return held, {depth: actions[held] for depth, actions in chosen.items()}
