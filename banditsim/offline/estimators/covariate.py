"""The robust value when only the mix of contexts shifts, and each context's rewards stay as they are."""

import math
from dataclasses import dataclass, replace

import numpy as np

from banditsim import tuning
from banditsim.interval import Interval
from banditsim.offline.estimators.intervals import augmented_interval
from banditsim.offline.weights import WeightedRows
from banditsim.stats.divergences import KL
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats


@dataclass(frozen=True)
class CovariateFit:
    """The estimate at one radius. `influence` has each row's part of its error; at radius 0 it is doubly robust."""

    delta: float
    value: float
    unshifted: float
    ratios: Floats  # the factor by which the worst case multiplies each row's weight
    influence: Floats
    residuals: Floats
    weights: Floats  # of the residuals, before the shift
    rows: WeightedRows

    def interval(self, level: float) -> Interval:
        """The worst case of a fitted model is milder than the true one, never harsher, so the lower side is longer."""
        weights, units = self.weights * self.ratios, self.rows.log.unit_index
        found = augmented_interval(
            self.value, self.influence, residuals=self.residuals, weights=weights, units=units, level=level
        )
        return found if found.lower is None else replace(found, lower=found.lower - self._allowance())

    def _allowance(self) -> float:
        """A shift costs sqrt(2 delta) times the mean reward's spread, whose found and missed parts add as squares.

        The missed part falls with the fourth root of the rows, the rate at which flexible models learn.
        """
        noise = Sample.of(self.residuals, self.weights, self.rows.log.unit_index)
        spread = math.sqrt(noise.totals.variance * noise.totals.weight)
        missed = tuning.MISSED_SPREAD * spread * noise.effective_units**-0.25
        cost = max(self.unshifted - self.value, 0.0)
        return math.hypot(cost, math.sqrt(2 * self.delta) * missed) - cost


def covariate_fit(rows: WeightedRows, delta: float, baseline: WeightedRows | None = None) -> CovariateFit:
    """Find the worst case of the predicted rewards, then correct its value by the residuals that it weights.

    With a `baseline`, the same for the difference in rewards. Each fold gets its own worst case: pooled, the tilt would
    favour the folds whose model is low, which are those whose own rewards are high.
    """
    shares, expected, weights = rows.shares, rows.predictions.expected, rows.weights
    residuals = rows.log.reward - rows.predictions.logged
    corrections = weights * residuals
    if baseline is not None:
        theirs = rows.log.reward - baseline.predictions.logged
        expected, corrections = expected - baseline.predictions.expected, corrections - baseline.weights * theirs
        residuals, weights = np.where(weights > 0, residuals, theirs), np.abs(weights - baseline.weights)
    ratios, scores = np.ones(len(shares)), expected.copy()
    for _, held in rows.models.folds if delta else ():
        if shares[held].any():
            dual = KL.solve(expected[held], shares[held], delta)
            ratios[held], scores[held] = dual.ratios(expected[held]), dual.value + dual.influence(expected[held])
    scores += ratios * corrections
    value, unshifted = float(shares @ scores), float(shares @ (expected + corrections))
    return CovariateFit(delta, value, unshifted, ratios, shares * (scores - value), residuals, weights * shares, rows)
