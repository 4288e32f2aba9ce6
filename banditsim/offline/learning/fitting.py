"""Fitting trees to one set of rows: tree search and the dual alternate (Si et al., ICML 2020, Algorithm 3).

Rarely tried actions cost a few standard errors (Swaminathan and Joachims, ICML 2015). That penalty is a square root,
so it is linearised at the tree in hand too, and the same alternation maximises both.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from banditsim.interval import z_score
from banditsim.offline.learning.objectives import Covariate, Dual, Objective, TrainingRows, pick, plain_and_robust
from banditsim.policies.nodes import Indices, Leaf, Node, choices, depth_of, played_actions, row_scores
from banditsim.policies.search.binning import BinnedFeatures
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.search.histogram import BINS, Histograms
from banditsim.policies.search.local import ShareLimits, refine, within_limits
from banditsim.policies.search.methods import best_tree, fallback_order
from banditsim.policies.search.prune import prune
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


@dataclass(frozen=True)
class Candidate:
    """A tree with its estimated value. `variance` is that of its choices, in units of the noise's."""

    root: Node
    value: float  # -inf over budget, or if no row matches
    dual: Dual
    variance: float
    optimal: bool = False  # for the table of scores at its own dual


class TreeFitter:
    """The best tree of each depth, for the plain mean and for the robust value."""

    def __init__(
        self, rows: TrainingRows, binned: Histograms, kind: type[Objective], delta: float, constraints: TreeConstraints
    ) -> None:
        self.rows, self.binned, self.constraints = rows, binned, constraints
        self.plain, self.robust = plain_and_robust(kind, rows, delta, constraints.actions)
        self.fallback: list[int] = []
        self._played = None
        if rows.available is not None:
            self.fallback = fallback_order(self.plain.table(self.plain.neutral, rows.action), rows.available)
            self._played = played_actions(rows.available, self.fallback)
        self._variances = None if rows.variances is None else rows.variances * np.square(rows.shares)[:, None]

    @cached_property
    def _limits(self) -> ShareLimits | None:
        budget, weights = self.constraints.budget, self.rows.shares / len(self.rows)
        if not budget:
            return None
        return ShareLimits(np.array(list(budget)), np.array(list(budget.values())), weights, self._played)

    def act(self, root: Node, values: Floats, available: NDArray[np.bool_] | None) -> Indices:
        """What a tree of this fit plays on any rows."""
        chosen = np.full(len(values), root.action) if isinstance(root, Leaf) else choices(root, values)
        return chosen if available is None else pick(played_actions(available, self.fallback), chosen)

    def _chosen(self, root: Node) -> Indices:
        return self.act(root, self.binned.values, self.rows.available)

    def _assess(self, objective: Objective, root: Node) -> Candidate:
        chosen = self._chosen(root)
        dual, variance = (
            objective.dual(chosen),
            1.0 if self._variances is None else pick(self._variances, chosen).mean(),
        )
        if math.isnan(dual.value):
            return Candidate(root, -math.inf, objective.neutral, variance)
        within = self._limits is None or self._limits.allow(chosen)
        return Candidate(root, objective.value(chosen, dual) if within else -math.inf, dual, variance)

    def _price(self, depth: int) -> float:
        """Of one standard error: the luck that a choice among so many rules passes once in twenty logs."""
        if self._variances is None:
            return 0.0
        rules = self.constraints.actions * (BINS * max(len(self.binned.axes), 1) if depth else 1)
        return self.plain.noise * z_score(1 - 0.1 / rules) / math.sqrt(len(self.rows))

    def _merit(self, candidate: Candidate, depth: int) -> tuple[bool, float]:
        within = candidate.value > -math.inf or self.within_budget(candidate.root)
        return within, candidate.value - self._price(depth) * math.sqrt(candidate.variance)

    def within_budget(self, root: Node) -> bool:
        return self._limits is None or self._limits.allow(self._chosen(root))

    def _best(self, found: Mapping[Node, Candidate], depth: int) -> Candidate:
        return max(
            (each for each in found.values() if depth_of(each.root) <= depth), key=lambda c: self._merit(c, depth)
        )

    def _table(self, objective: Objective, start: Candidate) -> Floats:
        table = objective.table(
            start.dual, self._chosen(start.root) if isinstance(objective, Covariate) else self.rows.action
        )
        if self._variances is not None:
            table -= self._variances * (self._price(1) / (2 * math.sqrt(start.variance)))
        return table if self._played is None else np.take_along_axis(table, self._played, axis=1)

    def _search(self, table: Floats, budget: SearchBudget) -> list[Node]:
        """A tree for each depth from 1 up."""
        depth, min_leaf, method = self.constraints.depths[-1], self.constraints.min_leaf, self.constraints.search

        def search(scores: Floats) -> list[Node]:
            if method == "greedy":
                return [self._sorted_search(scores, each, budget)[0] for each in range(1, depth + 1)]
            trees = self.binned.search(scores, depth, min_leaf, screen=method == "screened")
            return (
                [*trees[:-1], self._sorted_search(scores, depth, budget)[0]]
                if method == "exact" and depth > 2
                else trees
            )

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
        deepest = self.constraints.depths[-1]
        if not objective.delta:
            least = 1.0 if self._variances is None else float(self._variances.min(axis=1).mean())
            for variance in (least,) if self._variances is None else (least, math.inf):
                yield Candidate(Leaf(0), -math.inf, objective.neutral, variance)
            if not objective.follows_alpha_alone:
                yield self._best(found, 0)
            return
        yield next(iter(found.values()))  # the deepest tree for the plain mean
        yield self._best(found, 0)
        best = self._best(found, deepest)
        if math.isfinite(best.value) and math.isfinite(best.dual.alpha):
            yield replace(best, dual=objective.at_alpha(self._chosen(best.root), best.dual.alpha * _CAUTIOUS))

    def _maximise(self, objective: Objective, known: list[Node], budget: SearchBudget) -> dict[int, Candidate]:
        roots = dict.fromkeys([*known, *map(Leaf, range(self.constraints.actions))])
        found, deepest = {root: self._assess(objective, root) for root in roots}, self.constraints.depths[-1]
        tried: list[Candidate] = []

        def is_repeat(step: Candidate, earlier: Candidate) -> bool:
            pairs = (step.dual.alpha, earlier.dual.alpha), (step.variance, earlier.variance)
            same_tree = objective.follows_alpha_alone or step.dual.value == earlier.dual.value
            return same_tree and all(old / _SAME <= new <= old * _SAME for new, old in pairs)

        for step in self._starts(objective, found) if deepest else ():
            reached = -math.inf
            for _ in range(_MOST_STEPS):
                if any(is_repeat(step, each) for each in tried) or (tried and budget.spent) or step.value == math.inf:
                    break
                tried.append(step)
                trees = self._search(self._table(objective, step), budget)
                found |= {root: self._assess(objective, root) for root in trees if root not in found}
                step = found[trees[-1]]
                # A greedy search can lose ground in one step and gain more in the next.
                if not reached < (reached := self._merit(step, deepest)[1]) and self.constraints.search != "greedy":
                    break
        return {depth: self._best(found, depth) for depth in self.constraints.depths}

    def fit_plain(self, budget: SearchBudget) -> dict[int, Candidate]:
        return self._maximise(self.plain, [], budget)

    def fit_robust(self, plain: dict[int, Candidate], budget: SearchBudget) -> dict[int, Candidate]:
        """The plain trees are candidates too, so none of them has a higher robust value than the result."""
        if self.robust is self.plain:
            return plain
        return self._maximise(self.robust, [each.root for each in reversed(plain.values())], budget)

    def finished(self, objective: Objective, best: Candidate, depth: int, budget: SearchBudget) -> Candidate:
        """After a last search that tries every threshold, and with its splits in their plainest form."""
        if not depth:
            return replace(best, optimal=self._limits is None)
        values, optimal = self.binned.values, False
        if self.constraints.search not in ("binned", "screened") and best.value < math.inf:
            table = self._table(objective, best)
            root, optimal = self._sorted_search(table, depth, budget)
            if (row_scores(root, values, table) - row_scores(best.root, values, table)).sum() > 0:
                rival = self._assess(objective, root)
                within, merit = self._merit(rival, depth)
                optimal &= (kept := within and merit > self._merit(best, depth)[1] - _TIE * objective.spread)
                best = rival if kept else best
        agrees = choices(best.root, values)[:, None] == np.arange(self.constraints.actions)
        return replace(best, root=prune(best.root, values, agrees), optimal=optimal)
