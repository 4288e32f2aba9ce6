"""What the sentences, tables and charts of an experiment share: the outcome's units, and what to show first."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from banditsim.interval import Interval
from banditsim.online.estimators.outcomes import Tails
from banditsim.online.results.arms import Arm
from banditsim.online.results.conclusions import Conclusions
from banditsim.report.outcome import Outcome

ROWS_ON_SCREEN = 12
_OF_POLICIES = ("success", "futility", "baseline", "precision")
_UNSEEN_GAP = 0.2  # standard errors, below which an adjusted mean is the observed one to the digits shown


def span(stretch: tuple[int, int] | None) -> str:
    return "none yet" if stretch is None else f"{stretch[0]:,} to {stretch[1]:,}"


def name_of(action: Any) -> str:
    """In a sentence, a bare number would read as a figure."""
    return f"action {action}" if str(action).isdecimal() else str(action)


def has_bound(interval: Interval) -> bool:
    return interval.lower is not None or interval.upper is not None


class Summary:
    """An experiment's figures, each read once. Hold its lock while you use this."""

    def __init__(self, status: Conclusions, outcome_name: str | None = None) -> None:
        self.status = status
        self.engine = status.engine
        self.rules = status.engine.config.rules
        self.sign = status.sign
        self.level = status.level
        self.stop = status.verdict
        self.arms = status.arms
        self.winner = status.winner
        self.failed_checks = status.failed_checks
        self.guardrails = status.guardrails
        self._outcome_name = outcome_name or ("reward" if status.sign > 0 else "cost")

    def _is_rate(self, estimator: str, name: str) -> bool:
        """Whether every value so far is 0 or 1. Costs are negated, so either sign will do, but not both."""
        running = self.engine.reading([estimator]).running
        tails = Tails(running, name)
        has_one_sign = not tails.lowest.item() < 0 < tails.highest.item()
        return bool(tails.count.item() and has_one_sign and running[f"{name} ones"].item() == tails.events.item())

    @cached_property
    def outcome(self) -> Outcome:
        """That of one decision."""
        return Outcome(self._outcome_name, self.sign < 0, self._is_rate("outcomes", "outcomes.rewards"))

    @cached_property
    def is_by_unit(self) -> bool:
        return any(arm.per_visit is not None for arm in self.arms)

    @cached_property
    def arm_outcome(self) -> Outcome:
        """That of the table of actions, which in a sticky experiment is a unit's total."""
        return Outcome(self._outcome_name, self.sign < 0, unit="user") if self.is_by_unit else self.outcome

    def metric_outcome(self, metric: str) -> Outcome:
        estimator = f"guardrail {metric}"
        return Outcome(metric, is_rate=self._is_rate(estimator, f"{self.engine.inference.key(estimator)}.outcomes"))

    @cached_property
    def has_context(self) -> bool:
        return bool(self.engine.schema.names) or self.engine.candidate_schema is not None

    @cached_property
    def leads_with_actions(self) -> bool:
        """Whether the question is which action to choose, as in an A/B test, and not what a policy is worth."""
        if self.engine.compared_actions < 2 or (self.stop is not None and self.stop.monitor in _OF_POLICIES):
            return False
        if "winner" in self.rules:
            return True
        if any(name in self.rules for name in _OF_POLICIES):
            return False
        return not self.has_context or bool(self.status.acting_engine.agent.fixed_shares)

    @cached_property
    def _by_action(self) -> dict[Any, Arm]:
        return {arm.action: arm for arm in self.arms}

    def arm(self, action: Any) -> Arm:
        return self._by_action[action]

    @cached_property
    def control(self) -> Arm | None:
        return None if self.status.control is None else self.arm(self.status.control)

    @cached_property
    def leader(self) -> Arm | None:
        """The winner, or else the action that is ahead. None before any reward."""
        if self.winner is not None:
            return self.arm(self.winner)
        if all(arm.value is None for arm in self.arms):
            return None
        if self.control is not None and self.compared:
            return max([self.control, *self.compared], key=self.merit)
        return self.arms[self.status.figures("actions")["leader"].item()]

    @cached_property
    def reference(self) -> Arm | None:
        """The one action that the table compares the others with.

        That is the control. Without one it is the leader, but of two actions the one behind, so that a win is a plus.
        """
        if self.control is not None or self.leader is None:
            return self.control
        if len(self.arms) == 2:
            return next(arm for arm in self.arms if arm is not self.leader)
        return self.arm(next((arm.versus for arm in self.arms if arm is not self.leader), self.leader.action))

    def is_compared(self, arm: Arm) -> bool:
        """Whether the table gives the action's difference from the reference. One with no bound is mostly noise."""
        if self.reference is None or arm is self.reference or self.failed_checks:
            return False
        return arm.versus == self.reference.action and has_bound(arm.difference)

    @cached_property
    def compared(self) -> list[Arm]:
        return list(filter(self.is_compared, self.arms))

    @property
    def lacks_support(self) -> bool:
        """Whether a log's importance weights are so far from averaging 1 that no two actions can be compared."""
        return self.leads_with_actions and not (self.engine.chooses or self.status.supported or self.compared)

    def lift(self, arm: Arm) -> Interval:
        """A rate cannot fall by more than all of it."""
        if self.outcome.is_rate and arm.lift.lower is not None:
            return replace(arm.lift, lower=max(arm.lift.lower, -1.0))
        return arm.lift

    def adjusted(self, arm: Arm) -> float | None:
        """The reference's value plus the difference, so that the figures in a row agree.

        It is the action's own value, unless the two were on offer for different decisions.
        """
        if self.reference is not None and self.reference.value is not None and self.is_compared(arm):
            return self.reference.value + (arm.difference.value or 0.0)
        return arm.value if has_bound(arm.interval) or (arm is self.reference and self.compared) else None

    @cached_property
    def error(self) -> float | None:
        """The standard error that sets how many digits the table of actions shows."""
        shown = self.ranked[:ROWS_ON_SCREEN]
        errors = [arm.difference.se for arm in shown if self.is_compared(arm)] or [arm.se for arm in shown]
        return min(filter(None, errors), default=None)

    @cached_property
    def shows_adjusted(self) -> bool:
        if self.failed_checks or not (self.compared or self.has_context):
            return False
        pairs = [(self.adjusted(arm), arm.observed) for arm in self.arms]
        gaps = [abs(adjusted - seen) for adjusted, seen in pairs if adjusted is not None and seen is not None]
        return max(gaps, default=0.0) > _UNSEEN_GAP * (self.error or float("inf"))

    @property
    def is_slightly_adjusted(self) -> bool:
        """Whether a reader who subtracts two observed means would find another difference than the table's."""
        if self.reference is None or self.reference.observed is None:
            return False
        base = self.reference.observed
        pairs = [(arm.difference.value, arm.observed - base) for arm in self.compared if arm.observed is not None]
        return any(len({self.arm_outcome.number(each, self.error) for each in pair}) > 1 for pair in pairs)

    def best_case(self, interval: Interval) -> float | None:
        """The bound on the good side, of a figure in the outcome's own units."""
        return interval.upper if self.sign > 0 else interval.lower

    def merit(self, arm: Arm) -> float:
        """Higher is better."""
        value = self.adjusted(arm)
        return -float("inf") if value is None else self.sign * value

    @cached_property
    def better_than_control(self) -> list[Arm]:
        return sorted(map(self.arm, self.status.beats_control), key=self.merit, reverse=True)

    @cached_property
    def worse_than_control(self) -> list[Arm]:
        """The worst comes first."""
        compared = [] if self.control is None else self.compared
        worse = [arm for arm in compared if self.sign * (self.best_case(arm.difference) or 0.0) < 0]
        return sorted(worse, key=self.merit)

    def breaks(self, metric: str, action: Any) -> bool:
        """Whether always taking the action, or with None the experiment as a whole, is surely past the limit."""
        stop = self.stop
        if stop is not None and stop.metric == metric and stop.action == action:
            return True
        table = self.guardrails[metric]
        mean = table["mean"] if action is None else table["by_action"].get(action, Interval())
        is_above = table["above"] is not None and mean.lower is not None and mean.lower > table["above"]
        return is_above or (table["below"] is not None and mean.upper is not None and mean.upper < table["below"])

    @cached_property
    def breaking_guardrails(self) -> list[Arm]:
        return [arm for arm in self.arms if any(self.breaks(metric, arm.action) for metric in self.guardrails)]

    @cached_property
    def ranked(self) -> list[Arm]:
        """The leader, the control, harmful actions and those that beat the control; then the rest, best first.

        Those with no interval come last, by how often they were played.
        """
        worse = self.worse_than_control
        first = [self.leader, self.control, *self.breaking_guardrails, *worse[: ROWS_ON_SCREEN // 2]]
        others = sorted(self.arms, key=lambda arm: (self.merit(arm), arm.count), reverse=True)
        later = [*self.better_than_control, *worse, *others]
        return list({arm.action: arm for arm in (*first, *later) if arm is not None}.values())

    @cached_property
    def _tags(self) -> dict[Any, list[str]]:
        groups = {
            "winner": [arm for arm in self.arms if self.winner is not None and arm is self.leader],
            "control": [arm for arm in self.arms if arm is self.control],
            "breaks a guardrail": self.breaking_guardrails,
            "beats the control": [arm for arm in self.better_than_control if arm.action != self.winner],
            "worse than the control": self.worse_than_control,
            "retired": [arm for arm in self.arms if arm.retired],
        }
        if not self.leads_with_actions or not self.is_surely_best:
            groups["winner"] = []
            groups["beats the control"] = self.better_than_control
        tags: dict[Any, list[str]] = {}
        for tag, arms in groups.items():
            for arm in arms:
                tags.setdefault(arm.action, []).append(tag)
        return tags

    @property
    def is_surely_best(self) -> bool:
        """Whether there is a winner, and not just an action that was the first to beat the control."""
        return self.winner is not None and (len(self.arms) == 2 or getattr(self.rules.get("winner"), "best", True))

    def label(self, arm: Arm) -> str:
        """The action's name, with what is known of it."""
        tags = self._tags.get(arm.action)
        return f"{arm.action} ({', '.join(tags)})" if tags else str(arm.action)
