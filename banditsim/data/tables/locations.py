"""How a message points at rows of a column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError

_SHOWN = 8


@dataclass(frozen=True)
class Place:
    what: str  # such as "column 'spend' of log.csv"
    origin: NDArray[np.int64] | int = 0  # where each row stood in the file, or how many rows came before

    def rows(self, rows: Any, show: Callable[[int], str] | None = None) -> str:
        """Rows count from 1, without the header."""
        parts = []
        for row in map(int, rows[:_SHOWN]):
            number = 1 + (row + self.origin if isinstance(self.origin, int) else int(self.origin[row]))
            parts.append(f"row {number} ({show(row)})" if show else f"row {number}")
        return ", ".join(parts) + (f" and {len(rows) - _SHOWN:,} more" if len(rows) > _SHOWN else "")

    def refuse(
        self, bad: NDArray[np.bool_], problem: str, hint: str, values: NDArray[np.float64] | None = None
    ) -> None:
        if bad.any():
            show = None if values is None else lambda row: "empty" if np.isnan(values[row]) else f"{values[row]:.10g}"
            raise InputError(f"{problem} in {self.what}: {self.rows(np.flatnonzero(bad), show)}. {hint}")
