"""The one rule by which `evaluate` and `learn` reach a verdict, and what can stand in its way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.data.design import LogGate, context_failures, failed_group_check, is_sticky
from banditsim.data.log import Log
from banditsim.interval import Interval
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.groups import Grouping
from banditsim.offline.reward_models import has_context
from banditsim.offline.weights import LoadedPolicy, WeightedPolicy
from banditsim.stats.gate import Shift
from banditsim.stats.plays import FailedCheck


def verdict(lead: Interval, failed: Sequence[FailedCheck] = (), margins: Shift | None = None) -> bool | None:
    """True if a difference in rewards is surely above 0, False if it is surely below, and otherwise None.

    It must survive being moved by its `margins`, and with a `failed` check there is no verdict at all.
    """
    down, up = margins or Shift()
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
    """What the gate says about one log. For a log in memory, it is asked only when a verdict is first read.

    For a log that is read in pieces, `log` is its first piece, and `gate` has been given all of them.
    """

    def __init__(self, log: Log, level: float, gate: LogGate | None = None, rows: int | None = None) -> None:
        self._log = log
        self._level = level
        self._rows = rows or len(log)
        self._scanned = gate

    @cached_property
    def _gate(self) -> LogGate:
        return self._scanned or LogGate(self._log, self._level)

    @cached_property
    def failed(self) -> list[FailedCheck]:
        if self._scanned is None:
            return self._gate.failed_checks
        return self._gate.failed_checks or context_failures(self._log, is_sticky(self._log))[:1]

    @property
    def warnings(self) -> list[str]:
        return [*(check.message for check in self.failed), *self._gate.cautions]

    @property
    def distrusts_context(self) -> bool:
        """Whether the fault may lie in the context, so that no rule should use it."""
        return any(check.name in ("context", "independence") for check in self.failed)

    @property
    def split_is_as_planned(self) -> bool | None:
        """None if that could not be checked, or if another fault hides the answer."""
        if self.failed:
            return False if any(check.name in ("counts", "time", "answers") for check in self.failed) else None
        return None if self._log.propensity_estimated else True

    @property
    def summary(self) -> str:
        """What was found, and which checks could not be made."""
        log = self._log
        if self.failed:
            return "failed"
        if log.propensity_estimated:
            return "that of the counts and the context could not be made, because the propensities are estimated"
        found = "the counts fit the propensities"
        if log.adaptive or log.time is not None:
            found += ", also over time"
        else:
            found += ", but without --time could not be checked over time"
        if log.design is not None:
            return found
        return found + ("; no column predicts the action" if has_context(log) else "; there is no context to check")

    def failed_within(self, log: Log, grouping: Grouping) -> FailedCheck | None:
        """Why the groups of an otherwise sound log get no verdict."""
        if self.failed:
            return None
        return failed_group_check(log, grouping.column, (rows for _, rows in grouping.groups()))

    def _takes(self, policy: WeightedPolicy) -> NDArray[np.bool_]:
        """Among candidates, a slot may hold any item."""
        return np.ones(len(self._log.actions), bool) if self._log.actions_are_items else policy.takes

    def missing_rewards(self, policy: WeightedPolicy, baseline: WeightedPolicy | None = None) -> Shift:
        """How far late or missing rewards could move a value, or a difference. All may lie in the policy's rows."""
        ours = self._takes(policy)
        down, up = self._gate.shift(ours, np.zeros_like(ours) if baseline is None else self._takes(baseline))
        scale = self._rows / policy.row_count
        return Shift(scale * down, scale * up)

    def margins(self, lead: Difference) -> Shift:
        """How far all the biases that an interval does not show could lower a difference, and raise it."""
        down, up = self.missing_rewards(lead.policy.policy, lead.baseline.policy)
        confounding = Confounding.of(lead, self._level)
        allowed = 0.0 if confounding is None else confounding.allowed
        return Shift(down + allowed, up + allowed)

    def judge(self, lead: Difference, comparisons: int = 1) -> bool | None:
        """The verdict on a policy's lead with no shift, as one of so many comparisons."""
        return verdict(lead.unshifted(level_for_each(self._level, comparisons)), self.failed, self.margins(lead))
