"""Exact search to depth 2, by branch and bound over ranges of root splits."""

import threading
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.structs import aligned_zeros
from banditsim.policies.nodes import Floats, Indices, Integers, Leaf, Node, Split, SplitRule, best_leaf, row_scores
from banditsim.policies.search.binning import BinnedFeatures, Splits
from banditsim.policies.search.bounds import (
    LANES,
    Bounds,
    Ranges,
    bound_ranges,
    bounds_for,
    fill_histograms,
    workspace_for,
)
from banditsim.policies.search.budget import SearchBudget
from banditsim.policies.search.histogram import Histograms
from banditsim.policies.search.local import refine

TIE = 1e-11  # totals closer than this share of all that is left to gain count as equal
FIRST_PIECES = 8
PIECES = 4
CHEAP_RANGES = 120  # so few cost less than another round would
WARM_ROWS = 10_000
WARM_SHARE = 0.9  # of all gains, still left after the best single split
GROWTH = 1.2  # of a round over the one before
ROUND_CELLS = 8_000_000  # ranges times axes, which is what a round holds in memory


def cut_ranges(first: Integers, last: Integers, pieces: Integers | int) -> tuple[Integers, Integers, Integers]:
    """Cut ranges of whole numbers into even pieces: each piece's first and last number, and the range it came from."""
    sizes = last - first + 1
    counts = np.minimum(sizes, pieces)
    parent = np.repeat(np.arange(len(sizes)), counts)
    piece = np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]
    first = first[parent]
    sizes = sizes[parent]
    counts = counts[parent]
    return first + sizes * piece // counts, first + sizes * (piece + 1) // counts - 1, parent


def first_ranges(splits: Splits, axes: BinnedFeatures, pieces: int) -> tuple[Integers, Integers]:
    """Ranges that cover every split. Categories have no order, so each is a range of its own."""
    edges = np.searchsorted(splits.axis, np.arange(len(axes) + 1))
    return cut_ranges(edges[:-1], edges[1:] - 1, np.where(axes.layout.categorical, axes.rows, pieces))[:2]


class Frontier(NamedTuple):
    """The ranges of root splits that are not ruled out yet."""

    first: Integers  # positions in the list of splits
    last: Integers
    upper: Floats  # a bound on the gain over the best tree so far
    row_by_row: NDArray[np.bool_]
    open: NDArray[np.bool_]

    @classmethod
    def of(cls, splits: Splits, axes: BinnedFeatures, pieces: int) -> "Frontier":
        first, last = first_ranges(splits, axes, pieces)
        return cls(first, last, np.full(len(first), np.inf), first == last, np.ones((len(first), 2, len(axes)), bool))

    @property
    def size(self) -> int:
        return len(self.first)

    @property
    def columns(self) -> tuple[Any, ...]:
        return tuple(self)

    def take(self, which: Integers) -> "Frontier":
        return Frontier(*(column.take(which, axis=0) for column in self.columns))

    def joined(self, other: "Frontier") -> "Frontier":
        return Frontier(*map(np.concatenate, zip(self.columns, other.columns, strict=True)))

    def most_promising(self, count: int) -> tuple["Frontier", "Frontier"]:
        """So many ranges, in the order of their splits, and the rest."""
        ranked = np.argsort(-self.upper, kind="stable")
        chosen = ranked[:count]
        return self.take(chosen[np.argsort(self.first[chosen])]), self.take(ranked[count:])

    def after(self, gain: float, tie: float) -> "Frontier":
        """What can still win once the best tree has improved."""
        return self._replace(upper=self.upper - gain).take(np.flatnonzero(self.upper - gain > tie))

    def cut(self, pieces: Integers | int, *, row_by_row: NDArray[np.bool_]) -> "Frontier":
        first, last, parent = cut_ranges(self.first, self.last, pieces)
        return Frontier(first, last, self.upper[parent], row_by_row[parent] | (first == last), self.open[parent])


