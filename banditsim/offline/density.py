"""How much more common each logged context is in a new population."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN, Context
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.crossfit import Folds, boosting_options, encoded, one_thread, standardised, thinned
from banditsim.offline.regression import mixtures
from banditsim.offline.sample import Floats

_FEWEST_ROWS = 20
_LARGEST_LOGIT = 12.0


@dataclass(frozen=True)
class DensityRatios:
    """`ratios` has one factor for each logged row, with mean 1."""

    ratios: Floats
    distance: Interval  # the KL divergence of the new population from the logged one
    uncovered: float  # the share of the new population that is unlike anything logged

    @property
    def suggested_radius(self) -> float:
        """The upper bound of the distance, because a classifier can miss a difference but not invent one."""
        return float(f"{self.distance.upper or 0.0:.2g}")


def read_population(population: Any, logged: Context, *, decimal: str | None = None) -> Context:
    """Rows of the new population, from a file or from data, with the log's features."""
    if not logged.features:
        raise InputError("A new population is described by its context, and this log has none. Name it with --context.")
    if isinstance(population, str | PathLike):
        from banditsim.data.tables.table import read_table

        population = read_table(population, decimal=decimal)
    context = as_context(population, logged.features)
    if min(len(context), len(logged)) < _FEWEST_ROWS:
        raise InputError(
            f"The population has {len(context):,} rows and the log {len(logged):,}; each needs at least {_FEWEST_ROWS}."
        )
    return context


def joint_design(logged: Context, new: Context) -> Floats:
    """Both sets of rows, the logged ones first, in one encoding."""
    return encoded(Context(logged.features, np.vstack([logged.values, new.values])))


def _classifiers(design: Floats, is_new: Floats) -> list[Callable[[Floats], Floats]]:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it is judged on held-out rows anyway
        line = LogisticRegression(max_iter=200).fit(design, is_new)
    trees = HistGradientBoostingClassifier(**boosting_options(len(design))).fit(design, is_new)
    return [line.decision_function, trees.decision_function]


def _log_ratios(design: Floats, is_new: Floats, folds: Folds) -> Floats:
    """Held-out log odds of being new, less the prior's: the best blend of no shift, a line and trees."""
    prior = math.log(is_new.mean() / (1 - is_new.mean()))
    logits = np.full((len(design), 3), prior)
    for fold, rows in folds:
        seen = thinned(folds.training(fold), design.shape[1])
        logits[rows, 1:] = np.column_stack([model(design[rows]) for model in _classifiers(design[seen], is_new[seen])])
    judges = thinned(np.arange(len(design)))
    signed = logits[judges] * (1 - 2 * is_new[judges, None])
    best = min(mixtures(), key=lambda shares: np.logaddexp(0, signed @ shares).sum())
    return np.clip(logits @ best - prior, -_LARGEST_LOGIT, _LARGEST_LOGIT)


def _uncovered(logged: Context, new: Context) -> float:
    """New rows with a category, a gap or a number outside all that was logged, beyond what chance would give."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column with no value at all
        low, high = np.nanmin(logged.values, axis=0), np.nanmax(logged.values, axis=0)
    categorical = np.array([feature.categories is not None for feature in logged.features])
    outside = np.where(categorical, new.values == UNSEEN, (new.values < low) | (new.values > high))
    outside |= np.isnan(new.values) & ~np.isnan(logged.values).any(axis=0)
    share = float(outside.any(axis=1).mean())
    return share if share > max(6 * len(logged.features) / len(logged), 3 / len(new)) else 0.0


def density_ratios(logged: Context, new: Context, *, level: float = 0.95, seed: int = 0) -> DensityRatios:
    """Fit a classifier that tells the two apart. `new` must have the same features, as `read_population` gives."""
    is_new = np.repeat([0.0, 1.0], [len(logged), len(new)])
    # Each side is split by itself, so that every fold has the same share of new rows.
    folds = Folds(np.concatenate([Folds.split(len(side), seed=seed).of_row for side in (logged, new)]))
    with one_thread():
        at_logged, at_new = np.split(_log_ratios(standardised(joint_design(logged, new)), is_new, folds), [len(logged)])
    ratios = np.exp(at_logged)
    value = float(at_new.mean() - np.log(ratios.mean()))  # Donsker and Varadhan's form, which errs only to second order
    ratios /= ratios.mean()
    found = Interval.wald(max(value, 0.0), math.sqrt(at_new.var() / len(new) + ratios.var() / len(logged)), level)
    distance = Interval(found.value, found.se, max(found.lower or 0.0, 0.0), found.upper)
    return DensityRatios(ratios, distance, _uncovered(logged, new))
