"""The one rule by which `evaluate` and `learn` reach a verdict, and what can stand in its way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from banditsim import tuning
from banditsim.data.design import failed_checks, failed_group_check
from banditsim.data.log import Log
from banditsim.interval import Interval
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.groups import Grouping
from banditsim.offline.weights import LoadedPolicy
from banditsim.stats.plays import FailedCheck


class Margins(NamedTuple):
    """How far a bias that the interval does not show could lower a difference, and raise it."""

    down: float = 0.0
    up: float = 0.0


def verdict(lead: Interval, failed: Sequence[FailedCheck] = (), margins: Margins | None = None) -> bool | None:
    """True if a difference in rewards is surely above 0, False if it is surely below, and otherwise None."""
    down, up = margins or Margins()
    if failed:
        return None
    if lead.lower is not None and lead.lower > down:
        return True
    if lead.upper is not None and lead.upper < -up:
        return False
    return None


def level_for_each(level: float, comparisons: int) -> float:
    """The level at which so many comparisons are all right together, by Bonferroni's inequality."""
    return 1 - (1 - level) / max(comparisons, 1)


@dataclass(frozen=True)
class Confounding:
    """What estimated propensities leave in doubt about a difference, in units of the outcome.

    `removed` is how far adjusting for the context moved it. A verdict must survive `allowed`, which is a share of that.
    `undoes` is the least leftover bias that would bring its interval to 0.
    """

    removed: float
    allowed: float
    undoes: float

    @classmethod
    def of(cls, lead: Difference, level: float) -> "Confounding | None":
        policy = lead.policy.policy
        if not isinstance(policy, LoadedPolicy) or not policy.log.propensity_estimated or lead.is_same_policy:
            return None
        found = lead.unshifted(level)
        if found.value is None:
            return None
        removed = abs(policy.unadjusted_mean - lead.baseline.loaded.unadjusted_mean - found.value)
        undoes = max(found.lower or 0.0, -(found.upper or 0.0), 0.0)
        return cls(removed, tuning.LEFTOVER_CONFOUNDING * removed, undoes)


class Checks:
    """What the gate says about one log. It is asked only when a verdict is first read."""

    def __init__(self, example: Log, run: Callable[[], list[FailedCheck]]) -> None:
        self._example = example
        self._run = run

    @classmethod
    def of(cls, log: Log) -> "Checks":
        return cls(log, partial(failed_checks, log.by_position()))

    @cached_property
    def failed(self) -> list[FailedCheck]:
        return self._run()

    @property
    def distrusts_context(self) -> bool:
        """Whether the fault may lie in the context, so that no rule should use it."""
        return any(check.name in ("context", "independence") for check in self.failed)

    @property
    def checks_counts(self) -> bool:
        return not self._example.propensity_estimated

    @property
    def split_is_as_planned(self) -> bool | None:
        """None if that could not be checked, or if another fault hides the answer."""
        if self.failed:
            return False if any(check.name == "counts" for check in self.failed) else None
        return self.checks_counts or None

    @property
    def summary(self) -> str:
        """Which checks were passed, and which could not be made."""
        if self.failed:
            return "failed"
        if not self.checks_counts:
            return "could not be made, because estimated propensities fit the log by construction"
        if self._example.context is None or not self._example.context.features:
            return "the counts fit the propensities; without context, nothing else could be checked"
        return "the counts and the context fit the propensities"

    def failed_within(self, log: Log, grouping: Grouping) -> FailedCheck | None:
        """Why the groups of an otherwise sound log get no verdict."""
        if self.failed:
            return None
        return failed_group_check(log.by_position(), grouping.column, (rows for _, rows in grouping.groups()))

    def margins(self, lead: Difference, level: float) -> Margins:
        confounding = Confounding.of(lead, level)
        allowed = 0.0 if confounding is None else confounding.allowed
        return Margins(allowed, allowed)

    def judge(self, lead: Difference, level: float, comparisons: int = 1) -> bool | None:
        """The verdict on a policy's lead with no shift, as one of so many comparisons."""
        return verdict(lead.unshifted(level_for_each(level, comparisons)), self.failed, self.margins(lead, level))
