"""The robust value when only the mix of contexts shifts, and each context's rewards stay as they are."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from banditsim.interval import Interval
from banditsim.offline.estimators.augmented import Augmented, Fit, Forecast
from banditsim.offline.estimators.intervals import within
from banditsim.offline.weights import LoggedRows
from banditsim.stats.crossfit import thinned
from banditsim.stats.divergences import KL, Dual
from banditsim.stats.intervals import mean_interval
from banditsim.stats.sample import Sample, spans
from banditsim.stats.sums import Floats, Sums

_MOST_PAIRED_ROWS = 20_000  # of each fold; this and the next bound the time
_ROWS_SEARCHED = 1_000


def worst_case_scores(rows: LoggedRows, expected: Floats, corrections: Floats, delta: float) -> tuple[Floats, Floats]:
    """Find the worst case of the predicted rewards, then correct its value by the residuals that it weights.

    Gives each row's score, and the factor by which the worst case multiplies its weight. Each fold gets its own worst
    case: pooled, the tilt would favour the folds whose model is low, which are those whose own rewards are high.
    """
    ratios = np.ones(len(rows))
    scores = expected.copy()
    for _, held in rows.models.folds:
        if rows.weights[held].any():
            worst = KL.solve(expected[held], rows.weights[held], delta)
            ratios[held] = worst.ratios(expected[held])
            scores[held] = worst.value + worst.influence(expected[held])
    return scores + ratios * corrections, ratios


def neighbour_products(rows: LoggedRows, weights: Floats, residuals: Floats) -> Sums:
    """The variance of the part of the mean reward that a model missed, from the residuals of nearest neighbours.

    Two rows with nearly the same context share that part and not their noise, so it is the mean of their product. A
    neighbour is sought among the matching rows of other units in the same fold, and each pair counts once.
    """
    design = rows.models.design
    scale = design.std(axis=0)
    scale[scale == 0] = 1.0
    units = np.arange(len(rows)) if rows.log.unit_index is None else rows.log.unit_index
    pairs = [np.empty((0, 2), np.intp)]
    for fold, held in rows.models.folds:
        matched = np.random.default_rng(fold).permutation(thinned(held[weights[held] > 0], _MOST_PAIRED_ROWS))
        for part in (matched[span] for span in spans(len(matched), _ROWS_SEARCHED)):
            points = ((design[part] - design[part[0]]) / scale).astype(np.float32)
            distances = np.square(points).sum(axis=1) - 2 * points @ points.T  # less a constant in each row
            distances[units[part, None] == units[part]] = np.inf
            pairs.append(np.column_stack([part, part[distances.argmin(axis=1)]]))
    first, second = np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0).T
    pair_weights = np.sqrt(weights[first] * weights[second]) * (units[first] != units[second])
    clusters = None if rows.log.unit_index is None or not len(first) else units[first]
    return Sums.of(residuals[first] * residuals[second], pair_weights, clusters)


def allowing_for_the_model(found: Interval, unshifted: float, products: Sums, delta: float, level: float) -> Interval:
    """A fitted model's worst case is milder than the true one, never harsher, so the lower bound must go further.

    A small shift costs sqrt(2 delta) times the spread of the mean reward, whose found and missed parts add as squares.
    The missed part is taken at the upper confidence bound of its `neighbour_products`.
    """
    if found.value is None or found.lower is None:
        return found
    missed = mean_interval(products, level).upper if products.variance != 0 else float(products.mean)
    if missed is None:
        return replace(found, lower=None)
    cost = max(unshifted - found.value, 0.0)
    return replace(found, lower=found.lower + cost - math.sqrt(cost**2 + 2 * delta * max(missed, 0.0)))


class Covariate(Augmented):
    """The worst case of the predicted rewards. Residuals stay outside the exponential, which only weights them."""

    scores_follow_alpha = False

    _latest: Fit | None = None  # a fit holds a number for each row, so only one is kept
    _latest_delta = 0.0

    def _worst_case_scores(self, delta: float) -> tuple[Floats, Floats]:
        return worst_case_scores(self.rows, self.loaded.predictions.expected, self.corrections(), delta)

    def ratios(self, delta: float) -> Floats:
        """The factor by which the worst case multiplies each row's weight."""
        _, ratios = self._worst_case_scores(delta)
        return ratios

    def _fit(self, delta: float) -> Fit:
        if not delta:
            return self._unshifted
        if self._latest is None or self._latest_delta != delta:
            scores, _ = self._worst_case_scores(delta)
            self._latest = self.fit_of(scores)
            self._latest_delta = delta
        return self._latest

    def value(self, delta: float) -> float:
        """No shift is one of the shifts, though the noise of a model's worst case may hide that."""
        return min(self._fit(delta).value, self._unshifted.value)

    def errors(self, delta: float) -> Floats:
        return self._fit(delta).errors

    def is_saturated(self, delta: float) -> bool:
        return False

    def worst_case_rows(self, delta: float) -> float:
        weights = self.loaded.weights * self.rows.weights * self.ratios(delta)
        return Sample.of(weights, weights).effective_rows

    @cached_property
    def _products(self) -> Sums:
        policy = self.loaded
        residuals = policy.log.reward - policy.predictions.logged
        return neighbour_products(self.rows, policy.weights * self.rows.weights, residuals)

    def fixed_interval(self, delta: float, level: float) -> Interval:
        found = self.interval_of(self._fit(delta), delta, level)
        if not delta:
            return found
        found = allowing_for_the_model(found, self.value(0.0), self._products, delta, level)
        return within(found, *self.policy.limits)

    def interval(self, delta: float, level: float) -> Interval:
        found = super().interval(delta, level)
        if not delta or found.value is None:
            return found
        value = min(found.value, max(self._unshifted.value, self.policy.limits[0]))
        return replace(found, value=value, lower=None if found.lower is None else min(found.lower, value))

    def _follows_mean(self) -> bool:
        return False

    @property
    def spread(self) -> float:
        return float(self.rows.logged_means.std()) or 1.0

    @cached_property
    def searched_sample(self) -> Sample:
        return Sample.of(self.loaded.predictions.expected, self.rows.weights)

    def _forecast(self, dual: Dual) -> Forecast:
        return Forecast(dual)

    def _residuals(self, forecast: Forecast) -> Floats:
        residuals = self.rows.log.reward - self.rows.logged_means
        if forecast.dual.alpha == math.inf:
            return residuals
        ratios = forecast.dual.ratios(self.loaded.predictions.expected)
        return residuals * ratios / self.rows.mean(ratios)
