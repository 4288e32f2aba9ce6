"""Compiled upper bounds on what one more split can gain on each side of a range of root splits.

A *gain* is a row's score for an action minus its score under the best tree so far. A range of root splits leaves some
rows undecided. Giving them to both sides, with their gains and without their losses, bounds every split in the range,
and costs nothing wherever a rival tree agrees with the best one. The same idea bounds all the thresholds inside one
bin of a second axis, so only the few bins that could hold the best threshold are read row by row.

A histogram has a line a bin: the sums of gains for each action, then the sums of losses, then the count of rows.
Tables of actions are padded to a multiple of LANES.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Flags, Floats, IntegerMatrix, Integers, Matrix, aligned_zeros
from banditsim.jit.vectors import add, larger, largest, largest_other, multiply, sources, store, subtract
from banditsim.policies.search.binning import SortedAxes

LANES = 4  # actions in one vector
load, splat = sources(LANES)

FEW_BINS = 6


class Ranges(NamedTuple):
    """Root splits of one axis, in order. Places start..low answer yes, low..high are undecided, the rest answer no."""

    start: Integers
    low: Integers
    high: Integers
    row_by_row: Flags  # whether to read promising bins row by row, or settle for their bounds
    open: Annotated[NDArray[np.bool_], np.bool_, 3]  # range x side x axis: the second splits that are not ruled out yet


class Bounds(NamedTuple):
    """By range and side. Read row_by_row and with no row undecided, `best` is attained."""

    best: Matrix
    axis: IntegerMatrix  # of the best second split, or -1 for a leaf
    stop: IntegerMatrix  # where its yes side ends
    by_axis: Cube  # range x side x axis


class Workspace(NamedTuple):
    to_low: Matrix  # the histogram of places start..low
    to_high: Matrix  # and of start..high
    below: Matrix  # one side's totals over the bins before each bin
    upper: Matrix  # its gains inside each bin
    rows: Floats  # its rows before each bin
    bound: Floats
    running: Matrix


def bounds_for(ranges: Ranges) -> Bounds:
    sides = ranges.open.shape[:2]
    return Bounds(
        np.full(sides, -np.inf), np.full(sides, -1), np.zeros(sides, np.int64), np.full(ranges.open.shape, -np.inf)
    )


def workspace_for(layout: SortedAxes, width: int) -> Workspace:
    room = int(layout.bins.max()) + 1
    shapes = [(room, 2 * width + LANES)] * 2 + [(room, width)] * 2 + [(room,)] * 2 + [(3, width)]
    return Workspace(*(aligned_zeros(*shape) for shape in shapes))


@inner(inline="always")
def _add_to_bin(histogram: Matrix, line: int, gains: Matrix, row: int) -> None:
    width = gains.shape[1]
    for lane in range(0, width, LANES):
        both = load(gains, (row, lane))
        gain = larger(both, splat(0.0))
        store(histogram, (line, lane), add(load(histogram, (line, lane)), gain))
        store(histogram, (line, width + lane), add(load(histogram, (line, width + lane)), subtract(both, gain)))
    histogram[line, np.uint64(2 * width)] += 1.0


@kernel(nogil=True)
def fill_histograms(layout: SortedAxes, gains: Matrix, totals: Cube) -> None:
    """Every axis's histogram of all rows."""
    for axis in range(len(totals)):
        histogram = totals[axis]
        bin_of = layout.bin_of[axis]
        for row in range(len(gains)):
            _add_to_bin(histogram, bin_of[row], gains, row)


@inner()
def _advance(histogram: Matrix, bin_of: Any, order: Any, gains: Matrix, first: int, stop: int) -> None:
    for place in range(np.uint64(first), np.uint64(stop)):
        _add_to_bin(histogram, bin_of[order[place]], gains, place)


@inner()
def _copy(target: Matrix, source: Matrix, bins: int, factor: float) -> None:
    for line in range(bins):
        for lane in range(0, target.shape[1], LANES):
            store(target, (line, lane), multiply(load(source, (line, lane)), splat(factor)))


@inner()
def _accumulate(work: Workspace, total: Matrix, bins: int, side: int) -> None:
    """Running totals of one side, whose undecided rows bring their gains and leave their losses."""
    width = work.below.shape[1]
    for lane in range(0, width, LANES):
        below = splat(0.0)
        count = 0.0
        for line in range(np.uint64(bins)):
            if side == 0:
                gain = load(work.to_high, (line, lane))
                loss = load(work.to_low, (line, width + lane))
                count += work.to_high[line, np.uint64(2 * width)]
            else:
                gain = subtract(load(total, (line, lane)), load(work.to_low, (line, lane)))
                loss = subtract(load(total, (line, width + lane)), load(work.to_high, (line, width + lane)))
                count += total[line, np.uint64(2 * width)] - work.to_low[line, np.uint64(2 * width)]
            below = add(below, add(gain, loss))
            store(work.upper, (line, lane), gain)
            store(work.below, (line + np.uint64(1), lane), below)
            work.rows[line + np.uint64(1)] = count


