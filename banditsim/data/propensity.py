"""Propensities that were not logged, estimated by cross-fitting."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context
from banditsim.data.labels import Codes

Floats = NDArray[np.float64]

_FOLDS = 5
_TRAINING_CELLS = 400_000  # rows times actions that a model is fitted on
_PREDICTED_AT_ONCE = 100_000
_SHRINKAGE = 0.02  # toward each action's share, which bounds a weight at 50 times its usual size
_SHARES = "each action's share of the rows, as the context does not predict the action"
_CAUTION = "They are right only if the action depended on nothing else that affects the outcome."


def _logistic(seed: int) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=200, random_state=seed))


def _boosting(seed: int) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(
        max_iter=40, learning_rate=0.2, max_leaf_nodes=6, min_samples_leaf=40, l2_regularization=10.0,
        early_stopping=False, random_state=seed,
    )  # fmt: skip


def _predict(model: Any, matrix: Floats, action: Codes, train: Any, test: Any, shares: Floats) -> Floats:
    """The probability of each test row's action, under a model that did not see the row."""
    usual = shares[action[test]]
    if len(np.unique(action[train])) < 2:
        return usual
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a fit that has not converged loses on the held-out rows
        model.fit(matrix[train], action[train])
    fitted, known = usual.copy(), np.flatnonzero(np.isin(action[test], model.classes_))
    for start in range(0, len(known), _PREDICTED_AT_ONCE):
        part = known[start : start + _PREDICTED_AT_ONCE]
        columns = np.searchsorted(model.classes_, action[test[part]])
        fitted[part] = model.predict_proba(matrix[test[part]])[np.arange(len(part)), columns]
    return (1 - _SHRINKAGE) * fitted + _SHRINKAGE * usual


def _contenders(fits: dict[str, Floats], rows: Any) -> dict[str, Floats]:
    """The best model on these rows first, then those within two standard errors of it."""
    scores = {name: np.log(fit[rows]) for name, fit in fits.items()}
    ranked = sorted(scores, key=lambda name: -scores[name].sum())
    gaps = {name: scores[ranked[0]] - scores[name] for name in ranked}
    return {name: fits[name] for name, gap in gaps.items() if gap.sum() <= 2 * gap.std() * np.sqrt(len(gap))}


def estimate_propensity(context: Context | None, action: Codes, actions: int, *, seed: int = 0) -> tuple[Floats, str]:
    """The propensities of whichever model best predicts held-out actions, and a sentence that says so."""
    shares = np.bincount(action, minlength=actions) / max(len(action), 1)
    if context is None or not context.features:
        return shares[action], f"Propensities are each action's share of the rows, with no context. {_CAUTION}"
    from banditsim.data.encoding import one_hot

    models: dict[str, Callable[[int], Any]] = {
        "cross-fitted logistic regression on the context": _logistic,
        "cross-fitted boosted trees on the context": _boosting,
    }
    fits = {name: shares.take(action) for name in (_SHARES, *models)}
    matrix, shuffled = one_hot(context), np.random.default_rng(seed).permutation(len(action))
    fold = np.empty(len(action), np.int8)
    fold[shuffled[np.argsort(action[shuffled], kind="stable")]] = np.arange(len(action)) % _FOLDS
    for held_out in range(min(_FOLDS, len(action))):
        train = shuffled[fold[shuffled] != held_out][: max(_TRAINING_CELLS // actions, 10_000)]
        test = np.flatnonzero(fold == held_out)
        for name in fits.keys() & models.keys():
            fits[name][test] = _predict(models[name](seed), matrix, action, train, test, shares)
        fits = _contenders(fits, fold <= held_out)  # fitting a clear loser on every fold would take most of the time
    best = next(iter(fits))
    return fits[best], f"Propensities are estimated by {best}. {_CAUTION}"
