"""Where decisions go once they are settled: kept in memory, written to a folder, or dropped."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.data.features import Context, Feature
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError
from banditsim.online.records import DISCARDED, LogChunk
from banditsim.outputs import check_outputs


@dataclass(frozen=True)
class LogLabels:
    """What the positions and codes in a chunk stand for."""

    actions: tuple[Any, ...]
    features: tuple[Feature, ...]
    metrics: tuple[str, ...]
    units: Mapping[Any, int]  # empty where the codes are their own labels
    action_features: Context | None

    def to_log(self, chunk: LogChunk) -> Log:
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


def _part_name(first: int) -> str:
    return f"steps-{first + 1:012}.parquet"


class DecisionLog:
    """`where` is True for memory, False for nowhere, or a folder of Parquet parts that `read_log` opens."""

    def __init__(self, where: bool | str | Path) -> None:
        self.in_memory = where is True
        self.folder = None if isinstance(where, bool) else Path(where).absolute()
        self.chunks: list[LogChunk] = []
        self.resumed: tuple[int, int] | None = None  # the first step and length of a checkpoint's open chunk

    def claim(self) -> None:
        """Make sure that a new experiment can write here and will mix with nothing."""
        if self.folder is not None:
            if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
                raise InputError(f"The log goes to a new or empty folder, and {self.folder} is neither.")
            check_outputs([self.folder / "part"], overwrite=False)

    def _set_aside_later_parts(self, folder: Path) -> None:
        """Parts written after the checkpoint that this run resumed from move to a subfolder, which readers skip."""
        from pyarrow.parquet import read_metadata

        (first, rows), self.resumed = self.resumed or (0, 0), None
        later = [path for path in sorted(folder.glob("steps-*.parquet")) if path.name >= _part_name(first)]
        if later and (later[-1].name != _part_name(first) or read_metadata(later[-1]).num_rows > rows):
            aside = folder / f"_superseded-{len(list(folder.glob('_superseded-*'))) + 1}"
            aside.mkdir()
            for path in later:
                path.rename(aside / path.name)

    def read(self, latest: Log, steps: int) -> Log:
        """The folder's log as it stood after so many steps, `latest` being the open chunk."""
        log = read_log(self.folder)
        if self.resumed is None or log.step is None:
            return log
        waiting = () if latest.pending_rows is None else latest.pending_rows.step
        log = log.take(np.flatnonzero((log.step <= steps) & ~np.isin(log.step, waiting)))  # type: ignore[arg-type]
        log.pending_rows = latest.pending_rows
        return log

    def add(self, chunk: LogChunk, to_log: Callable[[LogChunk], Log]) -> None:
        if self.in_memory and len(chunk):
            self.chunks.append(chunk)
        else:
            self.write(chunk, to_log)

    def write(self, chunk: LogChunk, to_log: Callable[[LogChunk], Log]) -> None:
        """A part is named after its first step, so a longer version replaces it."""
        if self.folder is not None and len(chunk):
            if self.resumed is not None:
                self._set_aside_later_parts(self.folder)
            to_log(chunk).save(self.folder / _part_name(chunk.first), overwrite=True)
