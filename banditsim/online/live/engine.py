"""An engine that may run for years: its memory stays flat, and a change to it can be taken back."""

import functools
import mmap
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.agents.loading import built_in_name
from banditsim.data.features import Context, Feature
from banditsim.data.log import Log
from banditsim.errors import StorageError
from banditsim.models.base import RewardModel
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.exploration import is_river_classifier
from banditsim.online.engine.schema import Schema
from banditsim.online.engine.step import NOTHING
from banditsim.online.estimators.base import NEVER, Figures
from banditsim.online.interrupts import to_the_end
from banditsim.online.live.ids import Ids
from banditsim.online.live.log_folder import LogFolder
from banditsim.online.records import PENDING, LogChunk
from banditsim.storage import Arrays

REMEMBERED = 100_000  # answered decisions that a retry, a repeat or a late reward can still name, with no log in memory
_REMEMBERED_CELLS = 8_000_000  # fewer are remembered where each has many probabilities
HELD_BYTES = 2**25  # past which the buffer lies in a temporary file
UPKEEP_ROWS = 4_096
_FIRST_ROWS = 256
_HISTORY_POINTS = 400
_CHARTED = ("dream", "current", "ceiling")
HISTORY_COLUMNS = (
    *("step", "ceiling", "sequence_lower"),
    *(f"{name}{part}" for name in ("dream", "current") for part in ("", "_lower", "_upper")),
)


