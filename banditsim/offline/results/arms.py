"""The figures of a readout: what each action is worth, and how it compares with its rival."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from banditsim.data.checks import rounding_slack
from banditsim.data.log import Log
from banditsim.interval import Interval, defined
from banditsim.offline.choices import always
from banditsim.offline.contrast import Contrast
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.weighting import SelfNormalised
from banditsim.offline.results.findings import Findings
from banditsim.offline.results.question import Question
from banditsim.offline.results.records import Arm, Breakdown, figures_of
from banditsim.offline.reward_models import RewardModels, has_context
from banditsim.offline.target_policy import TargetPolicy
from banditsim.offline.weights import LoadedPolicy, LoggedRows
from banditsim.stats.intervals import relative_difference
from banditsim.stats.plays import FailedCheck
from banditsim.stats.sums import Floats


def _always(kind: type[Estimator], rows: LoggedRows, action: int) -> Estimator:
    choices = always(action, len(rows))
    return kind(LoadedPolicy(rows, choices, TargetPolicy(str(rows.log.actions[action]), choices)))


def _planned_shares(log: Log) -> Floats | None:
    """Each action's mean probability, where the propensities settle it."""
    if log.propensity_estimated:
        return None
    if log.probabilities is not None:
        return np.average(log.probabilities, axis=0, weights=log.weight)
    fixed = np.zeros(len(log.actions))
    fixed[log.action_index] = log.propensity
    return fixed if np.array_equal(fixed[log.action_index], log.propensity) else None


class ReadoutFigures:
    """Public members name an action by its label, and private ones by its position in the log's actions."""

    def __init__(self, question: Question, control: int | None, by_visit: Log | None) -> None:
        assert question.rows is not None
        self._rows = question.rows
        self._log = question.log
        self._by_visit = by_visit
        self._control = control
        self._kind = Augmented if has_context(self._log) else SelfNormalised
        self.control = None if control is None else self._log.actions[control]
        self.rows = len(self._log if by_visit is None else by_visit)
        actions = len(self._log.actions)
        self._pairs = actions * (actions - 1) // 2
        self.question = replace(
            question,
            comparisons=self._pairs if control is None else actions - 1,
            estimator="doubly robust" if self._kind is Augmented else "stable",
        )
        self._alone = [Contrast(_always(self._kind, self._rows, action)) for action in range(actions)]

    @property
    def failed_checks(self) -> list[FailedCheck]:
        return self.question.checks.failed

    @cached_property
    def _ranking(self) -> list[int]:
        """The actions from the best estimate to the worst."""
        estimators = [each.where_offered.policy for each in self._alone]
        values = np.array([each.value(0.0) if each.policy.gives_value else np.nan for each in estimators])
        return list(np.argsort(-values, kind="stable").tolist())

    def _versus(self, action: int) -> int | None:
        rivals = self._ranking if self._control is None else [self._control]
        return next((rival for rival in rivals if rival != action), None)

    def _beside(self, action: int, rival: int | None) -> Contrast:
        return Contrast(self._alone[action].policy, None if rival is None else self._alone[rival].policy)

    @cached_property
    def _findings(self) -> list[Findings]:
        return [Findings(self._beside(at, self._versus(at)), self.question) for at in range(len(self._alone))]

    def _lift(self, found: Findings) -> Interval:
        plain = found.unshifted
        if found.lead is None or plain.difference is None or plain.baseline is None or plain.baseline.value is None:
            return Interval()
        variance = (plain.baseline.se or 0.0) ** 2
        return relative_difference(plain.difference, plain.baseline.value, variance, found.lead.covariance - variance)

    def _per_visit(self, rows: LoggedRows | None, action: int) -> Interval | None:
        if rows is None:
            return None
        estimator = Contrast(_always(SelfNormalised, rows, action)).where_offered.policy
        return self.question.outcome.in_units(estimator.interval(0.0, self.question.level))

    @cached_property
    def arms(self) -> list[Arm]:
        log = self._log
        outcome = self.question.outcome
        visits = None if self._by_visit is None else LoggedRows.for_policies(RewardModels(self._by_visit), [])
        counts = np.bincount((self._by_visit or log).action_index, minlength=len(log.actions))
        weights = np.ones(len(log)) if log.weight is None else log.weight
        with np.errstate(invalid="ignore"):
            totals, masses = (np.bincount(log.action_index, x, len(counts)) for x in (weights * log.reward, weights))
            means = totals / masses
        arms = []
        for action, found in enumerate(self._findings):
            versus = self._versus(action)
            value = self._alone[action].where_offered.policy.interval(0.0, self.question.level)
            arm = Arm(
                **figures_of(outcome.in_units(value)),
                action=log.actions[action],
                count=int(counts[action]),
                observed=defined(outcome.number_in_units(means[action])),
                versus=None if versus is None else log.actions[versus],
                difference=found.unshifted.difference or Interval(),
                lift=self._lift(found),
                better=found.better,
                per_visit=self._per_visit(visits, action),
            )
            arms.append(arm)
        return arms

    @cached_property
    def winner(self) -> Any:
        """The action that is surely better than every other, or None."""
        leader, *rivals = self._ranking
        for rival in rivals:
            lead = self._beside(leader, rival).where_offered.lead
            if lead is None or not self.question.checks.judge(lead, self._pairs):
                return None
        return self._log.actions[leader] if rivals else None

    @cached_property
    def split(self) -> dict[str, Any]:
        """Whether the actions got the shares that the propensities imply; None if that cannot be checked."""
        log = self._log
        shares = np.bincount(log.action_index, log.weight, len(log.actions))
        planned = _planned_shares(log)
        as_planned = self.question.checks.split_is_as_planned
        if planned is not None and planned.sum() > 1 + rounding_slack(len(planned)):
            planned = None
            as_planned = False
        return {
            "as_planned": as_planned,
            "shares": (shares / shares.sum()).tolist(),
            "planned": None if planned is None else planned.tolist(),
        }

    @property
    def guardrails(self) -> dict[str, list[Breakdown]]:
        """For each other outcome, its mean under each action, named by the action."""
        return {
            guardrail.outcome.name: [
                replace(found.guardrails[at], name=arm.action)
                for arm, found in zip(self.arms, self._findings, strict=True)
            ]
            for at, guardrail in enumerate(self.question.guardrails)
        }
