"""Propensities that were not logged, estimated by cross-fitting."""

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes
from banditsim.stats.crossfit import Folds, fit_in_folds, predict_rows
from banditsim.stats.sample import spans

_TRAINING_CELLS = 200_000  # rows times actions that a model is fitted on
_PREDICTED_CELLS = 2_000_000
_CAUTION = "They are right only if the action depended on nothing else that affects the outcome."


def encoded(context: Context) -> Floats:
    """The context as a matrix for any model."""
    if all(feature.categories is None for feature in context.features) and not np.isnan(context.values.sum()):
        return context.values
    from banditsim.data.encoding import one_hot  # loads numba, which most evaluations never need

    return one_hot(context)


def _of_played(table: Floats, action: Codes, available: NDArray[np.bool_] | None) -> Floats:
    """The played action's share of the probability of all that were on offer."""
    table = np.broadcast_to(table, (len(action), table.shape[-1]))
    total = 1.0 if available is None else np.einsum("ij,ij->i", table, available)
    return np.minimum(table[np.arange(len(action)), action] / total, 1.0)


def _share_their_action(action: Codes, units: Codes, shares: Floats) -> bool:
    """Whether a unit's rows agree nearer to always than to chance. If not, its other rows give no action away."""
    order = np.argsort(units, kind="stable")
    again = units[order[1:]] == units[order[:-1]]
    agree = again & (action[order[1:]] == action[order[:-1]])
    return bool(2 * agree.sum() >= (1 + shares @ shares) * again.sum())


def estimate_propensity(
    context: Context | None,
    action: Codes,
    actions: int,
    *,
    seed: int = 0,
    units: Codes | None = None,
    weights: Floats | None = None,
    available: NDArray[np.bool_] | None = None,
) -> tuple[Floats, str]:
    """The probability of each row's action under a model that did not see the row, and a sentence that says so."""
    counts = np.maximum(np.bincount(action, weights, actions), 1e-12)
    shares = counts / counts.sum()
    design = np.empty((len(action), 0)) if context is None else encoded(context)
    if available is not None and not available.all():  # what else is on offer bears on the choice
        design = np.column_stack([design, available])
    plain = _of_played(shares, action, available)
    if not design.shape[1] or len(action) < 2:
        return plain, f"Propensities are each action's share of the rows, with no context. {_CAUTION}"
    units = units if units is not None and _share_their_action(action, units, shares) else None
    folds = Folds.split(len(action), seed=seed, units=units)
    fitted = plain.copy()
    most = max(_TRAINING_CELLS // actions, 5_000)
    models = fit_in_folds(design, action, folds, classes=actions, weights=weights, max_rows=most)
    for fold, held in folds:
        for piece in spans(len(held) if fold in models else 0, _PREDICTED_CELLS // actions):
            rows = held[piece]
            table = predict_rows(models[fold], design, rows)
            usual = np.where(table.any(axis=0), tuning.SHRINKAGE, 1.0) * shares  # an action that the model never saw
            table = (1 - tuning.SHRINKAGE) * table + usual
            fitted[rows] = _of_played(table, action[rows], None if available is None else available[rows])
    if np.average(np.log(fitted / plain), weights=weights) <= 0:
        reason = "as the context does not predict the action"
        return plain, f"Propensities are estimated by each action's share of the rows, {reason}. {_CAUTION}"
    return fitted, f"Propensities are estimated by cross-fitted logistic regression and boosted trees. {_CAUTION}"
