"""How often actions were played, against how often their propensities say that they were due.

Given all that was known before a decision, an action is played with its propensity. So in any group of rows that was
fixed beforehand, plays minus expected plays is a martingale, also on an adaptive log. Every check of a log tests that.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.stats.sums import Codes, Floats

_CONSTANT_FROM = 100  # rows that must agree before an action's propensity is taken to be the same everywhere
_FIRST_ROWS = 40_000  # in which each action's constant propensity is looked for


@dataclass(frozen=True)
class FailedCheck:
    """`name` is "counts", "time", "answers", "steps", "context", "independence" or "groups".

    The message gives the cause and the way out.
    """

    name: str
    message: str
    columns: tuple[str, ...]
    p_value: float

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "message": self.message, "columns": list(self.columns), "p_value": self.p_value}

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Plays:
    """`table` has every action's probability, for each row or once for all, or is None if only one is known."""

    actions: int
    action: Codes
    propensity: Floats
    table: Floats | None
    available: NDArray[np.bool_] | None
    weights: Floats | None

    def take(self, rows: Any) -> "Plays":
        table = self.table if self.table is None or self.table.ndim == 1 else self.table[rows]
        available, weights = (None if part is None else part[rows] for part in (self.available, self.weights))
        return Plays(self.actions, self.action[rows], self.propensity[rows], table, available, weights)

    @property
    def largest_step(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.max(initial=0.0))

    def inverse(self) -> Floats:
        """One over the propensity. Its mean over the plays of an action is at most 1, and less without support."""
        return 1 / (self.propensity + rounding(self.propensity))

    def sums(self, bins: Codes, count: int) -> Floats:
        """The observed plays, the expected ones, and the variance of their difference, each as bins x actions."""
        cells = bins * self.actions + self.action
        weights = np.ones(len(cells)) if self.weights is None else self.weights

        def played(values: Floats | None) -> Floats:
            return np.bincount(cells, values, count * self.actions).reshape(count, -1).astype(np.float64)

        def spread(factors: Floats, table: Any) -> Floats:
            if table.ndim == 1:
                return np.outer(np.bincount(bins, factors, count), table)
            return np.column_stack([np.bincount(bins, factors * column, count) for column in table.T])

        if self.table is None:
            scores = weights * self.inverse()
            offered = np.ones(self.actions) if self.available is None else self.available
            return np.array([played(scores), spread(weights, offered), played(scores * np.abs(scores - weights))])
        squares = weights if self.weights is None else weights**2
        noise = spread(squares, self.table * (1 - self.table))
        return np.array([played(self.weights), spread(weights, self.table), noise])


def rounding(propensity: Floats) -> Floats:
    """How far a probability that was typed with two or three decimals may be off. Multiples of 0.05 are exact."""
    thousandths = propensity * 1000
    whole = np.rint(thousandths)
    typed = np.flatnonzero(np.abs(thousandths - whole) < 1e-4)
    error = np.zeros(len(propensity))
    digits = whole[typed].astype(np.int64)
    half_digit = np.where(digits % 10, 0.0005, np.where(digits % 50, 0.005, 0.0))
    error[typed] = np.minimum(half_digit, tuning.OVERLAP_TOLERANCE * propensity[typed])
    return error


def implied_table(action: Codes, propensity: Floats, actions: int) -> Floats | None:
    """Every action's probability, where those of the played actions settle it."""
    fixed = np.zeros(actions)
    fixed[action[:_FIRST_ROWS]] = propensity[:_FIRST_ROWS]
    total = fixed.sum()  # less than 1 if the rows of some actions were left out, which harms nothing
    if len(action) >= _CONSTANT_FROM and total <= 1 + tuning.OVERLAP_TOLERANCE and np.all(fixed[action] == propensity):
        return np.asarray(fixed / total)
    if actions == 2:
        second = np.where(action == 1, propensity, 1 - propensity)
        return np.column_stack([1 - second, second])
    return None


def z_scores(excess: Any, variance: Any, step: Any) -> Floats:
    """Standard errors by Bennett's exponent, which unlike excess / sd does not overrate a few rare plays."""
    excess = np.maximum(excess, 0.0)
    variance = np.maximum(variance, 1e-3 * step * step)
    ratio = excess * step / variance
    return np.asarray(np.sqrt(2 * variance * np.maximum((1 + ratio) * np.log1p(ratio) - ratio, 0.0)) / step)


def p_value_of(z: float, tests: int) -> float:
    return min(tests * math.erfc(z / math.sqrt(2)) / 2, 1.0)


def p_text(p_value: float) -> str:
    return f"p = {p_value:.0e}" if p_value > 1e-300 else "p < 1e-300"