@inner()
def _bound_bins(work: Workspace, bins: int, min_leaf: int) -> int:
    """Bound the thresholds in each bin and return the most promising bin. The two leaves take different actions."""
    top = 0
    top_bound = -np.inf
    for line in range(bins):
        left = splat(-np.inf)
        right = splat(-np.inf)
        pairs = splat(-np.inf)
        for lane in range(0, work.below.shape[1], LANES):
            upper = load(work.upper, (line, lane))
            yes = add(load(work.below, (line, lane)), upper)
            no = add(subtract(load(work.below, (bins, lane)), load(work.below, (line + 1, lane))), upper)
            pairs = larger(pairs, larger(add(yes, right), add(no, left)))  # same lane, different actions
            left = larger(left, yes)
            right = larger(right, no)
        bound = largest(larger(pairs, add(left, largest_other(right))))
        if work.rows[line + 1] < min_leaf or work.rows[bins] - work.rows[line] < min_leaf:
            bound = -np.inf
        work.bound[line] = bound
        if bound > top_bound:
            top = line
            top_bound = bound
    return top


@inner()
def _whole_bins(work: Workspace, bins: int, first: int, stop: int, min_leaf: int) -> float:
    """The gain of setting a run of bins against the rest."""
    count = work.rows[stop] - work.rows[first]
    if count < min_leaf or work.rows[bins] - count < min_leaf:
        return -np.inf
    left = splat(-np.inf)
    right = splat(-np.inf)
    for lane in range(0, work.below.shape[1], LANES):
        yes = subtract(load(work.below, (stop, lane)), load(work.below, (first, lane)))
        left = larger(left, yes)
        right = larger(right, subtract(load(work.below, (bins, lane)), yes))
    return largest(left) + largest(right)


@inner()
def _inside_bin(
    layout: SortedAxes,
    gains: Matrix,
    work: Workspace,
    root: int,
    span: Any,
    side: int,
    axis: int,
    line: int,
    min_leaf: int,
) -> tuple[float, int]:
    """The best threshold within or at the end of a bin, and its place."""
    start, low, high = span
    bins = layout.bins[axis]
    count = work.rows[line]
    order = layout.order[axis]
    place_of = layout.place[root]
    cut_after = layout.cut_after[axis]
    for lane in range(0, gains.shape[1], LANES):
        store(work.running, (0, lane), load(work.below, (line, lane)))
    best = -np.inf
    stop = 0
    for at in range(np.uint64(layout.edges[axis, line]), np.uint64(layout.edges[axis, line + 1])):
        place = place_of[order[at]]
        surely = (start <= place) & (place < low)
        perhaps = (start <= place) & (place < high)
        present, decided = (1.0 * perhaps, 1.0 * surely) if side == 0 else (1.0 - surely, 1.0 - perhaps)
        count += present
        left = splat(-np.inf)
        right = splat(-np.inf)
        for lane in range(0, gains.shape[1], LANES):
            both = load(gains, (place, lane))
            gain = larger(both, splat(0.0))
            step = add(multiply(gain, splat(present)), multiply(subtract(both, gain), splat(decided)))
            yes = add(load(work.running, (0, lane)), step)
            store(work.running, (0, lane), yes)
            left = larger(left, yes)
            right = larger(right, subtract(load(work.below, (bins, lane)), yes))
        value = largest(left) + largest(right)
        if value > best and cut_after[at] and min_leaf <= count <= work.rows[bins] - min_leaf:
            best = value
            stop = int(np.int64(at)) + 1
    return best, stop


@inner()
def _best_split(
    layout: SortedAxes, gains: Matrix, work: Workspace, root: int, span: Any, side: int, axis: int, wanted: Any
) -> tuple[float, int, float]:
    """The gain and place (0 for a leaf) of the best split found, and a bound on all the axis's splits.

    Bins that cannot beat `enough` are bounded and not read.
    """
    min_leaf, enough, rounding, row_by_row = wanted
    bins = layout.bins[axis]
    categorical = layout.categorical[axis]
    best = -np.inf
    stop = 0
    for lane in range(0, gains.shape[1], LANES):
        best = max(best, largest(load(work.below, (bins, lane))))
    top = 0 if categorical else _bound_bins(work, bins, min_leaf)
    bound = best
    reads = 0
    for turn in range(bins):
        line = top if turn == 0 else 0 if turn == top else turn
        if not categorical and work.bound[line] <= max(best, enough) + rounding:
            bound = max(bound, work.bound[line])
            if turn == 0:
                break
            continue
        if layout.uniform[axis, line]:
            value = _whole_bins(work, bins, line if categorical else 0, line + 1, min_leaf)
            place = layout.edges[axis, line + 1]
        elif row_by_row or reads < FEW_BINS:
            value, place = _inside_bin(layout, gains, work, root, span, side, axis, line, min_leaf)
            if turn == 0 and not row_by_row:
                for other in range(bins):
                    reads += work.bound[other] > max(value, best, enough) + rounding
        else:
            value = work.bound[line]
            place = 0
        if value > best + rounding:
            best = value
            stop = place
    return best, stop, max(bound, best)


