"""Chunks of decisions as a `Log`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.candidates import Candidates
from banditsim.data.features import Context, Feature, Floats
from banditsim.data.log import Log
from banditsim.data.logs.base import DISCARDED
from banditsim.data.schema import Schema
from banditsim.online.records import LogChunk
from banditsim.stats.late import late_texts


@dataclass(frozen=True)
class LogLabels:
    """What the positions and codes in a chunk stand for."""

    actions: Sequence[Any]
    schema: Schema
    candidate_schema: Schema | None
    catalogue: Floats | None
    metrics: tuple[str, ...]
    units: Sequence[Any]
    design: dict[str, Any] | None
    ids: Callable[[int, int], NDArray[Any] | None] | None = None

    def to_log(self, chunk: LogChunk, late: NDArray[Any], *, is_part: bool = False) -> Log:
        """A part of a larger log lists, of very many categories or items, only those that it has."""
        decisions = chunk.decisions
        rows = np.arange(len(chunk))
        offered = chunk.predictions != -np.inf
        probabilities = None if np.isnan(chunk.probabilities).any() else chunk.probabilities.copy()
        predictions = np.where(offered, chunk.predictions, np.nan)
        if self.candidate_schema is None:
            actions = self.actions
            items: Any = np.broadcast_to(np.arange(len(actions)), offered.shape)
            available = None if offered.all() else offered
            tables: dict[str, Any] = {
                "probabilities": probabilities,
                "predictions": predictions,
                "available": available,
            }
        else:
            is_whole = self.catalogue is not None and (not is_part or len(self.actions) <= limits.ACTIONS)
            actions, items = (self.actions, chunk.items.copy()) if is_whole else _used(self.actions, chunk.items)
            features, values = _typed(self.candidate_schema, chunk.candidates, is_part)
            tables = {"candidates": Candidates(items, features, values, probabilities, predictions)}
            if is_whole and self.catalogue is not None:
                tables["action_features"] = Context(self.candidate_schema.features, self.catalogue)
        units, unit_index = _used(self.units, decisions["unit"])
        was_closed = decisions["status"] >= DISCARDED
        return Log.from_indices(
            actions=actions,
            action_index=items[rows, decisions["action"]],
            greedy_index=items[rows, decisions["greedy"]].astype(np.int32),
            reward=decisions["reward"].copy(),
            propensity=chunk.probabilities[rows, decisions["action"]],
            context=Context(*_typed(self.schema, chunk.contexts, is_part)),
            step=rows + chunk.first + 1,
            adaptive=True,
            time=None if np.isnan(decisions["time"]).all() else decisions["time"].copy(),
            metrics={name: column.copy() for name, column in zip(self.metrics, chunk.metrics.T, strict=True)},
            id=self.ids and self.ids(chunk.first, chunk.stop),
            unit_index=unit_index if units else None,
            units=units,
            status=decisions["status"].copy() if was_closed.any() else None,
            waited=np.where(was_closed, decisions["waited"], np.nan) if was_closed.any() else None,
            late=self._late_column(chunk, late),
            design=self.design,
            **tables,
        )

    def _late_column(self, chunk: LogChunk, late: NDArray[Any]) -> NDArray[Any] | None:
        if not len(late):
            return None
        column = np.full(len(chunk), None)
        for step, text in late_texts(late, self.actions, chunk.stop).items():
            column[step - 1 - chunk.first] = text
        return column


def _used(labels: Sequence[Any], codes: NDArray[Any]) -> tuple[list[Any], NDArray[np.int32]]:
    """The labels that occur, and the codes into that list. A code below 0 stays -1."""
    present = np.unique(codes[codes >= 0])
    recoded = np.where(codes >= 0, present.searchsorted(codes), -1).astype(np.int32)
    return [labels[code] for code in present.tolist()], recoded


def _typed(schema: Schema, table: Floats, is_part: bool) -> tuple[tuple[Feature, ...], Floats]:
    features = []
    values = table.copy()
    for place, modelled in enumerate(schema.modelled):
        book = schema.books.get(modelled.name)
        if book is None or not is_part or len(book) <= limits.CATEGORIES:
            features.append(modelled if book is None else Feature(modelled.name, tuple(book.labels)))
            continue
        column = values[..., place]
        given = ~np.isnan(column)
        used = np.union1d(np.arange(len(modelled.categories or ())), column[given].astype(np.int64))
        features.append(Feature(modelled.name, tuple(book.labels[code] for code in used.tolist())))
        column[given] = used.searchsorted(column[given])
    return tuple(features), values
