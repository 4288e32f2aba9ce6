"""Fast search over binned features, for a learner that searches the same rows many times.

A histogram of the scores for each pair of features gives every tree of depth 2 whose thresholds lie on bin edges
(Demirovic et al., MurTree, JMLR 2022). The time does not depend on the scores. `local.refine` frees the thresholds.
"""

import copy
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Flags, Floats, Integers, Matrix, aligned_zeros
from banditsim.jit.vectors import add, larger, largest, store, subtract, with_first
from banditsim.policies.nodes import Indices, Leaf, Node, Split, SplitRule, best_leaf
from banditsim.policies.search.bounds import LANES, load, splat
from banditsim.tuning import FEW_CATEGORIES, KEPT_FEATURES

BINS = 48
_EDGE_ROWS = 20_000

Codes = Annotated[NDArray[np.uint8], np.uint8, 1]
_CodeMatrix = Annotated[NDArray[np.uint8], np.uint8, 2]
_Sides = Annotated[NDArray[np.float64], np.float64, 4]  # axis x cut x side x lane
_SecondCuts = Annotated[NDArray[np.int64], np.int64, 4]


@dataclass(frozen=True)
class Axis:
    """One way to bin the rows. A cut takes the bins up to one if the axis is `ordered`, and else that bin alone."""

    feature: int
    bins: int
    ordered: bool = True
    edges: Floats | None = None  # of a number: each bin's largest value
    missing_first: bool = False
    bin_of: Codes | None = None  # of each category, and last of a missing cell

    def rule(self, cut: int) -> SplitRule:
        if self.edges is None:
            assert self.bin_of is not None
            return category_rule(self.feature, self.bin_of <= cut if self.ordered else self.bin_of == cut)
        if self.missing_first and not cut:
            return SplitRule(self.feature, missing=True)
        return SplitRule(self.feature, float(self.edges[cut - self.missing_first]), missing=self.missing_first)


def category_rule(feature: int, members: NDArray[np.bool_]) -> SplitRule:
    """`members` has an entry for each category, and a last one for missing cells."""
    return SplitRule(feature, categories=tuple(np.flatnonzero(members[:-1]).tolist()), missing=bool(members[-1]))


