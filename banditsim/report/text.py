"""A document as plain text for the terminal."""

import shutil
from itertools import zip_longest

from rich.cells import cell_len

from banditsim.report.cells import cell_text, figure_columns
from banditsim.report.document import Document, Grid, Section
from banditsim.report.escaping import one_line, printable

NARROWEST, WIDEST_PROSE, WIDEST_LABEL = 40, 100, 48
INDENT = GAP = "  "


def render(document: Document, *, warnings: bool = True) -> str:
    """The title and verdict, the warnings unless they are shown elsewhere, then each section."""
    width = max(NARROWEST, shutil.get_terminal_size((120, 24)).columns)
    blocks = [_prose(document.title, width), [line for text in document.verdict for line in _prose(text, width)]]
    if warnings:
        blocks += [_prose(f"Warning: {warning}", width) for warning in document.warnings]
    blocks += [_section(section, width) for section in document.sections]
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks if any(block))


def _wrap(text: str, width: int) -> list[str]:
    """Break at spaces only, so that numbers and paths stay whole. Unlike textwrap, count wide characters twice."""
    first, *words = text.split(" ")
    lines = [first]
    for word in words:
        if cell_len(lines[-1]) + 1 + cell_len(word) > width:
            lines.append(word)
        else:
            lines[-1] += f" {word}"
    return lines


def _prose(text: str, width: int) -> list[str]:
    return [line for part in printable(text).split("\n") for line in _wrap(part, min(width, WIDEST_PROSE))]


def _section(section: Section, width: int) -> list[str]:
    width -= len(INDENT)
    parts = _tables(section.grid, width) if section.grid else []
    if section.verbatim:
        parts.append(printable(section.verbatim).rstrip("\n").split("\n"))
    if section.notes:
        parts.append([line for note in section.notes for line in _prose(note, width)])
    body = [INDENT + line for part in parts for line in ("", *part)][1:]
    return [one_line(section.heading), *body] if section.heading else body


def _tables(grid: Grid, width: int) -> list[list[str]]:
    """The table's lines. Columns that do not fit go on in further tables, each led by the first column again."""
    if not grid.columns:
        return []
    first, *others = _columns(grid)
    tables = [first]
    for column in others:
        if tables[-1] is not first and cell_len(tables[-1][0] + GAP + column[0]) > width:
            tables.append(first)
        tables[-1] = [left + GAP + right for left, right in zip(tables[-1], column, strict=True)]
    return tables


def _columns(grid: Grid) -> list[list[str]]:
    """Each column as lines of one width."""
    headed = any(grid.columns)
    rows = [[one_line(name) for name in grid.columns]] if headed else []
    for row in grid.rows:
        cells = [_wrap(cell_text(cell), WIDEST_LABEL) if isinstance(cell, str) else [cell_text(cell)] for cell in row]
        rows += map(list, zip_longest(*cells, fillvalue=""))
    columns = []
    for index, on_right in enumerate(figure_columns(grid)):
        texts = [row[index] for row in rows] or [""]
        width = max(map(cell_len, texts))
        pads = [" " * (width - cell_len(text)) for text in texts]
        lines = [pad + text if on_right else text + pad for text, pad in zip(texts, pads, strict=True)]
        columns.append([lines[0], "-" * width, *lines[1:]] if headed else lines)
    return columns
