"""One rule each for names, labels, ids, and numbers given as text. Files, logs and live calls all follow them.

The functions here take one value and load nothing heavy. `tables.column.Column` applies the same patterns to columns.
"""

import math
import re
import unicodedata
from collections.abc import Hashable, Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from banditsim.errors import InputError

NO_ID = frozenset({"", "nan", "NaN", "NA", "NULL", "null", "None", "<NA>", "\\N"})
# Python's and Arrow's regular expressions read this pattern alike.
NO_NUMBER = (  # in lower case
    r"^(|na|n/a|n\.a\.|<na>|nan|null|none|nil|missing|\\n|\?|\.|-+|" + "\u2013|\u2014"
    r"|#(n/a|div/0!|value!|ref!|num!|null!|name\?))$"
)
TRUTH = {"true": 1, "yes": 1, "false": 0, "no": 0}  # in lower case

_NO_NUMBER = re.compile(NO_NUMBER)
_NUMERAL = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII)
_MEASUREMENT = re.compile(r"[+-]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_WHOLE = re.compile(r"([+-]?\d{1,40})(\.0*|,00?)?", re.ASCII)
_NOT_UNICODE = re.compile("[\ud800-\udfff]")
_LINE_BREAK_OR_NUL = re.compile(r"\s*[\0\r\n][\s\0]*")
_FORMULA_GUARD = re.compile(r"^'(?=\s*[=@+-])")
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|uuid|index|no|nr|number)$|^id[\W_])|[a-z]I[Dd]$|(?i:^(user|customer|visitor)$)"
    r"|(?i:(user|customer|visitor|event|row)id$)"
)
_NUMBERS = (float, int, Real, Decimal, np.bool_)


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's own."""
    return value.item() if isinstance(value, np.generic) else value


def is_missing(value: Any) -> bool:
    """None, NaN or blank text. Among actions and categories, NA and None are names like any other."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # by name, so that pandas is not imported


def _valid(text: str, what: str) -> str:
    if not text.isascii() and _NOT_UNICODE.search(text):
        raise InputError(f"{what} must be valid Unicode text, not {text!a:.80}.")
    return text


def clean_name(name: Any, what: str = "A name") -> str:
    """The name of a feature, a metric or an action, as a column of any file can have it: on one line, with no padding.

    >>> clean_name("age "), clean_name(7)
    ('age', '7')
    """
    text = _valid(str(name), what)
    if not text.isprintable():
        text = _LINE_BREAK_OR_NUL.sub(" ", text)
    text = text.strip()
    if not text:
        raise InputError(f"{what} must not be blank.")
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def clean_names(names: Iterable[Any], what: str = "A name") -> list[str]:
    """Each name cleaned. Two that become one are refused."""
    given: dict[str, Any] = {}
    for name in names:
        cleaned = clean_name(name, what)
        if cleaned in given:
            raise InputError(f"{what} is given twice, as {given[cleaned]!r} and {name!r}. They must be different.")
        given[cleaned] = name
    return list(given)


def clean_label(label: Any, what: str = "An action") -> Any:
    """The label of an action or an item. Text is cleaned as a name is, and a number stays a number."""
    label = plain(label)
    if is_missing(label):
        raise InputError(f"{what} must not be empty.")
    return clean_name(label, what) if isinstance(label, str) else label


def clean_labels(labels: Iterable[Any], what: str = "An action") -> tuple[Any, ...]:
    """Each label cleaned. Two that are equal or print alike, such as 1 and "1", are refused."""
    cleaned = tuple(clean_label(label, what) for label in labels)
    if len(set(cleaned)) < len(cleaned) or len(set(map(str, cleaned))) < len(cleaned):
        repeated = next(
            label for at, label in enumerate(cleaned) if label in cleaned[:at] or str(label) in map(str, cleaned[:at])
        )
        raise InputError(f"{what} is given twice: {repeated!r}. They must be different from each other.")
    return cleaned


def label_key(label: Any) -> Hashable:
    """Equal for the spellings of one label or category: 1, 1.0 and "01". Not for the versions 1.1 and 1.10."""
    text = " ".join(unicodedata.normalize("NFC", str(label)).replace("\0", "").split())
    whole = _WHOLE.fullmatch(text)
    return int(whole[1]) if whole else text


def column_key(name: str) -> str:
    """Equal for the names that find one column, whatever their case, spacing and underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").removeprefix("'").split()).casefold()


def suggests_ids(name: str) -> bool:
    """Whether a column's name is one that people give to ids, such as user_id, EventId or "Order no"."""
    return _ID_NAME.search(name) is not None


def unguarded(text: str) -> str:
    """Text without the apostrophe that kept it from running as a formula in a spreadsheet."""
    return _FORMULA_GUARD.sub("", text)


def as_category(value: Any, what: str = "The value") -> str | None:
    """A value as the name of a category, or None if it is missing. `label_key` says which names are one category.

    >>> [as_category(value) for value in (" Oslo", 3.0, True, "NA", "")]
    ['Oslo', '3', 'True', 'NA', None]
    """
    value = plain(value)
    if is_missing(value):
        return None
    if isinstance(value, str):
        return _valid(value, what).strip()
    if not isinstance(value, _NUMBERS):
        raise InputError(f"{what} must be a category, given as text or a number, not {value!r:.80}.")
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def as_id(value: Any, what: str = "An id") -> str | None:
    """The id of a decision or a unit as text, or None if it names nobody. Ids match exactly, but for padding.

    >>> [as_id(value) for value in (17, 17.0, " 17", "017", "null", None)]
    ['17', '17', '17', '017', None, None]
    """
    if type(value) is not str:
        value = plain(value)
        if is_missing(value):
            return None
        value = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    text = (value if value.isascii() else _valid(value, what)).strip()
    return None if text in NO_ID else text


def as_number(value: Any) -> float | None:
    """A value where a number is expected: NaN if it is missing, and None if it is no number.

    One value alone cannot show whether a comma marks decimals or thousands, so only a column may have commas.

    >>> [as_number(value) for value in (" 4.5", "yes", "N/A", "old", "1,234")]
    [4.5, 1.0, nan, None, None]
    """
    if isinstance(value, str):
        text = value.strip().lower()
        if _NUMERAL.fullmatch(text):
            return float(text)
        if text in TRUTH:
            return float(TRUTH[text])
        return math.nan if _NO_NUMBER.match(text) else None
    if isinstance(value, _NUMBERS):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf  # type: ignore[operator]
    return math.nan if is_missing(value) else None


def is_measurement(text: str) -> bool:
    """Whether text alone shows that a feature is numeric. A leading zero or a long run of digits marks a code.

    >>> [is_measurement(text) for text in ("42.17", "02134", "yes")]
    [True, False, False]
    """
    return bool(_MEASUREMENT.fullmatch(text.strip()))
