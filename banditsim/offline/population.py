"""A policy's value in a known new population."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context
from banditsim.interval import Interval
from banditsim.offline.augmented import augmented_interval, within
from banditsim.offline.crossfit import one_thread
from banditsim.offline.density import DensityRatios, density_ratios, joint_design
from banditsim.offline.regression import Model, fit_in_folds, predict_rows
from banditsim.offline.rewards import RewardModels
from banditsim.offline.sample import Floats, Sample
from banditsim.offline.trial import Rows, Trial

MOST_UNCOVERED = 0.1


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
        return cls(context, density_ratios(logged, context, level=level, seed=seed), models, theirs)


@dataclass(frozen=True)
class PopulationFit:
    interval: Interval
    effective_rows: float
    influence: Floats  # the logged rows, then the new ones


def _averaged(models: Mapping[int, Model], shares: Floats, population: Population, rows: NDArray[np.intp]) -> Floats:
    """Each fold's model counts as much at the new rows as its own rows do in the log."""
    folds, total, used = population.models.folds, np.zeros(len(rows)), 0.0
    for fold, share in enumerate(np.bincount(folds.of_row, shares)):
        if fold in models and share:
            total, used = total + share * predict_rows(models[fold], population.design, rows), used + share
    return total / used if used else total + population.models.log.reward.mean()


def _by_rule(trial: Trial, rows: Rows, population: Population) -> Floats:
    choices, expected = trial.target.choices_at(population.context, rows.log.actions), np.zeros(len(population.context))
    for action in range(len(rows.log.actions)):
        share = choices.share(action)
        if len(at := np.flatnonzero(share)):
            models = rows.predictions.models.get(action) or population.models.fit(action, np.arange(len(rows.log)))
            expected[at] += share[at] * _averaged(models, rows.shares, population, at)
    return np.clip(expected, rows.log.reward.min(), rows.log.reward.max())


def _by_imitation(rows: Rows, population: Population) -> tuple[Floats, Floats]:
    """For a policy known only on the logged rows: a model of its predicted reward, and what that misses on them."""
    design, folds, expected = population.models.design, population.models.folds, rows.predictions.expected
    models, missed = fit_in_folds(design, expected, folds, np.arange(len(design))), np.zeros(len(design))
    for fold, held in folds:
        if fold in models:
            missed[held] = expected[held] - predict_rows(models[fold], design, held)
    return _averaged(models, rows.shares, population, np.arange(len(population.context))), missed


def population_fit(trial: Trial, population: Population, level: float) -> PopulationFit:
    """The mean prediction over the new rows, plus the logged residuals weighted to look like them: doubly robust."""
    rows = trial.rows
    assert rows is not None
    rewards, shares = rows.log.reward, rows.shares * population.density.ratios
    weights = shares * rows.weights
    if not weights.any():
        return PopulationFit(Interval(), 0.0, np.zeros(len(rewards) + len(population.context)))
    shares, weights = shares / shares.sum(), weights / weights.sum()
    with one_thread():
        if trial.target.is_rule and _reads_only_context(trial, population):
            expected, missed = _by_rule(trial, rows, population), np.zeros(len(rewards))
        else:
            expected, missed = _by_imitation(rows, population)
    residuals = rewards - rows.predictions.logged
    value = float(expected.mean() + shares @ missed + weights @ residuals)
    at_logged = shares * (missed - shares @ missed) + weights * (residuals - weights @ residuals)
    influence = np.concatenate([at_logged, (expected - expected.mean()) / len(expected)])
    level = trial.evidence.cautious_level(level)
    found = augmented_interval(
        value, float(influence @ influence), rewards=rewards, residuals=residuals, weights=weights, level=level
    )
    interval = _allowing(within(found, trial.limits), _unsupported(trial, rows, population), trial)
    return PopulationFit(interval, Sample.of(rewards, weights).totals.effective_rows, influence)


def _reads_only_context(trial: Trial, population: Population) -> bool:
    return {feature.name for feature in getattr(trial.target.policy, "features", ())} <= set(population.context.names)


def _unsupported(trial: Trial, rows: Rows, population: Population) -> float:
    """Where the log lacks support may be just where the new population is, so measure the lack again there."""
    lacking = trial.evidence.unsupported
    if lacking:
        shares = rows.shares * population.density.ratios
        lacking = max(lacking, 1 - float(shares @ rows.weights / shares.sum()))
    return min(lacking + population.density.uncovered, 1.0)


def _allowing(interval: Interval, unsupported: float, trial: Trial) -> Interval:
    """Let the share that the log cannot speak for have any logged reward."""
    if not unsupported or interval.lower is None or interval.upper is None:
        return interval
    low, high = trial.evidence.extremes
    lower = min(interval.lower, interval.lower + unsupported * (low - interval.lower))
    upper = max(interval.upper, interval.upper + unsupported * (high - interval.upper))
    if unsupported < MOST_UNCOVERED:
        return Interval(interval.value, interval.se, lower, upper)
    return Interval(None, None, lower, upper)
