"""The default model of rewards, propensities and density ratios: a blend of a constant, a line and boosted trees.

The line and the trees also get the further columns of `expansion.py`. Rows that were set aside stop the boosting and
set the blend.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.stats.boosting import load_lightgbm
from banditsim.stats.expansion import Expansion, Scaling, most_followed
from banditsim.stats.sums import Floats

# Rows of a design to their means, or to rows x classes of probabilities. Models are partial applications of this
# module's functions, because results that held lambdas could not be pickled.
Model = Callable[[Floats], Floats]
Mask = NDArray[np.bool_]

_PENALTIES = np.logspace(-1, 4, 6)
# These bound the time.
_BOOSTED_COLUMNS = 64
_SCREENED_CLASSES = 8
_ROUNDS_A_LOOK = 4
_MOST_LOOKS = 50
_WORTH_GOING_ON = 0.998  # of the least loss, within two looks
_BLENDS = np.array([(10 - line - trees, line, trees) for line in range(11) for trees in range(11 - line)]) / 10


def _constant(value: Any, design: Floats) -> Floats:
    return np.broadcast_to(value, (len(design), *np.shape(value))).copy()


def constant(value: Any) -> Model:
    return partial(_constant, value)


def _line(slopes: Floats, level: float, design: Floats) -> Floats:
    return design @ slopes + level


def _softmax(slopes: Floats, levels: Floats, design: Floats) -> Floats:
    logits = design @ slopes + levels
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _trees(booster: Any, rounds: int, columns: Any, design: Floats) -> Floats:
    found = booster.predict(design[:, columns], num_iteration=rounds, num_threads=1)
    return np.column_stack([1 - found, found]) if booster.params["objective"] == "binary" else np.asarray(found)


def _blend(expand: Model, parts: list[tuple[float, Model]], design: Floats) -> Floats:
    wide = expand(design)
    return np.asarray(sum(share * model(wide) for share, model in parts))


def ridge(design: Floats, target: Floats, weights: Floats) -> Model:
    """The penalty with the least leave-one-out error. RidgeCV finds the same, but far slower on many columns."""
    centre = weights @ design / weights.sum()
    level = float(weights @ target / weights.sum())
    rows = (design - centre) * np.sqrt(weights)[:, None]
    centred = (target - level) * np.sqrt(weights)
    if rows.shape[1] > len(rows):
        _, roots, turned = np.linalg.svd(rows, full_matrices=False)
        sizes = roots**2
        directions = turned.T
    else:
        sizes, directions = np.linalg.eigh(rows.T @ rows)
    parts = rows @ directions
    shrinkage = 1 / (sizes[:, None] + _PENALTIES)
    slopes = shrinkage * (parts.T @ centred)[:, None]
    leverage = (weights / weights.sum())[:, None] + np.square(parts) @ shrinkage
    errors = (centred[:, None] - parts @ slopes) / np.maximum(1 - leverage, 1e-12)
    best = directions @ slopes[:, np.square(errors).sum(axis=0).argmin()]
    return partial(_line, best, level - float(centre @ best))


def _logistic(design: Floats, target: Floats, weights: Floats) -> Model:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it is judged on other rows anyway
        warnings.filterwarnings("ignore", "The number of unique classes")
        fitted = LogisticRegression(max_iter=200).fit(design, target, sample_weight=weights)
    slopes = fitted.coef_.T
    levels = fitted.intercept_
    if len(levels) == 1:
        slopes = np.column_stack([0 * slopes, slopes])
        levels = np.append(0.0, levels)
    return partial(_softmax, slopes, levels)


def _boosted(design: Floats, target: Floats, weights: Floats, aside: Mask, classes: int, columns: Any) -> Model:
    lightgbm = load_lightgbm()

    options: dict[str, Any] = {"objective": "binary" if classes else "l2", **tuning.BOOSTING}
    if classes > 2:
        options |= {"objective": "multiclass", "num_class": classes}
    options |= tuning.BOOSTING_BINS
    options |= {"num_threads": 1, "verbosity": -1, "force_col_wise": True, "seed": 0}
    table = design[:, columns]
    seen = lightgbm.Dataset(table[~aside], target[~aside], weight=weights[~aside], params=options).construct()
    booster = lightgbm.Booster(options, seen)
    booster.add_valid(seen.create_valid(table[aside], target[aside], weight=weights[aside], params=options), "aside")
    losses: list[float] = []
    while len(losses) < _MOST_LOOKS and (len(losses) < 3 or min(losses[-2:]) < _WORTH_GOING_ON * min(losses[:-2])):
        finished = [booster.update() for _ in range(_ROUNDS_A_LOOK)]
        ((_, _, loss, *_),) = booster.eval_valid()
        losses.append(loss)
        if any(finished):
            break
    return partial(_trees, booster.free_dataset(), _ROUNDS_A_LOOK * (1 + int(np.argmin(losses))), columns)


def _fit_blend(design: Floats, target: Any, weights: Floats, aside: Mask, classes: int) -> Model:
    """For a standardised target, or for classes that all occur among the rows not set aside."""
    seen = ~aside
    outcomes = (target[seen, None] == np.arange(classes)).astype(np.float64) if classes else target[seen, None]
    mean = weights[seen] @ outcomes / weights[seen].sum()
    commonest = np.argsort(-mean, kind="stable")[: 1 if classes <= 2 else _SCREENED_CLASSES]
    centred = (outcomes - mean)[:, commonest]
    scaling = Scaling.of(design[seen])
    scaled = scaling(design[seen])
    residuals = np.column_stack([y - ridge(scaled, y, weights[seen])(scaled) for y in centred.T])
    # What a model of probabilities misses becomes bias. What a reward model misses is mostly just noise.
    expand = Expansion.found(
        scaling, scaled, centred * weights[seen, None], residuals * weights[seen, None], thorough=classes > 0
    )
    wide = expand(design)
    flat = constant(mean if classes else mean[0])
    line = (_logistic if classes else ridge)(wide[seen], target[seen], weights[seen])
    if not aside.any():
        return partial(_blend, expand, [(0.5, flat), (0.5, line)])
    trees = _boosted(wide, target, weights, aside, classes, most_followed(wide[seen], centred, _BOOSTED_COLUMNS))
    models = flat, line, trees
    found = np.array([model(wide[aside]) for model in models])
    if classes:
        losses = -np.log(_BLENDS @ found[:, np.arange(aside.sum()), target[aside]] + 1e-12)
    else:
        losses = np.square(_BLENDS @ found - target[aside])
    shares = _BLENDS[np.argmin(losses @ weights[aside])]
    return partial(_blend, expand, [(share, model) for share, model in zip(shares, models, strict=True) if share])


def _rescaled(model: Model, level: float, scale: float, design: Floats) -> Floats:
    return level + scale * model(design)


def _among_all(model: Model, known: Any, classes: int, design: Floats) -> Floats:
    table = np.zeros((len(design), classes))
    table[:, known] = model(design)
    return table


def fit_predictor(design: Floats, target: Any, weights: Floats, aside: Mask, classes: int = 0) -> Model:
    """A model of the mean of `target`, or with `classes`, of the probability of each of its codes."""
    weights = weights / weights.mean()
    if np.count_nonzero(aside) < tuning.FEWEST_MODEL_ROWS or np.count_nonzero(~aside) < tuning.FEWEST_MODEL_ROWS:
        aside = np.zeros(len(target), bool)
    thin = len(target) < tuning.FEWEST_MODEL_ROWS or not design.shape[1] or not np.ptp(target[~aside])
    if classes:
        if thin:
            return constant(np.bincount(target, weights, classes) / len(target))
        known = np.unique(target[~aside])
        rows = np.isin(target, known)
        model = _fit_blend(design[rows], np.searchsorted(known, target[rows]), weights[rows], aside[rows], len(known))
        return partial(_among_all, model, known, classes)
    level = float(weights @ target / len(target))
    scale = float(target.std())  # the trees work in single precision
    if thin:
        return constant(level)
    return partial(_rescaled, _fit_blend(design, (target - level) / scale, weights, aside, 0), level, scale)
