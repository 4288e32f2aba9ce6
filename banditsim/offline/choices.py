"""What a policy does on the rows of a log: one action a row, or a probability for each action."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.errors import InputError, listing
from banditsim.stats.sample import spans
from banditsim.stats.sums import Codes, Floats

_BLOCK_CELLS = 50_000
_ROUNDING = 0.005  # lets through probabilities that were printed with three decimals


def check_shares(table: Floats, first_row: int = 0) -> None:
    sums = table @ np.ones(table.shape[1], table.dtype)
    if not (table.min() >= 0 and sums.min() >= 1 - _ROUNDING and sums.max() <= 1 + _ROUNDING):
        row = int(np.argmin((table >= 0).all(axis=1) & (np.abs(sums - 1) <= _ROUNDING)))
        raise InputError(
            f"The policy's probabilities must be at least 0 and add up to 1, but row {first_row + row + 1:,} has "
            f"{listing(f'{share:g}' for share in table[row])}."
        )


def pick(table: NDArray[Any], columns: Codes) -> NDArray[Any]:
    """One cell of each row."""
    if table.flags.c_contiguous:
        return table.ravel().take(np.arange(0, table.size, table.shape[1]) + columns)
    return table[np.arange(len(table)), columns]


@dataclass(frozen=True)
class Deterministic:
    """One action a row, as a position in the log's actions."""

    index: Codes

    def take(self, rows: Any) -> Self:
        return type(self)(self.index[rows])

    def probability(self, action: int) -> Floats:
        """Each row's probability of this action."""
        return (self.index == action).astype(np.float64)

    def takes(self, actions: int) -> NDArray[np.bool_]:
        """Which of the actions it ever takes."""
        return np.bincount(self.index, minlength=actions) > 0

    def matched(self, logged: Codes) -> tuple[Any, Floats]:
        """The rows where the policy might do what was logged, and its probability of doing so, as a new array."""
        rows = np.flatnonzero(self.index == logged)
        return rows, np.ones(len(rows))

    def average(self, table: NDArray[Any], power: int = 1) -> Floats:
        """Each row's sum over actions of probability ** power, times the table's cell."""
        return pick(table, self.index)


@dataclass(frozen=True)
class Stochastic:
    """A probability for each row and action."""

    table: Floats

    def take(self, rows: Any) -> Self:
        return type(self)(self.table[rows])

    def probability(self, action: int) -> Floats:
        return self.table[:, action]

    def takes(self, actions: int) -> NDArray[np.bool_]:
        return np.asarray(self.table.any(axis=0))

    def matched(self, logged: Codes) -> tuple[Any, Floats]:
        if self.table.strides[0] == 0:  # the same on every row
            return slice(None), self.table[0].take(logged)
        # Reading a large table is most of the work, so each block is checked while it is in the cache.
        shares = np.empty(len(logged))
        for rows in spans(len(logged), max(_BLOCK_CELLS // self.table.shape[1], 1)):
            check_shares(self.table[rows], rows.start)
            shares[rows] = pick(self.table[rows], logged[rows])
        return slice(None), shares

    def average(self, table: NDArray[Any], power: int = 1) -> Floats:
        return np.einsum("ij,ij->i", self.table**power, table)


@dataclass(frozen=True)
class Logged(Deterministic):
    """The logging policy itself: every row has weight 1, and its own action stands for the policy's draw."""

    propensity: Floats

    def take(self, rows: Any) -> Self:
        return type(self)(self.index[rows], self.propensity[rows])

    def matched(self, logged: Codes) -> tuple[Any, Floats]:
        return slice(None), self.propensity.copy()


Choices = Deterministic | Stochastic


def always(action: int, rows: int) -> Deterministic:
    return Deterministic(np.broadcast_to(np.int32(action), rows))


def fixed_shares(shares: Floats, rows: int) -> Stochastic:
    return Stochastic(np.broadcast_to(shares, (rows, len(shares))))


def uniform(actions: int, rows: int) -> Stochastic:
    return fixed_shares(np.full(actions, 1 / actions), rows)


def importance_weights(choices: Choices, logged: Codes, propensity: Floats) -> Floats:
    """Every row's weight: the policy's probability of the logged action over the logging policy's."""
    rows, shares = choices.matched(logged)
    weights = np.zeros(len(logged))
    weights[rows] = shares / propensity[rows]
    return weights


def rows_on_offer(policies: Sequence[Choices], available: NDArray[np.bool_] | None) -> NDArray[np.intp] | None:
    """The rows on which all the policies' actions were on offer. None if that is all of them, or none."""
    if available is None:
        return None
    barred = np.sum([each.average(~available) for each in policies], axis=0)
    return np.flatnonzero(barred == 0) if 0 < np.count_nonzero(barred) < len(available) else None


def disagreement(first: Choices, second: Choices, log: Log) -> Floats:
    """Each row's probability that two policies act differently, if they agree as often as they can."""
    if isinstance(first, Logged) or isinstance(second, Logged):  # in expectation, as the other actions' are unknown
        other = second if isinstance(first, Logged) else first
        return np.maximum(1 - importance_weights(other, log.action_index, log.propensity), 0.0)
    if isinstance(first, Deterministic) and isinstance(second, Deterministic):
        return (first.index != second.index).astype(np.float64)
    gaps = (np.abs(first.probability(action) - second.probability(action)) for action in range(len(log.actions)))
    return np.asarray(sum(gaps)) / 2
