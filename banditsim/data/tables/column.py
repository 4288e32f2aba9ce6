"""One column of a table, typed on request as numbers, labels or a feature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.checks import Location, present
from banditsim.data.features import UNSEEN, Feature
from banditsim.data.labels import Codes, as_typed, check_variety, match_labels, merge_spellings, recode
from banditsim.data.names import NO_ID, is_missing, unguarded
from banditsim.data.tables import parsing
from banditsim.data.tables.arrow import PREVIEW_ROWS, distinct, from_values, is_number, is_text, to_numpy
from banditsim.errors import InputError, listing

_NOT_LABELS = "It looks like an id or a measurement. Name a column with a few labels, or group its values first."
_NOT_CATEGORIES = (
    "It looks like an id, a time or free text. Leave it out with --exclude (exclude=), name the other columns with "
    "--context (context=), or group its values first."
)


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    location: Location
    typed: bool  # whether the file tells the number 1 from the text "1"
    decimal: str | None  # the mark that the user named
    likely_mark: Callable[[str, bool], str | None]  # what the rest of the file says about a point or a comma

    def numbers(self) -> NDArray[np.float64]:
        """Missing cells are NaN."""
        if is_number(self.cells.type):
            return self._typed_numbers()
        reading = self._read(letters=True)
        if reading.bad.any():
            raise self._not_numbers(reading.bad, "Correct or empty those cells.")
        return reading.values

    def labels(
        self, limit: int = limits.ACTIONS, hint: str = _NOT_LABELS, *, in_pieces: bool = False
    ) -> tuple[Codes, tuple[Any, ...]]:
        """Codes (-1 for an empty cell) and the labels that occur. In a piece of a column, all may be different."""
        codes, found = self.values(limit, hint)
        codes, labels = merge_spellings(codes, found, keep_order=pa.types.is_dictionary(self.cells.type))
        check_variety(self.location.what, len(labels), 2 * limit if in_pieces else len(codes), limit, hint)
        return codes, labels if self.typed else as_typed(labels)

    def values(self, limit: int = limits.ACTIONS, hint: str = _NOT_LABELS) -> tuple[Codes, list[Any]]:
        """Codes (-1 for a null) and the distinct values, which may still hold several spellings of a label."""
        declared = pa.types.is_dictionary(self.cells.type)
        for rows in (PREVIEW_ROWS, None) if len(self.cells) > PREVIEW_ROWS and not declared else (None,):
            codes, values = self._distinct(rows)
            if declared:
                used = np.bincount(codes + 1, minlength=len(values) + 1)[1:] > 0
                codes = recode(codes, np.cumsum(used) - 1)
                values = values.filter(used)
            if len(values) > 3 * limit:
                where = f"the first {rows:,} rows of {self.location.what}" if rows else self.location.what
                check_variety(where, len(values), len(codes), limit, hint)
        return codes, _python_values(values)

    def ids(self) -> tuple[Codes, list[Any]]:
        """Codes (-1 for an empty cell) and labels, however many. Ids are matched exactly, but for padding."""
        if is_number(self.cells.type):
            codes, values = self._distinct()
            found = _python_values(values)
            named = np.array([label == label for label in found], bool) if pa.types.is_floating(values.type) else None
            return (codes, found) if named is None else _only(named, codes, values)
        codes, values = distinct(self.id_text())
        return codes, values.to_pylist()

    def id_text(self) -> pa.ChunkedArray:
        """The cells without their padding, and null where they name nobody."""
        text = pc.utf8_trim_whitespace(self.text())
        nameless = pc.is_in(text, pa.array(sorted(NO_ID), text.type))
        return pc.if_else(nameless, pa.nulls(len(text), pa.string()), text)

    def objects(self) -> NDArray[Any]:
        """Each cell's text, or None."""
        return np.array(self.text().to_pylist(), object)

    def distinct_values(self) -> tuple[Codes, list[Any]]:
        """Codes (-1 for a null) and the distinct values, however many."""
        codes, values = self._distinct()
        return codes, _python_values(values)

    def feature(self, *, categorical: bool = False) -> tuple[Feature, NDArray[np.float64]]:
        """Numeric if every cell is a number or missing, else categorical. Yes and no are categories, not numbers."""
        if categorical:
            return self._known_to_be_categorical()
        if is_number(self.cells.type) and not pa.types.is_boolean(self.cells.type):
            return Feature(self.name), self._finite(self._typed_numbers())
        if is_text(self.cells.type) and not self._plainly_words():
            reading = self._read(letters=False)
            if not reading.bad.any() and not self._only_words(reading):
                return Feature(self.name), self._finite(reading.values)
            self._refuse_stray_text(reading)
        codes, labels = self.labels(limits.CATEGORIES, _NOT_CATEGORIES)
        return Feature(self.name, tuple(map(str, labels))), np.where(codes < 0, np.nan, codes)

    def _known_to_be_categorical(self) -> tuple[Feature, NDArray[np.float64]]:
        """A column of categories that banditsim wrote as text. There may be any number of them."""
        codes, found = self.distinct_values()
        codes, labels = merge_spellings(
            codes, [unguarded(label) if isinstance(label, str) else label for label in found]
        )
        return Feature(self.name, tuple(map(str, labels))), np.where(codes < 0, np.nan, codes)

    def conformed(self, feature: Feature) -> NDArray[np.float64]:
        """The column as values of a feature that is already known."""
        if feature.categories is None:
            return self._finite(self.numbers())
        codes, found = self.distinct_values()
        places = match_labels(feature.categories, found).astype(np.float64)
        places[places < 0] = UNSEEN
        places[np.array([is_missing(value) for value in found], bool) & (places == UNSEEN)] = np.nan
        return np.append(places, np.nan)[codes]

    def holds_dates(self) -> bool:
        if pa.types.is_temporal(self.cells.type) or not is_text(self.cells.type):
            return bool(pa.types.is_temporal(self.cells.type))
        head = self.cells[:1000].drop_null()
        return len(head) > 0 and bool(parsing.matches(head, parsing.DATE).mean() > 0.9)

    def times(self) -> tuple[NDArray[Any], float]:
        """Numbers in the order of the times, and how many of them make a second. Plain numbers count as seconds."""
        cells = self.cells
        kind = self.cells.type
        present(~to_numpy(cells.is_null(), bool), self.location)
        if pa.types.is_temporal(kind) or pa.types.is_integer(kind):
            short = kind.bit_width == 32 and not is_number(kind)
            return to_numpy(cells.cast(pa.int32()) if short else cells, np.int64), parsing.per_second(kind)
        times = None if is_number(kind) else parsing.text_times(self.text(), self.location)
        if times is not None:
            return times
        values = self.numbers()
        present(~np.isnan(values), self.location)
        return values, 1.0

    def text(self) -> pa.ChunkedArray:
        if getattr(self.cells.type, "extension_name", None) == "arrow.uuid":
            return pa.chunked_array([from_values(self.cells.to_pylist())]).cast(pa.string())
        try:
            return self.cells.cast(pa.string())
        except pa.ArrowException as error:
            raise InputError(
                f"Cannot use {self.location.what}: it holds {self.cells.type}, not single values."
            ) from error

    def _typed_numbers(self) -> NDArray[np.float64]:
        # Arrow's direct cast of a decimal is off in the last digit.
        return to_numpy(self.text() if pa.types.is_decimal(self.cells.type) else self.cells, np.float64, np.nan)

    def _distinct(self, rows: int | None = None) -> tuple[Codes, pa.Array]:
        if pa.types.is_timestamp(self.cells.type):  # spelt as a text file would: no empty fraction, no midnight alone
            text = pc.replace_substring_regex(self.text()[:rows], r"\.0+$", "")
            days = pc.all(pc.ends_with(text, " 00:00:00")).as_py()
            return distinct(pc.replace_substring(text, " 00:00:00", "") if days else text)
        usable = is_number(self.cells.type) or pa.types.is_dictionary(self.cells.type)
        return distinct((self.cells if usable and self.cells.type != pa.float16() else self.text())[:rows])

    def _plainly_words(self) -> bool:
        head = self.text()[:200]
        return parsing.read_plain(head) is None and all(
            reading.bad.mean() > 0.5 for reading in parsing.read_spelled(head, ".,").values()
        )

    def _only_words(self, reading: parsing.ParsedNumbers) -> bool:
        """With no number beside them, NA, yes and no are names like any other."""
        if not (np.isnan(reading.values) | (reading.values == 0) | (reading.values == 1)).all():
            return False
        _, spellings = distinct(self.text())
        return bool(parsing.matches(spellings, r"\pL").any() and not parsing.matches(spellings, r"^[^#]*\d").any())

    def _read(self, *, letters: bool) -> parsing.ParsedNumbers:
        text = self.text()
        values = parsing.read_plain(text) if self.decimal != "," else None
        if values is not None and (self.decimal or not parsing.may_be_grouped(text, values)):
            return parsing.ParsedNumbers(values, np.zeros(len(values), bool))
        codes, spellings = distinct(text)
        reading = self._choose(parsing.read_spelled(spellings, self.decimal or ".,", letters=letters), codes)
        signs = [] if reading.bad.any() else parsing.currencies(spellings)
        if len(signs) > 1:
            raise InputError(f"{self.location.what} mixes the currencies {listing(signs)}. Convert them to one.")
        return parsing.ParsedNumbers(np.append(reading.values, np.nan)[codes], np.append(reading.bad, False)[codes])

    def _choose(self, readings: dict[str, parsing.ParsedNumbers], codes: Codes) -> parsing.ParsedNumbers:
        if len(readings) == 1 or any(reading.bad.any() for reading in readings.values()):
            return min(readings.values(), key=lambda reading: int(reading.bad.sum()))
        differs = np.nan_to_num(readings["."].values) != np.nan_to_num(readings[","].values)
        if not differs.any():
            return readings["."]
        row = int(np.append(differs, False)[codes].argmax())
        cell = str(self.cells[row].as_py()).strip()
        # Three decimals in some cells and none in the others is what thousands look like: 2.581, 950, 1.631.
        pointed = readings["."].values
        whole = np.abs(pointed[~differs & ~np.isnan(pointed)])
        mark = self.likely_mark("," if "," in cell else ".", len(whole) > 0)
        if mark is None or (mark == "." and whole.max(initial=0) > 10 * np.median(np.abs(pointed[differs]))):
            meanings = " or ".join(f"{reading.values[codes[row]]:.10g}" for reading in readings.values())
            raise InputError(
                f"Ambiguous number in {self.location.what}, {self.location.rows([row])}: {cell!r} could be {meanings}. "
                "Name the decimal mark with --decimal . or --decimal , (decimal=)."
            )
        return readings[mark]

    def _refuse_stray_text(self, reading: parsing.ParsedNumbers) -> None:
        """A typing error must not turn a column of measurements into categories."""
        numbers = len(np.unique(reading.values[~np.isnan(reading.values)]))
        if numbers >= 10 and numbers >= 5 * len(self.cells.filter(reading.bad).unique()):
            raise self._not_numbers(reading.bad, "The rest are numbers: correct or empty those cells.")

    def _not_numbers(self, bad: NDArray[np.bool_], hint: str) -> InputError:
        rows = self.location.rows(np.flatnonzero(bad), lambda row: repr(str(self.cells[row].as_py())[:40]))
        return InputError(f"Not a number in {self.location.what}: {rows}. {hint}")

    def _finite(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        self.location.refuse(np.isinf(values), "Infinite value", "Correct or empty those cells.")
        return values


def _only(kept: NDArray[np.bool_], codes: Codes, values: pa.Array) -> tuple[Codes, list[Any]]:
    return recode(codes, np.where(kept, np.cumsum(kept) - 1, -1)), _python_values(values.filter(kept))


def _python_values(values: pa.Array) -> list[Any]:
    if values.type == pa.float32():  # 0.1 rather than 0.10000000149
        values = values.cast(pa.string()).cast(pa.float64())
    as_they_are = is_number(values.type) and not pa.types.is_decimal(values.type)
    return (values if as_they_are else values.cast(pa.string())).to_pylist()
