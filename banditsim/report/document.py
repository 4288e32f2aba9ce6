"""What a result has to say, as plain data. The terminal, the HTML page and plots are all drawn from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Grid:
    """A small table. Cells are text, numbers, None or intervals."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Line:
    """A curve, with a shaded band if it has bounds. NaN leaves a gap."""

    label: str
    x: ArrayLike
    y: ArrayLike
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    dashed: bool = False


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    levels: Mapping[str, float] = field(default_factory=dict)  # labelled horizontal rules
    marks: Mapping[str, float] = field(default_factory=dict)  # labelled vertical rules
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class BarChart:
    """One horizontal bar a label, with whiskers if it has bounds."""

    title: str
    value_label: str
    labels: Sequence[str]
    values: ArrayLike
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    marks: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # labelled vertical rules
    texts: Sequence[str] = field(default=(), kw_only=True)  # each value as a table shows it


@dataclass(frozen=True)
class Point:
    """A labelled point, with a whisker for each pair of bounds that it has."""

    label: str
    x: float | None
    y: float | None
    x_bounds: tuple[float, float] | None = None
    y_bounds: tuple[float, float] | None = None
    highlighted: bool = False


@dataclass(frozen=True)
class ScatterChart:
    title: str
    x_label: str
    y_label: str
    points: Sequence[Point]
    levels: Mapping[str, float] = field(default_factory=dict)  # labelled horizontal rules
    marks: Mapping[str, float] = field(default_factory=dict)  # labelled vertical rules
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Branch:
    """A box of a tree diagram: a question with its yes and no sides, or a leaf."""

    text: str
    yes: "Branch | None" = None
    no: "Branch | None" = None


@dataclass(frozen=True)
class TreeChart:
    title: str
    root: Branch


Chart = LineChart | BarChart | ScatterChart | TreeChart


@dataclass(frozen=True)
class Section:
    """A heading with any of: a table, text to show exactly as it is, and notes that explain them."""

    heading: str
    grid: Grid | None = None
    verbatim: str = ""
    notes: Sequence[str] = ()
    detail: bool = False  # shown on the page, and left out of the terminal


_SIGNS = {"continue": "…", "settled": "✓", "negative": "■", "harm": "✕", "doubt": "⚠"}


@dataclass(frozen=True)
class State:
    """A verdict at a glance, in a word or two. Its tone gives the page its colour, and the tab's title its sign."""

    tone: Literal["continue", "settled", "negative", "harm", "doubt"]
    words: str

    @property
    def sign(self) -> str:
        return _SIGNS[self.tone]


@dataclass(frozen=True)
class Document:
    """The verdict in plain words, warnings, the section that supports the verdict, charts, other sections, settings.

    Charts come from a function, so that printing a result does not pay for them.
    """

    title: str
    verdict: Sequence[str]
    warnings: Sequence[str] = ()
    sections: Sequence[Section] = ()
    charts: Callable[[], Sequence[Chart]] = tuple
    settings: Mapping[str, object] = field(default_factory=dict)
    state: State | None = None
