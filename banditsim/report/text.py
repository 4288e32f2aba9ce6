"""A document as plain text for the terminal, and how users' text and a table's cells read there and on the page."""

import math
import re
import shutil
import textwrap
from numbers import Integral, Real
from typing import TYPE_CHECKING

from banditsim.interval import Interval, format_number

if TYPE_CHECKING:  # it loads numpy, which `--help` does without
    from banditsim.report.document import Document, Grid, Section

NARROWEST = 40
WIDEST_PROSE = 100
WIDEST_LABEL = 48
INDENT = "  "
GAP = 2

# Control characters, line separators, marks that reorder the text after them, and what UTF-8 or XML cannot hold.
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NUMBER = r"[-+]?\d[\d,.]*(e[-+]\d+)?%?"
_BOUND = rf"({_NUMBER}|n/a)"
_WRITTEN = re.compile(rf"{_NUMBER}( ± {_NUMBER}| to {_NUMBER}| \(({_BOUND} to {_BOUND}|unbounded)\))?")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Line breaks stay."""
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)


def one_line(label: object) -> str:
    """A label with its line breaks spelled out too, so that it cannot pass for two rows."""
    return printable(str(label)).replace("\n", "\\n")


def cell_text(cell: object) -> str:
    if isinstance(cell, bool) or getattr(cell, "dtype", None) == "bool":
        return "yes" if cell else "no"
    if isinstance(cell, Integral):
        return f"{int(cell):,}"
    if cell is None or isinstance(cell, Real):
        return format_number(None if cell is None or math.isnan(cell) else float(cell) + 0.0)  # -0 + 0 is 0
    return one_line(cell)


def _is_figure(cell: object) -> bool:
    if isinstance(cell, str):  # many figures come ready written; bare digits may be a label
        return cell == "n/a" or (_WRITTEN.fullmatch(cell) is not None and not cell.isdigit())
    return cell is None or (isinstance(cell, Real | Interval) and not isinstance(cell, bool))


def figure_columns(grid: "Grid") -> list[bool]:
    """For each column, whether it holds figures, which line up on the right and stay on one line."""
    filled = [[row[index] for row in grid.rows if row[index] != ""] for index in range(len(grid.columns))]
    return [  # bare digits among figures are figures, and by themselves labels
        any(map(_is_figure, cells)) and all(_is_figure(c) or str(c).isdigit() for c in cells) for cells in filled
    ]


def render(document: "Document", *, warnings: bool = True) -> str:
    """The title and verdict, the warnings unless they are shown elsewhere, then each section."""
    width = max(NARROWEST, shutil.get_terminal_size((120, 24)).columns)
    blocks = [_prose(document.title, width), [line for text in document.verdict for line in _prose(text, width)]]
    if warnings:
        blocks += [_prose(f"Warning: {warning}", width) for warning in document.warnings]
    blocks += [_section(section, width - len(INDENT)) for section in document.sections if not section.detail]
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks if any(block))


def _prose(text: str, width: int) -> list[str]:
    """Lines break at spaces only, so that numbers and paths stay whole."""
    wrapper = textwrap.TextWrapper(min(width, WIDEST_PROSE), break_long_words=False, break_on_hyphens=False)
    return [line for part in printable(text).split("\n") for line in wrapper.wrap(part) or [""]]


def _section(section: "Section", width: int) -> list[str]:
    parts = _tables(section.grid, width) if section.grid and section.grid.columns else []
    if section.verbatim:
        parts.append(printable(section.verbatim).rstrip("\n").split("\n"))
    if section.notes:
        parts.append([line for note in section.notes for line in _prose(note, width)])
    body = [INDENT + line for part in parts for line in ("", *part)][1:]
    return [one_line(section.heading), *body] if section.heading else body


def _tables(grid: "Grid", width: int) -> list[list[str]]:
    """The table's lines. Columns that do not fit go on in further tables, each led by the first column again."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def wrapped(cell: object) -> str:
        return "\n".join(_prose(one_line(cell), WIDEST_LABEL)) if isinstance(cell, str) else cell_text(cell)

    header = [[one_line(name) for name in grid.columns]] * any(grid.columns)
    rows = [list(map(wrapped, row)) for row in grid.rows]
    widths = [max(map(cell_len, "\n".join(cells).split("\n"))) or 1 for cells in zip(*header, *rows, strict=True)]
    rows = [*header, ["-" * size for size in widths], *rows] if header else rows
    groups = [[0]] * bool(rows)
    on_right = figure_columns(grid)
    for index in range(1, len(widths)):
        if len(groups[-1]) > 1 and sum(widths[other] + GAP for other in groups[-1]) + widths[index] > width:
            groups.append([0])
        groups[-1].append(index)
    console = Console(width=sum(widths) + GAP * len(widths), color_system=None, force_jupyter=False)
    tables = []
    for group in groups:
        columns = (Column(justify="right" if on_right[index] else "left", no_wrap=True) for index in group)
        table = Table.grid(*columns, padding=(0, GAP))
        for row in rows:
            table.add_row(*(Text(row[index]) for index in group))
        tables.append(["".join(part.text for part in line) for line in console.render_lines(table, pad=False)])
    return tables
