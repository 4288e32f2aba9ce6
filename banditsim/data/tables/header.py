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


def is_wordy(row: Row) -> bool:
    """Whether a row that equals this header must be a repeat of it. Under 0,1 it may well be data."""
    return _words(row) > 1


def find_header(rows: Sequence[Row], name: str) -> int:
    """The first row that names the columns in use and is not a title."""
    places = [at for at, row in enumerate(rows) if _filled(row)]
    if not places:
        raise InputError(f"{name} is empty.")
    later = [_filled(rows[at]) for at in places[2 * len(places) // 3 :]]
    used = {at for at in set().union(*later) if 2 * sum(at in cells for cells in later) > len(later)}
    needed = used - {0} if len(used) > 1 else used  # pandas leaves its index without a name
    words, top = list(map(_words, rows)), places[:_TITLE_ROWS]
    wordiest = [at for at in top if words[at] > max([1, *words[at + 1 :]]) and at != places[-1]]
    sure = [at for at in wordiest if needed <= _filled(rows[at]) and words[at] == len(_filled(rows[at]))]
    for at in top:
        cells, length = _filled(rows[at]), len(rows[places[-1]])
        apart, misfit = at + 1 not in places, len(rows[at]) != length
        is_comment = rows[at][0].startswith("#")
        if (
            (misfit and is_comment)
            or (apart and len(rows[at]) > length)
            or ((apart or misfit or is_comment) and sure and sure[-1] > at)
        ):
            continue
        mostly_named = at == 0 and 2 * words[at] > len(used) and not apart and not sure
        if needed <= cells or at in wordiest or mostly_named:
            return at
    return places[0]


def width(rows: Sequence[Row]) -> int:
    """The number of columns, for rows that start with the header. Empty ones at the end do not count."""
    return 1 + max(at for row in rows for at in _filled(row[: len(rows[0])]))


def refuse_totals(last: Row, first_rows: Sequence[Row], name: str) -> None:
    label = next((cell.strip() for cell in last if cell.strip()), "")
    if _TOTAL.fullmatch(label) and sum(label in map(str.strip, row) for row in first_rows if row != last) == 0:
        raise InputError(f"The last row of {name} starts with {label!r}, so it looks like totals. Remove that row.")
