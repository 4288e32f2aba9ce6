"""A known new population: how much more common each logged context is there, and what the models predict for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN, Context, Feature
from banditsim.data.propensity import encoded
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.choices import Choices
from banditsim.offline.reward_models import RewardModels
from banditsim.stats.crossfit import Folds, Rows, fit_in_folds, predict_rows
from banditsim.stats.predictors import Mask, Model
from banditsim.stats.sums import Codes, Floats, Sums

_FEWEST_ROWS = 20
_SMALLEST_PROBABILITY = 1e-6  # keeps the odds finite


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


def _outside(feature: Feature, logged: Floats, new: Floats) -> Mask:
    """The new cells that hold a category, a gap or a number outside all that was logged."""
    known = logged[~np.isnan(logged)]
    gaps = np.isnan(new) & (len(known) == len(logged))
    if feature.categories is not None:
        return gaps | (new == UNSEEN)
    return gaps | (new < known.min(initial=np.inf)) | (new > known.max(initial=-np.inf))


def _largest_gap(logged: Floats, new: Floats) -> float:
    """Kolmogorov's distance between two samples of one column."""
    both = np.concatenate([logged, new])
    return float(np.ptp([np.sort(side).searchsorted(both, "right") / len(side) for side in (logged, new)], 0).max())


@dataclass(frozen=True)
class Coverage:
    """`uncovered` is the share of the new rows that are unlike anything logged, if that is more than chance gives.

    `columns` are those that make them so, the worst first, or else the one column that differs most.
    """

    uncovered: float
    columns: tuple[str, ...]

    @classmethod
    def of(cls, logged: Context, new: Context) -> "Coverage":
        pairs = list(zip(logged.values.T, new.values.T, strict=True))
        outside = np.array([_outside(feature, *pair) for feature, pair in zip(logged.features, pairs, strict=True)])
        uncovered = float(outside.any(axis=0).mean())
        by_chance = tuning.OUTSIDE_BY_CHANCE * max(2 * len(pairs) / len(logged), 1 / len(new))
        if uncovered <= by_chance:
            return cls(0.0, (logged.names[int(np.argmax([_largest_gap(*pair) for pair in pairs]))],))
        shares = outside.mean(axis=1)
        ranked = np.argsort(-shares, kind="stable")
        return cls(uncovered, tuple(logged.names[at] for at in ranked if shares[at] >= uncovered / len(pairs)))


def _log_ratios(design: Floats, is_new: Codes, folds: Folds, weights: Floats) -> Floats:
    """Held-out log odds of being new, less the prior's."""
    models = fit_in_folds(design, is_new, folds, classes=2, weights=weights)
    chance = np.empty(len(design))
    for fold, rows in folds:
        chance[rows] = predict_rows(models[fold], design, rows)[:, 1]
    chance = np.clip(chance, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
    return np.asarray(np.log(chance / (1 - chance)) - math.log(is_new.mean() / (1 - is_new.mean())))


def _density_ratios(models: RewardModels, design: Floats, level: float) -> tuple[Floats, Interval]:
    """From a classifier that tells the logged rows of `design` from the new ones after them; and their KL distance."""
    log = models.log
    seed = models.settings.seed
    new_rows = len(design) - len(log)
    weights = np.ones(len(log)) if log.weight is None else log.weight / log.weight.mean()
    # Each side is split by itself, so that every fold has the same share of new rows.
    sides = Folds.split(len(log), seed=seed, units=log.unit_index), Folds.split(new_rows, seed=seed)
    folds = Folds(np.concatenate([side.of_row for side in sides]), np.concatenate([side.aside for side in sides]))
    is_new = np.repeat([0, 1], [len(log), new_rows])
    at_logged, at_new = np.split(_log_ratios(design, is_new, folds, np.append(weights, np.ones(new_rows))), [len(log)])
    ratios = np.exp(at_logged)
    sums = Sums.of(ratios, weights, log.unit_index)
    value = float(at_new.mean() - np.log(sums.mean))  # Donsker and Varadhan's form, which errs only to second order
    found = Interval.wald(max(value, 0.0), math.sqrt(at_new.var() / new_rows + sums.variance / sums.mean**2), level)
    return ratios / sums.mean, Interval(found.value, found.se, max(found.lower or 0.0, 0.0), found.upper)


@dataclass(frozen=True)
class Population:
    """A sample of the new population, and reward models of the log that can be applied to it."""

    context: Context
    coverage: Coverage
    ratios: Floats  # one factor for each logged row, with mean 1
    distance: Interval  # the KL divergence of its contexts from the logged ones
    models: RewardModels
    design: Floats

    @classmethod
    def beside(cls, models: RewardModels, context: Context, level: float) -> "Population":
        logged = models.log.require_context("the value in a new population")
        design = encoded(Context(logged.features, np.vstack([logged.values, context.values])))
        ours, theirs = np.split(design, [len(logged)])
        if ours.shape[1] != models.design.shape[1]:  # a column has gaps in the new rows alone
            models = models.with_design(ours)
        ratios, distance = _density_ratios(models, design, level)
        return cls(context, Coverage.of(logged, context), ratios, distance, models, theirs)

    @property
    def radius(self) -> float:
        """The upper bound of the distance, because a classifier can miss a difference but not invent one."""
        return float(f"{self.distance.upper or 0.0:.2g}")

    def _averaged(self, models: Mapping[int, Model], rows: Rows) -> Floats:
        """The mean prediction of the folds' models at some of the new rows."""
        rewards = self.models.log.reward
        if not models:
            return np.full(len(rows), rewards.mean())
        means = np.mean([predict_rows(model, self.design, rows) for model in models.values()], axis=0)
        return np.asarray(np.clip(means, rewards.min(), rewards.max()))

    def expected(self, choices: Choices) -> Floats:
        """Each new row's predicted reward, given a policy's choices for the new rows."""
        expected = np.zeros(len(self.context))
        for action in np.flatnonzero(choices.takes(len(self.models.log.actions))).tolist():
            probability = choices.probability(action)
            rows = np.flatnonzero(probability)
            expected[rows] += probability[rows] * self._averaged(self.models.fit(action), rows)
        return expected

    def imitated(self, logged: RewardModels, expected: Floats) -> tuple[Floats, Floats]:
        """For a policy known only on logged rows: a model of its `expected` reward, there and at the new rows."""
        models = fit_in_folds(logged.design, expected, logged.folds, weights=logged.log.weight)
        at_logged = np.full(len(expected), self.models.log.reward.mean())
        for fold, held in logged.folds:
            if fold in models:
                at_logged[held] = predict_rows(models[fold], logged.design, held)
        return at_logged, self._averaged(models, np.arange(len(self.context)))
