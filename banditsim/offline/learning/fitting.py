"""Fitting one tree to one set of rows: tree search and the dual take turns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.offline.learning.objectives import Objective, Standing
from banditsim.offline.learning.pessimism import Handicap
from banditsim.policies.nodes import Indices as Rows
from banditsim.policies.nodes import Leaf, Node, choices, leaves
from banditsim.policies.search.binning import BinnedFeatures
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.search.methods import best_tree
from banditsim.stats.sample import Floats, Sample

USUAL_SEARCHES = 5
_MOST_TURNS = 12
_SAME_ALPHA = 1.15  # the value is flat in alpha, so a change this small hardly moves the tree
_CAUTIOUS = 1 / 4
_MOST_BARRINGS = 4
_FEWEST_MATCHES = 5


@dataclass(frozen=True)
class Rules:
    """What a fitted tree must obey, and how it is searched for."""

    min_leaf: int
    search: str
    guards: bool


@dataclass(frozen=True)
class Fitted:
    root: Node
    optimal: bool  # for its table of scores
    value: float  # less the handicap of its rarely tried actions
    alpha: float


def _untried(log: Log) -> NDArray[np.bool_]:
    """Rows x actions: true where the logging policy is known not to take the action."""
    if log.probabilities is not None:
        never = log.probabilities <= 0
    else:
        never = (log.propensity >= 1)[:, None] & (log.action_index[:, None] != np.arange(len(log.actions)))
    return never | (np.bincount(log.action_index, minlength=len(log.actions)) == 0)


class Fitter:
    """What fits of every depth to the same rows share."""

    def __init__(self, objective: Objective, rules: Rules) -> None:
        self.objective, self.rules, log = objective, rules, objective.log
        self.axes = BinnedFeatures(log.require_context("learning a tree"))
        self.guarded = rules.guards and objective.needs_matches
        self.untried = _untried(log) & self.guarded
        self.handicap = Handicap(log, objective.shares, objective.noise if self.guarded else 0.0)
        self.single = max(range(len(log.actions)), key=self._single_value)

    def _single_value(self, action: int) -> float:
        chosen = np.full(self.axes.rows, action)
        if self.handicap.applies:
            value = self.objective.weighted_value(chosen) - self.handicap.of(chosen, 0)
        else:
            value = self.objective.dual(chosen).value
        return -math.inf if math.isnan(value) else value

    def fit(self, depth: int, effort: SearchBudget) -> Fitted:
        return _Turns(self, depth, effort).run()


class _Turns:
    """The turns can settle on a risky tree that a safer one beats, so they start from several attitudes to risk."""

    def __init__(self, fitter: Fitter, depth: int, effort: SearchBudget) -> None:
        self.objective, self.rules, self.axes, self.guarded = (
            fitter.objective,
            fitter.rules,
            fitter.axes,
            fitter.guarded,
        )
        self.single, self._depth, self._effort, self._barred = fitter.single, depth, effort, fitter.untried.copy()
        self._handicap = fitter.handicap
        self._found: list[Fitted] = []
        self._tried: list[tuple[float, float]] = []

    def run(self) -> Fitted:
        for start in self._starts():
            self._climb(start)
        if self._handicap.applies and not self._barred[:, self.single].any():
            self._found.append(self._judged(Leaf(self.single), self._best().optimal)[0])
        self._effort.report(1.0)
        return self._best()

    def _best(self) -> Fitted:
        return max(self._found, key=lambda fitted: fitted.value)

    def _starts(self) -> Iterator[Standing]:
        objective = self.objective
        yield Standing(-math.inf, math.inf, objective.neutral())
        if objective.delta and self._best().value < math.inf:
            yield objective.standing(np.full(self.axes.rows, self.single))
            best = self._best()
            if math.isfinite(best.value) and math.isfinite(best.alpha):
                yield objective.holding(choices(best.root, self.axes.values), best.alpha * _CAUTIOUS)

    def _is_repeat(self, standing: Standing) -> bool:
        return any(
            alpha / _SAME_ALPHA <= standing.alpha <= alpha * _SAME_ALPHA
            and (self.objective.follows_alpha_alone or value == standing.value)
            for alpha, value in self._tried
        )

    def _climb(self, standing: Standing) -> None:
        reached = -math.inf
        for _ in range(_MOST_TURNS):
            if self._is_repeat(standing) or (self._found and self._effort.spent):
                return
            self._tried.append((standing.alpha, standing.value))
            tables = self._handicap.tables(standing.scores, self._depth)
            fitted, standing = max(map(self._turn, tables), key=lambda found: found[0].value)
            self._found.append(fitted)
            if not reached < fitted.value < math.inf:
                return
            reached = fitted.value

    def _turn(self, scores: Floats) -> tuple[Fitted, Standing]:
        return self._judged(*self._search(scores))

    def _judged(self, root: Node, optimal: bool) -> tuple[Fitted, Standing]:
        chosen = choices(root, self.axes.values)
        standing = self.objective.standing(chosen)
        value = standing.value
        if self._handicap.applies:
            # A model is too kind to an action where it was seldom tried, so the rows alone must bear the value out.
            value = float(np.fmin(value, self.objective.weighted_value(chosen))) - self._handicap.of(
                chosen, self._depth
            )
        return Fitted(root, optimal, value, standing.alpha), standing

    def _search(self, scores: Floats) -> tuple[Node, bool]:
        """A leaf that rests on a few matching rows has its action barred on its rows, and the search runs again."""
        done = 1 - 0.7 ** (len(self._found))
        effort = self._effort.part(done, done + 0.3 * (1 - done)).with_time_share(1 / 2)
        for _ in range(_MOST_BARRINGS):
            table = scores
            if self._barred.any():
                table = np.where(self._barred, scores.min(axis=1, keepdims=True) - np.abs(scores).mean(), scores)
            root, optimal = best_tree(
                self.axes,
                table,
                depth=self._depth,
                min_leaf=self.rules.min_leaf,
                search=self.rules.search,
                effort=effort,
            )
            reached = leaves(root, self.axes.values, self.objective.rows) if self.guarded else ()
            thin = [(rows, leaf.action) for leaf, _, rows in reached if self._is_thin(rows, leaf.action)]
            if all(self._barred[cells].all() for cells in thin):
                break
            for cells in thin:
                self._barred[cells] = True
            effort = effort.quiet()
        return root, optimal

    def _is_thin(self, rows: Rows, action: int) -> bool:
        log = self.objective.log
        weights = 1 / log.propensity[rows[log.action_index[rows] == action]]
        needed = min(_FEWEST_MATCHES, self.rules.min_leaf / len(log.actions) / 2)
        return Sample.of(weights, weights).totals.effective_rows < needed
