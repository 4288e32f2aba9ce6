"""What a line chart shows: its lines thinned to what a screen can hold, and the range of values worth seeing."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.report.document import Line, LineChart

Floats = NDArray[np.float64]

FEW_POINTS = 20
SLICES_A_LINE = 250
SLICES_A_CHART = 1200
WILD_WIDTH = 3  # times a band's usual width


@dataclass(frozen=True)
class Curve:
    """A line cut down to what a screen can show. Whatever cannot be drawn is NaN."""

    label: str
    x: Floats
    y: Floats
    lower: Floats
    upper: Floats
    dashed: bool

    @property
    def drawn(self) -> NDArray[np.bool_]:
        return np.isfinite(self.x + self.y)

    @property
    def banded(self) -> NDArray[np.bool_]:
        return np.isfinite(self.x + self.lower + self.upper)


def drawable(values: Any, *, log: bool = False) -> Floats:
    """Floats, with NaN for whatever has no place on the axis."""
    numbers = np.asarray(values, dtype=float)
    return np.where(np.isfinite(numbers) & (numbers > (0 if log else -np.inf)), numbers, np.nan)


def curves(chart: LineChart) -> list[Curve]:
    slices = int(np.clip(SLICES_A_CHART // max(1, len(chart.lines)), FEW_POINTS, SLICES_A_LINE))
    return [_curve(chart, line, slices) for line in chart.lines]


def _curve(chart: LineChart, line: Line, slices: int) -> Curve:
    x = np.asarray(line.x)
    y = np.asarray(line.y, dtype=float)
    # A band with one bound reaches from that bound to the line.
    lower, upper = (y if bound is None else np.asarray(bound, dtype=float) for bound in (line.lower, line.upper))
    keep = _thin(x, y, lower, upper, slices, chart.log_x)
    y = drawable(y[keep], log=chart.log_y)
    lower = lower[keep]
    upper = drawable(upper[keep], log=chart.log_y)
    if line.lower is None and line.upper is None:
        upper = lower = np.full(len(y), np.nan)
    return Curve(line.label, drawable(x[keep], log=chart.log_x), y, drawable(lower), upper, line.dashed)


def _thin(x: NDArray, y: Floats, lower: Floats, upper: Floats, slices: int, log_x: bool) -> NDArray[np.intp]:
    """Both ends, and the extremes in each slice of the axis, so that no spike and no visible gap is lost."""
    if len(x) <= 2 * slices:
        return np.arange(len(x))
    keep = {0, len(x) - 1}
    for start, stop in pairwise(np.unique([0, *_slice_edges(x, slices, log_x), len(x)])):
        for part in (y[start:stop], -y[start:stop], lower[start:stop], -upper[start:stop]):
            keep.add(start + np.where(np.isfinite(part), part, np.inf).argmin())
    return np.array(sorted(keep))


def _slice_edges(x: NDArray, slices: int, log_x: bool) -> NDArray[np.intp]:
    if not (np.all(x[1:] >= x[:-1]) and np.isfinite(x[[0, -1]]).all()):
        return np.linspace(0, len(x), slices).astype(np.intp)
    if log_x and x[-1] > 0:
        return np.searchsorted(x, np.geomspace(x[np.searchsorted(x, 0, "right")], x[-1], slices))
    return np.searchsorted(x, np.linspace(x[0], x[-1], slices))


def y_range(chart: LineChart, lines: list[Curve]) -> tuple[float, float]:
    """Everything but the wild start of an interval, which would flatten the rest."""
    settled = max((_settles_at(line, chart.log_x) for line in lines), default=-np.inf)
    values = [drawable(list(chart.levels.values()), log=chart.log_y)]
    for line in lines:
        shown = line.x > settled if (line.x > settled).any() else np.isfinite(line.x)
        values += [drawable(part[shown], log=chart.log_y) for part in (line.y, line.lower, line.upper)]
    return padded_range(values, log=chart.log_y, margin=0.06)


def _settles_at(line: Curve, log_x: bool) -> float:
    """The last x in the first half of a band at which it is far wider than usual."""
    x = line.x[line.banded]
    width = (line.upper - line.lower)[line.banded]
    if len(x) <= FEW_POINTS or not line.drawn.any() or width.max() < np.ptp(line.y[line.drawn]) / 2:
        return -np.inf  # a thin band on a steep curve: its start is part of the story
    across = (np.geomspace if log_x else np.linspace)(x[0], x[-1], 101)
    wild = (width > WILD_WIDTH * np.median(np.interp(across, x, width))) & (x < across[50])
    return float(x[wild].max(initial=-np.inf))


def padded_range(parts: list[Floats], *, log: bool = False, margin: float) -> tuple[float, float]:
    """A range that holds the values with room to spare, and is never empty."""
    values = np.concatenate(parts)
    values = values[np.isfinite(values)]
    values = np.log10(values) if log else values
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    room = margin * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 0.5
    return (10 ** (low - room), 10 ** (high + room)) if log else (low - room, high + room)
