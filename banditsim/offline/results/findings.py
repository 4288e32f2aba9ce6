"""Everything that an evaluation finds about one policy, in the user's units: costs as costs."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from banditsim.errors import InputError, listing
from banditsim.interval import Interval
from banditsim.offline.across import History
from banditsim.offline.contrast import Contrast
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.classic import classic_estimates
from banditsim.offline.estimators.covariate import Covariate
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.estimators.intervals import Figures, within
from banditsim.offline.favoured import Group, favoured_groups
from banditsim.offline.radii import break_even, radii_around, radius_for
from banditsim.offline.results.question import Question
from banditsim.offline.results.records import Across, Breakdown, BreakEven, PopulationValue, RobustValue, figures_of
from banditsim.offline.reward_models import has_context
from banditsim.offline.verdicts import Confounding, level_for_each
from banditsim.report.outcome import Outcome
from banditsim.stats.plays import FailedCheck
from banditsim.stats.tails import floor_for


def _break_even(by_estimate: float | None, with_confidence: float | None) -> BreakEven:
    withheld = with_confidence is not None and math.isnan(with_confidence)
    if by_estimate is not None and math.isnan(by_estimate):
        return BreakEven(None, None, withheld=True)
    return BreakEven(by_estimate, None if withheld else with_confidence, withheld)


class Findings:
    """Each figure is computed when it is first read, so no model is fitted that nothing needs."""

    def __init__(self, contrast: Contrast, question: Question, default_radii: tuple[float, ...] | None = None) -> None:
        self.contrast = contrast
        self.question = question
        self.estimator = contrast.policy
        self.overlap = contrast.policy.policy
        self.name = self.overlap.name
        self.level = question.level
        self.is_cost = question.log.is_cost
        self._default_radii = default_radii

    @property
    def outcome(self) -> Outcome:
        return self.question.outcome

    @property
    def rows(self) -> int:
        return self.overlap.row_count

    @property
    def effective_rows(self) -> float:
        return self.overlap.matched.effective_rows

    @property
    def settings(self) -> dict[str, object]:
        baseline = self.contrast.baseline
        return self.question.settings | ({} if baseline is None else {"baseline": baseline.policy.name})

    def in_units(self, rewards: Interval) -> Interval:
        return -rewards if self.is_cost else rewards

    # --- The value at each radius.

    @cached_property
    def radii(self) -> tuple[float, ...]:
        """Those that were given; or else that of the log's own history; or else some that suit the rewards."""
        if self.question.radii is not None:
            return self.question.radii
        if self.across is not None and self.across.delta:
            return 0.0, self.across.delta
        return self._default_radii or radii_around(radius_for(self.estimator.sample))

    def _at(self, delta: float, rewards: Interval) -> RobustValue:
        return RobustValue(**figures_of(self.in_units(rewards)), delta=delta)

    @cached_property
    def values(self) -> tuple[RobustValue, ...]:
        return tuple(self._at(delta, self.estimator.interval(delta, self.level)) for delta in self.radii)

    def at(self, delta: float) -> RobustValue:
        """The value at one of the radii that were asked for."""
        for each in self.values:
            if math.isclose(each.delta, delta):
                return each
        raise InputError(f"delta {delta} was not evaluated. The radii are {listing(self.radii)}.")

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
    def featured(self) -> RobustValue:
        """The radius that the words dwell on: the largest whose value is more than just the worst outcome."""
        shifted = [each for each in self.values if each.delta and not self.estimator.is_saturated(each.delta)]
        return max(shifted or self.values, key=lambda each: each.delta)

    @cached_property
    def estimators(self) -> dict[str, Interval | None]:
        """IPS, SNIPS, the direct method and doubly robust, with no shift."""
        found = classic_estimates(self.overlap, self.level)
        return {name: None if each is None else self.in_units(each) for name, each in found.items()}

    # --- The comparison with the baseline.

    @property
    def lead(self) -> Difference | None:
        """Over the baseline, as rewards, wherever both could act."""
        return self.contrast.where_offered.lead

    @cached_property
    def differences(self) -> tuple[RobustValue, ...] | None:
        """The policy minus the baseline, in the one population within each radius that is worst for its lead."""
        lead = self.lead
        return None if lead is None else tuple(self._at(at, lead.interval(at, self.level)) for at in self.radii)

    @property
    def difference(self) -> RobustValue | None:
        first = self.radii[0]
        return None if self.lead is None else self._at(first, self.lead.interval(first, self.level))

    @property
    def same_policy(self) -> bool:
        """Whether the policy does what the baseline does on every row."""
        return self.lead is not None and self.lead.is_same_policy

    @property
    def failed_checks(self) -> list[FailedCheck]:
        """What is wrong with the log's design. With any, there is no verdict."""
        return self.question.checks.failed

    def _verdict(self, lead: Difference | None, parts: int = 1) -> bool | None:
        return None if lead is None else self.question.checks.judge(lead, self.question.comparisons * parts)

    @cached_property
    def better(self) -> bool | None:
        """Whether, with no shift, the policy is surely better than the baseline or surely worse. Otherwise None."""
        return self._verdict(self.lead)

    @cached_property
    def confounding(self) -> Confounding | None:
        """With estimated propensities, how much leftover bias the difference could bear."""
        return None if self.lead is None else Confounding.of(self.lead, self.level)

    @cached_property
    def break_even(self) -> dict[str, BreakEven]:
        """Under "threshold" and "baseline", for whichever was given and can be compared."""
        found: dict[str, BreakEven] = {}
        if self.failed_checks:
            return found
        if self.question.threshold is not None and self.overlap.gives_value:
            found["threshold"] = self._threshold_break_even(self.outcome.number_in_units(self.question.threshold))
        if self.lead is not None and self.lead.unshifted(self.level).value is not None:
            found["baseline"] = self._lead_break_even(self.lead)
        return found

    def _threshold_break_even(self, bar: float) -> BreakEven:
        margin = self.question.checks.missing_rewards(self.overlap).down

        def lower(delta: float) -> float:
            return Figures.of(self.estimator.interval(delta, self.level)).lower - margin

        start = radius_for(self.estimator.sample)
        by_estimate = break_even(lambda delta: self.estimator.value(delta) - bar, start)
        if by_estimate == 0:
            return BreakEven(0.0, 0.0)
        return _break_even(by_estimate, break_even(lambda delta: lower(delta) - bar, start))

    def _lead_break_even(self, lead: Difference) -> BreakEven:
        level = level_for_each(self.level, self.question.comparisons)
        start = radius_for(self.estimator.sample)
        by_estimate = break_even(lambda delta: Figures.of(lead.interval(delta, level)).value, start)
        if not self.better:
            return _break_even(by_estimate, 0.0)
        margin = self.question.checks.margins(lead).down
        return _break_even(
            by_estimate, break_even(lambda at: Figures.of(lead.interval(at, level)).lower - margin, start)
        )

    # --- Parts of the log, and other outcomes.

    def _breakdown(self, name: object, part: Contrast | None, outcome: Outcome) -> Breakdown:
        if part is None:
            return Breakdown(name=name)
        return Breakdown(
            **figures_of(outcome.in_units(part.policy.interval(0.0, self.level))),
            name=name,
            rows=part.policy.policy.row_count,
            baseline=None if part.baseline is None else outcome.in_units(part.baseline.interval(0.0, self.level)),
            difference=None if part.lead is None else outcome.in_units(part.lead.unshifted(self.level)),
        )

    @cached_property
    def unshifted(self) -> Breakdown:
        """The figures with no shift, wherever both policies could act."""
        contrast = self.contrast.where_offered
        if self.question.estimator == "plain":  # which is unbounded at radius 0 in half of all logs
            contrast = contrast.on(contrast.policy.rows)
        return replace(self._breakdown("available", contrast, self.outcome), better=self.better)

    @property
    def where_available(self) -> Breakdown | None:
        """The figures on the rows where the policies' actions were on offer, if that is not all of them."""
        return None if self.contrast.offered is None else self.unshifted

    @property
    def failed_group_check(self) -> FailedCheck | None:
        """Why the groups of an otherwise sound log get no verdict."""
        return self.question.failed_group_check

    @cached_property
    def groups(self) -> list[Breakdown] | None:
        """One for each group of the column `by`. Their verdicts allow for their number."""
        if self.question.by is None:
            return None
        groups = self.question.by.groups()
        found = []
        for name, rows in groups:
            part = self.contrast.part(rows)
            better = None if part is None or self.failed_group_check else self._verdict(part.lead, len(groups))
            found.append(replace(self._breakdown(name, part, self.outcome), better=better))
        return found

    @cached_property
    def guardrails(self) -> list[Breakdown]:
        """One for each guardrail outcome, on the rows that have it."""
        return [
            self._breakdown(each.outcome.name, self.contrast.part(each.known, each.rows), each.outcome)
            for each in self.question.guardrails
        ]

    # --- Other populations.

    @cached_property
    def history(self) -> History | None:
        grouping = self.question.across
        return None if grouping is None else History(self.contrast, grouping, self.level)

    @cached_property
    def across(self) -> Across | None:
        """What a new site or period would reach."""
        history = self.history
        if history is None:
            return None
        in_units = self.outcome.number_in_units
        return Across(
            column=history.grouping.column,
            groups=len(history.usable),
            value=in_units(history.value),
            difference=None if history.lead is None else in_units(history.lead),
            delta=history.radius,
            mean=in_units(history.values.mean),
            differ=history.groups_differ,
            kind=history.grouping.noun,
            by_group=tuple(self._breakdown(name, part, self.outcome) for name, part in history.parts),
        )

    @cached_property
    def population(self) -> PopulationValue | None:
        rows = self.question.in_population
        if rows is None or rows.population is None:
            return None
        there = self.contrast.on(rows, kind=Augmented)
        found = self._breakdown(None, there, self.outcome)
        low, high = self.overlap.extremes.ends
        return PopulationValue(
            **figures_of(found),
            suggested_delta=rows.population.radius,
            distance=rows.population.distance,
            effective_rows=there.policy.sample.effective_rows,
            uncovered=rows.population.coverage.uncovered,
            columns=rows.population.coverage.columns,
            difference=found.difference and within(found.difference, low - high, high - low),
            better=self._verdict(there.lead),
        )

    @property
    def can_name_groups(self) -> bool:
        has_rows = self.question.rows is not None and has_context(self.question.log)
        return has_rows and bool(self.featured.delta) and self.featured.value is not None

    @cached_property
    def favoured(self) -> list[Group] | None:
        """The groups that grow most in the worst case at the featured radius. None without context or a shift."""
        return favoured_groups(self.estimator, self.featured.delta) if self.can_name_groups else None

    @cached_property
    def caps(self) -> tuple[float, float] | None:
        """If a heavy tail leaves a figure under shift without a bound, the range of outcomes that would give it one."""
        if self.question.rows is None or isinstance(self.estimator, Covariate) or not any(self.radii):
            return None
        ours = [self.contrast.where_offered.policy.sample]
        theirs = []
        if self.lead is not None and not self.same_policy:
            our_side, their_side = self.lead.sides
            ours.append(our_side)
            theirs.append(their_side)
        low = floor_for(ours)
        high = -floor_for(theirs)
        if (low, high) == (-math.inf, math.inf) or not low < high:
            return None
        return (-high, -low) if self.is_cost else (low, high)

    def capped_contrast(self, low: float, high: float) -> tuple[Contrast, Question]:
        """The same question about outcomes that are kept within this range."""
        rewards = np.clip(self.question.log.reward, *((-high, -low) if self.is_cost else (low, high)))
        rows = self.estimator.rows.with_outcome(rewards, is_cost=self.is_cost)
        question = replace(self.question, log=rows.log, rows=rows, radii=self.radii, in_population=None, across=None)
        return self.contrast.on(rows), question
