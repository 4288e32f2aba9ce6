"""Logs a piece at a time: Parquet that is too large for memory, and files that are still growing."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import sleep
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Floats
from banditsim.data.labels import merge_spellings
from banditsim.data.log import Log
from banditsim.data.logs.base import DISCARDED, PENDING, Backlog
from banditsim.data.logs.building import status_of
from banditsim.data.logs.candidate_columns import CandidateReader
from banditsim.data.logs.column_roles import ColumnRoles, ReadOptions, assign_roles
from banditsim.data.logs.following import FollowedFolder, followed_text
from banditsim.data.logs.pieces import LogPieces, check_for_pieces, with_new_actions, with_new_categories
from banditsim.data.logs.repeats import Repeats, copies_note, steps_rise
from banditsim.data.tables.formats import cannot_read, is_parquet
from banditsim.data.tables.parquet import Parts
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, listing

_CHUNK_ROWS = 1 << 20
_CHUNK_CELLS = 16 << 20


class LogScan:
    """A Parquet log that is read again, in chunks of about a million rows, each time `chunks` is called."""

    backlog: Backlog | None = None  # what `settled` left out

    def __init__(self, path: Path, options: ReadOptions, decimal: str | None) -> None:
        self._parts = Parts.at(path)
        self._decimal = decimal
        self._whole = Table(str(path), self._parts.source(), decimal=decimal)
        if not len(self._whole):
            raise InputError(f"{path} has no rows.")
        roles = assign_roles(self._whole, options)
        check_for_pieces(roles, "on a log that is read in chunks")
        if roles.time is not None:
            raise InputError("A log that is read in chunks cannot be sorted by time. Sort the file first.")
        self._candidates = CandidateReader()
        self._roles = self._with_categories(self._with_actions(roles))
        self._copies = self._find_copies()

        self.rows = len(self._whole) - len(self._copies)  # pending and discarded ones included
        self.columns = self._whole.names
        self.actions: tuple[Any, ...] = self._roles.actions or ()
        self.is_cost = roles.is_cost
        self.adaptive = roles.adaptive
        self.outcome_name = roles.outcome_name
        self.has_units = roles.unit is not None
        self.has_candidates = roles.has_candidates
        self.design = None if roles.own is None else roles.own.design

    def __repr__(self) -> str:
        return f"LogScan({self._whole.name}: {self.rows:,} rows; actions: {listing(self.actions)})"

    def _with_actions(self, roles: ColumnRoles) -> ColumnRoles:
        if roles.candidate_columns is not None:
            self._candidates.items.declare(roles.actions or ())
            labelled = roles.candidate_columns.without_numbers()
            for table in self._tables(labelled.names):
                self._candidates.read(table, labelled)
            return replace(roles, actions=tuple(self._candidates.items.labels))
        if roles.actions is not None:
            return roles
        for table in self._tables([roles.action]):
            roles = with_new_actions(roles, table)
        _, in_order = merge_spellings(np.empty(0, np.int32), roles.actions or ())
        return replace(roles, actions=in_order)

    def _with_categories(self, roles: ColumnRoles) -> ColumnRoles:
        if not roles.context or roles.features is not None:
            return roles
        for table in self._tables(list(roles.context.values())):
            roles = with_new_categories(roles, table)
            if all(feature.categories is None for feature in roles.features or ()):
                break
        return roles

    def _find_copies(self) -> NDArray[np.int64]:
        """The positions of the rows that repeat earlier ones."""
        roles = self._roles
        if roles.unique_id is None and (roles.step is None or steps_rise(self._tables([roles.step]), roles.step)):
            return np.empty(0, np.int64)

        def found_by(repeats: Repeats) -> NDArray[np.int64]:
            return np.flatnonzero(np.concatenate([repeats.copies(table) for table in self._tables(repeats.columns)]))

        repeats = Repeats(roles)
        copies = found_by(repeats)
        # What looked like a copy may have come before the row which showed that there are several runs.
        return found_by(Repeats(roles, several_runs=True)) if repeats.several_runs and len(copies) else copies

    def chunks(self, *, columns: Sequence[str] = (), context: bool = True) -> Iterator[Log]:
        """Each chunk's `table` also has the named `columns`. Without `context`, none of it is read."""
        roles = self._roles if context else replace(self._roles, context=None, features=None)
        pieces = LogPieces(self._candidates)
        for table, steps in self._with_steps([*roles.columns, *map(self._whole.find, columns)]):
            if self.backlog is not None and (steps >= self.backlog.step).any():
                table = table.take(np.flatnonzero(steps < self.backlog.step))
            if not len(table):
                continue
            log = pieces.build(table, roles)
            if len(self._copies):
                log.notes += (copies_note(len(self._copies)),)
            yield log

    def settled(self) -> "LogScan":
        """A scan of the rows before the oldest pending one. Finding that takes a pass over the outcomes."""
        if self.backlog is not None or not self._roles.allow_pending or self._roles.missing_outcome:
            return self
        oldest = min(steps[status == PENDING].min(initial=np.inf) for status, steps in self._statuses())
        if oldest == np.inf:
            return self
        counts = dict.fromkeys(("earlier", "settled", "pending", "answered"), 0)
        for status, steps in self._statuses():
            rewarded = (status != PENDING) & (status != DISCARDED)
            counts["earlier"] += int(np.count_nonzero(steps < oldest))
            counts["settled"] += int(np.count_nonzero(rewarded & (steps < oldest)))
            counts["answered"] += int(np.count_nonzero(rewarded & (steps >= oldest)))
            counts["pending"] += int(np.count_nonzero(status == PENDING))
        scan = copy.copy(self)
        scan.rows = counts.pop("earlier")
        scan.backlog = Backlog(int(oldest), **counts)
        if not scan.backlog.settled:
            raise InputError(f"Too few rows are settled. {scan.backlog}")
        return scan

    def _statuses(self) -> Iterator[tuple[NDArray[np.int8], Floats]]:
        roles = self._roles
        for table, steps in self._with_steps([roles.outcome, *filter(None, [roles.status])]):
            yield status_of(table, roles), steps

    def _with_steps(self, columns: Sequence[str]) -> Iterator[tuple[Table, Floats]]:
        """Tables without the copies, and their steps. Where the log has none, the rows are counted from 1."""
        step = self._roles.step
        read = 0
        kept = 0
        for table in self._tables(columns if step is None else [*columns, step]):
            copies = self._copies[self._copies.searchsorted(read) : self._copies.searchsorted(read + len(table))] - read
            read += len(table)
            if len(copies):
                table = table.take(np.delete(np.arange(len(table)), copies))
            yield table, kept + np.arange(1.0, len(table) + 1) if step is None else table.numbers(step)
            kept += len(table)

    def _tables(self, columns: Sequence[str]) -> Iterator[Table]:
        place_of = {name: place for place, name in enumerate(self._whole.names)}
        places = [place_of[column] for column in dict.fromkeys(columns)]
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
        return LogScan(Path(path), ReadOptions(**options), decimal)
    except OSError as error:
        raise cannot_read(Path(path), error) from error


def follow_log(
    path: str | os.PathLike[str],
    *,
    decimal: str | None = None,
    poll_seconds: float = 0.2,
    wait_for_rewards: bool = True,
    **options: Any,
) -> Iterator[Log | None]:
    """Yield the new rows of a growing log for ever, each row once, and None after each wait that brought none.

    The log is a CSV or JSON Lines file, or a folder of Parquet parts. The options are those of `read_log`. Actions and
    categories only ever grow at the end of their lists. An experiment fills rewards into the parts of its folder, so
    with `wait_for_rewards` a row there that is pending holds back the later ones.
    """
    if Path(path).is_dir():
        pieces = FollowedFolder(Path(path), ReadOptions(**options), decimal, wait_for_rewards).pieces()
    else:
        pieces = followed_text(Path(path), ReadOptions(**options), decimal)
    for piece in pieces:
        if piece is None:
            sleep(poll_seconds)
        yield piece
