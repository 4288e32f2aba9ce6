"""Logs a piece at a time: Parquet that is too large for memory, and text files that are still growing."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import sleep
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.features import Feature
from banditsim.data.labels import match_labels, spelling_notes, tidy
from banditsim.data.log import Log
from banditsim.data.logs.column_roles import Layout, Request, plan
from banditsim.data.logs.reading import build_log, read_context
from banditsim.data.tables.formats import cannot_read, is_parquet
from banditsim.data.tables.parquet import Parts
from banditsim.data.tables.table import Table
from banditsim.errors import InputError

_CHUNK_ROWS = 1 << 20
_CHUNK_CELLS = 16 << 20
_ROWS_PER_ACTION = 20  # after which an action that is as likely as the others has all but surely been seen


def _grown(known: Sequence[Any], found: Sequence[Any], limit: int, table: Table, column: str) -> tuple[Any, ...]:
    new = [label for label, at in zip(found, match_labels(known, found, loosely=False), strict=True) if at < 0]
    what = f"Different values in {table.place(column).what}"
    limits.check_limit(what, len(known) + len(new), limit, "It looks like an id. Leave it out, or group its values.")
    return (*known, *new)


def _with_actions(layout: Layout, table: Table) -> Layout:
    found = table.column(layout.action).labels(in_pieces=True)[1]
    return replace(layout, actions=_grown(layout.actions or (), found, limits.ACTIONS, table, layout.action))


def _with_categories(layout: Layout, table: Table) -> Layout:
    """The first rows decide which columns are numbers; later ones can add categories."""
    if layout.features is None:
        context = read_context(table, layout)
        return replace(layout, features=None if context is None else context.features)
    features = []
    for feature, column in zip(layout.features, (layout.context or {}).values(), strict=True):
        if feature.categories is not None:
            found = list(map(str, table.column(column).labels(limits.CATEGORIES, in_pieces=True)[1]))
            feature = Feature(feature.name, _grown(feature.categories, found, limits.CATEGORIES, table, column))
        features.append(feature)
    return replace(layout, features=tuple(features))


def _refuse_estimates(layout: Layout, reason: str) -> None:
    if layout.rule == "estimate":
        raise InputError(f"Propensities cannot be estimated {reason}. Give --propensity a column or a number.")


class LogScan:
    """A Parquet log that is read again, in chunks of about a million rows, each time `chunks` is called."""

    def __init__(self, path: Path, request: Request, decimal: str | None) -> None:
        self._parts, self._decimal = Parts(path), decimal
        self._whole = Table(str(path), self._parts.source(), decimal=decimal)
        self.rows = len(self._whole)  # pending ones included
        if not self.rows:
            raise InputError(f"{path} has no rows.")
        layout = plan(self._whole, request)
        _refuse_estimates(layout, "on a log that is read in chunks")
        if layout.time is not None:
            raise InputError("A log that is read in chunks cannot be sorted by time. Sort the file first.")
        if layout.actions is None:
            for table in self._tables([layout.action]):
                layout = _with_actions(layout, table)
            layout = replace(layout, actions=tidy(np.empty(0, np.int32), layout.actions or ())[1])
        if layout.context and layout.features is None:
            for table in self._tables(list(layout.context.values())):
                layout = _with_categories(layout, table)
                if all(feature.categories is None for feature in layout.features or ()):
                    break
        self._layout = layout
        self.actions: tuple[Any, ...] = layout.actions or ()
        self.is_cost, self.adaptive, self.columns = layout.is_cost, layout.adaptive, self._whole.names

    def chunks(self, *, columns: Sequence[str] = (), context: bool = True) -> Iterator[Log]:
        """Each chunk's `table` also has the named `columns`. Without `context`, none of it is read."""
        layout = self._layout if context else replace(self._layout, context=None, features=None)
        for table in self._tables([*layout.columns, *map(self._whole.find, columns)]):
            yield build_log(table, layout)

    def _tables(self, columns: Sequence[str]) -> Iterator[Table]:
        places = [self._whole.names.index(column) for column in dict.fromkeys(columns)]
        done = 0
        for source in self._parts.batches(places, min(_CHUNK_ROWS, _CHUNK_CELLS // len(places))):
            table = Table(self._whole.name, source, decimal=self._decimal, rows_before=done)
            done += len(table)
            yield table


def scan_log(path: str | os.PathLike[str], *, decimal: str | None = None, **options: Any) -> LogScan:
    """Open a Parquet file or folder for reading in flat memory. The options are those of `read_log`."""
    try:
        if Path(path).stat() and not is_parquet(Path(path)):
            raise InputError(f"Only Parquet can be read in chunks, and {path} is not Parquet.")
        return LogScan(Path(path), Request(**options), decimal)
    except OSError as error:
        raise cannot_read(Path(path), error) from error


def follow_log(
    path: str | os.PathLike[str], *, decimal: str | None = None, poll_seconds: float = 0.2, **options: Any
) -> Iterator[Log | None]:
    """Yield the new rows of a growing CSV or JSON Lines file for ever, and None after each wait that brought none.

    The options are those of `read_log`. Actions and categories only ever grow at the end of their lists.
    """
    from banditsim.data.tables.tail import GrowingTable

    request, layout, offered = Request(**options), None, None
    with GrowingTable(Path(path), decimal=decimal, all_at_once=request.time is not None) as file:
        while True:
            table = file.new_rows()
            if table is not None and layout is None:
                layout = _first_layout(table, request)
                if layout is None:
                    file.put_back()
            if table is None or layout is None or not len(table):
                sleep(poll_seconds)
                yield None
                continue
            known, layout = layout.actions, _with_categories(_with_actions(layout, table), table)
            offered = offered or layout.actions
            if layout.rule == "uniform" and layout.actions != offered:
                raise InputError(f"A new action appeared in {path}, so uniform propensities were wrong. Give a number.")
            if layout.actions != known:
                for note in spelling_notes([(layout.action, layout.actions)]):
                    logging.getLogger("banditsim").warning("Warning: %s", note)
            yield build_log(table, layout)


def _first_layout(table: Table, request: Request) -> Layout | None:
    """None while uniform propensities would rest on too few rows to count the actions."""
    layout = plan(table, request)
    _refuse_estimates(layout, "while a log is followed")
    if layout.rule != "uniform" or layout.actions is not None:
        return layout
    actions = len(table.labels(layout.action)[1])
    return layout if actions > 1 and len(table) >= _ROWS_PER_ACTION * actions else None
