"""The ranges of root splits that a branch-and-bound search has yet to rule out."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.policies.axes import Axes, Splits
from banditsim.policies.nodes import Floats, Integers


def cut_ranges(first: Integers, last: Integers, pieces: Integers | int) -> tuple[Integers, Integers, Integers]:
    """Cut ranges of whole numbers into even pieces: each piece's first and last number, and the range it came from."""
    sizes = last - first + 1
    counts = np.minimum(sizes, pieces)
    parent = np.repeat(np.arange(len(sizes)), counts)
    piece = np.arange(len(parent)) - (np.cumsum(counts) - counts)[parent]
    first, sizes, counts = first[parent], sizes[parent], counts[parent]
    return first + sizes * piece // counts, first + sizes * (piece + 1) // counts - 1, parent


def first_ranges(splits: Splits, axes: Axes, pieces: int) -> tuple[Integers, Integers]:
    """Ranges that cover every split. Categories have no order, so each is a range of its own."""
    edges = np.searchsorted(splits.axis, np.arange(len(axes) + 1))
    return cut_ranges(edges[:-1], edges[1:] - 1, np.where(axes.layout.categorical, axes.rows, pieces))[:2]


class Frontier(NamedTuple):
    first: Integers  # positions in the list of splits
    last: Integers
    hope: Floats  # a bound on the gain over the best tree so far
    closely: NDArray[np.bool_]
    open: NDArray[np.bool_]

    @classmethod
    def of(cls, splits: Splits, axes: Axes, pieces: int) -> "Frontier":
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
        ranked = np.argsort(-self.hope, kind="stable")
        chosen = ranked[:count]
        return self.take(chosen[np.argsort(self.first[chosen])]), self.take(ranked[count:])

    def after(self, gain: float, tie: float) -> "Frontier":
        """What can still win once the best tree has improved."""
        return self._replace(hope=self.hope - gain).take(np.flatnonzero(self.hope - gain > tie))

    def cut(self, pieces: Integers | int, *, closely: NDArray[np.bool_]) -> "Frontier":
        first, last, parent = cut_ranges(self.first, self.last, pieces)
        return Frontier(first, last, self.hope[parent], closely[parent] | (first == last), self.open[parent])