def gains_over(scores: Floats, reference: Floats) -> tuple[Floats, float]:
    """Scores minus each row's reference, and the sum of all gains.

    No better tree takes a loss larger than all gains together, so such losses are capped: they would drown the rest.
    """
    gains = scores - reference[:, None]
    upper = float(np.maximum(gains, 0.0).sum())
    return np.maximum(gains, -2.0 * upper, out=gains), upper


def _part_of(table: Any, part: slice) -> Any:
    return type(table)(*(column[part] for column in table))


class ShallowSearch:
    """The best tree so far, and the gains over it that every bound is made of."""

    def __init__(self, axes: BinnedFeatures, scores: Floats, min_leaf: int) -> None:
        self.axes = axes
        self.scores = scores
        self.min_leaf = min_leaf
        self.promising = np.arange(len(axes))
        self._each_thread = threading.local()
        self._adopt(best_leaf(scores))

    def _adopt(self, tree: Node) -> None:
        self.tree = tree
        gains, upper = gains_over(self.scores, row_scores(tree, self.axes.values, self.scores))
        self.tie = TIE * upper
        self.finished = upper == 0 or not len(self.axes)
        if self.finished:
            return
        actions = gains.shape[1]
        width = -(-actions // LANES) * LANES
        self.gains = (
            gains if width == actions else np.pad(gains, [(0, 0), (0, width - actions)], constant_values=-2 * upper)
        )
        self.totals = aligned_zeros(len(self.axes), int(self.axes.layout.bins.max()), 2 * width + LANES)
        fill_histograms(self.axes.layout, self.gains, self.totals)

    def _bound(self, root: int, ranges: Ranges, found: Bounds) -> Bounds:
        layout = self.axes.layout
        if not hasattr(self._each_thread, "work"):
            self._each_thread.work = workspace_for(layout, self.gains.shape[1])
        gains = self.gains.take(layout.order[root], axis=0)
        work = self._each_thread.work
        bound_ranges(
            layout, gains, self.totals, root, ranges, self.promising, self.min_leaf, self.tie / 16, work, found
        )
        return found

    def _exactly(self, root: int, start: int, stop: int, unsettled: NDArray[np.bool_]) -> Bounds:
        start_at = np.array([start], np.int64)
        stop_at = np.array([stop], np.int64)
        ranges = Ranges(start_at, stop_at, stop_at, np.array([True]), unsettled[None].copy())
        return self._bound(root, ranges, bounds_for(ranges))

    def _grow(self, found: Bounds, side: int, rows: Indices) -> Node:
        if found.axis[0, side] < 0:
            return self._leaf(rows)
        return self._stump(self.axes.rule(found.axis[0, side], found.stop[0, side]), rows)

    def _stump(self, rule: SplitRule, rows: Indices) -> Split:
        return Split(rule, *map(self._leaf, rule.divide(self.axes.values, rows)))

    def _leaf(self, rows: Indices) -> Leaf:
        return best_leaf(self.gains.take(rows, axis=0)[:, : self.scores.shape[1]])

    def _try_root(self, root: int, start: int, stop: int, unsettled: NDArray[np.bool_]) -> float:
        """Adopt the best tree with this root split if it is better, and return by how much."""
        found = self._exactly(root, start, stop, unsettled)
        gain = float(found.best.sum())
        if gain <= self.tie:
            return 0.0
        rule = self.axes.rule(root, stop)
        yes, no = rule.divide(self.axes.values, np.arange(self.axes.rows))
        self._adopt(Split(rule, self._grow(found, 0, yes), self._grow(found, 1, no)))
        return gain

    def depth_one(self) -> Node:
        """Rounding can hide a small gain beside a huge one, so a search that gains hugely is repeated."""
        while not self.finished:
            everything = np.repeat([[False], [True]], len(self.axes), axis=1)
            found = self._exactly(0, 0, 0, everything)
            tie = self.tie
            self.promising = np.argsort(-found.by_axis[0, 1], kind="stable")
            if found.best[0, 1] > tie:
                self._adopt(self._grow(found, 1, np.arange(self.axes.rows)))
            if self.tie > tie / 100:
                break
        return self.tree

    def _start_from_bins(self) -> None:
        """Where one split gains next to nothing, the bounds are loose, and a good first tree saves most."""
        binned = Histograms(self.axes.context)
        binned.categories = {}  # no sets: they are not this search's kind of split
        tree = refine(binned, binned.search(self.scores, 2, self.min_leaf), self.scores, self.min_leaf)[-1]
        if row_scores(tree, self.axes.values, self.gains).sum() > self.tie:
            self._adopt(tree)

    def depth_two(self, budget: SearchBudget) -> tuple[Node, bool]:
        """The best tree, and whether the search ran to its end."""
        leaf_tie = self.tie
        self.depth_one()
        if not self.finished and self.axes.rows >= WARM_ROWS and self.tie > WARM_SHARE * leaf_tie:
            self._start_from_bins()
        if self.finished:
            return self.tree, True
        splits = self.axes.splits(self.min_leaf)
        waiting = Frontier.of(splits, self.axes, FIRST_PIECES)
        # A round sweeps the rows whatever it bounds, so it takes about as many ranges as cost the same again.
        quota = float(max(waiting.size, len(self.axes) * self.axes.bin_size))
        done = 0.0
        while waiting.size and not self.finished:
            taken, waiting = waiting.most_promising(int(min(quota, ROUND_CELLS / len(self.axes))))
            step = (1 - done) * taken.size / (4 * taken.size + waiting.size)
            found = self._bound_all(splits, taken, budget.part(done, done + step))
            if found is None:
                return self.tree, False
            waiting = self._narrow(splits, taken, found, waiting)
            quota = quota * GROWTH
            done = done + step
        return self.tree, True

    def _bound_all(self, splits: Splits, taken: Frontier, budget: SearchBudget) -> Bounds | None:
        """None if time ran out."""
        ranges = Ranges(
            splits.start[taken.first], splits.stop[taken.first], splits.stop[taken.last], taken.row_by_row, taken.open
        )
        found = bounds_for(ranges)
        roots = splits.axis[taken.first]

        def bound_root(part: slice) -> bool:
            if budget.spent:
                return False
            self._bound(int(roots[part.start]), _part_of(ranges, part), _part_of(found, part))
            return True

        edges = [0, *(np.flatnonzero(np.diff(roots)) + 1).tolist(), len(roots)]
        parts = [slice(*pair) for pair in pairwise(edges)]
        return found if all(budget.map(bound_root, parts, size=self.axes.rows * len(self.axes))) else None

    def _narrow(self, splits: Splits, taken: Frontier, found: Bounds, waiting: Frontier) -> Frontier:
        """Try the most promising range, drop what can no longer win, and cut up the rest."""
        upper = found.best.sum(axis=1)
        at = int(upper.argmax())
        old_tie = self.tie
        gain = 0.0
        if upper[at] > old_tie:
            middle = (taken.first[at] + taken.last[at]) // 2
            gain = self._try_root(int(splits.axis[middle]), splits.start[middle], splits.stop[middle], taken.open[at])
            if not gain and taken.first[at] == taken.last[at]:
                upper[at] = -np.inf
        spent = gain + self.tie - old_tie  # bounds carry the rounding of the tree that they were measured from
        still_open = found.by_axis + found.best[:, ::-1, None] > spent
        alive = taken._replace(upper=upper, open=still_open).after(spent, self.tie)
        narrow = splits.stop[alive.last] - splits.stop[alive.first] <= self.axes.bin_size
        if alive.size * PIECES < CHEAP_RANGES:
            refined = alive.cut(CHEAP_RANGES // max(alive.size, 1), row_by_row=np.ones(alive.size, bool))
        else:  # before a narrow range is cut up, a closer look may rule it out
            refined = alive.cut(np.where(narrow & ~alive.row_by_row, 1, PIECES), row_by_row=narrow)
        return waiting.after(spent, self.tie).joined(refined)
