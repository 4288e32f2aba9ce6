"""Features sorted and binned once, in the form that the search's kernels read."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Flags, Floats, IntegerMatrix, Integers, Matrix
from banditsim.policies.nodes import Indices, SplitRule

BINS_PER_ROOT_OF_ROWS = 2.0  # balances a pass over the bins against a look inside the few that matter
MOST_BINS = 30_000

_RowMatrix = Annotated[NDArray[np.uint32], np.uint32, 2]
_BinMatrix = Annotated[NDArray[np.uint16], np.uint16, 2]
_FlagMatrix = Annotated[NDArray[np.bool_], np.bool_, 2]


class SortedAxes(NamedTuple):
    """One line an axis. An axis is an order of the rows; a cut is a place in it between two different values."""

    order: _RowMatrix  # the row at each place
    place: _RowMatrix  # the place of each row
    cut_after: _FlagMatrix  # by place
    bin_of: _BinMatrix  # by row
    edges: IntegerMatrix  # the first place of each bin, then the number of rows
    uniform: _FlagMatrix  # whether a bin holds a single value
    bins: Integers
    categorical: Flags


class Splits(NamedTuple):
    """Splits in order of axis and place. The yes side of each is the places start..stop of its axis."""

    axis: Integers
    start: Integers
    stop: Integers


class BinnedFeatures:
    """Every way to split some rows.

    A numeric feature is one axis, or two if cells are missing: one puts those last and the other first. Each category
    of a categorical feature, with missing as one more, is a bin that can be set against the rest.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.values = context.values
        self.rows = len(context)
        columns = np.array(self.values.T, order="C")
        low = np.fmin.reduce(columns, 1)
        high = np.fmax.reduce(columns, 1)
        missing = np.isnan(columns.min(axis=1))
        self.sources = [
            (feature, missing_first)
            for feature in np.flatnonzero((low < high) | (missing & (low == high))).tolist()
            for missing_first in (False, True)
            if not missing_first or (missing[feature] and context.features[feature].categories is None)
        ]
        self.bin_size = math.ceil(max(math.sqrt(self.rows) / BINS_PER_ROOT_OF_ROWS, self.rows / MOST_BINS))
        self.layout = self._lay_out(columns, missing)

    def __len__(self) -> int:
        return len(self.sources)

    def _lay_out(self, columns: Matrix, missing: NDArray[np.bool_]) -> SortedAxes:
        listed = [self.context.features[feature].categories for feature, _ in self.sources]
        wanted = math.ceil(self.rows / self.bin_size)
        room = max([2 * wanted + 2, *(len(categories) + 2 for categories in listed if categories is not None)])
        shape = (len(self), self.rows)
        layout = SortedAxes(
            order=np.empty(shape, np.uint32),
            place=np.empty(shape, np.uint32),
            cut_after=np.empty(shape, np.bool_),
            bin_of=np.empty(shape, np.uint16),
            edges=np.zeros((len(self), room + 1), np.int64),
            uniform=np.zeros((len(self), room), np.bool_),
            bins=np.zeros(len(self), np.int64),
            categorical=np.array([categories is not None for categories in listed], np.bool_),
        )
        for axis, (feature, missing_first) in enumerate(self.sources):
            column = columns[feature]
            if missing[feature]:
                column = np.where(np.isnan(column), -np.inf if missing_first else np.inf, column)
            _fill(layout, axis, column, column.argsort(), wanted)
        return layout

    def take(self, rows: Indices) -> "BinnedFeatures":
        return BinnedFeatures(self.context.take(rows))

    def splits(self, min_leaf: int) -> Splits:
        """All splits that leave enough rows on both sides."""
        starts, stops = zip(*(self._splits_of(axis, min_leaf) for axis in range(len(self))), strict=True)
        axis = np.repeat(np.arange(len(self)), [len(part) for part in stops])
        return Splits(axis, np.concatenate(starts), np.concatenate(stops))

    def _splits_of(self, axis: int, min_leaf: int) -> tuple[Integers, Integers]:
        if not self.layout.categorical[axis]:
            stops = np.flatnonzero(self.layout.cut_after[axis, min_leaf - 1 : max(0, self.rows - min_leaf)]) + min_leaf
            return np.zeros(len(stops), np.int64), stops
        edges = self.layout.edges[axis, : self.layout.bins[axis] + 1]
        sizes = np.diff(edges)
        allowed = (sizes >= min_leaf) & (self.rows - sizes >= min_leaf)
        return edges[:-1][allowed], edges[1:][allowed]

    def rule(self, axis: int, stop: int) -> SplitRule:
        """The split whose yes side ends just before a place."""
        feature, missing_first = self.sources[axis]
        value = float(self.values[self.layout.order[axis, stop - 1], feature])
        if math.isnan(value):
            return SplitRule(feature, missing=True)
        if self.layout.categorical[axis]:
            return SplitRule(feature, categories=(int(value),))
        return SplitRule(feature, at_most=value, missing=missing_first)


@kernel(nogil=True)
def _fill(layout: SortedAxes, axis: int, column: Floats, order: Integers, wanted: int) -> None:
    """Bins hold whole runs of equal values: one run, or as many as fit in an even share of the rows."""
    rows = len(order)
    runs = 0
    for place in range(rows):
        layout.order[axis, place] = order[place]
        layout.place[axis, order[place]] = place
        layout.cut_after[axis, place] = place + 1 < rows and column[order[place]] != column[order[place + 1]]
        runs += layout.cut_after[axis, place]
    size = 0 if layout.categorical[axis] or runs < wanted else rows // wanted + 1
    bins = 0
    run_start = 0
    for place in range(rows):
        if layout.cut_after[axis, place] or place + 1 == rows:
            fresh = bins == 0 or place + 1 - layout.edges[axis, bins - 1] > size
            if fresh:
                layout.edges[axis, bins] = run_start
                bins += 1
            layout.uniform[axis, bins - 1] = fresh
            for member in range(run_start, place + 1):
                layout.bin_of[axis, order[member]] = bins - 1
            run_start = place + 1
    layout.edges[axis, bins] = rows
    layout.bins[axis] = bins
