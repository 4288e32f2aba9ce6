"""The new rows of a log that is still growing: a text file, or a folder of Parquet parts."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.data.features import merge_features
from banditsim.data.labels import spelling_notes
from banditsim.data.log import Log
from banditsim.data.logs.base import PENDING
from banditsim.data.logs.building import status_of
from banditsim.data.logs.column_roles import ColumnRoles, ReadOptions, assign_roles
from banditsim.data.logs.pieces import LogPieces, check_for_pieces, with_new_actions, with_new_categories
from banditsim.data.logs.repeats import Repeats, copies_note
from banditsim.data.tables.formats import cannot_read
from banditsim.data.tables.parquet import Part, Parts, part_files
from banditsim.data.tables.table import Table
from banditsim.errors import InputError

_ROWS_PER_ACTION = 20  # after which an action that is as likely as the others has all but surely been seen


def _warn(text: str) -> None:
    logging.getLogger("banditsim").warning("Warning: %s", text)


def _roles_of(table: Table, options: ReadOptions) -> ColumnRoles:
    roles = assign_roles(table, options)
    check_for_pieces(roles, "while a log is followed")
    return roles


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
    _, actions = table.labels(roles.action)
    return len(actions) > 1 and len(table) >= _ROWS_PER_ACTION * len(actions)


class _FreshRows:
    """Builds each piece from the rows that are no copies of earlier ones."""

    def __init__(self) -> None:
        self._pieces = LogPieces()
        self._repeats: Repeats | None = None
        self._has_warned = False

    def build(self, table: Table, roles: ColumnRoles) -> Log | None:
        self._repeats = self._repeats or Repeats(roles)
        copies = self._repeats.copies(table)
        if not copies.any():
            return self._pieces.build(table, roles)
        if not self._has_warned:
            _warn(copies_note(int(copies.sum())))
            self._has_warned = True
        if copies.all():
            return None
        log = self._pieces.build(table.take(np.flatnonzero(~copies)), roles)
        log.notes += (copies_note(int(copies.sum())),)
        return log


def followed_text(path: Path, options: ReadOptions, decimal: str | None) -> Iterator[Log | None]:
    from banditsim.data.tables.tail import GrowingTable

    roles = None
    fresh = _FreshRows()
    with GrowingTable(path, decimal=decimal, all_at_once=options.time is not None) as file:
        while True:
            table = file.new_rows()
            if table is None or (roles is not None and not len(table)):
                yield None
                continue
            known = roles or _roles_of(table, options)
            if roles is None and not _can_start(table, known):
                file.put_back()
                yield None
                continue
            roles = _grown(known, table, is_first=roles is None)
            file.rows_have_ids = roles.unique_id is not None
            if (log := fresh.build(table, roles)) is not None:
                yield log


@dataclass
class _PartRead:
    """What is known of a part from the last time that it was read."""

    version: Any
    part: Part
    counted: int = 0  # rows
    digest: int = 0  # of those rows' steps and actions


def _digest(table: Table, roles: ColumnRoles, rows: int) -> int:
    columns = (table.column(name).text()[:rows].to_pylist() for name in (roles.step, roles.action) if name)
    return hash(tuple(map(tuple, columns)))


class FollowedFolder:
    """Parts may be added, and written again with more rows or rewards. Only those that changed are read."""

    def __init__(self, folder: Path, options: ReadOptions, decimal: str | None, wait_for_rewards: bool) -> None:
        self._folder = folder
        self._options = options
        self._decimal = decimal
        self._waits = wait_for_rewards
        self._fresh = _FreshRows()
        self._roles: ColumnRoles | None = None
        self._read: dict[Path, _PartRead] = {}
        self._has_warned = False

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
        unchanged = {file: read for file, read in self._read.items() if read.version == versions.get(file)}
        current = {file: unchanged[file].part if file in unchanged else Part(file, self._folder) for file in versions}
        parts = Parts(list(current.values()))
        listed = _roles_of(self._table(parts), self._options)
        for at, part in enumerate(parts.parts):
            if part.path in unchanged and unchanged[part.path].counted == part.rows:
                continue
            table = self._table(parts.only(at)).holding(listed.columns)
            start = self._counted_rows(part.path, table, listed)
            end = self._ready_rows(table, listed, start)
            piece = None
            if start < end:
                self._refuse_moved_rows(part.path, versions, listed)
                rows = table.take(slice(start, end))
                piece = self._fresh.build(rows, self._next_roles(listed, rows))
            self._read[part.path] = _PartRead(versions[part.path], current[part.path], end, _digest(table, listed, end))
            if piece is not None:
                yield piece
            if end < part.rows:
                return

    def _table(self, parts: Parts) -> Table:
        name = self._folder if len(parts.parts) > 1 else parts.parts[0].path
        return Table(str(name), parts.source(), decimal=self._decimal)

    def _counted_rows(self, file: Path, table: Table, roles: ColumnRoles) -> int:
        if file not in self._read:
            return 0
        read = self._read[file]
        if _digest(table, roles, read.counted) != read.digest:
            raise InputError(f"Rows of {file} that were already counted have changed. Start again.")
        return read.counted

    def _ready_rows(self, table: Table, roles: ColumnRoles, start: int) -> int:
        """Where the rows end that need not wait for a pending one."""
        if roles.step is None or not self._waits or roles.missing_outcome:
            return len(table)
        pending = start + np.flatnonzero(status_of(table, roles)[start:] == PENDING)
        if not len(pending):
            return len(table)
        if not self._has_warned:
            step = table.numbers(roles.step)[pending[0]]
            _warn(f"Step {step:.0f} of {self._folder} has no reward yet. Later rows wait for it.")
            self._has_warned = True
        return int(pending[0])

    def _refuse_moved_rows(self, file: Path, versions: dict[Path, Any], roles: ColumnRoles) -> None:
        """Without steps or ids, the rows of a part that was removed cannot be known again under another name."""
        has_vanished = any(read.counted and path not in versions for path, read in self._read.items())
        if has_vanished and roles.step is None and roles.unique_id is None:
            raise InputError(
                f"Parts of {self._folder} were removed, and {file} may repeat their rows. Name a column of ids with "
                "--id (id=), and start again."
            )

    def _next_roles(self, listed: ColumnRoles, table: Table) -> ColumnRoles:
        """The context keeps the columns of the first piece."""
        last = self._roles
        if last is None:
            self._roles = listed if listed.step and listed.features else _grown(listed, table, is_first=True)
            return self._roles
        if listed.actions is None or listed.features is None or last.features is None:
            same = replace(listed, context=last.context, features=last.features, actions=listed.actions or last.actions)
            self._roles = _grown(same, table, is_first=False)
        else:
            features = merge_features([last.features, listed.features], str(self._folder))[: len(last.features)]
            columns = listed.context or {}
            context = {name: columns.get(name, column) for name, column in (last.context or {}).items()}
            self._roles = replace(listed, context=context, features=features)
        earlier = last.actions or ()
        if not listed.has_candidates and (self._roles.actions or ())[: len(earlier)] != earlier:
            raise InputError(f"The list of actions in {self._folder} has changed. Start again.")
        return self._roles
