"""Chunks of decisions as a `Log`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Context, Feature
from banditsim.data.log import Log
from banditsim.online.records import DISCARDED, LogChunk


@dataclass(frozen=True)
class LogLabels:
    """What the positions and codes in a chunk stand for."""

    actions: tuple[Any, ...]
    features: tuple[Feature, ...]
    metrics: tuple[str, ...]
    units: Mapping[Any, int]  # empty where the codes are their own labels
    action_features: Context | None

    def to_log(self, chunk: LogChunk, ids: NDArray[Any] | None = None) -> Log:
        chunk = join([chunk], (len(self.features), len(self.actions), len(self.metrics)))
        kept = chunk.decisions["status"] != DISCARDED
        rows = slice(None) if kept.all() else np.flatnonzero(kept)
        decisions, probabilities, predictions = (
            chunk.decisions[rows],
            chunk.probabilities[rows].copy(),
            chunk.predictions[rows],
        )
        action, available = decisions["action"].astype(np.int32), predictions != -np.inf
        return Log.from_indices(
            actions=self.actions,
            action_index=action,
            reward=decisions["reward"].copy(),
            propensity=probabilities[np.arange(len(action)), action],
            context=Context(self.features, chunk.contexts[rows].copy()),
            probabilities=None if np.isnan(probabilities).any() else probabilities,
            greedy_index=decisions["greedy"].astype(np.int32),
            step=np.arange(chunk.first + 1, chunk.first + 1 + len(chunk))[rows],
            adaptive=True,
            available=None if available.all() else available,
            time=None if np.isnan(decisions["time"]).all() else decisions["time"].copy(),
            metrics={name: column.copy() for name, column in zip(self.metrics, chunk.metrics[rows].T, strict=True)},
            predictions=np.where(available, predictions, np.nan),
            action_features=self.action_features,
            id=None if ids is None else ids[rows],
            **self._units(decisions["unit"]),
        )

    def _units(self, codes: Any) -> dict[str, Any]:
        if not (codes >= 0).any():
            return {}
        present, index = np.unique(codes, return_inverse=True)
        index, present = index - (present[0] < 0), present[present >= 0].tolist()
        labels = list(itertools.islice(self.units, present[-1] + 1))
        return {
            "unit_index": index.astype(np.int32),
            "units": [labels[code] for code in present] if labels else present,
        }


def join(chunks: Sequence[LogChunk], columns: tuple[int, int, int]) -> LogChunk:
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks[-1:]
    if len(chunks) == 1 and chunks[0].columns == columns:
        return chunks[0]
    whole = LogChunk.blank(chunks[0].first, sum(map(len, chunks)), *columns)
    for chunk in chunks:
        whole.paste(chunk)
    return whole


@dataclass
class DecisionLog:
    """The chunks that have left the buffer, if they are kept."""

    in_memory: bool
    chunks: list[LogChunk] = field(default_factory=list)
