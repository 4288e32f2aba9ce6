"""Weighted rewards as the solver reads them: block by block, from memory or from disk."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim import tuning
from banditsim.errors import InputError
from banditsim.stats.sums import Codes, Floats

Block = tuple[NDArray[Any], ...]  # rewards, their positive weights, and where rows are grouped, their units

# A block and its temporaries stay in the processor's cache, and BLAS starts no threads for dot products this short.
BLOCK_ROWS = 10_000


def spans(rows: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def weighted_rows(rewards: Floats, weights: Floats, units: Codes | None = None) -> Block:
    """Drop the rows that have no weight."""
    block = (rewards, weights) if units is None else (rewards, weights, units)
    if len(weights) and weights[:100].all() and weights.min() > 0:
        return block
    rows = np.flatnonzero(weights > 0)
    return tuple(column.take(rows) for column in block)


def padded(totals: Floats, length: int) -> Floats:
    """Totals by unit, with zeros for the units that came later."""
    return totals if len(totals) >= length else np.pad(totals, (0, length - len(totals)))


def smallest(known: Floats, more: Floats, count: int) -> Floats:
    """The `count` smallest of both, in rising order. `known` is an earlier result."""
    for piece in np.split(more, [BLOCK_ROWS, 4 * BLOCK_ROWS, 20 * BLOCK_ROWS]):  # each sets the bar for the next
        rivals = piece.compress(piece < known[-1]) if len(known) == count else piece
        if len(rivals):
            both = np.concatenate([known, rivals])
            known = np.sort(np.partition(both, count)[:count] if len(both) > count else both)
    return known


def _negated(parts: Callable[[], Iterable[Block]]) -> Iterator[Block]:
    return ((0.0 - rewards, *rest) for rewards, *rest in parts())


@dataclass(frozen=True)
class Totals:
    """What one pass tells about a sample."""

    count: int = 0
    weight: float = 0.0
    squared_weight: float = 0.0
    lowest: float = math.nan
    highest: float = math.nan
    mean: float = math.nan
    variance: float = math.nan
    heaviest: float = 0.0

    @property
    def effective_rows(self) -> float:
        """How many equally weighted rows would be as informative (Kish's formula)."""
        return self.weight**2 / self.squared_weight if self.count else 0.0


class Sample:
    """Rewards with positive weights. `parts` is called once for each pass, and may give blocks of any size."""

    def __init__(self, parts: Callable[[], Iterable[Block]]) -> None:
        self._parts = parts

    @classmethod
    def of(cls, rewards: ArrayLike, weights: ArrayLike | None = None, units: Codes | None = None) -> Self:
        values = np.asarray(rewards, dtype=np.float64)
        weights = np.ones(len(values)) if weights is None else np.asarray(weights, np.float64)
        return cls(partial(list, [weighted_rows(values, weights, units)]))

    def __iter__(self) -> Iterator[tuple[Floats, Floats]]:
        for rewards, weights, *_ in self._parts():
            for rows in spans(len(rewards)):
                yield rewards[rows], weights[rows]

    def __neg__(self) -> "Sample":
        return Sample(partial(_negated, self._parts))

    def unit_totals(self, scores: Callable[[Floats], Any]) -> Floats:
        """Each unit's sum of weight times `scores(rewards)`."""
        totals = np.zeros(0)
        for rewards, weights, units in self._parts():
            if len(units):
                totals = padded(totals, int(units.max()) + 1)
                np.add.at(totals, units, weights * scores(rewards))
        return totals

    @cached_property
    def unit_weights(self) -> Floats | None:
        """The weight of each unit, or None if the rows are independent."""
        return self.unit_totals(np.ones_like) if len(next(iter(self._parts()), ())) == 3 else None

    @property
    def draws(self) -> int:
        """The number of independent rows or units."""
        return self.totals.count if self.unit_weights is None else int(np.count_nonzero(self.unit_weights))

    @cached_property
    def effective_units(self) -> float:
        """How many equally weighted independent rows or units the sample is worth."""
        weights = self.unit_weights
        return (
            self.totals.effective_rows
            if weights is None or not len(weights)
            else float(weights.sum() ** 2 / (weights @ weights))
        )

    def thinned(self, most: int = BLOCK_ROWS) -> "Sample":
        """Evenly spaced rows, in memory, however the sample comes in pieces."""
        if (stride := -(-self.totals.count // most) | 1) == 1:
            return self
        kept, done = [], 0
        for rewards, weights in self:
            kept.append(np.array([rewards[-done % stride :: stride], weights[-done % stride :: stride]]))
            done += len(rewards)
        return Sample.of(*np.concatenate(kept, axis=1))

    @cached_property
    def totals(self) -> Totals:
        sums, origin = [], None
        for rewards, weights in self:
            origin = rewards[0] if origin is None else origin  # keeps the variance exact far from zero
            gap = rewards - origin
            first = weights.dot(gap)
            added = len(gap), weights.sum(), weights.dot(weights), first, weights.dot(np.square(gap, out=gap))
            sums.append((*added, rewards.min(), rewards.max(), weights.max()))
        if origin is None:
            return Totals()
        table = np.array(sums)
        count, weight, squared, first, second = table[:, :5].sum(axis=0).tolist()
        lowest, highest = float(table[:, 5].min()), float(table[:, 6].max())
        mean = min(max(float(origin) + first / weight, lowest), highest)
        variance = max(second / weight - (first / weight) ** 2, 0.0)
        return Totals(int(count), weight, squared, lowest, highest, mean, variance, float(table[:, 7].max()))

    @cached_property
    def lowest_share(self) -> float:
        """The share of all weight that lies on the lowest reward."""
        totals = self.totals
        if totals.lowest == totals.highest:  # exactly, whatever the weights' rounding
            return 1.0
        if self.is_two_valued:
            return (totals.highest - totals.mean) / (totals.highest - totals.lowest)
        return min(sum(float(weights @ (rewards == totals.lowest)) for rewards, weights in self) / totals.weight, 1.0)

    @cached_property
    def has_floor(self) -> bool:
        """Whether the lowest reward recurs, as no click or no sale does, and so is likely the lowest there can be."""
        return sum(int(np.count_nonzero(rewards == self.totals.lowest)) for rewards, _ in self) >= tuning.FLOOR_REPEATS

    @cached_property
    def lower_tail(self) -> Floats:
        """The lowest rewards in rising order: as many as Vehtari et al. (2024) fit a tail to, and one more."""
        tail, count = np.empty(0), int(min(self.totals.count / 5, 3 * math.sqrt(self.totals.count))) + 1
        for rewards, *_ in self._parts():
            tail = smallest(tail, rewards, count)
        return tail

    @cached_property
    def is_two_valued(self) -> bool:
        low, high = self.totals.lowest, self.totals.highest
        return low < high and all(((rewards == low) | (rewards == high)).all() for rewards, _ in self)

    def only_takes(self, low: float, high: float) -> bool:
        ends = {self.totals.lowest, self.totals.highest}
        return ends <= {low, high} and (len(ends) == 1 or self.is_two_valued)


_BYTES_IN_MEMORY = 200_000_000


class Spool:
    """The first rows stay in memory, and the rest go to a temporary file that disappears with this object."""

    def __init__(self, share_of_memory: float = 1.0) -> None:
        self._file = tempfile.SpooledTemporaryFile(int(_BYTES_IN_MEMORY * share_of_memory))  # noqa: SIM115
        self._shapes: list[tuple[int, int]] = []
        weakref.finalize(self, self._file.close)

    def append(self, block: Block) -> None:
        try:
            for column in block if len(block[0]) else ():
                self._file.write(np.ascontiguousarray(column, np.float64).data)
        except OSError as error:
            raise InputError(
                f"Cannot set the log's matching rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a folder with 24 bytes free for each row."
            ) from error
        self._shapes.append((len(block), len(block[0])))

    def _blocks(self) -> Iterator[Block]:
        position = 0
        for shape in self._shapes:
            columns = np.empty(shape)
            self._file.seek(position)  # another pass may have moved it
            position += self._file.readinto(columns.data) if columns.size else 0
            yield columns[0], columns[1], *columns[2:].astype(np.int32)

    def sample(self) -> Sample:
        return Sample(self._blocks)
