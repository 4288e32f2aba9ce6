"""Logs a piece at a time: Parquet that is too large for memory, and files that are still growing."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import sleep
from typing import Any

import numpy as np

from banditsim.data.features import Floats, merge_features
from banditsim.data.labels import merge_spellings, spelling_notes
from banditsim.data.log import Backlog, Log
from banditsim.data.logs.column_roles import (
    ColumnRoles,
    ReadOptions,
    assign_roles,
    with_new_actions,
    with_new_categories,
)
from banditsim.data.logs.reading import LogPieces
from banditsim.data.tables.formats import cannot_read, is_parquet
from banditsim.data.tables.parquet import Part, Parts, part_files
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, listing

_CHUNK_ROWS = 1 << 20
_CHUNK_CELLS = 16 << 20
_ROWS_PER_ACTION = 20  # after which an action that is as likely as the others has all but surely been seen
_FOLLOWED = "while a log is followed"


class LogScan:
    """A Parquet log that is read again, in chunks of about a million rows, each time `chunks` is called."""

    backlog: Backlog | None = None  # what `settled` left out

    def __init__(self, path: Path, options: ReadOptions, decimal: str | None) -> None:
        self._parts, self._decimal = Parts.at(path), decimal
        self._whole = Table(str(path), self._parts.source(), decimal=decimal)
        self.rows = len(self._whole)  # pending ones included
        if not self.rows:
            raise InputError(f"{path} has no rows.")
        roles = LogPieces.check(assign_roles(self._whole, options), "on a log that is read in chunks")
        if roles.time is not None:
            raise InputError("A log that is read in chunks cannot be sorted by time. Sort the file first.")
        if roles.actions is None:
            for table in self._tables([roles.action]):
                roles = with_new_actions(roles, table)
            roles = replace(roles, actions=merge_spellings(np.empty(0, np.int32), roles.actions or ())[1])
        if roles.context and roles.features is None:
            for table in self._tables(list(roles.context.values())):
                roles = with_new_categories(roles, table)
                if all(feature.categories is None for feature in roles.features or ()):
                    break
        self._roles = replace(roles, id=None)
        self.actions: tuple[Any, ...] = roles.actions or ()
        self.is_cost, self.adaptive, self.columns = roles.is_cost, roles.adaptive, self._whole.names
        self.outcome_name, self.has_units = roles.outcome_name, roles.unit is not None

    def __repr__(self) -> str:
        return f"LogScan({self._whole.name}: {self.rows:,} rows; actions: {listing(self.actions)})"

    def chunks(self, *, columns: Sequence[str] = (), context: bool = True) -> Iterator[Log]:
        """Each chunk's `table` also has the named `columns`. Without `context`, none of it is read."""
        roles, pieces = self._roles if context else replace(self._roles, context=None, features=None), LogPieces()
        for table, steps in self._with_steps([*roles.columns, *map(self._whole.find, columns)]):
            if self.backlog is None or (early := steps < self.backlog.step).all():
                yield pieces.build(table, roles)
            elif early.any():
                yield pieces.build(table.take(np.flatnonzero(early)), roles)

    def settled(self) -> "LogScan":
        """A scan of the rows before the oldest pending one. Finding that takes a pass over the outcomes."""
        roles, oldest, pending = self._roles, np.inf, 0
        if self.backlog is not None or not roles.allow_pending or roles.missing_outcome:
            return self
        for table, steps in self._with_steps([roles.outcome]):
            waiting = steps[np.isnan(table.numbers(roles.outcome))]
            oldest, pending = min(oldest, waiting.min(initial=np.inf)), pending + len(waiting)
        if not pending:
            return self
        scan = copy.copy(self)
        scan.rows = sum(int(np.count_nonzero(steps < oldest)) for _, steps in self._with_steps([roles.outcome]))
        scan.backlog = Backlog(int(oldest), scan.rows, pending, self.rows - scan.rows - pending)
        if not scan.rows:
            raise InputError(f"Too few rows are settled. {scan.backlog}")
        return scan

    def _with_steps(self, columns: Sequence[str]) -> Iterator[tuple[Table, Floats]]:
        step, done = self._roles.step, 0
        for table in self._tables(columns if step is None else [*columns, step]):
            yield table, done + np.arange(1.0, len(table) + 1) if step is None else table.numbers(step)
            done += len(table)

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
    with `wait_for_rewards` a row there that has none yet holds back the later ones.
    """
    if Path(path).is_dir():
        pieces = _FollowedFolder(Path(path), ReadOptions(**options), decimal, wait_for_rewards).pieces()
    else:
        pieces = _follow_text(Path(path), ReadOptions(**options), decimal)
    for piece in pieces:
        if piece is None:
            sleep(poll_seconds)
        yield piece


def _warn(text: str) -> None:
    logging.getLogger("banditsim").warning("Warning: %s", text)


def _grown(roles: ColumnRoles, table: Table, *, is_first: bool) -> ColumnRoles:
    grown = with_new_categories(with_new_actions(roles, table), table)
    if grown.actions != roles.actions:
        if roles.propensity_rule == "uniform" and not is_first:
            raise InputError(
                f"A new action appeared in {table.name}, so uniform propensities were wrong. Give a number."
            )
        for note in spelling_notes([(roles.action, grown.actions)]):
            _warn(note)
    return grown


def _can_start(table: Table, roles: ColumnRoles) -> bool:
    """Not while uniform propensities would rest on too few rows to count the actions."""
    if roles.propensity_rule != "uniform" or roles.actions is not None:
        return len(table) > 0
    actions = len(table.labels(roles.action)[1])
    return actions > 1 and len(table) >= _ROWS_PER_ACTION * actions


def _follow_text(path: Path, options: ReadOptions, decimal: str | None) -> Iterator[Log | None]:
    from banditsim.data.tables.tail import GrowingTable

    roles, pieces = None, LogPieces()
    with GrowingTable(path, decimal=decimal, all_at_once=options.time is not None) as file:
        while True:
            table = file.new_rows()
            if table is None or (roles is not None and not len(table)):
                yield None
                continue
            known = roles or LogPieces.check(assign_roles(table, options), _FOLLOWED)
            if roles is None and not _can_start(table, known):
                file.put_back()
                yield None
                continue
            roles = _grown(known, table, is_first=roles is None)
            yield pieces.build(table, roles)


class _FollowedFolder:
    """Parts may be added, and written again with more rows or rewards. Only those that changed are read."""

    def __init__(self, folder: Path, options: ReadOptions, decimal: str | None, wait_for_rewards: bool) -> None:
        self._folder, self._options, self._decimal, self._waits = folder, options, decimal, wait_for_rewards
        self._pieces = LogPieces()
        self._roles: ColumnRoles | None = None
        self._footers: dict[Path, tuple[Any, Part]] = {}
        self._counted: dict[Path, tuple[int, int]] = {}  # rows of each part, and a hash of them
        self._last_step, self._awaited = -np.inf, ""

    def pieces(self) -> Iterator[Log | None]:
        done = None
        while True:
            versions = self._versions()
            if versions and versions != done:
                try:
                    yield from self._new_rows(versions)
                    done = versions
                except InputError:
                    if self._versions() == versions:  # else a part was replaced while it was being read
                        raise
            yield None

    def _versions(self) -> dict[Path, Any]:
        try:
            found = {file: file.stat() for file in part_files(self._folder)}
        except FileNotFoundError as error:
            if not self._folder.is_dir():
                raise cannot_read(self._folder, error) from error
            return {}
        return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in found.items()}

    def _new_rows(self, versions: dict[Path, Any]) -> Iterator[Log]:
        changed = {file for file, version in versions.items() if self._footers.get(file, (None,))[0] != version}
        footers = {
            file: (version, Part(file, self._folder)) if file in changed else self._footers[file]
            for file, version in versions.items()
        }
        parts = Parts([part for _, part in footers.values()])
        listed = LogPieces.check(assign_roles(self._table(parts), self._options), _FOLLOWED)
        some_vanished = bool(self._counted.keys() - versions.keys())
        for at, part in enumerate(parts.parts):
            if part.path not in changed and self._counted.get(part.path, (0,))[0] == part.rows:
                continue
            table = self._table(parts.only(at)).holding(listed.columns)
            start, end = self._fresh_rows(part.path, table, listed, some_vanished)
            if start < end:
                fresh = table.take(slice(start, end))
                piece = self._pieces.build(fresh, self._next_roles(listed, fresh))
                self._counted[part.path] = end, self._hash(table, listed, end)
                if listed.step is not None:
                    self._last_step = max(self._last_step, fresh.numbers(listed.step).max())
                yield piece
            self._footers[part.path] = footers[part.path]
            if end < part.rows:
                return

    def _table(self, parts: Parts) -> Table:
        name = self._folder if len(parts.parts) > 1 else parts.parts[0].path
        return Table(str(name), parts.source(), decimal=self._decimal)

    @staticmethod
    def _hash(table: Table, roles: ColumnRoles, rows: int) -> int:
        columns = (table.column(name).text()[:rows].to_pylist() for name in (roles.step, roles.action) if name)
        return hash(tuple(map(tuple, columns)))

    def _fresh_rows(self, file: Path, table: Table, roles: ColumnRoles, some_vanished: bool) -> tuple[int, int]:
        start, digest = self._counted.get(file, (0, 0))
        if start and self._hash(table, roles, start) != digest:
            raise InputError(f"Rows of {file} that were already counted have changed. Start again.")
        steps = None if roles.step is None else table.numbers(roles.step)[start:]
        if some_vanished and (steps is None or (steps <= self._last_step).any()):
            raise InputError(f"Parts of {self._folder} were removed, and {file} may repeat their rows. Start again.")
        pending = np.flatnonzero(np.isnan(table.numbers(roles.outcome)[start:]))
        if steps is None or not self._waits or roles.missing_outcome or not len(pending):
            return start, len(table)
        if not self._awaited:
            self._awaited = f"Step {steps[pending[0]]:.0f} of {self._folder} has no reward yet. Later rows wait for it."
            _warn(self._awaited)
        return start, start + int(pending[0])

    def _next_roles(self, listed: ColumnRoles, table: Table) -> ColumnRoles:
        """The context keeps the columns of the first piece."""
        last = self._roles
        if last is None:
            self._roles = listed if listed.step and listed.features else _grown(listed, table, is_first=True)
        elif listed.actions is None or listed.features is None or last.features is None:
            same = replace(listed, context=last.context, features=last.features, actions=listed.actions or last.actions)
            self._roles = _grown(same, table, is_first=False)
        else:
            features = merge_features([last.features, listed.features], str(self._folder))[: len(last.features)]
            columns = listed.context or {}
            context = {name: columns.get(name, column) for name, column in (last.context or {}).items()}
            self._roles = replace(listed, context=context, features=features)
        if last and last.actions and (self._roles.actions or ())[: len(last.actions)] != last.actions:
            raise InputError(f"The list of actions in {self._folder} has changed. Start again.")
        return self._roles
