"""The joint ball with a reward model as a control variate. At radius 0 that is the doubly robust estimator."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim import tuning
from banditsim.interval import Interval
from banditsim.offline.choices import Logged
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.intervals import Figures, errors_interval, modelled_interval, spanning, within
from banditsim.offline.estimators.weighting import SelfNormalised
from banditsim.offline.population import Population
from banditsim.stats.divergences import KL, Dual
from banditsim.stats.sample import spans
from banditsim.stats.sums import Floats

_PROBED_ROWS = 4_000  # enough for the slope of a line


@dataclass(frozen=True)
class Fit:
    """An estimate, with each independent row's or unit's part of its error."""

    value: float
    errors: Floats


@dataclass(frozen=True)
class Forecast:
    """A straight line from the influence of a predicted reward to that of the actual one.

    Where rewards are a mean plus noise, their influence follows that of the mean in full; where most are 0, far less.
    """

    dual: Dual
    floor: Floats | None = None  # each row's least predicted reward that is believed
    slope: float = 1.0
    level: float = 0.0

    def __call__(self, means: Floats, rows: slice = slice(None)) -> Floats:
        if self.floor is None:
            return self.dual.influence(means)
        floor = self.floor[rows] if means.ndim == 1 else self.floor[rows, None]
        return self.slope * self.dual.influence(np.maximum(means, floor)) + self.level


class Augmented(Estimator):
    """With no shift: the mean predicted reward over all rows, plus the weighted mean residual of the matching rows.

    With two possible rewards the worst case follows from that mean. Otherwise the value that is reported under shift is
    the stable one, whose tail can be judged, and the model only takes noise out of the scores.
    """

    uses_every_row = True

    @cached_property
    def _stable(self) -> SelfNormalised:
        return SelfNormalised(self.policy)

    def corrections(self) -> Floats:
        """Each row's part of the mean residual, under importance weights that are scaled to average 1."""
        policy = self.loaded
        weights = policy.weights / (self.rows.mean(policy.weights) or 1.0)
        residuals = policy.log.reward - policy.predictions.logged
        mean = self.rows.mean(weights * residuals)
        return mean + weights * (residuals - mean)

    def fit_of(self, scores: Floats) -> Fit:
        return Fit(self.rows.mean(scores), self.rows.errors_of(scores * self.rows.weights))

    @cached_property
    def _unshifted(self) -> Fit:
        policy = self.loaded
        if self.rows.population is not None:
            return self._in_population(self.rows.population)
        if isinstance(policy.choices, Logged):  # every weight is 1, so the predictions would cancel
            return self.fit_of(policy.log.reward)
        return self.fit_of(policy.predictions.expected + self.corrections())

    def _in_population(self, population: Population) -> Fit:
        """The mean prediction over the new rows, plus the logged residuals weighted to look like them."""
        policy = self.loaded
        residuals = self.corrections()
        needed = {feature.name for feature in getattr(policy.target.policy, "features", ())}
        if policy.target.is_rule and policy.log.available is None and needed <= set(population.context.names):
            at_new = population.expected(policy.target.choices_at(population.context, policy.log.actions))
        else:
            at_logged, at_new = population.imitated(self.rows.models, policy.predictions.expected)
            residuals += policy.predictions.expected - at_logged
        logged = self.fit_of(residuals)
        mean = float(at_new.mean())
        return Fit(mean + logged.value, np.concatenate([logged.errors, (at_new - mean) / len(at_new)]))

    def _follows_mean(self) -> bool:
        """Whether the worst case is a function of the mean."""
        low, high = self.policy.extremes.ends
        return low < high and self.sample.only_takes(low, high)

    def _from_mean(self, mean: float, delta: float) -> float:
        low, high = self.policy.extremes.ends
        if math.isnan(mean):
            return mean
        return low + (high - low) * KL.lowest_rate(min(max((mean - low) / (high - low), 0.0), 1.0), delta)

    def value(self, delta: float) -> float:
        if not delta:
            return self._unshifted.value
        return self._from_mean(self._unshifted.value, delta) if self._follows_mean() else self._stable.value(delta)

    def errors(self, delta: float) -> Floats:
        return self._stable.errors(delta) if delta else self._unshifted.errors

    def interval_of(self, fit: Fit, delta: float, level: float) -> Interval:
        """No model makes up for missing support, so there the bounds reach as far as the stable ones."""
        plain = self._stable.fixed_interval(0.0, level)
        if not self.policy.unsupported:
            found = modelled_interval(fit.value, fit.errors, level, plain)
        else:
            found = Interval(lower=self._stable.fixed_interval(delta, level).lower, upper=plain.upper)
            if self.policy.gives_value:
                found = spanning(errors_interval(fit.value, fit.errors, level), found)
        return within(found, *(self.policy.limits if self.rows.population is None else self.policy.extremes.ends))

    def fixed_interval(self, delta: float, level: float) -> Interval:
        return self._stable.fixed_interval(delta, level) if delta else self.interval_of(self._unshifted, 0.0, level)

    def interval(self, delta: float, level: float) -> Interval:
        if not delta or not self._follows_mean():
            return super().interval(delta, level)
        mean = Figures.of(super().interval(0.0, level))
        se = (self._from_mean(mean.value + mean.se, delta) - self._from_mean(mean.value - mean.se, delta)) / 2
        value, lower, upper = (self._from_mean(each, delta) for each in (mean.value, mean.lower, mean.upper))
        return Interval(value, se, lower, upper)

    def _forecast(self, dual: Dual) -> Forecast:
        if dual.alpha == math.inf:
            return Forecast(dual)
        rows = self.rows
        floor = rows.best_means - dual.alpha * math.log(tuning.MODEL_RATIO_CAP)
        probed = slice(None, None, len(rows) // _PROBED_ROWS + 1)
        modelled = dual.influence(np.maximum(rows.logged_means[probed], floor[probed]))
        actual = dual.influence(np.maximum(rows.log.reward[probed], floor[probed]))
        centred = modelled - modelled.mean()
        slope = float(np.clip(np.einsum("i,i", centred, actual) / (np.einsum("i,i", centred, centred) or 1.0), 0, 1))
        return Forecast(dual, floor, slope, float(actual.mean() - slope * modelled.mean()))

    def _residuals(self, forecast: Forecast) -> Floats:
        return forecast.dual.influence(self.rows.log.reward) - forecast(self.rows.logged_means)

    def scores(self, dual: Dual) -> Floats:
        forecast = self._forecast(dual)
        means = self.rows.models.table()
        table = np.empty(means.shape)
        for rows in spans(len(table)):
            table[rows] = forecast(means[rows], rows) * self.rows.weights[rows, None]
        return self._add_at_logged(self._residuals(forecast), table)

    def row_scores(self, dual: Dual) -> Floats:
        forecast = self._forecast(dual)
        expected = forecast(self.loaded.choices.average(self.rows.models.table()))
        return (expected + self.loaded.raw_weights * self._residuals(forecast)) * self.rows.weights

    def objective(self, dual: Dual) -> float:
        return -math.inf if math.isnan(dual.value) else dual.value + float(self.row_scores(dual).mean())
