"""Labels of actions, classes and categories: kept as the user gave them, matched as a person would."""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.names import TRUTH, clean_label, is_missing, label_key, plain
from banditsim.errors import InputError, LimitError, listing, near_miss

Codes = NDArray[np.int32]

_NUMBER = re.compile(r"[+-]?(\d{1,40}[.,]?\d{0,40}|\.\d{1,40})([eE][+-]?\d{1,3})?", re.ASCII)
_COUNTED_SPAN = 1 << 16
_FIRST_ROWS = 4096


def _loose_key(label: Any) -> Hashable:
    """Equal for labels that a person would take for each other when nothing matches better."""
    # The apostrophe is what keeps a label such as =1+1 text in a spreadsheet.
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split()).casefold().removeprefix("'").removesuffix(".")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else TRUTH.get(text, text)


def match_labels(labels: Sequence[Any], wanted: Iterable[Any], *, loosely: bool = True) -> Codes:
    """The position in `labels` of each wanted label, or -1."""
    keys: list[Callable[[Any], Hashable]] = [str, label_key, _loose_key] if loosely else [str, label_key]
    wanted = list(wanted)
    found = np.full(len(wanted), -1, np.int32)
    for key in keys:
        if (found >= 0).all():
            break
        places: dict[Hashable, int] = {}
        for place, name in enumerate(map(key, labels)):
            places[name] = -1 if name in places else place
        for item in np.flatnonzero(found < 0):
            found[item] = places.get(key(wanted[item]), -1)
    return found


class Vocabulary:
    """Labels in order of first appearance, however many. A label keeps its position as others are added."""

    def __init__(self, labels: Iterable[Any] = ()) -> None:
        self.labels: list[Any] = []
        self._by_text: dict[str, int] = {}
        self._by_key: dict[Hashable, int] = {}
        self.declare(labels)

    def declare(self, labels: Iterable[Any]) -> None:
        """Add labels that are known to differ from each other, even if they are spelt alike."""
        for label in labels:
            if str(label) not in self._by_text:
                self._by_text[str(label)] = len(self.labels)
                self._by_key.setdefault(label_key(label), len(self.labels))
                self.labels.append(label)

    def encode(self, codes: Codes, found: Sequence[Any]) -> Codes:
        """Turn positions in `found` into positions in `labels`, which gains the new ones. An empty label gets -1."""
        return recode(codes, [self._position(label) for label in found])

    def _position(self, label: Any) -> int:
        if is_missing(label):
            return -1
        position = self._by_text.get(str(label))
        if position is None:
            position = self._by_key.setdefault(label_key(label), len(self.labels))
            self._by_text[str(label)] = position
        if position == len(self.labels):
            self.labels.append(clean_label(label))
        return position


def spelling_notes(columns: Iterable[tuple[str, Sequence[Any] | None]]) -> tuple[str, ...]:
    """A note for each named column whose labels differ in little but case. They are not merged: a may not be A."""
    notes = []
    for name, labels in columns:
        keys = [_loose_key(label) for label in labels or ()]
        counts = Counter(keys)
        if alike := [repr(str(label)) for label, key in zip(labels or (), keys, strict=True) if counts[key] > 1]:
            notes.append(f"Some values of {name!r} look the same but are counted as different: {listing(alike)}.")
    return tuple(notes)


def _unknown(labels: Sequence[Any], wanted: Any, what: str) -> InputError:
    return InputError(
        f"There is no {what} {str(wanted)!r}.{near_miss(wanted, labels)} The {what}s are: {listing(labels, 50)}."
    )


def find_label(labels: Sequence[Any], wanted: Any, what: str = "action") -> int:
    place = int(match_labels(labels, [wanted])[0])
    if place < 0:
        raise _unknown(labels, wanted, what)
    return place


def recode(codes: Codes, new_codes: Any) -> Codes:
    """Replace each code by its entry in `new_codes`; -1 stays."""
    if np.array_equal(new_codes, np.arange(len(new_codes))):
        return codes
    return np.append(new_codes, -1).astype(np.int32)[codes]


def _factorize_integers(values: NDArray[Any]) -> tuple[Codes, list[Any]] | None:
    """Whole numbers in a short range need no sort."""
    low = values.min().item()
    high = values.max().item()
    if not (-(2**30) < low <= high < 2**30 and high - low < _COUNTED_SPAN):
        return None
    codes = values.astype(np.int32)
    if values.dtype.kind == "f" and not np.array_equal(codes, values):
        return None
    if low:
        codes -= int(low)
    # Most logs show every action in their first rows, which spares a pass over the rest.
    seen = np.bincount(codes[:_COUNTED_SPAN], minlength=int(high - low) + 1) > 0
    if not seen.all():
        seen[codes] = True
        codes = recode(codes, np.cumsum(seen) - 1)
    return codes, (np.flatnonzero(seen) + int(low)).astype(values.dtype).tolist()


def _factorize_sorted(values: NDArray[Any]) -> tuple[Codes, list[Any]]:
    """Sort only the first rows, and those that hold something new."""
    known = np.unique(values[:_FIRST_ROWS])
    codes = np.searchsorted(known, values)
    new = known.take(codes, mode="clip") != values
    if new.any():
        known = np.union1d(known, values[new])
        codes = np.searchsorted(known, values)
    short_floats = known.dtype.kind == "f" and known.itemsize < 8  # 0.1 rather than 0.10000000149
    return codes.astype(np.int32), (known.astype(str).astype(float) if short_floats else known).tolist()


