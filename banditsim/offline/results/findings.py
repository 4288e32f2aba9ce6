"""Everything that an evaluation finds about one policy, in the user's units: costs as costs."""

import math
from dataclasses import dataclass
from functools import cached_property

from banditsim.errors import InputError, listing
from banditsim.interval import Interval
from banditsim.offline.estimators.classic import classic_estimates
from banditsim.offline.estimators.differences import difference
from banditsim.offline.estimators.population import Population, population_fit
from banditsim.offline.estimators.robust import RobustEstimator
from banditsim.offline.radii import break_even, radius_for
from banditsim.offline.subgroups import Group


@dataclass(frozen=True)
class RobustValue(Interval):
    """An interval at one radius."""

    delta: float = 0.0

    def to_dict(self) -> dict[str, float | None]:
        return {"delta": self.delta, **super().to_dict()}


@dataclass(frozen=True)
class BreakEven:
    """Where the policy stops beating something. A radius is 0 if it never does, and None if no shift ends its lead."""

    delta: float | None
    confident_delta: float | None  # where the interval, not just the estimate, stops showing a lead


@dataclass(frozen=True)
class PopulationValue(Interval):
    """The value in a new population, and how far that lies from the logged one."""

    suggested_delta: float = 0.0
    distance: Interval | None = None
    effective_rows: float = 0.0
    uncovered: float = 0.0
    difference: Interval | None = None


@dataclass(frozen=True)
class EvaluationConfig:
    """What was asked of all policies alike."""

    radii: tuple[float, ...]
    level: float
    shift: str
    estimator: str
    seed: int
    threshold: float | None
    baseline: RobustEstimator | None
    population: Population | None
    context: str  # its columns, in words
    notes: tuple[str, ...]


class Findings:
    """The values and differences are computed at once. Whatever needs a model or a search waits until it is read."""

    def __init__(self, curve: RobustEstimator, config: EvaluationConfig) -> None:
        self.curve, self.config, self.overlap = curve, config, curve.weighting.overlap
        self.name = curve.weighting.target.name
        self.is_cost = self.overlap.sums.is_cost
        self.values = tuple(self._at(delta, curve.interval(delta)) for delta in config.radii)
        self.differences: tuple[RobustValue, ...] | None = None
        if config.baseline is not None:
            self.differences = tuple(self._at(delta, self._lead(config.baseline, delta)) for delta in config.radii)

    def _lead(self, baseline: RobustEstimator, delta: float) -> Interval:
        return difference(self.curve.interval(delta), baseline.interval(delta), self.curve.covariance(baseline, delta))

    def in_units(self, found: Interval) -> Interval:
        return -found if self.is_cost else found

    def _at(self, delta: float, found: Interval) -> RobustValue:
        found = self.in_units(found)
        return RobustValue(found.value, found.se, found.lower, found.upper, delta)

    def at(self, delta: float) -> RobustValue:
        """The value at one of the radii that were asked for."""
        for each in self.values:
            if math.isclose(each.delta, delta):
                return each
        raise InputError(f"delta {delta} was not evaluated. The radii are {listing(self.config.radii)}.")

    @property
    def value(self) -> float | None:
        """The value at the first radius; likewise `se`, `lower`, `upper` and `difference`."""
        return self.values[0].value

    @property
    def se(self) -> float | None:
        return self.values[0].se

    @property
    def lower(self) -> float | None:
        return self.values[0].lower

    @property
    def upper(self) -> float | None:
        return self.values[0].upper

    @property
    def difference(self) -> RobustValue | None:
        return None if self.differences is None else self.differences[0]

    @property
    def settings(self) -> dict[str, object]:
        config = self.config
        settings = {name: getattr(config, name) for name in ("shift", "estimator", "level", "seed", "context")}
        if config.baseline is not None:
            settings["baseline"] = config.baseline.weighting.target.name
        return {**settings, "outcome": "cost" if self.is_cost else "reward"}

    @property
    def rows(self) -> int:
        return self.overlap.sums.rows

    @property
    def effective_rows(self) -> float:
        return self.overlap.sample.totals.effective_rows

    @cached_property
    def estimators(self) -> dict[str, Interval | None]:
        """IPS, SNIPS, the direct method and doubly robust, with no shift."""
        found = classic_estimates(self.curve.weighting, self.config.level)
        return {name: None if each is None else self.in_units(each) for name, each in found.items()}

    @cached_property
    def population(self) -> PopulationValue | None:
        population, baseline, level = self.config.population, self.config.baseline, self.config.level
        if population is None:
            return None
        fit, lead, density = population_fit(self.curve.weighting, population, level), None, population.density
        if baseline is not None:
            other = population_fit(baseline.weighting, population, level)
            lead = self.in_units(difference(fit.interval, other.interval, float(fit.influence @ other.influence)))
        found = self.in_units(fit.interval)
        return PopulationValue(
            *(found.value, found.se, found.lower, found.upper),
            suggested_delta=density.suggested_radius,
            distance=density.distance,
            effective_rows=fit.effective_rows,
            uncovered=density.uncovered,
            difference=lead,
        )

    @cached_property
    def break_even(self) -> dict[str, BreakEven]:
        """Under "threshold" and "baseline", for whichever was given and can be compared."""
        curve, baseline, threshold = self.curve, self.config.baseline, self.config.threshold
        found: dict[str, BreakEven] = {}
        if not self.overlap.gives_value:
            return found
        start = radius_for(curve.sample)
        if threshold is not None:
            bar = -threshold if self.is_cost else threshold
            found["threshold"] = BreakEven(
                break_even(lambda delta: curve.value(delta) - bar, start),
                break_even(lambda delta: _lower(curve.interval(delta)) - bar, start),
            )
        if baseline is not None and baseline.weighting.overlap.gives_value:
            found["baseline"] = BreakEven(
                break_even(lambda delta: curve.value(delta) - baseline.value(delta), start),
                break_even(lambda delta: _lower(self._lead(baseline, delta)), start),
            )
        return found

    @property
    def featured(self) -> RobustValue:
        """The radius that the words dwell on: the largest whose value is more than just the worst outcome."""
        shifted = [each for each in self.values if each.delta and not self.curve.is_saturated(each.delta)]
        return max(shifted or self.values, key=lambda each: each.delta)

    @cached_property
    def favoured(self) -> list[Group] | None:
        """The groups that grow most in the worst case at the featured radius. None without context or a shift."""
        rows, delta = self.curve.weighting.rows, self.featured.delta
        if rows is None or rows.log.context is None or not delta or self.featured.value is None:
            return None
        return self.curve.favoured(rows.log.context, delta) if rows.log.context.features else None


def _lower(interval: Interval) -> float:
    return -math.inf if interval.lower is None else interval.lower
