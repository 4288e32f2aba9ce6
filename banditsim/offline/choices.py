"""What a policy would have done on each row of a log."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, listing
from banditsim.offline.sample import Floats, spans

_BLOCK_CELLS = 50_000
_ROUNDING = 0.005  # lets through probabilities that were printed with three decimals


def check_shares(table: Floats, first_row: int = 0) -> None:
    sums = table.dot(np.ones(table.shape[1]))
    if not (table.min() >= 0 and sums.min() >= 1 - _ROUNDING and sums.max() <= 1 + _ROUNDING):
        row = int(np.argmin((table >= 0).all(axis=1) & (np.abs(sums - 1) <= _ROUNDING)))
        raise InputError(
            f"The policy's probabilities must be at least 0 and add up to 1, but row {first_row + row + 1:,} has "
            f"{listing(f'{share:g}' for share in table[row])}."
        )


@dataclass(frozen=True)
class Picks:
    """One action a row, as a position in the log's actions."""

    index: NDArray[np.integer]

    def take(self, rows: Any) -> Self:
        return type(self)(self.index[rows])

    def share(self, action: int) -> Floats:
        """Each row's probability of this action."""
        return (self.index == action).astype(np.float64)

    def matched(self, logged: NDArray[np.integer]) -> tuple[Any, Floats]:
        """The rows where the policy might do what was logged, and its probability of doing so, as a new array."""
        rows = np.flatnonzero(self.index == logged)
        return rows, np.ones(len(rows))

    def average(self, table: Floats, power: int = 1) -> Floats:
        """Each row's sum over actions of probability ** power, times the table's cell."""
        return table[np.arange(len(table)), self.index]


@dataclass(frozen=True)
class Shares:
    """A probability for each row and action."""

    table: Floats

    def take(self, rows: Any) -> Self:
        return type(self)(self.table[rows])

    def share(self, action: int) -> Floats:
        return self.table[:, action]

    def matched(self, logged: NDArray[np.integer]) -> tuple[Any, Floats]:
        if self.table.strides[0] == 0:  # the same on every row
            return slice(None), self.table[0].take(logged)
        # Reading a large table is most of the work, so each block is checked while it is in the cache.
        shares, actions = np.empty(len(logged)), self.table.shape[1]
        size = max(_BLOCK_CELLS // actions, 1)
        starts = np.arange(size) * actions
        for rows in spans(len(logged), size):
            block = np.ascontiguousarray(self.table[rows], dtype=np.float64)
            check_shares(block, rows.start)
            block.ravel().take(starts[: len(block)] + logged[rows], out=shares[rows], mode="clip")
        return slice(None), shares

    def average(self, table: Floats, power: int = 1) -> Floats:
        return np.einsum("ij,ij->i", self.table**power, table)


Choices = Picks | Shares


def always(action: int, rows: int) -> Picks:
    return Picks(np.broadcast_to(np.int32(action), rows))


def fixed_shares(shares: Floats, rows: int) -> Shares:
    return Shares(np.broadcast_to(shares, (rows, len(shares))))


def uniform(actions: int, rows: int) -> Shares:
    return fixed_shares(np.full(actions, 1 / actions), rows)


def importance_weights(choices: Choices, logged: NDArray[np.integer], propensity: Floats) -> Floats:
    """Every row's weight: the policy's probability of the logged action over the logging policy's."""
    rows, shares = choices.matched(logged)
    weights = np.zeros(len(logged))
    weights[rows] = shares / propensity[rows]
    return weights
