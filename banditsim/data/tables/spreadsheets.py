"""Spreadsheets: xlsx, xls and ods."""

import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from banditsim import limits
from banditsim.data.tables import header
from banditsim.data.tables.arrow import from_values
from banditsim.data.tables.source import Source
from banditsim.errors import InputError, listing


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell if cell.strip() else None
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)  # a spreadsheet stores the 1 that was typed as 1.0
    return cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell


def _texts(row: list[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in map(_value, row)]


def _largest_sheet(path: Path, name: str) -> tuple[list[list[Any]], tuple[str, ...]]:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    visible = [about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
    sheets = [sheet for title in visible if (sheet := book.get_sheet_by_name(title, load_merged_cells=False)).height]
    if not sheets:
        raise InputError(f"{name} is empty.")
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    limits.check_limit(f"Cells in {name}", sheet.height * sheet.width, limits.MODEL_CELLS, "Save it as CSV.")
    others = listing(repr(other.name) for other in sheets if other is not sheet)
    note = f"Only the largest sheet of {name} was read: {sheet.name!r}, and not {others}."
    return sheet.to_python(), (note,) if others else ()


def read_sheet(path: Path, name: str) -> Source:
    try:
        rows, notes = _largest_sheet(path, name)
    except BaseException as error:
        # A panic in the Rust parser is not an Exception, and its class cannot be imported.
        if isinstance(error, CalamineError) or type(error).__name__ == "PanicException":
            raise InputError(f"{name} is damaged, too large or not a spreadsheet ({error}). Save it as CSV.") from error
        raise
    rows = [row for row in rows if any(cell != "" and _value(cell) is not None for cell in row)]
    sample = [_texts(row) for row in rows[: header.SAMPLE_ROWS]]
    at = header.find_header(sample, name)
    body = [row for row in rows[at + 1 :] if row != rows[at] or not header.is_wordy(sample[at])]
    header.refuse_totals(_texts(rows[-1]), sample[at + 1 :], name)
    used = [place for place, text in enumerate(sample[at]) if text or any(row[place] != "" for row in body)]

    def column(place: int) -> pa.ChunkedArray:
        return pa.chunked_array([from_values([_value(row[used[place]]) for row in body])])

    head = [[row[place] for row in body[: header.SAMPLE_ROWS] if isinstance(row[place], str)] for place in used]
    names = [sample[at][place] for place in used]
    return Source(names, lambda places: list(map(column, places)), len(body), head=head, typed=False, notes=notes)
