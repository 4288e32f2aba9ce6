"""Folds that keep a model from seeing the rows it predicts, and the default models that are fitted in them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError
from banditsim.stats.sample import Floats, spans

Rows = NDArray[np.intp]

FOLDS = 5
_FORWARD_STARTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
_MOST_TRAINING_ROWS = 25_000  # the small default models gain little from more
_MOST_TRAINING_CELLS = 4_000_000
_FEWEST_BOOSTING_ROWS = 60
_FEWEST_BOOSTING_EVENTS = 15


@dataclass(frozen=True)
class Folds:
    """Each row's fold. A fold's model learns from all other folds, or if `forward` from the earlier ones only."""

    of_row: NDArray[np.int8]
    forward: bool = False

    @classmethod
    def split(cls, rows: int, *, forward: bool = False, seed: int = 0) -> "Folds":
        if forward:
            return cls(np.searchsorted(np.multiply(_FORWARD_STARTS, rows), np.arange(rows)).astype(np.int8), True)
        return cls(np.random.default_rng(seed).permutation((np.arange(rows) % FOLDS).astype(np.int8)))

    def take(self, rows: Rows) -> "Folds":
        return Folds(self.of_row[rows], self.forward)

    def training(self, fold: int) -> Rows:
        return np.flatnonzero(self.of_row < fold if self.forward else self.of_row != fold)

    def __iter__(self) -> Iterator[tuple[int, Rows]]:
        """Each fold that has rows, with its rows."""
        for fold in np.flatnonzero(np.bincount(self.of_row)).tolist():
            yield fold, np.flatnonzero(self.of_row == fold)


def one_thread() -> AbstractContextManager[Any]:
    """Many small fits are slower on several threads, and far slower on a busy machine."""
    import sklearn.ensemble  # noqa: F401  (only libraries that are loaded can be limited)
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def thinned(rows: Rows, columns: int = 1) -> Rows:
    """Evenly spaced rows, as many as a default model learns from."""
    most = min(_MOST_TRAINING_ROWS, _MOST_TRAINING_CELLS // max(columns, 1))
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(np.intp)]


def can_boost(target: Floats) -> bool:
    unusual = int(np.count_nonzero(target != np.median(target)))
    return len(target) >= _FEWEST_BOOSTING_ROWS and unusual >= _FEWEST_BOOSTING_EVENTS


def boosting_options(rows: int) -> dict[str, Any]:
    """Small trees, and more of them as the data allows."""
    return {
        "max_iter": int(np.clip(0.7 * np.sqrt(rows), 15, 100)),
        "learning_rate": 0.2,
        "max_leaf_nodes": 4 if rows < 5_000 else 8,
        "min_samples_leaf": 15,
        "max_bins": 127,
        "early_stopping": False,
        "random_state": 0,
    }


def standardised(design: Floats) -> Floats:
    spread = design.std(axis=0)
    return (design - design.mean(axis=0)) / np.where(spread > 0, spread, 1.0)


Model = Callable[[Floats], Floats]

_FEWEST_ROWS = 8
_PENALTIES = np.logspace(-1, 4, 6)
_BOOSTED_COLUMNS = 32
_CELLS_AT_ONCE = 2_000_000


def check_regressor(regressor: Any) -> None:
    if regressor is not None and (
        isinstance(regressor, type) or not all(hasattr(regressor, name) for name in ("fit", "predict"))
    ):
        raise InputError(f"regressor must be a scikit-learn regressor such as Ridge(), not {regressor!r}.")


# Models are partial applications of these functions, because results that held lambdas could not be pickled.
def _level(value: float, design: Floats) -> Floats:
    return np.full(len(design), value)


def _line(centre: Floats, slopes: Floats, level: float, design: Floats) -> Floats:
    return (design - centre) @ slopes + level


def _rescaled(fitted: Any, columns: Rows | slice, centre: float, spread: float, design: Floats) -> Floats:
    return centre + spread * np.ravel(fitted.predict(design[:, columns]))


def _mixed(used: list[tuple[float, Model]], design: Floats) -> Floats:
    return np.sum([share * model(design) for share, model in used], axis=0)


def _constant(value: float) -> Model:
    return partial(_level, value)


def _scaled(design: Floats) -> tuple[Floats, Floats, Floats]:
    """Standardised columns, with their centres and spreads."""
    centre, spread = design.mean(axis=0), design.std(axis=0)
    spread[spread <= 1e-12 * np.abs(centre)] = np.inf  # a constant column drops out
    return (design - centre) / spread, centre, spread


def _ridge(design: Floats, target: Floats) -> Model:
    """The penalty with the least leave-one-out error. RidgeCV finds the same, but far slower on many columns."""
    scaled, centre, spread = _scaled(design)
    level = float(target.mean())
    if scaled.shape[1] > len(scaled):
        _, roots, turned = np.linalg.svd(scaled, full_matrices=False)
        sizes, directions = roots**2, turned.T
    else:
        sizes, directions = np.linalg.eigh(scaled.T @ scaled)
    parts, shrinkage = scaled @ directions, 1 / (sizes[:, None] + _PENALTIES)
    slopes = shrinkage * (parts.T @ (target - level))[:, None]
    errors = ((target - level)[:, None] - parts @ slopes) / (1 - 1 / len(target) - np.square(parts) @ shrinkage)
    return partial(_line, centre, directions @ slopes[:, np.square(errors).sum(axis=0).argmin()] / spread, level)


def _telling_columns(design: Floats, target: Floats) -> Rows | slice:
    """Of many columns, those that follow the target best as a line or a parabola. The ridge still sees them all."""
    if design.shape[1] <= 2 * _BOOSTED_COLUMNS:
        return slice(None)
    scaled, centred = _scaled(design)[0], target - target.mean()
    squares = np.square(scaled)
    strength = np.maximum(np.abs(centred @ scaled), np.abs(centred @ squares) / np.maximum(squares.std(axis=0), 1.0))
    return np.sort(np.argsort(-strength, kind="stable")[:_BOOSTED_COLUMNS])


def _boosted(design: Floats, target: Floats) -> Model:
    from sklearn.ensemble import HistGradientBoostingRegressor

    centre, spread = target.mean(), target.std()  # the trees work in single precision
    columns, trees = _telling_columns(design, target), HistGradientBoostingRegressor(**boosting_options(len(target)))
    return partial(_rescaled, trees.fit(design[:, columns], (target - centre) / spread), columns, centre, spread)


def _candidates(design: Floats, target: Floats) -> list[Model]:
    """The mean, a line and boosted trees. The simpler one stands in where the data is too thin."""
    mean = _constant(float(target.mean()))
    line = _ridge(design, target) if len(target) >= _FEWEST_ROWS and design.shape[1] and np.ptp(target) else mean
    return [mean, line, _boosted(design, target) if design.shape[1] and can_boost(target) else line]


def mixtures() -> Floats:
    """Every way to share ten tenths among three models."""
    return np.array([(10 - line - trees, line, trees) for line in range(11) for trees in range(11 - line)]) / 10


def _blend_shares(predictions: Floats, target: Floats) -> Floats:
    """The mixture of the three candidates with the least squared error on rows that they did not see."""
    if len(target) < _FEWEST_ROWS:
        return np.array([0.5, 0.25, 0.25])
    shares, errors = mixtures(), predictions - target[:, None]
    return shares[np.argmin(((shares @ (errors.T @ errors)) * shares).sum(axis=1))]


def _blend(models: list[Model], shares: Floats) -> Model:
    used = [(share, model) for share, model in zip(shares, models, strict=True) if share]
    return partial(_mixed, used)


def _users_model(regressor: Any, design: Floats, target: Floats) -> Model:
    from sklearn.base import clone

    if len(target) < _FEWEST_ROWS or not design.shape[1] or not np.ptp(target):
        return _constant(float(target.mean()))
    try:
        fitted = clone(regressor, safe=False).fit(design, target)
    except ValueError as error:
        raise InputError(f"regressor could not be fitted on {len(target):,} rows of one action: {error}") from error
    return partial(_rescaled, fitted, slice(None), 0.0, 1.0)


def fit_in_folds(design: Floats, target: Floats, folds: Folds, rows: Rows, regressor: Any = None) -> dict[int, Model]:
    """A model for each fold that has any of `rows` to learn from. By default, a blend of mean, line and trees."""
    ours, models = folds.take(rows), {}
    every_fold = range(int(folds.of_row.max()) + 1)
    training = {fold: rows[found] for fold in every_fold if len(found := ours.training(fold))}
    if regressor is not None:
        return {fold: _users_model(regressor, design[seen], target[seen]) for fold, seen in training.items()}
    training = {fold: thinned(seen, design.shape[1]) for fold, seen in training.items()}
    candidates = {fold: _candidates(design[seen], target[seen]) for fold, seen in training.items()}
    judges = thinned(rows[np.isin(ours.of_row, list(candidates))])
    predictions, judged = np.empty((len(judges), 3)), folds.take(judges)
    for fold, held in judged:
        predictions[held] = np.column_stack([predict_rows(model, design, judges[held]) for model in candidates[fold]])
    for fold, fitted in candidates.items():
        seen = judged.training(fold)
        models[fold] = _blend(fitted, _blend_shares(predictions[seen], target[judges[seen]]))
    return models


def predict_rows(model: Model, design: Floats, rows: Rows) -> Floats:
    """Predict in pieces, so that the rows are never copied whole."""
    return np.concatenate(
        [model(design[rows[piece]]) for piece in spans(len(rows), _CELLS_AT_ONCE // max(design.shape[1], 1))]
    )
