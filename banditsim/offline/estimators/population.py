"""A policy's value in a known new population, through how much more common each logged context is there."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN, Context
from banditsim.data.propensity import encoded
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import augmented_interval, within
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.weights import PolicyWeights, WeightedRows
from banditsim.stats.crossfit import Folds, Rows, fit_in_folds, predict_rows
from banditsim.stats.predictors import Model
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Codes, Floats, Sums, unit_totals

_FEWEST_ROWS = 20
_SMALLEST_PROBABILITY = 1e-6  # keeps the odds finite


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
    """WeightedRows of the new population, from a file or from data, with the log's features."""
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


def _log_ratios(design: Floats, is_new: Codes, folds: Folds, weights: Floats) -> Floats:
    """Held-out log odds of being new, less the prior's."""
    models, chance = fit_in_folds(design, is_new, folds, classes=2, weights=weights), np.empty(len(design))
    for fold, rows in folds:
        chance[rows] = predict_rows(models[fold], design, rows)[:, 1]
    chance = np.clip(chance, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
    return np.asarray(np.log(chance / (1 - chance)) - math.log(is_new.mean() / (1 - is_new.mean())))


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


def density_ratios(
    logged: Context,
    new: Context,
    *,
    level: float = 0.95,
    seed: int = 0,
    weights: Floats | None = None,
    units: Codes | None = None,
) -> DensityRatios:
    """Fit a classifier that tells the two apart. `new` must have the same features, as `read_population` gives."""
    is_new = np.repeat([0, 1], [len(logged), len(new)])
    weights = np.ones(len(logged)) if weights is None else weights / weights.mean()
    # Each side is split by itself, so that every fold has the same share of new rows.
    sides = Folds.split(len(logged), seed=seed, units=units), Folds.split(len(new), seed=seed)
    folds = Folds(np.concatenate([side.of_row for side in sides]), np.concatenate([side.aside for side in sides]))
    logs = _log_ratios(joint_design(logged, new), is_new, folds, np.concatenate([weights, np.ones(len(new))]))
    ratios, at_new = np.exp(logs[: len(logged)]), logs[len(logged) :]
    mean = Sums.of(ratios, weights, units)
    value = float(at_new.mean() - np.log(mean.mean))  # Donsker and Varadhan's form, which errs only to second order
    found = Interval.wald(max(value, 0.0), math.sqrt(at_new.var() / len(new) + mean.variance / mean.mean**2), level)
    distance = Interval(found.value, found.se, max(found.lower or 0.0, 0.0), found.upper)
    return DensityRatios(ratios / mean.mean, distance, _uncovered(logged, new))


@dataclass(frozen=True)
class Population:
    """A sample of the new population, and reward models that can be applied to it."""

    context: Context
    density: DensityRatios
    models: RewardModels
    design: Floats

    @classmethod
    def beside(cls, models: RewardModels, context: Context, *, level: float, seed: int) -> "Population":
        logged = models.log.require_context("the value in a new population")
        ours, theirs = np.split(joint_design(logged, context), [len(logged)])
        if ours.shape[1] != models.design.shape[1]:  # a column has gaps in the new rows alone
            models = models.with_design(ours)
        log = models.log
        density = density_ratios(logged, context, level=level, seed=seed, weights=log.weight, units=log.unit_index)
        return cls(context, density, models, theirs)


@dataclass(frozen=True)
class PopulationFit:
    interval: Interval
    effective_rows: float
    influence: Floats  # the logged rows or units, then the new rows


def _averaged(models: Mapping[int, Model], shares: Floats, population: Population, rows: Rows) -> Floats:
    """Each fold's model counts as much at the new rows as its own rows do in the log."""
    folds, total, used = population.models.folds, np.zeros(len(rows)), 0.0
    for fold, share in enumerate(np.bincount(folds.of_row, shares)):
        if fold in models and share:
            total, used = total + share * predict_rows(models[fold], population.design, rows), used + share
    return total / used if used else total + population.models.log.reward.mean()


def _by_rule(weighting: PolicyWeights, rows: WeightedRows, population: Population) -> Floats:
    choices, expected = (
        weighting.target.choices_at(population.context, rows.log.actions),
        np.zeros(len(population.context)),
    )
    for action in range(len(rows.log.actions)):
        share = choices.probability(action)
        if len(at := np.flatnonzero(share)):
            models = population.models.fit(action)
            expected[at] += share[at] * _averaged(models, rows.shares, population, at)
    return np.clip(expected, rows.log.reward.min(), rows.log.reward.max())


def _by_imitation(rows: WeightedRows, population: Population) -> tuple[Floats, Floats]:
    """For a policy known only on the logged rows: a model of its predicted reward, and what that misses on them."""
    design, folds, expected = population.models.design, population.models.folds, rows.predictions.expected
    models, missed = fit_in_folds(design, expected, folds, weights=rows.log.weight), np.zeros(len(design))
    for fold, held in folds:
        if fold in models:
            missed[held] = expected[held] - predict_rows(models[fold], design, held)
    return _averaged(models, rows.shares, population, np.arange(len(population.context))), missed


def population_fit(weighting: PolicyWeights, population: Population, level: float) -> PopulationFit:
    """The mean prediction over the new rows, plus the logged residuals weighted to look like them: doubly robust."""
    rows = weighting.rows
    assert rows is not None
    rewards, shares = rows.log.reward, rows.shares * population.density.ratios
    weights, units = shares * rows.weights, rows.log.unit_index
    if not weights.any():
        nothing = unit_totals(np.zeros(len(rewards)), units)
        return PopulationFit(Interval(), 0.0, np.concatenate([nothing, np.zeros(len(population.context))]))
    shares, weights = shares / shares.sum(), weights / weights.sum()
    if weighting.target.is_rule and rows.log.available is None and _reads_only_context(weighting, population):
        expected, missed = _by_rule(weighting, rows, population), np.zeros(len(rewards))
    else:
        expected, missed = _by_imitation(rows, population)
    residuals = rewards - rows.predictions.logged
    value = float(expected.mean() + shares @ missed + weights @ residuals)
    at_logged = shares * (missed - shares @ missed) + weights * (residuals - weights @ residuals)
    at_new, level = (expected - expected.mean()) / len(expected), weighting.overlap.cautious_level(level)
    found = augmented_interval(
        value, at_logged, residuals=residuals, weights=weights, units=units, level=level, more=float(at_new @ at_new)
    )
    interval = _allowing(within(found, weighting.limits), _unsupported(weighting, rows, population), weighting)
    influence = np.concatenate([unit_totals(at_logged, units), at_new])
    return PopulationFit(interval, Sample.of(rewards, weights).totals.effective_rows, influence)


def _reads_only_context(weighting: PolicyWeights, population: Population) -> bool:
    return {feature.name for feature in getattr(weighting.target.policy, "features", ())} <= set(
        population.context.names
    )


def _unsupported(weighting: PolicyWeights, rows: WeightedRows, population: Population) -> float:
    """Where the log lacks support may be just where the new population is, so measure the lack again there."""
    lacking = weighting.overlap.unsupported
    if lacking:
        shares = rows.shares * population.density.ratios
        lacking = max(lacking, 1 - float(shares @ rows.weights / shares.sum()))
    return min(lacking + population.density.uncovered, 1.0)


def _allowing(interval: Interval, unsupported: float, weighting: PolicyWeights) -> Interval:
    """Let the share that the log cannot speak for have any logged reward."""
    if not unsupported or interval.lower is None or interval.upper is None:
        return interval
    low, high = weighting.overlap.extremes
    lower = min(interval.lower, interval.lower + unsupported * (low - interval.lower))
    upper = max(interval.upper, interval.upper + unsupported * (high - interval.upper))
    if unsupported < tuning.MOST_UNSUPPORTED:
        return Interval(interval.value, interval.se, lower, upper)
    return Interval(None, None, lower, upper)
