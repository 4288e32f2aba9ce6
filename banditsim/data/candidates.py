"""The items on offer in each decision, with features that may differ from one decision to the next.

`banditsim.data.context.as_candidates` builds them from the dicts that users give.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.checks import Location
from banditsim.data.features import Context, Feature, Floats
from banditsim.data.labels import Codes

EMPTY = -1  # in place of an item, where a row has fewer candidates than there are slots


@dataclass(frozen=True, eq=False)
class Candidates:
    """Each row has the same number of slots, and a slot holds one item or none.

    An empty slot has the item -1, NaN for its features and its prediction, and the probability 0.
    """

    items: Codes  # rows x slots: positions in the list of item labels
    features: tuple[Feature, ...]
    values: Floats  # rows x slots x features; a category is its code, and a missing value is NaN
    probabilities: Floats | None = None  # rows x slots
    predictions: Floats | None = None  # rows x slots, higher being better
    _derived: dict[tuple[str, int], Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def slots(self) -> int:
        return int(self.items.shape[1])

    @property
    def offered(self) -> NDArray[np.bool_]:
        """Which slots hold an item."""
        return self.items != EMPTY

    def take(self, rows: Any) -> "Candidates":
        def of_rows(table: Any) -> Any:
            return None if table is None else np.ascontiguousarray(table[rows])

        return Candidates(
            items=of_rows(self.items),
            features=self.features,
            values=of_rows(self.values),
            probabilities=of_rows(self.probabilities),
            predictions=of_rows(self.predictions),
        )

    @staticmethod
    def concatenate(parts: Sequence["Candidates"]) -> "Candidates":
        """The rows of parts that have the same slots and features, one part after another."""

        def joined(tables: list[Any]) -> Any:
            return None if any(table is None for table in tables) else np.concatenate(tables)

        return Candidates(
            items=joined([part.items for part in parts]),
            features=parts[0].features,
            values=joined([part.values for part in parts]),
            probabilities=joined([part.probabilities for part in parts]),
            predictions=joined([part.predictions for part in parts]),
        )

    def slot_of(self, item: Codes) -> Codes:
        """For one item in each row, the slot that holds it there, or -1 if it is not on offer."""
        holds = (self.items == item[:, None]) & self.offered
        return np.where(holds.any(axis=1), holds.argmax(axis=1), EMPTY).astype(np.int32)

    def by_item(self, name: str, count: int) -> Any:
        """`available`, `probabilities` or `predictions` with a column for each of `count` items, or `action_features`.

        Each is worked out once. It is None where a log without candidates would have None.
        """
        if (name, count) not in self._derived:
            self._derived[name, count] = self._derive(name, count)
        return self._derived[name, count]

    def _derive(self, name: str, count: int) -> Any:
        offered = self.offered
        if name == "action_features":
            return constant_features(Context(self.features, self.values[offered]), self.items[offered], count)
        if name == "available":
            available = self._spread(offered, count, False)
            return None if available.all() else available
        by_slot = getattr(self, name)
        return None if by_slot is None else self._spread(by_slot, count, 0.0 if name == "probabilities" else np.nan)

    def _spread(self, by_slot: NDArray[Any], count: int, absent: Any) -> NDArray[Any]:
        rows, slots = np.nonzero(self.offered)
        table = np.full((len(self), count), absent)
        table[rows, self.items[rows, slots]] = by_slot[rows, slots]
        return table

    def check(self, action_index: Codes, location: Location) -> None:
        """Refuse rows that offer an item twice, or do not offer the action that was taken."""
        ordered = np.sort(self.items, axis=1)
        twice = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != EMPTY)
        location.refuse(np.any(twice, axis=1), "An item is on offer twice", "Give each candidate an id of its own.")
        absent = self.slot_of(action_index) == EMPTY
        location.refuse(absent, "The logged action is not on offer", "It must be one of the row's candidates.")


def constant_features(described: Context, item: Codes, count: int) -> Context | None:
    """A row for each of `count` items, with the features that never change. Row i of `described` is about `item[i]`."""
    latest = np.full((count, len(described.features)), np.nan)
    latest[item] = described.values
    constant = [
        at
        for at in range(len(described.features))
        if np.array_equal(latest[item, at], described.values[:, at], equal_nan=True)
    ]
    if not constant:
        return None
    return Context(tuple(described.features[at] for at in constant), np.ascontiguousarray(latest[:, constant]))


def check_size(rows: int, slots: int, features: int, what: str = "the candidates") -> None:
    """Every row is as wide as the one with the most candidates."""
    hint = "Use fewer rows or features, or leave out the rows with far more candidates than the others."
    limits.check_limit(f"Cells of {what}", rows * slots * (1 + features), limits.CANDIDATE_CELLS, hint)
