"""A tree drawn from left to right, which has room for long questions and many leaves. Lengths are in inches."""

from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch

from banditsim.report.curves import COLOURS, RULE_COLOUR
from banditsim.report.document import Branch
from banditsim.report.lettering import fitted, line_count, plain

BOX_WIDTH, BOX_CHARACTERS, COLUMN = 1.9, 24, 2.45
TEXT_LINE, PADDING, GAP = 0.16, 0.14, 0.1


@dataclass(frozen=True)
class Box:
    """A placed box. Its subtree fills the strip of the figure that ends at `bottom`."""

    text: str
    left: float
    middle: float
    bottom: float
    sides: dict[str, "Box"]

    @property
    def right(self) -> float:
        """Where the subtree ends."""
        return max((side.right for side in self.sides.values()), default=self.left + BOX_WIDTH)


def _height(text: str) -> float:
    return line_count(text) * TEXT_LINE + PADDING


def place(branch: Branch, left: float = 0.0, top: float = 0.0) -> Box:
    text = fitted(branch.text, BOX_CHARACTERS, 30)
    sides, bottom = {}, top
    for answer, side in (("yes", branch.yes), ("no", branch.no)):
        if side is not None:
            sides[answer] = place(side, left + COLUMN, bottom)
            bottom = sides[answer].bottom
    bottom = max(bottom, top + _height(text) + GAP)
    return Box(text, left, (top + bottom) / 2, bottom, sides)


def draw_tree(axes: Axes, root: Box, width: float) -> None:
    axes.set(xlim=(-GAP, width - GAP), ylim=(root.bottom, 0))
    axes.set_axis_off()
    _draw_box(axes, root)


def _draw_box(axes: Axes, box: Box) -> None:
    fill, edge = ("#f5f7f9", RULE_COLOUR) if box.sides else ("#e1f0f9", COLOURS[0])
    height = _height(box.text)
    corner = (box.left, box.middle - height / 2)
    axes.add_patch(FancyBboxPatch(corner, BOX_WIDTH, height, "round,pad=0,rounding_size=0.06", fc=fill, ec=edge))
    axes.text(box.left + BOX_WIDTH / 2, box.middle, box.text, ha="center", va="center", in_layout=False, **plain(9))
    start, bend = box.left + BOX_WIDTH, box.left + BOX_WIDTH + 0.15
    for answer, side in box.sides.items():
        axes.plot([start, bend, bend, side.left], [box.middle] * 2 + [side.middle] * 2, color=RULE_COLOUR, lw=0.8)
        axes.text((bend + side.left) / 2, side.middle - 0.02, answer, ha="center", va="bottom", **plain(8))
        _draw_box(axes, side)
