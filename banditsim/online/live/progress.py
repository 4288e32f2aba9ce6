"""The intervals over time, for the chart of an experiment that keeps no log in memory."""

import numpy as np

from banditsim.online.engine.engine import Engine
from banditsim.online.estimators.base import Figures
from banditsim.online.estimators.inference import Reading
from banditsim.online.results.figures import shown_figures

COLUMNS = (
    *("step", "ceiling", "sequence_lower"),
    *(f"{name}{part}" for name in ("dream", "current") for part in ("", "_lower", "_upper")),
)
_CHARTED = ("dream", "sequence", "current", "ceiling")
_POINTS = 200


class Progress:
    def __init__(self) -> None:
        self.points = np.empty((0, len(COLUMNS)))

    def note(self, engine: Engine) -> None:
        """Add the intervals as they stand. The first time, the rows are still there to give all before."""
        points = self.points
        warmup = engine.state.warmup
        if engine.settled <= max(warmup, points[-1, 0] * (1 + 1 / _POINTS) if len(points) else 0):
            return
        if not len(points) and engine.has_all_rows:
            steps = np.unique(np.linspace(warmup + 1, engine.settled, _POINTS // 4).astype(np.int64))
            points = np.vstack(
                [self._table(reading)[shown] for reading, shown in engine.inference.trace(engine, _CHARTED, steps)]
            )
        else:
            points = np.vstack([points, self._table(engine.reading(_CHARTED))])
        if len(points) > 2 * _POINTS:
            points = points[np.unique(points[:, 0] * _POINTS // engine.settled, return_index=True)[1]]
        self.points = points

    def _table(self, reading: Reading) -> np.ndarray:
        figures = shown_figures(reading, _CHARTED) | {"step": reading.running.ends}
        return np.column_stack(np.broadcast_arrays(*(figures[name] for name in COLUMNS)))

    def trace(self, engine: Engine) -> Figures:
        earlier = self.points[self.points[:, 0] < engine.settled]
        return dict(zip(COLUMNS, np.vstack([earlier, self._table(engine.reading(_CHARTED))]).T, strict=True))
