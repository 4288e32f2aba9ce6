"""Weighted rewards as the solver reads them: block by block, from memory or from disk."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from banditsim import tuning
from banditsim.errors import InputError
from banditsim.stats.running import padded
from banditsim.stats.sums import Codes, Floats, Sums

# A block and its temporaries stay in the processor's cache, and BLAS starts no threads for dot products this short.
BLOCK_ROWS = 10_000
_BYTES_IN_MEMORY = 200_000_000

Score = Callable[[Floats], Floats]  # from rewards to a new array of the values that are averaged


class Block(NamedTuple):
    """Some rows of a sample. `sampling` is the factor of each weight that may depend on the reward, if any does."""

    rewards: Floats
    weights: Floats
    units: Codes | None = None
    sampling: Floats | None = None

    def take(self, rows: Any) -> "Block":
        columns: list[Any] = [None if column is None else column[rows] for column in self]
        return Block(*columns)

    def with_weight(self) -> "Block":
        """Without the rows that have no weight."""
        if len(self.weights) and self.weights[:100].all() and self.weights.min() > 0:
            return self
        return self.take(np.flatnonzero(self.weights > 0))


def spans(rows: int, size: int = BLOCK_ROWS) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def smallest(known: Floats, more: Floats, count: int) -> Floats:
    """The `count` smallest of both, in rising order. `known` is an earlier result."""
    for piece in np.split(more, [BLOCK_ROWS, 4 * BLOCK_ROWS, 20 * BLOCK_ROWS]):  # each sets the bar for the next
        rivals = piece.compress(piece < known[-1]) if len(known) == count else piece
        if len(rivals):
            both = np.concatenate([known, rivals])
            known = np.sort(np.partition(both, count)[:count] if len(both) > count else both)
    return known


class Accumulator:
    """Collects the `Sums` of rows that come in blocks. A unit may have rows in several blocks."""

    def __init__(self, origin: float = 0.0) -> None:
        self._origin = origin
        self._of_rows = Sums.of_totals(np.zeros(0), np.zeros(0), origin)
        self.unit_weights = np.zeros(0)
        self.unit_totals = np.zeros(0)

    def add(self, weights: Floats, totals: Floats, units: Codes | None = None) -> None:
        """`totals` has each row's weight times the distance of its value from the origin."""
        if units is None:
            self._of_rows += Sums.of_totals(weights, totals, self._origin)
        elif len(units):
            self.unit_weights = padded(self.unit_weights, (int(units.max()) + 1,))
            self.unit_totals = padded(self.unit_totals, self.unit_weights.shape)
            np.add.at(self.unit_weights, units, weights)
            np.add.at(self.unit_totals, units, totals)

    @property
    def sums(self) -> Sums:
        if len(self.unit_weights):
            return Sums.of_totals(self.unit_weights, self.unit_totals, self._origin, clustered=True)
        return self._of_rows


def _negated(parts: Callable[[], Iterable[Block]]) -> Iterator[Block]:
    return (block._replace(rewards=0.0 - block.rewards) for block in parts())


