"""The intervals over time. They are not stored: the ledger is scored again, by the same code, when someone asks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.online.estimators.readings import COLUMN, new_readings, retrace
from banditsim.online.engine.engine import Trial
from banditsim.outputs import atomic

Columns = dict[str, NDArray[Any]]

_NAMES = (
    *(f"{name}{part}" for name in ("dream", "current") for part in ("", "_se", "_lower", "_upper")),
    *("sequence_lower", "sequence_upper", "ceiling", "reward"),
)
_COLUMNS = {name.replace("reward", "mean_reward"): name for name in _NAMES}


def _column(readings: NDArray[np.float64], name: str, sign: int) -> NDArray[np.float64]:
    if sign > 0 or name.endswith("_se"):
        return readings[:, COLUMN[name]].copy()
    mirrored = name.replace("_lower", "_upper") if name.endswith("_lower") else name.replace("_upper", "_lower")
    return -readings[:, COLUMN[mirrored]]


def trace_parts(trial: Trial, sign: int = 1, steps: NDArray[np.int64] | None = None) -> Iterator[Columns]:
    """The trace a page at a time: for every settled step, or for the given ones (rising, counted from 1)."""
    engine, tally = trial.engine, trial.new_tally()
    tally.stopped_on = engine.tally.stopped_on
    tally.published = False  # its second term would cost a pass over all contexts at every step
    for whole in trial.pages():
        page = whole.between(0, engine.settled)
        looks = np.arange(len(page)) if steps is None else steps - page.first - 1
        looks = looks[(looks >= 0) & (looks < len(page))]
        readings = new_readings(len(looks))
        retrace(engine.sequence, tally, page.decisions, engine.warmup - page.first, looks, readings)
        columns = {column: _column(readings, name, sign) for column, name in _COLUMNS.items()}
        yield {"step": looks + page.first + 1, **columns}


def whole_trace(trial: Trial, sign: int = 1, steps: NDArray[np.int64] | None = None) -> Columns:
    parts = list(trace_parts(trial, sign, steps))
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def save_trace(trial: Trial, path: Path, sign: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([("step", pa.int64()), *((name, pa.float64()) for name in _COLUMNS)])
    options = {"use_dictionary": False, "compression": "none", "write_statistics": ["step"]}
    with atomic(path) as scratch, pq.ParquetWriter(scratch, schema, **options) as writer:
        for part in trace_parts(trial, sign):
            writer.write_table(pa.table({name: pa.array(column, from_pandas=True) for name, column in part.items()}))
