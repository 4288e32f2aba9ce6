"""Figures in the user's own names and units: costs as costs, rates as percentages and their differences in points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from banditsim.interval import Interval, format_number
from banditsim.stats.sums import Floats

_MOST_DECIMALS = 8


def percent(share: float) -> str:
    if share >= 0.095:
        return f"{share:.0%}"
    return f"{share:.1%}" if share >= 0.00095 else f"{100 * share:.1g}%"


def count(rows: float) -> str:
    return f"{rows:,.0f}" if rows >= 100 else f"{rows:.3g}"


def is_rate(values: Floats) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _rounded(number: float, error: float | None, *, digits: int, signed: bool) -> str:
    """To as many places as show so many `digits` of the error."""
    if not error or not 1e-6 < error < 1e12:
        return ("+" if signed and number > 0 else "") + format_number(number)
    decimals = min(max(digits - 1 - math.floor(math.log10(error)), 0), _MOST_DECIMALS)
    return f"{number + 0.0:{'+' if signed else ''},.{decimals}f}"


def _with_bounds(value: str, lower: str, upper: str) -> str:
    return value if lower == upper == "n/a" or value == lower == upper else f"{value} ({lower} to {upper})"


def lift_cell(lift: Interval) -> str:
    figures = (lift.value, lift.lower, lift.upper)
    if lift.value is not None and lift.width is None:
        return f"{lift.value:+,.0%} (unbounded)"
    nearest_bound = min((abs(each) for each in figures[1:] if each is not None), default=1.0)
    decimals = 0 if (lift.se or 0.0) > 0.02 and nearest_bound >= 0.01 else 1  # "+0%" would hide which side it is on
    return _with_bounds(*("n/a" if each is None else f"{each:+,.{decimals}%}" for each in figures))


@dataclass(frozen=True)
class Outcome:
    """What is measured. `unit` is set where figures are each unit's totals."""

    name: str
    is_cost: bool = False
    is_rate: bool = False
    is_net: bool = False
    unit: str | None = None

    @property
    def measure(self) -> str:
        """As a noun: "visit rate", or "mean spend"."""
        words = f"{self.name} rate" if self.is_rate else f"mean {self.name}"
        if self.unit is not None:
            words += f" per {self.unit}"
        if self.is_net:
            words += " plus action costs" if self.is_cost else " net of action costs"
        return words

    @property
    def heading(self) -> str:
        """A name of the user's own keeps its case."""
        is_users_name = self.is_rate and self.name not in ("reward", "cost")
        return self.measure if is_users_name else self.measure[0].upper() + self.measure[1:]

    @property
    def scale(self) -> float:
        return 100.0 if self.is_rate else 1.0

    def axis(self, *, change: bool = False) -> str:
        if change:
            return self.change_heading(f"Difference in {self.measure}")
        return f"{self.heading} (%)" if self.is_rate else self.heading

    def change_heading(self, words: str = "Difference") -> str:
        return f"{words} (points)" if self.is_rate else words

    def in_units(self, rewards: Interval) -> Interval:
        return -rewards if self.is_cost else rewards

    def number_in_units(self, reward: float) -> float:
        return 0.0 - reward if self.is_cost else reward

    def number(self, number: float | None, error: float | None = None, *, change: bool = False) -> str:
        """A mean, or with `change` a difference of means, which carries its sign and no unit."""
        if number is None:
            return "n/a"
        digits = 1 if self.is_rate and not change and (error or 1) < 0.01 else 2
        text = _rounded(self.scale * number, error and self.scale * error, digits=digits, signed=change)
        return f"{text}%" if self.is_rate and not change else text

    def limit(self, limit: float | None) -> str:
        """A threshold, with the digits that the user gave it."""
        return "n/a" if limit is None else f"{self.scale * limit + 0.0:.10g}{'%' if self.is_rate else ''}"

    def amount(self, number: float, error: float | None = None) -> str:
        """The size of a difference, with its unit."""
        return self.number(abs(number), error, change=True).lstrip("+") + (" points" if self.is_rate else "")

    def _texts(self, interval: Interval, change: bool) -> list[str]:
        error = interval.se or (interval.width and interval.width / 4)
        return [self.number(each, error, change=change) for each in (interval.value, interval.lower, interval.upper)]

    def cell(self, interval: Interval | None, *, change: bool = False) -> str:
        return "" if interval is None else _with_bounds(*self._texts(interval, change))

    def in_words(self, interval: Interval, level: float, *, change: bool = False) -> str:
        value, lower, upper = self._texts(interval, change)
        unit = " points" if self.is_rate and change else ""
        value = "unknown" if interval.value is None else value + unit
        if interval.lower is None and interval.upper is None:
            return f"{value}, with too little evidence for an interval"
        if interval.lower is None:
            return f"{value} (at most {upper}; the log cannot bound it below)"
        if interval.upper is None:
            return f"{value} (at least {lower}; the log cannot bound it above)"
        if interval.value is None:
            return f"unknown: anywhere from {lower} to {upper}{unit}"
        return f"{value} ({100 * level:g}% interval {lower} to {upper})"

    def columns(self, intervals: Sequence[Interval]) -> Floats:
        """The values, lower bounds and upper bounds, for a chart."""
        figures = np.array([(each.value, each.lower, each.upper) for each in intervals], dtype=np.float64)
        return self.scale * figures.reshape(-1, 3).T
