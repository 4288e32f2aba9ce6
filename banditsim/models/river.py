"""A river regressor in place of the linear reward model. Widths still come from the linear one."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context, Feature
from banditsim.errors import InputError


def named(features: Sequence[Feature], row: NDArray[np.float64]) -> dict[str, float]:
    """A context as river takes it: missing cells are left out, and a category is `name=label: 1`."""
    cells = {}
    for feature, cell in zip(features, row.tolist(), strict=False):
        if feature.categories is None and cell == cell:
            cells[feature.name] = cell
        elif feature.categories is not None and cell >= 0:
            cells[f"{feature.name}={feature.categories[int(cell)]}"] = 1.0
    return cells


class RiverModels:
    """One copy of the regressor for each action."""

    def __init__(self, model: Any, actions: int) -> None:
        self.models = [copy.deepcopy(model) for _ in range(actions)]
        self.taught: list[int] = []  # steps in the order learnt, from which a checkpoint rebuilds the models

    def means(self, row: dict[str, float]) -> list[float]:
        means = [model.predict_one(row) or 0.0 for model in self.models]
        if not all(map(math.isfinite, means)):
            raise InputError(f"The reward model predicted {means}. Put river's StandardScaler in front of it.")
        return means

    def learn(self, step: int, row: dict[str, float], action: int, reward: float) -> None:
        self.models[action].learn_one(row, reward)
        self.taught.append(step)


class RiverPolicy:
    """The greedy policy of river models as they stand now. It cannot be saved, because it is code."""

    def __init__(self, models: RiverModels, actions: Sequence[Any], features: Sequence[Feature]) -> None:
        self.actions, self.features, self._models = tuple(actions), tuple(features), copy.copy(models)
        self._models.models = copy.deepcopy(models.models)

    def best(self, context: Context) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Each row's best action and its modelled mean."""
        rows = [self._models.means(named(self.features, row)) for row in context.values]
        means = np.reshape(rows, (len(context), len(self.actions)))
        return means.argmax(axis=1).astype(np.int32), means.max(axis=1)

    def predict(self, context: Any) -> NDArray[Any]:
        from banditsim.data.context import as_context
        from banditsim.data.labels import label_array

        return label_array(self.actions)[self.best(as_context(context, self.features))[0]]
