"""Reading candidates from the columns of banditsim's own log, which has a few for each slot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from banditsim.data.candidates import EMPTY, Candidates, check_size
from banditsim.data.features import Feature, Floats
from banditsim.data.labels import Codes, Vocabulary, as_typed
from banditsim.data.logs.metadata import AVAILABLE, BY_SLOT, CANDIDATE, PREDICTION, PROBABILITY, count_slots
from banditsim.data.names import unguarded
from banditsim.data.tables.arrow import join_parts
from banditsim.data.tables.column import Column
from banditsim.data.tables.table import Table

BySlot = dict[int, str]  # a column for each slot that has one


@dataclass(frozen=True)
class CandidateColumns:
    items: BySlot
    features: dict[str, BySlot]
    listed: dict[str, Feature]  # the features whose kind is known; the others are typed by their cells
    probabilities: BySlot
    predictions: BySlot
    available: BySlot

    @classmethod
    def among(cls, names: Sequence[str], features: Sequence[Feature] | None) -> "CandidateColumns":
        present = set(names)
        slots = range(count_slots(names))

        def by_slot(prefix: str, suffix: str = "") -> BySlot:
            return {slot: name for slot in slots if (name := f"{prefix}{slot + 1}{suffix}") in present}

        if features is None:
            first = f"{CANDIDATE}1:"
            feature_names = [name.removeprefix(first) for name in names if name.startswith(first)]
        else:
            feature_names = [feature.name for feature in features]
        return cls(
            items={slot: f"{CANDIDATE}{slot + 1}" for slot in slots},
            features={name: by_slot(CANDIDATE, f":{name}") for name in feature_names},
            listed={feature.name: feature for feature in features or ()},
            probabilities=by_slot(BY_SLOT[PROBABILITY]),
            predictions=by_slot(BY_SLOT[PREDICTION]),
            available=by_slot(BY_SLOT[AVAILABLE]),
        )

    @property
    def names(self) -> list[str]:
        every = [self.items, self.probabilities, self.predictions, self.available, *self.features.values()]
        return [name for columns in every for name in columns.values()]

    def without_numbers(self) -> "CandidateColumns":
        """The columns that can hold new items and categories."""
        numeric = {name for name, feature in self.listed.items() if feature.categories is None}
        features = {name: columns for name, columns in self.features.items() if name not in numeric}
        return replace(self, features=features, probabilities={}, predictions={})


class CandidateReader:
    """Reads the pieces of one log, in which an item or a category has the same code throughout."""

    def __init__(self) -> None:
        self.items = Vocabulary()
        self._categories: dict[str, Vocabulary | None] = {}  # None for a numeric feature

    def item_codes(self, column: Column) -> Codes:
        return _encode(self.items, column)

    def read(self, table: Table, columns: CandidateColumns) -> Candidates:
        slots = len(columns.items)
        check_size(len(table), slots, len(columns.features), f"the candidates in {table.name}")
        items = _by_row(self.item_codes(_stacked(table, columns.items, slots)), slots)
        items[_numbers(table, columns.available, slots) == 0] = EMPTY
        empty = items == EMPTY

        features = []
        values = np.empty((len(table), slots, len(columns.features)))
        for at, (name, by_slot) in enumerate(columns.features.items()):
            feature, values[:, :, at] = self._feature(table, name, by_slot, columns)
            features.append(feature)
        values[empty] = np.nan

        probabilities = np.where(empty, 0.0, _numbers(table, columns.probabilities, slots))
        predictions = np.where(empty, np.nan, _numbers(table, columns.predictions, slots))
        return Candidates(
            items=items,
            features=tuple(features),
            values=values,
            probabilities=probabilities if columns.probabilities and not np.isnan(probabilities).any() else None,
            predictions=predictions if columns.predictions else None,
        )

    def _feature(self, table: Table, name: str, by_slot: BySlot, columns: CandidateColumns) -> tuple[Feature, Floats]:
        slots = len(columns.items)
        listed = columns.listed.get(name)
        if name not in self._categories:
            kind = listed or _stacked(table, by_slot, slots).feature()[0]
            self._categories[name] = None if kind.categories is None else Vocabulary()
        categories = self._categories[name]
        if categories is None:
            return Feature(name), _numbers(table, by_slot, slots)
        categories.declare((listed and listed.categories) or ())
        codes = _by_row(_encode(categories, _stacked(table, by_slot, slots)), slots)
        return Feature(name, tuple(map(str, categories.labels))), np.where(codes < 0, np.nan, codes)


def _encode(vocabulary: Vocabulary, column: Column) -> Codes:
    codes, found = column.distinct_values()
    if column.typed:
        return vocabulary.encode(codes, found)
    found = [unguarded(label) if isinstance(label, str) else label for label in found]
    return vocabulary.encode(codes, as_typed(found))


def _stacked(table: Table, by_slot: BySlot, slots: int) -> Column:
    """The slots' columns, one below another."""
    columns = {slot: table.column(name) for slot, name in by_slot.items()}
    cells = [columns[slot].cells if slot in columns else pa.nulls(len(table)) for slot in range(slots)]
    filled = [part if part.null_count < len(part) else pa.nulls(len(part)) for part in cells]
    return replace(table.column(f"{CANDIDATE}1"), cells=join_parts(filled))


def _by_row(stacked: Codes, slots: int) -> Codes:
    return np.ascontiguousarray(stacked.reshape(slots, -1).T)


def _numbers(table: Table, by_slot: BySlot, slots: int) -> Floats:
    numbers = np.full((len(table), slots), np.nan)
    numbers[:, list(by_slot)] = table.matrix(list(by_slot.values()))
    return numbers
