"""The robust value when only the mix of contexts shifts, and each context's rewards stay as they are."""

import math
from dataclasses import dataclass

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.augmented import augmented_interval
from banditsim.offline.crossfit import Folds
from banditsim.offline.dual import solve
from banditsim.offline.rewards import Predictions
from banditsim.offline.sample import Floats, Sample

# A model misses variation in the mean reward of about the residuals' spread over the fourth root of the rows, the rate
# at which flexible models learn. The extra standard errors, for each unit of sqrt(2 delta), were set by simulation.
_EXTRA_ERRORS = 1.25


@dataclass(frozen=True)
class CovariateFit:
    """The estimate at one radius. `influence` has each row's part of its error; at radius 0 it is doubly robust."""

    delta: float
    value: float
    unshifted: float
    ratios: Floats  # the factor by which the worst case multiplies each row's weight
    influence: Floats
    rewards: Floats
    residuals: Floats
    weights: Floats

    def interval(self, level: float) -> Interval:
        """The worst case of a fitted model is milder than the true one, never harsher, so the lower side is longer."""
        variance, weights = float(self.influence @ self.influence), self.weights * self.ratios
        found = augmented_interval(
            self.value, variance, rewards=self.rewards, residuals=self.residuals, weights=weights, level=level
        )
        if found.lower is None or found.se is None:
            return found
        return Interval(found.value, found.se, found.lower - self._allowance(found.se), found.upper)

    def _allowance(self, se: float) -> float:
        """A shift costs sqrt(2 delta) times the mean reward's spread, whose found and missed parts add as squares."""
        noise, reach = Sample.of(self.residuals, self.weights).totals, math.sqrt(2 * self.delta)
        missed = math.sqrt(noise.variance) * noise.effective_rows**-0.25
        cost = max(self.unshifted - self.value, 0.0)
        return math.hypot(cost, reach * missed) - cost + _EXTRA_ERRORS * reach * se


def covariate_fit(
    rewards: Floats,
    weights: Floats,
    predictions: Predictions,
    folds: Folds,
    delta: float,
    stabilisers: Floats | None = None,
) -> CovariateFit:
    """Find the worst case of the predicted rewards, then correct its value by the residuals that it weights.

    `weights` are importance weights without the stabilisers. Each fold gets its own worst case: pooled, the tilt would
    favour the folds whose model is low, which are those whose own rewards are high.
    """
    shares = np.full(len(rewards), 1 / len(rewards)) if stabilisers is None else stabilisers / stabilisers.sum()
    ratios, scores = np.empty(len(rewards)), np.empty(len(rewards))
    for _, rows in folds:
        expected = predictions.expected[rows]
        dual = solve(expected, shares[rows], delta)
        ratios[rows], scores[rows] = dual.ratios(expected), dual.value + dual.influence(expected)
    residuals = rewards - predictions.logged
    scores += ratios * weights * residuals
    value = float(shares @ scores)
    unshifted = float(shares @ (predictions.expected + weights * residuals))
    return CovariateFit(
        delta, value, unshifted, ratios, shares * (scores - value), rewards, residuals, weights * shares
    )