class Sample:
    """Rewards with positive weights. `parts` is called once for each pass, and may give blocks of any size.

    `rows` has the sums of the rewards, row by row, whatever their units. `lowest` and `highest` are NaN without rows.
    """

    def __init__(self, parts: Callable[[], Iterable[Block]]) -> None:
        self._parts = parts
        first = next(iter(self), Block(np.zeros(1), np.zeros(1)))
        origin = float(first.rewards[0])
        rewards = Accumulator(origin)
        self.lowest = self.highest = math.nan
        for block in self:
            rewards.add(block.weights, block.weights * (block.rewards - origin))
            self.lowest = min(float(block.rewards.min()), self.lowest)  # `min` keeps its first argument beside a NaN
            self.highest = max(float(block.rewards.max()), self.highest)
        self.rows = rewards.sums
        self.count = int(self.rows.count)
        self.weight = float(self.rows.weight)
        self.mean = min(max(float(self.rows.mean), self.lowest), self.highest)
        self.effective_rows = float(self.rows.effective_rows) if self.count else 0.0
        self.has_units = first.units is not None

    @classmethod
    def of(
        cls,
        rewards: ArrayLike,
        weights: ArrayLike | None = None,
        units: Codes | None = None,
        sampling: Floats | None = None,
    ) -> Self:
        values = np.asarray(rewards, dtype=np.float64)
        weights = np.ones(len(values)) if weights is None else np.asarray(weights, np.float64)
        return cls(partial(list, [Block(values, weights, units, sampling).with_weight()]))

    def __iter__(self) -> Iterator[Block]:
        for block in self._parts():
            for rows in spans(len(block.rewards)):
                yield block.take(rows)

    def __neg__(self) -> "Sample":
        return Sample(partial(_negated, self._parts))

    def mean_of(self, score: Score) -> tuple[Sums, float]:
        """The sums of a score over independent draws, and the variance that Kish's formula gives their mean.

        The sums take each row's own squared error, so they miss the noise of heavy rows that are too few to show it.
        Kish's formula takes that noise from all rows, which is right if a row's weight says nothing about its error.
        That does not go for sampling weights s, so with w = s r and errors e it is applied to the factor r alone:
        sum(s w e^2) sum(w r) / sum(w)^3.
        """
        origin = float(score(np.array([self.mean]))[0])
        scores = Accumulator(origin)
        sampled_powers = np.zeros(3)
        weighted_ratios = 0.0
        for rewards, weights, units, sampling in self:
            gaps = score(rewards)
            gaps -= origin
            totals = weights * gaps
            scores.add(weights, totals, units)
            if sampling is None:
                sampled_powers += (weights.sum(), totals.sum(), totals @ gaps)
                weighted_ratios += float(weights @ weights)
            else:
                sampled_powers += (sampling @ weights, sampling @ totals, (sampling * totals) @ gaps)
                weighted_ratios += float(weights @ (weights / sampling))
        sums = scores.sums
        offset = float(sums.mean) - origin
        squares = max(float(sampled_powers @ (offset**2, -2 * offset, 1.0)), 0.0)
        return sums, squares * weighted_ratios / self.weight**3

    def unit_errors(self, influence: Score) -> Floats:
        """Each unit's part of the error of a weighted mean, given how far each reward pulls that mean."""
        errors = Accumulator()
        for block in self:
            errors.add(block.weights, block.weights * influence(block.rewards), block.units)
        return errors.unit_totals / self.weight

    def thinned(self, most: int = BLOCK_ROWS) -> "Sample":
        """Evenly spaced rows, in memory, however the sample comes in pieces."""
        stride = math.ceil(self.count / most) | 1  # odd, in case rows alternate
        if stride == 1:
            return self
        rewards = []
        weights = []
        done = 0
        for block in self:
            kept = block.take(slice(-done % stride, None, stride))
            rewards.append(kept.rewards.copy())
            weights.append(kept.weights.copy())
            done += len(block.rewards)
        return Sample.of(np.concatenate(rewards), np.concatenate(weights))

    def lowest_rewards(self, count: int) -> Floats:
        """In rising order."""
        found = np.empty(0)
        for block in self._parts():
            found = smallest(found, block.rewards, count)
        return found

    @property
    def spread(self) -> float:
        """About the standard deviation of the rewards, and never 0 unless they are all alike."""
        spread = float(np.sqrt(self.rows.variance * self.effective_rows))
        return spread if spread > 0 else self.highest - self.lowest

    @cached_property
    def lowest_share(self) -> float:
        """The share of all weight that lies on the lowest reward."""
        if self.lowest == self.highest:  # exactly, whatever the weights' rounding
            return 1.0
        if self.is_two_valued:
            return (self.highest - self.mean) / (self.highest - self.lowest)
        weight = sum(float(block.weights[block.rewards == self.lowest].sum()) for block in self)
        return min(weight / self.weight, 1.0)

    @cached_property
    def has_floor(self) -> bool:
        """Whether the lowest reward recurs, as no click or no sale does, and so is likely the lowest there can be."""
        repeats = 0
        for block in self:
            repeats += int(np.count_nonzero(block.rewards == self.lowest))
            if repeats >= tuning.FLOOR_REPEATS:
                return True
        return False

    @cached_property
    def is_two_valued(self) -> bool:
        if not self.lowest < self.highest:
            return False
        return all(((block.rewards == self.lowest) | (block.rewards == self.highest)).all() for block in self)

    def only_takes(self, low: float, high: float) -> bool:
        ends = {self.lowest, self.highest}
        return ends <= {low, high} and (len(ends) == 1 or self.is_two_valued)


class Spool:
    """The first rows stay in memory, and the rest go to a temporary file that disappears with this object."""

    def __init__(self, share_of_memory: float = 1.0) -> None:
        self._file = tempfile.SpooledTemporaryFile(int(_BYTES_IN_MEMORY * share_of_memory))  # noqa: SIM115
        self._lengths: list[int] = []
        self._types: dict[str, np.dtype[Any]] = {}
        weakref.finalize(self, self._file.close)

    def append(self, block: Block) -> None:
        """Every block must have the same columns."""
        columns = {name: column for name, column in block.with_weight()._asdict().items() if column is not None}
        if not len(columns["rewards"]):
            return
        self._types = self._types or {name: column.dtype for name, column in columns.items()}
        try:
            for name, kind in self._types.items():
                self._file.write(np.ascontiguousarray(columns[name], kind).data)
        except OSError as error:
            raise InputError(
                f"Cannot set the log's matching rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a folder with 28 bytes free for each row."
            ) from error
        self._lengths.append(len(columns["rewards"]))

    def _blocks(self) -> Iterator[Block]:
        position = 0
        for length in self._lengths:
            columns: dict[str, Any] = {name: np.empty(length, kind) for name, kind in self._types.items()}
            self._file.seek(position)  # another pass may have moved it
            for column in columns.values():
                position += self._file.readinto(column.data)
            yield Block(**columns)

    def sample(self) -> Sample:
        return Sample(self._blocks)
