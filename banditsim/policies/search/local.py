"""Improving a tree one split at a time, and keeping it within limits on each action's share of the rows.

With everything else held fixed, a split only decides which of two scores each of its rows gets, so its best form is a
running sum away (Carreira-Perpinan and Tavallali, tree alternating optimisation, NeurIPS 2018).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from banditsim.policies.nodes import Floats, Indices, Leaf, Node, Split, SplitRule, choices, leaves, row_scores
from banditsim.policies.search.histogram import Histograms, category_rule

_ROUNDING = 1e-9
_PRICE_STEPS = 8
_RIVAL_ACTIONS = 2


@dataclass(frozen=True)
class ShareLimits:
    """The most that some actions may be played, as shares of the total of `weights`, which is 1.

    `played` is rows x actions: what a row gets when a leaf names each action. None if every action is always on offer.
    """

    actions: Indices
    shares: Floats
    weights: Floats
    played: NDArray[np.int16] | None = None

    def usage(self, chosen: Indices, rows: Indices) -> Floats:
        """Limits x rows."""
        played = chosen if self.played is None else self.played[rows, chosen]
        return np.asarray((played == self.actions[:, None]) * self.weights[rows])

    def slack(self, chosen: Indices) -> Floats:
        return np.asarray(self.shares - self.usage(chosen, np.arange(len(chosen))).sum(axis=1))

    def allow(self, chosen: Indices) -> bool:
        return bool((self.slack(chosen) >= -_ROUNDING).all())

    def charged(self, scores: Floats, prices: Floats) -> Floats:
        by_action = np.bincount(self.actions, prices, scores.shape[1])
        return np.asarray(
            scores - (by_action if self.played is None else by_action[self.played]) * self.weights[:, None]
        )


def _excess(slack: Floats) -> Floats:
    return np.asarray(np.maximum(-slack - _ROUNDING, 0.0).sum(axis=-1))


class _Improver:
    """A move is judged by the excess over the limits that it leaves, and then by its total score."""

    def __init__(self, binned: Histograms, scores: Floats, min_leaf: int, limits: ShareLimits | None) -> None:
        self.binned = binned
        self.values = binned.values
        self.scores = scores
        self.min_leaf = min_leaf
        self.limits = limits
        self.slack = np.zeros(0)
        self.grouped = {axis.feature for axis in binned.set_axes(scores)}

    def _columns(self, node: Node, rows: Indices) -> Floats:
        """A line with each row's score under a subtree, then one with its use of each limit."""
        chosen = np.full(len(rows), node.action) if isinstance(node, Leaf) else choices(node, self.values.take(rows, 0))
        scores = self.scores.ravel().take(rows * self.scores.shape[1] + chosen)[None]
        return scores if self.limits is None else np.vstack([scores, self.limits.usage(chosen, rows)])

    def _pick(self, changes: Floats, yes_rows: Floats, rows: int) -> tuple[tuple[float, float], int]:
        """The merit and position of the best of some moves, given their changes to the columns' totals."""
        fits = (yes_rows >= self.min_leaf) & (yes_rows <= rows - self.min_leaf)
        excess = np.where(fits, _excess(self.slack - changes[:, 1:]), np.inf)
        at = int(np.where(excess <= excess.min(), changes[:, 0], -np.inf).argmax())
        return (-float(excess[at]), float(changes[at, 0])), at

    def _accept(self, node: Node, rival: Node, rows: Indices, change: Floats) -> Node:
        better = (-_excess(self.slack - change[1:]), change[0]) > (-_excess(self.slack), 0.0)
        if not better or min(len(reached) for _, _, reached in leaves(rival, self.values, rows)) < self.min_leaf:
            return node
        self.slack = self.slack - change[1:]
        return rival

    def _moved_threshold(self, node: Split, rows: Indices) -> Node:
        """The best threshold within the bins on either side of the present one."""
        rule = node.rule
        column = self.values[:, node.rule.feature][rows]
        edges = next(axis.edges for axis in self.binned.axes if axis.feature == rule.feature)
        assert edges is not None and rule.at_most is not None
        at = int(np.searchsorted(edges, rule.at_most))
        near = np.flatnonzero(
            (column > (edges[at - 1] if at else -np.inf)) & (column <= edges[min(at + 1, len(edges) - 1)])
        )
        if len(near) < 2:
            return node
        near = near[column[near].argsort()]
        ordered = column[near]
        inside = np.count_nonzero(column[near] <= rule.at_most)
        sums = np.cumsum(self._columns(node.yes, rows[near]) - self._columns(node.no, rows[near]), axis=1).T
        ends = np.flatnonzero(np.append(ordered[1:] > ordered[:-1], True))
        changes = sums[ends] - (sums[inside - 1] if inside else 0.0)
        _, best = self._pick(changes, np.count_nonzero(rule.holds(column)) - inside + ends + 1.0, len(rows))
        rival = replace(node, rule=replace(rule, at_most=float(ordered[ends[best]])))
        return self._accept(node, rival, rows, changes[best])

    def _cuts(
        self, rows: Indices, columns: Floats, only: int | None
    ) -> Iterator[tuple[Floats, Callable[[int], SplitRule]]]:
        """For each axis: the rows and the totals of `columns` on the yes side of each cut, and each cut's rule."""

        def totals(codes: NDArray[np.integer], bins: int) -> Floats:
            own = codes[rows].astype(np.intp)
            return np.column_stack([np.bincount(own, column, bins) for column in (None, *columns)])

        for axis, codes in zip(self.binned.axes, self.binned.codes, strict=True):
            if only not in (None, axis.feature):
                continue
            if axis.feature not in self.grouped:
                found = totals(codes, axis.bins)
                yield found.cumsum(axis=0) if axis.ordered else found, axis.rule
                continue
            found = totals(self.binned.categories[axis.feature], self.binned.levels(axis.feature))
            order = np.argsort(np.where(found[:, 0], -found[:, 1] / np.maximum(found[:, 0], 1), np.inf), kind="stable")

            def rule(cut: int, feature: int = axis.feature, order: Indices = order) -> SplitRule:
                return category_rule(feature, np.argsort(order) <= cut)

            yield found[order].cumsum(axis=0), rule

    def _new_split(
        self, node: Node, rows: Indices, pairs: Sequence[tuple[Node, Node]], only: int | None = None
    ) -> Node:
        """The best split between any of these pairs of subtrees, either way round, on any feature or `only` one."""
        now = self._columns(node, rows).sum(axis=1)
        best_merit = None
        for one, other in pairs:
            first = self._columns(one, rows)
            second = self._columns(other, rows)
            cuts = list(self._cuts(rows, first - second, only))
            sums = np.vstack([each for each, _ in cuts])
            ends = np.cumsum([len(each) for each, _ in cuts])
            for yes, no, sign, rest in ((one, other, 1, second), (other, one, -1, first)):
                changes = sign * sums[:, 1:] + (rest.sum(axis=1) - now)
                merit, at = self._pick(changes, sums[:, 0], len(rows))
                if best_merit is None or merit > best_merit:
                    axis = int(np.searchsorted(ends, at, "right"))
                    own, rule = cuts[axis]
                    best_merit = merit
                    best_split = Split(rule(at - ends[axis] + len(own)), yes, no)
                    best_change = changes[at]
        return node if best_merit is None else self._accept(node, best_split, rows, best_change)

    def _rivals(self, leaf: Leaf, rows: Indices) -> list[Leaf]:
        assert self.limits is not None
        best = np.argsort(-self.scores[rows].sum(axis=0), kind="stable")
        free = best[~np.isin(best, self.limits.actions)][:_RIVAL_ACTIONS]
        return [Leaf(action) for action in (*self.limits.actions.tolist(), *free.tolist()) if action != leaf.action]

    def improved(self, node: Node, rows: Indices, depth: int) -> Node:
        """Under limits a split may change its feature, and a leaf may become a split."""
        if self.limits is not None and depth and self.binned.axes:
            pairs = (
                [(node.yes, node.no)]
                if isinstance(node, Split)
                else [(node, each) for each in self._rivals(node, rows)]
            )
            node = self._new_split(node, rows, pairs)
        elif isinstance(node, Split) and node.rule.feature in self.grouped:
            node = self._new_split(node, rows, [(node.yes, node.no)], node.rule.feature)
        if isinstance(node, Split) and node.rule.at_most is not None:
            node = self._moved_threshold(node, rows)
        if isinstance(node, Leaf) or (depth == 1 and self.limits is None):
            return node
        yes, no = node.rule.divide(self.values, rows)
        return Split(node.rule, self.improved(node.yes, yes, depth - 1), self.improved(node.no, no, depth - 1))


