"""Rows that a log holds more than once, as after a retried export or a copied part.

A row is known by its id if the user or the format names a column of ids, and otherwise by its step in banditsim's own
log. An experiment forgets old ids, so there an id that comes back at a later step is another decision.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from banditsim.data.logs.column_roles import ColumnRoles
from banditsim.data.tables.arrow import to_numpy
from banditsim.data.tables.table import Table
from banditsim.errors import InputError

Hashes = NDArray[np.int64]

_HASHED_ROWS = 1 << 16


def copies_note(count: int) -> str:
    return f"{count:,} rows are exact copies of earlier rows with the same id or step. Each decision counts once."


def steps_rise(tables: Iterable[Table], step: str) -> bool:
    """Whether every step is above the one before it, so that none is repeated."""
    last = -np.inf
    for table in tables:
        steps = table.numbers(step)
        if not (np.diff(steps, prepend=last) > 0).all():
            return False
        last = steps.max(initial=last)
    return True


def may_repeat(table: Table, roles: ColumnRoles) -> bool:
    """A quick look at the ids and steps alone."""
    if roles.unique_id is not None:
        ids = table.column(roles.unique_id).id_text().drop_null()
        if len(ids.unique()) < len(ids):
            return True
    return roles.step is not None and not steps_rise([table], roles.step)


def _hashes(columns: Sequence[pa.ChunkedArray]) -> Hashes:
    """One number for each row of columns of text."""
    hashes = np.empty(len(columns[0]), np.int64)
    for start in range(0, len(hashes), _HASHED_ROWS):
        rows = slice(start, start + _HASHED_ROWS)
        lines = pc.binary_join_element_wise(*(cells[rows] for cells in columns), "\x1f", null_handling="replace")
        hashes[rows] = list(map(hash, lines.to_pylist()))
    return hashes


class Repeats:
    """Finds the copies in a log, whole or piece by piece. It keeps 16 bytes for each row that it has seen.

    Rows that share a step but differ show that the log holds several runs. Rows of different runs can agree by chance,
    so from then on only rows with an id count as copies.
    """

    def __init__(self, roles: ColumnRoles, *, several_runs: bool = False) -> None:
        self.several_runs = several_runs
        self.columns = roles.decision_columns  # those that are compared
        self._roles = roles
        self._keys: Hashes = np.empty(0, np.int64)  # sorted
        self._contents: Hashes = np.empty(0, np.int64)

    def copies(self, table: Table) -> NDArray[np.bool_]:
        """Which rows repeat an earlier one exactly. A row that repeats an id with other contents is refused."""
        roles = self._roles
        if roles.unique_id is None and roles.step is None:
            return np.zeros(len(table), bool)
        keys, has_id = self._identify(table)
        contents = _hashes([table.column(name).text() for name in self.columns])
        is_repeat, first_contents = self._remember(keys, contents)
        differs = is_repeat & (contents != first_contents)
        if roles.id is not None and (differs & has_id).any():
            ids = table.column(roles.id)
            rows = ids.location.rows(np.flatnonzero(differs & has_id), lambda row: repr(ids.cells[row].as_py()))
            raise InputError(
                f"An id is used again with other contents in {ids.location.what}: {rows}. Keep one row for each "
                "decision. If the column names users and not decisions, give it as --unit (unit=)."
            )
        self.several_runs |= bool(differs.any())
        return is_repeat & has_id if self.several_runs or roles.step is None else is_repeat

    def _identify(self, table: Table) -> tuple[Hashes, NDArray[np.bool_]]:
        roles = self._roles
        nothing = pa.chunked_array([pa.nulls(len(table), pa.string())])
        ids = nothing if roles.id is None else table.column(roles.id).id_text()
        steps = nothing if roles.step is None else table.column(roles.step).text()
        if roles.unique_id is not None:
            steps = pc.if_else(ids.is_null(), steps, nothing)
        return _hashes([ids, steps]), to_numpy(ids.is_valid(), bool)

    def _remember(self, keys: Hashes, contents: Hashes) -> tuple[NDArray[np.bool_], Hashes]:
        """Whether each key came before, and the contents that it first came with."""
        distinct, first_row, inverse = np.unique(keys, return_index=True, return_inverse=True)
        places = self._keys.searchsorted(distinct)
        is_new = self._keys.searchsorted(distinct, side="right") == places
        first_contents = contents[first_row]
        first_contents[~is_new] = self._contents[places[~is_new]]
        self._keys = np.insert(self._keys, places[is_new], distinct[is_new])
        self._contents = np.insert(self._contents, places[is_new], first_contents[is_new])
        is_repeat = np.ones(len(keys), bool)
        is_repeat[first_row[is_new]] = False
        return is_repeat, first_contents[inverse]
