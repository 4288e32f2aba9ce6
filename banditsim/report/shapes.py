"""Charts as shapes for the page's template.

The page draws its own charts. Shapes stretch to any screen while their text keeps its size, the browser supplies
every script's glyphs, and a report does not wait for matplotlib to load.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.interval import Interval
from banditsim.report.axis import Axis, tick_text
from banditsim.report.bars import bars
from banditsim.report.cells import cell_text
from banditsim.report.curves import RULE_COLOUR, Curve, alone, curves, needs_legend, rules, x_range, y_range
from banditsim.report.document import BarChart, Branch, Chart, LineChart

UNITS = 2000  # along each side of a plot: finer than a pixel, so whole numbers will do
LINE_ROOM, BAR_ROOM = 32, 18  # characters of tick labels that fit across a phone


def shapes(chart: Chart) -> dict[str, Any]:
    if isinstance(chart, LineChart):
        return _line_shapes(chart)
    if isinstance(chart, BarChart):
        return _bar_shapes(chart)
    return {"kind": "tree", "title": chart.title, "root": chart.root, "levels": _levels(chart.root)}


def _levels(branch: Branch | None) -> int:
    return 0 if branch is None else 1 + max(_levels(branch.yes), _levels(branch.no))


def _line_shapes(chart: LineChart) -> dict[str, Any]:
    lines, guides = curves(chart), rules(chart)
    whole = all((line.x[np.isfinite(line.x)] % 1 == 0).all() for line in lines)
    across, up = Axis(*x_range(chart, lines), chart.log_x, whole), Axis(*y_range(chart, lines), chart.log_y)
    y_ticks = [(tick_text(tick), 1 - up.share(tick)) for tick in up.ticks()]
    return {
        "kind": "lines",
        "title": chart.title,
        "x_label": chart.x_label,
        "y_label": chart.y_label,
        "description": _describe(chart, lines),
        "empty": not any(line.drawn.any() or line.banded.any() for line in lines),
        "units": UNITS,
        "x_ticks": [(tick_text(tick), across.share(tick)) for tick in across.ticks(room=LINE_ROOM)],
        "y_ticks": y_ticks,
        "gutter": max((len(text) for text, _ in y_ticks), default=0) + 1,
        "curves": [_curve_shapes(line, across, up) for line in lines],
        "rules": [(rule, across.share(rule.at) if rule.vertical else 1 - up.share(rule.at)) for rule in guides],
        "rule_colour": RULE_COLOUR,
        "legend": needs_legend(lines, guides, chart.y_label),
    }


def _curve_shapes(line: Curve, across: Axis, up: Axis) -> dict[str, Any]:
    x = across.share(line.x) * UNITS
    y, lower, upper = ((1 - up.share(part)) * UNITS for part in (line.y, line.lower, line.upper))

    def points(heights: NDArray, indices: NDArray) -> str:
        return " ".join(f"{a:.0f},{b:.0f}" for a, b in zip(x[indices].tolist(), heights[indices].tolist(), strict=True))

    return {
        "pen": line,
        "line": "".join(f"M{points(y, run)}" for run in _runs(line.drawn)),
        "band": "".join(f"M{points(upper, run)} {points(lower, run[::-1])}Z" for run in _runs(line.banded)),
        "whiskers": "".join(f"M{x[i]:.0f},{lower[i]:.0f}V{upper[i]:.0f}" for i in np.flatnonzero(alone(line.banded))),
        "dots": "".join(f"M{x[i]:.0f},{y[i]:.0f}h.01" for i in np.flatnonzero(line.dotted)),
    }


def _runs(present: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    """The indices of each unbroken stretch."""
    indices = np.flatnonzero(present)
    return [run for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(run) > 1]


def _describe(chart: LineChart, lines: list[Curve]) -> str:
    """The chart in words, for a screen reader."""
    sentences = [f"Line chart of {chart.y_label} against {chart.x_label}."]
    for line in lines:
        if len(y := line.y[line.drawn]):
            sentences.append(f"{line.label} goes from {cell_text(y[0])} to {cell_text(y[-1])}.")
    sentences += [f"{rule.label}: {cell_text(rule.at)}." for rule in rules(chart)]
    return " ".join(sentences)


def _bar_shapes(chart: BarChart) -> dict[str, Any]:
    shown = bars(chart)
    axis = Axis(*shown.limits)
    rows = []
    for label, value, lower, upper in zip(shown.labels, shown.values, shown.lower, shown.upper, strict=True):
        rows.append(
            {
                "label": label,
                "value": cell_text(value),
                "description": Interval(value, None, lower, upper),
                "bar": sorted(axis.share([0, value])) if np.isfinite(value) else None,
                "whisker": list(axis.share([lower, upper])) if np.isfinite(lower + upper) else None,
            }
        )
    ticks = [(tick_text(tick), axis.share(tick)) for tick in axis.ticks(room=BAR_ROOM)]
    return {"kind": "bars", "title": shown.title, "x_label": chart.value_label, "rows": rows, "x_ticks": ticks}
