"""Where the log seldom took an action, and what that does to a reward model and to the variance of a value."""

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.offline.learning.objectives import pick
from banditsim.offline.reward_models import RewardModels
from banditsim.stats.sums import Floats


def implied_probabilities(log: Log) -> Floats:
    """Rows x actions, from the logged action's propensity alone.

    The other actions share what that leaves, in proportion to their harmonic mean propensities. This is exact where
    the logging policy ignores the context, and close where it has one favourite and explores evenly.
    """
    weights, actions, logged = 1 / log.propensity, len(log.actions), (np.arange(len(log)), log.action_index)
    first, second = (np.bincount(log.action_index, part, actions) for part in (weights, weights**2))
    table = np.tile(np.divide(first, second, out=np.zeros(actions), where=second > 0), (len(log), 1))
    table[logged] = 0.0
    if log.available is not None:
        table *= log.available
    table *= ((1 - log.propensity) / np.maximum(table.sum(axis=1), 1e-12))[:, None]
    table[logged] = log.propensity
    return table


def uneven_probabilities(models: RewardModels) -> Floats | None:
    """The logging policy's probabilities, rows x actions, or None if the propensities show that no action is rare."""
    log, actions = models.log, len(models.log.actions)
    # An action's weights add up to the rows on which it was on offer. Far less, as for a mistyped label, means that it
    # was tried much less than its propensities claim.
    offers = len(log) if log.available is None else np.maximum(log.available.sum(axis=0), 1)
    tried = np.minimum(2 * np.bincount(log.action_index, 1 / log.propensity, actions) / offers, 1.0)
    least = 1 / (tuning.RARE_WEIGHT * actions)
    if least <= log.propensity.min() and log.propensity.max() <= 1 - (actions - 1) * least and tried.min() == 1:
        return None
    table = (implied_probabilities(log) if log.probabilities is None else log.probabilities) * tried
    for action in range(actions) if log.propensity_estimated else ():
        table[models.untried(action), action] = 0.0
    return table


def without_extrapolation(means: Floats, probabilities: Floats) -> Floats:
    """Where hardly a row can correct it, a model may not call an action better than the one usually taken there."""
    capped = np.minimum(means, pick(means, probabilities.argmax(axis=1))[:, None])
    np.copyto(capped, means, where=probabilities * len(means) >= tuning.FEWEST_PLAYS)
    return capped


def choice_variances(log: Log, probabilities: Floats, means: Floats | None) -> Floats | None:
    """What each choice adds to the variance of a value, in units of the noise's. None if no action is ever rare.

    Only rarity counts. Half is what the probabilities lead one to expect, and half falls on the heavy rows that did
    occur, the more the luckier they were: the search would otherwise go out of its way for them.
    """
    table = 1 / np.maximum(probabilities, 1 / len(log))
    residuals = log.reward - (log.reward.mean() if means is None else pick(means, log.action_index))
    luck = np.square(np.maximum(residuals / (residuals.std() or 1.0), 1.0))
    least, factors = table.min(axis=1, keepdims=True), 1 + pick(table, log.action_index) * luck
    table -= tuning.RARE_WEIGHT * len(log.actions)
    np.maximum(table, 0.0, out=table)
    if log.available is not None:
        table *= log.available
    if not table.any():
        return None
    table[np.arange(len(log)), log.action_index] *= factors
    table /= 2
    table += least
    return table
