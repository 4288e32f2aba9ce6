"""The figures of a learnt tree: an evaluation of its held-out actions, beside the rules that it was picked from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from banditsim.interval import Interval, defined
from banditsim.offline.choices import Choices, Deterministic, Logged
from banditsim.offline.contrast import Contrast
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.estimators.intervals import scaled
from banditsim.offline.estimators.weighting import SelfNormalised, Unnormalised
from banditsim.offline.learning.procedure import TreeLearner
from banditsim.offline.learning.validation import HeldOut
from banditsim.offline.results.evaluation import Evaluation
from banditsim.offline.results.question import Question
from banditsim.offline.results.records import Breakdown
from banditsim.offline.target_policy import TargetPolicy
from banditsim.offline.weights import LoadedPolicy, LoggedRows
from banditsim.policies import rules
from banditsim.policies.nodes import leaves
from banditsim.stats.crossfit import Rows
from banditsim.stats.plays import FailedCheck
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats

CURVE_SHARES = (0.05, 0.1, 0.2, 0.35, 0.5, 1.0)


@dataclass(frozen=True)
class LeafSummary:
    """`mean` and `gain` are plain means over the rows that the tree was fitted on, so they flatter it."""

    rule: str
    action: Any
    rows: int
    matched_rows: int  # those on which the log took the tree's action
    mean: float | None
    gain: float | None  # over the best single action; for costs, a saving


@dataclass(frozen=True)
class BudgetPoint:
    """With at most `budget` of the rows for `action`: the share that held-out trees gave it, and what that gained."""

    action: Any
    budget: float
    share: float
    gain: Interval  # in the plain mean, over the best rule without the action; for costs, a saving


@dataclass(frozen=True)
class Baseline:
    target: TargetPolicy
    choices: Choices


class TreeFigures:
    """Values are in the log's own units, net of action costs.

    Those named `_mean` are plain means, and the others robust values at radius `delta`. Every held-out figure is empty
    if validation was off or a check of the design failed.
    """

    def __init__(self, learner: TreeLearner, question: Question, baseline: Baseline, delta: float) -> None:
        self.learner = learner
        self.question = question
        self.tree = learner.tree
        self.delta = delta
        self.level = question.level
        self.outcome = question.outcome
        self.is_cost = question.log.is_cost
        self.rows = len(question.log)
        self.best_action = None if learner.single is None else question.log.actions[learner.single]
        self._baseline = baseline
        self._held: Mapping[Any, HeldOut] = {} if self.failed_checks else learner.held
        self._judged: Rows = learner.problem.validation.rows if self._held else np.arange(0)
        self.held_out_rows = len(self._judged)

    @property
    def failed_checks(self) -> list[FailedCheck]:
        return self.question.checks.failed

    @property
    def fell_back(self) -> bool:
        """Whether a single action was returned because a tree did no better."""
        return bool(self.learner.problem.constraints.depths[-1]) and not self.tree.depth

    @property
    def distance(self) -> Interval | None:
        """The KL divergence of the new population from the logged one, if one was given."""
        population = self.learner.problem.population
        return None if population is None else population.distance

    # --- On held-out rows.

    def _logged_rows(self, positions: Rows, policies: list[Choices]) -> LoggedRows:
        problem = self.learner.problem
        models = problem.models if len(positions) == self.rows else problem.models.take(positions)
        rows = LoggedRows.for_policies(models, policies)
        return rows if problem.population is None else rows.in_population(problem.population, positions)

    @cached_property
    def _rows(self) -> LoggedRows:
        own = Deterministic(self._held[self.learner.rule].folds)
        return self._logged_rows(self._judged, [own, self._baseline.choices.take(self._judged)])

    def _estimator(self, policy: LoadedPolicy) -> Estimator:
        problem = self.learner.problem
        if problem.population is not None and not issubclass(problem.kind, Augmented):
            return Augmented(policy)  # a model of the rewards makes up for errors in the density ratios
        return SelfNormalised(policy) if problem.kind is Unnormalised else problem.kind(policy)

    def _of_rule(self, held: HeldOut, contenders: int = 1) -> Estimator:
        refitted = None if held.final is held.folds and contenders == 1 else Deterministic(held.final)
        policy = LoadedPolicy(self._rows, Deterministic(held.folds), refitted=refitted, contenders=contenders)
        return self._estimator(policy)

    @cached_property
    def evaluation(self) -> Evaluation | None:
        """Of the actions that each row got from a rule learnt without it, beside the baseline."""
        if not self._held:
            return None
        held = self._held[self.learner.rule]
        baseline = self._baseline.choices.take(self._judged)
        if type(baseline) is Deterministic and np.array_equal(baseline.index, held.final):
            held = held.fixed  # the rule is the baseline, so it has the baseline's value
        own = self._of_rule(held, self.learner.contenders(self.level))
        theirs = self._estimator(LoadedPolicy(self._rows, baseline, self._baseline.target))
        question = replace(
            self.question,
            log=self._rows.log,
            rows=self._rows,
            across=self.question.across and self.question.across.take(self._judged),
            guardrail_values={name: values[self._judged] for name, values in self.question.guardrail_values.items()},
        )
        return Evaluation(Contrast(own, theirs), question, tuple(sorted({0.0, self.delta})))

    @property
    def _own(self) -> Estimator | None:
        return None if self.evaluation is None else self.evaluation.estimator

    def _value(self, estimator: Estimator | None, delta: float = 0.0) -> Interval:
        return Interval() if estimator is None else self.outcome.in_units(estimator.interval(delta, self.level))

    @cached_property
    def held_out_mean(self) -> Interval:
        """The estimate of `tree`'s plain mean."""
        return self._value(self._own)

    @cached_property
    def held_out(self) -> Interval:
        """The estimate of `tree`'s robust value."""
        return self._value(self._own, self.delta)

    @cached_property
    def baseline_mean(self) -> Interval:
        return self._value(None if self.evaluation is None else self.evaluation.contrast.baseline)

    @property
    def difference(self) -> Interval:
        """The held-out mean minus the baseline's, wherever both could act."""
        return Interval() if self.evaluation is None else self.evaluation.unshifted.difference or Interval()

    @property
    def better(self) -> bool | None:
        """Whether, with no shift, the rule is surely better than the baseline or surely worse. Otherwise None."""
        return None if self.evaluation is None else self.evaluation.better

    @property
    def where_available(self) -> Breakdown | None:
        """The held-out figures on the rows where the baseline's actions were on offer, if that is not all of them."""
        return None if self.evaluation is None else self.evaluation.where_available

    @property
    def guardrails(self) -> list[Breakdown]:
        """Each other outcome's held-out mean, beside the baseline's."""
        return [] if self.evaluation is None else self.evaluation.guardrails

    @cached_property
    def by_depth(self) -> dict[int, Interval]:
        """The held-out robust value of each depth that was tried."""
        chosen = self.learner.rule
        return {
            rule.depth: self.held_out if rule == chosen else self._value(self._of_rule(held), self.delta)
            for rule, held in self._held.items()
            if rule.robust == chosen.robust
        }

    @property
    def _single_held(self) -> HeldOut | None:
        held = self._held.get(self.learner.rule._replace(depth=0))
        return held and held.fixed

    @cached_property
    def _single(self) -> Estimator | None:
        return None if self._single_held is None else self._of_rule(self._single_held)

    @cached_property
    def single_action(self) -> Interval:
        """The value of always taking `best_action`. Having been picked on the same rows flatters it a little."""
        return self._value(self._single, self.delta)

    @property
    def single_action_mean(self) -> Interval:
        return self._value(self._single)

    @cached_property
    def gain_mean(self) -> Interval:
        """By how much a tree beat `best_action` on held-out rows, whether or not it was kept. For costs, a saving."""
        if self._single is None or self.learner.best_tree is None:
            return Interval()
        return Difference(self._of_rule(self.learner.best_tree), self._single).unshifted(self.level)

    @cached_property
    def gain(self) -> Interval:
        """The same for the two robust values. It does not say that the lead survives a shift; `evaluate` can."""
        tree = self.learner.best_tree
        single = self._single_held
        if not self.delta or tree is None or single is None or self._single is None:
            return self.gain_mean
        if self.learner.problem.radius_matters(self.delta):
            return self.learner.selector.lead(tree, single, True, self.level)
        # Each worst case follows from its mean, so their difference follows from the means' to first order.
        estimators = self._of_rule(tree), self._single
        means = [each.value(0.0) for each in estimators]
        worst = [each.value(self.delta) for each in estimators]
        slope = abs((worst[0] - worst[1]) / (means[0] - means[1])) if means[0] != means[1] else 1.0
        return scaled(self.gain_mean, slope)

    @cached_property
    def logging_policy(self) -> Interval:
        """The robust value of what the log did."""
        if not self._held:
            return Interval()
        log = self._rows.log
        return self._value(
            self._estimator(LoadedPolicy(self._rows, Logged(log.action_index, log.propensity))), self.delta
        )

    @cached_property
    def budget_curve(self) -> list[BudgetPoint]:
        """Gain against share for each action with a budget, the others' budgets staying as they are."""
        budget = self.learner.problem.constraints.budget if self._held else {}
        points = []
        for action, asked in budget.items():
            smallest = None
            for share in sorted({0.0, asked, *CURVE_SHARES}):
                held = self.learner.under_budget({**budget, action: share})
                if held is None:
                    continue
                estimator = self._of_rule(held)
                smallest = smallest or estimator
                used = float(self._shares(held.folds, self._judged)[action])
                gain = Difference(estimator, smallest).unshifted(self.level)
                points.append(BudgetPoint(self.question.log.actions[action], share, used, gain))
        return points

    # --- On the rows that the tree was fitted on.

    @cached_property
    def in_sample(self) -> float:
        """The robust value on the rows that the tree was fitted on, which flatters it."""
        choices = Deterministic(self.learner.chosen)
        policy = LoadedPolicy(self._logged_rows(np.arange(self.rows), [choices]), choices)
        return self.outcome.number_in_units(self.learner.problem.kind(policy).value(self.delta))

    def _shares(self, chosen: Any, rows: Rows | slice) -> Floats:
        weights = self.learner.problem.rows.weights[rows]
        return np.bincount(chosen, weights, len(self.question.log.actions)) / weights.sum()

    @cached_property
    def shares(self) -> dict[Any, float]:
        """The share of the rows that the tree gives each action."""
        shares = self._shares(self.learner.chosen, slice(None))
        return dict(zip(self.question.log.actions, shares.tolist(), strict=True))

    def _matching(self, rows: Any, actions: Any) -> Sample:
        log = self.question.log
        matched = rows[log.action_index[rows] == actions]
        return Sample.of(log.reward[matched], self.learner.problem.rows.inverse_propensities[matched])

    @cached_property
    def leaves(self) -> list[LeafSummary]:
        values = self.learner.problem.context.values
        found = []
        for leaf, path, rows in leaves(self.tree.root, values, np.arange(self.rows)):
            missing = np.zeros(values.shape[1], bool)
            for split, _ in path:
                missing[split.feature] = np.isnan(values[:, split.feature][rows]).any()
            ours = self._matching(rows, self.learner.chosen[rows])
            summary = LeafSummary(
                rule=rules.path_text(path, self.tree.features, missing),
                action=self.tree.actions[leaf.action],
                rows=len(rows),
                matched_rows=ours.count,
                mean=defined(self.outcome.number_in_units(ours.mean)),
                gain=defined(ours.mean - self._matching(rows, self.learner.single).mean),
            )
            found.append(summary)
        return found
