"""The default model of rewards, propensities and density ratios: a blend of a constant, a line and boosted trees.

The line and the trees also get the products of columns, and of steps in them, that the target clearly follows, since
greedy trees cannot start on an interaction whose columns say nothing alone. Rows that were set aside stop the boosting
and set the blend.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.stats.interactions import Interaction, parities, sharp_interactions
from banditsim.stats.sums import Floats

# Rows of a design to their means, or to rows x classes of probabilities. Models are partial applications of this
# module's functions, because results that held lambdas could not be pickled.
Model = Callable[[Floats], Floats]
Mask = NDArray[np.bool_]

_PENALTIES = np.logspace(-1, 4, 6)
_PAIRED_COLUMNS, _BOOSTED_COLUMNS, _MOST_PRODUCTS, _SCREENED_CLASSES = 200, 64, 8, 8  # these bound the time
_STEPPED_COLUMNS = 16  # and so does this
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


def _expanded(centre: Floats, spread: Floats, pairs: Any, sharp: list[Interaction], design: Floats) -> Floats:
    scaled = (design - centre) / spread
    products = _clipped(scaled[:, pairs[0]]) * _clipped(scaled[:, pairs[1]])
    # The screen for steps also finds triples that are smooth.
    smooth = [_clipped(scaled[:, list(each)] - list(each.values())).prod(axis=1) for each in sharp if len(each) == 3]
    return np.column_stack([scaled, products, *smooth, *parities(sharp, scaled)])


def _blend(expand: Model, parts: list[tuple[float, Model]], design: Floats) -> Floats:
    wide = expand(design)
    return np.asarray(sum(share * model(wide) for share, model in parts))


def _clipped(scaled: Floats) -> Floats:
    return np.clip(scaled, -3.0, 3.0)  # an outlier's product would swamp the rest


def ridge(design: Floats, target: Floats, weights: Floats) -> Model:
    """The penalty with the least leave-one-out error. RidgeCV finds the same, but far slower on many columns."""
    centre, level = weights @ design / weights.sum(), float(weights @ target / weights.sum())
    rows, centred = (design - centre) * np.sqrt(weights)[:, None], (target - level) * np.sqrt(weights)
    if rows.shape[1] > len(rows):
        _, roots, turned = np.linalg.svd(rows, full_matrices=False)
        sizes, directions = roots**2, turned.T
    else:
        sizes, directions = np.linalg.eigh(rows.T @ rows)
    parts, shrinkage = rows @ directions, 1 / (sizes[:, None] + _PENALTIES)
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
    slopes, levels = fitted.coef_.T, fitted.intercept_
    if len(levels) == 1:
        slopes, levels = np.column_stack([0 * slopes, slopes]), np.append(0.0, levels)
    return partial(_softmax, slopes, levels)


def _following(columns: Floats, residuals: Floats, most: int) -> Any:
    """The columns that the residuals follow best, as a line or a parabola."""
    if columns.shape[1] <= most:
        return np.arange(columns.shape[1])
    squares = np.square(columns)
    strength = np.maximum(np.abs(residuals.T @ columns), np.abs(residuals.T @ squares) / np.maximum(squares.std(0), 1))
    return np.sort(np.argsort(-strength.max(axis=0), kind="stable")[:most])


def _telling_pairs(scaled: Floats, residuals: Floats) -> Any:
    """The pairs of columns whose product follows a column of residuals by more than the largest chance would."""
    kept = _following(scaled, residuals, _PAIRED_COLUMNS)
    columns = _clipped(scaled[:, kept]).astype(np.float32)
    z = np.zeros((len(kept), len(kept)))
    for residual in residuals.T.astype(np.float32):
        terms = columns * residual[:, None]
        z = np.maximum(z, np.abs(terms.T @ columns) / np.sqrt(np.square(terms).T @ np.square(columns) + 1e-12))
    first, second = np.triu_indices(len(kept))
    best = np.argsort(-z[first, second], kind="stable")[:_MOST_PRODUCTS]
    best = best[z[first, second][best] ** 2 > 2 * math.log(10 * len(first) * residuals.shape[1])]
    return np.array([kept[first[best]], kept[second[best]]])


def _boosted(design: Floats, target: Floats, weights: Floats, aside: Mask, classes: int, columns: Any) -> Model:
    import lightgbm

    loss = {"objective": "multiclass", "num_class": classes} if classes > 2 else {}
    options = {"objective": "binary" if classes else "l2", **loss, **tuning.BOOSTING}
    options |= {"num_threads": 1, "verbosity": -1, "force_col_wise": True, "seed": 0}
    table = design[:, columns]
    seen = lightgbm.Dataset(table[~aside], target[~aside], weight=weights[~aside], params=options).construct()
    booster = lightgbm.Booster(options, seen)
    booster.add_valid(seen.create_valid(table[aside], target[aside], weight=weights[aside], params=options), "aside")
    losses: list[float] = []
    while len(losses) < 50 and (len(losses) < 3 or min(losses[-2:]) < 0.998 * min(losses[:-2])):
        finished = any([booster.update() for _ in range(4)])  # noqa: C419  (all four rounds must run)
        losses.append(booster.eval_valid()[0][2])
        if finished:
            break
    return partial(_trees, booster.free_dataset(), 4 * (1 + int(np.argmin(losses))), columns)


def _fit_blend(design: Floats, target: Any, weights: Floats, aside: Mask, classes: int) -> Model:
    """For a standardised target, or for classes that all occur among the rows not set aside."""
    seen = ~aside
    centre, spread = design[seen].mean(axis=0), design[seen].std(axis=0)
    spread[spread <= 1e-12 * np.abs(centre)] = np.inf  # a constant column drops out
    # A column that its maker has centred keeps its zero, which is where a product changes sign.
    centre[np.isfinite(spread) & (np.abs(centre) < 4 * spread / math.sqrt(seen.sum()))] = 0.0
    scaled = (design[seen] - centre) / spread
    outcomes = (target[seen, None] == np.arange(classes)).astype(np.float64) if classes else target[seen, None]
    mean = weights[seen] @ outcomes / weights[seen].sum()
    commonest = np.argsort(-mean, kind="stable")[: 1 if classes <= 2 else _SCREENED_CLASSES]
    centred = (outcomes - mean)[:, commonest]
    residuals = np.column_stack([y - ridge(scaled, y, weights[seen])(scaled) for y in centred.T])
    residuals *= weights[seen, None]
    pairs = _telling_pairs(scaled, residuals)
    likeliest = np.union1d(pairs, _following(scaled, centred, _STEPPED_COLUMNS))
    expand = partial(_expanded, centre, spread, pairs, sharp_interactions(scaled, residuals, likeliest))
    wide = expand(design)
    flat = constant(mean if classes else mean[0])
    line = (_logistic if classes else ridge)(wide[seen], target[seen], weights[seen])
    if not aside.any():
        return partial(_blend, expand, [(0.5, flat), (0.5, line)])
    trees = _boosted(wide, target, weights, aside, classes, _following(wide[seen], centred, _BOOSTED_COLUMNS))
    found = np.array([model(wide[aside]) for model in (flat, line, trees)])
    if classes:
        losses = -np.log(_BLENDS @ found[:, np.arange(aside.sum()), target[aside]] + 1e-12)
    else:
        losses = np.square(_BLENDS @ found - target[aside])
    shares = _BLENDS[np.argmin(losses @ weights[aside])]
    return partial(_blend, expand, [part for part in zip(shares, (flat, line, trees), strict=True) if part[0]])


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
    level, scale = float(weights @ target / len(target)), float(target.std())  # the trees work in single precision
    if thin:
        return constant(level)
    return partial(_rescaled, _fit_blend(design, (target - level) / scale, weights, aside, 0), level, scale)
