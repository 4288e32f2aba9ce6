"""A log beside a sample from the world that was fitted to it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.data.log import Log
from banditsim.interval import defined
from banditsim.report.document import Document, Grid, Line, LineChart, Section
from banditsim.report.result import Result
from banditsim.worlds.fitted.effects import row_weights
from banditsim.worlds.fitted.outcomes import correlation_within, tabulate
from banditsim.worlds.noise import Array

if TYPE_CHECKING:
    import pandas as pd

_ON_MEANS = (
    "The means may differ on purpose. A plan sets them from its lift or effect, and any other use shrinks them towards "
    "each other first."
)
_COLUMNS = ("figure", "log", "world")


def _outcomes(log: Log, sign: float, rows: Any = slice(None)) -> Array:
    return tabulate(sign * log.reward[rows] + 0.0, row_weights(log)[rows])


def _figures(log: Log, sign: float, means: Array | None = None) -> Iterator[tuple[str, float]]:
    pooled = _outcomes(log, sign)
    yield "share of zeros", float(np.mean(pooled == 0))
    yield "standard deviation", float(pooled.std())
    yield "skewness", float(np.mean((pooled - pooled.mean()) ** 3) / (pooled.std() ** 3 or np.nan))
    yield "99.9th percentile", float(np.quantile(pooled, 0.999))
    if log.unit_index is not None:
        yield "rows a unit", len(log) / len(np.unique(log.unit_index))
        yield "correlation within a unit", correlation_within(log.reward, log.unit_index.astype(np.int64))
    for index, action in enumerate(log.actions):
        rows = log.action_index == index
        own = _outcomes(log, sign, rows) if rows.any() else np.full(1, np.nan)
        yield f"mean of {action}", float(own.mean() if means is None else sign * means[index])
        yield f"deviation of {action}", float(own.std())


class Match(Result):
    """The shape of a log's outcomes, and of those of the world fitted to it. Both stand for an even split."""

    def __init__(self, log: Log, sample: Log, means: Array, warnings: Sequence[str]) -> None:
        self._logs = {"log": log, "world": sample}
        self._sign = -1.0 if log.is_cost else 1.0
        self._warnings = warnings
        pairs = zip(_figures(log, self._sign), _figures(sample, self._sign, means), strict=True)
        self.figures = [(name, defined(logged), defined(fitted)) for (name, logged), (_, fitted) in pairs]

    def section(self, most: int | None = None) -> Section:
        log = self._logs["log"]
        notes = [_ON_MEANS, *log.notes]
        if log.backlog is not None:
            notes.append(str(log.backlog))
        elif log.pending:
            notes.append(f"{log.pending:,} decisions await a reward and are left out.")
        return Section("The fitted world beside the log", Grid(_COLUMNS, self.figures[:most]), notes=notes)

    def _chart(self) -> list[LineChart]:
        if len(np.unique(self._logs["log"].reward)) == 2:
            return []
        above = np.geomspace(1, 10 / max(len(self._logs["log"]), 20), 200)
        lines = []
        for name, log in self._logs.items():
            lines.append(Line(name, above, np.quantile(_outcomes(log, self._sign), 1 - above), dashed=name == "world"))
        return [LineChart("Outcomes", "share of rows with a larger outcome", "outcome", lines, log_x=True)]

    def document(self) -> Document:
        verdict = [f"A world fitted to {len(self._logs['log']):,} logged rows."]
        return Document("Fitted world", verdict, self._warnings, [self.section()], self._chart)

    def to_dict(self) -> dict[str, Any]:
        return {"figures": [dict(zip(_COLUMNS, row, strict=True)) for row in self.figures]}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.figures, columns=_COLUMNS)

    def __repr__(self) -> str:
        return f"Match({len(self.figures)} figures of {self._logs['log']!r})"
