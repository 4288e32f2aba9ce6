"""Charts as one matplotlib figure, made without pyplot and its global state. Lengths are in inches."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis as PlotAxis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, MaxNLocator, NullFormatter

from banditsim.report.axis import Axis, tick_text
from banditsim.report.bars import bars
from banditsim.report.curves import RULE_COLOUR, Curve, Rule, alone, curves, needs_legend, rules, x_range, y_range
from banditsim.report.document import BarChart, Chart, LineChart, TreeChart
from banditsim.report.lettering import fitted, line_count, plain
from banditsim.report.tree_plot import draw_tree, place

WIDTH, TEXT_LINE = 8.0, 0.17


class ChartFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has set it up."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


@dataclass(frozen=True)
class Panel:
    """A chart's needs, which size the figure, and how to draw it once its place exists."""

    title: str
    height: float
    draw: Callable[[Axes], None]
    width: float = WIDTH


def figure(charts: Sequence[Chart]) -> Figure:
    """The charts one above the other."""
    panels = [_panel(chart) for chart in charts] or [Panel("", 1.0, _draw_nothing)]
    titles = [fitted(panel.title, 76, 3) for panel in panels]
    heights = [panel.height + 0.2 + 0.22 * line_count(title) for panel, title in zip(panels, titles, strict=True)]
    whole = ChartFigure(figsize=(max(panel.width for panel in panels), sum(heights)), layout="constrained")
    # Each chart has a subfigure, so that one chart's long labels do not squeeze the others.
    grid = whole.add_gridspec(len(panels), 1, height_ratios=heights)
    for row, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        part = whole.add_subfigure(grid[row])
        part.suptitle(title, x=0.01, ha="left", **plain(12))
        axes = part.add_subplot(axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        panel.draw(axes)
    return whole


def _panel(chart: Chart) -> Panel:
    if isinstance(chart, LineChart):
        return _line_panel(chart)
    return _bar_panel(chart) if isinstance(chart, BarChart) else _tree_panel(chart)


def _draw_nothing(axes: Axes) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, "No values to show", ha="center", va="center", color=RULE_COLOUR, **plain(10))


def _line_panel(chart: LineChart) -> Panel:
    lines, guides = curves(chart), rules(chart)
    if not any(line.drawn.any() or line.banded.any() for line in lines):
        return Panel(chart.title, 1.0, _draw_nothing)
    labels = [fitted(label, 26, 3) for label in [line.label for line in lines] + [rule.label for rule in guides]]

    def draw(axes: Axes) -> None:
        _set_axes(axes, chart, lines)
        handles = [_draw_curve(axes, line) for line in lines] + [_draw_rule(axes, rule) for rule in guides]
        if needs_legend(lines, guides, chart.y_label):
            _draw_legend(axes, [(handle, label) for handle, label in zip(handles, labels, strict=True) if label])

    return Panel(chart.title, max(3.0, 0.7 + sum(TEXT_LINE * line_count(label) + 0.05 for label in labels)), draw)


def _set_axes(axes: Axes, chart: LineChart, lines: list[Curve]) -> None:
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    axes.set(xlim=x_range(chart, lines), ylim=y_range(chart, lines))
    axes.set_xlabel(fitted(chart.x_label, 60, 2), **plain(10))
    axes.set_ylabel(fitted(chart.y_label, 32, 3), **plain(10))
    axes.grid(color="#e3e7ec")
    _label_ticks(axes.xaxis, log=chart.log_x)
    _label_ticks(axes.yaxis, log=chart.log_y)


def _label_ticks(axis: PlotAxis, *, log: bool = False) -> None:
    if log:
        low, high = axis.get_view_interval()
        axis.set_major_locator(FixedLocator(Axis(low, high, log=True).ticks()))
        axis.set_minor_formatter(NullFormatter())
    else:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda value, _: tick_text(value))


def _style(dashes: tuple[float, ...]) -> str | tuple[float, tuple[float, ...]]:
    return (0, dashes) if dashes else "-"


def _draw_curve(axes: Axes, line: Curve) -> Line2D:
    if line.banded.any():
        axes.fill_between(line.x, line.lower, line.upper, color=line.colour, alpha=0.16, linewidth=0)
    if (lone := alone(line.banded)).any():
        axes.vlines(line.x[lone], line.lower[lone], line.upper[lone], color=line.colour)
    (drawn,) = axes.plot(line.x, line.y, color=line.colour, linestyle=_style(line.dashes), label=line.label)
    if line.dotted.any():
        drawn.set(marker="o", markersize=4, markevery=line.dotted.tolist())
    return drawn


def _draw_rule(axes: Axes, rule: Rule) -> Line2D:
    draw = axes.axvline if rule.vertical else axes.axhline
    return draw(rule.at, color=RULE_COLOUR, linestyle=_style(rule.dashes), linewidth=1.3)


def _draw_legend(axes: Axes, entries: list[tuple[Line2D, str]]) -> None:
    handles = [handle for handle, _ in entries]
    legend = axes.legend(handles, ["."] * len(entries), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    # Labels go in afterwards, since matplotlib drops those that start with an underscore.
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **plain(9))


def _bar_panel(chart: BarChart) -> Panel:
    shown = bars(chart)
    if not shown.labels:
        return Panel(chart.title, 1.0, _draw_nothing)
    labels = [fitted(label, 34, 3) for label in shown.labels]
    rows = np.arange(len(labels))

    def draw(axes: Axes) -> None:
        axes.barh(rows, np.nan_to_num(shown.values), height=0.64, color="#56a6d6")
        # Whiskers hang from their own middle, since a value may lie outside its bounds.
        middle, radius = (shown.lower + shown.upper) / 2, abs(shown.upper - shown.lower) / 2
        if (bounded := np.isfinite(middle)).any():
            axes.errorbar(middle[bounded], rows[bounded], xerr=radius[bounded], fmt="none", color="#17202a", capsize=3)
        for row in rows[np.isnan(shown.values)]:
            axes.text(0, row, " n/a", va="center", color=RULE_COLOUR, **plain(9))
        axes.set_yticks(rows, labels, **plain(9))
        axes.set(xlim=shown.limits, ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(fitted(chart.value_label, 60, 2), **plain(10))
        _label_ticks(axes.xaxis)
        axes.grid(axis="x", color="#e3e7ec")

    return Panel(shown.title, 0.8 + len(rows) * (0.06 + TEXT_LINE * max(map(line_count, labels))), draw)


def _tree_panel(chart: TreeChart) -> Panel:
    root = place(chart.root)

    def draw(axes: Axes) -> None:
        draw_tree(axes, root, axes.figure.bbox.width / axes.figure.dpi)

    return Panel(chart.title, root.bottom, draw, max(WIDTH, root.right + 0.2))
