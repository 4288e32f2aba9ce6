"""A river regressor or classifier as the reward model. Widths come from a ridge model beside it."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Feature
from banditsim.errors import InputError
from banditsim.jit.calls import python_hook, run_hook
from banditsim.models.base import ModelPolicy, ModelSpec, RewardModel
from banditsim.models.forgetting import AUTOMATIC
from banditsim.models.ranges import far_cells
from banditsim.models.ridge import RidgeModel
from banditsim.policies.base import Labels
from banditsim.storage import Arrays


def river_row(features: Sequence[Feature], row: NDArray[np.float64]) -> dict[str, float]:
    """A context as river takes it: missing cells are left out, and a category is `name=label: 1`."""
    cells = {}
    for feature, cell in zip(features, row.tolist(), strict=False):
        if feature.categories is None and cell == cell:
            cells[feature.name] = cell
        elif feature.categories is not None and 0 <= cell < len(feature.categories):
            cells[f"{feature.name}={feature.categories[int(cell)]}"] = 1.0
    return cells


def _is_classifier(model: Any) -> bool:
    last = list(model.steps.values())[-1] if hasattr(model, "steps") else model  # a pipeline has every method
    return hasattr(last, "predict_proba_one")


class RiverModel(RewardModel):
    """One copy of the river model for each action. A classifier's mean is its probability of a reward of 1."""

    def build(self) -> None:
        spec = self.spec
        half_life = None if spec.half_life == AUTOMATIC else spec.half_life  # river's models do their own forgetting
        self.linear = RidgeModel(replace(spec, candidate_features=None, candidate_has_missing=(), half_life=half_life))
        self.models = [copy.deepcopy(spec.given) for _ in spec.actions]
        self._classifies = _is_classifier(spec.given)
        self._learnt: list[NDArray[np.float64]] = []  # action, reward and context, from which a checkpoint rebuilds it

    def _mean(self, model: Any, row: dict[str, float]) -> float:
        mean = model.predict_proba_one(row).get(True, 0.0) if self._classifies else model.predict_one(row)
        if mean is not None and not (isinstance(mean, Real) and math.isfinite(mean)):
            raise InputError(f"The reward model predicted {mean!r}. Put river's StandardScaler in front of it.")
        return float(mean or 0.0)

    def update(self, context: NDArray[np.float64], action: int, reward: float) -> None:
        if self._classifies and reward not in (0, 1):
            raise InputError(f"The reward model is a classifier, so rewards must be 0 or 1, not {reward:g}.")
        target = reward == 1 if self._classifies else reward
        self.models[action].learn_one(river_row(self.spec.features, context), target)
        if self.spec.keeps_log:
            self._learnt.append(np.concatenate([(action, reward), context]))

    def _predict_slots(self) -> None:
        port = self.port
        linear = self.linear.port
        run_hook(linear.predict)
        row = river_row(self.spec.features, self._believed(port.context[0]))
        for slot in np.flatnonzero(port.allowed).tolist():
            action = port.items[slot]
            port.means[slot] = self._mean(self.models[action], row)
            port.leverages[slot] = linear.leverages[action]

    def _update_slot(self) -> None:
        port = self.port
        linear = self.linear.port
        action = int(port.items[port.action])
        (ranges,) = self.linear.ranges
        cleared = ranges.cleared
        self.update(self._believed(port.context[0]), action, port.reward)
        linear.action = action
        linear.reward = port.reward
        linear.predicted = port.predicted
        linear.step = port.step
        run_hook(linear.update)
        self._copy_from_linear("noise", "least_coverage", "total_coverage")
        if ranges.cleared > cleared:
            self._learn_again(self._learnt)

    def _believed(self, context: NDArray[np.float64]) -> NDArray[np.float64]:
        """The context, with far values as missing."""
        (ranges,) = self.linear.ranges
        return np.where(far_cells(ranges, context), np.nan, context)

    def _learn_again(self, rows: Sequence[NDArray[np.float64]]) -> None:
        """A far value was learnt before it could be judged. Start afresh, from the rows that were kept, without it."""
        self.models = [copy.deepcopy(self.spec.given) for _ in self.models]
        self._learnt = []
        for row in rows:
            context = np.pad(row[2:], (0, len(self.spec.features) + 2 - len(row)), constant_values=np.nan)
            self.update(self._believed(context), int(row[0]), float(row[1]))

    def _find_underexplored(self) -> None:
        linear = self.linear.port
        linear.means[:] = self.port.means
        linear.rate = self.port.rate
        run_hook(linear.underexplored)
        self._copy_from_linear("action", "least_coverage", "total_coverage")

    def _find_residual_variance(self) -> None:
        self.linear.port.action = self.port.items[self.port.action]
        run_hook(self.linear.port.residual_variance)
        self._copy_from_linear("variance")

    def _copy_from_linear(self, *names: str) -> None:
        for name in names:
            setattr(self.port, name, getattr(self.linear.port, name))

    def connect(self) -> None:
        port = self.port
        fault = self.spec.fault
        self.linear.port.context = port.context
        port.predict = python_hook(self._predict_slots, fault)
        port.update = python_hook(self._update_slot, fault)
        if self.spec.candidate_features is None:
            port.underexplored = python_hook(self._find_underexplored, fault)
            port.least_coverage = -math.inf

    def cached(self) -> list[NDArray[Any]]:
        return [self.port.raw(), *self.linear.cached()]

    def offer_residual_variance(self) -> None:
        self.linear.offer_residual_variance()
        self.port.residual_variance = python_hook(self._find_residual_variance, self.spec.fault)

    def state(self) -> Arrays:
        if not self.spec.keeps_log:
            raise InputError("A river model is saved as the rows it learnt, so it needs log=True.")
        learnt = np.full((len(self._learnt), 2 + len(self.spec.features)), np.nan)
        for row, cells in zip(learnt, self._learnt, strict=True):
            row[: len(cells)] = cells
        return self.linear.state() | {"learnt": learnt}

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.linear.load_state(arrays)
        self._copy_from_linear("least_coverage", "total_coverage")
        for row in arrays["learnt"]:
            self.update(row[2:], int(row[0]), float(row[1]))

    def learn_from(self, other: Self) -> None:
        self.linear.learn_from(other.linear)
        self._copy_from_linear("least_coverage", "total_coverage")
        self.models = copy.deepcopy(other.models)
        self._learnt = other._learnt.copy()

    def grow(self, before: ModelSpec) -> None:
        spec = self.spec
        self.linear.extend(actions=spec.actions, features=spec.features, has_missing=spec.has_missing)
        self.models += [copy.deepcopy(spec.given) for _ in spec.actions[len(self.models) :]]

    def policy(self, labels: Labels | None = None) -> ModelPolicy:
        twin = self.copy()
        twin._learnt = []
        return ModelPolicy(twin, labels or self.spec.labels)
