"""Everything that an evaluation finds about one policy, in the user's units: costs as costs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from banditsim.data.log import Log
from banditsim.errors import InputError, listing
from banditsim.interval import Interval
from banditsim.offline.estimators.classic import classic_estimates
from banditsim.offline.estimators.differences import Difference, difference
from banditsim.offline.estimators.population import Population, population_fit
from banditsim.offline.estimators.robust import DoublyRobust, RobustEstimator, SelfNormalised
from banditsim.offline.radii import break_even, radius_for
from banditsim.offline.reward_models import RewardModels
from banditsim.offline.subgroups import Group
from banditsim.offline.target_policy import TargetPolicy, rows_on_offer
from banditsim.offline.weights import PolicyWeights
from banditsim.stats.crossfit import Rows
from banditsim.stats.plays import FailedCheck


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
    better: bool | None = None


@dataclass(frozen=True)
class Breakdown(Interval):
    """The mean with no shift, in one group of rows or of one guardrail outcome, beside the baseline's."""

    name: Any = None
    rows: int = 0
    baseline: Interval | None = None
    difference: Interval | None = None
    better: bool | None = None  # never judged for a guardrail, which may be good high or low

    def to_dict(self) -> dict[str, Any]:
        beside = {name: (each := getattr(self, name)) and each.to_dict() for name in ("baseline", "difference")}
        return {"name": self.name, "rows": self.rows, **super().to_dict(), **beside, "better": self.better}


@dataclass(frozen=True)
class EvaluationConfig:
    """What was asked of all policies alike."""

    radii: tuple[float, ...]
    level: float
    shift: str
    estimator: str
    seed: int
    context: str  # its columns, in words
    threshold: float | None = None
    baseline: RobustEstimator | None = None
    population: Population | None = None
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    outcome_name: str | None = None
    action_costs: Mapping[Any, float] = field(default_factory=dict)
    by: str | None = None
    groups: Sequence[tuple[Any, Rows]] = ()
    group_check: FailedCheck | None = None
    guardrails: Sequence[Log] = ()  # each with its outcome as the reward
    check: Callable[[], list[FailedCheck]] = list

    @cached_property
    def failed_checks(self) -> list[FailedCheck]:
        return self.check()


