"""The log that banditsim writes: its columns, and the metadata that says what they mean."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from banditsim.data.features import Context, Feature, Floats, from_records, merge_features, to_records
from banditsim.data.labels import Codes, as_typed
from banditsim.data.logs.base import LogColumns
from banditsim.data.tables.arrow import category_cells, from_numpy, from_texts, from_values
from banditsim.errors import InputError
from banditsim.outputs import atomic
from banditsim.storage import check_version

VERSION = 2
KEY = "banditsim"  # of the metadata in Parquet, and of the column that holds it in a text file
OPTIONAL_COLUMNS = ("id", "time", "unit", "weight")  # written between step and action; otherwise, plain context names
PROBABILITY, FULL_REWARD, AVAILABLE, PREDICTION = BY_ACTION = "p:", "reward:", "available:", "prediction:"
METRIC, CONTEXT = "metric:", "context:"
_OWN_COLUMNS = ("step", "action", "reward", "cost", "propensity", "greedy", KEY)
_ROW_GROUP = 1 << 20


@dataclass(frozen=True)
class LogMetadata:
    actions: tuple[Any, ...]
    features: tuple[Feature, ...] | None = None
    adaptive: bool = False
    propensity_estimated: bool = False
    optional_columns: tuple[str, ...] = ()
    outcome_name: str | None = None
    action_features: tuple[Feature, ...] | None = None
    action_records: dict[str, dict[str, Any]] = field(default_factory=dict)  # the features of each action
    is_exact: bool = True  # False for text, which people edit: its other columns are context, typed by their cells

    @property
    def action_context(self) -> Context | None:
        records = [self.action_records.get(str(action), {}) for action in self.actions]
        return None if self.action_features is None else from_records(self.action_features, records)


def is_reserved(name: str, optional_columns: Collection[str]) -> bool:
    """Whether a feature of this name could be taken for one of the log's own columns."""
    folded = name.strip().casefold()
    return folded in (*_OWN_COLUMNS, *optional_columns) or folded.startswith((*BY_ACTION, METRIC, CONTEXT))


def _features_in(pairs: Any) -> tuple[Feature, ...] | None:
    if pairs is None:
        return None
    return tuple(Feature(str(name), None if levels is None else tuple(map(str, levels))) for name, levels in pairs)


def _parse(raw: bytes | str | None, name: str) -> LogMetadata | None:
    try:
        stored = raw and json.loads(raw)
        if not stored or stored["format"] != "log":
            return None
        check_version(name, "log", stored["version"], VERSION)
        actions = tuple(dict.fromkeys(stored["actions"]))
        metadata = LogMetadata(
            actions=actions,
            features=_features_in(stored["features"]),
            adaptive=bool(stored["adaptive"]),
            propensity_estimated=bool(stored["propensity_estimated"]),
            optional_columns=tuple(column for column in OPTIONAL_COLUMNS if column in stored.get("columns", ())),
            outcome_name=stored.get("outcome_name") and str(stored["outcome_name"]),
            action_features=_features_in(stored.get("action_features")),
            action_records=dict(zip(map(str, actions), stored.get("action_values") or (), strict=False)),
            is_exact=isinstance(raw, bytes),
        )
        _ = metadata.action_context
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} is damaged: its description of the log cannot be read ({error!r}).") from error
    return metadata


def read_metadata(raw: Sequence[bytes | str | None], name: str) -> LogMetadata | None:
    """One description of all parts, or None unless banditsim wrote them all as logs."""
    parsed = [_parse(text, name) for text in dict.fromkeys(raw)]
    parts = [part for part in parsed if part]
    if not parts or len(parts) < len(parsed):
        return None
    contexts = [part.features for part in parts if part.features is not None]
    described = [part.action_features for part in parts if part.action_features is not None]
    return LogMetadata(
        actions=tuple(dict.fromkeys(action for part in parts for action in part.actions)),
        features=merge_features(contexts, name) if contexts else None,
        adaptive=any(part.adaptive for part in parts),
        propensity_estimated=any(part.propensity_estimated for part in parts),
        optional_columns=tuple(dict.fromkeys(column for part in parts for column in part.optional_columns)),
        outcome_name=parts[-1].outcome_name,
        action_features=merge_features(described, name) if described else None,
        action_records={action: record for part in parts for action, record in part.action_records.items()},
        is_exact=parts[0].is_exact,
    )


