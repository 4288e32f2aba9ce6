"""The rows that a setting's replications fill in, in whatever order they finish."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_count
from banditsim.limits import LOOKS, check_limit
from banditsim.online.simulation.replicate import Columns

FOLLOWED = 1_000  # unless looks are asked for, this many runs draw the curves over time: a look costs as much as a run
_HALVINGS, _EARLIEST_LOOK = 6, 40

Looks = int | Sequence[int] | None


def steps_to_look_at(looks: Looks, steps: int) -> list[int]:
    """The steps before the last at which intervals are read."""
    if looks is None:
        return [steps >> times for times in range(_HALVINGS, 0, -1) if steps >> times >= _EARLIEST_LOOK]
    if isinstance(looks, str):
        raise InputError(f"looks must be a number of looks or a list of steps, not {looks!r}.")
    count = len(looks) if hasattr(looks, "__len__") else check_count("looks", looks)
    check_limit("Looks", count, LOOKS, "Take fewer looks.")
    if hasattr(looks, "__iter__"):
        marks = {check_count("Each of looks", look) for look in looks}
    else:
        marks = {steps * look // count for look in range(1, count)}
    return sorted(mark for mark in marks if 0 < mark < steps)


class Sheet:
    """The first `followed` replications have a row at each look and at the end; the rest only at the end."""

    def __init__(self, replications: int, steps: int, looks: Looks) -> None:
        self.replications, self.steps, self.looks = replications, steps, steps_to_look_at(looks, steps)
        self.followed = min(replications, FOLLOWED) if looks is None else replications
        self.size = self.first_row(replications)
        self._columns: Columns = {}
        self.done: NDArray[np.bool_] = np.zeros(0, bool)

    def open(self) -> None:
        """Take the memory, once the size has been judged."""
        self.done = np.zeros(self.replications, bool)

    def first_row(self, replication: int) -> int:
        return replication + min(replication, self.followed) * len(self.looks)

    def spans(self, *, done: bool) -> list[range]:
        """Stretches of replications that are all done, or all still to do, and have the same looks."""
        edges = {0, self.followed, self.replications, *(np.flatnonzero(np.diff(self.done)) + 1).tolist()}
        return [range(*pair) for pair in pairwise(sorted(edges)) if self.done[pair[0]] == done]

    def _rows(self, span: range) -> slice:
        return slice(self.first_row(span.start), self.first_row(span.stop))

    def fill(self, span: range, columns: Columns) -> None:
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.zeros(self.size, values.dtype)
            elif values.itemsize > self._columns[name].itemsize:  # a monitor with a longer name has fired
                self._columns[name] = self._columns[name].astype(values.dtype)
            self._columns[name][self._rows(span)] = values
        self.done[span.start : span.stop] = True

    def read(self, span: range) -> Columns:
        return {name: values[self._rows(span)] for name, values in self._columns.items()}

    def final(self) -> Columns:
        """A value for each replication, at its end."""
        ends = np.arange(1, self.replications + 1)
        rows: Any = ends + np.minimum(ends, self.followed) * len(self.looks) - 1 if self.looks else slice(None)
        return {name: values[rows] for name, values in self._columns.items()}

    def history(self) -> Columns:
        """Tables of looks by followed replications. The last look is the end."""
        return {name: values.reshape(self.followed, -1).T for name, values in self.read(range(self.followed)).items()}
