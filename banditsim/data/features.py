"""Typed context: what each column is, and the rows as one matrix of numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, listing

if TYPE_CHECKING:
    import pandas as pd

Floats = NDArray[np.float64]

UNSEEN = -1.0  # the code of a category that a feature does not list


@dataclass(frozen=True)
class Feature:
    """One column of context: numeric, or categorical if it lists categories."""

    name: str
    categories: tuple[str, ...] | None = None
    column: str | None = field(default=None, compare=False, repr=False)  # the table's own spelling, if it is padded

    def extended(self, categories: Iterable[str]) -> "Feature":
        """With new categories at the end of the list, so that the codes of earlier rows keep their meaning."""
        return replace(self, categories=tuple(dict.fromkeys((*(self.categories or ()), *categories))))


@dataclass(frozen=True, eq=False, repr=False)
class Context:
    """Rows of context. A category is stored as its position in the feature's list, and a missing cell as NaN.

    >>> Context((Feature("age"), Feature("city", ("Oslo", "Rome"))), np.array([[31.0, 1.0]]))
    Context(1 rows: age, city (2 categories))
    """

    features: tuple[Feature, ...]
    values: Floats  # rows x features, C-contiguous, which is what kernels are compiled for

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def take(self, rows: Any) -> "Context":
        return Context(self.features, np.ascontiguousarray(self.values[rows]))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns: dict[str, Any] = {}
        for feature, column in zip(self.features, self.values.T, strict=True):
            columns[feature.name] = column
            if feature.categories is not None:
                codes = np.nan_to_num(column, nan=UNSEEN).astype(np.int32)
                columns[feature.name] = pd.Categorical.from_codes(codes, feature.categories)
                words = np.char.lower(np.array(feature.categories, dtype=str))
                if set(words) <= {"false", "true"} and (codes >= 0).all():
                    columns[feature.name] = (words == "true")[codes]
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self)))

    def __repr__(self) -> str:
        kinds = ["" if item.categories is None else f" ({len(item.categories):,} categories)" for item in self.features]
        return f"Context({len(self):,} rows: {listing(map(str.__add__, self.names, kinds)) or 'no features'})"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype=dtype, copy=copy)


def numbered(count: int) -> tuple[Feature, ...]:
    """Numeric features for the columns of a plain array: x0, x1, ..."""
    return tuple(Feature(f"x{index}") for index in range(count))


def merge_features(lists: Iterable[Sequence[Feature]], name: str) -> tuple[Feature, ...]:
    """Every feature and category of the parts of `name`, in order of first appearance."""
    merged: dict[str, Feature] = {}
    for feature in (feature for features in lists for feature in features):
        known = merged.setdefault(feature.name, feature)
        if (known.categories is None) != (feature.categories is None):
            raise InputError(f"Column {feature.name!r} holds numbers in some parts of {name} and categories in others.")
        if feature.categories and feature != known:
            merged[feature.name] = known.extended(feature.categories)
    return tuple(merged.values())


def from_records(features: Sequence[Feature], records: Sequence[dict[str, Any]]) -> Context:
    """The inverse of `to_records`."""
    values = np.empty((len(records), len(features)))
    for at, feature in enumerate(features):
        cells = [record.get(feature.name) for record in records]
        if feature.categories is not None:
            codes: dict[Any, int] = {category: code for code, category in enumerate(feature.categories)}
            cells = [codes.get(cell) for cell in cells]
        values[:, at] = np.array(cells, np.float64)
    return Context(tuple(features), values)


def to_records(context: Context) -> list[dict[str, Any]]:
    """Each row's numbers and categories by name, without the missing ones."""
    return [
        {
            feature.name: cell if feature.categories is None else feature.categories[int(cell)]
            for feature, cell in zip(context.features, row, strict=True)
            if cell >= 0 or (cell < 0 and feature.categories is None)
        }
        for row in context.values.tolist()
    ]
