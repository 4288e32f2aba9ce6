"""Writing a log in banditsim's own format."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas  # noqa: F401 (pyarrow would load it on the first write, which fails if the process is exiting)
import pyarrow as pa
import pyarrow.parquet as pq

from banditsim import limits
from banditsim.data.candidates import Candidates
from banditsim.data.features import Feature, Floats, to_records
from banditsim.data.labels import Codes
from banditsim.data.logs import metadata
from banditsim.data.logs.base import DEFAULTED, DISCARDED, STATUS_NAMES, LogColumns
from banditsim.data.logs.metadata import (
    AVAILABLE,
    BY_SLOT,
    CANDIDATE,
    CANDIDATES,
    CONTEXT,
    FULL_REWARD,
    KEY,
    LATE,
    METRIC,
    PREDICTION,
    PROBABILITY,
    STATUS,
    WAITED,
    is_reserved,
)
from banditsim.data.names import plain
from banditsim.data.tables.arrow import category_cells, from_values
from banditsim.data.tables.writing import JSON_LINES_SUFFIXES, write_table
from banditsim.outputs import atomic

Columns = Iterator[tuple[str, pa.Array]]

_ROW_GROUP = 1 << 20  # rows, for a log of up to 32 columns
_TRANSPOSED_ROWS = 2048
_FORMULA_STARTS = ("=", "@", "+", "-")  # a CSV file would put an apostrophe before such a name


def _storable(label: Any) -> Any:
    label = plain(label)
    return label if label is None or isinstance(label, str | int | float) else str(label)


def _optional_columns(log: LogColumns) -> list[str]:
    held = {
        "id": log.id is not None,
        "time": log.time is not None,
        "unit": log.unit_index is not None,
        "weight": log.weight is not None,
        STATUS: log.status is not None and np.isin(log.status, (DISCARDED, DEFAULTED)).any(),
        WAITED: log.waited is not None,
        LATE: log.late is not None,
        CANDIDATES: log.actions_are_items,
    }
    return [column for column, is_held in held.items() if is_held]


def _described(features: Sequence[Feature], most_categories: float) -> list[Any]:
    """Each name with its categories. A longer list is left empty, and the reader takes it from the cells."""
    return [
        [feature.name, [] if len(feature.categories or ()) > most_categories else feature.categories]
        for feature in features
    ]


def _metadata(log: LogColumns, *, as_text: bool) -> str:
    lists_actions = len(log.actions) <= limits.ACTIONS or not log.actions_are_items
    action_features = vars(log).get("action_features") if lists_actions else None  # not those derived from candidates
    candidates = log.candidates if log.actions_are_items else None
    stored = {
        "format": "log",
        "version": metadata.VERSION,
        "actions": list(map(_storable, log.actions)) if lists_actions else [],
        "features": None if log.context is None else _described(log.context.features, 0 if as_text else np.inf),
        "adaptive": bool(log.adaptive),
        "propensity_estimated": log.propensity_estimated,
        "columns": _optional_columns(log),
        "outcome_name": log.outcome_name,
        "action_features": None if action_features is None else _described(action_features.features, np.inf),
        "action_values": None if action_features is None else to_records(action_features),
        "candidate_features": None if candidates is None else _described(candidates.features, limits.CATEGORIES),
        "design": log.design,
        "missing_outcome": log.missing_outcome,
        "cap": log.cap,
    }
    return json.dumps(stored)


def _by_column(matrix: Any) -> Any:
    """Transposed a few rows at a time, which stays in the cache."""
    columns = np.empty(matrix.shape[::-1], matrix.dtype if matrix.dtype == bool else np.float64)
    for start in range(0, len(matrix), _TRANSPOSED_ROWS):
        rows = slice(start, start + _TRANSPOSED_ROWS)
        columns[:, rows] = matrix[rows].T
    return columns


def _numbers(values: Floats) -> pa.Array:
    return pa.array(values, mask=np.isnan(values))


class _Labels:
    """Turns codes into cells. A part of a long experiment uses few of its units or items, so only those are read."""

    def __init__(self, labels: Sequence[Any], used: Any) -> None:
        self._used = np.arange(len(labels)) if len(labels) <= limits.ACTIONS else np.unique(used[used >= 0])
        self._cells = from_values([_storable(labels[code]) for code in self._used.tolist()])

    def cells(self, codes: Codes) -> pa.Array:
        return self._cells.take(pa.array(np.searchsorted(self._used, codes), mask=codes < 0))


class _Writer:
    """The log's columns, a group of rows at a time."""

    def __init__(self, log: LogColumns) -> None:
        self.log = log.decisions() if log.pending or log.discarded else log
        self._optional = _optional_columns(self.log)
        self._candidates = self.log.candidates if log.actions_are_items else None
        used = np.arange(len(log.actions)) if self._candidates is None else self._candidates.items
        self._actions = _Labels(log.actions, used)
        self._units = _Labels(() if log.units is None else log.units, self.log.unit_index)

    def row_groups(self) -> Iterator[pa.Table]:
        described = {KEY: _metadata(self.log, as_text=False)}
        width = len(self.log.actions) if self._candidates is None else int(np.prod(self._candidates.values.shape[1:]))
        width += 0 if self.log.context is None else len(self.log.context.features)
        size = max(1, _ROW_GROUP // (1 + width // 32))
        for start in range(0, max(len(self.log), 1), size):
            names, columns = zip(*self._columns(slice(start, start + size)), strict=True)
            yield pa.Table.from_arrays(list(columns), names=list(names), metadata=described)

    def _columns(self, rows: slice) -> Columns:
        log = self.log
        yield from self._decision_columns(rows)
        if self._candidates is None:
            yield from self._action_columns(rows)
        else:
            yield from self._candidate_columns(self._candidates.take(rows))
        if log.full_rewards is not None and len(log.actions) <= limits.ACTIONS:
            yield from self._by_action(FULL_REWARD, log.full_rewards[rows])
        for name, values in log.metrics.items():
            yield METRIC + name, _numbers(values[rows])
        if log.context is not None:
            for feature, column in zip(log.context.features, _by_column(log.context.values[rows]), strict=True):
                needs_prefix = is_reserved(feature.name, self._optional) or feature.name.startswith(_FORMULA_STARTS)
                name = CONTEXT + feature.name if needs_prefix else feature.name
                cells = _numbers(column) if feature.categories is None else category_cells(feature.categories, column)
                yield name, cells

    def _decision_columns(self, rows: slice) -> Columns:
        log = self.log
        reward = log.reward[rows]
        yield "step", pa.array(rows.start + 1 + np.arange(len(reward)) if log.step is None else log.step[rows])
        if log.id is not None:
            yield "id", pa.array([None if name is None else str(name) for name in log.id[rows]], pa.string())
        if log.time is not None:
            yield "time", _numbers(log.time[rows])
        if log.unit_index is not None:
            yield "unit", self._units.cells(log.unit_index[rows])
        if log.weight is not None:
            yield "weight", _numbers(log.weight[rows])
        yield "action", self._actions.cells(log.action_index[rows])
        yield ("cost", _numbers(0.0 - reward)) if log.is_cost else ("reward", _numbers(reward))
        if log.status is not None and STATUS in self._optional:
            yield STATUS, pa.array(STATUS_NAMES, pa.string()).take(log.status[rows])
        if log.waited is not None:
            yield WAITED, _numbers(log.waited[rows])
        if log.late is not None:
            yield LATE, pa.array(log.late[rows].tolist(), pa.string())
        if log.propensity is not None:
            yield "propensity", pa.array(log.propensity[rows])
        if log.greedy_index is not None:
            yield "greedy", self._actions.cells(log.greedy_index[rows])

    def _action_columns(self, rows: slice) -> Columns:
        log = self.log
        tables = {PROBABILITY: log.probabilities, AVAILABLE: log.available, PREDICTION: log.predictions}
        for prefix, table in tables.items():
            if table is not None:
                yield from self._by_action(prefix, table[rows])

    def _by_action(self, prefix: str, table: Any) -> Columns:
        for action, column in zip(self.log.actions, _by_column(table), strict=True):
            yield f"{prefix}{action}", _numbers(column) if prefix == PREDICTION else pa.array(column)

    def _candidate_columns(self, candidates: Candidates) -> Columns:
        categories = {
            at: _Labels(feature.categories, _as_codes(candidates.values[:, :, at]))
            for at, feature in enumerate(candidates.features)
            if feature.categories is not None
        }
        tables = {PROBABILITY: candidates.probabilities, PREDICTION: candidates.predictions}
        for slot in range(candidates.slots):
            items = candidates.items[:, slot]
            yield f"{CANDIDATE}{slot + 1}", self._actions.cells(items)
            for prefix, table in tables.items():
                if table is not None:
                    yield f"{BY_SLOT[prefix]}{slot + 1}", _numbers(np.where(items < 0, np.nan, table[:, slot]))
            for at, column in enumerate(_by_column(candidates.values[:, slot])):
                cells = categories[at].cells(_as_codes(column)) if at in categories else _numbers(column)
                yield f"{CANDIDATE}{slot + 1}:{candidates.features[at].name}", cells


def _as_codes(values: Floats) -> Codes:
    return np.nan_to_num(values, nan=-1).astype(np.int32)


def to_arrow(log: LogColumns) -> pa.Table:
    return pa.concat_tables(_Writer(log).row_groups())


def save(log: LogColumns, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    writer = _Writer(log)
    if Path(path).suffix.lower() in (".csv", *JSON_LINES_SUFFIXES):
        _save_text(writer, Path(path), overwrite)
    else:
        _save_parquet(writer, Path(path), overwrite)


def _save_text(writer: _Writer, path: Path, overwrite: bool) -> None:
    """The metadata goes into the first cell of a last column."""
    table = pa.concat_tables(writer.row_groups())
    first = pa.array([_metadata(writer.log, as_text=True)], pa.string())[: len(table)]
    cells = pa.chunked_array([first, pa.nulls(len(table) - len(first), pa.string())])
    write_table(table.append_column(KEY, cells), path, overwrite=overwrite)


def _save_parquet(writer: _Writer, path: Path, overwrite: bool) -> None:
    tables = writer.row_groups()
    table = next(tables)
    # Dictionaries and statistics gain little on floats, and would take most of the time.
    labelled = [item.name for item in table.schema if item.type != pa.float64() and item.name not in ("step", "id")]
    options = {"use_dictionary": labelled, "write_statistics": False, "write_page_checksum": True}
    with (
        atomic(path, overwrite=overwrite) as scratch,
        pa.OSFile(bytes(scratch), "wb") as file,
        pq.ParquetWriter(file, table.schema, **options) as out,
    ):
        while table is not None:
            out.write_table(table, row_group_size=max(table.num_rows, 1))
            table = next(tables, None)
