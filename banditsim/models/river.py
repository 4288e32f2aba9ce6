"""A river regressor or classifier as the reward model. Widths come from a ridge model beside it."""

import copy
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Feature
from banditsim.errors import InputError
from banditsim.jit.calls import python_hook, run_hook
from banditsim.models.base import ModelPolicy, ModelSpec, PolicyHistory
from banditsim.models.ridge import RidgeModel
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


class RiverModel(RidgeModel):
    """One copy of the river model for each action. A classifier's mean is its probability of a reward of 1."""

    def build(self) -> None:
        super().build()
        self.models = [copy.deepcopy(self.spec.given) for _ in self.spec.actions]
        self._classifies = _is_classifier(self.spec.given)
        self._learnt: list[NDArray[np.float64]] = []  # action, reward and context, from which a checkpoint rebuilds it

    def _mean(self, model: Any, row: dict[str, float]) -> float:
        mean = model.predict_proba_one(row).get(True, 0.0) if self._classifies else model.predict_one(row)
        if mean is not None and not (isinstance(mean, Real) and math.isfinite(mean)):
            raise InputError(f"The reward model predicted {mean!r}. Put river's StandardScaler in front of it.")
        return float(mean or 0.0)

    def learn(self, context: NDArray[np.float64], action: int, reward: float) -> None:
        if self._classifies and reward not in (0, 1):
            raise InputError(f"The reward model is a classifier, so rewards must be 0 or 1, not {reward:g}.")
        self.models[action].learn_one(
            river_row(self.spec.features, context), reward == 1 if self._classifies else reward
        )
        if self.spec.keeps_log:
            self._learnt.append(np.concatenate([(action, reward), context]))

    def connect(self) -> None:
        super().connect()
        port, fault = self.port, self.spec.fault
        predict_linear, update_linear = port.predict, port.update

        def predict() -> None:
            run_hook(predict_linear)
            row = river_row(self.spec.features, port.context[0])
            port.means[:] = [self._mean(model, row) for model in self.models]

        def update() -> None:
            self.learn(port.context[0], port.action, port.reward)
            run_hook(update_linear)

        port.predict, port.update = python_hook(predict, fault), python_hook(update, fault)

    def state(self) -> Arrays:
        if not self.spec.keeps_log:
            raise InputError("A river model is saved as the rows it learnt, so it needs log=True.")
        learnt = np.full((len(self._learnt), 2 + len(self.spec.features)), np.nan)
        for row, cells in zip(learnt, self._learnt, strict=True):
            row[: len(cells)] = cells
        return super().state() | {"learnt": learnt}

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        super().load_state(arrays)
        for row in arrays["learnt"]:
            self.learn(row[2:], int(row[0]), float(row[1]))

    def copy(self) -> Self:
        twin = type(self)(self.spec)
        RidgeModel.load_state(twin, RidgeModel.state(self))
        twin._keep(self._kept())
        twin.models, twin._learnt = copy.deepcopy(self.models), self._learnt.copy()
        return twin

    def grow(self, before: ModelSpec) -> None:
        super().grow(before)
        self.models += [copy.deepcopy(self.spec.given) for _ in self.spec.actions[len(self.models) :]]

    def policy(self) -> ModelPolicy:
        twin = self.copy()
        twin._learnt = []
        return ModelPolicy(twin)

    def history(self, length: int) -> PolicyHistory:
        return _RiverHistory(self)


class _RiverHistory(PolicyHistory):
    def __init__(self, model: RiverModel) -> None:
        super().__init__(model)
        self._model = model

    def load_coefficients(self, snapshots: Any) -> None:
        """Version 1 did not keep a river model's earlier policies, and let the loaded one stand for them."""
        self.policies += [self._model.policy()] * len(snapshots)
