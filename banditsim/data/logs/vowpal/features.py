"""Vowpal Wabbit's sparse features as columns."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from banditsim.data.features import Context, Feature
from banditsim.data.tables.arrow import from_values

Name = tuple[str, str]  # a feature's namespace, and its name there
Features = Iterable[tuple[Name, float | str]]
Cells = dict[int, Any]  # by row


class SparseColumns:
    """Features are kept sparse, since a log of words has far more of them than can be used."""

    def __init__(self) -> None:
        self._cells: dict[Name, Cells] = defaultdict(dict)
        self._more: dict[Name, list[tuple[int, float | str]]] = defaultdict(list)  # a second value in one row

    def add(self, row: int, features: Features) -> None:
        for name, value in features:
            cells = self._cells[name]
            if row in cells:
                self._more[name].append((row, value))
            else:
                cells[row] = value

    def named(self, reserved: Sequence[str] = ()) -> dict[str, Cells]:
        """The commonest first. A feature is categorical only if no row gives it two values or a number."""
        columns: dict[Name, Cells] = defaultdict(dict)
        for (space, name), cells in self._cells.items():
            more = self._more.get((space, name), [])
            if not more and len(set(map(type, cells.values()))) == 1 and (space, name) not in columns:
                columns[space, name] = cells
                continue
            for row, value in (*cells.items(), *more):
                column = columns[space, f"{name}={value}" if isinstance(value, str) else name]
                column[row] = column.get(row, 0.0) + (1.0 if isinstance(value, str) else value)
        uses = Counter([*(name for _, name in columns), *reserved])
        ranked = sorted(columns, key=lambda key: -len(columns[key]))
        return {
            name if uses[name] == 1 and name.strip() else f"{space}^{name}": columns[space, name]
            for space, name in ranked
        }


def is_categorical(cells: Cells) -> bool:
    return isinstance(next(iter(cells.values())), str)


def count_categories(cells: Cells) -> int:
    return len(set(cells.values())) if is_categorical(cells) else 0


def as_column(cells: Cells, rows: int, absent: float) -> pa.Array:
    if is_categorical(cells):
        return from_values([cells.get(row) for row in range(rows)]).dictionary_encode()
    values = np.full(rows, absent)
    values[list(cells)] = list(cells.values())
    return pa.array(values)


def as_dense(columns: dict[str, Cells], rows: int) -> Context:
    """An absent number is 0, and an absent category is missing."""
    features = []
    values = np.zeros((rows, len(columns)))
    for at, (name, cells) in enumerate(columns.items()):
        if is_categorical(cells):
            codes = {category: code for code, category in enumerate(dict.fromkeys(cells.values()))}
            features.append(Feature(name, tuple(codes)))
            values[:, at] = np.nan
            values[list(cells), at] = [codes[category] for category in cells.values()]
        else:
            features.append(Feature(name))
            values[list(cells), at] = list(cells.values())
    return Context(tuple(features), values)
