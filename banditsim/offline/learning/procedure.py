"""The steps of learning, in order: fit every rule to all rows, cross-validate them, and pick one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from banditsim.errors import InputError
from banditsim.offline.estimators.weighting import SelfNormalised, Unnormalised
from banditsim.offline.learning.fitting import Candidate, Objective, TreeFitter
from banditsim.offline.learning.problem import Problem
from banditsim.offline.learning.selection import Selector
from banditsim.offline.learning.validation import Actions, CrossValidation, HeldOut, Rule, Split
from banditsim.policies.nodes import Leaf, played_actions
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.tree import Tree
from banditsim.stats.crossfit import Rows

_SMALL_CELLS = 200_000  # up to here a second exact search costs next to nothing


class TreeLearner:
    """Learns at one radius. After `fit`, `held` has every rule's held-out actions, if it was validated."""

    tree: Tree
    rule: Rule
    chosen: Actions  # the tree's action on each row
    single: int | None  # the best action for everyone, if the budget allows one

    def __init__(self, problem: Problem, delta: float) -> None:
        self.problem = problem
        self.held: dict[Rule, HeldOut] = {}
        self._log = problem.log
        self._delta = delta if problem.radius_matters(delta) else 0.0
        self._splits: dict[Split, Sequence[Actions]] = {}

    def _selector_on(self, judged: Rows) -> Selector:
        """Algorithm 2 rewards a tree for matching few rows, so its trees are judged by Algorithm 3's estimate."""
        rows, variances = self.problem.part(judged)
        kind = SelfNormalised if self.problem.kind is Unnormalised else self.problem.kind
        return Selector(Objective(kind, rows, self._delta), variances)

    @cached_property
    def selector(self) -> Selector:
        return self._selector_on(self.problem.validation.rows)

    def _fitter(self, budget: Mapping[int, float], positions: Rows | None = None) -> TreeFitter:
        problem = self.problem
        rows, variances = problem.part(positions)
        binned = problem.binned if positions is None else problem.binned.take(positions)
        constraints = replace(problem.constraints, budget=problem.aims(budget))
        return TreeFitter(Objective(problem.kind, rows, self._delta), binned, constraints, variances)

    def _act(self, fitter: TreeFitter, fits: Sequence[Candidate], rows: Rows) -> list[Actions]:
        values = self.problem.context.values
        values = values if len(rows) == len(values) else values.take(rows, axis=0)
        available = None if self._log.available is None else self._log.available[rows]
        actions = {root: fitter.act(root, values, available).astype(np.int16) for root in {each.root for each in fits}}
        return [actions[each.root] for each in fits]

    def _all_rules(self, fitter: TreeFitter, budget: SearchBudget, *, finish: bool = False) -> dict[Rule, Candidate]:
        plain = fitter.fit_plain(budget)
        if finish and self._delta:  # so that the very tree of radius 0 is a candidate
            depth = max(plain)
            plain[depth] = fitter.finished(fitter.plain, plain[depth], depth, budget.quiet())
        fits = {Rule(False, depth): each for depth, each in plain.items()}
        if self._delta:
            fits |= {Rule(True, depth): each for depth, each in fitter.fit_robust(plain, budget).items()}
        return fits

    def _validated(self, validation: CrossValidation, rules: list[Rule], budget: SearchBudget) -> dict[Rule, Actions]:
        def in_fold(training: Rows, judged: Rows, own: SearchBudget) -> list[Actions]:
            fitter = self._fitter(self.problem.constraints.budget, training)
            found = self._all_rules(fitter, own)
            return self._act(fitter, [found[rule] for rule in rules], judged)

        return dict(zip(rules, validation.actions(in_fold, budget, self._splits), strict=True))

    def fit(self, budget: SearchBudget) -> "TreeLearner":
        problem = self.problem
        fitter = self._fitter(problem.constraints.budget)
        fits = self._all_rules(fitter, budget.part(0, 0.2), finish=problem.context.values.size <= _SMALL_CELLS)
        fits = {rule: each for rule, each in fits.items() if fitter.within_budget(each.root)}
        if not fits:
            raise InputError("No tree of this depth keeps within the budget. Allow larger shares, or a deeper tree.")
        self.rule = max(fits)
        if problem.validate and len(problem.validation.rows):
            folds = self._validated(problem.validation, list(fits), budget.part(0.2, 0.7).with_time_share(0.6))
            finals = self._act(fitter, list(fits.values()), problem.validation.rows)
            self.held = {rule: HeldOut(folds[rule], final) for rule, final in zip(fits, finals, strict=True)}
            self.rule = self._selected(fits, budget.part(0.7, 0.85).with_time_share(0.5))
            self._splits.clear()
        objective = fitter.robust if self.rule.robust else fitter.plain
        best = fitter.finished(objective, fits[self.rule], self.rule.depth, budget.part(0.85, 1))
        actions = self._log.actions
        fallback = [actions[action] for action in fitter.fallback]
        self.tree = Tree(
            best.root, actions=actions, features=problem.context.features, optimal=best.optimal, fallback=fallback
        )
        self.chosen = fitter.act(best.root, problem.context.values, self._log.available).astype(np.int16)
        alone = fits.get(Rule(self.rule.robust, 0))
        self.single = alone.root.action if alone is not None and isinstance(alone.root, Leaf) else None
        self._fallback = fitter.fallback
        self._affordable = [action for action in range(len(actions)) if fitter.within_budget(Leaf(action))]
        budget.report(1.0)
        return self

    def _gain_is_real(self, budget: SearchBudget) -> bool:
        """Whether the trees pass the sequential test of a gain over a single action."""
        validation = self.problem.sequential_validation
        if not len(validation.rows):
            return False
        actions = self._validated(validation, list(self.held), budget)
        return self._selector_on(validation.rows).any_gains(actions, np.sqrt(validation.training_shares))

    def _best_of_kind(self, fits: Mapping[Rule, Candidate], robust: bool) -> Rule:
        """The tree with the best held-out value, unless a single action is as good."""
        rule = self.selector.best_rule(self.held, robust, shallowest=self.problem.shallowest)
        single = Rule(robust, 0)
        if single not in fits:
            return rule
        if isinstance(fits[rule].root, Leaf):  # whatever the folds' trees did
            return single
        if self.problem.constraints.guards and not self.selector.is_safer(self.held[rule], self.held[single], robust):
            return single
        return rule

    def _selected(self, fits: Mapping[Rule, Candidate], budget: SearchBudget) -> Rule:
        """A tree must pass the test of a gain, and the rule for the plain mean is always a rival of the robust one."""
        best = sorted(self._best_of_kind(fits, robust) for robust in {rule.robust for rule in fits})
        if not self.problem.constraints.guards:
            return max(best)
        singles = [rule._replace(depth=0) for rule in best]
        if best != singles and all(rule in fits for rule in singles) and not self._gain_is_real(budget):
            best = singles
        plain = min(best)
        robust = max(best)
        drops_splits = plain.depth > 0 and robust.depth == 0
        if plain == robust or self.selector.prefers_robust(self.held[robust], self.held[plain], drops_splits):
            return robust
        return plain

    @cached_property
    def best_tree(self) -> HeldOut | None:
        """The chosen rule if it is a tree, and else the best tree that lost."""
        if self.rule.depth:
            return self.held.get(self.rule)
        rule = self.selector.best_rule(self.held, self.rule.robust, shallowest=False) if self.held else self.rule
        return self.held[rule] if rule.depth else None

    def _runners_up(self) -> Iterator[HeldOut]:
        """The rules that were not returned: the best tree, and each single action that the budget allows."""
        rows = self.problem.validation.rows
        available = self._log.available
        played = None if available is None else played_actions(available[rows], self._fallback)
        if not self.rule.depth and self.best_tree is not None:
            yield self.best_tree
        for action in self._affordable:
            if Leaf(action) != self.tree.root:
                actions = np.full(len(rows), action, np.int16) if played is None else played[:, action]
                yield HeldOut(actions, actions)

    def contenders(self, level: float) -> int:
        """How many rules could have been returned: this one, and the others that it does not surely beat."""
        rivals = len(self._affordable)
        return 1 + self.selector.unbeaten(self.held[self.rule], self._runners_up(), self.rule.robust, level, rivals)

    def under_budget(self, budget: Mapping[int, float]) -> HeldOut | None:
        """The held-out actions of the deepest tree for the plain mean, under another budget. None if none keeps it."""
        depth = self.problem.constraints.depths[-1]
        validation = self.problem.validation
        fitter = self._fitter(budget)
        best = fitter.fit_plain(SearchBudget())[depth]
        if not fitter.within_budget(best.root):
            return None

        def in_fold(training: Rows, judged: Rows, own: SearchBudget) -> list[Actions]:
            part = self._fitter(budget, training)
            return self._act(part, [part.fit_plain(own)[depth]], judged)

        (folds,) = validation.actions(in_fold, SearchBudget(), {})
        (final,) = self._act(fitter, [best], validation.rows)
        return HeldOut(folds, final)