def _factorize_objects(items: Any) -> tuple[Codes, list[Any]]:
    """The labels come in order of first appearance."""
    codes: dict[Any, int] = defaultdict(itertools.count().__next__)
    found = np.fromiter(map(codes.__getitem__, items), np.int32, len(items))
    return found, list(map(plain, codes))


def _factorize_column(values: Any) -> tuple[Codes, list[Any]] | None:
    """A column of text or categories from pandas, polars or Arrow, without making a Python object of each cell."""
    is_column = hasattr(values, "__arrow_c_array__") or hasattr(values, "__arrow_c_stream__")
    if not is_column or hasattr(values, "columns") or not len(values):
        return None
    import pyarrow as pa

    try:
        cells = values if isinstance(values, pa.Array) else pa.chunked_array(values).combine_chunks()
    except (pa.ArrowException, OverflowError):  # mixed types
        return None
    value_type = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if cells.null_count or "string" not in str(value_type):
        return None
    coded = cells.dictionary_encode()
    codes, places = factorize(coded.indices.to_numpy())
    found = coded.dictionary.to_pylist()
    return codes, [found[place] for place in places]


def _as_numbers(values: Sequence[Any]) -> Any:
    """A list of numbers of one type, or of rows, as an array. numpy would turn a number beside text into text."""
    if values and not isinstance(values[0], str) and len(set(map(type, values))) == 1:
        with suppress(ValueError):
            return np.array(values, dtype=None if np.isscalar(values[0]) else object)
    return values


def factorize(values: Any, what: str = "action") -> tuple[Codes, list[Any]]:
    """Each value's position among the distinct values, and those values."""
    if found := _factorize_column(values):
        return found
    cells = _as_numbers(values) if isinstance(values, list | tuple) else np.asarray(values)
    if isinstance(cells, np.ndarray):
        cells = cells[:, 0] if cells.ndim == 2 and cells.shape[1] == 1 else cells
        if cells.ndim != 1:
            raise InputError(f"Give one {what} for each row, not an array of shape {cells.shape}.")
        if len(cells) and cells.dtype.kind in "biuf":
            return _factorize_integers(cells) or _factorize_sorted(cells)
        if len(cells) and cells.dtype.kind == "U":
            return _factorize_sorted(cells)
        cells = cells if cells.dtype == object else cells.tolist()
    try:
        return _factorize_objects(cells)
    except TypeError as error:
        raise InputError(f"Each {what} must be a number or a text ({error}).") from error


def _rank(label: Any) -> tuple[bool, Any]:
    text = str(label)
    return (False, Decimal(text.replace(",", "."))) if _NUMBER.fullmatch(text) else (True, text)


def merge_spellings(codes: Codes, found: Sequence[Any], *, keep_order: bool = False) -> tuple[Codes, tuple[Any, ...]]:
    """Make one sorted label of each set of spellings, and give empty values the code -1."""
    first: dict[Hashable, Any] = {}
    for label in found:
        if not is_missing(label):
            first.setdefault(label_key(label), label.strip() if isinstance(label, str) else label)
    keys = list(first) if keep_order else sorted(first, key=lambda key: _rank(first[key]))
    places = {key: place for place, key in enumerate(keys)}
    new_codes = [-1 if is_missing(label) else places[label_key(label)] for label in found]
    return recode(codes, new_codes), tuple(first[key] for key in keys)


def as_typed(texts: Sequence[Any]) -> tuple[Any, ...]:
    """Labels from a text file: numbers if every one prints exactly as it was typed, else text."""
    if all(isinstance(text, str) and _NUMBER.fullmatch(text) and "," not in text for text in texts):
        numbers = tuple(int(text) if text.lstrip("+-").isdigit() else float(text) for text in texts)
        if list(map(str, numbers)) == list(texts):
            return numbers
    return tuple(texts)


def check_variety(where: str, count: int, rows: int, limit: int, hint: str) -> None:
    """Refuse a column that holds ids, measurements or free text where a few labels are needed."""
    limits.check_limit(f"Different values in {where}", count, limit, hint)
    if count > limits.ALL_DISTINCT_LABELS and count > 0.9 * rows:
        raise LimitError(f"Nearly every row of {where} has its own value ({count:,} in {rows:,} rows). {hint}")


def label_indices(labels: Sequence[Any], values: Any, what: str = "action") -> Codes:
    """The position in `labels` of every value."""
    return relabel(labels, *factorize(values, what), what)


def relabel(labels: Sequence[Any], codes: Codes, found: Sequence[Any], what: str = "action") -> Codes:
    """Turn positions in `found` into positions in `labels`."""
    head = found[: 10 * limits.ACTIONS]  # a column of measurements fails here, without matching millions of values
    for part in (head, found) if len(head) < len(found) else (found,):
        places = match_labels(labels, part)
        if (places < 0).any():
            raise _unknown(labels, part[int(places.argmin())], what)
    return recode(codes, places)


def label_array(labels: Sequence[Any]) -> NDArray[Any]:
    """An array to index with positions. Labels of mixed types keep their types."""
    if len(set(map(type, labels))) == 1 and np.isscalar(labels[0]):
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))
