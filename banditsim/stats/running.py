"""Totals over a stream of rows, as they stand after each of several counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.stats.looks import Counts
from banditsim.stats.sums import POWERS, Floats, Sums, powers

State = dict[str, NDArray[Any]]

# Units are summed in this many groups, so that memory does not grow with them. The groups' totals are independent
# draws, as the units' are (the method of random groups).
UNIT_GROUPS = 512
KEPT = ".kept"  # ends the name of an array that goes from block to block as it is


def padded(array: NDArray[Any], shape: tuple[int, ...], fill: float = 0.0) -> NDArray[Any]:
    """The array with room for more series, such as an action that was added, at the end of each leading axis."""
    missing = [(0, max(wanted - length, 0)) for wanted, length in zip(shape, array.shape, strict=False)]
    if not any(extra for _, extra in missing):
        return array
    return np.pad(array, missing + [(0, 0)] * (array.ndim - len(missing)), constant_values=fill)


class Running:
    """The totals of one block of rows, on top of those `before` it.

    The block starts after `first` rows, and `ends` are the counts at which the totals are wanted; the last is the
    block's end. Terms have the rows along their last axis, and totals have the ends there. Leading axes hold separate
    series. Each segment between two ends is summed by itself, and segments are then added in order, so that totals do
    not depend, even in their last bit, on where blocks were cut.

    >>> running = Running({}, first=0, ends=np.array([2, 3]))
    >>> running.add("reward", np.array([1.0, 2.0, 4.0])).tolist()
    [3.0, 7.0]
    """

    def __init__(self, before: Mapping[str, NDArray[Any]], first: int, ends: Counts) -> None:
        self.before = before
        self.first = first
        self.ends = ends
        self.totals: State = {}
        self.starts = np.concatenate([[first], ends[:-1]]) - first
        self.rows = int(ends[-1]) - first

    def __contains__(self, name: str) -> bool:
        return name in self.totals or name in self.before

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.totals[name] if name in self.totals else self.before[name]

    def get(self, name: str) -> Any:
        """A total, or 0 if no row has added to it."""
        return self[name] if name in self else 0.0  # noqa: SIM401 (this is `get`)

    def segment_of_rows(self) -> Counts:
        return np.repeat(np.arange(len(self.ends)), self.ends - self.first - self.starts)

    def segments(self, terms: NDArray[Any]) -> Floats:
        """The sum of each segment alone."""
        if not self.rows:
            return np.zeros((*terms.shape[:-1], 1))
        if terms.dtype == bool:
            terms = terms.view(np.int8)
            return np.add.reduceat(terms, self.starts, axis=-1, dtype=np.int32).astype(np.float64)
        return np.add.reduceat(terms, self.starts, axis=-1, dtype=np.float64)

    def _accumulate(self, name: str, segments: Floats, operation: np.ufunc, empty: float) -> Floats:
        if name in self.before:
            earlier = padded(self.before[name], segments.shape[:-1], empty)
            segments = padded(segments, earlier.shape[:-1], empty)
            segments[..., :1] = operation(earlier, segments[..., :1])
        self.totals[name] = operation.accumulate(segments, axis=-1) if segments.shape[-1] > 1 else segments
        return self.totals[name]

    def add_segments(self, name: str, segments: Floats) -> Floats:
        """Add sums that are already by segment. The array is used up."""
        return self._accumulate(name, segments, np.add, 0.0)

    def add(self, name: str, terms: NDArray[Any]) -> Floats:
        return self.add_segments(name, self.segments(terms))

    def add_largest(self, name: str, terms: Floats) -> Floats:
        """Keep the largest term so far. NaN is passed over, and with no term the result is minus infinity."""
        if self.rows:
            segments = np.fmax(np.fmax.reduceat(terms, self.starts, axis=-1), -np.inf)
        else:
            segments = np.full((*terms.shape[:-1], 1), -np.inf)
        return self._accumulate(name, segments, np.maximum, -np.inf)

    def keep(self, name: str, array: NDArray[Any]) -> None:
        """Hand an array to the next block."""
        self.totals[name + KEPT] = array

    def kept(self, name: str) -> NDArray[Any] | None:
        """What the previous block handed on."""
        return self.before.get(name + KEPT)

    def power_segments(self, weights: NDArray[Any], totals: Floats) -> Floats:
        """The table of `Sums` for each segment. Weights that are true or false need only four of its ten sums."""
        if weights.dtype == bool:
            squares = totals * totals
            count, t, tt, ttt = map(self.segments, (weights, totals, squares, squares * totals))
            sums = [count, count, count, count, t, t, t, tt, tt, ttt]
        else:
            sums = [self.segments(term) for term in powers(weights, totals)]
        table = np.empty((len(POWERS), *sums[-1].shape))
        for row, values in zip(table, sums, strict=True):
            row[...] = values
        return table

    def group_segments(self, terms: Floats, units: NDArray[Any]) -> Floats:
        """The sum of each group of units in each segment. Rows with a unit below 0 are left out."""
        series = terms.reshape(-1, self.rows)
        cells = UNIT_GROUPS * len(self.ends)
        keys = np.where(units < 0, cells, units % UNIT_GROUPS * len(self.ends) + self.segment_of_rows())
        table = np.array([np.bincount(keys, row, cells + 1)[:cells] for row in series], np.float64)
        return table.reshape(*terms.shape[:-1], UNIT_GROUPS, len(self.ends))

    def mean_segments(self, weights: NDArray[Any], totals: Floats, units: NDArray[Any] | None) -> State:
        """All that `sums` needs of a weighted mean, by segment. A row with a unit below 0 is a unit of its own."""
        if units is None:
            return {"rows": self.power_segments(weights, totals)}
        alone = units < 0
        return {
            "rows": self.power_segments(weights * alone, totals * alone),
            "group weights": self.group_segments(np.broadcast_to(weights, totals.shape), units),
            "group totals": self.group_segments(totals, units),
        }

    def add_mean(self, name: str, weights: NDArray[Any], totals: Floats, units: NDArray[Any] | None = None) -> None:
        """Add rows to a weighted mean. `totals` are the weights times the values."""
        for part, segments in self.mean_segments(weights, totals, units).items():
            self.add_segments(f"{name} {part}", segments)

    def sums(self, name: str, origin: Any = 0.0, correction: Any = 0.0) -> Sums:
        """The sums of a mean at each end. `correction` is taken off the totals of the groups of units."""
        table = self[f"{name} rows"]
        if f"{name} group totals" not in self:
            return Sums(table, origin)
        series = table.shape[1:-1]
        weights = padded(self[f"{name} group weights"], series)
        totals = padded(self[f"{name} group totals"], series) - correction
        return Sums(table + Sums.of_totals(weights, totals, axis=-2).table, origin, clustered=True)

    def carried(self) -> State:
        """What the next block starts from."""
        last = {name: array if name.endswith(KEPT) else array[..., -1:].copy() for name, array in self.totals.items()}
        return {**self.before, **last}