def _bin_edges(column: Floats) -> Floats:
    """Quantiles that crowd towards both ends, where a small group would drown in a bin of the usual size."""
    sample = np.sort(column[:: len(column) // _EDGE_ROWS + 1])
    sample = sample[: len(sample) - np.count_nonzero(np.isnan(sample))]
    distinct = np.unique(sample)
    if len(distinct) >= BINS:
        shares = (1 - np.cos(np.pi * np.arange(1, BINS - 1) / (BINS - 1))) / 2
        distinct = np.unique(sample[(shares * len(sample)).astype(np.intp)])
    return np.append(distinct[distinct < np.fmax.reduce(column)], np.inf)


class Histograms:
    """Rows of context in bins. With `tested`, many categories form sets only where their scores differ beyond chance.

    A search returns a tree for each depth from 1 up, since the shallower ones come almost free.
    """

    def __init__(self, context: Context, *, tested: bool = False) -> None:
        self.context = context
        self.values = context.values
        self.tested = tested
        self.axes: list[Axis] = []
        self.codes: list[Codes] = []
        self.categories: dict[int, NDArray[np.int32]] = {}
        for at, feature in enumerate(context.features):
            column = np.ascontiguousarray(self.values[:, at])
            if feature.categories is None:
                self._add_number(at, column)
            else:
                self._add_categories(at, np.where(column >= 0, column, len(feature.categories)).astype(np.int32))

    def __len__(self) -> int:
        return len(self.values)

    def _add_number(self, feature: int, column: Floats) -> None:
        edges = _bin_edges(column)
        codes = np.empty(len(column), np.uint8)
        _digitise(column, np.pad(edges, (0, 64 - len(edges)), "edge"), len(edges), codes)
        has_missing = bool(codes.max() == len(edges))
        if len(edges) + has_missing > 1:
            self.axes.append(Axis(feature, len(edges) + has_missing, edges=edges))
            self.codes.append(codes)
        if has_missing and len(edges) > 1:
            self.axes.append(Axis(feature, len(edges) + 1, edges=edges, missing_first=True))
            self.codes.append((codes + np.uint8(1)) % np.uint8(len(edges) + 1))

    def _add_categories(self, feature: int, codes: NDArray[np.int32]) -> None:
        """The commonest categories get a bin each, and the rest share the last."""
        counts = np.bincount(codes, minlength=self.levels(feature))
        ranks = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), BINS - 1).astype(np.uint8)
        present = int(np.count_nonzero(counts))
        if present > 1:
            self.axes.append(Axis(feature, min(present, BINS), ordered=False, bin_of=ranks))
            self.codes.append(ranks[codes])
            self.categories[feature] = codes

    def levels(self, feature: int) -> int:
        """A feature's categories, with missing as one more."""
        return len(self.context.features[feature].categories or ()) + 1

    def take(self, rows: Indices) -> Self:
        part = copy.copy(self)
        part.context = Context(self.context.features, self.values.take(rows, axis=0))
        part.values = part.context.values
        part.codes = [codes.take(rows) for codes in self.codes]
        part.categories = {feature: codes.take(rows) for feature, codes in self.categories.items()}
        return part

    def set_axes(self, scores: Matrix) -> list[Axis]:
        """Categories in the order of their mean scores, along the two directions in which those differ most.

        For two actions, the best set is a run at one end of this order (Fisher, 1958).
        """
        found = []
        centred = None
        for feature, codes in self.categories.items():
            counts = np.bincount(codes, minlength=self.levels(feature))
            present = np.count_nonzero(counts)
            if present <= 3:
                continue
            if centred is None:
                centred = scores - scores.mean(axis=0)
                centred -= centred.mean(axis=1, keepdims=True)
            totals: Floats = np.column_stack([np.bincount(codes, column, len(counts)) for column in centred.T])
            if self.tested and present > FEW_CATEGORIES and not self._differ(codes, centred, totals):
                continue
            rows = np.maximum(counts, 1)[:, None]
            for direction in np.linalg.svd(totals / np.sqrt(rows), full_matrices=False)[2][
                : min(scores.shape[1] - 1, 2)
            ]:
                ranks = np.argsort(np.argsort(totals / rows @ direction, kind="stable"))
                bins = min(len(counts), BINS)
                found.append(Axis(feature, bins, bin_of=(ranks * bins // len(counts)).astype(np.uint8)))
        return found

    def _differ(self, codes: NDArray[np.int32], centred: Floats, totals: Floats) -> bool:
        """A chi-square test for each action, at 5% over all actions and features."""
        from scipy.special import chdtrc

        squares = np.column_stack([np.bincount(codes, column**2, len(totals)) for column in centred.T])
        statistics = np.divide(totals**2, squares, out=np.zeros_like(totals), where=squares > 0).sum(axis=0)
        p_value = chdtrc(np.count_nonzero(squares.any(axis=1)), statistics.max())
        return bool(p_value * centred.shape[1] * len(self.categories) < 0.05)

    def search(self, scores: Matrix, depth: int, min_leaf: int, *, screen: bool = False) -> list[Node]:
        """The best tree of depth 1 and of depth 2. Deeper trees take each split as the root of the best of depth 2."""
        sets = self.set_axes(scores)
        axes = self.axes + sets
        codes = self.codes + [axis.bin_of[self.categories[axis.feature]] for axis in sets if axis.bin_of is not None]
        if screen and depth > 1:
            kept = self._screened(axes, codes, scores, min_leaf)
            axes = [axes[at] for at in kept]
            codes = [codes[at] for at in kept]
        if not axes:
            return [best_leaf(scores)] * depth
        cuts = _Cuts(axes, codes, scores, min_leaf, pairs=depth > 1)
        trees = [cuts.tree(1)] if depth == 1 else [cuts.tree(1), cuts.tree(2)]
        root = trees[-1]
        if depth <= 2 or not isinstance(root, Split):
            return trees + trees[-1:] * (depth - len(trees))
        sides = root.rule.divide(self.values, np.arange(len(self)))
        yes, no = (self.take(rows).search(scores[rows], depth - 1, min_leaf, screen=screen) for rows in sides)
        return trees + [Split(root.rule, *pair) for pair in zip(yes[1:], no[1:], strict=True)]

    def _screened(self, axes: list[Axis], codes: list[Codes], scores: Matrix, min_leaf: int) -> list[int]:
        """The axes of the features with the best single splits: of all rows, and of each side of the best one."""
        if not axes:
            return []
        searches = [_Cuts(axes, codes, scores, min_leaf, pairs=False)]
        stump = searches[0].tree(1)
        if isinstance(stump, Split):
            yes = stump.rule.holds(self.values[:, stump.rule.feature])
            searches += [_Cuts(axes, codes, scores * side[:, None], min_leaf, pairs=False) for side in (yes, ~yes)]
        rankings = np.column_stack([np.argsort(-each.stumps.max(axis=1), kind="stable") for each in searches])
        kept = list(dict.fromkeys(axes[at].feature for at in rankings.ravel()))[:KEPT_FEATURES]
        return [at for at, axis in enumerate(axes) if axis.feature in kept]


class _Cuts:
    """The total of the best tree under each root cut. Lane 0 counts rows; the others are scores less action 0's."""

    def __init__(self, axes: list[Axis], codes: list[Codes], scores: Matrix, min_leaf: int, *, pairs: bool) -> None:
        self.axes = axes
        self.actions = scores.shape[1]
        width = -(-scores.shape[1] // LANES) * LANES
        self.codes = codes
        self.lanes = aligned_zeros(len(scores), width)
        _fill_lanes(np.ascontiguousarray(scores), self.lanes)
        self.sides = aligned_zeros(len(axes), BINS, 2, width)
        self.cells = aligned_zeros(BINS, BINS, width)
        self.best = np.full((len(axes), BINS, 2), -np.inf)
        self.second = np.full((len(axes), BINS, 2, 2), -1)  # axis and cut; -1 for a leaf
        arrays = np.stack(codes), np.array([axis.bins for axis in axes]), np.array([axis.ordered for axis in axes])
        _single_cuts(*arrays, self.lanes, float(min_leaf), self.sides, self.best)
        self.stumps = self.best.sum(axis=2)
        self.tie = 1e-11 * float(np.abs(self.sides[..., 1:]).max(initial=0.0))
        if pairs:
            _paired_cuts(*arrays, self.lanes, float(min_leaf), self.tie, self.sides, self.cells, self.best, self.second)

    def _leaf(self, totals: Floats) -> Leaf:
        return Leaf(int(np.append(0.0, totals[1 : self.actions]).argmax()))

    def _members(self, axis: int, cut: int) -> NDArray[np.bool_]:
        return self.codes[axis] <= cut if self.axes[axis].ordered else self.codes[axis] == cut

    def tree(self, depth: int) -> Node:
        totals = self.stumps if depth == 1 else self.best.sum(axis=2)
        whole = self.sides[0, 0].sum(axis=0)
        if not totals.max() > whole[1:].max(initial=0.0) + self.tie:
            return self._leaf(whole)
        if depth > 1 and totals.max() <= self.stumps.max() + self.tie:
            return self.tree(1)
        axis, cut = divmod(int(totals.argmax()), BINS)
        children: list[Node] = []
        for side, (other, other_cut) in enumerate(self.second[axis, cut].tolist()):
            if depth == 1 or other < 0:
                children.append(self._leaf(self.sides[axis, cut, side]))
                continue
            yes = ((self._members(axis, cut) != side) & self._members(other, other_cut)) @ self.lanes
            leaves = self._leaf(yes), self._leaf(self.sides[axis, cut, side] - yes)
            children.append(Split(self.axes[other].rule(other_cut), *leaves))
        return Split(self.axes[axis].rule(cut), *children)


@kernel(nogil=True)
def _digitise(column: Floats, edges: Floats, missing: int, codes: Codes) -> None:
    """A binary search of 64 edges without branches."""
    for row in range(len(column)):
        value = column[row]
        at = 0
        for step in (32, 16, 8, 4, 2, 1):
            at += step * (edges[np.uint64(at + step - 1)] < value)
        codes[row] = at if value == value else missing


@kernel(nogil=True)
def _fill_lanes(scores: Matrix, lanes: Matrix) -> None:
    for row in range(len(scores)):
        lanes[row, 0] = 1.0
        for action in range(1, scores.shape[1]):
            lanes[row, action] = scores[row, action] - scores[row, 0]


@inner(inline="always")
def _add_to(target: Cube, first: Any, second: Any, vector: Any, lane: int) -> None:
    store(target, (first, second, lane), add(load(target, (first, second, lane)), vector))


@kernel(nogil=True)
def _single_cuts(
    codes: _CodeMatrix, bins: Integers, ordered: Flags, lanes: Matrix, min_leaf: float, sides: _Sides, best: Cube
) -> None:
    """The totals on both sides of every cut, and what each side is worth as a leaf."""
    for axis in range(len(codes)):
        own = sides[axis]
        for lane in range(0, lanes.shape[1], LANES):
            for row in range(len(lanes)):
                _add_to(own, codes[axis, row], 0, load(lanes, (row, lane)), lane)
            total = splat(0.0)
            for cut in range(bins[axis]):
                total = add(total, load(own, (cut, 0, lane)))
                if ordered[axis]:
                    store(own, (cut, 0, lane), total)
            for cut in range(bins[axis]):
                store(own, (cut, 1, lane), subtract(total, load(own, (cut, 0, lane))))
        for cut in range(bins[axis]):
            for side in range(2):
                if own[cut, side, 0] >= min_leaf:
                    best[axis, cut, side] = 0.0
                    for lane in range(1, lanes.shape[1]):
                        best[axis, cut, side] = max(best[axis, cut, side], own[cut, side, lane])


@inner(inline="always")
def _offer(best: Cube, second: _SecondCuts, axis: int, cut: int, side: int, total: float, other: int, at: int) -> None:
    best[axis, cut, side] = total
    second[axis, cut, side, 0] = other
    second[axis, cut, side, 1] = at


@inner()
def _both_yes(
    codes: _CodeMatrix, bins: Integers, ordered: Flags, lanes: Matrix, one: int, other: int, cells: Cube
) -> None:
    """For each pair of cuts of two axes, the totals of the rows on the yes side of both."""
    first = codes[one]
    second = codes[other]
    for lane in range(0, lanes.shape[1], LANES):
        for cut in range(bins[one]):
            for at in range(bins[other]):
                store(cells, (cut, at, lane), splat(0.0))
    if lanes.shape[1] == LANES:
        for row in range(len(lanes)):
            _add_to(cells, first[row], second[row], load(lanes, (row, 0)), 0)
    else:
        for row in range(len(lanes)):
            for lane in range(0, lanes.shape[1], LANES):
                _add_to(cells, first[row], second[row], load(lanes, (row, lane)), lane)
    for lane in range(0, lanes.shape[1], LANES):
        for cut in range(bins[one]):
            run = splat(0.0)
            for at in range(bins[other]):
                run = add(run, load(cells, (cut, at, lane))) if ordered[other] else load(cells, (cut, at, lane))
                above = load(cells, (cut - 1, at, lane)) if cut and ordered[one] else splat(0.0)
                store(cells, (cut, at, lane), add(run, above))


@kernel(nogil=True)
def _paired_cuts(
    codes: _CodeMatrix,
    bins: Integers,
    ordered: Flags,
    lanes: Matrix,
    min_leaf: float,
    tie: float,
    sides: _Sides,
    cells: Cube,
    best: Cube,
    second: _SecondCuts,
) -> None:
    """Raise `best` by the best second cut on each side. Two cuts make four leaves, whichever of them is the root."""
    for one in range(len(codes)):
        for other in range(one, len(codes)):
            _both_yes(codes, bins, ordered, lanes, one, other, cells)
            for cut in range(bins[one]):
                for at in range(bins[other]):
                    yes_yes = splat(0.0)
                    yes_no = splat(0.0)
                    no_yes = splat(0.0)
                    no_no = splat(0.0)
                    for lane in range(lanes.shape[1] - LANES, -1, -LANES):
                        both = load(cells, (cut, at, lane))
                        later = subtract(load(sides, (other, at, 0, lane)), both)
                        yes_yes = larger(yes_yes, _scores(both, lane))
                        no_yes = larger(no_yes, _scores(later, lane))
                        yes_no = larger(yes_no, _scores(subtract(load(sides, (one, cut, 0, lane)), both), lane))
                        no_no = larger(no_no, _scores(subtract(load(sides, (one, cut, 1, lane)), later), lane))
                    rows = cells[cut, at, 0]
                    later_rows = sides[other, at, 0, 0] - rows
                    yy = largest(yes_yes) if rows >= min_leaf else -np.inf
                    yn = largest(yes_no) if sides[one, cut, 0, 0] - rows >= min_leaf else -np.inf
                    ny = largest(no_yes) if later_rows >= min_leaf else -np.inf
                    nn = largest(no_no) if sides[one, cut, 1, 0] - later_rows >= min_leaf else -np.inf
                    if yy + yn > best[one, cut, 0] + tie:
                        _offer(best, second, one, cut, 0, yy + yn, other, at)
                    if ny + nn > best[one, cut, 1] + tie:
                        _offer(best, second, one, cut, 1, ny + nn, other, at)
                    if yy + ny > best[other, at, 0] + tie:
                        _offer(best, second, other, at, 0, yy + ny, one, cut)
                    if yn + nn > best[other, at, 1] + tie:
                        _offer(best, second, other, at, 1, yn + nn, one, cut)


@inner(inline="always")
def _scores(totals: Any, lane: int) -> Any:
    """Without the count of rows: action 0 scores 0."""
    return totals if lane else with_first(totals, 0.0)
