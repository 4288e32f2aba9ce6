"""What a bar chart shows, whoever draws it."""

from dataclasses import dataclass

import numpy as np

from banditsim.report.curves import Floats, drawable, padded_range
from banditsim.report.document import BarChart

MOST_BARS = 100


@dataclass(frozen=True)
class Bars:
    """The bars that fit, under a title that says so if some do not. Whatever cannot be drawn is NaN."""

    title: str
    labels: list[str]
    values: Floats
    lower: Floats
    upper: Floats

    @property
    def limits(self) -> tuple[float, float]:
        """A range that holds zero, and ends there unless bars go both ways."""
        parts = [np.zeros(1), self.values, self.lower, self.upper]
        low, high = padded_range(parts, margin=0.03)
        below, above = (any((sign * part > 0).any() for part in parts) for sign in (-1, 1))
        return low if below else 0.0, high if above or not below else 0.0


def bars(chart: BarChart) -> Bars:
    count = len(chart.labels)
    values, lower, upper = (
        drawable(np.full(count, np.nan) if part is None else part)[:MOST_BARS]
        for part in (chart.values, chart.lower, chart.upper)
    )
    title = chart.title if count <= MOST_BARS else f"{chart.title} (the first {MOST_BARS} of {count:,})"
    return Bars(title, list(chart.labels[:MOST_BARS]), values, lower, upper)
