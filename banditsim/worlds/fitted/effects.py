"""What a log shows of the actions' effects, overall and by context, shrunk so that its noise is not taken for one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.data.encoding import one_hot
from banditsim.data.log import Log
from banditsim.errors import InputError
from banditsim.interval import Interval
from banditsim.stats.crossfit import Folds, fit_in_folds, predict_rows
from banditsim.stats.intervals import Estimate, mean_interval
from banditsim.stats.sums import Sums, unit_totals
from banditsim.worlds.noise import Array

_FOLDS = 3


def row_weights(log: Log) -> Array:
    """What makes the rows of each action stand for everyone to whom it was offered."""
    return (1.0 if log.weight is None else log.weight) / log.propensity


@dataclass(frozen=True)
class Effects:
    """Each action's mean reward, as logged and as shrunk, and its logged difference from a reference action."""

    reference: int
    differences: tuple[Interval, ...]
    logged: Array
    shrunk: Array


class _Mean(NamedTuple):
    """One action's weighted mean, with each row's share of the weight and influence on it."""

    value: float
    influence: Array
    shares: Array
    least_variance: float  # that of the pooled rows: an action with no rare outcome yet shows no spread of its own


def _mean(log: Log, action: int, weights: Array) -> _Mean:
    shares = weights * (log.action_index == action)
    if np.count_nonzero(shares) < 2:
        raise InputError(
            f"The log has fewer than two rows of {log.actions[action]!r} to compare with the other actions, so its "
            "effect cannot be fitted. Leave that action out."
        )
    shares /= shares.sum()
    mean = float(shares @ log.reward)
    return _Mean(mean, shares * (log.reward - mean), shares, float(log.reward.var() * (shares @ shares)))


def estimate_effects(log: Log, control: int | None, level: float) -> Effects:
    """Each action is compared with the control, or else the most played action, on the rows that offered both."""
    count = len(log.actions)
    weights = row_weights(log)
    reference = int(np.bincount(log.action_index).argmax()) if control is None else control
    theirs = _mean(log, reference, weights)
    differences = [Interval()] * count
    own = np.zeros((2, count))
    logged = np.full(count, theirs.value)
    for action in (action for action in range(count) if action != reference):
        both = weights
        if log.available is not None:
            both = weights * (log.available[:, action] & log.available[:, reference])
            theirs = _mean(log, reference, both)
        ours = _mean(log, action, both)
        influence = ours.influence - theirs.influence
        shares = ours.shares + theirs.shares
        gap = Sums.of_influence(ours.value - theirs.value, influence, shares, log.unit_index)
        seen = np.array([side.influence @ side.influence for side in (ours, theirs)])
        believed = np.maximum(seen, [ours.least_variance, theirs.least_variance])
        clustering = np.nan_to_num(gap.variance / seen.sum(), nan=np.inf) if seen.any() else 1.0
        own[:, action] = believed * clustering
        variance = np.where(seen.all(), gap.variance, own[:, action].sum())
        differences[action] = mean_interval(Estimate(gap.mean, variance, gap.skewness, gap.df), level)
        logged[action] += gap.mean
    own[0, reference] = own[1].sum() / (count - 1)
    return Effects(reference, tuple(differences), logged, _shrink(logged, own[0]))


def _critical(df: int) -> float:
    from scipy.special import chdtri

    return float(chdtri(df, tuning.FALSE_EFFECT_RATE))


def _shrink(means: Array, variances: Array) -> Array:
    """Empirical Bayes, with DerSimonian and Laird's (1986) variance among true means.

    That variance counts only the part of Cochran's Q that is past its critical value, not all that is past its mean.
    """
    if not (np.isfinite(variances) & (variances > 0)).all():
        return np.full(len(means), means.mean())
    precision = 1 / variances
    excess = precision @ (means - np.average(means, weights=precision)) ** 2
    excess -= _critical(len(means) - 1)
    among = max(excess, 0.0) / (precision.sum() - precision @ precision / precision.sum())
    centre = np.average(means, weights=1 / (variances + among))
    return np.asarray(centre + among / (among + variances) * (means - centre))


def context_effects(log: Log, values: Array, seed: int) -> tuple[Array, Array]:
    """For each row: how far its context moves all actions' means (a column), and each action's beyond that.

    Both come from a cross-fitted model for each action. Each is scaled by its slope against outcomes that the model did
    not see: the best linear predictor of Chernozhukov, Demirer, Duflo and Fernández-Val (2018).
    """
    shape = len(log), len(log.actions)
    design = one_hot(log.require_context("A fit"))
    folds = Folds.split(len(log), count=_FOLDS, seed=seed, units=log.unit_index)
    weights = row_weights(log)
    residuals = log.reward - values[log.action_index]
    every_row = np.arange(len(log))
    averaged = np.zeros(shape)
    held_out = np.zeros(shape)
    for action in range(shape[1]):
        models = fit_in_folds(design, residuals, folds, np.flatnonzero(log.action_index == action), weights=weights)
        for fold, model in models.items():
            predicted = predict_rows(model, design, every_row)
            predicted -= predicted.mean()
            averaged[:, action] += predicted / len(models)
            held_out[folds.of_row == fold, action] = predicted[folds.of_row == fold]
    shared = held_out.mean(axis=1)
    terms = np.column_stack([shared, held_out[every_row, log.action_index] - shared])
    slopes = _shrunk_slopes(terms, residuals, weights, log.unit_index)
    shared = averaged.mean(axis=1, keepdims=True)
    return slopes[0] * shared, slopes[1] * (averaged - shared)


def _shrunk_slopes(terms: Array, residuals: Array, weights: Array, units: NDArray[np.int32] | None) -> Array:
    weighted = terms * weights[:, None]
    inverse = np.linalg.pinv(weighted.T @ terms)
    slopes = inverse @ (weighted.T @ residuals)
    influence = unit_totals(weighted * (residuals - terms @ slopes)[:, None], units) @ inverse
    squares = slopes**2 / np.maximum((influence**2).sum(axis=0), 1e-300)
    excess = np.maximum(squares - _critical(1), 0.0)
    return np.asarray(np.maximum(slopes, 0) * excess / (excess + 1))
