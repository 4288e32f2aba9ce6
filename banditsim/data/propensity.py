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


def _cross_fit(make: Callable[[int], Any], context: Context, action: Codes, shares: Floats, seed: int) -> Floats:
    """Each row's probability under a model that did not see the row."""
    from banditsim.data.encoding import one_hot

    matrix, rng = one_hot(context), np.random.default_rng(seed)
    shuffled = rng.permutation(len(action))
    fold = np.empty(len(action), np.int8)
    fold[shuffled[np.argsort(action[shuffled], kind="stable")]] = np.arange(len(action)) % _FOLDS
    fitted = shares[action]
    for held_out in range(_FOLDS):
        train = shuffled[fold[shuffled] != held_out][: max(_TRAINING_CELLS // len(shares), 10_000)]
        if len(np.unique(action[train])) < 2:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a fit that has not converged loses the comparison below
            model = make(seed).fit(matrix[train], action[train])
        test = np.flatnonzero((fold == held_out) & np.isin(action, model.classes_))
        for start in range(0, len(test), _PREDICTED_AT_ONCE):
            rows = test[start : start + _PREDICTED_AT_ONCE]
            columns = np.searchsorted(model.classes_, action[rows])
            fitted[rows] = model.predict_proba(matrix[rows])[np.arange(len(rows)), columns]
    return (1 - _SHRINKAGE) * fitted + _SHRINKAGE * shares[action]


def estimate_propensity(context: Context | None, action: Codes, actions: int, *, seed: int = 0) -> tuple[Floats, str]:
    """The propensities of whichever model best predicts held-out actions, and a sentence that says so."""
    shares = np.bincount(action, minlength=actions) / max(len(action), 1)
    if context is None or not context.features:
        return shares[action], f"Propensities are each action's share of the rows, with no context. {_CAUTION}"
    fits = {
        "each action's share of the rows, as the context does not predict the action": shares[action],
        "cross-fitted logistic regression on the context": _cross_fit(_logistic, context, action, shares, seed),
        "cross-fitted boosted trees on the context": _cross_fit(_boosting, context, action, shares, seed),
    }
    best = max(fits, key=lambda name: np.log(fits[name]).sum())
    return fits[best], f"Propensities are estimated by {best}. {_CAUTION}"