class LiveEngine(Engine):
    """One unanswered decision keeps all later ones in the buffer. A large buffer is therefore a mapped file.

    With no log in memory, `recent` keeps what retries need of the rows that have left the buffer, and `history` the
    intervals over time.
    """

    def __init__(
        self, config: Config, actions: Any, schema: Schema, in_memory: bool, action_features: Context | None
    ) -> None:
        self.schema, self.ids, self.has_window = schema, Ids(), False
        self.folder: LogFolder | None = None
        self.scratch_folder: Path | None = None  # by default, the system's
        self.mapping: mmap.mmap | None = None
        self.recent: list[LogChunk] = []
        self.late: dict[int, float] = {}  # by step, so that each is counted once
        self.history = np.empty((0, len(HISTORY_COLUMNS)))
        self._tidied_at, self._overdue = 0, np.empty(0, np.int64)
        options: dict[str, Any] = {
            "log": in_memory,
            "levels": schema.levels,
            "action_features": action_features,
            "live": True,
        }
        super().__init__(config, actions, schema.features, schema.has_missing, **options)

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.schema.features

    @features.setter
    def features(self, _: Any) -> None:
        """They are the schema's, whose categories grow in place."""

    @property
    def columns(self) -> tuple[int, int, int]:
        return len(self.schema.names), len(self.actions), len(self.metrics)

    @functools.cached_property
    def is_compiled(self) -> bool:
        """Whether the kernels call no Python, and so can neither fail nor be interrupted."""
        config = self.config
        is_plain = built_in_name(config.agent) is not None and config.agent.model == "ridge"
        return is_plain and not config.estimators and not is_river_classifier(config.exploration)

    @property
    def has_plugin_model(self) -> bool:
        return not isinstance(self.agent.model, str)

    def adopt(self, schema: Schema) -> None:
        self.schema = schema
        self.widen(schema.features, schema.has_missing, schema.levels)

    def add_action(self, label: Any, action_features: Context | None = None) -> None:
        """Settled rows are scored as they were, without the action, however late an estimator comes to them."""
        state, buffer = self.state, self.state.buffer.chunk
        if self.log.in_memory:
            self._feed_monitors()
            self._move_buffer(state.settled, buffer.first + len(buffer) - state.settled)
        else:
            self.estimators.update_all()
        super().add_action(label, action_features)

    def row_of(self, step: int) -> LogChunk | None:
        """A decision as a chunk of one row, if it is still known."""
        for chunk in (self.state.buffer.chunk, *reversed(self.log.chunks or self.recent)):
            if chunk.first <= step < chunk.first + len(chunk):
                return chunk.between(step, step + 1)
        return None

    def to_log(self, chunk: LogChunk) -> Log:
        return self.labels().to_log(chunk, self.ids.between(chunk.first, chunk.first + len(chunk)))

    def part_to_log(self, chunk: LogChunk) -> Log:
        """For a folder, whose parts list only their own of a feature's many categories."""
        labels, features, contexts = self.labels(), list(self.features), chunk.contexts.copy()
        for place, (feature, column) in enumerate(zip(self.features, contexts.T, strict=True)):
            if feature.categories is not None and len(feature.categories) > limits.CATEGORIES:
                given = ~np.isnan(column)
                used = np.union1d(np.arange(self.levels[feature.name]), column[given].astype(np.int64))
                features[place] = Feature(feature.name, tuple(feature.categories[code] for code in used.tolist()))
                column[given] = used.searchsorted(column[given])
        ids = self.ids.between(chunk.first, chunk.first + len(chunk))
        log = replace(labels, features=tuple(features)).to_log(replace(chunk, contexts=contexts), ids)
        self.release_memory()
        return log

    def write_log(self, partial: str) -> None:
        if self.folder is not None and self.folder.lock is not None:
            self.folder.write(self.chunk, self.part_to_log, partial=partial)

    def keep_up(self, rows: int, closed: int) -> int:
        """Make room for so many decisions, and return the step at which to come again. Safe to interrupt.

        `closed` is the first step whose window is still open.
        """
        state, buffer, in_memory = self.state, self.state.buffer.chunk, self.log.in_memory
        self._feed_monitors()
        first = state.settled
        if not in_memory:
            self.estimators.update_all()
            self.note_history()
        if self.folder is not None:
            self.write_log("none")
            first = self.folder.start_of(first) if self.folder.lock else buffer.first
        held, full = state.decided - first, state.decided + rows > buffer.first + len(buffer)
        if full or ((self.mapping or self.folder) and first - buffer.first > held):
            wanted = min(max(state.decided, _FIRST_ROWS), self.chunk_rows)
            self._move_buffer(first, held + max(wanted, held, rows))
        if not in_memory and state.decided - self._tidied_at >= self._remembered // 2:
            self._forget((closed if self.has_window else state.decided) - self._remembered)
        self.release_memory()
        end = state.buffer.first + len(state.buffer.decisions)
        return end if in_memory else min(end, state.decided + max(rows, UPKEEP_ROWS))

    @property
    def _remembered(self) -> int:
        return min(REMEMBERED, _REMEMBERED_CELLS // len(self.actions))

    def _move_buffer(self, first: int, rows: int) -> None:
        leaving, kept, recent = self.chunk.between(0, first), self.log.chunks, self.recent
        if len(leaving) and self.log.in_memory:
            kept = [*kept, leaving]
        elif len(leaving) and (self.has_window or self.ids.listed_from != NEVER):
            last, nothing = leaving.between(first - self._remembered, first), np.empty((len(leaving), 0))
            tables = last.decisions.copy(), nothing[: len(last)], last.probabilities.copy(), nothing[: len(last)]
            recent = [*recent, LogChunk(last.first, *tables, last.metrics.copy())]
            recent = [chunk for chunk in recent if chunk.first + len(chunk) > first - self._remembered]
        fresh, mapping = self._copied(first, rows)

        def swap() -> None:
            self.log.chunks, self.recent, self.mapping = kept, recent, mapping
            self.state.buffer.show(fresh)

        to_the_end(swap)

    def rewrite_buffer(self, first: int, rows: int) -> None:
        self._move_buffer(first, rows)

    def _copied(self, first: int, rows: int) -> tuple[LogChunk, mmap.mmap | None]:
        if self.log.in_memory or (self.state.decided - first) * self.row_bytes < HELD_BYTES // 2:
            fresh, mapping = LogChunk.blank(first, rows, *self.columns), None
        else:
            fresh, mapping = self._mapped(first, rows)
        whole, stride = self.chunk, max(HELD_BYTES // 8 // self.row_bytes, 1)
        for start in range(first, self.state.decided, stride):
            fresh.paste(whole.between(start, start + stride))
            _release(mapping)
            self.release_memory()
        return fresh, mapping

    def _mapped(self, first: int, rows: int) -> tuple[LogChunk, mmap.mmap]:
        folder = self.scratch_folder or tempfile.gettempdir()
        try:
            with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
                if hasattr(os, "posix_fallocate"):  # so that a full disk is an error here, and not a crash later
                    os.posix_fallocate(file.fileno(), 0, rows * self.row_bytes)
                else:
                    file.truncate(rows * self.row_bytes)
                mapping = mmap.mmap(file.fileno(), rows * self.row_bytes)
        except OSError as error:
            raise StorageError(
                f"Cannot keep the decisions that wait behind an unanswered one in {folder}: {error.strerror}."
            ) from error
        tables, offset = [], 0
        for model in LogChunk.blank(first, 0, *self.columns).tables.values():
            tables.append(np.ndarray((rows, *model.shape[1:]), model.dtype, mapping, offset))
            offset += tables[-1].nbytes
        return LogChunk(first, *tables), mapping

    def release_memory(self) -> None:
        _release(self.mapping)

    def _forget(self, before: int) -> None:
        """Old ids go, unless their decision waits, did so last time, or has yet to be written with its id."""
        buffer, folder, overdue = self.chunk, self.folder, self._overdue

        def is_needed(steps: NDArray[np.int64]) -> NDArray[np.bool_]:
            held = steps >= buffer.first
            waits = held.copy()
            waits[held] = buffer.decisions["status"][steps[held] - buffer.first] == PENDING
            self._overdue = steps[waits]
            if folder is not None:
                waits |= held & ~np.isin(folder.start_of(steps), list(folder.complete))  # type: ignore[arg-type]
            return waits | np.isin(steps, overdue)

        self.ids.forget(before, is_needed)
        self.late = {step: reward for step, reward in self.late.items() if step >= before}
        self._tidied_at = self.state.decided

    def note_history(self) -> None:
        """Add the intervals as they stand. The first time, the rows are still there to give all before."""
        state, points = self.state, self.history
        if state.settled <= max(state.warmup, points[-1, 0] * (1 + 1 / _HISTORY_POINTS) if len(points) else 0):
            return
        if not len(points) and not state.buffer.first:
            steps = np.unique(np.linspace(state.warmup + 1, state.settled, _HISTORY_POINTS // 8).astype(np.int64))
            parts = self.estimators.trace(_CHARTED, [self.chunk], steps)
            points = np.vstack([np.column_stack([part[name] for name in HISTORY_COLUMNS]) for part in parts])
        else:
            points = np.vstack([points, self._point()])
        if len(points) > 2 * _HISTORY_POINTS:
            points = points[np.unique(points[:, 0] * _HISTORY_POINTS // state.settled, return_index=True)[1]]
        self.history = points

    def _point(self) -> list[float]:
        figures: dict[str, Any] = {"step": self.state.settled}
        for name in _CHARTED:
            figures |= self.estimators.figures(name)
        return [float(figures[name]) for name in HISTORY_COLUMNS]

    def history_trace(self) -> Figures:
        points = self.history[self.history[:, 0] < self.state.settled]
        return dict(zip(HISTORY_COLUMNS, np.vstack([points, self._point()]).T, strict=True))


def _release(mapping: mmap.mmap | None) -> None:
    """The file keeps the rows, and they no longer count as the process's memory."""
    if mapping is not None:
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def _copies(arrays: Any) -> Arrays:
    return {name: np.array(array) for name, array in arrays.items()}


class Savepoint:
    """An engine as it is now, to go back to if a call cannot be finished.

    It covers decisions, and changes of shape but for the models'. `keep_models` and `keep_rewards` extend it.
    """

    def __init__(self, engine: LiveEngine) -> None:
        state = engine.state
        self._engine, self._buffer = engine, state.buffer.chunk
        self._attributes = [(owner, vars(owner).copy()) for owner in (engine, engine.estimators, engine.log)]
        self._fields = [(owner, list(owner.fields())) for owner in (state, state.feed, state.late)]
        self._arrays = _copies({name: a for name, a in state.state().items() if not name.startswith("assigned")})
        self._cached = [(array, array.copy()) for array in engine.model.cached()]
        self._agent = _copies(engine.agent.state()) if engine.agent.has_state else None
        self._models: dict[str, Any] = {}
        self._estimators: dict[str, Arrays] = {}
        self._rows: tuple[Any, ...] | None = None
        self._late_steps: list[int] = []

    def keep_models(self) -> None:
        """Call it before the models change."""
        for name in ("model", "ordered"):
            if (model := self._attributes[0][1][name]) is not None and name not in self._models:
                own = self._engine.has_plugin_model
                self._models[name] = model.copy() if own else (type(model), model.spec, _copies(model.stored()))

    def keep_rewards(self, steps: NDArray[np.int64], late_steps: NDArray[Any]) -> None:
        """Call it before these decisions get their rewards."""
        self._late_steps = late_steps.tolist()
        self.keep_models()
        estimators, rows = self._engine.estimators, steps - self._buffer.first
        self._estimators = {name: _copies(estimators[name].state()) for name in estimators.watched}
        self._rows = rows, self._buffer.decisions[rows], self._buffer.metrics[rows]

    def restore(self) -> None:
        """Safe to repeat."""
        engine, state = self._engine, self._engine.state
        for owner, attributes in self._attributes:
            vars(owner).update(attributes)
        for struct, fields in self._fields:
            for name, value in fields:
                setattr(struct, name, value)
        state.buffer.show(self._buffer)
        if self._rows is not None:
            rows, self._buffer.decisions[rows], self._buffer.metrics[rows] = self._rows
        for step in self._late_steps:
            engine.late.pop(step, None)
        for array, saved in self._cached:
            array[...] = saved
        for name, kept in self._models.items():
            setattr(engine, name, kept if isinstance(kept, RewardModel) else _rebuilt(*kept))
        if self._models:
            engine.relink()
        state.load_state(state.state() | self._arrays)
        state.assigned[len(engine.units) :], state.predicted = NOTHING, NOTHING
        engine.offer(None)
        for name, arrays in self._estimators.items():
            engine.estimators[name].load_state(arrays)
        if self._agent is not None:
            engine.agent.load_state(_copies(self._agent))


def _rebuilt(kind: type[RewardModel], spec: Any, arrays: Arrays) -> RewardModel:
    model = kind(spec)
    model.restore(_copies(arrays))
    return model
