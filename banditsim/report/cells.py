"""How a table's cells read, in the terminal and on the page alike."""

import math
from numbers import Integral, Real

import numpy as np

from banditsim.interval import Interval, format_number
from banditsim.report.document import Grid
from banditsim.report.escaping import one_line


def cell_text(cell: object) -> str:
    if cell is None:
        return format_number(None)
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else "no"
    if isinstance(cell, Integral):
        return f"{int(cell):,}"
    if isinstance(cell, Real):
        return format_number(None if math.isnan(cell) else float(cell) + 0.0)  # adding zero turns -0 into 0
    return one_line(cell)


def _is_figure(cell: object) -> bool:
    if isinstance(cell, str):  # shares come ready written
        return cell == "n/a" or (cell.endswith("%") and cell[-2:-1].isdigit())
    return cell is None or (isinstance(cell, Real | Interval) and not isinstance(cell, bool))


def figure_columns(grid: Grid) -> list[bool]:
    """For each column, whether it holds figures, which line up on the right and stay on one line."""
    filled = [[row[index] for row in grid.rows if row[index] != ""] for index in range(len(grid.columns))]
    return [bool(cells) and all(map(_is_figure, cells)) for cells in filled]
