"""Charts drawn by matplotlib, without pyplot: on a figure, on a user's axes, or as SVG for the page.

Lengths are in inches. Users' text is never read as mathematics, and is wrapped to the room that it has.
"""

import io
import itertools
import math
import re
import textwrap
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import Bbox, offset_copy

from banditsim.errors import InputError, listing
from banditsim.interval import Interval, format_number
from banditsim.report.curves import FEW_POINTS, Curve, Floats, curves, drawable, padded_range, y_range
from banditsim.report.document import BarChart, Branch, Chart, LineChart, ScatterChart, TreeChart
from banditsim.report.text import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, less the yellow that fades on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY, FAINT = "#4b5563", "#e3e7ec"
DASHES = ((), (4, 2), (1, 1.5), (6, 1.5, 1, 1.5), (9, 3), (4, 1.5, 1, 1.5, 1, 1.5))  # in line widths
FIGURE_WIDTH, PAGE_WIDTH = 7.0, 4.0  # a phone shows a page's chart at about its true size
CHARACTER = 0.072
TEXT_LINE = 0.165
MOST_BARS = 100
# Matplotlib's own font has no East Asian characters. These come with Linux, macOS and Windows.
WIDE_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic")

_SVG_LOCK = threading.Lock()  # matplotlib's settings belong to the whole process
_SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "banditsim"}


class ChartFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has set it up."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def figure(charts: Sequence[Chart], ax: Any = None, chart: str | int | None = None) -> Figure:
    """The charts one above the other in a new figure, or in order on a user's axes. `chart` picks among them."""
    charts = _picked(list(charts), chart) or [BarChart("", "", [], [])]
    if ax is not None:
        places = np.ravel(np.asarray(ax, dtype=object)).tolist()
        if not places or not all(isinstance(place, Axes) for place in places):
            raise InputError(f"ax must be matplotlib axes, or a list of them, not {ax!r:.60}.")
        for place, each in zip(places, charts, strict=False):
            _Panel(place, place.bbox.width / place.figure.dpi + 1, borrowed=True).draw(each, titled=True)
        return places[0].figure.figure
    whole = ChartFigure(layout="constrained")
    # Each chart has a subfigure, so that one chart's long labels do not squeeze the others.
    grid = whole.add_gridspec(len(charts), 1)
    parts = [whole.add_subfigure(grid[row]) for row in range(len(charts))]
    heights = [
        _Panel(part.add_subplot(), FIGURE_WIDTH).draw(each, titled=True)
        for part, each in zip(parts, charts, strict=True)
    ]
    grid.set_height_ratios(heights)
    whole.set_size_inches(FIGURE_WIDTH, sum(heights))
    return whole


def _picked(charts: list[Chart], chart: str | int | None) -> list[Chart]:
    if chart is None:
        return charts
    by_title = isinstance(chart, str)
    picked = [
        each
        for at, each in enumerate(charts)
        if (str(chart).lower() in each.title.lower() if by_title else chart in (at, at - len(charts)))
    ]
    if not picked:
        titles = listing(repr(each.title) for each in charts) or "none"
        raise InputError(f"There is no chart {chart!r}. The charts are: {titles}.")
    return picked


