"""The steps of learning, in order: fit every rule to all rows, cross-validate them, and pick one."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.features import Context
from banditsim.data.log import Log
from banditsim.errors import InputError
from banditsim.offline.adaptive import stabilising_weights
from banditsim.offline.estimators.population import Population
from banditsim.offline.learning.fitting import Candidate, TreeConstraints, TreeFitter
from banditsim.offline.learning.objectives import (
    ESTIMATORS,
    Augmented,
    Covariate,
    Full,
    Objective,
    Plain,
    Stable,
    TrainingRows,
    plain_and_robust,
)
from banditsim.offline.learning.rare_actions import choice_variances, uneven_probabilities, without_extrapolation
from banditsim.offline.learning.validation import Actions, CrossValidation, HeldOut, Rule, Selector
from banditsim.offline.reward_models import RewardModels
from banditsim.policies.nodes import Indices, Leaf, played_actions
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.search.histogram import Histograms
from banditsim.policies.tree import Tree
from banditsim.stats.crossfit import Folds
from banditsim.stats.sample import Sample
from banditsim.stats.sums import unit_totals

# A reward model that only takes noise out of the scores need not be the best, so from this size on it gets two folds.
_LARGE_ROWS = 10_000
_MODEL_ROWS = 10_000
_SHARE_TOLERANCE = 0.01  # by how much new rows may pass a budget
_SMALL_CELLS = 200_000  # up to here a second exact search costs next to nothing


@dataclass(frozen=True)
class LearnerConfig:
    delta: float
    shift: str
    estimator: str
    constraints: TreeConstraints
    shallowest: bool  # whether a shallower tree wins unless it is outdone
    validate: bool
    population: Context | None
    regressor: Any
    level: float
    seed: int


class TreeLearner:
    """Learns from a log of net rewards. After `fit`, `held` has every rule's held-out actions, if it was validated."""

    tree: Tree
    rule: Rule
    chosen: Actions  # the tree's action on each row
    single: int | None  # the best action for everyone, if the budget allows one

    def __init__(self, log: Log, config: LearnerConfig) -> None:
        self.log, self.config, self.context = log, config, log.require_context("learning a tree")
        self.held: dict[Rule, HeldOut] = {}
        self.kind: type[Objective] = Covariate if config.shift == "covariate" else ESTIMATORS[config.estimator]
        # With two possible rewards, every radius of the joint ball ranks trees as the mean does.
        self.two_valued = config.shift == "joint" and Sample.of(log.reward).is_two_valued
        self._delta = 0.0 if self.two_valued and self.kind is Augmented else config.delta
        if self.kind is Augmented and not self.context.features:
            self.kind = Stable
        self.modelled = issubclass(self.kind, Augmented)
        cheap = len(log) > _LARGE_ROWS and config.shift == "joint" and config.population is None
        options: dict[str, Any] = {"folds": 2, "max_rows": _MODEL_ROWS} if cheap else {}
        self.models = RewardModels(log, regressor=config.regressor, seed=config.seed, **options)
        self.population = None
        if config.population is not None:
            self.population = Population.beside(self.models, config.population, level=config.level, seed=config.seed)
            self.models = self.population.models

    @cached_property
    def weighted_log(self) -> Log:
        """The log, with its rows weighted to look like the population that the tree is for."""
        if self.population is None:
            return self.log
        log = copy.copy(self.log)
        log.weight = self.population.density.ratios * (1.0 if log.weight is None else log.weight)
        return log

    @cached_property
    def rows(self) -> TrainingRows:
        log = self.log
        means = self.models.table() if self.modelled else log.full_rewards if self.kind is Full else None
        even = not log.adaptive and self.weighted_log.weight is None
        guarded = self.config.constraints.guards and self.kind.needs_matches
        probabilities = uneven_probabilities(self.models) if guarded else None
        if probabilities is not None and means is not None:
            means = without_extrapolation(means, probabilities)
        return TrainingRows(
            log.action_index,
            log.reward,
            log.propensity,
            np.broadcast_to(1.0, len(log)) if even else stabilising_weights(self.weighted_log),
            log.unit_index,
            log.available,
            None if means is None else np.ascontiguousarray(means),
            None if probabilities is None else choice_variances(log, probabilities, means),
        )

    @cached_property
    def _binned(self) -> Histograms:
        return Histograms(self.context, tested=self.config.constraints.guards)

    @cached_property
    def validation(self) -> CrossValidation:
        log = self.log
        folds = Folds.split(len(log), forward=log.adaptive, seed=self.config.seed, units=log.unit_index)
        return CrossValidation(folds, log.reward, len(log.actions))

    @cached_property
    def selector(self) -> Selector:
        """Algorithm 2 rewards a tree for matching few rows, so its trees are judged by Algorithm 3's estimate."""
        judged = self.validation.rows
        rows = self.rows if len(judged) == len(self.rows) else self.rows.take(judged)
        return Selector(
            *plain_and_robust(Stable if self.kind is Plain else self.kind, rows, self._delta, len(self.log.actions))
        )

    def _fitter(self, budget: Mapping[int, float], rows: Indices | None = None) -> TreeFitter:
        """In a small log a tree aims below its budget, since its share of new rows is uncertain."""
        sizes = unit_totals(self.rows.weight, self.log.unit_index)
        draws = Sample.of(sizes, sizes).totals.effective_rows if budget else 1.0
        aims = {
            action: min(share, max(share + _SHARE_TOLERANCE - 2 * math.sqrt(share * (1 - share) / draws), 0.0))
            for action, share in budget.items()
            if share < 1
        }
        own = (self.rows, self._binned) if rows is None else (self.rows.take(rows), self._binned.take(rows))
        return TreeFitter(*own, self.kind, self._delta, replace(self.config.constraints, budget=aims))

    def _act(self, fitter: TreeFitter, fits: list[Candidate], rows: Indices) -> list[Indices]:
        whole = len(rows) == len(self.log)
        values = self.context.values if whole else self.context.values.take(rows, axis=0)
        available = None if self.log.available is None else self.log.available[rows]
        actions = {root: fitter.act(root, values, available).astype(np.int16) for root in {each.root for each in fits}}
        return [actions[each.root] for each in fits]

    def _all_rules(self, fitter: TreeFitter, budget: SearchBudget, *, finish: bool = False) -> dict[Rule, Candidate]:
        plain = fitter.fit_plain(budget)
        if finish and self._delta:  # so that the very tree of radius 0 is a candidate
            depth = max(plain)
            plain[depth] = fitter.finished(fitter.plain, plain[depth], depth, budget.quiet())
        fits = {False: plain} | ({True: fitter.fit_robust(plain, budget)} if self._delta else {})
        return {Rule(robust, depth): each for robust, own in fits.items() for depth, each in own.items()}

    def fit(self, budget: SearchBudget) -> None:
        constraints = self.config.constraints
        fitter = self._fitter(constraints.budget)
        fits = self._all_rules(fitter, budget.part(0, 0.2), finish=self.context.values.size <= _SMALL_CELLS)
        fits = {rule: each for rule, each in fits.items() if fitter.within_budget(each.root)}
        if not fits:
            raise InputError("No tree of this depth keeps within the budget. Allow larger shares, or a deeper tree.")
        self.rule = max(fits)
        if self.config.validate and len(self.validation.rows):

            def in_fold(training: Indices, judged: Indices, own: SearchBudget) -> list[Indices]:
                part = self._fitter(constraints.budget, training)
                found = self._all_rules(part, own)
                return self._act(part, [found[rule] for rule in fits], judged)

            folds = self.validation.actions(in_fold, budget.part(0.2, 0.8).with_time_share(0.8))
            finals = self._act(fitter, list(fits.values()), self.validation.rows)
            self.held = {rule: HeldOut(held, final) for rule, held, final in zip(fits, folds, finals, strict=True)}
            self.rule = self._selected(fits)
        objective = fitter.robust if self.rule.robust else fitter.plain
        best = fitter.finished(objective, fits[self.rule], self.rule.depth, budget.part(0.8, 1))
        actions, alone = self.log.actions, fits.get(Rule(self.rule.robust, 0))
        fallback = [actions[action] for action in fitter.fallback]
        self.tree = Tree(
            best.root, actions=actions, features=self.context.features, optimal=best.optimal, fallback=fallback
        )
        self._fallback, self._affordable = (
            fitter.fallback,
            [a for a in range(len(actions)) if fitter.within_budget(Leaf(a))],
        )
        self.chosen = fitter.act(best.root, self.context.values, self.log.available).astype(np.int16)
        self.single = None if alone is None else getattr(alone.root, "action")  # noqa: B009  (depth 0 is a leaf)
        del self._binned  # only a budget's curve needs it again
        budget.report(1.0)

    @cached_property
    def best_tree(self) -> HeldOut | None:
        """The chosen rule if it is a tree, and else the best tree that lost."""
        if self.rule.depth:
            return self.held.get(self.rule)
        trees = [held for rule, held in self.held.items() if rule.depth and rule.robust == self.rule.robust]
        return max(trees, key=lambda held: self.selector.value(held.folds, self.rule.robust), default=None)

    def runners_up(self) -> Iterator[HeldOut]:
        """The rules that were not returned: the best tree, and each single action that the budget allows."""
        rows, available = self.validation.rows, self.log.available
        played = None if available is None else played_actions(available[rows], self._fallback)
        if not self.rule.depth and self.best_tree is not None:
            yield self.best_tree
        for action in self._affordable:
            if Leaf(action) != self.tree.root:
                actions = np.full(len(rows), action, np.int16) if played is None else played[:, action]
                yield HeldOut(actions, actions)

    def _selected(self, fits: Mapping[Rule, Candidate]) -> Rule:
        """The rule that radius 0 would give is always a rival of the robust one.

        Once the mean has shown that splitting pays, the robust tree need not prove that again.
        """

        def best(robust: bool, errors: float | None) -> Rule:
            rule = Rule(
                robust, self.selector.depth(self.held, robust, errors=errors, shallowest=self.config.shallowest)
            )
            unsplit = isinstance(fits[rule].root, Leaf) and Rule(robust, 0) in fits  # whatever the folds' trees did
            return Rule(robust, 0) if unsplit else rule

        errors = tuning.LEAD_ERRORS if self.config.constraints.guards else None
        plain = best(False, errors)
        if not self._delta:
            return plain
        robust = best(True, 0.0 if errors and plain.depth else errors)
        rivals, lost_splits = (self.held[robust], self.held[plain]), plain.depth > 0 == robust.depth
        return robust if errors is None or self.selector.prefers_robust(*rivals, lost_splits=lost_splits) else plain

    def under_budget(self, budget: Mapping[int, float]) -> HeldOut | None:
        """The held-out actions of the deepest tree for the plain mean, under another budget. None if none keeps it."""
        depth, unlimited = self.config.constraints.depths[-1], SearchBudget()
        fitter = self._fitter(budget)
        best = fitter.fit_plain(unlimited)[depth]
        if not fitter.within_budget(best.root):
            return None

        def in_fold(training: Indices, judged: Indices, own: SearchBudget) -> list[Indices]:
            part = self._fitter(budget, training)
            return self._act(part, [part.fit_plain(own)[depth]], judged)

        return HeldOut(*self.validation.actions(in_fold, unlimited), *self._act(fitter, [best], self.validation.rows))
