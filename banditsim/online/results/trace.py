"""The intervals after each decision. They are not stored: the log is scored again, by the same code."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from banditsim.online.estimators.base import PARTS, Figures
from banditsim.online.results.estimates import Estimates
from banditsim.online.results.figures import shown_figures
from banditsim.outputs import atomic

COLUMNS = (
    *(f"{name}{part}" for name in ("dream", "current") for part in PARTS),
    *("sequence_lower", "sequence_upper", "ceiling", "mean_reward"),
)
_ESTIMATORS = ("dream", "sequence", "current", "ceiling", "baselines")


def _parts(status: Estimates, steps: NDArray[np.int64] | None = None) -> Iterator[Figures]:
    """The last row has the very figures that are shown."""
    engine = status.engine
    settled = engine.settled
    steps = np.arange(1, settled + 1) if steps is None else steps
    readings = engine.inference.trace(engine, _ESTIMATORS, steps[steps < settled])
    last = [(engine.reading(_ESTIMATORS), np.array([True]))] if settled and settled in steps else []
    for reading, shown in itertools.chain(readings, last):
        figures = status.in_own_units(shown_figures(reading, _ESTIMATORS))
        figures |= {"step": reading.running.ends, "mean_reward": figures["reward"]}
        yield {name: np.broadcast_to(figures[name], shown.shape)[shown] for name in ("step", *COLUMNS)}


def trace_at(status: Estimates, steps: NDArray[np.int64] | None = None) -> Figures:
    """The columns at the given steps (rising, counted from 1), or at all. Hold the experiment's lock."""
    parts = list(_parts(status, steps))
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def save_trace(status: Estimates, path: Path) -> None:
    """Write it as Parquet, a piece at a time. Hold the experiment's lock."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([("step", pa.int64()), *((name, pa.float64()) for name in COLUMNS)])
    options = {"use_dictionary": False, "compression": "none", "write_statistics": ["step"]}
    with atomic(path) as scratch, pq.ParquetWriter(scratch, schema, **options) as writer:
        for part in _parts(status):
            writer.write_table(pa.table({name: pa.array(column, from_pandas=True) for name, column in part.items()}))
