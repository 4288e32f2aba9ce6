"""What is recorded of each decision, and the buffer of recent decisions that compiled code works on."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import inner
from banditsim.jit.structs import Matrix, Struct, struct

DECISION = np.dtype(
    [
        ("reward", "f8"),
        ("mean", "f8"),  # of the greedy action; once settled, by the model that has learnt all earlier decisions
        ("greedy_propensity", "f8"),  # where a log does not say, a guess that only variances use
        ("ordered_mean", "f8"),  # these four are of the model that has learnt all earlier decisions
        ("headroom", "f4"),  # how much better another action could plausibly be
        ("staleness", "f4"),  # the lead over `ordered_greedy` of an action that could hardly, or not, be played
        ("noise", "f4"),  # the standard deviation of rewards about the model
        ("variance", "f4"),  # the greedy action's own, for the published variance
        ("unit", "i4"),
        ("time", "f8"),
        ("action", "i2"),
        ("greedy", "i2"),
        ("ordered_greedy", "i2"),
        ("status", "i1"),
        ("forced", "i1"),
    ],
    align=True,
)
Decisions = Annotated[NDArray[Any], DECISION, 1]
PENDING, OBSERVED, DISCARDED, DEFAULTED = range(4)  # the odd ones have a reward
NO_UNIT = -1


@inner(forceinline=True)
def has_reward(decision: Any) -> bool:
    return decision.status & 1 != 0


@dataclass(frozen=True)
class LogChunk:
    """Consecutive decisions, from step `first` (counted from 0)."""

    first: int
    decisions: NDArray[Any]
    contexts: Matrix
    probabilities: Matrix  # NaN where a log does not say
    predictions: Matrix  # the model's means; minus infinity for an action that was not available, NaN if not kept
    metrics: Matrix

    @classmethod
    def blank(cls, first: int, rows: int, features: int, actions: int, metrics: int) -> Self:
        tables = (np.empty((rows, columns)) for columns in (features, actions, actions, metrics))
        return cls(first, np.zeros(rows, DECISION), *tables)  # its padding is saved too

    @property
    def tables(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @property
    def columns(self) -> tuple[int, int, int]:
        """How many features, actions and metrics it has."""
        return self.contexts.shape[1], self.probabilities.shape[1], self.metrics.shape[1]

    def __len__(self) -> int:
        return len(self.decisions)

    def between(self, start: int, stop: int) -> "LogChunk":
        rows = slice(min(max(start - self.first, 0), len(self)), max(stop - self.first, 0))
        return LogChunk(self.first + rows.start, *(table[rows] for table in self.tables.values()))

    def paste(self, chunk: "LogChunk") -> None:
        """Copy in the rows of a chunk, which lacks any feature, action or metric that appeared after it."""
        rows = slice(chunk.first - self.first, chunk.first - self.first + len(chunk))
        self.decisions[rows] = chunk.decisions
        for name, absent in (("contexts", np.nan), ("probabilities", 0), ("predictions", -np.inf), ("metrics", np.nan)):
            table, given = getattr(self, name), getattr(chunk, name)
            table[rows, : given.shape[1]], table[rows, given.shape[1] :] = given, absent


@struct
class DecisionBuffer(Struct):
    """A chunk as compiled code sees it."""

    first: int
    decisions: Decisions
    contexts: Matrix
    probabilities: Matrix
    predictions: Matrix
    metrics: Matrix

    def show(self, chunk: LogChunk) -> None:
        self.first, self.__dict__["chunk"] = chunk.first, chunk
        for name, table in chunk.tables.items():
            setattr(self, name, table)

    @property
    def chunk(self) -> LogChunk:
        return self.__dict__["chunk"]
