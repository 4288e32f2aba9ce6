"""Tables that people have laid out: finding the header and totals, and reading xlsx, xls and ods."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from banditsim import limits
from banditsim.data.tables.arrow import Source, from_values
from banditsim.errors import InputError, listing

Row = Sequence[str]

SAMPLE_ROWS = 200
_TITLE_ROWS = 50
_FIGURE = re.compile(r"[-+.,%\s]*\d[-+.,:/%\deE\s]*")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


def _filled(row: Row) -> set[int]:
    return {at for at, cell in enumerate(row) if cell.strip()}


def is_figure(cell: str) -> bool:
    return bool(_FIGURE.fullmatch(cell))


def _words(row: Row) -> int:
    return len({cell.strip() for cell in row if cell.strip() and not is_figure(cell)})


def is_wordy(row: Row) -> bool:
    """Whether a row that equals this header must be a repeat of it. Under 0,1 it may well be data."""
    return _words(row) > 1


def find_header(rows: Sequence[Row], name: str) -> int:
    """The first row that names the columns in use and is not a title."""
    places = [at for at, row in enumerate(rows) if _filled(row)]
    if not places:
        raise InputError(f"{name} is empty.")
    if all(len(row) < 2 for row in rows):
        return _single_header(rows, places)
    used = _columns_in_use([rows[at] for at in places])
    needed = used - {0} if len(used) > 1 else used  # pandas leaves its index without a name
    words = list(map(_words, rows))
    top = places[:_TITLE_ROWS]
    # A header has more words than any row below it. It is beyond doubt if it has a word for every column in use.
    wordiest = [at for at in top if words[at] > max([1, *words[at + 1 :]]) and at != places[-1]]
    sure = [at for at in wordiest if needed <= _filled(rows[at]) and words[at] == len(_filled(rows[at]))]
    length = len(rows[places[-1]])
    for at in top:
        stands_apart = at + 1 not in places
        has_other_length = len(rows[at]) != length
        is_comment = rows[at][0].startswith("#")
        header_follows = bool(sure) and sure[-1] > at
        is_title = (
            (has_other_length and is_comment)
            or (stands_apart and len(rows[at]) > length)
            or ((stands_apart or has_other_length or is_comment) and header_follows)
        )
        is_mostly_named = at == 0 and 2 * words[at] > len(used) and not stands_apart and not sure
        if not is_title and (needed <= _filled(rows[at]) or at in wordiest or is_mostly_named):
            return at
    return places[0]


def _columns_in_use(rows: Sequence[Row]) -> set[int]:
    """Those that are filled in most of the last third of the rows, which lies below any title."""
    later = [_filled(row) for row in rows[2 * len(rows) // 3 :]]
    return {at for at in set().union(*later) if 2 * sum(at in cells for cells in later) > len(later)}


def _single_header(rows: Sequence[Row], places: Sequence[int]) -> int:
    """In one column, a blank row may be a missing cell, so a title is known only above a name and then figures."""
    uncommented = [at for at in places if not rows[at][0].startswith("# ")] or places
    first = uncommented[0]
    cells = [rows[at][0].strip() for at in uncommented]
    is_title = len(cells) > 2 and " " in cells[0] and uncommented[1] > first + 1 and cells[1].isidentifier()
    return uncommented[1] if is_title and all(map(is_figure, cells[2:])) else first


def width(rows: Sequence[Row]) -> int:
    """The number of columns, for rows that start with the header. Empty ones at the end do not count."""
    return 1 + max(at for row in rows for at in _filled(row[: len(rows[0])]))


def refuse_totals(last: Row, first_rows: Sequence[Row], name: str) -> None:
    label = next((cell.strip() for cell in last if cell.strip()), "")
    filled = [[cell.strip() for cell in row if cell.strip()] for row in (last, *first_rows)]
    if _TOTAL.fullmatch(label) and not any(label in row for row in filled[1:] if row != filled[0]):
        raise InputError(f"The last row of {name} starts with {label!r}, so it looks like totals. Remove that row.")


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell if cell.strip() else None
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)  # a spreadsheet stores the 1 that was typed as 1.0
    return cell


def _texts(row: list[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in map(_value, row)]


def _largest_sheet(path: Path, name: str) -> tuple[list[list[Any]], tuple[str, ...]]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    visible = [about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
    opened = (book.get_sheet_by_name(title, load_merged_cells=False) for title in visible)
    sheets = [sheet for sheet in opened if sheet.height]
    if not sheets:
        raise InputError(f"{name} is empty.")
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    limits.check_limit(f"Cells in {name}", sheet.height * sheet.width, limits.MODEL_CELLS, "Save it as CSV.")
    others = listing(repr(other.name) for other in sheets if other is not sheet)
    note = f"Only the largest sheet of {name} was read: {sheet.name!r}, and not {others}."
    return sheet.to_python(), (note,) if others else ()


def read_sheet(path: Path, name: str) -> Source:
    from python_calamine import CalamineError

    try:
        rows, notes = _largest_sheet(path, name)
    except BaseException as error:
        # A panic in the Rust parser is not an Exception, and its class cannot be imported.
        if isinstance(error, CalamineError) or type(error).__name__ == "PanicException":
            raise InputError(f"{name} is damaged, too large or not a spreadsheet ({error}). Save it as CSV.") from error
        raise
    filled = [at for at, row in enumerate(rows) if any(cell != "" and _value(cell) is not None for cell in row)]
    # In a single column, a blank row is a missing cell.
    rows = rows[filled[0] : filled[-1] + 1] if filled and len(rows[0]) == 1 else [rows[at] for at in filled]
    sample = [_texts(row) for row in rows[:SAMPLE_ROWS]]
    at = find_header(sample, name)
    body = [row for row in rows[at + 1 :] if row != rows[at] or not is_wordy(sample[at])]
    refuse_totals(_texts(rows[-1]), sample[at + 1 :], name)
    used = [place for place, text in enumerate(sample[at]) if text or any(row[place] != "" for row in body)]

    def column(place: int) -> pa.ChunkedArray:
        return pa.chunked_array([from_values([_value(row[used[place]]) for row in body])])

    head = [[row[place] for row in body[:SAMPLE_ROWS] if isinstance(row[place], str)] for place in used]
    names = [sample[at][place] for place in used]
    return Source(names, lambda places: list(map(column, places)), len(body), head=head, typed=False, notes=notes)
