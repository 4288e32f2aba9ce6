"""Cross-fitting: no row is predicted by a model that saw it or its unit (Chernozhukov et al., 2018)."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.errors import InputError
from banditsim.stats.predictors import Mask, Model, constant, fit_predictor
from banditsim.stats.sample import spans
from banditsim.stats.sums import Codes, Floats

Rows = NDArray[np.intp]

FOLDS = 5
MOST_TRAINING_ROWS = 25_000  # the small default models gain little from more
_MOST_TRAINING_CELLS = 4_000_000
_CELLS_AT_ONCE = 2_000_000
_FORWARD_STARTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)


@dataclass(frozen=True)
class Folds:
    """Each row's fold. A fold's model learns from all other folds, or if `forward` from the earlier ones only.

    `aside` marks a fifth of every fold, which a model uses to tune itself.
    """

    of_row: NDArray[np.int8]
    aside: Mask
    forward: bool = False

    @classmethod
    def split(
        cls, rows: int, *, count: int = FOLDS, forward: bool = False, seed: int = 0, units: Codes | None = None
    ) -> "Folds":
        """A unit's rows stay together; forward, they go where its first row does."""
        if units is not None:
            _, first, position = np.unique(units, return_index=True, return_inverse=True)
            rank = first.argsort().argsort()  # in order of arrival
            return cls.split(len(first), count=count, forward=forward, seed=seed).take(rank[position])
        if forward:
            of_row = np.searchsorted(np.multiply(_FORWARD_STARTS, rows), np.arange(rows))
            return cls(of_row.astype(np.int8), np.arange(rows) % 5 == 4, True)
        slot = np.random.default_rng(seed).permutation(np.resize(np.arange(5 * count, dtype=np.int16), rows))
        return cls((slot % count).astype(np.int8), slot >= 4 * count)

    def take(self, rows: Any) -> "Folds":
        return Folds(self.of_row[rows], self.aside[rows], self.forward)

    def training(self, fold: int) -> Rows:
        return np.flatnonzero(self.of_row < fold if self.forward else self.of_row != fold)

    def __iter__(self) -> Iterator[tuple[int, Rows]]:
        """Each fold that has rows, with its rows."""
        for fold in np.flatnonzero(np.bincount(self.of_row)).tolist():
            yield fold, np.flatnonzero(self.of_row == fold)


@cache
def _thread_pools() -> Any:
    import sklearn.linear_model  # noqa: F401  (only libraries that are loaded can be limited)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    """Many small fits are slower on several threads, and far slower on a busy machine."""
    return _thread_pools().limit(limits=1)


def thinned(rows: Rows, most: int) -> Rows:
    """At most so many rows, drawn at random, since a stride could fall in step with the file."""
    return rows if len(rows) <= most else rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]


def check_regressor(regressor: Any) -> None:
    if regressor is not None and (
        isinstance(regressor, type) or not all(hasattr(regressor, name) for name in ("fit", "predict"))
    ):
        raise InputError(f"regressor must be a scikit-learn regressor such as Ridge(), not {regressor!r}.")


def _predicted(fitted: Any, design: Floats) -> Floats:
    return np.ravel(fitted.predict(design))


def _users_model(regressor: Any, design: Floats, target: Floats, weights: Floats | None) -> Model:
    from sklearn.base import clone
    from sklearn.utils.validation import has_fit_parameter

    if len(target) < tuning.FEWEST_MODEL_ROWS or not design.shape[1] or not np.ptp(target):
        return constant(float(np.average(target, weights=weights)))
    weighted = weights is not None and has_fit_parameter(regressor, "sample_weight")
    try:
        fitted = clone(regressor, safe=False).fit(design, target, **({"sample_weight": weights} if weighted else {}))
    except ValueError as error:
        raise InputError(f"regressor could not be fitted on {len(target):,} rows of one action: {error}") from error
    return partial(_predicted, fitted)


def fit_in_folds(
    design: Floats,
    target: NDArray[Any],
    folds: Folds,
    rows: Rows | None = None,
    *,
    classes: int = 0,
    weights: Floats | None = None,
    regressor: Any = None,
    max_rows: int = MOST_TRAINING_ROWS,
) -> dict[int, Model]:
    """A model for each fold that has any of `rows` to learn from: of the mean target, or with `classes`, of each code.

    >>> x = np.linspace(0, 1, 200)[:, None]
    >>> models = fit_in_folds(x, 3 * x[:, 0], Folds.split(200))
    >>> models[0](np.array([[0.5]])).round(1)
    array([1.5])
    """
    rows = np.arange(len(design)) if rows is None else rows
    rows = rows if weights is None else rows[weights[rows] > 0]
    ours = folds.take(rows)
    models = {}
    with one_thread():
        for fold in range(int(folds.of_row.max()) + 1):
            seen = rows[ours.training(fold)]
            if not len(seen):
                continue
            if regressor is not None:
                given = None if weights is None else weights[seen]
                models[fold] = _users_model(regressor, design[seen], target[seen], given)
                continue
            seen = thinned(seen, min(max_rows, _MOST_TRAINING_CELLS // max(design.shape[1], 1)))
            given = np.ones(len(seen)) if weights is None else weights[seen]
            models[fold] = fit_predictor(design[seen], target[seen], given, folds.aside[seen], classes)
    return models


def predict_rows(model: Model, design: Floats, rows: Rows) -> Floats:
    """Predict in pieces, so that the rows are never copied whole."""
    with one_thread():
        pieces = spans(len(rows), _CELLS_AT_ONCE // max(design.shape[1], 1))
        return np.concatenate([model(design[rows[piece]]) for piece in pieces])