def refine(binned: Histograms, trees: Sequence[Node], scores: Floats, min_leaf: int) -> list[Node]:
    """Trees of depth 1 and up, with thresholds freed from the bin edges, and each category on its better side."""
    improver = _Improver(binned, scores, min_leaf, None)
    rows = np.arange(len(binned))
    return [improver.improved(tree, rows, depth) for depth, tree in enumerate(trees, start=1)]


def within_limits(
    binned: Histograms, scores: Floats, min_leaf: int, limits: ShareLimits, search: Callable[[Floats], list[Node]]
) -> list[Node]:
    """A good tree of each depth that `search` gives, within the limits wherever one was found.

    Each limited action is charged a price, found by bisection, at which the best tree just keeps its limit. Shares jump
    with the price, so the nearest trees on both sides are then trimmed or extended to the limit.
    """
    values = binned.values
    rows = np.arange(len(binned))
    found = [search(scores)]
    free = refine(binned, found[0], scores, min_leaf)
    if all(limits.allow(choices(tree, values)) for tree in free):
        return free
    advantages = (scores.max(axis=1) - scores.min(axis=1)) / np.maximum(limits.weights, _ROUNDING / len(rows))
    prices = np.zeros(len(limits.actions))
    for limit in list(range(len(prices))) * min(len(prices), 2):
        low = 0.0
        high = np.inf
        prices[limit] = float(advantages @ limits.weights) / 8
        for _ in range(4 * _PRICE_STEPS):
            if len(prices) == 1 and limits.allow(choices(found[0][-1], values)):
                break
            found.append(search(limits.charged(scores, prices)))
            kept = limits.slack(choices(found[-1][-1], values))[limit] >= -_ROUNDING
            low, high = (low, prices[limit]) if kept else (prices[limit], high)
            prices[limit] = 4 * low if high == np.inf else (low + high) / 2
            if high - low <= max(high, float(advantages @ limits.weights) / 8) * 2.0 ** (3 - _PRICE_STEPS) < np.inf:
                prices[limit] = high if low else 0.0
                break

    def merit(tree: Node) -> tuple[float, float]:
        return -float(_excess(limits.slack(choices(tree, values)))), float(row_scores(tree, values, scores).sum())

    improver = _Improver(binned, scores, min_leaf, limits)
    best: list[Node] = []
    starts: dict[Node, None] = {}
    for depth, trees in enumerate(zip(*found, strict=True), start=1):
        merits = {tree: merit(tree) for tree in dict.fromkeys(trees)}
        over = [tree for tree in merits if merits[tree][0]]
        starts = dict.fromkeys(best[-1:] + list(starts)[-1:])
        starts |= dict.fromkeys(max(group, key=merits.__getitem__) for group in (merits, over) if group)
        rivals = best[-1:]
        for tree in starts:
            improver.slack = limits.slack(choices(tree, values))
            rivals.append(improver.improved(tree, rows, depth))
        best.append(max(rivals, key=merit))
    return best
