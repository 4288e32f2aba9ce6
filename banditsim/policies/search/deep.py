"""Trees of any depth, built from exact shallow ones: top down, or by branch and bound over the root."""

import heapq

import numpy as np

from banditsim.data.features import Context
from banditsim.policies.nodes import Floats, Leaf, Node, Split, best_leaf, leaves, row_scores
from banditsim.policies.search.binning import BinnedFeatures, Splits
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.search.shallow import TIE, ShallowSearch, first_ranges, gains_over

FIRST_PIECES = 4


def top_down(
    axes: BinnedFeatures, scores: Floats, depth: int, min_leaf: int, budget: SearchBudget, *, lookahead: int
) -> tuple[Node, bool]:
    """Keep the root of the best tree of depth `lookahead`, and repeat on both sides. A lookahead of 1 is greedy search.

    Also says whether the tree is proven optimal.
    """
    if depth == 0:
        return best_leaf(scores), True
    search = ShallowSearch(axes, scores, min_leaf)
    share = 1 / max(1, depth - lookahead + 1)
    if min(depth, lookahead) == 1:
        tree = search.depth_one()
        proven = True
    else:
        tree, proven = search.depth_two(budget.part(0, share).with_time_share(share))
    if depth <= lookahead or search.finished:
        return tree, proven
    if isinstance(tree, Leaf):
        return tree, False
    del search
    sides = []
    for side, rows in enumerate(tree.rule.divide(axes.values, np.arange(axes.rows))):
        part = budget.part(share, 1).part(side / 2, (side + 1) / 2).with_time_share(1 / (2 - side))
        sides.append(
            top_down(axes.take(rows), scores.take(rows, axis=0), depth - 1, min_leaf, part, lookahead=lookahead)[0]
        )
    return Split(tree.rule, *sides), False


def exact(axes: BinnedFeatures, scores: Floats, depth: int, min_leaf: int, budget: SearchBudget) -> tuple[Node, bool]:
    """The best tree, and whether the search ran to its end."""
    tree, proven = top_down(axes, scores, depth, min_leaf, budget if depth <= 2 else budget.part(0, 0), lookahead=2)
    return (tree, proven) if proven or depth <= 2 else _DeepSearch(axes, scores, depth, min_leaf, tree).solve(budget)


def exact_seconds(context: Context, actions: int, depth: int) -> float:
    """A rough worst case for `exact` beyond depth 2. It depends on sizes alone, so results repeat on any machine."""
    splits = sum(len(np.unique(column)) - 1 for column in context.values.T) + 1
    return (2.0 * splits) ** (depth - 2) * depth_two_seconds(context, actions)


def depth_two_seconds(context: Context, actions: int) -> float:
    return 1e-3 + 1e-8 * len(context) * len(context.features) ** 2 * max(actions, 4) / 4


class _DeepSearch:
    """Bounds ranges of root splits as the shallow search does, with a whole search on each side for a bound."""

    def __init__(self, axes: BinnedFeatures, scores: Floats, depth: int, min_leaf: int, tree: Node) -> None:
        self.axes = axes
        self.scores = scores
        self.depth = depth
        self.min_leaf = min_leaf
        self._adopt(tree)

    def _adopt(self, tree: Node) -> None:
        self.tree = tree
        self.gains, upper = gains_over(self.scores, row_scores(tree, self.axes.values, self.scores))
        self.tie = TIE * upper

    def solve(self, budget: SearchBudget) -> tuple[Node, bool]:
        splits = self.axes.splits(self.min_leaf)
        firsts, lasts = first_ranges(splits, self.axes, FIRST_PIECES)
        waiting = [(-np.inf, first, last) for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)]
        while waiting and -waiting[0][0] > self.tie > 0:
            _, first, last = heapq.heappop(waiting)
            upper, rival = self._bound(splits, first, last, budget.quiet())
            if budget.spent:
                return self.tree, False
            if first < last and upper > self.tie:
                heapq.heappush(waiting, (-upper, first, (first + last) // 2))
                heapq.heappush(waiting, (-upper, (first + last) // 2 + 1, last))
            gain = self._gain(rival)
            old_tie = self.tie
            if gain > old_tie:
                self._adopt(rival)
                waiting = [(key + gain + self.tie - old_tie, *span) for key, *span in waiting]  # type: ignore[misc]
                heapq.heapify(waiting)
            if budget.progress is not None:
                budget.report(1 - sum(last - first + 1 for _, first, last in waiting) / len(splits.stop))
        return self.tree, True

    def _bound(self, splits: Splits, first: int, last: int, budget: SearchBudget) -> tuple[float, Node]:
        """A bound on a range, and the tree that joins its two best sides at its middle."""
        axis = int(splits.axis[first])
        start = splits.start[first]
        low = splits.stop[first]
        high = splits.stop[last]
        order = self.axes.layout.order[axis].astype(np.intp)
        gains = self.gains.copy()
        gains[order[low:high]] = np.maximum(gains[order[low:high]], 0.0)
        upper = 0.0
        sides = []
        for rows in (order[start:high], np.concatenate([order[:start], order[low:]])):
            side = self.axes.take(rows)
            sides.append(exact(side, gains[rows], self.depth - 1, self.min_leaf, budget)[0])
            upper += row_scores(sides[-1], side.values, gains[rows]).sum()
        return upper, Split(self.axes.rule(axis, splits.stop[(first + last) // 2]), *sides)

    def _gain(self, rival: Node) -> float:
        reached = list(leaves(rival, self.axes.values, np.arange(self.axes.rows)))
        if min(len(rows) for _, _, rows in reached) < self.min_leaf:
            return -np.inf
        return sum(self.gains[rows, leaf.action].sum() for leaf, _, rows in reached)
