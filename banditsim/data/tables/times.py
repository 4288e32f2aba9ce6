"""A column of times, as numbers to sort by."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.tables import numerals
from banditsim.data.tables.arrow import distinct, from_numpy, is_number, to_numpy
from banditsim.data.tables.column import Column
from banditsim.errors import InputError

_UNREAD = np.iinfo(np.int64).min
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
_DOTTED = r"^\d\d?\.\d\d?\.\d"
_ZONED = r":\d\d(\.\d+)?\s*([AP]M\s*)?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$"


def time_keys(column: Column) -> tuple[NDArray[Any], float]:
    """Numbers in the order of the times, and how many of them make a second. Plain numbers count as seconds."""
    cells, kind = column.cells, column.cells.type
    checks.present(np.where(to_numpy(cells.is_null(), bool), -1, 0), column.place)
    if pa.types.is_temporal(kind) or pa.types.is_integer(kind):
        keys = to_numpy(cells.cast(pa.int32()) if kind.bit_width == 32 and not is_number(kind) else cells, np.int64)
        return keys, per_second(kind)
    if not is_number(kind):
        text = pc.utf8_trim_whitespace(column.text())
        for exact in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with suppress(pa.ArrowInvalid):
                text[:100].cast(exact)  # a failing cast is slow, so fail on few cells
                return to_numpy(text.cast(exact), np.int64), per_second(exact)
        if all(reading.bad.any() for reading in numerals.read_spelled(text[:100], ".,").values()):
            return _spelled(column, *distinct(text)), 1e6
    values = column.numbers()
    checks.present(np.where(np.isnan(values), -1, 0), column.place)
    return values, 1.0


def per_second(kind: pa.DataType) -> float:
    if pa.types.is_date(kind):
        return 1 / 86_400 if kind.bit_width == 32 else 1e3
    return {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[getattr(kind, "unit", "s")]


def _parse(text: pa.Array, order: str) -> NDArray[np.int64]:
    """Microseconds, with dates that end in the year rewritten in the given order of their parts."""
    import pandas as pd

    text = pc.replace_substring_regex(text, r"^(\d\d?[-/.]\d\d?[-/.])([0-6]\d)\b", r"\120\2")
    text = pc.replace_substring_regex(text, r"^(\d\d?[-/.]\d\d?[-/.])([7-9]\d)\b", r"\119\2")
    text = pc.replace_substring_regex(text, _YEAR_LAST, order)
    # pandas would swap a thirteenth month with the day, read "now" as a time, and put a bare month in year 1.
    hopeless = numerals.matches(text, r"^\d{4}-(1[3-9]|[2-9]\d)-|^\D*$")
    keys = np.full(len(text), _UNREAD)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for style in ("ISO8601", "mixed"):
            left = (keys == _UNREAD) & ~hopeless
            times = pd.to_datetime(text.filter(from_numpy(left)).to_pylist(), format=style, errors="coerce", utc=True)
            keys[left] = times.as_unit("us").asi8
    return keys


def _spelled(column: Column, codes: NDArray[np.int32], text: pa.Array) -> NDArray[np.int64]:
    def cell(row: int) -> str:
        return repr(text[codes[row]].as_py())

    year_last = numerals.matches(text, _YEAR_LAST)
    day_first_only = not year_last.any() or numerals.matches(text, _DOTTED)[year_last].all()
    readings = [_parse(text, order) for order in (r"\3-\2-\1", r"\3-\1-\2")[: 1 if day_first_only else 2]]
    whole = [keys for keys in readings if (keys != _UNREAD).all()]
    if not whole:
        unread = min(((keys == _UNREAD)[codes] for keys in readings), key=np.count_nonzero)
        rows = column.place.rows(np.flatnonzero(unread), cell)
        raise InputError(f"Not a time in {column.place.what}: {rows}. Write times like 2024-01-31 14:30.")
    zoned = numerals.matches(text, _ZONED)
    if zoned.any() and not zoned.all():
        rows = column.place.rows([zoned[codes].argmax(), zoned[codes].argmin()], cell)
        raise InputError(f"Only some times in {column.place.what} have a time zone: {rows}. Give all or none one.")
    ranks = [np.unique(keys, return_inverse=True)[1] for keys in whole]
    if (moved := ranks[0] != ranks[-1]).any():
        rows = column.place.rows([(moved & year_last)[codes].argmax()], cell)
        raise InputError(
            f"Ambiguous dates in {column.place.what}, such as {rows}: the order of the rows depends on whether the day "
            "or the month comes first. Write dates like 2024-01-31."
        )
    return whole[0][codes]
