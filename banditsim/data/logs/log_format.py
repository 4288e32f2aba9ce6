"""The log that banditsim writes: its columns, and the stamp that says what they mean."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditsim.data.features import Feature
from banditsim.data.log import Log
from banditsim.data.tables.arrow import from_numpy, from_texts, from_values
from banditsim.data.tables.parquet import STAMP_KEY
from banditsim.errors import InputError
from banditsim.outputs import atomic

VERSION = 1
OWN_COLUMNS = ("step", "action", "reward", "cost", "propensity", "greedy")
PROBABILITY, FULL_REWARD, CLASH = "p:", "reward:", "context:"
_ROW_GROUP = 1 << 20


@dataclass(frozen=True)
class Stamp:
    actions: tuple[Any, ...]
    features: tuple[Feature, ...] | None
    adaptive: bool
    propensity_estimated: bool
    is_inferred: bool = False  # from the names of the columns alone


def context_column(feature: str) -> str:
    """A feature's own name, unless that could be taken for one of the log's columns."""
    folded = feature.strip().casefold()
    return CLASH + feature if folded in OWN_COLUMNS or folded.startswith((PROBABILITY, FULL_REWARD, CLASH)) else feature


def _storable(label: Any) -> Any:
    return label if isinstance(label, str | int | float) else str(label)


def _stamp(log: Log) -> dict[bytes, bytes]:
    features = None if log.context is None else [[item.name, item.categories] for item in log.context.features]
    stamp = {
        "format": "log",
        "version": VERSION,
        "actions": list(map(_storable, log.actions)),
        "features": features,
        "adaptive": bool(log.adaptive),
        "propensity_estimated": log.propensity_estimated,
    }
    return {STAMP_KEY: json.dumps(stamp).encode()}


def _parse_stamp(raw: bytes, name: str) -> Stamp | None:
    try:
        stamp = json.loads(raw)
        if stamp["format"] != "log":
            return None
        if stamp["version"] > VERSION:
            raise InputError(f"{name} was written by a newer banditsim (log version {stamp['version']}). Upgrade it.")
        features = stamp["features"] and [
            Feature(str(feature), None if categories is None else tuple(map(str, categories)))
            for feature, categories in stamp["features"]
        ]
        actions = tuple(dict.fromkeys(stamp["actions"]))
        flags = bool(stamp["adaptive"]), bool(stamp["propensity_estimated"])
        return Stamp(actions, None if features is None else tuple(features), *flags)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{name} is damaged: its description of the log cannot be read ({error!r}).") from error


def merge_features(lists: Sequence[Sequence[Feature]], name: str) -> tuple[Feature, ...]:
    """Every feature and category, in order of first appearance."""
    merged: dict[str, tuple[str, ...] | None] = {}
    for feature in (feature for features in lists for feature in features):
        known = merged.setdefault(feature.name, feature.categories)
        if (known is None) != (feature.categories is None):
            raise InputError(f"Column {feature.name!r} holds numbers in some parts of {name} and categories in others.")
        if known is not None and feature.categories is not None:
            merged[feature.name] = tuple(dict.fromkeys(known + feature.categories))
    return tuple(Feature(*item) for item in merged.items())


def read_stamps(raw: Sequence[bytes | None], name: str) -> Stamp | None:
    """One description of all parts, or None unless banditsim wrote them all as logs."""
    parsed = [stamp and _parse_stamp(stamp, name) for stamp in dict.fromkeys(raw)]
    stamps = [stamp for stamp in parsed if stamp]
    if not stamps or len(stamps) < len(parsed):
        return None
    contexts = [stamp.features for stamp in stamps if stamp.features is not None]
    return Stamp(
        tuple(dict.fromkeys(action for stamp in stamps for action in stamp.actions)),
        merge_features(contexts, name) if contexts else None,
        any(stamp.adaptive for stamp in stamps),
        any(stamp.propensity_estimated for stamp in stamps),
    )


def _by_column(matrix: Any) -> Any:
    """Transposed a few rows at a time, which stays in the cache."""
    columns = np.empty(matrix.shape[::-1])
    for start in range(0, len(matrix), 2048):
        columns[:, start : start + 2048] = matrix[start : start + 2048].T
    return columns


def _columns(log: Log, rows: slice) -> Iterator[tuple[str, pa.Array]]:
    labels = from_values(list(map(_storable, log.actions)))
    reward = log.reward[rows]
    first = rows.start + 1
    yield "step", from_numpy(np.arange(first, first + len(reward)) if log.step is None else log.step[rows])
    yield "action", labels.take(from_numpy(log.action_index[rows]))
    yield "cost" if log.is_cost else "reward", from_numpy(0.0 - reward if log.is_cost else reward, np.isnan(reward))
    if log.propensity is not None:
        yield "propensity", from_numpy(log.propensity[rows])
    if log.greedy_index is not None:
        yield "greedy", labels.take(from_numpy(log.greedy_index[rows], log.greedy_index[rows] < 0))
    for prefix, table in ((PROBABILITY, log.probabilities), (FULL_REWARD, log.full_rewards)):
        for action, column in zip(log.actions, () if table is None else _by_column(table[rows]), strict=False):
            yield f"{prefix}{action}", from_numpy(column)
    if log.context is not None:
        for feature, column in zip(log.context.features, _by_column(log.context.values[rows]), strict=True):
            if feature.categories is None:
                yield context_column(feature.name), from_numpy(column, np.isnan(column))
            else:
                codes = from_numpy(np.nan_to_num(column).astype(np.int32), ~(column >= 0))
                cells = pa.DictionaryArray.from_arrays(codes, from_texts(feature.categories), safe=False)
                yield context_column(feature.name), cells


def _table(log: Log, rows: slice) -> pa.Table:
    names, columns = zip(*_columns(log, rows), strict=True)
    return pa.Table.from_arrays(list(columns), names=list(names), metadata=_stamp(log))


def _row_groups(log: Log) -> Iterator[pa.Table]:
    """The log a piece at a time, with pending rows back in their places."""
    size = _ROW_GROUP // (1 + (len(log.actions) + (len(log.context.features) if log.context else 0)) // 32)
    waiting, done = log.pending_rows, 0
    if waiting is not None and waiting.step is not None:
        waiting = waiting.take(np.argsort(waiting.step, kind="stable"))
    for start in range(0, max(len(log), 1), size):
        table = _table(log, slice(start, start + size))
        if waiting is not None and waiting.step is not None and log.step is not None:
            is_last = start + size >= len(log)
            end = len(waiting) if is_last else max(done, int(np.searchsorted(waiting.step, log.step[start + size])))
            order = np.argsort(np.append(log.step[start : start + size], waiting.step[done:end]), kind="stable")
            table = pa.concat_tables([table, _table(waiting, slice(done, end))]).take(from_numpy(order))
            done = end
        yield table


def to_arrow(log: Log) -> pa.Table:
    return pa.concat_tables(_row_groups(log))


def save(log: Log, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    if Path(path).suffix.lower() == ".csv":
        from banditsim.data.tables.writing import write_table

        write_table(to_arrow(log), path, overwrite=overwrite)
        return
    schema = _table(log, slice(0, 0)).schema
    # Dictionaries and statistics gain little on floats, and would take most of the time.
    labelled = [field.name for field in schema if field.type != pa.float64() and field.name != "step"]
    with (
        atomic(Path(path), overwrite=overwrite) as scratch,
        pa.OSFile(bytes(scratch), "wb") as file,
        pq.ParquetWriter(
            file, schema, use_dictionary=labelled, write_statistics=False, write_page_checksum=True
        ) as out,
    ):
        for table in _row_groups(log):
            out.write_table(table, row_group_size=max(table.num_rows, 1))
