"""The one type of sums behind every mean, its variance and its skewness."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.integer[Any]]

POWERS = ("count", "w", "ww", "www", "t", "wt", "wwt", "tt", "wtt", "ttt")


def unit_totals(values: Floats, units: Codes | None) -> Floats:
    """The sum of the rows of each unit, along the first axis. Without units, each row is its own."""
    if units is None:
        return values
    columns = values.reshape(len(values), -1).T
    totals = np.array([np.bincount(units, column) for column in columns], dtype=np.float64)
    return totals.T.reshape(-1, *values.shape[1:])


def powers(w: Floats, t: Floats) -> tuple[NDArray[Any], ...]:
    """The terms of `POWERS` for each draw, before they are summed."""
    ww = w * w
    tt = t * t
    return w != 0, w, ww, ww * w, t, w * t, ww * t, tt, w * tt, tt * t


@dataclass(frozen=True)
class Sums:
    """Power sums over independent draws, from which a weighted mean and its sampling moments follow.

    A draw is a row, or all the rows of one unit. It has a weight w and a total t = w (y - origin), and the mean is
    origin + sum(t) / sum(w). With e = (t - w (mean - origin)) / sum(w), the mean's variance is sum(e^2) n / (n - 1),
    and its skewness is sum(e^3) / variance^1.5. For rows, n is Kish's effective number. For units it is their number,
    which gives the cluster-robust variance of Liang and Zeger.

    `table` has `POWERS` along its first axis. Any further axes hold separate means. Sums of disjoint draws add up.

    >>> both = Sums.of([1.0, 2.0]) + Sums.of([6.0])
    >>> float(both.mean), round(float(both.se), 4)
    (3.0, 1.5275)
    """

    table: Floats
    origin: Any = 0.0  # any number near the values, so that a large offset costs no precision
    clustered: bool = False  # the draws are units

    @classmethod
    def of(cls, values: ArrayLike, weights: ArrayLike | None = None, units: Codes | None = None) -> Self:
        """The weighted mean along the first axis. `units` gives each row's unit as a code from 0."""
        y = np.asarray(values, dtype=np.float64)
        w = np.ones(len(y)) if weights is None else np.asarray(weights, dtype=np.float64)
        w = w.reshape(w.shape + (1,) * (y.ndim - w.ndim))
        with np.errstate(all="ignore"):
            w_scaled = w / w.sum(axis=0)
            origin = np.nan_to_num((w_scaled * y).sum(axis=0))
        return cls.of_totals(unit_totals(w, units), unit_totals(w * (y - origin), units), origin, units is not None)

    @classmethod
    def of_influence(cls, estimate: ArrayLike, influence: Floats, weights: Floats, units: Codes | None = None) -> Self:
        """For an estimate whose error is the sum of `influence` over rows. `weights` set the degrees of freedom."""
        with np.errstate(all="ignore"):
            shares = unit_totals(weights / weights.sum(axis=0), units)
        sums = cls.of_totals(shares, unit_totals(influence, units), estimate, units is not None)
        sums.table[POWERS.index("t")] = 0.0  # the estimate is given, so the influence must not move it
        return sums

    @classmethod
    def of_totals(cls, w: Floats, t: Floats, origin: Any = 0.0, clustered: bool = False, axis: int = 0) -> Self:
        """From the weight and the total of each draw, along `axis`."""
        ww = w * w
        tt = t * t
        dot = partial(np.vecdot, axis=axis)  # twice as fast as summing the terms of `powers`
        of_weights = np.count_nonzero(w != 0, axis=axis if w.ndim > 1 else None), w.sum(axis), dot(w, w), dot(ww, w)
        of_totals = t.sum(axis), dot(w, t), dot(ww, t), dot(t, t), dot(w, tt), dot(tt, t)
        table = np.empty((len(POWERS), *np.shape(of_totals[1])))
        for power, total in enumerate((*of_weights, *of_totals)):
            table[power] = total
        return cls(table, origin, clustered)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.table + other.about(self.origin).table, self.origin, self.clustered or other.clustered)

    def __neg__(self) -> "Sums":
        """The sums of the negated values."""
        signs = np.array([(-1.0) ** name.removeprefix("count").count("t") for name in POWERS])
        return Sums((self.table.T * signs).T, 0.0 - self.origin, self.clustered)

    def __getitem__(self, index: Any) -> "Sums":
        """Some of the means."""
        index = index if isinstance(index, tuple) else (index,)
        origin = np.broadcast_to(self.origin, self.table.shape[1:])[index] if np.ndim(self.origin) else self.origin
        return Sums(self.table[(slice(None), *index)], origin, self.clustered)

    def about(self, origin: Any) -> "Sums":
        """The same sums, measured from another origin."""
        if origin is self.origin:
            return self
        count, w, ww, www, t, wt, wwt, tt, wtt, ttt = self.table
        shift = origin - self.origin
        moved = (
            t - shift * w,
            wt - shift * ww,
            wwt - shift * www,
            tt - shift * (2 * wt - shift * ww),
            wtt - shift * (2 * wwt - shift * www),
            ttt - shift * (3 * wtt - shift * (3 * wwt - shift * www)),
        )
        return replace(self, table=np.array([count, w, ww, www, *moved]), origin=origin)

    @property
    def count(self) -> Floats:
        """The number of draws that have a weight."""
        return self.table[0]

    @property
    def weight(self) -> Floats:
        return self.table[1]

    @cached_property
    def effective_rows(self) -> Floats:
        """How many draws of equal weight these are worth (Kish's formula)."""
        _, w, ww, *_ = self.table
        with np.errstate(all="ignore"):
            return w * w / ww

    @property
    def df(self) -> Floats:
        """The degrees of freedom of the variance."""
        return self.effective_rows - 1.0

    @cached_property
    def _offset(self) -> Floats:
        with np.errstate(all="ignore"):
            return self.table[POWERS.index("t")] / self.weight

    @property
    def mean(self) -> Floats:
        return self.origin + self._offset

    @cached_property
    def variance(self) -> Floats:
        """The variance of the mean. It is NaN with fewer than two draws."""
        _, w, ww, _, _, wt, _, tt, _, _ = self.table
        draws = self.count if self.clustered else self.effective_rows
        with np.errstate(all="ignore"):
            squares = np.maximum(tt - self._offset * (2 * wt - self._offset * ww), 0.0)
            return np.where(draws > 1 + 1e-9, squares / (w * w) * draws / (draws - 1.0), np.nan)

    @property
    def se(self) -> Floats:
        return np.sqrt(self.variance)

    @cached_property
    def third_cumulant(self) -> Floats:
        """The third cumulant of the mean."""
        _, w, _, www, _, _, wwt, _, wtt, ttt = self.table
        offset = self._offset
        with np.errstate(all="ignore"):
            return (ttt - offset * (3 * wtt - offset * (3 * wwt - offset * www))) / (w * w * w)

    @property
    def skewness(self) -> Floats:
        """The skewness of the mean, which lies between -1 and 1."""
        return skewness_of(self.third_cumulant, self.variance)


def skewness_of(third_cumulant: Any, variance: Any) -> Floats:
    with np.errstate(all="ignore"):
        return np.where(variance > 0, np.clip(third_cumulant / (variance * np.sqrt(variance)), -1.0, 1.0), 0.0)
