"""The value of choices that were made for each row, by the estimators of `evaluate`."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from banditsim.data.labels import label_array
from banditsim.data.log import Log
from banditsim.interval import Interval, z_score
from banditsim.offline.estimators.differences import difference
from banditsim.offline.estimators.population import Population, PopulationFit, population_fit
from banditsim.offline.estimators.robust import DoublyRobust, FullInformation, RobustEstimator, SelfNormalised
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.target_policy import TargetPolicy
from banditsim.offline.weights import PolicyWeights
from banditsim.policies.nodes import Indices as Rows
from banditsim.stats.sample import Floats, Sample

# Each fold's tree learnt from the other folds, so their errors are correlated, and none is the tree that is returned.
WIDENING = 1.2
_BETTER_KNOWN = 2.0
_WORTH_A_MODEL = 0.8  # of the standard error; a smaller saving is not worth resting on a model
_FLOOR_LEVEL = 0.99  # strict, because a rule that is little known was often picked for its luck
_GUARD_LEVEL = 0.8  # one-sided 90%, or about one widened standard error


class _Reweighted(PolicyWeights):
    """A trial whose rows stand for a new population."""

    @cached_property
    def sample(self) -> Sample:
        assert self.rows is not None
        return Sample.of(self.rows.log.reward, self.rows.weights * self.rows.shares)


class _InPopulation(SelfNormalised):
    """The mean reward in a new population. A model of the rewards makes up for errors in the density ratios."""

    def __init__(self, trial: PolicyWeights, level: float, population: Population) -> None:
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
    kind: type[RobustEstimator]
    delta: float
    population: Population | None
    modelled: bool = False  # whether comparisons may use the reward models

    def trial(self, name: str, chosen: Rows) -> PolicyWeights:
        trial = PolicyWeights.in_memory(TargetPolicy(name, label_array(self.models.log.actions)[chosen]), self.models)
        if self.population is None or trial.rows is None or not self.delta:
            return trial
        rows = replace(trial.rows, stabilisers=trial.rows.shares * self.population.density.ratios)
        return _Reweighted(trial.target, trial.overlap, rows)

    def curve(self, trial: PolicyWeights, level: float) -> RobustEstimator:
        if self.population is None or self.delta:
            return self.kind(trial, level)
        return _InPopulation(trial, level, self.population)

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
        kind = DoublyRobust if self.kind is DoublyRobust and self.delta else SelfNormalised
        judge = Judge(models, kind, self.delta, population)
        return judge.curve(judge.trial("the logging policy", only.astype(np.intp)), level).interval(self.delta)

    def floor(self, trial: PolicyWeights, level: float = _FLOOR_LEVEL) -> float | None:
        """The lower bound by which rules are compared, whatever level the user reports at."""
        return self.curve(trial, level).interval(self.delta).lower

    def _has_higher_floor(self, trial: PolicyWeights, other: PolicyWeights) -> bool:
        floors = ((self.floor(trial, level), self.floor(other, level)) for level in (_GUARD_LEVEL, _FLOOR_LEVEL))
        return any(ours is not None and (theirs is None or ours > theirs) for ours, theirs in floors)

    def beats(self, trial: PolicyWeights, simpler: PolicyWeights) -> bool:
        """Whether held-out choices are better than simpler ones by more than chance."""
        ours, theirs = (self.curve(each, _GUARD_LEVEL) for each in (trial, simpler))
        if not isinstance(ours, FullInformation) and not theirs.weighting.overlap.gives_value:
            return ours.weighting.overlap.gives_value
        # Where both robust values are just the lowest reward, only the mean can tell the two apart.
        delta = 0.0 if ours.is_saturated(self.delta) and theirs.is_saturated(self.delta) else self.delta
        gain = self.lead(ours, theirs, delta)
        # If the log knows far less about the simpler rule, falling back on it is not the safe course.
        outdone = gain.value is not None and gain.value < -z_score(_FLOOR_LEVEL) * (gain.se or np.inf)
        if is_better_known(ours, theirs) and not outdone and self._has_higher_floor(trial, simpler):
            return True
        if gain.value is None:
            return False
        lower = gain.value - z_score(_GUARD_LEVEL) * (gain.se or 0.0) if gain.lower is None else gain.lower
        return lower > 0

    def lead(self, curve: RobustEstimator, baseline: RobustEstimator, delta: float) -> Interval:
        """The paired difference. Where the context drives the reward, a control variate takes out most of its noise."""
        plain = difference(curve.interval(delta), baseline.interval(delta), curve.covariance(baseline, delta))
        if not self.modelled or type(curve) is not SelfNormalised or plain.value is None or not plain.se:
            return plain
        luck = _luck(curve, delta) - _luck(baseline, delta)
        se = float(np.linalg.norm(curve.influence(delta) - baseline.influence(delta) - luck))
        if not se < _WORTH_A_MODEL * plain.se:
            return plain
        value = plain.value - float(luck.sum())
        reach = np.nan if plain.width is None else plain.width / 2 * se / plain.se
        return Interval(value, se, value - reach, value + reach)


def is_better_known(curve: RobustEstimator, other: RobustEstimator) -> bool:
    return curve.sample.totals.effective_rows > _BETTER_KNOWN * other.sample.totals.effective_rows


def _luck(curve: RobustEstimator, delta: float) -> Floats:
    """Each row's part of the error that comes of matching rows whose predicted rewards are not typical."""
    rows, dual = curve.rows, curve.dual(delta)
    if not dual.alpha:
        return np.zeros(len(rows.log))
    foreseen = rows.predictions.expected
    if dual.tilt:
        ratios = dual.ratios(foreseen)
        foreseen = -dual.alpha * ratios / (ratios @ rows.shares or 1.0)
    weights = rows.weights * rows.shares
    return (weights / weights.sum() - rows.shares) * (foreseen - foreseen @ rows.shares)


def widened(interval: Interval, curve: RobustEstimator | None = None) -> Interval:
    """Allow for cross-validation, without passing the ends of the rewards' range where `curve` shows them."""
    if interval.value is None:
        return interval
    value, se, lower, upper = np.array([interval.value, interval.se, interval.lower, interval.upper], dtype=float)
    low, high = value + WIDENING * (lower - value), value + WIDENING * (upper - value)
    if curve is not None:
        floor = curve.weighting.overlap.extremes[0] if curve.sample.has_floor else -np.inf
        least, most = curve.weighting.limits or (floor, np.inf)
        low, high = np.minimum(lower, np.maximum(low, least)), np.maximum(upper, np.minimum(high, most))
    return Interval(value, WIDENING * se, low, high)
