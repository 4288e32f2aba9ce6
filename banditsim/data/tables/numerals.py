"""The one rule that turns a column of text into numbers: decimal marks, grouping, percent, money, yes and no."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from banditsim.data.tables.arrow import from_numpy, to_numpy

Text: TypeAlias = pa.Array | pa.ChunkedArray

_MISSING = (
    r"^(|na|n/a|n\.a\.|<na>|nan|null|none|nil|missing|\\n|\?|\.|-+|\x{2013}|\x{2014}"
    r"|#(n/a|div/0!|value!|ref!|num!|null!|name\?))$"
)
_WORDS = {"1": "^(yes|true)$", "0": "^(no|false)$"}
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


@dataclass(frozen=True)
class Reading:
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


def read_spelled(text: Text, marks: str, *, letters: bool = False) -> dict[str, Reading]:
    """The column read with each of the decimal `marks`. With `letters`, y, n, t and f count as yes and no."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    missing = matches(text, _MISSING) | to_numpy(text.is_null(), bool)
    percent = to_numpy(pc.ends_with(text, "%"), bool)
    if matches(text, r"[^\d.,+-]").any():
        for digit, pattern in (*_WORDS.items(), *(_LETTERS.items() if letters else ())):
            text = pc.replace_substring_regex(text, pattern, digit)
        for pattern, replacement in _DECORATION:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return {mark: _read(text, mark, missing, percent) for mark in marks}


def _read(text: Text, mark: str, missing: NDArray[np.bool_], percent: NDArray[np.bool_]) -> Reading:
    good = matches(text, _SHAPES[mark])
    digits = pc.replace_substring(text.filter(from_numpy(good)), "," if mark == "." else ".", "")
    if matches(digits, _GAP).any():
        digits = pc.replace_substring_regex(digits, _GAP, "")
    digits = pc.replace_substring(digits, ",", ".")
    values = np.full(len(text), np.nan)
    values[good] = to_numpy(digits.cast(pa.float64()), np.float64)
    if percent.any():
        # Shifting the exponent gives exactly the number that 0.143 gives; 14.3 / 100 does not.
        shifted = pc.replace_substring_regex(digits.filter(from_numpy(percent[good])), r"^([^ei]*)$", r"\1e-2")
        numbers = to_numpy(shifted.cast(pa.float64()), np.float64)
        values[good & percent] = numbers / np.where(matches(digits, "e")[percent[good]], 100, 1)
    return Reading(values, ~good & ~missing)


def currencies(text: Text) -> list[str]:
    priced = text.filter(from_numpy(matches(text, r"\p{Sc}")))
    return sorted(pc.replace_substring_regex(priced, r"\P{Sc}", "").unique().to_pylist())


def marks_shown(text: Text) -> set[str]:
    """The decimal mark of a column of numbers that can be read in only one way."""
    readable = {mark for mark, reading in read_spelled(text, ".,").items() if not reading.bad.any()}
    return readable if len(readable) == 1 else set()
