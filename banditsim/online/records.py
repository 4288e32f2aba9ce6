"""What is recorded of each decision, and the buffer of recent decisions that compiled code works on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.structs import Cube, Matrix, Struct, struct

# The in-order model is one that has learnt exactly the decisions before this one. See `engine/step.py`.
DECISION = np.dtype(
    [
        ("reward", "f8"),
        ("greedy_mean", "f8"),  # by the in-order model
        ("played_mean", "f8"),
        ("greedy_propensity", "f8"),  # where a log does not say, a guess that only variances use
        ("time", "f8"),
        ("noise", "f4"),  # the variance of rewards about the in-order model
        ("greedy_noise", "f4"),  # the greedy action's own, for the published variance
        ("unit", "i4"),
        ("waited", "i4"),  # decisions made before its window closed
        ("action", "i2"),  # this and the next are slots
        ("greedy", "i2"),
        ("status", "i1"),
        ("forced", "i1"),
    ],
    align=True,
)
Decisions = Annotated[NDArray[Any], DECISION, 1]
Singles = Annotated[NDArray[np.float32], np.float32, 2]
Items = Annotated[NDArray[np.int32], np.int32, 2]

NO_UNIT = -1
NEVER = 2**62

_ABSENT = {"probabilities": 0.0, "predictions": -np.inf, "in_order": -np.inf, "leverages": 0.0, "items": -1}


class Layout(NamedTuple):
    """The widths of a chunk's tables. A slot is an action or, where there are candidates, a place in their list."""

    features: int
    slots: int
    metrics: int
    candidate_features: int | None = None
    has_in_order: bool = False

    @property
    def row_bytes(self) -> int:
        by_slot = 20 + 8 * self.has_in_order
        if self.candidate_features is not None:
            by_slot += 4 + 8 * self.candidate_features
        return DECISION.itemsize + 8 * (self.features + self.metrics) + by_slot * self.slots


@dataclass(frozen=True)
class LogChunk:
    """Consecutive decisions, from step `first` (counted from 0). A table that a run does not need has no columns."""

    first: int
    decisions: NDArray[Any]
    contexts: Matrix
    metrics: Matrix
    probabilities: Matrix  # NaN where a log does not say
    predictions: Matrix  # of the model that decided; minus infinity for a slot that was not on offer
    in_order: Matrix  # those of the in-order model, once that is another
    leverages: Singles  # of the in-order model
    items: Items  # the candidate in each slot, or -1
    candidates: Cube  # its features

    @classmethod
    def blank(cls, first: int, rows: int, layout: Layout) -> Self:
        listed = 0 if layout.candidate_features is None else layout.slots
        return cls(
            first,
            decisions=np.zeros(rows, DECISION),
            contexts=np.zeros((rows, layout.features)),
            metrics=np.zeros((rows, layout.metrics)),
            probabilities=np.zeros((rows, layout.slots)),
            predictions=np.zeros((rows, layout.slots)),
            in_order=np.zeros((rows, layout.slots * layout.has_in_order)),
            leverages=np.zeros((rows, layout.slots), np.float32),
            items=np.zeros((rows, listed), np.int32),
            candidates=np.zeros((rows, listed, layout.candidate_features or 0)),
        )

    @property
    def tables(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in TABLES}

    @property
    def layout(self) -> Layout:
        return Layout(
            self.contexts.shape[-1],
            self.probabilities.shape[-1],
            self.metrics.shape[-1],
            self.candidates.shape[-1] if self.items.shape[-1] else None,
            self.in_order.shape[-1] > 0,
        )

    @property
    def stop(self) -> int:
        return self.first + len(self)

    def __len__(self) -> int:
        return len(self.decisions)

    def between(self, start: int, stop: int) -> "LogChunk":
        rows = slice(min(max(start - self.first, 0), len(self)), max(stop - self.first, 0))
        return LogChunk(self.first + rows.start, *(getattr(self, name)[rows] for name in TABLES))

    def copy(self) -> "LogChunk":
        return LogChunk(self.first, *(table.copy() for table in self.tables.values()))

    def paste(self, chunk: "LogChunk") -> None:
        """Copy in the rows of a chunk, which lacks any feature, slot or metric that appeared after it."""
        rows = slice(chunk.first - self.first, chunk.stop - self.first)
        for name in TABLES:
            target = getattr(self, name)[rows]
            given = getattr(chunk, name)
            if name == "in_order" and not given.shape[1]:
                given = chunk.predictions
            shared = tuple(slice(min(lengths)) for lengths in zip(target.shape, given.shape, strict=True))
            if target.shape != given.shape:
                target[...] = _ABSENT.get(name, np.nan)
            target[shared] = given[shared]


TABLES = tuple(field.name for field in fields(LogChunk)[1:])


def join(chunks: Sequence[LogChunk], layout: Layout) -> LogChunk:
    """Consecutive chunks as one, with this layout or, for candidates, as many slots as any of them has."""
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks[-1:]
    layout = layout._replace(has_in_order=any(chunk.layout.has_in_order for chunk in chunks))
    if layout.candidate_features is not None:
        layout = layout._replace(slots=max(chunk.layout.slots for chunk in chunks))
    if len(chunks) == 1 and chunks[0].layout == layout:
        return chunks[0]
    whole = LogChunk.blank(chunks[0].first, sum(map(len, chunks)), layout)
    for chunk in chunks:
        whole.paste(chunk)
    return whole


@struct
class DecisionBuffer(Struct):
    """A chunk as compiled code sees it."""

    first: int
    decisions: Decisions
    contexts: Matrix
    metrics: Matrix
    probabilities: Matrix
    predictions: Matrix
    in_order: Matrix
    leverages: Singles
    items: Items
    candidates: Cube

    @classmethod
    def of(cls, chunk: LogChunk) -> Self:
        buffer = cls(first=chunk.first, **chunk.tables)
        buffer.__dict__["chunk"] = chunk
        return buffer

    @property
    def chunk(self) -> LogChunk:
        return self.__dict__["chunk"]