@inner(inline="always")
def _add_row(running: Matrix, line: int, gains: Matrix, place: int) -> float:
    best = splat(-np.inf)
    for lane in range(0, gains.shape[1], LANES):
        total = add(load(running, (line, lane)), load(gains, (place, lane)))
        store(running, (line, lane), total)
        best = larger(best, total)
    return largest(best)


@inner()
def _own_axis(
    cut_after: Any, gains: Matrix, running: Matrix, ranges: Ranges, side: int, min_leaf: int, bounds: Any
) -> None:
    """Bound a second split on the root's own axis, by following the side's best split as it grows row by row.

    The general bound is too loose here: it could give the undecided rows, without their losses, a leaf to themselves.
    """
    rows = len(gains)
    grown = 0
    # Lines of `running`: the side, its outer leaf, and what that leaf adds to an action.
    total = 0
    outer = 1
    bonus = 2
    _copy(running, running, 3, 0.0)
    for turn in range(len(bounds)):
        at = turn if side == 0 else len(bounds) - 1 - turn
        least, most = (
            (ranges.low[at], ranges.high[at]) if side == 0 else (rows - ranges.high[at], rows - ranges.low[at])
        )
        best = splat(-np.inf)
        while least < most and grown < most:
            _add_row(running, total, gains, grown if side == 0 else rows - 1 - grown)
            grown += 1
            size = grown - min_leaf
            if size > 0:
                leaf = splat(_add_row(running, outer, gains, size - 1 if side == 0 else rows - size))
                if size >= min_leaf and cut_after[size - 1 if side == 0 else rows - 1 - size]:
                    for lane in range(0, gains.shape[1], LANES):
                        extra = subtract(leaf, load(running, (outer, lane)))
                        store(running, (bonus, lane), larger(load(running, (bonus, lane)), extra))
            if grown >= least:
                for lane in range(0, gains.shape[1], LANES):
                    best = larger(best, add(load(running, (total, lane)), load(running, (bonus, lane))))
        bounds[at] = largest(best)


@kernel(nogil=True)
def bound_ranges(
    layout: SortedAxes,
    gains: Matrix,
    totals: Cube,
    root: int,
    ranges: Ranges,
    axes: Integers,
    min_leaf: int,
    rounding: float,
    work: Workspace,
    found: Bounds,
) -> None:
    """Fill `found` with one sweep along the root's order for each of `axes`.

    `gains` are in the root's order. Differences up to `rounding` count as ties, which the earlier split wins.
    """
    order = layout.order[root]
    for side in range(2):
        _own_axis(layout.cut_after[root], gains, work.running, ranges, side, min_leaf, found.best[:, side])
        for at in range(len(ranges.low)):
            found.by_axis[at, side, root] = found.best[at, side]
    for axis in axes:
        bins = layout.bins[axis]
        bin_of = layout.bin_of[axis]
        total = totals[axis]
        start = -1
        reached = -1
        for at in range(len(ranges.low)):
            settled = axis == root and ranges.low[at] < ranges.high[at]
            if settled or not (ranges.open[at, 0, axis] or ranges.open[at, 1, axis]):
                continue
            if ranges.start[at] != start:
                start = ranges.start[at]
                reached = ranges.start[at]
                _copy(work.to_high, total, bins, 0.0)
            span = (start, ranges.low[at], ranges.high[at])
            _advance(work.to_high, bin_of, order, gains, reached, span[1])
            _copy(work.to_low, work.to_high, bins, 1.0)
            _advance(work.to_high, bin_of, order, gains, span[1], span[2])
            reached = span[2]
            for side in range(2):
                if ranges.open[at, side, axis]:
                    _accumulate(work, total, bins, side)
                    wanted = (min_leaf, found.best[at, side], rounding, ranges.row_by_row[at])
                    best, stop, bound = _best_split(layout, gains, work, root, span, side, axis, wanted)
                    found.by_axis[at, side, axis] = bound
                    if best > found.best[at, side] + rounding:
                        found.best[at, side] = best
                        found.stop[at, side] = stop
                        found.axis[at, side] = axis if stop else -1
