"""The sampling moments of a weighted mean, from running sums or from rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.integer[Any]]

POWER_SUMS = ("w", "ww", "www", "wy", "wwy", "wwyy", "wwwy", "wwwyy", "wwwyyy")


def unit_totals(values: Floats, units: Codes | None) -> Floats:
    """The sum of the rows of each unit, along the first axis. Without units, each row is its own."""
    if units is None:
        return values
    columns = values.reshape(len(values), -1).T
    totals = np.array([np.bincount(units, column) for column in columns], dtype=np.float64)
    return totals.T.reshape(-1, *values.shape[1:])


def satterthwaite(squares: Floats) -> float:
    """The degrees of freedom of a variance that is the sum of these squares: few, if a few make up most of it."""
    total = squares.sum()
    return float(2 / np.square(squares / total).sum()) if total > 0 else np.inf


@dataclass(frozen=True)
class Moments:
    """A mean, the variance and skewness of that mean, and its degrees of freedom. Fields are arrays of one shape.

    >>> round(float(Moments.from_rows([1.0, 2.0, 6.0]).se), 4)
    1.5275
    """

    mean: Floats
    variance: Floats  # NaN with fewer than two independent rows
    skewness: Floats
    df: Floats  # Kish's effective number of independent rows, less one

    @property
    def se(self) -> Floats:
        return np.sqrt(self.variance)

    def __neg__(self) -> "Moments":
        return Moments(0.0 - self.mean, self.variance, 0.0 - self.skewness, self.df)

    @classmethod
    def from_sums(cls, sums: ArrayLike, origin: ArrayLike = 0.0) -> Self:
        """From the nine `POWER_SUMS` along the first axis: "wwy" is the sum of w * w * y, with y less `origin`."""
        w, ww, www, wy, wwy, wwyy, wwwy, wwwyy, wwwyyy = np.asarray(sums, dtype=np.float64)
        with np.errstate(all="ignore"):
            mean = wy / w
            squares = np.maximum(wwyy - mean * (2 * wwy - mean * ww), 0.0)
            cubes = wwwyyy - mean * (3 * wwwyy - mean * (3 * wwwy - mean * www))
            rows = w * w / ww
            return cls._of(mean + origin, squares / w**2, cubes / w**3, rows, rows)

    @classmethod
    def from_rows(cls, values: ArrayLike, weights: ArrayLike | None = None, units: Codes | None = None) -> Self:
        """The weighted mean along the first axis. `units` has a code from 0 for each row; a unit's rows may be alike.

        With units the variance is the cluster-robust one (Liang and Zeger, 1986) with the factor G / (G - 1).
        """
        y = np.asarray(values, dtype=np.float64)
        w = np.ones(len(y)) if weights is None else np.asarray(weights, dtype=np.float64)
        w = w.reshape(w.shape + (1,) * (y.ndim - w.ndim))
        with np.errstate(all="ignore"):
            w = w / w.sum(axis=0)
            mean = (w * y).sum(axis=0)
            return cls.from_influence(mean, w * (y - mean), w, units)

    @classmethod
    def from_influence(cls, mean: ArrayLike, influence: Floats, weights: Floats, units: Codes | None = None) -> Self:
        """For any estimate whose error is the sum of `influence` over rows. `weights` set the degrees of freedom."""
        terms, sizes = unit_totals(influence, units), unit_totals(weights, units)
        squares = terms * terms
        with np.errstate(all="ignore"):
            rows = sizes.sum(axis=0) ** 2 / (sizes * sizes).sum(axis=0)
            count = rows if units is None else np.count_nonzero(sizes, axis=0)
            return cls._of(mean, squares.sum(axis=0), (squares * terms).sum(axis=0), rows, count)

    @classmethod
    def _of(cls, mean: Any, squares: Any, cubes: Any, rows: Any, count: Any) -> Self:
        variance = np.where(count > 1 + 1e-9, squares * count / (count - 1.0), np.nan)
        skewness = np.where(variance > 0, np.clip(cubes / variance**1.5, -1.0, 1.0), 0.0)
        return cls(*np.broadcast_arrays(np.asarray(mean, dtype=np.float64), variance, skewness, rows - 1.0))