class Findings:
    """The values are computed at once. Whatever needs a model, a search or another pass waits until it is read."""

    def __init__(self, estimator: RobustEstimator, config: EvaluationConfig) -> None:
        self.estimator, self.config, self.overlap = estimator, config, estimator.weighting.overlap
        self.name = estimator.weighting.target.name
        self.is_cost = self.overlap.sums.is_cost
        self.values = tuple(self._at(delta, estimator.interval(delta)) for delta in config.radii)

    @property
    def compared(self) -> list[RobustEstimator]:
        """The policy, then the baseline if there is one."""
        return [self.estimator] if self.config.baseline is None else [self.estimator, self.config.baseline]

    @cached_property
    def _offered(self) -> Rows | None:
        """The rows on which both policies' actions were on offer; None for all, or where the rows are not at hand."""
        rows = self.estimator.weighting.rows
        return (
            None if rows is None else rows_on_offer([each.rows.choices for each in self.compared], rows.log.available)
        )

    def _on(self, rows: Rows, models: RewardModels) -> list[RobustEstimator]:
        """The compared policies on some of the rows, of those where they can act."""
        rows = rows if self._offered is None else np.intersect1d(rows, self._offered, assume_unique=True)
        if not len(rows):
            return []
        kind = DoublyRobust if isinstance(self.estimator, DoublyRobust) else SelfNormalised
        targets = [TargetPolicy(each.weighting.target.name, each.rows.choices.take(rows)) for each in self.compared]
        return [kind(each, self.config.level) for each in PolicyWeights.together(targets, models.take(rows))]

    def _breakdown(self, name: Any, found: list[RobustEstimator], *, is_main: bool = True) -> Breakdown:
        if not found:
            return Breakdown(name=name)
        in_units = self.in_units if is_main else _unchanged
        own, *theirs = (in_units(each.interval(0.0)) for each in found)
        lead = Difference(*found).unshifted if theirs else None
        return Breakdown(
            *(own.value, own.se, own.lower, own.upper, name, found[0].weighting.overlap.sums.rows),
            baseline=theirs[0] if theirs else None,
            difference=lead and in_units(lead),
            better=self._verdict(lead) if is_main else None,
        )

    @cached_property
    def _where_offered(self) -> list[RobustEstimator]:
        return self.compared if self._offered is None else self._on(self._offered, self.estimator.rows.models)

    @cached_property
    def where_available(self) -> Breakdown | None:
        """The figures on the rows where the policies' actions were on offer, if that is not all of them."""
        return None if self._offered is None else self._breakdown("available", self._where_offered)

    @cached_property
    def groups(self) -> list[Breakdown] | None:
        """One for each group of the column `by`."""
        if self.config.by is None:
            return None
        found = [self._breakdown(name, self._on(rows, self.estimator.rows.models)) for name, rows in self.config.groups]
        return found if self.failed_group_check is None else [replace(each, better=None) for each in found]

    @property
    def failed_group_check(self) -> FailedCheck | None:
        """Why the groups of an otherwise sound log get no verdict."""
        return None if self.config.group_check is None or self.failed_checks else self.config.group_check

    @cached_property
    def guardrails(self) -> list[Breakdown]:
        """One for each guardrail outcome, on the rows that have it."""
        found = []
        for log in self.config.guardrails:
            known = np.flatnonzero(~np.isnan(log.reward))
            models = self.estimator.rows.models.for_log(log)
            found.append(self._breakdown(log.outcome_name, self._on(known, models), is_main=False))
        return found

    @cached_property
    def lead(self) -> Difference | None:
        """Over the baseline, as rewards, wherever both could act."""
        return None if self.config.baseline is None else Difference(*self._where_offered)

    @cached_property
    def differences(self) -> tuple[RobustValue, ...] | None:
        """The policy minus the baseline, in the one population within each radius that is worst for its lead."""
        lead = self.lead
        return None if lead is None else tuple(self._at(delta, lead.interval(delta)) for delta in self.config.radii)

    @property
    def failed_checks(self) -> list[FailedCheck]:
        """What is wrong with the log's design. With any, there is no verdict."""
        return self.config.failed_checks

    def _verdict(self, lead: Interval | None) -> bool | None:
        if lead is None or self.failed_checks:
            return None
        if lead.lower is not None and lead.lower > 0:
            return True
        return False if lead.upper is not None and lead.upper < 0 else None

    @property
    def better(self) -> bool | None:
        """Whether, with no shift, the policy is surely better than the baseline or surely worse. Otherwise None."""
        return self._verdict(None if self.lead is None else self.lead.unshifted)

    @property
    def outcome(self) -> str:
        """The outcome's own name."""
        name = self.config.outcome_name or ("cost" if self.is_cost else "reward")
        costs = " plus action costs" if self.is_cost else " net of action costs"
        return name + costs * any(self.config.action_costs.values())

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
        asked = {"outcome_name": config.outcome_name, "action_costs": config.action_costs, "by": config.by}
        return (
            settings
            | {"outcome": "cost" if self.is_cost else "reward"}
            | {name: given for name, given in asked.items() if given}
        )

    @property
    def rows(self) -> int:
        return self.overlap.sums.rows

    @property
    def effective_rows(self) -> float:
        return self.overlap.sample.totals.effective_rows

    @cached_property
    def estimators(self) -> dict[str, Interval | None]:
        """IPS, SNIPS, the direct method and doubly robust, with no shift."""
        found = classic_estimates(self.estimator.weighting, self.config.level)
        return {name: None if each is None else self.in_units(each) for name, each in found.items()}

    @cached_property
    def population(self) -> PopulationValue | None:
        population, baseline, level = self.config.population, self.config.baseline, self.config.level
        if population is None:
            return None
        fit, lead, density = population_fit(self.estimator.weighting, population, level), None, population.density
        if baseline is not None:
            other = population_fit(baseline.weighting, population, level)
            lead = difference(fit.interval, other.interval, float(fit.influence @ other.influence))
        found = self.in_units(fit.interval)
        return PopulationValue(
            *(found.value, found.se, found.lower, found.upper),
            suggested_delta=density.suggested_radius,
            distance=density.distance,
            effective_rows=fit.effective_rows,
            uncovered=density.uncovered,
            difference=lead and self.in_units(lead),
            better=self._verdict(lead),
        )

    @cached_property
    def break_even(self) -> dict[str, BreakEven]:
        """Under "threshold" and "baseline", for whichever was given and can be compared."""
        estimator, lead, threshold = self.estimator, self.lead, self.config.threshold
        found: dict[str, BreakEven] = {}
        if self.failed_checks:
            return found
        start = radius_for(estimator.sample)
        if threshold is not None and self.overlap.gives_value:
            bar = -threshold if self.is_cost else threshold
            found["threshold"] = BreakEven(
                break_even(lambda delta: estimator.value(delta) - bar, start),
                break_even(lambda delta: _lower(estimator.interval(delta)) - bar, start),
            )
        if lead is not None and lead.is_known:
            found["baseline"] = BreakEven(*(lead.break_even(start, confident=sure) for sure in (False, True)))
        return found

    @property
    def featured(self) -> RobustValue:
        """The radius that the words dwell on: the largest whose value is more than just the worst outcome."""
        shifted = [each for each in self.values if each.delta and not self.estimator.is_saturated(each.delta)]
        return max(shifted or self.values, key=lambda each: each.delta)

    @property
    def can_name_groups(self) -> bool:
        rows, featured = self.estimator.weighting.rows, self.featured
        has_context = rows is not None and rows.log.context is not None and bool(rows.log.context.features)
        return has_context and bool(featured.delta) and featured.value is not None

    @cached_property
    def favoured(self) -> list[Group] | None:
        """The groups that grow most in the worst case at the featured radius. None without context or a shift."""
        if not self.can_name_groups:
            return None
        return self.estimator.favoured(self.estimator.rows.log.require_context("naming groups"), self.featured.delta)


def _lower(interval: Interval) -> float:
    return -math.inf if interval.lower is None else interval.lower


def _unchanged(interval: Interval) -> Interval:
    return interval
