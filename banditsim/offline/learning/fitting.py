"""Fitting trees to one set of rows: tree search and the dual alternate (Si et al., ICML 2020, Algorithm 3).

The penalty for rarely tried actions is a square root, so it is linearised at the tree in hand too, and the same
alternation maximises both.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.interval import z_score
from banditsim.offline.choices import Deterministic, pick
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.covariate import Covariate
from banditsim.offline.learning.pessimism import Variances
from banditsim.offline.weights import LoadedPolicy, LoggedRows
from banditsim.policies.nodes import Indices, Leaf, Node, choices, depth_of, played_actions, row_scores
from banditsim.policies.search.binning import BinnedFeatures
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.search.histogram import BINS, Histograms
from banditsim.policies.search.local import ShareLimits, refine, within_limits
from banditsim.policies.search.methods import best_tree, fallback_order
from banditsim.policies.search.prune import prune
from banditsim.stats.divergences import KL, Dual
from banditsim.stats.sums import Floats

_MOST_STEPS = 12
_SAME = 1.15  # the value is flat in alpha and in the variance, so a change this small hardly moves the tree
_CAUTIOUS = 1 / 4  # of the best tree's alpha: one more start
_TIE = 1e-3  # in standard deviations of the reward


@dataclass(frozen=True)
class TreeConstraints:
    """What a fitted tree must obey, and how it is searched for. `budget` has the largest share of some actions."""

    actions: int
    depths: tuple[int, ...]
    min_leaf: int
    search: str
    guards: bool
    budget: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Objective:
    """What is maximised: one estimator's value at one radius, on some rows."""

    kind: type[Estimator]
    rows: LoggedRows
    delta: float

    @cached_property
    def plain(self) -> "Objective":
        """The same at radius 0."""
        return Objective(Augmented if self.kind is Covariate else self.kind, self.rows, 0.0) if self.delta else self

    def of(self, chosen: Indices) -> Estimator:
        return self.kind(LoadedPolicy(self.rows, Deterministic(chosen)))

    @property
    def neutral(self) -> Dual:
        """The linearisation that ignores risk."""
        return Dual(float(self.rows.log.reward.mean()))


@dataclass(frozen=True)
class Candidate:
    """A tree with its estimated value. `variance` is that of its choices, in units of the noise's."""

    root: Node
    value: float  # -inf over budget, or if no row matches
    dual: Dual
    variance: float
    optimal: bool = False  # for the table of scores at its own dual


def _is_near(new: float, old: float) -> bool:
    return old / _SAME <= new <= old * _SAME


