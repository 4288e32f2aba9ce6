"""The value of choices that were made for each row, by the estimators of `evaluate`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from banditsim.data.labels import label_array
from banditsim.data.log import Log
from banditsim.interval import Interval, z_score
from banditsim.offline.curves import CovariateCurve, Curve, FullCurve, StableCurve
from banditsim.offline.paired import difference
from banditsim.offline.population import Population, PopulationFit, population_fit
from banditsim.offline.rewards import RewardModels
from banditsim.offline.sample import Floats, Sample
from banditsim.offline.targets import Target
from banditsim.offline.trial import Trial
from banditsim.policies.nodes import Rows

# Each fold's tree learnt from the other folds, so their errors are correlated, and none is the tree that is returned.
WIDENING = 1.2
_BETTER_KNOWN = 2.0
_GUARD_LEVEL = 0.8  # one-sided 90%, or about one widened standard error


class _Reweighted(Trial):
    """A trial whose rows stand for a new population."""

    @cached_property
    def sample(self) -> Sample:
        assert self.rows is not None
        return Sample.of(self.rows.log.reward, self.rows.weights * self.rows.shares)


class _PopulationCurve(StableCurve):
    """The mean reward in a new population. A model of the rewards makes up for errors in the density ratios."""

    def __init__(self, trial: Trial, level: float, population: Population) -> None:
        super().__init__(trial, level)
        self.fit: PopulationFit = population_fit(trial, population, level)

    def value(self, delta: float) -> float:
        return np.nan if self.fit.interval.value is None else self.fit.interval.value

    def interval(self, delta: float) -> Interval:
        return self.fit.interval

    def influence(self, delta: float) -> Floats:
        return self.fit.influence


@dataclass(frozen=True)
class Judge:
    """Values choices on one log, with one estimator and radius."""

    models: RewardModels
    kind: type[Curve]
    delta: float
    population: Population | None

    def trial(self, name: str, chosen: Rows) -> Trial:
        trial = Trial.in_memory(Target(name, label_array(self.models.log.actions)[chosen]), self.models)
        if self.population is None or trial.rows is None or not self.delta:
            return trial
        rows = replace(trial.rows, stabilisers=trial.rows.shares * self.population.density.ratios)
        return _Reweighted(trial.target, trial.evidence, rows)

    def curve(self, trial: Trial, level: float) -> Curve:
        if self.population is None or self.delta:
            return self.kind(trial, level)
        return _PopulationCurve(trial, level, self.population)

    def logging_policy(self, level: float) -> Interval:
        """Seen as one action that was always taken, the logging policy is valued as any other."""
        log = self.models.log
        only = np.zeros(len(log), np.int32)
        own = Log.from_indices(
            actions=["logged"], action_index=only, reward=log.reward, propensity=np.ones(len(log)), context=log.context
        )
        models, population = RewardModels(own), self.population
        if population is not None:
            models = models.with_design(self.models.design)
            population = replace(population, models=models)
        kind = CovariateCurve if self.kind is CovariateCurve and self.delta else StableCurve
        judge = Judge(models, kind, self.delta, population)
        return judge.curve(judge.trial("the logging policy", only.astype(np.intp)), level).interval(self.delta)

    def beats(self, trial: Trial, simpler: Trial) -> bool:
        """Whether held-out choices are better than simpler ones by more than chance."""
        ours, theirs = (self.curve(each, _GUARD_LEVEL) for each in (trial, simpler))
        if not isinstance(ours, FullCurve) and not theirs.trial.evidence.gives_value:
            return ours.trial.evidence.gives_value
        if ours.sample.totals.effective_rows > _BETTER_KNOWN * theirs.sample.totals.effective_rows:
            # The log knows far less about the simpler rule, so falling back on it is not the safe course.
            mine, other = (curve.interval(self.delta).lower for curve in (ours, theirs))
            if mine is not None and (other is None or mine > other):
                return True
        # Where both robust values are just the lowest reward, only the mean can tell the two apart.
        delta = 0.0 if ours.is_saturated(self.delta) and theirs.is_saturated(self.delta) else self.delta
        gain = lead(ours, theirs, delta)
        if gain.value is None:
            return False
        lower = gain.value - z_score(_GUARD_LEVEL) * (gain.se or 0.0) if gain.lower is None else gain.lower
        return lower > 0


def lead(curve: Curve, baseline: Curve, delta: float) -> Interval:
    return difference(curve.interval(delta), baseline.interval(delta), curve.covariance(baseline, delta))


def widened(interval: Interval, curve: Curve | None = None) -> Interval:
    """Allow for cross-validation, without passing the ends of the rewards' range where `curve` shows them."""
    if interval.value is None:
        return interval
    value, se, lower, upper = np.array([interval.value, interval.se, interval.lower, interval.upper], dtype=float)
    low, high = value + WIDENING * (lower - value), value + WIDENING * (upper - value)
    if curve is not None:
        floor = curve.trial.evidence.extremes[0] if curve.sample.has_floor else -np.inf
        least, most = curve.trial.limits or (floor, np.inf)
        low, high = np.minimum(lower, np.maximum(low, least)), np.maximum(upper, np.minimum(high, most))
    return Interval(value, WIDENING * se, low, high)
