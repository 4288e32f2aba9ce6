"""A regression fitted once in each fold."""

from collections.abc import Callable
from typing import Any

import numpy as np

from banditsim.errors import InputError
from banditsim.offline.crossfit import Folds, Rows, boosting_options, can_boost, thinned
from banditsim.offline.sample import Floats, spans

Model = Callable[[Floats], Floats]

_FEWEST_ROWS = 8
_CELLS_AT_ONCE = 2_000_000


def check_regressor(regressor: Any) -> None:
    if regressor is not None and (
        isinstance(regressor, type) or not all(hasattr(regressor, name) for name in ("fit", "predict"))
    ):
        raise InputError(f"regressor must be a scikit-learn regressor such as Ridge(), not {regressor!r}.")


def _constant(value: float) -> Model:
    return lambda design: np.full(len(design), value)


def _ridge(design: Floats, target: Floats) -> Model:
    from sklearn.linear_model import RidgeCV

    centre, spread = design.mean(axis=0), design.std(axis=0)
    spread[spread <= 1e-12 * np.abs(centre)] = np.inf  # a constant column drops out
    fitted = RidgeCV(alphas=np.logspace(-1, 4, 6)).fit((design - centre) / spread, target)
    return lambda rows: (rows - centre) @ (fitted.coef_ / spread) + fitted.intercept_


def _boosted(design: Floats, target: Floats) -> Model:
    from sklearn.ensemble import HistGradientBoostingRegressor

    centre, spread = target.mean(), target.std()  # the trees work in single precision
    fitted = HistGradientBoostingRegressor(**boosting_options(len(target))).fit(design, (target - centre) / spread)
    return lambda rows: centre + spread * fitted.predict(rows)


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
    return lambda design: np.sum([share * model(design) for share, model in used], axis=0)


def _users_model(regressor: Any, design: Floats, target: Floats) -> Model:
    from sklearn.base import clone

    if len(target) < _FEWEST_ROWS or not design.shape[1] or not np.ptp(target):
        return _constant(float(target.mean()))
    try:
        fitted = clone(regressor, safe=False).fit(design, target)
    except ValueError as error:
        raise InputError(f"regressor could not be fitted on {len(target):,} rows of one action: {error}") from error
    return lambda rows: np.ravel(fitted.predict(rows))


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