class TreeFitter:
    """The best tree of each depth, for the plain mean and for the robust value."""

    def __init__(
        self, robust: Objective, binned: Histograms, constraints: TreeConstraints, variances: Variances | None
    ) -> None:
        self.robust = robust
        self.plain = robust.plain
        self.binned = binned
        self.constraints = constraints
        self._rows = robust.rows
        self._log = robust.rows.log
        self._variances = variances
        self.fallback: list[int] = []
        self._played = None
        if self._log.available is not None:
            scores = self.plain.of(self._log.action_index).scores(self.plain.neutral)
            self.fallback = fallback_order(scores, self._log.available)
            self._played = played_actions(self._log.available, self.fallback)

    @cached_property
    def _limits(self) -> ShareLimits | None:
        budget = self.constraints.budget
        if not budget:
            return None
        weights = self._rows.weights / len(self._rows)
        return ShareLimits(np.array(list(budget)), np.array(list(budget.values())), weights, self._played)

    def act(self, root: Node, values: Floats, available: NDArray[np.bool_] | None) -> Indices:
        """What a tree of this fit plays on any rows."""
        chosen = np.full(len(values), root.action) if isinstance(root, Leaf) else choices(root, values)
        return chosen if available is None else pick(played_actions(available, self.fallback), chosen)

    def _chosen(self, root: Node) -> Indices:
        return self.act(root, self.binned.values, self._log.available)

    def within_budget(self, root: Node) -> bool:
        return self._limits is None or self._limits.allow(self._chosen(root))

    def _assess(self, objective: Objective, root: Node) -> Candidate:
        chosen = self._chosen(root)
        estimator = objective.of(chosen)
        dual = estimator.dual(objective.delta)
        variance = 1.0 if self._variances is None else self._variances.mean(chosen)
        if math.isnan(dual.value):
            return Candidate(root, -math.inf, objective.neutral, variance)
        is_allowed = self._limits is None or self._limits.allow(chosen)
        return Candidate(root, estimator.objective(dual) if is_allowed else -math.inf, dual, variance)

    def _price(self, depth: int) -> float:
        """Of one unit of the root of the variance, for a lower bound that holds for all single splits at once."""
        if self._variances is None:
            return 0.0
        rules = self.constraints.actions * (BINS * max(len(self.binned.axes), 1) if depth else 1)
        return self._variances.unit_error * z_score(1 - 2 * tuning.FALSE_SPLIT_RATE / rules)

    def _lower_bound(self, candidate: Candidate, depth: int) -> float:
        return candidate.value - self._price(depth) * math.sqrt(candidate.variance)

    def _best(self, found: Mapping[Node, Candidate], depth: int) -> Candidate:
        def merit(each: Candidate) -> tuple[bool, float]:
            return each.value > -math.inf or self.within_budget(each.root), self._lower_bound(each, depth)

        return max((each for each in found.values() if depth_of(each.root) <= depth), key=merit)

    def _table(self, objective: Objective, start: Candidate) -> Floats:
        chosen = self._chosen(start.root) if objective.kind is Covariate else self._log.action_index
        table = objective.of(chosen).scores(start.dual)
        if self._variances is not None:
            table -= self._variances.table * (self._price(1) / (2 * math.sqrt(start.variance)))
        return table if self._played is None else np.take_along_axis(table, self._played, axis=1)

    def _search(self, table: Floats, budget: SearchBudget) -> list[Node]:
        """A tree for each depth from 1 up."""
        depth = self.constraints.depths[-1]
        min_leaf = self.constraints.min_leaf
        method = self.constraints.search

        def search(scores: Floats) -> list[Node]:
            if method == "greedy":
                return [self._sorted_search(scores, each, budget)[0] for each in range(1, depth + 1)]
            trees = self.binned.search(scores, depth, min_leaf, screen=method == "screened")
            if method == "exact" and depth > 2:
                trees[-1], _ = self._sorted_search(scores, depth, budget)
            return trees

        if self._limits is not None:
            return within_limits(self.binned, table, min_leaf, self._limits, search)
        return search(table) if method == "greedy" else refine(self.binned, search(table), table, min_leaf)

    @cached_property
    def _sorted(self) -> BinnedFeatures:
        return BinnedFeatures(self.binned.context)

    def _sorted_search(self, scores: Floats, depth: int, budget: SearchBudget) -> tuple[Node, bool]:
        settings = self.constraints
        return best_tree(
            self._sorted, scores, depth=depth, min_leaf=settings.min_leaf, search=settings.search, budget=budget
        )

    def _starts(self, objective: Objective, found: Mapping[Node, Candidate]) -> Iterator[Candidate]:
        """The alternation can settle on a risky tree that a safer one beats, so it starts from several alphas."""
        if not objective.delta:
            # With a penalty, one start has it at its heaviest and one has none.
            variances = (
                [1.0] if self._variances is None else [float(self._variances.table.min(axis=1).mean()), math.inf]
            )
            for variance in variances:
                yield Candidate(Leaf(0), -math.inf, objective.neutral, variance)
            if not objective.kind.scores_follow_alpha:
                yield self._best(found, 0)
            return
        yield next(iter(found.values()))  # the deepest tree for the plain mean
        yield self._best(found, 0)
        best = self._best(found, self.constraints.depths[-1])
        if math.isfinite(best.value) and math.isfinite(best.dual.alpha):
            sample = objective.of(self._chosen(best.root)).searched_sample
            alpha = _CAUTIOUS * best.dual.alpha
            yield replace(best, dual=Dual(KL.value_at(sample, alpha, objective.delta), alpha, objective.delta))

    def _maximise(self, objective: Objective, known: list[Node], budget: SearchBudget) -> dict[int, Candidate]:
        roots = dict.fromkeys([*known, *map(Leaf, range(self.constraints.actions))])
        found = {root: self._assess(objective, root) for root in roots}
        deepest = self.constraints.depths[-1]
        tried: list[Candidate] = []

        def is_repeat(step: Candidate, earlier: Candidate) -> bool:
            if not objective.kind.scores_follow_alpha and step.dual.value != earlier.dual.value:
                return False
            return _is_near(step.dual.alpha, earlier.dual.alpha) and _is_near(step.variance, earlier.variance)

        for step in self._starts(objective, found) if deepest else ():
            reached = -math.inf
            for _ in range(_MOST_STEPS):
                if any(is_repeat(step, each) for each in tried) or (tried and budget.spent) or step.value == math.inf:
                    break
                tried.append(step)
                trees = self._search(self._table(objective, step), budget)
                found |= {root: self._assess(objective, root) for root in trees if root not in found}
                step = found[trees[-1]]
                before = reached
                reached = self._lower_bound(step, deepest)
                # A greedy search can lose ground in one step and gain more in the next.
                if reached <= before and self.constraints.search != "greedy":
                    break
        return {depth: self._best(found, depth) for depth in self.constraints.depths}

    def fit_plain(self, budget: SearchBudget) -> dict[int, Candidate]:
        return self._maximise(self.plain, [], budget)

    def fit_robust(self, plain: dict[int, Candidate], budget: SearchBudget) -> dict[int, Candidate]:
        """The plain trees are candidates too, so none of them has a higher robust value than the result."""
        return self._maximise(self.robust, [each.root for each in reversed(plain.values())], budget)

    def finished(self, objective: Objective, best: Candidate, depth: int, budget: SearchBudget) -> Candidate:
        """After a last search that tries every threshold, and with its splits in their plainest form."""
        if not depth:
            return replace(best, optimal=self._limits is None)
        values = self.binned.values
        optimal = False
        if self.constraints.search not in ("binned", "screened") and best.value < math.inf:
            table = self._table(objective, best)
            root, optimal = self._sorted_search(table, depth, budget)
            if (row_scores(root, values, table) - row_scores(best.root, values, table)).sum() > 0:
                rival = self._assess(objective, root)
                bar = self._lower_bound(best, depth) - _TIE * self._rows.spread
                if self.within_budget(root) and self._lower_bound(rival, depth) > bar:
                    best = rival
                else:
                    optimal = False
        agrees = choices(best.root, values)[:, None] == np.arange(self.constraints.actions)
        return replace(best, root=prune(best.root, values, agrees), optimal=optimal)
