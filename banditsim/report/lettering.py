"""Users' text in a matplotlib figure: never mathematics, never a missing glyph, never wider than its place."""

import textwrap
from functools import cache
from typing import Any

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

from banditsim.report.escaping import printable

# Matplotlib's own font has no East Asian characters. These come with Linux, macOS and Windows.
WIDE_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic")


@cache
def _families() -> list[str]:
    installed = set(fontManager.get_font_names())
    return ["DejaVu Sans", *(family for family in WIDE_FONTS if family in installed)]


@cache
def _glyphs() -> set[int]:
    fonts = (get_font(findfont(FontProperties(family=[family]))) for family in _families())
    return {ord("\n")}.union(*(font.get_charmap() for font in fonts))


def plain(size: float) -> dict[str, Any]:
    """The properties of text that is drawn as it is written."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families(), "fontsize": size}


def fitted(text: str, width: int, lines: int) -> str:
    """Text wrapped to a width. A character that no font has is spelled out, so that labels still differ."""
    known = "".join(char if ord(char) in _glyphs() else ascii(char)[1:-1] for char in printable(str(text)))
    wrapped = [line for part in known.split("\n") for line in textwrap.wrap(part, width)]
    if len(wrapped) > lines:  # long labels tend to differ at their ends
        wrapped = [*wrapped[: lines - 1], "…" + " ".join(wrapped[lines - 1 :])[1 - width :]]
    return "\n".join(wrapped)


def line_count(text: str) -> int:
    return text.count("\n") + 1
