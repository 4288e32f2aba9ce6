"""Text as numbers (decimal marks, grouping, percent, money, yes and no) and as times."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from banditsim.data.checks import Location
from banditsim.data.names import NO_NUMBER, TRUTH
from banditsim.data.tables.arrow import distinct, to_numpy
from banditsim.errors import InputError

Text: TypeAlias = pa.Array | pa.ChunkedArray

_WORDS = {str(digit): f"^({'|'.join(word for word in TRUTH if TRUTH[word] == digit)})$" for digit in (0, 1)}
_LETTERS = {"1": "^[yt]$", "0": "^[nf]$"}
_GAP = r"[ '\x{2019}\x{a0}\x{202f}\x{2009}]"
_DECORATION = (
    (r"^[\x{2212}\x{2013}]", "-"),
    (r"^\((.*\d.*)\)$", r"-\1"),
    (r"^([+-]?)\p{Sc}\pZ*", r"\1"),
    (r"\pZ*[\p{Sc}%]$", ""),
)
_SHAPES = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}(([{other}]|{_GAP})\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"
    r"|^[+-]?inf(inity)?$"
    for mark, other in (".,", ",.")
}
_GROUPED_BY_POINT = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_UNREAD = np.iinfo(np.int64).min
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
DATE = (
    r"^\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d|\d\d?\.\d\d?\.\d{4}"
    r"|(\d\d?[ -]\pL{3,}|\pL{3,} \d\d?,)[ -]\d{4})"
)
_DOTTED = r"^\d\d?\.\d\d?\.\d"
_ZONED = r":\d\d(\.\d+)?\s*([AP]M\s*)?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$"


@dataclass(frozen=True)
class ParsedNumbers:
    """A column read with one decimal mark. Cells that are missing or `bad` are NaN."""

    values: NDArray[np.float64]
    bad: NDArray[np.bool_]


def matches(text: Text, pattern: str) -> NDArray[np.bool_]:
    return to_numpy(pc.match_substring_regex(text, pattern), bool)


def read_plain(text: Text) -> NDArray[np.float64] | None:
    """The numbers, if every cell is spelled as a program would spell it."""
    with suppress(pa.ArrowInvalid):
        text[:100].cast(pa.float64())  # a failing cast is slow, so fail on few cells
        return to_numpy(text.cast(pa.float64()), np.float64, np.nan)
    return None


def may_be_grouped(text: Text, values: NDArray[np.float64]) -> bool:
    """Whether every point in a column of plain numbers could separate thousands, as in 1.234."""
    for part in (text[:1000], text):
        pointed = to_numpy(pc.match_substring(part, "."), bool)
        if pointed.any() and (pointed != matches(part, _GROUPED_BY_POINT)).any():
            return False
    return bool(pointed.any() and np.nanmax(np.abs(values)) < 1000)


def read_spelled(text: Text, marks: str, *, letters: bool = False) -> dict[str, ParsedNumbers]:
    """The column read with each of the decimal `marks`. With `letters`, y, n, t and f count as yes and no."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    missing = matches(text, NO_NUMBER) | to_numpy(text.is_null(), bool)
    percent = to_numpy(pc.ends_with(text, "%"), bool)
    if matches(text, r"[^\d.,+-]").any():
        for digit, pattern in (*_WORDS.items(), *(_LETTERS.items() if letters else ())):
            text = pc.replace_substring_regex(text, pattern, digit)
        for pattern, replacement in _DECORATION:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return {mark: _read_numbers(text, mark, missing, percent) for mark in marks}


def _read_numbers(text: Text, mark: str, missing: NDArray[np.bool_], percent: NDArray[np.bool_]) -> ParsedNumbers:
    good = matches(text, _SHAPES[mark])
    digits = pc.replace_substring(text.filter(good), "," if mark == "." else ".", "")
    if matches(digits, _GAP).any():
        digits = pc.replace_substring_regex(digits, _GAP, "")
    digits = pc.replace_substring(digits, ",", ".")
    values = np.full(len(text), np.nan)
    values[good] = to_numpy(digits.cast(pa.float64()), np.float64)
    if percent.any():
        # Shifting the exponent gives exactly the number that 0.143 gives; 14.3 / 100 does not.
        shifted = pc.replace_substring_regex(digits.filter(percent[good]), r"^([^ei]*)$", r"\1e-2")
        numbers = to_numpy(shifted.cast(pa.float64()), np.float64)
        values[good & percent] = numbers / np.where(matches(digits, "e")[percent[good]], 100, 1)
    return ParsedNumbers(values, ~good & ~missing)


