"""An estimate with its standard error and bounds."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from banditsim.errors import check_number


def z_score(level: float) -> float:
    """The normal quantile of a two-sided interval."""
    return NormalDist().inv_cdf(0.5 + check_number("level", level, above=0, below=1) / 2)


def defined(number: float | None) -> float | None:
    """A plain float, or None for NaN and infinity."""
    return float(number) if number is not None and abs(number) < float("inf") else None


def format_number(number: float | None, error: float | None = None) -> str:
    """Four significant digits, and more where the error is too small to show in four."""
    if number is None:
        return "n/a"
    digits = 4
    while error and digits < 15 and abs(number) / error >= 10 ** (digits - 1):
        digits += 1
    return f"{number:,.0f}" if 10 ** (digits - 1) <= abs(number) < 1e15 else f"{number:.{digits}g}"


@dataclass(frozen=True)
class Interval:
    """An estimate, its standard error and its confidence bounds. Whatever the data cannot give is None."""

    value: float | None = None
    se: float | None = None
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        for name in ("value", "se", "lower", "upper"):
            object.__setattr__(self, name, defined(getattr(self, name)))

    @classmethod
    def wald(cls, value: float, se: float, level: float) -> Self:
        radius = z_score(level) * se
        return cls(value, se, value - radius, value + radius)

    @property
    def width(self) -> float | None:
        return None if self.lower is None or self.upper is None else self.upper - self.lower

    def covers(self, truth: float) -> bool:
        return self.lower is not None and self.upper is not None and self.lower <= truth <= self.upper

    def __neg__(self) -> "Interval":
        """A reward's interval as that of the cost, or the reverse."""
        value, lower, upper = (None if x is None else 0.0 - x for x in (self.value, self.upper, self.lower))
        return Interval(value, self.se, lower, upper)

    def to_dict(self) -> dict[str, float | None]:
        return {"value": self.value, "se": self.se, "lower": self.lower, "upper": self.upper}

    def __str__(self) -> str:
        value, lower, upper = (format_number(number, self.se) for number in (self.value, self.lower, self.upper))
        return value if self.lower is None and self.upper is None else f"{value} ({lower} to {upper})"
