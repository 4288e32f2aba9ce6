"""Fitting the whole procedure to all rows, and once for each fold to the rows outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim.offline.adaptive import stabilising_weights
from banditsim.offline.crossfit import one_thread
from banditsim.offline.learning.fitting import Fitter, Rules
from banditsim.offline.learning.objectives import Objective
from banditsim.offline.regression import Model, predict_rows
from banditsim.offline.rewards import RewardModels
from banditsim.offline.sample import Floats
from banditsim.policies.effort import Effort
from banditsim.policies.nodes import Rows, choices

_FORWARD_SHARE = 0.45  # trees from less of an adaptive log would say little about the one from all of it


class KeptModels(RewardModels):
    """Each action's models are fitted once, on all of its rows, and then serve every tree."""

    @cached_property
    def _kept(self) -> dict[int, dict[int, Model]]:
        return {}

    def fit(self, action: int, among: Rows) -> dict[int, Model]:
        if action not in self._kept:
            self._kept[action] = super().fit(action, np.arange(len(self.log)))
        return self._kept[action]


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

    def on_all_rows(self) -> Fitter:
        means = self.models.table() if self.objective.needs_models else np.empty(0)
        return Fitter(self.objective(self.models.log, self.shares / self.shares.mean(), means, self.delta), self.rules)

    def _without(self, fold: int) -> Fitter:
        rows = self.models.folds.training(fold)
        means = self._means_without(fold, rows) if self.objective.needs_models else np.empty(0)
        shares = self.shares[rows] / self.shares[rows].mean()
        return Fitter(self.objective(self.models.log.take(rows), shares, means, self.delta), self.rules)

    def _means_without(self, fold: int, rows: Rows) -> Floats:
        """The cross-fitted table would leak: the models behind its other rows have seen this fold's rewards."""
        log = self.models.log
        rewards = log.reward[rows]
        means = np.full((len(rows), len(log.actions)), rewards.mean())
        with one_thread():
            for action in range(len(log.actions)):
                if (model := self.models.fit(action, rows).get(fold)) is not None:
                    means[:, action] = predict_rows(model, self.models.design, rows)
        return np.clip(means, rewards.min(), rewards.max())

    def cross_validate(self, depths: Sequence[int], effort: Effort) -> tuple[Rows, dict[int, Rows]]:
        """The held-out rows, and for each depth their actions under trees that never saw them."""
        log, folds = self.models.log, self.models.folds
        values = log.require_context("learning a tree").values
        judged = [(fold, rows) for fold, rows in folds if len(folds.training(fold)) >= _FORWARD_SHARE * len(log)]
        chosen = {depth: np.zeros(len(log), np.intp) for depth in depths}
        for done, (fold, rows) in enumerate(judged):
            fitter = self._without(fold)
            part = effort.part(done / len(judged), (done + 1) / len(judged)).rationed(1 / (len(judged) - done))
            for depth in depths:
                fitted = fitter.fit(depth, part if depth == depths[-1] else part.quiet())
                chosen[depth][rows] = choices(fitted.root, values[rows])
        held = np.sort(np.concatenate([rows for _, rows in judged]))
        return held, {depth: actions[held] for depth, actions in chosen.items()}
