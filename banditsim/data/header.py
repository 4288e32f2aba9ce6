"""Where the table is in a sheet of cells that people have laid out."""

import re
from collections.abc import Sequence

from banditsim.errors import InputError

Row = Sequence[str]

SAMPLE_ROWS = 200
_TITLE_ROWS = 50
_FIGURE = re.compile(r"[-+.,%\s]*\d[-+.,:/%\deE\s]*")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


def _filled(row: Row) -> set[int]:
    return {at for at, cell in enumerate(row) if cell.strip()}


def _words(row: Row) -> int:
    return len({cell.strip() for cell in row if cell.strip() and not _FIGURE.fullmatch(cell)})


def find_header(rows: Sequence[Row], name: str) -> int:
    """The first row that names every column in use, or that has more words than any row below it."""
    filled = [(at, cells) for at, row in enumerate(rows) if (cells := _filled(row))]
    if not filled:
        raise InputError(f"{name} is empty.")
    later = [cells for _, cells in filled[len(filled) // 2 :]]
    used = {at for at in set().union(*later) if 2 * sum(at in cells for cells in later) > len(later)}
    needed = used - {0} if len(used) > 1 else used  # pandas leaves its index without a name
    for at, cells in filled[:_TITLE_ROWS]:
        words = _words(rows[at])
        if rows[at][0].startswith("#") and len(cells) != len(used) and len(rows[at]) != len(rows[filled[-1][0]]):
            continue
        overhangs = len(rows[at]) > len(rows[filled[-1][0]]) and at + 1 < len(rows) and not _filled(rows[at + 1])
        if not overhangs and (needed <= cells or (words > 1 and all(words > _words(row) for row in rows[at + 1 :]))):
            return at
    return filled[0][0]


def width(rows: Sequence[Row]) -> int:
    """The number of columns, for rows that start with the header. Empty ones at the end do not count."""
    return 1 + max(at for row in rows for at in _filled(row[: len(rows[0])]))


def refuse_totals(last: Row, first_rows: Sequence[Row], name: str) -> None:
    label = next((cell.strip() for cell in last if cell.strip()), "")
    if _TOTAL.fullmatch(label) and sum(label in map(str.strip, row) for row in first_rows if row != last) == 0:
        raise InputError(f"The last row of {name} starts with {label!r}, so it looks like totals. Remove that row.")