def labels_behind(prefix: str, names: Sequence[str]) -> tuple[Any, ...]:
    return as_typed([name.removeprefix(prefix) for name in names if name.startswith(prefix)])


def infer_metadata(names: Sequence[str]) -> LogMetadata | None:
    """A log of ours that lost its metadata on the way through a data frame still has our columns, in our order."""
    folded, actions = [name.casefold() for name in names], labels_behind(PROBABILITY, names)
    if not actions or not {"step", "action", "propensity"} <= set(folded):
        return None
    between = folded[folded.index("step") + 1 : folded.index("action")]
    optional = tuple(between) if set(between) <= set(OPTIONAL_COLUMNS) else ()
    return LogMetadata(actions, adaptive="greedy" in folded, optional_columns=optional, is_exact=False)


def reconcile(
    parts: Sequence[tuple[bytes | None, list[str]]], name: str
) -> list[tuple[dict[str, str], dict[str, Any]]]:
    """From each part's metadata and column names: the columns to rename in it, and constant ones to add to it.

    A feature called `unit` gives way to another part's units. An action that a part does not list was not on offer
    there, unless that part may list only the actions that happened to be taken.
    """
    each = {raw: _parse(raw, name) for raw in dict.fromkeys(raw for raw, _ in parts)}
    if len(parts) == 1 or (whole := read_metadata(list(each), name)) is None:
        return [({}, {})] * len(parts)
    changes, needs_mask = [], False
    for raw, names in parts:
        own = each[raw] or whole
        has_mask = any(column.startswith(AVAILABLE) for column in names)
        lists_all = has_mask or own.adaptive or any(column.startswith(PROBABILITY) for column in names)
        needs_mask |= has_mask or (lists_all and len(own.actions) < len(whole.actions))
        clashes = [item.name for item in own.features or () if is_reserved(item.name, whole.optional_columns)]
        listed = set(own.actions if lists_all else whole.actions)
        renamed = {feature: CONTEXT + feature for feature in clashes if CONTEXT + feature not in names}
        changes.append((renamed, {f"{AVAILABLE}{action}": action in listed for action in whole.actions}))
    weights = {"weight": 1.0} if "weight" in whole.optional_columns else {}
    return [(renamed, weights | (offered if needs_mask else {})) for renamed, offered in changes]


def _storable(label: Any) -> Any:
    return label if isinstance(label, str | int | float) else str(label)


def _optional_columns(log: LogColumns) -> list[str]:
    held = {"id": log.id, "time": log.time, "unit": log.unit_index, "weight": log.weight}
    return [column for column in OPTIONAL_COLUMNS if held[column] is not None]


def _metadata(log: LogColumns, *, list_categories: bool = True) -> str:
    def pairs(context: Context | None, listed: bool) -> list[Any] | None:
        if context is None:
            return None
        return [[item.name, item.categories if listed else item.categories and []] for item in context.features]

    return json.dumps(
        {
            "format": "log",
            "version": VERSION,
            "actions": list(map(_storable, log.actions)),
            "features": pairs(log.context, list_categories),
            "adaptive": bool(log.adaptive),
            "propensity_estimated": log.propensity_estimated,
            "columns": _optional_columns(log),
            "outcome_name": log.outcome_name,
            "action_features": pairs(log.action_features, True),
            "action_values": None if log.action_features is None else to_records(log.action_features),
        }
    )


def _by_column(matrix: Any) -> Any:
    """Transposed a few rows at a time, which stays in the cache."""
    columns = np.empty(matrix.shape[::-1], matrix.dtype if matrix.dtype == bool else np.float64)
    for start in range(0, len(matrix), 2048):
        columns[:, start : start + 2048] = matrix[start : start + 2048].T
    return columns


def _numbers(values: Floats) -> pa.Array:
    return from_numpy(values, np.isnan(values))


def _unit_cells(log: LogColumns) -> Callable[[Codes], pa.Array]:
    """A part of a long experiment uses few of its units, so only those are converted."""
    codes = [part.unit_index for part in (log, log.pending_rows) if part is not None and part.unit_index is not None]
    used = np.unique(np.concatenate(codes)) if codes else np.empty(0, np.int32)
    labels = from_values([] if log.units is None else [log.units[code] for code in used.tolist()])
    return lambda index: labels.take(from_numpy(np.searchsorted(used, index)))


