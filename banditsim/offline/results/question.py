"""What was asked of one log, for all policies alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from banditsim.data.log import Log
from banditsim.errors import listing
from banditsim.offline.groups import Grouping
from banditsim.offline.outcomes import guardrail_values
from banditsim.offline.sources import log_notes, log_warnings
from banditsim.offline.verdicts import Checks
from banditsim.offline.weights import LoggedRows
from banditsim.report.outcome import Outcome, is_rate
from banditsim.stats.crossfit import Rows
from banditsim.stats.plays import FailedCheck


def outcome_of(log: Log, *, is_net: bool, unit: str | None = None) -> Outcome:
    name = log.outcome_name or ("cost" if log.is_cost else "reward")
    return Outcome(name, log.is_cost, not is_net and is_rate(-log.reward if log.is_cost else log.reward), is_net, unit)


@dataclass(frozen=True)
class Guardrail:
    outcome: Outcome
    rows: LoggedRows  # with this outcome as the reward
    known: Rows  # those that have it


@dataclass(frozen=True, kw_only=True)
class Question:
    """`log` has the rows that are analysed, or for a log that is read in pieces, some of them."""

    log: Log
    checks: Checks
    level: float
    seed: int
    rows: LoggedRows | None = None  # unless the log is read in pieces
    radii: tuple[float, ...] | None = None  # None if none was given
    shift: str = "joint"
    estimator: str = "stable"
    threshold: float | None = None
    action_costs: Mapping[Any, float] = field(default_factory=dict)
    unit: str | None = None  # what a unit is called, where each row has a unit's totals
    in_population: LoggedRows | None = None
    by: Grouping | None = None
    across: Grouping | None = None
    guardrail_values: Mapping[str, Any] = field(default_factory=dict)
    comparisons: int = 1
    policy_warnings: Sequence[str] = ()

    @property
    def asks_about_shift(self) -> bool:
        """Whether the figures at each radius belong on the first screen."""
        return any(self.radii) if self.radii is not None else self.shift != "joint" or self.estimator != "stable"

    @cached_property
    def outcome(self) -> Outcome:
        return outcome_of(self.log, is_net=any(self.action_costs.values()), unit=self.unit)

    @cached_property
    def guardrails(self) -> list[Guardrail]:
        found = []
        for name, values in self.guardrail_values.items():
            assert self.rows is not None
            outcome = Outcome(name, is_rate=is_rate(values), unit=self.unit)
            found.append(Guardrail(outcome, self.rows.with_outcome(values), np.flatnonzero(~np.isnan(values))))
        return found

    @cached_property
    def failed_group_check(self) -> FailedCheck | None:
        grouping = self.by or self.across
        return None if grouping is None else self.checks.failed_within(self.log, grouping)

    @property
    def context(self) -> str:
        """Its columns, in words."""
        return "not used" if self.log.context is None else listing(self.log.context.names) or "none"

    @property
    def notes(self) -> list[str]:
        notes = log_notes(self.log)
        if self.unit is not None:
            notes.append(
                f"Actions were drawn once for each {self.unit}, and can change how often one returns. So each "
                f"{self.unit}'s total is compared."
            )
        return notes

    @property
    def warnings(self) -> list[str]:
        """Those that concern the log and not one policy's estimate."""
        of_groups = [] if self.failed_group_check is None else [self.failed_group_check.message]
        return [*self.checks.warnings, *of_groups, *log_warnings(self.log), *self.policy_warnings]

    @property
    def settings(self) -> dict[str, object]:
        optional = {
            "outcome_name": self.log.outcome_name,
            "action_costs": self.action_costs,
            "by": self.by and self.by.column,
            "across": self.across and self.across.column,
            "per": self.unit,
        }
        return {
            "shift": self.shift,
            "estimator": self.estimator,
            "level": self.level,
            "seed": self.seed,
            "context": self.context,
            "outcome": "cost" if self.log.is_cost else "reward",
            **{name: given for name, given in optional.items() if given},
        }


def read_guardrails(log: Log, names: Sequence[str]) -> dict[str, Any]:
    return {name: guardrail_values(log, name) for name in names}