def currencies(text: Text) -> list[str]:
    priced = text.filter(matches(text, r"\p{Sc}"))
    return sorted(pc.replace_substring_regex(priced, r"\P{Sc}", "").unique().to_pylist())


def marks_shown(text: Text) -> set[str]:
    """The decimal mark of a column of numbers that can be read in only one way."""
    readable = {mark for mark, reading in read_spelled(text, ".,").items() if not reading.bad.any()}
    return readable if len(readable) == 1 else set()


def text_times(text: pa.ChunkedArray, location: Location) -> tuple[NDArray[np.int64], float] | None:
    """Numbers in the order of the times, and how many of them make a second. None for a column of other numbers."""
    text = pc.utf8_trim_whitespace(text)
    for exact in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            text[:100].cast(exact)  # a failing cast is slow, so fail on few cells
            return to_numpy(text.cast(exact), np.int64), per_second(exact)
    if all(reading.bad.any() for reading in read_spelled(text[:100], ".,").values()):
        return _spelled_times(location, *distinct(text)), 1e6
    return None


def per_second(kind: pa.DataType) -> float:
    if pa.types.is_date(kind):
        return 1 / 86_400 if kind.bit_width == 32 else 1e3
    return {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[getattr(kind, "unit", "s")]


def _parse_times(text: pa.Array, order: str) -> NDArray[np.int64]:
    """Microseconds, with dates that end in the year rewritten in the given order of their parts."""
    import pandas as pd

    text = pc.replace_substring_regex(text, r"^(\d\d?[-/.]\d\d?[-/.])([0-6]\d)\b", r"\120\2")
    text = pc.replace_substring_regex(text, r"^(\d\d?[-/.]\d\d?[-/.])([7-9]\d)\b", r"\119\2")
    text = pc.replace_substring_regex(text, _YEAR_LAST, order)
    # pandas would swap a thirteenth month with the day, read "now" as a time, and put a bare month in year 1.
    hopeless = matches(text, r"^\d{4}-(1[3-9]|[2-9]\d)-|^\D*$")
    keys = np.full(len(text), _UNREAD)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for style in ("ISO8601", "mixed"):
            left = (keys == _UNREAD) & ~hopeless
            times = pd.to_datetime(text.filter(left).to_pylist(), format=style, errors="coerce", utc=True)
            keys[left] = times.as_unit("us").asi8
    return keys


def _spelled_times(location: Location, codes: NDArray[np.int32], text: pa.Array) -> NDArray[np.int64]:
    def cell(row: int) -> str:
        return repr(text[codes[row]].as_py())

    year_last = matches(text, _YEAR_LAST)
    day_first_only = not year_last.any() or matches(text, _DOTTED)[year_last].all()
    readings = [_parse_times(text, order) for order in (r"\3-\2-\1", r"\3-\1-\2")[: 1 if day_first_only else 2]]
    whole = [keys for keys in readings if (keys != _UNREAD).all()]
    if not whole:
        unread = min(((keys == _UNREAD)[codes] for keys in readings), key=np.count_nonzero)
        rows = location.rows(np.flatnonzero(unread), cell)
        raise InputError(f"Not a time in {location.what}: {rows}. Write times like 2024-01-31 14:30.")
    zoned = matches(text, _ZONED)
    if zoned.any() and not zoned.all():
        rows = location.rows([zoned[codes].argmax(), zoned[codes].argmin()], cell)
        raise InputError(f"Only some times in {location.what} have a time zone: {rows}. Give all or none one.")
    ranks = [np.unique(keys, return_inverse=True)[1] for keys in whole]
    moved = ranks[0] != ranks[-1]  # between reading the day first and the month first
    if moved.any():
        rows = location.rows([(moved & year_last)[codes].argmax()], cell)
        raise InputError(
            f"Ambiguous dates in {location.what}, such as {rows}: the order of the rows depends on whether the day "
            "or the month comes first. Write dates like 2024-01-31."
        )
    return whole[0][codes]