def _columns(log: LogColumns, rows: slice, unit_cells: Callable[[Codes], pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    labels = from_values(list(map(_storable, log.actions)))
    reward = log.reward[rows]
    first = rows.start + 1
    yield "step", from_numpy(np.arange(first, first + len(reward)) if log.step is None else log.step[rows])
    if log.id is not None:
        yield "id", from_texts([None if name is None else str(name) for name in log.id[rows]])
    if log.time is not None:
        yield "time", _numbers(log.time[rows])
    if log.unit_index is not None:
        yield "unit", unit_cells(log.unit_index[rows])
    if log.weight is not None:
        yield "weight", _numbers(log.weight[rows])
    yield "action", labels.take(from_numpy(log.action_index[rows]))
    yield "cost" if log.is_cost else "reward", _numbers(0.0 - reward if log.is_cost else reward)
    if log.propensity is not None:
        yield "propensity", from_numpy(log.propensity[rows])
    if log.greedy_index is not None:
        yield "greedy", labels.take(from_numpy(log.greedy_index[rows], log.greedy_index[rows] < 0))
    tables = log.probabilities, log.full_rewards, log.available, log.predictions
    for prefix, table in zip(BY_ACTION, tables, strict=True):
        for action, column in zip(log.actions, () if table is None else _by_column(table[rows]), strict=False):
            yield f"{prefix}{action}", _numbers(column) if prefix == PREDICTION else from_numpy(column)
    for name, values in log.metrics.items():
        yield METRIC + name, _numbers(values[rows])
    if log.context is not None:
        optional = _optional_columns(log)
        for feature, column in zip(log.context.features, _by_column(log.context.values[rows]), strict=True):
            cells = _numbers(column) if feature.categories is None else category_cells(feature.categories, column)
            yield CONTEXT * is_reserved(feature.name, optional) + feature.name, cells


def _row_groups(log: LogColumns) -> Iterator[pa.Table]:
    """The log a piece at a time, with pending rows back in their places."""
    metadata, unit_cells = {KEY: _metadata(log)}, _unit_cells(log)

    def piece(part: LogColumns, rows: slice) -> pa.Table:
        names, columns = zip(*_columns(part, rows, unit_cells), strict=True)
        return pa.Table.from_arrays(list(columns), names=list(names), metadata=metadata)

    size = _ROW_GROUP // (1 + (len(log.actions) + (len(log.context.features) if log.context else 0)) // 32)
    waiting, done = log.pending_rows, 0
    if waiting is not None and waiting.step is not None:
        waiting = waiting.take(np.argsort(waiting.step, kind="stable"))
    for start in range(0, max(len(log), 1), size):
        table = piece(log, slice(start, start + size))
        if waiting is not None and waiting.step is not None and log.step is not None:
            is_last = start + size >= len(log)
            end = len(waiting) if is_last else max(done, int(np.searchsorted(waiting.step, log.step[start + size])))
            order = np.argsort(np.append(log.step[start : start + size], waiting.step[done:end]), kind="stable")
            table = pa.concat_tables([table, piece(waiting, slice(done, end))]).take(from_numpy(order))
            done = end
        yield table


def to_arrow(log: LogColumns) -> pa.Table:
    return pa.concat_tables(_row_groups(log))


def save(log: LogColumns, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    import pyarrow.parquet as pq

    if Path(path).suffix.lower() in (".csv", ".jsonl", ".ndjson"):
        from banditsim.data.tables.writing import write_table

        table = to_arrow(log)
        first = from_texts([_metadata(log, list_categories=False)])[: len(table)]
        cells = pa.chunked_array([first, pa.nulls(len(table) - len(first), pa.string())])
        write_table(table.append_column(KEY, cells), path, overwrite=overwrite)
        return
    tables = _row_groups(log)
    table = next(tables)
    # Dictionaries and statistics gain little on floats, and would take most of the time.
    labelled = [item.name for item in table.schema if item.type != pa.float64() and item.name not in ("step", "id")]
    options = {"use_dictionary": labelled, "write_statistics": False, "write_page_checksum": True}
    with (
        atomic(Path(path), overwrite=overwrite) as scratch,
        pa.OSFile(bytes(scratch), "wb") as file,
        pq.ParquetWriter(file, table.schema, **options) as out,
    ):
        while table is not None:
            out.write_table(table, row_group_size=max(table.num_rows, 1))
            table = next(tables, None)
