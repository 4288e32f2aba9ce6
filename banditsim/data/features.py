"""Typed context: what each column is, and the rows as one matrix of numbers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

UNSEEN = -1.0  # the code of a category that a feature does not list


@dataclass(frozen=True)
class Feature:
    """One column of context: numeric, or categorical if it lists categories."""

    name: str
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class Context:
    """Rows of context. A category is stored as its position in the feature's list, and a missing cell as NaN."""

    features: tuple[Feature, ...]
    values: NDArray[np.float64]  # rows x features, C-contiguous and writable, so that kernels compile once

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

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.values, dtype=dtype, copy=copy)


def numbered(count: int) -> tuple[Feature, ...]:
    """Numeric features for the columns of a plain array: x0, x1, ..."""
    return tuple(Feature(f"x{index}") for index in range(count))
