"""A radius from history: what a new site or period would reach, judging by those that the log spans.

The policy is valued in each group. A random-effects model of those values gives a lower bound for a new group, and the
radius is the one at which the robust value equals that bound.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from banditsim.errors import InputError
from banditsim.offline.contrast import Contrast
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.groups import Grouping, check_enough_groups
from banditsim.offline.radii import break_even, radius_for
from banditsim.stats.random_effects import RandomEffects


def _is_supported(part: Contrast) -> bool:
    return all(each.policy.gives_value for each in part.estimators)


def _squared_errors(estimators: list[Estimator]) -> float:
    """Of the first estimate less any second, for policies that are taken as given."""
    errors = estimators[0].errors(0.0) - sum(each.errors(0.0) for each in estimators[1:])
    return float(errors @ errors)


def _expected_squared_errors(estimator: Estimator) -> float:
    """For rows of variance 1. Errors are measured from the group's own mean, which takes up one of its draws."""
    sums, _ = estimator.sample.mean_of(np.copy)
    return (1 - 1 / float(sums.effective_rows)) / estimator.sample.effective_rows


def _model(groups: list[list[Estimator]]) -> RandomEffects:
    """Each group has the policy's estimator, and for a lead the baseline's too.

    A small group's own variance is rough, and with rare rewards it follows the estimate. So the variance of a row is
    pooled, and the groups' variances differ only as their effective rows do.
    """
    estimates = np.array([first.value(0.0) - sum(each.value(0.0) for each in rest) for first, *rest in groups])
    sizes = np.array([1 / sum(1 / each.sample.effective_rows for each in group) for group in groups])
    observed = sizes**2 @ [_squared_errors(group) for group in groups]
    expected = sizes**2 @ [sum(map(_expected_squared_errors, group)) for group in groups]
    pooled = observed / expected if expected > 0 else 0.0
    return RandomEffects(estimates, pooled / sizes)


@dataclass(frozen=True, eq=False)
class History:
    """A policy and its baseline in each group of a log. All figures are rewards."""

    contrast: Contrast
    grouping: Grouping
    level: float

    @cached_property
    def parts(self) -> list[tuple[Any, Contrast | None]]:
        return [(label, self.contrast.part(rows)) for label, rows in self.grouping.groups() if label is not None]

    @cached_property
    def usable(self) -> list[Contrast]:
        """The groups that have support for both policies."""
        found = {label: part for label, part in self.parts if part is not None and _is_supported(part)}
        check_enough_groups(self.grouping.column, list(found), " in which the log tried what the policies do")
        return list(found.values())

    @cached_property
    def values(self) -> RandomEffects:
        groups = [[part.policy] for part in self.usable]
        policy = self.contrast.policy
        if policy.sample.lowest == policy.sample.highest:
            raise InputError(
                f"Every row that matches {policy.policy.name} has the same outcome, so the log cannot show how much "
                f"the groups in {self.grouping.column!r} differ. Leave out --across until it has more rows."
            )
        return _model(groups)

    @cached_property
    def value(self) -> float:
        """What the policy reaches in a new group with probability `level`."""
        return self.values.lower_bound(self.level, self.contrast.policy.policy.limits)

    @cached_property
    def lead(self) -> float | None:
        """The same for its lead over the baseline."""
        lead = self.contrast.where_offered.lead
        if lead is None or lead.is_same_policy:
            return None if lead is None else 0.0
        return _model([part.estimators for part in self.usable]).lower_bound(self.level)

    @property
    def groups_differ(self) -> bool:
        """By more than chance would make them."""
        return self.values.p_value < 1 - self.level

    @cached_property
    def radius(self) -> float | None:
        """At which the robust value is `value`. None if no shift of that kind goes so far."""
        estimator = self.contrast.where_offered.policy
        return break_even(lambda delta: estimator.value(delta) - self.value, radius_for(estimator.sample))