def svg(chart: Chart) -> str:
    """An element for an HTML page, with no title. Its text stays text, so the browser finds the glyphs."""
    image = io.StringIO()
    with _SVG_LOCK, mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_SVG_SETTINGS)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        whole = Figure(layout="constrained")
        whole.set_size_inches(PAGE_WIDTH, _Panel(whole.add_subplot(), PAGE_WIDTH, any_glyph=True).draw(chart))
        whole.savefig(
            image, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    # Out go what only a file needs, a style that would reach the whole page, and ids that each chart would repeat.
    element = re.sub(r'.*?<svg [^>]*(viewBox="[^"]*")[^>]*>', r"<svg \1>", image.getvalue(), count=1, flags=re.DOTALL)
    element = re.sub(r'<style.*?</style>|(?<=<g) id="\w+"', "", element)
    return re.sub(r'<path d="[^"]*"', lambda path: re.sub(r"(\.\d)\d+| (?=\n)", r"\1", path[0]), element)


def title_of(chart: Chart) -> str:
    count = len(chart.labels) if isinstance(chart, BarChart) else 0
    return chart.title if count <= MOST_BARS else f"{chart.title} (the first {MOST_BARS} of {count:,})"


def description(chart: Chart) -> str:
    """What a screen reader says in place of the picture."""
    if isinstance(chart, LineChart):
        ends = [(line.label, line.y[line.drawn]) for line in curves(chart) if line.drawn.any()]
        parts = [f"{label} goes from {format_number(y[0])} to {format_number(y[-1])}" for label, y in ends]
    elif isinstance(chart, BarChart):
        bars = zip(chart.labels, *_bar_values(chart), strict=False)
        parts = [f"{label}: {Interval(value, None, lower, upper)}" for label, value, lower, upper in bars]
    elif isinstance(chart, ScatterChart):
        parts = [
            f"{point.label}: {chart.x_label} {Interval(point.x)}, {chart.y_label} {Interval(point.y)}"
            for point in chart.points
        ]
    else:
        parts = [f"{answer} {branch.text}".strip() for _, answer, branch in _outline(chart.root)]
    return "; ".join(parts) or "No values to show"


def tick_text(value: float) -> str:
    if 1e6 <= abs(value) < 1e12 and value % 1e4 == 0:
        return f"{value / 1e6:,.12g}M"
    return f"{value + 0.0:,.12g}"


@cache
def _families() -> list[str]:
    installed = set(fontManager.get_font_names())
    return ["DejaVu Sans", *(family for family in WIDE_FONTS if family in installed)]


@cache
def _glyphs() -> set[int]:
    fonts = (get_font(findfont(FontProperties(family=[family]))) for family in _families())
    return {ord("\n")}.union(*(font.get_charmap() for font in fonts))


def _plain(size: float = 9) -> dict[str, Any]:
    """The properties of text that is drawn as it is written."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families(), "fontsize": size}


def _height(text: str) -> float:
    return TEXT_LINE * (text.count("\n") + 1)


def _dashes(index: int) -> Any:
    return (0, DASHES[index % len(DASHES)]) if index % len(DASHES) else "-"


def _alone(present: Any) -> Any:
    """The points that have no neighbour to join."""
    padded = np.pad(present, 1)
    return present & ~padded[:-2] & ~padded[2:]


def _bar_values(chart: BarChart) -> list[Floats]:
    parts = (chart.values, chart.lower, chart.upper)
    missing = np.full(len(chart.labels), np.nan)
    return [drawable(missing if part is None else part)[:MOST_BARS] for part in parts]


def _outline(branch: Branch, depth: int = 0, answer: str = "") -> list[tuple[int, str, Branch]]:
    """Each box of a tree in reading order, with its depth and the answer that leads to it."""
    sides = [(word, side) for word, side in (("yes", branch.yes), ("no", branch.no)) if side is not None]
    return [(depth, answer, branch), *(row for word, side in sides for row in _outline(side, depth + 1, word))]


class _Panel:
    """One chart on one set of axes. `borrowed` axes are a user's, so the legend stays inside them."""

    def __init__(self, axes: Axes, width: float, *, borrowed: bool = False, any_glyph: bool = False) -> None:
        self.axes = axes
        self.width = width
        self.borrowed = borrowed
        self.any_glyph = any_glyph
        self.plot_height = 1.1 + 0.25 * width

    def draw(self, chart: Chart, *, titled: bool = False) -> float:
        """Returns the height that the chart needs."""
        self.axes.spines[["top", "right"]].set_visible(False)
        self.axes.set_axisbelow(True)
        self.axes.tick_params(labelsize=9, length=0)
        kinds: Any = {LineChart: self._lines, BarChart: self._bars, ScatterChart: self._points, TreeChart: self._tree}
        if not (height := kinds[type(chart)](chart)):
            self.axes.set_axis_off()
            self.axes.text(0.5, 0.5, "No values to show", ha="center", color=GREY, transform=self.axes.transAxes)
        if not titled:
            return height or 0.6
        title = self._fitted(title_of(chart), 0.75 * self.width - 0.5)
        if self.borrowed:
            self.axes.set_title(title, **_plain(11))
        else:
            self.axes.figure.suptitle(title, x=0.01, ha="left", **_plain(12))
        return (height or 0.6) + 0.25 + 1.3 * _height(title)

    def _fitted(self, text: object, room: float, lines: int = 3) -> str:
        """Text wrapped to its room. A character that no font has is spelled out, so that labels still differ."""
        known = "".join(c if self.any_glyph or ord(c) in _glyphs() else ascii(c)[1:-1] for c in printable(str(text)))
        wide = sum(ord(character) >= 0x2E80 for character in known)  # these take the room of two
        size = max(int(room / CHARACTER / (1 + wide / max(len(known), 1))), 6)
        wrapped = [line for part in known.split("\n") for line in textwrap.wrap(part, size)]
        if len(wrapped) > lines:  # long labels tend to differ at their ends
            wrapped = [*wrapped[: lines - 1], "…" + " ".join(wrapped[lines - 1 :])[1 - size :]]
        return "\n".join(wrapped)

    def _ticks(self, axis: Axis, room: float, *, whole: bool = False) -> None:
        """Round values, as many as their labels have room for."""
        low, high = axis.get_view_interval()
        label = (len(tick_text(float(f"{max(-low, high):.2g}"))) + 3) * CHARACTER if axis is self.axes.xaxis else 0.3
        most = int(np.clip(room / label, 2, 7))
        if axis.get_scale() == "log" and high > 8 * low:
            steps = (1, 2, 5) if 3 * math.log10(high / low) <= most else (1,)
            axis.set_major_locator(LogLocator(subs=steps, numticks=None if len(steps) > 1 else most + 1))
        else:
            axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole))
        axis.set_major_formatter(lambda value, _: tick_text(value))
        axis.set_minor_formatter(NullFormatter())
        axis.set_tick_params(which="minor", length=0)
        axis.grid(color=FAINT)

    def _frame(self, chart: LineChart | ScatterChart, xs: list[Floats], ylim: Any, margin: float) -> list[Any]:
        """Set up both axes and draw the labelled rules, which are returned for the legend."""
        axes = self.axes
        marks = drawable(list(chart.marks.values()), log=chart.log_x)
        axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
        axes.set(xlim=padded_range([marks, *xs], log=chart.log_x, margin=margin), ylim=ylim)
        axes.set_xlabel(self._fitted(chart.x_label, self.width - 1, 2), **_plain())
        axes.set_ylabel(self._fitted(chart.y_label, self.plot_height + 0.2), **_plain())
        self._ticks(axes.xaxis, self.width - 0.8, whole=not any((x % 1 > 0).any() for x in xs))
        self._ticks(axes.yaxis, self.plot_height)
        rules: list[Any] = []
        for draw, places, log in ((axes.axhline, chart.levels, chart.log_y), (axes.axvline, chart.marks, chart.log_x)):
            for label, place in places.items():
                if np.isfinite(drawable(place, log=log)):
                    rules.append((draw(place, color=GREY, linestyle=_dashes(len(rules) + 2), linewidth=1.1), label))
        return rules

    def _legend(self, entries: Sequence[tuple[Any, str]]) -> float:
        """Draw it below the chart, and return the height of both."""
        axes = self.axes
        room = self.width - 0.9
        below = 0.25 + _height(axes.get_xlabel())
        shown = [(handle, self._fitted(label, room - 0.5)) for handle, label in entries if label]
        if not shown:
            return self.plot_height + below
        handles, labels = zip(*shown, strict=True)
        longest = max(len(line) for label in labels for line in label.split("\n"))
        columns = 1 if self.borrowed else max(int(room / (longest * CHARACTER + 0.45)), 1)
        place: Any = {
            "loc": "upper left",
            "bbox_to_anchor": (0, 0),
            "frameon": False,
            "borderaxespad": 0,
            "borderpad": 0,
        }
        place["bbox_transform"] = offset_copy(axes.transAxes, axes.figure.figure, y=-below - 0.05)
        style: Any = {"ncols": columns, "fontsize": 9, "columnspacing": 1, "labelspacing": 0.3, "handletextpad": 0.5}
        legend = axes.legend(handles, ["."] * len(labels), **style, **({} if self.borrowed else place))
        # Labels go in afterwards, since matplotlib drops those that start with an underscore.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **_plain())
        return self.plot_height + below + 0.1 + math.ceil(len(labels) / columns) * (max(map(_height, labels)) + 0.02)

    def _lines(self, chart: LineChart) -> float:
        lines = curves(chart)
        if not any(line.drawn.any() or line.banded.any() for line in lines):
            return 0
        entries = [(self._curve(line, index), line.label) for index, line in enumerate(lines)]
        entries += self._frame(chart, [line.x for line in lines], y_range(chart, lines), 0.02)
        return self._legend([] if len(entries) == 1 and lines[0].label.lower() in chart.y_label.lower() else entries)

    def _curve(self, line: Curve, index: int) -> Any:
        lap = index // len(COLOURS)
        colour = COLOURS[index % len(COLOURS)]
        if line.banded.any():
            self.axes.fill_between(line.x, line.lower, line.upper, color=colour, alpha=0.16, linewidth=0)
        if (lone := _alone(line.banded)).any():
            self.axes.vlines(line.x[lone], line.lower[lone], line.upper[lone], color=colour)
        (drawn,) = self.axes.plot(line.x, line.y, color=colour, ls=_dashes(3 * lap + line.dashed), label=line.label)
        dotted = line.drawn if len(line.x) <= FEW_POINTS and not line.dashed else _alone(line.drawn)
        if dotted.any():
            drawn.set(marker="o", markersize=3, markevery=dotted.tolist())
        return drawn

    def _points(self, chart: ScatterChart) -> float:
        axes = self.axes
        unbounded = (None, None)
        x = drawable([(p.x, *(p.x_bounds or unbounded)) for p in chart.points], log=chart.log_x).reshape(-1, 3)
        y = drawable([(p.y, *(p.y_bounds or unbounded)) for p in chart.points], log=chart.log_y).reshape(-1, 3)
        shown = np.isfinite(x[:, 0] + y[:, 0])
        if not shown.any():
            return 0
        points = list(itertools.compress(chart.points, shown))
        x = x[shown]
        y = y[shown]
        levels = drawable(list(chart.levels.values()), log=chart.log_y)
        rules = self._frame(chart, [x.ravel()], padded_range([y.ravel(), levels], log=chart.log_y, margin=0.12), 0.1)
        colours = [COLOURS[point.highlighted] for point in points]
        axes.hlines(y[:, 0], x[:, 1], x[:, 2], colours, alpha=0.4)
        axes.vlines(x[:, 0], y[:, 1], y[:, 2], colours, alpha=0.4)
        axes.scatter(x[:, 0], y[:, 0], [60 if point.highlighted else 28 for point in points], colours, zorder=3)
        size = np.array([self.width - 0.8, self.plot_height - 0.1])
        places = (axes.transScale + axes.transLimits).transform(np.column_stack([x[:, 0], y[:, 0]])) * size
        taken = [Bbox([place - 0.04, place + 0.04]) for place in places]
        for point, place, colour, *at in zip(points, places, colours, x[:, 0], y[:, 0], strict=True):
            label = self._fitted(point.label, size[0] / 2.2, 2)
            box = _free_box(label, place, size, taken)
            taken.append(box)
            leader = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5} if abs(box.y0 - place[1]) > 0.3 else None
            on_left = box.x1 < place[0]
            offset = 72 * (np.array([box.x1 if on_left else box.x0, box.y0]) - place)
            style = {"ha": "right" if on_left else "left", "va": "bottom", "color": colour, **_plain()}
            axes.annotate(label, tuple(at), tuple(offset), "data", "offset points", leader, in_layout=False, **style)
        return self._legend(rules)

    def _bars(self, chart: BarChart) -> float:
        """Names that are too long to stand beside their bars go above them, where they have the whole width."""
        axes = self.axes
        values, lower, upper = _bar_values(chart)
        if not len(values):
            return 0
        rows = np.arange(len(values))
        names = [str(label) for label in chart.labels[:MOST_BARS]]
        labels = [self._fitted(name, 0.36 * self.width) for name in names]
        are_above = any("\n" in label for label in labels)
        if are_above:
            labels = self._told_apart(names, self.width - 0.7)
        label_height = max(map(_height, labels))
        row_height = label_height + (0.2 if are_above else 0.07)
        axes.barh(rows, np.nan_to_num(values), height=0.15 / row_height, color="#56a6d6")
        # Whiskers hang from their own middle, since a value may lie outside its bounds.
        middle = (lower + upper) / 2
        radius = abs(upper - lower) / 2
        bounded = np.isfinite(middle)
        if bounded.any():
            axes.errorbar(middle[bounded], rows[bounded], xerr=radius[bounded], fmt="none", color="#17202a", capsize=3)
        across = axes.get_yaxis_transform()
        for row, value in enumerate(values):
            text = chart.texts[row] if chart.texts else str(Interval(value))
            axes.text(1.02, row, text, va="center", transform=across, **_plain())
        shown = np.concatenate([values, lower, upper, drawable(list(chart.marks.values()))])
        low, high = padded_range([np.zeros(1), shown], margin=0.03)
        below, above = (np.any(sign * shown > 0) for sign in (-1, 1))
        axes.set(xlim=(low if below else 0, high if above or not below else 0))
        if are_above:
            axes.set(ylim=(len(rows) - 1 + 0.12 / row_height, 0.1 / row_height - 1), yticks=[])
            for row, label in enumerate(labels):
                axes.text(
                    0.01, row - 0.09 / row_height, label, va="bottom", transform=across, in_layout=False, **_plain()
                )
        else:
            axes.set_ylim(len(rows) - 0.5, -0.5)
            axes.set_yticks(rows, labels, **_plain())
        axes.set_xlabel(self._fitted(chart.value_label, 0.65 * self.width, 2), **_plain())
        self._ticks(axes.xaxis, 0.5 * self.width)
        for label, place in chart.marks.items():
            axes.axvline(place, color=COLOURS[1], linestyle=_dashes(1), linewidth=1.5)
            text = self._fitted(label, 0.5 * self.width, 1)
            axes.text(
                place,
                1.0,
                text,
                color=COLOURS[1],
                ha="center",
                va="bottom",
                transform=axes.get_xaxis_transform(),
                **_plain(),
            )
        rules = TEXT_LINE if any(chart.marks) else 0.0
        return 0.35 + rules + _height(axes.get_xlabel()) + len(rows) * row_height

    def _told_apart(self, names: list[str], room: float) -> list[str]:
        """Labels of at most two lines. If cutting would make some alike, they start where they begin to differ."""
        labels = [self._fitted(name, room, 2) for name in names]
        for label in set(labels):
            alike = [place for place, other in enumerate(labels) if other == label]
            letters = zip(*(names[place] for place in alike), strict=False)
            shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, letters)))
            if len({names[place] for place in alike}) > 1:
                start = names[alike[0]].rfind(" ", max(shared - 10, 0), shared) + 1 or shared
                for place in alike:
                    labels[place] = self._fitted("…" + names[place][start:], room, 2)
        return labels

    def _tree(self, chart: TreeChart) -> float:
        """An indented outline, which has room for long questions and many leaves on a narrow page."""
        rows = _outline(chart.root)
        top = 0.05
        bottoms = {}
        indent = min(0.55, 0.6 * self.width / max(max(depth for depth, *_ in rows), 1))
        for depth, answer, branch in rows:
            left = depth * indent
            is_leaf = branch.yes is None and branch.no is None
            text = self._fitted(branch.text, self.width - left - 0.3, 30)
            middle, bottoms[depth] = top + _height(text) / 2 + 0.05, top + _height(text) + 0.08
            fill, edge = ("#e1f0f9", COLOURS[0]) if is_leaf else ("#f5f7f9", GREY)
            box = {"boxstyle": "round,pad=0.4", "facecolor": fill, "edgecolor": edge, "linewidth": 0.8}
            self.axes.text(left + 0.05, middle, text, va="center", bbox=box, in_layout=False, **_plain())
            if depth:
                stem = left - indent + 0.08
                self.axes.plot([stem, stem, left], [bottoms[depth - 1], middle, middle], color=GREY, linewidth=0.8)
                self.axes.text((stem + left) / 2, middle - 0.01, answer, ha="center", va="bottom", **_plain(8))
            top = bottoms[depth] + 0.1
        self.axes.set(xlim=(0, self.width - 0.1), ylim=(top, 0))
        self.axes.set_axis_off()
        return top + 0.1


def _free_box(label: str, point: Floats, size: Floats, taken: Sequence[Bbox]) -> Bbox:
    """The nearest place beside a point where its label stays on the chart and covers least."""
    width = CHARACTER * max(map(len, label.split("\n")))
    height = _height(label)
    boxes = [
        Bbox.from_bounds(point[0] + across, point[1] + up, width, height)
        for rung in range(6)
        for up in (0.05 + rung * TEXT_LINE, -0.05 - height - rung * TEXT_LINE)
        for across in (0.05, -0.05 - width)
    ]
    return min(boxes, key=lambda box: int(min(box.min) < 0 or (box.max > size).any()) + box.count_overlaps(taken))
