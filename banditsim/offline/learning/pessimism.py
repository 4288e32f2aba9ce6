"""Where the log seldom took an action: what that does to a reward model, and to the variance of a value.

The learner maximises a lower confidence bound, the estimate less a few of its standard errors (Swaminathan and
Joachims, ICML 2015), so that an action which was lucky on a few heavy rows earns no leaf.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from banditsim import tuning
from banditsim.data.log import Log
from banditsim.offline.choices import pick
from banditsim.offline.reward_models import RewardModels
from banditsim.stats.crossfit import Rows
from banditsim.stats.sums import Codes, Floats


def implied_probabilities(log: Log) -> Floats:
    """Rows x actions, from the logged action's propensity alone.

    The other actions share what that leaves, in proportion to their harmonic mean propensities. This is exact where
    the logging policy ignores the context, and close where it has one favourite and explores evenly.
    """
    actions = len(log.actions)
    logged = np.arange(len(log)), log.action_index
    weights = np.bincount(log.action_index, 1 / log.propensity, actions)
    squares = np.bincount(log.action_index, 1 / log.propensity**2, actions)
    table = np.tile(np.divide(weights, squares, out=np.zeros(actions), where=squares > 0), (len(log), 1))
    table[logged] = 0.0
    if log.available is not None:
        table *= log.available
    table *= ((1 - log.propensity) / np.maximum(table.sum(axis=1), 1e-12))[:, None]
    table[logged] = log.propensity
    return table


def uneven_probabilities(models: RewardModels) -> Floats | None:
    """The logging policy's probabilities, rows x actions, or None if the propensities show that no action is rare."""
    log = models.log
    actions = len(log.actions)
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


@dataclass(frozen=True)
class Variances:
    """`table` is rows x actions: what each choice adds to the variance of a value, in units of that of the `noise`.

    It is the variance of Delyon's one-sided inequality for martingales: the squares of the upward errors that occurred,
    plus the expected squares of the downward ones. With the probability p and the standardised residual z, that is
    1 / (2 p), and for the logged action also (max(z, 0) / p)^2. Unlike a sample variance, it knows of actions that the
    log never tried.
    """

    table: Floats
    noise: float
    best_measured: Floats  # the shares of the actions whose mixture the log measures best

    @classmethod
    def of(cls, log: Log, probabilities: Floats, residuals: Floats, weights: Floats) -> "Variances":
        noise = float(residuals.std())
        table = 0.5 / np.maximum(probabilities, 1 / len(log))
        precisions = 1 / table.mean(axis=0)
        upward = np.maximum(residuals / (noise or 1.0), 0.0)
        table[np.arange(len(log)), log.action_index] += np.square(upward / log.propensity)
        table *= np.square(weights)[:, None]
        return cls(table, noise, precisions / precisions.sum())

    def take(self, rows: Rows) -> "Variances":
        return replace(self, table=self.table[rows])

    def mean(self, chosen: Codes) -> float:
        return float(pick(self.table, chosen).mean())

    @property
    def unit_error(self) -> float:
        """The standard error of a value whose `mean` is 1."""
        return self.noise / math.sqrt(len(self.table))
