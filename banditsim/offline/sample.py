"""Weighted rewards as the solver reads them: block by block, from memory or from disk."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Block = tuple[Floats, Floats]  # rewards, and their positive weights

# A block and its temporaries stay in the processor's cache, and BLAS starts no threads for dot products this short.
BLOCK_ROWS = 10_000


def spans(rows: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def weighted_rows(rewards: Floats, weights: Floats) -> Block:
    """Drop the rows that have no weight."""
    used = weights > 0
    if used.all():
        return rewards, weights
    rows = np.flatnonzero(used)
    return rewards.take(rows), weights.take(rows)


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
    def of(cls, rewards: ArrayLike, weights: ArrayLike | None = None) -> Self:
        values = np.asarray(rewards, dtype=np.float64)
        block = weighted_rows(values, np.ones(len(values)) if weights is None else np.asarray(weights, np.float64))
        return cls(lambda: [block])

    def __iter__(self) -> Iterator[Block]:
        for rewards, weights in self._parts():
            for rows in spans(len(rewards)):
                yield rewards[rows], weights[rows]

    @cached_property
    def totals(self) -> Totals:
        sums, origin = [], None
        for rewards, weights in self:
            origin = rewards[0] if origin is None else origin  # keeps the variance exact far from zero
            gap = rewards - origin
            moment = weights * gap
            added = (len(gap), weights.sum(), weights @ weights, weights @ gap, moment @ gap)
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
        lowest = self.totals.lowest
        return min(sum(float(weights @ (rewards == lowest)) for rewards, weights in self) / self.totals.weight, 1.0)

    @cached_property
    def has_floor(self) -> bool:
        """Whether the lowest reward recurs, as no click or no sale does, and so is likely the lowest there can be."""
        return sum(np.count_nonzero(rewards == self.totals.lowest) for rewards, _ in self) >= 3

    def only_takes(self, low: float, high: float) -> bool:
        return all(((rewards == low) | (rewards == high)).all() for rewards, _ in self)
